"""A calibration's file: a linear score of how alike two questions are, and the score from which they match."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.pipeline.cache.likeness import FEATURES, Likeness
from trilemma.records.documents import read_document

FORMAT = "trilemma-calibration"
FORMAT_VERSION = 1
_Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class Calibration(msgspec.Struct, kw_only=True):
    """It holds none of the questions that it was fitted on."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str | None = None
    embedder: str
    false_hits: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    pairs: int
    threshold: _Number
    loose_threshold: _Number
    weights: dict[str, _Number]
    topic_weights: list[_Number]
    probe: list[_Number]

    def score(self, pair: Likeness) -> float:
        if pair.is_same:
            return math.inf
        plain = sum(self.weights[name] * value for name, value in zip(FEATURES, pair.features, strict=True))
        return plain + float(pair.topic @ np.array(self.topic_weights))


def read_calibration(file: Path) -> Calibration:
    if not file.is_file():
        raise InputError(f"expected a calibration's file, and {file} is not one; `trilemma calibrate` writes one")
    found = read_document(file, Calibration, FORMAT, FORMAT_VERSION)
    if len(found.topic_weights) != len(found.probe) or found.weights.keys() != set(FEATURES):
        raise InputError(f"{file} is damaged: its weights are not those of a calibration; run `trilemma calibrate`")
    return found
