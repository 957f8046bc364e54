"""Serves a twin over HTTP, as a model behind OpenAI's chat and completions APIs. A token is a word.

The engine runs in real time here, one step at a time. Each step has an absolute deadline, so small delays do not add
up. The log has the times at which the tokens were really written, so it can serve as a load generator's ground truth.
"""

import asyncio
import contextlib
import itertools
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.net.server import HttpRequest, serve_in_thread
from trilemma.net.sockets import listen
from trilemma.policy.admission import (
    TICK_S,
    AdmissionController,
    AdmissionTicket,
    LatencyLimits,
    QueueLimits,
    RejectionCause,
)
from trilemma.policy.autoscaling import Autoscaler, AutoscalerConfig, LagMeter, ReplicaStart
from trilemma.policy.backends import BackendState, Balancer, FallbackChain, LoadBalancer, PoolState, RouteTarget
from trilemma.policy.overload import TenantShare
from trilemma.protocols.failures import SIMULATED_HEADER
from trilemma.twin.demand import draw_jitters
from trilemma.twin.engine import Chain, Engine, Sequence
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import FaultSettings, ServerProfile, Twin
from trilemma.workload.requests import WORDS

SIMULATED_MODEL = "trilemma-sim"
JSON_HEADERS = {"content-type": "application/json", SIMULATED_HEADER: "1"}
_CHAT_ROUTE = "/v1/chat/completions"
ROUTES = (_CHAT_ROUTE, "/v1/completions")

_RATE_LIMIT_HEADERS = {"retry-after": "1", "x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1s"}
_DONE_EVENT = b"data: [DONE]\n\n"
_DEFAULT_OUTPUT_TOKENS = 100
_BLOCK_WORDS = 16
_MAX_CACHED_REPLY_WORDS = 100_000
_MAX_CATCH_UP_S = 0.005  # a later step is not made up for, or tokens would come in a burst that no engine makes


class ServedOutcome(StrEnum):
    """How a request to the simulated server ended."""

    OK = "ok"
    ERROR = "error"
    THROTTLED = "throttled"
    STREAM_ERROR = "stream_error"
    CUT = "cut"
    REJECTED = "rejected"
    CLIENT_LEFT = "client_left"


class ServedRequest(msgspec.Struct, kw_only=True):
    """A line of the log. Times in milliseconds count from the request's arrival to the writing of the bytes."""

    number: int
    arrived_unix: float
    outcome: ServedOutcome
    input_tokens: int | None = None
    output_tokens: int = 0
    ttft_ms: float | None = None
    e2e_ms: float
    preemptions: int = 0
    token_ms: list[float] = []


@contextlib.contextmanager
def serve_simulated(
    twin: Twin,
    faults: FaultSettings | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    log: Path | None = None,
    profile: ServerProfile | None = None,
) -> Iterator[str]:
    """Serves a twin in a thread, and gives its URL. It answers from that moment on."""
    with _open_log(log) as write_line:
        server = SimulatedServer(twin, profile or ServerProfile(), faults or FaultSettings(), write_line)
        with serve_in_thread(listen(host, port, "--host or --port"), server.handle) as url:
            yield url


@contextlib.contextmanager
def _open_log(path: Path | None) -> Iterator[Callable[[ServedRequest], None]]:
    """Gives a function that appends one line. If the disk fills up, the log ends and the server goes on."""
    if path is None:
        yield lambda _: None
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise InputError(f"--log: cannot write to {path}: {error.strerror}") from None

    def write_line(served: ServedRequest) -> None:
        try:
            if not file.closed:
                file.write(msgspec.json.encode(served) + b"\n")
        except OSError as error:
            file.close()
            print(f"warning: the log ends here: cannot write to {path}: {error.strerror}", file=sys.stderr)

    with file:
        yield write_line


@dataclass(eq=False)
class _ActiveRequest:
    """A request that the engine has taken, and whose reply has not ended."""

    number: int
    http: HttpRequest
    completion: "_SimulatedCompletion"
    planned_outcome: ServedOutcome
    sequence: Sequence
    token_ms: list[float] = field(default_factory=list)


