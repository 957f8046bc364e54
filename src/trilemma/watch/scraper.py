"""Reads a server's metrics page again and again, and notices when the pages are not from one process."""

from collections.abc import Collection, Mapping
from time import monotonic

from trilemma.net.connection import MAX_FETCH_BYTES, fetch
from trilemma.net.url import NetError, ServerRoute, Url
from trilemma.records.record import Failure
from trilemma.watch.prometheus import MetricsPage
from trilemma.watch.watcher import UnreadableError


class Scraper:
    """Behind a load balancer, pages come from different replicas, and the difference of two counters means nothing.

    From the first sign of that, `mixed` is true and only levels are given. A restart is no such sign, and is told
    apart by the scrapes that failed before it.
    """

    def __init__(
        self,
        route: ServerRoute,
        url: Url,
        headers: Mapping[str, str],
        models: Collection[str] = (),
        *,
        timeout_s: float,
        largest_bytes: int = MAX_FETCH_BYTES,
    ) -> None:
        self._route = route
        self._url = url
        self._headers = {**headers, "accept": "text/plain"}
        self._models = models
        self._timeout_s = timeout_s
        self._largest_bytes = largest_bytes
        self._too_large = False
        self._previous: MetricsPage | None = None
        self.mixed = False
        self.blank = False
        self.took_s = 0.0

    def __call__(self) -> dict[str, float]:
        try:
            page = self.page()
        except UnreadableError:
            self._previous = None
            raise
        if self._previous is not None and _is_another_process(self._previous, page):
            self.mixed = True
        self._previous = page
        readings = page.readings()
        if self.mixed:
            return {name: value for name, value in readings.items() if not name.endswith("_total")}
        return readings

    def page(self) -> MetricsPage:
        """A redirect is not followed, and a page that was too large is not fetched again."""
        too_large = UnreadableError(f"the page is larger than {self._largest_bytes // 10**6} MB")
        if self._too_large:
            raise too_large
        began = monotonic()
        try:
            reply = fetch(self._route, self._url, self._headers, self._timeout_s)
        except NetError as error:
            self._too_large = error.kind is Failure.TOO_LARGE
            raise UnreadableError(error.message) from None
        self.took_s = monotonic() - began
        if len(reply.body) > self._largest_bytes:
            self._too_large = True
            raise too_large
        if reply.status == 404:
            raise UnreadableError(
                "HTTP 404; SGLang needs --enable-metrics, llama.cpp --metrics, and TensorRT-LLM return_perf_metrics"
            )
        if reply.status != 200:
            raise UnreadableError(f"HTTP {reply.status}")
        self.blank = not reply.body.strip()
        return MetricsPage(reply.body.decode(errors="replace"), self._models)


def _is_another_process(earlier: MetricsPage, later: MetricsPage) -> bool:
    if earlier.process_start and later.process_start and earlier.process_start != later.process_start:
        return True
    after = later.readings()
    counters = {name: value for name, value in earlier.readings().items() if name.endswith("_total")}
    return any(after.get(name, 0.0) < value * (1 - 1e-9) for name, value in counters.items())
