"""Decodes spans from OTLP (JSON and protobuf), Tempo, Jaeger, Langfuse and the Python SDK, and encodes OTLP JSON.

The decoders yield spans in batches, and leave the rest of a document as raw JSON until its turn, so that a document of
gigabytes never exists as Python objects all at once. Each takes the `keys` of the attributes to keep.
"""

import base64
import contextlib
import math
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from trilemma.traces.spans import (
    CACHE_WRITE_TOKENS_ATTR,
    CACHED_TOKENS_ATTR,
    COST_ATTR,
    FIRST_TOKEN_EVENTS,
    INPUT_TOKENS_ATTR,
    MODEL_ATTR,
    OPERATION_ATTR,
    OUTPUT_TOKENS_ATTR,
    REASONING_TOKENS_ATTR,
    TOTAL_TOKENS_ATTR,
    TRACE_NAME_ATTR,
    TTFT_ATTR,
    OtlpSpanKind,
    Span,
    parse_call_details,
    parse_cost_object,
    parse_usage_object,
)

_JsonText = bytes | memoryview | Raw
_ABSENT = Raw(b"null")
_MAX_WRAPPER_DEPTH = 4
_MAX_ARRAY_BYTES = 16 * 10**6  # a larger array of spans is decoded in batches
_BATCH_SIZE = 5000
_TRACE_ID_DIGITS = 32
_SPAN_ID_DIGITS = 16


def decode_json_spans(text: _JsonText, keys: Collection[str], depth: int = 0) -> Iterator[list[Span]]:
    """Yields the spans in one JSON document, whichever tool wrote it.

    Raises msgspec's DecodeError for what is not JSON, and its ValidationError for a field that is wrong.
    """
    document = _decode_document(text)
    if isinstance(document, list):
        yield from _decode_nested(document, keys, depth)
        return
    if not isinstance(document, _TraceDocument):
        return
    if batches := document.resource_spans or document.batches:
        for batch in batches:
            yield from _decode_otlp_batch(batch, keys)
    elif document.spans is not _ABSENT and (document.processes is not None or document.jaeger_id is not _ABSENT):
        yield from _decode_jaeger(document.spans, document.processes or {}, keys)
    elif document.start_time is not _ABSENT or document.start_time_camel is not _ABSENT:
        if document.context is not _ABSENT or document.type is not _ABSENT:
            yield [_decode_single_span(text, keys, from_sdk=document.context is not _ABSENT)]
    elif document.observations is not _ABSENT and depth < _MAX_WRAPPER_DEPTH:
        yield from _decode_langfuse_trace(document, keys, depth)
    else:
        wrapped = [document.data, document.result, document.trace, document.traces, document.spans]
        yield from _decode_nested(wrapped, keys, depth)


def _decode_nested(documents: list[Raw], keys: Collection[str], depth: int) -> Iterator[list[Span]]:
    if depth >= _MAX_WRAPPER_DEPTH:
        return
    for document in documents:
        if document is not _ABSENT:
            yield from decode_json_spans(document, keys, depth + 1)


def _decode_single_span(text: _JsonText, keys: Collection[str], *, from_sdk: bool) -> Span:
    fields = msgspec.json.decode(text)
    try:
        return _convert_sdk_span(fields, keys) if from_sdk else _convert_langfuse_observation(fields, keys)
    except KeyError as error:
        raise msgspec.ValidationError(f"a span has no {error.args[0]}") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise msgspec.ValidationError(f"a span has a field of the wrong kind ({str(error)[:100]})") from None


# What the formats have in common.

_HEX_ID = re.compile("(?:0x)?([0-9a-f]*)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_KINDS: dict[object, int] = {
    spelling: kind
    for kind in OtlpSpanKind
    for spelling in (int(kind), kind.name, kind.name.lower(), f"SPAN_KIND_{kind.name}", f"SpanKind.{kind.name}")
}


