"""A worker process whose calls are HTTP requests."""

import contextlib
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable
from time import perf_counter_ns as now

from trilemma.load.call import Call
from trilemma.load.exchange import Exchange
from trilemma.load.messages import Keys, Setup
from trilemma.load.signing import signer
from trilemma.load.worker import MANY_STREAMS, Worker
from trilemma.net.connection import ConnectionPool
from trilemma.net.poller import MS
from trilemma.net.websocket import WebSocketConnection
from trilemma.protocols.request import ModelRequest
from trilemma.records.record import trace_ids
from trilemma.workload.requests import PlannedRequest

_NAP_NS = MS // 2


class HttpWorker(Worker):
    sign: Callable[[bytes], bytes] | None = None

    def note_reply(self, *, stamped: bool, simulated: bool) -> None:
        self._report.stamped_replies += stamped
        self._report.unstamped_replies += not stamped
        self._report.simulated |= simulated

    def _set_up(self, setup: Setup) -> None:
        super()._set_up(setup)
        assert setup.calls is not None
        self.calls, self.timeout_s = setup.calls, setup.timeout_s
        route = self.calls.route
        over_sockets = self.calls.destinations[0][1].api == "websocket"
        self.pool = ConnectionPool(route, self._poller, WebSocketConnection if over_sockets else None)
        self._heads = [route.head("POST", url, self.calls.headers) for url, _ in self.calls.destinations]
        self._dialects = dict(zip(setup.segments, (dialect for _, dialect in self.calls.destinations), strict=True))
        # The load makes no cycles. The collector stays only as a safety net, with nothing old to scan.
        gc.freeze()
        gc.set_threshold(200_000)

    def _take_keys(self, keys: Keys) -> None:
        self.sign = signer(keys, self.calls.route.url)
        self.calls.secrets.extend(secret for secret in keys.secrets() if secret not in self.calls.secrets)

    def _payload(self, request: PlannedRequest, ask: ModelRequest) -> bytes:
        body = self.calls.destinations[request.segment][1].body(ask)
        return b"%bcontent-length: %d\r\n\r\n%b" % (self._heads[request.segment], len(body), body)

    def _flight(self, call: Call) -> Exchange:
        if self.calls.traced:
            trace, span = trace_ids(self._setup.salt, call.record, cold=self._setup.cold)
            header = f"\r\ntraceparent: 00-{trace}-{span}-01\r\n\r\n".encode()
            call = call._replace(payload=call.payload.replace(b"\r\n\r\n", header, 1))
        return Exchange(self, call, self._dialects[call.record.segment])

    def _prepare_to_send(self) -> None:
        """A reply whose parsing was put off frees a connection, and a new one would add to the request's latency."""
        if self._poller.put_off and not self.pool.idle:
            self._poller.do_oldest_put_off_work()

    def _nap(self, wait_ns: int) -> int:
        """With many streams, waking for each token costs more than reading it."""
        if len(self._open) < MANY_STREAMS or self.pool.sending or not self._report.stamped_replies:
            return wait_ns
        if self._poller.put_off:
            return 0
        began = now()
        if (nap_ns := min(wait_ns, self._poller.now + _NAP_NS - began)) <= 0:
            return wait_ns
        time.sleep(nap_ns / 1e9)
        return max(0, wait_ns - (now() - began))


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
    HttpWorker(sock, portable=timestamps == "clock").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
