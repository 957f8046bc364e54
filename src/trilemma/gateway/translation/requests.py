"""Adapts a chat request to a hosted API, step by step, and has `wire` write it in that API's form."""

from trilemma.gateway.translation import content, formats, history, parameters, reasoning, table, tools
from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError
from trilemma.gateway.translation.cache_marks import place_cache_marks
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.rules import Reasoning
from trilemma.wire import anthropic_request, bedrock_request, gemini_request
from trilemma.wire.apis import nested
from trilemma.wire.ask import Ask, Fields, merged

UNKNOWN_MODEL_OUTPUT = 8192  # Anthropic's API needs a limit, and a chat request may have none
_ROUTING_FIELDS = ("model", "stream", "stream_options")
_NEEDS_THE_BACKENDS_REPLY = ("n", "logprobs", "audio", "functions", "web_search_options", "data_sources")


def adapted_chat(
    request: Fields, capabilities: Capabilities, model: str, adaptation: Adaptation, *, stream: bool
) -> Fields:
    """Returns the backend's body. Raises UnsupportedError if the request's meaning cannot be kept."""
    try:
        return _adapted_chat(request, capabilities, model, adaptation, stream=stream)
    except UnsupportedError as error:
        if error.field == "response_format" and request.get("response_format") is None:
            engine_field = next(name for name in formats.ENGINE_SCHEMA_FIELDS if request.get(name))
            raise UnsupportedError(engine_field, error.reason) from None
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UnsupportedError("messages", "or another field is not in the form of OpenAI's chat API") from None


def _adapted_chat(
    request: Fields, capabilities: Capabilities, model: str, adaptation: Adaptation, *, stream: bool
) -> Fields:
    fields = {name: value for name, value in request.items() if value is not None and name not in _ROUTING_FIELDS}
    parameters.check_types(fields)
    tools.limit_parallel_calls(fields, capabilities, adaptation)
    parameters.drop(fields, [name for name in adaptation.refused if name in table.OPTIONAL_FIELDS], adaptation)
    limit = parameters.take_output_limit(fields, capabilities, adaptation)
    if limit is None:
        limit = _default_limit(capabilities)
    wish = reasoning.take_wish(fields, adaptation)
    formats.take_engine_schema(fields)
    continues = fields.pop("continue_final_message", False)
    if continues and capabilities.api.name == "openai":
        raise UnsupportedError("continue_final_message", "is not supported by this model's backend")
    fields = parameters.keep_accepted(fields, capabilities, adaptation)

    messages = _adapted_conversation(fields, capabilities, adaptation, stream=stream)
    must_be_off = _rules_out_reasoning(fields, messages, capabilities)
    setting = reasoning.setting_for(wish, capabilities, adaptation, limit=limit, must_be_off=must_be_off)
    if setting.reasons and "tools" in fields and not capabilities.family.tools_with_reasoning:
        raise UnsupportedError("tools", "are supported by this model only at /v1/responses")
    parameters.adapt_sampling(fields, capabilities, adaptation, reasons=setting.reasons)
    parameters.adapt_stops(fields, capabilities, adaptation)
    adaptation.optional = [
        name for name in (*table.OPTIONAL_FIELDS, "stop") if name in fields or name in setting.fields
    ]

    match capabilities.api.name:
        case "anthropic":
            return _for_anthropic(fields, messages, setting, stream=stream) | {"model": model, "max_tokens": limit}
        case "gemini":
            return _for_gemini(fields, messages, setting, limit, model)
        case "bedrock":
            return _for_bedrock(fields, messages, setting, limit, capabilities)
    routing = {name: request[name] for name in _ROUTING_FIELDS if request.get(name) is not None}
    return _for_openai(routing | fields | setting.fields, messages, limit, adaptation)


def _default_limit(capabilities: Capabilities) -> int | None:
    """Returns the model's own maximum where the API needs a limit, or has a lower default."""
    api, family = capabilities
    if api.name == "anthropic":
        return family.max_output_tokens or UNKNOWN_MODEL_OUTPUT
    return family.max_output_tokens if api.name == "bedrock" and family.needs_limit_on_bedrock else None


def _adapted_conversation(
    fields: Fields, capabilities: Capabilities, adaptation: Adaptation, *, stream: bool
) -> list[Fields]:
    """Adapts the tools and the format in `fields`, and takes out and returns the messages."""
    api = capabilities.api
    messages = content.adapted_messages(fields.pop("messages", None), capabilities, adaptation)
    messages = history.paired_with_results(messages, capabilities, adaptation)
    tools.adapt_tools(fields, capabilities, adaptation, stream=stream)
    has_own_tools = "tools" in fields or "toolConfig" in fields
    formats.adapt_format(fields, messages, capabilities, adaptation, stream=stream)
    if history.has_tool_calls(messages):
        if not has_own_tools and (api.name == "bedrock" or adaptation.answer_tool):
            messages = history.with_tools_as_text(messages, adaptation)
        tools.rename_calls(messages, capabilities, adaptation)
        if api.name == "anthropic" and "tools" not in fields:
            tools.declare_called_tools(fields, messages)
    if api.name != "openai":
        messages = history.in_turns(messages, capabilities, adaptation)
    place_cache_marks(fields, messages, capabilities, adaptation)
    return messages


