"""Parsers for the settings of prices, costs and billing files."""

import re
from datetime import UTC, date, datetime

from trilemma import units
from trilemma.errors import InputError
from trilemma.jobs.values import parse_name
from trilemma.records.costs import Charge

_A_MONTH = {"month": 1.0, "mo": 1.0, "year": 1 / 12, "day": 730 / 24, "hour": 730.0, "h": 730.0}
_OF_A_TIER = ("input", "output", "cached", "cache-write", "reasoning")


def parse_charge(text: str) -> Charge:
    name, _, price = text.rpartition("=")
    amount, _, period = price.partition("/")
    if not name.strip() or (period := period.strip().lower()) not in (*_A_MONTH, "request"):
        raise InputError(
            f"expected a name and an amount a month, year, day, hour or request, such as storage=200usd/month, "
            f"not {text[:60]!r}"
        )
    if (usd := units.parse_usd(amount)) > 1e12:
        raise InputError("expected an amount up to a trillion")
    name = parse_name(name.strip()[:64])
    return Charge(name, usd, "request") if period == "request" else Charge(name, usd * _A_MONTH[period], "month")


def parse_tier(text: str) -> tuple[float | None, ...]:
    """The input tokens above which it applies, and then its prices."""
    above, *pairs = text.split() or [""]
    prices = _prices(pairs, "a length and its prices, such as '200k input=6 output=22.5'")
    return units.parse_count(above), *prices


def parse_model_price(text: str) -> tuple[str, tuple[float | None, ...]]:
    model, *pairs = text.split() or [""]
    return model, _prices(pairs, "a model and its prices, such as 'my-8b input=0.1 output=0.4'")


def _prices(pairs: list[str], expected: str) -> tuple[float | None, ...]:
    prices = {key.replace("_", "-"): value for key, _, value in (pair.partition("=") for pair in pairs)}
    if not {"input", "output"} <= set(prices) <= set(_OF_A_TIER):
        raise InputError(f"expected {expected}, with cached, cache-write and reasoning if they differ")
    return tuple(units.parse_usd(prices[key]) if key in prices else None for key in _OF_A_TIER)


def parse_day(text: str) -> float:
    """Its noon in UTC, as Unix time."""
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        day = date.min
    if not 2000 < day.year < 2200:
        raise InputError(f"expected a date from 2001 on, such as 2026-03-31, not {text[:60]!r}")
    return datetime(day.year, day.month, day.day, 12, tzinfo=UTC).timestamp()


def parse_pair(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([^=]*[^=\s])\s*=\s*(.*?)\s*", text, re.DOTALL)):
        raise InputError(f"expected NAME=VALUE, not {text[:60]!r}")
    return match[1], match[2]
