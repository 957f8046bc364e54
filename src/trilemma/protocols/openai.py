"""OpenAI's chat, completions and embeddings APIs, with the quirks of the servers that copy them.

Chat is also the API in which the gateway answers, so this module writes chat replies too.
"""

import json
import re
import time
from collections.abc import Mapping
from itertools import repeat
from typing import Annotated, Any

import msgspec

from trilemma.protocols.failures import JSON_ERRORS, ReplyError, error_text, excerpt, stream_error
from trilemma.protocols.reply import (
    COMPLETE_FINISHES,
    NO_CONTENT_EVENTS,
    OPENAI_FINISHES,
    TRUNCATED_FINISHES,
    Reply,
    check_finish,
    decode_leniently,
)
from trilemma.protocols.request import Fields, ModelRequest, message_text
from trilemma.protocols.usage import (
    ReportedTiming,
    TokenCount,
    TokenUsage,
    convert_usage,
    read_timing_ms,
    update_openai_usage,
)
from trilemma.records.record import (
    INPUT_AUDIO,
    INPUT_IMAGE,
    NO_BILLING,
    OUTPUT_AUDIO,
    OUTPUT_IMAGE,
    STANDARD_TIER,
    WEB_SEARCHES,
    Billing,
    Failure,
    is_filtered,
)

_NOT_FINISHED = ("null", "none", "not_finished", "finish_reason_unspecified")  # some servers' words for null
_TEXT_VALUE = re.compile(rb'"(?:content|text)": ?"((?:[^"\\]|\\.)*)"')
_ERROR_OBJECT = re.compile(rb'"(object|type)"\s*:\s*"error"')
_VECTOR_START = re.compile(rb'"[^"]|\[\s*[-\d\[]')  # base64, or an array of numbers or of arrays

# Requests


def build_chat_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a chat request."""
    fields = _stream_fields(stream) | request.fields
    if request.messages:
        fields["messages"] = request.messages
    return fields


def build_completion_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a completions request."""
    fields = _stream_fields(stream) | request.fields
    if request.messages:
        fields["prompt"] = "\n\n".join(map(message_text, request.messages))
    return fields


def build_embedding_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of an embeddings request, which is never streamed."""
    fields = dict(request.fields)
    if request.messages:
        fields["input"] = request.texts
    return fields


def _stream_fields(stream: bool) -> Fields:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


# Chat and completions replies


class _ChatFunction(msgspec.Struct, gc=False):
    """A function call, or a piece of one."""

    name: str | None = None
    arguments: Any = None


class _ChatToolCall(msgspec.Struct, gc=False):
    """A call to a function or to a custom tool."""

    function: _ChatFunction | None = None
    custom: Any = None


class _ChatMessage(msgspec.Struct, gc=False):
    """A whole message, or a delta of one."""

    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    function_call: _ChatFunction | None = None


class _ChatChoice(msgspec.Struct, gc=False):
    """One choice. Chat has `delta` or `message`, and completions has `text`."""

    delta: _ChatMessage | None = None
    message: _ChatMessage | None = None
    text: str | None = None
    finish_reason: str | None = None
    error: Any = None


class _GroqExtension(msgspec.Struct, gc=False):
    """Where Groq puts a stream's usage and errors."""

    usage: dict[str, Any] | None = None
    error: Any = None


class _ChatChunk(msgspec.Struct, gc=False):
    """One event of a stream, or a whole reply."""

    choices: list[_ChatChoice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    message: Any = None
    x_groq: _GroqExtension | None = None
    timings: Any = None
    metrics: Any = None
    model: Any = None
    service_tier: Any = None


_NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]


class _ChatTextDelta(msgspec.Struct, gc=False):
    """A delta that has text."""

    content: _NonEmptyText


class _ChatTextChoice(msgspec.Struct, gc=False):
    """A choice with no finish reason and no error."""

    delta: _ChatTextDelta | None = None
    text: str = ""
    finish_reason: None = None
    error: None = None


