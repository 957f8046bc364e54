"""What the end of a try tells about the health of its backend."""

from collections.abc import Callable

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.dispatch.timings import note_backpressure, note_first_output_time, note_times
from trilemma.gateway.messages import Fault
from trilemma.records.record import Failure, Record
from trilemma.wire.causes import Cause

Say = Callable[[str], None]
_OF_A_REQUEST_MAYBE = (Failure.SERVER_ERROR, Failure.STREAM_ERROR, Failure.MALFORMED, Failure.EMPTY)
_NOT_THE_BACKENDS = (Failure.TOO_LARGE, Failure.GENERATOR)
_CONFIRMS_S = 30.0
_REFUSALS_BEFORE_A_REST = 5
_REST_S = 1.0
_QUIET_S = 300.0


def note_first_output(ticket: Ticket, now_s: float, say: Say) -> None:
    """A long reply must not keep a breaker open, or the slots from moving."""
    assert ticket.member is not None
    member, ticket.has_begun = ticket.member, True
    note_first_output_time(ticket, member, now_s)
    if ticket.is_probe:
        _succeed(member, now_s, say, probe=True)
        member.breaker.probes, ticket.is_probe = member.breaker.probes - 1, False


def learn_from(
    ticket: Ticket, fault: Fault | None, record: Record | None, now_s: float, say: Say, *, is_shared: bool
) -> None:
    """`is_shared` where there are several tenants."""
    member = ticket.member
    assert member is not None
    if fault and fault.cause is Cause.BACKPRESSURE:
        _back_off(ticket, member, fault, now_s)
    elif fault and fault.cause in (Cause.BACKEND, Cause.ACCOUNT) and fault.kind not in _NOT_THE_BACKENDS:
        _blame(ticket, member, fault, now_s, say, is_shared=is_shared)
    elif record and record.error in (None, Failure.EMPTY):
        _succeed(member, now_s, say, probe=ticket.is_probe)
        note_times(ticket, member, record, now_s)
        for own in ticket.tries:  # a 404 is a fault after all, if a sibling had the model
            own.member.faults += own.error is Failure.NOT_FOUND and own.member.group is member.group


def _back_off(ticket: Ticket, member: Member, fault: Fault, now_s: float) -> None:
    """Sends a busy backend less. It rests for as long as it asked, or briefly if it keeps refusing everything."""
    note_backpressure(ticket, member, now_s)
    member.breaker.refusals += 1
    rest_s = fault.rest_s or 0.0
    if member.breaker.refusals >= _REFUSALS_BEFORE_A_REST and len(member.tickets) == 1:
        rest_s = max(rest_s, _REST_S)
    member.rests_until_s = max(member.rests_until_s, now_s + rest_s)


def _blame(ticket: Ticket, member: Member, fault: Fault, now_s: float, say: Say, *, is_shared: bool) -> None:
    member.faults += 1
    if fault.kind is Failure.TIMEOUT and member.served_s > ticket.placed_s:
        return  # it served others meanwhile, so the trouble is this reply's
    if fault.kind is Failure.TIMEOUT:
        note_backpressure(ticket, member, now_s)
    may_be_the_requests = fault.kind in _OF_A_REQUEST_MAYBE
    if fault.cause is Cause.ACCOUNT:
        # A 400 may quote the request, and a 403 may be about the model that it named.
        may_be_the_requests = fault.status not in (401, 402, 429)
        if now_s >= member.breaker.quiet_until_s:
            member.breaker.quiet_until_s = now_s + _QUIET_S
            say(f"Back end {member.name} refused the gateway's key or account: {fault.message}")
    if is_shared and may_be_the_requests and not _is_confirmed(member, ticket.tenant.name, now_s):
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