def _rules_out_reasoning(fields: Fields, messages: list[Fields], capabilities: Capabilities) -> bool:
    family = capabilities.family
    if family.reasoning not in (Reasoning.CLAUDE_BUDGET, Reasoning.CLAUDE_ADAPTIVE):
        return "tools" in fields and not family.tools_with_reasoning
    if tools.forces_a_call(fields) or messages[-1]["role"] == "assistant":
        return True
    if family.reasoning is Reasoning.CLAUDE_ADAPTIVE:
        return False
    # With a budget, a turn that called tools must come back with its signed thinking, which chat has no place for.
    last_turn = next((message for message in reversed(messages) if message["role"] == "assistant"), {})
    return "tool_calls" in last_turn and all(part.get("type") == "text" for part in last_turn["content"])


def _for_openai(fields: Fields, messages: list[Fields], limit: int | None, adaptation: Adaptation) -> Fields:
    body: Fields = fields | {"messages": list(map(content.in_openai_form, messages))}
    if limit is not None:  # older versions of Azure's API have only the older name
        name = "max_tokens" if "max_completion_tokens" in adaptation.refused else "max_completion_tokens"
        body[name] = limit
        adaptation.optional = [*adaptation.optional, "max_completion_tokens"]
    options = body.pop("stream_options", None)
    if options and body.get("stream"):
        body["stream_options"] = parameters.openai_stream_options(options, adaptation)
    if adaptation.rewrites_reply:
        _check_reply_can_be_rewritten(body, adaptation)
    return body


def _check_reply_can_be_rewritten(body: Fields, adaptation: Adaptation) -> None:
    """A reply that the gateway writes anew has one choice, of text and function calls."""
    cause = "stop sequences" if adaptation.stops else "names of tools"
    for name in _NEEDS_THE_BACKENDS_REPLY:
        if body.get(name):
            raise UnsupportedError(name, f"cannot be used with {cause} that this model does not take")
    if any("function" not in tool for tool in body.get("tools", ())):
        raise UnsupportedError("tools", f"of type custom cannot be used with {cause} that this model does not take")


def _for_anthropic(fields: Fields, messages: list[Fields], setting: reasoning.Setting, *, stream: bool) -> Fields:
    is_parallel = fields.pop("parallel_tool_calls", True)
    body = anthropic_request.fields_of(Ask(messages, 0, fields), stream)
    if not is_parallel and "tools" in body and body.get("tool_choice") != {"type": "none"}:
        body["tool_choice"] = body.get("tool_choice", {"type": "auto"}) | {"disable_parallel_tool_use": True}
    return merged(setting.fields, body)


def _for_gemini(
    fields: Fields, messages: list[Fields], setting: reasoning.Setting, limit: int | None, model: str
) -> Fields:
    config = fields.get("generationConfig", {})
    if config.get("candidateCount", config.get("candidate_count", 1)) != 1:
        raise UnsupportedError("generationConfig.candidateCount", "above 1 is not supported")
    ask = Ask(messages, 0, fields)
    body = gemini_request.fields_of(ask, stream=False)
    gemini_request.sign_calls(body, ask, model)
    if "thinkingConfig" not in config:
        body = merged(body, setting.fields)
    return _with_limit(body, "generationConfig", "maxOutputTokens", limit)


def _for_bedrock(
    fields: Fields, messages: list[Fields], setting: reasoning.Setting, limit: int | None, capabilities: Capabilities
) -> Fields:
    model_fields = setting.fields
    if "top_k" in fields and capabilities.family.top_k_path:
        model_fields = merged(model_fields, nested(capabilities.family.top_k_path, fields.pop("top_k")))
    body = bedrock_request.fields_of(Ask(messages, 0, fields), stream=False)
    if "tools" in fields:
        _complete_tool_config(body["toolConfig"], fields["tools"])
    if model_fields:
        body = merged({"additionalModelRequestFields": model_fields}, body)
    return _with_limit(body, "inferenceConfig", "maxTokens", limit)


def _with_limit(body: Fields, section: str, name: str, limit: int | None) -> Fields:
    """Sets the limit on output, unless the client gave a lower one in the backend's own form."""
    if limit is None:
        return body
    given = body.get(section, {}).get(name)
    if isinstance(given, int) and 0 < given < limit:
        return body
    return merged(body, {section: {name: limit}})


def _complete_tool_config(config: Fields, declared: list[Fields]) -> None:
    """Adds `strict`, which only some models take, and leaves out the default choice, which some refuse."""
    strict_names = {tool["function"]["name"] for tool in declared if tool.get("function", {}).get("strict")}
    for entry in config["tools"]:
        if "toolSpec" in entry and entry["toolSpec"]["name"] in strict_names:
            entry["toolSpec"]["strict"] = True
    if "auto" in config["toolChoice"]:
        del config["toolChoice"]
