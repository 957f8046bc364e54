"""Infers a run's prefix cache hits from the server's counters, where its replies give no count of cached tokens.

The counters cover all of the server's traffic, so their rise is checked against the run's tokens. Tokens beyond those
are other clients', which may all have been hits or all misses. Tokens that the counters lack went to another replica,
and may have been either too. Both widen the bounds.

The result goes into columns of the table, so that it follows the rows into segments and tenants. Each request has
`cacheable_tokens`, the most that a cache could have held of it. The run has one `cache_fill`, the share of those that
the cache did hold, which is NaN if nothing tells. The stored records never change.

The second half of the module turns those columns into the interval of a `cache.hits` target, and widens that of a cost.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import Interval, binomial_interval, rate_interval
from trilemma.analysis.targets import Statistic, Target
from trilemma.analysis.verdict import MIN_SAMPLE_SIZE
from trilemma.pricing.charging import CACHE_FILL, CACHEABLE_TOKENS
from trilemma.records.manifest import Manifest, Notice, StoredSettings
from trilemma.records.reading import Timeline
from trilemma.records.record import Phase
from trilemma.records.table import Floats, Mask, Table
from trilemma.units import format_usd

_FILL_LOW = "cache_fill_low"
_FILL_HIGH = "cache_fill_high"
_FILL_MARGIN = "cache_fill_margin"
_BLOCK_TOKENS = 16
_SLICES = 10
_MIN_SLICES = 5
_NOTABLE_WIDTH = 0.05  # of an interval, as a share of the cost or of the input
_HOW_TO_REPORT_HITS = {
    "vLLM": "Start vLLM with --enable-prompt-tokens-details",
    "SGLang": "Start SGLang with --enable-cache-report",
}


class _HitShare(NamedTuple):
    """The cached share of the measured input. The bounds allow for other traffic, and the margin for sampling error."""

    value: float
    low: float
    high: float
    margin: float = 0.0


def infer_cached_tokens(table: Table, manifest: Manifest, timeline: Timeline) -> Table:
    """Returns the table with the cache's columns added, if it is of a self-hosted server whose replies lack counts."""
    input_tokens = np.nan_to_num(table["input_tokens"])
    measured = table.in_phase(Phase.MEASURE) & (input_tokens > 0)
    if manifest.engine is None or not measured.any() or not np.isnan(table["cached_tokens"]).all():
        return table
    cacheable = expected_cached_tokens(table) if _are_prefixes_known(table, manifest, measured) else input_tokens
    cacheable_share = float(cacheable[measured].sum()) / float(input_tokens[measured].sum())

    hits = _read_hit_share(table, manifest, timeline, measured, cacheable_share)
    if hits is None and manifest.engine.prefix_caching is False:
        hits = _HitShare(0.0, 0.0, 0.0)
    if hits is None:
        shares_nothing = cacheable_share < 1 and not np.nansum(table["shared_tokens"][measured])
        if shares_nothing:
            return table
        hits = _HitShare(math.nan, 0.0, cacheable_share)
    elif hits.low > cacheable_share:  # the prompts do not explain these hits, so any token may have been one
        cacheable = input_tokens
        cacheable_share = 1.0

    columns = {CACHE_FILL: hits.value, _FILL_LOW: hits.low, _FILL_HIGH: hits.high, _FILL_MARGIN: hits.margin}
    added = {
        name: np.broadcast_to(np.minimum(1.0, share / cacheable_share), len(table)) for name, share in columns.items()
    }
    added[CACHEABLE_TOKENS] = np.where(table.in_phase(Phase.COLD), 0.0, cacheable)
    return replace(table, columns=table.columns | added)


def expected_cached_tokens(table: Table) -> Floats:
    """Returns the most of each request that a cache may rightly hold: its shared prefix, and one block more."""
    counted = np.nan_to_num(table["input_tokens"])
    requested = np.fmax(1.0, table["asked_input_tokens"])
    shared = np.nan_to_num(table["shared_tokens"])
    template = np.maximum(0, counted - requested)  # every request shares what the server adds to its prompt
    prefix = np.maximum(shared + template, counted * shared / requested)
    return np.asarray(np.minimum(counted, prefix + _BLOCK_TOKENS))


