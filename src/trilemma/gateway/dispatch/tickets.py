"""The dispatcher's state: its pools and backends, the ticket of each request, and the chain of pools that it may use.

These extend the classes of `policy/` with the gateway's settings, accounts and failover rules. They do no I/O.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from trilemma.gateway.dispatch.ledger import ReplicaShare
from trilemma.gateway.messages import AdmissionRequest, AttemptFailure, Problem, WorkerLink
from trilemma.gateway.setup import Backend, GatewaySetup, Pool, Tenant
from trilemma.policy.admission import AdmissionTicket, Rank
from trilemma.policy.backends import BackendState, FallbackChain, LoadBalancer, PoolState, RouteTarget
from trilemma.policy.limits import Amount, Denial
from trilemma.pricing.price_lists import Prices
from trilemma.protocols.failures import ErrorCause
from trilemma.records.record import Failure

WriteLog = Callable[[str], None]

_MAX_PREFIXES = 40_000
_MAX_CHAINS = 4096
_MAX_PRICED_MODELS = 256
_PRICES_VALID_S = 86_400.0
_MIN_PAUSE_S = 0.01
_MAX_PAUSE_S = 0.25

_MAY_BE_THE_REQUESTS_FAULT = (Failure.SERVER_ERROR, Failure.STREAM_ERROR, Failure.MALFORMED, Failure.EMPTY)
_ACCOUNT_STATUSES = (401, 402, 429)  # a 400 may quote the request, and a 403 may be about the model that it named
_CONFIRMS_WITHIN_S = 30.0
_REJECTIONS_BEFORE_COOLDOWN = 5
_COOLDOWN_S = 1.0
_LOG_ACCOUNT_FAULT_EVERY_S = 300.0


def tenant_account(tenant_name: str) -> str:
    """Returns the name of a tenant's account in the ledger."""
    return f"tenant:{tenant_name}"


def rank_name(rank: Rank) -> str:
    """Returns the name that logs and metrics give to the pools of one rank."""
    return "+".join(pool.name for pool in rank)


class GatewayBackend(BackendState):
    """A backend with its settings, and with what its faults have shown about its health."""

    pool: "GatewayPool"

    def __init__(self, config: Backend, pool: "GatewayPool") -> None:
        super().__init__(config.name, pool)
        self.config = config
        self.last_success_s = -math.inf
        self.faults = 0
        self._rejections = 0  # for lack of room, since the last success
        self._failed_tenants: dict[str, float] = {}  # the last two whose requests it failed, and when
        self._next_account_log_s = 0.0

    def state(self, now_s: float) -> str:
        """Returns its state as the status page and the metrics name it."""
        if not self.is_healthy:
            return "breaker open" if self.is_up else "down"
        if now_s < self.cooldown_until_s:
            return "resting"
        return "up" if self.config.health_url or self.last_success_s > -math.inf else "untried"

    def note_success(self, now_s: float, log: WriteLog, *, is_probe: bool) -> None:
        """Notes that it served a request, which closes its breaker if that was a probe."""
        was_open = self.breaker.is_open
        self.last_success_s = now_s
        self._rejections = 0
        self.breaker.succeed(probe=is_probe)
        if was_open and not self.breaker.is_open:
            log(f"The breaker of {self.name} is closed.")

    def back_off(self, ticket: "Ticket", failure: AttemptFailure, now_s: float) -> None:
        """Sends it less, since it is busy. It cools down as long as it requested, or briefly if it rejects all."""
        ticket.note_backpressure(self)
        self._rejections += 1
        cooldown_s = failure.cooldown_s or 0.0
        if self._rejections >= _REJECTIONS_BEFORE_COOLDOWN and len(self.tickets) == 1:
            cooldown_s = max(cooldown_s, _COOLDOWN_S)
        self.cooldown_until_s = max(self.cooldown_until_s, now_s + cooldown_s)

    def note_failure(
        self, ticket: "Ticket", failure: AttemptFailure, now_s: float, log: WriteLog, *, has_many_tenants: bool
    ) -> None:
        """Counts a fault against its breaker, unless the request may have been the cause."""
        self.faults += 1
        if failure.kind is Failure.TIMEOUT:
            if self.last_success_s > ticket.started_s:
                return  # it served others meanwhile, so the trouble is this reply's
            ticket.note_backpressure(self)
        may_be_the_requests = failure.kind in _MAY_BE_THE_REQUESTS_FAULT
        if failure.cause is ErrorCause.ACCOUNT:
            may_be_the_requests = failure.status not in _ACCOUNT_STATUSES
            if now_s >= self._next_account_log_s:
                self._next_account_log_s = now_s + _LOG_ACCOUNT_FAULT_EVERY_S
                log(f"Backend {self.name} refused the gateway's key or account: {failure.message}")
        if has_many_tenants and may_be_the_requests and not self._confirm_fault(ticket.tenant.name, now_s):
            return
        was_open = self.breaker.is_open
        self.breaker.fail(now_s, probe=ticket.is_probe)
        if self.breaker.is_open and not was_open:
            log(f"The breaker of {self.name} is open. The last fault was {failure.kind}: {failure.message}")

    def _confirm_fault(self, tenant_name: str, now_s: float) -> bool:
        """Says whether it has lately failed another tenant too. One tenant's requests must not take it from others."""
        others = [(name, at_s) for name, at_s in self._failed_tenants.items() if name != tenant_name]
        self._failed_tenants = dict([*others[-1:], (tenant_name, now_s)])
        return self.breaker.is_open or any(now_s - at_s < _CONFIRMS_WITHIN_S for _, at_s in others)


