"""One attempt of a request on one backend, and the relays that turn the backend's body into the client's.

An attempt ends exactly once: it completes, it fails, or its request cancels it. The start of a stream is held back
until it has output, so that another backend could still take over.

A relay hands on only whole events that the decoder has accepted. So a stream can always be ended with an error of the
gateway's, and a backend's error, with whatever it quotes, never reaches the client as it came.
"""

import asyncio
import math
import re
import time
from array import array
from typing import Protocol, cast

import msgspec

from trilemma.gateway.messages import INTERNAL_ERROR, AttemptFailure, Problem
from trilemma.gateway.proxy.bodies import RequestBody
from trilemma.gateway.proxy.outbound import Destination
from trilemma.gateway.proxy.state import report_bug
from trilemma.gateway.setup import pool_output_traits
from trilemma.gateway.stored_ids import ReplySealer
from trilemma.gateway.upstream import UpstreamConnection
from trilemma.loadgen.worker import record_reply
from trilemma.net.connection import Inflater, ParsedResponse
from trilemma.net.sockets import Clock
from trilemma.net.url import NetError
from trilemma.protocols.apis import APIS
from trilemma.protocols.failures import (
    ErrorCause,
    ReplyError,
    classify_error,
    describe_http_error,
    retry_after_s,
    status_to_failure,
)
from trilemma.protocols.openai import ChatWriter
from trilemma.protocols.reply import MAX_EVENT_BYTES, Reply, is_json
from trilemma.protocols.translation.adaptation import build_translating_reply
from trilemma.records.record import Failure, Record
from trilemma.text import HIDDEN, MIN_SECRET_CHARS, quote

_MAX_ERROR_BYTES = 64 * 1024
_MAX_HELD_BACK_BYTES = 256 * 1024
_STALE_CONNECTION_S = 0.25  # a reused connection that closes this soon was being closed as idle
_MAX_COOLDOWN_S = 60.0

_MAX_SILENCE_S = 30.0
_MAX_SILENCE_AFTER_EVENT_S = 120.0
_SLOW_TOKEN_S = 0.2
_MIN_PING_DELAY_S = 1.0  # earlier bytes are only the start of the response
_MAX_PING_GAP_S = 20.0

_KIND_BY_CAUSE = {
    ErrorCause.CLIENT: Failure.REJECTED,
    ErrorCause.UNSUPPORTED: Failure.NOT_FOUND,
    ErrorCause.ACCOUNT: Failure.AUTH,
}
# The status, the code and the start of the message that a client gets for each kind of failure.
_CLIENT_ERRORS = {
    Failure.QUOTA: (429, "upstream_rate_limit", "The backend is over its rate limit"),
    Failure.SHED: (503, "upstream_overloaded", "The backend has no room for this request"),
    Failure.TIMEOUT: (504, "upstream_timeout", "The backend did not answer in time"),
    Failure.CONNECT: (502, "upstream_unreachable", "The backend cannot be reached"),
    Failure.TOO_LARGE: (502, "reply_too_large", "The backend's reply is too large"),
    Failure.GENERATOR: (503, "gateway_overloaded", "The gateway could not open another connection"),
}
_OTHER_CLIENT_ERROR = (502, "upstream_error", "The backend failed")
_ACCOUNT_REFUSED = Problem(
    502, "upstream_auth", "The backend refused the gateway's own key or account.", Failure.AUTH, is_permanent=True
)
_OVER_BACKEND_LIMIT = Problem(
    429,
    "upstream_rate_limit",
    "This request is larger than the backend's rate limit allows.",
    Failure.QUOTA,
    is_permanent=True,
)
_NOT_SUPPORTED = Problem(
    404, "not_found", "The backend lacks this model, or something that the request names.", Failure.NOT_FOUND
)

