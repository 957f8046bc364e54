"""The sizing rule. Every command that says how many replicas a load needs gets the count from `size_replicas`.

    minimum = the larger of what throughput needs and the fewest replicas whose simulation meets the targets
    working = the minimum plus the headroom, rounded up
    needed  = the working replicas plus the spares

For a pool that scales, the counts are those that it keeps at all times. `size_verdict.confirm` then judges the working
replicas with the twin's error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from trilemma.analysis.targets import MISS_ALLOWANCES, Target
from trilemma.capacity.simulator.rating import build_work_estimator, saturation_rate
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec, PoolSpec, RequestChanges, apply_changes
from trilemma.plan.screening import Miss, Screening, screen
from trilemma.plan.size_load import Load
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.twin.demand import MinuteFlow
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import Batching

_IDLE = 0.02  # requests in flight on a replica, below which more replicas change nothing
_AMPLE = 16  # times what the peak needs; a deployment is not tried with more
_OF_A_DEPLOYMENT = ("shed", "degraded", "failover.recovery")


@dataclass(frozen=True)
class Reserve:
    """What is kept beyond the bare minimum."""

    headroom: float
    spares: int

    def working(self, minimum: int) -> int:
        return math.ceil(round(minimum * (1 + self.headroom), 6))


class Minimum(msgspec.Struct, kw_only=True):
    """Bare counts. `latency` is null where there is no such target, or no number of replicas meets it."""

    throughput: int
    latency: int | None = None
    binds: str | None = None
    exact_throughput: float
    load: MinuteFlow | None
    replica: MinuteFlow
    binding_target: str | None = None
    out_of_reach: list[str] = []


class Sizing(NamedTuple):
    """Where no number of replicas meets the targets, `needed` is None and `working` is the count that came nearest."""

    minimum: Minimum
    working: int
    needed: int | None
    lowest_tried: int

    def at_least(self, count: int) -> "Sizing":
        """Returns this size with the headroom raised, if it needs fewer than a floor that the user stated."""
        if self.needed is None or self.needed >= count:
            return self
        return self._replace(working=self.working + count - self.needed, needed=count)


def size_replicas(scenario: Scenario, reserve: Reserve, most: int | None = None) -> Sizing:
    """Sizes a plain fleet, or each pool that a deployment sizes. `most` is the user's limit on the minimum."""
    throughput = _Throughput(scenario)
    trials = _Trials(scenario, throughput.at_the_peak, most)
    minimum = throughput.minimum()
    bare = minimum.throughput
    if trials.has_targets or scenario.plan:
        fewest = trials.fewest(throughput.for_the_mean)
        if fewest is None:
            minimum.binds = None
            minimum.out_of_reach = [miss.target for miss in trials.misses(trials.nearest)]
            return Sizing(minimum, trials.nearest, None, throughput.for_the_mean)
        minimum.binding_target = trials.worst_miss(fewest - 1)
        fewest = _held_by_the_autoscaler(scenario, fewest, trials)
        bare = max(bare, fewest)
        if trials.has_targets:
            minimum.latency = fewest
        if trials.has_targets and fewest > minimum.throughput:
            minimum.binds = "latency"
    working = reserve.working(bare)
    return Sizing(minimum, working, working + reserve.spares, throughput.for_the_mean)


def is_sized_for(target: Target) -> bool:
    """Returns whether more replicas can mend a miss of this target, so that the search must meet it."""
    return target.is_about_service or target.name in (*MISS_ALLOWANCES, *_OF_A_DEPLOYMENT, "goodput")


