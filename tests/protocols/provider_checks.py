"""Checks a request's body as its provider would: by the SDK's own types, and by the rules that those cannot state.

The rules are written out here apart from the capability table, so that a wrong row there fails a test.
"""

import base64
import functools
import json
import re
from itertools import pairwise

import anthropic
import botocore.session
import botocore.validate
import openai
import pydantic
from google import genai

SAMPLING = ("temperature", "top_p", "top_k")
NAME = r"[a-zA-Z0-9_-]{1,64}"


@functools.cache
def _adapter(shape):
    return pydantic.TypeAdapter(shape)


def _drained(value):
    """Reads every iterable in a value, since pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {name: _drained(inner) for name, inner in value.items()}
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return value
    return [_drained(inner) for inner in value]


def _assert_fits(shape, body):
    """Checks a body against an SDK's type. pydantic drops unknown keys, so one makes the result differ."""
    assert _drained(_adapter(shape).validate_python(body)) == body


def _nodes(schema):
    """Yields a JSON schema and every schema inside it."""
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs"):
            for inner in schema.get(keyword, {}).values():
                yield from _nodes(inner)
        for inner in (schema.get("items"), *schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from _nodes(inner)


def _check_tool_schema(schema):
    assert schema["type"] == "object"
    assert schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$schema"))


def _check_claude_grammar(schema):
    for node in _nodes(schema):
        assert node.keys().isdisjoint(("minimum", "exclusiveMaximum", "minLength", "uniqueItems", "oneOf"))
        assert node.get("minItems", 0) <= 1
        assert node.get("format") != "phone"
        assert node.get("type") != "object" or node["additionalProperties"] is False
    assert "$ref" not in json.dumps(schema.get("$defs"))


def _check_turns(roles):
    assert roles[0] == "user"
    assert all(before != after for before, after in pairwise(roles))


def _check_pairs(calls_by_turn, results_by_turn):
    """Checks that each turn's tool calls are answered in the next turn, and that nothing else is."""
    assert [[], *calls_by_turn] == [*results_by_turn, []]


def _check_marks(marks):
    """Checks the number of cache breakpoints, and that the longer-lived come first."""
    assert len(marks) <= 4
    hours = [mark.get("ttl") == "1h" for mark in marks]
    assert hours == sorted(hours, reverse=True)


def _check_claude_settings(model, settings, *, limit, is_forced, is_prefilled):
    kind = settings.get("thinking", {}).get("type")
    thinks = kind in ("enabled", "adaptive")
    assert 1 <= limit <= (64_000 if "4-5" in model else 128_000)
    assert 0 <= settings.get("temperature", 0) <= 1
    assert settings.get("top_k", 1) >= 1
    assert not {"temperature", "top_p"} <= settings.keys()
    assert not (thinks and (is_forced or is_prefilled))
    if thinks or "opus-5" in model:
        assert settings.keys().isdisjoint(SAMPLING)
    if kind == "enabled":
        assert 1024 <= settings["thinking"]["budget_tokens"] < limit
    if "4-5" in model:
        assert kind != "adaptive"
    if "4-6" in model or "opus-5" in model:
        assert not is_prefilled
    if "opus-5-5" in model:
        assert kind in (None, "adaptive")
        assert not is_forced


def check_anthropic(body, model):
    """Checks a body for Anthropic's Messages API."""
    # The SDK's types are those of the newest models, which have no sampling settings.
    typed = {name: value for name, value in body.items() if name not in SAMPLING}
    _assert_fits(anthropic.types.message_create_params.MessageCreateParamsNonStreaming, typed)
    turns = [message["content"] for message in body["messages"]]
    blocks = [*body.get("system", ()), *(block for turn in turns for block in turn)]
    _check_turns([message["role"] for message in body["messages"]])
    assert all(turns)
    inner = [part for block in blocks for part in block.get("content", ())]
    assert all(block["text"].strip() for block in (*blocks, *inner) if block["type"] == "text")
    calls = [[block["id"] for block in turn if block["type"] == "tool_use"] for turn in turns]
    results = [[block["tool_use_id"] for block in turn if block["type"] == "tool_result"] for turn in turns]
    _check_pairs(calls, results)
    for turn, answered in zip(turns, results, strict=True):
        assert all(block["type"] == "tool_result" for block in turn[: len(answered)])
    ids = [call_id for turn in calls for call_id in turn]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) for call_id in ids)
    tools = body.get("tools", [])
    assert tools or not (ids or "tool_choice" in body)
    names = [tool["name"] for tool in tools]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(NAME, holder["name"]) for holder in (*tools, *blocks) if "name" in holder)
    choice = body.get("tool_choice", {})
    assert "name" not in choice or choice["name"] in names
    for tool in tools:
        _check_tool_schema(tool["input_schema"])
        if tool.get("strict"):
            _check_claude_grammar(tool["input_schema"])
    _check_claude_grammar(body.get("output_config", {}).get("format", {}).get("schema", {}))
    _check_marks([holder["cache_control"] for holder in (*tools, *blocks, *inner) if "cache_control" in holder])
    assert all(stop.strip() for stop in body.get("stop_sequences", ()))
    for block in (*blocks, *inner):
        if block.get("source", {}).get("media_type") == "image/jpeg":
            assert base64.b64decode(block["source"]["data"]).startswith(b"\xff\xd8")
    is_prefilled = body["messages"][-1]["role"] == "assistant"
    assert not is_prefilled or turns[-1][-1]["text"] == turns[-1][-1]["text"].rstrip()
    is_forced = choice.get("type") in ("any", "tool")
    _check_claude_settings(model, body, limit=body["max_tokens"], is_forced=is_forced, is_prefilled=is_prefilled)