class SimulatedServer:
    """Answers HTTP requests at the pace of one engine. It must be called on a running event loop."""

    def __init__(
        self, twin: Twin, profile: ServerProfile, faults: FaultSettings, log: Callable[[ServedRequest], None]
    ) -> None:
        self._twin = twin
        self._profile = profile
        self._faults = faults
        self._log = log
        self._engine = Engine(twin)
        self._random = np.random.default_rng(faults.seed)
        self._active: dict[Sequence, _ActiveRequest] = {}
        self._numbers = itertools.count()
        self._origin_s = time.monotonic()  # when the engine's clock read 0; it moves on whenever the engine is late
        self._first_arrival_s: float | None = None
        self._last_arrival_ms = 0.0  # on the engine's clock
        self._is_in_step = False
        self._next_step: asyncio.TimerHandle | None = None

    def handle(self, http: HttpRequest) -> None:
        """Takes one HTTP request."""
        if http.method == "POST" and http.path in ROUTES:
            self._accept(http, next(self._numbers))
        elif http.method == "GET" and http.path == "/v1/models":
            model = {"id": SIMULATED_MODEL, "object": "model", "created": 0, "owned_by": "trilemma"}
            http.respond(200, JSON_HEADERS, msgspec.json.encode({"object": "list", "data": [model]}))
        elif http.method == "GET" and http.path == "/health":
            http.respond(200, JSON_HEADERS, b"{}")
        else:
            http.respond(404, JSON_HEADERS, error_body(f"use POST {' or '.join(ROUTES)}", "invalid_request_error"))

    def _accept(self, http: HttpRequest, number: int) -> None:
        self._first_arrival_s = self._first_arrival_s or http.received_s
        try:
            completion = _SimulatedCompletion(http.body, number, self._profile, is_chat=http.path == _CHAT_ROUTE)
            if not self._twin.holds(completion.input_tokens + completion.output_tokens):
                raise ValueError(f"input and output may hold {self._twin.longest_request:,} tokens together")
        except ValueError as error:
            http.respond(400, JSON_HEADERS, error_body(str(error), "invalid_request_error"))
            self._log(_log_line(number, http, ServedOutcome.REJECTED))
            return
        outcome = _draw_outcome(self._faults, number)
        if outcome is ServedOutcome.ERROR:
            http.respond(500, JSON_HEADERS, error_body("injected error", "server_error"))
            self._log(_log_line(number, http, outcome))
        elif outcome is ServedOutcome.THROTTLED:
            http.respond(429, JSON_HEADERS | _RATE_LIMIT_HEADERS, error_body("injected rate limit", "rate_limit_error"))
            self._log(_log_line(number, http, outcome))
        else:
            self._start(_ActiveRequest(number, http, completion, outcome, self._build_sequence(completion, http)))

    def _build_sequence(self, completion: "_SimulatedCompletion", http: HttpRequest) -> Sequence:
        twin = self._twin
        arrival_ms = (http.received_s - self._origin_s) * 1000 + twin.ttft_offset_ms
        self._last_arrival_ms = max(self._last_arrival_ms, arrival_ms)  # the engine needs them in order
        jitter = float(draw_jitters(self._random, 1)[0])
        return Sequence(
            arrival_ms=self._last_arrival_ms,
            input_tokens=completion.input_tokens,
            output_tokens=completion.output_tokens,
            delay_ms=twin.request_delay_ms(float(completion.input_tokens), jitter),
            chain=completion.prefix_chain(self._profile.token_ratio) if twin.prefix_cache else None,
        )

    def _start(self, request: _ActiveRequest) -> None:
        self._active[request.sequence] = request
        request.http.on_disconnect = lambda: self._end(request, ServedOutcome.CLIENT_LEFT)
        if request.completion.streams:
            request.http.start_stream({SIMULATED_HEADER: "1"}, request.completion.opening_events())
        self._engine.waiting.append(request.sequence)
        if not self._is_in_step:
            self._begin_step()

    def _begin_step(self) -> None:
        """Runs the engine's next step, but only once it is due, so that the engine knows all that has arrived."""
        engine = self._engine
        loop = asyncio.get_running_loop()
        if self._next_step:
            self._next_step.cancel()
        due_ms = engine.advance(-math.inf)
        if engine.running:
            due_ms = engine.clock_ms
        now_s = time.monotonic()
        due_s = self._origin_s + due_ms / 1000
        if due_s > now_s:
            self._next_step = loop.call_later(due_s - now_s, self._begin_step) if due_s < math.inf else None
            return

        engine.advance(due_ms)
        planned_end_s = self._origin_s + engine.clock_ms / 1000
        lateness_s = max(0.0, now_s - _MAX_CATCH_UP_S - due_s)
        first_arrival_s = self._first_arrival_s or 0.0
        end_s = first_arrival_s + delay_by_stall(self._faults, planned_end_s + lateness_s - first_arrival_s)
        self._origin_s += end_s - planned_end_s
        self._is_in_step = True
        loop.call_later(end_s - now_s, self._end_step, [*engine.running, *engine.finished])
        engine.finished.clear()
        engine.step_runs.clear()

    def _end_step(self, sequences: list[Sequence]) -> None:
        """Gives each request of the step its token."""
        for sequence in sequences:
            if sequence.delay_ms:
                asyncio.get_running_loop().call_later(sequence.delay_ms / 1000, self._send_token, sequence)
            else:
                self._send_token(sequence)
        self._is_in_step = False
        self._begin_step()

    def _send_token(self, sequence: Sequence) -> None:
        request = self._active.get(sequence)
        if request is None:
            return
        completion = request.completion
        position = len(request.token_ms)
        request.token_ms.append(_elapsed_ms(request.http))
        is_halfway = 2 * (position + 1) >= completion.output_tokens
        if request.planned_outcome is not ServedOutcome.OK and is_halfway:
            _break_off(request, completion.token_event(position))
        elif position + 1 < completion.output_tokens:
            if completion.streams:
                request.http.write(completion.token_event(position))
            return
        else:
            cached_tokens = sequence.cached if self._twin.prefix_cache else None
            if completion.streams:
                request.http.end_stream(completion.token_event(position) + completion.closing_events(cached_tokens))
            else:
                request.http.respond(200, JSON_HEADERS, completion.whole_body(cached_tokens))
        self._end(request, request.planned_outcome)

    def _end(self, request: _ActiveRequest, outcome: ServedOutcome) -> None:
        sequence = request.sequence
        if self._active.pop(sequence, None) is None:
            return
        if sequence.end_ms == math.inf:
            self._engine.cancel(sequence)
        line = _log_line(request.number, request.http, outcome)
        line.input_tokens = sequence.input_tokens
        line.output_tokens = len(request.token_ms)
        line.preemptions = math.ceil(len(sequence.pauses or ()) / 2)
        line.token_ms = request.token_ms
        if request.token_ms:
            line.ttft_ms = request.token_ms[0]
            if outcome is not ServedOutcome.CLIENT_LEFT:
                line.e2e_ms = request.token_ms[-1]
        self._log(line)


