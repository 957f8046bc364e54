"""A service that a call passes before its model, such as a vector store. Times are in milliseconds."""

from collections.abc import Callable

from trilemma.plan.deployment.blueprint import Tier
from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.policy.admission import Admission, Queue

CROWDED = 2.0  # the use of something that has work and no room at all


class Stage(Group):
    """`onward` is called when a call may go on."""

    def __init__(
        self, tier: Tier, clock: Clock, midnight_s: float, seed: int, onward: Callable[[float, Passage], None]
    ) -> None:
        super().__init__(tier.name, tier.supply, clock, midnight_s)
        self.tier, self.queue, self._onward = tier, Queue[Passage](Admission()), onward
        self.freed, self._times = self._drain, tier.time.draws(seed)
        self._arrived, self.busy_ms = 0, list[tuple[float, float]]()
        self.slots = tier.slots or 1
        self._since: dict[Passage, float] = {}

    @property
    def is_backed_up(self) -> bool:
        return self.queue.length > (0 if self.tier.holds else self._servers / max(self.tier.busy_s, 1e-9))

    def enter(self, now_ms: float, passage: Passage) -> None:
        self._arrived += 1
        passage.queue = self.queue
        self.queue.offer(passage, passage.priority, 0.0)
        self._drain(now_ms)

    def observe(self, second: int) -> float:
        """Gives its use. Calls are brief, so that is the last second's work and the backlog's, not a head count."""
        present, arrived, self._arrived = self.in_flight + self.queue.length, self._arrived, 0
        work = present if self.tier.holds else (arrived + self.queue.length) * self.tier.busy_s
        use = work / self._servers if self._servers else CROWDED * bool(present)
        self.tick(second, present, arrived, use)
        return use

    def release(self, now_ms: float, replica: Replica, passage: Passage) -> None:
        if replica.open.pop(passage.asked, None):
            passage.holding = tuple(own for own in passage.holding if own is not replica)
            self.busy_ms.append((self._since.pop(passage), now_ms))
            super().release(now_ms, replica, passage)
            self._drain(now_ms)

    @property
    def _servers(self) -> int:
        return len(self.ready) * self.slots

    def _drain(self, now_ms: float) -> None:
        tier, queue = self.tier, self.queue
        while queue.length and self.loads and (least := min(self.loads)) < self.slots:
            queue.remove(passage := queue.first(), passage.priority)
            replica = self.ready[self.loads.index(least)]
            passage.queue, passage.holding, replica.open[passage.asked] = None, (*passage.holding, replica), passage
            self.loads[replica.place] += 1
            self.in_flight, self._since[passage] = self.in_flight + 1, now_ms
            time_ms = next(self._times) * 1000
            busy_ms = time_ms if tier.slots else tier.busy_s * 1000
            self.clock.at(now_ms + busy_ms, self._finish, (replica, passage, max(0.0, time_ms - busy_ms)))

    def _finish(self, now_ms: float, work: tuple[Replica, Passage, float]) -> None:
        replica, passage, rest_ms = work
        if replica.is_lost or passage.done:
            return
        if not self.tier.holds:
            self.release(now_ms, replica, passage)
        passage.tier += 1
        self.clock.at(now_ms + rest_ms, self._onward, passage)
