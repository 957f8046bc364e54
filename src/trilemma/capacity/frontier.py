"""Runs `trilemma frontier`: finds the cheapest plan that meets the targets, and the plans that nothing beats.

A candidate has three axes: its latency, its monthly cost and the burst that it holds. The search has three steps:

1. Each family of plans is sized, by the rule that `size` uses.
2. It is simulated at that count and at others around it, without the twin's error.
3. The cheapest that nothing beats is judged with the twin's error. If that leaves it open, a safer one is tried.
"""

import contextlib
import math
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.verdict import Verdict, decide_exit_code
from trilemma.capacity.autoscalers import build_autoscaler_policy, check_exportable
from trilemma.capacity.builder import is_open_loop, prepare_deployment, with_preset_burst
from trilemma.capacity.candidates import (
    CandidateScorer,
    FrontierCandidate,
    PlanChoice,
    PlanFamily,
    ProposedPlan,
    SearchSpace,
    SizingJob,
    payment_of,
)
from trilemma.capacity.layout import DeploymentLayout, replica_usd_per_hour
from trilemma.capacity.prediction import Prediction
from trilemma.capacity.settings import CapacitySettings, FrontierSettings
from trilemma.capacity.size import describe_spares
from trilemma.capacity.sizing import (
    CapacityReserve,
    JudgedPlan,
    Sizing,
    judge_plan,
    may_choose_window,
    raise_headroom,
    with_sizing_load,
)
from trilemma.capacity.spec import DeploymentSpec
from trilemma.errors import GeneratorError, InputError
from trilemma.loadgen.coordinator import usable_cores
from trilemma.loadgen.settings import ExecutionSettings
from trilemma.records.manifest import Notice
from trilemma.twin.fitted import FittedTwin, depends_on_prefix_cache
from trilemma.units import counted, format_count, format_usd, round_to_digits

JobT = TypeVar("JobT")
ResultT = TypeVar("ResultT")
ShowProgress = Callable[[str, int, int], None]  # takes the name of a step, and how many of how many are done

_MAX_SIMULATED_REQUESTS = 200_000_000  # over a whole search
_MAX_JUDGED = 8
_REQUESTS_WORTH_A_PROCESS = 300_000
# Smaller differences than these decide nothing.
_LATENCY_TOLERANCE = 0.05
_COST_TOLERANCE = 0.005


class Frontier(msgspec.Struct, kw_only=True):
    """The result of `trilemma frontier`."""

    verdict: Verdict
    exit_code: int
    source: str = "simulated"  # always `simulated`
    latency: str  # the figure that each candidate's `latency_ms` gives, such as `ttft.p95`
    burst_s: float  # the length of the bursts that were tried
    highest_burst: float  # the highest multiple of the rate that was tried
    recommended: FrontierCandidate | None  # the cheapest plan that meets the targets, if there is one
    nearest_miss: FrontierCandidate | None  # otherwise, the plan that came nearest
    frontier: list[FrontierCandidate]  # the candidates that no other beats on latency, cost and burst together
    candidates: list[FrontierCandidate]  # the cheapest first
    warnings: list[Notice]
    prediction: Prediction  # of the recommended plan, or of the nearest miss


@dataclass
class _ScoredPlan:
    """One plan of the search, with its figures. Only a few get a verdict with the twin's error."""

    family: PlanFamily
    choice: PlanChoice
    proposal: ProposedPlan
    candidate: FrontierCandidate
    judged: JudgedPlan | None = None


