"""One try of a request on one back end. It ends once: complete, with a fault, or cancelled."""

import asyncio
import time
from collections.abc import Callable
from time import monotonic, monotonic_ns
from typing import Protocol

from trilemma.gateway.front.outbound import Destination
from trilemma.gateway.front.relays import Relay
from trilemma.gateway.messages import Fault
from trilemma.gateway.problems import OUR_FAULT, Problem
from trilemma.gateway.upstream import Connection
from trilemma.net.response import Inflater, Response
from trilemma.net.route import NetError
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.wire import refusals
from trilemma.wire.causes import Cause, classify
from trilemma.wire.documents import ReplyError

_LARGEST_REFUSAL, _MOST_HELD_BACK = 64 * 1024, 256 * 1024
_STALE_S, _LONGEST_REST_S = 0.25, 60.0
_KINDS = {Cause.CLIENT: Failure.REJECTED, Cause.UNSUPPORTED: Failure.NOT_FOUND, Cause.ACCOUNT: Failure.AUTH}


class Owner(Protocol):
    def on_output(self, data: bytes) -> None: ...

    def on_complete(self, data: bytes, *, is_empty: bool) -> None: ...

    def on_fault(self, fault: Fault, unsent: bytes) -> None: ...

    def refuse(self, problem: Problem) -> None: ...


