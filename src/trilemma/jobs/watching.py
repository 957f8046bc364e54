"""From settings to the gauges that are read beside a run."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.engine_lookup import ask_server, is_self_hosted, metrics_path, printable_engine, quiet_scraper
from trilemma.jobs.settings import Settings
from trilemma.net.url import ServerRoute, Url, basic_auth, find_proxy
from trilemma.records.manifest import EngineInfo, Manifest, Notice
from trilemma.text import quote
from trilemma.units import counted
from trilemma.watch.engine_settings import settings_on
from trilemma.watch.gpu import Gpus
from trilemma.watch.machine import Rapl, core_times
from trilemma.watch.process import ProcessTree
from trilemma.watch.prometheus import ENGINES
from trilemma.watch.scraper import Scraper
from trilemma.watch.watcher import Schedule, UnreadableError, Watcher

_CLIENT_EVERY_S = 1.0
_NAMED_PAGE_TIMEOUT_S = 4.0
# An engine's streams stall while it renders its page. One that the user did not name is therefore read so seldom that
# this takes about 0.5% of the time, which is less than a p99 leaves out, and more seldom still when it gets slow.
_FOUND_PAGE_TIME_SHARE = 0.005
_FOUND_PAGE_SHORTEST_S = 1.0
_FOUND_PAGE_LONGEST_S = 3.0
_FOUND_PAGE_BACKOFF = 20.0
_FOUND_PAGE_LAST_READING_S = 1.0
_MIXED = (
    "The metrics came from more than one process, as they do through a load balancer, so the server's times, cache "
    "hits and preemptions are unknown. To get them, measure one replica at its own address."
)


class Watching:
    """Building one checks that what the user named can be read. What is only found by the way may be absent."""

    def __init__(self, settings: Settings, endpoint: Endpoint | None, run_models: Iterable[str | None] = ()) -> None:
        models = tuple(filter(None, run_models))
        server = ask_server(settings, endpoint, models)
        self._schedules = {"client": Schedule(core_times, _CLIENT_EVERY_S)}
        self._absent: dict[str, str] = {}
        self._secrets = endpoint.secrets() if endpoint else []
        self._flags = {"process": "--process"}
        self._scraper: Scraper | None = None
        self._found_url: Url | None = None
        self._engine = server.engine if endpoint and is_self_hosted(endpoint) else None
        self.process: str | None = None
        self.facts: dict[str, str] = {}
        if settings["metrics"]:
            self._watch_named_page(settings, endpoint, models)
        elif endpoint and server.metrics_url:
            self._watch_found_page(settings, quiet_scraper(endpoint, server.metrics_url, models), server.scrape_s)
            self._found_url = replace(server.metrics_url, query="")
        elif server.no_metrics:
            self._absent["metrics"] = server.no_metrics
        self._watch_this_machine(settings)

    @contextlib.contextmanager
    def during(self, folder: Path, manifest: Manifest) -> Iterator[Watcher]:
        manifest.engine = self._engine
        if self._found_url:
            manifest.settings["metrics"] = quote(str(self._found_url), self._secrets)
        watcher = Watcher(self._schedules, folder)
        try:
            yield watcher
        finally:
            watcher.stop()
            self._note_faults(watcher, manifest)

    def _note_faults(self, watcher: Watcher, manifest: Manifest) -> None:
        manifest.unwatched = dict(self._absent)
        for name, faults in watcher.faults.items():
            if not faults:
                continue
            reason = quote(faults[-1], self._secrets)
            manifest.unwatched[name] = reason
            if name in self._flags:
                missed = f"{counted(len(faults), 'reading')} for {self._flags[name]} failed: {reason}"
                manifest.notices.append(Notice("readings_missed", f"{missed}. Check that it stayed up."))
        if self._scraper and self._scraper.mixed:
            manifest.unwatched["counters"] = "the metrics came from more than one process"
            manifest.notices.append(Notice("metrics_mixed", _MIXED))

    def _watch_this_machine(self, settings: Settings) -> None:
        every_s = settings["watch_every"]
        tree = ProcessTree(settings["process"]) if settings["process"] else None
        if tree:
            self.process = tree.name
            self._schedules["process"] = Schedule(tree, every_s)
            with self._may_be_absent("rapl"):
                self._schedules["rapl"] = Schedule(Rapl(), every_s)
        else:
            self._absent |= dict.fromkeys(("process", "rapl"), "no process was named with --process")
        if tree or settings["gpus"]:
            with self._may_be_absent("gpu"):
                gpus = Gpus(lambda: tree.ids if tree else set(), settings["gpus"])
                self._schedules["gpu"] = Schedule(gpus, every_s)
                self.facts = gpus.facts()
        if settings["gpus"] and "gpu" in self._absent:
            raise InputError(f"{settings.place('gpus')}: {self._absent['gpu']}")

    @contextlib.contextmanager
    def _may_be_absent(self, gauge: str) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            self._absent[gauge] = str(error)

    def _watch_found_page(self, settings: Settings, scraper: Scraper, scrape_s: float) -> None:
        every_s = min(max(scrape_s / _FOUND_PAGE_TIME_SHARE, _FOUND_PAGE_SHORTEST_S), _FOUND_PAGE_LONGEST_S)
        if settings.is_given("watch_every"):
            every_s = settings["watch_every"]
        self._scraper = scraper
        self._schedules["metrics"] = Schedule(scraper, every_s, _FOUND_PAGE_BACKOFF, _FOUND_PAGE_LAST_READING_S)

    def _watch_named_page(self, settings: Settings, endpoint: Endpoint | None, models: tuple[str, ...]) -> None:
        url = settings["metrics"]
        place = settings.place("metrics")
        engine = self._engine or EngineInfo()
        if url.path in ("", "/"):
            url = replace(url, path=metrics_path(engine.name))
        headers = endpoint.headers() if endpoint and endpoint.url.origin == url.origin else {}  # a key stays at home
        if url.login:
            headers["authorization"] = basic_auth(url.login)
        self._secrets += url.secrets()
        route = ServerRoute.find(url, find_proxy(url, os.environ), endpoint.ca if endpoint else None)
        scraper = Scraper(route, url, headers, models, timeout_s=_NAMED_PAGE_TIMEOUT_S)
        try:
            page = scraper.page()
        except UnreadableError as error:
            raise InputError(f"{place}: cannot scrape {url}: {quote(str(error), self._secrets)}") from None
        if page.engine is None and not scraper.blank:  # TGI shows a metric only once it has been used
            raise InputError(f"{place}: {url} shows none of the metrics of {', '.join(ENGINES.values())}")
        self._engine = printable_engine(engine.filled_from(settings_on(page)), self._secrets)
        self._scraper = scraper
        self._flags["metrics"] = "--metrics"
        self._schedules["metrics"] = Schedule(scraper, settings["watch_every"])
