"""The adaptive concurrency limit: how many requests a backend is sent at once. There is none until it proves full.

Four things can show that a backend is full, and the lowest limit holds:

- streams that do not start (`start_limit.py`);
- tokens that come slower than their target (`LatencyLimit`);
- replies that take longer without adding throughput (also `LatencyLimit`);
- the queue and the KV cache use in the backend's own metrics.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from trilemma.policy.start_limit import RecentValues, StartLimit, TrackedRequest

_TOLERATED_SHARE = 0.15  # of the time that a request has for its first output
_MIN_TOLERANCE_S = 0.05
_MISSES_FOR_PROBES = 0.3  # of the misses that a target allows
_MIN_PROBE_SHARE = 0.002
_MIN_DURATION_S = 1e-6

# The backend's metrics.
_METRICS_VALID_S = 5.0
_ARRIVES_WITHIN_S = 0.25
_MIN_COVERAGE = 0.7  # metrics that show less than this share of our requests are of one replica among several
_SOLE_CLIENT_SHARE = 0.9
_MIN_TELLING_KV_USE = 0.5
_KV_FULL = 0.97

# The latency limit.
_MIN_ROUND = 12
_MAX_ROUND = 240
_MAX_TURNS = 6  # of every slot, in one round
_MAX_ERROR = 0.08  # relative, at which a round may end early
_DIFFERENT_LOAD = 1.2
_FIRST_GROWTH = 0.02
_MAX_GROWTH = 0.25
_SPARE = 1.15
_SETPOINT = 0.93  # the share of a target at which latency is held
_SLOWED = 1.1
_QUEUED = 1.35
_INELASTIC = 0.08
_MIN_ELASTICITY = 0.3
_SATURATED = 0.75
_SAME_THROUGHPUT = 0.9
_MIN_SURGE_SAMPLES = 4
_FAR_SLOWER = 2.0
_SLOW_REPLY_S = 1.0


class BackendLoad(NamedTuple):
    """The load that a backend's metrics show, from all of its clients."""

    running: float
    waiting: float
    kv_use: float = 0.0


class LatencySample(NamedTuple):
    """One latency measurement, taken with `load` requests in flight."""

    load: int
    seconds: float
    tokens: int
    target_share: float  # its latency over its target, or 0 without one


class LatencyRound(NamedTuple):
    """A summary of consecutive samples."""

    load: float
    token_s: float
    error_s: float  # the standard error of `token_s`
    quick_token_s: float  # the lower quartile
    tokens: float
    target_share: float  # of its slow samples

    @property
    def throughput(self) -> float:
        return self.load / self.token_s


