"""One span, and what its attributes say about a model call: its role, model, tokens, cost and first token.

Each instrumentation library spells these attributes differently. `_SPELLINGS` lists every spelling that is read.
A count or an amount that a span does not report is NaN.
"""

import json
import math
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from trilemma.records.record import (
    CACHE_WRITE_1H,
    CACHED_AUDIO,
    INPUT_AUDIO,
    INPUT_IMAGE,
    NO_BILLING,
    OUTPUT_AUDIO,
    OUTPUT_IMAGE,
    WEB_SEARCHES,
    Billing,
    Record,
    normalize_tier,
)


class OtlpSpanKind(IntEnum):
    """A span's kind, numbered as in OTLP."""

    INTERNAL = 1
    SERVER = 2
    CLIENT = 3
    PRODUCER = 4
    CONSUMER = 5


class Span(msgspec.Struct, gc=False):
    """One span, whichever format it came in. Ids are in lower-case hexadecimal, and times count from 1970."""

    trace: str
    id: str
    parent: str  # empty for a root
    name: str
    start_ns: int
    end_ns: int  # 0 if the span is unfinished
    service: str = ""
    kind: int = OtlpSpanKind.INTERNAL
    failed: bool = False
    attributes: dict[str, Any] | None = None  # only those that the reader was asked for
    has_start_time: bool = True  # if not, only its duration is known


class SpanRole(IntEnum):
    """What a span says that it is."""

    UNKNOWN = 0
    MODEL = 1  # a model call that generates text
    EMBEDDING = 2
    STEP = 3  # an agent, a chain, a tool or a retriever


# The spellings that Trilemma itself writes.
OPERATION_ATTR = "gen_ai.operation.name"
MODEL_ATTR = "gen_ai.request.model"
COST_ATTR = "llm.cost.total"
TTFT_ATTR = "gen_ai.response.time_to_first_chunk"  # in seconds
INPUT_TOKENS_ATTR = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS_ATTR = "gen_ai.usage.output_tokens"
CACHED_TOKENS_ATTR = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS_ATTR = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS_ATTR = "gen_ai.usage.reasoning.output_tokens"
TOTAL_TOKENS_ATTR = "gen_ai.usage.total_tokens"
TRACE_NAME_ATTR = "langfuse.trace.name"
BILLING_ATTR = "trilemma.billing"  # a record's `Billing`, as JSON

