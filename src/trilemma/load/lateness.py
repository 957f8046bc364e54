"""Bounds on how much of a request's times is the generator's own delay. Times are `perf_counter_ns` readings.

A recorded time is never too early. To within `LATE_NS`, the first output came at most `ttft_blur_ms` before its
recorded time, the end of the reply at most `blur_ms` before, and no more than `blurred_events` gaps are too long, each
by at most `blur_ms`. As many may be too short.
"""

from trilemma.load.call import as_ms
from trilemma.net.connection import ParsedResponse
from trilemma.net.poller import LATE_NS
from trilemma.net.reader import TimestampedReader
from trilemma.protocols.reply import Reply
from trilemma.records.record import Record


class Lateness:
    __slots__ = ("_any_read_ns", "_blurred_events", "_delay_ns", "_first_read_ns", "_first_wait_ns", "_wait_ns")

    def __init__(self) -> None:
        self._delay_ns = 0  # before the request was out, so it is in every latency and in no gap
        self._first_read_ns = self._any_read_ns = self._blurred_events = 0
        self._first_wait_ns = self._wait_ns = 0  # the server's, for room in our buffer

    def note_delay(self, delay_ns: int) -> None:
        if delay_ns > LATE_NS:
            self._delay_ns += delay_ns

    def note_held_up(self, reader: TimestampedReader) -> None:
        self._first_wait_ns += reader.held_up_before_output_ns
        self._wait_ns += reader.held_up_ns

    def note_late_end(self, late_ns: int) -> None:
        if late_ns > LATE_NS:
            self._any_read_ns = max(self._any_read_ns, late_ns)

    def feed_late_read(
        self, reader: TimestampedReader, response: ParsedResponse, reply: Reply, *, compressed: bool
    ) -> None:
        """Feeds the reply with a read that we came to late, and notes what in it may be timed too late."""
        outputs_before = len(reply.output_times)
        ends_with_output = _feed(reply, response.parts, reader.last_at)
        blurred = len(reply.output_times) - outputs_before
        is_ending = response.ended or reply.end_marked or reply.finish_reason is not None
        if reader.stamped and not (is_ending and reader.may_hold_the_close()):
            # The stamp is exact for whatever came last.
            if ends_with_output and reader.ends_with_a_line and not (response.ended or compressed):
                blurred -= 1
            if not blurred or not reader.may_be_merged():
                return
        elif not (blurred or is_ending):
            return
        late_ns = reader.last_at - reader.earliest_at
        if not outputs_before:
            self._first_read_ns = max(self._first_read_ns, late_ns)
        self._blurred_events += blurred
        self._any_read_ns = max(self._any_read_ns, late_ns)

    def write_to(self, record: Record) -> None:
        """The record's times are set already."""
        first_ns = self._first_read_ns + self._first_wait_ns
        any_ns = self._any_read_ns + self._wait_ns
        blurred = len(record.gaps_us) + 1 if self._wait_ns else self._blurred_events
        if record.ttft_ms is None:  # the reply came whole, so its end is its first output
            first_ns = any_ns
            blurred = 0
        record.blurred_events = blurred
        record.blur_ms = min(as_ms(self._delay_ns + any_ns), record.e2e_ms)
        record.ttft_blur_ms = min(as_ms(self._delay_ns + first_ns), record.ttft_ms or record.e2e_ms)


def _feed(reply: Reply, parts: list[bytes], at: int) -> bool:
    """Gives whether the last line of the parts ended an output event."""
    if not parts:
        return False
    *earlier, last = parts
    # Merged segments are mostly plain text, which has a quick way through.
    if earlier:
        reply.feed_each(earlier, [at] * len(earlier))
    if last_line := last.rstrip(b"\r\n").rfind(b"\n") + 1:
        reply.feed(last[:last_line], at)
    outputs = len(reply.output_times)
    reply.feed(last[last_line:], at)
    return len(reply.output_times) > outputs
