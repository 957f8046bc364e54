"""The HTTP/1.1 server of the gateway, the simulated server and the OTLP receiver.

It uses callbacks and no coroutines, because every token passes through it and a handler must decide when each byte goes
out. An `HttpServer` has an `InboundConnection` for each client, which parses requests and hands them to `handle` one at
a time. The handler answers through the `HttpRequest`, at once or later. The server keeps these rules:

- A request is checked as soon as its headers are in, so that a bad one is rejected before its body is read.
- Pipelined requests are answered in order. None is started while the client is behind with reading, or the client
  could pile up responses that it never reads.
- After a rejection nothing more is parsed, and the connection closes once the earlier requests are answered.
- Writing to a client that has left does nothing.
- There is no timer for each connection. The server's owner calls `check_deadlines` regularly.
"""

import asyncio
import contextlib
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, Protocol, TypeVar, cast

import httptools
import msgspec

from trilemma.net.sockets import FULL_WINDOW_BYTES, LISTEN_BACKLOG, Acceptor, Clock, ReadDelay

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 200
MAX_PIPELINED = 16
MIN_UPLOAD_BYTES_PER_S = 100_000
DEFAULT_MAX_BODY = 128 * 10**6

_WRITE_HIGH_WATER = 256 * 1024  # a client with this many bytes unsent is behind
_LINGER_S = 5.0  # closing on unread bytes resets the connection, and the client would never see the response
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_STREAM_HEADERS = "content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
_CHUNKED_STREAM_HEADERS = _STREAM_HEADERS + "transfer-encoding: chunked\r\n"
_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
_LAST_CHUNK = b"0\r\n\r\n"

RequestT = TypeVar("RequestT", bound="HttpRequest")


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    """What a server allows its clients. The defaults suit a server for trusted clients.

    A request has `read_timeout_s` to arrive, and a second more for each `MIN_UPLOAD_BYTES_PER_S` of its body.
    """

    max_body: int = DEFAULT_MAX_BODY
    max_connections: float = math.inf
    max_unsent: float = 16 * 10**6  # a client that lets this many bytes pile up is disconnected
    read_timeout_s: float = math.inf
    write_timeout_s: float = math.inf
    idle_timeout_s: float = math.inf
    allows_content_encoding: bool = True


class HttpProblem(msgspec.Struct, frozen=True):
    """Why a request is rejected: a status, a code for programs and a message for people."""

    status: int
    code: str
    message: str


class HttpProblemError(Exception):
    """Rejects the request that is being read."""

    def __init__(self, problem: HttpProblem) -> None:
        self.problem = problem


TOO_MANY_CONNECTIONS = HttpProblem(503, "too_many_connections", "The server has too many connections.")
_HEADERS_TOO_LARGE = HttpProblem(
    431, "headers_too_large", f"A request may have {MAX_HEADERS} headers in {MAX_HEADER_BYTES:,} bytes."
)
_TOO_SLOW = HttpProblem(408, "request_timeout", "The request arrived too slowly.")
_ENCODED = HttpProblem(415, "unsupported_encoding", "Send the body without a Content-Encoding.")


def _invalid(message: str) -> HttpProblem:
    return HttpProblem(400, "invalid_request", message)


def too_large(max_body: int) -> HttpProblem:
    """Returns the 413 for a body of over `max_body` bytes."""
    return HttpProblem(413, "request_too_large", f"A request may hold {max_body:,} bytes.")


class UpgradedProtocol(Protocol):
    """The protocol that takes over a connection after a WebSocket handshake."""

    def data_received(self, data: bytes) -> None:
        """Takes bytes from the client."""

    def on_disconnect(self) -> None:
        """Is called when the client has gone."""

    def on_writable(self) -> None:
        """Is called when a client that was behind has caught up."""

    def check_deadlines(self, now_s: float) -> None:
        """Acts on the deadlines that have passed."""


