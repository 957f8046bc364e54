"""Draws a load's requests, and sends them to simulated replicas as `bench` sends them to a server.

`Demand` has the requests in the form that a twin takes: lengths as its server counts them, and prompts as chains of
named prefixes. `Mix` summarizes a load as a sample of its calls and their rate. `send_load` plays the clients.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from heapq import heappop, heappush
from math import inf, nan
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.records.manifest import Window
from trilemma.records.record import Phase
from trilemma.records.table import Floats, column_code
from trilemma.twin.engine import Chain, Sequence
from trilemma.twin.settings import ServerProfile, Twin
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
_FIRST_COOLDOWN_S = 2.0
_COOLDOWN_GROWTH = 1.5
_CHECK_SIZE_EVERY = 50_000  # calls
_CALL_COLUMNS = (
    "index",
    "phase",
    "held_ms",
    "segment",
    "asked_input_tokens",
    "asked_output_tokens",
    "shared_tokens",
    "batch_size",
)
_TASK_COLUMNS = ("turn", "turns", "step", "turn_calls")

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

    def __init__(self, traffic: Traffic, server: ServerProfile, segment: int | None = None) -> None:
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
        check_request_count(sum(count or 0 for count in traffic.planned_counts()) * self.share)
        self._drawn: ArrivalColumns | None = None
        self._stream = self.requests()
        self._is_exhausted = False

    def __reduce__(self) -> tuple[type["Demand"], tuple[Traffic, ServerProfile, int | None]]:
        return Demand, (self.traffic, self.server, self.segment)

    def requests(self) -> Iterator[PlannedRequest]:
        """Returns a new stream of its requests, which is endless unless it comes from a trace."""
        requests = itertools.takewhile(lambda request: request.due_s != inf, self.traffic.requests())
        return (request for request in requests if self.segment in (None, request.segment))

    @cached_property
    def opening(self) -> ArrivalColumns:
        """Returns the arrivals of an open loop's warm-up and window."""
        window = self.window
        if window.duration_s is not None:
            return self.between(0.0, window.warmup_s + window.duration_s)
        count = len(self.between(0.0, window.warmup_s)) + (window.requests or 0)
        return self._draw_until(inf, count)[:count]

    @cached_property
    def opening_rate(self) -> float:
        """Returns the calls per second at the start. It is 0 for a closed loop, which states no rate."""
        traffic = self.traffic
        if traffic.trace:
            burst_starts_s = [burst.start_s for burst in traffic.bursts]
            span_s = max(1.0, min(_INITIAL_RATE_SPAN_S, *burst_starts_s, traffic.trace.times_s[-1]))
            return (traffic.trace.without_bursts or traffic.trace).rows_before(span_s) / span_s * self.share
        rate = traffic.stages[0].rate_from if traffic.stages else traffic.rate or 0.0
        return rate * self.share * traffic.arrival_means.calls

    def between(self, start_s: float, end_s: float) -> ArrivalColumns:
        """Returns the arrivals from `start_s` up to `end_s`."""
        drawn = self._draw_until(end_s, inf)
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
        warmup = self._draw(self.traffic.planned_counts()[0] or 0)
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
        rate = (traffic.planned_counts()[1] or 0) / (traffic.window.duration_s or 1)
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


# The clients


def draw_jitters(random: np.random.Generator, count: int) -> Floats:
    """Draws the factors of a random delay. They are lognormal with a mean of 1, so most are small and a few large."""
    return random.lognormal(-0.5, 1.0, count)


def endless_jitters(seed: int) -> Iterator[float]:
    """Returns an endless stream of the factors that `draw_jitters` gives."""
    random = np.random.default_rng(seed)
    return itertools.chain.from_iterable(draw_jitters(random, 1024).tolist() for _ in itertools.count())


class SimulatedService(Protocol):
    """What simulated clients talk to: a fleet, or a whole deployment."""

    def send(self, sequence: Sequence, /) -> None:
        """Takes one request. Send them in the order of time, and before each take all the ends up to then."""

    def next_end(self, before_ms: float, /) -> tuple[float, Sequence] | None:
        """Runs until a request ends for its client, in success or not, and returns the time and the request."""

    def serve(self, sequences: list[Sequence], until_ms: float, /) -> None:
        """Takes requests that come whatever becomes of the others. No later one may arrive before `until_ms`."""


