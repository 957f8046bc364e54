"""Percentiles and trimmed means, with 95% confidence intervals for autocorrelated data such as latencies under load.

The q-th percentile of n values is the order statistic at rank ceil(q n), so it is always a value that was seen. The
trimmed mean at q is the mean of the values up to that rank.

A series is in the order in which its requests started, and is assumed to be stationary. An interval for a percentile
or a mean is the union of up to three:

1. The interval for independent values: binomial order statistics for a percentile, and Student's t with Johnson's
   correction for skew for a mean. It alone knows when there are too few values for a tail.
2. Sectioning: the same statistic in ten consecutive sections, and Student's t on their logarithms.
3. An allowance for autocorrelation. A run that happened to miss the rare long busy periods looks both fast and steady,
   which fools 2. Batch means over the whole series give the variance inflation factor, which is far more stable than
   anything measured in the tail. A percentile whose tail is a wait for a slot gets the bounds of `steady_state`
   in its place.

A share has the Clopper-Pearson interval on its effective sample size, and a rate has Student's t over slices of time.

`tail` is the probability that the truth lies beyond one end. The allowance's constants were chosen on simulated
queues, and benchmarks/interval_coverage.py measures the coverage that results.
"""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy import special

from trilemma.analysis.verdict import MIN_SAMPLE_SIZE, TAIL_PROBABILITY
from trilemma.bisection import bisect_integers

Series = NDArray[np.floating[Any]]
PERCENTILES: dict[str, float] = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p999": 0.999}
TRIMMED_MEANS: dict[str, float] = {"tm50": 0.5, "tm90": 0.9, "tm99": 0.99}
SECTIONS = 10

_PERCENTILE_ALLOWANCE = 1.95
_MEAN_ALLOWANCE = 3.0
_DOWNWARD_ALLOWANCE = 0.7  # queues err on the low side, so the allowance reaches less far down than up
_MAX_DOWNWARD_INFLATION = 10
_RANK_GRID_POINTS = 200


class Distribution(msgspec.Struct):
    """The statistics of one metric, in the unit of its key. The percentile q of n values is at rank ceil(q x n)."""

    count: int | None = 0  # the number of values; null where another tool's summary does not say
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    p999: float | None = None  # the percentile 99.9
    max: float | None = None
    tm50: float | None = None  # a trimmed mean: the mean of the lowest 50%
    tm90: float | None = None  # the mean of the lowest 90%
    tm99: float | None = None  # the mean of the lowest 99%


class CountedValues:
    """Sorted values that each occur many times. It reads like a sorted array, without the memory of one."""

    def __init__(self, values: NDArray[np.float32], counts: NDArray[np.int64]) -> None:
        # Positive floats are in the order of their bits, and one sort of pairs is far quicker than an argsort.
        pairs = np.sort(values.view(np.int32).astype(np.int64) << 32 | counts)
        self._values = (pairs >> 32).astype(np.int32).view(np.float32)
        self._counts = pairs & 0xFFFFFFFF
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, positions: Any) -> Any:
        return self._values[np.searchsorted(self._ends, positions % len(self), side="right")]

    def searchsorted(self, value: Any) -> int:
        """Returns how many values are below this one."""
        distinct_below = int(self._values.searchsorted(value))
        return int(self._ends[distinct_below - 1]) if distinct_below else 0

    def sum_of_lowest(self, count: int) -> float:
        """Returns the sum of the `count` lowest values."""
        last = int(np.searchsorted(self._ends, count))
        total = np.einsum("i,i", self._values[: last + 1], self._counts[: last + 1], dtype=np.float64)
        return float(total - float(self._values[last]) * (self._ends[last] - count))


SortedValues = Series | CountedValues