class _SpanEvent(NamedTuple):
    """An event of a format other than OTLP, under OTLP's field names."""

    name: str
    time_unix_nano: int


def _parse_kind(spelling: int | str | None) -> int:
    return _KINDS.get(spelling, OtlpSpanKind.INTERNAL)


def _normalize_id(value: str | int | None, digits: int) -> str:
    """Returns an id in lower-case hexadecimal, whether it came so, in base64 or as a number. Any other is kept."""
    if type(value) is str and len(value) == digits:
        return value.lower()
    if not value:
        return ""
    if isinstance(value, int):
        return f"{value:0{digits}x}"
    if value.endswith("="):
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(value).hex()
    match = _HEX_ID.fullmatch(value.lower())
    return match[1].zfill(digits) if match else value


def _parse_nanoseconds(moment: Any) -> int:
    """Reads a time as nanoseconds since 1970, or as ISO 8601. A time without a zone is in UTC."""
    if not isinstance(moment, str) or not moment or moment.isdecimal():
        return int(moment or 0)
    parsed = datetime.fromisoformat(moment)
    since_epoch = parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH
    return since_epoch // timedelta(microseconds=1) * 1000


def _with_first_token(attributes: dict[str, Any], start_ns: int, events: Any) -> dict[str, Any] | None:
    """Adds the TTFT to the attributes if an event marks the first token. Returns None in place of no attributes."""
    if events:
        times_ns = [event.time_unix_nano for event in events if event.name.lower() in FIRST_TOKEN_EVENTS]
        if times_ns:
            attributes[TTFT_ATTR] = (min(times_ns) - start_ns) / 1e9
    return attributes or None


def _split_array(array: Raw) -> Iterator[Raw | bytes]:
    """Yields a long JSON array as several short ones."""
    if len(array) < _MAX_ARRAY_BYTES:
        yield array
        return
    items = msgspec.json.decode(array, type=list[Raw])
    for first in range(0, len(items), _BATCH_SIZE):
        yield b"[%b]" % b",".join(items[first : first + _BATCH_SIZE])


# OTLP. These structs are the parts of its JSON that are read.

_STATUS_UNSET = 0
_STATUS_ERROR = 2
_ERROR_STATUSES = (_STATUS_ERROR, "STATUS_CODE_ERROR", "ERROR")


class _OtlpAttribute(msgspec.Struct, gc=False):
    """A key, whose value is decoded only if the key is wanted."""

    key: str = ""
    value: Raw = Raw(b"{}")


class _OtlpValue(msgspec.Struct, gc=False, rename="camel"):
    """An attribute's value. Only scalars are read."""

    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None


class _OtlpEvent(msgspec.Struct, gc=False, rename="camel"):
    """A named moment within a span."""

    name: str = ""
    time_unix_nano: int | float = 0


class _OtlpStatus(msgspec.Struct, gc=False):
    """A span's status."""

    code: int | str | None = _STATUS_UNSET


class _OtlpSpan(msgspec.Struct, gc=False, rename="camel"):
    """A span."""

    trace_id: str
    span_id: str
    parent_span_id: str | None = ""
    name: str | None = ""
    kind: int | str | None = 1
    start_time_unix_nano: int | float | None = 0
    end_time_unix_nano: int | float | None = 0
    attributes: list[_OtlpAttribute] | None = None
    events: list[_OtlpEvent] | None = None
    status: _OtlpStatus | None = None


class _OtlpScope(msgspec.Struct, gc=False):
    """The spans from one instrumentation library."""

    spans: Raw = Raw(b"[]")


class _OtlpResource(msgspec.Struct, gc=False):
    """The service that produced a batch."""

    attributes: list[_OtlpAttribute] | None = None


class _OtlpBatch(msgspec.Struct, gc=False, rename="camel"):
    """The spans of one resource."""

    resource: Raw = Raw(b"{}")
    scope_spans: list[_OtlpScope] | None = None
    instrumentation_library_spans: list[_OtlpScope] | None = None  # the older name, which Tempo writes