class GatewayPool(PoolState):
    """A pool with its settings, its account and its prices."""

    backends: list[GatewayBackend]

    def __init__(self, config: Pool) -> None:
        super().__init__(config.name, LoadBalancer(config.balancer))
        self.account = f"pool:{config.name}"
        self.is_capped = False  # it has reached its spending cap
        self.configure(config)

    def configure(self, config: Pool) -> None:
        """Applies new settings. Backends that remain keep their requests and their health."""
        self.config = config
        self.balancer = LoadBalancer(config.balancer, _MAX_PREFIXES)
        self.slots = config.slots or math.inf
        self.is_adaptive = config.is_adaptive
        self.reserved_share = config.reserved
        self.is_standby = config.standby
        self.paused_until_s = 0.0
        self._prices: dict[str, Prices | None] = {}
        self._priced_unix = 0.0
        known = {backend.name: backend for backend in self.backends}
        self.backends = []
        for backend_config in config.backends:
            backend = known.get(backend_config.name) or GatewayBackend(backend_config, self)
            backend.config = backend_config
            backend.set_adaptive(config.is_adaptive)
            self.backends.append(backend)

    def pause(self, denial: Denial, wanted: Amount, now_s: float) -> None:
        """Pauses it after its rate limit denied a request.

        The pause is brief, so that a smaller request or one of a higher priority soon gets its turn.
        """
        self.paused_until_s = now_s + min(max(denial.wait_s, _MIN_PAUSE_S), _MAX_PAUSE_S)
        self.paused_interval_s = 0.0
        limits = self.config.limits
        for rate, amount in ((limits.requests, wanted.requests), (limits.tokens, wanted.tokens)):
            if rate:
                self.paused_interval_s = max(self.paused_interval_s, amount * rate.window_s / rate.amount)

    def desired_replicas(self) -> int | None:
        """Returns the replicas for the mean demand of the last 30 s, before an autoscaler's own windows and policies.

        Until an adaptive limit is found, it goes by the most that a replica has run, and asks for none to be added.
        """
        config = self.config
        if config.kind != "replicas" or not (config.slots or config.is_adaptive):
            return None
        known_slots = [backend.slots for backend in self.backends if backend.slots < math.inf]
        if known_slots:
            desired = self._replicas_for_demand(max(known_slots))
        else:
            max_running = max(backend.adaptive.max_running for backend in self.backends if backend.adaptive)
            desired = min(len(self.backends), self._replicas_for_demand(max(1, max_running)))
        return min(max(desired, config.min_replicas), config.max_replicas)

    def get_prices(self, model: str, now_unix: float) -> Prices | None:
        """Returns the pool's stated prices, or a model's list prices, which are looked up once a day."""
        config = self.config
        if config.list_prices is None:
            return config.prices
        is_stale = now_unix - self._priced_unix > _PRICES_VALID_S
        if is_stale or len(self._prices) > _MAX_PRICED_MODELS + len(config.models):
            self._prices = {}
            self._priced_unix = now_unix
        if model not in self._prices:
            self._prices[model] = config.list_prices.look_up(
                config.backends[0].url, model, now_unix, 2 * _PRICES_VALID_S
            )
        return self._prices[model]

    def _replicas_for_demand(self, slots: float) -> int:
        return math.ceil(round(self.demand.average / (slots * self.config.scale_target), 9))


