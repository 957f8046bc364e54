"""A run's records as columns, in the order in which the requests started."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from trilemma.records.record import Failure, Phase, Record

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_NUMBERS = (
    *("start_s", "send_lag_ms", "held_ms", "connect_ms", "tls_ms", "ttft_ms", "first_answer_ms", "e2e_ms"),
    *("asked_input_tokens", "asked_output_tokens", "input_tokens", "output_tokens", "cached_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "hidden_tokens", "unexplained_tokens", "tokens_estimated"),
    *("retries", "throttled", "reconnected", "blurred_events", "blur_ms", "ttft_blur_ms"),
)
_DERIVED = ("phase", "error", "finish_reason", "gap_count", "gap_sum_ms", "gap_max_ms", "gap_start")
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

    def all_gaps_of(self, rows: Mask) -> NDArray[np.float32]:
        """As `gaps_of`, but in no order, which is quicker for most of a large run."""
        stored = np.argsort(self["gap_start"], kind="stable")
        gaps: NDArray[np.float32] = self.gaps_us[np.repeat(rows[stored], self["gap_count"][stored].astype(np.int64))]
        return gaps

    @staticmethod
    def of(records: Iterable[Record]) -> "Table":
        builder, stream = TableBuilder(), iter(records)
        while batch := list(itertools.islice(stream, _BATCH)):
            builder.add(batch, Gaps.of_records(batch))
        return builder.table()


class Gaps(NamedTuple):
    """Of a batch of records: all gaps end to end, and each record's count, sum and longest."""

    values_us: NDArray[np.float32]
    counts: NDArray[np.int64]
    sums_ms: Floats
    longest_ms: Floats

    @classmethod
    def of(cls, values_us: NDArray[np.int64], counts: NDArray[np.int64]) -> "Gaps":
        sums, longest, some = np.zeros(len(counts)), np.full(len(counts), np.nan), counts > 0
        starts = (np.cumsum(counts) - counts)[some]
        sums[some], longest[some] = np.add.reduceat(values_us, starts), np.maximum.reduceat(values_us, starts)
        return cls(values_us.astype(np.float32), counts, sums / 1000, longest / 1000)

    @classmethod
    def of_records(cls, batch: Sequence[Record]) -> "Gaps":
        values = array("q")
        for record in batch:
            values.fromlist(record.gaps_us)
        return cls.of(np.frombuffer(values, np.int64), np.array([len(record.gaps_us) for record in batch]))


class _Growing:
    """Room that is never written costs nothing, and numpy takes large arrays in huge pages, which fill faster."""

    def __init__(self, kind: type) -> None:
        self._room: NDArray[Any] = np.empty(0, kind)
        self.size = 0

    @property
    def values(self) -> NDArray[Any]:
        return self._room[: self.size]

    def extend(self, values: NDArray[Any], share_done: float) -> None:
        end = self.size + len(values)
        if end > len(self._room):
            old, self._room = self.values, np.empty(max(2 * self.size, int(1.25 * end / share_done)), self._room.dtype)
            self._room[: self.size] = old
        self._room[self.size : end], self.size = values, end


class TableBuilder:
    def __init__(self) -> None:
        self._table = Table({}, np.empty(0, np.float32))
        self._gaps = _Growing(np.float32)
        self._stores = {name: _Growing(np.float64) for name in (*_NUMBERS, *_DERIVED)}

    def add(self, batch: Sequence[Record], gaps: Gaps, share_done: float = 1.0) -> None:
        """`share_done` of all records are in with these, so that room can be taken once."""
        names, flat = batch[0].__struct_fields__, list(itertools.chain.from_iterable(map(astuple, batch)))
        fields = {name: flat[position :: len(names)] for position, name in enumerate(names)}
        phases, errors = map(_PHASES.__getitem__, fields["phase"]), map(_ERRORS.__getitem__, fields["error"])
        finished = list(map(bool, fields["finish_reason"]))
        starts = np.cumsum(gaps.counts) - gaps.counts + self._gaps.size
        derived = (list(phases), list(errors), finished, gaps.counts, gaps.sums_ms, gaps.longest_ms, starts)
        for name, values in (*((name, fields[name]) for name in _NUMBERS), *zip(_DERIVED, derived, strict=True)):
            self._stores[name].extend(_as_floats(values), share_done)
        self._gaps.extend(gaps.values_us, share_done)
        if any(fields["error"]) or any(fields["limit_headers"]):
            self._note_texts(batch)

    def table(self) -> Table:
        table, stores = self._table, self._stores
        order = np.argsort(stores["start_s"].values, kind="stable")
        table.columns = {name: stores.pop(name).values[order] for name in list(stores)}
        table.gaps_us = self._gaps.values
        return table

    def _note_texts(self, batch: Sequence[Record]) -> None:
        for record in batch:
            if record.limit_headers:
                self._table.limit_headers = record.limit_headers
            if record.error and record.error_message:
                seen = self._table.messages.setdefault(record.error, Counter())
                if len(seen) < _MOST_MESSAGES or record.error_message in seen:
                    seen[record.error_message] += 1


def _as_floats(values: Any) -> Floats:
    # Most columns hold one value throughout, and converting is slow.
    if isinstance(values, list) and values[0] == values[-1] and values.count(values[0]) == len(values):
        return np.full(len(values), np.nan if values[0] is None else values[0], np.float64)
    return np.asarray(values, np.float64)