class Interval(NamedTuple):
    """An estimate with the ends of its confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def exact(cls, value: float) -> "Interval":
        """Returns an interval of no width."""
        return cls(float(value), float(value), float(value))

    def scaled(self, factor: float) -> "Interval":
        """Returns the interval multiplied by a factor."""
        return Interval(self.value * factor, self.low * factor, self.high * factor)

    def shifted(self, offset: float) -> "Interval":
        """Returns the interval with a constant added."""
        return Interval(self.value + offset, self.low + offset, self.high + offset)

    def extended(self, low: float = math.inf, high: float = -math.inf) -> "Interval":
        """Returns the interval extended down to `low` and up to `high`. It never narrows."""
        return Interval(self.value, min(self.low, low), max(self.high, high))


def rank(count: int, share: float) -> int:
    """Returns the rank of a percentile among `count` values, counted from 1."""
    return max(1, math.ceil(round(count * share, 6)))  # without rounding, 0.07 * 100 is a hair above 7


def percentile(ordered: SortedValues, share: float) -> float:
    """Returns a percentile of sorted values."""
    return float(ordered[rank(len(ordered), share) - 1])


def unsorted_percentile(values: Series, share: float) -> float:
    """Returns a percentile of values in any order."""
    position = rank(len(values), share) - 1
    return float(np.partition(values, position)[position])


def trimmed_mean(ordered: SortedValues, share: float) -> float:
    """Returns the mean of the lowest `share` of sorted values."""
    count = rank(len(ordered), share)
    if isinstance(ordered, CountedValues):
        return ordered.sum_of_lowest(count) / count
    return float(ordered[:count].mean(dtype=np.float64))


def describe_sorted(ordered: SortedValues, scale: float = 1.0, digits: int = 6) -> Distribution:
    """Returns the statistics of sorted values, multiplied by `scale` and rounded to `digits` decimals."""
    if not len(ordered):
        return Distribution()
    figures = {name: percentile(ordered, share) for name, share in PERCENTILES.items()}
    figures["max"] = percentile(ordered, 1.0)
    figures |= {name: trimmed_mean(ordered, share) for name, share in TRIMMED_MEANS.items()}
    figures["mean"] = trimmed_mean(ordered, 1.0)
    return Distribution(len(ordered), **{name: round(value * scale, digits) for name, value in figures.items()})


def describe_column(values: Series) -> Distribution:
    """Returns the statistics of values in any order, leaving out each NaN."""
    return describe_sorted(np.sort(values[~np.isnan(values)]))


def t_quantile(degrees_of_freedom: float, tail: float) -> float:
    """Returns the value that Student's t exceeds with probability `tail`."""
    return float(special.stdtrit(degrees_of_freedom, 1 - tail))


def normal_quantile(tail: float) -> float:
    """Returns the value that a standard normal variable exceeds with probability `tail`."""
    return float(special.ndtri(1 - tail))


def percentile_interval(
    series: Series,
    ordered: SortedValues,
    share: float,
    failed: NDArray[np.bool_],
    tail: float = TAIL_PROBABILITY,
    *,
    allow_for_busy_periods: bool = True,
) -> Interval:
    """Returns a percentile with its interval. `failed` marks each request, and a failure counts as an infinite value.

    Without `allow_for_busy_periods`, the caller must bound the busy periods that the run missed.
    """
    failures = int(failed.sum())
    count = len(ordered) + failures

    def order_statistic(position: int) -> float:
        if position < 1:
            return 0.0
        return float(ordered[position - 1]) if position <= len(ordered) else math.inf

    interval = Interval(
        value=order_statistic(rank(count, share)),
        low=order_statistic(_binomial_quantile(tail, count, share)),
        high=order_statistic(_binomial_quantile(1 - tail, count, share) + 1),
    )
    if len(series) >= MIN_SAMPLE_SIZE and math.isfinite(interval.value):
        share_of_successes = min(share * count / len(ordered), 1 - 0.5 / len(ordered))
        interval = interval.extended(*_sectioned_percentile(series, share_of_successes, interval.value, tail))
        if allow_for_busy_periods:
            bounds = _percentile_allowance(series, ordered, share_of_successes, interval.value, tail)
            interval = interval.extended(*bounds)
    if failures and len(ordered):
        # Failures come in bursts, so their true share may lie on the other side of the percentile.
        failure_share = share_interval(failed, tail).scaled(len(failed) / count)
        if failure_share.high >= 1 - share:
            interval = interval.extended(high=math.inf)
        if failure_share.low < 1 - share and math.isinf(interval.value):
            interval = interval.extended(low=percentile(ordered, share / (1 - failure_share.low)))
    if len(failed) < MIN_SAMPLE_SIZE:
        return interval.extended(high=math.inf)
    return interval


