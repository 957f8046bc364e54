"""OTLP's spans, from JSON and from protobuf, and back to JSON."""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Raw

from trilemma.explain.attributes import FIRST_TOKEN_EVENTS, FIRST_TOKEN_S
from trilemma.explain.span import Span, kind_of, plain_id

_NOTHING, _ERRORS = Raw(b"[]"), (2, "STATUS_CODE_ERROR", "ERROR")
_AT_ONCE_BYTES, _BATCH = 16 * 10**6, 5000


class _Pair(msgspec.Struct, gc=False):
    key: str = ""
    value: Raw = Raw(b"{}")


class _Value(msgspec.Struct, gc=False, rename="camel"):
    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None


class _Event(msgspec.Struct, gc=False, rename="camel"):
    name: str = ""
    time_unix_nano: int | float = 0


class _Status(msgspec.Struct, gc=False):
    code: int | str | None = 0


class _Span(msgspec.Struct, gc=False, rename="camel"):
    trace_id: str
    span_id: str
    parent_span_id: str | None = ""
    name: str | None = ""
    kind: int | str | None = 1
    start_time_unix_nano: int | float | None = 0
    end_time_unix_nano: int | float | None = 0
    attributes: list[_Pair] | None = None
    events: list[_Event] | None = None
    status: _Status | None = None


class _Scope(msgspec.Struct, gc=False):
    spans: Raw = _NOTHING


class _Resource(msgspec.Struct, gc=False):
    attributes: list[_Pair] | None = None


class Batch(msgspec.Struct, gc=False, rename="camel"):
    """One resource's spans, which stay text until their turn."""

    resource: Raw = Raw(b"{}")
    scope_spans: list[_Scope] | None = None
    instrumentation_library_spans: list[_Scope] | None = None


_trace_id, _parent_id = (lru_cache(1024)(partial(plain_id, digits=own)) for own in (32, 16))  # neighbours share them
_value = msgspec.json.Decoder(_Value | None).decode
_spans = msgspec.json.Decoder(list[_Span] | None, strict=False).decode


def from_json(batch: Batch, keys: Collection[str]) -> Iterator[list[Span]]:
    service = _service_of(bytes(batch.resource))
    for scope in batch.scope_spans or batch.instrumentation_library_spans or ():
        for text in in_parts(scope.spans):
            yield [
                Span(
                    _trace_id(own.trace_id),
                    own.span_id.lower() if len(own.span_id) == 16 else plain_id(own.span_id, 16),
                    _parent_id(own.parent_span_id),
                    own.name or "",
                    start := int(own.start_time_unix_nano or 0),
                    int(own.end_time_unix_nano or 0),
                    service,
                    kind_of(own.kind),
                    own.status is not None and own.status.code in _ERRORS,
                    with_first_token(_wanted(own.attributes, keys), start, own.events)
                    if own.events
                    else (own.attributes and _wanted(own.attributes, keys)) or None,
                )
                for own in _spans(text) or ()
            ]


def in_parts(array: Raw) -> Iterator[Raw | bytes]:
    """A long array as short ones, so that its objects are never all in memory."""
    if len(array) < _AT_ONCE_BYTES:
        yield array
        return
    items = msgspec.json.decode(array, type=list[Raw])
    for first in range(0, len(items), _BATCH):
        yield b"[%b]" % b",".join(items[first : first + _BATCH])


def from_protobuf(data: bytes | memoryview, keys: Collection[str]) -> Iterator[list[Span]]:
    """Raises ValueError for what is not OTLP."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        message = TracesData.FromString(bytes(data))
    except DecodeError:
        raise ValueError("it is not OTLP protobuf, or it is cut short") from None
    for batch in message.resource_spans:
        service = next((own.value.string_value for own in batch.resource.attributes if own.key == "service.name"), "")
        for scope in batch.scope_spans:
            yield [
                Span(
                    own.trace_id.hex(),
                    own.span_id.hex(),
                    own.parent_span_id.hex(),
                    own.name,
                    own.start_time_unix_nano,
                    own.end_time_unix_nano,
                    service,
                    kind_of(own.kind),
                    own.status.code in _ERRORS,
                    with_first_token(
                        {pair.key: _plain(pair.value) for pair in own.attributes if pair.key in keys},
                        own.start_time_unix_nano,
                        own.events,
                    ),
                )
                for own in scope.spans
            ]


def with_first_token(attributes: dict[str, Any], start_ns: int, events: Any) -> dict[str, Any] | None:
    """`events` have a `name` and a `time_unix_nano`."""
    if events and (times := [own.time_unix_nano for own in events if own.name.lower() in FIRST_TOKEN_EVENTS]):
        attributes[FIRST_TOKEN_S] = (min(times) - start_ns) / 1e9
    return attributes or None


def as_json(spans: list[Span]) -> bytes:
    """One line, for spans of one service."""
    rows = [
        {"traceId": own.trace, "spanId": own.id, "parentSpanId": own.parent, "name": own.name, "kind": own.kind}
        | {"startTimeUnixNano": str(own.start_ns), "endTimeUnixNano": str(own.end_ns)}
        | {"attributes": _pairs(own.attributes or {}), "status": {"code": _ERRORS[0] * own.failed}}
        for own in spans
    ]
    batch = {"resource": {"attributes": _pairs({"service.name": spans[0].service})}, "scopeSpans": [{"spans": rows}]}
    return msgspec.json.encode({"resourceSpans": [batch]}) + b"\n"


def _pairs(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    def wrapped(value: Any) -> dict[str, Any]:
        if isinstance(value, float) and math.isfinite(value):
            return {"doubleValue": value}
        return {"intValue" if type(value) is int else "stringValue": str(value)}

    return [{"key": key, "value": wrapped(value)} for key, value in attributes.items() if value is not None]


def _plain(value: Any) -> Any:
    field = value.WhichOneof("value")
    return getattr(value, field) if field in _Value.__struct_fields__ else None


def _wanted(pairs: list[_Pair] | None, keys: Collection[str]) -> dict[str, Any]:
    found = {}
    for pair in pairs or ():
        if pair.key in keys and (value := _value(pair.value)):
            if value.int_value is not None:
                found[pair.key] = int(value.int_value) if str(value.int_value).isdecimal() else None
            else:
                other = value.bool_value if value.double_value is None else value.double_value
                found[pair.key] = other if value.string_value is None else value.string_value
    return found


@lru_cache(maxsize=1024)
def _service_of(resource: bytes) -> str:
    found = msgspec.json.decode(resource, type=_Resource | None)
    return str(_wanted(found.attributes if found else None, ("service.name",)).get("service.name") or "")
