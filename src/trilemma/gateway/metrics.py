"""The gateway's current state, and the two pages that show it: /metrics and /status.

To add a Prometheus metric, yield it from `GatewayMetrics._render_lines`, and give it a source in this module:

- For a figure of finished requests, count it from the record in `GatewayMetrics.add`.
- For a figure of the present moment, add a field to `GatewayStatus` or one of its parts, and fill it in `read_status`.
  /status.json then has it too.
- For a count of the dispatcher's events, keep it on the pool or the backend, as `GatewayBackend.faults` is kept, and
  then read it in the same way.

Neither page may hold up a stream. So /metrics is written a series at a time, in slices of a millisecond. The client
library writes a page only whole, which takes seconds with thousands of tenants, and a thread would not do, since Python
code on it holds the GIL for 5 ms at a time. /status needs statistics, so another process makes it.
"""

import asyncio
import contextlib
import math
import os
import subprocess
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from time import perf_counter
from typing import IO, Generic, NamedTuple, TypeVar

import msgspec
from prometheus_client import generate_latest
from prometheus_client.process_collector import ProcessCollector

from trilemma.assistant.request import RequestTrace
from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.tickets import GatewayPool, rank_name, tenant_account
from trilemma.gateway.setup import Pool
from trilemma.pricing.charging import pricing_advice
from trilemma.records.manifest import Manifest
from trilemma.records.record import Record

T = TypeVar("T")
SLICE_S = 0.001

# The current state


class AccountStatus(msgspec.Struct, kw_only=True):
    """A tenant's or a pool's money in US dollars, by period. Without any price, what was spent is unknown."""

    spent_usd: dict[str, float | None]  # in the current `day` and `month`; null if nothing has a price
    budget_usd: dict[str, float]  # the limit for a `day` or a `month`, where one is set
    reserved_usd: float  # set aside for requests that are in flight


class TenantStatus(AccountStatus, kw_only=True):
    """A tenant's state. `projected_month_usd` is what a month would cost at the pace of the status page's window."""

    in_flight: int
    waiting: int
    projected_month_usd: float | None = None


class BackendStatus(msgspec.Struct, kw_only=True):
    """A backend's state."""

    state: str  # `up`, `untried`, `resting` (as it asked with Retry-After), `breaker open` or `down`
    in_flight: int
    slots: int | None  # the most requests that it is sent at once; null without a limit
    faults: int  # its failed attempts so far


class PoolStatus(AccountStatus, kw_only=True):
    """A pool's state. `demand` is the slots that its traffic would fill."""

    backends: dict[str, BackendStatus]
    demand: float
    desired_replicas: int | None  # for an autoscaler; null for an API, or without slots


class LadderStatus(msgspec.Struct):
    """A degradation ladder's state."""

    pressure: float | None  # above 1, requests are queueing; null if it is infinite
    steps: list[str]  # those that are in use now


class GatewayStatus(msgspec.Struct, kw_only=True):
    """The gateway's state, as /status.json has it. `open` counts the requests that wait or are being served."""

    ready: bool  # some backend is up, and limits can be enforced
    open: int
    waiting: int
    tenants: dict[str, TenantStatus]
    pools: dict[str, PoolStatus]
    ladders: dict[str, LadderStatus]  # one for each rank, named by its pools joined with `+`
    workers: int = 1
    valkey_up: bool | None = None  # null without Valkey
    gateways: int = 1  # the number that share limits through Valkey
    reload_error: str | None = None  # why the last reload of the settings failed
    records_lost: int = 0  # records of requests that could not be written


def read_status(dispatcher: Dispatcher, now_s: float) -> GatewayStatus:
    """Returns the dispatcher's state without the tenants, which may be too many to read at once."""
    pressure = dispatcher.pressure
    return GatewayStatus(
        ready=can_serve(dispatcher),
        open=len(dispatcher.tickets),
        waiting=len(dispatcher.queue),
        tenants={},
        pools={name: _read_pool(dispatcher.ledger, pool_state, now_s) for name, pool_state in dispatcher.pools.items()},
        ladders={
            rank_name(rank): LadderStatus(
                _round_finite(pressure.pressure_by_rank.get(rank, 0.0)), [step.step for step in ladder.active]
            )
            for rank, ladder in pressure.ladders.items()
        },
    )


