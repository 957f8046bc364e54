"""Lengths in tokens and pauses in seconds: one value, a range drawn from evenly, or a distribution."""

import itertools
import math
import random
from collections.abc import Iterator

import msgspec

from trilemma.errors import InputError
from trilemma.units import parse_count, parse_number, parse_seconds

MOST_TOKENS = 10_000_000
LONGEST_PAUSE_S = 3600
_LAWS = ("normal", "lognormal")


class Lengths(msgspec.Struct, frozen=True):
    """A draw from a `law` is rounded, and kept between `low` and `high`."""

    low: int
    high: int
    law: str | None = None
    centre: float = 0.0
    deviation: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Lengths":
        try:
            lengths = cls._parse(text.strip().lower().split(":")) if ":" in text else cls._parse_range(text)
        except (InputError, ValueError):
            lengths = cls(0, 0)
        if not 1 <= lengths.low <= lengths.high <= MOST_TOKENS:
            raise InputError(
                f"expected a count from 1 to {MOST_TOKENS:,} such as 200, a range such as 100..300, "
                f"or normal:MEAN:SD or lognormal:MEAN:SD with any bounds after it, not {text[:60]!r}"
            )
        return lengths

    @classmethod
    def _parse_range(cls, text: str) -> "Lengths":
        low, dots, high = text.partition("..")
        return cls(parse_count(low), parse_count(high if dots else low))

    @classmethod
    def _parse(cls, parts: list[str]) -> "Lengths":
        law, centre, deviation, bounds = parts if len(parts) == 4 else (*parts, f"1..{MOST_TOKENS}")
        within = cls._parse_range(bounds)
        lengths = cls(within.low, within.high, law, parse_number(centre), parse_number(deviation))
        if law not in _LAWS or not within.low <= lengths.centre <= within.high or lengths.deviation > MOST_TOKENS:
            raise ValueError
        return lengths

    def __str__(self) -> str:
        bounds = str(self.low) if self.low == self.high else f"{self.low}..{self.high}"
        if self.law is None:
            return bounds
        return f"{self.law}:{self.centre:g}:{self.deviation:g}" + f":{bounds}" * (bounds != f"1..{MOST_TOKENS}")

    def draws(self, seed: int) -> Iterator[int]:
        source = random.Random(seed)
        if self.law is None:
            return (source.randint(self.low, self.high) for _ in itertools.count())
        variance = math.log1p((self.deviation / self.centre) ** 2)

        def draw() -> float:
            if self.law == "normal":
                return source.gauss(self.centre, self.deviation)
            return source.lognormvariate(math.log(self.centre) - variance / 2, math.sqrt(variance))

        return (min(self.high, max(self.low, round(draw()))) for _ in itertools.count())


class Pause(msgspec.Struct, frozen=True):
    low_s: float = 0.0
    high_s: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Pause":
        low, dots, high = text.partition("..")
        pause = cls(parse_seconds(low), parse_seconds(high if dots else low))
        if not pause.low_s <= pause.high_s <= LONGEST_PAUSE_S:
            raise InputError(f"expected a time up to 1h such as 2s, or a range such as 1s..5s, not {text[:60]!r}")
        return pause

    def __str__(self) -> str:
        return f"{self.low_s:g}s" + f"..{self.high_s:g}s" * (self.high_s != self.low_s)

    def draws(self, seed: int) -> Iterator[float]:
        draw = random.Random(seed).uniform
        return (draw(self.low_s, self.high_s) for _ in itertools.count())
