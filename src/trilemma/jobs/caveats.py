"""What a plan's result must say about the plan as a whole: defaults that matter, and settings that do nothing."""

from collections.abc import Iterator

from trilemma.capacity.simulator.spec import DeploymentSpec
from trilemma.jobs.layout import Layout
from trilemma.jobs.options import keys_of
from trilemma.jobs.settings import Settings
from trilemma.jobs.supplies import rule_of
from trilemma.policy.autoscaling import DAY_S
from trilemma.policy.overload import DegradationStep
from trilemma.units import format_ms

_NEARLY = 0.02  # of a day
_OF_A_FLEET = keys_of("fleet", "autoscale", without=("headroom", "spares", "starts_at"))


def caveats(layout: Layout, plan: DeploymentSpec) -> Iterator[str]:
    run = layout.run
    if run["outages"] and not run.is_given("detect_after"):
        yield f"A loss is noticed after {format_ms(plan.detect_s * 1000)} (detect_after)."
    if unpriced := [own.name for own in plan.tiers if own.supply.usd_an_hour is None]:
        yield f"The bill leaves out {', '.join(unpriced)}, for lack of a price_replica_hour."
    if run.is_given("monthly_requests") or run.is_given("utilisation"):
        yield "monthly_requests and utilisation are not used: a deployment's bill follows the load that is simulated."
    for tier in (own for own in plan.tiers if not own.slots and own.busy_s > own.time.high_s):
        yield f"{tier.name}: its capacity makes a call take {format_ms(tier.busy_s * 1000)}; slots would not."
    agents = any(own["calls"] for own in (run, *run.segments))
    if agents and any(own.relief is DegradationStep.NO_TOOLS for own in plan.degradation.rungs):
        yield "Under no-tools, an agent still makes all its calls."
    if unused := list(dict.fromkeys(_unused(layout, plan))):
        yield f"Nothing in this plan uses {', '.join(unused)}."
    if any(supply.scaling for supply in plan.supplies.values()):
        yield "Had the load risen at another moment of the sync period, replicas would come that much sooner or later."
    yield "No real cluster was measured. Balancing, admission and the ladder take no time."


def scheduled(plan: DeploymentSpec) -> list[str]:
    return [name for name, own in plan.supplies.items() if own.scaling and own.scaling.schedule]


def doubt_on_the_bill(plan: DeploymentSpec, length_s: float) -> str | None:
    """A month repeats the load, and a schedule repeats each day."""
    days = length_s / DAY_S
    if not scheduled(plan) or (round(days) and abs(days - round(days)) < _NEARLY):
        return None
    return f"{scheduled(plan)[0]} has a daily schedule, and the load is not of whole days; give --duration 24h"


def _unused(layout: Layout, plan: DeploymentSpec) -> Iterator[str]:
    run, owned = layout.run, [own for own in layout.pools.values() if own["kind"] == "replicas"]
    idle = [*["detect_after", "failover"] * (not plan.outages), *["starts_at"] * (not scheduled(plan))]
    idle += keys_of("ladder", without=("ladder",)) * (not plan.degradation.rungs) + _OF_A_FLEET * (not owned)
    yield from filter(run.is_given, idle)
    users = [*owned, *layout.tiers.values()]
    for key in ("look_ahead", "trend_over", "zero_after", "warm_start", "price_warm_hour"):
        given = [own for own in users if own.is_given(key)]
        yield from [key] * (bool(given) and not any(_uses(own, key) for own in given))


def _uses(settings: Settings, key: str) -> bool:
    if key == "zero_after":
        return not settings["min_replicas"]
    return bool(settings["warm_pool"]) if "warm" in key else rule_of(settings) == "predictive"
