"""One run as another tool's file has it, and checked access to that file's values."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trilemma.errors import InputError
from trilemma.records.manifest import Stage
from trilemma.records.record import LARGEST_COUNT, Failure, Record
from trilemma.text import quote
from trilemma.wire.refusals import failure_of

Document = dict[str, Any]
Figures = dict[str, float]  # by our names of statistics, with min and std
_LONGEST_MS = 1e11
_FAILURES = {
    "timeout": Failure.TIMEOUT,
    "timed out": Failure.TIMEOUT,
    "too many requests": Failure.QUOTA,
    "connect": Failure.CONNECT,
    "bad request": Failure.REJECTED,
    "unauthorized": Failure.AUTH,
}


@dataclass(kw_only=True)
class Imported:
    """`stated` are the file's own figures in milliseconds, under the names of our metrics that mean the same.

    A record whose start is unknown has NaN there. `lacks` are metrics that the records only seem to have.
    """

    tool: str
    interpolates: bool = True  # its percentiles
    model: str | None = None
    url: str | None = None
    server: str | None = None
    started_unix: float | None = None
    arrival: str | None = None
    rate: float | None = None
    concurrency: int | None = None
    varying_load: str | None = None  # in words, for a load with no one rate or concurrency
    stages: list[Stage] = field(default_factory=list)  # of such a load, where they are known
    most_in_flight: int | None = None  # that the client allowed an open loop
    held_back: str | None = None  # how that limit kept the stated load from the server
    duration_s: float | None = None
    ok: int | None = None
    failed: int | None = None
    cancelled: int = 0
    lengths: dict[str, Figures] = field(default_factory=dict)  # of input and output
    per_s: dict[str, float | None] = field(default_factory=dict)  # requests, input_tokens, output_tokens, sent
    mean_in_flight: float | None = None
    stated: dict[str, Figures] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    flaw: str | None = None  # why its own figures flatter the server

    def state(self, metric: str, source: Document, names: Mapping[str, str], scale: float = 1.0) -> None:
        """`names` are the file's for each of our statistics. Tools write 0 for what they did not measure."""
        figures = {own: value for own, name in names.items() if (value := signed(source, name)) is not None}
        if impossible := [own for own, value in figures.items() if not 0 <= value * scale < _LONGEST_MS]:
            self.notes.append(f"Its {metric} has an impossible {', '.join(impossible)}, which is left out.")
        kept = {own: value * scale for own, value in figures.items() if own not in impossible}
        if any(kept.values()):
            (self.lengths if metric in ("input", "output") else self.stated)[metric] = kept

    def anchor(self, *, is_unix: bool) -> None:
        """Makes the records' starts count from the first."""
        first = min((record.start_s for record in self.records), default=math.nan)
        if any(math.isnan(record.start_s) for record in self.records):
            first = math.nan
        for record in self.records:
            record.start_s -= first
        if is_unix and 1e9 < first < 1e10:
            self.started_unix = first


def signed(source: Document, key: str) -> float | None:
    if (value := source.get(key)) is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,15}", value):  # as LLMPerf writes numpy's integers
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or (isinstance(value, int) and abs(value) > 1e30):
        raise InputError(f"expected a number under {key}, not {quote(str(value))[:60]!r}")
    return float(value) if math.isfinite(value) else None


def number(source: Document, *keys: str, scale: float = 1.0) -> float | None:
    """Under the first of these keys that has one."""
    for key in keys:
        if (value := signed(source, key)) is not None:
            if not 0 <= value * scale <= LARGEST_COUNT:
                raise InputError(f"{key} is {value:g}, which is not possible")
            return value * scale
    return None


def count(source: Document, *keys: str) -> int | None:
    return None if (value := number(source, *keys)) is None else round(value)


def text(source: Document, *keys: str) -> str | None:
    return next((quote(source[key]) for key in keys if isinstance(source.get(key), str) and source[key].strip()), None)


def inner(source: Document, *path: str) -> Document:
    """Empty where there is none."""
    for key in path:
        if not isinstance(found := source.get(key) or {}, dict):
            raise InputError(f"expected an object under {key}")
        source = found
    return source


def listed(source: Document, key: str, kind: type = object) -> list[Any]:
    found = source.get(key) or []
    if not isinstance(found, list) or not all(isinstance(item, kind) for item in found):
        raise InputError(f"expected a list{' of objects' * (kind is dict)} under {key}")
    return found


def numbers(source: Document, key: str) -> list[float]:
    """A list of them, with 0 for one that is missing."""
    return [number({key: value}, key) or 0.0 for value in listed(source, key)]


def gaps_us(gaps: Any, key: str, scale: float) -> list[int]:
    try:
        found = [round(gap * scale) for gap in gaps]
    except (TypeError, ValueError, OverflowError):
        found = [-1]
    if not isinstance(gaps, list) or (found and not 0 <= min(found) <= max(found) <= LARGEST_COUNT):
        raise InputError(f"expected times that are not negative under {key}")
    return found


def failure(status: Any, message: str) -> Failure:
    """Most files keep only a message, so a failure of no known kind is put down to the server."""
    if isinstance(status, int) and 300 <= status < 600:
        return failure_of(status)
    return _FAILURES.get(failure_words(message), Failure.SERVER_ERROR)


def failure_words(message: str) -> str:
    """The words of a message that tell the kind of failure, if it has any."""
    return next((words for words in _FAILURES if words in message.lower()), "")
