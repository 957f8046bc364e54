"""A size with its verdict and its monthly bill, for a plain fleet or a managed API."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from trilemma.analysis.targets import MISS_ALLOWANCES, Target
from trilemma.analysis.verdict import (
    DeclaredFigure,
    Judgement,
    Verdict,
    decide_exit_code,
    judge_unmeasured,
    mark_close_passes,
    overall_verdict,
    undecided_judgement,
)
from trilemma.capacity.simulator.scenario import Scenario, is_overloaded
from trilemma.errors import InputError
from trilemma.plan.prediction import Prediction
from trilemma.plan.quota import Quota, Units, UnitTerms, quota_for, units_for
from trilemma.plan.size_load import Load, is_promised_throughput, segment_alone
from trilemma.plan.size_range import latency_range
from trilemma.plan.size_verdict import Judged, computed, confirm, fails_too_often, raised_notice, speed_doubt
from trilemma.plan.sizing import Minimum, Reserve, Sizing, is_sized_for, size_replicas
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.pricing.monthly import HOURS_PER_MONTH
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Charge, Notice
from trilemma.twin.demand import MinuteFlow, Mix
from trilemma.twin.fitted import OUTSIDE_RANGE, depends_on_prefix_cache, with_prefix_cache
from trilemma.twin.settings import Batching
from trilemma.units import MONTH_S, counted, format_usd


@dataclass(frozen=True, kw_only=True)
class Terms:
    reserve: Reserve
    usd_an_hour: float | None = None  # of a replica, or of a unit
    unit: UnitTerms | None = None
    cached_share: float = 0.0
    charges: Sequence[Charge] = ()


class Replicas(msgspec.Struct, kw_only=True):
    """The `low` and `high` counts are with the twin's error and chance at their kindest and harshest."""

    throughput: int
    latency: int | None
    needed: int | None
    binds: str | None
    binding_target: str | None
    throughput_high: int | None = None
    latency_low: int | None = None
    latency_high: int | None = None
    headroom: int | None = None
    spares: int
    pools: list[str] = []  # of a deployment: the counts are what each of these keeps at all times


class Bill(msgspec.Struct):
    month: float | None = None
    per_request: float | None = None
    month_by_token: float | None = None  # at token prices, for comparison


class ManagedPart(msgspec.Struct):
    load: MinuteFlow
    quota: Quota
    units: Units | None


class Size(msgspec.Struct, kw_only=True):
    """With a twin it has `replicas`, and without one a `quota`. `load` is at the peak."""

    verdict: Verdict | None = None
    exit_code: int = 0
    source: str
    replicas: Replicas | None = None
    quota: Quota | None = None
    units: Units | None = None
    load: MinuteFlow | None
    replica: MinuteFlow | None = None
    out_of_reach: list[Judgement] = []
    targets: list[Judgement] = []
    others: list[Judgement] = []  # targets that sizing does not judge, unless their figures are declared
    declared: list[DeclaredFigure] = []
    segments: dict[str, Minimum] | dict[str, ManagedPart] = {}
    cost_usd: Bill = msgspec.field(default_factory=Bill)
    assumed: list[str] = []
    unconfirmed: dict[str, str] = {}
    warnings: list[Notice] = []
    prediction: Prediction | None = None  # with the headroom, and the spares lost


def replicas_of(sizing: Sizing, judged: Judged, reserve: Reserve) -> Replicas:
    minimum = sizing.minimum
    replicas = Replicas(
        throughput=minimum.throughput,
        latency=minimum.latency,
        needed=None,
        binds=minimum.binds,
        binding_target=minimum.binding_target,
        spares=reserve.spares,
    )
    if sizing.needed is not None:
        replicas.needed = judged.working + reserve.spares
        replicas.headroom = judged.working - max(minimum.throughput, minimum.latency or 0)
    return replicas


