"""Price lists: a user's own, or a provider's from the copy inside genai-prices. Nothing is downloaded.

A price list is resolved once and stored with the run. It holds schedules of rates, by date and by input length. The
arithmetic that applies rates to counts is written once, for numbers and for columns alike. `charging.py` decides which
rates a reply pays.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from trilemma.errors import InputError, suggestion
from trilemma.records.record import (
    CACHE_WRITE_1H,
    CACHE_WRITE_12H,
    CACHED_AUDIO,
    CACHED_IMAGE,
    CACHED_VIDEO,
    CITATION_TOKENS,
    FILE_SEARCHES,
    INPUT_AUDIO,
    INPUT_IMAGE,
    INPUT_VIDEO,
    OUTPUT_AUDIO,
    OUTPUT_IMAGE,
    OUTPUT_VIDEO,
    REGION_PREFIX,
    STANDARD_TIER,
    WEB_SEARCHES,
    normalize_tier,
)

if TYPE_CHECKING:  # the catalog is slow to import, and most runs do not need it
    from genai_prices.types import ModelInfo, ModelPrice

_Usd = Annotated[float, msgspec.Meta(ge=0)]
PRICED_TOKENS = ("input", "output", "cached", "cache_write", "reasoning", "cache_write_1h")  # the order of counts
Amounts = Any  # a number, or a column with one for each request

_CACHED_MEDIA = {
    INPUT_AUDIO: CACHED_AUDIO,
    INPUT_IMAGE: CACHED_IMAGE,
    INPUT_VIDEO: CACHED_VIDEO,
}
_OUTPUT_MEDIA = (OUTPUT_AUDIO, OUTPUT_IMAGE, OUTPUT_VIDEO)
_LONG_WRITES = (CACHE_WRITE_1H, CACHE_WRITE_12H)
# Units that are a part of the input or output tokens, and not billed on top of them.
_PARTS_OF_TOKENS = frozenset((*_CACHED_MEDIA, *_CACHED_MEDIA.values(), *_OUTPUT_MEDIA, *_LONG_WRITES))

# Prices change at midnight and, for off-peak rates, on the quarter hour. A longer run keeps the last rates.
_PRICE_CHANGE_STEP_S = 15 * 60
_DEFAULT_SPAN_S = 7 * 24 * 3600
_MAX_SPAN_S = 400 * 24 * 3600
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
_REGION_FACTORS = {"anthropic": {f"{REGION_PREFIX}us": 1.1}}
# Gemini 3 bills each search query. Earlier models bill a grounded prompt once.
_BILLS_ONE_SEARCH = re.compile(r"gemini-[12]\.")
_TIER_KEYS = ("service_tier", "speed", "processing")
_UNITS_PER_MILLION = {
    "input_audio_mtok": INPUT_AUDIO,
    "input_image_mtok": INPUT_IMAGE,
    "input_video_mtok": INPUT_VIDEO,
    "cache_audio_read_mtok": CACHED_AUDIO,
    "cache_image_read_mtok": CACHED_IMAGE,
    "cache_video_read_mtok": CACHED_VIDEO,
    "output_audio_mtok": OUTPUT_AUDIO,
    "output_image_mtok": OUTPUT_IMAGE,
    "output_video_mtok": OUTPUT_VIDEO,
    "output_citation_mtok": CITATION_TOKENS,
}
_UNITS_PER_THOUSAND = {"web_searches_kcount": WEB_SEARCHES, "storage_searches_kcount": FILE_SEARCHES}


class BilledTokens(NamedTuple):
    """The token counts of one request, or columns of them.

    `input` includes the cached and written tokens, `output` includes reasoning, and `cache_write` includes the tokens
    that are written for an hour.
    """

    input: Amounts
    output: Amounts = 0
    cached: Amounts = 0
    cache_write: Amounts = 0
    reasoning: Amounts = 0
    cache_write_1h: Amounts = 0


class TokenRates(msgspec.Struct, frozen=True, kw_only=True):
    """US dollars per million tokens, for requests from `from_unix` on whose input is above `above_input` tokens.

    A request above that length pays these rates for all of its tokens, output too. `units` has the prices of other
    things by name: per million where the name ends in `tokens`, and otherwise for each.
    """

    from_unix: float = 0.0
    above_input: int = -1
    input: _Usd
    output: _Usd
    cached: _Usd
    cache_write: _Usd
    cache_write_1h: _Usd | None = None  # where a longer life costs more
    reasoning: _Usd
    per_request: _Usd = 0.0
    units: dict[str, _Usd] = {}

    def unit_price(self, name: str) -> float | None:
        """Returns the price of a named unit, or None if it has none."""
        if name == CACHE_WRITE_1H:
            return self.units.get(name, self.cache_write_1h)
        return self.units.get(name)

    def scaled(self, factor: float) -> "TokenRates":
        """Scales the prices of tokens. Fees for tools and requests stay as they are."""
        return replace(
            self,
            input=self.input * factor,
            output=self.output * factor,
            cached=self.cached * factor,
            cache_write=self.cache_write * factor,
            cache_write_1h=None if self.cache_write_1h is None else self.cache_write_1h * factor,
            reasoning=self.reasoning * factor,
            units={name: usd * factor if name in _PARTS_OF_TOKENS else usd for name, usd in self.units.items()},
        )

    def itemize(self, tokens: BilledTokens, units: Mapping[str, float], share_paid: float) -> dict[str, Amounts]:
        """Returns the dollars for each kind. A part of the tokens that has no price of its own pays that of text."""
        cached = _minimum(tokens.cached, tokens.input)
        written = _minimum(tokens.cache_write, tokens.input - cached)
        reasoning = _minimum(tokens.reasoning, tokens.output)
        fresh = tokens.input - cached - written
        answer = tokens.output - reasoning

        long_writes = {CACHE_WRITE_1H: tokens.cache_write_1h}
        fresh_media = {}
        cached_media = {}
        output_media = {}
        if units:
            long_writes[CACHE_WRITE_12H] = units.get(CACHE_WRITE_12H, 0)
            for name, cached_name in _CACHED_MEDIA.items():
                cached_media[cached_name] = units.get(cached_name, 0)
                fresh_media[name] = max(0, units.get(name, 0) - cached_media[cached_name])
            output_media = {name: units.get(name, 0) for name in _OUTPUT_MEDIA}

        per_token = share_paid / 1e6
        lines = {
            "input tokens": self._cost_with_parts(fresh, self.input, fresh_media) * per_token,
            "cached tokens": self._cost_with_parts(cached, self.cached, cached_media) * per_token,
            "cache writes": self._cost_with_parts(written, self.cache_write, long_writes) * per_token,
            "output tokens": self._cost_with_parts(answer, self.output, output_media) * per_token,
            "reasoning tokens": reasoning * self.reasoning * per_token,
            "request fees": _minimum(tokens.input, 1) * self.per_request * share_paid,
        }
        for name, count in units.items():
            if name in self.units and name not in _PARTS_OF_TOKENS:
                scale = per_token if is_priced_per_million(name) else share_paid
                lines[name.replace("_", " ")] = count * self.units[name] * scale
        return lines

    def _cost_with_parts(self, count: Amounts, text_price: float, parts: Mapping[str, Amounts]) -> Amounts:
        """Returns the price times the count, where some parts of the count have other prices."""
        total = 0.0
        for name, part in parts.items():
            price = self.unit_price(name)
            if price is not None:
                taken = _minimum(part, count)
                total = total + taken * price
                count = count - taken
        return total + count * text_price


def _minimum(left: Amounts, right: Amounts) -> Amounts:
    """numpy is far slower than `min` for one number, so it is used only for columns."""
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.minimum(left, right)
    return min(left, right)


def is_priced_per_million(unit: str) -> bool:
    """Returns whether a named unit is priced by the million, as tokens are, and not one by one."""
    return unit.lower().endswith("tokens")


def _rates_at(schedule: Sequence[TokenRates], at_unix: float, input_tokens: float) -> TokenRates:
    """Returns the last of the rates that fit a request."""
    for rates in reversed(schedule):
        if at_unix >= rates.from_unix and input_tokens > rates.above_input:
            return rates
    return schedule[0]


def itemize(
    schedule: Sequence[TokenRates],
    at_unix: Amounts,
    tokens: BilledTokens,
    units: Mapping[str, float],
    share_paid: float,
) -> dict[str, Amounts]:
    """Prices one request, or a column of them, each at the rates that fit its time and its length."""
    if not isinstance(tokens.input, np.ndarray):
        return _rates_at(schedule, at_unix, tokens.input).itemize(tokens, units, share_paid)
    lines = schedule[0].itemize(tokens, units, share_paid)
    for rates in schedule[1:]:
        fits = (np.asarray(at_unix) >= rates.from_unix) & (tokens.input > rates.above_input)
        if fits.any():
            later = rates.itemize(tokens, units, share_paid)
            lines = {kind: np.where(fits, later.get(kind, 0.0), lines.get(kind, 0.0)) for kind in lines | later}
    return lines


_Schedule = Annotated[list[TokenRates], msgspec.Meta(min_length=1)]


class CatalogQuery(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where list prices were found, so that those of another model of the provider can be found too."""

    model: str
    url: str = ""
    provider: str | None = None
    at_unix: float
    span_s: float


