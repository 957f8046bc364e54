"""Moves requests through a deployment on a virtual clock. Times are in milliseconds.

A request is degraded by the ladder as it arrives, passes the tiers in order, and then comes to the gateway's own
`AdmissionController`, which gives it a replica, queues it or sheds it. It ends exactly once: with its last token, or in
`fail`. Every second the autoscalers and the ladder look at the load.

One pool without slots means engines behind a plain load balancer. A request then waits only while there is no replica.
"""

import itertools
import random
from array import array
from collections import deque
from heapq import heappop
from math import ceil, floor, inf

from trilemma.capacity.pools import (
    POOL_CLASSES,
    ApiPool,
    ReplicaGroup,
    ReplicaPool,
    ServerlessPool,
    SimulatedReplica,
    SimulatedRequest,
    SimulatedTicket,
    SimulatedTier,
)
from trilemma.capacity.spec import (
    DeploymentSpec,
    OutageSpec,
    PoolSpec,
    RequestChanges,
    SegmentPolicy,
    StatedSpeed,
)
from trilemma.errors import InputError
from trilemma.policy.admission import PACE_REPORT_S, TICK_S, AdmissionController, QueueLimits, RejectionCause
from trilemma.policy.backends import Balancer, FallbackChain, RouteTarget
from trilemma.policy.overload import DegradationStep, Rung, TenantShare, compute_pressure
from trilemma.pricing.price_lists import Prices
from trilemma.records.record import Failure
from trilemma.records.table import ANSWER_CACHE, OutageImpact
from trilemma.twin.demand import Demand
from trilemma.twin.engine import Sequence, VirtualClock, prefix_names
from trilemma.workload.distributions import PauseDistribution

MAX_SIMULATED_S = 8 * 86_400
_REJECTION_MS = 1.0  # without it, a closed loop would send again for ever at one instant
_TICK_MS = TICK_S * 1000
_SCRAPE_MS = 500.0
_FIRST_OUTPUT_POLL_MS = 5.0
_ANSWER_CACHE_SPEC = PoolSpec(
    name=ANSWER_CACHE, kind="api", speed=StatedSpeed(PauseDistribution(0.01, 0.01), 1e-5), prices=Prices.flat(0, 0)
)


