"""The plans that `frontier` compares: which there are, and how each is simulated and scored.

A `PlanChoice` is a change to the user's layout. The search space has the choices that the user varies, or else the
usual ones. It groups them into families, whose members differ only in how many replicas they keep.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.targets import LATENCIES, METRICS, Statistic, Target
from trilemma.analysis.verdict import Verdict
from trilemma.bisection import bisect_integers
from trilemma.capacity.builder import DeploymentBuilder, list_what_ifs
from trilemma.capacity.layout import DeploymentLayout, check_pool_setting, scaling_rule
from trilemma.capacity.settings import (
    AutoscaleSettings,
    CapacitySettings,
    FailureSettings,
    FleetSettings,
    FrontierSettings,
    SimulatedPoolSettings,
    SimulatedQueueSettings,
    StatedTechnique,
    TechniqueSettings,
    VariedSetting,
)
from trilemma.capacity.simulation import Scenario
from trilemma.capacity.size import month_usd_by_token
from trilemma.capacity.sizing import CapacityReserve, Sizing, is_capacity_target, size_replicas, with_spares_billed
from trilemma.capacity.spec import DeploymentSpec
from trilemma.capacity.trials import (
    DEFAULT_SCALE_TARGET,
    TargetMiss,
    holds_bursts,
    screen,
    simulate_lightly,
    total_excess,
)
from trilemma.config.schema import Setting, SettingField, all_fields, get_field, select_fields
from trilemma.config.values import Scope, format_percentage, parse_choice
from trilemma.errors import InputError, suggestion
from trilemma.policy.autoscaling import ScalingPolicy
from trilemma.policy.settings import LadderSettings
from trilemma.pricing.settings import BillSettings
from trilemma.records.manifest import Burst, Costs, RateStage, Window
from trilemma.twin.demand import Demand, mean_mix
from trilemma.units import MONTH_S, counted, round_to_digits
from trilemma.workload.distributions import AFTER_BURST_S, apply_bursts
from trilemma.workload.settings import ShareOrWeight

# What a candidate can miss beside the user's targets.
RESERVE_MISS = "the headroom and the spares"
UNKNOWN_SPEED_MISS = "a known speed"

Payment = Literal["replicas", "tokens", "both"]

_FIXED_COUNTS = 10  # that are tried of a fixed fleet
_FLOOR_COUNTS = 5  # that are tried as an autoscaler's minimum
_PEAK_MARGIN = 1.3  # on the peak's rate, for the highest count
_SCALE_TARGETS = (DEFAULT_SCALE_TARGET, 0.4)
_VARIABLE_RUN_FIELDS = select_fields(
    SimulatedQueueSettings, LadderSettings, FailureSettings.detect_after_s, FailureSettings.failover
)
_FIXED_POOL_FIELDS = select_fields(
    SimulatedPoolSettings.kind, SimulatedPoolSettings.small, AutoscaleSettings.starts_at_s
)

# The bursts that a plan is probed with.
_BURST_FACTORS = (1.5, 2.0, 3.0, 5.0, 7.0, 10.0, 15.0, 20.0)
_DEFAULT_HIGHEST_FACTOR = 10.0
_DEFAULT_BURST_S = 60.0
_LEAD_S = 30.0  # of calm load before a burst
_PREDICTIVE_LEAD_S = 150.0  # for an autoscaler that needs a trend
_PROBES_PER_PLAN = 3


class SettingChange(NamedTuple):
    """A setting's new value, and that value as trilemma.toml would have it. None takes the setting out."""

    setting: SettingField
    value: object
    written: int | str | None
    owner: str | None = None  # a pool or a tier, or None for the run


def _set_to(setting: Setting, value: int | str | None) -> SettingChange:
    """Returns the change to a value that is written as it is."""
    return SettingChange(get_field(setting), value, value)


