"""Where a series of runs changed its level, and whether it creeps.

Runs of one server differ by more than any one run can show, so the noise is taken from the differences between
neighbours where that is larger. Neighbouring stretches are merged, the most alike first, until every step that is
left is beyond chance at any of the places where it could have been.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.records.table import Floats

FEWEST_FOR_A_TREND = 6
_KEPT = 0.8  # of the differences between neighbours; the largest may be the steps themselves
_INSIDE_A_RUN = 6  # the degrees of freedom that the runs' own errors are worth


class Step(NamedTuple):
    """From `position` on. `before` and `after` are the means of the stretches on either side."""

    position: int
    before: float
    after: float
    reach: float


def find_steps(values: Floats, errors: Floats, tail: float) -> list[Step]:
    """`errors` are each value's standard error within its run."""
    if (count := len(values)) < 2:
        return []
    variances = np.maximum(np.maximum(errors, np.median(errors)) ** 2, _between_runs(values) ** 2) + 1e-18
    critical = float(special.stdtrit(_INSIDE_A_RUN + (count - 2) / 2, 1 - tail / (count - 1)))
    sums, spreads = (np.concatenate([[0.0], np.cumsum(own)]) for own in (values, variances))
    edges = np.arange(count + 1)
    while len(edges) > 2:
        sizes = np.diff(edges)
        means, doubts = np.diff(sums[edges]) / sizes, np.maximum(np.diff(spreads[edges]), 1e-18) / sizes**2
        reaches = critical * np.sqrt(doubts[1:] + doubts[:-1])
        if (strengths := np.abs(np.diff(means)) / reaches).min() > 1:
            found = zip(edges[1:-1].tolist(), itertools.pairwise(means.tolist()), reaches.tolist(), strict=True)
            return [Step(position, *levels, reach) for position, levels, reach in found]
        edges = np.delete(edges, int(strengths.argmin()) + 1)
    return []


def trend_of(values: Floats, tail: float) -> tuple[float, bool]:
    """The change from first to last along Theil and Sen's line, and whether Kendall's test finds it beyond chance."""
    from scipy import stats

    if len(values) < FEWEST_FOR_A_TREND or not np.ptp(values):
        return 0.0, False
    slope = float(stats.theilslopes(values).slope)
    return slope * (len(values) - 1), bool(stats.kendalltau(np.arange(len(values)), values).pvalue < 2 * tail)


def _between_runs(values: Floats) -> float:
    apart = np.sort(np.abs(np.diff(values)))
    if not (kept := min(len(apart) - 1, math.ceil(_KEPT * len(apart)))):
        return 0.0
    # What the lowest share of squared normal differences comes to, against all of them.
    share = kept / (len(apart) + 1)
    edge = float(special.ndtri((1 + share) / 2))
    expected = 1 - edge * math.sqrt(2 / math.pi) * math.exp(-edge * edge / 2) / share
    return math.sqrt(float((apart[:kept] ** 2).mean()) / expected / 2)
