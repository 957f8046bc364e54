"""HTTP/1.1 connections to a backend, which are kept open between requests. Each carries one request at a time."""

import asyncio
import errno
import math
import os
import socket
import ssl
from typing import Protocol, cast

import httptools

from trilemma.gateway.setup import Backend
from trilemma.net.connection import ParsedResponse, build_tls_context
from trilemma.net.sockets import Clock, Dialer
from trilemma.net.url import NetError, ServerRoute, Url
from trilemma.records.record import Failure

CONNECT_TIMEOUT_S = 5.0
_IDLE_TIMEOUT_S = 4.0  # uvicorn closes an idle connection after 5 s
_TLS_IDLE_TIMEOUT_S = 30.0  # longer, since a handshake is expensive
_LINGER_S = 1.0
_MAX_PAGE_BYTES = 4 * 10**6
# These mean that the gateway is short of a resource, which is not the backend's fault.
_LOCAL_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class UpstreamListener(Protocol):
    """Receives a backend's response as it arrives."""

    def on_response(self, response: ParsedResponse) -> None:
        """Is called when more of the response has come, once its headers are whole."""

    def on_closed(self, error: NetError | None) -> None:
        """Is called if the connection ends before the response does. No error means an orderly close."""


class Upstream:
    """The pool of connections to one backend."""

    def __init__(self, backend: Backend, ca: str | None, clock: Clock) -> None:
        self.backend = backend
        self.clock = clock
        self.route = ServerRoute(backend.url, 0, (), backend.proxy)
        self.is_retired = False
        self.idle_timeout_s = _TLS_IDLE_TIMEOUT_S if backend.url.secure else _IDLE_TIMEOUT_S
        self.idle: dict[UpstreamConnection, float] = {}  # each with the time at which it is closed
        self.lingering: dict[UpstreamConnection, float] = {}  # released, and waiting for the end of the HTTP message
        self._tls = build_tls_context(ca) if backend.url.secure else None
        self._dialer = Dialer()

    def take_idle(self) -> "UpstreamConnection | None":
        """Returns the idle connection that was used last, if there is one."""
        return self.idle.popitem()[0] if self.idle else None

    async def connect(self) -> "UpstreamConnection":
        """Opens a connection, or raises NetError. It looks the host up each time, to follow a changed address."""
        url = self.backend.url
        peer = self.route.proxy or url
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                sock = await self._dialer.connect(peer.host, peer.port, CONNECT_TIMEOUT_S)
                if self.route.tunnels:
                    sock = await self._open_tunnel(sock)
                transport, connection = await asyncio.get_running_loop().create_connection(
                    lambda: UpstreamConnection(self),
                    sock=sock,
                    ssl=self._tls,
                    server_hostname=url.host if self._tls else None,
                )
        except ssl.SSLError as error:
            cause = error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else error.reason
            raise NetError(Failure.TLS, f"the TLS handshake with {url.host_and_port} failed: {cause}") from None
        except OSError as error:
            kind = Failure.GENERATOR if error.errno in _LOCAL_ERRNOS else Failure.CONNECT
            raise NetError(kind, f"cannot connect to {peer.host_and_port}: {_describe_connect_error(error)}") from None
        if transport.is_closing():
            raise NetError(Failure.CONNECT, f"{peer.host_and_port} closed the connection at once")
        return connection

    async def get(self, url: Url, headers: dict[str, str], timeout_s: float) -> tuple[int, bytes]:
        """Fetches one small page, and returns its status and body. Raises NetError."""
        response = await self.exchange(
            self.route.encode_request_headers("GET", url, headers) + b"\r\n", timeout_s, _MAX_PAGE_BYTES
        )
        return response.status, bytes(response.body)

    async def exchange(self, request: bytes, timeout_s: float, max_bytes: int) -> "BufferedResponse":
        """Sends a request, and collects its response up to about `max_bytes`. Raises NetError.

        It opens a connection of its own, since the server may just be closing an idle one.
        """
        response = BufferedResponse(max_bytes)
        try:
            async with asyncio.timeout(timeout_s):
                connection = await self.connect()
                try:
                    connection.send(request, response)
                    await response.ended.wait()
                finally:
                    connection.close()
        except TimeoutError:
            raise NetError(Failure.TIMEOUT, f"no reply within {timeout_s:g} s") from None
        if not response.status:
            raise NetError(Failure.CUT, "it closed the connection without a reply")
        return response

    def close_expired(self, now_s: float) -> None:
        """Closes the idle and lingering connections whose time is up."""
        for deadlines in (self.idle, self.lingering):
            expired = [connection for connection, deadline_s in deadlines.items() if deadline_s <= now_s]
            for connection in expired:
                connection.close()

    def retire(self) -> None:
        """Closes the unused connections, and each of the others once its reply is over."""
        self.is_retired = True
        self.close_expired(math.inf)

    async def _open_tunnel(self, to_proxy: socket.socket) -> socket.socket:
        reader, writer = await asyncio.open_connection(sock=to_proxy)
        try:
            writer.write(self.route.tunnel_request())
            response_headers = await reader.readuntil(b"\r\n\r\n")
            status_line = response_headers.partition(b"\r\n")[0].decode("latin-1")
            if not status_line.partition(" ")[2].startswith("2"):
                raise NetError(Failure.PROXY, f"the proxy refused the tunnel: {status_line}")
            return socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno()))
        except (EOFError, asyncio.LimitOverrunError):
            raise NetError(Failure.PROXY, "the proxy did not open the tunnel") from None
        finally:
            writer.transport.abort()


