"""What a server reports about a reply: its token counts, its own timings, and everything else that affects the price.

Every field of a reply's usage is classified by the tables here: it is among the token counts, or a unit with a price of
its own, or harmless. A field that is in no table is kept as unknown, so that it cannot pass for free.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from trilemma.protocols.failures import unexpected_json_error
from trilemma.records.record import (
    CACHE_WRITE_12H,
    CACHED_AUDIO,
    CACHED_IMAGE,
    CACHED_VIDEO,
    CITATION_TOKENS,
    CODE_EXECUTIONS,
    FILE_SEARCHES,
    INPUT_AUDIO,
    INPUT_IMAGE,
    INPUT_VIDEO,
    NO_BILLING,
    OUTPUT_AUDIO,
    OUTPUT_IMAGE,
    OUTPUT_VIDEO,
    REGION_PREFIX,
    STANDARD_TIER,
    WEB_SEARCHES,
    BilledIteration,
    Billing,
    normalize_tier,
    sanitize_name,
)

T = TypeVar("T")
TokenCount = Annotated[int, msgspec.Meta(ge=0, lt=2**38)] | None
_MAX_TIMING_MS = 1e11


class TokenUsage(msgspec.Struct, gc=False):
    """The server's token counts, normalized: input includes cached tokens, and output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    cache_write_1h: int | None = None  # the part of `cache_write` that is kept for an hour
    reasoning: int | None = None
    unexplained: int = 0  # in the server's total, but in neither input nor output

    def billed(self) -> "TokenUsage":
        """Returns the usage with unexplained tokens counted as reasoning, which is what providers mean by them."""
        if not self.unexplained:
            return self
        output = (self.output or 0) + self.unexplained
        reasoning = (self.reasoning or 0) + self.unexplained
        return msgspec.structs.replace(self, output=output, reasoning=reasoning, unexplained=0)


class ReportedTiming(msgspec.Struct, gc=False):
    """The server's own timings of a request, in milliseconds. `total` includes the others."""

    queue: float | None = None
    load: float | None = None
    prefill: float | None = None
    decode: float | None = None
    total: float | None = None


