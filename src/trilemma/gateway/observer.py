"""Takes each finished request to the recorder, the metrics and the spans, a few at a time and after its reply.

A request to an assistant is completed here from its stages and its calls, and is written with those calls after it.
A request's spans are itself, its waits for admission and its attempts. No text of a prompt or a reply is in them.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, NamedTuple

from trilemma.assistant.request import ANSWER_PURPOSE, SCORING_PURPOSE, RequestTrace
from trilemma.gateway.dispatch.dispatcher import AssistantAdmission
from trilemma.gateway.dispatch.tickets import PastAttempt, Ticket
from trilemma.gateway.messages import RequestFinished, span_id
from trilemma.gateway.metrics import GatewayMetrics
from trilemma.gateway.recorder import Recorder
from trilemma.gateway.settings import TracingSettings
from trilemma.gateway.setup import GatewaySetup
from trilemma.net.sockets import Clock
from trilemma.records.manifest import RouteEntry
from trilemma.records.record import AssistantOutcome, Failure, Phase, Record, merge_billings
from trilemma.traces.formats import encode_otlp_json
from trilemma.traces.spans import (
    BILLING_ATTR,
    CACHE_WRITE_TOKENS_ATTR,
    CACHED_TOKENS_ATTR,
    COST_ATTR,
    INPUT_TOKENS_ATTR,
    MODEL_ATTR,
    OPERATION_ATTR,
    OUTPUT_TOKENS_ATTR,
    REASONING_TOKENS_ATTR,
    TTFT_ATTR,
    OtlpSpanKind,
    Span,
    billing_attribute,
)

MAX_UNLISTED_MODELS = 64
OTHER_MODELS = "(other)"
_BATCH_SIZE = 32
_STAGE_LOG_INTERVAL_S = 30.0


class FinishedRequest(NamedTuple):
    """A proxied request that has ended. It has no `ticket` if it was rejected before admission."""

    message: RequestFinished
    ticket: Ticket | None

    @property
    def record(self) -> Record:
        return self.message.record

    @property
    def purpose(self) -> str:
        """Why an assistant made this call. It is empty for a client's own request."""
        return self.message.inner_call.purpose if self.message.inner_call else ""


