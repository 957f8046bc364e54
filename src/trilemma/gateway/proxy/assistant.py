"""A request to an assistant, and the calls to models that the assistant makes for it.

An `AssistantRequest` is the host that the assistant's pipeline runs in. It ends when the client has its reply or has
left, and is concluded when its shared call and its scoring are over too. Each call to a model is an `InnerCall`, which
passes admission, failover and metering as any request does.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from trilemma.assistant.prompts import add_cache_markers
from trilemma.assistant.request import (
    ANSWER_PURPOSE,
    MEDIA_PARTS,
    SCORING_PURPOSE,
    TEXT_PARTS,
    AssistantOverloadedError,
    CallResult,
    CallUsage,
    ModelCall,
    ModelCallError,
    PipelineRequest,
    Principal,
    ReplyWriter,
    RequestTrace,
    StageError,
    StageSpan,
    current_span,
)
from trilemma.assistant.settings import AssistantSettings
from trilemma.gateway.dispatch.rejections import READ_TOO_LATE, api_not_served, is_read_too_late
from trilemma.gateway.isolation import isolate_request
from trilemma.gateway.messages import (
    INTERNAL_ERROR,
    SHUTTING_DOWN,
    AdmissionDenied,
    AssistantAdmissionRequest,
    AssistantAdmitted,
    AssistantConcluded,
    InnerCallInfo,
    Problem,
    ProblemError,
    Released,
    TicketDecision,
    TraceContext,
    invalid_request,
    no_such_model,
    overloaded,
    span_id,
)
from trilemma.gateway.proxy.bodies import RequestBody, decode_raw
from trilemma.gateway.proxy.request import (
    EMPTY_REPLY,
    KEEP_ALIVE_S,
    MAX_WAIT_HEADER,
    SLOW_CLIENT,
    KeepAliveSink,
    NullSink,
    ProxyRequest,
    ResponseSink,
    classify_disconnect,
    new_ticket,
    parse_max_wait,
    read_trace_context,
)
from trilemma.gateway.proxy.state import WorkerState, report_bug
from trilemma.gateway.settings import ANY_GROUP
from trilemma.gateway.setup import GatewaySetup, Pool, Tenant, pool_capabilities
from trilemma.loadgen.worker import record_reply
from trilemma.policy.overload import DegradationStep
from trilemma.protocols.failures import DEGRADED_HEADER, JSON_ERRORS, ReplyError
from trilemma.protocols.openai import OpenAIReply
from trilemma.protocols.request import Fields
from trilemma.protocols.translation.requests import REASONING_ALLOWANCE_TOKENS, adapt_stage_call, always_reasons
from trilemma.records.record import AssistantOutcome, Failure, Record
from trilemma.text import quote

OUTCOME_HEADER = "x-trilemma-outcome"
BLOCKED_HEADER = "x-trilemma-blocked"
OPTIONS_FIELD = "trilemma"
MAX_MESSAGES = 10_000

_MAX_SERVER_TIMINGS = 24
_FORWARDED_HEADERS = (MAX_WAIT_HEADER, "tracestate", "traceparent")
_MODELS_BUSY = overloaded("assistant_overloaded", "The assistant's own models have too much work waiting.")


class AssistantRequest:
    """A request that an assistant answers. It had waited `read_delay_s` for the gateway to read it."""

    def __init__(
        self, state: WorkerState, sink: ResponseSink, tenant: Tenant, settings: AssistantSettings, read_delay_s: float
    ) -> None:
        self.ticket = new_ticket()
        self._state = state
        self._sink = sink
        self._tenant = tenant
        self._settings = settings
        self._arrived_s = state.clock() - read_delay_s
        self._body_size = 0
        self._choices = 1
        self._wants_stream = False
        self._forwarded_headers: dict[str, str] = {}
        self._trace_context: TraceContext | None = None
        # The run of the pipeline.
        self._pipeline_request: PipelineRequest | None = None
        self._task: asyncio.Task[None] | None = None
        self._trace = RequestTrace()
        # The reply to the client.
        self._reply = OpenAIReply()
        self._reply_headers: dict[str, str] = {}
        self._reply_streams = False
        self._has_output = False
        self._has_ended = False
        self._writable = asyncio.Event()
        self._behind_since_s = 0.0  # 0 while the client keeps up
        self._behind_total_s = 0.0
        self._quiet_since_s = self._arrived_s

    def start(self, api: str, data: bytes, headers: Mapping[str, str], *, streams: bool = False) -> None:
        """Checks the body, and asks the dispatcher to admit it. `streams` is the default if the body does not say."""
        state = self._state
        tenant = self._tenant
        try:
            body = RequestBody(api, data, streams=streams)
            if api != "chat":
                raise ProblemError(api_not_served(body.model, api))
            if MAX_WAIT_HEADER in headers:
                parse_max_wait(headers[MAX_WAIT_HEADER])
            fields, principal = _read_chat(body, tenant, state.setup, is_guarded=self._settings.guards)
            isolate_request(state.isolation, tenant, api, body.model, body.fields, data)  # before any stage runs
            state.reserve_bytes(tenant.name, body.size)
        except ProblemError as error:
            ProxyRequest(state, self._sink, tenant).fail_unstarted(error.problem)
            return
        self._pipeline_request = PipelineRequest(self.ticket, principal, fields, self, state.clock, self._trace)
        cache_control = headers.get("cache-control", "").lower()
        self._pipeline_request.may_reuse = "no-cache" not in cache_control
        self._pipeline_request.may_store = "no-store" not in cache_control
        self._choices = body.choices
        self._body_size = body.size
        self._wants_stream = body.stream
        self._forwarded_headers = {name: headers[name] for name in _FORWARDED_HEADERS if name in headers}
        if tracing := state.setup.tracing:
            self._trace_context = read_trace_context(headers.get("traceparent", ""), tracing.sample)
        models = list(self._settings.answering_models)
        if not self._settings.model:
            models.append(body.model)
        state.requests[self.ticket] = self
        state.send(
            AssistantAdmissionRequest(
                ticket=self.ticket,
                tenant=tenant.name,
                name=body.model,
                models=models,
                arrived_s=self._arrived_s,
                trace=self._trace_context,
            )
        )

    def on_decision(self, decision: TicketDecision) -> None:
        """Runs the pipeline, or ends the request, as the dispatcher has decided."""
        if isinstance(decision, AdmissionDenied):
            self.fail(decision.problem or INTERNAL_ERROR)
        elif isinstance(decision, AssistantAdmitted) and self._pipeline_request and not self._has_ended:
            self._pipeline_request.degradation_steps = frozenset(step.step for step in decision.rungs)
            self._task = asyncio.create_task(self._run(self._pipeline_request))
            self._task.add_done_callback(self._conclude)

    # What the pipeline calls

    async def call(self, call: ModelCall, outlet: ReplyWriter) -> CallResult:
        """Calls a model through the gateway. An answer's wait in the queue counts from the request's arrival."""
        if self._state.is_stopped:
            raise ModelCallError("the gateway is stopping", SHUTTING_DOWN)
        waited_s = self._state.clock() - self._arrived_s if call.purpose == ANSWER_PURPOSE else 0.0
        info = InnerCallInfo(self.ticket, call.purpose, waited_s, call.is_pinned)
        trace_context = None
        if parent := self._trace_context:
            trace_context = TraceContext(parent.id, span_id(self.ticket, current_span.get()), parent.sampled)
        inner_call = InnerCall(self._state, self._tenant, call, info, trace_context, outlet)
        return await inner_call.run(self._forwarded_headers)

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """Takes the headers of the answer, and notes the degradation steps that they name."""
        self._reply_headers = dict(headers)
        self._reply_streams = streams
        steps = headers.get(DEGRADED_HEADER, "none").split(",")
        self._trace.degraded += [step for step in steps if step not in ("none", *self._trace.degraded)]
        if DegradationStep.SMALLER_MODEL in steps and self._trace.outcome is AssistantOutcome.LARGE:
            self._trace.outcome = AssistantOutcome.SMALL

    async def write(self, events: bytes) -> None:
        """Writes events to the client, and waits while it is behind."""
        self._time_output(events)
        if self._has_ended:
            return
        clock = self._state.clock
        self._quiet_since_s = clock()
        if not self._has_output:
            self._has_output = True
            self._sink.start_stream(self._response_headers(), events, is_last=False)
        elif self._sink.write(events):
            self._behind_since_s = clock()
            self._writable.clear()
            await self._writable.wait()
            self._behind_total_s += clock() - self._behind_since_s
            self._behind_since_s = 0.0

    # What the client's connection and the worker report

    def on_writable(self) -> None:
        """Lets the pipeline write again, since the client has caught up."""
        self._writable.set()

    def on_disconnect(self) -> None:
        """Cancels the request, unless the client left with all of its output."""
        if self.ticket not in self._state.requests or self._has_ended:
            return
        if self._has_output and self._reply.finish_reason and self._choices == 1:  # the call is about to end by itself
            self._sink = NullSink()
            self._writable.set()
            return
        awaited_first_token = self._wants_stream and not self._has_output
        waited_s = self._state.clock() - self._arrived_s
        error, message = classify_disconnect(self._tenant, waited_s, awaited_first_token=awaited_first_token)
        self._end(200 if self._has_output else None, error, message)

    def check_deadlines(self, now_s: float) -> None:
        """Enforces the total and write timeouts, and sends keep-alives."""
        if self._has_ended:
            return
        limits = self._state.setup.connections
        if now_s - self._arrived_s > limits.timeout_s:
            message = f"There was no complete reply within {limits.timeout_s:g} s."
            self.fail(Problem(504, "timeout", message, Failure.TIMEOUT))
        elif self._behind_since_s:
            if self._behind_total_s + now_s - self._behind_since_s > limits.write_timeout_s:
                self._end(200, Failure.CANCELLED, SLOW_CLIENT)
                self._sink.abort()
        elif self._wants_stream and now_s - self._quiet_since_s >= KEEP_ALIVE_S:
            self._quiet_since_s = now_s
            if isinstance(self._sink, KeepAliveSink):
                self._sink.send_keep_alive({"x-request-id": self.ticket})  # the outcome is not known yet

    def fail(self, problem: Problem) -> None:
        """Ends the request with an error. If it has already ended, a shutdown cancels its background work."""
        if self._has_ended:
            if self._pipeline_request and problem is SHUTTING_DOWN:
                for task in self._pipeline_request.background:
                    task.cancel()
        elif self._has_output:
            self._end(200, problem.kind, quote(problem.message))
            self._sink.fail_stream(b"", problem)
        else:
            self._end(problem.status, problem.kind, quote(problem.message))
            self._sink.reject(problem, {"x-request-id": self.ticket})

    async def _run(self, request: PipelineRequest) -> None:
        """Runs the pipeline, and writes the rest of its reply."""
        clock = self._state.clock
        try:
            request.waited_s = clock() - self._arrived_s
            if is_read_too_late(self._tenant, request.waited_s):
                raise ProblemError(READ_TOO_LATE)
            loaded = self._state.assistants.by_name.get(self._settings.name)  # a reload may have come meanwhile
            if loaded is None:
                raise ProblemError(no_such_model(self._settings.name))
            async with loaded.use() as assistant:
                self._trace.spans.append(StageSpan("transport", 0, self._arrived_s, clock()))
                last_bytes = await assistant.answer(request)
        except Exception as error:
            self.fail(_describe_exception(error))
            return
        if self._has_ended:
            return
        self._time_output(last_bytes, is_last=True)
        headers = self._response_headers()
        if self._reply.characters:
            self._end(200, None, None)
        else:
            self._end(200, Failure.EMPTY, EMPTY_REPLY)
        if self._has_output:
            self._sink.end_stream(last_bytes)
        elif self._reply_streams:
            self._sink.start_stream(headers, last_bytes, is_last=True)
        else:
            self._sink.respond(200, headers, last_bytes)

    def _time_output(self, data: bytes, *, is_last: bool = False) -> None:
        """Decodes what the client is sent, so that the record has the times at which it was sent."""
        with contextlib.suppress(ReplyError):
            self._reply.feed(data, int(self._state.clock() * 1e9))
            if is_last:
                self._reply.close(clean=True)

    def _response_headers(self) -> dict[str, str]:
        trace = self._trace
        now_s = self._state.clock()
        stages = [span for span in trace.spans if not span.parent and span.name != SCORING_PURPOSE]
        timings = []
        for stage in stages[:_MAX_SERVER_TIMINGS]:
            duration_ms = ((stage.ended_s or now_s) - stage.began_s) * 1000
            timings.append(f"{stage.name};dur={duration_ms:.3f}")
        headers = self._reply_headers | {
            "x-request-id": self.ticket,
            "server-timing": ", ".join(timings),
            OUTCOME_HEADER: trace.outcome.value,
            DEGRADED_HEADER: ",".join(trace.degraded) or "none",
        }
        if trace.blocked_by:
            headers[BLOCKED_HEADER] = trace.blocked_by
        return headers

    def _end(self, status: int | None, error: Failure | None, message: str | None) -> None:
        """Releases the request before its last bytes go, or a client's very next request could exceed its own limit."""
        self._has_ended = True
        e2e_ms = round((self._state.clock() - self._arrived_s) * 1000, 3)
        timings = Record(index=0, start_s=0.0, e2e_ms=0.0)  # the token counts come from the calls, and not from here
        record_reply(timings, self._reply, int(self._arrived_s * 1e9))
        finish_reason = self._reply.finish_reason
        record = Record(
            index=0,
            start_s=0.0,
            e2e_ms=e2e_ms,
            status=status,
            error=error,
            error_message=message or None,
            ttft_ms=timings.ttft_ms,
            first_answer_ms=timings.first_answer_ms,
            gaps_us=timings.gaps_us,
            finish_reason=quote(finish_reason) if finish_reason else finish_reason,
            degraded=",".join(self._trace.degraded) or None,
        )
        self._state.send(Released(self.ticket, record))
        if self._task is None:
            self._conclude()
        elif self._task is not asyncio.current_task():
            self._task.cancel()

    def _conclude(self, _finished_task: object = None) -> None:
        """Closes the ticket, once the pipeline and each of its background tasks are done."""
        if not self._has_ended:  # a user's stage cancelled the task
            self.fail(INTERNAL_ERROR)
        if self._pipeline_request:
            for task in self._pipeline_request.background:
                if not task.done():
                    task.add_done_callback(self._conclude)
                    return
        del self._state.requests[self.ticket]
        self._state.release_bytes(self._tenant.name, self._body_size)
        self._pipeline_request = None
        self._task = None
        self._state.send(AssistantConcluded(self.ticket, self._trace))


