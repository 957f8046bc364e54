"""Says what a client is told of a backend's error."""

import msgspec

from trilemma.gateway.front.attempt import Attempt
from trilemma.gateway.messages import Fault
from trilemma.gateway.problems import Problem
from trilemma.records.record import Failure
from trilemma.text import HIDDEN, SHORTEST_SECRET, quote
from trilemma.wire.causes import Cause
from trilemma.wire.documents import is_json

_FAILED = (502, "upstream_error", "The back end failed")
_WORDS = {
    Failure.QUOTA: (429, "upstream_rate_limit", "The back end is over its rate limit"),
    Failure.SHED: (503, "upstream_overloaded", "The back end has no room for this request"),
    Failure.TIMEOUT: (504, "upstream_timeout", "The back end did not answer in time"),
    Failure.CONNECT: (502, "upstream_unreachable", "The back end cannot be reached"),
    Failure.TOO_LARGE: (502, "reply_too_large", "The back end's reply is too large"),
    Failure.GENERATOR: (503, "gateway_overloaded", "The gateway could not open another connection"),
}
_ACCOUNT = Problem(
    502, "upstream_auth", "The back end refused the gateway's own key or account.", Failure.AUTH, lasts=True
)
_UNSUPPORTED = Problem(
    404, "not_found", "The back end lacks this model, or something that the request names.", Failure.NOT_FOUND
)


def problem_of(fault: Fault, attempt: Attempt, api: str, *, discreet: bool) -> Problem:
    """Returns the client's error. A `discreet` gateway passes on a backend's words only for a bad request."""
    if fault.cause is Cause.ACCOUNT:
        return _ACCOUNT
    if fault.cause is Cause.UNSUPPORTED and fault.status in (413, 429):  # its words describe the operator's quota
        message = "This request is larger than the back end's rate limit allows."
        return Problem(429, "upstream_rate_limit", message, Failure.QUOTA, lasts=True)
    if fault.cause is Cause.UNSUPPORTED and fault.status != 501 and discreet:  # its words may name the account
        return _UNSUPPORTED
    if fault.kind in (Failure.REJECTED, Failure.NOT_FOUND) and fault.cause is not Cause.BACKEND and fault.status != 501:
        return _refusal(fault, attempt, api, discreet=discreet)
    status, code, words = _WORDS.get(fault.kind, _FAILED)
    if fault.status == 503:
        status = 503
    detail = f" ({fault.kind})." if discreet else f": {fault.message}"
    retry_after_s = None
    if status in (429, 503):
        retry_after_s = fault.rest_s or 1.0
    return Problem(status, code, words + detail, fault.kind, retry_after_s, lasts=fault.kind is Failure.TOO_LARGE)


def _refusal(fault: Fault, attempt: Attempt, api: str, *, discreet: bool) -> Problem:
    """Returns the backend's own answer to a bad request, with its keys and address hidden."""
    destination = attempt.destination
    hidden = list(destination.secrets)
    if discreet:
        hidden.append(destination.backend.url.authority)
    body = None
    if not destination.translates(api) and _is_error_of(api, attempt.refusal):
        body = _without(hidden, attempt.refusal)
    status = fault.status if 400 <= fault.status < 500 else 400
    code = "not_found" if fault.cause is Cause.UNSUPPORTED else "invalid_request"
    return Problem(status, code, f"The back end refused it: {quote(fault.message, hidden)}", fault.kind, body=body)


def _is_error_of(api: str, document: bytes) -> bool:
    """Says whether a client of this API would read the document as an error."""
    if not is_json(document):
        return False
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw]) if document.lstrip().startswith(b"{") else {}
    return "error" in fields and (api != "anthropic" or "type" in fields)


def _without(secrets: list[str], document: bytes) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            for spelling in (secret, secret.replace("/", "\\/")):
                document = document.replace(spelling.encode(), HIDDEN.encode())
    return document