class Observer:
    """Receives the dispatcher's finished requests."""

    def __init__(self, setup: GatewaySetup, log: Callable[[str], None], clock: Clock) -> None:
        self.recorder = Recorder(setup, log, time.time())
        self.metrics = GatewayMetrics(log)
        self._log = log
        self._clock = clock
        self._exporter = SpanExporter(setup.tracing) if setup.tracing and setup.tracing.url else None
        self._unprocessed: list[tuple[RequestFinished, Ticket | None]] = []
        self._inner_calls: dict[str, list[FinishedRequest]] = {}  # by the ticket of their request to an assistant
        self._unlisted_models: set[str] = set()
        self._stage_logged_s: dict[tuple[str, str], float] = {}
        self.configure(setup)

    def configure(self, setup: GatewaySetup) -> None:
        """Takes new settings."""
        self.recorder.configure(setup)
        self.recorder.replicas.note(setup.pools, time.time())
        self._tracing = setup.tracing
        self._listed_models = set(setup.model_names)
        self._routes: dict[str, RouteEntry] = {}

    def on_finished(self, message: RequestFinished, ticket: Ticket | None) -> None:
        """Keeps a finished request for later, so that its last bytes go out first."""
        if message.inner_call:
            self._inner_calls.setdefault(message.inner_call.parent, []).append(FinishedRequest(message, ticket))
            return
        self._unprocessed.append((message, ticket))
        if len(self._unprocessed) == _BATCH_SIZE:
            asyncio.get_running_loop().call_soon(self.process_finished)

    def process_finished(self) -> None:
        """Counts, traces and records the requests that have finished since the last call."""
        unprocessed = self._unprocessed
        self._unprocessed = []
        to_unix_s = time.time() - self._clock()
        for message, ticket in unprocessed:
            record = message.record
            arrived_unix = message.arrived_s + to_unix_s
            record.client_fault = _is_client_fault(message, ticket)
            route = None
            spans = b""
            if ticket is not None:
                route = self._assign_route(record, ticket, arrived_unix)
                if self._tracing and ticket.request.trace and ticket.request.trace.sampled:
                    spans = self._export(_build_request_spans(ticket, record, to_unix_s, self._tracing.service))
            self.metrics.add(record, route.pool if route else "")
            self.recorder.add(record, arrived_unix, route, spans, simulated=message.simulated)

    def on_assistant_concluded(self, admission: AssistantAdmission) -> None:
        """Counts, traces and records a request to an assistant, and then each of its calls."""
        request = admission.request
        calls = self._inner_calls.pop(request.ticket, [])
        to_unix_s = time.time() - self._clock()
        arrived_unix = request.arrived_s + to_unix_s
        record = _complete_assistant_record(admission, calls)
        if record.error is Failure.REJECTED:  # the assistant's other calls are of its own making
            record.client_fault = any(call.purpose == ANSWER_PURPOSE and _is_client_fault(*call) for call in calls)
        routes = [self._assign_route(call.record, call.ticket, arrived_unix) if call.ticket else None for call in calls]
        self._assign_segment(record, request.name)
        spans = b""
        if self._tracing and request.trace and request.trace.sampled:
            spans = self._export(_build_assistant_spans(admission, calls, to_unix_s, self._tracing.service))
        pools = [
            route.pool for route, call in zip(routes, calls, strict=True) if route and call.purpose == ANSWER_PURPOSE
        ]
        self.metrics.add(record, pools[-1] if pools else "")
        self.metrics.add_stages(record, admission.trace)
        self._log_stage_failures(request.name if request.name in self._listed_models else OTHER_MODELS, admission.trace)
        simulated = any(call.message.simulated for call in calls)
        self.recorder.add(record, arrived_unix, None, spans, simulated=simulated)
        for call, route in zip(calls, routes, strict=True):
            call.record.phase = Phase.INNER
            call.record.segment = record.segment
            call.record.request_id = request.ticket
            self.metrics.add_call(call.record, route.pool if route else "")
            called_unix = call.message.arrived_s + to_unix_s
            self.recorder.add(
                call.record, called_unix, route, b"", simulated=simulated, request_arrived_unix=arrived_unix
            )

    def close(self) -> None:
        """Writes the last records, and sends the last spans."""
        self.recorder.close(time.time())
        if self._exporter:
            self._exporter.close()

    def _export(self, spans: list[Span]) -> bytes:
        """Sends spans to the collector, if there is one, and returns what the run folder keeps of them."""
        if self._exporter:
            self._exporter.send(spans)
        return encode_otlp_json(spans) if self._tracing and self._tracing.record else b""

    def _assign_segment(self, record: Record, model: str) -> bool:
        """Files a record under its model, and returns whether that has a name of its own.

        Clients can make up any number of models, so only so many of those that were served get one.
        """
        if model not in self._listed_models:
            if record.error is Failure.NOT_FOUND:  # the client named one that nobody has
                record.phase = Phase.UNROUTED
                return False
            if record.error is None and len(self._unlisted_models) < MAX_UNLISTED_MODELS and model.isprintable():
                self._unlisted_models.add(model)
        is_named = model in self._listed_models or model in self._unlisted_models
        record.segment = (model or "(default)") if is_named else OTHER_MODELS
        return is_named

    def _assign_route(self, record: Record, ticket: Ticket, at_unix: float) -> RouteEntry | None:
        """Files a record under its model and its last attempt's route, which is one model on one backend."""
        is_named = self._assign_segment(record, ticket.request.model)
        if record.segment is None or not ticket.past_attempts:
            return None
        backend = ticket.past_attempts[-1].backend
        target = ticket.past_attempts[-1].target
        backend_model = target.model if is_named and ticket.request.model else record.segment
        generates = ticket.request.api != "embeddings"
        name = f"{backend.name} {backend_model}" if generates else f"{backend.name} {backend_model} embeddings"
        record.route = name
        if name not in self._routes:
            prices = target.pool.get_prices(target.model, at_unix)
            self._routes[name] = RouteEntry(
                pool=target.pool.name,
                backend=backend.name,
                model=backend_model,
                url=str(backend.config.url),
                prices=prices.entry if prices else None,
                generates=generates,
            )
        return self._routes[name]

    def _log_stage_failures(self, assistant: str, trace: RequestTrace) -> None:
        """Logs each stage's failure at most twice a minute. The metrics count them all."""
        for span in trace.spans:
            if not span.failure or span.name in ("plugins", "synthesis"):
                continue
            now_s = self._clock()
            logged_s = self._stage_logged_s.get((assistant, span.name))
            if logged_s is None or now_s - logged_s >= _STAGE_LOG_INTERVAL_S:
                self._stage_logged_s[assistant, span.name] = now_s
                self._log(f"The stage {span.name} of {assistant} failed: {span.failure}.")


