"""The replicas of a pool or a tier through their lives: ordered, starting, ready, draining or lost, and paid for.

Only those in `ready` get requests. A lost one stays there until the loss is noticed. Times are in milliseconds.
"""

from array import array
from collections import deque
from collections.abc import Callable
from math import inf

from trilemma.plan.deployment.blueprint import Supply
from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.policy.autoscaling import Autoscaler
from trilemma.policy.lag import LagMeter
from trilemma.twin.engine import Engine, Sequence


class Replica:
    __slots__ = (
        "engine",
        "idle_ms",
        "is_lost",
        "open",
        "ordered_ms",
        "owner",
        "place",
        "quiet_ms",
        "ready_ms",
        "stop_ms",
    )

    def __init__(self, owner: "Group", ordered_ms: float, ready_ms: float) -> None:
        self.owner, self.ordered_ms, self.ready_ms, self.stop_ms = owner, ordered_ms, ready_ms, inf
        self.open: dict[Sequence, Passage] = {}
        self.place = -1  # in its group's `ready`
        self.engine: Engine | None = None
        self.quiet_ms, self.idle_ms, self.is_lost = inf, ready_ms, False


class Group:
    """`freed` is called when it may have more room than before."""

    def __init__(self, name: str, supply: Supply, clock: Clock, midnight_s: float) -> None:
        self.name, self.supply, self.clock = name, supply, clock
        self.freed: Callable[[float], None] = lambda _: None
        self.in_flight = self.outages = 0
        self.ever = [Replica(self, 0.0, 0.0) for _ in range(supply.replicas)]
        self.ready, self.starting, self.loads = list(self.ever), list[Replica](), list[int]()
        self._scaler = Autoscaler(supply.scaling, supply.replicas, 0.0, midnight_s) if supply.scaling else None
        self.meter = LagMeter(self._scaler) if self._scaler else None
        self._wanted, self._withheld = supply.replicas, 0
        self.warm = deque([0.0] * supply.warm_pool)  # when each became ready to be woken
        self.warmings: list[tuple[float, float]] = []  # of those that take a woken one's place
        self.absences: list[tuple[float, float]] = []  # of lost ones, which a usual month would pay for
        self.series = {name: array("d") for name in ("ready", "starting", "use")}
        self.renumber()

    @property
    def working(self) -> int:
        return sum(not replica.is_lost for replica in self.ready) if self.outages else len(self.ready)

    def renumber(self) -> None:
        self.loads = [len(replica.open) for replica in self.ready]
        for place, replica in enumerate(self.ready):
            replica.place = place

    def tick(self, second: int, in_flight: float, arrived: float, use: float) -> None:
        """With the load that is meant for it, and the arrivals of the last second."""
        if (scaler := self._scaler) and self.meter:
            in_flight = in_flight or _BRIEF * arrived  # a call between two readings is load all the same
            self.meter.observe(second, in_flight if scaler.scaling.signal == "in-flight" else arrived)
            if not second % scaler.scaling.sync_s and (wanted := scaler.decide(second)) != self._wanted:
                self._wanted = wanted
                self._reconcile(second * 1000.0, scaling=True)
        series = self.series
        series["ready"].append(self.working)
        series["starting"].append(len(self.starting))
        series["use"].append(use)

    def release(self, now_ms: float, replica: Replica, passage: Passage) -> None:
        self.in_flight -= 1
        if replica.place >= 0:
            self.loads[replica.place] -= 1
            replica.idle_ms = now_ms
        elif not replica.open:
            replica.stop_ms = min(replica.stop_ms, now_ms)

    def lose(self, now_ms: float, count: int | None) -> list[Replica]:
        """The oldest go. Without a count all do, and none can start until `restore`."""
        living = [replica for replica in self.ready if not replica.is_lost]
        lost = living[:count] if count else [own for own in self.ever if own.stop_ms == inf]
        self.outages += 1
        self._withheld += len(lost) if count else _ALL
        self.warm = self.warm if count else deque([inf] * len(self.warm))
        for replica in lost:
            replica.is_lost, replica.stop_ms, replica.quiet_ms = True, now_ms, -inf
        return lost

    def notice(self, lost: list[Replica]) -> None:
        for replica in lost:
            replica.place = -1
        self.ready, self.starting = ([r for r in own if r not in lost] for own in (self.ready, self.starting))
        self.renumber()

    def restore(self, now_ms: float, count: int | None) -> float:
        """Gives the time at which the replicas are back."""
        self._withheld -= _ALL if count is None else count
        if count is None and not self.is_down:
            self.warm = deque([now_ms + self.supply.startup_s * 1000] * len(self.warm))
        self._reconcile(now_ms, scaling=False)
        return max((replica.ready_ms for replica in self.starting), default=now_ms)

    @property
    def is_down(self) -> bool:
        return self._withheld >= _ALL

    def _reconcile(self, now_ms: float, *, scaling: bool) -> None:
        """As a Deployment does: those that are not ready go first, then the newest, which finish what they hold."""
        wanted, have = max(0, self._wanted - self._withheld), self.working + len(self.starting)
        for number in range(have + 1, wanted + 1):
            replica = self._start(now_ms)
            if scaling and self.meter:
                self.meter.ordered(number, now_ms / 1000).ready_s = replica.ready_ms / 1000
        for _ in range(0 if self.is_down else have - wanted):
            if self.starting:
                replica = max(self.starting, key=lambda own: own.ready_ms)
                self.starting.remove(replica)
            else:
                self.ready.remove(replica := next(own for own in reversed(self.ready) if not own.is_lost))
            replica.place, replica.stop_ms = -1, inf if replica.open else now_ms
        self.renumber()

    def _start(self, now_ms: float) -> Replica:
        supply, warm = self.supply, self.warm
        ready_ms = now_ms + supply.startup_s * 1000
        if warm and (woken_ms := max(now_ms, warm[0]) + supply.warm_start_s * 1000) < ready_ms:
            warm.popleft()
            warm.append(ready_ms)
            self.warmings.append((now_ms, ready_ms))
            ready_ms = woken_ms
        self.ever.append(replica := Replica(self, now_ms, ready_ms))
        self.starting.append(replica)
        self.clock.at(ready_ms, self._come_up, replica)
        return replica

    def _come_up(self, now_ms: float, replica: Replica) -> None:
        if replica.stop_ms == inf:
            self.starting.remove(replica)
            self.ready.append(replica)
            self.renumber()
            self.freed(now_ms)


_ALL, _BRIEF = 10**9, 1e-4
