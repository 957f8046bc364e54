"""Runs `trilemma size`: the replicas of a fleet or a deployment, or the quota of a managed API, with their bill.

The counts come from the rule in `sizing.py`. A managed API has no twin, so its quota is computed and nothing is
simulated. Every result lists what it assumes, and which of its inputs nobody has confirmed.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.overrides import select_charges
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.targets import LATENCIES, MISS_ALLOWANCES, Statistic, Target
from trilemma.analysis.verdict import (
    DeclaredFigure,
    Judgment,
    MissCause,
    Verdict,
    combine_verdicts,
    decide,
    decide_exit_code,
    judge_unmeasured,
    mark_close_passes,
    overall_verdict,
    undecided_judgment,
)
from trilemma.bisection import bisect_integers
from trilemma.capacity.autoscalers import build_autoscaler_policy, check_exportable
from trilemma.capacity.builder import build_scenario, prepare_deployment, with_preset_burst
from trilemma.capacity.layout import FLEET_FIELDS, DeploymentLayout, is_deployment, scaling_rule
from trilemma.capacity.prediction import (
    Prediction,
    TechniqueEffect,
    describe_effect,
    judgment_range,
    simulate_other_rates,
)
from trilemma.capacity.settings import DEPLOYMENT_FIELDS, CapacitySettings, FleetSettings, QuotaSettings
from trilemma.capacity.simulation import Scenario, is_overloaded
from trilemma.capacity.sizing import (
    CapacityReserve,
    JudgedPlan,
    MinimumReplicas,
    RequiredLoad,
    Sizing,
    confirm_size,
    fails_too_often,
    find_fewest,
    is_capacity_target,
    is_search_target,
    is_sized_for,
    judge_computed,
    may_choose_window,
    round_up,
    size_replicas,
    speed_error_factor,
    with_promised_rate,
    with_sizing_load,
)
from trilemma.config.schema import Setting, select_fields
from trilemma.errors import InputError
from trilemma.policy.backends import MAX_REPLICAS, Balancer
from trilemma.pricing.monthly import hosted_month_usd, token_month_usd
from trilemma.pricing.price_lists import Prices
from trilemma.pricing.settings import BillSettings
from trilemma.records.manifest import Charge, Notice
from trilemma.twin.demand import PEAK_S, MinuteFlow, Mix
from trilemma.twin.fitted import (
    OUTSIDE_RANGE,
    FittedTwin,
    depends_on_prefix_cache,
    find_twin_warnings,
    local_errors,
    read_twin,
    with_prefix_cache,
)
from trilemma.twin.settings import Amount, Batching, Twin
from trilemma.units import MONTH_S, counted, format_number, format_share, format_usd, round_to_digits
from trilemma.workload.settings import TrafficSettings

_MAX_TIMES_THE_MINIMUM = 16  # the range of a count has no upper end if so many do not surely meet the targets
_PROMISE_TOLERANCE = 1.05
_TAIL_SHARE = 0.9
_SELF_HOSTING_FIELDS = select_fields(
    *FLEET_FIELDS, BillSettings.hosting_cost, *DEPLOYMENT_FIELDS, without=[FleetSettings.headroom]
)


class ReplicaCounts(msgspec.Struct, kw_only=True):
    """The replicas that a load needs."""

    throughput: int  # the fewest that carry the load if they are never idle
    latency: int | None  # the fewest that meet the latency targets; null without any, or if out of reach
    needed: int | None  # the answer, with headroom and spares; null if no count meets the targets
    binds: str | None  # which of those two is higher: `throughput` or `latency`
    binding_target: str | None  # the target that one replica fewer would miss
    throughput_high: int | None = None  # `throughput` at the worst end of the twin's error
    latency_low: int | None = None  # `latency` at the best end of the twin's error and chance
    latency_high: int | None = None  # `latency` at the worst end; null if it has no bound
    headroom: int | None = None  # the replicas that are added to the bare minimum
    spares: int  # the replicas that are added after those, in case some fail
    pools: list[str] = []  # in a deployment, the pools that each keep these counts at all times


class ApiQuota(msgspec.Struct):
    """The quota to ask a provider for, with headroom."""

    requests_per_min: int
    input_tokens_per_min: int
    output_tokens_per_min: int
    tokens_per_min: int


class ProvisionedUnits(msgspec.Struct):
    """A managed API's units, at the rates that its provider states."""

    exact: float  # for the peak, without headroom or rounding
    needed: int  # with headroom, in the steps in which units are sold
    weighted_tokens_per_min: float  # at the peak, with output and cached tokens counted at their weights