# fmt: off
# For each field, the attributes that may hold it, the most trusted first.
_SPELLINGS = {
    "operation": ("openinference.span.kind", OPERATION_ATTR, "langfuse.observation.type", "llm.request.type",
                  "traceloop.span.kind", "mlflow.spanType", "langsmith.span.kind", "ai.operationId"),
    "model": ("gen_ai.response.model", "llm.response.model_name", MODEL_ATTR, "llm.model_name",
              "llm.request.model_name", "embedding.model_name", "langfuse.observation.model.name", "ai.response.model",
              "ai.model.id", "mlflow.llm.model", "langsmith.metadata.ls_model_name", "llm.response.model",
              "llm.request.model"),
    "provider": ("gen_ai.provider.name", "llm.provider", "langsmith.metadata.ls_provider", "gen_ai.system",
                 "llm.system", "ai.model.provider", "mlflow.llm.provider"),
    "input": (INPUT_TOKENS_ATTR, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "llm.usage.prompt_tokens",
              "ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens",
              "gen_ai.aggregated_usage.input_tokens"),
    "output": (OUTPUT_TOKENS_ATTR, "gen_ai.usage.completion_tokens", "llm.token_count.completion",
               "llm.usage.completion_tokens", "ai.usage.outputTokens", "ai.usage.completionTokens",
               "gen_ai.aggregated_usage.output_tokens"),
    "cached": (CACHED_TOKENS_ATTR, "gen_ai.usage.cache_read_input_tokens", "llm.token_count.prompt_details.cache_read",
               "gen_ai.usage.cached_tokens", "gen_ai.usage.input_tokens.cached", "gen_ai.usage.cached_input_tokens",
               "gen_ai.usage.cache_read_tokens", "gen_ai.usage.prompt_tokens_details.cached_tokens",
               "gen_ai.usage.input_tokens_details.cached_tokens", "gen_ai.usage.details.cache_read_tokens",
               "gen_ai.usage.details.cache_read_input_tokens", "gen_ai.usage.details.cached_tokens",
               "gen_ai.usage.details.cached_content_tokens", "llm.usage.cache_read_input_tokens",
               "ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens",
               "gen_ai.usage.input_cached_tokens", "gen_ai.aggregated_usage.cache_read.input_tokens"),
    "cache_write": (CACHE_WRITE_TOKENS_ATTR, "gen_ai.usage.cache_creation.input_tokens",
                    "gen_ai.usage.cache_creation_input_tokens", "llm.token_count.prompt_details.cache_write",
                    "gen_ai.usage.cache_write_input_tokens", "gen_ai.usage.input_tokens.cache_write",
                    "gen_ai.usage.cache_write_tokens", "gen_ai.usage.prompt_tokens_details.cache_creation_tokens",
                    "gen_ai.usage.details.cache_write_tokens", "gen_ai.usage.details.cache_creation_input_tokens",
                    "llm.usage.cache_creation_input_tokens", "ai.usage.inputTokenDetails.cacheWriteTokens",
                    "gen_ai.aggregated_usage.cache_creation.input_tokens"),
    "reasoning": (REASONING_TOKENS_ATTR, "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens",
                  "llm.token_count.completion_details.reasoning", "gen_ai.usage.output_tokens.reasoning",
                  "gen_ai.usage.completion_tokens_details.reasoning_tokens",
                  "gen_ai.usage.output_tokens_details.reasoning_tokens", "gen_ai.usage.details.reasoning_tokens",
                  "gen_ai.usage.details.thoughts_tokens", "ai.usage.outputTokenDetails.reasoningTokens",
                  "ai.usage.reasoningTokens"),
    "total": (TOTAL_TOKENS_ATTR, "llm.token_count.total", "llm.usage.total_tokens", "ai.usage.totalTokens"),
    "usage_object": ("langfuse.observation.usage_details", "mlflow.chat.tokenUsage", "langsmith.usage_metadata",
                     "langsmith.metadata.usage_metadata"),
    "input_object": ("gen_ai.usage.input_token_details",),
    "output_object": ("gen_ai.usage.output_token_details",),
    "provider_object": ("ai.response.providerMetadata",),
    "usd": (COST_ATTR, "gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost", "gen_ai.usage.total_cost"),
    "input_usd": ("gen_ai.usage.input_cost", "llm.cost.prompt"),
    "output_usd": ("gen_ai.usage.output_cost", "llm.cost.completion"),
    "usd_object": ("langfuse.observation.cost_details", "mlflow.llm.cost"),
    "first_token_s": (TTFT_ATTR, "gen_ai.server.time_to_first_token", "gen_ai.latency.time_to_first_token"),
    "first_token_ms": ("ai.response.msToFirstChunk", "ai.stream.msToFirstChunk"),
}
# The names, in lower case, of span events that mark the first token.
FIRST_TOKEN_EVENTS = frozenset((
    "first token stream event", "first_token", "first token", "new_token", "gen_ai.first_token",
    "gen_ai.content.completion.chunk", "llm.content.completion.chunk", "ai.stream.firstchunk",
))
# The role for each operation's name. Any other operation is a step.
_ROLES = {
    **dict.fromkeys(("llm", "chat", "generate_content", "text_completion", "completion", "call_llm", "generation",
                     "chat_model", "dogenerate", "dostream"), SpanRole.MODEL),
    **dict.fromkeys(("embedding", "embeddings", "doembed"), SpanRole.EMBEDDING),
    **dict.fromkeys(("unknown", "span", ""), SpanRole.UNKNOWN),
}
# The tier that served a call comes before the one that it requested.
_TIER_ATTRS = (
    "openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier",
    "gen_ai.usage.service_tier", "anthropic.response.service_tier",
    "openai.request.service_tier", "gen_ai.openai.request.service_tier", "gen_ai.request.service_tier",
)
_BILLING_UNITS = {
    **dict.fromkeys(("llm.token_count.prompt_details.audio", "gen_ai.usage.audio.input_tokens",
                     "gen_ai.usage.input_audio_tokens", "gen_ai.usage.details.input_audio_tokens",
                     "gen_ai.usage.prompt_tokens_details.audio_tokens"), INPUT_AUDIO),
    **dict.fromkeys(("llm.token_count.completion_details.audio", "gen_ai.usage.audio.output_tokens",
                     "gen_ai.usage.output_audio_tokens", "gen_ai.usage.details.output_audio_tokens",
                     "gen_ai.usage.completion_tokens_details.audio_tokens"), OUTPUT_AUDIO),
    **dict.fromkeys(("gen_ai.usage.audio.cache_read.input_tokens", "gen_ai.usage.details.cache_audio_read_tokens"),
                    CACHED_AUDIO),
    "gen_ai.usage.image.input_tokens": INPUT_IMAGE,
    "gen_ai.usage.image.output_tokens": OUTPUT_IMAGE,
    **dict.fromkeys(("gen_ai.usage.server_tool_use.web_search_requests", "gen_ai.usage.web_search_requests",
                     "gen_ai.usage.details.web_search_requests"), WEB_SEARCHES),
    **dict.fromkeys(("gen_ai.usage.cache_creation.ephemeral_1h_input_tokens",
                     "gen_ai.usage.details.ephemeral_1h_input_tokens"), CACHE_WRITE_1H),
}
# fmt: on

