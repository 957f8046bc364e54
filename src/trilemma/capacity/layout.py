"""Reads a deployment's pools and tiers from the settings, and works out how each one gets its replicas.

A layout is still settings, so a search can change it and an error can name the flag behind a value. `builder.py` turns
it into the spec that is simulated.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from trilemma.capacity.settings import (
    DEPLOYMENT_FIELDS,
    AutoscaleSettings,
    CapacitySettings,
    FailureSettings,
    FleetSettings,
    SimulatedPoolSettings,
    StatedOutage,
    StatedTechnique,
)
from trilemma.capacity.spec import DeploymentSpec, ScalingConfig
from trilemma.capacity.trials import Rating
from trilemma.config.schema import Layer, Overrides, Setting, SettingField, select_fields
from trilemma.config.values import Scope
from trilemma.errors import InputError
from trilemma.policy.autoscaling import DAY_S, AutoscalerConfig, ScalingRule, ScalingSignal
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.policy.overload import DegradationStep
from trilemma.policy.settings import LadderThresholds
from trilemma.pricing.settings import BillSettings, PriceSettings
from trilemma.records.table import ANSWER_CACHE
from trilemma.units import counted, format_ms, format_number, round_to_digits

DEFAULT_POOL = "fleet"  # the name of the one pool of a deployment that lists none
_MAX_COMPONENTS = 30
_FIRST_OVERFLOW_RANK = 101  # above any rank that a user can state
_DEFAULT_WARM_START_S = 10.0
_WHOLE_DAY_TOLERANCE = 0.02  # of a day
_ENGINE_TECHNIQUES = ("speculative", "quantization", "continuous-batching", "hardware")
_DEPLOYMENT_METRICS = ("cost.idle", "shed", "degraded")

FLEET_FIELDS = select_fields(BillSettings.replicas, BillSettings.price_replica_hour, FleetSettings)
# These have an effect only together with autoscaling or an outage, so they alone do not make a deployment.
RECOVERY_FIELDS = select_fields(FleetSettings.startup, FailureSettings.detect_after_s, FailureSettings.failover)
_AUTOSCALER_FIELDS = select_fields(AutoscaleSettings, without=[AutoscaleSettings.starts_at_s])
_REPLICA_FIELDS = select_fields(
    *FLEET_FIELDS, *_AUTOSCALER_FIELDS, without=[FleetSettings.headroom, FleetSettings.spares]
)
_COMMON_POOL_FIELDS = select_fields(
    SimulatedPoolSettings.kind,
    SimulatedPoolSettings.twin,
    SimulatedPoolSettings.rank,
    SimulatedPoolSettings.small,
    SimulatedPoolSettings.region,
    FleetSettings.slots,
)
_PAID_BY_TOKEN_FIELDS = select_fields(
    *_COMMON_POOL_FIELDS, SimulatedPoolSettings.ttft, SimulatedPoolSettings.tpot_s, PriceSettings
)
_FIELDS_BY_POOL_KIND = {
    "api": select_fields(
        *_PAID_BY_TOKEN_FIELDS,
        SimulatedPoolSettings.quota_requests,
        SimulatedPoolSettings.quota_tokens,
        SimulatedPoolSettings.quota_window_s,
        SimulatedPoolSettings.refusal_time_s,
    ),
    "serverless": select_fields(
        *_PAID_BY_TOKEN_FIELDS,
        SimulatedPoolSettings.cold_start_s,
        SimulatedPoolSettings.keep_warm_s,
        AutoscaleSettings.max_replicas,
    ),
    "replicas": select_fields(*_COMMON_POOL_FIELDS, *_REPLICA_FIELDS, AutoscaleSettings.starts_at_s),
}

Assume = Callable[[str], None]  # takes a sentence about something that nobody stated, and what was put in its place


def is_deployment(settings: CapacitySettings) -> bool:
    """Returns whether the settings describe more than a fixed fleet, or have a target that only a deployment meets."""
    if settings.first_set(select_fields(*DEPLOYMENT_FIELDS, without=RECOVERY_FIELDS)):
        return True
    if any(target.name in _DEPLOYMENT_METRICS for target in settings.slo.targets):
        return True
    return any(part.segment.priority for part in settings.segments)


@dataclass(frozen=True)
class DeploymentLayout:
    """The settings of a deployment and of its parts. A pool inherits the run's settings, and a tier does not."""

    run: CapacitySettings
    pools: dict[str, CapacitySettings]
    tiers: dict[str, CapacitySettings]
    techniques: tuple[StatedTechnique, ...]

    @classmethod
    def from_settings(cls, run: CapacitySettings) -> "DeploymentLayout":
        """Returns the layout that the settings describe. Without pools, it has one of the command's twin."""
        pool_overrides = run.pool_overrides or (_unchanged_pool(DEFAULT_POOL),)
        names = [overrides.name for overrides in (*pool_overrides, *run.tier_overrides)]
        setting = CapacitySettings.pool_overrides if run.pool_overrides else CapacitySettings.tier_overrides
        if len(names) > _MAX_COMPONENTS:
            raise run.error(setting, f"expected up to {_MAX_COMPONENTS} pools and tiers")
        for name in names:
            if name == ANSWER_CACHE or names.count(name) > 1:
                raise run.error(setting, f"the name {name} is taken; give each pool and tier a name of its own")

        pools = {overrides.name: _load_pool(run, overrides) for overrides in pool_overrides}
        tier_defaults = CapacitySettings().apply(run.as_layer([FailureSettings.outages]))
        tiers = {overrides.name: _load_part(tier_defaults, overrides) for overrides in run.tier_overrides}
        return cls(run, pools, tiers, run.techniques.use)

    @property
    def main(self) -> str | None:
        """The first pool of self-hosted replicas, if there is one."""
        return min(self._self_hosted_pools(), key=self.rank_of, default=None)

    @property
    def sized(self) -> list[str]:
        """The pools that sizing changes: the main one, and those that share its load."""
        main = self.main
        return [name for name in self._self_hosted_pools() if main and self.rank_of(name) == self.rank_of(main)]

    @property
    def usual_model_pools(self) -> list[str]:
        """The pools that do not serve the smaller model."""
        return [name for name, settings in self.pools.items() if not settings.pool.small]

    @property
    def paid_by_token(self) -> list[str]:
        """The API and serverless pools of the usual model."""
        return [name for name in self.usual_model_pools if self.pools[name].pool.kind != "replicas"]

    @property
    def most_replicas_lost(self) -> int:
        """The most replicas that any one outage names."""
        return max((outage.replicas or 0 for outage in self.run.failures.outages), default=0)

    def rank_of(self, name: str) -> int:
        """Returns a pool's rank. By default replicas come first and together, and then the others as listed."""
        pool = self.pools[name].pool
        if pool.rank:
            return pool.rank
        if pool.kind == "replicas":
            return 1
        return _FIRST_OVERFLOW_RANK + list(self.pools).index(name)

    def with_values(self, owner: str | None, values: Mapping[Setting, object]) -> "DeploymentLayout":
        """Returns the layout with other values in a pool, in a tier, or for None in the run."""
        if owner is None:
            return replace(self, run=self.run.with_values(values))
        if owner in self.pools:
            return replace(self, pools=self.pools | {owner: self.pools[owner].with_values(values)})
        return replace(self, tiers=self.tiers | {owner: self.tiers[owner].with_values(values)})

    def with_techniques(self, *techniques: StatedTechnique) -> "DeploymentLayout":
        """Returns the layout with these techniques. Each takes the place of an earlier one of its name."""
        by_name = {technique.name: technique for technique in (*self.techniques, *techniques)}
        return replace(self, techniques=tuple(by_name.values()))

    def with_default_fleet(self) -> "DeploymentLayout":
        """Returns the layout with a pool of the command's twin, set by the run's settings, if it has no replicas."""
        if self.main is not None:
            return self
        name = DEFAULT_POOL
        while name in self.pools or name in self.tiers:
            name = f"own-{name}"
        return replace(self, pools={name: _load_pool(self.run, _unchanged_pool(name))} | self.pools)

    def without_pools(self, *names: str) -> "DeploymentLayout":
        """Returns the layout without these pools, and without the outages and techniques that only they had."""
        if not names:
            return self
        rest = replace(self, pools={name: pool for name, pool in self.pools.items() if name not in names})
        if rest.main is None:
            techniques = [technique for technique in self.techniques if technique.name not in _ENGINE_TECHNIQUES]
            rest = replace(rest, techniques=tuple(techniques))
        # An outage that strikes nothing even in the whole layout stays, so that it is reported.
        outages = [
            outage for outage in self.run.failures.outages if rest._is_struck(outage) or not self._is_struck(outage)
        ]
        return rest.with_values(None, {FailureSettings.outages: tuple(outages)})

    def _self_hosted_pools(self) -> list[str]:
        return [name for name in self.usual_model_pools if self.pools[name].pool.kind == "replicas"]

    def _is_struck(self, outage: StatedOutage) -> bool:
        if outage.what == "region":
            return any(settings.pool.region == outage.name for settings in self.pools.values())
        return (outage.name or self.main) in (*self.pools, *self.tiers)