def has_unsalted_prompts(settings: StoredSettings) -> bool:
    """Returns whether a run sent the user's prompts unchanged, so that an earlier run may have put them in a cache."""
    return bool(settings.prompts) and not settings.salt_prompts


def _are_prefixes_known(table: Table, manifest: Manifest, measured: Mask) -> bool:
    """Returns whether the records say what each prompt shares. Generated prompts differ in every run."""
    segment_settings = [manifest.segment_settings(entry) for entry in manifest.segments] or [manifest.settings]
    if any(map(has_unsalted_prompts, segment_settings)):
        return False
    return bool((table["asked_input_tokens"][measured] > 0).all())


def _read_hit_share(
    table: Table, manifest: Manifest, timeline: Timeline, measured: Mask, cacheable_share: float
) -> _HitShare | None:
    """Returns the cached share by the server's counters, or None if they cover too little of the run."""
    times_s, queries = timeline.counter("server_cache_queries_total")
    hit_times_s, hits = timeline.counter("server_cache_hits_total")
    if len(times_s) < 2 or len(hit_times_s) < 2:
        return None
    hits = np.interp(times_s, hit_times_s, hits)
    start_s = table["start_s"]
    counted_by_s = _counted_by_s(table, manifest)
    tokens = _served_input_tokens(table)
    warmup = table.in_phase(Phase.WARMUP) & (tokens > 0)

    def covers_half(first: int, last: int) -> bool:
        inside = measured & (start_s >= times_s[first]) & (start_s < times_s[last])
        return bool(tokens[inside].sum() >= tokens[measured].sum() / 2)

    # The warm-up fills the cache, so the readings that are used begin after it, if the run is long enough for that.
    last = min(int(np.searchsorted(times_s, counted_by_s[measured].max())), len(times_s) - 1)
    first = min(int(np.searchsorted(times_s, counted_by_s[warmup].max(initial=-math.inf))), last)
    if not covers_half(first, last):
        first = max(0, int(np.searchsorted(times_s, start_s[measured].min(), side="right")) - 1)
    queried_tokens = float(queries[last] - queries[first])
    hit_tokens = float(hits[last] - hits[first])
    if not covers_half(first, last) or queried_tokens <= 0 or hit_tokens > queried_tokens:
        return None

    surely_counted = table.ended_with(None) & (start_s >= times_s[0]) & (counted_by_s <= times_s[-1])
    possibly_counted = (counted_by_s >= times_s[0]) & (start_s <= times_s[-1])
    foreign_tokens = max(0.0, float(queries[-1] - tokens[possibly_counted].sum()))
    foreign_tokens += float(tokens[warmup & (counted_by_s > times_s[first])].sum())
    replica_share = min(1.0, float(queries[-1]) / max(1.0, float(tokens[surely_counted].sum())))
    low = 0.0
    high = 1.0
    if foreign_tokens < queried_tokens:
        run_tokens = queried_tokens - foreign_tokens
        low = replica_share * max(0.0, hit_tokens - foreign_tokens) / run_tokens
        high = replica_share * min(1.0, hit_tokens / run_tokens) + 1 - replica_share
    margin = _sampling_margin(hits[first : last + 1], queries[first : last + 1], tokens[measured], cacheable_share)
    return _HitShare(hit_tokens / queried_tokens, low, high, margin)


def _counted_by_s(table: Table, manifest: Manifest) -> Floats:
    """Returns when each request was surely in the counters: for vLLM once scheduled, and for others once ended."""
    delay_ms = table["e2e_ms"]
    if manifest.engine and manifest.engine.name == "vLLM":
        delay_ms = np.fmin(table["ttft_ms"], delay_ms)
    return np.asarray(table["start_s"] + np.nan_to_num(delay_ms) / 1000)


def _served_input_tokens(table: Table) -> Floats:
    """Returns each request's input tokens. One cut off after its first token has no count, and gets an estimate."""
    counted = np.nan_to_num(table["input_tokens"])
    requested = np.nan_to_num(table["asked_input_tokens"])
    scale = counted.sum() / max(1.0, float(requested[counted > 0].sum()))
    cut_off = (counted == 0) & ~np.isnan(table["ttft_ms"])
    return np.where(cut_off, requested * scale, counted)


