"""A worker: one thread that makes the calls it is dealt and reports what happened.

It imports nothing heavy and touches no file, so that nothing but the load can delay a read.
"""

import heapq
import itertools
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns as now
from typing import Any

import msgspec

from trilemma.load.call import Call, Flight, as_ms, new_record
from trilemma.load.channel import Channel
from trilemma.load.messages import Answer, Deal, Keys, Order, Report, Setup, Start, Stop
from trilemma.load.pacer import Departure, Pacer
from trilemma.load.task import Task
from trilemma.net.poller import MS, Poller
from trilemma.protocols.request import ModelRequest
from trilemma.records.record import Failure, Phase, Record
from trilemma.workload.requests import WORDS, PlannedRequest, RequestComposer, SyntheticText

HEARTBEAT_NS = 50 * MS
MANY_STREAMS = 64
_CHECK_NS = 25 * MS
_READS_A_SEND = 16  # a send, with the parsing of the reply that frees its connection, takes about as long
_REPORT_BYTES = 2**17
_RECONNECT_PAUSE_NS = 50 * MS  # keeps a closed loop from spinning on a server that is down
_LENGTH_LIMITS = ("length", "max_tokens", "max_output_tokens", "incomplete")
_encode_into = msgspec.json.Encoder().encode_into


