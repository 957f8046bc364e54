"""When targets were missed, in a burst or anywhere, and when they held again. Time is when requests started.

One slow request is no miss, since a percentile target allows a share of them. A miss is a stretch of consecutive
requests in which more broke the limit than the target allows, by more than chance would. It is found with a running
sum (CUSUM) that a broken limit raises and a kept one lowers, and it ends at that sum's peak. Only its worst
part counts at first, and what lies beside that must be a miss by itself, so a late stray cannot lengthen it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
from scipy import special

from trilemma.judge.needs import FEWEST
from trilemma.judge.sample import Sample
from trilemma.judge.targets import Statistic, Target
from trilemma.records.table import Floats

Span = tuple[float, float]
_Miss = tuple[float, float, bool]

FEWEST_FOR_A_MISS = 20
_FALSE_ALARMS = 0.05  # in a whole run, where the target is only just met
_SETTLED = 3.0  # a stretch is over once this many more requests could have broken the limit
_LEAST_REACH_S = 5.0
_FEWEST_SLOW, _DEVIATIONS = 5, 4.0


class BurstOutcome(msgspec.Struct, kw_only=True):
    """Times count from the start of the window. The figures are null if no target says what a miss is."""

    factor: float
    start_s: float
    end_s: float
    degraded_s: float | None = None
    recovered: bool | None = None
    recovered_at_s: float | None = None
    recovery_s: float | None = None  # after the burst's end
    missed: list[Span] = []
    missed_before: bool = False
    requests: int = 0


def burst_outcomes(run: Sample, judged: Sequence[tuple[Sample, Target]]) -> list[BurstOutcome]:
    bursts, (origin, end) = run.manifest.bursts, run.window_s
    series = [one for sample, target in judged if bursts and (one := _Breaches.of(sample, target))]
    starts, outcomes = run.table["start_s"][run.sent] - origin, []
    for burst, until in zip(bursts, [*(later.start_s for later in bursts[1:]), end - origin], strict=False):
        outcome = BurstOutcome(factor=burst.factor, start_s=burst.start_s, end_s=burst.end_s)
        outcome.requests = int(((starts >= burst.start_s) & (starts < burst.end_s)).sum())
        outcomes.append(outcome)
        if not series or not outcome.requests:
            continue
        found = [miss for breaches in series for miss in breaches.misses(origin + burst.start_s, origin + until)]
        found = _following(found, origin + burst.end_s, max(_LEAST_REACH_S, burst.end_s - burst.start_s))
        outcome.missed = _united([(round(a - origin, 3), round(b - origin, 3)) for a, b, _ in found])
        outcome.degraded_s = round(sum(last - first for first, last in outcome.missed), 3)
        outcome.recovered = until > burst.end_s and all(over for _, _, over in found)
        outcome.missed_before = any(any(breaches.misses(origin, origin + bursts[0].start_s)) for breaches in series)
        if outcome.recovered and outcome.missed:
            outcome.recovered_at_s = outcome.missed[-1][1]
            outcome.recovery_s = round(max(0.0, outcome.recovered_at_s - burst.end_s), 3)
    return outcomes


def missed_spans(run: Sample, judged: Sequence[tuple[Sample, Target]]) -> list[Span] | None:
    origin, end = run.window_s
    series = [one for sample, target in judged if run.is_timed and (one := _Breaches.of(sample, target))]
    if run.manifest.window.duration_s is None:  # the window then runs on through the last replies
        end = float(run.table["start_s"][run.sent].max(initial=origin)) + 1e-3
    found = [(round(a - origin, 3), round(b - origin, 3)) for own in series for a, b, _ in own.misses(origin, end)]
    return _united(found) if series else None


class _Breaches:
    """A score for each request, in order. Where a stretch's scores add up to more than 0, it misses the target.

    For a percentile it is 1 for a broken limit, less the share that is allowed. For a mean it is the value's distance
    from the limit, in limits.
    """

    def __init__(self, starts_s: Floats, scores: Floats, is_miss: Callable[[Floats], bool]) -> None:
        self._starts_s, self._scores, self._is_miss = starts_s, scores, is_miss

    @classmethod
    def of(cls, sample: Sample, target: Target) -> "_Breaches | None":
        rows = sample.sent & (np.isnan(sample.table["tpot_ms"]) | (target.metric != "itl"))  # else its gaps are unknown
        starts_s = sample.table["start_s"][rows]
        if target.name == "errors":
            return cls._of_shares(starts_s, sample.failed[rows].astype(np.float64), target.limit)
        values = sample.per_request(target.metric)
        if np.isnan(values[sample.ok]).all() and not (sample.failed[rows].all() and rows.any()):
            return None
        if target.statistic is Statistic.MEAN:
            if target.metric == "itl":
                values = sample.table["gap_sum_ms"] / np.fmax(1, sample.table["gap_count"])
            scores = np.where(sample.succeeded, np.nan_to_num(values / max(target.limit, 1e-9)) - 1, 1.0)[rows]
            calm_s = min((burst.start_s for burst in sample.manifest.bursts), default=np.inf)
            return cls._of_distances(starts_s, scores, sample.window_s[0] + calm_s)
        broken = sample.breaks(target).astype(np.float64)
        if target.metric == "itl" and target.statistic is Statistic.PERCENTILE:  # the share of each one's gaps
            counts = sample.table["gap_count"][sample.ok].astype(np.int64)
            over = sample.table.gaps_of(sample.ok) > target.limit * 1000
            owners = np.repeat(np.arange(len(counts)), counts)
            broken[sample.ok] = np.bincount(owners[over], minlength=len(counts)) / np.maximum(counts, 1)
        return cls._of_shares(starts_s, broken[rows], 1 - target.share)

    @classmethod
    def _of_shares(cls, starts_s: Floats, broken: Floats, allowed: float) -> "_Breaches":
        even = allowed or 0.5  # where none is allowed, each is a miss, and the next ends it

        def is_miss(scores: Floats) -> bool:
            bad = min(len(scores), float(scores.sum()) + even * len(scores))
            return bool(special.betainc(bad, len(scores) - bad + 1, allowed) < _FALSE_ALARMS / len(broken))

        return cls(starts_s, broken - even, is_miss)

    @classmethod
    def _of_distances(cls, starts_s: Floats, scores: Floats, calm_until_s: float) -> "_Breaches":
        calm = scores[starts_s < calm_until_s]
        scatter = min(1.0, float(calm.std())) if len(calm) >= FEWEST else 1.0

        def is_miss(scores: Floats) -> bool:
            beyond_chance = scores.sum() > _DEVIATIONS * scatter * len(scores) ** 0.5
            return bool(beyond_chance and (scores > 0).sum() >= _FEWEST_SLOW)

        return cls(starts_s, scores, is_miss)

    def misses(self, start_s: float, end_s: float) -> Iterator[_Miss]:
        """Each one's start and end, and whether enough requests came after it to show that it was over."""
        first, stop = np.searchsorted(self._starts_s, [start_s, end_s])
        times, scores = [*self._starts_s[first:stop].tolist(), end_s], self._scores[first:stop]
        unread = [(0, len(scores))]
        while unread:
            low, high = unread.pop()
            for begin, end in _stretches(scores[low:high].tolist(), low):
                if self._is_miss(scores[begin:end]):
                    core_begin, core_end = _core(scores[begin:end], begin)
                    unread += [(begin, core_begin), (core_end, end)]
                    yield times[core_begin], times[core_end], len(scores) - core_end >= FEWEST


