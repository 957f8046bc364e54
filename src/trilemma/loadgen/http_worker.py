"""The worker process that sends HTTP requests, and times each from its first byte to its record.

A token's path is `net/poller.py`, `net/reader.py`, `net/connection.py`, `HttpCall.on_response` and
`protocols/reply.py`. Profile before you add a call to it. Times called `at` are readings of `perf_counter_ns`,
and those that end in `_ns` are durations or count from the start of the run.

The coordinator starts it as `python -m trilemma.loadgen.http_worker CHANNEL_FD kernel|clock`.
"""

import contextlib
import gc
import random
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Protocol

from trilemma.loadgen.messages import Credentials, HttpCallConfig, WorkerSetup, build_signer
from trilemma.loadgen.worker import MANY_STREAMS, ActiveCall, LoadWorker, PreparedCall, ns_to_ms, record_reply
from trilemma.net.connection import SERVER_TIMING, ConnectionPool, Inflater, MeasuringConnection, ParsedResponse
from trilemma.net.poller import LATE_NS, MS
from trilemma.net.reader import TimestampedReader
from trilemma.net.url import NetError
from trilemma.net.websocket import WebSocketConnection
from trilemma.protocols import failures
from trilemma.protocols.apis import Dialect
from trilemma.protocols.failures import ReplyError
from trilemma.protocols.reply import Reply
from trilemma.protocols.request import ModelRequest
from trilemma.records.record import Failure, Record, parse_server_timing, trace_ids
from trilemma.text import quote
from trilemma.workload.requests import PlannedRequest

_CONNECT_TIMEOUT_S = 15
_MAX_ERROR_BODY_BYTES = 64 * 1024
_LINGER_NS = 1000 * MS  # how long a body may stay open after the API's end marker
_IDLE_NS = 50 * MS  # a connection that was not read for this long is read when deadlines are checked
_READ_BATCH_NS = MS // 2
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 8.0
_GC_THRESHOLD = 200_000
_TRANSIENT_FAILURES = (Failure.CONNECT, Failure.CUT, Failure.STREAM_ERROR)
_UNANSWERED_FAILURES = (Failure.TIMEOUT, Failure.CANCELLED, Failure.CUT)  # the server may have read the prompt


def main(channel_fd: str, timestamps: str) -> None:
    """Runs a worker process on its end of a channel."""
    # A signal to the whole group must not lose records. The worker ends when it is told to, or when its channel closes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise_file_limit()
    if sys.platform == "win32":
        sock = socket.fromshare(sys.stdin.buffer.read())
    else:
        sock = socket.socket(fileno=int(channel_fd))
    HttpWorker(sock, portable=timestamps == "clock").run()


