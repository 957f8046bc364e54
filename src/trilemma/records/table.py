"""A run in memory: its request records as NumPy columns, in the order in which the requests started.

`ColumnBuilder` turns batches of records into columns, and `Table` holds them. A run may have millions of records, so
both are written for speed and memory:

- Every column is float64. A name or an enum is stored as a code: its position in a list of the distinct values.
- Most columns hold one value throughout. Such a column is a broadcast of that value, and takes no memory.
- The columns for billing details and for assistants exist only if some record needs them.

Two kinds of run attach more to their table. A gateway's run lists the periods for which records are missing, and a
simulated deployment's run has time series of its replicas and its queue.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from trilemma.records.manifest import Costs
from trilemma.records.record import AssistantOutcome, Billing, Failure, Phase, QualityCheck, Record, is_filtered

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Every table has these columns, which are copied from the record fields of the same names.
NUMERIC_COLUMNS = (
    *("start_s", "send_lag_ms", "held_ms", "connect_ms", "tls_ms", "ttft_ms", "first_answer_ms", "e2e_ms"),
    *("asked_input_tokens", "asked_output_tokens", "input_tokens", "output_tokens", "cached_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "hidden_tokens", "unexplained_tokens", "tokens_estimated"),
    *("retries", "throttled", "reconnected", "blurred_events", "blur_ms", "ttft_blur_ms", "rtt_ms", "index"),
    *("server_queue_ms", "server_load_ms", "server_prefill_ms", "server_decode_ms", "server_total_ms"),
    *("cache_write_1h_tokens", "batch_size", "shared_tokens", "repeated", "turn", "turns", "step", "turn_calls"),
    *("tpot_ms", "cost_usd", "client_fault"),
)
# Every table has these too: codes for the fields that are not numbers, and a summary of each record's token gaps.
DERIVED_COLUMNS = (
    *("phase", "error", "segment", "tenant", "route", "error_message", "finish_reason", "degraded"),
    *("gap_count", "gap_sum_ms", "gap_max_ms", "gap_start"),
)

# A table has the following columns only where they apply.
FILE_COLUMN = "file"  # which of several files the record came from
BILLING_COLUMN = "billing"  # a position in `Table.billings`
STATED_USD_COLUMN = "stated_usd"  # the charge that the reply stated
UNPRICED_COLUMN = "unpriced"  # a position in `Table.unpriced`
SCORE_COLUMNS = ("case", "score", "missed", "truncated")
STAGE_PREFIX = "stage "  # followed by the name of an assistant's stage: its duration in ms
STAGE_START_PREFIX = "start of "  # followed by the name of an assistant's stage: its start in ms
MODEL_CALLS_PREFIX = "called "  # followed by the name of a count: its sum over an assistant request's model calls
# There is also a column "TECHNIQUE AMOUNT" for each pair of these.
EFFECT_TECHNIQUES = ("cache", "reranking", "routing")
EFFECT_AMOUNTS = ("added_ms", "saved_ms", "added_usd", "saved_usd")

PHASE_CODES = {phase: code for code, phase in enumerate(Phase)}
ERROR_CODES = {error: code for code, error in enumerate((None, *Failure))}
OUTCOME_CODES = {outcome: code for code, outcome in enumerate(AssistantOutcome, 1)}
CHECK_CODES = {check: code for code, check in enumerate(QualityCheck)}
# The codes in the column `finish_reason`. It is 0 for a reply without one.
FINISH_NORMAL = 1
FINISH_FILTERED = 2

_FIELD_DEFAULTS = {field.name: field.default for field in structs.fields(Record)}
_TOKEN_FIELDS = (
    *("input_tokens", "output_tokens", "cached_tokens"),
    *("cache_write_tokens", "reasoning_tokens", "cache_write_1h_tokens"),
)
_MAX_DISTINCT_MESSAGES = 100  # that are counted for each segment and kind of failure
_MAX_STAGES = 200
_MAX_GROWTH_FACTOR = 64

_encode_billing = msgspec.msgpack.Encoder().encode


def column_code(kind: Failure | Phase | None) -> int:
    """Returns the code of a phase in the column `phase`, or of a failure in the column `error`. A success is 0."""
    return PHASE_CODES[kind] if isinstance(kind, Phase) else ERROR_CODES[kind]


def constant_column(value: float | None, count: int) -> Floats:
    """Returns a read-only column that repeats one value and takes no memory."""
    return np.broadcast_to(np.float64(np.nan if value is None else value), count)


class BatchGaps(NamedTuple):
    """The inter-token gaps of a batch of records: all of them end to end, and each record's count, sum and maximum."""

    values_us: NDArray[np.float32]
    counts: Ints
    sums_ms: Floats
    max_ms: Floats

    @classmethod
    def from_values(cls, values_us: Ints, counts: Ints) -> "BatchGaps":
        """Summarizes gaps that lie end to end, of which each record has as many as `counts` says."""
        has_gaps = counts > 0
        starts = (np.cumsum(counts) - counts)[has_gaps]
        sums_us = np.zeros(len(counts))
        sums_us[has_gaps] = np.add.reduceat(values_us, starts)
        max_us = np.full(len(counts), np.nan)
        max_us[has_gaps] = np.maximum.reduceat(values_us, starts)
        return cls(values_us.astype(np.float32), counts, sums_us / 1000, max_us / 1000)

    @classmethod
    def from_records(cls, batch: Sequence[Record]) -> "BatchGaps":
        """Collects the gaps of fully decoded records."""
        values_us = array("q")
        for record in batch:
            values_us.fromlist(record.gaps_us)
        counts = np.array([len(record.gaps_us) for record in batch])
        return cls.from_values(np.frombuffer(values_us, np.int64), counts)


