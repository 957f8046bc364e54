"""A run's money: each unit's cost, the month's bill, the other way of paying, and what would move them."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from trilemma.judge.cache_hits import cache_warnings, cost_basis
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.spending import OUTPUT_WEIGHT
from trilemma.judge.targets import LATENCIES, TENANT
from trilemma.prices.charging import STATED, how_to_price
from trilemma.prices.month import Month
from trilemma.records.costs import PayFor
from trilemma.records.manifest import Notice
from trilemma.units import MONTH_S, format_number, format_share, format_usd

_VOLUMES, _PRICES = (0.5, 2.0, 10.0), (0.8, 1.2)
_MOST_STEPS, _SERVED = 30, 0.9
_MOST_NAMED = 5
_UNSERVED = "Over a tenth of the requests failed. Serving them all may take more replicas than this."


class Cost(msgspec.Struct):
    total: float | None = None
    per_request: float | None = None
    spent: float | None = None
    prices: str | None = None
    per_task: float | None = None
    per_good_request: float | None = None
    per_million_tokens: float | None = None
    per_million_output_tokens: float | None = None
    month: float | None = None


class BillLine(msgspec.Struct):
    name: str
    month: float
    share: float
    fixed: bool


class Alternative(msgspec.Struct):
    pay_for: PayFor
    month: float
    replicas: int | None


class BreakEven(msgspec.Struct):
    """Null where hosting never wins. It is `shown` if the replicas are known to carry that much."""

    monthly_requests: float | None = None
    requests_per_s: float | None = None
    always_from: float | None = None
    replicas: int | None = None
    shown: bool = False


class WhatIf(msgspec.Struct):
    change: str
    month: float
    alternative_month: float | None


class BothWays(msgspec.Struct):
    monthly_requests: float
    tokens: float
    replicas: float


class MonthlyBill(msgspec.Struct, kw_only=True):
    pay_for: PayFor
    month: float
    monthly_requests: float
    volume: str
    utilisation: float
    replicas: int | None
    capacity_used: float | None
    lines: list[BillLine]
    alternative: Alternative | None
    break_even: BreakEven | None
    what_if: list[WhatIf]
    curve: list[BothWays]
    assumed: list[str]


def cost_of(part: Part) -> Cost:
    sample, cost = part.calls, part.calls.cost
    if cost is None:
        return Cost()
    total, probes = float(cost[sample.in_window].sum()), part.cold.cost if part.cold else None
    given, made = (float(np.nansum(sample.table[f"{side}_tokens"][sample.ok])) for side in ("input", "output"))
    tasks = part.tasks.series("cost") if part.tasks else np.empty(0)
    return Cost(
        total=rounded(total),
        per_request=rounded(float(cost[sample.ok].mean())) if sample.ok.any() else None,
        spent=rounded(float(cost.sum()) + (0.0 if probes is None else float(probes.sum()))),
        prices=_basis(sample),
        per_task=rounded(float(tasks.mean())) if len(tasks) else None,
        per_good_request=per(total, _good_requests(part)),
        per_million_tokens=per(total, (given + made) / 1e6),
        per_million_output_tokens=per(total, made / 1e6),
        month=rounded(sample.spending.monthly(cost)),
    )


def bill_of(month: Month, volume: str, seen_rate: float | None, served: float = 1.0) -> MonthlyBill:
    """`seen_rate` is of successes, and `served` their share of the requests."""
    costs, own = month.costs, month.costs.pay_for
    other: PayFor = "tokens" if own == "replicas" else "replicas"
    both = costs.can_host and not costs.lacks_power and month.token_usd is not None
    total, hosted = month.total(own), own == "replicas"
    lines = [BillLine(o.name, round(o.usd, 6), round(o.usd / (total or 1), 6), o.fixed) for o in month.lines(own)]
    used = month.requests / (month.replicas * costs.replica_rate * MONTH_S) if hosted and costs.replica_rate else None
    crossing = _break_even(month, seen_rate) if both else None
    return MonthlyBill(
        pay_for=own,
        month=round(total, 6),
        monthly_requests=round(month.requests, 3),
        volume=volume,
        utilisation=costs.utilisation,
        replicas=month.replicas if hosted else None,
        capacity_used=rounded(used),
        lines=sorted(lines, key=lambda line: -line.month),
        alternative=Alternative(other, round(month.total(other), 6), None if hosted else month.replicas)
        if both
        else None,
        break_even=crossing,
        curve=list(_curve(month, crossing)) if crossing else [],
        what_if=[
            WhatIf(change, round(changed.total(own), 6), round(changed.total(other), 6) if both else None)
            for change, changed in _changes(month, both=both)
        ],
        assumed=[*_assumptions(month, volume), *[_UNSERVED] * (hosted and served < _SERVED)],
    )


def cost_warnings(sample: Sample) -> Iterator[Notice]:
    spending, costs = sample.spending, sample.spending.costs
    yield from cache_warnings(sample)
    if spending.unpriced:
        yield _unpriced_warning(spending.unpriced, is_recorded=spending.as_recorded is not None)
    if costs.lacks_power:
        yield Notice(
            "energy_unknown",
            "Energy has a price, and no power was read, so the bill lacks it. Give --replica-watts, or --gpus.",
        )
    if spending.outgrows_the_run and spending.month:
        yield Notice(
            "volume_untested",
            f"The month has more traffic than this run, so it is priced with {spending.month.replicas:,} replicas, "
            "each as busy as these were. Fewer may do: give --replica-rate, which `trilemma sweep` finds.",
        )


def _unpriced_warning(counts: dict[str, int], *, is_recorded: bool) -> Notice:
    names = sorted(counts, key=counts.__getitem__, reverse=True)
    listed = ", ".join(f"{name} ({counts[name]:,})" for name in names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED:,} more"
    if is_recorded:
        fix = how_to_price(names[0], tier_key="its pool price_tier_factor", usage_key="its pool price_usage")
    else:
        fix = how_to_price(names[0], tier_key="--price-tier-factor", usage_key="--price-usage")
    return Notice(
        "usage_unpriced",
        f"Replies reported usage that has no price: {listed}. The cost lacks it, so no cost target can pass. {fix}",
    )


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.13g}")


def per(total: float, count: float | None) -> float | None:
    return rounded(total / count) if count else None


def _basis(sample: Sample) -> str:
    if sample.table.course:
        return "each pool's prices"
    costs, prices = sample.spending.costs, sample.spending.prices or {}
    parts = list(dict.fromkeys(own.entry for own in prices.values())) if costs.pay_for == "tokens" else []
    if (gateway := sample.manifest.gateway) and not prices and costs.pay_for == "tokens":
        parts = list(dict.fromkeys(f"{own.pool}: {own.prices}" for own in gateway.routes.values() if own.prices))
    if costs.pay_for == "tokens" and STATED in (sample.spending.by_kind or {}):
        parts.insert(0, "as the replies state it")
    if costs.pay_for == "replicas":
        parts += [f"{format_usd(costs.replica_hour)} a replica hour"] if costs.replica_hour is not None else []
        parts += [f"${costs.kwh:g} a kWh"] if costs.kwh is not None else []
    if cached := cost_basis(sample):
        parts.append(cached)
    return "; ".join(parts + ["with indirect costs"] * bool(costs.charges))


def _good_requests(part: Part) -> int | None:
    """Successes within every latency limit, and right where they were scored. None if a limit cannot be checked."""
    run, count = part.run if part.is_tenant and part.run else part, 0
    for leaf in run.leaves:
        sample, targets = leaf.calls, [*leaf.targets, *part.targets * part.is_tenant]
        good = sample.within_limits(own for own in targets if own.metric in LATENCIES and own.scope is None)
        if good is None:
            return None
        if part.is_tenant:
            good &= sample.table["tenant"] == sample.table.tenants.index(str(part.name).removeprefix(TENANT))
        wrong = sample.table["score"] < 1 if "score" in sample.table.columns else np.False_
        count += int((good & sample.ok & ~wrong).sum())
    return count


def _break_even(month: Month, seen_rate: float | None) -> BreakEven:
    """A load that was merely seen is no limit, so it must not rule hosting out."""
    costs = month.costs
    if (found := replace(month, replica_rate=costs.replica_rate).break_even()) is None:
        return BreakEven(shown=True)
    busy_rate = found.first / MONTH_S / costs.utilisation
    shown = costs.replica_rate is not None or (costs.pay_for == "replicas" and busy_rate <= (seen_rate or 0))
    always = round(found.always, 3) if costs.replica_rate else None
    return BreakEven(round(found.first, 3), rounded(busy_rate), always, found.replicas, shown)


def _curve(month: Month, crossing: BreakEven) -> Iterator[BothWays]:
    """On the same terms as the break-even, with a point on each side of every step."""
    month, end = (
        replace(month, replica_rate=month.costs.replica_rate),
        1.6 * max(month.requests, crossing.monthly_requests or 0),
    )
    steps = int(end / month.capacity)
    edges = (
        [n * month.capacity * side for n in range(1, steps + 1) for side in (1, 1 + 1e-5)]
        if steps <= _MOST_STEPS
        else []
    )
    for requests in (0.0, *edges, end):
        own = replace(month, requests=requests)
        yield BothWays(round(requests, 3), round(own.total("tokens"), 6), round(own.total("replicas"), 6))


def _changes(month: Month, *, both: bool) -> Iterator[tuple[str, Month]]:
    costs = month.costs
    for factor in _VOLUMES:
        yield f"volume x{factor:g}", replace(month, requests=month.requests * factor)
    for factor in _PRICES if month.token_usd and (both or costs.pay_for == "tokens") else ():
        prices = {kind: usd * factor for kind, usd in (month.token_usd or {}).items()}
        yield f"token prices {factor - 1:+.0%}", replace(month, token_usd=prices)
    for factor in _PRICES if costs.replica_hour and (both or costs.pay_for == "replicas") else ():
        dearer = msgspec.structs.replace(costs, replica_hour=(costs.replica_hour or 0) * factor)
        yield f"replica price {factor - 1:+.0%}", replace(month, costs=dearer)


def _assumptions(month: Month, volume: str) -> Iterator[str]:
    costs = month.costs
    hours = "730 hours" if costs.utilisation == 1 else f"{format_share(costs.utilisation)} of 730 hours"
    if volume == "stated":
        yield f"A month has the stated {month.requests:,.0f} requests, like this run's and spread over {hours}."
    else:
        yield f"A month is {hours} of this load; --monthly-requests or --utilisation states your own."
    if month.fixed:
        yield f"Fixed costs fall on the successes by their tokens, an output token counting as {OUTPUT_WEIGHT}."
    if not costs.can_host:
        return
    yield f"Replicas are paid for all month, and at least {costs.replicas:,} of them."
    if costs.replica_rate:
        yield f"A replica carries {costs.replica_rate:g} requests a second, as stated."
    elif month.replica_rate:
        yield (
            f"A replica carries the {format_number(month.replica_rate)} requests a second that it did here. If it "
            "can carry more, larger volumes are priced high; --replica-rate states its limit."
        )
    else:
        yield "Nothing says that these replicas can carry the load; --replica-rate states what one can."
    if costs.kwh is not None and costs.replica_watts is not None:
        origin = "as its GPUs and CPU did in this run" if costs.watts_measured else "as stated"
        watts = format_number(costs.replica_watts)
        yield f"A replica draws {watts} W all month, {origin}, times a PUE of {costs.pue:g}."
    if month.token_usd is not None:
        yield "Tokens and replicas are compared on cost alone, for the same token counts, speed and quality."
