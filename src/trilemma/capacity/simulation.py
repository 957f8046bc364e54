"""Simulates a deployment under a load, and returns the request records that a measured run would have had.

So a simulation gets the same summary and verdict as a measurement. A `Scenario` holds all that one is made from: a
load, its targets, and the deployment that serves it. Times are in milliseconds unless a name says not.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import Summary, summarize
from trilemma.analysis.targets import TENANT_PREFIX, Target, select_targets, tightest_limits
from trilemma.capacity.deployment import SimulatedDeployment
from trilemma.capacity.pools import ApiPool, ReplicaGroup, ReplicaPool, SimulatedReplica, SimulatedTier
from trilemma.capacity.spec import DeploymentSpec, PoolSpec, SegmentPolicy
from trilemma.policy.admission import QueueLimits
from trilemma.policy.backends import Balancer
from trilemma.policy.overload import DegradationStep
from trilemma.pricing.monthly import HOURS_PER_MONTH
from trilemma.records.manifest import Burst, Charge, Costs, Manifest, Window
from trilemma.records.record import Failure, Phase
from trilemma.records.table import (
    DeploymentComponent,
    DeploymentTimeSeries,
    Floats,
    Mask,
    ScaleUpLag,
    Table,
    column_code,
)
from trilemma.twin.demand import Demand, SentLoad, send_load
from trilemma.twin.engine import Fleet, Sequence
from trilemma.twin.fitted import FittedTwin, LocalErrors, ReplicaCount
from trilemma.twin.settings import Twin

MAX_STORED_STEPS = 40_000_000
_STEPS_PER_SAMPLED_GAP = 10
_NO_DELAYS = Twin(ttft_offset_ms=0, max_kv_tokens=None)  # for a deployment's clients: each pool adds its own
_NO_ATTEMPT = Sequence(0.0, 0, 0)
_FAILURE_MESSAGES = {
    Failure.REJECTED: "it is longer than any pool's KV memory or context length",
    Failure.QUOTA: "429: over the quota, with no pool left to take it",
    Failure.SHED: "no capacity, by the queue's limits or the ladder",
    Failure.LOST: "its replica or its pool was down",
}

# The requests in an excerpt, which is used only if the whole run has several times as many.
_MIN_EXCERPT = 8000
_EXCERPT_PER_REPLICA = 1000
_DEPLOYMENT_EXCERPT = 40_000
_WORTH_AN_EXCERPT = 6

_Indices = NDArray[np.int64]
_Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class SimulationOptions:
    """How the clients behave, and how much detail is kept."""

    timeout_s: float = 600.0
    streamed: bool = True
    repeats: bool = True  # the load stands for all time, and not for one moment
    most_steps: int = MAX_STORED_STEPS  # with more engine steps, the gaps between tokens are sampled


class Simulation(NamedTuple):
    """A simulation's records, and how often a request was preempted. `table.course` has a deployment's time series."""

    table: Table
    preemptions: int


@dataclass(frozen=True, kw_only=True)
class ScenarioOptions(SimulationOptions):
    """A simulation's options, with the fixed fleet that serves a scenario which has no plan."""

    replicas: int = 1
    balancer: Balancer = Balancer.ROUND_ROBIN


class TwinSample(NamedTuple):
    """The requests that one twin answered. `pool` is empty for a fixed fleet."""

    pool: str
    fitted: FittedTwin
    sample: RequestSample
    replicas: ReplicaCount


class SpeedVariants(NamedTuple):
    """The summaries of one load on the twins as they are, and slower and faster by their error."""

    usual: Summary
    slow: Summary
    fast: Summary

    def of_segment(self, name: str) -> "SpeedVariants":
        """Returns the summaries of one segment."""
        return SpeedVariants(*(summary.segments[name] for summary in self))


