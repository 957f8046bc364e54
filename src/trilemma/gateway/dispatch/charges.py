"""Prices an attempt: what it reserves beforehand, how it is kept within a budget, and what it cost. No clock or I/O.

While the budget could pay for the longest reply many times over, an attempt reserves that and is left alone. Nearer the
end, a stream whose output can be seen is metered: it reserves a small step at a time. Any other attempt is bounded: it
gets a limit on output, and reserves all of that. Beside other requests its limit is a share of what is free, and a
reply that reaches such a provisional limit is requested again with all that is affordable.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import GatewayTarget, Ticket
from trilemma.gateway.messages import AdmissionRequest
from trilemma.gateway.setup import Pool
from trilemma.policy.limits import Amount
from trilemma.pricing.charging import price_record
from trilemma.pricing.price_lists import Prices
from trilemma.records.record import NO_BILLING, Billing, Record, normalize_tier, requested_tier

OVERDRAFT = 0.04  # the share of a budget that covers the error of estimates
STEP_OF_BUDGET = 0.0002  # the share of a budget that a metered stream reserves at a time
_MIN_STEP_TOKENS = 8
_MAX_STEP_TOKENS = 2048

_UNSEEN_INPUT = 200_000  # tokens that a backend may read beyond the body
_UNSEEN_TOOL_CALLS = 10
_UNSEEN_CALL_TOKENS = 8192  # many backends send a tool call only once it is whole

_PLENTY_FACTOR = 8
_FREE_BUDGET_DIVISOR = 16  # a provisional limit gets this fraction of the money that is free
_MAX_WASTED_SHARE = 0.25
_MIN_WHOLE_OUTPUT = 1024
_MIN_STREAMED_OUTPUT = 32_000  # a stream that has begun cannot be requested again
_UNLIMITED = Amount(requests=1)


def price_attempt(ticket: Ticket, record: Record | None, ledger: Ledger) -> Amount:
    """Returns what an attempt used of its tenant's account, and puts the cost in its record."""
    if record is None or record.input_tokens is None or ticket.stop is None:
        return Amount(1)
    target = ticket.stop
    now_unix = ledger.unix()
    prices = target.group.prices_of(target.model, now_unix)
    record.billing = _resolve_billing(record, target.model, prices, attempt_tier(ticket, target.group.pool))
    tokens = _billed_tokens(record)
    priced = price_record(prices, now_unix, record)
    if priced is None:
        return Amount(1, tokens)
    usd = priced.usd
    record.cost_usd = round(usd, 12)
    record.unpriced = priced.unpriced or None
    # An attempt that a backend failed, and that goes on elsewhere, has neither output nor an error in its record.
    if ticket.replica_share and (record.output_tokens is not None or record.error):
        usd = ticket.replica_share.usd()
        record.replica_usd = round(usd, 12)
    return Amount(1, tokens, usd)


def attempt_tier(ticket: Ticket, pool: Pool) -> str | None:
    """Returns the tier or speed that an attempt asks its backend for. A pool's own `body` comes before the client's."""
    tier = requested_tier(pool.body) if pool.body else None
    if tier:
        return tier
    if ticket.ask.surcharges.tier and (pool.dialect == "openai" or ticket.ask.api == "anthropic"):
        return normalize_tier(ticket.ask.surcharges.tier)
    return None


def _resolve_billing(record: Record, model: str, prices: Prices | None, tier: str | None) -> Billing | None:
    """Returns a reply's billing details, without the model if that is the requested one.

    Where the reply names no tier, the requested one counts.
    """
    billing = record.billing or NO_BILLING
    if billing.model == model:
        billing = replace(billing, model=None)
    if tier and prices and not billing.names_a_tier and (tier in prices.tiers or tier in prices.factors):
        billing = replace(billing, tiers=(tier, *billing.tiers))
    return None if billing == NO_BILLING else billing


def _billed_tokens(record: Record) -> int:
    if record.billing and record.billing.iterations:
        return sum(call.input_tokens + call.output_tokens for call in record.billing.iterations)
    return (record.input_tokens or 0) + (record.output_tokens or 0)


def estimate_reservation(
    ledger: Ledger, name: str, request: AdmissionRequest, targets: Iterable[GatewayTarget], assumed_output: int
) -> Amount | None:
    """Returns the request and the tokens to reserve, or None if a budget needs a price that is unknown."""
    account = ledger.accounts[name]
    if not account.is_limited:
        return _UNLIMITED
    limits = account.terms
    if limits.budgets and any(target.group.prices_of(target.model, ledger.unix()) is None for target in targets):
        return None
    output_tokens = assumed_output if request.output_tokens is None else request.output_tokens
    tokens = request.input_tokens + request.choices * output_tokens
    if limits.tokens and request.output_tokens is None:  # our own assumption must not make it too large
        tokens = max(request.input_tokens, min(tokens, int(limits.tokens.amount)))
    return Amount(1, tokens)


class BudgetBalance(NamedTuple):
    """One account's money. `reserved_usd` is part of `left_usd`, and `holds` counts the attempts that reserve it."""

    budget_usd: float
    left_usd: float
    reserved_usd: float
    holds: int


