"""Adapts a chat request's messages: their parts and media, their order, and their cache marks.

`normalize_messages` comes first, and rewrites each message in the one form that all later steps expect. In that form,
`content` is a list of parts that the model takes, and a cache mark is under `cache_control`.
"""

import base64
import hashlib
import mimetypes
import re
from collections import defaultdict, deque
from typing import Any

import msgspec

from trilemma.protocols.failures import JSON_ERRORS
from trilemma.protocols.reply import replace_lone_surrogates
from trilemma.protocols.request import SYSTEM_ROLES, Fields, get_function, plain_text, split_data_url
from trilemma.protocols.translation.adaptation import Adaptation, UnsupportedError, expect
from trilemma.protocols.translation.capabilities import Capabilities

CACHE_MARK = "cache_control"
MAX_ITEMS = 20_000
MAX_BRACKETS = 300_000
_MAX_PARTICIPANT_NAME_LENGTH = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_HANDLED_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "tool_call_id", CACHE_MARK))
_OPENAI_ONLY_FIELDS = ("function_call", "audio")
_MEDIA_PARTS = ("image_url", "file", "input_audio", "audio_url", "video_url")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_OPENAI_CACHE_MARK = "prompt_cache_breakpoint"


def normalize_messages(messages: Any, capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Validates the client's messages, and returns copies in the form that this module's docstring describes."""
    _check_size(expect(messages, list, "messages"))
    return [
        _normalize_message(message, f"messages[{index}]", capabilities, adaptation)
        for index, message in enumerate(messages)
    ]


def to_openai_message(message: Fields) -> Fields:
    """Returns a normalized message with a single text as a string, which every model and role takes."""
    parts = message["content"]
    if not parts:
        has_calls = "tool_calls" in message or "function_call" in message
        return message | {"content": None if has_calls else ""}
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return message | {"content": parts[0]["text"]}
    return message


def text_part(text: str) -> Fields:
    """Returns a part that holds the text."""
    return {"type": "text", "text": text}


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
    arguments = [(get_function(call) or {}).get("arguments") for call in calls]
    if sum(text.count("[") + text.count("{") for text in arguments if isinstance(text, str)) > MAX_BRACKETS:
        raise UnsupportedError("messages", f"may hold {MAX_BRACKETS:,} opening brackets in the arguments of calls")


def _normalize_message(value: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    message = expect(value, dict, path)
    is_openai = capabilities.api.name == "openai"
    role = message.get("role")
    if role not in _ROLES and not (is_openai and role == "function"):
        raise UnsupportedError(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
    adapted: Fields = {"role": role, "content": []}
    _add_parts(adapted, message.get("content") or message.get("refusal"), f"{path}.content", capabilities, adaptation)
    if mark := read_cache_mark(message):
        adapted[CACHE_MARK] = mark
    if role == "tool":
        adapted["tool_call_id"] = str(message.get("tool_call_id") or "")
    if calls := message.get("tool_calls"):
        if role != "assistant":
            raise UnsupportedError(f"{path}.tool_calls", "may stand only in a message of the assistant")
        adapted["tool_calls"] = [
            _normalize_call(call, f"{path}.tool_calls[{index}]", capabilities, adaptation)
            for index, call in enumerate(expect(calls, list, f"{path}.tool_calls"))
        ]
    return adapted | _keep_other_fields(message, path, adaptation, is_openai=is_openai)


def _keep_other_fields(message: Fields, path: str, adaptation: Adaptation, *, is_openai: bool) -> Fields:
    """Returns those of a message's remaining fields that the backend takes, and notes the rest as dropped."""
    kept = {}
    for name, value in message.items():
        if name in _HANDLED_FIELDS or not value or (name == "name" and message["role"] == "tool"):
            continue
        if name in _OPENAI_ONLY_FIELDS and not is_openai:
            raise UnsupportedError(f"{path}.{name}", "is not supported by this model's backend")
        if is_openai and (name in _OPENAI_ONLY_FIELDS or (name == "name" and _is_participant_name(value))):
            kept[name] = value
        else:
            adaptation.note(f"messages.{name}")
    return kept


def _is_participant_name(name: Any) -> bool:
    if not isinstance(name, str) or len(name) > _MAX_PARTICIPANT_NAME_LENGTH:
        return False
    return not any(character.isspace() or character in "<|\\/>" for character in name)


def _add_parts(message: Fields, content: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> None:
    """Adds the parts that are kept. The cache mark of a dropped part goes to the part before it."""
    parts: list[Fields] = message["content"]
    if isinstance(content, str):
        content = [content]
    for index, value in enumerate(expect(content or [], list, path)):
        part = text_part(value) if isinstance(value, str) else expect(value, dict, f"{path}[{index}]")
        adapted = _normalize_part(part, message["role"], f"{path}[{index}]", capabilities, adaptation)
        if adapted:
            parts.append(adapted)
        if capabilities.api.name == "openai" and part.get(_OPENAI_CACHE_MARK) and adapted:
            adapted[_OPENAI_CACHE_MARK] = part[_OPENAI_CACHE_MARK]
        elif mark := read_cache_mark(part):
            marked = parts[-1] if parts else message
            marked[CACHE_MARK] = mark


def _normalize_part(
    part: Fields, role: str, path: str, capabilities: Capabilities, adaptation: Adaptation
) -> Fields | None:
    """Returns the part as the model takes it, or None if it is dropped."""
    api = capabilities.api
    kind = part.get("type")
    if kind is not None:
        expect(kind, str, f"{path}.type")
    text = part.get("refusal") if kind == "refusal" else plain_text(part)
    if isinstance(text, str):
        is_kept = bool(text) if api.name == "openai" else bool(text.strip())
        return text_part(text) if is_kept else None
    if kind in _MEDIA_PARTS:
        media = _adapt_media(part, path, capabilities, adaptation)
        if media["type"] == "text":
            return media if media["text"].strip() else None
        if role not in ("user", "tool"):
            raise UnsupportedError(path, "must be a text, since only a user or a tool may send media to this backend")
        return media
    if _is_native_part(part, capabilities):
        return {name: value for name, value in part.items() if name != CACHE_MARK}
    if kind in _REASONING_PARTS:
        adaptation.note(f"messages.{kind}")
        return None
    if "cachePoint" in part:
        return None
    raise UnsupportedError(path, "is a kind of part that this model's backend does not take")


def _is_native_part(part: Fields, capabilities: Capabilities) -> bool:
    """Returns whether a part is in the backend's form. Anthropic names a part by its type, and the others by a key."""
    api = capabilities.api
    if api.name == "anthropic":
        return part.get("type") in api.native_parts
    return not part.get("type") and not api.native_parts.isdisjoint(part)


def _normalize_call(value: Any, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    call = expect(value, dict, path)
    api = capabilities.api
    adapted: Fields = {"id": str(call.get("id") or "")}
    if api.name == "openai" and call.get("type") == "custom":
        return adapted | {"type": "custom", "custom": call.get("custom")}
    function = expect(call.get("function"), dict, f"{path}.function")
    name = expect(function.get("name"), str, f"{path}.function.name")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    # The arguments are JSON inside a string, so repairing the body has not reached them.
    arguments = replace_lone_surrogates(arguments.encode()).decode()
    if api.name != "openai" and not _is_json_object(arguments):  # the model may have been cut short
        arguments = msgspec.json.encode({"arguments": arguments}).decode()
        adaptation.note("tool_calls.arguments")
    adapted |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    if api.name == "gemini" and isinstance(call.get("extra_content"), dict):
        adapted["extra_content"] = call["extra_content"]
    if mark := read_cache_mark(call):
        adapted[CACHE_MARK] = mark
    return adapted


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except JSON_ERRORS:
        return False


# Images, files and audio

_FILE_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def _adapt_media(part: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    """Returns a media part as an image, a file or a text that the model takes."""
    kind = part["type"]
    path = f"{path}.{kind}"
    content = part.get(kind)
    if isinstance(content, str) and kind.endswith("_url"):
        content = {"url": content}
    content = expect(content, dict, path)
    if kind == "image_url":
        return _adapt_image(content, path, capabilities, adaptation)
    if kind == "file":
        return _adapt_file(content, path, capabilities, adaptation)
    return _adapt_recording(kind, content, path, capabilities)


def _adapt_image(image: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    api, family = capabilities
    url = expect(image.get("url"), str, f"{path}.url")
    if not family.images:
        raise UnsupportedError(path, "is not supported by this model, which takes no images")
    if inline := split_data_url(url):
        media_type = _detect_media_type(*inline, path)
        if media_type not in api.image_types:
            raise UnsupportedError(path, f"must be of type {', '.join(sorted(api.image_types))} for this backend")
        url = f"data:{media_type};base64,{inline[1]}"
    elif url.partition(":")[0].lower() not in api.image_schemes:
        raise UnsupportedError(path, "cannot be fetched by this model's backend; send it as a data: URL in base64")
    adapted = {"url": url}
    detail = image.get("detail")
    if detail and api.name == "openai":
        adapted["detail"] = detail
    elif detail not in (None, "auto"):
        adaptation.note("image_url.detail")
    return {"type": "image_url", "image_url": adapted}


def _adapt_file(file: Fields, path: str, capabilities: Capabilities, adaptation: Adaptation) -> Fields:
    """Returns a file as an image, as text, or as a file of a type that the model takes."""
    api, family = capabilities
    if file.get("file_id"):
        if api.name != "openai":
            raise UnsupportedError(f"{path}.file_id", "names a file that this backend does not hold; send file_data")
        return {"type": "file", "file": {"file_id": file["file_id"]}}
    data = expect(file.get("file_data"), str, f"{path}.file_data")
    name = expect(file.get("filename") or "", str, f"{path}.filename")
    if inline := split_data_url(data):
        stated_type, data = inline
    else:
        stated_type = mimetypes.guess_type(f"a{name[-16:]}")[0] or ""  # only the extension matters
    media_type = _detect_media_type(stated_type, data, path)
    url = f"data:{media_type};base64,{data}"
    if media_type.startswith("image/"):
        return _adapt_image({"url": url}, path, capabilities, adaptation)
    if media_type.startswith(_TEXT_TYPES):
        text = _decode_base64(data, path).decode(errors="replace")
        return {"type": "text", "text": f"File {name}:\n{text}" if name else text}
    is_recording = media_type.startswith(("audio/", "video/")) and api.video
    if not (is_recording or (family.documents and media_type in api.document_types)):
        raise UnsupportedError(path, f"is of a type that this model does not take: {media_type[:60] or 'unknown'}")
    name = name or f"document{mimetypes.guess_extension(media_type) or ''}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _adapt_recording(kind: str, content: Fields, path: str, capabilities: Capabilities) -> Fields:
    """Returns audio or video: as OpenAI's `input_audio`, or as an inline file for Gemini."""
    api = capabilities.api
    url: Any = content.get("url")
    if kind == "input_audio" and api.audio:
        data = expect(content.get("data"), str, f"{path}.data")
        audio_format = expect(content.get("format"), str, f"{path}.format")
        if api.name == "openai":
            return {"type": kind, kind: {"data": data, "format": audio_format}}
        url = f"data:audio/{audio_format};base64,{data}"
    if not (api.video and isinstance(url, str) and split_data_url(url)):
        raise UnsupportedError(path, "is not supported by this model's backend")
    return {"type": "file", "file": {"file_data": url}}


def _detect_media_type(stated_type: str, data: str, path: str) -> str:
    """Returns the type that the first bytes show, since providers refuse data that is not of its stated type."""
    first_bytes = _decode_base64(data[:16], path)
    if not first_bytes:
        raise UnsupportedError(path, "holds no data")
    if first_bytes.startswith(b"RIFF") and first_bytes[8:12] == b"WEBP":
        return "image/webp"
    for signature, media_type in _FILE_SIGNATURES.items():
        if first_bytes.startswith(signature):
            return media_type
    return stated_type.lower().replace("image/jpg", "image/jpeg")


def _decode_base64(data: str, path: str) -> bytes:
    """Decodes base64 that may be wrapped in lines, and may lack its padding."""
    unwrapped = data.replace("\r", "").replace("\n", "")
    padding = "=" * (-len(unwrapped) % 4)
    try:
        return base64.b64decode(unwrapped + padding, validate=True)
    except ValueError:
        raise UnsupportedError(path, "must hold its data in base64") from None


# The order of messages, which hosted APIs check and self-hosted engines do not

FILLER = "."  # stands where an API demands a turn or a text, and the client gave none
_NO_RESULT = "The tool gave no result."
_NO_OUTPUT = "The tool gave no output."
_GENERATED_ID_LENGTH = 9  # the only length that Mistral's models take


def pair_calls_with_results(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Returns the messages with one result straight after each tool call, under an id that is valid and unique."""
    api, family = capabilities
    results, other_messages = _match_results(messages, adaptation)
    valid_id = re.compile(family.tool_id_pattern or api.tool_id_pattern, re.ASCII)
    used_ids: set[str] = set()
    paired = []
    for message in other_messages:
        paired.append(message)
        media: list[Fields] = []
        for call in message.get("tool_calls", ()):
            if call["id"] in used_ids or not valid_id.fullmatch(call["id"]):
                call["id"] = _generate_call_id(call["id"], used_ids)
                adaptation.note("tool_calls.id")
            used_ids.add(call["id"])
            result = results.get(id(call))
            if result is None:
                result = {"role": "tool", "content": [text_part(_NO_RESULT)]}
                adaptation.note("messages.tool_calls")
            result["tool_call_id"] = call["id"]
            if api.name != "anthropic":  # the others take only text in a result, so its media follow as the user's
                media += [part for part in result["content"] if part.get("type") != "text"]
                result["content"] = [part for part in result["content"] if part.get("type") == "text"]
            if not result["content"] and api.name in ("anthropic", "bedrock"):
                result["content"] = [text_part(_NO_OUTPUT)]
            paired.append(result)
        if media:
            paired.append({"role": "user", "content": media})
    return paired


def rewrite_calls_as_text(messages: list[Fields], adaptation: Adaptation) -> list[Fields]:
    """Rewrites earlier calls and results as text, for an API that takes them only if it may call their tools."""
    adaptation.note("messages.tool_calls")
    rewritten = []
    for message in messages:
        if message["role"] == "tool":
            rewritten.append(_result_as_text(message))
            continue
        for call in message.pop("tool_calls", ()):
            function = call["function"]
            part = text_part(f"Tool call {call['id']}: {function['name']}({function['arguments']})")
            if CACHE_MARK in call:
                part[CACHE_MARK] = call[CACHE_MARK]
            message["content"].append(part)
        rewritten.append(message)
    return rewritten


def order_turns(messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation) -> list[Fields]:
    """Returns the system messages and then the turns, which begin with the user's and are never empty."""
    family = capabilities.family
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    other_messages = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if any(message["role"] not in SYSTEM_ROLES for message in messages[: len(system)]):
        adaptation.note("messages.order")
    if system and not (family.system_prompt and other_messages):
        adaptation.note("messages.system")
        other_messages = [message | {"role": "user"} for message in system] + other_messages
        system = []
    turns = _merge_user_turns(other_messages)
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": []})
    ordered: list[Fields] = []
    for turn in turns:
        if turn["role"] == "user" and ordered and ordered[-1]["role"] == "tool":
            if not turn["content"]:
                continue
            if not family.text_beside_tool_results:
                ordered.append({"role": "assistant", "content": [text_part(FILLER)]})
                adaptation.note("messages.order")
        if turn["role"] == "user" and _needs_text(turn, capabilities):
            turn["content"].append(text_part(FILLER))
            adaptation.note("messages.content")
        ordered.append(turn)
    if ordered[-1]["role"] == "assistant":
        _adapt_prefill(ordered[-1], capabilities)
    return [message for message in system if message["content"]] + ordered


def _match_results(messages: list[Fields], adaptation: Adaptation) -> tuple[dict[int, Fields], list[Fields]]:
    """Returns each call's result, by the identity of the call, and the other messages."""
    unanswered: dict[str, deque[Fields]] = defaultdict(deque)
    results = {}
    other_messages: list[Fields] = []
    for message in messages:
        if message["role"] != "tool":
            other_messages.append(message)
            calls = message.get("tool_calls", ())
            for call in calls:  # some models use the same ids in every turn
                unanswered.pop(call["id"], None)
            for call in calls:
                unanswered[call["id"]].append(call)
        elif candidates := unanswered.get(message["tool_call_id"]):
            results[id(candidates.popleft())] = message
            if "tool_calls" not in other_messages[-1]:
                adaptation.note("messages.order")
        else:
            other_messages.append(_result_as_text(message))
            adaptation.note("messages.tool_call_id")
    return results, other_messages


def _result_as_text(result: Fields) -> Fields:
    heading = text_part(f"Result of tool call {result['tool_call_id']}:")
    message = {"role": "user", "content": [heading, *result["content"]]}
    if CACHE_MARK in result:
        message[CACHE_MARK] = result[CACHE_MARK]
    return message


def _generate_call_id(seed: str, used_ids: set[str]) -> str:
    """Returns the same id for the same history in every request, so that the prompt stays cached."""
    call_id = hashlib.sha256(f"{len(used_ids)} {seed}".encode()).hexdigest()[:_GENERATED_ID_LENGTH]
    return _generate_call_id(call_id, used_ids) if call_id in used_ids else call_id


def _merge_user_turns(messages: list[Fields]) -> list[Fields]:
    """Joins consecutive user messages, and leaves out empty assistant messages."""
    turns: list[Fields] = []
    for message in messages:
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        if not (turns and turns[-1]["role"] == message["role"] == "user"):
            turns.append(message)
            continue
        parts = turns[-1]["content"]
        if parts and CACHE_MARK in turns[-1]:
            parts[-1][CACHE_MARK] = turns[-1].pop(CACHE_MARK)
        parts += message["content"]
        if CACHE_MARK in message:
            turns[-1][CACHE_MARK] = message[CACHE_MARK]
    return turns


def _needs_text(turn: Fields, capabilities: Capabilities) -> bool:
    """Returns whether a turn is empty, or is a file without the text that Bedrock demands beside it."""
    kinds = {part.get("type") for part in turn["content"]}
    return not kinds or (capabilities.api.name == "bedrock" and "file" in kinds and "text" not in kinds)


def _adapt_prefill(message: Fields, capabilities: Capabilities) -> None:
    if not capabilities.family.prefill:
        raise UnsupportedError("messages", "must not end with the assistant's, since this model cannot continue one")
    last = message["content"][-1]
    if last.get("type") == "text":
        last["text"] = last["text"].rstrip()  # Claude refuses white space there


# Cache marks

_CACHE_TTLS = {"1h": "1h", "12h": "1h", "5m": "5m"}


def read_cache_mark(item: Fields) -> Fields | None:
    """Returns, in Anthropic's form, a cache mark that is in Anthropic's, Bedrock's or OpenAI's."""
    mark = item.get(CACHE_MARK) or item.get("cachePoint") or item.get(_OPENAI_CACHE_MARK)
    if not isinstance(mark, dict):
        return None
    ttl = _CACHE_TTLS.get(str(mark.get("ttl")))
    return {"type": "ephemeral", "ttl": ttl} if ttl else {"type": "ephemeral"}


def place_cache_marks(
    fields: Fields, messages: list[Fields], capabilities: Capabilities, adaptation: Adaptation
) -> None:
    """Keeps as many of the client's cache marks as the backend allows, in the form that its API reads."""
    api, family = capabilities
    if whole_prompt_mark := read_cache_mark(fields):
        messages[-1][CACHE_MARK] = whole_prompt_mark
    fields.pop(CACHE_MARK, None)
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    turns = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    in_tools = [tool for tool in fields.get("tools", ()) if CACHE_MARK in tool]
    in_messages = [item for message in (*system, *turns) for item in _collect_marked_items(message)]
    kept = []
    if "tools" in family.cache_marks:
        kept += in_tools
    if "messages" in family.cache_marks:
        kept += in_messages
    if len(kept) > api.max_cache_marks:  # the first is shared the most widely, and the last ones are the longest
        kept = [kept[0], *kept[1 - api.max_cache_marks :]]
    marks = [item[CACHE_MARK] for item in kept]
    for item in (*in_tools, *in_messages):
        del item[CACHE_MARK]
    if len(kept) < len(in_tools) + len(in_messages):
        adaptation.note(CACHE_MARK)
    _write_cache_marks(kept, marks, capabilities, adaptation)


def _write_cache_marks(
    items: list[Fields], marks: list[Fields], capabilities: Capabilities, adaptation: Adaptation
) -> None:
    may_last_an_hour = capabilities.family.hour_cache
    for item, mark in zip(items, marks, strict=True):
        if mark.get("ttl") != "1h":
            may_last_an_hour = False  # a longer TTL may not follow a shorter one
        elif not may_last_an_hour:
            adaptation.note(f"{CACHE_MARK}.ttl")
        ttl = {"ttl": "1h"} if may_last_an_hour else {}
        if capabilities.api.name == "bedrock":
            item["cachePoint"] = {"type": "default"} | ttl
        else:
            item[CACHE_MARK] = {"type": "ephemeral"} | ttl


def _collect_marked_items(message: Fields) -> list[Fields]:
    """Returns what is marked in a message. A message's mark moves to its last block; in a tool result, the reverse."""
    blocks = [*message["content"], *message.get("tool_calls", ())]
    if message["role"] == "tool":
        for block in blocks:
            if CACHE_MARK in block:
                message[CACHE_MARK] = block.pop(CACHE_MARK)
        return [message] if CACHE_MARK in message else []
    mark = message.pop(CACHE_MARK, None)
    if mark and blocks:
        blocks[-1][CACHE_MARK] = mark
    return [block for block in blocks if CACHE_MARK in block]