class FrontierSearch:
    """One search. Creating it checks everything, so that a search which starts also ends."""

    def __init__(self, twin: Path | None, settings: CapacitySettings, export_flag: str | None = None) -> None:
        if not is_open_loop(settings):
            raise InputError("a frontier needs arrivals that do not wait for replies; give --rate, --stages or --trace")
        if not any(target.is_latency_or_errors for target in settings.slo.targets):
            raise InputError("a frontier needs a latency or errors target; give --target, or --preset reference")
        self._settings = with_preset_burst(settings)
        self._notices: list[Notice] = []
        self._refusals: list[InputError] = []
        self._scored: list[_ScoredPlan] = []
        self._builder, stated_layout = prepare_deployment(twin, with_sizing_load(twin, self._settings))
        self._layout = self._with_self_hosting(stated_layout) if twin else stated_layout
        check_exportable(export_flag, has_replicas=self._layout.main is not None)
        self._reserve = CapacityReserve(settings.fleet.headroom, settings.fleet.spares)
        self._space = SearchSpace(self._builder, self._layout, self._reserve)
        self._scorer = CandidateScorer(self._builder.scenario, self._reserve)

        traffic = self._builder.scenario.demand.traffic
        load_requests = sum(count or 0 for count in traffic.planned_counts()) * traffic.arrival_means.calls
        candidate_count = self._space.estimate_size()
        self._total_requests = candidate_count * (load_requests + self._scorer.burst_probe.max_requests)
        self._check_size(candidate_count)
        self._families = self._find_buildable_families()

    def run(self, show_progress: ShowProgress) -> LoadedResult[Frontier]:
        """Searches, and returns the frontier with the records of the plan that it chose."""
        useful_processes = math.ceil(self._total_requests / _REQUESTS_WORTH_A_PROCESS)
        workers = _ScoringWorkers(self._scorer, self._settings.run, useful_processes)
        with workers.running():
            sizings = self._size_families(workers, show_progress)
            self._score_plans(workers, sizings, show_progress)
        cheapest, chosen = self._choose(show_progress)
        return self._build_result(chosen, cheapest.candidate)

    def _with_self_hosting(self, layout: DeploymentLayout) -> DeploymentLayout:
        """Adds a fleet of the command's twin to compare with, where all pools are paid by the token."""
        if layout.main is None and replica_usd_per_hour(layout.run.bill) is None:
            message = "Self-hosting the twin is not among the candidates, since it has no price"
            self._notices.append(Notice("not_searched", f"{message}; give --price-replica-hour."))
            return layout
        return layout.with_default_fleet()

    def _check_size(self, candidate_count: int) -> None:
        frontier = self._settings.frontier
        fix = "vary fewer settings or values with --vary"
        if candidate_count > frontier.max_candidates:
            limit = f"{frontier.display_name(FrontierSettings.max_candidates)} is {frontier.max_candidates:,}"
            raise InputError(f"this search has {candidate_count:,} candidates, and {limit}; raise that, or {fix}")
        if self._total_requests > _MAX_SIMULATED_REQUESTS:
            raise InputError(
                f"this search would simulate {format_count(self._total_requests)} requests, and the limit is "
                f"{format_count(_MAX_SIMULATED_REQUESTS)}; shorten the load, or {fix}"
            )

    def _find_buildable_families(self) -> list[tuple[PlanFamily, DeploymentSpec]]:
        """Returns each family that can be built, with its smallest plan. Self-hosting alone is always among them."""
        families = []
        for family in self._space.families():
            plan = self._build_smallest(family)
            if plan:
                families.append((family, plan))
        if not families or (self._layout.main and not any(plan.main for _, plan in families)):
            raise self._refusals[0]
        self_hosted = self._space.self_hosted_family()
        if self_hosted and not any(payment_of(plan) == "replicas" for _, plan in families):
            plan = self._build_smallest(self_hosted)
            if plan:
                families.append((self_hosted, plan))
        return families

    def _build_smallest(self, family: PlanFamily) -> DeploymentSpec | None:
        fewest, _ = self._space.count_limits(family)
        return self._build_plan(family, self._space.choose_count(family, fewest))

    def _build_plan(self, family: PlanFamily, choice: PlanChoice) -> DeploymentSpec | None:
        """Returns a choice's plan, or None if its settings contradict each other."""
        try:
            plan = self._builder.build_spec(choice.apply_to(self._layout))
        except InputError as error:
            if not family.is_optional:
                self._refusals.append(error)
            return None
        unpriced = next(plan.unpriced(), None)
        if unpriced:
            prices = "--price-replica-hour" if unpriced.kind == "replicas" else "its price_input and price_output"
            raise InputError(f"a frontier compares costs, and that of {unpriced.name} is unknown; give {prices}")
        if plan.doubt_on_the_bill:
            raise InputError(f"a frontier compares monthly bills, but {plan.doubt_on_the_bill}")
        return plan

    def _size_families(self, workers: "_ScoringWorkers", show_progress: ShowProgress) -> list[Sizing | None]:
        """Returns the size of each family. Those that differ only in their counts are sized once."""
        jobs: list[SizingJob] = []
        job_numbers: list[int | None] = []
        for family, plan in self._families:
            if plan.kept is None:
                job_numbers.append(None)
                continue
            _, max_replicas = self._space.count_limits(family)
            job = SizingJob(replace(plan.keeping(min(1, plan.kept)), assumed=()), max_replicas)
            if job not in jobs:
                jobs.append(job)
            job_numbers.append(jobs.index(job))
        sizings = []
        for sizing in workers.map(CandidateScorer.size, jobs):
            sizings.append(sizing)
            show_progress("Sizing each kind of plan", len(sizings), len(jobs))
        return [None if number is None else sizings[number] for number in job_numbers]

    def _select_counts(self, family: PlanFamily, sizing: Sizing | None) -> Sequence[int | None]:
        """Returns the counts of replicas at which a family is simulated."""
        if family.scaling is None or sizing is None:
            return [None]
        fewest, most = self._space.count_limits(family)
        sized = max(fewest, sizing.working + self._reserve.spares)
        if most:
            sized = min(sized, most)
        counts = {count for count in family.counts if count >= fewest}
        if family.scaling.rule != "none" and sizing.needed is not None:  # fixed fleets show what too few would do
            counts = {count for count in counts if count > sized}
        return sorted(counts | {sized})

    def _score_plans(
        self, workers: "_ScoringWorkers", sizings: list[Sizing | None], show_progress: ShowProgress
    ) -> None:
        pending: list[tuple[PlanFamily, PlanChoice, ProposedPlan]] = []
        distinct_plans: list[DeploymentSpec] = []
        for (family, _), sizing in zip(self._families, sizings, strict=True):
            for count in self._select_counts(family, sizing):
                choice = self._space.choose_count(family, count)
                plan = self._build_plan(family, choice)
                if plan is not None and replace(plan, assumed=()) not in distinct_plans:
                    distinct_plans.append(replace(plan, assumed=()))
                    pending.append((family, choice, ProposedPlan(plan, sizing)))
        candidates = workers.map(CandidateScorer.score, [proposal for _, _, proposal in pending])
        for (family, choice, proposal), candidate in zip(pending, candidates, strict=True):
            self._add(_ScoredPlan(family, choice, proposal, candidate))
            show_progress("Simulating candidates", len(self._scored), len(pending))

    def _add(self, scored: _ScoredPlan) -> None:
        scored.candidate.name = scored.choice.name
        scored.candidate.choices = scored.choice.as_toml_keys(self._layout)
        self._scored.append(scored)

    def _cheapest_first(self) -> list[_ScoredPlan]:
        """Returns the plans by cost. Of those that cost the same, the one that assumes and needs the least leads."""

        def order(scored: _ScoredPlan) -> tuple[float, int, int]:
            return _rough_cost(scored.candidate), len(scored.candidate.assumed), len(scored.proposal.plan.pools)

        return sorted(self._scored, key=order)

    def _recommendable(self) -> list[_ScoredPlan]:
        """Returns the plans that meet the targets and that no other beats, by however little, the cheapest first."""
        meeting = [scored for scored in self._cheapest_first() if scored.candidate.meets]
        rivals = [scored.candidate for scored in meeting]
        return [
            scored
            for scored in meeting
            if not any(_beats(rival, scored.candidate) and not _beats(scored.candidate, rival) for rival in rivals)
        ]

    def _choose(self, show_progress: ShowProgress) -> tuple[_ScoredPlan, _ScoredPlan]:
        """Returns the cheapest plan that meets the targets without the twin's error, and the one to recommend.

        Where none meets them, both are the nearest miss.
        """
        options = self._recommendable()
        if not options:
            nearest = min(self._cheapest_first(), key=lambda scored: round(scored.candidate.excess, 2))
            _set_verdict(nearest, self._judge(nearest))
            return nearest, nearest

        cheapest = options[0]
        tried: list[FrontierCandidate] = []
        current: _ScoredPlan | None = cheapest
        while current and not current.candidate.confirmed and len(tried) < _MAX_JUDGED:
            show_progress("Adding the twin's error", len(tried), len(tried) + 1)
            _set_verdict(current, self._judge(current))
            self._add_with_raised_headroom(current)
            tried.append(current.candidate)
            current = next((scored for scored in self._recommendable() if _is_worth_trying(scored, tried)), None)
        judged = [scored for scored in self._recommendable() if scored.judged]
        return cheapest, next((scored for scored in judged if scored.candidate.confirmed), judged[0])

    def _judge(self, scored: _ScoredPlan) -> JudgedPlan:
        sizing = scored.proposal.sizing
        scenario = self._scorer.build_scenario(scored.proposal)
        return judge_plan(scenario, sizing.minimum if sizing else None, may_lengthen=may_choose_window(self._settings))

    def _add_with_raised_headroom(self, scored: _ScoredPlan) -> None:
        """Where a size does not hold with the twin's error, this adds the larger one that `size` would give."""
        family = scored.family
        sizing = scored.proposal.sizing
        assert scored.judged
        if family.scaling is None or sizing is None or scored.candidate.replicas != sizing.needed:
            return
        raised = raise_headroom(scored.judged, sizing)
        count = raised.working + self._reserve.spares
        _, most = self._space.count_limits(family)
        if raised is scored.judged or (most and count > most):
            return
        choice = self._space.choose_count(family, count)
        larger = next((other for other in self._scored if other.choice == choice), None)
        if larger is None:
            plan = self._build_plan(family, choice)
            if plan is None:
                return
            proposal = ProposedPlan(plan, sizing)
            larger = _ScoredPlan(family, choice, proposal, self._scorer.score(proposal))
            self._add(larger)
        _set_verdict(larger, raised)

    def _build_result(self, chosen: _ScoredPlan, cheapest: FrontierCandidate) -> LoadedResult[Frontier]:
        assert chosen.judged
        best = chosen.candidate
        candidates = [scored.candidate for scored in self._cheapest_first()]
        if not self._layout.paid_by_token:  # token prices without a pool still price an API
            api = self._scorer.score_token_prices()
            if api:
                candidates = sorted([*candidates, api], key=_rough_cost)
        unbeaten = find_unbeaten([best, *candidates] if best.meets else candidates)
        for candidate in unbeaten:
            candidate.on_frontier = True

        prediction = chosen.judged.prediction
        if prediction.deployment and self._reserve.spares and best.replicas is not None:
            prediction.deployment.assumed.append(describe_spares(self._reserve.spares))
        verdict = prediction.verdict or Verdict.UNDECIDED
        if verdict is Verdict.PASS and not best.meets:
            verdict = Verdict.FAIL
        warnings = [
            *_warn_about_choice(best, cheapest, candidates),
            *self._warn_about_search(chosen.judged.view.calls),
            *prediction.warnings,
        ]
        result = Frontier(
            verdict=verdict,
            exit_code=decide_exit_code(verdict),
            latency=self._scorer.latency_axis.figure,
            burst_s=self._scorer.burst_probe.length_s,
            highest_burst=self._scorer.burst_probe.factors[-1],
            recommended=best if best.meets else None,
            nearest_miss=None if best.meets else best,
            frontier=unbeaten,
            candidates=candidates,
            warnings=warnings,
            prediction=prediction,
        )
        scenario = replace(self._builder.scenario, plan=chosen.proposal.plan)
        policy = build_autoscaler_policy(scenario, self._settings.export) if best.meets else None
        return LoadedResult(result, chosen.judged.view, autoscaler=policy)

    def _warn_about_search(self, sample: RequestSample) -> Iterator[Notice]:
        yield from self._notices
        # A twin that was sized without a cache that it may have can lose to a plan that costs more.
        speeds = [pool.speed for scored in self._scored for pool in scored.proposal.plan.pools]
        twins = {id(speed.engine): speed for speed in speeds if isinstance(speed, FittedTwin)}
        if any(depends_on_prefix_cache(twin, self._builder.scenario.demand, sample) for twin in twins.values()):
            message = (
                "The self-hosted candidates assume no prefix cache, since the twin does not know of one. With a cache, "
                "their costs and the recommendation may change. Give `fit` --prefix-cache or --no-prefix-cache."
            )
            yield Notice("size_depends_on_cache", message)
        if self._refusals:
            count = counted(len(self._refusals), "combination")
            yield Notice("not_searched", f"{count} could not be built. The first: {self._refusals[0]}")


