"""Opens TCP sockets: it listens for connections and accepts them, and it connects to hosts.

A busy server accepts and reads late, and its own clock cannot see that wait. Linux reports how long ago a connection
last received data, which `ReadDelay` adds up. Other systems do not, and there the wait is taken as zero.

A host may have several addresses, some of which never answer, so `Dialer` runs the race of RFC 8305 (Happy Eyeballs).
uvloop does not have it, and the libraries that do make reference cycles when an attempt fails.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from trilemma.errors import InputError

Clock = Callable[[], float]  # monotonic seconds

LISTEN_BACKLOG = 4096
FULL_WINDOW_BYTES = 16 * 1024  # this many unread bytes may have filled the TCP window and stopped the client's upload

_MAX_ACCEPTS_PER_TURN = 16  # their requests are handled in one later turn of the loop, during which open streams wait
_ACCEPT_RETRY_S = 0.1
_PRECONNECT_S = 0.5  # a client that sends this long after its handshake had connected ahead of need
_LAST_DATA_RECEIVED = struct.Struct("@52xI")  # tcp_info.tcpi_last_data_recv, in milliseconds
_CLOCK_MONOTONIC_COARSE = 6  # its resolution is the kernel's tick; the time module does not export it
_KERNEL_TICK_S = time.clock_getres(_CLOCK_MONOTONIC_COARSE) if sys.platform == "linux" else 0.0


def listen(host: str = "127.0.0.1", port: int = 0, flags: str = "port") -> socket.socket:
    """Returns a listening socket. `flags` names the settings to change if the address cannot be used."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code and code > 0 else "not an address of this machine"
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from None


class Acceptor:
    """Accepts the connections of a listening socket, several at a time if they have been waiting.

    uvloop's own server accepts one connection in each turn of the loop. A server whose turns have become long would
    then leave new clients waiting in the kernel, where they cannot even be refused. If the listener `is_shared` with
    other processes, it stops at the first connection that has not had to wait, which leaves them their share.
    """

    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[["ReadDelay"], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout_s: float,
        clock: Clock = time.monotonic,
        *,
        is_shared: bool = True,
    ) -> None:
        self._listener = listener
        self._is_shared = is_shared
        self._new_protocol = new_protocol
        self._tls = tls
        self._handshake_timeout_s = handshake_timeout_s if tls else None
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._serving_since_s = clock()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch_listener()

    def close(self) -> None:
        """Stops accepting. Connections that are already accepted still open."""
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    async def abort_handshakes(self) -> None:
        """Closes the connections that are accepted but not yet open."""
        for task in self._handshakes:
            task.cancel()
        await asyncio.gather(*self._handshakes, return_exceptions=True)

    def _watch_listener(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS_PER_TURN):
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError:  # out of files or memory, and the listener would wake the loop without end
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_ACCEPT_RETRY_S, self._watch_listener)
                return
            task = self._loop.create_task(self._open(sock))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)
            if self._is_shared and not _data_age_s(sock):
                return

    async def _open(self, sock: socket.socket) -> None:
        delay = ReadDelay(sock, self._serving_since_s, self._clock)
        if self._tls:
            delay.note_handshake_start()
        else:
            delay.note_blocked_upload()
        with contextlib.suppress(OSError):  # the client left, or its handshake failed
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                partial(self._new_protocol, delay), sock, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout_s
            )


