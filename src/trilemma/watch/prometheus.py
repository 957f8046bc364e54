"""A model server's Prometheus page, under one set of names for vLLM, SGLang, TGI, llama.cpp and TensorRT-LLM."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from trilemma.watch.watcher import UnreadableError

ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "tgi": "TGI", "llamacpp": "llama.cpp", "trtllm": "TensorRT-LLM"}
_MOST_PARSED_CHARACTERS = 1_000_000
_LARGEST_VALUE = 1e15
_PREFILL_STAGE = "sglang_per_stage_req_latency_seconds"
_START_TIME = "process_start_time_seconds"
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
_TOTALLED_OVER_PRIORITIES = ("sglang_num_running_reqs", "sglang_num_queue_reqs")
# Our name, and the engines' names with _ for any colon. The first that a server has is used, and `a+b` is a sum.
_FIGURES = {
    "running": "vllm_num_requests_running sglang_num_running_reqs tgi_batch_current_size llamacpp_requests_processing "
    "trtllm_num_requests_running",
    "waiting": "vllm_num_requests_waiting sglang_num_queue_reqs tgi_queue_size llamacpp_requests_deferred "
    "trtllm_num_requests_waiting",
    "kv_use": "vllm_kv_cache_usage_perc vllm_gpu_cache_usage_perc sglang_token_usage llamacpp_kv_cache_usage_ratio "
    "trtllm_kv_cache_utilization",
    "preemptions_total": "vllm_num_preemptions sglang_num_retracted_requests",
    "cache_hits_total": "vllm_prefix_cache_hits vllm_gpu_prefix_cache_hits sglang_cached_tokens "
    "llamacpp_prompt_tokens_cached trtllm_prompt_cached_tokens",
    "cache_queries_total": "vllm_prefix_cache_queries vllm_gpu_prefix_cache_queries sglang_prompt_tokens "
    "llamacpp_prompt_tokens_cached+llamacpp_prompt_tokens trtllm_prompt_tokens",
    "prefill_s_total": "tgi_batch_inference_duration_sum.prefill llamacpp_prompt_seconds",
    "decode_s_total": "tgi_batch_inference_duration_sum.decode llamacpp_tokens_predicted_seconds",
}
_HISTOGRAMS = {
    "queue": "vllm_request_queue_time_seconds sglang_queue_time_seconds tgi_request_queue_duration "
    "trtllm_request_queue_time_seconds",
    "prefill": f"vllm_request_prefill_time_seconds {_PREFILL_STAGE} trtllm_request_prefill_time_seconds",
    "decode": "vllm_request_decode_time_seconds trtllm_request_decode_time_seconds",
    "ttft": "vllm_time_to_first_token_seconds sglang_time_to_first_token_seconds trtllm_time_to_first_token_seconds",
    "itl": "vllm_inter_token_latency_seconds vllm_time_per_output_token_seconds sglang_inter_token_latency_seconds "
    "trtllm_time_per_output_token_seconds",
}
_OTHER_NAMES = (
    _START_TIME,
    "vllm_cache_config_info",
    "sglang_max_total_num_tokens",
    "sglang_page_size",
    "sglang_context_len",
    "trtllm_model_config_info",
    "trtllm_kv_cache_config_info",
    "trtllm_kv_cache_max_blocks",
    "trtllm_kv_cache_tokens_per_block",
    "trtllm_max_batch_size_static",
    "trtllm_max_num_tokens_runtime",
    "trtllm_prompt_cached_tokens_per_request_count",
)
# These engines show their counter of hits only after the first hit. The named series shows that they count them.
_COUNTS_HITS = ("sglang_prompt_tokens", "trtllm_prompt_cached_tokens_per_request_count")


def _sources() -> dict[str, list[list[str]]]:
    """For each of our names, the alternative lists of series that add up to it."""
    sources = {ours: [total.split("+") for total in theirs.split()] for ours, theirs in _FIGURES.items()}
    for step, theirs in _HISTOGRAMS.items():
        for name in theirs.split():
            sources.setdefault(f"{step}_s_total", []).append([f"{name}_sum"])
            sources.setdefault(f"{step}_count_total", []).append([f"{name}_count"])
    return sources


def _wanted_line() -> re.Pattern[str]:
    names = {name.partition(".")[0] for totals in _SOURCES.values() for total in totals for name in total}
    choices = "|".join(name.replace("_", "[_:]", 1) for name in sorted(names.union(_OTHER_NAMES)))
    return re.compile(rf"\n((?:{choices})(?:_total)?[{{ \t].*)")


def _load_line() -> re.Pattern[bytes]:
    """Matches a line of the gauges that show an engine's load, after its newline."""
    names = {name for figure in ("running", "waiting", "kv_use") for name in _FIGURES[figure].split()}
    choices = "|".join(name.replace("_", "[_:]", 1) for name in sorted(names))
    return re.compile(rf"\n((?:{choices})[{{ \t].{{1,500}})(?!.)".encode())


