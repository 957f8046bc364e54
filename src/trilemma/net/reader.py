"""Reads a socket, and works out when each read arrived.

`read` runs once for every token, so it does little. A stamp keeps, so in the middle of a stream reads are put by
and handed on in runs, which costs a fraction of parsing each one between two system calls.
"""

import itertools
import operator
import socket
from time import perf_counter_ns as now
from typing import Any, Protocol

from trilemma.net.poller import MS, Poller, Turn
from trilemma.net.route import NetError
from trilemma.net.stamps import CONTROL_BYTES, SO_TIMESTAMPNS, TIMESPEC
from trilemma.net.tcp import segments_received

LATE_NS = 3 * MS // 2  # a reader that keeps up looks at every socket more often than this
READ_BYTES = 65536
_RUN = 128
_MID_STREAM = b"\n\n\r\n"  # ends an event and its chunk, and never a body
_quiet_of = operator.itemgetter(1)


class Sink(Protocol):
    closed: bool

    def take(self, data: bytes, at: int) -> None:
        """No data is the end of the stream."""

    def take_chunks(self, data: bytearray, times: list[int]) -> None:
        """Whole HTTP chunks, each of which came alone, with an exact time."""

    def write(self) -> None: ...

    def fail(self, cause: Exception) -> None: ...


class Cipher(Protocol):
    ended: bool

    def decrypt(self, data: bytes) -> bytes: ...


class Reader:
    __slots__ = (
        *("_aligned", "_merged", "_most_put_by", "_poller", "_reads", "_receive", "_sink", "_socket", "cipher"),
        *("_bytes", "_sizes", "_stamps", "_turns", "_unread_segments", "last_at", "quiet_at", "stamped", "urgent"),
    )

    def __init__(self, sock: socket.socket, poller: Poller, sink: Sink) -> None:
        self._socket, self._poller, self._sink = sock, poller, sink
        if poller.stamping:
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self._receive: Any = sock.recvmsg if poller.stamping else lambda size, _: (sock.recv(size), (), 0, None)
        # Flat buffers: thousands of small live objects would push each other out of the processor's cache.
        self._bytes, self._stamps = bytearray(), bytearray()
        self._sizes: list[int] = []
        self._turns: list[Turn] = []
        self._most_put_by = self._reads = self._unread_segments = 0
        self._merged: bool | None = None
        self._aligned = False
        # Of the read that was handed on last: its time, whether that is the kernel's, and a time before it arrived.
        self.last_at, self.stamped, self.quiet_at = poller.quiet_at, False, 0
        self.urgent = True
        self.cipher: Cipher | None = None  # once it is set, the sink gets plain text

    def relax(self, *, chunked: bool) -> None:
        """Output has begun, so the sink can wait to hear of more."""
        self.urgent, self._most_put_by = False, _RUN * (chunked and self.stamped)

    def expect_reply(self) -> None:
        self.urgent, self._most_put_by, self._merged = True, 0, None
        self.was_merged()

    def close(self) -> None:
        """The sink and this object refer to each other, and the collector is kept from running."""
        del self._sink

    def was_merged(self) -> bool:
        """Whether segments outnumber reads since the last look. Merged segments keep only the last one's stamp."""
        if self._merged is None:
            segments, before = segments_received(self._socket), self._unread_segments
            self._unread_segments = (segments or 0) - self._reads
            self._merged = segments is None or self._unread_segments > before
        return self._merged

    def write(self) -> None:
        self._sink.write()

    def read(self) -> None:
        receive, cipher = self._receive, self.cipher
        try:
            data, control, _, _ = receive(READ_BYTES, CONTROL_BYTES)
            if cipher is not None and data:
                data = cipher.decrypt(data)
                if cipher.ended:
                    self._most_put_by = 0
                elif not data:  # a part of a record
                    self._reads, self._merged = self._reads + 1, None
                    return
        except BlockingIOError:
            return
        except (OSError, NetError) as error:
            sink = self._sink
            self.catch_up()
            sink.fail(error)
            return
        if self._most_put_by and control and data[-4:] == _MID_STREAM:
            self._bytes += data
            self._stamps += control[0][2]
            self._sizes.append(len(data))
            self._turns.append(self._poller.current)
            if len(self._turns) >= self._most_put_by:
                self.catch_up()
            return
        sink, read_at = self._sink, now()
        self._reads, self._merged = self._reads + 1, None
        self.catch_up()
        if not sink.closed:
            self._hand_on(sink, data, control[0][2] if control else None, self._poller.current, read_at)
        if cipher is not None and cipher.ended and not sink.closed:
            sink.fail(EOFError())

    def catch_up(self, *, unless_read_after: int | None = None) -> None:
        """Hands on the reads that were put by."""
        turns = self._turns
        if not turns or (unless_read_after is not None and turns[-1][0] > unless_read_after):
            return
        sink, data, stamps, sizes = self._sink, self._bytes, self._stamps, self._sizes
        self._bytes, self._stamps, self._sizes, self._turns = bytearray(), bytearray(), [], []
        self._reads, self._merged = self._reads + len(turns), None
        if self._hand_on_run(sink, data, stamps, turns):
            return
        ends, size, first = [0, *itertools.accumulate(sizes)], TIMESPEC.size, 0
        for single, group in itertools.groupby(data.count(13, *span) == 2 for span in itertools.pairwise(ends)):
            run = range(first, first := first + len(list(group)))
            part = data[ends[run.start] : ends[run.stop]], stamps[run.start * size : run.stop * size]
            if sink.closed or (single and self._hand_on_run(sink, *part, turns[run.start : run.stop])):
                continue
            for n in run:
                if not sink.closed:
                    self._hand_on(sink, bytes(data[ends[n] : ends[n + 1]]), stamps[n * size :], turns[n], turns[n][0])

    def _hand_on(self, sink: Sink, data: bytes, stamp: bytes | bytearray | None, turn: Turn, read_at: int) -> None:
        _, self.quiet_at, offset = turn
        self.stamped = False
        if stamp is not None and offset is not None:
            seconds, nanoseconds = TIMESPEC.unpack_from(stamp)
            at = seconds * 1_000_000_000 + nanoseconds - offset
            # A stamp that is too old belongs to bytes that waited for a lost segment before them.
            self.stamped = max(self.last_at, self.quiet_at - LATE_NS) <= at <= now()
        self.last_at = at if self.stamped else max(read_at, self.last_at)
        self._aligned = data[-4:] == _MID_STREAM
        sink.take(data, self.last_at)

    def _hand_on_run(self, sink: Sink, data: bytearray, stamps: bytearray, turns: list[Turn]) -> bool:
        """As `_hand_on` for each, if every read is one chunk with a sound stamp."""
        offset = turns[0][2]
        if not self._aligned or data.count(13) != 2 * len(turns) or offset is None or offset is not turns[-1][2]:
            return False
        times = [seconds * 1_000_000_000 + rest - offset for seconds, rest in TIMESPEC.iter_unpack(stamps)]
        quiet = map(_quiet_of, turns)
        sound = self.last_at <= times[0] and times[-1] <= now() and max(map(operator.sub, quiet, times)) <= LATE_NS
        if not sound or times != sorted(times):
            return False
        self.last_at, self.stamped, self.quiet_at = times[-1], True, turns[-1][1]
        sink.take_chunks(data, times)
        return True