def _elapsed_ms(http: HttpRequest) -> float:
    return round((time.monotonic() - http.received_s) * 1000, 3)


def _log_line(number: int, http: HttpRequest, outcome: ServedOutcome) -> ServedRequest:
    e2e_ms = _elapsed_ms(http)
    arrived_unix = round(time.time() - e2e_ms / 1000, 6)
    return ServedRequest(number=number, arrived_unix=arrived_unix, outcome=outcome, e2e_ms=e2e_ms)


# Faults


def delay_by_stall(faults: FaultSettings, due_s: float) -> float:
    """Returns when work really ends that is due at this time since the first request. A stall freezes all work."""
    if faults.stall_every_s is None:
        return due_s
    cycle_s = faults.stall_every_s + faults.stall_for_s
    into_cycle_s = due_s % cycle_s
    if into_cycle_s < faults.stall_every_s:
        return due_s
    return due_s + cycle_s - into_cycle_s


def _draw_outcome(faults: FaultSettings, number: int) -> ServedOutcome:
    """Returns the fault that a request gets, or OK. It depends only on the seed and the request's number."""
    shares = {
        ServedOutcome.ERROR: faults.errors,
        ServedOutcome.THROTTLED: faults.throttles,
        ServedOutcome.STREAM_ERROR: faults.stream_errors,
        ServedOutcome.CUT: faults.cuts,
    }
    draw = random.Random(f"{faults.seed}:{number}").random()
    for outcome, share in shares.items():
        if draw < share:
            return outcome
        draw -= share
    return ServedOutcome.OK