def _set_verdict(scored: _ScoredPlan, judged: JudgedPlan) -> None:
    # A target that nothing simulated can judge is no reason to pay more.
    passes = all(
        judgment.verdict is Verdict.PASS or judgment.measured is None or judgment.declared
        for judgment in judged.prediction.targets
    )
    scored.judged = judged
    scored.candidate.verdict = judged.prediction.verdict
    scored.candidate.confirmed = scored.candidate.meets and passes


def _warn_about_choice(
    chosen: FrontierCandidate, cheapest: FrontierCandidate, candidates: Sequence[FrontierCandidate]
) -> Iterator[Notice]:
    if chosen is not cheapest:
        message = (
            f"'{cheapest.name}' costs {format_usd(cheapest.month_usd)} a month, and meets the targets by the twin's "
            "estimate, but the twin's error leaves that undecided."
        )
        yield Notice("cheaper_undecided", message)
    if chosen.meets and chosen.assumed:
        plain = next((candidate for candidate in candidates if candidate.meets and not candidate.assumed), None)
        otherwise = "none meets them"
        if plain:
            otherwise = f"'{plain.name}' meets them at {format_usd(plain.month_usd)} a month"
        message = (
            f"The targets are met with an assumed effect of {'; '.join(chosen.assumed)}. Without such an assumption, "
            f"{otherwise}."
        )
        yield Notice("effect_assumed", message)
    for candidate in candidates:
        if candidate.has_unknown_speed and candidate.month_usd < chosen.month_usd:
            message = (
                f"An API would cost {format_usd(candidate.month_usd)} a month, but its speed is unknown. Describe it "
                "as a pool of kind api, with its ttft and tpot."
            )
            yield Notice("api_not_judged", message)


