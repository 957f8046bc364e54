"""Finds the highest open-loop rate that meets every target, from the latency stages so far. No clock or I/O.

A stage's score is the logarithm of its worst figure over that figure's limit, so 0 is just met. Short stages find
roughly where the score crosses 0, and longer ones then go to either side of that. The confidence interval reaches from
the highest rate that passed to the lowest that failed.

Where the scores near the crossing lie on a line, that narrows the interval. Stages are independent runs, so their
scatter about the line measures chance directly. That is much sharper than one stage's interval, which has to guess how
long its requests stay correlated. The constants were chosen on simulated servers, and benchmarks/sweep_coverage.py
measures the result.
"""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import special
from scipy.optimize import isotonic_regression

from trilemma.analysis.targets import LATENCIES
from trilemma.analysis.verdict import Judgment, Verdict
from trilemma.records.table import Floats
from trilemma.sweeps.saturation import Saturation
from trilemma.sweeps.stages import SweepStage

_PRECISION = 0.05  # an interval this narrow, as a share of the rate, ends the search
_MIN_STAGES_TO_END = 6
_MAX_COARSE_STAGES = 4
_BRACKET_RATIO = 1.5  # the crossing is roughly known once it lies between two rates this close
_MIN_REQUESTS_FOR_SENT_RATE = 100

# Shares of saturation.
_FIRST_LOAD = 0.7
_MAX_LOAD = 0.97
_LIGHT_LOAD = 0.25

# Scores.
_MAX_SCORE = 3.0
_NEAR_SCORE = 0.9
_FAILED_SCORE = 0.5  # of a stage that failed although its figures kept the limits
_DEFAULT_MARGIN = 0.3  # from the crossing, where a stage's interval has no end
_MIN_SCORE_OFFSET = 0.12  # from the crossing, of a stage that is placed for the line
_NEAR_MISS_SCORE = -2 * _MIN_SCORE_OFFSET  # above it, a somewhat faster stage may fail

_NEAR_CEILING = 0.97  # a rate above this share of the ceiling leaves no room for a faster stage

_MARGIN_FACTOR = 1.3  # times the expected half-width of a stage's interval
_MAX_STRETCHED_OFFSET = 0.55
_MIN_FINE_RATE = 0.83  # of the crossing's rate
_MIN_LINE_RATE = 0.75  # of the crossing's rate. Below that, the scores level off.
_QUEUE_CYCLE_REQUESTS = 8.0  # divided by the spare share of saturation squared
_GENERATOR_HEADROOM = 0.8  # the share that is used of a rate at which the load generator fell behind
_COARSE_NEAR_CEILING = 0.93  # like `_NEAR_CEILING`, for the short stages
_FIRST_PASS_RATE = 0.6  # of the slowest stage's rate, where the scores do not show a rate that should pass
_LOWEST_PASS_RATE = 0.3  # of the crossing's rate, while no stage has passed
_SIMILAR_WINDOW = 0.7  # a stage is about as long as another from this share of its length
_IDLE_IN_FLIGHT = 0.1  # requests on each replica
_NO_IMPROVEMENT = 0.05

# Where a stage is placed between two rates, as a share of the way from the lower to the upper.
_PASS_PLACES = (0.3, 0.8)
_FAIL_PLACES = (0.2, 0.75)

_MIN_LINE_POINTS = 4
_PRIOR_STAGES = 3  # the weight of the stages' intervals, as a first guess of their scatter
_DEVIATIONS_PER_WIDTH = 6.5
_SHORT_STAGE_BIAS = 0.35  # a short stage misses rare long queues, so it reads low by about this many deviations
_MAX_EXTRAPOLATION = 0.25  # of the stages' span, past which the line is not trusted
_LINE_GRID_POINTS = 600


class MaxRate(msgspec.Struct):
    """The highest rate that meets every target, in requests a second, with its confidence interval."""

    value: float | None = None  # null if no rate met the targets
    low: float | None = None  # null if no rate surely met them
    high: float | None = None  # null if no rate surely missed them


