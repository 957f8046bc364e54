"""From settings to the gauges that are read beside a run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.jobs.endpoint import Endpoint
from trilemma.jobs.settings import Settings
from trilemma.net.route import Route, basic_login
from trilemma.net.url import proxy_for
from trilemma.records.manifest import Manifest, Notice
from trilemma.text import quote
from trilemma.units import counted
from trilemma.watch.gpu import Gpus
from trilemma.watch.machine import Rapl, core_times
from trilemma.watch.process import ProcessTree
from trilemma.watch.watcher import Gauge, UnreadableError, Watcher

_CLIENT_EVERY_S = 1.0


class Watching:
    """Building one checks that what the user named can be read. What is only found by the way may be absent."""

    def __init__(self, settings: Settings, endpoint: Endpoint | None) -> None:
        self._gauges: dict[str, tuple[Gauge, float]] = {"client": (core_times, _CLIENT_EVERY_S)}
        self._absent = dict.fromkeys(("process", "rapl"), "no process was named with --process")
        self._secrets = endpoint.secrets() if endpoint else []
        self.process: str | None = None
        self.facts: dict[str, str] = {}
        every_s, tree = settings["watch_every"], None
        if settings["metrics"]:
            self._gauges["metrics"] = self._scraper(settings, endpoint), every_s
        if settings["process"]:
            tree = ProcessTree(settings["process"])
            self._gauges["process"], self.process, self._absent = (tree, every_s), tree.name, {}
            with self._may_be_absent("rapl"):
                self._gauges["rapl"] = Rapl(), every_s
        if tree or settings["gpus"]:
            with self._may_be_absent("gpu"):
                gpus = Gpus(lambda: tree.ids if tree else set(), settings["gpus"])
                self._gauges["gpu"], self.facts = (gpus, every_s), gpus.facts()
        if settings["gpus"] and "gpu" in self._absent:
            raise InputError(f"{settings.place('gpus')}: {self._absent['gpu']}")

    @contextlib.contextmanager
    def during(self, folder: Path, manifest: Manifest) -> Iterator[Watcher]:
        watcher = Watcher(self._gauges, folder)
        try:
            yield watcher
        finally:
            watcher.stop()
            faults = {name: found for name, found in watcher.faults.items() if found}
            manifest.unwatched = self._absent | {
                name: quote(found[-1], self._secrets) for name, found in faults.items()
            }
            for name, flag in (("metrics", "--metrics"), ("process", "--process")):
                if name in faults:
                    missed = f"{counted(len(faults[name]), 'reading')} for {flag} failed: {manifest.unwatched[name]}"
                    manifest.notices.append(Notice("readings_missed", f"{missed}. Check that it stayed up."))

    @contextlib.contextmanager
    def _may_be_absent(self, gauge: str) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            self._absent[gauge] = str(error)

    def _scraper(self, settings: Settings, endpoint: Endpoint | None) -> Gauge:
        from trilemma.watch.prometheus import Scraper

        url, place = settings["metrics"], settings.place("metrics")
        if url.path in ("", "/"):
            url = replace(url, path="/metrics")
        headers = endpoint.headers() if endpoint and endpoint.url.origin == url.origin else {}  # a key stays at home
        headers |= {"authorization": basic_login(url.login)} if url.login else {}
        self._secrets += url.secrets()
        scraper = Scraper(Route.find(url, proxy_for(url, os.environ), endpoint.ca if endpoint else None), headers)
        try:
            known = scraper()
        except UnreadableError as error:
            raise InputError(f"{place}: cannot scrape {url}: {quote(str(error), self._secrets)}") from None
        if not known and not scraper.may_fill_later:
            raise InputError(f"{place}: {url} shows none of the metrics of vLLM, SGLang, TGI or llama.cpp")
        return scraper