class _ChatTextChunk(msgspec.Struct, gc=False):
    """A chunk of plain text. It fails to decode if it has a finish reason, usage or an error."""

    choices: tuple[_ChatTextChoice]
    usage: None = None
    error: None = None
    x_groq: None = None


_decode_chunk = msgspec.json.Decoder(_ChatChunk).decode
_decode_strings = msgspec.json.Decoder(list[str]).decode
_decode_text_chunks = msgspec.json.Decoder(_ChatTextChunk).decode_lines


class OpenAIReply(Reply):
    """Parses a reply of the chat API or the completions API."""

    __slots__ = ()

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one chunk. This runs for every token, so the usual cases come first and make no calls."""
        try:
            chunk = _decode_chunk(data)
        except JSON_ERRORS:
            marker = data.strip()
            if marker == b"[DONE]":
                self.saw_end_marker = True
            if marker in NO_CONTENT_EVENTS:
                return
            chunk = decode_leniently(data, _ChatChunk)
        characters_before = self.characters
        for choice in chunk.choices or ():
            delta = choice.delta
            text = choice.text if delta is None else delta.content
            if self.first_answer_at is not None and text and type(text) is str and self.kept_text is None:
                self.characters += len(text)
            elif delta is not None and delta == _ChatMessage(text) and type(text) is str:  # it holds only text
                self._count_output(at, text, "", "")
                self._note_service(chunk)
            else:
                self._read_output(choice, at)
                self._note_service(chunk)
            if choice.finish_reason or choice.error:
                self._note_service(chunk)
                self._read_finish(choice, data)
        if self.characters != characters_before:
            self.output_times.append(at)
        if chunk.usage or chunk.error or chunk.x_groq or chunk.timings or not chunk.choices:
            self._read_envelope(chunk, data)

    def count_text(self, events: list[bytes]) -> int:
        """Returns the characters in events that each hold only answer text, or 0 if any holds something else."""
        try:
            texts = _decode_uniform_events(events) or _decode_text_events(events)
        except JSON_ERRORS:
            return 0
        return sum(map(len, texts)) if len(texts) == len(events) and all(texts) else 0

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed."""
        chunk = decode_leniently(data, _ChatChunk)
        self._read_envelope(chunk, data)
        if chunk.choices is None:
            raise ReplyError(Failure.MALFORMED, f"the reply has no choices: {error_text(data)}")
        for choice in chunk.choices:
            self._read_output(choice, 0)
            self._read_finish(choice, data)

    def _read_output(self, choice: _ChatChoice, at: int) -> None:
        message = choice.delta or choice.message or _ChatMessage()
        text = message.content or choice.text or ""
        reasoning = message.reasoning or message.reasoning_content or ""
        if isinstance(text, list):
            reasoning += "".join(str(part["thinking"]) for part in text if part.get("thinking"))
            text = "".join(str(part.get("text") or "") for part in text)
        call_text = message.refusal or ""
        for call in message.tool_calls or ():
            call_text += _function_text(call.function) + str(call.custom or "")
        call_text += _function_text(message.function_call)
        self._count_output(at, text, reasoning, call_text)

    def _read_finish(self, choice: _ChatChoice, data: bytes) -> None:
        if choice.finish_reason and choice.finish_reason.lower() not in _NOT_FINISHED:
            self.finish_reason = choice.finish_reason
        if choice.error:
            raise stream_error(json.dumps(choice.error).encode())
        try:
            check_finish(self.finish_reason, OPENAI_FINISHES)
        except ReplyError as error:
            if b'"error":' in data:
                error.message += f": {error_text(data)}"
            raise

    def _note_service(self, chunk: _ChatChunk) -> None:
        served = self.service_details
        served.model = chunk.model or served.model
        served.tier = chunk.service_tier or served.tier

    def _read_envelope(self, chunk: _ChatChunk, data: bytes) -> None:
        """Reads what stands beside the choices: usage, timings and errors."""
        self._note_service(chunk)
        groq = chunk.x_groq or _GroqExtension()
        usage = chunk.usage or groq.usage
        if usage:
            update_openai_usage(self.usage, usage)
            self.service_details.note_usage(usage)
        self.timing = parse_timing(chunk.timings, chunk.metrics, usage) or self.timing
        if chunk.error or (chunk.message and _ERROR_OBJECT.search(data)):
            raise stream_error(data)
        if groq.error:
            raise ReplyError(Failure.STREAM_ERROR, str(groq.error))


