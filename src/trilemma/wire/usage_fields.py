"""Sorts every field of a reply's usage: counted among the tokens, a unit with its own price, harmless, or unknown.

A field that is in none of the tables is kept as unknown, so that it cannot pass for free.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from trilemma.records import billing
from trilemma.records.billing import Billing, Iteration, plain_name, tier_name

MOST_UNKNOWN = 16
_DEEPEST = 4
_LARGEST = 1e15
_TICKS_A_DOLLAR = 1e10
_NO_REGION = ("", "global", "not_available")
_SEARCH_MODEL = re.compile(r"-search-(?:preview|api)")  # OpenAI bills each of their replies as one search

# fmt: off
_GROUPS = {
    **dict.fromkeys(("prompt_tokens_details", "input_tokens_details", "promptTokensDetails"), "input"),
    **dict.fromkeys(("completion_tokens_details", "output_tokens_details", "candidatesTokensDetails"), "output"),
    "toolUsePromptTokensDetails": "input",
    "cacheTokensDetails": "cached",
    "server_tool_use_details": "server_tool_use",
}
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
_UNITS = {
    "input.audio_tokens": billing.INPUT_AUDIO,
    "input.image_tokens": billing.INPUT_IMAGE,
    "input.document_tokens": billing.INPUT_IMAGE,
    "input.video_tokens": billing.INPUT_VIDEO,
    "cached.audio_tokens": billing.CACHED_AUDIO,
    "cached.image_tokens": billing.CACHED_IMAGE,
    "cached.document_tokens": billing.CACHED_IMAGE,
    "cached.video_tokens": billing.CACHED_VIDEO,
    "input.cached_tokens_details.audio_tokens": billing.CACHED_AUDIO,
    "input.cached_tokens_details.image_tokens": billing.CACHED_IMAGE,
    "output.audio_tokens": billing.OUTPUT_AUDIO,
    "output.image_tokens": billing.OUTPUT_IMAGE,
    "output.video_tokens": billing.OUTPUT_VIDEO,
    "input.cache_write_tokens_details.ttl_12h_tokens": billing.CACHE_WRITE_12H,
    "citation_tokens": billing.CITATION_TOKENS,
}
# A reply may count one call of a tool under several of these names.
_TOOLS = {
    "server_tool_use.web_search_requests": billing.WEB_SEARCHES,
    "input.web_search_requests": billing.WEB_SEARCHES,
    "num_search_queries": billing.WEB_SEARCHES,
    "tool_calls_details.search_web.invocation": billing.WEB_SEARCHES,
    "server_side_tool_usage_details.web_search_calls": billing.WEB_SEARCHES,
    "server_side_tool_usage_details.file_search_calls": billing.FILE_SEARCHES,
    "server_side_tool_usage_details.code_interpreter_calls": billing.CODE_EXECUTIONS,
    "server_tool_use.code_execution_requests": billing.CODE_EXECUTIONS,
}
# fmt: on
_TIMING = re.compile(r"(?:_time|_ms|_tps|_latency)$|^time_|per_sec")


class Served(msgspec.Struct, gc=False):
    """What a reply has said so far about how it was served, as it said it.

    `usage` has the latest value of each field. `tools` counts the calls that its output showed.
    """

    model: Any = None
    tier: Any = None
    speed: Any = None
    usage: dict[str, Any] | None = None
    tools: dict[str, float] | None = None
    iterations: tuple[Iteration, ...] = ()

    def note_usage(self, fields: dict[str, Any]) -> None:
        if self.usage is None:
            self.usage = fields
        else:
            self.usage.update((name, value) for name, value in fields.items() if value is not None)

    def count_tool(self, unit: str, count: float = 1) -> None:
        if self.tools is None:
            self.tools = {}
        self.tools[unit] = self.tools.get(unit, 0) + count

    def billing(self, asked_model: str | None = None) -> Billing | None:
        """Returns what the record must keep for the price. None for a reply with only plain tokens."""
        usage = self.usage or {}
        model = plain_name(self.model) if self.model and isinstance(self.model, str) else None
        other_model = None if self.model == asked_model else model
        is_search_model = model is not None and _SEARCH_MODEL.search(model) is not None
        if not (self.tier or self.speed or self.tools or self.iterations or is_search_model) and _is_plain(usage):
            return Billing(model=other_model) if other_model else None
        units, unknown = self._counts(usage)
        if is_search_model:
            units.setdefault(billing.WEB_SEARCHES, 1)
        found = Billing(
            model=other_model,
            tiers=self._tiers(usage),
            units=units or None,
            unknown=unknown or None,
            iterations=self.iterations,
            usd=_stated_usd(usage, model),
        )
        return None if found == billing.NO_BILLING else found

    def _counts(self, usage: dict[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
        """The usage's own count of a tool's calls comes before ours."""
        units: dict[str, float] = {}
        tools: dict[str, float] = {}
        unknown: dict[str, float] = {}
        for key, path, count in _leaves(usage, "", "", _DEEPEST):
            if key in _TOOLS:
                tools[_TOOLS[key]] = max(count, tools.get(_TOOLS[key], 0))
            elif key in _UNITS:
                units[_UNITS[key]] = min(_LARGEST, count + units.get(_UNITS[key], 0))
            elif count and len(unknown) < MOST_UNKNOWN and not _TIMING.search(key.rpartition(".")[2]):
                unknown[plain_name(path)] = count
        units |= (self.tools or {}) | tools
        return {name: count for name, count in units.items() if count}, unknown

    def _tiers(self, usage: dict[str, Any]) -> tuple[str, ...]:
        spelled = [self.tier, self.speed, *map(usage.get, ("service_tier", "serviceTier", "trafficType", "speed"))]
        names = list(dict.fromkeys(filter(None, map(tier_name, spelled))))
        if len(names) > 1 and billing.STANDARD in names:
            names.remove(billing.STANDARD)
        region = usage.get("inference_geo")
        if isinstance(region, str) and region.lower() not in _NO_REGION:
            names.append(billing.REGION_PREFIX + plain_name(region.lower()))
        return tuple(names)


def _is_plain(usage: dict[str, Any]) -> bool:
    return all(value is None or name in _COUNTED for name, value in usage.items())


def _leaves(fields: dict[str, Any], key: str, path: str, depth: int) -> Iterator[tuple[str, str, float]]:
    """Yields each field that the tokens do not cover: its key in our tables, its path in the reply, and its count."""
    for name, value in fields.items():
        inner_key = key + name if key else _GROUPS.get(name, name)
        if value is None or inner_key in _COUNTED or inner_key in _READ_ELSEWHERE or inner_key in _HARMLESS:
            continue
        if isinstance(value, list):
            value = _by_kind(value)
        if isinstance(value, dict) and depth:
            yield from _leaves(value, f"{inner_key}.", f"{path}{name}.", depth - 1)
        elif not isinstance(value, bool):
            yield inner_key, path + name, _count_in(value)


def _by_kind(entries: list[Any]) -> dict[str, Any]:
    """Gemini lists its counts by modality, and Bedrock its writes by their life. Other lists go by position."""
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


def _count_in(value: Any) -> float:
    """A value that is no count, such as a word, counts once."""
    number = _number(value)
    if number is not None:
        return int(number) if number.is_integer() else number
    return 1 if value and value not in ("standard", "default", "none") else 0


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _LARGEST and not isinstance(value, bool) else None


def _stated_usd(usage: dict[str, Any], model: str | None) -> float | None:
    """Reads the charge as OpenRouter, Perplexity, DeepInfra and xAI state it.

    Proxies write 0 where they know no price, so that is believed only of a model that is called free.
    """
    cost = usage.get("cost", usage.get("estimated_cost"))
    usd = _number(cost.get("total_cost") if isinstance(cost, dict) else cost)
    if usd is None and (ticks := _number(usage.get("cost_in_usd_ticks"))):
        usd = ticks / _TICKS_A_DOLLAR
    if usd is not None and usage.get("is_byok") is True:  # OpenRouter's fee, beside the provider's own bill
        details = usage.get("cost_details")
        upstream_usd = _number(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
        usd = None if upstream_usd is None else usd + upstream_usd
    if usd is None or usd > 1e9 or (usd == 0 and not (model or "").endswith(":free")):
        return None
    return usd
