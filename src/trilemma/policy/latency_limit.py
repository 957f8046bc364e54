"""Limits a backend's load by how its time for a token grows with that load.

Samples are taken in rounds. Two rounds at different loads give the elasticity of the time for a token: near 0 the
load does not matter, and near 1 more of it adds no throughput. The limit is lowered only while the load is the cause.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_SMALLEST_ROUND = 12
_LARGEST_ROUND = 240
_MOST_TURNS = 6  # of every slot, in one round
_LARGEST_ERROR = 0.08  # relative, at which a round may end early
_DIFFERENT_LOAD = 1.2
_FIRST_GROWTH = 0.02
_LARGEST_GROWTH = 0.25
_SPARE = 1.15
_AIM = 0.93  # of a target
_SLOWED = 1.1
_QUEUED = 1.35
_INELASTIC = 0.08
_LEAST_ELASTICITY = 0.3
_SATURATED = 0.75
_SAME_THROUGHPUT = 0.9
_FEWEST_IN_A_SURGE = 4
_FAR_SLOWER = 2.0
_SLOW_REPLY_S = 1.0


class Sample(NamedTuple):
    load: int
    seconds: float
    tokens: int
    target_share: float  # its latency over its target, or 0 without one


class Round(NamedTuple):
    load: float
    token_s: float
    error_s: float  # the standard error of `token_s`
    quick_token_s: float  # the lower quartile
    tokens: float
    target_share: float  # of its slow samples

    @property
    def throughput(self) -> float:
        return self.load / self.token_s


class _Surge:
    """Sees a queue build up before a round could end, which on a backend with few slots takes many replies' time."""

    def __init__(self) -> None:
        self._levels: dict[int, deque[Sample]] = {}  # the newest samples at each power of two of the load

    def note(self, sample: Sample) -> tuple[Round, Round] | None:
        """Returns the samples at a far lighter load and at this one, if those gave about as much throughput."""
        level = sample.load.bit_length()
        samples = self._levels.setdefault(level, deque(maxlen=_SMALLEST_ROUND))
        samples.append(sample)
        earlier = self._levels.get(level - 2)
        if not earlier or len(samples) < _FEWEST_IN_A_SURGE or sample.seconds < _SLOW_REPLY_S:
            return None
        lighter = _round_of(earlier)
        heavier = _round_of(samples)
        is_slower = heavier.quick_token_s > _FAR_SLOWER * lighter.token_s
        takes_longer = heavier.token_s * heavier.tokens > _FAR_SLOWER * lighter.token_s * lighter.tokens
        if not is_slower or not takes_longer or _elasticity_of(lighter, heavier) < _SATURATED:
            return None
        at_least_as_loaded = (other for at, kept in self._levels.items() if at >= level for other in kept)
        if any(other.seconds / other.tokens < _QUEUED * lighter.token_s for other in at_least_as_loaded):
            return None  # a queue would have held that one up too
        samples.clear()
        return lighter, heavier

    def rounds_below(self, load: float) -> list[Round]:
        rounds = (_round_of(self._levels[level]) for level in sorted(self._levels) if self._levels[level])
        return [found for found in rounds if found.load <= load]


