"""The newest values of something that is measured, in order of size."""

import bisect
import math
from collections import deque

_KEPT = 200


class Baseline:
    def __init__(self) -> None:
        self._newest = deque[float]()
        self._sorted: list[float] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, seconds: float) -> None:
        self._newest.append(seconds)
        bisect.insort(self._sorted, seconds)
        if len(self._newest) > _KEPT:
            del self._sorted[bisect.bisect_left(self._sorted, self._newest.popleft())]

    def quantile(self, share: float, *, below_s: float = math.inf) -> float:
        """Returns that quantile of the times below `below_s`, or 0 if there are none."""
        count = bisect.bisect_left(self._sorted, below_s)
        if not count:
            return 0.0
        return self._sorted[min(count - 1, int(share * count))]

    def count(self, from_s: float, up_to_s: float = math.inf) -> int:
        """Counts the times between those two."""
        return bisect.bisect_right(self._sorted, up_to_s) - bisect.bisect_left(self._sorted, from_s)
