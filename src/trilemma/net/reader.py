"""Reads a socket, and works out when each read arrived and how far off that time can be.

`read` runs once for every token, so it does little. A kernel timestamp stays valid however late it is used, so in the
middle of a stream, reads are buffered and delivered in batches. That costs a fraction of parsing each one between two
system calls.

A read has the timestamp of the last kernel buffer that it touched. Segments that merged into one buffer have lost all
but the last timestamp, but the others still have theirs, so a late reader splits its backlog by reading one event at a
time. On loopback and between containers, a segment has a buffer to itself until it has been acknowledged. From a
network card, most segments share one.
"""

import itertools
import operator
import re
import socket
from collections.abc import Callable, Iterator
from time import perf_counter_ns as now
from typing import Any, Protocol

from trilemma.net.poller import (
    ANCILLARY_BYTES,
    LATE_NS,
    SO_TIMESTAMPNS,
    TIMESPEC,
    AncillaryData,
    Poller,
    PollRound,
    has_unread_bytes,
    is_established,
    segments_received,
    wall_time_ns,
)
from trilemma.net.url import NetError

READ_BYTES = 65536
_HALF_WINDOW_BYTES = 32768  # with this much unread, TCP may have made the server wait
_MAX_BUFFERED_READS = 128
_BACKLOG_GAPS = 1.8  # a little under two, since a server's pace is not exact
_CRS_PER_CHUNK = 2  # an HTTP chunk has a carriage return after its size, and one after its data
_MID_STREAM = b"\n\n\r\n"  # ends an event and its chunk, and never a body
_LAST_CHUNK = b"0\r\n\r\n"
_LINE_ENDS = (b"\n\n", b"\n\r\n")
_get_quiet_at = operator.itemgetter(1)  # of a PollRound


class ReadSink(Protocol):
    """The connection that a reader delivers to."""

    closed: bool

    def receive(self, data: bytes, at: int) -> None:
        """Receives one read. Empty data is the end of the stream."""

    def receive_chunks(self, data: bytearray, times: list[int]) -> None:
        """Receives whole HTTP chunks, each of which arrived alone and has an exact time."""

    def write(self) -> None:
        """Handles the socket becoming writable."""

    def fail(self, cause: Exception) -> None:
        """Handles a read that failed."""


class Decryptor(Protocol):
    """The TLS session between a socket and its sink. `ended` means that the peer has closed the session."""

    ended: bool

    def decrypt(self, data: bytes) -> bytes:
        """Returns the plain text of the records that are complete so far."""