_NO_CHOICES = re.compile(rb'"choices"\s*:\s*\[\s*\]')
_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LINE_END = re.compile(rb"\r\n?")
_CARRIAGE_RETURN = ord("\r")
_LEADING_BLANKS = b"\xef\xbb\xbf \t\r\n"  # an event stream may start with a byte order mark


class AttemptOwner(Protocol):
    """The request that an attempt reports to."""

    def on_output(self, data: bytes) -> None:
        """Takes events of a stream."""

    def on_complete(self, data: bytes, *, is_empty: bool) -> None:
        """Takes the rest of a complete reply."""

    def on_failure(self, failure: AttemptFailure, unsent: bytes) -> None:
        """Takes the attempt's failure, and the events that came just before it."""

    def fail(self, problem: Problem) -> None:
        """Ends the request with an error."""


class Relay(Protocol):
    """Decodes a backend's body into `reply`, and appends what is ready for the client to `out`."""

    reply: Reply
    out: list[bytes]
    streams: bool

    def feed(self, data: bytes, at_ns: int) -> None:
        """Takes the next bytes of the body. Raises ReplyError."""

    def close(self, *, clean: bool) -> None:
        """Takes the end of the body, which is `clean` unless it was cut off. Raises ReplyError."""


class Attempt:
    """Sends one request to a backend, and reads the response. Its owner sets `relay` right after `start`."""

    __slots__ = (
        *("_clock", "_connecting", "_has_output", "_inflater", "_max_reply", "_owner", "_polled_outputs"),
        *("_reply_size", "_request", "_sent_s", "connection", "destination", "error_body", "headers"),
        *("last_byte_s", "relay", "started_s", "status"),
    )
    relay: Relay

    def __init__(
        self, owner: AttemptOwner, destination: Destination, request: bytes, max_reply: int, clock: Clock
    ) -> None:
        self._owner: AttemptOwner | None = owner  # None once the attempt has ended
        self.destination = destination
        self._request = request
        self._max_reply = max_reply
        self._clock = clock
        self.connection: UpstreamConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self.started_s = clock()
        self._sent_s: float | None = None
        self.last_byte_s = self.started_s
        self.status = 0  # until the response's headers have come
        self.headers: dict[str, str] = {}
        self.error_body = b""
        self._inflater: Inflater | None = None
        self._reply_size = 0
        self._has_output = False
        self._polled_outputs = 0

    def start(self) -> None:
        """Sends the request on an idle connection, or opens one."""
        if connection := self.destination.upstream.take_idle():
            self._send(connection)
        else:
            self._connecting = asyncio.create_task(self._connect())

    def cancel(self) -> None:
        """Ends the attempt without telling its owner. Closing the connection makes the backend stop."""
        self._owner = None
        if self._connecting:
            self._connecting.cancel()
        if self.connection:
            self.connection.close()
        self.connection = None
        self._connecting = None

    def fail(self, kind: Failure, message: str) -> None:
        """Ends the attempt with a failure that came with no error document."""
        is_clients_fault = kind is Failure.REJECTED  # such as a prompt that Gemini blocked
        cause = ErrorCause.CLIENT if is_clients_fault else ErrorCause.BACKEND
        self._report_failure(AttemptFailure(kind, message, cause))

    def on_response(self, response: ParsedResponse) -> None:
        """Takes more of the response from the connection."""
        owner = self._owner
        try:
            self._read_response(response)
        except Exception as error:
            _fail_after_bug(owner, error)

    def on_closed(self, error: NetError | None) -> None:
        """Takes the end of a connection whose response had not ended."""
        owner = self._owner
        try:
            self._read_close(error)
        except Exception as bug:
            _fail_after_bug(owner, bug)

    def poll_new_output(self) -> bool:
        """Returns whether the client has been sent output since the last call."""
        if not self._has_output:
            return False
        previous_outputs = self._polled_outputs
        self._polled_outputs = len(self.relay.reply.output_times)
        return self._polled_outputs != previous_outputs

    def is_kept_alive(self, now_s: float) -> bool:
        """Returns whether the backend still sends bytes for this attempt, which outweighs a failed health check."""
        has_pinged = self.last_byte_s - self.started_s > _MIN_PING_DELAY_S
        max_gap_s = min(_MAX_PING_GAP_S, self.destination.pool.first_output_s or math.inf)
        return has_pinged and now_s - self.last_byte_s < max_gap_s

    def is_silence_too_long(self, silent_s: float, body: RequestBody, model: str) -> bool:
        """Returns whether the backend has had long enough to show a sign of life before its first output."""
        pool = self.destination.pool
        if silent_s <= (pool.first_output_s or _MAX_SILENCE_S):
            return False
        if pool.first_output_s is not None:
            allowed_s = pool.first_output_s
        elif pool_output_traits(pool, model).hides_reasoning:
            return False
        elif self.relay.reply.events:
            allowed_s = _MAX_SILENCE_AFTER_EVENT_S
        else:
            allowed_s = _MAX_SILENCE_S
        if body.stream:
            return silent_s > allowed_s
        # A whole reply shows nothing until it is written, so it also gets a slow model's time for that.
        return body.output_tokens is not None and silent_s > allowed_s + body.output_tokens * _SLOW_TOKEN_S

    def record_usage(self, record: Record, arrived_s: float, failure: AttemptFailure | None) -> None:
        """Notes the tokens to charge. An attempt that was cut short is estimated, and one that was rejected is free."""
        reply = self.relay.reply
        if failure and failure.kind is not Failure.TIMEOUT and not reply.characters and not reply.usage.output:
            return
        if 0 < self.status < 300:
            record_reply(record, reply, int(arrived_s * 1e9))
            record.finish_reason = reply.finish_reason
            if reply.finish_reason:
                record.finish_reason = quote(reply.finish_reason, self.destination.secrets)
        elif self._sent_s is not None and not self.status:
            record.input_tokens = record.asked_input_tokens
            record.tokens_estimated = True
        if record.input_tokens is not None:
            record.asked_input_tokens = None  # it was only the gateway's estimate

    def describe_failure(self, failure: AttemptFailure, api: str, *, hides_details: bool) -> Problem:
        """Returns the client's error. With `hides_details`, it has the backend's words only for a bad request."""
        is_unsupported = failure.cause is ErrorCause.UNSUPPORTED
        if failure.cause is ErrorCause.ACCOUNT:
            return _ACCOUNT_REFUSED
        if is_unsupported and failure.status in (413, 429):  # its words describe the operator's quota
            return _OVER_BACKEND_LIMIT
        if failure.status != 501:
            if is_unsupported and hides_details:  # its words may name the account
                return _NOT_SUPPORTED
            if failure.kind in (Failure.REJECTED, Failure.NOT_FOUND) and failure.cause is not ErrorCause.BACKEND:
                return self._describe_rejection(failure, api, hides_address=hides_details)
        status, code, summary = _CLIENT_ERRORS.get(failure.kind, _OTHER_CLIENT_ERROR)
        if failure.status == 503:
            status = 503
        return Problem(
            status,
            code,
            f"{summary} ({failure.kind})." if hides_details else f"{summary}: {failure.message}",
            failure.kind,
            retry_after_s=(failure.cooldown_s or 1.0) if status in (429, 503) else None,
            is_permanent=failure.kind is Failure.TOO_LARGE,
        )

    def _describe_rejection(self, failure: AttemptFailure, api: str, *, hides_address: bool) -> Problem:
        """Returns the backend's own answer to a bad request, with its keys hidden."""
        destination = self.destination
        secrets = list(destination.secrets)
        if hides_address:
            secrets.append(destination.backend.url.authority)
        body = None
        if not destination.translates(api) and _is_error_document(self.error_body, api):
            body = _redact(self.error_body, secrets)
        status = failure.status if 400 <= failure.status < 500 else 400
        code = "not_found" if failure.cause is ErrorCause.UNSUPPORTED else "invalid_request"
        message = f"The backend refused it: {quote(failure.message, secrets)}"
        return Problem(status, code, message, failure.kind, body=body)

    async def _connect(self) -> None:
        try:
            connection = await self.destination.upstream.connect()
        except NetError as error:
            self._connecting = None
            self.fail(error.kind, error.message)
        else:
            self._connecting = None
            self._send(connection)

    def _send(self, connection: UpstreamConnection) -> None:
        self.connection = connection
        self._sent_s = self._clock()
        connection.send(self._request, self)

    def _read_response(self, response: ParsedResponse) -> None:
        """Feeds the relay with the body's new bytes, and hands on what that has ready. Every token passes here."""
        relay = self.relay
        reply = relay.reply
        data = b"".join(response.parts)
        response.parts.clear()
        self.last_byte_s = self._clock()  # any byte is a sign of life, a comment too
        try:
            if not self.status:
                self._read_headers(response)
            if self._inflater is not None:
                data = self._inflater.inflate(data, self._max_reply - self._reply_size)
            self._reply_size += len(data)
            if self.status >= 300:
                self._read_error_body(data, has_ended=response.ended)
                return
            if self._reply_size > self._max_reply:
                raise ReplyError(Failure.TOO_LARGE, f"the reply passed the limit of {self._max_reply:,} bytes")
            relay.feed(data, int(self.last_byte_s * 1e9))
        except ReplyError as error:
            self._fail_inside_reply(error)
            return
        except NetError as error:
            self.fail(error.kind, error.message)
            return
        if response.ended or (reply.saw_end_marker and reply.finish_reason):
            self._complete(None, clean=response.ended)
            return
        may_send = relay.streams and (reply.characters or self._reply_size > _MAX_HELD_BACK_BYTES)
        if relay.out and may_send and self._owner is not None:
            events = b"".join(relay.out)
            relay.out.clear()
            self._has_output = True
            self._request = b""
            self._owner.on_output(events)

    def _read_headers(self, response: ParsedResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self.relay.reply.read_headers(response.headers)
        if "content-encoding" in response.headers:
            self._inflater = Inflater.for_response(response)

    def _read_close(self, error: NetError | None) -> None:
        connection = self.connection
        self.connection = None
        assert connection is not None and self._sent_s is not None
        was_just_sent = self._clock() - self._sent_s < _STALE_CONNECTION_S
        if connection.is_reused and not connection.has_answered and was_just_sent:
            self._connecting = asyncio.create_task(self._connect())
        elif self.status >= 300:
            self._read_error_body(b"", has_ended=True)
        elif self.status and not (error and error.kind is Failure.MALFORMED):
            self._complete(error, clean=error is None and connection.response.ends_by_closing)
        elif error:
            self.fail(error.kind, error.message)
        else:
            self.fail(Failure.CUT, "the backend closed the connection without a reply")

    def _read_error_body(self, data: bytes, *, has_ended: bool) -> None:
        """Collects the body of an error status, and fails once it is whole or long enough."""
        self.error_body += data[:_MAX_ERROR_BYTES]
        if not has_ended and len(self.error_body) < _MAX_ERROR_BYTES:
            return
        if has_ended and self.connection:
            self.connection.release()
            self.connection = None
        kind = status_to_failure(self.status)
        if kind in (Failure.REJECTED, Failure.QUOTA):  # such statuses are also used for faults of the backend
            kind = Failure.SERVER_ERROR
        self._fail_as_classified(kind, describe_http_error(self.status, self.headers, self.error_body))

    def _fail_inside_reply(self, error: ReplyError) -> None:
        if error.document or error.code:
            self.error_body = error.document[:_MAX_ERROR_BYTES]
            self._fail_as_classified(Failure.STREAM_ERROR, error.message, error.code)
        else:
            self.fail(error.kind, error.message)

    def _fail_as_classified(self, backend_kind: Failure, message: str, error_name: str = "") -> None:
        """Fails with the error in `error_body`. `backend_kind` is its kind if the backend turns out to be at fault."""
        cause, status = classify_error(self.status, self.headers, self.error_body, error_name, self._request)
        failure = AttemptFailure(_KIND_BY_CAUSE.get(cause, backend_kind), message, cause, status)
        if cause is ErrorCause.BACKPRESSURE:
            if status in (400, 413, 429) or "throttling" in error_name.lower():
                failure.kind = Failure.QUOTA
            elif not self._has_output:
                failure.kind = Failure.SHED
            if cooldown_s := retry_after_s(self.headers, time.time(), self.error_body):
                failure.cooldown_s = min(cooldown_s, _MAX_COOLDOWN_S)
        self._report_failure(failure)

    def _report_failure(self, failure: AttemptFailure) -> None:
        owner = self._owner
        unsent = b"".join(self.relay.out) if self._has_output else b""
        self.cancel()
        if owner is not None:
            failure.message = quote(failure.message, self.destination.secrets)
            owner.on_failure(failure, unsent)

    def _complete(self, close_error: NetError | None, *, clean: bool) -> None:
        """Ends the body. The relay decides whether the reply is whole, and an empty one with a finish reason is."""
        is_empty = False
        try:
            self.relay.close(clean=clean and (self._inflater is None or self._inflater.finished))
        except ReplyError as error:
            is_empty = error.kind is Failure.EMPTY and self.relay.reply.finish_reason is not None
            if not is_empty:
                if close_error and error.kind is Failure.CUT:
                    error.message = close_error.message
                self._fail_inside_reply(error)
                return
        owner = self._owner
        self._owner = None
        if self.connection:
            self.connection.release()
            self.connection = None
        if owner is not None:
            owner.on_complete(b"".join(self.relay.out), is_empty=is_empty)


def _fail_after_bug(owner: AttemptOwner | None, error: Exception) -> None:
    """Logs an unexpected exception, and ends the request, which would otherwise hang until its timeout."""
    report_bug(error)
    if owner is not None:
        owner.fail(INTERNAL_ERROR)


def _is_error_document(document: bytes, api: str) -> bool:
    """Returns whether a client of this API would read the document as an error."""
    if not is_json(document) or not document.lstrip().startswith(b"{"):
        return False
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    return "error" in fields and (api != "anthropic" or "type" in fields)


def _redact(document: bytes, secrets: list[str]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            for spelling in (secret, secret.replace("/", "\\/")):
                document = document.replace(spelling.encode(), HIDDEN.encode())
    return document


class VerbatimRelay:
    """Relays a reply in the client's own API unchanged. With `hides_usage` it drops the event that has only usage."""

    __slots__ = ("_ends_in_return", "_hides_usage", "_is_format_known", "_partial_event", "out", "reply", "streams")

    def __init__(self, api: str, *, hides_usage: bool) -> None:
        self.reply = _pack_output_times(APIS[api].reply())
        self.out: list[bytes] = []
        self.streams = False
        self._hides_usage = hides_usage
        self._is_format_known = False
        self._partial_event = bytearray()
        self._ends_in_return = False  # the last bytes ended in CR, so an LF may follow

    def feed(self, data: bytes, at_ns: int) -> None:
        """Takes the next bytes. The first one tells a whole reply from a stream, whatever was requested."""
        if not self._is_format_known:
            data = data.lstrip(_LEADING_BLANKS)
            if not data:
                return
            self._is_format_known = True
            self.streams = data[0] not in b"{[<"
        if not self.streams:
            self.reply.feed(data, at_ns)
            self.out.append(data)
            return
        is_one_event = data.find(b"\n\n") == len(data) - 2 > 0 and _CARRIAGE_RETURN not in data
        if is_one_event and not self._partial_event and not self._ends_in_return:
            self._relay_event(data, at_ns)
        else:
            self._split_events(data, at_ns)

    def close(self, *, clean: bool) -> None:
        """Ends the reply. A last `[DONE]` counts without its blank line too."""
        last_event = bytes(self._partial_event)
        if last_event.split() in ([b"data:", b"[DONE]"], [b"data:[DONE]"]):
            self._relay_event(b"data: [DONE]\n\n", 0)
        elif last_event:
            self.reply.feed(last_event, 0)
        self.reply.close(clean=clean)

    def _relay_event(self, event: bytes, at_ns: int) -> None:
        reply = self.reply
        characters_before = reply.characters
        reply.feed(event, at_ns)
        may_hide = self._hides_usage and reply.characters == characters_before
        if not (may_hide and _NO_CHOICES.search(event) and _HAS_USAGE.search(event)):
            self.out.append(event)

    def _split_events(self, data: bytes, at_ns: int) -> None:
        """Relays each event that these bytes complete, with its line ends as LF."""
        if self._ends_in_return:
            data = data.removeprefix(b"\n")
        self._ends_in_return = data.endswith(b"\r")
        buffer = self._partial_event
        search_from = max(0, len(buffer) - 1)
        buffer += _LINE_END.sub(b"\n", data) if _CARRIAGE_RETURN in data else data
        start = 0
        end = buffer.find(b"\n\n", search_from)
        while end >= 0:
            self._relay_event(bytes(buffer[start : end + 2]), at_ns)
            start = end + 2
            end = buffer.find(b"\n\n", start)
        del buffer[:start]
        if len(buffer) > MAX_EVENT_BYTES:
            raise ReplyError(Failure.TOO_LARGE, f"one event passed the limit of {MAX_EVENT_BYTES // 10**6} MB")


class TranslatingRelay:
    """Reads a reply in the backend's dialect, and writes it as a chat completion."""

    def __init__(self, dialect: str, writer: ChatWriter) -> None:
        self.reply = _pack_output_times(build_translating_reply(dialect, writer))
        self.out = writer.pending_output
        self.streams = writer.stream
        self._writer = writer

    def feed(self, data: bytes, at_ns: int) -> None:
        self.reply.feed(data, at_ns)

    def close(self, *, clean: bool) -> None:
        """Ends the reply, and writes its finish reason and usage."""
        try:
            self.reply.close(clean=clean)
        except ReplyError as error:
            if error.kind is Failure.EMPTY:  # with a finish reason, that is still the model's answer
                self._write_ending()
            raise
        self._write_ending()

    def _write_ending(self) -> None:
        self._writer.finish(self.reply.finish_reason, self.reply.usage, self.reply.service_details.billing())


class SealingRelay:
    """Seals the ids of stored objects in what another relay hands on. Only replies that can name such ids use it."""

    __slots__ = ("_inner", "_sealer", "out", "reply", "streams")

    def __init__(self, inner: Relay, sealer: ReplySealer) -> None:
        self._inner = inner
        self._sealer = sealer
        self.reply = inner.reply
        self.streams = inner.streams
        self.out: list[bytes] = []

    def feed(self, data: bytes, at_ns: int) -> None:
        """Takes the next bytes, and seals each event that they complete."""
        try:
            self._inner.feed(data, at_ns)
        finally:  # the events before an error still go to the client
            self.streams = self._inner.streams
            if self.streams:
                self._seal_events()

    def close(self, *, clean: bool) -> None:
        """Ends the reply, and seals the rest of it."""
        try:
            self._inner.close(clean=clean)
        finally:
            if self.streams:
                self._seal_events()
            else:
                self.out.append(self._sealer.seal_document(b"".join(self._inner.out)))

    def _seal_events(self) -> None:
        events = self._inner.out
        self.out.extend(map(self._sealer.seal_event, events))
        events.clear()


def _pack_output_times(reply: Reply) -> Reply:
    """Stores the reply's times in an array. A list would take five times the memory, for every open stream."""
    reply.output_times = cast(list[int], array("q"))
    return reply
