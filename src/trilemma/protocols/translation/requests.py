"""Adapts a whole request to a backend, and its top-level settings: output limit, sampling, stops and reasoning.

There are two entry points. `translate_chat` rewrites a chat request for a hosted API. `adapt_native` changes only the
settings of a request that is already in the backend's API, and leaves its prompt as bytes.
"""

import re
from typing import Annotated, Any, NamedTuple

import msgspec

from trilemma.protocols import anthropic, bedrock, gemini, responses
from trilemma.protocols.request import Fields, ModelRequest, merge_fields, nest_value
from trilemma.protocols.translation import tools
from trilemma.protocols.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.protocols.translation.capabilities import (
    EFFORTS,
    ENGINE_CONSTRAINTS,
    ENGINE_FIELDS,
    ESSENTIAL_FIELDS,
    OPTIONAL_FIELDS,
    Capabilities,
    ModelFamily,
    ReasoningStyle,
    SamplingSupport,
)
from trilemma.protocols.translation.messages import (
    normalize_messages,
    order_turns,
    pair_calls_with_results,
    place_cache_marks,
    rewrite_calls_as_text,
    to_openai_message,
)

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
UNKNOWN_MODEL_OUTPUT = 8192  # Anthropic's API needs a limit, and a chat request may have none
_ROUTING_FIELDS = ("model", "stream", "stream_options")
_NEEDS_ORIGINAL_REPLY = ("n", "logprobs", "audio", "functions", "web_search_options", "data_sources")
_CLAUDE_STYLES = (ReasoningStyle.CLAUDE_BUDGET, ReasoningStyle.CLAUDE_ADAPTIVE)


class _ReasoningRequest(NamedTuple):
    """How much reasoning the client wants, and in which field. `thinking` is that field, if it was Anthropic's."""

    field: str
    effort: str
    thinking: Fields | None = None


class _ReasoningSetting(NamedTuple):
    """The fields to merge into the backend's request, and whether the model will then reason."""

    fields: Fields
    reasons: bool


# Chat requests


def translate_chat(
    request: Fields, capabilities: Capabilities, model: str, adaptation: Adaptation, *, stream: bool
) -> Fields:
    """Returns the backend's body. Raises UnsupportedError if the request's meaning cannot be kept."""
    try:
        return _translate_chat(request, capabilities, model, adaptation, stream=stream)
    except UnsupportedError as error:
        # Name the field that the client wrote, and not the one that it was converted to.
        if error.field == "response_format" and request.get("response_format") is None:
            engine_field = next(name for name in tools.ENGINE_SCHEMA_FIELDS if request.get(name))
            raise UnsupportedError(engine_field, error.reason) from None
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UnsupportedError("messages", "or another field is not in the form of OpenAI's chat API") from None


def _translate_chat(
    request: Fields, capabilities: Capabilities, model: str, adaptation: Adaptation, *, stream: bool
) -> Fields:
    fields = {name: value for name, value in request.items() if value is not None and name not in _ROUTING_FIELDS}
    _check_types(fields)
    tools.limit_parallel_calls(fields, capabilities, adaptation)
    adaptation.drop(fields, [name for name in adaptation.refused if name in OPTIONAL_FIELDS])
    limit = _pop_output_limit(fields, capabilities, adaptation)
    if limit is None:
        limit = _default_limit(capabilities)
    requested = _pop_reasoning_request(fields, adaptation)
    tools.convert_engine_schema(fields)
    continues_final_message = fields.pop("continue_final_message", False)
    if continues_final_message and capabilities.api.name == "openai":
        raise UnsupportedError("continue_final_message", "is not supported by this model's backend")
    fields = _keep_accepted_fields(fields, capabilities, adaptation)

    messages = _adapt_conversation(fields, capabilities, adaptation, stream=stream)
    must_be_off = _rules_out_reasoning(fields, messages, capabilities)
    setting = _choose_reasoning(requested, capabilities, adaptation, limit=limit, must_be_off=must_be_off)
    if setting.reasons and "tools" in fields and not capabilities.family.tools_with_reasoning:
        raise UnsupportedError("tools", "are supported by this model only at /v1/responses")
    _adapt_sampling(fields, capabilities, adaptation, reasons=setting.reasons)
    _adapt_stops(fields, capabilities, adaptation)
    adaptation.optional = [name for name in (*OPTIONAL_FIELDS, "stop") if name in fields or name in setting.fields]

    match capabilities.api.name:
        case "anthropic":
            body = _build_anthropic_body(fields, messages, setting, stream=stream)
            return body | {"model": model, "max_tokens": limit}
        case "gemini":
            return _build_gemini_body(fields, messages, setting, limit, model)
        case "bedrock":
            return _build_bedrock_body(fields, messages, setting, limit, capabilities)
    routing = {name: request[name] for name in _ROUTING_FIELDS if request.get(name) is not None}
    return _build_openai_body(routing | fields | setting.fields, messages, limit, adaptation)