class ManagedApiSize(msgspec.Struct):
    """What a load, or one segment of it, needs of a managed API."""

    load: MinuteFlow
    quota: ApiQuota
    units: ProvisionedUnits | None


class SizeCost(msgspec.Struct):
    """What a size costs, in US dollars."""

    month: float | None = None
    per_request: float | None = None
    month_by_token: float | None = None  # at token prices, for comparison


class SizeResult(msgspec.Struct, kw_only=True):
    """The result of `trilemma size`. With a twin it has `replicas`, and without one a `quota`."""

    verdict: Verdict | None = None
    exit_code: int = 0
    source: str  # `simulated` with a twin, or else `computed`
    replicas: ReplicaCounts | None = None
    quota: ApiQuota | None = None
    units: ProvisionedUnits | None = None  # null without --unit-tokens
    load: MinuteFlow | None  # what is asked for at the peak
    replica: MinuteFlow | None = None  # what one replica serves at saturation
    out_of_reach: list[Judgment] = []  # targets that no number of replicas meets
    targets: list[Judgment] = []
    others: list[Judgment] = []  # targets that sizing does not judge, unless their figures are declared
    declared: list[DeclaredFigure] = []
    segments: dict[str, MinimumReplicas] | dict[str, ManagedApiSize] = {}  # what each segment needs by itself
    cost_usd: SizeCost = msgspec.field(default_factory=SizeCost)
    assumed: list[str] = []  # the assumptions, as sentences
    # Inputs to confirm before you pay, by topic: `statistic`, `lengths`, `load_pattern`, `prices` or `headroom`.
    unconfirmed: dict[str, str] = {}
    warnings: list[Notice] = []
    prediction: Prediction | None = None  # for the fleet with its headroom, and without its spares


def find_size(
    twin: Path | None, settings: CapacitySettings, *, with_curve: bool = False, export_flag: str | None = None
) -> LoadedResult[SizeResult]:
    """Sizes what the settings describe.

    `with_curve` adds a fixed fleet at other rates. `export_flag` is the flag that asks for an autoscaler's file.
    """
    if not twin and not settings.pool_overrides:
        check_exportable(export_flag, has_replicas=False)
        loaded = _size_managed_api(settings)
    else:
        settings = with_preset_burst(settings)
        if twin and not export_flag and not is_deployment(settings):
            loaded = _size_fixed_fleet(twin, settings, with_curve=with_curve)
        else:
            loaded = _size_deployment(twin, settings)
    loaded.result.exit_code = decide_exit_code(loaded.result.verdict)
    return loaded


def _refuse_arguments(settings: CapacitySettings, refused: Iterable[Setting], reason: str) -> None:
    for setting in refused:
        if settings.is_argument(setting):
            raise InputError(f"{settings.display_name(setting)} {reason}")


# Replicas


class _SizedScenario(NamedTuple):
    result: SizeResult
    replicas: ReplicaCounts
    sizing: Sizing
    judged: JudgedPlan


