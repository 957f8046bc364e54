"""A worker's agent on a cluster's node. It starts the usual worker process there, and passes its channel's bytes on.

Ray's own threads would delay a read, so they stay out of the process that is timed.
"""

import contextlib
import os
import select
import socket
import time

from trilemma.load import crew
from trilemma.load.messages import Setup
from trilemma.version import __version__

_LONGEST_POLL_S = 0.5


class Agent:
    _end: crew.Ender | None = None

    def version(self) -> str:
        return __version__

    def has(self, path: str) -> bool:
        return os.access(path, os.R_OK)

    def clocks(self) -> tuple[int, int]:
        return time.perf_counter_ns(), time.time_ns()

    def start(self, setup: Setup) -> None:
        self._channel, theirs = socket.socketpair()
        self._end = crew.start_process(theirs, setup)

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` says that it is gone
            self._channel.sendall(data)

    def receive(self) -> bytes | str:
        """What the worker has said, perhaps nothing. Once it has ended, how."""
        if not select.select([self._channel], [], [], _LONGEST_POLL_S)[0]:
            return b""
        with contextlib.suppress(OSError):
            if data := self._channel.recv(2**22):
                return data
        self._channel.close()
        assert self._end is not None
        return self._end()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
