"""Files of traces: JSON, JSON Lines or protobuf, plain or gzipped."""

import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from trilemma.errors import InputError
from trilemma.explain import otlp
from trilemma.explain.documents import spans_in
from trilemma.explain.span import Span
from trilemma.tables.files import Limits, TextFile

LIMITS = Limits(file_bytes=16 * 10**9, row_bytes=2 * 10**9, rows=10 * 10**6)
SUFFIXES = (".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".protobuf", ".otlp")
_FORMATS = "OTLP (JSON, JSON Lines or protobuf), Jaeger, Tempo, Langfuse or the Python SDK's JSON"
_CONTENT = re.compile(rb"\S")
_PRINTED = re.compile(rb"^[}\]],?[ \t]*$", re.MULTILINE)  # where an indented document ends
_TEXT = re.compile(rb"(?:\xef\xbb\xbf)?[\t\n\r -~]{0,64}\Z|\xff\xfe|\xfe\xff|\0\0\xfe\xff|(?:\0?[\t\n\r -~]\0?){8}")
_LARGEST_LAX = 100 * 10**6
_PREFIX = 4  # the collector's file exporter puts each message's length before it


class NoSpansError(InputError):
    """Among several files that is no reason to stop: a collector's newest may just have been opened."""


def read_spans(path: Path, keys: Collection[str], faults: Counter[str]) -> Iterator[list[Span]]:
    file, count = TextFile(path, LIMITS, may_be_cut=True), 0
    for spans in _from_protobuf(file, keys, faults) if _is_protobuf(path) else _from_json(file, keys, faults):
        count += len(spans)
        yield spans
    if not count:
        raise NoSpansError(f"{path}: it holds no span; expected {_FORMATS}")


def _from_json(file: TextFile, keys: Collection[str], faults: Counter[str]) -> Iterator[list[Span]]:
    """Only the last of several documents may be cut off."""
    if all(own.isspace() for own in file.chunks()):
        raise NoSpansError(f"{file.path}: the file is empty")
    if not file.opening().startswith(("{", "[")):
        raise file.error(None, f"expected {_FORMATS}")
    broken, whole = None, 0
    for line, text in _documents(file):
        if broken:
            raise broken
        try:
            yield from _spans_in(text, keys)
            whole += 1
        except (msgspec.ValidationError, OverflowError) as error:
            raise file.error(line, f"this is not {_FORMATS}: {str(error)[:200]}") from None
        except RecursionError:
            raise file.error(line, "the JSON is nested too deeply") from None
        except ValueError as error:
            broken = file.error(line, f"this is not valid JSON, or it is cut short: {error}")
    if broken and not whole:
        raise NoSpansError(str(broken))
    faults["cut_off_lines"] += bool(broken) or file.was_cut


def _spans_in(text: memoryview, keys: Collection[str]) -> Iterator[list[Span]]:
    given = 0
    try:
        for spans in spans_in(text, keys):
            yield spans
            given += 1
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or (strict := _made_strict(text)) is None:
            raise
        yield from itertools.islice(spans_in(strict, keys), given, None)


def _made_strict(text: memoryview) -> bytes | None:
    """Python writes NaN, a text that was cut inside an emoji has half a pair, and a line may end in a comma."""
    if len(text) > _LARGEST_LAX:
        return None
    try:
        found = json.loads(bytes(text).rstrip(b", \t\n"), parse_constant=lambda _: None)
        return json.dumps(found, ensure_ascii=False).encode(errors="replace")
    except (ValueError, RecursionError):
        return None


def _documents(file: TextFile) -> Iterator[tuple[int, memoryview]]:
    """Lines are given as they are read. Only a document of many lines needs the whole file in memory."""
    held, line, by_line = bytearray(), 1, None
    for chunk in file.chunks():
        before = len(held)
        held += chunk.encode()
        if len(held) > LIMITS.row_bytes:
            raise file.error(line, f"one document passes the limit of {LIMITS.row_bytes // 10**9} GB; use JSON Lines")
        if by_line is not False and (end := held.rfind(b"\n", before) + 1):
            if by_line is None and (first := _CONTENT.search(held, 0, end)):
                by_line = _is_json(memoryview(held)[: held.index(b"\n", first.start())])
            if by_line:
                block, held = held, held[end:]
                start, view = 0, memoryview(block)
                while start < end:
                    stop = block.index(b"\n", start) + 1
                    if _CONTENT.search(block, start, stop):
                        yield line, view[start:stop]
                    line, start = line + 1, stop
    several = by_line is False and not _is_json(memoryview(held))
    ends = [found.end() for found in _PRINTED.finditer(held)] if several else []
    yield from _split(held, [*ends, len(held)], line)


def _split(block: bytearray, ends: list[int], line: int) -> Iterator[tuple[int, memoryview]]:
    start, view = 0, memoryview(block)
    for end in ends:
        if first := _CONTENT.search(block, start, end):
            yield line + block.count(b"\n", start, first.start()), view[start:end]
        line, start = line + block.count(b"\n", start, end), end


def _is_json(text: memoryview) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return _made_strict(text) is not None
    return True


def _bytes_of(path: Path, most: int) -> bytes:
    with path.open("rb") as stored:
        zipped = stored.peek(2).startswith(b"\x1f\x8b")
        most = most if zipped else min(most, path.stat().st_size)
        source = gzip.GzipFile(fileobj=stored) if zipped else stored
        return b"".join(source.read(min(2**24, most - at)) for at in range(0, most, 2**24))


def _is_protobuf(path: Path) -> bool:
    """A message opens with the byte of a line feed, so the bytes after it decide."""
    try:
        start = _bytes_of(path, 64) if path.is_file() else b""
    except (OSError, EOFError, zlib.error):
        return False  # reading it as text names the cause
    opens = start[:1] == b"\n" or (start[:1] < b"\x08" and start[_PREFIX : _PREFIX + 1] == b"\n")
    return opens and not _TEXT.match(start)


def _from_protobuf(file: TextFile, keys: Collection[str], faults: Counter[str]) -> Iterator[list[Span]]:
    try:
        data = memoryview(_bytes_of(file.path, LIMITS.row_bytes + 1))
        if len(data) > LIMITS.row_bytes:
            raise ValueError(f"protobuf may have up to {LIMITS.row_bytes // 10**9} GB; split it")
        at = 0
        while at < len(data):
            start, end = _next_message(data, at, prefixed=data[0] != ord("\n"))
            if end > len(data) and at:
                faults["cut_off_lines"] += 1
                return
            yield from otlp.from_protobuf(data[start:end], keys)
            at = end
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise file.error(None, str(error)) from None


def _next_message(data: memoryview, at: int, *, prefixed: bool) -> tuple[int, int]:
    """Without prefixes, each resource's field is taken as a message of its own."""
    if prefixed:
        return at + _PREFIX, at + _PREFIX + int.from_bytes(data[at : at + _PREFIX])
    size = 0
    for place, byte in enumerate(data[at + 1 : at + 6]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return at, at + place + 2 + size
    return at, len(data) + 1
