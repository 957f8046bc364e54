"""A run in memory: its request records as NumPy columns, in the order in which the requests started.

Two kinds of run attach more to their table. A gateway's run lists the periods for which records are missing, and a
simulated deployment's run has time series of its replicas and its queue.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from trilemma.records.columns import (
    DERIVED_COLUMNS,
    ERROR_CODES,
    FINISH_NORMAL,
    MODEL_CALLS_PREFIX,
    NUMERIC_COLUMNS,
    PHASE_CODES,
    BatchGaps,
    ColumnBuilder,
    Floats,
    Mask,
    constant_column,
)
from trilemma.records.manifest import Costs
from trilemma.records.record import Billing, Failure, Phase, Record

_BATCH_SIZE = 1000


@dataclass
class Table:
    """The records of a run as columns. Every column is float64, has NaN for unknown, and is never written to.

    The inter-token gaps of all requests lie end to end in `gaps_us`. The columns `gap_start` and `gap_count` say which
    of them belong to each request. The module `columns` lists the other columns and their codes.
    """

    columns: dict[str, Floats]
    gaps_us: NDArray[np.float32]  # half the memory of float64, and exact up to 16 s
    # How often each error message occurred, by segment and kind of failure.
    messages: dict[tuple[str | None, Failure], Counter[str]] = field(default_factory=dict)
    limit_headers: str | None = None  # the last rate-limit headers that any request received
    segments: list[str | None] = field(default_factory=list)  # the column `segment` holds positions in this
    shares_gaps: bool = False  # in a simulated run, the requests of one batch refer to the same stored gaps
    tenants: list[str | None] = field(default_factory=list)  # for the column `tenant`
    texts: list[str | None] = field(default_factory=lambda: [None])  # for the column `error_message`
    course: "DeploymentTimeSeries | None" = None
    routes: list[str | None] = field(default_factory=list)  # for the column `route`
    recording_gaps: Sequence["RecordingGap"] = ()
    billings: Sequence[Billing | None] = (None,)  # for the column `billing`
    unpriced: Sequence[tuple[str, ...]] = ((),)  # for the column `unpriced`

    @staticmethod
    def of(records: Iterable[Record]) -> "Table":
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
            messages=builder.messages,
            limit_headers=builder.limit_headers,
            segments=builder.segments,
            tenants=builder.tenants,
            texts=list(builder.error_texts),
            routes=builder.routes,
            billings=builder.billing.billings,
            unpriced=list(builder.billing.unpriced_codes),
        )

    @staticmethod
    def of_columns(columns: Mapping[str, Floats], gaps_us: NDArray[np.float32], segments: list[str | None]) -> "Table":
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

    def as_back_ends_saw_it(self) -> "Table":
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
        if self.messages:
            segments = {self.segments[int(code)] for code in np.unique(columns["segment"])}
            messages = {
                (segment, error): counts for (segment, error), counts in self.messages.items() if segment in segments
            }
        return replace(self, columns=columns, messages=messages)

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


# What a gateway's run adds. The module `gateway_runs` finds these.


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
    use: Floats  # work in progress / capacity, which is infinite where there is work and no capacity
    sync_s: int | None = None  # its autoscaler's period
    waits_on_others: bool = False  # it holds a request while the model answers
    lags: list[ScaleUpLag] = field(default_factory=list)
    unanswered_s: float = 0.0  # the longest time for which the load needed a replica that was not ordered
    refused: int = 0
    starts_spent: bool = False  # its quota was already used up at the start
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
    by_chance: bool  # an outage at another moment may lose a different number of requests


@dataclass(kw_only=True)
class DeploymentTimeSeries:
    """What a simulated deployment did over time, apart from its requests."""

    components: list[DeploymentComponent]  # the column `pool` holds positions in this, or -1 if none served a request
    waiting: Floats  # queued requests
    rung: Floats  # the number of active degradation steps
    reliefs: list[str]  # the degradation steps; the column `reliefs` has a bit for each
    losses: list[OutageImpact]
    costs: Costs
    token_usd: list[str]  # the names of the columns that hold token costs
    unpriced: list[str]  # the components whose price is unknown
    can_shed: bool