class ReadDelay:
    """Adds up the time for which one connection's client was waiting for the server to read.

    Time before `serving_since_s` is not counted, since the server had not yet announced that it was ready.
    """

    __slots__ = (
        "_clock",
        "_connected_s",
        "_counted_until_s",
        "_serving_since_s",
        "_socket",
        "_waited_s",
        "handshake_wait_s",
    )

    def __init__(self, sock: socket.socket, serving_since_s: float, clock: Clock) -> None:
        self._socket = sock
        self._serving_since_s = serving_since_s
        self._clock = clock
        self._counted_until_s = serving_since_s
        self._waited_s = 0.0
        self._connected_s = 0.0
        self.handshake_wait_s = 0.0  # not yet charged to a request

    def note_read(self, now_s: float) -> None:
        """Counts the wait of the bytes that were just read. Call it where the client is blocked on the server."""
        self._waited_s += min(_data_age_s(self._socket), now_s - self._counted_until_s)
        self._counted_until_s = now_s

    def note_blocked_upload(self) -> None:
        """Counts the wait of a large body before the first read, which lets more data come and so hides its age."""
        if not _data_age_s(self._socket):
            return
        with contextlib.suppress(OSError):
            unread = self._socket.recv(FULL_WINDOW_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if len(unread) == FULL_WINDOW_BYTES:
                self.note_read(self._clock())

    def note_handshake_start(self) -> None:
        """Counts the wait of a TLS client's first message. Its request cannot be sent before that is answered."""
        self.handshake_wait_s = self.take(self._clock())

    def note_connected(self, now_s: float) -> None:
        """Notes the end of the handshake."""
        self._connected_s = now_s

    def charge_handshake(self, now_s: float) -> None:
        """Charges the handshake's wait to the first request, unless the client had connected ahead of need."""
        sent_s = now_s - _data_age_s(self._socket)
        if sent_s - self._connected_s < _PRECONNECT_S:
            self._waited_s += self.handshake_wait_s
        self.handshake_wait_s = 0.0

    def take(self, now_s: float) -> float:
        """Returns the wait of the request that has just been read whole, and starts again for the next one."""
        self.note_read(now_s)
        waited_s = self._waited_s
        self._waited_s = 0.0
        self._counted_until_s = self._serving_since_s  # the same read may hold another request, which waited too
        return waited_s


def _data_age_s(sock: socket.socket) -> float:
    """Returns the time since the socket last received data, or since it was connected if it has received none.

    The kernel counts in ticks of a few milliseconds. One tick is taken off, so that no wait is ever invented.
    """
    if sys.platform != "linux":
        return 0.0
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
        age_ms: int = _LAST_DATA_RECEIVED.unpack(info)[0]
    except (OSError, struct.error):
        return 0.0
    return max(0.0, age_ms / 1000 - _KERNEL_TICK_S)


SocketAddress = tuple[Any, ...]
_HEAD_START_S = 0.25  # before the next address is tried too
_COOLDOWN_S = 30.0


class Dialer:
    """Races a host's addresses. One that failed is tried last until its cooldown ends."""

    def __init__(self) -> None:
        self._failed_at_s: dict[SocketAddress, float] = {}

    async def connect(self, host: str, port: int, timeout_s: float) -> socket.socket:
        """Returns a connected socket or raises OSError. Every address is started within half of `timeout_s`."""
        loop = asyncio.get_running_loop()
        results = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        cutoff_s = loop.time() - _COOLDOWN_S
        self._failed_at_s = {address: at_s for address, at_s in self._failed_at_s.items() if at_s > cutoff_s}
        candidates = [(int(family), address) for family, _, _, _, address in results]
        candidates.sort(key=lambda candidate: self._failed_at_s.get(candidate[1][:2], cutoff_s))
        if len(candidates) == 1:
            return await _connect(*candidates[0])
        return await self._race(deque(candidates), min(_HEAD_START_S, timeout_s / 2 / len(candidates)))

    def avoid(self, address: SocketAddress) -> None:
        """Puts an address last, such as one that accepted a connection and then was of no use."""
        self._failed_at_s[address[:2]] = asyncio.get_running_loop().time()

    async def _race(self, candidates: deque[tuple[int, SocketAddress]], head_start_s: float) -> socket.socket:
        """Returns the first socket to connect. If none does, it raises the error of the first to fail."""
        attempts: dict[asyncio.Task[socket.socket], SocketAddress] = {}
        failures = []
        try:
            while candidates or attempts:
                if candidates:
                    family, address = candidates.popleft()
                    attempts[asyncio.create_task(_connect(family, address))] = address
                timeout_s = head_start_s if candidates else None
                done, _ = await asyncio.wait(attempts, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    error = task.exception()
                    if error is None:
                        self._avoid_overtaken(task, attempts)
                        del attempts[task]
                        return task.result()
                    self.avoid(attempts.pop(task))
                    failures.append(error.args)
        finally:
            for task in attempts:
                task.cancel()
                task.add_done_callback(_close_late_socket)
        raise OSError(*failures[0])

    def _avoid_overtaken(self, winner: object, attempts: dict[asyncio.Task[socket.socket], SocketAddress]) -> None:
        """Puts last the addresses that started before the winner and have not connected."""
        for task, address in attempts.items():
            if task is winner:
                return
            self.avoid(address)


async def _connect(family: int, address: SocketAddress) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


def _close_late_socket(task: asyncio.Task[socket.socket]) -> None:
    """Closes the socket of an attempt that lost the race, but connected before it could be cancelled."""
    if not task.cancelled() and task.exception() is None:
        task.result().close()
