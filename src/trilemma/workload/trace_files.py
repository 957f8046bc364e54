"""Reads a trace from CSV or JSON, a batch of rows at a time, so that no row stays a Python object."""

import contextlib
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.tables.columns import Column, are_sound, as_text, number_readings
from trilemma.tables.delimited import Batch, Delimited, key_of
from trilemma.tables.documents import documents
from trilemma.tables.files import Limits, TextFile
from trilemma.tables.moments import is_time_of_day, looks_like_a_moment, moment_readings
from trilemma.units import counted, format_ms, format_number
from trilemma.workload.segments import MOST_SEGMENTS
from trilemma.workload.trace import Blocks, Trace
from trilemma.workload.trace_layout import SECONDS_IN, Layout

LIMITS = Limits(file_bytes=4 * 10**9, row_bytes=4 * 10**6, rows=50 * 10**6)
_BATCH = 5000
_DEEPEST_KEY = 4
_LONG_PAUSE_S = 3600
_LONGEST_S = 1e11


def read_trace(path: Path, layout: Layout, speed: float = 1.0) -> Trace:
    file = TextFile(path, LIMITS)
    if file.kind not in ("json", "jsonl", "ndjson") and not file.opening().startswith(("{", "[")):
        table = Delimited(file, layout.is_wanted)
        return _Builder(file, layout, table.names, table.header_line, table.separator).build(table.batches(), speed)
    file.opening()
    opening = list(itertools.islice(documents(file), _BATCH // 5))
    if not opening or not isinstance(opening[0][1], dict):
        raise file.error(opening[0][0] if opening else None, "expected an object for each request")
    line = opening[0][0]
    first = list({key_of(name): name for _, row in opening if isinstance(row, dict) for name in _flat(row)}.values())
    names = [name for name in first if layout.is_wanted(name)]
    _Builder(file, layout, first, line)  # its message about a missing column lists them all
    # Whatever the quick way stumbles on is read again by the way that knows every line.
    with contextlib.suppress(InputError, msgspec.DecodeError, RecursionError, ValueError):
        builder = _Builder(file, layout, names, line)
        return builder.build(_plain_lines(file, names, builder.positions.get("blocks")), speed)
    file.notes.clear()
    return _Builder(file, layout, names, line).build(_any_json(file, names), speed)


def _plain_lines(file: TextFile, names: list[str], blocks_at: int | None) -> Iterator[Batch]:
    kinds = [(f"f{n}", msgspec.Raw if n == blocks_at else int | float | str) for n in range(len(names))]
    row = msgspec.defstruct("Row", kinds, rename={f"f{n}": name for n, name in enumerate(names)}, gc=False)
    decode, count = msgspec.json.Decoder(row).decode_lines, 0
    for line, block in file.blocks():
        if rows := decode(block.encode()):
            file.check_rows(count := count + len(rows))
            if block.count("\n", 0, len(block.rstrip())) != len(rows) - 1:
                raise ValueError("blank lines would put the line numbers out")
            yield Batch(range(line, line + len(rows)), [list(map(attrgetter(name), rows)) for name, _ in kinds])


def _flat(row: dict[str, Any], above: str = "") -> dict[str, Any]:
    """Nested keys get dotted names, such as usage.prompt_tokens."""
    flat: dict[str, Any] = {}
    for name, cell in row.items():
        inside = isinstance(cell, dict) and above.count(".") < _DEEPEST_KEY
        flat |= _flat(cell, f"{above}{name}.") if inside else {above + name: cell}
    return flat


def _any_json(file: TextFile, names: list[str]) -> Iterator[Batch]:
    rows, keys = documents(file), list(map(key_of, names))
    while batch := list(itertools.islice(rows, _BATCH)):
        table = []
        for line, row in batch:
            if not isinstance(row, dict):
                raise file.error(line, "expected an object for each request")
            by_key = {} if all(name in row for name in names) else {key_of(n): cell for n, cell in _flat(row).items()}
            table.append([row.get(name, by_key.get(key)) for name, key in zip(names, keys, strict=True)])
        yield Batch([line for line, _ in batch], list(zip(*table, strict=True)))


class _Builder:
    def __init__(self, file: TextFile, layout: Layout, names: Sequence[str], line: int, separator: str = "") -> None:
        self._file, self._layout, self._names, self._separator = file, layout, names, separator
        try:
            self.positions = layout.positions(names)
        except InputError as error:
            raise file.error(line, str(error)) from None
        self._columns: dict[str, Column] = {}
        self._dated = False
        self._lines: list[Any] = []
        self._codes: list[Any] = []
        self._segments: dict[str, int] = {}
        self._blocks = bytearray()
        self._block_sizes: list[Any] = []
        self._block_counts: list[Any] = []

    def build(self, batches: Iterator[Batch], speed: float) -> Trace:
        for lines, columns in batches:
            self._lines.append(np.asarray(lines, np.uint32))
            cells = {role: columns[position] for role, position in self.positions.items()}
            if (dates := cells.pop("date", None)) and is_time_of_day(as_text(cells["time"][0])):
                cells["time"] = [f"{date} {time}" for date, time in zip(dates, cells["time"], strict=True)]
            for role, own in cells.items():
                self._add(role, own, lines)
        if not self._lines:
            raise self._file.error(None, "it has a header and no rows")
        self._agree_on_decimal_mark()
        file, times = self._file, self._times()
        order = np.argsort(times, kind="stable")
        if not (float(times.max()) - float(times.min())) / speed < _LONGEST_S:
            odd = order[-1] if abs(times[order[-1]]) > abs(times[order[0]]) else order[0]
            raise file.error(self._line_of(odd), "its time is centuries from another row's; check --trace-time-unit")
        if late := int((np.diff(times) < 0).sum()):
            file.notes.append(f"{file.path}: its times go backwards at {counted(late, 'row')}; the rows are sorted.")
        trace = Trace(str(file.path), (times[order] - times.min()) / speed, speed=speed, notes=file.notes)
        self._note_odd_times(trace, order)
        inputs, outputs = self._counts("input"), self._counts("output")
        trace.input_tokens, trace.output_tokens = (None if c is None else c[order] for c in (inputs, outputs))
        if self._codes:
            trace.segments, trace.segment_names = np.concatenate(self._codes)[order], list(self._segments)
        if self._blocks and inputs is not None:
            self._check_blocks(inputs)
            sizes = np.concatenate(self._block_sizes)
            ends = np.cumsum(sizes)
            trace.blocks = Blocks(self._blocks, (ends - sizes)[order], ends[order], self._layout.block_tokens)
        return trace

    def _add(self, role: str, cells: Sequence[Any], lines: Sequence[int]) -> None:
        if role == "blocks":
            self._add_blocks(cells, lines)
            return
        if not self._separator and role in self._columns and not (self._dated and role == "time"):
            with contextlib.suppress(OverflowError):
                plain = set(map(type, cells)) <= {int, float}
                if plain and are_sound(values := np.fromiter(cells, np.float64), counts=role != "time"):
                    self._columns[role].add_numbers(values)
                    return
        texts = cells if self._separator else list(map(as_text, cells))
        if role == "segment":
            self._add_segments(texts, lines)
            return
        if role not in self._columns:
            self._columns[role] = self._new_column(role, texts[0])
        self._columns[role].add(texts, lines)

    def _new_column(self, role: str, first: str) -> Column:
        layout, name = self._layout, self._names[self.positions[role]]
        if role == "time" and looks_like_a_moment(first):
            self._dated = True
            return Column(self._file, name, moment_readings(first, layout.date_order), "--date-order", relative=True)
        decimal = layout.decimal if self._separator else "point"
        readings = number_readings(counts=role != "time", decimal=decimal, separator=self._separator)
        return Column(self._file, name, readings, "--decimal")

    def _add_segments(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        codes = {}
        for cell in dict.fromkeys(cells):
            name = unicodedata.normalize("NFKC", " ".join(cell.split()))
            name = next((known for known in self._segments if known.casefold() == name.casefold()), name)
            codes[cell] = self._segments.setdefault(name, len(self._segments))
            if not name or not name.isprintable() or len(self._segments) > MOST_SEGMENTS:
                limit = f"expected a printable name, and at most {MOST_SEGMENTS} different ones"
                raise self._file.error(lines[cells.index(cell)], f"the segment is {cell[:60]!r}; {limit}")
        self._codes.append(np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells)))

    def _add_blocks(self, cells: Sequence[Any], lines: Sequence[int]) -> None:
        texts = cells if isinstance(cells[0], msgspec.Raw) else list(map(_block_names, cells))
        text, sizes = b"".join(texts), np.fromiter(map(len, texts), np.int64, len(texts))
        if not _are_block_lists(text, len(texts)):
            bad = next(number for number, one in enumerate(texts) if not _are_block_lists(bytes(one), 1))
            name = self._names[self.positions["blocks"]]
            raise self._file.error(lines[bad], f"{name} must be a list of whole numbers, such as [0, 14, 15]")
        commas = np.add.reduceat(np.frombuffer(text, np.uint8) == ord(","), np.cumsum(sizes) - sizes, dtype=np.int32)
        self._blocks += text
        self._block_sizes.append(sizes)
        self._block_counts.append(commas + (sizes > len(b"[]")))

    def _check_blocks(self, inputs: Any) -> None:
        counts, size = np.concatenate(self._block_counts), self._layout.block_tokens
        if len(wrong := np.flatnonzero((counts > -(-inputs // size)) | ((counts > 0) & (counts < inputs // size)))):
            row = wrong[0]
            cause = f"{counted(counts[row], 'block')} of {size} tokens cannot make a prompt of {inputs[row]:,}"
            fix = "give the size of a block with --trace-block-tokens, or ignore them with --trace-columns blocks=none"
            raise self._file.error(self._line_of(row), f"{cause}; {fix}")

    def _note_odd_times(self, trace: Trace, order: Any) -> None:
        pauses_s, notes = np.diff(trace.times_s), self._file.notes
        if len(pauses_s) and not pauses_s.any():
            notes.append(f"{trace.source}: every row has the same time, so all leave at once. Were the times rounded?")
        elif pauses_s.max(initial=0) > _LONG_PAUSE_S:
            line, hours = self._line_of(order[pauses_s.argmax() + 1]), format_number(pauses_s.max() / 3600)
            notes.append(
                f"{trace.source}: nothing is sent for {hours} hours before line {line}. Check the times there."
            )

    def _agree_on_decimal_mark(self) -> None:
        numbers = [column for role, column in self._columns.items() if role != "time" or not self._dated]
        marks = {"point", "comma"}.intersection(*(column.readings for column in numbers))
        if not marks:
            raise self._file.error(None, "its columns differ on the decimal mark; --decimal point or comma shows where")
        for column in numbers:
            column.keep_only(marks)

    def _times(self) -> Any:
        times, name = self._columns["time"].values(), self._names[self.positions["time"]]
        unit = "s" if self._dated else self._layout.unit_of(name, self._names, float(np.median(times)))
        if unit is None:
            like_mooncake = "inputlength" in map(key_of, self._names) and not (times % 1).any()
            unit, word = ("ms", "milliseconds") if like_mooncake else ("s", "seconds")
            lasts = format_ms(np.ptp(times) * SECONDS_IN[unit] * 1000)
            fix = "--trace-time-unit names another unit"
            self._file.notes.append(f"{self._file.path}: {name} is taken as {word}, so the trace lasts {lasts}; {fix}.")
        return times * SECONDS_IN[unit]

    def _counts(self, role: str) -> Any:
        if role not in self._columns:
            return None
        counts = self._columns[role].values().astype(np.int32)
        if len(zeros := np.flatnonzero(counts == 0)):
            self._file.notes.append(
                f"{self._file.path}: {self._names[self.positions[role]]} is 0 in {counted(len(zeros), 'row')}, "
                f"first on line {self._line_of(zeros[0])}; each is sent with 1 token."
            )
        return np.maximum(counts, 1)

    def _line_of(self, row: int) -> int:
        return int(np.concatenate(self._lines)[row])


def _block_names(cell: Any) -> bytes:
    if isinstance(cell, list):
        return f"[{','.join(str(name).removesuffix('.0') for name in cell)}]".encode(errors="replace")
    names = as_text(cell).strip().strip("[]").replace(";", " ").replace(",", " ").split()
    return f"[{','.join(names)}]".encode(errors="replace")


def _are_block_lists(text: bytes, count: int) -> bool:
    return text.translate(None, b"0123456789-, ") == b"[]" * count
