"""Plans the open-loop stages that find the highest rate. No clock or I/O.

Every stage is long enough to pass, if the time that is left allows it. The first goes to a rate at which the server's
queue should pass with room to spare, so that there is a verdict before there is precision. Where the budget holds many
stages, the search then closes in on the limit from both sides. Where it holds only a few, the queue places them.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from trilemma.judge.judgement import Verdict
from trilemma.plan.open_replies import wait_needed_s
from trilemma.plan.rate_search import RateSearch
from trilemma.plan.saturation import Saturation
from trilemma.plan.server_queue import ServerQueue
from trilemma.plan.stages import Stage, Step
from trilemma.plan.sweep_aim import Aim, Left, spent_s, start_up_s
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

_SCOUT_SHARE, _DECIDER_SHARE = 0.07, 0.125
_SETTLING, _MOST_STRETCH = 3.0, 2.0  # a queue settles in about this many requests, over its spare share squared
_FEWEST_IN_A_STAGE = 10
_SPARE_TIME, _SPARE_REQUESTS = 1.3, 1.4  # over the least with which a stage can pass
_SAFE_RISK, _LAST_TRY_RISK = 0.1, 0.02  # of the share of slow requests that a target allows
_LIGHT_LOAD, _TYPICAL_LOAD = 0.2, 0.8
_MANY_STAGES = 7
_LATE = 0.45  # of the time for latency stages
_WORTH_A_STAGE = 1.03  # times a rate that is already known
_NEARLY = 0.87
_ENOUGH_TO_LOOK, _GLANCE_SHARE = 30, 0.13
_SHORT_REPLY_S = 1.0


class LatencyPlanner:
    def __init__(
        self, aim: Aim, stages: Sequence[Stage], saturation: Saturation, server: ServerQueue, search: RateSearch
    ) -> None:
        self._aim = aim
        self._saturation = saturation
        self._server = server
        self._search = search
        self._done = [stage for stage in stages if stage.kind is Kind.LATENCY and stage.complete]
        self._spent_s = spent_s(stages, Kind.LATENCY)
        self._start_s = start_up_s(stages)
        waits_s = [wait_needed_s(target) for target in aim.targets]
        self._wait_s = max((wait_s for wait_s in waits_s if wait_s is not None), default=0.0)
        self._cuts = aim.may_cut and server.alone.token_ms is not None and server.alone.reply_s > _SHORT_REPLY_S
        self._waits_for_replies = None in waits_s or any(stage.failed_late for stage in stages)

    def next_step(self, left: Left) -> Step | None:
        aim = self._aim
        whole_s = left.seconds + self._spent_s
        if not aim.fewest:
            return self._for_a_fit(whole_s, left)
        if self._search.out_of_reach:
            return None
        if left.requests == math.inf:
            typical_rate = min(self.safe_rate, _TYPICAL_LOAD * self._saturation.value)
            if whole_s < _MANY_STAGES * self.stage_s(typical_rate):
                return self._one_of_few(left)
            if self._search.found.low is None:
                return self._first_of_many(whole_s, left)
        return self._scout(whole_s, left) or self._decider(whole_s, left)

    def stage_s(self, rate: float) -> float:
        """The whole time of a stage that is long enough to pass."""
        return self._overhead_s(rate) + self._passing_s(rate)

    @property
    def pass_s(self) -> float:
        """The least time in which a stage is likely to pass."""
        return self.stage_s(self._rate_that_fits(self.safe_rate, 0.0))

    @cached_property
    def safe_rate(self) -> float:
        """The rate at which the server's queue keeps every limit with room to spare."""
        return self._server.highest_rate(self._aim.targets, _SAFE_RISK) or _LIGHT_LOAD * self._saturation.value

    def _for_a_fit(self, whole_s: float, left: Left) -> Step | None:
        loads = (0.4, 0.75)[len(self._done) :]
        if not self._aim.fit_lengths or not loads:
            return None
        return self._step(loads[0] * self._saturation.value, min(60.0, whole_s / 3), left)

    def _first_of_many(self, whole_s: float, left: Left) -> Step | None:
        """Each try that kept the limits and still did not pass is followed by a longer one."""
        rate = min(self._next_safe_rate(), self._search.ceiling)
        rate = self._rate_that_fits(rate, max(_DECIDER_SHARE * whole_s, self.stage_s(rate) if self._done else 0.0))
        tries = sum(stage.verdict is Verdict.UNDECIDED for stage in self._done)
        seconds = max(_SCOUT_SHARE * whole_s, min(self._passing_s(rate), left.seconds / 2))
        if self._search.highest_met is None and self._done:  # a fail takes less time than a pass
            seconds = max(_SCOUT_SHARE * whole_s, min(seconds, left.seconds / 6))
        return self._step(rate, seconds * 1.3**tries, left, may_lower=False)

    def _one_of_few(self, left: Left) -> Step | None:
        found = self._search.found
        if found.low is None:
            return self._towards_a_pass(left)
        ceiling = min(found.high or math.inf, self._search.ceiling)
        if ceiling < _WORTH_A_STAGE * found.low:
            return None
        kept = self._search.highest_met or found.low
        missed = self._search.lowest_missed_above(kept)
        if missed is None:
            return self._above_all(ceiling, left)
        unsure = [stage.rate or 0.0 for stage in self._done if stage.verdict is Verdict.UNDECIDED]
        rate = (found.low + min([found.value or missed, *(rate for rate in unsure if rate > found.low)])) / 2
        if self.stage_s(rate) > left.seconds or rate < _WORTH_A_STAGE * found.low:
            rate = min(ceiling, (missed + ceiling) / 2)  # a fail takes less time than a pass
        return self._to_pass(rate, left)

    def _above_all(self, ceiling: float, left: Left) -> Step | None:
        """Every stage has kept the limits, so this one goes to where the queue should reach them."""
        fastest = max(self._search.highest_met or 0.0, *(stage.rate or 0.0 for stage in self._done))
        rate = self._server.highest_rate(self._aim.targets, 1.0) or 0.0
        if rate < _WORTH_A_STAGE * fastest:
            rate = (fastest + ceiling) / 2
        rate = min(rate, ceiling)
        passable = self._rate_that_fits(rate, left.seconds)
        if passable > (fastest + rate) / 2:
            rate = passable
        while rate > _WORTH_A_STAGE * fastest:
            if step := self._to_pass(rate, left):
                return step
            rate *= 0.96
        return None

    def _towards_a_pass(self, left: Left) -> Step | None:
        """A lower rate is surer to keep the limits, but a pass also needs enough requests."""
        rate = self._next_safe_rate()
        if self._search.is_missed_alone:
            return self._step(rate, max(self._server.window_s(rate), _ENOUGH_TO_LOOK / rate), left, may_lower=False)
        quicker = self._rate_that_fits(rate, left.seconds / 2)
        if quicker > _NEARLY * rate and self.stage_s(quicker) <= left.seconds / 2:
            return self._step(quicker, max(self._passing_s(quicker), left.seconds / 4), left, may_lower=False)
        # There is time for one stage, so a glance first shows what the queue does not, such as slow prefills.
        rate = min(rate, self._server.highest_rate(self._aim.targets, _LAST_TRY_RISK) or rate)
        rate = self._rate_that_fits(rate, _NEARLY * left.seconds)
        if not self._done and (glance := self._glance(rate, left)):
            return glance
        enough_rate = (self._aim.fewest + 2 * math.sqrt(self._aim.fewest)) / max(1e-6, self._room_s(rate, left))
        if enough_rate < self._search.ceiling and not any(stage.verdict is Verdict.FAIL for stage in self._done):
            rate = max(rate, enough_rate)
        return self._step(rate, left.seconds, left, may_lower=False)

    def _next_safe_rate(self) -> float:
        if not self._done:
            return self.safe_rate
        slowest = min(self._done, key=lambda stage: stage.rate or 0.0)
        rate = slowest.rate or 0.0
        if self._search.highest_met is None:
            return self._search.scout() or rate
        if slowest.window_s < self._server.window_s(rate):  # it was only a glance
            return rate
        return 0.85 * rate

    def _glance(self, rate: float, left: Left) -> Step | None:
        reply_s = self._server.reply_s(rate)
        window = Window(round(reply_s, 3), round(max(reply_s, _ENOUGH_TO_LOOK / rate), 3))
        cut_s = round(window.warmup_s + (window.duration_s or 0.0) + self._wait_s + 0.5, 3)
        if not self._cuts or cut_s > _GLANCE_SHARE * left.seconds or self.stage_s(rate) > left.seconds - cut_s:
            return None
        return Step(kind=Kind.LATENCY, rate=float(f"{rate:.4g}"), window=window, cut_s=cut_s)

    def _to_pass(self, rate: float, left: Left) -> Step | None:
        """It takes the rest of the time if that would not hold another such stage."""
        seconds = left.seconds if left.seconds < 1.7 * self.stage_s(rate) else self._passing_s(rate)
        return self._step(rate, seconds, left, may_lower=False)

    def _rate_that_fits(self, rate: float, seconds: float) -> float:
        """The highest rate up to this one that can pass in this time, or else the one with the shortest stage."""
        rates = [rate * 0.96**step for step in range(25)]
        fitting = (lower for lower in rates if self.stage_s(lower) <= seconds)
        return next(fitting, None) or min(rates, key=self.stage_s)

    def _scout(self, whole_s: float, left: Left) -> Step | None:
        rate = self._search.scout()
        if rate is None:
            return None
        expected = self._server.highest_rate(self._aim.targets, 1.0)
        if len(self._done) < 2 and expected and expected > _WORTH_A_STAGE * (self._search.highest_met or math.inf):
            rate = min(self._search.ceiling, expected)
        seconds = max(_SCOUT_SHARE * whole_s, min(self._passing_s(rate), left.seconds / 4))
        return self._step(rate, seconds, Left(left.seconds, max(left.requests / 6, min(left.requests, 60))))

    def _decider(self, whole_s: float, left: Left) -> Step | None:
        fewest = self._aim.fewest
        value = self._search.found.value or self._saturation.value
        seconds = max(_DECIDER_SHARE * whole_s, _SPARE_REQUESTS * fewest / value, 8 * self._server.reply_s(value))
        if left.seconds < 1.6 * seconds:
            seconds = left.seconds
        is_late = left.seconds < _LATE * whole_s and left.requests == math.inf
        if is_late and (failing := self._search.surely_failing()):
            return self._step(failing, seconds, left, may_lower=False)
        can_pass = min(left.seconds * value, left.requests) > 1.2 * fewest
        is_last = seconds >= left.seconds
        rate = self._search.decider(min(seconds, left.requests / value), can_pass=can_pass, is_last=is_last)
        if rate is None:
            return None
        if can_pass:
            seconds = max(seconds, _SPARE_REQUESTS * fewest / rate)
        requests = left.requests
        if requests >= 4 * fewest:
            requests = max(2 * fewest, requests / 2)
        return self._step(rate, seconds, Left(left.seconds, requests))

    def _step(self, rate: float, seconds: float, left: Left, *, may_lower: bool = True) -> Step | None:
        """A queue that starts empty takes ever longer to fill as the rate nears saturation, and until then looks short.

        So such a stage is lengthened, and if there is no room for that, its rate is lowered.
        """
        for _ in range(30 if may_lower else 0):
            if self._settling_s(rate) <= min(self._room_s(rate, left), _MOST_STRETCH * seconds):
                break
            rate *= 0.98
        room_s = self._room_s(rate, left)
        shortest_s = max(2 * self._server.reply_s(rate), _FEWEST_IN_A_STAGE / rate)
        worthwhile_s = max(shortest_s, 0.3 * min(seconds, _SCOUT_SHARE * self._aim.budget_s))
        if room_s < (worthwhile_s if left.requests == math.inf else shortest_s):
            return None
        wanted_s = max(seconds, 1.5 * worthwhile_s, self._settling_s(rate) if may_lower else 0.0)
        window = Window(round(self._warmup_s(rate), 3), round(min(wanted_s, room_s), 3))
        cut_s = None
        if self._cuts:
            ends_s = window.warmup_s + (window.duration_s or 0.0) + self._ending_s(rate)
            cut_s = round(max(ends_s, left.seconds - self._start_s) if self._waits_for_replies else ends_s, 3)
        return Step(kind=Kind.LATENCY, rate=float(f"{rate:.4g}"), window=window, cut_s=cut_s)

    def _passing_s(self, rate: float) -> float:
        """A window that is long enough to pass."""
        return max(_SPARE_TIME * self._server.window_s(rate), _SPARE_REQUESTS * self._aim.fewest / rate)

    def _settling_s(self, rate: float) -> float:
        top = self._saturation.value * (1 if self._saturation.reached else 1.05)
        spare = max(0.01, 1 - rate / top)
        return max(_SETTLING / spare**2 / rate, self._server.window_s(min(rate, 0.97 * self._server.capacity)))

    def _warmup_s(self, rate: float) -> float:
        """Time for the requests in flight to build up, and for a queue to begin to."""
        queue_s = self._server.window_s(min(rate, 0.9 * self._server.capacity)) / 5
        return max(0.5, 1.1 * self._server.warmup_s(min(rate, 0.9 * self._server.capacity)), queue_s)

    def _ending_s(self, rate: float) -> float:
        """From the end of the window to the end of the stage."""
        reply_s = self._server.reply_s(rate)
        if self._cuts and not self._waits_for_replies:
            return max(reply_s, 1.05 * self._wait_s + 0.5)
        longest_s = reply_s * (1.5 + 3 * self._server.variation)
        return longest_s if self._cuts else 2 * longest_s

    def _overhead_s(self, rate: float) -> float:
        return self._start_s + self._warmup_s(rate) + self._ending_s(rate)

    def _room_s(self, rate: float, left: Left) -> float:
        """The longest window that the time and the money allow."""
        whole_s = min(0.99 * left.seconds, 0.9 * left.requests / rate + self._start_s)
        return whole_s - self._overhead_s(rate)
