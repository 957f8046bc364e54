"""What one replica can hold within the targets, from short simulations. Default slots and scaling come from it.

Each target is judged on its own metric and statistic, over the requests that it is about, and only in the part of a
trial where the replica is neither filling up nor draining.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trilemma.judge.statistics import Ordered, Repeated
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.plan.capacity import capacity, endless_calls
from trilemma.plan.fleet import Fleet
from trilemma.plan.gaps import Gaps, gaps_of
from trilemma.plan.mix import Call, Mix
from trilemma.plan.simulation import column
from trilemma.policy.balancing import Balancer
from trilemma.records.table import Floats, Mask
from trilemma.twin import engine
from trilemma.twin.delays import jitters, own_delays_ms
from trilemma.twin.model import Twin
from trilemma.twin.stored import Fitted

CALM = 0.7  # of a replica's full rate, where an autoscaler aims unless it is told otherwise
_MOST_USE = 0.9  # these three are shares of the rate at saturation
_LIGHT_USE = 0.05
_IDLE_USE = 0.002
_RATE_PRECISION = 1.04
_FEWEST_CALLS = 2400
_MOST_CALLS = 24_000
_CALLS_PER_SLOT = 30
_CALLS_IN_THE_TAIL = 20
_UNSETTLED_SHARE = 0.1  # of a trial's calls, at each end
_DECODE_METRICS = ("tpot", "itl")


class Rating(NamedTuple):
    """`room` is in flight at the full rate, 95% of the time. `curve` has rates, each with its mean in flight.

    `slots` is the room, or less if a replica that is kept that full would miss a TPOT or ITL target.
    """

    full_rate: float
    room: int
    slots: int
    curve: tuple[tuple[float, float], ...]

    def in_flight_at(self, rate: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(rate, rates, counts))

    def rate_at(self, in_flight: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(in_flight, counts, rates))


class CallTarget(NamedTuple):
    """A latency or errors target, or goodput as a share, with the numbers of the segments whose calls it is about."""

    target: Target
    segments: tuple[int, ...]


class RatingTargets(NamedTuple):
    """`of_tasks` tells, for each target on turns or tasks, whether one replica meets it at so many calls a second."""

    of_calls: Sequence[CallTarget]
    of_tasks: Sequence[Callable[[float], bool]] = ()
    timeout_s: float = math.inf


def rate_a_replica(fitted: Fitted, mix: Mix, targets: RatingTargets) -> Rating | None:
    """Returns None if no call fits in the replica. A target that an idle replica misses says nothing about its room."""
    calls = [call for call in mix.calls if fitted.engine.holds(call.input_tokens + call.output_tokens)]
    saturation = capacity(fitted, mix, Balancer.ROUND_ROBIN)
    if not calls or not saturation:
        return None
    bench = _Bench(fitted.engine, calls, targets)
    full_rate = bench.highest_rate(saturation)
    bench.at_rate(CALM * full_rate)
    room = bench.at_rate(full_rate).room
    return Rating(full_rate, room, bench.most_slots(room, _IDLE_USE * saturation), bench.curve())


class _Bench:
    """Runs trials of one replica, and keeps them."""

    def __init__(self, twin: Twin, calls: list[Call], targets: RatingTargets) -> None:
        self._twin = twin
        self._calls = [calls[index] for index in np.random.default_rng(0).permutation(len(calls))]
        self._targets = targets
        self._trials: dict[float, _Trial] = {}

    def curve(self) -> tuple[tuple[float, float], ...]:
        return tuple((rate, rate * trial.mean_e2e_s) for rate, trial in sorted(self._trials.items()))

    def highest_rate(self, saturation: float) -> float:
        low = _LIGHT_USE * saturation
        high = _MOST_USE * saturation
        checks = [*map(self._check_of, self._targets.of_calls), *self._targets.of_tasks]
        reachable = []
        for check in checks:
            if check(_LIGHT_USE * saturation):
                reachable.append(check)
            elif check(_IDLE_USE * saturation):
                reachable.append(check)
                low = _IDLE_USE * saturation
        self.at_rate(low)
        self.at_rate(high)
        if all(check(high) for check in reachable):
            return high
        while high > low * _RATE_PRECISION:
            middle = math.sqrt(low * high)
            if all(check(middle) for check in reachable):
                low = middle
            else:
                high = middle
        return low

    def most_slots(self, room: int, idle_rate: float) -> int:
        """In overload every slot is always taken. Waiting for one delays the first token, and not those after it."""
        targets = [
            target
            for target in self._targets.of_calls
            if target.target.metric in _DECODE_METRICS and self.at_rate(idle_rate).meets(target)
        ]

        def holds(slots: int) -> bool:
            trial = self._kept_full(slots)
            return all(trial.meets(target) for target in targets)

        if not targets or holds(room):
            return room
        enough = 1
        too_many = room
        while too_many - enough > 1:
            middle = (enough + too_many) // 2
            if holds(middle):
                enough = middle
            else:
                too_many = middle
        return enough

    def at_rate(self, rate: float) -> "_Trial":
        if rate not in self._trials:
            trial = self._poisson(rate, self._calls_for(0))
            if self._calls_for(trial.room) > self._calls_for(0):
                trial = self._poisson(rate, self._calls_for(trial.room))
            self._trials[rate] = trial
        return self._trials[rate]

    def _check_of(self, target: CallTarget) -> Callable[[float], bool]:
        return lambda rate: self.at_rate(rate).meets(target)

    def _calls_for(self, in_flight: int) -> int:
        """Enough to turn the batch over many times, and to fill the tail of each percentile."""
        count = max(_FEWEST_CALLS, _CALLS_PER_SLOT * in_flight)
        for target, segments in self._targets.of_calls:
            share = sum(call.segment in segments for call in self._calls) / len(self._calls)
            if target.statistic is Statistic.PERCENTILE and share:
                count = max(count, math.ceil(_CALLS_IN_THE_TAIL / (1 - target.share) / share))
        return min(count, _MOST_CALLS)

    def _sequences(self, count: int) -> list[engine.Sequence]:
        return list(itertools.islice(endless_calls(self._calls, sticky=False), count))

    def _poisson(self, rate: float, count: int) -> "_Trial":
        sequences = self._sequences(count)
        due_ms = np.cumsum(np.random.default_rng(0).exponential(1000 / rate, count))
        for sequence, moment_ms in zip(sequences, due_ms.tolist(), strict=True):
            sequence.arrival_ms = moment_ms + self._twin.ttft_offset_ms
        fleet = Fleet(self._twin)
        fleet.serve(sequences, math.inf)
        return self._trial(fleet, sequences)

    def _kept_full(self, slots: int) -> "_Trial":
        sequences = self._sequences(self._calls_for(slots))
        fleet = Fleet(self._twin)
        now_ms = 0.0
        for number, sequence in enumerate(sequences):
            if number >= slots and (ended := fleet.next_end(math.inf)):
                now_ms = ended[0]
            sequence.arrival_ms = now_ms + self._twin.ttft_offset_ms
            fleet.send(sequence)
        while fleet.next_end(math.inf):
            pass
        return self._trial(fleet, sequences)

    def _trial(self, fleet: Fleet, sequences: list[engine.Sequence]) -> "_Trial":
        segments = np.resize([call.segment for call in self._calls], len(sequences))
        return _Trial(self._twin, fleet, sequences, segments, self._targets)


class _Trial:
    """The latencies of one simulation."""

    def __init__(
        self, twin: Twin, fleet: Fleet, sequences: list[engine.Sequence], segments: Floats, targets: RatingTargets
    ) -> None:
        count = len(sequences)
        first_ms = column(sequences, "first_ms")
        end_ms = column(sequences, "end_ms")
        due_ms = column(sequences, "arrival_ms") - twin.ttft_offset_ms
        jitter = jitters(np.random.default_rng(1), count)
        delay_ms = column(sequences, "delay_ms") + own_delays_ms(twin, column(sequences, "input_tokens"), jitter)
        served = end_ms < math.inf  # a static batch that never fills is left waiting
        gap_counts = np.where(served, column(sequences, "output_tokens") - 1, 0.0)
        decoding_ms = np.subtract(end_ms, first_ms, out=np.zeros(count), where=served)
        ttft_ms = first_ms + delay_ms - due_ms
        e2e_ms = end_ms + delay_ms - due_ms
        tpot_ms = decoding_ms / np.where(gap_counts > 0, gap_counts, np.nan)
        self._latencies_ms = {"ttft": ttft_ms, "first_answer": ttft_ms, "tpot": tpot_ms, "e2e": e2e_ms}
        self._timed_out = e2e_ms > targets.timeout_s * 1000
        self._limits = [limit for limit in targets.of_calls if limit.target.metric in LATENCIES]
        self._segments = segments

        unsettled = int(_UNSETTLED_SHARE * count)
        self._measured = served.copy()
        self._measured[:unsettled] = False
        self._measured[count - unsettled :] = False
        if not self._measured.any():
            self._measured = served
        in_flight = np.arange(count) - np.searchsorted(np.sort(end_ms + delay_ms), due_ms)
        self.mean_e2e_s = float(e2e_ms[self._measured].mean()) / 1000
        self.room = 1 + int(np.quantile(in_flight[self._measured], 0.95))

        self._runs = fleet.engines[0].runs
        self._gap_counts = gap_counts
        self._first_steps = column(sequences, "first_step")
        self._paused = [(row, sequences[row].pauses or []) for row in range(count) if sequences[row].pauses]

    def meets(self, call_target: CallTarget) -> bool:
        target = call_target.target
        rows = self._measured & np.isin(self._segments, call_target.segments)
        if not rows.any():
            return True
        if target.name == "errors":
            return target.admits(float(self._timed_out[rows].mean()))
        if target.name == "goodput":
            return target.admits(float(self._within_every_limit()[rows].mean()))
        if target.metric == "itl":
            gaps_us = self._ordered_gaps_us(rows)
            return not len(gaps_us) or target.admits(_statistic(gaps_us, target) / 1000)
        values = np.where(self._timed_out, math.inf, self._latencies_ms[target.metric])[rows]
        if target.statistic is not Statistic.PERCENTILE:  # only a percentile counts a failure as infinitely slow
            values = self._latencies_ms[target.metric][rows]
        values = np.sort(values[~np.isnan(values)])
        return not len(values) or target.admits(_statistic(values, target))

    def _within_every_limit(self) -> Mask:
        good = ~self._timed_out
        for target, segments in self._limits:
            values = (
                self._gaps(self._measured).longest_ms if target.metric == "itl" else self._latencies_ms[target.metric]
            )
            good &= ~(np.isin(self._segments, segments) & (values >= target.limit))
        return good

    def _gaps(self, rows: Mask) -> Gaps:
        counts = np.where(rows, self._gap_counts, 0.0)
        paused = [(row, pauses) for row, pauses in self._paused if counts[row]]
        return gaps_of([self._runs], np.zeros(len(rows), np.int64), self._first_steps, counts, paused)

    def _ordered_gaps_us(self, rows: Mask) -> Ordered:
        """Requests in one batch share a step, which counts once for each of them."""
        gaps = self._gaps(rows)
        size = len(gaps.values_us) + 1
        opened = np.bincount(gaps.starts.astype(np.int64), minlength=size)
        closed = np.bincount((gaps.starts + gaps.counts).astype(np.int64), minlength=size)
        sharers = np.cumsum(opened - closed)[:-1]
        return Repeated(gaps.values_us[sharers > 0], sharers[sharers > 0])


def _statistic(ordered: Ordered, target: Target) -> float:
    rank = max(1, math.ceil(round(target.share * len(ordered), 6)))
    if target.statistic is not Statistic.MEAN:
        return float(ordered[rank - 1])
    if isinstance(ordered, Repeated):
        return ordered.sum_of_lowest(rank) / rank
    return float(ordered[:rank].mean())
