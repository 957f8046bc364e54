"""Learns a backend's speed and capacity from the times of its replies."""

import math

from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.policy.start_tracker import Sent
from trilemma.records.record import Record

_USUAL_FIRST_OUTPUT_S = 2.0  # stands in for a TTFT target
_FIRST_OUTPUT_SHARE = 0.25  # of an E2E target
_MEMORY = 0.05


def note_sent(ticket: Ticket, member: Member) -> None:
    """Tells the adaptive limit that a request has taken a slot."""
    if member.adaptive is None:
        return
    limits = ticket.limits
    first_output_s = limits.ttft_s or min(_USUAL_FIRST_OUTPUT_S, _FIRST_OUTPUT_SHARE * (limits.e2e_s or math.inf))
    member.adaptive.heed_target(first_output_s, limits.miss_share)
    request = Sent(ticket.placed_s, ticket.ask.arrived_s + first_output_s, ticket.ask.streams)
    member.sent[ticket] = request
    member.adaptive.starts.note_sent(request)


def note_left(ticket: Ticket, member: Member, now_s: float) -> None:
    """Tells the adaptive limit that a request has freed its slot, for whatever reason."""
    request = member.sent.pop(ticket, None)
    if request and member.adaptive:
        member.adaptive.starts.tracker.remove(request, now_s)


def note_first_output_time(ticket: Ticket, member: Member, now_s: float) -> None:
    """Learns from a stream whose output has just begun."""
    _note_first_output(ticket, member, now_s - ticket.placed_s)


def note_pace(ticket: Ticket, member: Member, gap_s: float) -> None:
    """Learns from the mean gap between the first outputs of a stream that is still running."""
    ticket.has_paced = True
    if member.adaptive:
        token_s = gap_s / member.tokens_per_output
        member.adaptive.note_pace(token_s, _allowed_token_s(ticket, member), ticket.limits.e2e_s)


def note_backpressure(ticket: Ticket, member: Member, now_s: float) -> None:
    """Tells the adaptive limit that the backend refused a request as one too many, or left it unanswered."""
    if member.adaptive and (request := member.sent.get(ticket)):
        member.adaptive.starts.note_refusal(request)


def note_times(ticket: Ticket, member: Member, record: Record, now_s: float) -> None:
    """Learns from a request that succeeded."""
    hold_s = now_s - ticket.placed_s
    member.group.note_hold(hold_s)
    ticket.share.note_hold(hold_s)
    if record.ttft_ms is not None and not ticket.has_begun:
        _note_first_output(ticket, member, max(0.0, record.ttft_ms - record.held_ms) / 1000)
    if not member.adaptive or not (request := member.sent.get(ticket)):
        return
    if record.gaps_us and ticket.limits.has_pace:
        _note_gaps(ticket, member, record)
    tokens = None if ticket.ask.api == "embeddings" else record.output_tokens or 1
    member.adaptive.note_reply(request, now_s, tokens, ticket.limits.e2e_s)


def _note_first_output(ticket: Ticket, member: Member, first_s: float) -> None:
    request = member.sent.get(ticket)
    if not (request and request.is_probe):
        member.group.note_first_output(first_s)
    if member.adaptive and request:
        member.adaptive.starts.note_first_output(request, first_s)


def _note_gaps(ticket: Ticket, member: Member, record: Record) -> None:
    outputs = len(record.gaps_us) + 1
    tokens_per_output = max(1.0, (record.output_tokens or 0) / outputs)
    member.tokens_per_output += _MEMORY * (tokens_per_output - member.tokens_per_output)
    if not ticket.has_paced:
        note_pace(ticket, member, sum(record.gaps_us) / 1e6 / len(record.gaps_us))


def _allowed_token_s(ticket: Ticket, member: Member) -> float | None:
    """Returns the tighter of its TPOT and ITL targets, as a time for one token."""
    limits = ticket.limits
    if limits.itl_s is None:
        return limits.tpot_s
    return min(limits.itl_s / member.tokens_per_output, limits.tpot_s or math.inf)