# Comparing candidates


def find_unbeaten(candidates: Iterable[FrontierCandidate]) -> list[FrontierCandidate]:
    """Returns the frontier, the cheapest first. Of several that are alike on every axis, the first stands for all."""
    unbeaten: list[FrontierCandidate] = []
    for candidate in candidates:
        if not any(_is_about_as_good(other, candidate) for other in unbeaten):
            unbeaten = [other for other in unbeaten if not _beats(candidate, other)]
            unbeaten.append(candidate)
    return sorted(unbeaten, key=lambda candidate: candidate.month_usd)


def _is_worth_trying(scored: _ScoredPlan, tried: Sequence[FrontierCandidate]) -> bool:
    """Returns whether a plan is confirmed already, or has more to spare than each that was tried in vain."""
    candidate = scored.candidate

    def is_safer_than(other: FrontierCandidate) -> bool:
        return candidate.burst_held > other.burst_held or candidate.tightest < other.tightest * (1 - _LATENCY_TOLERANCE)

    return candidate.confirmed or all(is_safer_than(other) for other in tried if not other.confirmed)


def _standing(candidate: FrontierCandidate) -> tuple[bool, bool]:
    """A miss never beats a plan that meets the targets, and neither beats one that passed with the twin's error."""
    return candidate.meets, candidate.confirmed


