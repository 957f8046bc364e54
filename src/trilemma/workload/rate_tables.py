"""Series from rows: a column for each series, or a row for each series and time. Also tells them from requests."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trilemma.errors import InputError
from trilemma.tables.columns import Column, Floats, as_text, number_readings
from trilemma.tables.delimited import Batch, key_of
from trilemma.tables.files import TextFile
from trilemma.tables.moments import is_time_of_day, looks_like_a_moment, moment_readings
from trilemma.workload import rate_names
from trilemma.workload.rate_names import RateUnit
from trilemma.workload.rate_series import MOST_SERIES, Series
from trilemma.workload.rate_traces import regular_step
from trilemma.workload.trace_layout import KNOWN, NONE, RATE_TIMES, SECONDS_IN, Layout
from trilemma.workload.trace_times import stated_unit, unit_question

MOST_CELLS = 5_000_000
_BLANKS = frozenset(("", "-", "na", "n/a", "nan", "null", "none", "undefined", "no data"))
_CELL = re.compile(
    r"(?P<number>[-+]?[\d.,](?:[\d.,\s'\u2019]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<multiple>(?:Mil|[kKM])(?![a-zB])|[kKMm](?=req|ops))?\s*(?P<unit>(?:[^\W\d]|[%/])[^\d]*)?"
)
_MULTIPLES = {"m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6}
_BOUNDS = ("endtime", "end", "stop", "endtimeiso", "starttimeiso", *KNOWN["time"], *KNOWN["date"])
_LABELS = ("status", "statuscode", "code", "id", "series", "group", "tenant", "pod", "replica", "shard", "table")
_VALUES = ("value", "values", "y")
_SIDES = {"input": "input|prompt|context|isl", "output": "output|completion|generat|osl"}


class _Numbers(NamedTuple):
    values: Floats
    units: list[str]  # as the cells write them


@dataclass
class Rows:
    """A table as text. `separator` is empty for JSON."""

    file: TextFile
    names: Sequence[str]
    separator: str
    lines: list[int]
    columns: list[list[str]]

    @classmethod
    def of(cls, file: TextFile, names: Sequence[str], separator: str, batches: Iterable[Batch]) -> "Rows":
        rows = cls(file, names, separator, [], [[] for _ in names])
        for batch in batches:
            rows.lines += batch.lines
            for column, cells in zip(rows.columns, batch.columns, strict=True):
                column += (as_text(cell).strip() for cell in cells)
            if len(rows.lines) * len(names) > MOST_CELLS:
                raise file.error(None, "a table of rates may have up to 5 million cells; export it at a longer step")
        return rows

    def find(self, keys: Iterable[str]) -> int | None:
        """The position of the column with the first of these keys that any has."""
        present = [key_of(name) for name in self.names]
        return next((present.index(key) for key in keys if key in present), None)

    def is_numeric(self, position: int) -> bool:
        """Most cells decide, so that one bad cell is an error and does not make the column a label."""
        filled = [cell for cell in self.columns[position][:1000] if cell.lower() not in _BLANKS]
        numbers = sum(bool(_CELL.fullmatch(cell[:80])) and cell.count(".") < 3 for cell in filled)
        return 2 * numbers >= len(filled)


def may_hold_rates(names: Sequence[str], layout: Layout) -> bool:
    """By the header alone, so that a usual trace of requests costs no more reading."""
    if layout.columns.get("rate") == NONE:
        return False
    return layout.says_rates or not _has_lengths(names, layout) or any(map(_names_the_load, names))


def holds_rates(sample: Rows, layout: Layout) -> bool:
    """Whether the first rows are of rates: a column is named so, or numbers come once a step for each series."""
    if layout.says_rates:
        return True
    time_at = _time_position(sample, layout)
    if time_at is None or not sample.lines:
        return False
    value_positions, label_positions = _roles(sample, time_at, layout)
    if not value_positions:
        return False
    value_names = [sample.names[position] for position in value_positions]
    has_lengths = _has_lengths(sample.names, layout)
    is_named = any(map(_names_the_load, value_names))
    if is_named and not has_lengths:
        return True
    times = _sample_times(sample, time_at, layout)
    if times is None or (has_lengths and not is_named):
        return False
    distinct = np.unique(times)
    step = regular_step(distinct)
    groups = _groups(sample, label_positions)
    if step is None or step < 1 or any(len(np.unique(times[rows])) < len(rows) for rows in groups.values()):
        return False
    if is_named:
        return len(groups) < len(times)
    # A log of requests in whole seconds lies on a grid too, but it skips some of them.
    is_full = np.median(np.diff(distinct)) < 1.5 * step and (step > 1 or np.ptp(distinct) < 1.1 * len(distinct))
    return bool(len(distinct) >= 3 and 2 * len(groups) <= len(times) and (is_full or step >= 10))


def series_in_rows(rows: Rows, layout: Layout) -> list[Series]:
    file = rows.file
    time_at = _time_position(rows, layout)
    if time_at is None:
        fix = "name it with --trace-columns time=NAME"
        raise file.error(None, f"of {', '.join(rows.names)[:200]}, no column is known as the time; {fix}")
    if not rows.lines:
        raise file.error(None, "it has a header and no rows")
    if key_of(rows.columns[time_at][-1]) in ("total", "sum", "grandtotal") and len(rows.lines) > 1:
        file.notes.append(f"{file.path}: line {rows.lines[-1]} sums up other rows, and is not read.")
        rows = replace(rows, lines=rows.lines[:-1], columns=[cells[:-1] for cells in rows.columns])
    times_s = _times_s(rows, time_at, layout)
    value_positions, label_positions = _roles(rows, time_at, layout)
    numbers = _numbers(rows, value_positions, layout)
    groups = _groups(rows, label_positions)
    if len(groups) * len(numbers) > MOST_SERIES:
        raise file.error(None, f"it passes the limit of {MOST_SERIES:,} series; add them up in the query")
    lengths = {side: found for side in _SIDES if (found := _length_column(rows, side, value_positions, layout))}
    segment_at = _segment_position(rows, layout)
    found_series = []
    for position, column in numbers.items():
        if any(position == length_at for length_at, _ in lengths.values()):
            continue
        for labels, members in groups.items():
            series = Series(rows.names[position], times_s[members], column.values[members], [])
            series.lines = [rows.lines[row] for row in members]
            _name(series, labels, [rows.names[at] for at in label_positions])
            _give_unit(file, series, [column.units[row] for row in members])
            if segment_at is not None:
                series.segment = rows.columns[segment_at][members[0]]
            means = {side: _means(series, numbers[at].values[members], total) for side, (at, total) in lengths.items()}
            series.input_tokens = means.get("input")
            series.output_tokens = means.get("output")
            found_series.append(series)
    if lengths:
        names = " and ".join(rows.names[position] for position, _ in lengths.values())
        file.notes.append(f"{file.path}: by {names}, each request has its row's mean length; real lengths vary more.")
    return found_series


def _has_lengths(names: Sequence[str], layout: Layout) -> bool:
    named = {key_of(layout.columns[role]) for role in ("input", "output") if role in layout.columns}
    return bool({*KNOWN["input"], *KNOWN["output"], *KNOWN["blocks"], *named}.intersection(map(key_of, names)))


def _names_the_load(name: str) -> bool:
    """Stricter than a series' name must be, since a log of requests has columns such as retry_count."""
    if not rate_names.names_requests(name):
        return False
    plain = r"(n|num|numberof|total|sum|nummodel)?(requests|reqs|calls|hits|invocations|arrivals|queries|count|rate)"
    counted = r"(request|req|arrival|query|call)s?(count|rate|total)(sum)?"
    return rate_names.unit_in(name) is not None or bool(re.fullmatch(f"{plain}|.*{counted}", key_of(name)))


