"""The load generator's event loop, and what the Linux kernel knows about its sockets.

All times are nanoseconds of `perf_counter_ns`. A kernel timestamp says when bytes arrived, however late they are read,
so the reader's own delay stays out of a latency.

The poller also keeps `quiet_at`: whatever is read in the current round arrived after that moment. That bounds how late
a read can be, which is how the generator knows that it is falling behind. When it is, the order of work matters, since
a segment's timestamp is lost when the next one arrives: urgent handlers go first, and work that can wait is deferred.
"""

import contextlib
import select
import selectors
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns, time_ns
from typing import Protocol

MS = 1_000_000
LATE_NS = 3 * MS // 2  # a reader that keeps up looks at every socket more often than this
_READABLE = 1  # EPOLLIN
_WRITABLE = 4  # EPOLLOUT
_MANY_SOCKETS = 24
_BEHIND_NS = 3 * MS
_STALE_EVENTS_NS = MS // 5
_DEFERRED_SLICE_NS = MS
_MAX_DEFERRED_NS = 100 * MS
_BUSY_CPU_SHARE = 0.6
_BUSY_WINDOW_NS = 100 * MS
_BUSY_TOLERANCE_NS = 8 * MS
_NEVER = 2**63
_MAX_SELECTABLE_FD = 1023

# When a round's wait ended, its `quiet_at`, and the wall clock's offset if that is certain. Every read keeps one.
PollRound = tuple[int, int, int | None]


class SocketHandler(Protocol):
    """What the poller calls when a socket is ready. An `urgent` handler goes first when the poller is behind."""

    urgent: bool

    def read(self) -> None:
        """Handles a socket that is readable, or has an error."""

    def write(self) -> None:
        """Handles a socket that is writable, or has an error."""


class Poller:
    """Waits for sockets and calls their handlers. `portable` acts as on a system without epoll and timestamps."""

    def __init__(self, *, portable: bool = False) -> None:
        self._selector = _EpollSelector() if sys.platform == "linux" and not portable else _PortableSelector()
        self._timestamp_socket = None if portable else _enable_receive_timestamps()
        self._handlers: dict[int, SocketHandler] = {}
        self.has_timestamps = self._timestamp_socket is not None
        self.wall_clock = WallClock()
        self.now = perf_counter_ns()
        self.quiet_at = self.now
        self._next_quiet_at = self.now
        self.current_round: PollRound = (self.now, self.now, None)
        self.ready_count = 0  # how many sockets the last round served
        self.is_behind = False
        self.deferred: deque[tuple[int, Callable[[], None]]] = deque()  # deferred work, each with when it was deferred
        # From these moments on, a socket's backlog is worth splitting: for an urgent handler, and for any other.
        self.late_after = _NEVER
        self.behind_after = _NEVER
        self._tolerance_ns = LATE_NS
        self._window_started_at = self.now
        self._window_cpu_ns = thread_time_ns()

    def watch(self, fd: int, handler: SocketHandler, *, writing: bool = False) -> None:
        """Starts to watch a socket for reading, and for writing if `writing`, or changes which."""
        self._selector.watch(fd, writing=writing, is_registered=fd in self._handlers)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        """Stops watching a socket."""
        if self._handlers.pop(fd, None):
            self._selector.forget(fd)

    def run_once(self, wait_ns: int) -> None:
        """Runs one round of handlers, waiting at most `wait_ns` for a socket. Short waits keep `quiet_at` tight."""
        handlers = self._handlers
        if self.deferred:
            wait_ns = 0
        polled_at = perf_counter_ns()
        events = self._selector.wait(wait_ns, len(handlers) + 1)
        now = perf_counter_ns()
        # Events from some moment of a long wait may be out of date, as when the process was descheduled just after it.
        if wait_ns and now - polled_at > _STALE_EVENTS_NS and len(events) <= _MANY_SOCKETS:
            polled_at = now
            events = self._selector.wait(0, len(handlers) + 1)
            now = perf_counter_ns()
        quiet_at = self._next_quiet_at
        self._next_quiet_at = polled_at
        self.now = now
        self.quiet_at = quiet_at
        self.current_round = (now, quiet_at, self.wall_clock.offset_at(now))
        self.ready_count = len(events)
        if self.has_timestamps:
            if now - self._window_started_at > _BUSY_WINDOW_NS:
                self._adjust_tolerance(now)
            self.late_after = quiet_at + LATE_NS
            self.behind_after = quiet_at + self._tolerance_ns
        self.is_behind = len(events) > _MANY_SOCKETS and now - quiet_at > _BEHIND_NS
        if self.is_behind:
            events.sort(key=lambda event: not handlers[event[0]].urgent)
        for fd, mask in events:  # an error or a hang-up goes to both methods
            if mask != _READABLE and fd in handlers:
                handlers[fd].write()
            if mask != _WRITABLE and fd in handlers:
                handlers[fd].read()
        if self.deferred:
            self._run_deferred_slice()

    def run_oldest_deferred(self) -> None:
        """Runs the work that has been deferred the longest."""
        _, work = self.deferred.popleft()
        work()

    def close(self) -> None:
        """Closes the poller, but not the sockets that it watches."""
        self._selector.close()
        if self._timestamp_socket:
            self._timestamp_socket.close()

    def _run_deferred_slice(self) -> None:
        """Runs a short slice of the deferred work, and all of it that has waited too long."""
        started_at = perf_counter_ns()
        while self.deferred:
            is_overdue = started_at - self.deferred[0][0] > _MAX_DEFERRED_NS
            if not is_overdue and perf_counter_ns() - started_at > _DEFERRED_SLICE_NS:
                return
            self.run_oldest_deferred()

    def _adjust_tolerance(self, now: int) -> None:
        """Makes a busy thread look for a backlog only when one is likely, since looking costs a system call."""
        cpu_ns = thread_time_ns()
        is_busy = cpu_ns - self._window_cpu_ns > _BUSY_CPU_SHARE * (now - self._window_started_at)
        self._tolerance_ns = _BUSY_TOLERANCE_NS if is_busy else LATE_NS
        self._window_started_at = now
        self._window_cpu_ns = cpu_ns


