"""Whether a question needs the large model. Calls are quick, and may come from several threads."""

from pathlib import Path

import numpy as np

from trilemma.pipeline.models import encoders
from trilemma.pipeline.models.network import Vector
from trilemma.pipeline.routing.stored import read_router


class Router:
    def __init__(self, file: Path) -> None:
        self._trained = read_router(file)
        self.embedder = encoders.embedder(self._trained.embedder)

    def needs_large(self, question: str, vector: Vector, large_share: float | None = None) -> bool:
        share = self._trained.large_share if large_share is None else large_share
        return bool(vector @ np.array(self._trained.vector_weights) > np.quantile(self._trained.cuts, 1 - share))
