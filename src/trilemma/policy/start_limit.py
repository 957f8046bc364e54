"""Learns how many requests a backend runs at once, from the streams that it has been sent and has not started.

An engine starts requests in the order in which they came. So a first output proves that every earlier request is
running, however silent it is. Only the requests sent after it are unproven, and can be waiting inside the backend.
"Surprise" is the negative log of a probability on a backend with free slots, so it adds up over requests.

- There is no limit until the silence of the unproven streams is too surprising. That raises an alarm.
- Nothing is sent during an alarm, except a few requests that test whether the silent ones are only reasoning.
- The number that run when a late request starts is the capacity. It is confirmed if that request took over a slot.
- Probes, which are requests beyond the known capacity, find out whether the capacity has grown.
- If far less load does not help, the requests have become slower, and their times are the new baseline.
"""

import bisect
import itertools
import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field

# Levels of surprise, for probabilities of about 1 in 3, 1 in 16 and 1 in 700.
_SLOW = 0.75
_SUSPICIOUS = 2.5
_ALARMING = 6.2
_USUAL_SURPRISE = 0.3  # subtracted for each request, so that many ordinary silences do not add up

_JITTER_S = 0.02
_SLOWER_UNDER_LOAD = 1.25
_FAR_SLOWER = 3
_CHANCE_OF_FAR_SLOWER = 0.05
_MAX_THINKING = 100
_KEPT_VALUES = 200
_KEPT_ENDS = 4096
_SMOOTHING = 0.05

# Shares of the capacity.
_LIGHT_LOAD = 0.8
_NEARLY = 0.7
_FAR_LESS = 0.45

_BURST_GROWTH = 1.5
_BURST_START = 12
_FEW_TIMES = 8
_ENOUGH_TIMES = 20
_QUICK_TESTS = 4
_MAX_PAUSE_S = 2.0
_MIN_ROUNDS = 3
_COMMON_SILENCE = 0.03
_STALE_AFTER_TURNS = 50  # of every slot, after which the capacity may have changed unseen

# The probe budget, counted in requests.
_FIRST_CREDIT = 0.25
_MAX_CREDIT = 3.0
_MIN_CREDIT = -2.0
_COST_OF_A_WAIT = 0.5  # of a probe that still met its target
_FREE_DEBT = 2.0
_MAX_DEBT = 12.0
_FREE_SHARE_PER_DEBT = 0.015
_QUICK_REPAYMENT = 0.25


@dataclass(eq=False, slots=True)
class TrackedRequest:
    """A request that is in flight on a backend, as the adaptive limit sees it."""

    sent_s: float
    due_s: float  # a first output after this misses its target
    streams: bool
    ahead: int = 0  # the requests in flight when it was sent
    ends_before: int = 0  # the requests that had ended by then
    is_probe: bool = False  # it went beyond the known capacity
    had_room: bool = False  # it is sure not to have waited for a slot
    is_late: bool = False  # an alarm found it waiting
    has_output: bool = False


@dataclass
class _LateStarts:
    """A series of late starts with none on time between them. Each round was sent after the one before had started."""

    capacity_before: float
    was_confirmed: bool
    first_load: int
    times_s: list[float] = field(default_factory=list)
    rounds: int = 0
    round_ended_s: float = -math.inf


