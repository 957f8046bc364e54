"""Percentiles and trimmed means, by one rule.

The q-th percentile of n values is the one at rank ceil(q n): always a value that was seen, never an interpolation.
The trimmed mean at q is the mean of the values up to that rank.
"""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.floating[Any]]
PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p999": 0.999}
TRIMMED = {"tm50": 0.5, "tm90": 0.9, "tm99": 0.99}


class Spread(msgspec.Struct):
    count: int | None = 0  # None where another tool's summary does not say
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    p999: float | None = None
    max: float | None = None
    tm50: float | None = None
    tm90: float | None = None
    tm99: float | None = None


class Repeated:
    """Values in order, each as many times as its count, read by rank without being written out."""

    def __init__(self, values: NDArray[np.float32], counts: NDArray[np.int64]) -> None:
        # Positive floats are in the order of their bits, and one sort of pairs is far quicker than an argsort.
        pairs = np.sort(values.view(np.int32).astype(np.int64) << 32 | counts)
        self._values, self._counts = (pairs >> 32).astype(np.int32).view(np.float32), pairs & 0xFFFFFFFF
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, positions: Any) -> Any:
        return self._values[np.searchsorted(self._ends, positions % len(self), side="right")]

    def searchsorted(self, value: Any) -> int:
        below = int(self._values.searchsorted(value))
        return int(self._ends[below - 1]) if below else 0

    def sum_of_lowest(self, count: int) -> float:
        last = int(np.searchsorted(self._ends, count))
        whole = np.einsum("i,i", self._values[: last + 1], self._counts[: last + 1], dtype=np.float64)
        return float(whole - float(self._values[last]) * (self._ends[last] - count))


Ordered = Series | Repeated


def rank(count: int, share: float) -> int:
    return max(1, math.ceil(round(count * share, 6)))  # 0.07 * 100 is a hair above 7


def percentile(ordered: Ordered, share: float) -> float:
    return float(ordered[rank(len(ordered), share) - 1])


def trimmed_mean(ordered: Ordered, share: float) -> float:
    count = rank(len(ordered), share)
    if isinstance(ordered, Repeated):
        return ordered.sum_of_lowest(count) / count
    return float(ordered[:count].mean(dtype=np.float64))


def spread_of(ordered: Ordered, scale: float = 1.0, digits: int = 6) -> Spread:
    if not len(ordered):
        return Spread()
    figures = {name: percentile(ordered, share) for name, share in (*PERCENTILES.items(), ("max", 1.0))}
    figures |= {name: trimmed_mean(ordered, share) for name, share in (*TRIMMED.items(), ("mean", 1.0))}
    return Spread(len(ordered), **{name: round(value * scale, digits) for name, value in figures.items()})
