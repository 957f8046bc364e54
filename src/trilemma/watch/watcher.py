"""Puts readings on a run's timeline. Each gauge has its own thread, so a slow one delays no other."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter_ns as now

from trilemma.records.timeline import append_readings

Gauge = Callable[[], Mapping[str, float]]  # raises UnreadableError
_LAST_READING_S = 5.0


class UnreadableError(Exception):
    """Its message says why."""


class Watcher:
    """Reads every gauge once as it is built, so that the counters have a value from before the first request."""

    def __init__(self, gauges: Mapping[str, tuple[Gauge, float]], folder: Path) -> None:
        self._gauges, self._folder = gauges, folder
        self.faults: dict[str, list[str]] = {name: [] for name in gauges}
        self._opening = [self._read(name) for name in gauges]
        self._threads: list[threading.Thread] = []
        self._done = threading.Event()

    def start(self, origin_ns: int) -> None:
        self._origin = origin_ns
        for at, readings in self._opening:
            self._keep(at, readings)
        self._threads = [threading.Thread(target=self._watch, args=[name], daemon=True) for name in self._gauges]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(_LAST_READING_S)

    def _watch(self, name: str) -> None:
        self._keep(*self._read(name))
        over = False
        while not over:
            over = self._done.wait(self._gauges[name][1])
            self._keep(*self._read(name))

    def _read(self, name: str) -> tuple[int, Mapping[str, float]]:
        try:
            readings = self._gauges[name][0]()
        except UnreadableError as error:
            self.faults[name].append(str(error))
            readings = {}
        return now(), readings

    def _keep(self, at: int, readings: Mapping[str, float]) -> None:
        if readings:
            append_readings(self._folder, (at - self._origin) / 1e9, readings)