def read_tenant_statuses(dispatcher: Dispatcher) -> Iterator[tuple[str, TenantStatus]]:
    """Reads one tenant at a time. Requests and reloads may come between two of them."""
    pools = dispatcher.setup.pools
    waiting = dict.fromkeys(dispatcher.setup.tenants, 0)
    for tickets in dispatcher.queue.lines.values():
        name = next(iter(tickets)).tenant.name
        waiting[name] = waiting.get(name, 0) + len(tickets)
    for name, count in waiting.items():
        yield name, _read_tenant(dispatcher.ledger, tenant_account(name), count, pools)


def can_serve(dispatcher: Dispatcher) -> bool:
    """Returns whether any backend is up, and limits can be enforced."""
    is_any_up = any(backend.is_up for pool_state in dispatcher.pools.values() for backend in pool_state.backends)
    return is_any_up and dispatcher.ledger.can_serve


def _read_account(ledger: Ledger, name: str, pools: Iterable[Pool]) -> AccountStatus:
    account = ledger.accounts[name]
    is_priced = any(pool.prices or pool.list_prices for pool in pools)
    spent = {period: round(usd, 9) if is_priced else None for period, usd in ledger.spent_usd(name).items()}
    budgets = {str(period): usd for period, usd in account.limits.budgets.items()}
    return AccountStatus(spent_usd=spent, budget_usd=budgets, reserved_usd=round(account.reserved_usd, 9))


def _read_tenant(ledger: Ledger, name: str, waiting: int, pools: Iterable[Pool]) -> TenantStatus:
    account = msgspec.structs.asdict(_read_account(ledger, name, pools))
    return TenantStatus(in_flight=ledger.accounts[name].in_flight, waiting=waiting, **account)


def _read_pool(ledger: Ledger, pool_state: GatewayPool, now_s: float) -> PoolStatus:
    backends = {
        backend.name: BackendStatus(
            state=backend.state(now_s),
            in_flight=len(backend.tickets),
            slots=None if backend.slots == math.inf else int(backend.slots),
            faults=backend.faults,
        )
        for backend in pool_state.backends
    }
    account = msgspec.structs.asdict(_read_account(ledger, pool_state.account, [pool_state.config]))
    return PoolStatus(
        backends=backends, demand=pool_state.demand.average, desired_replicas=pool_state.desired_replicas(), **account
    )


def _round_finite(value: float) -> float | None:
    return round(value, 4) if math.isfinite(value) else None


# Metrics


_LATENCY_BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 60, 120, 300)
_LATENCY_HELP = {
    "ttft": "Time to first token of successful requests",
    "tpot": "Mean time per output token of successful requests",
    "e2e": "End-to-end latency of successful requests",
    "wait": "Time that successful requests spent in admission and in failed attempts",
}
_MAX_UNPRICED_NAMES = 256  # backends choose the names, so there could be any number
_Labels = tuple[str, ...]
_Series = tuple[str, float | None]  # formatted labels, and a value if it is known


class _RequestCounters:
    """The counters and histograms of one tenant, model and pool."""

    def __init__(self, tenant: str, model: str, pool: str) -> None:
        self._names = {"tenant": tenant, "model": model, "pool": pool}
        self.label_text = _format_labels(**self._names)
        self.outcomes = Counter[str]()
        self.steps = Counter[str]()
        self.input_tokens = 0
        self.output_tokens = 0
        self.cached_tokens = 0
        self.retries = 0
        self.usd: float | None = None
        self.latency_buckets = {name: [0] * (len(_LATENCY_BUCKETS_S) + 1) for name in _LATENCY_HELP}
        self.latency_sums_s = dict.fromkeys(_LATENCY_HELP, 0.0)

    def add_latency(self, name: str, latency_ms: float | None) -> None:
        """Adds a latency, if it is known, to the histogram that has this name in `_LATENCY_HELP`."""
        if latency_ms is not None:
            self.latency_buckets[name][bisect_left(_LATENCY_BUCKETS_S, latency_ms / 1000)] += 1
            self.latency_sums_s[name] += latency_ms / 1000

    def add_usage(self, record: Record) -> None:
        """Adds a record's tokens, retries and cost."""
        self.input_tokens += record.input_tokens or 0
        self.output_tokens += record.output_tokens or 0
        self.cached_tokens += record.cached_tokens or 0
        self.retries += record.retries
        if record.cost_usd is not None:
            self.usd = (self.usd or 0.0) + record.cost_usd

    def split_by(self, name: str, counts: dict[str, int]) -> list[_Series]:
        """Returns a series for each count, with its key as one more label."""
        return [(_format_labels(**self._names, **{name: key}), count) for key, count in counts.items()]

    @property
    def tokens(self) -> dict[str, int]:
        return {"input": self.input_tokens, "output": self.output_tokens, "cached": self.cached_tokens}


