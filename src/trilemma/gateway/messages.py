"""The messages between workers and the dispatcher, and the errors that either of them sends to a client.

A ticket is the id of one request. A worker opens it with an `AdmissionRequest`, and gets a `SlotGrant` or an
`AdmissionDenied`, as it does after each `AttemptFailed` or `OutputCapRetry`. Whatever happens, it ends the ticket with
one `RequestFinished`, which frees all that the ticket holds.

A request to an assistant holds no slot. It begins with an `AssistantAdmissionRequest`, and gets an `AssistantAdmitted`
or an `AdmissionDenied`. Each of its calls to a model is a ticket of its own. `Released` frees what it holds, and
`AssistantConcluded` follows once its background work is over.

Times are seconds on the gateway's monotonic clock, which all its processes share.
"""

import math
from typing import Protocol

import msgspec

from trilemma.assistant.request import RequestTrace
from trilemma.gateway.setup import GatewaySetup, PoolCredentials
from trilemma.net.server import HttpProblem, HttpProblemError
from trilemma.policy.overload import Rung
from trilemma.protocols.failures import SHED_HEADER, ErrorCause
from trilemma.records.record import Failure, Record

# Errors for clients

_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    **_OPENAI_ERROR_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class Problem(HttpProblem, frozen=True):
    """Why a request is not served. It is written in the error format of the API that the client called."""

    kind: Failure = Failure.REJECTED
    retry_after_s: float | None = None
    is_permanent: bool = False  # a retry would fail too
    param: str | None = None
    body: bytes | None = None  # a backend's own error document, which is sent in place of the gateway's

    @property
    def headers(self) -> dict[str, str]:
        """The response headers that go with it, which the providers' SDKs read to decide on a retry."""
        headers = {"x-should-retry": "false"} if self.is_permanent else {}
        if self.retry_after_s is not None:
            headers["retry-after"] = str(max(1, math.ceil(self.retry_after_s)))
            headers["retry-after-ms"] = str(max(1, math.ceil(self.retry_after_s * 1000)))
        if self.kind is Failure.SHED:
            headers[SHED_HEADER] = self.code
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return headers

    def error_fields(self, api: str) -> dict[str, str | None]:
        """Returns the `error` object of this API's error document."""
        if api == "anthropic":
            default_type = "api_error" if self.status >= 500 else "invalid_request_error"
            error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, default_type)
            return {"type": error_type, "message": self.message, "code": self.code}
        if self.code == "insufficient_quota":
            error_type = self.code
        else:
            default_type = "server_error" if self.status >= 500 else "invalid_request_error"
            error_type = _OPENAI_ERROR_TYPES.get(self.status, default_type)
        return {"message": self.message, "type": error_type, "param": self.param, "code": self.code}

    def encode_body(self, api: str) -> bytes:
        """Returns the body of an error response."""
        return self.body or self._encode_document(api)

    def encode_event(self, api: str) -> bytes:
        """Returns the last event of a stream that had begun."""
        if api == "responses":  # its SDKs raise only on an `error`, and its events have the fields at the top
            fields = {"type": "error", "code": self.code, "message": self.message, "param": None}
            return b"event: error\ndata: %b\n\n" % msgspec.json.encode({**fields, "error": self.error_fields(api)})
        name_line = b"event: error\n" if api == "anthropic" else b""
        return b"%bdata: %b\n\n" % (name_line, self._encode_document(api))

    def _encode_document(self, api: str) -> bytes:
        envelope = {"type": "error"} if api == "anthropic" else {}
        return msgspec.json.encode({**envelope, "error": self.error_fields(api)})


class ProblemError(HttpProblemError):
    """Ends a request with a problem."""

    problem: Problem


BAD_KEY = Problem(401, "invalid_api_key", "Send a valid key, as `Authorization: Bearer KEY`.", Failure.AUTH)
SHUTTING_DOWN = Problem(503, "shutting_down", "The gateway is stopping.", Failure.LOST, retry_after_s=1.0)
INTERNAL_ERROR = Problem(500, "internal_error", "The gateway failed on this request.", Failure.SERVER_ERROR)


def invalid_request(message: str, param: str | None = None) -> ProblemError:
    """Returns the exception for a 400. `param` is the field at fault."""
    return ProblemError(Problem(400, "invalid_request", message, param=param))


