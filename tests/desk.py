"""The gateway's real dispatcher on a virtual clock, with back ends that queue what they have no slot for."""

import heapq
import itertools
import random
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.messages import Ask, Began, Failed, Finished, Grant, Refusal
from trilemma.jobs.serving.config import load
from trilemma.records.record import Failure, Record

MIDNIGHT = 1_798_761_600.0  # the first of a month
URLS = [f"http://127.0.0.1:{port}" for port in range(1, 10)]  # never contacted


def setup_of(*parts):
    Path("virtual.toml").write_text("".join(parts))
    return load(Path("virtual.toml"), {}).setup


class Desk:
    """A request holds one of a back end's `true_slots` for `hold_s`, and has output after `first_s` of that."""

    def __init__(self, *parts, true_slots=8, ledger=Ledger):
        self.now, self.true_slots, self.first_s = 0.0, true_slots, 0.05
        self._events, self._order = [], itertools.count()
        self.ledger = ledger(lambda: MIDNIGHT + self.now)
        self.dispatcher = Dispatcher(setup_of(*parts), self.ledger, self, lambda _: None, lambda: self.now)
        self.requests, self.fault_of = {}, lambda request: None
        self._running, self._inside = defaultdict(int), defaultdict(deque)
        self.at(0.05, self._tick)

    def at(self, moment, act, *args):
        heapq.heappush(self._events, (moment, next(self._order), act, args))

    def run(self, until):
        while self._events[0][0] <= until:
            self.now, _, act, args = heapq.heappop(self._events)
            act(*args)
        self.now = until

    def load(self, tenant, rate, start, end, hold_s=lambda draw: 1.0, seed=0):
        draw, moment = random.Random(f"{tenant}{seed}{start}"), start
        while (moment := moment + draw.expovariate(rate)) < end:
            self.at(moment, self.ask, tenant, hold_s(draw))

    def ask(self, tenant="", hold_s=1.0, model="m", tokens=10):
        name = f"{len(self.requests) + 1:x}"
        self.requests[name] = request = SimpleNamespace(name=name, tenant=tenant, hold_s=hold_s, at=self.now)
        request.ttft = request.ended = request.problem = request.grant = None
        self.dispatcher.receive(self, Ask(name, tenant, "chat", model, self.now, tokens, tokens, streams=True))
        return request

    def of(self, tenant=None, since=0.0):
        return [own for own in self.requests.values() if tenant in (None, own.tenant) and own.at >= since]

    def tell(self, order):
        self.at(self.now, self._obey, order)

    def finished(self, report, ticket):
        pass

    def finish(self, request, error=None):
        if request.ended is None:
            request.ended = self.now
            record = Record(index=0, start_s=0.0, e2e_ms=(self.now - request.at) * 1000, error=error)
            if request.ttft is not None:
                record.input_tokens = record.output_tokens = 5
                record.ttft_ms, record.held_ms = request.ttft * 1000, (request.sent - request.at) * 1000
            self.dispatcher.receive(self, Finished(request.name, record, request.at))

    def _tick(self):
        self.dispatcher.tick()
        self.at(self.now + 0.05, self._tick)

    def _obey(self, order):
        request = self.requests[order.ticket]
        if isinstance(order, Refusal):
            request.problem = order.problem
            self.finish(request, Failure.SHED)
        elif isinstance(order, Grant) and request.ended is None:
            request.grant, request.sent = order, self.now
            if fault := self.fault_of(request):
                self.at(self.now + 0.01, self._report, request, Failed(request.name, fault))
            else:
                self._inside[order.backend].append(request)
                self._start(order.backend)

    def _report(self, request, report):
        if request.ended is None:
            self.dispatcher.receive(self, report)

    def _start(self, backend):
        while self._inside[backend] and self._running[backend] < self.true_slots:
            request = self._inside[backend].popleft()
            self._running[backend] += 1
            self.at(self.now + min(self.first_s, request.hold_s), self._begin, request)
            self.at(self.now + request.hold_s, self._end, request, backend)

    def _begin(self, request):
        request.ttft = self.now - request.at
        if request.grant.watched:
            self._report(request, Began(request.name))

    def _end(self, request, backend):
        self._running[backend] -= 1
        self._start(backend)
        self.finish(request)