class _ScoredStage(NamedTuple):
    """A latency stage with its rate, its score, and the confidence interval of that score."""

    stage: SweepStage
    rate: float
    score: float
    low: float
    high: float


class _ZeroCrossing(NamedTuple):
    """Where a line through scores crosses 0. An end of its interval is None where it lies too far from the stages."""

    value: float
    low: float | None
    high: float | None
    slope: float
    scatter: float  # the standard deviation of a stage's score


def log_excess(judgment: Judgment, figure: float | None) -> float:
    """Returns the logarithm of a figure over its limit, with the sign that is positive where the target is missed."""
    if figure is None or (not figure and not judgment.limit):
        return -math.inf
    log_ratio = math.log((figure + 1e-12) / (judgment.limit + 1e-12))
    return log_ratio if "<" in judgment.parse_target().sign else -log_ratio


class RateSearch:
    """What the latency stages show, and the rates to try next. The unloaded stage had one request per replica."""

    def __init__(
        self, stages: Sequence[SweepStage], saturation: Saturation, replicas: int, unloaded_stage: SweepStage
    ) -> None:
        self._saturation = saturation
        self._replicas = replicas
        self._unloaded_stage = unloaded_stage
        points = [_score_stage(stage) for stage in stages if not stage.generator_saturated]
        self._points = sorted(points, key=lambda point: point.rate)
        self._asymptote = 1.03 * max([saturation.value, *(point.rate for point in points)])

        # One stage that the load generator could not keep up with may have been a hiccup of this machine.
        too_fast = sorted(stage.rate or 0.0 for stage in stages if stage.generator_saturated)
        too_fast = [rate for rate in too_fast if all(rate > point.rate for point in points)]
        self.generator_limit = too_fast[0] if len(too_fast) > 1 else None
        self.ceiling = min(_MAX_LOAD * saturation.value, _GENERATOR_HEADROOM * (self.generator_limit or math.inf))

    @cached_property
    def max_rate(self) -> MaxRate:
        """The result of the search. Its value is never beyond the rates that were tried."""
        low, high = self._interval_from_verdicts()
        met = [point.rate for point in self._points if point.score <= 0]
        missed = [point.rate for point in self._points if point.score > 0]
        value = self._rate_at_score(0.0) if missed else None
        value = value or self.highest_met

        line = self._line
        if line and met and missed and not self.is_contradictory:
            value = self._unstretch(line.value)
            requests = sum(point.stage.ok for point in self._points)
            line_low = min(self._unstretch(line.low or 0.0), self._max_verified_rate(requests), max(met))
            line_high = max(self._unstretch(line.high) if line.high else math.inf, min(missed))
            if low < line_high and line_low < high:
                low = max(low, line_low)
                high = min(high, line_high)
            else:  # the line and the verdicts disagree, so the interval spans both
                low = min(low, line_low)
                high = max(high, line_high)
        if value:
            value = min(high, max(value, low))
        return MaxRate(_round_rate(value), _round_rate(low or None), _round_rate(high))

    @property
    def fails_unloaded(self) -> bool:
        """Whether a target fails even with one request at a time."""
        return bool(self._unloaded_stage.missed_alone)

    @property
    def highest_met(self) -> float | None:
        """The highest rate whose figures kept every limit, with a verdict or without."""
        return max((point.rate for point in self._points if point.score <= 0), default=None)

    def lowest_missed_above(self, rate: float) -> float | None:
        """Returns the lowest rate above this one whose figures exceeded a limit."""
        return min((point.rate for point in self._points if point.score > 0 and point.rate > rate), default=None)

    @property
    def is_contradictory(self) -> bool:
        """Whether a rate passed above one that failed."""
        verdicts = [point.stage.verdict for point in self._points]
        return Verdict.FAIL in verdicts and Verdict.PASS in verdicts[verdicts.index(Verdict.FAIL) :]

    @property
    def binding_stage(self) -> SweepStage | None:
        """The stage that shows best which target limits the rate: the slowest that missed one, or else the fastest."""
        for point in self._points:
            if point.score > 0:
                return point.stage
        return self._points[-1].stage if self._points else None

    @property
    def out_of_reach(self) -> list[Judgment]:
        """The failed targets that a lower rate would not help."""
        if not self._points or self.max_rate.value is not None:
            return []
        slowest = self._points[0].stage
        failed = [judgment for judgment in slowest.targets if judgment.verdict is Verdict.FAIL]
        if not self._has_reached_floor:
            return [judgment for judgment in failed if self._are_replies_too_long(slowest, judgment)]
        return [judgment for judgment in failed if judgment.full_name in self._unloaded_stage.missed_alone] or failed

    def next_coarse_rate(self) -> float | None:
        """Returns the next rate for a short stage, or None once the crossing is roughly known."""
        saturation = self._saturation.value
        if not self._points:
            return min(self.ceiling, _FIRST_LOAD * saturation)
        met = self.highest_met
        if met is None:
            if self._has_reached_floor:
                return None
            slowest = self._points[0]
            return slowest.rate / (4 if slowest.score > 1 or self.fails_unloaded else 2)
        if len(self._points) >= _MAX_COARSE_STAGES:
            return None
        missed = self.lowest_missed_above(met)
        if missed is None:
            return min(self.ceiling, (met + saturation) / 2) if met < _COARSE_NEAR_CEILING * self.ceiling else None
        return math.sqrt(met * missed) if missed > _BRACKET_RATIO * met else None

    def surely_failing_rate(self) -> float | None:
        """Returns a rate far above the crossing, if limits were missed but only saturation bounds the interval."""
        found = self.max_rate
        if found.value is None or (found.high or math.inf) < self.ceiling:
            return None
        if all(point.score <= 0 for point in self._points):
            return None
        saturation = self._saturation.value
        fastest = self._points[-1].rate
        rate = min(self.ceiling, max(0.4 * found.value + 0.6 * saturation, (fastest + saturation) / 2))
        return rate if rate > max(fastest, (1 + _PRECISION) * found.value) else None

    def next_fine_rate(self, seconds: float, *, can_pass: bool, is_last: bool) -> float | None:
        """Returns the rate for a stage this long, as near the crossing as a verdict is likely. None ends the search."""
        if not self._points or self.out_of_reach:
            return None
        value = self.max_rate.value
        if value is None:
            return self._points[0].rate
        low = self.max_rate.low or 0.0
        high = min(self.max_rate.high or math.inf, self.ceiling)
        if high - low < _PRECISION * value and len(self._points) >= _MIN_STAGES_TO_END:
            return None

        came_near_a_limit = any(point.score > _NEAR_MISS_SCORE for point in self._points)
        can_fail = came_near_a_limit and value < self.ceiling
        width_below = value - low
        width_above = high - value if can_fail else 0.0
        has_passed = low > 0

        # While the targets are met with ease, a faster stage tells more than one that narrows the interval from below.
        has_room_to_climb = value < _NEAR_CEILING * self.ceiling and width_below < self.ceiling - value
        if can_pass and has_passed and not can_fail and has_room_to_climb:
            return min(self.ceiling, (value + self._saturation.value) / 2)
        if not can_pass and width_above < _PRECISION * value:
            return min(value, self.ceiling)

        is_running_out = is_last or len(self._points) > _MIN_STAGES_TO_END
        needs_pass_first = is_running_out and not has_passed
        if can_pass and can_fail and not needs_pass_first:
            rate = self._rate_for_line(value)
            if rate:
                lowest_useful = max((1 - _PRECISION) * low, _MIN_FINE_RATE * value)
                return min(self.ceiling, max(rate, lowest_useful))
        if can_pass and width_below >= width_above:
            return self._rate_likely_to_pass(low, value, seconds)
        return self._rate_likely_to_fail(value, value + width_above, seconds)

    def _rate_likely_to_pass(self, low: float, value: float, seconds: float) -> float:
        """Returns a rate between the highest pass and the crossing, below any that such a stage left undecided."""
        nearest = self._nearest_point(value)
        margin = _score_margin(nearest.high - nearest.score, nearest.stage.window_s, seconds)
        rate = self._rate_at_score(-margin) or _FIRST_PASS_RATE * self._points[0].rate
        upper = min([value, *(rate for rate in self._undecided_rates(seconds) if rate > low)])
        lower = low or _LOWEST_PASS_RATE * upper
        return min(self.ceiling, _place_between(rate, lower, upper, _PASS_PLACES))

    def _rate_likely_to_fail(self, value: float, upper: float, seconds: float) -> float:
        """Returns a rate between the crossing and `upper`, above any that such a stage left undecided."""
        nearest = self._nearest_point(value)
        margin = _score_margin(nearest.score - nearest.low, nearest.stage.window_s, seconds)
        rate = self._rate_at_score(margin) or upper
        lower = max([value, *(rate for rate in self._undecided_rates(seconds) if rate < upper)])
        return _place_between(rate, lower, upper, _FAIL_PLACES)

    def _nearest_point(self, rate: float) -> _ScoredStage:
        """Returns the stage that is nearest to a rate, where a longer stage counts as nearer."""
        return min(self._points, key=lambda point: abs(point.rate - rate) / point.stage.window_s**0.5)

    def _undecided_rates(self, seconds: float) -> list[float]:
        """Returns the rates at which a stage of about this length, or longer, had no verdict."""
        return [
            point.rate
            for point in self._points
            if point.stage.verdict is Verdict.UNDECIDED and point.stage.window_s > _SIMILAR_WINDOW * seconds
        ]

    def _rate_for_line(self, value: float) -> float | None:
        """Returns a rate on the side that has had less time, far enough off to show the slope. None at a cliff."""
        near = [point for point in self._points if abs(point.score) < _NEAR_SCORE]
        if not all(_is_smooth(point) or point.high == math.inf or point.stage.queue_growing for point in near):
            return None
        if len(near) < len(self._points) / 2 - 1:
            return None
        middle = self._stretch(min(value, self._saturation.value))
        balance = sum((self._stretch(point.rate) - middle) * point.stage.window_s for point in near)
        side = -1 if balance > 0 else 1
        line = self._line
        if line is None:
            offset = abs(self._stretch(self._rate_at_score(side * 2 * _MIN_SCORE_OFFSET) or 0.0) - middle)
        else:
            offset = max(_MIN_SCORE_OFFSET, 2 * line.scatter) / line.slope
            if line.low is None and line.high:
                side = -1
            elif line.high is None and line.low:
                side = 1
        distances = [(self._stretch(point.rate) - middle) * side for point in self._points if point not in near]
        widest = min(middle / 2, _MAX_STRETCHED_OFFSET, *(0.6 * distance for distance in distances if distance > 0))
        return self._unstretch(middle + side * min(max(offset, 0.1 * middle), widest))

    def _interval_from_verdicts(self) -> tuple[float, float]:
        """Returns the highest rate that passed, or 0, and the lowest that failed. Contradictions widen the interval."""
        passes = []
        fails = []
        for point in self._points:
            planned_rate = point.stage.rate or 0.0
            if point.stage.verdict is Verdict.FAIL:
                fails.append(max(point.rate, planned_rate))
            elif point.stage.verdict is Verdict.PASS:
                passes.append(min(point.rate, planned_rate, self._max_verified_rate(point.stage.ok)))
        low = max((rate for rate in passes if rate < min(fails, default=math.inf)), default=0.0)
        high = min([self._saturation.high, *(rate for rate in fails if rate > max(passes, default=0))])
        return low, max([high, *passes])

    def _max_verified_rate(self, requests: int) -> float:
        """Returns the highest rate whose longest queues would have shown in this many requests."""
        spare_share = math.sqrt(_QUEUE_CYCLE_REQUESTS / max(1, requests))
        return self._saturation.assumed_capacity * max(0.0, 1 - spare_share)

    @cached_property
    def _line(self) -> _ZeroCrossing | None:
        """The line through the stages that are near the limit, and long enough to have passed."""
        lowest_rate = _MIN_LINE_RATE * (self._rate_at_score(0.0) or 0.0)
        near = [point for point in self._points if abs(point.score) < _NEAR_SCORE and point.rate >= lowest_rate]
        rows = [
            (self._stretch(point.rate), point.score, point.stage.window_s, point.high - point.low)
            for point in near
            if point.high - point.low < math.inf and _is_smooth(point)
        ]
        loads, scores, seconds, widths = np.array(rows).reshape(-1, 4).T
        return _fit_zero_crossing(loads, scores, seconds, widths)

    def _stretch(self, rate: float) -> float:
        """Returns a rate on a scale that stretches towards saturation, as a queue's delay does."""
        return -math.log1p(-rate / self._asymptote)

    def _unstretch(self, stretched: float) -> float:
        return -self._asymptote * math.expm1(-stretched)

    @property
    def _has_reached_floor(self) -> bool:
        """Whether a lower rate would not improve the score.

        A tail can stay level over a wide range of rates, and then drop. So only an idle server shows its floor.
        """
        slowest, *others = self._points
        targets = slowest.stage.targets
        missed = {judgment.full_name for judgment in targets if log_excess(judgment, judgment.measured) > 0}
        if missed & set(self._unloaded_stage.missed_alone) and slowest.rate < _LIGHT_LOAD * self._saturation.value:
            return True
        is_idle = slowest.rate * slowest.stage.latency_s < _IDLE_IN_FLIGHT * self._replicas
        faster = next((point for point in others if point.rate > 1.5 * slowest.rate), None)
        return is_idle and faster is not None and faster.score - slowest.score < _NO_IMPROVEMENT * slowest.score

    def _are_replies_too_long(self, stage: SweepStage, judgment: Judgment) -> bool:
        """Returns whether an e2e target would fail even with a TTFT of 0 and an idle server's TPOT."""
        target = judgment.parse_target()
        idle_tpot_ms = self._unloaded_stage.pace.token_ms
        if target.metric != "e2e" or target.scope or stage.failed or not (idle_tpot_ms and stage.latency_ms):
            return False
        max_ttft_ms = stage.latency_ms["ttft"].max
        max_tpot_ms = stage.latency_ms["tpot"].max
        if max_ttft_ms is None or not max_tpot_ms or judgment.low is None:
            return False
        return (judgment.low - max_ttft_ms) * min(1.0, idle_tpot_ms / max_tpot_ms) > target.limit

    def _rate_at_score(self, score: float) -> float | None:
        """Returns the rate at which a rising curve through all stages has this score, or None if all are above it."""
        points = self._points
        if not points:
            return None
        weights = [point.stage.ok + point.stage.failed + 1 for point in points]
        scores = isotonic_regression([point.score for point in points], weights=weights).x.tolist()
        rates = [point.rate for point in points]
        if self._saturation.reached and rates[-1] < self._saturation.value:
            scores.append(_MAX_SCORE)
            rates.append(self._saturation.value)
        after = bisect.bisect_right(scores, score)
        if not after:
            return None
        around = slice(after - 1, after + 1)
        stretched = [self._stretch(rate) for rate in rates[around]]
        return self._unstretch(float(np.interp(score, scores[around], stretched)))