_FAST_SCALING = (
    SettingChange(get_field(AutoscaleSettings.average_over_s), 5, "5s"),
    SettingChange(
        get_field(AutoscaleSettings.scale_up),
        ScalingPolicy(replicas=100, share=10.0, period_s=15),
        "1000% or 100 every 15s",
    ),
)


class PlanChoice(NamedTuple):
    """A change to the user's layout, with its name in the report."""

    name: str = ""
    changes: tuple[SettingChange, ...] = ()
    removed_pools: tuple[str, ...] = ()
    techniques: tuple[StatedTechnique, ...] = ()

    @classmethod
    def combine(cls, *choices: "PlanChoice") -> "PlanChoice":
        """Returns the choice that makes all of these."""
        return cls(
            name=" + ".join(choice.name for choice in choices if choice.name),
            changes=tuple(change for choice in choices for change in choice.changes),
            removed_pools=tuple(name for choice in choices for name in choice.removed_pools),
            techniques=tuple(technique for choice in choices for technique in choice.techniques),
        )

    def apply_to(self, layout: DeploymentLayout) -> DeploymentLayout:
        """Returns the layout with this choice."""
        for change in self.changes:
            layout = layout.with_values(change.owner, {change.setting: change.value})
        return layout.without_pools(*self.removed_pools).with_techniques(*self.techniques)

    def as_toml_keys(self, layout: DeploymentLayout) -> dict[str, object]:
        """Returns the keys of trilemma.toml that make this choice. A key with None is one to take out."""
        keys: dict[str, object] = {_toml_path(change, layout): change.written for change in self.changes}
        for pool in layout.run.pool_overrides:
            if pool.name in self.removed_pools:
                keys[f"pools.{pool.name}"] = None
        chosen = self.apply_to(layout)
        outages = chosen.run.failures.outages
        if outages != layout.run.failures.outages:
            keys[get_field(FailureSettings.outages).toml_path] = [outage.text for outage in outages] or None
        if self.techniques or chosen.techniques != layout.techniques:
            texts = [technique.text for technique in chosen.techniques]
            keys[get_field(TechniqueSettings.use).toml_path] = texts or None
        return keys


def _toml_path(change: SettingChange, layout: DeploymentLayout) -> str:
    if change.owner in layout.tiers:
        return f"tiers.{change.owner}.{change.setting.name}"
    is_for_pools_only = Scope.RUN not in change.setting.scopes
    if change.owner and (layout.run.pool_overrides or is_for_pools_only):
        return f"pools.{change.owner}.{change.setting.name}"
    return change.setting.toml_path


_WITHOUT_LADDER = (_set_to(LadderSettings.steps, None),)


class ScalingChoice(NamedTuple):
    """One way for the sized pools to get their replicas."""

    rule: str
    target_share: float | None = None
    is_fast: bool = False
    warm_pool: int = 0


class PlanFamily(NamedTuple):
    """Candidates that differ only in how many replicas they keep.

    With `scaling`, the count that the sizing rule gives is one of them, beside `counts`. Without, there is one
    candidate, whose count the user chose or which has no replicas.
    """

    shared: PlanChoice
    scaling: ScalingChoice | None = None
    counts: tuple[int, ...] = ()
    is_optional: bool = False  # nobody asked for it, so nothing is said if it cannot be built


