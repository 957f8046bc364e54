"""The monthly bill of a run, a sized fleet or a gateway: paid by the token or by the replica, at any volume.

A month is 730 hours. Replicas are paid for around the clock and come in whole numbers, so their cost rises in steps.
`MonthModel` is the arithmetic, and `build_bill` turns it into the bill that reports show.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from trilemma.records.manifest import Charge, Costs, PayFor
from trilemma.units import MONTH_S, format_number, format_share

HOURS_PER_MONTH = MONTH_S / 3600
OUTPUT_TOKEN_WEIGHT = 4  # in input tokens, when fixed costs are shared out: about the ratio of providers' prices

_WHAT_IF_VOLUMES = (0.5, 2.0, 10.0)
_WHAT_IF_PRICES = (0.8, 1.2)
_MAX_CURVE_STEPS = 30
_CURVE_OVERSHOOT = 1.6  # how far the curve goes beyond the volume or the break-even point
_MIN_SERVED_SHARE = 0.9


class CostItem(NamedTuple):
    """One item of a month's cost. A `fixed` one does not grow with each request."""

    name: str
    usd: float
    fixed: bool


class BreakEvenVolume(NamedTuple):
    """The requests a month at which hosting `first` becomes cheaper than tokens, and from which it `always` is.

    Between the two, each further replica may tip the balance back for a while.
    """

    first: float
    always: float
    replicas: int


@dataclass(frozen=True)
class MonthModel:
    """A month of traffic with its prices."""

    costs: Costs
    requests: float
    replica_rate: float | None = None  # the requests a second that one replica is taken to carry
    token_usd: dict[str, float] | None = None  # what one request's tokens cost, by kind of token

    @classmethod
    def from_load(
        cls, costs: Costs, rate: float | None, served_rate: float | None, token_usd: dict[str, float] | None
    ) -> "MonthModel | None":
        """Returns the month of a load at `rate`, or None if its volume is unknown.

        Without a stated capacity, the replicas are taken to carry just the rate that they served.
        """
        requests = costs.monthly_requests or (rate or 0) * MONTH_S * costs.utilisation
        if not requests:
            return None
        replica_rate = costs.replica_rate
        if not replica_rate and served_rate and costs.pay_for == "replicas":
            replica_rate = served_rate / costs.replicas
        return cls(costs, requests, replica_rate, token_usd)

    @property
    def capacity(self) -> float:
        """The requests that one replica carries in a month."""
        return (self.replica_rate or math.inf) * MONTH_S * self.costs.utilisation

    @property
    def replicas(self) -> int:
        """The replicas that the month needs, and never fewer than were stated."""
        return max(self.costs.replicas, math.ceil(round(self.requests / self.capacity, 6)))

    @property
    def fixed(self) -> float:
        """The part of the bill that does not grow with each request."""
        return sum(item.usd for item in self.lines(self.costs.pay_for) if item.fixed)

    def lines(self, pay_for: PayFor) -> list[CostItem]:
        """Returns the items of the bill for one way of paying."""
        if pay_for == "replicas":
            items = [CostItem(name, usd * self.replicas, fixed=True) for name, usd in self._replica_usd().items()]
        else:
            token_usd = self.token_usd or {}
            items = [CostItem(name, usd * self.requests, fixed=False) for name, usd in token_usd.items() if usd]
        for charge in _applicable_charges(self.costs, pay_for):
            if charge.per == "month":
                items.append(CostItem(charge.name, charge.usd, fixed=True))
            else:
                items.append(CostItem(charge.name, charge.usd * self.requests, fixed=False))
        return items

    def total(self, pay_for: PayFor) -> float:
        """Returns the month's cost for one way of paying."""
        return sum(item.usd for item in self.lines(pay_for))

    def project(self, cost_usd: float, run_requests: int) -> float:
        """Returns what a cost in a run of so many requests comes to in a month. It may be one tenant's part."""
        return self.requests * cost_usd / run_requests

    def break_even(self) -> BreakEvenVolume | None:
        """Returns the volume at which hosting becomes cheaper than tokens, or None if it never does."""
        hosting = [charge for charge in self.costs.charges if charge.hosting]
        base_usd = sum(charge.usd for charge in hosting if charge.per == "month")
        hosting_per_request = sum(charge.usd for charge in hosting if charge.per == "request")
        saved_per_request = sum((self.token_usd or {}).values()) - hosting_per_request
        if saved_per_request <= 0:
            return None
        replica_usd = sum(self._replica_usd().values())
        full_replica_gain = saved_per_request * self.capacity - replica_usd
        if full_replica_gain <= 0:
            return None
        first_replicas = max(self.costs.replicas, math.ceil(base_usd / full_replica_gain))
        # From this count on, one more replica never costs all that the others have gained.
        safe_replicas = max(first_replicas, math.ceil((base_usd + replica_usd) / full_replica_gain))
        return BreakEvenVolume(
            first=(base_usd + first_replicas * replica_usd) / saved_per_request,
            always=(base_usd + safe_replicas * replica_usd) / saved_per_request,
            replicas=first_replicas,
        )

    def _replica_usd(self) -> dict[str, float]:
        """Returns what one replica costs a month, by item."""
        costs = self.costs
        items = {}
        if costs.replica_hour is not None:
            items["replica hours"] = costs.replica_hour * HOURS_PER_MONTH
        if costs.kwh is not None and costs.replica_watts is not None:
            items["energy"] = costs.replica_watts / 1000 * costs.pue * HOURS_PER_MONTH * costs.kwh
        return items


