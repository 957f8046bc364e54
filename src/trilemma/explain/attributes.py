"""What a span's attributes say about a call to a model, in the spellings of the common instrumentations."""

import json
import math
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from trilemma.explain.span_billing import BILLING_KEYS
from trilemma.explain.token_counts import Counts, counts_in, number_of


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
TOTAL = "gen_ai.usage.total_tokens"

# fmt: off
_SPELLINGS = {  # the most trusted first
    "operation": ("openinference.span.kind", OPERATION, "langfuse.observation.type", "llm.request.type",
                  "traceloop.span.kind", "mlflow.spanType", "langsmith.span.kind", "ai.operationId"),
    "model": ("gen_ai.response.model", "llm.response.model_name", MODEL, "llm.model_name", "llm.request.model_name",
              "embedding.model_name", "langfuse.observation.model.name", "ai.response.model", "ai.model.id",
              "mlflow.llm.model", "langsmith.metadata.ls_model_name", "llm.response.model", "llm.request.model"),
    "provider": ("gen_ai.provider.name", "llm.provider", "langsmith.metadata.ls_provider", "gen_ai.system",
                 "llm.system", "ai.model.provider", "mlflow.llm.provider"),
    "input": (INPUT, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "llm.usage.prompt_tokens",
              "ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens",
              "gen_ai.aggregated_usage.input_tokens"),
    "output": (OUTPUT, "gen_ai.usage.completion_tokens", "llm.token_count.completion", "llm.usage.completion_tokens",
               "ai.usage.outputTokens", "ai.usage.completionTokens", "gen_ai.aggregated_usage.output_tokens"),
    "cached": (CACHED, "gen_ai.usage.cache_read_input_tokens", "llm.token_count.prompt_details.cache_read",
               "gen_ai.usage.cached_tokens", "gen_ai.usage.input_tokens.cached", "gen_ai.usage.cached_input_tokens",
               "gen_ai.usage.cache_read_tokens", "gen_ai.usage.prompt_tokens_details.cached_tokens",
               "gen_ai.usage.input_tokens_details.cached_tokens", "gen_ai.usage.details.cache_read_tokens",
               "gen_ai.usage.details.cache_read_input_tokens", "gen_ai.usage.details.cached_tokens",
               "gen_ai.usage.details.cached_content_tokens", "llm.usage.cache_read_input_tokens",
               "ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens",
               "gen_ai.usage.input_cached_tokens",
               "gen_ai.aggregated_usage.cache_read.input_tokens"),
    "written": (WRITTEN, "gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens",
                "llm.token_count.prompt_details.cache_write", "gen_ai.usage.cache_write_input_tokens",
                "gen_ai.usage.input_tokens.cache_write", "gen_ai.usage.cache_write_tokens",
                "gen_ai.usage.prompt_tokens_details.cache_creation_tokens", "gen_ai.usage.details.cache_write_tokens",
                "gen_ai.usage.details.cache_creation_input_tokens", "llm.usage.cache_creation_input_tokens",
                "ai.usage.inputTokenDetails.cacheWriteTokens", "gen_ai.aggregated_usage.cache_creation.input_tokens"),
    "reasoning": (REASONING, "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens",
                  "llm.token_count.completion_details.reasoning", "gen_ai.usage.output_tokens.reasoning",
                  "gen_ai.usage.completion_tokens_details.reasoning_tokens",
                  "gen_ai.usage.output_tokens_details.reasoning_tokens", "gen_ai.usage.details.reasoning_tokens",
                  "gen_ai.usage.details.thoughts_tokens", "ai.usage.outputTokenDetails.reasoningTokens",
                  "ai.usage.reasoningTokens"),
    "total": (TOTAL, "llm.token_count.total", "llm.usage.total_tokens", "ai.usage.totalTokens"),
    "usage_object": ("langfuse.observation.usage_details", "mlflow.chat.tokenUsage", "langsmith.usage_metadata",
                     "langsmith.metadata.usage_metadata"),
    "input_object": ("gen_ai.usage.input_token_details",),
    "output_object": ("gen_ai.usage.output_token_details",),
    "provider_object": ("ai.response.providerMetadata",),
    "usd": (USD, "gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost", "gen_ai.usage.total_cost"),
    "input_usd": ("gen_ai.usage.input_cost", "llm.cost.prompt"),
    "output_usd": ("gen_ai.usage.output_cost", "llm.cost.completion"),
    "usd_object": ("langfuse.observation.cost_details", "mlflow.llm.cost"),
    "first_token_s": (FIRST_TOKEN_S, "gen_ai.server.time_to_first_token", "gen_ai.latency.time_to_first_token"),
    "first_token_ms": ("ai.response.msToFirstChunk", "ai.stream.msToFirstChunk"),
}
FIRST_TOKEN_EVENTS = frozenset((
    "first token stream event", "first_token", "first token", "new_token", "gen_ai.first_token",
    "gen_ai.content.completion.chunk", "llm.content.completion.chunk", "ai.stream.firstchunk",
))
_ROLES = dict.fromkeys(("llm", "chat", "generate_content", "text_completion", "completion", "call_llm", "generation"),
                       Role.MODEL) | dict.fromkeys(("embedding", "embeddings"), Role.EMBEDDING)
