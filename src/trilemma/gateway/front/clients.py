"""A client's connection: HTTP/1.1 within limits on size and time. It is our own, since every token passes here."""

import asyncio
import math
from time import monotonic
from typing import Protocol, cast

import httptools

from trilemma.gateway.front.arrivals import FULL_WINDOW, ReadDelay
from trilemma.gateway.front.calls import Call
from trilemma.gateway.front.context import Context
from trilemma.gateway.messages import Turned
from trilemma.gateway.problems import Problem, ProblemError, invalid, overloaded, too_large
from trilemma.records.record import Failure

LARGEST_HEAD, MOST_HEADERS, MOST_PIPELINED = 32 * 1024, 200, 16
LEAST_BYTES_A_SECOND = 100_000
LARGEST_BACKLOG = 256 * 1024
_LINGER_S = 5.0  # closing on unread bytes resets the connection, and the client would never see our answer
_HEAD_TOO_LARGE = Problem(
    431, "headers_too_large", f"A request may have {MOST_HEADERS} headers in {LARGEST_HEAD:,} bytes.", Failure.TOO_LARGE
)
_TOO_SLOW = Problem(408, "request_timeout", "The request arrived too slowly.", Failure.TIMEOUT)
_ENCODED = Problem(415, "unsupported_encoding", "Send the body without a Content-Encoding.")


class Upgraded(Protocol):
    def take(self, data: bytes) -> None: ...

    def on_left(self) -> None: ...

    def on_caught_up(self) -> None: ...

    def check_deadlines(self, now_s: float) -> None: ...


class Door(Protocol):
    context: Context
    clients: set["Client"]

    def screen(self, call: Call) -> None:
        """Raises ProblemError for a request that is not worth reading to its end."""

    def handle(self, call: Call) -> None: ...

    def upgrade(self, call: Call, client: "Client") -> Upgraded: ...