def _time_position(rows: Rows, layout: Layout) -> int | None:
    if "time" in layout.columns:
        return rows.find([key_of(layout.columns["time"])])
    position = rows.find([*KNOWN["time"], *KNOWN["date"], *RATE_TIMES])
    if position is not None and key_of(rows.names[position]) != "label":
        return position
    return next((at for at, cells in enumerate(rows.columns) if cells and looks_like_a_moment(cells[0])), None)


def _roles(rows: Rows, time_at: int, layout: Layout) -> tuple[list[int], list[int]]:
    """The positions of the columns with values, and of those whose text tells series apart."""
    segment_at = _segment_position(rows, layout)
    named = key_of(layout.columns.get("rate", ""))
    has_value_column = rows.find(_VALUES) is not None
    times_repeat = len(set(rows.columns[time_at])) < len(rows.lines)
    values = []
    labels = []
    for position, name in enumerate(rows.names):
        key = key_of(name)
        first = next(filter(None, rows.columns[position]), "")
        is_row_number = not name and first in ("0", "1")
        if position == time_at or key in _BOUNDS or is_row_number or re.fullmatch(r"\d{4}\D\d\d\D\d\d.\d\d:.*", first):
            continue
        is_label = (times_repeat and key in _LABELS) or position == segment_at or not rows.is_numeric(position)
        if has_value_column and key in ("query", "metric", "name", "instance", "le"):
            is_label = True
        if is_label and not (key and key == named):
            labels.append(position)
        else:
            values.append(position)
    if not times_repeat and segment_at is None:
        # With one row for each time, text that varies is a remark, and names no series.
        labels = [position for position in labels if len(set(rows.columns[position])) == 1]
    return values, labels