_ROLES |= dict.fromkeys(("chat_model", "dogenerate", "dostream"), Role.MODEL) | {"doembed": Role.EMBEDDING}
_ROLES |= dict.fromkeys(("unknown", "span", ""), Role.UNKNOWN)
# fmt: on
_FIELDS = {key: (field, rank) for field, keys in _SPELLINGS.items() for rank, key in enumerate(keys)}
KNOWN = frozenset((*_FIELDS, TRACE_NAME, *BILLING_KEYS))
_OBJECTS = ("usage_object", "input_object", "output_object", "provider_object")
_LONGEST_OBJECT = 10_000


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
    operation = _text(found.get("operation")).lower()
    if operation.startswith("ai."):  # Vercel's calls end in doStream and the like, below a span that wraps them
        operation = operation.rpartition(".")[2]
    role = _ROLES.get(operation, Role.STEP)
    model = _text(found.get("model"))
    if role is Role.UNKNOWN and "model" in found:
        role = Role.EMBEDDING if "embed" in model else Role.MODEL
    first_token_s = number_of(found.get("first_token_s"))
    if math.isnan(first_token_s):
        first_token_s = number_of(found.get("first_token_ms")) / 1000
    return Facts(role, model, _text(found.get("provider")), first_token_s, _usd(found), *_counts(found)[:5])


def usd_in(costs: dict[str, Any]) -> float:
    """The total of an object of costs, or else the sum of its parts. NaN for 0, which stands for an unknown price."""
    amounts = {name: amount for name, value in costs.items() if (amount := number_of(value)) > 0}
    return amounts.get("total") or amounts.get("total_cost") or sum(amounts.values()) or math.nan


def _counts(found: dict[str, Any]) -> Counts:
    counts = Counts(*[number_of(found.get(field)) for field in Counts._fields])
    if not found.keys().isdisjoint(_OBJECTS):
        details = {field: _object(found.get(field)) for field in ("input_object", "output_object")}
        details |= _object(found.get("provider_object"))
        inner = counts_in(_object(found.get("usage_object")) | details)
        counts = Counts(*[other if math.isnan(count) else count for count, other in zip(counts, inner, strict=True)])
        return counts.inclusive()
    return counts.inclusive().with_the_total()


def _usd(found: dict[str, Any]) -> float:
    usd = number_of(found.get("usd"))
    if math.isnan(usd) and "input_usd" in found:
        return number_of(found["input_usd"]) + number_of(found.get("output_usd", 0))
    if math.isnan(usd) and "usd_object" in found:
        return usd_in(_object(found["usd_object"]))
    return usd


def _text(value: Any) -> str:
    """MLflow writes every attribute as JSON, so its texts are in quotes."""
    return "" if value is None else str(value).strip('"')


def _object(value: Any) -> dict[str, Any]:
    """An attribute holds an object as JSON, or, from LangSmith, as Python prints it. Empty if it is neither."""
    if isinstance(value, str) and len(value) <= _LONGEST_OBJECT:
        if value.startswith("{'"):
            value = value.replace("'", '"').replace(": None", ": null")
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


@lru_cache(maxsize=1024)
def _plan(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The known ones with their fields, the most trusted last."""
    return [(key, _FIELDS[key][0]) for key in sorted(_FIELDS.keys() & keys, key=_FIELDS.__getitem__, reverse=True)]
