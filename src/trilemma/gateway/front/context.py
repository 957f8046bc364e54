"""What all requests of one worker share."""

from collections.abc import Callable
from typing import Protocol

from trilemma.gateway.front.assistants import Assistants
from trilemma.gateway.front.outbound import Destination
from trilemma.gateway.isolation.recent import RecentIds
from trilemma.gateway.isolation.tenants import Isolation
from trilemma.gateway.keys import hashed
from trilemma.gateway.messages import Abandon, Admit, Grant, Refusal, Renew, Report, Said
from trilemma.gateway.problems import BAD_KEY, Problem, ProblemError, overloaded
from trilemma.gateway.setup import NOBODY, Access, Setup, Tenant
from trilemma.gateway.upstream import Upstream
from trilemma.policy.balancing import Balancer


class Open(Protocol):
    def obey(self, order: Grant | Admit | Refusal | Abandon) -> None: ...

    def check_deadlines(self, now_s: float) -> None: ...

    def refuse(self, problem: Problem) -> None: ...


class Context:
    def __init__(self, setup: Setup, send: Callable[[Report], None]) -> None:
        self.send, self.passages = send, dict[str, Open]()
        self.destinations: dict[str, Destination] = {}
        self.buffered, self._buffered_by, self.is_draining = 0, dict[str, int](), False
        self.output_s: dict[str, float] = {}  # when each backend last gave output for a stream of this worker
        self.recent_ids = RecentIds(send)
        self.is_stopped = False  # the drain is over
        self._renewal, self.assistants = Renew({}, {}), Assistants(send)
        self.configure(setup)

    def configure(self, setup: Setup) -> None:
        """Connections to a back end that has not changed are kept."""
        self.setup, before, self.destinations = setup, self.destinations, {}
        self._anyone, self._accepted = setup.tenants.get(NOBODY), dict[str | None, Tenant]()
        self.isolation = Isolation(setup, self._renewal.secret, self._say, self.recent_ids)
        all_terms = [tenant.terms for tenant in setup.tenants.values()] + [pool.terms for pool in setup.pools]
        self.limits_tokens = any(terms.tokens or terms.budgets for terms in all_terms)
        self.wants_prefixes = any(pool.balancer is Balancer.PREFIX_AFFINITY for pool in setup.pools)
        for pool, backend in ((own, backend) for own in setup.pools for backend in own.backends):
            known = before.get(backend.name)
            same = known and (known.backend.url, known.backend.proxy, known.pool.ca) == (
                backend.url,
                backend.proxy,
                pool.ca,
            )
            upstream = before.pop(backend.name).upstream if same else Upstream(backend, pool.ca)
            self.destinations[backend.name] = Destination(pool, backend, upstream, Access())
        self.assistants.configure(setup.assistants)
        for gone in before.values():
            gone.upstream.retire()

    def renew(self, renewal: Renew) -> None:
        if renewal.secret != self._renewal.secret:
            self.isolation = Isolation(self.setup, renewal.secret, self._say, self.recent_ids)
        self._renewal, self._accepted = renewal, {}
        for destination in self.destinations.values():
            destination.renew(renewal.access[destination.pool.name])

    def tenant_of(self, key: str | None) -> Tenant:
        if tenant := self._anyone or self._accepted.get(key):
            return tenant
        name = self._renewal.keys.get(hashed((key or "").encode("latin-1")))
        if not name or name not in self.setup.tenants:
            raise ProblemError(BAD_KEY)
        self._accepted[key] = tenant = self.setup.tenants[name]
        return tenant

    def is_operator(self, key: str) -> bool:
        return self._renewal.keys.get(hashed(key.encode("latin-1")), "") is None

    def hold(self, tenant: str, size: int) -> None:
        """Counts the bytes of requests that are being read, or wait for output. One tenant of several gets half."""
        bounds, own = self.setup.bounds, self._buffered_by.get(tenant, 0) + size
        is_greedy = len(self.setup.tenants) > 1 and own > max(bounds.max_buffered / 2, bounds.max_body)
        if is_greedy or self.buffered + size > bounds.max_buffered:
            raise ProblemError(overloaded("gateway_overloaded", "The gateway holds too many large requests."))
        self.buffered, self._buffered_by[tenant] = self.buffered + size, own

    def release(self, tenant: str, size: int) -> None:
        if size:
            self.buffered -= size
            self._buffered_by[tenant] -= size

    def _say(self, text: str) -> None:
        self.send(Said(text))
