"""A live comparison on disk: comparison.json, and an ordinary run's folder for each block."""

from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.records.documents import folder_with, read_document, write_document
from trilemma.records.manifest import Ending
from trilemma.records.sweeps import FolderName

FORMAT = "trilemma-comparison"
FORMAT_VERSION = 1
COMPARISON = "comparison.json"


class ComparisonFile(msgspec.Struct, kw_only=True):
    """Each round has the folder of a block for each variant, in the variants' order. It is listed before it starts."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str
    variants: Annotated[list[str], msgspec.Meta(min_length=2)]
    planned_rounds: int
    least_change: Annotated[float, msgspec.Meta(ge=0, le=1)]
    figures: list[str] = []
    rounds: list[list[FolderName]] = []
    ending: Ending = Ending.UNFINISHED


def comparison_folder(path: Path) -> Path | None:
    return folder_with(path, COMPARISON)


def read_comparison(folder: Path) -> ComparisonFile:
    return read_document(folder / COMPARISON, ComparisonFile, FORMAT, FORMAT_VERSION)


def write_comparison(folder: Path, comparison: ComparisonFile) -> None:
    write_document(folder / COMPARISON, comparison)
