"""Simulated replicas behind one address, in real time, scaled and admitted by the policy code.

Each replica is a whole simulated server with an engine of its own. Its clock starts with the first request.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trilemma.net.server import HttpRequest
from trilemma.policy.admission import (
    TICK_S,
    AdmissionController,
    AdmissionTicket,
    LatencyLimits,
    QueueLimits,
    RejectionCause,
)
from trilemma.policy.autoscaling import Autoscaler, AutoscalerConfig, LagMeter, ReplicaStart
from trilemma.policy.backends import BackendState, Balancer, FallbackChain, LoadBalancer, PoolState, RouteTarget
from trilemma.policy.overload import TenantShare
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.server import JSON_HEADERS, ROUTES, ServedRequest, SimulatedServer, error_body
from trilemma.twin.settings import FaultSettings


@dataclass(frozen=True, kw_only=True)
class Terms:
    """`first_due_s` is the time on the cluster's clock at which the first request comes."""

    fitted: FittedTwin
    replicas: int
    scaling: AutoscalerConfig
    startup_s: float
    slots: int | None
    balancer: Balancer
    admission: QueueLimits
    first_due_s: float
    midnight_s: float


class _ClusterTicket(AdmissionTicket, kw_only=True, eq=False, gc=True):
    """An HTTP request's admission ticket."""

    call: HttpRequest
    backend: "_ClusterReplica | None" = None


class _ClusterReplica(BackendState):
    """One simulated server."""

    def __init__(
        self, pool: PoolState, fitted: FittedTwin, seed: int, on_end: Callable[[_ClusterTicket], None]
    ) -> None:
        super().__init__(str(seed), pool)
        self.is_dropped = False
        self.service = SimulatedServer(fitted.engine, fitted.server, FaultSettings(seed=seed), self._log)
        self._on_end = on_end
        self._numbers = itertools.count()
        self._ticket_by_number: dict[int, _ClusterTicket] = {}  # numbered as the service's log numbers them

    def send(self, ticket: _ClusterTicket) -> None:
        """Hands a request that has got a slot to the server."""
        self._ticket_by_number[next(self._numbers)] = ticket
        ticket.call.received_s = time.monotonic()  # or its engine would start on it in the past
        self.service.handle(ticket.call)

    def _log(self, served: ServedRequest) -> None:
        self._on_end(self._ticket_by_number.pop(served.number))


class Cluster:
    """One pool of simulated servers, behind the gateway's own admission control."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._origin = math.inf
        self._seeds = itertools.count(1)
        self._pool = PoolState("drill", LoadBalancer(terms.balancer))
        self._pool.slots = terms.slots or math.inf
        self._ready = [self._new_replica() for _ in range(terms.replicas)]
        self._pool.members = self._ready
        self._starting: list[_ClusterReplica] = []
        self._front = self._new_replica().service
        self._chain = FallbackChain(ranks=((RouteTarget(self._pool),),), primary=(self._pool,))
        self._share = TenantShare()
        self._admission = AdmissionController(self._start, self._shed, terms.admission.size)
        self._meter = LagMeter(Autoscaler(terms.scaling, terms.replicas, 0.0, terms.midnight_s))
        self._arrivals = 0  # since the last second

    @property
    def starts(self) -> list[ReplicaStart]:
        """Returns the starts of the replicas that came up, or would have."""
        return self._meter.starts

    def handle(self, call: HttpRequest) -> None:
        """Takes one HTTP request."""
        if call.method != "POST" or call.path not in ROUTES:
            self._front.handle(call)
            return
        if self._origin == math.inf:
            self._start_clock(call)
        self._arrivals += 1
        ticket = _ClusterTicket(
            call=call,
            lane=self._chain,
            arrived_s=self._now_s,
            priority=0,
            share=self._share,
            limits=LatencyLimits(),
            max_wait_s=self._terms.admission.wait_s,
            streams=True,
        )
        call.on_disconnect = partial(self._withdraw, ticket)
        self._serve_queue()
        self._admission.submit(ticket, self._now_s)

    @property
    def _now_s(self) -> float:
        return time.monotonic() - self._origin

    def _new_replica(self) -> _ClusterReplica:
        return _ClusterReplica(self._pool, self._terms.fitted, next(self._seeds), self._end)

    def _start_clock(self, first_call: HttpRequest) -> None:
        self._origin = first_call.received_s - self._terms.first_due_s
        next_second = math.ceil(self._terms.first_due_s)
        for second in range(next_second):
            self._autoscale(second)
        self._schedule_second(next_second)
        self._tick()

    def _start(self, ticket: _ClusterTicket) -> None:
        assert ticket.backend
        ticket.backend.send(ticket)

    def _end(self, ticket: _ClusterTicket) -> None:
        assert ticket.backend
        ticket.note_success(ticket.backend, self._now_s, first_output_s=None, output_tokens=None, gaps_us=())
        self._admission.release(ticket, self._now_s)
        asyncio.get_running_loop().call_soon(self._serve_queue)

    def _shed(self, ticket: _ClusterTicket, cause: RejectionCause, wait_s: float) -> None:
        ticket.call.respond(503, JSON_HEADERS, error_body("shed: no room", "overloaded_error"))

    def _withdraw(self, ticket: _ClusterTicket) -> None:
        if ticket in self._admission.queue:
            self._admission.queue.remove(ticket)

    def _serve_queue(self) -> None:
        self._admission.serve_queue(self._now_s)

    def _tick(self) -> None:
        self._serve_queue()
        asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _schedule_second(self, second: int) -> None:
        asyncio.get_running_loop().call_later(second - self._now_s, self._end_second, second)

    def _end_second(self, second: int) -> None:
        self._autoscale(second)
        self._schedule_second(second + 1)

    def _autoscale(self, second: int) -> None:
        config = self._terms.scaling
        in_flight = self._pool.in_flight + len(self._admission.queue)
        self._meter.observe(second, self._arrivals if config.signal == "rate" else in_flight)
        self._arrivals = 0
        if second % config.sync_s:
            return
        desired = self._meter.autoscaler.decide(second)
        current = len(self._ready) + len(self._starting)
        for number in range(current + 1, desired + 1):
            replica = self._new_replica()
            self._starting.append(replica)
            start = self._meter.note_order(number, self._now_s)
            asyncio.get_running_loop().call_later(self._terms.startup_s, self._become_ready, replica, start)
        for _ in range(current - desired):
            (self._starting or self._ready).pop().is_dropped = True

    def _become_ready(self, replica: _ClusterReplica, start: ReplicaStart) -> None:
        start.ready_s = self._now_s
        if not replica.is_dropped:
            self._ready.append(self._starting.pop(0))
            self._serve_queue()
