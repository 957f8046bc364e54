"""What a span's attributes say about a call to a model, in the spellings of GenAI, OpenInference and a few others."""

import math
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple


class Role(IntEnum):
    UNKNOWN = 0
    MODEL = 1
    EMBEDDING = 2
    STEP = 3  # an agent, a chain, a tool or a retriever


OPERATION, MODEL, USD = "gen_ai.operation.name", "gen_ai.request.model", "llm.cost.total"
TRACE_NAME = "langfuse.trace.name"
FIRST_TOKEN_S = "gen_ai.response.time_to_first_chunk"
INPUT, OUTPUT = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
CACHED, WRITTEN = "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_write.input_tokens"
REASONING = "gen_ai.usage.reasoning.output_tokens"

# fmt: off
_SPELLINGS = {  # the most trusted first
    "operation": ("openinference.span.kind", OPERATION, "langfuse.observation.type", "llm.request.type",
                  "traceloop.span.kind"),
    "model": ("gen_ai.response.model", "llm.response.model_name", MODEL, "llm.model_name", "llm.request.model_name",
              "embedding.model_name", "langfuse.observation.model.name"),
    "provider": ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system"),
    "input": (INPUT, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "llm.usage.prompt_tokens"),
    "output": (OUTPUT, "gen_ai.usage.completion_tokens", "llm.token_count.completion", "llm.usage.completion_tokens"),
    "cached": (CACHED, "gen_ai.usage.cache_read_input_tokens", "llm.token_count.prompt_details.cache_read",
               "gen_ai.usage.cached_tokens"),
    "written": (WRITTEN, "gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens",
                "llm.token_count.prompt_details.cache_write"),
    "reasoning": (REASONING, "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens",
                  "llm.token_count.completion_details.reasoning"),
    "usd": (USD, "gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost"),
    "input_usd": ("gen_ai.usage.input_cost", "llm.cost.prompt"),
    "output_usd": ("gen_ai.usage.output_cost", "llm.cost.completion"),
    "first_token_s": (FIRST_TOKEN_S, "gen_ai.server.time_to_first_token", "gen_ai.latency.time_to_first_token"),
}
FIRST_TOKEN_EVENTS = frozenset((
    "first token stream event", "first_token", "first token", "new_token", "gen_ai.first_token",
    "gen_ai.content.completion.chunk", "llm.content.completion.chunk", "ai.stream.firstchunk",
))
_ROLES = dict.fromkeys(("llm", "chat", "generate_content", "text_completion", "completion", "call_llm", "generation"),
                       Role.MODEL) | dict.fromkeys(("embedding", "embeddings"), Role.EMBEDDING)
_ROLES |= dict.fromkeys(("unknown", "span", ""), Role.UNKNOWN)
# fmt: on
_FIELDS = {key: (field, rank) for field, keys in _SPELLINGS.items() for rank, key in enumerate(keys)}
KNOWN = frozenset((*_FIELDS, TRACE_NAME))
_LARGEST = 1e12


class Facts(NamedTuple):
    """A number that is not given is NaN. The counts are in the order in which prices take them."""

    role: Role
    model: str
    provider: str
    first_token_s: float
    usd: float
    input: float
    output: float
    cached: float
    written: float
    reasoning: float


def facts_of(attributes: dict[str, Any]) -> Facts:
    found = {field: value for key, field in _plan(tuple(attributes)) if (value := attributes[key]) is not None}
    get = found.get
    given, made, cached, written = map(number_of, (get("input"), get("output"), get("cached"), get("written")))
    if (held := (cached if cached > 0 else 0) + (written if written > 0 else 0)) > given:
        given += held  # Anthropic's count, passed on as it came, leaves the cache out
    role = _ROLES.get(str(get("operation", "")).lower(), Role.STEP)
    if role is Role.UNKNOWN and "model" in found:
        role = Role.EMBEDDING if "embed" in str(found["model"]) else Role.MODEL
    if math.isnan(usd := number_of(get("usd"))) and "input_usd" in found:
        usd = number_of(found["input_usd"]) + number_of(get("output_usd", 0))
    names = str(get("model", "")), str(get("provider", ""))
    return Facts(
        role, *names, number_of(get("first_token_s")), usd, given, made, cached, written, number_of(get("reasoning"))
    )


@lru_cache(maxsize=1024)
def _plan(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The known ones with their fields, the most trusted last."""
    return [(key, _FIELDS[key][0]) for key in sorted(_FIELDS.keys() & keys, key=_FIELDS.__getitem__, reverse=True)]


def number_of(value: Any) -> float:
    if value is None:
        return math.nan
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if 0 <= number <= _LARGEST else math.nan