def _segment_position(rows: Rows, layout: Layout) -> int | None:
    name = layout.columns.get("segment")
    if name is None:
        return None
    position = rows.find([key_of(name)])
    if position is None and key_of(name) != "series" and layout.says_rates:
        raise rows.file.error(None, f"no column is called {name[:60]}; segment=series makes a segment of each series")
    return position


def _groups(rows: Rows, label_positions: list[int]) -> dict[tuple[str, ...], list[int]]:
    groups = defaultdict(list)
    for row in range(len(rows.lines)):
        groups[tuple(rows.columns[position][row] for position in label_positions)].append(row)
    return groups


def _raw_times(rows: Rows, time_at: int, layout: Layout) -> tuple[Floats, bool]:
    """Also whether they were dates, and so are in seconds."""
    cells = rows.columns[time_at]
    date_at = rows.find([key_of(layout.columns["date"])] if "date" in layout.columns else KNOWN["date"])
    if date_at is not None and date_at != time_at and is_time_of_day(cells[0]):
        cells = [f"{date} {time}" for date, time in zip(rows.columns[date_at], cells, strict=True)]
    is_dated = looks_like_a_moment(cells[0])
    if is_dated:
        cells = [cell if ":" in cell or not cell else f"{cell} 00:00" for cell in cells]
        readings = moment_readings(cells[0], layout.date_order)
        column = Column(rows.file, rows.names[time_at], readings, "--date-order", relative=True)
    else:
        column = _number_column(rows, time_at, layout)
    column.add(cells, rows.lines)
    return column.values(), is_dated


def _sample_times(sample: Rows, time_at: int, layout: Layout) -> Floats | None:
    """Any reading shows whether they are evenly spaced."""
    for date_order, decimal in (("day-first", "point"), ("month-first", "comma")):
        with contextlib.suppress(InputError):
            assumed = layout._replace(date_order=layout.date_order or date_order, decimal=layout.decimal or decimal)
            times, is_dated = _raw_times(sample, time_at, assumed)
            unit = None if is_dated else stated_unit(layout, sample.names[time_at], times)
            return times * SECONDS_IN[unit or "s"]
    return None


def _times_s(rows: Rows, time_at: int, layout: Layout) -> Floats:
    times, is_dated = _raw_times(rows, time_at, layout)
    if is_dated:
        return times
    unit = stated_unit(layout, rows.names[time_at], times)
    if unit is None:
        raise rows.file.error(rows.lines[times.argmax()], unit_question(rows.names[time_at], times, ("s", "min", "ms")))
    return times * SECONDS_IN[unit]


def _number_column(rows: Rows, position: int, layout: Layout) -> Column:
    decimal = layout.decimal if rows.separator else "point"
    readings = number_readings(counts=False, decimal=decimal, separator=rows.separator)
    return Column(rows.file, rows.names[position], readings, "--decimal")


