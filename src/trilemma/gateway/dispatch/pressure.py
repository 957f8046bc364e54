"""Once a second: the pressure on each first rank of pools, its ladder, and each pool's demand."""

from collections import Counter
from collections.abc import Callable, Iterable

from trilemma.gateway.dispatch.fleet import Group
from trilemma.gateway.dispatch.lanes import Lane
from trilemma.policy.ladder import Degradation, Ladder, Rung, pressure_of

Home = tuple[Group, ...]


def name_of(home: Home) -> str:
    return "+".join(group.name for group in home)


class Pressure:
    """Each first rank has a ladder of its own, so that one busy model does not degrade the others."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._degradation = say, Degradation()
        self.ladders: dict[Home, Ladder] = {}
        self.levels: dict[Home, float] = {}
        self.shed = Counter[Home]()

    def configure(self, degradation: Degradation, groups: Iterable[Group]) -> None:
        kept = set(groups) if degradation == self._degradation else set()
        self._degradation = degradation
        self.ladders = {home: ladder for home, ladder in self.ladders.items() if kept.issuperset(home)}

    def rungs_at(self, home: Home) -> tuple[Rung, ...]:
        if (ladder := self.ladders.get(home)) is None:
            self.ladders[home] = ladder = Ladder(self._degradation)
        return ladder.active

    def observe(self, now_s: float, groups: Iterable[Group], queued: Iterable[tuple[Lane, int]]) -> None:
        waiting, of_groups = Counter[Home](), dict[Group, float]()
        for lane, count in queued:
            waiting[lane.home] += count
            for group in lane.home:
                of_groups[group] = of_groups.get(group, 0.0) + count / len(lane.home)
        for group in groups:  # what was turned away would have held slots too
            unserved = of_groups.get(group, 0.0) + group.turned_away * (group.hold_s or 1.0)
            group.demand.observe(now_s, group.in_flight + unserved)
            group.turned_away = 0
        self.levels = {}
        for home, ladder in self.ladders.items():
            work = sum(group.in_flight for group in home) + waiting[home] + self.shed[home]
            self.levels[home], before = pressure_of(work, sum(group.room for group in home)), ladder.active
            ladder.update(now_s, self.levels[home])
            if ladder.active != before:
                steps = ", ".join(rung.relief for rung in ladder.active)
                self._say(f"Pool {name_of(home)} is " + (f"degraded: {steps}." if steps else "no longer degraded."))
        self.shed.clear()
