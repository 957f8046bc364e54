"""The routing stage: which plugins run, and whether the small model may answer."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from trilemma.pipeline.asking import ask, may_see
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.settings import Routing as RoutingSettings
from trilemma.pipeline.settings import Settings
from trilemma.pipeline.steps import together
from trilemma.pipeline.threads import QUICK, vector_of
from trilemma.pipeline.turn import Turn, text_in
from trilemma.quality.patterns import compile_pattern

_LONGEST_SHOWN, _LONGEST_PICK = 4000, 200
_TASK = (
    "You route one question, and do not answer it. You get a JSON object with the question, and the one before it if "
    'there was one. Reply with a JSON object. "plugins" lists those below that are needed to answer it. "hard" is true '
    "if it needs several steps of reasoning, or expert knowledge.\n\nPlugins:\n"
)


class Routing:
    """It starts before the context is ready, so it reads the question as it was asked."""

    def __init__(self, settings: Settings, own: RoutingSettings) -> None:
        self._own, self._sensitive_model = own, settings.sensitive_model
        self._patterns = {each.name: compile_pattern(each.pattern) for each in settings.plugins if each.pattern}
        self._hard = compile_pattern(own.hard) if own.hard else None
        self._described = {each.name: each.description for each in settings.plugins if each.description}
        self._examples: dict[str, tuple[Any, float]] = {}
        for plugin in (each for each in settings.plugins if each.examples):
            from trilemma.pipeline.models.encoders import embedder

            self._embedder = embedder(settings.embedder)
            self._examples[plugin.name] = np.array(list(map(self._embedder.embed, plugin.examples))), plugin.similarity
        if own.router:
            from trilemma.pipeline.routing.router import Router

            self._router = Router(Path(own.router))

    async def route(self, turn: Turn) -> None:
        """A question is easy only if every judge that is set up says so. So a failure leaves it to the large model."""
        question, is_hard = turn.question, list[bool]()
        if self._patterns or self._hard:
            picked, matches = await QUICK.run(self._by_rule, question)
            turn.plugins |= picked
            is_hard.append(matches)
        await together([self._by_embedding(turn, question, is_hard), self._by_model(turn, is_hard)])
        turn.is_easy = bool(self._own.small) and not any(is_hard)

    def _by_rule(self, question: str) -> tuple[set[str], bool]:
        until_s = time.monotonic() + self._own.deadline_s

        def matches(pattern: Any) -> bool:
            left_s = max(until_s - time.monotonic(), 0.001)  # the package reads a negative timeout as none
            try:
                return pattern.search(question, concurrent=True, timeout=left_s) is not None
            except TimeoutError:
                raise StageError(f"its patterns ran for over {self._own.deadline_s:g} s") from None

        return {name for name, own in self._patterns.items() if matches(own)}, bool(self._hard and matches(self._hard))

    async def _by_embedding(self, turn: Turn, question: str, is_hard: list[bool]) -> None:
        if self._examples:
            vector = await vector_of(turn, self._embedder, question)
            turn.plugins |= {name for name, (own, least) in self._examples.items() if (own @ vector).max() >= least}
        if self._own.router:
            vector = await vector_of(turn, self._router.embedder, question)
            is_hard.append(await QUICK.run(self._router.needs_large, question, vector, self._own.large_share))

    async def _by_model(self, turn: Turn, is_hard: list[bool]) -> None:
        if not (model := self._own.picker):
            return
        if not may_see(turn, model, self._sensitive_model):
            if self._described.keys() - turn.plugins:  # the answer may lack one that it would have picked
                turn.degrade("skipped-routing")
            return
        asked = [text_in(own)[:_LONGEST_SHOWN] for own in turn.fields["messages"] if own["role"] == "user"][::-1]
        listing = "\n".join(f"- {name}: {about}" for name, about in self._described.items()) or "(none)"
        shown = json.dumps(dict(zip(("question", "before"), asked, strict=False)), ensure_ascii=False)
        messages = [{"role": "system", "content": _TASK + listing}, {"role": "user", "content": shown}]
        reply = await ask(turn, model, "routing", messages, _LONGEST_PICK, response_format=self._format())
        try:
            choice = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
            picked = self._described.keys() & choice.get("plugins", ())
            if not isinstance(choice["hard"], bool):
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            raise StageError(f"{model} did not answer with the JSON that it was asked for") from None
        turn.plugins |= picked
        is_hard += [choice["hard"]] * (not self._own.router)  # a router that was trained on results knows better

    def _format(self) -> dict[str, Any]:
        names = {"type": "array", "items": {"type": "string", "enum": list(self._described)}}
        fields = ({"plugins": names} if self._described else {}) | {"hard": {"type": "boolean"}}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"type": "json_schema", "json_schema": {"name": "route", "strict": True, "schema": schema}}
