"""The engine model in real time: it takes calls, runs steps on absolute deadlines, and logs what it really sent."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from trilemma.net.server import HttpRequest
from trilemma.protocols.failures import SIMULATED_HEADER
from trilemma.sim import dialect
from trilemma.sim.dialect import Ask
from trilemma.sim.faults import Faults, Outcome
from trilemma.twin.delays import jitters, own_delays_ms
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.model import Twin
from trilemma.twin.stored import Server

JSON = {"content-type": "application/json", SIMULATED_HEADER: "1"}
_LIMITS = {"retry-after": "1", "x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1s"}
ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}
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
    call: HttpRequest
    ask: Ask
    fate: Outcome
    sequence: Sequence
    token_ms: list[float] = field(default_factory=list)


class Service:
    def __init__(self, twin: Twin, server: Server, faults: Faults, log: Callable[[Served], None]) -> None:
        self._engine, self._server, self._faults, self._log = Engine(twin), server, faults, log
        self._draws = np.random.default_rng(faults.seed)
        self._origin = time.monotonic()  # when the engine's clock read 0; it moves on whenever the engine is late
        self._jobs: dict[Sequence, _Job] = {}
        self._numbers = itertools.count()
        self._first_arrival: float | None = None
        self._stepping = False
        self._alarm: asyncio.TimerHandle | None = None
        self._latest_ms = 0.0

    def handle(self, call: HttpRequest) -> None:
        if call.method == "GET" and call.path in ("/v1/models", "/health"):
            call.respond(200, JSON, dialect.model_list() if call.path == "/v1/models" else b"{}")
        elif call.method == "POST" and call.path in ROUTES:
            self._accept(call, next(self._numbers))
        else:
            call.respond(404, JSON, dialect.error(f"use POST {' or '.join(ROUTES)}", "invalid_request_error"))

    def _accept(self, call: HttpRequest, number: int) -> None:
        self._first_arrival = self._first_arrival or call.received_s
        try:
            ask = Ask(call.body, number, self._server, chat=ROUTES[call.path])
            if not self._engine.twin.holds(ask.input_tokens + ask.output_tokens):
                raise ValueError(f"input and output may hold {self._engine.twin.longest_request:,} tokens together")
        except ValueError as error:
            call.respond(400, JSON, dialect.error(str(error), "invalid_request_error"))
            self._log(_served(number, call, Outcome.REJECTED))
            return
        fate = self._faults.fate(number)
        if fate is Outcome.ERROR:
            call.respond(500, JSON, dialect.error("injected error", "server_error"))
        elif fate is Outcome.THROTTLED:
            call.respond(429, JSON | _LIMITS, dialect.error("injected rate limit", "rate_limit_error"))
        else:
            self._start(_Job(number, call, ask, fate, self._sequence_for(ask, call)))
            return
        self._log(_served(number, call, fate))

    def _sequence_for(self, ask: Ask, call: HttpRequest) -> Sequence:
        twin = self._engine.twin
        self._latest_ms = max(self._latest_ms, (call.received_s - self._origin) * 1000 + twin.ttft_offset_ms)
        delay_ms = own_delays_ms(twin, float(ask.input_tokens), float(jitters(self._draws, 1)[0]))
        chain = ask.chain(self._server.token_ratio) if twin.prefix_cache else None
        return Sequence(self._latest_ms, ask.input_tokens, ask.output_tokens, delay_ms, chain=chain)

    def _start(self, job: _Job) -> None:
        self._jobs[job.sequence] = job
        job.call.on_disconnect = lambda: self._end(job, Outcome.CLIENT_LEFT)
        if job.ask.stream:
            job.call.start_stream({SIMULATED_HEADER: "1"}, job.ask.opening())
        self._engine.waiting.append(job.sequence)
        if not self._stepping:
            self._plan_step()

    def _plan_step(self) -> None:
        """The engine runs one step at a time here, each once it is due, so that it knows all that has arrived."""
        engine, loop = self._engine, asyncio.get_running_loop()
        if self._alarm:
            self._alarm.cancel()
        due_ms = engine.advance(-math.inf)
        due_ms = engine.clock_ms if engine.decoding else due_ms
        now, start = time.monotonic(), self._origin + due_ms / 1000
        if start > now:
            self._alarm = loop.call_later(start - now, self._plan_step) if start < math.inf else None
            return
        engine.advance(due_ms)
        zero, planned = self._first_arrival or 0.0, self._origin + engine.clock_ms / 1000
        end = zero + self._faults.after_stall(planned + max(0.0, now - _CATCH_UP_S - start) - zero)
        self._origin += end - planned
        self._stepping = True
        loop.call_later(end - now, self._end_step, [*engine.decoding.values(), *engine.finished])
        engine.finished.clear()
        engine.runs.clear()

    def _end_step(self, advanced: list[Sequence]) -> None:
        for job in filter(None, map(self._jobs.get, advanced)):
            if job.sequence.delay_ms:
                asyncio.get_running_loop().call_later(job.sequence.delay_ms / 1000, self._deliver, job)
            else:
                self._deliver(job)
        self._stepping = False
        self._plan_step()

    def _deliver(self, job: _Job) -> None:
        call, ask, position = job.call, job.ask, len(job.token_ms)
        if job.sequence not in self._jobs:
            return
        job.token_ms.append(_ms_since(call))
        ask.cached_tokens = job.sequence.cached if self._engine.twin.prefix_cache else None
        if job.fate is not Outcome.OK and 2 * (position + 1) >= ask.output_tokens:
            self._break_off(job, ask.token(position))
        elif position + 1 < ask.output_tokens:
            if ask.stream:
                call.write(ask.token(position))
            return
        elif ask.stream:
            call.end_stream(ask.token(position) + ask.closing())
        else:
            call.respond(200, JSON, ask.whole())
        self._end(job, job.fate)

    def _break_off(self, job: _Job, token: bytes) -> None:
        error = dialect.error("injected error in the stream", "server_error")
        if job.fate is Outcome.CUT:
            if job.ask.stream:
                job.call.write(token)
            job.call.close_connection()
        elif job.ask.stream:
            job.call.end_stream(token + dialect.event(error) + dialect.DONE)
        else:
            job.call.respond(500, JSON, error)

    def _end(self, job: _Job, outcome: Outcome) -> None:
        if self._jobs.pop(job.sequence, None) is None:
            return
        if job.sequence.end_ms == math.inf:
            self._engine.cancel(job.sequence)
        line = _served(job.number, job.call, outcome)
        line.input_tokens, line.output_tokens = job.ask.input_tokens, len(job.token_ms)
        line.preemptions, line.token_ms = (len(job.sequence.pauses or ()) + 1) // 2, job.token_ms
        if job.token_ms:
            line.ttft_ms = job.token_ms[0]
            line.e2e_ms = line.e2e_ms if outcome is Outcome.CLIENT_LEFT else job.token_ms[-1]
        self._log(line)


def _ms_since(call: HttpRequest) -> float:
    return round((time.monotonic() - call.received_s) * 1000, 3)


def _served(number: int, call: HttpRequest, outcome: Outcome) -> Served:
    e2e_ms = _ms_since(call)
    return Served(number=number, arrived_unix=round(time.time() - e2e_ms / 1000, 6), outcome=outcome, e2e_ms=e2e_ms)
