"""The cache stage. A hit needs the same tenant, permissions, settings, index and request; only the last question may
match by meaning."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trilemma.pipeline.cache.answers import Answer
from trilemma.pipeline.cache.keys import Keys, digest_of, keys_of
from trilemma.pipeline.cache.store import Entry, Store
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.settings import Cache as CacheSettings
from trilemma.pipeline.settings import Settings
from trilemma.pipeline.threads import QUICK, vector_of
from trilemma.pipeline.turn import Turn
from trilemma.policy.ladder import Relief
from trilemma.records.record import Outcome

if TYPE_CHECKING:
    from trilemma.pipeline.cache.shared import Shared

_SWEEP_S = 5.0


class Cache:
    def __init__(self, settings: Settings, own: CacheSettings, unix: Callable[[], float] = time.time) -> None:
        self._own, self._name, self._digest, self._unix = own, settings.name, settings.digest, unix
        self._meaning = _Meaning(settings, own) if own.semantic else None
        neighbours = self._meaning.neighbours if self._meaning else None
        self.store = Store(own.max_entries, own.max_size, own.ttl_s + own.stale_s, neighbours)
        self._shared: Shared | None = None

    async def run(self) -> None:
        """For as long as the assistant serves."""
        async with asyncio.TaskGroup() as group:
            if self._own.valkey:
                from trilemma.pipeline.cache.shared import Shared

                name = digest_of([self._name, self._digest])[:16]
                self._shared = Shared(self._own, self._own.valkey, name, self.store.put)
                group.create_task(self._shared.run())
            while True:
                await asyncio.sleep(_SWEEP_S)
                self.store.drop_expired(self._unix())

    def keys_of(self, turn: Turn) -> Keys | None:
        """None if it is not for the cache. A missing temperature is not 0."""
        most, temperature = self._own.max_temperature, turn.fields.get("temperature")
        if most is not None and not (isinstance(temperature, int | float) and temperature <= most):
            return None
        turn.keys = turn.keys or keys_of(turn, self._digest)
        return turn.keys

    async def look_up(self, turn: Turn) -> None:
        if not (keys := self.keys_of(turn)) or (turn.may_reuse and self.take_exact(turn, keys)):
            return
        if self._shared and turn.may_reuse:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._own.deadline_s / 2):
                    await self._shared.catch_up()
            if self.take_exact(turn, keys):
                return
        for loose in (False, True)[: 1 + (Relief.CACHED_ANSWERS in turn.reliefs)]:
            since_unix = self._unix() - self._own.ttl_s - self._own.stale_s * loose
            entry, outcome = self.store.get(keys.exact), Outcome.CACHED
            if not (entry and entry.made_unix >= since_unix):
                entry = await self._meaning.nearest(turn, keys, since_unix, loose=loose) if self._meaning else None
                outcome = Outcome.SIMILAR
            if entry and turn.may_reuse:
                self._take(turn, entry, outcome)
                if loose:
                    turn.degrade(Relief.CACHED_ANSWERS)
                return

    def take_exact(self, turn: Turn, keys: Keys) -> bool:
        if (entry := self.store.get(keys.exact)) and self._unix() - entry.made_unix <= self._own.ttl_s:
            self._take(turn, entry, Outcome.CACHED)
        return turn.hit is not None

    def keep(self, turn: Turn, keys: Keys, answer: Answer) -> None:
        """Only a whole, undegraded answer. A sensitive one stays in this process."""
        is_whole = answer.has_ended_well(turn.fields) and answer.is_exact and (answer.content.strip() or answer.calls)
        if turn.story.degraded or not turn.may_store or not is_whole:
            return
        whose = turn.asker.tenant
        entry = Entry(
            key=keys.exact, scope=keys.scope, tenant=whose, edition=turn.edition, made_unix=self._unix(), answer=answer
        )
        if self._meaning:
            self._meaning.describe(entry, turn, keys)
        if self.store.put(entry) and self._shared and not turn.is_sensitive:
            self._shared.send(entry)

    def _take(self, turn: Turn, entry: Entry, outcome: Outcome) -> None:
        self.store.note_use(entry)
        turn.hit, turn.story.outcome = entry.answer, outcome


class _Meaning:
    def __init__(self, settings: Settings, own: CacheSettings) -> None:
        from trilemma.pipeline.cache.matching import Matcher
        from trilemma.pipeline.cache.neighbours import Neighbours

        self._most_backlog_s = min(settings.max_backlog_s, own.deadline_s / 2)
        self._matcher = Matcher(calibration=Path(own.calibration)) if own.calibration else Matcher(settings.embedder)
        self.neighbours = Neighbours(own.max_entries, self._matcher.embedder.size)

    async def nearest(self, turn: Turn, keys: Keys, since_unix: float, *, loose: bool) -> Entry | None:
        if keys.question is None or not self._matcher.can_match(keys.question):
            return None
        if QUICK.backlog_s > self._most_backlog_s:
            raise StageError("the local models are too busy for a search by meaning")
        vector = await vector_of(turn, self._matcher.embedder, keys.question)
        return await QUICK.run(self._search, keys, vector, since_unix, loose)

    def describe(self, entry: Entry, turn: Turn, keys: Keys) -> None:
        """A tool call is never for another question: its arguments are that question's."""
        made = turn.vectors.get((self._matcher.embedder.name, keys.question or ""))
        is_ready = made and made.done() and not made.cancelled() and not made.exception()
        if made and is_ready and not entry.answer.calls and self._matcher.can_match(keys.question or ""):
            entry.question, entry.vector = keys.question, made.result().astype("<f4").tobytes()

    def _search(self, keys: Keys, vector: Any, since_unix: float, loose: bool) -> Entry | None:
        from trilemma.pipeline.cache.matching import CANDIDATES
        from trilemma.pipeline.cache.neighbours import vector_in

        entries = self.neighbours.nearest(keys.scope, vector, since_unix, CANDIDATES)
        candidates = [(own.question or "", vector_in(own)) for own in entries]
        place = self._matcher.best(keys.question or "", vector, candidates, loose=loose) if entries else None
        return None if place is None else entries[place]
