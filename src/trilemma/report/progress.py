"""A run's progress on stderr: a live view in a terminal, and a plain line now and then elsewhere."""

import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING

from trilemma.load.conductor import Pulse
from trilemma.records.record import Failure, Phase
from trilemma.text import printable
from trilemma.units import format_ms, format_usd

if TYPE_CHECKING:
    from rich.live import Live

_LIVE_EVERY_S, _PLAIN_EVERY_S = 0.25, 10.0
_RECENT = 500
_TARGETS_SHOWN = 3


class Progress:
    def __init__(self) -> None:
        self._ok = self._failed = self._measured = self._warmed_up = 0
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._metric = "TTFT"
        self._shown_s = 0.0
        self._live: Live | None = None

    def __enter__(self) -> "Progress":
        if sys.stderr.isatty():
            from rich import console, live

            terminal = console.Console(stderr=True)
            if not terminal.is_dumb_terminal:
                self._live = live.Live(console=terminal, auto_refresh=False, transient=True, redirect_stdout=False)
                self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def __call__(self, pulse: Pulse) -> None:
        for record in pulse.records:
            self._measured += record.phase is Phase.MEASURE and not record.continues
            if record.phase is Phase.WARMUP and not record.continues:
                self._warmed_up += 1
            self._ok += record.error is None
            self._failed += record.error not in (None, Failure.CANCELLED)
            if record.error is None:
                self._metric = "total time" if record.ttft_ms is None else "TTFT"
                self._recent.append(record.e2e_ms if record.ttft_ms is None else record.ttft_ms)
        if pulse.now_s - self._shown_s >= (_LIVE_EVERY_S if self._live else _PLAIN_EVERY_S):
            self._shown_s = pulse.now_s
            with contextlib.suppress(OSError):  # a closed terminal must not end the run
                self._show(pulse)

    def _show(self, pulse: Pulse) -> None:
        stage, share = self._stage(pulse)
        figures = f"{self._ok:,} ok, {self._failed:,} failed, {pulse.in_flight:,} in flight"
        if recent := sorted(self._recent):
            figures += f"; recent median {self._metric} {format_ms(recent[len(recent) // 2])}"
        if pulse.spent_usd:
            figures += f"; {format_usd(pulse.spent_usd)} spent"
        if pulse.open_targets:
            figures += f"; still open: {printable(_listed(pulse.open_targets))}"
        if self._live is None:
            print(f"{stage}: {figures}", file=sys.stderr, flush=True)
            return
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        self._live.update(Group(Text(stage, "bold"), Text(figures), ProgressBar(1, share, width=60)), refresh=True)

    def _stage(self, pulse: Pulse) -> tuple[str, float]:
        """What the run is doing, and the share of that which is done."""
        now_s = pulse.now_s
        warmup_s = pulse.window.warmup_s
        duration_s = pulse.window.duration_s
        requests = pulse.window.requests
        if self._warmed_up < pulse.window.warmup_requests and not self._measured:
            count = pulse.window.warmup_requests
            return f"Warming up, {self._warmed_up:,} of {count:,} requests", self._warmed_up / count
        if pulse.budget_s and now_s < warmup_s + (duration_s or 0.0):
            doing = "Warming up until the server is steady" if now_s < warmup_s else "Measuring"
            return f"{doing}, {now_s:.0f} s of at most {pulse.budget_s:g} s", now_s / pulse.budget_s
        if now_s < warmup_s:
            return f"Warming up, {now_s:.0f} of {warmup_s:g} s", now_s / warmup_s
        if duration_s is None:
            return f"Measuring, {self._measured:,} of {requests:,} requests", self._measured / (requests or 1)
        if now_s < warmup_s + duration_s:
            return f"Measuring, {now_s - warmup_s:.0f} of {duration_s:g} s", (now_s - warmup_s) / duration_s
        return "Waiting for the last requests", 1.0


def _listed(targets: Sequence[str]) -> str:
    listed = ", ".join(targets[:_TARGETS_SHOWN])
    if len(targets) > _TARGETS_SHOWN:
        listed += f" and {len(targets) - _TARGETS_SHOWN} more"
    return listed
