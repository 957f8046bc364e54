"""Defines a load level, replays one on a twin, and reads levels from a run's records.

A level is one load on one replica, with the latencies that were measured. A steady run is one level, and a run whose
load changes is several. A level holds all that is needed to send the same requests to a twin.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isnan
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.analysis.generator import check_generator
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import PERCENTILES, percentile
from trilemma.errors import InputError
from trilemma.records.manifest import EngineInfo, Manifest, StoredSettings
from trilemma.records.reading import Timeline
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table
from trilemma.twin.demand import draw_jitters
from trilemma.twin.engine import Chain, Fleet, Sequence
from trilemma.twin.settings import STATISTICS, ServerProfile, Twin

Figures = dict[str, float]  # such as "ttft.p99" in milliseconds, and "rate" in requests per second

MAX_FAILED_SHARE = 0.1  # a level with more failures says nothing about speed

_MIN_SHARING = 0.2  # of a level's input, from which it counts as sharing prefixes
_MIN_REQUESTS = 3
_MIN_SLICE_REQUESTS = 100
_MAX_SLICES = 8
_MIN_STRETCH_REQUESTS = 25
_MAX_STRETCHES = 2000
_LOAD_QUANTILES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 1)
_LENGTH_QUANTILES = (0, 0.05, 0.95, 1)
_LEAD_IN_LIFETIMES = 3
_BUSY_GENERATOR_CPU = 0.85
_SAME_TRAFFIC = 1.25  # the server's count of input tokens is within this factor of ours, if it counted only this run
_TEMPLATE_SHARE = 0.05  # a chat template's tokens hit the cache too
_IDENTIFYING_FACTS = ("model_size", "precision", "accelerator", "server", "batch_policy")


@dataclass(eq=False, kw_only=True)
class Level:
    """One load on one replica: its requests, and what was measured."""

    name: str
    source: str
    requests: int  # that were measured
    measured: Figures = field(default_factory=dict)

    # One value for each request of a replay.
    input_tokens: Floats
    output_tokens: Floats
    cached_tokens: Floats | None = None  # what the server said it had cached
    shared_tokens: Floats | None = None  # what it could have cached
    prefix_ids: Floats | None = None  # the segment whose common prefix those tokens are, or NaN

    # A closed loop has a concurrency and cycles through the requests. An open loop has a time for each.
    concurrency: int | None = None
    max_requests: float = inf
    send_ms: Floats | None = None
    rate: float | None = None  # offered, per second

    # A request counts if its position is within `counted` and it ends by `cutoff_ms`.
    counted: tuple[int, float] = (0, inf)
    cutoff_ms: float = inf
    typical: slice = field(default_factory=lambda: slice(None))  # the requests whose lengths stand for the level

    # What the records or the server's counters show of the scheduler's limits.
    peak_decoding: int = 0
    peak_kv_tokens: int = 0  # without the tokens that requests may have shared
    was_preempted: bool = False

    @cached_property
    def mean_input(self) -> float:
        """The mean input tokens."""
        return float(self.input_tokens[self.typical].mean())

    @cached_property
    def mean_output(self) -> float:
        """The mean output tokens."""
        return float(self.output_tokens[self.typical].mean())

    @cached_property
    def mean_context(self) -> float:
        """The context tokens of a decoding request, on average over all decode steps."""
        input_tokens = self.input_tokens[self.typical]
        output_tokens = self.output_tokens[self.typical]
        steps = output_tokens - 1 + 1e-9
        return float(((input_tokens + output_tokens / 2) * steps).sum() / steps.sum())

    @property
    def longest_request(self) -> int:
        """The most tokens of any request, input and output together."""
        return int((self.input_tokens + self.output_tokens).max())

    @property
    def in_flight(self) -> float:
        """The mean number of requests in flight. For an open loop, it follows from Little's law."""
        if self.concurrency:
            return self.concurrency
        e2e_ms = typical_ms(self.measured, "e2e")
        if not e2e_ms:
            e2e_ms = typical_ms(self.measured, "ttft") + typical_ms(self.measured, "tpot") * (self.mean_output - 1)
        return (self.rate or 0.0) * e2e_ms / 1000

    @cached_property
    def burstiness(self) -> float:
        """The squared coefficient of variation of the gaps between arrivals, up to Poisson's 1."""
        if self.send_ms is None:
            return 1.0
        gaps = np.diff(self.send_ms)
        if len(gaps) < 2 or not gaps.any():
            return 1.0
        return min(1.0, float(gaps.var() / gaps.mean() ** 2))

    @cached_property
    def repeated_share(self) -> float:
        """The share of the input that a prefix cache could have held."""
        if self.shared_tokens is None:
            return 0.0
        return float(self.shared_tokens.sum() / self.input_tokens.sum())

    @property
    def shares_prefixes(self) -> bool:
        """Whether enough of the input repeats for a prefix cache to show."""
        return self.repeated_share > _MIN_SHARING

    def cache_hits(self, twin: Twin) -> Floats:
        """Returns each request's cached tokens: what the server said, or else what this twin would have."""
        if self.cached_tokens is not None:
            return np.minimum(self.cached_tokens, self.input_tokens - 1)
        if self.shared_tokens is not None and twin.prefix_cache:
            return np.minimum(self.shared_tokens, self.input_tokens - 1)
        return np.zeros(len(self.input_tokens))


