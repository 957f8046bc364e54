"""Reads requests.jsonl into a table, quickly.

Gaps outnumber everything else a hundred to one, so they go from text to an array without ever being Python
objects, on a second thread. A block that is in any way unusual is read line by line instead.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.records.record import LARGEST_COUNT, Record
from trilemma.records.table import Gaps, Table, TableBuilder

LONGEST_LINE = 256 * 10**6
_BLOCK, _AHEAD = 2**20, 3
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_TO_SPACES = bytes.maketrans(b"[],", b"   ")


def _default_of(field: msgspec.structs.FieldInfo) -> Any:
    made = field.default_factory is not msgspec.NODEFAULT
    return msgspec.field(default_factory=field.default_factory) if made else field.default


_Unparsed = msgspec.defstruct(
    "_Unparsed", [("gaps_us", msgspec.Raw, msgspec.Raw(b"[]"))], bases=(Record,), kw_only=True
)
# The fields that every record has. Most runs have no others, and each field costs time a million times over.
_Plain = msgspec.defstruct(
    "_Plain",
    [
        (field.name, field.type, _default_of(field))
        for field in msgspec.structs.fields(_Unparsed)
        if field.name == "gaps_us" or field.default is msgspec.NODEFAULT
    ],
    kw_only=True,
    gc=False,
    forbid_unknown_fields=True,
)
_decode_plain, _decode_any = (msgspec.json.Decoder(shape).decode_lines for shape in (_Plain, _Unparsed))
_decode_line = msgspec.json.Decoder(Record, strict=False).decode  # pandas writes counts back as 3.0


class _Block(NamedTuple):
    """Whole lines. `numbers` will be their gaps with -1 after each record's, or is None if the block is unusual."""

    start: int
    text: bytes
    records: Sequence[Any]
    numbers: Future[NDArray[np.int64]] | None


@dataclass
class _Progress:
    """Counts the bytes read of all the files together, from which the table's final size is estimated."""

    total_bytes: int
    read_bytes: int = 0

    def advance(self, size: int) -> float:
        """Gives the share that has been read. A file may grow while it is read."""
        self.read_bytes += size
        return self.read_bytes / max(self.read_bytes, self.total_bytes)


def read_table(file: Path) -> Table:
    return read_tables([(file, 0.0)])


def read_tables(files: Sequence[tuple[Path, float]]) -> Table:
    """Reads several files as one table. Each file comes with the time at which its own clock started."""
    builder = TableBuilder()
    progress = _Progress(total_bytes=sum(_size_of(file) for file, _ in files))
    for file, shift_s in files:
        builder.begin_file(shift_s)
        _read_into(builder, file, progress)
    return builder.table()


def _size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read_into(builder: TableBuilder, file: Path, progress: _Progress) -> None:
    waiting = deque[_Block]()
    try:
        with file.open("rb") as source, ThreadPoolExecutor(1) as helper:
            if source.read(3) != b"\xef\xbb\xbf":
                source.seek(0)
            while text := source.read(_BLOCK):
                waiting.append(_begin(source.tell() - len(text), text + source.readline(LONGEST_LINE), helper))
                if len(waiting) > _AHEAD:
                    _add(builder, waiting.popleft(), file, progress)
            for block in waiting:
                _add(builder, block, file, progress)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _begin(start: int, text: bytes, helper: ThreadPoolExecutor) -> _Block:
    """The helper gets one call that frees the interpreter's lock. With more, it would mostly wait for that lock."""
    records: list[Any] = []
    for decode in (_decode_plain, _decode_any):
        with contextlib.suppress(*_UNREADABLE):
            records = records or decode(text)
    lists = b" -1 ".join([*map(attrgetter("gaps_us"), records), b""])
    if not records or lists.translate(None, b"0123456789, ") != b"[]-" * len(records):
        return _Block(start, text, [], None)
    return _Block(start, text, records, helper.submit(np.fromstring, lists.translate(_TO_SPACES), np.int64, sep=" "))


def _add(builder: TableBuilder, block: _Block, file: Path, progress: _Progress) -> None:
    share_done = progress.advance(len(block.text))
    if block.numbers and (numbers := block.numbers.result()).max() <= LARGEST_COUNT:
        is_gap = numbers >= 0
        counts = np.diff(np.flatnonzero(~is_gap), prepend=-1) - 1
        builder.add(block.records, Gaps.of(numbers[is_gap], counts), share_done)
    elif records := list(_records_in(file, block.start, block.text)):
        builder.add(records, Gaps.of_records(records), share_done)


def _records_in(file: Path, start: int, block: bytes) -> Iterator[Record]:
    lines = block.split(b"\n")
    for position, line in enumerate(lines, 1):
        try:
            yield _decode_line(line)
        except _UNREADABLE as error:
            # A kill can tear the last line. The summary notices records that are missing.
            last = position == len(lines) and len(line) < LONGEST_LINE
            torn = last and line.startswith((b"{", b"\0")) and b"\r" not in line and b"}{" not in line
            if line.strip() and not (torn and not isinstance(error, msgspec.ValidationError)):
                raise InputError(
                    f"{file}, line {_lines_before(file, start) + position}, is not a request record in UTF-8 JSON: "
                    f"{error}; mend or remove that line"
                ) from None


def _lines_before(file: Path, position: int) -> int:
    with file.open("rb") as source:
        return sum(source.read(min(_BLOCK, position - done)).count(b"\n") for done in range(0, position, _BLOCK))
