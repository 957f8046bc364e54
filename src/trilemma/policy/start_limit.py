"""Learns how many requests a backend runs at once, from the streams that it has been sent and has not started.

- There is no limit until their silence would be too unlikely on a backend with room. That is an alarm.
- Nothing is sent during an alarm, but for a few requests that test whether the silent ones are only thinking.
- The number that run when a late request starts is the capacity. It is confirmed if that one took over a slot.
- Probes find out whether the capacity has grown.
- If far less load does not help, the requests have become slower, and their times are the new baseline.
"""

import math
from dataclasses import dataclass, field

from trilemma.policy.baseline import Baseline
from trilemma.policy.probe_budget import ProbeBudget
from trilemma.policy.start_tracker import ALARMING, JITTER_S, SLOW, SUSPICIOUS, Sent, StartTracker

_BURST_GROWTH = 1.5
_BURST_START = 12
_LIGHT_LOAD = 0.8  # shares of the capacity
_NEARLY = 0.7
_FAR_LESS = 0.45
_FEW_TIMES = 8
_ENOUGH_TIMES = 20
_QUICK_TESTS = 4
_LONGEST_PAUSE_S = 2.0
_FEWEST_ROUNDS = 3
_COMMON_SILENCE = 0.03
_TURNS = 50  # of every slot, after which the capacity may have changed unseen


@dataclass
class _LateSpell:
    """Late starts with none on time between them. Each round was sent after the one before had started."""

    capacity_before: float
    was_confirmed: bool
    first_load: int
    times_s: list[float] = field(default_factory=list)
    rounds: int = 0
    round_ended_s: float = -math.inf