def size_fleet(scenario: Scenario, terms: Terms, *, may_lengthen: bool) -> Size:
    load = Load(scenario)
    _check_sizable(load)
    sized = replace(scenario, targets=[target for target in scenario.targets if _is_simulated(target)])
    sizing = size_replicas(sized, terms.reserve)
    if sizing.working > MAX_REPLICAS or sizing.minimum.throughput > MAX_REPLICAS:
        raise InputError(f"this load needs over {MAX_REPLICAS:,} replicas, the most that are simulated; size a part")
    judged = confirm(sized, sizing, terms.reserve.spares, may_lengthen=may_lengthen)
    prediction = judged.prediction
    replicas = replicas_of(sizing, judged, terms.reserve)
    size = Size(
        source="simulated",
        replicas=replicas,
        load=sizing.minimum.load,
        replica=sizing.minimum.replica,
        targets=list(prediction.targets),
        warnings=[*prediction.warnings, *raised_notice(sizing, judged)],
        prediction=prediction,
    )
    size.segments = {
        entry.name: size_replicas(segment_alone(sized, number), terms.reserve).minimum
        for number, entry in enumerate(scenario.manifest.segments)
    }
    is_failing = fails_too_often(prediction) and not any(target.name in MISS_ALLOWANCES for target in sized.targets)
    if replicas.needed is None or is_failing:
        replicas.needed = replicas.headroom = replicas.binds = None
        size.out_of_reach = [target for target in size.targets if target.full_name in sizing.minimum.out_of_reach]
        # The twin's error may leave it open, and then the verdict says so.
        is_open = prediction.verdict is Verdict.UNDECIDED and not is_failing
        size.verdict = Verdict.UNDECIDED if is_open else Verdict.FAIL
        size.exit_code = decide_exit_code(size.verdict)
        return size
    _add_ranges(size, replicas, sized, sizing)
    if depends_on_prefix_cache(sized.fitted, sized.demand, judged.part.calls):
        _add_the_count_with_a_cache(size, replicas, sized, terms.reserve)
    _bill(size, scenario, load.mix, terms, replicas.needed)
    if is_overloaded(prediction) and size.verdict is not Verdict.FAIL:
        size.verdict = Verdict.UNDECIDED
        size.exit_code = decide_exit_code(size.verdict)
    if replicas.latency is not None and load.promised > 1.05 * (load.mix.per_s or math.inf):
        size.warnings.append(Notice("not_judged", "Latency is judged at the load given, not at the throughput target."))
    return size


def size_quota(scenario: Scenario, terms: Terms) -> Size:
    """Nothing is simulated: a managed API's latency can only be measured."""
    load = Load(scenario)
    whole = _managed_part(load, terms)
    size = Size(source="computed", load=whole.load, quota=whole.quota, units=whole.units)
    size.segments = {
        entry.name: _managed_part(Load(segment_alone(scenario, number)), terms)
        for number, entry in enumerate(scenario.manifest.segments)
    }
    size.warnings = list(scenario.manifest.notices)
    for target in load.throughput_targets:
        most_calls_per_s = whole.quota.requests_per_min / 60
        judgement = computed(target, target.limit * most_calls_per_s / (load.calls_for(target) or 1))
        judgement.verdict = Verdict.PASS  # even with no headroom, when the figure is the limit itself
        judgement.note = "the quota is sized for it"
        size.targets.append(judgement)
    _bill(size, scenario, load.mix, terms, whole.units.needed if whole.units else None)
    return size


def month_by_token(scenario: Scenario, mix: Mix, charges: Sequence[Charge]) -> float | None:
    """Returns what a month of an open loop costs at the run's token prices, or None if it has none."""
    return _month_by_token(_token_price(scenario, mix, 0.0), (mix.per_s or 0.0) * MONTH_S, charges)


def _month_by_token(call_usd: float | None, calls: float, charges: Sequence[Charge]) -> float | None:
    if call_usd is None:
        return None
    return round(call_usd * calls + _indirect([charge for charge in charges if not charge.hosting], calls), 2)


