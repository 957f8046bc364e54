"""The pools and their back ends as they are now: what each holds, and whether it is well. No clock or I/O."""

import math
from collections.abc import Collection
from enum import Enum, auto
from typing import TYPE_CHECKING

from trilemma.gateway.setup import Backend, Pool
from trilemma.policy.adaptive import AdaptiveSlots
from trilemma.policy.autoscaling import Autoscaler, Scaling
from trilemma.policy.balancing import Chooser
from trilemma.policy.breaker import Breaker
from trilemma.prices.rates import Prices

if TYPE_CHECKING:
    from trilemma.gateway.dispatch.tickets import Ticket

_MEMORY = 0.05
_MOST_PREFIXES, _MOST_PRICES = 40_000, 256
_PRICES_LAST_S = 86_400.0


class Standing(Enum):
    """Of a tenant's priority among the others."""

    LOWER = auto()
    EQUAL = auto()
    HIGHEST = auto()


class Member:
    """A back end. It `is_up` by its health checks, and rests when it has asked to be left alone."""

    def __init__(self, backend: Backend, group: "Group") -> None:
        self.backend, self.name, self.group = backend, backend.name, group
        self.tickets: dict[Ticket, None] = {}  # the oldest first
        self.breaker, self.adaptive = Breaker(), AdaptiveSlots() if group.pool.adapts else None
        self.is_up, self.rests_until_s, self.served_s = True, 0.0, -math.inf
        self.faults = 0
        self.failed_for: dict[str, float] = {}  # the last two tenants whose requests it failed, and when

    @property
    def slots(self) -> float:
        return self.adaptive.slots if self.adaptive else self.group.pool.slots or math.inf

    @property
    def is_well(self) -> bool:
        return self.is_up and not self.breaker.is_open

    def has_room(self, standing: Standing) -> bool:
        """While adaptive slots shrink none comes free, so the highest priority goes by the number before."""
        slots = self.slots
        if standing is Standing.LOWER:
            slots = max(1.0, slots * (1 - self.group.pool.reserved) + 1e-9)
        elif standing is Standing.HIGHEST and self.adaptive:
            slots = max(slots, self.adaptive.before)
        return len(self.tickets) + 1 <= slots

    def state(self, now_s: float) -> str:
        if not self.is_well:
            return "breaker open" if self.is_up else "down"
        if now_s < self.rests_until_s:
            return "resting"
        return "up" if self.backend.health or self.served_s > -math.inf else "untried"

    def takes(self, now_s: float, *, last_resort: bool) -> bool:
        """With nowhere else to go, one sign of trouble is not enough: a tenant's bad requests can open a breaker."""
        if now_s < self.rests_until_s:
            return False
        if last_resort:
            return self.is_up or not self.breaker.is_open or not self.breaker.probes
        return self.is_up and self.breaker.allows(now_s)


class Group:
    """A pool. It is `spent` while its own limits or its cap deny requests."""

    def __init__(self, pool: Pool) -> None:
        self.name, self.account, self.members = pool.name, f"pool:{pool.name}", list[Member]()
        self.spent_until_s, self.is_capped = 0.0, False
        self.pace_s = 0.0  # between requests, while its quota is used up
        self.hold_s: float | None = None  # how long a request tends to keep a slot
        self.first_s = self.first_spread_s = 0.0  # and to take until its first output
        self.by_priority: dict[int, int] = {}  # the requests in flight
        self.turned_away = 0.0  # in this second: shed, or sent on to a later rank
        self.demand = Autoscaler(Scaling(least=1, most=1, target=1.0), 1)
        self.configure(pool)

    def configure(self, pool: Pool) -> None:
        known = {own.name: own for own in self.members}
        self.pool, self.spent_until_s = pool, 0.0
        self.members = [known.get(backend.name) or Member(backend, self) for backend in pool.backends]
        for member, backend in zip(self.members, pool.backends, strict=True):
            member.backend, member.adaptive = backend, (member.adaptive or AdaptiveSlots()) if pool.adapts else None
        self._chooser = Chooser(pool.balancer, most_prefixes=_MOST_PREFIXES)
        self._prices, self._priced_unix = dict[str, Prices | None](), 0.0

    @property
    def in_flight(self) -> int:
        return sum(self.by_priority.values())

    @property
    def room(self) -> float:
        return sum(member.slots for member in self.members if member.is_well)

    def desired_replicas(self) -> int | None:
        """For the mean demand of the last 30 s, before an autoscaler's own windows and pace."""
        pool, slots = self.pool, max(member.slots for member in self.members)
        if pool.kind != "replicas" or slots == math.inf:
            return None
        wanted = math.ceil(round(self.demand.average / (slots * pool.scale_target), 9))
        return min(max(wanted, pool.min_replicas), pool.max_replicas)

    def choose(
        self, now_s: float, tried: Collection[str], prefixes: list[int], *, last_resort: bool, standing: Standing
    ) -> Member | None:
        free = [
            member
            for member in self.members
            if member.has_room(standing) and member.name not in tried and member.takes(now_s, last_resort=last_resort)
        ]
        if len(self.members) == 1 or not free:
            return free[0] if free else None
        self._chooser.enrol([member.name for member in free])
        place = self._chooser.choose([len(own.tickets) for own in free], math.inf, [(own, 0) for own in prefixes])
        return free[place or 0]

    def note_hold(self, seconds: float) -> None:
        self.hold_s = seconds if self.hold_s is None else self.hold_s + _MEMORY * (seconds - self.hold_s)

    def note_first_output(self, seconds: float) -> None:
        error = seconds - (self.first_s or seconds)
        self.first_s = (self.first_s or seconds) + _MEMORY * error
        self.first_spread_s += _MEMORY * (abs(error) - self.first_spread_s)

    def prices_of(self, model: str, now_unix: float) -> Prices | None:
        if (listing := self.pool.list_prices) is None:
            return self.pool.prices
        if now_unix - self._priced_unix > _PRICES_LAST_S or len(self._prices) > _MOST_PRICES + len(self.pool.models):
            self._prices, self._priced_unix = {}, now_unix
        if model not in self._prices:
            self._prices[model] = listing.look_up(self.pool.backends[0].url, model, now_unix, 2 * _PRICES_LAST_S)
        return self._prices[model]