def check_pool_setting(pool: CapacitySettings, setting: SettingField, label: str) -> None:
    """Raises an InputError if a setting is not for this kind of pool. `label` is what the message calls it."""
    kind = pool.pool.kind
    if setting not in _FIELDS_BY_POOL_KIND[kind]:
        kinds = " or ".join(name for name, fields in _FIELDS_BY_POOL_KIND.items() if setting in fields)
        raise InputError(f"{label} is for a pool of kind {kinds}, and this one is of kind {kind}")


def _unchanged_pool(name: str) -> Overrides:
    return Overrides(name, Layer(scope=Scope.POOL))


def _load_part(inherited: CapacitySettings, overrides: Overrides) -> CapacitySettings:
    settings = inherited.with_overrides(overrides)
    settings.validate()
    return settings


def _load_pool(run: CapacitySettings, overrides: Overrides) -> CapacitySettings:
    """Returns a pool's settings. An API or serverless pool inherits none of those that are for replicas."""
    settings = _load_part(run, overrides)
    for setting in overrides.layer:
        check_pool_setting(settings, setting, settings.display_name(setting))
    if settings.pool.kind == "replicas":
        return settings
    return settings.without(*select_fields(*_REPLICA_FIELDS, without=overrides.layer))


# How a pool or a tier gets its replicas


