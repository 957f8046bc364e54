"""Asks a self-hosted server about itself before a run: its engine, its settings, and facts for the disclosure.

Nothing that goes wrong here stops the run, and any value on a page may be missing or of the wrong type.
"""

import ipaddress
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from trilemma.analysis.overrides import is_hosted
from trilemma.loadgen.endpoint import Endpoint, ModelList, parse_model_list
from trilemma.loadgen.engine_metrics import MetricsPage, MetricsScraper, UnreadableError
from trilemma.loadgen.settings import RunSettings
from trilemma.net.connection import fetch
from trilemma.net.url import NetError, Url
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.records.manifest import EngineInfo, parse_engine_count
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.units import format_number

_TIMEOUT_S = 2.0
_MAX_SCRAPE_S = 1.0  # a slower page is not read again, since every run waits for a reading before it starts
_MAX_PAGE_BYTES = 4 * 10**6
# A list of models names the kind of server as each model's owner.
_OLLAMA_OWNER = "library"
_OWNERS_WITHOUT_METRICS = (_OLLAMA_OWNER, "trilemma", "gateway")  # the last two are our simulator and our gateway
_ENGINES_BY_OWNER = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "llamacpp": "llama.cpp",
    "tensorrt_llm": "TensorRT-LLM",
    "tgi": "TGI",
}

GetInfoPage = Callable[[str], dict[str, Any]]  # from a path beside /v1 to its JSON, which is empty if there is none
_Facts = dict[str, Any]  # for the disclosure; a value that is empty, or not text or an integer, is dropped


@dataclass(frozen=True)
class ServerInfo:
    """What a server tells about itself."""

    facts: dict[str, str] = field(default_factory=dict)
    engine: EngineInfo = field(default_factory=EngineInfo)
    metrics_url: Url | None = None  # a metrics page that was read once
    scrape_s: float = 0.0  # how long that took
    why_no_metrics: str | None = None


def fetch_server_info(settings: RunSettings, endpoint: Endpoint | None, models: Iterable[str | None]) -> ServerInfo:
    """Returns what the server tells about itself. A provider's API is never asked."""
    if endpoint is None:
        return ServerInfo()
    if not is_self_hosted(endpoint):
        return ServerInfo({"server": f"hosted API at {endpoint.url.host}"})
    if not settings.watch.ask_server:
        return ServerInfo()
    distinct_models = tuple(sorted(set(filter(None, models))))
    return _query_server(endpoint, distinct_models, look_for_metrics=settings.watch.metrics is None)


def is_self_hosted(endpoint: Endpoint) -> bool:
    """Returns False for the host of a provider whose API we speak or whose prices we list."""
    if endpoint.address.provider:
        return False
    if not is_hosted(endpoint.url):
        return True
    from genai_prices.data_snapshot import get_snapshot

    url = endpoint.url.origin + endpoint.url.path
    return not any(re.match(provider.api_pattern, url) for provider in get_snapshot().providers)


def build_discovered_scraper(endpoint: Endpoint, url: Url, models: Sequence[str]) -> MetricsScraper:
    """Returns a scraper for a page that the user did not name, which has tighter limits."""
    headers = endpoint.headers()
    return MetricsScraper(endpoint.route, url, headers, models, timeout_s=_TIMEOUT_S, max_bytes=_MAX_PAGE_BYTES)


def metrics_path(engine_name: str | None) -> str:
    """Returns the path of an engine's Prometheus page.

    TensorRT-LLM's /metrics is a queue of JSON statistics, and reading it would take them from their owner.
    """
    return "/prometheus/metrics" if engine_name == "TensorRT-LLM" else "/metrics"


def sanitize_engine_info(engine: EngineInfo, secrets: list[str]) -> EngineInfo:
    """Returns the settings with their text made safe to show and store."""
    texts = {name: quote(value, secrets) for name, value in asdict(engine).items() if isinstance(value, str)}
    return replace(engine, **texts)


