"""Reads a user's prices for service tiers, and for what a reply counts beside its tokens."""

import re

from trilemma import units
from trilemma.errors import InputError
from trilemma.records.billing import STANDARD, tier_name

_PAIR = re.compile(r"\s*([\w.:/@-]{1,100})\s*=\s*(\S.*?)\s*", re.ASCII)
_LARGEST_FACTOR = 1000
_LARGEST_USD = 1e9


def parse_tier_factor(text: str) -> tuple[str, float]:
    found = _PAIR.fullmatch(text)
    name = tier_name(found[1]) if found else None
    if found is None or name is None:
        raise InputError(f"expected a tier and its factor, such as priority=2 or flex=0.5, not {text[:60]!r}")
    if name == STANDARD:
        raise InputError("the prices of tokens are those of the standard tier, so it takes no factor")
    factor = units.parse_factor(found[2])
    if factor > _LARGEST_FACTOR:
        raise InputError(f"expected a factor of up to {_LARGEST_FACTOR:,}")
    return name, factor


def parse_usage_price(text: str) -> tuple[str, float]:
    found = _PAIR.fullmatch(text)
    if found is None:
        raise InputError(f"expected a name and its price, such as web_searches=0.01, not {text[:60]!r}")
    usd = units.parse_usd(found[2])
    if usd > _LARGEST_USD:
        raise InputError("expected a price of up to a billion dollars")
    return found[1], usd
