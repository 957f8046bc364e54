"""The queue that a sweep's saturation stages show the server to be. No clock or I/O.

It places the first latency stage and sets each one's length. It also tells the judge how many requests the server
takes at once. A single run must assume that there are no more slots than it happened to use.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from trilemma.judge.parts import Part
from trilemma.judge.queueing import Queue
from trilemma.judge.steady import FEWEST_PERIODS, memory_s_of, warmup_s_for
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.plan.saturation import LEAST_BAND, Ladder
from trilemma.plan.stages import Pace
from trilemma.records.table import Floats

_SHARES = (np.arange(2000) + 0.5) / 2000
_USUAL_SHARE = 0.95  # stands in for the percentile of a target that has none
_HIGHEST_LOAD = 0.97
_SAFE_SLOWDOWN = 0.6  # of what a limit on the pace allows, since the interval of a pace is wide


@dataclass(frozen=True, kw_only=True)
class ServerQueue:
    """Service takes `alone.reply_s` for one request, and rises evenly with the batch until the slots are full."""

    slots: float
    capacity: float
    least_capacity: float
    alone: Pace
    variation: float  # the squared CV of the replies' lengths

    @classmethod
    def of(cls, ladder: Ladder, variability: float) -> "ServerQueue | None":
        best = ladder.best
        if best is None:
            return None
        alone = ladder.stages[0].pace
        # Without tokens to go by, it is taken for a plain queue whose requests do not slow each other down.
        slots = best.throughput_rps * alone.reply_s
        if best.pace.decoding is not None:
            slots = best.pace.decoding + best.throughput_rps * (alone.first_token_s or 0.0)
        return cls(
            slots=max(1.0, min(slots, best.concurrency or 1)),
            capacity=best.throughput_rps,
            least_capacity=max(best.throughput_low, best.throughput_rps / 2),
            alone=alone,
            variation=variability - 1,
        )

    def at(self, rate: float, capacity: float | None = None) -> Queue:
        """With Poisson arrivals."""
        full_s = self.slots / (capacity or self.capacity)
        slowdown_s = max(0.0, full_s - self.alone.reply_s) / max(1.0, self.slots - 1)
        slowdown_s = min(slowdown_s, 0.99 * full_s / self.slots)
        return Queue(
            rate=rate,
            slots=self.slots,
            service_s=full_s - slowdown_s * self.slots,
            slowdown_s=slowdown_s,
            arrival_variation=1.0,
            service_variation=self.variation,
            peakedness=1.0,
        )

    def reply_s(self, rate: float) -> float:
        """The mean time of a request at this rate, without its queueing."""
        queue = self.at(rate)
        return queue.service_s_at(queue.mean_batch)

    def lives_s(self, rate: float) -> Floats:
        """Evenly spaced quantiles of a request's time, taken as lognormal."""
        queue = self._stable_at(rate)
        return self.reply_s(rate) * self._relative_lives + queue.wait_chance * queue.wait_s

    @cached_property
    def _relative_lives(self) -> Floats:
        variance = math.log1p(self.variation)
        return np.asarray(np.exp(math.sqrt(variance) * special.ndtri(_SHARES) - variance / 2))

    def warmup_s(self, rate: float) -> float:
        return warmup_s_for(self.lives_s(rate))

    def window_s(self, rate: float) -> float:
        """The shortest window in which a run at this rate can pass."""
        return FEWEST_PERIODS * max(memory_s_of(self.lives_s(rate)), self._stable_at(rate).relaxation_s)

    def highest_rate(self, targets: Sequence[Target], risk: float) -> float | None:
        """The rate at which `risk` times as many requests miss a limit as its target allows. None if all rates do."""
        low = 0.0
        high = _HIGHEST_LOAD * self.capacity
        for _ in range(10):
            middle = (low + high) / 2
            if all(self._keeps(target, middle, risk) for target in targets):
                low = middle
            else:
                high = middle
        return low or None

    def inform(self, part: Part) -> None:
        """Replaces the queue that a run inferred from its own records, if the server was seen to do better."""
        state = part.steady_state
        if state is None or state.occupancy is None or state.is_trusted or part.tasks:
            return
        inferred = state.occupancy.likely
        if inferred.slots > self.slots + 1:
            return
        arrivals = {"arrival_variation": inferred.arrival_variation, "peakedness": inferred.peakedness}
        likely = replace(self.at(inferred.rate), **arrivals)
        worst = replace(self.at(inferred.rate, self.least_capacity), **arrivals)
        period_s = memory_s_of(np.maximum(1e-6, part.calls.table["e2e_ms"][part.calls.sent] / 1000))
        if likely.is_stable:
            period_s = max(period_s, likely.relaxation_s)
        best = likely.slowed(1 / (1 + LEAST_BAND))
        occupancy = state.occupancy._replace(likely=likely, best=best, worst=worst)
        part.steady_state = replace(state, occupancy=occupancy, period_s=period_s)

    def _stable_at(self, rate: float) -> Queue:
        return self.at(min(rate, 0.995 * self.capacity))

    def _keeps(self, target: Target, rate: float, risk: float) -> bool:
        share = target.share if target.statistic is Statistic.PERCENTILE else _USUAL_SHARE
        allowed = min(0.9, (1 - share) * risk)
        queue = self.at(rate)
        if target.metric not in LATENCIES or target.scope is not None:
            return queue.wait_chance <= allowed
        batch = min(self.slots, max(1.0, queue.in_flight_at(1 - allowed) or self.slots))
        stretch = queue.service_s_at(batch) / queue.service_s_at(1)
        if target.metric in ("tpot", "itl"):
            idle_ms = self.alone.token_ms or 0.0
            usable = 1.0 if risk >= 1 else _SAFE_SLOWDOWN
            return idle_ms * (stretch - 1) <= usable * (target.limit - idle_ms)
        unqueued_s = (self.alone.first_token_s or 0.0) * stretch
        if target.metric == "e2e":
            unqueued_s = float(
                np.quantile(self.lives_s(rate), share if target.statistic is Statistic.PERCENTILE else 0.6)
            )
        spare_s = target.limit / 1000 - unqueued_s
        return spare_s > 0 and queue.wait_chance * math.exp(-spare_s / queue.wait_s) <= allowed
