"""The state of backends and their pools, and the choice of a backend for a request.

A request goes down a `FallbackChain`: the pools of its model, rank by rank. Within a rank it tries the least full pool
first, and within a pool a `LoadBalancer` chooses among the backends that have a free slot. The gateway and the capacity
simulator each subclass `BackendState` and `PoolState` to add what only they know.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Flag, StrEnum, auto
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from trilemma.policy.adaptive import AdaptiveSlots
from trilemma.policy.autoscaling import MovingAverage
from trilemma.policy.start_limit import RecentValues, TrackedRequest

MAX_REPLICAS = 10_000

_SMOOTHING = 0.05
_DEMAND_WINDOW_S = 30
_SPARE_BELOW = 0.5  # the share of the slots in use, below which there is room for background work

# Prefix affinity gives way when a backend has more than this factor of the mean load, plus the slack.
_AFFINITY_LOAD_FACTOR = 1.25
_AFFINITY_SLACK = 2

# The circuit breaker's score rises by 1 for a failure, and falls for a success.
_OPENS_AT_SCORE = 5.0
_SUCCESS_CREDIT = 0.5
_FIRST_COOLDOWN_S = 2.0
_MAX_COOLDOWN_S = 30.0

BackendT = TypeVar("BackendT")
PoolT = TypeVar("PoolT", bound="PoolState", covariant=True)


class Balancer(StrEnum):
    """A load-balancing rule."""

    ROUND_ROBIN = "round-robin"
    LEAST_LOADED = "least-loaded"  # fewest requests in flight
    PREFIX_AFFINITY = "prefix-affinity"  # where its longest known prefix last went, unless that backend is too busy


class LoadBalancer:
    """Chooses among backends by one rule. Ties are broken in turn."""

    def __init__(self, rule: Balancer, max_prefixes: float = math.inf) -> None:
        self._is_round_robin = rule is Balancer.ROUND_ROBIN
        self._has_affinity = rule is Balancer.PREFIX_AFFINITY
        self._max_prefixes = max_prefixes
        self._backend_by_prefix: dict[Hashable, object] = {}
        self._older_backend_by_prefix: dict[Hashable, object] = {}
        self._next = 0

    def choose(self, backends: Sequence[BackendT], loads: list[int], prefixes: Sequence[Hashable] = ()) -> BackendT:
        """Returns one of `backends`, given their requests in flight. `prefixes` name the prompt's, shortest first."""
        index = self._next if self._next < len(loads) else 0
        if not self._is_round_robin:
            lowest = min(loads)
            index = loads.index(lowest, index if lowest in loads[index:] else 0)
        if self._has_affinity and prefixes:
            index = self._apply_affinity(backends, loads, prefixes, index)
        self._next = index + 1
        return backends[index]

    def _apply_affinity(
        self, backends: Sequence[object], loads: list[int], prefixes: Sequence[Hashable], index: int
    ) -> int:
        """Returns the index of the backend that has the prefix cached, or else `index`, and remembers the choice."""
        if len(self._backend_by_prefix) > self._max_prefixes / 2:
            # A prefix that is not used again before the next swap is forgotten.
            self._older_backend_by_prefix = self._backend_by_prefix
            self._backend_by_prefix = {}
        cached_on = self._find_cached(prefixes)
        if cached_on is not None and cached_on in backends:
            cached_index = backends.index(cached_on)
            if loads[cached_index] <= _AFFINITY_LOAD_FACTOR * sum(loads) / len(loads) + _AFFINITY_SLACK:
                index = cached_index
        self._backend_by_prefix.update(dict.fromkeys(prefixes, backends[index]))
        return index

    def _find_cached(self, prefixes: Sequence[Hashable]) -> object | None:
        for prefix in reversed(prefixes):
            for remembered in (self._backend_by_prefix, self._older_backend_by_prefix):
                if prefix in remembered:
                    return remembered[prefix]
        return None


