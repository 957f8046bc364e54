"""A parser for each other load generator's result files. `RESULT_FORMATS`, at the end, lists them.

The tools give the same names to different metrics, so each section starts with what its tool's names mean. An evidence
pack keeps only the keys that a parser asked for, so a parser must not read what it does not need.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from trilemma.analysis.imported_run import (
    ImportedRun,
    JsonObject,
    classify_failure,
    get_count,
    get_list,
    get_number,
    get_numbers,
    get_object,
    get_objects,
    get_signed,
    get_text,
    to_gaps_us,
)
from trilemma.errors import InputError
from trilemma.records.manifest import RateStage
from trilemma.records.record import Failure, Phase, Record
from trilemma.text import quote
from trilemma.units import format_ms, format_share
from trilemma.workload.distributions import burstiness_to_arrival


def _same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# vLLM's serving benchmark, and SGLang's, which grew out of it. Their summaries are in ms, and their lists in seconds.

_VLLM_STATISTICS = {"mean": "mean", "p50": "median", **_same_names("p90", "p95", "p99"), "p999": "p99.9", "max": "max"}
_VLLM_METRICS = (("ttft", "ttft"), ("tpot", "tpot"), ("itl", "itl"), ("e2e", "e2el"), ("e2e", "e2e_latency"))
_VLLM_LISTS = ("ttfts", "itls", "latencies", "input_lens", "output_lens", "cached_tokens", "errors", "start_times")
_RAMP_STAGES = 8
_MIN_CLIENT_WAIT_S = 0.01  # a shorter wait for a concurrency slot is only the client's overhead
_MAX_WAITING_SHARE = 0.05


def is_vllm_result(document: JsonObject) -> bool:
    """Returns whether a document is a result of vLLM's or SGLang's serving benchmark."""
    return "completed" in document and "duration" in document and "total_input_tokens" in document


def _parse_vllm(document: JsonObject) -> ImportedRun:
    is_sglang = "total_output_tokens_retokenized" in document or "mean_e2e_latency_ms" in document
    run = ImportedRun(
        tool="SGLang's benchmark" if is_sglang else "vLLM's benchmark",
        model=get_text(document, "model_id", "model"),
        ok=get_count(document, "completed"),
        duration_s=get_number(document, "duration"),
    )
    requested = get_count(document, "num_prompts")
    if run.ok is None or not run.duration_s:
        raise InputError("expected numbers under completed and duration")
    if "failed" in document:
        run.failed = get_count(document, "failed")
    elif requested is not None:
        run.failed = max(0, requested - run.ok)
    for metric, name in _VLLM_METRICS:
        run.add_statistics(metric, document, {key: f"{prefix}_{name}_ms" for key, prefix in _VLLM_STATISTICS.items()})
    for side in ("input", "output"):
        total = get_number(document, f"total_{side}_tokens")
        run.rates[f"{side}_tokens"] = None if total is None else total / run.duration_s
        if total is not None and run.ok:
            run.lengths[side] = {"mean": total / run.ok}
    run.rates["requests"] = run.ok / run.duration_s
    run.mean_in_flight = get_number(document, "concurrency")
    with contextlib.suppress(ValueError):  # the date is that of the end, in a time zone that the file does not name
        ended = datetime.strptime(get_text(document, "date") or "", "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        run.started_unix = max(0.0, ended.timestamp() - run.duration_s)
    if is_sglang and "p95_itl_ms" in document:
        run.notes.append("SGLang's benchmark may spread a chunk's gap over its tokens, which lowers ITL's tail.")
    if "ttfts" in document or ("latencies" in document and "errors" in document):
        _add_vllm_records(run, document)
    elif "e2e" not in run.stated_latencies:
        _add_vllm_e2e(run, get_numbers(document, "latencies"))
    _add_vllm_load(run, document)
    return run


def _add_vllm_e2e(run: ImportedRun, latencies_s: list[float]) -> None:
    """Without --save-detailed, vLLM still keeps each request's total time, although not which requests failed."""
    e2e_ms = np.array([latency for latency in latencies_s if latency]) * 1000
    if len(e2e_ms) and len(e2e_ms) == run.ok:
        percentiles = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
        run.stated_latencies["e2e"] = {name: float(np.percentile(e2e_ms, rank)) for name, rank in percentiles.items()}
        run.stated_latencies["e2e"]["mean"] = float(e2e_ms.mean())


