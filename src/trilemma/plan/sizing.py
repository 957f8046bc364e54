"""The fewest replicas that throughput needs, and the fewest that latency needs."""

import math
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from trilemma.judge.judgement import Judgement
from trilemma.judge.sample import Sample
from trilemma.judge.summary import Summary
from trilemma.judge.targets import Target, targets_of
from trilemma.judge.verdicts import TOLERATED_FAILURES
from trilemma.plan import ranges
from trilemma.plan.capacity import capacity, work_on
from trilemma.plan.demand import Demand
from trilemma.plan.extrapolation import doubts, errors_at
from trilemma.plan.mix import Flow, Mix, Work, mean_mix, peak_mix
from trilemma.plan.nearby_errors import NearbyErrors
from trilemma.plan.scenario import Scenario, is_overloaded
from trilemma.policy.balancing import MOST_REPLICAS
from trilemma.records.manifest import Notice
from trilemma.twin.model import Batching

_IDLE = 0.02  # requests in flight on a replica, below which more replicas change nothing


class Minimum(msgspec.Struct, kw_only=True):
    """Bare counts. `latency` is null where there is no such target, or no number of replicas meets it."""

    throughput: int
    latency: int | None = None
    binds: str | None = None
    exact_throughput: float
    load: Flow | None
    replica: Flow
    binding_target: str | None = None
    out_of_reach: list[Judgement] = []


