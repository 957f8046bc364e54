"""How long targets were missed from a burst's start on, and when they held again. Time is when requests started.

One slow request is no miss, since a percentile target allows a share of them. A miss is a stretch of consecutive
requests in which more broke the limit than the target allows, by more than chance would. It is found with a running
sum (CUSUM) that a broken limit raises and a kept one lowers, and it ends at that sum's peak.
"""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from scipy import special

from trilemma.judge.needs import FEWEST
from trilemma.judge.sample import Sample
from trilemma.judge.targets import Statistic, Target
from trilemma.records.table import Floats

Span = tuple[float, float]

_FALSE_ALARMS = 0.05  # in a whole run, where the target is only just met
_SETTLED = 3.0  # a stretch is over once this many more requests could have broken the limit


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
    series = [one for sample, target in judged if (one := _Breaches.of(sample, target))]
    starts, outcomes = run.table["start_s"][run.sent] - origin, []
    for burst, until in zip(bursts, [*(later.start_s for later in bursts[1:]), end - origin], strict=False):
        outcome = BurstOutcome(factor=burst.factor, start_s=burst.start_s, end_s=burst.end_s)
        outcome.requests = int(((starts >= burst.start_s) & (starts < burst.end_s)).sum())
        outcomes.append(outcome)
        if not series or not outcome.requests:
            continue
        found = [miss for breaches in series for miss in breaches.misses(origin + burst.start_s, origin + until)]
        outcome.missed = _united([(round(a - origin, 3), round(b - origin, 3)) for a, b, _ in found])
        outcome.degraded_s = round(sum(last - first for first, last in outcome.missed), 3)
        outcome.recovered = until > burst.end_s and all(over for _, _, over in found)
        outcome.missed_before = any(any(breaches.misses(origin, origin + bursts[0].start_s)) for breaches in series)
        if outcome.recovered and outcome.missed:
            outcome.recovered_at_s = outcome.missed[-1][1]
            outcome.recovery_s = round(max(0.0, outcome.recovered_at_s - burst.end_s), 3)
    return outcomes


class _Breaches:
    """Of each request, in order: 1 if it broke the limit, else 0. For `itl`, the share of its gaps that did."""

    def __init__(self, starts_s: Floats, broken: Floats, allowed: float) -> None:
        self._starts_s, self._broken, self._allowed = starts_s, broken, allowed

    @classmethod
    def of(cls, sample: Sample, target: Target) -> "_Breaches | None":
        rows = sample.sent
        if target.name == "errors":
            return cls(sample.table["start_s"][rows], sample.failed[rows].astype(np.float64), target.limit)
        values = sample.per_request(target.metric)
        if np.isnan(values[sample.ok]).all() and not (sample.failed[rows].all() and rows.any()):
            return None
        broken = sample.breaks(target).astype(np.float64)
        if target.metric == "itl" and target.statistic is not Statistic.MAX:
            counts = sample.table["gap_count"][sample.ok].astype(np.int64)
            over = sample.table.gaps_of(sample.ok) > target.limit * 1000
            owners = np.repeat(np.arange(len(counts)), counts)
            broken[sample.ok] = np.bincount(owners[over], minlength=len(counts)) / np.maximum(counts, 1)
        allowed = {Statistic.PERCENTILE: 1 - target.share, Statistic.MAX: 0.0}.get(target.statistic, 0.5)
        return cls(sample.table["start_s"][rows], broken[rows], allowed)

    def misses(self, start_s: float, end_s: float) -> Iterator[tuple[float, float, bool]]:
        """Each one's start and end, and whether enough requests came after it to show that it was over."""
        first, stop = np.searchsorted(self._starts_s, [start_s, end_s])
        times, broken = [*self._starts_s[first:stop].tolist(), end_s], self._broken[first:stop]
        for begin, end in _stretches((broken - (self._allowed or 0.5)).tolist()):
            count, bad = end - begin, float(broken[begin:end].sum())
            chance = special.betainc(bad, count - bad + 1, self._allowed)
            if chance < _FALSE_ALARMS / len(self._broken):
                yield times[begin], times[end], len(broken) - end >= FEWEST


def _stretches(scores: list[float]) -> Iterator[tuple[int, int]]:
    begin = end = 0
    total = peak = 0.0
    for position, score in enumerate(itertools.chain(scores, [-np.inf])):
        total += score
        if total > peak:
            peak, end = total, position + 1
        elif total <= max(0.0, peak - _SETTLED):
            if peak:
                yield begin, end
            begin, total, peak = position + 1, 0.0, 0.0


def _united(spans: list[Span]) -> list[Span]:
    united: list[Span] = []
    for first, last in sorted(spans):
        if united and first <= united[-1][1]:
            united[-1] = united[-1][0], max(last, united[-1][1])
        else:
            united.append((first, last))
    return united
