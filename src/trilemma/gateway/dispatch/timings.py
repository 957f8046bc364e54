"""Learns a backend's speed and capacity from the times of its replies."""

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.adaptive import Sign
from trilemma.records.record import Record


def note_first_output_time(ticket: Ticket, member: Member, now_s: float) -> None:
    """Tells the adaptive limit that a stream's output has begun."""
    if member.adaptive:
        member.adaptive.note_latency(ticket.placed_s, now_s, Sign.FIRST_OUTPUT, now_s - ticket.placed_s)


def note_backpressure(ticket: Ticket, member: Member, now_s: float) -> None:
    """Tells the adaptive limit that the backend refused a request as one too many, or left it unanswered."""
    if member.adaptive:
        member.adaptive.note_overload(ticket.placed_s, now_s)


def note_times(ticket: Ticket, member: Member, record: Record, now_s: float) -> None:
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