def _size_scenario(scenario: Scenario, settings: CapacitySettings, max_replicas: int | None = None) -> _SizedScenario:
    """Counts the replicas of a fleet or a deployment and judges them. The caller adds the bill and the verdict."""
    reserve = CapacityReserve(settings.fleet.headroom, settings.fleet.spares)
    sizing = size_replicas(scenario, reserve, max_replicas)
    minimum = sizing.minimum
    plan = scenario.plan
    if plan is None and max(sizing.working, minimum.throughput) > MAX_REPLICAS:
        raise InputError(f"this load needs over {MAX_REPLICAS:,} replicas, the most that are simulated; size a part")
    if plan and plan.main and plan.main.supply.scaling:
        sizing = sizing.at_least(plan.main.supply.scaling.min_replicas)
    judged = confirm_size(scenario, sizing, reserve.spares, may_lengthen=may_choose_window(settings))

    replicas = ReplicaCounts(
        throughput=minimum.throughput,
        latency=minimum.latency,
        needed=None,
        binds=minimum.binds,
        binding_target=minimum.binding_target,
        spares=reserve.spares,
        pools=plan.sized if plan else [],
    )
    if sizing.needed is not None:
        replicas.needed = judged.working + reserve.spares
        replicas.headroom = judged.working - max(minimum.throughput, minimum.latency or 0)
    prediction = judged.prediction
    unreachable = {judgment.full_name for judgment in minimum.out_of_reach}
    result = SizeResult(
        source="simulated",
        replicas=replicas,
        load=minimum.load,
        replica=minimum.replica,
        out_of_reach=[judgment for judgment in prediction.targets if judgment.full_name in unreachable],
        targets=list(prediction.targets),
        warnings=list(prediction.warnings),
        prediction=prediction,
    )
    if judged.working > sizing.working:
        message = (
            f"The headroom was raised by {counted(judged.working - sizing.working, 'replica')}, since the twin's error "
            "or chance left the verdict open without them. `trilemma predict --verify` can show whether fewer will do."
        )
        result.warnings.append(Notice("headroom_raised", message))
    return _SizedScenario(result, replicas, sizing, judged)


def _size_fixed_fleet(twin: Path, settings: CapacitySettings, *, with_curve: bool) -> LoadedResult[SizeResult]:
    fitted = read_twin(twin)
    _refuse_arguments(settings, select_fields(QuotaSettings), "is for a managed API; leave out the twin")
    scenario = build_scenario(fitted, with_sizing_load(twin, settings))
    charges = select_charges(settings)
    load = RequiredLoad(scenario)
    _check_sizable(load)
    simulated = scenario.with_targets(is_sized_for)
    result, replicas, sizing, judged = _size_scenario(simulated, settings)
    prediction = judged.prediction
    reserve = CapacityReserve(settings.fleet.headroom, settings.fleet.spares)
    result.segments = {
        entry.name: size_replicas(simulated.of_segment(number), reserve).minimum
        for number, entry in enumerate(scenario.manifest.segments)
    }

    allows_misses = any(target.name in MISS_ALLOWANCES for target in simulated.targets)
    is_failing = fails_too_often(prediction) and not allows_misses
    if replicas.needed is None or is_failing:
        replicas.needed = None
        replicas.headroom = None
        replicas.binds = None
        is_left_open = prediction.verdict is Verdict.UNDECIDED and not is_failing  # by the twin's error
        result.verdict = Verdict.UNDECIDED if is_left_open else Verdict.FAIL
    else:
        _add_count_ranges(result, replicas, simulated, sizing)
        if depends_on_prefix_cache(fitted, simulated.demand, judged.view.calls):
            _add_count_with_cache(result, replicas, simulated, reserve)
        calls_per_s = prediction.throughput.requests.per_s if load.mix.per_s is None else load.mix.per_s
        result.cost_usd = _bill_fleet(load, replicas.needed, settings.bill.price_replica_hour, charges, calls_per_s)
        _judge_remaining_targets(result, scenario, is_judged=is_sized_for)
        if is_overloaded(prediction) and result.verdict is not Verdict.FAIL:
            result.verdict = Verdict.UNDECIDED
        if replicas.latency is not None and load.promised_per_s > _PROMISE_TOLERANCE * (load.mix.per_s or math.inf):
            message = "Latency is judged at the load given, not at the throughput target."
            result.warnings.append(Notice("not_judged", message))

    result.assumed = list(_list_assumptions(result, scenario, settings))
    result.unconfirmed = _find_unconfirmed(result, scenario, settings)
    curve = simulate_other_rates(scenario.on(prediction.fleet.replicas)) if with_curve else ()
    return LoadedResult(result, rate_curve=curve)