class CircuitBreaker:
    """Opens on five failures in a row, or when over a third of the requests keep failing.

    While it is open, one probe is let through after each cooldown. The cooldown doubles for as long as probes fail.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.probes = 0  # requests in flight that were sent while it was open
        self._score = 0.0
        self._cooldown_s = _FIRST_COOLDOWN_S
        self._next_probe_s = 0.0

    def allows(self, now_s: float) -> bool:
        return not self.is_open or (not self.probes and now_s >= self._next_probe_s)

    def succeed(self, *, probe: bool) -> None:
        """Records a success. A probe closes the breaker, but the next failure then opens it again."""
        if self.is_open:
            self.is_open = not probe
            self._score = _OPENS_AT_SCORE - _SUCCESS_CREDIT
        elif self._score:
            self._score = max(0.0, self._score - _SUCCESS_CREDIT)
            if not self._score:
                self._cooldown_s = _FIRST_COOLDOWN_S

    def fail(self, now_s: float, *, probe: bool) -> None:
        """Records a failure."""
        self._score = min(_OPENS_AT_SCORE, self._score + 1)
        if self._score >= _OPENS_AT_SCORE and (probe or not self.is_open):
            self.is_open = True
            self._next_probe_s = now_s + self._cooldown_s
            self._cooldown_s = min(2 * self._cooldown_s, _MAX_COOLDOWN_S)

    def end_cooldown(self) -> None:
        """Lets the next probe go at once, after another sign that the backend is alive."""
        self._next_probe_s = 0.0


class PriorityClass(Flag):
    """Where a request's priority stands among the tenants'. It is also URGENT if it would not wait for this backend."""

    LOWER = auto()
    EQUAL = auto()
    HIGHEST = auto()
    URGENT = auto()


class Routable(Protocol):
    """What routing needs to know of a request."""

    @property
    def prefixes(self) -> Sequence[Hashable]: ...


class BackendState:
    """One backend's requests in flight, concurrency limit and health."""

    def __init__(self, name: str, pool: "PoolState") -> None:
        self.name = name
        self.pool = pool
        self.tickets: dict[Any, None] = {}  # the admission tickets in flight, oldest first
        self.adaptive: AdaptiveSlots | None = None
        self.tracked: dict[Any, TrackedRequest] = {}  # the same tickets, as the adaptive limit knows them
        self.tokens_per_output = 1.0  # a stream's chunk may carry several tokens
        self.is_up = True  # by its health checks
        self.breaker = CircuitBreaker()
        self.cooldown_until_s = 0.0  # as it requested with Retry-After

    @property
    def slots(self) -> float:
        """Returns the most requests that it is sent at once."""
        return self.adaptive.slots if self.adaptive else self.pool.slots

    @property
    def is_healthy(self) -> bool:
        return self.is_up and not self.breaker.is_open

    def set_adaptive(self, is_adaptive: bool) -> None:
        """Turns the adaptive limit on or off. One that stays on keeps what it has learned about the backend."""
        if not is_adaptive:
            self.adaptive = None
            self.tracked.clear()
        elif self.adaptive:
            self.adaptive.forget_targets()
        else:
            self.adaptive = AdaptiveSlots()

    def is_available(self, now_s: float, *, last_resort: bool) -> bool:
        """Says whether its health allows a request.

        As a `last_resort`, one sign of trouble is not enough to refuse: a tenant's bad requests can open a breaker.
        """
        if now_s < self.cooldown_until_s:
            return False
        if last_resort:
            return self.is_up or not self.breaker.is_open or not self.breaker.probes
        return self.is_up and self.breaker.allows(now_s)

    def has_free_slot(self, now_s: float, priority_class: PriorityClass) -> bool:
        """Says whether a request can be sent now. Reserved slots are lent out to find an adaptive limit."""
        adaptive = self.adaptive
        reserved = self.pool.reserved_share
        if reserved and PriorityClass.LOWER in priority_class and not (adaptive and adaptive.is_exploring):
            unreserved_slots = max(1.0, self.slots * (1 - reserved) + 1e-9)
            if len(self.tickets) + 1 > unreserved_slots:
                return False
        if adaptive is None:
            return len(self.tickets) < self.pool.slots
        can_wait = PriorityClass.URGENT not in priority_class
        return adaptive.allows(now_s, can_wait=can_wait, goes_first=PriorityClass.HIGHEST in priority_class)


