"""Connections to a back end, kept open between requests. Each carries one at a time."""

import asyncio
import errno
import os
import socket
import ssl
from time import monotonic
from typing import Protocol, cast

import httptools

from trilemma.gateway.setup import Backend
from trilemma.net.dialing import Dialer
from trilemma.net.response import Response
from trilemma.net.route import NetError, Route
from trilemma.net.tls import client_context
from trilemma.net.url import Url
from trilemma.records.record import Failure

CONNECT_S = 5.0
_IDLE_S, _IDLE_SECURE_S = 4.0, 30.0  # uvicorn closes an idle one after 5 s, and a handshake is dear
_LINGER_S = 1.0
_OUR_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Listener(Protocol):
    def on_response(self, response: Response) -> None:
        """More of the response has come, with its head whole."""

    def on_closed(self, error: NetError | None) -> None:
        """The connection ended before the response did. No error means an orderly close."""


class Connection(asyncio.Protocol):
    __slots__ = ("_feed", "_listener", "_upstream", "answered", "response", "reused", "transport")

    def __init__(self, upstream: "Upstream") -> None:
        self._upstream = upstream
        self._listener: Listener | None = None
        self.reused = self.answered = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.response = cast(asyncio.Transport, transport), Response()
        self._feed = self.response.parser.feed_data

    def send(self, request: bytes, listener: Listener) -> None:
        self._listener, self.answered = listener, False
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        response, self.answered = self.response, True
        try:
            self._feed(data)
            response.count_overhead(len(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, NetError) as error:
            response.keep_alive = False
            if not response.ended:  # bytes after a whole reply spoil only the connection
                self._fail(NetError(Failure.MALFORMED, f"the reply is not valid HTTP/1.1 ({error})"))
                return
        if self._listener is None:
            self._settle()
        elif response.status:
            self._listener.on_response(response)

    def connection_lost(self, error: Exception | None) -> None:
        cause = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else error
        self._fail(NetError(Failure.CUT, f"the connection broke: {cause}") if error else None)
        self.response.release()
        del self._feed

    def release(self) -> None:
        """The API's reply is complete. If HTTP's is not, it gets a moment to be, so that the connection can stay."""
        self._listener = None
        if self.response.ended:
            self._settle()
        else:
            self._upstream.lingering[self] = monotonic() + _LINGER_S

    def close(self) -> None:
        """It also tells the back end to stop working on the request."""
        self._listener = None
        self._upstream.idle.pop(self, None)
        self._upstream.lingering.pop(self, None)
        self.transport.abort()

    def _settle(self) -> None:
        response, upstream = self.response, self._upstream
        response.parts.clear()
        if self in upstream.idle or (response.ended and not self._can_go_on):
            self.close()
        elif response.ended:
            response.reset()
            upstream.lingering.pop(self, None)
            self.reused, upstream.idle[self] = True, monotonic() + upstream.idle_s

    @property
    def _can_go_on(self) -> bool:
        unsent = self.transport.is_closing() or self.transport.get_write_buffer_size()
        return self.response.keep_alive and not unsent and not self._upstream.is_retired

    def _fail(self, error: NetError | None) -> None:
        listener = self._listener
        self.close()
        if listener is not None:
            listener.on_closed(error)


class Upstream:
    def __init__(self, backend: Backend, ca: str | None) -> None:
        self.backend, self.ca, self.is_retired = backend, ca, False
        self.route = Route(backend.url, 0, (), backend.proxy)
        self.idle: dict[Connection, float] = {}  # each with the time at which it is closed
        self.lingering: dict[Connection, float] = {}
        self.idle_s = _IDLE_SECURE_S if backend.url.secure else _IDLE_S
        self._context = client_context(ca) if backend.url.secure else None
        self._dialer = Dialer()

    def take(self) -> Connection | None:
        return self.idle.popitem()[0] if self.idle else None

    async def connect(self) -> Connection:
        """Raises NetError. The host is looked up each time, so that a changed address is followed."""
        loop, url, route = asyncio.get_running_loop(), self.backend.url, self.route
        peer, name = route.proxy or url, url.host if self._context else None
        try:
            async with asyncio.timeout(CONNECT_S):
                sock = await self._dialer.connect(peer.host, peer.port, CONNECT_S)
                if route.tunnels:
                    sock = await self._tunnel(sock)
                made = await loop.create_connection(self._new, sock=sock, ssl=self._context, server_hostname=name)
        except ssl.SSLError as error:
            cause = error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else error.reason
            raise NetError(Failure.TLS, f"the TLS handshake with {url.host_and_port} failed: {cause}") from None
        except OSError as error:
            kind = Failure.GENERATOR if error.errno in _OUR_FAULTS else Failure.CONNECT
            said = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else error.strerror
            late = "it did not answer in time" if isinstance(error, TimeoutError) else "it takes no connection"
            raise NetError(kind, f"cannot connect to {peer.host_and_port}: {said or late}") from None
        if made[0].is_closing():
            raise NetError(Failure.CONNECT, f"{peer.host_and_port} closed the connection at once")
        return made[1]

    async def get(self, url: Url, headers: dict[str, str], timeout_s: float) -> tuple[int, bytes]:
        """One small page, on a connection of its own. Raises NetError."""
        fetched, connection = _Fetched(), None
        try:
            async with asyncio.timeout(timeout_s):
                connection = await self.connect()
                connection.send(self.route.head("GET", url, headers) + b"\r\n", fetched)
                await fetched.done.wait()
        except TimeoutError:
            raise NetError(Failure.TIMEOUT, f"no reply within {timeout_s:g} s") from None
        finally:
            if connection:
                connection.close()
        if not fetched.status:
            raise NetError(Failure.CUT, "it closed the connection without a reply")
        return fetched.status, bytes(fetched.body)

    def sweep(self, now_s: float) -> None:
        for waiting in (self.idle, self.lingering):
            for connection in [own for own, until_s in waiting.items() if until_s <= now_s]:
                connection.close()

    def retire(self) -> None:
        """Replies that are under way go on."""
        self.is_retired = True
        self.sweep(float("inf"))

    def _new(self) -> Connection:
        return Connection(self)

    async def _tunnel(self, to_proxy: socket.socket) -> socket.socket:
        reader, writer = await asyncio.open_connection(sock=to_proxy)
        try:
            writer.write(self.route.tunnel_request())
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode("latin-1")
            if not status.partition(" ")[2].startswith("2"):
                raise NetError(Failure.PROXY, f"the proxy refused the tunnel: {status}")
            return socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno()))
        except (EOFError, asyncio.LimitOverrunError):
            raise NetError(Failure.PROXY, "the proxy did not open the tunnel") from None
        finally:
            writer.transport.abort()


class _Fetched:
    _LARGEST = 4 * 10**6

    def __init__(self) -> None:
        self.status, self.body, self.done = 0, bytearray(), asyncio.Event()

    def on_response(self, response: Response) -> None:
        self.status = response.status
        self.body += b"".join(response.parts)
        response.parts.clear()
        if response.ended or len(self.body) > self._LARGEST:
            self.done.set()

    def on_closed(self, error: NetError | None) -> None:
        self.done.set()