@dataclass(frozen=True)
class Scenario:
    """A load on a deployment: the user's `plan`, or without one a fixed fleet of `fitted`.

    The manifest describes the load as a measured run's would.
    """

    fitted: FittedTwin
    demand: Demand
    manifest: Manifest
    targets: list[Target]
    setup: ScenarioOptions
    plan: DeploymentSpec | None = None

    @property
    def tenants(self) -> list[str | None]:
        """Returns the tenant of each segment, or of the whole load."""
        run_tenant = self.manifest.settings.tenant
        return [entry.settings.tenant or run_tenant for entry in self.manifest.segments] or [run_tenant]

    @property
    def deployment(self) -> DeploymentSpec:
        """Returns the deployment that serves the load, with each segment's tenant and latency limits filled in."""
        if self.plan is None:
            return DeploymentSpec.fixed_fleet(self.fitted, self.setup.replicas, self.setup.balancer)
        policies = []
        for number, segment in enumerate(self.demand.traffic.segments):
            tenant = self.tenants[number]
            names = [f"{TENANT_PREFIX}{tenant}"] if tenant else []
            if segment.name:
                names.append(segment.name)
            policy = self.plan.standings[number] if self.plan.standings else SegmentPolicy()
            policies.append(policy._replace(tenant=tenant, limits=tightest_limits(self.targets, names)))
        return replace(self.plan, standings=tuple(policies))

    def on(self, replicas: int) -> "Scenario":
        """Returns it with this many replicas at all times, in the fleet or in each sized pool."""
        plan = self.plan.keeping(replicas) if self.plan else None
        return replace(self, setup=replace(self.setup, replicas=replicas), plan=plan)

    def with_targets(self, is_kept: Callable[[Target], bool]) -> "Scenario":
        """Returns it with only some of its targets."""
        return replace(self, targets=[target for target in self.targets if is_kept(target)])

    def of_segment(self, number: int) -> "Scenario":
        """Returns the scenario of one segment, as if that had the replicas to itself."""
        name = self.manifest.segments[number].name
        demand = Demand(self.demand.traffic, self.demand.server, number)
        targets = [target._replace(segment=name) for target in select_targets(self.targets, name)]
        manifest = msgspec.structs.replace(self.manifest, window=demand.window)
        return replace(self, demand=demand, targets=targets, manifest=manifest)

    def with_engine(self, pool_name: str, engine: Twin) -> "Scenario":
        """Returns it with another engine in this pool, or in the fleet if there is no plan."""
        if self.plan is None:
            return replace(self, fitted=msgspec.structs.replace(self.fitted, engine=engine))
        pools = list(self.plan.pools)
        for number, pool in enumerate(pools):
            if pool.name == pool_name and isinstance(pool.speed, FittedTwin):
                pools[number] = replace(pool, speed=msgspec.structs.replace(pool.speed, engine=engine))
        return replace(self, plan=replace(self.plan, pools=tuple(pools)))

    def records(self, slower: float = 1.0) -> Simulation:
        """Simulates it, with every twin's steps `slower` times as long."""
        return simulate(
            self.deployment.slowed(slower),
            self.demand,
            self.setup,
            priced_at_unix=self.manifest.started_unix,
            costs=self.manifest.costs,
        )

    def run(self, slower: float = 1.0) -> tuple[Summary, Table, int]:
        """Simulates it, and returns the summary, the records and the number of preemptions."""
        table, preemptions = self.records(slower)
        return summarize(table, self.manifest, self.targets), table, preemptions

    def twins(self, sample: RequestSample) -> list[TwinSample]:
        """Splits a simulation's requests by the twin that answered them, the busiest first."""
        time_series = sample.table.deployment
        if self.plan is None or time_series is None:
            return [TwinSample("", self.fitted, sample, self.setup.replicas)]
        samples = []
        for number, pool in enumerate(self.plan.pools):
            rows = sample.ok & (sample.table["pool"] == number)
            if isinstance(pool.speed, FittedTwin) and rows.any():
                replicas = _replica_count(time_series.components[number].ready)
                samples.append(TwinSample(pool.name, pool.speed, sample.within(rows), replicas))
        return sorted(samples, key=lambda served: -len(served.sample.table))

    def variants(self, usual: Summary, errors: LocalErrors | None) -> SpeedVariants:
        """Simulates it again with twins that are slower and faster by their error.

        Of a long run, the busiest stretch stands for all, which is quicker and errs on the wide side.
        """
        if errors is None:
            return SpeedVariants(usual, usual, usual)
        count = _DEPLOYMENT_EXCERPT if self.plan else max(_MIN_EXCERPT, _EXCERPT_PER_REPLICA * self.setup.replicas)
        is_steady = self.demand.is_fixed and (self.plan or not self.manifest.stages) and not is_overloaded(usual)
        scenario = self
        if is_steady and usual.requests.ok > _WORTH_AN_EXCERPT * count:
            scenario = self._excerpt(count)
            usual = scenario.run()[0]
        factor = math.exp(errors.speed)
        slow = scenario.run(factor)[0]
        fast = scenario.run(1 / factor)[0]
        return SpeedVariants(usual, slow, fast)

    def _excerpt(self, count: int) -> "Scenario":
        """Returns the scenario of its busiest stretch of this many requests."""
        demand = self.demand.excerpt(count)
        start_s = demand.origin_s
        length_s = float(demand.opening.due_s[-1]) - demand.window.warmup_s
        bursts = [
            Burst(burst.factor, max(0.0, burst.start_s - start_s), burst.end_s - start_s)
            for burst in self.manifest.bursts
            if burst.end_s > start_s and burst.start_s < start_s + length_s
        ]
        manifest = msgspec.structs.replace(self.manifest, window=demand.window, stages=[], bursts=bursts)
        plan = self.plan.from_moment(start_s, length_s) if self.plan else None
        return replace(self, demand=demand, manifest=manifest, plan=plan)


