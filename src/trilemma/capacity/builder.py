"""Builds what is simulated from the settings: the scenario of a load, and the spec of a deployment.

Whatever nobody stated is worked out from the twin and the load, and the spec lists it in `assumed`.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import cast

import msgspec

from trilemma import __version__
from trilemma.analysis.overrides import select_charges, select_costs, select_prices
from trilemma.analysis.targets import PRESETS
from trilemma.capacity.deployment import MAX_SIMULATED_S
from trilemma.capacity.layout import (
    RECOVERY_FIELDS,
    Assume,
    DeploymentLayout,
    PeakLoad,
    build_scaling_config,
    find_doubt_on_the_bill,
    list_caveats,
    rate_at_scale_target,
    scaling_rule,
)
from trilemma.capacity.settings import (
    AutoscaleSettings,
    CapacitySettings,
    FailureSettings,
    FleetSettings,
    SimulatedPoolSettings,
    SimulatedTierSettings,
    StatedOutage,
    StatedTechnique,
    TechniqueSettings,
)
from trilemma.capacity.simulation import Scenario, ScenarioOptions
from trilemma.capacity.spec import (
    DeploymentSpec,
    OutageSpec,
    PoolSpec,
    RequestChanges,
    SegmentPolicy,
    StatedSpeed,
    Technique,
    TierSpec,
    apply_changes,
    combine_changes,
)
from trilemma.capacity.trials import Rating, build_rating_targets, rate_replica
from trilemma.config.schema import select_fields
from trilemma.errors import InputError, suggestion
from trilemma.loadgen.plan import build_workload
from trilemma.policy.admission import QueueLimits
from trilemma.policy.autoscaling import DAY_S
from trilemma.policy.limits import QuotaLimits
from trilemma.policy.overload import DegradationStep, LadderConfig
from trilemma.policy.settings import LadderSettings
from trilemma.pricing.settings import BillSettings
from trilemma.records.manifest import Costs, Manifest, Notice, RunEnding, SegmentEntry
from trilemma.records.table import ComponentKind
from trilemma.twin.demand import Demand, Mix, mean_mix, peak_mix
from trilemma.twin.fitted import FittedTwin, read_twin
from trilemma.twin.settings import Twin
from trilemma.units import format_ms, format_number
from trilemma.workload.distributions import BurstSpec, place_bursts
from trilemma.workload.settings import TrafficSettings
from trilemma.workload.traffic import requested_output_lengths

_MAX_INSTANCES = 1000
_MAX_OUTAGES = 100
_MAX_WHAT_IFS = 12

# A deployment's window, where the user chose none.
_MIN_WINDOW_S = 60.0
_USUAL_WINDOW_S = 3600.0
_CLOSED_LOOP_WINDOW_S = 600.0
_AFTER_LAST_EVENT_S = 600.0
_ENOUGH_CALLS = 20_000
_MAX_CALLS_FOR_A_DAY = 1_000_000

# A run's bill scales its traffic to a month by these. A deployment's follows the load that is simulated.
_RUN_BILL_FIELDS = select_fields(
    BillSettings.monthly_requests, BillSettings.pay_for, BillSettings.replica_rate, BillSettings.utilisation
)


# The load


def build_scenario(
    fitted: FittedTwin,
    settings: CapacitySettings,
    *,
    one_model: bool = True,
    billed: bool = False,
    deployed: bool = False,
) -> Scenario:
    """Returns the settings' load on a fixed fleet of a twin.

    A `billed` fleet gets the bill of a measured run. A `deployed` load is for a deployment, whose pools bring their own
    prices. Without `one_model`, the segments may name different models.
    """
    server = fitted.server
    workload = build_workload(settings, generates=server.generates)
    traffic = workload.traffic
    parts = workload.per_segment
    models = sorted({part.endpoint.model or server.model or "" for part in parts})
    if one_model and len(models) > 1:
        raise InputError(f"the segments use different models ({', '.join(models)[:200]}), and a twin is of one")

    notes = list(workload.notes)
    if server.model and parts[0].endpoint.model not in (None, server.model):
        notes.append(f"The twin is of {server.model}, and the settings name {parts[0].endpoint.model}.")
    if not server.text_ratio and any(segment.has_estimated_lengths for segment in traffic.segments):
        fix = "Give --tokenizer, or fit a twin to a run of these prompts"
        notes.append(f"The prompts' lengths are estimated at 4 bytes a token, and so are time and cost. {fix}.")

    prices = [
        msgspec.to_builtins(select_prices(part, None, part.endpoint.model or server.model, generates=server.generates))
        for part in parts
    ]
    costs = select_costs(settings, from_a_provider=False) if billed else None
    if deployed:
        costs = Costs(charges=select_charges(settings))
        notes += _unused_bill_notes(settings)
    else:
        _refuse_recovery_settings(settings)

    streamed = server.streams and settings.endpoint.stream
    subject: dict[str, object] = {"model": server.model, "stream": streamed}
    if not server.generates:
        subject["api"] = "embeddings"
    manifest = Manifest(
        trilemma_version=__version__,
        source="simulated",
        started_unix=time.time(),
        window=traffic.window,
        raw_settings=subject | workload.describe() | {"timeout_s": settings.endpoint.timeout_s},
        asked_output_tokens=requested_output_lengths(traffic),
        prices=None if parts[0].name else prices[0],
        costs=costs,
        declared=[figure.text for figure in settings.slo.declared],
        margin=settings.slo.margin,
        segments=[
            SegmentEntry(name=part.name, raw_settings=workload.describe_segment(number), prices=prices[number])
            for number, part in enumerate(parts)
            if part.name
        ],
        stages=list(traffic.stages),
        bursts=list(traffic.bursts),
        executor=server.executor,
        notices=[Notice("input_note", note) for note in notes],
        ending=RunEnding.COMPLETE,
    )
    options = ScenarioOptions(
        replicas=settings.bill.replicas or 1,
        balancer=settings.fleet.balancer,
        timeout_s=settings.endpoint.timeout_s,
        streamed=streamed,
    )
    return Scenario(fitted, Demand(traffic, server), manifest, list(settings.slo.targets), options)


def _unused_bill_notes(settings: CapacitySettings) -> list[str]:
    unused = [settings.display_name(setting) for setting in _RUN_BILL_FIELDS if settings.is_set(setting)]
    if not unused:
        return []
    return [f"A deployment is billed by its pools for this load, so the bill leaves out {', '.join(unused)}."]


def _refuse_recovery_settings(settings: CapacitySettings) -> None:
    for setting in RECOVERY_FIELDS:
        if settings.is_argument(setting):
            name = settings.display_name(setting)
            raise InputError(f"{name} changes nothing in a fixed fleet; add --autoscale or --outage")


def is_open_loop(settings: CapacitySettings) -> bool:
    """Returns whether the settings give arrivals that do not wait for replies."""
    return bool(settings.traffic.rate or settings.traffic.stages or settings.trace.file)


def has_schedule(settings: CapacitySettings) -> bool:
    """Returns whether the run, a pool or a tier has a daily schedule."""
    parts = (*settings.pool_overrides, *settings.tier_overrides)
    return bool(settings.autoscale.schedule) or any(AutoscaleSettings.schedule in part.layer for part in parts)


def with_preset_burst(settings: CapacitySettings) -> CapacitySettings:
    """Returns the settings with their preset's burst, if the load has none and can take one."""
    traffic = settings.traffic
    if not settings.slo.preset or traffic.burst or traffic.requests or not is_open_loop(settings):
        return settings
    burst = PRESETS[settings.slo.preset].burst
    return settings.with_values(
        {TrafficSettings.burst: (BurstSpec.parse(burst),)}, label=f"the preset's burst, {burst}"
    )


