"""Reads a trace from CSV or JSON, a batch of rows at a time, so that no row stays a Python object."""

import contextlib
import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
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
from trilemma.units import counted, format_number
from trilemma.workload.rate_documents import series_in_json
from trilemma.workload.rate_series import Series
from trilemma.workload.rate_tables import Rows, holds_rates, may_hold_rates, series_in_rows
from trilemma.workload.rate_traces import Replay, trace_of_rates
from trilemma.workload.segments import MOST_SEGMENTS
from trilemma.workload.trace import Blocks, Trace
from trilemma.workload.trace_layout import NONE, RATE_TIMES, SECONDS_IN, Layout
from trilemma.workload.trace_times import format_length, inferred_unit, stated_unit, unit_question

LIMITS = Limits(file_bytes=4 * 10**9, row_bytes=4 * 10**6, rows=50 * 10**6)
_BATCH = 5000
_DEEPEST_KEY = 4
_LONG_PAUSE_S = 3600
_LONGEST_S = 1e11
_EVEN_ROWS = 10
_EVEN_STEP_S = 10


def read_trace(
    path: Path, layout: Layout, speed: float = 1.0, *, seed: int = 0, duration_s: float | None = None
) -> Trace:
    """A table of rates needs `seed` for its arrivals, and draws them only a little past `duration_s`."""
    file = TextFile(path, LIMITS)
    replay = Replay(speed, seed, duration_s)
    if file.kind in ("json", "jsonl", "ndjson") or file.opening().startswith(("{", "[")):
        return _of_json(file, layout, replay)
    table = Delimited(file, lambda name: layout.is_wanted(name) or key_of(name) in RATE_TIMES)
    if series := _rates_in(file, table.names, table.separator, table.batches, layout):
        return trace_of_rates(file, series, layout, replay)
    return _Builder(file, layout, table.names, table.header_line, table.separator).build(table.batches(), speed)


def _rates_in(
    file: TextFile, names: Sequence[str], separator: str, batches: Callable[[], Iterator[Batch]], layout: Layout
) -> list[Series] | None:
    """None if each row is a request."""
    if not may_hold_rates(names, layout):
        return None
    sample = Rows.of(file, names, separator, itertools.islice(batches(), 1))
    if not holds_rates(sample, layout):
        return None
    series = series_in_rows(Rows.of(file, names, separator, batches()), layout)
    if not series:
        raise file.error(None, "it is a table of rates without a column of numbers")
    return series


def _of_json(file: TextFile, layout: Layout, replay: Replay) -> Trace:
    if layout.columns.get("rate") != NONE and (series := series_in_json(file)) is not None:
        return trace_of_rates(file, series, layout, replay)
    speed = replay.speed
    opening = list(itertools.islice(documents(file), _BATCH // 5))
    if not opening or not isinstance(opening[0][1], dict):
        raise file.error(opening[0][0] if opening else None, "expected an object for each request")
    line = opening[0][0]
    first = list({key_of(name): name for _, row in opening if isinstance(row, dict) for name in _flat(row)}.values())
    if series := _rates_in(file, first, "", lambda: _any_json(file, first), layout):
        return trace_of_rates(file, series, layout, replay)
    names = [name for name in first if layout.is_wanted(name)]
    _Builder(file, layout, first, line)  # its message about a missing column lists them all
    # Whatever the quick way stumbles on is read again by the way that knows every line.
    with contextlib.suppress(InputError, msgspec.DecodeError, RecursionError, ValueError):
        builder = _Builder(file, layout, names, line, all_names=first)
        return builder.build(_plain_lines(file, names, builder.positions.get("blocks")), speed)
    file.notes.clear()
    return _Builder(file, layout, names, line, all_names=first).build(_any_json(file, names), speed)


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
    """`names` are those of the columns that it is given, which may be a part of the file's `all_names`."""

    def __init__(
        self,
        file: TextFile,
        layout: Layout,
        names: Sequence[str],
        line: int,
        separator: str = "",
        all_names: Sequence[str] = (),
    ) -> None:
        self._all_names = all_names or names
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
        elif len(pauses_s) >= _EVEN_ROWS and np.ptp(pauses_s) < 1e-3 and pauses_s[0] * trace.speed >= _EVEN_STEP_S:
            notes.append(
                f"{trace.source}: its rows are all {format_length(pauses_s[0] * trace.speed)} apart, as in a table of "
                "totals, yet each is sent as one request. --trace-columns rate=NAME names a column of requests."
            )

    def _agree_on_decimal_mark(self) -> None:
        numbers = [column for role, column in self._columns.items() if role != "time" or not self._dated]
        marks = {"point", "comma"}.intersection(*(column.options for column in numbers))
        if not marks:
            raise self._file.error(None, "its columns differ on the decimal mark; --decimal point or comma shows where")
        for column in numbers:
            column.keep_only(marks)

    def _times(self) -> Any:
        times = self._columns["time"].values()
        name = self._names[self.positions["time"]]
        if self._dated or times.min() == times.max():
            return times
        if unit := stated_unit(self._layout, name, times):
            return times * SECONDS_IN[unit]
        if not float(times.max()) - float(times.min()) < _LONGEST_S * 1e9:
            return times  # too far apart in any unit, which the caller reports
        inferred = inferred_unit(self._layout, self._all_names, times)
        if inferred is None:
            raise self._file.error(self._line_of(int(times.argmax())), unit_question(name, times, ("s", "ms", "us")))
        unit, reason = inferred
        word = "seconds" if unit == "s" else "milliseconds"
        lasts = format_length(np.ptp(times) * SECONDS_IN[unit])
        self._file.notes.append(
            f"{self._file.path}: {name} is taken as {word}, {reason}, so the trace lasts {lasts}; "
            "--trace-time-unit names another unit."
        )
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
