"""Reads an engine's Prometheus page, under one set of names for vLLM, SGLang, TGI, llama.cpp and TensorRT-LLM."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from time import monotonic
from typing import NamedTuple, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from trilemma.net.connection import MAX_FETCH_BYTES, fetch
from trilemma.net.url import NetError, ServerRoute, Url
from trilemma.records.manifest import EngineInfo, parse_engine_count
from trilemma.records.record import Failure

T = TypeVar("T")

ENGINES_BY_PREFIX = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "tgi": "TGI",
    "llamacpp": "llama.cpp",
    "trtllm": "TensorRT-LLM",
}
_MAX_PARSED_CHARACTERS = 1_000_000
_MAX_VALUE = 1e15
_SGLANG_STAGE_LATENCY = "sglang_per_stage_req_latency_seconds"
_PROCESS_START = "process_start_time_seconds"
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
_TOTALLED_OVER_PRIORITIES = ("sglang_num_running_reqs", "sglang_num_queue_reqs")

# Our name for each reading, and the engines' names with _ for any colon. The first that a server has is used.
# `a+b` is a sum of two metrics, and `a.b` is the series of TGI's metric `a` for the method `b`.
_READINGS = {
    "running": (
        "vllm_num_requests_running",
        "sglang_num_running_reqs",
        "tgi_batch_current_size",
        "llamacpp_requests_processing",
        "trtllm_num_requests_running",
    ),
    "waiting": (
        "vllm_num_requests_waiting",
        "sglang_num_queue_reqs",
        "tgi_queue_size",
        "llamacpp_requests_deferred",
        "trtllm_num_requests_waiting",
    ),
    "kv_use": (
        "vllm_kv_cache_usage_perc",
        "vllm_gpu_cache_usage_perc",
        "sglang_token_usage",
        "llamacpp_kv_cache_usage_ratio",
        "trtllm_kv_cache_utilization",
    ),
    "preemptions_total": ("vllm_num_preemptions", "sglang_num_retracted_requests"),
    "cache_hits_total": (
        "vllm_prefix_cache_hits",
        "vllm_gpu_prefix_cache_hits",
        "sglang_cached_tokens",
        "llamacpp_prompt_tokens_cached",
        "trtllm_prompt_cached_tokens",
    ),
    "cache_queries_total": (
        "vllm_prefix_cache_queries",
        "vllm_gpu_prefix_cache_queries",
        "sglang_prompt_tokens",
        "llamacpp_prompt_tokens_cached+llamacpp_prompt_tokens",
        "trtllm_prompt_tokens",
    ),
    "prefill_s_total": ("tgi_batch_inference_duration_sum.prefill", "llamacpp_prompt_seconds"),
    "decode_s_total": ("tgi_batch_inference_duration_sum.decode", "llamacpp_tokens_predicted_seconds"),
}
# Each of these gives two readings: NAME_s_total and NAME_count_total.
_HISTOGRAMS = {
    "queue": (
        "vllm_request_queue_time_seconds",
        "sglang_queue_time_seconds",
        "tgi_request_queue_duration",
        "trtllm_request_queue_time_seconds",
    ),
    "prefill": ("vllm_request_prefill_time_seconds", _SGLANG_STAGE_LATENCY, "trtllm_request_prefill_time_seconds"),
    "decode": ("vllm_request_decode_time_seconds", "trtllm_request_decode_time_seconds"),
    "ttft": (
        "vllm_time_to_first_token_seconds",
        "sglang_time_to_first_token_seconds",
        "trtllm_time_to_first_token_seconds",
    ),
    "itl": (
        "vllm_inter_token_latency_seconds",
        "vllm_time_per_output_token_seconds",
        "sglang_inter_token_latency_seconds",
        "trtllm_time_per_output_token_seconds",
    ),
}
_SETTINGS_METRICS = (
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
)
# These engines show their counter of cache hits only after the first hit. These metrics show that they count hits.
_IMPLY_HIT_COUNTER = ("sglang_prompt_tokens", "trtllm_prompt_cached_tokens_per_request_count")


def _build_sources() -> dict[str, list[list[str]]]:
    """Returns, for each reading, the alternative lists of metrics that add up to it."""
    sources = {reading: [total.split("+") for total in totals] for reading, totals in _READINGS.items()}
    for step, histograms in _HISTOGRAMS.items():
        for histogram in histograms:
            sources.setdefault(f"{step}_s_total", []).append([f"{histogram}_sum"])
            sources.setdefault(f"{step}_count_total", []).append([f"{histogram}_count"])
    return sources


def _any_name_pattern(names: Iterable[str]) -> str:
    """Returns a pattern for these metrics, with either a colon or an underscore after the engine's prefix."""
    return "|".join(name.replace("_", "[_:]", 1) for name in sorted(set(names)))