def _add_vllm_records(run: ImportedRun, document: JsonObject) -> None:
    names = [name for name in _VLLM_LISTS if name in document]
    lists = [get_list(document, name) for name in names]
    if len(set(map(len, lists))) > 1:
        raise InputError(f"expected lists of one length under {', '.join(names)}")
    for index, values in enumerate(zip(*lists, strict=True)):
        run.records.append(_parse_vllm_request(index, dict(zip(names, values, strict=True))))
    run.rebase_starts(is_unix=False)
    ttfts_ms = [record.ttft_ms for record in run.records if record.ttft_ms]
    empty_replies = (run.ok or 0) - len(ttfts_ms)
    if ttfts_ms and empty_replies > 0:
        run.bias_note = (
            f"{empty_replies:,} of its {run.ok:,} completed requests had no output, and count with a TTFT of 0"
        )
        others = f"The others' median TTFT is {format_ms(statistics.median(ttfts_ms))}"
        run.notes.append(
            f"Its figures are too good: {run.bias_note}. {others}. `trilemma bench` counts those as failures."
        )
    if "e2e" not in run.stated_latencies and "latencies" not in names:
        run.absent_metrics.append("e2e")  # the last chunk is not known to be the end of the reply
    if run.failed is None:
        run.failed = max(0, len(run.records) - (run.ok or 0))


def _parse_vllm_request(index: int, request: JsonObject) -> Record:
    ttft_ms = get_number(request, "ttfts", scale=1000)
    gaps_us = to_gaps_us(request.get("itls", []), "itls", 1e6)
    start_s = get_number(request, "start_times")
    message = quote(str(request.get("errors") or ""))
    latency_ms = get_number(request, "latencies", scale=1000)
    e2e_ms = latency_ms or (ttft_ms or 0) + sum(gaps_us) / 1000
    record = Record(index=index, start_s=math.nan if start_s is None else start_s, e2e_ms=e2e_ms)
    has_reply = ttft_ms if "ttfts" in request else latency_ms  # a run of embeddings has only total times
    if message or not has_reply:
        record.error = classify_failure(None, message)
        record.error_message = message or None
        return record
    record.ttft_ms = ttft_ms
    record.gaps_us = gaps_us
    record.input_tokens = get_count(request, "input_lens")
    record.output_tokens = get_count(request, "output_lens")
    record.cached_tokens = get_count(request, "cached_tokens")
    return record


def _add_vllm_load(run: ImportedRun, document: JsonObject) -> None:
    """Reads the load: a ramp, a trace, a closed loop or a rate. The run's counts must be set already."""
    rate = _get_rate(document, "request_rate")
    limit = get_count(document, "max_concurrency")
    sent = (run.ok or 0) + (run.failed or 0)
    if strategy := get_text(document, "ramp_up_strategy"):
        _add_ramp(run, document, strategy, sent)
    elif get_text(document, "request_rate") == "trace" or get_text(document, "dataset_name") == "mooncake":
        _mark_as_trace(run, "It replayed a trace")
    elif rate == math.inf and _was_sent_over_time(run, document, limit, sent):
        _mark_as_trace(run, "Its rate is given as infinite, but its requests left over time, as from a timed trace")
    elif rate == math.inf:
        run.concurrency = limit or sent or None
        return
    elif rate:
        run.rate = rate
        run.arrival = burstiness_to_arrival(_get_rate(document, "burstiness") or 1.0)
    if limit:
        _add_concurrency_limit(run, document, limit)


def _get_rate(document: JsonObject, key: str) -> float | None:
    """Returns a number that may be infinite, and may be written as text."""
    value = document.get(key)
    if str(value).lower() in ("inf", "infinity"):
        return math.inf
    if not isinstance(value, str):
        return get_number(document, key)
    with contextlib.suppress(ValueError):
        return get_number({key: float(value)}, key)
    return None


