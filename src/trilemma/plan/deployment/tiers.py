"""A service that a call passes before its model, such as a vector store. Times are in milliseconds."""

from array import array
from collections.abc import Callable
from math import inf

from trilemma.plan.deployment.blueprint import Tier
from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.policy.admission import Admission, Queue


class Stage(Group):
    """`onward` is called when a call may go on."""

    def __init__(
        self, tier: Tier, clock: Clock, midnight_s: float, seed: int, onward: Callable[[float, Passage], None]
    ) -> None:
        super().__init__(tier.name, tier.supply, clock, midnight_s)
        self.tier, self.queue, self._onward = tier, Queue[Passage](Admission()), onward
        self.freed, self._times = self._drain, tier.time.draws(seed)
        self._arrived, self.busy_ms = 0, array("d")  # each call's start and end
        self.slots = tier.slots or 1
        self._since: dict[Passage, float] = {}

    @property
    def is_backed_up(self) -> bool:
        return self.queue.length > (0 if self.tier.holds else self._servers / max(self.tier.busy_s, 1e-9))

    def enter(self, now_ms: float, passage: Passage) -> None:
        self._arrived += 1
        if not self.queue.length and self.loads and (least := min(self.loads)) < self.slots:
            self._begin(now_ms, passage, self.loads.index(least))
        else:
            passage.queue = self.queue
            self.queue.offer(passage, passage.priority, 0.0)

    def observe(self, second: int) -> float:
        """Gives its use. Calls are brief, so that is the last second's work and the backlog's, not a head count."""
        present, arrived, self._arrived = self.in_flight + self.queue.length, self._arrived, 0
        work = present if self.tier.holds else (arrived + self.queue.length) * self.tier.busy_s
        use = work / self._servers if self._servers else inf if present else 0.0
        self.tick(second, present, arrived, use)
        return use

    def release(self, now_ms: float, replica: Replica, passage: Passage) -> None:
        if replica.open.pop(passage.asked, None):
            passage.holding = tuple(own for own in passage.holding if own is not replica) if passage.holding[1:] else ()
            self.busy_ms.extend((self._since.pop(passage), now_ms))
            Group.release(self, now_ms, replica, passage)
            if self.queue.length:
                self._drain(now_ms)

    @property
    def _servers(self) -> int:
        return len(self.ready) * self.slots

    def _drain(self, now_ms: float) -> None:
        queue = self.queue
        while queue.length and self.loads and (least := min(self.loads)) < self.slots:
            queue.remove(passage := queue.first(), passage.priority)
            passage.queue = None
            self._begin(now_ms, passage, self.loads.index(least))

    def _begin(self, now_ms: float, passage: Passage, place: int) -> None:
        replica, time_ms = self.ready[place], next(self._times) * 1000
        passage.holding += (replica,)
        replica.open[passage.asked], self._since[passage] = passage, now_ms
        self.loads[place] += 1
        self.in_flight += 1
        busy_ms = time_ms if self.tier.slots else self.tier.busy_s * 1000
        self.clock.at(now_ms + busy_ms, self._finish, (replica, passage, time_ms - busy_ms))

    def _finish(self, now_ms: float, work: tuple[Replica, Passage, float]) -> None:
        replica, passage, rest_ms = work
        if replica.is_lost or passage.done:
            return
        if not self.tier.holds:
            self.release(now_ms, replica, passage)
        passage.tier += 1
        self.clock.at(now_ms + rest_ms if rest_ms > 0 else now_ms, self._onward, passage)
