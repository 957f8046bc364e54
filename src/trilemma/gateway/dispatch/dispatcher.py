"""Decides for each request whether, when and where it is served. It is given the time, and does no I/O.

A request's ticket goes through these steps:

1. `_open` finds its chain of pools, and reserves from its tenant's rate limits.
2. `_submit` gives it to admission control, which starts it, queues it or sheds it.
3. `_start_attempt`, once it has a slot, reserves the attempt's money and then from the pool's rate limits.
4. `_grant` tells the worker where to send it. If the attempt fails, `_fail_over` goes back to step 2.
5. `_finish` charges what it used. `_close` is the one place that frees all it holds, so that no way out leaks anything.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from trilemma.assistant.request import ANSWER_PURPOSE, SCORING_PURPOSE, CallUsage, RequestTrace
from trilemma.gateway.dispatch import rejections
from trilemma.gateway.dispatch.budgets import Budgets, SpendingPlan, estimate_reservation, price_attempt
from trilemma.gateway.dispatch.ledger import Ledger, ReplicaHours
from trilemma.gateway.dispatch.tickets import (
    ChainResolver,
    GatewayBackend,
    GatewayChain,
    GatewayPool,
    GatewayTarget,
    PastAttempt,
    Ticket,
    WriteLog,
    rank_name,
    tenant_account,
)
from trilemma.gateway.messages import (
    BAD_KEY,
    AbandonAttempt,
    AdmissionDenied,
    AdmissionRequest,
    AssistantAdmissionRequest,
    AssistantAdmitted,
    AssistantConcluded,
    AttemptFailed,
    AttemptFailure,
    BackendSilent,
    OutputCapRetry,
    OutputMetered,
    OutputStarted,
    PaceMeasured,
    Problem,
    Released,
    RequestFinished,
    SlotGrant,
    TicketMessage,
    WorkerLink,
    no_such_model,
)
from trilemma.gateway.setup import GatewaySetup, Tenant
from trilemma.policy.admission import AdmissionController, RejectionCause
from trilemma.policy.limits import Amount, Denial
from trilemma.policy.overload import DegradationStep, Rung, TenantShare
from trilemma.protocols.failures import ErrorCause
from trilemma.records.record import Failure, Phase, Record

_NOTHING = Amount()
_ONE_REQUEST = Amount(requests=1)
_BACKEND_CAUSES = (ErrorCause.BACKEND, ErrorCause.ACCOUNT)
_NOT_THE_BACKENDS_FAULT = (Failure.TOO_LARGE, Failure.GENERATOR)


class TicketObserver(Protocol):
    """Hears of every request that has finished."""

    def on_finished(self, message: RequestFinished, ticket: Ticket | None) -> None: ...


class Dispatcher:
    """Handles the workers' messages about requests, and answers them with grants and rejections."""

    def __init__(
        self, setup: GatewaySetup, ledger: Ledger, observer: TicketObserver, log: WriteLog, clock: Callable[[], float]
    ) -> None:
        self.ledger = ledger
        self.tickets: dict[str, Ticket] = {}  # the oldest first
        self.pools: dict[str, GatewayPool] = {}
        self.replica_hours = ReplicaHours(ledger, clock)
        self.budgets = Budgets(ledger)
        self._admission = AdmissionController(self._start_attempt, self._on_rejected)
        self.queue = self._admission.queue
        self.pressure = self._admission.pressure
        self._observer = observer
        self._log = log
        self._clock = clock
        self._shares: dict[str, TenantShare] = {}
        self._last_second_s = clock()
        self._random = random.Random(0).random
        self.configure(setup)

    def configure(self, setup: GatewaySetup) -> None:
        """Applies new settings. Requests in flight keep their slots, and those that wait are queued anew."""
        self.setup = setup
        self.pools = {config.name: self.pools.get(config.name) or GatewayPool(config) for config in setup.pools}
        for config in setup.pools:
            self.pools[config.name].configure(config)
        self.chains = ChainResolver(setup, self.pools)
        for tenant in setup.tenants.values():
            self._shares.setdefault(tenant.name, TenantShare()).weight = tenant.weight
        pools = self.pools.values()
        tenant_limits = {tenant_account(name): tenant.limits for name, tenant in setup.tenants.items()}
        self.ledger.configure(tenant_limits | {pool.account: pool.config.limits for pool in pools})
        self.replica_hours.configure((pool.account, pool.config) for pool in pools)
        self.queue.size = setup.queue_size
        self.pressure.configure(setup.ladder, pools)
        self._admission.set_priorities({tenant.priority for tenant in setup.tenants.values()})
        queued = [ticket for ticket in self.tickets.values() if ticket in self.queue]
        for ticket in queued:
            self.queue.remove(ticket)
        for ticket in sorted(queued, key=lambda ticket: -ticket.priority):
            ticket.was_dequeued = False
            self._resubmit(ticket)

    def receive(self, worker: WorkerLink, message: TicketMessage) -> None:
        """Handles one message from a worker."""
        if isinstance(message, AdmissionRequest):
            self._open(worker, message)
            return
        if isinstance(message, RequestFinished):
            self._finish(message)
            return
        ticket = self.tickets.get(message.ticket)
        if ticket is None or ticket.backend is None:
            return
        backend = ticket.backend
        if isinstance(message, OutputStarted):
            self._note_first_output(ticket, backend)
        elif isinstance(message, PaceMeasured):
            ticket.note_pace(backend, message.gap_s)
        elif isinstance(message, BackendSilent):
            if ticket.is_hung(backend, message.seconds, self.setup, self._clock()):
                self._abandon(ticket, backend, f"no sign of life within {message.seconds:.3g} s")
        elif isinstance(message, OutputMetered):
            self.budgets.meter(ticket, message.output_tokens, partial(self._end_stream, ticket))
        elif isinstance(message, OutputCapRetry):
            self._retry_with_other_cap(ticket, message.record)
        elif isinstance(message, AttemptFailed):
            self._fail_over(ticket, backend, message.failure, message.record)
        self._serve_queue()

    def tick(self) -> None:
        """Does what depends on time alone, such as deadlines and cooldowns. Call it several times a second."""
        self._serve_queue()
        self._wake_for_budgets()
        self.budgets.meter_replica_time(self._end_stream)
        now_s = self._clock()
        if now_s - self._last_second_s < 1:
            return
        self._last_second_s = max(self._last_second_s + 1, now_s - 0.5)
        self.replica_hours.bill()
        for rank in self._admission.observe(now_s, self.pools.values()):
            steps = ", ".join(rung.step for rung in self.pressure.active_rungs(rank))
            state = f"degraded: {steps}" if steps else "no longer degraded"
            self._log(f"Pool {rank_name(rank)} is {state}.")

    def backends(self) -> list[GatewayBackend]:
        return [backend for pool in self.pools.values() for backend in pool.backends]

    def note_health(self, backend: GatewayBackend, cause: str | None) -> None:
        """Takes a health check's result: why the backend is down, or None. Requests without output then leave it."""
        is_up = cause is None
        if backend.is_up != is_up:
            backend.is_up = is_up
            self._log(f"Backend {backend.name} is up." if is_up else f"Backend {backend.name} is down: {cause}.")
            backend.breaker.end_cooldown()
        if cause:
            for ticket in backend.tickets:
                self._abandon(ticket, backend, "it stopped answering health checks")
        self._serve_queue()

    def forget(self, worker: WorkerLink) -> None:
        """Ends the requests of a worker that died. Those that had been sent are charged for their input."""
        lost = [ticket for ticket in self.tickets.values() if ticket.worker is worker]
        # Those without a slot go first, so that they do not get the slots that the others free.
        for ticket in sorted(lost, key=lambda ticket: ticket.backend is not None):
            request = ticket.request
            record = _build_lost_record(self._clock() - request.arrived_s)
            record.request_id = request.ticket
            record.tenant = request.tenant or None
            if ticket.pool_reservation:
                record.input_tokens = request.input_tokens
                record.tokens_estimated = True
            self._finish(RequestFinished(request.ticket, record, request.arrived_s, inner_call=request.inner_call))

    def _open(self, worker: WorkerLink, request: AdmissionRequest) -> None:
        """Makes a new request's ticket, and reserves from its tenant's account."""
        tenant = self.setup.tenants.get(request.tenant)
        if tenant is None:
            worker.tell(AdmissionDenied(request.ticket, BAD_KEY))
            return
        chain = self.chains.resolve_by_model(tenant, request, smaller=False)
        if not chain.ranks:
            worker.tell(AdmissionDenied(request.ticket, self._explain_no_pool(request)))
            return
        ticket = Ticket(
            request=request,
            worker=worker,
            tenant=tenant,
            account=tenant_account(tenant.name),
            chain=chain,
            arrived_s=request.arrived_s,
            priority=tenant.priority,
            share=self._shares[tenant.name],
            limits=tenant.latency_limits_for(request.model),
            max_wait_s=tenant.max_wait_s,
            streams=request.streams,
            prefixes=request.prefixes,
            client_max_wait_s=request.max_wait_s,
            earlier_wait_s=request.inner_call.waited_s if request.inner_call else 0.0,
        )
        self.tickets[request.ticket] = ticket
        if rejections.is_read_too_late(tenant, self._clock() - request.arrived_s):
            self._reject(ticket, rejections.READ_TOO_LATE)
            return
        rungs = self.pressure.active_rungs(chain.primary)
        if rungs and not tenant.exempt:
            self._degrade(ticket, rungs)
        if request.holders and not self.chains.route_to_holders(ticket):
            self._reject(ticket, rejections.HOLDER_NOT_ALLOWED)
            return
        wanted = estimate_reservation(
            self.ledger, ticket.account, request, ticket.chain.targets, self.setup.assumed_output
        )
        if wanted is None:
            self._reject(ticket, rejections.UNPRICED)
            return
        if request.inner_call:  # the assistant's request that it serves has been counted
            wanted = wanted._replace(requests=0)
        self.ledger.take(ticket.account, wanted, partial(self._on_tenant_answer, ticket, wanted))

    def _explain_no_pool(self, request: AdmissionRequest) -> Problem:
        if not self.setup.find_pools(request.model):
            return no_such_model(request.model)
        if request.inner_call and request.inner_call.is_pinned:
            return rejections.out_of_region(request.model)
        return rejections.api_not_served(request.model, request.api)

    def _degrade(self, ticket: Ticket, rungs: tuple[Rung, ...]) -> None:
        """Applies the ladder. An assistant's auxiliary calls can only be shed, and a pinned one keeps its model."""
        request = ticket.request
        model = self.setup.models.get(request.model)
        may_use_smaller = bool(model and model.smaller) and request.api != "embeddings"
        if request.inner_call and request.inner_call.purpose != ANSWER_PURPOSE:
            may_use_smaller = False
            rungs = tuple(rung for rung in rungs if rung.step is DegradationStep.SHED)
        elif request.inner_call and request.inner_call.is_pinned:
            may_use_smaller = False
        ticket.rungs = rungs
        ticket.is_smaller = may_use_smaller and self._random() < dict(rungs).get(DegradationStep.SMALLER_MODEL, 0)
        ticket.chain = self.chains.resolve(ticket.tenant, request, smaller=ticket.is_smaller)

    def _on_tenant_answer(self, ticket: Ticket, wanted: Amount, denial: Denial | None) -> None:
        if denial:
            self._reject(ticket, rejections.limit_exceeded(denial, ticket.tenant.limits, wanted))
            return
        if ticket.is_closed:
            self.ledger.settle(ticket.account, wanted, _NOTHING)
            return
        ticket.tenant_reservation = wanted
        self._serve_queue()  # a pause may have ended since the last tick, and those who wait go first
        if self.setup.tenants.get(ticket.tenant.name) is ticket.tenant:
            self._submit(ticket)
        else:
            self._resubmit(ticket)

    def _submit(self, ticket: Ticket) -> None:
        """Gives a ticket to admission control. Scoring only uses spare slots, and adds neither pressure nor demand."""
        inner = ticket.request.inner_call
        if not (inner and inner.purpose == SCORING_PURPOSE):
            self._admission.submit(ticket, self._clock())
        elif not (ticket.chain.has_spare_capacity and self._admission.try_start(ticket, self._clock())):
            self._reject(ticket, rejections.SHED)

    def _resubmit(self, ticket: Ticket) -> None:
        """Submits a ticket whose tenant and chain may be from earlier settings."""
        request = ticket.request
        tenant = self.setup.tenants.get(request.tenant, ticket.tenant)
        ticket.tenant = tenant
        ticket.priority = tenant.priority
        ticket.limits = tenant.latency_limits_for(request.model)
        ticket.max_wait_s = tenant.max_wait_s
        chain = self.chains.resolve(tenant, request, smaller=ticket.is_smaller and request.model in self.setup.models)
        ticket.chain = chain._replace(tried=chain.tried | ticket.chain.tried)
        self._submit(ticket)

    def _serve_queue(self) -> None:
        if self.queue.lines:
            self._admission.serve_queue(self._clock())

    def _on_rejected(self, ticket: Ticket, cause: RejectionCause, wait_s: float) -> None:
        """Rejects a request for admission control. Without a problem, the client gets that of the last attempt."""
        problem: Problem | None = None
        if cause is RejectionCause.LADDER:
            problem = rejections.SHED
        elif cause is RejectionCause.QUEUE_FULL:
            problem = rejections.QUEUE_FULL
        elif cause is RejectionCause.DEADLINE:
            problem = rejections.deadline_exceeded(wait_s, ticket.deadline_s - ticket.arrived_s)
        elif cause is RejectionCause.NO_BACKEND:
            problem = ticket.budget_problem
            if problem is None and not ticket.past_attempts:
                problem = _explain_no_backend(ticket, min(wait_s, ticket.pool_wait_s))
        self._reject(ticket, problem)

    def _start_attempt(self, ticket: Ticket) -> None:
        """Reserves the money for a ticket that has got a slot."""
        target = ticket.target
        backend = ticket.backend
        assert target and backend
        pool = target.pool
        ticket.replica_share = self.replica_hours.join(backend.name)
        if not (ticket.tenant.limits.budgets or pool.config.limits.budgets):
            self._reserve_from_pool(ticket, target, backend, None)
            return
        on_funded = partial(self._reserve_from_pool, ticket, target, backend)
        on_denied = partial(self._on_unfunded, ticket, pool)
        self.budgets.reserve(ticket, target, self.setup.assumed_output, on_funded, on_denied)

    def _on_unfunded(self, ticket: Ticket, pool: GatewayPool, account: str, denial: Denial) -> None:
        """Gives the slot back. The request waits for the money, or looks for a pool that can be paid for."""
        self._release_slot(ticket, _NOTHING)
        is_cap = account == pool.account and denial.limit == "budget"
        problem = rejections.CAP_SPENT if is_cap else rejections.limit_exceeded(denial, ticket.tenant.limits, _NOTHING)
        has_other_pools = any(
            backend.pool is not pool and backend.is_healthy for backend in ticket.chain.untried_backends()
        )
        if is_cap and denial.is_final:
            self._avoid_pool(ticket, pool, denial, _NOTHING)
            self._resubmit(ticket)
        elif denial.is_final or (account == pool.account and has_other_pools):
            ticket.budget_problem = problem
            ticket.chain = ticket.chain.mark_tried(pool.backends)
            self._resubmit(ticket)
        else:
            ticket.budget_problem = problem
            may_wait = denial.limit == "budget" and self.budgets.may_be_refunded(account)
            if not (may_wait and self.budgets.waiting.add(ticket, account, self._clock(), self.setup.queue_size)):
                self._reject(ticket, problem)
        self._serve_queue()

    def _wake_for_budgets(self) -> None:
        """Lets the oldest requests that wait for money try again. Their time in the queue begins anew."""
        now_s = self._clock()
        for ticket in self.budgets.waiting.overdue(now_s, self.setup.connections.timeout_s / 2):
            self._reject(ticket, ticket.budget_problem)
        for ticket in self.budgets.waiting.wake():
            ticket.deadline_s = now_s + ticket.allowed_wait_s()
            ticket.budget_problem = None
            self._resubmit(ticket)

    def _reserve_from_pool(
        self, ticket: Ticket, target: GatewayTarget, backend: GatewayBackend, plan: SpendingPlan | None
    ) -> None:
        account = target.pool.account
        wanted = estimate_reservation(self.ledger, account, ticket.request, [target], self.setup.assumed_output)
        if wanted is None:
            self._on_pool_answer(ticket, target, backend, plan, _NOTHING, Denial("size", 0.0))
        else:
            self.ledger.take(account, wanted, partial(self._on_pool_answer, ticket, target, backend, plan, wanted))

    def _on_pool_answer(
        self,
        ticket: Ticket,
        target: GatewayTarget,
        backend: GatewayBackend,
        plan: SpendingPlan | None,
        wanted: Amount,
        denial: Denial | None,
    ) -> None:
        """Grants the attempt, unless the pool denied it, or the request or the backend is gone by now."""
        pool = target.pool
        is_gone = self.pools.get(pool.name) is not pool or backend not in pool.backends
        if not (denial or ticket.is_closed or is_gone):
            ticket.pool_reservation = wanted
            self._grant(ticket, target, backend, plan)
            return
        if not denial:
            self.ledger.settle(pool.account, wanted, _NOTHING)
        if ticket.is_closed:
            return
        self._release_slot(ticket, _NOTHING)
        if denial:
            self._avoid_pool(ticket, pool, denial, wanted)
        self._resubmit(ticket)
        self._serve_queue()

    def _grant(self, ticket: Ticket, target: GatewayTarget, backend: GatewayBackend, plan: SpendingPlan | None) -> None:
        pool = target.pool
        pool.is_capped = False
        is_watched = backend.adaptive is not None or ticket.is_probe
        grant = SlotGrant(
            ticket.request.ticket, backend.name, target.model, ticket.rungs, target.is_smaller, is_watched=is_watched
        )
        if plan:
            grant.output_cap = plan.output_cap
            grant.is_provisional = plan.is_provisional
            grant.meter_step = plan.meter_step
        if ticket.awaited_account is not None:
            self.budgets.waiting.remove(ticket)
        ticket.budget_problem = None
        if pool not in ticket.chain.primary:
            grant.is_overflow = ticket.chain.is_primary_healthy
            if not ticket.past_attempts:
                ticket.chain.note_unserved()
        ticket.worker.tell(grant)

    def _avoid_pool(self, ticket: Ticket, pool: GatewayPool, denial: Denial, wanted: Amount) -> None:
        """Pauses a pool whose account denied a request, or drops it from the chain if the request cannot wait for it.

        So a request that is too large or too expensive for a pool does not close it to smaller ones.
        """
        now_s = self._clock()
        allowed_s = ticket.allowed_wait_s()
        if not ticket.is_retry:
            allowed_s -= now_s - ticket.arrived_s
        if not denial.is_final and denial.limit != "size" and denial.wait_s <= allowed_s:
            pool.pause(denial, wanted, now_s)
            return
        ticket.chain = ticket.chain.mark_tried(pool.backends)
        if denial.wait_s and not denial.is_final:
            ticket.pool_wait_s = min(ticket.pool_wait_s, denial.wait_s)
        if denial.limit == "budget" and denial.is_final and not pool.is_capped:
            pool.is_capped = True
            self._log(f"Pool {pool.name} has reached its spend_cap.")

    def _note_first_output(self, ticket: Ticket, backend: GatewayBackend) -> None:
        """Learns from a stream as soon as it begins, so that a long reply does not keep a breaker open."""
        now_s = self._clock()
        ticket.has_output = True
        ticket.note_first_output(backend, now_s - ticket.started_s)
        if ticket.is_probe:
            backend.note_success(now_s, self._log, is_probe=True)
            backend.breaker.probes -= 1
            ticket.is_probe = False

    def _end_stream(self, ticket: Ticket, account: str, denial: Denial) -> None:
        """Has the worker end a stream whose next tokens cannot be paid for. It then reports what was used."""
        problem = rejections.BUDGET_SPENT if account == ticket.account else rejections.CAP_SPENT
        if denial.limit != "budget":
            problem = rejections.limit_exceeded(denial, ticket.tenant.limits, _NOTHING)
        ticket.worker.tell(AdmissionDenied(ticket.request.ticket, problem))

    def _retry_with_other_cap(self, ticket: Ticket, record: Record | None) -> None:
        """Tries again with a higher limit on output, or with none of the gateway's."""
        if record is None:
            self.budgets.note_cap_rejected(ticket)
        else:
            self.budgets.note_outgrown(ticket, record)
        ticket.is_retry = True
        self._discard_attempt(ticket, None, record)
        self._resubmit(ticket)

    def _abandon(self, ticket: Ticket, backend: GatewayBackend, reason: str) -> None:
        if ticket.may_fail_over(backend, self.setup):
            ticket.worker.tell(AbandonAttempt(ticket.request.ticket, backend.name, reason))

    def _fail_over(
        self, ticket: Ticket, backend: GatewayBackend, failure: AttemptFailure, record: Record | None
    ) -> None:
        """Ends a failed attempt, and looks for another backend."""
        now_s = self._clock()
        self._learn_from_attempt(ticket, backend, failure, None, now_s)
        may_retry = ticket.may_retry(backend, failure, self.setup, now_s)
        # If all that an overflow pool rejects went to the front of the queue, all traffic would.
        if backend.pool in ticket.chain.primary and failure.cause in _BACKEND_CAUSES:
            ticket.is_retry = True
        self._discard_attempt(ticket, failure.kind, record)
        ticket.chain = ticket.chain.mark_tried(backend.pool.backends if failure.kind is Failure.REJECTED else [backend])
        if may_retry:
            self._resubmit(ticket)
        else:
            self._reject(ticket, None)

    def _learn_from_attempt(
        self,
        ticket: Ticket,
        backend: GatewayBackend,
        failure: AttemptFailure | None,
        record: Record | None,
        now_s: float,
    ) -> None:
        """Updates a backend's health and speed from how an attempt on it ended."""
        if failure and failure.cause is ErrorCause.BACKPRESSURE:
            backend.back_off(ticket, failure, now_s)
        elif failure and failure.cause in _BACKEND_CAUSES and failure.kind not in _NOT_THE_BACKENDS_FAULT:
            backend.note_failure(ticket, failure, now_s, self._log, has_many_tenants=len(self.setup.tenants) > 1)
        elif record and record.error in (None, Failure.EMPTY):
            backend.note_success(now_s, self._log, is_probe=ticket.is_probe)
            ticket.note_success(
                backend,
                now_s,
                first_output_s=None if record.ttft_ms is None else max(0.0, record.ttft_ms - record.held_ms) / 1000,
                output_tokens=None if ticket.request.api == "embeddings" else record.output_tokens or 1,
                gaps_us=record.gaps_us,
            )
            # A 404 is a fault after all, if another backend of the pool had the model.
            for attempt in ticket.past_attempts:
                if attempt.error is Failure.NOT_FOUND and attempt.backend.pool is backend.pool:
                    attempt.backend.faults += 1

    def _discard_attempt(self, ticket: Ticket, error: Failure | None, record: Record | None) -> None:
        """Ends an attempt whose reply the client will not get, and charges what it used."""
        used = price_attempt(ticket, record, self.ledger)
        ticket.wasted_tokens += used.tokens
        if record and record.cost_usd:
            ticket.wasted_usd += record.cost_usd
        self._end_attempt(ticket, error, used)

    def _end_attempt(self, ticket: Ticket, error: Failure | None, used: Amount) -> None:
        if not (ticket.backend and ticket.target):
            return
        if ticket.pool_reservation:
            ticket.past_attempts.append(
                PastAttempt(ticket.backend, ticket.target, ticket.started_s, self._clock(), error)
            )
            ticket.was_sent = True
        self._release_slot(ticket, used)

    def _release_slot(self, ticket: Ticket, used: Amount) -> None:
        """Frees a ticket's slot, and settles with its pool's account and its budgets."""
        assert ticket.backend
        account = ticket.backend.pool.account
        reservation = ticket.pool_reservation
        ticket.pool_reservation = None
        self._admission.release(ticket, self._clock())
        used_of_pool = used
        if ticket.replica_share:
            ticket.replica_share.leave()
            ticket.replica_share = None
            used_of_pool = used._replace(usd=0.0)  # the pool pays for its replicas' time as that passes
        if reservation:
            self.ledger.settle(account, reservation, used_of_pool)
        self.budgets.release(ticket, used.usd)

    def _reject(self, ticket: Ticket, problem: Problem | None) -> None:
        if not ticket.is_closed:
            self._close(ticket, None, _NOTHING)
            ticket.worker.tell(AdmissionDenied(ticket.request.ticket, problem))

    def _finish(self, message: RequestFinished) -> None:
        """Ends a request for good, and completes its record."""
        record = message.record
        ticket = self.tickets.pop(message.ticket, None)
        if ticket is None:
            record.phase = Phase.UNROUTED
        elif not ticket.is_closed:
            now_s = self._clock()
            self.budgets.estimate_unseen(ticket, record, now_s)
            used = price_attempt(ticket, record, self.ledger)
            self.budgets.learn(ticket, record, message.seen_tokens)
            if ticket.backend and ticket.pool_reservation:
                self._learn_from_attempt(ticket, ticket.backend, message.failure, record, now_s)
            self._close(ticket, record.error, used)
        if ticket and ticket.wasted_usd and (record.cost_usd is not None or record.input_tokens is None):
            record.cost_usd = round((record.cost_usd or 0) + ticket.wasted_usd, 12)
            record.tokens_estimated = True
        self._observer.on_finished(message, ticket)
        self._serve_queue()

    def _close(self, ticket: Ticket, error: Failure | None, used: Amount) -> None:
        """Frees all that a ticket holds. A request that reached no backend does not count against its tenant's rate."""
        ticket.is_closed = True
        reservation = ticket.tenant_reservation
        ticket.tenant_reservation = None
        if ticket in self.queue:
            self.queue.remove(ticket)
        self.budgets.waiting.remove(ticket)
        self._end_attempt(ticket, error, used)
        if reservation:
            requests = reservation.requests if ticket.past_attempts else 0
            total = Amount(requests, used.tokens + ticket.wasted_tokens, ticket.owed_usd)
            self.ledger.settle(ticket.account, reservation, total)


