"""Turns a table's cells into numbers and dates, without guessing.

`1.234` and `01/02/2024` can each be read in two ways. A column is parsed in every way that it could be meant, and a
way is dropped at the first cell that it cannot explain. If two are left at the end and their values differ, the user
has to say which is meant. Cells are parsed a batch at a time with numpy, since a trace may have 50 million rows.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from string import digits
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.bisection import bisect_integers
from trilemma.errors import suggestion
from trilemma.files.tables import DelimitedTable, normalize_name
from trilemma.files.text import TextFile

Floats = NDArray[np.float64]
CellParser = Callable[[Sequence[str]], Floats]  # raises a ValueError that says what it expected

MAX_COUNT = 10_000_000
MIN_UNIX_TIME_S = 1e9
MAX_UNIX_TIME_S = 4e9

_BLANK_CELLS = ("", "na", "n/a", "nan", "null", "none", "-")
_TOTAL_LABELS = {"total", "totals", "subtotal", "grandtotal", "sum", "average", "mean"}

_GROUP_SPACES = " \u00a0\u202f\u2009'\u2019"  # what may stand between thousands, besides a point or a comma
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789\n")

_EXPECTED_DATETIME = "a date and time such as 2024-01-31 13:05:09.25, with a zone (Z or +01:00) in every row or in none"
_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_DATETIME = re.compile(
    r"(?P<day>.*?)(?<![0-9.])(?P<hour>[0-9][0-9]?):(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]{1,12}))?)?(?![0-9.,])\s*(?P<half>[ap]m)?\s*(?P<zone>z|utc|gmt)?"
    r"\s*(?:(?P<sign>[-+])(?P<zone_hours>[0-9]{2})(?::?(?P<zone_minutes>[0-9]{2}))?)?(?:\s*(?:utc|gmt))?"
    r"(?P<year>\s+[0-9]{4})?\s*",
    re.IGNORECASE,
)
_DATE_FILLER = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(t$|st|nd|rd|th)|\bat\b|@")
_DIGITS_TO_ZEROS = str.maketrans(digits, "0" * 10)
_MAX_DATETIME_CHARS = 80
_UNAMBIGUOUS_DATE_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y"),
    *("%B %d %Y", "%Y %b %d", "%d %b %y", "%Y%m%d"),
)
_DATE_FORMATS_BY_ORDER = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_EPOCH = datetime(1970, 1, 1)
_DAY_S = 86_400


class ColumnParser:
    """Parses one column in each of several ways, and keeps the ways that explain every cell.

    `parsers` are named by the values of `flag`, with which the user picks one. With `relative`, only differences
    between values matter, so two ways that differ by a constant count as the same.
    """

    def __init__(
        self, file: TextFile, name: str, parsers: Mapping[str, CellParser], flag: str, *, relative: bool = False
    ) -> None:
        self._file = file
        self._name = name
        self._flag = flag
        self._relative = relative
        self._parsers = dict(parsers)
        self._batches: dict[str, list[Floats]] = {option: [] for option in parsers}
        self._first_ambiguous: tuple[int, str] | None = None  # its line and its cell
        # A converted file writes its numbers with a point, which `--decimal comma` would take for a thousands mark.
        self._refuses_points = file.is_converted and set(parsers) == {"comma"}

    @property
    def options(self) -> set[str]:
        """The names of the parsers that explain every cell so far."""
        return set(self._parsers)

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        """Parses more cells. Raises an error that names a cell if no parser is left."""
        if self._refuses_points:
            self._check_no_decimal_points(cells, lines)
        failed = []
        for option, parse in list(self._parsers.items()):
            try:
                self._batches[option].append(parse(cells))
            except ValueError:
                failed.append(self._parsers.pop(option))
                del self._batches[option]
        if not self._parsers:
            failures = [_find_first_failure(parse, cells) for parse in failed]
            position, expected = max(failures, key=lambda failure: failure[0])
            cell = repr(cells[position][:60]) if cells[position].strip() else "empty"
            raise self._file.error(lines[position], f"{self._name} is {cell}; expected {expected}")
        first, *others = (batches[-1] for batches in self._batches.values())
        if others and self._first_ambiguous is None:
            differing = np.flatnonzero(first != others[0])
            if len(differing):
                self._first_ambiguous = lines[differing[0]], cells[differing[0]]

    def add_numbers(self, values: Floats) -> None:
        """Adds values that were never text, and that the caller has checked."""
        for batches in self._batches.values():
            batches.append(values)

    def keep_only(self, options: set[str]) -> None:
        """Drops the other parsers, as when another column has ruled them out."""
        for option in self.options - options:
            del self._parsers[option]
            del self._batches[option]

    def values(self) -> Floats:
        """Returns the column's values. Raises an error that asks for the flag if they are ambiguous."""
        first, *others = (np.concatenate(batches) for batches in self._batches.values())
        if not others or self._first_ambiguous is None:
            return np.asarray(first)
        if self._relative and np.ptp(first - others[0]) < 1e-3:
            return np.asarray(first)
        line, cell = self._first_ambiguous
        choices = " or ".join(f"{self._flag} {option}" for option in self._parsers)
        raise self._file.error(line, f"{self._name} is {cell[:60]!r}, which can be read in two ways; add {choices}")

    def _check_no_decimal_points(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        for line, cell in zip(lines, cells, strict=True):
            if "." in cell and "," not in cell:
                fix = f"store all numbers as numbers, and leave out {self._flag} comma"
                raise self._file.error(
                    line, f"{self._name} is {cell[:60]!r}, whose point may be a decimal point; {fix}"
                )


class SmallTable:
    """A table that is small enough to hold in memory, read by the names of its columns.

    `wanted` holds the normalized names that identify the header. `only` keeps the rows that have these values in these
    columns, and `flag` is how the user gave it. Rows of totals are noted and left out.
    """

    def __init__(self, file: TextFile, wanted: Collection[str], only: Mapping[str, str], flag: str) -> None:
        table = DelimitedTable(file, lambda name: normalize_name(name) in wanted)
        self.file = file
        self.names = table.names
        self.header_line = table.header_line
        self._separator = table.separator
        rows: dict[int, Sequence[str]] = {}
        for batch in table.batches():
            rows.update(batch.rows())
        rows = self._without_totals(rows)
        for name, value in only.items():
            rows = self._select_rows(rows, name, value, flag)
        if not rows:
            raise file.error(None, "it has a header and no rows")
        self.lines = list(rows)
        self._rows = list(rows.values())

    def find(self, name: str) -> str | None:
        """Returns a column's name as the file spells it, or None if there is no such column."""
        return next((column for column in self.names if normalize_name(column) == normalize_name(name)), None)

    def require(self, name: str, flag: str) -> str:
        """Like `find`, for a column that the user named with `flag` and that therefore must exist."""
        column = self.find(name)
        if column is None:
            raise self.file.error(None, f"{flag}: it has no column {name[:60]}; {suggestion(name, self.names)[:300]}")
        return column

    def cells_at(self, position: int) -> list[str]:
        """Returns the cells of the column at this position."""
        return [row[position] for row in self._rows]

    def cells(self, name: str) -> list[str]:
        """Returns a column's cells. If several columns have this name, they must be the same."""
        key = normalize_name(name)
        positions = [position for position, column in enumerate(self.names) if normalize_name(column) == key]
        first, *others = map(self.cells_at, positions)
        if any(other != first for other in others):
            raise self.file.error(self.header_line, f"two columns are called {name}, and they differ; remove one")
        return first

    def numbers(
        self, name: str, decimal: str | None, *, money: bool = False, also_blank: Collection[str] = ()
    ) -> Floats:
        """Returns a column as numbers, with NaN for each blank cell."""
        cells = self.cells(name)
        if money:
            cells = [_strip_currency(cell) for cell in cells]
        blanks = {*_BLANK_CELLS, *also_blank}
        filled = [position for position, cell in enumerate(cells) if cell.strip().lower() not in blanks]
        values = np.full(len(cells), np.nan)
        if filled:
            parsers = number_parsers(counts=False, decimal=decimal, separator=self._separator)
            column = ColumnParser(self.file, name, parsers, "--decimal")
            column.add([cells[position] for position in filled], [self.lines[position] for position in filled])
            values[filled] = column.values()
        return values

    def unix_times(self, name: str, order: str | None) -> Floats:
        """Returns a column as Unix times. A time without a zone is taken as UTC, and a date alone as its midnight."""
        cells = [cell.strip() for cell in self.cells(name)]
        is_number = cells[0].replace(".", "").isdigit() and not looks_like_datetime(cells[0])
        if is_number and len(cells[0]) != len("20240131"):
            values = self.numbers(name, "point")
            is_milliseconds = values > 100 * MAX_UNIX_TIME_S
            values = np.where(is_milliseconds, values / 1000, values)
        else:
            cells = [with_midnight(cell) for cell in cells]
            column = ColumnParser(self.file, name, datetime_parsers(cells[0], order), "--date-order")
            column.add(cells, self.lines)
            values = column.values()
        implausible = np.flatnonzero(~((values > MIN_UNIX_TIME_S) & (values < MAX_UNIX_TIME_S)))
        if len(implausible):
            row = implausible[0]
            expected = "a date such as 2025-01-31, or Unix time"
            raise self.file.error(self.lines[row], f"{name} is {cells[row][:60]!r}; expected {expected}")
        return values

    def _without_totals(self, rows: dict[int, Sequence[str]]) -> dict[int, Sequence[str]]:
        totals = set()
        for line, row in rows.items():
            first_filled_cell = next(filter(str.strip, row), "")
            if normalize_name(first_filled_cell) in _TOTAL_LABELS:
                totals.add(line)
        if totals:
            self.file.notes.append(f"{self.file.path}: line {min(totals)} sums up other rows, and is not read.")
        return {line: row for line, row in rows.items() if line not in totals}

    def _select_rows(
        self, rows: dict[int, Sequence[str]], name: str, value: str, flag: str
    ) -> dict[int, Sequence[str]]:
        position = self.names.index(self.require(name, flag))
        selected = {line: row for line, row in rows.items() if row[position].strip() == value}
        if not selected:
            present = sorted({row[position].strip() for row in rows.values()})
            raise self.file.error(None, f"{flag}: no row has {name}={value[:60]}; {suggestion(value, present)[:300]}")
        return selected


def cell_text(cell: Any) -> str:
    """Returns a JSON value as the text of a cell."""
    return "" if cell is None else str(cell)


def _find_first_failure(parse: CellParser, cells: Sequence[str]) -> tuple[int, str]:
    """Returns the position of the first cell that `parse` refuses, and what it expected there."""

    def find_error(count: int) -> str | None:
        try:
            parse(cells[:count])
        except ValueError as error:
            return str(error)
        return None

    accepted = bisect_integers(lambda count: find_error(count) is None, good=0, bad=len(cells) + 1)
    return min(accepted, len(cells) - 1), find_error(accepted + 1) or ""


# Numbers


def number_parsers(*, counts: bool, decimal: str | None, separator: str) -> dict[str, CellParser]:
    """Returns a parser for each decimal mark, or only for the one that the user gave as `decimal`.

    `1.250` with no comma after it may be 1,250 only in a file with semicolons, or if the user says so.
    """
    parsers: dict[str, CellParser] = {
        "point": partial(_parse_numbers, mark=".", counts=counts, bare_groups=True),
        "comma": partial(_parse_numbers, mark=",", counts=counts, bare_groups=separator == ";" or bool(decimal)),
    }
    return {decimal: parsers[decimal]} if decimal else parsers


def agree_on_decimal_mark(file: TextFile, columns: Sequence[ColumnParser]) -> None:
    """Keeps only the decimal marks that explain all of a file's columns of numbers."""
    marks = {"point", "comma"}.intersection(*(column.options for column in columns))
    if not marks:
        raise file.error(None, "its columns differ on the decimal mark; --decimal point or comma shows where")
    for column in columns:
        column.keep_only(marks)


def are_valid_numbers(values: Floats, *, counts: bool) -> bool:
    """Returns whether all values are finite and, for `counts`, whole numbers from 0 to `MAX_COUNT`."""
    if not np.isfinite(values).all():
        return False
    return not counts or bool(((values >= 0) & (values <= MAX_COUNT) & (values == np.round(values))).all())


def _parse_numbers(cells: Sequence[str], *, mark: str, counts: bool, bare_groups: bool) -> Floats:
    """Parses cells whose decimal mark is `mark`. `bare_groups` allows thousands marks in a number without decimals."""
    expected = f"a whole number from 0 to {MAX_COUNT:,}" if counts else "a number in plain digits"
    text = "\n".join(cells)
    if text.count("\n") != len(cells) - 1:
        raise ValueError(expected)
    has_other_characters = text.translate(_WITHOUT_DIGITS).strip(mark)
    if has_other_characters:
        if not _numbers_pattern(mark, bare_groups=bare_groups).fullmatch(text + "\n"):
            raise ValueError(expected)
        text = text.translate(str.maketrans("", "", _GROUP_SPACES + _thousands_mark(mark)))
    try:
        values = _parse_plain_numbers(text.replace(",", "."))
    except ValueError:
        raise ValueError(expected) from None
    if not are_valid_numbers(values, counts=counts):
        raise ValueError(expected)
    return values


@lru_cache(maxsize=1)  # plain digits are the same text for each decimal mark
def _parse_plain_numbers(lines: str) -> Floats:
    """Parses one number a line. Integers go through numpy's parser, which is the quicker."""
    if lines.strip() and not lines.translate(_WITHOUT_DIGITS):
        integers = np.fromstring(lines, np.int64, sep="\n")
        if len(integers) == lines.count("\n") + 1 and integers.max() < np.iinfo(np.int64).max:
            return integers.astype(np.float64)
    return np.fromiter(map(float, lines.split("\n")), np.float64)


def _numbers_pattern(mark: str, *, bare_groups: bool) -> re.Pattern[str]:
    """Returns a pattern for any number of lines, each with one number."""
    decimal_mark = re.escape(mark)
    grouped_by_mark = rf"[1-9]\d{{0,2}}(?:{re.escape(_thousands_mark(mark))}\d{{3}})+"
    if not bare_groups:
        grouped_by_mark += f"(?={decimal_mark})"
    grouped_by_space = rf"[1-9]\d{{0,2}}(?:[{_GROUP_SPACES}]\d{{3}})+"
    integer_part = rf"(?:{grouped_by_mark}|{grouped_by_space}|\d*)"
    return re.compile(rf"(?:[^\S\n]*[-+]?{integer_part}(?:{decimal_mark}\d*)?(?:[eE][-+]?\d+)?[^\S\n]*\n)*+")


def _thousands_mark(decimal_mark: str) -> str:
    return "," if decimal_mark == "." else "."


def _strip_currency(cell: str) -> str:
    """Returns an amount without its dollar sign. Accountants write a credit in brackets."""
    amount = re.sub(r"(?i)us\$|usd|\$", "", cell).strip().replace("\u2212", "-")
    if amount.startswith("(") and amount.endswith(")"):
        return f"-{amount[1:-1].strip()}"
    return amount


# Dates and times. One without a zone is taken as it stands, whatever this machine's zone is.


class _DatetimeForm(NamedTuple):
    """What a cell has besides its time of day."""

    has_zone: bool
    has_date: bool


class _SplitDatetimes(NamedTuple):
    """Cells of one shape, split into dates, which are still text, and times of day."""

    rows: slice | list[int]
    dates: list[str]  # the distinct ones
    date_of_row: NDArray[np.intp]  # positions in `dates`
    seconds_since_midnight: Floats


def looks_like_datetime(cell: str) -> bool:
    """Returns whether a cell is a date or a time of day, and not a plain number."""
    return bool(re.search(r"\d:\d|\d[-/.]\w+[-/.]\d", cell))


def is_time_of_day(cell: str) -> bool:
    """Returns whether a cell is a time without a date."""
    match = _DATETIME.fullmatch(cell[:_MAX_DATETIME_CHARS])
    return match is not None and not _datetime_form(match).has_date


def with_midnight(cell: str) -> str:
    """Adds the time 00:00 to a date that has no time."""
    return cell if ":" in cell or not cell else f"{cell} 00:00"


def datetime_parsers(first_cell: str, order: str | None) -> dict[str, CellParser]:
    """Returns a parser to seconds for each order of day and month, or only for the user's `order`.

    Every cell must be like the first in having a date, and in having a zone.
    """
    form = _datetime_form(_DATETIME.fullmatch(first_cell[:_MAX_DATETIME_CHARS]))
    if not order and _ISO_DATETIME.match(first_cell.strip()):
        # One parser is enough. It has no order, since a later 01/02/2024 among ISO dates must not be guessed.
        return {"day-first": partial(_parse_datetimes, order=None, form=form)}
    orders = [order] if order else list(_DATE_FORMATS_BY_ORDER)
    return {name: partial(_parse_datetimes, order=name, form=form) for name in orders}


def _parse_datetimes(cells: Sequence[str], *, order: str | None, form: _DatetimeForm) -> Floats:
    text = "\0".join(cells)
    if text.count("\0") != len(cells) - 1:
        raise ValueError(_EXPECTED_DATETIME)
    values = np.empty(len(cells))
    for group in _split_datetimes(text, form):
        midnights = np.array([_parse_date(date, order) for date in group.dates])
        values[group.rows] = midnights[group.date_of_row] + group.seconds_since_midnight
    if not form.has_date and (np.diff(values) < -_DAY_S / 2).any():
        raise ValueError("a date too, since the times pass midnight")
    return values


@lru_cache(maxsize=1)  # the parser for each order splits the same cells
def _split_datetimes(text: str, form: _DatetimeForm) -> list[_SplitDatetimes]:
    """Groups NUL-separated cells by shape. Cells that differ only in their digits have their fields in one place."""
    cells = text.split("\0")
    shapes = text.translate(_DIGITS_TO_ZEROS).split("\0")
    if shapes.count(shapes[0]) == len(shapes):
        return [_split_one_shape(slice(None), cells, form)]
    rows_by_shape = defaultdict[str, list[int]](list)
    for row, shape in enumerate(shapes):
        rows_by_shape[shape].append(row)
    return [_split_one_shape(rows, [cells[row] for row in rows], form) for rows in rows_by_shape.values()]


def _split_one_shape(rows: slice | list[int], cells: list[str], form: _DatetimeForm) -> _SplitDatetimes:
    """Finds the fields in the first cell, and reads the digits in those places from all cells at once."""
    match = _DATETIME.fullmatch(cells[0]) if len(cells[0]) <= _MAX_DATETIME_CHARS else None
    if match is None or _datetime_form(match) != form:
        raise ValueError(_EXPECTED_DATETIME)
    characters = np.frombuffer("".join(cells).encode("ascii", "replace"), np.uint8).reshape(len(cells), -1)

    def read_digits(*fields: str) -> Floats:
        places: list[int] = []
        for field in fields:
            places.extend(place for place in range(*match.span(field)) if cells[0][place] in digits)
        return (characters[:, places] - ord("0")) @ 10.0 ** np.arange(len(places))[::-1]

    hours = read_digits("hour")
    minutes = read_digits("minute")
    seconds = read_digits("second")
    max_hour = 12 if match["half"] else 23
    if (hours > max_hour).any() or (minutes > 59).any() or (seconds > 60).any():
        raise ValueError(_EXPECTED_DATETIME)
    if match["half"]:
        hours %= 12
        if match["half"].lower() == "pm":
            hours += 12
    zone_minutes = read_digits("zone_hours") * 60 + read_digits("zone_minutes")
    if match["sign"] == "-":
        zone_minutes = -zone_minutes
    fractions = read_digits("fraction") / 10 ** len(match["fraction"] or "")
    seconds_since_midnight = (hours * 60 + minutes - zone_minutes) * 60 + seconds + fractions

    _, first_rows, date_of_row = np.unique(read_digits("day", "year"), return_index=True, return_inverse=True)
    day = slice(*match.span("day"))
    year = slice(*match.span("year"))
    dates = [cells[row][day] + cells[row][year] for row in first_rows]
    return _SplitDatetimes(rows, dates, date_of_row, seconds_since_midnight)


def _datetime_form(match: re.Match[str] | None) -> _DatetimeForm:
    if match is None:
        return _DatetimeForm(has_zone=False, has_date=False)
    return _DatetimeForm(has_zone=bool(match["zone"] or match["sign"]), has_date=bool(match["day"].strip()))


@lru_cache(maxsize=4096)
def _parse_date(text: str, order: str | None) -> float:
    """Returns a date's midnight in seconds since 1970, or 0 if there is no date."""
    text = text.strip()
    if not text:
        return 0.0
    words = " ".join(re.findall(r"\w+", _DATE_FILLER.sub("", text.lower())))
    if order is not None and re.fullmatch(r"\d\d?\.\d\d?\.\d+,?", text):
        order = "day-first"  # a date with points is never written month first
    for date_format in (*_UNAMBIGUOUS_DATE_FORMATS, *_DATE_FORMATS_BY_ORDER.get(order or "", ())):
        with contextlib.suppress(ValueError):
            return (datetime.strptime(words, date_format) - _EPOCH).total_seconds()
    raise ValueError(_EXPECTED_DATETIME)