def _numbers(rows: Rows, positions: list[int], layout: Layout) -> dict[int, _Numbers]:
    """Grafana writes cells as it shows them, such as `1.2K req/s`. One decimal mark holds for the whole table."""
    parsed = {}
    marks = {"point", "comma"}
    for position in positions:
        cells = rows.columns[position]
        filled = [row for row, cell in enumerate(cells) if cell.lower() not in _BLANKS]
        if not filled:
            continue
        texts = []
        multiples = np.ones(len(cells))
        units = [""] * len(cells)
        for row in filled:
            match = _CELL.fullmatch(cells[row][:80])
            texts.append(match["number"] if match else cells[row])
            if match:
                multiples[row] = _MULTIPLES.get(match["multiple"], 1.0)
                units[row] = match["unit"] or ""
        column = _number_column(rows, position, layout)
        column.add(texts, [rows.lines[row] for row in filled])
        marks &= column.options
        parsed[position] = (column, filled, multiples, units)
    if not marks:
        raise rows.file.error(None, "its columns differ on the decimal mark; --decimal point or comma shows where")
    numbers = {}
    for position, (column, filled, multiples, units) in parsed.items():
        column.keep_only(marks)
        values = np.full(len(rows.lines), np.nan)
        values[filled] = column.values()
        numbers[position] = _Numbers(values * multiples, units)
    return numbers


def _name(series: Series, labels: tuple[str, ...], label_names: list[str]) -> None:
    """Beside a column that is only called `value`, the query or the metric says what is measured."""
    texts = dict(zip(label_names, labels, strict=True))
    if key_of(series.quantity) in _VALUES:
        for name in label_names:
            if key_of(name) in ("query", "metric", "metricname", "name", "series") and texts[name]:
                series.quantity = texts.pop(name)
                break
    series.label = " ".join(filter(None, texts.values()))


def _give_unit(file: TextFile, series: Series, written: list[str]) -> None:
    units: dict[RateUnit | None, int] = {}
    for text in dict.fromkeys(filter(None, written)):
        unit = rate_names.unit_in(text)
        is_of_requests = rate_names.names_requests(text) and not re.match(r"[kKMGT]?i?[bB]/|tok", text)
        series.is_other_quantity |= not is_of_requests
        units.setdefault(unit, written.index(text))
    if len(units) > 1 and not series.is_other_quantity:
        row = max(units.values())
        raise series.error(file, row, f" {written[row]}, and earlier rows have another unit; export it unformatted")
    series.unit = next(iter(units), None)
    series.has_formatted_cells = bool(units)


def _length_column(rows: Rows, side: str, positions: list[int], layout: Layout) -> tuple[int, bool] | None:
    """The column that gives the requests' lengths, and whether it holds all of a row's tokens."""
    for role, is_total in ((side, False), (f"{side}_total", True)):
        if (name := layout.columns.get(role)) == NONE:
            return None
        if name is not None:
            position = rows.find([key_of(name)])
            if position is None or position not in positions or not any(rows.columns[position]):
                raise rows.file.error(None, f"--trace-columns: no column of numbers is called {name[:60]}")
            return position, is_total
    for position in positions:
        name = rows.names[position]
        key = key_of(name)
        is_length = key in KNOWN[side] or (re.search(_SIDES[side], key) and re.search("token|len", key))
        if not is_length or "cache" in key or not any(cell.lower() not in _BLANKS for cell in rows.columns[position]):
            continue
        if re.search("avg|average|mean|perrequest", key) and rate_names.unit_in(name) is None:
            return position, False
        if side not in layout.optional:
            meanings = f"--trace-columns '{side}={name}' for a request's mean, or '{side}_total={name}' for all tokens"
            cause = f"{name} is {rows.columns[position][0][:60]!r}, which can be read in two ways"
            raise rows.file.error(rows.lines[0], f"{cause}; add {meanings}, or give --{side}-tokens")
    return None


def _means(series: Series, tokens: Floats, is_total: bool) -> Floats:
    if not is_total:
        return tokens
    return np.asarray(np.divide(tokens, series.values, out=np.full(len(tokens), np.nan), where=series.values > 0))
