"""What each request cost, and what a month of them would.

A request's cost is its tokens, or nothing where replicas are paid for instead, plus any charge for each request, plus
its share of the month's fixed costs. Those fall on the successes, by their tokens. So the costs of segments, tenants
and tasks always add up to the whole.
"""

import math
import weakref
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.judge.cache_counters import CACHEABLE, cached_tokens
from trilemma.judge.token_costs import as_stated, priced_table, unpriced_as_recorded
from trilemma.prices.charging import PricedRows
from trilemma.prices.month import Month, per_request_charges
from trilemma.prices.rates import Prices
from trilemma.records.costs import Costs
from trilemma.records.table import Floats

if TYPE_CHECKING:
    from trilemma.judge.sample import Sample

SLICES, _BACKLOG = 10, 0.1
OUTPUT_WEIGHT = 4  # in input tokens: about the ratio of providers' prices


class Spending:
    def __init__(self, sample: "Sample") -> None:
        self._sample: Sample = weakref.proxy(sample)  # a cycle would keep its table in memory
        self._course = sample.table.course
        self.costs = self._course.costs if self._course else sample.manifest.costs or Costs()
        if self.costs.replica_changes:
            first_s, last_s = sample.window_s
            started_unix = sample.manifest.started_unix
            self.costs = self.costs.between(started_unix + first_s, started_unix + last_s)

    @cached_property
    def prices(self) -> dict[str | None, Prices] | None:
        """By segment. None unless each has some."""
        manifest = self._sample.manifest
        entries = [entry for entry in manifest.segments if self._sample.segment in (None, entry.name)]
        stored: dict[str | None, Any] = {entry.name: entry.prices for entry in entries} or {None: manifest.prices}
        try:
            return {n: msgspec.convert(p, Prices) for n, p in stored.items()} if all(stored.values()) else None
        except msgspec.ValidationError as error:
            raise InputError(f"the prices in run.json are damaged: {error}") from None

    @property
    def is_priced(self) -> bool:
        if self._course:
            return not self._course.unpriced
        if self.costs.pay_for == "replicas":
            return self.costs.prices_a_replica
        return self.prices is not None or self.as_recorded is not None or self._priced_rows is not None

    @cached_property
    def as_recorded(self) -> Floats | None:
        """What a gateway charged for each request, unless other prices were given."""
        table = self._sample.table
        if not self._sample.manifest.gateway or self.prices is not None:
            return None
        unknown = np.isnan(table["cost_usd"])
        return None if unknown.all() or (table["input_tokens"][unknown] > 0).any() else np.nan_to_num(table["cost_usd"])

    @cached_property
    def by_kind(self) -> dict[str, Floats] | None:
        """Each request's tokens at their prices, whether or not that is how it is paid for."""
        sample, table = self._sample, self._sample.table
        if self._course:
            return {name: table[name] for name in self._course.token_usd} if self.is_priced else None
        if self.as_recorded is not None:
            return {"tokens": self.as_recorded}
        uncounted = np.isnan(table["input_tokens"]) & np.isnan(table["output_tokens"])
        if self._priced_rows is None or (uncounted & sample.succeeded).any():  # a function that gave no counts
            return None
        return self._priced_rows.lines

    @cached_property
    def unpriced(self) -> dict[str, int]:
        """Counts the measured requests that reported each thing which their cost lacks."""
        sample = self._sample
        if "cost" in sample.table.columns:  # a turn or a task has the costs of several calls
            return sample.run.spending.unpriced
        if self._course or self.costs.pay_for == "replicas":
            return {}
        if self.as_recorded is not None:
            found = unpriced_as_recorded(sample.table)
        else:
            found = self._priced_rows.unpriced if self._priced_rows else {}
        return {name: count for name, rows in found.items() if (count := int((rows & sample.in_window).sum()))}

    @cached_property
    def _priced_rows(self) -> PricedRows | None:
        sample = self._sample
        if self.prices is None:
            return as_stated(sample.table, sample.succeeded)
        return priced_table(sample.table, self.prices, sample.manifest.started_unix, cached_tokens(sample.table))

    @cached_property
    def cache_savings(self) -> Floats | None:
        """What each request would save if all its cacheable tokens were cached, where its reply has no count."""
        table = self._sample.table
        if CACHEABLE not in table.columns or self.prices is None or self.by_kind is None:
            return None
        uncached = sum(self._itemised(self.prices, np.zeros(len(table))).values())
        cached = sum(self._itemised(self.prices, table[CACHEABLE]).values())
        return np.round(uncached - cached, 14)

    def _itemised(self, by_segment: dict[str | None, Prices], cached: Floats) -> dict[str, Floats]:
        return priced_table(self._sample.table, by_segment, self._sample.manifest.started_unix, cached).lines

    @cached_property
    def tokens(self) -> Floats | None:
        return None if self.by_kind is None else sum(self.by_kind.values(), np.zeros(len(self._sample.table)))

    @cached_property
    def variable(self) -> Floats | None:
        own = np.zeros(len(self._sample.table)) if self.costs.pay_for == "replicas" else self.tokens
        return None if own is None or not self.is_priced else own + per_request_charges(self.costs)

    @cached_property
    def fixed(self) -> Floats | None:
        sample, usd = self._sample, self._sample.run.spending.fixed_a_weight
        return None if usd is None else usd * _weights(sample) * sample.succeeded

    @cached_property
    def each(self) -> Floats | None:
        if "cost" in self._sample.table.columns:  # turns and tasks bring their calls'
            return None if np.isnan(cost := self._sample.table["cost"]).any() else cost
        return None if self.variable is None or self.fixed is None else self.variable + self.fixed

    @cached_property
    def fixed_a_weight(self) -> float | None:
        sample = self._sample
        if not Month(self.costs, 1).fixed:
            return 0.0
        if self.month is None or not sample.ok.any():
            return None
        return (
            self.month.fixed
            / self.month.requests
            * int(sample.in_window.sum())
            / float(_weights(sample)[sample.ok].sum())
        )

    @cached_property
    def volume_source(self) -> Literal["stated", "rate", "measured"]:
        if self.costs.monthly_requests:
            return "stated"
        return "rate" if self._asked_rate or self._course else "measured"  # a deployment's month is of just this load

    @cached_property
    def rate(self) -> float | None:
        """Requests a second. A steady open loop has the rate that was asked for, without its arrivals' luck."""
        sample = self._sample
        if not (count := int(sample.in_window.sum())):
            return None
        if self._asked_rate:
            tasks = not np.isnan(sample.table["turn"]).all()
            return (
                self._asked_rate * count / (len(np.unique(sample.table["index"][sample.in_window])) if tasks else count)
            )
        slices = self.per_second(np.ones(len(sample.table)))
        return None if slices is None else float(slices.mean()) or None

    @cached_property
    def kept_up(self) -> float:
        """The share of that rate at which requests ended. It is 1 unless a backlog clearly grew."""
        sample, (first, last) = self._sample, self._sample.steady_s
        if not sample.is_timed or sample.manifest.settings.get("concurrency") or sample.manifest.stages:
            return 1.0
        ended = ~sample.cancelled
        came, went = (
            int(((own > first) & (own <= last)).sum()) for own in (sample.table["start_s"], sample.end_s[ended])
        )
        return max(went, 1) / came if came - went > max(_BACKLOG * came, 2 * math.sqrt(came)) else 1.0

    @cached_property
    def month(self) -> Month | None:
        """Of a whole run."""
        if not (rows := self._sample.in_window).any():
            return None
        tokens = {kind: float(usd[rows].mean()) for kind, usd in self.by_kind.items()} if self.by_kind else None
        return Month.of(self.costs, self.rate, self.rate and self.rate * self.kept_up, tokens)

    @property
    def served_rate(self) -> float:
        """Successes a second."""
        return (self.rate or 0) * self.kept_up * self.served_share

    @property
    def served_share(self) -> float:
        """The share of successes among the requests that were not cancelled."""
        sample = self._sample
        return int(sample.ok.sum()) / max(1, int((sample.in_window & ~sample.cancelled).sum()))

    @property
    def _asked_rate(self) -> float | None:
        manifest = self._sample.manifest
        return None if manifest.stages or manifest.source == "imported" else manifest.settings.get("rate")

    @property
    def outgrows_the_run(self) -> bool:
        """The month needs more than these replicas were seen to carry, and nobody has said what they can."""
        month, costs = self._sample.run.spending.month, self.costs
        unknown = costs.pay_for == "replicas" and costs.replica_rate is None
        unknown = unknown and self._sample.run.spending.kept_up == 1  # else the run showed their limit
        return unknown and month is not None and month.replicas > replace(month, replica_rate=None).replicas

    def monthly(self, cost: Floats) -> float | None:
        """What these requests' share of the run comes to in a month."""
        run = self._sample.run
        if (month := run.spending.month) is None:
            return None
        return month.requests * float(cost[self._sample.in_window].sum()) / int(run.in_window.sum())

    def per_second(self, amounts: Floats) -> Floats | None:
        """In each tenth of the time in which the run sent requests, since money is spent when a request is sent."""
        sample, run = self._sample, self._sample.run
        rows, (first, last), window = sample.in_window, sample.window_s, sample.manifest.window
        if not sample.is_timed:
            parts = np.array_split(amounts[rows], SLICES)
            return np.array([own.sum() for own in parts]) * SLICES / window.duration_s if window.duration_s else None
        starts = run.arrived_s[run.in_window]
        # Other loads end with a drain that is no part of their rate, unless they were little more than one volley.
        paced = not sample.manifest.settings.get("concurrency") and sample.manifest.source != "imported"
        if window.duration_s is None and paced and len(starts) > 1 and np.ptp(starts) > (last - first) / 2:
            first, last = starts.min(), starts.min() + np.ptp(starts) * len(starts) / (len(starts) - 1)
        arrived_s = sample.arrived_s
        if coverage := sample.rate_coverage:
            first, last = coverage.without_gaps((first, last))
            rows = rows & coverage.covers(arrived_s)
            arrived_s = arrived_s - coverage.skipped_s(arrived_s)
        if last <= first or not math.isfinite(last):
            return None
        totals: Floats = np.histogram(arrived_s[rows], SLICES, (first, last + 1e-9), weights=amounts[rows])[0]
        return totals / ((last - first) / SLICES)


def _weights(sample: "Sample") -> Floats:
    """Time would put the cost on whichever requests happened to queue. Without counts, all weigh the same."""
    given, made = (np.nan_to_num(sample.table[f"{side}_tokens"]) for side in ("input", "output"))
    return np.asarray(np.maximum(1.0, given + OUTPUT_WEIGHT * made))