class PeakLoad(NamedTuple):
    """A load's peak, in calls a second or as the clients of a closed loop."""

    rate: float | None
    clients: int | None

    def replicas(self, rating: Rating, replica_rate: float) -> int:
        """Returns the replicas that carry it if each serves `replica_rate`."""
        exact = self.rate / replica_rate if self.rate else (self.clients or 1) / rating.in_flight_at(replica_rate)
        return min(MAX_REPLICAS, max(1, math.ceil(exact)))


def scaling_rule(settings: CapacitySettings) -> str:
    """Returns the kind of autoscaler, or none. Where no rule is named, the other settings of autoscaling imply one."""
    autoscale = settings.autoscale
    if autoscale.rule:
        return autoscale.rule
    if not autoscale.first_set(_AUTOSCALER_FIELDS):
        return "none"
    for_a_schedule = [AutoscaleSettings.schedule, AutoscaleSettings.min_replicas, AutoscaleSettings.max_replicas]
    follows_load = autoscale.first_set(select_fields(*_AUTOSCALER_FIELDS, without=for_a_schedule))
    if autoscale.is_set(AutoscaleSettings.schedule) and not follows_load:
        return "scheduled"
    return "reactive"


def rate_at_scale_target(autoscale: AutoscaleSettings, rating: Rating) -> float:
    """Returns one replica's calls a second at the scaling target."""
    target = autoscale.scale_target
    if target.is_percentage:
        return target.value * rating.full_rate
    if autoscale.scale_on == "rate":
        return target.value
    return rating.rate_at(target.value)


def replica_usd_per_hour(bill: BillSettings) -> float | None:
    """Returns a replica's hourly price with its energy, or None if neither has a price."""
    if bill.price_kwh is None:
        return bill.price_replica_hour
    if bill.replica_watts is None:
        name = bill.display_name(BillSettings.price_kwh)
        raise InputError(f"{name} needs --replica-watts too, since no power is read here")
    return (bill.price_replica_hour or 0.0) + bill.price_kwh * bill.replica_watts / 1000 * bill.pue


def build_scaling_config(settings: CapacitySettings, rating: Rating, peak: PeakLoad, assume: Assume) -> ScalingConfig:
    """Returns how a pool or a tier gets its replicas, and what they cost."""
    fleet = settings.fleet
    replicas = settings.bill.replicas
    start_count = replicas or max(1, settings.autoscale.min_replicas)
    if max(start_count, fleet.warm_pool) > MAX_REPLICAS:  # a search can arrive at a count that no flag would take
        raise InputError(f"a pool may have up to {MAX_REPLICAS:,} replicas; size a part of the load")
    startup_s = sum(fleet.startup.values())

    autoscaler = None
    if scaling_rule(settings) != "none":
        autoscaler = _build_autoscaler(settings, rating, peak, startup_s, assume)
        if replicas is not None and not autoscaler.min_replicas <= replicas <= autoscaler.max_replicas:
            cause = (
                f"{replicas:,} is outside the autoscaler's {autoscaler.min_replicas:,} to {autoscaler.max_replicas:,}"
            )
            raise settings.error(BillSettings.replicas, cause)

    starts_replicas = bool(autoscaler or settings.failures.outages)
    if fleet.warm_pool and not starts_replicas:
        raise fleet.error(FleetSettings.warm_pool, "nothing would wake it; add autoscaling or an outage")
    warm_start_s = _warm_start_s(fleet, startup_s)
    if starts_replicas:
        _describe_startup(fleet, startup_s, assume)
    if fleet.warm_pool:
        price = ", and costs as much as a running one" if fleet.price_warm_hour is None else ""
        assume(f"a warm replica wakes in {format_ms(warm_start_s * 1000)}{price}.")
    return ScalingConfig(
        replicas=start_count,
        calm_rate=rate_at_scale_target(settings.autoscale, rating) if autoscaler and replicas is None else None,
        scaling=autoscaler,
        startup_s=startup_s,
        warm_pool=fleet.warm_pool,
        warm_start_s=warm_start_s,
        usd_an_hour=replica_usd_per_hour(settings.bill),
        warm_usd_an_hour=fleet.price_warm_hour,
    )


