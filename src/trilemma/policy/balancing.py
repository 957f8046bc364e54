"""How requests are shared among replicas."""

import math
from collections.abc import Hashable, Sequence
from enum import StrEnum

MOST_REPLICAS = 10_000
_AFFINITY_LOAD, _AFFINITY_SLACK = 1.25, 2


class Balancer(StrEnum):
    ROUND_ROBIN = "round-robin"
    LEAST_LOADED = "least-loaded"  # fewest requests in flight
    PREFIX_AFFINITY = "prefix-affinity"  # where its longest known prefix last went, unless that one is well above par


class Chooser:
    """`members` names the replicas, in the order of their loads. Ties are broken in turn."""

    def __init__(self, balancer: Balancer, members: Sequence[Hashable] = (), most_prefixes: float = math.inf) -> None:
        self._in_turn, self._affine = balancer is Balancer.ROUND_ROBIN, balancer is Balancer.PREFIX_AFFINITY
        self._homes: dict[Hashable, Hashable] = {}
        self._older_homes, self._most_prefixes = self._homes, most_prefixes
        self._next = 0
        self.enrol(members)

    def enrol(self, members: Sequence[Hashable]) -> None:
        self._members, self._places = list(members), {name: place for place, name in enumerate(members)}

    def choose(self, loads: list[int], slots: float, chain: Sequence[tuple[Hashable, int]] | None = None) -> int | None:
        """The place of one whose load is below `slots`, if there is any."""
        after = self._next if self._next < len(loads) else 0
        if self._in_turn and loads and loads[after] < slots:
            self._next = after + 1
            return after
        if not loads or (least := min(loads)) >= slots:
            return None
        place = loads.index(least, after if least in loads[after:] else 0)
        if self._affine and chain:
            if len(self._homes) > self._most_prefixes / 2:  # what is not used again before the next turn is forgotten
                self._homes, self._older_homes = {}, self._homes
            both = self._homes, self._older_homes
            known = (homes[name] for name, _ in reversed(chain) for homes in both if name in homes)
            home = self._places.get(next(known, None), place)
            if loads[home] <= min(slots - 1, _AFFINITY_LOAD * sum(loads) / len(loads) + _AFFINITY_SLACK):
                place = home
            self._homes.update((name, self._members[place]) for name, _ in chain)
        self._next = place + 1
        return place
