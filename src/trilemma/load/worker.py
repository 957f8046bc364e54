"""A worker process: one thread that sends what it is dealt and reports what happened.

It imports nothing heavy and touches no file, so that nothing but the load can delay a read.
"""

import contextlib
import gc
import heapq
import signal
import socket
import sys
import time
from time import perf_counter_ns as now

import msgspec

from trilemma.load.channel import Channel
from trilemma.load.exchange import Exchange
from trilemma.load.messages import Deal, Order, Report, Setup, Start, Stop
from trilemma.load.pacer import Pacer
from trilemma.net.connection import Pool
from trilemma.net.poller import MS, Poller
from trilemma.records.record import Failure, Record
from trilemma.workload.prompts import Prompts
from trilemma.workload.traffic import Request

HEARTBEAT_NS = 50 * MS
_MANY_STREAMS, _NAP_NS = 64, MS // 2
_CHECK_NS = 25 * MS
_REPORT_BYTES = 2**17
_RECONNECT_PAUSE_NS = 50 * MS  # keeps a closed loop from spinning on a server that is down
_encode_into = msgspec.json.Encoder().encode_into


class Worker:
    def __init__(self, sock: socket.socket, *, portable: bool) -> None:
        self._poller = Poller(portable=portable)
        self._channel = Channel(sock, self._poller, Order, self._obey)
        self._open: dict[Exchange, None] = {}
        self._retries: list[tuple[int, int, Exchange]] = []
        self._records = bytearray()
        self._report = Report()
        self._report_at = self._check_at = 0
        self._stop_at: int | None = None
        self.origin = 0

    def run(self) -> None:
        poller, channel = self._poller, self._channel
        while not (self.origin or self._stop_at or channel.closed):
            poller.turn(HEARTBEAT_NS)
        while not channel.closed and (self._stop_at is None or (self._open and poller.now < self._stop_at)):
            poller.turn(self._nap(self._send_due()))
            if poller.now >= self._check_at:
                self._check_deadlines()
            if poller.now >= self._report_at:
                self._send_report()
        for exchange in list(self._open):
            exchange.cancel(now())
        self._report.last = True
        self._send_report()
        while not channel.flushed:
            poller.turn(HEARTBEAT_NS)

    def note_reply(self, *, stamped: bool, simulated: bool) -> None:
        self._report.stamped_replies += stamped
        self._report.unstamped_replies += not stamped
        self._report.simulated |= simulated

    def retry_at(self, exchange: Exchange, at: int) -> None:
        heapq.heappush(self._retries, (at, exchange.record.index, exchange))

    def finished(self, exchange: Exchange, at: int) -> None:
        record, pacer = exchange.record, self._pacer
        del self._open[exchange]
        pause = _RECONNECT_PAUSE_NS if record.status is None and record.e2e_ms * MS < _RECONNECT_PAUSE_NS else 0
        pacer.free(record.phase, at + pause - self.origin)
        self._keep(record)
        if pacer.starved or len(self._records) > _REPORT_BYTES:
            self._report_at = 0

    def _keep(self, record: Record) -> None:
        record.worker = self._number
        _encode_into(record, self._records, -1)
        self._records += b"\n"

    def _send_due(self) -> int:
        """Gives how long to wait. Sending yields to reading after a millisecond."""
        pacer, origin, retries = self._pacer, self.origin, self._retries
        began = moment = now()
        while retries and retries[0][0] <= moment:
            if not (exchange := heapq.heappop(retries)[2]).over:
                exchange.attempt()
        while (next_at := pacer.next_at()) is not None:
            if (wait := next_at + origin - moment) > 0:
                return min(wait, MS)
            if moment - began > MS:
                return 0
            if (departure := pacer.take(moment - origin)) is None:
                break
            exchange = Exchange(self, departure)
            self._open[exchange] = None
            exchange.attempt()
            moment = now()
        return MS

    def _nap(self, wait_ns: int) -> int:
        """Gives what is left of the wait. With many streams, waking for each token costs more than reading it."""
        if len(self._open) < _MANY_STREAMS or self.pool.sending or not self._report.stamped_replies:
            return wait_ns
        began = now()
        if (nap_ns := min(wait_ns, self._poller.now + _NAP_NS - began)) <= 0:
            return wait_ns
        time.sleep(nap_ns / 1e9)
        return max(0, wait_ns - (now() - began))

    def _check_deadlines(self) -> None:
        """Late reads are done by now, so a reply that came in time is not called a timeout."""
        moment, timeout_s = self._poller.now, self.calls.timeout_s
        self._check_at = moment + (_CHECK_NS if len(self._open) < _MANY_STREAMS else 10 * _CHECK_NS)
        for exchange in list(self._open):
            exchange.check_deadlines(moment)
        for request, phase in self._pacer.take_held_since(moment - self.origin - int(timeout_s * 1e9)):
            record = Record(index=request.index, phase=phase, start_s=request.due_s or 0.0, e2e_ms=timeout_s * 1000)
            record.held_ms, record.error = record.e2e_ms, Failure.TIMEOUT
            record.error_message = f"held back by --max-in-flight for all of {timeout_s:g} s (--timeout)"
            self._keep(record)

    def _send_report(self) -> None:
        report, pacer, oldest = self._report, self._pacer, next(iter(self._open), None)
        report.now_s, report.cpu_s = (now() - self.origin) / 1e9 if self.origin else 0.0, time.process_time()
        report.records = bytes(self._records)
        report.in_flight, report.slots_used = pacer.in_flight, pacer.slots_used
        report.measured_started, report.measured_open = pacer.measured_started, pacer.measured_open
        report.oldest_start_s = (oldest.started_at - self.origin) / 1e9 if oldest else None
        report.clock_steps = self._poller.wall.steps
        self._records.clear()
        self._channel.send(report)
        self._report_at = self._poller.now + HEARTBEAT_NS * (1 if len(self._open) < _MANY_STREAMS else 3)

    def _obey(self, order: Order) -> None:
        match order:
            case Setup():
                self._set_up(order)
            case Deal():
                self._pacer.take_deal(order, self._payload)
                self._report.deals += 1
            case Start():
                self.origin = order.origin_ns
            case Stop():
                self._pacer.clear()
                self._stop_at = now() + int(order.grace_s * 1e9)
        if not self.origin:
            self._send_report()

    def _set_up(self, setup: Setup) -> None:
        self._number, self.calls = setup.worker, setup.calls
        route = self.calls.route
        self.pool = Pool(route, self._poller)
        self._pacer = Pacer(setup.window)
        self._prompts = Prompts(setup.prompt_seed, setup.salt)
        self._head = route.head("POST", route.url, self.calls.headers)
        # The load makes no cycles. The collector stays only as a safety net, with nothing old to scan.
        gc.freeze()
        gc.set_threshold(200_000)

    def _payload(self, request: Request) -> bytes:
        prompt = self._prompts.text(request.index, request.input_tokens)
        body = self.calls.template.body(prompt, request.output_tokens)
        return b"%bcontent-length: %d\r\n\r\n%b" % (self._head, len(body), body)


def raise_file_limit() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, 2**20, 10_240):  # macOS reports no hard limit, and refuses to go that high
            with contextlib.suppress(ValueError, OSError):
                if wanted > soft:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                    return


def main(channel: str, timestamps: str) -> None:
    # A signal to the whole group must not lose records: the conductor says when to stop, or its channel closes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise_file_limit()
    if sys.platform == "win32":
        sock = socket.fromshare(sys.stdin.buffer.read())
    else:
        sock = socket.socket(fileno=int(channel))
    Worker(sock, portable=timestamps == "clock").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