def _warm_start_s(fleet: FleetSettings, startup_s: float) -> float:
    """Returns how long a warm replica takes to wake: as stated, or else the phase of start-up that warms it up."""
    if fleet.warm_start_s is not None:
        if fleet.warm_start_s > startup_s:
            cause = f"it is longer than the whole start-up, {format_ms(startup_s * 1000)}"
            raise fleet.error(FleetSettings.warm_start_s, cause)
        return fleet.warm_start_s
    for phase, phase_s in fleet.startup.items():
        if phase.lower().startswith("warm"):
            return phase_s
    return min(_DEFAULT_WARM_START_S, startup_s)


def _describe_startup(fleet: FleetSettings, startup_s: float, assume: Assume) -> None:
    if len(fleet.startup) > 1:
        detail = ", ".join(f"{phase} {format_ms(phase_s * 1000)}" for phase, phase_s in fleet.startup.items())
    elif not fleet.is_set(FleetSettings.startup):
        detail = "startup states your own"
    else:
        return
    assume(f"a replica starts in {format_ms(startup_s * 1000)} ({detail}), and a node is always free for it.")


def _build_autoscaler(
    settings: CapacitySettings, rating: Rating, peak: PeakLoad, startup_s: float, assume: Assume
) -> AutoscalerConfig:
    autoscale = settings.autoscale
    rule = scaling_rule(settings)
    scales_on_rate = autoscale.scale_on == "rate"
    replica_rate = rate_at_scale_target(autoscale, rating)
    target = autoscale.scale_target.value
    if autoscale.scale_target.is_percentage:
        exact_target = replica_rate if scales_on_rate else rating.in_flight_at(replica_rate)
        target = round_to_digits(exact_target, 3)

    least = autoscale.min_replicas
    scheduled = max((minimum.replicas for minimum in autoscale.schedule), default=1)
    most = autoscale.max_replicas
    if most is None:
        most = max(least, scheduled, settings.bill.replicas or 1, peak.replicas(rating, replica_rate))
    if most < least:
        cause = f"{most:,} is below {autoscale.display_name(AutoscaleSettings.min_replicas)}, {least:,}"
        raise autoscale.error(AutoscaleSettings.max_replicas, cause)
    if most < scheduled:
        cause = f"{most:,} is below the {scheduled:,} of {autoscale.display_name(AutoscaleSettings.schedule)}"
        raise autoscale.error(AutoscaleSettings.max_replicas, cause)
    if rule == "scheduled" and not autoscale.schedule:
        raise autoscale.error(AutoscaleSettings.rule, "scheduled needs a schedule, such as '8 from 08:00 to 18:00'")

    if rule != "scheduled" and (autoscale.scale_target.is_percentage or not autoscale.max_replicas):
        signal = "requests a second" if scales_on_rate else "requests in flight"
        assume(f"it aims at {format_number(target)} {signal} on each of up to {counted(most, 'replica')}.")
    return AutoscalerConfig(
        rule=cast(ScalingRule, rule),
        min_replicas=least,
        max_replicas=most,
        signal=cast(ScalingSignal, autoscale.scale_on),
        target=target,
        sync_s=autoscale.sync_period_s,
        tolerance=autoscale.tolerance,
        average_s=autoscale.average_over_s,
        up_window_s=autoscale.scale_up_window_s,
        down_window_s=autoscale.scale_down_window_s,
        up_policy=autoscale.scale_up,
        down_policy=autoscale.scale_down,
        schedule=autoscale.schedule,
        trend_s=autoscale.trend_over_s,
        horizon_s=autoscale.look_ahead_s or math.ceil(startup_s) + autoscale.sync_period_s,
        idle_s=autoscale.zero_after_s,
    )