_FIELD_AND_RANK = {key: (field, rank) for field, keys in _SPELLINGS.items() for rank, key in enumerate(keys)}
_BILLING_ATTRS = frozenset((BILLING_ATTR, *_TIER_ATTRS, *_BILLING_UNITS))
# Readers keep only these attributes, so that no prompt or answer is held in memory or stored.
KNOWN_ATTRIBUTES = frozenset((*_FIELD_AND_RANK, TRACE_NAME_ATTR, *_BILLING_ATTRS))

_USAGE_OBJECT_FIELDS = ("usage_object", "input_object", "output_object", "provider_object")
_MAX_OBJECT_LENGTH = 10_000
_MAX_NUMBER = 1e12


class CallDetails(NamedTuple):
    """What a span's attributes report. The token counts are in the order in which prices take them."""

    role: SpanRole
    model: str
    provider: str
    first_token_s: float  # after the span's start
    usd: float
    input: float  # includes the cached and cache-write tokens
    output: float  # includes the reasoning tokens
    cached: float
    cache_write: float
    reasoning: float


def parse_call_details(attributes: dict[str, Any]) -> CallDetails:
    """Reads a span's attributes, in any of the known spellings."""
    fields = {}
    for key, field in _known_keys(tuple(attributes)):
        value = attributes[key]
        if value is not None:
            fields[field] = value
    operation = _unquote(fields.get("operation")).lower()
    if operation.startswith("ai."):  # Vercel's calls end in doStream or the like, under a span that wraps them
        operation = operation.rpartition(".")[2]
    role = _ROLES.get(operation, SpanRole.STEP)
    model = _unquote(fields.get("model"))
    if role is SpanRole.UNKNOWN and "model" in fields:
        role = SpanRole.EMBEDDING if "embed" in model else SpanRole.MODEL
    first_token_s = _parse_number(fields.get("first_token_s"))
    if math.isnan(first_token_s):
        first_token_s = _parse_number(fields.get("first_token_ms")) / 1000
    *counts, _total = _reported_tokens(fields)
    return CallDetails(role, model, _unquote(fields.get("provider")), first_token_s, _reported_usd(fields), *counts)


