"""Checks an answer with the scorers of a golden set: to escalate it, or to score a sample."""

from trilemma.pipeline import settings
from trilemma.pipeline.asking import ask, may_see
from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.citations import cited_in
from trilemma.pipeline.context import Screen
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.threads import Guest
from trilemma.pipeline.turn import Turn
from trilemma.quality.checks import CHECK_LIMIT_S
from trilemma.quality.functions import function_named
from trilemma.quality.golden import Case, Mark, Rules
from trilemma.quality.judge import judge_mark, judge_messages
from trilemma.quality.patterns import compile_pattern
from trilemma.records.record import Check

_LONGEST_VERDICT = 2000


class Checks:
    def __init__(self, own: settings.Checks, purpose: str, sensitive_model: str | None, screen: Screen) -> None:
        self.own, self._purpose, self._sensitive_model, self._screen = own, purpose, sensitive_model, screen
        scorer = function_named(own.scorer, f"{purpose}.scorer", takes=2) if own.scorer else None
        rules = Rules(Check.SCORER, scorer=scorer, has_judge=bool(own.judge))
        self._case = Case.of(own.row, rules) if own.row or scorer else Case({}, [], None, None)
        self._avoid = compile_pattern(own.avoid) if own.avoid else None
        self._guest = Guest()

    async def mark(self, turn: Turn, answer: Answer) -> Mark:
        """Raises if it cannot tell."""
        text = answer.content[: answer.listed_from]
        if self.own.cites and answer.sources and not cited_in(text) & {own["number"] for own in answer.sources}:
            return Mark(0.0, Check.CITES)
        row = {"prompt": turn.query, "tenant": turn.asker.tenant or None, "passages": list(answer.passages)}
        mark = await self._guest.run(self._locally, text, row)
        if mark.score and self._case.rubric and self.own.judge:
            (text,) = await self._screen(turn, [text])
            if not may_see(turn, self.own.judge, self._sensitive_model):
                raise StageError("the request is sensitive, and the judge may not see such text")
            question = "\n\n".join(
                [*(f"[{number}] {own}" for number, own in enumerate(answer.passages, 1)), turn.query]
            )
            messages = judge_messages(question, text, self._case.rubric)
            judged = judge_mark(await ask(turn, self.own.judge, self._purpose, messages, _LONGEST_VERDICT))
            mark = mark if judged.score else judged
        if mark.score is None:
            raise StageError(mark.problem or "")
        return mark

    def _locally(self, text: str, row: dict[str, object]) -> Mark:
        try:
            if self._avoid and self._avoid.search(text, concurrent=True, timeout=CHECK_LIMIT_S):
                return Mark(0.0, Check.AVOID)
        except TimeoutError:
            return Mark(None, problem=f"its pattern to avoid ran for over {CHECK_LIMIT_S:g} s", timed_out=True)
        return Case(row, self._case.tests, self._case.scorer, None).mark(text)
