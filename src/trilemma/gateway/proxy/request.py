"""One request through the gateway, from its body to its record.

A `ProxyRequest` asks the dispatcher for a slot, makes an `Attempt` on the backend that it is granted, and writes what
comes back to a `ResponseSink`. It keeps these rules:

- Until output has reached the client, any failure that is not the client's leads to another backend. After that, a
  failure ends the stream with an error event. Two replies are never spliced.
- Every way out goes through `_finish`, exactly once. That frees the slot before the last bytes are written, or a
  client's very next request could be rejected by its own limit.
- While the client is behind with reading, the backend is not read.
"""

import random
import re
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from trilemma.errors import InputError
from trilemma.gateway.isolation import IsolatedRequest, isolate_request
from trilemma.gateway.messages import (
    AbandonAttempt,
    AdmissionDenied,
    AdmissionRequest,
    AttemptFailed,
    AttemptFailure,
    BackendSilent,
    InnerCallInfo,
    OutputCapRetry,
    OutputMetered,
    OutputStarted,
    PaceMeasured,
    Problem,
    ProblemError,
    RequestFinished,
    SlotGrant,
    TicketDecision,
    TraceContext,
    invalid_request,
    no_such_model,
    overloaded,
    span_id,
)
from trilemma.gateway.proxy.attempt import Attempt, Relay, SealingRelay, TranslatingRelay, VerbatimRelay
from trilemma.gateway.proxy.bodies import OutputMeter, RequestBody
from trilemma.gateway.proxy.outbound import (
    Destination,
    cap_output,
    degrade,
    fit_thinking_budget,
    has_reached_cap,
    may_be_cap_error,
)
from trilemma.gateway.proxy.state import WorkerState
from trilemma.gateway.settings import ModelSettings
from trilemma.gateway.setup import Pool, Tenant
from trilemma.policy.overload import DegradationStep
from trilemma.protocols.failures import DEGRADED_HEADER, SIMULATED_HEADER, ErrorCause
from trilemma.protocols.request import Fields
from trilemma.protocols.translation.adaptation import DROPPED_HEADER, Adaptation, AdaptedWriter, UnsupportedError
from trilemma.records.record import Failure, Phase, Record
from trilemma.text import quote
from trilemma.units import parse_seconds

MAX_WAIT_HEADER = "x-trilemma-max-wait"
KEEP_ALIVE_S = 12.0  # just over the default deadline of the queue, so that a rejection there keeps its status
EMPTY_REPLY = "the reply held no output"
SLOW_CLIENT = "the client read too slowly"

_FORWARDED_HEADERS = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta", "openai-beta")
_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")
_MIN_PACE_SPAN_S = 1.0
_SILENCE_REPORT_INTERVAL_S = 1.0
_BUDGET_CAP = "budget-cap"
_UNLIKELY_OUTPUT_TOKENS = 32_000
_NO_SECOND_ATTEMPT = overloaded("no_backend", "The request needed a second try, and no backend could take it.")


class ResponseSink(Protocol):
    """Where a reply goes: to a client over HTTP or WebSocket, or to an assistant."""

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        """Sends a whole reply."""

    def reject(self, problem: Problem, headers: dict[str, str]) -> None:
        """Sends an error in place of a reply."""

    def start_stream(self, headers: dict[str, str], data: bytes, *, is_last: bool) -> None:
        """Sends the first events of a stream."""

    def write(self, data: bytes) -> bool:
        """Sends more events, and returns whether the client is behind. If so, `on_writable` is called later."""

    def end_stream(self, data: bytes) -> None:
        """Sends the last events."""

    def fail_stream(self, data: bytes, problem: Problem) -> None:
        """Sends the last events, and an error after them."""

    def abort(self) -> None:
        """Disconnects a client that does not read."""


@runtime_checkable
class KeepAliveSink(Protocol):
    """A sink that a client reads, unlike that of an assistant's own call."""

    def send_keep_alive(self, headers: dict[str, str]) -> None:
        """Shows the client of a silent stream that it is still being served. Any method of a sink may follow."""


