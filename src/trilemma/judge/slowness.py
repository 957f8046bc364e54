"""Why some requests were slow: queueing, prefill, cache misses, decode or the length of their output.

The server's own timings are used where it sent them. Otherwise the quickest requests of each prompt length show what
needs no waiting, and the rest is put down to a queue only if it rose with the number of requests in flight.
"""

import math
from typing import NamedTuple

import numpy as np

from trilemma.judge.assistance import before_the_model
from trilemma.judge.sample import Sample
from trilemma.records.table import Floats, Mask
from trilemma.units import format_ms, format_number, format_share

_QUICKEST, _LINKED, _UNLINKED = 0.02, 0.25, 0.1
_FEWEST_HITS, _CROWDED, _LONGER, _STALL = 5, 1.1, 1.25, 3.0
_MORE_CAPACITY = "Add replicas or lower the rate; `trilemma sweep` finds the rate that holds."
_LESS_PREFILL = "Shorten the prompts, cache their common opening, or use faster hardware."
_UNSEEN = "Look at the server's own queue in its metrics (see --metrics), and for other traffic on it."


class Advice(NamedTuple):
    cause: str
    next_step: str


def of_first_output(sample: Sample, slow: Mask, limit_ms: float, *, outrun: bool) -> Advice:
    table = sample.table
    first = np.fmin(table["ttft_ms"], table["e2e_ms"])
    wait = _mean(first, slow)
    if outrun:
        return Advice("queueing", f"A queue kept growing, since requests came faster than they ended. {_MORE_CAPACITY}")
    if (before := before_the_model(sample, slow)) and before[0] > wait / 2:
        seen = f"The assistant's stages took {format_ms(before[0])} of the slow requests' {format_ms(wait)}"
        return Advice("stages", f"{seen}, and {before[1]} the longest. `trilemma explain` ranks what would help.")
    names = ("held", "connect", "tls", "rtt", "server_load", "server_queue", "server_prefill")
    held, connect, tls, rtt, load, queue, prefill = (_mean(table[f"{name}_ms"], slow) for name in names)
    of_it = f"of the slow requests' {format_ms(wait)}"
    holder = ("Waiting for --max-in-flight", "Raise it, or add replicas.")
    holder = ("The gateway's queue", "Shorten max_wait, or add replicas.") if sample.manifest.gateway else holder
    for cause, ms, seen, step in (
        ("queueing", held, *holder),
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
    floors, given = _floors(sample, first), sample.table["input_tokens"]
    wait, floor, tokens = _mean(first, slow), _mean(floors, slow), _mean(given, slow)
    length, link = f" of about {tokens:,.0f} tokens" * bool(tokens), _link_to_load(sample, first - floors, sample.ok)
    unhindered = _unhindered(sample, first)
    if floor >= limit_ms:
        seen = f"Even the quickest prompts{length} took {format_ms(floor)} to start."
        flat = link is not None and wait < 1.1 * floor  # the load varied, and the wait did not
        alike = unhindered & ~(given < tokens / 2) & ~(given > tokens * 2)
        if (alike.any() and np.median(first[alike]) >= limit_ms) or (link is not None and link < _UNLINKED) or flat:
            return Advice(
                "prefill", f"{seen} That is prefill and overhead, which replicas do not shorten. {_LESS_PREFILL}"
            )
    else:
        seen = f"Prompts{length} can start in {format_ms(floor)}, and the slow ones averaged {format_ms(wait)}."
    standing = slow.sum() > sample.ok.sum() / 2 and unhindered.any() and np.median(first[unhindered]) < wait / 2
    if (link or 0) > _LINKED or (standing and _mean(sample.in_flight, slow) >= 1):
        crowd = format_number(_mean(sample.in_flight, slow), 2)
        return Advice("queueing", f"{seen} They waited behind others: {crowd} were in flight. {_MORE_CAPACITY}")
    if link is None and (not sample.is_timed or _mean(sample.in_flight, slow) >= 1):
        return Advice(
            "unexplained", f"{seen} That may be prefill or a queue; a run with --concurrency 1 tells them apart."
        )
    return Advice("unexplained", f"{seen} Neither their length nor this run's load explains that. {_UNSEEN}")


def of_decoding(sample: Sample, slow: Mask, limit_ms: float, *, gaps: bool = False) -> Advice:
    tpot = sample.per_request("tpot")
    known = sample.succeeded & ~np.isnan(tpot)
    usual, quickest = float(np.median(tpot[known & sample.ok])), float(np.quantile(tpot[known], _QUICKEST))
    crowd = _mean(sample.in_flight, slow) if sample.is_timed else math.nan
    if gaps and usual < limit_ms and (longest := _mean(sample.per_request("itl"), slow)) > _STALL * usual:
        seen = f"Tokens came every {format_ms(usual)}, with stalls of {format_ms(longest)}."
        if crowd < 0.5:
            return Advice("decode", f"{seen} Little else was in flight, so look for buffering in a proxy, or a pause.")
        return Advice("prefill", f"{seen} Other requests' prefill is the usual cause: chunk it, or lower its batch.")
    seen = f"Slow requests took {format_ms(_mean(tpot, slow & known))} a token, and the quickest {format_ms(quickest)}."
    if quickest < limit_ms and (_link_to_load(sample, tpot, known) or 0) > _LINKED:
        return Advice("decode", f"{seen} It slows as the batch grows: limit the batch's size, or add replicas.")
    faster = "quantization, speculative decoding, a smaller model or faster hardware"
    if crowd >= 1 and quickest < limit_ms:
        return Advice("decode", f"{seen} Some were quick enough, so try a smaller batch first; then {faster}.")
    alone = " A run with --concurrency 1 shows whether less load would do." * (crowd >= 1)
    return Advice("decode", f"{seen} Try {faster}.{alone}")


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
        return of_first_output(sample, slow, max(limit_ms - (total - first), min(limit_ms, first) / 2), outrun=outrun)
    tpot, share = sample.per_request("tpot"), format_share(1 - first / total, 2)
    token_ms, room_ms = (total - first) / max(1.0, made - 1), max(0.0, limit_ms - first)
    if not np.isnan(tpot[slow]).all() and made < _LONGER * usual:
        quick_ms = float(np.nanquantile(tpot[sample.ok], _QUICKEST))
        if quick_ms * (made - 1) < room_ms and _mean(tpot, slow) > _CROWDED * quick_ms:
            return of_decoding(sample, slow, room_ms / max(1.0, made - 1))
    seen = f"Writing {made:,.0f} tokens took {share} of the slow requests' time"
    seen += f", against a usual {usual:,.0f} tokens" * (made >= _LONGER * usual > 0)
    if not room_ms:
        return Advice("output_length", f"{seen}. Shorten the output; but the first token alone is past the limit.")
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


def _link_to_load(sample: Sample, values: Floats, rows: Mask) -> float | None:
    """Their correlation with the requests in flight or waiting, less what chance could give. None if neither varied."""
    if not sample.is_timed or rows.sum() < _FEWEST_HITS:
        return None
    crowds = [own[rows] for own in (sample.in_flight, sample.waiting) if own[rows].std() > 0.1 * own[rows].mean()]
    if sample.manifest.settings.get("concurrency") or not crowds:  # a closed loop's load follows from its latency
        return None
    if values[rows].std() < 1e-6 * (1 + abs(values[rows].mean())):
        return 0.0
    return max(float(np.corrcoef(own, values[rows])[0, 1]) for own in crowds) - 1 / math.sqrt(rows.sum())


def _unhindered(sample: Sample, first: Floats) -> Mask:
    """Successes of any phase that found the server idle, and were not sent in a volley."""
    if not sample.is_timed:
        return np.zeros_like(sample.ok)
    starts, everyone = sample.table["start_s"], np.append(sample.run.table["start_s"], np.inf)
    following = everyone[np.minimum(np.searchsorted(everyone, starts) + 1, len(everyone) - 1)]
    return np.asarray(sample.succeeded & (sample.in_flight == 0) & (following - starts > first / 1000 / 10))


def _floors(sample: Sample, first: Floats) -> Floats:
    """For each success, the least time of any with about as many uncached tokens, or more. Warm-up counts too."""
    table, rows = sample.table, np.flatnonzero(sample.succeeded)
    tokens = np.nan_to_num(table["input_tokens"] - np.nan_to_num(table["cached_tokens"]))[rows]
    order = np.argsort(tokens)
    least = np.minimum.accumulate(first[rows][order][::-1])[::-1]
    floors = np.full(len(table), np.nan)
    floors[rows] = least[np.searchsorted(tokens[order], 0.9 * tokens)]
    return floors


def _mean(values: Floats, rows: Mask) -> float:
    return float(np.nan_to_num(values[rows]).mean()) if rows.any() else 0.0