class HttpServer(Generic[RequestT]):
    """A server's connections and limits. A subclass implements `handle`, and may replace the hooks after it."""

    _acceptor: Acceptor

    def __init__(self, request_type: type[RequestT], limits: ServerLimits, clock: Clock = time.monotonic) -> None:
        self.request_type = request_type
        self.limits = limits
        self.clock = clock
        self.connections: set[InboundConnection[RequestT]] = set()
        self.is_draining = False

    def start(self, listener: socket.socket, tls: ssl.SSLContext | None = None, *, is_shared: bool = False) -> None:
        """Starts to accept connections on the running event loop. Other processes may accept from a shared listener."""
        listener.listen(LISTEN_BACKLOG)
        new_connection = partial(InboundConnection, self)
        timeout_s = self.limits.read_timeout_s
        self._acceptor = Acceptor(listener, new_connection, tls, timeout_s, self.clock, is_shared=is_shared)

    def check_deadlines(self, now_s: float) -> None:
        """Ends the connections that are too slow or have been idle for too long."""
        for connection in list(self.connections):
            connection.check_deadlines(now_s)

    def start_draining(self) -> None:
        """Closes the listener, and makes each further response the last of its connection."""
        self.is_draining = True
        self._acceptor.close()

    def close_idle_connections(self) -> None:
        """Closes the connections that have no request and nothing unsent."""
        for connection in list(self.connections):
            if connection.is_idle:
                connection.close()

    async def abort_handshakes(self) -> None:
        """Closes the connections that are accepted but not yet open."""
        await self._acceptor.abort_handshakes()

    def abort_connections(self) -> None:
        """Closes every connection at once, without sending what is buffered."""
        for connection in list(self.connections):
            connection.abort()

    def handle(self, request: RequestT) -> None:
        """Answers a request that has been read whole, now or later."""
        raise NotImplementedError

    def check_headers(self, request: RequestT) -> None:
        """Raises HttpProblemError for a request whose body is not worth reading."""

    def reserve_body(self, request: RequestT, size: int) -> None:
        """Accounts for more bytes of a body in memory. Raises HttpProblemError if there is no room for them."""

    def release_body(self, request: RequestT, size: int) -> None:
        """Gives back what `reserve_body` took, once the request is handled or dropped."""

    def upgrade(self, request: RequestT, connection: "InboundConnection[RequestT]") -> UpgradedProtocol:
        """Answers a WebSocket handshake and returns the new protocol, or raises HttpProblemError."""
        raise HttpProblemError(_invalid("This server speaks plain HTTP/1.1."))

    def note_rejection(self, problem: HttpProblem) -> None:
        """Is called when a request is rejected while it is read, even if its client never gets the response."""

    def reject(self, request: RequestT, problem: HttpProblem) -> None:
        """Writes the response to a request that was rejected while it was read."""
        request.respond(problem.status, {"content-type": "text/plain"}, problem.message.encode())