def hosted_month_usd(replicas: int, usd_per_hour: float, requests: float, charges: Sequence[Charge]) -> float:
    """Returns a month's cost on a fixed number of replicas, with the indirect charges."""
    costs = Costs(pay_for="replicas", replicas=replicas, replica_hour=usd_per_hour, charges=list(charges))
    return MonthModel(costs, requests).total("replicas")


def token_month_usd(request_usd: float, requests: float, charges: Sequence[Charge]) -> float:
    """Returns a month's cost at token prices, with the indirect charges that are not for hosting."""
    return MonthModel(Costs(charges=list(charges)), requests, token_usd={"tokens": request_usd}).total("tokens")


def per_request_charges(costs: Costs) -> float:
    """Returns the sum of the indirect charges that fall on each request."""
    return sum(charge.usd for charge in _applicable_charges(costs, costs.pay_for) if charge.per == "request")


def _applicable_charges(costs: Costs, pay_for: PayFor) -> list[Charge]:
    return [charge for charge in costs.charges if pay_for == "replicas" or not charge.hosting]


class BillLine(msgspec.Struct):
    """One item of a bill, with its share of the total."""

    name: str
    month: float  # US dollars a month
    share: float
    fixed: bool  # it does not grow with each request


class AlternativeBill(msgspec.Struct):
    """The same month, paid for in the other way."""

    pay_for: PayFor
    month: float  # US dollars a month
    replicas: int | None


class BreakEven(msgspec.Struct):
    """Where hosting wins. The figures are null if it never does."""

    monthly_requests: float | None = None  # the lowest volume at which hosting is cheaper
    requests_per_s: float | None = None  # that volume as a rate, while there is traffic
    always_from: float | None = None  # the monthly requests from which it stays cheaper
    replicas: int | None = None  # at that volume
    shown: bool = False  # the replicas are known to carry that much


class BillWhatIf(msgspec.Struct):
    """The month after one change of volume or price."""

    change: str  # in words
    month: float  # US dollars a month
    alternative_month: float | None  # the same, paid for in the other way


class BillCurvePoint(msgspec.Struct):
    """What one volume costs in both ways of paying."""

    monthly_requests: float
    tokens: float  # US dollars a month at token prices
    replicas: float  # US dollars a month on replicas


class MonthlyBill(msgspec.Struct, kw_only=True):
    """A month's bill, with the other way of paying, what would change it, and what it assumes."""

    pay_for: PayFor
    month: float  # the month's total in US dollars
    monthly_requests: float
    volume: str  # where that count came from: `stated`, `rate` or `measured`
    utilisation: float  # the share of the month for which this load runs
    replicas: int | None  # null when paying for tokens
    capacity_used: float | None  # the share of the replicas' capacity that the month uses
    lines: list[BillLine]  # the most expensive first
    alternative: AlternativeBill | None  # null unless both tokens and replicas have a price
    break_even: BreakEven | None
    what_if: list[BillWhatIf]
    curve: list[BillCurvePoint]  # what other volumes would cost
    assumed: list[str]  # the assumptions, as sentences


