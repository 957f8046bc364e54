"""How long a request may wait for a slot, and how long it would have to."""

import math

from trilemma.gateway.dispatch.fleet import Group, Member
from trilemma.gateway.dispatch.lanes import Lane
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.baseline import Baseline
from trilemma.policy.fairness import FairQueue, Line

USUAL_WAIT_S = 10.0
# Shares of a target, for which a request may wait.
_LEAST_SHARE = 0.05
_MOST_SHARE = 0.75
_UNKNOWN_SHARE = 0.1
_HOPELESS_SHARE = 0.5
_BUSY_SHARE = 0.5
_MARGIN = 0.05
_ENOUGH_WAITING = 10  # requests, to fill each slot as it frees
_LEAST_LEFT_OVER = 0.1


def allowed_wait_s(ticket: Ticket) -> float:
    """Returns its `max_wait`, or what its targets leave for waiting. A client may ask for less."""
    allowed_s = ticket.tenant.max_wait_s
    if allowed_s is None:
        allowed_s = _wait_within_targets_s(ticket)
    asked_s = ticket.ask.max_wait_s
    return allowed_s if asked_s is None else min(allowed_s, asked_s)


def _wait_within_targets_s(ticket: Ticket) -> float:
    limits = ticket.limits
    waits_s = []
    for group in ticket.lane.home:
        if limits.ttft_s:
            waits_s.append(_left_of_ttft(limits.ttft_s, group, limits.miss_share))
        if limits.e2e_s:
            waits_s.append(_left_of_e2e(limits.e2e_s, group, limits.miss_share))
    return min(waits_s, default=USUAL_WAIT_S)


def _left_of_ttft(target_s: float, group: Group, miss_share: float) -> float:
    """Leaves room for a queue inside an adaptive pool, where slots free so often that a longer wait gains nothing."""
    left_s = _left_of(target_s, group.first_times, miss_share)
    if not group.pool.adapts or not group.hold_s or not 0 < (room := group.room) < math.inf:
        return left_s
    return min(left_s, max(_BUSY_SHARE * target_s, _ENOUGH_WAITING * group.hold_s / room))


def _left_of_e2e(target_s: float, group: Group, miss_share: float) -> float:
    if not group.hold_times:
        return _UNKNOWN_SHARE * target_s
    return _left_of(target_s, group.hold_times, miss_share)


def _left_of(target_s: float, times: Baseline, miss_share: float) -> float:
    """Returns what the backend's slow times leave of a target. Times that miss it even without a wait do not count."""
    if times.quantile(0.0) >= target_s:
        return _HOPELESS_SHARE * target_s
    slow_s = times.quantile(1 - miss_share / 2, below_s=target_s)
    left_s = (1 - _MARGIN) * target_s - slow_s
    return min(max(left_s, _LEAST_SHARE * target_s), _MOST_SHARE * target_s)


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

    Before any request has ended, and while an adaptive limit grows, only the deadline itself refuses.
    """
    if not serving:
        return math.inf
    groups, slots = {member.group for member in serving}, sum(member.slots for member in serving)
    if any(member.adaptive and member.adaptive.is_growing for member in serving):
        return 0.0
    if not (holds := [group.hold_s for group in groups if group.hold_s is not None]):
        return 0.0
    hold_s = sum(holds) / len(holds)
    oldest = [ticket for member in serving if (ticket := next(iter(member.tickets), None))]
    next_s = min(((own.share.hold_s or hold_s) - (now_s - own.placed_s) for own in oldest), default=0.0)
    higher = sum(count for group in groups for priority, count in group.by_priority.items() if priority > line.priority)
    ahead_s = queue.work_ahead_s(line, line.lane.competes, hold_s)
    return max(0.0, next_s) + ahead_s / max(slots - higher, _LEAST_LEFT_OVER * slots)
