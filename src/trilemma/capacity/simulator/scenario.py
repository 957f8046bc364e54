"""A scenario is all that a prediction is made from: a load, its targets, and the deployment that serves it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import Summary, summarise
from trilemma.analysis.targets import TENANT_PREFIX, Target, tightest_limits
from trilemma.capacity.simulator.simulation import Simulation, SimulationOptions, simulate
from trilemma.capacity.simulator.spec import DeploymentSpec, SegmentPolicy
from trilemma.plan.ranges import Variants
from trilemma.policy.backends import Balancer
from trilemma.records.manifest import Burst, Manifest
from trilemma.records.table import Floats, Table
from trilemma.twin.demand import Demand
from trilemma.twin.fitted import FittedTwin, LocalErrors, ReplicaCount
from trilemma.twin.settings import Twin

# The requests in an excerpt, which is used only if the whole run has several times as many.
_MIN_EXCERPT = 8000
_EXCERPT_PER_REPLICA = 1000
_DEPLOYMENT_EXCERPT = 40_000
_WORTH_AN_EXCERPT = 6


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


@dataclass(frozen=True)
class Scenario:
    """A load on a deployment: the user's `plan`, or without one a fixed fleet of `fitted`.

    The manifest describes the load as a measured run's would.
    """

    fitted: FittedTwin
    demand: Demand
    manifest: Manifest
    targets: Sequence[Target]
    setup: ScenarioOptions
    plan: DeploymentSpec | None = None

    @property
    def deployment(self) -> DeploymentSpec:
        """Returns the deployment that serves the load, with each segment's tenant and latency limits filled in."""
        if self.plan is None:
            return DeploymentSpec.fixed_fleet(self.fitted, self.setup.replicas, self.setup.balancer)
        policies = []
        for number, segment in enumerate(self.demand.traffic.segments):
            settings = self.manifest.settings
            if self.manifest.segments:
                settings = settings | self.manifest.segments[number].settings
            tenant = settings.get("tenant")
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
        return summarise(table, self.manifest, self.targets), table, preemptions

    def twins(self, sample: RequestSample) -> list[TwinSample]:
        """Splits a simulation's requests by the twin that answered them, the busiest first."""
        time_series = sample.table.course
        if self.plan is None or time_series is None:
            return [TwinSample("", self.fitted, sample, self.setup.replicas)]
        samples = []
        for number, pool in enumerate(self.plan.pools):
            rows = sample.ok & (sample.table["pool"] == number)
            if isinstance(pool.speed, FittedTwin) and rows.any():
                replicas = _replica_count(time_series.components[number].ready)
                samples.append(TwinSample(pool.name, pool.speed, sample.within(rows), replicas))
        return sorted(samples, key=lambda served: -len(served.sample.table))

    def variants(self, usual: Summary, errors: LocalErrors | None) -> Variants:
        """Simulates it again with twins that are slower and faster by their error.

        Of a long run, the busiest stretch stands for all, which is quicker and errs on the wide side.
        """
        if errors is None:
            return Variants(usual, usual, usual)
        count = _DEPLOYMENT_EXCERPT if self.plan else max(_MIN_EXCERPT, _EXCERPT_PER_REPLICA * self.setup.replicas)
        is_steady = self.demand.is_fixed and (self.plan or not self.manifest.stages) and not is_overloaded(usual)
        scenario = self
        if is_steady and usual.requests.ok > _WORTH_AN_EXCERPT * count:
            scenario = self._excerpt(count)
            usual = scenario.run()[0]
        factor = math.exp(errors.speed)
        slow = scenario.run(factor)[0]
        fast = scenario.run(1 / factor)[0]
        return Variants(usual, slow, fast)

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