class TimestampedReader:
    """Reads one socket for the poller, and delivers each read to a sink with its arrival time."""

    __slots__ = (
        *("_buffer_limit", "_buffered_bytes", "_buffered_rounds", "_buffered_sizes", "_buffered_stamps"),
        *("_deferred_final_read", "_last_round_at", "_merged_before", "_merged_segments", "_poller", "_reads"),
        *("_reads_at_last_count", "_receive", "_sink", "_socket", "_tail", "decryptor", "earliest_at"),
        *("held_up_before_output_ns", "held_up_ns", "last_at", "has_kernel_timestamp", "urgent"),
    )

    def __init__(self, sock: socket.socket, poller: Poller, sink: ReadSink) -> None:
        self._socket = sock
        self._poller = poller
        self._sink = sink
        self._receive: Any
        if poller.has_timestamps:
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            self._receive = sock.recvmsg
        else:
            self._receive = lambda size, _: (sock.recv(size), (), 0, None)
        self.decryptor: Decryptor | None = None  # once it is set, the sink gets plain text
        self.urgent = True  # until the reply's first output

        # The read that was delivered last.
        self.last_at = poller.quiet_at
        self.has_kernel_timestamp = False  # whether `last_at` is the kernel's time
        self.earliest_at = poller.quiet_at  # a time before it arrived
        self._tail = b""
        self._last_round_at = 0

        # Buffered reads, kept flat: thousands of small live objects would push each other out of the CPU's cache.
        self._buffer_limit = 0  # 0 while each read is delivered at once
        self._buffered_bytes = bytearray()
        self._buffered_stamps = bytearray()
        self._buffered_sizes: list[int] = []
        self._buffered_rounds: list[PollRound] = []
        self._deferred_final_read: tuple[bytes, bytes, PollRound, int] | None = None  # as `_deliver` takes it

        # Counts that reveal segments which the kernel merged.
        self._reads = 0
        self._reads_at_last_count = 0
        self._merged_segments = 0
        self._merged_before = 0

        # The longest that the server can have waited for room in the receive buffer, in this reply.
        self.held_up_ns = 0
        self.held_up_before_output_ns = 0

    # What the connection and its listener use

    def expect_reply(self) -> None:
        """Prepares for a new reply, whose reads are delivered at once."""
        self.urgent = True
        self._buffer_limit = 0
        self.held_up_ns = 0
        self.held_up_before_output_ns = 0
        if self.has_kernel_timestamp:
            self._count_segments()

    def start_buffering(self, *, chunked: bool) -> None:
        """Lets further reads wait, once output has begun. Only timestamped reads of a chunked body are buffered."""
        self.urgent = False
        if self.has_kernel_timestamp:
            self._count_segments()
            self._buffer_limit = _MAX_BUFFERED_READS if chunked else 0

    def catch_up(self, *, unless_read_after: int | None = None) -> None:
        """Delivers the buffered reads."""
        rounds = self._buffered_rounds
        if rounds and unless_read_after is not None and rounds[-1][0] > unless_read_after:
            return
        if rounds:
            self._deliver_buffered()
        final_read = self._deferred_final_read
        if final_read is not None:
            self._deferred_final_read = None
            self._deliver(self._sink, *final_read)

    def close(self) -> None:
        """Breaks the reference cycle with the sink, since a worker's garbage collector hardly ever runs."""
        del self._sink
        self._buffered_rounds = []
        self._deferred_final_read = None

    @property
    def ends_with_a_line(self) -> bool:
        """Whether the last read ends with a whole line of the body, and not with the start of a chunk."""
        return self._tail.endswith(_LINE_ENDS)

    def may_be_merged(self) -> bool:
        """Returns whether the last read may hold several segments, which then all have the last one's timestamp."""
        self._count_segments()
        return self.last_at <= self._merged_before

    def may_hold_the_close(self) -> bool:
        """Returns whether the last read's timestamp may be that of the server's close, which merges like a segment."""
        return is_established(self._socket) is not True

    # Reading

    def write(self) -> None:
        """Passes the poller's call on to the sink."""
        self._sink.write()

    def read(self) -> None:
        """Reads what has arrived: in one system call, or piece by piece if this reader is late."""
        poller = self._poller
        late_after = poller.late_after if self.urgent else poller.behind_after
        if now() > late_after and self._may_have_backlog():
            self._read_backlog()
            return
        try:
            data, ancillary, _, _ = self._receive(READ_BYTES, ANCILLARY_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        self._reads += 1
        if len(data) >= _HALF_WINDOW_BYTES:
            self._note_large_read(len(data))
        self._buffer_or_deliver(data, ancillary)

    def _may_have_backlog(self) -> bool:
        """Returns whether a second event is due by now, at the pace of the buffered reads.

        Looking for a backlog doubles a read's cost. Done for every stream, it would keep a busy reader behind.
        """
        gaps = len(self._buffered_rounds) - 1
        offset = self._poller.current_round[2]
        if gaps < 1 or offset is None:
            return True
        first_seconds, first_nanoseconds = TIMESPEC.unpack_from(self._buffered_stamps)
        last_seconds, last_nanoseconds = TIMESPEC.unpack_from(self._buffered_stamps, gaps * TIMESPEC.size)
        first_wall_ns: int = first_seconds * 1_000_000_000 + first_nanoseconds
        last_wall_ns: int = last_seconds * 1_000_000_000 + last_nanoseconds
        return now() + offset - last_wall_ns > _BACKLOG_GAPS * (last_wall_ns - first_wall_ns) / gaps

    def _read_backlog(self) -> None:
        sink = self._sink
        find_ends = _find_event_ends if self.decryptor is None else _find_tls_record_ends
        try:
            reads = split_backlog(self._socket, find_ends)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        self._reads += len(reads)
        size = sum(len(data) for data, _ in reads)
        if size >= _HALF_WINDOW_BYTES:
            self._note_large_read(size)
        for data, ancillary in reads:
            if not sink.closed:
                self._buffer_or_deliver(data, ancillary)

    def _note_large_read(self, size: int) -> None:
        """Notes how long a full receive buffer may have made the server wait."""
        if size >= READ_BYTES:
            self._reads -= 1  # it may end inside a segment, which the next read then counts
        lateness_ns = now() - self._poller.quiet_at
        if lateness_ns > LATE_NS:
            self.held_up_ns += lateness_ns
            if self.urgent:
                self.held_up_before_output_ns = self.held_up_ns

    def _buffer_or_deliver(self, data: bytes, ancillary: AncillaryData) -> None:
        """Buffers a read from the middle of a stream. Any other is delivered, after those that were buffered."""
        decryptor = self.decryptor
        if decryptor is not None and data:
            try:
                data = decryptor.decrypt(data)
            except NetError as error:
                self._fail(error)
                return
            if decryptor.ended:
                self._buffer_limit = 0
            elif not data:  # only a part of a record has come
                return
        if self._buffer_limit and ancillary and data[-4:] == _MID_STREAM:
            self._buffered_bytes += data
            self._buffered_stamps += ancillary[0][2]
            self._buffered_sizes.append(len(data))
            self._buffered_rounds.append(self._poller.current_round)
            if len(self._buffered_rounds) >= self._buffer_limit:
                self.catch_up()
            return
        sink = self._sink
        read_at = now()
        if not data:
            self._reads -= 1  # a close is not counted as a segment
        if self._poller.is_behind and self._buffer_limit and ancillary and data.endswith(_LAST_CHUNK):
            # Parsing a reply takes as long as dozens of reads, and those cannot wait.
            self._deferred_final_read = (data, ancillary[0][2], self._poller.current_round, read_at)
            self._buffer_limit = 0
            self._poller.deferred.append((read_at, self._finish_deferred_reply))
            return
        self.catch_up()
        if not sink.closed:
            stamp = ancillary[0][2] if ancillary else None
            self._deliver(sink, data, stamp, self._poller.current_round, read_at)
        if decryptor is not None and decryptor.ended and not sink.closed:
            sink.fail(EOFError())

    def _finish_deferred_reply(self) -> None:
        if self._deferred_final_read is not None:  # or else something has made the reader catch up since
            self.catch_up()

    def _fail(self, error: Exception) -> None:
        sink = self._sink
        self.catch_up()
        self.earliest_at = self._earliest_close_at(self._poller.quiet_at)
        sink.fail(error)

    def _count_segments(self) -> None:
        """Compares segments with reads. If segments have gained since the last count, any read so far may be merged."""
        if self._reads_at_last_count == self._reads:
            return
        self._reads_at_last_count = self._reads
        segments = segments_received(self._socket)
        if segments is None:
            self._merged_before = now()
        elif segments - self._reads > self._merged_segments:
            self._merged_before = now()
            # Segments that are still unread would hide as many later merges.
            if not has_unread_bytes(self._socket):
                self._merged_segments = segments - self._reads

    # Delivering

    def _deliver_buffered(self) -> None:
        """Delivers reads of one HTTP chunk each in batches, and any others one by one."""
        sink = self._sink
        data = self._buffered_bytes
        stamps = self._buffered_stamps
        sizes = self._buffered_sizes
        rounds = self._buffered_rounds
        self._buffered_bytes = bytearray()
        self._buffered_stamps = bytearray()
        self._buffered_sizes = []
        self._buffered_rounds = []
        if self._deliver_batch(sink, data, stamps, rounds):
            return
        offsets = [0, *itertools.accumulate(sizes)]
        crs_in_each_read = map(data.count, itertools.repeat(b"\r"), offsets, offsets[1:])
        stamp_size = TIMESPEC.size
        stop = 0
        for crs, similar_reads in itertools.groupby(crs_in_each_read):
            start = stop
            stop += len(list(similar_reads))
            if crs == _CRS_PER_CHUNK and not sink.closed:
                batch_stamps = stamps[start * stamp_size : stop * stamp_size]
                if self._deliver_batch(sink, data[offsets[start] : offsets[stop]], batch_stamps, rounds[start:stop]):
                    continue
            for index in range(start, stop):
                if sink.closed:
                    return
                read = bytes(data[offsets[index] : offsets[index + 1]])
                stamp = stamps[index * stamp_size : (index + 1) * stamp_size]
                self._deliver(sink, read, stamp, rounds[index], read_at=rounds[index][0])

    def _deliver(
        self, sink: ReadSink, data: bytes, stamp: bytes | bytearray | None, poll_round: PollRound, read_at: int
    ) -> None:
        """Delivers one read, at the kernel's time if that is plausible, and otherwise at `read_at`."""
        round_at, quiet_at, offset = poll_round
        if not data:
            self.earliest_at = self._earliest_close_at(quiet_at)
        elif self.has_kernel_timestamp:
            self.earliest_at = max(quiet_at, self.last_at)  # bytes arrive in order
        else:
            self.earliest_at = quiet_at
        self._last_round_at = round_at
        self.has_kernel_timestamp = False
        if stamp is not None and offset is not None:
            seconds, nanoseconds = TIMESPEC.unpack_from(stamp)
            arrived_at = seconds * 1_000_000_000 + nanoseconds - offset
            # A timestamp that is too old belongs to bytes that waited for a lost segment before them.
            self.has_kernel_timestamp = max(self.last_at, quiet_at - LATE_NS) <= arrived_at <= now()
        self.last_at = arrived_at if self.has_kernel_timestamp else max(read_at, self.last_at)
        self._tail = data[-4:]
        sink.receive(data, self.last_at)

    def _deliver_batch(self, sink: ReadSink, data: bytearray, stamps: bytearray, rounds: list[PollRound]) -> bool:
        """Delivers reads in one call, and returns True, if each is one HTTP chunk with a plausible timestamp."""
        offset = rounds[0][2]
        if self._tail != _MID_STREAM or data.count(b"\r") != _CRS_PER_CHUNK * len(rounds):
            return False
        if offset is None or offset is not rounds[-1][2]:  # the wall clock was stepped
            return False
        times = [
            seconds * 1_000_000_000 + nanoseconds - offset for seconds, nanoseconds in TIMESPEC.iter_unpack(stamps)
        ]
        if times[0] < self.last_at or times[-1] > now():
            return False
        max_age_ns = max(map(operator.sub, map(_get_quiet_at, rounds), times))
        if max_age_ns > LATE_NS or times != sorted(times):
            return False
        self.last_at = times[-1]
        self.earliest_at = times[-1]
        self.has_kernel_timestamp = True
        self._last_round_at = rounds[-1][0]
        sink.receive_chunks(data, times)
        return True

    def _earliest_close_at(self, quiet_at: int) -> int:
        """Returns a time before the close. That is read a round after the last bytes, but may have come with them."""
        if self._last_round_at < quiet_at:
            return quiet_at
        return self.last_at if self.has_kernel_timestamp else self.earliest_at


# Splitting a backlog

_EVENT_END = re.compile(rb"\n\r?\n(?:\r\n)?")  # a blank line, or the end of a chunk that holds a line
_TLS_HEADER_BYTES = 5
_MAX_EVENTS_IN_ONE_BUFFER = 4  # after this many, the rest is not worth the system calls


def split_backlog(
    sock: socket.socket, find_ends: Callable[[bytes], Iterator[int]]
) -> list[tuple[bytes, AncillaryData]]:
    """Reads what has arrived, in pieces that each end where a kernel buffer does, and so have their own timestamp.

    `find_ends` says where to look for such an end. A wrong guess costs only time.
    """
    backlog, newest_stamp, _, _ = sock.recvmsg(READ_BYTES, ANCILLARY_BYTES, socket.MSG_PEEK)
    reads: list[tuple[bytes, AncillaryData]] = []
    piece = b""
    events_in_piece = 0
    position = 0
    for end in find_ends(backlog):
        if end >= len(backlog) or events_in_piece == _MAX_EVENTS_IN_ONE_BUFFER or not newest_stamp:
            break
        data, stamp, _, _ = sock.recvmsg(end - position, ANCILLARY_BYTES)
        piece += data
        position = end
        events_in_piece += 1
        # The last buffer may still grow, and its timestamp with it, so it is read to its end.
        if not stamp or wall_time_ns(stamp) >= wall_time_ns(newest_stamp):
            break
        next_stamp = sock.recvmsg(1, ANCILLARY_BYTES, socket.MSG_PEEK)[1]
        if next_stamp != stamp:
            reads.append((piece, stamp))
            piece = b""
            events_in_piece = 0
        if next_stamp == newest_stamp:
            break
    data, stamp, _, _ = sock.recvmsg(READ_BYTES, ANCILLARY_BYTES)
    reads.append((piece + data, stamp))
    return reads


def _find_event_ends(data: bytes) -> Iterator[int]:
    return map(re.Match.end, _EVENT_END.finditer(data))


def _find_tls_record_ends(data: bytes) -> Iterator[int]:
    end = 0
    while end + _TLS_HEADER_BYTES <= len(data):
        record_length = int.from_bytes(data[end + 3 : end + _TLS_HEADER_BYTES])
        end += _TLS_HEADER_BYTES + record_length
        yield end
