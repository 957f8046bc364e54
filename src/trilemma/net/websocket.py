"""The gateway's chat over WebSocket, made to look like HTTP, so that the same code times and judges it.

A socket carries one request at a time. Its handshake counts in the first request's latency, as connecting does. The
framing is the `websockets` library's, without I/O, so reads keep their kernel timestamps. The library is imported only
by a run that uses it.
"""

import importlib
import re
from collections.abc import Callable
from typing import Any

import msgspec

from trilemma.net.connection import MAX_HEADER_BYTES, ConnectionPool, MeasuringConnection, ParsedResponse
from trilemma.net.url import NetError, Url
from trilemma.protocols.failures import JSON_ERRORS, excerpt
from trilemma.records.record import Failure

MAX_MESSAGE_BYTES = 128 * 10**6
_CLOSE = 8  # opcodes: those below this one carry a message
_PER_REQUEST_HEADERS = re.compile(rb"\r\n(traceparent|x-trilemma-[\w-]+): ([^\r]*)")
_BODY_HEADERS = re.compile(rb"\r\ncontent-(?:length|type): [^\r]*")
_UPGRADE_HEADERS = b"upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: %b"


class WebSocketConnection(MeasuringConnection):
    """A connection that takes HTTP chat requests, and sends each as a message of the gateway's WebSocket chat."""

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(pool)
        self._response.release()
        self._chat = _WebSocketResponse(pool.route.url, self._encrypt_and_send)
        self._response = self._chat
        self._parse = self._chat.feed

    @classmethod
    def import_dependencies(cls) -> None:
        """Imports the `websockets` library, which would otherwise delay the first request."""
        importlib.import_module("websockets.client")

    def receive(self, data: bytes, at: int) -> None:
        """Parses one read. If it completed the handshake, any delay in sending the request is noted."""
        was_open = self._chat.is_open
        super().receive(data, at)
        if self._chat.is_open and not was_open:
            self._note_delay_since_read()

    def _write_request(self, request: bytes) -> None:
        """Sends an HTTP request's body as a message. The first request's headers also serve for the handshake."""
        header_block, _, body = request.partition(b"\r\n\r\n")
        headers = {name.decode(): value.decode() for name, value in _PER_REQUEST_HEADERS.findall(header_block)}
        self._chat.send(b'{"type":"chat","id":1,"headers":%b,"request":%b}' % (msgspec.json.encode(headers), body))
        if not self._chat.is_open:
            target_and_headers = _BODY_HEADERS.sub(b"", header_block).removeprefix(b"POST")
            upgrade = _UPGRADE_HEADERS % self._chat.key.encode()
            self._encrypt_and_send(b"GET%b\r\n%b\r\n\r\n" % (target_and_headers, upgrade))


class _WebSocketChatMessage(msgspec.Struct, gc=False):
    """A message from the gateway. Each type has only some of these fields."""

    type: str
    chunk: msgspec.Raw = msgspec.Raw()
    reply: msgspec.Raw = msgspec.Raw()
    status: int = 500
    error: Any = None
    headers: dict[str, str] = {}


_decode_message = msgspec.json.Decoder(_WebSocketChatMessage).decode