class SearchSpace:
    """The families of plans to search. Each dimension is a list of choices, the plainest first."""

    def __init__(self, builder: DeploymentBuilder, layout: DeploymentLayout, reserve: CapacityReserve) -> None:
        self._builder = builder
        self._layout = layout
        self._reserve = reserve
        varied = layout.run.frontier.vary
        self._tries_usual_scalings = not varied and layout.main is not None
        self._techniques = [PlanChoice()]
        self._techniques += [PlanChoice(name, techniques=techniques) for name, techniques in list_what_ifs(layout.run)]
        self._dimensions = list(map(self._read_dimension, varied)) if varied else list(self._usual_dimensions())
        changed = [(change.owner, change.setting) for choices in self._dimensions for change in choices[-1].changes]
        if len(set(changed)) < len(changed):
            raise layout.run.error(FrontierSettings.vary, "a setting is varied twice")

    def estimate_size(self) -> int:
        """Returns about how many candidates there are, without building any."""
        per_combination = len(self._techniques)
        if self._tries_usual_scalings:
            families = [family for choice in self._techniques for family in self._usual_families(choice)]
            per_combination = sum(len(family.counts) + 1 for family in families)
        return per_combination * math.prod(map(len, self._dimensions))

    def families(self) -> Iterator[PlanFamily]:
        """Yields every family."""
        for technique, *choices in itertools.product(self._techniques, *self._dimensions):
            shared = PlanChoice.combine(*choices, technique)
            if self._tries_usual_scalings:
                yield from self._usual_families(shared)
            else:
                yield self._stated_family(shared)
        for pools, technique in itertools.product(self._choices_without_replicas(), self._techniques):
            yield PlanFamily(PlanChoice.combine(pools, technique), is_optional=bool(technique.techniques))

    def self_hosted_family(self) -> PlanFamily | None:
        """Returns the plan as it is stated, without any pool that is paid by the token."""
        if not self._layout.main:
            return None
        return self._stated_family(PlanChoice("self-hosted only", removed_pools=tuple(self._layout.paid_by_token)))

    def choose_count(self, family: PlanFamily, count: int | None) -> PlanChoice:
        """Returns the member of a family that keeps this many replicas."""
        scaling = family.scaling
        if scaling is None or count is None:
            return family.shared._replace(name=family.shared.name or "as it is")
        changes = [_set_to(AutoscaleSettings.rule, scaling.rule)]
        if scaling.rule == "none":
            name = counted(count, "fixed replica")
            changes += [_set_to(BillSettings.replicas, count), _set_to(FleetSettings.warm_pool, None)]
        else:
            name = f"{scaling.rule} from {counted(count, 'replica')}"
            changes += [_set_to(BillSettings.replicas, None), _set_to(AutoscaleSettings.min_replicas, count)]
        if scaling.target_share:
            percentage = format_percentage(scaling.target_share)
            name += f" at {percentage}"
            target = ShareOrWeight(scaling.target_share, is_percentage=True)
            changes.append(SettingChange(get_field(AutoscaleSettings.scale_target), target, percentage))
        if scaling.is_fast:
            name += ", fast"
            changes += _FAST_SCALING
        if scaling.warm_pool:
            name += f", {scaling.warm_pool:,} warm"
            changes.append(_set_to(FleetSettings.warm_pool, scaling.warm_pool))
        in_sized_pools = tuple(
            change._replace(owner=pool)
            for pool in self._layout.sized
            for change in changes
            if change.value is not None or self._layout.pools[pool].is_set(change.setting)
        )
        return PlanChoice.combine(PlanChoice(name, in_sized_pools), family.shared)

    def count_limits(self, family: PlanFamily) -> tuple[int, int | None]:
        """Returns the fewest and the most replicas that the user allows."""
        layout = family.shared.apply_to(self._layout)
        if layout.main is None:
            return 0, None
        autoscale = layout.pools[layout.main].autoscale
        fewest = autoscale.min_replicas
        if family.scaling and family.scaling.rule == "none":
            fewest = max(1, fewest, self._layout.most_replicas_lost)
        return fewest, autoscale.max_replicas

    def _stated_family(self, shared: PlanChoice) -> PlanFamily:
        """Returns the family of one choice. A count that the user neither stated nor varied is left to sizing."""
        layout = shared.apply_to(self._layout)
        if layout.main is None or layout.sized != self._layout.sized:
            return PlanFamily(shared)
        rule = scaling_rule(layout.pools[layout.main])
        counts = [BillSettings.replicas, FleetSettings.warm_pool if rule == "none" else AutoscaleSettings.min_replicas]
        if any(layout.pools[name].first_set(counts) for name in layout.sized):
            return PlanFamily(shared)
        return PlanFamily(shared, ScalingChoice(rule))

    def _usual_families(self, shared: PlanChoice) -> Iterator[PlanFamily]:
        """Yields a family for each usual way to scale. What the user stated stays, apart from the count."""
        layout = self._layout.with_techniques(*shared.techniques)
        assert layout.main
        settings = layout.pools[layout.main]
        autoscale = settings.autoscale
        # A count is of each sized pool. An outage of a whole pool may leave one of them with all of the load.
        rate_per_count = self._builder.rate_pool(layout, layout.main).full_rate
        if all(outage.replicas for outage in layout.run.failures.outages):
            rate_per_count *= len(layout.sized)
        peak_rate = self._builder.peak.rate or 0
        peak_count = math.ceil(_PEAK_MARGIN * peak_rate / rate_per_count) + 1 + layout.most_replicas_lost
        fewest = autoscale.min_replicas
        most = autoscale.max_replicas or max(fewest, self._reserve.working(peak_count) + self._reserve.spares)

        warm_pools = [0]
        if settings.fleet.price_warm_hour is not None and not settings.is_set(FleetSettings.warm_pool):
            mean_count = math.ceil((self._builder.mix.per_s or 0) / rate_per_count)
            warm_pools.append(max(1, min(most, peak_count) - mean_count))
        for rule in _usual_rules(autoscale):
            if rule == "none":
                fewest_fixed = min(most, max(fewest, 1 + self._reserve.spares))
                yield PlanFamily(shared, ScalingChoice(rule), _spread_counts(fewest_fixed, most, _FIXED_COUNTS))
                continue
            floors = _spread_counts(fewest, max(fewest, most - 1), _FLOOR_COUNTS)
            for scaling in _usual_scalings(rule, autoscale, warm_pools):
                yield PlanFamily(shared, scaling, floors)

    def _choices_without_replicas(self) -> Iterator[PlanChoice]:
        """Yields each API or serverless pool by itself, and all of them together."""
        names = self._layout.paid_by_token
        groups = [[name] for name in names]
        if len(names) > 1:
            groups.append(names)
        for group in groups:
            others = [name for name in self._layout.usual_model_pools if name not in group]
            if others:
                yield PlanChoice(f"{' + '.join(group)} only", removed_pools=tuple(others))

    def _usual_dimensions(self) -> Iterator[list[PlanChoice]]:
        """Yields the choice to do without or with each overflow pool, and the ladder."""
        layout = self._layout
        names = layout.usual_model_pools
        first_rank = min(map(layout.rank_of, names), default=0)
        always_used = layout.sized or [name for name in names if layout.rank_of(name) == first_rank]
        for name in names:
            if name not in always_used:
                yield [PlanChoice(removed_pools=(name,)), PlanChoice(name)]
        if layout.run.ladder.steps:
            yield [PlanChoice(changes=_WITHOUT_LADDER), PlanChoice("the ladder")]

    def _read_dimension(self, varied: VariedSetting) -> list[PlanChoice]:
        """Returns the choices of one `--vary`."""
        layout = self._layout
        prefix = f"{varied.owner}." if varied.owner else ""
        switches_ladder = varied.name == "ladder" and set(varied.texts) <= {"on", "off"}
        try:
            if varied.owner is None and (varied.name in layout.pools or switches_ladder):
                return self._read_switch(varied)
            setting = self._find_setting(varied)
            owners = self._find_owners(varied.owner, setting)
            values = [setting.option.type.parse(text) for text in varied.texts]
        except InputError as error:
            raise layout.run.error(FrontierSettings.vary, f"{prefix}{varied.name[:60]}: {error}") from None

        choices = []
        for text, value in zip(varied.texts, values, strict=True):
            written = int(text) if text.isdigit() else text
            changes = tuple(SettingChange(setting, value, written, owner) for owner in owners)
            choices.append(PlanChoice(f"{prefix}{varied.name}={text}", changes))
        return choices

    def _read_switch(self, varied: VariedSetting) -> list[PlanChoice]:
        """Returns the choices that turn a pool or the ladder on and off."""
        if varied.name in self._layout.pools:
            off = PlanChoice(f"no {varied.name}", removed_pools=(varied.name,))
        elif self._layout.run.ladder.steps:
            off = PlanChoice(f"no {varied.name}", _WITHOUT_LADDER)
        else:
            raise InputError("the plan has none; give its steps with --ladder")
        choices = {"on": PlanChoice(varied.name), "off": off}
        return [choices[parse_choice(text, choices)] for text in varied.texts]

    def _find_setting(self, varied: VariedSetting) -> SettingField:
        """Returns the setting that the user named."""
        components = self._layout.pools | self._layout.tiers
        if varied.owner is not None and varied.owner not in components:
            raise InputError(f"there is no such pool or tier; {suggestion(varied.owner, components)}")
        scope = Scope.TIER if varied.owner in self._layout.tiers else Scope.POOL
        fields = [field for field in all_fields(CapacitySettings) if scope in field.scopes]
        if varied.owner is None:
            fields += _VARIABLE_RUN_FIELDS
        by_name = {
            field.name: field for field in fields if not field.option.repeated and field not in _FIXED_POOL_FIELDS
        }
        name = varied.name.replace("-", "_")
        if name == "rule":  # its key in trilemma.toml
            return get_field(AutoscaleSettings.rule)
        if name not in by_name:
            raise InputError(f"it cannot be varied; {suggestion(name, by_name)}"[:300])
        return by_name[name]

    def _find_owners(self, owner: str | None, setting: SettingField) -> Sequence[str | None]:
        """Returns where a varied setting changes: in the pool or tier that was named, the run, or each sized pool."""
        layout = self._layout
        if owner is not None and owner in layout.pools:
            check_pool_setting(layout.pools[owner], setting, setting.name)
        if owner is not None or setting in _VARIABLE_RUN_FIELDS:
            return [owner]
        if not layout.sized:
            raise InputError("say of which pool, as in POOL.slots")
        return layout.sized