def _explain_no_backend(ticket: Ticket, wait_s: float) -> Problem:
    is_capped = any(target.pool.is_capped for target in ticket.chain.targets)
    if ticket.request.holders and wait_s == math.inf and not is_capped:
        return rejections.HOLDER_DOWN
    return rejections.no_backend(wait_s, was_denied=bool(ticket.chain.tried))


def _build_lost_record(elapsed_s: float) -> Record:
    e2e_ms = round(elapsed_s * 1000, 3)
    return Record(index=0, start_s=0.0, e2e_ms=e2e_ms, error=Failure.LOST, error_message="the gateway's worker died")


@dataclass
class AssistantAdmission:
    """A request to an assistant, as the dispatcher knows it. It holds no slot: each of its calls has a ticket."""

    request: AssistantAdmissionRequest
    worker: WorkerLink
    has_reservation: bool = False
    record: Record | None = None  # once its client has the whole reply, or has left
    trace: RequestTrace = field(default_factory=RequestTrace)
    avoided_usd: dict[str, float | None] = field(default_factory=dict)  # the price of what each technique avoided


class AssistantAdmissions:
    """Admits requests to assistants. Each counts once against its tenant's limits, whatever calls it makes."""

    def __init__(
        self, dispatcher: Dispatcher, on_concluded: Callable[[AssistantAdmission], None], clock: Callable[[], float]
    ) -> None:
        self.open: dict[str, AssistantAdmission] = {}  # the oldest first
        self._dispatcher = dispatcher
        self._on_concluded = on_concluded
        self._clock = clock

    def receive(self, worker: WorkerLink, message: AssistantAdmissionRequest | Released | AssistantConcluded) -> None:
        """Handles one message from a worker."""
        if isinstance(message, AssistantAdmissionRequest):
            admission = AssistantAdmission(message, worker)
            self.open[message.ticket] = admission
            tenant = self._dispatcher.setup.tenants.get(message.tenant)
            if tenant is None:
                worker.tell(AdmissionDenied(message.ticket, BAD_KEY))
                return
            on_answer = partial(self._on_tenant_answer, admission, tenant)
            self._dispatcher.ledger.take(tenant_account(tenant.name), _ONE_REQUEST, on_answer)
        elif isinstance(message, Released):
            self._release(self.open[message.ticket], message.record)
        else:
            admission = self.open.pop(message.ticket)
            admission.trace = message.trace
            for name, effect in message.trace.effects.items():
                if effect.usage_without_stage:
                    admission.avoided_usd[name] = self._price(admission.request.tenant, effect.usage_without_stage)
            self._on_concluded(admission)

    def forget(self, worker: WorkerLink) -> None:
        """Ends the requests of a worker that died."""
        for admission in [admission for admission in self.open.values() if admission.worker is worker]:
            if admission.record is None:
                self._release(admission, _build_lost_record(self._clock() - admission.request.arrived_s))
            self._on_concluded(self.open.pop(admission.request.ticket))

    def _on_tenant_answer(self, admission: AssistantAdmission, tenant: Tenant, denial: Denial | None) -> None:
        """Admits a request with the rungs of the highest ladder among its models'."""
        request = admission.request
        if denial:
            admission.worker.tell(
                AdmissionDenied(request.ticket, rejections.limit_exceeded(denial, tenant.limits, _ONE_REQUEST))
            )
            return
        if admission.record is not None:
            self._dispatcher.ledger.settle(tenant_account(tenant.name), _ONE_REQUEST, _NOTHING)
            return
        admission.has_reservation = True
        ranks = [] if tenant.exempt else [self._chain(tenant, model).primary for model in request.models]
        ladders = [self._dispatcher.pressure.active_rungs(rank) for rank in ranks if rank]
        admission.worker.tell(AssistantAdmitted(request.ticket, max(ladders, key=len, default=())))

    def _release(self, admission: AssistantAdmission, record: Record) -> None:
        admission.record = record
        if admission.has_reservation:
            admission.has_reservation = False
            self._dispatcher.ledger.settle(tenant_account(admission.request.tenant), _ONE_REQUEST, _ONE_REQUEST)

    def _chain(self, tenant: Tenant, model: str) -> GatewayChain:
        return self._dispatcher.chains.build(tenant, "chat", model, smaller=False)

    def _price(self, tenant_name: str, usage: CallUsage) -> float | None:
        """Prices an avoided call at the first pool that it would have gone to. Negative input is of added tokens."""
        tenant = self._dispatcher.setup.tenants.get(tenant_name)
        target = next(self._chain(tenant, usage.model).targets, None) if tenant else None
        if target is None or usage.input is None:
            return None
        now_unix = self._dispatcher.ledger.unix_clock()
        prices = target.pool.get_prices(target.model, now_unix)
        if prices is None:
            return None
        usd = prices.cost_of_one(now_unix, abs(usage.input), usage.output or 0, 0, 0, 0, 0)
        return -usd if usage.input < 0 else usd
