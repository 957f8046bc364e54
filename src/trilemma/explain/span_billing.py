"""Reads the tier that served a call, and what it used beside plain tokens, from a span's attributes."""

from typing import Any

import msgspec
from msgspec.structs import replace

from trilemma.explain.token_counts import number_of
from trilemma.records import billing as names
from trilemma.records.billing import NO_BILLING, Billing, tier_name
from trilemma.records.record import Record

BILLING = "trilemma.billing"  # a record's own, as JSON

# fmt: off
_SERVED_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier",
                "gen_ai.usage.service_tier", "anthropic.response.service_tier")
_ASKED_TIER = ("openai.request.service_tier", "gen_ai.openai.request.service_tier", "gen_ai.request.service_tier")
_UNITS = {
    **dict.fromkeys(("llm.token_count.prompt_details.audio", "gen_ai.usage.audio.input_tokens",
                     "gen_ai.usage.input_audio_tokens", "gen_ai.usage.details.input_audio_tokens",
                     "gen_ai.usage.prompt_tokens_details.audio_tokens"), names.INPUT_AUDIO),
    **dict.fromkeys(("llm.token_count.completion_details.audio", "gen_ai.usage.audio.output_tokens",
                     "gen_ai.usage.output_audio_tokens", "gen_ai.usage.details.output_audio_tokens",
                     "gen_ai.usage.completion_tokens_details.audio_tokens"), names.OUTPUT_AUDIO),
    **dict.fromkeys(("gen_ai.usage.audio.cache_read.input_tokens", "gen_ai.usage.details.cache_audio_read_tokens"),
                    names.CACHED_AUDIO),
    "gen_ai.usage.image.input_tokens": names.INPUT_IMAGE,
    "gen_ai.usage.image.output_tokens": names.OUTPUT_IMAGE,
    **dict.fromkeys(("gen_ai.usage.server_tool_use.web_search_requests", "gen_ai.usage.web_search_requests",
                     "gen_ai.usage.details.web_search_requests"), names.WEB_SEARCHES),
    **dict.fromkeys(("gen_ai.usage.cache_creation.ephemeral_1h_input_tokens",
                     "gen_ai.usage.details.ephemeral_1h_input_tokens"), names.CACHE_WRITE_1H),
}
# fmt: on
BILLING_KEYS = frozenset((BILLING, *_SERVED_TIER, *_ASKED_TIER, *_UNITS))

_decode = msgspec.json.Decoder(Billing).decode


def billing_attribute(record: Record) -> str | None:
    """Returns the value of BILLING for a record. Spans have no count of writes for an hour, so it is a unit here."""
    billing = record.billing or NO_BILLING
    if record.cache_write_1h_tokens:
        billing = replace(billing, units=(billing.units or {}) | {names.CACHE_WRITE_1H: record.cache_write_1h_tokens})
    if record.unexplained_tokens:
        billing = replace(billing, unknown=(billing.unknown or {}) | {"total_tokens": record.unexplained_tokens})
    return None if billing == NO_BILLING else msgspec.json.encode(billing).decode()


def billing_text(attributes: dict[str, Any]) -> str:
    """Returns a span's billing as JSON, so that equal ones can be priced together. It is empty if there is none."""
    if BILLING_KEYS.isdisjoint(attributes):
        return ""
    if attributes.get(BILLING):
        return str(attributes[BILLING])
    tiers = [tier for key in (*_SERVED_TIER, *_ASKED_TIER) if (tier := tier_name(attributes.get(key)))]
    units = {unit: count for key, unit in _UNITS.items() if (count := number_of(attributes.get(key))) > 0}
    if not tiers and not units:
        return ""
    return msgspec.json.encode(Billing(tiers=tuple(tiers[:1]), units=units or None)).decode()


def parse_billing(text: str) -> Billing:
    try:
        return _decode(text) if text else NO_BILLING
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return Billing(unknown={BILLING: 1})
