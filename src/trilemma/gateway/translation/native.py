"""Adapts the settings of a request that is already in the backend's API. Its prompt stays as bytes."""

from typing import Any

import msgspec

from trilemma.gateway.translation import parameters, reasoning, table, tools
from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.wire.ask import Fields, merged

_SETTINGS = frozenset(
    (
        *parameters.LIMIT_FIELDS,
        *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"),
        *("thinking", "output_config", "reasoning", "tool_choice"),
    )
)
_MIN_RESPONSES_OUTPUT = 16


def adapt_native(fields: Fields, api: str, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Changes a request to `api` in place. Raises UnsupportedError if its meaning cannot be kept."""
    parameters.drop(fields, [name for name in adaptation.refused if name in table.OPTIONAL_FIELDS], adaptation)
    if "max_tokens" in adaptation.refused and "max_tokens" in fields:
        limits = [_decoded(fields.pop(name)) for name in ("max_tokens", "max_completion_tokens") if name in fields]
        fields["max_completion_tokens"] = min(limits)
    if capabilities.is_known or capabilities.api.name in ("openai", "hosted"):
        _drop_engine_fields(fields, api, adaptation)
    if capabilities.is_known and api in ("anthropic", "responses"):
        settings = {name: _decoded(fields.pop(name)) for name in list(fields) if name in _SETTINGS}
        settings = {name: value for name, value in settings.items() if value is not None}
        parameters.check_types(settings)
        adapt = _adapted_for_claude if api == "anthropic" else _adapted_for_responses
        fields |= adapt(settings, capabilities, adaptation)
    optional = (*table.OPTIONAL_FIELDS, "max_tokens") if api == "chat" else table.OPTIONAL_FIELDS
    adaptation.optional = [name for name in optional if name in fields]


def _drop_engine_fields(fields: Fields, api: str, adaptation: Adaptation) -> None:
    for name in list(fields):
        if name in table.ENGINE_CONSTRAINTS and _decoded(fields[name]):
            raise UnsupportedError(name, "is not supported by this model's backend")
        is_engines = name in table.ENGINE_FIELDS or name in table.ENGINE_CONSTRAINTS
        if is_engines and (api, name) != ("anthropic", "top_k"):
            parameters.drop(fields, [name], adaptation)


def _adapted_for_claude(settings: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    is_forced = tools.forces_a_call(settings)
    if is_forced and not capabilities.family.forced_choices:
        raise UnsupportedError("tool_choice", "cannot force a call on this model; use auto")
    limit = parameters.take_output_limit(settings, capabilities, adaptation)
    if limit is None:
        limit = capabilities.family.max_output_tokens
    settings["max_tokens"] = limit
    thinking = settings.get("thinking")
    has_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
    wish = reasoning.take_wish(settings, adaptation)
    # Between tool calls, a budget may be above the limit, so only the model's kind of thinking is checked.
    is_as_written = has_budget and capabilities.family.thinking_budget and not is_forced
    if is_as_written:
        setting = reasoning.Setting({"thinking": thinking}, reasons=True)
    else:
        must_be_off = is_forced and has_budget
        setting = reasoning.setting_for(wish, capabilities, adaptation, limit=limit, must_be_off=must_be_off)
    parameters.adapt_sampling(settings, capabilities, adaptation, reasons=setting.reasons)
    return merged(setting.fields, settings)


def _adapted_for_responses(settings: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    limit = parameters.take_output_limit(settings, capabilities, adaptation)
    if limit is not None:
        if limit < _MIN_RESPONSES_OUTPUT:
            raise UnsupportedError("max_output_tokens", f"must be {_MIN_RESPONSES_OUTPUT} or more for this backend")
        settings["max_output_tokens"] = limit
    options = settings.get("reasoning")
    effort = options.get("effort") if isinstance(options, dict) else None
    family = capabilities.family
    if not family.efforts:
        parameters.drop(settings, ["reasoning"], adaptation)
    elif effort in ("none", "minimal") and effort not in family.efforts:
        effort = next(level for level in family.efforts if level != "none")
        settings["reasoning"]["effort"] = effort
        adaptation.note("reasoning.effort")
    reasons = family.reasons_by_default if effort is None else effort != "none"
    parameters.adapt_sampling(settings, capabilities, adaptation, reasons=reasons)
    return settings


def _decoded(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
