"""A load worker: one thread that makes the calls that it is assigned, on time, and reports a record of each.

`LoadWorker` is the loop, `Pacer` decides when each request is sent, and `MultiCallTask` makes the calls of a
conversation or an agent. `http_worker` and `function_worker` supply the calls themselves.

Nothing but the load may delay a read. A worker therefore imports nothing heavy and touches no file, and it makes no
reference cycles, because the garbage collector almost never runs in it. Times called `at` are in nanoseconds.
"""

import heapq
import itertools
import operator
import socket
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns, thread_time
from typing import Any, NamedTuple, Protocol

import msgspec

from trilemma.loadgen.messages import (
    Assignment,
    CoordinatorMessage,
    Credentials,
    ReportedAnswer,
    StartRun,
    StopRun,
    WorkerChannel,
    WorkerReport,
    WorkerSetup,
)
from trilemma.net.poller import MS, Poller
from trilemma.protocols.reply import Reply
from trilemma.protocols.request import Fields, ModelRequest
from trilemma.records.manifest import Window
from trilemma.records.record import Failure, Phase, Record
from trilemma.workload.requests import WORDS, PlannedRequest, RequestComposer, SyntheticText, chat_message

MANY_STREAMS = 64  # from this many calls in flight, a worker does its periodic work less often
_REPORT_INTERVAL_NS = 50 * MS
_BUSY_REPORT_INTERVAL_NS = 150 * MS
_DEADLINE_INTERVAL_NS = 25 * MS
_BUSY_DEADLINE_INTERVAL_NS = 250 * MS
_READS_PER_SEND = 16  # a send, with the parsing of the reply that frees its connection, takes about as long
_MAX_UNREPORTED_BYTES = 2**17
_RECONNECT_PAUSE_NS = 50 * MS  # keeps a closed loop from spinning on a server that is down
_TRUNCATED_REASONS = ("length", "max_tokens", "max_output_tokens", "incomplete")
_UNUSED_SLOT = -1  # in place of the time at which a slot was freed
_encode_into = msgspec.json.Encoder().encode_into


class PreparedCall(NamedTuple):
    """One call to a model that is about to be made, over HTTP or to a function."""

    record: Record
    payload: Any
    ready_ns: int  # when it should have been sent, since the run began
    held_ns: int = 0  # how long it waited for a slot
    keeps_answer: bool = False


class ActiveCall(Protocol):
    """A call in flight. When it ends, it fills in its record and calls its worker's `finished`, exactly once."""

    record: Record
    started_at: int
    answer: str

    def attempt(self) -> None:
        """Makes the call."""

    def check_deadlines(self, at: int) -> None:
        """Ends the call if it has run out of time."""

    def cancel(self, at: int) -> None:
        """Ends the call, because the run is over."""