def _place_between(rate: float, lower: float, upper: float, places: tuple[float, float]) -> float:
    """Returns the rate, moved if need be into the part between `lower` and `upper` that `places` allows."""
    first, last = (lower + place * (upper - lower) for place in places)
    return float(np.clip(rate, first, last))


def _score_stage(stage: SweepStage) -> _ScoredStage:
    """Scores a stage by its worst target, at the rate that was really sent, which chance moves off the planned one."""
    score = low = high = -math.inf
    for judgment in stage.targets:
        ends = (log_excess(judgment, judgment.low), log_excess(judgment, judgment.high))
        score = max(score, log_excess(judgment, judgment.measured))
        low = max(low, min(ends))
        high = max(high, *ends)
    if score <= 0 and (stage.queue_growing or not stage.ok or stage.verdict is Verdict.FAIL):
        score = _FAILED_SCORE
    rate = stage.sent_rps if stage.ok + stage.failed >= _MIN_REQUESTS_FOR_SENT_RATE else stage.rate or 0.0
    score = float(np.clip(score, -_MAX_SCORE, _MAX_SCORE))
    return _ScoredStage(stage=stage, rate=rate, score=score, low=max(low, -2 * _MAX_SCORE), high=high)


def _is_smooth(point: _ScoredStage) -> bool:
    """Returns whether only latencies are in question. Failures come suddenly, so a line says nothing about them."""
    others = [judgment for judgment in point.stage.targets if judgment.parse_target().metric not in LATENCIES]
    return not point.stage.queue_growing and all(judgment.verdict is Verdict.PASS for judgment in others)