def check_gemini(body, model):
    """Checks a body for Gemini's generateContent."""
    for content in (*body["contents"], body.get("systemInstruction", {})):
        genai.types.Content.model_validate_json(json.dumps(content))
    config = body.get("generationConfig", {})
    genai.types.GenerationConfig.model_validate(config)
    rest = {name: value for name, value in body.items() if name not in ("contents", "generationConfig")}
    assert rest.keys() <= {"systemInstruction", "tools", "toolConfig"}
    genai.types.GenerateContentConfig.model_validate(rest)
    turns = [content["parts"] for content in body["contents"]]
    _check_turns([content["role"] for content in body["contents"]])
    assert all(turns)
    assert all(part.get("text", "x").strip() for turn in turns for part in turn)
    calls = [[part["functionCall"]["name"] for part in turn if "functionCall" in part] for turn in turns]
    results = [[part["functionResponse"]["name"] for part in turn if "functionResponse" in part] for turn in turns]
    _check_pairs(calls, results)
    declared = [function for tool in body.get("tools", ()) for function in tool["functionDeclarations"]]
    names = [function["name"] for function in declared]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", name) for turn in (names, *calls) for name in turn)
    assert declared or "toolConfig" not in body
    for function in declared:
        _check_tool_schema(function["parametersJsonSchema"])
    for node in _nodes(config.get("responseJsonSchema")):
        assert node.keys().isdisjoint(("$schema", "const", "pattern", "minLength", "exclusiveMaximum", "uniqueItems"))
    assert len(config.get("stopSequences", ())) <= 5
    assert all(config.get("stopSequences", ()))
    assert 1 <= config.get("maxOutputTokens", 1) <= 65_536
    assert config.get("temperature", 0) <= 2
    assert config.get("seed", 0) < 2**31
    assert "presencePenalty" not in config
    thinking = config.get("thinkingConfig", {})
    if "2.5" in model:
        assert "thinkingLevel" not in thinking
        assert not (declared and "responseMimeType" in config)
        assert "pro" not in model or thinking.get("thinkingBudget") != 0
    else:
        assert thinking.get("thinkingLevel", "LOW") in ("LOW", "MEDIUM", "HIGH")
        assert all("thoughtSignature" in part for turn in turns for part in turn if "functionCall" in part)


