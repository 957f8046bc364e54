"""A run's records as columns, in the order in which the requests started."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from trilemma.records.assisted import CALLED, Assisted
from trilemma.records.billing import Billing
from trilemma.records.billing_columns import BillingColumns
from trilemma.records.course import Course
from trilemma.records.gaps import Gap
from trilemma.records.record import Failure, Phase, Record, is_filtered

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_NUMBERS = (
    *("start_s", "send_lag_ms", "held_ms", "connect_ms", "tls_ms", "ttft_ms", "first_answer_ms", "e2e_ms"),
    *("asked_input_tokens", "asked_output_tokens", "input_tokens", "output_tokens", "cached_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "hidden_tokens", "unexplained_tokens", "tokens_estimated"),
    *("retries", "throttled", "reconnected", "blurred_events", "blur_ms", "ttft_blur_ms", "rtt_ms", "index"),
    *("server_queue_ms", "server_load_ms", "server_prefill_ms", "server_decode_ms", "server_total_ms"),
    *("cache_write_1h_tokens", "batch_size", "shared_tokens", "repeated", "turn", "turns", "step", "turn_calls"),
    *("tpot_ms", "cost_usd", "client_fault"),
)
_DERIVED = (
    *("phase", "error", "segment", "tenant", "route", "error_message", "finish_reason", "degraded"),
    *("gap_count", "gap_sum_ms", "gap_max_ms", "gap_start"),
)
_DEFAULTS = {field.name: field.default for field in structs.fields(Record)}  # for a batch that is read without some
_PHASES = {phase: code for code, phase in enumerate(Phase)}
_ERRORS = {error: code for code, error in enumerate((None, *Failure))}
FILTERED = 2  # in the column `finish_reason`, where 0 is none and 1 is any other
_BATCH = 1000
_MOST_MESSAGES = 100
_MOST_GROWTH = 64
FILE = "file"  # the column that says from which of several files each record came


def _finish_code(reason: str | None) -> int:
    return FILTERED if is_filtered(reason) else int(bool(reason))


def _degraded_code(steps: str | None) -> int:
    """Below 0 where a gateway told its client that there were none."""
    return -1 if steps == "none" else int(bool(steps))


def code_of(kind: Failure | Phase | None) -> int:
    """As the columns `error` and `phase` hold it. A success is 0."""
    return _PHASES[kind] if isinstance(kind, Phase) else _ERRORS[kind]


@dataclass
class Table:
    """Every column is float64 with NaN for unknown, and is never written to.

    The gaps of all requests lie end to end in `gaps_us`. In a simulated run they overlap, which is `shares_gaps`:
    requests in one batch have the same gaps. The columns `segment`, `tenant`, `route` and `error_message` hold
    positions in `segments`, `tenants`, `routes` and `texts`. `recording_gaps` are the times for which a gateway's
    records are incomplete.
    """

    columns: dict[str, Floats]
    gaps_us: NDArray[np.float32]  # half the memory of float64, and exact up to 16 s
    messages: dict[tuple[str | None, Failure], Counter[str]] = field(default_factory=dict)
    limit_headers: str | None = None
    segments: list[str | None] = field(default_factory=list)
    shares_gaps: bool = False
    tenants: list[str | None] = field(default_factory=list)
    texts: list[str | None] = field(default_factory=lambda: [None])
    course: Course | None = None
    routes: list[str | None] = field(default_factory=list)
    recording_gaps: Sequence[Gap] = ()
    billings: Sequence[Billing | None] = (None,)
    unpriced: Sequence[tuple[str, ...]] = ((),)

    def __len__(self) -> int:
        return len(self["start_s"])

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def in_phase(self, phase: Phase) -> Mask:
        return np.equal(self["phase"], _PHASES[phase])

    def ended_with(self, error: Failure | None) -> Mask:
        return np.equal(self["error"], _ERRORS[error])

    def in_segment(self, name: str | None) -> Mask:
        return np.equal(self["segment"], self.segments.index(name) if name in self.segments else -1)

    def on_route(self, name: str) -> Mask:
        return np.equal(self["route"], self.routes.index(name) if name in self.routes else -1)

    def billed(self, name: str) -> Floats:
        """A count of tokens, or `requests`, as a provider counts it: an assistant's request by its calls to models."""
        own = (self["input_tokens"] >= 0).astype(np.float64) if name == "requests" else self[name]
        return np.where(np.isnan(self["outcome"]), own, self[CALLED + name]) if "outcome" in self.columns else own

    def as_back_ends_saw_it(self) -> "Table":
        """An assistant's calls to models stand in place of its requests."""
        if "outcome" not in self.columns:
            return self
        phases = np.where(self.in_phase(Phase.INNER), _PHASES[Phase.MEASURE], self["phase"])
        table = replace(self, columns=self.columns | {"phase": phases}).select(np.isnan(self["outcome"]))
        return replace(table, columns={name: table[name] for name in (*_NUMBERS, *_DERIVED)})

    def select(self, rows: Mask) -> "Table":
        """It shares this table's gaps."""
        return self.take(np.flatnonzero(rows))

    def take(self, positions: NDArray[np.intp]) -> "Table":
        """Gives the rows at these positions, which must be in rising order."""
        count = len(positions)
        columns = {
            name: values[positions] if values.strides[0] else values[:count] for name, values in self.columns.items()
        }
        messages = {}
        if self.messages:
            present = {self.segments[int(code)] for code in np.unique(columns["segment"])}
            messages = {key: seen for key, seen in self.messages.items() if key[0] in present}
        return replace(self, columns=columns, messages=messages)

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
        if self["gap_count"].sum() != len(self.gaps_us):
            return self.gaps_of(rows)
        stored = np.argsort(self["gap_start"], kind="stable")
        gaps: NDArray[np.float32] = self.gaps_us[np.repeat(rows[stored], self["gap_count"][stored].astype(np.int64))]
        return gaps

    def counted_gaps_of(self, rows: Mask) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Each stored gap that these requests have, and how many of them have it."""
        starts, size = self["gap_start"][rows].astype(np.int64), len(self.gaps_us) + 1
        counts = np.bincount(starts, minlength=size)
        counts -= np.bincount(starts + self["gap_count"][rows].astype(np.int64), minlength=size)
        used = np.cumsum(counts, out=counts)[:-1] > 0
        return self.gaps_us[used], counts[:-1][used]

    @staticmethod
    def of_columns(given: Mapping[str, Floats], gaps_us: NDArray[np.float32], segments: list[str | None]) -> "Table":
        """A simulated run's, in order already. A column that is not given holds its field's default."""
        count, blank = len(given["start_s"]), structs.asdict(Record(index=0, start_s=0.0, e2e_ms=0.0))
        columns = {name: _filled(blank[name], count) for name in _NUMBERS} | {"finish_reason": _filled(1, count)}
        return Table(columns | dict(given), gaps_us, segments=segments, shares_gaps=True)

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
        """Appends values, after which `share_done` of the whole input has been read.

        The start of the input may be unlike the rest, so room never grows by more than a fixed factor at once.
        """
        end = self.size + len(values)
        if end > len(self._room):
            expected = int(1.25 * end / share_done)
            room = np.empty(min(max(expected, 3 * self.size // 2), _MOST_GROWTH * end), self._room.dtype)
            room[: self.size] = self.values
            self._room = room
        self._room[self.size : end] = values
        self.size = end


class _Column:
    """Most columns hold one value throughout. Those are neither converted nor stored."""

    def __init__(self) -> None:
        self._stored: _Growing | None = None
        self._only: Any = None
        self._count = 0

    def extend(self, values: Any, share_done: float) -> None:
        same = isinstance(values, list) and values[0] == values[-1] and values.count(values[0]) == len(values)
        if self._stored is None and same and (not self._count or values[0] == self._only):
            self._only, self._count = values[0], self._count + len(values)
            return
        if self._stored is None:
            self._stored = _Growing(np.float64)
            self._stored.extend(_filled(self._only, self._count), share_done)
        self._stored.extend(_filled(values[0], len(values)) if same else np.asarray(values, np.float64), share_done)

    def in_order(self, order: NDArray[np.intp] | slice) -> Floats:
        return _filled(self._only, self._count) if self._stored is None else self._stored.values[order]


def _filled(value: float | None, count: int) -> Floats:
    return np.broadcast_to(np.float64(np.nan if value is None else value), count)


def _codes(names: list[str | None], known: list[str | None]) -> list[int]:
    """Their positions in `known`, which grows by the new ones."""
    known[:] = dict.fromkeys([*known, *dict.fromkeys(names)])
    if len(known) == 1:
        return [0] * len(names)
    return list(map({name: code for code, name in enumerate(known)}.__getitem__, names))


class TableBuilder:
    def __init__(self) -> None:
        self._table = Table({}, np.empty(0, np.float32))
        self._gaps = _Growing(np.float32)
        self._billing = BillingColumns()
        self._texts: dict[str | None, int] = {None: 0}
        self._assisted, self._count = Assisted(), 0
        self._shift_s = 0.0
        self._first_rows: list[int] = []
        self._stores = {name: _Column() for name in (*_NUMBERS, *_DERIVED)}

    def begin_file(self, shift_s: float) -> None:
        """Notes that the next records are another file's, whose clock started at `shift_s`."""
        self._shift_s = shift_s
        self._first_rows.append(self._count)

    def add(self, batch: Sequence[Record], gaps: Gaps, share_done: float = 1.0) -> None:
        """`share_done` of all records are in with these, so that room can be taken once."""
        names, flat = batch[0].__struct_fields__, list(itertools.chain.from_iterable(map(structs.astuple, batch)))
        fields = {name: flat[position :: len(names)] for position, name in enumerate(names)}
        fields |= {name: [default] * len(batch) for name, default in _DEFAULTS.items() if name not in fields}
        phases, errors = map(_PHASES.__getitem__, fields["phase"]), map(_ERRORS.__getitem__, fields["error"])
        finished = list(
            map({name: _finish_code(name) for name in set(fields["finish_reason"])}.get, fields["finish_reason"])
        )
        starts = np.cumsum(gaps.counts) - gaps.counts + self._gaps.size
        named = (_codes(fields[name], getattr(self._table, f"{name}s")) for name in ("segment", "tenant", "route"))
        if self._shift_s:
            fields["start_s"] = [start_s + self._shift_s for start_s in fields["start_s"]]
        derived = (
            list(phases),
            list(errors),
            *named,
            self._text_codes(fields["error_message"]),
            finished,
            list(map({own: _degraded_code(own) for own in set(fields["degraded"])}.get, fields["degraded"])),
            gaps.counts,
            gaps.sums_ms,
            gaps.longest_ms,
            starts,
        )
        for name, values in (*((name, fields[name]) for name in _NUMBERS), *zip(_DERIVED, derived, strict=True)):
            self._stores[name].extend(values, share_done)
        self._gaps.extend(gaps.values_us, share_done)
        if self._assisted.is_used or any(fields["outcome"]):
            self._assisted.add(batch, self._count)
        self._billing.add(fields["billing"], fields["unpriced"], self._count)
        self._count += len(batch)
        if any(fields["error"]) or any(fields["limit_headers"]):
            self._note_texts(batch, fields["segment"])

    def table(self) -> Table:
        table, stores = self._table, self._stores
        order = np.argsort(stores["start_s"].in_order(slice(None)), kind="stable")
        table.billings = self._billing.billings
        table.unpriced = self._billing.unpriced
        table.columns = {name: stores.pop(name).in_order(order) for name in list(stores)}
        table.columns |= {name: values[order] for name, values in self._billing.columns(self._count)}
        table.columns |= {name: values[order] for name, values in self._assisted.columns(self._count)}
        if len(self._first_rows) > 1:
            table.columns[FILE] = np.searchsorted(self._first_rows[1:], order, side="right").astype(np.float64)
        table.gaps_us, table.texts = self._gaps.values, list(self._texts)
        return table

    def _text_codes(self, messages: list[str | None]) -> list[int]:
        known = self._texts
        return [known.setdefault(text, len(known)) for text in messages] if any(messages) else [0] * len(messages)

    def _note_texts(self, batch: Sequence[Record], segments: list[str | None]) -> None:
        for record, segment in zip(batch, segments, strict=True):
            if record.limit_headers:
                self._table.limit_headers = record.limit_headers
            if record.error and record.error_message:
                seen = self._table.messages.setdefault((segment, record.error), Counter())
                if len(seen) < _MOST_MESSAGES or record.error_message in seen:
                    seen[record.error_message] += 1
