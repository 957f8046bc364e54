"""The two things that absorb load beyond the backends' slots: a fair queue, and a ladder of degradations.

Fairness is measured in slot time: the tenant that has had the least of it for its weight goes next. Only requests that
had to wait count, so using idle capacity is never held against a tenant, and being idle earns it no credit.

The ladder follows pressure, which is (in flight + queued + recently shed) / capacity. Above 1, requests wait.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Generic, NamedTuple, TypeVar

ItemT = TypeVar("ItemT", bound=Hashable)
ChainT = TypeVar("ChainT", bound=Hashable)

_SMOOTHING = 0.1
_STALE_DEADLINES = 64  # the heap may hold this many more than twice the queue's length


@dataclass(eq=False)
class TenantShare:
    """One tenant's claim on the slots, and how much slot time it has had."""

    weight: float = 1.0
    used_s: float = 0.0  # divided by the weight
    hold_s: float | None = None  # how long its requests tend to keep a slot
    waiting: int = 0

    def charge(self, seconds: float) -> None:
        self.used_s += seconds / self.weight

    def note_hold(self, seconds: float) -> None:
        self.hold_s = seconds if self.hold_s is None else self.hold_s + _SMOOTHING * (seconds - self.hold_s)


class QueueLine(NamedTuple, Generic[ChainT]):
    """Names one first-in, first-out line of the queue. `chain` says where its requests can go."""

    priority: float
    share: TenantShare
    chain: ChainT
    is_evictable: bool = True


class FairQueue(Generic[ItemT, ChainT]):
    """A bounded queue with deadlines. A higher priority goes first, and tenants of one priority share fairly."""

    def __init__(self, size: float) -> None:
        self.size = size
        self.lines: dict[QueueLine[ChainT], OrderedDict[ItemT, float]] = {}  # each item with its deadline
        self._line_by_item: dict[ItemT, QueueLine[ChainT]] = {}
        self._deadlines: list[tuple[float, int, ItemT]] = []  # a heap, which may still list items that have left
        self._serials = itertools.count()
        self._virtual_time_s: dict[float, float] = {}  # by priority: the slot time of the tenant served last

    def __len__(self) -> int:
        return len(self._line_by_item)

    def __contains__(self, item: ItemT) -> bool:
        return item in self._line_by_item

    def offer(self, item: ItemT, line: QueueLine[ChainT], deadline_s: float, *, at_front: bool = False) -> ItemT | None:
        """Adds an item, and returns the item that a full queue evicts for it, which may be the same one.

        That is the newest in the longest line of the lowest priority. An item that is put back `at_front`, or in a
        line that is not evictable, evicts nothing.
        """
        share = line.share
        if not share.waiting:
            share.used_s = max(share.used_s, self._virtual_time_s.get(line.priority, 0.0))
        share.waiting += 1
        items = self.lines.get(line)
        if items is None:
            items = OrderedDict()
            self.lines[line] = items
        items[item] = deadline_s
        if at_front:
            items.move_to_end(item, last=False)
        self._line_by_item[item] = line
        if deadline_s < math.inf:
            self._add_deadline(item, deadline_s)
        if len(self._line_by_item) <= self.size or at_front or not line.is_evictable:
            return None
        if len(self.lines) > 1:
            evictable = [other for other in self.lines if other.is_evictable]
            items = self.lines[min(evictable, key=partial(self._eviction_order, line))]
        evicted = next(reversed(items))
        self.remove(evicted)
        return evicted

    def first_items(self) -> list[tuple[ItemT, QueueLine[ChainT]]]:
        """Returns the first item of each line, in the order in which they should be served."""
        first_items = [(next(iter(items)), line) for line, items in self.lines.items()]
        if len(first_items) > 1:
            first_items.sort(key=self._serving_order)
        return first_items

    def serve(self, item: ItemT, usual_hold_s: float) -> float:
        """Removes an item whose turn has come, and returns the slot time that its tenant was charged in advance.

        The caller corrects that charge once the true time is known.
        """
        line = self.remove(item)
        share = line.share
        self._virtual_time_s[line.priority] = max(self._virtual_time_s.get(line.priority, 0.0), share.used_s)
        expected_s = share.hold_s or usual_hold_s
        share.charge(expected_s)
        return expected_s

    def remove(self, item: ItemT) -> QueueLine[ChainT]:
        """Removes an item, and returns the line that it was in."""
        line = self._line_by_item.pop(item)
        items = self.lines[line]
        del items[item]
        if not items:
            del self.lines[line]
        line.share.waiting -= 1
        return line

    def pop_overdue(self, now_s: float) -> list[ItemT]:
        """Removes and returns the items whose deadline has come."""
        overdue = []
        while self._deadlines and (self._deadlines[0][0] <= now_s or not self._line_by_item):
            deadline_s, _, item = heapq.heappop(self._deadlines)
            line = self._line_by_item.get(item)
            if line and self.lines[line][item] == deadline_s:
                self.remove(item)
                overdue.append(item)
        return overdue

    def work_ahead_s(self, line: QueueLine[ChainT], competes: Callable[[ChainT], bool], usual_hold_s: float) -> float:
        """Returns the slot time of the waiting items that would go before one more item in this line."""
        line_work_s = (len(self.lines.get(line, ())) + 1) * (line.share.hold_s or usual_hold_s)
        ahead_s = 0.0
        for other, items in self.lines.items():
            if other.priority < line.priority or not competes(other.chain):
                continue
            work_s = len(items) * (other.share.hold_s or usual_hold_s)
            if other.priority == line.priority:
                work_s = min(work_s, line_work_s * other.share.weight / line.share.weight)
            ahead_s += work_s
        return ahead_s

    def _add_deadline(self, item: ItemT, deadline_s: float) -> None:
        if len(self._deadlines) > 2 * len(self) + _STALE_DEADLINES:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self._line_by_item)
        heapq.heappush(self._deadlines, (deadline_s, next(self._serials), item))

    def _eviction_order(self, offered: QueueLine[ChainT], line: QueueLine[ChainT]) -> tuple[float, float, bool]:
        return line.priority, -len(self.lines[line]) / line.share.weight, line != offered

    def _serving_order(self, first_item: tuple[ItemT, QueueLine[ChainT]]) -> tuple[float, float, float]:
        item, line = first_item
        return -line.priority, line.share.used_s, self.lines[line][item]


