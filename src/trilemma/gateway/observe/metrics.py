"""Prometheus metrics. Counting is plain arithmetic, since it runs for every request; the library writes the page."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector

from trilemma.gateway.observe.live import Live
from trilemma.pipeline.story import Story
from trilemma.records.record import Record

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 60, 120, 300)
_LATENCIES = {
    "ttft": "From a success's arrival to its first output",
    "tpot": "A success's mean time for an output token",
    "e2e": "From a success's arrival to its end",
    "wait": "A success's time in admission and in failed tries",
}
_Labels = tuple[str, ...]


class _Tally:
    """Of one tenant, model and pool."""

    def __init__(self) -> None:
        self.outcomes, self.steps = Counter[str](), Counter[str]()
        self.input = self.output = self.cached = self.retries = 0
        self.usd: float | None = None
        self.buckets = [[0] * (len(_SECONDS) + 1) for _ in _LATENCIES]
        self.sums = [0.0] * len(_LATENCIES)

    def add_use(self, record: Record) -> None:
        self.input += record.input_tokens or 0
        self.output += record.output_tokens or 0
        self.cached += record.cached_tokens or 0
        self.retries += record.retries
        if record.cost_usd is not None:
            self.usd = (self.usd or 0.0) + record.cost_usd


class _Page(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Metrics:
    def __init__(self) -> None:
        self._tallies: dict[_Labels, _Tally] = {}
        self.turned_away = Counter[int]()
        self._outcomes, self._stage_runs, self._stage_s = Counter[_Labels](), Counter[_Labels](), dict[_Labels, float]()

    def add(self, record: Record, pool: str) -> None:
        """An assistant's use is added call by call, each at its own pool."""
        tally = self._tally_of(record, pool)
        tally.outcomes[record.error or "ok"] += 1
        if record.outcome is None:
            tally.add_use(record)
        if record.error is None:
            if record.degraded:
                tally.steps.update(record.degraded.split(","))
            gaps = record.gaps_us
            steps = max((record.output_tokens or 0) - record.hidden_tokens - 1, len(gaps))
            tpot_ms = sum(gaps) / 1000 / steps if gaps else None
            for number, ms in enumerate((record.ttft_ms, tpot_ms, record.e2e_ms, record.held_ms)):
                if ms is not None:
                    tally.buckets[number][bisect_left(_SECONDS, ms / 1000)] += 1
                    tally.sums[number] += ms / 1000

    def add_call(self, record: Record, pool: str) -> None:
        self._tally_of(record, pool).add_use(record)

    def add_stages(self, record: Record, story: Story) -> None:
        name = record.segment or ""
        self._outcomes[record.tenant or "", name, str(record.outcome)] += 1
        for own in story.spans:
            self._stage_runs[
                name, own.name, "failed" if own.failure else "cancelled" if own.was_cancelled else "ok"
            ] += 1
            seconds = (own.ended_s or own.began_s) - own.began_s
            self._stage_s[name, own.name] = self._stage_s.get((name, own.name), 0.0) + seconds

    def page(self, live: Live) -> bytes:
        process = ProcessCollector(registry=None).collect()
        return generate_latest(_Page([*self._counters(), *self._histograms(), *_gauges(live), *process]))

    def _tally_of(self, record: Record, pool: str) -> _Tally:
        if (tally := self._tallies.get(labels := (record.tenant or "", record.segment or "", pool))) is None:
            tally = self._tallies[labels] = _Tally()
        return tally

    def _counters(self) -> Iterator[Metric]:
        tallies, by = self._tallies.items(), ("tenant", "model", "pool")
        outcomes = {(*labels, name): count for labels, own in tallies for name, count in own.outcomes.items()}
        yield _counter("requests", "Requests that ended, by ok or the kind of failure", (*by, "outcome"), outcomes)
        kinds = ("input", "output", "cached")
        tokens = {(*labels, kind): getattr(own, kind) for labels, own in tallies for kind in kinds}
        yield _counter("tokens", "Tokens; input includes cached", (*by, "kind"), tokens)
        yield _counter("cost_usd", "What tokens cost, where it is known", by, {n: own.usd for n, own in tallies})
        yield _counter("failovers", "Tries after the first", by, {labels: own.retries for labels, own in tallies})
        steps = {(*labels, name): count for labels, own in tallies for name, count in own.steps.items()}
        yield _counter("degraded", "Successes that a step of the ladder changed", (*by, "step"), steps)
        yield _counter("answers", "Of assistants, by how they came", ("tenant", "model", "outcome"), self._outcomes)
        yield _counter("stage_runs", "Of an assistant's stages", ("model", "stage", "ending"), self._stage_runs)
        yield _counter("stage_seconds", "In an assistant's stages", ("model", "stage"), self._stage_s)
        turned: dict[_Labels, int] = {(str(status),): count for status, count in self.turned_away.items()}
        yield _counter("turned_away", "Requests refused before their body was read whole", ("status",), turned)

    def _histograms(self) -> Iterator[Metric]:
        bounds = [*map(str, map(float, _SECONDS)), "+Inf"]
        for number, (name, about) in enumerate(_LATENCIES.items()):
            family = HistogramMetricFamily(f"trilemma_{name}_seconds", about, labels=("tenant", "model", "pool"))
            for labels, own in self._tallies.items():
                if any(counts := own.buckets[number]):
                    family.add_metric(
                        labels, list(zip(bounds, itertools.accumulate(counts), strict=True)), own.sums[number]
                    )
            yield family


