"""Chooses a sweep's next stage. It uses only the stages so far and the budget, so a sweep can resume after any stage.

The order is: a probe, the search for a batch size, the search for saturation, the stages that a twin's fit needs, and
the latency stages. Nothing here has a clock or does I/O.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from trilemma.analysis.verdict import Verdict
from trilemma.records.manifest import Window
from trilemma.records.storage import SweepStageKind
from trilemma.sweeps.rate_search import RateSearch
from trilemma.sweeps.saturation import Saturation, SaturationPlanner, SaturationSearch, ServerQueue
from trilemma.sweeps.stages import (
    SHORT_REPLY_S,
    RemainingBudget,
    SweepGoal,
    SweepStage,
    SweepStep,
    min_reply_age_s,
    stage_overhead_s,
    time_spent_s,
)

PROBE = SweepStep(kind=SweepStageKind.PROBE, concurrency=1, window=Window(requests=2))
_QUICK_PROBE = replace(PROBE, cut_s=4.0)
_MAX_BATCH_SIZE = 4096
_MAX_STAGES = 200
# A stage was blocked by earlier work if its first token took this many of a probe's, and this share of a reply more.
_BLOCKED_FIRST_TOKENS = 10
_BLOCKED_REPLIES = 0.25

# Shares of the time for latency stages.
_COARSE_SHARE = 0.07
_FINE_SHARE = 0.125
_LATE_SHARE = 0.45
_MAX_TRIAL_SHARE = 0.13

_MANY_STAGES = 7
_MIN_STAGE_REQUESTS = 10
_TRIAL_REQUESTS = 30
_SETTLING_REQUESTS = 3.0  # a queue settles in about this many requests, divided by its spare share squared
_MAX_LENGTHENING = 2.0
_SPARE_TIME = 1.3  # times the least with which a stage can pass
_SPARE_REQUESTS = 1.4  # likewise
_SAFE_RISK = 0.1  # of the share of slow requests that a target allows
_LAST_TRY_RISK = 0.02
_LIGHT_LOAD = 0.2  # of saturation
_TYPICAL_LOAD = 0.8
_LOADS_FOR_FIT = (0.4, 0.75)
_MIN_RATE_GAIN = 1.03  # a stage is worth its time only this far above a rate that is already known
_NEARLY = 0.87
_RATE_STEP = 0.96

_FIT_SHARE = 0.27  # of the budget
_MAX_FIT_INPUT_TOKENS = 16_000
_MAX_FIT_REQUESTS = 5000
_ALONE_WEIGHT = 0.4  # of a busy stage's time, since one request at a time varies little


class SweepPlanner:
    """What the stages so far show, and the stage to run next."""

    def __init__(self, goal: SweepGoal, stages: Sequence[SweepStage]) -> None:
        self._stages = stages
        self._blocked_runs = _find_blocked_runs(stages)
        self._goal = replace(goal, may_cut_off=False) if self._blocked_runs else goal
        self.batch_search = SaturationSearch(
            self._usable(SweepStageKind.BATCH), varies_batch_size=True, max_size=_MAX_BATCH_SIZE
        )
        self.concurrency_search = SaturationSearch(
            self._usable(SweepStageKind.SATURATION), varies_batch_size=False, max_size=goal.max_concurrency
        )

    def next_step(self, remaining: RemainingBudget) -> SweepStep | None:
        """Returns the next stage, or None if the sweep has its answers or the budget has no room for another."""
        goal = self._goal
        probes = [stage for stage in self._usable(SweepStageKind.PROBE) if _shows_pace(stage)]
        if not probes:  # the first tokens of a streamed reply are enough, and otherwise the next probe waits
            return _QUICK_PROBE if goal.may_cut_off and not self._stages else PROBE
        if len(self._stages) >= _MAX_STAGES:
            return None
        if self._stages[-1].run in self._blocked_runs:
            return PROBE  # it waits behind the work that is left
        for planner in self._planners(probes[-1]):
            if step := planner.next_step(remaining):
                return step
        return None

    @cached_property
    def saturation(self) -> Saturation | None:
        """The saturation throughput, once a steady stage has run."""
        return self.concurrency_search.result()

    @cached_property
    def server_queue(self) -> ServerQueue | None:
        """The server as a queue, once saturation is known."""
        return ServerQueue.from_search(self.concurrency_search, self._goal.variability)

    @cached_property
    def rate_search(self) -> RateSearch | None:
        """The search for the highest rate, once saturation is known."""
        if self.saturation is None:
            return None
        alone = self.concurrency_search.stages[0]
        return RateSearch(self._usable(SweepStageKind.LATENCY), self.saturation, self._goal.replicas, alone)

    @cached_property
    def latency_planner(self) -> "LatencyPlanner | None":
        """The planner of the latency stages, once saturation is known."""
        if self.saturation is None or self.server_queue is None or self.rate_search is None:
            return None
        return LatencyPlanner(self._goal, self._stages, self.saturation, self.server_queue, self.rate_search)

    def _planners(self, probe: SweepStage) -> Iterator["SaturationPlanner | FitPlanner | LatencyPlanner"]:
        """Yields the planner of each kind of stage, in the order in which they run."""
        goal = self._goal
        if goal.searches_batch_size:
            yield SaturationPlanner(goal, self._stages, self.batch_search, probe)
        yield SaturationPlanner(goal, self._stages, self.concurrency_search, probe)
        if self.saturation is None or self.server_queue is None or self.latency_planner is None:
            return
        if goal.fit_lengths:
            yield FitPlanner(goal, self._stages, self.saturation, self.server_queue)
        yield self.latency_planner

    def _usable(self, kind: SweepStageKind) -> list[SweepStage]:
        return [
            stage
            for stage in self._stages
            if stage.kind is kind and stage.complete and stage.run not in self._blocked_runs
        ]


def _shows_pace(probe: SweepStage) -> bool:
    return probe.ok > probe.still_streaming or (probe.ok > 0 and probe.pace.token_ms is not None)


def _find_blocked_runs(stages: Sequence[SweepStage]) -> set[str]:
    """Returns the saturation stages that found the server still at work on requests that the sweep had cancelled."""
    probe = next((stage for stage in stages if stage.kind is SweepStageKind.PROBE and stage.pace.first_token_s), None)
    if probe is None:
        return set()
    limit_s = _BLOCKED_FIRST_TOKENS * (probe.pace.first_token_s or 0.0) + _BLOCKED_REPLIES * probe.pace.reply_s
    blocked = set()
    for before, stage in itertools.pairwise(stages):
        if stage.kind is not SweepStageKind.SATURATION or not stage.complete or stage.failed:
            continue
        if before.still_streaming and (not stage.throughput_rps or (stage.pace.first_token_s or 0.0) > limit_s):
            blocked.add(stage.run)
    return blocked


class LatencyPlanner:
    """Chooses the open-loop stages that find the highest rate.

    Every stage is long enough to pass, if the time that is left allows it. The first goes to a rate at which the
    server's queue should pass with room to spare, so that there is a verdict before there is precision. Where the
    budget holds many stages, the search then closes in on the limit from both sides. Where it holds only a few, the
    queue model places them.
    """

    def __init__(
        self,
        goal: SweepGoal,
        stages: Sequence[SweepStage],
        saturation: Saturation,
        server: ServerQueue,
        search: RateSearch,
    ) -> None:
        self._goal = goal
        self._saturation = saturation
        self._server = server
        self._search = search
        self._done = [stage for stage in stages if stage.kind is SweepStageKind.LATENCY and stage.complete]
        self._spent_s = time_spent_s(stages, SweepStageKind.LATENCY)
        self._start_up_s = stage_overhead_s(stages)
        reply_ages_s = [min_reply_age_s(target) for target in goal.targets]
        self._min_reply_age_s = max((age_s for age_s in reply_ages_s if age_s is not None), default=0.0)
        self._waits_for_replies = None in reply_ages_s or any(stage.failed_late for stage in stages)
        self._cuts_off = (
            goal.may_cut_off
            and server.unloaded_pace.token_ms is not None
            and server.unloaded_pace.reply_s > SHORT_REPLY_S
        )

    def next_step(self, remaining: RemainingBudget) -> SweepStep | None:
        """Returns the next latency stage, or None if none is needed or the budget has no room for it."""
        total_s = remaining.seconds + self._spent_s
        if not self._goal.min_requests:
            return self._step_for_fit(total_s, remaining)
        if self._search.out_of_reach:
            return None
        if not remaining.limits_requests:
            typical_rate = min(self._safe_rate, _TYPICAL_LOAD * self._saturation.value)
            if total_s < _MANY_STAGES * self._stage_s(typical_rate):
                return self._step_among_few(remaining)
            if self._search.max_rate.low is None:
                return self._first_pass_among_many(total_s, remaining)
        return self._coarse_step(total_s, remaining) or self._fine_step(total_s, remaining)

    @property
    def pass_s(self) -> float:
        """The least time in which a stage is likely to pass."""
        return self._stage_s(self._rate_that_fits(self._safe_rate, 0.0))

    def _step_for_fit(self, total_s: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns one of the two open-loop stages that a fit needs, where there are no targets to search for."""
        loads = _LOADS_FOR_FIT[len(self._done) :]
        if not self._goal.fit_lengths or not loads:
            return None
        return self._settled_step(loads[0] * self._saturation.value, min(60.0, total_s / 3), remaining)

    # Where the budget holds many stages.

    def _first_pass_among_many(self, total_s: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a try for the first pass. Each that kept the limits and did not pass is followed by a longer one."""
        rate = min(self._next_safe_rate(), self._search.ceiling)
        rate = self._rate_that_fits(rate, max(_FINE_SHARE * total_s, self._stage_s(rate) if self._done else 0.0))
        seconds = max(_COARSE_SHARE * total_s, min(self._passing_window_s(rate), remaining.seconds / 2))
        if self._search.highest_met is None and self._done:  # a fail takes less time than a pass
            seconds = max(_COARSE_SHARE * total_s, min(seconds, remaining.seconds / 6))
        tries = sum(stage.verdict is Verdict.UNDECIDED for stage in self._done)
        return self._step(rate, seconds * 1.3**tries, remaining)

    def _coarse_step(self, total_s: float, remaining: RemainingBudget) -> SweepStep | None:
        rate = self._search.next_coarse_rate()
        if rate is None:
            return None
        expected = self._server.highest_rate(self._goal.targets, 1.0)
        if len(self._done) < 2 and expected and expected > _MIN_RATE_GAIN * (self._search.highest_met or math.inf):
            rate = min(self._search.ceiling, expected)
        seconds = max(_COARSE_SHARE * total_s, min(self._passing_window_s(rate), remaining.seconds / 4))
        requests = max(remaining.requests / 6, min(remaining.requests, 60))
        return self._settled_step(rate, seconds, RemainingBudget(remaining.seconds, requests))

    def _fine_step(self, total_s: float, remaining: RemainingBudget) -> SweepStep | None:
        min_requests = self._goal.min_requests
        value = self._search.max_rate.value or self._saturation.value
        seconds = max(_FINE_SHARE * total_s, _SPARE_REQUESTS * min_requests / value, 8 * self._server.reply_s(value))
        if remaining.seconds < 1.6 * seconds:
            seconds = remaining.seconds
        if remaining.seconds < _LATE_SHARE * total_s and not remaining.limits_requests:
            failing_rate = self._search.surely_failing_rate()
            if failing_rate:
                return self._step(failing_rate, seconds, remaining)

        can_pass = min(remaining.seconds * value, remaining.requests) > 1.2 * min_requests
        affordable_s = min(seconds, remaining.requests / value)
        rate = self._search.next_fine_rate(affordable_s, can_pass=can_pass, is_last=seconds >= remaining.seconds)
        if rate is None:
            return None
        if can_pass:
            seconds = max(seconds, _SPARE_REQUESTS * min_requests / rate)
        requests = remaining.requests
        if requests >= 4 * min_requests:
            requests /= 2
        return self._settled_step(rate, seconds, RemainingBudget(remaining.seconds, requests))

    # Where the budget holds only a few.

    def _step_among_few(self, remaining: RemainingBudget) -> SweepStep | None:
        found = self._search.max_rate
        if found.low is None:
            return self._first_pass_among_few(remaining)
        ceiling = min(found.high or math.inf, self._search.ceiling)
        if ceiling < _MIN_RATE_GAIN * found.low:
            return None
        missed = self._search.lowest_missed_above(self._search.highest_met or found.low)
        if missed is None:
            return self._step_above_all(ceiling, remaining)
        undecided = [stage.rate or 0.0 for stage in self._done if stage.verdict is Verdict.UNDECIDED]
        upper = min([found.value or missed, *(rate for rate in undecided if rate > found.low)])
        rate = (found.low + upper) / 2
        if self._stage_s(rate) > remaining.seconds or rate < _MIN_RATE_GAIN * found.low:
            rate = min(ceiling, (missed + ceiling) / 2)  # a fail takes less time than a pass
        return self._passing_step(rate, remaining)

    def _first_pass_among_few(self, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a try for the first pass. A lower rate is surer to keep the limits, but a pass needs its requests."""
        rate = self._next_safe_rate()
        if self._search.fails_unloaded:
            return self._step(rate, max(self._server.min_window_s(rate), _TRIAL_REQUESTS / rate), remaining)
        half_s = remaining.seconds / 2
        quicker_rate = self._rate_that_fits(rate, half_s)
        if quicker_rate > _NEARLY * rate and self._stage_s(quicker_rate) <= half_s:
            return self._step(quicker_rate, max(self._passing_window_s(quicker_rate), half_s / 2), remaining)

        # There is time for one stage, so a short trial first shows what the queue model lacks, such as slow prefills.
        rate = min(rate, self._server.highest_rate(self._goal.targets, _LAST_TRY_RISK) or rate)
        rate = self._rate_that_fits(rate, _NEARLY * remaining.seconds)
        trial = None if self._done else self._trial_step(rate, remaining)
        if trial:
            return trial
        min_requests = self._goal.min_requests
        enough_rate = (min_requests + 2 * math.sqrt(min_requests)) / max(1e-6, self._max_window_s(rate, remaining))
        if enough_rate < self._search.ceiling and not any(stage.verdict is Verdict.FAIL for stage in self._done):
            rate = max(rate, enough_rate)
        return self._step(rate, remaining.seconds, remaining)

    def _step_above_all(self, ceiling: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a stage at the rate where the queue should reach the limits, which every stage so far has kept."""
        fastest = max(self._search.highest_met or 0.0, *(stage.rate or 0.0 for stage in self._done))
        rate = self._server.highest_rate(self._goal.targets, 1.0) or 0.0
        if rate < _MIN_RATE_GAIN * fastest:
            rate = (fastest + ceiling) / 2
        rate = min(rate, ceiling)
        passable_rate = self._rate_that_fits(rate, remaining.seconds)
        if passable_rate > (fastest + rate) / 2:
            rate = passable_rate
        while rate > _MIN_RATE_GAIN * fastest:
            if step := self._passing_step(rate, remaining):
                return step
            rate *= _RATE_STEP
        return None

    def _trial_step(self, rate: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a stage that is too short to pass, if there is time for a whole one after it."""
        reply_s = self._server.reply_s(rate)
        warmup_s = round(reply_s, 3)
        duration_s = round(max(reply_s, _TRIAL_REQUESTS / rate), 3)
        cut_s = round(warmup_s + duration_s + self._min_reply_age_s + 0.5, 3)
        if not self._cuts_off or cut_s > _MAX_TRIAL_SHARE * remaining.seconds:
            return None
        if self._stage_s(rate) > remaining.seconds - cut_s:
            return None
        return _latency_step(rate, Window(warmup_s, duration_s), cut_s)

    def _passing_step(self, rate: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a stage that is long enough to pass. It takes all the time if that would not hold another."""
        if remaining.seconds < 1.7 * self._stage_s(rate):
            return self._step(rate, remaining.seconds, remaining)
        return self._step(rate, self._passing_window_s(rate), remaining)

    # The rate and the length of one stage.

    @cached_property
    def _safe_rate(self) -> float:
        """The rate at which the server's queue keeps every limit with room to spare."""
        return self._server.highest_rate(self._goal.targets, _SAFE_RISK) or _LIGHT_LOAD * self._saturation.value

    def _next_safe_rate(self) -> float:
        if not self._done:
            return self._safe_rate
        slowest = min(self._done, key=lambda stage: stage.rate or 0.0)
        rate = slowest.rate or 0.0
        if self._search.highest_met is None:
            return self._search.next_coarse_rate() or rate
        if slowest.window_s < self._server.min_window_s(rate):  # it was only a trial
            return rate
        return 0.85 * rate

    def _rate_that_fits(self, rate: float, seconds: float) -> float:
        """Returns the highest rate up to this one that can pass in this time, or else that of the shortest stage."""
        rates = [rate * _RATE_STEP**step for step in range(25)]
        fitting = (lower for lower in rates if self._stage_s(lower) <= seconds)
        return next(fitting, None) or min(rates, key=self._stage_s)

    def _settled_step(self, rate: float, seconds: float, remaining: RemainingBudget) -> SweepStep | None:
        """Returns a stage that is long enough for its queue to settle, at a lower rate if there is no room for that.

        A queue that starts empty takes ever longer to fill as the rate nears saturation, and until then looks short.
        """
        for _ in range(30):
            if self._settling_s(rate) <= min(self._max_window_s(rate, remaining), _MAX_LENGTHENING * seconds):
                break
            rate *= 0.98
        return self._step(rate, seconds, remaining, min_window_s=self._settling_s(rate))

    def _step(
        self, rate: float, seconds: float, remaining: RemainingBudget, *, min_window_s: float = 0.0
    ) -> SweepStep | None:
        """Returns a stage with a window of about `seconds`, or None if the budget has no room for a useful one."""
        max_window_s = self._max_window_s(rate, remaining)
        shortest_s = max(2 * self._server.reply_s(rate), _MIN_STAGE_REQUESTS / rate)
        worthwhile_s = max(shortest_s, 0.3 * min(seconds, _COARSE_SHARE * self._goal.budget_s))
        if max_window_s < (shortest_s if remaining.limits_requests else worthwhile_s):
            return None
        warmup_s = round(self._warmup_s(rate), 3)
        duration_s = round(min(max(seconds, 1.5 * worthwhile_s, min_window_s), max_window_s), 3)
        if not self._cuts_off:
            return _latency_step(rate, Window(warmup_s, duration_s), None)
        cut_s = warmup_s + duration_s + self._ending_s(rate)
        if self._waits_for_replies:
            cut_s = max(cut_s, remaining.seconds - self._start_up_s)
        return _latency_step(rate, Window(warmup_s, duration_s), round(cut_s, 3))

    def _stage_s(self, rate: float) -> float:
        """Returns the whole time of a stage that is long enough to pass."""
        return self._overhead_s(rate) + self._passing_window_s(rate)

    def _passing_window_s(self, rate: float) -> float:
        return max(_SPARE_TIME * self._server.min_window_s(rate), _SPARE_REQUESTS * self._goal.min_requests / rate)

    def _settling_s(self, rate: float) -> float:
        spare_share = max(0.01, 1 - rate / self._saturation.assumed_capacity)
        min_window_s = self._server.min_window_s(min(rate, 0.97 * self._server.capacity))
        return max(_SETTLING_REQUESTS / spare_share**2 / rate, min_window_s)

    def _warmup_s(self, rate: float) -> float:
        """Returns the time for the requests in flight to build up, and for a queue to begin to."""
        rate = min(rate, 0.9 * self._server.capacity)
        return max(0.5, 1.1 * self._server.warmup_s(rate), self._server.min_window_s(rate) / 5)

    def _ending_s(self, rate: float) -> float:
        """Returns the time from the end of the window to the end of the stage."""
        reply_s = self._server.reply_s(rate)
        if self._cuts_off and not self._waits_for_replies:
            return max(reply_s, 1.05 * self._min_reply_age_s + 0.5)
        longest_s = reply_s * (1.5 + 3 * self._server.variation)
        return longest_s if self._cuts_off else 2 * longest_s

    def _overhead_s(self, rate: float) -> float:
        return self._start_up_s + self._warmup_s(rate) + self._ending_s(rate)

    def _max_window_s(self, rate: float, remaining: RemainingBudget) -> float:
        """Returns the longest window that the time and the money allow."""
        stage_s = min(0.99 * remaining.seconds, 0.9 * remaining.requests / rate + self._start_up_s)
        return stage_s - self._overhead_s(rate)


def _latency_step(rate: float, window: Window, cut_s: float | None) -> SweepStep:
    return SweepStep(kind=SweepStageKind.LATENCY, rate=float(f"{rate:.4g}"), window=window, cut_s=cut_s)


class _FitLoad(NamedTuple):
    """A closed loop with other lengths than the workload's."""

    label: str
    clients: int
    input_tokens: int
    output_tokens: int
    shared_prefix: float = 0.0

    @property
    def min_requests(self) -> int:
        """The fewest requests that are of use to a fit."""
        return max(4, 2 * self.clients)


class FitPlanner:
    """Chooses the stages of other lengths that a twin's fit needs. They have no warm-up, since a fit replays it all."""

    def __init__(
        self, goal: SweepGoal, stages: Sequence[SweepStage], saturation: Saturation, server: ServerQueue
    ) -> None:
        assert goal.fit_lengths is not None
        self._goal = goal
        self._input_tokens, self._output_tokens = goal.fit_lengths
        self._saturation = saturation
        self._server = server
        self._done = [stage for stage in stages if stage.kind is SweepStageKind.FIT and stage.complete]
        self._start_up_s = stage_overhead_s(stages)
        self._budget_share = _FIT_SHARE if goal.min_requests else 1.0
        self._unspent_s = self._budget_share * goal.budget_s - time_spent_s(stages, SweepStageKind.FIT)

    def next_step(self, remaining: RemainingBudget) -> SweepStep | None:
        """Returns the first missing stage that the budget has room for, if any."""
        tried = {stage.label for stage in self._done}
        wanted = [load for load in self._loads() if load.label not in tried]
        allowed_s = min(remaining.seconds, self._unspent_s)
        max_stage_s = remaining.seconds if len(tried) < 2 else allowed_s  # without the first two there is no twin
        total_weight = sum(map(self._weight, wanted))
        for full_load in wanted:
            share = self._weight(full_load) / total_weight
            load = self._reduce_clients(full_load, 1.5 * share * allowed_s)
            length_ratio = self._length_ratio(load)
            if self._stage_s(load, load.min_requests) >= max_stage_s:
                continue
            if load.min_requests * length_ratio >= remaining.requests:
                continue
            in_time = (share * allowed_s - self._stage_s(load, 0)) / self._seconds_per_request(load)
            affordable = self._budget_share * share * remaining.requests / length_ratio
            requests = max(load.min_requests, min(in_time, affordable, _MAX_FIT_REQUESTS))
            return SweepStep(
                kind=SweepStageKind.FIT,
                label=load.label,
                concurrency=load.clients,
                lengths=(load.input_tokens, load.output_tokens),
                shared_prefix=load.shared_prefix,
                window=Window(requests=int(requests)),
            )
        return None

    def _loads(self) -> Iterator[_FitLoad]:
        """Yields the loads that a fit needs, the most important first.

        Long prompts show prefill and the KV cache, long replies the cost of context, and short prompts a request's.
        """
        input_tokens = self._input_tokens
        output_tokens = self._output_tokens
        alone = self._goal.replicas
        many = min(self._goal.max_concurrency, max(2 * alone, self._saturation.concurrency or 1))
        name = "long-in"
        long_input = max(32, min(4 * input_tokens, max(_MAX_FIT_INPUT_TOKENS, 2 * input_tokens)))
        if any(stage.failed_share > 0.1 and str(stage.label).startswith(name) for stage in self._done):
            name = "longer-in"
            long_input = round(1.6 * input_tokens)
        short_input = max(8, input_tokens // 4)
        yield _FitLoad(f"{name}-alone", alone, long_input, _shorten(output_tokens, 4))
        yield _FitLoad(f"{name}-busy", max(2 * alone, many // 2), long_input, output_tokens)
        if self._goal.can_share_prefixes:
            yield _FitLoad("shared-prefix", alone, long_input, _shorten(output_tokens, 4), shared_prefix=0.8)
        yield _FitLoad("short-in-alone", alone, short_input, _shorten(output_tokens, 2))
        yield _FitLoad("short-in-busy", max(2 * alone, many // 4), short_input, 3 * output_tokens)

    def _reduce_clients(self, load: _FitLoad, seconds: float) -> _FitLoad:
        """Returns the load with fewer clients, if that is needed to end in this time and saves much of it."""
        while load.clients >= 4 * self._goal.replicas:
            halved = load._replace(clients=load.clients // 2)
            stage_s = self._stage_s(load, load.min_requests)
            if stage_s <= seconds or self._stage_s(halved, halved.min_requests) > 0.8 * stage_s:
                break
            load = halved
        return load

    def _weight(self, load: _FitLoad) -> float:
        return _ALONE_WEIGHT if load.clients == self._goal.replicas else 1.0

    def _length_ratio(self, load: _FitLoad) -> float:
        """Returns how many times as long as the workload's its prompts or its replies are."""
        input_ratio = load.input_tokens / max(1, self._input_tokens)
        output_ratio = load.output_tokens / max(1, self._output_tokens)
        return max(1.0, input_ratio, output_ratio)

    def _reply_s(self, load: _FitLoad) -> float:
        queue = self._server.at_rate(0.0)
        usual_s = queue.service_s_at(min(load.clients, queue.slots))
        first_token_s = self._server.unloaded_pace.first_token_s
        if first_token_s is None or not self._output_tokens:
            return usual_s * math.pow(self._length_ratio(load), 0.8)
        prefill_s = first_token_s * max(1.0, load.input_tokens / max(1, self._input_tokens))
        return prefill_s + max(0.0, usual_s - first_token_s) * load.output_tokens / self._output_tokens

    def _seconds_per_request(self, load: _FitLoad) -> float:
        """Returns the time from one request's end to the next one's."""
        gap_s = self._reply_s(load) / min(load.clients, self._server.slots)
        if load.clients == self._goal.replicas:
            return gap_s
        return max(gap_s, math.pow(self._length_ratio(load), 0.8) / self._saturation.value)

    def _stage_s(self, load: _FitLoad, requests: int) -> float:
        """Returns the whole time of a stage. Its last requests end with the server half empty."""
        return self._start_up_s + requests * self._seconds_per_request(load) + self._reply_s(load) / 2


def _shorten(output_tokens: int, factor: int) -> int:
    """Returns a shorter output length. A workload without output keeps none."""
    return max(8, output_tokens // factor) if output_tokens else 0
