"""A load in the form that a twin takes it: lengths as its server counts them, and prompts as chains of named prefixes.

`Demand` draws the requests of a load. `Mix` summarizes one as a sample of its calls and their rate.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.records.manifest import Window
from trilemma.records.table import Floats
from trilemma.twin.prefixes import Chain
from trilemma.twin.stored import Server
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

MAX_SIMULATED_REQUESTS = 3_000_000
SHARED_PREFIX = "opening"  # names the prefix that all of a segment's requests share
PEAK_S = 60.0  # the length of a trace's busiest stretch

_INITIAL_RATE_SPAN_S = 60.0
_MIN_DRAW = 64
_EXTRA_DRAW = 16
_MIX_CALLS = 3000
_MIX_CALLS_OF_A_TRACE = 10_000
_MIX_STRETCH = 250  # consecutive calls of a trace

WorkEstimator = Callable[[Floats, Floats], Floats]  # gives the work of calls from their input and output tokens


def check_request_count(count: float) -> None:
    """Raises an InputError if a simulation would have too many requests."""
    if count > MAX_SIMULATED_REQUESTS:
        limit = f"{MAX_SIMULATED_REQUESTS:,}"
        raise InputError(f"a simulation may have up to {limit} requests; shorten it, or lower the load")


@dataclass
class ArrivalColumns:
    """Single calls, as columns. Lengths are as requested, and `batch_size` is 0 where there is none."""

    due_s: Floats
    inputs: Floats
    outputs: Floats
    segments: Floats
    shared: Floats
    batch_size: Floats
    chains: NDArray[np.object_]

    def __len__(self) -> int:
        return len(self.due_s)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "ArrivalColumns":
        return ArrivalColumns(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, later: "ArrivalColumns") -> "ArrivalColumns":
        names = [field.name for field in fields(self)]
        return ArrivalColumns(*(np.concatenate([getattr(self, name), getattr(later, name)]) for name in names))


class Demand:
    """The requests of a load, or of one `segment` of it. It keeps what it has drawn, for the next simulation."""

    def __init__(self, traffic: Traffic, server: Server, segment: int | None = None) -> None:
        self.traffic = traffic
        self.server = server
        self.segment = segment
        self.share = 1.0 if segment is None else traffic.segments[segment].share
        self.window = traffic.window
        if self.window.requests and segment is not None:
            self.window = Window(self.window.warmup_s, None, self._share_of(self.window.requests))
        self.concurrency = self._share_of(traffic.concurrency)
        self.max_in_flight = self._share_of(traffic.max_in_flight)
        self.has_tasks = any(part.has_tasks for part in traffic.segments)
        self.is_fixed = not (self.concurrency or self.max_in_flight or self.has_tasks)  # replies do not affect arrivals
        self.origin_s = 0.0  # where an excerpt's window begins in the whole window
        self.ratios: list[float] = []  # for each segment, the server's tokens per requested token
        for part in traffic.segments:
            text_ratio = server.text_ratio if part.has_estimated_lengths else None
            self.ratios.append(text_ratio or server.token_ratio)
        check_request_count(sum(count or 0 for count in traffic.planned()) * self.share)
        self._drawn: ArrivalColumns | None = None
        self._stream = self.requests()
        self._is_exhausted = False

    def __reduce__(self) -> tuple[type["Demand"], tuple[Traffic, Server, int | None]]:
        return Demand, (self.traffic, self.server, self.segment)

    def requests(self) -> Iterator[PlannedRequest]:
        """Returns a new stream of its requests, which is endless unless it comes from a trace."""
        requests = itertools.takewhile(lambda request: request.due_s != math.inf, self.traffic.requests())
        return (request for request in requests if self.segment in (None, request.segment))

    @cached_property
    def opening(self) -> ArrivalColumns:
        """Returns the arrivals of an open loop's warm-up and window."""
        window = self.window
        if window.duration_s is not None:
            return self.between(0.0, window.warmup_s + window.duration_s)
        count = len(self.between(0.0, window.warmup_s)) + (window.requests or 0)
        return self._draw_until(math.inf, count)[:count]

    @cached_property
    def opening_rate(self) -> float:
        """Returns the calls per second at the start. It is 0 for a closed loop, which states no rate."""
        traffic = self.traffic
        if traffic.trace:
            burst_starts_s = [burst.start_s for burst in traffic.bursts]
            span_s = max(1.0, min(_INITIAL_RATE_SPAN_S, *burst_starts_s, traffic.trace.times_s[-1]))
            return (traffic.trace.calm or traffic.trace).rows_before(span_s) / span_s * self.share
        rate = traffic.stages[0].rate_from if traffic.stages else traffic.rate or 0.0
        return rate * self.share * traffic.typical.calls

    def between(self, start_s: float, end_s: float) -> ArrivalColumns:
        """Returns the arrivals from `start_s` up to `end_s`."""
        drawn = self._draw_until(end_s, math.inf)
        first, last = np.searchsorted(drawn.due_s, [start_s, end_s]).tolist()
        return drawn[first:last]

    def excerpt(self, count: int) -> "Demand":
        """Returns its busiest stretch of this many arrivals, of which the first tenth is a warm-up."""
        arrivals = self.opening
        first = int(np.argmin(arrivals.due_s[count:] - arrivals.due_s[:-count]))
        chosen = arrivals[first : first + count]
        warmup_count = count // 10
        excerpt = Demand(self.traffic, self.server, self.segment)
        excerpt._drawn = replace(chosen, due_s=chosen.due_s - chosen.due_s[0])
        excerpt._is_exhausted = True
        excerpt.window = Window(float(excerpt._drawn.due_s[warmup_count]), None, count)
        excerpt.origin_s = float(chosen.due_s[warmup_count]) - self.window.warmup_s
        excerpt.opening_rate = warmup_count / (excerpt.window.warmup_s or 1.0)
        return excerpt

    def count_input_tokens(self, arrivals: ArrivalColumns) -> Floats:
        """Returns the input lengths as the server counts them, with its chat template."""
        ratios: Floats = np.take(self.ratios, arrivals.segments.astype(np.intp))
        return np.maximum(1, np.round(arrivals.inputs * ratios + self.server.template_tokens))

    def prefix_chain(self, request: PlannedRequest) -> list[tuple[Hashable, int]]:
        """Returns the pieces of a prompt that others may share, each with its name and its tokens."""
        pieces: list[tuple[Hashable, int]] = []
        remaining = request.input_tokens
        for name in request.blocks or ():
            tokens = min(remaining, request.block_tokens)
            pieces.append((name, tokens))
            remaining -= tokens
        if request.shared_tokens and not request.blocks:
            pieces.append(((SHARED_PREFIX, request.segment), request.shared_tokens))
        if request.prompts and not request.salted:
            pieces.append((hash(tuple(request.prompts)), remaining - request.shared_tokens))
        return [(name, round(tokens * self.ratios[request.segment])) for name, tokens in pieces if tokens > 0]

    def _share_of(self, count: int | None) -> int | None:
        return max(1, round(count * self.share)) if count else count

    def _draw_until(self, until_s: float, count: float) -> ArrivalColumns:
        """Returns all arrivals drawn so far, once they reach this time or this count."""
        if self._drawn is None:
            self._drawn = self._take_plain_trace() or self._draw(1)
        while not self._is_exhausted and len(self._drawn) < count and self._drawn.due_s[-1] < until_s:
            check_request_count(len(self._drawn))
            rate = (self.traffic.peak_rate or 1) * self.share
            missing = min(count - len(self._drawn), (until_s - self._drawn.due_s[-1]) * rate)
            self._drawn += self._draw(int(min(max(_MIN_DRAW, len(self._drawn)), missing + _EXTRA_DRAW)))
        return self._drawn

    def _draw(self, count: int) -> ArrivalColumns:
        requests = list(itertools.islice(self._stream, count))
        self._is_exhausted = len(requests) < count
        rows = [
            (
                request.due_s or 0.0,
                request.input_tokens,
                request.output_tokens,
                request.segment,
                request.shared_tokens,
                request.batch_size or 0,
            )
            for request in requests
        ]
        chains: Iterator[Chain | None] = (
            self.prefix_chain(request) if request.shared_tokens or request.blocks or request.prompts else None
            for request in requests
        )
        due_s, inputs, outputs, segments, shared, batch_size = np.array(rows, np.float64).reshape(-1, 6).T
        chain_column = np.fromiter(chains, object, len(requests))
        return ArrivalColumns(due_s, inputs, outputs, segments, shared, batch_size, chain_column)

    def _take_plain_trace(self) -> ArrivalColumns | None:
        """Returns the arrivals of a trace that has only times and lengths. Those are arrays, so it needs no drawing."""
        trace = self.traffic.trace
        segment, *other_segments = self.traffic.segments
        if not trace or trace.input_tokens is None or trace.output_tokens is None or trace.blocks or other_segments:
            return None
        if segment.prompts or segment.batch_size or segment.shared_prefix or not segment.generates:
            return None
        if not (trace.input_tokens.all() and trace.output_tokens.all()):
            return None
        warmup = self._draw(self.traffic.planned()[0] or 0)
        self._is_exhausted = True
        zeros = np.zeros(len(trace))
        return warmup + ArrivalColumns(
            due_s=trace.times_s + self.window.warmup_s,
            inputs=trace.input_tokens.astype(np.float64),
            outputs=trace.output_tokens.astype(np.float64),
            segments=zeros,
            shared=zeros,
            batch_size=zeros,
            chains=np.full(len(trace), None),
        )


