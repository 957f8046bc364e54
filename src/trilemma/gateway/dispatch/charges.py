"""Prices what a try used."""

from msgspec.structs import replace

from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.setup import Pool
from trilemma.policy.allowance import Amount
from trilemma.prices.charging import price_of_record
from trilemma.prices.rates import Prices
from trilemma.records.billing import NO_BILLING, Billing, tier_asked_in, tier_name
from trilemma.records.record import Record


def use_of(ticket: Ticket, record: Record | None, ledger: Ledger) -> Amount:
    """Returns what a try used of its tenant's account, and puts the cost in its record."""
    if record is None or record.input_tokens is None or ticket.stop is None:
        return Amount(1)
    stop = ticket.stop
    now_unix = ledger.unix()
    prices = stop.group.prices_of(stop.model, now_unix)
    record.billing = _billing_of(record, stop.model, prices, asked_tier(ticket, stop.group.pool))
    tokens = _billed_tokens(record)
    priced = price_of_record(prices, now_unix, record)
    if priced is None:
        return Amount(1, tokens)
    usd = priced.usd
    record.cost_usd = round(usd, 12)
    record.unpriced = priced.unpriced or None
    # A try that a backend failed, and that goes on elsewhere, has neither output nor an error in its record.
    if ticket.replica_share and (record.output_tokens is not None or record.error):
        usd = ticket.replica_share.usd()
        record.replica_usd = round(usd, 12)
    return Amount(1, tokens, usd)


def asked_tier(ticket: Ticket, pool: Pool) -> str | None:
    """Returns the tier or speed that a try asks its backend for. A pool's own `body` comes before the client's."""
    if pool.body and (tier := tier_asked_in(pool.body)):
        return tier
    if ticket.ask.surcharges.tier and (pool.dialect == "openai" or ticket.ask.api == "anthropic"):
        return tier_name(ticket.ask.surcharges.tier)
    return None


def _billing_of(record: Record, model: str, prices: Prices | None, tier: str | None) -> Billing | None:
    """Leaves out the model if it is the one asked for. Where the reply names no tier, the one asked for counts."""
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
