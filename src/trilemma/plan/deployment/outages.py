"""The loss of replicas, of a pool or of a region. Times are in milliseconds.

A reply that had begun is lost at once. Every other call hangs, as do those that are sent there until the loss is
noticed. Then each is tried elsewhere, or is lost too if there is no failover.
"""

from collections.abc import Callable
from math import inf

from trilemma.plan.deployment.blueprint import Blueprint, Outage
from trilemma.plan.deployment.passage import Passage
from trilemma.plan.deployment.replicas import Group, Replica
from trilemma.records.course import Loss
from trilemma.records.record import Failure


class Incident:
    def __init__(
        self,
        outage: Outage,
        groups: list[Group],
        plan: Blueprint,
        warmup_s: float,
        retry: Callable[[float, Passage, Replica], None],
        fail: Callable[[float, Passage, Failure], None],
        *,
        streamed: bool,
    ) -> None:
        self._outage, self._groups, self._plan, self._streamed = outage, groups, plan, streamed
        self._retry, self._fail, self._at_ms = retry, fail, (warmup_s + outage.at_s) * 1000
        self._gone: list[list[Replica]] = []
        self.touched: set[Passage] = set()
        self._lost, self._restored_ms, self._was_used = 0, inf, False
        groups[0].clock.at(self._at_ms, self._strike)

    @property
    def loss(self) -> Loss:
        """A call that failed later, having lost its time here, is lost too."""
        at_s, failed = self._at_ms / 1000, sum(passage.failure is not None for passage in self.touched)
        restored_s = self._restored_ms / 1000 if self._restored_ms < inf else None
        by_chance = self._was_used and (self._streamed or not self._plan.failover)
        lost, retried = self._lost + failed, len(self.touched) - failed
        noticed_s = at_s + self._plan.detect_s
        return Loss(self._outage.text, at_s, noticed_s, restored_s, lost, retried, self._plan.failover, by_chance)

    def _strike(self, now_ms: float, _: None) -> None:
        outage, clock, detect_ms = self._outage, self._groups[0].clock, self._plan.detect_s * 1000
        self._gone = [group.lose(now_ms, outage.replicas) for group in self._groups]
        self._was_used = any(own.open or own.idle_ms > own.ready_ms for group in self._groups for own in group.ever)
        returns = outage.replicas or outage.for_s is not None
        back_ms = now_ms + max(detect_ms, (outage.for_s or 0.0) * 1000) if returns else inf
        for replica in (replica for lost in self._gone for replica in lost):
            replica.owner.absences.append((now_ms, back_ms))
            if replica.engine:
                replica.engine.advance(now_ms)
            for passage in list(replica.open.values()):
                in_hand = passage.replica is not replica and passage.tier > self._tier_of(replica)
                if not passage.done and (in_hand or (self._streamed and _has_begun(passage, now_ms))):
                    self._lose(now_ms, passage)
        clock.at(now_ms + detect_ms, self._notice)
        if returns:
            clock.at(back_ms, self._restore)

    def _notice(self, now_ms: float, _: None) -> None:
        for group, lost in zip(self._groups, self._gone, strict=True):
            group.notice(lost)
        for replica in (replica for lost in self._gone for replica in lost):
            for key, passage in list(replica.open.items()):
                if key in replica.open and self._plan.failover:
                    self.touched.add(passage)
                    self._retry(now_ms, passage, replica)
                elif key in replica.open:
                    self._lose(now_ms, passage)

    def _restore(self, now_ms: float, _: None) -> None:
        counts = (len(lost) if self._outage.replicas else None for lost in self._gone)
        self._restored_ms = max(group.restore(now_ms, n) for group, n in zip(self._groups, counts, strict=True))
        for group in self._groups:
            group.freed(now_ms)

    def _lose(self, now_ms: float, passage: Passage) -> None:
        self._lost += 1
        self._fail(now_ms, passage, Failure.LOST)

    def _tier_of(self, replica: Replica) -> int:
        """A tier that held a call beyond its own work had the client's connection."""
        return next((n for n, tier in enumerate(self._plan.tiers) if tier.name == replica.owner.name), 10**9)


def _has_begun(passage: Passage, now_ms: float) -> bool:
    return passage.served is not None and passage.served.first_ms + passage.served.delay_ms <= now_ms
