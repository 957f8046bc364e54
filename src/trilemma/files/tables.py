"""Reads the rows of a table from CSV, Parquet or a workbook.

No row may be dropped or changed silently, since every row is a request or a cost. That decides which library does what:

- The standard `csv` module splits delimited text. DuckDB's CSV sniffer is not used: it skips rows above a ragged one,
  takes a prompt that begins with `#` for a comment, and rounds a late decimal in a column of integers.
- DuckDB reads Parquet, and openpyxl reads workbooks. `TableFile` presents either as text, so that headers, limits,
  numbers and dates follow the same rules in every format.

This module does not import numpy, because settings use `normalize_name`.
"""

import contextlib
import csv
import glob
import io
import itertools
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from trilemma.errors import InputError
from trilemma.files.text import CHUNK_BYTES, PARQUET_SIGNATURE, ZIP_SIGNATURE, TextFile
from trilemma.text import printable, quote

BATCH_ROWS = 5000
MAX_WORKBOOK_BYTES = 200 * 10**6  # unpacked
MAX_WORKBOOK_ROWS = 2**20  # as in Excel

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # stands for the separator of a table with one column
_MAX_HEADER_LINE = 50
_AMBIGUOUS_NUMBER = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")

_PARQUET_FETCH_ROWS = 2048
_PARQUET_QUERY = "SELECT to_json(struct_pack(*COLUMNS(*))) FROM read_parquet(?, hive_partitioning = false)"
# By default DuckDB downloads extensions, uses every core and most of the memory, and spills into the current folder.
_DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "enable_external_file_cache": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "2GB",
    "threads": 1,
}


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Returns a column's name without case, spaces or punctuation, so that `Request tokens` is `request_tokens`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass
class TableFile(TextFile):
    """A user's table: a text file, or Parquet or a workbook, which reads as if it had been exported as CSV."""

    # For a reader that also takes JSON Lines, which keep the types and the nesting of Parquet's values.
    parquet_as_json: bool = False
    # Reading a workbook sets these: which sheet was read, if it has several, and whether a cell is a text like `1.250`.
    sheet_name: str | None = None
    has_ambiguous_text: bool = False

    @property
    def kind(self) -> str:
        """The extension of the file, or of the text that it is converted to."""
        if not self.is_converted:
            return super().kind
        return "jsonl" if self.parquet_as_json and self._is_parquet else "csv"

    @property
    def is_converted(self) -> bool:
        """Whether the file is Parquet or a workbook."""
        return self._is_parquet or self._signature.startswith(ZIP_SIGNATURE)

    def chunks(self) -> Iterator[str]:
        """Yields the text in pieces. Every line end is LF."""
        if not self.is_converted:
            return super().chunks()
        if not self._is_parquet:
            return iter(self._workbook_chunks)
        if self.parquet_as_json:
            return self._within_limit("\n".join(rows) + "\n" for rows in _read_parquet(self))
        return self._within_limit(map(_format_csv_row, _read_parquet_cells(self)))

    def error(self, line: int | None, cause: str) -> InputError:
        """Returns an error that also says which sheet of a workbook was read."""
        if self.sheet_name is not None:
            cause += f" (only the first sheet is read, {self.sheet_name})"
        return super().error(line, cause)

    @property
    def _is_parquet(self) -> bool:
        return self._signature.startswith(PARQUET_SIGNATURE)

    @cached_property
    def _signature(self) -> bytes:
        """The first bytes. A file that cannot be read has none, and reading it as text then reports the cause."""
        with contextlib.suppress(OSError):
            if self.path.is_file():
                with self.path.open("rb") as stored:
                    return stored.read(len(PARQUET_SIGNATURE))
        return b""

    @cached_property
    def _workbook_chunks(self) -> list[str]:
        """A workbook is slow to parse and limited in size, so its text is kept for later reads."""
        return list(self._within_limit(map(_format_csv_row, _read_workbook(self))))

    def _within_limit(self, texts: Iterable[str]) -> Iterator[str]:
        """Joins converted rows into chunks, and applies the limit on size to the text."""
        self.check_size(self.path.stat().st_size)
        chunk = io.StringIO()
        size = 0
        for text in texts:
            size += chunk.write(text)
            self.check_size(size)
            if chunk.tell() >= CHUNK_BYTES:
                yield chunk.getvalue()
                chunk = io.StringIO()
        if chunk.tell():
            yield chunk.getvalue()


class RowBatch(NamedTuple):
    """Consecutive rows, held by column, with the line on which each row starts."""

    lines: Sequence[int]
    columns: Sequence[Sequence[Any]]

    def rows(self) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Yields each row's line and cells."""
        return zip(self.lines, zip(*self.columns, strict=True), strict=True)


class _HeaderCandidate(NamedTuple):
    """One of the first lines, split at one of the separators."""

    lines_above: int
    separator: str
    names: list[str]


