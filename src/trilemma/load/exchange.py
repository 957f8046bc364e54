"""One request from its first byte to its record, retries included. Times are `perf_counter_ns` readings."""

import random
import time
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns as now
from typing import Protocol

from trilemma.load.call import Call, Flight, as_ms, note_reply
from trilemma.load.lateness import Lateness
from trilemma.load.messages import Calls
from trilemma.net.connection import SERVER_TIMING, ConnectionPool, Inflater, MeasuringConnection, ParsedResponse
from trilemma.net.poller import LATE_NS, MS
from trilemma.net.url import NetError
from trilemma.protocols.apis import Dialect
from trilemma.protocols.failures import (
    DEGRADED_HEADER,
    SHED_HEADER,
    SIMULATED_HEADER,
    ReplyError,
    describe_http_error,
    may_retry,
    rate_limit_headers,
    retry_after_s,
    status_to_failure,
)
from trilemma.protocols.reply import Reply
from trilemma.records.record import Failure, parse_server_timing
from trilemma.text import quote

CONNECT_TIMEOUT_S = 15
_LARGEST_REFUSAL = 64 * 1024
_LINGER_NS = 1000 * MS  # how long a body may stay open after the API's own end mark
_SILENT_NS = 50 * MS
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 8.0
_TRANSIENT = (Failure.CONNECT, Failure.CUT, Failure.STREAM_ERROR)


class Owner(Protocol):
    calls: Calls
    pool: ConnectionPool
    origin: int
    timeout_s: float
    sign: Callable[[bytes], bytes] | None

    def note_reply(self, *, stamped: bool, simulated: bool) -> None: ...

    def call_at(self, at: int, action: Callable[[], None]) -> None: ...

    def finished(self, flight: Flight, at: int) -> None: ...


