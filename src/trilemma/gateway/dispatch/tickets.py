"""A request as the dispatcher knows it, with all that it holds."""

import math
from typing import TYPE_CHECKING, NamedTuple

from trilemma.gateway.dispatch.replica_hours import ReplicaShare
from trilemma.gateway.messages import Ask, ToWorker
from trilemma.gateway.problems import Problem
from trilemma.gateway.setup import LatencyLimits, Tenant
from trilemma.policy.allowance import Amount
from trilemma.policy.fairness import Share
from trilemma.policy.ladder import Rung
from trilemma.records.record import Failure

if TYPE_CHECKING:
    from trilemma.gateway.dispatch.fleet import Member
    from trilemma.gateway.dispatch.lanes import Lane, Stop


class Try(NamedTuple):
    member: "Member"
    stop: "Stop"
    began_s: float
    ended_s: float
    error: Failure | None


class Ticket:
    """`held` is what the tenant's account has reserved, and `held_of_pool` what its pool's has."""

    def __init__(self, ask: Ask, worker: ToWorker, tenant: Tenant, share: Share, lane: "Lane") -> None:
        self.ask, self.worker, self.tenant, self.share, self.lane = ask, worker, tenant, share, lane
        self.rungs: tuple[Rung, ...] = ()
        self.held: Amount | None = None
        self.held_of_pool: Amount | None = None
        self.member: Member | None = None
        self.stop: Stop | None = None
        self.replica_share: ReplicaShare | None = None
        self.charged_s: float | None = None
        self.tries: list[Try] = []
        self.placed_s = self.deadline_s = self.wasted_usd = 0.0
        self.is_retry = False  # it had a slot in its usual pool, and that backend failed
        self.owed_usd = 0.0  # what its tries cost, and its tenant has not yet been charged
        self.wasted_tokens = 0
        self.has_outgrown_cap = False  # a reply reached its provisional limit
        self.refused_caps: dict[tuple[str, str], int] = {}  # limits on output that were too high, by pool and model
        self.is_idle = False  # it waits for money, and not for a slot
        self.waits_for: str | None = None  # the account whose money other requests have reserved
        self.budget_problem: Problem | None = None  # why a budget did not pay for it
        self.pool_wait_s = math.inf  # until a pool that had no quota for it will have
        self.is_over = self.is_probe = self.is_smaller = self.has_begun = self.has_queued = False
        self.has_paced = False

    @property
    def limits(self) -> LatencyLimits:
        return self.tenant.limits_for(self.ask.model)

    @property
    def account(self) -> str:
        return account_of(self.tenant.name)


def account_of(tenant: str) -> str:
    return f"tenant:{tenant}"