def parse_timing(timings: Any, metrics: Any = None, usage: dict[str, Any] | None = None) -> ReportedTiming | None:
    """Returns the server's timings from llama.cpp's `timings`, vLLM's `metrics` or Groq's `usage`."""
    if timings:
        return ReportedTiming(
            prefill=read_timing_ms(timings, "prompt_ms"),
            decode=read_timing_ms(timings, "predicted_ms"),
        )
    if metrics:
        return ReportedTiming(
            queue=read_timing_ms(metrics, "queue_time_ms"),
            prefill=read_timing_ms(metrics, "time_to_first_token_ms"),
            decode=read_timing_ms(metrics, "generation_time_ms"),
        )
    if usage and usage.get("completion_time") is not None:
        return ReportedTiming(
            queue=read_timing_ms(usage, "queue_time", unit_ms=1000),
            prefill=read_timing_ms(usage, "prompt_time", unit_ms=1000),
            decode=read_timing_ms(usage, "completion_time", unit_ms=1000),
        )
    return None


def _decode_text_events(events: list[bytes]) -> list[str]:
    """Returns the text of each event, decoding all of them in one call. Returns none if any is not a `data:` line."""
    lines = b"".join(map(bytes.removeprefix, events, repeat(b"data: ")))
    if sum(map(len, events)) - len(lines) != len(b"data: ") * len(events):
        return []
    choices = [chunk.choices[0] for chunk in _decode_text_chunks(lines)]
    return [choice.text if choice.delta is None else choice.delta.content for choice in choices]


def _decode_uniform_events(events: list[bytes]) -> list[str]:
    """Returns the text of each event if they differ in nothing else, as with most servers, and otherwise none.

    The JSON around the text is decoded only once, with a probe in place of the text to confirm that it is the answer.
    """
    first_text = _TEXT_VALUE.search(events[0])
    if not first_text:
        return []
    prefix = events[0][: first_text.start(1)]
    suffix = events[0][first_text.end(1) :]
    data = b"".join(events)
    if not events[-1].startswith(prefix) or not data.endswith(suffix):
        return []
    if _decode_text_events([prefix + b"\\u0000?" + suffix]) != ["\0?"]:
        return []
    escaped_texts = data[len(prefix) : -len(suffix)].split(suffix + prefix)
    if len(escaped_texts) != len(events):
        return []
    return _decode_strings(b'["%b"]' % b'","'.join(escaped_texts))


def _function_text(function: _ChatFunction | None) -> str:
    if function is None:
        return ""
    return (function.name or "") + str(function.arguments or "")


# Embeddings replies


class _EmbeddingItem(msgspec.Struct, gc=False):
    """One input's vector."""

    embedding: msgspec.Raw = msgspec.Raw()  # left as bytes: thousands of floats would hold up other reads


class _EmbeddingUsage(msgspec.Struct, gc=False):
    """The token counts of an embeddings reply."""

    prompt_tokens: TokenCount = None
    total_tokens: TokenCount = None


class _EmbeddingList(msgspec.Struct, gc=False):
    """A whole embeddings reply."""

    data: list[_EmbeddingItem] | None = None
    usage: dict[str, Any] | None = None
    model: Any = None
    error: Any = None


_decode_embeddings = msgspec.json.Decoder(_EmbeddingList, strict=False).decode