def mean_interval(
    series: Series, ordered: SortedValues, share: float = 1.0, tail: float = TAIL_PROBABILITY
) -> Interval:
    """Returns the mean of the lowest `share` with its interval. Its variance is that of the winsorized values."""
    count = len(series)
    value = trimmed_mean(ordered, share)
    if count < 3:
        return Interval(value, 0.0, math.inf)
    cap = percentile(ordered, share)
    kept = rank(count, share)
    winsorized_mean = (value * kept + cap * (count - kept)) / count

    def deviations(part: Series) -> NDArray[np.float64]:
        return (np.minimum(part, cap, dtype=np.float64) - winsorized_mean) / share

    batches = np.array_split(series, _batch_count(count))
    moments = np.array([(batch.mean(), batch @ batch, (batch * batch) @ batch) for batch in map(deviations, batches)])
    batch_means, squares, cubes = moments.T
    variance = float(squares.sum()) / (count - 1)
    if variance <= (1e-12 * value) ** 2:
        return Interval(value, value, value if count >= MIN_SAMPLE_SIZE else math.inf)

    standard_error = math.sqrt(variance / count)
    t = t_quantile(count - 1, tail)
    skewness = float(cubes.sum()) / count / variance**1.5
    johnson_shift = skewness * (2 * t * t + 1) / (6 * math.sqrt(count))
    low = value - (t - min(0.0, johnson_shift)) * standard_error
    high = value + (t + max(0.0, johnson_shift)) * standard_error
    interval = Interval(value, max(0.0, low), high)
    if count < MIN_SAMPLE_SIZE:
        return interval.extended(high=math.inf)

    section_means = [value + float(deviations(section).mean()) for section in np.array_split(series, SECTIONS)]
    interval = interval.extended(*_sectioning_bounds(value, section_means, tail))
    excess_variance = _variance_inflation(batch_means, count, variance) - 1
    allowance = _MEAN_ALLOWANCE * t_quantile(len(batches) - 1, tail) * standard_error * math.sqrt(excess_variance)
    return interval.extended(*_allowance_bounds(value, allowance))


def share_interval(flags: NDArray[np.bool_], tail: float = TAIL_PROBABILITY) -> Interval:
    """Returns the share of true flags, with the Clopper-Pearson interval on their effective sample size.

    At the low end, a burst counts as at least one failure for every ten in it, since an outage that was seen is
    evidence.
    """
    count = len(flags)
    value = float(flags.mean())
    inflation = 1.0
    if count >= MIN_SAMPLE_SIZE and 0 < value < 1:
        batches = np.array_split(flags, max(SECTIONS, _batch_count(count)))
        batch_means = np.array([batch.mean() for batch in batches])
        inflation = _variance_inflation(batch_means, count, value * (1 - value))
    size_for_low = count / min(inflation, _MAX_DOWNWARD_INFLATION)
    size_for_high = count / inflation
    low = binomial_interval(size_for_low * value, size_for_low, tail).low
    high = binomial_interval(size_for_high * value, size_for_high, tail).high
    return Interval(value, low, high)


def binomial_interval(hits: float, count: float, tail: float = TAIL_PROBABILITY) -> Interval:
    """Returns the share of hits in independent trials, with its Clopper-Pearson interval."""
    low = special.betaincinv(hits, count - hits + 1, tail) if hits else 0.0
    high = special.betaincinv(hits + 1, count - hits, 1 - tail) if hits < count else 1.0
    return Interval(hits / count, float(low), float(high))


