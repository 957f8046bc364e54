"""What a load asks for in tokens a minute, and what one replica gives when it is never idle."""

import itertools
import math
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.plan.demand import Demand
from trilemma.plan.fleet import Fleet
from trilemma.twin.engine import Sequence
from trilemma.twin.prefixes import Chain
from trilemma.twin.stored import Fitted

PEAK_S = 60.0
_CALLS, _MOST_CALLS, _LIFETIMES = 3000, 40_000, 10
_USUAL_SEQUENCES = 1024


class Call(NamedTuple):
    input_tokens: int
    output_tokens: int
    chain: Chain | None
    shared_tokens: int
    segment: int


class Flow(msgspec.Struct):
    """A minute's. A request is one call, also where there are tasks."""

    requests_per_min: float
    input_tokens_per_min: float
    output_tokens_per_min: float


class Mix:
    """A fair sample of a demand's calls."""

    def __init__(self, demand: Demand) -> None:
        self._demand, self.calls = demand, list[Call]()
        if demand.is_fixed and len(arrivals := demand.opening) and demand.traffic.trace:
            arrivals = arrivals[arrivals.due_s >= demand.window.warmup_s]
            # Stretches of neighbours from all over it, so that prefixes repeat as they do in the trace.
            rows = np.arange(len(arrivals)) // 250 % math.ceil(len(arrivals) / _MOST_CALLS * 4) == 0
            some = arrivals[rows]
            lengths = (column.astype(int).tolist() for column in (demand.counted(some.inputs), some.outputs))
            rest = (column.astype(int).tolist() for column in (some.shared, some.segments))
            self.calls = list(map(Call._make, zip(*lengths, some.chains.tolist(), *rest, strict=True)))
        count = len(self.calls) or self._draw()
        self.calls_per_arrival = len(self.calls) / max(1, count)
        totals = np.array([(call[0], call[1], call[3]) for call in self.calls] or [(1, 1, 0)]).mean(axis=0)
        self.input_tokens, self.output_tokens, self.shared_tokens = totals.tolist()

    def flow(self, calls_per_s: float) -> Flow:
        return Flow(*(round(60 * calls_per_s * each, 3) for each in (1, self.input_tokens, self.output_tokens)))

    def offered(self) -> tuple[float, float] | None:
        """Calls a second, on average and at the peak: a trace's busiest minute, or a shape's highest stage."""
        demand, traffic, each = self._demand, self._demand.traffic, self.calls_per_arrival
        if demand.concurrency:
            return None
        if traffic.trace is None:
            mean = (traffic.planned()[1] or 0) / (traffic.window.duration_s or 1) if traffic.stages else traffic.rate
            return (mean or 0) * demand.share * each, (traffic.peak_rate or 0) * demand.share * each
        due_s = demand.opening.due_s[demand.opening.due_s >= demand.window.warmup_s]
        if len(due_s) < 2:
            return 0.0, 0.0
        mean = (len(due_s) - 1) / max(1.0, float(np.ptp(due_s)))
        busiest = float((np.searchsorted(due_s, due_s + PEAK_S) - np.arange(len(due_s))).max())
        return mean, max(mean, busiest / PEAK_S)

    def capacity(self, fitted: Fitted) -> float:
        """Calls a second. Where a limit is unknown, a replica is filled no further than the twin has seen."""
        twin, seen = fitted.engine, fitted.seen
        calls = [call for call in self.calls if twin.holds(call.input_tokens + call.output_tokens)]
        if not calls:
            return 0.0
        longest = max(call.input_tokens + call.output_tokens for call in calls) + 1
        slots = twin.max_sequences or (math.ceil(seen.sequences) if seen else _USUAL_SEQUENCES)
        if seen and not twin.max_kv_tokens and not twin.max_sequences:
            slots = max(1, min(slots, int(max(longest, seen.kv_tokens) / (self.input_tokens + self.output_tokens / 2))))
        count = min(_MOST_CALLS, max(len(calls), _LIFETIMES * slots))
        again = ((call, lap) for lap in itertools.count() for call in calls)
        sequences = [
            Sequence(0.0, call.input_tokens, max(1, call.output_tokens), chain=None if lap else call.chain)
            for call, lap in itertools.islice(again, count)
        ]
        Fleet(msgspec.structs.replace(twin, max_sequences=slots)).serve(sequences, math.inf)
        # From first tokens, leaving out the opening, when every slot was free. The end has no drain to leave out.
        firsts = np.sort([own.first_ms for own in sequences if own.first_ms < math.inf])
        skipped = min(len(firsts) // 4, 2 * slots)
        skipped += (len(firsts) - 1 - skipped) % slots * (len(firsts) > 4 * slots)  # whole batches, if they go in waves
        span_ms = float(firsts[-1] - firsts[skipped]) if len(firsts) else 0.0
        return 1000 * (len(firsts) - 1 - skipped) / span_ms if span_ms else 0.0

    def _draw(self) -> int:
        demand, count = self._demand, 0
        rows = demand.traffic.planned()[1] if demand.traffic.trace else None
        for count, request in enumerate(itertools.islice(demand.requests(), rows), 1):
            opening, before = demand.chain(request), 0
            for given, made in request.sizes():
                chain = (
                    [*opening, (("task", count), max(0, given + made - request.shared_tokens))]
                    if request.steps
                    else opening
                )
                counted = demand.server.counts(given)
                self.calls.append(
                    Call(counted, made, chain, min(given, before) or request.shared_tokens, request.segment)
                )
                before = given + made
            if len(self.calls) >= _CALLS:
                break
        return count
