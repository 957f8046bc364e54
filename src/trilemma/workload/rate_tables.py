"""Tells a table of rates from a log of requests, and reads its series.

A table has either a column for each series, or a row for each series and time, with columns of labels that name the
series. `read_rate_table` is the entry point.
"""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.files.columns import (
    ColumnParser,
    Floats,
    agree_on_decimal_mark,
    cell_text,
    datetime_parsers,
    is_time_of_day,
    looks_like_datetime,
    number_parsers,
    with_midnight,
)
from trilemma.files.tables import RowBatch, normalize_name
from trilemma.files.text import TextFile
from trilemma.workload.rate_series import MAX_SERIES, MAX_STEP_RATIO, TOO_MANY_SERIES, RateSeries, find_regular_step
from trilemma.workload.trace_layout import (
    COLUMN_NAMES,
    NO_COLUMN,
    RATE_TIME_NAMES,
    SECONDS_PER_UNIT,
    RateUnit,
    TraceLayout,
    find_rate_unit,
    is_requests_name,
    stated_time_unit,
    unknown_time_unit_message,
)

MAX_CELLS = 5_000_000

_BLANK_CELLS = frozenset(("", "-", "na", "n/a", "nan", "null", "none", "undefined", "no data"))
# Grafana writes cells as it shows them, such as `1.2K req/s`.
_FORMATTED_NUMBER = re.compile(
    r"(?P<number>[-+]?[\d.,](?:[\d.,\s'\u2019]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<prefix>(?:Mil|[kKM])(?![a-zB])|[kKMm](?=req|ops))?\s*(?P<unit>(?:[^\W\d]|[%/])[^\d]*)?"
)
_PREFIX_FACTORS = {"m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6}
_MAX_NUMBER_CHARS = 80
_TYPE_SAMPLE_CELLS = 1000

# Names of columns, as `normalize_name` gives them.
_TIME_KEYS = ("endtime", "end", "stop", "endtimeiso", "starttimeiso", *COLUMN_NAMES["time"], *COLUMN_NAMES["date"])
_LABEL_KEYS = ("status", "statuscode", "code", "id", "series", "group", "tenant", "pod", "replica", "shard", "table")
_VALUE_KEYS = ("value", "values", "y")
_LABEL_KEYS_BESIDE_VALUE = ("query", "metric", "name", "instance", "le")
_QUANTITY_KEYS = ("query", "metric", "metricname", "name", "series")
_REQUEST_COUNT_KEY = re.compile(
    r"(n|num|numberof|total|sum|nummodel)?(requests|reqs|calls|hits|invocations|arrivals|queries|count|rate)"
    r"|.*(request|req|arrival|query|call)s?(count|rate|total)(sum)?"
)
_LENGTH_WORDS = {"input": "input|prompt|context|isl", "output": "output|completion|generat|osl"}


@dataclass
class _TextTable:
    """A table's cells as text, by column."""

    file: TextFile
    names: Sequence[str]
    separator: str  # empty for JSON
    lines: list[int]
    columns: list[list[str]]

    @classmethod
    def read(cls, file: TextFile, names: Sequence[str], separator: str, batches: Iterable[RowBatch]) -> "_TextTable":
        """Collects batches of rows, up to `MAX_CELLS`."""
        table = cls(file, names, separator, lines=[], columns=[[] for _ in names])
        for batch in batches:
            table.lines += batch.lines
            for column, cells in zip(table.columns, batch.columns, strict=True):
                column.extend(cell_text(cell).strip() for cell in cells)
            if len(table.lines) * len(names) > MAX_CELLS:
                raise file.error(None, "a table of rates may have up to 5 million cells; export it at a longer step")
        return table

    def find(self, keys: Iterable[str]) -> int | None:
        """Returns the position of a column, trying the normalized names in `keys` in their order."""
        present = [normalize_name(name) for name in self.names]
        return next((present.index(key) for key in keys if key in present), None)

    def is_numeric(self, position: int) -> bool:
        """Returns whether most cells are numbers, so that one bad cell is an error and does not make a label."""
        filled = [cell for cell in self.columns[position][:_TYPE_SAMPLE_CELLS] if not _is_blank(cell)]
        # A cell with three points is an IP address.
        numbers = [cell for cell in filled if _match_number(cell) and cell.count(".") < 3]
        return 2 * len(numbers) >= len(filled)


class _NumberColumn(NamedTuple):
    """A column's values, with the unit that each cell had after its number."""

    values: Floats
    units: list[str]


class _LengthColumn(NamedTuple):
    """A column of tokens: all of a row's if `is_total`, and otherwise the mean of a request."""

    position: int
    is_total: bool


def read_rate_table(
    file: TextFile,
    names: Sequence[str],
    separator: str,
    read_batches: Callable[[], Iterator[RowBatch]],
    layout: TraceLayout,
) -> list[RateSeries] | None:
    """Returns a table's series, or None if each of its rows is a request. `separator` is empty for JSON."""
    if not _header_allows_rates(names, layout):
        return None
    sample = _TextTable.read(file, names, separator, itertools.islice(read_batches(), 1))
    if not _holds_rates(sample, layout):
        return None
    all_series = _read_series(_TextTable.read(file, names, separator, read_batches()), layout)
    if not all_series:
        raise file.error(None, "it is a table of rates without a column of numbers")
    return all_series


# Whether the rows are rates.


def _header_allows_rates(names: Sequence[str], layout: TraceLayout) -> bool:
    """Decides by the header alone, so that a usual trace of requests costs no more reading."""
    if layout.columns.get("rate") == NO_COLUMN:
        return False
    return layout.declares_rates or not _has_lengths(names, layout) or any(map(_is_load_column_name, names))


def _holds_rates(sample: _TextTable, layout: TraceLayout) -> bool:
    """Returns whether the first rows are rates: a column is named so, or numbers come once a step for each series."""
    if layout.declares_rates:
        return True
    time_position = _find_time_column(sample, layout)
    if time_position is None or not sample.lines:
        return False
    value_positions, label_positions = _classify_columns(sample, time_position, layout)
    if not value_positions:
        return False
    has_lengths = _has_lengths(sample.names, layout)
    names_the_load = any(_is_load_column_name(sample.names[position]) for position in value_positions)
    if names_the_load and not has_lengths:
        return True
    if has_lengths and not names_the_load:
        return False
    times = _parse_sample_times(sample, time_position, layout)
    if times is None:
        return False
    distinct_times = np.unique(times)
    step = find_regular_step(distinct_times)
    groups = _group_rows(sample, label_positions)
    repeats_a_time = any(len(np.unique(times[rows])) < len(rows) for rows in groups.values())
    if step is None or step < 1 or repeats_a_time:
        return False
    if names_the_load:
        return len(groups) < len(times)
    if len(distinct_times) < 3 or 2 * len(groups) > len(times):
        return False
    return step >= 10 or _fills_grid(distinct_times, step)


def _fills_grid(distinct_times: Floats, step: float) -> bool:
    """A log of requests in whole seconds lies on a grid too, but it skips some of them."""
    if np.median(np.diff(distinct_times)) >= MAX_STEP_RATIO * step:
        return False
    return bool(step > 1 or np.ptp(distinct_times) < 1.1 * len(distinct_times))


def _has_lengths(names: Sequence[str], layout: TraceLayout) -> bool:
    length_keys = {*COLUMN_NAMES["input"], *COLUMN_NAMES["output"], *COLUMN_NAMES["blocks"]}
    length_keys.update(normalize_name(layout.columns[role]) for role in ("input", "output") if role in layout.columns)
    return any(normalize_name(name) in length_keys for name in names)


def _is_load_column_name(name: str) -> bool:
    """Is stricter than `is_requests_name`, since a log of requests has columns such as retry_count."""
    if not is_requests_name(name):
        return False
    return find_rate_unit(name) is not None or bool(_REQUEST_COUNT_KEY.fullmatch(normalize_name(name)))


# From rows to series.


def _read_series(table: _TextTable, layout: TraceLayout) -> list[RateSeries]:
    """Returns a series for each column of values and each combination of labels."""
    file = table.file
    time_position = _find_time_column(table, layout)
    if time_position is None:
        fix = "name it with --trace-columns time=NAME"
        raise file.error(None, f"of {', '.join(table.names)[:200]}, no column is known as the time; {fix}")
    if not table.lines:
        raise file.error(None, "it has a header and no rows")
    table = _drop_total_row(table, time_position)
    times_s = _parse_times_s(table, time_position, layout)
    value_positions, label_positions = _classify_columns(table, time_position, layout)
    numbers = _parse_number_columns(table, value_positions, layout)
    groups = _group_rows(table, label_positions)
    if len(groups) * len(numbers) > MAX_SERIES:
        raise file.error(None, TOO_MANY_SERIES)
    input_column = _find_length_column(table, "input", value_positions, layout)
    output_column = _find_length_column(table, "output", value_positions, layout)
    length_positions = [column.position for column in (input_column, output_column) if column]
    segment_position = _find_segment_column(table, layout)
    label_names = [table.names[position] for position in label_positions]

    all_series = []
    for position, column in numbers.items():
        if position in length_positions:
            continue
        for labels, rows in groups.items():
            lines = [table.lines[row] for row in rows]
            series = RateSeries(table.names[position], times_s[rows], column.values[rows], lines)
            _apply_labels(series, dict(zip(label_names, labels, strict=True)))
            _apply_cell_units(file, series, [column.units[row] for row in rows])
            if segment_position is not None:
                series.segment = table.columns[segment_position][rows[0]]
            series.input_tokens = _mean_tokens(series, input_column, numbers, rows)
            series.output_tokens = _mean_tokens(series, output_column, numbers, rows)
            all_series.append(series)
    if length_positions:
        names = " and ".join(table.names[position] for position in length_positions)
        file.notes.append(f"{file.path}: by {names}, each request has its row's mean length; real lengths vary more.")
    return all_series


def _drop_total_row(table: _TextTable, time_position: int) -> _TextTable:
    last_time = normalize_name(table.columns[time_position][-1])
    if len(table.lines) == 1 or last_time not in ("total", "sum", "grandtotal"):
        return table
    table.file.notes.append(f"{table.file.path}: line {table.lines[-1]} sums up other rows, and is not read.")
    return replace(table, lines=table.lines[:-1], columns=[cells[:-1] for cells in table.columns])


def _classify_columns(table: _TextTable, time_position: int, layout: TraceLayout) -> tuple[list[int], list[int]]:
    """Returns the positions of the columns with values, and of the labels, whose text tells series apart."""
    segment_position = _find_segment_column(table, layout)
    rate_key = normalize_name(layout.columns.get("rate", ""))
    has_value_column = table.find(_VALUE_KEYS) is not None
    times_repeat = len(set(table.columns[time_position])) < len(table.lines)
    values = []
    labels = []
    for position, name in enumerate(table.names):
        key = normalize_name(name)
        first_cell = next(filter(None, table.columns[position]), "")
        is_row_number = not name and first_cell in ("0", "1")
        is_time = (
            position == time_position or key in _TIME_KEYS or re.fullmatch(r"\d{4}\D\d\d\D\d\d.\d\d:.*", first_cell)
        )
        if is_row_number or is_time:
            continue
        is_label = (
            position == segment_position
            or (times_repeat and key in _LABEL_KEYS)
            or (has_value_column and key in _LABEL_KEYS_BESIDE_VALUE)
            or not table.is_numeric(position)
        )
        is_named_as_rate = key and key == rate_key
        if is_label and not is_named_as_rate:
            labels.append(position)
        else:
            values.append(position)
    if not times_repeat and segment_position is None:
        # With one row for each time, text that varies is a remark, and names no series.
        labels = [position for position in labels if len(set(table.columns[position])) == 1]
    return values, labels


def _find_segment_column(table: _TextTable, layout: TraceLayout) -> int | None:
    name = layout.columns.get("segment")
    if name is None:
        return None
    position = table.find([normalize_name(name)])
    if position is None and normalize_name(name) != "series" and layout.declares_rates:
        raise table.file.error(None, f"no column is called {name[:60]}; segment=series makes a segment of each series")
    return position


def _group_rows(table: _TextTable, label_positions: list[int]) -> dict[tuple[str, ...], list[int]]:
    """Returns the rows that have each combination of labels."""
    groups = defaultdict(list)
    for row in range(len(table.lines)):
        groups[tuple(table.columns[position][row] for position in label_positions)].append(row)
    return groups


def _apply_labels(series: RateSeries, labels: dict[str, str]) -> None:
    """Names a series. Beside a column that is only called `value`, the query or the metric says what is measured."""
    if normalize_name(series.quantity) in _VALUE_KEYS:
        source = next((name for name, text in labels.items() if text and normalize_name(name) in _QUANTITY_KEYS), None)
        if source is not None:
            series.quantity = labels.pop(source)
    series.label = " ".join(filter(None, labels.values()))


def _apply_cell_units(file: TextFile, series: RateSeries, cell_units: list[str]) -> None:
    """Sets a series' unit from what its cells have after their numbers."""
    first_rows: dict[RateUnit | None, int] = {}
    for text in dict.fromkeys(filter(None, cell_units)):
        is_bytes_or_tokens = re.match(r"[kKMGT]?i?[bB]/|tok", text)
        if is_bytes_or_tokens or not is_requests_name(text):
            series.is_other_quantity = True
        first_rows.setdefault(find_rate_unit(text), cell_units.index(text))
    if len(first_rows) > 1 and not series.is_other_quantity:
        row = max(first_rows.values())
        raise series.error(file, row, f" {cell_units[row]}, and earlier rows have another unit; export it unformatted")
    series.unit = next(iter(first_rows), None)
    series.has_formatted_cells = bool(first_rows)


# Times.


def _find_time_column(table: _TextTable, layout: TraceLayout) -> int | None:
    if "time" in layout.columns:
        return table.find([normalize_name(layout.columns["time"])])
    position = table.find([*COLUMN_NAMES["time"], *COLUMN_NAMES["date"], *RATE_TIME_NAMES])
    if position is not None and normalize_name(table.names[position]) != "label":
        return position
    dated = (position for position, cells in enumerate(table.columns) if cells and looks_like_datetime(cells[0]))
    return next(dated, None)


def _parse_times_s(table: _TextTable, position: int, layout: TraceLayout) -> Floats:
    times, unit = _parse_times(table, position, layout)
    if unit is None:
        message = unknown_time_unit_message(table.names[position], times, ("s", "min", "ms"))
        raise table.file.error(table.lines[times.argmax()], message)
    return times * SECONDS_PER_UNIT[unit]


def _parse_sample_times(sample: _TextTable, position: int, layout: TraceLayout) -> Floats | None:
    """Parses times in any way that works, since each shows whether they are evenly spaced."""
    for date_order, decimal in (("day-first", "point"), ("month-first", "comma")):
        with contextlib.suppress(InputError):
            assumed = layout._replace(date_order=layout.date_order or date_order, decimal=layout.decimal or decimal)
            times, unit = _parse_times(sample, position, assumed)
            return times * SECONDS_PER_UNIT[unit or "s"]
    return None


def _parse_times(table: _TextTable, position: int, layout: TraceLayout) -> tuple[Floats, str | None]:
    """Returns the times, and their unit if it is known."""
    name = table.names[position]
    cells = table.columns[position]
    date_keys = [normalize_name(layout.columns["date"])] if "date" in layout.columns else COLUMN_NAMES["date"]
    date_position = table.find(date_keys)
    if date_position is not None and date_position != position and is_time_of_day(cells[0]):
        cells = [f"{date} {time}" for date, time in zip(table.columns[date_position], cells, strict=True)]
    if looks_like_datetime(cells[0]):
        cells = [with_midnight(cell) for cell in cells]
        parsers = datetime_parsers(cells[0], layout.date_order)
        column = ColumnParser(table.file, name, parsers, "--date-order", relative=True)
        column.add(cells, table.lines)
        return column.values(), "s"
    column = _new_number_parser(table, position, layout)
    column.add(cells, table.lines)
    times = column.values()
    return times, stated_time_unit(layout, name, times)


# Numbers.


def _is_blank(cell: str) -> bool:
    return cell.lower() in _BLANK_CELLS


def _match_number(cell: str) -> re.Match[str] | None:
    return _FORMATTED_NUMBER.fullmatch(cell[:_MAX_NUMBER_CHARS])


def _new_number_parser(table: _TextTable, position: int, layout: TraceLayout) -> ColumnParser:
    decimal = layout.decimal if table.separator else "point"
    parsers = number_parsers(counts=False, decimal=decimal, separator=table.separator)
    return ColumnParser(table.file, table.names[position], parsers, "--decimal")


def _parse_number_columns(table: _TextTable, positions: list[int], layout: TraceLayout) -> dict[int, _NumberColumn]:
    """Parses the columns that have any value. One decimal mark holds for the whole table."""
    parsers = {}
    columns = {}
    for position in positions:
        # Until the decimal mark is known, each value is only the factor of its cell's prefix.
        factors = np.full(len(table.lines), np.nan)
        units = [""] * len(table.lines)
        texts = []
        lines = []
        for row, cell in enumerate(table.columns[position]):
            if _is_blank(cell):
                continue
            lines.append(table.lines[row])
            if match := _match_number(cell):
                texts.append(match["number"])
                factors[row] = _PREFIX_FACTORS.get(match["prefix"], 1.0)
                units[row] = match["unit"] or ""
            else:
                texts.append(cell)
                factors[row] = 1.0
        if texts:
            parsers[position] = _new_number_parser(table, position, layout)
            parsers[position].add(texts, lines)
            columns[position] = _NumberColumn(factors, units)
    agree_on_decimal_mark(table.file, list(parsers.values()))
    for position, column in columns.items():
        column.values[~np.isnan(column.values)] *= parsers[position].values()
    return columns


def _find_length_column(
    table: _TextTable, side: str, value_positions: list[int], layout: TraceLayout
) -> _LengthColumn | None:
    """Returns the column that gives the requests' `input` or `output` lengths, if there is one."""
    for role, is_total in ((side, False), (f"{side}_total", True)):
        name = layout.columns.get(role)
        if name == NO_COLUMN:
            return None
        if name is not None:
            position = table.find([normalize_name(name)])
            if position is None or position not in value_positions or not any(table.columns[position]):
                raise table.file.error(None, f"--trace-columns: no column of numbers is called {name[:60]}")
            return _LengthColumn(position, is_total)
    for position in value_positions:
        name = table.names[position]
        key = normalize_name(name)
        is_length = key in COLUMN_NAMES[side] or (re.search(_LENGTH_WORDS[side], key) and re.search("token|len", key))
        if not is_length or "cache" in key or all(map(_is_blank, table.columns[position])):
            continue
        if re.search("avg|average|mean|perrequest", key) and find_rate_unit(name) is None:
            return _LengthColumn(position, is_total=False)
        if side not in layout.optional:
            meanings = f"--trace-columns '{side}={name}' for a request's mean, or '{side}_total={name}' for all tokens"
            cause = f"{name} is {table.columns[position][0][:60]!r}, which can be read in two ways"
            raise table.file.error(table.lines[0], f"{cause}; add {meanings}, or give --{side}-tokens")
    return None


def _mean_tokens(
    series: RateSeries, column: _LengthColumn | None, numbers: dict[int, _NumberColumn], rows: list[int]
) -> Floats | None:
    """Returns a request's mean length in each of a series' rows, if the table has a column for it."""
    if column is None:
        return None
    tokens = numbers[column.position].values[rows]
    if not column.is_total:
        return tokens
    return np.asarray(np.divide(tokens, series.values, out=np.full(len(tokens), np.nan), where=series.values > 0))
