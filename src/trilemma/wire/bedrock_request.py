"""Builds a request to Amazon Bedrock's Converse API."""

import json
import re
from typing import Any

from trilemma.wire import ask as asks
from trilemma.wire.ask import Ask, Fields

_SAMPLING = {"temperature": "temperature", "top_p": "topP", "stop": "stopSequences"}
_CHOICES = {"auto": "auto", "required": "any"}
_CACHING_MODELS = re.compile(
    r"amazon\.nova-|anthropic\.claude-(?!v\d|instant|3-(opus|sonnet|haiku)|3-5-sonnet-20240620)"
)


def fields_of(ask: Ask, stream: bool) -> Fields:
    fields = dict(ask.fields)
    config = asks.take_renamed(fields, _SAMPLING)
    if "top_k" in fields:
        fields = asks.merged(fields, {"top_k": None, "additionalModelRequestFields": {"top_k": fields["top_k"]}})
    tools, choice = fields.pop("tools", None), fields.pop("tool_choice", "auto")
    if tools and choice != "none":
        named = asks.function_of(choice)
        chosen = {"tool": {"name": named["name"]}} if named else {_CHOICES[choice]: {}}
        fields["toolConfig"] = {"tools": list(map(_tool, tools)), "toolChoice": chosen}
    if (wanted := asks.take_format(fields)) is not None:
        schema = asks.described(wanted) | {"schema": json.dumps(wanted.get("schema", {"type": "object"}))}
        fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
    system, others = asks.split_system(ask.messages)
    if system:
        fields["system"] = list(map(_block, system))
    if others:
        fields["messages"] = asks.joined_by_role(list(map(_message, others)), "content")
    return asks.merged(fields, {"inferenceConfig": config})


def mark_prefix(body: Fields, ask: Ask, model: str) -> None:
    """Bedrock caches only up to a cache point, and refuses one for a model that has no cache."""
    if not ask.shared_characters or not _CACHING_MODELS.search(model):
        return
    blocks = body["messages"][0]["content"]
    text = blocks[0]["text"]
    marked: list[Fields] = [{"text": text[: ask.shared_characters]}, {"cachePoint": {"type": "default"}}]
    if (rest := text[ask.shared_characters :]).strip():
        marked.append({"text": rest})
    blocks[:1] = marked


def _tool(tool: Any) -> Any:
    if (function := asks.function_of(tool)) is None:
        return tool
    schema = {"json": function.get("parameters") or {"type": "object"}}
    return {"toolSpec": asks.described(function) | {"inputSchema": schema}}


def _message(message: Fields) -> Fields:
    blocks = list(map(_block, asks.parts_of(message)))
    if message["role"] == "tool":
        return {"role": "user", "content": [{"toolResult": {"toolUseId": message["tool_call_id"], "content": blocks}}]}
    calls = [{"toolUse": {"toolUseId": c.id, "name": c.name, "input": c.arguments}} for c in asks.calls_of(message)]
    return {"role": message["role"], "content": blocks + calls}


def _block(part: Fields) -> Fields:
    if (image := asks.image_of(part)) is None:
        return part if (text := asks.plain_text(part)) is None else {"text": text}
    source = {"bytes": image.inline("Bedrock")}
    return {"image": {"format": (image.media_type or "").partition("/")[2], "source": source}}
