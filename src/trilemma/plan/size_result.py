"""From bare minimums to what is needed: headroom, spares and the monthly bill, for a fleet or a managed API."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.judge.declared import Declared, left_over, mark_close
from trilemma.judge.judgement import Judgement, Verdict, exit_code_of, overall, unjudged
from trilemma.judge.targets import Target
from trilemma.plan.extrapolation import OUTSIDE
from trilemma.plan.mix import Flow, Mix, Work
from trilemma.plan.prediction import Prediction, predict
from trilemma.plan.quota import Quota, Units, UnitTerms, quota_for, units_for
from trilemma.plan.scenario import Scenario, is_overloaded
from trilemma.plan.sizing import Minimum, Sizer, fails_too_often
from trilemma.policy.balancing import MOST_REPLICAS
from trilemma.prices.month import HOURS
from trilemma.prices.rates import Prices
from trilemma.records.costs import Charge
from trilemma.records.manifest import Notice
from trilemma.twin.model import Batching
from trilemma.units import MONTH_S, counted, format_usd


@dataclass(frozen=True, kw_only=True)
class Terms:
    headroom: float
    spares: int = 0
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
    load: Flow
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
    load: Flow | None
    replica: Flow | None = None
    out_of_reach: list[Judgement] = []
    targets: list[Judgement] = []
    others: list[Judgement] = []  # targets that sizing does not judge, unless their figures are declared
    declared: list[Declared] = []
    segments: dict[str, Minimum] | dict[str, ManagedPart] = {}
    cost_usd: Bill = msgspec.field(default_factory=Bill)
    assumed: list[str] = []
    unconfirmed: dict[str, str] = {}
    warnings: list[Notice] = []
    prediction: Prediction | None = None  # with the headroom, and the spares lost


def size_fleet(scenario: Scenario, terms: Terms) -> Size:
    sizer, twin = Sizer(scenario), scenario.fitted.engine
    if too_long := [call for call in sizer.mix.calls if not twin.holds(call.input_tokens + call.output_tokens)]:
        raise InputError(
            f"no number of replicas serves this load: {len(too_long) / len(sizer.mix.calls):.1%} of its requests do "
            f"not fit in a replica's KV memory of {twin.max_kv_tokens:,} tokens; shorten them, or use a larger replica"
        )
    if sizer.mix.per_s is None and not sizer.promised and not sizer.scenario.targets:
        raise InputError("a closed loop asks for no rate, so any fleet carries it; give a latency target, or --rate")
    least = sizer.minimum()
    replicas = Replicas(
        throughput=least.throughput,
        latency=least.latency,
        needed=None,
        binds=least.binds,
        binding_target=least.binding_target,
        spares=terms.spares,
    )
    size = Size(source="simulated", replicas=replicas, load=least.load, replica=least.replica)
    size.out_of_reach = least.out_of_reach
    working = math.ceil(round(max(least.throughput, least.latency or 0) * (1 + terms.headroom), 6))
    if working > MOST_REPLICAS:
        raise InputError(f"this load needs over {MOST_REPLICAS:,} replicas, the most that are simulated; size a part")
    size.segments = {entry.name: sizer.of_segment(n).minimum() for n, entry in enumerate(scenario.manifest.segments)}
    size.prediction = predict(sizer.scenario.on(working if least.binds else sizer.nearest))
    size.warnings, size.targets = list(size.prediction.warnings), list(size.prediction.targets)
    if least.binds is None or fails_too_often(size.prediction):
        # The twin's error may leave it open, and then the verdict says so.
        size.out_of_reach = [own for own in size.targets if any(_same(own, other) for other in least.out_of_reach)]
        is_open = size.prediction.verdict is Verdict.UNDECIDED and not fails_too_often(size.prediction)
        size.verdict = Verdict.UNDECIDED if is_open else Verdict.FAIL
        replicas.binds, size.exit_code = None, 1 if size.verdict is Verdict.FAIL else 3
        return size
    replicas.needed, replicas.headroom = working + terms.spares, working - max(least.throughput, least.latency or 0)
    if least.latency is not None:
        replicas.latency_low, replicas.latency_high = sizer.latency_range(least.latency)
        if any(math.isinf(own.high or 0.0) for own in size.targets):
            replicas.latency_high = None
        size.warnings += _of_the_minimum(sizer, least.latency, replicas, size.warnings)
    doubt = math.exp(scenario.fitted.held_out.speed if scenario.fitted.held_out else 0.0)
    replicas.throughput_high = max(least.throughput, math.ceil(least.exact_throughput * doubt))
    if least.load:
        size.targets += _throughputs(scenario, sizer, working * least.replica.requests_per_min / 60, doubt)
    _bill(size, scenario, sizer.mix, terms, replicas.needed)
    if is_overloaded(size.prediction) and size.verdict is not Verdict.FAIL:
        size.verdict, size.exit_code = Verdict.UNDECIDED, 3
    if sizer.scenario.targets and sizer.promised > 1.05 * (sizer.mix.per_s or math.inf):
        size.warnings.append(Notice("not_judged", "Latency is judged at the load given, not at the throughput target."))
    return size


def size_quota(scenario: Scenario, terms: Terms) -> Size:
    """Nothing is simulated: a managed API's latency can only be measured."""

    def part(sizer: Sizer) -> ManagedPart:
        """A trace's requests, its input and its output may each peak in another minute."""
        works: tuple[Work, ...] = (lambda given, _: np.ones_like(given), lambda given, _: given, lambda _, made: made)
        load = Flow(*(msgspec.structs.astuple(sizer.peak(work).flow())[n] for n, work in enumerate(works)))
        units = None
        if unit := terms.unit:
            weighted = sizer.peak(partial(unit.weighted, cached_share=terms.cached_share)).flow()
            units = units_for(weighted, terms.cached_share, unit, terms.headroom)
        return ManagedPart(load, quota_for(load, terms.headroom), units)

    whole = part(sizer := Sizer(scenario))
    size = Size(source="computed", load=whole.load, quota=whole.quota, units=whole.units)
    size.segments = {entry.name: part(sizer.of_segment(n)) for n, entry in enumerate(scenario.manifest.segments)}
    size.warnings = list(scenario.manifest.notices)
    _bill(size, scenario, sizer.mix, terms, whole.units.needed if whole.units else None)
    return size


