"""What else the load generators write, so that a refusal can say what a file is and what to give instead."""

import re
from typing import NamedTuple

_OPENING = 20_000
_VLLM = "the JSON that `vllm bench serve` writes with `--save-result --save-detailed`"
_SGLANG = "the JSON Lines that SGLang's serving benchmark writes with `--output-file FILE --output-details`"
_GUIDELLM = "its JSON report, which is benchmarks.json unless it was told otherwise"
_AIPERF = "profile_export_aiperf.json, profile_export.jsonl, or the folder of one run that holds them"
_GENAI_PERF = "the JSON summary of AIPerf, which succeeds it"
_INFERENCE_PERF = "a stage's *_lifecycle_metrics.json, or the folder that holds them"
_OUR_OWN = "a run of `trilemma bench`, since that tool does not time tokens"


class _Form(NamedTuple):
    """A file is of this form if its opening matches every one of `marks`."""

    what: str
    instead: str
    marks: tuple[str, ...]


def _keys(*names: str) -> tuple[str, ...]:
    return tuple(rf'"{name}"\s*:' for name in names)


_FORMS = (
    _Form("what SGLang's benchmark prints", _SGLANG, (r"Serving Benchmark Result.*\nBackend:",)),
    _Form("what vLLM's benchmark prints", _VLLM, ("Serving Benchmark Result",)),
    _Form("vLLM's export for PyTorch's dashboard", _VLLM, ('"vLLM benchmark"', *_keys("benchmark", "extra_info"))),
    _Form("a result of vLLM's offline throughput benchmark", _VLLM, _keys("elapsed_time", "total_num_tokens")),
    _Form("a result of vLLM's offline latency benchmark", _VLLM, _keys("avg_latency", "latencies")),
    _Form("a result of SGLang's offline benchmark", _SGLANG, _keys("successful_requests", "total_latency")),
    _Form("a result of SGLang's benchmark of one batch", _SGLANG, _keys("run_name", "batch_size", "input_len")),
    _Form("a GuideLLM report as HTML", _GUIDELLM, (r"(?i)\A<", "(?i)guidellm")),
    _Form("a GuideLLM report as YAML", _GUIDELLM, (r"(?m)^benchmarks:|^ +guidellm_version:",)),
    _Form(
        "a GuideLLM report as CSV", _GUIDELLM, (r"(?m)^\W*Run Info\b|^\W*Type\W+Run Id\b|\bRun ID\b.*\bRun Index\b",)
    ),
    _Form("what GuideLLM prints", _GUIDELLM, ("Run Summary Info|Benchmarks (Info|Stats)",)),
    _Form("AIPerf's time slices", _AIPERF, (r'\A\W*Timeslice\b|"timeslices"\s*:',)),
    _Form("what AIPerf or GenAI-Perf prints", _AIPERF, (r"(AIPerf|GenAI-Perf) \| \w+ Metrics",)),
    _Form("a summary of AIPerf or GenAI-Perf as CSV", _AIPERF, (r"(?im)^\W*metric\W+(avg|mean|value)\b",)),
    _Form("AIPerf's raw requests and replies", _AIPERF, _keys("metadata", "payload", "start_perf_ns")),
    _Form("AIPerf's prompts", _AIPERF, _keys("session_id", "payloads")),
    _Form("AIPerf's readings of GPUs", _AIPERF, _keys("gpu_uuid")),
    _Form("AIPerf's readings of the server", _AIPERF, (r'"(endpoints_configured|endpoint_latency_ns)"\s*:',)),
    _Form("AIPerf's blend of several runs", _AIPERF, (r'"(aggregation_type|num_profile_runs)"\s*:',)),
    _Form("the raw export of GenAI-Perf or Perf Analyzer", _GENAI_PERF, _keys("experiments", "experiment")),
    _Form("a GenAI-Perf summary without a count", _GENAI_PERF, _keys("request_throughput", "request_latency", "unit")),
    _Form("inference-perf's readings of the server", _INFERENCE_PERF, _keys("load_summary")),
    _Form("inference-perf's settings", _INFERENCE_PERF, ("(?m)^load:", "(?m)^(server|api):")),
    _Form("a report of llm-d's benchmark", "the result of the tool that it ran", (r'(?m)^\W*scenario"?:', "metrics")),
    _Form("a summary of MLPerf's LoadGen", "a run of `trilemma bench`", ("MLPerf Results Summary|:::MLLOG",)),
    _Form("a result of k6", _OUR_OWN, (r"\bhttp_req(s|_duration)\b",)),
    _Form("Locust's statistics", _OUR_OWN, (r"Failure Count|Failures/s",)),
    _Form("a result of JMeter", _OUR_OWN, (r"timeStamp\W+elapsed\W+label",)),
    _Form("a result of vegeta", _OUR_OWN, _keys("bytes_in", "bytes_out")),
)
_TABLE = _Form(
    "a table of results of vLLM's or SGLang's benchmark",
    "the JSON results that it was made from; only `trilemma fit` reads such a table",
    (r"\A[^{\[]", r"\b(mean|median)_ttft_ms\b"),
)


def described(opening: str, *, with_tables: bool = True) -> str | None:
    """What a file that begins so is, and what to give in its place. A printed result is at the end of a log."""
    text = opening[:_OPENING]
    if not opening.startswith(("{", "<")):
        text += opening[_OPENING:][-_OPENING:]
    for form in (*_FORMS, _TABLE) if with_tables else _FORMS:
        if all(re.search(mark, text) for mark in form.marks):
            return f"it is {form.what}, which is not read here; give {form.instead}"
    return None
