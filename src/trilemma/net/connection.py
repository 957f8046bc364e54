"""A non-blocking HTTP/1.1 client that knows when each read arrived, and how much of a latency is its own delay.

A connection connects, opens a proxy tunnel and does the TLS handshake as needed, then carries one request at a time.
TLS works on bytes in memory, so that the socket below is still read with its kernel timestamps. Closing a connection
breaks its reference cycles, since a load worker's garbage collector hardly ever runs.
"""

import contextlib
import errno
import os
import socket
import ssl
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from time import perf_counter_ns as now
from typing import Any, Protocol

import httptools

from trilemma.errors import InputError
from trilemma.net.poller import (
    LATE_NS,
    MS,
    AncillaryData,
    Poller,
    enable_send_timestamps,
    min_round_trip_ms,
    peer_read_everything,
    pop_send_timestamp,
    wall_time_ns,
)
from trilemma.net.reader import READ_BYTES, TimestampedReader
from trilemma.net.url import NetError, ServerRoute, Url
from trilemma.records.record import Failure

# A reused connection that closes this soon after a request may have been closed as idle.
_STALE_CLOSE_NS = 100 * MS
_STALE_RESET_NS = 10 * MS
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_CONNECTING = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


class ResponseListener(Protocol):
    """What a connection reports one request's response to."""

    def on_response(self, response: "ParsedResponse", at: int) -> None:
        """Handles more of the response. Its headers are complete."""

    def on_chunks(self, response: "ParsedResponse", times: list[int]) -> None:
        """Handles more of the body, with a time for each part."""

    def on_closed(self, error: NetError | None, at: int) -> None:
        """Handles a connection that ended before the response did. No error means an orderly close by the server."""


class ConnectionPool:
    """Reuses the connection that was released last, and opens as many as are needed."""

    def __init__(
        self, route: ServerRoute, poller: Poller, connection_type: "type[MeasuringConnection] | None" = None
    ) -> None:
        self.route = route
        self.poller = poller
        self.idle: dict[MeasuringConnection, None] = {}  # an ordered set
        self.sending: set[MeasuringConnection] = set()  # their requests are not out yet, so any delay here is latency
        self.keeps_alive: bool | None = None  # some servers say that they do, and close after every reply
        self.tls_context = build_tls_context(route.ca) if route.url.secure else None
        self._connection_type = connection_type or MeasuringConnection
        self._connection_type.import_dependencies()

    def take(self, *, fresh: bool = False) -> "MeasuringConnection":
        """Returns an idle connection, or a new one if there is none or if `fresh`."""
        if self.idle and not fresh:
            return self.idle.popitem()[0]
        try:
            return self._connection_type(self)
        except OSError as error:
            raise _connect_error(self.route, error.errno or 0) from None

    def close(self) -> None:
        """Closes the idle connections."""
        for connection in list(self.idle):
            connection.close()