def _describe_exception(error: Exception) -> Problem:
    """Returns the client's error for what the pipeline raised, and logs it if it is a bug."""
    if isinstance(error, ProblemError | ModelCallError) and isinstance(error.problem, Problem):
        return error.problem
    if isinstance(error, AssistantOverloadedError):
        return _MODELS_BUSY
    if isinstance(error, StageError):
        message = f"The assistant's stage {error.stage} failed, and it does not answer without it."
        return Problem(503, "stage_failed", message, Failure.SERVER_ERROR, retry_after_s=1.0, param=error.stage)
    report_bug(error)
    return INTERNAL_ERROR


class InnerCall(ProxyRequest):
    """An assistant's call to a model, whose reply goes to `outlet`."""

    def __init__(
        self,
        state: WorkerState,
        tenant: Tenant,
        call: ModelCall,
        info: InnerCallInfo,
        trace: TraceContext | None,
        outlet: ReplyWriter,
    ) -> None:
        self._result: asyncio.Future[bytes | Problem] = asyncio.get_running_loop().create_future()
        super().__init__(state, _InnerCallSink(outlet, self._result), tenant)
        self._call = call
        self._inner = info
        self._trace = trace

    async def run(self, headers: Mapping[str, str]) -> CallResult:
        """Makes the call, and returns the rest of its reply and its usage. Raises ModelCallError."""
        model = self._call.model
        self.start("chat", msgspec.json.encode(self._build_fields()), headers)
        try:
            result = await self._result
        finally:
            if self.ticket in self._state.requests:
                self._finish(200 if self._has_output else None, Failure.CANCELLED, "its answer was no longer wanted")
        if isinstance(result, Problem):
            raise ModelCallError(f"its call to {model[:80] or 'the model'} failed with {result.code}", result)
        record = self._record
        assert record is not None
        degradations = tuple(record.degraded.split(",")) if record.degraded else ()
        ttft_s = None if record.ttft_ms is None else record.ttft_ms / 1000
        return CallResult(result, CallUsage(model, record.input_tokens, record.output_tokens), degradations, ttft_s)

    def _build_fields(self) -> Fields:
        """Returns the call's body. Room for reasoning is added here, so that budgets and quotas count it."""
        call = self._call
        fields = dict(call.fields)
        if call.model:
            fields["model"] = call.model
        if call.purpose != ANSWER_PURPOSE and "max_tokens" in fields:
            pools = self._state.setup.find_pools(call.model)
            if any(always_reasons(pool_capabilities(pool, model)) for pool, model in pools):
                fields["max_tokens"] += REASONING_ALLOWANCE_TOKENS
        return fields

    def _fit_to_model(self, fields: Fields, pool: Pool, model: str) -> Fields:
        """Fits a stage's settings to the granted model, or marks an answer's prefixes for that model's cache."""
        capabilities = pool_capabilities(pool, model)
        if self._call.purpose != ANSWER_PURPOSE:
            return adapt_stage_call(fields, capabilities)
        if self._call.marks_prefixes and "messages" in capabilities.family.cache_marks:
            return fields | {"messages": add_cache_markers(decode_raw(fields["messages"]))}
        return fields