class Client(asyncio.Protocol):
    __slots__ = (
        *("_call", "_context", "_deadline_s", "_door", "_head_size", "_headers", "_is_done", "_is_reading", "_parser"),
        *("_body", "_reading", "_ready", "_received", "_size", "_upgraded", "_url", "is_behind", "transport"),
        "_is_closed",
        "_delay",
    )

    def __init__(self, door: Door, delay: ReadDelay) -> None:
        self._delay = delay
        self._door, self._context = door, door.context
        self._parser = httptools.HttpRequestParser(self)
        self._call: Call | None = None  # that is being answered
        self._reading: Call | None = None  # whose head is whole
        self._ready: list[Call] = []
        self._upgraded: Upgraded | None = None
        self._url, self._headers, self._body = b"", dict[str, str](), bytearray()
        self._size = self._head_size = self._received = 0
        self.is_behind = self._is_reading = self._is_done = self._is_closed = False
        self._deadline_s = monotonic() + self._context.setup.bounds.read_timeout_s

    @property
    def is_last_call(self) -> bool:
        return self._context.is_draining

    @property
    def is_idle(self) -> bool:
        busy = self._call or self._is_reading or self._upgraded
        return not (busy or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(LARGEST_BACKLOG)
        self._delay.note_connected()
        self._door.clients.add(self)
        if len(self._door.clients) > self._context.setup.bounds.max_connections:
            self._turn_away(overloaded("gateway_overloaded", "The gateway has too many connections."))

    def connection_lost(self, error: Exception | None) -> None:
        self._door.clients.discard(self)
        self._stop_answering()
        listener = self._upgraded or (self._call and self._call.listener)
        if self._call:
            self._call.listener = None
        self._call = self._upgraded = None
        del self._parser  # it refers back to this object
        if listener:
            listener.on_left()

    def pause_writing(self) -> None:
        self.is_behind = True

    def resume_writing(self) -> None:
        self.is_behind = False
        if listener := self._upgraded or (self._call and self._call.listener):
            listener.on_caught_up()
        elif self._ready:
            self._next()

    def data_received(self, data: bytes) -> None:
        if len(data) >= FULL_WINDOW:
            self._delay.note_read()
        if self._upgraded:
            self._upgraded.take(data)
            return
        if self._is_done:
            return
        self._received += len(data)
        try:
            self._parser.feed_data(data)
            if self._received > LARGEST_HEAD + (2 * self._context.setup.bounds.max_body if self._reading else 0):
                self._turn_away(too_large(self._context.setup.bounds.max_body) if self._reading else _HEAD_TOO_LARGE)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, ProblemError):
                raise
            self._turn_away(error.__context__.problem)
        except httptools.HttpParserError as error:
            self._turn_away(invalid(f"This is not valid HTTP/1.1: {error}.").problem)
        if self._ready and not self._call:
            self._next()

    def take_read_delay_s(self) -> float:
        """Returns how long the request that has just been read whole had waited for the gateway to read it."""
        return self._delay.take()

    def on_message_begin(self) -> None:
        self._delay.note_request_start()
        self._is_reading, self._deadline_s = True, monotonic() + self._context.setup.bounds.read_timeout_s

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value)
        if self._reading is None:  # else it is a trailer
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        parser, headers, bounds = self._parser, self._headers, self._context.setup.bounds
        path = self._url.partition(b"?")[0].decode("latin-1")
        modern = parser.get_http_version() == "1.1"
        self._reading = call = Call(self, parser.get_method().decode(), path, headers, is_chunked=modern)
        call.keeps_alive = parser.should_keep_alive()
        if self._head_size + len(self._url) > LARGEST_HEAD or len(headers) > MOST_HEADERS:
            raise ProblemError(_HEAD_TOO_LARGE)
        self._door.screen(call)
        if float(headers.get("content-length", 0)) > bounds.max_body:
            raise ProblemError(too_large(bounds.max_body))
        if "content-encoding" in headers and headers["content-encoding"].lower() != "identity":
            raise ProblemError(_ENCODED)
        if "expect" in headers and modern and not self._call and not parser.should_upgrade():
            self._delay.note_read()
            self.put(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        if self._size + len(data) > self._context.setup.bounds.max_body:
            raise ProblemError(too_large(self._context.setup.bounds.max_body))
        if self._reading is None or self._reading.method != "POST":  # only those have shown a key
            raise invalid("Only a POST may have a body.")
        self._context.hold(self._reading.tenant, len(data))
        self._size += len(data)
        self._deadline_s += len(data) / LEAST_BYTES_A_SECOND
        self._body += data

    def on_message_complete(self) -> None:
        if (call := self._reading) is None or self._parser.should_upgrade():
            return
        call.body, self._size = bytes(self._body), 0
        call.waited_s = self.take_read_delay_s()
        self._forget_the_request()
        self._ready.append(call)
        if len(self._ready) > MOST_PIPELINED:
            raise invalid(f"A connection may have {MOST_PIPELINED} requests waiting.")

    def put(self, data: bytes) -> None:
        if not (self._is_closed or self.transport.is_closing()):
            self.transport.write(data)

    def finish(self, call: Call) -> None:
        call.listener, self._call = None, None
        bounds = self._context.setup.bounds
        if not self._is_reading:
            self._deadline_s = monotonic() + (bounds.write_timeout_s if self.is_behind else bounds.idle_timeout_s)
        if not call.keeps_alive or (self._is_done and not self._ready):
            self.close()
        elif self._ready:
            asyncio.get_running_loop().call_soon(self._next)

    def close(self, *, lingering: bool = False) -> None:
        """Once all that was written has gone out. It lingers if the client may still be sending."""
        if self._is_closed:
            return
        lingers = (lingering or self._is_done) and self.transport.can_write_eof() and not self.transport.is_closing()
        self._stop_answering()
        self._deadline_s = monotonic() + (_LINGER_S if lingers else self._context.setup.bounds.write_timeout_s)
        self._is_closed = True
        if lingers:
            self.transport.write_eof()
        else:
            self.transport.close()

    def drop(self) -> None:
        self.transport.abort()

    def check_deadlines(self, now_s: float) -> None:
        if self._upgraded and not self._is_closed:
            self._upgraded.check_deadlines(now_s)
        elif now_s > self._deadline_s and self._is_reading:
            self._turn_away(_TOO_SLOW)
        elif now_s > self._deadline_s and not self._call:
            self.drop()

    def _next(self) -> None:
        """Not while the client is behind, or it could pile up answers that it never reads."""
        if self._ready and not self._call and not self.is_behind:
            self._call = call = self._ready.pop(0)
            self._context.release(call.tenant, len(call.body))
            if call.problem:
                call.refuse(call.problem, {})
            else:
                self._door.handle(call)

    def _upgrade(self, rest: bytes) -> None:
        """Any but WebSocket is declined, and the request is read again without it. Java asks for HTTP/2 so."""
        call, url = self._reading, self._url
        assert call is not None
        self._forget_the_request()
        if call.headers.pop("upgrade", "").lower() != "websocket" and call.method != "CONNECT":
            lines = "".join(f"{name}: {text}\r\n" for name, text in call.headers.items()).encode("latin-1")
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (call.method.encode(), url, lines, rest))
            return
        try:
            if self._call or self._ready:
                raise invalid("A connection cannot be upgraded while it has a request open.")
            self._upgraded, self._deadline_s = self._door.upgrade(call, self), math.inf
        except ProblemError as error:
            self._reading = call
            self._turn_away(error.problem)
        else:
            if rest:
                self._upgraded.take(rest)

    def _turn_away(self, problem: Problem) -> None:
        """Nothing more is read. An earlier request on this connection is still answered."""
        call = self._reading or Call(self, "", "", self._headers, is_chunked=True)
        self._context.send(Turned(problem.status))
        self._stop_reading()
        call.keeps_alive, call.problem = False, problem
        self._ready.append(call)
        self._next()

    def _stop_reading(self) -> None:
        self._context.release(self._reading.tenant if self._reading else "", self._size)
        self._is_done, self._size = True, 0
        self._forget_the_request()

    def _stop_answering(self) -> None:
        self._stop_reading()
        while self._ready:
            call = self._ready.pop()
            self._context.release(call.tenant, len(call.body))

    def _forget_the_request(self) -> None:
        self._reading, self._url, self._headers, self._is_reading = None, b"", {}, False
        self._head_size = self._received = 0
        self._body.clear()