def _score_margin(half_width: float, window_s: float, seconds: float) -> float:
    """Returns how far from 0 a score must be for a verdict in `seconds`, from the interval of a stage of `window_s`."""
    margin = _MARGIN_FACTOR * half_width * math.sqrt(window_s / seconds)
    return margin if margin < _MAX_SCORE else _DEFAULT_MARGIN


def _fit_zero_crossing(loads: Floats, scores: Floats, seconds: Floats, widths: Floats) -> _ZeroCrossing | None:
    """Fits a line to the scores by weighted least squares. `widths` are those of the scores' confidence intervals."""
    if len(loads) < _MIN_LINE_POINTS or not np.ptp(loads):
        return None
    weights = seconds / seconds.mean()
    mean_load = float(np.average(loads, weights=weights))
    mean_score = float(np.average(scores, weights=weights))
    leverage = float(weights @ (loads - mean_load) ** 2)
    slope = float(weights @ ((loads - mean_load) * scores)) / leverage
    if slope <= 0:
        return None
    residuals = scores - mean_score - slope * (loads - mean_load)
    prior_scatter = float(np.median(widths * np.sqrt(weights))) / _DEVIATIONS_PER_WIDTH
    freedom = len(loads) - 2 + _PRIOR_STAGES
    scatter = math.sqrt((float(weights @ residuals**2) + _PRIOR_STAGES * prior_scatter**2) / freedom)

    beyond = _MAX_EXTRAPOLATION * float(np.ptp(loads))
    grid = np.linspace(loads.min() - beyond, loads.max() + beyond, _LINE_GRID_POINTS)
    line = mean_score + _SHORT_STAGE_BIAS * scatter + slope * (grid - mean_load)
    if not line[0] < 0 < line[-1]:
        return None
    error = scatter * np.sqrt(1 / len(loads) + (grid - mean_load) ** 2 / leverage + (_SHORT_STAGE_BIAS / 2) ** 2)
    margin = float(special.stdtrit(freedom, 0.975)) * error
    surely_met = grid[line + margin < 0]
    surely_missed = grid[line - _SHORT_STAGE_BIAS * scatter - margin > 0]
    return _ZeroCrossing(
        value=float(np.interp(0, line, grid)),
        low=float(surely_met[-1]) if len(surely_met) else None,
        high=float(surely_missed[0]) if len(surely_missed) else None,
        slope=slope,
        scatter=scatter,
    )


def _round_rate(rate: float | None) -> float | None:
    if rate is None or rate == math.inf:
        return None
    return float(f"{rate:.6g}")