class SimulatedDeployment:
    """A deployment as its clients see it. It is a `SimulatedService`."""

    def __init__(self, spec: DeploymentSpec, demand: Demand, *, streamed: bool) -> None:
        self.spec = spec
        self.streamed = streamed
        self.generates = demand.server.generates
        self.clock = VirtualClock()
        self.requests: list[SimulatedRequest] = []
        self.queued_series = array("d")
        self.rung_series = array("d")

        seed_of = demand.traffic.seed_of
        warmup_s = demand.window.warmup_s
        self.pools = [
            POOL_CLASSES[pool.kind](pool, number, self.clock, seed_of(f"delays{number or ''}"), self._end_reply)
            for number, pool in enumerate(spec.pools)
        ]
        first_rank = min(pool.rank for pool in spec.pools)
        for pool in self.pools:
            if isinstance(pool, ServerlessPool) and pool.spec.rank == first_rank and warmup_s:
                pool.warm_until_s = warmup_s
        self._gateway = _SimulatedGateway(self, spec.standings or (SegmentPolicy(),) * len(demand.traffic.segments))
        self._answer_cache: ApiPool | None = None
        if any(rung.step is DegradationStep.CACHED_ANSWERS for rung in spec.degradation.rungs):
            self._answer_cache = ApiPool(_ANSWER_CACHE_SPEC, len(self.pools), self.clock, 0, self._end_reply)
            self.pools.append(self._answer_cache)
        self.tiers = [SimulatedTier(tier, self.clock, seed_of(tier.name), self._advance) for tier in spec.tiers]
        groups: dict[str, ReplicaGroup] = {group.name: group for group in (*self.pools, *self.tiers)}
        for group in groups.values():
            group.open(midnight_s=warmup_s - spec.starts_at_s)
        self.outages = [
            SimulatedOutage(outage, [groups[name] for name in outage.components], self, warmup_s)
            for outage in spec.outages
        ]

        self._draw = random.Random(seed_of("reliefs")).random
        self._changes_requests = spec.reshaping != RequestChanges()
        self._rungs: tuple[Rung, ...] = ()
        self._in_flight = 0
        self._by_deadline = deque[SimulatedRequest]()  # it may still list requests that have ended
        self._ended: deque[tuple[float, Sequence]] | None = deque()  # None if no client waits for ends
        self.clock.call_at(0.0, self._tick, 0)

    def send(self, sequence: Sequence) -> None:
        """Takes a request from a client."""
        policy = self._gateway.policies[sequence.segment]
        request = SimulatedRequest(sequence, sequence.input_tokens, sequence.output_tokens, policy.priority)
        self.requests.append(request)
        self._in_flight += 1
        if not self._by_deadline:
            self.clock.call_at(sequence.deadline_ms, self._time_out)
        self._by_deadline.append(request)
        if self._changes_requests:
            self._apply_techniques(request)
        if self._rungs and not policy.exempt:
            request.rungs = self._rungs
            has_cached_answer = self._degrade(request)
            if has_cached_answer and self._answer_cache:
                self._answer_cache.in_flight += 1
                self._answer_cache.begin(sequence.arrival_ms, self._answer_cache.backends[0], request)
                return
        if self.tiers:
            self._advance(sequence.arrival_ms, request)
        else:
            self._gateway.submit(sequence.arrival_ms, request)

    def next_end(self, before_ms: float) -> tuple[float, Sequence] | None:
        """Runs until a request ends, and returns the time and the request."""
        events = self.clock.events
        ended = self._ended
        while not ended and events[0][0] < before_ms and (self._in_flight or before_ms < inf):
            now_ms, _, action, subject = heappop(events)
            action(now_ms, subject)
        return ended.popleft() if ended else None

    def serve(self, sequences: list[Sequence], until_ms: float) -> None:
        """Serves an open loop up to `until_ms`."""
        events = self.clock.events
        self._ended = None
        for sequence in sequences:
            due_ms = sequence.arrival_ms
            while events[0][0] < due_ms:
                now_ms, _, action, subject = heappop(events)
                action(now_ms, subject)
            self.send(sequence)
        self.next_end(until_ms)

    def close(self) -> None:
        """Drops its requests. For speed the garbage collector does not track them, so it could not free them."""
        self.requests.clear()
        self._by_deadline.clear()
        self.clock.events.clear()
        self._gateway.close()
        for outage in self.outages:
            outage.retried.clear()

    def reject(self, now_ms: float, request: SimulatedRequest, failure: Failure) -> None:
        """Fails a request after a moment. What the smaller model cannot take goes to the usual one instead."""
        if request.is_routed_to_small and failure is not Failure.SHED:
            request.is_routed_to_small = False
            self._advance(now_ms, request)
            return
        delay_ms = max(_REJECTION_MS, request.refusals_ms)
        self.clock.call_at(now_ms + delay_ms, self._deliver_rejection, (request, failure))

    def fail(self, now_ms: float, request: SimulatedRequest, failure: Failure) -> None:
        """Ends a request with an error, wherever it is."""
        request.failure = failure
        request.sent.deadline_ms = now_ms
        if request.waits_in:
            request.waits_in.queue.remove(request)
            request.waits_in = None
        had_replica = self._abort_attempt(now_ms, request)
        self._gateway.withdraw(request)
        self._finish(now_ms, request)
        if had_replica:
            self._gateway.serve_queue(now_ms)

    def retry(self, now_ms: float, request: SimulatedRequest, lost_replica: SimulatedReplica) -> None:
        """Moves a request off a lost replica, and sends it on again."""
        request.retries += 1
        if isinstance(lost_replica.pool, SimulatedTier):
            lost_replica.pool.leave(now_ms, lost_replica, request)
            self._advance(now_ms, request)
            return
        self._abort_attempt(now_ms, request)
        request.attempt = None
        request.replica = None
        self._gateway.resubmit(now_ms, request, lost_replica)

    def _apply_techniques(self, request: SimulatedRequest) -> None:
        changes = self.spec.reshaping
        if changes.cached_requests and self._draw() < changes.cached_requests:
            request.cached_tokens = int(request.input_tokens * changes.cached_prefix)
        request.output_tokens = changes.shorten(request.output_tokens)
        request.is_routed_to_small = changes.small_share > 0 and self._draw() < changes.small_share

    def _degrade(self, request: SimulatedRequest) -> bool:
        """Applies the ladder, and says whether a cache answers. A rung counts only where it changes something."""
        for position, (step, amount) in enumerate(request.rungs):
            bit = 1 << position
            before = (request.skipped_tiers, request.input_tokens, request.output_tokens)
            if step is DegradationStep.CACHED_ANSWERS and self._draw() < amount:
                request.applied_rungs |= bit | request.small_model_rung
                return True
            if step is DegradationStep.SMALLER_MODEL:
                if self._draw() < amount and not request.is_routed_to_small:
                    request.small_model_rung = request.small_model_rung or bit
            elif step is DegradationStep.SHORTER_PROMPT:
                request.input_tokens = max(1, ceil(request.input_tokens * (1 - amount)))
            elif step is DegradationStep.NO_TOOLS:
                request.input_tokens = max(1, request.input_tokens - int(amount))
            elif step is DegradationStep.CAP_OUTPUT:
                request.output_tokens = min(request.output_tokens, int(amount))
            for number, tier in enumerate(self.tiers):
                if tier.spec.skipped_by is step and tier.serves(request):
                    request.skipped_tiers |= 1 << number
            request.cached_tokens = min(request.cached_tokens, request.input_tokens - 1)
            if before != (request.skipped_tiers, request.input_tokens, request.output_tokens):
                request.applied_rungs |= bit
        return False

    def _advance(self, now_ms: float, request: SimulatedRequest) -> None:
        """Sends a request to its next tier, or after the last one to the gateway."""
        if request.is_done:
            return
        while request.next_tier < len(self.tiers):
            tier = self.tiers[request.next_tier]
            if request.skipped_tiers & (1 << request.next_tier) or not tier.serves(request):
                request.next_tier += 1
                continue
            if request.rungs and request.rungs[-1].step is DegradationStep.SHED and tier.is_backed_up:
                self.reject(now_ms, request, Failure.SHED)
            else:
                tier.enter(now_ms, request)
            return
        self._gateway.submit(now_ms, request)

    def _end_reply(self, replica: SimulatedReplica, now_ms: float, attempt: Sequence) -> None:
        if replica.is_lost:
            return
        request = replica.requests.pop(attempt, None)
        if request is None:
            return
        sent = request.sent
        sent.first_ms = attempt.first_ms
        sent.end_ms = attempt.end_ms
        sent.delay_ms = attempt.delay_ms
        replica.pool.release(now_ms, replica)
        if request.ticket:
            self._gateway.complete(now_ms, request.ticket, replica, attempt)
        else:
            replica.pool.in_flight -= 1
        self._finish(now_ms, request)
        if self._gateway.queue.lines:
            self._gateway.serve_queue(now_ms)

    def _deliver_rejection(self, now_ms: float, rejection: tuple[SimulatedRequest, Failure]) -> None:
        request, failure = rejection
        if not request.is_done:
            self.fail(now_ms, request, failure)

    def _abort_attempt(self, now_ms: float, request: SimulatedRequest) -> bool:
        """Takes a request off its pool's replica, and says whether it was on one."""
        replica = request.replica
        attempt = request.attempt
        if replica is None or attempt is None or replica.requests.pop(attempt, None) is None:
            return False
        if replica.runner and not replica.is_lost and attempt.deadline_ms > now_ms:
            replica.runner.engine.cancel(attempt)
        replica.pool.release(now_ms, replica)
        if request.ticket:
            self._gateway.admission.release(request.ticket, now_ms / 1000)
        else:
            replica.pool.in_flight -= 1
        return True

    def _finish(self, now_ms: float, request: SimulatedRequest) -> None:
        request.is_done = True
        request.ticket = None
        self._in_flight -= 1
        for replica in request.tier_replicas:
            assert isinstance(replica.pool, SimulatedTier)
            replica.pool.leave(now_ms, replica, request)
        if self._ended is not None:
            self._ended.append((now_ms, request.sent))

    def _time_out(self, now_ms: float, _: None) -> None:
        """Fails the requests whose clients have given up. Deadlines come in the order of sending."""
        requests = self._by_deadline
        while requests and (requests[0].is_done or requests[0].sent.deadline_ms <= now_ms):
            request = requests.popleft()
            if not request.is_done:
                self.fail(now_ms, request, Failure.TIMEOUT)
        if requests:
            self.clock.call_at(requests[0].sent.deadline_ms, self._time_out)

    def _tick(self, now_ms: float, second: int) -> None:
        if second > MAX_SIMULATED_S:
            raise InputError("a deployment may be simulated for up to a week; shorten the load")
        self._gateway.observe_pools(second)
        if self._answer_cache:
            self._answer_cache.tick(second, 0, 0, 0)
        tier_pressure = 0.0
        for tier in self.tiers:
            tier_pressure = max(tier_pressure, tier.observe(second))
        self._rungs = self._gateway.update_ladder(second, tier_pressure)
        self.queued_series.append(len(self._gateway.queue))
        self.rung_series.append(len(self._rungs))
        self.clock.call_at(now_ms + 1000, self._tick, second + 1)