class UpstreamConnection(asyncio.Protocol):
    """One connection to a backend. Its user sends a request, and then either releases it or closes it."""

    __slots__ = ("_feed_parser", "_listener", "_upstream", "has_answered", "is_reused", "response", "transport")

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._listener: UpstreamListener | None = None
        self.is_reused = False
        self.has_answered = False  # any byte has come for the current request

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Sets up the parser, which serves all responses on this connection."""
        self.transport = cast(asyncio.Transport, transport)
        self.response = ParsedResponse()
        self._feed_parser = self.response.parser.feed_data

    def send(self, request: bytes, listener: UpstreamListener) -> None:
        """Writes a request, whose response goes to `listener`."""
        self._listener = listener
        self.has_answered = False
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        """Parses bytes from the backend, and tells the listener."""
        response = self.response
        self.has_answered = True
        try:
            self._feed_parser(data)
            response.count_overhead(len(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, NetError) as error:
            response.keep_alive = False
            if not response.ended:  # bytes after a whole reply spoil only the connection
                self._fail(NetError(Failure.MALFORMED, f"the reply is not valid HTTP/1.1 ({error})"))
                return
        if self._listener is None:
            self._return_to_pool()
        elif response.status:
            self._listener.on_response(response)

    def connection_lost(self, error: Exception | None) -> None:
        """Tells the listener, and breaks the reference cycles with the parser."""
        cause = os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else error
        self._fail(NetError(Failure.CUT, f"the connection broke: {cause}") if error else None)
        self.response.release()
        del self._feed_parser

    def release(self) -> None:
        """Gives the connection back after a complete reply. If the HTTP message has not ended, it gets a moment to."""
        self._listener = None
        if self.response.ended:
            self._return_to_pool()
        else:
            self._upstream.lingering[self] = self._upstream.clock() + _LINGER_S

    def close(self) -> None:
        """Closes the connection at once, which also tells the backend to stop working on the request."""
        self._listener = None
        self._upstream.idle.pop(self, None)
        self._upstream.lingering.pop(self, None)
        self.transport.abort()

    def _return_to_pool(self) -> None:
        """Makes the connection idle once its response has ended. One that gets bytes while it is idle is closed."""
        response = self.response
        upstream = self._upstream
        response.parts.clear()
        if self in upstream.idle:
            self.close()
            return
        if not response.ended:
            return
        is_unfit = self.transport.is_closing() or self.transport.get_write_buffer_size()
        if is_unfit or not response.keep_alive or upstream.is_retired:
            self.close()
            return
        response.reset()
        self.is_reused = True
        upstream.lingering.pop(self, None)
        upstream.idle[self] = upstream.clock() + upstream.idle_timeout_s

    def _fail(self, error: NetError | None) -> None:
        listener = self._listener
        self.close()
        if listener is not None:
            listener.on_closed(error)


class BufferedResponse:
    """Collects a small response. It ends early once the body has passed `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.ended = asyncio.Event()

    def on_response(self, response: ParsedResponse) -> None:
        """Adds what has come."""
        self.status = response.status
        self.headers = response.headers
        self.body += b"".join(response.parts)
        response.parts.clear()
        if response.ended or len(self.body) > self._max_bytes:
            self.ended.set()

    def on_closed(self, error: NetError | None) -> None:
        """Ends with what has come so far."""
        self.ended.set()


def _describe_connect_error(error: OSError) -> str:
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if error.strerror:
        return error.strerror
    return "it did not answer in time" if isinstance(error, TimeoutError) else "it takes no connection"
