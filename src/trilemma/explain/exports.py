"""Spans as Jaeger, Langfuse and OpenTelemetry's Python SDK write them."""

import math
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from trilemma.explain import attributes as named
from trilemma.explain.otlp import in_parts, with_first_token
from trilemma.explain.span import Kind, Span, kind_of, plain_id
from trilemma.explain.token_counts import counts_in

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LANGFUSE_COUNTS = ("inputusage", "outputusage", "totalusage", "prompttokens", "completiontokens", "totaltokens")
_LANGFUSE_COSTS = (
    ("calculatedtotalcost",),
    ("totalcost",),
    ("calculatedinputcost", "calculatedoutputcost"),
    ("inputcost", "outputcost"),
)


class _Event(NamedTuple):
    name: str
    time_unix_nano: int


class _Tag(msgspec.Struct, gc=False):
    key: str = ""
    value: Any = None


class _Reference(msgspec.Struct, gc=False, rename={"span": "spanID", "trace": "traceID", "kind": "refType"}):
    span: str = ""
    trace: str = ""
    kind: str = "CHILD_OF"


class _Log(msgspec.Struct, gc=False):
    timestamp: int = 0
    fields: list[_Tag] | None = None


class _JaegerSpan(msgspec.Struct, gc=False):
    trace: str = msgspec.field(name="traceID")
    id: str = msgspec.field(name="spanID")
    name: str = msgspec.field(name="operationName", default="")
    start_us: int | float = msgspec.field(name="startTime", default=0)
    duration: int | float | None = None
    process: str = msgspec.field(name="processID", default="")
    parent: str = msgspec.field(name="parentSpanID", default="")
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None


class Process(msgspec.Struct, gc=False, rename="camel"):
    service_name: str = ""


_jaeger_spans = msgspec.json.Decoder(list[_JaegerSpan] | None, strict=False).decode


def from_jaeger(spans: Raw, processes: dict[str, Process], keys: Collection[str]) -> Iterator[list[Span]]:
    for text in in_parts(spans):
        yield [_of_jaeger(own, processes, keys) for own in _jaeger_spans(text) or ()]


def _of_jaeger(own: _JaegerSpan, processes: dict[str, Process], keys: Collection[str]) -> Span:
    tags, start, parent = {tag.key: tag.value for tag in own.tags or ()}, int(own.start_us * 1000), own.parent
    kind = kind_of(str(tags.get("span.kind")))
    for reference in own.references or ():
        if reference.trace in ("", own.trace) and (reference.kind == "CHILD_OF" or not parent):
            parent, kind = reference.span, kind if reference.kind == "CHILD_OF" else Kind.CONSUMER
    events = [
        _Event(str(tag.value), log.timestamp * 1000)
        for log in own.logs or ()
        for tag in log.fields or ()
        if tag.key == "event"
    ]
    return Span(
        plain_id(own.trace, 32),
        plain_id(own.id, 16),
        plain_id(parent, 16),
        own.name,
        start,
        0 if own.duration is None else start + int(own.duration * 1000),
        processes[own.process].service_name if own.process in processes else "",
        kind,
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        with_first_token({key: value for key, value in tags.items() if key in keys}, start, events),
    )


def of_the_sdk(own: dict[str, Any], keys: Collection[str]) -> Span:
    """As the console exporter prints it, or as its fields are dumped."""
    start, status = _nanoseconds(own.get("start_time")), own.get("status") or {}
    events = [_Event(str(event.get("name")), _nanoseconds(event.get("timestamp"))) for event in own.get("events") or ()]
    return Span(
        plain_id(own["context"]["trace_id"], 32),
        plain_id(own["context"]["span_id"], 16),
        plain_id(own.get("parent_id") or (own.get("parent") or {}).get("span_id"), 16),
        str(own.get("name") or ""),
        start,
        _nanoseconds(own.get("end_time")),
        str(((own.get("resource") or {}).get("attributes") or {}).get("service.name", "")),
        kind_of(own.get("kind")),
        str(status.get("status_code")).lower() == "error",
        with_first_token({key: v for key, v in (own.get("attributes") or {}).items() if key in keys}, start, events),
    )


def of_langfuse(observation: dict[str, Any], keys: Collection[str]) -> Span:
    """Its API writes names in camel case, and its bulk exports with underscores."""
    own = {name.replace("_", "").lower(): value for name, value in observation.items() if value is not None}
    start, kind, metadata = _nanoseconds(own.get("starttime")), str(own.get("type", "")).lower(), own.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    found = {key: value for key, value in metadata.items() if key in keys} | _langfuse_tokens(own, metadata)
    found |= {named.OPERATION: kind, named.MODEL: own.get("model") or own.get("providedmodelname")}
    found |= {"llm.provider": metadata.get("ls_provider"), named.TRACE_NAME: own.get("tracename")}
    if usd := _langfuse_usd(own):
        found[named.USD] = usd
    if "completionstarttime" in own:
        found[named.FIRST_TOKEN_S] = (_nanoseconds(own["completionstarttime"]) - start) / 1e9
    return Span(
        plain_id(str(own["traceid"]), 32),
        plain_id(str(own["id"]), 16),
        plain_id(str(own.get("parentobservationid", "")), 16),
        str(own.get("name") or kind),
        start,
        _nanoseconds(own.get("endtime")) or start * (kind == "event"),
        failed=own.get("level") == "ERROR",
        attributes=found,
    )


def _langfuse_tokens(fields: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """From the first place that has any. Langfuse keeps the attributes of a span that it received in its metadata."""
    places = (
        _object(fields.get("usagedetails")),
        _object(fields.get("providedusagedetails")),
        _object(fields.get("usage")),
        {name: fields[name] for name in _LANGFUSE_COUNTS if name in fields},
    )
    counts = next((found for found in map(counts_in, places) if found.input > 0 or found.output > 0), None)
    if counts is None:
        return {}
    if isinstance(attributes := metadata.get("attributes"), dict):
        received = named.facts_of(attributes)
        if math.isnan(counts.cached) and math.isnan(counts.written) and received.input >= counts.input:
            counts = counts._replace(input=received.input, cached=received.cached, written=received.written)
    names = (named.INPUT, named.OUTPUT, named.CACHED, named.WRITTEN, named.REASONING, named.TOTAL)
    return {name: count for name, count in zip(names, counts, strict=True) if not math.isnan(count)}


def _langfuse_usd(fields: dict[str, Any]) -> float | None:
    places = [_object(fields.get("costdetails"))]
    places += ({name: fields.get(name) for name in names} for names in _LANGFUSE_COSTS)
    return next((usd for usd in map(named.usd_in, places) if usd > 0), None)


def _object(value: Any) -> dict[str, Any]:
    """A warehouse may write a whole object as text."""
    decoded = msgspec.json.decode(value) if isinstance(value, str) and value else value
    return dict(decoded or {})


def _nanoseconds(moment: Any) -> int:
    """A time with no zone is in UTC."""
    if not isinstance(moment, str) or not moment or moment.isdecimal():
        return int(moment or 0)
    parsed = datetime.fromisoformat(moment)
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