class ColumnBuilder:
    """Collects batches of records into columns, and into the lists of values that the codes in them refer to."""

    def __init__(self) -> None:
        self.segments: list[str | None] = []
        self.tenants: list[str | None] = []
        self.routes: list[str | None] = []
        self.error_texts: dict[str | None, int] = {None: 0}
        self.error_counts: dict[tuple[str | None, Failure], Counter[str]] = {}
        self.limit_headers: str | None = None
        self.gaps_us = _GrowingArray(np.float32)
        self.billing = _BillingColumns()
        self._assistant = _AssistantColumns()
        self._columns = {name: _DenseColumn() for name in (*NUMERIC_COLUMNS, *DERIVED_COLUMNS)}
        self._row_count = 0
        self._shift_s = 0.0
        self._first_row_by_file: list[int] = []

    def begin_file(self, shift_s: float) -> None:
        """Notes that the next records come from another file, whose clock started at `shift_s`."""
        self._shift_s = shift_s
        self._first_row_by_file.append(self._row_count)

    def add(self, batch: Sequence[Record], gaps: BatchGaps, share_done: float = 1.0) -> None:
        """Adds a batch. `share_done` is the share of all input read so far, from which memory is reserved at once."""
        fields = _transpose(batch)
        if self._shift_s:
            fields["start_s"] = [start_s + self._shift_s for start_s in fields["start_s"]]
        for name in NUMERIC_COLUMNS:
            self._columns[name].extend(fields[name], share_done)
        for name, values in self._derive_columns(fields, gaps).items():
            self._columns[name].extend(values, share_done)
        self.gaps_us.extend(gaps.values_us, share_done)
        if self._assistant.has_requests or any(fields["outcome"]):
            self._assistant.add(batch, self._row_count)
        self.billing.add(fields["billing"], fields["unpriced"], self._row_count)
        self._row_count += len(batch)
        if any(fields["error"]) or any(fields["limit_headers"]):
            self._count_messages(batch, fields["segment"])

    def finish(self) -> dict[str, Floats]:
        """Returns the columns, sorted by start time. It frees each unsorted one as it goes, so call it only once."""
        order = np.argsort(self._columns["start_s"].take(slice(None)), kind="stable")
        columns = {name: self._columns.pop(name).take(order) for name in list(self._columns)}
        columns |= {name: values[order] for name, values in self.billing.columns(self._row_count)}
        columns |= {name: values[order] for name, values in self._assistant.columns(self._row_count)}
        if len(self._first_row_by_file) > 1:
            files = np.searchsorted(self._first_row_by_file[1:], order, side="right")
            columns[FILE_COLUMN] = files.astype(np.float64)
        return columns

    def _derive_columns(self, fields: dict[str, list[Any]], gaps: BatchGaps) -> dict[str, Any]:
        return {
            "phase": list(map(PHASE_CODES.__getitem__, fields["phase"])),
            "error": list(map(ERROR_CODES.__getitem__, fields["error"])),
            "segment": _encode_names(fields["segment"], self.segments),
            "tenant": _encode_names(fields["tenant"], self.tenants),
            "route": _encode_names(fields["route"], self.routes),
            "error_message": self._encode_error_texts(fields["error_message"]),
            "finish_reason": _map_distinct(_finish_code, fields["finish_reason"]),
            "degraded": _map_distinct(_degraded_code, fields["degraded"]),
            "gap_count": gaps.counts,
            "gap_sum_ms": gaps.sums_ms,
            "gap_max_ms": gaps.max_ms,
            "gap_start": np.cumsum(gaps.counts) - gaps.counts + self.gaps_us.size,
        }

    def _encode_error_texts(self, texts: list[str | None]) -> list[int]:
        if not any(texts):
            return [0] * len(texts)
        codes = self.error_texts
        return [codes.setdefault(text, len(codes)) for text in texts]

    def _count_messages(self, batch: Sequence[Record], segments: list[str | None]) -> None:
        """Counts the error messages by segment and kind of failure, and keeps the last rate-limit headers."""
        for record, segment in zip(batch, segments, strict=True):
            if record.limit_headers:
                self.limit_headers = record.limit_headers
            if record.error and record.error_message:
                counts = self.error_counts.setdefault((segment, record.error), Counter())
                if len(counts) < _MAX_DISTINCT_MESSAGES or record.error_message in counts:
                    counts[record.error_message] += 1


