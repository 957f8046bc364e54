"""The sizing rule. `size` and `frontier` both count replicas with `size_replicas`, for a fleet or a deployment.

    minimum = the larger of what throughput needs and the fewest replicas whose simulation meets the targets
    working = the minimum plus the headroom, rounded up
    needed  = the working replicas plus the spares

For a pool that scales, the counts are those that it keeps at all times.

The search ignores the twin's error. `confirm_size` then judges the working replicas with that error. The spares are in
the bill, but not in the simulation. If a verdict is undecided, the simulation is made longer where more requests would
decide it, and otherwise replicas are added.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.run_view import RunView
from trilemma.analysis.steady_state import MIN_INDEPENDENT_PERIODS, mean_residual_time_s
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import MISS_ALLOWANCES, Target
from trilemma.analysis.verdict import (
    TOLERATED_FAILURES,
    Judgment,
    Verdict,
    decide_exit_code,
    judge_interval,
    overall_verdict,
    undecided_judgment,
)
from trilemma.bisection import bisect_integers
from trilemma.capacity.builder import build_scenario, has_schedule, read_reference_twin, with_deployment_window
from trilemma.capacity.layout import DeploymentLayout, scheduled_components
from trilemma.capacity.prediction import Prediction, predict_with_records
from trilemma.capacity.settings import CapacitySettings
from trilemma.capacity.simulation import Scenario, is_overloaded
from trilemma.capacity.spec import DeploymentSpec, PoolSpec, apply_changes
from trilemma.capacity.trials import Screening, build_work_estimator, max_batch_size, saturation_rate, screen
from trilemma.errors import InputError
from trilemma.policy.backends import MAX_REPLICAS, Balancer
from trilemma.pricing.monthly import hosted_month_usd
from trilemma.records.manifest import Charge, Costs, Window
from trilemma.twin.demand import Demand, MinuteFlow, Mix, WorkEstimator, mean_mix, peak_mix
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.settings import Batching
from trilemma.workload.settings import TrafficSettings

_DEPLOYMENT_METRICS = ("shed", "degraded", "failover.recovery")
_IDLE_IN_FLIGHT = 0.02  # on a replica; below it, more replicas change nothing
_MAX_TIMES_THE_PEAK = 16  # a deployment is not tried with more replicas than so many times what its peak needs

# The window of a search, where the user chose none. A period is the mean time that a request in flight has left.
_MIN_WARMUP_S = 10.0
_MIN_WINDOW_S = 60.0
_USUAL_WINDOW_S = 3600.0
_MAX_WINDOW_S = 4 * 3600.0
_MIN_CALLS = 10_000
_USUAL_CALLS = 20_000
_MAX_CALLS = 300_000
_WARMUP_PERIODS = 4
_WINDOW_PERIODS = 2 * MIN_INDEPENDENT_PERIODS

# Lengthening the window for a verdict.
_MAX_LENGTHENINGS = 2
_MAX_LENGTHENED_CALLS = 1_200_000
_MAX_LENGTHENED_WINDOW_S = 4 * 86_400.0
_MAX_GROWTH = 8.0  # at one time
_MARGIN = 1.5  # on the requests that a judgment asks for, which is a rough guess


def is_capacity_target(target: Target) -> bool:
    """Returns whether a target promises throughput. Sizing judges it by what can be served, and not by the load."""
    return target.is_throughput and not target.is_for_tenant


def is_search_target(target: Target) -> bool:
    """Returns whether more replicas can fix a miss of this target, so that the search must meet it."""
    return target.is_latency_or_errors or target.name in (*MISS_ALLOWANCES, *_DEPLOYMENT_METRICS, "goodput")


def is_sized_for(target: Target) -> bool:
    """Returns whether a target has a say in the number of replicas."""
    return is_search_target(target) or is_capacity_target(target)


# The load that is sized for


class RequiredLoad:
    """What a scenario's traffic and its throughput targets ask of the replicas, or of a quota."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.capacity_targets = [target for target in scenario.targets if is_capacity_target(target)]

    @cached_property
    def mix(self) -> Mix:
        """A sample of the calls, at their mean rate."""
        return mean_mix(self.scenario.demand)

    @property
    def promised_per_s(self) -> float:
        """The calls a second that the throughput targets ask for."""
        return max(map(self.calls_per_s_for, self.capacity_targets), default=0.0)

    def peak(self, work: WorkEstimator) -> Mix:
        """Returns the load's peak, or what the throughput targets ask for if that is more work."""

        def work_per_s(mix: Mix) -> float:
            return (mix.per_s or 0.0) * float(work(np.array([mix.input_tokens]), np.array([mix.output_tokens]))[0])

        busiest = peak_mix(self.scenario.demand, self.mix, work)
        return max(busiest, self.mix._replace(per_s=self.promised_per_s), key=work_per_s)

    def calls_per_s_for(self, target: Target) -> float:
        """Returns the calls a second that one throughput target asks for."""
        demand = self.scenario.demand
        if target.segment and demand.segment is None:  # the mix keeps its shares, so the whole grows with the part
            segments = demand.traffic.segments
            number = [segment.name for segment in segments].index(target.segment)
            return RequiredLoad(self.scenario.of_segment(number)).calls_per_s_for(target) / segments[number].share
        per_call = target.definition.counted(generates=demand.server.generates).total(
            requests=1.0, input_tokens=self.mix.input_tokens, output_tokens=self.mix.output_tokens
        )
        if not per_call:
            raise InputError(f"target {target.full_text[:80]!r}: these requests have none of the tokens that it counts")
        return target.limit / per_call