class StartLimit:
    def __init__(self) -> None:
        self.tracker = StartTracker()
        self.probes = ProbeBudget()
        self.capacity = math.inf
        self._is_confirmed = False
        self._full_at = math.inf  # the highest capacity since it was first found full
        self._full_after_ends = 0
        self._best = 0.0  # the most that it has run, which failed probes discredit
        self._hastens_after_s = 0.0
        self._calm_capacity = math.inf  # at the last start that was on time
        self._alarm_s: float | None = None
        self._spell: _LateSpell | None = None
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
        is_recent = self.tracker.ends < self._full_after_ends + _TURNS * self.capacity
        return self._is_confirmed and self.probes.step == 1 and is_recent

    def allows(self, now_s: float, *, can_wait: bool) -> bool:
        """Says whether to send one more. A request that `can_wait` is also held back while the backend may be full."""
        tracker = self.tracker
        surprise = tracker.surprise_of_silence(now_s, tracker.tolerance_s)
        if surprise and surprise + self._late_surprise >= ALARMING:
            return self._allows_in_alarm(now_s)
        self._alarm_s = None
        if tracker.in_flight >= self.limit:
            self._hasten_recovery(now_s)
            return False
        if tracker.in_flight >= self.capacity:
            return surprise < SUSPICIOUS and not self._hides_queues(now_s)
        if self.capacity < math.inf or not can_wait or not tracker.unproven:
            return True
        return not self._holds_back(now_s)

    def note_sent(self, request: Sent) -> None:
        request.is_probe = self.tracker.in_flight >= self.capacity
        request.had_room = self.tracker.in_flight < _LIGHT_LOAD * self._full_at
        self.tracker.add(request)
        self._best = max(self._best, self.tracker.running)

    def note_first_output(self, request: Sent, first_s: float) -> None:
        """Learns from a stream whose output began `first_s` after it was sent."""
        tracker = self.tracker
        request.has_begun = True
        has_waited = tracker.surprise_of_start(first_s, JITTER_S) > SUSPICIOUS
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

    def note_whole_reply(self, request: Sent, *, has_metrics: bool) -> None:
        """Learns from a reply that was not streamed. Without streams or metrics, it counts as served in time."""
        if request in self.tracker.unproven:
            self.tracker.prove_up_to(request)
        if self._last_start_s < request.sent_s:
            self.probes.note_on_time()
            if request.is_probe and not has_metrics:
                self.raise_to(request.ahead + 1)

    def note_refusal(self, request: Sent) -> None:
        """Learns from a request that the backend refused as one too many."""
        self._lower_to(max(request.ahead, self.tracker.most_running // 2))
        if request.is_probe:
            self.probes.note_failed_probe(has_missed=False)

    def note_no_queue(self, sent_before_s: float) -> None:
        """Learns that all the requests sent before that time are running."""
        self._note_silent_starts(self.tracker.prove_before(sent_before_s), sent_before_s)
        self.raise_to(self.tracker.running)

    def note_queue(self, running: int) -> None:
        """Learns that the backend has a lasting queue, while it runs so many of these requests."""
        if running < self.capacity < math.inf:
            self.probes.note_doubt()
        elif self.tracker.in_flight > self.capacity and self.probes.can_probe:
            self._note_failed_probe(has_missed=True)
        self._is_confirmed = True
        self._spell = None
        self._lower_to(running)

    def raise_to(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.probes.note_growth(int(capacity - self.capacity), capacity)
            self.capacity = capacity
            self._full_at = max(self._full_at, capacity)

    def _lower_to(self, capacity: int) -> None:
        lowered = max(1, int(min(self.capacity, capacity)))
        self.capacity = self._full_at = self.tracker.most_running = lowered
        self._full_after_ends = self.tracker.ends
        self.probes.step = 1

    def _holds_back(self, now_s: float) -> bool:
        """Says whether to wait a moment, for a silent stream or a burst to show whether the backend has room."""
        tracker = self.tracker
        oldest = next(iter(tracker.unproven))
        newest = next(reversed(tracker.unproven))
        recent_s = now_s - 2 * tracker.tolerance_s
        is_burst = tracker.in_flight >= _BURST_GROWTH * tracker.most_running + _BURST_START
        if is_burst and newest.streams and oldest.sent_s > recent_s:
            return True
        return newest.sent_s > recent_s and tracker.surprise_of_silence(now_s, JITTER_S) >= SUSPICIOUS

    def _hasten_recovery(self, now_s: float) -> None:
        """Probes by the clock while the capacity is far below what it was, since a stall or an outage passes."""
        if self.capacity >= _NEARLY * self._best or now_s < self._hastens_after_s:
            return
        self.probes.grant_probe()
        self._hastens_after_s = now_s + max(1.0, self.tracker.hold_s / 4)

    def _note_failed_probe(self, *, has_missed: bool) -> None:
        self.probes.note_failed_probe(has_missed=has_missed)
        self._best *= _LIGHT_LOAD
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
        is_doubtful = not self._is_confirmed
        has_few_times = len(tracker.baseline) < _ENOUGH_TIMES
        has_idled = not tracker.running and tracker.ended_ahead(oldest, now_s - tracker.long_silence_s) > 0
        if is_doubtful and has_few_times and has_idled:
            self.note_no_queue(now_s)
            return True
        may_think = tracker.count_thinking(now_s) > 0 or (is_doubtful and self.probes.has_plenty)
        pause_s = tracker.tolerance_s
        if not may_think or tracker.sent_since(self._alarm_s) >= _QUICK_TESTS:
            pause_s += min(newest.sent_s - oldest.sent_s, _LONGEST_PAUSE_S if may_think else math.inf)
        if now_s - newest.sent_s < pause_s:
            return False
        freed = tracker.ended_ahead(oldest, now_s - tracker.usual_s - tracker.tolerance_s)
        has_free_slot = freed > tracker.ended_ahead(oldest, self._last_start_s)
        is_early = is_doubtful and len(tracker.baseline) < _FEW_TIMES
        return may_think or is_early or has_free_slot or not tracker.running

    def _raise_alarm(self) -> None:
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

    def _note_start_in_order(self, request: Sent, first_s: float, *, has_waited: bool) -> None:
        tracker = self.tracker
        now_s = self._last_start_s = request.sent_s + first_s
        surprise = tracker.surprise_of_start(first_s, tracker.tolerance_s)
        is_on_time = surprise < SLOW or not has_waited
        overtaken = tracker.prove_up_to(request)
        started_s = now_s - tracker.baseline.quantile(0.0)
        ended_ahead = tracker.ended_ahead(request, started_s + JITTER_S / 2)
        running_then = max(1, request.ahead + 1 - ended_ahead)
        if self.capacity == math.inf:
            self._count_short_waits(has_waited=has_waited and ended_ahead > 0)
        if is_on_time:
            self._late_surprise = 0.0
            self._spell = None
            self._note_silent_starts(overtaken, now_s)
        else:
            handover = tracker.surprise_of_handover(request, started_s)
            self._late_surprise += surprise + (handover or 0.0)
            if request.is_late or self._late_surprise >= ALARMING:
                self._late_surprise = SUSPICIOUS
                self._note_late_start(request, first_s, running_then, took_a_slot=handover is not None)
                return
            if request.is_probe and now_s > request.due_s:
                self.probes.note_miss(1)
        if (is_on_time or not ended_ahead) and not self._hides_queues(now_s):
            self.raise_to(running_then)
        if self._had_room(request):
            tracker.baseline.add(first_s)
        if is_on_time and self._alarm_s is None:
            self._calm_capacity = self.capacity

    def _count_short_waits(self, *, has_waited: bool) -> None:
        """Sets a first limit once many starts have waited for others to end, though none for long enough to alarm."""
        self._short_waits = max(0.0, self._short_waits + (1 if has_waited else -0.25))
        if self._short_waits >= _ENOUGH_TIMES / 2:
            self._short_waits = 0.0
            self._lower_to(self.tracker.most_running)
            self.probes.note_doubt()

    def _note_silent_starts(self, requests: list[Sent], now_s: float) -> None:
        """Learns that these are running without output, which lifts a limit that is not confirmed."""
        streams = [request for request in requests if request.streams]
        if not streams:
            return
        long_ago_s = now_s - self.tracker.long_silence_s
        if not self._is_confirmed and any(request.is_late or request.sent_s < long_ago_s for request in streams):
            self.capacity = self._full_at = math.inf
        for request in streams:
            self.tracker.overtaken[request] = None
            if self.capacity == math.inf:
                request.had_room = self._had_room(request)

    def _note_late_start(self, request: Sent, first_s: float, running_then: int, *, took_a_slot: bool) -> None:
        """Takes the number that ran beside it as the capacity, unless far less load has not helped."""
        spell = self._spell = self._spell or _LateSpell(self._calm_capacity, self._is_confirmed, request.ahead)
        spell.times_s.append(first_s)
        if not request.is_probe and request.sent_s >= spell.round_ended_s:
            spell.round_ended_s = request.sent_s + first_s
            spell.rounds += 1
        if spell.rounds >= _FEWEST_ROUNDS and request.ahead <= _FAR_LESS * spell.first_load:
            self._adopt_slower_baseline(spell)
            return
        if self.capacity == math.inf:
            self._lower_to(running_then)
        if running_then != self.capacity and not request.is_probe:
            self.probes.note_doubt()
        if spell.was_confirmed and request.sent_s + first_s > request.due_s:
            self.probes.note_miss(1 / len(spell.times_s))
        if not self._is_confirmed and took_a_slot and running_then >= _NEARLY * self._full_at:
            self._is_confirmed = True
            if running_then == self.capacity:
                self.probes.spend_credit()
        self.capacity = running_then if self._is_confirmed else max(running_then, math.ceil(_NEARLY * self.capacity))
        self._full_after_ends = self.tracker.ends
        self.probes.step = 1

    def _adopt_slower_baseline(self, spell: _LateSpell) -> None:
        self.tracker.baseline = Baseline()
        for first_s in spell.times_s:
            self.tracker.baseline.add(first_s)
        for request in self.tracker.unproven:
            request.is_late = False
        self._spell = None
        self._late_surprise = 0.0
        self._is_confirmed = spell.was_confirmed
        self.capacity = self._full_at = spell.capacity_before

    def _had_room(self, request: Sent) -> bool:
        """Says whether a request is sure not to have waited for a slot, so that its time belongs in the baseline."""
        tracker = self.tracker
        if self.capacity == math.inf:
            return request.ahead < tracker.most_running
        return request.had_room or (request.ahead < tracker.running and not tracker.overtaken)