class PriceQuote(NamedTuple):
    """The price of one request on one model, for any length of output. `max_input_tokens` is an upper estimate."""

    prices: Prices
    request: AdmissionRequest
    max_input_tokens: int
    pool_tier: str | None = None  # the service tier that the pool's settings put in every request

    def usd(self, output_tokens: int) -> float:
        """Returns the most that the body's input and this much output for each choice can cost."""
        return self._price(self.max_input_tokens, output_tokens)

    def worst_usd(self, output_tokens: int) -> float:
        """Returns the same as `usd`, plus the most that the backend may read beyond the body."""
        if not self.request.needs.reads_more:
            return self.usd(output_tokens)
        tools_usd = _UNSEEN_TOOL_CALLS * self.prices.tool_call_ceiling()
        return self._price(self.max_input_tokens + _UNSEEN_INPUT, output_tokens) + tools_usd

    def affordable(self, balance: BudgetBalance, longest: int) -> int:
        """Returns the most output, up to `longest`, that the balance can pay for, or -1 if not even the input."""

        def is_too_expensive(output_tokens: int) -> bool:
            if self._price(self.request.input_tokens, output_tokens) > balance.left_usd + 1e-12:
                return True
            return self.usd(output_tokens) > balance.left_usd + OVERDRAFT * balance.budget_usd

        if not is_too_expensive(longest):
            return longest
        return bisect.bisect_left(range(longest), True, key=is_too_expensive) - 1

    def output_within(self, usd: float, longest: int) -> int:
        """Returns the output, up to `longest`, that adds this much to the input's cost."""
        return bisect.bisect_right(range(1, longest + 1), self.usd(0) + usd, key=self.usd)

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        surcharges = self.request.surcharges
        return self.prices.ceiling(
            input_tokens,
            output_tokens * self.request.choices,
            tier=self.pool_tier or surcharges.tier,
            region=surcharges.region,
            media=surcharges.media,
            long_cache=surcharges.long_cache,
        )


class SpendingPlan(NamedTuple):
    """What an attempt reserves at first, and the limit on output that it is sent with.

    With a `meter_step`, it reports each time that it has written about so many more tokens.
    """

    usd: float
    output_cap: int | None = None
    is_provisional: bool = False
    meter_step: int = 0
    max_output: int | None = None  # of a metered stream that has a limit


def plan_spending(
    quote: PriceQuote, balances: list[BudgetBalance], *, longest: int, is_visible: bool, long_reply: int | None
) -> SpendingPlan | int:
    """Returns the plan for a budget that is near its end, or the index of a balance that cannot pay for the request.

    `longest` is the request's limit on output, or else the model's. `long_reply` is the length of a long one for
    this tenant, or None if the request is to get all that the budget can pay for.
    """
    affordable = longest
    for number, balance in enumerate(balances):
        affordable = quote.affordable(balance, affordable)
        if affordable < min(quote.request.needs.least_output_tokens, longest):
            return number
    if is_visible:
        step_usd = STEP_OF_BUDGET * min(balance.budget_usd for balance in balances)
        step = max(_MIN_STEP_TOKENS, quote.output_within(step_usd, _MAX_STEP_TOKENS) * quote.request.choices)
        cap = affordable if affordable < longest else None
        first_tokens = min(affordable, max(1, step // quote.request.choices))
        if quote.request.needs.has_tools:
            first_tokens = min(affordable, _UNSEEN_CALL_TOKENS)
        first_usd = _reserved_usd(quote, first_tokens, balances)
        max_output = affordable if cap or quote.request.output_tokens else None
        return SpendingPlan(first_usd, cap, meter_step=step, max_output=max_output)
    output = affordable
    if long_reply is not None:
        output = _provisional_output(quote, balances, affordable, long_reply)
    return SpendingPlan(_reserved_usd(quote, output, balances), output or None, is_provisional=output < affordable)


def _provisional_output(quote: PriceQuote, balances: list[BudgetBalance], affordable: int, long_reply: int) -> int:
    """Returns a share of what is free, or all that is affordable if a wasted attempt would use up much of the rest."""
    request = quote.request
    min_output = _MIN_STREAMED_OUTPUT if request.streams else max(_MIN_WHOLE_OUTPUT, long_reply)
    min_output = max(min_output + request.needs.thinking_tokens, request.needs.least_output_tokens)
    if not request.streams and quote.usd(min_output) > _MAX_WASTED_SHARE * min(
        balance.left_usd for balance in balances
    ):
        return affordable
    free_usd = min(balance.left_usd - balance.reserved_usd for balance in balances)
    share = quote.output_within(free_usd / _FREE_BUDGET_DIVISOR, affordable)
    # Rounded down to a power of two, so that a backend that refuses it is not offered one just below it next.
    return min(affordable, max(min_output, 2 ** share.bit_length() // 2))


def has_plenty(balances: list[BudgetBalance], usd: float) -> bool:
    """Says whether every balance could pay this many times over, for each attempt in flight."""
    return all(
        usd * _PLENTY_FACTOR * (balance.holds + 1) <= balance.left_usd - balance.reserved_usd for balance in balances
    )


def _reserved_usd(quote: PriceQuote, output_tokens: int, balances: list[BudgetBalance]) -> float:
    """Returns what to reserve for so much output.

    Unseen input reserves up to all that is left, so near the end such a request runs alone and is not rejected.
    """
    left_usd = min(balance.left_usd for balance in balances)
    return max(quote.usd(output_tokens), min(quote.worst_usd(output_tokens), left_usd))