LOAD_LINE = _load_line()
_SOURCES = _sources()
_WANTED_LINE = _wanted_line()


class Series(NamedTuple):
    labels: dict[str, str]
    value: float


class MetricsPage:
    """The series that we use. If the page labels some with one of `models`, other models' series are left out."""

    def __init__(self, text: str, models: Collection[str] = ()) -> None:
        self.series = _of_models(_parse(text), models)
        shown = (name for prefix, name in ENGINES.items() if re.search(rf"\n{prefix}[_:]", "\n" + text))
        self.engine = next(shown, None)

    @property
    def process_start(self) -> tuple[float, ...]:
        """Tells one replica from another, where the server publishes it."""
        return tuple(sorted(series.value for series in self.series.get(_START_TIME, ())))

    def values(self, name: str) -> list[float]:
        """One value for each engine and each other label. The ranks of one engine repeat each other."""
        found = self.series.get(name, [])
        if name in _TOTALLED_OVER_PRIORITIES:
            found = [series for series in found if not series.labels.get("priority")] or found
        largest: dict[frozenset[tuple[str, str]], float] = {}
        for labels, value in found:
            key = frozenset(pair for pair in labels.items() if pair[0] not in _RANK_LABELS)
            largest[key] = max(value, largest.get(key, value))
        return list(largest.values())

    def readings(self) -> dict[str, float]:
        """Series are summed over their labels, except that the fullest KV cache stands for all."""
        readings = {}
        for ours, totals in _SOURCES.items():
            names = next((total for total in totals if all(name in self.series for name in total)), [])
            values = [value for name in names for value in self.values(name)]
            if values:
                readings[f"server_{ours}"] = max(values) if ours == "kv_use" else sum(values)
        if any(name in self.series for name in _COUNTS_HITS):
            readings.setdefault("server_cache_hits_total", 0.0)
        return readings


def readings_in(text: str) -> dict[str, float]:
    return MetricsPage(text).readings()


def _parse(text: str) -> dict[str, list[Series]]:
    # The parser is slow, and most of a page is histogram buckets, so it gets only the lines that we use.
    wanted = "\n".join(_WANTED_LINE.findall("\n" + text))
    if len(wanted) > _MOST_PARSED_CHARACTERS:
        raise UnreadableError("the page has over 1 MB of the series that are read")
    try:
        samples = [sample for family in text_string_to_metric_families(wanted + "\n") for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        raise UnreadableError("the page is not in Prometheus's text format") from None
    found = defaultdict[str, list[Series]](list)
    for sample in samples:
        name = sample.name.replace(":", "_").removesuffix("_total")
        if name.startswith(_PREFILL_STAGE) and sample.labels.get("stage") != "prefill_forward":
            continue
        if name.startswith("tgi_batch_inference"):
            name = f"{name}.{sample.labels.get('method')}"
        if 0 <= sample.value < _LARGEST_VALUE:
            found[name].append(Series(sample.labels, sample.value))
    return dict(found)


def _of_models(found: dict[str, list[Series]], models: Collection[str]) -> dict[str, list[Series]]:
    labelled = {series.labels.get("model_name") for listed in found.values() for series in listed}
    if not models or not labelled.issuperset(models):  # an alias or an adapter is counted under another name
        return found
    wanted = {None, *models}
    kept = {name: [one for one in listed if one.labels.get("model_name") in wanted] for name, listed in found.items()}
    return {name: listed for name, listed in kept.items() if listed}