def _check_sizable(load: RequiredLoad) -> None:
    twin = load.scenario.fitted.engine
    calls = load.mix.calls
    too_long = [call for call in calls if not twin.holds(call.input_tokens + call.output_tokens)]
    if too_long:
        raise InputError(
            f"no number of replicas serves this load: {len(too_long) / len(calls):.1%} of its requests do "
            f"not fit in a replica's {twin.length_limit}; shorten them, or use a larger replica"
        )
    if load.mix.per_s is None and not any(map(is_sized_for, load.scenario.targets)):
        raise InputError("a closed loop has no set rate, so any fleet can serve it; give a latency target, or --rate")


def _add_count_ranges(result: SizeResult, replicas: ReplicaCounts, scenario: Scenario, sizing: Sizing) -> None:
    """Adds a fixed fleet's counts with the twin's error, and the warnings that follow from them."""
    slowest_count = math.ceil(sizing.minimum.exact_throughput * speed_error_factor(scenario.fitted))
    replicas.throughput_high = max(replicas.throughput, slowest_count)
    if replicas.latency is None:
        return
    low, high, notices = _find_latency_range(scenario, sizing.lowest_tried, replicas.latency)
    is_unbounded = any(judgment.unit == "ms" and judgment.high == math.inf for judgment in result.targets)
    replicas.latency_low = low
    replicas.latency_high = None if is_unbounded else high
    if not any(notice.code == OUTSIDE_RANGE for notice in result.warnings):
        result.warnings += [notice for notice in notices if notice.code == OUTSIDE_RANGE]

    working = (replicas.needed or 0) - replicas.spares
    if replicas.latency_high and replicas.latency_high > working:
        message = (
            f"With the twin's error, latency may need up to {counted(replicas.latency_high, 'replica')}, and the "
            f"headroom gives {working:,}. Raise --headroom, or settle it with `trilemma predict --verify`."
        )
        result.warnings.append(Notice("thin_headroom", message))
    if scenario.fitted.engine.batching is not Batching.CONTINUOUS:
        message = "This server waits to fill its batches, so headroom and spares can slow it down."
        result.warnings.append(Notice("batches_wait", message))


def _find_latency_range(scenario: Scenario, lowest: int, minimum: int) -> tuple[int, int | None, list[Notice]]:
    """Returns the fewest replicas that may meet the targets, the fewest that surely do, and warnings on the twin.

    `minimum` is the count without the twin's error. The error and the warnings are those at that count.
    """
    scenario = scenario.with_targets(is_search_target)
    usual, table, _ = scenario.on(minimum).run()
    sample = RequestSample(table, scenario.manifest)
    errors = local_errors(scenario.fitted, sample, minimum)
    variants = scenario.on(minimum).variants(usual, errors)

    def verdict_with_error(judgment: Judgment) -> Verdict:
        span = judgment_range(judgment, variants, errors) if errors else None
        if span:
            return decide(judgment.parse_target(), span.low, span.high)
        if judgment.low is None or judgment.high is None:  # no count would give it a figure
            return Verdict.PASS
        return decide(judgment.parse_target(), judgment.low, judgment.high)

    @cache
    def verdict_at(count: int) -> Verdict:
        summary = usual if count == minimum else scenario.on(count).run()[0]
        if is_overloaded(summary) or fails_too_often(summary):
            return Verdict.FAIL
        return combine_verdicts(map(verdict_with_error, summary.targets)) or Verdict.PASS

    low = bisect_integers(lambda count: verdict_at(count) is not Verdict.FAIL, good=minimum, bad=lowest - 1)
    highest = min(MAX_REPLICAS, _MAX_TIMES_THE_MINIMUM * minimum)
    high = find_fewest(lambda count: verdict_at(count) is Verdict.PASS, minimum, highest)
    return low, high, [warning.notice for warning in find_twin_warnings(scenario.fitted, sample, minimum)]


