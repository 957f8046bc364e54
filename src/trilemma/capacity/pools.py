"""The replicas of a simulated deployment, in its pools and its tiers. Times are in milliseconds.

A replica is ordered, starts, is ready, and then drains or is lost. It is paid for all that time. Only ready replicas
get requests, and a lost one counts as ready until the loss is noticed. Each pool is a `PoolState` and each replica a
`BackendState`, so the gateway's own routing and admission control work on them.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from math import inf

import msgspec

from trilemma.capacity.spec import PoolSpec, ScalingConfig, StatedSpeed, TierSpec
from trilemma.policy.adaptive import BackendLoad
from trilemma.policy.admission import AdmissionTicket
from trilemma.policy.autoscaling import Autoscaler, LagMeter
from trilemma.policy.backends import BackendState, Balancer, LoadBalancer, PoolState, PriorityClass, Routable
from trilemma.policy.limits import ProviderQuota
from trilemma.policy.overload import FairQueue, QueueLine, Rung, TenantShare, compute_pressure
from trilemma.records.record import Failure
from trilemma.twin.demand import endless_jitters
from trilemma.twin.engine import EngineRunner, Sequence, VirtualClock
from trilemma.twin.settings import Twin

_ALL_REPLICAS = 10**9
_BRIEF_CALL = 1e-4  # what a call that began and ended between two readings adds to the requests in flight


class SimulatedRequest(msgspec.Struct, eq=False, gc=False):
    """One call on its way through a deployment."""

    sent: Sequence  # as its client sees it
    input_tokens: int
    output_tokens: int
    priority: int
    cached_tokens: int = 0
    is_routed_to_small: bool = False  # a technique sends it to the smaller model

    rungs: tuple[Rung, ...] = ()  # of the ladder when it arrived
    applied_rungs: int = 0  # a bit for each rung that changed it
    small_model_rung: int = 0  # the bit of the rung that has it try the smaller model first

    next_tier: int = 0
    skipped_tiers: int = 0  # a bit for each
    waits_in: "SimulatedTier | None" = None
    tier_replicas: "tuple[SimulatedReplica, ...]" = ()  # those on which it has a slot

    ticket: "SimulatedTicket | None" = None  # while admission control has it
    attempt: Sequence | None = None  # its latest, as the replica sees it
    replica: "SimulatedReplica | None" = None
    refused_by: int = 0  # a bit for each pool that gave it a 429
    refusals_ms: float = 0.0  # the time that those took
    retries: int = 0
    failure: Failure | None = None
    is_done: bool = False


class SimulatedTicket(AdmissionTicket, kw_only=True, eq=False, gc=False):
    """A simulated request's admission ticket."""

    request: SimulatedRequest
    backend: "SimulatedReplica | None" = None


class SimulatedReplica(BackendState):
    """One replica of a pool or a tier."""

    pool: "ReplicaGroup"

    def __init__(self, group: "ReplicaGroup", ordered_ms: float, ready_ms: float) -> None:
        super().__init__(group.name, group)
        self.set_adaptive(group.is_adaptive)
        self.ordered_ms = ordered_ms
        self.ready_ms = ready_ms
        self.stopped_ms = inf
        self.last_end_ms = ready_ms
        self.is_lost = False
        self.index = -1  # among its group's ready replicas
        self.requests: dict[Sequence, SimulatedRequest] = {}
        self.runner: EngineRunner | None = None  # from its first request, if its pool has a twin
        self._steps = 0.0
        self._counted_runs = 0

    def count_steps(self) -> float:
        """Returns how many steps its engine has run."""
        assert self.runner
        runs = self.runner.engine.step_runs
        self._steps += sum(runs[self._counted_runs :: 3])
        self._counted_runs = len(runs)
        return self._steps

    def read_metrics(self, now_ms: float) -> BackendLoad:
        """Returns what its engine's /metrics page would show."""
        assert self.runner
        self.runner.catch_up(now_ms)
        engine = self.runner.engine
        waiting = len(engine.waiting)
        kv_use = engine.kv_tokens / (engine.twin.max_kv_tokens or inf)
        return BackendLoad(running=max(0, len(self.requests) - waiting), waiting=waiting, kv_use=min(1.0, kv_use))