GatewayTarget = RouteTarget[GatewayPool]
GatewayChain = FallbackChain[GatewayPool]


class PastAttempt(NamedTuple):
    """One finished attempt of a request on a backend."""

    backend: GatewayBackend
    target: GatewayTarget
    started_s: float
    ended_s: float
    error: Failure | None


class Ticket(AdmissionTicket, kw_only=True, eq=False, gc=True):
    """A request as the dispatcher knows it, with all that it holds."""

    request: AdmissionRequest
    worker: WorkerLink
    tenant: Tenant
    account: str  # its tenant's
    chain: GatewayChain
    backend: GatewayBackend | None = None
    target: GatewayTarget | None = None
    is_smaller: bool = False  # it tries the smaller model first
    past_attempts: list[PastAttempt] = []
    is_closed: bool = False

    tenant_reservation: Amount | None = None
    pool_reservation: Amount | None = None  # it has one exactly while a worker is sending it
    pool_wait_s: float = math.inf  # until a pool that had no quota for it will have
    replica_share: ReplicaShare | None = None
    owed_usd: float = 0.0  # what its attempts cost, and its tenant has not yet been charged
    wasted_usd: float = 0.0  # on attempts whose replies the client did not get
    wasted_tokens: int = 0

    has_outgrown_cap: bool = False  # a reply reached its provisional limit on output
    rejected_caps: dict[tuple[str, str], int] = {}  # limits on output that were too high, by pool and model
    awaited_account: str | None = None  # the account whose money other requests have reserved
    is_parked: bool = False  # it waits for that money, and not for a slot
    budget_problem: Problem | None = None  # why a budget did not pay for it

    def may_fail_over(self, backend: GatewayBackend, setup: GatewaySetup) -> bool:
        """Says whether its open attempt may be abandoned: it has no output, an attempt left, and somewhere to go."""
        if self.has_output or not self._has_attempt_left(setup):
            return False
        uncapped = {target.pool for target in self.chain.targets if not target.pool.is_capped}
        return any(
            other is not backend and other.is_healthy and other.pool in uncapped
            for other in self.chain.untried_backends()
        )

    def is_hung(self, backend: GatewayBackend, silent_s: float, setup: GatewaySetup, now_s: float) -> bool:
        """Says whether a silent attempt is worth abandoning.

        It is not if its backend has served others meanwhile, or if an earlier attempt was silent too, since the silence
        is then the request's own. Nor is it if a new attempt could not take as long as this one has.
        """
        if backend.last_success_s > now_s - silent_s:
            return False
        if any(attempt.error is Failure.TIMEOUT for attempt in self.past_attempts):
            return False
        return self._can_finish(now_s - self.started_s, setup, now_s)

    def may_retry(self, backend: GatewayBackend, failure: AttemptFailure, setup: GatewaySetup, now_s: float) -> bool:
        """Says whether the attempt that has just failed may be followed by another.

        A backend that worked on the request for some time shows that it takes longer. One that hung shows nothing.
        """
        needed_s = now_s - self.started_s
        if failure.kind in (Failure.TIMEOUT, Failure.CONNECT):
            needed_s = backend.pool.first_output_s
        return self._has_attempt_left(setup) and self._can_finish(needed_s, setup, now_s)

    def _has_attempt_left(self, setup: GatewaySetup) -> bool:
        """Says whether another attempt is allowed if the open one fails."""
        failed = [attempt for attempt in self.past_attempts if attempt.error]
        return len(failed) + 1 < (setup.attempts or math.inf)

    def _can_finish(self, needed_s: float, setup: GatewaySetup, now_s: float) -> bool:
        return now_s + needed_s < self.arrived_s + setup.connections.timeout_s


