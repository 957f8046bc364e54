"""A run's records, sorted out: which requests count, and each one's latencies."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from trilemma.judge.coverage import Coverage
from trilemma.judge.needs import TAIL
from trilemma.judge.spending import Spending
from trilemma.judge.statistics import Ordered, Repeated, Series
from trilemma.judge.targets import Target
from trilemma.records.manifest import Ending, Manifest
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table

_FIRST_FEW = 10
_ROUNDING_S = 3e-6
_MOST_GAPS, _FEWEST_KEPT = 5_000_000, 5000


class Sample:
    """One that is part of a `whole` shares its window. `stored` counts the records, where the table holds fewer.

    `tail` is the chance that the truth lies beyond either end of an interval. While a run goes on, requests that began
    after `recorded_until_s` may still be open, and so have no record yet.

    In a gateway's run, a request is `excused` if its tenant's own limit stopped it or its client sent it wrong. Like
    a cancelled one, it is neither a success nor the service's failure.
    """

    def __init__(
        self,
        table: Table,
        manifest: Manifest,
        whole: "Sample | None" = None,
        *,
        segment: str | None = None,
        phase: Phase = Phase.MEASURE,
        stored: int = 0,
        tail: float = TAIL,
        recorded_until_s: float = math.inf,
    ) -> None:
        self.table, self.manifest, self._whole, self._stored = table, manifest, whole, stored or len(table)
        self.segment: str | None = segment or (whole.segment if whole else None)
        self.tail: float = whole.tail if whole else tail
        self.recorded_until_s = recorded_until_s
        self.succeeded = table.ended_with(None)
        self.cancelled = table.ended_with(Failure.CANCELLED)
        self.tenant_limited = table.ended_with(Failure.TENANT_LIMIT)
        self.client_faults: Mask = np.equal(table["client_fault"], 1) & ~self.succeeded
        self.excused = self.tenant_limited | self.client_faults
        self.estimated: Mask = np.equal(table["tokens_estimated"], 1)
        self.end_s = table["end_s"] if "end_s" in table.columns else table["start_s"] + table["e2e_ms"] / 1000
        self._tasks: Sample | None = None
        self._lacks = manifest.settings.get("lacks", ())  # what an imported run's records only seem to have
        self._ordered: dict[str, Ordered] = {}
        self._phase, self.in_window = phase, table.in_phase(phase)
        self.sent = self.in_window & ~self.cancelled & ~self.excused
        self.ok = self.in_window & self.succeeded
        self.failed = self.sent & ~self.succeeded

    def within(self, rows: Mask) -> "Sample":
        """Only these of the measured requests count."""
        return Sample(self.table.select(self.in_window & rows), self.manifest, self, phase=self._phase)

    def note_tasks(self, tasks: "Sample") -> None:
        self._tasks = tasks

    @cached_property
    def settings(self) -> dict[str, Any]:
        own = (entry.settings for entry in self.manifest.segments if entry.name == self.segment)
        return self.manifest.settings | next(own, {})

    @property
    def run(self) -> "Sample":
        return self._whole.run if self._whole else self

    @cached_property
    def is_timed(self) -> bool:
        """Some tools' files have each request's latencies, and not when it started."""
        return not np.isnan(self.run.table["start_s"][:1]).any()

    @cached_property
    def spending(self) -> Spending:
        return Spending(self)

    @property
    def missing(self) -> int:
        return self._whole.missing if self._whole else max(0, (self.manifest.records or 0) - self._stored)

    @property
    def is_whole(self) -> bool:
        """A run that was cut short lacks its slowest requests. One with gaps is whole outside them."""
        if self.table.recording_gaps:
            return True
        steady = not self.manifest.stages and not self.manifest.settings.get("trace")  # else the rest was different
        planned = self.manifest.ending is Ending.COMPLETE or (steady and self.manifest.ending is Ending.MAX_SPEND)
        cut = any((sample.in_window & sample.cancelled).any() for sample in (self, self._tasks) if sample)
        cut = cut and not self.manifest.gateway  # there a client that left after too long a wait counts as a timeout
        return planned and not self.missing and not cut and (self._whole is None or self._whole.is_whole)

    @cached_property
    def coverage(self) -> Coverage:
        return self._whole.coverage if self._whole else Coverage(self.table.recording_gaps)

    @property
    def outside_gaps(self) -> "Sample":
        """The requests that arrived outside every gap."""
        return self._without_gaps or self

    @cached_property
    def _without_gaps(self) -> "Sample | None":
        covered = self.coverage.covers(self.table["start_s"])
        return None if covered.all() else self.within(covered)

    @cached_property
    def rate_coverage(self) -> Coverage | None:
        """The gaps that rates leave out. None if there are none, or if they hold most of the run's requests."""
        if self._whole is not None:
            return self._whole.rate_coverage
        if not self.table.recording_gaps:
            return None
        covered = self.coverage.covers(self.table["start_s"][self.in_window])
        return self.coverage if 2 * covered.sum() > len(covered) else None

    @property
    def rate_window_s(self) -> float:
        """The length of the time over which rates are taken."""
        start_s, end_s = self.rate_coverage.without_gaps(self.window_s) if self.rate_coverage else self.window_s
        return end_s - start_s

    @cached_property
    def arrived_s(self) -> Floats:
        """When each request started, or the task that it is part of."""
        if self._tasks is None:
            return self.table["start_s"]
        _, firsts, owners = np.unique(self.table["index"], return_index=True, return_inverse=True)
        return self.table["start_s"][firsts][owners]

    @cached_property
    def by_stage(self) -> list["Sample"]:
        """By when each request was meant to start. The last stage keeps a task's calls that outlast the window."""
        if not self.manifest.stages:
            return []
        due_s = self.table["start_s"] - self.table["send_lag_ms"] / 1000 - self.window_s[0] + _ROUNDING_S
        numbers = np.searchsorted([stage.start_s for stage in self.manifest.stages[1:]], due_s, side="right")
        return [self.within(numbers == number) for number in range(len(self.manifest.stages))]

    def breaks(self, target: Target) -> Mask:
        """Requests that failed, or were not within a latency target's limit."""
        values = self.per_request(target.metric)
        slow = values > target.limit if "=" in target.sign else values >= target.limit
        return slow | ~self.succeeded | (self.unanswered & (target.metric == "first_answer"))

    def within_limits(self, targets: Iterable[Target]) -> Mask | None:
        """Successes that kept all these latency limits. None if the run lacks the metric of one."""
        good = self.succeeded.copy()
        for target in targets:
            if self.succeeded.any() and np.isnan(self.per_request(target.metric)[self.succeeded]).all():
                return None
            good &= ~self.breaks(target)
        return good

    @cached_property
    def in_flight(self) -> Floats:
        """How many of the run's other requests were open when each was sent."""
        return self._others_before(self.run.end_s)

    @cached_property
    def waiting(self) -> Floats:
        """How many of those had no output yet."""
        table = self.run.table
        return self._others_before(table["start_s"] + np.fmin(table["ttft_ms"], table["e2e_ms"]) / 1000)

    def _others_before(self, ends_s: Floats) -> Floats:
        began, sent_s = (own.table["start_s"] + own.table["held_ms"] / 1000 for own in (self.run, self))
        ended = np.searchsorted(np.sort(ends_s), sent_s + _ROUNDING_S, side="right")
        return np.asarray(np.maximum(0, np.searchsorted(np.sort(began), sent_s) - ended), np.float64)

    @cached_property
    def last_start_s(self) -> float:
        return float(self.table["start_s"].max(initial=0.0))

    @property
    def degraded(self) -> Mask:
        """By a real gateway. A simulated deployment has the column `reliefs`."""
        return np.greater(self.table.columns.get("degraded", np.zeros(len(self.table))), 0)

    @cached_property
    def unanswered(self) -> Mask:
        """Streamed successes that ended before their reasoning did."""
        if self.manifest.source == "imported" and np.isnan(self.table["first_answer_ms"]).all():
            return np.zeros_like(self.succeeded)
        return self.succeeded & ~np.isnan(self.table["ttft_ms"]) & np.isnan(self.table["first_answer_ms"])

    @cached_property
    def steady_s(self) -> tuple[float, float]:
        """The part of the window in which the load was neither building up from nothing nor draining."""
        if self._whole is not None:
            return self._whole.steady_s
        (start, end), unit = self.window_s, self._tasks or self
        first = (unit.end_s - unit.table["start_s"])[unit.succeeded][:_FIRST_FEW]
        whole = self.manifest.window.duration_s is not None and self.manifest.ending is Ending.COMPLETE
        return max(start, float(first.max(initial=0.0))), end if whole else min(end, unit.last_start_s)

    def longest_seen(self, metric: str) -> float:
        """Among measured requests that did not succeed, counting a wait that was still going on at a timeout."""
        table = self.table
        rows = self.in_window & ~self.succeeded & ~self.excused
        seen, waited = self.per_request(metric), table["e2e_ms"]
        if metric == "itl":
            waited = waited - table["ttft_ms"] - table["gap_sum_ms"]
        elif metric in ("ttft", "first_answer"):
            waited = np.where(np.isnan(seen), waited, np.nan)
        if metric not in ("tpot", "cost"):
            seen = np.fmax(seen, np.where(table.ended_with(Failure.TIMEOUT) | self.cancelled, waited, np.nan))
        return float(np.nanmax(seen[rows], initial=0.0))

    @cached_property
    def window_s(self) -> tuple[float, float]:
        if self._whole is not None:
            return self._whole.window_s
        if not self.is_timed:
            return 0.0, 0.0
        window, manifest = self.manifest.window, self.manifest
        end = float(self.end_s[self.in_window].max(initial=0.0))
        if window.duration_s is not None:
            planned = window.warmup_s + window.duration_s
            stopped = self.last_start_s if manifest.ending is Ending.MAX_SPEND else manifest.stopped_s or end
            end = planned if manifest.ending is Ending.COMPLETE else min(planned, stopped)
        return window.warmup_s, max(window.warmup_s, end)

    @property
    def cost(self) -> Floats | None:
        return self.spending.each

    def per_request(self, metric: str) -> Floats:
        """NaN where a request has none. For `itl` it is the request's longest gap."""
        table = self.table
        if metric in self._lacks or (metric == "cost" and self.cost is None):
            return np.full(len(table), np.nan)
        if metric == "cost" and self.cost is not None:
            return self.cost
        if metric == "tpot":
            # Every output event holds at least one token, whatever the counts say.
            steps = np.fmax(table["output_tokens"] - table["hidden_tokens"] - 1, table["gap_count"])
            return np.fmax(table["gap_sum_ms"] / np.where(table["gap_count"] > 0, steps, np.nan), table["tpot_ms"])
        return table["gap_max_ms" if metric == "itl" else f"{metric}_ms"]

    def series(self, metric: str) -> Series:
        """Of the measured successes, in the order of their starts. Multiply by `scale_of` for the metric's unit.

        It serves to see correlation, so of very many gaps it holds only those of evenly spaced requests.
        """
        if metric == "itl" and metric not in self._lacks:
            return self.table.gaps_of(self._thinned(self.ok))
        values = self.per_request(metric)[self.ok]
        return values[~np.isnan(values)]

    def ordered(self, metric: str) -> Ordered:
        if metric not in self._ordered:
            self._ordered[metric] = (
                self._ordered_gaps() if metric == "itl" and metric not in self._lacks else np.sort(self.series(metric))
            )
        return self._ordered[metric]

    def _ordered_gaps(self) -> Ordered:
        if self.table.shares_gaps:
            return Repeated(*self.table.counted_gaps_of(self.ok))
        gaps = self.table.all_gaps_of(self.ok)
        gaps.sort()
        return gaps

    def _thinned(self, rows: Mask) -> Mask:
        kept, positions = np.zeros_like(rows), np.flatnonzero(rows)
        step = min(int(self.table["gap_count"][rows].sum()) // _MOST_GAPS, len(positions) // _FEWEST_KEPT)
        kept[positions[:: max(1, step)]] = True
        return kept


def scale_of(metric: str) -> float:
    return 1e-3 if metric == "itl" else 1.0
