"""The bounds in a record, against a server that knows when it wrote each event.

Server and client take turns in one thread over real sockets, so a test decides just when the client is late. Times are
compared only with other readings of the same clock, and a busy machine only adds to the lateness.
"""

import contextlib
import itertools
import random
import select
import socket
import ssl
import sys
import time
import zlib
from time import perf_counter_ns as now
from unittest import mock

import pytest
import trustme

from tests.replies import typed
from tests.servers import DONE, HEAD, LAST_CHUNK, chunk, delta, usage
from trilemma.loadgen.http_worker import HttpCall, HttpWorker
from trilemma.loadgen.messages import Assignment, HttpCallConfig, HttpCallOptions, WorkerSetup
from trilemma.loadgen.worker import PreparedCall
from trilemma.net.connection import ConnectionPool, MeasuringConnection
from trilemma.net.poller import LATE_NS, MS, Poller
from trilemma.net.reader import split_backlog
from trilemma.net.url import ServerRoute, Url
from trilemma.protocols.apis import Dialect
from trilemma.records.manifest import Window
from trilemma.records.record import Phase, Record
from trilemma.workload.requests import PlannedRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps segments")

REQUEST = b"POST / HTTP/1.1\r\n\r\n"
TEXT = "word " * 50  # so large that acknowledgements keep up, and TCP never holds a write back
WORD = delta(content=TEXT)
LAST_WORD = delta("length", content=TEXT)
PING = b": ping\n\n"
PAUSE_S = 0.004
RESOLUTION_MS = LATE_NS / MS + 0.01


class Rig:
    """Owns the exchanges as a worker does, and is their server too."""

    sign = None
    timeout_s = 60

    def __init__(self, stack, way, retries):
        self.stack = stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.poller = stack.enter_context(contextlib.closing(Poller(portable=way == "clock")))
        self.context = None
        if way == "tls":
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority = trustme.CA()
            authority.issue_cert("127.0.0.1").configure_cert(self.context)
            authority.cert_pem.write_to_path("ca.pem")
        scheme = "https" if self.context else "http"
        url = Url.parse(f"{scheme}://127.0.0.1:{self.listener.getsockname()[1]}")
        route = ServerRoute.find(url, ca="ca.pem" if self.context else None)
        self.calls = HttpCallConfig(
            route=route, destinations=[], options=HttpCallOptions(retries=retries, max_reply=10**8)
        )
        self.pool = stack.enter_context(contextlib.closing(ConnectionPool(route, self.poller)))
        self.origin = now()
        self.timers = []
        if way != "clock":
            self._wait_for_stamps()

    def note_reply(self, *, stamped, simulated):
        pass

    def call_at(self, at, action):
        self.timers.append((at, action))

    def finished(self, flight, at):
        pass

    def begin(self, api="chat", head=HEAD):
        is_fresh = not self.pool.idle
        record = Record(index=0, phase=Phase.MEASURE, start_s=0, e2e_ms=0)
        self.exchange = HttpCall(self, PreparedCall(record, REQUEST, now() - self.origin), Dialect(api=api, model="m"))
        self.written = []
        self.poller.run_once(0)
        self.exchange.attempt()
        if is_fresh:
            self.accept()
        self.receive()
        self.write(head)
        self.read()

    def accept(self):
        self.server = self.stack.enter_context(self.listener.accept()[0])
        self.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.setblocking(False)
        if self.context:
            secured = self.context.wrap_socket(self.server, server_side=True, do_handshake_on_connect=False)
            self.server = self.stack.enter_context(secured)

    def receive(self):
        while True:
            try:
                return self.server.recv(1000)
            except (BlockingIOError, ssl.SSLWantReadError):
                self.poller.run_once(MS)

    def write(self, data, outputs=0):
        before = now()
        self.server.sendall(data)
        self.last_write = (before, now())
        self.written += [self.last_write] * outputs

    def close(self):
        before = now()
        self.server.close()
        self.last_write = (before, now())

    def read(self):
        self.poller.run_once(0)

    def acknowledge(self, *, at_once):
        """On loopback, segments merge once they have been acknowledged. From a network card they always do."""
        self.exchange._connection._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, at_once)

    def finish(self):
        """Checks every bound, and gives the record."""
        while not self.exchange.has_ended:
            self.poller.run_once(MS)
        record = self.exchange.record
        assert record.error is None
        errors = self.errors_ms()
        assert all(most >= -0.01 for _, most in errors), "no event is timed before it was written"
        assert errors[0][0] <= record.ttft_blur_ms + RESOLUTION_MS
        assert max(least for least, _ in errors) <= record.blur_ms + RESOLUTION_MS
        assert sum(least > RESOLUTION_MS for least, _ in errors) <= record.blurred_events
        assert record.e2e_ms - self.since_start(self.last_write[1]) <= record.blur_ms + RESOLUTION_MS
        return record

    def errors_ms(self):
        """For each output event, the least and the most that its recorded time is too late by."""
        record = self.exchange.record
        times = itertools.accumulate((gap / 1000 for gap in record.gaps_us), initial=record.ttft_ms)
        return [
            (recorded - self.since_start(after), recorded - self.since_start(before))
            for recorded, (before, after) in zip(times, self.written, strict=True)
        ]

    def since_start(self, moment):
        return (moment - self.exchange.started_at) / MS

    def _wait_for_stamps(self):
        """The kernel takes a moment to begin."""
        with socket.create_connection(self.listener.getsockname()) as client, self.listener.accept()[0] as server:
            client.setsockopt(socket.SOL_SOCKET, 35, 1)
            for _ in range(5000):
                server.send(b"x")
                if client.recvmsg(1, 32)[1]:
                    return
                time.sleep(0.001)