def _transpose(batch: Sequence[Record]) -> dict[str, list[Any]]:
    """Returns the values of each record field. A field that the batch was decoded without gets its default."""
    names = batch[0].__struct_fields__
    values = list(itertools.chain.from_iterable(map(structs.astuple, batch)))
    fields = {name: values[position :: len(names)] for position, name in enumerate(names)}
    fields |= {name: [default] * len(batch) for name, default in _FIELD_DEFAULTS.items() if name not in fields}
    return fields


def _encode_names(names: list[str | None], known: list[str | None]) -> list[int]:
    """Returns the position of each name in `known`, to which it first adds the new ones."""
    known[:] = dict.fromkeys([*known, *dict.fromkeys(names)])
    if len(known) == 1:
        return [0] * len(names)
    codes = {name: code for code, name in enumerate(known)}
    return list(map(codes.__getitem__, names))


def _map_distinct(encode: Callable[[str | None], int], texts: list[str | None]) -> list[int]:
    """Encodes each text, calling the function only once for each distinct one."""
    codes = {text: encode(text) for text in set(texts)}
    return list(map(codes.__getitem__, texts))


def _finish_code(reason: str | None) -> int:
    if not reason:
        return 0
    return FINISH_FILTERED if is_filtered(reason) else FINISH_NORMAL


def _degraded_code(steps: str | None) -> int:
    """Returns 1 for a degraded request, -1 if a gateway told its client that it was not degraded, and otherwise 0."""
    if not steps:
        return 0
    return -1 if steps == "none" else 1