def _add_count_with_cache(
    result: SizeResult, replicas: ReplicaCounts, scenario: Scenario, reserve: CapacityReserve
) -> None:
    """Warns if a prefix cache would change the count. The twin does not know of one, and was sized without."""
    cached = size_replicas(scenario.with_engine("", with_prefix_cache(scenario.fitted)), reserve)
    if cached.needed is None or cached.needed == replicas.needed:
        return
    if replicas.latency_low is not None and cached.minimum.latency is not None:
        replicas.latency_low = min(replicas.latency_low, cached.minimum.latency)
    message = (
        f"This size assumes that the server has no prefix cache. If it has one, the count is {cached.needed:,} in "
        f"place of {replicas.needed:,}. Settle that before you pay for them."
    )
    result.warnings.append(Notice("size_depends_on_cache", message))


def _size_deployment(twin: Path | None, settings: CapacitySettings) -> LoadedResult[SizeResult]:
    """Finds the replicas to keep at all times in each sized pool, with all else as it is planned."""
    reason = "is for a managed API by itself; leave out the twin and the pools"
    _refuse_arguments(settings, select_fields(QuotaSettings), reason)
    builder, layout = prepare_deployment(twin, with_sizing_load(twin, settings))
    layout = _with_open_counts(layout.with_default_fleet() if twin else layout)
    max_replicas = layout.pools[layout.sized[0]].autoscale.max_replicas
    scenario = builder.build_scenario(layout)
    what_ifs = builder.build_what_ifs(layout)

    sized = _size_scenario(scenario, settings, max_replicas)
    result, replicas, _, judged = sized
    prediction = judged.prediction
    assert prediction.deployment
    result.verdict = overall_verdict(result.targets)
    result.declared = prediction.declared
    result.cost_usd = SizeCost(prediction.deployment.month_usd, prediction.cost_usd.per_request)
    if replicas.needed is None:
        if result.verdict is not Verdict.UNDECIDED or not result.out_of_reach:
            result.verdict = Verdict.FAIL
        if max_replicas:
            message = f"No more than max_replicas, {max_replicas}, were tried."
            result.warnings.append(Notice("above_max_replicas", message))
    elif max_replicas and replicas.needed > max_replicas:
        message = (
            f"Headroom and spares bring it above max_replicas, {max_replicas:,}. The verdict and any export raise that."
        )
        result.warnings.append(Notice("above_max_replicas", message))

    def effect_of(name: str, variant: Scenario, sized_variant: _SizedScenario) -> TechniqueEffect:
        effect = describe_effect(name, variant, sized_variant.judged.prediction, baseline=scenario)
        effect.needed = sized_variant.replicas.needed
        return effect

    if what_ifs:
        prediction.what_if = [effect_of("as it is", scenario, sized)]
    for name, variant in what_ifs:
        prediction.what_if.append(effect_of(name, variant, _size_scenario(variant, settings, max_replicas)))

    result.assumed = list(prediction.deployment.assumed)
    if replicas.spares:
        result.assumed.append(describe_spares(replicas.spares))
    result.assumed.append("The monthly cost assumes that this load repeats for 730 hours.")
    result.unconfirmed = _find_unconfirmed(result, scenario, settings)
    policy = None if replicas.needed is None else build_autoscaler_policy(scenario.on(replicas.needed), settings.export)
    return LoadedResult(result, judged.view, autoscaler=policy)


def describe_spares(spares: int) -> str:
    """Returns the assumption about a deployment's spares."""
    return f"{counted(spares, 'spare replica')}: paid for, and left out of the simulation."


def _with_open_counts(layout: DeploymentLayout) -> DeploymentLayout:
    """Sets aside the stated counts of the sized pools. A fixed pool starts with as many as an outage takes."""
    if not layout.sized:
        raise InputError(
            "size finds how many replicas to keep, and no pool has any; `trilemma predict` judges this plan"
        )
    lost = layout.most_replicas_lost
    for name in layout.sized:
        is_fixed = scaling_rule(layout.pools[name]) == "none"
        layout = layout.with_values(name, {BillSettings.replicas: lost if is_fixed and lost else None})
    return layout


# A managed API


