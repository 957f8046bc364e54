"""A run's records, sorted out: which requests count, and each one's latencies and cost."""

from functools import cached_property

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.judge.statistics import Series
from trilemma.prices.rates import Prices
from trilemma.records.manifest import Ending, Manifest
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table

_FIRST_FEW = 10
_MOST_GAPS, _FEWEST_KEPT = 5_000_000, 5000


class Sample:
    def __init__(self, table: Table, manifest: Manifest) -> None:
        self.table, self.manifest = table, manifest
        self.succeeded = table.ended_with(None)
        self.cancelled = table.ended_with(Failure.CANCELLED)
        self.in_window = table.in_phase(Phase.MEASURE)
        self.sent = self.in_window & ~self.cancelled
        self.ok = self.in_window & self.succeeded
        self.failed = self.sent & ~self.succeeded
        self.estimated: Mask = np.equal(table["tokens_estimated"], 1)
        self.end_s = table["start_s"] + table["e2e_ms"] / 1000
        try:
            self.prices = msgspec.convert(manifest.prices, Prices | None)
        except msgspec.ValidationError as error:
            raise InputError(f"the prices in run.json are damaged: {error}") from None

    @property
    def missing(self) -> int:
        return max(0, (self.manifest.records or 0) - len(self.table))

    @property
    def is_whole(self) -> bool:
        """A run that was cut short lacks its slowest requests, which were still running."""
        planned = self.manifest.ending in (Ending.COMPLETE, Ending.MAX_SPEND)
        return planned and not self.missing and not (self.in_window & self.cancelled).any()

    @cached_property
    def last_start_s(self) -> float:
        return float(self.table["start_s"].max(initial=0.0))

    @cached_property
    def unanswered(self) -> Mask:
        """Streamed successes that ended before their reasoning did."""
        return self.succeeded & ~np.isnan(self.table["ttft_ms"]) & np.isnan(self.table["first_answer_ms"])

    @cached_property
    def steady_s(self) -> tuple[float, float]:
        """The part of the window in which the load was neither building up from nothing nor draining."""
        start, end = self.window_s
        first = self.table["e2e_ms"][self.succeeded][:_FIRST_FEW] / 1000
        whole = self.manifest.window.duration_s is not None and self.manifest.ending is Ending.COMPLETE
        return max(start, float(first.max(initial=0.0))), end if whole else min(end, self.last_start_s)

    def longest_seen(self, metric: str) -> float:
        """Among measured requests that did not succeed, counting a wait that was still going on at a timeout."""
        table, rows = self.table, self.in_window & ~self.succeeded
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
        window, manifest = self.manifest.window, self.manifest
        end = float(self.end_s[self.in_window].max(initial=0.0))
        if window.duration_s is not None:
            planned = window.warmup_s + window.duration_s
            stopped = self.last_start_s if manifest.ending is Ending.MAX_SPEND else manifest.stopped_s or end
            end = planned if manifest.ending is Ending.COMPLETE else min(planned, stopped)
        return window.warmup_s, max(window.warmup_s, end)

    @cached_property
    def cost(self) -> Floats | None:
        if self.prices is None:
            return None
        kinds = ("input", "output", "cached", "cache_write", "reasoning")
        at_unix = self.manifest.started_unix + self.table["start_s"]
        cost: Floats = self.prices.cost(at_unix, *(self.table[f"{kind}_tokens"] for kind in kinds))
        return cost

    def per_request(self, metric: str) -> Floats:
        """NaN where a request has none. For `itl` it is the request's longest gap."""
        table = self.table
        if metric == "cost":
            return np.full(len(table), np.nan) if self.cost is None else self.cost
        if metric == "tpot":
            # Every output event holds at least one token, whatever the counts say.
            steps = np.fmax(table["output_tokens"] - table["hidden_tokens"] - 1, table["gap_count"])
            return table["gap_sum_ms"] / np.where(table["gap_count"] > 0, steps, np.nan)
        return table["gap_max_ms" if metric == "itl" else f"{metric}_ms"]

    def series(self, metric: str) -> Series:
        """Of the measured successes, in the order of their starts. Multiply by `scale_of` for the metric's unit.

        It serves to see correlation, so of very many gaps it holds only those of evenly spaced requests.
        """
        if metric == "itl":
            return self.table.gaps_of(self._thinned(self.ok))
        values = self.per_request(metric)[self.ok]
        return values[~np.isnan(values)]

    def ordered(self, metric: str) -> Series:
        return self._ordered_gaps if metric == "itl" else np.sort(self.series(metric))

    @cached_property
    def _ordered_gaps(self) -> Series:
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