def raise_file_limit() -> None:
    """Lets this process open as many sockets as the system allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, 2**20, 10_240):  # macOS reports no hard limit, and refuses to go that high
            with contextlib.suppress(ValueError, OSError):
                if wanted > soft:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                    return


class HttpWorker(LoadWorker):
    """A worker whose calls are HTTP requests, or messages on a WebSocket."""

    sign: Callable[[bytes], bytes] | None = None

    def note_reply(self, *, stamped: bool, simulated: bool) -> None:
        """Counts a reply by how it is timed, and notes whether it came from the simulator."""
        if stamped:
            self._report.stamped_replies += 1
        else:
            self._report.unstamped_replies += 1
        if simulated:
            self._report.simulated = True

    def _set_up(self, setup: WorkerSetup) -> None:
        super()._set_up(setup)
        assert setup.calls is not None
        self.calls = setup.calls
        self.timeout_s = setup.timeout_s
        route = self.calls.route
        dialects = [dialect for _, dialect in self.calls.destinations]
        self._dialects = dict(zip(setup.segments, dialects, strict=True))
        self._encoded_headers = [
            route.encode_request_headers("POST", url, self.calls.headers) for url, _ in self.calls.destinations
        ]
        self.pool = ConnectionPool(route, self._poller, WebSocketConnection if dialects[0].api == "websocket" else None)
        # The load makes no cycles. The collector stays only as a safety net, with nothing old to scan.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)

    def _set_credentials(self, credentials: Credentials) -> None:
        self.sign = build_signer(credentials, self.calls.route.url)
        self.calls.secrets.extend(secret for secret in credentials.secrets() if secret not in self.calls.secrets)

    def _build_payload(self, request: PlannedRequest, model_request: ModelRequest) -> bytes:
        _, dialect = self.calls.destinations[request.segment]
        body = dialect.body(model_request)
        return b"%bcontent-length: %d\r\n\r\n%b" % (self._encoded_headers[request.segment], len(body), body)

    def _create_call(self, prepared: PreparedCall) -> "HttpCall":
        if self.calls.sends_traceparent:
            trace_id, span_id = trace_ids(self._setup.salt, prepared.record, cold=self._setup.cold)
            header = f"\r\ntraceparent: 00-{trace_id}-{span_id}-01\r\n\r\n".encode()
            prepared = prepared._replace(payload=prepared.payload.replace(b"\r\n\r\n", header, 1))
        return HttpCall(self, prepared, self._dialects[prepared.record.segment])

    def _before_send(self) -> None:
        """Parses a deferred reply to free its connection, since a new one would add to the request's latency."""
        if self._poller.deferred and not self.pool.idle:
            self._poller.run_oldest_deferred()

    def _sleep_to_batch_reads(self, wait_ns: int) -> int:
        """With many streams, waking for each token costs more than reading it. The kernel's timestamps stay exact."""
        if len(self._in_flight) < MANY_STREAMS or self.pool.sending or not self._report.stamped_replies:
            return wait_ns
        if self._poller.deferred:
            return 0
        began_at = perf_counter_ns()
        sleep_ns = min(wait_ns, self._poller.now + _READ_BATCH_NS - began_at)
        if sleep_ns <= 0:
            return wait_ns
        time.sleep(sleep_ns / 1e9)
        return max(0, wait_ns - (perf_counter_ns() - began_at))


class HttpCallOwner(Protocol):
    """What a call needs from its worker."""

    calls: HttpCallConfig
    pool: ConnectionPool
    origin: int
    timeout_s: float
    sign: Callable[[bytes], bytes] | None

    def note_reply(self, *, stamped: bool, simulated: bool) -> None:
        """Counts a reply whose headers have arrived."""

    def call_at(self, at: int, action: Callable[[], None]) -> None:
        """Runs an action later."""

    def finished(self, call: ActiveCall, at: int) -> None:
        """Takes a call that has ended."""


