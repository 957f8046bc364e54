"""Limits and budgets as they are written, for a tenant or a pool."""

import os

from trilemma import units
from trilemma.errors import InputError
from trilemma.jobs.serving.sections import Section
from trilemma.jobs.values import count_within
from trilemma.policy.allowance import Period, Rate, Terms

_PERIODS: dict[str, Period] = {"day": "day", "d": "day", "month": "month", "mo": "month"}


def terms_of(section: Section, money_key: str, *, counts_in_flight: bool) -> Terms:
    budgets = section.many(money_key, _parse_budget)
    if len(dict(budgets)) < len(budgets):
        raise section.error(money_key, "expected at most one for a day, and one for a month")
    return Terms(
        requests=section.get("quota_requests", _parse_quota),
        tokens=section.get("quota_tokens", _parse_quota),
        in_flight=section.whole("max_in_flight", count_within(1, 10**7)) if counts_in_flight else None,
        budgets=dict(budgets),
    )


def parse_variable(name: str) -> str:
    """Gives its value. The message does not repeat the name, which may be a key."""
    if not (value := os.environ.get(name, "").strip()):
        raise InputError("no such environment variable is set; give the variable's name, not its value")
    return value


def _parse_quota(text: str) -> Rate:
    """As much as is named may come at once."""
    rate = units.parse_rate(text, unit_required=True)
    window_s = units.SECONDS_IN[text.partition("/")[2].strip().lower()]
    if not 1 <= round(rate * window_s, 6) <= 1e13 or window_s < 1:
        raise InputError(f"expected 1 or more in a second, minute, hour or day, such as 600/min, not {text[:60]!r}")
    return Rate(round(rate * window_s, 6), window_s)


def _parse_budget(text: str) -> tuple[Period, float]:
    amount, _, period = text.partition("/")
    if period.strip().lower() not in _PERIODS or (usd := units.parse_usd(amount)) > 1e12:
        raise InputError(f"expected an amount for a day or a month, such as 500usd/month, not {text[:60]!r}")
    return _PERIODS[period.strip().lower()], usd