@pytest.fixture
def rig_for():
    with contextlib.ExitStack() as stack:
        yield lambda way="kernel", retries=0: Rig(stack, way, retries)


def write_at_random(rig, rng, writes):
    """The client reads after some of the writes, and time passes after some."""
    unread = 0
    for data, outputs in writes:
        rig.acknowledge(at_once=rng.random() < 0.6)
        rig.write(data, outputs)
        unread += 1
        if rng.random() < 0.5:
            time.sleep(PAUSE_S)
        if unread == 6 or rng.random() < 0.3:
            rig.read()
            unread = 0


def random_events(rng):
    """Tokens, alone or several to a write, among events that are not output."""
    events = [(delta(role="assistant", content=""), 0)]
    for _ in range(rng.randint(1, 8)):
        events.append(rng.choice([(WORD, 1), (WORD, 1), (WORD, 1), (WORD * 3, 3), (PING, 0), (WORD + PING, 1)]))
    events += rng.choice([[(LAST_WORD, 1)], [(WORD, 1), (delta("stop"), 0)]])
    return events + rng.choice([[], [(usage(), 0), (DONE, 0)]])


@pytest.mark.parametrize("way", ["kernel", "tls", "clock"])
@pytest.mark.parametrize("framing", ["chunks", "split chunks", "gzip"])
def test_the_bounds_hold_wherever_the_reader_pauses(rig_for, way, framing):
    rig = rig_for(way)
    for seed in range(12):
        rng = random.Random(seed)
        events = random_events(rng)
        if framing == "gzip":
            rig.begin(head=HEAD.replace(b"\r\n\r\n", b"\r\ncontent-encoding: gzip\r\n\r\n"))
            packer = zlib.compressobj(level=0, wbits=31)
            writes = [(chunk(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)), n) for data, n in events]
            writes.append((chunk(packer.flush()), 0))
        elif framing == "split chunks":
            rig.begin()
            writes = []
            for data, outputs in events:
                cut = rng.randint(1, 12)
                writes += [(chunk(data)[:cut], 0), (chunk(data)[cut:], outputs)]
        else:
            rig.begin()
            writes = [(chunk(data), outputs) for data, outputs in events]
        write_at_random(rig, rng, [*writes, (LAST_CHUNK, 0)])
        rig.finish()


@pytest.mark.parametrize("way", ["kernel", "tls", "clock"])
def test_the_bounds_hold_for_a_body_that_ends_by_closing(rig_for, way):
    rig = rig_for(way)
    for seed in range(12):
        rng = random.Random(seed)
        rig.begin(head=b"HTTP/1.1 200 OK\r\n\r\n")
        write_at_random(rig, rng, [event for event in random_events(rng) if event[0] != DONE])
        rig.close()
        time.sleep(PAUSE_S)
        rig.finish()


@pytest.mark.parametrize(("late_by_gaps", "looks"), [(0.5, 0), (3, 1)])
def test_a_late_reader_looks_for_a_backlog_only_once_a_second_event_is_due(rig_for, late_by_gaps, looks):
    rig = rig_for()
    rig.begin()
    for _ in range(4):
        rig.write(chunk(WORD), 1)
        rig.read()
        time.sleep(PAUSE_S)
    (first, _), _, (third, _) = rig.written[1:]
    rig.write(chunk(WORD), 1)
    gap_ns = (third - first) / 2
    with (
        mock.patch("trilemma.net.reader.now", return_value=third + (1 + late_by_gaps) * gap_ns),
        mock.patch("trilemma.net.reader.split_backlog", wraps=split_backlog) as splitting,
    ):
        rig.poller.behind_after = 0
        rig.exchange._connection.reader.read()
    assert splitting.call_count == looks


def vllm_chat():
    return [delta(role="assistant", content="")], WORD, [LAST_WORD, usage(), DONE]