def _throughputs(scenario: Scenario, sizer: Sizer, calls_per_s: float, doubt: float) -> Iterator[Judgement]:
    """What the fleet can give, which is not what this load takes of it."""
    for target in (target for target in scenario.targets if target.metric == "throughput" and Sizer.takes(target)):
        figure = target.limit * calls_per_s / (sizer.calls_for(target) or 1)
        judgement = _judged(target, figure)
        judgement.segment, judgement.low, judgement.high = target.segment, figure / doubt, figure * doubt
        judgement.note = "at saturation"
        if not target.admits(figure / doubt):
            judgement.withhold("the twin's error reaches across the limit")
        yield judgement


def _same(one: Judgement, other: Judgement) -> bool:
    return (one.target, one.segment) == (other.target, other.segment)


def _of_the_minimum(sizer: Sizer, latency: int, replicas: Replicas, said: Sequence[Notice]) -> Iterator[Notice]:
    working = (replicas.needed or 0) - replicas.spares
    if replicas.latency_high and replicas.latency_high > working:
        yield Notice(
            "thin_headroom",
            f"With the twin's error, latency may need up to {counted(replicas.latency_high, 'replica')}, and the "
            f"headroom gives {working:,}. Raise --headroom, or settle it with `trilemma predict --verify`.",
        )
    if sizer.scenario.fitted.engine.batching is not Batching.CONTINUOUS:
        yield Notice("batches_wait", "This server waits to fill its batches, so headroom and spares can slow it down.")
    if not any(notice.code == OUTSIDE for notice in said):
        yield from (own for own in sizer.doubts_at(latency) if own.code == OUTSIDE)


def _bill(size: Size, scenario: Scenario, mix: Mix, terms: Terms, count: int | None) -> None:
    """A month is 730 hours of the mean load. Capacity is paid for all of them, at the size that the peak needs."""
    bill, per_s = size.cost_usd, mix.per_s
    if per_s is None and size.prediction:
        per_s = size.prediction.throughput.requests.per_s
    calls = (per_s or 0.0) * MONTH_S

    def indirect(*, hosted: bool) -> float:
        return sum(own.usd * (1 if own.per == "month" else calls) for own in terms.charges if hosted or not own.hosting)

    if count is not None and terms.usd_an_hour is not None:
        bill.month = round(count * terms.usd_an_hour * HOURS + indirect(hosted=size.replicas is not None), 2)
    if (each := _token_price(scenario, mix, terms.cached_share)) is not None:
        bill.month_by_token = round(each * calls + indirect(hosted=False), 2)
    if size.replicas is None and terms.unit is None:
        bill.month = bill.month_by_token
    bill.per_request = float(f"{bill.month / calls:.6g}") if bill.month is not None and calls else None
    figures = {"cost.month": bill.month, "cost.mean": bill.per_request}
    priced = [target for target in scenario.targets if target.name in figures and not (target.segment or target.scope)]
    size.targets += [_judged(target, figures[target.name]) for target in priced]
    sized = (lambda target: target.metric == "throughput") if size.replicas is None else Sizer.takes
    size.declared = list(map(Declared.parse, scenario.manifest.declared))
    rest = [target for target in scenario.targets if target not in priced and not sized(target)]
    size.others = left_over(rest, size.declared, "sizing does not judge it")
    mark_close([*size.targets, *size.others], scenario.manifest.margin)
    for own in (own for own in size.targets if own.verdict is Verdict.FAIL and own.unit == "usd"):
        own.cause, own.next_step = "capacity", _cheaper(size)
    if others := [own.full_name for own in size.others if not own.declared]:
        how = "`trilemma sweep` measures a managed API's latency" if size.replicas is None else "`trilemma predict` may"
        size.warnings.append(Notice("not_judged", f"This does not judge {', '.join(others)}; {how}."))
    size.verdict = overall([*size.targets, *(own for own in size.others if own.declared)])
    size.exit_code = exit_code_of(size.verdict)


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


def _judged(target: Target, figure: float | None) -> Judgement:
    judgement = unjudged(target, "the price is unknown" if figure is None else None)
    if figure is not None:
        judgement.measured = judgement.low = judgement.high = figure
        judgement.verdict = Verdict.PASS if target.admits(figure) else Verdict.FAIL
    return judgement