def _add_ramp(run: ImportedRun, document: JsonObject, strategy: str, sent: int) -> None:
    """vLLM raises the rate with each request and not with time, so a ramp spends most of its time at low rates."""
    first_rate = get_number(document, "ramp_up_start_rps")
    last_rate = get_number(document, "ramp_up_end_rps")
    run.varying_load = f"an {strategy} ramp" if strategy.startswith("e") else f"a {strategy} ramp"
    if first_rate and last_rate and sent:
        run.varying_load += f" from {first_rate:g} to {last_rate:g} requests/s"
        spacing = np.geomspace if strategy == "exponential" else np.linspace
        start_s = 0.0
        for low, high in itertools.pairwise(spacing(first_rate, last_rate, _RAMP_STAGES + 1).tolist()):
            end_s = start_s + sent / _RAMP_STAGES / ((low + high) / 2)
            run.stages.append(RateStage(round(start_s, 3), round(end_s, 3), round(low, 3), round(high, 3)))
            start_s = end_s
    run.notes.append(f"Its load was {run.varying_load}, so its figures blend those rates and hold for none of them.")


def _mark_as_trace(run: ImportedRun, evidence: str) -> None:
    run.varying_load = "a trace's recorded times"
    run.notes.append(f"{evidence}, so it has no one rate or concurrency.")


def _was_sent_over_time(run: ImportedRun, document: JsonObject, limit: int | None, sent: int) -> bool:
    """Detects a timed trace, which vLLM's result does not mention. At a truly infinite rate, all are due at once."""
    half_duration_s = (run.duration_s or 0) / 2
    starts_s = get_numbers(document, "start_times")
    waits_s = get_numbers(document, "queue_times")
    if len(waits_s) == len(starts_s) or not limit:
        pairs = itertools.zip_longest(starts_s, waits_s[: len(starts_s)], fillvalue=0)
        due_s = [start_s - wait_s for start_s, wait_s in pairs if start_s]
        if due_s:
            return max(due_s) - min(due_s) > max(1.0, half_duration_s)
    if limit:
        return False
    if latencies_s := get_numbers(document, "latencies"):
        return not run.failed and max(latencies_s) < half_duration_s
    peak = get_count(document, "max_concurrent_requests")
    return peak is not None and 0 < peak < (run.ok or sent) / 2


def _add_concurrency_limit(run: ImportedRun, document: JsonObject, limit: int) -> None:
    run.notes.append(f"At most {limit:,} were in flight, and its latencies leave out the wait for a slot.")
    run.max_in_flight = limit
    waits_s = get_numbers(document, "queue_times")
    waiting_share = len([wait_s for wait_s in waits_s if wait_s > _MIN_CLIENT_WAIT_S]) / max(1, len(waits_s))
    if waiting_share > _MAX_WAITING_SHARE:
        run.throttling_note = (
            f"{format_share(waiting_share)} of its requests waited in the client, for up to "
            f"{format_ms(max(waits_s) * 1000)}, which its latencies leave out"
        )
        run.notes.append(f"The server did not get the stated load: {run.throttling_note}.")


# GuideLLM, in the layouts of 2025 and of report version 2. Its "inter token latency" is a request's mean gap, which is
# TPOT. Its "time per output token" includes the first token, and is not read. It keeps no gaps, so it has no ITL.

_GUIDELLM_STATISTICS = _same_names("mean", "p50", "p90", "p95", "p99", "p999", "max", "min") | {"std": "std_dev"}
_GUIDELLM_METRICS = {
    "ttft": ("time_to_first_token_ms", 1),
    "first_answer": ("time_to_first_output_token_ms", 1),
    "tpot": ("inter_token_latency_ms", 1),
    "e2e": ("request_latency", 1000),
    "input": ("prompt_token_count", 1),
    "output": ("output_token_count", 1),
}


def _is_guidellm_report(document: JsonObject) -> bool:
    benchmarks = document.get("benchmarks")
    if not isinstance(benchmarks, list):
        return False
    return not benchmarks or (isinstance(benchmarks[0], dict) and "metrics" in benchmarks[0])