class ReplicaGroup(PoolState):
    """The replicas of a pool or a tier, with their autoscaler and their history."""

    backends: list[SimulatedReplica]  # the ready ones

    def __init__(self, name: str, config: ScalingConfig, balancer: Balancer, clock: VirtualClock) -> None:
        super().__init__(name, LoadBalancer(balancer))
        self.config = config
        self.clock = clock
        self.on_capacity: Callable[[float], None] = lambda _: None  # called when it may have more room than before
        self.loads: list[int] = []  # the requests on each ready replica
        self.starting: list[SimulatedReplica] = []
        self.history: list[SimulatedReplica] = []  # every replica that it has had
        self.lag_meter: LagMeter | None = None
        self.warm_refills: list[tuple[float, float]] = []  # the start-ups that replace woken replicas
        self.absences: list[tuple[float, float]] = []  # of lost replicas, which a usual month would pay for
        self.ready_series = array("d")
        self.starting_series = array("d")
        self.use_series = array("d")
        self._desired = config.replicas
        self._withheld = 0  # replicas that an outage keeps from starting
        self._has_had_outage = False
        self._warm_since_ms = deque([0.0] * config.warm_pool)

    def open(self, midnight_s: float) -> None:
        """Creates the first replicas and the autoscaler. `midnight_s` is any midnight on the clock."""
        self.history = [SimulatedReplica(self, 0.0, 0.0) for _ in range(self.config.replicas)]
        self._set_ready(list(self.history))
        if self.config.scaling:
            self.lag_meter = LagMeter(Autoscaler(self.config.scaling, self.config.replicas, 0.0, midnight_s))

    @property
    def working(self) -> int:
        """Counts the ready replicas that are not lost."""
        if not self._has_had_outage:
            return len(self.backends)
        return len([replica for replica in self.backends if not replica.is_lost])

    @property
    def is_down(self) -> bool:
        return self._withheld >= _ALL_REPLICAS

    def tick(self, second: int, in_flight: float, arrivals: float, use: float) -> None:
        """Feeds its autoscaler the load that is meant for it, and extends its series by a second."""
        if self.lag_meter:
            autoscaler = self.lag_meter.autoscaler
            in_flight = in_flight or _BRIEF_CALL * arrivals
            self.lag_meter.observe(second, in_flight if autoscaler.config.signal == "in-flight" else arrivals)
            if not second % autoscaler.config.sync_s and autoscaler.decide(second) != self._desired:
                self._desired = autoscaler.replicas
                self._reconcile(second * 1000.0, measures_lag=True)
        self.ready_series.append(self.working)
        self.starting_series.append(len(self.starting))
        self.use_series.append(use)

    def release(self, now_ms: float, replica: SimulatedReplica) -> None:
        """Notes that a request has left a replica. A draining replica stops with its last one."""
        if replica.index >= 0:
            self.loads[replica.index] -= 1
            replica.last_end_ms = now_ms
        elif not replica.requests:
            replica.stopped_ms = min(replica.stopped_ms, now_ms)

    def lose(self, now_ms: float, count: int | None) -> list[SimulatedReplica]:
        """Crashes the oldest replicas and returns them. Without a count all crash, and none starts until `restore`."""
        self._has_had_outage = True
        if count:
            lost = [replica for replica in self.backends if not replica.is_lost][:count]
            self._withheld += len(lost)
        else:
            lost = [replica for replica in self.history if replica.stopped_ms == inf]
            self._withheld += _ALL_REPLICAS
            self._warm_since_ms = deque([inf] * self.config.warm_pool)
        for replica in lost:
            replica.is_lost = True
            replica.stopped_ms = now_ms
            if replica.runner:
                replica.runner.crash(now_ms)
        return lost

    def remove(self, replicas: list[SimulatedReplica]) -> None:
        """Stops sending requests to these replicas."""
        for replica in replicas:
            replica.index = -1
        self.starting = [replica for replica in self.starting if replica not in replicas]
        self._set_ready([replica for replica in self.backends if replica not in replicas])

    def restore(self, now_ms: float, count: int | None) -> float:
        """Ends an outage of so many replicas, or of all, and returns the time at which their replacements are ready."""
        self._withheld -= _ALL_REPLICAS if count is None else count
        if count is None and not self.is_down:
            self._warm_since_ms = deque([now_ms + self.config.startup_s * 1000] * self.config.warm_pool)
        self._reconcile(now_ms, measures_lag=False)
        return max((replica.ready_ms for replica in self.starting), default=now_ms)

    def _set_ready(self, replicas: list[SimulatedReplica]) -> None:
        self.backends = replicas
        self.loads = [len(replica.requests) for replica in replicas]
        for index, replica in enumerate(replicas):
            replica.index = index

    def _reconcile(self, now_ms: float, *, measures_lag: bool) -> None:
        """Orders or removes replicas to reach the desired count, as a Kubernetes Deployment does.

        Those that are not ready are removed first, then the newest, which finish the requests that they hold.
        """
        desired = max(0, self._desired - self._withheld)
        current = self.working + len(self.starting)
        for number in range(current + 1, desired + 1):
            replica = self._order_replica(now_ms)
            if measures_lag and self.lag_meter:
                self.lag_meter.note_order(number, now_ms / 1000).ready_s = replica.ready_ms / 1000
        surplus = 0 if self.is_down else current - desired
        for _ in range(surplus):
            if self.starting:
                replica = max(self.starting, key=lambda candidate: candidate.ready_ms)
                self.starting.remove(replica)
            else:
                replica = next(candidate for candidate in reversed(self.backends) if not candidate.is_lost)
                self.backends.remove(replica)
            replica.index = -1
            replica.stopped_ms = inf if replica.requests else now_ms
        self._set_ready(self.backends)

    def _order_replica(self, now_ms: float) -> SimulatedReplica:
        """Starts a replica. If waking a warm one is quicker, the new one takes that one's place in the warm pool."""
        ready_ms = now_ms + self.config.startup_s * 1000
        if self._warm_since_ms:
            woken_ms = max(now_ms, self._warm_since_ms[0]) + self.config.warm_start_s * 1000
            if woken_ms < ready_ms:
                self._warm_since_ms.popleft()
                self._warm_since_ms.append(ready_ms)
                self.warm_refills.append((now_ms, ready_ms))
                ready_ms = woken_ms
        replica = SimulatedReplica(self, now_ms, ready_ms)
        self.history.append(replica)
        self.starting.append(replica)
        self.clock.call_at(ready_ms, self._become_ready, replica)
        return replica

    def _become_ready(self, now_ms: float, replica: SimulatedReplica) -> None:
        if replica.stopped_ms == inf:
            self.starting.remove(replica)
            self._set_ready([*self.backends, replica])
            self.on_capacity(now_ms)