def vllm_responses():
    word = typed("response.output_text.delta", delta=TEXT)
    parts = [typed(f"response.{name}.done") for name in ("output_text", "content_part", "output_item")]
    completed = typed("response.completed", response={"status": "completed"})
    return [typed("response.created", response={})], word, [word, *parts, completed]


def vllm_anthropic():
    word = typed("content_block_delta", index=0, delta={"type": "text_delta", "text": TEXT})
    ending = typed("message_delta", delta={"stop_reason": "max_tokens"})
    closing = [word, typed("content_block_stop", index=0), ending, typed("message_stop")]
    return [typed("message_start", message={})], word, closing


VLLM = {"chat": vllm_chat(), "responses": vllm_responses(), "anthropic": vllm_anthropic()}


def is_ever_exact(play):
    """The kernel acknowledges after 40 ms whatever it was told, so a try that was descheduled may have merged."""
    return any(play().blurred_events == 0 for _ in range(30))


@pytest.mark.parametrize("way", ["kernel", "tls"])
@pytest.mark.parametrize("api", VLLM)
def test_the_events_that_close_a_reply_do_not_blur_its_last_token(rig_for, api, way):
    """vLLM 0.33 writes each of these by itself, a tenth of a millisecond apart."""
    opening, word, closing = VLLM[api]
    rig = rig_for(way)

    def play():
        rig.begin(api)
        rig.write(b"".join(map(chunk, [*opening, word])), 1)
        rig.read()
        time.sleep(PAUSE_S)
        rig.acknowledge(at_once=False)
        rig.write(chunk(closing[0]), 1)
        for data in [*map(chunk, closing[1:]), LAST_CHUNK]:
            rig.write(data)
        return rig.finish()

    assert is_ever_exact(play)


@pytest.mark.parametrize("way", ["kernel", "tls"])
def test_segments_that_have_not_merged_keep_their_times_through_a_pause(rig_for, way):
    rig = rig_for(way)

    def play():
        rig.begin()
        time.sleep(PAUSE_S)
        rig.acknowledge(at_once=False)
        for data in (WORD, WORD, LAST_WORD):
            rig.write(chunk(data), 1)
            while now() < rig.last_write[1] + MS // 10:  # a sleep would hand the core to another process
                pass
        rig.write(LAST_CHUNK)
        return rig.finish()

    assert is_ever_exact(play)
    assert all(least <= 0.01 for least, _ in rig.errors_ms())


def test_several_events_in_one_write_are_exact_however_late_they_are_read(rig_for):
    rig = rig_for()
    rig.begin()
    for data, outputs in ((chunk(WORD) * 3, 3), (chunk(WORD * 2), 2), (chunk(LAST_WORD) + chunk(DONE) + LAST_CHUNK, 1)):
        time.sleep(PAUSE_S)
        rig.write(data, outputs)
        time.sleep(PAUSE_S)
        rig.read()
    assert rig.finish().blurred_events == 0


def test_merged_segments_blur_all_but_the_last_and_by_no_more_than_the_pause(rig_for):
    rig = rig_for()
    rig.begin()
    time.sleep(5 * PAUSE_S)  # a pause in which nothing came counts for nothing
    last_look = now()
    rig.read()
    for data in (WORD, WORD, LAST_WORD):
        rig.acknowledge(at_once=True)
        time.sleep(PAUSE_S)
        rig.write(chunk(data), 1)
    pause_ms = (now() - last_look) / MS
    time.sleep(5 * PAUSE_S)  # nor does the rest of the pause, after the last segment
    sending_ms = rig.exchange._connection.delay_ns / MS
    rig.read()
    rig.write(LAST_CHUNK)
    record = rig.finish()
    assert record.blurred_events == 2
    assert record.blur_ms == record.ttft_blur_ms <= pause_ms + sending_ms


def test_a_server_that_waits_for_room_in_our_buffer_is_not_blamed(rig_for):
    rig = rig_for()
    rig.begin()
    rig.write(chunk(WORD), 1)
    rig.read()
    rig.server.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
    rig.write(chunk(delta(content=TEXT * 40)) * 25, 25)
    rig.write(chunk(LAST_WORD) + LAST_CHUNK, 1)
    time.sleep(0.3)
    record = rig.finish()
    assert rig.errors_ms()[-1][0] >= 300, "the last event came only after the pause"
    assert record.blurred_events == 27


