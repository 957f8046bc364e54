"""A column of numbers or dates, read in every way that it could be meant.

1.234 and 01/02/2024 each have two readings. One falls away at the first cell that it cannot explain.
If two are left at the end and they differ, the user has to say which is meant.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trilemma.tables.files import TextFile

Floats = NDArray[np.float64]
Reading = Callable[[Sequence[str]], Floats]  # raises ValueError with what it expected

LARGEST_COUNT = 10_000_000
_SPACES = " \u00a0\u202f\u2009'\u2019"
_PLAIN = str.maketrans("", "", "0123456789\n")


class Column:
    """`choice` is the flag that picks one of the `readings`. With `relative`, only differences matter."""

    def __init__(
        self, file: TextFile, name: str, readings: Mapping[str, Reading], choice: str, *, relative: bool = False
    ) -> None:
        self._file, self._name, self._choice, self._relative = file, name, choice, relative
        self._readings = dict(readings)
        self._parts: dict[str, list[Floats]] = {reading: [] for reading in readings}
        self._first_doubt: tuple[int, str] | None = None

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        failed = []
        for name, read in list(self._readings.items()):
            try:
                self._parts[name].append(read(cells))
            except ValueError:
                failed.append(self._readings.pop(name))
                del self._parts[name]
        if not self._readings:
            position, expected = max((_first_failure(read, cells) for read in failed), key=lambda found: found[0])
            cell = repr(cells[position][:60]) if cells[position].strip() else "empty"
            raise self._file.error(lines[position], f"{self._name} is {cell}; expected {expected}")
        first, *others = (parts[-1] for parts in self._parts.values())
        if others and self._first_doubt is None and len(apart := np.flatnonzero(first != others[0])):
            self._first_doubt = lines[apart[0]], cells[apart[0]]

    def add_numbers(self, values: Floats) -> None:
        """That were never text, and have been checked."""
        for parts in self._parts.values():
            parts.append(values)

    @property
    def readings(self) -> set[str]:
        """Those that explain every cell so far."""
        return set(self._readings)

    def keep_only(self, readings: set[str]) -> None:
        for name in self.readings - readings:
            del self._readings[name], self._parts[name]

    def values(self) -> Floats:
        first, *others = (np.concatenate(parts) for parts in self._parts.values())
        if others and self._first_doubt and not (self._relative and np.ptp(first - others[0]) < 1e-3):
            line, cell = self._first_doubt
            choices = " or ".join(f"{self._choice} {name}" for name in self._readings)
            raise self._file.error(line, f"{self._name} is {cell[:60]!r}, which can be read in two ways; add {choices}")
        return np.asarray(first)


def _first_failure(read: Reading, cells: Sequence[str]) -> tuple[int, str]:
    low, high, expected = 0, len(cells), ""
    while low < high:
        middle = (low + high) // 2
        try:
            read(cells[: middle + 1])
            low = middle + 1
        except ValueError as error:
            high, expected = middle, str(error)
    return min(low, len(cells) - 1), expected


def as_text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def number_readings(*, counts: bool, decimal: str | None, separator: str) -> dict[str, Reading]:
    """Only a file with semicolons may have points between thousands and no comma to show it."""
    readings: dict[str, Reading] = {
        "point": partial(_numbers, mark=".", counts=counts, bare_groups=True),
        "comma": partial(_numbers, mark=",", counts=counts, bare_groups=separator == ";" or bool(decimal)),
    }
    return {decimal: readings[decimal]} if decimal else readings


def _numbers(cells: Sequence[str], *, mark: str, counts: bool, bare_groups: bool) -> Floats:
    expected = f"a whole number from 0 to {LARGEST_COUNT:,}" if counts else "a number in plain digits"
    text = "\n".join(cells)
    if text.count("\n") != len(cells) - 1:
        raise ValueError(expected)
    if text.translate(_PLAIN).strip(mark):
        if not _pattern(mark, bare_groups=bare_groups).fullmatch(text + "\n"):
            raise ValueError(expected)
        text = text.translate(str.maketrans("", "", _SPACES + ".,".replace(mark, "")))
    try:
        values = _floats(text.replace(",", "."))
    except ValueError:
        raise ValueError(expected) from None
    if not are_sound(values, counts=counts):
        raise ValueError(expected)
    return values


@lru_cache(maxsize=1)  # plain digits are the same in each reading
def _floats(lines: str) -> Floats:
    if not lines.translate(_PLAIN):
        whole = np.fromstring(lines, np.int64, sep="\n") if lines.strip() else np.empty(0, np.int64)
        if len(whole) == lines.count("\n") + 1 and whole.max() < np.iinfo(np.int64).max:
            return whole.astype(np.float64)
    return np.fromiter(map(float, lines.split("\n")), np.float64)


def are_sound(values: Floats, *, counts: bool) -> bool:
    if not np.isfinite(values).all():
        return False
    return not counts or bool(((values >= 0) & (values <= LARGEST_COUNT) & (values == np.round(values))).all())


def _pattern(mark: str, *, bare_groups: bool) -> re.Pattern[str]:
    point, other = re.escape(mark), re.escape(".,".replace(mark, ""))
    marked = rf"[1-9]\d{{0,2}}(?:{other}\d{{3}})+" + ("" if bare_groups else f"(?={point})")
    whole = rf"(?:{marked}|[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}})+|\d*)"
    return re.compile(rf"(?:[^\S\n]*[-+]?{whole}(?:{point}\d*)?(?:[eE][-+]?\d+)?[^\S\n]*\n)*+")
