"""Dates with times, as seconds. One with no zone is taken as it stands, whatever this machine's zone is."""

import contextlib
import operator
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from trilemma.tables.columns import Floats, Reading

_EXPECTED = "a date and time written as in the rows above, such as 2024-01-31 13:05:09.25"
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_CLOCK = re.compile(
    r"(.*?)(?<![\d.])(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d.,])"
    r"\s*([ap]m)?\s*(z|utc|gmt)?\s*([-+]\d\d(?::?\d\d)?)?(?:\s*(?:utc|gmt))?(\s+\d{4})?\s*",
    re.IGNORECASE | re.ASCII,
)
_EITHER_WAY = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%Y%m%d")
_BY_ORDER = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_EPOCH, _DAY_S = datetime(1970, 1, 1), 86_400


def looks_like_a_moment(cell: str) -> bool:
    return bool(re.search(r"\d:\d|\d[-/.]\w+[-/.]\d", cell))


def moment_readings(first_cell: str, order: str | None) -> dict[str, Reading]:
    """Every cell must be like the first in having a date, and in having a zone."""
    like = _CLOCK.fullmatch(first_cell.strip())
    zoned, dated = bool(like and (like[6] or like[7])), bool(like and like[1])
    orders = [order] if order else ["day-first"] if _ISO.match(first_cell.strip()) else list(_BY_ORDER)
    unsure = not order and len(orders) == 1  # a later 01/02/2024 among ISO dates must not be guessed
    return {name: partial(_seconds, order=None if unsure else name, zoned=zoned, dated=dated) for name in orders}


def _seconds(cells: Sequence[str], *, order: str | None, zoned: bool, dated: bool) -> Floats:
    with contextlib.suppress(ValueError, TypeError):
        if min(map(len, cells)) >= len("2024-01-31 13:05"):
            since = map(
                operator.sub, map(datetime.fromisoformat, cells), repeat(_EPOCH.replace(tzinfo=UTC if zoned else None))
            )
            return np.fromiter(map(timedelta.total_seconds, since), np.float64, len(cells))
    days, clocks = _split(tuple(cells), zoned, dated)
    values = np.fromiter(map(_day_s, days, repeat(order)), np.float64, len(days)) + clocks
    if not dated and (np.diff(values) < -_DAY_S / 2).any():
        raise ValueError("a date too, since the times pass midnight")
    return values


@lru_cache(maxsize=1)  # each reading splits the same cells
def _split(cells: tuple[str, ...], zoned: bool, dated: bool) -> tuple[list[str], Floats]:
    days, clocks = [], []
    for match in map(_CLOCK.fullmatch, map(str.strip, cells)):
        if match is None:
            raise ValueError(_EXPECTED)
        day, hour, minute, second, half, zone, offset, year = match.groups()
        if bool(zone or offset) != zoned or bool(day) != dated or int(hour) > (12 if half else 23):
            raise ValueError(_EXPECTED + ", each with a time zone" * zoned)
        hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
        seconds = hours * 3600 + int(minute) * 60 + (float(second.replace(",", ".")) if second else 0)
        days.append(day + year if year else day)
        clocks.append(seconds - _offset_s(offset) if offset else seconds)
    return days, np.array(clocks, np.float64)


def _offset_s(text: str) -> int:
    digits = text[1:].replace(":", "")
    return (int(digits[:2]) * 3600 + int(digits[2:] or 0) * 60) * (-1 if text[0] == "-" else 1)


@lru_cache(maxsize=4096)
def _day_s(text: str, order: str | None) -> float:
    if not text:
        return 0.0
    words = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(t$|st|nd|rd|th)|\bat\b|@", "", text.lower().strip())
    words = " ".join(re.findall(r"\w+", words))
    dotted = order is not None and re.fullmatch(r"\d\d?\.\d\d?\.\d+,?", text.strip())  # only ever day first
    for form in (*_EITHER_WAY, *_BY_ORDER.get("day-first" if dotted else order or "", ())):
        with contextlib.suppress(ValueError):
            return (datetime.strptime(words, form) - _EPOCH).total_seconds()
    raise ValueError(_EXPECTED)
