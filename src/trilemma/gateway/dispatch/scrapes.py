"""Reads the load that backends publish about themselves, for the adaptive limit. A backend may publish nothing."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from time import monotonic

import msgspec

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.fleet import Member
from trilemma.gateway.setup import USUAL_METRICS_PATH, Access
from trilemma.gateway.upstream import Upstream
from trilemma.net.route import NetError
from trilemma.net.url import Url
from trilemma.policy.adaptive import Reading
from trilemma.watch.prometheus import LOAD_LINE, MetricsPage
from trilemma.watch.watcher import UnreadableError

_EVERY_S = 0.5
_MOST_A_SECOND = 40  # over all backends
_TIMEOUT_S = 2.0
_LONGEST_PAUSE_S = 600.0
_SLICE_BYTES = 64 * 1024
_MOST_SERIES = 256


class Scrapes:
    """Asks each backend that has adaptive slots while it has requests, and ever more rarely if it has no metrics."""

    def __init__(self, dispatcher: Dispatcher, access: Callable[[], Mapping[str, Access]]) -> None:
        self._dispatcher = dispatcher
        self._access = access
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Starts the scrapes, in place of those for earlier settings."""
        self.stop()
        members = [member for group in self._dispatcher.groups.values() for member in group.members if member.adaptive]
        every_s = max(_EVERY_S, len(members) / _MOST_A_SECOND)
        for place, member in enumerate(members):
            if url := member.backend.metrics:
                delay_s = every_s * place / len(members)
                self._tasks.append(asyncio.create_task(self._watch(member, url, delay_s, every_s)))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks = []

    async def _watch(self, member: Member, url: Url, delay_s: float, every_s: float) -> None:
        upstream = Upstream(member.backend, member.group.pool.ca)
        pause_s = every_s
        found_url = None
        await asyncio.sleep(delay_s)
        while True:
            await asyncio.sleep(pause_s)
            while not member.tickets or not member.is_up:
                await asyncio.sleep(every_s)
            reading = None
            with contextlib.suppress(NetError):
                found_url = found_url or await self._locate(upstream, member, url)
                asked_s = monotonic()
                status, page = await upstream.get(found_url, self._headers(member), _TIMEOUT_S)
                reading = await reading_in(page) if status == 200 else None
            if reading and member.adaptive:
                member.adaptive.note_reading(reading, asked_s)
                pause_s = max(every_s, 4 * (monotonic() - asked_s))
            else:
                pause_s = min(_LONGEST_PAUSE_S, 4 * pause_s)

    async def _locate(self, upstream: Upstream, member: Member, url: Url) -> Url:
        """Avoids TensorRT-LLM's /metrics, which is a queue of statistics that a reader takes from their owner."""
        listing = member.backend.listing
        if listing is None or not url.path.endswith(USUAL_METRICS_PATH) or "/prometheus/" in url.path:
            return url
        _, models = await upstream.get(listing, self._headers(member), _TIMEOUT_S)
        if b'"tensorrt_llm"' not in models:
            return url
        return msgspec.structs.replace(url, path=url.path.removesuffix(USUAL_METRICS_PATH) + "/prometheus/metrics")

    def _headers(self, member: Member) -> dict[str, str]:
        return self._access()[member.group.name].headers


async def reading_in(page: bytes) -> Reading | None:
    """Returns the load on a Prometheus page, if it shows one. Streams go on between slices of a long page."""
    lines: list[bytes] = []
    start = 0
    while start < len(page):
        end = page.find(b"\n", start + _SLICE_BYTES) + 1 or len(page)
        lines += LOAD_LINE.findall(b"\n" + page[start:end])
        if len(lines) > _MOST_SERIES:
            return None
        start = end
        await asyncio.sleep(0)
    try:
        gauges = MetricsPage(b"\n".join(lines).decode(errors="replace"))
    except UnreadableError:
        return None
    readings = gauges.readings()
    if gauges.engine == "llama.cpp":  # its KV gauge also counts what idle slots keep
        readings.pop("server_kv_use", None)
    if "server_running" not in readings or "server_waiting" not in readings:
        return None
    return Reading(readings["server_running"], readings["server_waiting"], min(1.0, readings.get("server_kv_use", 0.0)))
