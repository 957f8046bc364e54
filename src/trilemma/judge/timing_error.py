"""Widens an interval by what the generator's own delays may have done to the figure.

A record bounds those delays. An event that was read late truly came earlier, by at most its blur. A request that left
late would have been answered later, counted from when it was due, by at most its lag. It also crowded the requests
just after it, so those may have waited longer than they would have.
"""

import math
from typing import NamedTuple

import numpy as np

from trilemma.judge.intervals import Interval
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.statistics import Ordered
from trilemma.judge.targets import LATENCIES, PER_SECOND, Statistic, Target
from trilemma.records.table import Floats

_CUTS = 24
_EQUAL = 1e-6
_DEVIATIONS = 3
_TOLERATED_FLIPS = 0.01


class _Errors(NamedTuple):
    """For each request, `counts` of its values may each be off by up to `sizes_ms`, in one direction."""

    sizes_ms: Floats
    counts: Floats


def with_timing_error(interval: Interval, sample: Sample, target: Target) -> Interval:
    if target.unit is PER_SECOND:
        return _of_throughput(interval, sample)
    if target.metric not in LATENCIES or not len(ordered := sample.ordered(target.metric)):
        return interval
    too_long, too_short = _errors(sample, target.metric)
    if target.statistic is Statistic.MEAN:
        kept = len(ordered) * target.share
        low = interval.low - float(too_long.sizes_ms @ too_long.counts) / kept
        high = interval.high + float(too_short.sizes_ms @ too_short.counts) / kept
    else:
        scale = scale_of(target.metric)
        low = _moved(interval.low, ordered, scale, target.share, too_long, -1)
        high = _moved(interval.high, ordered, scale, target.share, too_short, 1)
    return interval.joined(max(0.0, low), high)


def latency_bounds_ms(sample: Sample, metric: str) -> tuple[Floats, Floats]:
    """The least and the most that each request's figure can truly have been, in the order of the table's rows."""
    too_long_ms, too_short_ms = _sizes_ms(sample, metric)
    latencies_ms = sample.per_request(metric)
    return latencies_ms - too_long_ms, latencies_ms + too_short_ms


def blurs_the_limit(sample: Sample, target: Target) -> bool:
    """Whether the generator's delays could put more than a few requests on the other side of a latency limit."""
    least_ms, most_ms = latency_bounds_ms(sample, target.metric)
    flipped = sample.ok & (least_ms < target.limit) & (most_ms > target.limit)
    return bool(flipped.sum() > _TOLERATED_FLIPS * sample.ok.sum())


def _errors(sample: Sample, metric: str) -> tuple[_Errors, _Errors]:
    """By how much the measured successes' values may be too long, and by how much too short."""
    rows = sample.ok & ~np.isnan(sample.per_request(metric))
    too_long_ms, too_short_ms = _sizes_ms(sample, metric)
    counts = np.ones(int(rows.sum()))
    if metric == "itl":  # a late event lengthens the gap before it, and shortens the one after
        counts = np.fmin(sample.table["blurred_events"], sample.table["gap_count"])[rows]
    return _Errors(too_long_ms[rows], counts), _Errors(too_short_ms[rows], counts)


def _sizes_ms(sample: Sample, metric: str) -> tuple[Floats, Floats]:
    table = sample.table
    blur_ms = table["blur_ms"]
    if metric == "itl":
        return blur_ms, blur_ms
    if metric == "tpot":
        gaps = np.fmax(1, table["gap_count"])
        return blur_ms / gaps, np.minimum(blur_ms, table["ttft_blur_ms"]) / gaps
    read_late_ms = table["ttft_blur_ms"]
    if metric != "ttft":
        read_late_ms = np.maximum(read_late_ms, blur_ms)
    return read_late_ms + _crowding_ms(sample), table["send_lag_ms"]


def _crowding_ms(sample: Sample) -> Floats:
    """A pause's requests leave together, and the backlog that they make lasts about as long as the pause did."""
    starts_ms = sample.table["start_s"] * 1000
    lags_ms = sample.table["send_lag_ms"]
    if not lags_ms.any() or np.isnan(starts_ms).any():
        return lags_ms
    crowding_ms: Floats = np.maximum.accumulate(starts_ms + lags_ms) - starts_ms
    return crowding_ms


def _moved(end_ms: float, ordered: Ordered, scale: float, share: float, errors: _Errors, direction: int) -> float:
    """The furthest that the errors can move a percentile at this end of its interval.

    For any size, the errors up to it move the percentile by at most that size, and each larger one by at most one
    rank. Every such cut gives a bound, so the best of them holds.
    """
    largest_ms = float(errors.sizes_ms[errors.counts > 0].max(initial=0.0))
    if not largest_ms or math.isinf(end_ms):
        return end_ms
    position = _position_of(end_ms / scale, ordered, share, direction)
    shift_ms = largest_ms
    for cut_ms in (0.0, *(largest_ms / 2 ** np.arange(0.5, _CUTS / 2, 0.5))):
        reached = position + direction * int(errors.counts[errors.sizes_ms > cut_ms].sum())
        if 0 <= reached < len(ordered):
            by_rank_ms = max(0.0, direction * (float(ordered[reached]) * scale - end_ms))
            shift_ms = min(shift_ms, by_rank_ms + cut_ms)
    return end_ms + direction * shift_ms


def _position_of(end: float, ordered: Ordered, share: float, direction: int) -> int:
    """Where an interval's end lies among the values. Among equal ones, it is where the order statistic would be."""
    count = len(ordered)
    first = int(ordered.searchsorted(np.float32(end * (1 - _EQUAL))))
    last = int(ordered.searchsorted(np.float32(end * (1 + _EQUAL)))) - 1
    if last < first:
        return last if direction > 0 else first
    expected = round(count * share + direction * (_DEVIATIONS * math.sqrt(count * share * (1 - share)) + 1))
    return min(last, max(first, expected))


def _of_throughput(interval: Interval, sample: Sample) -> Interval:
    """A closed loop's clients stand idle while the generator is late, so the server could have done that much more."""
    table = sample.table
    lives_ms = float(table["e2e_ms"][sample.sent].sum())
    if not sample.manifest.settings.get("concurrency") or not lives_ms:
        return interval
    idle_ms = float((table["send_lag_ms"] + np.maximum(table["blur_ms"], table["ttft_blur_ms"]))[sample.sent].sum())
    return interval.joined(interval.value, interval.high * (1 + idle_ms / lives_ms))