def _is_client_fault(message: RequestFinished, ticket: Ticket | None) -> bool:
    """Returns whether a request was rejected as invalid, and would have been by a healthy service too."""
    record = message.record
    if record.error is not Failure.REJECTED or ticket is None:
        return False
    if message.failure is not None:  # a backend found it invalid
        return True
    if record.status == HTTPStatus.FORBIDDEN:  # its model has no price, which only the operator can fix
        return False
    could_have_gone_elsewhere = bool(ticket.past_attempts and ticket.chain.untried_backends())
    return not could_have_gone_elsewhere


# The record of a request to an assistant

_REUSED_OUTCOMES = (AssistantOutcome.CACHED, AssistantOutcome.SIMILAR, AssistantOutcome.SHARED)
_REPLAYED_OUTCOMES = (AssistantOutcome.CACHED, AssistantOutcome.SIMILAR, AssistantOutcome.BLOCKED)
_TOKEN_FIELDS = [name for name in Record.__struct_fields__ if name.endswith("_tokens") or name == "tokens_estimated"]


def _complete_assistant_record(admission: AssistantAdmission, calls: list[FinishedRequest]) -> Record:
    """Returns the request's record, with the tokens of its answer and the cost of all its calls."""
    record = admission.record
    assert record is not None
    trace = admission.trace
    request = admission.request
    record.request_id = request.ticket
    record.tenant = request.tenant or None
    record.outcome = trace.outcome if record.error in (None, Failure.EMPTY) else AssistantOutcome.UNANSWERED
    record.sampled = trace.is_sampled
    record.score = trace.score
    record.missed = trace.missed
    _set_costs(record, calls)
    _set_tokens(record, trace, calls)
    if trace.outcome in _REPLAYED_OUTCOMES:  # nothing was being generated, so it has no pace
        record.gaps_us = []
    ended_s = request.arrived_s + record.e2e_ms / 1000
    record.stages = {
        span.name: (_to_ms(span.began_s - request.arrived_s), _to_ms((span.ended_s or ended_s) - span.began_s))
        for span in trace.spans
    }
    record.effects = {name: _measure_effect(name, admission, calls) for name in trace.effects} or None
    return record


def _set_costs(record: Record, calls: list[FinishedRequest]) -> None:
    records = [call.record for call in calls]
    record.cost_usd = _sum_cost_usd(calls)
    record.billing = merge_billings([call.billing for call in records if call.billing])
    record.unpriced = tuple(dict.fromkeys(name for call in records for name in call.unpriced or ())) or None
    record.replica_usd = round(sum(call.replica_usd or 0.0 for call in records), 12) or None


def _set_tokens(record: Record, trace: RequestTrace, calls: list[FinishedRequest]) -> None:
    """Takes the token counts from the last answer, or from the answer that was reused."""
    answers = [call.record for call in calls if call.purpose == ANSWER_PURPOSE]
    if answers:
        for name in _TOKEN_FIELDS:
            setattr(record, name, getattr(answers[-1], name))
        record.held_ms = min(answers[-1].held_ms, record.e2e_ms)
        record.retries = sum(answer.retries for answer in answers)
    elif trace.outcome in _REUSED_OUTCOMES and trace.usage:
        record.input_tokens = trace.usage.input
        record.cached_tokens = trace.usage.input
        record.output_tokens = trace.usage.output
    elif not record.error:
        record.input_tokens = 0
        record.output_tokens = 0
    if record.cost_usd is None:  # without tokens, an unknown cost would read as none
        record.input_tokens = record.input_tokens or sum(call.record.input_tokens or 0 for call in calls)


