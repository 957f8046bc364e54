"""Searches a deployment's choices for the cheapest that meets the targets, and for those that nothing beats."""

import contextlib
import itertools
import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trilemma.errors import GeneratorError, InputError
from trilemma.jobs.choices import Choice, Fleet, Space
from trilemma.jobs.deploying import architect_for, long_enough, with_the_presets_burst
from trilemma.jobs.opened import Opened
from trilemma.jobs.policies import check_exportable, policy_of
from trilemma.jobs.settings import Settings
from trilemma.judge.judgement import Verdict, exit_code_of
from trilemma.judge.parts import Part
from trilemma.load.crew import usable_cores
from trilemma.plan.deployment.blueprint import Blueprint
from trilemma.plan.frontier import Assessor, Candidate, Frontier, safer_than, unbeaten
from trilemma.plan.prediction import Prediction, predict_with_records
from trilemma.records.manifest import Notice
from trilemma.units import counted, format_count, format_usd

MOST_SIMULATED = 200_000_000  # requests, over a whole search
_MOST_CHECKED, _WORTH_PROCESSES = 8, 300_000
_assessor: Assessor | None = None  # a worker's


class _Entry(NamedTuple):
    fleet: Fleet | None
    rest: Choice
    plan: Blueprint


class Search:
    """Building one checks everything, so that a search which starts also ends."""

    def __init__(self, twin: Path | None, settings: Settings, export: str | None = None) -> None:
        if not any(settings[key] for key in ("rate", "stages", "trace")):
            raise InputError("a frontier needs arrivals that do not wait for replies; give --rate, --stages or --trace")
        if not any(target.is_about_service for target in settings["targets"]):
            raise InputError("a frontier needs a latency or errors target; give --target, or --preset reference")
        self._settings = settings = long_enough(with_the_presets_burst(settings))
        self._architect, self._layout = architect_for(twin, settings)
        check_exportable(self._layout.main, export)
        self._space, self._assessor = Space(self._architect, self._layout), Assessor(self._architect.scenario)
        traffic = self._architect.scenario.demand.traffic
        self._requests = sum(own or 0 for own in traffic.planned()) * traffic.typical.calls
        self._requests += self._assessor.probe.most_requests
        self._check_size(self._space.size)
        self._refusals: list[InputError] = []
        self._seen: list[Blueprint] = []
        self._entries = list(filter(None, (self._entry(*own) for own in self._space)))
        if not self._entries:
            raise self._refusals[0]

    @property
    def count(self) -> int:
        return len(self._entries)

    def run(self, progress: Callable[[str, int, int], None]) -> Opened[Frontier]:
        found: list[tuple[Candidate, _Entry]] = []
        with self._mapper() as assess:
            for entry, candidate in zip(self._entries, assess([own.plan for own in self._entries]), strict=True):
                found.append((self._named(candidate, entry), entry))
                progress("Simulating candidates", len(found), self.count)
        found += self._refined(found)
        found.sort(key=lambda pair: (float(f"{pair[0].month_usd:.3g}"), len(pair[0].assumed), len(pair[1].plan.pools)))
        candidates, plans = [own for own, _ in found], {id(own): entry.plan for own, entry in found}
        checked: list[tuple[Candidate, Prediction, Part]] = []
        nearest = min(candidates, key=lambda own: round(own.excess, 2))
        following: Candidate | None = nearest
        while following and len(checked) < _MOST_CHECKED:
            progress("Adding the twin's error", len(checked), len(checked) + 1)
            prediction, part = predict_with_records(replace(self._architect.scenario, plan=plans[id(following)]))
            following.verdict = prediction.verdict
            checked.append((following, prediction, part))
            following = None if _passes(prediction) else safer_than([own[0] for own in checked], candidates)
        chosen, prediction, part = checked[-1] if _passes(checked[-1][1]) and nearest.meets else checked[0]
        front = unbeaten([chosen] * chosen.meets + candidates)
        for own in front:
            own.on_frontier = True
        verdict = prediction.verdict or Verdict.UNDECIDED
        verdict = verdict if chosen.meets or verdict is not Verdict.PASS else Verdict.FAIL
        result = Frontier(
            verdict=verdict,
            exit_code=exit_code_of(verdict),
            latency=self._assessor.latency.figure,
            burst_s=self._assessor.probe.length_s,
            highest_burst=self._assessor.probe.factors[-1],
            recommended=chosen if chosen.meets else None,
            nearest_miss=None if chosen.meets else chosen,
            frontier=front,
            candidates=candidates,
            warnings=[*self._warnings(chosen, nearest, candidates), *prediction.warnings],
            prediction=prediction,
        )
        scenario = replace(self._architect.scenario, plan=plans[id(chosen)])
        return Opened(result, part, policy=policy_of(scenario, self._settings) if chosen.meets else None)

    def _check_size(self, count: int) -> None:
        settings, fix = self._settings, "vary fewer settings or values with --vary"
        if count > settings["max_candidates"]:
            limit = f"{settings.place('max_candidates')} is {settings['max_candidates']:,}"
            raise InputError(f"this search has {count:,} candidates, and {limit}; raise that, or {fix}")
        if count * self._requests > MOST_SIMULATED:
            total = f"{format_count(count * self._requests)} requests, and the limit is {format_count(MOST_SIMULATED)}"
            raise InputError(f"this search would simulate {total}; shorten the load, or {fix}")

    def _entry(self, fleet: Fleet | None, rest: Choice) -> _Entry | None:
        """None for choices that contradict each other, or that change nothing."""
        try:
            plan = self._architect.blueprint(self._space.choice_of(fleet, rest).on(self._layout))
        except InputError as error:
            self._refusals.append(error)
            return None
        if unpriced := next(plan.unpriced(), None):
            own = unpriced.kind == "replicas"
            keys = "--price-replica-hour" if own else "its price_input and price_output"
            raise InputError(f"a frontier compares costs, and that of {unpriced.name} is unknown; give {keys}")
        if plan.doubt_on_the_bill:
            raise InputError(f"a frontier compares monthly bills, but {plan.doubt_on_the_bill}")
        if (bare := replace(plan, assumed=())) in self._seen:
            return None
        self._seen.append(bare)
        return _Entry(fleet, rest, plan)

    def _named(self, candidate: Candidate, entry: _Entry) -> Candidate:
        choice = self._space.choice_of(entry.fleet, entry.rest)
        candidate.name, candidate.choices = choice.words, choice.as_keys(self._layout)
        return candidate

    def _refined(self, found: Sequence[tuple[Candidate, _Entry]]) -> Iterator[tuple[Candidate, _Entry]]:
        """For each way to come by replicas, the counts below its fewest that meet the targets, if one could be best.

        A way that assumes nothing need only beat others of its kind, since that figure is shown too.
        """
        families: dict[object, list[tuple[Fleet, Candidate, Choice]]] = {}
        for candidate, (fleet, rest, _) in found:
            if fleet:
                way = fleet._replace(replicas=0, warm=bool(fleet.warm))
                families.setdefault((way, rest.words), []).append((fleet, candidate, rest))
        met, gaps = [own for own, _ in found if own.meets], []
        for family in families.values():
            for (fewer, missing, _), (fleet, meeting, rest) in itertools.pairwise(family):
                if meeting.meets and not missing.meets:
                    step = (meeting.month_usd - missing.month_usd) / (fleet.replicas - fewer.replicas)
                    gaps.append(
                        (
                            min(meeting.month_usd * (fewer.replicas + 1) / fleet.replicas, missing.month_usd + step),
                            fewer.replicas,
                            fleet,
                            meeting,
                            rest,
                        )
                    )
        for hope_usd, short, fleet, meeting, rest in sorted(gaps, key=lambda gap: gap[0]):
            if hope_usd < min(own.month_usd for own in met if meeting.assumed or not own.assumed):
                for pair in self._bisected(fleet, rest, short):
                    met += [pair[0]] * pair[0].meets
                    yield pair

    def _bisected(self, fleet: Fleet, rest: Choice, short: int) -> Iterator[tuple[Candidate, _Entry]]:
        enough = fleet.replicas
        while enough - short > 1:
            middle = (enough + short) // 2
            warm = fleet.warm and fleet.warm + fleet.replicas - middle
            if (entry := self._entry(fleet._replace(replicas=middle, warm=warm), rest)) is None:
                return
            yield (candidate := self._named(self._assessor(entry.plan), entry)), entry
            short, enough = (short, middle) if candidate.meets else (middle, enough)

    @contextlib.contextmanager
    def _mapper(self) -> Iterator[Callable[[list[Blueprint]], Iterator[Candidate]]]:
        if address := self._settings["ray"]:
            from trilemma.load import cluster

            cluster.connect(address)
            yield lambda plans: cluster.mapped(self._assessor, plans, self._settings["workers"])
            return
        worth = math.ceil(self.count * self._requests / _WORTH_PROCESSES)
        if (workers := min(self.count, self._settings["workers"] or min(usable_cores(), worth))) == 1:
            yield lambda plans: map(self._assessor, plans)
            return
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _begin, (self._assessor,))
        try:
            yield lambda plans: pool.map(_assess, plans)
        except BrokenProcessPool:
            raise GeneratorError("a worker process died, perhaps for lack of memory; lower --workers") from None
        finally:
            pool.shutdown(cancel_futures=True)

    def _warnings(self, chosen: Candidate, cheapest: Candidate, candidates: list[Candidate]) -> Iterator[Notice]:
        if chosen is not cheapest:
            said = f"'{cheapest.name}' costs {format_usd(cheapest.month_usd)} a month, and meets the targets"
            yield Notice("cheaper_undecided", f"{said} as the twin has it. The twin's error leaves that open.")
        if chosen.meets and chosen.assumed:
            plain = next((own for own in candidates if own.meets and not own.assumed), None)
            other = (
                f"'{plain.name}' meets them at {format_usd(plain.month_usd)} a month" if plain else "none meets them"
            )
            said = f"The targets are met with an assumed effect of {'; '.join(chosen.assumed)}"
            yield Notice("effect_assumed", f"{said}. Without such an assumption, {other}.")
        if self._refusals:
            left = counted(len(self._refusals), "combination")
            yield Notice("not_searched", f"{left} could not be built. The first: {self._refusals[0]}")


def _passes(prediction: Prediction) -> bool:
    """A target that nothing simulated can judge is no reason to pay more."""
    return all(own.verdict is Verdict.PASS or own.measured is None or own.declared for own in prediction.targets)


def _begin(assessor: Assessor) -> None:
    global _assessor
    _assessor = assessor
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it


def _assess(plan: Blueprint) -> Candidate:
    assert _assessor
    return _assessor(plan)
