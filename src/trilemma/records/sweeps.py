"""A sweep on disk: sweep.json, and an ordinary run's folder for each stage. Every figure is recomputed from those."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trilemma.records.documents import folder_with, read_document, write_document
from trilemma.records.record import Time

FORMAT = "trilemma-sweep"
FORMAT_VERSION = 1
SWEEP = "sweep.json"
FolderName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]{0,99}\Z")]
Size = Annotated[float, msgspec.Meta(ge=0, le=1e20)]


class Kind(StrEnum):
    PROBE = "probe"  # two requests, to wake the server and learn how long one takes
    BATCH = "batch"
    SATURATION = "saturation"
    FIT = "fit"
    LATENCY = "latency"


class SweepEnding(StrEnum):
    COMPLETE = "complete"
    INTERRUPTED = "interrupted"
    MAX_SPEND = "max_spend"
    BROKEN = "broken"
    UNFINISHED = "unfinished"  # stands until the sweep ends, so it is also what a kill leaves


class StageEntry(msgspec.Struct, kw_only=True):
    """It is listed before it starts, so that what a killed stage spent still counts."""

    folder: FolderName
    kind: Kind
    label: str | None = None
    wall_s: Time = 0.0
    void: bool = False  # the server was down afterwards, so its failures say nothing about the load
    cut_s: Time | None = None  # when the sweep planned to hang up on the requests that were still open
    rough: bool = False  # too few of its replies ended for a fit


class MeanLengths(msgspec.Struct, frozen=True):
    """What the average request of a sweep's workload asks for."""

    input_tokens: Size
    output_tokens: Size
    squared_output: Size
    context: Size  # the tokens before each output token, summed over a reply

    @property
    def variability(self) -> float:
        """The mean length of the replies that are open at any moment, over that of all replies. It is 1 + CV²."""
        if self.output_tokens < 1:
            return 1.0
        return max(1.0, self.squared_output / self.output_tokens**2)


class SweepFile(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trilemma_version: str
    settings: dict[str, Any]  # a sweep goes on only with the same ones
    replicas: Annotated[int, msgspec.Meta(ge=1)] = 1
    max_concurrency: Annotated[int, msgspec.Meta(ge=1)]
    targets: list[str] = []
    declared: list[str] = []
    margin: float | None = None
    lengths: MeanLengths | None = None
    budget_s: Time
    elapsed_s: Time = 0.0
    pass_s: Time | None = None  # the least time in which a stage is likely to pass these targets on this server
    stages: list[StageEntry] = []
    ending: SweepEnding = SweepEnding.UNFINISHED


def sweep_folder(path: Path) -> Path | None:
    return folder_with(path, SWEEP)


def read_sweep(folder: Path) -> SweepFile:
    return read_document(folder / SWEEP, SweepFile, FORMAT, FORMAT_VERSION)


def write_sweep(folder: Path, sweep: SweepFile) -> None:
    write_document(folder / SWEEP, sweep)
