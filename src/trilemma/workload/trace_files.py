"""Reads a trace from a user's file, or from a stored run.

A file holds either a row for each request or rates over time. Requests are read a batch at a time into numpy columns,
so that no row stays a Python object: a trace may have 50 million of them.
"""

import contextlib
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.files.columns import (
    ColumnParser,
    Floats,
    agree_on_decimal_mark,
    are_valid_numbers,
    cell_text,
    datetime_parsers,
    is_time_of_day,
    looks_like_datetime,
    number_parsers,
)
from trilemma.files.tables import BATCH_ROWS, DelimitedTable, RowBatch, TableFile, normalize_name
from trilemma.files.text import FileLimits, TextFile, read_json_values
from trilemma.records.manifest import Manifest
from trilemma.records.reading import read_runs_as_one
from trilemma.records.record import AssistantOutcome, Failure, Phase
from trilemma.records.table import OUTCOME_CODES
from trilemma.units import counted, format_number
from trilemma.workload.distributions import MAX_SEGMENTS
from trilemma.workload.rate_series import read_query_reply
from trilemma.workload.rate_tables import read_rate_table
from trilemma.workload.trace import TIME_TOLERANCE_S, Int32s, PrefixBlocks, ReplayOptions, Trace, draw_trace
from trilemma.workload.trace_layout import (
    NO_COLUMN,
    RATE_TIME_NAMES,
    SECONDS_PER_UNIT,
    TraceLayout,
    format_span,
    infer_time_unit,
    stated_time_unit,
    unknown_time_unit_message,
)

TRACE_FILE_LIMITS = FileLimits(file_bytes=4 * 10**9, row_bytes=4 * 10**6, rows=50 * 10**6)

_KEY_SAMPLE_ROWS = 1000  # of a JSON file, in which its keys are looked for
_MAX_KEY_DEPTH = 4
_MAX_SPAN_S = 1e11
_LONG_PAUSE_S = 3600
# This many equal pauses, each at least this long, suggest a table of totals.
_MIN_EVEN_PAUSES = 10
_MIN_EVEN_PAUSE_S = 10
_OUTCOMES_WITHOUT_A_MODEL = (
    AssistantOutcome.CACHED,
    AssistantOutcome.SIMILAR,
    AssistantOutcome.SHARED,
    AssistantOutcome.BLOCKED,
)


def read_trace(
    path: Path, layout: TraceLayout, speed: float = 1.0, *, seed: int = 0, duration_s: float | None = None
) -> Trace:
    """Reads a trace file. A table of rates draws its arrivals from `seed`, and only a little past `duration_s`."""
    file = TableFile(path, TRACE_FILE_LIMITS, parquet_as_json=True)
    options = ReplayOptions(speed, seed, duration_s)
    if file.kind in ("json", "jsonl", "ndjson") or file.first_chunk().startswith(("{", "[")):
        return _read_json_trace(file, layout, options)
    table = DelimitedTable(file, lambda name: layout.is_wanted(name) or normalize_name(name) in RATE_TIME_NAMES)
    if all_series := read_rate_table(file, table.names, table.separator, table.batches, layout):
        return draw_trace(file, all_series, layout, options)
    builder = _TraceBuilder(file, layout, table.names, table.header_line, separator=table.separator)
    return builder.build(table.batches(), speed)