def _build_wanted_line() -> re.Pattern[str]:
    names = [_PROCESS_START, *_SETTINGS_METRICS, *_IMPLY_HIT_COUNTER]
    for alternatives in _SOURCES.values():
        for addends in alternatives:
            names += [name.partition(".")[0] for name in addends]
    return re.compile(rf"\n((?:{_any_name_pattern(names)})(?:_total)?[{{ \t].*)")


_SOURCES = _build_sources()
_WANTED_LINE = _build_wanted_line()
_LOAD_METRICS = _READINGS["running"] + _READINGS["waiting"] + _READINGS["kv_use"]
# Matches a line of the gauges that show an engine's load, after its newline. The gateway reads only these.
LOAD_LINE = re.compile(rf"\n((?:{_any_name_pattern(_LOAD_METRICS)})[{{ \t].{{1,500}})(?!.)".encode())


class UnreadableError(Exception):
    """A metrics page or another gauge cannot be read. The message says why."""


class MetricSeries(NamedTuple):
    """One line of a metrics page."""

    labels: dict[str, str]
    value: float


class MetricsPage:
    """The series that we use from one page. If it labels some with the run's `models`, other models' are left out."""

    def __init__(self, text: str, models: Collection[str] = ()) -> None:
        text = "\n" + text
        self.series = _select_models(_parse_page(text), models)
        engines = (name for prefix, name in ENGINES_BY_PREFIX.items() if re.search(rf"\n{prefix}[_:]", text))
        self.engine = next(engines, None)

    @property
    def process_start(self) -> tuple[float, ...]:
        """When the server's processes started, if it publishes that. It tells one replica from another."""
        return tuple(sorted(series.value for series in self.series.get(_PROCESS_START, ())))

    def readings(self) -> dict[str, float]:
        """Returns the values under our names. Each is summed over its labels, but KV use is the fullest cache's."""
        readings = {}
        for reading, alternatives in _SOURCES.items():
            addends = next((names for names in alternatives if all(name in self.series for name in names)), [])
            values = [value for name in addends for value in self.values(name)]
            if values:
                readings[f"server_{reading}"] = max(values) if reading == "kv_use" else sum(values)
        if any(name in self.series for name in _IMPLY_HIT_COUNTER):
            readings.setdefault("server_cache_hits_total", 0.0)
        return readings

    def engine_settings(self) -> EngineInfo:
        """Returns the settings that the engine publishes on this page."""
        if self.engine == "vLLM":
            return _vllm_settings(self)
        if self.engine == "SGLang":
            return _sglang_settings(self)
        if self.engine == "TensorRT-LLM":
            return _tensorrt_settings(self)
        return EngineInfo(name=self.engine)

    def values(self, name: str) -> list[float]:
        """Returns a metric's value for each set of labels. An engine's ranks repeat each other, and count once."""
        all_series = self.series.get(name, [])
        if name in _TOTALLED_OVER_PRIORITIES:
            totals = [series for series in all_series if not series.labels.get("priority")]
            all_series = totals or all_series
        largest: dict[frozenset[tuple[str, str]], float] = {}
        for labels, value in all_series:
            key = frozenset((label, text) for label, text in labels.items() if label not in _RANK_LABELS)
            largest[key] = max(value, largest.get(key, value))
        return list(largest.values())

    def label(self, name: str, label: str) -> str | None:
        """Returns a label of a metric, if all its series agree on one."""
        text = _common_value(series.labels.get(label) for series in self.series.get(name, ()))
        return None if text in ("", "None") else text


