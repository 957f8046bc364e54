"""Decides when each of a worker's requests leaves. It has no clock: times are nanoseconds since the run began.

In an open loop a request is due at its own absolute time, whatever became of the others, so lateness never adds up.
In a closed loop it is due the moment a slot frees. Waiting for a slot in an open loop is `held`, and counts as
latency; any wait after that is the generator's own lag. A task is one request here, and keeps its slot to its end.
"""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from trilemma.load.messages import Deal
from trilemma.records.manifest import Window
from trilemma.records.record import Phase
from trilemma.workload.requests import PlannedRequest

_NEW_SLOT = -1


class Departure(NamedTuple):
    request: PlannedRequest
    payload: Any
    phase: Phase
    ready_at: int
    held_ns: int


class Pacer:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._queue: deque[tuple[int | None, PlannedRequest, Any]] = deque()
        self._slots: int | None = None
        self._freed_at: list[int] = []
        self.quota: int | None = None
        self.alone = False
        self.in_flight = self.measured_started = self.measured_open = 0

    @property
    def slots_used(self) -> int:
        return max(self.in_flight, self._slots or 0)

    @property
    def starved(self) -> bool:
        """A slot is free, and there is nothing that may fill it."""
        return bool(self._freed_at) and (not self._queue or self.measured_started == self.quota)

    def take_deal(self, deal: Deal, payload_of: Callable[[PlannedRequest], Any]) -> None:
        for request in deal.requests:
            self.add(request, payload_of(request))
        self.quota, self.alone = deal.quota, deal.alone
        if deal.window is not None:
            self._window = deal.window
        if deal.slots is not None:
            self.set_slots(deal.slots)

    def add(self, request: PlannedRequest, payload: Any) -> None:
        self._queue.append((None if request.due_s is None else round(request.due_s * 1e9), request, payload))

    def clear(self) -> None:
        self._queue.clear()

    def set_slots(self, slots: int) -> None:
        self._slots = slots
        free = max(0, slots - self.in_flight)
        if free != len(self._freed_at):
            self._freed_at = sorted([*self._freed_at, *[_NEW_SLOT] * free][:free])

    def next_at(self) -> int | None:
        """When `take` may next give a request, unless something else happens first."""
        if not self._queue or (self._slots is not None and not self._freed_at):
            return None
        return max(self._queue[0][0] or 0, self._freed_at[0] if self._freed_at else 0)

    def take(self, now: int) -> Departure | None:
        ready_at = self.next_at()
        if ready_at is None or ready_at > now:
            return None
        due, request, payload = self._queue[0]
        phase = self._window.phase_at(now / 1e9 if request.due_s is None else request.due_s)
        if request.index < self._window.warmup_requests:
            phase = Phase.WARMUP
        if phase is Phase.MEASURE and self.measured_started == self.quota:
            return None
        if phase is Phase.COOLDOWN and self.alone and not self.measured_open:
            return None
        self._queue.popleft()
        if self._freed_at and heapq.heappop(self._freed_at) == _NEW_SLOT and due is None:
            ready_at = now  # a closed loop's first requests have no deadline to miss
        self.in_flight += 1
        if phase is Phase.MEASURE:
            self.measured_started += 1
            self.measured_open += 1
        return Departure(request, payload, phase, ready_at, 0 if due is None else ready_at - due)

    def free(self, phase: Phase, at: int) -> None:
        self.in_flight -= 1
        self.measured_open -= phase is Phase.MEASURE
        if self._slots is not None and self.in_flight + len(self._freed_at) < self._slots:
            heapq.heappush(self._freed_at, at)

    def take_held_since(self, moment: int) -> list[tuple[PlannedRequest, Phase]]:
        """Requests that have been due since before `moment` and still have no slot."""
        held = []
        while self._slots is not None and not self._freed_at and self._queue:
            due, request, _ = self._queue[0]
            if due is None or due > moment:
                break
            self._queue.popleft()
            held.append((request, self._window.phase_at(request.due_s or 0.0)))
        return held
