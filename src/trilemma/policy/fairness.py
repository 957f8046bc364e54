"""A bounded queue with deadlines, in which a higher priority goes first and tenants of one priority share fairly.

Fairness is in the time that slots are held: the tenant that has had the least of it for its weight goes next. Only
what had to wait counts, so using idle capacity is never held against a tenant, and being idle earns it no credit.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)
L = TypeVar("L", bound=Hashable)
_MEMORY = 0.1


@dataclass(eq=False)
class Share:
    """One tenant's."""

    weight: float = 1.0
    had_s: float = 0.0
    hold_s: float | None = None  # how long its requests tend to keep a slot
    waiting: int = 0

    def charge(self, seconds: float) -> None:
        self.had_s += seconds / self.weight

    def note_hold(self, seconds: float) -> None:
        self.hold_s = seconds if self.hold_s is None else self.hold_s + _MEMORY * (seconds - self.hold_s)


class Line(NamedTuple, Generic[L]):
    """A lane says where its requests can go. Those of one line leave in the order in which they came."""

    priority: float
    share: Share
    lane: L


class FairQueue(Generic[T, L]):
    """Whatever `offer` and `overdue` give back has left the queue. What has no deadline is never given back."""

    def __init__(self, size: float) -> None:
        self.size = size
        self.lines: dict[Line[L], dict[T, float]] = {}
        self._places: dict[T, Line[L]] = {}
        self._deadlines: list[tuple[float, int, T]] = []
        self._order, self._level_s = itertools.count(), dict[float, float]()

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def offer(self, item: T, line: Line[L], deadline_s: float, *, first: bool = False) -> T | None:
        """When it is full, the newest of the longest line of the lowest priority goes, which may be this one."""
        if not line.share.waiting:
            line.share.had_s = max(line.share.had_s, self._level_s.get(line.priority, 0.0))
        line.share.waiting += 1
        self.lines.setdefault(line, {})[item] = deadline_s
        if first:
            self.lines[line] = {item: deadline_s} | self.lines[line]
        self._places[item] = line
        if deadline_s == math.inf:
            return None
        if len(self._deadlines) > 2 * len(self) + 64:
            self._deadlines = sorted(own for own in self._deadlines if own[2] in self._places)
        heapq.heappush(self._deadlines, (deadline_s, next(self._order), item))
        if len(self) <= self.size or first:
            return None
        mortal = (own for own, items in self.lines.items() if next(reversed(items.values())) < math.inf)
        longest = min(mortal, key=lambda own: (own.priority, -len(self.lines[own]) / own.share.weight, own != line))
        self.remove(refused := next(reversed(self.lines[longest])))
        return refused

    def heads(self) -> list[tuple[T, Line[L]]]:
        """The first of each line, in the order in which they should be served."""
        firsts = [(next(iter(items.items())), line) for line, items in self.lines.items()]
        firsts.sort(key=lambda own: (-own[1].priority, own[1].share.had_s, own[0][1]))
        return [(item, line) for (item, _), line in firsts]

    def serve(self, item: T, usual_hold_s: float) -> float:
        """Gives the time that was charged for it, to be set right once the true one is known."""
        line = self.remove(item)
        self._level_s[line.priority] = max(self._level_s.get(line.priority, 0.0), line.share.had_s)
        line.share.charge(expected_s := line.share.hold_s or usual_hold_s)
        return expected_s

    def remove(self, item: T) -> Line[L]:
        line = self._places.pop(item)
        del self.lines[line][item]
        if not self.lines[line]:
            del self.lines[line]
        line.share.waiting -= 1
        return line

    def overdue(self, now_s: float) -> list[T]:
        late = []
        while self._deadlines and (self._deadlines[0][0] <= now_s or not self._places):
            deadline_s, _, item = heapq.heappop(self._deadlines)
            if item in self._places and self.lines[self._places[item]][item] == deadline_s:
                self.remove(item)
                late.append(item)
        return late

    def work_ahead_s(self, line: Line[L], competes: Callable[[L], bool], usual_hold_s: float) -> float:
        """The slot time of those who now wait and would go before one more in this line."""
        own_s = (len(self.lines.get(line, ())) + 1) * (line.share.hold_s or usual_hold_s)
        ahead_s = 0.0
        for other, items in self.lines.items():
            if other.priority >= line.priority and competes(other.lane):
                work_s = len(items) * (other.share.hold_s or usual_hold_s)
                fair_s = own_s * other.share.weight / line.share.weight
                ahead_s += work_s if other.priority > line.priority else min(work_s, fair_s)
        return ahead_s