class HttpRequest:
    """One request, and the means to answer it with a whole body or with server-sent events.

    Header names are in lower case. A response ends with `respond`, `end_stream`, `close_connection`, `abort`, or a
    call that is marked as the last.
    """

    def __init__(
        self, connection: "InboundConnection[Any]", method: str, path: str, headers: dict[str, str], *, is_http_11: bool
    ) -> None:
        self._connection = connection
        self.method = method
        self.path = path
        self.headers = headers
        self.is_http_11 = is_http_11
        self.body = b""
        self.keeps_connection = False
        self.received_s = 0.0  # when it had been read whole
        self.read_delay_s = 0.0  # how long it had waited to be accepted and read
        self.rejection: HttpProblem | None = None  # found while it was read
        self.extra_headers: dict[str, str] = {}  # for any response
        self.on_disconnect: Callable[[], object] | None = None  # the client left before the response ended
        self.on_writable: Callable[[], object] | None = None  # a client that was behind has caught up
        self.is_streaming = False  # the headers of an event stream have been sent
        self._has_sent_part = False
        self._early_headers: dict[str, str] = {}  # those that went out with a keep-alive, before any event

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        """Sends a whole response, by default as JSON. If a keep-alive has begun a stream, it is that one's event."""
        if self.is_streaming:
            self.start_stream(headers, b"data: %b\n\n" % b" ".join(body.splitlines()), is_last=True)
            return
        defaults = {"content-type": "application/json", "content-length": str(len(body))}
        header_bytes = self._encode_headers(status, defaults | headers)
        self._connection.send(header_bytes if self.method == "HEAD" else header_bytes + body)
        self._connection.finish(self)

    def respond_in_parts(self, status: int, headers: dict[str, str], part: bytes, *, is_last: bool) -> None:
        """Sends the next part of a response. Unless it is the only one, `headers` give the length of them all."""
        if not self._has_sent_part:
            self._has_sent_part = True
            defaults = {"content-type": "application/json", "content-length": str(len(part))}
            self._connection.send(self._encode_headers(status, defaults | headers))
        if self.method != "HEAD":
            self._connection.send(part)
        if is_last:
            self._connection.finish(self)

    def start_stream(self, headers: dict[str, str], data: bytes, *, is_last: bool = False) -> None:
        """Sends status 200, the headers and the first events of a stream. It may add to `headers`."""
        if self.is_streaming:
            header_bytes = b""
            data = self._encode_late_headers(headers) + data
        elif self.is_http_11:
            header_bytes = self._encode_headers(200, headers, _CHUNKED_STREAM_HEADERS)
        else:  # HTTP/1.0, which nginx speaks by default, can end a stream only by closing
            self.keeps_connection = False
            header_bytes = self._encode_headers(200, headers, _STREAM_HEADERS)
        self.is_streaming = True
        self._connection.send(header_bytes + self._encode_chunk(data, is_last=is_last))
        if is_last:
            self._connection.finish(self)

    def write(self, data: bytes) -> bool:
        """Sends more events, and returns whether the client is behind. `data` must not be empty."""
        connection = self._connection
        connection.send(b"%x\r\n%b\r\n" % (len(data), data) if self.is_http_11 else data)
        return connection.is_behind

    def end_stream(self, data: bytes) -> None:
        """Sends the last events, if any, and ends the response."""
        self._connection.send(self._encode_chunk(data, is_last=True))
        self._connection.finish(self)

    def send_keep_alive(self, headers: dict[str, str]) -> None:
        """Sends a comment to a waiting stream. If the stream has not started, this starts it, with status 200."""
        if self.is_streaming:
            self.write(_KEEP_ALIVE_COMMENT)
        else:
            self.start_stream(dict(headers), _KEEP_ALIVE_COMMENT)
            self._early_headers = headers

    def close_connection(self) -> None:
        """Closes the connection after what has been written, without ending the response."""
        self.keeps_connection = False
        self._connection.finish(self)

    def abort(self) -> None:
        """Closes the connection at once, without sending what is buffered."""
        self._connection.abort()

    def _encode_headers(self, status: int, headers: dict[str, str], lines: str = "") -> bytes:
        if self._connection.server.is_draining:
            self.keeps_connection = False
        if not self.keeps_connection:
            headers["connection"] = "close"
        elif not self.is_http_11:
            headers["connection"] = "keep-alive"
        if self.extra_headers:
            headers |= self.extra_headers
        for name, value in headers.items():
            lines += f"{name}: {value}\r\n"
        status_line = _STATUS_LINES.get(status) or f"HTTP/1.1 {status} Error\r\n"
        return f"{status_line}{lines}\r\n".encode("latin-1")

    def _encode_late_headers(self, headers: dict[str, str]) -> bytes:
        """Returns, as comments, the headers that have changed since a keep-alive started the stream."""
        lines = [f": {name}: {value}\n" for name, value in headers.items() if self._early_headers.get(name) != value]
        return "".join([*lines, "\n"]).encode("latin-1")

    def _encode_chunk(self, data: bytes, *, is_last: bool) -> bytes:
        if not self.is_http_11:
            return data
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        return chunk + _LAST_CHUNK if is_last else chunk


