"""Why the dispatcher turns a request away, in words for its client."""

import math

from trilemma.gateway.problems import Problem, overloaded
from trilemma.policy.allowance import Amount, Denial, Terms
from trilemma.records.record import Failure
from trilemma.units import format_ms

QUEUE_FULL = overloaded("queue_full", "The service is overloaded, and its queue is full.")
SHED = overloaded("shed", "The service is overloaded, and takes nothing that would have to wait.")
BUDGET_SPENT = Problem(429, "insufficient_quota", "This key's budget ran out.", Failure.TENANT_LIMIT, lasts=True)
CAP_SPENT = overloaded("spend_cap", "This model's back end reached its spending cap.", 60.0)
HOLDER_DOWN = Problem(
    503, "no_backend", "The backend that holds what this request names is down.", Failure.CONNECT, 1.0
)
HOLDER_OUT_OF_REACH = Problem(
    400, "holder_gone", "The backend that holds what this request names may not serve it. Send the content itself."
)
UNPRICED = Problem(403, "model_unpriced", "This key has a budget, and that model's price is unknown.", param="model")


def too_late(wait_s: float, allowed_s: float) -> Problem:
    message = f"The service is overloaded, and cannot begin this request within {format_ms(max(0, allowed_s) * 1000)}."
    return overloaded("deadline", message, min(60.0, wait_s - allowed_s))


def unavailable(wait_s: float, *, closed: bool) -> Problem:
    """With a time, back ends have asked for a pause or reached their limits. A `closed` pool refused this request."""
    if wait_s == math.inf and closed:
        return overloaded("spend_cap", "This model's back ends have too little left of their cap or quota.", 60.0)
    if wait_s == math.inf:
        return Problem(503, "no_backend", "No back end of this model is up.", Failure.CONNECT, 1.0)
    return Problem(429, "upstream_rate_limit", "This model's back ends are over their limits.", Failure.QUOTA, wait_s)


def not_in_this_api(model: str, api: str) -> Problem:
    message = f"No back end of {model!r} that this key may use speaks the {api} API."
    return Problem(404, "api_not_served", message, Failure.NOT_FOUND, param="model")


def out_of_region(model: str) -> Problem:
    message = f"This request is sensitive, and the first rank of {model!r} has no pool in this key's regions."
    return Problem(403, "region_refused", message, Failure.AUTH)


def denied(denial: Denial, terms: Terms, wanted: Amount) -> Problem:
    limit, wait_s, lasts = denial
    if limit == "ledger":
        return Problem(503, "limits_unavailable", "The store of limits is down.", Failure.SERVER_ERROR, wait_s)
    if limit == "size" and terms.tokens:
        message = f"This request may take {wanted.tokens:,} tokens, and this key's limit is {terms.tokens.amount:,.0f}."
        message += " Shorten it, or its output."
        return Problem(429, "larger_than_quota", message, Failure.TENANT_LIMIT, lasts=True)
    if limit == "budget" and lasts:
        message = "This key's budget has too little left for this request."
        return Problem(429, "insufficient_quota", message, Failure.TENANT_LIMIT, wait_s, lasts=True)
    words = {
        "budget": "What is left of this key's budget is reserved, for requests in flight or for other gateways.",
        "in_flight": f"This key may have {terms.in_flight} requests at once.",
    }
    rate = terms.requests if limit == "requests" else terms.tokens
    message = words.get(limit) or (f"This key may use {rate.amount:,g} {limit} in {rate.window_s:g} s." if rate else "")
    return Problem(429, "rate_limit_exceeded", message, Failure.TENANT_LIMIT, wait_s)