class Attempt:
    """A stream's opening is held back until it has output, so that another back end could still take over."""

    __slots__ = (
        *("_connecting", "_inflater", "_limit", "_owner", "_request", "_size", "connection", "destination"),
        *("has_begun", "headers", "heard_s", "refusal", "relay", "sent_s", "started_s", "status"),
    )

    def __init__(self, owner: Owner, destination: Destination, request: bytes, max_reply: int) -> None:
        self._owner: Owner | None = owner
        self.destination, self._request, self._limit = destination, request, max_reply
        self.connection: Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._inflater: Inflater | None = None
        self.started_s = self.heard_s = monotonic()
        self.sent_s: float | None = None
        self.status = self._size = 0
        self.headers: dict[str, str] = {}
        self.refusal, self.has_begun = b"", False

    def start(self, make_relay: Callable[[], Relay]) -> None:
        if connection := self.destination.upstream.take():
            self._send(connection)
        else:
            self._connecting = asyncio.create_task(self._connect())
        self.relay = make_relay()  # while the back end is already at work

    def cancel(self) -> None:
        self._owner = None
        if self._connecting:
            self._connecting.cancel()
        if self.connection:
            self.connection.close()
        self.connection = self._connecting = None

    def fail(self, kind: Failure, message: str) -> None:
        """Ends the try with a fault that came with no error document."""
        cause = Cause.CLIENT if kind is Failure.REJECTED else Cause.BACKEND  # such as a prompt that Gemini blocked
        self._report(Fault(kind, message, cause))

    def on_response(self, response: Response) -> None:
        owner = self._owner
        try:
            self._read(response)
        except Exception as error:
            _end_after_bug(owner, error)

    def on_closed(self, error: NetError | None) -> None:
        owner = self._owner
        try:
            self._read_close(error)
        except Exception as bug:
            _end_after_bug(owner, bug)

    def _read(self, response: Response) -> None:
        parts, relay = response.parts, self.relay
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        parts.clear()
        reply, at = relay.reply, monotonic_ns()
        self.heard_s = at / 1e9  # any byte is a sign of life, a comment too
        try:
            if not self.status:
                self._read_head(response)
            if self._inflater is not None:
                data = self._inflater.inflate(data, self._limit - self._size)
            self._size += len(data)
            if self.status >= 300:
                self._read_refusal(data, ended=response.ended)
                return
            if self._size > self._limit:
                raise ReplyError(Failure.TOO_LARGE, f"the reply passed the limit of {self._limit:,} bytes")
            relay.feed(data, at)
        except ReplyError as error:
            self._fail_inside_reply(error)
            return
        except NetError as error:
            self.fail(error.kind, error.message)
            return
        if response.ended or (reply.end_marked and reply.finish_reason):
            self._close(None, clean=response.ended)
            return
        out = relay.out
        if out and relay.streams and (reply.characters or self._size > _MOST_HELD_BACK) and self._owner is not None:
            data, self.has_begun = out[0] if len(out) == 1 else b"".join(out), True
            out.clear()
            self._request = b""
            self._owner.on_output(data)

    def _read_close(self, error: NetError | None) -> None:
        connection, self.connection = self.connection, None
        assert connection is not None and self.sent_s is not None
        if connection.reused and not connection.answered and monotonic() - self.sent_s < _STALE_S:
            self._connecting = asyncio.create_task(self._connect())  # it was closed as idle just as we wrote
        elif self.status >= 300:
            self._read_refusal(b"", ended=True)
        elif self.status and not (error and error.kind is Failure.MALFORMED):
            self._close(error, clean=error is None and connection.response.ends_by_closing)
        else:
            error = error or NetError(Failure.CUT, "the back end closed the connection without a reply")
            self.fail(error.kind, error.message)

    async def _connect(self) -> None:
        try:
            connection = await self.destination.upstream.connect()
        except NetError as error:
            self._connecting = None
            self.fail(error.kind, error.message)
        else:
            self._connecting = None
            self._send(connection)

    def _send(self, connection: Connection) -> None:
        self.connection, self.sent_s = connection, monotonic()
        connection.send(self._request, self)

    def _read_head(self, response: Response) -> None:
        self.status = response.status
        self.headers = response.headers
        self.relay.reply.read_headers(response.headers)
        if "content-encoding" in response.headers:
            self._inflater = Inflater.for_response(response)

    def _read_refusal(self, data: bytes, *, ended: bool) -> None:
        self.refusal += data[:_LARGEST_REFUSAL]
        if not ended and len(self.refusal) < _LARGEST_REFUSAL:
            return
        if ended and self.connection:
            self.connection.release()
            self.connection = None
        kind = refusals.failure_of(self.status)
        if kind in (Failure.REJECTED, Failure.QUOTA):  # such statuses are also used for faults of the backend
            kind = Failure.SERVER_ERROR
        self._fail_as_stated(kind, refusals.describe(self.status, self.headers, self.refusal))

    def _fail_inside_reply(self, error: ReplyError) -> None:
        if error.document or error.code:
            self.refusal = error.document[:_LARGEST_REFUSAL]
            self._fail_as_stated(Failure.STREAM_ERROR, error.message, error.code)
        else:
            self.fail(error.kind, error.message)

    def _fail_as_stated(self, backend_kind: Failure, message: str, name: str = "") -> None:
        """Classifies the error in `refusal`. `backend_kind` is its kind if the backend turns out to be at fault."""
        cause, status = classify(self.status, self.headers, self.refusal, name, self._request)
        fault = Fault(_KINDS.get(cause, backend_kind), message, cause, status)
        if cause is Cause.BACKPRESSURE:
            if status in (400, 413, 429) or "throttling" in name.lower():
                fault.kind = Failure.QUOTA
            elif not self.has_begun:
                fault.kind = Failure.SHED
            if rest_s := refusals.retry_after_s(self.headers, time.time(), self.refusal):
                fault.rest_s = min(rest_s, _LONGEST_REST_S)
        self._report(fault)

    def _report(self, fault: Fault) -> None:
        owner = self._owner
        unsent = b"".join(self.relay.out) if self.has_begun else b""
        self.cancel()
        if owner is not None:
            fault.message = quote(fault.message, self.destination.secrets)
            owner.on_fault(fault, unsent)

    def _close(self, cause: NetError | None, *, clean: bool) -> None:
        is_empty, reply = False, self.relay.reply
        try:
            self.relay.close(clean=clean and (self._inflater is None or self._inflater.finished))
        except ReplyError as error:
            is_empty = error.kind is Failure.EMPTY and reply.finish_reason is not None
            if not is_empty:
                if cause and error.kind is Failure.CUT:
                    error.message = cause.message
                self._fail_inside_reply(error)
                return
        owner, self._owner = self._owner, None
        if self.connection:
            self.connection.release()
            self.connection = None
        if owner is not None:
            owner.on_complete(b"".join(self.relay.out), is_empty=is_empty)


def _end_after_bug(owner: Owner | None, error: Exception) -> None:
    """Reports an exception of ours, and ends the request, which would otherwise hang until its timeout."""
    asyncio.get_running_loop().call_exception_handler({"message": "a request failed", "exception": error})
    if owner is not None:
        owner.refuse(OUR_FAULT)
