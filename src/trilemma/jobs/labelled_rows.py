"""The few columns that `calibrate` and `router` read, from a table or JSON Lines, by any of their usual names."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trilemma.errors import suggestion
from trilemma.tables.columns import Column, Floats, number_readings
from trilemma.tables.delimited import Delimited, key_of
from trilemma.tables.documents import documents
from trilemma.tables.files import Limits, TextFile
from trilemma.units import counted

LIMITS = Limits(file_bytes=500 * 10**6, row_bytes=2 * 10**6, rows=100_000)
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_BIT = re.compile(r"([01])(?:[.,]0*)?(?:[eE][-+]?0+)?")
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "correct", "right", "pass", "duplicate", "same", "paraphrase"), "1")
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "incorrect", "wrong", "fail", "notduplicate", "different"), "0")


class Wanted(NamedTuple):
    """`given` is the user's own name for the column, through `flag`."""

    names: Sequence[str]
    flag: str = ""
    given: str | None = None
    is_required: bool = True

    @property
    def keys(self) -> list[str]:
        return [key_of(name) for name in ([self.given] if self.given else self.names)]


class LabelledRows:
    def __init__(self, path: Path, wanted: Mapping[str, Wanted]) -> None:
        self.file, self._separator = TextFile(path, LIMITS), ","
        self._keys = {key for own in wanted.values() for key in own.keys}
        self._seen: dict[str, str] = {}
        is_json = self.file.kind not in ("csv", "tsv") and self.file.opening()[:1] in "{["
        rows = list(self._objects() if is_json else self._table_rows())
        if not rows:
            raise self.file.error(None, "it has no rows")
        self.lines, self._rows = [line for line, _ in rows], [row for _, row in rows]
        self._found = {role: key for role, own in wanted.items() if (key := self._find(own))}
        if len(set(self._found.values())) < len(self._found):
            raise self.file.error(None, "one column is named for two purposes; name another for one of them")

    def __contains__(self, role: str) -> bool:
        return role in self._found

    def name(self, role: str) -> str:
        return self._seen[self._found[role]][:60]

    def texts(self, role: str) -> list[str]:
        cells = [row.get(self._found[role]) for row in self._rows]
        for line, cell in zip(self.lines, cells, strict=True):
            if isinstance(cell, dict | list):
                raise self.file.error(line, f"{self.name(role)} is a list or an object; expected one plain value")
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def numbers(self, role: str, decimal: str | None = None) -> Floats:
        """None is below 0. True is 1, false is 0, and a blank is NaN."""
        cells = [_TRUTHS.get(key_of(cell), cell.removeprefix("$")) for cell in self.texts(role)]
        filled = [at for at, cell in enumerate(cells) if cell.lower() not in _BLANKS]
        values = np.full(len(cells), np.nan)
        if filled:
            readings = number_readings(counts=False, decimal=decimal, separator=self._separator)
            column = Column(self.file, self.name(role), readings, "--decimal")
            column.add([cells[at] for at in filled], [self.lines[at] for at in filled])
            values[filled] = column.values()
        if len(odd := np.flatnonzero((values < 0) | (values > 1e9))):
            cause = f"{self.name(role)} is {cells[odd[0]][:60]!r}; expected a number from 0 to a billion"
            raise self.file.error(self.lines[odd[0]], cause)
        return values

    def truths(self, role: str) -> list[bool | None]:
        cells = [_TRUTHS.get(key_of(cell), cell) for cell in self.texts(role)]
        found = [_BIT.fullmatch(cell) for cell in cells]
        for line, cell, bit in zip(self.lines, cells, found, strict=True):
            if not bit and cell.lower() not in _BLANKS:
                raise self.file.error(line, f"{self.name(role)} is {cell[:60]!r}; expected 1 or 0, or true or false")
        return [bit[1] == "1" if bit else None for bit in found]

    def note_left_out(self, positions: Sequence[int], why: str) -> None:
        if positions:
            first = f"{'the first is ' * (len(positions) > 1)}on line {self.lines[positions[0]]}"
            self.file.notes.append(f"{self.file.path}: left out {counted(len(positions), 'row')} {why} ({first}).")

    def _find(self, wanted: Wanted) -> str | None:
        found = next((key for key in wanted.keys if key in self._seen), None)
        if found or not (wanted.is_required or wanted.given):
            return found
        if wanted.given:
            hint = suggestion(wanted.given, self._seen.values())[:300]
            raise self.file.error(None, f"{wanted.flag}: it has no column {wanted.given[:60]}; {hint}")
        present, usual = ", ".join(self._seen.values())[:200], " or ".join(wanted.names[:2])
        raise self.file.error(None, f"of {present}, no column is called {usual}; name the right one with {wanted.flag}")

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, row in _unwrapped(self.file):
            if not isinstance(row, dict):
                raise self.file.error(line, "expected an object with a key for each column")
            self._seen.update((key_of(name), name) for name in row)
            yield line, {key_of(name): cell for name, cell in row.items() if key_of(name) in self._keys}

    def _table_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        table = Delimited(self.file, lambda name: key_of(name) in self._keys)
        keys, self._separator = [key_of(name) for name in table.names], table.separator
        self._seen = dict(zip(keys, table.names, strict=True))
        if twice := next((key for key in keys if key in self._keys and keys.count(key) > 1), None):
            raise self.file.error(table.header_line, f"two columns are called {twice}; remove one")
        for batch in table.batches():
            for line, cells in zip(batch.lines, zip(*batch.columns, strict=True), strict=True):
                yield line, {key: cell for key, cell in zip(keys, cells, strict=True) if key in self._keys}


def _unwrapped(file: TextFile) -> Iterator[tuple[int, Any]]:
    """A file may be one object that holds the list of rows."""
    rows = documents(file)
    first = list(itertools.islice(rows, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        inside = [value for value in whole.values() if isinstance(value, list)]
        if len(inside) == 1 and all(isinstance(row, dict) for row in inside[0]):
            file.check_rows(len(inside[0]))
            return ((first[0][0], row) for row in inside[0])
    return itertools.chain(first, rows)