def may_choose_window(settings: CapacitySettings) -> bool:
    """Returns whether the user left the length of the simulation open."""
    return not settings.traffic.duration_s and not settings.traffic.requests


def with_sizing_load(twin: Path | None, settings: CapacitySettings) -> CapacitySettings:
    """Returns the settings with the promised rate, and with a warm-up and a window wherever the user chose none."""
    layout = DeploymentLayout.from_settings(settings)
    fitted = read_reference_twin(twin, layout)
    settings = with_promised_rate(fitted, settings)
    if settings.trace.file:
        return settings
    traffic = settings.traffic
    mix = _sample_load(fitted, settings).mix
    period_s = _period_s(fitted, mix, layout)
    calls_per_s = mix.per_s or (traffic.concurrency or 1) / _idle_latency_s(fitted, mix)
    longest_s = min(_MAX_CALLS / calls_per_s, _MAX_WINDOW_S)
    if traffic.warmup_s is None:
        warmup_s = min(max(_MIN_WARMUP_S, _WARMUP_PERIODS * period_s), longest_s)
        settings = settings.with_values({TrafficSettings.warmup_s: round(warmup_s, 3)})

    if not may_choose_window(settings) or traffic.stages:
        return settings
    if traffic.burst or settings.failures.outages or has_schedule(settings):
        return with_deployment_window(settings)
    duration_s = max(
        _MIN_WINDOW_S,
        min(_USUAL_WINDOW_S, _USUAL_CALLS / calls_per_s),
        _MIN_CALLS / calls_per_s,
        _WINDOW_PERIODS * period_s,
    )
    return settings.with_values({TrafficSettings.duration_s: round(min(duration_s, longest_s), 3)})


def with_promised_rate(fitted: FittedTwin, settings: CapacitySettings) -> CapacitySettings:
    """Raises a steady load to what a throughput target promises, so that latency is judged there."""
    traffic = settings.traffic
    if traffic.stages or traffic.burst or traffic.concurrency or settings.trace.file:
        return settings
    if not any(map(is_capacity_target, settings.slo.targets)):
        if traffic.rate:
            return settings
        raise InputError("say how much load there is: --rate, --trace, or a target such as 'throughput.tokens>1M/min'")
    load = _sample_load(fitted, settings.with_values({TrafficSettings.rate: 1.0}))
    promised_rate = load.promised_per_s / load.mix.calls_per_arrival
    return settings.with_values({TrafficSettings.rate: max(traffic.rate or 0, promised_rate)})


