"""A twin's error for one load, from its held-out stages. The more a stage is like that load, the more it counts.

Errors are local: a server that stalls only at high rates should widen the ranges there, and not everywhere.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trilemma.twin.stored import HeldOut

_DISTANT_WEIGHT = 0.01  # every stage counts this much, so far from all of them the error is the overall one
_LEAST_REACH, _MOST_REACH = 0.02, 4.0
_NOVELTY, _FARTHEST = 0.7, 1.5
_NEAREST = {"p999": "p99", "max": "p99", "tm50": "p50", "tm90": "mean", "tm99": "mean"}
_TAILS = ("p90", "p95", "p99", "p999", "max")
_UNCHECKED = 2.0  # for a statistic that was never held out, this many times the nearest one's reach


class Place(NamedTuple):
    """Means, on one replica."""

    input_tokens: float
    output_tokens: float
    sequences: float


class Reach(NamedTuple):
    """How far the truth may lie below and above a prediction, as logarithms."""

    down: float
    up: float

    def times(self, factor: float) -> "Reach":
        return Reach(self.down * factor, self.up * factor)


class NearbyErrors:
    def __init__(self, held_out: HeldOut, place: Place) -> None:
        stages = held_out.stages
        places = np.array([(own.input_tokens, own.output_tokens, own.sequences) for own in stages]).reshape(-1, 3)
        weights = np.exp(-((np.log1p(places) - np.log1p(place)) ** 2).sum(axis=1) / 2) + _DISTANT_WEIGHT
        # A stage is held out beside others of its own lengths, which says less about lengths that no stage had.
        apart = np.linalg.norm(np.log1p(places[:, :2]) - np.log1p(place[:2]), axis=1).min(initial=_FARTHEST)
        novelty = 1 + _NOVELTY * float(apart)
        self.speed, self._known = min(_MOST_REACH, math.log1p(held_out.speed) * math.sqrt(novelty)), dict[str, Reach]()
        for key in dict.fromkeys(key for stage in stages for key in stage.errors):
            misses = -np.log1p([stage.errors.get(key, np.nan) for stage in stages])
            self._known[key] = reach_of(misses[~np.isnan(misses)], weights[~np.isnan(misses)]).times(novelty)

    def of(self, metric: str, statistic: str) -> Reach:
        """The steps set ITL, but no fit checks their tail, which is as uncertain as a prefill."""
        tail = statistic in _TAILS
        if metric == "itl" and tail:
            return _widest([self.of(own, statistic) for own in ("ttft", "tpot")])
        like = {"first_answer": "ttft", "itl": "tpot"}.get(metric, metric)
        if (key := f"{like}.{_NEAREST.get(statistic, statistic)}") in self._known:
            return self._known[key].times(_UNCHECKED if statistic in ("p999", "max") else 1)
        related = [reach for key, reach in self._known.items() if key.startswith(like)] or self._known.values()
        return _widest([*related, Reach(self.speed, self.speed)]).times(_UNCHECKED if tail else 1)


def reach_of(misses: np.typing.NDArray[np.float64], weights: np.typing.NDArray[np.float64]) -> Reach:
    """Within which one more miss lies 95 times in 100, if they are normal. A bias is only half believed."""
    shares = weights / weights.sum()
    count, bias = 1 / float(shares @ shares), float(shares @ misses) / 2
    spread = float(special.stdtrit(count, 0.975)) * math.sqrt(float(shares @ (misses - bias) ** 2))
    return Reach(*(min(_MOST_REACH, max(_LEAST_REACH, spread + side * bias)) for side in (-1, 1)))


def _widest(reaches: list[Reach]) -> Reach:
    return Reach(*map(max, zip(*reaches, strict=True)))
