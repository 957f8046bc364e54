"""Limits on requests and tokens, as buckets that refill evenly. A request takes from both or from neither."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A second's. A bucket holds `window_s` of its rate, so that much may come at once."""

    requests: float | None = None
    tokens: float | None = None
    window_s: float = 60.0


class Quota:
    def __init__(self, limits: Limits, now_s: float = 0.0, spent: tuple[bool, bool] = (False, False)) -> None:
        self._limits = limits
        self._full_s = [now_s + limits.window_s * own for own in spent]  # when each bucket will be full again

    def take(self, now_s: float, tokens: int) -> bool:
        """A request that is larger than a bucket passes when that is full."""
        costs = zip(self._full_s, self.costs_s(tokens), strict=True)
        after = [(max(full_s, now_s) + cost_s, full_s > now_s) for full_s, cost_s in costs]
        if any(drawn and full_s > now_s + self._limits.window_s + 1e-9 for full_s, drawn in after):
            return False
        self._full_s = [full_s for full_s, _ in after]
        return True

    def costs_s(self, tokens: int) -> tuple[float, float]:
        """The time in which each bucket earns such a request back."""
        return 1 / (self._limits.requests or math.inf), tokens / (self._limits.tokens or math.inf)

    def used(self, now_s: float) -> float:
        return max(0.0, max(self._full_s) - now_s) / self._limits.window_s
