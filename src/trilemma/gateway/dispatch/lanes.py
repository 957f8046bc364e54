"""Where a request can go: the pools of its model, rank by rank. No clock or I/O."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trilemma.gateway.dispatch.fleet import Group, Member, Standing
from trilemma.gateway.setup import Setup, Tenant

_SPARE_BELOW = 0.5


class Stop(NamedTuple):
    group: Group
    model: str
    is_smaller: bool


class Lane(NamedTuple):
    """`home` is the first rank of the usual model, which the ladder watches. `tried` are back ends to leave out."""

    ranks: tuple[tuple[Stop, ...], ...]
    home: tuple[Group, ...]
    tried: frozenset[str] = frozenset()

    @property
    def stops(self) -> Iterator[Stop]:
        return itertools.chain.from_iterable(self.ranks)

    def left(self) -> list[Member]:
        return [own for stop in self.stops for own in stop.group.members if own.name not in self.tried]

    def find(self, now_s: float, prefixes: list[int], *, standing: Standing) -> tuple[Stop, Member] | None:
        """A back end that is not well is used only if no other is left, however full the others are."""
        is_well = [False, False]  # whether the usual model has a back end that is, and the smaller one
        for rank in self.ranks:
            is_earlier_well = is_well[rank[0].is_smaller]
            for stop in rank if len(rank) == 1 else sorted(rank, key=_fullness):
                group = stop.group
                if now_s < group.spent_until_s or (group.pool.standby and is_earlier_well):
                    continue
                if member := group.choose(now_s, self.tried, prefixes, last_resort=False, standing=standing):
                    return stop, member
                is_well[stop.is_smaller] |= any(self._serves(own, now_s) for own in group.members)
        for stop in () if is_well[False] else self.stops:
            if (
                not stop.is_smaller
                and now_s >= stop.group.spent_until_s
                and (member := stop.group.choose(now_s, self.tried, [], last_resort=True, standing=standing))
            ):
                return stop, member
        return None

    def serving(self, now_s: float) -> list[Member]:
        """Those whose slots will come free for this lane."""
        left = [own for own in self.left() if now_s >= max(own.group.spent_until_s, own.rests_until_s)]
        well = [own for own in left if own.is_well]
        usual = [own for own in well if not own.group.pool.standby]
        return usual or well or [own for own in left if own.is_up or not own.breaker.is_open]

    def reopens_s(self, now_s: float) -> float:
        """When a back end that is resting, or a pool that is over its limits, will take requests again."""
        times = (max(own.rests_until_s, own.group.spent_until_s) for own in self.left() if own.is_well)
        return min((own for own in times if own > now_s), default=math.inf)

    @property
    def has_spare_room(self) -> bool:
        """For work that nobody waits for."""
        return sum(own.in_flight for own in self.home) + 1 <= max(1, _SPARE_BELOW * sum(own.room for own in self.home))

    @property
    def is_home_well(self) -> bool:
        """Says whether the first rank has a healthy backend that this request has not tried."""
        return any(member.is_well and member.group in self.home for member in self.left())

    def competes(self, other: "Lane") -> bool:
        return not set(self.home).isdisjoint(other.home)

    def _serves(self, member: Member, now_s: float) -> bool:
        return member.is_well and member.name not in self.tried and now_s >= member.rests_until_s


def lane_of(setup: Setup, groups: Mapping[str, Group], tenant: Tenant, api: str, model: str, *, smaller: bool) -> Lane:
    """What the smaller model has no room for goes to the usual one."""

    def ranks_of(name: str | None, *, is_smaller: bool) -> tuple[tuple[Stop, ...], ...]:
        stops = [
            Stop(groups[pool.name], theirs, is_smaller)
            for pool, theirs in (() if name is None else setup.pools_of(name))
            if api in pool.backends[0].routes and (not tenant.regions or pool.region in tenant.regions)
        ]
        stops.sort(key=_rank)
        return tuple(tuple(own) for _, own in itertools.groupby(stops, _rank))

    usual, other = ranks_of(model, is_smaller=False), setup.models[model].smaller if smaller else None
    home = tuple(stop.group for stop in usual[0]) if usual else ()
    return Lane(ranks_of(other, is_smaller=True) + usual if usual else (), home)


def pinned(lane: Lane, setup: Setup, model: str) -> Lane:
    """Without overflow, standby or a smaller model, also where the tenant's regions leave it nothing else."""
    first = min(((pool.standby, pool.rank) for pool, _ in setup.pools_of(model)), default=None)
    return lane._replace(ranks=tuple(own for own in lane.ranks if not own[0].is_smaller and _rank(own[0]) == first))


def held_by(lane: Lane, holders: tuple[str, ...]) -> Lane:
    """Returns the lane with only these backends, for a request that names things that they hold."""
    others = {member.name for member in lane.left() if member.name not in holders}
    groups = {member.group for member in lane.left() if member.name in holders}
    ranks = (tuple(stop for stop in rank if stop.group in groups) for rank in lane.ranks)
    return Lane(tuple(rank for rank in ranks if rank), lane.home, lane.tried | others)


def _rank(stop: Stop) -> tuple[bool, int]:
    return stop.group.pool.standby, stop.group.pool.rank


def _fullness(stop: Stop) -> tuple[float, int]:
    room, in_flight = stop.group.room, stop.group.in_flight
    return (in_flight + 1) / room if room else math.inf, in_flight
