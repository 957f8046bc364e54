"""One request to an assistant, from its body to its record. It is the host that the pipeline runs in.

It ends when the client has its reply or is gone, and is concluded when its shared call and its scoring are over too.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from time import monotonic, monotonic_ns

from trilemma.gateway.dispatch.lateness import READ_TOO_LATE, is_read_too_late
from trilemma.gateway.dispatch.refusals import not_in_this_api
from trilemma.gateway.front import askers
from trilemma.gateway.front.assistants import Hosted
from trilemma.gateway.front.bodies import Body, model_in
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.endings import given_up
from trilemma.gateway.front.inner import InnerCall
from trilemma.gateway.front.liveness import KEEP_ALIVE_S
from trilemma.gateway.front.passage import Passage, new_ticket
from trilemma.gateway.front.request_headers import MAX_WAIT_HEADER, max_wait_s_in, trace_of
from trilemma.gateway.front.sinks import NOWHERE, ClientSink, Sink
from trilemma.gateway.isolation.requests import isolate
from trilemma.gateway.messages import Abandon, Admit, Concluded, Enter, Grant, Inner, Left, Refusal, Trace, span_id
from trilemma.gateway.problems import OUR_FAULT, STOPPING, Problem, ProblemError, no_such_model, overloaded
from trilemma.gateway.setup import Tenant
from trilemma.load.call import note_reply
from trilemma.pipeline.hosts import ANSWER, SCORING, CallError, Ending, ModelCall, Outlet, OverloadedError, StageError
from trilemma.pipeline.steps import open_span
from trilemma.pipeline.story import Span, Story
from trilemma.pipeline.turn import Turn
from trilemma.policy.ladder import Relief
from trilemma.records.record import Failure, Outcome, Record
from trilemma.text import quote
from trilemma.wire.documents import ReplyError
from trilemma.wire.openai import OpenAIReply
from trilemma.wire.refusals import DEGRADED_HEADER

OUTCOME_HEADER, BLOCKED_HEADER = "x-trilemma-outcome", "x-trilemma-blocked"
_BUSY = overloaded("assistant_overloaded", "The assistant's own models have too much work waiting.")
_MOST_TIMINGS = 24


def handler_for(
    context: Context, sink: Sink, tenant: Tenant, api: str, data: bytes, waited_s: float
) -> "Passage | Conversation":
    """Picks the handler of a request that waited `waited_s` to be read. What a passage would refuse goes to one."""
    model = model_in(data) if context.setup.assistants else None
    if model is not None and tenant.may_use(model) and (settings := context.setup.assistant_of(model, api)):
        return Conversation(context, sink, tenant, context.assistants.hosted[settings.name], waited_s)
    return Passage(context, sink, tenant, waited_s)


class Conversation:
    def __init__(self, context: Context, sink: Sink, tenant: Tenant, hosted: Hosted, waited_s: float) -> None:
        self._context, self._sink, self._tenant, self._hosted = context, sink, tenant, hosted
        self.ticket = new_ticket()
        self._arrived_s = monotonic() - waited_s
        self._quiet_since_s = self._arrived_s
        self._story = Story()
        self._reply = OpenAIReply()
        self._trace: Trace | None = None
        self._task: asyncio.Task[None] | None = None
        self._headers: dict[str, str] = {}
        self._passed_on: dict[str, str] = {}
        self._caught_up, self._size, self._behind_since_s, self._behind_for_s = asyncio.Event(), 0, 0.0, 0.0
        self._streams = self._has_begun = self._has_ended = self._wants_a_stream = False

    def start(self, api: str, data: bytes, headers: Mapping[str, str], *, streams: bool = False) -> None:
        context, tenant = self._context, self._tenant
        try:
            body = Body(api, data, streams=streams)
            if api != "chat":
                raise ProblemError(not_in_this_api(body.model, api))
            if MAX_WAIT_HEADER in headers:
                max_wait_s_in(headers[MAX_WAIT_HEADER])
            fields, asker = askers.read(body, tenant, context.setup, is_guarded=self._hosted.settings.guards)
            isolate(context.isolation, tenant, api, body.model, body.fields, data)  # refuses before any stage runs
            context.hold(tenant.name, body.size)
        except ProblemError as error:
            passage = Passage(context, self._sink, tenant)
            context.passages[passage.ticket] = passage
            passage.refuse(error.problem)
            return
        self._turn: Turn | None = Turn(self.ticket, asker, fields, self, monotonic, self._story)
        wishes = headers.get("cache-control", "").lower()
        self._turn.may_reuse, self._turn.may_store = "no-cache" not in wishes, "no-store" not in wishes
        self._choices = body.choices
        self._size, self._wants_a_stream, context.passages[self.ticket] = body.size, body.stream, self
        self._passed_on = {
            name: headers[name] for name in (MAX_WAIT_HEADER, "tracestate", "traceparent") if name in headers
        }
        if tracing := context.setup.tracing:
            self._trace = trace_of(headers.get("traceparent", ""), tracing.sample)
        models = self._hosted.settings.answering_models + [body.model] * (not self._hosted.settings.model)
        context.send(Enter(self.ticket, tenant.name, body.model, models, self._arrived_s, self._trace))

    def obey(self, order: Grant | Admit | Refusal | Abandon) -> None:
        if isinstance(order, Refusal):
            self.refuse(order.problem or OUR_FAULT)
        elif isinstance(order, Admit) and self._turn and not self._has_ended:
            self._turn.reliefs = frozenset(rung.relief for rung in order.rungs)
            self._task = asyncio.create_task(self._run(self._turn))
            self._task.add_done_callback(self._conclude)

    async def call(self, call: ModelCall, outlet: Outlet) -> Ending:
        """An answer's wait in the queue counts from the request's arrival."""
        if self._context.is_stopped:
            raise CallError("the gateway is stopping", STOPPING)
        waited_s = (monotonic() - self._arrived_s) * (call.purpose == ANSWER)
        inner, trace = Inner(self.ticket, call.purpose, waited_s, call.is_pinned), self._trace
        trace = trace and Trace(trace.id, span_id(self.ticket, open_span.get()), trace.sampled)
        return await InnerCall(self._context, self._tenant, call, inner, trace, outlet).run(self._passed_on)

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        self._headers, self._streams = dict(headers), streams
        steps = headers.get(DEGRADED_HEADER, "none").split(",")
        self._story.degraded += [own for own in steps if own not in ("none", *self._story.degraded)]
        if Relief.SMALLER_MODEL in steps and self._story.outcome is Outcome.LARGE:
            self._story.outcome = Outcome.SMALL

    async def write(self, events: bytes) -> None:
        self._note(events)
        if self._has_ended:
            return
        self._quiet_since_s = monotonic()
        if not self._has_begun:
            self._has_begun = True
            self._sink.begin(self._head(), events, last=False)
        elif self._sink.write(events):
            self._behind_since_s = monotonic()
            self._caught_up.clear()
            await self._caught_up.wait()
            self._behind_for_s, self._behind_since_s = self._behind_for_s + monotonic() - self._behind_since_s, 0.0

    def on_caught_up(self) -> None:
        self._caught_up.set()

    def on_left(self) -> None:
        if self.ticket not in self._context.passages or self._has_ended:
            return
        if self._has_begun and self._reply.finish_reason and self._choices == 1:  # the call is about to end by itself
            self._sink = NOWHERE
            self._caught_up.set()
            return
        awaited_first = self._wants_a_stream and not self._has_begun
        self._end(
            200 if self._has_begun else None, *given_up(self._tenant, monotonic() - self._arrived_s, awaited_first)
        )

    def check_deadlines(self, now_s: float) -> None:
        bounds = self._context.setup.bounds
        if self._has_ended:
            return
        if now_s - self._arrived_s > bounds.timeout_s:
            self.refuse(
                Problem(504, "timeout", f"There was no complete reply within {bounds.timeout_s:g} s.", Failure.TIMEOUT)
            )
        elif self._behind_since_s and self._behind_for_s + now_s - self._behind_since_s > bounds.write_timeout_s:
            self._end(200, Failure.CANCELLED, "the client read too slowly")
            self._sink.drop()
        elif self._wants_a_stream and not self._behind_since_s:
            self._keep_alive(now_s)

    def _keep_alive(self, now_s: float) -> None:
        """Writes to a client that has had nothing for a while. The outcome is not known yet, so it comes later."""
        if now_s - self._quiet_since_s >= KEEP_ALIVE_S and isinstance(self._sink, ClientSink):
            self._quiet_since_s = now_s
            self._sink.keep_alive({"x-request-id": self.ticket})

    def refuse(self, problem: Problem) -> None:
        if self._has_ended:
            for task in self._turn.background if self._turn and problem is STOPPING else ():
                task.cancel()
            return
        headers = {"x-request-id": self.ticket}
        self._end(200 if self._has_begun else problem.status, problem.kind, quote(problem.message))
        if self._has_begun:
            self._sink.end(b"", problem)
        else:
            self._sink.refuse(problem, headers)

    async def _run(self, turn: Turn) -> None:
        try:
            turn.waited_s = monotonic() - self._arrived_s
            if is_read_too_late(self._tenant, turn.waited_s):
                raise ProblemError(READ_TOO_LATE)
            name = self._hosted.settings.name  # a reload may have come while it was being admitted
            if (hosted := self._context.assistants.hosted.get(name)) is None:
                raise ProblemError(no_such_model(name))
            async with hosted.in_use() as assistant:
                self._story.spans.append(Span("transport", 0, self._arrived_s, monotonic()))
                rest = await assistant.answer(turn)
        except Exception as error:
            self.refuse(_problem_of(error))
            return
        if self._has_ended:
            return
        self._note(rest, is_last=True)
        headers, is_empty = self._head(), not self._reply.characters
        self._end(200, Failure.EMPTY if is_empty else None, "the reply held no output" * is_empty)
        if self._has_begun:
            self._sink.end(rest, None)
        elif self._streams:
            self._sink.begin(headers, rest, last=True)
        else:
            self._sink.answer(200, headers, rest)

    def _note(self, data: bytes, *, is_last: bool = False) -> None:
        """The times in its record are those at which the client was sent each event."""
        with contextlib.suppress(ReplyError):
            self._reply.feed(data, monotonic_ns())
            if is_last:
                self._reply.close(clean=True)

    def _head(self) -> dict[str, str]:
        story, now_s = self._story, monotonic()
        spans = [own for own in story.spans if not own.parent and own.name != SCORING][:_MOST_TIMINGS]
        timings = (f"{own.name};dur={((own.ended_s or now_s) - own.began_s) * 1000:.3f}" for own in spans)
        headers = {
            "x-request-id": self.ticket,
            "server-timing": ", ".join(timings),
            OUTCOME_HEADER: story.outcome.value,
        }
        headers[DEGRADED_HEADER] = ",".join(story.degraded) or "none"
        return self._headers | headers | ({BLOCKED_HEADER: story.blocked_by} if story.blocked_by else {})

    def _end(self, status: int | None, error: Failure | None, message: str) -> None:
        """Its place is freed before the last bytes go, or a client's very next request could meet its own limit."""
        self._has_ended, e2e_ms, timed = (
            True,
            round((monotonic() - self._arrived_s) * 1000, 3),
            Record(index=0, start_s=0.0, e2e_ms=0.0),
        )
        record = Record(index=0, start_s=0.0, e2e_ms=e2e_ms, status=status, error=error, error_message=message or None)
        note_reply(timed, self._reply, int(self._arrived_s * 1e9))
        record.ttft_ms, record.first_answer_ms, record.gaps_us = timed.ttft_ms, timed.first_answer_ms, timed.gaps_us
        record.finish_reason = self._reply.finish_reason and quote(self._reply.finish_reason)
        record.degraded = ",".join(self._story.degraded) or None
        self._context.send(Left(self.ticket, record))
        if self._task is None:
            self._conclude()
        elif self._task is not asyncio.current_task():
            self._task.cancel()

    def _conclude(self, _: object = None) -> None:
        if not self._has_ended:  # something of the user's cancelled its task
            self.refuse(OUR_FAULT)
        if self._turn and (waiting := next((own for own in self._turn.background if not own.done()), None)):
            waiting.add_done_callback(self._conclude)
            return
        del self._context.passages[self.ticket]
        self._context.release(self._tenant.name, self._size)
        self._turn = self._task = None
        self._context.send(Concluded(self.ticket, self._story))


def _problem_of(error: Exception) -> Problem:
    if isinstance(error, ProblemError | CallError) and isinstance(error.problem, Problem):
        return error.problem
    if isinstance(error, OverloadedError):
        return _BUSY
    if isinstance(error, StageError):
        message = f"The assistant's stage {error.stage} failed, and it does not answer without it."
        return Problem(503, "stage_failed", message, Failure.SERVER_ERROR, 1.0, param=error.stage)
    asyncio.get_running_loop().call_exception_handler({"message": "a request failed", "exception": error})
    return OUR_FAULT