@lru_cache(maxsize=16)  # the stages of a sweep and the blocks of a comparison share an endpoint, and ask once
def _query_server(endpoint: Endpoint, models: tuple[str, ...], *, look_for_metrics: bool) -> ServerInfo:
    listing = endpoint.address.models_url()
    if listing is None:
        return ServerInfo()
    try:
        listed = parse_model_list(_get_json(endpoint, listing, _TIMEOUT_S)) or {}
    except NetError:  # it is down, or too slow to be asked more
        return ServerInfo()
    deadline = monotonic() + _TIMEOUT_S

    @cache
    def get_page(path: str) -> dict[str, Any]:
        try:
            document = _get_json(endpoint, endpoint.address.server_page(path), deadline - monotonic())
        except NetError:
            return {}
        return document if isinstance(document, dict) else {}

    metrics_url = _guess_metrics_url(endpoint, _find_owner(listed)) if look_for_metrics else None
    scraper = build_discovered_scraper(endpoint, metrics_url, models) if metrics_url else None
    with ThreadPoolExecutor(1) as executor:
        scrape = executor.submit(scraper.fetch_page) if scraper else None
        raw_facts = _read_facts(listed, models, get_page)
        engine = read_engine_settings(listed, models, get_page)
    secrets = endpoint.secrets()
    facts = {name: quote(text, secrets) for name, text in raw_facts.items()}

    page: MetricsPage | None = None
    why_no_metrics = None
    try:
        page = scrape.result() if scrape else None
    except UnreadableError as error:
        why_no_metrics = quote(str(error), secrets) if engine.name else None
    if scraper is None or page is None or not (page.engine or engine.name == "TGI"):  # TGI's page starts blank
        return ServerInfo(facts, sanitize_engine_info(engine, secrets), why_no_metrics=why_no_metrics)
    engine = sanitize_engine_info(engine.filled_from(page.engine_settings()), secrets)
    if scraper.last_scrape_s > _MAX_SCRAPE_S:
        return ServerInfo(facts, engine, why_no_metrics=f"the page took over {_MAX_SCRAPE_S:g} s to read")
    return ServerInfo(facts, engine, metrics_url, scraper.last_scrape_s)


def _get_json(endpoint: Endpoint, url: Url, timeout_s: float) -> Any:
    """Returns a page's JSON, or None if the reply is anything else. Raises NetError if there is no reply."""
    if timeout_s <= 0:
        raise NetError(Failure.TIMEOUT, "no time is left to ask")
    reply = fetch(endpoint.route, url, endpoint.headers(), timeout_s)
    if reply.status != 200 or len(reply.body) > _MAX_PAGE_BYTES:
        return None
    try:
        return msgspec.json.decode(reply.body)
    except JSON_ERRORS:
        return None


def _guess_metrics_url(endpoint: Endpoint, owner: str | None) -> Url | None:
    """Returns the page to try. An unknown server is tried only on a private network, since it may be a provider's."""
    engine_name = _ENGINES_BY_OWNER.get(owner or "")
    if owner in _OWNERS_WITHOUT_METRICS or (engine_name is None and not _is_on_private_network(endpoint)):
        return None
    return endpoint.address.server_page(metrics_path(engine_name))


def _is_on_private_network(endpoint: Endpoint) -> bool:
    host = endpoint.url.host if endpoint.proxy else endpoint.route.address[0]
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return False


def _find_owner(listed: ModelList) -> str | None:
    """Returns the owner that names the kind of server. Ollama's native list has none, and TGI's is the model's name."""
    first = next(iter(listed.values()), {})
    if "details" in first:
        return _OLLAMA_OWNER
    owner = first.get("owned_by")
    if not isinstance(owner, str):
        return None
    is_known = owner in (*_ENGINES_BY_OWNER, _OLLAMA_OWNER, "trilemma")
    return "tgi" if owner == first.get("id") and not is_known else owner