class SentLoad(NamedTuple):
    """Every call in the order of sending, and the columns of its record that only its client knows."""

    sequences: list[Sequence]
    columns: dict[str, Floats]


def send_load(demand: Demand, twin: Twin, service: SimulatedService, timeout_ms: float) -> SentLoad:
    """Sends a whole load and waits for its end. `twin` gives the delays outside the engine, and the longest request."""
    seed = demand.traffic.seed_of("delays")
    if demand.is_fixed:
        return _OpenLoopClients(demand, twin, service, timeout_ms, seed).run()
    return _ReactiveClients(demand, twin, service, timeout_ms, seed).run()


class _OpenLoopClients:
    """Sends a load whose arrivals are all known in advance."""

    def __init__(self, demand: Demand, twin: Twin, service: SimulatedService, timeout_ms: float, seed: int) -> None:
        self._demand = demand
        self._twin = twin
        self._service = service
        self._timeout_ms = timeout_ms
        self._random = np.random.default_rng(seed)

    def run(self) -> SentLoad:
        """Sends the warm-up and the window, and after a timed window a cool-down."""
        window = self._demand.window
        arrivals = self._demand.opening
        before_cooldown = len(arrivals)
        sequences = self._build_sequences(arrivals)
        if window.duration_s is None:
            self._service.serve(sequences, inf)
        else:
            arrivals, sequences = self._serve_with_cooldown(arrivals, sequences, window.warmup_s + window.duration_s)
        phases = np.where(arrivals.due_s < window.warmup_s, column_code(Phase.WARMUP), column_code(Phase.MEASURE))
        phases[before_cooldown:] = column_code(Phase.COOLDOWN)
        columns = {
            "index": np.arange(len(arrivals)),
            "phase": phases,
            "held_ms": np.zeros(len(arrivals)),
            "segment": arrivals.segments,
            "asked_input_tokens": arrivals.inputs,
            "asked_output_tokens": arrivals.outputs,
            "shared_tokens": arrivals.shared,
            "batch_size": arrivals.batch_size,
        }
        return SentLoad(sequences, {name: values.astype(np.float64) for name, values in columns.items()})

    def _serve_with_cooldown(
        self, arrivals: ArrivalColumns, sequences: list[Sequence], until_s: float
    ) -> tuple[ArrivalColumns, list[Sequence]]:
        """Keeps the load up until the window's requests have ended, and returns all that were sent by then."""
        before_cooldown = len(arrivals)
        self._service.serve(sequences, until_s * 1000)
        running = self._still_running(sequences, until_s * 1000)
        step_s = _FIRST_COOLDOWN_S
        last_end_ms = 0.0
        while running:
            more_arrivals = self._demand.between(until_s, until_s + step_s)
            more_sequences = self._build_sequences(more_arrivals)
            until_s += step_s
            step_s *= _COOLDOWN_GROWTH
            self._service.serve(more_sequences, until_s * 1000)
            arrivals = arrivals + more_arrivals
            sequences = sequences + more_sequences
            last_end_ms = max(min(sequence.end_ms, sequence.deadline_ms) for sequence in running)
            running = self._still_running(running, until_s * 1000)
        self._service.serve([], inf)
        kept = max(before_cooldown, int(np.searchsorted(arrivals.due_s, last_end_ms / 1000)))
        return arrivals[:kept], sequences[:kept]

    def _still_running(self, sequences: list[Sequence], now_ms: float) -> list[Sequence]:
        return [
            sequence
            for sequence in sequences
            if sequence.end_ms > now_ms
            and sequence.deadline_ms > now_ms
            and self._twin.holds(sequence.input_tokens + sequence.output_tokens)
        ]

    def _build_sequences(self, arrivals: ArrivalColumns) -> list[Sequence]:
        input_tokens = self._demand.count_input_tokens(arrivals)
        due_ms = arrivals.due_s * 1000
        delays_ms = self._twin.request_delay_ms(input_tokens, draw_jitters(self._random, len(input_tokens)))
        sequences = map(
            Sequence,
            (due_ms + self._twin.ttft_offset_ms).tolist(),
            input_tokens.astype(int).tolist(),
            np.maximum(1, arrivals.outputs).astype(int).tolist(),
            delays_ms.tolist(),
            itertools.repeat(0),  # cached tokens
            arrivals.chains.tolist(),
            (due_ms + self._timeout_ms).tolist(),
            arrivals.segments.astype(int).tolist(),
        )
        return list(sequences)


