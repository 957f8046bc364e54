"""Whether a question needs the large model. Calls are quick, and may come from several threads."""

from pathlib import Path

import numpy as np

from trilemma.errors import InputError
from trilemma.pipeline.models import encoders
from trilemma.pipeline.models.network import Vector
from trilemma.pipeline.routing.features import NAMES, features_of
from trilemma.pipeline.routing.stored import read_router


class Router:
    def __init__(self, file: Path) -> None:
        trained = read_router(file)
        self.embedder, self.large_share = encoders.embedder(trained.embedder), trained.large_share
        if not self.embedder.made(trained.probe):
            cause = f"{self.embedder.name} gives other vectors than when {file} was trained"
            raise InputError(f"{cause}; run `trilemma router` again")
        self._text_weights = np.array([trained.text_weights[name] for name in NAMES])
        self._vector_weights, self._cuts = np.array(trained.vector_weights), np.array(trained.cuts)
        self._ranks = np.linspace(0, 1, len(self._cuts))

    def needs_large(self, question: str, vector: Vector, large_share: float | None = None) -> bool:
        """`large_share` is of questions like those that it was trained on."""
        share = self.large_share if large_share is None else large_share
        if not 0 < share < 1:
            return share >= 1
        score = vector @ self._vector_weights + features_of(question) @ self._text_weights
        return bool(score > np.interp(1 - share, self._ranks, self._cuts))