class ChainResolver:
    """Finds each request's fallback chain under one set of settings, and caches it."""

    def __init__(self, setup: GatewaySetup, pools: Mapping[str, GatewayPool]) -> None:
        self._setup = setup
        self._pools = pools
        self._chains: dict[tuple[str, str, str, bool], GatewayChain] = {}

    def resolve(self, tenant: Tenant, request: AdmissionRequest, *, smaller: bool) -> GatewayChain:
        """Returns a request's chain. If it names stored things, only the backends that hold them are in it."""
        chain = self.resolve_by_model(tenant, request, smaller=smaller)
        if not request.holders:
            return chain
        holding_pools = {backend.pool for backend in chain.untried_backends() if backend.name in request.holders}
        ranks = [tuple(target for target in rank if target.pool in holding_pools) for rank in chain.ranks]
        chain = chain.mark_tried(backend for backend in chain.untried_backends() if backend.name not in request.holders)
        return chain._replace(ranks=tuple(rank for rank in ranks if rank))

    def resolve_by_model(self, tenant: Tenant, request: AdmissionRequest, *, smaller: bool) -> GatewayChain:
        """Returns the chain of a request's model, whatever stored things the request names."""
        key = (tenant.name, request.api, request.model, smaller)
        chain = self._chains.get(key)
        if chain is None:
            if len(self._chains) >= _MAX_CHAINS:
                self._chains.clear()
            chain = self.build(tenant, request.api, request.model, smaller=smaller)
            self._chains[key] = chain
        if request.inner_call and request.inner_call.is_pinned:
            return self._keep_first_rank(chain, request.model)
        return chain

    def route_to_holders(self, ticket: Ticket) -> bool:
        """Limits a ticket to its holders, and says whether any is left. A smaller model may be the holder."""
        ticket.chain = self.resolve(ticket.tenant, ticket.request, smaller=ticket.is_smaller)
        if not ticket.chain.ranks and ticket.request.model in self._setup.models:
            ticket.is_smaller = True
            ticket.chain = self.resolve(ticket.tenant, ticket.request, smaller=True)
        return bool(ticket.chain.ranks)

    def build(self, tenant: Tenant, api: str, model: str, *, smaller: bool) -> GatewayChain:
        """Builds a chain. With `smaller`, it has the smaller model's pools first, and the usual ones for overflow."""
        ranks = self._build_ranks(tenant, api, model, is_smaller=False)
        if not ranks:
            return FallbackChain(ranks=(), primary=())
        primary = tuple(target.pool for target in ranks[0])
        smaller_model = self._setup.models[model].smaller if smaller else None
        if smaller_model is not None:
            ranks = self._build_ranks(tenant, api, smaller_model, is_smaller=True) + ranks
        return FallbackChain(ranks, primary)

    def _build_ranks(
        self, tenant: Tenant, api: str, model: str, *, is_smaller: bool
    ) -> tuple[tuple[GatewayTarget, ...], ...]:
        targets = [
            RouteTarget(self._pools[config.name], backend_model, is_smaller)
            for config, backend_model in self._setup.find_pools(model)
            if api in config.backends[0].routes and (not tenant.regions or config.region in tenant.regions)
        ]
        targets.sort(key=_rank_order)
        return tuple(tuple(rank) for _, rank in itertools.groupby(targets, _rank_order))

    def _keep_first_rank(self, chain: GatewayChain, model: str) -> GatewayChain:
        """Drops overflow, standby and the smaller model, also where the tenant's regions then leave nothing."""
        first = min(((config.standby, config.rank) for config, _ in self._setup.find_pools(model)), default=None)
        ranks = [rank for rank in chain.ranks if not rank[0].is_smaller and _rank_order(rank[0]) == first]
        return chain._replace(ranks=tuple(ranks))


def _rank_order(target: GatewayTarget) -> tuple[bool, int]:
    config = target.pool.config
    return config.standby, config.rank
