"""The settings that an engine publishes on its metrics page."""

from collections.abc import Iterable
from typing import TypeVar

from trilemma.records.manifest import EngineInfo, parse_engine_count
from trilemma.watch.prometheus import MetricsPage

T = TypeVar("T")
_SWITCH = {"true": True, "false": False}


def settings_on(page: MetricsPage) -> EngineInfo:
    if page.engine == "vLLM":
        return _of_vllm(page)
    if page.engine == "SGLang":
        return _of_sglang(page)
    if page.engine == "TensorRT-LLM":
        return _of_tensorrt(page)
    return EngineInfo(name=page.engine)


def _of_vllm(page: MetricsPage) -> EngineInfo:
    config = "vllm_cache_config_info"
    block_tokens = parse_engine_count(_label(page, config, "block_size"))
    engines = [series.labels.get("engine") for series in page.series.get(config, ())]
    # The series names no model, so on a page that several servers share it cannot be told whose each one is.
    is_one_server = len(set(engines)) == len(engines) and len(engines) >= len(page.values("vllm_num_requests_running"))
    kv_tokens = None
    if per_engine := parse_engine_count(_label(page, config, "kv_cache_size_tokens")):
        kv_tokens = per_engine * len(engines)
    elif block_tokens and (blocks := parse_engine_count(_label(page, config, "num_gpu_blocks"))):
        kv_tokens = blocks * block_tokens  # vLLM has already added up its data-parallel engines' blocks
    return EngineInfo(
        name=page.engine,
        prefix_caching=_switch(page, config, "enable_prefix_caching"),
        kv_tokens=parse_engine_count(kv_tokens) if is_one_server else None,
        kv_dtype=_label(page, config, "cache_dtype"),
        block_tokens=block_tokens,
        data_parallel=parse_engine_count(len(engines)) if is_one_server else None,
    )


def _of_sglang(page: MetricsPage) -> EngineInfo:
    sizes = page.values("sglang_max_total_num_tokens")
    return EngineInfo(
        name=page.engine,
        kv_tokens=parse_engine_count(sum(sizes)),
        block_tokens=parse_engine_count(_agreed(page.values("sglang_page_size"))),
        context_tokens=parse_engine_count(_agreed(page.values("sglang_context_len"))),
        data_parallel=parse_engine_count(len(sizes)),
    )


def _of_tensorrt(page: MetricsPage) -> EngineInfo:
    config = "trtllm_kv_cache_config_info"
    block_tokens = parse_engine_count(_agreed(page.values("trtllm_kv_cache_tokens_per_block")))
    blocks = page.values("trtllm_kv_cache_max_blocks")
    return EngineInfo(
        name=page.engine,
        prefix_caching=_switch(page, config, "enable_block_reuse"),
        kv_tokens=parse_engine_count(sum(blocks) * block_tokens) if block_tokens else None,
        kv_dtype=_label(page, config, "cache_dtype"),
        block_tokens=block_tokens,
        context_tokens=parse_engine_count(_label(page, "trtllm_model_config_info", "max_model_len")),
        max_sequences=parse_engine_count(sum(page.values("trtllm_max_batch_size_static"))),
        max_batch_tokens=parse_engine_count(_agreed(page.values("trtllm_max_num_tokens_runtime"))),
        data_parallel=parse_engine_count(len(blocks)),
    )


def _label(page: MetricsPage, name: str, label: str) -> str | None:
    text = _agreed(series.labels.get(label) for series in page.series.get(name, ()))
    return None if text in ("", "None") else text


def _switch(page: MetricsPage, name: str, label: str) -> bool | None:
    return _SWITCH.get(str(_label(page, name, label)).lower())


def _agreed(values: Iterable[T]) -> T | None:
    """The value that all series have, or None if they differ."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
