"""Reads requests.jsonl into a table, quickly.

Gaps outnumber everything else a hundred to one, so they go from text to an array without ever being Python
objects, on a second thread. A block that is in any way unusual is read line by line instead.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.records.record import LARGEST_COUNT, Record
from trilemma.records.table import Gaps, Table, TableBuilder

LONGEST_LINE = 256 * 10**6
_BLOCK = 2**20
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_TO_SPACES = bytes.maketrans(b"[],", b"   ")

_Unparsed = msgspec.defstruct(
    "_Unparsed", [("gaps_us", msgspec.Raw, msgspec.Raw(b"[]"))], bases=(Record,), kw_only=True
)
_decode_block = msgspec.json.Decoder(_Unparsed).decode_lines
_decode_line = msgspec.json.Decoder(Record).decode


def read_table(file: Path) -> Table:
    builder = TableBuilder()
    try:
        with file.open("rb") as source, ThreadPoolExecutor(1) as helper:
            waiting: list[tuple[int, bytes, Sequence[Any], Future[Gaps | None]]] = []
            for start, block in _blocks(source):
                try:
                    batch = _decode_block(block)
                except _UNREADABLE:
                    batch = []
                waiting.append((start, block, batch, helper.submit(_gaps_in, batch)))
                if len(waiting) > 1:
                    _add(builder, file, *waiting.pop(0))
            for last in waiting:
                _add(builder, file, *last)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    return builder.table()


def _blocks(source: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Whole lines, and where in the file they start."""
    if source.read(3) != b"\xef\xbb\xbf":
        source.seek(0)
    while block := source.read(_BLOCK):
        yield source.tell() - len(block), block + source.readline(LONGEST_LINE)


def _gaps_in(batch: Sequence[Any]) -> Gaps | None:
    """None unless each record holds a plain list of counts."""
    text = b" -1 ".join([*(record.gaps_us for record in batch), b""])
    if not batch or text.translate(None, b"0123456789, ") != b"[]-" * len(batch):
        return None
    numbers = np.fromstring(text.translate(_TO_SPACES), np.int64, sep=" ")
    is_gap = numbers >= 0
    counts = np.diff(np.flatnonzero(~is_gap), prepend=-1) - 1
    return Gaps.of(numbers[is_gap], counts) if numbers.max() <= LARGEST_COUNT else None


def _add(
    builder: TableBuilder, file: Path, start: int, block: bytes, batch: Sequence[Any], parsed: Future[Gaps | None]
) -> None:
    share_done = (end := start + len(block)) / max(end, file.stat().st_size)
    if gaps := parsed.result():
        builder.add(batch, gaps, share_done)
    elif records := list(_records_in(file, start, block)):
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
