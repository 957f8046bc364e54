"""What a server tells about itself: its models, its settings, and facts for the disclosure."""

from collections.abc import Callable, Sequence
from typing import Any

from trilemma.records.manifest import EngineInfo, parse_engine_count
from trilemma.units import format_number

Page = Callable[[str], dict[str, Any]]  # a path beside /v1 to its JSON, which is empty if there is none
Facts = dict[str, Any]
ENGINE_NAMES = {  # by the owner in a list of models
    "vllm": "vLLM",
    "sglang": "SGLang",
    "llamacpp": "llama.cpp",
    "tensorrt_llm": "TensorRT-LLM",
    "tgi": "TGI",
}


def models_in(listing: Any) -> dict[str, dict[str, Any]] | None:
    """Each one's entry by its name, or None if this is no list of models."""
    entries = listing
    if isinstance(listing, dict):
        entries = next((listing[key] or [] for key in ("data", "models") if key in listing), None)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return None
    names = [entry.get("id") or entry.get("name") for entry in entries]
    if not all(isinstance(name, str) for name in names):
        return None
    return {
        name.removeprefix("models/") if "id" not in entry else name: entry
        for name, entry in zip(names, entries, strict=True)
    }


def owner_of(listed: dict[str, dict[str, Any]]) -> str | None:
    """Names the kind of server. Ollama's own list has no owners, and TGI gives a model's name as its owner."""
    first = next(iter(listed.values()), {})
    if "details" in first:
        return "library"
    owner = first.get("owned_by")
    if not isinstance(owner, str):
        return None
    return "tgi" if owner == first.get("id") and owner not in _SERVERS else owner


def facts_of(listed: dict[str, dict[str, Any]], models: Sequence[str], page: Page) -> dict[str, str]:
    find = _SERVERS.get(owner_of(listed) or "")
    if find is None:
        return {}
    facts = find(next(iter(listed.values())), list(dict.fromkeys(models)), page)
    return {name: str(value) for name, value in facts.items() if value and isinstance(value, str | int)}


def engine_of(listed: dict[str, dict[str, Any]], models: Sequence[str], page: Page) -> EngineInfo:
    """The settings on the info routes. The metrics page has others."""
    owner = owner_of(listed)
    if owner in ("vllm", "tensorrt_llm"):
        engine = EngineInfo(name=ENGINE_NAMES[owner], version=_text(page("/version").get("version")))
    elif owner == "sglang":
        engine = _sglang_settings(page("/server_info") or page("/get_server_info"))
    elif owner == "llamacpp":
        engine = _llama_cpp_settings(page("/props"))
    elif owner == "tgi":
        engine = _tgi_settings(page("/info"))
    elif owner == "library":
        engine = _ollama_settings(models, page)
    else:
        engine = EngineInfo()
    return engine.filled_from(EngineInfo(context_tokens=_shortest(listed, models, "max_model_len")))


def _shortest(listed: dict[str, dict[str, Any]], models: Sequence[str], key: str) -> int | None:
    """The shortest context among the run's models, or among all if it names none. None unless each is known."""
    entries = [listed.get(model) or listed.get(f"{model}:latest") or {} for model in models or listed]
    lengths = [parse_engine_count(entry.get(key)) or 0 for entry in entries]
    return min(lengths, default=0) or None


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _sglang_settings(info: Facts) -> EngineInfo:
    engines = parse_engine_count(info.get("dp_size")) or 1
    states = info.get("internal_states")
    state = states[0] if isinstance(states, list) and states and isinstance(states[0], dict) else {}
    running_each = parse_engine_count(state.get("effective_max_running_requests_per_dp")) or 0
    tokens_each = parse_engine_count(info.get("max_total_num_tokens")) or 0
    disabled = info.get("disable_radix_cache")
    return EngineInfo(
        name="SGLang",
        version=_text(info.get("version")),
        prefix_caching=not disabled if isinstance(disabled, bool) else None,
        kv_tokens=parse_engine_count(tokens_each * engines),
        kv_dtype=_text(info.get("kv_cache_dtype")),
        block_tokens=parse_engine_count(info.get("page_size")),
        context_tokens=parse_engine_count(info.get("context_length")),
        max_sequences=parse_engine_count(running_each * engines)
        or parse_engine_count(info.get("max_running_requests")),
        max_batch_tokens=parse_engine_count(info.get("chunked_prefill_size")),
        data_parallel=parse_engine_count(info.get("dp_size")),
    )


