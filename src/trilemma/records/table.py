"""A run's records as columns, in the order in which the requests started."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from trilemma.records.record import Failure, Phase, Record

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_NUMBERS = (
    *("start_s", "send_lag_ms", "held_ms", "connect_ms", "tls_ms", "ttft_ms", "first_answer_ms", "e2e_ms"),
    *("asked_input_tokens", "asked_output_tokens", "input_tokens", "output_tokens", "cached_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "hidden_tokens", "tokens_estimated"),
    *("retries", "throttled", "reconnected", "blurred_events", "blur_ms", "ttft_blur_ms"),
)
_DERIVED = ("phase", "error", "gap_count", "gap_sum_ms", "gap_max_ms", "gap_start")
_PHASES = {phase: code for code, phase in enumerate(Phase)}
_ERRORS = {error: code for code, error in enumerate((None, *Failure))}
_BATCH = 1000
_MOST_MESSAGES = 100


@dataclass
class Table:
    """Every column is float64 with NaN for unknown. The gaps of all requests lie end to end in `gaps_us`."""

    columns: dict[str, Floats]
    gaps_us: NDArray[np.float32]  # half the memory of float64, and exact up to 16 s
    messages: dict[Failure, Counter[str]] = field(default_factory=dict)
    limit_headers: str | None = None

    def __len__(self) -> int:
        return len(self["start_s"])

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def in_phase(self, phase: Phase) -> Mask:
        return np.equal(self["phase"], _PHASES[phase])

    def ended_with(self, error: Failure | None) -> Mask:
        return np.equal(self["error"], _ERRORS[error])

    def gaps_of(self, rows: Mask) -> NDArray[np.float32]:
        """A copy of these requests' gaps, in microseconds, request after request."""
        counts, starts = (self[name][rows].astype(np.int64) for name in ("gap_count", "gap_start"))
        ends = np.cumsum(counts)
        gaps = np.empty(int(counts.sum()), np.float32)
        for first in range(0, len(counts), _BATCH):  # in batches, since the index is twice the size of the gaps
            part = slice(first, first + _BATCH)
            begin, end = ends[first] - counts[first], ends[part][-1]
            shift = np.repeat(starts[part] - (ends[part] - counts[part]), counts[part])
            gaps[begin:end] = self.gaps_us[shift + np.arange(begin, end)]
        return gaps

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Table":
        table = cls({}, np.empty(0, np.float32))
        gaps, stores = array("f"), {name: array("d") for name in (*_NUMBERS, *_DERIVED)}
        stream = iter(records)
        while batch := list(itertools.islice(stream, _BATCH)):
            columns, batch_gaps = _columns_of(batch, len(gaps))
            gaps.frombytes(batch_gaps.tobytes())
            for name, column in columns.items():
                stores[name].frombytes(column.astype(np.float64).tobytes())
            table._note_texts(batch)
        order = np.argsort(np.frombuffer(stores["start_s"]), kind="stable")
        table.columns = {name: np.frombuffer(stores.pop(name))[order] for name in list(stores)}
        table.gaps_us = np.frombuffer(gaps, np.float32)
        return table

    def _note_texts(self, batch: list[Record]) -> None:
        for record in batch:
            if record.limit_headers:
                self.limit_headers = record.limit_headers
            if record.error and record.error_message:
                seen = self.messages.setdefault(record.error, Counter())
                if len(seen) < _MOST_MESSAGES or record.error_message in seen:
                    seen[record.error_message] += 1


def _columns_of(batch: list[Record], gaps_before: int) -> tuple[dict[str, Floats], NDArray[np.float32]]:
    numbers = np.array(list(map(attrgetter(*_NUMBERS), batch)), np.float64)
    flat = array("Q")
    for record in batch:
        flat.fromlist(record.gaps_us)
    gaps = np.frombuffer(flat, np.int64)
    counts = np.array([len(record.gaps_us) for record in batch])
    starts = np.cumsum(counts) - counts
    sums, longest, some = np.zeros(len(batch)), np.full(len(batch), np.nan), counts > 0
    sums[some], longest[some] = np.add.reduceat(gaps, starts[some]), np.maximum.reduceat(gaps, starts[some])
    phases = np.array([_PHASES[record.phase] for record in batch])
    errors = np.array([_ERRORS[record.error] for record in batch])
    derived = (phases, errors, counts, sums / 1000, longest / 1000, starts + gaps_before)
    return dict(zip((*_NUMBERS, *_DERIVED), (*numbers.T, *derived), strict=True)), gaps.astype(np.float32)