class ExtraPrices(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A user's own prices for tiers, as factors on the standard prices of tokens, and for other units."""

    factors: dict[str, _Usd] = {}
    units: dict[str, _Usd] = {}


class Prices(msgspec.Struct, frozen=True, omit_defaults=True):
    """The price list of one model.

    `entry` says where the rates came from, and `rates` apply to a reply that names no tier. `tiers` has the rates of
    service tiers and speeds, and `factors` scale the prices of tokens for other tiers and for regions. Where `listed`
    is set, the model and the charge that a reply states count too. `models` keeps the prices of the other models that
    replies have named.
    """

    entry: str
    rates: _Schedule
    discount: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    tiers: dict[str, _Schedule] = {}
    factors: dict[str, _Usd] = {}
    asked_tier: str | None = None  # the service tier that the requests ask for
    tier_is_fixed: bool = False  # the user named a tier, so what the reply says does not count
    most_searches: int | None = None  # the most web searches that one request is billed for
    extras: ExtraPrices | None = None
    listed: CatalogQuery | None = None
    models: dict[str, "Prices | None"] = {}

    @classmethod
    def flat(
        cls, input: float, output: float, cached: float | None = None, cache_write: float | None = None
    ) -> "Prices":
        """Returns a price list that is the same at every length."""
        return cls.stated([StatedTier(-1, input, output, cached, cache_write)])

    @classmethod
    def stated(cls, tiers: "Sequence[StatedTier]") -> "Prices":
        """Returns the price list that a user stated, with a tier for each range of input lengths."""
        tiers = sorted(tiers, key=lambda tier: tier.above)
        return cls(f"your prices: {'; '.join(map(str, tiers))} per million tokens", [tier.rates for tier in tiers])

    @property
    def standard_rates(self) -> list[TokenRates]:
        """The rates of the standard service tier, whichever tier is requested."""
        return self.tiers.get(STANDARD_TIER, self.rates)

    @property
    def is_free(self) -> bool:
        """Whether the user said that tokens cost nothing, as on replicas that are paid for by the hour."""
        return self.listed is None and not any(rates.input or rates.output or rates.units for rates in self.rates)

    def discounted(self, share: float) -> "Prices":
        """Applies a discount in place of any earlier one."""
        entry = self.entry.rpartition(", less ")[0] if self.discount else self.entry
        if share:
            entry += f", less {share * 100:g}%"
        models = self._map_models(lambda prices: prices.discounted(share))
        return replace(self, entry=entry, discount=share, models=models)

    def with_extras(self, extras: ExtraPrices | None) -> "Prices":
        """Adds a user's prices for tiers and units. They replace any that the list has."""
        if extras is None:
            return self

        def add_units(schedule: list[TokenRates]) -> list[TokenRates]:
            return [replace(rates, units=rates.units | extras.units) for rates in schedule]

        earlier = self.extras or ExtraPrices()
        prices = replace(
            self,
            rates=add_units(self.rates),
            tiers={name: add_units(schedule) for name, schedule in self.tiers.items()},
            factors=self.factors | extras.factors,
            extras=ExtraPrices(factors=earlier.factors | extras.factors, units=earlier.units | extras.units),
            tier_is_fixed=False,
            models=self._map_models(lambda prices: prices.with_extras(extras)),
        )
        return prices.with_requested_tier(self.asked_tier, fixed=self.tier_is_fixed)

    def with_requested_tier(self, tier: str | None, *, fixed: bool = False) -> "Prices":
        """Returns these prices for requests that ask for a tier. Unless it is `fixed`, the reply's own tier wins."""
        if tier is None or self.tier_is_fixed:
            return self
        schedule, _ = self.resolve_tiers([tier])
        tiers = {STANDARD_TIER: self.standard_rates} | self.tiers
        models = self._map_models(lambda prices: prices.with_requested_tier(tier, fixed=fixed))
        return replace(self, rates=schedule, tiers=tiers, asked_tier=tier, tier_is_fixed=fixed, models=models)

    def resolve_tiers(self, tiers: Sequence[str]) -> tuple[list[TokenRates], list[str]]:
        """Returns the rates for a tier, a speed and a region together, and those names that have no price."""
        schedule = self.rates
        factor = 1.0
        unpriced = []
        if self.tier_is_fixed:
            tiers = [name for name in tiers if name.startswith(REGION_PREFIX)]
        elif any(not name.startswith(REGION_PREFIX) for name in tiers):
            schedule = self.standard_rates
        for name in tiers:
            if name in self.factors:
                factor *= self.factors[name]
            elif name in self.tiers and schedule is self.standard_rates:
                schedule = self.tiers[name]
            elif name != STANDARD_TIER:
                unpriced.append(name)
        if factor != 1:
            schedule = [rates.scaled(factor) for rates in schedule]
        return schedule, unpriced

    def cost(self, at_unix: ArrayLike, *counts: ArrayLike) -> NDArray[np.float64]:
        """Prices requests that have only plain tokens. The counts are those of PRICED_TOKENS, in their order."""
        return np.asarray(sum(self.itemized(at_unix, *counts).values()))

    def itemized(self, at_unix: ArrayLike, *counts: ArrayLike) -> dict[str, NDArray[np.float64]]:
        """Returns `cost` by kind of token. An unknown count has no charge."""
        columns = np.broadcast_arrays(*(np.nan_to_num(np.asarray(count, np.float64)) for count in counts))
        return itemize(self.rates, at_unix, BilledTokens(*columns), {}, 1 - self.discount)

    def cost_of_one(self, at_unix: float, *counts: int) -> float:
        """Returns `cost` for one request, far more quickly."""
        return float(sum(itemize(self.rates, at_unix, BilledTokens(*counts), {}, 1 - self.discount).values()))

    def max_cost(
        self,
        input_tokens: float,
        output_tokens: float,
        *,
        tier: str | None = None,
        region: str | None = None,
        media: bool = False,
        long_cache: bool = False,
    ) -> float:
        """Returns the most that a request of this size can cost, at any time and however its tokens are classed.

        `tier` is the tier or speed that it asks for; the provider may still serve it at the standard one. `region` is
        its `inference_geo`. `media` says that it may have audio, images or video in or out, and `long_cache` that it
        may write to a cache for an hour or more. Fees for tools come on top.
        """
        candidates = self.rates
        if self.tiers and not self.tier_is_fixed:
            candidates = candidates + self.standard_rates
        if tier is not None:
            candidates = candidates + self.resolve_tiers([normalize_tier(tier) or STANDARD_TIER])[0]
        max_usd = 0.0
        factor = max(1.0, self.factors.get(REGION_PREFIX + region, 1.0)) if region else 1.0
        for rates in candidates:
            if input_tokens <= rates.above_input:
                continue
            input_prices = [rates.input, rates.cached, rates.cache_write]
            output_prices = [rates.output, rates.reasoning]
            if long_cache:
                input_prices += [rates.unit_price(name) or 0.0 for name in _LONG_WRITES]
            if media:
                input_prices += [rates.unit_price(name) or 0.0 for name in _CACHED_MEDIA]
                output_prices += [rates.unit_price(name) or 0.0 for name in _OUTPUT_MEDIA]
            tokens_usd = (input_tokens * max(input_prices) + output_tokens * max(output_prices)) / 1e6
            max_usd = max(max_usd, tokens_usd * factor + rates.per_request)
        return (1 - self.discount) * max_usd

    def max_tool_call_cost(self) -> float:
        """Returns the highest fee for one call of a server-side tool, or 0 if no tool has a price."""
        fees: list[float] = []
        for rates in self.rates:
            fees.extend(usd for name, usd in rates.units.items() if not is_priced_per_million(name))
        return (1 - self.discount) * max(fees, default=0.0)

    def _map_models(self, change: Callable[["Prices"], "Prices"]) -> dict[str, "Prices | None"]:
        return {name: None if prices is None else change(prices) for name, prices in self.models.items()}


class StatedTier(NamedTuple):
    """Prices as a user states them, for requests whose input is `above` this many tokens."""

    above: int
    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None

    def with_defaults_from(self, base: "StatedTier") -> "StatedTier":
        """Fills in the prices that this tier leaves out, at the ratio to input or output that they have in `base`."""
        input_ratio = self.input / base.input if base.input else 1
        output_ratio = self.output / base.output if base.output else 1
        return self._replace(
            cached=_inherit_price(self.cached, base.cached, input_ratio),
            cache_write=_inherit_price(self.cache_write, base.cache_write, input_ratio),
            reasoning=_inherit_price(self.reasoning, base.reasoning, output_ratio),
        )

    @property
    def rates(self) -> TokenRates:
        """The rates, in which a kind of token without a price of its own costs what input or output does."""
        return TokenRates(
            above_input=self.above,
            input=self.input,
            output=self.output,
            cached=self.input if self.cached is None else self.cached,
            cache_write=self.input if self.cache_write is None else self.cache_write,
            reasoning=self.output if self.reasoning is None else self.reasoning,
        )

    def __str__(self) -> str:
        labeled = zip(self[1:], ("in", "out", "cached", "written", "reasoning"), strict=True)
        prices = ", ".join(f"${price:g} {label}" for price, label in labeled if price is not None)
        return f"above {self.above:,} input tokens {prices}" if self.above >= 0 else prices


def _inherit_price(price: float | None, base_price: float | None, ratio: float) -> float | None:
    if price is not None:
        return float(price)
    return None if base_price is None else base_price * ratio


# Providers' list prices.


def list_prices(
    model: str,
    *,
    url: str,
    provider: str | None = None,
    at_unix: float,
    service_tier: str | None = None,
    span_s: float = _DEFAULT_SPAN_S,
) -> Prices | None:
    """Returns a model's list prices from `at_unix` on, or None if the provider or the model is unknown.

    The provider is the one that is named, or the one that the URL belongs to. A model's name never decides it.
    """
    import genai_prices
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    try:
        vendor, entry = snapshot.find_provider_model(model, None, provider, None if provider else _public_url(url))
    except LookupError:
        if provider is None:
            return None
        names = [known.id for known in snapshot.providers]
        if provider not in names:
            raise InputError(f"--price-provider: {provider!r} is unknown; {suggestion(provider, names)}") from None
        raise InputError(
            f"--price-provider: {provider} lists no model {model!r}; give --price-model, or your own prices"
        ) from None

    times = list(_price_change_times(entry, at_unix, span_s))
    standard = _build_schedule(vendor.id, entry, times, None)
    if not standard:
        return None  # the catalog cannot tell free from unlisted
    tiers = {
        name: _build_schedule(vendor.id, entry, times, context) for name, context in _listed_tiers(entry, times[0])
    }
    name = f"genai-prices {genai_prices.__version__}: {vendor.id}/{entry.id}"
    if service_tier and normalize_tier(service_tier) in (STANDARD_TIER, *tiers):
        name += f", {service_tier} tier"
    elif normalize_tier(service_tier):
        name += f", standard rates (none listed for the {service_tier} tier then)"
    prices = Prices(
        name,
        standard,
        tiers=tiers,
        factors=_REGION_FACTORS.get(vendor.id, {}),
        most_searches=1 if _BILLS_ONE_SEARCH.match(entry.id) else None,
        listed=CatalogQuery(model=model, url=url, provider=provider, at_unix=at_unix, span_s=span_s),
    )
    if provider is None and vendor.id == "openai" and _public_url(url) != url:
        prices = _regional_prices(prices, entry.id)
    return prices.with_requested_tier(normalize_tier(service_tier))


def _public_url(url: str) -> str:
    for pattern, public_host in _PUBLIC_HOSTS.items():
        url = re.sub(f"^{pattern}(?=/|$)", public_host, url)
    return url


def _regional_prices(prices: Prices, model: str) -> Prices:
    """Returns the prices of an OpenAI model at a regional host."""
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    if version is None or (int(version[1]), int(version[2] or 0)) < _FIRST_UPLIFTED_GPT:
        return replace(prices, entry=f"{prices.entry}, at its global rates")

    def add_uplift(schedule: list[TokenRates]) -> list[TokenRates]:
        return [rates.scaled(1 + _REGIONAL_UPLIFT) for rates in schedule]

    return replace(
        prices,
        entry=f"{prices.entry}, plus {_REGIONAL_UPLIFT:.0%} for regional processing",
        rates=add_uplift(prices.rates),
        tiers={name: add_uplift(schedule) for name, schedule in prices.tiers.items()},
    )


def _price_change_times(entry: "ModelInfo", at_unix: float, span_s: float) -> Iterator[datetime]:
    """Yields the start of the span, and each later time at which one of the model's prices starts or stops."""
    conditional = entry.prices if isinstance(entry.prices, list) else []
    constraints = [price.constraint for price in conditional if price.constraint]
    constraints += [variant.constraint for variant in entry.price_variants or () if variant.constraint]
    first = int(at_unix) // _PRICE_CHANGE_STEP_S * _PRICE_CHANGE_STEP_S
    last = int(at_unix + min(span_s, _MAX_SPAN_S)) if constraints else first
    previous = None
    for seconds in range(first, last + 1, _PRICE_CHANGE_STEP_S):
        time = datetime.fromtimestamp(seconds, UTC)
        active = [constraint.active(time) for constraint in constraints]
        if active != previous:
            yield time
        previous = active


def _listed_tiers(entry: "ModelInfo", time: datetime) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each tier and speed that has a price at that time, with the catalog's context for it."""
    for variant in entry.price_variants or ():
        key, value = next(iter(variant.when.items()))
        name = normalize_tier(value)
        if len(variant.when) > 1 or key not in _TIER_KEYS or name is None or name == STANDARD_TIER:
            continue
        if variant.constraint is None or variant.constraint.active(time):
            yield name, variant.when


def _build_schedule(
    vendor: str, entry: "ModelInfo", times: list[datetime], context: dict[str, str] | None
) -> list[TokenRates]:
    """Returns the rates over time, or none if the model has no price for tokens."""
    schedule: list[TokenRates] = []
    previous = None
    for time in times:
        price = entry.get_prices(time, context)
        if price.input_mtok is None and price.output_mtok is None:
            return []
        if price != previous:
            schedule += _rates_by_length(vendor, price, time.timestamp() if schedule else 0)
        previous = price
    return schedule


def _rates_by_length(vendor: str, price: "ModelPrice", from_unix: float) -> Iterator[TokenRates]:
    """Yields the rates for short inputs, and for each length above which any of the prices changes."""
    thresholds = {-1}
    for value in vars(price).values():
        thresholds.update(tier.start for tier in getattr(value, "tiers", ()))
    for above in sorted(thresholds):
        input_usd = _catalog_price(price.input_mtok, above, 0)
        output_usd = _catalog_price(price.output_mtok, above, 0)
        cached_usd = _catalog_price(price.cache_read_mtok, above, input_usd)
        units = {}
        if vendor == "google":  # it lists a price for audio only where that differs from text
            units = {INPUT_AUDIO: input_usd, CACHED_AUDIO: cached_usd}
        for key, value in vars(price).items():
            if value is not None and key in _UNITS_PER_MILLION:
                units[_UNITS_PER_MILLION[key]] = _catalog_price(value, above, 0)
            elif value is not None and key in _UNITS_PER_THOUSAND:
                units[_UNITS_PER_THOUSAND[key]] = _catalog_price(value, above, 0) / 1000
        yield TokenRates(
            from_unix=from_unix,
            above_input=above,
            input=input_usd,
            output=output_usd,
            cached=cached_usd,
            cache_write=_catalog_price(price.cache_write_mtok, above, input_usd),
            cache_write_1h=_catalog_price(getattr(price, "cache_write_1h_mtok", None), above, 0) or None,
            reasoning=_catalog_price(price.output_reasoning_mtok, above, output_usd),
            per_request=_catalog_price(price.requests_kcount, above, 0) / 1000,
            units=units,
        )


def _catalog_price(value: Any, above: int, default: float) -> float:
    """Returns one of the catalog's prices, which may depend on the input's length or be missing."""
    if hasattr(value, "tiers"):
        value = next((tier.price for tier in reversed(value.tiers) if tier.start <= above), value.base)
    return default if value is None else float(value)