class Worker(ABC):
    longest_wait_ns = MS

    def __init__(self, sock: socket.socket, *, portable: bool) -> None:
        self._poller = Poller(portable=portable)
        self._channel = Channel(sock, self._poller, Order, self._obey)
        self._open: dict[Flight, tuple[Task, PlannedRequest] | None] = {}
        self._asked: dict[
            Flight, tuple[PlannedRequest, ModelRequest | None]
        ] = {}  # of those whose answers are sent back
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._records = bytearray()
        self._report = Report()
        self._report_at = self._check_at = 0
        self._sending_ended_at = now()
        self._last_round_ns = 0
        self._stop_at: int | None = None
        self.origin = 0

    @abstractmethod
    def _payload(self, request: PlannedRequest, ask: ModelRequest) -> Any:
        """All of a call that can be made ready before it is due."""

    @abstractmethod
    def _flight(self, call: Call) -> Flight: ...

    def _nap(self, wait_ns: int) -> int:
        """May sleep for some of the wait, and gives what is left of it."""
        return wait_ns

    def _prepare_to_send(self) -> None:  # noqa: B027
        """A request is due, and may leave next."""

    def _take_keys(self, keys: Keys) -> None:  # noqa: B027
        """Only a worker that signs has a use for them."""

    def run(self) -> None:
        poller, channel = self._poller, self._channel
        while not (self.origin or self._stop_at or channel.closed):
            poller.turn(HEARTBEAT_NS)
        while not channel.closed and (self._stop_at is None or (self._open and poller.now < self._stop_at)):
            poller.turn(self._nap(self._send_due()))
            if poller.now >= self._check_at:
                self._check_deadlines()
            if poller.now >= self._report_at:
                self._send_report()
        for flight in list(self._open):
            flight.cancel(now())
        self._report.last = True
        self._send_report()
        while not channel.flushed:
            poller.turn(HEARTBEAT_NS)

    def call_at(self, at: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (at, next(self._serials), action))

    def finished(self, flight: Flight, at: int) -> None:
        record, pacer = flight.record, self._pacer
        if (owner := self._open.pop(flight)) and (due := owner[0].note_end(record, flight.answer, at)):
            self.call_at(due, partial(self._take_step, *owner, due - self.origin))
        if not record.continues:
            quick_failure = record.error and record.status is None and record.e2e_ms * MS < _RECONNECT_PAUSE_NS
            pacer.free(record.phase, at + _RECONNECT_PAUSE_NS * bool(quick_failure) - self.origin)
        self._keep(record)
        if self._asked and (asked := self._asked.pop(flight, None)):
            self._keep_answer(record, flight.answer, *asked)
        if pacer.starved or len(self._records) > _REPORT_BYTES:
            self._report_at = 0

    def _keep(self, record: Record) -> None:
        record.worker = self._setup.worker
        if self._setup.cold:
            record.phase = Phase.COLD
        _encode_into(record, self._records, -1)
        self._records += b"\n"

    def _keep_answer(self, record: Record, text: str, request: PlannedRequest, ask: ModelRequest | None) -> None:
        scored = record.phase is Phase.MEASURE and record.error is not Failure.CANCELLED
        cut = (record.finish_reason or "").lower() in _LENGTH_LIMITS
        answer = Answer(record.index, record.segment, request.case if scored else None, text, bool(record.error), cut)
        if self._setup.keeps_text:
            ask = ask or self._composer.opening(request)
            answer.prompt = ask.batch or ask.messages or ask.fields
            answer.place = {"turn": record.turn, "step": record.step, "branch": record.branch} if record.turn else {}
        self._report.answers.append(answer)

    def _send_due(self) -> int:
        """Gives how long to wait. Sending yields to reading once it has had its share of time and of requests."""
        pacer, origin, timers = self._pacer, self.origin, self._timers
        began, wait = now(), self.longest_wait_ns
        while timers and timers[0][0] <= began:
            heapq.heappop(timers)[2]()
        moment = now()
        share = self._poller.ready_count // _READS_A_SEND
        yield_at = began + self._sending_time_ns(began)
        while (next_at := pacer.next_at()) is not None:
            if next_at + origin > moment:
                wait = min(wait, next_at + origin - moment)
                break
            if share <= 0 and moment > yield_at:
                wait = 0
                break
            self._prepare_to_send()
            if (departure := pacer.take(moment - origin)) is None:
                break
            self._depart(departure)
            share -= 1
            moment = now()
        self._sending_ended_at = moment
        return max(0, min(wait, timers[0][0] - moment)) if timers else wait

    def _sending_time_ns(self, began: int) -> int:
        """As long as a round of reads takes, or sends would fall ever further behind. One long round is a pause."""
        round_ns = began - self._sending_ended_at
        usual_ns = min(round_ns, self._last_round_ns)
        self._last_round_ns = round_ns
        return max(MS, usual_ns)

    def _depart(self, departure: Departure) -> None:
        request, payload, phase, ready_at, held_ns = departure
        segment = self._setup.segments[request.segment]
        if request.steps:
            self._take_step(self._task(request, phase), request, ready_at, held_ns)
        else:
            kept = self._setup.keeps_text or request.case is not None
            call = Call(new_record(request, phase, segment), payload, ready_at, held_ns, kept)
            self._launch(call, None, (request, None) if kept else None)

    def _task(self, request: PlannedRequest, phase: Phase) -> Task:
        segment = self._setup.segments[request.segment]
        return Task(request, phase, segment, self._composer, sends_history=self._setup.sends_history)

    def _take_step(self, task: Task, request: PlannedRequest, ready_at: int, held_ns: int = 0) -> None:
        if self._stop_at is None:
            for record, ask in task.next_calls():
                call = Call(record, self._payload(request, ask), ready_at, held_ns, True)
                self._launch(call, (task, request), (request, ask) if self._setup.keeps_text else None)

    def _launch(
        self,
        call: Call,
        owner: tuple[Task, PlannedRequest] | None,
        asked: tuple[PlannedRequest, ModelRequest | None] | None,
    ) -> None:
        call.record.held_ms = as_ms(call.held_ns)
        self._open[flight := self._flight(call)] = owner
        if asked:
            self._asked[flight] = asked
        flight.attempt()

    def _check_deadlines(self) -> None:
        """Late reads are done by now, so a reply that came in time is not called a timeout."""
        moment, timeout_s = self._poller.now, self._setup.timeout_s
        self._check_at = moment + (_CHECK_NS if len(self._open) < MANY_STREAMS else 10 * _CHECK_NS)
        for flight in list(self._open):
            flight.check_deadlines(moment)
        for request, phase in self._pacer.take_held_since(moment - self.origin - int(timeout_s * 1e9)):
            segment = self._setup.segments[request.segment]
            record = new_record(request, phase, segment)
            if request.steps:
                record = self._task(request, phase).next_calls()[0][0]
            record.start_s, record.error = request.due_s or 0.0, Failure.TIMEOUT
            record.held_ms = record.e2e_ms = timeout_s * 1000
            record.error_message = f"held back by --max-in-flight for all of {timeout_s:g} s (--timeout)"
            self._keep(record)
            if request.case is not None:
                self._keep_answer(record, "", request, None)

    def _send_report(self) -> None:
        report, pacer, oldest = self._report, self._pacer, next(iter(self._open), None)
        report.now_s, report.cpu_s = (now() - self.origin) / 1e9 if self.origin else 0.0, time.thread_time()
        report.records = bytes(self._records)
        report.in_flight, report.slots_used = pacer.in_flight, pacer.slots_used
        report.measured_started, report.measured_open = pacer.measured_started, pacer.measured_open
        report.oldest_start_s = (oldest.started_at - self.origin) / 1e9 if oldest else None
        report.clock_steps = self._poller.wall.steps
        self._records.clear()
        self._channel.send(report)
        report.answers = []
        self._report_at = self._poller.now + HEARTBEAT_NS * (1 if len(self._open) < MANY_STREAMS else 3)

    def _obey(self, order: Order) -> None:
        match order:
            case Setup():
                self._set_up(order)
            case Deal():
                self._pacer.take_deal(order, self._ready)
                self._report.deals += 1
            case Keys():
                self._take_keys(order)
            case Start():
                self.origin = order.origin_ns
            case Stop():
                self._pacer.clear()
                self._stop_at = now() + int(order.grace_s * 1e9)
        if not self.origin:
            self._send_report()

    def _set_up(self, setup: Setup) -> None:
        self._setup, self._pacer = setup, Pacer(setup.window)
        self._composer = RequestComposer(SyntheticText(setup.prompt_seed, setup.salt, setup.words or WORDS), setup.salt)

    def _ready(self, request: PlannedRequest) -> Any:
        return None if request.steps else self._payload(request, self._composer.opening(request))
