"""What one replica can hold within the latency targets, from short simulations. Defaults for scaling come from it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.plan.capacity import capacity, endless_calls
from trilemma.plan.fleet import Fleet
from trilemma.plan.mix import Call, Mix
from trilemma.plan.simulation import column
from trilemma.policy.balancing import Balancer
from trilemma.twin.delays import jitters, own_delays_ms
from trilemma.twin.stored import Fitted

CALM = 0.7  # of a replica's full rate, where an autoscaler aims unless it is told otherwise
_MOST_USE, _LEAST_USE, _TRIES, _CALLS = 0.9, 0.05, 5, 2000


class Rating(NamedTuple):
    """`room` is in flight at the full rate, 95% of the time. `curve` has rates, each with its mean in flight."""

    full_rate: float
    room: int
    curve: tuple[tuple[float, float], ...]

    def in_flight_at(self, rate: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(rate, rates, counts))

    def rate_at(self, in_flight: float) -> float:
        rates, counts = zip((0.0, 0.0), *self.curve, strict=True)
        return float(np.interp(in_flight, counts, rates))


def rate_a_replica(fitted: Fitted, mix: Mix, targets: Iterable[Target], segments: list[str | None]) -> Rating | None:
    """A target that a nearly idle replica misses says nothing about its room. None if no call fits in it."""
    calls = [call for call in mix.calls if fitted.engine.holds(call.input_tokens + call.output_tokens)]
    if not calls or not (most := capacity(fitted, mix, Balancer.ROUND_ROBIN)):
        return None
    calls = [calls[at] for at in np.random.default_rng(0).permutation(len(calls))]
    timed = [own for own in targets if own.metric in LATENCIES and own.scope is None and not own.is_a_tenants]
    low, high = _Trial(fitted, calls, _LEAST_USE * most, segments), _Trial(fitted, calls, _MOST_USE * most, segments)
    timed, trials = list(filter(low.meets, timed)), [low, high]
    if all(map(high.meets, timed)):
        low = high
    for _ in range(_TRIES * (low is not high)):
        trials.append(middle := _Trial(fitted, calls, (low.rate + high.rate) / 2, segments))
        low, high = (middle, high) if all(map(middle.meets, timed)) else (low, middle)
    trials.append(_Trial(fitted, calls, CALM * low.rate, segments))
    return Rating(low.rate, low.room, tuple(sorted((own.rate, own.in_flight) for own in trials)))


class _Trial:
    def __init__(self, fitted: Fitted, calls: list[Call], rate: float, segments: list[str | None]) -> None:
        twin, draws, self.rate, self._names = fitted.engine, np.random.default_rng(0), rate, segments
        due_ms, endless = np.cumsum(draws.exponential(1000 / rate, _CALLS)), endless_calls(calls, sticky=False)
        sequences = [next(endless) for _ in due_ms]
        for sequence, moment_ms in zip(sequences, due_ms.tolist(), strict=True):
            sequence.arrival_ms = moment_ms + twin.ttft_offset_ms
        Fleet(twin).serve(sequences, math.inf)
        first, end, lag, given, made = (
            column(sequences, name) for name in ("first_ms", "end_ms", "delay_ms", "input_tokens", "output_tokens")
        )
        delay, served = lag + own_delays_ms(twin, given, jitters(draws, _CALLS)), end < math.inf
        first, end, delay, made, due_ms = (own[served] for own in (first, end, delay, made, due_ms))
        self._segments = np.resize([call.segment for call in calls], _CALLS)[served]
        tpot = np.where(made > 1, (end - first) / np.maximum(1, made - 1), 0.0)
        self._latencies = {"ttft": first + delay - due_ms, "e2e": end + delay - due_ms, "tpot": tpot, "itl": tpot}
        others = np.arange(len(due_ms)) - np.searchsorted(np.sort(end + delay), due_ms)
        self.in_flight = rate * float(self._latencies["e2e"].mean()) / 1000
        self.room = 1 + int(np.quantile(others, 0.95))

    def meets(self, target: Target) -> bool:
        values = self._latencies.get(target.metric, self._latencies["ttft"])
        values = np.sort(values[self._segments == self._names.index(target.segment)] if target.segment else values)
        kept = values[: math.ceil(target.share * len(values))]
        return not len(kept) or target.admits(float(kept.mean() if target.statistic is Statistic.MEAN else kept[-1]))
