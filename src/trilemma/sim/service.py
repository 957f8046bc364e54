"""The engine model in real time: it takes calls, runs steps on absolute deadlines, and logs what it really sent."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from trilemma.net.server import Call
from trilemma.sim import dialect
from trilemma.sim.dialect import Ask
from trilemma.sim.faults import Faults, Outcome
from trilemma.twin.engine import Engine, Sequence, Step, Twin
from trilemma.wire.refusals import SIMULATED_HEADER

_JSON = {"content-type": "application/json", SIMULATED_HEADER: "1"}
_EVENTS = _JSON | {"content-type": "text/event-stream", "cache-control": "no-cache"}
_LIMITS = {"retry-after": "1", "x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1s"}
_ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}
_CATCH_UP_S = 0.005  # a later step is not made up for, or tokens would come in a burst that no engine makes


class Served(msgspec.Struct, kw_only=True):
    """A line of the log. Times in milliseconds count from the request's arrival to the writing of the bytes."""

    number: int
    arrived_unix: float
    outcome: Outcome
    input_tokens: int | None = None
    output_tokens: int = 0
    ttft_ms: float | None = None
    e2e_ms: float
    preemptions: int = 0
    token_ms: list[float] = []


@dataclass(eq=False)
class _Job:
    number: int
    call: Call
    ask: Ask
    fate: Outcome
    token_ms: list[float] = field(default_factory=list)


class Service:
    def __init__(self, twin: Twin, faults: Faults, log: Callable[[Served], None]) -> None:
        self._engine, self._faults, self._log = Engine(twin), faults, log
        self._jobs: dict[Sequence, _Job] = {}
        self._numbers = itertools.count()
        self._first_arrival: float | None = None
        self._stepping = False

    def handle(self, call: Call) -> None:
        if call.method == "GET" and call.path in ("/v1/models", "/health"):
            call.answer(200, _JSON, dialect.model_list() if call.path == "/v1/models" else b"{}")
        elif call.method == "POST" and call.path in _ROUTES:
            self._accept(call, next(self._numbers))
        else:
            call.answer(404, _JSON, dialect.error(f"use POST {' or '.join(_ROUTES)}", "invalid_request_error"))

    def _accept(self, call: Call, number: int) -> None:
        self._first_arrival = self._first_arrival or call.arrived
        try:
            ask = Ask(call.body, number, chat=_ROUTES[call.path])
            sequence = Sequence(ask.input_tokens, ask.output_tokens)
            if not self._engine.fits(sequence):
                raise ValueError(f"input and output may hold {self._engine.twin.max_kv_tokens:,} tokens together")
        except ValueError as error:
            call.answer(400, _JSON, dialect.error(str(error), "invalid_request_error"))
            self._log(_served(number, call, Outcome.REJECTED))
            return
        fate = self._faults.fate(number)
        if fate is Outcome.ERROR:
            call.answer(500, _JSON, dialect.error("injected error", "server_error"))
        elif fate is Outcome.THROTTLED:
            call.answer(429, _JSON | _LIMITS, dialect.error("injected rate limit", "rate_limit_error"))
        else:
            self._start(sequence, _Job(number, call, ask, fate))
            return
        self._log(_served(number, call, fate))

    def _start(self, sequence: Sequence, job: _Job) -> None:
        self._jobs[sequence] = job
        job.call.on_left = lambda: self._end(sequence, Outcome.CLIENT_LEFT)
        if job.ask.stream:
            job.call.begin(_EVENTS)
            if opening := job.ask.opening():
                job.call.write(opening)
        due = job.call.arrived + self._engine.twin.ttft_offset_ms / 1000
        asyncio.get_running_loop().call_later(due - time.monotonic(), self._enqueue, sequence, due)

    def _enqueue(self, sequence: Sequence, due: float) -> None:
        if sequence in self._jobs:
            self._engine.add(sequence)
            if not self._stepping:
                self._begin_step(due)

    def _begin_step(self, start: float) -> None:
        step = self._engine.schedule()
        self._stepping = step is not None
        if step is not None:
            now, zero = time.monotonic(), self._first_arrival or 0.0
            end = zero + self._faults.after_stall(max(start, now - _CATCH_UP_S) + step.duration_ms / 1000 - zero)
            asyncio.get_running_loop().call_later(end - now, self._end_step, step, end)

    def _end_step(self, step: Step, end: float) -> None:
        for sequence in self._engine.finish(step):
            self._deliver(sequence, self._jobs[sequence])
        self._begin_step(end)

    def _deliver(self, sequence: Sequence, job: _Job) -> None:
        call, ask = job.call, job.ask
        job.token_ms.append(_ms_since(call))
        if job.fate is not Outcome.OK and 2 * sequence.generated >= ask.output_tokens:
            self._break_off(job, ask.token(sequence.generated - 1))
        elif sequence.generated < ask.output_tokens:
            if ask.stream:
                call.write(ask.token(sequence.generated - 1))
            return
        elif ask.stream:
            call.write(ask.token(sequence.generated - 1) + ask.closing(), last=True)
        else:
            call.answer(200, _JSON, ask.whole())
        self._end(sequence, job.fate)

    def _break_off(self, job: _Job, token: bytes) -> None:
        error = dialect.error("injected error in the stream", "server_error")
        if job.fate is Outcome.CUT:
            if job.ask.stream:
                job.call.write(token)
            job.call.hang_up()
        elif job.ask.stream:
            job.call.write(token + dialect.event(error) + dialect.DONE, last=True)
        else:
            job.call.answer(500, _JSON, error)

    def _end(self, sequence: Sequence, outcome: Outcome) -> None:
        if (job := self._jobs.pop(sequence, None)) is None:
            return
        self._engine.remove(sequence)
        line = _served(job.number, job.call, outcome)
        line.input_tokens, line.output_tokens = sequence.input_tokens, sequence.generated
        line.preemptions, line.token_ms = sequence.preemptions, job.token_ms
        if job.token_ms:
            line.ttft_ms = job.token_ms[0]
            line.e2e_ms = line.e2e_ms if outcome is Outcome.CLIENT_LEFT else job.token_ms[-1]
        self._log(line)


def _ms_since(call: Call) -> float:
    return round((time.monotonic() - call.arrived) * 1000, 3)


def _served(number: int, call: Call, outcome: Outcome) -> Served:
    e2e_ms = _ms_since(call)
    return Served(number=number, arrived_unix=round(time.time() - e2e_ms / 1000, 6), outcome=outcome, e2e_ms=e2e_ms)
