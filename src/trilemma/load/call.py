"""One call to a model, as a worker sees it, whether it goes over HTTP or to a function."""

import operator
from typing import Any, NamedTuple, Protocol

from trilemma.protocols.reply import Reply
from trilemma.records.record import Failure, Phase, Record
from trilemma.workload.requests import PlannedRequest


class Call(NamedTuple):
    record: Record
    payload: Any
    ready_at: int  # in nanoseconds since the run began
    held_ns: int = 0
    keeps_answer: bool = False


class Flight(Protocol):
    """A call under way. When it is over, it tells its worker so, once."""

    record: Record
    started_at: int
    answer: str

    def attempt(self) -> None: ...

    def check_deadlines(self, at: int) -> None: ...

    def cancel(self, at: int) -> None: ...


def new_record(request: PlannedRequest, phase: Phase, segment: str | None) -> Record:
    return Record(
        index=request.index,
        phase=phase,
        start_s=0.0,
        e2e_ms=0.0,
        asked_input_tokens=request.input_tokens,
        asked_output_tokens=request.output_tokens or None,
        segment=segment,
        batch_size=request.batch_size,
        shared_tokens=request.shared_tokens or None,
        repeated=request.repeated,
    )


def note_reply(record: Record, reply: Reply, started_at: int, asked_model: str | None = None) -> None:
    """Puts a reply's times and counts in its record. The record's `error` is set already."""
    usage = reply.usage.billed()
    timing = reply.timing
    # Rounding the times and not the gaps keeps each event's time exact to a microsecond.
    times_us = [(at - started_at) // 1000 for at in reply.output_times]
    if times_us:
        record.ttft_ms = times_us[0] / 1000
        record.gaps_us = list(map(operator.sub, times_us[1:], times_us))
    if reply.first_answer_at is not None:
        record.first_answer_ms = as_ms(reply.first_answer_at - started_at)
    if record.error is Failure.MALFORMED and not reply.characters:
        return  # no model answered, so there is nothing to charge
    record.input_tokens, record.output_tokens = usage.input or record.asked_input_tokens, usage.output
    record.cached_tokens, record.cache_write_tokens = usage.cached, usage.cache_write
    record.cache_write_1h_tokens, record.reasoning_tokens = usage.cache_write_1h, usage.reasoning
    record.hidden_tokens = reply.hidden_tokens()
    record.billing = reply.served.billing(asked_model)
    if usage.output is None:
        record.output_tokens = reply.estimated_output_tokens()
    record.tokens_estimated = None in (usage.input, usage.output) or bool(record.error and not reply.finish_reason)
    record.server_queue_ms, record.server_load_ms, record.server_total_ms = timing.queue, timing.load, timing.total
    record.server_prefill_ms, record.server_decode_ms = timing.prefill, timing.decode


def as_ms(nanoseconds: int) -> float:
    return max(0, nanoseconds) // 1000 / 1000
