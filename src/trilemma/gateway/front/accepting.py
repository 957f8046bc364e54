"""Accepts a worker's connections.

uvloop's own server accepts one connection in each turn of the loop, so a worker whose turns have become long leaves
new clients waiting in the kernel, where they cannot even be refused. This one accepts several while
connections are waiting.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic

from trilemma.gateway.front.arrivals import ReadDelay, age_of_data_s

_MOST_IN_A_TURN = 16  # their requests are handled in one later turn, during which open streams wait
_RETRY_S = 0.1


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        new_client: Callable[[ReadDelay], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout_s: float,
    ) -> None:
        self._listener = listener
        self._new_client = new_client
        self._tls = tls
        self._handshake_timeout_s = handshake_timeout_s if tls else None
        self._loop = asyncio.get_running_loop()
        self._serving_since_s = monotonic()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        """Stops accepting. Connections that are already accepted still open."""
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    async def abort_handshakes(self) -> None:
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accepts until it meets a connection that has not had to wait, which leaves other workers their share."""
        for _ in range(_MOST_IN_A_TURN):
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError:  # out of files or memory, and the listener would wake the loop without end
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_RETRY_S, self._watch)
                return
            task = self._loop.create_task(self._open(sock))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
            if not age_of_data_s(sock):
                return

    async def _open(self, sock: socket.socket) -> None:
        delay = ReadDelay(sock, self._serving_since_s)
        if self._tls:
            delay.note_handshake_start()
        else:
            delay.note_blocked_upload()
        with contextlib.suppress(OSError):  # the client left, or its handshake failed
            await self._loop.connect_accepted_socket(
                partial(self._new_client, delay), sock, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout_s
            )
