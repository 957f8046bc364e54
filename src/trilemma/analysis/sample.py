"""A sample of request records: which of them count, when they were measured, and each one's metrics.

`RequestSample` is what every statistic is computed on. `ThroughputMeter` gives its rates, and `GapCoverage` leaves out
the time for which a gateway's records are incomplete.

An open reply is one that was cancelled while it was streaming, as at the end of a sweep's stage. Leaving those out
would favor short replies, so `expected_tokens` estimates the length that each would have reached.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from trilemma.analysis.statistics import CountedValues, Distribution, Series, SortedValues, describe_sorted
from trilemma.analysis.targets import METRICS, Counted, Target, TargetMetric
from trilemma.analysis.verdict import TAIL_PROBABILITY
from trilemma.pricing.charging import SampleSpending
from trilemma.records.manifest import Manifest, RawSettings, RunEnding, StoredSettings
from trilemma.records.reading import merge_recording_gaps
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Ints, Mask, RecordingGap, Table, column_code

TIME_ROUNDING_S = 3e-6  # stored times are rounded, so two that differ by less than this may be the same moment
_SLICES = 10
_RAMP_REQUESTS = 10  # the load is taken to be building up for as long as the slowest of its first requests lasted
_MAX_SERIES_GAPS = 5_000_000
_MIN_SERIES_REQUESTS = 5000
_LIMIT_TOLERANCE = 0.1  # a reply within this share of the requested length ran to its limit
_TAIL_POINTS = 400


class RequestSample:
    """The rows of a table, with masks that say which of them count.

    Of any phase, a request `succeeded`, was `cancelled`, was `excused`, or failed. In a gateway's run it is excused if
    its tenant's rate limit stopped it or its client sent it wrong. Like a cancelled one, it is then neither a success
    nor the service's failure. Of the requests `in_window`, the rest were `sent`, and are either `ok` or `failed`.

    A sample that is part of a `parent` shares its window. `stored_records` is for a table that holds fewer.
    `tail` is the probability that the truth lies beyond one end of an interval. While a run goes on, requests that
    began after `recorded_until_s` may still be open, and so have no record yet.
    """

    def __init__(
        self,
        table: Table,
        manifest: Manifest,
        parent: "RequestSample | None" = None,
        *,
        segment: str | None = None,
        phase: Phase = Phase.MEASURE,
        stored_records: int = 0,
        tail: float = TAIL_PROBABILITY,
        recorded_until_s: float = math.inf,
    ) -> None:
        self.table = table
        self.manifest = manifest
        self.segment: str | None = segment or (parent.segment if parent else None)
        self.tail: float = parent.tail if parent else tail
        self.recorded_until_s = recorded_until_s
        self.tasks: RequestSample | None = None
        self._parent = parent
        self._phase = phase
        self._stored = stored_records or len(table)
        self._absent_metrics = manifest.settings.lacks  # what an imported run's records only seem to have
        self._sorted_values: dict[str, SortedValues] = {}

        self.succeeded = table.ended_with(None)
        self.cancelled = table.ended_with(Failure.CANCELLED)
        self.tenant_limited = table.ended_with(Failure.TENANT_LIMIT)
        self.client_faults: Mask = np.equal(table["client_fault"], 1) & ~self.succeeded
        self.excused = self.tenant_limited | self.client_faults
        self.estimated: Mask = np.equal(table["tokens_estimated"], 1)
        self.end_s = table["end_s"] if "end_s" in table.columns else table["start_s"] + table["e2e_ms"] / 1000

        self.in_window = table.in_phase(phase)
        self.sent = self.in_window & ~self.cancelled & ~self.excused
        self.ok = self.in_window & self.succeeded
        self.failed = self.sent & ~self.succeeded

    @property
    def run(self) -> "RequestSample":
        """The sample of the whole run."""
        return self._parent.run if self._parent else self

    @cached_property
    def raw_settings(self) -> RawSettings:
        """The run's settings as they are stored, overridden by those of this sample's segment."""
        overrides = (entry.raw_settings for entry in self.manifest.segments if entry.name == self.segment)
        return self.manifest.raw_settings | next(overrides, {})

    @cached_property
    def settings(self) -> StoredSettings:
        """The run's settings, overridden by those of this sample's segment."""
        return StoredSettings.from_raw(self.raw_settings)

    def set_tasks(self, tasks: "RequestSample") -> None:
        """Records the tasks that these calls make up, which from then on are the load's arrivals."""
        self.tasks = tasks
        # Pricing the calls for their tasks may have read these, when each call still counted as an arrival.
        vars(self).pop("arrived_s", None)
        vars(self).pop("steady_s", None)

    # Subsets

    def within(self, rows: Mask) -> "RequestSample":
        """Returns the sample of only these of the measured requests."""
        return RequestSample(self.table.select(self.in_window & rows), self.manifest, self, phase=self._phase)

    @cached_property
    def by_stage(self) -> list["RequestSample"]:
        """A sample for each stage of the load, by when each request was due.

        The last stage keeps the calls of a task that outlast the window.
        """
        stages = self.manifest.stages
        if not stages:
            return []
        due_s = self.table["start_s"] - self.table["send_lag_ms"] / 1000 - self.window_s[0] + TIME_ROUNDING_S
        stage_numbers = np.searchsorted([stage.start_s for stage in stages[1:]], due_s, side="right")
        return [self.within(stage_numbers == number) for number in range(len(stages))]

    @property
    def degraded(self) -> Mask:
        """The requests that a real gateway degraded. A simulated deployment has `applied_rungs` instead."""
        return np.greater(self.table.columns.get("degraded", np.zeros(len(self.table))), 0)

    @property
    def shed(self) -> Mask:
        """The requests that a gateway shed."""
        return self.table.ended_with(Failure.SHED)

    @cached_property
    def unanswered(self) -> Mask:
        """The streamed successes that ended before their reasoning did."""
        has_no_answer = np.isnan(self.table["first_answer_ms"])
        if self.manifest.source == "imported" and has_no_answer.all():
            return np.zeros_like(self.succeeded)
        return self.succeeded & ~np.isnan(self.table["ttft_ms"]) & has_no_answer

    def count_failures(self, rows: Mask) -> dict[Failure, int]:
        """Returns how many of these rows ended with each kind of failure."""
        return {kind: int((self.table.ended_with(kind) & rows).sum()) for kind in Failure}

    # Metrics

    def per_request(self, metric: str) -> Floats:
        """Returns each row's latency in ms or its cost, or NaN where it has none. For `itl` it is the longest gap."""
        if metric not in self._absent_metrics:
            latency_ms = METRICS[metric].latency_ms
            if latency_ms is not None:
                return latency_ms(self.table)
            if metric == "cost" and self.cost is not None:
                return self.cost
        return np.full(len(self.table), np.nan)

    def series(self, metric: str) -> Series:
        """Returns the measured successes' values in the order of their starts. Multiply by `metric_scale`.

        A series serves to measure autocorrelation, so of very many gaps it holds only those of evenly spaced requests.
        """
        if self._is_per_gap(metric):
            return self.table.gaps_of(self._thin_out(self.ok))
        values = self.per_request(metric)[self.ok]
        return values[~np.isnan(values)]

    def sorted_values(self, metric: str) -> SortedValues:
        """Returns all the measured successes' values, sorted. Multiply by `metric_scale`."""
        if metric not in self._sorted_values:
            is_per_gap = self._is_per_gap(metric)
            self._sorted_values[metric] = self._sort_gaps() if is_per_gap else np.sort(self.series(metric))
        return self._sorted_values[metric]

    def describe_latency(self, metric: str) -> Distribution:
        """Returns a latency's statistics over the measured successes, in ms."""
        return describe_sorted(self.sorted_values(metric), metric_scale(metric))

    @property
    def first_output_ms(self) -> Floats:
        """Each request's TTFT, or its total time if it was not streamed."""
        return np.fmin(self.table["ttft_ms"], self.table["e2e_ms"])

    @property
    def is_streamed(self) -> bool:
        """Whether any measured success has a TTFT."""
        return not np.isnan(self.table["ttft_ms"][self.ok]).all()

    @property
    def lacks_token_counts(self) -> bool:
        """Whether there were successes, and none has a count of output tokens."""
        return bool(self.ok.any() and np.isnan(self.table["output_tokens"][self.ok]).all())

    @property
    def lacks_input_counts(self) -> bool:
        """Whether there were successes, and none has a count of input tokens."""
        return bool(self.ok.any() and np.isnan(self.table["input_tokens"][self.ok]).all())

    @cached_property
    def spending(self) -> SampleSpending:
        """What the requests cost, in detail."""
        return SampleSpending(self)

    @property
    def cost(self) -> Floats | None:
        """Each request's cost, or None if that is unknown."""
        return self.spending.per_request

    def violates(self, target: Target) -> Mask:
        """Returns the requests that failed, or were not within a latency target's limit."""
        values = self.per_request(target.metric)
        slow = values > target.limit if "=" in target.sign else values >= target.limit
        if target.metric == "first_answer":
            slow |= self.unanswered
        return slow | ~self.succeeded

    def within_limits(self, targets: Iterable[Target]) -> Mask | None:
        """Returns the successes that met every limit on a call's latency. None if the run lacks the metric of one."""
        good = self.succeeded.copy()
        for target in targets:
            if not target.is_call_latency:
                continue
            if self.succeeded.any() and np.isnan(self.per_request(target.metric)[self.succeeded]).all():
                return None
            good &= ~self.violates(target)
        return good

    def max_among_failures(self, metric: str) -> float:
        """Returns the most that was seen of measured requests which did not succeed, with any wait until a timeout."""
        table = self.table
        seen = self.per_request(metric)
        if metric == "itl" or METRICS[metric].includes_queue_wait:
            waited_ms = table["e2e_ms"]
            if metric == "itl":
                waited_ms = waited_ms - table["ttft_ms"] - table["gap_sum_ms"]
            elif metric != "e2e":
                waited_ms = np.where(np.isnan(seen), waited_ms, np.nan)
            was_still_waiting = table.ended_with(Failure.TIMEOUT) | self.cancelled
            seen = np.fmax(seen, np.where(was_still_waiting, waited_ms, np.nan))
        rows = self.in_window & ~self.succeeded & ~self.excused
        return float(np.nanmax(seen[rows], initial=0.0))

    # Time

    @cached_property
    def is_timed(self) -> bool:
        """Whether the requests have start times. Some tools' files have only their latencies."""
        return not np.isnan(self.run.table["start_s"][:1]).any()

    @cached_property
    def window_s(self) -> tuple[float, float]:
        """The start and the end of the measurement window, in seconds since the run began."""
        if self._parent is not None:
            return self._parent.window_s
        if not self.is_timed:
            return 0.0, 0.0
        manifest = self.manifest
        window = manifest.window
        end_s = float(self.end_s[self.in_window].max(initial=0.0))
        if window.duration_s is not None:
            planned_end_s = window.warmup_s + window.duration_s
            if manifest.ending is RunEnding.COMPLETE:
                end_s = planned_end_s
            elif manifest.ending is RunEnding.MAX_SPEND:
                end_s = min(planned_end_s, self.last_start_s)
            else:
                end_s = min(planned_end_s, manifest.stopped_s or end_s)
        return window.warmup_s, max(window.warmup_s, end_s)

    @cached_property
    def steady_s(self) -> tuple[float, float]:
        """The part of the window in which the load was neither building up from nothing nor draining."""
        if self._parent is not None:
            return self._parent.steady_s
        start_s, end_s = self.window_s
        arrivals = self.tasks or self
        first_durations_s = (arrivals.end_s - arrivals.table["start_s"])[arrivals.succeeded][:_RAMP_REQUESTS]
        if self.manifest.window.duration_s is None or self.manifest.ending is not RunEnding.COMPLETE:
            end_s = min(end_s, arrivals.last_start_s)
        return max(start_s, float(first_durations_s.max(initial=0.0))), end_s

    @cached_property
    def last_start_s(self) -> float:
        """When the last request of any phase started."""
        return float(self.table["start_s"].max(initial=0.0))

    @cached_property
    def arrived_s(self) -> Floats:
        """When each request started, or the task that it is part of."""
        return self.table["start_s"] if self.tasks is None else arrival_times_s(self.table)

    @property
    def sent_s(self) -> Floats:
        """When each request went out, after any wait for `--max-in-flight` or in a gateway's queue."""
        return self.table["start_s"] + self.table["held_ms"] / 1000

    @cached_property
    def in_flight(self) -> Floats:
        """How many of the run's other requests were open when each was sent."""
        return self._count_open(self.run.end_s)

    @cached_property
    def waiting(self) -> Floats:
        """How many of the run's other requests were waiting for their first output when each was sent."""
        return self._count_open(self.run.table["start_s"] + self.run.first_output_ms / 1000)

    def per_second(self, amounts: Floats) -> Floats | None:
        """Returns the rate at which these amounts arrived, in each tenth of the time in which the run sent requests.

        Costs are counted this way, since money is spent when a request is sent.
        """
        manifest = self.manifest
        duration_s = manifest.window.duration_s
        rows = self.in_window
        if not self.is_timed:
            if not duration_s:
                return None
            sums: Floats = np.array([part.sum() for part in np.array_split(amounts[rows], _SLICES)])
            return sums * _SLICES / duration_s

        first_s, last_s = self.window_s
        starts_s = self.run.arrived_s[self.run.in_window]
        is_open_loop = not manifest.settings.concurrency and manifest.source != "imported"
        # An open loop's final drain is no part of its rate, unless the run was little more than one volley.
        if duration_s is None and is_open_loop and len(starts_s) > 1 and np.ptp(starts_s) > (last_s - first_s) / 2:
            first_s = starts_s.min()
            last_s = first_s + np.ptp(starts_s) * len(starts_s) / (len(starts_s) - 1)
        arrived_s = self.arrived_s
        if coverage := self.rate_coverage:
            first_s, last_s = coverage.without_gaps((first_s, last_s))
            rows = rows & coverage.covers(arrived_s)
            arrived_s = arrived_s - coverage.skipped_s(arrived_s)
        if last_s <= first_s or not math.isfinite(last_s):
            return None
        totals: Floats = np.histogram(arrived_s[rows], _SLICES, (first_s, last_s + 1e-9), weights=amounts[rows])[0]
        return totals / ((last_s - first_s) / _SLICES)

    # Missing records

    @property
    def missing_records(self) -> int:
        """The number of records that the run wrote and its file lacks."""
        if self._parent is not None:
            return self._parent.missing_records
        return max(0, (self.manifest.records or 0) - self._stored)

    @property
    def is_complete(self) -> bool:
        """Whether the run has its slowest requests. One that was cut short lacks them.

        A gateway's run with gaps counts as complete, since it is judged outside them.
        """
        if self.table.recording_gaps:
            return True
        manifest = self.manifest
        if manifest.ending is not RunEnding.COMPLETE:
            is_constant_load = not manifest.stages and not manifest.settings.trace
            if manifest.ending is not RunEnding.MAX_SPEND or not is_constant_load:  # the rest would have been different
                return False
        if self.missing_records:
            return False
        # At a gateway, a client that left after too long a wait counts as a timeout.
        if not manifest.gateway and any((part.in_window & part.cancelled).any() for part in (self, self.tasks) if part):
            return False
        return self._parent is None or self._parent.is_complete

    @cached_property
    def coverage(self) -> "GapCoverage":
        """The gaps in a gateway's records."""
        return self._parent.coverage if self._parent else GapCoverage(self.table.recording_gaps)

    @cached_property
    def outside_gaps(self) -> "RequestSample | None":
        """The sample of the requests that arrived outside every gap. None if all of them did."""
        covered = self.coverage.covers(self.table["start_s"])
        return None if covered.all() else self.within(covered)

    @cached_property
    def rate_coverage(self) -> "GapCoverage | None":
        """The gaps that rates leave out. None if there are none, or if they hold most of the run's requests."""
        if self._parent is not None:
            return self._parent.rate_coverage
        if not self.table.recording_gaps:
            return None
        covered = self.coverage.covers(self.table["start_s"][self.in_window])
        return self.coverage if 2 * covered.sum() > len(covered) else None

    @property
    def rate_window_s(self) -> float:
        """The length of the time over which rates are taken."""
        start_s, end_s = self.rate_coverage.without_gaps(self.window_s) if self.rate_coverage else self.window_s
        return end_s - start_s

    def _count_open(self, run_ends_s: Floats) -> Floats:
        sent_s = self.sent_s
        begun = np.searchsorted(np.sort(self.run.sent_s), sent_s)
        ended = np.searchsorted(np.sort(run_ends_s), sent_s + TIME_ROUNDING_S, side="right")
        return np.asarray(np.maximum(0, begun - ended), np.float64)

    def _is_per_gap(self, metric: str) -> bool:
        return metric == "itl" and metric not in self._absent_metrics

    def _sort_gaps(self) -> SortedValues:
        if self.table.shares_gaps:
            return CountedValues(*self.table.counted_gaps_of(self.ok))
        gaps = self.table.all_gaps_of(self.ok)
        gaps.sort()
        return gaps

    def _thin_out(self, rows: Mask) -> Mask:
        """Returns evenly spaced rows, so that their gaps between tokens fit in memory."""
        positions = np.flatnonzero(rows)
        gap_count = int(self.table["gap_count"][rows].sum())
        step = min(gap_count // _MAX_SERIES_GAPS, len(positions) // _MIN_SERIES_REQUESTS)
        kept = np.zeros_like(rows)
        kept[positions[:: max(1, step)]] = True
        return kept


def metric_scale(metric: str) -> float:
    """Returns the factor from a sample's series to the metric's unit. Gaps between tokens are kept in microseconds."""
    return 1e-3 if metric == "itl" else 1.0


def arrival_times_s(table: Table) -> Floats:
    """Returns when each request started, or the first call of the task that it is part of."""
    _, first_rows, arrival_of_row = np.unique(table["index"], return_index=True, return_inverse=True)
    return table["start_s"][first_rows][arrival_of_row]


class GapCoverage:
    """The gaps in a gateway's records, as a mask over requests and as a clock that stops in each gap."""

    def __init__(self, gaps: Sequence[RecordingGap]) -> None:
        self.gaps = merge_recording_gaps(gaps)
        self._edges_s = np.array([(gap.from_s, gap.to_s) for gap in self.gaps]).ravel()
        lengths_s = np.array([gap.to_s - gap.from_s for gap in self.gaps])
        skipped_s = np.cumsum(lengths_s)
        self._skipped_at_edges_s = np.column_stack([skipped_s - lengths_s, skipped_s]).ravel()

    def covers(self, starts_s: Floats) -> Mask:
        """Returns the requests that arrived outside every gap."""
        return np.equal(np.searchsorted(self._edges_s, starts_s, side="right") % 2, 0)

    def skipped_s(self, times_s: Floats) -> Floats:
        """Returns the total length of the gaps before each of these times."""
        if not self.gaps:
            return np.zeros(len(times_s))
        skipped_s: Floats = np.interp(times_s, self._edges_s, self._skipped_at_edges_s)
        return skipped_s

    def without_gaps(self, span_s: tuple[float, float]) -> tuple[float, float]:
        """Returns a span's start and end on the clock that stops in each gap."""
        times_s = np.array(span_s)
        start_s, end_s = (times_s - self.skipped_s(times_s)).tolist()
        return start_s, end_s


class ThroughputMeter:
    """What was delivered inside a span of time, whenever its request began, as a rate in each of ten equal slices.

    A request is credited when it ends, its input when its output begins, and each output token at its own event.
    Failed requests deliver nothing. The gaps in a gateway's records are left out, with the requests that arrived in
    them.
    """

    def __init__(self, sample: RequestSample, start_s: float, end_s: float) -> None:
        table = sample.table
        was_stopped_midway = (sample.cancelled | sample.tenant_limited) & ~np.isnan(table["ttft_ms"])
        self._sample = sample
        self._table = table
        self._succeeded = sample.succeeded
        self._delivering = sample.succeeded | was_stopped_midway
        self._first_output_s = table["start_s"] + sample.first_output_ms / 1000
        self._end_s = sample.end_s
        if coverage := sample.rate_coverage:
            covered = coverage.covers(table["start_s"])
            skipped_s = coverage.skipped_s(table["start_s"])
            self._succeeded = self._succeeded & covered
            self._delivering = self._delivering & covered
            self._first_output_s = self._first_output_s - skipped_s
            self._end_s = self._end_s - skipped_s
        self._edges_s = np.linspace(start_s, end_s + 1e-9, _SLICES + 1)
        self._slice_s = (end_s - start_s) / _SLICES

    @classmethod
    def for_sample(cls, sample: RequestSample, span_s: tuple[float, float] | None = None) -> "ThroughputMeter | None":
        """Returns the meter of a span, by default the window. None if the span is empty or nothing was sent."""
        start_s, end_s = span_s or sample.window_s
        if sample.rate_coverage:
            start_s, end_s = sample.rate_coverage.without_gaps((start_s, end_s))
        return cls(sample, start_s, end_s) if end_s > start_s and sample.sent.any() else None

    def rates_of(self, metric: TargetMetric) -> Floats | None:
        """Returns the rates of a throughput in `METRICS`, or None if no success has a count of its tokens."""
        sample = self._sample
        rates = np.zeros(_SLICES)
        for kind in metric.counted(generates=sample.settings.api != "embeddings"):
            match kind:
                case Counted.REQUESTS:
                    rates += self.requests()
                case Counted.INPUT_TOKENS if not sample.lacks_input_counts:
                    rates += self.input_tokens()
                case Counted.OUTPUT_TOKENS if not sample.lacks_token_counts:
                    rates += self.output_tokens()
                case _:
                    return None
        return rates

    def requests(self, rows: Mask | None = None) -> Floats:
        """Returns the rates of successes, or of those among `rows`."""
        return self._rates(self._end_s, self._succeeded if rows is None else self._succeeded & rows)

    def inputs(self) -> Floats | None:
        """Returns the rates of texts in batches, or None if no request had a batch."""
        batch_sizes = self._table["batch_size"]
        if np.isnan(batch_sizes).all():
            return None
        return self._rates(self._end_s, self._succeeded, np.fmax(batch_sizes, 1))

    def input_tokens(self) -> Floats:
        """Returns the rates of input tokens."""
        return self._rates(self._first_output_s, self._delivering, self._table["input_tokens"])

    def output_tokens(self) -> Floats:
        """Returns the rates of output tokens."""
        tokens = np.where(self._delivering, np.nan_to_num(self._table["output_tokens"]), 0.0)
        last_output_s = self._first_output_s + self._table["gap_sum_ms"] / 1000
        tokens_before_edges = []
        for edge_s in self._edges_s:
            finished = last_output_s < edge_s
            streaming = (self._first_output_s < edge_s) & (last_output_s >= edge_s)
            streamed_tokens = tokens[streaming] @ self._share_before(streaming, edge_s)
            tokens_before_edges.append(tokens[finished].sum() + streamed_tokens)
        return np.diff(tokens_before_edges) / self._slice_s

    def _rates(self, times_s: Floats, rows: Mask, weights: Floats | None = None) -> Floats:
        amounts = None if weights is None else np.nan_to_num(weights[rows])
        rates: Floats = np.histogram(times_s[rows], self._edges_s, weights=amounts)[0] / self._slice_s
        return rates

    def _share_before(self, rows: Mask, edge_s: float) -> Floats:
        """Returns the share of each request's output events before an edge. Its tokens are spread evenly over them."""
        gap_counts = self._table["gap_count"][rows].astype(np.int64)
        elapsed_s = edge_s - self._first_output_s[rows]
        events_before = count_events_before(self._table, rows, elapsed_s)
        share_of_time = elapsed_s * 1000 / np.fmax(self._table["gap_sum_ms"][rows], 1e-9)
        return np.where(gap_counts > 0, np.clip(events_before, 1, gap_counts) / (gap_counts + 1), share_of_time)


def count_events_before(table: Table, rows: Mask, elapsed_s: Floats) -> Ints:
    """Returns how many of each reply's output events had come this long after its first. The caller must clip it."""
    gap_counts = table["gap_count"][rows].astype(np.int64)
    clock_us = np.concatenate([[0.0], np.cumsum(table.gaps_of(rows), dtype=np.float64)])
    first_gaps = np.cumsum(gap_counts) - gap_counts
    return np.asarray(np.searchsorted(clock_us, clock_us[first_gaps] + elapsed_s * 1e6) - first_gaps)


# Open replies


def streaming_rows(table: Table) -> Mask:
    """Returns the open replies, which are the requests that were cancelled after their first token."""
    return table.ended_with(Failure.CANCELLED) & ~np.isnan(table["ttft_ms"])


def delivered_tokens(table: Table) -> Floats:
    """Returns the output tokens that each request received.

    A server reports its count only at the end, so an open reply has as many tokens in each event as whole ones had.
    """
    succeeded = table.ended_with(None)
    events = table["gap_count"] + 1
    counted = succeeded & (table["gap_count"] > 0) & (table["output_tokens"] > 0)
    tokens_per_event = 1.0
    if counted.any():
        tokens_per_event = float(table["output_tokens"][counted].sum() / events[counted].sum())
    tokens = np.where(succeeded, np.nan_to_num(table["output_tokens"]), 0.0)
    return np.where(streaming_rows(table), events * tokens_per_event, tokens)


def expected_tokens(table: Table) -> Floats:
    """Returns each request's output length. A cancelled one gets the mean of the replies that came at least as far.

    That is the Kaplan-Meier estimate of when the model stops by itself, capped at the request's length limit.
    """
    tokens = delivered_tokens(table)
    succeeded = table.ended_with(None)
    cancelled = table.ended_with(Failure.CANCELLED)
    if not cancelled.any():
        return tokens
    limits = np.nan_to_num(table["asked_output_tokens"])
    stopped = succeeded & (tokens < (1 - _LIMIT_TOLERANCE) * limits)
    if (succeeded & (tokens > (1 + _LIMIT_TOLERANCE) * limits + 2)).any():  # the server ignores the limit
        stopped = succeeded
        limits = np.full(len(table), 4 * tokens.max())
    limits = np.maximum(limits, tokens)
    if not stopped.any():
        return np.where(cancelled, limits, tokens)
    grid, survival = _survival_curve(tokens[succeeded | cancelled], tokens[stopped], float(limits.max()))
    area = np.concatenate([[0.0], np.cumsum(survival[:-1] * np.diff(grid))])
    remaining = np.interp(limits, grid, area) - np.interp(tokens, grid, area)
    reached = survival[np.searchsorted(grid, tokens, side="right") - 1]
    return np.where(cancelled, tokens + remaining / np.maximum(reached, 1e-9), tokens)


def _survival_curve(reached: Floats, stops: Floats, longest: float) -> tuple[Floats, Floats]:
    """Returns lengths, and the share of replies that go on past each. Beyond all data, they stop at the mean rate."""
    lengths, counts = np.unique(stops, return_counts=True)
    at_risk = len(reached) - np.searchsorted(np.sort(reached), lengths)
    survival = np.cumprod(1 - counts / at_risk)
    beyond = np.linspace(reached.max(), max(longest, reached.max() + 1), _TAIL_POINTS)
    tail = survival[-1] * np.exp(-(beyond - beyond[0]) * len(stops) / max(1.0, reached.sum()))
    return np.concatenate([[0.0], lengths, beyond]), np.concatenate([[1.0], survival, tail])


def end_window_at_first_open_reply(table: Table) -> Table:
    """Returns a table for a fit, which needs whole replies. Of those sent after an open one, only short ones ended."""
    cancelled = table.ended_with(Failure.CANCELLED)
    measured = table.in_phase(Phase.MEASURE)
    if not (cancelled & measured).any():
        return table
    later = measured & (table["start_s"] >= table["start_s"][cancelled & measured].min())
    changed = {
        "phase": np.where(later, column_code(Phase.COOLDOWN), table["phase"]),
        "output_tokens": np.where(cancelled, np.round(expected_tokens(table)), table["output_tokens"]),
    }
    return replace(table, columns=table.columns | changed)
