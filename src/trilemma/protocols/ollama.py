"""Ollama's native chat and generate APIs."""

from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.protocols.failures import error_text, stream_error, unexpected_json_error
from trilemma.protocols.reply import OLLAMA_FINISHES, Reply, build_decoder, check_finish
from trilemma.protocols.request import (
    Fields,
    ModelRequest,
    merge_fields,
    message_parts,
    parse_image,
    parse_tool_calls,
    plain_text,
    pop_renamed,
    pop_response_format,
)
from trilemma.protocols.usage import ReportedTiming, TokenCount, read_timing_ms

_OPTIONS = ("temperature", "top_p", "top_k", "seed", "stop", "presence_penalty", "frequency_penalty")
_MS_PER_NS = 1e-6

# Requests


def build_chat_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request to /api/chat."""
    fields = _common_fields(request, stream)
    if request.messages:
        fields["messages"] = list(map(_convert_message, request.messages))
    return fields


def build_generate_fields(request: ModelRequest, stream: bool) -> Fields:
    """Returns the body fields of a request to /api/generate."""
    fields = _common_fields(request, stream)
    if request.messages:
        fields["prompt"] = request.texts[0]
    return fields


def _common_fields(request: ModelRequest, stream: bool) -> Fields:
    fields = {"stream": stream} | request.fields
    response_format = pop_response_format(fields)
    if response_format is not None:
        fields["format"] = response_format.get("schema", "json")
    options = pop_renamed(fields, {name: name for name in _OPTIONS})
    return merge_fields(fields, {"options": options})


def _convert_message(message: Fields) -> Fields:
    texts = []
    images = []
    for part in message_parts(message):
        if image := parse_image(part):
            images.append(image.require_data("Ollama"))
            continue
        text = plain_text(part)
        if text is None:
            raise InputError(f"Ollama takes text and images, and no part of type {str(part.get('type'))[:40]!r}")
        texts.append(text)
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in parse_tool_calls(message)]
    converted: Fields = message | {"content": "\n".join(texts)}
    if images:
        converted["images"] = images
    if calls:
        converted["tool_calls"] = calls
    return converted


# Replies


class _OllamaMessage(msgspec.Struct, gc=False):
    """The output in one line of the chat API."""

    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Any] | None = None


class _OllamaLine(msgspec.Struct, gc=False):
    """One line of a stream, or a whole reply. Durations are in nanoseconds."""

    message: _OllamaMessage | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: TokenCount = None
    eval_count: TokenCount = None
    total_duration: Any = None
    load_duration: Any = None
    prompt_eval_duration: Any = None
    eval_duration: Any = None
    error: Any = None


_decode_line = build_decoder(_OllamaLine)


class OllamaReply(Reply):
    """Parses a reply of either API. A stream is JSON lines."""

    __slots__ = ()
    allows_json_lines = True

    def read_event(self, data: bytes, at: int) -> None:
        """Parses one line of a stream."""
        line = _decode_line(data)
        if line.error:
            raise stream_error(data)
        if line.done is None and line.message is None and line.response is None:
            raise unexpected_json_error(error_text(data))
        message = line.message or _OllamaMessage(content=line.response, thinking=line.thinking)
        self.record_output(at, message.content or "", message.thinking or "", str(message.tool_calls or ""))
        if line.done:
            self._read_last_line(line)

    def read_whole(self, data: bytes) -> None:
        """Parses a reply that was not streamed, which looks like a stream's last line."""
        self.read_event(data, 0)
        self._check_end()

    def _read_last_line(self, line: _OllamaLine) -> None:
        self.finish_reason = line.done_reason or "stop"
        self.saw_end_marker = True
        self.usage.input = line.prompt_eval_count or None
        self.usage.output = line.eval_count or None
        fields = msgspec.structs.asdict(line)
        self.timing = ReportedTiming(
            load=read_timing_ms(fields, "load_duration", _MS_PER_NS),
            prefill=read_timing_ms(fields, "prompt_eval_duration", _MS_PER_NS),
            decode=read_timing_ms(fields, "eval_duration", _MS_PER_NS),
            total=read_timing_ms(fields, "total_duration", _MS_PER_NS),
        )
        check_finish(self.finish_reason, OLLAMA_FINISHES)