class _InnerCallSink:
    """Writes a stream's events to an outlet, and sets `result` to the last bytes or to the error."""

    def __init__(self, outlet: ReplyWriter, result: "asyncio.Future[bytes | Problem]") -> None:
        self._outlet = outlet
        self._result = result

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self._outlet.open(headers, streams=False)
        self._resolve(body)

    def reject(self, problem: Problem, headers: dict[str, str]) -> None:
        self._resolve(problem)

    def start_stream(self, headers: dict[str, str], data: bytes, *, is_last: bool) -> None:
        """Opens the outlet, and hands on the first events."""
        self._outlet.open(headers, streams=True)
        if is_last:
            self._resolve(data)
        else:
            self._outlet.write(data)

    def write(self, data: bytes) -> bool:
        self._outlet.write(data)
        return False

    def end_stream(self, data: bytes) -> None:
        self._resolve(data)

    def fail_stream(self, data: bytes, problem: Problem) -> None:
        """Hands on the events that came before the error."""
        if data:
            self._outlet.write(data)
        self._resolve(problem)

    def abort(self) -> None:
        raise AssertionError("an outlet is never behind")

    def _resolve(self, result: bytes | Problem) -> None:
        if not self._result.done():
            self._result.set_result(result)


# Checks of the request

_ROLES = frozenset(("system", "developer", "user", "assistant", "tool", "function"))
_CASE_CHECKED_FIELDS = ("role", "content", "text", "type")
_Name = Annotated[str, msgspec.Meta(max_length=256)]
_FilterValue = _Name | bool | int | float
_FilterValues = Annotated[list[_FilterValue], msgspec.Meta(max_length=1000)]