class Exchange:
    def __init__(self, owner: Owner, call: Call, dialect: Dialect) -> None:
        self._owner, self._call, self._dialect = owner, call, dialect
        self._limit = owner.calls.largest_reply
        self.record, self.answer = call.record, ""
        self.started_at = self._attempt_at = self._end_marked_at = self._ended_at = self._closed_after = self._size = 0
        self.over = False
        self._connection: MeasuringConnection | None = None
        self._reply: Reply | None = None
        self._inflater: Inflater | None = None
        self._headers: dict[str, str] = {}
        self._refusal = b""
        self._ends_by_closing = False
        self._lateness = Lateness()

    def attempt(self, *, fresh: bool = False, due_at: int | None = None) -> None:
        """`due_at` is for a further try, whose clock is running already."""
        if self.over:  # while it waited for a retry
            return
        request = self._owner.sign(self._call.payload) if self._owner.sign else self._call.payload
        self._reply, self._inflater, self._refusal, self._size, self.record.status = None, None, b"", 0, None
        self._end_marked_at = self._ended_at = self._closed_after = 0
        try:
            self._connection = connection = self._owner.pool.take(fresh=fresh)
        except NetError as error:
            self.started_at = self.started_at or now() - self._call.held_ns
            self._end(now(), error.kind, error.message)
            return
        self._attempt_at = now()
        self.started_at = self.started_at or self._attempt_at - self._call.held_ns
        if due_at is not None:
            self._lateness.note_delay(self._attempt_at - due_at)
        connection.send(request, self, started_at=self._attempt_at)

    def on_response(self, response: ParsedResponse, at: int) -> None:
        connection = self._connection
        assert connection is not None
        reader = connection.reader
        parts = response.parts
        try:
            if self.record.status is None:
                self._read_head(response)
            if self._inflater is not None:
                parts[:] = [self._inflater.inflate(b"".join(parts), self._limit - self._size)]
            reply = self._reply
            if reply is None:
                self._read_refusal(response, at)
                return
            self._size += sum(map(len, parts))
            if at - reader.earliest_at > LATE_NS:
                self._lateness.feed_late_read(reader, response, reply, compressed=self._inflater is not None)
            else:
                for part in parts:
                    reply.feed(part, at)
            parts.clear()
            if self._size > self._limit:
                raise ReplyError(
                    Failure.TOO_LARGE, f"the reply passed the limit of {self._limit:,} bytes (--max-reply)"
                )
        except (ReplyError, NetError) as error:
            self._end(at, error.kind, error.message)
            return
        if reply.end_marked:
            self._end_marked_at = self._end_marked_at or at
        if response.ended:
            self._ended_at = at
            self._close_reply(reply, at, None, clean=True)
        elif reader.urgent and reply.output_times:
            connection.relax()

    def on_chunks(self, response: ParsedResponse, times: list[int]) -> None:
        reply, parts = self._reply, response.parts
        if reply is not None and self._inflater is None and len(parts) == len(times):
            self._size += sum(map(len, parts))
            try:
                reply.feed_each(parts, times)
            except ReplyError as error:
                self._end(error.at or times[-1], error.kind, error.message)
                return
            parts.clear()
        self.on_response(response, times[-1])

    def on_closed(self, error: NetError | None, at: int) -> None:
        connection, reply = self._connection, self._reply
        assert connection is not None
        closed_after = max(connection.reader.earliest_at, self._attempt_at)  # a close has no stamp
        if connection.was_stale:
            self.record.reconnected = True
            self._lateness.note_delay(connection.delay_ns)
            self.attempt(fresh=True, due_at=closed_after)
            return
        if reply is None or not reply.complete:
            self._closed_after = closed_after
        if reply is not None:
            clean = error is None and self._ends_by_closing
            self._close_reply(reply, self._end_marked_at if reply.complete else at, error, clean=clean)
        elif self.record.status is not None:
            self._refused(at)
        else:
            error = error or NetError(Failure.CUT, "the server closed the connection without a reply")
            self._end(at, error.kind, error.message)

    def check_deadlines(self, at: int) -> None:
        overdue = at - self.started_at > self._owner.timeout_s * 1e9
        if self._connection is not None:
            self._connection.reader.catch_up(unless_read_after=None if overdue else at - _SILENT_NS)
        connection, reply = self._connection, self._reply
        if self.over:
            return
        if reply is not None and reply.complete and (overdue or at - self._end_marked_at > _LINGER_NS):
            self._close_reply(reply, self._end_marked_at, None, clean=False)
        elif (
            connection and connection.ready_at is None and (overdue or at - self._attempt_at > CONNECT_TIMEOUT_S * 1e9)
        ):
            route = self._owner.calls.route
            kind = Failure.PROXY if route.proxy else Failure.TLS if connection.connected_at else Failure.CONNECT
            self._end(at, kind, f"cannot connect to {route.url.host_and_port}: it did not answer in time")
        elif overdue and self.record.status is not None and reply is None:
            self._refused(at)
        elif overdue:
            self._end(at, Failure.TIMEOUT, self._timeout_message())

    def cancel(self, at: int) -> None:
        if self._connection is not None:
            self._connection.reader.catch_up()
        if not self.over:
            self._end(at, Failure.CANCELLED, None)

    def _read_head(self, response: ParsedResponse) -> None:
        self.record.status, self._headers = response.status, response.headers
        self._ends_by_closing = response.ends_by_closing
        stamped = self._connection is not None and self._connection.reader.stamped
        self._owner.note_reply(stamped=stamped, simulated=SIMULATED_HEADER in response.headers)
        if response.status < 300:
            self._reply = reply = self._dialect.reply(self.record.batch_size)
            reply.kept = [] if self._call.keeps_answer else None
            reply.read_headers(response.headers)
            self._inflater = Inflater.for_response(response)
        elif response.headers.get("content-encoding") in ("gzip", "deflate"):
            self._inflater = Inflater()

    def _read_refusal(self, response: ParsedResponse, at: int) -> None:
        self._refusal += b"".join(response.parts)[:_LARGEST_REFUSAL]
        response.parts.clear()
        if response.ended or len(self._refusal) >= _LARGEST_REFUSAL:
            self._refused(at)

    def _refused(self, at: int) -> None:
        record, status = self.record, self.record.status or 0
        kind = Failure.SHED if SHED_HEADER in self._headers else status_to_failure(status)
        if kind is Failure.QUOTA:
            record.throttled += 1
            lines = rate_limit_headers(self._headers)
            record.limit_headers = "\n".join(quote(line, self._owner.calls.secrets) for line in lines) or None
        self._end(at, kind, describe_http_error(status, self._headers, self._refusal))

    def _close_reply(self, reply: Reply, at: int, cause: NetError | None, *, clean: bool) -> None:
        try:
            reply.close(clean=clean and (self._inflater is None or self._inflater.finished))
        except ReplyError as error:
            failure = cause if cause and error.kind is Failure.CUT else error
            self._end(at, failure.kind, failure.message)
        else:
            self._end(at, None, None)

    def _end(self, at: int, kind: Failure | None, message: str | None) -> None:
        connection, self._connection = self._connection, None
        record, calls = self.record, self._owner.calls
        sent = connection is not None and connection.ready_at is not None
        if connection is not None:
            self._note_connection(connection)
            connection.release()
        deadline = self.started_at + int(self._owner.timeout_s * 1e9)
        if at > deadline and kind in (None, Failure.TIMEOUT):
            at, kind, message = deadline, Failure.TIMEOUT, self._timeout_message()
        wait_s = self._retry_wait_s(kind) if kind and record.retries < calls.retries else None
        unnoticed_ns = at - self._closed_after if self._closed_after else 0
        if wait_s is not None and at + wait_s * 1e9 < deadline:
            record.retries += 1
            self._reply, record.status = None, None
            self._lateness.note_delay(unnoticed_ns)
            due_at = at + int(wait_s * 1e9)
            self._owner.call_at(due_at, partial(self.attempt, due_at=due_at))
            return
        record.error, record.error_message = kind, message and quote(message, calls.secrets)
        record.start_s = round(max(0, self.started_at - self._owner.origin) / 1e9, 6)
        lag = self.started_at + self._call.held_ns - self._owner.origin - self._call.ready_at
        record.send_lag_ms, record.e2e_ms = as_ms(lag), as_ms(at - self.started_at)
        if self._reply is not None:
            reply = self._reply
            note_reply(record, reply, self.started_at, self._dialect.model)
            record.finish_reason = reply.finish_reason and quote(reply.finish_reason, calls.secrets)
            if SERVER_TIMING in self._headers:
                record.server_timing = parse_server_timing(self._headers[SERVER_TIMING], calls.secrets)
            if DEGRADED_HEADER in self._headers:
                record.degraded = quote(self._headers[DEGRADED_HEADER], calls.secrets)
            self.answer = reply.answer if reply.kept else ""
        elif sent and record.status is None and kind in (Failure.TIMEOUT, Failure.CANCELLED, Failure.CUT):
            record.input_tokens, record.tokens_estimated = record.asked_input_tokens, True
        self._lateness.note_late_end(unnoticed_ns)
        self._lateness.write_to(record)
        self.over = True
        # An end that had to be noticed frees its slot only now, and that wait is not send lag.
        self._owner.finished(self, self._ended_at or now())

    def _retry_wait_s(self, kind: Failure) -> float | None:
        """Nothing is retried once output has come: a user would have seen it."""
        status = self.record.status or 0
        if status >= 300:
            if not may_retry(status, self._headers, self._refusal):
                return None
            if (asked := retry_after_s(self._headers, time.time(), self._refusal)) is not None:
                return asked
        elif kind not in _TRANSIENT or (self._reply is not None and self._reply.characters):
            return None
        backoff = min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2.0 ** min(self.record.retries, 10))
        return backoff * random.Random(f"{self.record.index}:{self.record.retries}").uniform(0.75, 1)

    def _timeout_message(self) -> str:
        return f"no complete reply within {self._owner.timeout_s:g} s (--timeout)"

    def _note_connection(self, connection: MeasuringConnection) -> None:
        record = self.record
        if connection.round_trip_ms is not None:
            record.rtt_ms = connection.round_trip_ms
        self._lateness.note_delay(connection.delay_ns)
        self._lateness.note_held_up(connection.reader)
        if not connection.reused and connection.connected_at:
            record.connect_ms = as_ms(connection.connected_at - self._attempt_at)
            if connection.ready_at and self._owner.calls.route.url.secure:
                record.tls_ms = as_ms(connection.ready_at - connection.connected_at)
