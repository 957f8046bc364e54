"""Plans how one try is kept within a budget. No clock or I/O.

While the budget could pay for the longest reply many times over, the try reserves that and is left alone. Nearer the
end, a stream whose output can be seen is metered: it reserves a small step at a time. Any other try is bounded: it
gets a limit on output, and reserves all of that. Beside other requests its limit is a share of what is free, and a
reply that reaches such a provisional limit is asked for again with all that is affordable.
"""

import bisect
from typing import NamedTuple

from trilemma.gateway.messages import Ask
from trilemma.prices.rates import Prices

LONGEST_OUTPUT = 128_000  # of a model whose own maximum is unknown
OVERDRAFT = 0.04  # the share of a budget that covers the error of estimates
_UNSEEN_INPUT = 200_000  # tokens that a backend may read beyond the body
_UNSEEN_TOOL_CALLS = 10
_PLENTY = 8
_SHARE = 16
_UNSEEN_CALL_TOKENS = 8192  # many backends send a tool call only once it is whole
_MOST_WASTED = 0.25
_LEAST_WHOLE_OUTPUT = 1024
_LEAST_STREAMED_OUTPUT = 32_000  # a stream that has begun cannot be asked for again
STEP_OF_BUDGET = 0.0002
_LEAST_STEP = 8
_LARGEST_STEP = 2048


class Balance(NamedTuple):
    """One account's money. `reserved_usd` is part of `left_usd`, and `holds` counts the tries that reserve it."""

    budget_usd: float
    left_usd: float
    reserved_usd: float
    holds: int


class Quote(NamedTuple):
    """Prices a request on one model. `most_input_tokens` is an upper estimate."""

    prices: Prices
    ask: Ask
    most_input_tokens: int
    pool_tier: str | None = None  # the service tier that the pool's settings put in every request

    def usd(self, output_tokens: int) -> float:
        """Returns the most that the body's input and this much output for each choice can cost."""
        return self._price(self.most_input_tokens, output_tokens)

    def worst_usd(self, output_tokens: int) -> float:
        """Also allows for what the backend may read beyond the body."""
        if not self.ask.needs.reads_more:
            return self.usd(output_tokens)
        tools_usd = _UNSEEN_TOOL_CALLS * self.prices.tool_call_ceiling()
        return self._price(self.most_input_tokens + _UNSEEN_INPUT, output_tokens) + tools_usd

    def affordable(self, balance: Balance, longest: int) -> int:
        """Returns the most output, up to `longest`, that the balance can pay for. It is -1 if the input is too dear."""

        def is_too_dear(output_tokens: int) -> bool:
            if self._price(self.ask.input_tokens, output_tokens) > balance.left_usd + 1e-12:
                return True
            return self.usd(output_tokens) > balance.left_usd + OVERDRAFT * balance.budget_usd

        if not is_too_dear(longest):
            return longest
        return bisect.bisect_left(range(longest), True, key=is_too_dear) - 1

    def output_for(self, usd: float, longest: int) -> int:
        """Returns the output, up to `longest`, that adds this much to the input's cost."""
        return bisect.bisect_right(range(1, longest + 1), self.usd(0) + usd, key=self.usd)

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        surcharges = self.ask.surcharges
        return self.prices.ceiling(
            input_tokens,
            output_tokens * self.ask.choices,
            tier=self.pool_tier or surcharges.tier,
            region=surcharges.region,
            media=surcharges.media,
            long_cache=surcharges.long_cache,
        )


class Plan(NamedTuple):
    """What a try reserves at first, and the limit on output that it is sent with.

    With a `meter_step`, it reports each time that it has written about so many more tokens.
    """

    usd: float
    output_cap: int | None = None
    is_provisional: bool = False
    meter_step: int = 0
    most_output: int | None = None  # of a metered stream that has a limit


def plan_try(
    quote: Quote, balances: list[Balance], *, longest: int, is_visible: bool, long_reply: int | None
) -> Plan | int:
    """Returns the plan for a budget that is near its end, or the index of a balance that cannot pay for the request.

    `longest` is the request's limit on output, or else the model's. `long_reply` is the length of a long one for
    this tenant, or None if the request is to get all that the budget can pay for.
    """
    affordable = longest
    for number, balance in enumerate(balances):
        affordable = quote.affordable(balance, affordable)
        if affordable < min(quote.ask.needs.least_output_tokens, longest):
            return number
    if is_visible:
        step_usd = STEP_OF_BUDGET * min(balance.budget_usd for balance in balances)
        step = max(_LEAST_STEP, quote.output_for(step_usd, _LARGEST_STEP) * quote.ask.choices)
        cap = affordable if affordable < longest else None
        first_tokens = min(affordable, max(1, step // quote.ask.choices))
        if quote.ask.needs.has_tools:
            first_tokens = min(affordable, _UNSEEN_CALL_TOKENS)
        first_usd = _reserved_usd(quote, first_tokens, balances)
        return Plan(first_usd, cap, meter_step=step, most_output=affordable if cap or quote.ask.output_tokens else None)
    output = affordable
    if long_reply is not None:
        output = _provisional_output(quote, balances, affordable, long_reply)
    return Plan(_reserved_usd(quote, output, balances), output or None, is_provisional=output < affordable)


def _provisional_output(quote: Quote, balances: list[Balance], affordable: int, long_reply: int) -> int:
    """Returns a share of what is free, or all that is affordable if a wasted try would use up much of the rest."""
    ask = quote.ask
    least = _LEAST_STREAMED_OUTPUT if ask.streams else max(_LEAST_WHOLE_OUTPUT, long_reply)
    least = max(least + ask.needs.thinking_tokens, ask.needs.least_output_tokens)
    if not ask.streams and quote.usd(least) > _MOST_WASTED * min(balance.left_usd for balance in balances):
        return affordable
    free_usd = min(balance.left_usd - balance.reserved_usd for balance in balances)
    share = quote.output_for(free_usd / _SHARE, affordable)
    # Rounded down to a power of two, so that a backend that refuses it is not offered one just below it next.
    return min(affordable, max(least, 2 ** share.bit_length() // 2))


def has_plenty(balances: list[Balance], usd: float) -> bool:
    """Says whether every balance could pay this many times over, for each try in flight."""
    return all(usd * _PLENTY * (balance.holds + 1) <= balance.left_usd - balance.reserved_usd for balance in balances)


def _reserved_usd(quote: Quote, output_tokens: int, balances: list[Balance]) -> float:
    """Unseen input reserves up to all that is left, so near the end such a request runs alone and is not refused."""
    left_usd = min(balance.left_usd for balance in balances)
    return max(quote.usd(output_tokens), min(quote.worst_usd(output_tokens), left_usd))
