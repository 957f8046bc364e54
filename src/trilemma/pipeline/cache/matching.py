"""Whether a stored question means the same as a new one. Calls block, and may come from several threads."""

import re
from collections.abc import Sequence
from pathlib import Path

from trilemma.pipeline.models import encoders
from trilemma.pipeline.models.names import EMBEDDER
from trilemma.pipeline.models.network import Vector

CANDIDATES = 8


class Matcher:
    def __init__(self, embedder: str | None = None, calibration: Path | None = None) -> None:
        self.embedder = encoders.embedder(embedder or EMBEDDER)

    def can_match(self, question: str) -> bool:
        return 0 < len(question.strip()) <= 600

    def best(
        self, question: str, vector: Vector, candidates: Sequence[tuple[str, Vector]], *, loose: bool = False
    ) -> int | None:
        """The position of the stored question whose answer may be reused."""
        words = re.findall(r"\w+", question.lower())
        return next((at for at, (own, _) in enumerate(candidates) if re.findall(r"\w+", own.lower()) == words), None)