@pytest.mark.parametrize("connection", ["fresh", "reused"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_pause_in_sending_counts_only_if_it_delayed_the_request(rig_for, monkeypatch, connection, moment):
    rig = rig_for()
    if connection == "reused":
        rig.begin()
        rig.write(chunk(LAST_WORD) + LAST_CHUNK, 1)
        rig.finish()
    write_request = MeasuringConnection._write_request
    out_at = []

    def write_with_a_pause(self, request):
        time.sleep(0.02 if moment == "before" else 0)
        write_request(self, request)
        out_at.append(now())
        time.sleep(0.02 if moment == "after" else 0)

    monkeypatch.setattr(MeasuringConnection, "_write_request", write_with_a_pause)
    rig.begin()
    rig.write(chunk(LAST_WORD) + LAST_CHUNK, 1)
    record = rig.finish()
    assert record.blurred_events == 0
    assert record.ttft_blur_ms == record.blur_ms <= rig.since_start(out_at[0])
    if moment == "before":
        assert record.ttft_blur_ms >= 20


def test_a_retry_that_leaves_late_is_within_the_bounds(rig_for):
    rig = rig_for(retries=1)
    rig.begin(head=b"HTTP/1.1 503 X\r\nretry-after-ms: 1\r\ncontent-length: 0\r\n\r\n")
    [(due_at, retry)] = rig.timers
    time.sleep(0.02)
    late_ms = (now() - due_at) / MS
    retry()
    rig.receive()
    rig.write(HEAD + chunk(LAST_WORD) + LAST_CHUNK, 1)
    record = rig.finish()
    assert record.retries == 1
    assert min(record.ttft_blur_ms, record.blur_ms) >= late_ms - 0.01 > 10


def test_a_whole_reply_read_late_by_the_clock_has_bounds_and_no_blurred_events(rig_for):
    rig = rig_for("clock")
    body = b'{"choices":[{"message":{"content":"word"},"finish_reason":"stop"}]}'
    rig.begin(head=b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body))
    rig.write(body)
    time.sleep(0.02)
    rig.read()
    record = rig.exchange.record
    assert record.error is None
    assert record.ttft_ms is None
    assert record.blurred_events == 0
    assert record.ttft_blur_ms == record.blur_ms >= record.e2e_ms - rig.since_start(rig.last_write[1])


def test_a_token_that_merged_with_a_later_ping_is_blurred(rig_for):
    rig = rig_for()
    rig.begin()
    for data, outputs in ((WORD, 1), (PING, 0)):
        rig.acknowledge(at_once=True)
        rig.write(chunk(data), outputs)
        time.sleep(PAUSE_S)
    rig.read()
    rig.write(chunk(delta("stop")) + LAST_CHUNK)
    assert rig.finish().blurred_events == 1


def test_after_a_pause_every_socket_is_read_before_any_reply_is_parsed(rig_for):
    rig = rig_for()
    streams = []
    for _ in range(40):
        rig.begin()
        rig.write(chunk(WORD), 1)
        rig.read()
        streams.append((rig.exchange, rig.server, rig.written))
    sockets = [exchange._connection._socket for exchange, _, _ in streams]
    unread_at_each_end = []
    rig.finished = lambda *_: unread_at_each_end.append(len(select.select(sockets, [], [], 0)[0]))
    for rig.exchange, rig.server, rig.written in streams:
        rig.write(chunk(WORD), 1)
        rig.write(chunk(LAST_WORD) + LAST_CHUNK, 1)
    time.sleep(PAUSE_S)
    for rig.exchange, rig.server, rig.written in streams:
        rig.last_write = rig.written[-1]
        rig.finish()
    assert unread_at_each_end == [0] * 40
    assert len(rig.pool.idle) == 40


def test_requests_that_a_pause_made_late_take_the_connections_of_replies_that_ended_in_it(rig_for, monkeypatch):
    monkeypatch.setattr("trilemma.loadgen.http_worker.gc", mock.Mock())  # this process needs its collector
    rig = rig_for()
    route = rig.calls.route
    channel, _ = map(rig.stack.enter_context, socket.socketpair())
    worker = HttpWorker(channel, portable=False)
    rig.stack.callback(worker._poller.close)
    calls = HttpCallConfig(route=route, destinations=[(route.url, Dialect(api="chat", model="m"))])
    worker._handle_message(
        WorkerSetup(calls=calls, window=Window(requests=200), timeout_s=60, segments=[None], prompt_seed=1, salt="")
    )
    worker.origin = now()

    def send(indexes):
        worker._handle_message(Assignment([PlannedRequest(index, 0.0, 5, 5) for index in indexes]))
        while worker._pacer.next_ready_ns() is not None:
            worker._send_due()

    send(range(100))
    servers = [rig.stack.enter_context(rig.listener.accept()[0]) for _ in range(100)]
    for data in (HEAD + chunk(WORD), chunk(LAST_WORD) + LAST_CHUNK):
        for server in servers:
            server.sendall(data)
        time.sleep(PAUSE_S)
        worker._poller.run_once(0)
    send(range(100, 200))
    assert select.select([rig.listener], [], [], 0)[0] == [], "no connection was opened"
    assert worker._records.count(b'"error":null') == 100
    for call in list(worker._in_flight):
        call.cancel(now())
