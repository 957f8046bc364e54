"""How much service a load's average request needs, beside what the requests of one run happened to need.

Near capacity, a few percent in this mean decide between a short queue and an endless one, and with heavy-tailed
lengths a run's own mean is off by more than that. Where the lengths that were asked for explain the service times,
their known distribution removes most of that error (a control variate).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.records.manifest import AskedLengths
from trilemma.records.table import Floats

_LEAST_EXPLAINED = 0.9  # of the variance; with less, the model chose its own lengths
_MOST_LUCK = 5  # standard errors; beyond that, these requests were not drawn from the whole workload
_HEAVY_TAIL = 1.4  # lognormal services give waits a longer tail than the exponential one that the queue assumes


class ServiceDemand(NamedTuple):
    """The first three are multiples of the run's own mean. Variations are squared coefficients of variation."""

    least: float
    likely: float
    most: float
    variation: float
    cautious_variation: float


def demand_of(relative: Floats, asked_tokens: Floats, lengths: AskedLengths | None, tail: float) -> ServiceDemand:
    """`relative` are the requests' service times over their mean, and `asked_tokens` their output limits."""
    if lengths is not None and (known := _from_asked_lengths(relative, asked_tokens, lengths, tail)):
        return known
    least, _ = _mean_bounds(relative, tail)
    cautious = _with_one_unseen(relative)
    _, most = _mean_bounds(cautious, tail)
    return ServiceDemand(least, 1.0, most, float(relative.var()), float(cautious.var() / cautious.mean() ** 2))


def _from_asked_lengths(
    relative: Floats, asked_tokens: Floats, lengths: AskedLengths, tail: float
) -> ServiceDemand | None:
    """By a line through service time against asked length, read at the workload's true mean length."""
    if np.isnan(asked_tokens).any() or not np.ptp(asked_tokens):
        return None
    count = len(relative)
    spread = asked_tokens - asked_tokens.mean()
    leverage = float(spread @ spread)
    slope = float(spread @ relative) / leverage
    residuals = relative - 1 - slope * spread
    if slope <= 0 or residuals.var() > (1 - _LEAST_EXPLAINED) * relative.var():
        return None
    luck = lengths.mean - float(asked_tokens.mean())
    likely = 1 + slope * luck
    if likely <= 0 or abs(luck) > _MOST_LUCK * lengths.deviation / math.sqrt(count):
        return None
    error = math.sqrt(float(np.sum((residuals * (1 / count + luck * spread / leverage)) ** 2)))
    reach = float(special.stdtrit(count - 2, 1 - tail)) * error
    variation = ((slope * lengths.deviation) ** 2 + float(residuals.var())) / likely**2
    return ServiceDemand(likely * math.exp(-reach / likely), likely, likely + reach, variation, _HEAVY_TAIL * variation)


def _mean_bounds(demands: Floats, tail: float) -> tuple[float, float]:
    """The ends of the true mean's interval. The upper end has Johnson's correction for skew."""
    count = len(demands)
    mean = float(demands.mean())
    deviations = demands - mean
    variance = float(deviations @ deviations) / (count - 1)
    reach = float(special.stdtrit(count - 1, 1 - tail))
    lean = 0.0
    if variance > 1e-12:
        skew = float(np.mean(deviations**3)) / variance**1.5
        lean = max(0.0, skew) * (2 * reach**2 + 1) / (6 * math.sqrt(count))
    error = math.sqrt(variance / count)
    return mean * math.exp(-reach * error / mean), mean + (reach + lean) * error


def _with_one_unseen(demands: Floats) -> Floats:
    """A short run misses the rarest long requests, and so has too low a mean, variance and skew all at once.

    The next request would be the longest yet with a chance of one in their number. So one such is added, as far
    beyond the longest as the longest twentieth lie beyond their threshold on average.
    """
    ordered = np.sort(demands)
    count = max(2, len(ordered) // 20)
    excess = float(ordered[-count:].mean() - ordered[-count - 1])
    return np.append(ordered, ordered[-1] + excess)