def _usual_rules(autoscale: AutoscaleSettings) -> list[str]:
    if autoscale.rule:
        return [autoscale.rule]
    if autoscale.schedule:
        return ["none", "reactive", "predictive", "scheduled"]
    return ["none", "reactive", "predictive"]


def _usual_scalings(rule: str, autoscale: AutoscaleSettings, warm_pools: list[int]) -> Iterator[ScalingChoice]:
    target_shares: Sequence[float | None] = [None]
    speeds = [False]
    if rule != "scheduled":
        if not autoscale.is_set(AutoscaleSettings.scale_target):
            target_shares = _SCALE_TARGETS
        if not autoscale.first_set(change.setting for change in _FAST_SCALING):
            speeds.append(True)
    for target_share, is_fast, warm_pool in itertools.product(target_shares, speeds, warm_pools):
        yield ScalingChoice(rule, target_share, is_fast, warm_pool)


def _spread_counts(low: int, high: int, how_many: int) -> tuple[int, ...]:
    return tuple(sorted({round(count) for count in np.linspace(low, high, how_many).tolist()}))


# Scoring one plan


class FrontierCandidate(msgspec.Struct, kw_only=True):
    """One plan's figures, without the twin's error. In JSON, an infinite `latency_ms` is null."""

    name: str = ""
    choices: dict[str, object] = {}  # its settings, by their keys in trilemma.toml; null takes a key out
    pays_for: Payment
    meets: bool  # it met the targets, before the twin's error is allowed for
    on_frontier: bool = False
    latency_ms: float  # the figure that the result's `latency` names, with failures as infinitely slow
    month_usd: float
    burst_held: float  # the highest multiple of the rate that it holds; 1 if it holds no burst
    per_request_usd: float | None
    idle_month_usd: float | None  # the part of `month_usd` that pays for idle capacity
    missed_s: float | None = None  # the time for which a target was missed
    lag_s: float | None = None  # the longest time to add a replica
    shed_share: float = 0.0
    degraded_share: float = 0.0
    mean_replicas: float | None = None  # paid for, with the spares
    replicas: int | None = None  # kept at all times, in each pool that is sized
    replicas_needed: int | None = None  # by the sizing rule, for a plan of this kind
    limited_by: str | None = None  # the pool or tier that is the bottleneck
    assumed: list[str] = []  # techniques whose effect was not measured
    misses: list[TargetMiss]
    tightest: float = 0.0  # the largest share of a target's limit that it uses, apart from cost
    verdict: Verdict | None = None  # with the twin's error; null unless it got a whole prediction
    confirmed: bool = False  # that prediction passed every target that a simulation can judge

    @property
    def excess(self) -> float:
        """How far it is from meeting the targets."""
        return total_excess(self.misses)

    @property
    def has_unknown_speed(self) -> bool:
        """Whether it is an API of which only the prices are known."""
        return any(miss.target == UNKNOWN_SPEED_MISS for miss in self.misses)


