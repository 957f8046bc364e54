"""Worker processes: starting them, judging how many the load needs, and ending them."""

import contextlib
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from time import monotonic

from trilemma.errors import GeneratorError
from trilemma.load.channel import Channel
from trilemma.load.dealer import Seat
from trilemma.load.messages import Report, Setup
from trilemma.net.poller import Poller
from trilemma.workload.traffic import Traffic

BUSY_CPU = 0.7
SILENCE_S = 15.0
_CPU_WINDOW_S = 0.5
# What one worker carries with room to spare. A wrong guess is mended as the run goes.
_TOKENS_A_SECOND, _REQUESTS_A_SECOND, _STREAMS = 30_000, 2_000, 256
_FEWEST_HELD_SLOTS = 32  # small shares of --max-in-flight would queue apart, and wait longer than one queue


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def most_workers(traffic: Traffic, cores: int) -> int:
    by_slots = max(1, traffic.max_in_flight // _FEWEST_HELD_SLOTS) if traffic.max_in_flight else traffic.concurrency
    return min(cores, by_slots or cores)


def needed_workers(traffic: Traffic) -> int:
    """Enough for the peak, since a burst does not wait for a worker to start."""
    each = max(traffic.typical.output_tokens / _TOKENS_A_SECOND, traffic.typical.calls / _REQUESTS_A_SECOND)
    needed = traffic.peak_rate * each if traffic.peak_rate else (traffic.concurrency or 1) / _STREAMS
    return math.ceil(needed)


Ender = Callable[[], str]  # ends a worker, and says how it went
Starter = Callable[[socket.socket, Setup], Ender]  # starts one on its end of a channel, which it then owns


class Member:
    """One worker, seen from the conductor."""

    def __init__(
        self, poller: Poller, setup: Setup, start: Starter, on_report: Callable[["Member", Report], None]
    ) -> None:
        self.number, self._on_report = setup.worker, on_report
        self.seat: Seat | None = None
        self.ready = self.done = False
        self.cpu: float | None = None
        self._cpu_mark = Report()
        self._heard = monotonic()
        try:
            ours, theirs = socket.socketpair()
            self._end = start(theirs, setup)
        except OSError as error:
            raise GeneratorError(f"cannot start a worker process: {error.strerror}") from None
        self.channel = Channel(ours, poller, Report, self._receive)
        self.channel.send(setup)

    def excuse_silence(self) -> None:
        self._heard = monotonic()

    def cause_of_death(self) -> str | None:
        if self.done:
            return None
        if self.channel.closed:
            return self.end()
        if monotonic() - self._heard > SILENCE_S:
            self.end()
            return f"did not answer for {SILENCE_S:g} s"
        return None

    def end(self) -> str:
        self.done = True
        self.channel.close()
        return self._end()

    def _receive(self, report: Report) -> None:
        self._heard, self.ready, self.done = monotonic(), True, report.last
        mark = self._cpu_mark
        if mark.now_s <= 0:
            self._cpu_mark = report
        elif report.now_s - mark.now_s >= _CPU_WINDOW_S:
            self.cpu, self._cpu_mark = (report.cpu_s - mark.cpu_s) / (report.now_s - mark.now_s), report
        self._on_report(self, report)


def start_process(channel: socket.socket, setup: Setup) -> Ender:
    with channel:
        process = _spawn(channel, "clock" if setup.calls and setup.calls.portable else "kernel")

    def end() -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1.0)
        process.kill()
        code = process.wait()
        return f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"

    return end


def _spawn(channel: socket.socket, timestamps: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", "trilemma.load.http_worker", str(channel.fileno()), timestamps]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if sys.platform == "win32":
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        with process.stdin as pipe:
            pipe.write(channel.share(process.pid))
        return process
    # Its own process group keeps a terminal's Ctrl-C from a worker that is still starting.
    null = subprocess.DEVNULL
    return subprocess.Popen(command, env=env, stdin=null, stdout=null, pass_fds=[channel.fileno()], process_group=0)
