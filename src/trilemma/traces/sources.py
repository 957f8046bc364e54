"""The three sources of spans: trace files, the requests of a benchmark run, and a formula with stage times."""

import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.files.text import FileLimits, TextFile, open_stored_bytes
from trilemma.records.manifest import Manifest
from trilemma.records.record import Failure, Phase, Record, trace_ids
from trilemma.records.storage import RECORDS_FILE
from trilemma.records.table import Ints, Mask
from trilemma.traces.columns import CollectedSpans, SpanColumns
from trilemma.traces.formats import decode_json_spans, decode_protobuf_spans
from trilemma.traces.settings import (
    MAX_STAGE_MS,
    FormulaNode,
    FormulaTerm,
    StageDistribution,
    format_formula,
    formula_leaves,
)
from trilemma.traces.spans import (
    BILLING_ATTR,
    CACHE_WRITE_TOKENS_ATTR,
    CACHED_TOKENS_ATTR,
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

# Trace files: JSON, JSON Lines or protobuf, plain or gzipped.

TRACE_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".protobuf", ".otlp")
_LIMITS = FileLimits(file_bytes=16 * 10**9, row_bytes=2 * 10**9, rows=10 * 10**6)
_FORMATS = "OTLP (JSON, JSON Lines or protobuf), Jaeger, Tempo, Langfuse or the Python SDK's JSON"
_MAX_LENIENT_BYTES = 100 * 10**6  # a larger document must be strict JSON
_NOT_SPACE = re.compile(rb"\S")
_INDENTED_DOCUMENT_END = re.compile(rb"^[}\]],?[ \t]*$", re.MULTILINE)
# Of the files that begin like protobuf, these are text: ASCII, or a line feed and more in UTF-16 or UTF-32.
_TEXT_START = re.compile(rb"[\t\n\r -~]{0,64}\Z|\0\0\xfe\xff|(?:\0?[\t\n\r -~]\0?){8}")
_SNIFF_BYTES = 64
_READ_BYTES = 2**24
_LENGTH_PREFIX_BYTES = 4  # the collector's file exporter writes each message's length before it
_FIRST_FIELD_TAG = b"\n"  # every OTLP message begins with this byte, which is also a line feed


class NoSpansError(InputError):
    """A file holds no span. Among several files that is not fatal, since a collector may just have opened it."""


def read_spans(path: Path, keys: Collection[str], repairs: Counter[str]) -> Iterator[list[Span]]:
    """Yields the spans of a file in batches, with the attributes in `keys`. A cut-off end is counted in `repairs`."""
    file = TextFile(path, _LIMITS, may_be_cut=True)
    read = _read_protobuf if _is_protobuf(path) else _read_json
    count = 0
    for spans in read(file, keys, repairs):
        count += len(spans)
        yield spans
    if not count:
        raise NoSpansError(f"{path}: it holds no span; expected {_FORMATS}")


def _read_json(file: TextFile, keys: Collection[str], repairs: Counter[str]) -> Iterator[list[Span]]:
    """Yields the spans of a file of JSON documents. Only the last of several may be cut off."""
    if all(chunk.isspace() for chunk in file.chunks()):
        raise NoSpansError(f"{file.path}: the file is empty")
    if not file.first_chunk().startswith(("{", "[")):
        raise file.error(None, f"expected {_FORMATS}")
    syntax_error = None
    has_whole_document = False
    for line, text in _split_documents(file):
        if syntax_error:
            raise syntax_error
        try:
            yield from _decode_leniently(text, keys)
            has_whole_document = True
        except (msgspec.ValidationError, OverflowError) as error:
            raise file.error(line, f"this is not {_FORMATS}: {str(error)[:200]}") from None
        except RecursionError:
            raise file.error(line, "the JSON is nested too deeply") from None
        except ValueError as error:
            syntax_error = file.error(line, f"this is not valid JSON, or it is cut short: {error}")
    if syntax_error and not has_whole_document:
        raise NoSpansError(str(syntax_error))
    repairs["cut_off_lines"] += 1 if syntax_error or file.was_cut else 0


def _decode_leniently(text: memoryview, keys: Collection[str]) -> Iterator[list[Span]]:
    """Yields a document's spans. If it turns out not to be strict JSON, it goes on from a repaired copy."""
    batches_done = 0
    try:
        for spans in decode_json_spans(text, keys):
            yield spans
            batches_done += 1
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        repaired = _repair_json(text)
        if repaired is None:
            raise
        yield from itertools.islice(decode_json_spans(repaired, keys), batches_done, None)


def _repair_json(text: memoryview) -> bytes | None:
    """Returns strict JSON for text with NaN, half a surrogate pair or a trailing comma, and None for other damage."""
    if len(text) > _MAX_LENIENT_BYTES:
        return None
    try:
        value = json.loads(bytes(text).rstrip(b", \t\n"), parse_constant=lambda _: None)
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")
    except (ValueError, RecursionError):
        return None