_decode_otlp_value = msgspec.json.Decoder(_OtlpValue | None).decode
_decode_otlp_spans = msgspec.json.Decoder(list[_OtlpSpan] | None, strict=False).decode
# These are cached because neighboring spans share their trace and their parent.
_normalize_trace_id = lru_cache(1024)(partial(_normalize_id, digits=_TRACE_ID_DIGITS))
_normalize_parent_id = lru_cache(1024)(partial(_normalize_id, digits=_SPAN_ID_DIGITS))


def _decode_otlp_batch(batch: _OtlpBatch, keys: Collection[str]) -> Iterator[list[Span]]:
    service = _service_name(bytes(batch.resource))
    for scope in batch.scope_spans or batch.instrumentation_library_spans or ():
        for text in _split_array(scope.spans):
            yield _convert_otlp_spans(_decode_otlp_spans(text) or [], service, keys)


def _convert_otlp_spans(otlp_spans: list[_OtlpSpan], service: str, keys: Collection[str]) -> list[Span]:
    """Converts decoded OTLP spans. This runs for each of millions of spans, so the usual case makes few calls."""
    spans = []
    for span in otlp_spans:
        span_id = span.span_id
        start_ns = int(span.start_time_unix_nano or 0)
        attributes = _select_attributes(span.attributes, keys) if span.attributes else {}
        if span.events:
            _with_first_token(attributes, start_ns, span.events)
        spans.append(
            Span(
                _normalize_trace_id(span.trace_id),
                span_id.lower() if len(span_id) == _SPAN_ID_DIGITS else _normalize_id(span_id, _SPAN_ID_DIGITS),
                _normalize_parent_id(span.parent_span_id),
                span.name or "",
                start_ns,
                int(span.end_time_unix_nano or 0),
                service,
                _parse_kind(span.kind),
                failed=span.status is not None and span.status.code in _ERROR_STATUSES,
                attributes=attributes or None,
            )
        )
    return spans


def _select_attributes(attributes: list[_OtlpAttribute] | None, keys: Collection[str]) -> dict[str, Any]:
    selected: dict[str, Any] = {}
    for attribute in attributes or ():
        if attribute.key not in keys:
            continue
        value = _decode_otlp_value(attribute.value)
        if value is None:
            continue
        if value.int_value is not None:
            selected[attribute.key] = int(value.int_value) if str(value.int_value).isdecimal() else None
        elif value.string_value is not None:
            selected[attribute.key] = value.string_value
        elif value.double_value is not None:
            selected[attribute.key] = value.double_value
        else:
            selected[attribute.key] = value.bool_value
    return selected


@lru_cache(maxsize=1024)
def _service_name(resource_json: bytes) -> str:
    resource = msgspec.json.decode(resource_json, type=_OtlpResource | None)
    attributes = _select_attributes(resource.attributes if resource else None, ("service.name",))
    return str(attributes.get("service.name") or "")


