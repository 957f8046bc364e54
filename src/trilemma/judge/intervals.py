"""95% intervals for values that are correlated in time, as latencies under load are.

A series is in the order in which its requests started. Each interval is the union of up to three:

1. The interval for independent values. It alone knows when there are too few values for a tail.
2. Sectioning: the same statistic in ten consecutive parts, and Student's t on their logarithms.
3. An allowance for correlation. A run that happened to miss the rare long busy periods looks both fast and
   steady, which fools 2. Its values still follow each other, and that is measured on the whole series,
   which is far more stable than anything measured in the tail. A percentile whose tail is a wait for a slot gets
   the bounds of `steady_bounds` in its place.

`tail` is the chance that the truth lies beyond either end. The allowance's constants were chosen on simulated
queues; benchmarks/interval_coverage.py measures the result.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from trilemma.judge.needs import FEWEST, TAIL
from trilemma.judge.statistics import Ordered, Series, percentile, rank, trimmed_mean

_SECTIONS = 10
_PERCENTILE_ALLOWANCE, _MEAN_ALLOWANCE = 1.95, 3.0
_DOWNWARD = 0.7  # queues err on the low side, so the allowance reaches less far down than up
_LARGEST_BURST = 10


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Interval":
        return Interval(self.value * factor, self.low * factor, self.high * factor)

    def joined(self, low: float, high: float) -> "Interval":
        return Interval(self.value, min(self.low, low), max(self.high, high))


def percentile_interval(
    series: Series,
    ordered: Ordered,
    share: float,
    failed: NDArray[np.bool_],
    tail: float = TAIL,
    *,
    allowance: bool = True,
) -> Interval:
    """`failed` has a flag for each request. Each failure adds one infinite value to those in `series`."""
    count = len(ordered) + (failures := int(failed.sum()))

    def at_rank(position: int) -> float:
        return 0.0 if position < 1 else math.inf if position > len(ordered) else float(ordered[position - 1])

    lowest, highest = (_binomial_quantile(chance, count, share) for chance in (tail, 1 - tail))
    interval = Interval(at_rank(rank(count, share)), at_rank(lowest), at_rank(highest + 1))
    if len(series) >= FEWEST and math.isfinite(interval.value):
        among_successes = min(share * count / len(ordered), 1 - 0.5 / len(ordered))
        interval = interval.joined(*_sectioned_percentile(series, among_successes, interval.value, tail))
        if allowance:
            interval = interval.joined(*_percentile_allowance(series, ordered, among_successes, interval.value, tail))
    if failures and len(ordered):
        _, fewest, most = share_interval(failed, tail).scaled(len(failed) / count)
        if most >= 1 - share:
            interval = interval.joined(math.inf, math.inf)
        if fewest < 1 - share and math.isinf(interval.value):
            interval = interval.joined(percentile(ordered, share / (1 - fewest)), 0.0)
    return interval if len(failed) >= FEWEST else interval.joined(math.inf, math.inf)


def mean_interval(series: Series, ordered: Ordered, share: float = 1.0, tail: float = TAIL) -> Interval:
    """Of the mean of the lowest `share`. That varies as the mean of the values capped at the percentile does."""
    count, value, cap = len(series), trimmed_mean(ordered, share), percentile(ordered, share)
    if count < 3:
        return Interval(value, 0.0, math.inf)
    centre = (value * rank(count, share) + cap * (count - rank(count, share))) / count

    def deviations(part: Series) -> NDArray[np.float64]:
        return (np.minimum(part, cap, dtype=np.float64) - centre) / share

    parts = np.array_split(series, _batches(count))
    moments = np.array([(d.mean(), d @ d, (d * d) @ d) for d in map(deviations, parts)])
    variance = float(moments[:, 1].sum()) / (count - 1)
    if variance <= (1e-12 * value) ** 2:
        return Interval(value, value, value if count >= FEWEST else math.inf)
    error, t = math.sqrt(variance / count), _student(count - 1, tail)
    lean = float(moments[:, 2].sum()) / count / variance**1.5 * (2 * t * t + 1) / (6 * math.sqrt(count))  # Johnson
    interval = Interval(value, max(0.0, value - (t - min(0.0, lean)) * error), value + (t + max(0.0, lean)) * error)
    if count < FEWEST:
        return interval.joined(math.inf, math.inf)
    sections = [value + float(deviations(part).mean()) for part in np.array_split(series, _SECTIONS)]
    excess = _inflation(moments[:, 0], count, variance) - 1
    allowance = _MEAN_ALLOWANCE * _student(len(parts) - 1, tail) * error * math.sqrt(excess)
    return interval.joined(*_sectioned(value, sections, tail)).joined(*_allowed(value, allowance))


def share_interval(flags: NDArray[np.bool_], tail: float = TAIL) -> Interval:
    """The exact interval, on as many independent requests as the flags' clustering is worth.

    Downward, a burst counts as at least one failure for every ten in it: an outage that was seen is evidence.
    """
    count, value = len(flags), float(flags.mean())
    effect = 1.0
    if count >= FEWEST and 0 < value < 1:
        means = np.array([part.mean() for part in np.array_split(flags, max(_SECTIONS, _batches(count)))])
        effect = _inflation(means, count, value * (1 - value))
    downward, upward = count / min(effect, _LARGEST_BURST), count / effect
    low, high = exact_share(downward * value, downward, tail).low, exact_share(upward * value, upward, tail).high
    return Interval(value, low, high)


def exact_share(hits: float, count: float, tail: float = TAIL) -> Interval:
    """Clopper and Pearson's interval, for independent trials."""
    low = special.betaincinv(hits, count - hits + 1, tail) if hits else 0.0
    high = special.betaincinv(hits + 1, count - hits, 1 - tail) if hits < count else 1.0
    return Interval(hits / count, float(low), float(high))


