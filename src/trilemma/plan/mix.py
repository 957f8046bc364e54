"""What a load asks for: a fair sample of its calls, and how many come in a second."""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.plan.demand import Arrivals, Demand
from trilemma.records.table import Floats
from trilemma.twin.prefixes import Chain

PEAK_S = 60.0
_CALLS, _TRACED_CALLS, _STRETCH = 3000, 10_000, 250
Work = Callable[[Floats, Floats], Floats]  # of calls, from their input and output tokens


class Call(NamedTuple):
    input_tokens: int
    output_tokens: int
    chain: Chain | None
    segment: int
    position: int = 0  # within its task
    cached: int = 0


class Flow(msgspec.Struct):
    """A minute's. A request is one call, also where there are tasks."""

    requests_per_min: float
    input_tokens_per_min: float
    output_tokens_per_min: float


class Mix(NamedTuple):
    """`per_s` is None for a closed loop, which asks for no rate."""

    calls: list[Call]
    per_s: float | None
    input_tokens: float
    output_tokens: float
    calls_per_arrival: float = 1.0

    def flow(self, per_s: float | None = None) -> Flow:
        per_min = 60 * ((self.per_s or 0.0) if per_s is None else per_s)
        return Flow(*(round(per_min * each, 3) for each in (1, self.input_tokens, self.output_tokens)))


def mean_mix(demand: Demand) -> Mix:
    traffic = demand.traffic
    if traffic.trace:
        arrivals = _measured(demand)
        span_s = max(1.0, float(np.ptp(arrivals.due_s))) if len(arrivals) else 1.0
        return _of_arrivals(demand, arrivals, max(0, len(arrivals) - 1) / span_s)
    calls, count = list[Call](), 0
    for count, request in enumerate(demand.requests(), 1):
        opening = demand.chain(request)
        for position, (given, made) in enumerate(request.sizes()):
            history = [(("task", count), max(0, given + made - request.shared_tokens))] * bool(request.steps)
            counted = demand.server.counts(given, demand.ratios[request.segment])
            calls.append(Call(counted, made, [*opening, *history], request.segment, position))
        if len(calls) >= _CALLS:
            break
    rate = (traffic.planned()[1] or 0) / (traffic.window.duration_s or 1) if traffic.stages else traffic.rate
    inputs, outputs = np.mean([call[:2] for call in calls], axis=0).tolist()
    each = len(calls) / count
    return Mix(calls, None if rate is None else rate * demand.share * each, inputs, outputs, each)


def peak_mix(demand: Demand, mean: Mix, work: Work) -> Mix:
    """The minute of a trace that holds the most work, or a shape's highest stage."""
    if not demand.traffic.trace:
        peak = demand.traffic.peak_rate
        return mean._replace(per_s=None if peak is None else peak * demand.share * mean.calls_per_arrival)
    arrivals = _measured(demand)
    if not len(arrivals) or np.ptp(arrivals.due_s) <= PEAK_S:
        return mean
    done = np.concatenate([[0.0], np.cumsum(work(demand.counted(arrivals), arrivals.outputs))])
    ends = np.searchsorted(arrivals.due_s, arrivals.due_s + PEAK_S - 1e-9)
    first = int(np.argmax(done[ends] - done[:-1]))
    return _of_arrivals(demand, arrivals[first : int(ends[first])], (int(ends[first]) - first) / PEAK_S)


def _measured(demand: Demand) -> Arrivals:
    return demand.opening[demand.opening.due_s >= demand.window.warmup_s]


def _of_arrivals(demand: Demand, arrivals: Arrivals, per_s: float) -> Mix:
    """Its sample is stretches of neighbours from all over, so that prefixes repeat as they do in the trace."""
    if not len(arrivals):
        return Mix([], 0.0, 1.0, 1.0)
    some = arrivals[np.arange(len(arrivals)) // _STRETCH % math.ceil(len(arrivals) / _TRACED_CALLS) == 0]
    given, made, segments = (c.astype(int).tolist() for c in (demand.counted(some), some.outputs, some.segments))
    calls = list(map(Call, given, made, some.chains.tolist(), segments))
    return Mix(calls, per_s, float(demand.counted(arrivals).mean()), float(arrivals.outputs.mean()))
