"""What the end of a try tells about its back end, and what it used."""

from collections.abc import Callable

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.messages import Fault
from trilemma.policy.adaptive import Sign
from trilemma.policy.allowance import Amount
from trilemma.records.record import Failure, Record

Say = Callable[[str], None]
_OF_A_REQUEST_MAYBE, _CONFIRMS_S = (Failure.SERVER_ERROR, Failure.STREAM_ERROR, Failure.MALFORMED, Failure.EMPTY), 30.0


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


def note_first_output(ticket: Ticket, now_s: float, say: Say) -> None:
    """A long reply must not keep a breaker open, or the slots from moving."""
    assert ticket.member is not None
    member, ticket.has_begun = ticket.member, True
    if member.adaptive:
        member.adaptive.note_latency(ticket.placed_s, now_s, Sign.FIRST_OUTPUT, now_s - ticket.placed_s)
    if ticket.is_probe:
        _succeed(member, now_s, say, probe=True)
        member.breaker.probes, ticket.is_probe = member.breaker.probes - 1, False


def learn_from(
    ticket: Ticket, fault: Fault | None, record: Record | None, now_s: float, say: Say, *, is_shared: bool
) -> None:
    """`is_shared` where there are several tenants."""
    member = ticket.member
    assert member is not None
    if fault and fault.blames:
        _blame(ticket, member, fault, now_s, say, is_shared=is_shared)
    elif record and record.error in (None, Failure.EMPTY):
        _succeed(member, now_s, say, probe=ticket.is_probe)
        _note_times(ticket, member, record, now_s)
        for own in ticket.tries:  # a 404 is a fault after all, if a sibling had the model
            own.member.faults += own.error is Failure.NOT_FOUND and own.member.group is member.group


def _blame(ticket: Ticket, member: Member, fault: Fault, now_s: float, say: Say, *, is_shared: bool) -> None:
    member.faults += 1
    if member.adaptive and (fault.kind in (Failure.QUOTA, Failure.TIMEOUT) or fault.rest_s):
        member.adaptive.note_overload(ticket.placed_s, now_s)
    if fault.rest_s:
        member.rests_until_s = max(member.rests_until_s, now_s + fault.rest_s)
        return
    if is_shared and fault.kind in _OF_A_REQUEST_MAYBE and not _is_confirmed(member, ticket.tenant.name, now_s):
        return
    was_open = member.breaker.is_open
    member.breaker.fail(now_s, probe=ticket.is_probe)
    if member.breaker.is_open and not was_open:
        say(f"The breaker of {member.name} is open. The last fault was {fault.kind}: {fault.message}")


def _is_confirmed(member: Member, tenant: str, now_s: float) -> bool:
    """One tenant's requests may be what breaks it, and must not take it from the others."""
    others = {name: at_s for name, at_s in member.failed_for.items() if name != tenant}
    member.failed_for = dict([*others.items()][-1:]) | {tenant: now_s}
    return member.breaker.is_open or any(now_s - at_s < _CONFIRMS_S for at_s in others.values())


def _succeed(member: Member, now_s: float, say: Say, *, probe: bool) -> None:
    was_open, member.served_s = member.breaker.is_open, now_s
    member.breaker.succeed(probe=probe)
    if was_open and not member.breaker.is_open:
        say(f"The breaker of {member.name} is closed.")


def _note_times(ticket: Ticket, member: Member, record: Record, now_s: float) -> None:
    hold_s, adaptive, tpot_s = now_s - ticket.placed_s, member.adaptive, ticket.tenant.tpot_s
    member.group.note_hold(hold_s)
    ticket.share.note_hold(hold_s)
    if record.ttft_ms is None:
        if adaptive:
            adaptive.note_latency(ticket.placed_s, now_s, Sign.WHOLE_PER_TOKEN, hold_s / (record.output_tokens or 1))
        return
    member.group.note_first_output(first_s := max(0.0, record.ttft_ms - record.held_ms) / 1000)
    if adaptive and not ticket.has_begun:
        adaptive.note_latency(ticket.placed_s, now_s, Sign.FIRST_OUTPUT, first_s)
    if adaptive and tpot_s and (steps := max((record.output_tokens or 0) - 1, len(record.gaps_us))):
        adaptive.note_pace(ticket.placed_s, missed=sum(record.gaps_us) / 1e6 / steps > tpot_s)
