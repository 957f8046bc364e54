"""What every API's reply comes down to: when output arrived, how it ended, and what it used.

A dialect subclasses `Reply` and reads its own JSON. This module owns the framing: a body is server-sent
events (split on bytes, never on decoded text) or one JSON document, whatever its content type claims.
"""

import json
import re
from abc import ABC, abstractmethod
from itertools import repeat
from typing import TypeVar

import msgspec

from trilemma.records.record import Failure

LARGEST_EVENT = 8 * 10**6
_BOM = b"\xef\xbb\xbf"
_LINE_END = re.compile(rb"\r\n?")
_BYTES_A_TOKEN = 4
_MARKER_TOKENS = 8
T = TypeVar("T")


class ReplyError(Exception):
    def __init__(self, kind: Failure, message: str) -> None:
        self.kind, self.message = kind, message
        self.at: int | None = None


class Usage(msgspec.Struct, gc=False):
    """The server's counts in our terms: input includes cached tokens, and output includes reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    unexplained: int = 0  # in the server's total, and in neither input nor output


class Reply(ABC):
    """Times are whatever the caller passes as `at`. `feed` and `close` raise ReplyError on a failed reply."""

    __slots__ = (
        *("_data", "_event_is_error", "_is_stream", "_pending", "_plain", "_size", "_skip_newline"),
        *("characters", "end_marked", "events", "finish_reason", "first_answer_at", "output_times"),
        *("reasoning_bytes", "reasoning_events", "saw_reasoning", "usage"),
    )

    def __init__(self) -> None:
        self.output_times: list[int] = []
        self.first_answer_at: int | None = None
        self.saw_reasoning = False
        self.reasoning_bytes = self.reasoning_events = 0
        self.characters = 0
        self.events = 0
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.end_marked = False
        self._is_stream: bool | None = None
        self._plain = False  # between events of a stream, with nothing left over
        self._pending = bytearray()
        self._skip_newline = False
        self._data: list[bytes] = []
        self._size = 0
        self._event_is_error = False

    @abstractmethod
    def read_event(self, data: bytes, at: int) -> None:
        """Takes in one event of a stream."""

    @abstractmethod
    def read_whole(self, data: bytes) -> None:
        """Takes in a reply that was not streamed."""

    def count_text(self, events: list[bytes]) -> int:
        """A quick way through whole events that each hold only more of the answer: their characters, or else 0."""
        return 0

    def feed_each(self, parts: list[bytes], times: list[int]) -> None:
        """As `feed` for each part and its time."""
        answering = self._plain and self.first_answer_at is not None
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
        if self._is_stream is False:
            self.read_whole(bytes(self._pending))
        elif self._is_stream:
            self._check_leftover()
            if not (self.finish_reason or self.end_marked):
                raise ReplyError(Failure.CUT, "the stream ended without a finish reason")
        if not self.characters:
            reason = f" (finish reason {self.finish_reason})" if self.finish_reason else ""
            raise ReplyError(Failure.EMPTY, f"the reply held no output{reason}")

    @property
    def complete(self) -> bool:
        """The API itself has said that nothing more will come."""
        return self.end_marked and self.finish_reason is not None

    def estimated_output_tokens(self) -> int:
        return max(len(self.output_times), -(-self.characters // _BYTES_A_TOKEN))

    def hidden_tokens(self) -> int:
        """Reasoning that was counted and not streamed: all of it, or what a streamed summary is too short to hold."""
        counted = self.usage.reasoning or 0
        if not self.saw_reasoning:
            return counted
        could_hold = max(2 * self.reasoning_events, self.reasoning_bytes * 2 // 3) + _MARKER_TOKENS
        if not self.reasoning_events or counted <= could_hold:
            return 0
        return counted - max(self.reasoning_events, self.reasoning_bytes // _BYTES_A_TOKEN)

    def _sniff(self, data: bytes) -> bytes:
        start = bytes(self._pending) + data
        self._pending.clear()
        if _BOM.startswith(start):
            return start
        start = start.removeprefix(_BOM).lstrip()
        if start.startswith(b"<"):
            raise ReplyError(Failure.MALFORMED, f"a web page came in place of a reply: {excerpt(start)}")
        if start:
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
            if line[:5] == b"data:":
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif line:
                self._other_line(line, at)
            else:
                self._dispatch(at)
        if self._size + len(self._pending) > LARGEST_EVENT:
            raise ReplyError(Failure.TOO_LARGE, f"one event passed the limit of {LARGEST_EVENT // 10**6} MB")
        self._plain = not (self._pending or self._data or self._skip_newline or self._event_is_error)

    def _dispatch(self, at: int) -> None:
        data, self._size = b"\n".join(self._data), 0
        self._data.clear()
        if self._event_is_error:
            raise ReplyError(Failure.STREAM_ERROR, error_text(data))
        if data:
            self.events += 1
            self.read_event(data, at)

    def _other_line(self, line: bytes, at: int) -> None:
        name, _, value = line.partition(b":")
        if name == b"event":
            self._event_is_error = value.strip() == b"error"
        elif name == b"error":  # older llama.cpp; an SSE parser would drop it
            raise ReplyError(Failure.STREAM_ERROR, error_text(value))
        elif line.startswith(b"{") and b'"error"' in line:
            self.read_event(line, at)

    def _check_leftover(self) -> None:
        """An unfinished event is dropped, unless it is the server's last word on what went wrong."""
        leftover = b"\n".join([*self._data, bytes(self._pending).removeprefix(b"data:")]).strip()
        if self._event_is_error or re.match(rb'error:|\{\s*"error"\s*:\s*["{]', leftover):
            raise ReplyError(Failure.STREAM_ERROR, error_text(leftover))
        if leftover.startswith(b"{") and self.finish_reason and not _is_json(leftover):
            raise ReplyError(Failure.CUT, "the stream ended in the middle of an event")
        if leftover and not self.events and not leftover.startswith((b"{", b":")):
            raise ReplyError(Failure.MALFORMED, f"the reply is neither events nor JSON: {excerpt(leftover)}")


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def decode_leniently(data: bytes, shape: type[T]) -> T:
    """For JSON that the fast decoder refused: half a character in a token, NaN, or a count written as 3.0."""
    try:
        return msgspec.convert(json.loads(data.decode(errors="replace")), shape, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise ReplyError(Failure.MALFORMED, f"not the JSON that this API sends: {excerpt(data)}") from None


def excerpt(data: bytes) -> str:
    """Far longer than what is kept, so that a secret is hidden before the text is cut."""
    return data[:20_000].decode(errors="replace").strip()


def error_text(body: bytes) -> str:
    """The message inside an error document of any of the usual shapes, or else the document."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return excerpt(body)
    for _ in range(4):
        if isinstance(found, list) and found:
            found = found[0]
        if isinstance(found, dict):
            found = next((found[key] for key in ("error", "message", "detail", "msg") if found.get(key)), None)
    return found if isinstance(found, str) else excerpt(body)
