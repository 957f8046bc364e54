"""The second experiment: the highest open-loop rate that meets every target. No clock or I/O.

A stage's score is the logarithm of its worst figure over that figure's limit, so 0 is just met. Short stages find
roughly where the score crosses 0, and longer ones then go to either side of that. The interval reaches from the highest
rate that passed to the lowest that failed. Where the scores near the crossing lie on a line, that narrows it.
"""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import isotonic_regression

from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.targets import LATENCIES, Target
from trilemma.plan.rate_line import Crossing, crossing
from trilemma.plan.saturation import Saturation
from trilemma.plan.stages import Stage

PRECISE, _FEWEST_TO_END = 0.05, 6  # an interval this narrow, as a share of the rate, ends the search
_FIRST, _HIGHEST = 0.7, 0.97  # of saturation
_BRACKETED, _MOST_SCOUTS, _BOLDNESS = 1.5, 4, 1.3
_NEAR, _LEAST_STRADDLE, _WIDEST_STRADDLE = 0.9, 0.12, 0.55
_LOWEST_STRADDLE, _STRAIGHT_FROM = 0.83, 0.75  # of the crossing's rate; further down, the scores level off
_QUEUE_CYCLE = 8.0  # requests, over the spare share of saturation squared
_FAR, _OUTRUN, _USUAL_DOUBT = 3.0, 0.5, 0.3
_IDLE_IN_FLIGHT, _NO_BETTER, _LIGHT = 0.1, 0.05, 0.25


