"""Reads a socket, and works out when each read arrived and how far off that time can be.

`read` runs once for every token, so it does little. A stamp keeps, so in the middle of a stream reads are put by
and handed on in runs, which costs a fraction of parsing each one between two system calls.
"""

import itertools
import operator
import socket
from time import perf_counter_ns as now
from typing import Any, Protocol

from trilemma.net import backlog, tcp
from trilemma.net.poller import LATE_NS, Poller, Turn
from trilemma.net.route import NetError
from trilemma.net.stamps import CONTROL_BYTES, SO_TIMESTAMPNS, TIMESPEC, Control

READ_BYTES = 65536
_HALF_WINDOW_BYTES = 32768  # with this much unread, TCP may have made the server wait
_RUN = 128
_BACKLOG_GAPS = 1.8  # a little under two, since a server's pace is not exact
_RETURNS_A_CHUNK = 2
_MID_STREAM = b"\n\n\r\n"  # ends an event and its chunk, and never a body
_LAST_CHUNK = b"0\r\n\r\n"
_LINE_ENDS = (b"\n\n", b"\n\r\n")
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
        *("_bytes", "_counted_reads", "_last_read", "_merged_before", "_merged_segments", "_most_put_by", "_poller"),
        *("_reads", "_receive", "_sink", "_sizes", "_socket", "_stamps", "_tail", "_turn_at", "_turns", "cipher"),
        *("earliest_at", "held_up_before_output_ns", "held_up_ns", "last_at", "stamped", "urgent"),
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
        self._last_read: tuple[bytes, bytes, Turn, int] | None = None  # of a body, if that was put by too
        self._most_put_by = self._reads = self._counted_reads = self._merged_segments = self._merged_before = 0
        # Of the read that was handed on last: its time, whether that is the kernel's, and a time before it arrived.
        self.last_at = self.earliest_at = poller.quiet_at
        self.stamped = False
        self._tail = b""
        self._turn_at = 0
        # The longest that the server can have waited for us to make room, in this reply.
        self.held_up_ns = self.held_up_before_output_ns = 0
        self.urgent = True
        self.cipher: Cipher | None = None  # once it is set, the sink gets plain text

    def relax(self, *, chunked: bool) -> None:
        """Output has begun, so the sink can wait to hear of more."""
        self.urgent = False
        if self.stamped:
            self._count_segments()
            self._most_put_by = _RUN if chunked else 0

    def expect_reply(self) -> None:
        self.urgent = True
        self._most_put_by = self.held_up_ns = self.held_up_before_output_ns = 0
        if self.stamped:
            self._count_segments()

    def close(self) -> None:
        """The sink and this object refer to each other, and the collector is kept from running."""
        del self._sink
        self._turns = []
        self._last_read = None

    @property
    def ends_with_a_line(self) -> bool:
        """Whether the last read ends with a whole line of the body, and not with the start of a chunk."""
        return self._tail.endswith(_LINE_ENDS)

    def may_be_merged(self) -> bool:
        """Whether the last read may hold several segments, which then all have the last one's stamp."""
        self._count_segments()
        return self.last_at <= self._merged_before

    def may_hold_the_close(self) -> bool:
        """Whether the last read's stamp may be that of the server's close, which merges as a segment does."""
        return tcp.is_established(self._socket) is not True

    def write(self) -> None:
        self._sink.write()

    def read(self) -> None:
        poller = self._poller
        if now() > (poller.late_after if self.urgent else poller.behind_after) and self._may_have_a_backlog():
            self._read_backlog()
            return
        try:
            data, control, _, _ = self._receive(READ_BYTES, CONTROL_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        self._reads += 1
        if len(data) >= _HALF_WINDOW_BYTES:
            self._note_large_read(len(data))
        self._accept(data, control)

    def catch_up(self, *, unless_read_after: int | None = None) -> None:
        """Hands on the reads that were put by."""
        turns = self._turns
        if turns and unless_read_after is not None and turns[-1][0] > unless_read_after:
            return
        if turns:
            self._hand_on_put_by()
        self._hand_on_last_read()

    def _hand_on_put_by(self) -> None:
        """Reads of one chunk each go in runs, and others one by one."""
        sink, data, stamps, sizes, turns = self._sink, self._bytes, self._stamps, self._sizes, self._turns
        self._bytes, self._stamps, self._sizes, self._turns = bytearray(), bytearray(), [], []
        if self._hand_on_run(sink, data, stamps, turns):
            return
        ends = [0, *itertools.accumulate(sizes)]
        stamp_bytes = TIMESPEC.size
        stop = 0
        for returns, group in itertools.groupby(map(data.count, itertools.repeat(b"\r"), ends, ends[1:])):
            start = stop
            stop += len(list(group))
            if returns == _RETURNS_A_CHUNK and not sink.closed:
                run_stamps = stamps[start * stamp_bytes : stop * stamp_bytes]
                if self._hand_on_run(sink, data[ends[start] : ends[stop]], run_stamps, turns[start:stop]):
                    continue
            for n in range(start, stop):
                if sink.closed:
                    return
                stamp = stamps[n * stamp_bytes : (n + 1) * stamp_bytes]
                self._hand_on(sink, bytes(data[ends[n] : ends[n + 1]]), stamp, turns[n], turns[n][0])

    def _finish_reply(self) -> None:
        """The work that was put off, unless something has made us catch up since."""
        if self._last_read is not None:
            self.catch_up()

    def _hand_on_last_read(self) -> None:
        last_read = self._last_read
        if last_read is not None:
            self._last_read = None
            self._hand_on(self._sink, *last_read)

    def _may_have_a_backlog(self) -> bool:
        """Whether a second event is due by now, at the pace of the reads that were put by.

        Looking for a backlog doubles a read's cost. Done for every stream, it would keep a busy reader behind.
        """
        gaps = len(self._turns) - 1
        offset = self._poller.current[2]
        if gaps < 1 or offset is None:
            return True
        first_seconds, first_rest = TIMESPEC.unpack_from(self._stamps)
        last_seconds, last_rest = TIMESPEC.unpack_from(self._stamps, gaps * TIMESPEC.size)
        first_at: int = first_seconds * 1_000_000_000 + first_rest
        last_at: int = last_seconds * 1_000_000_000 + last_rest
        return now() + offset - last_at > _BACKLOG_GAPS * (last_at - first_at) / gaps

    def _read_backlog(self) -> None:
        sink = self._sink
        find_ends = backlog.event_ends if self.cipher is None else backlog.tls_record_ends
        try:
            reads = backlog.read_apart(self._socket, READ_BYTES, find_ends)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        self._reads += len(reads)
        size = sum(len(data) for data, _ in reads)
        if size >= _HALF_WINDOW_BYTES:
            self._note_large_read(size)
        for data, control in reads:
            if not sink.closed:
                self._accept(data, control)

    def _note_large_read(self, size: int) -> None:
        if size >= READ_BYTES:
            self._reads -= 1  # it may end inside a segment, which the next read then counts
        lateness = now() - self._poller.quiet_at
        if lateness > LATE_NS:
            self.held_up_ns += lateness
            if self.urgent:
                self.held_up_before_output_ns = self.held_up_ns

    def _accept(self, data: bytes, control: Control) -> None:
        """Puts a read by, or hands it on after those that were."""
        cipher = self.cipher
        if cipher is not None and data:
            try:
                data = cipher.decrypt(data)
            except NetError as error:
                self._fail(error)
                return
            if cipher.ended:
                self._most_put_by = 0
            elif not data:  # a part of a record
                return
        if self._most_put_by and control and data[-4:] == _MID_STREAM:
            self._bytes += data
            self._stamps += control[0][2]
            self._sizes.append(len(data))
            self._turns.append(self._poller.current)
            if len(self._turns) >= self._most_put_by:
                self.catch_up()
            return
        sink = self._sink
        read_at = now()
        if not data:
            self._reads -= 1  # a close is not counted as a segment
        if self._poller.is_behind and self._most_put_by and control and data.endswith(_LAST_CHUNK):
            # Parsing a reply takes as long as dozens of reads, and those cannot wait.
            self._last_read = (data, control[0][2], self._poller.current, read_at)
            self._most_put_by = 0
            self._poller.put_off.append((read_at, self._finish_reply))
            return
        self.catch_up()
        if not sink.closed:
            self._hand_on(sink, data, control[0][2] if control else None, self._poller.current, read_at)
        if cipher is not None and cipher.ended and not sink.closed:
            sink.fail(EOFError())

    def _fail(self, error: Exception) -> None:
        sink = self._sink
        self.catch_up()
        self.earliest_at = self._earliest_close(self._poller.quiet_at)
        sink.fail(error)

    def _earliest_close(self, quiet_at: int) -> int:
        """A close is read one turn after the bytes before it, although it may have come with them."""
        if self._turn_at < quiet_at:
            return quiet_at
        return self.last_at if self.stamped else self.earliest_at

    def _count_segments(self) -> None:
        """If segments have outnumbered reads since the last count, any read so far may be a merged one."""
        if self._counted_reads == self._reads:
            return
        self._counted_reads = self._reads
        segments = tcp.segments_received(self._socket)
        if segments is None:
            self._merged_before = now()
        elif segments - self._reads > self._merged_segments:
            self._merged_before = now()
            # Segments that are still unread would hide as many later merges.
            if not tcp.has_unread_bytes(self._socket):
                self._merged_segments = segments - self._reads

    def _hand_on(self, sink: Sink, data: bytes, stamp: bytes | bytearray | None, turn: Turn, read_at: int) -> None:
        turn_at, quiet_at, offset = turn
        if not data:
            self.earliest_at = self._earliest_close(quiet_at)
        elif self.stamped:
            self.earliest_at = max(quiet_at, self.last_at)  # bytes arrive in order
        else:
            self.earliest_at = quiet_at
        self._turn_at = turn_at
        self.stamped = False
        if stamp is not None and offset is not None:
            seconds, nanoseconds = TIMESPEC.unpack_from(stamp)
            at = seconds * 1_000_000_000 + nanoseconds - offset
            # A stamp that is too old belongs to bytes that waited for a lost segment before them.
            self.stamped = max(self.last_at, quiet_at - LATE_NS) <= at <= now()
        self.last_at = at if self.stamped else max(read_at, self.last_at)
        self._tail = data[-4:]
        sink.take(data, self.last_at)

    def _hand_on_run(self, sink: Sink, data: bytearray, stamps: bytearray, turns: list[Turn]) -> bool:
        """As `_hand_on` for each, if every read is one chunk with a sound stamp."""
        offset = turns[0][2]
        if self._tail != _MID_STREAM or data.count(b"\r") != _RETURNS_A_CHUNK * len(turns):
            return False
        if offset is None or offset is not turns[-1][2]:
            return False
        times = [seconds * 1_000_000_000 + rest - offset for seconds, rest in TIMESPEC.iter_unpack(stamps)]
        quiet = map(_quiet_of, turns)
        sound = self.last_at <= times[0] and times[-1] <= now() and max(map(operator.sub, quiet, times)) <= LATE_NS
        if not sound or times != sorted(times):
            return False
        self.last_at = self.earliest_at = times[-1]
        self.stamped = True
        self._turn_at = turns[-1][0]
        sink.take_chunks(data, times)
        return True
