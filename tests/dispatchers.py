"""Runs the gateway's real dispatcher on a virtual clock, with backends that queue what they have no slot for."""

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


def load_setup(*parts):
    """Returns the settings of a gateway whose file has these parts."""
    Path("virtual.toml").write_text("".join(parts))
    return load_gateway(Path("virtual.toml"), {}).setup


@dataclass(eq=False)
class VirtualRequest:
    """One request, and what became of it."""

    name: str
    tenant: str
    hold_s: float
    arrived_s: float
    sent_s: float | None = None
    ttft_s: float | None = None
    ended_s: float | None = None
    grant: SlotGrant | None = None
    problem: Problem | None = None


class VirtualDispatcher:
    """Plays the worker, the clients and the backends.

    A request holds one of a backend's `true_slots` for its `hold_s`, and has output after `first_output_s` of that.
    `choose_failure` takes a request that got a slot, and returns the failure of its attempt or None.
    """

    def __init__(self, *parts, true_slots=8, ledger=Ledger):
        self.now = 0.0
        self.true_slots = true_slots
        self.first_output_s = 0.05
        self.choose_failure = lambda request: None
        self.requests = {}
        self.ledger = ledger(lambda: MIDNIGHT + self.now)
        self.dispatcher = Dispatcher(load_setup(*parts), self.ledger, self, lambda _: None, lambda: self.now)
        self._events = []
        self._serials = itertools.count()
        self._running = defaultdict(int)  # by backend
        self._waiting = defaultdict(deque)
        self.schedule(TICK_S, self._tick, 1)

    def schedule(self, at_s, action, *arguments):
        """Calls `action` at that time."""
        heapq.heappush(self._events, (at_s, next(self._serials), action, arguments))

    def run_until(self, until_s):
        """Moves the clock to that time, with all that is scheduled on the way."""
        while self._events[0][0] <= until_s:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until_s

    def schedule_load(self, tenant, rate, start, end, hold_s=lambda rng: 1.0, seed=0):
        """Schedules Poisson arrivals. `hold_s` takes a random generator, and returns a request's time in a slot."""
        rng = random.Random(f"{tenant}{seed}{start}")
        at_s = start + rng.expovariate(rate)
        while at_s < end:
            self.schedule(at_s, self.send, tenant, hold_s(rng))
            at_s += rng.expovariate(rate)

    def send(self, tenant="", hold_s=1.0, model="m", tokens=10):
        """Sends one streamed request now, and returns it."""
        request = VirtualRequest(f"{len(self.requests) + 1:x}", tenant, hold_s, self.now)
        self.requests[request.name] = request
        self.dispatcher.receive(
            self, AdmissionRequest(request.name, tenant, "chat", model, self.now, tokens, tokens, streams=True)
        )
        return request

    def list_requests(self, tenant=None, since=0.0):
        """Returns the requests of one tenant or of all, in the order of arrival."""
        requests = self.requests.values()
        return [request for request in requests if tenant in (None, request.tenant) and request.arrived_s >= since]

    def tell(self, decision):
        """Takes a decision, as a worker's link does."""
        self.schedule(self.now, self._handle_decision, decision)

    def on_finished(self, message, ticket):
        """Ignores a finished request, in the place of the observer."""

    def finish(self, request, error=None):
        """Reports a request's end to the dispatcher, once."""
        if request.ended_s is not None:
            return
        request.ended_s = self.now
        record = Record(index=0, start_s=0.0, e2e_ms=(self.now - request.arrived_s) * 1000, error=error)
        if request.ttft_s is not None:
            record.input_tokens = 5
            record.output_tokens = 5
            record.ttft_ms = request.ttft_s * 1000
            record.held_ms = (request.sent_s - request.arrived_s) * 1000
        self.dispatcher.receive(self, RequestFinished(request.name, record, request.arrived_s))

    def _tick(self, number):
        self.dispatcher.tick()
        self.schedule((number + 1) * TICK_S, self._tick, number + 1)

    def _handle_decision(self, decision):
        request = self.requests[decision.ticket]
        if isinstance(decision, AdmissionDenied):
            request.problem = decision.problem
            self.finish(request, Failure.SHED)
        elif isinstance(decision, SlotGrant) and request.ended_s is None:
            request.grant = decision
            request.sent_s = self.now
            if failure := self.choose_failure(request):
                self.schedule(self.now + 0.01, self._send_message, request, AttemptFailed(request.name, failure))
            else:
                self._waiting[decision.backend].append(request)
                self._start(decision.backend)

    def _send_message(self, request, message):
        if request.ended_s is None:
            self.dispatcher.receive(self, message)

    def _start(self, backend):
        while self._waiting[backend] and self._running[backend] < self.true_slots:
            request = self._waiting[backend].popleft()
            self._running[backend] += 1
            self.schedule(self.now + min(self.first_output_s, request.hold_s), self._start_output, request)
            self.schedule(self.now + request.hold_s, self._end, request, backend)

    def _start_output(self, request):
        request.ttft_s = self.now - request.arrived_s
        if request.grant.is_watched:
            self._send_message(request, OutputStarted(request.name))

    def _end(self, request, backend):
        self._running[backend] -= 1
        self._start(backend)
        self.finish(request)