class MaxRate(msgspec.Struct):
    """`value` is null if no rate met the targets, `low` if none surely did, and `high` if none surely did not."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class _Point(NamedTuple):
    stage: Stage
    rate: float
    score: float
    lowest: float
    highest: float


def excess(judgement: Judgement, figure: float | None) -> float:
    """As a logarithm, and above 0 where the limit is broken."""
    target = Target.parse(judgement.target)
    if figure is None or (not figure and not judgement.limit):
        return -math.inf
    ratio = (figure + 1e-12) / (judgement.limit + 1e-12)
    return math.log(ratio) * (1 if "<" in target.sign else -1)


class RateSearch:
    """`alone` is the stage that had one request at a time on each replica."""

    def __init__(self, stages: Sequence[Stage], saturation: Saturation, replicas: int, alone: Stage) -> None:
        self._alone = alone
        self._missed_alone = alone.missed_alone
        self._top, self._saturation, self._replicas = saturation.value, saturation, replicas
        self._points = sorted((_point(own) for own in stages if not own.generator_saturated), key=lambda p: p.rate)
        self._pole = 1.03 * max([self._top, *(point.rate for point in self._points)])
        # One such stage may have been a hiccup of this machine.
        beyond = sorted(own.rate or 0.0 for own in stages if own.generator_saturated)
        beyond = [rate for rate in beyond if all(rate > point.rate for point in self._points)]
        self.generator_limit = beyond[0] if len(beyond) > 1 else None
        self.ceiling = min(_HIGHEST * self._top, 0.8 * (self.generator_limit or math.inf))

    @cached_property
    def found(self) -> MaxRate:
        passes, fails = self._settled(Verdict.PASS), self._settled(Verdict.FAIL)
        # Where verdicts contradict each other, the interval spans them all.
        low = max((rate for rate in passes if rate < min(fails, default=math.inf)), default=None)
        high = min([self._saturation.high, *(rate for rate in fails if rate > max(passes, default=0))])
        high = max([high, *passes])
        met = [point.rate for point in self._points if point.score <= 0]
        missed = [point.rate for point in self._points if point.score > 0]
        value = (self._crossing(0.0) if missed else None) or max(met, default=None)  # never beyond what was tried
        if (line := self._line) and met and missed and not self.is_contradictory:
            below, above = self._rate_at(line.low or 0.0), self._rate_at(line.high) if line.high else math.inf
            below = min(below, self._vouched_for(sum(point.stage.ok for point in self._points)))
            below, above, value = min(below, max(met)), max(above, min(missed)), self._rate_at(line.value)
            agree = (low or 0.0) < above and below < high
            low, high = (
                (max(low or 0.0, below), min(high, above)) if agree else (min(low or 0.0, below), max(high, above))
            )
            low = low or None
        value = value and min(high, max(value, low or 0.0))
        return MaxRate(*(None if own in (None, math.inf) else float(f"{own:.6g}") for own in (value, low, high)))

    @property
    def is_missed_alone(self) -> bool:
        return bool(self._missed_alone)

    @property
    def highest_met(self) -> float | None:
        """The highest rate whose figures kept every limit, with a verdict or without."""
        return max((point.rate for point in self._points if point.score <= 0), default=None)

    def lowest_missed_above(self, rate: float) -> float | None:
        return min((point.rate for point in self._points if point.score > 0 and point.rate > rate), default=None)

    @property
    def is_contradictory(self) -> bool:
        verdicts = [point.stage.verdict for point in self._points]
        return Verdict.FAIL in verdicts and Verdict.PASS in verdicts[verdicts.index(Verdict.FAIL) :]

    @property
    def nearest(self) -> Stage | None:
        """The stage that tells best which target binds: the slowest that missed one, or else the fastest."""
        missed = [point for point in self._points if point.score > 0]
        return (missed or self._points[-1:])[0].stage if self._points else None

    @property
    def out_of_reach(self) -> list[Judgement]:
        """What fails even where a lower rate would not help."""
        if not self._points or self.found.value is not None:
            return []
        slowest = self._points[0].stage
        failed = [judgement for judgement in slowest.targets if judgement.verdict is Verdict.FAIL]
        if not self._is_at_the_bottom:
            return [judgement for judgement in failed if self._replies_are_too_long(slowest, judgement)]
        return [judgement for judgement in failed if judgement.full_name in self._missed_alone] or failed

    def _replies_are_too_long(self, stage: Stage, judgement: Judgement) -> bool:
        """Whether an e2e target would fail even with no wait for a first token, and at an idle server's pace."""
        target = Target.parse(judgement.target)
        idle_ms = self._alone.pace.token_ms
        if target.metric != "e2e" or target.scope or stage.failed or not (idle_ms and stage.latency_ms):
            return False
        longest_wait_ms = stage.latency_ms["ttft"].max
        slowest_ms = stage.latency_ms["tpot"].max
        if longest_wait_ms is None or not slowest_ms or judgement.low is None:
            return False
        return (judgement.low - longest_wait_ms) * min(1.0, idle_ms / slowest_ms) > target.limit

    def scout(self) -> float | None:
        """The next rate for a short stage, until the crossing is roughly known."""
        if not self._points:
            return min(self.ceiling, _FIRST * self._top)
        met = self.highest_met
        if met is None:
            return (
                None
                if self._is_at_the_bottom
                else self._points[0].rate / (4 if self._points[0].score > 1 or self._missed_alone else 2)
            )
        missed = self.lowest_missed_above(met)
        if len(self._points) >= _MOST_SCOUTS:
            return None
        if missed is None:
            return min(self.ceiling, (met + self._top) / 2) if met < 0.93 * self.ceiling else None
        return math.sqrt(met * missed) if missed > _BRACKETED * met else None

    def surely_failing(self) -> float | None:
        """A rate well above the crossing, if limits were missed and still only saturation bounds the interval."""
        found = self.found
        if found.value is None or (found.high or math.inf) < self.ceiling:
            return None
        if all(point.score <= 0 for point in self._points):
            return None
        fastest = max(point.rate for point in self._points)
        rate = min(self.ceiling, max(0.4 * found.value + 0.6 * self._top, (fastest + self._top) / 2))
        return rate if rate > max(fastest, (1 + PRECISE) * found.value) else None

    def decider(self, seconds: float, *, can_pass: bool, is_last: bool) -> float | None:
        """The next rate for a stage this long, as near the crossing as a verdict is likely. None if none is needed."""
        found = self.found
        if not self._points or self.out_of_reach:
            return None
        if found.value is None:
            return self._points[0].rate
        value, low, high = found.value, found.low or 0.0, found.high or math.inf
        can_fail = any(point.score > -2 * _LEAST_STRADDLE for point in self._points) and value < self.ceiling
        above = min(high, self.ceiling) - value if can_fail else 0.0
        if min(high, self.ceiling) - low < PRECISE * value and len(self._points) >= _FEWEST_TO_END:
            return None
        if can_pass and low and not can_fail and value < 0.97 * self.ceiling and value - low < self.ceiling - value:
            return min(self.ceiling, (value + self._top) / 2)
        if not can_pass and above < PRECISE * value:
            return min(value, self.ceiling)
        is_stuck = not low and (is_last or len(self._points) > _FEWEST_TO_END)  # then a sure pass comes first
        if can_pass and can_fail and not is_stuck and (rate := self._for_the_line(value)):
            return min(self.ceiling, max(rate, (1 - PRECISE) * low, _LOWEST_STRADDLE * value))
        near = min(self._points, key=lambda point: abs(point.rate - value) / point.stage.window_s**0.5)
        narrowing = math.sqrt(near.stage.window_s / seconds)
        unsure = [
            p.rate for p in self._points if p.stage.verdict is Verdict.UNDECIDED and p.stage.window_s > 0.7 * seconds
        ]
        if can_pass and value - low >= above:
            reach = _BOLDNESS * (near.highest - near.score) * narrowing
            aim = self._crossing(-(reach if reach < _FAR else _USUAL_DOUBT)) or 0.6 * self._points[0].rate
            edge = min([value, *(rate for rate in unsure if rate > low)])
            floor = low or 0.3 * edge
            return min(self.ceiling, float(np.clip(aim, floor + 0.3 * (edge - floor), edge - 0.2 * (edge - floor))))
        reach, roof = _BOLDNESS * (near.score - near.lowest) * narrowing, value + above
        aim = self._crossing(reach if reach < _FAR else _USUAL_DOUBT) or roof
        edge = max([value, *(rate for rate in unsure if rate < roof)])
        return float(np.clip(aim, edge + 0.2 * (roof - edge), roof - 0.25 * (roof - edge)))

    def _for_the_line(self, value: float) -> float | None:
        """To the side that has less of the stages' time, far enough off to show the slope. None at a cliff."""
        near = [point for point in self._points if abs(point.score) < _NEAR]
        if not all(_is_smooth(point) or point.highest == math.inf or point.stage.queue_growing for point in near):
            return None
        if len(near) < len(self._points) / 2 - 1:
            return None
        line, middle = self._line, self._stretched(min(value, self._top))
        side = -1 if sum((self._stretched(point.rate) - middle) * point.stage.window_s for point in near) > 0 else 1
        if line is None:
            offset = abs(self._stretched(self._crossing(side * 2 * _LEAST_STRADDLE) or 0.0) - middle)
        else:
            offset = max(_LEAST_STRADDLE, 2 * line.scatter) / line.slope
            side = -1 if line.low is None and line.high else 1 if line.high is None and line.low else side
        far = [(self._stretched(point.rate) - middle) * side for point in self._points if point not in near]
        widest = min(middle / 2, _WIDEST_STRADDLE, *(0.6 * distance for distance in far if distance > 0))
        return self._rate_at(middle + side * min(max(offset, 0.1 * middle), widest))

    def _settled(self, verdict: Verdict) -> list[float]:
        judged = [(point, point.stage.rate or 0.0) for point in self._points if point.stage.verdict is verdict]
        if verdict is Verdict.FAIL:
            return [max(point.rate, asked) for point, asked in judged]
        rates = (min(point.rate, asked, self._vouched_for(point.stage.ok)) for point, asked in judged)
        return [rate for rate in rates if rate > 0]

    def _vouched_for(self, requests: int) -> float:
        """The highest rate whose longest queues would have shown in this many requests."""
        top = self._top * (1 if self._saturation.reached else 1.05)
        return top * max(0.0, 1 - math.sqrt(_QUEUE_CYCLE / max(1, requests)))

    @cached_property
    def _line(self) -> Crossing | None:
        """Through the stages that are near the limit, and long enough to have passed."""
        near = [p for p in self._points if abs(p.score) < _NEAR and p.highest - p.lowest < math.inf and _is_smooth(p)]
        lowest = _STRAIGHT_FROM * (self._crossing(0.0) or 0.0)
        near = [p for p in near if p.rate >= lowest]
        rows = [(self._stretched(p.rate), p.score, p.stage.window_s, p.highest - p.lowest) for p in near]
        return crossing(*np.array(rows).reshape(-1, 4).T)

    def _stretched(self, rate: float) -> float:
        """Rates are stretched towards saturation, as a queue's delay is."""
        return -math.log1p(-rate / self._pole)

    def _rate_at(self, stretched: float) -> float:
        return -self._pole * math.expm1(-stretched)

    @property
    def _is_at_the_bottom(self) -> bool:
        """A tail can stay level over a wide range of rates, and then drop. So only an idle server shows its floor."""
        lowest, *others = self._points
        missed = {own.full_name for own in lowest.stage.targets if excess(own, own.measured) > 0}
        if missed & set(self._missed_alone) and lowest.rate < _LIGHT * self._top:
            return True
        idle = lowest.rate * lowest.stage.life_s < _IDLE_IN_FLIGHT * self._replicas
        above = next((point for point in others if point.rate > 1.5 * lowest.rate), None)
        return idle and above is not None and above.score - lowest.score < _NO_BETTER * lowest.score

    def _crossing(self, score: float) -> float | None:
        """Of a rising curve through all scores."""
        if not (points := self._points):
            return None
        weights = [point.stage.ok + point.stage.failed + 1 for point in points]
        scores = isotonic_regression([point.score for point in points], weights=weights).x.tolist()
        rates = [point.rate for point in points]
        if self._saturation.reached and rates[-1] < self._top:
            scores, rates = [*scores, _FAR], [*rates, self._top]
        if not (after := bisect.bisect_right(scores, score)):
            return None
        around = slice(after - 1, after + 1)
        return self._rate_at(float(np.interp(score, scores[around], list(map(self._stretched, rates[around])))))


def _is_smooth(point: _Point) -> bool:
    """Failures and the like come suddenly, so a line says nothing about them. They must have passed by themselves."""
    others = [own for own in point.stage.targets if Target.parse(own.target).metric not in LATENCIES]
    return not point.stage.queue_growing and all(own.verdict is Verdict.PASS for own in others)


def _point(stage: Stage) -> _Point:
    """At the rate that was really sent, which chance moves off the one that was asked for."""
    score = max((excess(own, own.measured) for own in stage.targets), default=-math.inf)
    ends = [sorted((excess(own, own.low), excess(own, own.high))) for own in stage.targets] or [[score, score]]
    lowest, highest = map(max, zip(*ends, strict=True))
    if stage.queue_growing or not stage.ok or stage.verdict is Verdict.FAIL:
        score = max(score, _OUTRUN if score <= 0 else score)
    rate = stage.sent_rps if stage.ok + stage.failed >= 100 else stage.rate or 0.0
    return _Point(stage, rate, float(np.clip(score, -_FAR, _FAR)), max(lowest, -2 * _FAR), highest)