def _measure_effect(
    technique: str, admission: AssistantAdmission, calls: list[FinishedRequest]
) -> tuple[float | None, ...]:
    """Returns the milliseconds that a technique added and saved, and then the dollars. What is unknown is None."""
    effect = admission.trace.effects[technique]
    saved_usd = admission.avoided_usd.get(technique, 0.0)
    added_calls: list[FinishedRequest] = []
    if technique == "routing":
        answers = [call for call in calls if call.purpose == ANSWER_PURPOSE]
        added_calls = answers[:-1] + [call for call in calls if call.purpose in ("routing", "escalation")]
        spent_usd = _sum_cost_usd(answers[-1:]) if effect.usage_without_stage else 0.0
        saved_usd = None if saved_usd is None or spent_usd is None else saved_usd - spent_usd
    return (
        round(effect.added_ms, 3),
        None if effect.saved_ms is None else round(effect.saved_ms, 3),
        _sum_cost_usd(added_calls),
        None if saved_usd is None else round(saved_usd, 12),
    )


def _sum_cost_usd(calls: Iterable[FinishedRequest]) -> float | None:
    """Returns what the calls cost, or None if any of them used tokens that have no price."""
    records = [call.record for call in calls]
    if any(record.cost_usd is None and record.input_tokens for record in records):
        return None
    return round(sum(record.cost_usd or 0.0 for record in records), 12)


def _to_ms(seconds: float) -> float:
    return round(max(0.0, seconds) * 1000, 3)


# Spans

_OPERATIONS = {"completions": "text_completion", "embeddings": "embeddings"}
_PROVIDERS = {"anthropic": "anthropic", "gemini": "gcp.gemini", "vertex": "gcp.vertex_ai", "bedrock": "aws.bedrock"}
_FIRST_ADMISSION_SPAN = 1000  # attempts have the numbers from 1
_EXPORT_TIMEOUT_S = 3


def _build_request_spans(ticket: Ticket, record: Record, to_unix_s: float, service: str) -> list[Span]:
    """Returns the span of a proxied request, and then those of its waits for admission and its attempts."""
    request = ticket.request
    trace = request.trace
    assert trace is not None
    ended_s = request.arrived_s + record.e2e_ms / 1000
    operation = _OPERATIONS.get(request.api, "chat")

    def build_span(
        name: str, number: int, start_s: float, end_s: float, kind: OtlpSpanKind, error: Failure | None
    ) -> Span:
        start_ns = _to_span_ns(min(start_s, ended_s) + to_unix_s)
        end_ns = _to_span_ns(min(end_s, ended_s) + to_unix_s)
        span = Span(trace.id, span_id(request.ticket, number), request.ticket, name, start_ns, end_ns, service, kind)
        _set_error(span, error)
        return span

    root = build_span(f"gateway {request.api}", 0, request.arrived_s, ended_s, OtlpSpanKind.SERVER, record.error)
    root.parent = trace.parent
    _add_attributes(root, _describe_request(record))
    spans = [root]
    waiting_since_s = request.arrived_s
    for number, attempt in enumerate(ticket.past_attempts, 1):
        wait_number = _FIRST_ADMISSION_SPAN + number
        spans.append(
            build_span("admission", wait_number, waiting_since_s, attempt.started_s, OtlpSpanKind.INTERNAL, None)
        )
        name = f"{operation} {attempt.target.model}"
        spans.append(build_span(name, number, attempt.started_s, attempt.ended_s, OtlpSpanKind.CLIENT, attempt.error))
        _add_attributes(spans[-1], _describe_attempt(attempt, operation))
        waiting_since_s = attempt.ended_s
    if ticket.past_attempts:
        _add_attributes(
            spans[-1], _describe_reply(record, (ticket.past_attempts[-1].started_s - request.arrived_s) * 1000)
        )
    else:
        spans.append(
            build_span(
                "admission", _FIRST_ADMISSION_SPAN, waiting_since_s, ended_s, OtlpSpanKind.INTERNAL, record.error
            )
        )
    return spans