def with_deployment_window(settings: CapacitySettings) -> CapacitySettings:
    """Returns the settings with a window, if they have none: an hour, less for a heavy load, or a day for a schedule.

    It always goes on for a while after the last burst or outage.
    """
    traffic = settings.traffic
    if traffic.duration_s or traffic.requests or traffic.stages or settings.trace.file:
        return settings
    event_ends_s = [outage.at_s + (outage.for_s or 0.0) for outage in settings.failures.outages]
    if traffic.burst:
        try:
            bursts, _ = place_bursts(traffic.burst, None)
        except InputError as error:
            raise settings.error(TrafficSettings.burst, str(error)) from None
        event_ends_s += [burst.end_s for burst in bursts]
    settled_s = max((end_s + _AFTER_LAST_EVENT_S for end_s in event_ends_s), default=0.0)

    if has_schedule(settings) and traffic.rate and traffic.rate <= _MAX_CALLS_FOR_A_DAY / DAY_S:
        return settings.with_values({TrafficSettings.duration_s: max(DAY_S, settled_s)})
    usual_s = min(_USUAL_WINDOW_S, _ENOUGH_CALLS / traffic.rate) if traffic.rate else _CLOSED_LOOP_WINDOW_S
    return settings.with_values({TrafficSettings.duration_s: round(max(_MIN_WINDOW_S, usual_s, settled_s))})


