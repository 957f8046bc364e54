"""Lengths in tokens: one value, or a range drawn from evenly."""

import itertools
import random
from collections.abc import Iterator

import msgspec

from trilemma.errors import InputError
from trilemma.units import parse_count

MOST_TOKENS = 10_000_000


class Lengths(msgspec.Struct, frozen=True):
    low: int
    high: int

    @classmethod
    def parse(cls, text: str) -> "Lengths":
        low, dots, high = text.partition("..")
        try:
            lengths = cls(parse_count(low), parse_count(high if dots else low))
        except InputError:
            lengths = cls(0, 0)
        if not 1 <= lengths.low <= lengths.high <= MOST_TOKENS:
            raise InputError(
                f"expected a count from 1 to {MOST_TOKENS:,} such as 200, or a range such as 100..300, not {text!r}"
            )
        return lengths

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{self.high}"

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2

    def draws(self, seed: int) -> Iterator[int]:
        draw = random.Random(seed).randint
        return (draw(self.low, self.high) for _ in itertools.count())
