"""Asks back ends whether they are there, and which models they have."""

import asyncio
import contextlib
from collections.abc import Mapping
from time import monotonic

import msgspec

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.fleet import Group, Member
from trilemma.gateway.setup import ANY_MODEL, Access
from trilemma.gateway.upstream import Upstream
from trilemma.net.route import NetError
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.wire import anthropic
from trilemma.wire.documents import UNREADABLE

_MISSES, _LEAST_PATIENCE_S = 2, 1.0
_DOWN = (500, 502, 503, 504)  # any other answer, a 404 too, shows that it is there
_LISTED_FOR_S, _LISTING_S, _MOST_LISTED = 10.0, 5.0, 5000


class _Entry(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Entry]


class Health:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._tasks = dispatcher, list[asyncio.Task[None]]()
        self._listings: dict[str, tuple[float, asyncio.Task[list[str]]]] = {}
        self.access: Mapping[str, Access] = {}

    def start(self) -> None:
        """Again after each change of the settings."""
        self.stop()
        for member in (own for group in self._dispatcher.groups.values() for own in group.members):
            if member.backend.health:
                self._tasks.append(asyncio.create_task(self._watch(member)))
            else:
                self._dispatcher.note_health(member, None)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks, self._listings = [], {}

    async def model_names(self) -> list[str]:
        """Those of the settings, and what the pools for any model list."""
        names = self._dispatcher.setup.model_names
        for group in [own for own in self._dispatcher.groups.values() if ANY_MODEL in own.pool.models]:
            asked_s, task = self._listings.get(group.name, (0.0, None))
            if task is None or monotonic() - asked_s > _LISTED_FOR_S or (task.done() and not task.result()):
                self._listings[group.name] = monotonic(), (task := asyncio.create_task(self._listed(group)))
            names += await asyncio.shield(task)
        return list(dict.fromkeys(names))

    async def _listed(self, group: Group) -> list[str]:
        for member in sorted(group.members, key=lambda own: not own.is_well)[:2]:
            if url := member.backend.listing:
                with contextlib.suppress(NetError, *UNREADABLE):
                    _, body = await Upstream(member.backend, group.pool.ca).get(url, self._headers(group), _LISTING_S)
                    return [entry.id for entry in msgspec.json.decode(body, type=_Listing).data[:_MOST_LISTED]]
        return []

    def _headers(self, group: Group) -> dict[str, str]:
        return (anthropic.HEADERS if group.pool.dialect == "anthropic" else {}) | self.access[group.name].headers

    async def _watch(self, member: Member) -> None:
        """One that is too busy to answer, and still ends requests, is not down."""
        group, url, misses = member.group, member.backend.health, 0
        assert url is not None
        upstream, every_s = Upstream(member.backend, group.pool.ca), group.pool.health_s
        while True:
            asked_s, cause = monotonic(), None
            try:
                status, _ = await upstream.get(url, self._headers(group), max(every_s, _LEAST_PATIENCE_S))
                cause = f"its health check gave HTTP {status}" if status in _DOWN else None
            except NetError as error:
                excused = error.kind is Failure.GENERATOR or member.served_s > asked_s
                cause = None if excused else quote(error.message, self.access[group.name].secrets)
            misses = misses + 1 if cause else 0
            if not cause or misses >= _MISSES:
                self._dispatcher.note_health(member, cause)
            await asyncio.sleep(asked_s + every_s - monotonic())