class MeasuringConnection:
    """One connection to a pool's server. Call `send`, and `release` once the listener has all that it wants."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._poller = pool.poller
        self._socket = socket.socket(pool.route.family)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._fd = self._socket.fileno()
        self.reader = TimestampedReader(self._socket, pool.poller, self)
        if pool.poller.has_timestamps:
            enable_send_timestamps(self._socket)
        self._tls = TlsSession(pool.tls_context, pool.route.url.host) if pool.tls_context else None
        self._tunnel_reply = b"" if pool.route.tunnels else None  # None unless a tunnel is still to be opened
        self._response = ParsedResponse()
        self._parse: Callable[[Any], None] = self._response.parser.feed_data
        self._listener: ResponseListener | None = None
        self._queued_request = b""  # it waits for the connection to be ready
        self._unsent = memoryview(b"")
        self._send_timestamp: AncillaryData = []
        self._is_writing: bool | None = None  # None until the poller knows the socket
        self._has_answered = False
        self._opened_at = 0
        self._sent_at = 0
        self._released_at = 0
        self._last_step_at = 0
        self.connected_at: int | None = None
        self.ready_at: int | None = None  # when it could first carry a request
        self.round_trip_ms: float | None = None
        self.reused = False
        self.closed = False
        self.was_stale = False  # the server closed it as idle just as the request was written, and never took that
        self.delay_ns = 0  # the most that this process's lateness can have added before the request was out

    @classmethod
    def import_dependencies(cls) -> None:
        """Imports whatever only this kind of connection needs, before any request is timed."""

    def send(self, request: bytes, listener: ResponseListener, *, started_at: int | None = None) -> None:
        """Sends a request whose clock started at `started_at`. The listener may be called before this returns."""
        self._listener = listener
        started_at = started_at or now()
        try:
            if self.ready_at is not None:
                self._sent_at = started_at
                self.reader.last_at = started_at
                self._write_request(request)
            else:
                self._queued_request = request
                self._opened_at = started_at
                code = self._socket.connect_ex(self._pool.route.address)
                if code not in _CONNECTING:
                    raise _connect_error(self._pool.route, code)
                self._finish_connecting()  # on loopback it is already done
            self._note_delay(started_at)
        except (OSError, NetError) as error:
            self.fail(error)

    def start_buffering(self) -> None:
        """Lets the reader buffer the rest of the response, once its first output has been timed."""
        self.reader.start_buffering(chunked=self._response.is_chunked)

    def release(self) -> None:
        """Returns the connection to the pool if it can carry another request, and otherwise closes it."""
        response = self._response
        is_reusable = response.ended and response.keep_alive and not self._unsent
        if self.closed or not is_reusable or self._pool.keeps_alive is False:
            self.close()
            return
        response.reset()
        self._released_at = now()
        self._listener = None
        self._has_answered = False
        self.reused = True
        self.delay_ns = 0
        self.reader.expect_reply()
        self._pool.idle[self] = None

    def close(self) -> None:
        """Closes the connection without calling the listener."""
        if self.closed:
            return
        self.closed = True
        self._listener = None
        self._pool.idle.pop(self, None)
        self._pool.sending.discard(self)
        self._poller.forget(self._fd)
        self._socket.close()
        self._response.release()
        self.reader.close()

    # What the reader calls

    def receive(self, data: bytes, at: int) -> None:
        """Parses one read, and reports it to the listener once the headers are complete."""
        response = self._response
        tls = self._tls
        try:
            if not data:
                raise EOFError
            if tls is not None and not tls.established:
                self._continue_handshake(tls, data)
                self._note_delay_since_read()
                return
            if response.status:
                self._parse(data)
                response.count_overhead(len(data))
            elif not self._read_headers(data):
                return
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._handle_invalid_http(error)
        except (OSError, EOFError, NetError) as error:
            self.fail(error)
            return
        if self._listener is not None:
            self._listener.on_response(response, at)

    def receive_chunks(self, data: bytearray, times: list[int]) -> None:
        """Parses a batch of whole HTTP chunks, and reports them to the listener."""
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._handle_invalid_http(error)
        if self._listener is not None:
            self._listener.on_chunks(self._response, times)

    def write(self) -> None:
        """Goes on connecting or sending, now that the socket is writable."""
        self._drop_send_timestamps()
        try:
            if self.connected_at is None:
                self._finish_connecting()
                self._note_delay(self._poller.quiet_at)
            elif self._unsent:
                self._send_bytes(b"")
                self._note_delay(self._poller.quiet_at)
        except (OSError, NetError) as error:
            self.reader.earliest_at = self._poller.quiet_at
            self.fail(error)

    def fail(self, cause: Exception) -> None:
        """Closes the connection, and reports the cause to the listener."""
        listener = self._listener
        error = self._explain(cause)
        if listener is not None and self.reused and not self._has_answered:
            self.was_stale = self._never_took_request(orderly=isinstance(cause, EOFError))
        if self.was_stale and self._pool.keeps_alive is None and now() - self._released_at < _STALE_CLOSE_NS:
            self._pool.keeps_alive = False
        self.close()
        if listener is not None:
            listener.on_closed(error, now())

    def _read_headers(self, data: bytes) -> bool:
        """Parses the start of a response, and returns whether its headers are complete."""
        if self._listener is None:
            raise EOFError  # bytes on an idle connection can only announce its close
        self._has_answered = True
        if self.reused:
            self._pool.keeps_alive = True
        self._parse(data)
        self._response.count_overhead(len(data))
        return self._response.status > 0

    def _handle_invalid_http(self, error: Exception) -> None:
        self._response.keep_alive = False
        if self._response.ended:  # bytes after a whole reply spoil only the connection
            return
        message = f"the reply is not valid HTTP/1.1 ({error})"
        if self._tls is None and not self._response.status:
            message += "; if the server speaks TLS, use https://"
        self.fail(NetError(Failure.MALFORMED, message))

    # Connecting and sending

    def _finish_connecting(self) -> None:
        """Takes the next step if TCP has connected, and otherwise waits for that."""
        route = self._pool.route
        try:
            self._socket.getpeername()
        except OSError:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise _connect_error(route, code) from None
            self._watch(writing=True)
            return
        self.connected_at = now()
        self.round_trip_ms = min_round_trip_ms(self._socket)
        if self._tls is None:
            self._send_queued_request()
        elif route.tunnels:
            self._send_bytes(route.tunnel_request())
        else:
            self._send_bytes(self._tls.continue_handshake(b""))

    def _continue_handshake(self, tls: "TlsSession", data: bytes) -> None:
        if self._tunnel_reply is not None:
            if not self._read_tunnel_reply(self._tunnel_reply + data):
                return
            data = b""
        self._send_bytes(tls.continue_handshake(data))
        if tls.established:
            self.reader.decryptor = tls
            self._send_queued_request()

    def _read_tunnel_reply(self, reply: bytes) -> bool:
        """Returns whether the proxy's reply so far has opened the tunnel. Raises NetError if the proxy refused."""
        self._tunnel_reply = reply
        if b"\r\n\r\n" not in reply and len(reply) < READ_BYTES:
            return False
        status_line = reply.partition(b"\r\n")[0].decode("latin-1")
        if not status_line.partition(" ")[2].startswith("2"):
            raise NetError(Failure.PROXY, f"the proxy refused the tunnel: {status_line}")
        self._tunnel_reply = None
        self.connected_at = self.reader.last_at
        return True

    def _send_queued_request(self) -> None:
        request = self._queued_request
        self._queued_request = b""
        self.ready_at = now()
        self._write_request(request)

    def _write_request(self, request: bytes) -> None:
        """Writes an HTTP request. A WebSocket connection overrides this to frame it."""
        self._encrypt_and_send(request)

    def _encrypt_and_send(self, data: bytes) -> None:
        self._send_bytes(self._tls.encrypt(data) if self._tls else data)

    def _send_bytes(self, data: bytes) -> None:
        """Sends as much of what is unsent and of `data` as the socket takes, and keeps the rest."""
        unsent = memoryview(bytes(self._unsent) + data) if data else self._unsent
        try:
            self._unsent = unsent[self._socket.send(unsent) :]
            if self._poller.has_timestamps:
                self._send_timestamp = pop_send_timestamp(self._socket)
        except BlockingIOError:
            self._unsent = unsent
        except ConnectionError:
            self._unsent = unsent[:0]  # the server may have refused early, and its answer is still there to read
        self._watch(writing=bool(self._unsent))

    def _watch(self, *, writing: bool) -> None:
        if writing or self.ready_at is None:
            self._pool.sending.add(self)
        else:
            self._pool.sending.discard(self)
        if writing is not self._is_writing:
            self._is_writing = writing
            self._poller.watch(self._fd, self.reader, writing=writing)

    # This process's own delay, and the causes of failures

    def _note_delay(self, since: int) -> None:
        """Adds to `delay_ns` if the last step towards sending the request was late. It was possible at `since`."""
        since = max(since, self._last_step_at)
        until = now()
        self._last_step_at = until
        timestamp = self._send_timestamp
        self._send_timestamp = []
        if until - since <= LATE_NS:
            return
        # A write often wakes the server, which takes this core. That delays this process, but not the request.
        offset = self._poller.current_round[2]
        if timestamp and offset is not None:
            sent_at = wall_time_ns(timestamp) - offset
            if since <= sent_at <= until:
                until = sent_at
                self._last_step_at = sent_at
        if until - since > LATE_NS:
            self.delay_ns += until - since

    def _note_delay_since_read(self) -> None:
        reader = self.reader
        self._note_delay(reader.last_at if reader.has_kernel_timestamp else reader.earliest_at)

    def _drop_send_timestamps(self) -> None:
        """Drops the timestamps of writes that left later, or were sent again."""
        while self._poller.has_timestamps and pop_send_timestamp(self._socket):
            pass

    def _never_took_request(self, *, orderly: bool) -> bool:
        """Returns whether the server closed without reading the request, which makes it safe to send again.

        A bare reset may also come from a server that read the request and crashed, so it must come at once to count.
        """
        round_trip_ns = (self.connected_at or 0) - self._opened_at
        waited_ns = self._poller.quiet_at - self._sent_at - 2 * round_trip_ns
        self._drop_send_timestamps()  # they poll as a reset does
        if waited_ns >= _STALE_CLOSE_NS:
            return False
        was_read = peer_read_everything(self._socket) if orderly else None
        if was_read is None:
            return waited_ns < _STALE_RESET_NS
        return not was_read

    def _explain(self, cause: Exception) -> NetError | None:
        """Returns the error to report for a cause, or None for an orderly close of a ready connection."""
        if isinstance(cause, NetError):
            return NetError(cause.kind, cause.message)  # without the traceback, which refers back to this object
        code = cause.errno if isinstance(cause, OSError) else None
        if self.connected_at is None or code in _LOCAL_ERRORS:
            return _connect_error(self._pool.route, code or errno.ECONNRESET)
        if self._tunnel_reply is not None:
            return NetError(Failure.PROXY, "the proxy closed the connection before the tunnel was open")
        if self.ready_at is None:
            return NetError(Failure.TLS, "the server closed during the TLS handshake; for plain HTTP, use http://")
        return NetError(Failure.CUT, f"the connection broke: {os.strerror(code).lower()}") if code else None


