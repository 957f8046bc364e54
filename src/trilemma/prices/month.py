"""A month's bill as arithmetic: by the token or on replicas of one's own, at any volume.

Replicas are paid for around the clock and come in whole numbers, so their cost is a staircase. A month is 730 hours.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trilemma.records.costs import Costs, PayFor
from trilemma.units import MONTH_S

HOURS = MONTH_S / 3600


class Line(NamedTuple):
    name: str
    usd: float
    fixed: bool  # it does not grow with each request


class Crossing(NamedTuple):
    """In requests a month. Between the two, each further replica may tip the balance back for a while."""

    first: float
    always: float
    replicas: int


@dataclass(frozen=True)
class Month:
    """`replica_rate` is what one replica is taken to carry a second. `token_usd` is one request's, by kind."""

    costs: Costs
    requests: float
    replica_rate: float | None = None
    token_usd: dict[str, float] | None = None

    @classmethod
    def of(
        cls, costs: Costs, rate: float | None, served: float | None, token_usd: dict[str, float] | None
    ) -> "Month | None":
        """Of a load's `rate`. Without a stated capacity, replicas are taken to carry what they `served`."""
        requests = costs.monthly_requests or (rate or 0) * MONTH_S * costs.utilisation
        seen = served / costs.replicas if served and costs.pay_for == "replicas" else None
        return cls(costs, requests, costs.replica_rate or seen, token_usd) if requests else None

    @property
    def capacity(self) -> float:
        """One replica's, in requests a month."""
        return (self.replica_rate or math.inf) * MONTH_S * self.costs.utilisation

    @property
    def replicas(self) -> int:
        return max(self.costs.replicas, math.ceil(round(self.requests / self.capacity, 6)))

    @property
    def fixed(self) -> float:
        return sum(line.usd for line in self.lines(self.costs.pay_for) if line.fixed)

    def lines(self, pay_for: PayFor) -> list[Line]:
        hosted = pay_for == "replicas"
        if hosted:
            lines = [Line(name, usd * self.replicas, True) for name, usd in self._of_a_replica().items()]
        else:
            lines = [Line(name, usd * self.requests, False) for name, usd in (self.token_usd or {}).items() if usd]
        return lines + [
            Line(own.name, own.usd * (1 if own.per == "month" else self.requests), own.per == "month")
            for own in self.costs.charges
            if hosted or not own.hosting
        ]

    def total(self, pay_for: PayFor) -> float:
        return sum(line.usd for line in self.lines(pay_for))

    def break_even(self) -> Crossing | None:
        """Where hosting becomes cheaper than tokens. None if it never does."""
        own = [charge for charge in self.costs.charges if charge.hosting]
        base = sum(charge.usd for charge in own if charge.per == "month")
        saved = sum((self.token_usd or {}).values()) - sum(charge.usd for charge in own if charge.per == "request")
        replica, fewest = sum(self._of_a_replica().values()), self.costs.replicas
        if saved <= 0 or (gain := saved * self.capacity - replica) <= 0:  # of each replica, when it is full
            return None
        first = max(fewest, math.ceil(base / gain))
        safe = max(first, math.ceil((base + replica) / gain))  # from here on, one more never costs all of the gain
        return Crossing((base + first * replica) / saved, (base + safe * replica) / saved, first)

    def _of_a_replica(self) -> dict[str, float]:
        costs, lines = self.costs, {}
        if costs.replica_hour is not None:
            lines["replica hours"] = costs.replica_hour * HOURS
        if costs.kwh is not None and costs.replica_watts is not None:
            lines["energy"] = costs.replica_watts / 1000 * costs.pue * HOURS * costs.kwh
        return lines


def per_request_charges(costs: Costs) -> float:
    paid = (own for own in costs.charges if costs.pay_for == "replicas" or not own.hosting)
    return sum(own.usd for own in paid if own.per == "request")
