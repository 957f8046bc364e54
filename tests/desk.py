"""The gateway's real dispatcher on a virtual clock, with backends that queue what they have no slot for."""

import heapq
import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.messages import (
    AdmissionDenied,
    AdmissionRequest,
    AttemptFailed,
    OutputStarted,
    Problem,
    RequestFinished,
    SlotGrant,
)
from trilemma.gateway.startup import load_gateway
from trilemma.policy.admission import TICK_S
from trilemma.records.record import Failure, Record

MIDNIGHT = 1_798_761_600.0  # the first of a month
URLS = [f"http://127.0.0.1:{port}" for port in range(1, 10)]  # never contacted


def setup_of(*parts):
    """Returns the settings of a gateway whose file has these parts."""
    Path("virtual.toml").write_text("".join(parts))
    return load_gateway(Path("virtual.toml"), {}).setup


@dataclass(eq=False)
class DeskRequest:
    """One request, and what became of it. Times are in seconds."""

    name: str
    tenant: str
    hold_s: float
    at: float
    sent: float | None = None
    ttft: float | None = None
    ended: float | None = None
    grant: SlotGrant | None = None
    problem: Problem | None = None


class Desk:
    """Plays the worker, the clients and the backends.

    A request holds one of a backend's `true_slots` for its `hold_s`, and has output after `first_s` of that.
    """

    def __init__(self, *parts, true_slots=8, ledger=Ledger):
        self.now = 0.0
        self.true_slots = true_slots
        self.first_s = 0.05
        self.fault_of = lambda request: None
        self.requests = {}
        self.ledger = ledger(lambda: MIDNIGHT + self.now)
        self.dispatcher = Dispatcher(setup_of(*parts), self.ledger, self, lambda _: None, lambda: self.now)
        self._events = []
        self._serials = itertools.count()
        self._running = defaultdict(int)  # by backend
        self._waiting = defaultdict(deque)
        self.at(TICK_S, self._tick, 1)

    def at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._serials), action, arguments))

    def run(self, until):
        while self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until

    def load(self, tenant, rate, start, end, hold_s=lambda draw: 1.0, seed=0):
        """Schedules Poisson arrivals."""
        draw = random.Random(f"{tenant}{seed}{start}")
        moment = start + draw.expovariate(rate)
        while moment < end:
            self.at(moment, self.ask, tenant, hold_s(draw))
            moment += draw.expovariate(rate)

    def ask(self, tenant="", hold_s=1.0, model="m", tokens=10):
        """Sends one streamed request now, and returns it."""
        request = DeskRequest(f"{len(self.requests) + 1:x}", tenant, hold_s, self.now)
        self.requests[request.name] = request
        self.dispatcher.receive(
            self, AdmissionRequest(request.name, tenant, "chat", model, self.now, tokens, tokens, streams=True)
        )
        return request

    def of(self, tenant=None, since=0.0):
        """Returns the requests of one tenant or of all, in the order of arrival."""
        requests = self.requests.values()
        return [request for request in requests if tenant in (None, request.tenant) and request.at >= since]

    def tell(self, order):
        self.at(self.now, self._handle_order, order)

    def finished(self, report, ticket):
        pass

    def finish(self, request, error=None):
        """Reports a request's end to the dispatcher, once."""
        if request.ended is not None:
            return
        request.ended = self.now
        record = Record(index=0, start_s=0.0, e2e_ms=(self.now - request.at) * 1000, error=error)
        if request.ttft is not None:
            record.input_tokens = 5
            record.output_tokens = 5
            record.ttft_ms = request.ttft * 1000
            record.held_ms = (request.sent - request.at) * 1000
        self.dispatcher.receive(self, RequestFinished(request.name, record, request.at))

    def _tick(self, number):
        self.dispatcher.tick()
        self.at((number + 1) * TICK_S, self._tick, number + 1)

    def _handle_order(self, order):
        request = self.requests[order.ticket]
        if isinstance(order, AdmissionDenied):
            request.problem = order.problem
            self.finish(request, Failure.SHED)
        elif isinstance(order, SlotGrant) and request.ended is None:
            request.grant = order
            request.sent = self.now
            if fault := self.fault_of(request):
                self.at(self.now + 0.01, self._report, request, AttemptFailed(request.name, fault))
            else:
                self._waiting[order.backend].append(request)
                self._start(order.backend)

    def _report(self, request, report):
        if request.ended is None:
            self.dispatcher.receive(self, report)

    def _start(self, backend):
        while self._waiting[backend] and self._running[backend] < self.true_slots:
            request = self._waiting[backend].popleft()
            self._running[backend] += 1
            self.at(self.now + min(self.first_s, request.hold_s), self._begin, request)
            self.at(self.now + request.hold_s, self._end, request, backend)

    def _begin(self, request):
        request.ttft = self.now - request.at
        if request.grant.watched:
            self._report(request, OutputStarted(request.name))

    def _end(self, request, backend):
        self._running[backend] -= 1
        self._start(backend)
        self.finish(request)
