"""What one call asks for, in one form for every API: OpenAI's chat messages, and further body fields.

A dialect translates the parts that are in OpenAI's form, and passes on untouched what it does not recognise.
So a prompt that is already in the API's own form arrives as it was written.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from trilemma.errors import InputError

Fields = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")
_DATA_URL = re.compile(r"data:([^;,]{0,200}+)[^,]{0,200};base64,")


class Ask(msgspec.Struct, gc=False):
    """With no messages, `fields` hold the prompt in the API's own form."""

    messages: list[Fields]
    output_tokens: int
    fields: Fields = {}
    batch: list[str] | None = None
    shared_characters: int = 0  # at the start of the first message that is not a system message
    name: str = ""  # unique to the request, or to the task that it is part of

    @property
    def texts(self) -> list[str]:
        return self.batch or ["\n\n".join(map(text_of, self.messages))]


class Image(NamedTuple):
    """`data` is base64, or None if only its address is known."""

    url: str
    media_type: str | None
    data: str | None

    def inline(self, api: str) -> str:
        if self.data is None:
            raise InputError(f"{api} takes no image by its address; give a file or a data: URL")
        return self.data


class File(NamedTuple):
    """A file that a prompt holds. `data` is base64."""

    name: str
    media_type: str
    data: str


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Any


def parts_of(message: Fields) -> list[Fields]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def plain_text(part: Fields) -> str | None:
    text = part.get("text")
    return text if isinstance(text, str) and part.get("type", "text") in ("text", "input_text", "output_text") else None


def text_of(message: Fields) -> str:
    """For an API that takes text alone."""
    texts = [plain_text(part) for part in parts_of(message)]
    if None in texts or message.get("tool_calls"):
        raise InputError("this API takes text alone, and the prompt holds an image or a tool call")
    return "\n".join(filter(None, texts))


def image_of(part: Fields) -> Image | None:
    if part.get("type") != "image_url":
        return None
    url = part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"]
    return Image(url, *split_data_url(url) or (None, None))


def file_of(part: Fields) -> File | None:
    """Returns the file in a part of OpenAI's form, if it came as a data: URL."""
    file = part.get("file") if part.get("type") == "file" else None
    inline = file and split_data_url(file.get("file_data") or "")
    return File(file.get("filename") or "", *inline) if file and inline else None


def split_data_url(url: str) -> tuple[str, str] | None:
    """Returns the media type and the base64 of a data: URL."""
    inline = _DATA_URL.match(url)
    return (inline[1], url[inline.end() :]) if inline else None


def calls_of(message: Fields) -> Iterator[ToolCall]:
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        yield ToolCall(call.get("id", ""), call["function"]["name"], parsed)


def split_system(messages: list[Fields]) -> tuple[list[Fields], list[Fields]]:
    """The parts of the system messages, and the other messages."""
    system = [part for message in messages if message["role"] in SYSTEM_ROLES for part in parts_of(message)]
    return system, [message for message in messages if message["role"] not in SYSTEM_ROLES]


def joined_by_role(messages: list[Fields], content: str) -> list[Fields]:
    """Some APIs want roles to alternate, and the results of parallel tool calls in one message."""
    joined: list[Fields] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"]:
            joined[-1][content] += message[content]
        else:
            joined.append(message | {content: list(message[content])})
    return joined


def function_of(tool: Any) -> Fields | None:
    """Its name, description and parameters, if the tool is in OpenAI's form."""
    function = tool.get("function") if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else None


def described(function: Fields) -> Fields:
    return {key: function[key] for key in ("name", "description") if key in function}


def take_format(fields: Fields) -> Fields | None:
    """Takes out `response_format`. Gives its name and schema, or nothing inside if any JSON will do."""
    wanted = fields.pop("response_format", None) or {"type": "text"}
    return None if wanted["type"] == "text" else dict(wanted.get("json_schema") or {})


def take_renamed(fields: Fields, names: Mapping[str, str]) -> Fields:
    """Takes out the sampling settings that an API keeps under other names."""
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return {theirs: fields.pop(ours) for ours, theirs in names.items() if ours in fields}


def merged(fields: Fields, more: Fields) -> Fields:
    """Objects merge at any depth, and null takes out a field that a strict server refuses."""
    fields = dict(fields)
    for name, value in more.items():
        ours = fields.get(name)
        if value is None:
            fields.pop(name, None)
        else:
            fields[name] = merged(ours, value) if isinstance(ours, dict) and isinstance(value, dict) else value
    return fields
