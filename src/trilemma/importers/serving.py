"""vLLM's serving benchmark, and SGLang's, which grew out of it. Their summaries are in ms, their lists in seconds."""

import contextlib
import math
import statistics
from datetime import UTC, datetime

import numpy as np

from trilemma.errors import InputError
from trilemma.importers.imported import Document, Imported, count, failure, gaps_us, listed, number, numbers, text
from trilemma.importers.serving_load import read_load
from trilemma.records.record import Record
from trilemma.text import quote
from trilemma.units import format_ms

_STATISTICS = {"mean": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99", "p999": "p99.9", "max": "max"}
_METRICS = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2el": "e2e", "e2e_latency": "e2e"}
_LISTS = ("ttfts", "itls", "latencies", "input_lens", "output_lens", "cached_tokens", "errors", "start_times")


def is_one(document: Document) -> bool:
    return "completed" in document and "duration" in document and "total_input_tokens" in document


def read(documents: list[Document]) -> list[Imported]:
    return list(map(_run, documents))


def _run(document: Document) -> Imported:
    sglang = "total_output_tokens_retokenized" in document or "mean_e2e_latency_ms" in document
    run = Imported(
        tool="SGLang's benchmark" if sglang else "vLLM's benchmark", model=text(document, "model_id", "model")
    )
    run.ok, run.duration_s, asked = (
        count(document, "completed"),
        number(document, "duration"),
        count(document, "num_prompts"),
    )
    if run.ok is None or not run.duration_s:
        raise InputError("expected numbers under completed and duration")
    run.failed = count(document, "failed") if "failed" in document else asked and max(0, asked - run.ok)
    for theirs, ours in _METRICS.items():
        run.state(ours, document, {own: f"{name}_{theirs}_ms" for own, name in _STATISTICS.items()})
    totals = {side: number(document, f"total_{side}_tokens") for side in ("input", "output")}
    run.lengths = {side: {"mean": total / run.ok} for side, total in totals.items() if total is not None and run.ok}
    run.per_s = {f"{side}_tokens": total and total / run.duration_s for side, total in totals.items()}
    run.per_s["requests"], run.mean_in_flight = run.ok / run.duration_s, number(document, "concurrency")
    with contextlib.suppress(ValueError):  # it is the end, in a zone that the file does not name
        ended = datetime.strptime(text(document, "date") or "", "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        run.started_unix = max(0.0, ended.timestamp() - run.duration_s)
    if sglang and "p95_itl_ms" in document:
        run.notes.append("SGLang's benchmark may spread a chunk's gap over its tokens, which lowers ITL's tail.")
    if "ttfts" in document or ("latencies" in document and "errors" in document):
        _records(run, document)
    elif "e2e" not in run.stated:
        _state_total_times(run, numbers(document, "latencies"))
    read_load(run, document)
    return run


def _state_total_times(run: Imported, latencies_s: list[float]) -> None:
    """Without its details, vLLM still keeps each request's total time, though not which requests failed."""
    times_ms = np.array([latency for latency in latencies_s if latency]) * 1000
    if len(times_ms) and len(times_ms) == run.ok:
        percentiles = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
        run.stated["e2e"] = {name: float(np.percentile(times_ms, rank)) for name, rank in percentiles.items()}
        run.stated["e2e"]["mean"] = float(times_ms.mean())


def _records(run: Imported, document: Document) -> None:
    names = [name for name in _LISTS if name in document]
    columns = [listed(document, name) for name in names]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"expected lists of one length under {', '.join(names)}")
    for index, values in enumerate(zip(*columns, strict=True)):
        row = dict(zip(names, values, strict=True))
        ttft, gaps = number(row, "ttfts", scale=1000), gaps_us(row.get("itls", []), "itls", 1e6)
        start, message = number(row, "start_times"), quote(str(row.get("errors") or ""))
        latency_ms = number(row, "latencies", scale=1000)
        e2e_ms = latency_ms or (ttft or 0) + sum(gaps) / 1000
        record = Record(index=index, start_s=math.nan if start is None else start, e2e_ms=e2e_ms)
        has_reply = ttft if "ttfts" in row else latency_ms  # a run of embeddings has only total times
        if message or not has_reply:
            record.error, record.error_message = failure(None, message), message or None
        else:
            record.ttft_ms, record.gaps_us = ttft, gaps
            record.input_tokens, record.output_tokens = count(row, "input_lens"), count(row, "output_lens")
            record.cached_tokens = count(row, "cached_tokens")
        run.records.append(record)
    run.anchor(is_unix=False)
    firsts = [record.ttft_ms for record in run.records if record.ttft_ms]
    if firsts and (empty := (run.ok or 0) - len(firsts)) > 0:
        run.flaw = f"{empty:,} of its {run.ok:,} completed requests had no output, and count with a TTFT of 0"
        others = f"The others' median TTFT is {format_ms(statistics.median(firsts))}"
        run.notes.append(f"Its figures are too good: {run.flaw}. {others}. `trilemma bench` counts those as failures.")
    if "e2e" not in run.stated and "latencies" not in names:
        run.lacks.append("e2e")  # the last chunk is not known to be the reply's end
    if run.failed is None:
        run.failed = max(0, len(run.records) - (run.ok or 0))
