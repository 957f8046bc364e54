"""Opens a TCP connection to a host that may have several addresses, some of which never answer."""

import asyncio
import socket
from typing import Any

from aiohappyeyeballs import start_connection

_HEAD_START_S = 0.25  # RFC 8305's delay before the next address is tried too
_AVOID_FOR_S = 30.0


class Dialer:
    """Races a host's addresses, and for a while puts those that failed last."""

    def __init__(self) -> None:
        self._failed_at_s: dict[tuple[Any, ...], float] = {}

    async def connect(self, host: str, port: int, within_s: float) -> socket.socket:
        """Looks the host up, and starts on every address in the first half of `within_s`. Raises OSError."""
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        since_s = loop.time() - _AVOID_FOR_S
        self._failed_at_s = {address: at_s for address, at_s in self._failed_at_s.items() if at_s > since_s}
        choices = sorted(found, key=lambda choice: self._failed_at_s.get(choice[4][:2], since_s))
        head_start_s = min(_HEAD_START_S, within_s / 2 / len(choices))
        sock = await start_connection(choices, happy_eyeballs_delay=head_start_s, interleave=0)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer = sock.getpeername()[:2]
        except OSError:
            sock.close()
            raise
        for choice in choices:
            if choice[4][:2] == peer:
                break
            self.avoid(choice[4])
        return sock

    def avoid(self, address: tuple[Any, ...]) -> None:
        """Puts an address last, such as one that accepted a connection and then was of no use."""
        self._failed_at_s[address[:2]] = asyncio.get_running_loop().time()