def _parse_guidellm_reports(documents: list[JsonObject]) -> list[ImportedRun]:
    return [_parse_guidellm(benchmark) for document in documents for benchmark in get_objects(document, "benchmarks")]


def _parse_guidellm(benchmark: JsonObject) -> ImportedRun:
    metrics = get_object(benchmark, "metrics")
    config = get_object(benchmark, "config") or get_object(benchmark, "args")
    backend = get_object(config, "backend") or get_object(benchmark, "benchmarker", "backend")
    backend = backend or get_object(benchmark, "worker")
    totals = get_object(metrics, "request_totals") or get_object(benchmark, "request_totals")
    run = ImportedRun(
        tool="GuideLLM",
        interpolates=False,
        model=get_text(backend, "model", "backend_model"),
        url=get_text(backend, "target", "backend_target"),
        started_unix=get_number(benchmark, "start_time"),
        duration_s=get_number(benchmark, "duration"),
        ok=get_count(totals, "successful"),
        failed=get_count(totals, "errored"),
        cancelled=get_count(totals, "incomplete") or 0,
    )
    if run.ok is None:
        raise InputError("expected request_totals in each of its benchmarks")
    strategy = get_object(config, "strategy") or get_object(benchmark, "scheduler", "strategy")
    strategy_type = get_text(strategy, "type_")
    if strategy_type in ("constant", "poisson"):
        run.arrival = strategy_type
        run.rate = get_number(strategy, "rate")
    elif strategy_type in ("synchronous", "concurrent"):
        run.concurrency = get_count(strategy, "streams") or 1
    for metric, (name, scale) in _GUIDELLM_METRICS.items():
        figures = get_object(metrics, name, "successful")
        percentiles = get_object(figures, "percentiles")
        stated = {key: percentiles.get(key, figures.get(key)) for key in _GUIDELLM_STATISTICS.values()}
        if stated["p50"] is None:
            stated["p50"] = figures.get("median")
        run.add_statistics(metric, stated, _GUIDELLM_STATISTICS, scale)
    for name in ("requests", "output_tokens"):
        run.rates[name] = get_number(get_object(metrics, f"{name}_per_second", "successful"), "mean")
    run.mean_in_flight = get_number(get_object(metrics, "request_concurrency", "successful"), "mean")
    requests = get_object(benchmark, "requests")
    for status in ("successful", "errored", "incomplete"):
        run.records += [_parse_guidellm_request(request, status) for request in get_objects(requests, status)]
    run.sort_records()
    run.rebase_starts(is_unix=True)
    if run.records and len(run.measured_successes()) == run.ok:
        run.stated_latencies.pop("tpot", None)  # the records give it by Trilemma's rule
    elif "tpot" in run.stated_latencies:
        run.notes.append("Its TPOT is weighted by each request's tokens, where ours counts each request once.")
    return run


def _parse_guidellm_request(request: JsonObject, status: str) -> Record:
    start_s = get_number(request, "request_start_time", "start_time")
    e2e_ms = get_number(request, "request_latency", scale=1000)
    record = Record(index=0, start_s=math.nan if start_s is None else start_s, e2e_ms=e2e_ms or 0.0)
    if status != "successful":
        record.error_message = get_text(request, "error") or get_text(get_object(request, "info"), "error")
        record.error = classify_failure(None, record.error_message or "") if status == "errored" else Failure.CANCELLED
        return record
    if e2e_ms is None:
        raise InputError("expected request_latency in each successful request")

    def positive_ms(key: str) -> float | None:
        ms = get_signed(request, key)
        return ms if ms and ms > 0 else None

    record.ttft_ms = positive_ms("time_to_first_token_ms")
    record.first_answer_ms = positive_ms("time_to_first_output_token_ms")
    record.tpot_ms = positive_ms("inter_token_latency_ms")
    record.input_tokens = get_count(request, "prompt_tokens")
    record.output_tokens = get_count(request, "output_tokens")
    record.cached_tokens = get_count(request, "cached_tokens")
    return record


# AIPerf. Each figure names its unit. Its "inter token latency" is TPOT, and its "inter chunk latency" is ITL.

