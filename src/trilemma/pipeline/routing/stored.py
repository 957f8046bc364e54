"""A router's file: a linear model of what the large model gains, and how its scores were spread."""

from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.errors import InputError
from trilemma.pipeline.routing.features import NAMES
from trilemma.records.documents import read_document

FORMAT = "trilemma-router"
FORMAT_VERSION = 1
_Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class Trained(msgspec.Struct, kw_only=True):
    """`cuts` are scores at evenly spaced ranks, from the lowest to the highest. It holds no prompt."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str | None = None
    embedder: str
    rows: int
    large_share: Annotated[float, msgspec.Meta(ge=0, le=1)]
    text_weights: dict[str, _Number]
    vector_weights: list[_Number]
    probe: list[_Number]
    cuts: Annotated[list[_Number], msgspec.Meta(min_length=2)]


def read_router(file: Path) -> Trained:
    if not file.is_file():
        raise InputError(f"expected a router's file, and {file} is not one; `trilemma router` writes one")
    found = read_document(file, Trained, FORMAT, FORMAT_VERSION)
    fits = len(found.vector_weights) == len(found.probe) and found.text_weights.keys() == set(NAMES)
    if not fits or found.cuts != sorted(found.cuts):
        raise InputError(f"{file} is damaged: its weights or cuts are not those of a router; run `trilemma router`")
    return found