# What a result must say about the plan as a whole


def list_caveats(layout: DeploymentLayout, plan: DeploymentSpec) -> Iterator[str]:
    """Yields a sentence for each default that matters, and one for the settings that do nothing."""
    run = layout.run
    if run.failures.outages and not run.is_set(FailureSettings.detect_after_s):
        yield f"A loss is noticed after {format_ms(plan.detect_s * 1000)} (detect_after)."
    if plan.admission.wait_s is None:
        yield "As in the gateway, a request is shed once it has waited as long as its targets allow (max_wait)."
    unpriced = [tier.name for tier in plan.tiers if tier.supply.usd_an_hour is None]
    if unpriced:
        yield f"The bill leaves out {', '.join(unpriced)}, for lack of a price_replica_hour."
    if run.first_set([BillSettings.monthly_requests, BillSettings.utilisation]):
        yield "monthly_requests and utilisation are not used: a deployment's bill follows the load that is simulated."
    for tier in plan.tiers:
        if not tier.slots and tier.busy_s > tier.time.high_s:
            yield f"{tier.name}: its capacity makes a call take {format_ms(tier.busy_s * 1000)}; slots would not."
    has_agents = any(settings.tasks.calls for settings in (run, *run.segments))
    if has_agents and any(rung.step is DegradationStep.NO_TOOLS for rung in plan.degradation.rungs):
        yield "Under no-tools, an agent still makes all its calls."
    for name, settings in layout.pools.items():
        if settings.is_set_for(AutoscaleSettings.starts_at_s, Scope.POOL):
            yield f"{name}: its starts_at is not used, since only the run's counts."
    unused = select_fields(*_unused_run_settings(layout, plan), *_unused_scaling_settings(layout))
    if unused:
        yield f"Nothing in this plan uses {', '.join(setting.name for setting in unused)}."
    if any(supply.scaling for supply in plan.supplies.values()):
        yield "Had the load risen at another moment of the sync period, replicas would come that much sooner or later."
    yield "No real cluster was measured. Balancing, admission and the ladder take no time."


def scheduled_components(plan: DeploymentSpec) -> list[str]:
    """Returns the names of the pools and tiers that have a daily schedule."""
    return [name for name, supply in plan.supplies.items() if supply.scaling and supply.scaling.schedule]


def find_doubt_on_the_bill(plan: DeploymentSpec, window_s: float) -> str | None:
    """Returns why the bill may be far off, if it may. A month repeats the load, and a schedule repeats each day."""
    scheduled = scheduled_components(plan)
    days = window_s / DAY_S
    has_whole_days = round(days) > 0 and abs(days - round(days)) < _WHOLE_DAY_TOLERANCE
    if not scheduled or has_whole_days:
        return None
    return f"{scheduled[0]} has a daily schedule, and the load is not of whole days; give --duration 24h"


def _unused_run_settings(layout: DeploymentLayout, plan: DeploymentSpec) -> list[SettingField]:
    idle: list[Setting] = []
    if not plan.outages:
        idle += [FailureSettings.detect_after_s, FailureSettings.failover]
    if not scheduled_components(plan):
        idle.append(AutoscaleSettings.starts_at_s)
    if not plan.degradation.rungs:
        idle.append(LadderThresholds)
    if not any(settings.pool.kind == "replicas" for settings in layout.pools.values()):
        idle += _REPLICA_FIELDS
    return [setting for setting in select_fields(*idle) if layout.run.is_set(setting)]


def _unused_scaling_settings(layout: DeploymentLayout) -> Iterator[Setting]:
    """Yields each setting that has no effect in any pool or tier that has it."""
    groups = [settings for settings in layout.pools.values() if settings.pool.kind == "replicas"]
    groups += layout.tiers.values()
    predictive = [settings for settings in groups if scaling_rule(settings) == "predictive"]
    scaling_to_zero = [settings for settings in groups if not settings.autoscale.min_replicas]
    with_warm_pool = [settings for settings in groups if settings.fleet.warm_pool]
    users_by_setting: list[tuple[Setting, list[CapacitySettings]]] = [
        (AutoscaleSettings.look_ahead_s, predictive),
        (AutoscaleSettings.trend_over_s, predictive),
        (AutoscaleSettings.zero_after_s, scaling_to_zero),
        (FleetSettings.warm_start_s, with_warm_pool),
        (FleetSettings.price_warm_hour, with_warm_pool),
    ]
    for setting, users in users_by_setting:
        is_given = any(settings.is_set(setting) for settings in groups)
        if is_given and not any(settings.is_set(setting) for settings in users):
            yield setting
