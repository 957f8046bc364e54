"""Simulated replicas behind one address, in real time, scaled and admitted by the policy code.

Each replica is a whole simulated server with an engine of its own. Its clock starts with the first request.
"""

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial

from trilemma.net.server import HttpRequest
from trilemma.policy.admission import Admission, Queue
from trilemma.policy.autoscaling import Autoscaler, Scaling
from trilemma.policy.balancing import Balancer, Chooser
from trilemma.policy.lag import LagMeter, Start
from trilemma.sim import dialect
from trilemma.sim.faults import Faults
from trilemma.sim.service import JSON, Served, Service
from trilemma.twin.stored import Fitted


@dataclass(frozen=True, kw_only=True)
class Terms:
    """`first_due_s` is the time on the cluster's clock at which the first request comes."""

    fitted: Fitted
    replicas: int
    scaling: Scaling
    startup_s: float
    slots: int | None
    balancer: Balancer
    admission: Admission
    first_due_s: float
    midnight_s: float


class _Replica:
    def __init__(self, cluster: "Cluster", fitted: Fitted, seed: int) -> None:
        self.load, self.is_dropped = 0, False
        self.service = Service(fitted.engine, fitted.server, Faults(seed=seed), partial(cluster.release, self))


class Cluster:
    def __init__(self, terms: Terms) -> None:
        self._terms, self._made, self._origin = terms, 0, math.inf
        self._ready, self._starting = [self._replica() for _ in range(terms.replicas)], list[_Replica]()
        self._front, self._chooser = self._replica().service, Chooser(terms.balancer, self._ready)
        self._scaler = Autoscaler(terms.scaling, terms.replicas, 0.0, terms.midnight_s)
        self._meter, self._queue = LagMeter(self._scaler), Queue[HttpRequest](terms.admission)
        self._waiting, self._in_flight, self._arrived = set[HttpRequest](), 0, 0

    @property
    def starts(self) -> list[Start]:
        """Of replicas that came up, or would have."""
        return self._meter.starts

    def handle(self, call: HttpRequest) -> None:
        if call.method != "POST":
            self._front.handle(call)
            return
        if self._origin == math.inf:
            self._origin = call.received_s - self._terms.first_due_s
            for second in range(due := math.ceil(self._terms.first_due_s)):
                self._look(second)
            self._plan_tick(due)
        self._arrived += 1
        if self._queue.length or not self._place(call):
            self._waiting.add(call)
            call.on_disconnect = partial(self._leave, call)
            if refused := self._queue.offer(call, 0, self._now_s):
                self._shed(refused)
            if self._terms.admission.wait_s < math.inf:
                asyncio.get_running_loop().call_later(self._terms.admission.wait_s + 1e-3, self._expire)

    def release(self, replica: _Replica, _: Served) -> None:
        replica.load -= 1
        self._in_flight -= 1
        asyncio.get_running_loop().call_soon(self._drain)

    @property
    def _now_s(self) -> float:
        return time.monotonic() - self._origin

    def _replica(self) -> _Replica:
        self._made += 1
        return _Replica(self, self._terms.fitted, self._made)

    def _place(self, call: HttpRequest) -> bool:
        place = self._chooser.choose([own.load for own in self._ready], self._terms.slots or math.inf)
        if place is None:
            return False
        self._ready[place].load += 1
        self._in_flight += 1
        call.received_s = time.monotonic()  # or its engine would start on it in the past
        self._ready[place].service.handle(call)
        return True

    def _drain(self) -> None:
        while self._queue.length and self._place(call := self._queue.first()):
            self._leave(call)

    def _leave(self, call: HttpRequest) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            self._queue.remove(call, 0)

    def _expire(self) -> None:
        for call in self._queue.overdue(self._now_s):
            self._shed(call)

    def _shed(self, call: HttpRequest) -> None:
        self._waiting.remove(call)
        call.respond(503, JSON, dialect.error("shed: no room", "overloaded_error"))

    def _plan_tick(self, second: int) -> None:
        asyncio.get_running_loop().call_later(second - self._now_s, self._tick, second)

    def _tick(self, second: int) -> None:
        self._look(second)
        self._plan_tick(second + 1)

    def _look(self, second: int) -> None:
        scaling, arrived, self._arrived = self._terms.scaling, self._arrived, 0
        self._meter.observe(second, arrived if scaling.signal == "rate" else self._in_flight + self._queue.length)
        if second % scaling.sync_s:
            return
        wanted, have = self._scaler.decide(second), len(self._ready) + len(self._starting)
        for number in range(have + 1, wanted + 1):
            self._starting.append(replica := self._replica())
            start = self._meter.ordered(number, self._now_s)
            asyncio.get_running_loop().call_later(self._terms.startup_s, self._come_up, replica, start)
        for _ in range(have - wanted):
            (self._starting or self._ready).pop().is_dropped = True
        self._chooser.enrol(self._ready)

    def _come_up(self, replica: _Replica, start: Start) -> None:
        start.ready_s = self._now_s
        if not replica.is_dropped:
            self._ready.append(self._starting.pop(0))
            self._chooser.enrol(self._ready)
            self._drain()
