"""Takes apart what a socket has gathered while its reader was away, to save as many receive stamps as it can.

A read has the stamp of the last kernel buffer that it touched. Segments that share a buffer have lost all but the
last stamp, but others still have their own, and reading one event at a time brings those out. On loopback and between
containers, a segment has a buffer to itself until it has been acknowledged. From a network card, most share one.
"""

import re
import socket
from collections.abc import Callable, Iterator

from trilemma.net.stamps import CONTROL_BYTES, Control, wall_time_of

_EVENT_END = re.compile(rb"\n\r?\n(?:\r\n)?")  # a blank line, or the end of a chunk that holds a line
_TLS_HEADER_BYTES = 5
_MOST_TRIES = 4  # after this many events in one buffer, the rest is not worth the system calls


def event_ends(data: bytes) -> Iterator[int]:
    return map(re.Match.end, _EVENT_END.finditer(data))


def tls_record_ends(data: bytes) -> Iterator[int]:
    end = 0
    while end + _TLS_HEADER_BYTES <= len(data):
        end += _TLS_HEADER_BYTES + int.from_bytes(data[end + 3 : end + _TLS_HEADER_BYTES])
        yield end


def read_apart(
    sock: socket.socket, most_bytes: int, find_ends: Callable[[bytes], Iterator[int]]
) -> list[tuple[bytes, Control]]:
    """Reads what has arrived, in pieces that each end where a kernel buffer does, and so have their own stamp.

    `find_ends` says where to look for such an end. A wrong guess costs only time.
    """
    waiting, newest, _, _ = sock.recvmsg(most_bytes, CONTROL_BYTES, socket.MSG_PEEK)
    reads: list[tuple[bytes, Control]] = []
    piece = b""
    taken = tries = 0
    for end in find_ends(waiting):
        if end >= len(waiting) or tries == _MOST_TRIES or not newest:
            break
        data, control, _, _ = sock.recvmsg(end - taken, CONTROL_BYTES)
        piece += data
        taken = end
        tries += 1
        # The last buffer may still grow, and its stamp with it, so it is read to its end.
        if not control or wall_time_of(control) >= wall_time_of(newest):
            break
        following = sock.recvmsg(1, CONTROL_BYTES, socket.MSG_PEEK)[1]
        if following != control:
            reads.append((piece, control))
            piece = b""
            tries = 0
        if following == newest:
            break
    data, control, _, _ = sock.recvmsg(most_bytes, CONTROL_BYTES)
    reads.append((piece + data, control))
    return reads
