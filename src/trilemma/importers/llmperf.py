"""LLMPerf's summary and its list of requests. Times are in seconds.

Its "inter token latency" is the whole request's time over its tokens, so it is neither TPOT nor ITL, and is not read.
It counts tokens with Llama's tokenizer, whatever the model.
"""

import math

from trilemma.errors import InputError
from trilemma.importers.imported import Document, Imported, count, failure, number, text
from trilemma.records.record import Record

_STATISTICS = {name: name for name in ("mean", "max", "min")} | {"std": "stddev"}
_STATISTICS |= {name: f"quantiles_{name}" for name in ("p50", "p90", "p95", "p99")}
_METRICS = {
    "ttft": ("ttft_s", 1000),
    "e2e": ("end_to_end_latency_s", 1000),
    "input": ("number_input_tokens", 1),
    "output": ("number_output_tokens", 1),
}


def is_summary(document: Document) -> bool:
    return "results_num_completed_requests" in document


def is_record(document: Document) -> bool:
    return "ttft_s" in document and "end_to_end_latency_s" in document


def read_summaries(documents: list[Document]) -> list[Imported]:
    return list(map(_summary, documents))


def _summary(document: Document) -> Imported:
    run = Imported(
        tool="LLMPerf", model=text(document, "model"), concurrency=count(document, "num_concurrent_requests")
    )
    run.ok, run.failed = count(document, "results_num_completed_requests"), count(document, "results_number_errors")
    if run.ok is None:
        raise InputError("expected a number under results_num_completed_requests")
    for ours, (theirs, scale) in _METRICS.items():
        run.state(ours, document, {own: f"results_{theirs}_{name}" for own, name in _STATISTICS.items()}, scale)
    run.per_s["requests"] = per_s = number(document, "results_num_completed_requests_per_min", scale=1 / 60)
    run.per_s["output_tokens"] = number(document, "results_mean_output_throughput_token_per_s")
    run.duration_s, run.started_unix = run.ok / per_s if per_s else None, number(document, "timestamp")
    run.notes.append("Its tokens are counted with Llama's tokenizer, so they and any cost are estimates.")
    return run


def read_records(documents: list[Document]) -> list[Imported]:
    return [Imported(tool="LLMPerf", records=[_record(index, own) for index, own in enumerate(documents)])]


def _record(index: int, document: Document) -> Record:
    e2e_ms, message = number(document, "end_to_end_latency_s", scale=1000), text(document, "error_msg")
    record = Record(index=index, start_s=math.nan, e2e_ms=e2e_ms or 0.0)
    if document.get("error_code") is not None or message:
        record.error, record.error_message = failure(document.get("error_code"), message or ""), message
    elif e2e_ms is None:
        raise InputError("expected end_to_end_latency_s in each request without an error")
    else:
        record.ttft_ms, record.tokens_estimated = number(document, "ttft_s", scale=1000) or None, True
        record.input_tokens = count(document, "number_input_tokens")
        record.output_tokens = count(document, "number_output_tokens")
    return record