def read_reference_twin(twin: Path | None, layout: DeploymentLayout) -> FittedTwin:
    """Returns the twin whose server counts the load: the command's, or else that of the first pool that has one."""
    for path in (twin, *(layout.pools[name].pool.twin for name in layout.usual_model_pools)):
        if path:
            return read_twin(path)
    return FittedTwin(engine=Twin())


def list_what_ifs(settings: CapacitySettings) -> list[tuple[str, tuple[StatedTechnique, ...]]]:
    """Returns each what-if with its name, and then all together, unless some are alternatives to each other."""
    techniques = settings.techniques.what_if
    if len(techniques) > _MAX_WHAT_IFS:
        raise settings.error(TechniqueSettings.what_if, f"expected up to {_MAX_WHAT_IFS}")
    what_ifs: list[tuple[str, tuple[StatedTechnique, ...]]] = [
        (technique.text, (technique,)) for technique in techniques
    ]
    all_differ = len({technique.name for technique in techniques}) == len(techniques)
    with_twins = [technique for technique in techniques if "twin" in technique.figures]
    if len(techniques) > 1 and all_differ and len(with_twins) < 2:
        what_ifs.append(("all together", techniques))
    return what_ifs


# The deployment


def prepare_deployment(twin: Path | None, settings: CapacitySettings) -> tuple["DeploymentBuilder", DeploymentLayout]:
    """Returns a builder for the settings' load, and the layout that they describe."""
    layout = DeploymentLayout.from_settings(settings)
    if twin is None and not settings.pool_overrides:
        raise InputError("name a twin, which `trilemma fit` writes, or describe pools that have their own speeds")
    fitted = read_reference_twin(twin, layout)
    scenario = build_scenario(fitted, settings, deployed=True)
    return DeploymentBuilder(scenario, fitted if twin else None), layout


