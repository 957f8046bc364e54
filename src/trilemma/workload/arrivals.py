"""Arrival patterns: seeded iterators of offsets in seconds."""

import itertools
import random
from collections.abc import Iterator

import msgspec

from trilemma.errors import InputError

CV_RANGE = (0.01, 10.0)


def pattern_of_burstiness(burstiness: float) -> str:
    """Our name for vLLM's burstiness, which is the shape of a gamma distribution of gaps. Infinity makes them even."""
    if burstiness == 1:
        return "poisson"
    cv = burstiness**-0.5
    return "constant" if cv < CV_RANGE[0] else f"gamma:{cv:.3g}"


class Arrival(msgspec.Struct, frozen=True):
    """Gaps are gamma distributed with this coefficient of variation: 1 is Poisson, 0 is constant."""

    cv: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Arrival":
        name, _, cv = text.strip().lower().partition(":")
        if name in ("poisson", "constant") and not cv:
            return cls(float(name == "poisson"))
        try:
            if name == "gamma" and CV_RANGE[0] <= float(cv) <= CV_RANGE[1]:
                return cls(float(cv))
        except ValueError:
            pass
        raise InputError(
            f"expected poisson, constant or gamma:CV with CV from {CV_RANGE[0]} to {CV_RANGE[1]:g} "
            f"(gamma:2 is burstier than Poisson), not {text!r}"
        )

    def __str__(self) -> str:
        return {0.0: "constant", 1.0: "poisson"}.get(self.cv, f"gamma:{self.cv:g}")

    def offsets(self, rate: float, seed: int) -> Iterator[float]:
        """The first request is due at 0. Another rate stretches the same pattern."""
        if self.cv == 0:
            return (number / rate for number in itertools.count())
        draw, shape = random.Random(seed).gammavariate, self.cv**-2
        return itertools.accumulate((draw(shape, 1 / shape) / rate for _ in itertools.count()), initial=0.0)