def decode_protobuf_spans(data: bytes | memoryview, keys: Collection[str]) -> Iterator[list[Span]]:
    """Yields the spans in one OTLP protobuf message. Raises ValueError for anything else."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        message = TracesData.FromString(bytes(data))
    except DecodeError:
        raise ValueError("it is not OTLP protobuf, or it is cut short") from None
    for batch in message.resource_spans:
        names = (pair.value.string_value for pair in batch.resource.attributes if pair.key == "service.name")
        service = next(names, "")
        for scope in batch.scope_spans:
            yield [_convert_protobuf_span(span, service, keys) for span in scope.spans]


def _convert_protobuf_span(span: Any, service: str, keys: Collection[str]) -> Span:
    attributes = {pair.key: _protobuf_scalar(pair.value) for pair in span.attributes if pair.key in keys}
    return Span(
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        service=service,
        kind=_parse_kind(span.kind),
        failed=span.status.code == _STATUS_ERROR,
        attributes=_with_first_token(attributes, span.start_time_unix_nano, span.events),
    )


def _protobuf_scalar(value: Any) -> Any:
    field = value.WhichOneof("value")
    return getattr(value, field) if field in _OtlpValue.__struct_fields__ else None


def encode_otlp_json(spans: list[Span]) -> bytes:
    """Returns spans of one service as one line of OTLP JSON."""
    otlp_spans = [
        {
            "traceId": span.trace,
            "spanId": span.id,
            "parentSpanId": span.parent,
            "name": span.name,
            "kind": span.kind,
            "startTimeUnixNano": str(span.start_ns),
            "endTimeUnixNano": str(span.end_ns),
            "attributes": _encode_attributes(span.attributes or {}),
            "status": {"code": _STATUS_ERROR if span.failed else _STATUS_UNSET},
        }
        for span in spans
    ]
    resource = {"attributes": _encode_attributes({"service.name": spans[0].service})}
    return (
        msgspec.json.encode({"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": otlp_spans}]}]}) + b"\n"
    )


def _encode_attributes(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _encode_value(value)} for key, value in attributes.items() if value is not None]


def _encode_value(value: Any) -> dict[str, Any]:
    if isinstance(value, float) and math.isfinite(value):
        return {"doubleValue": value}
    return {"intValue" if type(value) is int else "stringValue": str(value)}


# Jaeger. Its times are in microseconds.


class _JaegerTag(msgspec.Struct, gc=False):
    """An attribute of a span or of a log entry."""

    key: str = ""
    value: Any = None


class _JaegerReference(msgspec.Struct, gc=False, rename={"span": "spanID", "trace": "traceID", "kind": "refType"}):
    """A link to a span's parent, or to a span that it follows from."""

    span: str = ""
    trace: str = ""
    kind: str = "CHILD_OF"


class _JaegerLog(msgspec.Struct, gc=False):
    """An event within a span."""

    timestamp: int = 0
    fields: list[_JaegerTag] | None = None


class _JaegerSpan(msgspec.Struct, gc=False):
    """A span."""

    trace: str = msgspec.field(name="traceID")
    id: str = msgspec.field(name="spanID")
    name: str = msgspec.field(name="operationName", default="")
    start_us: int | float = msgspec.field(name="startTime", default=0)
    duration: int | float | None = None
    process: str = msgspec.field(name="processID", default="")
    parent: str = msgspec.field(name="parentSpanID", default="")
    references: list[_JaegerReference] | None = None
    tags: list[_JaegerTag] | None = None
    logs: list[_JaegerLog] | None = None


class _JaegerProcess(msgspec.Struct, gc=False, rename="camel"):
    """The service that produced a span."""

    service_name: str = ""


_decode_jaeger_spans = msgspec.json.Decoder(list[_JaegerSpan] | None, strict=False).decode


def _decode_jaeger(spans: Raw, processes: dict[str, _JaegerProcess], keys: Collection[str]) -> Iterator[list[Span]]:
    for text in _split_array(spans):
        yield [_convert_jaeger_span(span, processes, keys) for span in _decode_jaeger_spans(text) or ()]