_AIPERF_STATISTICS = _same_names("p50", "p90", "p95", "p99", "max", "min", "std") | {"mean": "avg"}
_AIPERF_METRICS = {
    "ttft": ("time_to_first_token", "ttft"),
    "first_answer": ("time_to_first_output_token",),
    "tpot": ("inter_token_latency",),
    "itl": ("inter_chunk_latency",),
    "e2e": ("request_latency",),
    "input": ("input_sequence_length",),
    "output": ("output_sequence_length",),
}
_AIPERF_SCALES = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "tokens": 1.0}
_AIPERF_CANCELLED_STATUS = 499


def _is_aiperf_summary(document: JsonObject) -> bool:
    figures = document.get("records", document)
    if not isinstance(figures, dict):
        return False
    count = figures.get("request_count") or figures.get("error_request_count")
    return isinstance(count, dict) and "unit" in count


def _is_aiperf_record(document: JsonObject) -> bool:
    metadata = document.get("metadata")
    return isinstance(document.get("metrics"), dict) and isinstance(metadata, dict) and "worker_id" in metadata


def _parse_aiperf_summary(document: JsonObject) -> ImportedRun:
    figures = get_object(document, "records") or document
    config = get_object(document, "input_config")
    endpoint = get_object(config, "endpoint")
    models = [*get_list(endpoint, "model_names")]
    models += [model.get("name") for model in get_objects(get_object(config, "models"), "items")]

    def mean(name: str, scale: float = 1.0) -> float | None:
        return get_number(get_object(figures, name), "avg", scale=scale)

    run = ImportedRun(
        tool="AIPerf",
        model=_first_text(models),
        url=get_text(endpoint, "url") or _first_text(get_list(endpoint, "urls")),
        started_unix=mean("min_request_timestamp", scale=1e-9),
        ok=round(mean("request_count") or 0),
    )
    errors = round(mean("error_request_count") or 0)
    for error in get_objects(document, "error_summary"):
        if get_object(error, "error_details").get("code") == _AIPERF_CANCELLED_STATUS:
            run.cancelled = min(errors, run.cancelled + (get_count(error, "count") or 0))
    run.failed = errors - run.cancelled
    if duration := get_object(figures, "benchmark_duration"):
        run.duration_s = get_number(duration, "avg", scale=_aiperf_scale(duration) / 1000) or None
    phases = [phase for phase in get_objects(config, "phases") if not phase.get("exclude_from_results")]
    load = phases[0] if len(phases) == 1 else get_object(config, "loadgen")
    if rate := get_number(load, "rate", "request_rate"):
        pattern = get_text(load, "type", "arrival_pattern", "request_rate_mode")
        run.rate = rate
        run.arrival = pattern if pattern in ("poisson", "constant") else None
    else:
        run.concurrency = get_count(load, "concurrency")
    for metric, names in _AIPERF_METRICS.items():
        if figure := _first_object(figures, *names):
            run.add_statistics(metric, figure, _AIPERF_STATISTICS, _aiperf_scale(figure))
    for name in ("request", "output_token", "input_token"):
        run.rates[f"{name}s"] = mean(f"{name}_throughput")
    return run


def _parse_aiperf_records(documents: list[JsonObject]) -> list[ImportedRun]:
    run = ImportedRun(tool="AIPerf", records=list(map(_parse_aiperf_record, documents)))
    run.sort_records()
    run.rebase_starts(is_unix=True)
    return [run]


