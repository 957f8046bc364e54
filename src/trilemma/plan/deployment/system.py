"""A deployment on a virtual clock. To its clients it is a fleet. Times are in milliseconds.

A call is shaped by the ladder as it arrives, passes the tiers in order, and then goes to its model's lane. It ends
exactly once: with its last token, or in `_fail`. Each second the autoscalers and the ladder look at the load.
"""

import random
from array import array
from collections import deque
from collections.abc import Callable
from heapq import heappop
from math import ceil, inf

from trilemma.errors import InputError
from trilemma.plan.deployment.blueprint import Blueprint, Pool, Reshaping, StatedSpeed
from trilemma.plan.deployment.lanes import Lane
from trilemma.plan.deployment.outages import Incident
from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.plan.deployment.pools import KINDS, Managed, Serverless
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.plan.deployment.tiers import Stage
from trilemma.policy.ladder import Ladder, Relief
from trilemma.prices.rates import Prices
from trilemma.records.course import ANSWER_CACHE
from trilemma.records.record import Failure
from trilemma.twin.engine import Sequence
from trilemma.workload.lengths import Pause

MOST_SECONDS, _REFUSAL_MS = 8 * 86_400, 1.0
ANSWERS = Pool(name=ANSWER_CACHE, kind="api", speed=StatedSpeed(Pause(0.01, 0.01), 1e-5), prices=Prices.flat(0, 0))