class _EpollSelector:
    """Waits with epoll. A wait of under a millisecond, which epoll cannot do, is a `select` on epoll's descriptor."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        epoll_fd = self._epoll.fileno()
        self._selectable_fds = [epoll_fd] if epoll_fd <= _MAX_SELECTABLE_FD else []
        self.forget = self._epoll.unregister
        self.close = self._epoll.close

    def watch(self, fd: int, *, writing: bool, is_registered: bool) -> None:
        """Registers a socket, or changes what it is watched for."""
        mask = _READABLE | _WRITABLE if writing else _READABLE
        if is_registered:
            self._epoll.modify(fd, mask)
        else:
            self._epoll.register(fd, mask)

    def wait(self, wait_ns: int, max_events: int) -> list[tuple[int, int]]:
        """Returns each ready socket with its event mask."""
        if wait_ns >= MS:
            return self._epoll.poll((wait_ns // MS - 0.5) / 1000, max_events)  # Python rounds up to a millisecond
        events = self._epoll.poll(0, max_events)
        if events or not wait_ns:
            return events
        readable, _, _ = select.select(self._selectable_fds, (), (), wait_ns / 1e9)
        return self._epoll.poll(0, max_events) if readable else events


class _PortableSelector:
    """Waits with whatever the system has, and reports events as epoll does."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.forget = self._selector.unregister
        self.close = self._selector.close

    def watch(self, fd: int, *, writing: bool, is_registered: bool) -> None:
        """Registers a socket, or changes what it is watched for."""
        mask = selectors.EVENT_READ | selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        if is_registered:
            self._selector.modify(fd, mask)
        else:
            self._selector.register(fd, mask)

    def wait(self, wait_ns: int, max_events: int) -> list[tuple[int, int]]:
        """Returns each ready socket with its event mask."""
        events = []
        for key, selector_mask in self._selector.select(wait_ns / 1e9):
            mask = _READABLE if selector_mask & selectors.EVENT_READ else 0
            if selector_mask & selectors.EVENT_WRITE:
                mask |= _WRITABLE
            events.append((key.fd, mask))
        return events


# Kernel timestamps, which are on the wall clock

SO_TIMESTAMPNS = 35  # Linux; the socket module does not export it
TIMESPEC = struct.Struct("@ll")
ANCILLARY_BYTES = 32
_SO_TIMESTAMPING = 37
_SEND_TIMESTAMP_FLAGS = 1 << 8 | 1 << 11  # SOF_TIMESTAMPING_TX_SCHED and SOF_TIMESTAMPING_OPT_TSONLY
_MIN_CLOCK_STEP_NS = 100_000
_UNCERTAIN_ROUNDS_AFTER_STEP = 2
_OFFSET_SAMPLES = 5

AncillaryData = list[tuple[int, int, bytes]]  # as `recvmsg` returns it: the timestamp, if there is one