class DelimitedTable:
    """Rows under a header, separated by commas, semicolons, tabs or bars.

    The header is the line with the most names for which `is_wanted` is true. Lines above it are noted and skipped.
    """

    def __init__(self, file: TextFile, is_wanted: Callable[[str], bool]) -> None:
        self._file = file
        csv.field_size_limit(max(csv.field_size_limit(), file.limits.row_bytes))
        first_lines = list(itertools.islice(file.lines(), _MAX_HEADER_LINE))
        header = _find_header(first_lines, "," if file.is_converted else _SEPARATORS, is_wanted)
        if header is None:
            raise file.error(None, f"its first {_MAX_HEADER_LINE} lines hold no header")
        self.names = header.names
        self._delimiter = header.separator
        if len(self.names) == 1 and not file.is_converted:
            self._delimiter = _NO_SEPARATOR
        self.header_line = header.lines_above + 1
        self._note_titles(first_lines[: header.lines_above])

    @property
    def separator(self) -> str:
        """The separator, which tells how to read numbers: only beside semicolons may `1.250` mean 1,250.

        A workbook that holds such a number as text counts as having semicolons, since it may come from any country.
        """
        if isinstance(self._file, TableFile) and self._file.has_ambiguous_text:
            return ";"
        return self._delimiter

    def batches(self) -> Iterator[RowBatch]:
        """Yields the rows below the header, without the blank ones."""
        blocks = self._file.blocks()
        count = 0
        for line, block in blocks:
            if line <= self.header_line:
                skipped = self.header_line + 1 - line
                line += skipped
                block = "".join(block.split("\n", skipped)[skipped:])
            batches: Iterable[RowBatch]
            if '"' in block:
                # A quoted cell may go on into the next block, so the rest of the file is parsed as one.
                batches = self._parse(line, itertools.chain([block], (later for _, later in blocks)))
            elif unquoted := self._split_unquoted(line, block):
                batches = [unquoted]
            else:
                batches = self._parse(line, [block])
            for batch in batches:
                count += len(batch.lines)
                self._file.check_rows(count)
                yield batch

    def _note_titles(self, lines_above: list[str]) -> None:
        titles = [number for number, line in enumerate(lines_above, 1) if line.strip(f"{_SEPARATORS} \n")]
        if titles:
            which = f"line {titles[0]} is" if len(titles) == 1 else f"lines {titles[0]} to {titles[-1]} are"
            self._file.notes.append(f"{self._file.path}: {which} above the header, and not read.")

    def _split_unquoted(self, first_line: int, block: str) -> RowBatch | None:
        """Splits a block without quotes in one step, which is the quick way. Returns None unless every row is full."""
        width = len(self.names)
        if width < 2 or not block.endswith("\n"):
            return None
        separator = self._delimiter
        row_count = block.count("\n")
        # Each line end becomes a cell of its own, so in a regular block they line up as one more column.
        cells = block.replace("\n", f"{separator}\n{separator}").split(separator)[:-1]
        *columns, line_ends = (cells[position :: width + 1] for position in range(width + 1))
        is_regular = len(cells) == row_count * (width + 1) and line_ends.count("\n") == row_count
        if is_regular and all(map(str.strip, columns[0])):
            return RowBatch(range(first_line, first_line + row_count), columns)
        return None

    def _parse(self, first_line: int, blocks: Iterable[str]) -> Iterator[RowBatch]:
        """Parses blocks with the `csv` module, which handles quotes and rows of any width."""
        texts = itertools.chain.from_iterable(io.StringIO(block, newline="\n") for block in blocks if block)
        reader = csv.reader(texts, strict=True, delimiter=self._delimiter, skipinitialspace=True)
        width = len(self.names)
        counts_rows = self._file.is_converted  # a row of a workbook has one number, however many lines its cells have
        line = first_line
        rows: list[list[str]] = []
        lines: list[int] = []
        try:
            for row in reader:
                is_full = width > 1 and len(row) == width and row[0].strip()
                if not is_full:
                    row = self._fit_to_header(row, line)
                if row:
                    rows.append(row)
                    lines.append(line)
                line = line + 1 if counts_rows else first_line + reader.line_num
                if len(rows) == BATCH_ROWS:
                    yield RowBatch(lines, list(zip(*rows, strict=True)))
                    rows = []
                    lines = []
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._file.row_too_long(line) from None
            cause = f"a quote is unclosed or misplaced ({error}); write one in text as two"
            raise self._file.error(line, cause) from None
        if rows:
            yield RowBatch(lines, list(zip(*rows, strict=True)))

    def _fit_to_header(self, row: list[str], line: int) -> list[str]:
        """Returns the row at the header's width, or no cells if it is blank. Only empty cells are added or removed."""
        width = len(self.names)
        if not any(map(str.strip, row)) or row == ["```"]:
            return []
        mismatch = f"the row has {len(row)} cells, and the header has {width}"
        if any(map(str.strip, row[width:])):
            if self._file.is_converted:
                raise self._file.error(line, f"{mismatch}; give its last column a name, or remove it")
            raise self._file.error(line, f"{mismatch}; put quotes around a value that holds the separator")
        if any(self.names[len(row) :]) and not self._file.is_converted:  # a workbook does not store empty cells
            raise self._file.error(line, f"{mismatch}; fix or remove it")
        return [*row, *[""] * width][:width]