class SampledCall(NamedTuple):
    """One call in a mix."""

    input_tokens: int
    output_tokens: int
    chain: Chain | None
    segment: int
    position: int = 0  # within its task
    cached: int = 0


class MinuteFlow(msgspec.Struct):
    """Requests and tokens per minute. A request is one call, also where there are tasks."""

    requests_per_min: float
    input_tokens_per_min: float
    output_tokens_per_min: float


class Mix(NamedTuple):
    """A fair sample of a load's calls, their rate and their mean lengths. A closed loop has no `per_s`."""

    calls: list[SampledCall]
    per_s: float | None
    input_tokens: float
    output_tokens: float
    calls_per_arrival: float = 1.0

    def flow(self, per_s: float | None = None) -> MinuteFlow:
        """Returns the flow of these calls at their own rate, or at another."""
        if per_s is None:
            per_s = self.per_s or 0.0
        per_min = 60 * per_s
        return MinuteFlow(
            requests_per_min=round(per_min, 3),
            input_tokens_per_min=round(per_min * self.input_tokens, 3),
            output_tokens_per_min=round(per_min * self.output_tokens, 3),
        )


def mean_mix(demand: Demand) -> Mix:
    """Returns the mix of a whole load, at its mean rate."""
    traffic = demand.traffic
    if traffic.trace:
        arrivals = _measured_arrivals(demand)
        span_s = max(1.0, float(np.ptp(arrivals.due_s))) if len(arrivals) else 1.0
        return _sample_trace(demand, arrivals, max(0, len(arrivals) - 1) / span_s)
    calls: list[SampledCall] = []
    arrival_count = 0
    for request in demand.requests():
        arrival_count += 1
        for position, (input_tokens, output_tokens) in enumerate(request.sizes()):
            chain = demand.prefix_chain(request)
            if request.steps:  # a task's calls share its history
                chain.append((("task", arrival_count), max(0, input_tokens + output_tokens - request.shared_tokens)))
            counted_tokens = demand.server.counts(input_tokens, demand.ratios[request.segment])
            calls.append(SampledCall(counted_tokens, output_tokens, chain, request.segment, position))
        if len(calls) >= _MIX_CALLS:
            break
    rate = traffic.rate
    if traffic.stages:
        rate = (traffic.planned()[1] or 0) / (traffic.window.duration_s or 1)
    mean_input, mean_output = np.mean([(call.input_tokens, call.output_tokens) for call in calls], axis=0).tolist()
    calls_per_arrival = len(calls) / arrival_count
    per_s = None if rate is None else rate * demand.share * calls_per_arrival
    return Mix(calls, per_s, mean_input, mean_output, calls_per_arrival)


