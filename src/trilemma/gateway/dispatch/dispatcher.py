"""Decides for each request whether, when and where it is served. It is told the time, and does no I/O.

A ticket takes from its tenant's account, waits in the queue if no slot is free, takes a slot, reserves that
try's money, and takes from the pool's account. `_give_up` is the one place that frees all of those, so that no way out
can leak one.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Protocol

from trilemma.gateway.dispatch import failover, refusals
from trilemma.gateway.dispatch.budget_plans import Plan
from trilemma.gateway.dispatch.budgets import Budgets
from trilemma.gateway.dispatch.charges import use_of
from trilemma.gateway.dispatch.fleet import Group, Member, Standing
from trilemma.gateway.dispatch.lanes import Lane, Stop
from trilemma.gateway.dispatch.lateness import READ_TOO_LATE, is_read_too_late
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.outcomes import learn_from, note_first_output
from trilemma.gateway.dispatch.pressure import Pressure
from trilemma.gateway.dispatch.replica_hours import ReplicaHours
from trilemma.gateway.dispatch.reservations import pause, wanted_of
from trilemma.gateway.dispatch.routing import Lanes
from trilemma.gateway.dispatch.tickets import Ticket, Try, account_of
from trilemma.gateway.dispatch.timings import note_left, note_pace, note_sent
from trilemma.gateway.dispatch.waits import allowed_wait_s, expected_wait_s
from trilemma.gateway.messages import (
    Abandon,
    Ask,
    Began,
    Fault,
    Finished,
    Grant,
    Metered,
    Paced,
    Recap,
    Refusal,
    Silent,
    TicketReport,
    ToWorker,
)
from trilemma.gateway.problems import BAD_KEY, Problem, no_such_model
from trilemma.gateway.setup import Setup
from trilemma.pipeline.hosts import ANSWER, SCORING
from trilemma.policy.allowance import Amount, Denial
from trilemma.policy.fairness import FairQueue, Line, Share
from trilemma.policy.ladder import Relief
from trilemma.records.record import Failure, Phase, Record

_RETRIES_FIRST = 1000  # added to the priority of a request that was admitted once


class Observer(Protocol):
    def finished(self, report: Finished, ticket: Ticket | None) -> None: ...


class Dispatcher:
    def __init__(
        self, setup: Setup, ledger: Ledger, observer: Observer, say: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self.ledger, self._observer, self._say, self._clock = ledger, observer, say, clock
        self.tickets: dict[str, Ticket] = {}  # the oldest first
        self.groups: dict[str, Group] = {}
        self.replica_hours = ReplicaHours(ledger, clock)
        self.queue, self.pressure = FairQueue[Ticket, Lane](setup.queue_size), Pressure(say)
        self.budgets = Budgets(ledger)
        self._shares: dict[str, Share] = {}
        self._second_s, self._draw, self._is_serving = clock(), random.Random(0).random, False
        self.configure(setup)

    def configure(self, setup: Setup) -> None:
        """Requests in flight keep their slots, and those that wait take their places under the new settings."""
        self.setup, self.queue.size = setup, setup.queue_size
        priorities = {tenant.priority for tenant in setup.tenants.values()}
        self._standings = {max(priorities): Standing.HIGHEST if len(priorities) > 1 else Standing.EQUAL}
        self.groups = {pool.name: self.groups.get(pool.name) or Group(pool) for pool in setup.pools}
        for pool in setup.pools:
            self.groups[pool.name].configure(pool)
        self._lanes = Lanes(setup, self.groups)
        for tenant in setup.tenants.values():
            self._shares.setdefault(tenant.name, Share()).weight = tenant.weight
        terms = {account_of(name): tenant.terms for name, tenant in setup.tenants.items()}
        self.ledger.configure(terms | {group.account: group.pool.terms for group in self.groups.values()})
        self.replica_hours.configure((group.account, group.pool) for group in self.groups.values())
        self.pressure.configure(setup.degradation, self.groups.values())
        waiting = [ticket for ticket in self.tickets.values() if ticket in self.queue]
        for ticket in waiting:
            self.queue.remove(ticket)
        for ticket in sorted(waiting, key=lambda own: -own.tenant.priority):
            ticket.has_queued = False
            self._enter(ticket, anew=True)

    def receive(self, worker: ToWorker, report: TicketReport) -> None:
        if isinstance(report, Ask):
            self._open(worker, report)
        elif isinstance(report, Finished):
            self._finish(report)
        elif (ticket := self.tickets.get(report.ticket)) and ticket.member:
            if isinstance(report, Began):
                note_first_output(ticket, self._clock(), self._say)
            elif isinstance(report, Paced):
                note_pace(ticket, ticket.member, report.gap_s)
            elif isinstance(report, Silent):
                if failover.is_hung(ticket, ticket.member, report.seconds, self.setup, self._clock()):
                    self._abandon(ticket, ticket.member, f"no sign of life within {report.seconds:.3g} s")
            elif isinstance(report, Metered):
                self.budgets.meter(ticket, report.output_tokens, partial(self._end_stream, ticket))
            elif isinstance(report, Recap):
                self._recap(ticket, report.record)
            else:
                self._fail_over(ticket, report.fault, report.record)
            self._serve_the_queue()

    def tick(self) -> None:
        """Several times a second, since rests and deadlines end with time alone."""
        self._serve_the_queue()
        self._wake_for_budgets()
        self.budgets.meter_replica_time(self._end_stream)
        if (now_s := self._clock()) - self._second_s >= 1:
            self._second_s = max(self._second_s + 1, now_s - 0.5)
            self.replica_hours.bill()
            queued = [(line.lane, len(tickets)) for line, tickets in self.queue.lines.items()]
            self.pressure.observe(now_s, self.groups.values(), queued)

    def note_health(self, member: Member, cause: str | None) -> None:
        """Requests without output leave a back end that is down, where they have somewhere to go."""
        if member.is_up != (cause is None):
            member.is_up = cause is None
            self._say(f"Back end {member.name} is " + (f"down: {cause}." if cause else "up."))
            member.breaker.hasten()
        for ticket in member.tickets if cause else ():
            self._abandon(ticket, member, "it stopped answering health checks")
        self._serve_the_queue()

    def forget(self, worker: ToWorker) -> None:
        """It died. What its requests had used is unknown, so those that were sent are charged for their input."""
        lost = [ticket for ticket in self.tickets.values() if ticket.worker is worker]
        for ticket in sorted(lost, key=lambda own: own.member is not None):
            ask = ticket.ask
            record = Record(index=0, start_s=0.0, e2e_ms=round((self._clock() - ask.arrived_s) * 1000, 3))
            record.error, record.error_message = Failure.LOST, "the gateway's worker died"
            record.request_id, record.tenant = ask.ticket, ask.tenant or None
            if ticket.held_of_pool:
                record.input_tokens, record.tokens_estimated = ask.input_tokens, True
            self._finish(Finished(ask.ticket, record, ask.arrived_s, inner=ask.inner))

    def _open(self, worker: ToWorker, ask: Ask) -> None:
        setup, tenant = self.setup, self.setup.tenants.get(ask.tenant)
        if tenant is None or not (lane := self._lanes.usual(tenant, ask, smaller=False)).ranks:
            known = tenant and setup.pools_of(ask.model)
            problem = refusals.not_in_this_api(ask.model, ask.api) if known else no_such_model(ask.model)
            problem = refusals.out_of_region(ask.model) if known and ask.inner and ask.inner.is_pinned else problem
            worker.tell(Refusal(ask.ticket, problem if tenant else BAD_KEY))
            return
        self.tickets[ask.ticket] = ticket = Ticket(ask, worker, tenant, self._shares[tenant.name], lane)
        if is_read_too_late(tenant, self._clock() - ask.arrived_s):
            self._refuse(ticket, READ_TOO_LATE)
            return
        if (rungs := self.pressure.rungs_at(lane.home)) and not tenant.exempt:
            has_smaller = ask.model in setup.models and setup.models[ask.model].smaller and ask.api != "embeddings"
            if ask.inner and (ask.inner.is_pinned or ask.inner.purpose != ANSWER):
                has_smaller, rungs = (
                    False,
                    tuple(r for r in rungs if ask.inner.purpose == ANSWER or r.relief is Relief.SHED),
                )
            ticket.is_smaller = bool(has_smaller) and self._draw() < dict(rungs).get(Relief.SMALLER_MODEL, 0)
            ticket.rungs = rungs
            ticket.lane = self._lanes.of(tenant, ask, smaller=ticket.is_smaller)
        if ask.holders and not self._lanes.pin(ticket):
            self._refuse(ticket, refusals.HOLDER_OUT_OF_REACH)
            return
        wanted = wanted_of(self.ledger, ticket.account, ask, ticket.lane.stops, setup.assumed_output)
        if wanted is None:
            self._refuse(ticket, refusals.UNPRICED)
        else:
            wanted = wanted._replace(requests=0) if ask.inner else wanted
            self.ledger.take(ticket.account, wanted, partial(self._admit, ticket, wanted))

    def _admit(self, ticket: Ticket, wanted: Amount, denial: Denial | None) -> None:
        if denial:
            self._refuse(ticket, refusals.denied(denial, ticket.tenant.terms, wanted))
        elif ticket.is_over:
            self.ledger.settle(ticket.account, wanted, Amount())
        else:
            ticket.held = wanted
            self._serve_the_queue()  # a pause may have ended since the last tick, and those who wait go first
            self._enter(ticket, anew=self.setup.tenants.get(ticket.tenant.name) is not ticket.tenant)

    def _enter(self, ticket: Ticket, *, anew: bool) -> None:
        """`anew` where the settings may have changed since its lane was found."""
        now_s, ask = self._clock(), ticket.ask
        if anew:
            ticket.tenant = self.setup.tenants.get(ask.tenant, ticket.tenant)
            lane = self._lanes.of(ticket.tenant, ask, smaller=ticket.is_smaller and ask.model in self.setup.models)
            ticket.lane = lane._replace(tried=lane.tried | ticket.lane.tried)
        is_spare = bool(ask.inner and ask.inner.purpose == SCORING)
        if (not is_spare or ticket.lane.has_spare_room) and (found := self._find(ticket, now_s)):
            self._place(ticket, *found)
            return
        if is_spare:  # which is no pressure, and no demand
            self._refuse(ticket, refusals.SHED)
            return
        lane = ticket.lane
        is_retry = ticket.is_retry
        waited_s = ask.inner.waited_s if ask.inner else 0.0
        ticket.deadline_s = ticket.deadline_s or ask.arrived_s + max(0.0, allowed_wait_s(ticket) - waited_s)
        line = Line(ticket.tenant.priority + _RETRIES_FIRST * is_retry, ticket.share, lane)
        serving, reopens_s = lane.serving(now_s), lane.reopens_s(now_s)
        allowed_s = allowed_wait_s(ticket) if is_retry else ticket.deadline_s - now_s
        if not serving and reopens_s - now_s > allowed_s:
            wait_s = min(reopens_s - now_s, ticket.pool_wait_s)
            problem = refusals.unavailable(wait_s, closed=bool(lane.tried))
            if ask.holders and wait_s == math.inf and not any(stop.group.is_capped for stop in lane.stops):
                problem = refusals.HOLDER_DOWN
            self._refuse(ticket, ticket.budget_problem or (None if ticket.tries else problem))
        elif is_retry:
            self.queue.offer(ticket, line, math.inf)
        elif ticket.has_queued:  # its turn had come, and a pool's quota sent it back
            self.queue.offer(ticket, line, ticket.deadline_s, first=True)
        elif any(rung.relief is Relief.SHED for rung in ticket.rungs):
            self._shed(ticket, refusals.SHED)
        elif (wait_s := expected_wait_s(self.queue, line, serving, now_s)) >= allowed_s:
            self._shed(ticket, refusals.too_late(wait_s, ticket.deadline_s - ask.arrived_s))
        elif pushed_out := self.queue.offer(ticket, line, ticket.deadline_s):
            self._shed(pushed_out, refusals.QUEUE_FULL)

    def _find(self, ticket: Ticket, now_s: float, *, is_last_chance: bool = False) -> tuple[Stop, Member] | None:
        """Finds a free slot. A backend that only may be full is no reason to shed a request, or to overflow."""
        standing = self._standings.get(ticket.tenant.priority, Standing.LOWER)
        if is_last_chance or len(ticket.lane.ranks) > 1:
            standing |= Standing.URGENT
        return ticket.lane.find(now_s, ticket.ask.prefixes, standing=standing)

    def _serve_the_queue(self) -> None:
        if not self.queue.lines or self._is_serving:
            return
        now_s, self._is_serving = self._clock(), True
        try:
            for ticket in self.queue.overdue(now_s):
                self._shed(ticket, refusals.too_late(0.0, ticket.deadline_s - ticket.ask.arrived_s))
            while self._serve_one(now_s):
                pass
        finally:
            self._is_serving = False

    def _serve_one(self, now_s: float) -> bool:
        full = set[Lane]()
        for ticket, line in self.queue.heads():
            if line.lane in full:
                continue
            if found := self._find(ticket, now_s):
                ticket.has_queued = True
                ticket.charged_s = self.queue.serve(ticket, found[0].group.hold_s or 1.0)
                self._place(ticket, *found)
                return True
            if (
                ticket.tries
                and not line.lane.serving(now_s)
                and line.lane.reopens_s(now_s) - now_s > allowed_wait_s(ticket)
            ):
                self._refuse(ticket, None)
                return True
            if not ticket.is_retry:
                full.add(line.lane)
        return False

    def _place(self, ticket: Ticket, stop: Stop, member: Member) -> None:
        group, priority = stop.group, ticket.tenant.priority
        ticket.stop, ticket.member, ticket.is_probe = stop, member, member.breaker.is_open
        ticket.placed_s = self._clock()
        ticket.replica_share = self.replica_hours.join(member.name)
        member.tickets[ticket], group.by_priority[priority] = None, group.by_priority.get(priority, 0) + 1
        member.breaker.probes += ticket.is_probe
        note_sent(ticket, member)
        if not (ticket.tenant.terms.budgets or group.pool.terms.budgets):
            self._take_from_pool(ticket, stop, member, None)
            return
        funded = partial(self._take_from_pool, ticket, stop, member)
        self.budgets.reserve(ticket, stop, self.setup.assumed_output, funded, partial(self._unfunded, ticket, group))

    def _take_from_pool(self, ticket: Ticket, stop: Stop, member: Member, plan: Plan | None) -> None:
        account = stop.group.account
        wanted = wanted_of(self.ledger, account, ticket.ask, [stop], self.setup.assumed_output)
        if wanted is None:
            self._grant(ticket, stop, member, plan, Amount(), Denial("size", 0.0))
        else:
            self.ledger.take(account, wanted, partial(self._grant, ticket, stop, member, plan, wanted))

    def _unfunded(self, ticket: Ticket, group: Group, account: str, denial: Denial) -> None:
        """Gives the slot back. The request waits for the money, or looks for a pool that can be paid for."""
        self._leave(ticket, Amount())
        is_cap = account == group.account and denial.limit == "budget"
        problem = refusals.CAP_SPENT if is_cap else refusals.denied(denial, ticket.tenant.terms, Amount())
        has_other_pools = any(member.group is not group and member.is_well for member in ticket.lane.left())
        if is_cap and denial.lasts:
            self._heed(ticket, group, denial, Amount())
            self._enter(ticket, anew=True)
        elif denial.lasts or (account == group.account and has_other_pools):
            ticket.budget_problem = problem
            ticket.lane = _without(ticket.lane, group.members)
            self._enter(ticket, anew=True)
        else:
            ticket.budget_problem = problem
            may_wait = denial.limit == "budget" and self.budgets.may_be_refunded(account)
            if not (may_wait and self.budgets.waiting.add(ticket, account, self._clock(), self.setup.queue_size)):
                self._refuse(ticket, problem)
        self._serve_the_queue()

    def _wake_for_budgets(self) -> None:
        """Lets the oldest requests that wait for money try again. Their time in the queue begins anew."""
        now_s = self._clock()
        for ticket in self.budgets.waiting.overdue(now_s, self.setup.bounds.timeout_s / 2):
            self._refuse(ticket, ticket.budget_problem)
        for ticket in self.budgets.waiting.wake():
            ticket.deadline_s = now_s + allowed_wait_s(ticket)
            ticket.budget_problem = None
            self._enter(ticket, anew=True)

    def _end_stream(self, ticket: Ticket, account: str, denial: Denial) -> None:
        """Has the worker end a stream whose next tokens cannot be paid for. It then reports what was used."""
        problem = refusals.BUDGET_SPENT if account == ticket.account else refusals.CAP_SPENT
        if denial.limit != "budget":
            problem = refusals.denied(denial, ticket.tenant.terms, Amount())
        ticket.worker.tell(Refusal(ticket.ask.ticket, problem))

    def _recap(self, ticket: Ticket, record: Record | None) -> None:
        """Tries again with a higher limit on output, or with none of ours."""
        if record is None:
            self.budgets.note_cap_refused(ticket)
        else:
            self.budgets.note_outgrown(ticket, record)
        ticket.is_retry = True
        self._waste_try(ticket, None, record)
        self._enter(ticket, anew=True)

    def _grant(
        self, ticket: Ticket, stop: Stop, member: Member, plan: Plan | None, wanted: Amount, denial: Denial | None
    ) -> None:
        group = stop.group
        is_gone = self.groups.get(group.name) is not group or member not in group.members
        if not denial and not ticket.is_over and not is_gone:
            ticket.held_of_pool, group.is_capped = wanted, False
            watched = member.adaptive is not None or ticket.is_probe
            grant = Grant(ticket.ask.ticket, member.name, stop.model, ticket.rungs, stop.is_smaller, watched=watched)
            if plan:
                grant.output_cap = plan.output_cap
                grant.is_provisional = plan.is_provisional
                grant.meter_step = plan.meter_step
            self.budgets.waiting.remove(ticket)
            ticket.budget_problem = None
            if group not in ticket.lane.home and not ticket.tries:
                _turn_away(ticket.lane)
            grant.is_overflow = group not in ticket.lane.home and ticket.lane.is_home_well
            ticket.worker.tell(grant)
            return
        if not denial:
            self.ledger.settle(group.account, wanted, Amount())
        if not ticket.is_over:
            self._leave(ticket, Amount())
            if denial:
                self._heed(ticket, group, denial, wanted)
            self._enter(ticket, anew=True)
            self._serve_the_queue()

    def _heed(self, ticket: Ticket, group: Group, denial: Denial, wanted: Amount) -> None:
        """A request that is too large or too dear for a pool must not close it to smaller ones."""
        now_s = self._clock()
        allowed_s = allowed_wait_s(ticket) - (0.0 if ticket.is_retry else now_s - ticket.ask.arrived_s)
        if denial.lasts or denial.limit == "size" or denial.wait_s > allowed_s:
            ticket.lane = _without(ticket.lane, group.members)
            ticket.pool_wait_s = min(ticket.pool_wait_s, math.inf if denial.lasts else denial.wait_s or math.inf)
            if denial.limit == "budget" and denial.lasts and not group.is_capped:
                group.is_capped = True
                self._say(f"Pool {group.name} has reached its spend_cap.")
        else:
            pause(group, denial, wanted, now_s)

    def _abandon(self, ticket: Ticket, member: Member, reason: str) -> None:
        if failover.may_move(ticket, member, self.setup):
            ticket.worker.tell(Abandon(ticket.ask.ticket, member.name, reason))

    def _fail_over(self, ticket: Ticket, fault: Fault, record: Record | None) -> None:
        """Ends a failed try, and looks for another backend."""
        member = ticket.member
        assert member is not None
        now_s = self._clock()
        learn_from(ticket, fault, None, now_s, self._say, is_shared=len(self.setup.tenants) > 1)
        may_try_again = failover.may_try_again(ticket, member, fault, self.setup, now_s)
        if failover.goes_first(ticket, member, fault):
            ticket.is_retry = True
        self._waste_try(ticket, fault.kind, record)
        ticket.lane = _without(ticket.lane, member.group.members if fault.kind is Failure.REJECTED else [member])
        if may_try_again:
            self._enter(ticket, anew=True)
        else:
            self._refuse(ticket, None)

    def _waste_try(self, ticket: Ticket, error: Failure | None, record: Record | None) -> None:
        """Ends a try whose reply the client will not get, and charges what it used."""
        used = use_of(ticket, record, self.ledger)
        ticket.wasted_tokens += used.tokens
        if record and record.cost_usd:
            ticket.wasted_usd += record.cost_usd
        self._end_try(ticket, error, used)

    def _end_try(self, ticket: Ticket, error: Failure | None, used: Amount) -> None:
        if ticket.member and ticket.stop:
            if ticket.held_of_pool:
                ticket.tries.append(Try(ticket.member, ticket.stop, ticket.placed_s, self._clock(), error))
            self._leave(ticket, used)

    def _leave(self, ticket: Ticket, used: Amount) -> None:
        member, held = ticket.member, ticket.held_of_pool
        assert member is not None
        del member.tickets[ticket]
        note_left(ticket, member, self._clock())
        member.group.by_priority[ticket.tenant.priority] -= 1
        member.breaker.probes -= ticket.is_probe
        if ticket.charged_s is not None:
            ticket.share.charge(self._clock() - ticket.placed_s - ticket.charged_s)
        ticket.member = ticket.stop = ticket.held_of_pool = ticket.charged_s = None
        ticket.is_probe = False
        used_of_pool = used
        if ticket.replica_share:
            ticket.replica_share.leave()
            ticket.replica_share = None
            used_of_pool = used._replace(usd=0.0)  # the pool pays for its replicas' time as that passes
        if held:
            self.ledger.settle(member.group.account, held, used_of_pool)
        self.budgets.release(ticket, used.usd)

    def _shed(self, ticket: Ticket, problem: Problem) -> None:
        is_held_back = any(group.is_holding_back for group in ticket.lane.home)
        if is_held_back and (found := self._find(ticket, self._clock(), is_last_chance=True)):
            self._place(ticket, *found)
            return
        self.pressure.shed[ticket.lane.home] += 1
        _turn_away(ticket.lane)
        self._refuse(ticket, problem)

    def _refuse(self, ticket: Ticket, problem: Problem | None) -> None:
        if not ticket.is_over:
            self._give_up(ticket, None, Amount())
            ticket.worker.tell(Refusal(ticket.ask.ticket, problem))

    def _finish(self, report: Finished) -> None:
        record = report.record
        if (ticket := self.tickets.pop(report.ticket, None)) is None:
            record.phase = Phase.UNROUTED
        elif not ticket.is_over:
            self.budgets.estimate_unseen(ticket, record, self._clock())
            used = use_of(ticket, record, self.ledger)
            self.budgets.learn(ticket, record, report.seen_tokens)
            if ticket.held_of_pool:
                learn_from(
                    ticket, report.fault, record, self._clock(), self._say, is_shared=len(self.setup.tenants) > 1
                )
            self._give_up(ticket, record.error, used)
        if ticket and ticket.wasted_usd and (record.cost_usd is not None or record.input_tokens is None):
            record.cost_usd, record.tokens_estimated = round((record.cost_usd or 0) + ticket.wasted_usd, 12), True
        self._observer.finished(report, ticket)
        self._serve_the_queue()

    def _give_up(self, ticket: Ticket, error: Failure | None, used: Amount) -> None:
        """A request that reached no back end is not counted against its tenant's rate."""
        ticket.is_over, held, ticket.held = True, ticket.held, None
        if ticket in self.queue:
            self.queue.remove(ticket)
        self.budgets.waiting.remove(ticket)
        self._end_try(ticket, error, used)
        if held:
            requests = held.requests if ticket.tries else 0
            self.ledger.settle(
                ticket.account, held, Amount(requests, used.tokens + ticket.wasted_tokens, ticket.owed_usd)
            )


def _without(lane: Lane, members: list[Member]) -> Lane:
    return lane._replace(tried=lane.tried | {member.name for member in members})


def _turn_away(lane: Lane) -> None:
    for group in lane.home:
        group.turned_away += 1 / len(lane.home)
