"""Answers what only the dispatcher's process knows: readiness, models, metrics and status."""

import time
from collections.abc import Callable

import msgspec

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.health import Health
from trilemma.gateway.messages import Page, Query
from trilemma.gateway.observe import status
from trilemma.gateway.observe.live import Live, tenants_of
from trilemma.gateway.observe.observer import Observer
from trilemma.gateway.observe.pacing import SharedResult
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
        open_unix: Callable[[], list[float]],
    ) -> None:
        self._dispatcher = dispatcher
        self._observer = observer
        self._health = health
        self._live = live
        self._ready = ready
        self._open_unix = open_unix
        self._metrics = SharedResult(self._make_metrics)
        self._status = SharedResult(self._make_status)

    async def answer(self, query: Query) -> list[Page]:
        """Gives the answer in one or more parts, each small enough to send without holding up a stream."""
        if query.page == "/readyz":
            ready = self._ready()
            return [Page(query.number, 200 if ready else 503, {}, msgspec.json.encode({"ready": ready}))]
        if query.page == "/metrics":
            return _in_parts(query, _METRICS, await self._metrics.get())
        if query.page.startswith("/models"):
            return [await self._models(query)]
        if (pages := await self._status.get()) is None:
            return [refusal(query, OUR_FAULT)]
        if query.page == "/status":
            return _in_parts(query, _HTML, pages.html)
        return _in_parts(query, _PRIVATE, pages.json)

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

    async def _make_metrics(self) -> list[bytes]:
        self._observer.catch_up()
        return await self._observer.metrics.page(self._live(), tenants_of(self._dispatcher))

    async def _make_status(self) -> status.Pages | None:
        self._observer.catch_up()
        open_unix = self._open_unix()
        manifest, blocks = self._observer.recorder.lately(time.time())
        snapshot = status.Snapshot(self._live(), manifest, blocks, open_unix)
        return await status.pages_of(snapshot, tenants_of(self._dispatcher))


def _in_parts(query: Query, headers: dict[str, str], parts: list[bytes]) -> list[Page]:
    headers = headers | {"content-length": str(sum(map(len, parts)))}
    pages = [Page(query.number, 200, headers, part, is_last=False) for part in parts]
    pages[-1].is_last = True
    return pages


def refusal(query: Query, problem: Problem) -> Page:
    return Page(query.number, problem.status, problem.headers, problem.document(query.api))
