"""OpenAI's chat and completions APIs, with the quirks of the servers that copy them."""

import json
import re
from itertools import repeat
from typing import Annotated, Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire import finishes
from trilemma.wire.ask import Ask, Fields, text_of
from trilemma.wire.documents import (
    UNREADABLE,
    ReplyError,
    decode_leniently,
    error_text,
    milliseconds,
    stream_error,
)
from trilemma.wire.openai_usage import update_usage
from trilemma.wire.reply import Reply, Timing

_NOT_FINISHED = ("null", "none", "not_finished", "finish_reason_unspecified")  # some servers' words for null
_TEXT_VALUE = re.compile(rb'"(?:content|text)": ?"((?:[^"\\]|\\.)*)"')


def chat_fields(ask: Ask, stream: bool) -> Fields:
    return _stream_fields(stream) | ask.fields | ({"messages": ask.messages} if ask.messages else {})


def completion_fields(ask: Ask, stream: bool) -> Fields:
    prompt = {"prompt": "\n\n".join(map(text_of, ask.messages))} if ask.messages else {}
    return _stream_fields(stream) | ask.fields | prompt


def _stream_fields(stream: bool) -> Fields:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None
    custom: Any = None


class _Message(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    error: Any = None


class _Groq(msgspec.Struct, gc=False):
    usage: dict[str, Any] | None = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    message: Any = None
    x_groq: _Groq | None = None
    timings: Any = None
    metrics: Any = None
    model: Any = None
    service_tier: Any = None


_Text = Annotated[str, msgspec.Meta(min_length=1)]


class _TextDelta(msgspec.Struct, gc=False):
    content: _Text


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta | None = None
    text: str = ""
    finish_reason: None = None
    error: None = None


class _TextChunk(msgspec.Struct, gc=False):
    """Decodes only if the chunk says nothing about the reply's end, its usage or an error."""

    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None
    x_groq: None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_texts = msgspec.json.Decoder(list[str]).decode
_decode_text_lines = msgspec.json.Decoder(_TextChunk).decode_lines


class OpenAIReply(Reply):
    __slots__ = ()

    def read_event(self, data: bytes, at: int) -> None:
        try:
            chunk = _decode(data)
        except UNREADABLE:
            mark = data.strip()
            self.end_marked |= mark == b"[DONE]"
            if mark in (b"[DONE]", b""):
                return
            chunk = decode_leniently(data, _Chunk)
        before = self.characters
        for choice in chunk.choices or ():
            delta = choice.delta
            text = choice.text if delta is None else delta.content
            if self.first_answer_at is not None and text and type(text) is str and self.kept is None:
                self.characters += len(text)
            elif delta is not None and delta == _Message(text) and type(text) is str:
                self._note_output(at, text, "", "")
                self._note_service(chunk)
            else:
                self._read_output(choice, at)
                self._note_service(chunk)
            if choice.finish_reason or choice.error:
                self._note_service(chunk)
                self._read_finish(choice, data)
        if self.characters != before:
            self.output_times.append(at)
        if chunk.usage or chunk.error or chunk.x_groq or chunk.timings or not chunk.choices:
            self._read_envelope(chunk, data)

    def count_text(self, events: list[bytes]) -> int:
        try:
            texts = _texts_in_one_frame(events) or _texts_of(events)
        except UNREADABLE:
            return 0
        return sum(map(len, texts)) if len(texts) == len(events) and all(texts) else 0

    def read_whole(self, data: bytes) -> None:
        chunk = decode_leniently(data, _Chunk)
        self._read_envelope(chunk, data)
        if chunk.choices is None:
            raise ReplyError(Failure.MALFORMED, f"the reply has no choices: {error_text(data)}")
        for choice in chunk.choices:
            self._read_output(choice, 0)
            self._read_finish(choice, data)

    def _read_output(self, choice: _Choice, at: int) -> None:
        message = choice.delta or choice.message or _Message()
        text = message.content or choice.text or ""
        reasoning = message.reasoning or message.reasoning_content or ""
        if isinstance(text, list):
            reasoning += "".join(str(part["thinking"]) for part in text if part.get("thinking"))
            text = "".join(str(part.get("text") or "") for part in text)
        calls = (_words_of(call.function) + str(call.custom or "") for call in message.tool_calls or ())
        self._note_output(
            at, text, reasoning, "".join([message.refusal or "", *calls, _words_of(message.function_call)])
        )

    def _read_finish(self, choice: _Choice, data: bytes) -> None:
        if choice.finish_reason and choice.finish_reason.lower() not in _NOT_FINISHED:
            self.finish_reason = choice.finish_reason
        if choice.error:
            raise stream_error(json.dumps(choice.error).encode())
        try:
            finishes.check_finish(self.finish_reason, finishes.OPENAI)
        except ReplyError as error:
            if b'"error":' in data:
                error.message += f": {error_text(data)}"
            raise

    def _note_service(self, chunk: _Chunk) -> None:
        served = self.served
        served.model = chunk.model or served.model
        served.tier = chunk.service_tier or served.tier

    def _read_envelope(self, chunk: _Chunk, data: bytes) -> None:
        self._note_service(chunk)
        groq = chunk.x_groq or _Groq()
        if usage := chunk.usage or groq.usage:
            update_usage(self.usage, usage)
            self.served.note_usage(usage)
        self.timing = timing_of(chunk.timings, chunk.metrics, usage) or self.timing
        if chunk.error or (chunk.message and re.search(rb'"(object|type)"\s*:\s*"error"', data)):
            raise stream_error(data)
        if groq.error:
            raise ReplyError(Failure.STREAM_ERROR, str(groq.error))


def _texts_of(events: list[bytes]) -> list[str]:
    lines = b"".join(map(bytes.removeprefix, events, repeat(b"data: ")))
    if sum(map(len, events)) - len(lines) != len(b"data: ") * len(events):
        return []
    choices = [chunk.choices[0] for chunk in _decode_text_lines(lines)]
    return [choice.text if choice.delta is None else choice.delta.content for choice in choices]


def _texts_in_one_frame(events: list[bytes]) -> list[str]:
    """Most servers' events differ only in their text. Then what is around it need be decoded just once."""
    if not (text := _TEXT_VALUE.search(events[0])):
        return []
    before, after, data = events[0][: text.start(1)], events[0][text.end(1) :], b"".join(events)
    if (
        not events[-1].startswith(before)
        or not data.endswith(after)
        or _texts_of([before + b"\\u0000?" + after]) != ["\0?"]
    ):
        return []
    pieces = data[len(before) : -len(after)].split(after + before)
    return _decode_texts(b'["%b"]' % b'","'.join(pieces)) if len(pieces) == len(events) else []


def _words_of(function: _Function | None) -> str:
    return (function.name or "") + str(function.arguments or "") if function else ""


def timing_of(timings: Any, metrics: Any = None, usage: dict[str, Any] | None = None) -> Timing | None:
    """As llama.cpp, vLLM and Groq report it."""
    if timings:
        return Timing(prefill=milliseconds(timings, "prompt_ms"), decode=milliseconds(timings, "predicted_ms"))
    if metrics:
        queue, prefill = milliseconds(metrics, "queue_time_ms"), milliseconds(metrics, "time_to_first_token_ms")
        return Timing(queue=queue, prefill=prefill, decode=milliseconds(metrics, "generation_time_ms"))
    if usage and usage.get("completion_time") is not None:
        queue, prefill, decode = (milliseconds(usage, f"{n}_time", 1000) for n in ("queue", "prompt", "completion"))
        return Timing(queue=queue, prefill=prefill, decode=decode)
    return None
