"""The record of how a request was adapted to a backend, and the translation of the reply, which undoes that.

A backend's reply is validated and measured by its API's usual parser. Each event that passes is then copied to a
`ChatWriter`, so the client gets OpenAI's chat format whatever the backend speaks.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from trilemma.errors import InputError
from trilemma.protocols.anthropic import AnthropicReply
from trilemma.protocols.bedrock import BedrockReply
from trilemma.protocols.failures import JSON_ERRORS, excerpt, unexpected_json_error
from trilemma.protocols.gemini import GeminiReply
from trilemma.protocols.openai import ChatWriter, OpenAIReply
from trilemma.protocols.reply import NO_CONTENT_EVENTS, TRUNCATED_FINISHES, Reply
from trilemma.protocols.request import Fields
from trilemma.protocols.usage import TokenUsage
from trilemma.records.record import Billing

T = TypeVar("T")
DROPPED_HEADER = "x-trilemma-dropped"
_MAX_NAMES = 32
_MAX_NAME_LENGTH = 64
_MAX_PATH_LENGTH = 200
_MAX_REFUSED_FIELDS = 4  # each one costs a retry
_MAX_ERROR_BYTES = 4096
_JSON_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a text", bool: "true or false"}
_REFUSES_A_FIELD = re.compile(
    r"unsupported|(not|n't) (support|permitted|allowed|enabled|both)|cannot both|deprecated|unrecognized|unknown"
)


class UnsupportedError(InputError):
    """The request cannot be sent to this backend with its meaning kept. `field` is the path of the cause."""

    def __init__(self, field: str, reason: str) -> None:
        self.field = field[:_MAX_PATH_LENGTH]
        self.reason = reason
        super().__init__(f"{self.field} {reason}")


def expect(value: Any, kind: type[T], field: str) -> T:
    """Returns the value, or raises UnsupportedError if it is not of that JSON type."""
    if not isinstance(value, kind):
        raise UnsupportedError(field, f"must be {_JSON_TYPE_NAMES[kind]}")
    return value


class Adaptation:
    """What was dropped or changed in a request, and what must therefore be done to its reply."""

    __slots__ = ("answer_tool", "changed", "optional", "refused", "single_call", "stop_sequences", "tool_names")

    def __init__(self) -> None:
        self.refused: tuple[str, ...] = ()  # the fields that this backend refused in an earlier attempt
        self.start()

    def start(self) -> None:
        """Starts an attempt. Everything is forgotten except the fields that the backend refused."""
        self.changed: dict[str, None] = {}  # an ordered set
        self.optional: Iterable[str] = ()  # the fields that were sent, and that a retry could do without
        self.tool_names: dict[str, str] = {}  # from the backend's name to the client's
        self.stop_sequences: list[str] = []  # the stop sequences that the gateway applies to the reply itself
        self.answer_tool: str | None = None  # the tool whose arguments are the answer
        self.single_call = False  # whether only the first tool call is passed on

    @property
    def rewrites_reply(self) -> bool:
        """Whether the reply must be rewritten even if it is already in the client's API."""
        return bool(self.tool_names or self.stop_sequences)

    def note(self, field: str) -> None:
        """Notes that a field did not reach the backend as the client wrote it."""
        if len(self.changed) <= _MAX_NAMES:
            self.changed[field] = None

    def drop(self, fields: Fields, names: Iterable[str]) -> None:
        """Removes and notes those of the named fields that the request has."""
        for name in names:
            if name in fields:
                del fields[name]
                self.note(name)

    def header(self) -> str:
        """Lists the changed fields, percent-encoded since a client chose their names. A cut list ends in `...`."""
        names = [quote(name, safe="", errors="replace")[:_MAX_NAME_LENGTH] for name in self.changed]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES:] = ["..."]
        return ",".join(names)

    def learn_refused_field(self, error_body: bytes) -> bool:
        """Returns whether the backend refused an optional field by name. If so, the next attempt leaves it out."""
        text = error_body[:_MAX_ERROR_BYTES].decode(errors="replace").lower()
        if len(self.refused) >= _MAX_REFUSED_FIELDS or not _REFUSES_A_FIELD.search(text):
            return False
        words = set(re.findall(r"[a-z]+", text.replace("_", "").replace("stopsequences", "stop")))
        for field in self.optional:
            if field.replace("_", "") in words and field not in self.refused:
                self.refused += (field,)
                return True
        return False