class DeploymentBuilder:
    """Turns layouts into specs, for one load. It keeps twins and ratings, so that a search pays for each only once.

    `default_twin` is the command's, which serves the pools that name none.
    """

    def __init__(self, scenario: Scenario, default_twin: FittedTwin | None) -> None:
        self.scenario = scenario
        self._default_twin = default_twin
        self._read_twin = cache(read_twin)
        self._ratings: dict[object, Rating] = {}
        self._segment_names = [segment.name for segment in scenario.demand.traffic.segments]
        if self._window_s + scenario.demand.window.warmup_s > MAX_SIMULATED_S - DAY_S:  # a day is left to drain in
            raise InputError("a deployment may be simulated for up to a week; shorten the load")

    @cached_property
    def mix(self) -> Mix:
        """A sample of the load's calls, at its mean rate."""
        return mean_mix(self.scenario.demand)

    @cached_property
    def peak(self) -> PeakLoad:
        """The load where it has the most tokens."""
        demand = self.scenario.demand
        busiest = peak_mix(demand, self.mix, lambda input_tokens, output_tokens: input_tokens + output_tokens)
        return PeakLoad(busiest.per_s, demand.concurrency)

    def build_scenario(self, layout: DeploymentLayout) -> Scenario:
        """Returns the load on this layout."""
        return replace(self.scenario, plan=self.build_spec(layout))

    def build_what_ifs(self, layout: DeploymentLayout) -> list[tuple[str, Scenario]]:
        """Returns the name of each what-if, and the load on this layout with it."""
        return [
            (name, self.build_scenario(layout.with_techniques(*techniques)))
            for name, techniques in list_what_ifs(layout.run)
        ]

    def build_spec(self, layout: DeploymentLayout) -> DeploymentSpec:
        """Returns the spec of a layout, or raises an InputError if its settings contradict each other."""
        run = layout.run
        techniques = self._load_techniques(layout)
        changes = combine_changes(techniques)
        ladder = _build_ladder(layout)
        pool_names = _select_pools(layout, changes, ladder)
        queue = _build_queue_limits(run, [layout.pools[name] for name in pool_names])
        policies = self._build_segment_policies(run)
        has_priorities = len({policy.priority for policy in policies}) > 1
        has_admission = queue != QueueLimits() or bool(ladder.rungs) or has_priorities
        assumed: list[str] = []

        def assume_of(name: str) -> Assume:
            return lambda sentence: assumed.append(f"{name}: {sentence}")

        pools = tuple(
            self._build_pool(layout, name, techniques, assume_of(name), has_admission=has_admission)
            for name in pool_names
        )
        _check_shared_ranks(layout, pools)
        plan = DeploymentSpec(
            pools=pools,
            tiers=tuple(self._build_tier(name, settings, assume_of(name)) for name, settings in layout.tiers.items()),
            admission=queue,
            degradation=ladder,
            standings=policies,
            detect_s=run.failures.detect_after_s,
            failover=run.failures.failover,
            starts_at_s=run.autoscale.starts_at_s,
            reshaping=changes,
            techniques=tuple(technique.basis(_twin_behind(technique, pools), self.mix) for technique in techniques),
        )
        outages = tuple(self._build_outages(run.failures, plan))
        plan = replace(plan, outages=outages, doubt_on_the_bill=find_doubt_on_the_bill(plan, self._window_s))
        return replace(plan, assumed=(*assumed, *list_caveats(layout, plan)))

    def rate_pool(self, layout: DeploymentLayout, name: str) -> Rating:
        """Returns the load that one replica of a pool holds within the targets."""
        settings = layout.pools[name]
        techniques = self._load_techniques(layout)
        fitted = self._build_speed(name, settings, techniques)
        assert isinstance(fitted, FittedTwin)
        limits = [limit for limit in (settings.fleet.fixed_slots, fitted.engine.max_sequences) if limit]
        engine = msgspec.structs.replace(fitted.engine, max_sequences=min(limits, default=None))
        changes = combine_changes(techniques)._replace(small_share=0.0)  # routing does not change what a replica holds

        key = (engine, settings.pool.twin, changes)
        if key not in self._ratings:
            fitted = msgspec.structs.replace(fitted, engine=engine)
            mix = apply_changes(self.mix, changes)
            rating = rate_replica(fitted, mix, build_rating_targets(self.scenario, fitted, mix, changes))
            if rating is None:
                raise InputError(f"pool {name}: its twin serves none of this load; every request is too long for it")
            self._ratings[key] = rating
        return self._ratings[key]

    @property
    def _window_s(self) -> float:
        """The length of the window, or 0 where that is not known beforehand."""
        traffic = self.scenario.demand.traffic
        window = self.scenario.demand.window
        if traffic.trace and window.requests:
            return float(traffic.trace.times_s[window.requests - 1])
        return window.duration_s or (window.requests or 0) / (traffic.rate or math.inf)

    def _build_segment_policies(self, run: CapacitySettings) -> tuple[SegmentPolicy, ...]:
        stated = {settings.name: settings.segment for settings in run.segments}
        segments = [stated.get(name, run.segment) for name in self._segment_names]
        return tuple(SegmentPolicy(segment.priority, segment.exempt) for segment in segments)

    def _load_techniques(self, layout: DeploymentLayout) -> list[Technique]:
        """Returns the layout's techniques, with the twins that they name."""
        techniques = []
        for stated in layout.techniques:
            figures = dict(stated.figures)
            if "twin" in figures:
                try:
                    figures["twin"] = self._read_twin(figures["twin"])
                except InputError as error:
                    raise InputError(f"{stated.text}: {error}") from None
            techniques.append(Technique(text=stated.text, name=stated.name, **figures))
        return techniques

    def _build_speed(
        self, name: str, settings: CapacitySettings, techniques: list[Technique]
    ) -> FittedTwin | StatedSpeed:
        pool = settings.pool
        if pool.ttft or pool.tpot_s:
            if pool.twin or not pool.ttft or not pool.tpot_s:
                setting = SimulatedPoolSettings.ttft if pool.ttft else SimulatedPoolSettings.tpot_s
                raise pool.error(setting, "give a pool either both ttft and tpot, or a twin")
            return StatedSpeed(pool.ttft, pool.tpot_s)

        if pool.twin:
            fitted = self._read_twin(pool.twin)
        elif self._default_twin and pool.kind != "api" and not pool.small:
            fitted = self._default_twin
        else:
            alternative = "" if pool.kind == "replicas" else ", or its ttft and tpot"
            raise InputError(f"pool {name} has no speed; give it a twin{alternative}")
        if not _takes_engine_techniques(pool):
            return fitted
        # A measured twin replaces the whole engine, so it comes before the modelled changes.
        for technique in sorted(techniques, key=lambda technique: technique.twin is None):
            try:
                fitted = technique.on_twin(fitted)
            except ValueError as error:
                raise InputError(f"{technique.text}: {error}; add sequences=") from None
        return fitted

    def _build_pool(
        self, layout: DeploymentLayout, name: str, techniques: list[Technique], assume: Assume, *, has_admission: bool
    ) -> PoolSpec:
        settings = layout.pools[name]
        pool = settings.pool
        speed = self._build_speed(name, settings, techniques)
        if isinstance(speed, StatedSpeed):
            assume("its speed is as stated, however busy it is.")
        if pool.kind != "replicas":
            _refuse_adaptive_slots(settings.fleet)

        slots = settings.fleet.fixed_slots
        if settings.fleet.slots is None and _needs_slots(layout, name, has_admission=has_admission):
            slots = self.rate_pool(layout, name).slots if isinstance(speed, FittedTwin) else 1
            member = "a replica" if pool.kind == "replicas" else "an instance"
            assume(f"{member} is sent up to {slots:,} at once (slots).")
        spec = PoolSpec(
            name=name,
            kind=cast(ComponentKind, pool.kind),
            speed=speed,
            rank=layout.rank_of(name),
            small=pool.small,
            region=pool.region,
            slots=slots,
        )
        if pool.kind == "replicas":
            return self._add_replicas(spec, layout, techniques, assume)
        return self._add_token_terms(spec, settings, techniques, assume)

    def _add_replicas(
        self, spec: PoolSpec, layout: DeploymentLayout, techniques: list[Technique], assume: Assume
    ) -> PoolSpec:
        """Adds what a self-hosted pool has: its scaling, its load balancer and its rating."""
        settings = layout.pools[spec.name]
        rating = self.rate_pool(layout, spec.name)
        assume(f"a replica holds {format_number(rating.full_rate)} requests a second; the rest of its time is idle.")
        prices = [technique.price for technique in techniques if technique.price is not None]
        if prices and _takes_engine_techniques(settings.pool):
            settings = settings.with_values({BillSettings.price_replica_hour: prices[-1]})
        return replace(
            spec,
            supply=build_scaling_config(settings, rating, self.peak, assume),
            balancer=settings.fleet.balancer,
            adaptive_slots=settings.fleet.slots == "adaptive",
            room=rating.room,
            full_rate=rating.full_rate,
            calm_in_flight=rating.in_flight_at(rate_at_scale_target(settings.autoscale, rating)),
        )

    def _add_token_terms(
        self, spec: PoolSpec, settings: CapacitySettings, techniques: list[Technique], assume: Assume
    ) -> PoolSpec:
        """Adds what an API or a serverless pool has: its prices, its quota and its cold starts."""
        pool = settings.pool
        if pool.kind == "serverless" and not pool.is_set(SimulatedPoolSettings.cold_start_s):
            assume(f"a cold start takes {format_ms(pool.cold_start_s * 1000)} (cold_start).")
        prices = select_prices(settings, None, None, generates=self.scenario.demand.server.generates)
        if prices:
            for technique in techniques:
                prices = technique.on_prices(prices)
        return replace(
            spec,
            prices=prices,
            limits=QuotaLimits(requests=pool.quota_requests, tokens=pool.quota_tokens, window_s=pool.quota_window_s),
            refusal_s=pool.refusal_time_s,
            most_instances=settings.autoscale.max_replicas or _MAX_INSTANCES,
            cold_start_s=pool.cold_start_s,
            keep_warm_s=pool.keep_warm_s,
        )

    def _build_tier(self, name: str, settings: CapacitySettings, assume: Assume) -> TierSpec:
        tier = settings.tier
        _refuse_adaptive_slots(settings.fleet)
        slots = settings.fleet.fixed_slots
        has_one_limit = bool(tier.capacity) != bool(slots)
        if tier.time is None or not has_one_limit or not (tier.capacity or tier.holds or tier.time.high_s):
            raise InputError(f"tier {name} needs its time, and either a replica's capacity or its slots")
        if tier.holds and tier.capacity:
            raise InputError(f"{tier.display_name(SimulatedTierSettings.holds)} needs slots in place of capacity")
        segments = self._find_segments(tier)

        busy_s = 1 / tier.capacity if tier.capacity else (tier.time.low_s + tier.time.high_s) / 2
        slot_s = busy_s
        if tier.holds:  # a rough length of the reply is enough for a first count of replicas
            slot_s += self.mix.output_tokens * self.scenario.fitted.engine.step_ms / 1000
        room = slots or 1
        # By Little's law the requests in flight are in proportion to the rate, so one far point gives the curve.
        rating = Rating(full_rate=room / slot_s, room=room, slots=room, curve=((1e3 * room / slot_s, 1e3 * room),))

        rule = scaling_rule(settings)
        if rule != "none" and not tier.holds and not settings.is_set(AutoscaleSettings.scale_on):
            settings = settings.with_values({AutoscaleSettings.scale_on: "rate", AutoscaleSettings.rule: rule})
        return TierSpec(
            name=name,
            supply=build_scaling_config(settings, rating, self.peak, assume),
            slots=slots,
            busy_s=busy_s,
            time=tier.time,
            holds=tier.holds,
            segments=segments,
            skipped_by=tier.skipped_by,
        )

    def _find_segments(self, tier: SimulatedTierSettings) -> frozenset[int] | None:
        """Returns the numbers of the segments that pass a tier, or None for all."""
        known = [name for name in self._segment_names if name]
        for name in tier.only_for:
            if name not in known:
                hint = suggestion(name, known) if known else "the load has none"
                raise tier.error(SimulatedTierSettings.only_for, f"there is no segment {name[:60]}; {hint}")
        return frozenset(map(self._segment_names.index, tier.only_for)) or None

    def _build_outages(self, failures: FailureSettings, plan: DeploymentSpec) -> Iterator[OutageSpec]:
        if len(failures.outages) > _MAX_OUTAGES:
            raise failures.error(FailureSettings.outages, f"expected up to {_MAX_OUTAGES}")
        for outage in failures.outages:
            try:
                yield _build_outage(outage, plan, self._window_s)
            except InputError as error:
                raise failures.error(FailureSettings.outages, f"{outage.text[:80]!r}: {error}") from None


