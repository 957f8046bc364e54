"""Polls the backends: whether they are up, which models they have, and what load their metrics show."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from trilemma.assistant.settings import ANY_MODEL
from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.tickets import GatewayBackend, GatewayPool
from trilemma.gateway.setup import DEFAULT_METRICS_PATH, PoolCredentials
from trilemma.gateway.upstream import Upstream
from trilemma.loadgen.engine_metrics import LOAD_LINE, MetricsPage, UnreadableError
from trilemma.net.sockets import Clock
from trilemma.net.url import NetError, Url
from trilemma.policy.adaptive import BackendLoad
from trilemma.protocols.anthropic import HEADERS
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.records.record import Failure
from trilemma.text import quote

GetCredentials = Callable[[str], PoolCredentials]  # takes a pool's name

_MISSES_UNTIL_DOWN = 2
_MIN_HEALTH_TIMEOUT_S = 1.0
_DOWN_STATUSES = (500, 502, 503, 504)  # any other answer, a 404 too, shows that the backend is there

_MODEL_LIST_VALID_S = 10.0
_MODEL_LIST_TIMEOUT_S = 5.0
_MODEL_LIST_ATTEMPTS = 2
_MAX_LISTED_MODELS = 5000

_SCRAPE_EVERY_S = 0.5
_MAX_SCRAPES_PER_S = 40  # over all backends
_SCRAPE_TIMEOUT_S = 2.0
_SCRAPE_BACKOFF = 4
_MAX_SCRAPE_PAUSE_S = 600.0
_SLICE_BYTES = 64 * 1024
_MAX_SERIES = 256


class _BackendModel(msgspec.Struct):
    """One entry of a backend's /v1/models."""

    id: str


class _BackendModelList(msgspec.Struct):
    """The body of a backend's /v1/models."""

    data: list[_BackendModel]


class HealthChecker:
    """Runs each backend's health checks, and fetches the pools' lists of models."""

    def __init__(self, dispatcher: Dispatcher, get_credentials: GetCredentials, clock: Clock) -> None:
        self._dispatcher = dispatcher
        self._get_credentials = get_credentials
        self._clock = clock
        self._tasks: list[asyncio.Task[None]] = []
        self._model_lists: dict[str, tuple[float, asyncio.Task[list[str]]]] = {}  # by pool, with when it was requested

    def start(self) -> None:
        """Starts the checks, in place of those for earlier settings. A backend without a check counts as up."""
        self.stop()
        for backend in self._dispatcher.backends():
            if backend.config.health_url:
                self._tasks.append(asyncio.create_task(self._watch(backend, backend.config.health_url)))
            else:
                self._dispatcher.note_health(backend, None)

    def stop(self) -> None:
        """Stops the checks, and forgets the lists of models."""
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        self._model_lists = {}

    async def model_names(self) -> list[str]:
        """Returns the models in the settings, and those that the pools for any model list."""
        names = self._dispatcher.setup.model_names
        for pool in list(self._dispatcher.pools.values()):
            if ANY_MODEL in pool.config.models:
                names += await asyncio.shield(self._get_model_list(pool))
        return list(dict.fromkeys(names))

    def _get_model_list(self, pool: GatewayPool) -> asyncio.Task[list[str]]:
        """Returns the task that fetches a pool's models. A recent one is shared, unless it found none."""
        requested_s, task = self._model_lists.get(pool.name, (0.0, None))
        if task is None or self._clock() - requested_s > _MODEL_LIST_VALID_S or (task.done() and not task.result()):
            task = asyncio.create_task(self._fetch_model_list(pool))
            self._model_lists[pool.name] = (self._clock(), task)
        return task

    async def _fetch_model_list(self, pool: GatewayPool) -> list[str]:
        healthy_first = sorted(pool.backends, key=lambda backend: not backend.is_healthy)
        for backend in healthy_first[:_MODEL_LIST_ATTEMPTS]:
            if url := backend.config.models_url:
                with contextlib.suppress(NetError, *JSON_ERRORS):
                    upstream = Upstream(backend.config, pool.config.ca, self._clock)
                    _, body = await upstream.get(url, self._headers(pool), _MODEL_LIST_TIMEOUT_S)
                    models = msgspec.json.decode(body, type=_BackendModelList).data
                    return [model.id for model in models[:_MAX_LISTED_MODELS]]
        return []

    def _headers(self, pool: GatewayPool) -> dict[str, str]:
        dialect_headers = HEADERS if pool.config.dialect == "anthropic" else {}
        return dialect_headers | self._get_credentials(pool.name).headers

    async def _watch(self, backend: GatewayBackend, url: Url) -> None:
        """Checks one backend for ever. One that is too busy to answer, and still completes requests, is not down."""
        pool = backend.pool
        upstream = Upstream(backend.config, pool.config.ca, self._clock)
        every_s = pool.config.health_s
        misses = 0
        while True:
            checked_s = self._clock()
            cause = None
            try:
                status, _ = await upstream.get(url, self._headers(pool), max(every_s, _MIN_HEALTH_TIMEOUT_S))
                if status in _DOWN_STATUSES:
                    cause = f"its health check gave HTTP {status}"
            except NetError as error:
                is_excused = error.kind is Failure.GENERATOR or backend.last_success_s > checked_s
                if not is_excused:
                    cause = quote(error.message, self._get_credentials(pool.name).secrets)
            misses = misses + 1 if cause else 0
            if not cause or misses >= _MISSES_UNTIL_DOWN:
                self._dispatcher.note_health(backend, cause)
            await asyncio.sleep(checked_s + every_s - self._clock())