def is_overloaded(summary: Summary) -> bool:
    """Says whether a run's queue kept growing."""
    return any(warning.code == "queue_growing" for warning in summary.warnings)


def _replica_count(ready: Floats) -> ReplicaCount:
    """Returns the series, or its one value if it never changes, so that such a pool is judged as a fixed fleet."""
    if len(ready) and ready[0] >= 1 and not np.ptp(ready):
        return round(float(ready[0]))
    return ready


def simulate(
    spec: DeploymentSpec,
    demand: Demand,
    options: SimulationOptions,
    *,
    priced_at_unix: float = 0.0,
    costs: Costs | None = None,
) -> Simulation:
    """Sends a load to a deployment. `costs` are the charges beside its replicas and tokens, for its bill.

    A fixed fleet without time series has nothing but engines to simulate, so its requests go straight to them. That
    gives the same records several times as fast.
    """
    streamed = options.streamed and demand.server.generates
    if spec.is_fixed_fleet and not spec.has_time_series:
        outcomes = _run_engines(spec.pools[0], demand, options)
        return _build_records(outcomes, demand, streamed, options.most_steps)

    spec = spec.opening(demand.opening_rate)
    while True:
        deployment = SimulatedDeployment(spec, demand, streamed=streamed)
        sent = send_load(demand, _NO_DELAYS, deployment, options.timeout_s * 1000)
        if not options.repeats:
            break
        settled = _empty_exceeded_quotas(deployment, demand.window, sent.sequences)
        if settled == spec:
            break
        deployment.close()
        spec = settled
    outcomes = _collect_outcomes(deployment, sent, demand)
    if spec.has_time_series:
        outcomes.time_series = _build_time_series(deployment, outcomes, demand.window, priced_at_unix, costs or Costs())
    deployment.close()
    return _build_records(outcomes, demand, streamed, options.most_steps)


def gather_column(items: list[Any], name: str) -> Floats:
    """Returns one attribute of all the items as an array."""
    return np.fromiter(map(attrgetter(name), items), np.float64, len(items))


@dataclass(kw_only=True)
class _RequestOutcomes:
    """What became of each request, in the order of sending."""

    attempts: list[Sequence]  # the last one of each
    columns: dict[str, Floats]  # those of the records that are known so far
    start_ms: Floats
    first_token_ms: Floats  # in the engine
    last_token_ms: Floats
    delay_ms: Floats  # from the engine to the client
    failed_ms: Floats
    errors: Floats  # 0 for a success
    input_tokens: Floats
    output_tokens: Floats
    engines: _Indices  # into `engine_runs`
    engine_runs: list[list[float]]
    messages: dict[Failure, str] = field(default_factory=dict)
    time_series: DeploymentTimeSeries | None = None


