"""A small HTTP/1.1 server on asyncio, for handlers that decide when each byte goes out."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import cast

import httptools

LARGEST_REQUEST = 128 * 10**6
_LARGEST_BACKLOG = 16 * 10**6  # a client that lets this much pile up is dropped


class Call:
    """One request, and the means to answer it. Writes to a client that has left do nothing."""

    def __init__(
        self, peer: "_Peer", method: str, path: str, body: bytes, headers: dict[str, str], *, keep_alive: bool
    ) -> None:
        self._peer, self._keep_alive = peer, keep_alive
        self.method, self.path, self.body, self.headers = method, path, body, headers
        self.arrived = time.monotonic()
        self.on_left: Callable[[], None] = lambda: None

    def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self._peer.put(self._head(status, {**headers, "content-length": str(len(body))}) + body)
        self._peer.finish(keep_alive=self._keep_alive)

    def begin(self, headers: Mapping[str, str]) -> None:
        self._peer.put(self._head(200, {**headers, "transfer-encoding": "chunked"}))

    def write(self, data: bytes, *, last: bool = False) -> None:
        self._peer.put(b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" * last))
        if last:
            self._peer.finish(keep_alive=self._keep_alive)

    def hang_up(self) -> None:
        self._peer.finish(keep_alive=False)

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *(f"{n}: {v}" for n, v in headers.items())]
        return "\r\n".join([*lines, *["connection: close"] * (not self._keep_alive), "", ""]).encode()


class _Peer(asyncio.Protocol):
    def __init__(self, handle: Callable[[Call], None], peers: set["_Peer"]) -> None:
        self._handle, self._peers = handle, peers
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._body, self._size = b"", bytearray(), 0
        self._headers: dict[str, str] = {}
        self._calls: list[Call] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._peers.discard(self)
        calls, self._calls = self._calls, []
        for call in calls:
            call.on_left()

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        idle = not self._calls
        try:
            if self._size > LARGEST_REQUEST:
                self._refuse(413, f"a request may hold {LARGEST_REQUEST // 10**6} MB")
                return
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, "this server speaks plain HTTP/1.1")
        else:
            if idle and self._calls:
                self._handle(self._calls[0])

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")
        if name.lower() == b"expect" and not self._calls:
            self.put(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        method, path = self._parser.get_method().decode(), self._url.decode("latin-1").partition("?")[0]
        self._calls.append(
            Call(self, method, path, bytes(self._body), self._headers, keep_alive=self._parser.should_keep_alive())
        )
        self._url, self._body, self._headers = b"", bytearray(), {}

    def put(self, data: bytes) -> None:
        if self.transport.get_write_buffer_size() > _LARGEST_BACKLOG:
            self.transport.abort()
        if not self.transport.is_closing():
            self.transport.write(data)

    def finish(self, *, keep_alive: bool) -> None:
        del self._calls[: 1 if keep_alive else None]
        if not keep_alive:
            self.transport.close()
        elif self._calls:
            asyncio.get_running_loop().call_soon(self._handle, self._calls[0])
        else:
            self._size = len(self._body)

    def _refuse(self, status: int, reason: str) -> None:
        if not self._calls:
            Call(self, "", "", b"", {}, keep_alive=False).answer(
                status, {"content-type": "text/plain"}, reason.encode()
            )
        self.transport.close()


async def serve(listener: socket.socket, handle: Callable[[Call], None], stop: asyncio.Event) -> None:
    peers: set[_Peer] = set()
    server = await asyncio.get_running_loop().create_server(lambda: _Peer(handle, peers), sock=listener, backlog=4096)
    await stop.wait()
    server.close()
    for peer in list(peers):
        peer.transport.abort()
    await asyncio.sleep(0)