def _split_documents(file: TextFile) -> Iterator[tuple[int, memoryview]]:
    """Yields each JSON document with its line number.

    If the first line is a whole document, the file is JSON Lines, and lines are yielded as they are read. Only a
    document of many lines needs the whole file in memory.
    """
    buffer = bytearray()
    line = 1
    is_json_lines = None  # unknown until the first line with content is complete
    for chunk in file.chunks():
        chunk_start = len(buffer)
        buffer += chunk.encode()
        if len(buffer) > _LIMITS.row_bytes:
            raise file.error(line, f"one document passes the limit of {_LIMITS.row_bytes // 10**9} GB; use JSON Lines")
        if is_json_lines is False:
            continue
        lines_end = buffer.rfind(b"\n", chunk_start) + 1
        if is_json_lines is None:
            content = _NOT_SPACE.search(buffer, 0, lines_end)
            if content:
                is_json_lines = _is_json(memoryview(buffer)[: buffer.index(b"\n", content.start())])
        if is_json_lines and lines_end:
            block = buffer
            buffer = buffer[lines_end:]
            view = memoryview(block)
            start = 0
            while start < lines_end:
                end = block.index(b"\n", start) + 1
                if _NOT_SPACE.search(block, start, end):
                    yield line, view[start:end]
                line += 1
                start = end
    ends = []
    if is_json_lines is False and not _is_json(memoryview(buffer)):  # it may be several indented documents
        ends = [match.end() for match in _INDENTED_DOCUMENT_END.finditer(buffer)]
    yield from _split_at(buffer, [*ends, len(buffer)], line)


def _split_at(block: bytearray, ends: list[int], line: int) -> Iterator[tuple[int, memoryview]]:
    """Yields the pieces of a block that are not blank, each with the line on which its content starts."""
    view = memoryview(block)
    start = 0
    for end in ends:
        content = _NOT_SPACE.search(block, start, end)
        if content:
            yield line + block.count(b"\n", start, content.start()), view[start:end]
        line += block.count(b"\n", start, end)
        start = end


def _is_json(text: memoryview) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return _repair_json(text) is not None
    return True


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    """Returns the first bytes of a file, unpacked if it is gzipped."""
    with path.open("rb") as stored:
        is_gzipped = stored.peek(2).startswith(b"\x1f\x8b")
        size = max_bytes if is_gzipped else min(max_bytes, path.stat().st_size)
        source = gzip.GzipFile(fileobj=stored) if is_gzipped else stored
        return b"".join(source.read(min(_READ_BYTES, size - done)) for done in range(0, size, _READ_BYTES))


def _is_protobuf(path: Path) -> bool:
    """Returns whether a file is protobuf. Text may begin with the same byte, so the bytes after it decide."""
    try:
        start = _read_bytes(path, _SNIFF_BYTES) if path.is_file() else b""
    except (OSError, EOFError, zlib.error):
        return False  # reading it as text reports the cause
    has_length_prefix = start[:1] < b"\x08" and start.startswith(_FIRST_FIELD_TAG, _LENGTH_PREFIX_BYTES)
    return (start.startswith(_FIRST_FIELD_TAG) or has_length_prefix) and not _TEXT_START.match(start)


def _read_protobuf(file: TextFile, keys: Collection[str], repairs: Counter[str]) -> Iterator[list[Span]]:
    try:
        data = memoryview(_read_bytes(file.path, _LIMITS.row_bytes + 1))
        if len(data) > _LIMITS.row_bytes:
            raise ValueError(f"protobuf may have up to {_LIMITS.row_bytes // 10**9} GB; split it")
        has_length_prefixes = data[:1] != _FIRST_FIELD_TAG
        offset = 0
        while offset < len(data):
            start, end = _prefixed_message(data, offset) if has_length_prefixes else _top_level_field(data, offset)
            if end > len(data) and offset:
                repairs["cut_off_lines"] += 1
                return
            yield from decode_protobuf_spans(data[start:end], keys)
            offset = end
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise file.error(None, str(error)) from None