def typical_ms(figures: Figures, metric: str) -> float:
    """Returns a latency's mean, or else its median, or 0 if there is neither."""
    return figures.get(f"{metric}.mean") or figures.get(f"{metric}.p50", 0.0)


def latency_figures(latencies: Mapping[str, Floats]) -> Figures:
    """Returns the statistics of each metric that has any values."""
    figures = {}
    for metric, values in latencies.items():
        ordered = np.sort(values[~np.isnan(values)])
        if len(ordered):
            figures[f"{metric}.mean"] = float(ordered.mean())
            figures |= {f"{metric}.{name}": percentile(ordered, PERCENTILES[name]) for name in STATISTICS[1:]}
    return figures


class TokenCounts(NamedTuple):
    """A run's mean lengths, as they were requested and as the server counted them."""

    requested_input: float
    output_limit: float
    input_tokens: float
    output_tokens: float
    is_estimated: bool  # the prompts were the user's text, whose requested length is an estimate


@dataclass
class TrainingData:
    """The levels of one run or table, and what it says of its server."""

    source: str
    levels: list[Level] = field(default_factory=list)
    replicas: int = 1
    server: ServerProfile = field(default_factory=ServerProfile)
    url: str | None = None
    engine: EngineInfo | None = None
    token_counts: list[TokenCounts] = field(default_factory=list)
    failing: list[str] = field(default_factory=list)  # the levels that were left out for their failures
    notes: list[str] = field(default_factory=list)  # on what else was left out
    assumed: list[str] = field(default_factory=list)


# Replaying a level


class LevelReplay(NamedTuple):
    """What a twin made of a level. The columns have the requests that count."""

    figures: Figures
    ttft_ms: Floats
    jitters: Floats
    simulated_requests: int