def _run_engines(pool: PoolSpec, demand: Demand, options: SimulationOptions) -> _RequestOutcomes:
    """Sends the load to one pool's engines through its load balancer."""
    assert isinstance(pool.speed, FittedTwin)
    twin = pool.speed.engine
    fleet = Fleet(twin, pool.supply.replicas, pool.balancer)
    sequences, columns = send_load(demand, twin, fleet, options.timeout_s * 1000)
    arrival_ms = gather_column(sequences, "arrival_ms")
    deadline_ms = gather_column(sequences, "deadline_ms")
    last_token_ms = gather_column(sequences, "end_ms")
    delay_ms = gather_column(sequences, "delay_ms")
    input_tokens = gather_column(sequences, "input_tokens")
    output_tokens = gather_column(sequences, "output_tokens")
    ok = last_token_ms + delay_ms <= deadline_ms
    too_long = input_tokens + output_tokens > twin.longest_request
    if twin.prefix_cache:
        columns["cached_tokens"] = np.where(ok, gather_column(sequences, "cached"), np.nan)
    return _RequestOutcomes(
        attempts=sequences,
        columns=columns,
        start_ms=arrival_ms - twin.ttft_offset_ms - columns["held_ms"],
        first_token_ms=gather_column(sequences, "first_ms"),
        last_token_ms=last_token_ms,
        delay_ms=delay_ms,
        failed_ms=np.where(too_long, arrival_ms, deadline_ms),
        errors=np.where(ok, 0.0, np.where(too_long, column_code(Failure.REJECTED), column_code(Failure.TIMEOUT))),
        input_tokens=input_tokens,
        output_tokens=output_tokens if demand.server.generates else np.zeros(len(sequences)),
        engines=np.array(fleet.placements[: len(sequences)], np.int64),
        engine_runs=[engine.step_runs for engine in fleet.engines],
        messages={Failure.REJECTED: f"longer than the twin's {twin.length_limit}"},
    )


def _empty_exceeded_quotas(deployment: SimulatedDeployment, window: Window, sent: list[Sequence]) -> DeploymentSpec:
    """Returns the spec with each quota starting empty if the load requested more than it refills.

    A full bucket is a credit that comes only once, so a load that stands for all time must do without it.
    """
    planned_s = window.warmup_s + (window.duration_s or 0.0)
    end_s = max(planned_s, sent[-1].arrival_ms / 1000 if sent else 0.0)
    specs = list(deployment.spec.pools)
    for number, spec in enumerate(specs):
        pool = deployment.pools[number]
        if isinstance(pool, ApiPool):
            refilled_s = max(end_s, pool.last_request_s) + 1
            requests_empty = spec.starts_spent[0] or pool.total_demand_s[0] > refilled_s
            tokens_empty = spec.starts_spent[1] or pool.total_demand_s[1] > refilled_s
            specs[number] = replace(spec, starts_spent=(requests_empty, tokens_empty))
    return replace(deployment.spec, pools=tuple(specs))


def _collect_outcomes(deployment: SimulatedDeployment, sent: SentLoad, demand: Demand) -> _RequestOutcomes:
    """Reads each request's outcome from a deployment that has served the load."""
    sequences, columns = sent
    requests = deployment.requests[: len(sequences)]
    attempts = [request.attempt or _NO_ATTEMPT for request in requests]
    errors = np.array([column_code(request.failure) if request.failure else 0 for request in requests], np.float64)
    input_tokens = gather_column(requests, "input_tokens")
    output_tokens = gather_column(requests, "output_tokens") if demand.server.generates else np.zeros(len(requests))
    engine_runs, engine_by_replica = _number_engines(deployment.pools, float(output_tokens.max(initial=1)))
    engines = np.array([engine_by_replica[request.replica] for request in requests], np.int64)
    pool_by_engine = np.full(len(engine_runs), -1.0)
    for pool in deployment.pools:
        pool_by_engine[[engine_by_replica[replica] for replica in pool.history]] = pool.number

    sent_input_tokens = gather_column(sequences, "input_tokens")
    columns["asked_input_tokens"] = np.round(columns["asked_input_tokens"] * input_tokens / sent_input_tokens)
    columns["asked_output_tokens"] = np.minimum(columns["asked_output_tokens"], output_tokens)
    columns["pool"] = pool_by_engine[engines]
    columns["applied_rungs"] = gather_column(requests, "applied_rungs")
    columns["retries"] = gather_column(requests, "retries")
    has_cache_technique = bool(deployment.spec.reshaping.cached_requests)
    if has_cache_technique or any(pool.twin and pool.twin.prefix_cache for pool in deployment.pools):
        cached_tokens = gather_column(attempts, "cached")
        columns["cached_tokens"] = np.where(errors == 0, cached_tokens, np.nan)
        if has_cache_technique:  # its hits are intended
            columns["shared_tokens"] = np.fmax(columns["shared_tokens"], cached_tokens / min(demand.ratios))
    return _RequestOutcomes(
        attempts=attempts,
        columns=columns,
        start_ms=gather_column(sequences, "arrival_ms") - columns["held_ms"],
        first_token_ms=gather_column(attempts, "first_ms"),
        last_token_ms=gather_column(attempts, "end_ms"),
        delay_ms=gather_column(attempts, "delay_ms"),
        failed_ms=gather_column(sequences, "deadline_ms"),
        errors=errors,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        engines=engines,
        engine_runs=engine_runs,
        messages=_FAILURE_MESSAGES,
    )


