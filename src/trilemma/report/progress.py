"""Shows progress on stderr: as a live bar in a terminal, and as a plain line now and then elsewhere.

A terminal that has closed must not end the work, so errors in writing are ignored. Only a live bar imports rich.
"""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from trilemma.records.record import Failure, Phase, Record
from trilemma.text import printable
from trilemma.units import format_ms, format_usd

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live
    from rich.progress import Progress as RichProgress

    from trilemma.loadgen.coordinator import RunStatus


_LIVE_INTERVAL_S = 0.25
_PLAIN_INTERVAL_S = 10.0
_RECENT_REQUESTS = 500
_MAX_TARGETS_NAMED = 3
_BAR_WIDTH = 60


class RunProgress:
    """The progress of a load run. Enter it, and call it with each update from the run."""

    def __init__(self) -> None:
        self._ok = 0
        self._failed = 0
        self._measured = 0
        self._warmed_up = 0
        self._recent_ms: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        self._latency_name = "TTFT"
        self._last_shown_s = 0.0
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if console := _open_live_console():
            from rich.live import Live

            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def __call__(self, update: "RunStatus") -> None:
        for record in update.records:
            self._count(record)
        interval_s = _LIVE_INTERVAL_S if self._live else _PLAIN_INTERVAL_S
        if update.now_s - self._last_shown_s >= interval_s:
            self._last_shown_s = update.now_s
            with contextlib.suppress(OSError):
                self._show(update)

    def _count(self, record: Record) -> None:
        if record.phase is Phase.MEASURE and not record.continues:
            self._measured += 1
        if record.phase is Phase.WARMUP and not record.continues:
            self._warmed_up += 1
        if record.error is None:
            self._ok += 1
            self._latency_name = "E2E latency" if record.ttft_ms is None else "TTFT"
            self._recent_ms.append(record.e2e_ms if record.ttft_ms is None else record.ttft_ms)
        elif record.error != Failure.CANCELLED:
            self._failed += 1

    def _show(self, update: "RunStatus") -> None:
        phase, share_done = self._describe_phase(update)
        figures = f"{self._ok:,} ok, {self._failed:,} failed, {update.in_flight:,} in flight"
        if recent_ms := sorted(self._recent_ms):
            figures += f"; recent median {self._latency_name} {format_ms(recent_ms[len(recent_ms) // 2])}"
        if update.spent_usd:
            figures += f"; {format_usd(update.spent_usd)} spent"
        if update.open_targets:
            figures += f"; still open: {printable(_list_first_few(update.open_targets))}"
        if self._live is None:
            print(f"{phase}: {figures}", file=sys.stderr, flush=True)
            return
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        bar = ProgressBar(1, share_done, width=_BAR_WIDTH)
        self._live.update(Group(Text(phase, "bold"), Text(figures), bar), refresh=True)

    def _describe_phase(self, update: "RunStatus") -> tuple[str, float]:
        """Returns what the run is doing, and the share of that which is done."""
        now_s = update.now_s
        window = update.window
        if self._warmed_up < window.warmup_requests and not self._measured:
            count = window.warmup_requests
            return f"Warming up, {self._warmed_up:,} of {count:,} requests", self._warmed_up / count
        if update.budget_s and now_s < window.warmup_s + (window.duration_s or 0.0):
            phase = "Warming up until the server is steady" if now_s < window.warmup_s else "Measuring"
            return f"{phase}, {now_s:.0f} s of at most {update.budget_s:g} s", now_s / update.budget_s
        if now_s < window.warmup_s:
            return f"Warming up, {now_s:.0f} of {window.warmup_s:g} s", now_s / window.warmup_s
        if window.duration_s is None:
            share_done = self._measured / (window.requests or 1)
            return f"Measuring, {self._measured:,} of {window.requests:,} requests", share_done
        measured_s = now_s - window.warmup_s
        if measured_s < window.duration_s:
            return f"Measuring, {measured_s:.0f} of {window.duration_s:g} s", measured_s / window.duration_s
        return "Waiting for the last requests", 1.0


class StepProgress:
    """The progress of counted work. Enter it, and call it with the step's name, the count done and the total."""

    def __init__(self) -> None:
        self._step = ""
        self._last_shown_s = 0.0
        self._bar: RichProgress | None = None

    def __enter__(self) -> Self:
        if console := _open_live_console():
            from rich import progress

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            self._bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._bar.add_task("Starting", total=None)
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()

    def __call__(self, step: str, done: int, total: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=step, completed=done, total=total)
        elif step != self._step or done == total or time.monotonic() - self._last_shown_s >= _PLAIN_INTERVAL_S:
            self._step = step
            self._last_shown_s = time.monotonic()
            with contextlib.suppress(OSError):
                print(f"{step}: {done:,} of {total:,}", file=sys.stderr, flush=True)


def _open_live_console() -> "Console | None":
    """Returns a console on stderr if that is a terminal which can redraw a line."""
    if not sys.stderr.isatty():
        return None
    from rich.console import Console

    console = Console(stderr=True)
    return None if console.is_dumb_terminal else console


def _list_first_few(targets: Sequence[str]) -> str:
    text = ", ".join(targets[:_MAX_TARGETS_NAMED])
    if len(targets) > _MAX_TARGETS_NAMED:
        text += f" and {len(targets) - _MAX_TARGETS_NAMED} more"
    return text
