"""Waits for sockets and calls their handlers. All times are nanoseconds of `perf_counter_ns`.

It also keeps `quiet_at`: whatever is read in this turn arrived after that moment. That bounds how late a
reading can be, which is how the generator knows that it is falling behind. Then the order of work matters, since a
stamp is lost when the next segment comes: urgent handlers go first, and work that can wait is put off.
"""

import select
import selectors
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns
from typing import Protocol

from trilemma.net import stamps

MS = 1_000_000
LATE_NS = 3 * MS // 2  # a reader that keeps up looks at every socket more often than this
_READ, _WRITE = 1, 4  # epoll's values
_CROWD, _BEHIND_NS = 24, 3 * MS
_STALE_NS = MS // 5
_PUT_OFF_SLICE_NS, _LONGEST_PUT_OFF_NS = MS, 100 * MS
_BUSY_SHARE, _BUSY_WINDOW_NS, _BUSY_BEHIND_NS = 0.6, 100 * MS, 8 * MS
_NEVER = 2**63
_LAST_SELECTABLE = 1023

Turn = tuple[int, int, int | None]  # when the wait ended, `quiet_at`, and the wall clock's offset if it is sure


class Handler(Protocol):
    urgent: bool

    def read(self) -> None: ...

    def write(self) -> None: ...


class Poller:
    """`portable` takes the path of systems without epoll and kernel stamps."""

    def __init__(self, *, portable: bool = False) -> None:
        self._backend = _Epoll() if sys.platform == "linux" and not portable else _Selector()
        self._stamp_holder = None if portable else stamps.switch_on()
        self._handlers: dict[int, Handler] = {}
        self.stamping = self._stamp_holder is not None
        self.wall = stamps.WallClock()
        self.now = self.quiet_at = self._next_quiet_at = perf_counter_ns()
        self.current: Turn = (self.now, self.now, None)
        self.ready_count = 0  # how many sockets the last turn served
        self.is_behind = False
        self.put_off: deque[tuple[int, Callable[[], None]]] = deque()  # since when, and what
        # From these moments on, a backlog is worth taking apart: for an urgent handler, and for any other.
        self.late_after = self.behind_after = _NEVER
        self._patience_ns = LATE_NS
        self._window_began = self.now
        self._window_cpu_ns = thread_time_ns()

    def watch(self, fd: int, handler: Handler, *, writing: bool = False) -> None:
        self._backend.watch(fd, writing, known=fd in self._handlers)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._backend.forget(fd)

    def turn(self, wait_ns: int) -> None:
        """Returns after one round of handlers, or after at most `wait_ns`. Short waits keep `quiet_at` tight."""
        handlers = self._handlers
        if self.put_off:
            wait_ns = 0
        looked_at = perf_counter_ns()
        events = self._backend.wait(wait_ns, len(handlers) + 1)
        now = perf_counter_ns()
        # A list from some moment of a long wait may be out of date, as when we were descheduled just after it.
        if wait_ns and now - looked_at > _STALE_NS and len(events) <= _CROWD:
            looked_at = now
            events = self._backend.wait(0, len(handlers) + 1)
            now = perf_counter_ns()
        self.now = now
        self.quiet_at = quiet_at = self._next_quiet_at
        self._next_quiet_at = looked_at
        self.current = (now, quiet_at, self.wall.offset_at(now))
        self.ready_count = len(events)
        if self.stamping:
            if now - self._window_began > _BUSY_WINDOW_NS:
                self._adjust_patience(now)
            self.late_after = quiet_at + LATE_NS
            self.behind_after = quiet_at + self._patience_ns
        self.is_behind = len(events) > _CROWD and now - quiet_at > _BEHIND_NS
        if self.is_behind:
            events.sort(key=lambda event: not handlers[event[0]].urgent)
        for fd, mask in events:
            if mask != _READ and fd in handlers:
                handlers[fd].write()
            if mask != _WRITE and fd in handlers:
                handlers[fd].read()
        if self.put_off:
            self._do_some_put_off_work()

    def do_oldest_put_off_work(self) -> None:
        self.put_off.popleft()[1]()

    def _do_some_put_off_work(self) -> None:
        """A slice of it between two rounds of reads, and all that has waited too long."""
        began = perf_counter_ns()
        while self.put_off:
            is_overdue = began - self.put_off[0][0] > _LONGEST_PUT_OFF_NS
            if not is_overdue and perf_counter_ns() - began > _PUT_OFF_SLICE_NS:
                return
            self.do_oldest_put_off_work()

    def _adjust_patience(self, now: int) -> None:
        """Looking for a backlog costs a system call, which a busy thread spends only when one is likely."""
        cpu_ns = thread_time_ns()
        is_busy = cpu_ns - self._window_cpu_ns > _BUSY_SHARE * (now - self._window_began)
        self._patience_ns = _BUSY_BEHIND_NS if is_busy else LATE_NS
        self._window_began = now
        self._window_cpu_ns = cpu_ns

    def close(self) -> None:
        self._backend.close()
        if self._stamp_holder:
            self._stamp_holder.close()


class _Epoll:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._selectable = [fd for fd in [self._epoll.fileno()] if fd <= _LAST_SELECTABLE]
        self.forget, self.close = self._epoll.unregister, self._epoll.close

    def watch(self, fd: int, writing: bool, *, known: bool) -> None:
        (self._epoll.modify if known else self._epoll.register)(fd, _READ | _WRITE * writing)

    def wait(self, wait_ns: int, most: int) -> list[tuple[int, int]]:
        if wait_ns >= MS:
            return self._epoll.poll((wait_ns // MS - 0.5) / 1000, most)  # Python rounds up to a millisecond
        events = self._epoll.poll(0, most)
        if events or not wait_ns or not select.select(self._selectable, (), (), wait_ns / 1e9)[0]:
            return events
        return self._epoll.poll(0, most)


class _Selector:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.forget, self.close = self._selector.unregister, self._selector.close

    def watch(self, fd: int, writing: bool, *, known: bool) -> None:
        events = selectors.EVENT_READ | selectors.EVENT_WRITE * writing
        (self._selector.modify if known else self._selector.register)(fd, events)

    def wait(self, wait_ns: int, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, _READ * bool(mask & selectors.EVENT_READ) | _WRITE * bool(mask & selectors.EVENT_WRITE))
            for key, mask in self._selector.select(wait_ns / 1e9)
        ]
