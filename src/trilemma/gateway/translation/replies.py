"""The decoders of `wire/`, which also hand what they have found sound to a writer of chat replies."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire.anthropic import AnthropicReply
from trilemma.wire.bedrock import BedrockReply
from trilemma.wire.chat_writer import ChatWriter
from trilemma.wire.documents import UNREADABLE, ReplyError, excerpt
from trilemma.wire.gemini import GeminiReply
from trilemma.wire.openai import OpenAIReply
from trilemma.wire.reply import Reply


def _copy(data: bytes, write: Callable[[ChatWriter, Any], None], writer: ChatWriter) -> None:
    if data.strip() not in (b"[DONE]", b""):
        try:
            write(writer, _decoded(data))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            raise ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: {excerpt(data)}") from None


def _decoded(data: bytes) -> Any:
    """A token may be half a character, which cannot be written out again."""
    try:
        return msgspec.json.decode(data)
    except UNREADABLE:
        return json.loads(
            json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False).encode(errors="replace")
        )


def _of_anthropic(writer: ChatWriter, event: Any) -> None:
    for block in event.get("content") or ():
        if block["type"] == "tool_use":
            writer.call(block["id"], block["name"], block["input"])
        writer.think(block.get("thinking"))
        writer.say(block.get("text"))
    block = event.get("content_block") or event.get("delta") or {}
    if block.get("type") == "tool_use":
        writer.open_call(block["id"], block["name"])
    elif event.get("type") == "content_block_stop":
        writer.close_call()
    writer.think(block.get("thinking"))
    writer.say(block.get("text"))
    writer.add_arguments(block.get("partial_json"))


def _of_gemini(writer: ChatWriter, document: Any) -> None:
    for chunk in document if isinstance(document, list) else [document]:
        for candidate in (chunk.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                (writer.think if part.get("thought") else writer.say)(part.get("text"))
                if call := part.get("functionCall"):
                    signature = part.get("thoughtSignature")
                    more = {"extra_content": {"google": {"thought_signature": signature}}} if signature else None
                    writer.call(call.get("id"), call["name"], call.get("args"), more)


def _of_bedrock(writer: ChatWriter, event: Any) -> None:
    if tool := (event.get("start") or {}).get("toolUse"):
        writer.open_call(tool["toolUseId"], tool["name"])
    whole = ((event.get("output") or {}).get("message") or {}).get("content")
    for block in whole or [event.get("delta") or {}]:
        reasoning, tool = block.get("reasoningContent") or {}, block.get("toolUse")
        writer.think(reasoning.get("reasoningText", reasoning).get("text"))
        writer.say(block.get("text"))
        if tool and whole:
            writer.call(tool["toolUseId"], tool["name"], tool.get("input"))
        elif tool:
            writer.add_arguments(tool.get("input"))


def _of_openai(writer: ChatWriter, chunk: Any) -> None:
    for choice in (chunk.get("choices") or ())[:1]:
        message = choice.get("delta") or choice.get("message") or {}
        writer.think(message.get("reasoning_content") or message.get("reasoning"))
        writer.say(message.get("content"))
        writer.say(message.get("refusal"), "refusal")
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            if function.get("name"):
                writer.open_call(call.get("id"), function["name"])
            writer.add_arguments(function.get("arguments"))


class _OpenAI(OpenAIReply):
    """Is used only where a reply has to be changed. Any other goes to the client as it came."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _of_openai, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _of_openai, self.writer)

    def count_text(self, events: list[bytes]) -> int:
        """Declines the shortcut that would keep events from `read_event`."""
        return 0


class _Anthropic(AnthropicReply):
    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _of_anthropic, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _of_anthropic, self.writer)


class _Gemini(GeminiReply):
    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _of_gemini, self.writer)

    def read_whole(self, data: bytes) -> None:
        super().read_whole(data)
        _copy(data, _of_gemini, self.writer)


class _Bedrock(BedrockReply):
    """It reads a whole reply as one event."""

    writer: ChatWriter

    def read_event(self, data: bytes, at: int) -> None:
        super().read_event(data, at)
        _copy(data, _of_bedrock, self.writer)


_READERS: dict[str, type[_OpenAI | _Anthropic | _Gemini | _Bedrock]] = {
    "openai": _OpenAI,
    "anthropic": _Anthropic,
    "gemini": _Gemini,
    "vertex": _Gemini,
    "bedrock": _Bedrock,
}


def reader_of(dialect: str, writer: ChatWriter) -> Reply:
    reply = _READERS[dialect]()
    reply.writer = writer
    return reply