def _sampling_margin(hits: Floats, queries: Floats, request_tokens: Floats, cacheable_share: float) -> float:
    """Returns the half-width of the share's interval, from how it varies between slices of the run.

    With too few slices, each request is taken to hit or to miss in full.
    """
    edges = np.unique(np.searchsorted(queries, np.linspace(queries[0], queries[-1], _SLICES + 1)))
    slice_hits = np.diff(hits[edges])
    slice_queries = np.diff(queries[edges])
    share = float(slice_hits.sum() / slice_queries.sum())
    if len(slice_hits) >= _MIN_SLICES:
        deviations = (slice_hits - share * slice_queries) / slice_queries.mean()
        return rate_interval(share + deviations).high - share
    effective_requests = float(request_tokens.sum() ** 2 / (request_tokens**2).sum())
    ceiling = cacheable_share if share <= cacheable_share else 1.0
    interval = binomial_interval(min(1.0, share / ceiling) * effective_requests, effective_requests).scaled(ceiling)
    return max(share - interval.low, interval.high - share)


def inferred_hit_share(sample: RequestSample, *, with_sampling_error: bool = False) -> Interval | None:
    """Returns the cached share of the measured input by the server's counters, with bounds for other traffic."""
    fill = _fill_interval(sample, with_sampling_error=with_sampling_error)
    if fill is None or np.isnan(fill.value):
        return None
    table = sample.table
    share = fill.scaled(float(table[CACHEABLE_TOKENS][sample.ok].sum() / np.nansum(table["input_tokens"][sample.ok])))
    if with_sampling_error and sample.ok.sum() < MIN_SAMPLE_SIZE:
        return share.extended(0.0, 1.0)
    return share


def widen_cost_for_cache(interval: Interval, sample: RequestSample, target: Target) -> Interval:
    """Returns a cost's interval, widened by what the cached share may have been."""
    if target.statistic in (Statistic.PERCENTILE, Statistic.MAX):
        low_factor, high_factor = _single_cost_factors(sample)
    else:
        counts_only_the_window = sample.run.table.in_phase(Phase.MEASURE).all()
        is_exact_total = target.name == "cost.total" and counts_only_the_window
        low_factor, high_factor = _total_cost_factors(sample, with_sampling_error=not is_exact_total)
    return interval.extended(interval.low * low_factor, interval.high * high_factor)


def cached_cost_basis(sample: RequestSample) -> str | None:
    """Says where the cached tokens in a cost came from, if not from the replies."""
    savings = _cache_savings(sample)
    if savings is None or not savings.any() or _is_caching_off(sample):
        return None
    if np.isnan(sample.table[CACHE_FILL][0]):
        return "the cached share is unknown, so no token is priced as cached"
    return "cached tokens are from the server's counters"


def cache_note(sample: RequestSample, target: Target) -> str | None:
    """Returns the note for a verdict that rests on the server's counters, or that lacks them."""
    if target.metric == "cost":
        return cached_cost_basis(sample)
    share = inferred_hit_share(sample) if target.name == "cache.hits" else None
    if share is None:
        return None
    if _is_caching_off(sample):
        return "the server says that prefix caching is off"
    if share.high - share.low > _NOTABLE_WIDTH:
        return "from the server's counters, which do not count these requests alone"
    return "from the server's counters"


def unknown_hits_warnings(run: RequestSample) -> Iterator[Notice]:
    """Warns if the cached share is so uncertain that the run's cost or its TTFT is too."""
    if CACHEABLE_TOKENS not in run.table.columns or not run.ok.any():
        return
    engine = run.manifest.engine
    engine_name = engine.name if engine else None
    fix = _HOW_TO_REPORT_HITS.get(engine_name or "", "Have the server report cached tokens in its replies")
    is_unknown = inferred_hit_share(run) is None
    low_factor, high_factor = _total_cost_factors(run, with_sampling_error=False)
    if high_factor - low_factor > _NOTABLE_WIDTH and run.cost is not None:
        cost = float(run.cost[run.ok].mean())
        problem = "could not be used" if is_unknown else "do not count this run's requests alone"
        yield Notice(
            "cached_share_unknown",
            f"The replies give no cached tokens, and the server's counters {problem}, so a request costs anything "
            f"from {format_usd(cost * low_factor)} to {format_usd(cost * high_factor)}. "
            f"{fix}, or measure one otherwise idle replica whose metrics can be read.",
        )
    elif is_unknown and engine and engine.prefix_caching and has_unsalted_prompts(run.settings):
        yield Notice(
            "cached_share_unknown",
            "The server caches prefixes and does not say how much, so prompts that an earlier run sent may have come "
            f"from its cache, which flatters TTFT. {fix}, or add --salt-prompts.",
        )


