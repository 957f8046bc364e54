"""Dates with times, as seconds. One with no zone is taken as it stands, whatever this machine's zone is."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache, partial
from string import digits
from typing import Any

import numpy as np

from trilemma.tables.columns import Floats, Reading

_EXPECTED = "a date and time such as 2024-01-31 13:05:09.25, with a zone (Z or +01:00) in every row or in none"
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_CLOCK = re.compile(
    r"(?P<day>.*?)(?<![0-9.])(?P<hour>[0-9][0-9]?):(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]{1,12}))?)?(?![0-9.,])\s*(?P<half>[ap]m)?\s*(?P<zone>z|utc|gmt)?"
    r"\s*(?:(?P<sign>[-+])(?P<zone_hours>[0-9]{2})(?::?(?P<zone_minutes>[0-9]{2}))?)?(?:\s*(?:utc|gmt))?"
    r"(?P<year>\s+[0-9]{4})?\s*",
    re.IGNORECASE,
)
_AS_ZEROS = str.maketrans(digits, "0" * 10)
_LONGEST = 80
_EITHER_WAY = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%Y%m%d")
_BY_ORDER = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_EPOCH, _DAY_S = datetime(1970, 1, 1), 86_400


def looks_like_a_moment(cell: str) -> bool:
    return bool(re.search(r"\d:\d|\d[-/.]\w+[-/.]\d", cell))


def is_time_of_day(cell: str) -> bool:
    return bool(match := _CLOCK.fullmatch(cell[:_LONGEST])) and not _form_of(match)[1]


def moment_readings(first_cell: str, order: str | None) -> dict[str, Reading]:
    """Every cell must be like the first in having a date, and in having a zone."""
    zoned, dated = _form_of(_CLOCK.fullmatch(first_cell[:_LONGEST]))
    orders = [order] if order else ["day-first"] if _ISO.match(first_cell.strip()) else list(_BY_ORDER)
    unsure = not order and len(orders) == 1  # a later 01/02/2024 among ISO dates must not be guessed
    return {name: partial(_seconds, order=None if unsure else name, zoned=zoned, dated=dated) for name in orders}


def _seconds(cells: Sequence[str], *, order: str | None, zoned: bool, dated: bool) -> Floats:
    values, text = np.empty(len(cells)), "\0".join(cells)
    if text.count("\0") != len(cells) - 1:
        raise ValueError(_EXPECTED)
    for rows, days, day_of_row, clocks in _split(text, zoned, dated):
        values[rows] = np.array([_day_s(day, order) for day in days])[day_of_row] + clocks
    if not dated and (np.diff(values) < -_DAY_S / 2).any():
        raise ValueError("a date too, since the times pass midnight")
    return values


@lru_cache(maxsize=1)  # each reading splits the same cells
def _split(text: str, zoned: bool, dated: bool) -> list[tuple[Any, list[str], Any, Floats]]:
    """Cells that differ only in their digits have their fields in the same places, and are read together."""
    cells, shapes = text.split("\0"), text.translate(_AS_ZEROS).split("\0")
    if shapes.count(shapes[0]) == len(shapes):
        return [(slice(None), *_of_one_shape(cells, zoned, dated))]
    groups = defaultdict[str, list[int]](list)
    for row, shape in enumerate(shapes):
        groups[shape].append(row)
    return [(rows, *_of_one_shape([cells[row] for row in rows], zoned, dated)) for rows in groups.values()]


def _of_one_shape(cells: list[str], zoned: bool, dated: bool) -> tuple[list[str], Any, Floats]:
    """The different days, which of them each cell is on, and its seconds since midnight."""
    match = _CLOCK.fullmatch(cells[0]) if len(cells[0]) <= _LONGEST else None
    if match is None or _form_of(match) != (zoned, dated):
        raise ValueError(_EXPECTED)
    codes = np.frombuffer("".join(cells).encode("ascii", "replace"), np.uint8).reshape(len(cells), -1)

    def number(*fields: str) -> Floats:
        places = [at for field in fields for at in range(*match.span(field)) if cells[0][at] in digits]
        return (codes[:, places] - ord("0")) @ 10.0 ** np.arange(len(places))[::-1]

    hours, minutes, seconds = number("hour"), number("minute"), number("second")
    if (hours > (12 if match["half"] else 23)).any() or (minutes > 59).any() or (seconds > 60).any():
        raise ValueError(_EXPECTED)
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"].lower() == "pm")
    offset = (number("zone_hours") * 60 + number("zone_minutes")) * (-1 if match["sign"] == "-" else 1)
    clocks = (hours * 60 + minutes - offset) * 60 + seconds + number("fraction") / 10 ** len(match["fraction"] or "")
    _, firsts, day_of_row = np.unique(number("day", "year"), return_index=True, return_inverse=True)
    days = ["".join(cells[row][slice(*match.span(field))] for field in ("day", "year")) for row in firsts]
    return days, day_of_row, clocks


def _form_of(match: re.Match[str] | None) -> tuple[bool, bool]:
    return bool(match and (match["zone"] or match["sign"])), bool(match and match["day"].strip())


@lru_cache(maxsize=4096)
def _day_s(text: str, order: str | None) -> float:
    if not text.strip():
        return 0.0
    words = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(t$|st|nd|rd|th)|\bat\b|@", "", text.lower().strip())
    words = " ".join(re.findall(r"\w+", words))
    dotted = order is not None and re.fullmatch(r"\d\d?\.\d\d?\.\d+,?", text.strip())  # only ever day first
    for form in (*_EITHER_WAY, *_BY_ORDER.get("day-first" if dotted else order or "", ())):
        with contextlib.suppress(ValueError):
            return (datetime.strptime(words, form) - _EPOCH).total_seconds()
    raise ValueError(_EXPECTED)