class _AssistantRequestOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The request's field `trilemma`: the groups that its user is in, and a filter on documents."""

    groups: Annotated[list[_Name], msgspec.Meta(max_length=1000)] | None = None
    filter: Annotated[dict[_Name, _FilterValue | _FilterValues], msgspec.Meta(max_length=32)] = {}


class _CheckedMessage(msgspec.Struct):
    """The fields of a chat message that the stages rely on."""

    role: str
    content: str | list[dict[str, Any]] | None = None


_CheckedMessages = Annotated[list[_CheckedMessage], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]


def _read_chat(body: RequestBody, tenant: Tenant, setup: GatewaySetup, *, is_guarded: bool) -> tuple[Fields, Principal]:
    """Returns the decoded request, and whose permissions it has. Raises ProblemError."""
    try:
        fields = {name: decode_raw(value) for name, value in body.fields.items()}
    except JSON_ERRORS:
        raise invalid_request("The request holds text that is not valid Unicode, or a number out of range.") from None
    options = _convert(fields.pop(OPTIONS_FIELD, None) or {}, _AssistantRequestOptions, OPTIONS_FIELD)
    _check_messages(fields["messages"], is_guarded=is_guarded)
    if "groups" in fields and tenant.groups:  # left unread, it would give this person the key's default groups
        message = f'Put groups inside the field {OPTIONS_FIELD}, as in {{"{OPTIONS_FIELD}": {{"groups": []}}}}.'
        raise invalid_request(message, "groups")
    allowed_groups = set(tenant.groups)
    groups = set(tenant.default_groups if options.groups is None else options.groups)
    if setup.needs_keys and ANY_GROUP not in allowed_groups and not groups <= allowed_groups:
        message = f"This key is not in the group {min(groups - allowed_groups)!r}."
        raise ProblemError(Problem(403, "group_refused", message, Failure.AUTH, param=OPTIONS_FIELD))
    document_filter = {}
    for name, value in options.filter.items():
        values = value if isinstance(value, list) else [value]
        document_filter[name] = tuple(sorted(map(_format_filter_value, values)))
    lowest_priority = min(other.priority for other in setup.tenants.values()) if tenant.priority else 0
    return fields, Principal(tenant.name, frozenset(groups), document_filter, tenant.priority > lowest_priority)


