"""The part of a plan that an autoscaler's file can hold."""

from collections.abc import Iterator

from trilemma.capacity.autoscalers import AutoscalerPolicy
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.simulator.spec import DeploymentSpec, PoolSpec
from trilemma.errors import InputError
from trilemma.jobs.layout import ONE_FLEET
from trilemma.jobs.settings import Settings
from trilemma.policy.admission import QueueLimits
from trilemma.units import counted


def policy_of(scenario: Scenario, settings: Settings) -> AutoscalerPolicy | None:
    """None where no pool has replicas."""
    plan = scenario.plan and scenario.plan.opening(scenario.demand.opening_rate)
    if plan is None or (pool := plan.main) is None:
        return None
    return AutoscalerPolicy(
        name=settings["export_name"] or (pool.name if pool.name != ONE_FLEET else "model"),
        scaling=pool.supply.scaling,
        replicas=pool.supply.replicas,
        slots=pool.slots,
        in_flight=pool.calm_in_flight,
        query=settings["export_query"],
        prometheus=settings["export_prometheus"],
        beside=tuple(_beside(plan, pool)),
    )


def check_exportable(main: object, flag: str | None) -> None:
    if flag and not main:
        raise InputError(f"{flag} exports how your own replicas scale, and this plan has no pool of them")


def _beside(plan: DeploymentSpec, pool: PoolSpec) -> Iterator[str]:
    others = [own.name for own in plan.pools if own is not pool] + [own.name for own in plan.tiers]
    if others:
        yield f"The plan also counts on {', '.join(others)}, which this file does not scale."
    if pool.supply.warm_pool:
        yield f"The plan also counts on a warm pool of {counted(pool.supply.warm_pool, 'replica')}."
    if plan.admission != QueueLimits() or plan.degradation.rungs:
        yield "The plan's queue and ladder need a gateway in front of the replicas."
    if plan.techniques:
        yield f"The replicas are taken to run with {'; '.join(own.technique for own in plan.techniques)}."
