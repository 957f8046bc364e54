"""An assistant, built from its settings. A request takes

    transport + rules + max(routing, context + max(cache, guardrail)) + plugins + synthesis

Building one loads its models, which blocks. All else runs on the event loop.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from trilemma.errors import InputError
from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.cache.flights import Flight
from trilemma.pipeline.cache.keys import Keys, digest_of
from trilemma.pipeline.cache.stage import Cache
from trilemma.pipeline.checks import Checks
from trilemma.pipeline.citations import with_sources
from trilemma.pipeline.context import Context, without_refused
from trilemma.pipeline.guardrail import Guardrail
from trilemma.pipeline.hosts import SCORING, BlockedError, Outlet, OverloadedError, Use
from trilemma.pipeline.own_stages import Own
from trilemma.pipeline.paths import Paths
from trilemma.pipeline.plugins.stage import Plugins
from trilemma.pipeline.routing.stage import Routing
from trilemma.pipeline.rules import Rules
from trilemma.pipeline.settings import Settings
from trilemma.pipeline.steps import Step, spanned, within
from trilemma.pipeline.story import Effect
from trilemma.pipeline.synthesis import Synthesis
from trilemma.pipeline.threads import QUICK
from trilemma.pipeline.turn import Turn
from trilemma.records.record import Outcome

MOST_SCORING = 32


class Assistant:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._flights, self._scoring_now = settings, dict[str, Flight](), 0
        self._rules = Rules(settings.rules) if settings.rules else None
        self.cache = Cache(settings, settings.cache) if settings.cache else None
        self._plugins, private = Plugins(settings, self._screen), settings.sensitive_model
        self._duties: list[Callable[[], Coroutine[Any, Any, None]]] = [
            own.run for own in self._plugins.sources.values()
        ]
        self._paths = Paths([], [], [], [])
        for place, step in self._steps():
            getattr(self._paths, place).append(step)
        self._scoring = Checks(settings.scoring, SCORING, private, self._screen) if settings.scoring else None
        escalation = Checks(settings.escalation, "escalation", private, self._screen) if settings.escalation else None
        self._synthesis, self._edition = Synthesis(settings, escalation), ""

    async def run(self) -> None:
        """Keeps its sessions open and its indexes and cache fresh, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for duty in self._duties:
                group.create_task(duty())

    async def answer(self, turn: Turn) -> bytes:
        """Writes the reply but for its last part, which it returns. Raises StageError, CallError or OverloadedError."""
        settings, story = self.settings, turn.story
        story.is_sampled = random.random() < settings.scored_share
        if settings.needs_local_work:
            self._admit(turn)
        if settings.guards:
            turn.fields["messages"] = without_refused(turn.fields["messages"], settings.refusal)
        turn.messages, turn.plugins = turn.fields["messages"], {own.name for own in settings.plugins if own.always_runs}
        turn.user = turn.fields.get("user")
        try:
            turn.edition = self._current_edition()
            if self._rules and settings.rules:
                await Step("rules", self._rules.apply, settings.rules).run(turn)
            await self._paths.run(turn, serially=settings.is_serial)
            rest, answer = self._reuse(turn, turn.hit) if turn.hit else await self._make(turn)
        except BlockedError as block:
            story.outcome, story.blocked_by, story.is_sampled, story.degraded = Outcome.BLOCKED, block.reason, False, []
            refusal = Answer(content=settings.refusal, finish_reason="content_filter", model=settings.name)
            refusal.use = Use(settings.name, 0, 0)
            return self._replay(turn, refusal)
        finally:
            for vector in turn.vectors.values():
                vector.cancel()
        story.use, story.is_sampled = answer.use, story.is_sampled and not answer.calls
        turn.is_sensitive |= answer.is_sensitive
        if story.is_sampled and self._scoring and self._scoring_now < MOST_SCORING:
            turn.go_on(self._score(turn, answer, self._scoring))
        return rest

    def _admit(self, turn: Turn) -> None:
        """Raises OverloadedError if the local models are behind, or leave the loop too little CPU to read in time."""
        allowed_s = self.settings.max_backlog_s
        if turn.asker.goes_first:
            allowed_s *= 2
        delay_s = QUICK.backlog_s
        if QUICK.is_busy:
            delay_s += turn.waited_s
        if delay_s > allowed_s:
            raise OverloadedError
        QUICK.announce()

    def _steps(self) -> Iterator[tuple[str, Step]]:
        settings = self.settings
        if settings.routing:
            yield "routing", Step("routing", Routing(settings, settings.routing).route, settings.routing)
        if settings.context:
            context = Context(settings.context, settings.sensitive_model, self._screen)
            yield "context", Step("context", context.prepare, settings.context)
        if self.cache and settings.cache:
            self._duties.append(self.cache.run)
            yield "cache", Step("cache", self.cache.look_up, settings.cache, degrades=False)
        if settings.guardrail:
            guardrail = Guardrail(settings.guardrail, settings.embedder, settings.sensitive_model)
            self._duties.append(guardrail.run)
            yield "guardrail", Step("guardrail", guardrail.check, settings.guardrail)
        for own in settings.stages:
            work = Own(own, self._plugins.sources, self._screen).run
            yield own.place, Step(own.name, work, own, degrades=own.place != "cache")

    async def _screen(self, turn: Turn, texts: list[str]) -> list[str]:
        return await self._rules.screened(turn, texts) if self._rules and texts else texts

    def _current_edition(self) -> str:
        """Answers from an earlier index are filed under its edition, so none can be found once that has changed."""
        edition = ",".join([own.edition() for own in self._plugins.indexes])
        if edition != self._edition and self.cache:
            self.cache.store.drop_edition(self._edition)
        self._edition = edition
        return edition

    async def _make(self, turn: Turn) -> tuple[bytes, Answer]:
        began_s, keys = turn.clock(), self.cache.keys_of(turn) if self.cache else None
        await self._plugins.run(turn)
        live = self._plugins.live_findings(turn)
        may_share = bool(keys and turn.may_reuse)
        if self.cache and keys and may_share and not live and self.cache.take_exact(turn, keys) and turn.hit:
            turn.story.degraded = []  # its twin ended while the plugins ran
            return self._reuse(turn, turn.hit)
        name = digest_of([keys.exact, turn.streams, turn.wants_usage, turn.is_sensitive, live]) if keys else turn.id
        with spanned(turn, "synthesis"):
            if may_share and (flight := self._flights.get(name)):
                return await self._join(turn, flight)
            write = partial(self._write, turn, None if live else keys, began_s)
            flight = Flight(turn, write, lambda: self._flights.get(name) is flight and self._flights.pop(name))
            if may_share:
                self._flights[name] = flight
            return await flight.follow(turn)

    async def _write(self, turn: Turn, keys: Keys | None, began_s: float, outlet: Outlet) -> tuple[bytes, Answer]:
        rest, answer = await self._synthesis.write(turn, outlet)
        answer.took_ms = (turn.clock() - began_s) * 1000
        if self.cache and keys and turn.edition == self._edition:
            self.cache.keep(turn, keys, answer)
        return rest, answer

    async def _join(self, turn: Turn, flight: Flight) -> tuple[bytes, Answer]:
        turn.story.outcome, turn.story.degraded = Outcome.SHARED, []
        effect, head_start_ms = turn.story.effects["cache"], (turn.clock() - flight.began_s) * 1000
        rest, answer = await flight.follow(turn)
        effect.saved_ms = head_start_ms
        effect.instead = answer.use if flight.leader_stayed else None  # else the call went on for this one's sake
        return rest, answer

    def _reuse(self, turn: Turn, answer: Answer) -> tuple[bytes, Answer]:
        effect = turn.story.effects.setdefault("cache", Effect())
        effect.saved_ms, effect.instead = answer.took_ms, answer.use
        return self._replay(turn, answer), answer

    @staticmethod
    def _replay(turn: Turn, answer: Answer) -> bytes:
        turn.host.open({}, streams=turn.streams)
        data = answer.written(turn.id, streams=turn.streams, wants_usage=turn.wants_usage)
        return with_sources(data, answer.sources, streams=turn.streams)

    async def _score(self, turn: Turn, answer: Answer, checks: Checks) -> None:
        """After the reply has gone. One that cannot be scored stays unknown."""
        self._scoring_now += 1
        try:
            if turn.is_sensitive and checks.own.judge not in (None, self.settings.sensitive_model):
                return
            with contextlib.suppress(Exception), spanned(turn, SCORING):
                mark = await within(checks.own.deadline_s, checks.mark(turn, answer))
                turn.story.score, turn.story.missed = mark.score, mark.missed
        finally:
            self._scoring_now -= 1


def built(settings: Settings) -> Assistant:
    try:
        return Assistant(settings)
    except InputError as error:
        raise InputError(f"assistants.{settings.name}: {error}") from None