def read_run_as_trace(path: Path, speed: float) -> Trace:
    """Returns the arrivals and lengths of a stored run, or of a gateway's folder of runs.

    A request that failed, was shed or was degraded is demand too. It gets the lengths of one that was served whole.
    """
    table, manifest, folder = read_runs_as_one(path)
    has_assistants = "outcome" in table.columns
    codes_without_a_model = [OUTCOME_CODES[outcome] for outcome in _OUTCOMES_WITHOUT_A_MODEL]
    needed_no_model = np.isin(table.columns.get("outcome", np.nan), codes_without_a_model)
    measured = table.in_phase(Phase.MEASURE)
    rate_limited = measured & table.ended_with(Failure.TENANT_LIMIT) & np.isnan(table["ttft_ms"])
    table = table.select(measured & ~needed_no_model & ~rate_limited)

    succeeded = table.ended_with(None)
    has_lengths = succeeded & (table["input_tokens"] > 0) & (table["output_tokens"] > 0) & (table["degraded"] <= 0)
    if not has_lengths.any():
        cause = "has no request that succeeded undegraded and with output, so its lengths are unknown"
        raise InputError(f"{folder} {cause}")
    kept = ~(succeeded & (table["output_tokens"] == 0))
    random_rows = np.random.default_rng(0).choice(np.flatnonzero(has_lengths), len(table))
    length_rows = np.where(has_lengths, np.arange(len(table)), random_rows)[kept]
    due_s = (table["start_s"] - np.nan_to_num(table["send_lag_ms"]) / 1000)[kept]
    order = np.argsort(due_s, kind="stable")

    notes = []
    for rows, note in (
        (kept & ~has_lengths, "failed or came back degraded; each has the lengths of a random other"),
        (~kept, "for embeddings or without output are left out"),
        (rate_limited, "that their tenant's own limit refused are left out"),
    ):
        if rows.any():
            notes.append(f"{counted(int(rows.sum()), 'request')} {note}.")
    if has_assistants:
        notes.append("an assistant counts by the answers that it asked of a model, without its other calls.")
    notes += _gateway_notes(manifest)
    return Trace(
        str(folder),
        (due_s[order] - due_s.min()) / speed,
        input_tokens=table["input_tokens"][length_rows[order]].astype(np.int32),
        output_tokens=table["output_tokens"][length_rows[order]].astype(np.int32),
        speed=speed,
        notes=[f"{folder}: {note}" for note in notes],
    )


def _gateway_notes(manifest: Manifest) -> Iterator[str]:
    if not manifest.gateway:
        return
    models = {route.model for route in manifest.gateway.routes.values() if route.generates}
    if len(models) > 1:
        yield f"it was served by {len(models)} models, and all of it counts as demand on one."
    yield "give --slots as the gateway has them. `predict --trace` shows a burst of under a minute."


# JSON.


def _read_json_trace(file: TextFile, layout: TraceLayout, options: ReplayOptions) -> Trace:
    if layout.columns.get("rate") != NO_COLUMN:
        query_series = read_query_reply(file)
        if query_series is not None:
            return draw_trace(file, query_series, layout, options)
    line, all_names = _find_json_keys(file)
    if all_series := read_rate_table(file, all_names, "", lambda: _read_json_batches(file, all_names), layout):
        return draw_trace(file, all_series, layout, options)
    _find_columns(file, layout, all_names, line)  # so that a message about a missing column lists them all
    names = [name for name in all_names if layout.is_wanted(name)]
    # If the quick way fails for any reason, the file is read again in the way that takes any JSON and knows each line.
    with contextlib.suppress(InputError, msgspec.DecodeError, RecursionError, ValueError):
        builder = _TraceBuilder(file, layout, names, line, all_names=all_names)
        return builder.build(_read_flat_json_lines(file, names, builder.positions.get("blocks")), options.speed)
    file.notes.clear()
    builder = _TraceBuilder(file, layout, names, line, all_names=all_names)
    return builder.build(_read_json_batches(file, names), options.speed)


def _find_json_keys(file: TextFile) -> tuple[int, list[str]]:
    """Returns the first row's line, and the keys that any of the first rows has."""
    rows = list(itertools.islice(read_json_values(file), _KEY_SAMPLE_ROWS))
    first_line, first_row = rows[0] if rows else (None, None)
    if first_line is None or not isinstance(first_row, dict):
        raise file.error(first_line, "expected an object for each request")
    names: dict[str, str] = {}
    for _, row in rows:
        if isinstance(row, dict):
            names.update((normalize_name(name), name) for name in _flatten(row))
    return first_line, list(names.values())


def _read_flat_json_lines(file: TextFile, names: list[str], blocks_position: int | None) -> Iterator[RowBatch]:
    """Decodes JSON Lines with msgspec, which is the quick way. Every row must have each name at its top level."""
    field_names = [f"field{position}" for position in range(len(names))]
    fields = [
        (name, msgspec.Raw if position == blocks_position else int | float | str)
        for position, name in enumerate(field_names)
    ]
    row_type = msgspec.defstruct("Row", fields, rename=dict(zip(field_names, names, strict=True)), gc=False)
    decode_lines = msgspec.json.Decoder(row_type).decode_lines
    count = 0
    for line, block in file.blocks():
        rows = decode_lines(block.encode())
        if not rows:
            continue
        count += len(rows)
        file.check_rows(count)
        if block.count("\n", 0, len(block.rstrip())) != len(rows) - 1:
            raise ValueError("blank lines would make the line numbers wrong")
        yield RowBatch(range(line, line + len(rows)), [list(map(attrgetter(name), rows)) for name in field_names])