def read_engine_settings(listed: ModelList, models: Sequence[str], get_page: GetInfoPage) -> EngineInfo:
    """Returns the settings on an engine's info routes. Its metrics page has others."""
    owner = _find_owner(listed)
    if owner in ("vllm", "tensorrt_llm"):
        engine = EngineInfo(name=_ENGINES_BY_OWNER[owner], version=_text_or_none(get_page("/version").get("version")))
    elif owner == "sglang":
        engine = _sglang_settings(_sglang_info(get_page))
    elif owner == "llamacpp":
        engine = _llama_cpp_settings(get_page("/props"))
    elif owner == "tgi":
        engine = _tgi_settings(get_page("/info"))
    elif owner == _OLLAMA_OWNER:
        engine = _ollama_settings(models, get_page)
    else:
        engine = EngineInfo()
    return engine.filled_from(EngineInfo(context_tokens=_shortest_context(listed, models, "max_model_len")))


def _read_facts(listed: ModelList, models: Sequence[str], get_page: GetInfoPage) -> dict[str, str]:
    """Returns the facts for the disclosure that an engine's info routes give."""
    owner = _find_owner(listed)
    facts: _Facts = {}
    if owner in ("vllm", "tensorrt_llm"):
        facts = {"server": _with_version(_ENGINES_BY_OWNER[owner], get_page("/version").get("version"))}
    elif owner == "sglang":
        facts = _sglang_facts(_sglang_info(get_page))
    elif owner == "llamacpp":
        facts = _llama_cpp_facts(get_page("/props"), next(iter(listed.values())), models)
    elif owner == "tgi":
        facts = _tgi_facts(get_page("/info"))
    elif owner == _OLLAMA_OWNER:
        facts = _ollama_facts(models, get_page)
    elif owner == "trilemma":
        facts = {"server": "trilemma sim", "accelerator": "none: it is simulated"}
    return {name: str(value) for name, value in facts.items() if value and isinstance(value, str | int)}


def _sglang_info(get_page: GetInfoPage) -> dict[str, Any]:
    return get_page("/server_info") or get_page("/get_server_info")


def _sglang_settings(info: dict[str, Any]) -> EngineInfo:
    data_parallel = parse_engine_count(info.get("dp_size"))
    engines = data_parallel or 1
    states = info.get("internal_states")
    state = states[0] if isinstance(states, list) and states and isinstance(states[0], dict) else {}
    sequences_per_engine = parse_engine_count(state.get("effective_max_running_requests_per_dp")) or 0
    max_sequences = parse_engine_count(sequences_per_engine * engines)
    kv_tokens_per_engine = parse_engine_count(info.get("max_total_num_tokens")) or 0
    cache_disabled = info.get("disable_radix_cache")
    return EngineInfo(
        name="SGLang",
        version=_text_or_none(info.get("version")),
        prefix_caching=not cache_disabled if isinstance(cache_disabled, bool) else None,
        kv_tokens=parse_engine_count(kv_tokens_per_engine * engines),
        kv_dtype=_text_or_none(info.get("kv_cache_dtype")),
        block_tokens=parse_engine_count(info.get("page_size")),
        context_tokens=parse_engine_count(info.get("context_length")),
        max_sequences=max_sequences or parse_engine_count(info.get("max_running_requests")),
        max_batch_tokens=parse_engine_count(info.get("chunked_prefill_size")),
        data_parallel=data_parallel,
    )


def _sglang_facts(info: dict[str, Any]) -> _Facts:
    batch_policy = "continuous"
    if info.get("max_running_requests"):
        batch_policy += f", up to {info['max_running_requests']} requests"
    if info.get("chunked_prefill_size"):
        batch_policy += f", prefill in chunks of {info['chunked_prefill_size']}"
    dtype = None if info.get("dtype") == "auto" else info.get("dtype")
    return {
        "server": _with_version("SGLang", info.get("version")),
        "precision": info.get("quantization") or dtype,
        "batch_policy": batch_policy if info else None,
    }


def _llama_cpp_settings(props: dict[str, Any]) -> EngineInfo:
    """Returns its settings. It does not say whether its slots share one KV cache, so that size stays unknown."""
    return EngineInfo(
        name="llama.cpp",
        version=_text_or_none(props.get("build_info")),
        context_tokens=parse_engine_count(_get_object(props, "default_generation_settings").get("n_ctx")),
        max_sequences=parse_engine_count(props.get("total_slots")),
    )