class Sizer:
    """For one pool: the whole traffic, or one segment by itself."""

    def __init__(self, scenario: Scenario) -> None:
        self._rates = [target for target in scenario.targets if target.metric == "throughput"]
        timed = [target for target in scenario.targets if self.takes(target) and target not in self._rates]
        self.scenario, self.mix = replace(scenario, targets=timed), mean_mix(scenario.demand)
        self._runs: dict[int, Summary] = {}
        self._doubts: dict[int, list[Notice]] = {}
        self._errors: dict[int, NearbyErrors | None] = {}
        self._least = 1

    @staticmethod
    def takes(target: Target) -> bool:
        sized = target.is_about_service or target.name == "burst.degraded" or target.metric == "throughput"
        return sized and not target.is_a_tenants

    @property
    def nearest(self) -> int:
        """The one that came nearest to the targets."""
        return min(sorted(self._runs, reverse=True), key=self._worst_excess, default=1)

    @property
    def promised(self) -> float:
        """The calls a second that the throughput targets ask for."""
        return max(map(self.calls_for, self._rates), default=0.0)

    def peak(self, work: Work) -> Mix:
        """The load's, or what the throughput targets ask for if that is more work."""
        mixes = (peak_mix(self.scenario.demand, self.mix, work), self.mix._replace(per_s=self.promised))
        return max(
            mixes,
            key=lambda mix: (mix.per_s or 0.0) * float(work(*np.array([[mix.input_tokens], [mix.output_tokens]]))[0]),
        )

    def doubts_at(self, replicas: int) -> list[Notice]:
        return self._doubts[replicas]

    def of_segment(self, number: int) -> "Sizer":
        whole, entry = self.scenario, self.scenario.manifest.segments[number]
        demand = Demand(whole.demand.traffic, whole.demand.server, number)
        own = [t._replace(segment=entry.name) for t in targets_of([*whole.targets, *self._rates], entry.name)]
        return Sizer(
            replace(
                whole,
                demand=demand,
                targets=own,
                manifest=msgspec.structs.replace(whole.manifest, window=demand.window),
            )
        )

    def minimum(self) -> Minimum:
        fitted, balancer = self.scenario.fitted, self.scenario.setup.balancer
        peak = self.peak(work_on(fitted, self.mix))
        gives = capacity(fitted, peak, balancer)
        exact = (peak.per_s or 0.0) / gives if gives else 0.0
        found = Minimum(
            throughput=max(1, math.ceil(round(exact, 6))),
            exact_throughput=round(exact, 3),
            load=peak.flow() if peak.per_s else None,
            replica=peak.flow(gives),
            binds="throughput",
        )
        if self.scenario.targets:
            # With fewer than the mean load needs, a queue grows without end, however a short run looks.
            usually = gives if peak.calls is self.mix.calls else capacity(fitted, self.mix, balancer)
            self._least = max(1, math.ceil(round((self.mix.per_s or 0.0) / usually, 6))) if usually else 1
            found.latency = self._fewest(self._least, lambda judgement: judgement.measured)
            if found.latency is None:
                found.binds, found.out_of_reach = None, self._misses(self.nearest, lambda own: own.measured)
            elif found.latency > self._least:
                missed = self._misses(found.latency - 1, lambda judgement: judgement.measured)
                found.binding_target = missed[0].full_name if missed else None
                found.binds = "latency" if found.latency > found.throughput else "throughput"
        return found

    def latency_range(self, replicas: int) -> tuple[int, int | None]:
        """With the twin's error and chance at their kindest, and at their harshest."""
        usual, errors = self._run(replicas), self._errors[replicas]
        variants = self.scenario.on(replicas).variants(usual, errors)

        def end(side: str) -> Callable[[Judgement], float | None]:
            return lambda own: getattr((errors and ranges.widened(own, variants, errors)) or own, side)

        return min(replicas, self._fewest(self._least, end("low")) or replicas), self._fewest(replicas, end("high"))

    def calls_for(self, target: Target) -> float:
        mix, demand = self.mix, self.scenario.demand
        tokens = mix.output_tokens if demand.server.generates else mix.input_tokens
        segments = {segment.name: segment.share for segment in demand.traffic.segments}
        if target.segment and demand.segment is None:  # the mix keeps its shares, so the whole grows with the part
            return self.of_segment(list(segments).index(target.segment)).calls_for(target) / segments[target.segment]
        return target.limit / (tokens if target.name == "throughput.tokens" else 1)

    def _run(self, replicas: int) -> Summary:
        if replicas not in self._runs:
            self._runs[replicas], table, _ = self.scenario.on(replicas).run()
            fitted, sample = self.scenario.fitted, Sample(table, self.scenario.manifest)
            self._doubts[replicas] = [doubt.notice for doubt in doubts(fitted, sample, replicas)]
            self._errors[replicas] = errors_at(fitted, sample, replicas)
        return self._runs[replicas]

    def _worst_excess(self, replicas: int) -> float:
        return round(max((own.measured or 0.0) / (own.limit or 1) for own in self._runs[replicas].targets), 2)

    def _misses(self, replicas: int, figure: Callable[[Judgement], float | None]) -> list[Judgement]:
        """The worst first."""
        known = [(own, value) for own in self._run(replicas).targets if (value := figure(own)) is not None]
        missed = [(own, value) for own, value in known if not Target.parse(own.target).admits(value)]
        return [own for own, value in sorted(missed, key=lambda pair: -pair[1] / (pair[0].limit or 1))]

    def _fewest(self, least: int, figure: Callable[[Judgement], float | None]) -> int | None:
        """With continuous batching, more replicas never hurt. Earlier runs narrow the search."""

        def meets(replicas: int) -> bool:
            summary = self._run(replicas)
            return not (self._misses(replicas, figure) or is_overloaded(summary) or fails_too_often(summary))

        if least > MOST_REPLICAS:
            return None
        if self.scenario.fitted.engine.batching is not Batching.CONTINUOUS:  # too many leave batches waiting to fill
            some = range(least, min(MOST_REPLICAS, 2 * least + 3), max(1, least // 8))
            next(filter(meets, some), None)
        enough = min((count for count in self._runs if count >= least and meets(count)), default=None)
        short = max((count for count in self._runs if least <= count < (enough or math.inf)), default=least - 1)
        while enough is None:
            if short >= least and self._is_idle(short):
                return None
            trial = min(MOST_REPLICAS, least if short < least else short * (2 if short < 4 * least else 4))
            enough, short = (trial, short) if meets(trial) else (None, trial)
        while enough - short > 1:
            middle = (enough + short) // 2
            enough, short = (middle, short) if meets(middle) else (enough, middle)
        return enough

    def _is_idle(self, replicas: int) -> bool:
        summary = self._run(replicas)
        in_flight = (summary.throughput.requests.per_s or 0) * (summary.latency_ms["e2e"].mean or 0) / 1000
        failed = summary.requests.failed or 0
        timed_out = failed * self.scenario.setup.timeout_s / (summary.throughput.window_s or 1)
        return replicas >= min(MOST_REPLICAS, summary.requests.ok + failed) or in_flight + timed_out < _IDLE * replicas


def fails_too_often(summary: Summary) -> bool:
    """Unless a target says how many may."""
    limited = any(Target.parse(own.target).name == "errors" for own in summary.targets)
    return not limited and (summary.requests.failed or 0) > TOLERATED_FAILURES * (summary.requests.sent or 0)
