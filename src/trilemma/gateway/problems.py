"""What a client is told when its request is not served, in the shape of the API that it called."""

import math

import msgspec

from trilemma.records.record import Failure
from trilemma.wire.refusals import SHED_HEADER

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class Problem(msgspec.Struct, frozen=True):
    """One that `lasts` is not worth a retry. `body` is a back end's own answer, to go in place of ours."""

    status: int
    code: str
    message: str
    kind: Failure = Failure.REJECTED
    retry_after_s: float | None = None
    lasts: bool = False
    param: str | None = None
    body: bytes | None = None

    def error(self, api: str) -> dict[str, str | None]:
        if api == "anthropic":
            usual = "api_error" if self.status >= 500 else "invalid_request_error"
            return {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": self.message, "code": self.code}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = self.code if self.code == "insufficient_quota" else _OPENAI_TYPES.get(self.status, usual)
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def document(self, api: str) -> bytes:
        envelope = {"type": "error"} if api == "anthropic" else {}
        return self.body or msgspec.json.encode(envelope | {"error": self.error(api)})

    def event(self, api: str) -> bytes:
        """The last of a stream that had begun."""
        if api == "responses":  # its SDKs raise only on an `error`, and its events have the fields at the top
            own = {"type": "error", "code": self.code, "message": self.message, "param": None, "error": self.error(api)}
            return b"event: error\ndata: %b\n\n" % msgspec.json.encode(own)
        document = msgspec.structs.replace(self, body=None).document(api)
        return b"%bdata: %b\n\n" % (b"event: error\n" * (api == "anthropic"), document)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"x-should-retry": "false"} if self.lasts else {}
        if self.retry_after_s is not None:
            headers["retry-after"] = str(max(1, math.ceil(self.retry_after_s)))
            headers["retry-after-ms"] = str(max(1, math.ceil(self.retry_after_s * 1000)))
        if self.kind is Failure.SHED:
            headers[SHED_HEADER] = self.code
        return headers | ({"www-authenticate": "Bearer"} if self.status == 401 else {})


class ProblemError(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def invalid(message: str, param: str | None = None) -> ProblemError:
    return ProblemError(Problem(400, "invalid_request", message, param=param))


def overloaded(code: str, message: str, retry_after_s: float = 1.0) -> Problem:
    return Problem(503, code, message, Failure.SHED, max(1.0, retry_after_s))


def too_large(limit: int) -> Problem:
    return Problem(413, "request_too_large", f"A request may hold {limit:,} bytes.", Failure.TOO_LARGE)


def no_such_model(model: str) -> Problem:
    """The same whether it is unknown or another tenant's."""
    message = f"The model {model!r} does not exist, or this key may not use it. GET /v1/models lists those it may."
    return Problem(404, "model_not_found", message, Failure.NOT_FOUND, param="model")


BAD_KEY = Problem(401, "invalid_api_key", "Send a valid key, as `Authorization: Bearer KEY`.", Failure.AUTH)
STOPPING = Problem(503, "shutting_down", "The gateway is stopping.", Failure.LOST, 1.0)
OUR_FAULT = Problem(500, "internal_error", "The gateway failed on this request.", Failure.SERVER_ERROR)