def _build_ladder(layout: DeploymentLayout) -> LadderConfig:
    ladder = layout.run.ladder
    if ladder.low >= ladder.high:
        low_name = ladder.display_name(LadderSettings.low)
        raise InputError(f"{low_name} must be below {ladder.display_name(LadderSettings.high)}")
    rungs = ladder.steps or ()
    skipping_steps = {settings.tier.skipped_by for settings in layout.tiers.values()}
    for step, amount in rungs:
        only_skips_tiers = step in (DegradationStep.NO_RERANKING, DegradationStep.NO_TOOLS) and not amount
        if only_skips_tiers and step not in skipping_steps:
            cause = f'{step} needs a tier with skipped_by = "{step}"'
            if step is DegradationStep.NO_TOOLS:
                cause += ", or the tokens of the tools' definitions, as in 'no-tools 400'"
            raise ladder.error(LadderSettings.steps, cause)
    return ladder.build_config(rungs)


def _select_pools(layout: DeploymentLayout, changes: RequestChanges, ladder: LadderConfig) -> list[str]:
    """Returns the pools that get requests. Those of the smaller model do only if something routes to it."""
    run = layout.run
    ladder_routes = any(rung.step is DegradationStep.SMALLER_MODEL for rung in ladder.rungs)
    uses_small_model = bool(changes.small_share) or ladder_routes
    if uses_small_model and not any(settings.pool.small for settings in layout.pools.values()):
        user = "small-model" if changes.small_share else f"{run.display_name(LadderSettings.steps)}: smaller-model"
        raise InputError(f"{user} needs a pool with small = true, and its twin or its ttft and tpot")
    if not layout.usual_model_pools:
        raise run.error(CapacitySettings.pool_overrides, "one pool must not be small")
    return list(layout.pools) if uses_small_model else layout.usual_model_pools


