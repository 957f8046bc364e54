"""Sends a demand to a simulated fleet as `bench` sends it to a server. Times are in milliseconds."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf, nan
from typing import NamedTuple, Protocol

import numpy as np

from trilemma.plan.demand import Arrivals, Demand, check_size
from trilemma.records.record import Phase
from trilemma.records.table import Floats, code_of
from trilemma.twin.delays import endless_jitters, jitters, own_delays_ms
from trilemma.twin.engine import Sequence
from trilemma.twin.model import Twin
from trilemma.workload.request import Request

_COLUMNS = (
    *("index", "phase", "held_ms", "segment", "asked_input_tokens", "asked_output_tokens", "shared_tokens"),
    *("batch_size", "turn", "turns", "step", "turn_calls"),
)
_FIRST_COOLDOWN_S, _CHECK_EVERY = 2.0, 50_000


class Servers(Protocol):
    """A fleet, or a whole deployment."""

    def send(self, sequence: Sequence, /) -> None: ...

    def next_end(self, before_ms: float, /) -> tuple[float, Sequence] | None: ...

    def serve(self, sequences: list[Sequence], until_ms: float, /) -> None: ...


class Sent(NamedTuple):
    """Every call in the order of sending, and what its record needs besides."""

    sequences: list[Sequence]
    columns: dict[str, Floats]


def send(demand: Demand, twin: Twin, fleet: Servers, timeout_ms: float) -> Sent:
    seed = demand.traffic.seed_of("delays")
    if demand.is_fixed:
        return _send_fixed(demand, twin, fleet, timeout_ms, np.random.default_rng(seed))
    return _Clients(demand, twin, fleet, timeout_ms, seed).run()


def _send_fixed(demand: Demand, twin: Twin, fleet: Servers, timeout_ms: float, draws: np.random.Generator) -> Sent:
    def sequences_of(arrivals: Arrivals) -> list[Sequence]:
        inputs, due_ms = demand.counted(arrivals), arrivals.due_s * 1000
        lengths = (column.astype(int).tolist() for column in (inputs, np.maximum(1, arrivals.outputs)))
        delays = own_delays_ms(twin, inputs, jitters(draws, len(inputs))).tolist()
        rest = (delays, itertools.repeat(0), arrivals.chains.tolist(), (due_ms + timeout_ms).tolist())
        segments = arrivals.segments.astype(int).tolist()
        return list(map(Sequence, (due_ms + twin.ttft_offset_ms).tolist(), *lengths, *rest, segments))

    window, arrivals = demand.window, demand.opening
    sequences, opening = sequences_of(arrivals), len(arrivals)
    if window.duration_s is None:
        fleet.serve(sequences, inf)
    else:  # the load goes on until the measured requests have ended
        until_s, more_s = window.warmup_s + window.duration_s, _FIRST_COOLDOWN_S
        fleet.serve(sequences, until_s * 1000)
        running, last_ms = sequences, 0.0
        while running := [
            own
            for own in running
            if min(own.end_ms, own.deadline_ms) > until_s * 1000 and twin.holds(own.input_tokens + own.output_tokens)
        ]:
            more, last = demand.between(until_s, until_s + more_s), running
            until_s, more_s, arrivals = until_s + more_s, more_s * 1.5, arrivals + more
            fleet.serve(later := sequences_of(more), until_s * 1000)
            sequences = sequences + later
            last_ms = max(min(own.end_ms, own.deadline_ms) for own in last)
        fleet.serve([], inf)
        kept = max(opening, int(np.searchsorted(arrivals.due_s, last_ms / 1000)))
        arrivals, sequences = arrivals[:kept], sequences[:kept]
    phases = np.where(arrivals.due_s < window.warmup_s, code_of(Phase.WARMUP), code_of(Phase.MEASURE))
    phases[opening:] = code_of(Phase.COOLDOWN)
    values = (np.arange(len(arrivals)), phases, np.zeros(len(arrivals)), arrivals.segments, arrivals.inputs)
    columns = (*values, arrivals.outputs, arrivals.shared, arrivals.batch_size)
    return Sent(sequences, {name: column.astype(np.float64) for name, column in zip(_COLUMNS, columns, strict=False)})


@dataclass(slots=True)
class _Task:
    """A single call is one of these too."""

    request: Request
    phase: Phase
    held_ms: float
    begun: int = 0
    in_turn: int = 0
    open: int = 0
    history: int = 0
    failed: bool = False


class _Clients:
    """For loads in which what is sent next depends on the replies: closed loops, --max-in-flight and tasks."""

    def __init__(self, demand: Demand, twin: Twin, fleet: Servers, timeout_ms: float, seed: int) -> None:
        self._demand, self._twin, self._fleet, self._timeout_ms = demand, twin, fleet, timeout_ms
        self._jitters = endless_jitters(seed)
        self._stream: Iterator[Request] = demand.requests()
        self._free = demand.concurrency or demand.max_in_flight or inf
        self._held = deque[tuple[Request, Phase]]()
        self._pauses: list[tuple[float, int, _Task]] = []
        self._tasks: dict[int, _Task] = {}
        self._sequences: list[Sequence] = []
        self._rows: list[tuple[float, ...]] = []
        self._measured = self._measured_open = 0

    def run(self) -> Sent:
        coming = None if self._demand.concurrency else next(self._stream, None)
        self._fill(0.0)
        while True:
            due_ms = (coming.due_s or 0.0) * 1000 if coming else inf
            moment_ms = min(due_ms, self._pauses[0][0] if self._pauses else inf)
            if ended := self._fleet.next_end(moment_ms):
                self._note_end(*ended)
            elif moment_ms < due_ms:
                self._begin_step(heappop(self._pauses)[2], moment_ms)
            elif coming is None:
                break
            elif phase := self._admit(coming.due_s or 0.0):
                self._held.append((coming, phase))
                self._fill(due_ms)
                coming = next(self._stream, None)
            else:
                coming = None
        columns = np.array(self._rows, np.float64).reshape(-1, len(_COLUMNS)).T
        return Sent(self._sequences, dict(zip(_COLUMNS, columns, strict=True)))

    def _admit(self, moment_s: float) -> Phase | None:
        window = self._demand.window
        phase = window.phase_at(moment_s)
        if self._measured == window.requests or (phase is Phase.COOLDOWN and not self._measured_open):
            return None
        self._measured += phase is Phase.MEASURE
        self._measured_open += phase is Phase.MEASURE
        return phase

    def _fill(self, now_ms: float) -> None:
        while self._free:
            if self._held:
                request, phase = self._held.popleft()
                task = _Task(request, phase, max(0.0, now_ms - (request.due_s or 0.0) * 1000))
            elif self._demand.concurrency and (admitted := self._admit(now_ms / 1000)):
                task = _Task(next(self._stream), admitted, 0.0)
            else:
                return
            self._free -= 1
            self._begin_step(task, now_ms)

    def _begin_step(self, task: _Task, now_ms: float) -> None:
        request, twin, server = task.request, self._twin, self._demand.server
        place: tuple[float, ...] = (nan, nan, nan, nan)
        calls, asked, output, shared = 1, request.input_tokens, request.output_tokens, request.shared_tokens
        if steps := request.steps:
            step, before = steps[task.begun], steps[task.begun - 1].turn if task.begun else 0
            task.in_turn = task.in_turn + 1 if before == step.turn else 1
            in_turn = sum(own.calls for own in steps if own.turn == step.turn)
            place, calls, output = (step.turn, steps[-1].turn, task.in_turn, in_turn), step.calls, step.output_tokens
            asked, shared = task.history + step.input_tokens, task.history or shared
            task.history = asked + calls * output
        ratio = self._demand.ratios[request.segment]
        given, opening = server.counts(asked, ratio), self._demand.chain(request)
        held_ms = 0.0 if task.begun else task.held_ms
        for branch in range(calls):
            chain = opening
            if steps:  # the first call's text becomes the history; the others have only the earlier part in common
                own = round((shared * bool(task.begun) if branch else asked + output) * ratio)
                chain = [*opening, (("task", request.index), max(0, own - sum(tokens for _, tokens in opening)))]
            delay = own_delays_ms(twin, float(given), next(self._jitters))
            deadline = max(now_ms, now_ms - held_ms + self._timeout_ms)
            sequence = Sequence(now_ms + twin.ttft_offset_ms, given, max(1, output), delay, 0, chain, deadline)
            sequence.segment, self._tasks[id(sequence)] = request.segment, task
            self._sequences.append(sequence)
            self._fleet.send(sequence)
            row = (request.index, code_of(task.phase), held_ms, request.segment, asked, output, shared)
            self._rows.append((*row, request.batch_size or 0, *place))
        task.begun, task.open = task.begun + 1, calls
        if len(self._sequences) % _CHECK_EVERY < calls:  # a closed loop's size shows only as it goes
            window = self._demand.window
            planned_ms = (window.warmup_s + (window.duration_s or 0.0)) * 1000 * bool(self._demand.concurrency)
            check_size(len(self._sequences) * max(1.0, planned_ms / 2 / now_ms if now_ms else 1.0))

    def _note_end(self, now_ms: float, sequence: Sequence) -> None:
        task = self._tasks.pop(id(sequence))
        task.open -= 1
        task.failed |= sequence.end_ms + sequence.delay_ms > sequence.deadline_ms
        if task.open:
            return
        if (steps := task.request.steps) and task.begun < len(steps) and not task.failed:
            heappush(self._pauses, (now_ms + steps[task.begun].wait_s * 1000, task.request.index, task))
            return
        self._free += 1
        self._measured_open -= task.phase is Phase.MEASURE
        self._fill(now_ms)
