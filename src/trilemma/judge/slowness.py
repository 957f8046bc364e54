"""Why some requests were slow: queueing, prefill, cache misses, decode or the length of their output.

The server's own timings are used where it sent them. Otherwise the quickest requests of each prompt length show what
needs no waiting, and the rest is put down to a queue only if it rose with the number of requests in flight.
"""

from typing import NamedTuple

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.records.table import Floats, Mask
from trilemma.units import format_ms, format_number, format_share

_FEWEST_IN_A_BIN, _MOST_BINS, _QUICKEST = 20, 8, 0.05
_FEWEST_HITS, _CROWDED, _LONGER, _STALL = 5, 1.1, 1.25, 3.0
_MORE_CAPACITY = "Add replicas or lower the rate; `trilemma sweep` finds the rate that holds."
_LESS_PREFILL = "Shorten the prompts, cache their common opening, or use faster hardware."
_UNSEEN = "Give --metrics to see the server's own queue, and look for other traffic on it."


class Advice(NamedTuple):
    cause: str
    next_step: str


def of_first_output(sample: Sample, slow: Mask, limit_ms: float, *, outrun: bool) -> Advice:
    table = sample.table
    first = np.fmin(table["ttft_ms"], table["e2e_ms"])
    wait = _mean(first, slow)
    if outrun:
        return Advice("queueing", f"A queue kept growing, since requests came faster than they ended. {_MORE_CAPACITY}")
    names = ("held", "connect", "tls", "rtt", "server_load", "server_queue", "server_prefill")
    held, connect, tls, rtt, load, queue, prefill = (_mean(table[f"{name}_ms"], slow) for name in names)
    of_it = f"of the slow requests' {format_ms(wait)}"
    for cause, ms, seen, step in (
        ("queueing", held, "Waiting for --max-in-flight", "Raise it, or add replicas."),
        ("network", connect + tls + rtt, "The network", "Reuse connections, or serve from nearer to the client."),
        ("cold_start", load, "Loading the model", "Keep it loaded."),
        ("queueing", queue, "By its own account, the server's queue", _MORE_CAPACITY),
    ):
        if ms > wait / 2:
            return Advice(cause, f"{seen} took {format_ms(ms)} {of_it}. {step}")
    if missed := _of_cache_misses(sample, first, slow, limit_ms):
        return missed
    if _mean(table["hidden_tokens"], slow) > max(1.0, 0.25 * _mean(table["output_tokens"], slow)):
        seen = f"Slow requests first spent {_mean(table['hidden_tokens'], slow):,.0f} tokens on hidden reasoning."
        return Advice("output_length", f"{seen} Lower the reasoning effort.")
    if prefill > wait / 2:
        return Advice(
            "prefill", f"By the server's own account, prefill took {format_ms(prefill)} {of_it}. {_LESS_PREFILL}"
        )
    return _from_the_quickest(sample, first, slow, limit_ms)


