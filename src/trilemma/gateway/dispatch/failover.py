"""Decides whether a request that failed or is silent may go to another backend. No clock or I/O."""

import math

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.messages import Fault
from trilemma.gateway.setup import Setup
from trilemma.records.record import Failure
from trilemma.wire.causes import Cause


def may_move(ticket: Ticket, member: Member, setup: Setup) -> bool:
    """Says whether a try that is still open has no output, a try left, and a healthy backend to go to."""
    if ticket.has_begun or not _has_a_try_left(ticket, setup):
        return False
    return any(other is not member and other.is_well and not other.group.is_capped for other in ticket.lane.left())


def is_hung(ticket: Ticket, member: Member, silent_s: float, setup: Setup, now_s: float) -> bool:
    """Says whether a silent try is worth giving up.

    It is not if its backend has served others meanwhile, or if an earlier try was silent too, since the silence is
    then the request's own. Nor is it if a new try could not take as long as this one has.
    """
    if member.served_s > now_s - silent_s:
        return False
    if any(earlier.error is Failure.TIMEOUT for earlier in ticket.tries):
        return False
    return _can_finish(ticket, now_s - ticket.placed_s, setup, now_s)


def may_try_again(ticket: Ticket, member: Member, fault: Fault, setup: Setup, now_s: float) -> bool:
    """Says whether the try that has just failed may be followed by another.

    A backend that worked on the request for some time shows that it takes longer. One that hung shows nothing.
    """
    needed_s = now_s - ticket.placed_s
    if fault.kind in (Failure.TIMEOUT, Failure.CONNECT):
        needed_s = member.group.first_s
    return _has_a_try_left(ticket, setup) and _can_finish(ticket, needed_s, setup, now_s)


def goes_first(ticket: Ticket, member: Member, fault: Fault) -> bool:
    """Says whether a failed request passes those who wait. If all that overflow turns down did, all traffic would."""
    return member.group in ticket.lane.home and fault.cause in (Cause.BACKEND, Cause.ACCOUNT)


def _has_a_try_left(ticket: Ticket, setup: Setup) -> bool:
    """Counts the open try as failed."""
    failed = [earlier for earlier in ticket.tries if earlier.error]
    return len(failed) + 1 < (setup.attempts or math.inf)


def _can_finish(ticket: Ticket, needed_s: float, setup: Setup, now_s: float) -> bool:
    return now_s + needed_s < ticket.ask.arrived_s + setup.bounds.timeout_s