def _size_managed_api(settings: CapacitySettings) -> LoadedResult[SizeResult]:
    """Computes the quota and the units. A managed API's latency can only be measured."""
    _refuse_arguments(settings, _SELF_HOSTING_FIELDS, "is for a fleet; name its twin")
    if settings.traffic.concurrency:
        name = settings.display_name(TrafficSettings.concurrency)
        raise InputError(f"{name} has no rate without a twin; give --rate")
    no_twin = FittedTwin(engine=Twin())
    scenario = build_scenario(no_twin, with_promised_rate(no_twin, settings), one_model=False)
    load = RequiredLoad(scenario)
    whole = _size_quota(load, settings)
    result = SizeResult(source="computed", load=whole.load, quota=whole.quota, units=whole.units)
    result.segments = {
        entry.name: _size_quota(RequiredLoad(scenario.of_segment(number)), settings)
        for number, entry in enumerate(scenario.manifest.segments)
    }
    result.warnings = list(scenario.manifest.notices)
    quota_per_s = whole.quota.requests_per_min / 60
    for target in load.capacity_targets:
        judgment = judge_computed(target, target.limit * quota_per_s / (load.calls_per_s_for(target) or 1))
        judgment.verdict = Verdict.PASS  # even with no headroom, when the figure is the limit itself
        judgment.note = "the quota is sized for it"
        result.targets.append(judgment)
    result.cost_usd = _bill_managed_api(load, whole.units, settings)
    _judge_remaining_targets(result, scenario, is_judged=is_capacity_target)
    result.assumed = list(_list_assumptions(result, scenario, settings))
    result.unconfirmed = _find_unconfirmed(result, scenario, settings)
    return LoadedResult(result)


def _size_quota(load: RequiredLoad, settings: CapacitySettings) -> ManagedApiSize:
    # A trace's requests, its input and its output may each peak in another minute.
    peak = MinuteFlow(
        requests_per_min=load.peak(lambda inputs, _: np.ones_like(inputs)).flow().requests_per_min,
        input_tokens_per_min=load.peak(lambda inputs, _: inputs).flow().input_tokens_per_min,
        output_tokens_per_min=load.peak(lambda _, outputs: outputs).flow().output_tokens_per_min,
    )
    factor = 1 + settings.fleet.headroom
    input_tokens = round_up(peak.input_tokens_per_min * factor)
    output_tokens = round_up(peak.output_tokens_per_min * factor)
    quota = ApiQuota(
        requests_per_min=round_up(peak.requests_per_min * factor),
        input_tokens_per_min=input_tokens,
        output_tokens_per_min=output_tokens,
        tokens_per_min=input_tokens + output_tokens,
    )
    return ManagedApiSize(peak, quota, _size_units(load, settings.quota, factor))


def _size_units(load: RequiredLoad, terms: QuotaSettings, headroom_factor: float) -> ProvisionedUnits | None:
    if terms.unit_tokens is None:
        return None

    def weigh(input_tokens: Amount, output_tokens: Amount) -> Amount:
        return input_tokens * (1 - terms.cached_share * (1 - terms.cached_weight)) + output_tokens * terms.output_weight

    peak = load.peak(weigh).flow()
    weighted_per_min = weigh(peak.input_tokens_per_min, peak.output_tokens_per_min)
    exact = weighted_per_min / (terms.unit_tokens * 60)
    needed = max(terms.min_units, round_up(exact * headroom_factor / terms.unit_step) * terms.unit_step)
    return ProvisionedUnits(round(exact, 6), needed, round(weighted_per_min, 3))


# The bill. A month is 730 hours of the mean load, on the capacity that the peak needs.


def month_usd_by_token(
    scenario: Scenario, mix: Mix, calls: float, charges: Sequence[Charge], cached_share: float = 0.0
) -> float | None:
    """Returns what a month of so many calls costs at the run's token prices, or None if it has none."""
    manifest = scenario.manifest
    stored_prices = [entry.prices for entry in manifest.segments] or [manifest.prices]
    if not all(stored_prices) or not mix.calls:
        return None
    rows = [(call.input_tokens, call.output_tokens, call.segment) for call in mix.calls]
    input_tokens, output_tokens, segments = np.array(rows).T
    sample_usd = 0.0
    for number, stored in enumerate(stored_prices):
        prices = msgspec.convert(stored, Prices)
        call_usd = prices.cost(manifest.started_unix, input_tokens, output_tokens, input_tokens * cached_share)
        sample_usd += float(call_usd[segments == number].sum())
    return round(token_month_usd(sample_usd / len(rows), calls, charges), 2)