OnReply = Callable[[SimulatedReplica, float, Sequence], None]


class ReplicaPool(ReplicaGroup):
    """A pool of self-hosted replicas. `on_reply` is called when an attempt's last token reaches its client."""

    def __init__(self, spec: PoolSpec, number: int, clock: VirtualClock, seed: int, on_reply: OnReply) -> None:
        super().__init__(spec.name, spec.supply, spec.balancer, clock)
        self.spec = spec
        self.number = number  # among the deployment's pools
        self.slots = spec.slots or inf
        self.is_adaptive = spec.adaptive_slots
        self.reserved_share = spec.reserved_share
        self.starts = 0  # of requests, since the last tick
        self._on_reply = on_reply
        self.twin: Twin | None = None
        self.stated_tpot_ms = 0.0
        self._draws: Iterator[float]  # of a stated TTFT, or of the twin's jitter
        if isinstance(spec.speed, StatedSpeed):
            self.stated_tpot_ms = spec.speed.tpot_s * 1000
            self._draws = spec.speed.ttft.draws(seed)
        else:
            self.twin = spec.speed.engine
            self._draws = endless_jitters(seed)
        self.max_tokens = self.twin.longest_request if self.twin else inf

    @property
    def capacity(self) -> float:
        """Returns its slots, or without a limit what its replicas can hold within the targets."""
        if self.is_adaptive:
            return super().capacity
        return len(self.backends) * (self.spec.slots or self.spec.room)

    def choose(
        self, request: Routable, now_s: float, tried: frozenset[str], priority_class: PriorityClass, last_resort: bool
    ) -> BackendState | None:
        """Makes `PoolState`'s choice. With fixed slots only the loads matter, and reading those is far quicker."""
        if self.is_adaptive or self.reserved_share:
            return super().choose(request, now_s, tried, priority_class, last_resort)
        replicas = self.backends
        loads = self.loads
        slots = self.slots
        if not replicas:
            return None
        if self.in_flight >= slots and max(loads) >= slots:
            if min(loads) >= slots:
                return None
            replicas = [replica for replica, load in zip(replicas, loads, strict=True) if load < slots]
            loads = [loads[replica.index] for replica in replicas]
        return self.balancer.choose(replicas, loads, request.prefixes)

    def begin(self, now_ms: float, replica: SimulatedReplica, request: SimulatedRequest) -> Sequence:
        """Sends a request to a replica, and returns that attempt. On a lost replica it hangs."""
        if now_ms < replica.ready_ms:
            now_ms = replica.ready_ms
        cached_tokens = request.cached_tokens
        attempt = Sequence(
            now_ms,
            request.input_tokens,
            request.output_tokens,
            request.refusals_ms,
            cached_tokens,
            None if cached_tokens else request.sent.chain,
            request.sent.deadline_ms,
        )
        request.attempt = attempt
        request.replica = replica
        replica.requests[attempt] = request
        self.loads[replica.index] += 1
        self.starts += 1
        if replica.is_lost:
            return attempt
        twin = self.twin
        if twin is None:
            attempt.first_ms = now_ms + next(self._draws) * 1000
            attempt.end_ms = attempt.first_ms + (attempt.output_tokens - 1) * self.stated_tpot_ms
            self.clock.call_at(attempt.end_ms + attempt.delay_ms, partial(self._on_reply, replica), attempt)
            return attempt
        attempt.arrival_ms += twin.ttft_offset_ms
        attempt.delay_ms += twin.ttft_token_ms * attempt.input_tokens + twin.ttft_jitter_ms * next(self._draws)
        if replica.runner is None:
            replica.runner = EngineRunner(twin, self.clock, partial(self._on_reply, replica))
        replica.runner.submit(attempt)
        return attempt

    def measure_use(self, second: int, pressure: float) -> float:
        """Returns how much of it the last second used, given its rank's pressure."""
        if not self.spec.full_rate or not self.backends:
            return pressure
        # Few requests are in flight until a replica is nearly full, so their rate counts too.
        return max(pressure, min(1.0, self.starts / self.spec.full_rate / len(self.backends)))


