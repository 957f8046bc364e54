"""Works out a run's cached input from the server's counters, where its replies give no count of cached tokens.

The counters cover all of the server's traffic. Their rise is therefore checked against the run's own tokens. Tokens
beyond those are other clients', which may all have been hits or all misses. Tokens that the counters lack went to
another replica, and may have been either too. Both widen the bounds.

The result is put in columns of the table, so that it follows the rows into segments and tenants. Each request has
`cacheable_tokens`, the most that a cache could have held of it. The run has one `cache_fill`, the share of those
that it did hold, which is NaN if nothing tells. The stored records never change.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trilemma.judge import intervals
from trilemma.records.manifest import Manifest
from trilemma.records.record import Phase
from trilemma.records.table import Floats, Mask, Table
from trilemma.records.timeline import Timeline

CACHEABLE = "cacheable_tokens"
FILL = "cache_fill"
FILL_LOW = "cache_fill_low"
FILL_HIGH = "cache_fill_high"
FILL_MARGIN = "cache_fill_margin"
_BLOCK_TOKENS = 16
_SLICES = 10
_FEWEST_SLICES = 5


class _Share(NamedTuple):
    """Of the measured input. The bounds allow for other traffic, and the margin for chance, at 95%."""

    value: float
    low: float
    high: float
    margin: float = 0.0


def with_cache_hits(table: Table, manifest: Manifest, timeline: Timeline) -> Table:
    """Only a run against a self-hosted server has an engine, though its settings may all be unknown."""
    input_tokens = np.nan_to_num(table["input_tokens"])
    measured = table.in_phase(Phase.MEASURE) & (input_tokens > 0)
    if manifest.engine is None or not measured.any() or not np.isnan(table["cached_tokens"]).all():
        return table
    total = float(input_tokens[measured].sum())
    cacheable = expected_cached_tokens(table) if _knows_its_prefixes(table, manifest, measured) else input_tokens
    most = float(cacheable[measured].sum()) / total
    share = _counted_share(table, manifest, timeline, measured, most)
    if share is None and manifest.engine.prefix_caching is False:
        share = _Share(0.0, 0.0, 0.0)
    if share is None:
        shares_nothing = most < 1 and not np.nansum(table["shared_tokens"][measured])
        if shares_nothing:
            return table
        share = _Share(math.nan, 0.0, most)
    elif share.low > most:  # the prompts do not explain these hits, so any token may have been one
        cacheable = input_tokens
        most = 1.0
    fills = {FILL: share.value, FILL_LOW: share.low, FILL_HIGH: share.high, FILL_MARGIN: share.margin}
    columns = {name: np.broadcast_to(np.minimum(1.0, figure / most), len(table)) for name, figure in fills.items()}
    columns[CACHEABLE] = np.where(table.in_phase(Phase.COLD), 0.0, cacheable)
    return replace(table, columns=table.columns | columns)


def cached_tokens(table: Table) -> Floats:
    """Each request's own count, or else its part of the server's. Unknown is NaN."""
    if CACHEABLE in table.columns:
        return table[CACHEABLE] * table[FILL]
    return table.billed("cached_tokens")


def expected_cached_tokens(table: Table) -> Floats:
    """The most of each request that a cache may rightly hold: what it shares with earlier ones, and a block more."""
    counted = np.nan_to_num(table["input_tokens"])
    asked = np.fmax(1.0, table["asked_input_tokens"])
    shared = np.nan_to_num(table["shared_tokens"])
    template = np.maximum(0, counted - asked)  # what the server adds to our prompt, every request shares
    return np.asarray(np.minimum(counted, np.maximum(shared + template, counted * shared / asked) + _BLOCK_TOKENS))


def _knows_its_prefixes(table: Table, manifest: Manifest, measured: Mask) -> bool:
    """Our own prompts differ in every run. The user's may be in the cache from an earlier one, unless salted."""
    every = [manifest.settings | entry.settings for entry in manifest.segments] or [manifest.settings]
    if any(settings.get("prompts") and not settings.get("salt_prompts") for settings in every):
        return False
    return bool((table["asked_input_tokens"][measured] > 0).all())