def _default_limit(capabilities: Capabilities) -> int | None:
    """Returns the model's own maximum where the API needs a limit, or has a lower default."""
    api, family = capabilities
    if api.name == "anthropic":
        return family.max_output_tokens or UNKNOWN_MODEL_OUTPUT
    if api.name == "bedrock" and family.needs_limit_on_bedrock:
        return family.max_output_tokens
    return None


def _adapt_conversation(
    fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> list[Fields]:
    """Adapts the tools and the format in `fields`, and removes and returns the messages."""
    api = capabilities.api
    messages = normalize_messages(fields.pop("messages", None), capabilities, adaptation)
    messages = pair_calls_with_results(messages, capabilities, adaptation)
    tools.adapt_tools(fields, capabilities, adaptation, stream=stream)
    has_client_tools = "tools" in fields or "toolConfig" in fields
    tools.adapt_format(fields, messages, capabilities, adaptation, stream=stream)
    if any("tool_calls" in message for message in messages):
        if not has_client_tools and (api.name == "bedrock" or adaptation.answer_tool):
            messages = rewrite_calls_as_text(messages, adaptation)
        tools.rename_calls(messages, capabilities, adaptation)
        if api.name == "anthropic" and "tools" not in fields:
            tools.declare_called_tools(fields, messages)
    if api.name != "openai":
        messages = order_turns(messages, capabilities, adaptation)
    place_cache_marks(fields, messages, capabilities, adaptation)
    return messages


def _rules_out_reasoning(fields: Fields, messages: list[Fields], capabilities: Capabilities) -> bool:
    """Returns whether the request has something that the model does not take while it reasons."""
    family = capabilities.family
    if family.reasoning not in _CLAUDE_STYLES:
        return "tools" in fields and not family.tools_with_reasoning
    if tools.forces_a_call(fields) or messages[-1]["role"] == "assistant":
        return True
    if family.reasoning is ReasoningStyle.CLAUDE_ADAPTIVE:
        return False
    # With a budget, a turn that called tools must come back with its signed thinking, which chat has no place for.
    last_turn = next((message for message in reversed(messages) if message["role"] == "assistant"), {})
    return "tool_calls" in last_turn and all(part.get("type") == "text" for part in last_turn["content"])


def _build_openai_body(fields: Fields, messages: list[Fields], limit: int | None, adaptation: Adaptation) -> Fields:
    body: Fields = fields | {"messages": list(map(to_openai_message, messages))}
    if limit is not None:  # older versions of Azure's API have only the older name
        name = "max_tokens" if "max_completion_tokens" in adaptation.refused else "max_completion_tokens"
        body[name] = limit
        adaptation.optional = [*adaptation.optional, "max_completion_tokens"]
    options = body.pop("stream_options", None)
    if options and body.get("stream"):
        body["stream_options"] = _openai_stream_options(options, adaptation)
    if adaptation.rewrites_reply:
        _check_reply_can_be_rewritten(body, adaptation)
    return body


def _check_reply_can_be_rewritten(body: Fields, adaptation: Adaptation) -> None:
    """Refuses what a rewritten reply cannot carry: it has one choice, of text and function calls."""
    cause = "stop sequences" if adaptation.stop_sequences else "names of tools"
    for name in _NEEDS_ORIGINAL_REPLY:
        if body.get(name):
            raise UnsupportedError(name, f"cannot be used with {cause} that this model does not take")
    if any("function" not in tool for tool in body.get("tools", ())):
        raise UnsupportedError("tools", f"of type custom cannot be used with {cause} that this model does not take")


def _build_anthropic_body(
    fields: Fields, messages: list[Fields], setting: _ReasoningSetting, *, stream: bool
) -> Fields:
    is_parallel = fields.pop("parallel_tool_calls", True)
    body = anthropic.build_fields(ModelRequest(messages, output_tokens=0, fields=fields), stream)
    if not is_parallel and "tools" in body and body.get("tool_choice") != {"type": "none"}:
        body["tool_choice"] = body.get("tool_choice", {"type": "auto"}) | {"disable_parallel_tool_use": True}
    return merge_fields(setting.fields, body)


def _build_gemini_body(
    fields: Fields, messages: list[Fields], setting: _ReasoningSetting, limit: int | None, model: str
) -> Fields:
    config = fields.get("generationConfig", {})
    if config.get("candidateCount", config.get("candidate_count", 1)) != 1:
        raise UnsupportedError("generationConfig.candidateCount", "above 1 is not supported")
    request = ModelRequest(messages, output_tokens=0, fields=fields)
    body = gemini.build_fields(request, stream=False)
    gemini.sign_calls(body, request, model)
    if "thinkingConfig" not in config:
        body = merge_fields(body, setting.fields)
    return _with_limit(body, "generationConfig", "maxOutputTokens", limit)


def _build_bedrock_body(
    fields: Fields, messages: list[Fields], setting: _ReasoningSetting, limit: int | None, capabilities: Capabilities
) -> Fields:
    model_fields = setting.fields
    if "top_k" in fields and capabilities.family.top_k_path:
        model_fields = merge_fields(model_fields, nest_value(capabilities.family.top_k_path, fields.pop("top_k")))
    body = bedrock.build_fields(ModelRequest(messages, output_tokens=0, fields=fields), stream=False)
    if "tools" in fields:
        _complete_tool_config(body["toolConfig"], fields["tools"])
    if model_fields:
        body = merge_fields({"additionalModelRequestFields": model_fields}, body)
    return _with_limit(body, "inferenceConfig", "maxTokens", limit)


def _with_limit(body: Fields, section: str, name: str, limit: int | None) -> Fields:
    """Sets the limit on output, unless the client gave a lower one in the backend's own form."""
    if limit is None:
        return body
    native_limit = body.get(section, {}).get(name)
    if isinstance(native_limit, int) and 0 < native_limit < limit:
        return body
    return merge_fields(body, {section: {name: limit}})


def _complete_tool_config(config: Fields, declared: list[Fields]) -> None:
    """Adds `strict`, which only some models take, and leaves out the default choice, which some refuse."""
    strict_names = {tool["function"]["name"] for tool in declared if tool.get("function", {}).get("strict")}
    for entry in config["tools"]:
        if "toolSpec" in entry and entry["toolSpec"]["name"] in strict_names:
            entry["toolSpec"]["strict"] = True
    if "auto" in config["toolChoice"]:
        del config["toolChoice"]


# Requests that are already in the backend's API

_NATIVE_SETTINGS = frozenset(
    (
        *LIMIT_FIELDS,
        *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"),
        *("thinking", "output_config", "reasoning", "tool_choice"),
    )
)


def adapt_native(fields: Fields, api: str, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Changes a request to `api` in place. Raises UnsupportedError if its meaning cannot be kept."""
    adaptation.drop(fields, [name for name in adaptation.refused if name in OPTIONAL_FIELDS])
    if "max_tokens" in adaptation.refused and "max_tokens" in fields:
        limits = [_decode_raw(fields.pop(name)) for name in ("max_tokens", "max_completion_tokens") if name in fields]
        fields["max_completion_tokens"] = min(limits)
    if capabilities.is_known or capabilities.api.name in ("openai", "hosted"):
        _drop_engine_fields(fields, api, adaptation)
    if capabilities.is_known and api in ("anthropic", "responses"):
        decoded = {name: _decode_raw(fields.pop(name)) for name in list(fields) if name in _NATIVE_SETTINGS}
        decoded = {name: value for name, value in decoded.items() if value is not None}
        _check_types(decoded)
        adapt = _adapt_claude_settings if api == "anthropic" else _adapt_responses_settings
        fields |= adapt(decoded, capabilities, adaptation)
    optional = (*OPTIONAL_FIELDS, "max_tokens") if api == "chat" else OPTIONAL_FIELDS
    adaptation.optional = [name for name in optional if name in fields]


def _drop_engine_fields(fields: Fields, api: str, adaptation: Adaptation) -> None:
    """Drops the hints that only self-hosted engines take, and refuses their constraints."""
    for name in list(fields):
        if name in ENGINE_CONSTRAINTS and _decode_raw(fields[name]):
            raise UnsupportedError(name, "is not supported by this model's backend")
        is_engine_field = name in ENGINE_FIELDS or name in ENGINE_CONSTRAINTS
        if is_engine_field and (api, name) != ("anthropic", "top_k"):
            adaptation.drop(fields, [name])


def _adapt_claude_settings(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    is_forced = tools.forces_a_call(fields)
    if is_forced and not capabilities.family.forced_choices:
        raise UnsupportedError("tool_choice", "cannot force a call on this model; use auto")
    limit = _pop_output_limit(fields, capabilities, adaptation)
    if limit is None:
        limit = capabilities.family.max_output_tokens
    fields["max_tokens"] = limit
    thinking = fields.get("thinking")
    has_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
    requested = _pop_reasoning_request(fields, adaptation)
    # Between tool calls, a budget may be above the limit, so only the model's kind of thinking is checked.
    keeps_budget = has_budget and capabilities.family.thinking_budget and not is_forced
    if keeps_budget:
        setting = _ReasoningSetting({"thinking": thinking}, reasons=True)
    else:
        must_be_off = is_forced and has_budget
        setting = _choose_reasoning(requested, capabilities, adaptation, limit=limit, must_be_off=must_be_off)
    _adapt_sampling(fields, capabilities, adaptation, reasons=setting.reasons)
    return merge_fields(setting.fields, fields)


def _adapt_responses_settings(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    limit = _pop_output_limit(fields, capabilities, adaptation)
    if limit is not None:
        if limit < responses.MIN_OUTPUT_TOKENS:
            raise UnsupportedError(
                "max_output_tokens", f"must be {responses.MIN_OUTPUT_TOKENS} or more for this backend"
            )
        fields["max_output_tokens"] = limit
    options = fields.get("reasoning")
    effort = options.get("effort") if isinstance(options, dict) else None
    family = capabilities.family
    if not family.efforts:
        adaptation.drop(fields, ["reasoning"])
    elif effort in ("none", "minimal") and effort not in family.efforts:
        effort = next(level for level in family.efforts if level != "none")
        fields["reasoning"]["effort"] = effort
        adaptation.note("reasoning.effort")
    reasons = family.reasons_by_default if effort is None else effort != "none"
    _adapt_sampling(fields, capabilities, adaptation, reasons=reasons)
    return fields


def _decode_raw(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


# Top-level settings

MAX_GATEWAY_STOPS = 32
MAX_STOP_LENGTH = 256
_PENALTIES = ("presence_penalty", "frequency_penalty")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_OPENAI_STREAM_OPTIONS = frozenset(("include_usage", "include_obfuscation"))
_TEMPLATE_TOKEN = re.compile(r"<\|[\w.-]+\|>|</s>|<end_of_turn>|<eos>")
_SETTING_TYPES: dict[str, Any] = {
    "temperature": Annotated[float, msgspec.Meta(ge=0)],
    "top_p": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "top_k": float,
    "presence_penalty": Annotated[float, msgspec.Meta(ge=-2, le=2)],
    "frequency_penalty": Annotated[float, msgspec.Meta(ge=-2, le=2)],
    "seed": int,
    "stop": str | Annotated[list[str], msgspec.Meta(max_length=1000)],
    "parallel_tool_calls": bool,
    **dict.fromkeys(LIMIT_FIELDS, float),
}


def _check_types(fields: Fields) -> None:
    """Refuses a setting whose value no API takes."""
    for name, kind in _SETTING_TYPES.items():
        if name in fields:
            try:
                msgspec.convert(fields[name], kind)
            except msgspec.ValidationError as error:
                raise UnsupportedError(name, f"is not valid: {error}") from None


def _keep_accepted_fields(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    """Returns the fields that the API has. Any other is dropped, unless the request cannot do without it."""
    api = capabilities.api
    accepted = {}
    for name, value in fields.items():
        if name in ("n", "best_of") and value == 1:  # some models refuse even that
            continue
        if name in api.fields or name in api.native_fields:
            accepted[name] = value
        elif name == "n":
            raise UnsupportedError(name, "above 1 is not supported by this model's backend")
        elif name in ESSENTIAL_FIELDS and (value or (name == "web_search_options" and value == {})):
            raise UnsupportedError(name, "is not supported by this model's backend")
        elif name == "modalities" and value not in (["text"], []):
            raise UnsupportedError(name, "other than text are not supported by this model's backend")
        else:
            adaptation.note(name)
    return accepted


def _pop_output_limit(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> int | None:
    """Removes the limit on output, under any of its names, and returns it within the model's range."""
    limits = {name: int(fields.pop(name)) for name in LIMIT_FIELDS if name in fields}
    if not limits:
        return None
    name = min(limits, key=limits.__getitem__)
    if limits[name] < 1 and capabilities.api.name != "anthropic":
        raise UnsupportedError(name, "must be 1 or more for this model's backend")
    model_limit = capabilities.family.max_output_tokens
    if model_limit is not None and limits[name] > model_limit:
        adaptation.note(name)
        return model_limit
    return limits[name]


def _adapt_sampling(fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, reasons: bool) -> None:
    """Drops the sampling settings that the model refuses, and brings the others into its range."""
    api, family = capabilities
    is_fixed_by_reasoning = reasons and family.sampling is SamplingSupport.WITHOUT_REASONING
    if is_fixed_by_reasoning or family.sampling is SamplingSupport.NEVER:
        adaptation.drop(fields, (*_SAMPLING_FIELDS, *_PENALTIES))
        for name in ("logprobs", "top_logprobs", "logit_bias"):
            if fields.pop(name, None):
                raise UnsupportedError(name, "is not supported by this model while it reasons")
    if not family.penalties:
        adaptation.drop(fields, _PENALTIES)
    if "top_k" in fields:
        fields["top_k"] = int(fields["top_k"])
        if fields["top_k"] < 1 or (api.name == "bedrock" and not family.top_k_path):  # vLLM's -1 means no limit
            adaptation.drop(fields, ["top_k"])
    if not family.temperature_with_top_p and "temperature" in fields and "top_p" in fields:
        only_top_p_matters = fields["temperature"] == 1 and fields["top_p"] != 1
        adaptation.drop(fields, ["temperature" if only_top_p_matters else "top_p"])
    max_temperature = min(api.max_temperature, family.max_temperature)
    if fields.get("temperature", 0) > max_temperature:
        fields["temperature"] = max_temperature
        adaptation.note("temperature")
    if api.name == "gemini" and not -(2**31) <= fields.get("seed", 0) < 2**31:
        fields["seed"] %= 2**31
        adaptation.note("seed")


def _adapt_stops(fields: Fields, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Sends the stop sequences that the model takes, and leaves the others for the gateway to apply."""
    if "stop" not in fields:
        return
    api, family = capabilities
    stops = [fields["stop"]] if isinstance(fields["stop"], str) else fields["stop"]
    max_sent = api.max_stop_sequences if family.stop_sequences and "stop" not in adaptation.refused else 0
    sent: list[str] = []
    for stop in filter(None, dict.fromkeys(stops)):
        if len(sent) < max_sent and (api.blank_stop_sequences or stop.strip()):
            sent.append(stop)
        elif not _TEMPLATE_TOKEN.fullmatch(stop):  # another model never writes a chat template's tokens
            adaptation.stop_sequences.append(stop)
    if len(adaptation.stop_sequences) > MAX_GATEWAY_STOPS or any(
        len(stop) > MAX_STOP_LENGTH for stop in adaptation.stop_sequences
    ):
        limits = f"{MAX_GATEWAY_STOPS} sequences of {MAX_STOP_LENGTH} characters"
        raise UnsupportedError("stop", f"may hold {limits} beyond those that this model takes")
    if sent != stops:
        adaptation.note("stop")
        fields["stop"] = sent
    if not sent:
        del fields["stop"]


def _openai_stream_options(options: Fields, adaptation: Adaptation) -> Fields:
    """Returns the options that OpenAI has. vLLM has more."""
    for name in options.keys() - _OPENAI_STREAM_OPTIONS:
        adaptation.note(f"stream_options.{name}")
    return {name: value for name, value in options.items() if name in _OPENAI_STREAM_OPTIONS}


# Reasoning

_THINKING_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 24_576}
_MIN_CLAUDE_BUDGET = 1024


def _pop_reasoning_request(fields: Fields, adaptation: Adaptation) -> _ReasoningRequest | None:
    """Removes every field that is about reasoning. The first that states an effort counts."""
    candidates = []
    if "thinking" in fields:
        candidates.append(_parse_thinking(expect(fields.pop("thinking"), dict, "thinking")))
    if "reasoning_effort" in fields:
        effort = _check_effort(fields.pop("reasoning_effort"), "reasoning_effort")
        candidates.append(_ReasoningRequest("reasoning_effort", effort))
    options = fields.get("reasoning")
    if isinstance(options, dict) and options.get("effort"):
        effort = _check_effort(fields.pop("reasoning")["effort"], "reasoning.effort")
        candidates.append(_ReasoningRequest("reasoning", effort))
    template = fields.get("chat_template_kwargs")
    if isinstance(template, dict):  # it stays here, and a later step notes it as dropped
        switch = template.get("enable_thinking", template.get("thinking"))
        if isinstance(switch, bool):
            candidates.append(_ReasoningRequest("chat_template_kwargs", "medium" if switch else "none"))
    for ignored in candidates[1:]:
        adaptation.note(ignored.field)
    return candidates[0] if candidates else None


def _choose_reasoning(
    requested: _ReasoningRequest | None,
    capabilities: Capabilities,
    adaptation: Adaptation,
    *,
    limit: int | None,
    must_be_off: bool,
) -> _ReasoningSetting:
    """Returns the model's nearest setting. Reasoning `must_be_off` where the rest of the request rules it out."""
    api, family = capabilities
    if api.name == "openai" and not capabilities.is_known and requested and requested.field == "reasoning_effort":
        return _ReasoningSetting({"reasoning_effort": requested.effort}, reasons=False)
    if api.name == "bedrock" and not capabilities.is_known and requested and requested.thinking:
        return _ReasoningSetting({"thinking": requested.thinking}, requested.effort != "none")
    if family.reasoning is ReasoningStyle.NONE:
        if requested:
            adaptation.note(requested.field)
        return _ReasoningSetting({}, reasons=False)
    would_reason = requested.effort != "none" if requested else family.reasons_by_default
    if must_be_off and would_reason and "none" in family.efforts:
        adaptation.note(requested.field if requested else "reasoning_effort")
        return _build_reasoning_setting(family, "none", limit)
    if requested is None:
        return _ReasoningSetting({}, family.reasons_by_default)
    if requested.thinking and _takes_thinking(capabilities, requested.thinking, limit):
        return _ReasoningSetting({"thinking": requested.thinking}, would_reason)
    effort = min(family.efforts, key=lambda level: _effort_distance(level, requested.effort))
    setting = _build_reasoning_setting(family, effort, limit)
    if effort != requested.effort or requested.thinking or setting.reasons != would_reason:
        adaptation.note(requested.field)
    return setting


def _takes_thinking(capabilities: Capabilities, thinking: Fields, limit: int | None) -> bool:
    """Returns whether the model takes Anthropic's `thinking` field as it is."""
    family = capabilities.family
    if family.reasoning not in _CLAUDE_STYLES:
        return False
    kind = thinking.get("type")
    if kind == "disabled":
        return "none" in family.efforts
    if kind == "enabled":
        budget = thinking.get("budget_tokens")
        fits = isinstance(budget, int) and budget >= _MIN_CLAUDE_BUDGET and (limit is None or budget < limit)
        return family.thinking_budget and fits
    return family.reasoning is ReasoningStyle.CLAUDE_ADAPTIVE or not capabilities.is_known


def _parse_thinking(thinking: Fields) -> _ReasoningRequest:
    if thinking.get("type") in ("disabled", "between_tools"):
        return _ReasoningRequest("thinking", "none", thinking)
    budget = thinking.get("budget_tokens")
    if not isinstance(budget, int):
        return _ReasoningRequest("thinking", "medium", thinking)
    effort = next((level for level in ("low", "medium") if budget <= _THINKING_BUDGETS[level]), "high")
    return _ReasoningRequest("thinking", effort, thinking)


def _check_effort(effort: Any, field: str) -> str:
    if effort not in EFFORTS:
        raise UnsupportedError(field, f"must be one of {', '.join(EFFORTS)}")
    return str(effort)


def _effort_distance(level: str, target: str) -> tuple[int, int]:
    """Ranks a level by nearness. A tie goes to the higher level, so that some reasoning never becomes none."""
    return abs(EFFORTS.index(level) - EFFORTS.index(target)), -EFFORTS.index(level)


def _build_reasoning_setting(family: ModelFamily, effort: str, limit: int | None) -> _ReasoningSetting:
    reasons = effort != "none"
    match family.reasoning:
        case ReasoningStyle.OPENAI_EFFORT:
            return _ReasoningSetting({"reasoning_effort": effort}, reasons)
        case ReasoningStyle.GEMINI_BUDGET:
            return _ReasoningSetting(
                {"generationConfig": {"thinkingConfig": {"thinkingBudget": _THINKING_BUDGETS[effort]}}}, reasons
            )
        case ReasoningStyle.GEMINI_LEVEL:
            return _ReasoningSetting(
                {"generationConfig": {"thinkingConfig": {"thinkingLevel": effort.upper()}}}, reasons
            )
        case ReasoningStyle.NOVA_EFFORT if reasons:
            return _ReasoningSetting({"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}, reasons)
        case ReasoningStyle.CLAUDE_ADAPTIVE if reasons:
            return _ReasoningSetting({"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}, reasons)
        case ReasoningStyle.CLAUDE_BUDGET if reasons and limit and limit > _MIN_CLAUDE_BUDGET:
            budget = max(_MIN_CLAUDE_BUDGET, min(_THINKING_BUDGETS[effort], limit // 2))  # the answer needs room too
            return _ReasoningSetting({"thinking": {"type": "enabled", "budget_tokens": budget}}, reasons)
        case ReasoningStyle.CLAUDE_ADAPTIVE if family.reasons_by_default:
            return _ReasoningSetting({"thinking": {"type": "disabled"}}, reasons=False)
    return _ReasoningSetting({}, reasons=False)


# The short calls that an assistant's stages make

REASONING_ALLOWANCE_TOKENS = 2048


def always_reasons(capabilities: Capabilities) -> bool:
    """Returns whether the model may reason whatever its settings, and so use up a short limit before it answers."""
    if not capabilities.is_known:
        return capabilities.api.name in ("openai", "gemini")
    return capabilities.family.reasons_by_default and "none" not in capabilities.family.efforts


def adapt_stage_call(fields: Fields, capabilities: Capabilities) -> Fields:
    """Returns the call with as little reasoning as the model allows, and without what it may refuse."""
    api, family = capabilities
    adapted = dict(fields)
    if family.reasons_by_default:
        adapted["reasoning_effort"] = "none"
    if api.name == "openai" and not capabilities.is_known:
        adapted.pop("temperature", None)
    can_use_a_tool = api.name != "openai" and family.tools and family.forced_choices
    if not (family.structured_output or can_use_a_tool):  # a stage also asks for its format in words
        adapted.pop("response_format", None)
    return adapted