class NullSink:
    """Discards the rest of a reply whose client has left."""

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None: ...

    def reject(self, problem: Problem, headers: dict[str, str]) -> None: ...

    def start_stream(self, headers: dict[str, str], data: bytes, *, is_last: bool) -> None: ...

    def write(self, data: bytes) -> bool:
        return False

    def end_stream(self, data: bytes) -> None: ...

    def fail_stream(self, data: bytes, problem: Problem) -> None: ...

    def abort(self) -> None: ...


class ProxyRequest:
    """A request that is relayed to a backend. It had waited `read_delay_s` for the gateway to read it."""

    def __init__(self, state: WorkerState, sink: ResponseSink, tenant: Tenant, read_delay_s: float = 0.0) -> None:
        self.ticket = new_ticket()
        self._state = state
        self._sink = sink
        self._tenant = tenant
        self._arrived_s = state.clock() - read_delay_s
        self._body: RequestBody | None = None
        self._isolated: IsolatedRequest | None = None
        self._inner: InnerCallInfo | None = None  # only for an assistant's call
        self._trace: TraceContext | None = None
        self._forwarded_headers: dict[str, str] = {}
        self._record: Record | None = None  # once it has finished
        # The current attempt, and what the earlier ones left.
        self._attempts = 0
        self._grant: SlotGrant | None = None
        self._attempt: Attempt | None = None
        self._adaptation = Adaptation()
        self._degradations: list[str] = []
        self._meter: OutputMeter | None = None
        self._failure: AttemptFailure | None = None
        self._problem: Problem | None = None  # for the client, if no further attempt is granted
        # The stream to the client.
        self._has_output = False
        self._must_report_pace = False
        self._behind_since_s = 0.0  # 0 while the client keeps up
        self._behind_total_s = 0.0
        self._quiet_since_s = self._arrived_s
        self._next_silence_report_s = 0.0

    def start(self, api: str, data: bytes, headers: Mapping[str, str], *, streams: bool = False) -> None:
        """Checks the body, and asks the dispatcher for a slot. `streams` is the default if the body does not say."""
        state = self._state
        tenant = self._tenant
        state.requests[self.ticket] = self
        try:
            body = RequestBody(api, data, streams=streams, is_limited=state.has_token_limits)
            max_wait_s = parse_max_wait(headers[MAX_WAIT_HEADER]) if MAX_WAIT_HEADER in headers else None
            if not self._inner and not tenant.may_use(body.model):  # whoever may use an assistant may use its models
                raise ProblemError(no_such_model(body.model))
            self._isolated = isolate_request(state.isolation, tenant, api, body.model, body.fields, data)
            state.reserve_bytes(tenant.name, body.size)
        except ProblemError as error:
            self.fail(error.problem)
            return
        self._body = body
        for name in _FORWARDED_HEADERS:
            if name in headers and headers[name].isprintable():
                self._forwarded_headers[name] = headers[name]
        if state.setup.tracing and not self._inner:
            self._trace = read_trace_context(headers.get("traceparent", ""), state.setup.tracing.sample)
        state.send(self._build_admission_request(body, max_wait_s))

    def fail_unstarted(self, problem: Problem) -> None:
        """Rejects and records a request that another handler has found invalid."""
        self._state.requests[self.ticket] = self
        self.fail(problem)

    def on_decision(self, decision: TicketDecision) -> None:
        """Acts on a message from the dispatcher."""
        if isinstance(decision, SlotGrant):
            if self._attempts:
                self._adaptation = Adaptation()
            self._start_attempt(decision)
        elif isinstance(decision, AdmissionDenied):
            problem = decision.problem or self._problem
            assert problem is not None
            self.fail(problem)
        elif isinstance(decision, AbandonAttempt) and self._attempt and not self._has_output:
            attempt = self._attempt
            if attempt.destination.backend.name == decision.backend and not attempt.is_kept_alive(self._state.clock()):
                attempt.fail(Failure.TIMEOUT, decision.reason)

    # What the attempt reports

    def on_output(self, data: bytes) -> None:
        """Writes events of a stream to the client."""
        if self._meter and self._meter.is_report_due():
            self._state.send(OutputMetered(self.ticket, self._meter.count()))
        if self._has_output:
            if self._sink.write(data) and self._attempt and self._attempt.connection and not self._behind_since_s:
                self._behind_since_s = self._state.clock()
                self._attempt.connection.transport.pause_reading()
            return
        self._has_output = True
        if self._isolated:
            self._isolated.note_served(self._state.clock())
        self._sink.start_stream(self._response_headers(), data, is_last=False)
        self._release_body()
        if self._grant and self._grant.is_watched:
            self._state.send(OutputStarted(self.ticket))
            self._must_report_pace = (
                self._body is not None and self._tenant.latency_limits_for(self._body.model).has_pace
            )

    def on_complete(self, data: bytes, *, is_empty: bool) -> None:
        """Ends the request with the rest of the reply, unless a budget's provisional cap cut that short."""
        attempt = self._attempt
        assert attempt is not None
        if budget_cap := self._budget_cap:
            if not has_reached_cap(attempt.relay.reply, data, budget_cap):
                self._degradations.remove(_BUDGET_CAP)
            elif self._grant and self._grant.is_provisional and self._has_time_to_restart(attempt):
                self._retry_with_other_cap(self._record_attempt(None))
                return
        if self._isolated and not self._has_output:
            self._isolated.note_served(self._state.clock())
        headers = {} if self._has_output else self._response_headers()
        if is_empty:
            self._finish(200, Failure.EMPTY, EMPTY_REPLY)
        else:
            self._finish(200, None, None)
        if self._has_output:
            self._sink.end_stream(data)
        elif attempt.relay.streams:
            self._sink.start_stream(headers, data, is_last=True)
        else:
            self._sink.respond(200, headers, data)

    def on_failure(self, failure: AttemptFailure, unsent: bytes) -> None:
        """Tries the same backend again, asks for another, or ends the request. `unsent` are the events before it."""
        attempt = self._attempt
        grant = self._grant
        assert attempt is not None and grant is not None and self._body is not None
        if self._prepare_same_backend_retry(failure, attempt):
            self._attempts -= 1
            self._start_attempt(grant)
            return
        problem = attempt.describe_failure(failure, self._body.api, hides_details=self._state.setup.needs_keys)
        if self._isolated and not self._has_output:
            problem = self._isolated.explain_no_failover(problem)
        self._failure = failure
        if self._has_output or failure.kind in (Failure.TOO_LARGE, Failure.GENERATOR):
            self.fail(problem, unsent)
        elif failure.cause is not ErrorCause.CLIENT:
            self._fail_over(failure, problem)
        elif self._budget_cap and may_be_cap_error(failure.message, self._budget_cap):
            self._retry_with_other_cap(None)
        elif grant.is_overflow:
            failure.cause = ErrorCause.UNSUPPORTED
            self._fail_over(failure, problem)
        else:
            self.fail(problem)

    # What the client's connection and the worker report

    def on_writable(self) -> None:
        """Reads from the backend again, since the client has caught up."""
        if self._behind_since_s and self._attempt and self._attempt.connection:
            now_s = self._state.clock()
            self._behind_total_s += now_s - self._behind_since_s
            self._behind_since_s = 0.0
            self._attempt.last_byte_s = now_s
            self._attempt.connection.transport.resume_reading()

    def on_disconnect(self) -> None:
        """Cancels the request, unless the client left with all of its output."""
        if self.ticket not in self._state.requests:
            return
        attempt = self._attempt
        body = self._body
        if attempt and body and self._has_output and attempt.relay.reply.finish_reason and body.choices == 1:
            if attempt.relay.reply.usage.output is None:  # the token counts are about to come, and the bill needs them
                self._sink = NullSink()
                self.on_writable()
            else:
                self._finish(200, None, None)
            return
        awaited_first_token = not self._has_output and body is not None and body.stream
        waited_s = self._state.clock() - self._arrived_s
        error, message = classify_disconnect(self._tenant, waited_s, awaited_first_token=awaited_first_token)
        self._finish(200 if self._has_output else None, error, message)

    def check_deadlines(self, now_s: float) -> None:
        """Enforces the total, write and stall timeouts, sends keep-alives, and reports a silent backend."""
        limits = self._state.setup.connections
        attempt = self._attempt
        if now_s - self._arrived_s > limits.timeout_s:
            message = f"no complete reply within {limits.timeout_s:g} s"
            is_hung = attempt and not self._has_output and not attempt.is_kept_alive(self._state.clock())
            self._failure = AttemptFailure(
                Failure.TIMEOUT, message, ErrorCause.BACKEND if is_hung else ErrorCause.CLIENT
            )
            self.fail(Problem(504, "timeout", f"There was {message}.", Failure.TIMEOUT))
        elif self._behind_since_s:
            if self._behind_total_s + now_s - self._behind_since_s > limits.write_timeout_s:
                self._finish(200, Failure.CANCELLED, SLOW_CLIENT)
                self._sink.abort()
        elif self._body:
            if self._body.stream:
                self._keep_client_alive(attempt, now_s)
            if attempt and self._must_report_pace:
                self._report_pace(attempt.relay.reply.output_times)
            if attempt:
                self._check_silence(attempt, self._body, now_s)

    def fail(self, problem: Problem, unsent: bytes = b"") -> None:
        """Ends the request with an error, unless it has already ended."""
        if self.ticket not in self._state.requests:
            return
        headers = self._response_headers()
        failure = self._failure
        message = failure.message if failure and failure.kind is problem.kind else quote(problem.message)
        if self._has_output:
            self._finish(200, problem.kind, message)
            self._sink.fail_stream(unsent, problem)
        else:
            self._finish(problem.status, problem.kind, message)
            self._sink.reject(problem, headers)

    # Attempts

    def _build_admission_request(self, body: RequestBody, max_wait_s: float | None) -> AdmissionRequest:
        tenant = self._tenant
        output_tokens = body.output_tokens
        if tenant.max_output and body.api != "embeddings":
            output_tokens = min(output_tokens or tenant.max_output, tenant.max_output)
        return AdmissionRequest(
            ticket=self.ticket,
            tenant=tenant.name,
            api=body.api,
            model=body.model,
            arrived_s=self._arrived_s,
            input_tokens=body.input_tokens,
            output_tokens=output_tokens,
            choices=body.choices,
            max_wait_s=max_wait_s,
            prefixes=body.prefixes(tenant.shared_cache or tenant.name) if self._state.uses_prefix_affinity else [],
            trace=self._trace,
            inner_call=self._inner,
            holders=self._isolated.holders if self._isolated else (),
            streams=body.stream,
            hints=body.hints,
            surcharges=body.surcharges,
        )

    def _start_attempt(self, grant: SlotGrant) -> None:
        """Builds the request for the granted backend, and sends it."""
        state = self._state
        body = self._body
        assert body is not None
        destination = state.destinations[grant.backend]
        self._grant = grant
        self._attempts += 1
        self._failure = None
        fields = dict(body.fields)
        salt = None
        if self._isolated:
            self._isolated.rewrite(fields, grant.backend)
            salt = self._isolated.salt_fields(destination.pool, grant.backend, grant.model, state.clock())
        self._degradations = self._apply_limits(fields, body, grant, destination.pool)
        if trace := self._trace:
            attempt_span = span_id(self.ticket, self._attempts)
            self._forwarded_headers["traceparent"] = f"00-{trace.id}-{attempt_span}-0{trace.sampled:d}"
        try:
            request = destination.build_request(
                body,
                self._fit_to_model(fields, destination.pool, grant.model),
                grant.model,
                headers=self._forwarded_headers,
                salt=salt,
                adaptation=self._adaptation,
                output_cap=grant.output_cap,
            )
        except InputError as error:
            failure = AttemptFailure(Failure.REJECTED, quote(str(error)), ErrorCause.UNSUPPORTED)
            field = error.field if isinstance(error, UnsupportedError) else None
            message = f"This request cannot be served: {failure.message}."
            self._fail_over(failure, invalid_request(message, field).problem)
            return
        attempt = Attempt(self, destination, request, state.setup.connections.max_reply, state.clock)
        self._attempt = attempt
        attempt.start()
        attempt.relay = self._make_relay(destination, body, grant.model)  # while the backend is already at work
        self._meter = OutputMeter(attempt.relay.reply, grant.meter_step) if grant.meter_step else None

    def _apply_limits(self, fields: Fields, body: RequestBody, grant: SlotGrant, pool: Pool) -> list[str]:
        """Applies the tenant's and the budget's caps and the degradation steps. Returns those to tell the client of."""
        degradations = [DegradationStep.SMALLER_MODEL.value] if grant.is_smaller else []
        if self._tenant.max_output and body.api != "embeddings":
            cap_output(fields, body.api, self._tenant.max_output, pool.length_field)
        if grant.output_cap and cap_output(fields, body.api, grant.output_cap, pool.length_field):
            degradations.append(_BUDGET_CAP)
            if body.hints.thinking_tokens:
                fit_thinking_budget(fields, grant.output_cap)
        if grant.rungs:
            short_prompt = self._state.setup.models.get(body.model, ModelSettings()).short_prompt
            degradations += degrade(fields, body.api, grant.rungs, short_prompt, pool.length_field)
        return degradations

    def _fit_to_model(self, fields: Fields, pool: Pool, model: str) -> Fields:
        """Returns the fields to send. A client's stay as they are, and an assistant's call overrides this."""
        return fields

    def _make_relay(self, destination: Destination, body: RequestBody, model: str) -> Relay:
        adaptation = self._adaptation
        if destination.translates(body.api) or adaptation.rewrites_reply:
            writer = AdaptedWriter(self.ticket, model, adaptation, stream=body.stream, wants_usage=body.wants_usage)
            return TranslatingRelay(destination.pool.dialect, writer)
        relay = VerbatimRelay(body.api, hides_usage=not body.wants_usage)
        sealer = self._isolated.reply_sealer(destination.backend.name) if self._isolated else None
        return SealingRelay(relay, sealer) if sealer else relay

    def _prepare_same_backend_retry(self, failure: AttemptFailure, attempt: Attempt) -> bool:
        """Returns whether the backend rejected only a setting or the cache salt, which the next attempt leaves out."""
        is_still_configured = attempt.destination.backend.name in self._state.destinations  # a reload may remove it
        if self._has_output or not is_still_configured:
            return False
        may_be_setting = failure.status in (400, 422) and failure.cause in (ErrorCause.CLIENT, ErrorCause.UNSUPPORTED)
        if may_be_setting and self._adaptation.learn_refused_field(attempt.error_body):
            return True
        return self._isolated is not None and self._isolated.drop_rejected_salt(attempt.status, attempt.error_body)

    def _fail_over(self, failure: AttemptFailure, problem: Problem) -> None:
        """Asks for another backend. An earlier backend's failure says more than this one's not having the model."""
        if self._problem in (None, _NO_SECOND_ATTEMPT) or failure.cause is not ErrorCause.UNSUPPORTED:
            self._failure = failure
            self._problem = problem
        record = self._record_attempt(failure)
        self._attempt = None
        self._degradations = []
        self._state.send(AttemptFailed(self.ticket, failure, record))

    @property
    def _budget_cap(self) -> int | None:
        """The budget's cap on this attempt's output, if that is below the request's own limit."""
        return self._grant.output_cap if self._grant and _BUDGET_CAP in self._degradations else None

    def _has_time_to_restart(self, attempt: Attempt) -> bool:
        """Returns whether the client has had no output, and there is time for a reply twice as long as this one."""
        now_s = self._state.clock()
        ends_s = now_s + 2 * (now_s - attempt.started_s)
        return not self._has_output and ends_s < self._arrived_s + self._state.setup.connections.timeout_s

    def _retry_with_other_cap(self, record: Record | None) -> None:
        """Asks for another attempt, since the budget's cap on output was too low or too high."""
        self._attempt = None
        self._failure = None
        self._problem = _NO_SECOND_ATTEMPT
        self._state.send(OutputCapRetry(self.ticket, record))

    def _record_attempt(self, failure: AttemptFailure | None) -> Record | None:
        """Returns what an attempt that is not the last has used, or None if it costs nothing."""
        if self._attempt is None or self._body is None:
            return None
        record = Record(index=0, start_s=0.0, e2e_ms=0.0, asked_input_tokens=self._body.input_tokens)
        self._attempt.record_usage(record, self._arrived_s, failure)
        return None if record.input_tokens is None else record

    # Deadlines

    def _keep_client_alive(self, attempt: Attempt | None, now_s: float) -> None:
        """Sends a keep-alive if the client has had nothing for so long that a proxy in between may hang up."""
        if attempt and attempt.poll_new_output():
            self._state.last_output_s[attempt.destination.backend.name] = now_s
            self._quiet_since_s = now_s
        if now_s - self._quiet_since_s >= KEEP_ALIVE_S:
            self._quiet_since_s = now_s
            if isinstance(self._sink, KeepAliveSink):
                self._sink.send_keep_alive(self._response_headers())

    def _report_pace(self, output_times_ns: list[int]) -> None:
        """Tells the dispatcher once how fast a stream runs, which its end would tell far later."""
        gaps = len(output_times_ns) - 1
        if gaps < 1:
            return
        span_s = (output_times_ns[-1] - output_times_ns[0]) / 1e9
        if span_s >= _MIN_PACE_SPAN_S:
            self._must_report_pace = False
            self._state.send(PaceMeasured(self.ticket, span_s / gaps))

    def _check_silence(self, attempt: Attempt, body: RequestBody, now_s: float) -> None:
        """Ends a stream that stalled, and reports an attempt whose backend shows no sign of life.

        Before the first output, output for any other stream from that backend is a sign of life too.
        """
        if self._has_output:
            stall_s = attempt.destination.pool.stall_s
            if now_s - attempt.last_byte_s > stall_s:
                attempt.fail(Failure.TIMEOUT, f"the stream stalled for {stall_s:g} s")
            return
        if self._grant is None or now_s < self._next_silence_report_s:
            return
        backend_output_s = self._state.last_output_s.get(attempt.destination.backend.name, 0.0)
        silent_s = now_s - max(attempt.last_byte_s, backend_output_s)
        if attempt.is_silence_too_long(silent_s, body, self._grant.model):
            self._next_silence_report_s = now_s + _SILENCE_REPORT_INTERVAL_S
            self._state.send(BackendSilent(self.ticket, silent_s))

    # The response's headers and the record

    def _response_headers(self) -> dict[str, str]:
        headers = {"x-request-id": self.ticket}
        attempt = self._attempt
        if attempt is None:
            return headers
        admission_ms = (attempt.started_s - self._arrived_s) * 1000
        upstream_ms = (self._state.clock() - attempt.started_s) * 1000
        headers["server-timing"] = f"admission;dur={admission_ms:.3f}, upstream;dur={upstream_ms:.3f}"
        headers["x-trilemma-pool"] = attempt.destination.pool.name
        headers[DEGRADED_HEADER] = self._describe_degradations(attempt) if self._degradations else "none"
        if self._adaptation.changed:
            headers[DROPPED_HEADER] = self._adaptation.header()
        if SIMULATED_HEADER in attempt.headers:
            headers[SIMULATED_HEADER] = "1"
        return headers

    def _describe_degradations(self, attempt: Attempt) -> str:
        """Leaves out a budget's cap that a stream is unlikely to reach, since its headers go before that is known."""
        names = self._degradations
        if (self._budget_cap or 0) >= _UNLIKELY_OUTPUT_TOKENS and not attempt.relay.reply.finish_reason:
            names = [name for name in names if name != _BUDGET_CAP]
        return ",".join(names) or "none"

    def _release_body(self) -> None:
        """Frees the prompt, once no further attempt can need it."""
        body = self._body
        if body and body.size:
            self._state.release_bytes(self._tenant.name, body.size)
            body.fields = {}
            body.size = 0

    def _finish(self, status: int | None, error: Failure | None, message: str | None) -> None:
        """Closes the ticket, cancels an attempt that is under way, and sends the record to the dispatcher."""
        attempt = self._attempt
        body = self._body
        e2e_ms = round((self._state.clock() - self._arrived_s) * 1000, 3)
        del self._state.requests[self.ticket]
        self._release_body()
        record = Record(
            index=0,
            start_s=0.0,
            e2e_ms=e2e_ms,
            status=status,
            error=error,
            error_message=message or None,
            request_id=self.ticket,
            tenant=self._tenant.name or None,
            retries=max(0, self._attempts - 1),
            held_ms=round((attempt.started_s - self._arrived_s) * 1000, 3) if attempt else e2e_ms,
        )
        finished = RequestFinished(self.ticket, record, self._arrived_s, inner_call=self._inner)
        if body is None:
            record.phase = Phase.UNROUTED
        else:
            record.asked_input_tokens = body.input_tokens
            record.asked_output_tokens = body.output_tokens or None
        if attempt is not None:
            attempt.cancel()
            self._attempt = None
            reply = attempt.relay.reply
            record.degraded = ",".join(self._degradations) or None
            attempt.record_usage(record, self._arrived_s, self._failure)
            if self._meter and record.tokens_estimated and reply.characters:
                record.output_tokens = self._meter.count()
            finished.failure = self._failure
            finished.simulated = SIMULATED_HEADER in attempt.headers
            if body and body.stream:
                finished.seen_tokens = max(1, reply.estimated_output_tokens())
        self._record = record
        self._state.send(finished)