def _counted_share(table: Table, manifest: Manifest, timeline: Timeline, measured: Mask, most: float) -> _Share | None:
    """`most` is the share of the input that a cache may rightly have held."""
    times, queries = timeline.counter("server_cache_queries_total")
    hit_times, hits = timeline.counter("server_cache_hits_total")
    if len(times) < 2 or len(hit_times) < 2:
        return None
    hits = np.interp(times, hit_times, hits)
    start_s = table["start_s"]
    counted_by_s = _counted_by_s(table, manifest)
    tokens = _tokens_served(table)
    warmup = table.in_phase(Phase.WARMUP) & (tokens > 0)

    def covers_half(first: int, last: int) -> bool:
        inside = measured & (start_s >= times[first]) & (start_s < times[last])
        return bool(tokens[inside].sum() >= tokens[measured].sum() / 2)

    # The warm-up fills the cache, so the readings that are used begin after it, if the run is long enough for that.
    last = min(int(np.searchsorted(times, counted_by_s[measured].max())), len(times) - 1)
    first = min(int(np.searchsorted(times, counted_by_s[warmup].max(initial=-math.inf))), last)
    if not covers_half(first, last):
        first = max(0, int(np.searchsorted(times, start_s[measured].min(), side="right")) - 1)
    queried = float(queries[last] - queries[first])
    hit = float(hits[last] - hits[first])
    if not covers_half(first, last) or queried <= 0 or hit > queried:
        return None

    surely = table.ended_with(None) & (start_s >= times[0]) & (counted_by_s <= times[-1])
    possibly = (counted_by_s >= times[0]) & (start_s <= times[-1])
    foreign = max(0.0, float(queries[-1] - tokens[possibly].sum()))
    foreign += float(tokens[warmup & (counted_by_s > times[first])].sum())
    seen = min(1.0, float(queries[-1]) / max(1.0, float(tokens[surely].sum())))
    low = 0.0
    high = 1.0
    if foreign < queried:
        low = seen * max(0.0, hit - foreign) / (queried - foreign)
        high = seen * min(1.0, hit / (queried - foreign)) + 1 - seen
    margin = _margin(hits[first : last + 1], queries[first : last + 1], tokens[measured], most)
    return _Share(hit / queried, low, high, margin)


def _counted_by_s(table: Table, manifest: Manifest) -> Floats:
    """When each request was surely in the counters. vLLM counts it as it is scheduled, and the others as it ends."""
    waited_ms = table["e2e_ms"]
    if manifest.engine and manifest.engine.name == "vLLM":
        waited_ms = np.fmin(table["ttft_ms"], waited_ms)
    return np.asarray(table["start_s"] + np.nan_to_num(waited_ms) / 1000)


def _tokens_served(table: Table) -> Floats:
    """A request that was cut off after its first token has no count, so its length is scaled like the others'."""
    counted = np.nan_to_num(table["input_tokens"])
    asked = np.nan_to_num(table["asked_input_tokens"])
    scale = counted.sum() / max(1.0, float(asked[counted > 0].sum()))
    cut_off = (counted == 0) & ~np.isnan(table["ttft_ms"])
    return np.where(cut_off, asked * scale, counted)


def _margin(hits: Floats, queries: Floats, request_tokens: Floats, most: float) -> float:
    """From how the share varies between slices of the run. With too few, as if hits were all or nothing."""
    edges = np.unique(np.searchsorted(queries, np.linspace(queries[0], queries[-1], _SLICES + 1)))
    slice_hits = np.diff(hits[edges])
    slice_queries = np.diff(queries[edges])
    share = float(slice_hits.sum() / slice_queries.sum())
    if len(slice_hits) >= _FEWEST_SLICES:
        deviations = (slice_hits - share * slice_queries) / slice_queries.mean()
        return intervals.rate_interval(share + deviations).high - share
    requests = float(request_tokens.sum() ** 2 / (request_tokens**2).sum())
    ceiling = most if share <= most else 1.0
    interval = intervals.exact_share(min(1.0, share / ceiling) * requests, requests).scaled(ceiling)
    return max(share - interval.low, interval.high - share)