class MetricsScraper:
    """A gauge that reads a server's metrics page, and notices when the pages are not all from one process.

    Behind a load balancer, pages come from different replicas, and the difference of two counters means nothing. From
    the first sign of that, counters are left out. A restart is no such sign, and is told apart by the scrapes that
    failed before it.
    """

    def __init__(
        self,
        route: ServerRoute,
        url: Url,
        headers: Mapping[str, str],
        models: Collection[str] = (),
        *,
        timeout_s: float,
        max_bytes: int = MAX_FETCH_BYTES,
    ) -> None:
        self._route = route
        self._url = url
        self._headers = {**headers, "accept": "text/plain"}
        self._models = models
        self._timeout_s = timeout_s
        self._max_bytes = max_bytes
        self._too_large = False
        self._previous_page: MetricsPage | None = None
        self.saw_several_replicas = False
        self.last_page_was_blank = False
        self.last_scrape_s = 0.0

    def __call__(self) -> dict[str, float]:
        """Returns the current readings."""
        try:
            page = self.fetch_page()
        except UnreadableError:
            self._previous_page = None
            raise
        if self._previous_page is not None and _is_another_process(self._previous_page, page):
            self.saw_several_replicas = True
        self._previous_page = page
        readings = page.readings()
        if self.saw_several_replicas:
            return {name: value for name, value in readings.items() if not name.endswith("_total")}
        return readings

    def fetch_page(self) -> MetricsPage:
        """Fetches the page. A redirect is not followed, and a page that was too large is not fetched again."""
        too_large = UnreadableError(f"the page is larger than {self._max_bytes // 10**6} MB")
        if self._too_large:
            raise too_large
        began_s = monotonic()
        try:
            reply = fetch(self._route, self._url, self._headers, self._timeout_s)
        except NetError as error:
            self._too_large = error.kind is Failure.TOO_LARGE
            raise UnreadableError(error.message) from None
        self.last_scrape_s = monotonic() - began_s
        if len(reply.body) > self._max_bytes:
            self._too_large = True
            raise too_large
        if reply.status == 404:
            raise UnreadableError(
                "HTTP 404; SGLang needs --enable-metrics, llama.cpp --metrics, and TensorRT-LLM return_perf_metrics"
            )
        if reply.status != 200:
            raise UnreadableError(f"HTTP {reply.status}")
        self.last_page_was_blank = not reply.body.strip()
        return MetricsPage(reply.body.decode(errors="replace"), self._models)


def _is_another_process(earlier: MetricsPage, later: MetricsPage) -> bool:
    """Returns whether two pages show different start times, or a counter that has fallen."""
    if earlier.process_start and later.process_start and earlier.process_start != later.process_start:
        return True
    later_readings = later.readings()
    counters = {name: value for name, value in earlier.readings().items() if name.endswith("_total")}
    return any(later_readings.get(name, 0.0) < value * (1 - 1e-9) for name, value in counters.items())