def new_ticket() -> str:
    """Returns a random id for a request, which is also the id of its span."""
    return f"{random.getrandbits(63) + 1:016x}"


def parse_max_wait(header: str) -> float:
    """Returns the seconds in a request's `x-trilemma-max-wait`, or raises ProblemError."""
    try:
        return parse_seconds(header[:32])
    except InputError as error:
        raise invalid_request(f"{MAX_WAIT_HEADER}: {error}.") from None


def read_trace_context(traceparent: str, sample_rate: float) -> TraceContext:
    """Returns the caller's trace context, with its decision on sampling, or else starts a new trace."""
    if match := _TRACEPARENT.fullmatch(traceparent):
        return TraceContext(id=match[1], parent=match[2], sampled=bool(int(match[3], 16) & 1))
    return TraceContext(id=f"{random.getrandbits(127) + 1:032x}", parent="", sampled=random.random() < sample_rate)


def classify_disconnect(tenant: Tenant, waited_s: float, *, awaited_first_token: bool) -> tuple[Failure, str]:
    """Returns the error and message for a client that left. Leaving after the SLO had passed counts as a timeout."""
    limit_s = tenant.ttft_s if awaited_first_token and tenant.ttft_s else tenant.e2e_s
    if limit_s and waited_s > limit_s:
        return Failure.TIMEOUT, "the client left, having waited for longer than the target"
    return Failure.CANCELLED, "the client left"
