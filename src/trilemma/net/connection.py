"""A non-blocking HTTP/1.1 client connection that knows when each read arrived.

It connects, opens a proxy tunnel and shakes hands as needed, then carries one request at a time.
"""

import errno
import os
import socket
from collections.abc import Callable
from time import perf_counter_ns as now
from typing import TYPE_CHECKING, Any, Protocol

import httptools

from trilemma.net import stamps
from trilemma.net.poller import LATE_NS, MS, Poller
from trilemma.net.reader import READ_BYTES, Reader
from trilemma.net.response import Response
from trilemma.net.route import NetError, Route
from trilemma.net.tcp import peer_read_everything, round_trip_ms
from trilemma.records.record import Failure

if TYPE_CHECKING:
    from trilemma.net.tls import TlsSession

_STALE_NS, _STALE_RESET_NS = 100 * MS, 10 * MS
_OUR_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_UNDER_WAY = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


class Listener(Protocol):
    def on_response(self, response: Response, at: int) -> None:
        """More of the response has come, with its head whole."""

    def on_chunks(self, response: Response, times: list[int]) -> None:
        """More of its body has come, with a time for each part."""

    def on_closed(self, error: NetError | None, at: int) -> None:
        """The connection ended before the response did. No error means an orderly close by the server."""


class Pool:
    """Reuses the connection that was freed last, and opens as many as are needed."""

    def __init__(self, route: Route, poller: Poller, kind: "type[Connection] | None" = None) -> None:
        self.route, self.poller, self._kind = route, poller, kind or Connection
        self.idle: dict[Connection, None] = {}
        self.sending: set[Connection] = set()  # their requests are not out yet, so any delay of ours is latency
        self.keeps_alive: bool | None = None  # some servers say that they do, and close after every reply
        if route.url.secure:
            from trilemma.net.tls import client_context

            self._context = client_context(route.ca)

    def take(self, *, fresh: bool = False) -> "Connection":
        if self.idle and not fresh:
            return self.idle.popitem()[0]
        try:
            return self._kind(self)
        except OSError as error:
            raise _connect_error(self.route, error.errno or 0) from None

    def new_session(self) -> "TlsSession":
        from trilemma.net.tls import TlsSession

        return TlsSession(self._context, self.route.url.host)

    def close(self) -> None:
        for connection in list(self.idle):
            connection.close()