class SizingJob(NamedTuple):
    """A plan to size, and the user's limit on its replicas."""

    plan: DeploymentSpec
    max_replicas: int | None


class ProposedPlan(NamedTuple):
    """A plan, with the size that its family needs. That is None for one without replicas."""

    plan: DeploymentSpec
    sizing: Sizing | None


class CandidateScorer:
    """Sizes and scores plans under one load. It can be sent to another process."""

    def __init__(self, scenario: Scenario, reserve: CapacityReserve) -> None:
        self._scenario = scenario
        self._reserve = reserve
        simulated = scenario.with_targets(lambda target: not is_capacity_target(target))
        self._simulated_targets = simulated.targets
        self.burst_probe = BurstProbe(simulated)
        self.latency_axis = _choose_latency_axis(scenario)

    def size(self, job: SizingJob) -> Sizing:
        """Returns a plan's size, as `trilemma size` finds it."""
        return size_replicas(replace(self._scenario, plan=job.plan), self._reserve, job.max_replicas)

    def build_scenario(self, proposal: ProposedPlan) -> Scenario:
        """Returns a plan as it is judged: its spares are on the bill, and serve nothing."""
        plan = proposal.plan
        spares = self._count_spares(proposal)
        scenario = replace(self._scenario, plan=plan.keeping_fewer(spares))
        if plan.main:
            scenario = replace(scenario, setup=replace(scenario.setup, replicas=plan.main.supply.kept - spares))
        return with_spares_billed(scenario, spares)

    def score(self, proposal: ProposedPlan) -> FrontierCandidate:
        """Simulates a plan, and finds the highest burst that it holds."""
        plan = proposal.plan
        scenario = replace(self.build_scenario(proposal), targets=self._simulated_targets)
        screening = screen(scenario, self.latency_axis)
        deployment = screening.deployment
        assert deployment and scenario.plan
        needed = proposal.sizing.needed if proposal.sizing else None
        misses = list(screening.misses)
        if plan.kept is not None and needed is not None and plan.kept < needed:
            misses.append(TargetMiss(RESERVE_MISS, needed, excess=(needed + 1) / (plan.kept + 1)))
        paid = [(deployment.components[name].mean or 0.0) + self._count_spares(proposal) for name in plan.sized]
        sent = screening.sent or 1
        per_request_usd = screening.per_request_usd
        return FrontierCandidate(
            pays_for=payment_of(plan),
            meets=not misses,
            latency_ms=math.inf if screening.latency_ms is None else screening.latency_ms,
            month_usd=math.inf if deployment.month_usd is None else deployment.month_usd,
            burst_held=self.burst_probe.find_highest(scenario.plan, holds_stated_burst=screening.holds_bursts),
            per_request_usd=None if per_request_usd is None else round_to_digits(per_request_usd, 6),
            idle_month_usd=deployment.idle_month_usd,
            missed_s=deployment.missed_s,
            lag_s=deployment.lag_s,
            shed_share=round(deployment.shed / sent, 6),
            degraded_share=round(deployment.degraded / sent, 6),
            mean_replicas=round(sum(paid), 3) if paid else None,
            replicas=plan.kept,
            replicas_needed=needed,
            limited_by=deployment.limited_by,
            assumed=[technique.technique for technique in plan.techniques if technique.basis == "assumed"],
            misses=misses,
            tightest=round(screening.tightest, 4),
        )

    def score_token_prices(self) -> FrontierCandidate | None:
        """Returns an API with only the run's token prices, if there are any. Nothing shows that it is fast enough."""
        mix = mean_mix(self._scenario.demand)
        calls = (mix.per_s or 0.0) * MONTH_S
        month_usd = month_usd_by_token(self._scenario, mix, calls, (self._scenario.manifest.costs or Costs()).charges)
        if month_usd is None or not calls:
            return None
        return FrontierCandidate(
            name="an API only, at the token prices",
            pays_for="tokens",
            meets=False,
            latency_ms=math.inf,
            month_usd=month_usd,
            burst_held=1.0,
            per_request_usd=round_to_digits(month_usd / calls, 6),
            idle_month_usd=0.0,
            misses=[TargetMiss(UNKNOWN_SPEED_MISS, None, excess=2.0)],
        )

    def _count_spares(self, proposal: ProposedPlan) -> int:
        """Returns a plan's spares. One with too few replicas for all of them still keeps one at work."""
        kept = proposal.plan.kept
        if kept is None or proposal.sizing is None:
            return 0
        fewest_working = min(1, proposal.sizing.working)
        return max(0, min(self._reserve.spares, kept - fewest_working))


