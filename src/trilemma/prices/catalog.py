"""Providers' list prices, from the copy that ships inside genai-prices. Nothing is downloaded."""

import re
from datetime import UTC, datetime
from typing import Any

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, TieredPrices
from msgspec.structs import replace

from trilemma.errors import InputError, suggestion
from trilemma.prices.rates import Prices, Rates

# Prices change at midnight and, for off-peak rates, on the quarter hour. A longer run keeps the last rates.
_STEP_S = 15 * 60
_HORIZON_S, _LONGEST_S = 7 * 24 * 3600, 400 * 24 * 3600
# Regional, FIPS and private hosts, each with the public host whose prices it has.
_PUBLIC_HOSTS = {
    r"https://[\w-]+\.api\.openai\.com": "https://api.openai.com",
    r"https://(?:[\w-]+\.)?bedrock-runtime(?:-fips)?\.([\w-]+)\.(?:vpce\.amazonaws\.com|amazonaws\.com|api\.aws)": (
        r"https://bedrock-runtime.\1.amazonaws.com"
    ),
    r"https://([\w-]+)\.privatelink\.((?:openai|cognitiveservices|services\.ai)\.azure\.com)": r"https://\1.\2",
}
# OpenAI charges more at its regional hosts for the models that it has released since March 2026.
_REGIONAL_UPLIFT = 0.1
_FIRST_UPLIFTED_GPT = (5, 4)
_TOKEN_RATES = ("input", "output", "cached", "cache_write", "cache_write_1h", "reasoning")


def list_prices(
    model: str,
    *,
    url: str,
    provider: str | None = None,
    at_unix: float,
    service_tier: str | None = None,
    span_s: float = _HORIZON_S,
) -> Prices | None:
    """None if the provider or the model is unknown. A model's name alone never decides the provider."""
    snapshot = get_snapshot()
    try:
        seller, entry = snapshot.find_provider_model(model, None, provider, None if provider else _public_url(url))
    except LookupError:
        if provider is None:
            return None
        names = [known.id for known in snapshot.providers]
        if provider not in names:
            raise InputError(f"--price-provider: {provider!r} is unknown; {suggestion(provider, names)}") from None
        raise InputError(
            f"--price-provider: {provider} lists no model {model!r}; give --price-model, or your own prices"
        ) from None

    context = {"processing" if service_tier == "batch" else "service_tier": service_tier} if service_tier else None
    rates: list[Rates] = []
    previous = None
    first = int(at_unix) // _STEP_S * _STEP_S
    for moment in range(first, int(at_unix + min(span_s, _LONGEST_S)) + 1, _STEP_S):
        price = entry.get_prices(datetime.fromtimestamp(moment, UTC), context)
        if price != previous:
            if price.input_mtok is None and price.output_mtok is None:
                return None  # the catalogue cannot tell free from unlisted
            rates += _tiers_of(price, moment if rates else 0)
        previous = price
    name = f"genai-prices {genai_prices.__version__}: {seller.id}/{entry.id}"
    if service_tier:
        day = datetime.fromtimestamp(at_unix, UTC)
        listed = service_tier == "default" or entry.get_prices(day, context) != entry.get_prices(day)
        name += (
            f", {service_tier} tier" if listed else f", standard rates (none listed for the {service_tier} tier then)"
        )
    if provider is None and seller.id == "openai" and _public_url(url) != url:
        return _regional_prices(name, rates, entry.id)
    return Prices(name, rates)


def _public_url(url: str) -> str:
    for pattern, public_host in _PUBLIC_HOSTS.items():
        url = re.sub(f"^{pattern}(?=/|$)", public_host, url)
    return url


def _regional_prices(name: str, rates: list[Rates], model: str) -> Prices:
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    if version is None or (int(version[1]), int(version[2] or 0)) < _FIRST_UPLIFTED_GPT:
        return Prices(f"{name}, at its global rates", rates)
    raised = []
    for tier in rates:
        prices = {kind: getattr(tier, kind) for kind in _TOKEN_RATES}
        raised.append(replace(tier, **{kind: usd * (1 + _REGIONAL_UPLIFT) for kind, usd in prices.items() if usd}))
    return Prices(f"{name}, plus {_REGIONAL_UPLIFT:.0%} for regional processing", raised)


def _tiers_of(price: ModelPrice, from_unix: float) -> list[Rates]:
    tiered = [value for value in vars(price).values() if isinstance(value, TieredPrices)]
    rates = []
    for above in sorted({-1} | {tier.start for value in tiered for tier in value.tiers}):
        input, output = _rate(price.input_mtok, above, 0), _rate(price.output_mtok, above, 0)
        rates.append(
            Rates(
                from_unix=from_unix,
                above_input=above,
                input=input,
                output=output,
                cached=_rate(price.cache_read_mtok, above, input),
                cache_write=_rate(price.cache_write_mtok, above, input),
                cache_write_1h=_rate(getattr(price, "cache_write_1h_mtok", None), above, 0) or None,
                reasoning=_rate(price.output_reasoning_mtok, above, output),
                per_request=_rate(price.requests_kcount, above, 0) / 1000,
            )
        )
    return rates


def _rate(value: Any, above: int, otherwise: float) -> float:
    if isinstance(value, TieredPrices):
        value = next((tier.price for tier in reversed(value.tiers) if tier.start <= above), value.base)
    return otherwise if value is None else float(value)