class GatewayMetrics:
    """The gateway's Prometheus metrics. Counting is plain arithmetic, since it runs for every request."""

    def __init__(self, log: Callable[[str], None] = lambda _: None) -> None:
        self._log = log
        self._counters: dict[_Labels, _RequestCounters] = {}
        self._rejections = Counter[_Labels]()
        self._unpriced = Counter[_Labels]()
        self._answers = Counter[_Labels]()
        self._stage_runs = Counter[_Labels]()
        self._stage_s = defaultdict[_Labels, float](float)

    def add(self, record: Record, pool: str) -> None:
        """Counts a finished request. An assistant's usage is added call by call instead, each at its own pool."""
        counters = self._get_counters(record, pool)
        counters.outcomes[record.error or "ok"] += 1
        if record.outcome is None:
            counters.add_usage(record)
            if record.unpriced:
                self._add_unpriced(record.unpriced, pool)
        if record.error is not None:
            return
        if record.degraded:
            counters.steps.update(record.degraded.split(","))
        gaps_us = record.gaps_us
        # This is the TPOT of `analysis/targets.py`, for one record. Change both together.
        token_gaps = max((record.output_tokens or 0) - record.hidden_tokens - 1, len(gaps_us))
        counters.add_latency("ttft", record.ttft_ms)
        counters.add_latency("tpot", sum(gaps_us) / 1000 / token_gaps if gaps_us else None)
        counters.add_latency("e2e", record.e2e_ms)
        counters.add_latency("wait", record.held_ms)

    def add_call(self, record: Record, pool: str) -> None:
        """Counts the usage of an assistant's call to a model."""
        self._get_counters(record, pool).add_usage(record)
        self._add_unpriced(record.unpriced or (), pool)

    def add_stages(self, record: Record, trace: RequestTrace) -> None:
        """Counts how an assistant answered, and its stages' runs and time."""
        assistant = record.segment or ""
        self._answers[record.tenant or "", assistant, str(record.outcome)] += 1
        for span in trace.spans:
            ending = "ok"
            if span.failure:
                ending = "failed"
            elif span.was_cancelled:
                ending = "cancelled"
            self._stage_runs[assistant, span.name, ending] += 1
            self._stage_s[assistant, span.name] += (span.ended_s or span.began_s) - span.began_s

    def add_rejection(self, http_status: int) -> None:
        """Counts a request that was rejected before it was read whole."""
        self._rejections[str(http_status),] += 1

    async def render(self, status: GatewayStatus, tenants: Iterable[tuple[str, TenantStatus]]) -> list[bytes]:
        """Returns the /metrics page in parts. Requests go on meanwhile, so each series is of its own moment."""
        async for batch in in_slices(tenants):
            status.tenants.update(batch)
        parts = ["".join(lines).encode() async for lines in in_slices(self._render_lines(status))]
        return [*parts, generate_latest(ProcessCollector(registry=None))]

    def _add_unpriced(self, names: Iterable[str], pool: str) -> None:
        """Counts usage that has no price, and logs each kind of it once."""
        for name in names:
            key = (pool, name)
            if key not in self._unpriced and len(self._unpriced) >= _MAX_UNPRICED_NAMES:
                key = (pool, "(other)")
            if key not in self._unpriced:
                advice = pricing_advice(name, tier_key="price_tier_factor", usage_key="price_usage")
                self._log(f"Pool {pool} reported {name}, which has no price, so costs and budgets lack it. {advice}")
            self._unpriced[key] += 1

    def _get_counters(self, record: Record, pool: str) -> _RequestCounters:
        key = (record.tenant or "", record.segment or "", pool)
        counters = self._counters.get(key)
        if counters is None:
            counters = _RequestCounters(*key)
            self._counters[key] = counters
        return counters

    def _render_lines(self, status: GatewayStatus) -> Iterator[str]:
        """Yields every metric. A new one goes here, or in one of the functions that this calls."""
        all_counters = list(self._counters.values())
        yield from _render_requests(all_counters)
        unpriced = _label_each(("pool", "usage"), self._unpriced)
        yield from _counter("unpriced_replies", "Replies with usage that has no price, so the cost lacks it", unpriced)
        yield from self._render_assistants()
        rejections = _label_each(("status",), self._rejections)
        yield from _counter("turned_away", "Requests refused before their body was read whole", rejections)
        for name, help_text in _LATENCY_HELP.items():
            series = (
                (counters.label_text, counters.latency_buckets[name], counters.latency_sums_s[name])
                for counters in all_counters
            )
            yield from _histogram(f"{name}_seconds", help_text, _LATENCY_BUCKETS_S, series)
        yield from _render_pools(status)
        yield from _render_accounts(status)
        yield from _render_gateway(status)

    def _render_assistants(self) -> Iterator[str]:
        answers = _label_each(("tenant", "model", "outcome"), self._answers)
        yield from _counter("answers", "Assistants' answers, by outcome", answers)
        runs = _label_each(("model", "stage", "ending"), self._stage_runs)
        yield from _counter("stage_runs", "Runs of assistants' stages", runs)
        yield from _counter(
            "stage_seconds", "Time spent in assistants' stages", _label_each(("model", "stage"), self._stage_s)
        )


