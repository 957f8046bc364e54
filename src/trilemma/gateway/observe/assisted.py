"""Completes the record of a request to an assistant from its story and its calls, and logs its stages' failures."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from trilemma.gateway.dispatch.tickets import Ticket
from trilemma.gateway.dispatch.visits import Visit
from trilemma.gateway.messages import Finished
from trilemma.pipeline.hosts import ANSWER
from trilemma.pipeline.story import Story
from trilemma.records.billing import merged
from trilemma.records.record import Failure, Outcome, Record

_REUSED = (Outcome.CACHED, Outcome.SIMILAR, Outcome.SHARED)
_REPLAYED = (Outcome.CACHED, Outcome.SIMILAR, Outcome.BLOCKED)
_QUIET_S = 30.0


class Call(NamedTuple):
    report: Finished
    ticket: Ticket | None

    @property
    def purpose(self) -> str:
        return self.report.inner.purpose if self.report.inner else ""

    @property
    def answers(self) -> bool:
        return self.purpose == ANSWER


def complete(visit: Visit, calls: list[Call]) -> Record:
    """Its tokens are those of the answer, and its cost is that of all its calls."""
    record, story, entry = visit.record, visit.story, visit.entry
    assert record is not None
    record.request_id, record.tenant, record.cost_usd = entry.ticket, entry.tenant or None, _cost_of(calls)
    _add_billing(record, [call.report.record for call in calls])
    record.outcome = story.outcome if record.error in (None, Failure.EMPTY) else Outcome.UNANSWERED
    record.sampled, record.score, record.missed = story.is_sampled, story.score, story.missed
    if answers := [own.report.record for own in calls if own.answers]:
        _copy_counts(answers[-1], record)
        record.held_ms, record.retries = min(answers[-1].held_ms, record.e2e_ms), sum(own.retries for own in answers)
    elif story.outcome in _REUSED and story.use:
        record.input_tokens = record.cached_tokens = story.use.input
        record.output_tokens = story.use.output
    elif not record.error:
        record.input_tokens = record.output_tokens = 0
    if record.cost_usd is None:
        record.input_tokens = record.input_tokens or sum(own.report.record.input_tokens or 0 for own in calls)
    if story.outcome in _REPLAYED:  # nothing was being written, so it has no pace
        record.gaps_us = []
    ended_s = entry.arrived_s + record.e2e_ms / 1000
    record.stages = {
        own.name: (_ms(own.began_s - entry.arrived_s), _ms((own.ended_s or ended_s) - own.began_s))
        for own in story.spans
    }
    record.effects = {name: _effect(name, visit, calls) for name in story.effects} or None
    return record


def _effect(name: str, visit: Visit, calls: list[Call]) -> tuple[float | None, ...]:
    effect, saved_usd, added = visit.story.effects[name], visit.instead_usd.get(name, 0.0), list[Call]()
    if name == "routing":
        answers = [own for own in calls if own.answers]
        added = [*answers[:-1], *(own for own in calls if own.purpose in ("routing", "escalation"))]
        spent_usd = _cost_of(answers[-1:]) if effect.instead else 0.0
        saved_usd = None if saved_usd is None or spent_usd is None else saved_usd - spent_usd
    saved_ms = None if effect.saved_ms is None else round(effect.saved_ms, 3)
    return round(effect.added_ms, 3), saved_ms, _cost_of(added), None if saved_usd is None else round(saved_usd, 12)


def _cost_of(calls: Iterable[Call]) -> float | None:
    records = [own.report.record for own in calls]
    if any(own.cost_usd is None and own.input_tokens for own in records):
        return None
    return round(sum(own.cost_usd or 0.0 for own in records), 12)


def _add_billing(record: Record, calls: list[Record]) -> None:
    record.billing = merged([call.billing for call in calls if call.billing])
    record.unpriced = tuple(dict.fromkeys(name for call in calls for name in call.unpriced or ())) or None
    record.replica_usd = round(sum(call.replica_usd or 0.0 for call in calls), 12) or None


def _copy_counts(call: Record, record: Record) -> None:
    for name in Record.__struct_fields__:
        if name.endswith("_tokens") or name == "tokens_estimated":
            setattr(record, name, getattr(call, name))


def _ms(seconds: float) -> float:
    return round(max(0.0, seconds) * 1000, 3)


class Troubles:
    """Each stage's failure is said at most twice a minute. The metrics count them all."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._said_s = say, dict[tuple[str, str], float]()

    def note(self, assistant: str, story: Story) -> None:
        for span in (own for own in story.spans if own.failure and own.name not in ("plugins", "synthesis")):
            if (now_s := time.monotonic()) - self._said_s.get((assistant, span.name), -_QUIET_S) >= _QUIET_S:
                self._said_s[assistant, span.name] = now_s
                self._say(f"The stage {span.name} of {assistant} failed: {span.failure}.")
