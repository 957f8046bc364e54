"""The pools and their back ends as they are now: what each holds, and whether it is well. No clock or I/O."""

import math
from collections.abc import Collection
from enum import Flag, auto
from typing import TYPE_CHECKING

from trilemma.gateway.setup import Backend, Pool
from trilemma.policy.adaptive import AdaptiveSlots
from trilemma.policy.autoscaling import Autoscaler, Scaling
from trilemma.policy.balancing import Chooser
from trilemma.policy.baseline import Baseline
from trilemma.policy.breaker import Breaker
from trilemma.policy.start_tracker import Sent
from trilemma.prices.rates import Prices

if TYPE_CHECKING:
    from trilemma.gateway.dispatch.tickets import Ticket

_MEMORY = 0.05
_MOST_PREFIXES, _MOST_PRICES = 40_000, 256
_PRICES_LAST_S = 86_400.0


class Standing(Flag):
    """A tenant's priority among the others. A request is also URGENT if it would not wait for this backend."""

    LOWER = auto()
    EQUAL = auto()
    HIGHEST = auto()
    URGENT = auto()


class Member:
    """A back end. It `is_up` by its health checks, and rests when it has asked to be left alone."""

    def __init__(self, backend: Backend, group: "Group") -> None:
        self.backend, self.name, self.group = backend, backend.name, group
        self.tickets: dict[Ticket, None] = {}  # the oldest first
        self.breaker = Breaker()
        self.adaptive: AdaptiveSlots | None = None
        self.sent: dict[Ticket, Sent] = {}  # the tickets as the adaptive limit knows them
        self.tokens_per_output = 1.0
        self.is_up, self.rests_until_s, self.served_s = True, 0.0, -math.inf
        self.faults = 0
        self.failed_for: dict[str, float] = {}  # the last two tenants whose requests it failed, and when

    @property
    def slots(self) -> float:
        return self.adaptive.slots if self.adaptive else self.group.pool.slots or math.inf

    @property
    def is_well(self) -> bool:
        return self.is_up and not self.breaker.is_open

    def configure(self, backend: Backend) -> None:
        """Keeps what the adaptive limit has learned, if it is still on."""
        self.backend = backend
        if not self.group.pool.adapts:
            self.adaptive = None
            self.sent.clear()
        elif self.adaptive:
            self.adaptive.forget_targets()
        else:
            self.adaptive = AdaptiveSlots()

    def has_room(self, now_s: float, standing: Standing) -> bool:
        """Says whether a request can be sent now. Reserved slots are lent out to find an adaptive limit."""
        adaptive = self.adaptive
        reserved = self.group.pool.reserved
        is_reserved = reserved and Standing.LOWER in standing and not (adaptive and adaptive.is_exploring)
        if is_reserved and len(self.tickets) + 1 > max(1.0, self.slots * (1 - reserved) + 1e-9):
            return False
        if adaptive is None:
            return len(self.tickets) < self.slots
        can_wait = Standing.URGENT not in standing
        return adaptive.allows(now_s, can_wait=can_wait, goes_first=Standing.HIGHEST in standing)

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
        self.first_s = 0.0  # and to take until its first output
        self.hold_times = Baseline()
        self.first_times = Baseline()
        self.by_priority: dict[int, int] = {}  # the requests in flight
        self.turned_away = 0.0  # in this second: shed, or sent on to a later rank
        self.demand = Autoscaler(Scaling(least=1, most=1, target=1.0), 1)
        self.configure(pool)

    def configure(self, pool: Pool) -> None:
        known = {own.name: own for own in self.members}
        self.pool, self.spent_until_s = pool, 0.0
        self.members = [known.get(backend.name) or Member(backend, self) for backend in pool.backends]
        for member, backend in zip(self.members, pool.backends, strict=True):
            member.configure(backend)
        self._chooser = Chooser(pool.balancer, most_prefixes=_MOST_PREFIXES)
        self._prices, self._priced_unix = dict[str, Prices | None](), 0.0

    @property
    def in_flight(self) -> int:
        return sum(self.by_priority.values())

    @property
    def room(self) -> float:
        return sum(member.slots for member in self.members if member.is_well)

    @property
    def is_holding_back(self) -> bool:
        """Says whether a request may be waiting for a backend that has not been found full."""
        return any(member.adaptive and member.adaptive.starts.capacity == math.inf for member in self.members)

    def desired_replicas(self) -> int | None:
        """Returns the replicas for the mean demand of the last 30 s, before an autoscaler's own windows and pace.

        Until an adaptive limit is found, it goes by the most that a replica has run, and asks for none to be added.
        """
        pool = self.pool
        if pool.kind != "replicas" or not (pool.slots or pool.adapts):
            return None
        if limits := [member.slots for member in self.members if member.slots < math.inf]:
            wanted = self._replicas_of(max(limits))
        else:
            most_running = max(member.adaptive.most_served for member in self.members if member.adaptive)
            wanted = min(len(self.members), self._replicas_of(max(1, most_running)))
        return min(max(wanted, pool.min_replicas), pool.max_replicas)

    def _replicas_of(self, slots: float) -> int:
        return math.ceil(round(self.demand.average / (slots * self.pool.scale_target), 9))

    def choose(
        self, now_s: float, tried: Collection[str], prefixes: list[int], *, last_resort: bool, standing: Standing
    ) -> Member | None:
        free = [
            member
            for member in self.members
            if member.name not in tried
            and member.takes(now_s, last_resort=last_resort)
            and member.has_room(now_s, standing)
        ]
        if len(self.members) == 1 or not free:
            return free[0] if free else None
        self._chooser.enrol([member.name for member in free])
        place = self._chooser.choose([len(own.tickets) for own in free], math.inf, [(own, 0) for own in prefixes])
        return free[place or 0]

    def note_hold(self, seconds: float) -> None:
        self.hold_s = seconds if self.hold_s is None else self.hold_s + _MEMORY * (seconds - self.hold_s)
        if self.pool.adapts or self.pool.slots:
            self.hold_times.add(seconds)

    def note_first_output(self, seconds: float) -> None:
        self.first_s = self.first_s + _MEMORY * (seconds - self.first_s) if self.first_s else seconds
        self.first_times.add(seconds)

    def prices_of(self, model: str, now_unix: float) -> Prices | None:
        if (listing := self.pool.list_prices) is None:
            return self.pool.prices
        if now_unix - self._priced_unix > _PRICES_LAST_S or len(self._prices) > _MOST_PRICES + len(self.pool.models):
            self._prices, self._priced_unix = {}, now_unix
        if model not in self._prices:
            self._prices[model] = listing.look_up(self.pool.backends[0].url, model, now_unix, 2 * _PRICES_LAST_S)
        return self._prices[model]