class LoadWorker(ABC):
    """The loop of a worker: it sends what is due, reads what has arrived, and reports to the coordinator."""

    max_wait_ns = MS

    def __init__(self, sock: socket.socket, *, portable: bool) -> None:
        self._poller = Poller(portable=portable)
        self._channel = WorkerChannel(sock, self._poller, CoordinatorMessage, self._handle_message)
        self._in_flight: dict[ActiveCall, MultiCallTask | None] = {}  # oldest first
        self._answers_wanted: dict[ActiveCall, tuple[PlannedRequest, ModelRequest | None]] = {}
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._timer_numbers = itertools.count()
        self._records = bytearray()  # encoded, and not yet reported
        self._report = WorkerReport()
        self._next_report_at = 0
        self._next_deadline_check_at = 0
        self._sending_ended_at = perf_counter_ns()
        self._last_read_round_ns = 0
        self._stop_at: int | None = None
        self.origin = 0  # the `perf_counter_ns` reading at which the run begins, once that is known

    def run(self) -> None:
        """Waits for the run to start, and works until it is stopped or the coordinator is gone."""
        poller = self._poller
        channel = self._channel
        while not (self.origin or self._stop_at or channel.closed):
            poller.run_once(_REPORT_INTERVAL_NS)

        while not channel.closed and (self._stop_at is None or (self._in_flight and poller.now < self._stop_at)):
            wait_ns = self._send_due()
            poller.run_once(self._sleep_to_batch_reads(wait_ns))
            if poller.now >= self._next_deadline_check_at:
                self._check_deadlines()
            if poller.now >= self._next_report_at:
                self._send_report()

        for call in list(self._in_flight):
            call.cancel(perf_counter_ns())
        self._report.is_final = True
        self._send_report()
        while not channel.flushed:
            poller.run_once(_REPORT_INTERVAL_NS)

    def call_at(self, at: int, action: Callable[[], None]) -> None:
        """Runs an action once `perf_counter_ns` has reached `at`."""
        heapq.heappush(self._timers, (at, next(self._timer_numbers), action))

    def finished(self, call: ActiveCall, at: int) -> None:
        """Takes the record of a call that has ended, and frees its slot or goes on with its task."""
        record = call.record
        task = self._in_flight.pop(call)
        if task is not None:
            next_step_at = task.note_end(record, call.answer, at)
            if next_step_at:
                self.call_at(next_step_at, partial(self._send_step, task, next_step_at - self.origin))
        if not record.continues:
            freed_ns = at - self.origin
            if record.error and record.status is None and record.e2e_ms * MS < _RECONNECT_PAUSE_NS:
                freed_ns += _RECONNECT_PAUSE_NS
            self._pacer.free(record.phase, freed_ns)
        self._add_record(record)
        if call in self._answers_wanted:
            self._add_answer(record, call.answer, *self._answers_wanted.pop(call))
        if self._pacer.starved or len(self._records) > _MAX_UNREPORTED_BYTES:
            self._next_report_at = 0

    @abstractmethod
    def _build_payload(self, request: PlannedRequest, model_request: ModelRequest) -> Any:
        """Returns all of a call that can be prepared before it is due."""

    @abstractmethod
    def _create_call(self, prepared: PreparedCall) -> ActiveCall:
        """Returns the object that makes a call."""

    def _sleep_to_batch_reads(self, wait_ns: int) -> int:
        """Lets a subclass sleep for part of the wait, and returns what is left of it."""
        return wait_ns

    def _before_send(self) -> None:  # noqa: B027
        """Lets a subclass get ready for a request that is due."""

    def _set_credentials(self, credentials: Credentials) -> None:  # noqa: B027
        """Passes renewed credentials to a subclass that signs its requests."""

    def _handle_message(self, message: CoordinatorMessage) -> None:
        match message:
            case WorkerSetup():
                self._set_up(message)
            case Assignment():
                self._pacer.accept(message, self._prepare_payload)
                self._report.assignments_received += 1
            case Credentials():
                self._set_credentials(message)
            case StartRun():
                self.origin = message.origin_ns
            case StopRun():
                self._pacer.clear()
                self._stop_at = perf_counter_ns() + int(message.grace_s * 1e9)
        if not self.origin:  # the coordinator waits for this before it starts the run
            self._send_report()

    def _set_up(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._pacer = Pacer(setup.window)
        text = SyntheticText(setup.prompt_seed, setup.salt, setup.words or WORDS)
        self._composer = RequestComposer(text, setup.salt)

    def _prepare_payload(self, request: PlannedRequest) -> Any:
        if request.steps:
            return None  # a task's calls are built as it goes
        return self._build_payload(request, self._composer.first_call(request))

    def _send_due(self) -> int:
        """Sends the requests that are due, and returns how long the loop may wait.

        Sending gives way to reading once it has had its share both of time and of requests.
        """
        pacer = self._pacer
        origin = self.origin
        timers = self._timers
        began_at = perf_counter_ns()
        while timers and timers[0][0] <= began_at:
            _, _, action = heapq.heappop(timers)
            action()

        wait_ns = self.max_wait_ns
        now = perf_counter_ns()
        sends_left = self._poller.ready_count // _READS_PER_SEND
        give_way_at = began_at + self._time_for_sending_ns(began_at)
        while True:
            next_ready_ns = pacer.next_ready_ns()
            if next_ready_ns is None:
                break
            if next_ready_ns + origin > now:
                wait_ns = min(wait_ns, next_ready_ns + origin - now)
                break
            if sends_left <= 0 and now > give_way_at:
                wait_ns = 0
                break
            self._before_send()
            due = pacer.take(now - origin)
            if due is None:
                break
            self._send(due)
            sends_left -= 1
            now = perf_counter_ns()
        self._sending_ended_at = now
        if timers:
            return max(0, min(wait_ns, timers[0][0] - now))
        return wait_ns

    def _time_for_sending_ns(self, began_at: int) -> int:
        """Returns how long a round of reads usually takes. With less time, sends would fall ever further behind.

        A single long round is a pause of the process, and does not count.
        """
        round_ns = began_at - self._sending_ended_at
        usual_ns = min(round_ns, self._last_read_round_ns)
        self._last_read_round_ns = round_ns
        return max(MS, usual_ns)

    def _send(self, due: "DueRequest") -> None:
        request, payload, phase, ready_ns, held_ns = due
        if request.steps:
            self._send_step(self._create_task(request, phase), ready_ns, held_ns)
            return
        record = _create_record(request, phase, self._setup.segments[request.segment])
        keeps_answer = self._setup.keeps_text or request.case is not None
        prepared = PreparedCall(record, payload, ready_ns, held_ns, keeps_answer)
        self._start_call(prepared, None, (request, None) if keeps_answer else None)

    def _create_task(self, request: PlannedRequest, phase: Phase) -> "MultiCallTask":
        segment = self._setup.segments[request.segment]
        return MultiCallTask(request, phase, segment, self._composer, sends_history=self._setup.sends_history)

    def _send_step(self, task: "MultiCallTask", ready_ns: int, held_ns: int = 0) -> None:
        if self._stop_at is not None:
            return
        for record, model_request in task.next_calls():
            payload = self._build_payload(task.request, model_request)
            prepared = PreparedCall(record, payload, ready_ns, held_ns, keeps_answer=True)
            self._start_call(prepared, task, (task.request, model_request) if self._setup.keeps_text else None)

    def _start_call(
        self,
        prepared: PreparedCall,
        task: "MultiCallTask | None",
        report_answer_to: tuple[PlannedRequest, ModelRequest | None] | None,
    ) -> None:
        prepared.record.held_ms = ns_to_ms(prepared.held_ns)
        call = self._create_call(prepared)
        self._in_flight[call] = task
        if report_answer_to:
            self._answers_wanted[call] = report_answer_to
        call.attempt()

    def _check_deadlines(self) -> None:
        """Ends the calls that have run out of time. It runs after the reads, so a reply that came in time is safe."""
        now = self._poller.now
        is_busy = len(self._in_flight) >= MANY_STREAMS
        self._next_deadline_check_at = now + (_BUSY_DEADLINE_INTERVAL_NS if is_busy else _DEADLINE_INTERVAL_NS)
        for call in list(self._in_flight):
            call.check_deadlines(now)
        for request, phase in self._pacer.take_held_since(now - self.origin - int(self._setup.timeout_s * 1e9)):
            self._time_out_held_request(request, phase)

    def _time_out_held_request(self, request: PlannedRequest, phase: Phase) -> None:
        if request.steps:
            record, _ = self._create_task(request, phase).next_calls()[0]
        else:
            record = _create_record(request, phase, self._setup.segments[request.segment])
        timeout_s = self._setup.timeout_s
        record.start_s = request.due_s or 0.0
        record.held_ms = timeout_s * 1000
        record.e2e_ms = timeout_s * 1000
        record.error = Failure.TIMEOUT
        record.error_message = f"held back by --max-in-flight for all of {timeout_s:g} s (--timeout)"
        self._add_record(record)
        if request.case is not None:
            self._add_answer(record, "", request, None)

    def _add_record(self, record: Record) -> None:
        record.worker = self._setup.worker
        if self._setup.cold:
            record.phase = Phase.COLD
        _encode_into(record, self._records, -1)
        self._records += b"\n"

    def _add_answer(self, record: Record, text: str, request: PlannedRequest, sent: ModelRequest | None) -> None:
        is_scored = record.phase is Phase.MEASURE and record.error is not Failure.CANCELLED
        answer = ReportedAnswer(
            index=record.index,
            segment=record.segment,
            case=request.case if is_scored else None,
            text=text,
            failed=bool(record.error),
            truncated=(record.finish_reason or "").lower() in _TRUNCATED_REASONS,
        )
        if self._setup.keeps_text:
            sent = sent or self._composer.first_call(request)
            answer.prompt = sent.batch or sent.messages or sent.fields
            if record.turn:
                answer.task_position = {"turn": record.turn, "step": record.step, "branch": record.branch}
        self._report.answers.append(answer)

    def _send_report(self) -> None:
        report = self._report
        oldest_call = next(iter(self._in_flight), None)
        report.now_s = (perf_counter_ns() - self.origin) / 1e9 if self.origin else 0.0
        report.cpu_s = thread_time()
        report.records = bytes(self._records)
        report.in_flight = self._pacer.in_flight
        report.slots_used = self._pacer.slots_used
        report.measured_started = self._pacer.measured_started
        report.measured_open = self._pacer.measured_open
        report.oldest_start_s = (oldest_call.started_at - self.origin) / 1e9 if oldest_call else None
        report.clock_steps = self._poller.wall_clock.steps
        self._records.clear()
        self._channel.send(report)
        report.answers = []
        is_busy = len(self._in_flight) >= MANY_STREAMS
        self._next_report_at = self._poller.now + (_BUSY_REPORT_INTERVAL_NS if is_busy else _REPORT_INTERVAL_NS)


class DueRequest(NamedTuple):
    """A request that the pacer has released."""

    request: PlannedRequest
    payload: Any
    phase: Phase
    ready_ns: int  # when it was due and had a slot
    held_ns: int  # how long it waited for that slot


class Pacer:
    """Decides when each of a worker's requests is sent. It has no clock: times are nanoseconds since the run began.

    In an open loop a request is due at its `due_s`, whatever became of the others, so lateness never adds up. Its wait
    for a slot of --max-in-flight is `held`, and counts as latency. Any wait after that is the generator's own lag.
    In a closed loop a request is due the moment a slot is freed. A task is one request here, and keeps its slot until
    it ends.
    """

    def __init__(self, window: Window) -> None:
        self._window = window
        self._queue: deque[tuple[int | None, PlannedRequest, Any]] = deque()  # the due time, request and payload
        self._slots: int | None = None
        self._freed_ns: list[int] = []  # a heap, with a time for each free slot
        self._quota: int | None = None
        self._is_only_worker = False
        self.in_flight = 0
        self.measured_started = 0
        self.measured_open = 0

    @property
    def slots_used(self) -> int:
        """The number of slots that no other worker may be given."""
        return max(self.in_flight, self._slots or 0)

    @property
    def starved(self) -> bool:
        """Whether a slot is free, and there is no request that may fill it."""
        return bool(self._freed_ns) and (not self._queue or self.measured_started == self._quota)

    def accept(self, assignment: Assignment, build_payload: Callable[[PlannedRequest], Any]) -> None:
        """Queues an assignment's requests, and adopts its limits."""
        for request in assignment.requests:
            self.add(request, build_payload(request))
        self._quota = assignment.quota
        self._is_only_worker = assignment.is_only_worker
        if assignment.window is not None:
            self._window = assignment.window
        if assignment.slots is not None:
            self.set_slots(assignment.slots)

    def add(self, request: PlannedRequest, payload: Any) -> None:
        """Queues one request. Requests are added in the order in which they are due."""
        due_ns = None if request.due_s is None else round(request.due_s * 1e9)
        self._queue.append((due_ns, request, payload))

    def clear(self) -> None:
        """Drops the requests that have not been sent."""
        self._queue.clear()

    def set_slots(self, slots: int) -> None:
        """Sets how many requests may be in flight."""
        self._slots = slots
        free = max(0, slots - self.in_flight)
        if free != len(self._freed_ns):
            candidates = self._freed_ns + [_UNUSED_SLOT] * free
            self._freed_ns = sorted(candidates[:free])

    def next_ready_ns(self) -> int | None:
        """Returns when `take` may next release a request, or None if it must wait for a request or a slot."""
        if not self._queue or (self._slots is not None and not self._freed_ns):
            return None
        return max(self._queue[0][0] or 0, self._freed_ns[0] if self._freed_ns else 0)

    def take(self, now: int) -> DueRequest | None:
        """Releases the next request, if it is due and may be sent."""
        ready_ns = self.next_ready_ns()
        if ready_ns is None or ready_ns > now:
            return None
        due_ns, request, payload = self._queue[0]
        phase = self._window.phase_at(now / 1e9 if request.due_s is None else request.due_s)
        if request.index < self._window.warmup_requests:
            phase = Phase.WARMUP
        if phase is Phase.MEASURE and self.measured_started == self._quota:
            return None
        if phase is Phase.COOLDOWN and self._is_only_worker and not self.measured_open:
            return None  # the load goes on only for the sake of measured requests

        self._queue.popleft()
        if self._freed_ns and heapq.heappop(self._freed_ns) == _UNUSED_SLOT and due_ns is None:
            ready_ns = now  # a closed loop's first requests have no deadline to miss
        self.in_flight += 1
        if phase is Phase.MEASURE:
            self.measured_started += 1
            self.measured_open += 1
        held_ns = 0 if due_ns is None else ready_ns - due_ns
        return DueRequest(request, payload, phase, ready_ns, held_ns)

    def free(self, phase: Phase, freed_ns: int) -> None:
        """Frees the slot of a request that has ended, from the time `freed_ns`."""
        self.in_flight -= 1
        if phase is Phase.MEASURE:
            self.measured_open -= 1
        if self._slots is not None and self.in_flight + len(self._freed_ns) < self._slots:
            heapq.heappush(self._freed_ns, freed_ns)

    def take_held_since(self, since_ns: int) -> list[tuple[PlannedRequest, Phase]]:
        """Removes and returns the requests that were due by `since_ns` and still have no slot."""
        held = []
        while self._slots is not None and not self._freed_ns and self._queue:
            due_ns, request, _ = self._queue[0]
            if due_ns is None or due_ns > since_ns:
                break
            self._queue.popleft()
            held.append((request, self._window.phase_at(request.due_s or 0.0)))
        return held


class MultiCallTask:
    """A conversation or an agent's task in progress: its history, and which calls come next. It has no clock or I/O.

    The history holds the model's real answers, so a prefix cache works as it would in production. A call that fails
    ends its task, once the other calls of its step have ended.
    """

    def __init__(
        self,
        request: PlannedRequest,
        phase: Phase,
        segment: str | None,
        composer: RequestComposer,
        *,
        sends_history: bool = True,
    ) -> None:
        self.request = request
        self._phase = phase
        self._segment = segment
        self._composer = composer
        self._sends_history = sends_history
        self._steps = request.steps or []
        self._calls_by_turn = Counter[int]()
        for step in self._steps:
            self._calls_by_turn[step.turn] += step.calls
        self._opening = composer.first_call(request)
        self._history: list[Fields] = []
        self._history_tokens = 0
        self._steps_begun = 0
        self._step_in_turn = 0
        self._open_calls = 0
        self._last_end_at = 0
        self._answers: dict[int, str] = {}  # of the current step, by branch
        self._failed = False

    def next_calls(self) -> list[tuple[Record, ModelRequest]]:
        """Begins the next step, and returns its calls, which are all sent at once."""
        step = self._steps[self._steps_begun]
        is_first = self._steps_begun == 0
        if is_first or self._steps[self._steps_begun - 1].turn != step.turn:
            self._step_in_turn = 0
        self._step_in_turn += 1
        self._steps_begun += 1
        self._open_calls = step.calls
        self._answers = {}

        calls = []
        for branch in range(step.calls):
            record = _create_record(self.request, self._phase, self._segment)
            record.turn = step.turn
            record.turns = self._steps[-1].turn
            record.turn_calls = self._calls_by_turn[step.turn]
            record.step = self._step_in_turn
            record.branch = branch + 1
            model_request = self._first_call(record, branch) if is_first else self._later_call(record, branch)
            calls.append((record, model_request))
        self._history = calls[0][1].messages
        self._history_tokens += step.input_tokens
        return calls

    def note_end(self, record: Record, answer: str, at: int) -> int | None:
        """Takes a call that has ended, and sets its `continues`. Returns when the next step is due, once known."""
        self._open_calls -= 1
        self._last_end_at = max(self._last_end_at, at)
        if record.error is not None:
            self._failed = True
        self._answers[record.branch or 0] = answer
        self._history_tokens += max(0, (record.output_tokens or 0) - (record.reasoning_tokens or 0))
        has_more_steps = not self._failed and self._steps_begun < len(self._steps)
        record.continues = self._open_calls > 0 or has_more_steps
        if self._open_calls or not has_more_steps:
            return None

        answers = "\n\n".join(self._answers[branch] for branch in sorted(self._answers))
        if not answers.strip():
            answers = "..."  # APIs refuse a blank message
        self._history = [*self._history, chat_message("assistant", answers)]
        return self._last_end_at + round(self._steps[self._steps_begun].wait_s * 1e9)

    def _first_call(self, record: Record, branch: int) -> ModelRequest:
        if branch == 0:
            return self._opening
        if self.request.prompts and not self.request.salted:  # each branch sends the same prompt
            record.shared_tokens = self._steps[0].input_tokens
        return self._composer.first_call(self.request, branch)

    def _later_call(self, record: Record, branch: int) -> ModelRequest:
        step = self._steps[self._steps_begun - 1]
        record.asked_input_tokens = step.input_tokens
        if self._sends_history:
            record.asked_input_tokens += self._history_tokens
        record.asked_output_tokens = step.output_tokens
        record.shared_tokens = self._history_tokens
        call_name = f"{self.request.index}.{self._steps_begun}.{branch}"
        text = step.text or self._composer.follow_up(call_name, step.input_tokens)
        messages = [*self._history, chat_message("user", text)]
        opening = self._opening
        return ModelRequest(messages, step.output_tokens, opening.fields, None, opening.shared_characters, opening.name)


def _create_record(request: PlannedRequest, phase: Phase, segment: str | None) -> Record:
    return Record(
        index=request.index,
        phase=phase,
        start_s=0.0,
        e2e_ms=0.0,
        asked_input_tokens=request.input_tokens,
        asked_output_tokens=request.output_tokens or None,
        segment=segment,
        batch_size=request.batch_size,
        shared_tokens=request.shared_tokens or None,
        repeated=request.repeated,
    )


def record_reply(record: Record, reply: Reply, started_at: int, asked_model: str | None = None) -> None:
    """Puts a reply's times and token counts in its record, whose `error` must be set already."""
    # Rounding the times and not the gaps keeps each event's time exact to a microsecond.
    times_us = [(at - started_at) // 1000 for at in reply.output_times]
    if times_us:
        record.ttft_ms = times_us[0] / 1000
        record.gaps_us = list(map(operator.sub, times_us[1:], times_us))
    if reply.first_answer_at is not None:
        record.first_answer_ms = ns_to_ms(reply.first_answer_at - started_at)
    if record.error is Failure.MALFORMED and not reply.characters:
        return  # no model answered, so there is nothing to charge

    usage = reply.usage.billed()
    record.input_tokens = usage.input or record.asked_input_tokens
    record.output_tokens = reply.estimated_output_tokens() if usage.output is None else usage.output
    record.cached_tokens = usage.cached
    record.cache_write_tokens = usage.cache_write
    record.cache_write_1h_tokens = usage.cache_write_1h
    record.reasoning_tokens = usage.reasoning
    record.hidden_tokens = reply.hidden_tokens()
    record.billing = reply.service_details.billing(asked_model)
    was_cut_short = record.error is not None and not reply.finish_reason
    record.tokens_estimated = usage.input is None or usage.output is None or was_cut_short

    timing = reply.timing
    record.server_queue_ms = timing.queue
    record.server_load_ms = timing.load
    record.server_prefill_ms = timing.prefill
    record.server_decode_ms = timing.decode
    record.server_total_ms = timing.total


def ns_to_ms(nanoseconds: int) -> float:
    """Returns a duration in milliseconds, rounded down to a microsecond and never negative."""
    return max(0, nanoseconds) // 1000 / 1000
