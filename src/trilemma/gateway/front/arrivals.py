"""Measures how long a request lay in the kernel before the gateway read it.

A busy worker accepts and reads late, and its own clock cannot see that wait. Linux tells how long ago a connection
last received data. Other systems do not, and there the wait is taken as zero.
"""

import contextlib
import socket
import struct
import sys
import time
from time import monotonic

FULL_WINDOW = 16 * 1024  # this many unread bytes may have filled the window, and so have stopped the client's upload
_LAST_DATA_RECEIVED = struct.Struct("@52xI")  # tcp_info.tcpi_last_data_recv, in milliseconds
_CLOCK_MONOTONIC_COARSE = 6  # its resolution is the kernel's tick; the time module does not export it
_TICK_S = time.clock_getres(_CLOCK_MONOTONIC_COARSE) if sys.platform == "linux" else 0.0
_PRECONNECTED_S = 0.5


def age_of_data_s(sock: socket.socket) -> float:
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
    return max(0.0, age_ms / 1000 - _TICK_S)


class ReadDelay:
    """Adds up the time for which one connection's client was waiting for the gateway to read.

    Time before `serving_since_s` is not counted, since the gateway had not yet said that it was ready.
    """

    __slots__ = ("_connected_s", "_counted_until_s", "_handshake_wait_s", "_serving_since_s", "_socket", "_waited_s")

    def __init__(self, sock: socket.socket, serving_since_s: float) -> None:
        self._socket = sock
        self._serving_since_s = serving_since_s
        self._counted_until_s = serving_since_s
        self._waited_s = 0.0
        self._handshake_wait_s = 0.0
        self._connected_s = 0.0

    def note_read(self) -> None:
        """Counts the wait of the bytes that were just read. Call it where the client cannot go on without us."""
        now_s = monotonic()
        self._waited_s += min(age_of_data_s(self._socket), now_s - self._counted_until_s)
        self._counted_until_s = now_s

    def note_blocked_upload(self) -> None:
        """Counts the wait of a large body before the first read, which lets more data come and so hides its age."""
        if not age_of_data_s(self._socket):
            return
        with contextlib.suppress(OSError):
            if len(self._socket.recv(FULL_WINDOW, socket.MSG_PEEK | socket.MSG_DONTWAIT)) == FULL_WINDOW:
                self.note_read()

    def note_handshake_start(self) -> None:
        """Counts the wait of a TLS client's first message. Its request cannot be sent before that is answered."""
        self._handshake_wait_s = self.take()

    def note_connected(self) -> None:
        self._connected_s = monotonic()

    def note_request_start(self) -> None:
        """Charges the handshake's wait to the first request, unless the client had connected ahead of need."""
        if not self._handshake_wait_s:
            return
        sent_s = monotonic() - age_of_data_s(self._socket)
        if sent_s - self._connected_s < _PRECONNECTED_S:
            self._waited_s += self._handshake_wait_s
        self._handshake_wait_s = 0.0

    def take(self) -> float:
        """Returns the wait of what has just been read whole, and starts again for the next request."""
        self.note_read()
        waited_s = self._waited_s
        self._waited_s = 0.0
        self._counted_until_s = self._serving_since_s  # the same read may hold another request, which waited too
        return waited_s