class HttpCall:
    """One request from its first byte to its record, with any retries. Its connection calls the `on_` methods."""

    def __init__(self, worker: HttpCallOwner, prepared: PreparedCall, dialect: Dialect) -> None:
        self._worker = worker
        self._prepared = prepared
        self._dialect = dialect
        self._max_reply_bytes = worker.calls.options.max_reply
        self._client_delay = ClientDelayBounds()
        self.record = prepared.record
        self.answer = ""
        self.started_at = 0
        self.has_ended = False
        # The rest belongs to the current attempt.
        self._attempt_at = 0
        self._connection: MeasuringConnection | None = None
        self._headers: dict[str, str] = {}
        self._reply: Reply | None = None  # only if the status is a success
        self._inflater: Inflater | None = None
        self._error_body = b""
        self._reply_bytes = 0
        self._ends_by_closing = False
        self._end_marker_at = 0
        self._body_ended_at = 0
        self._closed_after = 0  # the earliest time at which the connection may have been closed too soon

    def attempt(self, *, fresh: bool = False, due_at: int | None = None) -> None:
        """Sends the request, on a new connection if `fresh`. `due_at` is for a retry, whose clock is running."""
        if self.has_ended:  # it ended while it waited for a retry
            return
        worker = self._worker
        payload = self._prepared.payload
        if worker.sign:
            payload = worker.sign(payload)
        self.record.status = None
        self._reply = None
        self._inflater = None
        self._error_body = b""
        self._reply_bytes = 0
        self._end_marker_at = 0
        self._body_ended_at = 0
        self._closed_after = 0
        try:
            self._connection = worker.pool.take(fresh=fresh)
        except NetError as error:
            if not self.started_at:
                self.started_at = perf_counter_ns() - self._prepared.held_ns
            self._end_attempt(perf_counter_ns(), error.kind, error.message)
            return
        self._attempt_at = perf_counter_ns()
        if not self.started_at:
            self.started_at = self._attempt_at - self._prepared.held_ns
        if due_at is not None:
            self._client_delay.add_send_delay(self._attempt_at - due_at)
        self._connection.send(payload, self, started_at=self._attempt_at)

    def on_response(self, response: ParsedResponse, at: int) -> None:
        """Reads the parts of the response that arrived by the time `at`. It runs for every token."""
        connection = self._connection
        assert connection is not None
        reader = connection.reader
        parts = response.parts
        try:
            if self.record.status is None:
                self._read_headers(response)
            if self._inflater is not None:
                parts[:] = [self._inflater.inflate(b"".join(parts), self._max_reply_bytes - self._reply_bytes)]
            reply = self._reply
            if reply is None:
                self._read_error_body(response, at)
                return
            self._reply_bytes += sum(map(len, parts))
            if at - reader.earliest_at > LATE_NS:
                self._client_delay.feed_late_read(reader, response, reply, compressed=self._inflater is not None)
            else:
                for part in parts:
                    reply.feed(part, at)
            parts.clear()
            if self._reply_bytes > self._max_reply_bytes:
                message = f"the reply passed the limit of {self._max_reply_bytes:,} bytes (--max-reply)"
                raise ReplyError(Failure.TOO_LARGE, message)
        except (ReplyError, NetError) as error:
            self._end_attempt(at, error.kind, error.message)
            return
        if reply.saw_end_marker and not self._end_marker_at:
            self._end_marker_at = at
        if response.ended:
            self._body_ended_at = at
            self._close_reply(reply, at, None, clean=True)
        elif reader.urgent and reply.output_times:
            connection.start_buffering()

    def on_chunks(self, response: ParsedResponse, times: list[int]) -> None:
        """Reads several chunks at once, each of which has its own time."""
        reply = self._reply
        parts = response.parts
        if reply is not None and self._inflater is None and len(parts) == len(times):
            self._reply_bytes += sum(map(len, parts))
            try:
                reply.feed_each(parts, times)
            except ReplyError as error:
                self._end_attempt(error.at or times[-1], error.kind, error.message)
                return
            parts.clear()
        self.on_response(response, times[-1])

    def on_closed(self, error: NetError | None, at: int) -> None:
        """Handles the end of the connection before the end of the response."""
        connection = self._connection
        assert connection is not None
        closed_after = max(connection.reader.earliest_at, self._attempt_at)  # a close has no timestamp
        if connection.was_stale:
            self.record.reconnected = True
            self._client_delay.add_send_delay(connection.delay_ns)
            self.attempt(fresh=True, due_at=closed_after)
            return
        reply = self._reply
        if reply is None or not reply.complete:
            self._closed_after = closed_after
        if reply is not None:
            clean = error is None and self._ends_by_closing
            self._close_reply(reply, self._end_marker_at if reply.complete else at, error, clean=clean)
        elif self.record.status is not None:
            self._end_with_http_error(at)
        elif error is not None:
            self._end_attempt(at, error.kind, error.message)
        else:
            self._end_attempt(at, Failure.CUT, "the server closed the connection without a reply")

    def check_deadlines(self, at: int) -> None:
        """Ends the call if it has timed out, cannot connect, or has a complete reply whose body stays open."""
        overdue = at - self.started_at > self._worker.timeout_s * 1e9
        if self._connection is not None:
            self._connection.reader.catch_up(unless_read_after=None if overdue else at - _IDLE_NS)
        if self.has_ended:
            return
        connection = self._connection
        reply = self._reply
        connect_overdue = overdue or at - self._attempt_at > _CONNECT_TIMEOUT_S * 1e9
        if reply is not None and reply.complete and (overdue or at - self._end_marker_at > _LINGER_NS):
            self._close_reply(reply, self._end_marker_at, None, clean=False)
        elif connection is not None and connection.ready_at is None and connect_overdue:
            self._end_with_connect_timeout(connection, at)
        elif overdue and self.record.status is not None and reply is None:
            self._end_with_http_error(at)
        elif overdue:
            self._end_attempt(at, Failure.TIMEOUT, self._timeout_message())

    def cancel(self, at: int) -> None:
        """Ends the call as cancelled, unless what has arrived already completes it."""
        if self._connection is not None:
            self._connection.reader.catch_up()
        if not self.has_ended:
            self._end_attempt(at, Failure.CANCELLED, None)

    def _read_headers(self, response: ParsedResponse) -> None:
        self.record.status = response.status
        self._headers = response.headers
        self._ends_by_closing = response.ends_by_closing
        stamped = self._connection is not None and self._connection.reader.has_kernel_timestamp
        self._worker.note_reply(stamped=stamped, simulated=failures.SIMULATED_HEADER in response.headers)
        if response.status < 300:
            self._reply = self._dialect.reply(self.record.batch_size)
            self._reply.kept_text = [] if self._prepared.keeps_answer else None
            self._reply.read_headers(response.headers)
            self._inflater = Inflater.for_response(response)
        elif response.headers.get("content-encoding") in ("gzip", "deflate"):
            self._inflater = Inflater()

    def _read_error_body(self, response: ParsedResponse, at: int) -> None:
        self._error_body += b"".join(response.parts)[:_MAX_ERROR_BODY_BYTES]
        response.parts.clear()
        if response.ended or len(self._error_body) >= _MAX_ERROR_BODY_BYTES:
            self._end_with_http_error(at)

    def _end_with_http_error(self, at: int) -> None:
        record = self.record
        status = record.status or 0
        failure = Failure.SHED if failures.SHED_HEADER in self._headers else failures.status_to_failure(status)
        if failure is Failure.QUOTA:
            record.throttled += 1
            lines = failures.rate_limit_headers(self._headers)
            record.limit_headers = "\n".join(quote(line, self._worker.calls.secrets) for line in lines) or None
        self._end_attempt(at, failure, failures.describe_http_error(status, self._headers, self._error_body))

    def _end_with_connect_timeout(self, connection: MeasuringConnection, at: int) -> None:
        route = self._worker.calls.route
        if route.proxy:
            failure = Failure.PROXY
        elif connection.connected_at:
            failure = Failure.TLS
        else:
            failure = Failure.CONNECT
        self._end_attempt(at, failure, f"cannot connect to {route.url.host_and_port}: it did not answer in time")

    def _close_reply(self, reply: Reply, at: int, cause: NetError | None, *, clean: bool) -> None:
        """Ends the attempt by what the reply holds. `cause` explains a reply that turns out to be cut off."""
        try:
            reply.close(clean=clean and (self._inflater is None or self._inflater.finished))
        except ReplyError as error:
            reason = cause if cause and error.kind is Failure.CUT else error
            self._end_attempt(at, reason.kind, reason.message)
        else:
            self._end_attempt(at, None, None)

    def _end_attempt(self, at: int, failure: Failure | None, message: str | None) -> None:
        """Releases the connection, and then either schedules a retry or finishes the call."""
        worker = self._worker
        record = self.record
        connection = self._connection
        self._connection = None
        was_sent = connection is not None and connection.ready_at is not None
        if connection is not None:
            self._record_connection(connection)
            connection.release()

        deadline = self.started_at + int(worker.timeout_s * 1e9)
        if at > deadline and failure in (None, Failure.TIMEOUT):
            at = deadline
            failure = Failure.TIMEOUT
            message = self._timeout_message()
        unnoticed_ns = at - self._closed_after if self._closed_after else 0

        wait_s = self._retry_wait_s(failure) if failure and record.retries < worker.calls.options.retries else None
        if wait_s is not None and at + wait_s * 1e9 < deadline:
            record.retries += 1
            record.status = None
            self._reply = None
            self._client_delay.add_send_delay(unnoticed_ns)
            due_at = at + int(wait_s * 1e9)
            worker.call_at(due_at, partial(self.attempt, due_at=due_at))
            return

        record.error = failure
        record.error_message = quote(message, worker.calls.secrets) if message else message
        self._complete_record(at, was_sent=was_sent)
        self._client_delay.add_late_end(unnoticed_ns)
        self._client_delay.write_to(record)
        self.has_ended = True
        # An end that had to be noticed frees its slot only now, and that wait is not send lag.
        worker.finished(self, self._body_ended_at or perf_counter_ns())

    def _complete_record(self, at: int, *, was_sent: bool) -> None:
        record = self.record
        start_ns = self.started_at - self._worker.origin
        record.start_s = round(max(0, start_ns) / 1e9, 6)
        record.send_lag_ms = ns_to_ms(start_ns + self._prepared.held_ns - self._prepared.ready_ns)
        record.e2e_ms = ns_to_ms(at - self.started_at)
        reply = self._reply
        if reply is None:
            if was_sent and record.status is None and record.error in _UNANSWERED_FAILURES:
                record.input_tokens = record.asked_input_tokens
                record.tokens_estimated = True
            return
        secrets = self._worker.calls.secrets
        record_reply(record, reply, self.started_at, self._dialect.model)
        record.finish_reason = quote(reply.finish_reason, secrets) if reply.finish_reason else reply.finish_reason
        if SERVER_TIMING in self._headers:
            record.server_timing = parse_server_timing(self._headers[SERVER_TIMING], secrets)
        if failures.DEGRADED_HEADER in self._headers:
            record.degraded = quote(self._headers[failures.DEGRADED_HEADER], secrets)
        if reply.kept_text:
            self.answer = reply.answer

    def _record_connection(self, connection: MeasuringConnection) -> None:
        record = self.record
        if connection.round_trip_ms is not None:
            record.rtt_ms = connection.round_trip_ms
        self._client_delay.add_send_delay(connection.delay_ns)
        self._client_delay.add_backpressure(connection.reader)
        if not connection.reused and connection.connected_at:
            record.connect_ms = ns_to_ms(connection.connected_at - self._attempt_at)
            if connection.ready_at and self._worker.calls.route.url.secure:
                record.tls_ms = ns_to_ms(connection.ready_at - connection.connected_at)

    def _retry_wait_s(self, failure: Failure) -> float | None:
        """Returns the wait before a retry, or None. Nothing is retried after output, which a user has seen."""
        status = self.record.status or 0
        if status >= 300:
            if not failures.may_retry(status, self._headers, self._error_body):
                return None
            retry_after_s = failures.retry_after_s(self._headers, time.time(), self._error_body)
            if retry_after_s is not None:
                return retry_after_s
        elif failure not in _TRANSIENT_FAILURES or (self._reply is not None and self._reply.characters):
            return None
        backoff_s = min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2.0 ** min(self.record.retries, 10))
        jitter = random.Random(f"{self.record.index}:{self.record.retries}").uniform(0.75, 1)
        return backoff_s * jitter

    def _timeout_message(self) -> str:
        return f"no complete reply within {self._worker.timeout_s:g} s (--timeout)"