def _bill_fleet(
    load: RequiredLoad, replicas: int, usd_per_hour: float | None, charges: Sequence[Charge], calls_per_s: float | None
) -> SizeCost:
    calls = (calls_per_s or 0.0) * MONTH_S
    month_usd = None if usd_per_hour is None else round(hosted_month_usd(replicas, usd_per_hour, calls, charges), 2)
    return _build_cost(month_usd, month_usd_by_token(load.scenario, load.mix, calls, charges), calls)


def _bill_managed_api(load: RequiredLoad, units: ProvisionedUnits | None, settings: CapacitySettings) -> SizeCost:
    calls = (load.mix.per_s or 0.0) * MONTH_S
    charges = [charge for charge in select_charges(settings) if not charge.hosting]
    by_token_usd = month_usd_by_token(load.scenario, load.mix, calls, charges, settings.quota.cached_share)
    usd_per_hour = settings.quota.price_unit_hour
    if units is None:
        month_usd = by_token_usd
    elif usd_per_hour is None:
        month_usd = None
    else:
        month_usd = round(hosted_month_usd(units.needed, usd_per_hour, calls, charges), 2)
    return _build_cost(month_usd, by_token_usd, calls)


def _build_cost(month_usd: float | None, by_token_usd: float | None, calls: float) -> SizeCost:
    per_request_usd = round_to_digits(month_usd / calls, 6) if month_usd is not None and calls else None
    return SizeCost(month_usd, per_request_usd, by_token_usd)


def _judge_remaining_targets(result: SizeResult, scenario: Scenario, is_judged: Callable[[Target], bool]) -> None:
    """Judges the cost targets by the bill, lists the targets that nothing here judges, and gives the verdict."""
    costs = {"cost.month": result.cost_usd.month, "cost.mean": result.cost_usd.per_request}
    unjudged = []
    for target in scenario.targets:
        if target.figure in costs:
            result.targets.append(_judge_cost(target, costs[target.figure], result))
        elif not is_judged(target):
            unjudged.append(target)
    result.declared = list(map(DeclaredFigure.parse, scenario.manifest.declared))
    result.others = judge_unmeasured(unjudged, result.declared, "sizing does not judge it")
    judgments = [*result.targets, *result.others]
    mark_close_passes(judgments, scenario.manifest.margin)
    result.verdict = overall_verdict(judgments)

    names = [judgment.full_name for judgment in result.others if not judgment.declared]
    if names:
        how = "`trilemma predict` may" if result.replicas else "`trilemma sweep` measures a managed API's latency"
        message = f"This does not judge {', '.join(names)}; {how}. --declare gives a figure from elsewhere."
        result.warnings.append(Notice("not_judged", message))


def _judge_cost(target: Target, usd: float | None, result: SizeResult) -> Judgment:
    if usd is None:
        return undecided_judgment(target, "the price is unknown")
    judgment = judge_computed(target, usd)
    if judgment.verdict is Verdict.FAIL:
        judgment.cause = MissCause.CAPACITY
        judgment.next_step = _advise_on_cost(result.replicas, result.cost_usd)
    return judgment


def _advise_on_cost(replicas: ReplicaCounts | None, cost: SizeCost) -> str:
    if cost.month_by_token is not None and cost.month is not None and cost.month_by_token < cost.month:
        return f"Paying by the token would cost {format_usd(cost.month_by_token)} a month."
    if replicas is None:
        return "Shorten prompts or answers, cache more of the input, or use a cheaper model."
    extra = f"{(replicas.headroom or 0) + replicas.spares:,} of {replicas.needed:,} replicas are headroom and spares"
    if replicas.binds == "latency":
        return f"{replicas.binding_target} sets the fleet's size, and {extra}. Relax that target, or lower those."
    return f"Throughput sets the fleet's size, and {extra}. Lower those, or shorten the requests."


# What a size rests on


