"""Tracks which of a backend's requests have started, and how surprising the silence of the others is.

An engine starts requests in the order in which they came. So a first output proves that every earlier request is
running, however silent it is. Only those sent after it are unproven, and can be waiting inside the backend.

Surprise is the negative log of a chance on a backend with room, so it adds up over requests.
"""

import bisect
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass

from trilemma.policy.baseline import Baseline

SLOW = 0.75  # surprises, for chances of about 1 in 3, 1 in 16 and 1 in 700
SUSPICIOUS = 2.5
ALARMING = 6.2
JITTER_S = 0.02
_USUAL_SURPRISE = 0.3  # taken off each request's, so that many ordinary silences do not add up
_SLOWER_UNDER_LOAD = 1.25
_FAR_SLOWER = 3
_CHANCE_OF_FAR_SLOWER = 0.05
_MOST_THINKING = 100
_KEPT_ENDS = 4096
_MEMORY = 0.05


@dataclass(eq=False, slots=True)
class Sent:
    """A request on its way through a backend."""

    sent_s: float
    due_s: float  # a first output after this misses its target
    streams: bool
    ahead: int = 0  # the requests in flight when it was sent
    ends_before: int = 0  # the requests that had ended by then
    is_probe: bool = False  # it went beyond the known capacity
    had_room: bool = False  # it is sure not to have waited for a slot
    is_late: bool = False  # an alarm found it waiting
    has_begun: bool = False


class StartTracker:
    """`tolerance_s` is the wait inside the backend that does no harm."""

    def __init__(self) -> None:
        self.tolerance_s = 0.3
        self.baseline = Baseline()  # first outputs of requests that had room
        self.in_flight = 0
        self.most_running = 0
        self.ends = 0
        self.hold_s = 0.0
        self.unproven = OrderedDict[Sent, None]()
        self.overtaken: dict[Sent, None] = {}  # streams that are silent, though a later request has begun
        self._ends_s: list[float] = []

    @property
    def running(self) -> int:
        """Counts the requests that are known to have started."""
        return self.in_flight - len(self.unproven)

    @property
    def usual_s(self) -> float:
        return self.baseline.quantile(0.75)

    @property
    def long_silence_s(self) -> float:
        return _FAR_SLOWER * self.usual_s + self.tolerance_s

    def add(self, request: Sent) -> None:
        request.ahead = self.in_flight
        request.ends_before = self.ends
        self.in_flight += 1
        self.unproven[request] = None

    def remove(self, request: Sent, now_s: float) -> None:
        self.in_flight -= 1
        self.overtaken.pop(request, None)
        hold_s = now_s - request.sent_s
        if request in self.unproven:
            del self.unproven[request]
            if hold_s < self.tolerance_s:  # it was turned down, and freed no slot for another
                return
        self.ends += 1
        self.hold_s += max(_MEMORY, 1 / self.ends) * (hold_s - self.hold_s)
        self._ends_s.append(now_s)
        if len(self._ends_s) > 2 * _KEPT_ENDS:
            del self._ends_s[:_KEPT_ENDS]

    def prove_up_to(self, request: Sent) -> list[Sent]:
        """Marks an unproven request and all before it as started, and returns those others."""
        overtaken = []
        while (earlier := self.unproven.popitem(last=False)[0]) is not request:
            overtaken.append(earlier)
        self.most_running = max(self.most_running, self.running)
        return overtaken

    def prove_before(self, moment_s: float) -> list[Sent]:
        """Marks all that were sent before that moment as started, and returns those that were unproven."""
        started = [request for request in self.unproven if request.sent_s < moment_s]
        if started:
            self.prove_up_to(started[-1])
        return started

    def sent_since(self, moment_s: float) -> int:
        """Counts the unproven requests that were sent after that moment."""
        return sum(1 for request in self.unproven if request.sent_s > moment_s)

    def ended_ahead(self, request: Sent, until_s: float) -> int:
        """Counts the requests that ended between its sending and that moment."""
        return max(0, self._ends_until(until_s) - request.ends_before)

    def count_thinking(self, now_s: float) -> int:
        """Counts the streams that had room and are long silent, whose times the baseline does not have yet."""
        if not self.overtaken:
            return 0
        long_ago_s = now_s - self.long_silence_s
        oldest = itertools.islice(self.overtaken, _MOST_THINKING)
        return sum(1 for request in oldest if request.had_room and request.sent_s < long_ago_s)

    def surprise_of_start(self, first_s: float, excused_s: float) -> float:
        """Returns the surprise of a first output after so long. Far longer times, of thinking, do not explain it."""
        up_to_s = _FAR_SLOWER * (first_s + self.tolerance_s)
        return self._surprise(first_s - excused_s, up_to_s=up_to_s)

    def surprise_of_silence(self, now_s: float, excused_s: float) -> float:
        """Adds up the surprise of the unproven streams' silence, as far as is needed for an alarm."""
        oldest = next(iter(self.unproven), None)
        if oldest is None or now_s - oldest.sent_s <= excused_s:
            return 0.0
        total = 0.0
        thinking = self.count_thinking(now_s)
        for request in self.unproven:
            surprise = self._surprise(now_s - request.sent_s - excused_s, thinking=thinking)
            if surprise <= 0 or total >= ALARMING:
                break
            if request.streams:
                total += surprise
        return total

    def surprise_of_handover(self, request: Sent, started_s: float) -> float | None:
        """Returns the surprise of its starting just when another request ended, or None if it did not."""
        quickest_s = self.baseline.quantile(0.0)
        slow_s = self.baseline.quantile(0.9, below_s=_FAR_SLOWER * (quickest_s + self.tolerance_s))
        span_s = _SLOWER_UNDER_LOAD * max(slow_s, _SLOWER_UNDER_LOAD * quickest_s) - quickest_s + 2 * JITTER_S
        until_s = started_s + JITTER_S
        if self.ended_ahead(request, until_s) == self.ended_ahead(request, until_s - span_s):
            return None
        return max(0.0, -math.log(span_s * self.running / max(JITTER_S, self.hold_s)))

    def _surprise(self, silent_s: float, *, up_to_s: float = math.inf, thinking: int = 0) -> float:
        baseline = self.baseline
        if not baseline or silent_s <= _SLOWER_UNDER_LOAD * baseline.quantile(0.0):
            return -_USUAL_SURPRISE
        chance = (baseline.count(silent_s / _SLOWER_UNDER_LOAD, up_to_s) + thinking + 0.5) / (
            len(baseline) + thinking + 0.5
        )
        if not thinking and silent_s > _FAR_SLOWER * baseline.quantile(1.0):
            chance = min(chance, _CHANCE_OF_FAR_SLOWER)
        return -math.log(chance) - _USUAL_SURPRISE

    def _ends_until(self, moment_s: float) -> int:
        return self.ends - len(self._ends_s) + bisect.bisect_left(self._ends_s, moment_s)
