"""Anthropic's messages API."""

from typing import Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire import finishes
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, first_known, stream_error
from trilemma.wire.reply import Reply

HEADERS = {"anthropic-version": "2023-06-01"}  # later versions refuse temperature, top_p and top_k


class _Details(msgspec.Struct, gc=False):
    thinking_tokens: Count = None
    ephemeral_1h_input_tokens: Count = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation: _Details | None = None
    output_tokens_details: _Details | None = None


class _Block(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event, _decode_message = decoder_of(_Event), decoder_of(_Message)


class AnthropicReply(Reply):
    __slots__ = ("_named_call", "_uncached")

    def __init__(self) -> None:
        super().__init__()
        self._uncached: int | None = None
        self._named_call: tuple[int, str] | None = None

    def read_event(self, data: bytes, at: int) -> None:
        if data.strip() in (b"[DONE]", b""):
            return
        event = _decode_event(data)
        kind, block = event.type, event.delta or event.content_block or _Block()
        if kind in ("content_block_delta", "content_block_start"):
            self.take_output(at, block.text or "", block.thinking or "", block.partial_json or "")
            if block.partial_json or block.name:
                self._named_call = (at, block.name) if block.name else None
        elif kind == "message_start" and isinstance(event.message, _Message):
            self._count(event.message.usage, final=False)
        elif kind in ("content_block_stop", "message_delta"):
            if self._named_call:  # a call with no arguments has nothing but its name
                named_at, name = self._named_call
                self.take_output(max([named_at, *self.output_times[-1:]]), call=name)
            self._named_call, self.finish_reason = None, block.stop_reason or self.finish_reason
            self._count(event.usage, final=True)
            finishes.check_finish(self.finish_reason, finishes.ANTHROPIC)
        elif kind == "message_stop":
            self.end_marked = True
        elif kind == "error" or event.error:
            raise stream_error(data)

    def read_whole(self, data: bytes) -> None:
        message = _decode_message(data)
        if message.error or message.content is None:
            if message.error:
                raise stream_error(data)
            raise ReplyError(Failure.MALFORMED, error_text(data))
        for block in message.content:
            self.take_output(0, block.text or "", block.thinking or "", f"{block.name}{block.input}" * bool(block.name))
        self.finish_reason = message.stop_reason
        self._count(message.usage, final=True)
        finishes.check_finish(self.finish_reason, finishes.ANTHROPIC)

    def _count(self, theirs: _Usage | None, *, final: bool) -> None:
        """The opening event's output count is a placeholder. Cached input is counted beside the rest."""
        if theirs is None:
            return
        ours = self.usage
        cache_counted = bool(theirs.cache_read_input_tokens or theirs.cache_creation_input_tokens)
        if theirs.input_tokens or (theirs.input_tokens == 0 and cache_counted):
            self._uncached = theirs.input_tokens
        ours.cached = first_known(theirs.cache_read_input_tokens or None, ours.cached, theirs.cache_read_input_tokens)
        ours.cache_write = theirs.cache_creation_input_tokens or ours.cache_write
        ours.cache_write_1h = (theirs.cache_creation or _Details()).ephemeral_1h_input_tokens or ours.cache_write_1h
        ours.input = (self._uncached or 0) + (ours.cached or 0) + (ours.cache_write or 0) or None
        if final:
            ours.output = theirs.output_tokens or ours.output
            ours.reasoning = first_known((theirs.output_tokens_details or _Details()).thinking_tokens, ours.reasoning)
