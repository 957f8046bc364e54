"""Answers what only the dispatcher's process knows: readiness, models, metrics and status."""

import time
from collections.abc import Callable

import msgspec

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.health import Health
from trilemma.gateway.messages import Page, Query
from trilemma.gateway.observe.live import Live
from trilemma.gateway.observe.observer import Observer
from trilemma.gateway.observe.status import Snapshot, Status
from trilemma.gateway.problems import OUR_FAULT, Problem, no_such_model

_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_HTML = _PRIVATE | {"content-type": "text/html; charset=utf-8", "refresh": "15"}
_METRICS = _PRIVATE | {"content-type": "text/plain; version=0.0.4; charset=utf-8"}


class Pages:
    def __init__(
        self,
        dispatcher: Dispatcher,
        observer: Observer,
        health: Health,
        live: Callable[[], Live],
        ready: Callable[[], bool],
    ) -> None:
        self._dispatcher, self._observer, self._health, self._live, self._ready = (
            dispatcher,
            observer,
            health,
            live,
            ready,
        )
        self._status = Status(self._snapshot)

    async def answer(self, query: Query) -> Page:
        number = query.number
        if query.page == "/readyz":
            return Page(number, 200 if (ready := self._ready()) else 503, {}, msgspec.json.encode({"ready": ready}))
        if query.page == "/metrics":
            self._observer.catch_up()
            return Page(number, 200, _METRICS, self._observer.metrics.page(self._live()))
        if query.page.startswith("/models"):
            return await self._models(query)
        if (pages := await self._status.pages()) is None:
            return refusal(query, OUR_FAULT)
        return (
            Page(number, 200, _HTML, pages.html) if query.page == "/status" else Page(number, 200, _PRIVATE, pages.json)
        )

    async def _models(self, query: Query) -> Page:
        """With the fields of OpenAI's list and of Anthropic's."""
        names, tenant = await self._health.model_names(), self._dispatcher.setup.tenants.get(query.tenant)
        names, began = [name for name in names if tenant and tenant.may_use(name)], self._observer.recorder.started_unix
        made = {"created": int(began), "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(began))}
        entries = {
            name: {"id": name, "object": "model", "type": "model", "display_name": name, "owned_by": "gateway", **made}
            for name in names
        }
        if wanted := query.page.removeprefix("/models").removeprefix("/"):
            if wanted not in entries:
                return refusal(query, no_such_model(wanted[:256]))
            return Page(query.number, 200, {}, msgspec.json.encode(entries[wanted]))
        ends = {"has_more": False, "first_id": names[0] if names else None, "last_id": names[-1] if names else None}
        return Page(query.number, 200, {}, msgspec.json.encode({"object": "list", "data": [*entries.values()], **ends}))

    def _snapshot(self) -> Snapshot:
        self._observer.catch_up()
        return Snapshot(self._live(), *self._observer.recorder.lately(time.time()))


def refusal(query: Query, problem: Problem) -> Page:
    return Page(query.number, problem.status, problem.headers, problem.document(query.api))