def _llama_cpp_facts(props: dict[str, Any], model_entry: dict[str, Any], models: Sequence[str]) -> _Facts:
    meta = _get_object(model_entry, "meta")
    parameters = meta.get("n_params")
    model_size = None
    if type(parameters) is int and 0 < parameters < 10**15 and len(models) == 1:
        model_size = _format_parameter_count(parameters)
    slots = props.get("total_slots")
    return {
        "server": _with_version("llama.cpp", props.get("build_info")),
        "framework": "ggml",
        "model_size": model_size,
        "precision": props.get("model_ftype") or meta.get("ftype"),
        "batch_policy": f"{slots} parallel slots" if slots else None,
    }


def _is_tgi(info: dict[str, Any]) -> bool:
    return "text-generation" in str(info.get("router"))


def _tgi_settings(info: dict[str, Any]) -> EngineInfo:
    if not _is_tgi(info):
        return EngineInfo()
    return EngineInfo(
        name="TGI",
        version=_text_or_none(info.get("version")),
        kv_tokens=parse_engine_count(info.get("max_batch_total_tokens")),
        context_tokens=parse_engine_count(info.get("max_total_tokens")),
        max_sequences=parse_engine_count(info.get("max_batch_size")),
    )


def _tgi_facts(info: dict[str, Any]) -> _Facts:
    if not _is_tgi(info):
        return {}
    max_tokens = info.get("max_batch_total_tokens")
    return {
        "server": _with_version("TGI", info.get("version")),
        "precision": info.get("model_dtype"),
        "batch_policy": f"continuous, up to {max_tokens} tokens" if max_tokens else "continuous",
    }


def _ollama_settings(models: Sequence[str], get_page: GetInfoPage) -> EngineInfo:
    """Returns its settings. It gives a model's context length only while the model is loaded."""
    version = _text_or_none(get_page("/api/version").get("version"))
    if version is None:
        return EngineInfo()
    loaded = parse_model_list(get_page("/api/ps")) or {}
    context_tokens = _shortest_context(loaded, models, "context_length")
    return EngineInfo(name="Ollama", version=version, context_tokens=context_tokens)


def _ollama_facts(models: Sequence[str], get_page: GetInfoPage) -> _Facts:
    version = get_page("/api/version").get("version")
    if not version:
        return {}
    listed = parse_model_list(get_page("/api/tags")) or {}
    details = {model: _get_object(_find_entry(listed, model), "details") for model in models}
    return {
        "server": f"Ollama {version}",
        "model_size": _describe_each_model(details, "parameter_size", " parameters"),
        "precision": _describe_each_model(details, "quantization_level"),
    }


def _describe_each_model(details: dict[str, dict[str, Any]], key: str, unit: str = "") -> str | None:
    """Returns the one value that all the models have, or each model's. Returns None unless all are known."""
    values = {model: f"{detail[key]}{unit}" for model, detail in details.items() if detail.get(key)}
    if len(values) < len(details):
        return None
    distinct = set(values.values())
    if len(distinct) == 1:
        return distinct.pop()
    return "; ".join(f"{model}: {value}" for model, value in values.items())


def _shortest_context(listed: ModelList, models: Sequence[str], key: str) -> int | None:
    """Returns the shortest context of the run's models, or of all if it names none. None unless each is known."""
    lengths = [parse_engine_count(_find_entry(listed, model).get(key)) or 0 for model in models or listed]
    return min(lengths, default=0) or None


def _find_entry(listed: ModelList, model: str) -> dict[str, Any]:
    return listed.get(model) or listed.get(f"{model}:latest") or {}


def _get_object(document: dict[str, Any], key: str) -> dict[str, Any]:
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _with_version(server: str, version: Any) -> str:
    return f"{server} {version}" if version else server


def _format_parameter_count(count: int) -> str:
    return f"{format_number(count / 1e9)}B parameters" if count >= 1e9 else f"{format_number(count / 1e6)}M parameters"
