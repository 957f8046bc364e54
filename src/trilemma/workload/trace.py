"""A trace of production traffic, held as columns and replayed row by row."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trilemma.records.manifest import Burst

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
    calm: "Trace | None" = None  # the one that bursts were added to
    from_rates: bool = False  # its times were drawn to follow a table of rates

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

    def busiest(self, length_s: float, first_s: float, last_s: float) -> float:
        """The start, between these two, of the stretch that has the most rows."""
        starts = np.linspace(first_s, last_s, 2000).round()
        return float(starts[np.argmax(self._counts(starts, starts + length_s))])

    def extra_rows(self, burst: Burst) -> int:
        return round((burst.factor - 1) * int(self._counts(burst.start_s, burst.end_s)))

    def between(self, start_s: float, end_s: float) -> "Trace":
        rows = np.arange(self.rows_before(start_s), self.rows_before(end_s))
        return self._of_rows(rows, self.times_s[rows] - start_s)

    def with_bursts(self, bursts: Sequence[Burst], seed: int) -> "Trace":
        """The added requests come at random moments, are like any of its rows, and share no prefix block."""
        draws = np.random.default_rng(seed)
        added = np.concatenate([draws.uniform(own.start_s, own.end_s, self.extra_rows(own)) for own in bursts])
        times_s = np.concatenate([self.times_s, added])
        rows = np.concatenate([np.arange(len(self)), draws.integers(len(self), size=len(added))])
        order = np.argsort(times_s, kind="stable")
        trace = self._of_rows(rows[order], times_s[order])
        if trace.blocks:
            trace.blocks.ends = np.where(order < len(self), trace.blocks.ends, trace.blocks.starts)
        return replace(trace, calm=self)

    def _counts(self, starts_s: ArrayLike, ends_s: ArrayLike) -> NDArray[np.intp]:
        return np.asarray(np.searchsorted(self.times_s, ends_s) - np.searchsorted(self.times_s, starts_s))

    def _of_rows(self, rows: NDArray[np.intp], times_s: NDArray[np.float64]) -> "Trace":
        given, made, segments = (
            None if own is None else own[rows] for own in (self.input_tokens, self.output_tokens, self.segments)
        )
        blocks = self.blocks and replace(self.blocks, starts=self.blocks.starts[rows], ends=self.blocks.ends[rows])
        return replace(self, times_s=times_s, input_tokens=given, output_tokens=made, segments=segments, blocks=blocks)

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
