"""Prometheus metrics. Counting is plain arithmetic, since it runs for every request."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.process_collector import ProcessCollector

from trilemma.gateway.observe.exposition import Series, counter, gauge, histogram, labels
from trilemma.gateway.observe.live import Live, Money, TenantNow
from trilemma.gateway.observe.pacing import in_slices
from trilemma.gateway.observe.unpriced import UnpricedUsage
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

    def __init__(self, tenant: str, model: str, pool: str) -> None:
        self._names = {"tenant": tenant, "model": model, "pool": pool}
        self.labels = labels(**self._names)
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

    def labelled(self, name: str, counts: dict[str, int]) -> list[Series]:
        """Gives a series for each count, with its key as one more label."""
        return [(labels(**self._names, **{name: key}), count) for key, count in counts.items()]

    @property
    def tokens(self) -> dict[str, int]:
        return {"input": self.input, "output": self.output, "cached": self.cached}


class Metrics:
    def __init__(self, say: Callable[[str], None] = lambda _: None) -> None:
        self._unpriced = UnpricedUsage(say)
        self._tallies: dict[_Labels, _Tally] = {}
        self.turned_away = Counter[int]()
        self._outcomes, self._stage_runs, self._stage_s = Counter[_Labels](), Counter[_Labels](), dict[_Labels, float]()

    def add(self, record: Record, pool: str) -> None:
        """An assistant's use is added call by call, each at its own pool."""
        tally = self._tally_of(record, pool)
        tally.outcomes[record.error or "ok"] += 1
        if record.outcome is None:
            tally.add_use(record)
            self._unpriced.add(record, pool)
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
        self._unpriced.add(record, pool)

    def add_stages(self, record: Record, story: Story) -> None:
        name = record.segment or ""
        self._outcomes[record.tenant or "", name, str(record.outcome)] += 1
        for own in story.spans:
            self._stage_runs[
                name, own.name, "failed" if own.failure else "cancelled" if own.was_cancelled else "ok"
            ] += 1
            seconds = (own.ended_s or own.began_s) - own.began_s
            self._stage_s[name, own.name] = self._stage_s.get((name, own.name), 0.0) + seconds

    async def page(self, live: Live, tenants: Iterable[tuple[str, TenantNow]]) -> list[bytes]:
        """Writes the page in parts. Requests go on meanwhile, so each series is of its own moment."""
        async for batch in in_slices(tenants):
            live.tenants.update(batch)
        parts = ["".join(lines).encode() async for lines in in_slices(self._lines(live))]
        return [*parts, generate_latest(ProcessCollector(registry=None))]

    def _tally_of(self, record: Record, pool: str) -> _Tally:
        key = (record.tenant or "", record.segment or "", pool)
        if (tally := self._tallies.get(key)) is None:
            tally = _Tally(*key)
            self._tallies[key] = tally
        return tally

    def _lines(self, live: Live) -> Iterator[str]:
        tallies = list(self._tallies.values())
        yield from _of_requests(tallies)
        unpriced = _named(("pool", "usage"), self._unpriced.counts)
        yield from counter("unpriced_replies", "Replies with usage that has no price, so the cost lacks it", unpriced)
        yield from self._of_assistants()
        turned_away = [(labels(status=str(status)), count) for status, count in self.turned_away.items()]
        yield from counter("turned_away", "Requests refused before their body was read whole", turned_away)
        for number, (name, about) in enumerate(_LATENCIES.items()):
            series = ((tally.labels, tally.buckets[number], tally.sums[number]) for tally in tallies)
            yield from histogram(f"{name}_seconds", about, _SECONDS, series)
        yield from _of_pools(live)
        yield from _of_accounts(live)
        yield from _of_the_gateway(live)

    def _of_assistants(self) -> Iterator[str]:
        answers = _named(("tenant", "model", "outcome"), self._outcomes)
        yield from counter("answers", "Of assistants, by how they came", answers)
        runs = _named(("model", "stage", "ending"), self._stage_runs)
        yield from counter("stage_runs", "Of an assistant's stages", runs)
        yield from counter("stage_seconds", "In an assistant's stages", _named(("model", "stage"), self._stage_s))


