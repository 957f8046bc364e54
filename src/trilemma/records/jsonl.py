"""The JSON Lines files of a run: requests.jsonl, scores.jsonl and timeline.jsonl.

requests.jsonl is the large one, and is read in blocks for speed. Its inter-token gaps outnumber all its other values a
hundred to one, so they go from text to an array on a second thread, without ever being Python objects. A block that is
unusual in any way is decoded line by line instead, which also finds the line to name in an error.

A kill can tear the last line of requests.jsonl or timeline.jsonl. That line is left out. Any other damage is an error.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.files.text import open_stored, open_stored_bytes
from trilemma.records.columns import CHECK_CODES, SCORE_COLUMNS, BatchGaps, ColumnBuilder, Floats, Ints
from trilemma.records.record import MAX_COUNT, Count, QualityCheck, Record, Share
from trilemma.records.storage import write_atomically
from trilemma.records.table import Table

SCORES_FILE = "scores.jsonl"
TIMELINE_FILE = "timeline.jsonl"

_BLOCK_BYTES = 2**20
_BLOCKS_AHEAD = 3  # how far decoding may run ahead of the thread that parses the gaps
_MAX_RECORD_BYTES = 256 * 10**6
_MAX_SCORE_LENGTH = 10_000
_MAX_READING_LENGTH = 100_000
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeError)
_PUNCTUATION_TO_SPACES = bytes.maketrans(b"[],", b"   ")


# requests.jsonl


def read_table(file: Path) -> Table:
    """Reads a requests.jsonl into a table."""
    return read_tables([(file, 0.0)])


def read_tables(files: Sequence[tuple[Path, float]]) -> Table:
    """Reads several requests.jsonl files into one table. Each is paired with the time at which its clock started."""
    builder = ColumnBuilder()
    progress = _ReadProgress(total_bytes=sum(_file_size(file) for file, _ in files))
    for file, shift_s in files:
        builder.begin_file(shift_s)
        _read_records(builder, file, progress)
    return Table.from_builder(builder)


def _copy_default(field: msgspec.structs.FieldInfo) -> Any:
    if field.default_factory is msgspec.NODEFAULT:
        return field.default
    return msgspec.field(default_factory=field.default_factory)


# A record whose gaps are left as JSON text.
_RawGapsRecord = msgspec.defstruct(
    "_RawGapsRecord", [("gaps_us", msgspec.Raw, msgspec.Raw(b"[]"))], bases=(Record,), kw_only=True
)
# The same, with only the fields that every line has. Most runs have no others, and each field costs time on every line.
_BasicRecord = msgspec.defstruct(
    "_BasicRecord",
    [
        (field.name, field.type, _copy_default(field))
        for field in msgspec.structs.fields(_RawGapsRecord)
        if field.name == "gaps_us" or field.default is msgspec.NODEFAULT
    ],
    kw_only=True,
    gc=False,
    forbid_unknown_fields=True,
)
_BLOCK_DECODERS = (msgspec.json.Decoder(_BasicRecord), msgspec.json.Decoder(_RawGapsRecord))  # the faster one first
_decode_record = msgspec.json.Decoder(Record, strict=False).decode  # not strict, since pandas writes a count as 3.0


class _RecordBlock(NamedTuple):
    """Whole lines of a requests.jsonl, whose gaps are being parsed in the background."""

    number: int  # its position in the file
    text: bytes
    records: Sequence[Any]
    gaps_us: Future[Ints] | None  # all gaps, with -1 after each record's; None if the block is unusual


@dataclass
class _ReadProgress:
    """Counts the bytes read from all files together, from which the table's final size is estimated."""

    total_bytes: int
    read_bytes: int = 0

    def advance(self, size: int) -> float:
        """Counts more bytes and returns the share read so far. A file may grow while it is read."""
        self.read_bytes += size
        return self.read_bytes / max(self.read_bytes, self.total_bytes)


def _file_size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read_records(builder: ColumnBuilder, file: Path, progress: _ReadProgress) -> None:
    pending = deque[_RecordBlock]()
    try:
        with ThreadPoolExecutor(1) as executor:
            for number, text in enumerate(_read_blocks(file)):
                pending.append(_decode_block(number, text, executor))
                if len(pending) > _BLOCKS_AHEAD:
                    _add_block(builder, pending.popleft(), file, progress)
            for block in pending:
                _add_block(builder, block, file, progress)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read_blocks(file: Path) -> Iterator[bytes]:
    """Yields a file in blocks of whole lines."""
    with open_stored_bytes(file) as source:
        while block := source.read(_BLOCK_BYTES):
            yield block + source.readline(_MAX_RECORD_BYTES)