def _parse_aiperf_record(document: JsonObject) -> Record:
    metadata = get_object(document, "metadata")
    metrics = get_object(document, "metrics")
    error = get_object(document, "error")

    def value(*names: str) -> float | None:
        figure = _first_object(metrics, *names)
        return get_number(figure, "value", scale=_aiperf_scale(figure)) if figure else None

    def tokens(*names: str) -> int | None:
        count = value(*names)
        return None if count is None else round(count)

    start_ns = get_signed(metadata, "request_start_ns") or get_signed(metadata, "timestamp_ns")
    end_ns = get_signed(metadata, "request_end_ns")
    e2e_ms = value("request_latency")
    record = Record(index=0, start_s=start_ns / 1e9 if start_ns else math.nan, e2e_ms=e2e_ms or 0.0)
    if get_text(metadata, "phase_kind", "benchmark_phase", "credit_phase") == "warmup":
        record.phase = Phase.WARMUP
    if error or metadata.get("was_cancelled"):
        record.error_message = get_text(error, "message")
        record.e2e_ms = max(0.0, (end_ns - start_ns) / 1e6) if start_ns and end_ns else 0.0
        if metadata.get("was_cancelled") or error.get("code") == _AIPERF_CANCELLED_STATUS:
            record.error = Failure.CANCELLED
        else:
            record.error = classify_failure(error.get("code"), f"{error.get('type')} {error.get('message')}")
        return record
    if e2e_ms is None:
        raise InputError("expected request_latency in each record without an error")
    record.ttft_ms = value(*_AIPERF_METRICS["ttft"])
    record.first_answer_ms = value(*_AIPERF_METRICS["first_answer"])
    if chunks := get_object(metrics, "inter_chunk_latency"):
        record.gaps_us = to_gaps_us(chunks.get("value"), "inter_chunk_latency", _aiperf_scale(chunks) * 1000)
    else:
        record.tpot_ms = value("inter_token_latency")
    record.input_tokens = tokens("usage_prompt_tokens", "input_sequence_length")
    record.output_tokens = tokens("usage_completion_tokens", "output_sequence_length")
    record.reasoning_tokens = tokens("usage_reasoning_tokens", "reasoning_token_count")
    record.cached_tokens = tokens("usage_prompt_cache_read_tokens")
    return record


def _aiperf_scale(figure: JsonObject) -> float:
    """Returns the factor that converts a figure to milliseconds or tokens."""
    unit = get_text(figure, "unit")
    if unit not in _AIPERF_SCALES:
        raise InputError(f"expected a unit such as ms or tokens, not {unit!r}")
    return _AIPERF_SCALES[unit]


def _first_object(source: JsonObject, *keys: str) -> JsonObject:
    return next((get_object(source, key) for key in keys if source.get(key)), {})


def _first_text(values: list[Any]) -> str | None:
    return get_text({"name": values[0]}, "name") if values else None


# inference-perf. Its times are in seconds. Some versions time every line of a stream, whether or not it has a token,
# so its gaps are read only if they add up to the time that its requests spent decoding.

_INFERENCE_PERF_STATISTICS = _same_names("mean", "p90", "p95", "p99", "max", "min") | {"p50": "median", "p999": "p99.9"}
_INFERENCE_PERF_METRICS = {
    "ttft": "time_to_first_token",
    "e2e": "request_latency",
    "tpot": "time_per_output_token",
    "itl": "inter_token_latency",
}
_GAP_TOLERANCE = 0.15
_MAX_SCHEDULE_DELAY_S = 0.1
_UNUSABLE_GAPS_NOTE = "Its gaps count stream lines that are not tokens, so TPOT and ITL are left out."


def _is_inference_perf_summary(document: JsonObject) -> bool:
    return "load_summary" in document and "successes" in document


def _is_inference_perf_record(document: JsonObject) -> bool:
    return all(key in document for key in ("start_time", "end_time", "info", "error"))


