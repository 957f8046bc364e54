"""The ratio of a figure in two runs, with an interval.

Each run is cut into ten consecutive sections, or comes in blocks, and the sections are paired in order. Whatever the
two share (the same arrivals and lengths, the shape of the load, a slow minute in a live comparison) then cancels.
The interval is Student's t on how far the pairs' ratios lie from that of the whole runs.
benchmarks/comparison_power.py measures its false alarms and its power.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.judge.intervals import Interval
from trilemma.judge.needs import fewest_for_percentile
from trilemma.judge.statistics import Ordered, Series, percentile, rank, trimmed_mean
from trilemma.records.table import Floats

SECTIONS, FEWEST_VALUES = 10, 20
_MOST_CORRELATION, _UNSEEN_CORRELATION = 0.7, 0.2  # so few sections understate their own


class Estimate(NamedTuple):
    """`away` is how far each section lies from the value, as a share of it. None if there is too little data."""

    value: float
    away: Floats | None = None


def sections_of(blocks: Sequence[Series]) -> list[Series]:
    return list(blocks) if len(blocks) > 1 else np.array_split(blocks[0], SECTIONS)


def percentile_estimate(sections: Sequence[Series], ordered: Ordered, share: float) -> Estimate:
    value, fewest = percentile(ordered, share), max(FEWEST_VALUES, fewest_for_percentile(share))
    if len(ordered) < fewest or not all(map(len, sections)) or value <= 0:
        return Estimate(value)
    own = np.array([np.partition(part, k := rank(len(part), share) - 1)[k] for part in sections], np.float64)
    return Estimate(value, np.log(np.maximum(own / value, 1e-3)))


def mean_estimate(sections: Sequence[Series], ordered: Ordered, share: float = 1.0) -> Estimate:
    value, cap = trimmed_mean(ordered, share), percentile(ordered, share)
    if len(ordered) < FEWEST_VALUES or not all(map(len, sections)) or value <= 0:
        return Estimate(value)
    sums = np.array([np.minimum(part, cap, dtype=np.float64).sum() for part in sections])
    counts = np.array([len(part) for part in sections])
    return Estimate(value, (sums - counts * sums.sum() / counts.sum()) / counts.mean() / share / value)


def rate_estimate(slices: Floats, requests: int) -> Estimate:
    value = float(slices.mean())
    return Estimate(value, slices / value - 1 if value > 0 and requests >= FEWEST_VALUES else None)


def ratio_interval(first: Estimate, second: Estimate, tail: float) -> Interval:
    assert first.away is not None and second.away is not None
    count, away = len(first.away), second.away - first.away
    error = math.sqrt(float(away @ away) / count / (count - 1))
    # Near saturation one busy period outlasts a section, and neighbours then say much the same.
    centred = away - away.mean()
    seen = float(centred[1:] @ centred[:-1]) / (float(centred @ centred) or 1)
    alike = min(_MOST_CORRELATION, max(0.0, seen + _UNSEEN_CORRELATION))
    reach = min(50.0, float(special.stdtrit(count - 1, 1 - tail)) * error * math.sqrt((1 + alike) / (1 - alike)))
    ratio = second.value / first.value
    return Interval(ratio, ratio / math.exp(reach), ratio * math.exp(reach))


def share_ratio(one: Interval, other: Interval) -> Interval:
    """Of two independent shares, from the interval of each. At least one must be above 0."""
    if not one.value or not other.value:
        return Interval(
            math.inf if other.value else 0.0, other.low / one.high, other.high / one.low if one.low else math.inf
        )
    down = math.hypot(math.log(other.value / max(other.low, 1e-300)), math.log(one.high / one.value))
    up = math.hypot(math.log(other.high / other.value), math.log(one.value / max(one.low, 1e-300)))
    ratio = other.value / one.value
    return Interval(ratio, ratio / math.exp(min(down, 50)), ratio * math.exp(min(up, 50)))


def paired_ratio(first: Floats, second: Floats, tail: float) -> Interval:
    """Of scores on the same cases, by Bonett and Price's interval: only the cases that changed are evidence."""
    before, after = float(first.sum()), float(second.sum())
    error = math.sqrt((float((second - first) @ (second - first)) + 2) / (before + 1) / (after + 1))
    centre, reach = (after + 1) / (before + 1), math.exp(float(special.ndtri(1 - tail)) * error)
    ratio = after / before if before else math.inf if after else 1.0
    return Interval(ratio, min(ratio, centre / reach), max(ratio, centre * reach))