def _decode_block(number: int, text: bytes, executor: ThreadPoolExecutor) -> _RecordBlock:
    """Decodes a block's records, and starts to parse their gaps on the other thread.

    That thread gets a single call that releases the GIL. With more to do, it would mostly wait for the GIL.
    """
    records: list[Any] = []
    for decoder in _BLOCK_DECODERS:
        with contextlib.suppress(*_DECODE_ERRORS):
            records = decoder.decode_lines(text)
            break
    gap_lists = b" -1 ".join([*map(attrgetter("gaps_us"), records), b""])
    has_only_flat_integer_lists = gap_lists.translate(None, b"0123456789, ") == b"[]-" * len(records)
    if not records or not has_only_flat_integer_lists:
        return _RecordBlock(number, text, records=[], gaps_us=None)
    gaps_us = executor.submit(np.fromstring, gap_lists.translate(_PUNCTUATION_TO_SPACES), np.int64, sep=" ")
    return _RecordBlock(number, text, records, gaps_us)


def _add_block(builder: ColumnBuilder, block: _RecordBlock, file: Path, progress: _ReadProgress) -> None:
    share_done = progress.advance(len(block.text))
    if block.gaps_us is not None:
        numbers = block.gaps_us.result()
        if numbers.max() <= MAX_COUNT:
            is_gap = numbers >= 0
            counts = np.diff(np.flatnonzero(~is_gap), prepend=-1) - 1
            builder.add(block.records, BatchGaps.from_values(numbers[is_gap], counts), share_done)
            return
    records = list(_decode_line_by_line(block, file))
    if records:
        builder.add(records, BatchGaps.from_records(records), share_done)


def _decode_line_by_line(block: _RecordBlock, file: Path) -> Iterator[Record]:
    """Yields a block's records. A torn last line is skipped here, and the summary reports the missing record."""
    lines = block.text.split(b"\n")
    for position, line in enumerate(lines, 1):
        try:
            yield _decode_record(line)
        except _DECODE_ERRORS as error:
            is_last = position == len(lines)
            if not line.strip() or (is_last and _is_torn(line, error)):
                continue
            earlier_blocks = itertools.islice(_read_blocks(file), block.number)
            number = sum(text.count(b"\n") for text in earlier_blocks) + position
            raise InputError(
                f"{file}, line {number}, is not a request record in UTF-8 JSON: {error}; mend or remove that line"
            ) from None


def _is_torn(line: bytes, error: Exception) -> bool:
    """Returns whether a line is the start of one record, rather than a wrong record or several without line feeds."""
    if isinstance(error, msgspec.ValidationError) or len(line) >= _MAX_RECORD_BYTES:
        return False
    return line.startswith((b"{", b"\0")) and b"\r" not in line and b"}{" not in line


# scores.jsonl


class AnswerScore(msgspec.Struct, gc=False, omit_defaults=True):
    """The score of one answer to a golden set. It holds neither the prompt nor the answer."""

    index: Count  # that of the request's record
    case: Count  # the line of the golden set
    score: Share | None  # 0 for a failed request, and None for an answer that could not be scored
    missed: QualityCheck | None = None
    truncated: bool = False  # the answer stopped at the length limit


def write_scores(folder: Path, scores: Iterable[AnswerScore]) -> None:
    """Replaces a run's scores.jsonl."""
    write_atomically(folder / SCORES_FILE, msgspec.json.Encoder().encode_lines(scores))


def with_scores(table: Table, folder: Path) -> Table:
    """Returns the table with the columns `case`, `score`, `missed` and `truncated` added, if the run was scored."""
    scores = sorted(_read_scores(folder / SCORES_FILE), key=attrgetter("index"))
    if not scores:
        return table
    rows = [
        (score.index, score.case, score.score, CHECK_CODES[score.missed] if score.missed else None, score.truncated)
        for score in scores
    ]
    indexes, *score_values = np.array(rows, np.float64).T
    positions = np.minimum(np.searchsorted(indexes, table["index"]), len(indexes) - 1)
    is_scored = indexes[positions] == table["index"]
    score_columns = {
        name: np.where(is_scored, values[positions], np.nan)
        for name, values in zip(SCORE_COLUMNS, score_values, strict=True)
    }
    return replace(table, columns=table.columns | score_columns)


