"""The synthesis stage: a model writes the answer. With escalation, the small model's is held back and checked first."""

import contextlib
from collections.abc import Mapping

from trilemma.pipeline.asking import Held
from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.checks import Checks
from trilemma.pipeline.citations import Citing, sources_of
from trilemma.pipeline.hosts import ANSWER, CallError, Ending, ModelCall, Outlet, Use
from trilemma.pipeline.prompts import assembled
from trilemma.pipeline.settings import Settings
from trilemma.pipeline.steps import spanned, within
from trilemma.pipeline.story import Effect
from trilemma.pipeline.turn import Turn
from trilemma.records.record import Outcome
from trilemma.wire.ask import Fields

_WEIGHT = 0.1


class Synthesis:
    def __init__(self, settings: Settings, escalation: Checks | None) -> None:
        self._settings, self._escalation = settings, escalation
        self._small = settings.routing.small if settings.routing else None
        self._large_pace = _Pace()

    async def write(self, turn: Turn, outlet: Outlet) -> tuple[bytes, Answer]:
        """Gives the reply's last part, which has not been written."""
        settings, findings = self._settings, turn.found
        fields = turn.fields | {"messages": assembled(turn.messages, settings.system, findings, turn.missing)}
        is_free = (fields.get("response_format") or {"type": "text"}) == {"type": "text"} and (
            fields.get("n") or 1
        ) == 1
        citing = Citing(outlet, findings, lists=settings.lists_sources and is_free)
        ending = await self._answer(turn, fields, citing)
        for step in ending.degraded:
            turn.degrade(step)
        if effect := turn.story.effects.get("reranking"):
            effect.instead = Use(ending.use.model, turn.tokens_spared, 0)
        rest, answer = citing.changed(ending.rest), citing.transcript.answer()
        answer.sources, answer.use, answer.listed_from = citing.sources, ending.use, citing.listed_from
        answer.is_sensitive, answer.passages = turn.is_sensitive, [own.text for own in findings if settings.scoring]
        return rest, answer

    async def _answer(self, turn: Turn, fields: Fields, citing: Citing) -> Ending:
        story, large = turn.story, self._settings.model or turn.fields.get("model") or ""
        if turn.is_sensitive:
            assert self._settings.sensitive_model is not None
            story.outcome = Outcome.SENSITIVE
            return await self._call(turn, self._settings.sensitive_model, fields, citing)
        story.outcome, began_s = Outcome.LARGE if self._small else Outcome.ANSWERED, turn.clock()
        if self._small and turn.is_easy:
            story.outcome, effect = Outcome.SMALL, story.effects.setdefault("routing", Effect())
            if ending := await self._try_the_small_one(turn, self._small, fields, citing):
                effect.instead = Use(large, ending.use.input, ending.use.output)
                instead_s = self._large_pace.time_s(ending.use.output)
                effect.saved_ms = None if instead_s is None else (instead_s - (turn.clock() - began_s)) * 1000
                return ending
            story.outcome = Outcome.ESCALATED
            effect.added_ms, began_s = effect.added_ms + (turn.clock() - began_s) * 1000, turn.clock()
        ending = await self._call(turn, large, fields, citing)
        if not ending.degraded:
            self._large_pace.note(ending, turn.clock() - began_s)
        return ending

    async def _try_the_small_one(self, turn: Turn, model: str, fields: Fields, citing: Citing) -> Ending | None:
        """None if the large one must answer. That is also so where the small one fails before any output."""
        held = Held()
        try:
            ending = await self._call(turn, model, fields, held if self._escalation else citing)
        except CallError:
            if citing.has_begun:
                raise
            return None
        if self._escalation is None:
            return ending
        if not await self._passes(turn, self._escalation, held.transcript(ending.rest).answer(), ending.use):
            return None
        citing.open(held.headers, streams=held.streams)
        return ending._replace(rest=b"".join([*held.parts, ending.rest]))

    async def _passes(self, turn: Turn, checks: Checks, answer: Answer, use: Use) -> bool:
        """A check that cannot tell counts as failed. A call of a tool is no answer yet, so it passes."""
        answer.sources, answer.passages = sources_of(turn.found), [own.text for own in turn.found]
        answer.use = use
        if answer.calls or not answer.has_ended_well(turn.fields) or not answer.content.strip():
            return bool(answer.calls) and answer.finish_reason != "length"
        with contextlib.suppress(Exception), spanned(turn, "check"):
            return bool((await within(checks.own.deadline_s, checks.mark(turn, answer))).score == 1)
        return False

    async def _call(self, turn: Turn, model: str, fields: Fields, outlet: Outlet) -> Ending:
        if turn.is_sensitive and model != self._settings.sensitive_model:  # the check of a held answer found it so
            model, turn.story.outcome = self._settings.sensitive_model or model, Outcome.SENSITIVE
        call = ModelCall(model, fields, ANSWER, turn.is_sensitive, self._settings.marks_prefixes)
        return await turn.host.call(call, outlet)


class _Pace:
    """How long the large model has lately been taking."""

    def __init__(self) -> None:
        self._means: Mapping[str, float] = {}

    def note(self, ending: Ending, took_s: float) -> None:
        if made := ending.use.output:
            first_s = ending.first_s or 0.0
            seen = {"first_s": first_s, "writing_s": took_s - first_s, "tokens": made}
            self._means = {
                name: (old := self._means.get(name, own)) + _WEIGHT * (own - old) for name, own in seen.items()
            }

    def time_s(self, tokens: int | None) -> float | None:
        means = self._means
        return means["first_s"] + means["writing_s"] * tokens / means["tokens"] if means and tokens else None