def _indirect(charges: Sequence[Charge], calls: float) -> float:
    return sum(charge.usd if charge.per == "month" else charge.usd * calls for charge in charges)


def _managed_part(load: Load, terms: Terms) -> ManagedPart:
    """A trace's requests, its input and its output may each peak in another minute."""
    peak = MinuteFlow(
        load.peak(lambda inputs, _: np.ones_like(inputs)).flow().requests_per_min,
        load.peak(lambda inputs, _: inputs).flow().input_tokens_per_min,
        load.peak(lambda _, outputs: outputs).flow().output_tokens_per_min,
    )
    units = None
    if terms.unit:
        weighted = load.peak(partial(terms.unit.weighted, cached_share=terms.cached_share)).flow()
        units = units_for(weighted, terms.cached_share, terms.unit, terms.reserve.headroom)
    return ManagedPart(peak, quota_for(peak, terms.reserve.headroom), units)


def _is_simulated(target: Target) -> bool:
    return is_sized_for(target) or is_promised_throughput(target)


def _check_sizable(load: Load) -> None:
    twin = load.scenario.fitted.engine
    calls = load.mix.calls
    if too_long := [call for call in calls if not twin.holds(call.input_tokens + call.output_tokens)]:
        raise InputError(
            f"no number of replicas serves this load: {len(too_long) / len(calls):.1%} of its requests do "
            f"not fit in a replica's {twin.length_limit}; shorten them, or use a larger replica"
        )
    if load.mix.per_s is None and not any(map(_is_simulated, load.scenario.targets)):
        raise InputError("a closed loop asks for no rate, so any fleet carries it; give a latency target, or --rate")


def _add_ranges(size: Size, replicas: Replicas, scenario: Scenario, sizing: Sizing) -> None:
    """Adds the counts with the twin's error, and the warnings that follow from them."""
    exact = sizing.minimum.exact_throughput
    replicas.throughput_high = max(replicas.throughput, math.ceil(exact * speed_doubt(scenario)))
    if replicas.latency is None:
        return
    span = latency_range(scenario, sizing.lowest_tried, replicas.latency)
    replicas.latency_low = span.low
    replicas.latency_high = span.high
    if any(math.isinf(judgement.high or 0.0) and judgement.unit == "ms" for judgement in size.targets):
        replicas.latency_high = None
    if not any(notice.code == OUTSIDE_RANGE for notice in size.warnings):
        size.warnings += [notice for notice in span.doubts if notice.code == OUTSIDE_RANGE]
    size.warnings += _about_the_headroom(scenario, replicas)


def _add_the_count_with_a_cache(size: Size, replicas: Replicas, scenario: Scenario, reserve: Reserve) -> None:
    """The twin does not know whether the server has a prefix cache, and was sized without one."""
    cached = size_replicas(scenario.with_engine("", with_prefix_cache(scenario.fitted)), reserve)
    if cached.needed is None or cached.needed == replicas.needed:
        return
    if replicas.latency_low is not None and cached.minimum.latency is not None:
        replicas.latency_low = min(replicas.latency_low, cached.minimum.latency)
    message = (
        f"This size assumes that the server has no prefix cache. If it has one, the count is {cached.needed:,} in "
        f"place of {replicas.needed:,}. Settle that before you pay for them."
    )
    size.warnings.append(Notice("size_depends_on_cache", message))


def _about_the_headroom(scenario: Scenario, replicas: Replicas) -> Iterator[Notice]:
    working = (replicas.needed or 0) - replicas.spares
    if replicas.latency_high and replicas.latency_high > working:
        yield Notice(
            "thin_headroom",
            f"With the twin's error, latency may need up to {counted(replicas.latency_high, 'replica')}, and the "
            f"headroom gives {working:,}. Raise --headroom, or settle it with `trilemma predict --verify`.",
        )
    if scenario.fitted.engine.batching is not Batching.CONTINUOUS:
        yield Notice("batches_wait", "This server waits to fill its batches, so headroom and spares can slow it down.")


