"""What every API's reply comes down to: when output arrived, how it ended, and what it used.

A dialect subclasses `Reply` and reads its own JSON. This module owns the framing: a body is server-sent events
(split on bytes, never on decoded text), JSON lines, or one JSON document, whatever its content type claims.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import repeat
from typing import Any, TypeVar

import msgspec

from trilemma.records.record import Failure
from trilemma.wire.documents import ReplyError, excerpt, is_json, milliseconds, stream_error
from trilemma.wire.usage_fields import Served

LARGEST_EVENT = 8 * 10**6
_BOM = b"\xef\xbb\xbf"
_LINE_END = re.compile(rb"\r\n?")
_ERROR = re.compile(rb'error:|\[?\s*\{\s*"error"\s*:\s*["{]')
_BYTES_A_TOKEN = 4
_MARKER_TOKENS = 8
_THINK, _END_THINK = "<think>", "</think>"
T = TypeVar("T")


class Usage(msgspec.Struct, gc=False):
    """The server's counts in our terms: input includes cached tokens, and output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    cache_write_1h: int | None = None  # of those, kept for an hour
    reasoning: int | None = None
    unexplained: int = 0  # in the server's total, and in neither input nor output

    def billed(self) -> "Usage":
        """Counts tokens that are only in the total as reasoning, which is what the providers that count so mean."""
        if not self.unexplained:
            return self
        output = (self.output or 0) + self.unexplained
        reasoning = (self.reasoning or 0) + self.unexplained
        return msgspec.structs.replace(self, output=output, reasoning=reasoning, unexplained=0)


class Timing(msgspec.Struct, gc=False):
    """The server's own account of a request, in milliseconds. `total` includes the others."""

    queue: float | None = None
    load: float | None = None
    prefill: float | None = None
    decode: float | None = None
    total: float | None = None