def payment_of(plan: DeploymentSpec) -> Payment:
    """Returns how a plan pays for its usual model."""
    if plan.main is None:
        return "tokens"
    if all(pool.kind == "replicas" or pool.small for pool in plan.pools):
        return "replicas"
    return "both"


def _choose_latency_axis(scenario: Scenario) -> Target:
    """Returns the highest percentile that a target sets for the first metric that has one. Bursts move tails most."""
    is_streamed = scenario.setup.streamed and scenario.demand.server.generates
    metrics = [name for name in LATENCIES if is_streamed or not METRICS[name].needs_stream]
    targets = [
        target
        for target in scenario.targets
        if target.metric in metrics and target.scope != "cold" and not target.is_for_tenant
    ]

    def preference(target: Target) -> tuple[bool, bool, int, float]:
        is_percentile = target.statistic is Statistic.PERCENTILE
        return not is_percentile, target.segment is not None, LATENCIES.index(target.metric), -target.share

    return min(targets, key=preference, default=Target.from_figure("ttft.p95" if is_streamed else "e2e.p95"))


class BurstProbe:
    """Finds the highest burst that a plan holds, with short simulations around one.

    Its bursts are as long as the load's own highest, and fall where that does, or else where the load is busiest.
    """

    def __init__(self, scenario: Scenario) -> None:
        traffic = scenario.demand.traffic
        stated = max(traffic.bursts, key=lambda burst: burst.factor, default=None)
        highest = 2 * stated.factor if stated else _DEFAULT_HIGHEST_FACTOR
        factors = {factor for factor in _BURST_FACTORS if factor < highest} | {highest}
        if stated:
            factors.add(stated.factor)
        self.factors = sorted(factors)
        self.length_s = stated.end_s - stated.start_s if stated else _DEFAULT_BURST_S
        self._scenario = scenario
        self._stated = stated
        self._after_s = max(AFTER_BURST_S, self.length_s)
        self._calm_trace = (traffic.trace.without_bursts or traffic.trace) if traffic.trace else None
        self._start_s, self._calm_rate = self._find_start()
        self._scenarios: dict[Burst, Scenario] = {}

    @property
    def max_requests(self) -> float:
        """The most requests that one plan's probes have together."""
        calm_equivalent_s = _PREDICTIVE_LEAD_S + self._after_s + self.length_s * self.factors[-1]
        return (
            _PROBES_PER_PLAN * calm_equivalent_s * self._calm_rate * self._scenario.demand.traffic.arrival_means.calls
        )

    def find_highest(self, plan: DeploymentSpec, *, holds_stated_burst: bool) -> float:
        """Returns the highest factor that a plan holds, or 1. What it did in the load's own burst decides that one."""
        held = -1
        broken = len(self.factors)
        if self._stated and holds_stated_burst:
            held = self.factors.index(self._stated.factor)
        elif self._stated:
            broken = self.factors.index(self._stated.factor)
        held = bisect_integers(lambda index: self._holds(plan, self.factors[index]), good=held, bad=broken)
        return self.factors[held] if held >= 0 else 1.0

    def _find_start(self) -> tuple[float, float]:
        """Returns the time in the load at which a probe's burst starts, and the rate there without a burst."""
        traffic = self._scenario.demand.traffic
        stated = self._stated
        trace = self._calm_trace
        if trace:
            latest_s = max(0.0, float(trace.times_s[-1]) - self.length_s - self._after_s)
            start_s = (
                stated.start_s if stated else trace.busiest_start_s(self.length_s, min(_LEAD_S, latest_s), latest_s)
            )
            return start_s, trace.extra_rows(Burst(2, start_s, start_s + self.length_s)) / self.length_s
        if traffic.rate:
            return stated.start_s if stated else 0.0, traffic.rate
        stages = [stage for stage in traffic.stages if not stated or stated.start_s <= stage.start_s < stated.end_s]
        peak = max(stages, key=lambda stage: max(stage.rate_from, stage.rate_to))
        return peak.start_s, max(peak.rate_from, peak.rate_to) / (stated.factor if stated else 1)

    def _holds(self, plan: DeploymentSpec, factor: float) -> bool:
        is_predictive = any(pool.supply.scaling and pool.supply.scaling.rule == "predictive" for pool in plan.pools)
        lead_s = _PREDICTIVE_LEAD_S if is_predictive else _LEAD_S
        if self._calm_trace:
            lead_s = min(lead_s, self._start_s)
        burst = Burst(factor, lead_s, lead_s + self.length_s)
        if burst not in self._scenarios:
            self._scenarios[burst] = self._build_scenario(burst)
        plan = replace(plan.from_moment(self._start_s - lead_s, 0.0), outages=())
        return holds_bursts(simulate_lightly(replace(self._scenarios[burst], plan=plan)))

    def _build_scenario(self, burst: Burst) -> Scenario:
        scenario = self._scenario
        traffic = scenario.demand.traffic
        end_s = burst.end_s + self._after_s
        warmup_s = min(_LEAD_S, scenario.demand.window.warmup_s)
        if self._calm_trace:
            first_s = self._start_s - burst.start_s
            trace = self._calm_trace.between(first_s, first_s + end_s).with_bursts([burst], traffic.seed_of("arrivals"))
            traffic = replace(traffic, trace=trace, bursts=[burst], window=Window(warmup_s, None, len(trace)))
        else:
            stages = apply_bursts([RateStage(0.0, end_s, self._calm_rate, self._calm_rate)], [burst])
            traffic = replace(traffic, stages=stages, bursts=[burst], window=Window(warmup_s, end_s))
        manifest = msgspec.structs.replace(
            scenario.manifest, window=traffic.window, stages=list(traffic.stages), bursts=[burst]
        )
        return replace(
            scenario,
            demand=Demand(traffic, scenario.demand.server),
            manifest=manifest,
            setup=replace(scenario.setup, repeats=False),
        )
