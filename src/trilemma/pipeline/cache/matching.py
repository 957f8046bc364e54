"""Whether a stored question means the same as a new one. Calls block, and may come from several threads."""

from collections.abc import Sequence
from pathlib import Path

from trilemma.errors import InputError
from trilemma.pipeline.cache.calibration import read_calibration
from trilemma.pipeline.cache.likeness import Likeness, is_comparable, likeness_of, passes_rule
from trilemma.pipeline.models import encoders
from trilemma.pipeline.models.names import EMBEDDER
from trilemma.pipeline.models.network import Vector

CANDIDATES = 8


class Matcher:
    """Without an `embedder` it takes the calibration's, or else the usual one."""

    def __init__(self, embedder: str | None = None, calibration: Path | None = None) -> None:
        self._fitted = fitted = read_calibration(calibration) if calibration else None
        self.embedder = encoders.embedder(embedder or (fitted.embedder if fitted else EMBEDDER))
        if fitted and not self.embedder.made(fitted.probe):
            raise InputError(
                f"{calibration} was fitted with {fitted.embedder[:200]}, and {self.embedder.name} now gives other "
                f"vectors; run `trilemma calibrate` again with --embedder {self.embedder.name}"
            )

    def can_match(self, question: str) -> bool:
        return is_comparable(question, self.embedder)

    def best(
        self, question: str, vector: Vector, candidates: Sequence[tuple[str, Vector]], *, loose: bool = False
    ) -> int | None:
        """The position of the stored question whose answer may be reused. `loose` lowers the bar, but no guard."""
        pairs = (likeness_of((question, vector), candidate, self.embedder) for candidate in candidates)
        passed = {at: pair for at, pair in enumerate(pairs) if pair and self._accepts(pair, loose=loose)}
        return max(passed, key=lambda at: self._rank(passed[at]), default=None)

    def _accepts(self, pair: Likeness, *, loose: bool) -> bool:
        if self._fitted is None:
            return passes_rule(pair) or passes_rule(pair, loose=loose)
        return self._fitted.score(pair) >= (self._fitted.loose_threshold if loose else self._fitted.threshold)

    def _rank(self, pair: Likeness) -> tuple[float, ...]:
        return (self._fitted.score(pair), pair.cosine) if self._fitted else (pair.is_same, -pair.weighty, pair.cosine)