def convert_usage(fields: dict[str, Any], shape: type[T]) -> T:
    """Validates the known fields of a reply's usage. A count may be written as 3.0."""
    try:
        return msgspec.convert(fields, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise unexpected_json_error(f"in its usage, {error}") from None


def first_known(*counts: int | None) -> int | None:
    """Returns the first count that is not None."""
    return next((count for count in counts if count is not None), None)


def read_timing_ms(fields: Any, name: str, unit_ms: float = 1.0) -> float | None:
    """Returns one of a server's timings. One that makes no sense is unknown, and does not fail the reply."""
    try:
        value_ms = float(fields[name]) * unit_ms
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return round(value_ms, 3) if 0 <= value_ms < _MAX_TIMING_MS else None


# OpenAI's usage, with the spellings of every server that copies its chat or Responses API


class _OpenAICacheWrites(msgspec.Struct, gc=False):
    """The cache writes by TTL, as proxies in front of Claude report them."""

    ephemeral_1h_input_tokens: TokenCount = None


class _OpenAITokenDetails(msgspec.Struct, gc=False):
    """A breakdown of the input tokens or of the output tokens."""

    cached_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_write_tokens: TokenCount = None
    cache_creation_tokens: TokenCount = None
    cache_creation_input_tokens: TokenCount = None
    cache_creation_token_details: _OpenAICacheWrites | None = None
    reasoning_tokens: TokenCount = None
    thinking_tokens: TokenCount = None


class _OpenAIUsage(msgspec.Struct, gc=False):
    """A reply's token counts, under every name that servers use for them."""

    prompt_tokens: TokenCount = None
    input_tokens: TokenCount = None
    completion_tokens: TokenCount = None
    output_tokens: TokenCount = None
    total_tokens: TokenCount = None
    reasoning_tokens: TokenCount = None
    cached_tokens: TokenCount = None
    num_cached_tokens: TokenCount = None
    prompt_cache_hit_tokens: TokenCount = None
    cache_read_tokens: TokenCount = None
    cache_write_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_creation_input_tokens: TokenCount = None
    cache_creation: _OpenAICacheWrites | None = None
    prompt_tokens_details: _OpenAITokenDetails | None = None
    input_tokens_details: _OpenAITokenDetails | None = None
    completion_tokens_details: _OpenAITokenDetails | None = None
    output_tokens_details: _OpenAITokenDetails | None = None


_PLAIN_FIELDS = frozenset(("prompt_tokens", "completion_tokens", "total_tokens"))
_NO_DETAILS = _OpenAITokenDetails()
_NO_WRITES = _OpenAICacheWrites()


def update_openai_usage(usage: TokenUsage, fields: dict[str, Any]) -> None:
    """Updates `usage` from a reply's counts. Streamed counts are running totals, so the latest of each one holds."""
    reported = convert_usage(fields, _OpenAIUsage)
    if fields.keys() <= _PLAIN_FIELDS and reported.prompt_tokens and reported.completion_tokens:
        usage.input = reported.prompt_tokens
        usage.output = reported.completion_tokens
        usage.unexplained = max(0, (reported.total_tokens or 0) - usage.input - usage.output)
        return
    input_details = reported.prompt_tokens_details or reported.input_tokens_details or _NO_DETAILS
    output_details = reported.completion_tokens_details or reported.output_tokens_details or _NO_DETAILS
    input_tokens = reported.prompt_tokens or reported.input_tokens or 0
    output_tokens = reported.completion_tokens or reported.output_tokens or 0
    cached = _first_nonzero(
        input_details.cached_tokens,
        input_details.cache_read_input_tokens,
        reported.cache_read_input_tokens,
        reported.cache_read_tokens,
        reported.prompt_cache_hit_tokens,
        reported.cached_tokens,
        reported.num_cached_tokens,
    )
    written = _first_nonzero(
        input_details.cache_write_tokens,
        input_details.cache_creation_tokens,
        input_details.cache_creation_input_tokens,
        reported.cache_creation_input_tokens,
        reported.cache_write_tokens,
    )
    writes = input_details.cache_creation_token_details or reported.cache_creation or _NO_WRITES
    reasoning = _first_nonzero(
        output_details.reasoning_tokens, output_details.thinking_tokens, reported.reasoning_tokens
    )

    # Proxies in front of Claude may leave the cache out of the input, and xAI leaves reasoning out of the output.
    in_cache = (cached or 0) + (written or 0)
    surplus = (reported.total_tokens or 0) - input_tokens - output_tokens
    has_anthropic_names = bool(reported.cache_read_input_tokens or reported.cache_creation_input_tokens)
    total_has_cache = surplus != reasoning and surplus in (in_cache, in_cache + (reasoning or 0))
    if in_cache and (total_has_cache or (has_anthropic_names and in_cache > input_tokens)):
        input_tokens += in_cache
        surplus -= in_cache
    if reasoning and (reasoning == surplus or (reported.reasoning_tokens or 0) > output_tokens > 0):
        output_tokens += reasoning

    # No request has 0 tokens in, and no output has 0 out: some servers send zeros for "not counted".
    usage.input = input_tokens or usage.input
    usage.output = output_tokens or usage.output
    usage.cached = first_known(cached, usage.cached)
    usage.cache_write = first_known(written, usage.cache_write)
    usage.cache_write_1h = writes.ephemeral_1h_input_tokens or usage.cache_write_1h
    usage.reasoning = first_known(reasoning, usage.reasoning)
    if reported.total_tokens and usage.input and usage.output:
        usage.unexplained = max(0, reported.total_tokens - usage.input - usage.output)


def _first_nonzero(*spellings: int | None) -> int | None:
    """Returns the first count that is not 0. A server may write 0 under one name, and the count under another."""
    result = None
    for count in spellings:
        if count:
            return count
        if count is not None:
            result = 0
    return result


# Everything else that affects the price

MAX_UNKNOWN_FIELDS = 16
_MAX_USAGE_DEPTH = 4
_MAX_COUNT = 1e15
_MAX_STATED_USD = 1e9
_TICKS_PER_USD = 1e10
_NO_REGION = ("", "global", "not_available")
_SEARCH_MODEL = re.compile(r"-search-(?:preview|api)")  # OpenAI bills each of their replies as one search

# fmt: off
# The short names by which the tables below refer to nested objects.
_GROUPS = {
    **dict.fromkeys(("prompt_tokens_details", "input_tokens_details", "promptTokensDetails"), "input"),
    **dict.fromkeys(("completion_tokens_details", "output_tokens_details", "candidatesTokensDetails"), "output"),
    "toolUsePromptTokensDetails": "input",
    "cacheTokensDetails": "cached",
    "server_tool_use_details": "server_tool_use",
}
# Fields that `TokenUsage` already covers.
_COUNTED = frozenset((
    "prompt_tokens", "completion_tokens", "total_tokens", "input_tokens", "output_tokens", "reasoning_tokens",
    "cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens", "prompt_cache_miss_tokens",
    "cache_read_input_tokens", "cache_creation_input_tokens", "cache_read_tokens", "cache_write_tokens",
    "cache_creation.ephemeral_5m_input_tokens", "cache_creation.ephemeral_1h_input_tokens",
    "input.cached_tokens", "input.cache_read_input_tokens", "input.cache_write_tokens", "input.cache_creation_tokens",
    "input.cache_creation_input_tokens", "input.cache_write_tokens_details.ttl_30m_tokens",
    "input.cache_creation_token_details.ephemeral_5m_input_tokens", "input.cache_creation.ephemeral_5m_input_tokens",
    "input.cache_creation_token_details.ephemeral_1h_input_tokens", "input.cached_tokens_details.text_tokens",
    "input.text_tokens", "cached.text_tokens", "output.text_tokens", "output.reasoning_tokens",
    "output.thinking_tokens", "output.accepted_prediction_tokens", "output.rejected_prediction_tokens",
    "promptTokenCount", "candidatesTokenCount", "cachedContentTokenCount", "thoughtsTokenCount",
    "toolUsePromptTokenCount", "totalTokenCount",
    "inputTokens", "outputTokens", "totalTokens", "cacheReadInputTokens", "cacheWriteInputTokens",
    "cacheReadInputTokenCount", "cacheWriteInputTokenCount", "cacheDetails.5m_tokens", "cacheDetails.1h_tokens",
))
_READ_ELSEWHERE = frozenset((
    "service_tier", "serviceTier", "trafficType", "speed", "inference_geo", "iterations",
    "cost", "cost_details", "cost_in_usd_ticks", "estimated_cost",
))
_HARMLESS = frozenset((
    "type", "object", "id", "model", "search_context_size", "fallback_credit", "latency_checkpoint", "context_details",
    "num_server_side_tools_used", "server_tool_use.web_fetch_requests", "server_tool_use.tool_search_requests",
    "server_tool_use.tool_calls_requested", "server_tool_use.tool_calls_executed",
    "server_side_tool_usage_details.mcp_calls", "input.cache_type", "input.created_cache_tokens",
    "input.multimodal_tokens", "input.input_tokens_per_turn", "input.cached_tokens_per_turn",
    "output.output_tokens_per_turn", "output.tool_output_tokens", "output.tool_output_tokens_per_turn",
))
# Fields that count a unit with a price of its own.
_UNITS = {
    "input.audio_tokens": INPUT_AUDIO,
    "input.image_tokens": INPUT_IMAGE,
    "input.document_tokens": INPUT_IMAGE,
    "input.video_tokens": INPUT_VIDEO,
    "cached.audio_tokens": CACHED_AUDIO,
    "cached.image_tokens": CACHED_IMAGE,
    "cached.document_tokens": CACHED_IMAGE,
    "cached.video_tokens": CACHED_VIDEO,
    "input.cached_tokens_details.audio_tokens": CACHED_AUDIO,
    "input.cached_tokens_details.image_tokens": CACHED_IMAGE,
    "output.audio_tokens": OUTPUT_AUDIO,
    "output.image_tokens": OUTPUT_IMAGE,
    "output.video_tokens": OUTPUT_VIDEO,
    "input.cache_write_tokens_details.ttl_12h_tokens": CACHE_WRITE_12H,
    "citation_tokens": CITATION_TOKENS,
}
# A reply may count one call of a tool under several of these names.
_TOOLS = {
    "server_tool_use.web_search_requests": WEB_SEARCHES,
    "input.web_search_requests": WEB_SEARCHES,
    "num_search_queries": WEB_SEARCHES,
    "tool_calls_details.search_web.invocation": WEB_SEARCHES,
    "server_side_tool_usage_details.web_search_calls": WEB_SEARCHES,
    "server_side_tool_usage_details.file_search_calls": FILE_SEARCHES,
    "server_side_tool_usage_details.code_interpreter_calls": CODE_EXECUTIONS,
    "server_tool_use.code_execution_requests": CODE_EXECUTIONS,
}
# fmt: on
_TIMING = re.compile(r"(?:_time|_ms|_tps|_latency)$|^time_|per_sec")


class ServiceDetails(msgspec.Struct, gc=False):
    """What a reply has reported so far about how it was served, in the provider's own terms.

    `usage` has the latest value of each usage field. `tools` counts the provider's tool calls seen in the output.
    """

    model: Any = None
    tier: Any = None
    speed: Any = None
    usage: dict[str, Any] | None = None
    tools: dict[str, float] | None = None
    iterations: tuple[BilledIteration, ...] = ()

    def note_usage(self, fields: dict[str, Any]) -> None:
        """Keeps the latest value of each field that is not null."""
        if self.usage is None:
            self.usage = fields
        else:
            self.usage.update((name, value) for name, value in fields.items() if value is not None)

    def count_tool(self, unit: str, count: float = 1) -> None:
        """Counts calls of a tool that the provider runs and bills."""
        if self.tools is None:
            self.tools = {}
        self.tools[unit] = self.tools.get(unit, 0) + count

    def billing(self, requested_model: str | None = None) -> Billing | None:
        """Returns what the record must keep for pricing, or None for a reply with only plain tokens."""
        usage = self.usage or {}
        model = sanitize_name(self.model) if self.model and isinstance(self.model, str) else None
        other_model = None if self.model == requested_model else model
        is_search_model = model is not None and _SEARCH_MODEL.search(model) is not None
        has_extras = self.tier or self.speed or self.tools or self.iterations or is_search_model
        if not has_extras and _has_only_token_counts(usage):
            return Billing(model=other_model) if other_model else None
        units, unknown = self._count_units(usage)
        if is_search_model:
            units.setdefault(WEB_SEARCHES, 1)
        result = Billing(
            model=other_model,
            tiers=self._tiers(usage),
            units=units or None,
            unknown=unknown or None,
            iterations=self.iterations,
            usd=_stated_usd(usage, model),
        )
        return None if result == NO_BILLING else result

    def _count_units(self, usage: dict[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the priced units and the unknown fields. The usage's count of a tool's calls overrides `tools`."""
        units: dict[str, float] = {}
        tools: dict[str, float] = {}
        unknown: dict[str, float] = {}
        for key, path, count in _uncounted_fields(usage, "", "", _MAX_USAGE_DEPTH):
            if key in _TOOLS:
                tools[_TOOLS[key]] = max(count, tools.get(_TOOLS[key], 0))
            elif key in _UNITS:
                units[_UNITS[key]] = min(_MAX_COUNT, count + units.get(_UNITS[key], 0))
            elif count and len(unknown) < MAX_UNKNOWN_FIELDS and not _TIMING.search(key.rpartition(".")[2]):
                unknown[sanitize_name(path)] = count
        units |= (self.tools or {}) | tools
        return {name: count for name, count in units.items() if count}, unknown

    def _tiers(self, usage: dict[str, Any]) -> tuple[str, ...]:
        """Returns the service tiers, and the region if it has a price of its own."""
        spellings = [self.tier, self.speed, *map(usage.get, ("service_tier", "serviceTier", "trafficType", "speed"))]
        names = list(dict.fromkeys(filter(None, map(normalize_tier, spellings))))
        if len(names) > 1 and STANDARD_TIER in names:
            names.remove(STANDARD_TIER)
        region = usage.get("inference_geo")
        if isinstance(region, str) and region.lower() not in _NO_REGION:
            names.append(REGION_PREFIX + sanitize_name(region.lower()))
        return tuple(names)


def _has_only_token_counts(usage: dict[str, Any]) -> bool:
    return all(value is None or name in _COUNTED for name, value in usage.items())


def _uncounted_fields(fields: dict[str, Any], key: str, path: str, depth: int) -> Iterator[tuple[str, str, float]]:
    """Yields each field that the tokens do not cover: its key in the tables, its path in the reply, and its count."""
    for name, value in fields.items():
        inner_key = key + name if key else _GROUPS.get(name, name)
        if value is None or inner_key in _COUNTED or inner_key in _READ_ELSEWHERE or inner_key in _HARMLESS:
            continue
        if isinstance(value, list):
            value = _name_entries(value)
        if isinstance(value, dict) and depth:
            yield from _uncounted_fields(value, f"{inner_key}.", f"{path}{name}.", depth - 1)
        elif not isinstance(value, bool):
            yield inner_key, path + name, _to_count(value)


def _name_entries(entries: list[Any]) -> dict[str, Any]:
    """Names a list's entries: Gemini's by modality, Bedrock's cache writes by TTL, and any others by position."""
    named: dict[str, Any] = {}
    for position, entry in enumerate(entries):
        if isinstance(entry, dict) and ("modality" in entry or "tokenCount" in entry):
            modality = str(entry.get("modality") or "text").lower().replace("modality_unspecified", "text")
            named[f"{modality}_tokens"] = entry.get("tokenCount")
        elif isinstance(entry, dict) and "ttl" in entry:
            named[f"{entry['ttl']}_tokens"] = entry.get("inputTokens")
        else:
            named[str(position)] = entry
    return named


def _to_count(value: Any) -> float:
    """Returns a field's count. A value that is not a number, such as a word, counts once."""
    number = _to_number(value)
    if number is not None:
        return int(number) if number.is_integer() else number
    return 1 if value and value not in ("standard", "default", "none") else 0


def _to_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _MAX_COUNT and not isinstance(value, bool) else None


def _stated_usd(usage: dict[str, Any], model: str | None) -> float | None:
    """Returns the charge as OpenRouter, Perplexity, DeepInfra and xAI state it.

    Proxies write 0 when they know no price, so 0 is believed only for a model whose name says that it is free.
    """
    cost = usage.get("cost", usage.get("estimated_cost"))
    usd = _to_number(cost.get("total_cost") if isinstance(cost, dict) else cost)
    if usd is None:
        ticks = _to_number(usage.get("cost_in_usd_ticks"))
        if not ticks:
            return None
        usd = ticks / _TICKS_PER_USD
    if usage.get("is_byok") is True:  # then the cost is only OpenRouter's fee, on top of the provider's bill
        details = usage.get("cost_details")
        upstream_usd = _to_number(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
        if upstream_usd is None:
            return None
        usd += upstream_usd
    is_free_model = (model or "").endswith(":free")
    if usd > _MAX_STATED_USD or (usd == 0 and not is_free_model):
        return None
    return usd
