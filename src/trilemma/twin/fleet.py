"""Runs engines on a virtual clock, and sends them a load as `bench` sends it to a server. Times are in milliseconds.

`EngineRunner` is the one way in which an engine runs on the clock. `Fleet` puts several behind a plain load balancer,
and the capacity simulator builds its pools from the same runners. `send_load` plays the clients of either.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf, nan
from typing import Any, NamedTuple, Protocol

import numpy as np

from trilemma.policy.backends import Balancer, LoadBalancer
from trilemma.records.record import Phase
from trilemma.records.table import Floats, column_code
from trilemma.twin.delays import endless_jitters, jitters, own_delays_ms
from trilemma.twin.demand import ArrivalColumns, Demand, check_request_count
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.model import Twin
from trilemma.workload.requests import PlannedRequest

_ROUNDING_MS = 1e-7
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


class VirtualClock:
    """A heap of future events. Each calls `action(now_ms, subject)`, and those of one moment keep their order."""

    def __init__(self) -> None:
        self.events: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self.serials = itertools.count()

    def call_at(self, moment_ms: float, action: Callable[[float, Any], None], subject: Any = None) -> None:
        heappush(self.events, (moment_ms, next(self.serials), action, subject))


class EngineRunner:
    """Runs one engine on a clock, and calls `on_end` when a request's last token reaches its client.

    For speed, the engine is woken only when a request may end. It then catches up on all its steps since the last time.
    """

    __slots__ = ("_clock", "_on_end", "_step_ms", "_wake_ms", "engine")

    def __init__(self, twin: Twin, clock: VirtualClock, on_end: Callable[[float, Sequence], None]) -> None:
        self.engine = Engine(twin)
        self._clock = clock
        self._on_end = on_end
        self._step_ms = twin.step_ms
        self._wake_ms = inf  # a wake-up event for any other time is stale

    def submit(self, sequence: Sequence) -> None:
        """Adds a request. They must come in the order of arrival."""
        self.engine.waiting.append(sequence)
        soonest_end_ms = sequence.arrival_ms + (sequence.output_tokens - 1) * self._step_ms
        if soonest_end_ms < self._wake_ms:
            self._wake_ms = soonest_end_ms
            heappush(self._clock.events, (soonest_end_ms, next(self._clock.serials), self._wake, None))

    def catch_up(self, now_ms: float) -> None:
        """Runs the engine up to now, so that its state can be read."""
        self._wake_ms = now_ms
        self._wake(now_ms, None)

    def crash(self, now_ms: float) -> None:
        """Runs the engine up to now, and never again."""
        self._wake_ms = -inf
        self.engine.advance(now_ms)

    def _wake(self, now_ms: float, _: None) -> None:
        if now_ms != self._wake_ms:
            return
        engine = self.engine
        events = self._clock.events
        serials = self._clock.serials
        self._wake_ms = engine.advance(now_ms + _ROUNDING_MS)
        if self._wake_ms < inf:
            heappush(events, (self._wake_ms, next(serials), self._wake, None))
        if engine.finished:
            for sequence in engine.finished:
                end_ms = sequence.end_ms + sequence.delay_ms
                if end_ms < inf:
                    heappush(events, (end_ms if end_ms > now_ms else now_ms, next(serials), self._on_end, sequence))
            engine.finished.clear()


class SimulatedService(Protocol):
    """What simulated clients talk to: a fleet, or a whole deployment."""

    def send(self, sequence: Sequence, /) -> None:
        """Takes one request. Send them in the order of time, and before each take all the ends up to then."""

    def next_end(self, before_ms: float, /) -> tuple[float, Sequence] | None:
        """Runs until a request ends for its client, in success or not, and returns the time and the request."""

    def serve(self, sequences: list[Sequence], until_ms: float, /) -> None:
        """Takes requests that come whatever becomes of the others. No later one may arrive before `until_ms`."""


class Fleet:
    """Replicas of one twin behind a plain load balancer, with no queue of its own. It is a `SimulatedService`."""

    def __init__(self, twin: Twin, replicas: int = 1, balancer: Balancer = Balancer.ROUND_ROBIN) -> None:
        self._clock = VirtualClock()
        self._runners = [EngineRunner(twin, self._clock, self._end) for _ in range(replicas)]
        self.engines = [runner.engine for runner in self._runners]
        self.placements: list[int] = []  # the replica of each request, in the order of sending
        self._twin = twin
        self._max_tokens = twin.longest_request
        self._balancer = LoadBalancer(balancer)
        self._ignores_load = replicas == 1 or balancer is Balancer.ROUND_ROBIN
        self._has_affinity = balancer is Balancer.PREFIX_AFFINITY
        self._replicas = range(replicas)
        self._loads = [0] * replicas
        self._in_flight = OrderedDict[Sequence, int]()  # each with its replica
        self._next_deadline_ms = inf
        self._ended: tuple[float, Sequence] | None = None

    def send(self, sequence: Sequence) -> None:
        """Gives a request to a replica, which rejects it on arrival if it is too long."""
        prefixes = prefix_names(sequence) if self._has_affinity else ()
        replica = self._balancer.choose(self._replicas, self._loads, prefixes)
        self.placements.append(replica)
        self._loads[replica] += 1
        self._in_flight[sequence] = replica
        if sequence.deadline_ms < self._next_deadline_ms:
            self._next_deadline_ms = sequence.deadline_ms
        if sequence.input_tokens + sequence.output_tokens > self._max_tokens:
            self._clock.call_at(sequence.arrival_ms, self._end, sequence)
        else:
            self._runners[replica].submit(sequence)

    def next_end(self, before_ms: float) -> tuple[float, Sequence] | None:
        """Runs until a request ends or times out, and returns the time and the request."""
        events = self._clock.events
        self._ended = None
        while self._ended is None:
            event_ms = events[0][0] if events else inf
            if event_ms < before_ms and event_ms <= self._next_deadline_ms:
                _, _, action, subject = heappop(events)
                action(event_ms, subject)
            elif self._next_deadline_ms < before_ms:
                self._check_deadline()
            else:
                break
        return self._ended

    def serve(self, sequences: list[Sequence], until_ms: float) -> None:
        """Serves an open loop up to `until_ms`."""
        if self._ignores_load:
            self._serve_in_turn(sequences, until_ms)
            return
        for sequence in sequences:
            while self.next_end(sequence.arrival_ms - self._twin.ttft_offset_ms):
                pass
            self.send(sequence)
        while self.next_end(until_ms):
            pass

    def _serve_in_turn(self, sequences: list[Sequence], until_ms: float) -> None:
        """Deals the requests out in advance and runs each engine alone, which is several times as fast."""
        replicas = len(self.engines)
        sent_before = len(self.placements)
        max_tokens = self._max_tokens
        self.placements += [number % replicas for number in range(sent_before, sent_before + len(sequences))]
        for replica, engine in enumerate(self.engines):
            dealt = sequences[(replica - sent_before) % replicas :: replicas]
            engine.waiting += [call for call in dealt if call.input_tokens + call.output_tokens <= max_tokens]
            engine.advance(until_ms)
            engine.finished.clear()

    def _end(self, now_ms: float, sequence: Sequence) -> None:
        replica = self._in_flight.pop(sequence, None)
        if replica is not None:
            self._loads[replica] -= 1
            self._ended = (now_ms, sequence)

    def _check_deadline(self) -> None:
        """Times out the oldest request if its deadline has come. Deadlines come in the order of sending."""
        oldest = next(iter(self._in_flight), None)
        if oldest is None:
            self._next_deadline_ms = inf
        elif oldest.deadline_ms <= self._next_deadline_ms:
            self._end(self._next_deadline_ms, oldest)
        else:
            self._next_deadline_ms = oldest.deadline_ms


def prefix_names(sequence: Sequence) -> list[Hashable]:
    """Returns the names of a request's prefixes, shortest first, for a load balancer."""
    return [name for name, _ in sequence.chain or ()]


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
        delays_ms = own_delays_ms(self._twin, input_tokens, jitters(self._random, len(input_tokens)))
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
                delay_ms=own_delays_ms(twin, float(counted_tokens), next(self._jitters)),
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
