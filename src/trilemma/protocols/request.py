"""A request in one form for every API: OpenAI's chat messages, plus further body fields.

Each API's module translates the parts that are in OpenAI's form, and passes on unchanged what it does not recognize.
So a prompt that is already in the API's native form arrives as it was written.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from trilemma.errors import InputError

Fields = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_DATA_URL = re.compile(r"data:([^;,]{0,200}+)[^,]{0,200};base64,")


class ModelRequest(msgspec.Struct, gc=False):
    """One request to a model. If there are no messages, `fields` holds the prompt in the API's native form."""

    messages: list[Fields]
    output_tokens: int
    fields: Fields = {}
    batch: list[str] | None = None
    shared_characters: int = 0  # the shared prefix's length, in the first message that is not a system message
    name: str = ""  # unique to the request, or to the task that it is part of

    @property
    def texts(self) -> list[str]:
        """The inputs as plain text: the batch, or else all messages joined into one."""
        return self.batch or ["\n\n".join(map(message_text, self.messages))]


class PromptImage(NamedTuple):
    """An image in a prompt. `data` is base64, or None if only the image's URL is known."""

    url: str
    media_type: str | None
    data: str | None

    def require_data(self, api_name: str) -> str:
        """Returns the base64 data, for an API that cannot fetch a URL. Raises InputError if there is none."""
        if self.data is None:
            raise InputError(f"{api_name} takes no image by its address; give a file or a data: URL")
        return self.data


class PromptAttachment(NamedTuple):
    """A file in a prompt. `data` is base64."""

    name: str
    media_type: str
    data: str


class ToolCall(NamedTuple):
    """A tool call in a conversation's history, with its arguments parsed."""

    id: str
    name: str
    arguments: Any


# Messages and their parts


def message_parts(message: Fields) -> list[Fields]:
    """Returns a message's content as a list of parts, even if it is a string."""
    content = message.get("content")
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def plain_text(part: Fields) -> str | None:
    """Returns the text of a text part, and None for any other part."""
    text = part.get("text")
    if isinstance(text, str) and part.get("type", "text") in _TEXT_PART_TYPES:
        return text
    return None


def message_text(message: Fields) -> str:
    """Returns a message's text, for an API that takes only text. Raises InputError if it holds anything else."""
    texts = [plain_text(part) for part in message_parts(message)]
    if None in texts or message.get("tool_calls"):
        raise InputError("this API takes text alone, and the prompt holds an image or a tool call")
    return "\n".join(filter(None, texts))


def parse_image(part: Fields) -> PromptImage | None:
    """Returns the image in a part of OpenAI's form, and None for any other part."""
    if part.get("type") != "image_url":
        return None
    url = part["image_url"]
    if isinstance(url, dict):
        url = url["url"]
    media_type, data = split_data_url(url) or (None, None)
    return PromptImage(url, media_type, data)


def parse_attachment(part: Fields) -> PromptAttachment | None:
    """Returns the file in a part of OpenAI's form, if it came as a data: URL."""
    file = part.get("file") if part.get("type") == "file" else None
    if not file:
        return None
    inline = split_data_url(file.get("file_data") or "")
    if inline is None:
        return None
    media_type, data = inline
    return PromptAttachment(file.get("filename") or "", media_type, data)


def split_data_url(url: str) -> tuple[str, str] | None:
    """Returns the media type and the base64 data of a data: URL, and None for any other URL."""
    match = _DATA_URL.match(url)
    return (match[1], url[match.end() :]) if match else None


def parse_tool_calls(message: Fields) -> Iterator[ToolCall]:
    """Yields the tool calls of an assistant's message."""
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        yield ToolCall(call.get("id", ""), call["function"]["name"], arguments)


def split_system(messages: list[Fields]) -> tuple[list[Fields], list[Fields]]:
    """Returns the parts of all system messages, and the other messages."""
    system_parts = []
    turns = []
    for message in messages:
        if message["role"] in SYSTEM_ROLES:
            system_parts += message_parts(message)
        else:
            turns.append(message)
    return system_parts, turns


def join_by_role(messages: list[Fields], content_key: str) -> list[Fields]:
    """Joins consecutive messages of one role.

    Some APIs need roles to alternate, and the results of parallel tool calls to be in one message.
    """
    joined: list[Fields] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"]:
            joined[-1][content_key] += message[content_key]
        else:
            joined.append(message | {content_key: list(message[content_key])})
    return joined


# Body fields


def get_function(tool: Any) -> Fields | None:
    """Returns the `function` object of a tool, a call or a tool choice, if that is in OpenAI's form."""
    function = tool.get("function") if isinstance(tool, dict) else None
    return function if isinstance(function, dict) else None


def name_and_description(function: Fields) -> Fields:
    """Returns the two fields of a function or a schema that all APIs spell alike."""
    return {key: function[key] for key in ("name", "description") if key in function}


def pop_response_format(fields: Fields) -> Fields | None:
    """Removes `response_format` and returns its name and schema: empty if any JSON will do, None for free text."""
    response_format = fields.pop("response_format", None)
    if not response_format or response_format["type"] == "text":
        return None
    return dict(response_format.get("json_schema") or {})


def pop_renamed(fields: Fields, native_names: Mapping[str, str]) -> Fields:
    """Removes the sampling settings in `native_names`, and returns them under those names. `stop` becomes a list."""
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return {native_name: fields.pop(name) for name, native_name in native_names.items() if name in fields}


def merge_fields(fields: Fields, overrides: Fields) -> Fields:
    """Returns the fields with overrides applied. Objects merge at any depth, and null removes a field."""
    fields = dict(fields)
    for name, override in overrides.items():
        current = fields.get(name)
        if override is None:
            fields.pop(name, None)
        elif isinstance(current, dict) and isinstance(override, dict):
            fields[name] = merge_fields(current, override)
        else:
            fields[name] = override
    return fields


def nest_value(dotted_path: str, value: Any) -> Fields:
    """Returns `{"a": {"b": value}}` for the path `a.b`."""
    name, dot, rest = dotted_path.partition(".")
    return {name: nest_value(rest, value) if dot else value}
