"""Turns a load's targets into those that one replica is rated on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import msgspec

from trilemma.analysis.targets import SHARE, TENANT_PREFIX, Target, select_targets
from trilemma.capacity.simulator.rating import CallTarget, RatingTargets
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec, PoolSpec, RequestChanges, SegmentPolicy
from trilemma.plan.screening import Miss, screen
from trilemma.records.manifest import Window
from trilemma.twin.demand import Demand, Mix
from trilemma.twin.fitted import FittedTwin

_TASKS = 600
_WARMUP_TASKS = 100
_LONGEST_TRIAL_S = 86_400.0


def rating_targets(scenario: Scenario, fitted: FittedTwin, mix: Mix, reshaping: RequestChanges) -> RatingTargets:
    """As in a verdict, a run's target holds in each segment too, unless that has its own for the same figure."""
    targets = [target for target in scenario.targets if target.is_about_service]
    if not (scenario.setup.streamed and scenario.demand.server.generates):
        targets = [target for target in targets if target.metric in ("e2e", "errors")]
    of_calls = [target for target in targets if target.scope is None]
    names = [segment.name for segment in scenario.demand.traffic.segments]
    call_targets = [CallTarget(target, tuple(range(len(names)))) for target in select_targets(of_calls, None)]
    for number, name in enumerate(names):
        if name is not None:
            call_targets += [CallTarget(target, (number,)) for target in select_targets(of_calls, name)]
    for target in of_calls:
        if target.is_a_tenants:
            call_targets.append(CallTarget(target, _segments_of_tenant(scenario, target)))
    call_targets += _goodput_shares(scenario, mix)
    of_tasks = [target for target in targets if target.scope is not None]
    task_checks = _task_checks(replace(scenario, targets=of_tasks), fitted, mix, reshaping)
    return RatingTargets(call_targets, task_checks, scenario.setup.timeout_s)


def _goodput_shares(scenario: Scenario, mix: Mix) -> Iterator[CallTarget]:
    """A goodput rate is the whole fleet's, so one replica is held to the share of the load that the rate is."""
    segments = scenario.demand.traffic.segments
    for target in scenario.targets:
        if target.name != "goodput":
            continue
        numbers = tuple(number for number, segment in enumerate(segments) if target.segment in (None, segment.name))
        if target.is_a_tenants:
            numbers = _segments_of_tenant(scenario, target)
        offered = (mix.per_s or 0.0) * sum(segments[number].share for number in numbers)
        if target.unit is SHARE:
            yield CallTarget(target, numbers)
        elif offered:
            yield CallTarget(target._replace(limit=target.limit / offered, unit=SHARE), numbers)


def _segments_of_tenant(scenario: Scenario, target: Target) -> tuple[int, ...]:
    manifest = scenario.manifest
    settings = [manifest.settings | entry.settings for entry in manifest.segments] or [manifest.settings]
    return tuple(
        number for number, each in enumerate(settings) if f"{TENANT_PREFIX}{each.get('tenant')}" == target.segment
    )


def _task_checks(
    scenario: Scenario, fitted: FittedTwin, mix: Mix, reshaping: RequestChanges
) -> list[Callable[[float], bool]]:
    """A task's calls wait for each other, so these trials send whole tasks to a deployment of one replica."""
    if not scenario.demand.has_tasks:
        return []
    traffic = scenario.demand.traffic
    plan = DeploymentSpec(
        pools=(PoolSpec(name="replica", speed=fitted),),
        standings=tuple(SegmentPolicy() for _ in traffic.segments),
        reshaping=reshaping._replace(small_share=0.0),
    )

    @cache
    def misses_at(calls_per_s: float) -> list[Miss]:
        rate = max(calls_per_s / mix.calls_per_arrival, _TASKS / _LONGEST_TRIAL_S)
        window = Window(_WARMUP_TASKS / rate, _TASKS / rate)
        steady = replace(
            traffic, rate=rate, trace=None, stages=[], bursts=[], concurrency=None, max_in_flight=None, window=window
        )
        manifest = msgspec.structs.replace(scenario.manifest, window=window, stages=[], bursts=[])
        return screen(replace(scenario, demand=Demand(steady, fitted.server), manifest=manifest, plan=plan)).misses

    def check_of(target: Target) -> Callable[[float], bool]:
        return lambda calls_per_s: not any(miss.target.endswith(target.text) for miss in misses_at(calls_per_s))

    return [check_of(target) for target in scenario.targets]
