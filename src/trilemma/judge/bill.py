"""A run's money: each unit's cost, the month's bill, the other way of paying, and what would move them."""

from collections.abc import Iterator

import msgspec
import numpy as np

from trilemma.judge.cache_hits import cache_warnings, cost_basis
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.targets import LATENCIES, TENANT
from trilemma.prices.charging import STATED, how_to_price
from trilemma.pricing.monthly import round_cost, unit_cost
from trilemma.records.manifest import Notice
from trilemma.units import format_usd

_MOST_NAMED = 5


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


def cost_of(part: Part) -> Cost:
    sample, cost = part.calls, part.calls.cost
    if cost is None:
        return Cost()
    total, probes = float(cost[sample.in_window].sum()), part.cold.cost if part.cold else None
    given, made = (float(np.nansum(sample.table[f"{side}_tokens"][sample.ok])) for side in ("input", "output"))
    tasks = part.tasks.series("cost") if part.tasks else np.empty(0)
    return Cost(
        total=round_cost(total),
        per_request=round_cost(float(cost[sample.ok].mean())) if sample.ok.any() else None,
        spent=round_cost(float(cost.sum()) + (0.0 if probes is None else float(probes.sum()))),
        prices=_basis(sample),
        per_task=round_cost(float(tasks.mean())) if len(tasks) else None,
        per_good_request=unit_cost(total, _good_requests(part)),
        per_million_tokens=unit_cost(total, (given + made) / 1e6),
        per_million_output_tokens=unit_cost(total, made / 1e6),
        month=round_cost(sample.spending.monthly(cost)),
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


# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.monthly import build_bill as bill_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import unit_cost as per  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import round_cost as rounded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.monthly import MonthlyBill as MonthlyBill  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'bill_of': ('trilemma.pricing.monthly', 'build_bill'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'per': ('trilemma.pricing.monthly', 'unit_cost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rounded': ('trilemma.pricing.monthly', 'round_cost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MonthlyBill': ('trilemma.pricing.monthly', 'MonthlyBill'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
