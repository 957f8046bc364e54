"""What a service costs apart from its tokens, and the traffic that a month is priced for. All in US dollars."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from trilemma.units import MONTH_S

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]
PayFor = Literal["tokens", "replicas"]
REPLICAS_OF = "replicas of "  # before the pool's name, in the name of its charge


class Charge(msgspec.Struct, frozen=True):
    """An indirect cost. One that is for `hosting` falls only on replicas of one's own."""

    name: str
    usd: _Amount
    per: Literal["month", "request"]
    hosting: bool = False


class ReplicaChange(msgspec.Struct, frozen=True):
    """What all the replicas of each of a gateway's pools cost an hour, from this moment until the next change."""

    at_unix: _Amount
    usd_an_hour: dict[str, _Amount]


class Costs(msgspec.Struct, frozen=True, kw_only=True):
    """Tokens and replicas are alternatives, and are never added: `pay_for` says which one was measured."""

    pay_for: PayFor = "tokens"
    replicas: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = 1
    replica_hour: _Amount | None = None
    replica_rate: _Positive | None = None  # the requests a second that one can carry
    kwh: _Amount | None = None
    replica_watts: _Amount | None = None
    watts_measured: bool = False
    pue: _Positive = 1.0
    charges: list[Charge] = []
    monthly_requests: _Positive | None = None
    utilisation: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    replica_changes: list[ReplicaChange] = []  # the oldest first

    def between(self, start_unix: float, end_unix: float) -> "Costs":
        """Gives each pool's replicas the monthly charge that bills this stretch for the time that each was there."""
        changes = self.replica_changes
        if not changes:
            return self
        end_unix = max(end_unix, start_unix + 1e-3)
        starts = [start_unix, *(min(max(change.at_unix, start_unix), end_unix) for change in changes[1:])]
        monthly_usd: dict[str, float] = {}
        for change, start, end in zip(changes, starts, [*starts[1:], end_unix], strict=True):
            share = (end - start) / (end_unix - start_unix)
            for pool, usd in change.usd_an_hour.items():
                name = REPLICAS_OF + pool
                monthly_usd[name] = monthly_usd.get(name, 0.0) + usd * share * MONTH_S / 3600
        charges = [charge for charge in self.charges if charge.name not in monthly_usd]
        charges += [Charge(name, usd, "month") for name, usd in monthly_usd.items() if usd]
        return replace(self, charges=charges)

    def without_charges(self, names: set[str]) -> "Costs":
        def kept(change: ReplicaChange) -> ReplicaChange:
            hourly = {pool: usd for pool, usd in change.usd_an_hour.items() if REPLICAS_OF + pool not in names}
            return ReplicaChange(change.at_unix, hourly)

        charges = [charge for charge in self.charges if charge.name not in names]
        return replace(self, charges=charges, replica_changes=list(map(kept, self.replica_changes)))

    @property
    def can_host(self) -> bool:
        return self.replica_hour is not None or self.kwh is not None

    @property
    def prices_a_replica(self) -> bool:
        return self.replica_hour is not None or (self.kwh is not None and self.replica_watts is not None)

    @property
    def lacks_power(self) -> bool:
        return self.kwh is not None and self.replica_watts is None


def joined_costs(runs: Iterable[tuple[float, Costs | None]]) -> Costs | None:
    """Joins the costs of a gateway's runs, each given with its start. Replicas are taken to stay between the runs."""
    changes: dict[float, ReplicaChange] = {}
    for started_unix, costs in runs:
        for change in (costs and costs.replica_changes) or [_steady_replicas(started_unix, costs or Costs())]:
            changes[change.at_unix] = change
    if not any(change.usd_an_hour for change in changes.values()):
        return None
    return Costs(replica_changes=[changes[at_unix] for at_unix in sorted(changes)])


def _steady_replicas(started_unix: float, costs: Costs) -> ReplicaChange:
    """Reads a run that has only monthly charges, as those of Trilemma 1.0 do."""
    hourly = {
        charge.name.removeprefix(REPLICAS_OF): charge.usd * 3600 / MONTH_S
        for charge in costs.charges
        if charge.name.startswith(REPLICAS_OF)
    }
    return ReplicaChange(started_unix, hourly)