def _label_each(names: _Labels, values: Mapping[_Labels, float]) -> Iterator[_Series]:
    """Yields a series for each value, whose key holds the values of the labels `names`."""
    for key in list(values):
        yield _format_labels(**dict(zip(names, key, strict=True))), values[key]


def _render_requests(all_counters: list[_RequestCounters]) -> Iterator[str]:
    outcomes = (series for counters in all_counters for series in counters.split_by("outcome", counters.outcomes))
    yield from _counter("requests", "Requests that ended, by ok or the kind of failure", outcomes)
    tokens = (series for counters in all_counters for series in counters.split_by("kind", counters.tokens))
    yield from _counter("tokens", "Tokens; input includes cached", tokens)
    costs = ((counters.label_text, counters.usd) for counters in all_counters)
    yield from _counter("cost_usd", "What tokens cost, where it is known", costs)
    yield from _counter(
        "failovers", "Attempts after the first", ((counters.label_text, counters.retries) for counters in all_counters)
    )
    degraded = (counters for counters in all_counters if counters.steps)
    steps = (series for counters in degraded for series in counters.split_by("step", counters.steps))
    yield from _counter("degraded", "Successes that a step of the ladder changed", steps)


def _render_pools(status: GatewayStatus) -> Iterator[str]:
    pools = [(_format_labels(pool=name), pool) for name, pool in status.pools.items()]
    yield from _gauge(
        "desired_replicas",
        "Replicas that the demand needs, for an autoscaler",
        ((key, pool.desired_replicas) for key, pool in pools),
    )
    demands = ((key, pool.demand) for key, pool in pools)
    yield from _gauge("demand", "Slots that the pool's traffic would fill, as a 30 s mean", demands)

    ladders = [(_format_labels(pool=name), ladder) for name, ladder in status.ladders.items()]
    yield from _gauge(
        "ladder_step", "Degradation steps in force", ((key, len(ladder.steps)) for key, ladder in ladders)
    )
    yield from _gauge(
        "pressure",
        "(In flight + queued + recently shed) / capacity",
        ((key, ladder.pressure) for key, ladder in ladders),
    )

    backends = [
        (_format_labels(pool=pool_name, backend=name), backend)
        for pool_name, pool in status.pools.items()
        for name, backend in pool.backends.items()
    ]
    states = ((key, backend.state in ("up", "untried")) for key, backend in backends)
    yield from _gauge("backend_up", "Whether the backend takes requests", states)
    yield from _gauge("backend_in_flight", "Slots in use", ((key, backend.in_flight) for key, backend in backends))
    yield from _gauge(
        "backend_slots", "Slots, if they are limited", ((key, backend.slots) for key, backend in backends)
    )
    yield from _counter(
        "backend_faults", "Attempts that the backend failed", ((key, backend.faults) for key, backend in backends)
    )


