"""What Linux knows about a connection. Elsewhere, and where it will not say, the answer is None."""

import select
import socket
import struct
import sys

_SEGMENTS_IN = struct.Struct("@152xI")  # tcp_info.tcpi_data_segs_in
_UNACKNOWLEDGED = struct.Struct("@24xI")  # tcp_info.tcpi_unacked
_LEAST_ROUND_TRIP = struct.Struct("@148xI")  # tcp_info.tcpi_min_rtt; the smoothed one includes delayed ACKs
_STATE = struct.Struct("@B")  # tcp_info.tcpi_state
_ESTABLISHED = 1
_RESET_WAIT_MS = 5


def segments_received(sock: socket.socket) -> int | None:
    return _field(sock, _SEGMENTS_IN)


def is_established(sock: socket.socket) -> bool | None:
    state = _field(sock, _STATE)
    return None if state is None else state == _ESTABLISHED


def has_unread_bytes(sock: socket.socket) -> bool:
    """Or an end or error that a read would bring. It leaves either for that read."""
    readable = select.poll()
    readable.register(sock, select.POLLIN)
    return bool(readable.poll(0))


def round_trip_ms(sock: socket.socket) -> float | None:
    microseconds = _field(sock, _LEAST_ROUND_TRIP)
    return None if microseconds in (None, 0, 2**32 - 1) else (microseconds or 0) / 1000


def peer_read_everything(sock: socket.socket) -> bool | None:
    """Of a peer that has just closed. Bytes that it never read go unacknowledged, or bring a reset."""
    if (unacknowledged := _field(sock, _UNACKNOWLEDGED)) is None:
        return None
    resets = select.poll()
    resets.register(sock, select.POLLERR | select.POLLHUP)
    return not unacknowledged and not resets.poll(_RESET_WAIT_MS)


def _field(sock: socket.socket, field: struct.Struct) -> int | None:
    if sys.platform != "linux":
        return None
    try:
        return int(field.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, field.size))[0])
    except (OSError, struct.error):
        return None