def _prefixed_message(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the start and the end of the message whose length is at this offset."""
    start = offset + _LENGTH_PREFIX_BYTES
    return start, start + int.from_bytes(data[offset:start])


def _top_level_field(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the start and the end of one resource's field, which is also a valid message by itself.

    The field is a tag byte, its length as a varint of up to five bytes, and its content.
    """
    length = 0
    for position, byte in enumerate(data[offset + 1 : offset + 6]):
        length |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return offset, offset + position + 2 + length
    return offset, len(data) + 1


# A benchmark run.

_CLIENT_SERVICE = "trilemma bench"
_TOTAL_TIMINGS = ("total", "app")  # Server-Timing names that cover the other names
_ROUNDING_FACTOR = 1.02
_decode_record = msgspec.json.Decoder(Record, strict=False).decode


class RunSpans:
    """A run's measured requests as root spans. The server's spans join them through the `traceparent` header."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        self._file = folder / RECORDS_FILE
        self._salt = str(manifest.seeds.get("salt"))
        self.ids = {trace_ids(self._salt, record)[0] for record in self._measured_records()}
        # The ids of the traces for which the server exported spans. The caller adds them before it calls `spans`.
        self.joined: set[str] = set()
        # The other requests for which the server reported durations: "laid" end to end, or else "overlapping".
        self.timed = Counter[str]()
        if not self.ids:
            raise InputError(f"{folder} has no measured request")

    def spans(self) -> Iterator[list[Span]]:
        """Yields each request's root span, with spans for the server's durations if the server exported none."""
        run_model = self.manifest.settings.model
        segment_models: dict[str | None, str | None] = {
            entry.name: entry.settings.model for entry in self.manifest.segments
        }
        for record in self._measured_records():
            trace_id, span_id = trace_ids(self._salt, record)
            start_ns = round(self.manifest.started_unix * 1e6 + record.start_s * 1e6) * 1000
            root = Span(
                trace=trace_id,
                id=span_id,
                parent="",
                name=record.segment or "request",
                start_ns=start_ns,
                end_ns=start_ns + round(record.e2e_ms * 1e6),
                service=_CLIENT_SERVICE,
                kind=OtlpSpanKind.CLIENT,
                failed=record.error is not None,
                attributes=self._root_attributes(record, segment_models.get(record.segment) or run_model),
            )
            if trace_id in self.joined:
                yield [root]
                continue
            if self.joined:
                root.name += " (no spans)"
            yield [root, *self._duration_spans(root, record)]

    def _measured_records(self) -> Iterator[Record]:
        """Yields the measured requests that were not cancelled. A torn last line is left out."""
        try:
            with open_stored_bytes(self._file) as lines:
                for number, line in enumerate(lines, 1):
                    try:
                        record = _decode_record(line)
                    except (ValueError, RecursionError) as error:
                        if line.strip() and line.endswith(b"\n"):
                            raise InputError(f"{self._file}, line {number}: it is damaged: {error}") from None
                        continue
                    if record.phase is Phase.MEASURE and record.error is not Failure.CANCELLED:
                        yield record
        except OSError as error:
            raise InputError(f"cannot read {self._file}: {error.strerror}") from None

    def _root_attributes(self, record: Record, model: str | None) -> dict[str, object]:
        attributes: dict[str, object] = {
            OPERATION_ATTR: "request",
            MODEL_ATTR: model,
            TTFT_ATTR: None if record.ttft_ms is None else record.ttft_ms / 1000,
        }
        if not record.tokens_estimated:
            attributes |= {
                INPUT_TOKENS_ATTR: record.input_tokens,
                OUTPUT_TOKENS_ATTR: record.output_tokens,
                CACHED_TOKENS_ATTR: record.cached_tokens,
                CACHE_WRITE_TOKENS_ATTR: record.cache_write_tokens,
                REASONING_TOKENS_ATTR: record.reasoning_tokens,
                BILLING_ATTR: billing_attribute(record),
            }
        return attributes

    def _duration_spans(self, root: Span, record: Record) -> Iterator[Span]:
        """Yields a span for each duration that the server reported.

        Durations have no start. If they fit in the request they are laid end to end, and otherwise they are not placed.
        """
        reported_ms = record.server_timing or _engine_durations_ms(record)
        parts_ms = {name: ms for name, ms in reported_ms.items() if name.lower() not in _TOTAL_TIMINGS} or reported_ms
        totals_ms = [ms for name, ms in reported_ms.items() if name not in parts_ms]
        fits = sum(parts_ms.values()) <= min([record.e2e_ms, *totals_ms]) * _ROUNDING_FACTOR
        if parts_ms:
            self.timed["laid" if fits else "overlapping"] += 1
        start_ns = root.start_ns
        for number, (name, ms) in enumerate(parts_ms.items()):
            end_ns = start_ns + round(ms * 1e6)
            if fits:
                end_ns = min(end_ns, root.end_ns)
            is_model_work = not record.server_timing and name in ("prefill", "decode")
            yield Span(
                trace=root.trace,
                id=f"{root.id}.{number}",
                parent=root.id,
                name=name,
                start_ns=start_ns,
                end_ns=end_ns,
                service=_CLIENT_SERVICE,
                attributes={OPERATION_ATTR: "chat"} if is_model_work else None,
                has_start_time=fits,
            )
            if fits:
                start_ns = end_ns


def _engine_durations_ms(record: Record) -> dict[str, float]:
    durations_ms = {
        "load": record.server_load_ms,
        "queue": record.server_queue_ms,
        "prefill": record.server_prefill_ms,
        "decode": record.server_decode_ms,
    }
    return {name: ms for name, ms in durations_ms.items() if ms is not None}


# A formula.

_MAX_SAMPLED_TRACES = 20_000
_MAX_SAMPLED_SPANS = 400_000


class _SampledStage(NamedTuple):
    """One stage's span in every sampled trace. Times are in microseconds from the trace's start."""

    start: Ints
    end: Ints
    present: Mask


class FormulaSampler:
    """Simulates traces from a formula and the distributions of its stages, which are drawn independently."""

    def __init__(self, formula: FormulaTerm, distributions: Sequence[StageDistribution], seed: int) -> None:
        self._distributions = {distribution.name: distribution for distribution in distributions}
        self._occurrences = Counter(formula_leaves(formula))
        self._check_names([leaf for leaf in self._occurrences if isinstance(leaf, str)])
        self._trace_count = min(_MAX_SAMPLED_TRACES, _MAX_SAMPLED_SPANS // self._occurrences.total())
        self._rng = np.random.default_rng(seed)
        self._times_sampled = Counter[str]()
        self._stages: dict[str, _SampledStage] = {}
        self._parallel_pairs: set[tuple[str, str]] = set()
        start = np.zeros(self._trace_count, np.int64)
        self._root = _SampledStage(start, self._sample(formula, start), np.ones(self._trace_count, bool))

    def spans(self) -> CollectedSpans:
        """Returns the simulated traces: a root in each, with every stage as its child."""
        start, end, present = map(np.concatenate, zip(self._root, *self._stages.values(), strict=True))
        rows = np.flatnonzero(present)
        name, trace = np.divmod(rows, self._trace_count)
        columns = SpanColumns(
            trace=trace,
            parent=np.full(len(rows), -1),
            name=name,
            start=start[rows],
            end=end[rows],
            service=np.zeros(len(rows), np.int64),
            kind=np.zeros(len(rows), np.int64),
            failed=np.zeros(len(rows), bool),
            waited=np.ones(len(rows), bool),
            role=np.zeros(len(rows), np.int64),
            first_token=np.full(len(rows), -1),
            usage=np.full(len(rows), -1),
        )
        return CollectedSpans(
            columns=columns,
            key=rows + 1,
            parent_key=np.where(name > 0, trace + 1, 0),
            names=["(request)", *self._stages],
            trace_ids=[""] * self._trace_count,
        )

    def concurrent(self, names: list[str]) -> Mask:
        """Returns a matrix that says which of the stages with these names run in parallel in the formula."""
        return np.array([[(name, other) in self._parallel_pairs for other in names] for name in names])

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if name not in self._distributions:
                raise InputError(f"--formula has {name}, whose times are unknown; add --stage {name}=p50:30ms,p99:90ms")
        for name in self._distributions:
            if name not in names:
                raise InputError(f"--stage {name} is not in the formula; {suggestion(name, names)[:300]}")

    def _sample(self, term: FormulaTerm, start: Ints) -> Ints:
        """Draws the spans of a term that starts at these times, and returns the times at which it ends."""
        if not isinstance(term, FormulaNode):
            return self._sample_leaf(term, start)
        end = start
        if term.operator == "+":
            for inner in term.terms:
                end = self._sample(inner, end)
            return end
        branches = []
        for inner in term.terms:
            stages_before = len(self._stages)
            end = np.maximum(end, self._sample(inner, start))
            branches.append(list(self._stages)[stages_before:])
        for branch, other_branch in itertools.permutations(branches, 2):
            self._parallel_pairs.update(itertools.product(branch, other_branch))
        return end

    def _sample_leaf(self, leaf: str | float, start: Ints) -> Ints:
        if isinstance(leaf, str):
            distribution = self._distributions[leaf]
        else:
            distribution = StageDistribution(f"{format_formula(leaf)} ms", low_ms=leaf, high_ms=leaf)
        ms = self._rng.uniform(distribution.low_ms, distribution.high_ms, self._trace_count)
        ms *= self._rng.lognormal(0, distribution.sigma, self._trace_count)
        present = self._rng.random(self._trace_count) < distribution.share
        duration_us = np.where(present, np.minimum(ms, MAX_STAGE_MS) * 1000, 0.0)
        end: Ints = start + duration_us.round().astype(np.int64)
        name = distribution.name
        self._times_sampled[name] += 1
        if self._occurrences[leaf] > 1:
            name += f"#{self._times_sampled[name]}"
        self._stages[name] = _SampledStage(start, end, present)
        return end