class EmbeddingsReply(Reply):
    """Parses a reply of the embeddings API. Its `characters` is the number of vectors."""

    __slots__ = ("_batch_size",)

    def __init__(self, batch_size: int | None = None) -> None:
        super().__init__()
        self._batch_size = batch_size
        self.usage.output = 0

    def read_event(self, data: bytes, at: int) -> None:
        """Fails the reply, since embeddings are never streamed."""
        raise ReplyError(Failure.MALFORMED, f"a stream came in place of embeddings: {excerpt(data)}")

    def read_whole(self, data: bytes) -> None:
        """Parses the reply, and checks that it has a vector for each input."""
        try:
            reply = _decode_embeddings(data)
        except JSON_ERRORS:
            reply = _EmbeddingList()
        if reply.error:
            raise stream_error(data)
        if reply.data is None:
            raise ReplyError(Failure.MALFORMED, f"the reply has no embeddings: {error_text(data)}")
        self.service_details.model = reply.model
        if reply.usage:
            counts = convert_usage(reply.usage, _EmbeddingUsage)
            self.usage.input = counts.prompt_tokens or counts.total_tokens or None
            self.service_details.note_usage(reply.usage)
        vectors = len(list(filter(_is_vector, reply.data)))
        inputs = self._batch_size or len(reply.data)
        self.characters = vectors
        if vectors and vectors != inputs:
            raise ReplyError(Failure.MALFORMED, f"the reply holds {vectors:,} embeddings for {inputs:,} inputs")


def _is_vector(item: _EmbeddingItem) -> bool:
    start = bytes(memoryview(item.embedding)[:64])
    return _VECTOR_START.match(start) is not None


# Writing chat replies

_SERVICE_TIERS = {STANDARD_TIER: "default", "flex": "flex", "priority": "priority", "fast": "fast"}