class AdaptiveSlots:
    """One backend's adaptive concurrency limit."""

    def __init__(self) -> None:
        self.start_limit = StartLimit()
        self._pace = LatencyLimit()
        self._replies = LatencyLimit()
        self._embeddings = LatencyLimit()
        self._lengths = RecentValues()  # of streams, in tokens
        self._kv_limit = math.inf
        self._latency_limit = math.inf
        self._load_at_cut = 0
        self._shrunk_after_ends = 0
        self._scraped_s = -math.inf
        self._waited_before = 0.0
        self._shared_capacity = 0.0  # what it ran when it was last full, if other clients had some of that
        self.forget_targets()

    @property
    def slots(self) -> float:
        """Returns the most requests that it is sent at once, which is infinite until it has been found full."""
        return min(self.start_limit.limit, self._latency_limit, self._kv_limit)

    @property
    def max_running(self) -> int:
        """Returns the most requests that it is known to have run at once."""
        return self.start_limit.tracker.max_running

    @property
    def is_exploring(self) -> bool:
        """Says whether it should be filled, to find a capacity that is unknown or may have grown."""
        if self.slots == self.start_limit.limit:
            return not self.start_limit.is_settled
        if self.slots == self._kv_limit:
            return False
        learners = (self._pace, self._replies, self._embeddings)
        return all(learner.wants_more for learner in learners if learner.limit == self.slots)

    @property
    def is_growing(self) -> bool:
        """Says whether more slots than it has are likely to be found soon."""
        return self.slots == self.start_limit.limit and self.start_limit.is_growing

    def allows(self, now_s: float, *, can_wait: bool, goes_first: bool) -> bool:
        """Says whether to send one more request now. While a limit shrinks, only one that `goes_first` gets a slot."""
        if now_s > self._scraped_s + _METRICS_VALID_S:
            self._kv_limit = math.inf
        in_flight = self.start_limit.tracker.in_flight
        latency_limit = self._latency_limit
        if goes_first and self.start_limit.tracker.ends < self._shrunk_after_ends:
            latency_limit = max(latency_limit, self._load_at_cut)
        if in_flight >= latency_limit or in_flight >= self._kv_limit:
            return False
        return self.start_limit.allows(now_s, can_wait=can_wait)

    def forget_targets(self) -> None:
        """Forgets the targets of earlier requests, after a change of settings."""
        self._first_output_s = math.inf
        self._miss_share = 1.0

    def add_target(self, first_output_s: float, miss_share: float) -> None:
        """Tightens its margins for a request's target. All requests share one queue inside the backend."""
        if first_output_s < self._first_output_s:
            self._first_output_s = first_output_s
            tolerance_s = max(_MIN_TOLERANCE_S, _TOLERATED_SHARE * first_output_s)
            self.start_limit.tracker.tolerance_s = tolerance_s
            self._replies.tolerance_s = tolerance_s
            self._embeddings.tolerance_s = tolerance_s
        if miss_share < self._miss_share:
            self._miss_share = miss_share
            self.start_limit.probes.share = max(_MIN_PROBE_SHARE, _MISSES_FOR_PROBES * miss_share)

    def note_pace(self, token_s: float, target_s: float | None, e2e_s: float | None) -> None:
        """Learns from the time between a stream's tokens, which also tells how long a long reply would take."""
        share = token_s / (target_s or math.inf)
        if e2e_s:
            longest_s = self.start_limit.tracker.usual_s + token_s * self._lengths.quantile(1 - self._miss_share)
            share = max(share, longest_s / e2e_s)
        self._note(
            self._pace, LatencySample(max(1, self.start_limit.tracker.running), max(_MIN_DURATION_S, token_s), 1, share)
        )

    def note_reply(self, request: TrackedRequest, now_s: float, tokens: int | None, e2e_s: float | None) -> None:
        """Learns from a complete reply, which has no `tokens` if it is of embeddings."""
        if request.has_output:
            if e2e_s and tokens:
                self._lengths.add(tokens)
            return
        has_metrics = now_s <= self._scraped_s + _METRICS_VALID_S
        self.start_limit.note_whole_reply(request, has_metrics=has_metrics)
        hold_s = max(_MIN_DURATION_S, now_s - request.sent_s)
        learner = self._embeddings if tokens is None else self._replies
        learner.finds_queues = not has_metrics
        self._note(learner, LatencySample(request.ahead + 1, hold_s, tokens or 1, hold_s / (e2e_s or math.inf)))

    def note_metrics(self, load: BackendLoad, scraped_s: float) -> None:
        """Learns from the backend's metrics, which were requested at `scraped_s`."""
        starts = self.start_limit
        arriving = starts.tracker.sent_since(scraped_s - _ARRIVES_WITHIN_S)
        delivered = starts.tracker.in_flight - arriving
        total = load.running + load.waiting
        if total < _MIN_COVERAGE * delivered or (delivered and not load.running):
            self._waited_before = 0.0
            return
        self._scraped_s = scraped_s
        our_share = min(1.0, starts.tracker.in_flight / total) if total else 1.0
        self._kv_limit = math.inf
        if load.kv_use > _MIN_TELLING_KV_USE:
            fitting = load.running * _KV_FULL / load.kv_use
            self._kv_limit = max(1, math.ceil(max(our_share * fitting, fitting - (1 - our_share) * total)))
        waiting = max(0.0, load.waiting - arriving)
        lasting = min(waiting, self._waited_before)
        self._waited_before = waiting
        if not load.waiting and total >= delivered:
            starts.note_no_queue(scraped_s - _ARRIVES_WITHIN_S)
            if self._shared_capacity and load.kv_use < _KV_FULL:
                starts.raise_to(delivered + int(self._shared_capacity - load.running) // 2)
        elif lasting > starts.harmless_queue and starts.tracker.in_flight:
            starts.note_queue(math.ceil(our_share * load.running))
            self._shared_capacity = load.running if our_share < _SOLE_CLIENT_SHARE else 0.0

    def _note(self, learner: "LatencyLimit", sample: LatencySample) -> None:
        learner.note(sample)
        limit = min(self._pace.limit, self._replies.limit, self._embeddings.limit)
        if limit < self._latency_limit:
            self._load_at_cut = self.start_limit.tracker.in_flight
            self._shrunk_after_ends = self.start_limit.tracker.ends + self._load_at_cut
        self._latency_limit = limit


class LatencyLimit:
    """Limits a backend's load so that latency stays within its target.

    Samples are taken in rounds. Two rounds at different loads give the elasticity of the time per token: near 0 the
    load does not matter, and near 1 more load adds no throughput. The limit is lowered only while the load is the
    cause. If it `finds_queues`, it also stops where throughput stops growing.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self.finds_queues = False
        self.tolerance_s = 0.3
        self.wants_more = False
        self._samples: list[LatencySample] = []
        self._rounds: dict[int, LatencyRound] = {}  # the newest at each level of load; the oldest first
        self._before_cut: tuple[float, LatencyRound] | None = None  # the limit, and the round that lowered it
        self._idle_token_s = 0.0  # set once the target has proved unattainable
        self._growth = _FIRST_GROWTH
        self._surge = _SurgeDetector()

    def note(self, sample: LatencySample) -> None:
        """Adds a sample. Under a limit, a round lasts until every slot has had one."""
        if sample.load > self.limit:
            return
        surge = self._surge.note(sample) if self.finds_queues else None
        if surge:
            self._cut_to(*surge)
            return
        samples = self._samples
        samples.append(sample)
        wanted = sample.load / 4 if self.limit == math.inf else sample.load
        if len(samples) % _MIN_ROUND or len(samples) < wanted:
            return
        latest = _summarize_round(samples)
        if latest.error_s > _MAX_ERROR * latest.token_s and len(samples) < self._max_round:
            return
        self._samples = []
        self.limit = self._next_limit(latest)
        self._keep(latest)

    @property
    def _max_round(self) -> float:
        return min(_MAX_ROUND, max(2 * _MIN_ROUND, _MAX_TURNS * self.limit))

    def _cut_to(self, lighter: LatencyRound, slow: LatencyRound) -> None:
        self._before_cut = (self.limit, slow)
        self.limit = math.ceil(lighter.load)
        self._growth = _FIRST_GROWTH
        self._samples = []
        for kept in (*self._surge.rounds_below(lighter.load), slow):
            self._keep(kept)

    def _keep(self, latest: LatencyRound) -> None:
        """Stores a round as the newest one at its level of load."""
        level = round(math.log(latest.load, _DIFFERENT_LOAD))
        self._rounds.pop(level, None)
        self._rounds[level] = latest

    def _next_limit(self, latest: LatencyRound) -> float:
        """Returns the limit after a round: cut at once to what the round allows, or raised by a growing step."""
        if restored := self._undo_useless_cut(latest):
            return restored
        elasticity = self._elasticity(latest)
        wanted = min(self._load_within_target(latest, elasticity), self._load_without_queue(latest, elasticity))
        self.wants_more = wanted > _SLOWED * self.limit
        if wanted < latest.load:
            self._before_cut = self._before_cut or (self.limit, latest)
            self._growth = _FIRST_GROWTH
            return max(1, math.floor(wanted))
        if latest.load < self.limit / 2 and wanted == math.inf:
            return math.inf
        grown = math.floor(min(wanted, latest.load * (1 + self._growth) + 1))
        self._growth = min(_MAX_GROWTH, 2 * self._growth)
        return max(self.limit, grown)

    def _undo_useless_cut(self, latest: LatencyRound) -> float | None:
        """Returns the earlier limit if less load was no faster. Then the requests have changed, not the load."""
        if self._before_cut is None:
            return None
        limit, slow = self._before_cut
        if latest.token_s * _SLOWED < slow.token_s:
            self._before_cut = None
        elif latest.load * _DIFFERENT_LOAD <= slow.load and _elasticity_between(slow, latest) < _INELASTIC:
            self._before_cut = None
            self._rounds.clear()
            self._surge = _SurgeDetector()
            self._idle_token_s = latest.token_s
            return limit
        return None

    def _elasticity(self, latest: LatencyRound) -> float:
        """Compares it with the newest round at a clearly lower load, or else at a clearly higher one."""
        rounds = list(reversed(self._rounds.values()))
        lower = (earlier for earlier in rounds if earlier.load * _DIFFERENT_LOAD <= latest.load)
        higher = (earlier for earlier in rounds if earlier.load >= latest.load * _DIFFERENT_LOAD)
        other = next(lower, None) or next(higher, None)
        return _elasticity_between(other, latest) if other else 0.0

    def _best_token_s(self, latest: LatencyRound) -> float:
        return min(earlier.token_s + earlier.error_s for earlier in (latest, *self._rounds.values()))

    def _has_slowed_all(self, latest: LatencyRound) -> bool:
        """Says whether even the quick requests are slower than they were, so that no few slow ones are the cause."""
        return any(latest.quick_token_s > _SLOWED * earlier.quick_token_s for earlier in self._rounds.values())

    def _load_within_target(self, latest: LatencyRound, elasticity: float) -> float:
        """Returns the load at which the target would just be met. One that no load meets sets no limit."""
        share = latest.target_share
        if not share:
            return math.inf
        best_s = self._best_token_s(latest)
        if share <= 1:
            self._idle_token_s = 0.0
        else:
            idle_s = min(best_s, self._idle_token_s or latest.token_s * (1 - elasticity))
            if share * idle_s > latest.token_s:
                self._idle_token_s = idle_s
                return math.inf
            is_slowed = latest.token_s - 2 * latest.error_s > best_s and self._has_slowed_all(latest)
            if not is_slowed and self.limit == math.inf:
                return math.inf
        if share <= 1 and self.limit == math.inf:
            return math.inf
        if _SETPOINT < share <= 1:
            return latest.load
        exponent = 1 / min(1.0, max(_MIN_ELASTICITY, elasticity))
        wanted = max(latest.load * float((_SETPOINT / share) ** exponent), latest.load / max(2.0, share / _SETPOINT))
        if share * best_s > latest.token_s:
            return wanted
        return max(wanted, min(latest.load - 1, latest.throughput * best_s))

    def _load_without_queue(self, latest: LatencyRound, elasticity: float) -> float:
        """Returns a little more than the least load that gives the same throughput, once requests queue."""
        best_s = self._best_token_s(latest)
        is_queued = latest.token_s - 2 * latest.error_s > _QUEUED * best_s + self.tolerance_s / latest.tokens
        if not self.finds_queues or not is_queued or elasticity < _SATURATED or not self._has_slowed_all(latest):
            return math.inf
        enough = _SAME_THROUGHPUT * latest.throughput
        knee = min(earlier.load for earlier in (latest, *self._rounds.values()) if earlier.throughput >= enough)
        min_load = _SPARE * latest.throughput * best_s + 1
        return max(min_load, min(_SPARE * knee, latest.load / _DIFFERENT_LOAD))


class _SurgeDetector:
    """Detects a queue before a round could end, which on a backend with few slots takes many replies' time."""

    def __init__(self) -> None:
        self._levels: dict[int, deque[LatencySample]] = {}  # the newest samples at each power of two of the load

    def note(self, sample: LatencySample) -> tuple[LatencyRound, LatencyRound] | None:
        """Returns the samples at a far lighter load and at this one, if those gave about as much throughput."""
        level = sample.load.bit_length()
        samples = self._levels.setdefault(level, deque(maxlen=_MIN_ROUND))
        samples.append(sample)
        earlier = self._levels.get(level - 2)
        if not earlier or len(samples) < _MIN_SURGE_SAMPLES or sample.seconds < _SLOW_REPLY_S:
            return None
        lighter = _summarize_round(earlier)
        heavier = _summarize_round(samples)
        is_slower = heavier.quick_token_s > _FAR_SLOWER * lighter.token_s
        takes_longer = heavier.token_s * heavier.tokens > _FAR_SLOWER * lighter.token_s * lighter.tokens
        if not is_slower or not takes_longer or _elasticity_between(lighter, heavier) < _SATURATED:
            return None
        for other_level, others in self._levels.items():
            has_quick_reply = any(other.seconds / other.tokens < _QUEUED * lighter.token_s for other in others)
            if other_level >= level and has_quick_reply:
                return None  # a queue would have delayed that reply too
        samples.clear()
        return lighter, heavier

    def rounds_below(self, load: float) -> list[LatencyRound]:
        rounds = (_summarize_round(self._levels[level]) for level in sorted(self._levels) if self._levels[level])
        return [lighter for lighter in rounds if lighter.load <= load]


def _summarize_round(samples: Sequence[LatencySample]) -> LatencyRound:
    tokens = sum(sample.tokens for sample in samples)
    token_s = sum(sample.seconds for sample in samples) / tokens
    shares = sorted(sample.target_share for sample in samples)
    return LatencyRound(
        load=sum(sample.load for sample in samples) / len(samples),
        token_s=token_s,
        error_s=math.hypot(*(sample.seconds - token_s * sample.tokens for sample in samples)) / tokens,
        quick_token_s=sorted(sample.seconds / sample.tokens for sample in samples)[len(samples) // 4],
        tokens=tokens / len(samples),
        target_share=shares[int(0.95 * len(shares)) - 1],
    )


def _elasticity_between(first: LatencyRound, second: LatencyRound) -> float:
    """Returns the relative change of the time per token for a relative change of the load."""
    return math.log(second.token_s / first.token_s) / math.log(second.load / first.load)