def replay(level: Level, twin: Twin) -> LevelReplay:
    """Sends a level's requests to a twin."""
    jitters = draw_jitters(np.random.default_rng(0), len(level.input_tokens))
    sequences = _send_level(level, twin, jitters)

    def column(attribute: str) -> Floats:
        return np.fromiter(map(attrgetter(attribute), sequences), np.float64, len(sequences))

    end_ms = column("end_ms")
    delay_ms = column("delay_ms")
    positions = np.arange(len(sequences))
    counts = (positions >= level.counted[0]) & (positions < level.counted[1])
    counts &= (end_ms + delay_ms <= level.cutoff_ms) & np.isfinite(end_ms)
    end_ms = end_ms[counts]
    delay_ms = delay_ms[counts]
    sent_ms = column("arrival_ms")[counts] - twin.ttft_offset_ms
    first_ms = column("first_ms")[counts]
    decode_steps = column("output_tokens")[counts] - 1

    ttft_ms = first_ms + delay_ms - sent_ms
    tpot_ms = (end_ms - first_ms)[decode_steps > 0] / decode_steps[decode_steps > 0]
    figures = latency_figures({"ttft": ttft_ms, "tpot": tpot_ms, "e2e": end_ms + delay_ms - sent_ms})
    if counts.any():
        span_ms = level.cutoff_ms if level.cutoff_ms < inf else float((end_ms + delay_ms).max() - sent_ms.min())
        figures["rate"] = 1000 * len(sent_ms) / span_ms
    return LevelReplay(figures, ttft_ms, np.resize(jitters, len(sequences))[counts], len(sequences))


def _send_level(level: Level, twin: Twin, jitters: Floats) -> list[Sequence]:
    cache_hits = level.cache_hits(twin).astype(int).tolist()
    columns = (  # the fields of a Sequence after its arrival
        level.input_tokens.astype(int).tolist(),
        level.output_tokens.astype(int).tolist(),
        twin.request_delay_ms(level.input_tokens, jitters).tolist(),
        cache_hits,
        _prefix_chains(level, cache_hits),
    )
    fleet = Fleet(twin)
    if level.send_ms is not None:
        sequences = list(map(Sequence, (level.send_ms + twin.ttft_offset_ms).tolist(), *columns))
        fleet.serve(sequences, level.cutoff_ms)
        return sequences

    sequences = []
    requests = itertools.cycle(zip(*columns, strict=True))

    def send_next(now_ms: float) -> None:
        if len(sequences) < level.max_requests:
            sequences.append(Sequence(now_ms + twin.ttft_offset_ms, *next(requests)))
            fleet.send(sequences[-1])

    for _ in range(level.concurrency or 1):
        send_next(0.0)
    while ended := fleet.next_end(level.cutoff_ms):
        send_next(ended[0])
    return sequences


def _prefix_chains(level: Level, cache_hits: list[int]) -> list[Chain | None]:
    """Names each request's cached prefix, so that a replay keeps it in memory once."""
    if level.prefix_ids is None:
        return [None] * len(cache_hits)
    prefixes = zip(level.prefix_ids.tolist(), cache_hits, strict=True)
    return [[(prefix_id, tokens)] if tokens and not isnan(prefix_id) else None for prefix_id, tokens in prefixes]


# Levels from records


def read_run_levels(
    table: Table, manifest: Manifest, source: str, replicas: int, max_requests: int, timeline: Timeline | None = None
) -> TrainingData:
    """Returns the levels of one run. Each keeps about `max_requests` for its replay."""
    sample = RequestSample(table.select(~table.in_phase(Phase.COLD)), manifest)
    url = manifest.settings.url
    data = TrainingData(source, replicas=replicas, server=_server_profile(sample), url=url, engine=manifest.engine)
    failed = int(sample.failed.sum())
    sent = int(sample.sent.sum())
    if len({segment.settings.model for segment in manifest.segments}) > 1:
        data.notes.append(f"{source} is left out: its segments use different models, and a twin is of one.")
    elif failed > MAX_FAILED_SHARE * sent or (len(table) and not sample.succeeded.any()):
        data.failing.append(f"{failed:,} of {sent:,}")
    elif (manifest.generator.peak_cpu or 0) > _BUSY_GENERATOR_CPU and any(check_generator(sample)):
        data.notes.append(f"{source} is left out: the load generator could not keep up.")
    elif sample.ok.sum() < _MIN_REQUESTS:
        data.notes.append(f"{source} is left out: it has under {_MIN_REQUESTS} measured requests.")
    else:
        builder = _RunLevelBuilder(sample, replicas, timeline or Timeline())
        parts = list(_pick_stretches(sample) if manifest.gateway else _slice_by_load(sample))
        for number, rows in enumerate(parts, 1):
            name = source if len(parts) == 1 else f"{source}, part {number}"
            data.levels.append(builder.build(name, source, rows, max_requests))
        data.token_counts += builder.token_counts()
        if (sample.estimated & sample.ok).any():
            data.assumed.append("The server gave no token counts for some replies, so theirs are estimates.")
    return data


