"""Progress through counted work, on stderr: a bar in a terminal, and a plain line now and then elsewhere."""

import contextlib
import sys
import time
from types import TracebackType

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_PLAIN_EVERY_S = 10.0


class Tally:
    def __init__(self) -> None:
        terminal, self._shown_s, self._step = Console(stderr=True), 0.0, ""
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._is_live = sys.stderr.isatty() and not terminal.is_dumb_terminal
        self._bar = Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("Starting", total=None)

    def __enter__(self) -> "Tally":
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._is_live:
            with contextlib.suppress(OSError):
                self._bar.stop()

    def __call__(self, step: str, done: int, total: int) -> None:
        if self._is_live:
            self._bar.update(self._task, description=step, completed=done, total=total)
        elif step != self._step or done == total or time.monotonic() - self._shown_s >= _PLAIN_EVERY_S:
            self._step, self._shown_s = step, time.monotonic()
            with contextlib.suppress(OSError):
                print(f"{step}: {done:,} of {total:,}", file=sys.stderr, flush=True)