class ClientDelayBounds:
    """Bounds how much of one request's recorded times is the load generator's own delay.

    A recorded time is never too early. To within `LATE_NS`, the first output came at most `ttft_blur_ms` before its
    recorded time, and the end of the reply at most `blur_ms` before. No more than `blurred_events` gaps are too long,
    each by at most `blur_ms`, and as many may be too short.
    """

    __slots__ = (
        "_backpressure_ns",
        "_blurred_events",
        "_first_backpressure_ns",
        "_first_read_delay_ns",
        "_max_read_delay_ns",
        "_send_delay_ns",
    )

    def __init__(self) -> None:
        self._send_delay_ns = 0  # before the request was out, so it is in every latency and in no gap
        self._max_read_delay_ns = 0
        self._backpressure_ns = 0  # how long the server waited for room in our receive buffer
        self._first_read_delay_ns = 0  # these two count only until the first output
        self._first_backpressure_ns = 0
        self._blurred_events = 0

    def add_send_delay(self, delay_ns: int) -> None:
        """Counts a delay of ours in getting the request out."""
        if delay_ns > LATE_NS:
            self._send_delay_ns += delay_ns

    def add_backpressure(self, reader: TimestampedReader) -> None:
        """Counts the time for which a full receive buffer kept the server from sending."""
        self._first_backpressure_ns += reader.held_up_before_output_ns
        self._backpressure_ns += reader.held_up_ns

    def add_late_end(self, late_ns: int) -> None:
        """Counts the time for which a closed connection may have gone unnoticed."""
        if late_ns > LATE_NS:
            self._max_read_delay_ns = max(self._max_read_delay_ns, late_ns)

    def feed_late_read(
        self, reader: TimestampedReader, response: ParsedResponse, reply: Reply, *, compressed: bool
    ) -> None:
        """Feeds the reply with data that was read late, and counts the events in it that may be timed too late."""
        outputs_before = len(reply.output_times)
        ends_with_output = _feed_parts(reply, response.parts, reader.last_at)
        blurred = len(reply.output_times) - outputs_before
        is_ending = response.ended or reply.saw_end_marker or reply.finish_reason is not None
        if reader.has_kernel_timestamp and not (is_ending and reader.may_hold_the_close()):
            # The kernel's timestamp is exact for whatever came last.
            if ends_with_output and reader.ends_with_a_line and not (response.ended or compressed):
                blurred -= 1
            if not blurred or not reader.may_be_merged():
                return
        elif not (blurred or is_ending):
            return
        late_ns = reader.last_at - reader.earliest_at
        if not outputs_before:
            self._first_read_delay_ns = max(self._first_read_delay_ns, late_ns)
        self._max_read_delay_ns = max(self._max_read_delay_ns, late_ns)
        self._blurred_events += blurred

    def write_to(self, record: Record) -> None:
        """Puts the bounds in a record whose times are set already."""
        first_output_ns = self._first_read_delay_ns + self._first_backpressure_ns
        any_output_ns = self._max_read_delay_ns + self._backpressure_ns
        blurred = len(record.gaps_us) + 1 if self._backpressure_ns else self._blurred_events
        if record.ttft_ms is None:  # the reply was not streamed, so its end is its first output
            first_output_ns = any_output_ns
            blurred = 0
        record.blurred_events = blurred
        record.blur_ms = min(ns_to_ms(self._send_delay_ns + any_output_ns), record.e2e_ms)
        record.ttft_blur_ms = min(ns_to_ms(self._send_delay_ns + first_output_ns), record.ttft_ms or record.e2e_ms)


def _feed_parts(reply: Reply, parts: list[bytes], at: int) -> bool:
    """Feeds the reply with the parts, and returns whether their last line ended an output event."""
    if not parts:
        return False
    *earlier, last = parts
    if earlier:  # merged TCP segments are mostly plain text, for which `feed_each` has a fast path
        reply.feed_each(earlier, [at] * len(earlier))
    last_line_start = last.rstrip(b"\r\n").rfind(b"\n") + 1
    if last_line_start:
        reply.feed(last[:last_line_start], at)
    outputs_before = len(reply.output_times)
    reply.feed(last[last_line_start:], at)
    return len(reply.output_times) > outputs_before


if __name__ == "__main__":
    main(*sys.argv[1:])
