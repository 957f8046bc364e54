"""A table that is small enough to hold, read by its columns' names."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from trilemma.errors import suggestion
from trilemma.tables.columns import Column, Floats, number_readings
from trilemma.tables.delimited import Delimited, key_of
from trilemma.tables.files import TextFile
from trilemma.tables.moments import looks_like_a_moment, moment_readings

_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-")
_TOTALS = {"total", "totals", "subtotal", "grandtotal", "sum", "average", "mean"}
_LATEST_S = 4e9


class Sheet:
    """`wanted` keys find the header. `only` keeps the rows with these values, and `flag` is how the user gave it."""

    def __init__(self, file: TextFile, wanted: Collection[str], only: Mapping[str, str], flag: str) -> None:
        table = Delimited(file, lambda name: key_of(name) in wanted)
        self.file, self.names, self.header_line, self._separator = file, table.names, table.header_line, table.separator
        rows = [
            (line, row)
            for batch in table.batches()
            for line, row in zip(batch.lines, zip(*batch.columns, strict=True), strict=True)
        ]
        if totals := {line for line, row in rows if key_of(next(filter(str.strip, row), "")) in _TOTALS}:
            file.notes.append(f"{file.path}: line {min(totals)} sums up other rows, and is not read.")
            rows = [(line, row) for line, row in rows if line not in totals]
        for name, value in only.items():
            at = self.names.index(self.require(name, flag))
            present = sorted({row[at].strip() for _, row in rows})
            if not (rows := [(line, row) for line, row in rows if row[at].strip() == value]):
                raise file.error(None, f"{flag}: no row has {name}={value[:60]}; {suggestion(value, present)[:300]}")
        if not rows:
            raise file.error(None, "it has a header and no rows")
        self.lines, self._rows = [line for line, _ in rows], [row for _, row in rows]

    def find(self, name: str) -> str | None:
        return next((own for own in self.names if key_of(own) == key_of(name)), None)

    def require(self, name: str, flag: str) -> str:
        if (found := self.find(name)) is None:
            raise self.file.error(None, f"{flag}: it has no column {name[:60]}; {suggestion(name, self.names)[:300]}")
        return found

    def at(self, position: int) -> list[str]:
        return [row[position] for row in self._rows]

    def cells(self, name: str) -> list[str]:
        first, *others = (self.at(n) for n, own in enumerate(self.names) if key_of(own) == key_of(name))
        if any(other != first for other in others):
            raise self.file.error(self.header_line, f"two columns are called {name}, and they differ; remove one")
        return first

    def numbers(
        self, name: str, decimal: str | None, *, money: bool = False, also_blank: Collection[str] = ()
    ) -> Floats:
        """NaN where a cell is blank."""
        cells = list(map(_without_dollars, self.cells(name))) if money else self.cells(name)
        blanks = {*_BLANKS, *also_blank}
        filled = [position for position, cell in enumerate(cells) if cell.strip().lower() not in blanks]
        values = np.full(len(cells), np.nan)
        if filled:
            readings = number_readings(counts=False, decimal=decimal, separator=self._separator)
            column = Column(self.file, name, readings, "--decimal")
            column.add([cells[position] for position in filled], [self.lines[position] for position in filled])
            values[filled] = column.values()
        return values

    def moments(self, name: str, order: str | None) -> Floats:
        """As Unix time. One without a zone is taken as UTC, and a date alone as its midnight."""
        cells = [cell.strip() for cell in self.cells(name)]
        if looks_like_a_moment(cells[0]) or not cells[0].replace(".", "").isdigit() or len(cells[0]) == len("20240131"):
            cells = [cell if ":" in cell or not cell else f"{cell} 00:00" for cell in cells]
            column = Column(self.file, name, moment_readings(cells[0], order), "--date-order")
            column.add(cells, self.lines)
            values = column.values()
        else:
            values = self.numbers(name, "point")
            values = np.where(values > 100 * _LATEST_S, values / 1000, values)
        if len(odd := np.flatnonzero(~((values > 1e9) & (values < _LATEST_S)))):
            expected = "a date such as 2025-01-31, or Unix time"
            raise self.file.error(self.lines[odd[0]], f"{name} is {cells[odd[0]][:60]!r}; expected {expected}")
        return values


def _without_dollars(cell: str) -> str:
    """Accountants write a credit in brackets."""
    bare = re.sub(r"(?i)us\$|usd|\$", "", cell).strip().replace("\u2212", "-")
    return f"-{bare[1:-1].strip()}" if bare.startswith("(") and bare.endswith(")") else bare