def rate_interval(slices: Series, tail: float = TAIL_PROBABILITY) -> Interval:
    """Returns a rate with its interval, from its values in equal slices of time."""
    value = float(slices.mean())
    half_width = t_quantile(len(slices) - 1, tail) * float(slices.std(ddof=1)) / math.sqrt(len(slices))
    return Interval(value, max(0.0, value - half_width), value + half_width)


def _sectioned_percentile(series: Series, share: float, value: float, tail: float) -> tuple[float, float]:
    percentiles = [unsorted_percentile(section, share) for section in np.array_split(series, SECTIONS)]
    # A section too short to hold the percentile gives its maximum, which is biased low, so only their scatter counts.
    are_too_short = len(series) / SECTIONS * (1 - share) < 1
    return _sectioning_bounds(value, percentiles, tail, about_their_mean=are_too_short)


def _sectioning_bounds(
    value: float, section_values: list[float], tail: float, *, about_their_mean: bool = False
) -> tuple[float, float]:
    """Returns Student's interval from the sections' scatter, on a log scale unless one of them is near zero."""
    sections = np.array(section_values)
    use_logs = value > 0 and bool(sections.min() > value / 1000)
    deviations = np.log(sections / value) if use_logs else sections - value
    if about_their_mean:
        deviations -= deviations.mean()
    count = len(deviations)
    half_width = t_quantile(count - 1, tail) * math.sqrt(float(deviations @ deviations) / (count - 1) / count)
    if use_logs:
        return value / math.exp(half_width), value * math.exp(half_width)
    return max(0.0, value - half_width), value + half_width


def _percentile_allowance(
    series: Series, ordered: SortedValues, share: float, value: float, tail: float
) -> tuple[float, float]:
    """Returns a percentile's bounds under autocorrelation, which is measured on the values' ranks."""
    count = len(series)
    grid = ordered[(np.arange(0.5, _RANK_GRID_POINTS) * len(ordered) / _RANK_GRID_POINTS).astype(np.int64)]
    ranks = np.searchsorted(grid, grid) / len(grid)
    batches = np.array_split(series, _batch_count(count))
    mean_ranks = [np.searchsorted(np.sort(batch), grid, side="right").mean() / len(batch) for batch in batches]
    excess_variance = _variance_inflation(np.array(mean_ranks), count, float(ranks.var())) - 1

    # The distribution is taken to fall off exponentially, at this scale.
    if share > 0.7:
        scale = (value - percentile(ordered, 0.5)) / math.log(0.5 / (1 - share))
    else:
        scale = (percentile(ordered, 0.75) - percentile(ordered, 0.25)) / math.log(3)
    standard_error = scale * math.sqrt(excess_variance * share / (count * (1 - share)))
    return _allowance_bounds(value, _PERCENTILE_ALLOWANCE * t_quantile(len(batches) - 1, tail) * standard_error)


def _allowance_bounds(value: float, allowance: float) -> tuple[float, float]:
    low = value * math.exp(-_DOWNWARD_ALLOWANCE * allowance / value) if value else 0.0
    return low, value + allowance


def _variance_inflation(batch_means: NDArray[np.float64], count: int, variance: float) -> float:
    """Returns the sample size over the effective sample size, by the method of batch means."""
    if not variance:
        return 1.0
    return max(1.0, float(batch_means.var(ddof=1)) * count / len(batch_means) / variance)


def _batch_count(count: int) -> int:
    """Returns from 4 to 40 batches, of 50 values each where there are enough."""
    return min(40, max(4, count // 50), count)


def _binomial_quantile(probability: float, count: int, share: float) -> int:
    """Returns the fewest successes at which the binomial distribution function reaches `probability`."""

    def is_reached(successes: int) -> bool:
        return bool(special.betainc(count - successes, successes + 1, 1 - share) >= probability)

    return bisect_integers(is_reached, good=count, bad=-1)