# Undoing the adaptation in the reply


class AdaptedWriter(ChatWriter):
    """Restores the names of tools, applies stop sequences, and turns the answer tool's arguments into content."""

    def __init__(self, request_id: str, model: str, adaptation: Adaptation, *, stream: bool, wants_usage: bool) -> None:
        super().__init__(request_id, model, stream=stream, wants_usage=wants_usage)
        self._adaptation = adaptation
        self._stops = adaptation.stop_sequences
        self._stop_prefixes = {stop[:end] for stop in self._stops for end in range(1, len(stop))}
        self._longest_prefix = max(map(len, self._stop_prefixes), default=0)
        self._held_text = ""  # it may be the start of a stop sequence
        self._has_stopped = False
        self._calls_seen = 0
        self._is_in_answer = False
        self._has_answered = False

    def add_text(self, text: str | None, field: str = "content") -> None:
        """Adds text, unless it follows a stop sequence or stands outside the answer tool's call."""
        if field == "content" and self._adaptation.answer_tool:  # words around the call would spoil the JSON
            return
        if field == "content" and self._stops:
            self._write_until_stop(text or "")
        elif not self._has_stopped:
            super().add_text(text, field)

    def open_call(self, call_id: str | None, name: str, extra_fields: Fields | None = None) -> None:
        """Starts a tool call under the client's name for the tool, unless the client must not see the call."""
        self.close_call()
        self._release_held_text()
        self._calls_seen += 1
        if self._has_stopped or (self._adaptation.single_call and self._calls_seen > 1):
            return
        if name == self._adaptation.answer_tool:
            self._is_in_answer = True
        else:
            super().open_call(call_id, self._adaptation.tool_names.get(name, name), extra_fields)

    def add_arguments(self, piece: str | None) -> None:
        """Adds to the open call's arguments, or to the content if the call is the answer tool's."""
        if not self._is_in_answer:
            super().add_arguments(piece)
        elif piece:
            self._has_answered = True
            super().add_text(piece)

    def close_call(self) -> None:
        """Ends the open tool call. An answer without arguments becomes `{}`."""
        if not self._is_in_answer:
            super().close_call()
        elif not self._has_answered:
            super().add_text("{}")
        self._is_in_answer = False

    def finish(self, backend_reason: str | None, usage: TokenUsage, billing: Billing | None = None) -> None:
        """Ends the reply. If the backend reached its limit only after a stop sequence, the reason is `stop`."""
        self._release_held_text()
        if self._has_stopped and (backend_reason or "").lower() in TRUNCATED_FINISHES:
            backend_reason = "stop"
        super().finish(backend_reason, usage, billing)

    def _write_until_stop(self, text: str) -> None:
        """Writes the text before any stop sequence, and holds back an ending that may be the start of one."""
        if self._has_stopped:
            return
        text = self._held_text + text
        stop_starts = [start for start in map(text.find, self._stops) if start >= 0]
        if stop_starts:
            self._has_stopped = True
            self._held_text = ""
            super().add_text(text[: min(stop_starts)])
            return
        candidates = range(max(0, len(text) - self._longest_prefix), len(text))
        held_from = next((start for start in candidates if text[start:] in self._stop_prefixes), len(text))
        self._held_text = text[held_from:]
        super().add_text(text[:held_from])

    def _release_held_text(self) -> None:
        super().add_text(self._held_text)
        self._held_text = ""


# Copying each API's reply to a writer


def build_translating_reply(dialect: str, writer: ChatWriter) -> Reply:
    """Returns a parser for a backend's reply that also copies its output to `writer`."""
    reply = _TRANSLATING_REPLIES[dialect]()
    reply.writer = writer
    return reply


class _RewrittenOpenAIReply(OpenAIReply):
    """Used only where a reply has to be changed. Any other chat reply goes to the client as it came."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _copy_openai, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _copy_openai, self.writer)

    def count_text(self, events: list[bytes]) -> int:
        """Declines the fast path, which would keep events from `read_event`."""
        return 0


class _TranslatedAnthropicReply(AnthropicReply):
    """Copies a reply of the Messages API to a writer."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _copy_anthropic, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _copy_anthropic, self.writer)


