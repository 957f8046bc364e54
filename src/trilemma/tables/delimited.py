"""Rows under a header, separated by commas, semicolons, tabs or bars."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from trilemma.tables.files import TextFile

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 50
_BATCH = 5000


class Batch(NamedTuple):
    lines: Sequence[int]
    columns: Sequence[Sequence[Any]]


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A column's name without case, spaces or punctuation, so that `Request tokens` is `request_tokens`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


class Delimited:
    """The header is the first line with a name that `is_wanted`, or the one with most of them."""

    def __init__(self, file: TextFile, is_wanted: Callable[[str], bool]) -> None:
        self._file = file
        csv.field_size_limit(max(csv.field_size_limit(), file.limits.row_bytes))
        top = list(itertools.islice(file.lines(), _HEADER_WITHIN))
        tries = [
            (number, separator, [cell.strip() for cell in next(csv.reader([line], **_form(separator)), [])])
            for number, line in enumerate(top)
            for separator in _SEPARATORS
            if line.strip()
        ]
        if not tries:
            raise file.error(None, f"its first {_HEADER_WITHIN} lines hold no header")

        def promise(found: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
            """A title may be a wanted word too, but the line below it is not as wide as it is."""
            number, separator, names = found
            below = next((len(cells) for n, s, cells in tries if n > number and s == separator), 0)
            return (
                len({key_of(name) for name in names if is_wanted(name)}),
                below == len(names) > 1,
                -number,
                len(names),
            )

        self._above, self.separator, self.names = max(tries, key=promise)
        if len(self.names) == 1:
            self.separator = _NO_SEPARATOR
        self.header_line = self._above + 1
        if titles := [n for n, line in enumerate(top[: self._above], 1) if line.strip(f"{_SEPARATORS} \n")]:
            above = f"line {titles[0]} is" if len(titles) == 1 else f"lines {titles[0]} to {titles[-1]} are"
            file.notes.append(f"{file.path}: {above} above the header, and not read.")

    def batches(self) -> Iterator[Batch]:
        """Blank rows are passed over."""
        blocks, count = self._file.blocks(), 0
        for line, block in blocks:
            if line <= self.header_line:
                skipped = self.header_line + 1 - line
                line, block = line + skipped, "".join(block.split("\n", skipped)[skipped:])
            # A quoted cell may go on into the next block.
            texts = itertools.chain([block], (later for _, later in blocks)) if '"' in block else [block]
            for batch in self._plain(line, block) or self._parsed(line, texts):
                self._file.check_rows(count := count + len(batch.lines))
                yield batch

    def _plain(self, line: int, block: str) -> list[Batch]:
        """The quick way, for a block with no quotes, in which every row is full."""
        width, separator, rows = len(self.names), self.separator, block.count("\n")
        if '"' in block or width < 2 or not block.endswith("\n"):
            return []
        cells = block.replace("\n", f"{separator}\n{separator}").split(separator)[:-1]
        *columns, ends = (cells[position :: width + 1] for position in range(width + 1))
        full = len(cells) == rows * (width + 1) and ends.count("\n") == rows and all(map(str.strip, columns[0]))
        return [Batch(range(line, line + rows), columns)] if full else []

    def _parsed(self, first_line: int, blocks: Iterable[str]) -> Iterator[Batch]:
        texts = itertools.chain.from_iterable(io.StringIO(block, newline="\n") for block in blocks if block)
        reader = csv.reader(texts, strict=True, **_form(self.separator))
        width, line = len(self.names), first_line
        rows: list[list[str]] = []
        lines: list[int] = []
        try:
            for row in reader:
                if (len(row) == width and row[0].strip() and width > 1) or (row := self._fitted(row, line)):
                    rows.append(row)
                    lines.append(line)
                line = first_line + reader.line_num
                if len(rows) == _BATCH:
                    yield Batch(lines, list(zip(*rows, strict=True)))
                    rows, lines = [], []
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._file.row_too_long(line) from None
            cause = f"a quote is unclosed or misplaced ({error}); write one in text as two"
            raise self._file.error(line, cause) from None
        if rows:
            yield Batch(lines, list(zip(*rows, strict=True)))

    def _fitted(self, row: list[str], line: int) -> list[str]:
        width = len(self.names)
        if not any(map(str.strip, row)) or row == ["```"]:
            return []
        if any(map(str.strip, row[width:])) or any(self.names[len(row) :]):
            fix = "put quotes around a value that holds the separator" if len(row) > width else "mend or remove it"
            raise self._file.error(line, f"the row has {len(row)} cells, and the header has {width}; {fix}")
        return [*row, *[""] * width][:width]


def _form(separator: str) -> dict[str, Any]:
    return {"delimiter": separator, "skipinitialspace": True}