class _ModelPools:
    """The pools of one model, rank by rank."""

    def __init__(self, pools: list[ReplicaPool], limits: QueueLimits) -> None:
        self.pools = sorted(pools, key=lambda pool: pool.spec.rank)
        self.ranks = [tuple(rank) for _, rank in itertools.groupby(self.pools, key=lambda pool: pool.spec.rank)]
        self.chain = FallbackChain(self.targets(is_smaller=False), self.ranks[0])
        self.arrivals = 0  # since the last tick
        # A call that only APIs could take gets their 429, unless the deployment has a queue.
        self.has_queue = limits != QueueLimits() or not all(isinstance(pool, ApiPool) for pool in pools)
        self.max_wait_s = limits.wait_s if self.has_queue else 0.0

    def targets(self, *, is_smaller: bool) -> tuple[tuple[RouteTarget[ReplicaPool], ...], ...]:
        return tuple(tuple(RouteTarget(pool, is_smaller=is_smaller) for pool in rank) for rank in self.ranks)

    def observe(self, second: int, queued: int, shed: int) -> None:
        """Ends a second in each pool. A pool scales for its own load, and for its share of all that lies beyond it."""
        outstanding = queued  # the requests in the queue, in this rank and in later ones
        for pool in self.pools:
            outstanding += pool.in_flight
        arrivals = self.arrivals  # that no earlier rank took
        self.arrivals = 0
        for rank in self.ranks:
            in_flight = 0
            starts = 0
            capacity = 0.0
            for pool in rank:
                in_flight += pool.in_flight
                starts += pool.starts
                capacity += pool.capacity
            work = in_flight + queued if capacity else outstanding
            pressure = compute_pressure(work + shed, capacity)
            sharing = [pool for pool in rank if not pool.is_down] if len(rank) > 1 else rank
            for pool in rank:
                share = 1 / len(sharing) if pool in sharing else 0.0
                pool_in_flight = pool.in_flight + (outstanding - in_flight) * share
                pool_arrivals = max(0.0, pool.starts + (arrivals - starts) * share)
                pool.tick(second, pool_in_flight, pool_arrivals, pool.measure_use(second, pressure))
                pool.starts = 0
            outstanding -= in_flight
            arrivals = max(0, arrivals - starts)