def overloaded(code: str, message: str, retry_after_s: float = 1.0) -> Problem:
    """Returns the 503 for a request that is shed."""
    return Problem(503, code, message, Failure.SHED, retry_after_s=max(1.0, retry_after_s))


def no_such_model(model: str) -> Problem:
    """Returns the 404 for a model, which is the same whether it is unknown or another tenant's."""
    message = f"The model {model!r} does not exist, or this key may not use it. GET /v1/models lists those it may."
    return Problem(404, "model_not_found", message, Failure.NOT_FOUND, param="model")


# Parts of messages


class TraceContext(msgspec.Struct, array_like=True, gc=False):
    """A request's W3C trace context: the trace's id and the id of the caller's span."""

    id: str
    parent: str
    sampled: bool


def span_id(ticket: str, number: int) -> str:
    """Returns the id of a request's numbered span. Its own is number 0, and its attempts count from 1."""
    return f"{int(ticket, 16) + number:016x}"


class InnerCallInfo(msgspec.Struct, array_like=True, gc=False):
    """Marks a request as an assistant's call to a model."""

    parent: str  # the ticket of the request to the assistant
    purpose: str
    waited_s: float = 0.0  # how long that request had been waiting
    is_pinned: bool = False


class Surcharges(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a request asks for that may cost more than text at the standard prices."""

    tier: str | None = None
    region: str | None = None
    media: bool = False
    long_cache: bool = False


class BudgetHints(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a budget must know of a request beyond its likely input and its limit on output."""

    max_input_tokens: int = 0  # an upper estimate
    has_unseen_input: bool = False  # the backend may read input that is not in the body
    has_tools: bool = False
    may_hide_output: bool = False  # it has a setting with which output is billed and not streamed
    min_output_tokens: int = 1  # a lower limit on its output would be rejected
    thinking_tokens: int = 0  # its budget for thinking


class AttemptFailure(msgspec.Struct, array_like=True, gc=False):
    """Why an attempt on a backend failed."""

    kind: Failure
    message: str
    cause: ErrorCause = ErrorCause.BACKEND
    status: int = 0  # that the backend's error stated, if any
    cooldown_s: float | None = None  # the cooldown that the backend asked for


class _TaggedMessage(msgspec.Struct, tag=True, array_like=True, gc=False):
    """A message, which is encoded with its class's name when it passes between processes."""


# From a worker, about a proxied request


class AdmissionRequest(_TaggedMessage):
    """Asks for a slot on a backend."""

    ticket: str
    tenant: str
    api: str
    model: str
    arrived_s: float
    input_tokens: int  # an estimate
    output_tokens: int | None  # the limit, if it has one
    choices: int = 1
    max_wait_s: float | None = None
    prefixes: list[int] = []  # hashes of the prompt's prefixes, the shortest first
    trace: TraceContext | None = None
    inner_call: InnerCallInfo | None = None
    holders: tuple[str, ...] = ()  # if any, only these backends hold the stored objects that it names
    streams: bool = False
    hints: BudgetHints = BudgetHints()
    surcharges: Surcharges = Surcharges()


class OutputStarted(_TaggedMessage):
    """A watched stream has had its first output."""

    ticket: str


class PaceMeasured(_TaggedMessage):
    """A watched stream has run for a second, with this mean gap between its outputs."""

    ticket: str
    gap_s: float


class BackendSilent(_TaggedMessage):
    """An attempt has had no sign of life for too long."""

    ticket: str
    seconds: float


class AttemptFailed(_TaggedMessage):
    """An attempt failed before any output went to the client. It has a `record` if the backend may bill for it."""

    ticket: str
    failure: AttemptFailure
    record: Record | None = None


class OutputMetered(_TaggedMessage):
    """A metered stream has written about this many tokens."""

    ticket: str
    output_tokens: int


class OutputCapRetry(_TaggedMessage):
    """Asks for another attempt, because a budget's cap on output was wrong.

    With a `record`, a reply reached the cap. Without one, the backend rejected the cap as too high.
    """

    ticket: str
    record: Record | None = None


class RequestFinished(_TaggedMessage):
    """Ends a ticket. A request that was rejected before admission sends only this."""

    ticket: str
    record: Record
    arrived_s: float
    failure: AttemptFailure | None = None
    simulated: bool = False
    inner_call: InnerCallInfo | None = None
    seen_tokens: int = 0  # an estimate of the output that was streamed


# From a worker, about a request to an assistant


class AssistantAdmissionRequest(_TaggedMessage):
    """Asks whether the tenant's limits allow a request to the assistant `name`."""

    ticket: str
    tenant: str
    name: str
    models: list[str]  # those that may answer
    arrived_s: float
    trace: TraceContext | None


class Released(_TaggedMessage):
    """The client has its reply or has left, so the request stops counting against its tenant's limits."""

    ticket: str
    record: Record


class AssistantConcluded(_TaggedMessage):
    """All work for the request is over, its shared call and its scoring included."""

    ticket: str
    trace: RequestTrace


# From a worker, about anything else


class Log(_TaggedMessage):
    """A line for the operator's log."""

    text: str


class StoredIdCreated(_TaggedMessage):
    """A tenant's reply named a new stored object, on the backend with these tags. It goes on to every other worker."""

    tenant: str
    id: str
    kind: str
    address: str
    pool: str


class Rejected(_TaggedMessage):
    """A request was rejected before it was read whole, such as for a bad key or for invalid HTTP."""

    status: int


class PageRequest(_TaggedMessage):
    """Asks for one of the operator's pages, or for the list of models."""

    number: int
    path: str
    tenant: str = ""
    api: str = "chat"


class WorkerReady(_TaggedMessage):
    """The worker accepts connections."""


# To a worker


class SlotGrant(_TaggedMessage):
    """Lets a request make one attempt on this backend."""

    ticket: str
    backend: str
    model: str  # the backend's own name for it
    rungs: tuple[Rung, ...] = ()  # the degradation steps to apply
    is_smaller: bool = False  # the model stands in for the one that was requested
    output_cap: int | None = None  # what the budget pays for
    is_watched: bool = False  # the dispatcher wants `OutputStarted` and `PaceMeasured`
    is_overflow: bool = False  # the usual pool could still serve what this one rejects
    is_provisional: bool = False  # the budget could pay for more than `output_cap`
    meter_step: int = 0  # if above 0, the tokens between two `OutputMetered`


class AssistantAdmitted(_TaggedMessage):
    """Lets a request to an assistant run, with these degradation steps."""

    ticket: str
    rungs: tuple[Rung, ...] = ()


class AdmissionDenied(_TaggedMessage):
    """Ends a request with an error: before it starts, between attempts, or when its stream has used up a budget.

    Without a `problem`, that of its last attempt stands.
    """

    ticket: str
    problem: Problem | None


class AbandonAttempt(_TaggedMessage):
    """This backend is down or silent and another is healthy, so an attempt without output should fail at once."""

    ticket: str
    backend: str
    reason: str


class PageResponse(_TaggedMessage):
    """The answer to a `PageRequest`, or one part of it. A page in parts gives its whole length in its headers."""

    number: int
    status: int
    headers: dict[str, str]
    body: bytes
    is_last: bool = True


class SettingsUpdate(_TaggedMessage):
    """The gateway's settings, at the start and after each reload."""

    setup: GatewaySetup


class CredentialsUpdate(_TaggedMessage):
    """The pools' credentials and the clients' keys, at the start and whenever either changes."""

    pool_credentials: dict[str, PoolCredentials]
    keys: dict[str, str | None]  # from a key's hash to its tenant, or to None for an operator's
    secret: str = ""  # from which cache salts and the seals on ids are derived


class StartDrain(_TaggedMessage):
    """Tells a worker to stop accepting, and to end once its requests have."""

    at_once: bool = False


TicketMessage = (
    AdmissionRequest
    | OutputStarted
    | PaceMeasured
    | BackendSilent
    | AttemptFailed
    | OutputMetered
    | OutputCapRetry
    | RequestFinished
)
AssistantTicketMessage = AssistantAdmissionRequest | Released | AssistantConcluded
WorkerMessage = TicketMessage | AssistantTicketMessage | Log | StoredIdCreated | Rejected | PageRequest | WorkerReady
TicketDecision = SlotGrant | AssistantAdmitted | AdmissionDenied | AbandonAttempt
DispatcherMessage = TicketDecision | PageResponse | SettingsUpdate | CredentialsUpdate | StartDrain | StoredIdCreated


class WorkerLink(Protocol):
    """A worker, as the dispatcher sees it."""

    def tell(self, message: DispatcherMessage, /) -> None:
        """Sends a message, which the worker gets only after the caller has returned."""
