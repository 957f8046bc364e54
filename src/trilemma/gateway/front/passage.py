"""One request through the gateway, from its body to its record. Every way out of it goes through `_finish`.

Until output has reached the client, any fault but its own leads to another back end. After that it ends the stream
with an error.
"""

import random
from collections.abc import Mapping
from time import monotonic

from trilemma.errors import InputError
from trilemma.gateway import messages
from trilemma.gateway.front.attempt import Attempt
from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.degrading import cap, degrade, fit_thinking
from trilemma.gateway.front.endings import given_up, note_use
from trilemma.gateway.front.faults import problem_of
from trilemma.gateway.front.liveness import Liveness, is_kept_alive
from trilemma.gateway.front.meter import Meter, may_refuse_cap, reached_cap
from trilemma.gateway.front.outbound import Destination
from trilemma.gateway.front.relays import Relay, Translated, Verbatim
from trilemma.gateway.front.request_headers import MAX_WAIT_HEADER, max_wait_s_in, passed_on, trace_of
from trilemma.gateway.front.sealing import SealingRelay
from trilemma.gateway.front.sinks import NOWHERE, ClientSink, Sink
from trilemma.gateway.isolation.requests import IsolatedRequest, isolate
from trilemma.gateway.messages import (
    Ask,
    Began,
    Failed,
    Fault,
    Finished,
    Grant,
    Metered,
    Paced,
    Recap,
    Silent,
    Trace,
    span_id,
)
from trilemma.gateway.problems import Problem, ProblemError, invalid, no_such_model, overloaded
from trilemma.gateway.setup import Model, Pool, Tenant
from trilemma.gateway.translation.adaptation import DROPPED_HEADER, Adaptation, UnsupportedError
from trilemma.gateway.translation.writer import AdaptedWriter
from trilemma.policy.ladder import Relief
from trilemma.records.record import Failure, Phase, Record
from trilemma.text import quote
from trilemma.wire.ask import Fields
from trilemma.wire.causes import Cause
from trilemma.wire.refusals import DEGRADED_HEADER, SIMULATED_HEADER

_PACED_FOR_S = 1.0
_BUDGET_CAP = "budget-cap"
_UNLIKELY_OUTPUT = 32_000
_NO_SECOND_TRY = overloaded("no_backend", "The request needed a second try, and no back end could take it.")