def _build_assistant_spans(
    admission: AssistantAdmission, calls: list[FinishedRequest], to_unix_s: float, service: str
) -> list[Span]:
    """Returns the spans of a request to an assistant, of its stages, and inside those of their calls to models."""
    request = admission.request
    record = admission.record
    trace = request.trace
    assert trace is not None and record is not None
    ended_s = request.arrived_s + record.e2e_ms / 1000

    def build_span(name: str, number: int, parent: str, start_s: float, end_s: float) -> Span:
        start_ns = _to_span_ns(start_s + to_unix_s)
        end_ns = _to_span_ns(max(start_s, end_s) + to_unix_s)
        return Span(trace.id, span_id(request.ticket, number), parent, name, start_ns, end_ns, service)

    root = build_span(f"assistant {record.segment}", 0, trace.parent, request.arrived_s, ended_s)
    root.kind = OtlpSpanKind.SERVER
    _set_error(root, record.error)
    ttft_s = None if record.ttft_ms is None else round(record.ttft_ms / 1000, 6)
    _add_attributes(root, {"trilemma.outcome": str(record.outcome), **_describe_request(record)})
    _add_attributes(root, {OPERATION_ATTR: "invoke_agent", TTFT_ATTR: ttft_s})
    spans = [root]
    for number, stage in enumerate(admission.trace.spans, 1):
        if stage.name == SCORING_PURPOSE and not any(call.purpose == SCORING_PURPOSE for call in calls):
            continue  # it comes after the request, so it is of interest only for its cost
        parent = span_id(request.ticket, stage.parent)
        span = build_span(stage.name, number, parent, stage.began_s, stage.ended_s or ended_s)
        span.failed = stage.failure is not None
        span.attributes = {"trilemma.cancelled": True} if stage.was_cancelled else None
        spans.append(span)
    for call in calls:
        if call.ticket and call.ticket.request.trace:
            for span in _build_request_spans(call.ticket, call.record, to_unix_s, service)[1:]:
                span.parent = call.ticket.request.trace.parent
                spans.append(span)
    return spans


def _to_span_ns(unix_s: float) -> int:
    """Returns nanoseconds, rounded to the microsecond."""
    return round(unix_s * 1e6) * 1000


def _set_error(span: Span, error: Failure | None) -> None:
    span.failed = error not in (None, Failure.CANCELLED)
    span.attributes = {"error.type": error.value if error else None}


def _add_attributes(span: Span, attributes: dict[str, Any]) -> None:
    span.attributes = (span.attributes or {}) | attributes


def _describe_request(record: Record) -> dict[str, Any]:
    return {
        "trilemma.tenant": record.tenant,
        "trilemma.model": record.segment,
        "trilemma.degraded": record.degraded,
        "http.response.status_code": record.status,
    }


def _describe_attempt(attempt: PastAttempt, operation: str) -> dict[str, Any]:
    url = attempt.backend.config.url
    pool = attempt.backend.pool.config
    return {
        OPERATION_ATTR: operation,
        MODEL_ATTR: attempt.target.model,
        "gen_ai.provider.name": _PROVIDERS.get(pool.dialect),
        "server.address": url.host,
        "server.port": url.port,
        "trilemma.pool": pool.name,
    }


def _describe_reply(record: Record, attempt_start_ms: float) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        INPUT_TOKENS_ATTR: record.input_tokens,
        OUTPUT_TOKENS_ATTR: record.output_tokens,
        COST_ATTR: None if record.unpriced else record.cost_usd,
        BILLING_ATTR: billing_attribute(record),
        CACHED_TOKENS_ATTR: record.cached_tokens,
        CACHE_WRITE_TOKENS_ATTR: record.cache_write_tokens,
        REASONING_TOKENS_ATTR: record.reasoning_tokens,
    }
    if record.ttft_ms is not None:
        attributes[TTFT_ATTR] = round(max(0.0, record.ttft_ms - attempt_start_ms) / 1000, 6)
    return attributes


class SpanExporter:
    """Sends spans to a collector, on a thread and from a bounded queue. A collector that is down costs only spans."""

    def __init__(self, tracing: TracingSettings) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = OTLPSpanExporter(tracing.url, headers=tracing.headers, timeout=_EXPORT_TIMEOUT_S)
        self._processor = BatchSpanProcessor(exporter, max_queue_size=8192, schedule_delay_millis=1000)
        self._resource = Resource({"service.name": tracing.service})

    def send(self, spans: list[Span]) -> None:
        """Queues spans to be sent."""
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def build_context(trace: str, name: str) -> SpanContext:
            return SpanContext(int(trace, 16), int(name, 16), False, TraceFlags(TraceFlags.SAMPLED))

        for span in spans:
            self._processor.on_end(
                ReadableSpan(
                    span.name,
                    build_context(span.trace, span.id),
                    build_context(span.trace, span.parent) if span.parent else None,
                    self._resource,
                    {name: value for name, value in (span.attributes or {}).items() if value is not None},
                    kind=SpanKind[OtlpSpanKind(span.kind).name],
                    status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
                    start_time=span.start_ns,
                    end_time=span.end_ns,
                    instrumentation_scope=InstrumentationScope("trilemma"),
                )
            )

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]