def _sample_load(fitted: FittedTwin, settings: CapacitySettings) -> RequiredLoad:
    """Returns the load with so short a window that no rate is too high for it."""
    steady = settings.without(TrafficSettings.burst, TrafficSettings.requests)
    brief = steady.with_values({TrafficSettings.warmup_s: 0.0, TrafficSettings.duration_s: 0.001})
    return RequiredLoad(build_scenario(fitted, brief, one_model=False, deployed=True))


def _idle_latency_s(fitted: FittedTwin, mix: Mix) -> float:
    engine = fitted.engine
    latency_ms = engine.ttft_offset_ms + engine.prefill_ms * mix.input_tokens + engine.step_ms * mix.output_tokens
    return max(1e-3, latency_ms / 1000)


def _period_s(fitted: FittedTwin, mix: Mix, layout: DeploymentLayout) -> float:
    """Returns how long the load remembers its past on a full replica, or on the slowest pool with a stated speed."""
    latencies_s = [_idle_latency_s(fitted, mix)]
    saturation = saturation_rate(fitted, mix, Balancer.ROUND_ROBIN)
    if saturation:
        fit_in_memory = (fitted.engine.max_kv_tokens or math.inf) / (mix.input_tokens + mix.output_tokens / 2)
        latencies_s.append(min(max_batch_size(fitted, mix), fit_in_memory) / saturation)
    for settings in layout.pools.values():
        if settings.pool.tpot_s:
            latencies_s.append(settings.pool.tpot_s * mix.output_tokens)
    outputs = np.array([max(1, call.output_tokens) for call in mix.calls], np.float64)
    return mean_residual_time_s(max(latencies_s) * mix.calls_per_arrival * outputs / outputs.mean())


# The search


@dataclass(frozen=True)
class CapacityReserve:
    """What is kept beyond the bare minimum."""

    headroom: float
    spares: int

    def working(self, minimum: int) -> int:
        """Returns the minimum with its headroom."""
        return round_up(minimum * (1 + self.headroom))


class MinimumReplicas(msgspec.Struct, kw_only=True):
    """The fewest replicas for a load or for one segment, without headroom and spares."""

    throughput: int  # the fewest that carry the load if they are never idle
    latency: int | None = None  # the fewest that meet the latency targets; null without any, or if out of reach
    binds: str | None = None  # which of those two is higher: `throughput` or `latency`
    exact_throughput: float  # `throughput` before it is rounded up
    load: MinuteFlow | None  # what is asked for at the peak
    replica: MinuteFlow  # what one replica serves at saturation
    binding_target: str | None = None  # the target that one replica fewer would miss
    out_of_reach: list[Judgment] = []  # targets that no count meets, as judged at the nearest; the worst first


class Sizing(NamedTuple):
    """A size. Where no count meets the targets, `needed` is None and `working` is the count that came nearest."""

    minimum: MinimumReplicas
    working: int
    needed: int | None
    lowest_tried: int

    def at_least(self, count: int) -> "Sizing":
        """Returns this size with the headroom raised, if it needs fewer than a floor that the user stated."""
        if self.needed is None or self.needed >= count:
            return self
        return self._replace(working=self.working + count - self.needed, needed=count)


def size_replicas(scenario: Scenario, reserve: CapacityReserve, max_replicas: int | None = None) -> Sizing:
    """Sizes a fixed fleet, or each pool that a deployment sizes. `max_replicas` is the user's limit on the minimum."""
    throughput = _size_for_throughput(scenario)
    minimum = throughput.minimum
    bare = minimum.throughput
    trials = _SizingTrials(scenario, throughput.for_the_peak, max_replicas)
    if trials.has_targets or scenario.plan:
        fewest = trials.find_fewest(throughput.lowest)
        if fewest is None:
            nearest = trials.find_nearest()
            minimum.binds = None
            minimum.out_of_reach = trials.screen(nearest).missed_judgments
            return Sizing(minimum, nearest, None, throughput.lowest)
        minimum.binding_target = trials.worst_miss(fewest - 1)
        fewest = _raise_to_autoscalers_floor(scenario, fewest, trials)
        bare = max(bare, fewest)
        if trials.has_targets:
            minimum.latency = fewest
            if fewest > minimum.throughput:
                minimum.binds = "latency"
    working = reserve.working(bare)
    return Sizing(minimum, working, working + reserve.spares, throughput.lowest)


