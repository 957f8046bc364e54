"""Checks a prediction of autoscaling in real time, with simulated replicas on loopback under a real load.

Each replica is a whole simulated server with an engine of its own. The policy code scales them and admits requests, on
a clock that starts with the first request.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trilemma.analysis.deployment import missed_seconds
from trilemma.analysis.settings import SloSettings
from trilemma.analysis.summary import Summary
from trilemma.analysis.verdict import decide_exit_code
from trilemma.capacity.prediction import DrillFigure, Prediction
from trilemma.capacity.settings import CapacitySettings
from trilemma.capacity.simulation import Scenario
from trilemma.capacity.spec import DeploymentSpec, RequestChanges
from trilemma.config.schema import select_fields
from trilemma.errors import InputError
from trilemma.loadgen.bench import Benchmark, prepare_benchmark
from trilemma.loadgen.settings import SERVER_FIELDS, EndpointSettings, ExecutionSettings, Notify
from trilemma.net.server import HttpRequest, serve_in_thread
from trilemma.net.sockets import listen
from trilemma.net.url import Url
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
from trilemma.records.manifest import Notice, RunEnding
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.server import JSON_HEADERS, ROUTES, ServedRequest, SimulatedServer, error_body
from trilemma.twin.settings import FaultSettings
from trilemma.workload.settings import TrafficSettings

# A prediction may be off the drill by the larger of these.
_TOLERATED_SHARE = 0.2
_TOLERATED_S = 1.0
# The settings for the user's own server, or for the verdict on it, which a drill's load must not have.
_NOT_FOR_A_DRILL = select_fields(
    *SERVER_FIELDS,
    SloSettings.preset,
    ExecutionSettings.budget_s,
    without=[EndpointSettings.timeout_s, EndpointSettings.stream, ExecutionSettings.workers, ExecutionSettings.label],
)


class AutoscalingDrill:
    """One drill of a scenario. Creating it checks that the plan is one that a drill can run."""

    def __init__(self, scenario: Scenario, settings: CapacitySettings) -> None:
        assert scenario.plan
        demand = scenario.demand
        plan = scenario.plan.opening(demand.opening_rate)
        pool = plan.pools[0]
        unsupported = next(_find_unsupported(plan, generates=demand.server.generates), None)
        if unsupported or not pool.supply.scaling or not isinstance(pool.speed, FittedTwin):
            fix = f"it cannot run {unsupported}" if unsupported else "give --autoscale"
            raise InputError(f"--drill runs one pool of replicas with its autoscaler and its queue; {fix}")
        spec = ClusterSpec(
            fitted=pool.speed,
            replicas=pool.supply.replicas,
            scaling=pool.supply.scaling,
            startup_s=pool.supply.startup_s,
            slots=pool.slots,
            balancer=pool.balancer,
            admission=plan.admission,
            first_due_s=next(demand.requests()).due_s or 0.0,
            midnight_s=demand.window.warmup_s - plan.starts_at_s,
        )
        self._cluster = DrillCluster(spec)
        self._settings = settings.without(*_NOT_FOR_A_DRILL)

    def run(
        self, prediction: Prediction, out: Path | None, notify: Notify, measure: Callable[[Benchmark], None]
    ) -> None:
        """Sends the load with `measure`, and adds the drill's figures to the prediction."""
        settings = self._settings
        traffic = settings.traffic
        if not (traffic.duration_s or traffic.requests or traffic.stages or traffic.burst or settings.trace.file):
            # The run must not choose a length of its own.
            settings = settings.with_values({TrafficSettings.duration_s: prediction.throughput.window_s})
        with serve_in_thread(listen(), self._cluster.handle) as url:
            settings = settings.with_values({EndpointSettings.url: Url.parse(url)})
            benchmark = prepare_benchmark(settings, out, notify, simulated=True)
            measure(benchmark)
        self._compare(prediction, benchmark)

    def _compare(self, prediction: Prediction, benchmark: Benchmark) -> None:
        loaded = benchmark.opened()
        measured = loaded.result
        deployment = prediction.deployment
        assert deployment and loaded.part
        prediction.warnings += [Notice(warning.code, f"Drill: {warning.message}") for warning in measured.warnings]
        if measured.generator.saturated or measured.ending is not RunEnding.COMPLETE:
            prediction.warnings.append(Notice("drill_failed", "The drill did not send its whole load on time."))
            prediction.exit_code = decide_exit_code(prediction.verdict, invalid=True)
            return

        warmup_s = benchmark.traffic.window.warmup_s
        starts = [start for start in self._cluster.starts if start.ordered_s >= warmup_s and start.ready_s < math.inf]
        pairs = {
            "lag_s": (deployment.lag_s, max((start.lag_s for start in starts), default=None)),
            "degraded_s": (_longest_degraded_s(prediction), _longest_degraded_s(measured)),
            "missed_s": (deployment.missed_s, missed_seconds(loaded.part)),
        }
        prediction.drill = {name: _build_figure(*pair) for name, pair in pairs.items() if pair != (None, None)}
        if any(_is_far_off(predicted_s or 0.0, measured_s or 0.0) for predicted_s, measured_s in pairs.values()):
            message = (
                f"The prediction is over {_TOLERATED_SHARE:.0%} off the drill. A busy machine slows simulated replicas."
            )
            prediction.warnings.append(Notice("prediction_missed", message))