class LatencyLimit:
    """Keeps latency within its target. If it `finds_queues`, it also stops where throughput stops growing."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.finds_queues = False
        self.tolerance_s = 0.3
        self.wants_more = False
        self._samples: list[Sample] = []
        self._rounds: dict[int, Round] = {}  # the newest at each level of load; the oldest first
        self._before_cut: tuple[float, Round] | None = None  # the limit, and the round that lowered it
        self._idle_token_s = 0.0  # set once the target has proved to be out of reach
        self._growth = _FIRST_GROWTH
        self._surge = _Surge()

    def note(self, sample: Sample) -> None:
        """Adds a sample. Under a limit, a round lasts until every slot has had one."""
        if sample.load > self.limit:
            return
        if self.finds_queues and (surge := self._surge.note(sample)):
            self._cut_to(*surge)
            return
        samples = self._samples
        samples.append(sample)
        wanted = sample.load / 4 if self.limit == math.inf else sample.load
        if len(samples) % _SMALLEST_ROUND or len(samples) < wanted:
            return
        latest = _round_of(samples)
        if latest.error_s > _LARGEST_ERROR * latest.token_s and len(samples) < self._largest_round:
            return
        self._samples = []
        self.limit = self._next_limit(latest)
        self._keep(latest)

    @property
    def _largest_round(self) -> float:
        return min(_LARGEST_ROUND, max(2 * _SMALLEST_ROUND, _MOST_TURNS * self.limit))

    def _cut_to(self, lighter: Round, slow: Round) -> None:
        self._before_cut = (self.limit, slow)
        self.limit = math.ceil(lighter.load)
        self._growth = _FIRST_GROWTH
        self._samples = []
        for kept in (*self._surge.rounds_below(lighter.load), slow):
            self._keep(kept)

    def _keep(self, latest: Round) -> None:
        level = round(math.log(latest.load, _DIFFERENT_LOAD))
        self._rounds.pop(level, None)
        self._rounds[level] = latest

    def _next_limit(self, latest: Round) -> float:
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
        self._growth = min(_LARGEST_GROWTH, 2 * self._growth)
        return max(self.limit, grown)

    def _undo_useless_cut(self, latest: Round) -> float | None:
        """Returns the earlier limit if less load was no faster. Then the requests have changed, not the load."""
        if self._before_cut is None:
            return None
        limit, slow = self._before_cut
        if latest.token_s * _SLOWED < slow.token_s:
            self._before_cut = None
        elif latest.load * _DIFFERENT_LOAD <= slow.load and _elasticity_of(slow, latest) < _INELASTIC:
            self._before_cut = None
            self._rounds.clear()
            self._surge = _Surge()
            self._idle_token_s = latest.token_s
            return limit
        return None

    def _elasticity(self, latest: Round) -> float:
        """Compares it with the newest round at a clearly lower load, or else at a clearly higher one."""
        rounds = list(reversed(self._rounds.values()))
        lower = (earlier for earlier in rounds if earlier.load * _DIFFERENT_LOAD <= latest.load)
        higher = (earlier for earlier in rounds if earlier.load >= latest.load * _DIFFERENT_LOAD)
        other = next(lower, None) or next(higher, None)
        return _elasticity_of(other, latest) if other else 0.0

    def _best_token_s(self, latest: Round) -> float:
        return min(earlier.token_s + earlier.error_s for earlier in (latest, *self._rounds.values()))

    def _has_slowed_all(self, latest: Round) -> bool:
        """Says whether even the quick requests are slower than they were, so that no few slow ones are the cause."""
        return any(latest.quick_token_s > _SLOWED * earlier.quick_token_s for earlier in self._rounds.values())

    def _load_within_target(self, latest: Round, elasticity: float) -> float:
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
        if _AIM < share <= 1:
            return latest.load
        exponent = 1 / min(1.0, max(_LEAST_ELASTICITY, elasticity))
        wanted = max(latest.load * float((_AIM / share) ** exponent), latest.load / max(2.0, share / _AIM))
        if share * best_s > latest.token_s:
            return wanted
        return max(wanted, min(latest.load - 1, latest.throughput * best_s))

    def _load_without_queue(self, latest: Round, elasticity: float) -> float:
        """Returns a little more than the least load that gives the same throughput, once requests queue."""
        best_s = self._best_token_s(latest)
        is_queued = latest.token_s - 2 * latest.error_s > _QUEUED * best_s + self.tolerance_s / latest.tokens
        if not self.finds_queues or not is_queued or elasticity < _SATURATED or not self._has_slowed_all(latest):
            return math.inf
        enough = _SAME_THROUGHPUT * latest.throughput
        knee = min(earlier.load for earlier in (latest, *self._rounds.values()) if earlier.throughput >= enough)
        least = _SPARE * latest.throughput * best_s + 1
        return max(least, min(_SPARE * knee, latest.load / _DIFFERENT_LOAD))


def _round_of(samples: Sequence[Sample]) -> Round:
    tokens = sum(sample.tokens for sample in samples)
    token_s = sum(sample.seconds for sample in samples) / tokens
    shares = sorted(sample.target_share for sample in samples)
    return Round(
        load=sum(sample.load for sample in samples) / len(samples),
        token_s=token_s,
        error_s=math.hypot(*(sample.seconds - token_s * sample.tokens for sample in samples)) / tokens,
        quick_token_s=sorted(sample.seconds / sample.tokens for sample in samples)[len(samples) // 4],
        tokens=tokens / len(samples),
        target_share=shares[int(0.95 * len(shares)) - 1],
    )


def _elasticity_of(first: Round, second: Round) -> float:
    return math.log(second.token_s / first.token_s) / math.log(second.load / first.load)