def find_fewest(
    meets: Callable[[int], bool], lowest: int, highest: int, is_hopeless: Callable[[int], bool] = lambda _: False
) -> int | None:
    """Returns the fewest replicas that meet a condition, or None. It goes up in growing steps, and then bisects."""
    too_few = lowest - 1
    count = min(lowest, highest)
    step = max(1, lowest // 4)
    while not meets(count):
        if count >= highest or is_hopeless(count):
            return None
        too_few = count
        count = min(highest, count + step)
        step *= 3
    if count <= too_few:  # the limit is below the lowest count, so there is nothing between them
        return count
    return bisect_integers(meets, good=count, bad=too_few)


def round_up(value: float) -> int:
    """Returns the next whole number, unless only the noise of arithmetic lifts the value above one."""
    return math.ceil(round(value, 6))


class _ThroughputSize(NamedTuple):
    minimum: MinimumReplicas
    for_the_peak: int
    lowest: int  # that is worth simulating


def _size_for_throughput(scenario: Scenario) -> _ThroughputSize:
    """Counts the replicas that carry the load when they are never idle."""
    plan = scenario.plan
    fitted = _sized_twin(scenario)
    load = RequiredLoad(scenario)
    mean = load.mix
    peak = load.peak(build_work_estimator(fitted, mean))
    has_same_calls = peak.calls is mean.calls
    balancer = scenario.setup.balancer
    pool_share = 1.0
    if plan and plan.main:
        balancer = plan.main.balancer
        mean = apply_changes(mean, plan.reshaping)
        peak = apply_changes(peak, plan.reshaping)
        pool_share = (1 - plan.reshaping.small_share) / len(plan.sized)
    peak_saturation = saturation_rate(fitted, peak, balancer)
    mean_saturation = peak_saturation if has_same_calls else saturation_rate(fitted, mean, balancer)

    def replicas_for(calls_per_s: float | None, saturation: float) -> float:
        return pool_share * (calls_per_s or 0.0) / saturation if saturation else 0.0

    exact = replicas_for(peak.per_s, peak_saturation)
    for_the_peak = max(1, round_up(exact))
    # With fewer than the mean load needs, a queue grows without end, however a short run looks.
    lowest = max(1, round_up(replicas_for(mean.per_s, mean_saturation)))
    if plan and _can_do_with_fewer(plan, scenario):
        exact = 0.0
        lowest = 0 if _scales_to_zero(plan) else 1
    elif any(target.name in MISS_ALLOWANCES for target in scenario.targets):  # the peak may be too much for a while
        exact = replicas_for(max(mean.per_s or 0.0, load.promised_per_s), mean_saturation)
    minimum = MinimumReplicas(
        throughput=max(1, round_up(exact)) if exact else lowest,
        exact_throughput=round(exact, 3),
        load=peak.flow() if peak.per_s else None,
        replica=peak.flow(peak_saturation),
        binds="throughput",
    )
    return _ThroughputSize(minimum, for_the_peak, lowest)


def _can_do_with_fewer(plan: DeploymentSpec, scenario: Scenario) -> bool:
    """Returns whether fewer replicas than the load needs can do, by scaling, overflow, degrading or shedding."""
    assert plan.main
    has_overflow = len([pool for pool in plan.pools if not pool.small]) > len(plan.sized)
    may_shed = any(target.name in ("shed", "degraded") for target in scenario.targets)
    may_degrade = bool(plan.degradation.rungs) and any(target.is_latency_or_errors for target in scenario.targets)
    return plan.main.supply.scaling is not None or has_overflow or may_shed or may_degrade


def _scales_to_zero(plan: DeploymentSpec) -> bool:
    autoscaler = plan.main.supply.scaling if plan.main else None
    return autoscaler is not None and autoscaler.min_replicas == 0


def _sized_twin(scenario: Scenario) -> FittedTwin:
    if scenario.plan is None:
        return scenario.fitted
    main = scenario.plan.main
    assert main and isinstance(main.speed, FittedTwin)
    return main.speed


def _as_fixed_fleet(scenario: Scenario) -> Scenario:
    """Returns a deployment of only one fixed pool as the fleet that it is, and any other unchanged.

    A fixed fleet is quicker to simulate, and its count then cannot depend on which command asked.
    """
    plan = scenario.plan
    needs_time_series = any(target.name in _DEPLOYMENT_METRICS for target in scenario.targets)
    if plan is None or not plan.is_fixed_fleet or needs_time_series:
        return scenario
    pool = plan.pools[0]
    setup = replace(scenario.setup, balancer=pool.balancer, replicas=pool.supply.replicas)
    return replace(scenario, fitted=_sized_twin(scenario), setup=setup, plan=None)


class _SizingTrials:
    """Screens one scenario with different counts of replicas, and keeps the results."""

    def __init__(self, scenario: Scenario, for_the_peak: int, max_replicas: int | None) -> None:
        self._scenario = _as_fixed_fleet(scenario.with_targets(is_search_target))
        self.has_targets = bool(self._scenario.targets)
        self._screenings: dict[int, Screening] = {}
        self._highest = max_replicas or MAX_REPLICAS
        if self._scenario.plan and not max_replicas:
            ample = _MAX_TIMES_THE_PEAK * for_the_peak + (scenario.demand.concurrency or 0)
            self._highest = min(MAX_REPLICAS, ample)

    def screen(self, count: int) -> Screening:
        """Returns the trial of this count."""
        if count not in self._screenings:
            self._screenings[count] = screen(self._scenario.on(count))
        return self._screenings[count]

    def find_fewest(self, lowest: int) -> int | None:
        """Returns the fewest replicas that meet the targets, if any do."""
        if _sized_twin(self._scenario).engine.batching is not Batching.CONTINUOUS:
            # Too many replicas leave batches waiting to fill, so a long step could pass over every count that meets.
            too_few = lowest - 1
            for count in range(lowest, min(self._highest, 2 * lowest + 3), max(1, lowest // 8)):
                if self._meets(count):
                    return bisect_integers(self._meets, good=count, bad=too_few)
                too_few = count
        return find_fewest(self._meets, lowest, self._highest, is_hopeless=self._is_idle)

    def find_nearest(self) -> int:
        """Returns the lowest of the counts that came nearest to the targets."""
        return min(sorted(self._screenings), key=lambda count: round(self._screenings[count].excess, 2))

    def worst_miss(self, count: int) -> str | None:
        """Returns the target that a count missed by the most, or None if it missed none or was not tried."""
        screening = self._screenings.get(count)
        return screening.misses[0].target if screening and screening.misses else None

    def _meets(self, count: int) -> bool:
        return not self.screen(count).misses

    def _is_idle(self, count: int) -> bool:
        screening = self.screen(count)
        return count >= screening.sent or screening.mean_in_flight < _IDLE_IN_FLIGHT * count


def _raise_to_autoscalers_floor(scenario: Scenario, floor: int, trials: _SizingTrials) -> int:
    """Returns the minimum of a pool that may scale, given the lowest floor that meets the targets.

    A floor that the autoscaler never comes down to shows nothing, and headroom on top of it would add no replica. The
    minimum is then the fewest that the autoscaler held, or a fixed fleet's if that is less.
    """
    plan = scenario.plan
    if plan is None or plan.main is None or plan.main.supply.scaling is None:
        return floor
    deployment = trials.screen(floor).deployment
    assert deployment
    held = deployment.components[plan.main.name].fewest or 0
    if held <= floor:
        return floor
    fixed_pools = tuple(_without_scaling(pool) if pool.name in plan.sized else pool for pool in plan.pools)
    fixed = replace(scenario, plan=replace(plan, pools=fixed_pools))
    sizing = size_replicas(fixed, CapacityReserve(headroom=0.0, spares=0), max_replicas=held)
    if sizing.needed is None:
        return held
    return max(floor, min(held, sizing.needed))


def _without_scaling(pool: PoolSpec) -> PoolSpec:
    return replace(pool, supply=replace(pool.supply, scaling=None, calm_rate=None, warm_pool=0))


# The verdict on a size


class JudgedPlan(NamedTuple):
    """A prediction with its records. `scenario` has the working replicas, and the window that was simulated."""

    scenario: Scenario
    prediction: Prediction
    view: RunView

    @property
    def working(self) -> int:
        """The replicas that served the load."""
        return self.scenario.setup.replicas

    @property
    def holds(self) -> bool:
        """Whether every target that replicas can fix passes. One that nothing simulated can judge is left out."""
        judgments = filter(_is_mendable, self.prediction.targets)
        return all(judgment.verdict is Verdict.PASS for judgment in judgments) and not is_overloaded(self.prediction)


def confirm_size(scenario: Scenario, sizing: Sizing, spares: int, *, may_lengthen: bool) -> JudgedPlan:
    """Judges a size, with more working replicas if it does not hold and they do."""
    scenario = scenario.on(sizing.working)
    if sizing.needed is None:
        return judge_plan(scenario, sizing.minimum, may_lengthen=may_lengthen)
    judged = judge_plan(with_spares_billed(scenario, spares), sizing.minimum, may_lengthen=may_lengthen)
    return raise_headroom(judged, sizing)


def judge_plan(scenario: Scenario, minimum: MinimumReplicas | None, *, may_lengthen: bool) -> JudgedPlan:
    """Predicts a scenario as it stands, and judges its throughput targets by what it can serve."""
    simulated = scenario.with_targets(lambda target: not is_capacity_target(target))
    prediction, view = predict_with_records(simulated)
    for _ in range(_MAX_LENGTHENINGS if may_lengthen else 0):
        longer = _lengthen(simulated, prediction)
        if longer is None:
            break
        simulated = longer
        prediction, view = predict_with_records(simulated)
    capacity_judgments = list(_judge_capacity(scenario, minimum, prediction))
    if capacity_judgments:
        prediction.targets += capacity_judgments
        prediction.verdict = overall_verdict(prediction.targets)
        prediction.exit_code = decide_exit_code(prediction.verdict)
    return JudgedPlan(replace(simulated, targets=scenario.targets), prediction, view)


def raise_headroom(first: JudgedPlan, sizing: Sizing) -> JudgedPlan:
    """Returns the fewest working replicas that hold, up to twice as many as at first, or else the first."""
    highest = min(MAX_REPLICAS, max(2 * sizing.working, sizing.working + 2))
    if first.holds or highest <= sizing.working:
        return first
    best = first  # a bisection only goes down from a count that holds, and records are large, so one is kept

    def holds(count: int) -> bool:
        nonlocal best
        judged = judge_plan(first.scenario.on(count), sizing.minimum, may_lengthen=False)
        if judged.holds:
            best = judged
        return judged.holds

    if holds(highest):
        bisect_integers(holds, good=highest, bad=sizing.working)
    return best


def with_spares_billed(scenario: Scenario, spares: int) -> Scenario:
    """Adds the spares of a deployment's sized pools to its bill. They serve nothing."""
    plan = scenario.plan
    if plan is None:
        return scenario
    usd_per_hour = sum(pool.supply.usd_an_hour or 0.0 for pool in plan.pools if pool.name in plan.sized)
    if not spares or not usd_per_hour:
        return scenario
    month_usd = hosted_month_usd(spares, usd_per_hour, requests=0, charges=())
    charges = [*(scenario.manifest.costs or Costs()).charges, Charge("spare replica hours", month_usd, "month")]
    return replace(scenario, manifest=msgspec.structs.replace(scenario.manifest, costs=Costs(charges=charges)))


def fails_too_often(summary: Summary) -> bool:
    """Returns whether more requests failed than are tolerated where no target says how many may."""
    if any(judgment.parse_target().name == "errors" for judgment in summary.targets):
        return False
    return (summary.requests.failed or 0) > TOLERATED_FAILURES * (summary.requests.sent or 0)


def speed_error_factor(fitted: FittedTwin) -> float:
    """Returns the factor by which a twin's speed may be off."""
    return math.exp(fitted.held_out.speed) if fitted.held_out else 1.0


def judge_computed(target: Target, figure: float, error_factor: float = 1.0) -> Judgment:
    """Judges a figure that was worked out, and may be off by a factor."""
    judgment = judge_interval(target, figure, figure / error_factor, figure * error_factor)
    judgment.segment = target.segment
    return judgment


def _is_mendable(judgment: Judgment) -> bool:
    return judgment.measured is not None and not judgment.declared and is_sized_for(judgment.parse_target())


def _lengthen(scenario: Scenario, prediction: Prediction) -> Scenario | None:
    """Returns the same steady load for longer, or None if that would settle nothing or is beyond the limits."""
    traffic = scenario.demand.traffic
    duration_s = traffic.window.duration_s
    sent = prediction.requests.sent
    if traffic.trace or traffic.stages or not duration_s or not sent:
        return None
    if scenario.plan and (scenario.plan.outages or scheduled_components(scenario.plan)):
        return None
    undecided = [judgment for judgment in prediction.targets if judgment.verdict is Verdict.UNDECIDED]
    more_requests = max((judgment.more_requests or 0 for judgment in filter(_is_mendable, undecided)), default=0)
    if not more_requests:
        return None
    growth = max(2.0, 1 + _MARGIN * (more_requests / sent))
    growth = min(growth, _MAX_GROWTH, _MAX_LENGTHENED_CALLS / sent, _MAX_LENGTHENED_WINDOW_S / duration_s)
    if growth < _MARGIN:
        return None
    window = Window(traffic.window.warmup_s, round(growth * duration_s, 3))
    raw_settings = scenario.manifest.raw_settings | {"duration_s": window.duration_s}
    return replace(
        scenario,
        demand=Demand(replace(traffic, window=window), scenario.demand.server),
        manifest=msgspec.structs.replace(scenario.manifest, window=window, raw_settings=raw_settings),
    )


def _judge_capacity(scenario: Scenario, minimum: MinimumReplicas | None, prediction: Prediction) -> Iterator[Judgment]:
    """Judges each throughput target by what the replicas serve at saturation, which is not what this load takes."""
    load = RequiredLoad(scenario)
    fleet = _as_fixed_fleet(scenario)
    for target in load.capacity_targets:
        promised_per_s = load.calls_per_s_for(target) or 1.0
        if fleet.plan or minimum is None or minimum.load is None:
            yield _judge_carried_load(target, (load.mix.per_s or 0.0) / promised_per_s, prediction)
            continue
        saturation_per_s = fleet.setup.replicas * minimum.replica.requests_per_min / 60
        figure = target.limit * saturation_per_s / promised_per_s
        judgment = judge_computed(target, figure, speed_error_factor(fleet.fitted))
        judgment.note = "at saturation"
        if judgment.verdict is Verdict.UNDECIDED:
            judgment.withhold("the limit is within the twin's margin of error")
        yield judgment


def _judge_carried_load(target: Target, share_offered: float, prediction: Prediction) -> Judgment:
    """A deployment has no one rate at saturation, so it passes if it carried a load as large as the promise."""
    if round(share_offered, 6) < 1:
        judgment = undecided_judgment(target, "this load is below it; give a steady --rate, which is raised to it")
        judgment.segment = target.segment
        return judgment
    judgment = judge_computed(target, target.limit * share_offered)
    judgment.verdict = Verdict.PASS  # also where the load is the limit itself
    judgment.note = "a load of that size was served"
    if is_overloaded(prediction) or fails_too_often(prediction):
        judgment.withhold("a load of that size was offered, and not all of it was served")
    return judgment
