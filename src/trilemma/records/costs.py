"""What a service costs apart from its tokens, and the traffic that a month is priced for. All in US dollars."""

from typing import Annotated, Literal

import msgspec

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]
PayFor = Literal["tokens", "replicas"]


class Charge(msgspec.Struct, frozen=True):
    """An indirect cost. One that is for `hosting` falls only on replicas of one's own."""

    name: str
    usd: _Amount
    per: Literal["month", "request"]
    hosting: bool = False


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

    @property
    def can_host(self) -> bool:
        return self.replica_hour is not None or self.kwh is not None

    @property
    def prices_a_replica(self) -> bool:
        return self.replica_hour is not None or (self.kwh is not None and self.replica_watts is not None)

    @property
    def lacks_power(self) -> bool:
        return self.kwh is not None and self.replica_watts is None