def converted(fields: dict[str, Any], shape: type[T]) -> T:
    """Checks the known fields of a reply's usage. A count may be written as 3.0."""
    try:
        return msgspec.convert(fields, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: in its usage, {error}") from None


class Reply(ABC):
    """Times are whatever the caller passes as `at`. `feed` and `close` raise ReplyError on a failed reply."""

    may_be_lines = False  # whether the API can stream JSON lines

    __slots__ = (
        *("_data", "_event_name", "_is_lines", "_is_stream", "_last_at", "_opening", "_pending", "_plain", "_size"),
        *("_skip_newline", "_stray", "_thinking", "characters", "end_marked", "events", "finish_reason"),
        *("first_answer_at", "kept", "output_times", "reasoning_bytes", "reasoning_events", "saw_reasoning"),
        *("served", "timing", "usage"),
    )

    def __init__(self) -> None:
        self.output_times: list[int] = []
        self.first_answer_at: int | None = None
        self.saw_reasoning = False
        self.reasoning_bytes = self.reasoning_events = 0
        self.characters = 0
        self.events = 0
        self.usage, self.timing = Usage(), Timing()
        self.served = Served()
        self.finish_reason: str | None = None
        self.end_marked = False
        self.kept: list[str] | None = None  # set it to a list, and the answer's text is kept
        self._is_stream: bool | None = None
        self._plain = False  # between events of a stream, with nothing left over
        self._pending = bytearray()
        self._is_lines = self._skip_newline = self._thinking = False
        self._data: list[bytes] = []
        self._size = self._last_at = 0
        self._event_name = self._stray = b""
        self._opening = ""

    @abstractmethod
    def read_event(self, data: bytes, at: int) -> None:
        """Takes in one event of a stream."""

    @abstractmethod
    def read_whole(self, data: bytes) -> None:
        """Takes in a reply that was not streamed."""

    def count_text(self, events: list[bytes]) -> int:
        """A quick way through whole events that each hold only more of the answer: their characters, or else 0."""
        return 0

    def read_headers(self, headers: Mapping[str, str]) -> None:
        timing = self.timing
        if "openai-processing-ms" in headers:  # of a stream, it covers only the time until the headers
            timing.total = milliseconds(headers, "openai-processing-ms")
        elif "x-queue-time" in headers:
            timing.queue = milliseconds(headers, "x-queue-time")
            working = milliseconds(headers, "x-inference-time")
            timing.total = milliseconds(headers, "x-total-time") or (working and working + (timing.queue or 0))

    def take_output(self, at: int, text: str = "", reasoning: str = "", call: str = "") -> None:
        """All that one event holds. `call` is a piece of a tool call, or a refusal."""
        if text or reasoning or call:
            self.output_times.append(at)
            self._note_output(at, text, reasoning, call)

    def feed_each(self, parts: list[bytes], times: list[int]) -> None:
        """As `feed` for each part and its time."""
        answering = self._plain and self.first_answer_at is not None and self.kept is None
        if answering and all(map(bytes.endswith, parts, repeat(b"\n\n"))) and (characters := self.count_text(parts)):
            self.characters += characters
            self.output_times += times
            self.events += len(parts)
            return
        for part, at in zip(parts, times, strict=True):
            try:
                self.feed(part, at)
            except ReplyError as error:
                error.at = at
                raise

    def feed(self, data: bytes, at: int) -> None:
        # Nearly every read is exactly one event of one line.
        if self._plain and data[:6] == b"data: " and data.find(b"\n") == len(data) - 2 and data[-1] == 10:  # noqa: SIM102
            if 13 not in data:
                self.events += 1
                self.read_event(data[6:-2], at)
                return
        self._last_at = at
        if self._is_stream is None:
            data = self._sniff(data)
        if self._is_stream:
            self._split(data, at)
        else:
            self._pending += data

    def close(self, *, clean: bool) -> None:
        """The body is over. `clean` says that HTTP ended it, and not a lost connection."""
        if not clean and not self.complete:
            raise ReplyError(Failure.CUT, "the connection closed before the reply was complete")
        if self._is_stream:
            self._check_leftover()
            self._check_end()
        elif self._pending and self._pending not in _BOM:
            self.read_whole(bytes(self._pending))
        if not self._is_stream or (self._is_lines and self.events == 1):
            self.forget_times()
        if not self.characters:
            reason = f" (finish reason {self.finish_reason})" if self.finish_reason else ""
            raise ReplyError(Failure.EMPTY, f"the reply held no output{reason}")

    @property
    def complete(self) -> bool:
        """The API itself has said that nothing more will come."""
        return self.end_marked and self.finish_reason is not None

    @property
    def answer(self) -> str:
        """What a conversation's history would hold. It needs `kept`."""
        text = "".join(self.kept or ())
        if text.lstrip().startswith(_THINK):
            text = text.partition(_END_THINK)[2].lstrip()
        return text.encode(errors="replace").decode()

    def forget_times(self) -> None:
        """The reply came whole, so it has no first token."""
        self.output_times, self.first_answer_at = [], None

    def estimated_output_tokens(self) -> int:
        return max(len(self.output_times), -(-self.characters // _BYTES_A_TOKEN))

    def hidden_tokens(self) -> int:
        """Reasoning that was counted and not streamed: all of it, or what a streamed summary is too short to hold."""
        counted = self.usage.billed().reasoning or 0
        if not self.saw_reasoning:
            return counted
        could_hold = max(2 * self.reasoning_events, self.reasoning_bytes * 2 // 3) + _MARKER_TOKENS
        if not self.reasoning_events or counted <= could_hold:
            return 0
        return counted - max(self.reasoning_events, self.reasoning_bytes // _BYTES_A_TOKEN)

    def _note_output(self, at: int, text: str, reasoning: str, call: str) -> None:
        self.characters += len(text) + len(reasoning) + len(call)
        if self.kept is not None:
            self.kept.append(text + call)
        if reasoning:
            self.saw_reasoning = True
            self.reasoning_events += 1
            self.reasoning_bytes += len(reasoning.encode(errors="replace"))
        if self.first_answer_at is None and (call or (text and self._is_answer(text))):
            self.first_answer_at = at

    def _is_answer(self, text: str) -> bool:
        """False while the text is reasoning between inline think tags, which events may split anywhere."""
        seen = self._opening + text
        if not self._thinking:
            opening = seen.lstrip()
            if not opening.startswith(_THINK):
                undecided = _THINK.startswith(opening) and (bool(opening) or self.saw_reasoning)
                self._opening = opening if undecided else ""
                return not undecided
            self._thinking = self.saw_reasoning = True
        _, closed, answer = seen.partition(_END_THINK)
        self._thinking = not closed
        self._opening = "" if closed else seen[-len(_END_THINK) :]
        return bool(answer.strip())

    def _check_end(self) -> None:
        if not (self.finish_reason or self.end_marked):
            raise ReplyError(Failure.CUT, "the stream ended without a finish reason")

    def _sniff(self, data: bytes) -> bytes:
        if self._pending[:1] == b"{" and b"\n" not in data:
            return data
        start = bytes(self._pending) + data
        self._pending.clear()
        if _BOM.startswith(start):
            return start
        start = start.removeprefix(_BOM).lstrip()
        if start.startswith(b"<"):
            raise ReplyError(Failure.MALFORMED, f"a web page came in place of a reply: {excerpt(start)}")
        if self.may_be_lines and start.startswith(b"{"):
            line, whole, _ = start.partition(b"\n")
            if whole:
                self._is_stream = self._is_lines = line.rstrip().endswith(b"}")
        elif start:
            self._is_stream = not start.startswith((b"{", b"["))
        return start

    def _split(self, data: bytes, at: int) -> None:
        if not data:
            return
        if self._skip_newline:
            data = data.removeprefix(b"\n")
        self._skip_newline = data.endswith(b"\r")
        if 13 in data:
            data = _LINE_END.sub(b"\n", data)
        *lines, rest = data.split(b"\n")
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += rest
        for line in lines:
            if self._is_lines:
                self._read_line(line, at)
            elif line[:5] == b"data:":
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif line:
                self._other_line(line, at)
            else:
                self._dispatch(at)
        if self._size + len(self._pending) + len(self._stray) > LARGEST_EVENT:
            raise ReplyError(Failure.TOO_LARGE, f"one event passed the limit of {LARGEST_EVENT // 10**6} MB")
        self._plain = not (self._pending or self._data or self._skip_newline or self._event_name or self._is_lines)

    def _read_line(self, line: bytes, at: int) -> None:
        if line.strip():
            self.events += 1
            self.read_event(line, at)

    def _dispatch(self, at: int) -> None:
        data, self._size = b"\n".join(self._data), 0
        self._data.clear()
        if self._event_name == b"error":
            raise stream_error(data)
        if data:
            self.events += 1
            self.read_event(data, at)
        elif self._event_name:
            self._read_bare_event(at)
        self._event_name = b""

    def _read_bare_event(self, at: int) -> None:  # noqa: B027
        """An event with a name and no data means nothing in most APIs."""

    def _other_line(self, line: bytes, at: int) -> None:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._event_name = value.strip()
        elif name == b"error":  # older llama.cpp; an SSE parser would drop it
            raise stream_error(value)
        elif line.startswith(b"{") and b'"error"' in line and is_json(line):
            self.read_event(line, at)
        elif self._stray or line.startswith((b"{", b"[")):  # Gemini's errors come so, over several lines
            self._stray += line

    def _check_leftover(self) -> None:
        """An unfinished event is dropped, unless it is the server's last word on what went wrong."""
        leftover = b"\n".join([*self._data, bytes(self._pending).removeprefix(b"data:")]).strip()
        if self._is_lines and is_json(leftover):
            self._read_line(leftover, self._last_at)
        elif self._event_name == b"error" or _ERROR.match(leftover):
            raise stream_error(leftover)
        elif _ERROR.match(self._stray):
            raise stream_error(self._stray + leftover)
        elif leftover.startswith(b"{") and not self.complete and not is_json(leftover):
            raise ReplyError(Failure.CUT, "the stream ended in the middle of an event")
        elif leftover and not self.events and not leftover.startswith((b"{", b":")):
            raise ReplyError(Failure.MALFORMED, f"the reply is neither events nor JSON: {excerpt(leftover)}")
