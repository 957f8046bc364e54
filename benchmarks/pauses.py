"""Pauses a process and its descendants on a seeded schedule, as a busy host would. Linux only."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple


class Pauses(NamedTuple):
    """How long the pauses are, and how often they come."""

    shortest_ms: float
    longest_ms: float
    per_second: int

    def __str__(self) -> str:
        return f"{self.per_second} a second, of {self.shortest_ms:g} to {self.longest_ms:g} ms"

    def schedule(self, seconds: int, seed: int) -> list[tuple[float, float]]:
        """Returns each pause's start and length in seconds. Each lies at a random place in its slot of time."""
        rng = random.Random(seed)
        slot_s = 1 / self.per_second
        pauses = []
        for number in range(seconds * self.per_second):
            length_s = rng.uniform(self.shortest_ms, self.longest_ms) / 1000
            pauses.append((number * slot_s + rng.uniform(0, slot_s - length_s), length_s))
        return pauses


def process_tree(pid: int) -> list[int]:
    """Returns the ids of a process and its descendants."""
    tree = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                tree += process_tree(int(child))
    return tree


def pause_on_schedule(pid: int, schedule: list[tuple[float, float]]) -> None:
    """Stops and continues a process tree, and returns after the last pause.

    `pid` must be a child of this process that has not been waited for.
    """
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        # A handle never comes to mean another process, as the number of one that has ended can.
        handles = []
        for member in process_tree(pid):
            with contextlib.suppress(ProcessLookupError):
                handles.append(os.pidfd_open(member))
                stack.callback(os.close, handles[-1])
        for start_s, length_s in schedule:
            time.sleep(max(0, began + start_s - time.monotonic()))
            try:
                _signal_all(handles, signal.SIGSTOP)
                time.sleep(length_s)
            finally:
                _signal_all(handles, signal.SIGCONT)


def _signal_all(handles: list[int], number: signal.Signals) -> None:
    for handle in handles:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, number)