class _TranslatedGeminiReply(GeminiReply):
    """Copies a reply of generateContent to a writer."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _copy_gemini, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _copy_gemini, self.writer)


class _TranslatedBedrockReply(BedrockReply):
    """Copies a reply of Converse to a writer. Its base class reads a whole reply as one event."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _copy_bedrock, self.writer)


_TranslatingReply = _RewrittenOpenAIReply | _TranslatedAnthropicReply | _TranslatedGeminiReply | _TranslatedBedrockReply
_TRANSLATING_REPLIES: dict[str, type[_TranslatingReply]] = {
    "openai": _RewrittenOpenAIReply,
    "anthropic": _TranslatedAnthropicReply,
    "gemini": _TranslatedGeminiReply,
    "vertex": _TranslatedGeminiReply,
    "bedrock": _TranslatedBedrockReply,
}


def _copy(data: bytes, copy_document: Callable[[ChatWriter, Any], None], writer: ChatWriter) -> None:
    """Copies an event or a whole reply to the writer. One of an unexpected shape fails the reply."""
    if data.strip() in NO_CONTENT_EVENTS:
        return
    try:
        copy_document(writer, _decode_encodable(data))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise unexpected_json_error(excerpt(data)) from None


def _decode_encodable(data: bytes) -> Any:
    """Decodes JSON into values that can be encoded again, which a token that is half a character cannot."""
    try:
        return msgspec.json.decode(data)
    except JSON_ERRORS:
        document = json.loads(data.decode(errors="replace"))
        return json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))


def _copy_anthropic(writer: ChatWriter, event: Any) -> None:
    for block in event.get("content") or ():  # only a whole reply has these
        if block["type"] == "tool_use":
            writer.write_call(block["id"], block["name"], block["input"])
        writer.add_reasoning(block.get("thinking"))
        writer.add_text(block.get("text"))
    block = event.get("content_block") or event.get("delta") or {}
    if block.get("type") == "tool_use":
        writer.open_call(block["id"], block["name"])
    elif event.get("type") == "content_block_stop":
        writer.close_call()
    writer.add_reasoning(block.get("thinking"))
    writer.add_text(block.get("text"))
    writer.add_arguments(block.get("partial_json"))


def _copy_gemini(writer: ChatWriter, document: Any) -> None:
    chunks = document if isinstance(document, list) else [document]
    for chunk in chunks:
        for candidate in (chunk.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                if part.get("thought"):
                    writer.add_reasoning(part.get("text"))
                else:
                    writer.add_text(part.get("text"))
                if call := part.get("functionCall"):
                    signature = part.get("thoughtSignature")
                    extra_fields = (
                        {"extra_content": {"google": {"thought_signature": signature}}} if signature else None
                    )
                    writer.write_call(call.get("id"), call["name"], call.get("args"), extra_fields)


def _copy_bedrock(writer: ChatWriter, event: Any) -> None:
    if tool := (event.get("start") or {}).get("toolUse"):
        writer.open_call(tool["toolUseId"], tool["name"])
    whole_blocks = ((event.get("output") or {}).get("message") or {}).get("content")
    for block in whole_blocks or [event.get("delta") or {}]:
        reasoning = block.get("reasoningContent") or {}
        writer.add_reasoning(reasoning.get("reasoningText", reasoning).get("text"))
        writer.add_text(block.get("text"))
        tool = block.get("toolUse")
        if tool and whole_blocks:
            writer.write_call(tool["toolUseId"], tool["name"], tool.get("input"))
        elif tool:
            writer.add_arguments(tool.get("input"))


def _copy_openai(writer: ChatWriter, chunk: Any) -> None:
    for choice in (chunk.get("choices") or ())[:1]:
        message = choice.get("delta") or choice.get("message") or {}
        writer.add_reasoning(message.get("reasoning_content") or message.get("reasoning"))
        writer.add_text(message.get("content"))
        writer.add_text(message.get("refusal"), "refusal")
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            if function.get("name"):
                writer.open_call(call.get("id"), function["name"])
            writer.add_arguments(function.get("arguments"))