def _bill(size: Size, scenario: Scenario, mix: Mix, terms: Terms, count: int | None) -> None:
    """Adds the bill and the verdict. A month is 730 hours of the mean load, on the capacity that the peak needs."""
    bill = size.cost_usd
    per_s = mix.per_s
    if per_s is None and size.prediction:
        per_s = size.prediction.throughput.requests.per_s
    calls = (per_s or 0.0) * MONTH_S
    if count is not None and terms.usd_an_hour is not None:
        charges = [charge for charge in terms.charges if size.replicas is not None or not charge.hosting]
        bill.month = round(count * terms.usd_an_hour * HOURS_PER_MONTH + _indirect(charges, calls), 2)
    bill.month_by_token = _month_by_token(_token_price(scenario, mix, terms.cached_share), calls, terms.charges)
    if size.replicas is None and terms.unit is None:
        bill.month = bill.month_by_token
    if bill.month is not None and calls:
        bill.per_request = float(f"{bill.month / calls:.6g}")

    figures = {"cost.month": bill.month, "cost.mean": bill.per_request}
    is_judged = is_promised_throughput if size.replicas is None else _is_simulated
    rest = []
    for target in scenario.targets:
        if target.name in figures and not target.segment and not target.scope:
            size.targets.append(_judged_cost(target, figures[target.name], size))
        elif not is_judged(target):
            rest.append(target)
    size.declared = list(map(DeclaredFigure.parse, scenario.manifest.declared))
    size.others = judge_unmeasured(rest, size.declared, "sizing does not judge it")
    mark_close_passes([*size.targets, *size.others], scenario.manifest.margin)
    if names := [judgement.full_name for judgement in size.others if not judgement.declared]:
        how = "`trilemma sweep` measures a managed API's latency" if size.replicas is None else "`trilemma predict` may"
        message = f"This does not judge {', '.join(names)}; {how}. --declare gives a figure from elsewhere."
        size.warnings.append(Notice("not_judged", message))
    size.verdict = overall_verdict([*size.targets, *size.others])
    size.exit_code = decide_exit_code(size.verdict)


def _judged_cost(target: Target, figure: float | None, size: Size) -> Judgement:
    if figure is None:
        return undecided_judgement(target, "the price is unknown")
    judgement = computed(target, figure)
    if judgement.verdict is Verdict.FAIL:
        judgement.cause = "capacity"
        judgement.next_step = _cheaper(size)
    return judgement


def _cheaper(size: Size) -> str:
    replicas, bill = size.replicas, size.cost_usd
    if bill.month_by_token is not None and bill.month is not None and bill.month_by_token < bill.month:
        return f"Paying by the token would cost {format_usd(bill.month_by_token)} a month."
    if replicas is None:
        return "Shorten prompts or answers, cache more of the input, or use a cheaper model."
    extra = f"{(replicas.headroom or 0) + replicas.spares:,} of {replicas.needed:,} replicas are headroom and spares"
    if replicas.binds == "latency":
        return f"{replicas.binding_target} sets the fleet's size, and {extra}. Relax that target, or lower those."
    return f"Throughput sets the fleet's size, and {extra}. Lower those, or shorten the requests."


def _token_price(scenario: Scenario, mix: Mix, cached_share: float) -> float | None:
    manifest = scenario.manifest
    stored = [entry.prices for entry in manifest.segments] or [manifest.prices]
    if not all(stored) or not mix.calls:
        return None
    given, made, segments = np.array([(call.input_tokens, call.output_tokens, call.segment) for call in mix.calls]).T
    costs = (
        msgspec.convert(own, Prices).cost(manifest.started_unix, given, made, given * cached_share) for own in stored
    )
    return sum(float(cost[segments == number].sum()) for number, cost in enumerate(costs)) / len(given)
