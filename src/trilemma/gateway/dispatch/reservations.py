"""What a request reserves of an account, and what follows when a pool's account denies it."""

from collections.abc import Iterable

from trilemma.gateway.dispatch.fleet import Group
from trilemma.gateway.dispatch.lanes import Stop
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.messages import Ask
from trilemma.policy.allowance import Amount, Denial

LONGEST_LIKELY_OUTPUT = 32_000
_UNLIMITED = Amount(1)
_LEAST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.25


def wanted_of(ledger: Ledger, name: str, ask: Ask, stops: Iterable[Stop], assumed_output: int) -> Amount | None:
    """With the most that it may cost at any of these stops. None if a budget needs a price that is unknown."""
    account = ledger.accounts[name]
    if not account.is_limited:
        return _UNLIMITED
    terms, usd = account.terms, 0.0
    output = ask.choices * (assumed_output if ask.output_tokens is None else ask.output_tokens)
    for stop in stops if terms.budgets else ():
        if (prices := stop.group.prices_of(stop.model, ledger.unix())) is None:
            return None
        usd = max(usd, prices.ceiling(ask.input_tokens, output))
    tokens = ask.input_tokens + output
    if terms.tokens and ask.output_tokens is None:  # our own assumption must not make it too large
        tokens = max(ask.input_tokens, min(tokens, int(terms.tokens.amount)))
    return Amount(1, tokens, usd)


def output_cap(ledger: Ledger, ticket: Ticket, stop: Stop, assumed_output: int) -> int | None:
    """Near the end of a budget, a request is held to the output that it reserved.

    Before that it is left alone, since a limit of ours could cut an answer short, or overrun the model's context.
    """
    ask = ticket.ask
    for name in (ticket.account, stop.group.account) if ask.output_tokens != 0 else ():
        account = ledger.accounts[name]
        if account.terms.budgets and (prices := stop.group.prices_of(stop.model, now_unix := ledger.unix())):
            longest_usd = prices.ceiling(ask.input_tokens, LONGEST_LIKELY_OUTPUT * ask.choices)
            if account.left_usd(now_unix) < longest_usd * account.holds:
                return ask.output_tokens or assumed_output
    return None


def pause(group: Group, denial: Denial, wanted: Amount, now_s: float) -> None:
    """The pool pauses only briefly, so that a request of a higher priority, or a smaller one, soon gets its turn."""
    group.spent_until_s = now_s + min(max(denial.wait_s, _LEAST_PAUSE_S), _LONGEST_PAUSE_S)
    rates = zip((group.pool.terms.requests, group.pool.terms.tokens), wanted, strict=False)
    group.pace_s = max((amount * rate.window_s / rate.amount for rate, amount in rates if rate), default=0.0)
