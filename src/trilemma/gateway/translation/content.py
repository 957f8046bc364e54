"""Checks each message of a chat request, and rewrites it in one form, with only the parts that the model takes.

In that form, `content` is a list of parts and a cache mark is under `cache_control`.
"""

from typing import Any

import msgspec

from trilemma.gateway.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.gateway.translation.cache_marks import MARK, mark_on
from trilemma.gateway.translation.capabilities import Capabilities
from trilemma.gateway.translation.media import MEDIA_PARTS, adapted_media
from trilemma.wire.ask import Fields, function_of, plain_text
from trilemma.wire.documents import UNREADABLE, without_half_characters

MAX_ITEMS = 20_000
MAX_BRACKETS = 300_000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_READ_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "tool_call_id", MARK))
_OPENAI_FIELDS = ("function_call", "audio")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_OPENAI_MARK = "prompt_cache_breakpoint"


def text_part(text: str) -> Fields:
    return {"type": "text", "text": text}


def adapted_messages(messages: Any, capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    _check_size(expect(messages, list, "messages"))
    return [_message(message, f"messages[{index}]", capabilities, adaptation) for index, message in enumerate(messages)]


def in_openai_form(message: Fields) -> Fields:
    """Returns the message with a single text as a string, which every model and role takes."""
    parts = message["content"]
    if not parts:
        has_calls = "tool_calls" in message or "function_call" in message
        return message | {"content": None if has_calls else ""}
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return message | {"content": parts[0]["text"]}
    return message


def _check_size(messages: list[Any]) -> None:
    """Bounds the work of a translation, during which the worker relays nothing."""
    items = len(messages)
    calls: list[Any] = []
    for message in messages[:MAX_ITEMS]:
        if isinstance(message, dict):
            if isinstance(message.get("content"), list):
                items += len(message["content"])
            if isinstance(message.get("tool_calls"), list):
                calls += message["tool_calls"]
    if items + len(calls) > MAX_ITEMS:
        raise UnsupportedError("messages", f"may hold {MAX_ITEMS:,} messages, parts and calls for this backend")
    arguments = [(function_of(call) or {}).get("arguments") for call in calls]
    if sum(text.count("[") + text.count("{") for text in arguments if isinstance(text, str)) > MAX_BRACKETS:
        raise UnsupportedError("messages", f"may hold {MAX_BRACKETS:,} opening brackets in the arguments of calls")


def _message(given: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    message = expect(given, dict, path)
    is_openai = capabilities.api.name == "openai"
    role = message.get("role")
    if role not in _ROLES and not (is_openai and role == "function"):
        raise UnsupportedError(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
    adapted: Fields = {"role": role, "content": []}
    _add_parts(adapted, message.get("content") or message.get("refusal"), f"{path}.content", capabilities, adaptation)
    if mark := mark_on(message):
        adapted[MARK] = mark
    if role == "tool":
        adapted["tool_call_id"] = str(message.get("tool_call_id") or "")
    if calls := message.get("tool_calls"):
        if role != "assistant":
            raise UnsupportedError(f"{path}.tool_calls", "may stand only in a message of the assistant")
        adapted["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{index}]", capabilities, adaptation)
            for index, call in enumerate(expect(calls, list, f"{path}.tool_calls"))
        ]
    for name, value in message.items():
        if name in _READ_FIELDS or not value or (name == "name" and role == "tool"):
            continue
        if name in _OPENAI_FIELDS and not is_openai:
            raise UnsupportedError(f"{path}.{name}", "is not supported by this model's backend")
        if is_openai and (name in _OPENAI_FIELDS or (name == "name" and _is_participant(value))):
            adapted[name] = value
        else:
            adaptation.note(f"messages.{name}")
    return adapted


def _is_participant(name: Any) -> bool:
    return isinstance(name, str) and len(name) <= 64 and not any(c.isspace() or c in "<|\\/>" for c in name)


def _add_parts(message: Fields, content: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Adds the parts that are kept. The cache mark of one that is not goes to the part before it."""
    parts: list[Fields] = message["content"]
    if isinstance(content, str):
        content = [content]
    for index, given in enumerate(expect(content or [], list, path)):
        part = text_part(given) if isinstance(given, str) else expect(given, dict, f"{path}[{index}]")
        if adapted := _part(part, message["role"], f"{path}[{index}]", capabilities, adaptation):
            parts.append(adapted)
        if capabilities.api.name == "openai" and part.get(_OPENAI_MARK) and adapted:
            adapted[_OPENAI_MARK] = part[_OPENAI_MARK]
        elif mark := mark_on(part):
            (parts[-1] if parts else message)[MARK] = mark


def _part(part: Fields, role: str, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields | None:
    api = capabilities.api
    kind = part.get("type")
    if kind is not None:
        expect(kind, str, f"{path}.type")
    text = part.get("refusal") if kind == "refusal" else plain_text(part)
    if isinstance(text, str):
        is_kept = bool(text) if api.name == "openai" else bool(text.strip())
        return text_part(text) if is_kept else None
    if kind in MEDIA_PARTS:
        media = adapted_media(part, path, capabilities, adaptation)
        if media["type"] == "text":
            return media if media["text"].strip() else None
        if role not in ("user", "tool"):
            raise UnsupportedError(path, "must be a text, since only a user or a tool may send media to this backend")
        return media
    is_native = kind in api.native_parts if api.name == "anthropic" else not (kind or api.native_parts.isdisjoint(part))
    if is_native:
        return {name: value for name, value in part.items() if name != MARK}
    if kind in _REASONING_PARTS:
        adaptation.note(f"messages.{kind}")
        return None
    if "cachePoint" in part:
        return None
    raise UnsupportedError(path, "is a kind of part that this model's backend does not take")


def _call(given: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    call = expect(given, dict, path)
    api = capabilities.api
    adapted: Fields = {"id": str(call.get("id") or "")}
    if api.name == "openai" and call.get("type") == "custom":
        return adapted | {"type": "custom", "custom": call.get("custom")}
    function = expect(call.get("function"), dict, f"{path}.function")
    name = expect(function.get("name"), str, f"{path}.function.name")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    arguments = without_half_characters(arguments.encode()).decode()  # as JSON in a text, they were not mended yet
    if api.name != "openai" and not _is_object(arguments):  # a model wrote them, and may have been cut short
        arguments = msgspec.json.encode({"arguments": arguments}).decode()
        adaptation.note("tool_calls.arguments")
    adapted |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    if api.name == "gemini" and isinstance(call.get("extra_content"), dict):
        adapted["extra_content"] = call["extra_content"]
    if mark := mark_on(call):
        adapted[MARK] = mark
    return adapted


def _is_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except UNREADABLE:
        return False
