"""Warnings that a run, though it worked, may not have measured what its user thinks."""

from collections.abc import Iterator

import numpy as np

from trilemma.judge import trends
from trilemma.judge.cache_counters import expected_cached_tokens
from trilemma.judge.cache_hits import counted_share
from trilemma.judge.parts import Part
from trilemma.judge.quality import cases_in_set
from trilemma.judge.readings import ServerView
from trilemma.judge.sample import Sample
from trilemma.records.manifest import Notice
from trilemma.records.record import TEMPLATE_TOKENS
from trilemma.units import counted, format_ms, format_share

BUSY_MACHINE = 0.9
_FAR = 0.2
_FULL_KV_CACHE = 0.95
_UNEXPECTED_SHARE = 0.1
_FEWEST_FOR_MISSES, _COLD_RATIO = 20, 1.25
_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "total time"}


def doubts_about(part: Part, server_hit_share: float | None = None) -> list[Notice]:
    sample = part.calls
    if sample.manifest.gateway:  # its traffic is what it is, and was not meant to be anything else
        return []
    return [*_of_trends(part), *_of_cache(sample, server_hit_share), *_of_inputs(sample), *_of_outputs(sample)]


def of_the_client(sample: Sample, busy_share: float | None) -> Iterator[Notice]:
    start, end = sample.window_s
    if busy_share is not None and busy_share > BUSY_MACHINE and end - start >= 1 and "url" in sample.settings:
        yield Notice(
            "client_busy",
            f"This machine's cores were {busy_share:.0%} busy during the window, which can delay requests and any "
            "server that shares them. Stop other work here, or send the load from another machine.",
        )


def of_the_kv_cache(sample: Sample, server: ServerView | None) -> Iterator[Notice]:
    if server is None:
        return
    engine = sample.manifest.engine
    size = f" of {engine.kv_tokens:,} tokens" if engine and engine.kv_tokens else ""
    fix = (
        "Lower the load or the lengths, or give the KV cache more room: more GPU memory, an FP8 cache or another "
        "replica."
    )
    if server.kv_use.max is not None and server.kv_use.max >= _FULL_KV_CACHE:
        yield Notice(
            "kv_cache_full",
            f"The server's KV cache{size} was up to {format_share(server.kv_use.max, 2)} full. When it is full, new "
            f"requests wait for memory and cached prefixes are evicted. {fix}",
        )
    if server.preemptions:
        yield Notice(
            "preemptions",
            f"The server made {counted(server.preemptions, 'preemption')}, which it does when its KV cache{size} runs "
            f"out. Each stalls a reply until its tokens are computed again. {fix}",
        )


def of_cold_starts(part: Part) -> Iterator[Notice]:
    if part.cold is not None and part.cold.ok.any() and part.calls.ok.any():
        cold, warm = (
            float(np.median(np.fmin(s.table["ttft_ms"], s.table["e2e_ms"])[s.ok])) for s in (part.cold, part.calls)
        )
        if cold < _COLD_RATIO * warm:
            yield Notice(
                "not_cold",
                f"After idling, output began in {format_ms(cold)}, against {format_ms(warm)} under load, so the server "
                "may have stayed warm. Make --idle longer than it keeps a model loaded.",
            )


def _moved(trend: trends.Trend) -> str:
    return f"median {_NAMES[trend.metric]} went from {format_ms(trend.first_ms)} to {format_ms(trend.last_ms)}"


def _of_trends(part: Part) -> Iterator[Notice]:
    manifest = part.calls.manifest
    if part.growing_queue:
        yield Notice(
            "queue_growing",
            f"A queue kept growing: {_moved(part.growing_queue)}, so these figures depend on how long the run was. "
            "Requests arrive faster than the server ends them; lower the load, or add capacity.",
        )
    elif part.is_steady and (drift := trends.drift(part.calls)):
        fix = "Lengthen --warmup" if drift.last_ms < drift.first_ms else "Look for throttling, a leak or other traffic"
        yield Notice("drift", f"From the window's first third to its last, {_moved(drift)}. {fix}, and run for longer.")
    for number, trend in list(part.growing_stages.items())[:1]:
        yield Notice(
            "queue_growing",
            f"A queue kept growing in the stage at {manifest.stages[number].rate_from:g} a second: {_moved(trend)}. "
            "Later stages inherit its backlog. Stay below that rate, or add capacity.",
        )


