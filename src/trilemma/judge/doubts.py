"""Warnings that a run, though it worked, may not have measured what its user thinks."""

from collections.abc import Iterator

import numpy as np

from trilemma.judge import trends
from trilemma.judge.parts import Part
from trilemma.judge.quality import cases_in_set
from trilemma.judge.sample import Sample
from trilemma.records.manifest import Notice
from trilemma.records.record import TEMPLATE_TOKENS
from trilemma.units import format_ms, format_share

BUSY_MACHINE = 0.9
_FAR = 0.2
_UNEXPECTED_SHARE, _CACHE_BLOCK = 0.1, 16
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
    given, asked = table["input_tokens"][rows], np.nan_to_num(table["asked_input_tokens"][rows])
    if not np.nansum(given) or not asked.all():
        return
    shared = np.nan_to_num(table["shared_tokens"][rows])
    # What the server counts beyond our prompt is its template, which every request shares.
    expected = np.maximum(shared + np.maximum(0, given - asked), given * shared / asked) + _CACHE_BLOCK
    cached, total = table["cached_tokens"][rows], float(np.nansum(given))
    if not np.isnan(cached).all():
        seen, surplus = float(np.nansum(cached)) / total, float(np.nansum(np.maximum(0, cached - expected))) / total
    else:
        seen, surplus = server_hit_share or 0.0, (server_hit_share or 0.0) - float(np.nansum(expected)) / total
    meant, reported = float(shared.sum()) / total, server_hit_share is not None or not np.isnan(cached).all()
    if reported and len(given) >= _FEWEST_FOR_MISSES and meant > 2 * _UNEXPECTED_SHARE and seen < meant / 4:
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
