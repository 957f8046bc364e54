"""The prices in [pools.NAME] of a gateway's settings."""

import time
from typing import Any

from trilemma import units
from trilemma.errors import InputError
from trilemma.gateway.setup import ANY_MODEL, Listing, Pool
from trilemma.jobs.option import parse_hourly
from trilemma.jobs.pricing import extras_of, is_hosted
from trilemma.jobs.serving.sections import Section
from trilemma.jobs.values import parse_name, within
from trilemma.net.url import Url
from trilemma.prices.rates import Prices, Tier
from trilemma.pricing.settings import parse_tier_factor, parse_usage_price

_parse_price = within(units.parse_usd, 0, 1e9, "dollars per million tokens")


def is_priced(pool: Pool, model: str) -> bool:
    """Says whether a model's price is known. For any model, list prices are looked up when it is asked for."""
    if pool.list_prices is None or model == ANY_MODEL:
        return bool(pool.prices or pool.list_prices)
    return pool.list_prices.look_up(pool.backends[0].url, pool.models[model], time.time(), 0) is not None


def price_fields(section: Section, url: Url, models: dict[str, str]) -> dict[str, Any]:
    """Returns the fields of a pool that say how it is paid for: by the token or by the replica hour, never both."""
    tier = _token_prices(section)
    hourly = section.get("price_replica_hour", parse_hourly)
    discount = section.get("price_discount", units.parse_share) or 0.0
    provider = section.get("price_provider", parse_name)
    model = section.get("price_model", parse_name)
    factors = section.many("price_tier_factor", parse_tier_factor)
    extras = extras_of(factors, section.many("price_usage", parse_usage_price))

    if tier is not None:
        return {"prices": Prices.stated([tier]).with_extras(extras).discounted(discount)}
    if extras and (hourly is not None or not (provider or is_hosted(url))):
        key = "price_tier_factor" if factors else "price_usage"
        raise section.error(key, "it needs prices for tokens; give price_input and price_output, or price_provider")
    if hourly is not None:
        free = Prices(f"{units.format_usd(hourly)} a replica hour", Prices.flat(0, 0).rates)
        return {"prices": free, "replica_hour": hourly}
    if provider:
        _check_listed(section, provider, [model] if model else list(models.values()))
    elif not is_hosted(url):
        return {}
    return {"list_prices": Listing(provider=provider, model=model, discount=discount, extras=extras)}


def _token_prices(section: Section) -> Tier | None:
    input_usd = section.get("price_input", _parse_price)
    output_usd = section.get("price_output", _parse_price)
    cached_usd = section.get("price_cached", _parse_price)
    written_usd = section.get("price_cache_write", _parse_price)
    reasoning_usd = section.get("price_reasoning", _parse_price)
    ways = [key for key in ("price_input", "price_replica_hour", "price_provider") if key in section]
    if len(ways) > 1:
        raise section.error(ways[0], f"it and {ways[1]} exclude each other; remove one")
    if input_usd is not None and output_usd is not None:
        return Tier(-1, input_usd, output_usd, cached_usd, written_usd, reasoning_usd)
    if any(usd is not None for usd in (input_usd, output_usd, cached_usd, written_usd, reasoning_usd)):
        raise section.error("price_input", "it and price_output are both needed, with any other price of tokens")
    return None


def _check_listed(section: Section, provider: str, models: list[str]) -> None:
    from trilemma.prices.catalog import list_prices

    for model in models:
        if model == ANY_MODEL:
            continue
        try:
            list_prices(model, url="", provider=provider, at_unix=time.time(), span_s=0)
        except InputError as error:
            cause = str(error).partition(": ")[2].replace("--price-", "price_")
            raise section.error("price_provider", cause) from None
