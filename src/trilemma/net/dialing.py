"""Opens a TCP connection to a host that may have several addresses, some of which never answer.

This is the race of RFC 8305. uvloop does not have it, and the libraries that do make reference cycles when a try fails.
"""

import asyncio
import socket
from collections import deque
from typing import Any

Address = tuple[Any, ...]
_HEAD_START_S = 0.25  # before the next address is tried too
_AVOID_FOR_S = 30.0


class Dialer:
    """Races a host's addresses, and for a while puts those that failed last."""

    def __init__(self) -> None:
        self._failed_at_s: dict[Address, float] = {}

    async def connect(self, host: str, port: int, within_s: float) -> socket.socket:
        """Looks the host up, and starts on every address in the first half of `within_s`. Raises OSError."""
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        since_s = loop.time() - _AVOID_FOR_S
        self._failed_at_s = {address: at_s for address, at_s in self._failed_at_s.items() if at_s > since_s}
        choices = [(int(family), address) for family, _, _, _, address in found]
        choices.sort(key=lambda choice: self._failed_at_s.get(choice[1][:2], since_s))
        if len(choices) == 1:
            return await _connect(*choices[0])
        return await self._race(deque(choices), min(_HEAD_START_S, within_s / 2 / len(choices)))

    def avoid(self, address: Address) -> None:
        """Puts an address last, such as one that accepted a connection and then was of no use."""
        self._failed_at_s[address[:2]] = asyncio.get_running_loop().time()

    async def _race(self, choices: deque[tuple[int, Address]], head_start_s: float) -> socket.socket:
        """Returns the first socket to connect. If none does, it raises the error of the first to fail."""
        tries: dict[asyncio.Task[socket.socket], Address] = {}
        failures = []
        try:
            while choices or tries:
                if choices:
                    family, address = choices.popleft()
                    tries[asyncio.create_task(_connect(family, address))] = address
                timeout_s = head_start_s if choices else None
                done, _ = await asyncio.wait(tries, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    error = task.exception()
                    if error is None:
                        self._avoid_those_before(task, tries)
                        del tries[task]
                        return task.result()
                    self.avoid(tries.pop(task))
                    failures.append(error.args)
        finally:
            for task in tries:
                task.cancel()
                task.add_done_callback(_discard)
        raise OSError(*failures[0])

    def _avoid_those_before(self, winner: object, tries: dict[asyncio.Task[socket.socket], Address]) -> None:
        for task, address in tries.items():
            if task is winner:
                return
            self.avoid(address)


async def _connect(family: int, address: Address) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


def _discard(task: asyncio.Task[socket.socket]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().close()