class Connection:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._poller = pool, pool.poller
        self._socket = socket.socket(pool.route.family)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = Reader(self._socket, pool.poller, self)
        if pool.poller.stamping:
            stamps.stamp_sends(self._socket)
        self._send_stamp: stamps.Control = []
        self._fd = self._socket.fileno()
        self._response = Response()
        self._parse: Callable[[Any], None] = self._response.parser.feed_data
        self._tls = pool.new_session() if pool.route.url.secure else None
        self._tunnel_reply = b"" if pool.route.tunnels else None
        self._listener: Listener | None = None
        self._request = b""
        self._unsent = memoryview(b"")
        self._writing: bool | None = None  # None until the poller knows the socket
        self._opened_at = self._sent_at = self._released_at = self._last_step_at = 0
        self.connected_at: int | None = None
        self.ready_at: int | None = None
        self.round_trip_ms: float | None = None
        self.reused = self.closed = self._answered = False
        self.was_stale = False  # the server closed it as idle just as we wrote, and never took the request
        self.delay_ns = 0  # the most that our own lateness can have added before the request was out

    def send(self, request: bytes, listener: Listener, *, started_at: int | None = None) -> None:
        """The listener may be called before this returns. `started_at` is when the request's clock started."""
        self._listener = listener
        started_at = started_at or now()
        try:
            if self.ready_at is not None:
                self._sent_at = self.reader.last_at = started_at
                self._write_request(request)
            else:
                self._request = request
                self._opened_at = started_at
                if (code := self._socket.connect_ex(self._pool.route.address)) not in _UNDER_WAY:
                    raise _connect_error(self._pool.route, code)
                self._finish_connecting()  # on loopback it is already done
            self._note_delay(started_at)
        except (OSError, NetError) as error:
            self.fail(error)

    def release(self) -> None:
        """The listener has all it wants. The connection is kept if it can carry another request."""
        response = self._response
        if (
            self.closed
            or not (response.ended and response.keep_alive)
            or self._unsent
            or self._pool.keeps_alive is False
        ):
            self.close()
            return
        response.reset()
        self._released_at = now()
        self._listener, self.reused, self._answered, self.delay_ns = None, True, False, 0
        self.reader.expect_reply()
        self._pool.idle[self] = None

    def close(self) -> None:
        if not self.closed:
            self.closed, self._listener = True, None
            self._pool.idle.pop(self, None)
            self._pool.sending.discard(self)
            self._poller.forget(self._fd)
            self._socket.close()
            self._response.release()
            self.reader.close()

    def relax(self) -> None:
        self.reader.relax(chunked=self._response.is_chunked)

    def take_chunks(self, data: bytearray, times: list[int]) -> None:
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._not_http(error)
        if self._listener is not None:
            self._listener.on_chunks(self._response, times)

    def take(self, data: bytes, at: int) -> None:
        response, tls = self._response, self._tls
        try:
            if not data:
                raise EOFError
            if tls is not None and not tls.established:
                self._shake_hands(tls, data)
                self._note_delay_since_read()
                return
            if response.status:
                self._parse(data)
                response.count_overhead(len(data))
            elif not self._read_head(data):
                return
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._not_http(error)
        except (OSError, EOFError, NetError) as error:
            self.fail(error)
            return
        if self._listener is not None:
            self._listener.on_response(response, at)

    def write(self) -> None:
        self._drop_send_stamps()
        try:
            if self.connected_at is None:
                self._finish_connecting()
                self._note_delay(self._poller.quiet_at)
            elif self._unsent:
                self._put(b"")
                self._note_delay(self._poller.quiet_at)
        except (OSError, NetError) as error:
            self.reader.earliest_at = self._poller.quiet_at
            self.fail(error)

    def _not_http(self, error: Exception) -> None:
        self._response.keep_alive = False
        if not self._response.ended:  # bytes after a whole reply spoil only the connection
            hint = "; if the server speaks TLS, use https://" * (self._tls is None and not self._response.status)
            self.fail(NetError(Failure.MALFORMED, f"the reply is not valid HTTP/1.1 ({error}){hint}"))

    def _read_head(self, data: bytes) -> bool:
        if self._listener is None:
            raise EOFError  # an idle connection has nothing to say but goodbye
        self._answered = True
        if self.reused:
            self._pool.keeps_alive = True
        self._parse(data)
        self._response.count_overhead(len(data))
        return self._response.status > 0

    def _shake_hands(self, tls: "TlsSession", data: bytes) -> None:
        if self._tunnel_reply is not None:
            if not self._tunnel_is_open(self._tunnel_reply + data):
                return
            data = b""
        self._put(tls.shake_hands(data))
        if tls.established:
            self.reader.cipher = tls
            self._send_request()

    def _tunnel_is_open(self, reply: bytes) -> bool:
        self._tunnel_reply = reply
        if b"\r\n\r\n" not in reply and len(reply) < READ_BYTES:
            return False
        status = reply.partition(b"\r\n")[0].decode("latin-1")
        if not status.partition(" ")[2].startswith("2"):
            raise NetError(Failure.PROXY, f"the proxy refused the tunnel: {status}")
        self._tunnel_reply, self.connected_at = None, self.reader.last_at
        return True

    def _finish_connecting(self) -> None:
        try:
            self._socket.getpeername()
        except OSError:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise _connect_error(self._pool.route, code) from None
            self._watch(writing=True)
            return
        self.connected_at, self.round_trip_ms = now(), round_trip_ms(self._socket)
        if self._tls is None:
            self._send_request()
        else:
            route = self._pool.route
            self._put(route.tunnel_request() if route.tunnels else self._tls.shake_hands(b""))

    def _send_request(self) -> None:
        request, self._request, self.ready_at = self._request, b"", now()
        self._write_request(request)

    def _write_request(self, request: bytes) -> None:
        self._write(request)

    def _write(self, data: bytes) -> None:
        self._put(self._tls.encrypt(data) if self._tls else data)

    def _put(self, data: bytes) -> None:
        unsent = memoryview(bytes(self._unsent) + data) if data else self._unsent
        try:
            self._unsent = unsent[self._socket.send(unsent) :]
            if self._poller.stamping:
                self._send_stamp = stamps.take_send_stamp(self._socket)
        except BlockingIOError:
            self._unsent = unsent
        except ConnectionError:
            self._unsent = unsent[:0]  # the server may have refused early, and its answer is still there to read
        self._watch(writing=bool(self._unsent))

    def _watch(self, *, writing: bool) -> None:
        (self._pool.sending.add if writing or self.ready_at is None else self._pool.sending.discard)(self)
        if writing is not self._writing:
            self._writing = writing
            self._poller.watch(self._fd, self.reader, writing=writing)

    def _note_delay(self, since: int) -> None:
        """We could have taken the last step towards sending the request at `since`."""
        since = max(since, self._last_step_at)
        self._last_step_at = until = now()
        stamp = self._send_stamp
        self._send_stamp = []
        if until - since <= LATE_NS:
            return
        # A write often wakes the server, which takes our core. That delays us, and not the request.
        offset = self._poller.current[2]
        if stamp and offset is not None and since <= stamps.wall_time_of(stamp) - offset <= until:
            self._last_step_at = until = stamps.wall_time_of(stamp) - offset
        if until - since > LATE_NS:
            self.delay_ns += until - since

    def _note_delay_since_read(self) -> None:
        reader = self.reader
        self._note_delay(reader.last_at if reader.stamped else reader.earliest_at)

    def _drop_send_stamps(self) -> None:
        """Those of writes that left later, or were sent again."""
        while self._poller.stamping and stamps.take_send_stamp(self._socket):
            pass

    def fail(self, cause: Exception) -> None:
        listener, error = self._listener, self._explain(cause)
        if listener is not None and self.reused and not self._answered:
            self.was_stale = self._never_took_the_request(orderly=isinstance(cause, EOFError))
        if self.was_stale and self._pool.keeps_alive is None and now() - self._released_at < _STALE_NS:
            self._pool.keeps_alive = False
        self.close()
        if listener is not None:
            listener.on_closed(error, now())

    def _never_took_the_request(self, *, orderly: bool) -> bool:
        """A bare reset may also come from a server that read the request and crashed, so it must come at once."""
        round_trip = (self.connected_at or 0) - self._opened_at
        waited = self._poller.quiet_at - self._sent_at - 2 * round_trip
        self._drop_send_stamps()  # they poll as a reset does
        read = waited >= _STALE_NS or (peer_read_everything(self._socket) if orderly else None)
        return waited < _STALE_RESET_NS if read is None else not read

    def _explain(self, cause: Exception) -> NetError | None:
        if isinstance(cause, NetError):
            return NetError(cause.kind, cause.message)  # without the traceback, which refers back to this object
        code = cause.errno if isinstance(cause, OSError) else None
        if self.connected_at is None or code in _OUR_FAULTS:
            return _connect_error(self._pool.route, code or errno.ECONNRESET)
        if self._tunnel_reply is not None:
            return NetError(Failure.PROXY, "the proxy closed the connection before the tunnel was open")
        if self.ready_at is None:
            return NetError(Failure.TLS, "the server closed during the TLS handshake; for plain HTTP, use http://")
        return NetError(Failure.CUT, f"the connection broke: {os.strerror(code).lower()}") if code else None


def _connect_error(route: Route, code: int) -> NetError:
    cause = os.strerror(code).lower()
    if code in _OUR_FAULTS:
        return NetError(Failure.GENERATOR, f"this machine could not open another connection: {cause}")
    if route.proxy:
        return NetError(Failure.PROXY, f"cannot connect to the proxy {route.proxy.host_and_port}: {cause}")
    return NetError(Failure.CONNECT, f"cannot connect to {route.url.host_and_port}: {cause}")