def _find_header(lines: list[str], separators: str, is_wanted: Callable[[str], bool]) -> _HeaderCandidate | None:
    """Returns the line and the separator that are most likely the header's, or None if all lines are blank."""
    candidates = []
    for lines_above, line in enumerate(lines):
        if not line.strip():
            continue
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            candidates.append(_HeaderCandidate(lines_above, separator, [cell.strip() for cell in cells]))

    def rank(header: _HeaderCandidate) -> tuple[int, bool, int, int]:
        wanted_names = {normalize_name(name) for name in header.names if is_wanted(name)}
        widths_below = (
            len(other.names)
            for other in candidates
            if other.lines_above > header.lines_above and other.separator == header.separator
        )
        # A title may be a wanted word too, but the line below a title is not as wide as it is.
        matches_next_row = next(widths_below, 0) == len(header.names) > 1
        return len(wanted_names), matches_next_row, -header.lines_above, len(header.names)

    return max(candidates, key=rank, default=None)


def _format_csv_row(cells: Iterable[str]) -> str:
    row = io.StringIO(newline=None)  # turns a cell's line ends into LF
    csv.writer(row).writerow(cells)
    return row.getvalue()


def _read_parquet(file: TextFile) -> Iterator[list[str]]:
    """Yields batches of rows in the file's order, each row as a JSON object. DuckDB can reach no other file."""
    import duckdb

    path = str(file.path.resolve())
    pattern = glob.escape(path)
    try:
        with duckdb.connect(config=_DUCKDB_CONFIG) as database:
            database.execute("SET TimeZone = 'UTC'")
            database.execute("SET enable_progress_bar = false")
            database.execute("SET allowed_paths = ?", [[path, pattern]])
            database.execute("SET enable_external_access = false")
            counts = database.execute("SELECT num_rows FROM parquet_file_metadata(?)", [pattern]).fetchall()
            file.check_rows(counts[0][0])
            result = database.execute(_PARQUET_QUERY, [pattern])
            while rows := result.fetchmany(_PARQUET_FETCH_ROWS):
                yield [row for (row,) in rows]
    except (duckdb.Error, UnicodeError) as error:
        cause = quote(str(error).partition("\n")[0])
        raise file.error(None, f"it cannot be read as Parquet ({cause}); export it again, or as CSV") from None


def _read_parquet_cells(file: TextFile) -> Iterator[list[str]]:
    """Yields the names of the columns, and then each row's cells."""
    rows = map(json.loads, itertools.chain.from_iterable(_read_parquet(file)))
    for index, row in enumerate(rows):
        if index == 0:
            yield list(row)
        yield [_format_cell(value) for value in row.values()]


def _read_workbook(file: TableFile) -> Iterator[list[str]]:
    """Yields the rows of the first visible sheet that has any. A formula gives the value that was last saved."""
    import zipfile

    import openpyxl

    try:
        with file.path.open("rb") as stored, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions that it would not write back
            with zipfile.ZipFile(stored) as archive:
                unpacked_bytes = sum(member.file_size for member in archive.infolist())
            if unpacked_bytes > MAX_WORKBOOK_BYTES:
                limit = f"{MAX_WORKBOOK_BYTES // 10**6} MB"
                raise file.error(None, f"it unpacks to over the limit of {limit} for a workbook; save it as CSV")
            workbook = openpyxl.load_workbook(stored, read_only=True, data_only=True, keep_links=False)
            visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(_read_worksheet(file, sheet))]
            if len(filled) > 1:
                file.sheet_name = printable(filled[0].title)
                file.note_once(f"only the first of its {len(filled)} sheets is read, {file.sheet_name}")
            if filled:
                yield from _read_worksheet(file, filled[0])
    except InputError:
        raise
    except Exception as error:  # a damaged file can make openpyxl raise nearly anything
        cause = quote(str(error) or type(error).__name__)
        raise file.error(None, f"it cannot be read as an .xlsx workbook ({cause}); save it as CSV") from None


def _read_worksheet(file: TableFile, sheet: Any) -> Iterator[list[str]]:
    """Yields every row, also the blank ones, without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs store a wrong size, and openpyxl would stop there
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_WORKBOOK_ROWS:
            raise file.error(None, f"it passes the limit of {MAX_WORKBOOK_ROWS:,} rows for a workbook")
        if any(isinstance(value, str) and _AMBIGUOUS_NUMBER.fullmatch(value) for value in values):
            file.has_ambiguous_text = True
        cells = [_format_cell(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _format_cell(value: object) -> str:
    """Returns a typed value as it would be written in a CSV file."""
    if value is None:
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)