def _build_queue_limits(run: CapacitySettings, pools: Sequence[CapacitySettings]) -> QueueLimits:
    """Returns the queue's limits. Adaptive slots mean the gateway, whose default deadline comes from the targets."""
    size = run.admission.queue_size
    wait_s = run.admission.max_wait_s
    if wait_s is None and not any(settings.fleet.slots == "adaptive" for settings in pools):
        wait_s = math.inf
    return QueueLimits(size=math.inf if size is None else size, wait_s=wait_s)


def _refuse_adaptive_slots(fleet: FleetSettings) -> None:
    if fleet.slots == "adaptive":
        raise fleet.error(FleetSettings.slots, "adaptive is simulated only for a pool of replicas; give a number")


def _needs_slots(layout: DeploymentLayout, name: str, *, has_admission: bool) -> bool:
    """Returns whether a pool must be able to fill up: to start an instance, to queue requests or to overflow."""
    pool = layout.pools[name].pool
    if pool.kind != "replicas":
        return pool.kind == "serverless"
    same_model = [other for other, settings in layout.pools.items() if settings.pool.small is pool.small]
    return has_admission or max(map(layout.rank_of, same_model)) > layout.rank_of(name)


def _check_shared_ranks(layout: DeploymentLayout, pools: Sequence[PoolSpec]) -> None:
    """Pools of one rank share the load by their room, so one without a bound would take all of it."""
    replica_ranks = {(pool.rank, pool.small) for pool in pools if pool.kind == "replicas"}
    for pool in pools:
        if pool.kind == "replicas" or (pool.rank, pool.small) not in replica_ranks:
            continue
        settings = layout.pools[pool.name]
        if pool.kind == "api" and not settings.fleet.slots:
            missing = "slots"
        elif pool.kind == "serverless" and not settings.autoscale.max_replicas:
            missing = "max_replicas"
        else:
            continue
        raise settings.error(SimulatedPoolSettings.rank, f"to share a rank with replicas, {pool.name} needs {missing}")