def _stretches(scores: list[float], first: int) -> Iterator[tuple[int, int]]:
    begin = end = first
    total = peak = 0.0
    for position, score in enumerate(itertools.chain(scores, [-np.inf]), first):
        total += score
        if total > peak:
            peak, end = total, position + 1
        elif total <= max(0.0, peak - _SETTLED):
            if peak:
                yield begin, end
            begin, total, peak = position + 1, 0.0, 0.0


def _core(scores: Floats, first: int) -> tuple[int, int]:
    """The part that is at least half as bad as the whole stretch."""
    sums = np.concatenate([[0.0], np.cumsum(scores - scores.mean() / 2)])
    end = max(1, int(np.argmax(sums - np.minimum.accumulate(sums))))
    return first + int(np.argmin(sums[:end])), first + end


def _following(misses: list[_Miss], end_s: float, reach_s: float) -> list[_Miss]:
    """Those that the burst can answer for. One that begins after a long calm has another cause."""
    kept = []
    for miss in sorted(misses):
        if miss[0] <= end_s + reach_s:
            kept.append(miss)
            end_s = max(end_s, miss[1])
    return kept


def _united(spans: list[Span]) -> list[Span]:
    united: list[Span] = []
    for first, last in sorted(spans):
        if united and first <= united[-1][1]:
            united[-1] = united[-1][0], max(last, united[-1][1])
        else:
            united.append((first, last))
    return united