def _break_off(request: _ActiveRequest, token_event: bytes) -> None:
    """Ends a reply in the middle, with a cut connection or with an error."""
    streams = request.completion.streams
    error = error_body("injected error in the stream", "server_error")
    if request.planned_outcome is ServedOutcome.CUT:
        if streams:
            request.http.write(token_event)
        request.http.close_connection()
    elif streams:
        request.http.end_stream(token_event + _event(error) + _DONE_EVENT)
    else:
        request.http.respond(500, JSON_HEADERS, error)


# OpenAI's formats

_TokenLimit = Annotated[int, msgspec.Meta(ge=1)] | None


class _SimulatedContentPart(msgspec.Struct):
    """One part of a message. Only its text counts."""

    text: str = ""


class _SimulatedMessage(msgspec.Struct):
    """One message of a chat request."""

    content: str | list[_SimulatedContentPart] | None = None

    def words(self) -> list[str]:
        """Returns the words of its text."""
        if isinstance(self.content, list):
            return [word for part in self.content for word in part.text.split()]
        return (self.content or "").split()


class _SimulatedStreamOptions(msgspec.Struct):
    """A request's `stream_options`."""

    include_usage: bool | None = None


class _SimulatedBody(msgspec.Struct):
    """The fields of a chat or completions request that the simulated server reads."""

    model: Annotated[str, msgspec.Meta(max_length=1000)] = SIMULATED_MODEL
    messages: list[_SimulatedMessage] | None = None
    prompt: str | list[int] | None = None
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    stream: bool | None = None
    stream_options: _SimulatedStreamOptions | None = None

    def prompt_words(self, *, is_chat: bool) -> list[str]:
        """Returns the words of the prompt, or raises ValueError if there is none."""
        if is_chat:
            if not self.messages:
                raise ValueError("the body needs messages")
            return [word for message in self.messages for word in message.words()]
        if not self.prompt:
            raise ValueError("the body needs a prompt")
        if isinstance(self.prompt, str):
            return self.prompt.split()
        return [str(token_id) for token_id in self.prompt]


