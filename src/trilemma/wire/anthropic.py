"""Anthropic's messages API."""

from typing import Any

import msgspec

from trilemma.records import billing
from trilemma.records.billing import Iteration, plain_name
from trilemma.records.record import Failure
from trilemma.wire import finishes
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, first_known, stream_error
from trilemma.wire.reply import Reply, converted

HEADERS = {"anthropic-version": "2023-06-01"}  # later versions refuse temperature, top_p and top_k
_MOST_ITERATIONS = 1000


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
    iterations: "list[_Usage] | None" = None
    type: Any = None  # of an iteration, as is the model
    model: Any = None


class _Block(msgspec.Struct, gc=False):
    type: Any = None
    to: Any = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    model: Any = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: dict[str, Any] | None = None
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
            if kind == "content_block_start":
                self._note_block(block)
            if block.partial_json or block.name:
                self._named_call = (at, block.name) if block.name else None
        elif kind == "message_start" and isinstance(event.message, _Message):
            self.served.model = event.message.model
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
        self.served.model = message.model
        for block in message.content:
            self._note_block(block)
            self.take_output(0, block.text or "", block.thinking or "", f"{block.name}{block.input}" * bool(block.name))
        self.finish_reason = message.stop_reason
        self._count(message.usage, final=True)
        finishes.check_finish(self.finish_reason, finishes.ANTHROPIC)

    def _note_block(self, block: _Block) -> None:
        """A stream that is cut short has no final usage, so its blocks must tell of searches and of a fallback."""
        if block.type == "server_tool_use" and block.name == "web_search":
            self.served.count_tool(billing.WEB_SEARCHES)
        elif block.type == "fallback" and isinstance(block.to, dict):
            self.served.model = block.to.get("model") or self.served.model

    def _note_iterations(self, iterations: list[_Usage]) -> None:
        """The usage's own counts leave out compaction, an advisor, and a model that declined."""
        if len(iterations) > _MOST_ITERATIONS:
            raise ReplyError(Failure.TOO_LARGE, f"its usage passed the limit of {_MOST_ITERATIONS:,} iterations")
        fallback = next((entry for entry in iterations if entry.type == "fallback_message"), None)
        if fallback:
            self.served.model = fallback.model or self.served.model
            # A model that declined before any output is not billed.
            iterations = [entry for entry in iterations if entry.output_tokens or entry.type != "message"]
        elif not any(entry.type == "message" for entry in iterations):
            iterations = [*iterations, converted(self.served.usage or {}, _Usage)]
        if fallback or len(iterations) > 1:
            self.served.iterations = tuple(_iteration_of(entry, self.served.model) for entry in iterations)

    def _count(self, fields: dict[str, Any] | None, *, final: bool) -> None:
        """The opening event's output count is a placeholder. Cached input is counted beside the rest."""
        if fields is None:
            return
        theirs = converted(fields, _Usage)
        self.served.note_usage(fields)
        if final and theirs.iterations:
            self._note_iterations(theirs.iterations)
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


def _iteration_of(entry: _Usage, reply_model: Any) -> Iteration:
    cached = entry.cache_read_input_tokens or 0
    written = entry.cache_creation_input_tokens or 0
    is_other_model = isinstance(entry.model, str) and entry.model != reply_model
    return Iteration(
        model=plain_name(entry.model) if is_other_model else None,
        input_tokens=(entry.input_tokens or 0) + cached + written,
        output_tokens=entry.output_tokens or 0,
        cached_tokens=cached,
        cache_write_tokens=written,
        cache_write_1h_tokens=(entry.cache_creation or _Details()).ephemeral_1h_input_tokens or 0,
    )