class PoolState:
    """A pool's backends, its admission settings, and what its replies have shown about its speed."""

    def __init__(self, name: str, balancer: LoadBalancer) -> None:
        self.name = name
        self.backends: Sequence[BackendState] = []
        self.balancer = balancer

        self.slots = math.inf  # of each backend, unless they are adaptive
        self.is_adaptive = False
        self.reserved_share = 0.0  # of the slots, kept for the highest priority
        self.is_standby = False  # it serves only while the ranks before it are unhealthy

        self.in_flight = 0
        self.in_flight_by_priority: dict[int, int] = {}
        self.paused_until_s = 0.0  # while its rate limit denies requests
        self.paused_interval_s = 0.0  # the time between two requests that the rate limit then allows
        self.unserved = 0.0  # requests in this second that were shed, or overflowed to a later rank
        self.demand = MovingAverage(_DEMAND_WINDOW_S)  # requests in flight, if all had been served

        self.hold_s: float | None = None  # how long a request tends to keep a slot
        self.first_output_s = 0.0  # and to take until its first output
        self.hold_times = RecentValues()
        self.first_output_times = RecentValues()

    @property
    def capacity(self) -> float:
        """Returns the slots of its healthy backends."""
        return sum(backend.slots for backend in self.backends if backend.is_healthy)

    @property
    def is_holding_back(self) -> bool:
        """Says whether a request may be waiting for a backend that has not been found full."""
        return any(backend.adaptive and backend.adaptive.start_limit.capacity == math.inf for backend in self.backends)

    def choose(
        self, request: Routable, now_s: float, tried: frozenset[str], priority_class: PriorityClass, last_resort: bool
    ) -> BackendState | None:
        """Returns a backend that can take the request now, other than those named in `tried`."""
        free = [
            backend
            for backend in self.backends
            if backend.name not in tried
            and backend.is_available(now_s, last_resort=last_resort)
            and backend.has_free_slot(now_s, priority_class)
        ]
        if not free:
            return None
        if len(self.backends) == 1:
            return free[0]
        loads = [len(backend.tickets) for backend in free]
        return self.balancer.choose(free, loads, () if last_resort else request.prefixes)

    def note_hold(self, seconds: float) -> None:
        """Records how long a successful request kept its slot."""
        self.hold_s = seconds if self.hold_s is None else self.hold_s + _SMOOTHING * (seconds - self.hold_s)
        if self.is_adaptive or self.slots < math.inf:
            self.hold_times.add(seconds)

    def note_first_output(self, seconds: float) -> None:
        """Records how long a request took from its slot to its first output."""
        if self.first_output_s:
            self.first_output_s += _SMOOTHING * (seconds - self.first_output_s)
        else:
            self.first_output_s = seconds
        self.first_output_times.add(seconds)


class RouteTarget(NamedTuple, Generic[PoolT]):
    """A pool that can serve a request, with the pool's own name for the model."""

    pool: PoolT
    model: str = ""
    is_smaller: bool = False  # it serves the smaller model that the ladder falls back to