@functools.cache
def _converse_shape():
    return botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def _check_constraints(value, shape):
    """Checks the patterns, maxima and enumerations of botocore's model, which its validator leaves to the server."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, inner in value.items():
            _check_constraints(inner, shape.members[name])
    elif shape.type_name == "list":
        for inner in value:
            _check_constraints(inner, shape.member)
    rules = shape.metadata
    assert "pattern" not in rules or re.fullmatch(rules["pattern"], value)
    assert "enum" not in rules or value in rules["enum"]
    assert "max" not in rules or (len(value) if isinstance(value, str | list) else value) <= rules["max"]


def check_bedrock(body, model):
    """Checks a body for Bedrock's Converse."""
    assert not botocore.validate.ParamValidator().validate(body | {"modelId": "m"}, _converse_shape()).generate_report()
    _check_constraints(body, _converse_shape())
    turns = [message["content"] for message in body["messages"]]
    blocks = [*body.get("system", ()), *(block for turn in turns for block in turn)]
    _check_turns([message["role"] for message in body["messages"]])
    assert all(turn and "cachePoint" not in turn[0] for turn in turns)
    inner = [block["toolResult"]["content"] for block in blocks if "toolResult" in block]
    assert all(inner)
    assert all(block.get("text", "x").strip() for content in (blocks, *inner) for block in content)
    calls = [[block["toolUse"]["toolUseId"] for block in turn if "toolUse" in block] for turn in turns]
    results = [[block["toolResult"]["toolUseId"] for block in turn if "toolResult" in block] for turn in turns]
    _check_pairs(calls, results)
    ids = [call_id for turn in calls for call_id in turn]
    assert len(set(ids)) == len(ids)
    assert "toolConfig" in body or not ids
    assert all(isinstance(block["toolUse"]["input"], dict) for block in blocks if "toolUse" in block)
    documents = [block["document"]["name"] for block in blocks if "document" in block]
    assert len(set(documents)) == len(documents)
    assert all(re.fullmatch(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*", name) for name in documents)
    for turn in turns:
        assert any("text" in block for block in turn) or not any("document" in block for block in turn)
    tools = body.get("toolConfig", {}).get("tools", [])
    specifications = [tool["toolSpec"] for tool in tools if "toolSpec" in tool]
    for specification in specifications:
        _check_tool_schema(specification["inputSchema"]["json"])
    marks = [holder["cachePoint"] for holder in (*tools, *blocks) if "cachePoint" in holder]
    _check_marks(marks)
    config = body.get("inferenceConfig", {})
    choice = body.get("toolConfig", {}).get("toolChoice", {})
    if "claude" in model:
        sampling = {
            name: config[key] for name, key in (("temperature", "temperature"), ("top_p", "topP")) if key in config
        }
        settings = body.get("additionalModelRequestFields", {}) | sampling
        is_prefilled = body["messages"][-1]["role"] == "assistant"
        _check_claude_settings(
            model, settings, limit=config["maxTokens"], is_forced=bool(choice), is_prefilled=is_prefilled
        )
        return
    assert config.get("maxTokens", 1) <= 10_000
    assert "outputConfig" not in body
    assert not any("strict" in specification for specification in specifications)
    if "nova" in model:
        assert len(tools) == len(specifications)
        assert not any("ttl" in mark for mark in marks)
        assert body.get("additionalModelRequestFields", {}).keys() <= {"inferenceConfig"}
        return
    assert not marks
    assert "additionalModelRequestFields" not in body
    assert "tool" not in choice
    assert body["messages"][-1]["role"] == "user"
    assert all(len(answered) in (0, len(turn)) for turn, answered in zip(turns, results, strict=True))
    assert "llama" not in model or not (choice or "stopSequences" in config)


def check_openai(body, model):
    """Checks a body for OpenAI's chat completions."""
    _assert_fits(openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming, body)
    assert "max_tokens" not in body
    assert body.get("n") != 1
    assert body.get("temperature", 0) <= 2
    assert len(body.get("stop", [])) <= 4 or isinstance(body["stop"], str)
    assert body.get("tools") != []
    assert "tools" in body or body.keys().isdisjoint(("tool_choice", "parallel_tool_calls"))
    waiting = []
    for message in body["messages"]:
        assert message["content"] != []
        assert message["content"] is not None or message["tool_calls"]
        assert " " not in message.get("name", "")
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        assert message.get("tool_calls") != []
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        assert all(1 <= len(call_id) <= 40 for call_id in waiting)
        assert all(re.fullmatch(NAME, call["function"]["name"]) for call in message.get("tool_calls", ()))
    assert not waiting
    response_format = body.get("response_format", {})
    if response_format.get("type") == "json_object":
        assert "json" in json.dumps(body["messages"]).lower()
    described = [tool["function"] for tool in body.get("tools", ())]
    if "json_schema" in response_format:
        described.append(response_format["json_schema"])
    for holder in described:
        assert re.fullmatch(NAME, holder["name"])
        schema = holder.get("parameters") or holder["schema"]
        _check_tool_schema(schema)
        for node in _nodes(schema):
            assert node.get("type") != "array" or "items" in node
            if holder.get("strict") and node.get("type") == "object":
                assert node["additionalProperties"] is False
                assert set(node.get("required", ())) == node.get("properties", {}).keys()
    effort = body.get("reasoning_effort")
    assert body.get("max_completion_tokens", 1) <= (16_384 if model == "gpt-4o" else 128_000)
    if model == "gpt-4o":
        assert effort is None
        return
    assert "stop" not in body
    if effort != "none":
        assert body.keys().isdisjoint(("temperature", "top_p", "presence_penalty", "logprobs"))
    if model == "gpt-5":
        assert effort in (None, "minimal", "low", "medium", "high")
    else:
        assert effort != "minimal"
        assert effort == "none" or "tools" not in body
