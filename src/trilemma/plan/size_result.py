"""From bare minimums to what is needed: headroom, spares and the monthly bill, for a fleet or a managed API."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.judge.targets import Target
from trilemma.judge.verdicts import Judgement, Verdict, overall, unjudged
from trilemma.plan.balancers import MOST_REPLICAS
from trilemma.plan.capacity import Flow, Mix
from trilemma.plan.extrapolation import OUTSIDE
from trilemma.plan.prediction import Prediction, Scenario, predict
from trilemma.plan.quota import Quota, Units, UnitTerms, quota_for, units_for
from trilemma.plan.sizing import Minimum, Sizer
from trilemma.prices.rates import Prices
from trilemma.records.manifest import Notice
from trilemma.units import MONTH_S, counted

_HOURS = MONTH_S / 3600


@dataclass(frozen=True, kw_only=True)
class Terms:
    headroom: float
    spares: int = 0
    usd_an_hour: float | None = None  # of a replica, or of a unit
    unit: UnitTerms | None = None
    cached_share: float = 0.0


class Replicas(msgspec.Struct, kw_only=True):
    """`latency_low` and `latency_high` are `latency` with the twin's error and chance at their kindest and harshest."""

    throughput: int
    latency: int | None
    needed: int | None
    binds: str | None
    binding_target: str | None
    latency_low: int | None = None
    latency_high: int | None = None
    headroom: int | None = None
    spares: int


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
    segments: dict[str, Minimum] | dict[str, ManagedPart] = {}
    cost_usd: Bill = msgspec.field(default_factory=Bill)
    assumed: list[str] = []
    unconfirmed: dict[str, str] = {}
    warnings: list[Notice] = []
    prediction: Prediction | None = None  # with the headroom, and the spares lost


def size_fleet(scenario: Scenario, terms: Terms) -> Size:
    sizer = Sizer(scenario)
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
    size.prediction = predict(sizer.scenario.on(working if least.binds else sizer.most_tried))
    size.warnings, size.targets = list(size.prediction.warnings), list(size.prediction.targets)
    if least.binds is None or not least.replica.requests_per_min:
        # The twin's error may leave it open, and then the verdict says so.
        size.out_of_reach = [own for own in size.targets if any(_same(own, other) for other in least.out_of_reach)]
        size.verdict = Verdict.FAIL if size.prediction.verdict in (Verdict.FAIL, None) else Verdict.UNDECIDED
        replicas.binds, size.exit_code = None, 1 if size.verdict is Verdict.FAIL else 3
        return size
    replicas.needed, replicas.headroom = working + terms.spares, working - max(least.throughput, least.latency or 0)
    if least.latency is not None:
        replicas.latency_low, replicas.latency_high = sizer.latency_range(least.latency)
        size.warnings += _of_the_minimum(sizer, least.latency, replicas, size.warnings)
    _bill(size, scenario, sizer.mix, terms, replicas.needed)
    return size


def size_quota(scenario: Scenario, terms: Terms) -> Size:
    """Nothing is simulated: a managed API's latency can only be measured."""

    def part(sizer: Sizer) -> ManagedPart:
        load = sizer.mix.flow(sizer.wanted())
        units = units_for(load, terms.cached_share, terms.unit, terms.headroom) if terms.unit else None
        return ManagedPart(load, quota_for(load, terms.headroom), units)

    whole = part(sizer := Sizer(scenario))
    size = Size(source="computed", load=whole.load, quota=whole.quota, units=whole.units)
    size.segments = {entry.name: part(sizer.of_segment(n)) for n, entry in enumerate(scenario.manifest.segments)}
    size.warnings = list(scenario.manifest.notices)
    _bill(size, scenario, sizer.mix, terms, whole.units.needed if whole.units else None)
    return size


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
    if not any(notice.code == OUTSIDE for notice in said):
        yield from (own for own in sizer.doubts_at(latency) if own.code == OUTSIDE)


def _bill(size: Size, scenario: Scenario, mix: Mix, terms: Terms, count: int | None) -> None:
    """A month is 730 hours of the mean load. Capacity is paid for all of them, at the size that the peak needs."""
    bill, offered = size.cost_usd, mix.offered()
    per_s = offered[0] if offered else size.prediction and size.prediction.throughput.requests.per_s
    calls = (per_s or 0.0) * MONTH_S
    if count is not None and terms.usd_an_hour is not None:
        bill.month = round(count * terms.usd_an_hour * _HOURS, 2)
    if (each := _token_price(scenario, mix, terms.cached_share)) is not None:
        bill.month_by_token = round(each * calls, 2)
    if size.replicas is None and terms.unit is None:
        bill.month = bill.month_by_token
    bill.per_request = float(f"{bill.month / calls:.6g}") if bill.month is not None and calls else None
    figures = {"cost.month": bill.month, "cost.mean": bill.per_request}
    priced = [target for target in scenario.targets if target.name in figures and not (target.segment or target.scope)]
    size.targets += [_judged(target, figures[target.name]) for target in priced]
    sized = (lambda target: target.metric == "throughput") if size.replicas is None else Sizer.takes
    if others := [target.full_text for target in scenario.targets if target not in priced and not sized(target)]:
        how = "`trilemma sweep` measures a managed API's latency" if size.replicas is None else "`trilemma predict` may"
        size.warnings.append(Notice("not_judged", f"This does not judge {', '.join(others)}; {how}."))
    size.verdict = overall(size.targets)
    size.exit_code = {Verdict.FAIL: 1, Verdict.UNDECIDED: 3}.get(size.verdict or Verdict.PASS, 0)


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