def read_route_levels(
    table: Table, manifest: Manifest, source: str, wanted: str | None, replicas: int, max_requests: int
) -> list[TrainingData]:
    """Returns the levels of a gateway's run. Each backend of a pool is taken as one more replica of the same kind."""
    routes = manifest.gateway.routes if manifest.gateway else {}
    picked = {name: route for name, route in routes.items() if wanted in (None, name, route.backend, route.pool)}
    picked = {name: route for name, route in picked.items() if route.generates} or picked
    if len({(route.pool, route.model) for route in picked.values()}) != 1:
        names = ", ".join(repr(name) for name in list(picked or routes)[:20]) or "none"
        raise InputError(f"a twin is of one model in one pool; name one with --route. {source} has: {names}")
    table = table.backend_calls()
    per_route = max_requests // len(picked) + 1
    data = []
    for name, route in picked.items():
        raw_settings = {"model": route.model, "url": route.url}
        if not route.generates:
            raw_settings["api"] = "embeddings"
        route_manifest = msgspec.structs.replace(manifest, segments=[], raw_settings=raw_settings)
        route_table = table.select(table.on_route(name) & ~table.ended_with(Failure.REJECTED))
        data.append(read_run_levels(route_table, route_manifest, f"{source}, {name}", replicas, per_route))
    return data


def _server_profile(sample: RequestSample) -> ServerProfile:
    manifest = sample.manifest
    segment_models = [segment.settings.model for segment in manifest.segments]
    names = [manifest.settings.model, *segment_models, manifest.settings.function]
    return ServerProfile(
        model=next(filter(None, names), None),
        executor={name: fact for name, fact in manifest.executor.items() if name in _IDENTIFYING_FACTS},
        simulated=manifest.source == "simulated",
        streams=not np.isnan(sample.table["ttft_ms"][sample.ok]).all(),
        generates=manifest.settings.api != "embeddings",
    )