class _SimulatedGateway:
    """Plays the gateway's part around its `AdmissionController`: it makes tickets, and reports what replies show."""

    def __init__(self, deployment: SimulatedDeployment, policies: tuple[SegmentPolicy, ...]) -> None:
        spec = deployment.spec
        self.policies = policies
        self._deployment = deployment
        self._clock = deployment.clock
        self._pools = list(deployment.pools)
        self._now_ms = 0.0  # of the controller's current call
        self._is_ticking = False

        self._usual = _ModelPools([pool for pool in self._pools if not pool.spec.small], spec.admission)
        self._models = [self._usual]
        self._small = self._usual
        self._degraded_chain = self._usual.chain
        if small_pools := [pool for pool in self._pools if pool.spec.small]:
            self._small = _ModelPools(small_pools, spec.admission)
            self._models.append(self._small)
            ranks = self._small.targets(is_smaller=True) + self._usual.chain.ranks
            self._degraded_chain = self._usual.chain._replace(ranks=ranks)

        self.admission = AdmissionController(self._start, self._reject, spec.admission.size)
        self.admission.set_priorities({policy.priority for policy in policies})
        self.admission.pressure.configure(spec.degradation, self._pools)
        self.admission.pressure.active_rungs(self._usual.chain.primary)
        self.queue = self.admission.queue
        shares = {(policy.tenant, policy.priority): TenantShare(policy.weight) for policy in policies}
        self._shares = [shares[policy.tenant, policy.priority] for policy in policies]

        # With one pool and no slots there is nothing to decide, except while that pool has no replica.
        first_pool, *other_pools = self._pools
        is_unlimited = first_pool.spec.kind == "replicas" and first_pool.slots == inf and not first_pool.is_adaptive
        self._unlimited_pool = first_pool if is_unlimited and not other_pools else None
        self._fits_everywhere = min(pool.max_tokens for pool in self._pools)
        self._needs_prefixes = any(pool.spec.balancer is Balancer.PREFIX_AFFINITY for pool in self._pools)
        self._slots_free_with_time = any(pool.is_adaptive or isinstance(pool, ApiPool) for pool in self._pools)
        # Without these, nothing depends on how long replies take or on the gateway's tick, and both are left out.
        self._is_timed = spec.admission.wait_s != inf or any(pool.is_adaptive for pool in self._pools)
        self._learns_from_replies = self._is_timed or len(shares) > len({policy.priority for policy in policies})
        for pool in self._pools:
            pool.on_capacity = self.serve_queue
            if pool.is_adaptive and pool.spec.publishes_metrics:
                self._clock.call_at(_SCRAPE_MS, self._scrape, pool)

    def submit(self, now_ms: float, request: SimulatedRequest) -> None:
        """Gives a request that has passed the tiers to admission control, or straight to a plain load balancer."""
        tokens = request.input_tokens + request.output_tokens
        prefixes = prefix_names(request.sent) if self._needs_prefixes else ()
        pool = self._unlimited_pool
        if pool and pool.backends and tokens <= self._fits_everywhere:
            self._usual.arrivals += 1
            pool.in_flight += 1
            pool.begin(now_ms, pool.balancer.choose(pool.backends, pool.loads, prefixes), request)
            return

        model = self._small if request.is_routed_to_small else self._usual
        chain = self._degraded_chain if request.small_model_rung else model.chain
        if tokens > self._fits_everywhere:
            chain = _drop_pools_below(chain, tokens)
        if chain.ranks:
            segment = request.sent.segment
            request.ticket = SimulatedTicket(
                chain,
                now_ms / 1000,
                request.priority,
                self._shares[segment],
                self.policies[segment].limits,
                model.max_wait_s,
                self._deployment.streamed,
                prefixes,
                request.rungs,
                request=request,
            )
            self._admit(now_ms, request.ticket)
        else:
            self._deployment.reject(now_ms, request, Failure.REJECTED)
        if request.small_model_rung:
            self._small.arrivals += 1
        if not request.applied_rungs & request.small_model_rung:
            model.arrivals += 1

    def resubmit(self, now_ms: float, request: SimulatedRequest, lost_replica: SimulatedReplica) -> None:
        """Looks for another replica. As in the gateway, a request that had a slot in its first rank goes first."""
        ticket = request.ticket
        if ticket is None:
            self.submit(now_ms, request)
            return
        model = self._small if request.is_routed_to_small else self._usual
        model.arrivals += 1
        ticket.was_sent = True
        if model.has_queue and lost_replica.pool in ticket.chain.primary:
            ticket.is_retry = True
        self._admit(now_ms, ticket)

    def complete(self, now_ms: float, ticket: SimulatedTicket, replica: SimulatedReplica, attempt: Sequence) -> None:
        """Reports a successful reply, and frees its slot."""
        if self._learns_from_replies:
            first_output_s = None
            gaps_us = []
            if ticket.streams:
                first_output_s = (attempt.first_ms + attempt.delay_ms) / 1000 - ticket.started_s
            if ticket.streams and replica.adaptive and attempt.output_tokens > 1:
                gaps = attempt.output_tokens - 1
                gaps_us = [(attempt.end_ms - attempt.first_ms) * 1000 / gaps] * gaps
            tokens = attempt.output_tokens if self._deployment.generates else None
            ticket.note_success(
                replica, now_ms / 1000, first_output_s=first_output_s, output_tokens=tokens, gaps_us=gaps_us
            )
        self.admission.release(ticket, now_ms / 1000)

    def withdraw(self, request: SimulatedRequest) -> None:
        if request.ticket and request.ticket in self.queue:
            self.queue.remove(request.ticket)

    def serve_queue(self, now_ms: float) -> None:
        self._now_ms = now_ms
        self.admission.serve_queue(now_ms / 1000)

    def observe_pools(self, second: int) -> None:
        """Ends a second in every pool."""
        if self.queue.lines:
            self.serve_queue(second * 1000.0)  # a quota may have refilled
        for model in self._models:
            primary = model.chain.primary
            queued = 0
            for line, tickets in self.queue.lines.items():
                if line.chain.primary == primary:
                    queued += len(tickets)
            model.observe(second, queued, self.admission.pressure.shed.get(primary, 0))

    def update_ladder(self, second: int, tier_pressure: float) -> tuple[Rung, ...]:
        """Ends a second for the ladder, and returns its active rungs."""
        if not self._deployment.spec.degradation.rungs:
            self.admission.pressure.shed.clear()
            return ()
        self.admission.observe(second, self._pools, tier_pressure)
        return self.admission.pressure.active_rungs(self._usual.chain.primary)

    def close(self) -> None:
        """Drops the tickets that the queue's heap of deadlines may still list."""
        self.queue.pop_overdue(inf)

    def _admit(self, now_ms: float, ticket: SimulatedTicket) -> None:
        self._now_ms = now_ms
        if self.queue.lines:
            self._catch_up(now_ms)  # those that wait go first
        self.admission.submit(ticket, now_ms / 1000)
        if self._is_timed and self.queue.lines and not self._is_ticking:
            self._is_ticking = True
            self._clock.call_at((floor(now_ms / _TICK_MS) + 1) * _TICK_MS, self._tick)

    def _catch_up(self, now_ms: float) -> None:
        """Does for the queue what the mere passing of time calls for."""
        if self._slots_free_with_time:
            self.serve_queue(now_ms)
        elif self._is_timed:
            self._now_ms = now_ms
            self.admission.shed_overdue(now_ms / 1000)

    def _tick(self, now_ms: float, _: None) -> None:
        """Serves the queue at the gateway's tick, for as long as requests wait."""
        self._catch_up(now_ms)
        self._is_ticking = bool(self.queue.lines)
        if self._is_ticking:
            self._clock.call_at(now_ms + _TICK_MS, self._tick)

    def _start(self, ticket: SimulatedTicket) -> None:
        request = ticket.request
        replica = ticket.backend
        assert replica and ticket.target
        assert isinstance(replica.pool, ReplicaPool)
        if ticket.target.is_smaller:
            request.applied_rungs |= request.small_model_rung
        elif request.small_model_rung:
            request.applied_rungs &= ~request.small_model_rung
        attempt = replica.pool.begin(self._now_ms, replica, request)
        if replica.adaptive and ticket.streams:
            self._clock.call_at(attempt.arrival_ms, self._watch_first_output, (replica, attempt))

    def _reject(self, ticket: SimulatedTicket, cause: RejectionCause, wait_s: float) -> None:
        request = ticket.request
        request.ticket = None
        model = self._small if request.is_routed_to_small else self._usual
        has_no_backend = cause in (RejectionCause.NO_BACKEND, RejectionCause.NO_BACKEND_LEFT)
        failure = Failure.SHED
        if all(pool.is_down for pool in model.pools) or (has_no_backend and request.retries):
            failure = Failure.LOST
        elif request.refused_by and not model.has_queue and cause is not RejectionCause.LADDER:
            failure = Failure.QUOTA
        self._deployment.reject(self._now_ms, request, failure)

    def _watch_first_output(self, now_ms: float, watched: tuple[SimulatedReplica, Sequence]) -> None:
        """Follows a stream step by step, and tells the adaptive limit when its first token arrives."""
        replica, attempt = watched
        ticket = _running_ticket(replica, attempt)
        if ticket is None:
            return
        if attempt.first_ms == inf and replica.runner:
            replica.runner.catch_up(now_ms)
        next_ms = attempt.first_ms + attempt.delay_ms
        if next_ms == inf and replica.runner:
            next_ms = max(replica.runner.engine.clock_ms, now_ms + _FIRST_OUTPUT_POLL_MS)
        if next_ms > now_ms:
            self._clock.call_at(next_ms, self._watch_first_output, watched)
            return
        ticket.has_output = True
        ticket.note_first_output(replica, now_ms / 1000 - ticket.started_s)
        if ticket.limits.has_pace:
            self._clock.call_at(now_ms + PACE_REPORT_S * 1000, self._report_pace, watched)
        self.serve_queue(now_ms)

    def _report_pace(self, now_ms: float, watched: tuple[SimulatedReplica, Sequence]) -> None:
        """Tells the adaptive limit the mean gap between a running stream's tokens."""
        replica, attempt = watched
        ticket = _running_ticket(replica, attempt)
        if ticket is None or replica.runner is None:
            return
        replica.runner.catch_up(now_ms)
        gaps = replica.count_steps() - attempt.first_step
        if attempt.end_ms == inf and gaps > 0:
            ticket.note_pace(replica, (replica.runner.engine.clock_ms - attempt.first_ms) / gaps / 1000)
            self.serve_queue(now_ms)

    def _scrape(self, now_ms: float, pool: ReplicaPool) -> None:
        """Gives the adaptive limit each busy replica's metrics."""
        for replica in pool.backends:
            if replica.adaptive and replica.runner and replica.requests and not replica.is_lost:
                replica.adaptive.note_metrics(replica.read_metrics(now_ms), now_ms / 1000)
        self._clock.call_at(now_ms + _SCRAPE_MS, self._scrape, pool)