def _read_scores(file: Path) -> Iterator[AnswerScore]:
    decode = msgspec.json.Decoder(AnswerScore, strict=False).decode
    for number, line in _read_optional_lines(file, _MAX_SCORE_LENGTH):
        try:
            yield decode(line)
        except _DECODE_ERRORS as error:
            raise InputError(f"{file}, line {number}, is not a score: {error}; mend or remove it") from None


def _read_optional_lines(file: Path, max_length: int) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number, and nothing if the file does not exist."""
    try:
        with open_stored(file, errors="replace") as source:
            for number, line in enumerate(iter(lambda: source.readline(max_length), ""), 1):
                if line.strip():
                    yield number, line
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


# timeline.jsonl

_decode_readings = msgspec.json.Decoder(dict[str, Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] | None]).decode


def append_readings(folder: Path, t_s: float, readings: Mapping[str, float]) -> None:
    """Appends the readings of one moment to a run's timeline. A full disk is ignored: it ends the run anyway."""
    line = msgspec.json.encode({"t_s": round(t_s, 4)} | {name: round(value, 6) for name, value in readings.items()})
    with contextlib.suppress(OSError), (folder / TIMELINE_FILE).open("ab") as file:
        file.write(line + b"\n")


class Timeline:
    """The metrics that were sampled from the server and the machines during a run, on the same clock as `start_s`.

    As in Prometheus, a name that ends in `_total` is a counter, and any other is a gauge.
    """

    def __init__(self, points: Mapping[str, list[tuple[float, float]]] | None = None) -> None:
        self._series = {name: np.array(sorted(pairs)).T for name, pairs in (points or {}).items()}

    @classmethod
    def read(cls, folder: Path) -> "Timeline":
        """Reads a run's timeline.jsonl. The timeline is empty if there is none."""
        file = folder / TIMELINE_FILE
        points = defaultdict[str, list[tuple[float, float]]](list)
        for number, line in _read_optional_lines(file, _MAX_READING_LENGTH):
            try:
                readings = {name: value for name, value in _decode_readings(line).items() if value is not None}
                t_s = readings.pop("t_s")
            except (*_DECODE_ERRORS, KeyError) as error:
                is_torn = not line.endswith("\n") and len(line) < _MAX_READING_LENGTH
                if is_torn:
                    continue
                raise InputError(
                    f"{file}, line {number}, is not a reading: {error}; mend or remove that line"
                ) from None
            for name, value in readings.items():
                points[name].append((t_s, value))
        return cls(points)

    def levels(self, name: str, start_s: float, end_s: float) -> Floats:
        """Returns the readings of a gauge within a period."""
        times, values = self._times_and_values(name)
        return np.asarray(values[(times >= start_s) & (times <= end_s)])

    def counter(self, name: str) -> tuple[Floats, Floats]:
        """Returns the times of a counter's readings, and its increase since the first. A fall counts as a reset."""
        times, values = self._times_and_values(name)
        steps = np.diff(values, prepend=values[:1])
        return times, np.cumsum(np.where(steps < 0, values, steps))

    def rise(self, name: str, start_s: float, end_s: float) -> float | None:
        """Returns a counter's increase over a period, or None unless its readings cover nearly all of the period."""
        times, increases = self.counter(name)
        slack_s = 0.02 * (end_s - start_s) + 0.05
        if len(times) < 2 or times[0] > start_s + slack_s or times[-1] < end_s - slack_s:
            return None
        at_start, at_end = np.interp([start_s, end_s], times, increases)
        return float(at_end - at_start)

    def widened(self, name: str, start_s: float, end_s: float) -> tuple[float, float]:
        """Widens a period to the readings around it, for a counter that jumps and so cannot be interpolated."""
        times, _ = self._times_and_values(name)
        before = times[times <= start_s]
        after = times[times >= end_s]
        if len(before):
            start_s = float(before[-1])
        if len(after):
            end_s = float(after[0])
        return start_s, end_s

    def _times_and_values(self, name: str) -> tuple[Floats, Floats]:
        times, values = self._series.get(name, np.empty((2, 0)))
        return times, values