class Passage:
    """An assistant's own calls change what `_check`, `_asked`, `_fitted` and `_reported` do."""

    def __init__(self, context: Context, sink: Sink, tenant: Tenant, waited_s: float = 0.0) -> None:
        self._context, self._sink, self._tenant = context, sink, tenant
        self.ticket = new_ticket()
        self._arrived_s = monotonic() - waited_s
        self._body: Body | None = None
        self._isolated: IsolatedRequest | None = None
        self._adaptation = Adaptation()
        self._grant: Grant | None = None
        self._attempt: Attempt | None = None
        self._fault: Fault | None = None
        self._problem: Problem | None = None
        self._trace: Trace | None = None
        self._passed_on: dict[str, str] = {}
        self._applied: list[str] = []
        self._has_begun, self._tries = False, 0
        self._behind_since_s = self._behind_for_s = 0.0
        self._liveness = Liveness(self._arrived_s, context.output_s)
        self._meter: Meter | None = None
        self._owes_pace = False

    def start(self, api: str, data: bytes, headers: Mapping[str, str], *, streams: bool = False) -> None:
        context, tenant = self._context, self._tenant
        context.passages[self.ticket] = self
        try:
            body, max_wait_s = Body(api, data, streams=streams, is_limited=context.limits_tokens), None
            if MAX_WAIT_HEADER in headers:
                max_wait_s = max_wait_s_in(headers[MAX_WAIT_HEADER])
            self._check(body)
            self._isolated = isolate(context.isolation, tenant, api, body.model, body.fields, data)
            context.hold(tenant.name, body.size)
        except ProblemError as error:
            self.refuse(error.problem)
            return
        self._body, output_tokens = body, body.output_tokens
        self._passed_on = passed_on(headers)
        if tenant.max_output and api != "embeddings":
            output_tokens = min(output_tokens or tenant.max_output, tenant.max_output)
        ask = Ask(self.ticket, tenant.name, api, body.model, self._arrived_s, body.input_tokens, output_tokens)
        ask.choices, ask.max_wait_s = body.choices, max_wait_s
        ask.streams = body.stream
        ask.needs = body.needs
        ask.surcharges = body.surcharges
        if self._isolated:
            ask.holders = self._isolated.holders
        if context.wants_prefixes:
            ask.prefixes = body.prefixes(tenant.shared_cache or tenant.name)
        if tracing := context.setup.tracing:
            ask.trace = self._trace = trace_of(headers.get("traceparent", ""), tracing.sample)
        context.send(self._asked(ask))

    def obey(self, order: Grant | messages.Admit | messages.Refusal | messages.Abandon) -> None:
        if isinstance(order, Grant):
            if self._tries:
                self._adaptation = Adaptation()
            self._try(order)
        elif isinstance(order, messages.Refusal):
            problem = order.problem or self._problem
            assert problem is not None
            self.refuse(problem)
        elif (
            isinstance(order, messages.Abandon)
            and (attempt := self._attempt)
            and not self._has_begun
            and attempt.destination.backend.name == order.backend
            and not is_kept_alive(attempt, monotonic())
        ):
            attempt.fail(Failure.TIMEOUT, order.reason)

    def on_output(self, data: bytes) -> None:
        if self._meter and self._meter.is_due():
            self._context.send(Metered(self.ticket, self._meter.count()))
        if self._has_begun:
            if self._sink.write(data) and self._attempt and self._attempt.connection and not self._behind_since_s:
                self._behind_since_s = monotonic()
                self._attempt.connection.transport.pause_reading()
            return
        self._has_begun = True
        if self._isolated:
            self._isolated.note_served(monotonic())
        self._sink.begin(self._headers(), data, last=False)
        self._let_go_of_the_body()
        if self._grant and self._grant.watched:
            self._context.send(Began(self.ticket))
            self._owes_pace = self._body is not None and self._tenant.limits_for(self._body.model).has_pace

    def on_caught_up(self) -> None:
        if self._behind_since_s and self._attempt and self._attempt.connection:
            self._attempt.heard_s = now_s = monotonic()
            self._behind_for_s, self._behind_since_s = self._behind_for_s + now_s - self._behind_since_s, 0.0
            self._attempt.connection.transport.resume_reading()

    def on_complete(self, data: bytes, *, is_empty: bool) -> None:
        """The slot is freed first, or a client's very next request could meet its own limit."""
        assert self._attempt is not None and self._body is not None
        if budget_cap := self._budget_cap:
            if not reached_cap(self._attempt.relay.reply, data, budget_cap):
                self._applied.remove(_BUDGET_CAP)
            elif self._grant and self._grant.is_provisional and self._may_start_over(self._attempt):
                self._recap(self._record_of_try(None))
                return
        if self._isolated and not self._has_begun:
            self._isolated.note_served(monotonic())
        streams, headers = self._attempt.relay.streams, {} if self._has_begun else self._headers()
        self._finish(200, Failure.EMPTY if is_empty else None, "the reply held no output" * is_empty)
        if self._has_begun:
            self._sink.end(data, None)
        elif streams:
            self._sink.begin(headers, data, last=True)
        else:
            self._sink.answer(200, headers, data)

    def on_fault(self, fault: Fault, unsent: bytes) -> None:
        assert self._attempt is not None and self._body is not None
        if self._grant and self._may_adapt_again(fault, self._attempt):
            self._tries -= 1
            self._try(self._grant)
            return
        problem = problem_of(fault, self._attempt, self._body.api, discreet=self._context.setup.needs_keys)
        if self._isolated and self._grant and not self._has_begun:
            is_listed = self._grant.backend in self._context.destinations  # a reload may have removed it
            if is_listed and self._isolated.retries_without_salt(self._attempt.status, self._attempt.refusal):
                self._tries -= 1
                self._try(self._grant)
                return
            problem = self._isolated.explain(problem)
        self._fault = fault
        if self._has_begun or fault.kind in (Failure.TOO_LARGE, Failure.GENERATOR):
            self.refuse(problem, unsent)
        elif fault.cause is not Cause.CLIENT:
            self._go_elsewhere(fault, problem)
        elif self._budget_cap and may_refuse_cap(fault.message, self._budget_cap):
            self._recap(None)
        elif self._grant and self._grant.is_overflow:
            fault.cause = Cause.UNSUPPORTED
            self._go_elsewhere(fault, problem)
        else:
            self.refuse(problem)

    def _may_adapt_again(self, fault: Fault, attempt: Attempt) -> bool:
        """Says whether the backend refused only a setting that the request can do without."""
        if self._has_begun or fault.status not in (400, 422) or fault.cause not in (Cause.CLIENT, Cause.UNSUPPORTED):
            return False
        is_listed = attempt.destination.backend.name in self._context.destinations  # a reload may have removed it
        return is_listed and self._adaptation.learn_from(attempt.refusal)

    def on_left(self) -> None:
        attempt, tenant, waited_s = self._attempt, self._tenant, monotonic() - self._arrived_s
        if self.ticket not in self._context.passages:
            return
        if attempt and attempt.relay.reply.finish_reason and self._body and self._body.choices == 1 and self._has_begun:
            if attempt.relay.reply.usage.output is None:  # the counts are about to come, and the bill needs them
                self._sink = NOWHERE
                self.on_caught_up()
            else:
                self._finish(200, None, None)
            return
        awaits_first = not self._has_begun and self._body is not None and self._body.stream
        self._finish(200 if self._has_begun else None, *given_up(tenant, waited_s, awaits_first))

    def check_deadlines(self, now_s: float) -> None:
        bounds, attempt = self._context.setup.bounds, self._attempt
        if now_s - self._arrived_s > bounds.timeout_s:
            message = f"no complete reply within {bounds.timeout_s:g} s"
            is_hung = attempt and not self._has_begun and not is_kept_alive(attempt, monotonic())
            self._fault = Fault(Failure.TIMEOUT, message, Cause.BACKEND if is_hung else Cause.CLIENT)
            self.refuse(Problem(504, "timeout", f"There was {message}.", Failure.TIMEOUT))
        elif self._behind_since_s:
            if self._behind_for_s + now_s - self._behind_since_s > bounds.write_timeout_s:
                self._finish(200, Failure.CANCELLED, "the client read too slowly")
                self._sink.drop()
        elif body := self._body:
            is_quiet = body.stream and self._liveness.needs_keep_alive(attempt, now_s)
            if is_quiet and isinstance(self._sink, ClientSink):
                self._sink.keep_alive(self._headers())
            if attempt and self._owes_pace:
                self._report_pace(attempt.relay.reply.output_times)
            if attempt:
                self._check_silence(attempt, body, now_s)

    def _check_silence(self, attempt: Attempt, body: Body, now_s: float) -> None:
        """Ends a stream that stalled, and reports a try whose backend shows no sign of life."""
        stall_s = attempt.destination.pool.stall_s
        if self._has_begun:
            if now_s - attempt.heard_s > stall_s:
                attempt.fail(Failure.TIMEOUT, f"the stream stalled for {stall_s:g} s")
        elif self._grant and (silent_s := self._liveness.silence_to_report_s(attempt, body, self._grant.model, now_s)):
            self._context.send(Silent(self.ticket, silent_s))

    def _report_pace(self, times_ns: list[int]) -> None:
        """Tells the dispatcher once how fast a stream runs, which its end would tell far later."""
        if len(times_ns) > 1 and (span_s := (times_ns[-1] - times_ns[0]) / 1e9) >= _PACED_FOR_S:
            self._owes_pace = False
            self._context.send(Paced(self.ticket, span_s / (len(times_ns) - 1)))

    def refuse(self, problem: Problem, unsent: bytes = b"") -> None:
        if self.ticket not in self._context.passages:
            return
        fault, headers = self._fault, self._headers()
        message = fault.message if fault and fault.kind is problem.kind else quote(problem.message)
        self._finish(200 if self._has_begun else problem.status, problem.kind, message)
        if self._has_begun:
            self._sink.end(unsent, problem)
        else:
            self._sink.refuse(problem, headers)

    def _check(self, body: Body) -> None:
        if not self._tenant.may_use(body.model):
            raise ProblemError(no_such_model(body.model))

    def _asked(self, ask: Ask) -> Ask:
        return ask

    def _fitted(self, fields: Fields, pool: Pool, model: str) -> Fields:
        return fields

    def _reported(self, report: Finished) -> Finished:
        return report

    def _try(self, grant: Grant) -> None:
        context, body = self._context, self._body
        assert body is not None
        destination, fields = context.destinations[grant.backend], dict(body.fields)
        self._grant, self._tries, self._fault = grant, self._tries + 1, None
        self._applied = [Relief.SMALLER_MODEL.value] if grant.is_smaller else []
        salt = None
        if self._isolated:
            self._isolated.rewrite(fields, grant.backend)
            salt = self._isolated.salt_for(destination.pool, grant.backend, grant.model, monotonic())
        if self._tenant.max_output and body.api != "embeddings":
            cap(fields, body.api, self._tenant.max_output, destination.pool.length_field)
        if grant.output_cap and cap(fields, body.api, grant.output_cap, destination.pool.length_field):
            self._applied.append(_BUDGET_CAP)
            if body.needs.thinking_tokens:
                fit_thinking(fields, grant.output_cap)
        if grant.rungs:
            short_prompt = context.setup.models.get(body.model, Model()).short_prompt
            self._applied += degrade(fields, body.api, grant.rungs, short_prompt, destination.pool.length_field)
        if trace := self._trace:
            self._passed_on["traceparent"] = f"00-{trace.id}-{span_id(self.ticket, self._tries)}-0{trace.sampled:d}"
        try:
            fields = self._fitted(fields, destination.pool, grant.model)
            request = destination.request(
                body, fields, grant.model, self._passed_on, salt, self._adaptation, grant.output_cap
            )
        except InputError as error:
            fault = Fault(Failure.REJECTED, quote(str(error)), Cause.UNSUPPORTED)
            field = error.field if isinstance(error, UnsupportedError) else None
            self._go_elsewhere(fault, invalid(f"This request cannot be served: {fault.message}.", field).problem)
            return
        self._attempt = Attempt(self, destination, request, context.setup.bounds.max_reply)
        self._attempt.start(lambda: self._relay(destination, body, grant.model))
        self._meter = Meter(self._attempt.relay.reply, grant.meter_step) if grant.meter_step else None

    @property
    def _budget_cap(self) -> int | None:
        """Returns the budget's limit on this try's output, if that is below the request's own."""
        return self._grant.output_cap if self._grant and _BUDGET_CAP in self._applied else None

    def _may_start_over(self, attempt: Attempt) -> bool:
        """Says whether the client has had no output, and there is time for a reply twice as long as this one."""
        now_s = monotonic()
        ends_s = now_s + 2 * (now_s - attempt.started_s)
        return not self._has_begun and ends_s < self._arrived_s + self._context.setup.bounds.timeout_s

    def _record_of_try(self, fault: Fault | None) -> Record | None:
        """Returns what a try that is not the last has used, or None if it costs nothing."""
        if self._attempt is None or self._body is None:
            return None
        record = Record(index=0, start_s=0.0, e2e_ms=0.0, asked_input_tokens=self._body.input_tokens)
        note_use(record, self._attempt, self._arrived_s, fault)
        return None if record.input_tokens is None else record

    def _recap(self, record: Record | None) -> None:
        """Asks for another try, since the budget's limit on output was too low or too high."""
        self._attempt = None
        self._fault = None
        self._problem = _NO_SECOND_TRY
        self._context.send(Recap(self.ticket, record))

    def _relay(self, destination: Destination, body: Body, model: str) -> Relay:
        if destination.translates(body.api) or self._adaptation.rewrites_reply:
            writer = AdaptedWriter(
                self.ticket, model, self._adaptation, stream=body.stream, wants_usage=body.wants_usage
            )
            return Translated(destination.pool.dialect, writer)
        relay = Verbatim(body.api, hides_usage=not body.wants_usage)
        if self._isolated and (sealer := self._isolated.reply_sealer(destination.backend.name)):
            return SealingRelay(relay, sealer)
        return relay

    def _go_elsewhere(self, fault: Fault, problem: Problem) -> None:
        """A back end that failed says more than another's not having the model."""
        if self._problem in (None, _NO_SECOND_TRY) or fault.cause is not Cause.UNSUPPORTED:
            self._fault, self._problem = fault, problem
        record = self._record_of_try(fault)
        self._attempt, self._applied = None, []
        self._context.send(Failed(self.ticket, fault, record))

    def _headers(self) -> dict[str, str]:
        headers, attempt = {"x-request-id": self.ticket}, self._attempt
        if attempt is not None:
            held_ms, served_ms = (attempt.started_s - self._arrived_s) * 1000, (monotonic() - attempt.started_s) * 1000
            headers["server-timing"] = f"admission;dur={held_ms:.3f}, upstream;dur={served_ms:.3f}"
            headers["x-trilemma-pool"] = attempt.destination.pool.name
            headers[DEGRADED_HEADER] = ",".join(self._applied_so_far(attempt)) or "none"
            if self._adaptation.changed:
                headers[DROPPED_HEADER] = self._adaptation.header()
            if SIMULATED_HEADER in attempt.headers:
                headers[SIMULATED_HEADER] = "1"
        return headers

    def _applied_so_far(self, attempt: Attempt) -> list[str]:
        """Leaves out a budget's limit that a stream is unlikely to reach, since its head goes before that is known."""
        if self._applied and (self._budget_cap or 0) >= _UNLIKELY_OUTPUT and not attempt.relay.reply.finish_reason:
            return [name for name in self._applied if name != _BUDGET_CAP]
        return self._applied

    def _let_go_of_the_body(self) -> None:
        if body := self._body:
            self._context.release(self._tenant.name, body.size)
            body.fields, body.size = {}, 0

    def _finish(self, status: int | None, error: Failure | None, message: str | None) -> None:
        attempt, body, now_s = self._attempt, self._body, monotonic()
        del self._context.passages[self.ticket]
        self._let_go_of_the_body()
        e2e_ms = round((now_s - self._arrived_s) * 1000, 3)
        record = Record(index=0, start_s=0.0, e2e_ms=e2e_ms, status=status, error=error, error_message=message or None)
        record.request_id, record.tenant, record.retries = (
            self.ticket,
            self._tenant.name or None,
            max(0, self._tries - 1),
        )
        record.held_ms = round((attempt.started_s - self._arrived_s) * 1000, 3) if attempt else e2e_ms
        if body is None:
            record.phase = Phase.UNROUTED
        else:
            record.asked_input_tokens, record.asked_output_tokens = body.input_tokens, body.output_tokens or None
        if attempt is not None:
            attempt.cancel()
            self._attempt, record.degraded = None, ",".join(self._applied) or None
            note_use(record, attempt, self._arrived_s, self._fault)
            if self._meter and record.tokens_estimated and attempt.relay.reply.characters:
                record.output_tokens = self._meter.count()
        simulated = attempt is not None and SIMULATED_HEADER in attempt.headers
        report = Finished(self.ticket, record, self._arrived_s, self._fault if attempt else None, simulated)
        if attempt and body and body.stream:
            report.seen_tokens = max(1, attempt.relay.reply.estimated_output_tokens())
        self._context.send(self._reported(report))


def new_ticket() -> str:
    return f"{random.getrandbits(63) + 1:016x}"