def _running_ticket(replica: SimulatedReplica, attempt: Sequence) -> SimulatedTicket | None:
    request = replica.requests.get(attempt)
    return None if request is None or replica.is_lost else request.ticket


def _drop_pools_below(chain: FallbackChain[ReplicaPool], tokens: int) -> FallbackChain[ReplicaPool]:
    """Returns the chain without the pools that cannot hold a request of so many tokens."""
    ranks = [tuple(target for target in rank if tokens <= target.pool.max_tokens) for rank in chain.ranks]
    return chain._replace(ranks=tuple(rank for rank in ranks if rank))


class SimulatedOutage:
    """The loss of replicas, of a pool or of a region.

    A reply that had begun is lost at once. Every other call hangs, as do those that are sent there until the loss is
    noticed. Then each is retried elsewhere, or is lost too if there is no failover.
    """

    def __init__(
        self, spec: OutageSpec, groups: list[ReplicaGroup], deployment: SimulatedDeployment, warmup_s: float
    ) -> None:
        self.retried: set[SimulatedRequest] = set()
        self._spec = spec
        self._groups = groups
        self._deployment = deployment
        self._at_ms = (warmup_s + spec.at_s) * 1000
        self._restored_ms = inf
        self._lost_replicas: dict[ReplicaGroup, list[SimulatedReplica]] = {}
        self._lost_requests = 0
        self._was_in_use = False
        deployment.clock.call_at(self._at_ms, self._strike)

    def impact(self) -> OutageImpact:
        """Returns what it did. A call that was retried and then failed, having lost its time here, counts as lost."""
        spec = self._deployment.spec
        failed_later = len([request for request in self.retried if request.failure is not None])
        return OutageImpact(
            text=self._spec.text,
            at_s=self._at_ms / 1000,
            noticed_s=self._at_ms / 1000 + spec.detect_s,
            restored_s=self._restored_ms / 1000 if self._restored_ms < inf else None,
            lost=self._lost_requests + failed_later,
            retried=len(self.retried) - failed_later,
            fails_over=spec.failover,
            depends_on_timing=self._was_in_use and (self._deployment.streamed or not spec.failover),
        )

    def _strike(self, now_ms: float, _: None) -> None:
        spec = self._spec
        detect_ms = self._deployment.spec.detect_s * 1000
        restore_ms = inf
        if spec.replicas or spec.for_s is not None:
            restore_ms = now_ms + max(detect_ms, (spec.for_s or 0.0) * 1000)
        for group in self._groups:
            self._lost_replicas[group] = group.lose(now_ms, spec.replicas)
            if any(replica.requests or replica.last_end_ms > replica.ready_ms for replica in group.history):
                self._was_in_use = True
        for replica in itertools.chain(*self._lost_replicas.values()):
            replica.pool.absences.append((now_ms, restore_ms))
            for request in list(replica.requests.values()):
                if not request.is_done and self._breaks_at_once(request, replica, now_ms):
                    self._lose(now_ms, request)
        self._deployment.clock.call_at(now_ms + detect_ms, self._notice)
        if restore_ms < inf:
            self._deployment.clock.call_at(restore_ms, self._restore)

    def _breaks_at_once(self, request: SimulatedRequest, replica: SimulatedReplica, now_ms: float) -> bool:
        """Says whether its stream had begun, or the replica was a tier's that held its client's connection."""
        if isinstance(replica.pool, SimulatedTier) and request.next_tier > self._deployment.tiers.index(replica.pool):
            return True
        attempt = request.attempt
        return self._deployment.streamed and attempt is not None and attempt.first_ms + attempt.delay_ms <= now_ms

    def _notice(self, now_ms: float, _: None) -> None:
        for group, replicas in self._lost_replicas.items():
            group.remove(replicas)
        for replica in itertools.chain(*self._lost_replicas.values()):
            for sequence, request in list(replica.requests.items()):
                if sequence not in replica.requests:
                    continue
                if self._deployment.spec.failover:
                    self.retried.add(request)
                    self._deployment.retry(now_ms, request, replica)
                else:
                    self._lose(now_ms, request)

    def _restore(self, now_ms: float, _: None) -> None:
        ready_ms = []
        for group, replicas in self._lost_replicas.items():
            ready_ms.append(group.restore(now_ms, len(replicas) if self._spec.replicas else None))
        self._restored_ms = max(ready_ms)
        for group in self._groups:
            group.on_capacity(now_ms)

    def _lose(self, now_ms: float, request: SimulatedRequest) -> None:
        self._lost_requests += 1
        self._deployment.fail(now_ms, request, Failure.LOST)