def _gauges(live: Live) -> Iterator[Metric]:
    tenants, pools = live.tenants.items(), live.pools.items()
    backends = [((pool, name), own) for pool, group in pools for name, own in group.backends.items()]
    accounts = [*((("tenant", name), own) for name, own in tenants), *((("pool", name), own) for name, own in pools)]
    at = ("pool", "backend")
    for name, about, by, values in (
        ("desired_replicas", "For an autoscaler", ["pool"], [((n,), own.desired_replicas) for n, own in pools]),
        ("demand", "Slots that its traffic would fill, as a 30 s mean", ["pool"], [((n,), o.demand) for n, o in pools]),
        ("in_flight", "Admitted, and waiting or served", ["tenant"], [((n,), own.in_flight) for n, own in tenants]),
        ("waiting", "In the queue", ["tenant"], [((n,), own.waiting) for n, own in tenants]),
        (
            "backend_up",
            "Whether it takes requests",
            at,
            [(labels, own.state in ("up", "untried")) for labels, own in backends],
        ),
        ("backend_in_flight", "Its slots in use", at, [(labels, own.in_flight) for labels, own in backends]),
        ("backend_slots", "Its slots, if limited", at, [(labels, own.slots) for labels, own in backends]),
        ("ladder_step", "Steps in force", ["pool"], [((n,), len(own.steps)) for n, own in live.ladders.items()]),
        ("pressure", "Work over room", ["pool"], [((n,), own.pressure) for n, own in live.ladders.items()]),
        ("reserved_usd", "For requests in flight", ("of", "name"), [(n, own.reserved_usd) for n, own in accounts]),
        ("ready", "What /readyz says", (), [((), live.ready)]),
        ("workers", "That are running", (), [((), live.workers)]),
        ("valkey_up", "Whether limits are being shared", (), [((), live.valkey_up)]),
        ("config_ok", "Whether the last reload worked", (), [((), live.reload_error is None)]),
    ):
        yield _filled(GaugeMetricFamily(f"trilemma_{name}", about, labels=by), values)
    for field, about in (("spent_usd", "In this day or month, UTC"), ("budget_usd", "A budget or a spend_cap")):
        amounts = [((*labels, period), usd) for labels, own in accounts for period, usd in getattr(own, field).items()]
        yield _filled(GaugeMetricFamily(f"trilemma_{field}", about, labels=("of", "name", "period")), amounts)
    yield _counter("backend_faults", "Tries that it failed", at, {labels: own.faults for labels, own in backends})
    yield _counter("records_lost", "For a disk that was full or slow", (), {(): live.records_lost})


def _counter(name: str, about: str, by: Sequence[str], values: Mapping[_Labels, float | None]) -> Metric:
    return _filled(CounterMetricFamily(f"trilemma_{name}", about, labels=by), values.items())


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Iterable[tuple[_Labels, float | None]]) -> Metric:
    """What is unknown has no series."""
    for labels, value in values:
        if value is not None:
            family.add_metric(labels, float(value))
    return family