def _parse_page(text: str) -> dict[str, list[MetricSeries]]:
    """Returns the series of each metric that we use. The text must start with a newline."""
    # The parser is slow, and most of a page is histogram buckets, so it gets only the lines that we use.
    wanted = "\n".join(_WANTED_LINE.findall(text))
    if len(wanted) > _MAX_PARSED_CHARACTERS:
        raise UnreadableError("the page has over 1 MB of the series that are read")
    try:
        samples = [sample for family in text_string_to_metric_families(wanted + "\n") for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        raise UnreadableError("the page is not in Prometheus's text format") from None
    metrics = defaultdict[str, list[MetricSeries]](list)
    for sample in samples:
        name = sample.name.replace(":", "_").removesuffix("_total")
        if name.startswith(_SGLANG_STAGE_LATENCY) and sample.labels.get("stage") != "prefill_forward":
            continue
        if name.startswith("tgi_batch_inference"):
            name = f"{name}.{sample.labels.get('method')}"
        if 0 <= sample.value < _MAX_VALUE:
            metrics[name].append(MetricSeries(sample.labels, sample.value))
    return dict(metrics)


def _select_models(metrics: dict[str, list[MetricSeries]], models: Collection[str]) -> dict[str, list[MetricSeries]]:
    labeled = {series.labels.get("model_name") for all_series in metrics.values() for series in all_series}
    if not models or not labeled.issuperset(models):  # an alias or an adapter is counted under another name
        return metrics
    selected = {}
    for name, all_series in metrics.items():
        kept = [series for series in all_series if series.labels.get("model_name") in (None, *models)]
        if kept:
            selected[name] = kept
    return selected


def _vllm_settings(page: MetricsPage) -> EngineInfo:
    config = "vllm_cache_config_info"
    engines = [series.labels.get("engine") for series in page.series.get(config, ())]
    # This metric names no model, so on a page that several servers share, nothing says whose each series is.
    is_one_server = len(set(engines)) == len(engines) and len(engines) >= len(page.values("vllm_num_requests_running"))
    block_tokens = parse_engine_count(page.label(config, "block_size"))
    blocks = parse_engine_count(page.label(config, "num_gpu_blocks"))
    tokens_per_engine = parse_engine_count(page.label(config, "kv_cache_size_tokens"))
    kv_tokens = None
    if tokens_per_engine:
        kv_tokens = tokens_per_engine * len(engines)
    elif block_tokens and blocks:
        kv_tokens = blocks * block_tokens  # vLLM has already added up its data-parallel engines' blocks
    return EngineInfo(
        name=page.engine,
        prefix_caching=_parse_switch(page.label(config, "enable_prefix_caching")),
        kv_tokens=parse_engine_count(kv_tokens) if is_one_server else None,
        kv_dtype=page.label(config, "cache_dtype"),
        block_tokens=block_tokens,
        data_parallel=parse_engine_count(len(engines)) if is_one_server else None,
    )


def _sglang_settings(page: MetricsPage) -> EngineInfo:
    kv_sizes = page.values("sglang_max_total_num_tokens")
    return EngineInfo(
        name=page.engine,
        kv_tokens=parse_engine_count(sum(kv_sizes)),
        block_tokens=_common_count(page, "sglang_page_size"),
        context_tokens=_common_count(page, "sglang_context_len"),
        data_parallel=parse_engine_count(len(kv_sizes)),
    )


def _tensorrt_settings(page: MetricsPage) -> EngineInfo:
    config = "trtllm_kv_cache_config_info"
    block_tokens = _common_count(page, "trtllm_kv_cache_tokens_per_block")
    blocks = page.values("trtllm_kv_cache_max_blocks")
    return EngineInfo(
        name=page.engine,
        prefix_caching=_parse_switch(page.label(config, "enable_block_reuse")),
        kv_tokens=parse_engine_count(sum(blocks) * block_tokens) if block_tokens else None,
        kv_dtype=page.label(config, "cache_dtype"),
        block_tokens=block_tokens,
        context_tokens=parse_engine_count(page.label("trtllm_model_config_info", "max_model_len")),
        max_sequences=parse_engine_count(sum(page.values("trtllm_max_batch_size_static"))),
        max_batch_tokens=_common_count(page, "trtllm_max_num_tokens_runtime"),
        data_parallel=parse_engine_count(len(blocks)),
    )


def _parse_switch(text: str | None) -> bool | None:
    return {"true": True, "false": False}.get((text or "").lower())


def _common_count(page: MetricsPage, name: str) -> int | None:
    return parse_engine_count(_common_value(page.values(name)))


def _common_value(values: Iterable[T]) -> T | None:
    """Returns the value that all series have, or None if they differ."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