def _llama_cpp_settings(props: Facts) -> EngineInfo:
    """Its slots may share one KV cache or have one each, and it does not say which, so the size stays unknown."""
    return EngineInfo(
        name="llama.cpp",
        version=_text(props.get("build_info")),
        context_tokens=parse_engine_count(_inner(props, "default_generation_settings").get("n_ctx")),
        max_sequences=parse_engine_count(props.get("total_slots")),
    )


def _tgi_settings(info: Facts) -> EngineInfo:
    if "text-generation" not in str(info.get("router")):
        return EngineInfo()
    return EngineInfo(
        name="TGI",
        version=_text(info.get("version")),
        kv_tokens=parse_engine_count(info.get("max_batch_total_tokens")),
        context_tokens=parse_engine_count(info.get("max_total_tokens")),
        max_sequences=parse_engine_count(info.get("max_batch_size")),
    )


def _ollama_settings(models: Sequence[str], page: Page) -> EngineInfo:
    """It gives a model's context length only while the model is loaded."""
    version = _text(page("/api/version").get("version"))
    if version is None:
        return EngineInfo()
    loaded = models_in(page("/api/ps")) or {}
    return EngineInfo(name="Ollama", version=version, context_tokens=_shortest(loaded, models, "context_length"))


def _inner(document: Any, key: str) -> dict[str, Any]:
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, dict) else {}


def _named(server: str, version: Any) -> str:
    return f"{server} {version}" if version else server


def _batching(*limits: tuple[Any, str]) -> str:
    return ", ".join(["continuous", *(wording.format(value) for value, wording in limits if value)])


def _of_vllm(entry: Facts, models: list[str], page: Page) -> Facts:
    return {"server": _named("vLLM", page("/version").get("version"))}


def _of_sglang(entry: Facts, models: list[str], page: Page) -> Facts:
    info = page("/server_info") or page("/get_server_info")
    limits = (
        (info.get("max_running_requests"), "up to {} requests"),
        (info.get("chunked_prefill_size"), "prefill in chunks of {}"),
    )
    return {
        "server": _named("SGLang", info.get("version")),
        "precision": info.get("quantization") or (info.get("dtype") != "auto" and info.get("dtype")),
        "batch_policy": info and _batching(*limits),
    }


def _of_llama_cpp(entry: Facts, models: list[str], page: Page) -> Facts:
    props, count = page("/props"), _inner(entry, "meta").get("n_params")
    return {
        "server": _named("llama.cpp", props.get("build_info")),
        "framework": "ggml",
        "model_size": type(count) is int and 0 < count < 10**15 and len(models) == 1 and _parameters(count),
        "precision": props.get("model_ftype") or _inner(entry, "meta").get("ftype"),
        "batch_policy": props.get("total_slots") and f"{props['total_slots']} parallel slots",
    }


def _parameters(count: int) -> str:
    return f"{format_number(count / 1e9)}B parameters" if count >= 1e9 else f"{format_number(count / 1e6)}M parameters"


def _of_ollama(entry: Facts, models: list[str], page: Page) -> Facts:
    if not (version := page("/api/version").get("version")):
        return {}
    tags = models_in(page("/api/tags")) or {}
    details = [_inner(tags.get(model) or tags.get(f"{model}:latest"), "details") for model in models]

    def of_each(key: str, unit: str = "") -> str | None:
        values = [f"{known[key]}{unit}" for known in details if known.get(key)]
        labelled = [f"{model}: {value}" for model, value in zip(models, values, strict=False)]
        return None if len(values) < len(models) else values[0] if len(set(values)) == 1 else "; ".join(labelled)

    return {
        "server": f"Ollama {version}",
        "model_size": of_each("parameter_size", " parameters"),
        "precision": of_each("quantization_level"),
    }


def _of_the_simulator(entry: Facts, models: list[str], page: Page) -> Facts:
    return {"server": "trilemma sim", "accelerator": "none: it is simulated"}


def _of_tensorrt(entry: Facts, models: list[str], page: Page) -> Facts:
    return {"server": _named("TensorRT-LLM", page("/version").get("version"))}


def _of_tgi(entry: Facts, models: list[str], page: Page) -> Facts:
    info = page("/info")
    if "text-generation" not in str(info.get("router")):
        return {}
    return {
        "server": _named("TGI", info.get("version")),
        "precision": info.get("model_dtype"),
        "batch_policy": _batching((info.get("max_batch_total_tokens"), "up to {} tokens")),
    }


_SERVERS = {
    "vllm": _of_vllm,
    "sglang": _of_sglang,
    "llamacpp": _of_llama_cpp,
    "tensorrt_llm": _of_tensorrt,
    "tgi": _of_tgi,
    "library": _of_ollama,
    "trilemma": _of_the_simulator,
}
