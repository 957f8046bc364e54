"""The reasons for which the dispatcher rejects a request, in words for its client."""

import math

from trilemma.gateway.messages import Problem, overloaded
from trilemma.gateway.setup import Tenant
from trilemma.policy.admission import DEFAULT_WAIT_S
from trilemma.policy.limits import Amount, Denial, Limits
from trilemma.records.record import Failure
from trilemma.units import format_ms

QUEUE_FULL = overloaded("queue_full", "The service is overloaded, and its queue is full.")
SHED = overloaded("shed", "The service is overloaded, and takes nothing that would have to wait.")
READ_TOO_LATE = overloaded("gateway_overloaded", "The gateway was too busy to read this request in time.")
BUDGET_SPENT = Problem(429, "insufficient_quota", "This key's budget ran out.", Failure.TENANT_LIMIT, is_permanent=True)
CAP_SPENT = overloaded("spend_cap", "This model's backend reached its spending cap.", 60.0)
UNPRICED = Problem(403, "model_unpriced", "This key has a budget, and that model's price is unknown.", param="model")
HOLDER_DOWN = Problem(
    503, "no_backend", "The backend that holds what this request names is down.", Failure.CONNECT, 1.0
)
HOLDER_NOT_ALLOWED = Problem(
    400, "holder_gone", "The backend that holds what this request names may not serve it. Send the content itself."
)

_MAX_RETRY_AFTER_S = 60.0
_MIN_READ_DELAY_S = 1.0  # a shorter delay is no proof of overload
_READ_DELAY_SHARE = 0.75  # of a TTFT target


def is_read_too_late(tenant: Tenant, waited_s: float) -> bool:
    """Says whether a request used up its tenant's longest wait before the gateway read it.

    Shedding such requests lets a worker that is out of CPU catch up.
    """
    if waited_s <= _MIN_READ_DELAY_S:
        return False
    if tenant.max_wait_s is not None:
        return waited_s > tenant.max_wait_s
    if tenant.ttft_s:
        return waited_s > _READ_DELAY_SHARE * tenant.ttft_s
    return waited_s > DEFAULT_WAIT_S


def deadline_exceeded(wait_s: float, allowed_s: float) -> Problem:
    """Returns the problem of a request that cannot get a slot within its allowed wait."""
    message = f"The service is overloaded, and cannot begin this request within {format_ms(max(0, allowed_s) * 1000)}."
    return overloaded("deadline", message, min(_MAX_RETRY_AFTER_S, wait_s - allowed_s))


def no_backend(wait_s: float, *, was_denied: bool) -> Problem:
    """Returns the problem of a request that no backend can take for `wait_s`. It `was_denied` by a pool's limits."""
    if wait_s < math.inf:
        return Problem(
            429, "upstream_rate_limit", "This model's backends are over their limits.", Failure.QUOTA, wait_s
        )
    if was_denied:
        message = "This model's backends have too little left of their cap or quota."
        return overloaded("spend_cap", message, _MAX_RETRY_AFTER_S)
    return Problem(503, "no_backend", "No backend of this model is up.", Failure.CONNECT, 1.0)


def api_not_served(model: str, api: str) -> Problem:
    """Returns the problem of a request in an API that none of its model's backends speaks."""
    message = f"No backend of {model!r} that this key may use speaks the {api} API."
    return Problem(404, "api_not_served", message, Failure.NOT_FOUND, param="model")


def out_of_region(model: str) -> Problem:
    """Returns the problem of a sensitive request whose only allowed pools are outside its tenant's regions."""
    message = f"This request is sensitive, and the first rank of {model!r} has no pool in this key's regions."
    return Problem(403, "region_refused", message, Failure.AUTH)


def limit_exceeded(denial: Denial, limits: Limits, wanted: Amount) -> Problem:
    """Returns the problem of a request that its tenant's account denied."""
    if denial.limit == "ledger":
        return Problem(503, "limits_unavailable", "The store of limits is down.", Failure.SERVER_ERROR, denial.wait_s)
    if denial.limit == "size" and limits.tokens:
        message = (
            f"This request may take {wanted.tokens:,} tokens, and this key's limit is {limits.tokens.amount:,.0f}."
            " Shorten it, or its output."
        )
        return Problem(429, "larger_than_quota", message, Failure.TENANT_LIMIT, is_permanent=True)
    if denial.limit == "budget" and denial.is_final:
        message = "This key's budget has too little left for this request."
        return Problem(429, "insufficient_quota", message, Failure.TENANT_LIMIT, denial.wait_s, is_permanent=True)
    if denial.limit == "budget":
        message = "What is left of this key's budget is reserved, for requests in flight or for other gateways."
    elif denial.limit == "in_flight":
        message = f"This key may have {limits.in_flight} requests at once."
    else:
        rate = limits.requests if denial.limit == "requests" else limits.tokens
        message = f"This key may use {rate.amount:,g} {denial.limit} in {rate.window_s:g} s." if rate else ""
    return Problem(429, "rate_limit_exceeded", message, Failure.TENANT_LIMIT, denial.wait_s)
