"""Opens a TCP connection to a host that may have several addresses, some of which never answer.

This is the race of RFC 8305 (Happy Eyeballs). uvloop does not have it, and the libraries that do make reference cycles
when an attempt fails.
"""

import asyncio
import socket
from collections import deque
from typing import Any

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
