"""Prices what a try used."""

from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.allowance import Amount
from trilemma.records.record import Record


def use_of(ticket: Ticket, record: Record | None, ledger: Ledger) -> Amount:
    """Also puts the cost in the record."""
    if record is None or record.input_tokens is None or ticket.stop is None:
        return Amount(1)
    given, made, now_unix = record.input_tokens, record.output_tokens or 0, ledger.unix()
    if (prices := ticket.stop.group.prices_of(ticket.stop.model, now_unix)) is None:
        return Amount(1, given + made)
    cached, written, reasoning = record.cached_tokens or 0, record.cache_write_tokens or 0, record.reasoning_tokens or 0
    usd = prices.cost_of_one(now_unix, given, made, cached, written, reasoning, record.cache_write_1h_tokens or 0)
    record.cost_usd = round(usd, 12)
    return Amount(1, given + made, usd)
