"""The gateway's chat over WebSocket, made to look like HTTP, so that it is timed and judged by the same code.

A socket carries one request at a time. Its handshake counts in the first one's latency, as connecting does.
"""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from trilemma.net.connection import Connection, Pool
from trilemma.net.response import LARGEST_HEAD, Response
from trilemma.net.route import NetError
from trilemma.records.record import Failure
from trilemma.wire.documents import UNREADABLE, excerpt

LARGEST_MESSAGE = 128 * 10**6
_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_TEXT, _CLOSE, _PING, _PONG = 1, 8, 9, 10
_OF_A_REQUEST = re.compile(rb"\r\n(traceparent|x-trilemma-[\w-]+): ([^\r]*)")
_OF_A_BODY = re.compile(rb"\r\ncontent-(?:length|type): [^\r]*")


class _Message(msgspec.Struct, gc=False):
    type: str
    chunk: msgspec.Raw = msgspec.Raw()
    reply: msgspec.Raw = msgspec.Raw()
    status: int = 500
    error: Any = None
    headers: dict[str, str] = {}


_decode = msgspec.json.Decoder(_Message).decode


def _frame(opcode: int, payload: bytes) -> bytes:
    size, mask = len(payload), os.urandom(4)
    length = (
        bytes([128 | size])
        if size < 126
        else b"\xfe" + size.to_bytes(2)
        if size < 2**16
        else b"\xff" + size.to_bytes(8)
    )
    masked = int.from_bytes(payload) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
    return bytes([128 | opcode]) + length + mask + masked.to_bytes(size)


class _Messages(Response):
    """Until the handshake has been accepted, it is a plain HTTP response."""

    __slots__ = ("_is_refused", "_is_whole", "_message", "_unread", "accept", "is_open", "waiting", "write")

    def __init__(self, write: Callable[[bytes], None]) -> None:
        super().__init__()
        self.write, self.accept, self.waiting = write, b"", b""
        self._unread, self._message = bytearray(), b""
        self.is_open = self._is_refused = self._is_whole = False

    @property
    def ends_by_closing(self) -> bool:
        return self._is_refused and super().ends_by_closing

    def count_overhead(self, size: int) -> None:
        if not self.is_open:
            super().count_overhead(size)

    def release(self) -> None:
        super().release()
        del self.write

    def feed(self, data: bytes) -> None:
        if self._is_refused:
            self.parser.feed_data(data)
            self.keep_alive = False
            return
        self._unread += data
        if not self.is_open:
            self._read_handshake()
        while self.is_open and (frame := self._next_frame()):
            self._read_frame(*frame)

    def _read_handshake(self) -> None:
        head, whole, rest = bytes(self._unread).partition(b"\r\n\r\n")
        if not whole and len(head) < LARGEST_HEAD:
            return
        if head[8:13] != b" 101 ":
            self._is_refused = True
            self.feed(bytes(self._unread))
            if 0 < self.status < 300:
                raise NetError(Failure.NOT_FOUND, "the server opened no WebSocket; `trilemma serve` does")
        elif self.accept not in head:
            raise NetError(Failure.MALFORMED, "the server's answer to the WebSocket handshake is wrong")
        else:
            self.is_open, self._unread = True, bytearray(rest)
            self.write(self.waiting)
            self.waiting = b""

    def _next_frame(self) -> tuple[int, bytes] | None:
        unread = self._unread
        if len(unread) < 2:
            return None
        start = {126: 4, 127: 10}.get(size := unread[1], 2)
        size = int.from_bytes(unread[2:start]) if start > 2 else size
        if unread[1] > 127 or len(self._message) + size > LARGEST_MESSAGE:
            raise NetError(Failure.MALFORMED, "a WebSocket frame is masked, or too large")
        if len(unread) < start + size:
            return None
        frame = unread[0], bytes(unread[start : start + size])
        del unread[: start + size]
        return frame

    def _read_frame(self, first: int, payload: bytes) -> None:
        opcode = first & 15
        if opcode == _PING:
            self.write(_frame(_PONG, payload))
        elif opcode == _CLOSE:
            self.keep_alive = False
            if not self.ended:
                raise EOFError
        elif opcode != _PONG:
            self._message += payload
            if first > 127:
                message, self._message = self._message, b""
                self._read_message(message)

    def _read_message(self, data: bytes) -> None:
        try:
            message = _decode(data)
        except UNREADABLE:
            raise NetError(Failure.MALFORMED, f"not a message of the gateway's chat: {excerpt(data)}") from None
        if message.type == "chunk":
            self.parts.append(b"data: %b\n\n" % message.chunk)
        elif message.type == "start":
            self.status, self.headers, self._is_whole = 200, message.headers, False
        elif message.type == "reply":
            self._is_whole = True
            self.parts.append(bytes(message.reply))
        elif message.type == "done":
            self.parts += [b"data: [DONE]\n\n"] * (not self._is_whole)
            self.ended = self.keep_alive = True
        elif message.type == "error":
            error = msgspec.json.encode({"error": message.error})
            self.parts.append(b"data: %b\n\n" % error if self.status else error)
            if not self.status:
                self.status, self.headers = max(400, message.status), message.headers
            self.ended = self.keep_alive = True


class SocketConnection(Connection):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._response.release()
        self._response = self._messages = _Messages(self._write)
        self._parse = self._messages.feed

    def take(self, data: bytes, at: int) -> None:
        was_waiting = bool(self._messages.waiting)
        super().take(data, at)
        if was_waiting and not self._messages.waiting:
            self._note_delay_since_read()

    def _write_request(self, request: bytes) -> None:
        """It comes as an HTTP request, whose head serves for the handshake."""
        head, _, body = request.partition(b"\r\n\r\n")
        headers = msgspec.json.encode({name.decode(): text.decode() for name, text in _OF_A_REQUEST.findall(head)})
        frame = _frame(_TEXT, b'{"type":"chat","id":1,"headers":%b,"request":%b}' % (headers, body))
        if self._messages.is_open:
            self._write(frame)
            return
        key = base64.b64encode(os.urandom(16))
        self._messages.waiting = frame
        self._messages.accept = base64.b64encode(hashlib.sha1(key + _GUID, usedforsecurity=False).digest())
        upgrade = b"upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: " + key
        self._write(b"GET%b\r\n%b\r\n\r\n" % (_OF_A_BODY.sub(b"", head).removeprefix(b"POST"), upgrade))