class ChatWriter:
    """Writes a reply as the chat API does, streamed or whole. It collects the bytes that are ready for the client."""

    def __init__(self, request_id: str, model: str, *, stream: bool, wants_usage: bool) -> None:
        self.pending_output: list[bytes] = []
        self.stream = stream
        self._wants_usage = wants_usage
        kind = "chat.completion.chunk" if stream else "chat.completion"
        self._envelope = {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": model}
        self._role: dict[str, Any] = {"role": "assistant"}  # only a stream's first delta has it
        self._texts: dict[str, list[str]] = {}  # by field, for a reply that is not streamed
        self._calls: list[dict[str, Any]] = []
        self._is_in_call = False
        self._has_arguments = False

    def add_text(self, text: str | None, field: str = "content") -> None:
        """Adds text to the message's content, or to another of its fields."""
        if not text:
            return
        if self.stream:
            self._write_delta({field: text})
        else:
            self._texts.setdefault(field, []).append(text)

    def add_reasoning(self, text: str | None) -> None:
        """Adds text to the message's reasoning."""
        self.add_text(text, "reasoning_content")

    def open_call(self, call_id: str | None, name: str, extra_fields: Fields | None = None) -> None:
        """Starts a tool call, and ends the one before. A call without an id gets one."""
        self.close_call()
        call_id = call_id or f"call_{self._envelope['id']}_{len(self._calls)}".replace("chatcmpl-", "")
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}} | (extra_fields or {})
        self._calls.append(call)
        self._is_in_call = True
        self._has_arguments = False
        if self.stream:
            self._write_delta({"tool_calls": [{"index": len(self._calls) - 1, **call}]})

    def add_arguments(self, piece: str | None) -> None:
        """Adds to the open call's arguments. Those of a provider's own tool come outside a call, and are dropped."""
        if not piece or not self._is_in_call:
            return
        self._has_arguments = True
        if self.stream:
            self._write_delta({"tool_calls": [{"index": len(self._calls) - 1, "function": {"arguments": piece}}]})
        else:
            self._calls[-1]["function"]["arguments"] += piece

    def close_call(self) -> None:
        """Ends the open tool call, if there is one. Its arguments are `{}` if none came."""
        if not self._has_arguments:
            self.add_arguments("{}")
        self._is_in_call = False

    def write_call(self, call_id: str | None, name: str, arguments: Any, extra_fields: Fields | None = None) -> None:
        """Writes a whole tool call."""
        self.open_call(call_id, name, extra_fields)
        self.add_arguments(msgspec.json.encode(arguments or {}).decode())
        self.close_call()

    def finish(self, backend_reason: str | None, usage: TokenUsage, billing: Billing | None = None) -> None:
        """Ends the reply with the backend's finish reason and usage."""
        self.close_call()
        billing = billing or NO_BILLING
        self._envelope |= _service_tier_field(billing)
        reason = self._chat_finish_reason(backend_reason)
        usage_field = _usage_field(usage.billed(), billing.units or {})
        if self.stream:
            self._write_delta({}, reason)
            if self._wants_usage and usage_field:
                self._write_event({"choices": [], **usage_field})
            self.pending_output.append(b"data: [DONE]\n\n")
            return
        message = self._role | {"content": None} | {field: "".join(texts) for field, texts in self._texts.items()}
        if self._calls:
            message["tool_calls"] = self._calls
        choice = {"index": 0, "message": message, "finish_reason": reason}
        self.pending_output.append(msgspec.json.encode(self._envelope | {"choices": [choice], **usage_field}))

    def _chat_finish_reason(self, backend_reason: str | None) -> str:
        """Returns OpenAI's name for a reason. An unknown one is passed on: `stop` would call a fragment complete."""
        reason = (backend_reason or "stop").lower()
        if reason in COMPLETE_FINISHES:
            return "tool_calls" if self._calls else "stop"
        if reason in TRUNCATED_FINISHES:
            return "length"
        return "content_filter" if is_filtered(reason) else reason

    def _write_delta(self, delta: Fields, reason: str | None = None) -> None:
        self._write_event({"choices": [{"index": 0, "delta": self._role | delta, "finish_reason": reason}]})
        self._role = {}

    def _write_event(self, fields: Fields) -> None:
        self.pending_output.append(b"data: %b\n\n" % msgspec.json.encode(self._envelope | fields))


def _service_tier_field(billing: Billing) -> dict[str, str]:
    """Returns the field that names the tier which served the reply, if the chat API has a name for it."""
    for tier in billing.tiers:
        if tier in _SERVICE_TIERS:
            return {"service_tier": _SERVICE_TIERS[tier]}
    return {}


def _usage_field(usage: TokenUsage, units: dict[str, float]) -> Fields:
    """Returns `usage`, without what the backend did not count. Searches and 1h writes go where proxies put them."""
    if usage.input is None:
        return {}
    output = usage.output or 0
    input_details = {
        "cached_tokens": usage.cached,
        "cache_write_tokens": usage.cache_write,
        "audio_tokens": units.get(INPUT_AUDIO),
        "image_tokens": units.get(INPUT_IMAGE),
    }
    output_details = {
        "reasoning_tokens": usage.reasoning,
        "audio_tokens": units.get(OUTPUT_AUDIO),
        "image_tokens": units.get(OUTPUT_IMAGE),
    }
    groups: dict[str, Mapping[str, float | None]] = {
        "prompt_tokens_details": input_details,
        "completion_tokens_details": output_details,
        "cache_creation": {"ephemeral_1h_input_tokens": usage.cache_write_1h},
        "server_tool_use": {"web_search_requests": units.get(WEB_SEARCHES)},
    }
    counts: dict[str, Any] = {"prompt_tokens": usage.input, "completion_tokens": output}
    counts["total_tokens"] = usage.input + output
    for group, fields in groups.items():
        if known := {name: count for name, count in fields.items() if count is not None}:
            counts[group] = known
    return {"usage": counts}
