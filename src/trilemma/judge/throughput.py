"""What was delivered inside the window, whenever its request began.

A request is credited when it ends, its input when its output begins, and each output token at its own event.
Failed requests deliver nothing. The gaps in a gateway's records are left out, with the requests that arrived in them.
"""

from collections.abc import Sequence

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.spending import SLICES
from trilemma.judge.targets import LATENCIES, Target
from trilemma.records.table import Floats, Mask


class Deliveries:
    """Each method gives a rate per second in each of ten equal slices of the window."""

    def __init__(self, sample: Sample, start: float, end: float) -> None:
        table = sample.table
        self._sample = sample
        self._table = table
        self._succeeded = sample.succeeded
        self._delivering = sample.succeeded | ((sample.cancelled | sample.tenant_limited) & ~np.isnan(table["ttft_ms"]))
        self._first_s = table["start_s"] + np.fmin(table["ttft_ms"], table["e2e_ms"]) / 1000
        self._end_s = sample.end_s
        if coverage := sample.rate_coverage:
            covered = coverage.covers(table["start_s"])
            skipped_s = coverage.skipped_s(table["start_s"])
            self._succeeded = self._succeeded & covered
            self._delivering = self._delivering & covered
            self._first_s = self._first_s - skipped_s
            self._end_s = self._end_s - skipped_s
        self._edges = np.linspace(start, end + 1e-9, SLICES + 1)
        self._slice_s = (end - start) / SLICES

    @classmethod
    def of(cls, sample: Sample, span_s: tuple[float, float] | None = None) -> "Deliveries | None":
        start, end = span_s or sample.window_s
        if sample.rate_coverage:
            start, end = sample.rate_coverage.without_gaps((start, end))
        return cls(sample, start, end) if end > start and sample.sent.any() else None

    def requests(self, rows: Mask | None = None) -> Floats:
        return self._rates(self._end_s, self._succeeded if rows is None else self._succeeded & rows)

    def inputs(self) -> Floats | None:
        sizes = self._table["batch_size"]
        return None if np.isnan(sizes).all() else self._rates(self._end_s, self._succeeded, np.fmax(sizes, 1))

    def good_requests(self, targets: Sequence[Target]) -> Floats | None:
        good = self._sample.within_limits(own for own in targets if own.metric in LATENCIES and own.scope is None)
        return None if good is None else self.requests(good)

    def input_tokens(self) -> Floats:
        return self._rates(self._first_s, self._delivering, self._table["input_tokens"])

    def output_tokens(self) -> Floats:
        table = self._table
        tokens = np.where(self._delivering, np.nan_to_num(table["output_tokens"]), 0.0)
        last_s = self._first_s + table["gap_sum_ms"] / 1000
        before = []
        for edge in self._edges:
            across = (self._first_s < edge) & (last_s >= edge)
            before.append(tokens[last_s < edge].sum() + tokens[across] @ self._share_before(across, edge))
        return np.diff(before) / self._slice_s

    def _rates(self, moments: Floats, rows: Mask, weights: Floats | None = None) -> Floats:
        amounts = None if weights is None else np.nan_to_num(weights[rows])
        rates: Floats = np.histogram(moments[rows], self._edges, weights=amounts)[0] / self._slice_s
        return rates

    def _share_before(self, rows: Mask, edge: float) -> Floats:
        """Of each request's output events. Its tokens are taken as spread evenly over them."""
        counts = self._table["gap_count"][rows].astype(np.int64)
        clock = np.concatenate([[0.0], np.cumsum(self._table.gaps_of(rows), dtype=np.float64)])
        starts = np.cumsum(counts) - counts
        passed = np.searchsorted(clock, clock[starts] + (edge - self._first_s[rows]) * 1e6) - starts
        evenly = (edge - self._first_s[rows]) * 1000 / np.fmax(self._table["gap_sum_ms"][rows], 1e-9)
        return np.where(counts > 0, np.clip(passed, 1, counts) / (counts + 1), evenly)