def _parse_inference_perf_summary(document: JsonObject) -> ImportedRun:
    load = get_object(document, "load_summary")
    successes = get_object(document, "successes")
    failed = get_count(get_object(document, "failures"), "count")
    run = ImportedRun(tool="inference-perf", ok=get_count(successes, "count"), failed=failed)
    if run.ok is None:
        raise InputError("expected a count under successes")
    run.concurrency = get_count(load, "concurrency")
    run.rate = None if run.concurrency else get_number(load, "requested_rate")
    for metric, name in _INFERENCE_PERF_METRICS.items():
        run.add_statistics(metric, get_object(successes, "latency", name), _INFERENCE_PERF_STATISTICS, 1000)
    run.add_statistics("input", _first_object(successes, "prompt_len", "prompt_tokens"), _INFERENCE_PERF_STATISTICS)
    run.add_statistics("output", _first_object(successes, "output_len", "output_tokens"), _INFERENCE_PERF_STATISTICS)
    for name in ("requests", "input_tokens", "output_tokens"):
        run.rates[name] = get_number(get_object(successes, "throughput"), f"{name}_per_sec")
    run.rates["sent"] = get_number(load, "achieved_rate")
    if request_rate := run.rates["requests"]:
        run.duration_s = run.ok / request_rate
    _drop_inconsistent_gaps(run)
    delay_s = get_object(load, "schedule_delay").get("p99")
    if isinstance(delay_s, float) and delay_s > _MAX_SCHEDULE_DELAY_S:
        run.notes.append(
            f"Its client sent requests up to {delay_s:.3g} s late (p99), and latency leaves that wait out."
        )
    if not run.rate and not run.concurrency:
        run.notes.append("It names no load, so it may blend several stages; a stage's own file has one.")
    return run


def _drop_inconsistent_gaps(run: ImportedRun) -> None:
    """Removes the stated TPOT or ITL if its mean, times the number of gaps, is not the mean time spent decoding."""
    means = {name: figures.get("mean", 0.0) for name, figures in (run.stated_latencies | run.lengths).items()}
    decode_ms = means.get("e2e", 0) - means.get("ttft", 0)
    gap_count = means.get("output", 0) - 1
    for metric in ("tpot", "itl"):
        if metric in run.stated_latencies and abs(means[metric] * gap_count - decode_ms) > _GAP_TOLERANCE * decode_ms:
            del run.stated_latencies[metric]
            if _UNUSABLE_GAPS_NOTE not in run.notes:
                run.notes.append(_UNUSABLE_GAPS_NOTE)


def _parse_inference_perf_records(documents: list[JsonObject]) -> list[ImportedRun]:
    run = ImportedRun(tool="inference-perf", records=list(map(_parse_inference_perf_record, documents)))
    run.sort_records()
    run.rebase_starts(is_unix=False)
    gap_count = sum(len(record.gaps_us) for record in run.records)
    output_tokens = sum(record.output_tokens or 0 for record in run.records)
    if gap_count > (1 + _GAP_TOLERANCE) * output_tokens:
        run.absent_metrics += ["tpot", "itl"]
        run.notes.append(_UNUSABLE_GAPS_NOTE)
    return [run]


def _parse_inference_perf_record(document: JsonObject) -> Record:
    start_s = get_number(document, "start_time")
    end_s = get_number(document, "end_time")
    info = get_object(document, "info")
    if start_s is None or end_s is None or end_s < start_s:
        raise InputError("expected a start_time, and an end_time that is no earlier, in each request")
    record = Record(index=0, start_s=start_s, e2e_ms=(end_s - start_s) * 1000)
    if error := get_object(document, "error"):
        status = "".join(filter(str.isdecimal, get_text(error, "error_type") or ""))[:4]
        record.error = classify_failure(int(status or 0), f"{error.get('error_type')} {error.get('error_msg')}")
        record.error_message = get_text(error, "error_msg")
        return record
    reply = _first_object(info, "response_metrics", "response_info") or info
    times_s = get_numbers(reply, "chunk_times") or get_numbers(reply, "output_token_times")
    if times_s:
        intervals_s = [later - earlier for earlier, later in itertools.pairwise([start_s, *times_s])]
        ttft_us, *record.gaps_us = to_gaps_us(intervals_s, "its token times", 1e6)
        record.ttft_ms = ttft_us / 1000
    record.input_tokens = get_count(info, "input_tokens")
    if not record.input_tokens:
        record.input_tokens = get_count(get_object(info, "request_metrics", "text"), "input_tokens")
    record.output_tokens = get_count(reply, "output_tokens")
    return record


# LLMPerf. Its times are in seconds. Its "inter token latency" is a request's whole time divided by its tokens, which is
# neither TPOT nor ITL, and is not read. It counts tokens with Llama's tokenizer, whatever the model.

