"""The gateway's real dispatcher in front of simulated backends, on a virtual clock."""

import heapq
import itertools
import math
import random
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.messages import (
    AdmissionDenied,
    AdmissionRequest,
    OutputStarted,
    PaceMeasured,
    RequestFinished,
    SlotGrant,
)
from trilemma.gateway.startup import load_gateway
from trilemma.policy.adaptive import BackendLoad
from trilemma.policy.admission import PACE_REPORT_S, TICK_S
from trilemma.records.record import Failure, Record
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.settings import Twin

POOL = '[pools.p]\nurl = "http://127.0.0.1:1"\n'  # never contacted
_SCRAPE_S = 0.5


@dataclass(eq=False)
class Request:
    """One request, and what became of it. A `SlotServer` goes by its times, and an `EngineServer` by its tokens."""

    silent_s: float = 0.05
    writing_s: float = 1.0
    input_tokens: int = 100
    output_tokens: int = 100
    streams: bool = True
    tenant: str = ""
    model: str = "m"
    api: str = "chat"
    name: str = ""  # empty if it does not pass the gateway
    arrived_s: float = 0.0
    sent_s: float = math.inf
    first_s: float = math.inf
    ended_s: float = math.inf
    is_shed: bool = False

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.arrived_s

    @property
    def e2e_s(self) -> float:
        return self.ended_s - self.arrived_s

    @property
    def tpot_s(self) -> float:
        return (self.ended_s - self.first_s) / max(1, self.output_tokens - 1)


class Rig:
    """Plays the worker and the clients. Give it a `server` before it runs."""

    def __init__(self, settings: str, *, seed: int = 0, has_metrics: bool = False) -> None:
        self.now_s = 0.0
        self.random = random.Random(seed)
        self.requests: list[Request] = []
        self._events: list[tuple] = []
        self._order = itertools.count()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "gateway.toml")
            file.write_text(settings)
            setup = load_gateway(file).setup
        self.dispatcher = Dispatcher(setup, Ledger(lambda: self.now_s), self, lambda _: None, lambda: self.now_s)
        self.backend = self.dispatcher.pools["p"].backends[0]
        self.server = None
        self.at(TICK_S, self._tick)
        if has_metrics:
            self.at(_SCRAPE_S, self._scrape)

    def at(self, time_s: float, action: Callable, *arguments: object) -> None:
        """Schedules a call."""
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def run(self, until_s: float) -> None:
        """Makes every call that is due by then, in order."""
        while self._events[0][0] <= until_s:
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now_s = until_s

    def drain(self) -> None:
        """Runs until every request has ended."""
        while self.dispatcher.tickets:
            self.run(self.now_s + 1)

    def load(self, rate: float, start_s: float, end_s: float, make_request: Callable, *, direct: bool = False) -> None:
        """Adds Poisson arrivals of `make_request(random)`. Another client's go `direct` to the server."""
        send = self.server.submit if direct else self.send
        arrival_s = start_s + self.random.expovariate(rate)
        while arrival_s < end_s:
            self.at(arrival_s, send, make_request(self.random))
            arrival_s += self.random.expovariate(rate)

    def send(self, request: Request) -> None:
        """Sends a request to the dispatcher."""
        request.name = str(len(self.requests))
        request.arrived_s = self.now_s
        self.requests.append(request)
        message = AdmissionRequest(
            request.name, request.tenant, request.api, request.model, self.now_s, request.input_tokens, None
        )
        message.streams = request.streams
        self.dispatcher.receive(self, message)

    def tell(self, order: SlotGrant | AdmissionDenied) -> None:
        """Receives the dispatcher's answer to a request, as a worker would."""
        self.at(self.now_s, self._handle_order, order)

    def on_finished(self, report: RequestFinished, ticket: object) -> None:
        """Ignores a finished request, which the real gateway would record."""

    def begin(self, request: Request) -> None:
        """Reports a request's first output, as a worker would."""
        request.first_s = self.now_s
        if request.name and request.streams and self.backend.adaptive:
            self.dispatcher.receive(self, OutputStarted(request.name))
            if self.dispatcher.tickets[request.name].limits.has_pace:
                self.at(self.now_s + PACE_REPORT_S, self._report_pace, request)

    def end(self, request: Request) -> None:
        """Reports a request's end, as a worker would."""
        request.ended_s = self.now_s
        if not request.name:
            return
        record = Record(index=0, start_s=0.0, e2e_ms=request.e2e_s * 1000)
        record.input_tokens = request.input_tokens
        record.output_tokens = request.output_tokens
        record.held_ms = (request.sent_s - request.arrived_s) * 1000
        if request.streams:
            record.ttft_ms = request.ttft_s * 1000
            record.gaps_us = [round(request.tpot_s * 1e6)] * (request.output_tokens - 1)
        self.dispatcher.receive(self, RequestFinished(request.name, record, request.arrived_s))

    def _report_pace(self, request: Request) -> None:
        if request.ended_s == math.inf:
            self.dispatcher.receive(self, PaceMeasured(request.name, self.server.token_s(request)))

    def _handle_order(self, order: SlotGrant | AdmissionDenied) -> None:
        request = self.requests[int(order.ticket)]
        if isinstance(order, SlotGrant):
            request.sent_s = self.now_s
            self.server.submit(request)
            return
        request.is_shed = True
        record = Record(index=0, start_s=0.0, e2e_ms=0.0, error=Failure.SHED)
        self.dispatcher.receive(self, RequestFinished(request.name, record, request.arrived_s))

    def _tick(self) -> None:
        self.dispatcher.tick()
        self.at(self.now_s + TICK_S, self._tick)

    def _scrape(self) -> None:
        if self.backend.adaptive and self.backend.tickets:
            self.backend.adaptive.note_metrics(self.server.read_metrics(), self.now_s)
        self.at(self.now_s + _SCRAPE_S, self._scrape)