class ServerlessPool(ReplicaPool):
    """Instances that start on demand. A call goes to the first with room, so that the last ones fall idle."""

    def __init__(self, spec: PoolSpec, number: int, clock: VirtualClock, seed: int, on_reply: OnReply) -> None:
        super().__init__(spec, number, clock, seed, on_reply)
        self.config = ScalingConfig(replicas=0)
        self.warm_until_s = -inf  # until then instances start at once, as if the load had been there for long

    @property
    def capacity(self) -> float:
        return 0.0 if self.is_down else self.spec.most_instances * self.slots

    def choose(
        self, request: Routable, now_s: float, tried: frozenset[str], priority_class: PriorityClass, last_resort: bool
    ) -> BackendState | None:
        """Returns the first instance with a free slot, or else a new one, for which the request will wait."""
        slots = self.slots
        for instance, load in zip(self.backends, self.loads, strict=True):
            if load < slots:
                return instance
        if self.is_down or len(self.backends) >= self.spec.most_instances:
            return None
        cold_start_s = self.spec.cold_start_s if now_s > self.warm_until_s else 0.0
        instance = SimulatedReplica(self, now_s * 1000, now_s * 1000 + cold_start_s * 1000)
        instance.index = len(self.backends)
        self.history.append(instance)
        self.backends.append(instance)
        self.loads.append(0)
        return instance

    def tick(self, second: int, in_flight: float, arrivals: float, use: float) -> None:
        """Stops the instances that have been idle for too long, and extends its series by a second."""
        now_ms = second * 1000.0
        keep_warm_ms = self.spec.keep_warm_s * 1000
        expired = [
            instance
            for instance in self.backends
            if not instance.requests and instance.last_end_ms + keep_warm_ms < now_ms
        ]
        if expired:
            for instance in expired:
                instance.stopped_ms = min(now_ms, instance.stopped_ms)
            self.remove(expired)
        cold = len([instance for instance in self.backends if instance.ready_ms > now_ms])
        self.ready_series.append(max(0, self.working - cold))
        self.starting_series.append(cold)
        self.use_series.append(use)


