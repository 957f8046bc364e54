"""A trace of production traffic, held as columns and replayed row by row."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BATCH = 1024


class TraceRow(NamedTuple):
    due_s: float
    input_tokens: int | None
    output_tokens: int | None
    segment: str | None
    blocks: list[str] | None


@dataclass
class Blocks:
    """Each row's prefix block numbers, as text end to end: parsing them all would take longer than the rest."""

    text: bytearray
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    tokens: int


@dataclass
class Trace:
    """Rows are in the order of their times, which count from the first and are already divided by the speed."""

    source: str
    times_s: NDArray[np.float64]
    input_tokens: NDArray[np.int32] | None = None
    output_tokens: NDArray[np.int32] | None = None
    segments: NDArray[np.int32] | None = None
    segment_names: list[str] = field(default_factory=list)
    blocks: Blocks | None = None
    speed: float = 1.0
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.times_s)

    @property
    def digest(self) -> str:
        """The same for the same times and lengths, however the file was saved."""
        columns = np.round(self.times_s * self.speed * 1e5 + 0.05), self.input_tokens, self.output_tokens
        return hashlib.sha256(b"".join(column.tobytes() for column in columns if column is not None)).hexdigest()[:16]

    def rows_before(self, moment_s: float) -> int:
        return int(np.searchsorted(self.times_s, moment_s))

    def peak_rate(self, rows: int | None = None) -> float:
        """The most rows in any one second."""
        return float(np.unique(np.floor(self.times_s[:rows]), return_counts=True)[1].max())

    def shares(self) -> list[float]:
        return [] if self.segments is None else [int(count) / len(self) for count in np.bincount(self.segments)]

    def replay(self, warmup_s: float) -> Iterator[TraceRow]:
        """The warm-up is the trace's own opening with other text, so that every row is left to be measured."""
        span_s = float(self.times_s[-1])
        lap_s = max(1.0, span_s + span_s / max(1, len(self) - 1))
        for lap in range(math.ceil(warmup_s / lap_s)):
            rows = self._rows(lap * lap_s, f"warm-up {lap}:")
            yield from itertools.takewhile(lambda row: row.due_s < warmup_s, rows)
        yield from self._rows(warmup_s, "")

    def _rows(self, start_s: float, label: str) -> Iterator[TraceRow]:
        for first in range(0, len(self), _BATCH):
            part = slice(first, first + _BATCH)
            times = (self.times_s[part] + start_s).tolist()
            inputs, outputs, codes = (
                itertools.repeat(None) if column is None else column[part].tolist()
                for column in (self.input_tokens, self.output_tokens, self.segments)
            )
            names = (None if code is None else self.segment_names[code] for code in codes)
            blocks = (self._blocks_of(row, label) for row in itertools.count(first))
            yield from map(TraceRow, times, inputs, outputs, names, blocks)

    def _blocks_of(self, row: int, label: str) -> list[str] | None:
        if self.blocks is None:
            return None
        text = self.blocks.text[self.blocks.starts[row] : self.blocks.ends[row]].decode()
        return [label + name for name in text.strip("[]").replace(",", " ").split()]
