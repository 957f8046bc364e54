"""The order of the stages before the plugins: max(routing, context + max(cache, guardrail)), or one after another."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from trilemma.pipeline.steps import Step, in_turn, together
from trilemma.pipeline.story import Effect
from trilemma.pipeline.turn import Turn


class Paths(NamedTuple):
    """Each has its built-in stage first. Guardrails run side by side, and the others in their order."""

    routing: list[Step]
    context: list[Step]
    cache: list[Step]
    guardrail: list[Step]

    async def run(self, turn: Turn, *, serially: bool) -> None:
        """It returns only once the guardrail has passed. A block or a needed stage's failure cancels all else."""
        await (self._one_after_another(turn) if serially else self._at_once(turn))
        self._note_what_each_added(turn, serially=serially)

    async def _at_once(self, turn: Turn) -> None:
        routing: list[asyncio.Task[None]] = []

        async def route() -> None:
            routing.extend(filter(None, [asyncio.current_task()]))
            try:
                await _chain(self.routing, turn)
            except asyncio.CancelledError:
                if not turn.hit:
                    raise

        async def look_up() -> None:
            await self._look_up(turn)
            for task in routing if turn.hit else ():
                task.cancel()

        async def prepare() -> None:
            await _chain(self.context, turn)
            await together([look_up(), *(step.run(turn) for step in self.guardrail)])

        await together([route(), prepare()])

    async def _one_after_another(self, turn: Turn) -> None:
        """In the order that wastes the least."""
        await _chain([*self.context, *self.guardrail], turn)
        await self._look_up(turn)
        await _chain(() if turn.hit else self.routing, turn)

    async def _look_up(self, turn: Turn) -> None:
        await in_turn(step.run(turn) for step in self.cache if not turn.hit)

    def _note_what_each_added(self, turn: Turn, *, serially: bool) -> None:
        """To the wait: what the formula would lose if that stage took no time."""
        spans = {own.name: ((own.ended_s or own.began_s) - own.began_s) * 1000 for own in turn.story.spans}
        routing, context, cache, guardrails = ([spans.get(step.name, 0.0) for step in steps] for steps in self)

        def wait_ms(routing_ms: float, cache_ms: float) -> float:
            if serially:
                return routing_ms + cache_ms
            return max(routing_ms * (not turn.hit), sum(context) + max([cache_ms, *guardrails]))

        whole_ms = wait_ms(sum(routing), sum(cache))
        if self.routing:
            turn.story.effects["routing"] = Effect(whole_ms - wait_ms(0.0, sum(cache)))
        if self.cache:
            turn.story.effects["cache"] = Effect(whole_ms - wait_ms(sum(routing), 0.0))


async def _chain(steps: Iterable[Step], turn: Turn) -> None:
    await in_turn(step.run(turn) for step in steps)