class StartLimit:
    """A backend's concurrency limit, learned from how long its streams take to start."""

    def __init__(self) -> None:
        self.tracker = StartTracker()
        self.probes = ProbeBudget()
        self.capacity = math.inf
        self._is_confirmed = False
        self._full_at = math.inf  # the highest capacity since it was first found full
        self._full_after_ends = 0
        self._peak_running = 0.0  # lowered by each failed probe
        self._next_recovery_probe_s = 0.0
        self._on_time_capacity = math.inf  # at the last start that was on time
        self._alarm_s: float | None = None
        self._late_starts: _LateStarts | None = None
        self._late_surprise = 0.0  # of the latest starts
        self._short_waits = 0.0
        self._last_start_s = -math.inf  # of a stream that was not overtaken

    @property
    def limit(self) -> float:
        """Returns the capacity, with room for probes or less a margin."""
        if self.capacity == math.inf:
            return self.capacity
        if self.probes.can_probe:
            return self.capacity + max(self.probes.step, int(self.harmless_queue / 2))
        return self.capacity - round(self.probes.free_share * self.capacity)

    @property
    def harmless_queue(self) -> float:
        """Returns how many requests can wait inside the backend, and still start within the tolerance."""
        tracker = self.tracker
        if not tracker.hold_s:
            return 0.0
        return min(self.capacity, tracker.in_flight) / tracker.hold_s * tracker.tolerance_s

    @property
    def is_growing(self) -> bool:
        return self.capacity == math.inf or (self.probes.step > 2 and self._alarm_s is None)

    @property
    def is_settled(self) -> bool:
        """Says whether the backend has lately been found full at its capacity."""
        is_recent = self.tracker.ends < self._full_after_ends + _STALE_AFTER_TURNS * self.capacity
        return self._is_confirmed and self.probes.step == 1 and is_recent

    def allows(self, now_s: float, *, can_wait: bool) -> bool:
        """Says whether to send one more. A request that `can_wait` is also held back while the backend may be full."""
        tracker = self.tracker
        surprise = tracker.surprise_of_silence(now_s, tracker.tolerance_s)
        if surprise and surprise + self._late_surprise >= _ALARMING:
            return self._allows_in_alarm(now_s)
        self._alarm_s = None
        if tracker.in_flight >= self.limit:
            self._probe_for_recovery(now_s)
            return False
        if tracker.in_flight >= self.capacity:
            return surprise < _SUSPICIOUS and not self._hides_queues(now_s)
        if self.capacity < math.inf or not can_wait or not tracker.unproven:
            return True
        return not self._holds_back(now_s)

    def note_sent(self, request: TrackedRequest) -> None:
        """Starts tracking a request that has taken a slot."""
        request.is_probe = self.tracker.in_flight >= self.capacity
        request.had_room = self.tracker.in_flight < _LIGHT_LOAD * self._full_at
        self.tracker.add(request)
        self._peak_running = max(self._peak_running, self.tracker.running)

    def note_first_output(self, request: TrackedRequest, first_s: float) -> None:
        """Learns from a stream whose output began `first_s` after it was sent."""
        tracker = self.tracker
        request.has_output = True
        has_waited = tracker.surprise_of_start(first_s, _JITTER_S) > _SUSPICIOUS
        has_missed = has_waited and request.sent_s + first_s > request.due_s
        if request.is_probe and has_waited:
            self._note_failed_probe(has_missed=has_missed)
        elif not has_missed:
            self.probes.note_on_time()
        if request in tracker.unproven:
            self._note_start_in_order(request, first_s, has_waited=has_waited)
        elif request in tracker.overtaken:
            del tracker.overtaken[request]
            if request.had_room:
                tracker.baseline.add(first_s)
            elif has_missed and self._is_confirmed:  # it may have queued on one of several replicas
                self.capacity = max(1, self.capacity - 1)
                self.probes.step = 1
                self.probes.note_miss(0.5)

    def note_whole_reply(self, request: TrackedRequest, *, has_metrics: bool) -> None:
        """Learns from a reply that was not streamed. Without streams or metrics, it counts as served in time."""
        if request in self.tracker.unproven:
            self.tracker.prove_up_to(request)
        if self._last_start_s < request.sent_s:
            self.probes.note_on_time()
            if request.is_probe and not has_metrics:
                self.raise_to(request.ahead + 1)

    def note_rejection(self, request: TrackedRequest) -> None:
        """Learns from a request that the backend rejected as one too many."""
        self._lower_to(max(request.ahead, self.tracker.max_running // 2))
        if request.is_probe:
            self.probes.note_failed_probe(has_missed=False)

    def note_no_queue(self, sent_before_s: float) -> None:
        """Learns that all the requests sent before that time are running."""
        self._note_silent_starts(self.tracker.prove_before(sent_before_s), sent_before_s)
        self.raise_to(self.tracker.running)

    def note_queue(self, running: int) -> None:
        """Learns that the backend has a lasting queue, while it runs so many of these requests."""
        if running < self.capacity < math.inf:
            self.probes.note_stale_capacity()
        elif self.tracker.in_flight > self.capacity and self.probes.can_probe:
            self._note_failed_probe(has_missed=True)
        self._is_confirmed = True
        self._late_starts = None
        self._lower_to(running)

    def raise_to(self, capacity: int) -> None:
        """Raises the capacity to a number of requests that have been seen running at once."""
        if capacity > self.capacity:
            self.probes.note_growth(int(capacity - self.capacity), capacity)
            self.capacity = capacity
            self._full_at = max(self._full_at, capacity)

    def _lower_to(self, capacity: int) -> None:
        lowered = max(1, int(min(self.capacity, capacity)))
        self.capacity = lowered
        self._full_at = lowered
        self.tracker.max_running = lowered
        self._full_after_ends = self.tracker.ends
        self.probes.step = 1

    def _holds_back(self, now_s: float) -> bool:
        """Says whether to wait a moment, for a silent stream or a burst to show whether the backend has room."""
        tracker = self.tracker
        oldest = next(iter(tracker.unproven))
        newest = next(reversed(tracker.unproven))
        recent_s = now_s - 2 * tracker.tolerance_s
        is_burst = tracker.in_flight >= _BURST_GROWTH * tracker.max_running + _BURST_START
        if is_burst and newest.streams and oldest.sent_s > recent_s:
            return True
        return newest.sent_s > recent_s and tracker.surprise_of_silence(now_s, _JITTER_S) >= _SUSPICIOUS

    def _probe_for_recovery(self, now_s: float) -> None:
        """Probes by the clock while the capacity is far below what it was, since a stall or an outage passes."""
        if self.capacity >= _NEARLY * self._peak_running or now_s < self._next_recovery_probe_s:
            return
        self.probes.grant_probe()
        self._next_recovery_probe_s = now_s + max(1.0, self.tracker.hold_s / 4)

    def _note_failed_probe(self, *, has_missed: bool) -> None:
        self.probes.note_failed_probe(has_missed=has_missed)
        self._peak_running *= _LIGHT_LOAD
        self._full_after_ends = self.tracker.ends

    def _allows_in_alarm(self, now_s: float) -> bool:
        """Lets a request through now and then, if the silence may be the requests' own."""
        tracker = self.tracker
        if self._alarm_s is None:
            self._alarm_s = now_s
            self._raise_alarm()
        if self._is_confirmed and tracker.in_flight >= self.capacity:
            return False
        oldest = next(iter(tracker.unproven))
        newest = next(reversed(tracker.unproven))
        is_unconfirmed = not self._is_confirmed
        has_few_times = len(tracker.baseline) < _ENOUGH_TIMES
        has_idled = not tracker.running and tracker.ended_ahead(oldest, now_s - tracker.long_silence_s) > 0
        if is_unconfirmed and has_few_times and has_idled:
            self.note_no_queue(now_s)
            return True
        may_think = tracker.count_thinking(now_s) > 0 or (is_unconfirmed and self.probes.has_plenty)
        pause_s = tracker.tolerance_s
        if not may_think or tracker.sent_since(self._alarm_s) >= _QUICK_TESTS:
            pause_s += min(newest.sent_s - oldest.sent_s, _MAX_PAUSE_S if may_think else math.inf)
        if now_s - newest.sent_s < pause_s:
            return False
        freed = tracker.ended_ahead(oldest, now_s - tracker.usual_s - tracker.tolerance_s)
        has_free_slot = freed > tracker.ended_ahead(oldest, self._last_start_s)
        is_early = is_unconfirmed and len(tracker.baseline) < _FEW_TIMES
        return may_think or is_early or has_free_slot or not tracker.running

    def _raise_alarm(self) -> None:
        """Marks the waiting requests as late, and sets a first capacity that leaves them out."""
        waiting = 0
        for request in self.tracker.unproven:
            if waiting or request.streams:
                request.is_late = True
                waiting += 1
        self.probes.step = 1
        if self.capacity == math.inf:
            self._lower_to(self.tracker.in_flight - waiting)

    def _hides_queues(self, now_s: float) -> bool:
        """Says whether a request is overdue out of order, on a backend where that is rare."""
        tracker = self.tracker
        oldest = next(iter(tracker.overtaken), None)
        if oldest is None or not self._is_confirmed or tracker.count_thinking(now_s):
            return False
        longer = tracker.baseline.count(now_s - oldest.sent_s - tracker.tolerance_s)
        return longer < _COMMON_SILENCE * len(tracker.baseline)

    def _note_start_in_order(self, request: TrackedRequest, first_s: float, *, has_waited: bool) -> None:
        """Learns from the first output of a stream that no later request has overtaken."""
        tracker = self.tracker
        now_s = request.sent_s + first_s
        self._last_start_s = now_s
        surprise = tracker.surprise_of_start(first_s, tracker.tolerance_s)
        is_on_time = surprise < _SLOW or not has_waited
        overtaken = tracker.prove_up_to(request)
        started_s = now_s - tracker.baseline.quantile(0.0)
        ended_ahead = tracker.ended_ahead(request, started_s + _JITTER_S / 2)
        running_then = max(1, request.ahead + 1 - ended_ahead)
        if self.capacity == math.inf:
            self._count_short_waits(has_waited=has_waited and ended_ahead > 0)
        if is_on_time:
            self._late_surprise = 0.0
            self._late_starts = None
            self._note_silent_starts(overtaken, now_s)
        else:
            handover = tracker.surprise_of_handover(request, started_s)
            self._late_surprise += surprise + (handover or 0.0)
            if request.is_late or self._late_surprise >= _ALARMING:
                self._late_surprise = _SUSPICIOUS
                self._note_late_start(request, first_s, running_then, took_a_slot=handover is not None)
                return
            if request.is_probe and now_s > request.due_s:
                self.probes.note_miss(1)
        if (is_on_time or not ended_ahead) and not self._hides_queues(now_s):
            self.raise_to(running_then)
        if self._had_room(request):
            tracker.baseline.add(first_s)
        if is_on_time and self._alarm_s is None:
            self._on_time_capacity = self.capacity

    def _count_short_waits(self, *, has_waited: bool) -> None:
        """Sets a first limit once many starts have waited for others to end, though none for long enough to alarm."""
        self._short_waits = max(0.0, self._short_waits + (1 if has_waited else -0.25))
        if self._short_waits >= _ENOUGH_TIMES / 2:
            self._short_waits = 0.0
            self._lower_to(self.tracker.max_running)
            self.probes.note_stale_capacity()

    def _note_silent_starts(self, requests: list[TrackedRequest], now_s: float) -> None:
        """Learns that these are running without output, which lifts a limit that is not confirmed."""
        streams = [request for request in requests if request.streams]
        if not streams:
            return
        long_ago_s = now_s - self.tracker.long_silence_s
        if not self._is_confirmed and any(request.is_late or request.sent_s < long_ago_s for request in streams):
            self.capacity = math.inf
            self._full_at = math.inf
        for request in streams:
            self.tracker.overtaken[request] = None
            if self.capacity == math.inf:
                request.had_room = self._had_room(request)

    def _note_late_start(
        self, request: TrackedRequest, first_s: float, running_then: int, *, took_a_slot: bool
    ) -> None:
        """Takes the number that ran beside it as the capacity, unless far less load has not helped."""
        if self._late_starts is None:
            self._late_starts = _LateStarts(self._on_time_capacity, self._is_confirmed, request.ahead)
        late_starts = self._late_starts
        late_starts.times_s.append(first_s)
        if not request.is_probe and request.sent_s >= late_starts.round_ended_s:
            late_starts.round_ended_s = request.sent_s + first_s
            late_starts.rounds += 1
        if late_starts.rounds >= _MIN_ROUNDS and request.ahead <= _FAR_LESS * late_starts.first_load:
            self._adopt_slower_baseline(late_starts)
            return
        if self.capacity == math.inf:
            self._lower_to(running_then)
        if running_then != self.capacity and not request.is_probe:
            self.probes.note_stale_capacity()
        if late_starts.was_confirmed and request.sent_s + first_s > request.due_s:
            self.probes.note_miss(1 / len(late_starts.times_s))
        if not self._is_confirmed and took_a_slot and running_then >= _NEARLY * self._full_at:
            self._is_confirmed = True
            if running_then == self.capacity:
                self.probes.spend_credit()
        self.capacity = running_then if self._is_confirmed else max(running_then, math.ceil(_NEARLY * self.capacity))
        self._full_after_ends = self.tracker.ends
        self.probes.step = 1

    def _adopt_slower_baseline(self, late_starts: _LateStarts) -> None:
        """Takes the late starts as normal, and restores the capacity from before them."""
        self.tracker.baseline = RecentValues()
        for first_s in late_starts.times_s:
            self.tracker.baseline.add(first_s)
        for request in self.tracker.unproven:
            request.is_late = False
        self._late_starts = None
        self._late_surprise = 0.0
        self._is_confirmed = late_starts.was_confirmed
        self.capacity = late_starts.capacity_before
        self._full_at = late_starts.capacity_before

    def _had_room(self, request: TrackedRequest) -> bool:
        """Says whether a request is sure not to have waited for a slot, so that its time belongs in the baseline."""
        tracker = self.tracker
        if self.capacity == math.inf:
            return request.ahead < tracker.max_running
        return request.had_room or (request.ahead < tracker.running and not tracker.overtaken)


class StartTracker:
    """Tracks which of a backend's requests have started, and how surprising the silence of the others is.

    `tolerance_s` is the wait inside the backend that does no harm.
    """

    def __init__(self) -> None:
        self.tolerance_s = 0.3
        self.baseline = RecentValues()  # first outputs of requests that had room
        self.in_flight = 0
        self.max_running = 0
        self.ends = 0
        self.hold_s = 0.0
        self.unproven = OrderedDict[TrackedRequest, None]()
        self.overtaken: dict[TrackedRequest, None] = {}  # streams that are silent, though a later request has begun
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

    def add(self, request: TrackedRequest) -> None:
        """Adds a request that has just been sent."""
        request.ahead = self.in_flight
        request.ends_before = self.ends
        self.in_flight += 1
        self.unproven[request] = None

    def remove(self, request: TrackedRequest, now_s: float) -> None:
        """Removes a request that has ended, for whatever reason."""
        self.in_flight -= 1
        self.overtaken.pop(request, None)
        hold_s = now_s - request.sent_s
        if request in self.unproven:
            del self.unproven[request]
            if hold_s < self.tolerance_s:  # it was rejected, and freed no slot for another
                return
        self.ends += 1
        self.hold_s += max(_SMOOTHING, 1 / self.ends) * (hold_s - self.hold_s)
        self._ends_s.append(now_s)
        if len(self._ends_s) > 2 * _KEPT_ENDS:
            del self._ends_s[:_KEPT_ENDS]

    def prove_up_to(self, request: TrackedRequest) -> list[TrackedRequest]:
        """Marks an unproven request and all before it as started, and returns those others."""
        overtaken = []
        while True:
            earlier, _ = self.unproven.popitem(last=False)
            if earlier is request:
                break
            overtaken.append(earlier)
        self.max_running = max(self.max_running, self.running)
        return overtaken

    def prove_before(self, moment_s: float) -> list[TrackedRequest]:
        """Marks all that were sent before that moment as started, and returns those that were unproven."""
        started = [request for request in self.unproven if request.sent_s < moment_s]
        if started:
            self.prove_up_to(started[-1])
        return started

    def sent_since(self, moment_s: float) -> int:
        """Counts the unproven requests that were sent after that moment."""
        return sum(1 for request in self.unproven if request.sent_s > moment_s)

    def ended_ahead(self, request: TrackedRequest, until_s: float) -> int:
        """Counts the requests that ended between its sending and that moment."""
        return max(0, self._ends_until(until_s) - request.ends_before)

    def count_thinking(self, now_s: float) -> int:
        """Counts the streams that had room and are long silent, whose times the baseline does not have yet."""
        if not self.overtaken:
            return 0
        long_ago_s = now_s - self.long_silence_s
        oldest = itertools.islice(self.overtaken, _MAX_THINKING)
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
            if surprise <= 0 or total >= _ALARMING:
                break
            if request.streams:
                total += surprise
        return total

    def surprise_of_handover(self, request: TrackedRequest, started_s: float) -> float | None:
        """Returns the surprise of its starting just when another request ended, or None if it did not."""
        quickest_s = self.baseline.quantile(0.0)
        slow_s = self.baseline.quantile(0.9, below_s=_FAR_SLOWER * (quickest_s + self.tolerance_s))
        span_s = _SLOWER_UNDER_LOAD * max(slow_s, _SLOWER_UNDER_LOAD * quickest_s) - quickest_s + 2 * _JITTER_S
        until_s = started_s + _JITTER_S
        if self.ended_ahead(request, until_s) == self.ended_ahead(request, until_s - span_s):
            return None
        return max(0.0, -math.log(span_s * self.running / max(_JITTER_S, self.hold_s)))

    def _surprise(self, silent_s: float, *, up_to_s: float = math.inf, thinking: int = 0) -> float:
        baseline = self.baseline
        if not baseline or silent_s <= _SLOWER_UNDER_LOAD * baseline.quantile(0.0):
            return -_USUAL_SURPRISE
        as_slow = baseline.count(silent_s / _SLOWER_UNDER_LOAD, up_to_s)
        chance = (as_slow + thinking + 0.5) / (len(baseline) + thinking + 0.5)
        if not thinking and silent_s > _FAR_SLOWER * baseline.quantile(1.0):
            chance = min(chance, _CHANCE_OF_FAR_SLOWER)
        return -math.log(chance) - _USUAL_SURPRISE

    def _ends_until(self, moment_s: float) -> int:
        return self.ends - len(self._ends_s) + bisect.bisect_left(self._ends_s, moment_s)


class ProbeBudget:
    """Bounds how many requests miss their target while a backend's capacity is being probed.

    A probe raises the capacity by starting, and otherwise waits inside the backend. Requests that start on time earn
    the credit that pays for such waits. Misses are also a debt: while there are too many, as where the capacity swings,
    there are no probes and some slots are left free. `share` of the requests may be failed probes, and twice that may
    miss in all.
    """

    def __init__(self) -> None:
        self.share = 0.015
        self.step = 1  # the probes that may be in flight
        self._credit = _FIRST_CREDIT
        self._debt = 0.0
        self._starts_since_miss = 0

    @property
    def can_probe(self) -> bool:
        return self._credit >= 1 and self._debt <= _FREE_DEBT

    @property
    def has_plenty(self) -> bool:
        return self._credit >= 2

    @property
    def free_share(self) -> float:
        """Returns the share of the capacity to leave free."""
        return max(0.0, self._debt - _FREE_DEBT) * _FREE_SHARE_PER_DEBT

    def note_on_time(self) -> None:
        """Earns credit and repays debt, for a request that started on time."""
        self._credit = min(_MAX_CREDIT, self._credit + self.share)
        self._starts_since_miss += 1
        have_misses_stopped = self._starts_since_miss * self.share >= 1
        self._debt = max(0.0, self._debt - (_QUICK_REPAYMENT if have_misses_stopped else 2 * self.share))

    def note_failed_probe(self, *, has_missed: bool) -> None:
        self._credit = max(_MIN_CREDIT, self._credit - (1 if has_missed else _COST_OF_A_WAIT))
        self.step = 1

    def note_miss(self, weight: float) -> None:
        self._debt = min(_MAX_DEBT, self._debt + weight)
        self._starts_since_miss = 0

    def note_growth(self, gain: int, capacity: int) -> None:
        self.step = min(capacity, max(self.step, 2 * gain))
        self._credit = max(1.0, self._credit)

    def spend_credit(self) -> None:
        self._credit = min(0.0, self._credit)

    def grant_probe(self) -> None:
        self._credit = max(1.0, self._credit)
        self._debt = min(_FREE_DEBT, self._debt)

    def note_stale_capacity(self) -> None:
        """Allows a probe, since the capacity is not what it was thought to be."""
        if self._credit >= 0:
            self._credit = max(1.0, self._credit)


class RecentValues:
    """The newest measurements of one quantity, kept sorted for quantiles."""

    def __init__(self) -> None:
        self._newest = deque[float]()
        self._sorted: list[float] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, seconds: float) -> None:
        """Adds a value, and drops the oldest if there are too many."""
        self._newest.append(seconds)
        bisect.insort(self._sorted, seconds)
        if len(self._newest) > _KEPT_VALUES:
            del self._sorted[bisect.bisect_left(self._sorted, self._newest.popleft())]

    def quantile(self, share: float, *, below_s: float = math.inf) -> float:
        """Returns that quantile of the times below `below_s`, or 0 if there are none."""
        count = bisect.bisect_left(self._sorted, below_s)
        if not count:
            return 0.0
        return self._sorted[min(count - 1, int(share * count))]

    def count(self, from_s: float, up_to_s: float = math.inf) -> int:
        """Counts the times between those two."""
        return bisect.bisect_right(self._sorted, up_to_s) - bisect.bisect_left(self._sorted, from_s)