def _check_messages(messages: Any, *, is_guarded: bool) -> None:
    """Rejects a role or a field in another spelling, which would pass the guardrail unread. Some servers take any."""
    checked = _convert(messages, _CheckedMessages, "messages")
    if any(message.role not in _ROLES for message in checked):
        raise invalid_request(f"A message's role must be one of {', '.join(sorted(_ROLES))}.", "messages")
    parts = []
    for message in checked:
        if isinstance(message.content, list):
            parts += message.content
    for fields in (*messages, *parts):
        if any(name != name.casefold() and name.casefold() in _CASE_CHECKED_FIELDS for name in fields):
            raise invalid_request("Write the fields of a message in lower case.", "messages")
    for part in parts:
        if not all(isinstance(part.get(name, ""), str) for name in ("type", "text", "refusal")):
            raise invalid_request("A part's type and text must be texts.", "messages")
    known_types = (*TEXT_PARTS, *MEDIA_PARTS)
    if is_guarded and any(part.get("type") not in known_types for part in parts):
        message = f"This assistant checks what it is sent, and reads parts of type {', '.join(known_types)}."
        raise invalid_request(message, "messages")


def _convert(value: Any, expected_type: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise invalid_request(f"{field} is not valid: {str(error)[:200]}.", field) from None


def _format_filter_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
