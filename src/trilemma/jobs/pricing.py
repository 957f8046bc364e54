"""Which prices apply to a segment (the user's, a named provider's, the URL's, or none), and the other costs."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.jobs.address import Address
from trilemma.jobs.settings import Settings
from trilemma.net.url import Url
from trilemma.prices.rates import Extras, Prices, Tier
from trilemma.records.billing import tier_asked_in, tier_name
from trilemma.records.costs import Charge, Costs

_COSTS = {
    "pay_for": "pay_for",
    "replicas": "replicas",
    "replica_hour": "price_replica_hour",
    "replica_rate": "replica_rate",
    "kwh": "price_kwh",
    "replica_watts": "replica_watts",
    "pue": "pue",
    "monthly_requests": "monthly_requests",
    "utilisation": "utilisation",
}


def own_prices(settings: Settings, *, generates: bool = True) -> Prices | None:
    if settings["price_input"] is None:
        return None
    if generates and settings["price_output"] is None:
        raise InputError(f"{settings.place('price_input')} needs --price-output too")
    others = (settings[f"price_{kind}"] for kind in ("cached", "cache_write", "reasoning"))
    base = Tier(-1, settings["price_input"], settings["price_output"] or 0.0, *others)
    higher = [Tier(length, *prices).over(base) for length, prices in settings["price_above"]]
    return Prices.stated([base, *higher]).with_extras(extra_prices(settings)).discounted(settings["price_discount"])


def extras_of(factors: Iterable[tuple[str, float]], usage_prices: Iterable[tuple[str, float]]) -> Extras | None:
    extras = Extras(factors=dict(factors), units=dict(usage_prices))
    return extras if extras.factors or extras.units else None


def extra_prices(settings: Settings) -> Extras | None:
    return extras_of(settings["price_tier_factor"], settings["price_usage"])


def prices_for(
    settings: Settings,
    url: Url | None,
    model: str | None,
    *,
    generates: bool = True,
    span_unix: tuple[float, float] | None = None,
    tier: object = None,
) -> Prices | None:
    """`span_unix` and `tier` are a stored run's. A new run's prices start now."""
    model = settings["price_model"] or model
    asked_tier = next(filter(None, map(tier_asked_in, reversed(settings["body"]))), tier_name(tier))
    if stated := own_prices(settings, generates=generates):
        return stated.asking(asked_tier)
    if model is None or not (is_hosted(url) or settings["price_provider"]):
        return None
    from trilemma.prices.catalog import list_prices

    day_unix = settings["price_date"]
    span_unix = (day_unix, day_unix) if day_unix else span_unix
    prices = list_prices(
        model,
        url=url.origin + url.path if url else "",
        provider=settings["price_provider"],
        service_tier=settings["price_tier"] or asked_tier,
        **({"at_unix": span_unix[0], "span_s": span_unix[1] - span_unix[0]} if span_unix else {"at_unix": time.time()}),
    )
    if prices is None:
        return None
    if day_unix:
        prices = replace(prices, entry=f"{prices.entry}, on {time.strftime('%Y-%m-%d', time.gmtime(day_unix))}")
    if day_unix or settings["price_model"] or settings["price_tier"]:  # the user asks what it would have cost
        prices = replace(prices, listed=None)
    prices = prices.with_extras(extra_prices(settings)).asking(tier_name(settings["price_tier"]), fixed=True)
    return prices.discounted(settings["price_discount"])


def amended(prices: Prices, settings: Settings) -> Prices:
    """Returns a stored run's prices with a new discount, or with more prices for tiers and usage."""
    prices = prices.with_extras(extra_prices(settings))
    return prices.discounted(settings["price_discount"]) if settings.is_given("price_discount") else prices


def is_hosted(url: Url | None) -> bool:
    return url is not None and url.secure and not url.is_loopback


def is_a_providers(url: Url | None, prices: Any) -> bool:
    """By its host, or by list prices having been found for it."""
    listed = is_hosted(url) and isinstance(prices, dict) and not str(prices.get("entry")).startswith("your")
    with contextlib.suppress(InputError):
        return listed or (url is not None and Address.of(url, None).provider is not None)
    return False


def charges_of(settings: Settings) -> list[Charge]:
    charges = [*settings["indirect"], *(replace(charge, hosting=True) for charge in settings["hosting_cost"])]
    if twice := next((name for name, count in Counter(own.name for own in charges).items() if count > 1), None):
        raise InputError(f"two costs are called {twice}; give each a name of its own")
    return charges


def costs_for(settings: Settings, *, from_a_provider: bool, stored: Costs | None = None) -> Costs | None:
    """Replicas are paid for once they have a price, unless the server is a provider's."""
    given = {field: settings[key] for field, key in _COSTS.items() if settings.is_given(key)}
    costs = replace(stored or Costs(), **given)
    costs = costs.without_charges({charge.name for charge in charges_of(settings)})
    costs = replace(costs, charges=costs.charges + charges_of(settings))
    if "pay_for" not in given and costs.can_host and not (stored and stored.can_host):
        costs = replace(costs, pay_for="tokens" if from_a_provider else "replicas")
    needs_one = ("replica_rate", "hosting_cost", *["pay_for"] * (costs.pay_for == "replicas"))
    if not costs.can_host and (key := next(filter(settings.is_given, needs_one), None)):
        raise InputError(f"{settings.place(key)} needs --price-replica-hour or --price-kwh too")
    if costs.kwh is None and (key := next(filter(settings.is_given, ("replica_watts", "pue")), None)):
        raise InputError(f"{settings.place(key)} needs --price-kwh too")
    return None if costs == Costs() else costs