def build_bill(month: MonthModel, volume: str, success_rate: float | None, served_share: float = 1.0) -> MonthlyBill:
    """Returns a month's bill. The run had `success_rate` successes a second, which were `served_share` of all."""
    costs = month.costs
    is_hosted = costs.pay_for == "replicas"
    other_way: PayFor = "tokens" if is_hosted else "replicas"
    has_both_prices = costs.can_host and not costs.lacks_power and month.token_usd is not None
    total = month.total(costs.pay_for)
    lines = [
        BillLine(item.name, month=round(item.usd, 6), share=round(item.usd / (total or 1), 6), fixed=item.fixed)
        for item in month.lines(costs.pay_for)
    ]
    bill = MonthlyBill(
        pay_for=costs.pay_for,
        month=round(total, 6),
        monthly_requests=round(month.requests, 3),
        volume=volume,
        utilisation=costs.utilisation,
        replicas=month.replicas if is_hosted else None,
        capacity_used=None,
        lines=sorted(lines, key=lambda line: -line.month),
        alternative=None,
        break_even=None,
        what_if=[],
        curve=[],
        assumed=list(_assumptions(month, volume)),
    )
    if is_hosted and costs.replica_rate:
        bill.capacity_used = round_cost(month.requests / (month.replicas * costs.replica_rate * MONTH_S))
    if is_hosted and served_share < _MIN_SERVED_SHARE:
        bill.assumed.append("Over a tenth of the requests failed. Serving them all may take more replicas than this.")
    if has_both_prices:
        other_replicas = None if is_hosted else month.replicas
        bill.alternative = AlternativeBill(other_way, round(month.total(other_way), 6), other_replicas)
        # A load that was merely seen is no limit, so it must not rule hosting out.
        at_stated_capacity = replace(month, replica_rate=costs.replica_rate)
        bill.break_even = _break_even(at_stated_capacity, success_rate)
        bill.curve = _cost_curve(at_stated_capacity, bill.break_even)
    for change, changed in _what_ifs(month, has_both_prices=has_both_prices):
        alternative_usd = round(changed.total(other_way), 6) if has_both_prices else None
        bill.what_if.append(BillWhatIf(change, round(changed.total(costs.pay_for), 6), alternative_usd))
    return bill


def round_cost(value: float | None) -> float | None:
    """Rounds to 13 significant digits, which drops the noise of a sum and keeps the price of a single token."""
    return None if value is None else float(f"{value:.13g}")


def unit_cost(total: float, count: float | None) -> float | None:
    """Returns the cost of one of `count` units, or None if there are none."""
    return round_cost(total / count) if count else None


def _break_even(month: MonthModel, success_rate: float | None) -> BreakEven:
    costs = month.costs
    volume = month.break_even()
    if volume is None:
        return BreakEven(shown=True)
    busy_rate = volume.first / MONTH_S / costs.utilisation
    was_carried = costs.pay_for == "replicas" and busy_rate <= (success_rate or 0)
    return BreakEven(
        monthly_requests=round(volume.first, 3),
        requests_per_s=round_cost(busy_rate),
        always_from=round(volume.always, 3) if costs.replica_rate else None,
        replicas=volume.replicas,
        shown=costs.replica_rate is not None or was_carried,
    )


def _cost_curve(month: MonthModel, break_even: BreakEven) -> list[BillCurvePoint]:
    """Returns cost against volume, with a point on each side of every step in the number of replicas."""
    max_volume = _CURVE_OVERSHOOT * max(month.requests, break_even.monthly_requests or 0)
    steps = int(max_volume / month.capacity)
    volumes = [0.0]
    if steps <= _MAX_CURVE_STEPS:
        for replicas in range(1, steps + 1):
            full_volume = replicas * month.capacity
            volumes += [full_volume, full_volume * (1 + 1e-5)]
    volumes.append(max_volume)
    points = []
    for requests in volumes:
        at_volume = replace(month, requests=requests)
        tokens_usd = round(at_volume.total("tokens"), 6)
        replicas_usd = round(at_volume.total("replicas"), 6)
        points.append(BillCurvePoint(round(requests, 3), tokens=tokens_usd, replicas=replicas_usd))
    return points


def _what_ifs(month: MonthModel, *, has_both_prices: bool) -> Iterator[tuple[str, MonthModel]]:
    """Yields the name of each change that is worth showing, with the month after it."""
    costs = month.costs
    for factor in _WHAT_IF_VOLUMES:
        yield f"volume x{factor:g}", replace(month, requests=month.requests * factor)
    if month.token_usd and (has_both_prices or costs.pay_for == "tokens"):
        for factor in _WHAT_IF_PRICES:
            token_usd = {kind: usd * factor for kind, usd in month.token_usd.items()}
            yield f"token prices {factor - 1:+.0%}", replace(month, token_usd=token_usd)
    if costs.replica_hour and (has_both_prices or costs.pay_for == "replicas"):
        for factor in _WHAT_IF_PRICES:
            repriced = msgspec.structs.replace(costs, replica_hour=costs.replica_hour * factor)
            yield f"replica price {factor - 1:+.0%}", replace(month, costs=repriced)


def _assumptions(month: MonthModel, volume: str) -> Iterator[str]:
    costs = month.costs
    hours = "730 hours" if costs.utilisation == 1 else f"{format_share(costs.utilisation)} of 730 hours"
    if volume == "stated":
        yield f"A month has the stated {month.requests:,.0f} requests, like this run's and spread over {hours}."
    else:
        yield f"A month is {hours} of this load; --monthly-requests or --utilisation states your own."
    if month.fixed:
        yield f"Fixed costs fall on the successes by their tokens, an output token counting as {OUTPUT_TOKEN_WEIGHT}."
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