def _number_engines(
    pools: list[ReplicaPool], longest_reply: float
) -> tuple[list[list[float]], dict[SimulatedReplica | None, int]]:
    """Returns each engine's runs of steps, and each replica's engine. Engine 0 is for requests that reached no pool.

    A pool's replicas that have no engine share one entry, which for a stated speed is a single run of equal steps.
    """
    engine_runs: list[list[float]] = [[]]
    engine_by_replica: dict[SimulatedReplica | None, int] = {None: 0}
    for pool in pools:
        shared_entry = len(engine_runs)
        engine_runs.append([] if pool.twin else [longest_reply, pool.stated_tpot_ms, 0.0])
        for replica in pool.history:
            engine_by_replica[replica] = len(engine_runs) if replica.runner else shared_entry
            if replica.runner:
                engine_runs.append(replica.runner.engine.step_runs)
    return engine_runs, engine_by_replica


def _build_records(outcomes: _RequestOutcomes, demand: Demand, streamed: bool, max_steps: int) -> Simulation:
    """Turns the outcomes into a table of request records, in the order of their starts."""
    columns = outcomes.columns
    start_ms = outcomes.start_ms
    ok = outcomes.errors == 0
    has_stream = ok & streamed
    paused = [(row, attempt.pauses) for row, attempt in enumerate(outcomes.attempts) if attempt.pauses]
    paused = [(row, pauses) for row, pauses in paused if has_stream[row]]
    first_steps = gather_column(outcomes.attempts, "first_step")
    gap_counts = np.where(has_stream, outcomes.output_tokens - 1, 0.0)
    gaps = build_token_gaps(outcomes.engine_runs, outcomes.engines, first_steps, gap_counts, paused, max_steps)
    ttft_ms = np.where(has_stream, outcomes.first_token_ms + outcomes.delay_ms - start_ms, np.nan)
    decoding_ms = np.subtract(outcomes.last_token_ms, outcomes.first_token_ms, out=np.zeros(len(ok)), where=has_stream)
    columns |= {
        "start_s": np.maximum(0, start_ms) / 1000,
        "e2e_ms": np.where(ok, outcomes.last_token_ms + outcomes.delay_ms, outcomes.failed_ms) - start_ms,
        "error": outcomes.errors,
        "input_tokens": np.where(ok, outcomes.input_tokens, np.nan),
        "output_tokens": np.where(ok, outcomes.output_tokens, np.nan),
        "ttft_ms": ttft_ms,
        "first_answer_ms": ttft_ms,
        "gap_count": gaps.counts,
        "gap_start": gaps.starts,
        "gap_sum_ms": decoding_ms,
        "gap_max_ms": gaps.longest_ms,
    }
    for name in ("batch_size", "asked_output_tokens"):
        columns[name] = np.where(columns[name] > 0, columns[name], np.nan)
    if gaps.is_sampled:
        left_out = (gaps.counts == 0) & (gap_counts > 0)
        columns["tpot_ms"] = decoding_ms / np.where(left_out, gap_counts, np.nan)
    if columns["held_ms"].any():
        order = np.argsort(start_ms, kind="stable")
        columns = {name: values[order] for name, values in columns.items()}

    table = Table.from_columns(columns, gaps.values_us, [segment.name for segment in demand.traffic.segments])
    table.deployment = outcomes.time_series
    for failure, message in outcomes.messages.items():
        if (outcomes.errors == column_code(failure)).any():
            table.error_counts |= {(segment, failure): Counter([message]) for segment in table.segments}
    return Simulation(table, preemptions=sum((len(pauses) + 1) // 2 for _, pauses in paused))


def _build_time_series(
    deployment: SimulatedDeployment, outcomes: _RequestOutcomes, window: Window, priced_at_unix: float, costs: Costs
) -> DeploymentTimeSeries:
    """Returns what each component did and cost, and adds a column of token costs for each pool that has prices."""
    spec = deployment.spec
    columns = outcomes.columns
    ok = outcomes.errors == 0
    measured = columns["phase"] == column_code(Phase.MEASURE)
    window_ms = _window_ms(window, outcomes.start_ms[measured])

    # A reply that broke off is charged in full, since its length is unknown.
    is_charged = ok | (outcomes.first_token_ms + outcomes.delay_ms <= outcomes.failed_ms)
    cost_columns = []
    for number, pool_spec in enumerate(spec.pools):
        if pool_spec.prices:
            cached_tokens = gather_column(outcomes.attempts, "cached")
            usd = pool_spec.prices.cost(priced_at_unix, outcomes.input_tokens, outcomes.output_tokens, cached_tokens)
            cost_columns.append(f"{pool_spec.name} tokens")
            columns[cost_columns[-1]] = np.where(is_charged & (columns["pool"] == number), usd, 0.0)

    weights = _weigh_by_tokens(outcomes.input_tokens + outcomes.output_tokens, measured, ok)
    refused_by = gather_column(deployment.requests[: len(ok)], "refused_by").astype(np.int64)[measured]
    components = []
    for pool in deployment.pools:
        component = _describe_pool(pool, window_ms, served=float(weights[columns["pool"] == pool.number].sum()))
        component.refused = int(np.count_nonzero(refused_by & (1 << pool.number)))
        components.append(component)
    components += [_describe_tier(tier, window_ms) for tier in deployment.tiers]

    steps = [rung.step for rung in spec.degradation.rungs]
    return DeploymentTimeSeries(
        components=components,
        queued=np.array(deployment.queued_series),
        active_rungs=np.array(deployment.rung_series),
        degradation_steps=list(steps),
        outages=[outage.impact() for outage in deployment.outages],
        costs=_add_replica_charges(costs, components),
        token_cost_columns=cost_columns,
        unpriced_components=[pool.name for pool in spec.unpriced()],
        can_shed=spec.admission != QueueLimits() or DegradationStep.SHED in steps,
    )


def _window_ms(window: Window, starts_ms: Floats) -> _Interval:
    """Returns the time that the window's requests stand for, without the drain after the last."""
    first_ms = window.warmup_s * 1000
    if window.duration_s is not None:
        return first_ms, first_ms + window.duration_s * 1000
    return first_ms, max(first_ms + 1, float(starts_ms.max(initial=0.0)))


def _weigh_by_tokens(tokens: Floats, measured: Mask, ok: Mask) -> Floats:
    """Returns each measured success as a number of average requests, and 0 for any other request."""
    if not (ok & measured).any():
        return np.zeros(len(tokens))
    return np.where(ok & measured, tokens / tokens[measured].mean(), 0.0)


def _describe_pool(pool: ReplicaPool, window_ms: _Interval, *, served: float) -> DeploymentComponent:
    """Returns a pool's component. `served` counts its requests, weighted by their tokens."""
    spec = pool.spec
    start_ms, end_ms = window_ms
    busy_replicas = served / spec.full_rate / (end_ms - start_ms) * 1000 if spec.full_rate else None
    component = _describe_group(pool, window_ms, busy_replicas)
    component.kind = spec.kind
    component.quota_spent_at_start = any(spec.starts_spent)
    if spec.kind != "replicas":
        component.mean_replicas = None
        component.idle_share = None
    if spec.kind == "serverless":
        cold = [replica for replica in pool.history if start_ms <= replica.ordered_ms < min(end_ms, replica.ready_ms)]
        component.cold_starts = len(cold)
    return component


def _describe_tier(tier: SimulatedTier, window_ms: _Interval) -> DeploymentComponent:
    component = _describe_group(tier, window_ms, _mean_count(np.array(tier.busy_ms), window_ms) / tier.slots)
    component.waits_for_model = tier.spec.holds
    return component


def _describe_group(group: ReplicaGroup, window_ms: _Interval, busy_replicas: float | None) -> DeploymentComponent:
    """Returns what pools and tiers have in common. A warm replica has its own price, except while it starts."""
    config = group.config
    lifetimes = [(replica.ordered_ms, replica.stopped_ms) for replica in group.history]
    running = _mean_count(lifetimes + group.absences, window_ms)
    refilling = _mean_count(group.warm_refills, window_ms)
    price = config.usd_an_hour
    warm_price = price if config.warm_usd_an_hour is None else config.warm_usd_an_hour
    usd_per_hour = (running + refilling) * (price or 0) + max(0.0, config.warm_pool - refilling) * (warm_price or 0)
    paid_replicas = usd_per_hour / price if price else running + config.warm_pool
    idle_share = None
    if busy_replicas is not None and paid_replicas:
        idle_share = max(0.0, 1 - min(busy_replicas, running) / paid_replicas)
    starts = group.lag_meter.starts if group.lag_meter else []
    in_window = [start for start in starts if start.ordered_s * 1000 >= window_ms[0]]
    return DeploymentComponent(
        name=group.name,
        kind="tier",
        ready=np.array(group.ready_series),
        starting=np.array(group.starting_series),
        utilization=np.array(group.use_series),
        sync_period_s=config.scaling.sync_s if config.scaling else None,
        lags=[ScaleUpLag(start.lag_s, start.ready_s - start.ordered_s) for start in in_window],
        unmet_demand_s=group.lag_meter.unanswered_s if group.lag_meter else 0.0,
        mean_replicas=running,
        month_usd=None if price is None else usd_per_hour * HOURS_PER_MONTH,
        idle_share=idle_share,
    )


def _mean_count(intervals: list[_Interval] | Floats, window_ms: _Interval) -> float:
    """Returns how many of the intervals are open, on average over the window."""
    start_ms, end_ms = window_ms
    within = np.clip(np.reshape(intervals, (-1, 2)), start_ms, end_ms)
    return float(np.diff(within).sum()) / (end_ms - start_ms)


def _add_replica_charges(stated: Costs, components: list[DeploymentComponent]) -> Costs:
    """Returns the components' replica hours and the stated charges. Those for hosting need a pool of replicas."""
    is_self_hosted = any(component.kind == "replicas" for component in components)
    charges = [
        Charge(f"{component.name} replica hours", component.month_usd, "month")
        for component in components
        if component.month_usd
    ]
    for charge in stated.charges:
        if is_self_hosted or not charge.hosting:
            charges.append(msgspec.structs.replace(charge, hosting=False))
    return Costs(charges=charges)


class TokenGaps(NamedTuple):
    """The gaps between tokens. A request's are `counts` values from its start in `values_us`."""

    values_us: NDArray[np.float32]
    starts: Floats
    counts: Floats  # 0 for a request that a sample leaves out
    longest_ms: Floats
    is_sampled: bool


def build_token_gaps(
    engine_runs: Iterable[list[float]],
    engines: _Indices,
    first_steps: Floats,
    gap_counts: Floats,
    paused: list[tuple[int, list[int]]],
    max_steps: int = MAX_STORED_STEPS,
) -> TokenGaps:
    """Returns the gaps between each request's tokens, from its engine's runs of steps.

    For each request it takes its engine's number, the steps up to its first token, and its number of gaps. `paused`
    has the rows that were preempted, each with its `Sequence.pauses`. Requests in one batch share their gaps, so each
    step is stored once. With over `max_steps`, evenly spaced requests stand for all, along with the longest gap's.
    """
    steps = _EngineSteps(engine_runs)
    counts = gap_counts.astype(np.int64)
    has_gaps = counts > 0
    origins = steps.origins[engines]
    starts = np.where(has_gaps, origins + first_steps.astype(np.int64), 0)
    longest_us = np.full(len(counts), np.nan)
    longest_us[has_gaps] = steps.longest_us(starts[has_gaps], counts[has_gaps])
    paused_gaps = {}
    for row, pauses in paused:
        paused_gaps[row] = steps.gaps_with_pauses(int(starts[row]), int(counts[row]), int(origins[row]), pauses)
        longest_us[row] = paused_gaps[row].max()

    is_sampled = steps.count > max_steps and bool(has_gaps.any())
    if is_sampled:
        stride = max(1, int(counts.sum()) * _STEPS_PER_SAMPLED_GAP // max_steps)
        kept = np.arange(len(counts)) % stride == 0
        kept[np.nanargmax(longest_us)] = True
        counts = np.where(kept, counts, 0)
        paused_gaps = {row: gaps for row, gaps in paused_gaps.items() if kept[row]}
        packed_starts = np.cumsum(counts) - counts
        stored_us = steps.durations_us(np.repeat(starts - packed_starts, counts) + np.arange(counts.sum()))
        starts = packed_starts
    else:
        stored_us = steps.all_durations_us() if has_gaps.any() else np.zeros(0, np.float32)

    offset = len(stored_us)
    for row, gaps in paused_gaps.items():
        starts[row] = offset
        offset += len(gaps)
    values_us = np.concatenate([stored_us, *paused_gaps.values(), np.zeros(1, np.float32)])
    return TokenGaps(values_us, starts.astype(np.float64), counts.astype(np.float64), longest_us / 1000, is_sampled)


class _EngineSteps:
    """The steps of all engines, numbered end to end. In a run, each step takes a fixed time more than the last."""

    def __init__(self, engine_runs: Iterable[list[float]]) -> None:
        tables = [np.fromiter(runs, np.float64, len(runs)).reshape(-1, 3) for runs in engine_runs]
        totals = np.array([table[:, 0].sum() for table in tables], np.int64)
        self.origins = np.cumsum(totals) - totals  # each engine's first step
        sentinel = np.array([[1.0, 0, 0]])  # so that the end of every run is an index
        lengths, first_ms, growth_ms = np.concatenate([*tables, sentinel]).T
        self._lengths = lengths.astype(np.int64)
        self._run_starts = np.cumsum(self._lengths) - self._lengths
        self._first_us = (first_ms * 1000).astype(np.float32)
        self._growth_us = (growth_ms * 1000).astype(np.float32)
        self.count = int(self._lengths.sum())

    def all_durations_us(self) -> NDArray[np.float32]:
        """Returns the duration of every step."""
        within_run = np.arange(self.count, dtype=np.int32) - np.repeat(self._run_starts.astype(np.int32), self._lengths)
        durations: NDArray[np.float32] = np.repeat(self._growth_us, self._lengths) * within_run.astype(np.float32)
        durations += np.repeat(self._first_us, self._lengths)
        return durations

    def durations_us(self, steps: _Indices) -> NDArray[np.float32]:
        """Returns the durations of these steps."""
        runs = self._find_runs(steps)
        within_run = (steps - self._run_starts[runs]).astype(np.float32)
        return np.asarray(self._growth_us[runs] * within_run + self._first_us[runs])

    def longest_us(self, starts: _Indices, counts: _Indices) -> NDArray[np.float32]:
        """Returns the longest step in each range. A request ends with a run, whose last step is its longest."""
        longest = np.empty(len(starts), np.float32)
        if not len(starts):
            return longest
        order = np.argsort(starts, kind="stable")  # reduceat also goes through what lies between two ranges
        first_runs = self._find_runs(starts[order])
        last_runs = self._find_runs((starts + counts - 1)[order])
        last_steps_us = self._growth_us * (self._lengths - 1).astype(np.float32) + self._first_us
        longest[order] = np.maximum.reduceat(last_steps_us, np.column_stack([first_runs, last_runs + 1]).ravel())[::2]
        return longest

    def gaps_with_pauses(self, first: int, count: int, origin: int, pauses: list[int]) -> NDArray[np.float32]:
        """Returns the gaps of a request that was preempted. All the steps of a pause make one gap."""
        stops = [origin + step for step in pauses[::2]]
        resumes = [origin + step for step in pauses[1::2]]
        durations = self.durations_us(first + np.arange(count + sum(resumes) - sum(stops) - len(resumes)))
        begins_a_gap = np.ones(len(durations), np.bool_)
        for stopped, resumed in zip(stops, resumes, strict=True):
            begins_a_gap[stopped - first + 1 : resumed - first] = False
        return np.add.reduceat(durations, np.flatnonzero(begins_a_gap))

    def _find_runs(self, steps: _Indices) -> _Indices:
        return np.searchsorted(self._run_starts, steps, side="right") - 1
