"""The disclosure that every report carries: what was measured, on what, under which load, and by which rule."""

import numpy as np

from trilemma.judge.sample import Sample
from trilemma.records.disclosure import EXECUTOR, NOT_DISCLOSED
from trilemma.records.engine import EngineInfo
from trilemma.records.manifest import Fact, Stage
from trilemma.units import counted, format_number

_STAGES_SHOWN = 8
_UNKNOWN = Fact("unknown", "none")
_ON_OR_OFF = {True: "on", False: "off", None: None}
_PERCENTILES = "the value at rank ceil(q x n), of successes; a verdict counts a failure as infinitely slow"


def disclosure_of(sample: Sample) -> dict[str, Fact]:
    manifest, (start, end) = sample.manifest, sample.window_s
    segments = manifest.segments if sample.segment is None else []
    models = [entry.settings.get("model") for entry in segments] or [sample.settings.get("model")]
    known = {
        "model": ", ".join(dict.fromkeys(str(model) for model in models if model)),
        "concurrency": _concurrency(sample),
        "arrival": _arrival(sample),
        "percentiles": _PERCENTILES,
        "warmup": f"{manifest.window.warmup_s:g} s, running into the window" if start else "none",
        "window": f"{format_number(end - start)} s, {counted(int(sample.sent.sum()), 'request')}",
    }
    facts = {name: Fact(text, "run") if text else NOT_DISCLOSED for name, text in known.items()}
    executor = {name: manifest.executor.get(name, NOT_DISCLOSED) for name in EXECUTOR}
    return {"model": facts["model"]} | executor | engine_facts(manifest.engine) | facts


def engine_facts(engine: EngineInfo | None) -> dict[str, Fact]:
    """The settings of an engine that was recognised. Only the server can tell them, so one that it hides is no gap."""
    if engine is None or engine.name is None:
        return {}
    kv_cache = _listed((engine.kv_tokens, "{:,} tokens"))
    if kv_cache and engine.block_tokens:
        kv_cache += f", in blocks of {engine.block_tokens:,}"
    if kv_cache and engine.data_parallel and engine.data_parallel > 1:
        kv_cache += f", over {engine.data_parallel:,} data-parallel engines"
    texts = {
        "kv_cache": kv_cache,
        "kv_dtype": engine.kv_dtype,
        "prefix_caching": _ON_OR_OFF[engine.prefix_caching],
        "context_length": _listed((engine.context_tokens, "{:,} tokens")),
        "batch_limits": _listed((engine.max_sequences, "{:,} sequences"), (engine.max_batch_tokens, "{:,} tokens")),
    }
    return {name: Fact(text, "server") if text else _UNKNOWN for name, text in texts.items()}


def _listed(*figures: tuple[int | None, str]) -> str:
    return ", ".join(wording.format(count) for count, wording in figures if count)


def rate_of(stage: Stage) -> str:
    return f"{stage.rate_from:g}" + f" to {stage.rate_to:g}" * (stage.rate_to != stage.rate_from)


def _arrival(sample: Sample) -> str | None:
    manifest, settings = sample.manifest, sample.manifest.settings
    single, seed = np.isnan(sample.table["turn"]), f"; seed {settings.get('seed')}"
    what = "requests" if single.all() else "requests or tasks" if single.any() else "tasks"
    if manifest.gateway:
        return "as it came to a gateway"
    if settings.get("trace_of_rates"):
        return f"at random, following the rates in {settings['trace']}, at {settings.get('speed')}x speed"
    if settings.get("trace"):
        return f"as recorded in {settings['trace']}, at {settings.get('speed')}x speed"
    if manifest.stages:
        stages = [f"{rate_of(stage)} for {stage.end_s - stage.start_s:g} s" for stage in manifest.stages]
        more = f" and {len(stages) - _STAGES_SHOWN} more stages" if len(stages) > _STAGES_SHOWN else ""
        return f"{settings.get('arrival')}, in {what}/s: {', '.join(stages[:_STAGES_SHOWN])}{more}{seed}"
    if settings.get("rate"):
        return f"{settings.get('arrival')}, {settings['rate']} {what}/s{seed}"
    return f"closed loop: the next leaves when one ends{seed}" if settings.get("concurrency") else None


def _concurrency(sample: Sample) -> str | None:
    settings, (start, end) = sample.manifest.settings, sample.window_s
    asked = f"{settings['concurrency']} at a time" if settings.get("concurrency") else "not limited"
    asked = f"at most {settings['max_in_flight']}" if settings.get("max_in_flight") else asked
    asked = "as a gateway admitted, its queue apart" if sample.manifest.gateway else asked
    if end <= start:
        return asked
    began = np.sort(np.clip(sample.table["start_s"] + sample.table["held_ms"] / 1000, start, end))
    ended = np.sort(np.clip(sample.end_s, start, end))
    peak = int((np.arange(1, len(began) + 1) - np.searchsorted(ended, began + 3e-6, side="right")).max(initial=0))
    mean = max(0.0, float(ended.sum() - began.sum())) / (end - start)
    return f"{asked}; in flight {format_number(mean)} on average, {peak:,} at the peak"