def _from_the_quickest(sample: Sample, first: Floats, slow: Mask, limit_ms: float) -> Advice:
    floors = _floors(sample, first)
    wait, floor, tokens = _mean(first, slow), _mean(floors, slow), _mean(sample.table["input_tokens"], slow)
    length = f" of about {tokens:,.0f} tokens" * bool(tokens)
    crowd = _crowding(sample, first - floors)
    if floor >= limit_ms:
        seen = f"Even the quickest prompts{length} took {format_ms(floor)} to start."
        alone = sample.is_timed and np.quantile(sample.in_flight[sample.ok], _QUICKEST) == 0
        by_length = floor > 1.5 * float(floors[sample.ok].min())
        if alone or by_length or (crowd and crowd.slower_ms < 0.1 * wait):
            return Advice(
                "prefill", f"{seen} That is prefill and overhead, which replicas do not shorten. {_LESS_PREFILL}"
            )
        apart = "The server was never seen idle, so that may be prefill or a standing queue"
        return Advice("unexplained", f"{seen} {apart}; a run with --concurrency 1 tells them apart.")
    seen = f"Prompts{length} can start in {format_ms(floor)}, and the slow ones took {format_ms(wait)}"
    if crowd and np.mean(sample.in_flight[slow]) > _CROWDED * np.mean(sample.in_flight[sample.ok]):
        busy = f"with {_crowd(sample, slow)} others in flight against {_crowd(sample, sample.ok)} on average"
        return Advice("queueing", f"{seen}, {busy}. {_MORE_CAPACITY}")
    if crowd and crowd.slower_ms > 0.25 * (wait - floor):
        return Advice("queueing", f"{seen}. The wait rose with the requests in flight. {_MORE_CAPACITY}")
    if not crowd and (not sample.is_timed or np.mean(sample.in_flight[sample.ok]) >= 1):
        step = "That may be a queue; a run at a lower load would show it."
        return Advice("unexplained", f"{seen}. {step}")
    return Advice("unexplained", f"{seen}. Neither their length nor this run's load explains that. {_UNSEEN}")


def of_decoding(sample: Sample, slow: Mask, limit_ms: float, *, gaps: bool = False) -> Advice:
    tpot = sample.per_request("tpot")
    rows = sample.ok & ~np.isnan(tpot)
    usual, quickest = (float(np.quantile(tpot[rows], share)) for share in (0.5, _QUICKEST))
    if gaps and usual < limit_ms and (longest := _mean(sample.per_request("itl"), slow)) > _STALL * usual:
        seen = f"Tokens came every {format_ms(usual)}, with stalls of {format_ms(longest)}."
        if sample.is_timed and np.mean(sample.in_flight[slow]) < 0.5:
            return Advice("decode", f"{seen} Little else was in flight, so look for buffering in a proxy, or a pause.")
        return Advice("prefill", f"{seen} Other requests' prefill is the usual cause: chunk it, or lower its batch.")
    seen = (
        f"The slow requests took {format_ms(_mean(tpot, slow & rows))} a token, and the quickest {format_ms(quickest)}"
    )
    if quickest < limit_ms and (crowd := _crowding(sample, tpot, rows)) and crowd.slower_ms > 0.1 * usual:
        return Advice("decode", f"{seen}. It slows as the batch grows: limit the batch's size, or add replicas.")
    faster = "Try quantization, speculative decoding, a smaller model or faster hardware"
    busy = sample.is_timed and np.quantile(sample.in_flight[rows], _QUICKEST) >= 1
    return Advice(
        "decode", f"{seen}. {faster}{'; a run with --concurrency 1 shows if less load would do' * bool(busy)}."
    )


def of_the_whole(sample: Sample, slow: Mask, limit_ms: float, *, outrun: bool) -> Advice:
    table = sample.table
    total, made = _mean(table["e2e_ms"], slow), _mean(table["output_tokens"], slow)
    usual = float(np.nanmedian(table["output_tokens"][sample.ok])) if made else 0.0
    if np.isnan(table["ttft_ms"][slow]).all():
        if made > _LONGER * usual and not outrun:
            seen = f"Slow requests wrote {made:,.0f} tokens, against a usual {usual:,.0f}."
            return Advice("output_length", f"{seen} Cap the output, or ask for shorter answers.")
        found = of_first_output(sample, slow, limit_ms, outrun=outrun)
        if found.cause == "prefill" and made > 1 and not _mean(table["server_prefill_ms"], slow):
            seen = "Even the quickest replies were too slow. They were not streamed, which hides"
            return Advice("unexplained", f"{seen} whether prefill or decode took the time; run with --stream.")
        return found
    first = _mean(table["ttft_ms"], slow)
    first_over = first - float(np.nanquantile(table["ttft_ms"][sample.ok], _QUICKEST))
    if outrun or first > total / 2 or first_over > max(total - limit_ms, 0.25 * total):
        return of_first_output(sample, slow, max(limit_ms - (total - first), 0.0), outrun=outrun)
    tpot, share = sample.per_request("tpot"), format_share(1 - first / total, 2)
    token_ms, room_ms = (total - first) / max(1.0, made - 1), max(0.0, limit_ms - first)
    if not np.isnan(tpot[slow]).all() and made < _LONGER * usual:
        quick_ms = float(np.nanquantile(tpot[sample.ok], _QUICKEST))
        if quick_ms * (made - 1) < room_ms and _mean(tpot, slow) > _CROWDED * quick_ms:
            return of_decoding(sample, slow, room_ms / max(1.0, made - 1))
    seen = f"Writing {made:,.0f} tokens took {share} of the slow requests' time"
    seen += f", against a usual {usual:,.0f} tokens" * (made >= _LONGER * usual > 0)
    fits = f"At this speed {room_ms / token_ms + 1:,.0f} fit: shorten the output"
    return Advice("output_length", f"{seen}. {fits}, or get a token down to {format_ms(room_ms / max(1.0, made - 1))}.")