def _named(names: _Labels, values: Mapping[_Labels, float]) -> Iterator[Series]:
    for key in list(values):
        yield labels(**dict(zip(names, key, strict=True))), values[key]


def _of_requests(tallies: list[_Tally]) -> Iterator[str]:
    outcomes = (series for tally in tallies for series in tally.labelled("outcome", tally.outcomes))
    yield from counter("requests", "Requests that ended, by ok or the kind of failure", outcomes)
    tokens = (series for tally in tallies for series in tally.labelled("kind", tally.tokens))
    yield from counter("tokens", "Tokens; input includes cached", tokens)
    costs = ((tally.labels, tally.usd) for tally in tallies)
    yield from counter("cost_usd", "What tokens cost, where it is known", costs)
    yield from counter("failovers", "Tries after the first", ((tally.labels, tally.retries) for tally in tallies))
    steps = (series for tally in tallies if tally.steps for series in tally.labelled("step", tally.steps))
    yield from counter("degraded", "Successes that a step of the ladder changed", steps)


def _of_pools(live: Live) -> Iterator[str]:
    pools = [(labels(pool=name), pool) for name, pool in live.pools.items()]
    yield from gauge("desired_replicas", "For an autoscaler", ((key, pool.desired_replicas) for key, pool in pools))
    demands = ((key, pool.demand) for key, pool in pools)
    yield from gauge("demand", "Slots that its traffic would fill, as a 30 s mean", demands)

    ladders = [(labels(pool=name), ladder) for name, ladder in live.ladders.items()]
    yield from gauge("ladder_step", "Steps in force", ((key, len(ladder.steps)) for key, ladder in ladders))
    yield from gauge("pressure", "Work over room", ((key, ladder.pressure) for key, ladder in ladders))

    backends = [
        (labels(pool=pool_name, backend=name), backend)
        for pool_name, pool in live.pools.items()
        for name, backend in pool.backends.items()
    ]
    states = ((key, backend.state in ("up", "untried")) for key, backend in backends)
    yield from gauge("backend_up", "Whether it takes requests", states)
    yield from gauge("backend_in_flight", "Its slots in use", ((key, backend.in_flight) for key, backend in backends))
    yield from gauge("backend_slots", "Its slots, if limited", ((key, backend.slots) for key, backend in backends))
    yield from counter("backend_faults", "Tries that it failed", ((key, backend.faults) for key, backend in backends))


def _of_accounts(live: Live) -> Iterator[str]:
    in_flight = ((labels(tenant=name), tenant.in_flight) for name, tenant in live.tenants.items())
    yield from gauge("in_flight", "Admitted, and waiting or served", in_flight)
    waiting = ((labels(tenant=name), tenant.waiting) for name, tenant in live.tenants.items())
    yield from gauge("waiting", "In the queue", waiting)

    reserved = ((labels(of=kind, name=name), money.reserved_usd) for kind, name, money in _accounts(live))
    yield from gauge("reserved_usd", "For requests in flight", reserved)
    spent = (
        (labels(of=kind, name=name, period=period), usd)
        for kind, name, money in _accounts(live)
        for period, usd in money.spent_usd.items()
    )
    yield from gauge("spent_usd", "In this day or month, UTC", spent)
    budgets = (
        (labels(of=kind, name=name, period=period), usd)
        for kind, name, money in _accounts(live)
        for period, usd in money.budget_usd.items()
    )
    yield from gauge("budget_usd", "A budget or a spend_cap", budgets)


def _accounts(live: Live) -> Iterator[tuple[str, str, Money]]:
    for name, tenant in live.tenants.items():
        yield "tenant", name, tenant
    for name, pool in live.pools.items():
        yield "pool", name, pool


def _of_the_gateway(live: Live) -> Iterator[str]:
    yield from gauge("ready", "What /readyz says", [("", live.ready)])
    yield from gauge("workers", "That are running", [("", live.workers)])
    yield from gauge("valkey_up", "Whether limits are being shared", [("", live.valkey_up)])
    yield from gauge("config_ok", "Whether the last reload worked", [("", live.reload_error is None)])
    yield from counter("records_lost", "For a disk that was full or slow", [("", live.records_lost)])
