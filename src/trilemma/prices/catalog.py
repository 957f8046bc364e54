"""Providers' list prices, from the copy that ships inside genai-prices. Nothing is downloaded."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices
from msgspec.structs import replace

from trilemma.errors import InputError, suggestion
from trilemma.prices.rates import Listed, Prices, Rates
from trilemma.records import billing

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
# Anthropic charges more for inference that stays in the US: platform.claude.com/docs/en/manage-claude/data-residency
_REGION_FACTORS = {"anthropic": {f"{billing.REGION_PREFIX}us": 1.1}}
# Gemini 3 bills each search query. Earlier models bill a grounded prompt once.
_BILLS_ONE_SEARCH = re.compile(r"gemini-[12]\.")
_TIER_KEYS = ("service_tier", "speed", "processing")
_PER_MILLION = {
    "input_audio_mtok": billing.INPUT_AUDIO,
    "input_image_mtok": billing.INPUT_IMAGE,
    "input_video_mtok": billing.INPUT_VIDEO,
    "cache_audio_read_mtok": billing.CACHED_AUDIO,
    "cache_image_read_mtok": billing.CACHED_IMAGE,
    "cache_video_read_mtok": billing.CACHED_VIDEO,
    "output_audio_mtok": billing.OUTPUT_AUDIO,
    "output_image_mtok": billing.OUTPUT_IMAGE,
    "output_video_mtok": billing.OUTPUT_VIDEO,
    "output_citation_mtok": billing.CITATION_TOKENS,
}
_PER_THOUSAND = {"web_searches_kcount": billing.WEB_SEARCHES, "storage_searches_kcount": billing.FILE_SEARCHES}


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

    moments = list(_moments_of_change(entry, at_unix, span_s))
    standard = _schedule(seller.id, entry, moments, None)
    if not standard:
        return None  # the catalogue cannot tell free from unlisted
    tiers = {name: _schedule(seller.id, entry, moments, context) for name, context in _listed_tiers(entry, moments[0])}
    name = f"genai-prices {genai_prices.__version__}: {seller.id}/{entry.id}"
    if service_tier and billing.tier_name(service_tier) in (billing.STANDARD, *tiers):
        name += f", {service_tier} tier"
    elif billing.tier_name(service_tier):
        name += f", standard rates (none listed for the {service_tier} tier then)"
    prices = Prices(
        name,
        standard,
        tiers=tiers,
        factors=_REGION_FACTORS.get(seller.id, {}),
        most_searches=1 if _BILLS_ONE_SEARCH.match(entry.id) else None,
        listed=Listed(model=model, url=url, provider=provider, at_unix=at_unix, span_s=span_s),
    )
    if provider is None and seller.id == "openai" and _public_url(url) != url:
        prices = _regional_prices(prices, entry.id)
    return prices.asking(billing.tier_name(service_tier))


def _public_url(url: str) -> str:
    for pattern, public_host in _PUBLIC_HOSTS.items():
        url = re.sub(f"^{pattern}(?=/|$)", public_host, url)
    return url


def _regional_prices(prices: Prices, model: str) -> Prices:
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    if version is None or (int(version[1]), int(version[2] or 0)) < _FIRST_UPLIFTED_GPT:
        return replace(prices, entry=f"{prices.entry}, at its global rates")

    def raised(schedule: list[Rates]) -> list[Rates]:
        return [rates.times(1 + _REGIONAL_UPLIFT) for rates in schedule]

    return replace(
        prices,
        entry=f"{prices.entry}, plus {_REGIONAL_UPLIFT:.0%} for regional processing",
        rates=raised(prices.rates),
        tiers={name: raised(schedule) for name, schedule in prices.tiers.items()},
    )


def _moments_of_change(entry: ModelInfo, at_unix: float, span_s: float) -> Iterator[datetime]:
    """Yields the start of the span, and each later moment at which one of the model's prices starts or stops."""
    conditional = [] if isinstance(entry.prices, ModelPrice) else entry.prices
    constraints = [price.constraint for price in conditional if price.constraint]
    constraints += [variant.constraint for variant in entry.price_variants or () if variant.constraint]
    first = int(at_unix) // _STEP_S * _STEP_S
    last = int(at_unix + min(span_s, _LONGEST_S)) if constraints else first
    previous = None
    for seconds in range(first, last + 1, _STEP_S):
        moment = datetime.fromtimestamp(seconds, UTC)
        active = [constraint.active(moment) for constraint in constraints]
        if active != previous:
            yield moment
        previous = active


def _listed_tiers(entry: ModelInfo, moment: datetime) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each tier and speed that has a price at that moment, with the catalogue's context for it."""
    for variant in entry.price_variants or ():
        key, value = next(iter(variant.when.items()))
        name = billing.tier_name(value)
        if len(variant.when) > 1 or key not in _TIER_KEYS or name is None or name == billing.STANDARD:
            continue
        if variant.constraint is None or variant.constraint.active(moment):
            yield name, variant.when


def _schedule(seller: str, entry: ModelInfo, moments: list[datetime], context: dict[str, str] | None) -> list[Rates]:
    """Returns the rates over time, or none if the model has no price for tokens."""
    schedule: list[Rates] = []
    previous = None
    for moment in moments:
        price = entry.get_prices(moment, context)
        if price.input_mtok is None and price.output_mtok is None:
            return []
        if price != previous:
            schedule += _rates_by_length(seller, price, moment.timestamp() if schedule else 0)
        previous = price
    return schedule


def _rates_by_length(seller: str, price: ModelPrice, from_unix: float) -> Iterator[Rates]:
    tiered = [value for value in vars(price).values() if isinstance(value, TieredPrices)]
    for above in sorted({-1} | {tier.start for value in tiered for tier in value.tiers}):
        input_usd = _rate(price.input_mtok, above, 0)
        output_usd = _rate(price.output_mtok, above, 0)
        cached_usd = _rate(price.cache_read_mtok, above, input_usd)
        units = {}
        if seller == "google":  # it lists a price for audio only where that differs from text
            units = {billing.INPUT_AUDIO: input_usd, billing.CACHED_AUDIO: cached_usd}
        for key, value in vars(price).items():
            if value is not None and key in _PER_MILLION:
                units[_PER_MILLION[key]] = _rate(value, above, 0)
            elif value is not None and key in _PER_THOUSAND:
                units[_PER_THOUSAND[key]] = _rate(value, above, 0) / 1000
        yield Rates(
            from_unix=from_unix,
            above_input=above,
            input=input_usd,
            output=output_usd,
            cached=cached_usd,
            cache_write=_rate(price.cache_write_mtok, above, input_usd),
            cache_write_1h=_rate(getattr(price, "cache_write_1h_mtok", None), above, 0) or None,
            reasoning=_rate(price.output_reasoning_mtok, above, output_usd),
            per_request=_rate(price.requests_kcount, above, 0) / 1000,
            units=units,
        )


def _rate(value: Any, above: int, otherwise: float) -> float:
    if isinstance(value, TieredPrices):
        value = next((tier.price for tier in reversed(value.tiers) if tier.start <= above), value.base)
    return otherwise if value is None else float(value)
