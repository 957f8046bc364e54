"""What a client is told of a back end's fault."""

from trilemma.gateway.front.attempt import Attempt
from trilemma.gateway.messages import Fault
from trilemma.gateway.problems import Problem
from trilemma.records.record import Failure
from trilemma.text import HIDDEN, SHORTEST_SECRET, quote
from trilemma.wire.documents import is_json

_WORDS = {
    Failure.TIMEOUT: (504, "upstream_timeout", "The back end did not answer in time"),
    Failure.AUTH: (502, "upstream_auth", "The back end refused the gateway's own key"),
    Failure.QUOTA: (429, "upstream_rate_limit", "The back end is over its rate limit"),
    Failure.CONNECT: (502, "upstream_unreachable", "The back end cannot be reached"),
    Failure.TOO_LARGE: (502, "reply_too_large", "The back end's reply is too large"),
    Failure.GENERATOR: (503, "gateway_overloaded", "The gateway could not open another connection"),
}


def problem_of(fault: Fault, attempt: Attempt, api: str, *, discreet: bool) -> Problem:
    """A back end's words on a bad request are passed on. Its others may hold anything, so a tenant is not told them."""
    destination = attempt.destination
    hidden = [*destination.secrets, *[destination.backend.url.authority] * discreet]
    if fault.kind is Failure.REJECTED or (fault.cannot_take and attempt.status < 500):
        body: bytes | None = attempt.refusal
        for secret in sorted((own for own in hidden if len(own) >= SHORTEST_SECRET), key=len, reverse=True):
            for spelling in (secret, secret.replace("/", "\\/")):
                body = body and body.replace(spelling.encode(), HIDDEN.encode())
        if destination.translates(api) or not (body and b'"error"' in body and is_json(body)):
            body = None
        status, code = max(attempt.status, 400), "not_found" if fault.cannot_take else "invalid_request"
        return Problem(status, code, f"The back end refused it: {quote(fault.message, hidden)}", fault.kind, body=body)
    status, code, words = _WORDS.get(fault.kind, (502, "upstream_error", "The back end failed"))
    status = 503 if attempt.status in (503, 529) else status
    said = f" ({fault.kind})." if discreet or fault.kind is Failure.AUTH else f": {fault.message}"
    rest_s = (fault.rest_s or 1.0) if status in (429, 503) else None
    return Problem(
        status, code, words + said, fault.kind, rest_s, lasts=fault.kind in (Failure.AUTH, Failure.TOO_LARGE)
    )