def rate_interval(slices: Series, tail: float = TAIL) -> Interval:
    """Of a rate, from its value in equal slices of time."""
    value = float(slices.mean())
    reach = _student(len(slices) - 1, tail) * float(slices.std(ddof=1)) / math.sqrt(len(slices))
    return Interval(value, max(0.0, value - reach), value + reach)


def _sectioned_percentile(series: Series, share: float, value: float, tail: float) -> tuple[float, float]:
    count = len(series)
    sections = [float(np.partition(p, k := rank(len(p), share) - 1)[k]) for p in np.array_split(series, _SECTIONS)]
    # A section too short to hold the percentile gives its maximum, which lies low: take only their scatter.
    short = count / _SECTIONS * (1 - share) < 1
    return _sectioned(value, sections, tail, about_their_mean=short)


def _percentile_allowance(
    series: Series, ordered: Ordered, share: float, value: float, tail: float
) -> tuple[float, float]:
    count = len(series)
    grid = ordered[(np.arange(0.5, 200) * len(ordered) / 200).astype(np.int64)]
    ranks = np.searchsorted(grid, grid) / len(grid)
    parts = np.array_split(series, _batches(count))
    means = np.array([np.searchsorted(np.sort(part), grid, side="right").mean() / len(part) for part in parts])
    excess = _inflation(means, count, float(ranks.var())) - 1

    # How fast the distribution falls off, taken as exponential.
    if share > 0.7:
        scale = (value - percentile(ordered, 0.5)) / math.log(0.5 / (1 - share))
    else:
        scale = (percentile(ordered, 0.75) - percentile(ordered, 0.25)) / math.log(3)
    error = scale * math.sqrt(excess * share / (count * (1 - share)))
    return _allowed(value, _PERCENTILE_ALLOWANCE * _student(len(parts) - 1, tail) * error)


def _sectioned(
    value: float, sections: list[float], tail: float, *, about_their_mean: bool = False
) -> tuple[float, float]:
    figures = np.array(sections)
    positive = value > 0 and bool(figures.min() > value / 1000)
    away = np.log(figures / value) if positive else figures - value
    away -= away.mean() * about_their_mean
    reach = _student(len(away) - 1, tail) * math.sqrt(float(away @ away) / (len(away) - 1) / len(away))
    return (value / math.exp(reach), value * math.exp(reach)) if positive else (max(0.0, value - reach), value + reach)


def _allowed(value: float, allowance: float) -> tuple[float, float]:
    return value * math.exp(-_DOWNWARD * allowance / value) if value else 0.0, value + allowance


def _inflation(batch_means: NDArray[np.float64], count: int, variance: float) -> float:
    """How many values are worth one independent value."""
    return max(1.0, float(batch_means.var(ddof=1)) * count / len(batch_means) / variance) if variance else 1.0


def _batches(count: int) -> int:
    return min(40, max(4, count // 50), count)


def _student(freedom: int, tail: float) -> float:
    return float(special.stdtrit(freedom, 1 - tail))


def _binomial_quantile(probability: float, count: int, share: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        below = special.betainc(count - middle, middle + 1, 1 - share)
        low, high = (low, middle) if below >= probability else (middle + 1, high)
    return low
