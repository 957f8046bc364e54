"""What a tenant or a paid pool may use: rates, requests at once, and money. Times are Unix seconds.

A request reserves the most that it is expected to use, from every limit or from none, and settles afterwards.
"""

import calendar
import time
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

Period = Literal["day", "month"]
Limit = Literal["requests", "tokens", "in_flight", "budget", "size", "ledger"]
_DAY_S, _SOON_S, _ROUNDING = 86_400, 1.0, 1e-9


class Rate(msgspec.Struct, frozen=True):
    """A bucket that holds `amount`, and refills evenly within `window_s`."""

    amount: float
    window_s: float

    def wait_s(self, drawn: float, wanted: float) -> float:
        over = drawn + min(wanted, self.amount) - self.amount
        return over * self.window_s / self.amount if over > _ROUNDING else 0.0


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    requests: Rate | None = None
    tokens: Rate | None = None
    in_flight: int | None = None
    budgets: dict[Period, float] = {}

    @property
    def are_set(self) -> bool:
        return bool(self.requests or self.tokens or self.in_flight or self.budgets)


class Amount(NamedTuple):
    """What is reserved or used. An assistant's calls to models are no requests: the one that they serve was counted.

    A reservation may pass a budget by `overdraft_usd`. Beside other reservations it must leave `headroom_usd` free.
    """

    requests: int = 0
    tokens: int = 0
    usd: float = 0.0
    overdraft_usd: float = 0.0
    headroom_usd: float = 0.0


class Denial(NamedTuple):
    """One that `lasts` is not worth a client's retry."""

    limit: Limit
    wait_s: float
    lasts: bool = False


class Span(NamedTuple):
    label: str
    ends_unix: float


def periods_at(now_unix: float) -> dict[Period, Span]:
    """The day and the month in UTC."""
    return _periods_of(int(now_unix // _DAY_S))


@lru_cache(maxsize=2)
def _periods_of(day: int) -> dict[Period, Span]:
    date = time.gmtime(day * _DAY_S)
    days_left = calendar.monthrange(date.tm_year, date.tm_mon)[1] - date.tm_mday
    return {
        "day": Span(time.strftime("%Y-%m-%d", date), (day + 1) * _DAY_S),
        "month": Span(time.strftime("%Y-%m", date), (day + 1 + days_left) * _DAY_S),
    }


class Account:
    """Where `sharers` cannot ask each other, each counts its own use that many times."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self.is_limited = terms, terms.are_set
        self.in_flight, self.holds, self.reserved_usd = 0, 0, 0.0
        self.spent: dict[str, float] = {}  # by the period's label
        self.drawn = [0.0, 0.0]  # from the buckets of requests and tokens
        self.drawn_at = 0.0
        self.unshared_usd: dict[str, float] = {}  # the part of `spent` that other gateways have not been told

    def denial(self, now_unix: float, wanted: Amount, sharers: int = 1) -> Denial | None:
        terms, found = self.terms, []
        if terms.tokens and wanted.tokens > terms.tokens.amount:
            return Denial("size", 0.0, lasts=True)
        self.refill(now_unix)
        for period, usd in terms.budgets.items():
            span = periods_at(now_unix)[period]
            left = usd + wanted.overdraft_usd - self.spent.get(span.label, 0.0)
            if left <= 0 or wanted.usd > left + _ROUNDING:
                return Denial("budget", span.ends_unix - now_unix, lasts=True)
            if self.reserved_usd > _ROUNDING:
                left -= wanted.headroom_usd
            unshared_usd = self.unshared_usd.get(span.label, 0.0)
            claimed_usd = (wanted.usd + self.reserved_usd) * sharers + unshared_usd * (sharers - 1)
            if wanted.usd and claimed_usd > left + _ROUNDING:
                found.append(Denial("budget", _SOON_S))
        if wanted.requests and terms.in_flight and self.in_flight >= max(1, terms.in_flight // sharers):
            found.append(Denial("in_flight", _SOON_S))
        if (
            wanted.requests
            and terms.requests
            and (wait_s := terms.requests.wait_s(self.drawn[0], wanted.requests * sharers))
        ):
            found.append(Denial("requests", wait_s))
        if wanted.tokens and terms.tokens and (wait_s := terms.tokens.wait_s(self.drawn[1], wanted.tokens * sharers)):
            found.append(Denial("tokens", wait_s))
        return max(found, key=lambda denial: denial.wait_s) if found else None

    def left_usd(self, now_unix: float, sharers: int = 1) -> float:
        """Returns this gateway's share of what is left of the tightest budget, with what is reserved still in it."""
        shares = []
        for period, usd in self.terms.budgets.items():
            label = periods_at(now_unix)[period].label
            left = usd - self.spent.get(label, 0.0) - self.unshared_usd.get(label, 0.0) * (sharers - 1)
            shares.append(left / sharers)
        return min(shares)

    def hold(self, wanted: Amount) -> None:
        self.in_flight, self.holds = self.in_flight + wanted.requests, self.holds + 1
        self.reserved_usd += wanted.usd

    def release(self, held: Amount) -> None:
        self.in_flight, self.holds = self.in_flight - held.requests, self.holds - 1
        self.reserved_usd = self.reserved_usd - held.usd if self.holds else 0.0

    def draw(self, now_unix: float, requests: float, tokens: float) -> None:
        """Whatever is left. Less than 0 gives back."""
        self.refill(now_unix)
        self.drawn = [max(0.0, self.drawn[0] + requests), max(0.0, self.drawn[1] + tokens)]

    def spend(self, now_unix: float, usd: float) -> None:
        for span in periods_at(now_unix).values():
            self.spent[span.label] = self.spent.get(span.label, 0.0) + usd
            self.unshared_usd[span.label] = self.unshared_usd.get(span.label, 0.0) + usd

    def refill(self, now_unix: float) -> None:
        if now_unix == self.drawn_at:
            return
        passed_s, self.drawn_at = max(0.0, now_unix - self.drawn_at), now_unix
        for number, rate in enumerate((self.terms.requests, self.terms.tokens)):
            self.drawn[number] = max(0.0, self.drawn[number] - passed_s * rate.amount / rate.window_s) if rate else 0.0
