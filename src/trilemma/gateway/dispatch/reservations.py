"""What a request reserves of an account's quotas, and what follows when a pool's account denies it."""

from collections.abc import Iterable

from trilemma.gateway.dispatch.fleet import Group
from trilemma.gateway.dispatch.lanes import Stop
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.messages import Ask
from trilemma.policy.allowance import Amount, Denial

_UNLIMITED = Amount(1)
_LEAST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.25


def wanted_of(ledger: Ledger, name: str, ask: Ask, stops: Iterable[Stop], assumed_output: int) -> Amount | None:
    """Returns the request and the tokens to reserve, or None if a budget needs a price that is unknown."""
    account = ledger.accounts[name]
    if not account.is_limited:
        return _UNLIMITED
    terms = account.terms
    if terms.budgets and any(stop.group.prices_of(stop.model, ledger.unix()) is None for stop in stops):
        return None
    output = ask.choices * (assumed_output if ask.output_tokens is None else ask.output_tokens)
    tokens = ask.input_tokens + output
    if terms.tokens and ask.output_tokens is None:  # our own assumption must not make it too large
        tokens = max(ask.input_tokens, min(tokens, int(terms.tokens.amount)))
    return Amount(1, tokens)


def pause(group: Group, denial: Denial, wanted: Amount, now_s: float) -> None:
    """The pool pauses only briefly, so that a request of a higher priority, or a smaller one, soon gets its turn."""
    group.spent_until_s = now_s + min(max(denial.wait_s, _LEAST_PAUSE_S), _LONGEST_PAUSE_S)
    rates = zip((group.pool.terms.requests, group.pool.terms.tokens), wanted, strict=False)
    group.pace_s = max((amount * rate.window_s / rate.amount for rate, amount in rates if rate), default=0.0)
