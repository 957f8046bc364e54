"""Finds how many requests a backend takes at once. There is no limit until something shows that it is full.

Four things can show that, and the lowest limit holds: streams that do not start, tokens that come slower than their
target, replies that take longer without adding throughput, and what the backend publishes about itself.
"""

import math
from typing import NamedTuple

from trilemma.policy.baseline import Baseline
from trilemma.policy.latency_limit import LatencyLimit, Sample
from trilemma.policy.start_limit import StartLimit
from trilemma.policy.start_tracker import Sent

_TOLERATED_SHARE = 0.15  # of the time that a request has for its first output
_LEAST_TOLERANCE_S = 0.05
_MISSES_FOR_PROBES = 0.3  # of those that a target allows
_LEAST_PROBE_SHARE = 0.002
_READING_LASTS_S = 5.0
_ARRIVES_WITHIN_S = 0.25
_OF_ONE_REPLICA = 0.7  # a page that shows less than this share of our requests does not cover them all
_ALONE = 0.9
_KV_TELLS_FROM = 0.5
_KV_FULL = 0.97
_SHORTEST_S = 1e-6


class Reading(NamedTuple):
    """What a backend's metrics showed, of all its clients' requests."""

    running: float
    waiting: float
    kv_use: float = 0.0


class AdaptiveSlots:
    def __init__(self) -> None:
        self.starts = StartLimit()
        self._pace = LatencyLimit()
        self._replies = LatencyLimit()
        self._embeddings = LatencyLimit()
        self._lengths = Baseline()  # of streams, in tokens
        self._kv_limit = math.inf
        self._latency_limit = math.inf
        self._load_at_cut = 0
        self._shrunk_after_ends = 0
        self._read_s = -math.inf
        self._waited_before = 0.0
        self._shared_capacity = 0.0  # what it ran when it was last full, if other clients had some of that
        self.forget_targets()

    @property
    def slots(self) -> float:
        """Returns the most requests that it is sent at once, which is infinite until it has been found full."""
        return min(self.starts.limit, self._latency_limit, self._kv_limit)

    @property
    def most_served(self) -> int:
        """Returns the most requests that it is known to have run at once."""
        return self.starts.tracker.most_running

    @property
    def is_exploring(self) -> bool:
        """Says whether it should be filled, to find a capacity that is unknown or may have grown."""
        if self.slots == self.starts.limit:
            return not self.starts.is_settled
        if self.slots == self._kv_limit:
            return False
        learners = (self._pace, self._replies, self._embeddings)
        return all(learner.wants_more for learner in learners if learner.limit == self.slots)

    @property
    def is_growing(self) -> bool:
        """Says whether more slots than it has are likely to be found soon."""
        return self.slots == self.starts.limit and self.starts.is_growing

    def allows(self, now_s: float, *, can_wait: bool, goes_first: bool) -> bool:
        """Says whether to send one more request now. While a limit shrinks, only one that `goes_first` gets a slot."""
        if now_s > self._read_s + _READING_LASTS_S:
            self._kv_limit = math.inf
        in_flight = self.starts.tracker.in_flight
        latency_limit = self._latency_limit
        if goes_first and self.starts.tracker.ends < self._shrunk_after_ends:
            latency_limit = max(latency_limit, self._load_at_cut)
        if in_flight >= latency_limit or in_flight >= self._kv_limit:
            return False
        return self.starts.allows(now_s, can_wait=can_wait)

    def forget_targets(self) -> None:
        self._first_output_s = math.inf
        self._miss_share = 1.0

    def heed_target(self, first_output_s: float, miss_share: float) -> None:
        """Tightens its margins for a request's target. All requests share one queue inside the backend."""
        if first_output_s < self._first_output_s:
            self._first_output_s = first_output_s
            tolerance_s = max(_LEAST_TOLERANCE_S, _TOLERATED_SHARE * first_output_s)
            self.starts.tracker.tolerance_s = tolerance_s
            self._replies.tolerance_s = tolerance_s
            self._embeddings.tolerance_s = tolerance_s
        if miss_share < self._miss_share:
            self._miss_share = miss_share
            self.starts.probes.share = max(_LEAST_PROBE_SHARE, _MISSES_FOR_PROBES * miss_share)

    def note_pace(self, token_s: float, target_s: float | None, e2e_s: float | None) -> None:
        """Learns from the time between a stream's tokens, which also tells how long a long reply would take."""
        share = token_s / (target_s or math.inf)
        if e2e_s:
            longest_s = self.starts.tracker.usual_s + token_s * self._lengths.quantile(1 - self._miss_share)
            share = max(share, longest_s / e2e_s)
        self._note(self._pace, Sample(max(1, self.starts.tracker.running), max(_SHORTEST_S, token_s), 1, share))

    def note_reply(self, request: Sent, now_s: float, tokens: int | None, e2e_s: float | None) -> None:
        """Learns from a complete reply, which has no `tokens` if it is of embeddings."""
        if request.has_begun:
            if e2e_s and tokens:
                self._lengths.add(tokens)
            return
        has_metrics = now_s <= self._read_s + _READING_LASTS_S
        self.starts.note_whole_reply(request, has_metrics=has_metrics)
        hold_s = max(_SHORTEST_S, now_s - request.sent_s)
        learner = self._embeddings if tokens is None else self._replies
        learner.finds_queues = not has_metrics
        self._note(learner, Sample(request.ahead + 1, hold_s, tokens or 1, hold_s / (e2e_s or math.inf)))

    def note_reading(self, reading: Reading, asked_s: float) -> None:
        """Learns from the backend's metrics, which were asked for at `asked_s`."""
        starts = self.starts
        arriving = starts.tracker.sent_since(asked_s - _ARRIVES_WITHIN_S)
        ours = starts.tracker.in_flight - arriving
        total = reading.running + reading.waiting
        if total < _OF_ONE_REPLICA * ours or (ours and not reading.running):
            self._waited_before = 0.0
            return
        self._read_s = asked_s
        our_share = min(1.0, starts.tracker.in_flight / total) if total else 1.0
        self._kv_limit = math.inf
        if reading.kv_use > _KV_TELLS_FROM:
            fitting = reading.running * _KV_FULL / reading.kv_use
            self._kv_limit = max(1, math.ceil(max(our_share * fitting, fitting - (1 - our_share) * total)))
        waiting = max(0.0, reading.waiting - arriving)
        lasting = min(waiting, self._waited_before)
        self._waited_before = waiting
        if not reading.waiting and total >= ours:
            starts.note_no_queue(asked_s - _ARRIVES_WITHIN_S)
            if self._shared_capacity and reading.kv_use < _KV_FULL:
                starts.raise_to(ours + int(self._shared_capacity - reading.running) // 2)
        elif lasting > starts.harmless_queue and starts.tracker.in_flight:
            starts.note_queue(math.ceil(our_share * reading.running))
            self._shared_capacity = reading.running if our_share < _ALONE else 0.0

    def _note(self, learner: LatencyLimit, sample: Sample) -> None:
        learner.note(sample)
        limit = min(self._pace.limit, self._replies.limit, self._embeddings.limit)
        if limit < self._latency_limit:
            self._load_at_cut = self.starts.tracker.in_flight
            self._shrunk_after_ends = self.starts.tracker.ends + self._load_at_cut
        self._latency_limit = limit
