"""AIPerf's summary and its records. Each figure names its unit.

Its "inter token latency" is a request's mean gap, which is our TPOT, and its "inter chunk latency" is our ITL.
"""

import math
from typing import Any

from trilemma.errors import InputError
from trilemma.importers.imported import Document, Imported, count, failure, gaps_us, inner, listed, number, signed, text
from trilemma.records.record import Failure, Phase, Record

_STATISTICS = {name: name for name in ("p50", "p90", "p95", "p99", "max", "min", "std")} | {"mean": "avg"}
_METRICS = {
    "ttft": ("time_to_first_token", "ttft"),
    "first_answer": ("time_to_first_output_token",),
    "tpot": ("inter_token_latency",),
    "itl": ("inter_chunk_latency",),
    "e2e": ("request_latency",),
    "input": ("input_sequence_length",),
    "output": ("output_sequence_length",),
}
_SCALES = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "tokens": 1.0}
_CANCELLED = 499


def is_summary(document: Document) -> bool:
    figures = document.get("records", document)
    own = isinstance(figures, dict) and (figures.get("request_count") or figures.get("error_request_count"))
    return isinstance(own, dict) and "unit" in own


def is_record(document: Document) -> bool:
    facts = document.get("metadata")
    return isinstance(document.get("metrics"), dict) and isinstance(facts, dict) and "worker_id" in facts


def read_summaries(documents: list[Document]) -> list[Imported]:
    return list(map(_summary, documents))


def _summary(document: Document) -> Imported:
    figures, config = inner(document, "records") or document, inner(document, "input_config")

    def mean(name: str) -> float | None:
        return number(inner(figures, name), "avg")

    endpoint, run = inner(config, "endpoint"), Imported(tool="AIPerf")
    models = [
        *listed(endpoint, "model_names"),
        *(own.get("name") for own in listed(inner(config, "models"), "items", dict)),
    ]
    run.model, run.url = _first(models), text(endpoint, "url") or _first(listed(endpoint, "urls"))
    run.ok, run.failed = round(mean("request_count") or 0), round(mean("error_request_count") or 0)
    for error in listed(document, "error_summary", dict):
        if inner(error, "error_details").get("code") == _CANCELLED:
            run.cancelled += min(run.failed - run.cancelled, count(error, "count") or 0)
    run.failed -= run.cancelled
    duration = inner(figures, "benchmark_duration")
    run.duration_s = (duration and number(duration, "avg", scale=_scale(duration) / 1000)) or None
    run.started_unix = number(inner(figures, "min_request_timestamp"), "avg", scale=1e-9)
    phases = [own for own in listed(config, "phases", dict) if not own.get("exclude_from_results")]
    load = phases[0] if len(phases) == 1 else inner(config, "loadgen")
    if rate := number(load, "rate", "request_rate"):
        pattern = text(load, "type", "arrival_pattern", "request_rate_mode")
        run.rate, run.arrival = rate, pattern if pattern in ("poisson", "constant") else None
    else:
        run.concurrency = count(load, "concurrency")
    for ours, theirs in _METRICS.items():
        if own := next((inner(figures, name) for name in theirs if figures.get(name)), None):
            run.state(ours, own, _STATISTICS, _scale(own))
    rates = {"requests": "request", "output_tokens": "output_token", "input_tokens": "input_token"}
    run.per_s = {ours: mean(f"{theirs}_throughput") for ours, theirs in rates.items()}
    return run


def read_records(documents: list[Document]) -> list[Imported]:
    run = Imported(tool="AIPerf", records=sorted(map(_record, documents), key=lambda record: record.start_s))
    for index, record in enumerate(run.records):
        record.index = index
    run.anchor(is_unix=True)
    return [run]


def _record(document: Document) -> Record:
    facts, metrics, error = (inner(document, key) for key in ("metadata", "metrics", "error"))

    def value(*names: str) -> float | None:
        own = next((inner(metrics, name) for name in names if metrics.get(name)), None)
        return number(own, "value", scale=_scale(own)) if own else None

    def tokens(*names: str) -> int | None:
        return None if (found := value(*names)) is None else round(found)

    start, end = signed(facts, "request_start_ns") or signed(facts, "timestamp_ns"), signed(facts, "request_end_ns")
    e2e_ms = value("request_latency")
    record = Record(index=0, start_s=start / 1e9 if start else math.nan, e2e_ms=e2e_ms or 0.0)
    if text(facts, "phase_kind", "benchmark_phase", "credit_phase") == "warmup":
        record.phase = Phase.WARMUP
    if error or facts.get("was_cancelled"):
        record.error_message, record.e2e_ms = (
            text(error, "message"),
            max(0.0, (end - start) / 1e6) if start and end else 0.0,
        )
        cancelled = facts.get("was_cancelled") or error.get("code") == _CANCELLED
        record.error = (
            Failure.CANCELLED
            if cancelled
            else failure(error.get("code"), f"{error.get('type')} {error.get('message')}")
        )
        return record
    if e2e_ms is None:
        raise InputError("expected request_latency in each record without an error")
    record.ttft_ms, record.first_answer_ms = value(*_METRICS["ttft"]), value(*_METRICS["first_answer"])
    if chunks := inner(metrics, "inter_chunk_latency"):
        record.gaps_us = gaps_us(chunks.get("value"), "inter_chunk_latency", _scale(chunks) * 1000)
    else:
        record.tpot_ms = value("inter_token_latency")
    record.input_tokens = tokens("usage_prompt_tokens", "input_sequence_length")
    record.output_tokens = tokens("usage_completion_tokens", "output_sequence_length")
    record.reasoning_tokens = tokens("usage_reasoning_tokens", "reasoning_token_count")
    record.cached_tokens = tokens("usage_prompt_cache_read_tokens")
    return record


def _scale(figure: Document) -> float:
    if (unit := text(figure, "unit")) not in _SCALES:
        raise InputError(f"expected a unit such as ms or tokens, not {unit!r}")
    return _SCALES[unit]


def _first(names: list[Any]) -> str | None:
    return text({"name": names[0]}, "name") if names else None
