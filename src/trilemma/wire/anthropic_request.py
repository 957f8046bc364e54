"""Builds a request to Anthropic's messages API."""

from typing import Any

from trilemma.errors import InputError
from trilemma.wire import ask as asks
from trilemma.wire.ask import Ask, Fields

_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_MAX_TITLE_LENGTH = 500


def fields_of(ask: Ask, stream: bool) -> Fields:
    fields: Fields = {"stream": stream} | ask.fields
    fields |= asks.take_renamed(fields, {"stop": "stop_sequences"})
    if "tools" in fields:
        fields["tools"] = list(map(_tool, fields["tools"]))
    if isinstance(choice := fields.get("tool_choice"), str):
        fields["tool_choice"] = {"type": _CHOICES.get(choice, choice)}
    elif function := asks.function_of(choice):
        fields["tool_choice"] = {"type": "tool", "name": function["name"]}
    if (wanted := asks.take_format(fields)) is not None:
        if "schema" not in wanted:
            raise InputError("Anthropic's API needs a schema for structured output; use json_schema")
        fields = asks.merged(fields, {"output_config": {"format": {"type": "json_schema", "schema": wanted["schema"]}}})
    system, others = asks.split_system(ask.messages)
    if system:
        fields["system"] = system
    if others:
        fields["messages"] = asks.joined_by_role(list(map(_message, others)), "content")
        if ask.shared_characters:
            _mark_prefix(fields["messages"][0]["content"], ask.shared_characters)
    return fields


def _mark_prefix(blocks: list[Fields], length: int) -> None:
    """This API caches only up to a marked block."""
    text = blocks[0]["text"]
    marked = {"type": "text", "text": text[:length], "cache_control": {"type": "ephemeral"}}
    if text[length:].strip():
        blocks.insert(1, blocks[0] | {"text": text[length:]})
    blocks[0] = marked


def _tool(tool: Any) -> Any:
    if (function := asks.function_of(tool)) is None:
        return tool
    adapted = asks.described(function) | {"input_schema": function.get("parameters") or {"type": "object"}}
    if function.get("strict"):
        adapted["strict"] = True
    return adapted | _cache_mark(tool)


def _message(message: Fields) -> Fields:
    blocks = list(map(_block, asks.parts_of(message)))
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": blocks}
        return {"role": "user", "content": [result | _cache_mark(message)]}
    for call, given in zip(asks.calls_of(message), message.get("tool_calls") or (), strict=True):
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} | _cache_mark(given)
        )
    return {"role": message["role"], "content": blocks}


def _block(part: Fields) -> Fields:
    if file := asks.file_of(part):
        source = {"type": "base64", "media_type": file.media_type, "data": file.data}
        title = {"title": file.name[:_MAX_TITLE_LENGTH]} if file.name else {}
        return {"type": "document", "source": source} | title | _cache_mark(part)
    if (image := asks.image_of(part)) is None:
        return part
    inline = {"type": "base64", "media_type": image.media_type, "data": image.data}
    return {"type": "image", "source": inline if image.data else {"type": "url", "url": image.url}} | _cache_mark(part)


def _cache_mark(holder: Fields) -> Fields:
    return {"cache_control": holder["cache_control"]} if "cache_control" in holder else {}
