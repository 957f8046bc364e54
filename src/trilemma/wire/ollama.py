"""Ollama's own chat and generate APIs."""

from typing import Any

import msgspec

from trilemma.errors import InputError
from trilemma.records.record import Failure
from trilemma.wire import ask as asks
from trilemma.wire import finishes
from trilemma.wire.ask import Ask, Fields
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, milliseconds, stream_error
from trilemma.wire.reply import Reply, Timing

_SAMPLING = ("temperature", "top_p", "top_k", "seed", "stop", "presence_penalty", "frequency_penalty")


def chat_fields(ask: Ask, stream: bool) -> Fields:
    return _common_fields(ask, stream) | ({"messages": list(map(_message, ask.messages))} if ask.messages else {})


def generate_fields(ask: Ask, stream: bool) -> Fields:
    return _common_fields(ask, stream) | ({"prompt": ask.texts[0]} if ask.messages else {})


def _common_fields(ask: Ask, stream: bool) -> Fields:
    fields = {"stream": stream} | ask.fields
    if (wanted := asks.take_format(fields)) is not None:
        fields["format"] = wanted.get("schema", "json")
    options = asks.take_renamed(fields, dict(zip(_SAMPLING, _SAMPLING, strict=True)))
    return asks.merged(fields, {"options": options})


def _message(message: Fields) -> Fields:
    texts, images = [], []
    for part in asks.parts_of(message):
        if image := asks.image_of(part):
            images.append(image.inline("Ollama"))
        elif (text := asks.plain_text(part)) is not None:
            texts.append(text)
        else:
            raise InputError(f"Ollama takes text and images, and no part of type {str(part.get('type'))[:40]!r}")
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in asks.calls_of(message)]
    more = {name: value for name, value in (("images", images), ("tool_calls", calls)) if value}
    return message | {"content": "\n".join(texts)} | more


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Any] | None = None


class _Line(msgspec.Struct, gc=False):
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Count = None
    eval_count: Count = None
    total_duration: Any = None
    load_duration: Any = None
    prompt_eval_duration: Any = None
    eval_duration: Any = None
    error: Any = None


_decode = decoder_of(_Line)


class OllamaReply(Reply):
    __slots__ = ()
    may_be_lines = True

    def read_event(self, data: bytes, at: int) -> None:
        line = _decode(data)
        if line.error:
            raise stream_error(data)
        if line.done is None and line.message is None and line.response is None:
            raise ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: {error_text(data)}")
        message = line.message or _Message(line.response, line.thinking)
        self.take_output(at, message.content or "", message.thinking or "", str(message.tool_calls or ""))
        if line.done:
            self.finish_reason, self.end_marked = line.done_reason or "stop", True
            self.usage.input, self.usage.output = line.prompt_eval_count or None, line.eval_count or None
            fields, steps = msgspec.structs.asdict(line), ("load", "prompt_eval", "eval", "total")
            self.timing = Timing(None, *(milliseconds(fields, f"{step}_duration", 1e-6) for step in steps))
            finishes.check_finish(self.finish_reason, finishes.OLLAMA)

    def read_whole(self, data: bytes) -> None:
        self.read_event(data, 0)
        self._check_end()
