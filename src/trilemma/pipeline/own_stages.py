"""A stage of the user's: a function that gets the request, and returns nothing or what should change."""

from collections.abc import Collection
from typing import Any

from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.context import Screen
from trilemma.pipeline.functions import Function
from trilemma.pipeline.hosts import BlockedError, StageError
from trilemma.pipeline.settings import OwnStage
from trilemma.pipeline.turn import Turn
from trilemma.records.record import Outcome

# Only a stage that runs for every request may block, and a hit cuts routing and the cache's path short.
_MAY_RETURN: dict[str, dict[str, type]] = {
    "routing": {"easy": bool, "plugins": list},
    "context": {"question": str, "block": bool},
    "cache": {"answer": str},
    "guardrail": {"block": bool},
}


class Own:
    def __init__(self, own: OwnStage, plugins: Collection[str], screen: Screen) -> None:
        self._own, self._plugins, self._screen = own, plugins, screen
        self._function = Function(own.function, f"stages.{own.name}.function")

    async def run(self, turn: Turn) -> None:
        if (changes := await self._function(turn.described())) is None:
            return
        self._check(changes)
        if changes.get("block"):
            raise BlockedError(self._own.name)
        if changes.get("question"):
            (turn.standalone,) = await self._screen(turn, [changes["question"]])
        if changes.get("answer"):
            text = changes["answer"].encode(errors="replace").decode()
            turn.hit, turn.story.outcome = (
                Answer(content=text, finish_reason="stop", model=self._own.name),
                Outcome.CACHED,
            )
        turn.is_easy = changes.get("easy", turn.is_easy)
        turn.plugins = set(changes.get("plugins", turn.plugins))

    def _check(self, changes: Any) -> None:
        """A guardrail that returns False or a misspelt key must not pass for one that found nothing."""
        allowed = _MAY_RETURN[self._own.place]
        if not isinstance(changes, dict) or any(
            not isinstance(own, allowed.get(name, ())) for name, own in changes.items()
        ):
            keys = ", ".join(f"{name} ({kind.__name__})" for name, kind in allowed.items())
            raise StageError(f"it must return None, or a dict with any of {keys}")
        if any(name not in self._plugins for name in changes.get("plugins", ())):
            raise StageError("it picked a plugin that this assistant does not have")
