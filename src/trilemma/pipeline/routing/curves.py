"""What a ranking of questions recovers of the gap between two models, as more of them go to the large one."""

from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.judge.intervals import Interval
from trilemma.pipeline.routing.training import Floats, Whole

CHANCE = 0.5
_RESAMPLES = 1000


class Ranking:
    """The lowest key goes to the large model first. Rows with one key go together."""

    def __init__(self, keys: Floats) -> None:
        self._ranks = np.unique(keys, return_inverse=True)[1]

    def totals(self, values: Floats, shares: Floats) -> Floats:
        """The sum of `values` over the rows that go to the large model, at each share."""
        counts, sums = (np.r_[0, np.bincount(self._ranks, own).cumsum()] for own in (None, values))
        totals: Floats = np.interp(shares * counts[-1], counts, sums)
        return totals

    def apgr(self, gains: Floats, weights: Floats | Whole) -> float:
        """The area under the share of the gap that is recovered. NaN without a gap."""
        counts, sums = np.bincount(self._ranks, weights), np.bincount(self._ranks, weights * gains)
        if (gap := sums.sum()) <= 1e-9:
            return np.nan
        return float((sums.cumsum() - sums / 2) @ counts / counts.sum() / gap)


class Skill(NamedTuple):
    router: Interval
    length: Interval
    over_length: Interval


def skill_of(router: Ranking, length: Ranking, gains: Floats, groups: Whole) -> Skill | None:
    """Whole groups are resampled, the same for both. None if the gap itself is in doubt, since APGR divides by it."""
    random, count = np.random.default_rng(0), int(groups.max()) + 1
    draws = (np.bincount(random.integers(count, size=count), minlength=count)[groups] for _ in range(_RESAMPLES))
    tries = np.array([(router.apgr(gains, weights), length.apgr(gains, weights)) for weights in draws])
    ours, theirs = (own.apgr(gains, np.ones(len(gains))) for own in (router, length))
    if np.isnan(ours) or np.isnan(tries[:, 0]).mean() > 0.025:
        return None

    def interval(value: float, others: Floats) -> Interval:
        return Interval(value, *np.nanquantile(others, [0.025, 0.975]).tolist())

    lead = interval(ours - theirs, tries[:, 0] - tries[:, 1])
    return Skill(interval(ours, tries[:, 0]), interval(theirs, tries[:, 1]), lead)


def mean_of(values: Floats, groups: Whole) -> Interval:
    """With a 95% interval in which a group counts once."""
    mean = float(values.mean())
    sums = np.bincount(groups, values - mean)
    error = np.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values)
    reach = float(special.stdtrit(len(sums) - 1, 0.975) * error)
    return Interval(mean, mean - reach, mean + reach)