def _find_unsupported(plan: DeploymentSpec, *, generates: bool) -> Iterator[str]:
    pool = plan.pools[0]
    features = {
        "other pools": len(plan.pools) > 1 or pool.kind != "replicas",
        "tiers": plan.tiers,
        "a ladder": plan.degradation.rungs,
        "outages": plan.outages,
        "a warm pool": pool.supply.warm_pool,
        "adaptive slots": pool.adaptive_slots,
        "priorities": len({policy.priority for policy in plan.standings}) > 1,
        "prefix affinity": pool.balancer is Balancer.PREFIX_AFFINITY,
        "techniques that change requests": plan.reshaping != RequestChanges(),
        "embeddings": not generates,
    }
    return (name for name, is_used in features.items() if is_used)


def _longest_degraded_s(summary: Summary) -> float | None:
    return max((burst.degraded_s for burst in summary.bursts if burst.degraded_s is not None), default=None)


def _build_figure(predicted_s: float | None, measured_s: float | None) -> DrillFigure:
    error = round(predicted_s / measured_s - 1, 4) if predicted_s is not None and measured_s else None
    return DrillFigure(predicted_s, None if measured_s is None else round(measured_s, 3), error)


def _is_far_off(predicted_s: float, measured_s: float) -> bool:
    return abs(predicted_s - measured_s) > max(_TOLERATED_SHARE * measured_s, _TOLERATED_S)


@dataclass(frozen=True, kw_only=True)
class ClusterSpec:
    """The pool that a drill runs."""

    fitted: FittedTwin
    replicas: int
    scaling: AutoscalerConfig
    startup_s: float
    slots: int | None
    balancer: Balancer
    admission: QueueLimits
    first_due_s: float  # the time on the cluster's clock at which the first request comes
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


class DrillCluster:
    """One pool of simulated servers, behind the gateway's own admission control."""

    def __init__(self, spec: ClusterSpec) -> None:
        self._spec = spec
        self._origin = math.inf
        self._seeds = itertools.count(1)
        self._pool = PoolState("drill", LoadBalancer(spec.balancer))
        self._pool.slots = spec.slots or math.inf
        self._ready = [self._new_replica() for _ in range(spec.replicas)]
        self._pool.members = self._ready
        self._starting: list[_ClusterReplica] = []
        self._front = self._new_replica().service
        self._chain = FallbackChain(ranks=((RouteTarget(self._pool),),), primary=(self._pool,))
        self._share = TenantShare()
        self._admission = AdmissionController(self._start, self._shed, spec.admission.size)
        self._meter = LagMeter(Autoscaler(spec.scaling, spec.replicas, 0.0, spec.midnight_s))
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
            max_wait_s=self._spec.admission.wait_s,
            streams=True,
        )
        call.on_disconnect = partial(self._withdraw, ticket)
        self._serve_queue()
        self._admission.submit(ticket, self._now_s)

    @property
    def _now_s(self) -> float:
        return time.monotonic() - self._origin

    def _new_replica(self) -> _ClusterReplica:
        return _ClusterReplica(self._pool, self._spec.fitted, next(self._seeds), self._end)

    def _start_clock(self, first_call: HttpRequest) -> None:
        self._origin = first_call.received_s - self._spec.first_due_s
        next_second = math.ceil(self._spec.first_due_s)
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
        config = self._spec.scaling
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
            asyncio.get_running_loop().call_later(self._spec.startup_s, self._become_ready, replica, start)
        for _ in range(current - desired):
            (self._starting or self._ready).pop().is_dropped = True

    def _become_ready(self, replica: _ClusterReplica, start: ReplicaStart) -> None:
        start.ready_s = self._now_s
        if not replica.is_dropped:
            self._ready.append(self._starting.pop(0))
            self._serve_queue()