def _is_about_as_good(candidate: FrontierCandidate, other: FrontierCandidate) -> bool:
    return (
        _standing(candidate) >= _standing(other)
        and candidate.burst_held >= other.burst_held
        and candidate.latency_ms <= other.latency_ms * (1 + _LATENCY_TOLERANCE)
        and candidate.month_usd <= other.month_usd * (1 + _COST_TOLERANCE)
    )


def _beats(candidate: FrontierCandidate, other: FrontierCandidate) -> bool:
    """Returns whether a candidate is no worse on any axis, and rests on no more assumed effects."""
    return (
        _standing(candidate) >= _standing(other)
        and candidate.burst_held >= other.burst_held
        and candidate.latency_ms <= other.latency_ms
        and candidate.month_usd <= other.month_usd
        and len(candidate.assumed) <= len(other.assumed)
    )


def _rough_cost(candidate: FrontierCandidate) -> float:
    return round_to_digits(candidate.month_usd, 3)


# Simulating in parallel


class _ScoringWorkers:
    """Runs a scorer's methods here, in other processes or on a Ray cluster. Each process has a copy of the scorer."""

    def __init__(self, scorer: CandidateScorer, settings: ExecutionSettings, useful_processes: int) -> None:
        self._scorer = scorer
        self._settings = settings
        self._processes = settings.workers or min(usable_cores(), useful_processes)
        self._executor: ProcessPoolExecutor | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts the workers, and ends them afterwards."""
        if self._settings.ray:
            from trilemma.loadgen import cluster

            cluster.connect(self._settings.ray)
        elif self._processes > 1:
            context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(self._processes, context, _start_worker, (self._scorer,))
        try:
            yield
        except BrokenProcessPool:
            raise GeneratorError("a worker process died, perhaps for lack of memory; lower --workers") from None
        finally:
            if self._executor:
                self._executor.shutdown(cancel_futures=True)

    def map(self, method: Callable[[CandidateScorer, JobT], ResultT], jobs: Sequence[JobT]) -> Iterator[ResultT]:
        """Calls a method of the scorer for each job, and yields the results in order."""
        if self._settings.ray:
            from trilemma.loadgen import cluster

            return cluster.map_on_cluster(partial(method, self._scorer), jobs, self._settings.workers)
        if self._executor:
            return self._executor.map(partial(_call_in_worker, method), jobs)
        return (method(self._scorer, job) for job in jobs)


_worker_scorer: CandidateScorer | None = None


def _start_worker(scorer: CandidateScorer) -> None:
    global _worker_scorer
    _worker_scorer = scorer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it


def _call_in_worker(method: Callable[[CandidateScorer, JobT], ResultT], job: JobT) -> ResultT:
    assert _worker_scorer
    return method(_worker_scorer, job)