@dataclass(slots=True)
class _RunningTask:
    """A task that a client is working on. A single call is a task of one step."""

    request: PlannedRequest
    phase: Phase
    held_ms: float  # how long it waited for --max-in-flight
    steps_begun: int = 0
    step_in_turn: int = 0
    calls_in_flight: int = 0
    history_tokens: int = 0
    has_failed: bool = False


class _ReactiveClients:
    """Sends a load in which what comes next depends on the replies: a closed loop, --max-in-flight, or tasks."""

    def __init__(self, demand: Demand, twin: Twin, service: SimulatedService, timeout_ms: float, seed: int) -> None:
        self._demand = demand
        self._twin = twin
        self._service = service
        self._timeout_ms = timeout_ms
        self._jitters = endless_jitters(seed)
        self._requests = demand.requests()
        self._idle_clients = demand.concurrency or demand.max_in_flight or inf
        self._held = deque[tuple[PlannedRequest, Phase]]()
        self._paused: list[tuple[float, int, _RunningTask]] = []  # a heap of tasks between two steps
        self._tasks: dict[Sequence, _RunningTask] = {}
        self._sequences: list[Sequence] = []
        self._rows: list[tuple[float, ...]] = []
        self._measured = 0
        self._measured_in_flight = 0

    def run(self) -> SentLoad:
        """Handles ends, resumed tasks and arrivals in the order of time, until none is left."""
        upcoming = None if self._demand.concurrency else next(self._requests, None)
        self._start_tasks(0.0)
        while True:
            due_ms = (upcoming.due_s or 0.0) * 1000 if upcoming else inf
            next_ms = min(due_ms, self._paused[0][0]) if self._paused else due_ms
            if ended := self._service.next_end(next_ms):
                self._end_call(*ended)
            elif next_ms < due_ms:
                _, _, task = heappop(self._paused)
                self._begin_step(task, next_ms)
            elif upcoming is None:
                break
            elif phase := self._admit(upcoming.due_s or 0.0):
                self._held.append((upcoming, phase))
                self._start_tasks(due_ms)
                upcoming = next(self._requests, None)
            else:
                upcoming = None
        names = _CALL_COLUMNS + _TASK_COLUMNS
        columns = np.array(self._rows, np.float64).reshape(-1, len(names)).T
        return SentLoad(self._sequences, dict(zip(names, columns, strict=True)))

    def _admit(self, now_s: float) -> Phase | None:
        """Counts a new task and returns its phase, or returns None if the run is over."""
        window = self._demand.window
        phase = window.phase_at(now_s)
        if self._measured == window.requests or (phase is Phase.COOLDOWN and not self._measured_in_flight):
            return None
        if phase is Phase.MEASURE:
            self._measured += 1
            self._measured_in_flight += 1
        return phase

    def _start_tasks(self, now_ms: float) -> None:
        """Gives each idle client a held request, or in a closed loop a new one."""
        while self._idle_clients:
            if self._held:
                request, held_phase = self._held.popleft()
                task = _RunningTask(request, held_phase, max(0.0, now_ms - (request.due_s or 0.0) * 1000))
            else:
                phase = self._admit(now_ms / 1000) if self._demand.concurrency else None
                if phase is None:
                    return
                task = _RunningTask(next(self._requests), phase, 0.0)
            self._idle_clients -= 1
            self._begin_step(task, now_ms)

    def _begin_step(self, task: _RunningTask, now_ms: float) -> None:
        """Sends the parallel calls of a task's next step."""
        request = task.request
        calls = 1
        input_tokens = request.input_tokens
        output_tokens = request.output_tokens
        shared_tokens = request.shared_tokens
        task_columns: tuple[float, ...] = (nan, nan, nan, nan)
        if request.steps:
            step = request.steps[task.steps_begun]
            calls = step.calls
            input_tokens = task.history_tokens + step.input_tokens
            output_tokens = step.output_tokens
            shared_tokens = task.history_tokens or shared_tokens
            task.history_tokens = input_tokens + calls * output_tokens
            task_columns = _advance_turn(task)

        twin = self._twin
        ratio = self._demand.ratios[request.segment]
        counted_tokens = self._demand.server.counts(input_tokens, ratio)
        prefixes = self._demand.prefix_chain(request)
        held_ms = 0.0 if task.steps_begun else task.held_ms
        deadline_ms = max(now_ms, now_ms - held_ms + self._timeout_ms)
        row = (
            request.index,
            column_code(task.phase),
            held_ms,
            request.segment,
            input_tokens,
            output_tokens,
            shared_tokens,
        )
        for branch in range(calls):
            chain = prefixes
            if request.steps:
                # The first call's text becomes the history. The other calls share only the history so far.
                reusable_tokens = input_tokens + output_tokens
                if branch:
                    reusable_tokens = shared_tokens if task.steps_begun else 0
                history_tokens = round(reusable_tokens * ratio) - sum(tokens for _, tokens in prefixes)
                chain = [*prefixes, (("task", request.index), max(0, history_tokens))]
            sequence = Sequence(
                arrival_ms=now_ms + twin.ttft_offset_ms,
                input_tokens=counted_tokens,
                output_tokens=max(1, output_tokens),
                delay_ms=twin.request_delay_ms(float(counted_tokens), next(self._jitters)),
                chain=chain,
                deadline_ms=deadline_ms,
                segment=request.segment,
            )
            self._tasks[sequence] = task
            self._sequences.append(sequence)
            self._service.send(sequence)
            self._rows.append((*row, request.batch_size or 0, *task_columns))
        task.steps_begun += 1
        task.calls_in_flight = calls
        if len(self._sequences) % _CHECK_SIZE_EVERY < calls:
            self._check_size(now_ms)

    def _check_size(self, now_ms: float) -> None:
        """Stops a load that is too large. A closed loop is stopped once it is on course for twice the limit."""
        growth = 1.0
        if self._demand.concurrency and now_ms:
            window = self._demand.window
            planned_ms = (window.warmup_s + (window.duration_s or 0.0)) * 1000
            growth = max(1.0, planned_ms / 2 / now_ms)
        check_request_count(len(self._sequences) * growth)

    def _end_call(self, now_ms: float, sequence: Sequence) -> None:
        task = self._tasks.pop(sequence)
        task.calls_in_flight -= 1
        if sequence.end_ms + sequence.delay_ms > sequence.deadline_ms:
            task.has_failed = True
        if task.calls_in_flight:
            return
        steps = task.request.steps
        if steps and task.steps_begun < len(steps) and not task.has_failed:
            heappush(self._paused, (now_ms + steps[task.steps_begun].wait_s * 1000, task.request.index, task))
            return
        self._idle_clients += 1
        if task.phase is Phase.MEASURE:
            self._measured_in_flight -= 1
        self._start_tasks(now_ms)


def _advance_turn(task: _RunningTask) -> tuple[float, ...]:
    """Counts a task's next step within its turn, and returns that step's values for the task columns."""
    steps = task.request.steps
    assert steps
    turn = steps[task.steps_begun].turn
    previous_turn = steps[task.steps_begun - 1].turn if task.steps_begun else 0
    task.step_in_turn = task.step_in_turn + 1 if turn == previous_turn else 1
    turn_calls = sum(step.calls for step in steps if step.turn == turn)
    return turn, steps[-1].turn, task.step_in_turn, turn_calls