class _WebSocketResponse(ParsedResponse):
    """Presents the gateway's messages as an HTTP response. A refused handshake is a plain HTTP response already."""

    __slots__ = ("_fragments", "_handshake", "_is_refused", "_is_streamed", "_protocol", "_write", "is_open", "key")

    def __init__(self, url: Url, write: Callable[[bytes], None]) -> None:
        from websockets.client import ClientProtocol
        from websockets.protocol import State
        from websockets.uri import WebSocketURI

        super().__init__()
        # The library starts after the handshake, which needs this package's proxies and HTTP error bodies.
        uri = WebSocketURI(url.secure, url.host, url.port, url.path, url.query)
        self._protocol = ClientProtocol(uri, state=State.OPEN, max_size=MAX_MESSAGE_BYTES)
        self._write = write
        self._handshake = b""  # the server's answer so far
        self._fragments: list[Any] = []  # of an unfinished message
        self._is_refused = False
        self._is_streamed = True
        self.is_open = False
        self.key = self._protocol.key

    @property
    def ends_by_closing(self) -> bool:
        return self._is_refused and super().ends_by_closing

    def count_overhead(self, size: int) -> None:
        if not self.is_open:
            super().count_overhead(size)

    def release(self) -> None:
        """Also breaks the cycles with the connection, and those between the library's parser and its protocol."""
        super().release()
        del self._write
        self._protocol.parser.close()
        self._protocol.parser_exc = None

    def send(self, message: bytes) -> None:
        """Sends a text message, at once or when the handshake is done."""
        self._protocol.send_text(message)
        if self.is_open:
            self._flush()

    def feed(self, data: bytes) -> None:
        """Parses the server's next bytes."""
        if self.is_open:
            self._read_frames(data)
        elif self._is_refused:
            self.parser.feed_data(data)
            self.keep_alive = False
        else:
            self._read_handshake(data)

    def _flush(self) -> None:
        if frames := self._protocol.data_to_send():
            self._write(b"".join(frames))

    def _read_handshake(self, data: bytes) -> None:
        from websockets.utils import accept_key

        self._handshake += data
        header_block, blank_line, frames = self._handshake.partition(b"\r\n\r\n")
        if not blank_line and len(header_block) < MAX_HEADER_BYTES:
            return
        if not header_block.startswith(b" 101 ", len(b"HTTP/1.1")):
            self._is_refused = True
            self.feed(self._handshake)
            if 0 < self.status < 300:
                raise NetError(Failure.NOT_FOUND, "the server opened no WebSocket; `trilemma serve` does")
        elif accept_key(self.key).encode() not in header_block:
            raise NetError(Failure.MALFORMED, "the server's answer to the WebSocket handshake is wrong")
        else:
            self.is_open = True
            self._flush()
            self._read_frames(frames)

    def _read_frames(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.receive_data(data)
        frames: list[Any] = protocol.events_received()
        for frame in frames:
            if frame.opcode < _CLOSE:
                self._fragments.append(frame.data)
                if frame.fin:
                    self._read_message(b"".join(self._fragments))
                    self._fragments.clear()
            elif frame.opcode == _CLOSE:
                self.keep_alive = False
                if not self.ended:
                    raise EOFError
            else:
                self._flush()  # the library has queued the answer to a ping
        if protocol.parser_exc is not None:
            raise NetError(Failure.MALFORMED, f"a WebSocket frame is invalid or too large: {protocol.parser_exc}")

    def _read_message(self, data: bytes) -> None:
        try:
            message = _decode_message(data)
        except JSON_ERRORS:
            raise NetError(Failure.MALFORMED, f"not a message of the gateway's chat: {excerpt(data)}") from None
        if message.type == "chunk":
            self.parts.append(b"data: %b\n\n" % message.chunk)
        elif message.type == "start":
            self.status = 200
            self.headers = message.headers
            self._is_streamed = True
        elif message.type == "reply":
            self._is_streamed = False
            self.parts.append(bytes(message.reply))
        elif message.type == "done":
            if self._is_streamed:
                self.parts.append(b"data: [DONE]\n\n")
            self._end()
        elif message.type == "error":
            self._read_error(message)
            self._end()

    def _read_error(self, message: _WebSocketChatMessage) -> None:
        """Presents an error as an event if the reply has started, and otherwise as an HTTP error."""
        document = msgspec.json.encode({"error": message.error})
        if self.status:
            self.parts.append(b"data: %b\n\n" % document)
        else:
            self.status = max(400, message.status)
            self.headers = message.headers
            self.parts.append(document)

    def _end(self) -> None:
        self.ended = True
        self.keep_alive = True