def _of_cache(sample: Sample, server_hit_share: float | None) -> Iterator[Notice]:
    table, rows = sample.table, sample.ok & ~sample.estimated
    own_prompts = bool(sample.settings.get("prompts")) and not sample.settings.get("salt_prompts")
    if repeated := int(np.count_nonzero(table["repeated"][sample.sent])):
        yield Notice(
            "prompts_repeated",
            f"The prompts ran out, so {repeated:,} of {int(sample.sent.sum()):,} requests repeated one, which a cache "
            "may have answered sooner than it would real traffic. Give more prompts, or add --salt-prompts.",
        )
    total = float(np.nansum(table["input_tokens"][rows]))
    if not total or not np.nan_to_num(table["asked_input_tokens"][rows]).all():
        return
    expected = expected_cached_tokens(table)[rows]
    cached = table["cached_tokens"][rows]
    if not np.isnan(cached).all():
        seen = most = float(np.nansum(cached)) / total
        surplus = float(np.nansum(np.maximum(0, cached - expected))) / total
    elif share := counted_share(sample):
        seen, least, most = share
        surplus = least - float(expected.sum()) / total
    elif server_hit_share is not None and sample.manifest.engine is None:
        seen = most = server_hit_share
        surplus = seen - float(expected.sum()) / total
    else:
        return
    meant = float(np.nansum(table["shared_tokens"][rows])) / total
    if len(cached) >= _FEWEST_FOR_MISSES and meant > 2 * _UNEXPECTED_SHARE and most < meant / 4:
        yield Notice(
            "cache_misses",
            f"{format_share(meant, 2)} of the input had been sent before, and {format_share(seen, 2)} was cached. "
            "Check that prefix caching is on, and that the prefix is long enough for it.",
        )
    if surplus > _UNEXPECTED_SHARE:
        fix = "Add --salt-prompts, or empty the cache" if own_prompts else "Check for a cache in front of the model"
        yield Notice(
            "unexpected_cache_hits",
            f"{format_share(seen, 2)} of the input came from a cache, where the prompts' shared openings explain "
            f"{format_share(max(0.0, seen - surplus), 2)}. TTFT and cost may look better than they will be. {fix}.",
        )


def _of_inputs(sample: Sample) -> Iterator[Notice]:
    table, settings = sample.table, sample.settings
    rows = sample.ok & ~sample.estimated & (table["asked_input_tokens"] > 0)
    own_prompts = settings.get("prompts") and not settings.get("tokenizer")
    if not rows.any() or settings.get("prompts_have_media"):
        return
    asked, got = table["asked_input_tokens"][rows], table["input_tokens"][rows]
    far = 2.5 * _FAR if own_prompts else _FAR  # their length is only an estimate
    slack = TEMPLATE_TOKENS * np.fmax(1, np.fmax(table["turn"], table["batch_size"])[rows])
    cut = int((got < (1 - far) * asked - 8).sum())
    wanted = "expected" if own_prompts else "asked for"
    averaged = f"Prompts averaged {got.mean():,.0f} tokens where {asked.mean():,.0f} were {wanted}"
    if cut > 0.05 * len(got):
        fix = "The server may be cutting long prompts; raise its context length, or shorten them"
        yield Notice("input_length", f"{averaged}, and {cut:,} were counted far shorter. {fix}.")
    elif got.sum() > (1 + far) * asked.sum() + slack.sum() and not own_prompts:
        fix = "The server adds text of its own" + ", or splits words otherwise; give --tokenizer" * (
            not settings.get("tokenizer")
        )
        yield Notice("input_length", f"{averaged}. {fix}. Lower --input-tokens to make up for what it adds.")


def _of_outputs(sample: Sample) -> Iterator[Notice]:
    table = sample.table
    rows = (
        sample.ok
        & ~(sample.estimated | sample.degraded)
        & (table["asked_output_tokens"] > 0)
        & (table["output_tokens"] >= 0)
    )
    asked, got, hidden = (table[f"{name}_tokens"][rows].sum() for name in ("asked_output", "output", "hidden"))
    if (
        asked
        and sample.settings.get("sends_length", True)
        and not (cases_in_set(sample) and got < asked)  # an answer is as long as it needs to be
        and not ((1 - _FAR) * asked < got < (1 + _FAR) * asked + hidden)
    ):
        fix = "If the server takes it, add --ignore-eos" if got < asked else "Try another --length-field"
        mean_got, mean_asked = (f"{total / rows.sum():,.0f}" for total in (got, asked))
        yield Notice("output_length", f"Replies averaged {mean_got} tokens where {mean_asked} were asked for. {fix}.")