class _GrowingArray:
    """An array that can be appended to, and that reserves its expected final size early.

    Memory that is never written costs nothing, and NumPy puts large arrays in huge pages, which fill faster.
    """

    def __init__(self, dtype: type) -> None:
        self._buffer: NDArray[Any] = np.empty(0, dtype)
        self.size = 0

    @property
    def values(self) -> NDArray[Any]:
        """The values appended so far."""
        return self._buffer[: self.size]

    def extend(self, values: NDArray[Any], share_done: float) -> None:
        """Appends values, after which `share_done` of the whole input has been read.

        The start of the input may be unlike the rest, so the buffer never grows by more than a fixed factor at once.
        """
        end = self.size + len(values)
        if end > len(self._buffer):
            expected_size = int(1.25 * end / share_done)
            capacity = min(max(expected_size, 3 * self.size // 2), _MAX_GROWTH_FACTOR * end)
            buffer = np.empty(capacity, self._buffer.dtype)
            buffer[: self.size] = self.values
            self._buffer = buffer
        self._buffer[self.size : end] = values
        self.size = end


class _DenseColumn:
    """A column with a value for every record. It stores nothing for as long as all its values are equal."""

    def __init__(self) -> None:
        self._stored: _GrowingArray | None = None
        self._constant: Any = None
        self._constant_count = 0

    def extend(self, values: Any, share_done: float) -> None:
        """Appends a list or an array of values."""
        all_equal = isinstance(values, list) and values[0] == values[-1] and values.count(values[0]) == len(values)
        if self._stored is None:
            if all_equal and (not self._constant_count or values[0] == self._constant):
                self._constant = values[0]
                self._constant_count += len(values)
                return
            self._stored = _GrowingArray(np.float64)
            self._stored.extend(constant_column(self._constant, self._constant_count), share_done)
        numbers = constant_column(values[0], len(values)) if all_equal else np.asarray(values, np.float64)
        self._stored.extend(numbers, share_done)

    def take(self, order: NDArray[np.intp] | slice) -> Floats:
        """Returns all the values, in this order."""
        if self._stored is None:
            return constant_column(self._constant, self._constant_count)
        return self._stored.values[order]


class _SparseColumn:
    """A column in which only some rows have a value."""

    def __init__(self) -> None:
        self.rows = array("q")
        self.values = array("d")

    def set(self, row: int, value: float) -> None:
        """Sets the value of a row that has none yet."""
        self.rows.append(row)
        self.values.append(value)

    def to_dense(self, row_count: int, default: float) -> Floats:
        """Returns the whole column, with the default in the other rows."""
        column = np.full(row_count, default)
        column[np.asarray(self.rows)] = self.values
        return column


class _BillingColumns:
    """The columns for what replies reported about their bills.

    Equal billings share one entry of `billings`. A stated charge differs for each request, so it gets a column, and
    the entry holds 0 in its place.
    """

    def __init__(self) -> None:
        self.billings: list[Billing | None] = [None]
        self.unpriced_codes: dict[tuple[str, ...], int] = {(): 0}
        self._billing_codes: dict[bytes, int] = {}
        self._columns = {name: _SparseColumn() for name in (BILLING_COLUMN, STATED_USD_COLUMN, UNPRICED_COLUMN)}

    def add(
        self, billings: Sequence[Billing | None], unpriced: Sequence[tuple[str, ...] | None], first_row: int
    ) -> None:
        """Adds the `billing` and `unpriced` fields of a batch of records."""
        if any(billings):
            for row, billing in enumerate(billings, first_row):
                if billing is not None:
                    self._add_billing(billing, row)
        if any(unpriced):
            for row, names in enumerate(unpriced, first_row):
                if names:
                    code = self.unpriced_codes.setdefault(names, len(self.unpriced_codes))
                    self._columns[UNPRICED_COLUMN].set(row, code)

    def columns(self, row_count: int) -> Iterator[tuple[str, Floats]]:
        """Yields each column that has a value, with its name."""
        for name, column in self._columns.items():
            if column.rows:
                yield name, column.to_dense(row_count, np.nan if name == STATED_USD_COLUMN else 0.0)

    def _add_billing(self, billing: Billing, row: int) -> None:
        if billing.usd is not None:
            self._columns[STATED_USD_COLUMN].set(row, billing.usd)
            billing = structs.replace(billing, usd=0.0)
        code = self._billing_codes.setdefault(_encode_billing(billing), len(self.billings))
        if code == len(self.billings):
            self.billings.append(billing)
        self._columns[BILLING_COLUMN].set(row, code)


class _AssistantColumns:
    """The columns that only an assistant's requests have: outcome, stages, effects, score and model-call usage."""

    def __init__(self) -> None:
        self.has_requests = False
        self._columns: dict[str, _SparseColumn] = {}
        self._stage_names: set[str] = set()
        self._last_request_id: str | None = None
        self._id_hashes = array("q")  # the hash of each request's id, in the order in which the requests were added
        self._stray_calls: dict[int, list[Record]] = {}  # by the hash of their request's id

    def add(self, batch: Sequence[Record], first_row: int) -> None:
        """Adds a batch. A model call usually follows its request, but a rotation may have put it in a later file."""
        for row, record in enumerate(batch, first_row):
            if record.outcome is not None:
                self._add_request(record, row)
            elif record.phase is Phase.INNER and self.has_requests:
                if record.request_id == self._last_request_id:
                    self._add_call(record, -1)
                else:
                    self._stray_calls.setdefault(hash(record.request_id), []).append(record)

    def columns(self, row_count: int) -> Iterator[tuple[str, Floats]]:
        """Yields each column that has a value, with its name."""
        self._add_stray_calls()
        for name, column in self._columns.items():
            yield name, column.to_dense(row_count, np.nan)

    def _add_request(self, record: Record, row: int) -> None:
        self.has_requests = True
        self._last_request_id = record.request_id
        self._id_hashes.append(hash(record.request_id))
        for name, value in self._request_values(record, row):
            if name not in self._columns:
                self._columns[name] = _SparseColumn()
            self._columns[name].set(row, np.nan if value is None else value)

    def _add_call(self, call: Record, request_position: int) -> None:
        for name, amount in _call_usage(call):
            self._columns[MODEL_CALLS_PREFIX + name].values[request_position] += amount

    def _add_stray_calls(self) -> None:
        """Adds each stray call to its request. A call whose request is in a run that was not read is left out."""
        if not self._stray_calls:
            return
        for position, id_hash in enumerate(self._id_hashes):
            for call in self._stray_calls.pop(id_hash, ()):
                self._add_call(call, position)

    def _request_values(self, record: Record, row: int) -> Iterator[tuple[str, float | None]]:
        """Yields the name of each column that a request has a value in, and that value."""
        yield "outcome", OUTCOME_CODES[record.outcome or AssistantOutcome.ANSWERED]
        for name, _ in _call_usage(record):
            yield MODEL_CALLS_PREFIX + name, 0.0
        for name, (start_ms, duration_ms) in (record.stages or {}).items():
            if name in self._stage_names or len(self._stage_names) < _MAX_STAGES:
                self._stage_names.add(name)
                yield STAGE_PREFIX + name, duration_ms
                yield STAGE_START_PREFIX + name, start_ms
        for technique, amounts in (record.effects or {}).items():
            if technique in EFFECT_TECHNIQUES and len(amounts) == len(EFFECT_AMOUNTS):
                for name, amount in zip(EFFECT_AMOUNTS, amounts, strict=True):
                    yield f"{technique} {name}", amount
        if record.sampled:
            yield "case", row
            yield "score", 0.0 if record.error else record.score
            yield "missed", CHECK_CODES[record.missed] if record.missed else None
            yield "truncated", record.finish_reason == "length"


def _call_usage(call: Record) -> Iterator[tuple[str, float]]:
    """Yields what one model call adds to each sum of its request."""
    for name in _TOKEN_FIELDS:
        yield name, getattr(call, name) or 0
    yield "requests", 0 if call.input_tokens is None else 1
    yield "estimates", 1 if call.tokens_estimated else 0


_BATCH_SIZE = 1000


@dataclass
class Table:
    """The records of a run as columns. Every column is float64, has NaN for unknown, and is never written to.

    The inter-token gaps of all requests lie end to end in `gaps_us`. The columns `gap_start` and `gap_count` say which
    of them belong to each request. The top of this module lists the other columns and their codes.
    """

    columns: dict[str, Floats]
    gaps_us: NDArray[np.float32]  # half the memory of float64, and exact up to 16 s
    # How often each error message occurred, by segment and kind of failure.
    error_counts: dict[tuple[str | None, Failure], Counter[str]] = field(default_factory=dict)
    limit_headers: str | None = None  # the last rate-limit headers that any request received
    segments: list[str | None] = field(default_factory=list)  # the column `segment` holds positions in this
    shares_gaps: bool = False  # in a simulated run, the requests of one batch refer to the same stored gaps
    tenants: list[str | None] = field(default_factory=list)  # for the column `tenant`
    error_texts: list[str | None] = field(default_factory=lambda: [None])  # for the column `error_message`
    deployment: "DeploymentTimeSeries | None" = None
    routes: list[str | None] = field(default_factory=list)  # for the column `route`
    recording_gaps: Sequence["RecordingGap"] = ()
    billings: Sequence[Billing | None] = (None,)  # for the column `billing`
    unpriced: Sequence[tuple[str, ...]] = ((),)  # for the column `unpriced`

    @staticmethod
    def from_records(records: Iterable[Record]) -> "Table":
        """Builds a table from records in any order."""
        builder = ColumnBuilder()
        stream = iter(records)
        while batch := list(itertools.islice(stream, _BATCH_SIZE)):
            builder.add(batch, BatchGaps.from_records(batch))
        return Table.from_builder(builder)

    @staticmethod
    def from_builder(builder: ColumnBuilder) -> "Table":
        """Builds a table from everything that was added to the builder, which cannot be used afterwards."""
        return Table(
            columns=builder.finish(),
            gaps_us=builder.gaps_us.values,
            error_counts=builder.error_counts,
            limit_headers=builder.limit_headers,
            segments=builder.segments,
            tenants=builder.tenants,
            error_texts=list(builder.error_texts),
            routes=builder.routes,
            billings=builder.billing.billings,
            unpriced=list(builder.billing.unpriced_codes),
        )

    @staticmethod
    def from_columns(
        columns: Mapping[str, Floats], gaps_us: NDArray[np.float32], segments: list[str | None]
    ) -> "Table":
        """Builds a simulated run's table from columns that are already sorted. A missing one holds its default."""
        count = len(columns["start_s"])
        defaults = structs.asdict(Record(index=0, start_s=0.0, e2e_ms=0.0))
        default_columns = {name: constant_column(defaults[name], count) for name in NUMERIC_COLUMNS}
        default_columns["finish_reason"] = constant_column(FINISH_NORMAL, count)
        return Table(default_columns | dict(columns), gaps_us, segments=segments, shares_gaps=True)

    def __len__(self) -> int:
        return len(self["start_s"])

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def in_phase(self, phase: Phase) -> Mask:
        """Returns a mask of the requests in a phase."""
        return np.equal(self["phase"], PHASE_CODES[phase])

    def ended_with(self, error: Failure | None) -> Mask:
        """Returns a mask of the requests that failed in this way, or of the successes if `error` is None."""
        return np.equal(self["error"], ERROR_CODES[error])

    def in_segment(self, name: str | None) -> Mask:
        """Returns a mask of the requests in a segment."""
        return np.equal(self["segment"], self.segments.index(name) if name in self.segments else -1)

    def on_route(self, name: str) -> Mask:
        """Returns a mask of the requests that a gateway sent on a route."""
        return np.equal(self["route"], self.routes.index(name) if name in self.routes else -1)

    def billed(self, name: str) -> Floats:
        """Returns a column of token counts, or "requests", as a provider bills it.

        For an assistant's request, that is the sum over its model calls.
        """
        counts = (self["input_tokens"] >= 0).astype(np.float64) if name == "requests" else self[name]
        if "outcome" not in self.columns:
            return counts
        return np.where(np.isnan(self["outcome"]), counts, self[MODEL_CALLS_PREFIX + name])

    def backend_calls(self) -> "Table":
        """Returns the traffic that reached the backends: an assistant's model calls in place of its requests."""
        if "outcome" not in self.columns:
            return self
        phases = np.where(self.in_phase(Phase.INNER), PHASE_CODES[Phase.MEASURE], self["phase"])
        table = replace(self, columns=self.columns | {"phase": phases}).select(np.isnan(self["outcome"]))
        return replace(table, columns={name: table[name] for name in (*NUMERIC_COLUMNS, *DERIVED_COLUMNS)})

    def select(self, rows: Mask) -> "Table":
        """Returns a table of the rows in a mask. It shares `gaps_us` with this one."""
        return self.take(np.flatnonzero(rows))

    def take(self, positions: NDArray[np.intp]) -> "Table":
        """Returns a table of the rows at these positions, which must be in ascending order."""
        columns = {}
        for name, values in self.columns.items():
            is_constant = values.strides[0] == 0
            columns[name] = values[: len(positions)] if is_constant else values[positions]
        messages = {}
        if self.error_counts:
            segments = {self.segments[int(code)] for code in np.unique(columns["segment"])}
            messages = {
                (segment, error): counts
                for (segment, error), counts in self.error_counts.items()
                if segment in segments
            }
        return replace(self, columns=columns, error_counts=messages)

    def gaps_of(self, rows: Mask) -> NDArray[np.float32]:
        """Returns a copy of these requests' inter-token gaps in microseconds, request after request."""
        counts = self["gap_count"][rows].astype(np.int64)
        stored_starts = self["gap_start"][rows].astype(np.int64)
        ends = np.cumsum(counts)
        gaps_us = np.empty(int(counts.sum()), np.float32)
        # The index array is twice the size of the gaps that it selects, so it is built in batches.
        for first in range(0, len(counts), _BATCH_SIZE):
            batch = slice(first, first + _BATCH_SIZE)
            starts = ends[batch] - counts[batch]
            begin = starts[0]
            end = ends[batch][-1]
            shifts = np.repeat(stored_starts[batch] - starts, counts[batch])
            gaps_us[begin:end] = self.gaps_us[shifts + np.arange(begin, end)]
        return gaps_us

    def all_gaps_of(self, rows: Mask) -> NDArray[np.float32]:
        """Returns these requests' inter-token gaps in any order, which is quicker if they are most of a large run."""
        if self["gap_count"].sum() != len(self.gaps_us):
            return self.gaps_of(rows)
        stored_order = np.argsort(self["gap_start"], kind="stable")
        is_selected = np.repeat(rows[stored_order], self["gap_count"][stored_order].astype(np.int64))
        gaps_us: NDArray[np.float32] = self.gaps_us[is_selected]
        return gaps_us

    def counted_gaps_of(self, rows: Mask) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Returns each stored gap that any of these requests has, and how many of them share it."""
        starts = self["gap_start"][rows].astype(np.int64)
        ends = starts + self["gap_count"][rows].astype(np.int64)
        size = len(self.gaps_us) + 1
        counts = np.bincount(starts, minlength=size)
        counts -= np.bincount(ends, minlength=size)
        is_used = np.cumsum(counts, out=counts)[:-1] > 0
        return self.gaps_us[is_used], counts[:-1][is_used]


# What a gateway's run adds. `reading.py` finds these.


class RecordingGapCause(StrEnum):
    """Why a gateway's run lacks records."""

    UNFINISHED = "unfinished"  # the gateway was killed, or is still running
    WRITE_FAILED = "write_failed"
    RECORDS_MISSING = "records_missing"


class RecordingGap(NamedTuple):
    """A period of arrival times for which some requests may have no record."""

    from_s: float
    to_s: float
    cause: RecordingGapCause
    missing: int | None  # the number of missing records, if that is known


# What a simulated deployment's run adds. Each series has a value for every second since the start of the run.

ComponentKind = Literal["replicas", "serverless", "api", "tier"]
ANSWER_CACHE = "answer cache"  # the name of the component that the degradation ladder adds


class ScaleUpLag(NamedTuple):
    """How long it took to add one replica."""

    total_s: float
    starting_s: float  # the part from the autoscaler's order until the replica was ready


@dataclass(kw_only=True)
class DeploymentComponent:
    """What one pool or tier of a simulated deployment did."""

    name: str
    kind: ComponentKind
    ready: Floats  # replicas that were serving
    starting: Floats  # replicas that were starting
    utilization: Floats  # work in progress / capacity, which is infinite where there is work and no capacity
    sync_period_s: int | None = None  # its autoscaler's period
    waits_for_model: bool = False  # it holds a request while the model answers
    lags: list[ScaleUpLag] = field(default_factory=list)
    unmet_demand_s: float = 0.0  # the longest time for which the load needed a replica that was not ordered
    refused: int = 0
    quota_spent_at_start: bool = False  # its quota was already used up at the start
    cold_starts: int = 0
    mean_replicas: float | None = None
    month_usd: float | None = None  # the monthly cost of its replicas
    idle_share: float | None = None


class OutageImpact(NamedTuple):
    """What one simulated outage did."""

    text: str  # the outage as the user wrote it
    at_s: float
    noticed_s: float
    restored_s: float | None
    lost: int  # requests
    retried: int
    fails_over: bool
    depends_on_timing: bool  # an outage at another moment may lose a different number of requests


@dataclass(kw_only=True)
class DeploymentTimeSeries:
    """What a simulated deployment did over time, apart from its requests."""

    components: list[DeploymentComponent]  # the column `pool` holds positions in this, or -1 if none served a request
    queued: Floats  # queued requests
    active_rungs: Floats  # the number of active degradation steps
    degradation_steps: list[str]  # the degradation steps; the column `applied_rungs` has a bit for each
    outages: list[OutageImpact]
    costs: Costs
    token_cost_columns: list[str]  # the names of the columns that hold token costs
    unpriced_components: list[str]  # the components whose price is unknown
    can_shed: bool