def _connect_error(route: ServerRoute, code: int) -> NetError:
    cause = os.strerror(code).lower()
    if code in _LOCAL_ERRORS:
        return NetError(Failure.GENERATOR, f"this machine could not open another connection: {cause}")
    if route.proxy:
        return NetError(Failure.PROXY, f"cannot connect to the proxy {route.proxy.host_and_port}: {cause}")
    return NetError(Failure.CONNECT, f"cannot connect to {route.url.host_and_port}: {cause}")


# One small GET

MAX_FETCH_BYTES = 16 * 10**6


class FetchResult:
    """Collects a whole response. Callers of `fetch` read its `status`, `headers` and `body`."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = b""
        self.done = False
        self.error: NetError | None = None
        self._ends_by_closing = False

    def on_response(self, response: "ParsedResponse", at: int) -> None:
        """Adds to the body, and decompresses it at the end."""
        self.status = response.status
        self.headers = response.headers
        self._ends_by_closing = response.ends_by_closing
        self.body += b"".join(response.parts)
        response.parts.clear()
        self.done = response.ended
        inflater = Inflater.for_response(response) if self.done else None
        if inflater:
            self.body = inflater.inflate(self.body, MAX_FETCH_BYTES)
        if len(self.body) > MAX_FETCH_BYTES:
            raise NetError(Failure.TOO_LARGE, f"the reply passed the limit of {MAX_FETCH_BYTES // 10**6} MB")

    def on_chunks(self, response: "ParsedResponse", times: list[int]) -> None:
        """Adds to the body."""
        self.on_response(response, times[-1])

    def on_closed(self, error: NetError | None, at: int) -> None:
        """Ends the response, with an error unless its body was meant to end by closing."""
        self.done = True
        if error or not self._ends_by_closing:
            self.error = error or NetError(Failure.CUT, "the server closed the connection before it had replied")


def fetch(route: ServerRoute, url: Url, headers: Mapping[str, str], timeout_s: float) -> FetchResult:
    """GETs a URL with the same checks as the measured requests. Raises NetError if no whole reply comes in time."""
    result = FetchResult()
    deadline_s = monotonic() + timeout_s
    request = route.encode_request_headers("GET", url, {**headers, "accept-encoding": "identity"}) + b"\r\n"
    with contextlib.closing(Poller()) as poller, contextlib.closing(ConnectionPool(route, poller).take()) as connection:
        connection.send(request, result)
        while not result.done:
            if monotonic() > deadline_s:
                raise NetError(Failure.TIMEOUT, f"no reply within {timeout_s:g} s")
            poller.run_once(20 * MS)
    if result.error:
        raise result.error
    return result


# Responses

MAX_HEADER_BYTES = 256 * 1024
SERVER_TIMING = "server-timing"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class ParsedResponse:
    """The state of httptools' parser for one connection, response after response. Its user empties `parts`."""

    __slots__ = ("_overhead_bytes", "ended", "headers", "keep_alive", "on_body", "parser", "parts", "status")

    def __init__(self) -> None:
        self.parts: list[bytes] = []  # of the body
        self.on_body = self.parts.append
        self.parser = httptools.HttpResponseParser(self)
        self.reset()

    def reset(self) -> None:
        """Prepares for the connection's next response."""
        self.parts.clear()
        self.headers: dict[str, str] = {}
        self.status = 0  # until the headers are complete
        self.ended = False
        self.keep_alive = False
        self._overhead_bytes = 0

    def release(self) -> None:
        """Breaks the reference cycle with the parser."""
        del self.parser

    def count_overhead(self, size: int) -> None:
        """Counts a read against the limit on consecutive bytes that bring no body, be they headers or trailers."""
        self._overhead_bytes = 0 if self.parts else self._overhead_bytes + size
        if self._overhead_bytes > MAX_HEADER_BYTES:
            raise NetError(Failure.TOO_LARGE, f"the reply's headers passed the limit of {MAX_HEADER_BYTES // 1024} KiB")

    @property
    def is_chunked(self) -> bool:
        """Whether the body has chunked transfer encoding."""
        return "chunked" in self.headers.get("transfer-encoding", "").lower()

    @property
    def ends_by_closing(self) -> bool:
        """Whether only the connection's close marks the end of the body."""
        return self.status > 0 and not self.is_chunked and "content-length" not in self.headers

    def on_message_begin(self) -> None:
        """Refuses a second response to one request."""
        if self.ended:
            raise NetError(Failure.MALFORMED, "more bytes followed the reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Stores a header. Server-Timing may come in several lines, and is the only trailer that is kept."""
        key = name.decode("latin-1").lower()
        text = value.decode("latin-1").strip()
        if key == SERVER_TIMING:
            self.headers[key] = f"{self.headers[key]},{text}"[:MAX_HEADER_BYTES] if key in self.headers else text
        elif not self.status:
            self.headers[key] = text

    def on_headers_complete(self) -> None:
        """Stores the status."""
        self.status = self.parser.get_status_code()
        self.keep_alive = self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        """Ends the response, or skips an interim one such as 103 Early Hints."""
        if self.status >= 200:
            self.ended = True
        else:
            self.headers = {}
            self.status = 0


class Inflater:
    """Decompresses a gzip or deflate body as it arrives."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    @classmethod
    def for_response(cls, response: ParsedResponse) -> "Inflater | None":
        """Returns an inflater if the body is compressed. Raises NetError for an encoding that it cannot read."""
        encoding = response.headers.get("content-encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            return cls()
        if encoding in ("br", "zstd", "compress"):
            raise NetError(Failure.MALFORMED, f"the reply is encoded with {encoding}; only gzip and deflate are read")
        return None

    @property
    def finished(self) -> bool:
        """Whether the compressed stream has reached its end."""
        return self._stream.eof

    def inflate(self, data: bytes, max_bytes: int) -> bytes:
        """Returns the next plain bytes, at most one beyond `max_bytes`, so that a small body cannot fill the memory."""
        plain = b""
        try:
            while data and len(plain) <= max_bytes:
                if self._stream.eof:  # gzip allows several members in a row
                    self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                plain += self._stream.decompress(data, max_bytes + 1 - len(plain))
                data = self._stream.unused_data
        except zlib.error as error:
            raise NetError(Failure.MALFORMED, f"the reply's compression is damaged: {error}") from None
        return plain


# TLS

_HOSTNAME_MISMATCH_CODES = (62, 64)  # OpenSSL's, for a name and for an IP address
_TLS_READ_BYTES = 2**15


def build_tls_context(ca: str | None) -> ssl.SSLContext:
    """Returns a client context that always verifies. `ca`, a file or a folder, replaces the system's authorities."""
    try:
        is_folder = ca is not None and Path(ca).is_dir()
        context = ssl.create_default_context(capath=ca) if is_folder else ssl.create_default_context(cafile=ca)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"--ca: cannot use {ca}: {cause}; name a PEM file of trusted certificates") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