def _slice_by_load(sample: RequestSample) -> Iterator[Mask]:
    """Yields the requests of each step of a stepped load, of equal times of a ramp or a trace, or else of the run."""
    stages = sample.manifest.stages
    start_s = sample.table["start_s"]
    if 1 < len(stages) <= _MAX_SLICES and all(stage.rate_from == stage.rate_to for stage in stages):
        edges_s = sample.window_s[0] + np.array([0.0, *(stage.end_s for stage in stages)])
    else:
        count = 1
        if stages or sample.manifest.settings.trace:
            count = max(1, min(_MAX_SLICES, int(sample.ok.sum()) // _MIN_SLICE_REQUESTS))
        edges_s = np.linspace(start_s[sample.ok].min(), start_s[sample.ok].max() + 1e-6, count + 1)
    for first_s, last_s in itertools.pairwise(edges_s):
        rows = sample.ok & (start_s >= first_s) & (start_s < last_s)
        if rows.sum() >= _MIN_REQUESTS:
            yield rows


def _pick_stretches(sample: RequestSample) -> Iterator[Mask]:
    """Yields short stretches of production traffic at the extremes of its load and lengths, whose means hardly move.

    They are picked by what arrived, never by its latency, which would bias the twin.
    """
    table = sample.table
    positions = np.flatnonzero(sample.ok)
    size = max(_MIN_STRETCH_REQUESTS, len(positions) // _MAX_STRETCHES)
    count = len(positions) // size
    if count < 2:
        yield sample.ok
        return
    stretches = positions[: count * size].reshape(count, size)
    mean_inputs = _token_lengths(table, "input")[stretches].mean(axis=1)
    mean_outputs = _token_lengths(table, "output")[stretches].mean(axis=1)
    loads = mean_outputs / np.maximum(np.ptp(table["start_s"][stretches], axis=1), 1e-3)
    by_load = np.argsort(loads)
    by_length = np.argsort(mean_inputs)
    picked = {by_load[round(quantile * (count - 1))] for quantile in _LOAD_QUANTILES}
    picked |= {by_length[round(quantile * (count - 1))] for quantile in _LENGTH_QUANTILES}
    for number in sorted(picked):
        rows = np.zeros(len(table), np.bool_)
        rows[stretches[number]] = True
        yield rows


class _RunLevelBuilder:
    """Makes a level of any part of one run."""

    def __init__(self, sample: RequestSample, replicas: int, timeline: Timeline) -> None:
        table = sample.table
        self._sample = sample
        self._table = table
        self._replicas = replicas
        self._timeline = timeline
        self._input_tokens = _token_lengths(table, "input")
        self._output_tokens = _token_lengths(table, "output")
        self._sent_ms = table["start_s"] * 1000 + table["held_ms"]
        self._was_served = sample.succeeded | sample.cancelled | ~np.isnan(table["ttft_ms"])
        has_tasks = not np.isnan(table["turn"]).all()  # their calls pause, so they are replayed at their times
        self._concurrency = None if has_tasks else sample.manifest.settings.concurrency
        self._prefix_ids = _find_prefix_ids(sample)
        self._shared_tokens = _cacheable_tokens(table, self._prefix_ids)
        self._cached_tokens = table["cached_tokens"]
        if np.isnan(self._cached_tokens).all():
            self._cached_tokens = self._hits_from_counters()

    def token_counts(self) -> Iterator[TokenCounts]:
        """Yields the mean lengths of the synthetic prompts and of the user's, if the run has any."""
        manifest = self._sample.manifest
        table = self._table
        estimated = np.full(len(table), _has_estimated_lengths(manifest.settings))
        for segment in manifest.segments:
            estimated[table.in_segment(segment.name)] = _has_estimated_lengths(segment.settings)
        for is_estimated in (False, True):
            rows = self._sample.ok & (estimated == is_estimated)
            if rows.any():
                yield TokenCounts(
                    requested_input=np.nan_to_num(table["asked_input_tokens"][rows]).mean(),
                    output_limit=np.nan_to_num(table["asked_output_tokens"][rows]).mean(),
                    input_tokens=self._input_tokens[rows].mean(),
                    output_tokens=self._output_tokens[rows].mean(),
                    is_estimated=is_estimated,
                )

    def build(self, name: str, source: str, rows: Mask, max_requests: int) -> Level:
        """Returns the level of these rows. The requests around them are replayed too, since they shared the server."""
        table = self._table
        sent_ms = self._sent_ms
        lifetime_ms = float(np.quantile(table["e2e_ms"][rows], 0.95))
        start_ms = sent_ms[rows].min()
        in_two_lifetimes = int((rows & (sent_ms < start_ms + 2 * lifetime_ms)).sum())
        rows = rows & (np.cumsum(rows) <= max(max_requests * self._replicas, in_two_lifetimes))
        end_ms = sent_ms[rows].max()
        around = (sent_ms >= start_ms - _LEAD_IN_LIFETIMES * lifetime_ms) & (sent_ms <= end_ms + lifetime_ms)
        around &= self._was_served

        replayed, concurrency = self._share_of_one_replica(around)
        first, stop = np.searchsorted(sent_ms[replayed], [start_ms, end_ms + 1e-9]).tolist()
        if first == stop:  # there are fewer requests than replicas
            replayed = np.flatnonzero(rows)[:1]
            first = 0
            stop = 1
            concurrency = 1
        latencies = {
            "ttft": (table["ttft_ms"] - table["held_ms"])[rows],
            "e2e": (table["e2e_ms"] - table["held_ms"])[rows],
            "tpot": self._sample.per_request("tpot")[rows],
        }
        last_end_s = float(self._sample.end_s[rows].max())
        level = Level(
            name=name,
            source=source,
            requests=int(rows.sum()),
            measured=latency_figures(latencies),
            input_tokens=self._input_tokens[replayed],
            output_tokens=self._output_tokens[replayed],
            concurrency=concurrency,
            max_requests=len(replayed),
            counted=(first, stop),
            was_preempted=bool(self._counter_rise("server_preemptions_total", start_ms / 1000, last_end_s)),
        )
        if self._replicas == 1:
            level.peak_decoding, level.peak_kv_tokens = self._fullest_batch(around)
        if not np.isnan(self._cached_tokens[replayed]).all():
            level.cached_tokens = np.nan_to_num(self._cached_tokens[replayed])
        if self._shared_tokens[replayed].any():
            level.shared_tokens = self._shared_tokens[replayed]
            level.prefix_ids = self._prefix_ids[replayed]
        if not concurrency:
            level.send_ms = sent_ms[replayed] - sent_ms[replayed[0]]
            level.rate = self._served_rate(rows, lifetime_ms)
        if self._sample.manifest.gateway:
            level.typical = slice(first, stop)  # a stretch is short, so the requests around it would blur its lengths
            level.rate = self._rate_by_littles_law(rows, around, float(latencies["e2e"].mean()))
        return level

    def _share_of_one_replica(self, rows: Mask) -> tuple[NDArray[np.intp], int | None]:
        """Returns the positions of one replica's requests in the order of sending, and its share of a closed loop."""
        positions = np.flatnonzero(rows)
        positions = positions[np.argsort(self._sent_ms[positions], kind="stable")]
        if not self._concurrency:
            return positions[:: self._replicas], None
        concurrency = max(1, round(self._concurrency / self._replicas))
        return positions[:: max(1, round(self._concurrency / concurrency))], concurrency

    def _served_rate(self, rows: Mask, lifetime_ms: float) -> float:
        """Returns the requests per second that one replica served of an open loop."""
        span_ms = max(float(np.ptp(self._sent_ms[rows])) or lifetime_ms, 1e-3)
        rate = 1000 * (int(rows.sum()) - 1) / span_ms / self._replicas
        drain_ms = float(np.ptp((self._sent_ms + self._table["e2e_ms"])[rows]))
        if drain_ms > 1.1 * span_ms + lifetime_ms / 2:  # it was overloaded, and served fewer than arrived
            rate *= span_ms / drain_ms
        return rate

    def _rate_by_littles_law(self, rows: Mask, around: Mask, mean_e2e_ms: float) -> float:
        """Returns the rate that explains the requests in flight, since a stretch may be shorter than its requests."""
        sent_ms = self._sent_ms
        ended_ms = sent_ms + self._table["e2e_ms"] - self._table["held_ms"]
        midpoints_ms = np.sort((sent_ms + ended_ms)[rows] / 2)
        sent_before = np.searchsorted(np.sort(sent_ms[around]), midpoints_ms)
        ended_before = np.searchsorted(np.sort(ended_ms[around]), midpoints_ms)
        others_in_flight = max(0.01, float((sent_before - ended_before).mean()) - 1)
        return 1000 * others_in_flight / mean_e2e_ms / self._replicas

    def _fullest_batch(self, rows: Mask) -> tuple[int, int]:
        """Returns the most requests that decoded at one moment, and about the most tokens that they held.

        A token's time is left off either end, so that one request's last step is not taken for another's first.
        """
        table = self._table
        rows = rows & (table["gap_count"] > 2)
        first_token_ms = (table["start_s"] * 1000 + table["ttft_ms"])[rows]
        tpot_ms = self._sample.per_request("tpot")[rows]
        started_ms = first_token_ms + tpot_ms
        ended_ms = first_token_ms + table["gap_sum_ms"][rows] - tpot_ms
        order = np.argsort(np.concatenate([started_ms, ended_ms]), kind="stable")

        def peak(weights: Floats) -> int:
            return round(float(np.cumsum(np.concatenate([weights, -weights])[order]).max(initial=0)))

        unshared_tokens = self._input_tokens - np.fmax(np.nan_to_num(table["shared_tokens"]), self._cached_tokens)
        return peak(np.ones(len(started_ms))), peak((unshared_tokens + self._output_tokens / 2)[rows])

    def _hits_from_counters(self) -> Floats:
        """Deals the hits on the server's counter out to the requests, or returns NaN if it did not count this run."""
        end_s = float(self._sample.end_s[self._was_served].max())
        hits = self._counter_rise("server_cache_hits_total", 0.0, end_s)
        queries = self._counter_rise("server_cache_queries_total", 0.0, end_s)
        sent_tokens = float(self._input_tokens[self._was_served].sum())
        if hits is None or not queries or not 1 / _SAME_TRAFFIC < queries / sent_tokens < _SAME_TRAFFIC:
            return np.full(len(self._input_tokens), np.nan)
        hits *= sent_tokens / queries
        cacheable = float(self._shared_tokens[self._was_served].sum())
        if hits <= cacheable + _TEMPLATE_SHARE * sent_tokens:
            return self._shared_tokens * min(1.0, hits / max(1.0, cacheable))
        # The prompts repeated in a way that their records do not tell.
        unshared_tokens = self._input_tokens - self._shared_tokens
        return self._shared_tokens + unshared_tokens * min(1.0, (hits - cacheable) / (sent_tokens - cacheable))

    def _counter_rise(self, counter: str, start_s: float, end_s: float) -> float | None:
        """Returns how much one of the server's counters rose. Behind a balancer, each reading may be another's."""
        if self._replicas > 1:
            return None
        return self._timeline.increase(counter, *self._timeline.widen_to_readings(counter, start_s, end_s))


def _has_estimated_lengths(settings: StoredSettings) -> bool:
    return bool(settings.prompts) and not settings.tokenizer


def _token_lengths(table: Table, side: str) -> Floats:
    """Returns the input or output tokens as the server counted them, or else as they were requested."""
    counted = table[f"{side}_tokens"]
    return np.asarray(np.fmax(1, np.where(np.isnan(counted), table[f"asked_{side}_tokens"], counted)))


def _find_prefix_ids(sample: RequestSample) -> Floats:
    """Returns the segment of each request whose shared tokens are that segment's prefix, and NaN for the others."""
    table = sample.table
    if sample.manifest.settings.trace:  # its blocks are shared in any pattern
        return np.full(len(table), np.nan)
    has_segment_prefix = np.isnan(table["turn"]) & (table["shared_tokens"] > 0)
    return np.where(has_segment_prefix, np.nan_to_num(table["segment"]), np.nan)


def _cacheable_tokens(table: Table, prefix_ids: Floats) -> Floats:
    """Returns the tokens that each request could find cached. Of a segment's prefix, that is what was sent before."""
    shared_tokens = np.nan_to_num(table["shared_tokens"])
    order = np.argsort(table["start_s"], kind="stable")
    for prefix_id in np.unique(prefix_ids[~np.isnan(prefix_ids)]):
        rows = order[prefix_ids[order] == prefix_id]
        sent_before = np.concatenate([[0.0], np.maximum.accumulate(shared_tokens[rows])[:-1]])
        shared_tokens[rows] = np.minimum(shared_tokens[rows], sent_before)
    return shared_tokens