def _is_caching_off(sample: RequestSample) -> bool:
    engine = sample.manifest.engine
    return engine is not None and engine.prefix_caching is False and sample.table[_FILL_HIGH][0] == 0


def _fill_interval(sample: RequestSample, *, with_sampling_error: bool) -> Interval | None:
    """Returns the share of these requests' cacheable tokens that was cached. Its value is NaN if nothing tells.

    The counters do not say whose the hits were, so a part of a run may have had as many or as few as the rest allows.
    """
    table = sample.table
    if CACHEABLE_TOKENS not in table.columns or not sample.ok.any():
        return None
    run_tokens = float(sample.run.table[CACHEABLE_TOKENS][sample.run.ok].sum())
    share_of_run = float(table[CACHEABLE_TOKENS][sample.ok].sum()) / max(1.0, run_tokens)
    if share_of_run == 0:
        return None
    margin = float(table[_FILL_MARGIN][0]) if with_sampling_error else 0.0
    low = 1 - (1 - float(table[_FILL_LOW][0]) + margin) / share_of_run
    high = (float(table[_FILL_HIGH][0]) + margin) / share_of_run
    return Interval(float(table[CACHE_FILL][0]), max(0.0, low), min(1.0, high))


def _cache_savings(sample: RequestSample) -> Floats | None:
    if sample.spending.costs.pay_for != "tokens" or not len(sample.table):
        return None
    return sample.spending.cache_savings


def _underlying_calls(sample: RequestSample) -> RequestSample:
    """Returns the calls of a sample. Turns and tasks have only the sum of their calls' costs."""
    if "cost" not in sample.table.columns:
        return sample
    return sample.run.within(np.isin(sample.run.table["index"], sample.table["index"]))


def _total_cost_factors(sample: RequestSample, *, with_sampling_error: bool) -> tuple[float, float]:
    """Returns the least and the most that the requests may have cost together, over what they are priced at."""
    if CACHEABLE_TOKENS not in sample.table.columns:
        return 1.0, 1.0
    calls = _underlying_calls(sample)
    savings = _cache_savings(calls)
    fill = _fill_interval(calls, with_sampling_error=with_sampling_error)
    if savings is None or fill is None or calls.cost is None or not calls.cost[calls.ok].any():
        return 1.0, 1.0
    savings = savings[calls.ok]
    cacheable = calls.table[CACHEABLE_TOKENS][calls.ok]
    cost = float(calls.cost[calls.ok].sum())
    uncached_cost = cost + float(np.nan_to_num(fill.value) * savings.sum())

    # Requests may have different prices, so the hits are put first on the cheapest tokens and then on the costliest.
    cheapest_first = np.argsort(savings / np.maximum(1.0, cacheable))
    possible_costs = []
    for order in (cheapest_first, cheapest_first[::-1]):
        cumulative_tokens = np.append(0.0, np.cumsum(cacheable[order]))
        cumulative_savings = np.append(0.0, np.cumsum(savings[order]))
        for share in (fill.low, fill.high):
            saved = float(np.interp(share * cumulative_tokens[-1], cumulative_tokens, cumulative_savings))
            possible_costs.append(uncached_cost - saved)
    return min(possible_costs) / cost, max(possible_costs) / cost


def _single_cost_factors(sample: RequestSample) -> tuple[float, float]:
    """Returns the same bounds for any one request, which may have had all of its hits or none."""
    if CACHEABLE_TOKENS not in sample.table.columns:
        return 1.0, 1.0
    calls = _underlying_calls(sample)
    savings = _cache_savings(calls)
    fill = _fill_interval(calls, with_sampling_error=False)
    if savings is None or fill is None or calls.cost is None or fill.high == 0:
        return 1.0, 1.0
    rows = calls.ok & (calls.cost > 0)
    relative_savings = savings[rows] / calls.cost[rows]
    priced_fill = float(np.nan_to_num(fill.value))
    changes = np.concatenate([priced_fill * relative_savings, (priced_fill - 1) * relative_savings])
    return 1 + float(changes.min(initial=0.0)), 1 + float(changes.max(initial=0.0))
