"""What a server tells about itself: its models, and facts for the disclosure. Only its own pages are asked."""

from collections.abc import Callable, Sequence
from typing import Any

from trilemma.units import format_number

Page = Callable[[str], dict[str, Any]]  # a path beside /v1 to its JSON, which is empty if there is none
Facts = dict[str, Any]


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


def facts_of(listed: dict[str, dict[str, Any]], models: Sequence[str], page: Page) -> dict[str, str]:
    first = next(iter(listed.values()), {})
    owner = "library" if "details" in first else first.get("owned_by")
    find = _SERVERS.get(owner, _of_unknown) if isinstance(owner, str) else _of_unknown
    facts = find(first, list(dict.fromkeys(models)), page)
    return {name: str(value) for name, value in facts.items() if value and isinstance(value, str | int)}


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


def _of_unknown(entry: Facts, models: list[str], page: Page) -> Facts:
    """TGI gives a model's own name as its owner."""
    info = page("/info") if entry and entry.get("owned_by") == entry.get("id") else {}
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
    "library": _of_ollama,
    "trilemma": _of_the_simulator,
}
