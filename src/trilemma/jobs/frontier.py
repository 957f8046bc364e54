"""Searches a deployment's choices for the cheapest that meets the targets, and for those that nothing beats.

Each family of plans is sized by the sizing rule, and then simulated at that count and at others around it. The
recommendation is taken from those that nothing beats, and judged with the twin's error.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.verdict import Verdict, decide_exit_code
from trilemma.capacity.simulator.spec import DeploymentSpec
from trilemma.errors import InputError
from trilemma.jobs.choices import Choice, Family, Space
from trilemma.jobs.deploying import architect_for, with_the_presets_burst
from trilemma.jobs.frontier_workers import Workers
from trilemma.jobs.layout import Layout
from trilemma.jobs.policies import check_exportable, policy_of
from trilemma.jobs.settings import Settings
from trilemma.jobs.sizing_load import may_lengthen, reserve_of, sizing_load
from trilemma.jobs.supplies import hourly_price
from trilemma.plan.frontier import (
    Assessor,
    Candidate,
    Frontier,
    Proposal,
    pays_for,
    recommendable,
    safer_than,
    unbeaten,
)
from trilemma.plan.prediction import Prediction
from trilemma.plan.size_verdict import Judged, judge_plan, raised
from trilemma.plan.sizing import Sizing
from trilemma.records.manifest import Notice
from trilemma.twin.fitted import FittedTwin, depends_on_prefix_cache
from trilemma.units import counted, format_count, format_usd

MOST_SIMULATED = 200_000_000  # requests, over a whole search
_MOST_CHECKED = 8
_REQUESTS_WORTH_A_PROCESS = 300_000
Progress = Callable[[str, int, int], None]


@dataclass
class _Entry:
    """One plan of the search. Its candidate comes once it is simulated, and few are then judged."""

    family: Family
    choice: Choice
    proposal: Proposal
    candidate: Candidate
    judged: Judged | None = None


class Search:
    """Building one checks everything, so that a search which starts also ends."""

    def __init__(self, twin: Path | None, settings: Settings, export: str | None = None) -> None:
        if not any(settings[key] for key in ("rate", "stages", "trace")):
            raise InputError("a frontier needs arrivals that do not wait for replies; give --rate, --stages or --trace")
        if not any(target.is_about_service for target in settings["targets"]):
            raise InputError("a frontier needs a latency or errors target; give --target, or --preset reference")
        self._settings = with_the_presets_burst(settings)
        self._notices: list[Notice] = []
        self._architect, stated = architect_for(twin, sizing_load(twin, self._settings))
        self._layout = self._with_self_hosting(twin, stated)
        check_exportable(self._layout.main, export)
        self._reserve = reserve_of(settings)
        self._space = Space(self._architect, self._layout, self._reserve)
        self._assessor = Assessor(self._architect.scenario, self._reserve)
        traffic = self._architect.scenario.demand.traffic
        self._requests = sum(count or 0 for count in traffic.planned()) * traffic.typical.calls
        self._requests += self._assessor.probe.most_requests
        self._check_size(self._space.size)
        self._refusals: list[InputError] = []
        self._entries: list[_Entry] = []
        self._families = self._buildable_families()

    def run(self, progress: Progress) -> LoadedResult[Frontier]:
        worth = math.ceil(self._space.size * self._requests / _REQUESTS_WORTH_A_PROCESS)
        workers = Workers(self._assessor, self._settings, worth)
        with workers.started():
            self._simulate(workers, self._sizings(workers, progress), progress)
        cheapest, chosen = self._choose(progress)
        assert chosen.judged
        marked = chosen.candidate
        candidates = [*self._candidates(), *self._by_the_token()]
        candidates.sort(key=lambda candidate: _rounded(candidate.month_usd))
        front = unbeaten([marked, *candidates] if marked.meets else candidates)
        for candidate in front:
            candidate.on_frontier = True
        prediction = chosen.judged.prediction
        if prediction.deployment and self._reserve.spares and marked.replicas is not None:
            spares = counted(self._reserve.spares, "spare replica")
            prediction.deployment.assumed.append(f"{spares}: paid for, and left out of the simulation.")
        verdict = prediction.verdict or Verdict.UNDECIDED
        if verdict is Verdict.PASS and not marked.meets:
            verdict = Verdict.FAIL
        self._notices += self._about_unknown_caches(chosen.judged.part.calls)
        result = Frontier(
            verdict=verdict,
            exit_code=decide_exit_code(verdict),
            latency=self._assessor.latency.figure,
            burst_s=self._assessor.probe.length_s,
            highest_burst=self._assessor.probe.factors[-1],
            recommended=marked if marked.meets else None,
            nearest_miss=None if marked.meets else marked,
            frontier=front,
            candidates=candidates,
            warnings=[*self._warnings(marked, cheapest.candidate, candidates), *prediction.warnings],
            prediction=prediction,
        )
        scenario = replace(self._architect.scenario, plan=chosen.proposal.plan)
        return LoadedResult(
            result, chosen.judged.part, policy=policy_of(scenario, self._settings) if marked.meets else None
        )

    def _about_unknown_caches(self, sample: RequestSample) -> list[Notice]:
        """A twin that was sized without a cache that it may have can lose to a plan that costs more."""
        demand = self._architect.scenario.demand
        speeds = [pool.speed for entry in self._entries for pool in entry.proposal.plan.pools]
        twins = {id(speed.engine): speed for speed in speeds if isinstance(speed, FittedTwin)}
        if not any(depends_on_prefix_cache(twin, demand, sample) for twin in twins.values()):
            return []
        message = (
            "The self-hosted candidates assume no prefix cache, since the twin does not know of one. With a cache, "
            "their costs and the recommendation may change. Give `fit` --prefix-cache or --no-prefix-cache."
        )
        return [Notice("size_depends_on_cache", message)]

    def _with_self_hosting(self, twin: Path | None, layout: Layout) -> Layout:
        """Pools that are all paid by the token leave the twin's own fleet to be compared with."""
        if twin is None or layout.main is not None:
            return layout
        if hourly_price(layout.run) is None:
            message = "Self-hosting the twin is not among the candidates, since it has no price"
            self._notices.append(Notice("not_searched", f"{message}; give --price-replica-hour."))
            return layout
        return layout.with_a_fleet()

    def _check_size(self, count: int) -> None:
        settings = self._settings
        fix = "vary fewer settings or values with --vary"
        if count > settings["max_candidates"]:
            limit = f"{settings.place('max_candidates')} is {settings['max_candidates']:,}"
            raise InputError(f"this search has {count:,} candidates, and {limit}; raise that, or {fix}")
        if count * self._requests > MOST_SIMULATED:
            total = f"{format_count(count * self._requests)} requests, and the limit is {format_count(MOST_SIMULATED)}"
            raise InputError(f"this search would simulate {total}; shorten the load, or {fix}")

    def _buildable_families(self) -> list[tuple[Family, DeploymentSpec]]:
        """Returns each family with its smallest plan."""
        families = [(family, plan) for family in self._space if (plan := self._smallest(family))]
        if not families or (self._layout.main and not any(plan.main for _, plan in families)):
            raise self._refusals[0]
        hosted = self._space.self_hosted()
        is_there = any(pays_for(plan) == "replicas" for _, plan in families)
        if hosted and not is_there and (plan := self._smallest(hosted)):
            families.append((hosted, plan))
        return families

    def _smallest(self, family: Family) -> DeploymentSpec | None:
        least, _ = self._space.bounds_of(family)
        return self._plan(family, self._space.choice_of(family, least))

    def _plan(self, family: Family, choice: Choice) -> DeploymentSpec | None:
        """Returns None for choices that contradict each other."""
        try:
            plan = self._architect.blueprint(choice.on(self._layout))
        except InputError as error:
            if not family.is_optional:
                self._refusals.append(error)
            return None
        if unpriced := next(plan.unpriced(), None):
            keys = "--price-replica-hour" if unpriced.kind == "replicas" else "its price_input and price_output"
            raise InputError(f"a frontier compares costs, and that of {unpriced.name} is unknown; give {keys}")
        if plan.doubt_on_the_bill:
            raise InputError(f"a frontier compares monthly bills, but {plan.doubt_on_the_bill}")
        return plan

    def _sizings(self, workers: Workers, progress: Progress) -> list[Sizing | None]:
        """Returns the size of each family. Those that differ only in their counts are sized once."""
        jobs: list[tuple[DeploymentSpec, int | None]] = []
        numbers: list[int | None] = []
        for family, plan in self._families:
            if plan.kept is None:
                numbers.append(None)
                continue
            job = (replace(plan.keeping(min(1, plan.kept)), assumed=()), self._space.bounds_of(family)[1])
            if job not in jobs:
                jobs.append(job)
            numbers.append(jobs.index(job))
        sizings = []
        for sizing in workers.map(Assessor.size, jobs):
            sizings.append(sizing)
            progress("Sizing each kind of plan", len(sizings), len(jobs))
        return [None if number is None else sizings[number] for number in numbers]

    def _counts(self, family: Family, sizing: Sizing | None) -> list[int | None]:
        if family.fleet is None or sizing is None:
            return [None]
        least, most = self._space.bounds_of(family)
        sized = max(least, sizing.working + self._reserve.spares)
        sized = min(sized, most or sized)
        counts = {count for count in family.counts if count >= least}
        if family.fleet.rule != "none" and sizing.needed is not None:  # fixed fleets show what too few would do
            counts = {count for count in counts if count > sized}
        return [*sorted(counts | {sized})]

    def _simulate(self, workers: Workers, sizings: list[Sizing | None], progress: Progress) -> None:
        planned: list[tuple[Family, Choice, Proposal]] = []
        seen: list[DeploymentSpec] = []
        for (family, _), sizing in zip(self._families, sizings, strict=True):
            for count in self._counts(family, sizing):
                choice = self._space.choice_of(family, count)
                plan = self._plan(family, choice)
                if plan is not None and replace(plan, assumed=()) not in seen:
                    seen.append(replace(plan, assumed=()))
                    planned.append((family, choice, Proposal(plan, sizing)))
        candidates = workers.map(Assessor.assess, [proposal for _, _, proposal in planned])
        for (family, choice, proposal), candidate in zip(planned, candidates, strict=True):
            self._add(_Entry(family, choice, proposal, candidate))
            progress("Simulating candidates", len(self._entries), len(planned))

    def _add(self, entry: _Entry) -> None:
        entry.candidate.name = entry.choice.words
        entry.candidate.choices = entry.choice.as_keys(self._layout)
        self._entries.append(entry)

    def _candidates(self) -> list[Candidate]:
        """Returns the cheapest first. Of those that cost the same, the one that assumes and needs the least leads."""

        def order(entry: _Entry) -> tuple[float, int, int]:
            return _rounded(entry.candidate.month_usd), len(entry.candidate.assumed), len(entry.proposal.plan.pools)

        return [entry.candidate for entry in sorted(self._entries, key=order)]

    def _entry_of(self, candidate: Candidate) -> _Entry:
        return next(entry for entry in self._entries if entry.candidate is candidate)

    def _choose(self, progress: Progress) -> tuple[_Entry, _Entry]:
        """Returns the cheapest that meets the targets as the twin has it, and the one to recommend.

        Where none meets them, both are the nearest miss.
        """
        options = recommendable(self._candidates())
        if not options:
            nearest = self._entry_of(min(self._candidates(), key=lambda candidate: round(candidate.excess, 2)))
            self._judge(nearest)
            return nearest, nearest
        cheapest = self._entry_of(options[0])
        tried: list[Candidate] = []
        following: Candidate | None = options[0]
        while following and not following.confirmed and len(tried) < _MOST_CHECKED:
            progress("Adding the twin's error", len(tried), len(tried) + 1)
            entry = self._entry_of(following)
            self._judge(entry)
            self._raise(entry)
            tried.append(following)
            following = safer_than(tried, recommendable(self._candidates()))
        judged = [option for option in recommendable(self._candidates()) if self._entry_of(option).judged]
        chosen = next((option for option in judged if option.confirmed), judged[0])
        return cheapest, self._entry_of(chosen)

    def _judge(self, entry: _Entry, judged: Judged | None = None) -> None:
        """Gives an entry its verdict with the twin's error. `judged` is that, if it is known already."""
        if judged is None:
            sizing = entry.proposal.sizing
            scenario = self._assessor.without_spares(entry.proposal)
            minimum = sizing.minimum if sizing else None
            judged = judge_plan(scenario, minimum, may_lengthen=may_lengthen(self._settings))
        entry.judged = judged
        entry.candidate.verdict = judged.prediction.verdict
        entry.candidate.confirmed = entry.candidate.meets and _passes(judged.prediction)

    def _raise(self, entry: _Entry) -> None:
        """Where a size does not hold with the twin's error, this adds the larger one that `size` would give."""
        sizing = entry.proposal.sizing
        assert entry.judged
        if entry.family.fleet is None or sizing is None or entry.candidate.replicas != sizing.needed:
            return
        judged = raised(entry.judged, sizing)
        count = judged.working + self._reserve.spares
        _, most = self._space.bounds_of(entry.family)
        if judged is entry.judged or count > (most or count):
            return
        choice = self._space.choice_of(entry.family, count)
        larger = next((other for other in self._entries if other.choice == choice), None)
        if larger is None:
            plan = self._plan(entry.family, choice)
            if plan is None:
                return
            proposal = Proposal(plan, sizing)
            larger = _Entry(entry.family, choice, proposal, self._assessor.assess(proposal))
            self._add(larger)
        self._judge(larger, judged)

    def _by_the_token(self) -> list[Candidate]:
        """Token prices without a pool still price an API."""
        if any(pool["kind"] != "replicas" and not pool["small"] for pool in self._layout.pools.values()):
            return []
        candidate = self._assessor.by_the_token()
        return [candidate] if candidate else []

    def _warnings(self, chosen: Candidate, cheapest: Candidate, candidates: list[Candidate]) -> Iterator[Notice]:
        if chosen is not cheapest:
            said = f"'{cheapest.name}' costs {format_usd(cheapest.month_usd)} a month, and meets the targets"
            yield Notice("cheaper_undecided", f"{said} as the twin has it. The twin's error leaves that open.")
        if chosen.meets and chosen.assumed:
            plain = next((candidate for candidate in candidates if candidate.meets and not candidate.assumed), None)
            other = "none meets them"
            if plain:
                other = f"'{plain.name}' meets them at {format_usd(plain.month_usd)} a month"
            said = f"The targets are met with an assumed effect of {'; '.join(chosen.assumed)}"
            yield Notice("effect_assumed", f"{said}. Without such an assumption, {other}.")
        for candidate in candidates:
            if candidate.has_unknown_speed and candidate.month_usd < chosen.month_usd:
                said = f"An API would cost {format_usd(candidate.month_usd)} a month, but its speed is unknown"
                yield Notice("api_not_judged", f"{said}. Describe it as a pool of kind api, with its ttft and tpot.")
        yield from self._notices
        if self._refusals:
            left = counted(len(self._refusals), "combination")
            yield Notice("not_searched", f"{left} could not be built. The first: {self._refusals[0]}")


def _passes(prediction: Prediction) -> bool:
    """A target that nothing simulated can judge is no reason to pay more."""
    return all(
        judgement.verdict is Verdict.PASS or judgement.measured is None or judgement.declared
        for judgement in prediction.targets
    )


def _rounded(usd: float) -> float:
    return float(f"{usd:.3g}")