def fewest_that_meet(meets: Callable[[int], bool], least: int, is_last: Callable[[int], bool], most: int) -> int | None:
    """Searches up from `least` in growing steps, and then bisects. It gives up at a miss that `is_last`."""
    short = least - 1
    enough = min(least, most)
    step = max(1, least // 4)
    while not meets(enough):
        if enough >= most or is_last(enough):
            return None
        short = enough
        enough = min(most, enough + step)
        step *= 3
    return bisected(meets, short, enough)


def bisected(meets: Callable[[int], bool], short: int, enough: int) -> int:
    """Returns the fewest that meet the targets, given one count that does not and one that does."""
    while enough - short > 1:
        middle = (enough + short) // 2
        if meets(middle):
            enough = middle
        else:
            short = middle
    return enough


def as_plain_fleet(scenario: Scenario) -> Scenario:
    """Returns a deployment of only one fixed pool as the plain fleet that it is, and any other unchanged.

    A plain fleet is quicker to simulate, and its count then cannot depend on which command asked.
    """
    plan = scenario.plan
    if plan is None or len(plan.pools) > 1 or plan.tiers or plan.outages or plan.reshaping != RequestChanges():
        return scenario
    pool = plan.pools[0]
    if pool.kind != "replicas" or pool.slots or pool.supply.scaling or not isinstance(pool.speed, FittedTwin):
        return scenario
    if any(target.name in _OF_A_DEPLOYMENT for target in scenario.targets):
        return scenario
    setup = replace(scenario.setup, balancer=pool.balancer, replicas=pool.supply.replicas)
    return replace(scenario, fitted=pool.speed, setup=setup, plan=None)


class _Throughput:
    """The replicas that carry the load when they are never idle."""

    def __init__(self, scenario: Scenario) -> None:
        plan = scenario.plan
        fitted = _sized_twin(scenario)
        balancer = scenario.setup.balancer
        load = Load(scenario)
        mean = load.mix
        self._peak = load.peak(build_work_estimator(fitted, mean))
        same_calls = self._peak.calls is mean.calls
        share = 1.0
        if plan and plan.main:
            balancer = plan.main.balancer
            mean = apply_changes(mean, plan.reshaping)
            self._peak = apply_changes(self._peak, plan.reshaping)
            share = (1 - plan.reshaping.small_share) / len(plan.sized)
        self._peak_capacity = saturation_rate(fitted, self._peak, balancer)
        mean_capacity = self._peak_capacity if same_calls else saturation_rate(fitted, mean, balancer)
        self._exact = _exact_count(share * (self._peak.per_s or 0.0), self._peak_capacity)
        self.at_the_peak = _whole(self._exact)
        # With fewer than the mean load needs, a queue grows without end, however a short run looks.
        self.for_the_mean = _whole(_exact_count(share * (mean.per_s or 0.0), mean_capacity))
        if plan and _has_other_ways(plan, scenario):
            self._exact = 0.0
            self.for_the_mean = _lowest_count(plan)
        elif any(target.name in MISS_ALLOWANCES for target in scenario.targets):
            self._exact = _exact_count(share * max(mean.per_s or 0.0, load.promised), mean_capacity)

    def minimum(self) -> Minimum:
        return Minimum(
            throughput=_whole(self._exact) if self._exact else self.for_the_mean,
            exact_throughput=round(self._exact, 3),
            load=self._peak.flow() if self._peak.per_s else None,
            replica=self._peak.flow(self._peak_capacity),
            binds="throughput",
        )


class _Trials:
    """Simulates one scenario with different counts, as the twin has it, and keeps the results."""

    def __init__(self, scenario: Scenario, at_the_peak: int, most: int | None) -> None:
        targets = [target for target in scenario.targets if is_sized_for(target)]
        self.has_targets = bool(targets)
        self._scenario = as_plain_fleet(replace(scenario, targets=targets))
        self._screenings: dict[int, Screening] = {}
        self._most = most or MAX_REPLICAS
        if self._scenario.plan and not most:
            self._most = min(MAX_REPLICAS, _AMPLE * at_the_peak + (scenario.demand.concurrency or 0))

    @property
    def nearest(self) -> int:
        """The fewest of those that came nearest to the targets."""
        return min(sorted(self._screenings), key=lambda count: round(self._screenings[count].excess, 2))

    def screening(self, count: int) -> Screening:
        if count not in self._screenings:
            self._screenings[count] = screen(self._scenario.on(count))
        return self._screenings[count]

    def misses(self, count: int) -> list[Miss]:
        return self.screening(count).misses

    def worst_miss(self, count: int) -> str | None:
        """Returns None for a count that was not tried."""
        if count not in self._screenings or not self.misses(count):
            return None
        return self.misses(count)[0].target

    def fewest(self, least: int) -> int | None:
        if _sized_twin(self._scenario).engine.batching is not Batching.CONTINUOUS:
            # Too many replicas leave batches waiting to fill, so a long step could pass over every count that meets.
            short = least - 1
            for count in range(least, min(self._most, 2 * least + 3), max(1, least // 8)):
                if self._meets(count):
                    return bisected(self._meets, short, count)
                short = count
        return fewest_that_meet(self._meets, least, self._is_idle, self._most)

    def _meets(self, count: int) -> bool:
        return not self.misses(count)

    def _is_idle(self, count: int) -> bool:
        screening = self.screening(count)
        return count >= screening.sent or screening.mean_in_flight < _IDLE * count


def _held_by_the_autoscaler(scenario: Scenario, floor: int, trials: _Trials) -> int:
    """Returns the minimum of a pool that may scale, given the lowest floor that meets the targets.

    A floor that the autoscaler never comes down to shows nothing, and headroom on top of it would add no replica. The
    minimum is then the fewest that the autoscaler held, or a fixed fleet's if that is less.
    """
    plan = scenario.plan
    if plan is None or plan.main is None or plan.main.supply.scaling is None:
        return floor
    operation = trials.screening(floor).operation
    assert operation
    held = operation.components[plan.main.name].fewest or 0
    if held <= floor:
        return floor
    fixed = replace(plan, pools=tuple(_fixed(pool) if pool.name in plan.sized else pool for pool in plan.pools))
    sizing = size_replicas(replace(scenario, plan=fixed), Reserve(headroom=0.0, spares=0), held)
    if sizing.needed is None:
        return held
    return max(floor, min(held, sizing.needed))


def _fixed(pool: PoolSpec) -> PoolSpec:
    return replace(pool, supply=replace(pool.supply, scaling=None, calm_rate=None, warm_pool=0))


def _has_other_ways(plan: DeploymentSpec, scenario: Scenario) -> bool:
    """Returns whether fewer replicas than the load needs can do, by scaling, overflow, degrading or shedding."""
    assert plan.main
    has_overflow = len([pool for pool in plan.pools if not pool.small]) > len(plan.sized)
    may_shed = any(target.name in ("shed", "degraded") for target in scenario.targets)
    may_degrade = bool(plan.degradation.rungs) and any(target.is_about_service for target in scenario.targets)
    return plan.main.supply.scaling is not None or has_overflow or may_shed or may_degrade


def _lowest_count(plan: DeploymentSpec) -> int:
    scaling = plan.main.supply.scaling if plan.main else None
    if scaling and scaling.least == 0:
        return 0
    return 1


def _sized_twin(scenario: Scenario) -> FittedTwin:
    if scenario.plan is None:
        return scenario.fitted
    main = scenario.plan.main
    assert main and isinstance(main.speed, FittedTwin)
    return main.speed


def _exact_count(calls_per_s: float, replica_calls_per_s: float) -> float:
    return calls_per_s / replica_calls_per_s if replica_calls_per_s else 0.0


def _whole(exact: float) -> int:
    return max(1, math.ceil(round(exact, 6)))
