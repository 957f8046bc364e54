"""The three kinds of capacity that answer a call. Times are in milliseconds."""

from collections.abc import Callable
from heapq import heappush
from math import inf

from trilemma.plan.deployment.blueprint import Pool, StatedSpeed, Supply
from trilemma.plan.deployment.passage import Clock, Passage
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.plan.fleet import ROUNDING_MS
from trilemma.policy.balancing import Chooser
from trilemma.policy.quota import Quota
from trilemma.twin.delays import endless_jitters
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.model import Twin

Ending = Callable[[float, tuple[Replica, Sequence]], None]


class Hosted(Group):
    """Replicas of one's own. `ended` is called when a try's last token reaches its client."""

    def __init__(self, pool: Pool, number: int, clock: Clock, midnight_s: float, seed: int, ended: Ending) -> None:
        self.pool, self.number, self._ended = pool, number, ended
        self._chooser, self.slots = Chooser(pool.balancer), pool.slots or inf
        if isinstance(pool.speed, StatedSpeed):
            self.twin: Twin | None = None
            self._draws, self.tpot_ms = pool.speed.ttft.draws(seed), pool.speed.tpot_s * 1000
        else:
            self.twin, self._draws, self.tpot_ms = pool.speed.engine, endless_jitters(seed), 0.0
        self.most_tokens = self.twin.longest_request if self.twin else inf
        super().__init__(pool.name, self._supply_of(pool), clock, midnight_s)

    @staticmethod
    def _supply_of(pool: Pool) -> Supply:
        return pool.supply

    def renumber(self) -> None:
        super().renumber()
        self._chooser.enrol(self.ready)

    def room(self) -> float:
        return len(self.ready) * (self.pool.slots or self.pool.room)

    def offer(self, now_ms: float, passage: Passage) -> bool:
        if (place := self._chooser.choose(self.loads, self.slots, passage.asked.chain)) is None:
            return False
        self.begin(now_ms, self.ready[place], passage)
        return True

    def begin(self, now_ms: float, replica: Replica, passage: Passage) -> None:
        asked, twin, given, made = passage.asked, self.twin, passage.input_tokens, passage.output_tokens
        chain = None if passage.cached else asked.chain
        served = Sequence(now_ms, given, made, passage.extra_ms, passage.cached, chain, asked.deadline_ms)
        passage.served, passage.replica, replica.open[served] = served, replica, passage
        self.loads[replica.place] += 1
        self.in_flight += 1
        if replica.is_lost:
            return
        if twin is None:
            served.first_ms = now_ms + next(self._draws) * 1000
            served.end_ms = served.first_ms + (made - 1) * self.tpot_ms
            self.clock.at(served.end_ms + served.delay_ms, self._ended, (replica, served))
            return
        served.arrival_ms += twin.ttft_offset_ms
        served.delay_ms += twin.ttft_token_ms * given + twin.ttft_jitter_ms * next(self._draws)
        if replica.engine is None:
            replica.engine = Engine(twin)
        replica.engine.waiting.append(served)
        if (soonest_ms := served.arrival_ms + (made - 1) * twin.step_ms) < replica.quiet_ms:
            replica.quiet_ms = soonest_ms
            heappush(self.clock.events, (soonest_ms, next(self.clock.serials), self._run, replica))

    def _run(self, now_ms: float, replica: Replica) -> None:
        if now_ms != replica.quiet_ms or (engine := replica.engine) is None:
            return
        events, serials = self.clock.events, self.clock.serials
        replica.quiet_ms = quiet_ms = engine.advance(now_ms + ROUNDING_MS)
        if quiet_ms < inf:
            heappush(events, (quiet_ms, next(serials), self._run, replica))
        if finished := engine.finished:
            for served in finished:
                if (end_ms := served.end_ms + served.delay_ms) < inf:
                    heappush(events, (max(now_ms, end_ms), next(serials), self._ended, (replica, served)))
            finished.clear()


class Serverless(Hosted):
    """A call goes to the first instance with room, so that the last ones fall idle. With none, it waits for a new one.

    `warm_until_ms` lets the instances of the opening load be there already.
    """

    warm_until_ms = -inf

    @staticmethod
    def _supply_of(pool: Pool) -> Supply:
        return Supply(replicas=0)

    def room(self) -> float:
        return 0.0 if self.is_down else self.pool.most_instances * self.slots

    def offer(self, now_ms: float, passage: Passage) -> bool:
        slots = self.slots
        if self.loads and min(self.loads) < slots:
            replica = self.ready[next(place for place, load in enumerate(self.loads) if load < slots)]
        elif self.is_down or len(self.ready) >= self.pool.most_instances:
            return False
        else:
            cold = now_ms > self.warm_until_ms
            self.ever.append(replica := Replica(self, now_ms, now_ms + self.pool.cold_start_s * 1000 * cold))
            replica.place = len(self.ready)
            self.ready.append(replica)
            self.loads.append(0)
        self.begin(max(now_ms, replica.ready_ms), replica, passage)
        return True

    def tick(self, second: int, in_flight: float, arrived: float, use: float) -> None:
        now_ms, kept_ms = second * 1000.0, self.pool.keep_warm_s * 1000
        if spent := [own for own in self.ready if not own.open and own.idle_ms + kept_ms < now_ms]:
            for replica in spent:
                replica.stop_ms = min(now_ms, replica.stop_ms)
            self.notice(spent)
        super().tick(second, in_flight, arrived, use)
        self.series["starting"][-1] = cold = sum(own.ready_ms > now_ms for own in self.ready)
        self.series["ready"][-1] = max(0, self.working - cold)


class Managed(Hosted):
    """An API answers whatever is within its quota, which counts a call's input and its length limit."""

    def __init__(self, pool: Pool, number: int, clock: Clock, midnight_s: float, seed: int, ended: Ending) -> None:
        super().__init__(pool, number, clock, midnight_s, seed, ended)
        self.quota = Quota(pool.limits, spent=pool.starts_spent)
        self.asked_s = [0.0, 0.0]  # of each limit's time, since the last tick
        self.asked_ever_s, self.last_asked_ms, self.is_refusing = [0.0, 0.0], 0.0, False

    @staticmethod
    def _supply_of(pool: Pool) -> Supply:
        return Supply(replicas=1)

    def room(self) -> float:
        return self.slots if self.ready else 0.0

    def offer(self, now_ms: float, passage: Passage) -> bool:
        if not self.ready or self.loads[0] >= self.slots:
            return False
        tokens, is_new = passage.input_tokens + passage.output_tokens, not passage.refusals >> self.number & 1
        if is_new:
            self.last_asked_ms = now_ms
            for number, cost_s in enumerate(self.quota.costs_s(tokens)):
                self.asked_s[number] += cost_s
                self.asked_ever_s[number] += cost_s
        if self.quota.take(now_ms / 1000, tokens):
            self.begin(now_ms, self.ready[0], passage)
            return True
        self.is_refusing = True
        if is_new:
            passage.refusals |= 1 << self.number
            passage.extra_ms += self.pool.refusal_s * 1000
        return False


KINDS: dict[str, type[Hosted]] = {"replicas": Hosted, "serverless": Serverless, "api": Managed}