def _read_json_batches(file: TextFile, names: list[str]) -> Iterator[RowBatch]:
    """Reads any JSON rows, in which a key may be nested, missing or spelled another way."""
    values = read_json_values(file)
    keys = [normalize_name(name) for name in names]
    while batch := list(itertools.islice(values, BATCH_ROWS)):
        rows = []
        for line, row in batch:
            if not isinstance(row, dict):
                raise file.error(line, "expected an object for each request")
            cells_by_key = {}
            if not all(name in row for name in names):
                cells_by_key = {normalize_name(name): cell for name, cell in _flatten(row).items()}
            rows.append([row.get(name, cells_by_key.get(key)) for name, key in zip(names, keys, strict=True)])
        yield RowBatch([line for line, _ in batch], list(zip(*rows, strict=True)))


def _flatten(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Gives nested keys dotted names, such as usage.prompt_tokens."""
    flat: dict[str, Any] = {}
    for name, cell in row.items():
        if isinstance(cell, dict) and prefix.count(".") < _MAX_KEY_DEPTH:
            flat.update(_flatten(cell, f"{prefix}{name}."))
        else:
            flat[prefix + name] = cell
    return flat


# From rows of requests to a trace.


def _find_columns(file: TextFile, layout: TraceLayout, names: Sequence[str], header_line: int) -> dict[str, int]:
    try:
        return layout.find_columns(names)
    except InputError as error:
        raise file.error(header_line, str(error)) from None


class _TraceBuilder:
    """Collects batches of requests into a trace's columns.

    `names` are those of the batches' columns, which may be a part of the file's `all_names`. `separator` is empty for
    JSON, whose cells need not be text.
    """

    def __init__(
        self,
        file: TextFile,
        layout: TraceLayout,
        names: Sequence[str],
        header_line: int,
        *,
        separator: str = "",
        all_names: Sequence[str] = (),
    ) -> None:
        self.positions = _find_columns(file, layout, names, header_line)
        self._file = file
        self._layout = layout
        self._names_by_role = {role: names[position] for role, position in self.positions.items()}
        self._all_names = all_names or names
        self._separator = separator
        self._is_json = not separator
        self._parsers: dict[str, ColumnParser] = {}
        self._times_are_dates = False
        self._segment_codes_by_name: dict[str, int] = {}
        self._block_text = bytearray()
        # Each of these lists has an array for each batch.
        self._lines: list[NDArray[np.uint32]] = []
        self._segment_codes: list[Int32s] = []
        self._block_text_sizes: list[NDArray[np.int64]] = []
        self._block_counts: list[Int32s] = []

    def build(self, batches: Iterator[RowBatch], speed: float) -> Trace:
        """Reads all batches, and returns their rows in the order of their times."""
        file = self._file
        for batch in batches:
            self._add_batch(batch)
        if not self._lines:
            raise file.error(None, "it has a header and no rows")
        number_roles = [role for role in self._parsers if not self._holds_dates(role)]
        agree_on_decimal_mark(file, [self._parsers[role] for role in number_roles])

        times_s = self._times_s()
        order = np.argsort(times_s, kind="stable")
        if not (float(times_s.max()) - float(times_s.min())) / speed < _MAX_SPAN_S:
            outlier = order[-1] if abs(times_s[order[-1]]) > abs(times_s[order[0]]) else order[0]
            raise self._error(outlier, "its time is centuries from another row's; check --trace-time-unit")
        if backwards := int((np.diff(times_s) < 0).sum()):
            self._note(f"its times go backwards at {counted(backwards, 'row')}; the rows are sorted.")
        trace = Trace(str(file.path), (times_s[order] - times_s.min()) / speed, speed=speed, notes=file.notes)
        self._note_suspect_times(trace, order)

        input_tokens = self._token_counts("input")
        output_tokens = self._token_counts("output")
        if input_tokens is not None:
            trace.input_tokens = input_tokens[order]
        if output_tokens is not None:
            trace.output_tokens = output_tokens[order]
        if self._segment_codes:
            trace.segments = np.concatenate(self._segment_codes)[order]
            trace.segment_names = list(self._segment_codes_by_name)
        if self._block_text and input_tokens is not None:
            self._check_block_counts(input_tokens)
            sizes = np.concatenate(self._block_text_sizes)
            ends = np.cumsum(sizes)
            trace.blocks = PrefixBlocks(self._block_text, (ends - sizes)[order], ends[order], self._layout.block_tokens)
        return trace

    def _add_batch(self, batch: RowBatch) -> None:
        self._lines.append(np.asarray(batch.lines, np.uint32))
        columns = {role: batch.columns[position] for role, position in self.positions.items()}
        dates = columns.pop("date", None)
        if dates and is_time_of_day(cell_text(columns["time"][0])):
            columns["time"] = [f"{date} {time}" for date, time in zip(dates, columns["time"], strict=True)]
        for role, cells in columns.items():
            if role == "blocks":
                self._add_blocks(cells, batch.lines)
            elif role == "segment":
                self._add_segments(self._as_texts(cells), batch.lines)
            else:
                self._add_values(role, cells, batch.lines)

    def _add_values(self, role: str, cells: Sequence[Any], lines: Sequence[int]) -> None:
        """Adds times or token counts. After the first batch, valid JSON numbers skip the parsing of text."""
        if role not in self._parsers:
            self._parsers[role] = self._new_parser(role, cell_text(cells[0]))
        elif self._is_json and not self._holds_dates(role):
            values = _as_valid_numbers(cells, counts=role != "time")
            if values is not None:
                self._parsers[role].add_numbers(values)
                return
        self._parsers[role].add(self._as_texts(cells), lines)

    def _new_parser(self, role: str, first_cell: str) -> ColumnParser:
        name = self._names_by_role[role]
        if role == "time" and looks_like_datetime(first_cell):
            self._times_are_dates = True
            parsers = datetime_parsers(first_cell, self._layout.date_order)
            return ColumnParser(self._file, name, parsers, "--date-order", relative=True)
        decimal = "point" if self._is_json else self._layout.decimal
        parsers = number_parsers(counts=role != "time", decimal=decimal, separator=self._separator)
        return ColumnParser(self._file, name, parsers, "--decimal")

    def _add_segments(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """Adds each row's segment. Names that differ only in case or spacing are one segment."""
        codes_by_name = self._segment_codes_by_name
        codes_by_cell = {}
        for cell in dict.fromkeys(cells):
            name = unicodedata.normalize("NFKC", " ".join(cell.split()))
            name = next((known for known in codes_by_name if known.casefold() == name.casefold()), name)
            codes_by_cell[cell] = codes_by_name.setdefault(name, len(codes_by_name))
            if not name or not name.isprintable() or len(codes_by_name) > MAX_SEGMENTS:
                expected = f"a printable name, and at most {MAX_SEGMENTS} different ones"
                raise self._file.error(lines[cells.index(cell)], f"the segment is {cell[:60]!r}; expected {expected}")
        self._segment_codes.append(np.fromiter(map(codes_by_cell.__getitem__, cells), np.int32, len(cells)))

    def _add_blocks(self, cells: Sequence[Any], lines: Sequence[int]) -> None:
        """Adds each row's prefix blocks as the text of a JSON list, and counts them by their commas."""
        lists = cells if isinstance(cells[0], msgspec.Raw) else list(map(_format_block_list, cells))
        text = b"".join(lists)
        if not _are_block_lists(text, len(lists)):
            row = next(row for row, block_list in enumerate(lists) if not _are_block_lists(bytes(block_list), 1))
            name = self._names_by_role["blocks"]
            raise self._file.error(lines[row], f"{name} must be a list of whole numbers, such as [0, 14, 15]")
        sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        commas = np.add.reduceat(np.frombuffer(text, np.uint8) == ord(","), np.cumsum(sizes) - sizes, dtype=np.int32)
        self._block_text += text
        self._block_text_sizes.append(sizes)
        self._block_counts.append(np.where(sizes > len(b"[]"), commas + 1, commas))

    def _times_s(self) -> Floats:
        """Returns the times in seconds, in the file's order."""
        times = self._parsers["time"].values()
        name = self._names_by_role["time"]
        if self._times_are_dates or times.min() == times.max():
            return times
        if unit := stated_time_unit(self._layout, name, times):
            return times * SECONDS_PER_UNIT[unit]
        if not float(times.max()) - float(times.min()) < _MAX_SPAN_S / SECONDS_PER_UNIT["ns"]:
            return times  # too far apart in any unit, which the caller reports
        inferred = infer_time_unit(self._layout, self._all_names, times)
        if inferred is None:
            raise self._error(times.argmax(), unknown_time_unit_message(name, times, ("s", "ms", "us")))
        unit, reason = inferred
        unit_name = "seconds" if unit == "s" else "milliseconds"
        span = format_span(np.ptp(times) * SECONDS_PER_UNIT[unit])
        self._note(
            f"{name} is taken as {unit_name}, {reason}, so the trace lasts {span}; "
            "--trace-time-unit names another unit."
        )
        return times * SECONDS_PER_UNIT[unit]

    def _token_counts(self, role: str) -> Int32s | None:
        """Returns the `input` or `output` lengths, each at least 1, if the file has them."""
        if role not in self._parsers:
            return None
        counts = self._parsers[role].values().astype(np.int32)
        zeros = np.flatnonzero(counts == 0)
        if len(zeros):
            self._note(
                f"{self._names_by_role[role]} is 0 in {counted(len(zeros), 'row')}, "
                f"first on line {self._line(zeros[0])}; each is sent with 1 token."
            )
        return np.maximum(counts, 1)

    def _check_block_counts(self, input_tokens: Int32s) -> None:
        """A row's blocks, if it has any, must cover its prompt. A last block that is not full may be left out."""
        counts = np.concatenate(self._block_counts)
        size = self._layout.block_tokens
        too_many = counts > -(-input_tokens // size)
        too_few = (counts > 0) & (counts < input_tokens // size)
        wrong = np.flatnonzero(too_many | too_few)
        if len(wrong):
            row = wrong[0]
            cause = f"{counted(counts[row], 'block')} of {size} tokens cannot make a prompt of {input_tokens[row]:,}"
            fix = "give the size of a block with --trace-block-tokens, or ignore them with --trace-columns blocks=none"
            raise self._error(row, f"{cause}; {fix}")

    def _note_suspect_times(self, trace: Trace, order: NDArray[np.intp]) -> None:
        pauses_s = np.diff(trace.times_s)
        if not len(pauses_s):
            return
        are_even = len(pauses_s) >= _MIN_EVEN_PAUSES and np.ptp(pauses_s) < TIME_TOLERANCE_S
        recorded_pause_s = pauses_s[0] * trace.speed
        if not pauses_s.any():
            self._note("every row has the same time, so all leave at once. Were the times rounded?")
        elif pauses_s.max() > _LONG_PAUSE_S:
            line = self._line(order[pauses_s.argmax() + 1])
            hours = format_number(pauses_s.max() / 3600)
            self._note(f"nothing is sent for {hours} hours before line {line}. Check the times there.")
        elif are_even and recorded_pause_s >= _MIN_EVEN_PAUSE_S:
            self._note(
                f"its rows are all {format_span(recorded_pause_s)} apart, as in a table of totals, "
                "yet each is sent as one request. --trace-columns rate=NAME names a column of requests."
            )

    def _holds_dates(self, role: str) -> bool:
        return role == "time" and self._times_are_dates

    def _as_texts(self, cells: Sequence[Any]) -> Sequence[str]:
        return list(map(cell_text, cells)) if self._is_json else cells

    def _line(self, row: int | np.intp) -> int:
        return int(np.concatenate(self._lines)[row])

    def _note(self, text: str) -> None:
        self._file.notes.append(f"{self._file.path}: {text}")

    def _error(self, row: int | np.intp, cause: str) -> InputError:
        return self._file.error(self._line(row), cause)


def _as_valid_numbers(cells: Sequence[Any], *, counts: bool) -> Floats | None:
    """Returns JSON values as an array, or None unless each is a valid number."""
    if not set(map(type, cells)) <= {int, float}:
        return None
    try:
        values = np.fromiter(cells, np.float64)
    except OverflowError:
        return None
    return values if are_valid_numbers(values, counts=counts) else None


def _format_block_list(cell: Any) -> bytes:
    """Returns a list, or a cell with numbers between commas, semicolons or spaces, in the form of a JSON list."""
    if isinstance(cell, list):
        names = [str(name).removesuffix(".0") for name in cell]
    else:
        names = cell_text(cell).strip().strip("[]").replace(";", " ").replace(",", " ").split()
    return f"[{','.join(names)}]".encode(errors="replace")


def _are_block_lists(text: bytes, count: int) -> bool:
    """Returns whether the text is `count` lists of whole numbers, end to end."""
    return text.translate(None, b"0123456789-, ") == b"[]" * count