def _convert_jaeger_span(span: _JaegerSpan, processes: dict[str, _JaegerProcess], keys: Collection[str]) -> Span:
    tags = {tag.key: tag.value for tag in span.tags or ()}
    start_ns = int(span.start_us * 1000)
    kind = _parse_kind(str(tags.get("span.kind")))
    parent = span.parent
    for reference in span.references or ():
        if reference.trace not in ("", span.trace):
            continue
        if reference.kind == "CHILD_OF":
            parent = reference.span
        elif not parent:
            parent = reference.span
            kind = OtlpSpanKind.CONSUMER
    events: list[_SpanEvent] = []
    for log in span.logs or ():
        events += (_SpanEvent(str(tag.value), log.timestamp * 1000) for tag in log.fields or () if tag.key == "event")
    return Span(
        trace=_normalize_id(span.trace, _TRACE_ID_DIGITS),
        id=_normalize_id(span.id, _SPAN_ID_DIGITS),
        parent=_normalize_id(parent, _SPAN_ID_DIGITS),
        name=span.name,
        start_ns=start_ns,
        end_ns=0 if span.duration is None else start_ns + int(span.duration * 1000),
        service=processes[span.process].service_name if span.process in processes else "",
        kind=kind,
        failed=tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        attributes=_with_first_token({key: value for key, value in tags.items() if key in keys}, start_ns, events),
    )


# OpenTelemetry's Python SDK.


def _convert_sdk_span(span: dict[str, Any], keys: Collection[str]) -> Span:
    """Converts a span as the SDK's console exporter prints it, or as a dump of its fields."""
    start_ns = _parse_nanoseconds(span.get("start_time"))
    events = [
        _SpanEvent(str(event.get("name")), _parse_nanoseconds(event.get("timestamp")))
        for event in span.get("events") or ()
    ]
    parent_id = span.get("parent_id") or (span.get("parent") or {}).get("span_id")
    resource_attributes = (span.get("resource") or {}).get("attributes") or {}
    attributes = {key: value for key, value in (span.get("attributes") or {}).items() if key in keys}
    return Span(
        trace=_normalize_id(span["context"]["trace_id"], _TRACE_ID_DIGITS),
        id=_normalize_id(span["context"]["span_id"], _SPAN_ID_DIGITS),
        parent=_normalize_id(parent_id, _SPAN_ID_DIGITS),
        name=str(span.get("name") or ""),
        start_ns=start_ns,
        end_ns=_parse_nanoseconds(span.get("end_time")),
        service=str(resource_attributes.get("service.name", "")),
        kind=_parse_kind(span.get("kind")),
        failed=str((span.get("status") or {}).get("status_code")).lower() == "error",
        attributes=_with_first_token(attributes, start_ns, events),
    )


# Langfuse. Its API writes names in camel case and its bulk exports use underscores, so both are folded to lower case.

_LANGFUSE_COUNTS = ("inputusage", "outputusage", "totalusage", "prompttokens", "completiontokens", "totaltokens")
_LANGFUSE_COSTS = (
    ("calculatedtotalcost",),
    ("totalcost",),
    ("calculatedinputcost", "calculatedoutputcost"),
    ("inputcost", "outputcost"),
)


def _decode_langfuse_trace(document: "_TraceDocument", keys: Collection[str], depth: int) -> Iterator[list[Span]]:
    """Yields the observations of a trace, each with the trace's name as an attribute."""
    trace = _decode_document(document.trace)
    trace_name = msgspec.json.decode(trace.name if isinstance(trace, _TraceDocument) else document.name)
    for spans in decode_json_spans(document.observations, keys, depth + 1):
        if trace_name:
            for span in spans:
                span.attributes = (span.attributes or {}) | {TRACE_NAME_ATTR: trace_name}
        yield spans


