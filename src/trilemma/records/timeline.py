"""timeline.jsonl: what the server and the machines showed while a run went on. Each line is one moment."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.records.table import Floats

TIMELINE = "timeline.jsonl"
_LONGEST_LINE = 10**5
_decode = msgspec.json.Decoder(dict[str, Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] | None]).decode


def append_readings(folder: Path, t_s: float, readings: Mapping[str, float]) -> None:
    line = msgspec.json.encode({"t_s": round(t_s, 4)} | {name: round(value, 6) for name, value in readings.items()})
    with contextlib.suppress(OSError), (folder / TIMELINE).open("ab") as file:  # a full disk ends the run by itself
        file.write(line + b"\n")


class Timeline:
    """A name that ends in `_total` is a counter. Any other is a level."""

    def __init__(self, points: Mapping[str, list[tuple[float, float]]] | None = None) -> None:
        self._series = {name: np.array(sorted(pairs)).T for name, pairs in (points or {}).items()}

    @classmethod
    def read(cls, folder: Path) -> "Timeline":
        points, path = defaultdict[str, list[tuple[float, float]]](list), folder / TIMELINE
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                    for name, point in _points(path, number, line).items():
                        points[name].append(point)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        return cls(points)

    def levels(self, name: str, start_s: float, end_s: float) -> Floats:
        times, values = self._series.get(name, np.empty((2, 0)))
        return np.asarray(values[(times >= start_s) & (times <= end_s)])

    def counter(self, name: str) -> tuple[Floats, Floats]:
        """The times of a counter's readings, and its rise since the first. One that fell was started anew."""
        times, values = self._series.get(name, np.empty((2, 0)))
        steps = np.diff(values, prepend=values[:1])
        return times, np.cumsum(np.where(steps < 0, values, steps))

    def rise(self, name: str, start_s: float, end_s: float) -> float | None:
        """None unless it was read on both sides of the span, or nearly so."""
        times, total = self.counter(name)
        slack = 0.02 * (end_s - start_s) + 0.05
        if len(times) < 2 or times[0] > start_s + slack or times[-1] < end_s - slack:
            return None
        first, last = np.interp([start_s, end_s], times, total)
        return float(last - first)

    def widened(self, name: str, start_s: float, end_s: float) -> tuple[float, float]:
        """To the readings around it, for counters that jump when a request ends and so cannot be interpolated."""
        times = self._series.get(name, np.empty((2, 0)))[0]
        before, after = times[times <= start_s], times[times >= end_s]
        return float(before[-1]) if len(before) else start_s, float(after[0]) if len(after) else end_s


def _points(path: Path, number: int, line: str) -> dict[str, tuple[float, float]]:
    try:
        readings = {name: value for name, value in _decode(line).items() if value is not None}
        t_s = readings.pop("t_s")
    except (msgspec.DecodeError, KeyError, UnicodeError, RecursionError) as error:
        if not line.strip() or (not line.endswith("\n") and len(line) < _LONGEST_LINE):  # a kill can tear the last
            return {}
        raise InputError(f"{path}, line {number}, is not a reading: {error}; mend or remove that line") from None
    return {name: (t_s, value) for name, value in readings.items()}