class InboundConnection(asyncio.Protocol, Generic[RequestT]):
    """One client's connection. The methods named `on_...` are httptools' callbacks."""

    __slots__ = (
        "_active",
        "_body",
        "_body_size",
        "_deadline_s",
        "_has_stopped_reading",
        "_header_size",
        "_headers",
        "_incoming",
        "_is_closed",
        "_is_mid_request",
        "_parser",
        "_queued",
        "_received_size",
        "_upgraded",
        "_url",
        "is_behind",
        "read_delay",
        "server",
        "transport",
    )

    def __init__(self, server: HttpServer[RequestT], read_delay: ReadDelay) -> None:
        self.server = server
        self.read_delay = read_delay
        self.is_behind = False  # the client reads more slowly than the server writes
        self._parser = httptools.HttpRequestParser(self)
        self._incoming: RequestT | None = None  # its headers are in, and its body is being read
        self._queued: list[RequestT] = []  # read whole, and waiting for their turn
        self._active: RequestT | None = None  # being answered
        self._upgraded: UpgradedProtocol | None = None
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._header_size = 0
        self._body_size = 0
        self._received_size = 0  # of this request, with its framing
        self._is_mid_request = False
        self._has_stopped_reading = False
        self._is_closed = False
        self._deadline_s = server.clock() + server.limits.read_timeout_s

    @property
    def is_idle(self) -> bool:
        """Whether it has no request and nothing unsent."""
        is_busy = self._active or self._is_mid_request or self._upgraded
        return not (is_busy or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Registers the connection, and rejects it if there are too many."""
        server = self.server
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_WRITE_HIGH_WATER)
        self.read_delay.note_connected(server.clock())
        server.connections.add(self)
        if len(server.connections) > server.limits.max_connections:
            self._reject(TOO_MANY_CONNECTIONS)

    def connection_lost(self, error: Exception | None) -> None:
        """Drops the waiting requests, and tells whoever is answering one."""
        self.server.connections.discard(self)
        self._drop_requests()
        on_disconnect: Callable[[], object] | None = None
        if self._upgraded:
            on_disconnect = self._upgraded.on_disconnect
        elif self._active:
            on_disconnect = self._active.on_disconnect
            self._active.on_disconnect = None
            self._active.on_writable = None
        self._active = None
        self._upgraded = None
        del self._parser  # it refers back to this object
        if on_disconnect:
            on_disconnect()

    def pause_writing(self) -> None:
        """Notes that the client is behind."""
        self.is_behind = True

    def resume_writing(self) -> None:
        """Goes on with whatever waited for the client to catch up."""
        self.is_behind = False
        if self._upgraded:
            self._upgraded.on_writable()
        elif self._active and self._active.on_writable:
            self._active.on_writable()
        else:
            self._start_next()

    def data_received(self, data: bytes) -> None:
        """Parses bytes from the client, and starts the next request if one is whole."""
        size = len(data)
        if size >= FULL_WINDOW_BYTES:
            self.read_delay.note_read(self.server.clock())
        if self._upgraded:
            self._upgraded.data_received(data)
            return
        if self._has_stopped_reading:
            return
        self._received_size += size
        try:
            self._parser.feed_data(data)
            if self._received_size > MAX_HEADER_BYTES:
                self._check_received_size()
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, HttpProblemError):
                raise
            self._reject(error.__context__.problem)
        except httptools.HttpParserError as error:
            self._reject(_invalid(f"This is not valid HTTP/1.1: {error}."))
        if self._queued and not self._active:
            self._start_next()

    def on_message_begin(self) -> None:
        """Starts the time that a request has to arrive."""
        now_s = self.server.clock()
        if self.read_delay.handshake_wait_s:
            self.read_delay.charge_handshake(now_s)
        self._is_mid_request = True
        self._deadline_s = now_s + self.server.limits.read_timeout_s

    def on_url(self, part: bytes) -> None:
        """Collects the URL."""
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        """Collects a header. Trailers are ignored."""
        self._header_size += len(name) + len(value)
        if self._incoming is None:
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        """Makes the request, and checks all that can be checked without its body."""
        server = self.server
        parser = self._parser
        headers = self._headers
        path = self._url.partition(b"?")[0].decode("latin-1")
        is_http_11 = parser.get_http_version() == "1.1"
        request = server.request_type(self, parser.get_method().decode(), path, headers, is_http_11=is_http_11)
        request.keeps_connection = parser.should_keep_alive()
        self._incoming = request
        if self._header_size + len(self._url) > MAX_HEADER_BYTES or len(headers) > MAX_HEADERS:
            raise HttpProblemError(_HEADERS_TOO_LARGE)
        server.check_headers(request)
        if float(headers.get("content-length", 0)) > server.limits.max_body:
            raise HttpProblemError(too_large(server.limits.max_body))
        is_encoded = "content-encoding" in headers and headers["content-encoding"].lower() != "identity"
        if is_encoded and not server.limits.allows_content_encoding:
            raise HttpProblemError(_ENCODED)
        if "expect" in headers and is_http_11 and not self._active and not parser.should_upgrade():
            self.read_delay.note_read(server.clock())
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        """Collects a part of the body, within the limits."""
        server = self.server
        size = len(data)
        if self._body_size + size > server.limits.max_body:
            raise HttpProblemError(too_large(server.limits.max_body))
        if self._incoming is None or self._incoming.method != "POST":  # other methods may have needed no API key
            raise HttpProblemError(_invalid("Only a POST may have a body."))
        server.reserve_body(self._incoming, size)
        self._body_size += size
        self._deadline_s += size / MIN_UPLOAD_BYTES_PER_S
        self._body += data

    def on_message_complete(self) -> None:
        """Queues the request."""
        request = self._incoming
        if request is None or self._parser.should_upgrade():
            return
        request.body = bytes(self._body)
        request.received_s = self.server.clock()
        request.read_delay_s = self.read_delay.take(request.received_s)
        self._body_size = 0
        self._reset_incoming()
        self._queued.append(request)
        if len(self._queued) > MAX_PIPELINED:
            raise HttpProblemError(_invalid(f"A connection may have {MAX_PIPELINED} requests waiting."))

    def send(self, data: bytes) -> None:
        """Writes to the client, unless the connection is closing."""
        transport = self.transport
        if self.is_behind and transport.get_write_buffer_size() > self.server.limits.max_unsent:
            transport.abort()
        if not (self._is_closed or transport.is_closing()):
            transport.write(data)

    def finish(self, request: HttpRequest) -> None:
        """Goes on to the next request, or closes the connection, after a response has ended."""
        request.on_disconnect = None
        request.on_writable = None
        self._active = None
        if not self._is_mid_request:
            limits = self.server.limits
            timeout_s = limits.write_timeout_s if self.is_behind else limits.idle_timeout_s
            self._deadline_s = self.server.clock() + timeout_s
        if not request.keeps_connection or (self._has_stopped_reading and not self._queued):
            self.close()
        elif self._queued:
            asyncio.get_running_loop().call_soon(self._start_next)

    def close(self, *, linger: bool = False) -> None:
        """Closes once all that was written has gone out. It lingers if the client may still be sending."""
        if self._is_closed:
            return
        transport = self.transport
        lingers = (linger or self._has_stopped_reading) and transport.can_write_eof() and not transport.is_closing()
        self._drop_requests()
        self._is_closed = True
        if lingers:
            self._deadline_s = self.server.clock() + _LINGER_S
            transport.write_eof()
        else:
            self._deadline_s = self.server.clock() + self.server.limits.write_timeout_s
            transport.close()

    def abort(self) -> None:
        """Closes at once, without sending what is buffered."""
        self.transport.abort()

    def check_deadlines(self, now_s: float) -> None:
        """Rejects a request that arrives too slowly, and closes a connection that has outstayed its time."""
        if self._upgraded and not self._is_closed:
            self._upgraded.check_deadlines(now_s)
        elif now_s > self._deadline_s and self._is_mid_request:
            self._reject(_TOO_SLOW)
        elif now_s > self._deadline_s and not self._active:
            self.abort()

    def _check_received_size(self) -> None:
        """Bounds the bytes that no callback counts: an unfinished header, or the framing of a chunked body."""
        max_body = self.server.limits.max_body
        if self._incoming is None:
            self._reject(_HEADERS_TOO_LARGE)
        elif self._received_size > MAX_HEADER_BYTES + 2 * max_body:
            self._reject(too_large(max_body))

    def _start_next(self) -> None:
        if not self._queued or self._active or self.is_behind:
            return
        request = self._queued.pop(0)
        self._active = request
        self.server.release_body(request, len(request.body))
        if request.rejection:
            self.server.reject(request, request.rejection)
        else:
            self.server.handle(request)

    def _upgrade(self, unparsed: bytes) -> None:
        """Switches to WebSocket. Any other upgrade, such as Java's to HTTP/2, is declined by parsing it again."""
        request = self._incoming
        assert request is not None
        url = self._url
        self._reset_incoming()
        if request.headers.pop("upgrade", "").lower() != "websocket" and request.method != "CONNECT":
            lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items()).encode("latin-1")
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (request.method.encode(), url, lines, unparsed))
            return
        try:
            if self._active or self._queued:
                raise HttpProblemError(_invalid("A connection cannot be upgraded while it has a request open."))
            self._upgraded = self.server.upgrade(request, self)
        except HttpProblemError as error:
            self._incoming = request
            self._reject(error.problem)
            return
        self._deadline_s = math.inf
        if unparsed:
            self._upgraded.data_received(unparsed)

    def _reject(self, problem: HttpProblem) -> None:
        """Stops reading, and queues the rejection behind the requests that are already whole."""
        request = self._incoming or self.server.request_type(self, "", "", self._headers, is_http_11=True)
        self.server.note_rejection(problem)
        self._stop_reading()
        request.keeps_connection = False
        request.rejection = problem
        self._queued.append(request)
        self._start_next()

    def _stop_reading(self) -> None:
        if self._incoming:
            self.server.release_body(self._incoming, self._body_size)
        self._has_stopped_reading = True
        self._body_size = 0
        self._reset_incoming()

    def _drop_requests(self) -> None:
        self._stop_reading()
        while self._queued:
            request = self._queued.pop()
            self.server.release_body(request, len(request.body))

    def _reset_incoming(self) -> None:
        self._incoming = None
        self._is_mid_request = False
        self._url = b""
        self._headers = {}
        self._header_size = 0
        self._received_size = 0
        self._body.clear()


