"""The spans in one JSON document, whichever tool wrote it."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec import Raw

from trilemma.explain import exports, otlp
from trilemma.explain.attributes import TRACE_NAME
from trilemma.explain.span import Span

Text = bytes | memoryview | Raw
_DEEPEST = 4
_NONE = Raw(b"null")


class _Envelope(msgspec.Struct, gc=False):
    """All that tells the formats apart."""

    resource_spans: list[otlp.Batch] | None = msgspec.field(name="resourceSpans", default=None)
    batches: list[otlp.Batch] | None = None
    processes: dict[str, exports.Process] | None = None
    jaeger_id: Raw = msgspec.field(name="traceID", default=_NONE)
    spans: Raw = _NONE
    data: Raw = _NONE
    result: Raw = _NONE
    trace: Raw = _NONE
    traces: Raw = _NONE
    observations: Raw = _NONE
    name: Raw = _NONE
    context: Raw = _NONE
    type: Raw = _NONE
    start_time: Raw = _NONE
    start_time_camel: Raw = msgspec.field(name="startTime", default=_NONE)


_decode = msgspec.json.Decoder(_Envelope | list[Raw] | str | float | bool | None).decode


def spans_in(text: Text, keys: Collection[str], depth: int = 0) -> Iterator[list[Span]]:
    """Raises msgspec's DecodeError for what is not JSON, and its ValidationError for a field that is wrong."""
    found = _decode(text)
    if isinstance(found, list):
        inner = found
    elif not isinstance(found, _Envelope):
        return
    elif batches := found.resource_spans or found.batches:
        for batch in batches:
            yield from otlp.from_json(batch, keys)
        return
    elif found.spans is not _NONE and (found.processes is not None or found.jaeger_id is not _NONE):
        yield from exports.from_jaeger(found.spans, found.processes or {}, keys)
        return
    elif found.start_time is not _NONE or found.start_time_camel is not _NONE:
        if found.context is not _NONE or found.type is not _NONE:
            yield [_one(text, keys, of_the_sdk=found.context is not _NONE)]
        return
    elif found.observations is not _NONE and depth < _DEEPEST:
        trace = _decode(found.trace)
        title = msgspec.json.decode((trace if isinstance(trace, _Envelope) else found).name)
        for spans in spans_in(found.observations, keys, depth + 1):
            for span in spans if title else ():
                span.attributes = (span.attributes or {}) | {TRACE_NAME: title}
            yield spans
        return
    else:
        inner = [found.data, found.result, found.trace, found.traces, found.spans]
    for own in inner if depth < _DEEPEST else ():
        if own is not _NONE:
            yield from spans_in(own, keys, depth + 1)


def _one(text: Text, keys: Collection[str], *, of_the_sdk: bool) -> Span:
    fields = msgspec.json.decode(text)
    try:
        return exports.of_the_sdk(fields, keys) if of_the_sdk else exports.of_langfuse(fields, keys)
    except KeyError as error:
        raise msgspec.ValidationError(f"a span has no {error.args[0]}") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise msgspec.ValidationError(f"a span has a field of the wrong kind ({str(error)[:100]})") from None
