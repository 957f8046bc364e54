"""Asks a self-hosted server about itself before a run. Nothing that goes wrong here stops the run."""

import ipaddress
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from time import monotonic
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from trilemma.jobs import lookup
from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.pricing import is_hosted
from trilemma.jobs.settings import Settings
from trilemma.net.connection import fetch
from trilemma.net.url import NetError, Url
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.records.manifest import EngineInfo
from trilemma.records.record import Failure
from trilemma.text import quote
from trilemma.watch.engine_settings import settings_on
from trilemma.watch.prometheus import MetricsPage
from trilemma.watch.scraper import Scraper
from trilemma.watch.watcher import UnreadableError

_TIMEOUT_S = 2.0
_SLOWEST_WATCHED_S = 1.0  # every run waits for a reading before it starts
_LARGEST_PAGE = 4 * 10**6
_WITHOUT_METRICS = ("library", "trilemma", "gateway")  # the owners that Ollama, our simulator and our gateway list


@dataclass(frozen=True)
class ServerInfo:
    """`metrics_url` is a page that was read once. If there is none, `no_metrics` may say why."""

    facts: dict[str, str] = field(default_factory=dict)
    engine: EngineInfo = field(default_factory=EngineInfo)
    metrics_url: Url | None = None
    no_metrics: str | None = None
    scrape_s: float = 0.0  # how long that reading took


def is_self_hosted(endpoint: Endpoint) -> bool:
    """False for the hosts of providers whose APIs we speak or whose prices we list."""
    if endpoint.address.provider:
        return False
    if not is_hosted(endpoint.url):
        return True
    from genai_prices.data_snapshot import get_snapshot

    url = endpoint.url.origin + endpoint.url.path
    return not any(re.match(provider.api_pattern, url) for provider in get_snapshot().providers)


def ask_server(settings: Settings, endpoint: Endpoint | None, models: Iterable[str | None]) -> ServerInfo:
    if endpoint is None:
        return ServerInfo()
    if not is_self_hosted(endpoint):
        return ServerInfo({"server": f"hosted API at {endpoint.url.host}"})
    if not settings["ask_server"]:
        return ServerInfo()
    return _ask(endpoint, tuple(sorted(set(filter(None, models)))), scrapes=not settings["metrics"])


def quiet_scraper(endpoint: Endpoint, url: Url, models: tuple[str, ...]) -> Scraper:
    """For a page that the user did not name, which has tighter limits."""
    return Scraper(endpoint.route, url, endpoint.headers(), models, timeout_s=_TIMEOUT_S, largest_bytes=_LARGEST_PAGE)


def metrics_path(engine: str | None) -> str:
    """TensorRT-LLM's /metrics is a queue of JSON statistics, and reading it would take them from their owner."""
    return "/prometheus/metrics" if engine == "TensorRT-LLM" else "/metrics"


def printable_engine(engine: EngineInfo, secrets: list[str]) -> EngineInfo:
    texts = {name: quote(value, secrets) for name, value in asdict(engine).items() if isinstance(value, str)}
    return replace(engine, **texts)


@lru_cache(maxsize=16)  # the stages of a sweep and the blocks of a comparison share an endpoint, and ask once
def _ask(endpoint: Endpoint, models: tuple[str, ...], *, scrapes: bool) -> ServerInfo:
    listing = endpoint.address.listing()
    if listing is None:
        return ServerInfo()
    try:
        listed = lookup.models_in(_get_json(endpoint, listing, _TIMEOUT_S)) or {}
    except NetError:  # it is down, or too slow to be asked more
        return ServerInfo()
    deadline = monotonic() + _TIMEOUT_S

    @cache
    def info_page(path: str) -> dict[str, Any]:
        try:
            document = _get_json(endpoint, endpoint.address.server_page(path), deadline - monotonic())
        except NetError:
            return {}
        return document if isinstance(document, dict) else {}

    url = _metrics_url(endpoint, lookup.owner_of(listed)) if scrapes else None
    scraper = quiet_scraper(endpoint, url, models) if url else None
    with ThreadPoolExecutor(1) as pool:
        scrape = pool.submit(_first_page, scraper)
        facts = lookup.facts_of(listed, models, info_page)
        engine = lookup.engine_of(listed, models, info_page)
    page = scrape.result()
    secrets = endpoint.secrets()
    facts = {name: quote(text, secrets) for name, text in facts.items()}
    if scraper and isinstance(page, MetricsPage) and (page.engine or engine.name == "TGI"):  # TGI's page starts blank
        engine = printable_engine(engine.filled_from(settings_on(page)), secrets)
        if scraper.took_s > _SLOWEST_WATCHED_S:
            return ServerInfo(facts, engine, None, f"the page took over {_SLOWEST_WATCHED_S:g} s to read")
        return ServerInfo(facts, engine, url, scrape_s=scraper.took_s)
    reason = quote(page, secrets) if isinstance(page, str) and engine.name else None
    return ServerInfo(facts, printable_engine(engine, secrets), None, reason)


def _metrics_url(endpoint: Endpoint, owner: str | None) -> Url | None:
    """A server that names no engine is tried only on a private network, since a public one may be a provider's."""
    engine = lookup.ENGINE_NAMES.get(owner or "")
    if owner in _WITHOUT_METRICS or (engine is None and not _is_private(endpoint)):
        return None
    return endpoint.address.server_page(metrics_path(engine))


def _is_private(endpoint: Endpoint) -> bool:
    host = endpoint.url.host if endpoint.proxy else endpoint.route.address[0]
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return False


def _first_page(scraper: Scraper | None) -> MetricsPage | str | None:
    """The page, or why it could not be read."""
    if scraper is None:
        return None
    try:
        return scraper.page()
    except UnreadableError as error:
        return str(error)


def _get_json(endpoint: Endpoint, url: Url, timeout_s: float) -> Any:
    """None if the reply is not a JSON document. Raises NetError if there is no reply."""
    if timeout_s <= 0:
        raise NetError(Failure.TIMEOUT, "no time is left to ask")
    reply = fetch(endpoint.route, url, endpoint.headers(), timeout_s)
    if reply.status != 200 or len(reply.body) > _LARGEST_PAGE:
        return None
    try:
        return msgspec.json.decode(reply.body)
    except JSON_ERRORS:
        return None