_LLMPERF_STATISTICS = _same_names("mean", "max", "min") | {"std": "stddev"}
_LLMPERF_STATISTICS |= {name: f"quantiles_{name}" for name in ("p50", "p90", "p95", "p99")}
_LLMPERF_METRICS = {
    "ttft": ("ttft_s", 1000),
    "e2e": ("end_to_end_latency_s", 1000),
    "input": ("number_input_tokens", 1),
    "output": ("number_output_tokens", 1),
}


def _is_llmperf_summary(document: JsonObject) -> bool:
    return "results_num_completed_requests" in document


def _is_llmperf_record(document: JsonObject) -> bool:
    return "ttft_s" in document and "end_to_end_latency_s" in document


def _parse_llmperf_summary(document: JsonObject) -> ImportedRun:
    run = ImportedRun(
        tool="LLMPerf",
        model=get_text(document, "model"),
        started_unix=get_number(document, "timestamp"),
        concurrency=get_count(document, "num_concurrent_requests"),
        ok=get_count(document, "results_num_completed_requests"),
        failed=get_count(document, "results_number_errors"),
    )
    if run.ok is None:
        raise InputError("expected a number under results_num_completed_requests")
    for metric, (name, scale) in _LLMPERF_METRICS.items():
        keys = {statistic: f"results_{name}_{suffix}" for statistic, suffix in _LLMPERF_STATISTICS.items()}
        run.add_statistics(metric, document, keys, scale)
    run.rates["requests"] = get_number(document, "results_num_completed_requests_per_min", scale=1 / 60)
    run.rates["output_tokens"] = get_number(document, "results_mean_output_throughput_token_per_s")
    if request_rate := run.rates["requests"]:
        run.duration_s = run.ok / request_rate
    run.notes.append("Its tokens are counted with Llama's tokenizer, so they and any cost are estimates.")
    return run


def _parse_llmperf_records(documents: list[JsonObject]) -> list[ImportedRun]:
    return [ImportedRun(tool="LLMPerf", records=list(itertools.starmap(_parse_llmperf_record, enumerate(documents))))]


def _parse_llmperf_record(index: int, document: JsonObject) -> Record:
    e2e_ms = get_number(document, "end_to_end_latency_s", scale=1000)
    message = get_text(document, "error_msg")
    record = Record(index=index, start_s=math.nan, e2e_ms=e2e_ms or 0.0)
    if document.get("error_code") is not None or message:
        record.error = classify_failure(document.get("error_code"), message or "")
        record.error_message = message
        return record
    if e2e_ms is None:
        raise InputError("expected end_to_end_latency_s in each request without an error")
    record.ttft_ms = get_number(document, "ttft_s", scale=1000) or None
    record.input_tokens = get_count(document, "number_input_tokens")
    record.output_tokens = get_count(document, "number_output_tokens")
    record.tokens_estimated = True
    return record


class ResultFormat(NamedTuple):
    """A kind of result file: how to recognize one of its JSON documents, and how to parse all of them."""

    name: str
    matches: Callable[[JsonObject], bool]
    parse: Callable[[list[JsonObject]], list[ImportedRun]]


def _one_run_each(parse: Callable[[JsonObject], ImportedRun]) -> Callable[[list[JsonObject]], list[ImportedRun]]:
    return lambda documents: list(map(parse, documents))


RESULT_FORMATS = (
    ResultFormat("a result of vLLM's or SGLang's benchmark", is_vllm_result, _one_run_each(_parse_vllm)),
    ResultFormat("a GuideLLM report", _is_guidellm_report, _parse_guidellm_reports),
    ResultFormat("an AIPerf summary", _is_aiperf_summary, _one_run_each(_parse_aiperf_summary)),
    ResultFormat("AIPerf's records", _is_aiperf_record, _parse_aiperf_records),
    ResultFormat("an inference-perf summary", _is_inference_perf_summary, _one_run_each(_parse_inference_perf_summary)),
    ResultFormat("inference-perf's requests", _is_inference_perf_record, _parse_inference_perf_records),
    ResultFormat("an LLMPerf summary", _is_llmperf_summary, _one_run_each(_parse_llmperf_summary)),
    ResultFormat("LLMPerf's requests", _is_llmperf_record, _parse_llmperf_records),
)
