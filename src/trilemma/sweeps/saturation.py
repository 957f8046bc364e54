"""Finds saturation: raises a closed loop's concurrency, or its batch size, until throughput stops improving.

`SaturationSearch` says what the stages so far show, and `SaturationPlanner` chooses the next one. A stage's size is its
concurrency or its batch size, and the climb is the series of rising sizes. `ServerQueue` is the queueing model that
follows from the result. Nothing here has a clock or does I/O.

Streamed replies show the server's speed long before they end. So where replies are long, the climb is made of rough
stages, each shorter than one reply, and the time goes to one steady stage at its top. Rough stages only show where the
climb stops. The result always comes from a steady one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import msgspec
import numpy as np
from scipy import special

from trilemma.analysis.queue_model import QueueModel
from trilemma.analysis.run_view import RunView
from trilemma.analysis.steady_state import MIN_INDEPENDENT_PERIODS, build_up_time_s, mean_residual_time_s
from trilemma.analysis.targets import Statistic, Target
from trilemma.bisection import bisect_reals
from trilemma.records.manifest import Window
from trilemma.records.storage import SweepStageKind
from trilemma.records.table import Floats
from trilemma.sweeps.stages import (
    SHORT_REPLY_S,
    STEADY_REPLIES,
    RemainingBudget,
    StagePace,
    SweepGoal,
    SweepStage,
    SweepStep,
    stage_overhead_s,
    time_spent_s,
)

_MIN_NOISE_BAND = 0.04
_MAX_NOISE_BAND = 0.15
_NEARLY_LINEAR = 0.6  # while throughput grows by this share of the size's growth, the size goes up fourfold
_MAX_FAILED_SHARE = 0.05
_MIN_QUEUED_SHARE = 0.1  # of the clients
_SURELY_QUEUED_SHARE = 0.4
_ROOM_TO_PREFILL = 1.25  # the concurrency that fills a server, over the requests that it decodes at once
_MAX_PREFILL_SLOWDOWN = 3  # how much a busy server may stretch a prefill, with no queue

# Shares of the sweep's budget.
_SATURATION_SHARE = 0.5
_WINDOW_SHARE = 0.018
_MAX_WINDOW_SHARE = 0.05
_MAX_ROUGH_SHARE = 0.025
_STEADY_SHARE = 0.04
_MAX_STEADY_SHARE = 0.2

_REQUESTS_PER_WINDOW = 25
_ROUGH_REPLIES = 0.5  # the length of a rough stage, in reply times
_MIN_STEADY_REPLIES = STEADY_REPLIES + 0.5  # and that of a steady one
_PRECISION = 0.025
_MAX_REPEATS = 2
_SAME_TPOT = 1.03

_QUANTILES = (np.arange(2000) + 0.5) / 2000
_MODELED_LATENCIES = (
    "ttft",
    "first_answer",
    "tpot",
    "itl",
    "e2e",
)  # any other is taken to hold while few requests wait
_DEFAULT_PERCENTILE = 0.95  # stands in for that of a target that has none
_MAX_QUEUE_LOAD = 0.97
_SAFE_SLOWDOWN = 0.6  # of what a limit on TPOT allows, since the confidence interval of TPOT is wide


class SaturationStop(StrEnum):
    """Why no larger size was tried."""

    PLATEAU = "plateau"
    FAILURES = "failures"
    GENERATOR = "generator"
    LIMIT = "limit"
    BUDGET = "budget"


_BREAKDOWNS = (SaturationStop.FAILURES, SaturationStop.GENERATOR)


class Saturation(msgspec.Struct, kw_only=True):
    """The highest throughput, in requests a second or for batches in inputs. It is a lower bound unless `reached`."""

    value: float
    low: float  # the lower end of its confidence interval
    high: float  # the upper end; null unless `reached`
    reached: bool  # throughput had stopped rising
    stopped_by: SaturationStop  # why no higher concurrency or batch size was tried
    noise_band: float  # the gain in throughput that chance could explain, as a share
    concurrency: int | None  # the least whose throughput is within the noise band of the best
    batch_size: int | None  # likewise, the least batch size
    output_tokens_per_min: float | None
    input_tokens_per_min: float | None

    @property
    def assumed_capacity(self) -> float:
        """The rate at which a queue is taken to grow without end. It is a little above a value that was not reached."""
        return self.value if self.reached else self.value * 1.05


class SaturationSearch:
    """The closed-loop stages so far. Their size rises until the climb stops, and longer stages may then repeat one."""

    def __init__(self, stages: Sequence[SweepStage], *, varies_batch_size: bool, max_size: int) -> None:
        self.stages = stages
        self.varies_batch_size = varies_batch_size
        self.max_size = max_size
        self.steady = [stage for stage in stages if not stage.rough and stage.throughput_rps]

    def result(self) -> Saturation | None:
        """Returns the saturation throughput with its confidence interval, or None without a steady stage."""
        best = self.best
        if best is None:
            return None
        value = self.throughput(best)
        scale = self._inputs_per_request(best)
        reached = self.stop_reason is SaturationStop.PLATEAU
        high = math.inf
        if reached:
            high = max(best.throughput_high * scale, value * (1 + _MIN_NOISE_BAND))
            if not self.has_queue(best):
                high = max(high, value * (1 + self.noise_band))

        # A rough stage may overrate a size that is below the number that the server was seen to decode at once.
        decoding = (best.pace.decoding or 0.0) / (1 + self.noise_band) if self.has_queue(best) else 0.0
        knee = self.knee([stage for stage in self.stages if not stage.rough or self.size(stage) >= decoding], value)
        concurrency = knee.concurrency
        if concurrency and decoding and self.stages[0].rough:  # and underrate the size that first filled the server
            concurrency = min(concurrency, math.ceil(_ROOM_TO_PREFILL * decoding))
        return Saturation(
            value=round(value, 6),
            low=round(best.throughput_low * scale, 6),
            high=round(high, 6),
            reached=reached,
            stopped_by=self.stop_reason or SaturationStop.BUDGET,
            noise_band=round(self.noise_band, 4),
            concurrency=concurrency,
            batch_size=knee.batch_size,
            output_tokens_per_min=_per_minute(best.output_tokens_per_s),
            input_tokens_per_min=_per_minute(best.input_tokens_per_s),
        )

    def size(self, stage: SweepStage) -> int:
        """Returns a stage's batch size or its concurrency, whichever this search varies."""
        return (stage.batch_size if self.varies_batch_size else stage.concurrency) or 1

    def throughput(self, stage: SweepStage) -> float:
        """Returns a stage's inputs a second if the batch size varies, and else its requests a second."""
        return stage.throughput_rps * self._inputs_per_request(stage)

    @cached_property
    def climb(self) -> Sequence[SweepStage]:
        """The stages up to the first that gave a reason to stop."""
        for count in range(1, len(self.stages)):
            if self._reason_to_stop(self.stages[:count]):
                return self.stages[:count]
        return self.stages

    @property
    def climb_stop(self) -> SaturationStop | None:
        """Why the climb stopped, or None if it goes on."""
        return self._reason_to_stop(self.climb) if self.stages else None

    @property
    def noise_band(self) -> float:
        """The gain that chance could explain at the top of the climb."""
        return self._noise_band_at(self.climb)

    @cached_property
    def best(self) -> SweepStage | None:
        """The steady stage with the highest lower bound on throughput. The highest value would favor a lucky one."""
        return max(self.steady, key=lambda stage: self._inputs_per_request(stage) * stage.throughput_low, default=None)

    @cached_property
    def stop_reason(self) -> SaturationStop | None:
        """Why no larger size is tried. A plateau of rough stages counts only once a steady one has confirmed it."""
        climb_stop = self.climb_stop
        if climb_stop in _BREAKDOWNS or not self.stages:
            return climb_stop
        if climb_stop is not None and not any(stage.rough for stage in self.climb[-2:]):
            return climb_stop
        later = self.stages[len(self.climb) - 1 :]
        # Without a plateau, the few requests that wait may only be a wave of prefills.
        queued_share = _MIN_QUEUED_SHARE if climb_stop is SaturationStop.PLATEAU else _SURELY_QUEUED_SHARE
        for stage in later:
            if stage.rough:
                continue
            if self.has_queue(stage, queued_share) or (climb_stop and self._gained_nothing(stage)):
                return SaturationStop.PLATEAU
        last = later[-1]
        if breakdown := self._find_breakdown(last):
            return breakdown
        if not last.rough and self.size(last) >= self.max_size:
            return SaturationStop.LIMIT
        return None

    def has_queue(self, stage: SweepStage, share: float = _MIN_QUEUED_SHARE) -> bool:
        """Returns whether this share of a stage's clients were always waiting for the server to begin."""
        first_token_s = self.stages[0].pace.first_token_s
        if self.varies_batch_size or stage.pace.decoding is None or first_token_s is None:
            return False
        prefilling = _MAX_PREFILL_SLOWDOWN * first_token_s * stage.throughput_rps
        return self.size(stage) - stage.pace.decoding - prefilling > share * self.size(stage)

    def next_size(self, first_size: int) -> tuple[int, float]:
        """Returns the climb's next size, and the power of the size with which throughput last grew."""
        if not self.stages:
            return min(self.max_size, first_size), 0.5
        last = self.stages[-1]
        if len(self.stages) == 1:
            return min(self.max_size, 4 * self.size(last)), 0.5
        gain = self.throughput(last) / self.throughput(self.stages[-2])
        growth = self.size(last) / self.size(self.stages[-2])
        power = min(1.0, math.log(max(1.0, gain)) / math.log(max(1.01, growth)))
        factor = 4 if gain > _NEARLY_LINEAR * growth else 2
        return min(self.max_size, self.size(last) * factor), power

    def knee(self, stages: Sequence[SweepStage], throughput: float) -> SweepStage:
        """Returns the smallest of these stages that came within the noise band of this throughput."""
        near = [stage for stage in stages if self.throughput(stage) * (1 + self.noise_band) >= throughput]
        return min(near, key=self.size)

    def _inputs_per_request(self, stage: SweepStage) -> int:
        return self.size(stage) if self.varies_batch_size else 1

    def _reason_to_stop(self, stages: Sequence[SweepStage]) -> SaturationStop | None:
        *earlier, last = stages
        if breakdown := self._find_breakdown(last):
            return breakdown
        if earlier and self._is_no_better(last, earlier):
            return SaturationStop.PLATEAU
        if self.size(last) >= self.max_size:
            return SaturationStop.LIMIT
        return None

    def _find_breakdown(self, stage: SweepStage) -> SaturationStop | None:
        """Returns whether a stage's load made requests fail, or was too much for the load generator."""
        first = self.stages[0]
        unrelated_to_load = 0.5 if stage is first else 2 * first.failed_share
        if stage.failed_share > _MAX_FAILED_SHARE + unrelated_to_load or not stage.throughput_rps:
            return SaturationStop.FAILURES
        return SaturationStop.GENERATOR if stage.generator_saturated else None

    def _gained_nothing(self, stage: SweepStage) -> bool:
        """Returns whether a smaller steady stage had as much throughput."""
        smaller = [other for other in self.steady if self.size(other) < self.size(stage)]
        return bool(smaller) and self._is_no_better(stage, smaller)

    def _is_no_better(self, stage: SweepStage, others: Sequence[SweepStage]) -> bool:
        best_of_others = max(map(self.throughput, others))
        return self.throughput(stage) <= best_of_others * (1 + self._noise_band_at([*others, stage]))

    def _noise_band_at(self, stages: Sequence[SweepStage]) -> float:
        """Returns the gain that chance could explain between the last stage and the best before it."""
        compared = [stages[-1], *sorted(stages[:-1], key=self.throughput)[-1:]]
        errors = [stage.throughput_high / stage.throughput_rps - 1 for stage in compared if stage.throughput_rps]
        return min(_MAX_NOISE_BAND, max(_MIN_NOISE_BAND, math.hypot(*errors)))


