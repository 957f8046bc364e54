"""Builds a request to Amazon Bedrock's Converse API."""

import json
import re
from typing import Any

from trilemma.wire import ask as asks
from trilemma.wire.ask import Ask, Fields

_SAMPLING = {"temperature": "temperature", "top_p": "topP", "stop": "stopSequences"}
_CHOICES = {"auto": "auto", "required": "any"}
_DOCUMENT_FORMATS = {
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
}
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
        entries = [entry for tool in tools for entry in (_tool(tool), *_cache_point(tool))]
        fields["toolConfig"] = {"tools": entries, "toolChoice": chosen}
    if (wanted := asks.take_format(fields)) is not None:
        schema = asks.described(wanted) | {"schema": json.dumps(wanted.get("schema", {"type": "object"}))}
        fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
    system, others = asks.split_system(ask.messages)
    if system:
        fields["system"] = _blocks(system)
    if others:
        fields["messages"] = asks.joined_by_role(list(map(_message, others)), "content")
        _name_documents(fields["messages"])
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
        return _without_cache_point(tool)
    specification = asks.described(function) | {
        "inputSchema": {"json": function.get("parameters") or {"type": "object"}}
    }
    return {"toolSpec": specification}


def _message(message: Fields) -> Fields:
    blocks = _blocks(asks.parts_of(message))
    if message["role"] == "tool":
        result = {"toolResult": {"toolUseId": message["tool_call_id"], "content": blocks}}
        return {"role": "user", "content": [result, *_cache_point(message)]}
    for call, given in zip(asks.calls_of(message), message.get("tool_calls") or (), strict=True):
        blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
        blocks += _cache_point(given)
    return {"role": message["role"], "content": blocks}


def _blocks(parts: list[Fields]) -> list[Fields]:
    return [block for part in parts for block in (_block(part), *_cache_point(part))]


def _block(part: Fields) -> Fields:
    if file := asks.file_of(part):
        file_format = _DOCUMENT_FORMATS.get(file.media_type, "txt")
        return {"document": {"format": file_format, "name": file.name, "source": {"bytes": file.data}}}
    if (image := asks.image_of(part)) is None:
        return _without_cache_point(part) if (text := asks.plain_text(part)) is None else {"text": text}
    source = {"bytes": image.inline("Bedrock")}
    return {"image": {"format": (image.media_type or "").partition("/")[2], "source": source}}


def _cache_point(holder: Fields) -> list[Fields]:
    """Returns the block that follows a part, a call or a tool which has a `cachePoint` beside its own keys."""
    return [{"cachePoint": holder["cachePoint"]}] if "cachePoint" in holder and len(holder) > 1 else []


def _without_cache_point(holder: Fields) -> Fields:
    return {name: value for name, value in holder.items() if name != "cachePoint"} or holder


def _name_documents(messages: list[Fields]) -> None:
    """Gives each document a name that is unique in the request, and has only the characters that Bedrock takes."""
    names: set[str] = set()
    blocks = (block for message in messages for block in message["content"] if "document" in block)
    for number, block in enumerate(blocks, 1):
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", block["document"]["name"][:180])
        name = " ".join(words) or "document"
        if name in names:
            name = f"{name} ({number})"
        names.add(name)
        block["document"] = block["document"] | {"name": name}