def _of_cache_misses(sample: Sample, first: Floats, slow: Mask, limit_ms: float) -> Advice | None:
    table = sample.table
    if np.isnan(table["cached_tokens"][sample.ok]).all():
        return None
    hits = sample.ok & (table["cached_tokens"] > table["input_tokens"] / 2)
    misses, step = sample.ok & ~hits, "Send alike prompts to one replica, and keep what they share at their start."
    if min(hits.sum(), misses.sum()) >= _FEWEST_HITS and hits[slow].mean() < 0.25:
        hit_ms, miss_ms = (float(np.median(first[rows])) for rows in (hits, misses))
        if hit_ms < limit_ms <= miss_ms:
            seen = f"Cached prompts started in {format_ms(hit_ms)}, and the others in {format_ms(miss_ms)}."
            return Advice("cache_hits", f"{seen} {step}")
    given, shared, cached = (_mean(table[f"{kind}_tokens"], slow) for kind in ("input", "shared", "cached"))
    if shared > given / 2 and cached < shared / 4 and _mean(_floors(sample, first), slow) >= limit_ms:
        seen = f"{format_share(shared / given, 2)} of the input had been sent before, and almost none was cached."
        return Advice("cache_hits", f"{seen} Turn prefix caching on.")
    return None


class _Crowding(NamedTuple):
    slower_ms: float  # with the most requests in flight than with the fewest


def _crowding(sample: Sample, values: Floats, rows: Mask | None = None) -> _Crowding | None:
    """None if the load hardly varied."""
    rows = sample.ok if rows is None else rows
    if not sample.is_timed:
        return None
    crowd = sample.in_flight[rows]
    few, many = np.quantile(crowd, [0.15, 0.85])
    if many < _LONGER * few + 0.5:
        return None
    return _Crowding(float(values[rows][crowd >= many].mean() - values[rows][crowd <= few].mean()))


def _floors(sample: Sample, first: Floats) -> Floats:
    """For each success, the time of the quickest ones with about as many uncached tokens."""
    table, rows = sample.table, np.flatnonzero(sample.ok)
    tokens = np.nan_to_num(table["input_tokens"] - np.nan_to_num(table["cached_tokens"]))[rows]
    count = max(1, min(_MOST_BINS, len(rows) // _FEWEST_IN_A_BIN))
    bins = np.searchsorted(np.quantile(tokens, np.arange(1, count) / count), tokens)
    floors = np.full(len(table), np.nan)
    for own in (rows[bins == number] for number in np.unique(bins)):
        floors[own] = np.quantile(first[own], _QUICKEST)
    return floors


def _crowd(sample: Sample, rows: Mask) -> str:
    return format_number(float(sample.in_flight[rows].mean()), 2)


def _mean(values: Floats, rows: Mask) -> float:
    return float(np.nan_to_num(values[rows]).mean()) if rows.any() else 0.0