class SaturationPlanner:
    """Chooses the next closed-loop stage of a search. `probe` is the latest one that was answered."""

    def __init__(
        self, goal: SweepGoal, stages: Sequence[SweepStage], search: SaturationSearch, probe: SweepStage
    ) -> None:
        self._goal = goal
        self._search = search
        self._overhead_s = stage_overhead_s(stages)
        self._spent_s = time_spent_s(stages, SweepStageKind.BATCH, SweepStageKind.SATURATION)
        self._budget_share = _SATURATION_SHARE if goal.min_requests or goal.fit_lengths else 1.0
        if search.varies_batch_size:
            self._budget_share /= 2
        self._last = next((stage for stage in reversed(search.stages) if stage.throughput_rps), probe)
        has_long_streams = self._last.pace.token_ms is not None and self._last.pace.reply_s > SHORT_REPLY_S
        self._cuts_off = goal.may_cut_off and has_long_streams and not search.varies_batch_size

    def next_step(self, remaining: RemainingBudget) -> SweepStep | None:
        """Returns the next stage, or None if none is needed or the budget has no room for it."""
        if self._search.climb_stop is None:
            step = self._climb(remaining)
            if step:
                return step
        if self._search.varies_batch_size:
            return None
        size = self._size_to_repeat()
        return None if size is None else self._repeat(size, remaining)

    def _climb(self, remaining: RemainingBudget) -> SweepStep | None:
        search = self._search
        size, power = search.next_size(1 if search.varies_batch_size else self._goal.replicas)
        growth = size / search.size(search.stages[-1]) if search.stages else 1.0
        if self._cuts_off:
            return self._rough_step(size, growth, remaining)
        latency_s = self._last.latency_s * growth ** (1 - 0.7 * power)
        budget_s = self._goal.budget_s
        min_window_s = max(0.5, min(15.0, _WINDOW_SHARE * budget_s))
        enough_requests_s = min(_REQUESTS_PER_WINDOW * latency_s / self._clients(size), _MAX_WINDOW_SHARE * budget_s)
        return self._drained_step(size, latency_s, max(1.6 * latency_s, min_window_s, enough_requests_s), remaining)

    def _rough_step(self, size: int, growth: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a short stage. It holds the first wave's prefill and some decoding, and so shows what each costs."""
        pace = self._last.pace
        longest_s = _MAX_ROUGH_SHARE * self._goal.budget_s
        ramp_s = min(growth * (pace.ramp_s or 0.0), longest_s)
        duration_s = max(min(_ROUGH_REPLIES * pace.reply_s, longest_s), 3 * (pace.first_token_s or 0.0), 2.0)
        duration_s = max(duration_s + ramp_s, 20 * (pace.token_ms or 0.0) / 1000)
        steady_stage_s = self._overhead_s + _MIN_STEADY_REPLIES * pace.reply_s
        if self._search.stages and self._overhead_s + duration_s + steady_stage_s > self._allowed_s(remaining):
            return None
        if self._overhead_s + duration_s > remaining.seconds:
            return None
        return _cut_off_step(size, 0.0, duration_s)

    def _size_to_repeat(self) -> int | None:
        """Returns the concurrency of a longer stage, if the result still needs one."""
        search = self._search
        climb = search.climb[:-1] if search.climb_stop in _BREAKDOWNS else search.climb
        working = [stage for stage in climb if stage.throughput_rps]
        if not working:
            return None
        repeats = search.stages[len(search.climb) :]
        steady_repeats = [stage for stage in repeats if not stage.rough]
        if search.stop_reason is None and steady_repeats:  # no queue formed, so the plateau was not the server's
            return min(search.max_size, 2 * search.size(steady_repeats[-1]))
        if len(repeats) >= _MAX_REPEATS or (repeats and search.stop_reason in _BREAKDOWNS):
            return None
        best = search.best
        if steady_repeats and best is not None:
            return None if _is_precise(best, 2 * _PRECISION) else search.size(best)

        top = working[-1]
        has_plateau = search.climb_stop is SaturationStop.PLATEAU
        if best is not None and not top.rough and (_is_precise(best, _PRECISION) or not has_plateau):
            return None
        if not has_plateau:
            return search.size(top)
        knee = search.knee(working, max(map(search.throughput, working)))
        size = min(search.size(top), 2 * search.size(knee))
        if top.pace.decoding and search.has_queue(top):  # a longer queue would add nothing
            size = min(size, max(search.size(knee), math.ceil(2 * top.pace.decoding)))
        return size

    def _repeat(self, size: int, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a longer stage at this concurrency."""
        goal = self._goal
        search = self._search
        working = [stage for stage in search.stages if stage.throughput_rps]
        nearest = min(working, key=lambda stage: abs(search.size(stage) - size))
        earlier_s = max((stage.window_s for stage in search.steady if search.size(stage) == size), default=0.0)
        wanted_s = max(_STEADY_SHARE * goal.budget_s, 2 * earlier_s)
        longest_s = _MAX_STEADY_SHARE * goal.budget_s
        if not self._cuts_off:
            latency_s = nearest.latency_s * max(1.0, size / search.size(nearest))
            if search.steady and 6 * latency_s > longest_s:
                return None
            return self._drained_step(size, latency_s, min(longest_s, max(wanted_s, 3 * latency_s)), remaining)

        # Replies of uneven length take longer to reach their steady mix of young and old ones.
        reply_s = max(nearest.pace.reply_s, self._last.pace.reply_s)
        settling_s = reply_s * max(1.0, goal.variability / 2)
        if (nearest.pace.token_ms or 0.0) < _SAME_TPOT * (search.stages[0].pace.token_ms or 0.0):
            settling_s = reply_s / 2  # its requests do not slow each other down, so their mix does not matter
        shortest_s = _MIN_STEADY_REPLIES * reply_s
        total_s = max(shortest_s, min(longest_s, settling_s + max(wanted_s, 2.5 * settling_s)))
        allowed_s = self._allowed_s(remaining) if search.steady else remaining.seconds
        if not search.steady and goal.min_requests:
            total_s = min(total_s, max(shortest_s, self._allowed_s(remaining)))
        total_s = min(total_s, allowed_s - self._overhead_s)
        if total_s < max(shortest_s, earlier_s):
            return None
        warmup_s = min(settling_s, 0.35 * total_s)
        return _cut_off_step(size, warmup_s, total_s - warmup_s)

    def _drained_step(
        self, size: int, latency_s: float, wanted_s: float, remaining: RemainingBudget
    ) -> SweepStep | None:
        """Returns a stage that waits for every reply. The load outlasts its window by one latency, and then drains."""
        clients = self._clients(size)
        affordable_requests = self._budget_share * remaining.requests
        if self._search.varies_batch_size:
            affordable_requests /= size
        allowed_s = min(self._allowed_s(remaining), affordable_requests * latency_s / clients)
        warmup_s = max(0.3, latency_s)
        ending_s = 2 * latency_s if clients > 1 else latency_s
        duration_s = min(wanted_s, allowed_s - self._overhead_s - warmup_s - ending_s)
        if duration_s < max(0.2, 1.2 * latency_s):
            return None
        window = Window(round(warmup_s, 3), round(duration_s, 3))
        if self._search.varies_batch_size:
            return SweepStep(kind=SweepStageKind.BATCH, concurrency=clients, batch_size=size, window=window)
        return SweepStep(kind=SweepStageKind.SATURATION, concurrency=clients, window=window)

    def _clients(self, size: int) -> int:
        return self._goal.replicas if self._search.varies_batch_size else size

    def _allowed_s(self, remaining: RemainingBudget) -> float:
        """Returns what is left of this search's share of the budget. Its first stage may take more."""
        if not self._search.stages:
            return remaining.seconds
        return min(remaining.seconds, self._budget_share * self._goal.budget_s - self._spent_s)


def _cut_off_step(concurrency: int, warmup_s: float, duration_s: float) -> SweepStep:
    """Returns a stage that cancels its open replies as its window closes."""
    return SweepStep(
        kind=SweepStageKind.SATURATION,
        concurrency=concurrency,
        window=Window(round(warmup_s, 3), round(duration_s, 3)),
        cut_s=round(warmup_s + duration_s + 0.01, 3),
    )


def _is_precise(stage: SweepStage, share: float) -> bool:
    return stage.throughput_low >= (1 - share) * stage.throughput_rps


def _per_minute(per_s: float | None) -> float | None:
    return round(per_s * 60, 1) if per_s else None


@dataclass(frozen=True, kw_only=True)
class ServerQueue:
    """The server as a queue with slots, as the saturation stages show it.

    One request is served at the unloaded pace. That slows evenly with the batch until the slots are full. The model
    places the first latency stage and sets each one's length. It also tells the analysis how many requests the server
    takes at once, where a single run must assume that there are no more slots than it happened to use.
    """

    slots: float
    capacity: float
    min_capacity: float  # the lower end of its confidence interval
    unloaded_pace: StagePace
    variation: float  # the squared CV of the replies' lengths

    @classmethod
    def from_search(cls, search: SaturationSearch, variability: float) -> "ServerQueue | None":
        """Returns the model of a search's best stage, or None if it has no steady stage yet."""
        best = search.best
        if best is None:
            return None
        alone = search.stages[0].pace
        if best.pace.decoding is None:  # without tokens to go by, its requests are taken not to slow each other down
            slots = best.throughput_rps * alone.reply_s
        else:
            slots = best.pace.decoding + best.throughput_rps * (alone.first_token_s or 0.0)
        return cls(
            slots=max(1.0, min(slots, best.concurrency or 1)),
            capacity=best.throughput_rps,
            min_capacity=max(best.throughput_low, best.throughput_rps / 2),
            unloaded_pace=alone,
            variation=variability - 1,
        )

    def at_rate(self, rate: float, capacity: float | None = None) -> QueueModel:
        """Returns the queue under Poisson arrivals at this rate."""
        full_s = self.slots / (capacity or self.capacity)
        slowdown_s = max(0.0, full_s - self.unloaded_pace.reply_s) / max(1.0, self.slots - 1)
        slowdown_s = min(slowdown_s, 0.99 * full_s / self.slots)
        return QueueModel(
            rate=rate,
            slots=self.slots,
            service_s=full_s - slowdown_s * self.slots,
            slowdown_s=slowdown_s,
            arrival_variation=1.0,
            service_variation=self.variation,
            peakedness=1.0,
        )

    def reply_s(self, rate: float) -> float:
        """Returns the mean time of a request at this rate, without its queueing."""
        queue = self.at_rate(rate)
        return queue.service_s_at(queue.mean_batch)

    def warmup_s(self, rate: float) -> float:
        """Returns the time in which the requests in flight build up at this rate."""
        return build_up_time_s(self._latency_quantiles_s(rate))

    def min_window_s(self, rate: float) -> float:
        """Returns the shortest window in which a run at this rate can pass."""
        period_s = max(mean_residual_time_s(self._latency_quantiles_s(rate)), self._stable_queue(rate).relaxation_s)
        return MIN_INDEPENDENT_PERIODS * period_s

    def highest_rate(self, targets: Sequence[Target], risk: float) -> float | None:
        """Returns the rate at which `risk` times as many requests miss a limit as its target allows.

        It is None if more miss it at every rate.
        """

        def meets_all(rate: float) -> bool:
            return all(self._meets(target, rate, risk) for target in targets)

        return bisect_reals(meets_all, good=0.0, bad=_MAX_QUEUE_LOAD * self.capacity, steps=10) or None

    def apply_to(self, view: RunView) -> None:
        """Replaces the queue that a run inferred from its records, if the server was seen to do better."""
        state = view.steady_state
        if state is None or state.queue_fit is None or state.is_trusted or view.tasks:
            return
        inferred = state.queue_fit.likely
        if inferred.slots > self.slots + 1:
            return
        arrivals = {"arrival_variation": inferred.arrival_variation, "peakedness": inferred.peakedness}
        likely = replace(self.at_rate(inferred.rate), **arrivals)
        worst = replace(self.at_rate(inferred.rate, self.min_capacity), **arrivals)
        best = likely.slowed(1 / (1 + _MIN_NOISE_BAND))
        period_s = mean_residual_time_s(np.maximum(1e-6, view.calls.table["e2e_ms"][view.calls.sent] / 1000))
        if likely.is_stable:
            period_s = max(period_s, likely.relaxation_s)
        occupancy = state.queue_fit._replace(likely=likely, best=best, worst=worst)
        view.steady_state = replace(state, queue_fit=occupancy, period_s=period_s)

    def _latency_quantiles_s(self, rate: float) -> Floats:
        """Returns evenly spaced quantiles of a request's time, which is taken as lognormal."""
        queue = self._stable_queue(rate)
        return self.reply_s(rate) * self._relative_quantiles + queue.wait_probability * queue.wait_s

    @cached_property
    def _relative_quantiles(self) -> Floats:
        variance = math.log1p(self.variation)
        return np.asarray(np.exp(math.sqrt(variance) * special.ndtri(_QUANTILES) - variance / 2))

    def _stable_queue(self, rate: float) -> QueueModel:
        return self.at_rate(min(rate, 0.995 * self.capacity))

    def _meets(self, target: Target, rate: float, risk: float) -> bool:
        is_percentile = target.statistic is Statistic.PERCENTILE
        percentile = target.share if is_percentile else _DEFAULT_PERCENTILE
        allowed_share = min(0.9, (1 - percentile) * risk)
        queue = self.at_rate(rate)
        if target.metric not in _MODELED_LATENCIES or target.scope is not None:
            return queue.wait_probability <= allowed_share
        batch = min(self.slots, max(1.0, queue.in_flight_at(1 - allowed_share) or self.slots))
        slowdown = queue.service_s_at(batch) / queue.service_s_at(1)
        if target.metric in ("tpot", "itl"):
            idle_ms = self.unloaded_pace.token_ms or 0.0
            usable_share = 1.0 if risk >= 1 else _SAFE_SLOWDOWN
            return idle_ms * (slowdown - 1) <= usable_share * (target.limit - idle_ms)
        if target.metric == "e2e":
            unqueued_s = float(np.quantile(self._latency_quantiles_s(rate), percentile if is_percentile else 0.6))
        else:
            unqueued_s = (self.unloaded_pace.first_token_s or 0.0) * slowdown
        spare_s = target.limit / 1000 - unqueued_s
        return spare_s > 0 and queue.wait_probability * math.exp(-spare_s / queue.wait_s) <= allowed_share
