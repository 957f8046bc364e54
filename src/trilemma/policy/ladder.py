"""A ladder of degradations. It climbs while pressure stays high, and comes down once it has stayed low.

Pressure is the work in hand over the room for it, so above 1 something waits. Between the two marks nothing changes.
"""

import math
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


class Ladder:
    """`active` are the rungs that apply now: the one that it stands on, and all below."""

    def __init__(self, degradation: Degradation) -> None:
        self._settings = degradation
        self.active: tuple[Rung, ...] = ()
        self._side, self._since_s = 0, -math.inf

    def update(self, now_s: float, pressure: float) -> None:
        settings = self._settings
        side = (pressure > settings.high) - (pressure < settings.low)
        if side != self._side:
            self._side, self._since_s = side, now_s
        if side and now_s - self._since_s >= (settings.climb_s if side > 0 else settings.calm_s):
            self.active, self._since_s = settings.rungs[: max(0, len(self.active) + side)], now_s
