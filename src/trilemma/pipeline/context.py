"""The context stage: history within a budget, and a follow-up rewritten into a question that stands alone."""

import itertools
import json
from collections.abc import Awaitable, Callable

from trilemma.pipeline import settings
from trilemma.pipeline.asking import ask, may_see
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.turn import Turn, last_question, text_in
from trilemma.wire.ask import SYSTEM_ROLES, Fields, parts_of, plain_text
from trilemma.workload.tokenizer import estimate_tokens

Screen = Callable[[Turn, list[str]], Awaitable[list[str]]]
_LOW_MARK, _A_MESSAGE, _MEDIA_TOKENS = 0.6, 4, 1000
_SHOWN, _LONGEST_SHOWN, _LONGEST_REWRITE = 4, 1000, 120
_TASK = (
    "Rewrite the user's follow-up as one question that can be understood without the conversation. Keep its names, "
    "numbers and language. Do not answer it, and write nothing else."
)
_EXAMPLE = (
    "user: Who wrote Middlemarch?\nassistant: George Eliot.\n\nFollow-up: When did she die?",
    "When did George Eliot die?",
)


class Context:
    def __init__(self, own: settings.Context, sensitive_model: str | None, screen: Screen) -> None:
        self._own, self._sensitive_model, self._screen = own, sensitive_model, screen

    async def prepare(self, turn: Turn) -> None:
        earlier = [
            own for own in turn.messages[: last_question(turn.messages) or 0] if own["role"] in ("user", "assistant")
        ]
        turn.messages, model = within_budget(turn.messages, self._own.history_tokens), self._own.rewriter
        if (
            model
            and earlier
            and 0 < len(turn.question) <= _LONGEST_SHOWN
            and may_see(turn, model, self._sensitive_model)
        ):
            lines = [f"{own['role']}: {text_in(own)[:_LONGEST_SHOWN]}" for own in earlier[-_SHOWN:]]
            texts = (_TASK, *_EXAMPLE, "\n".join([*lines, "", f"Follow-up: {turn.question}"]))
            roles = ("system", "user", "assistant", "user")
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
            rewritten = await ask(turn, model, "rewrite", messages, _LONGEST_REWRITE + len(turn.question) // 2)
            if not (line := rewritten.splitlines()[0].strip(' "')):
                raise StageError(f"{model} gave no question")
            (turn.standalone,) = await self._screen(turn, [line])


def within_budget(messages: list[Fields], budget: int) -> list[Fields]:
    """System messages and the last question stay. Earlier turns go whole, the oldest first.

    Several go at once, so that the prompt's opening stays the same for the next few, and a back end can reuse it.
    """
    last = last_question(messages) or 0
    sizes = [0 if own["role"] in SYSTEM_ROLES else _tokens_of(own) for own in messages[:last]]
    sums = [0, *itertools.accumulate(sizes)]
    starts = sorted({0, last, *(at for at in range(last) if messages[at]["role"] == "user")})
    first = 0
    for end in starts:
        if sums[end] - sums[starts[first]] > budget:
            fitting = first
            while sums[end] - sums[starts[fitting]] > budget:
                fitting += 1
            first = fitting
            while sums[end] - sums[starts[first]] > _LOW_MARK * budget and starts[first + 1] < end:
                first += 1
    return [own for at, own in enumerate(messages) if at >= starts[first] or own["role"] in SYSTEM_ROLES]


def _tokens_of(message: Fields) -> int:
    parts = (_MEDIA_TOKENS if (text := plain_text(own)) is None else estimate_tokens(text) for own in parts_of(message))
    calls = estimate_tokens(json.dumps(message["tool_calls"])) if message.get("tool_calls") else 0
    return _A_MESSAGE + sum(parts) + calls


def without_refused(messages: list[Fields], refusal: str) -> list[Fields]:
    """A chat sends its blocked question again with each later one, which would all be blocked for it."""
    kept: list[Fields] = []
    for at, message in enumerate(messages):
        is_refusal = message["role"] == "assistant" and text_in(message) == refusal and at < len(messages) - 1
        if is_refusal and kept and kept[-1]["role"] == "user":
            kept.pop()
        else:
            kept.append(message)
    return kept
