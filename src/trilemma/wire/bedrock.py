"""Amazon Bedrock's Converse API. A stream's binary frames are taken apart by botocore."""

import struct
from typing import Any

import msgspec

from trilemma.records.record import Failure
from trilemma.wire import finishes
from trilemma.wire.ask import Fields
from trilemma.wire.documents import Count, ReplyError, decoder_of, error_text, milliseconds
from trilemma.wire.reply import Reply, Usage, converted


class _Piece(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    name: str | None = None
    input: Any = None
    reasoning_text: "_Piece | None" = None


class _Block(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    reasoning_content: _Piece | None = None
    tool_use: _Piece | None = None


class _Message(msgspec.Struct, gc=False):
    content: list[_Block] = []


class _Output(msgspec.Struct, gc=False):
    message: _Message | None = None


class _CacheDetail(msgspec.Struct, gc=False, rename="camel"):
    ttl: str = ""
    input_tokens: Count = None


class _Usage(msgspec.Struct, gc=False, rename="camel"):
    input_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_write_input_tokens: Count = None
    cache_details: list[_CacheDetail] | None = None


class _Service(msgspec.Struct, gc=False):
    type: Any = None
    latency: Any = None


class _Router(msgspec.Struct, gc=False, rename="camel"):
    invoked_model_id: str = ""


class _Trace(msgspec.Struct, gc=False, rename="camel"):
    guardrail: Any = None
    prompt_router: _Router | None = None


class _Event(msgspec.Struct, gc=False, rename="camel"):
    """Each kind of event, and a whole reply, has its own few of these."""

    delta: _Block | None = None
    start: _Block | None = None
    output: _Output | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    service_tier: _Service | None = None
    performance_config: _Service | None = None
    trace: _Trace | None = None
    metrics: Any = None


_decode = decoder_of(_Event)


class BedrockReply(Reply):
    __slots__ = ("_frames", "_named_call", "_unread")

    def __init__(self) -> None:
        super().__init__()
        self._frames: Any = None
        self._named_call: tuple[int, str] | None = None
        self._unread = 0

    def feed(self, data: bytes, at: int) -> None:
        from botocore.eventstream import EventStreamBuffer, ParserError

        if self._is_stream is None and data.startswith(b"\0"):  # a frame opens with its length
            self._is_stream, self._frames = True, EventStreamBuffer()
        if self._frames is None:
            super().feed(data, at)
            return
        self._frames.add_data(data)
        self._unread += len(data)
        try:
            for frame in self._frames:
                self._unread -= frame.prelude.total_length
                self._read_frame(frame.headers, frame.payload, at)
        except (ParserError, struct.error, KeyError, UnicodeError) as error:
            raise ReplyError(Failure.MALFORMED, f"a frame of the event stream is damaged: {error}") from None

    def read_event(self, data: bytes, at: int) -> None:
        event = _decode(data)
        if event.delta:
            self._read_block(event.delta, at)
        elif event.start and event.start.tool_use:
            self._named_call = at, event.start.tool_use.name or ""
        elif event.output and event.output.message:
            for block in event.output.message.content:
                self._read_block(block, at)
        elif self._named_call:  # a call with no arguments has nothing but its name
            (named_at, name), self._named_call = self._named_call, None
            self.take_output(max([named_at, *self.output_times[-1:]]), call=name)
        self.finish_reason = event.stop_reason or self.finish_reason
        if event.usage is not None:
            self._count(converted(event.usage, _Usage))
            self.served.note_usage(event.usage)
            self._note_service(event)
            self.timing.total, self.end_marked = milliseconds(event.metrics, "latencyMs"), bool(self.finish_reason)
        finishes.check_finish(self.finish_reason, finishes.BEDROCK)

    def read_whole(self, data: bytes) -> None:
        self.read_event(data, 0)
        if not self.finish_reason:
            raise ReplyError(Failure.MALFORMED, f"the reply has no stop reason: {error_text(data)}")

    def _check_end(self) -> None:
        if self._unread:
            raise ReplyError(Failure.CUT, "the stream ended in the middle of a frame")
        super()._check_end()

    def _read_frame(self, headers: Fields, payload: bytes, at: int) -> None:
        if headers.get(":message-type") in ("exception", "error"):
            name = str(headers.get(":exception-type") or headers.get(":error-code"))
            kind = Failure.QUOTA if "throttling" in name.lower() else Failure.STREAM_ERROR
            raise ReplyError(kind, f"{name}: {headers.get(':error-message') or error_text(payload)}", payload, name)
        self._read_line(payload, at)

    def _read_block(self, block: _Block, at: int) -> None:
        reasoning, tool = block.reasoning_content or _Piece(), block.tool_use or _Piece()
        call = (tool.name or "") + str(tool.input or "")
        self._named_call = None if call else self._named_call
        self.take_output(at, block.text or "", (reasoning.reasoning_text or reasoning).text or "", call)

    def _note_service(self, event: _Event) -> None:
        served = self.served
        if event.service_tier:
            served.tier = event.service_tier.type
        if event.performance_config:
            served.speed = event.performance_config.latency
        if event.trace and event.trace.prompt_router:
            served.model = event.trace.prompt_router.invoked_model_id.rpartition("/")[2]
        if event.trace and event.trace.guardrail:
            served.count_tool("guardrail_checks")

    def _count(self, theirs: _Usage) -> None:
        """Cached input is counted beside the rest."""
        cached, written = theirs.cache_read_input_tokens, theirs.cache_write_input_tokens
        hour = sum(detail.input_tokens or 0 for detail in theirs.cache_details or () if detail.ttl == "1h")
        input = (theirs.input_tokens or 0) + (cached or 0) + (written or 0)
        self.usage = Usage(input or None, theirs.output_tokens or None, cached, written, hour or None)
        if input and theirs.output_tokens:
            self.usage.unexplained = max(0, (theirs.total_tokens or 0) - input - theirs.output_tokens)