class FallbackChain(NamedTuple, Generic[PoolT]):
    """The pools that a request may go to, rank by rank. Those of a smaller model come first, if it is to use one.

    `primary` is the first rank of the requested model, which the ladder watches. `tried` names backends to leave out.
    """

    ranks: tuple[tuple[RouteTarget[PoolT], ...], ...]
    primary: tuple[PoolT, ...]
    tried: frozenset[str] = frozenset()

    @property
    def targets(self) -> Iterator[RouteTarget[PoolT]]:
        return itertools.chain.from_iterable(self.ranks)

    def find_free_backend(
        self, request: Routable, now_s: float, priority_class: PriorityClass
    ) -> tuple[RouteTarget[PoolT], BackendState] | None:
        """Returns a backend with a free slot. An unhealthy one is used only if no healthy one is left, however full."""
        has_healthy = {False: False, True: False}  # for the requested model and the smaller one, by `is_smaller`
        for rank in self.ranks:
            is_earlier_rank_healthy = has_healthy[rank[0].is_smaller]
            for target in rank if len(rank) == 1 else sorted(rank, key=_fullness):
                pool = target.pool
                if now_s < pool.paused_until_s or (pool.is_standby and is_earlier_rank_healthy):
                    continue
                backend = pool.choose(request, now_s, self.tried, priority_class, last_resort=False)
                if backend:
                    return target, backend
                if self._has_healthy_backend(pool, now_s):
                    has_healthy[target.is_smaller] = True
        if has_healthy[False]:
            return None
        for target in self.targets:
            if target.is_smaller or now_s < target.pool.paused_until_s:
                continue
            backend = target.pool.choose(request, now_s, self.tried, priority_class, last_resort=True)
            if backend:
                return target, backend
        return None

    def untried_backends(self) -> list[BackendState]:
        """Returns the backends that the request has not tried."""
        backends: list[BackendState] = []
        for target in self.targets:
            backends += [backend for backend in target.pool.backends if backend.name not in self.tried]
        return backends

    def mark_tried(self, backends: Iterable[BackendState]) -> "FallbackChain[PoolT]":
        """Returns the chain with these backends marked as tried."""
        return self._replace(tried=self.tried | {backend.name for backend in backends})

    def serving_backends(self, now_s: float) -> dict[PoolState, list[BackendState]]:
        """Returns the backends whose slots will come free for this chain, by pool."""
        usual: dict[PoolState, list[BackendState]] = {}
        standby: dict[PoolState, list[BackendState]] = {}
        last_resort: dict[PoolState, list[BackendState]] = {}
        for target in self.targets:
            pool = target.pool
            if now_s < pool.paused_until_s:
                continue
            active = [
                backend
                for backend in pool.backends
                if now_s >= backend.cooldown_until_s and backend.name not in self.tried
            ]
            if healthy := [backend for backend in active if backend.is_up and not backend.breaker.is_open]:
                by_pool = standby if pool.is_standby else usual
                by_pool[pool] = healthy
            elif unhealthy := [backend for backend in active if backend.is_up or not backend.breaker.is_open]:
                last_resort[pool] = unhealthy
        return usual or standby or last_resort

    def reopens_s(self, now_s: float) -> float:
        """Returns when a backend in cooldown or a paused pool next takes requests again, or infinity if none will."""
        soonest_s = math.inf
        for target in self.targets:
            paused_until_s = target.pool.paused_until_s
            for backend in target.pool.backends:
                is_closed = now_s < paused_until_s or now_s < backend.cooldown_until_s
                if is_closed and backend.is_healthy and backend.name not in self.tried:
                    soonest_s = min(soonest_s, max(paused_until_s, backend.cooldown_until_s))
        return soonest_s

    @property
    def has_spare_capacity(self) -> bool:
        """Says whether there is room for background work, which nobody waits for."""
        in_flight = sum(pool.in_flight for pool in self.primary)
        return in_flight + 1 <= max(1, _SPARE_BELOW * sum(pool.capacity for pool in self.primary))

    @property
    def is_primary_healthy(self) -> bool:
        """Says whether the first rank has a healthy backend that the request has not tried."""
        return any(backend.is_healthy and backend.pool in self.primary for backend in self.untried_backends())

    def competes_with(self, other: "FallbackChain[PoolState]") -> bool:
        return not set(self.primary).isdisjoint(other.primary)

    def note_unserved(self) -> None:
        """Counts a request that the first rank did not serve toward that rank's demand."""
        for pool in self.primary:
            pool.unserved += 1 / len(self.primary)

    def _has_healthy_backend(self, pool: PoolState, now_s: float) -> bool:
        for backend in pool.backends:
            if backend.is_healthy and backend.name not in self.tried and now_s >= backend.cooldown_until_s:
                return True
        return False


def _fullness(target: RouteTarget[PoolState]) -> tuple[float, int]:
    """Orders the pools of one rank by how full each would be with one more request."""
    pool = target.pool
    capacity = pool.capacity
    return (pool.in_flight + 1) / capacity if capacity else math.inf, pool.in_flight