def _render_accounts(status: GatewayStatus) -> Iterator[str]:
    in_flight = ((_format_labels(tenant=name), tenant.in_flight) for name, tenant in status.tenants.items())
    yield from _gauge("in_flight", "Admitted requests that wait or are being served", in_flight)
    waiting = ((_format_labels(tenant=name), tenant.waiting) for name, tenant in status.tenants.items())
    yield from _gauge("waiting", "Requests in the queue", waiting)

    reserved = (
        (_format_labels(of=kind, name=name), account.reserved_usd) for kind, name, account in _list_accounts(status)
    )
    yield from _gauge("reserved_usd", "Money reserved for requests in flight", reserved)
    spent = (
        (_format_labels(of=kind, name=name, period=period), usd)
        for kind, name, account in _list_accounts(status)
        for period, usd in account.spent_usd.items()
    )
    yield from _gauge("spent_usd", "Money spent in this day or month, UTC", spent)
    budgets = (
        (_format_labels(of=kind, name=name, period=period), usd)
        for kind, name, account in _list_accounts(status)
        for period, usd in account.budget_usd.items()
    )
    yield from _gauge("budget_usd", "A budget or a spend_cap", budgets)


def _list_accounts(status: GatewayStatus) -> Iterator[tuple[str, str, AccountStatus]]:
    for name, tenant in status.tenants.items():
        yield "tenant", name, tenant
    for name, pool in status.pools.items():
        yield "pool", name, pool


def _render_gateway(status: GatewayStatus) -> Iterator[str]:
    yield from _gauge("ready", "What /readyz says", [("", status.ready)])
    yield from _gauge("workers", "Workers that are running", [("", status.workers)])
    yield from _gauge("valkey_up", "Whether limits are being shared", [("", status.valkey_up)])
    yield from _gauge("config_ok", "Whether the last reload worked", [("", status.reload_error is None)])
    yield from _counter("records_lost", "Records lost to a full or slow disk", [("", status.records_lost)])


# Prometheus's text format


_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", '"': '\\"'})


def _format_labels(**values: str) -> str:
    """Returns labels in the order of their names, without the braces."""
    return ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in sorted(values.items()))


def _counter(name: str, help_text: str, series: Iterable[_Series]) -> Iterator[str]:
    return _format_family(f"trilemma_{name}_total", "counter", help_text, series)


def _gauge(name: str, help_text: str, series: Iterable[_Series]) -> Iterator[str]:
    return _format_family(f"trilemma_{name}", "gauge", help_text, series)


def _histogram(
    name: str, help_text: str, bounds: Sequence[float], series: Iterable[tuple[str, Sequence[int], float]]
) -> Iterator[str]:
    """Yields a histogram. Each series is its labels, a count for each bound and one for the rest, and its sum."""
    name = f"trilemma_{name}"
    yield _format_heading(name, "histogram", help_text)
    openings = [f'{name}_bucket{{le="{bound}",' for bound in (*map(float, bounds), "+Inf")]
    for label_text, counts, total in series:
        if not any(counts):
            yield ""
            continue
        buckets = zip(openings, accumulate(counts), strict=True)
        lines = [f"{opening}{label_text}}} {count}.0\n" for opening, count in buckets]
        lines.append(f"{name}_count{{{label_text}}} {sum(counts)}.0\n{name}_sum{{{label_text}}} {total}\n")
        yield "".join(lines)


def _format_family(name: str, kind: str, help_text: str, series: Iterable[_Series]) -> Iterator[str]:
    """Yields a counter or a gauge. For an unknown value it yields no text, so that the caller can still pause."""
    yield _format_heading(name, kind, help_text)
    for label_text, value in series:
        if value is None:
            yield ""
        elif label_text:
            yield f"{name}{{{label_text}}} {float(value)}\n"
        else:
            yield f"{name} {float(value)}\n"


def _format_heading(name: str, kind: str, help_text: str) -> str:
    return f"# HELP {name} {help_text}\n# TYPE {name} {kind}\n"


# The status page


_STATUS_TIMEOUT_S = 60.0
_NICENESS = 10
_LENGTH_BYTES = 8
_PART_BYTES = 2**18


class StatusSnapshot(NamedTuple):
    """What the status page is made from: the gateway's state, and its last minutes as a run.

    Each block of records comes with the time from which its `start_s` counts. `open_unix` are arrival times.
    """

    status: GatewayStatus
    manifest: Manifest
    blocks: list[tuple[float, bytes]]
    open_unix: list[float]