class SlotServer:
    """Runs `slots` requests at a fixed speed, and queues the rest."""

    def __init__(self, rig: Rig, slots: int) -> None:
        self.slots = slots
        self._rig = rig
        self._running = 0
        self._waiting = deque[Request]()

    def submit(self, request: Request) -> None:
        self._waiting.append(request)
        self._start()

    def resize(self, slots: int) -> None:
        self.slots = slots
        self._start()

    def read_metrics(self) -> BackendLoad:
        return BackendLoad(self._running, len(self._waiting))

    def token_s(self, request: Request) -> float:
        return request.writing_s / request.output_tokens

    def _start(self) -> None:
        rig = self._rig
        while self._waiting and self._running < self.slots:
            request = self._waiting.popleft()
            self._running += 1
            rig.at(rig.now_s + request.silent_s, rig.begin, request)
            rig.at(rig.now_s + request.silent_s + request.writing_s, self._end, request)

    def _end(self, request: Request) -> None:
        self._running -= 1
        self._start()
        self._rig.end(request)


class RoundRobin:
    """Several servers behind one address, whose metrics are those of any one of them."""

    def __init__(self, rig: Rig, servers: list[SlotServer]) -> None:
        self._rig = rig
        self._servers = servers
        self._turns = itertools.cycle(servers)

    def submit(self, request: Request) -> None:
        next(self._turns).submit(request)

    def read_metrics(self) -> BackendLoad:
        return self._rig.random.choice(self._servers).read_metrics()


class EngineServer:
    """The twin's engine, which slows with its batch and preempts when its KV memory is full."""

    _EVERY_S = 0.02

    def __init__(self, rig: Rig, twin: Twin) -> None:
        self._rig = rig
        self._engine = Engine(twin)
        self._requests: dict[Sequence, Request] = {}
        self._silent: list[Sequence] = []
        self._steps = deque[tuple[float, float]](maxlen=round(PACE_REPORT_S / self._EVERY_S))  # times and counts
        rig.at(0.0, self._advance)

    def submit(self, request: Request) -> None:
        sequence = Sequence(self._rig.now_s * 1000, request.input_tokens, request.output_tokens)
        self._requests[sequence] = request
        self._silent.append(sequence)
        self._engine.waiting.append(sequence)

    def read_metrics(self) -> BackendLoad:
        engine = self._engine
        kv_use = engine.kv_tokens / (engine.twin.max_kv_tokens or math.inf)
        return BackendLoad(len(self._requests) - len(engine.waiting), len(engine.waiting), kv_use)

    def token_s(self, request: Request) -> float:
        earlier_s, earlier_steps = self._steps[0]
        later_s, later_steps = self._steps[-1]
        return (later_s - earlier_s) / max(1, later_steps - earlier_steps)

    def _advance(self) -> None:
        rig = self._rig
        engine = self._engine
        engine.advance(rig.now_s * 1000)
        steps = self._steps[-1][1] if self._steps else 0
        self._steps.append((rig.now_s, steps + sum(engine.step_runs[::3])))
        engine.step_runs.clear()
        for sequence in self._silent:
            if sequence.first_ms < math.inf:
                rig.at(max(rig.now_s, sequence.first_ms / 1000), rig.begin, self._requests[sequence])
        self._silent = [sequence for sequence in self._silent if sequence.first_ms == math.inf]
        for sequence in engine.finished:
            rig.at(max(rig.now_s, sequence.end_ms / 1000), rig.end, self._requests.pop(sequence))
        engine.finished.clear()
        rig.at(rig.now_s + self._EVERY_S, self._advance)