class _SimulatedCompletion:
    """Reads one request and writes the parts of its reply. An invalid body raises ValueError with a message."""

    def __init__(self, body: bytes, number: int, profile: ServerProfile, *, is_chat: bool) -> None:
        try:
            fields = msgspec.json.decode(body, type=_SimulatedBody)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"the body is not a valid request: {error}") from None
        self._prompt_words = fields.prompt_words(is_chat=is_chat)
        token_limit = fields.max_completion_tokens or fields.max_tokens
        self.input_tokens = profile.counts(len(self._prompt_words))
        self.output_tokens = token_limit or _DEFAULT_OUTPUT_TOKENS
        self.streams = bool(fields.stream)
        self._is_chat = is_chat
        self._finish_reason = "length" if token_limit else "stop"
        self._streams_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        kind = "text_completion"
        if is_chat:
            kind = "chat.completion.chunk" if self.streams else "chat.completion"
        self._envelope = {"id": f"sim-{number}", "object": kind, "created": int(time.time()), "model": fields.model}

    def prefix_chain(self, token_ratio: float) -> Chain:
        """Returns its whole blocks, each named after all that came before. The reply is included, for a later turn."""
        reply_length = min(self.output_tokens, _MAX_CACHED_REPLY_WORDS)
        words = self._prompt_words + [_reply_word(position).strip() for position in range(reply_length)]
        block_tokens = round(_BLOCK_WORDS * token_ratio)
        chain = []
        name = 0
        for start in range(0, len(words) - _BLOCK_WORDS + 1, _BLOCK_WORDS):
            name = hash((name, tuple(words[start : start + _BLOCK_WORDS])))
            chain.append((name, block_tokens))
        return chain

    def opening_events(self) -> bytes:
        """Returns what a stream has before its first token."""
        if self._is_chat:
            return self._choice_event({"delta": {"role": "assistant", "content": ""}})
        return b""

    def token_event(self, position: int) -> bytes:
        """Returns the event of one token."""
        word = _reply_word(position)
        return self._choice_event({"delta": {"content": word}} if self._is_chat else {"text": word})

    def closing_events(self, cached_tokens: int | None) -> bytes:
        """Returns what a stream has after its last token."""
        events = self._choice_event({"delta": {}} if self._is_chat else {"text": ""}, self._finish_reason)
        if self._streams_usage:
            events += _event(msgspec.json.encode(self._envelope | {"choices": [], "usage": self._usage(cached_tokens)}))
        return events + _DONE_EVENT

    def whole_body(self, cached_tokens: int | None) -> bytes:
        """Returns the reply to a request that does not stream."""
        text = "".join(map(_reply_word, range(self.output_tokens)))
        output = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        choice = {"index": 0, **output, "finish_reason": self._finish_reason}
        return msgspec.json.encode(self._envelope | {"choices": [choice], "usage": self._usage(cached_tokens)})

    def _choice_event(self, output: dict[str, Any], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, **output, "finish_reason": finish_reason}
        return _event(msgspec.json.encode(self._envelope | {"choices": [choice]}))

    def _usage(self, cached_tokens: int | None) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        if cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return usage


def error_body(message: str, kind: str) -> bytes:
    """Returns an error in OpenAI's format."""
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": None}})


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def _reply_word(position: int) -> str:
    return f" {WORDS[position * 37 % len(WORDS)]}"


# Several servers behind one address


@dataclass(frozen=True, kw_only=True)
class ClusterSpec:
    """The replicas of a simulated cluster, and the policies that scale them and admit requests."""

    fitted: FittedTwin
    replicas: int
    scaling: AutoscalerConfig
    startup_s: float
    slots: int | None
    balancer: Balancer
    admission: QueueLimits
    first_due_s: float  # the time on the cluster's clock at which the first request comes
    midnight_s: float


class _ClusterTicket(AdmissionTicket, kw_only=True, eq=False, gc=True):
    """An HTTP request's admission ticket."""

    call: HttpRequest
    backend: "_ClusterReplica | None" = None


class _ClusterReplica(BackendState):
    """One simulated server."""

    def __init__(
        self, pool: PoolState, fitted: FittedTwin, seed: int, on_end: Callable[[_ClusterTicket], None]
    ) -> None:
        super().__init__(str(seed), pool)
        self.is_dropped = False
        self.service = SimulatedServer(fitted.engine, fitted.server, FaultSettings(seed=seed), self._log)
        self._on_end = on_end
        self._numbers = itertools.count()
        self._ticket_by_number: dict[int, _ClusterTicket] = {}  # numbered as the service's log numbers them

    def send(self, ticket: _ClusterTicket) -> None:
        """Hands a request that has got a slot to the server."""
        self._ticket_by_number[next(self._numbers)] = ticket
        ticket.call.received_s = time.monotonic()  # or its engine would start on it in the past
        self.service.handle(ticket.call)

    def _log(self, served: ServedRequest) -> None:
        self._on_end(self._ticket_by_number.pop(served.number))