class ApiPool(ReplicaPool):
    """A provider's API. It answers whatever is within its quota, which counts a call's input and its output limit."""

    def __init__(self, spec: PoolSpec, number: int, clock: VirtualClock, seed: int, on_reply: OnReply) -> None:
        super().__init__(spec, number, clock, seed, on_reply)
        self.config = ScalingConfig(replicas=1)
        self._quota = ProviderQuota(spec.limits, spec.starts_spent)
        # What was requested of the quotas of requests and of tokens, as the time that they take to refill by it.
        self.total_demand_s = [0.0, 0.0]
        self._recent_demand_s = [0.0, 0.0]
        self.last_request_s = 0.0
        self._is_refusing = False

    @property
    def capacity(self) -> float:
        return self.slots if self.backends else 0.0

    def choose(
        self, request: Routable, now_s: float, tried: frozenset[str], priority_class: PriorityClass, last_resort: bool
    ) -> BackendState | None:
        """Returns the API if it accepts the request. The first 429 that a request gets costs it some time."""
        if not self.backends or self.loads[0] >= self.slots:
            return None
        assert isinstance(request, SimulatedTicket)
        call = request.request
        tokens = call.input_tokens + call.output_tokens
        is_first_try = not call.refused_by & (1 << self.number)
        if is_first_try:
            self.last_request_s = now_s
            for bucket, cost_s in enumerate(self._quota.costs_s(tokens)):
                self._recent_demand_s[bucket] += cost_s
                self.total_demand_s[bucket] += cost_s
        if self._quota.take(now_s, tokens):
            return self.backends[0]
        self._is_refusing = True
        if is_first_try:
            call.refused_by |= 1 << self.number
            call.refusals_ms += self.spec.refusal_s * 1000
        return None

    def measure_use(self, second: int, pressure: float) -> float:
        """Returns how much of its slots or its quota the last second used, and starts the next second."""
        use = max(pressure, self._quota.used_share(second))
        if self._is_refusing:
            use = max(use, *self._recent_demand_s)
        self._recent_demand_s = [0.0, 0.0]
        self._is_refusing = False
        return use


POOL_CLASSES: dict[str, type[ReplicaPool]] = {"replicas": ReplicaPool, "serverless": ServerlessPool, "api": ApiPool}


