"""Rate limits, concurrency limits and budgets, for a tenant or a paid pool. Times are Unix seconds.

A request reserves the most that it is expected to use, from every limit or from none, and settles afterwards.
`gateway/dispatch/shared.lua` repeats the rules of `Account` for Valkey, so change both together.
"""

import calendar
import math
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

Period = Literal["day", "month"]
LimitKind = Literal["requests", "tokens", "in_flight", "budget", "size", "ledger"]

_DAY_S = 86_400
_RETRY_SOON_S = 1.0
_ROUNDING = 1e-9


class RateLimit(msgspec.Struct, frozen=True):
    """A token bucket that holds `amount`, and refills evenly within `window_s`."""

    amount: float
    window_s: float

    def wait_s(self, drawn: float, wanted: float) -> float:
        """Returns the time until the bucket has `wanted`, or is full if that is more than it holds."""
        shortfall = drawn + min(wanted, self.amount) - self.amount
        return shortfall * self.window_s / self.amount if shortfall > _ROUNDING else 0.0


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """All the limits of one account. Budgets are in US dollars."""

    requests: RateLimit | None = None
    tokens: RateLimit | None = None
    in_flight: int | None = None
    budgets: dict[Period, float] = {}

    @property
    def are_set(self) -> bool:
        return bool(self.requests or self.tokens or self.in_flight or self.budgets)


class Amount(NamedTuple):
    """What a request reserves or has used. An assistant's calls to models count as 0 requests.

    A reservation may exceed a budget by `overdraft_usd`. Beside other reservations it must leave `headroom_usd` free.
    """

    requests: int = 0
    tokens: int = 0
    usd: float = 0.0
    overdraft_usd: float = 0.0
    headroom_usd: float = 0.0


class Denial(NamedTuple):
    """The limit that denied a reservation, and the time until it may allow it. A final one is not worth a retry."""

    limit: LimitKind
    wait_s: float
    is_final: bool = False


class BudgetPeriod(NamedTuple):
    """One calendar day or month."""

    label: str
    ends_unix: float


class Account:
    """The current use of one tenant's or one pool's limits.

    `sharers` is the number of gateways that divide the limits while they cannot reach each other. Each then counts
    its own use that many times.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.is_limited = limits.are_set
        self.in_flight = 0
        self.reservations = 0
        self.reserved_usd = 0.0
        self.spent: dict[str, float] = {}  # by the period's label
        self.unshared_usd: dict[str, float] = {}  # the part of `spent` that other gateways do not know of yet
        self.drawn = [0.0, 0.0]  # from the buckets of requests and of tokens
        self.drawn_at = 0.0

    def find_denial(self, now_unix: float, wanted: Amount, sharers: int = 1) -> Denial | None:
        """Returns the denial with the longest wait, or None if every limit allows the reservation."""
        limits = self.limits
        if limits.tokens and wanted.tokens > limits.tokens.amount:
            return Denial("size", 0.0, is_final=True)
        self.refill(now_unix)
        denials = []
        for period, budget_usd in limits.budgets.items():
            current = periods_at(now_unix)[period]
            left_usd = budget_usd + wanted.overdraft_usd - self.spent.get(current.label, 0.0)
            if left_usd <= 0 or wanted.usd > left_usd + _ROUNDING:
                return Denial("budget", current.ends_unix - now_unix, is_final=True)
            if self.reserved_usd > _ROUNDING:
                left_usd -= wanted.headroom_usd
            unshared_usd = self.unshared_usd.get(current.label, 0.0)
            claimed_usd = (wanted.usd + self.reserved_usd) * sharers + unshared_usd * (sharers - 1)
            if wanted.usd and claimed_usd > left_usd + _ROUNDING:
                denials.append(Denial("budget", _RETRY_SOON_S))
        if wanted.requests and limits.in_flight and self.in_flight >= max(1, limits.in_flight // sharers):
            denials.append(Denial("in_flight", _RETRY_SOON_S))
        drawn_requests, drawn_tokens = self.drawn
        if wanted.requests and limits.requests:
            wait_s = limits.requests.wait_s(drawn_requests, wanted.requests * sharers)
            if wait_s:
                denials.append(Denial("requests", wait_s))
        if wanted.tokens and limits.tokens:
            wait_s = limits.tokens.wait_s(drawn_tokens, wanted.tokens * sharers)
            if wait_s:
                denials.append(Denial("tokens", wait_s))
        return max(denials, key=lambda denial: denial.wait_s, default=None)

    def left_usd(self, now_unix: float, sharers: int = 1) -> float:
        """Returns this gateway's share of what is left of the tightest budget, including what is reserved."""
        shares = []
        for period, budget_usd in self.limits.budgets.items():
            label = periods_at(now_unix)[period].label
            left_usd = budget_usd - self.spent.get(label, 0.0) - self.unshared_usd.get(label, 0.0) * (sharers - 1)
            shares.append(left_usd / sharers)
        return min(shares)

    def hold(self, wanted: Amount) -> None:
        """Reserves a request's place and money until `release`."""
        self.in_flight += wanted.requests
        self.reservations += 1
        self.reserved_usd += wanted.usd

    def release(self, held: Amount) -> None:
        """Ends a reservation. The last one also clears any rounding error."""
        self.in_flight -= held.requests
        self.reservations -= 1
        self.reserved_usd = self.reserved_usd - held.usd if self.reservations else 0.0

    def draw(self, now_unix: float, requests: float, tokens: float) -> None:
        """Takes from both buckets, even if they are empty. A negative number gives back."""
        self.refill(now_unix)
        self.drawn = [max(0.0, self.drawn[0] + requests), max(0.0, self.drawn[1] + tokens)]

    def spend(self, now_unix: float, usd: float) -> None:
        """Charges the current day and month."""
        for period in periods_at(now_unix).values():
            self.spent[period.label] = self.spent.get(period.label, 0.0) + usd
            self.unshared_usd[period.label] = self.unshared_usd.get(period.label, 0.0) + usd

    def refill(self, now_unix: float) -> None:
        """Brings both buckets up to date."""
        if now_unix == self.drawn_at:
            return
        elapsed_s = max(0.0, now_unix - self.drawn_at)
        self.drawn_at = now_unix
        for bucket, rate in enumerate((self.limits.requests, self.limits.tokens)):
            if rate:
                self.drawn[bucket] = max(0.0, self.drawn[bucket] - elapsed_s * rate.amount / rate.window_s)
            else:
                self.drawn[bucket] = 0.0