class StatusPages(NamedTuple):
    """The status page as HTML and as JSON. Each is in parts, since a copy of the whole would take too long."""

    html: list[bytes]
    json: list[bytes]


class _SnapshotHeader(msgspec.Struct):
    """The first frame. One for each block follows it, and then the tenants in batches."""

    status: GatewayStatus
    manifest: Manifest
    origins_unix: list[float]
    open_unix: list[float]


async def render_status_pages(
    snapshot: StatusSnapshot, tenants: Iterable[tuple[str, TenantStatus]]
) -> StatusPages | None:
    """Has `status_page.py` make the pages, in a process of its own. Returns None if that fails or takes too long.

    The two talk in frames, each after its length. A thread starts the process and moves the frames, which needs the GIL
    only for moments, however large they are.
    """
    header = _SnapshotHeader(
        snapshot.status, snapshot.manifest, [origin for origin, _ in snapshot.blocks], snapshot.open_unix
    )
    frames = [msgspec.msgpack.encode(header), *(lines for _, lines in snapshot.blocks)]
    frames += [msgspec.msgpack.encode(dict(batch)) async for batch in in_slices(tenants)]
    process = await asyncio.to_thread(_start_status_process)
    try:
        async with asyncio.timeout(_STATUS_TIMEOUT_S):
            return await asyncio.to_thread(_exchange_frames, process, frames)
    except (TimeoutError, OSError):
        return None
    finally:
        process.kill()


def read_snapshot(source: IO[bytes]) -> StatusSnapshot:
    """Reads what `render_status_pages` sends to the process."""
    frames = _read_frames(source)
    header = msgspec.msgpack.decode(next(frames), type=_SnapshotHeader)
    blocks = [(origin_unix, next(frames)) for origin_unix in header.origins_unix]
    for frame in frames:
        header.status.tenants |= msgspec.msgpack.decode(frame, type=dict[str, TenantStatus])
    return StatusSnapshot(header.status, header.manifest, blocks, header.open_unix)


def write_pages(target: IO[bytes], html: bytes, json: bytes) -> None:
    """Writes each page's parts, and an empty frame after them."""
    for page in (html, json):
        parts = [page[start : start + _PART_BYTES] for start in range(0, len(page), _PART_BYTES)]
        _write_frames(target, [*parts, b""])


def _start_status_process() -> "subprocess.Popen[bytes]":
    """Starts the process at a low priority. Unlike the event loop's way, this does not copy the memory map."""
    command = (sys.executable, "-P", "-m", "trilemma.gateway.status_page")
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    return process


def _exchange_frames(process: "subprocess.Popen[bytes]", frames: Sequence[bytes]) -> StatusPages | None:
    assert process.stdin is not None
    assert process.stdout is not None
    with process:
        _write_frames(process.stdin, frames)
        process.stdin.close()
        parts = list(_read_frames(process.stdout))
    if process.returncode != 0:
        return None
    separator = parts.index(b"")
    return StatusPages(parts[:separator], parts[separator + 1 : -1])


def _write_frames(target: IO[bytes], frames: Iterable[bytes]) -> None:
    for frame in frames:
        target.write(len(frame).to_bytes(_LENGTH_BYTES))
        target.write(frame)


def _read_frames(source: IO[bytes]) -> Iterator[bytes]:
    while length := source.read(_LENGTH_BYTES):
        yield source.read(int.from_bytes(length))


# Long work beside streams


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """Draws from a lazy iterable for one slice at a time, and lets the event loop run after each."""
    batch: list[T] = []
    deadline_s = perf_counter() + SLICE_S
    for item in items:
        batch.append(item)
        if perf_counter() >= deadline_s:
            yield batch
            await asyncio.sleep(0)
            batch = []
            deadline_s = perf_counter() + SLICE_S
    if batch:
        yield batch


class SharedResult(Generic[T]):
    """Makes one result at a time. All who ask meanwhile share the next, so no result is older than its request."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self._lock = asyncio.Lock()
        self._next: list[T] = []  # those who wait hold this list, and the first of them fills it

    async def get(self) -> T:
        """Returns a result whose making began after this call did."""
        result = self._next
        async with self._lock:
            if not result:
                self._next = []
                result.append(await self._make())
        return result[0]
