"""Answers /v1/messages/count_tokens. It takes no slot, costs nothing, and leaves no record."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Mapping

import msgspec

from trilemma.errors import InputError
from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.calls import Call
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.outbound import Destination
from trilemma.gateway.isolation.references import Role, find_places
from trilemma.gateway.problems import Problem, ProblemError, invalid, no_such_model
from trilemma.gateway.setup import Tenant
from trilemma.net.response import Response
from trilemma.net.route import NetError
from trilemma.text import quote
from trilemma.wire.causes import Cause, classify
from trilemma.wire.documents import UNREADABLE, error_text

ESTIMATED_HEADER = "x-trilemma-estimated"
MAX_OPEN_COUNTS = 32  # for one tenant, in one worker
TIMEOUT_S = 5.0
_MAX_BACKENDS = 2
_MAX_REPLY = 64 * 1024
_PASSED_ON = ("anthropic-version", "anthropic-beta")


class _Count(msgspec.Struct):
    input_tokens: int


class TokenCounts:
    """The counts that one worker has asked its backends for."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open = Counter[str]()

    def start(self, call: Call, tenant: Tenant) -> None:
        """Answers the call, now or later. Raises ProblemError if it is refused at once."""
        setup = self._context.setup
        body = Body("anthropic", call.body)
        is_assistant = setup.assistant_of(body.model, "anthropic") is not None
        if not tenant.may_use(body.model) or not (is_assistant or setup.pools_of(body.model)):
            raise ProblemError(no_such_model(body.model))
        # An assistant's guards have not read the prompt, and a stored file may be another tenant's.
        must_stay_here = is_assistant or _names_stored_things(body)
        targets = [] if must_stay_here else self._targets(tenant, body.model)
        if not targets or self._open[tenant.name] >= MAX_OPEN_COUNTS:
            _answer_with_estimate(call, body)
            return
        self._context.hold(tenant.name, body.size)
        self._open[tenant.name] += 1
        task = asyncio.create_task(self._count(call, body, targets))
        task.add_done_callback(lambda _: self._release(tenant, body))
        call.listener = _Canceller(task)

    def _release(self, tenant: Tenant, body: Body) -> None:
        self._open[tenant.name] -= 1
        self._context.release(tenant.name, body.size)

    def _targets(self, tenant: Tenant, model: str) -> list[tuple[Destination, str]]:
        """Picks backends of the first rank that would serve the message, each with its own name for the model."""
        pools = [
            (pool, backend_model)
            for pool, backend_model in self._context.setup.pools_of(model)
            if "anthropic" in pool.backends[0].routes and (not tenant.regions or pool.region in tenant.regions)
        ]
        first_rank = min(((pool.standby, pool.rank) for pool, _ in pools), default=None)
        targets = [
            (self._context.destinations[backend.name], backend_model)
            for pool, backend_model in pools
            if (pool.standby, pool.rank) == first_rank
            for backend in pool.backends
        ]
        return random.sample(targets, min(len(targets), _MAX_BACKENDS))

    async def _count(self, call: Call, body: Body, targets: list[tuple[Destination, str]]) -> None:
        passed_on = {name: call.headers[name] for name in _PASSED_ON if call.headers.get(name, "\0").isprintable()}
        for destination, model in targets:
            with contextlib.suppress(NetError, TimeoutError, InputError, *UNREADABLE):
                reply = await _exchange(destination, destination.count_request(body, model, passed_on))
                if reply.status == 200:
                    msgspec.json.decode(reply.body, type=_Count)
                    call.answer(200, {"x-trilemma-pool": destination.pool.name}, bytes(reply.body))
                    return
                if problem := _problem_of(reply, destination):
                    call.refuse(problem, {})
                    return
        _answer_with_estimate(call, body)


class _Canceller:
    """Stops a count whose client has left."""

    def __init__(self, task: "asyncio.Task[None]") -> None:
        self._task = task

    def on_left(self) -> None:
        self._task.cancel()

    def on_caught_up(self) -> None:
        """Does nothing, since the answer is written in one piece."""


class _Reply:
    """Collects a backend's small reply."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.body = bytearray()
        self.ended = asyncio.Event()

    def on_response(self, response: Response) -> None:
        self.status = response.status
        self.headers = response.headers
        self.body += b"".join(response.parts)
        response.parts.clear()
        if response.ended or len(self.body) > _MAX_REPLY:
            self.ended.set()

    def on_closed(self, error: NetError | None) -> None:
        self.ended.set()


async def _exchange(destination: Destination, request: bytes) -> _Reply:
    """Sends the request on a new connection, since the server may just be closing an idle one."""
    reply = _Reply()
    async with asyncio.timeout(TIMEOUT_S):
        connection = await destination.upstream.connect()
        try:
            connection.send(request, reply)
            await reply.ended.wait()
        finally:
            connection.close()
    return reply


def _problem_of(reply: _Reply, destination: Destination) -> Problem | None:
    """Returns the error for a request that the backend finds bad. Any other failure leads to an estimate."""
    document = bytes(reply.body)
    if reply.status != 400 or classify(reply.status, reply.headers, document).cause is not Cause.CLIENT:
        return None
    hidden = [*destination.secrets, destination.backend.url.authority]
    return invalid(f"The backend refused it: {quote(error_text(document), hidden)}").problem


def _names_stored_things(body: Body) -> bool:
    """Says whether the request names anything stored. It rewrites what it searched, so no repeated key hides an id."""
    found = find_places(body.fields)
    if found is None:
        return False
    for name, value in found.fields.items():
        body.fields[name] = msgspec.Raw(msgspec.json.encode(value))
    return any(place.role is not Role.SALT for place in found.places)


def _answer_with_estimate(call: Call, body: Body) -> None:
    estimate = {"input_tokens": body.input_tokens, "estimated": True}
    call.answer(200, {ESTIMATED_HEADER: "true"}, msgspec.json.encode(estimate))
