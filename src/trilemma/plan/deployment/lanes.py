"""The pools of one model behind one queue. Times are in milliseconds."""

import itertools
from collections.abc import Callable
from math import inf

from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.plan.deployment.pools import Hosted, Managed
from trilemma.policy.admission import Admission, Queue
from trilemma.policy.ladder import pressure_of
from trilemma.records.record import Failure


class Lane:
    """A call that only APIs could take is refused with their 429, unless a queue was asked for."""

    def __init__(
        self, pools: list[Hosted], admission: Admission, clock: Clock, refuse: Callable[[float, Passage, Failure], None]
    ) -> None:
        ordered = sorted(pools, key=lambda own: own.pool.rank)
        self._ranks = [list(own) for _, own in itertools.groupby(ordered, key=lambda own: own.pool.rank)]
        self.queue, self._clock, self._refuse = Queue[Passage](admission), clock, refuse
        self._queues = admission != Admission() or not all(isinstance(own, Managed) for own in pools)
        self._most_tokens, self._arrived = max((own.most_tokens for own in pools), default=0), 0
        self._placed, self._shed = dict.fromkeys(pools, 0), 0  # in the last second
        for own in pools:
            own.freed = self.drain

    def enter(self, now_ms: float, passage: Passage, *, sheds: bool) -> None:
        queue = self.queue
        self._arrived += 1
        if passage.input_tokens + passage.output_tokens > self._most_tokens:
            self._refuse(now_ms, passage, Failure.REJECTED)
        elif (not queue.length or passage.priority > queue.first().priority) and self._place(now_ms, passage):
            return
        elif sheds or not self._queues:
            is_down = all(own.is_down for rank in self._ranks for own in rank)
            cause = Failure.LOST if is_down else Failure.QUOTA if passage.refusals else Failure.SHED
            self._shed += sheds
            self._refuse(now_ms, passage, Failure.SHED if sheds and not is_down else cause)
        else:
            passage.queue = queue
            if refused := queue.offer(passage, passage.priority, now_ms / 1000):
                refused.queue, self._shed = None, self._shed + 1
                self._refuse(now_ms, refused, Failure.SHED)
            if queue.admission.wait_s < inf:
                self._clock.at(now_ms + queue.admission.wait_s * 1000, self._expire)

    def drain(self, now_ms: float) -> None:
        queue = self.queue
        while queue.length and self._place(now_ms, passage := queue.first()):
            queue.remove(passage, passage.priority)
            passage.queue = None

    def observe(self, second: int) -> float:
        """Gives the pressure on its first rank, with what was shed. Each pool scales for its share of the rest."""
        if self.queue.length:
            self.drain(second * 1000.0)  # a quota has grown back
        waiting, arrived, pressure = self.queue.length, self._arrived, None
        beyond = waiting + sum([own.in_flight for rank in self._ranks for own in rank])
        for rank in self._ranks:
            living = [own for own in rank if not own.is_down] if len(rank) > 1 else rank
            held, room = sum([own.in_flight for own in rank]), sum([own.room() for own in rank])
            use = pressure_of((held + waiting if room else beyond) + self._shed, room)
            strain, placed = use, sum([self._placed[own] for own in rank])
            for own in rank:
                share, own_use = (own in living) / (len(living) or 1), use
                if isinstance(own, Managed):
                    drawn = own.quota.used(second)
                    strain = max(strain, inf if own.is_refusing else drawn)
                    own_use = max(use, drawn, *own.asked_s * own.is_refusing)
                    own.asked_s, own.is_refusing = [0.0, 0.0], False
                elif own.pool.full_rate and own.ready:  # few are in flight until a replica is nearly full
                    own_use = max(use, min(1.0, self._placed[own] / own.pool.full_rate / len(own.ready)))
                meant = max(0.0, self._placed[own] + (arrived - placed) * share)
                own.tick(second, own.in_flight + (beyond - held) * share, meant, own_use)
            pressure = strain if pressure is None else pressure
            beyond, arrived = beyond - held, max(0, arrived - placed)
        self._arrived, self._shed, self._placed = 0, 0, dict.fromkeys(self._placed, 0)
        return pressure or 0.0

    def _place(self, now_ms: float, passage: Passage) -> bool:
        tokens = passage.input_tokens + passage.output_tokens
        for rank in self._ranks:
            for own in rank if len(rank) == 1 else sorted(rank, key=_fullness):
                if tokens <= own.most_tokens and own.offer(now_ms, passage):
                    self._placed[own] += 1
                    return True
        return False

    def _expire(self, now_ms: float, _: None) -> None:
        for passage in self.queue.overdue(now_ms / 1000 + 1e-9):
            passage.queue, self._shed = None, self._shed + 1
            self._refuse(now_ms, passage, Failure.SHED)


def _fullness(own: Hosted) -> tuple[float, int]:
    room = own.room()
    return (own.in_flight + 1) / room if room else inf, own.in_flight