def _takes_engine_techniques(pool: SimulatedPoolSettings) -> bool:
    """A technique changes the engine only where the user runs the usual model."""
    return pool.kind == "replicas" and not pool.small


def _twin_behind(technique: Technique, pools: Sequence[PoolSpec]) -> FittedTwin | None:
    """Returns the twin that serves the requests which a technique changes, or None for a stated speed."""
    is_for_small_model = technique.name == "small-model"
    serving = [pool for pool in pools if pool.small is is_for_small_model]
    needs_replicas = technique.twin or technique.changes_the_engine
    if needs_replicas and not any(pool.kind == "replicas" for pool in serving):
        raise InputError(f"{technique.text}: it needs a pool of your own replicas")
    speed = min(serving, key=lambda pool: pool.rank).speed
    return speed if isinstance(speed, FittedTwin) else None


def _build_outage(outage: StatedOutage, plan: DeploymentSpec, window_s: float) -> OutageSpec:
    name = outage.name or (plan.main.name if plan.main else "")
    tier_names = [tier.name for tier in plan.tiers]
    struck = [name]
    noun = outage.what
    hint = "no pool has replicas"
    if outage.what == "region":
        known = list(dict.fromkeys(pool.region for pool in plan.pools if pool.region))
        struck = [pool.name for pool in plan.pools if pool.region == name]
        hint = "no pool has a region"
    elif outage.what == "pool":
        known = [pool.name for pool in plan.pools] + tier_names
    else:
        known = [pool.name for pool in plan.pools if pool.kind == "replicas"] + tier_names
        noun = "pool of replicas"
    if name not in known:
        raise InputError(f"there is no such {noun}; {suggestion(name, known) if known else hint}")

    if window_s and outage.at_s >= window_s:
        raise InputError(f"the load ends after {format_ms(window_s * 1000)}; lengthen it, or move the outage")
    if outage.replicas:
        supply = plan.supplies[name]
        most = supply.scaling.max_replicas if supply.scaling else supply.replicas
        if outage.replicas > most:
            raise InputError(f"{name} has at most {most:,}")
    return OutageSpec(outage.text, tuple(struck), outage.replicas, outage.at_s, outage.for_s)
