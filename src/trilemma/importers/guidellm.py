"""GuideLLM's report, in the layouts of 2025 and of report version 2.

Its "inter token latency" is a request's mean gap, which is our TPOT. Its "time per output token" includes the first
token, and is not read. It keeps no single gaps, so there is no ITL.
"""

import math

from trilemma.errors import InputError
from trilemma.importers.imported import Document, Imported, count, failure, inner, listed, number, signed, text
from trilemma.records.record import Failure, Record

_STATISTICS = {name: name for name in ("mean", "p50", "p90", "p95", "p99", "p999", "max", "min")} | {"std": "std_dev"}
_METRICS = {
    "ttft": ("time_to_first_token_ms", 1),
    "first_answer": ("time_to_first_output_token_ms", 1),
    "tpot": ("inter_token_latency_ms", 1),
    "e2e": ("request_latency", 1000),
    "input": ("prompt_token_count", 1),
    "output": ("output_token_count", 1),
}


def is_one(document: Document) -> bool:
    stages = document.get("benchmarks")
    return isinstance(stages, list) and all(isinstance(own, dict) and "metrics" in own for own in stages[:1])


def read(documents: list[Document]) -> list[Imported]:
    return [_run(stage) for document in documents for stage in listed(document, "benchmarks", dict)]


def _run(stage: Document) -> Imported:
    metrics, config = inner(stage, "metrics"), inner(stage, "config") or inner(stage, "args")
    backend = inner(config, "backend") or inner(stage, "benchmarker", "backend") or inner(stage, "worker")
    totals = inner(metrics, "request_totals") or inner(stage, "request_totals")
    run = Imported(tool="GuideLLM", interpolates=False, model=text(backend, "model", "backend_model"))
    run.url, run.duration_s = text(backend, "target", "backend_target"), number(stage, "duration")
    run.ok, run.failed, run.cancelled = (
        count(totals, "successful"),
        count(totals, "errored"),
        count(totals, "incomplete") or 0,
    )
    if run.ok is None:
        raise InputError("expected request_totals in each of its benchmarks")
    strategy = inner(config, "strategy") or inner(stage, "scheduler", "strategy")
    if (kind := text(strategy, "type_")) in ("constant", "poisson"):
        run.arrival, run.rate = kind, number(strategy, "rate")
    elif kind in ("synchronous", "concurrent"):
        run.concurrency = count(strategy, "streams") or 1
    for ours, (theirs, scale) in _METRICS.items():
        figures = inner(metrics, theirs, "successful")
        percentiles = inner(figures, "percentiles")
        stated = {name: percentiles.get(name, figures.get(name)) for name in _STATISTICS.values()}
        if stated["p50"] is None:
            stated["p50"] = figures.get("median")
        run.state(ours, stated, _STATISTICS, scale)
    rates = {"requests": "requests_per_second", "output_tokens": "output_tokens_per_second"}
    run.per_s = {ours: number(inner(metrics, theirs, "successful"), "mean") for ours, theirs in rates.items()}
    run.mean_in_flight = number(inner(metrics, "request_concurrency", "successful"), "mean")
    for status in ("successful", "errored", "incomplete"):
        run.records += [_record(own, status) for own in listed(inner(stage, "requests"), status, dict)]
    run.records.sort(key=lambda record: record.start_s)
    for index, record in enumerate(run.records):
        record.index = index
    run.started_unix = number(stage, "start_time")
    run.anchor(is_unix=True)
    if run.records and sum(record.error is None for record in run.records) == run.ok:
        run.stated.pop("tpot", None)  # the records give it by our rule
    elif "tpot" in run.stated:
        run.notes.append("Its TPOT is weighted by each request's tokens, where ours counts each request once.")
    return run


def _record(request: Document, status: str) -> Record:
    start, e2e_ms = number(request, "request_start_time", "start_time"), number(request, "request_latency", scale=1000)
    if e2e_ms is None and status == "successful":
        raise InputError("expected request_latency in each successful request")
    record = Record(index=0, start_s=math.nan if start is None else start, e2e_ms=e2e_ms or 0.0)
    if status != "successful":
        message = text(request, "error") or text(inner(request, "info"), "error")
        record.error = failure(None, message or "") if status == "errored" else Failure.CANCELLED
        record.error_message = message
        return record
    names = ("time_to_first_token_ms", "time_to_first_output_token_ms", "inter_token_latency_ms")
    times = (value if (value := signed(request, name)) and value > 0 else None for name in names)
    record.ttft_ms, record.first_answer_ms, record.tpot_ms = times
    record.input_tokens, record.output_tokens = count(request, "prompt_tokens"), count(request, "output_tokens")
    record.cached_tokens = count(request, "cached_tokens")
    return record
