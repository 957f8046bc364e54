"""Waits for sockets and calls their handlers. All times are nanoseconds of `perf_counter_ns`.

It also keeps `quiet_at`: whatever is read in this turn arrived after that moment. That bounds how late a
reading can be, which is how the generator knows that it is falling behind.
"""

import select
import selectors
import sys
from time import perf_counter_ns
from typing import Protocol

from trilemma.net import stamps

MS = 1_000_000
_READ, _WRITE = 1, 4  # epoll's values
_CROWD, _BEHIND_NS = 24, 3 * MS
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

    def watch(self, fd: int, handler: Handler, *, writing: bool = False) -> None:
        self._backend.watch(fd, writing, known=fd in self._handlers)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._backend.forget(fd)

    def turn(self, wait_ns: int) -> None:
        """Returns after one round of handlers, or after at most `wait_ns`. Short waits keep `quiet_at` tight."""
        handlers = self._handlers
        latest = perf_counter_ns() + wait_ns
        events = self._backend.wait(wait_ns, len(handlers) + 1)
        self.now = now = perf_counter_ns()
        # Being descheduled right after the wait must not pass for quiet time.
        self.quiet_at, self._next_quiet_at = self._next_quiet_at, now if now < latest else latest
        self.current = (now, self.quiet_at, self.wall.offset_at(now))
        if len(events) > _CROWD and now - self.quiet_at > _BEHIND_NS:
            events.sort(key=lambda event: not handlers[event[0]].urgent)
        for fd, mask in events:
            if mask != _READ and fd in handlers:
                handlers[fd].write()
            if mask != _WRITE and fd in handlers:
                handlers[fd].read()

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