class WallClock:
    """Tracks the wall clock's offset from the monotonic one. They slew together, so it changes only at a clock step."""

    def __init__(self, wall: Callable[[], int] = time_ns, monotonic: Callable[[], int] = perf_counter_ns) -> None:
        self._wall = wall
        self._monotonic = monotonic
        self._offset = self._measure_offset()
        self._uncertain_rounds = 0
        self.steps = 0

    def offset_at(self, now: int) -> int | None:
        """Returns the offset, or None just after a step, when a timestamp may be from either side of it."""
        if abs(self._wall() - now - self._offset) > _MIN_CLOCK_STEP_NS:
            offset = self._measure_offset()  # a pause between reading the two clocks is not a step
            if abs(offset - self._offset) > _MIN_CLOCK_STEP_NS:
                self._offset = offset
                self._uncertain_rounds = _UNCERTAIN_ROUNDS_AFTER_STEP
                self.steps += 1
        if not self._uncertain_rounds:
            return self._offset
        self._uncertain_rounds -= 1
        return None

    def _measure_offset(self) -> int:
        """Returns the offset by the quickest of a few samples, which is the one least disturbed."""
        samples = [(self._monotonic(), self._wall(), self._monotonic()) for _ in range(_OFFSET_SAMPLES)]
        before, wall, after = min(samples, key=lambda sample: sample[2] - sample[0])
        return wall - (before + after) // 2


def wall_time_ns(ancillary: AncillaryData) -> int:
    """Returns the timestamp in `recvmsg`'s ancillary data."""
    seconds, nanoseconds = TIMESPEC.unpack_from(ancillary[0][2])
    return int(seconds * 1_000_000_000 + nanoseconds)


def enable_send_timestamps(sock: socket.socket) -> None:
    """Timestamps the socket's writes. It then polls as having an error while `pop_send_timestamp` has one to return."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _SEND_TIMESTAMP_FLAGS)


def pop_send_timestamp(sock: socket.socket) -> AncillaryData:
    """Returns when a write went to the network device, the oldest first. It is empty once there are no more."""
    try:
        ancillary = sock.recvmsg(0, ANCILLARY_BYTES, socket.MSG_ERRQUEUE)[1]
    except OSError:
        return []
    return ancillary if ancillary and ancillary[0][1] == SO_TIMESTAMPNS else []


def _enable_receive_timestamps() -> socket.socket | None:
    """Returns a socket to keep open. The kernel timestamps only while some socket wants it, and is slow to start."""
    if sys.platform != "linux":
        return None
    sock = socket.socket()
    try:
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    except OSError:
        sock.close()
        return None
    return sock


# TCP_INFO. On other systems, and where Linux does not report a field, the answer is None.

_DATA_SEGMENTS_IN = struct.Struct("@152xI")  # tcp_info.tcpi_data_segs_in
_UNACKNOWLEDGED = struct.Struct("@24xI")  # tcp_info.tcpi_unacked
_MIN_ROUND_TRIP = struct.Struct("@148xI")  # tcp_info.tcpi_min_rtt; the smoothed one includes delayed ACKs
_STATE = struct.Struct("@B")  # tcp_info.tcpi_state
_ESTABLISHED = 1
_UNMEASURED_ROUND_TRIP = 2**32 - 1
_RESET_WAIT_MS = 5


def segments_received(sock: socket.socket) -> int | None:
    """Returns how many data segments the connection has received."""
    return _read_tcp_info(sock, _DATA_SEGMENTS_IN)


def is_established(sock: socket.socket) -> bool | None:
    """Returns whether the connection is open in both directions."""
    state = _read_tcp_info(sock, _STATE)
    return None if state is None else state == _ESTABLISHED


def has_unread_bytes(sock: socket.socket) -> bool:
    """Returns whether a read would bring bytes, a close or an error, without consuming any."""
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))


def min_round_trip_ms(sock: socket.socket) -> float | None:
    """Returns the shortest round trip that the kernel has seen on the connection."""
    microseconds = _read_tcp_info(sock, _MIN_ROUND_TRIP)
    if not microseconds or microseconds == _UNMEASURED_ROUND_TRIP:
        return None
    return microseconds / 1000


def peer_read_everything(sock: socket.socket) -> bool | None:
    """Returns whether a peer that has just closed read all bytes. Unread ones go unacknowledged, or bring a reset."""
    unacknowledged = _read_tcp_info(sock, _UNACKNOWLEDGED)
    if unacknowledged is None:
        return None
    resets = select.poll()
    resets.register(sock, select.POLLERR | select.POLLHUP)
    return not unacknowledged and not resets.poll(_RESET_WAIT_MS)


def _read_tcp_info(sock: socket.socket, field: struct.Struct) -> int | None:
    if sys.platform != "linux":
        return None
    try:
        return int(field.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, field.size))[0])
    except (OSError, struct.error):
        return None