class SimulatedCluster:
    """One pool of simulated servers, in real time, behind the gateway's own admission control and an autoscaler.

    Each replica has an engine of its own. The clock starts with the first request.
    """

    def __init__(self, spec: ClusterSpec) -> None:
        self._spec = spec
        self._origin = math.inf
        self._seeds = itertools.count(1)
        self._pool = PoolState("drill", LoadBalancer(spec.balancer))
        self._pool.slots = spec.slots or math.inf
        self._ready = [self._new_replica() for _ in range(spec.replicas)]
        self._pool.backends = self._ready
        self._starting: list[_ClusterReplica] = []
        self._front = self._new_replica().service
        self._chain = FallbackChain(ranks=((RouteTarget(self._pool),),), primary=(self._pool,))
        self._share = TenantShare()
        self._admission = AdmissionController(self._start, self._shed, spec.admission.size)
        self._meter = LagMeter(Autoscaler(spec.scaling, spec.replicas, 0.0, spec.midnight_s))
        self._arrivals = 0  # since the last second

    @property
    def starts(self) -> list[ReplicaStart]:
        """Returns the starts of the replicas that came up, or would have."""
        return self._meter.starts

    def handle(self, call: HttpRequest) -> None:
        """Takes one HTTP request."""
        if call.method != "POST" or call.path not in ROUTES:
            self._front.handle(call)
            return
        if self._origin == math.inf:
            self._start_clock(call)
        self._arrivals += 1
        ticket = _ClusterTicket(
            call=call,
            chain=self._chain,
            arrived_s=self._now_s,
            priority=0,
            share=self._share,
            limits=LatencyLimits(),
            max_wait_s=self._spec.admission.wait_s,
            streams=True,
        )
        call.on_disconnect = partial(self._withdraw, ticket)
        self._serve_queue()
        self._admission.submit(ticket, self._now_s)

    @property
    def _now_s(self) -> float:
        return time.monotonic() - self._origin

    def _new_replica(self) -> _ClusterReplica:
        return _ClusterReplica(self._pool, self._spec.fitted, next(self._seeds), self._end)

    def _start_clock(self, first_call: HttpRequest) -> None:
        self._origin = first_call.received_s - self._spec.first_due_s
        next_second = math.ceil(self._spec.first_due_s)
        for second in range(next_second):
            self._autoscale(second)
        self._schedule_second(next_second)
        self._tick()

    def _start(self, ticket: _ClusterTicket) -> None:
        assert ticket.backend
        ticket.backend.send(ticket)

    def _end(self, ticket: _ClusterTicket) -> None:
        assert ticket.backend
        ticket.note_success(ticket.backend, self._now_s, first_output_s=None, output_tokens=None, gaps_us=())
        self._admission.release(ticket, self._now_s)
        asyncio.get_running_loop().call_soon(self._serve_queue)

    def _shed(self, ticket: _ClusterTicket, cause: RejectionCause, wait_s: float) -> None:
        ticket.call.respond(503, JSON_HEADERS, error_body("shed: no room", "overloaded_error"))

    def _withdraw(self, ticket: _ClusterTicket) -> None:
        if ticket in self._admission.queue:
            self._admission.queue.remove(ticket)

    def _serve_queue(self) -> None:
        self._admission.serve_queue(self._now_s)

    def _tick(self) -> None:
        self._serve_queue()
        asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _schedule_second(self, second: int) -> None:
        asyncio.get_running_loop().call_later(second - self._now_s, self._end_second, second)

    def _end_second(self, second: int) -> None:
        self._autoscale(second)
        self._schedule_second(second + 1)

    def _autoscale(self, second: int) -> None:
        config = self._spec.scaling
        in_flight = self._pool.in_flight + len(self._admission.queue)
        self._meter.observe(second, self._arrivals if config.signal == "rate" else in_flight)
        self._arrivals = 0
        if second % config.sync_s:
            return
        desired = self._meter.autoscaler.decide(second)
        current = len(self._ready) + len(self._starting)
        for number in range(current + 1, desired + 1):
            replica = self._new_replica()
            self._starting.append(replica)
            start = self._meter.note_order(number, self._now_s)
            asyncio.get_running_loop().call_later(self._spec.startup_s, self._become_ready, replica, start)
        for _ in range(current - desired):
            (self._starting or self._ready).pop().is_dropped = True

    def _become_ready(self, replica: _ClusterReplica, start: ReplicaStart) -> None:
        start.ready_s = self._now_s
        if not replica.is_dropped:
            self._ready.append(self._starting.pop(0))
            self._serve_queue()