class DegradationStep(StrEnum):
    """A way to make requests cheaper. The comments say what a rung's `amount` means."""

    SMALLER_MODEL = "smaller-model"  # the share of requests
    NO_RERANKING = "no-reranking"
    SHORTER_PROMPT = "shorter-prompt"  # the share that is cut
    NO_TOOLS = "no-tools"  # the tokens of their definitions
    CAP_OUTPUT = "cap-output"  # tokens
    CACHED_ANSWERS = "cached-answers"  # the share of requests that have one
    SHED = "shed"  # rejects whatever would have to wait


class Rung(NamedTuple):
    """One step of a ladder, with its setting."""

    step: DegradationStep
    amount: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LadderConfig:
    """A ladder's rungs and thresholds.

    It climbs a rung for each `climb_s` with pressure above `high`, and comes down one for each `calm_s` with a mean
    below `low`. Between the two thresholds nothing changes.
    """

    rungs: tuple[Rung, ...] = ()
    high: float = 1.0
    low: float = 0.7
    climb_s: float = 2.0
    calm_s: float = 15.0


class Ladder:
    """The state of one ladder. `active` has the rungs that apply now: the current one, and all below it."""

    def __init__(self, config: LadderConfig) -> None:
        self.active: tuple[Rung, ...] = ()
        self._config = config
        self._high_since_s = math.inf
        self._moved_s = -math.inf
        self._recent = deque[tuple[float, float]]()  # times and pressures

    def update(self, now_s: float, pressure: float) -> None:
        """Moves by at most one rung. Call it about once a second."""
        config = self._config
        recent = self._recent
        self._high_since_s = min(now_s, self._high_since_s) if pressure > config.high else math.inf
        recent.append((now_s, min(pressure, 2 * config.high)))
        while len(recent) > 1 and recent[0][0] <= now_s - config.calm_s:
            recent.popleft()
        if now_s - self._high_since_s >= config.climb_s:
            self.active = config.rungs[: len(self.active) + 1]
            self._high_since_s = now_s
            self._moved_s = now_s
        elif self.active and now_s - self._moved_s >= config.calm_s and self._is_calm():
            self.active = self.active[:-1]
            self._moved_s = now_s

    def _is_calm(self) -> bool:
        """Goes by the mean, since a single busy moment would otherwise keep a small pool degraded for ever."""
        mean = sum(pressure for _, pressure in self._recent) / len(self._recent)
        return mean < self._config.low and self._high_since_s == math.inf


def compute_pressure(work: float, capacity: float) -> float:
    """Returns work / capacity, which is infinite if there is work and no capacity."""
    if capacity:
        return work / capacity
    return math.inf if work else 0.0
