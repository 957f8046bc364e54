"""The kernel's receive and send times, moved from the wall clock to the monotonic one.

A stamp says when bytes arrived, however late they are read, so the reader's own delay stays out of a latency.
"""

import contextlib
import socket
import struct
import sys
from collections.abc import Callable
from time import perf_counter_ns, time_ns

SO_TIMESTAMPNS = 35  # Linux; the socket module does not export it
TIMESPEC = struct.Struct("@ll")
CONTROL_BYTES = 32
STEP_NS = 100_000
_SO_TIMESTAMPING = 37
_SEND_STAMPS = 1 << 8 | 1 << 11  # SOF_TIMESTAMPING_TX_SCHED and SOF_TIMESTAMPING_OPT_TSONLY

Control = list[tuple[int, int, bytes]]  # as `recvmsg` gives it: the stamp, if there is one


class WallClock:
    """The two clocks slew together, so their offset changes only when the wall clock is set."""

    def __init__(self, wall: Callable[[], int] = time_ns, monotonic: Callable[[], int] = perf_counter_ns) -> None:
        self._wall, self._monotonic = wall, monotonic
        self.offset = self._measure()
        self.steps = 0
        self._doubts = 0

    def offset_at(self, now: int) -> int | None:
        """None just after a step, when a stamp may be from either side of it."""
        if abs(self._wall() - now - self.offset) > STEP_NS and abs((offset := self._measure()) - self.offset) > STEP_NS:
            self.offset, self.steps, self._doubts = offset, self.steps + 1, 2
        if not self._doubts:
            return self.offset
        self._doubts -= 1
        return None

    def _measure(self) -> int:
        tries = [(self._monotonic(), self._wall(), self._monotonic()) for _ in range(5)]
        before, wall, after = min(tries, key=lambda read: read[2] - read[0])
        return wall - (before + after) // 2


def wall_time_of(control: Control) -> int:
    seconds, nanoseconds = TIMESPEC.unpack_from(control[0][2])
    return int(seconds * 1_000_000_000 + nanoseconds)


def stamp_sends(sock: socket.socket) -> None:
    """From now on the socket polls as having an error whenever `take_send_stamp` has something to take."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _SEND_STAMPS)


def take_send_stamp(sock: socket.socket) -> Control:
    """The time at which a write went to the network device. They come oldest first, and then there is none."""
    try:
        control = sock.recvmsg(0, CONTROL_BYTES, socket.MSG_ERRQUEUE)[1]
    except OSError:
        return []
    return control if control and control[0][1] == SO_TIMESTAMPNS else []


def switch_on() -> socket.socket | None:
    """Keep the result open: the kernel stamps only while some socket asks, and takes a moment to begin."""
    if sys.platform != "linux":
        return None
    holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    except OSError:
        holder.close()
        return None
    return holder
