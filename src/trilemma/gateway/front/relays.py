"""From a back end's body to the client's. What is ready piles up in `out`.

Only whole events that the decoder has accepted are handed on. So a stream can always be ended with an error of our
own, and a back end's error, with whatever it quotes, never reaches the client as it came.
"""

import re
from array import array
from typing import Protocol, cast

from trilemma.gateway.translation.replies import reader_of
from trilemma.records.record import Failure
from trilemma.wire.apis import APIS
from trilemma.wire.chat_writer import ChatWriter
from trilemma.wire.documents import ReplyError
from trilemma.wire.reply import LARGEST_EVENT, Reply

_ONLY_USAGE = re.compile(rb'"choices"\s*:\s*\[\s*\]')
_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LINE_END = re.compile(rb"\r\n?")
_BLANK = b"\xef\xbb\xbf \t\r\n"


class Relay(Protocol):
    reply: Reply
    out: list[bytes]
    streams: bool

    def feed(self, data: bytes, at: int) -> None:
        """Raises ReplyError, as `close` does."""

    def close(self, *, clean: bool) -> None: ...


def _with_packed_times(reply: Reply) -> Reply:
    """A list would take five times the memory, for every token of every open stream."""
    reply.output_times = cast(list[int], array("q"))
    return reply


class Verbatim:
    """Where the back end speaks the client's API. The usage that only we asked for is left out."""

    __slots__ = ("_after_return", "_hides_usage", "_is_known", "_rest", "out", "reply", "streams")

    def __init__(self, api: str, *, hides_usage: bool) -> None:
        self.reply, self.out = _with_packed_times(APIS[api].reply()), list[bytes]()
        self.streams = self._is_known = self._after_return = False
        self._hides_usage, self._rest = hides_usage, bytearray()

    def feed(self, data: bytes, at: int) -> None:
        if not self._is_known:
            if not (data := data.lstrip(_BLANK)):
                return
            self._is_known, self.streams = True, data[0] not in b"{[<"
        if not self.streams:
            self.reply.feed(data, at)
            self.out.append(data)
        elif not self._rest and data.find(b"\n\n") == len(data) - 2 > 0 and 13 not in data and not self._after_return:
            self._event(data, at)
        else:
            self._split(data, at)

    def close(self, *, clean: bool) -> None:
        rest = bytes(self._rest)
        if rest.split() in ([b"data:", b"[DONE]"], [b"data:[DONE]"]):
            self._event(b"data: [DONE]\n\n", 0)
        elif rest:
            self.reply.feed(rest, 0)
        self.reply.close(clean=clean)

    def _event(self, event: bytes, at: int) -> None:
        reply = self.reply
        before = reply.characters
        reply.feed(event, at)
        if reply.characters != before or not (
            self._hides_usage and _ONLY_USAGE.search(event) and _HAS_USAGE.search(event)
        ):
            self.out.append(event)

    def _split(self, data: bytes, at: int) -> None:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return, rest = data.endswith(b"\r"), self._rest
        start, searched = 0, max(0, len(rest) - 1)
        rest += _LINE_END.sub(b"\n", data) if 13 in data else data
        while (end := rest.find(b"\n\n", searched)) >= 0:
            self._event(bytes(rest[start : end + 2]), at)
            start = searched = end + 2
        del rest[:start]
        if len(rest) > LARGEST_EVENT:
            raise ReplyError(Failure.TOO_LARGE, f"one event passed the limit of {LARGEST_EVENT // 10**6} MB")


class Translated:
    def __init__(self, dialect: str, writer: ChatWriter) -> None:
        self.reply, self._writer = _with_packed_times(reader_of(dialect, writer)), writer
        self.out, self.streams = writer.out, writer.stream

    def feed(self, data: bytes, at: int) -> None:
        self.reply.feed(data, at)

    def close(self, *, clean: bool) -> None:
        try:
            self.reply.close(clean=clean)
        except ReplyError as error:
            if error.kind is Failure.EMPTY:  # with a finish reason, that is still the model's answer
                self._writer.finish(self.reply.finish_reason, self.reply.usage, self.reply.served.billing())
            raise
        self._writer.finish(self.reply.finish_reason, self.reply.usage, self.reply.served.billing())
