"""Under late answers, reloads, faults and deaths in any order, the dispatcher ends each request and holds nothing."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import pytest

from tests.dispatchers import MIDNIGHT, URLS, load_setup
from tests.gateways import pool, section
from trilemma.gateway import messages
from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.protocols.failures import ErrorCause
from trilemma.records.record import Failure, Record

FAULTS = [
    (Failure.SERVER_ERROR, ErrorCause.BACKEND),
    (Failure.QUOTA, ErrorCause.BACKPRESSURE),
    (Failure.REJECTED, ErrorCause.UNSUPPORTED),
    (Failure.AUTH, ErrorCause.ACCOUNT),
]
BUDGETS = ["0.5usd/day", "3usd/day", "100usd/day"]


class LateLedger(Ledger):
    """Like Valkey, it judges a batch when that is sent, and its answers come later."""

    is_remote = True

    def __init__(self, unix_clock):
        super().__init__(unix_clock)
        self.asked = []
        self.judged = []

    def take(self, name, wanted, then):
        self.asked.append((name, wanted, then))

    def exchange(self):
        judged = self.judged
        self.judged = []
        for name, wanted, then, denial in judged:
            if not denial:
                self.accounts[name].draw(self.unix_clock(), wanted.requests, wanted.tokens)
                self.accounts[name].hold(wanted)
            then(denial)
        accounts = {}
        for name, wanted, then in self.asked:
            if name not in accounts:
                accounts[name] = copy.deepcopy(self.accounts[name])
            self.judged.append((name, wanted, then, self._take_locally(accounts[name], wanted, 1)))
        self.asked = []


def some_of(draw, **settings):
    return {name: value for name, value in settings.items() if draw.random() < 0.5}


def random_setup(draw):
    parts = []
    for number, name in enumerate("abc"[: draw.randint(1, 3)]):
        prices = draw.choice([{"price_input": 3, "price_output": 15}] * 3 + [{"price_replica_hour": 200}])
        limits = some_of(draw, slots=draw.choice([1, 3]), spend_cap=draw.choice(BUDGETS), rank=number + 1)
        parts.append(pool(name, *URLS[2 * number : 2 * number + draw.randint(1, 2)], **prices, **limits))
    for name in "tu":
        limits = some_of(draw, budget=draw.choice(BUDGETS), quota_tokens="50000/min", priority=1)
        parts.append(section(f"tenants.{name}", **limits, **some_of(draw, targets=["ttft.p95<1s"])))
    return load_setup(*parts)


def record_of(output_tokens, error=None):
    record = Record(index=0, start_s=0.0, e2e_ms=1.0, error=error)
    if output_tokens is not None:
        record.input_tokens = 10
        record.output_tokens = output_tokens
    return record


class Worker:
    """Its messages to and from the dispatcher are delayed at random, and stay in order."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.now = 0.0
        self.ledger = (LateLedger if seed % 3 else Ledger)(lambda: MIDNIGHT + self.now)
        self.dispatcher = Dispatcher(random_setup(self.draw), self.ledger, self, lambda _: None, lambda: self.now)
        self.orders = deque()
        self.reports = deque()
        self.requests = {}
        self.asked = 0
        self.served = 0

    def tell(self, order):
        self.orders.append(order)

    def on_finished(self, report, ticket):
        pass

    def ask(self):
        self.asked += 1
        name = f"{self.asked:x}"
        self.requests[name] = SimpleNamespace(grant=None, tokens=0, has_problem=False)
        limit = self.draw.choice([None, 100, 20_000])
        ask = messages.AdmissionRequest(name, self.draw.choice("tu"), "chat", "m", self.now, 10, limit)
        ask.streams = self.draw.random() < 0.6
        ask.hints = messages.BudgetHints(has_unseen_input=self.draw.random() < 0.05)
        self.reports.append(ask)

    def deliver(self):
        while self.reports and self.draw.random() < 0.8:
            self.dispatcher.receive(self, self.reports.popleft())
        while self.orders and self.draw.random() < 0.8:
            self._obey(self.orders.popleft())
        if isinstance(self.ledger, LateLedger):
            self.ledger.exchange()

    def tick(self):
        self.now += self.draw.choice([0.05, 0.05, 0.5])
        self.dispatcher.tick()

    def disturb(self):
        members = [member for group in self.dispatcher.pools.values() for member in group.backends]
        chance = self.draw.random()
        if chance < 0.3:
            self.dispatcher.configure(random_setup(self.draw))
        elif chance < 0.6:
            self.dispatcher.note_health(self.draw.choice(members), self.draw.choice([None, "it is down"]))
        elif chance < 0.65:
            for held in (self.requests, self.reports, self.orders):
                held.clear()
            self.dispatcher.forget(self)
        elif self.requests:
            self._finish(self.draw.choice(list(self.requests)), Failure.CANCELLED)

    def work(self):
        granted = [name for name, request in self.requests.items() if request.grant]
        if not granted:
            return
        name = self.draw.choice(granted)
        request = self.requests[name]
        chance = self.draw.random()
        if chance < 0.2 and not request.tokens:
            kind, cause = self.draw.choice(FAULTS)
            self._try_again(request, messages.AttemptFailed(name, messages.AttemptFailure(kind, "no", cause)))
        elif chance < 0.3 and not request.tokens and request.grant.output_cap:
            self._try_again(request, messages.OutputCapRetry(name, self.draw.choice([None, record_of(50)])))
        elif chance < 0.35 and not request.tokens:
            self.reports.append(messages.BackendSilent(name, 0.01))
        elif chance < 0.7:
            if request.grant.is_watched and not request.tokens:
                self.reports.append(messages.OutputStarted(name))
            request.tokens += request.grant.meter_step or 50
            if request.grant.meter_step:
                self.reports.append(messages.OutputMetered(name, request.tokens))
        else:
            request.tokens += 100
            self.served += 1
            self._finish(name, None)

    def _obey(self, order):
        request = self.requests.get(order.ticket)
        if request is None:
            return
        if isinstance(order, messages.SlotGrant):
            assert request.grant is None
            request.grant = order
        elif isinstance(order, messages.AdmissionDenied):
            assert order.problem or request.has_problem
            self._finish(order.ticket, Failure.SHED)
        elif request.grant and not request.tokens and request.grant.backend == order.backend:
            fault = messages.AttemptFailure(Failure.TIMEOUT, order.reason)
            self._try_again(request, messages.AttemptFailed(order.ticket, fault, record_of(0)))

    def _try_again(self, request, report):
        request.grant = None
        request.has_problem = True
        self.reports.append(report)

    def _finish(self, name, error):
        request = self.requests.pop(name)
        record = record_of(request.tokens if request.grant else None, error)
        self.reports.append(messages.RequestFinished(name, record, 0.0, seen_tokens=request.tokens))


@pytest.mark.parametrize("seed", range(15))
def test_every_request_ends_and_nothing_stays_held(seed):
    worker = Worker(seed)
    steps = [worker.deliver, worker.tick, worker.work, worker.ask, worker.disturb]
    for step in worker.draw.choices(steps, [40, 10, 30, 10, 3], k=1200):
        step()
    stopped_s = worker.now
    while worker.requests or worker.reports:
        worker.draw.choice(steps[:3])()
        assert worker.now - stopped_s < 450
    for _ in range(5):
        worker.deliver()
    dispatcher = worker.dispatcher
    assert worker.served
    assert not (dispatcher.tickets or len(dispatcher.queue) or dispatcher.budgets.waiting.lines)
    for account in worker.ledger.accounts.values():
        assert account.reservations == 0
        assert account.in_flight == 0
        assert account.reserved_usd == 0
    for group in dispatcher.pools.values():
        assert not any(member.tickets or member.breaker.probes for member in group.backends)