class LoadScraper:
    """Reads the metrics of each backend with adaptive slots while it has requests, ever more rarely if it has none."""

    def __init__(self, dispatcher: Dispatcher, get_credentials: GetCredentials, clock: Clock) -> None:
        self._dispatcher = dispatcher
        self._get_credentials = get_credentials
        self._clock = clock
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Starts the scrapes, evenly spread in time, in place of those for earlier settings."""
        self.stop()
        backends = [backend for backend in self._dispatcher.backends() if backend.adaptive]
        every_s = max(_SCRAPE_EVERY_S, len(backends) / _MAX_SCRAPES_PER_S)
        for index, backend in enumerate(backends):
            if url := backend.config.metrics_url:
                delay_s = every_s * index / len(backends)
                self._tasks.append(asyncio.create_task(self._watch(backend, url, delay_s, every_s)))

    def stop(self) -> None:
        """Stops the scrapes."""
        for task in self._tasks:
            task.cancel()
        self._tasks = []

    async def _watch(self, backend: GatewayBackend, url: Url, delay_s: float, every_s: float) -> None:
        upstream = Upstream(backend.config, backend.pool.config.ca, self._clock)
        pause_s = every_s
        located_url = None
        await asyncio.sleep(delay_s)
        while True:
            await asyncio.sleep(pause_s)
            while not backend.tickets or not backend.is_up:
                await asyncio.sleep(every_s)
            load = None
            with contextlib.suppress(NetError):
                located_url = located_url or await self._locate(upstream, backend, url)
                scraped_s = self._clock()
                status, page = await upstream.get(located_url, self._headers(backend), _SCRAPE_TIMEOUT_S)
                load = await parse_load(page) if status == 200 else None
            if load and backend.adaptive:
                backend.adaptive.note_metrics(load, scraped_s)
                pause_s = max(every_s, _SCRAPE_BACKOFF * (self._clock() - scraped_s))
            else:
                pause_s = min(_MAX_SCRAPE_PAUSE_S, _SCRAPE_BACKOFF * pause_s)

    async def _locate(self, upstream: Upstream, backend: GatewayBackend, url: Url) -> Url:
        """Returns the URL to scrape. TensorRT-LLM's /metrics is a queue, which a reader would take from its owner."""
        listing = backend.config.models_url
        if listing is None or not url.path.endswith(DEFAULT_METRICS_PATH) or "/prometheus/" in url.path:
            return url
        _, models = await upstream.get(listing, self._headers(backend), _SCRAPE_TIMEOUT_S)
        if b'"tensorrt_llm"' not in models:
            return url
        return msgspec.structs.replace(url, path=url.path.removesuffix(DEFAULT_METRICS_PATH) + "/prometheus/metrics")

    def _headers(self, backend: GatewayBackend) -> dict[str, str]:
        return self._get_credentials(backend.pool.name).headers


async def parse_load(page: bytes) -> BackendLoad | None:
    """Returns the load on a Prometheus page, if it shows one. Streams go on between slices of a long page."""
    lines: list[bytes] = []
    start = 0
    while start < len(page):
        end = page.find(b"\n", start + _SLICE_BYTES) + 1 or len(page)
        lines += LOAD_LINE.findall(b"\n" + page[start:end])
        if len(lines) > _MAX_SERIES:
            return None
        start = end
        await asyncio.sleep(0)
    try:
        gauges = MetricsPage(b"\n".join(lines).decode(errors="replace"))
    except UnreadableError:
        return None
    values = gauges.readings()
    if "server_running" not in values or "server_waiting" not in values:
        return None
    kv_use = min(1.0, values.get("server_kv_use", 0.0))
    if gauges.engine == "llama.cpp":  # its KV gauge also counts what idle slots keep
        kv_use = 0.0
    return BackendLoad(values["server_running"], values["server_waiting"], kv_use)