class TlsSession:
    """The client side of a TLS session, on bytes in memory."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.established = False
        self.ended = False

    def continue_handshake(self, data: bytes) -> bytes:
        """Takes the server's next handshake bytes, and returns the bytes to send."""
        self._incoming.write(data)
        try:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.established = True
        except ssl.SSLCertVerificationError as error:
            is_mismatch = error.verify_code in _HOSTNAME_MISMATCH_CODES
            advice = "use a host name that it lists" if is_mismatch else "name its authority's certificate with --ca"
            raise NetError(Failure.TLS, f"the certificate was refused: {error.verify_message}; {advice}") from None
        except ssl.SSLError as error:
            advice = "if the server speaks plain HTTP, use http://"
            raise NetError(Failure.TLS, f"the TLS handshake failed: {_tls_reason(error)}; {advice}") from None
        return self._outgoing.read()

    def encrypt(self, data: bytes) -> bytes:
        """Returns the records that carry `data`."""
        self._tls.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """Returns the plain text of the records that are complete so far."""
        self._incoming.write(data)
        plain = b""
        try:
            while not self.ended and (self._incoming.pending or self._tls.pending()):
                part = self._tls.read(_TLS_READ_BYTES)
                plain += part
                self.ended = not part
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        except ssl.SSLError as error:
            raise NetError(Failure.TLS, f"the TLS session broke: {_tls_reason(error)}") from None
        return plain


def _tls_reason(error: ssl.SSLError) -> str:
    return (error.reason or "unknown cause").lower().replace("_", " ")
