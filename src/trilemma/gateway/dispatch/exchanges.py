"""What a gateway sends to shared.lua, and what it gets back."""

from typing import cast

import msgspec

from trilemma.policy.allowance import Amount, Denial, Limit


class PeriodReport(msgspec.Struct, kw_only=True):
    """`counters` has only this run's counter, unless `is_complete`. `known_usd` is the sum of all that it knows."""

    label: str
    left_s: float
    budget: float  # -1 for none
    known_usd: float
    counters: dict[str, float]
    is_complete: bool


class BucketReport(msgspec.Struct, kw_only=True):
    """`change` corrects earlier reservations. `least` restores what was drawn while Valkey was away."""

    size: float
    rate: float
    change: int
    least: float


class Report(msgspec.Struct, kw_only=True):
    """The state of one account at this gateway, and the reservations that it asks for."""

    account: str
    in_flight: int
    reserved_usd: float
    most_in_flight: int
    wanted: list[Amount]
    buckets: list[BucketReport]
    periods: list[PeriodReport]


class Batch(msgspec.Struct, kw_only=True):
    """Batches are numbered. `confirmed` is the last one that was answered, or 0 to start over."""

    prefix: str
    run: str
    number: int
    confirmed: int
    lease_s: float
    keep_s: int
    reports: list[Report]


class Verdict(msgspec.Struct, array_like=True):
    limit: str  # empty if the reservation was granted
    wait_s: float

    @property
    def denial(self) -> Denial | None:
        if not self.limit:
            return None
        if self.limit == "spent":
            return Denial("budget", self.wait_s, lasts=True)
        return Denial(cast(Limit, self.limit), self.wait_s)


class PeriodAnswer(msgspec.Struct, array_like=True):
    total_usd: float
    counters: list[tuple[str, float]]


class Answer(msgspec.Struct, array_like=True):
    verdicts: list[Verdict]
    periods: list[PeriodAnswer]
    drawn: list[float]


class Reply(msgspec.Struct, array_like=True):
    """`is_new` says that this run had no lease. `is_behind` says that Valkey has lost a batch that it answered."""

    is_new: bool
    is_behind: bool
    gateways: int
    answers: list[Answer]


def read_reply(answered: object) -> Reply:
    """Reads the script's result, whose fractions come as text because Valkey would cut them to whole numbers."""
    return msgspec.convert(_decoded(answered), Reply, strict=False)


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value