def periods_at(now_unix: float) -> dict[Period, BudgetPeriod]:
    """Returns the day and the month that contain this moment, in UTC."""
    return _periods_on_day(int(now_unix // _DAY_S))


@lru_cache(maxsize=2)
def _periods_on_day(day: int) -> dict[Period, BudgetPeriod]:
    date = time.gmtime(day * _DAY_S)
    _, days_in_month = calendar.monthrange(date.tm_year, date.tm_mon)
    days_left = days_in_month - date.tm_mday
    return {
        "day": BudgetPeriod(time.strftime("%Y-%m-%d", date), (day + 1) * _DAY_S),
        "month": BudgetPeriod(time.strftime("%Y-%m", date), (day + 1 + days_left) * _DAY_S),
    }


@dataclass(frozen=True, kw_only=True)
class QuotaLimits:
    """A provider's limits, per second. A bucket holds `window_s` of its rate, so that much may come at once."""

    requests: float | None = None
    tokens: float | None = None
    window_s: float = 60.0


class ProviderQuota:
    """A model of how a provider enforces its quota. A request takes from both buckets or from neither.

    Times are seconds from 0. `starts_empty` is for the bucket of requests and the bucket of tokens.
    """

    def __init__(self, limits: QuotaLimits, starts_empty: tuple[bool, bool] = (False, False)) -> None:
        self._limits = limits
        self._full_at_s = [limits.window_s if is_empty else 0.0 for is_empty in starts_empty]

    def take(self, now_s: float, tokens: int) -> bool:
        """Takes a request if it fits. One that is larger than a bucket fits when that bucket is full."""
        full_at_s = []
        for before_s, cost_s in zip(self._full_at_s, self.costs_s(tokens), strict=True):
            after_s = max(before_s, now_s) + cost_s
            if before_s > now_s and after_s > now_s + self._limits.window_s + _ROUNDING:
                return False
            full_at_s.append(after_s)
        self._full_at_s = full_at_s
        return True

    def costs_s(self, tokens: int) -> tuple[float, float]:
        """Returns the time in which each bucket earns such a request back."""
        return 1 / (self._limits.requests or math.inf), tokens / (self._limits.tokens or math.inf)

    def used_share(self, now_s: float) -> float:
        """Returns the share of the emptier bucket that is used."""
        return max(0.0, max(self._full_at_s) - now_s) / self._limits.window_s
