"""A ladder of degradations. It climbs while pressure stays high, and comes down once it has been low for a while.

Pressure is the work in hand over the room for it, so above 1 something waits. Between the two marks nothing changes.
"""

import math
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Relief(StrEnum):
    SMALLER_MODEL = "smaller-model"  # its amount is the share of requests
    NO_RERANKING = "no-reranking"
    SHORTER_PROMPT = "shorter-prompt"  # the share that is cut
    NO_TOOLS = "no-tools"  # the tokens of their definitions
    CAP_OUTPUT = "cap-output"  # tokens
    CACHED_ANSWERS = "cached-answers"  # the share that has one
    SHED = "shed"  # whatever would have to wait


class Rung(NamedTuple):
    relief: Relief
    amount: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Degradation:
    rungs: tuple[Rung, ...] = ()
    high: float = 1.0
    low: float = 0.7
    climb_s: float = 2.0
    calm_s: float = 15.0


def pressure_of(work: float, room: float) -> float:
    """The work is what is in hand, what waits, and what was shed in the last second."""
    return work / room if room else math.inf if work else 0.0


class Ladder:
    """`active` are the rungs that apply now: the one that it stands on, and all below."""

    def __init__(self, degradation: Degradation) -> None:
        self._settings = degradation
        self.active: tuple[Rung, ...] = ()
        self._high_since_s, self._moved_s, self._recent = math.inf, -math.inf, deque[tuple[float, float]]()

    def update(self, now_s: float, pressure: float) -> None:
        settings, recent = self._settings, self._recent
        self._high_since_s = min(now_s, self._high_since_s) if pressure > settings.high else math.inf
        recent.append((now_s, min(pressure, 2 * settings.high)))
        while len(recent) > 1 and recent[0][0] <= now_s - settings.calm_s:
            recent.popleft()
        if now_s - self._high_since_s >= settings.climb_s:
            self.active, self._high_since_s, self._moved_s = settings.rungs[: len(self.active) + 1], now_s, now_s
        elif self.active and now_s - self._moved_s >= settings.calm_s and self._is_calm:
            self.active, self._moved_s = self.active[:-1], now_s

    @property
    def _is_calm(self) -> bool:
        """By the mean, since a single busy moment would otherwise keep a small pool degraded for ever."""
        mean = sum(pressure for _, pressure in self._recent) / len(self._recent)
        return mean < self._settings.low and self._high_since_s == math.inf