class SimulatedTier(ReplicaGroup):
    """A service that a call passes before its model. It has an unbounded queue, in which priority goes first."""

    def __init__(
        self, spec: TierSpec, clock: VirtualClock, seed: int, on_passed: Callable[[float, SimulatedRequest], None]
    ) -> None:
        super().__init__(spec.name, spec.supply, Balancer.LEAST_LOADED, clock)
        self.spec = spec
        self.slots = spec.slots or 1
        self.on_capacity = self._serve_queue
        self.queue = FairQueue[SimulatedRequest, None](inf)
        self.busy_ms = array("d")  # each call's start and end
        self._on_passed = on_passed
        self._share = TenantShare()
        self._times_s = spec.time.draws(seed)
        self._arrivals = 0  # since the last tick
        self._started_ms: dict[SimulatedRequest, float] = {}

    @property
    def capacity(self) -> float:
        return len(self.backends) * self.slots

    @property
    def is_backed_up(self) -> bool:
        """Says whether over a second of work is waiting, or any at all where calls hold their slots."""
        tolerated = 0 if self.spec.holds else self.capacity / max(self.spec.busy_s, 1e-9)
        return len(self.queue) > tolerated

    def serves(self, request: SimulatedRequest) -> bool:
        return self.spec.segments is None or request.sent.segment in self.spec.segments

    def enter(self, now_ms: float, request: SimulatedRequest) -> None:
        """Starts or queues a call."""
        self._arrivals += 1
        if not self.queue.lines and self._has_free_slot():
            self._begin(now_ms, request)
        else:
            request.waits_in = self
            self.queue.offer(request, QueueLine(request.priority, self._share, None), inf)

    def leave(self, now_ms: float, replica: SimulatedReplica, request: SimulatedRequest) -> None:
        """Frees a call's slot on a replica, if it still has it."""
        if replica.requests.pop(request.sent, None) is None:
            return
        request.tier_replicas = tuple([held for held in request.tier_replicas if held is not replica])
        self.busy_ms.extend((self._started_ms.pop(request), now_ms))
        self.in_flight -= 1
        self.release(now_ms, replica)
        if self.queue.lines:
            self._serve_queue(now_ms)

    def observe(self, second: int) -> float:
        """Ends a second, and returns its pressure. Brief calls count by their work, since few are in flight at once."""
        present = self.in_flight + len(self.queue)
        work = present if self.spec.holds else (self._arrivals + len(self.queue)) * self.spec.busy_s
        pressure = compute_pressure(work if self.backends else present, self.capacity)
        self.tick(second, present, self._arrivals, pressure)
        self._arrivals = 0
        return pressure

    def _has_free_slot(self) -> bool:
        return bool(self.loads) and min(self.loads) < self.slots

    def _serve_queue(self, now_ms: float) -> None:
        while self.queue.lines and self._has_free_slot():
            request, _ = self.queue.first_items()[0]
            self.queue.remove(request)
            request.waits_in = None
            self._begin(now_ms, request)

    def _begin(self, now_ms: float, request: SimulatedRequest) -> None:
        replica = self.backends[self.loads.index(min(self.loads))]
        replica.requests[request.sent] = request
        request.tier_replicas += (replica,)
        self._started_ms[request] = now_ms
        self.loads[replica.index] += 1
        self.in_flight += 1
        time_ms = next(self._times_s) * 1000
        busy_ms = time_ms if self.spec.slots else self.spec.busy_s * 1000
        self.clock.call_at(now_ms + busy_ms, self._finish, (replica, request, max(0.0, time_ms - busy_ms)))

    def _finish(self, now_ms: float, work: tuple[SimulatedReplica, SimulatedRequest, float]) -> None:
        replica, request, travel_ms = work
        if replica.is_lost or request.is_done:
            return
        if not self.spec.holds:
            self.leave(now_ms, replica, request)
        request.next_tier += 1
        self.clock.call_at(now_ms + travel_ms, self._on_passed, request)
