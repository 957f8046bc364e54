"""A bounded queue in which a higher priority goes first, and nothing waits for longer than a limit."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Admission:
    size: float = math.inf
    wait_s: float = math.inf


class Queue(Generic[T]):
    """Whatever `offer` and `overdue` give back has left the queue, and is to be refused."""

    def __init__(self, admission: Admission) -> None:
        self.admission, self.length = admission, 0
        self._lines: dict[int, OrderedDict[T, float]] = {}  # the highest priority first; each item with its deadline

    def offer(self, item: T, priority: int, now_s: float) -> T | None:
        """When it is full, the newest of the lowest priority goes, which may be this one."""
        if priority not in self._lines:
            self._lines = dict(sorted((self._lines | {priority: OrderedDict()}).items(), reverse=True))
        self._lines[priority][item] = now_s + self.admission.wait_s
        if self.length < self.admission.size:
            self.length += 1
            return None
        return next(filter(None, reversed(self._lines.values()))).popitem()[0]

    def first(self) -> T:
        return next(iter(next(filter(None, self._lines.values()))))

    def remove(self, item: T, priority: int) -> None:
        del self._lines[priority][item]
        self.length -= 1

    def overdue(self, now_s: float) -> list[T]:
        late = []
        for line in self._lines.values():
            while line and next(iter(line.values())) <= now_s:
                late.append(line.popitem(last=False)[0])
        self.length -= len(late)
        return late