def _list_assumptions(result: SizeResult, scenario: Scenario, settings: CapacitySettings) -> Iterator[str]:
    """Yields the assumptions behind a fixed fleet or a quota."""
    traffic = scenario.demand.traffic
    if result.replicas and any(target.name in MISS_ALLOWANCES for target in settings.slo.targets):
        yield "Throughput is sized for the mean load, since a target says how long a peak may be too much."
    elif traffic.trace:
        yield f"Throughput is sized for the trace's busiest {PEAK_S:g} s."
    elif traffic.stages:
        yield "Throughput is sized for the highest stage of the load."
    yield "Every reply runs to its length limit."

    if result.replicas:
        fitted = scenario.fitted
        fleet = settings.fleet
        yield f"The replicas are alike, always up, and behind a {fleet.balancer} balancer that adds no time."
        yield f"{counted(fleet.spares, 'replica')} may fail at once; the targets are judged without any spare."
        if fitted.engine.prefix_cache and fleet.balancer is not Balancer.PREFIX_AFFINITY:
            yield "For throughput, only a segment's shared prefix is cached; prefix affinity would keep more."
        if result.segments:
            yield "A segment's figures are for a pool of its own."
        if fitted.server.simulated:
            yield "The twin is of a simulated server."
        yield from (f"Twin: {text}" for text in fitted.assumed)
    else:
        terms = settings.quota
        if result.units:
            yield f"An output token counts as {terms.output_weight:g}, and a cached one as {terms.cached_weight:g}."
        yield f"{format_share(terms.cached_share)} of the input is cached. The quota counts that in full."
    if result.cost_usd.month is not None or result.cost_usd.month_by_token is not None:
        yield "A month is 730 hours of this load, with no scaling down."


def _find_unconfirmed(result: SizeResult, scenario: Scenario, settings: CapacitySettings) -> dict[str, str]:
    """Returns a sentence for each input that should be confirmed before the size is paid for, by its topic."""
    traffic = scenario.demand.traffic
    unconfirmed = {}
    if result.replicas:
        unconfirmed["statistic"] = _describe_promise(settings.slo.targets)

    has_traced_lengths = traffic.trace is not None and traffic.trace.input_tokens is not None
    if result.load and not has_traced_lengths and not all(segment.prompts for segment in traffic.segments):
        unconfirmed["lengths"] = _describe_lengths(result.load, settings)

    if not traffic.trace:
        pattern = f"{str(traffic.arrival).capitalize()} arrivals"
        if traffic.concurrency:
            pattern = "A closed loop, which slows down with the server"
        elif not traffic.stages:
            pattern += " with no peak"
        unconfirmed["load_pattern"] = f"{pattern}. --trace has real ones, and --burst adds a peak."

    if result.cost_usd.month is None:
        price_flag = "--price-input"
        if result.replicas:
            price_flag = "--price-replica-hour"
        elif result.units:
            price_flag = "--price-unit-hour"
        unconfirmed["prices"] = f"The monthly cost needs {price_flag}."

    if not settings.is_set(FleetSettings.headroom):
        headroom = format_share(settings.fleet.headroom)
        unconfirmed["headroom"] = f"{headroom} is the default; choose yours with --headroom."
    return unconfirmed


def _describe_promise(targets: Sequence[Target]) -> str:
    latency_targets = [target for target in targets if target.metric in LATENCIES]
    if not latency_targets:
        return "There is no latency target, so these replicas may be slow. Add one with --target."
    if not any(target.statistic is not Statistic.MEAN and target.share >= _TAIL_SHARE for target in latency_targets):
        return "The targets limit only typical requests. A p95 or p99 may need more replicas."
    texts = ", ".join(target.full_text for target in latency_targets)
    return f"The SLO is taken to be {texts}, over all of the load."


def _describe_lengths(load: MinuteFlow, settings: CapacitySettings) -> str:
    input_tokens = format_number(load.input_tokens_per_min / load.requests_per_min)
    output_tokens = format_number(load.output_tokens_per_min / load.requests_per_min)
    are_stated = all(part.traffic.input_tokens or part.prompt_source for part in settings.segments or [settings])
    origin = "as stated" if are_stated else "from the defaults"
    return (
        f"About {input_tokens} tokens in and {output_tokens} out a call, {origin}. --trace or --prompts has real ones."
    )
