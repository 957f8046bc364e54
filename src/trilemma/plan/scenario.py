"""All that a prediction is made from: a load, its targets, and a fleet of one twin or a whole deployment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.judge.sample import Sample
from trilemma.judge.summary import Summary, summarise
from trilemma.judge.targets import Target
from trilemma.plan.demand import Demand
from trilemma.plan.deployment.accounting import operate
from trilemma.plan.deployment.blueprint import Blueprint
from trilemma.plan.extrapolation import Count
from trilemma.plan.nearby_errors import NearbyErrors
from trilemma.plan.ranges import Variants
from trilemma.plan.simulation import Setup, simulate
from trilemma.records.manifest import Burst, Manifest
from trilemma.records.table import Floats, Table
from trilemma.twin.model import Twin
from trilemma.twin.stored import Fitted

_EXCERPT, _EXCERPT_A_REPLICA, _WORTH_AN_EXCERPT = 8000, 1000, 6
_EXCERPT_OF_A_DEPLOYMENT = 40_000


class Served(NamedTuple):
    """The requests that one twin answered. `pool` is empty for a plain fleet."""

    pool: str
    fitted: Fitted
    sample: Sample
    replicas: Count


@dataclass(frozen=True)
class Scenario:
    """The manifest describes the load as a measured run's would. With a `plan`, its pools take the fleet's place."""

    fitted: Fitted
    demand: Demand
    manifest: Manifest
    targets: Sequence[Target]
    setup: Setup
    plan: Blueprint | None = None

    def on(self, replicas: int) -> "Scenario":
        plan = self.plan and self.plan.keeping(replicas)
        return replace(self, setup=replace(self.setup, replicas=replicas), plan=plan)

    def with_engine(self, pool: str, engine: Twin) -> "Scenario":
        """Returns it with another engine in this pool, or in the fleet if there is no deployment."""
        if self.plan is None:
            return replace(self, fitted=msgspec.structs.replace(self.fitted, engine=engine))
        pools = list(self.plan.pools)
        for number, candidate in enumerate(pools):
            if candidate.name == pool and isinstance(candidate.speed, Fitted):
                pools[number] = replace(candidate, speed=msgspec.structs.replace(candidate.speed, engine=engine))
        return replace(self, plan=replace(self.plan, pools=tuple(pools)))

    def records(self, slower: float = 1.0) -> tuple[Table, int]:
        """Also how often a request was preempted."""
        if self.plan:
            return operate(self.plan.slowed(slower), self.demand, self.setup, self.manifest)
        return simulate(self.fitted.engine.slowed(slower), self.demand, self.setup)

    def run(self, slower: float = 1.0) -> tuple[Summary, Table, int]:
        table, preemptions = self.records(slower)
        return summarise(table, self.manifest, self.targets), table, preemptions

    def twins(self, sample: Sample) -> list[Served]:
        """The busiest first."""
        if self.plan is None or (course := sample.table.course) is None:
            return [Served("", self.fitted, sample, self.setup.replicas)]
        found = [
            Served(pool.name, pool.speed, sample.within(rows), _count_of(course.components[number].ready))
            for number, pool in enumerate(self.plan.pools)
            if isinstance(pool.speed, Fitted) and (rows := sample.ok & (sample.table["pool"] == number)).any()
        ]
        return sorted(found, key=lambda own: -len(own.sample.table))

    def variants(self, usual: Summary, errors: NearbyErrors | None) -> Variants:
        """Of a long run, the busiest stretch stands for all, which is quicker and errs on the wide side."""
        if errors is None:
            return Variants(usual, usual, usual)
        count = _EXCERPT_OF_A_DEPLOYMENT if self.plan else max(_EXCERPT, _EXCERPT_A_REPLICA * self.setup.replicas)
        steady = self.demand.is_fixed and (self.plan or not self.manifest.stages) and not is_overloaded(usual)
        scenario = self._excerpt(count) if steady and usual.requests.ok > _WORTH_AN_EXCERPT * count else self
        usual, factor = usual if scenario is self else scenario.run()[0], math.exp(errors.speed)
        return Variants(usual, scenario.run(factor)[0], scenario.run(1 / factor)[0])

    def _excerpt(self, count: int) -> "Scenario":
        part = self.demand.excerpt(count)
        start_s, length_s = part.origin_s, float(part.opening.due_s[-1]) - part.window.warmup_s
        bursts = [
            Burst(own.factor, max(0.0, own.start_s - start_s), own.end_s - start_s)
            for own in self.manifest.bursts
            if own.end_s > start_s and own.start_s < start_s + length_s
        ]
        manifest = msgspec.structs.replace(self.manifest, window=part.window, stages=[], bursts=bursts)
        return replace(
            self, demand=part, manifest=manifest, plan=self.plan and self.plan.from_moment(start_s, length_s)
        )


def _count_of(ready: Floats) -> Count:
    """A pool whose size never changes is judged as the plain fleet that it is, so that every command agrees on it."""
    if len(ready) and ready[0] >= 1 and not np.ptp(ready):
        return round(float(ready[0]))
    return ready


def is_overloaded(summary: Summary) -> bool:
    return any(warning.code == "queue_growing" for warning in summary.warnings)
