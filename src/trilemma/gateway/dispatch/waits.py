"""How long a request may wait for a slot, and how long it would have to."""

import math

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.lanes import Lane
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.fairness import FairQueue, Line

USUAL_WAIT_S = 10.0
_LEAST_SHARE, _MOST_SHARE, _SPREADS = 0.05, 0.75, 3
_LEAST_LEFT_OVER = 0.1


def allowed_wait_s(ticket: Ticket) -> float:
    """Under a TTFT target, what a slow first output leaves of it, up to three quarters. A client may ask for less."""
    tenant, asked_s = ticket.tenant, ticket.ask.max_wait_s
    if tenant.max_wait_s is not None:
        allowed_s = tenant.max_wait_s
    elif tenant.ttft_s:
        slow_s = 0.0
        for group in ticket.lane.home:
            slow_s = max(slow_s, group.first_s + _SPREADS * group.first_spread_s)
        allowed_s = min(max(tenant.ttft_s - slow_s, _LEAST_SHARE * tenant.ttft_s), _MOST_SHARE * tenant.ttft_s)
    else:
        allowed_s = USUAL_WAIT_S
    return allowed_s if asked_s is None else min(allowed_s, asked_s)


def expected_wait_s(queue: FairQueue[Ticket, Lane], line: Line[Lane], serving: list[Member], now_s: float) -> float:
    """For a slot, or for a pool that is resting or has used up its quota, whichever comes first."""
    wait_s = _for_a_slot(queue, line, serving, now_s)
    if (reopens_s := line.lane.reopens_s(now_s)) < math.inf:
        paces = [stop.group.pace_s for stop in line.lane.stops if stop.group.spent_until_s > now_s]
        ahead = queue.work_ahead_s(line, line.lane.competes, 1.0) / (line.share.hold_s or 1.0)
        wait_s = min(wait_s, reopens_s - now_s + ahead * min(paces, default=0.0) / (len(paces) or 1))
    return wait_s


def _for_a_slot(queue: FairQueue[Ticket, Lane], line: Line[Lane], serving: list[Member], now_s: float) -> float:
    """Until the next slot frees, and those ahead have had theirs from the slots that higher priorities leave.

    Before any request has ended nothing is known, and then only the deadline itself refuses.
    """
    if not serving:
        return math.inf
    groups, slots = {member.group for member in serving}, sum(member.slots for member in serving)
    if not (holds := [group.hold_s for group in groups if group.hold_s is not None]):
        return 0.0
    hold_s = sum(holds) / len(holds)
    oldest = [ticket for member in serving if (ticket := next(iter(member.tickets), None))]
    next_s = min(((own.share.hold_s or hold_s) - (now_s - own.placed_s) for own in oldest), default=0.0)
    higher = sum(count for group in groups for priority, count in group.by_priority.items() if priority > line.priority)
    ahead_s = queue.work_ahead_s(line, line.lane.competes, hold_s)
    return max(0.0, next_s) + ahead_s / max(slots - higher, _LEAST_LEFT_OVER * slots)