@lru_cache(maxsize=1024)
def _known_keys(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns the known keys, each with its field. The most trusted comes last, so that it overwrites the others."""
    known = sorted(_FIELD_AND_RANK.keys() & keys, key=_FIELD_AND_RANK.__getitem__, reverse=True)
    return [(key, _FIELD_AND_RANK[key][0]) for key in known]


def _reported_tokens(fields: dict[str, Any]) -> "SpanTokenCounts":
    """Returns the counts in single attributes, with any that are missing taken from usage objects."""
    counts = SpanTokenCounts(*[_parse_number(fields.get(field)) for field in SpanTokenCounts._fields])
    if fields.keys().isdisjoint(_USAGE_OBJECT_FIELDS):
        return counts.inclusive().with_excess_as_reasoning()
    details = {field: _parse_object(fields.get(field)) for field in ("input_object", "output_object")}
    details |= _parse_object(fields.get("provider_object"))
    fallbacks = parse_usage_object(_parse_object(fields.get("usage_object")) | details)
    merged = [fallback if math.isnan(count) else count for count, fallback in zip(counts, fallbacks, strict=True)]
    return SpanTokenCounts(*merged).inclusive()


def _reported_usd(fields: dict[str, Any]) -> float:
    usd = _parse_number(fields.get("usd"))
    if math.isnan(usd) and "input_usd" in fields:
        return _parse_number(fields["input_usd"]) + _parse_number(fields.get("output_usd", 0))
    if math.isnan(usd) and "usd_object" in fields:
        return parse_cost_object(_parse_object(fields["usd_object"]))
    return usd


def parse_cost_object(costs: dict[str, Any]) -> float:
    """Returns the total in an object of costs, or else the sum of its parts. Tools write 0 for unknown, so 0 is NaN."""
    numbers = {name: _parse_number(value) for name, value in costs.items()}
    amounts = {name: amount for name, amount in numbers.items() if amount > 0}
    return amounts.get("total") or amounts.get("total_cost") or sum(amounts.values()) or math.nan


def _parse_number(value: Any) -> float:
    """Returns a value as a number, or NaN if it is not one, or is negative or absurdly large."""
    if value is None:
        return math.nan
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if 0 <= number <= _MAX_NUMBER else math.nan


def _unquote(value: Any) -> str:
    """Returns a value as text. MLflow writes every attribute as JSON, so its strings are in quotes."""
    return "" if value is None else str(value).strip('"')


def _parse_object(value: Any) -> dict[str, Any]:
    """Reads an object that is written as JSON or, by LangSmith, as Python prints it. Anything else is empty."""
    if isinstance(value, str) and len(value) <= _MAX_OBJECT_LENGTH:
        if value.startswith("{'"):
            value = value.replace("'", '"').replace(": None", ": null")
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


# Token counts.

# The keys of a usage object, as `_normalize_key` leaves them. The first of each is Langfuse's.
_INPUT_KEYS = ("input", "inputtokens", "prompttokens", "prompttokencount", "inputusage")
_OUTPUT_KEYS = ("output", "outputtokens", "completiontokens", "candidatestokencount", "outputusage")
_TOTAL_KEYS = ("total", "totaltokens", "totaltokencount", "totalusage")
# Any key that contains one of these words.
_CACHED_WORDS = ("cacheread", "cached", "cachehit")
_CACHE_WRITE_WORDS = ("cachecreation", "cachewrite")
_REASONING_WORDS = ("reasoning", "thoughts")


class SpanTokenCounts(NamedTuple):
    """The token counts that a span reports."""

    input: float = math.nan
    output: float = math.nan
    cached: float = math.nan
    cache_write: float = math.nan
    reasoning: float = math.nan
    total: float = math.nan

    def inclusive(self) -> "SpanTokenCounts":
        """Returns the counts with the cache's tokens inside the input and reasoning inside the output, as prices need.

        Anthropic's and Bedrock's input leaves the cache out, and Gemini's output leaves reasoning out. That shows
        where a part is larger than its whole, or where the total has room for it.
        """
        in_cache = _zero_if_unknown(self.cached) + _zero_if_unknown(self.cache_write)
        reasoning = _zero_if_unknown(self.reasoning)
        unexplained = self.total - self.input - self.output
        input_tokens = self.input
        output_tokens = self.output
        if in_cache > self.input or (in_cache and unexplained in (in_cache, in_cache + reasoning)):
            input_tokens += in_cache
            unexplained -= in_cache
        if reasoning > self.output or (reasoning and unexplained == reasoning):
            output_tokens += reasoning
        return self._replace(input=input_tokens, output=output_tokens)

    def with_excess_as_reasoning(self) -> "SpanTokenCounts":
        """Counts the tokens that are only in the total as reasoning, as is done for a reply."""
        excess = self.total - self.input - self.output
        if not (excess > 0 and self.input > 0 and self.output > 0):
            return self
        return self._replace(output=self.output + excess, reasoning=_zero_if_unknown(self.reasoning) + excess)


def parse_usage_object(usage: dict[str, Any]) -> SpanTokenCounts:
    """Reads an object of token counts, as Langfuse, MLflow, LangSmith and the providers' replies spell it."""
    top_level = _numeric_items({name: value for name, value in usage.items() if "." not in name})
    # Langfuse passes on a span attribute that it does not know, such as prompt_details.cache_read. That is a part of
    # the input or the output, although Langfuse's total adds it.
    details = _numeric_items({name: value for name, value in usage.items() if "." in name})
    if details and 2 * top_level.get("total", 0) == sum(top_level.values()) + sum(details.values()):
        top_level.pop("total", None)
    for name, value in usage.items():
        if isinstance(value, dict):
            details |= {_normalize_key(name) + kind: count for kind, count in _numeric_items(value).items()}
    all_counts = details | top_level
    counts = SpanTokenCounts(
        input=_first_count(top_level, _INPUT_KEYS),
        output=_first_count(top_level, _OUTPUT_KEYS),
        cached=_largest_count(all_counts, _CACHED_WORDS),
        cache_write=_largest_count(all_counts, _CACHE_WRITE_WORDS),
        reasoning=_largest_count(all_counts, _REASONING_WORDS),
        total=_first_count(top_level, _TOTAL_KEYS),
    )
    has_provider_keys = top_level.keys() & {*_INPUT_KEYS[1:], *_OUTPUT_KEYS[1:]}
    if counts.input + counts.output == counts.total or has_provider_keys:
        return counts
    # Langfuse's other kinds of tokens come on top of its `input` and `output`.
    inputs = [count for name, count in top_level.items() if "input" in name or "prompt" in name]
    outputs = [count for name, count in top_level.items() if "output" in name or "completion" in name]
    return counts._replace(input=sum(inputs) if inputs else math.nan, output=sum(outputs) if outputs else math.nan)


def _numeric_items(usage: dict[str, Any]) -> dict[str, float]:
    numbers = {_normalize_key(name): _parse_number(value) for name, value in usage.items()}
    return {name: count for name, count in numbers.items() if count >= 0 and "cost" not in name}


def _normalize_key(name: str) -> str:
    return name.lower().replace("_", "").replace(".", "")


def _first_count(counts: dict[str, float], keys: tuple[str, ...]) -> float:
    return next((counts[key] for key in keys if key in counts), math.nan)


def _largest_count(counts: dict[str, float], words: tuple[str, ...]) -> float:
    """Returns a count that may appear under several keys. Cache writes may also be split by their lifetime."""
    totals = []
    by_lifetime = []
    for name, count in counts.items():
        if "uncached" in name or not any(word in name for word in words):
            continue
        if "5m" in name or "1h" in name:
            by_lifetime.append(count)
        else:
            totals.append(count)
    if by_lifetime:
        totals.append(sum(by_lifetime))
    return max(totals, default=math.nan)


def _zero_if_unknown(count: float) -> float:
    return count if count > 0 else 0.0


# The service tier, and billing units other than plain tokens.

_decode_billing = msgspec.json.Decoder(Billing).decode


def billing_attribute(record: Record) -> str | None:
    """Returns a record's value for BILLING_ATTR. Spans have no count of one-hour cache writes, so it is a unit here."""
    billing = record.billing or NO_BILLING
    if record.cache_write_1h_tokens:
        billing = replace(billing, units=(billing.units or {}) | {CACHE_WRITE_1H: record.cache_write_1h_tokens})
    if record.unexplained_tokens:
        billing = replace(billing, unknown=(billing.unknown or {}) | {"total_tokens": record.unexplained_tokens})
    return None if billing == NO_BILLING else msgspec.json.encode(billing).decode()


def span_billing_json(attributes: dict[str, Any]) -> str:
    """Returns a span's billing as JSON, so that equal ones can be priced together. It is empty if there is none."""
    if _BILLING_ATTRS.isdisjoint(attributes):
        return ""
    if attributes.get(BILLING_ATTR):
        return str(attributes[BILLING_ATTR])
    tiers = list(filter(None, (normalize_tier(attributes.get(key)) for key in _TIER_ATTRS)))
    units = {}
    for key, unit in _BILLING_UNITS.items():
        count = _parse_number(attributes.get(key))
        if count > 0:
            units[unit] = count
    if not tiers and not units:
        return ""
    return msgspec.json.encode(Billing(tiers=tuple(tiers[:1]), units=units or None)).decode()


def parse_billing_json(text: str) -> Billing:
    """Decodes what `span_billing_json` returned. Damaged JSON becomes an unknown unit, so the cost is unknown."""
    try:
        return _decode_billing(text) if text else NO_BILLING
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return Billing(unknown={BILLING_ATTR: 1})