@contextlib.contextmanager
def serve_in_thread(listener: socket.socket, handle: Callable[[HttpRequest], None]) -> Iterator[str]:
    """Serves trusted clients from a thread with its own event loop, and yields the URL. It closes the listener."""
    host, port = listener.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    with listener, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        stop = asyncio.Event()
        serving = _CallbackServer(handle).serve_until(stop, listener)
        thread = threading.Thread(target=loop.run_until_complete, args=[serving], daemon=True)
        thread.start()
        try:
            yield f"http://{url_host}:{port}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


class _CallbackServer(HttpServer[HttpRequest]):
    """A server with the default limits, whose handler is a function."""

    def __init__(self, handle: Callable[[HttpRequest], None]) -> None:
        super().__init__(HttpRequest, ServerLimits())
        self._handle = handle

    def handle(self, request: HttpRequest) -> None:
        """Passes the request to the function."""
        self._handle(request)

    async def serve_until(self, stop: asyncio.Event, listener: socket.socket) -> None:
        """Serves until `stop` is set, and then closes every connection at once."""
        self.start(listener)
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _LINGER_S)  # its only deadline is that of a lingering close
            self.check_deadlines(self.clock())
        self.start_draining()
        await self.abort_handshakes()
        self.abort_connections()
        await asyncio.sleep(0)