def _convert_langfuse_observation(observation: dict[str, Any], keys: Collection[str]) -> Span:
    fields = {name.replace("_", "").lower(): value for name, value in observation.items() if value is not None}
    operation = str(fields.get("type", "")).lower()
    start_ns = _parse_nanoseconds(fields.get("starttime"))
    end_ns = _parse_nanoseconds(fields.get("endtime"))
    if not end_ns and operation == "event":
        end_ns = start_ns
    metadata = fields.get("metadata")
    if not isinstance(metadata, dict):
        metadata = {}

    attributes = {key: value for key, value in metadata.items() if key in keys} | _langfuse_tokens(fields, metadata)
    attributes[OPERATION_ATTR] = operation
    attributes[MODEL_ATTR] = fields.get("model") or fields.get("providedmodelname")
    attributes["llm.provider"] = metadata.get("ls_provider")
    attributes[TRACE_NAME_ATTR] = fields.get("tracename")
    if usd := _langfuse_usd(fields):
        attributes[COST_ATTR] = usd
    if "completionstarttime" in fields:
        attributes[TTFT_ATTR] = (_parse_nanoseconds(fields["completionstarttime"]) - start_ns) / 1e9
    return Span(
        trace=_normalize_id(str(fields["traceid"]), _TRACE_ID_DIGITS),
        id=_normalize_id(str(fields["id"]), _SPAN_ID_DIGITS),
        parent=_normalize_id(str(fields.get("parentobservationid", "")), _SPAN_ID_DIGITS),
        name=str(fields.get("name") or operation),
        start_ns=start_ns,
        end_ns=end_ns,
        failed=fields.get("level") == "ERROR",
        attributes=attributes,
    )


def _langfuse_tokens(fields: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns token attributes from the first place that has any counts."""
    usages = (
        _langfuse_object(fields.get("usagedetails")),
        _langfuse_object(fields.get("providedusagedetails")),
        _langfuse_object(fields.get("usage")),
        {name: fields[name] for name in _LANGFUSE_COUNTS if name in fields},
    )
    counts = next((counts for counts in map(parse_usage_object, usages) if counts.input > 0 or counts.output > 0), None)
    if counts is None:
        return {}
    # Langfuse keeps the attributes of a span that it received in the metadata, and they may add the cached tokens.
    received_attributes = metadata.get("attributes")
    if isinstance(received_attributes, dict):
        received = parse_call_details(received_attributes)
        if math.isnan(counts.cached) and math.isnan(counts.cache_write) and received.input >= counts.input:
            counts = counts._replace(input=received.input, cached=received.cached, cache_write=received.cache_write)
    attributes = {
        INPUT_TOKENS_ATTR: counts.input,
        OUTPUT_TOKENS_ATTR: counts.output,
        CACHED_TOKENS_ATTR: counts.cached,
        CACHE_WRITE_TOKENS_ATTR: counts.cache_write,
        REASONING_TOKENS_ATTR: counts.reasoning,
        TOTAL_TOKENS_ATTR: counts.total,
    }
    return {name: count for name, count in attributes.items() if not math.isnan(count)}


def _langfuse_usd(fields: dict[str, Any]) -> float | None:
    costs = [_langfuse_object(fields.get("costdetails"))]
    costs += ({name: fields.get(name) for name in names} for names in _LANGFUSE_COSTS)
    return next((usd for usd in map(parse_cost_object, costs) if usd > 0), None)


def _langfuse_object(value: Any) -> dict[str, Any]:
    """Returns a field that holds an object. A data warehouse may have written it as a JSON string."""
    decoded = msgspec.json.decode(value) if isinstance(value, str) and value else value
    return dict(decoded or {})


# Any of them.


class _TraceDocument(msgspec.Struct, gc=False):
    """The top-level keys that tell the formats apart."""

    resource_spans: list[_OtlpBatch] | None = msgspec.field(name="resourceSpans", default=None)
    batches: list[_OtlpBatch] | None = None
    processes: dict[str, _JaegerProcess] | None = None
    jaeger_id: Raw = msgspec.field(name="traceID", default=_ABSENT)
    spans: Raw = _ABSENT
    data: Raw = _ABSENT
    result: Raw = _ABSENT
    trace: Raw = _ABSENT
    traces: Raw = _ABSENT
    observations: Raw = _ABSENT
    name: Raw = _ABSENT
    context: Raw = _ABSENT
    type: Raw = _ABSENT
    start_time: Raw = _ABSENT
    start_time_camel: Raw = msgspec.field(name="startTime", default=_ABSENT)


_decode_document = msgspec.json.Decoder(_TraceDocument | list[Raw] | str | float | bool | None).decode
