"""Puts readings on a run's timeline. Each gauge has its own thread, so a slow one delays no other."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from time import perf_counter_ns as now
from typing import NamedTuple

from trilemma.records.jsonl import append_readings

Gauge = Callable[[], Mapping[str, float]]  # raises UnreadableError
_LONGEST_BACKOFF_S = 10.0


class UnreadableError(Exception):
    """Its message says why."""


class Schedule(NamedTuple):
    """A gauge rests for `every_s` between readings, or for `backoff` times as long as the last one took."""

    gauge: Gauge
    every_s: float
    backoff: float = 0.0
    last_reading_s: float = 5.0  # how long the end of the run waits for it


class _Reading(NamedTuple):
    began_ns: int
    ended_ns: int
    values: Mapping[str, float] | None  # None if it failed


class Watcher:
    """Reads every gauge once as it is built, so that the counters have a value from before the first request."""

    def __init__(self, schedules: Mapping[str, Schedule], folder: Path) -> None:
        self._schedules = schedules
        self._folder = folder
        self.faults: dict[str, list[str]] = {name: [] for name in schedules}
        self._opening = {name: self._read(name) for name in schedules}
        self._threads: dict[str, threading.Thread] = {}
        self._first_ns: dict[str, int] = {}
        self._latest_ns: dict[str, int] = {}
        self._seen: set[str] = set()
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._closed = False

    def start(self, origin_ns: int) -> None:
        self._origin = origin_ns
        for name, reading in self._opening.items():
            self._keep(name, reading)
            self._threads[name] = threading.Thread(target=self._watch, args=[name], daemon=True)
            self._threads[name].start()

    def stop(self) -> None:
        """A reading that comes later is dropped, so that the stored run gives the figures that were shown."""
        self._done.set()
        stopped_at = monotonic()
        for name, thread in self._threads.items():
            thread.join(max(0.0, stopped_at + self._schedules[name].last_reading_s - monotonic()))
        with self._lock:
            self._closed = True

    def _watch(self, name: str) -> None:
        schedule = self._schedules[name]
        reading = self._opening[name]
        if not schedule.backoff:  # one that burdens the server is not read just as the first requests arrive
            reading = self._read(name)
            self._keep(name, reading)
        over = False
        while not over:
            backoff_s = schedule.backoff * (reading.ended_ns - reading.began_ns) / 1e9
            over = self._done.wait(max(schedule.every_s, min(backoff_s, _LONGEST_BACKOFF_S)))
            reading = self._read(name)
            self._keep(name, reading)

    def _read(self, name: str) -> _Reading:
        began_ns = now()
        try:
            values = self._schedules[name].gauge()
        except UnreadableError as error:
            self.faults[name].append(str(error))
            return _Reading(began_ns, now(), None)
        return _Reading(began_ns, now(), values)

    def _keep(self, name: str, reading: _Reading) -> None:
        with self._lock:
            if reading.values is None or self._closed:
                return
            # Some servers show a counter only once it has counted something. Until then it was zero.
            zeros = {key: 0.0 for key in reading.values if key.endswith("_total") and key not in self._seen}
            if name in self._first_ns:
                for at_ns in sorted({self._first_ns[name], self._latest_ns[name]}):
                    self._append(at_ns, zeros)
            self._append(reading.ended_ns, reading.values)
            self._seen.update(zeros)
            self._first_ns.setdefault(name, reading.ended_ns)
            self._latest_ns[name] = reading.ended_ns

    def _append(self, at_ns: int, values: Mapping[str, float]) -> None:
        if values:
            append_readings(self._folder, (at_ns - self._origin) / 1e9, values)
