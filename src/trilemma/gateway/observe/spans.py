"""Each request as OpenTelemetry spans: itself, its waits for admission, and its tries. No text is in them."""

from collections.abc import Iterator
from typing import Any

from trilemma.explain import attributes as named
from trilemma.explain.span import Kind, Span
from trilemma.explain.span_billing import BILLING, billing_attribute
from trilemma.gateway.dispatch.tickets import Ticket, Try
from trilemma.gateway.dispatch.visits import Visit
from trilemma.gateway.messages import span_id
from trilemma.gateway.observe.assisted import Call
from trilemma.gateway.setup import Tracing
from trilemma.pipeline.hosts import SCORING
from trilemma.records.record import Failure, Record

_OPERATIONS = {"completions": "text_completion", "embeddings": "embeddings"}
_PROVIDERS = {"anthropic": "anthropic", "gemini": "gcp.gemini", "vertex": "gcp.vertex_ai", "bedrock": "aws.bedrock"}
_WAITS_FROM, _EXPORT_S = 1000, 3


def spans_of(ticket: Ticket, record: Record, to_unix_s: float, service: str) -> list[Span]:
    ask, trace = ticket.ask, ticket.ask.trace
    assert trace is not None
    ended_s, operation = ask.arrived_s + record.e2e_ms / 1000, _OPERATIONS.get(ask.api, "chat")

    def span(name: str, number: int, began_s: float, until_s: float, kind: Kind, error: Failure | None) -> Span:
        began, until = (round((min(own, ended_s) + to_unix_s) * 1e6) * 1000 for own in (began_s, until_s))
        own = Span(trace.id, span_id(ask.ticket, number), ask.ticket, name, began, until, service, kind)
        own.failed, own.attributes = error not in (None, Failure.CANCELLED), {"error.type": error and error.value}
        return own

    root = span(f"gateway {ask.api}", 0, ask.arrived_s, ended_s, Kind.SERVER, record.error)
    spans, free_s, root.parent = [root], ask.arrived_s, trace.parent
    root.attributes = (root.attributes or {}) | _of_the_request(record)
    for number, own in enumerate(ticket.tries, 1):
        spans.append(span("admission", _WAITS_FROM + number, free_s, own.began_s, Kind.INTERNAL, None))
        spans.append(
            call := span(f"{operation} {own.stop.model}", number, own.began_s, own.ended_s, Kind.CLIENT, own.error)
        )
        call.attributes = (call.attributes or {}) | {named.OPERATION: operation} | dict(_of_a_try(own))
        if number == len(ticket.tries):
            call.attributes |= dict(_of_the_reply(record, (own.began_s - ask.arrived_s) * 1000))
        free_s = own.ended_s
    if not ticket.tries:
        spans.append(span("admission", _WAITS_FROM, free_s, ended_s, Kind.INTERNAL, record.error))
    return spans


def spans_of_a_visit(visit: Visit, calls: list[Call], to_unix_s: float, service: str) -> list[Span]:
    """A request to an assistant, its stages, and inside those their calls to models."""
    entry, record, trace = visit.entry, visit.record, visit.entry.trace
    assert trace is not None and record is not None
    ended_s = entry.arrived_s + record.e2e_ms / 1000

    def span(name: str, number: int, parent: str, began_s: float, until_s: float) -> Span:
        began, until = (round((own + to_unix_s) * 1e6) * 1000 for own in (began_s, max(began_s, until_s)))
        return Span(trace.id, span_id(entry.ticket, number), parent, name, began, until, service)

    spans = [root := span(f"assistant {record.segment}", 0, trace.parent, entry.arrived_s, ended_s)]
    root.kind, root.failed = Kind.SERVER, record.error not in (None, Failure.CANCELLED)
    root.attributes = {"error.type": record.error and record.error.value, "trilemma.outcome": str(record.outcome)}
    root.attributes |= _of_the_request(record) | {named.OPERATION: "invoke_agent"}
    root.attributes[named.FIRST_TOKEN_S] = record.ttft_ms and round(record.ttft_ms / 1000, 6)
    for number, own in enumerate(visit.story.spans, 1):
        if own.name == SCORING and not any(call.purpose == SCORING for call in calls):
            continue  # it comes after the request, so it is of interest only for its cost
        spans.append(span(own.name, number, span_id(entry.ticket, own.parent), own.began_s, own.ended_s or ended_s))
        spans[-1].failed = own.failure is not None
        spans[-1].attributes = {"trilemma.cancelled": True} if own.was_cancelled else None
    for report, ticket in calls:
        if ticket and ticket.ask.trace:
            for inner in spans_of(ticket, report.record, to_unix_s, service)[1:]:
                inner.parent = ticket.ask.trace.parent
                spans.append(inner)
    return spans


def _of_the_request(record: Record) -> dict[str, Any]:
    facts = {"trilemma.tenant": record.tenant, "trilemma.model": record.segment, "trilemma.degraded": record.degraded}
    return facts | {"http.response.status_code": record.status}


def _of_a_try(own: Try) -> Iterator[tuple[str, Any]]:
    url, pool = own.member.backend.url, own.member.group.pool
    yield from ((named.MODEL, own.stop.model), ("gen_ai.provider.name", _PROVIDERS.get(pool.dialect)))
    yield from (("server.address", url.host), ("server.port", url.port), ("trilemma.pool", pool.name))


def _of_the_reply(record: Record, began_ms: float) -> Iterator[tuple[str, Any]]:
    yield from ((named.INPUT, record.input_tokens), (named.OUTPUT, record.output_tokens))
    yield named.USD, None if record.unpriced else record.cost_usd
    yield BILLING, billing_attribute(record)
    yield from ((named.CACHED, record.cached_tokens), (named.WRITTEN, record.cache_write_tokens))
    yield named.REASONING, record.reasoning_tokens
    if record.ttft_ms is not None:
        yield named.FIRST_TOKEN_S, round(max(0.0, record.ttft_ms - began_ms) / 1000, 6)


class Exporter:
    """The SDK sends on a thread of its own, from a bounded queue. A collector that is down costs only spans."""

    def __init__(self, tracing: Tracing) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = OTLPSpanExporter(tracing.url, headers=tracing.headers, timeout=_EXPORT_S)
        self._processor = BatchSpanProcessor(exporter, max_queue_size=8192, schedule_delay_millis=1000)
        self._resource = Resource({"service.name": tracing.service})

    def send(self, spans: list[Span]) -> None:
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def context(trace: str, name: str) -> SpanContext:
            return SpanContext(int(trace, 16), int(name, 16), False, TraceFlags(TraceFlags.SAMPLED))

        for own in spans:
            self._processor.on_end(
                ReadableSpan(
                    own.name,
                    context(own.trace, own.id),
                    context(own.trace, own.parent) if own.parent else None,
                    self._resource,
                    {name: value for name, value in (own.attributes or {}).items() if value is not None},
                    kind=SpanKind[Kind(own.kind).name],
                    status=Status(StatusCode.ERROR if own.failed else StatusCode.UNSET),
                    start_time=own.start_ns,
                    end_time=own.end_ns,
                    instrumentation_scope=InstrumentationScope("trilemma"),
                )
            )

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]