class System:
    def __init__(self, plan: Blueprint, warmup_s: float, seed_of: Callable[[str], int], *, streamed: bool) -> None:
        self.plan, self.clock, self.passages = plan, Clock(), list[Passage]()
        midnight_s, rungs = warmup_s - plan.starts_at_s, plan.degradation.rungs
        self.pools = [
            KINDS[pool.kind](pool, n, self.clock, midnight_s, seed_of(f"delays{n or ''}"), self._end)
            for n, pool in enumerate(plan.pools)
        ]
        self.stages = [Stage(own, self.clock, midnight_s, seed_of(own.name), self._go_on) for own in plan.tiers]
        self._lanes = [
            Lane([own for own in self.pools if own.pool.small is small], plan.admission, self.clock, self._refuse)
            for small in dict.fromkeys((False, *(pool.small for pool in plan.pools)))
        ]
        for own in self.pools:
            if isinstance(own, Serverless) and own.pool.rank == min(pool.rank for pool in plan.pools):
                own.warm_until_ms = warmup_s * 1000 or -inf
        self._answers = Managed(ANSWERS, len(self.pools), self.clock, 0.0, 0, self._end)
        self.pools += [self._answers] * any(rung.relief is Relief.CACHED_ANSWERS for rung in rungs)
        groups: dict[str, Group] = {own.name: own for own in (*self.pools, *self.stages)}
        self.incidents = [
            Incident(own, [groups[name] for name in own.of], plan, warmup_s, self._retry, self._fail, streamed=streamed)
            for own in plan.outages
        ]
        self._ladder, self._sheds = Ladder(plan.degradation), False
        self._draw, self._is_reshaped = random.Random(seed_of("reliefs")).random, plan.reshaping != Reshaping()
        self._oldest, self._open = deque[Passage](), 0
        self._ended: deque[tuple[float, Sequence]] | None = deque()
        self.waiting, self.rung = array("d"), array("d")
        self.clock.at(0.0, self._tick, 0)

    def send(self, asked: Sequence) -> None:
        priority, exempt = self.plan.standings[asked.segment]
        self.passages.append(passage := Passage(asked, asked.input_tokens, asked.output_tokens, priority))
        self._open += 1
        if not self._oldest:
            self.clock.at(asked.deadline_ms, self._time_out)
        self._oldest.append(passage)
        if self._is_reshaped:
            self._reshape(passage)
        if self._ladder.active and not exempt and self._relieve(passage):
            self._answers.begin(asked.arrival_ms, self._answers.ready[0], passage)
        else:
            self._go_on(asked.arrival_ms, passage)

    def next_end(self, before_ms: float) -> tuple[float, Sequence] | None:
        events, ended = self.clock.events, self._ended
        while not ended and events[0][0] < before_ms and (self._open or before_ms < inf):
            now_ms, _, act, subject = heappop(events)
            act(now_ms, subject)
        return ended.popleft() if ended else None

    def serve(self, sequences: list[Sequence], until_ms: float) -> None:
        events, send, self._ended = self.clock.events, self.send, None
        for asked in sequences:
            due_ms = asked.arrival_ms
            while events[0][0] < due_ms:
                now_ms, _, act, subject = heappop(events)
                act(now_ms, subject)
            send(asked)
        self.next_end(until_ms)

    def dismantle(self) -> None:
        """The collector does not look into passages, for speed, so it could never free a cycle through one."""
        self.passages.clear()
        self._oldest.clear()
        self.clock.events.clear()
        for incident in self.incidents:
            incident.touched.clear()

    def _reshape(self, passage: Passage) -> None:
        shape = self.plan.reshaping
        if shape.cached_requests and self._draw() < shape.cached_requests:
            passage.cached = int(passage.input_tokens * shape.cached_prefix)
        passage.output_tokens = min(ceil(passage.output_tokens * shape.output_factor), shape.output_cap or 10**9)
        passage.small = bool(shape.small_share) and self._draw() < shape.small_share

    def _relieve(self, passage: Passage) -> bool:
        """Whether a cache answers it. A rung counts as applied only where it changed something."""
        for bit, (relief, amount) in enumerate(self._ladder.active):
            before = passage.small, passage.skips, passage.input_tokens, passage.output_tokens
            if relief is Relief.CACHED_ANSWERS and self._draw() < amount:
                passage.reliefs |= 1 << bit
                return True
            if relief is Relief.SMALLER_MODEL:
                passage.small |= self._draw() < amount
            elif relief is Relief.SHORTER_PROMPT:
                passage.input_tokens = max(1, ceil(passage.input_tokens * (1 - amount)))
            elif relief is Relief.NO_TOOLS:
                passage.input_tokens = max(1, passage.input_tokens - int(amount))
            elif relief is Relief.CAP_OUTPUT:
                passage.output_tokens = min(passage.output_tokens, int(amount))
            for number, stage in enumerate(self.stages):
                if stage.tier.skipped_by is relief and _passes(passage, stage):
                    passage.skips |= 1 << number
            passage.cached = min(passage.cached, passage.input_tokens - 1)
            if before != (passage.small, passage.skips, passage.input_tokens, passage.output_tokens):
                passage.reliefs |= 1 << bit
        return False

    def _go_on(self, now_ms: float, passage: Passage) -> None:
        if passage.done:
            return
        sheds = self._sheds and not self.plan.standings[passage.asked.segment].exempt
        while passage.tier < len(self.stages):
            if not passage.skips >> passage.tier & 1 and _passes(passage, stage := self.stages[passage.tier]):
                if sheds and stage.is_backed_up:
                    self._refuse(now_ms, passage, Failure.SHED)
                else:
                    stage.enter(now_ms, passage)
                return
            passage.tier += 1
        self._lanes[passage.small].enter(now_ms, passage, sheds=sheds)

    def _end(self, now_ms: float, ended: tuple[Replica, Sequence]) -> None:
        replica, served = ended
        if not replica.is_lost and (passage := replica.open.pop(served, None)):
            asked = passage.asked
            asked.first_ms, asked.end_ms, asked.delay_ms = served.first_ms, served.end_ms, served.delay_ms
            replica.owner.release(now_ms, replica, passage)
            self._close(now_ms, passage)
            replica.owner.freed(now_ms)

    def _fail(self, now_ms: float, passage: Passage, failure: Failure) -> None:
        passage.failure, passage.asked.deadline_ms = failure, now_ms
        if passage.queue is not None:
            passage.queue.remove(passage, passage.priority)
            passage.queue = None
        replica = self._leave_replica(now_ms, passage)
        self._close(now_ms, passage)
        if replica:
            replica.owner.freed(now_ms)

    def _refuse(self, now_ms: float, passage: Passage, failure: Failure) -> None:
        """It takes a moment, or a closed loop would ask again for ever at one instant.

        What the smaller model cannot take goes to the usual one.
        """
        if passage.small and failure is not Failure.SHED:
            rungs = enumerate(self.plan.degradation.rungs)
            passage.reliefs &= ~sum(1 << bit for bit, own in rungs if own.relief is Relief.SMALLER_MODEL)
            passage.small = False
            self._go_on(now_ms, passage)
            return

        def answer(at_ms: float, _: None) -> None:
            if not passage.done:
                self._fail(at_ms, passage, failure)

        self.clock.at(now_ms + max(_REFUSAL_MS, passage.extra_ms), answer)

    def _retry(self, now_ms: float, passage: Passage, replica: Replica) -> None:
        passage.retries += 1
        if replica is passage.replica:
            self._leave_replica(now_ms, passage)
            passage.served = passage.replica = None
        else:
            replica.owner.release(now_ms, replica, passage)
        self._go_on(now_ms, passage)

    @staticmethod
    def _leave_replica(now_ms: float, passage: Passage) -> Replica | None:
        replica, served = passage.replica, passage.served
        if replica is None or served is None or replica.open.pop(served, None) is None:
            return None
        if replica.engine and not replica.is_lost and served.deadline_ms > now_ms:
            replica.engine.cancel(served)
        replica.owner.release(now_ms, replica, passage)
        return replica

    def _close(self, now_ms: float, passage: Passage) -> None:
        passage.done = True
        self._open -= 1
        for replica in passage.holding:
            replica.owner.release(now_ms, replica, passage)
        if self._ended is not None:
            self._ended.append((now_ms, passage.asked))

    def _time_out(self, now_ms: float, _: None) -> None:
        """Deadlines come in the order of sending."""
        oldest = self._oldest
        while oldest and (oldest[0].done or oldest[0].asked.deadline_ms <= now_ms):
            if not (passage := oldest.popleft()).done:
                self._fail(now_ms, passage, Failure.TIMEOUT)
        if oldest:
            self.clock.at(oldest[0].asked.deadline_ms, self._time_out)

    def _tick(self, now_ms: float, second: int) -> None:
        if second > MOST_SECONDS:
            raise InputError("a deployment may be simulated for up to a week; shorten the load")
        pressure, *_ = [lane.observe(second) for lane in self._lanes]
        self._answers.tick(second, 0, 0, 0)
        for stage in self.stages:
            pressure = max(pressure, stage.observe(second))
        if self.plan.degradation.rungs:
            self._ladder.update(second, pressure)
            self._sheds = any(rung.relief is Relief.SHED for rung in self._ladder.active)
        self.waiting.append(sum([lane.queue.length for lane in self._lanes]))
        self.rung.append(len(self._ladder.active))
        self.clock.at(now_ms + 1000, self._tick, second + 1)


def _passes(passage: Passage, stage: Stage) -> bool:
    return stage.tier.segments is None or passage.asked.segment in stage.tier.segments
