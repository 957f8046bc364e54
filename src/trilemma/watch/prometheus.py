"""A model server's Prometheus metrics, under one set of names for vLLM, SGLang, TGI and llama.cpp."""

import re
from collections import defaultdict
from collections.abc import Mapping

from prometheus_client.parser import text_string_to_metric_families

from trilemma.net.fetch import fetch
from trilemma.net.route import NetError, Route
from trilemma.watch.watcher import UnreadableError

_TIMEOUT_S = 4.0
_PREFILL_STAGE = "sglang_per_stage_req_latency_seconds"
# Ours, and theirs with _ for any colon. The first that a server has is used, and `a+b` is a sum.
_FIGURES = {
    "running": "vllm_num_requests_running sglang_num_running_reqs tgi_batch_current_size llamacpp_requests_processing",
    "waiting": "vllm_num_requests_waiting sglang_num_queue_reqs tgi_queue_size llamacpp_requests_deferred",
    "kv_use": "vllm_kv_cache_usage_perc vllm_gpu_cache_usage_perc sglang_token_usage llamacpp_kv_cache_usage_ratio",
    "preemptions_total": "vllm_num_preemptions",
    "cache_hits_total": "vllm_prefix_cache_hits vllm_gpu_prefix_cache_hits sglang_cached_tokens "
    "llamacpp_prompt_tokens_cached",
    "cache_queries_total": "vllm_prefix_cache_queries vllm_gpu_prefix_cache_queries sglang_prompt_tokens "
    "llamacpp_prompt_tokens_cached+llamacpp_prompt_tokens",
    "prefill_s_total": "tgi_batch_inference_duration_sum.prefill llamacpp_prompt_seconds",
    "decode_s_total": "tgi_batch_inference_duration_sum.decode llamacpp_tokens_predicted_seconds",
}
_HISTOGRAMS = {
    "queue": "vllm_request_queue_time_seconds sglang_queue_time_seconds tgi_request_queue_duration",
    "prefill": f"vllm_request_prefill_time_seconds {_PREFILL_STAGE}",
    "decode": "vllm_request_decode_time_seconds",
    "ttft": "vllm_time_to_first_token_seconds sglang_time_to_first_token_seconds",
    "itl": "vllm_inter_token_latency_seconds vllm_time_per_output_token_seconds sglang_inter_token_latency_seconds",
}
_SOURCES = {ours: theirs.split() for ours, theirs in _FIGURES.items()}
for _ours, _theirs in _HISTOGRAMS.items():
    for _our_end, _their_end in (("s", "sum"), ("count", "count")):
        _SOURCES.setdefault(f"{_ours}_{_our_end}_total", []).extend(f"{name}_{_their_end}" for name in _theirs.split())
_NAMES = {re.sub(r"\..*", "", name) for sums in _SOURCES.values() for total in sums for name in total.split("+")}
_WANTED_LINE = re.compile(
    rf"^(?:{'|'.join(name.replace('_', '[_:]', 1) for name in sorted(_NAMES))})(?:_total)?[{{ \t].*", re.MULTILINE
)


def readings_in(text: str) -> dict[str, float]:
    """Series are summed over their labels, and the fullest KV cache stands for all. Ranks repeat each other."""
    series = defaultdict[str, list[float]](list)
    # The parser is slow, and most of a page is histogram buckets.
    for family in text_string_to_metric_families("\n".join(_WANTED_LINE.findall(text)) + "\n"):
        for name, labels, value, *_ in family.samples:
            name = name.replace(":", "_").removesuffix("_total")
            repeated = any(labels.get(rank, "0") != "0" for rank in ("tp_rank", "pp_rank")) and "dp_rank" not in labels
            other_stage = name.startswith(_PREFILL_STAGE) and labels.get("stage") != "prefill_forward"
            if abs(value) < 1e15 and not repeated and not other_stage:
                series[f"{name}.{labels.get('method')}" if "batch_inference" in name else name].append(value)
    readings = {}
    for ours, sums in _SOURCES.items():
        if names := next((total.split("+") for total in sums if set(total.split("+")) <= set(series)), None):
            values = [value for name in names for value in series[name]]
            readings[f"server_{ours}"] = max(values) if ours == "kv_use" else sum(values)
    return readings


class Scraper:
    def __init__(self, route: Route, headers: Mapping[str, str]) -> None:
        self._route, self._headers = route, {**headers, "accept": "text/plain"}
        self.may_fill_later = False  # TGI shows a metric only once it has been used

    def __call__(self) -> dict[str, float]:
        try:
            page = fetch(self._route, self._route.url, self._headers, _TIMEOUT_S)
        except NetError as error:
            raise UnreadableError(error.message) from None
        if page.status != 200:
            raise UnreadableError(f"HTTP {page.status}; SGLang needs --enable-metrics, and llama.cpp --metrics")
        text = page.body.decode(errors="replace")
        self.may_fill_later = not text.strip() or "tgi_" in text
        try:
            readings = readings_in(text)
        except (ValueError, IndexError):
            raise UnreadableError("the page is not in Prometheus's text format") from None
        return readings