def peak_mix(demand: Demand, mean: Mix, work: WorkEstimator) -> Mix:
    """Returns the mix of the minute of a trace that holds the most work, or of a shape's highest stage."""
    if not demand.traffic.trace:
        peak_rate = demand.traffic.peak_rate
        return mean._replace(per_s=None if peak_rate is None else peak_rate * demand.share * mean.calls_per_arrival)
    arrivals = _measured_arrivals(demand)
    if not len(arrivals) or np.ptp(arrivals.due_s) <= PEAK_S:
        return mean
    work_before = np.concatenate([[0.0], np.cumsum(work(demand.count_input_tokens(arrivals), arrivals.outputs))])
    minute_ends = np.searchsorted(arrivals.due_s, arrivals.due_s + PEAK_S - 1e-9)
    first = int(np.argmax(work_before[minute_ends] - work_before[:-1]))
    last = int(minute_ends[first])
    return _sample_trace(demand, arrivals[first:last], (last - first) / PEAK_S)


def _measured_arrivals(demand: Demand) -> ArrivalColumns:
    return demand.opening[demand.opening.due_s >= demand.window.warmup_s]


def _sample_trace(demand: Demand, arrivals: ArrivalColumns, per_s: float) -> Mix:
    """Samples stretches of consecutive calls from all over a trace, so that prefixes repeat as they do in it."""
    if not len(arrivals):
        return Mix([], 0.0, 1.0, 1.0)
    stretch_numbers = np.arange(len(arrivals)) // _MIX_STRETCH
    sample = arrivals[stretch_numbers % math.ceil(len(arrivals) / _MIX_CALLS_OF_A_TRACE) == 0]
    inputs = demand.count_input_tokens(sample).astype(int).tolist()
    outputs = sample.outputs.astype(int).tolist()
    calls = list(map(SampledCall, inputs, outputs, sample.chains.tolist(), sample.segments.astype(int).tolist()))
    return Mix(calls, per_s, float(demand.count_input_tokens(arrivals).mean()), float(arrivals.outputs.mean()))
