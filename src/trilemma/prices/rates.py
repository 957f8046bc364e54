"""A price list that is resolved once and stored with the run, and the arithmetic that applies it to counts.

The arithmetic is written once, for numbers and for columns alike. `charging.py` decides which rates a reply pays.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from trilemma.records import billing
from trilemma.records.billing import STANDARD

_Usd = Annotated[float, msgspec.Meta(ge=0)]
PRICED_TOKENS = ("input", "output", "cached", "cache_write", "reasoning", "cache_write_1h")  # as `cost` takes them
Amounts = Any  # a number, or a column with one for each request

_CACHED_MEDIA = {
    billing.INPUT_AUDIO: billing.CACHED_AUDIO,
    billing.INPUT_IMAGE: billing.CACHED_IMAGE,
    billing.INPUT_VIDEO: billing.CACHED_VIDEO,
}
_OUTPUT_MEDIA = (billing.OUTPUT_AUDIO, billing.OUTPUT_IMAGE, billing.OUTPUT_VIDEO)
_LONG_WRITES = (billing.CACHE_WRITE_1H, billing.CACHE_WRITE_12H)
PARTS_OF_TOKENS = frozenset((*_CACHED_MEDIA, *_CACHED_MEDIA.values(), *_OUTPUT_MEDIA, *_LONG_WRITES))


class Tokens(NamedTuple):
    """Input includes cached and written tokens, output includes reasoning, and written includes those for an hour."""

    input: Amounts
    output: Amounts = 0
    cached: Amounts = 0
    cache_write: Amounts = 0
    reasoning: Amounts = 0
    cache_write_1h: Amounts = 0


class Rates(msgspec.Struct, frozen=True, kw_only=True):
    """US dollars per million tokens, for requests from `from_unix` on whose input is above `above_input` tokens.

    A tier is a cliff: the whole request pays its rates, output too. `units` has the prices of other things by name:
    per million where the name ends in `tokens`, and else for each.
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
        if name == billing.CACHE_WRITE_1H:
            return self.units.get(name, self.cache_write_1h)
        return self.units.get(name)

    def times(self, factor: float) -> "Rates":
        """Scales the prices of tokens. Fees for tools and requests stay as they are."""
        return replace(
            self,
            input=self.input * factor,
            output=self.output * factor,
            cached=self.cached * factor,
            cache_write=self.cache_write * factor,
            cache_write_1h=self.cache_write_1h and self.cache_write_1h * factor,
            reasoning=self.reasoning * factor,
            units={name: usd * factor if name in PARTS_OF_TOKENS else usd for name, usd in self.units.items()},
        )

    def itemised(self, tokens: Tokens, units: Mapping[str, float], share_paid: float) -> dict[str, Amounts]:
        """Returns the dollars for each kind. A part of the tokens that has no price of its own pays that of text."""
        cached = _smaller(tokens.cached, tokens.input)
        written = _smaller(tokens.cache_write, tokens.input - cached)
        reasoning = _smaller(tokens.reasoning, tokens.output)
        fresh = tokens.input - cached - written
        answer = tokens.output - reasoning

        long_writes = {billing.CACHE_WRITE_1H: tokens.cache_write_1h}
        fresh_media = {}
        cached_media = {}
        output_media = {}
        if units:
            long_writes[billing.CACHE_WRITE_12H] = units.get(billing.CACHE_WRITE_12H, 0)
            for name, cached_name in _CACHED_MEDIA.items():
                cached_media[cached_name] = units.get(cached_name, 0)
                fresh_media[name] = max(0, units.get(name, 0) - cached_media[cached_name])
            output_media = {name: units.get(name, 0) for name in _OUTPUT_MEDIA}

        per_token = share_paid / 1e6
        lines = {
            "input tokens": self._mixed(fresh, self.input, fresh_media) * per_token,
            "cached tokens": self._mixed(cached, self.cached, cached_media) * per_token,
            "cache writes": self._mixed(written, self.cache_write, long_writes) * per_token,
            "output tokens": self._mixed(answer, self.output, output_media) * per_token,
            "reasoning tokens": reasoning * self.reasoning * per_token,
            "request fees": _smaller(tokens.input, 1) * self.per_request * share_paid,
        }
        for name, count in units.items():
            if name in self.units and name not in PARTS_OF_TOKENS:
                scale = per_token if name.lower().endswith("tokens") else share_paid
                lines[name.replace("_", " ")] = count * self.units[name] * scale
        return lines

    def _mixed(self, count: Amounts, usual_price: float, parts: Mapping[str, Amounts]) -> Amounts:
        """Returns the price times the count, where some parts of the count have other prices."""
        total = 0.0
        for name, part in parts.items():
            price = self.unit_price(name)
            if price is not None:
                taken = _smaller(part, count)
                total = total + taken * price
                count = count - taken
        return total + count * usual_price


def _smaller(one: Amounts, other: Amounts) -> Amounts:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.minimum(one, other)
    return min(one, other)


def rates_at(schedule: Sequence[Rates], at_unix: float, input_tokens: float) -> Rates:
    """Returns the last of the rates that fit a request."""
    for rates in reversed(schedule):
        if at_unix >= rates.from_unix and input_tokens > rates.above_input:
            return rates
    return schedule[0]


def itemise(
    schedule: Sequence[Rates], at_unix: Amounts, tokens: Tokens, units: Mapping[str, float], share_paid: float
) -> dict[str, Amounts]:
    """Prices one request, or a column of them, each at the rates that fit its time and its length."""
    if not isinstance(tokens.input, np.ndarray):
        return rates_at(schedule, at_unix, tokens.input).itemised(tokens, units, share_paid)
    lines = schedule[0].itemised(tokens, units, share_paid)
    for rates in schedule[1:]:
        fits = (np.asarray(at_unix) >= rates.from_unix) & (tokens.input > rates.above_input)
        if fits.any():
            later = rates.itemised(tokens, units, share_paid)
            lines = {kind: np.where(fits, later.get(kind, 0.0), lines.get(kind, 0.0)) for kind in lines | later}
    return lines


_Schedule = Annotated[list[Rates], msgspec.Meta(min_length=1)]


class Listed(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where list prices were found, so that those of another model of the provider can be found too."""

    model: str
    url: str = ""
    provider: str | None = None
    at_unix: float
    span_s: float


class Extras(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A user's own prices for tiers, as factors on the standard prices of tokens, and for other units."""

    factors: dict[str, _Usd] = {}
    units: dict[str, _Usd] = {}


class Prices(msgspec.Struct, frozen=True, omit_defaults=True):
    """`entry` says where the rates came from. `rates` apply to a reply that names no tier.

    `tiers` has the rates of service tiers and speeds, and `factors` scale the prices of tokens for others, and for
    regions. Where `listed` is set, a reply's own model and its own charge count. `models` keeps the prices of the
    other models that replies have named.
    """

    entry: str
    rates: _Schedule
    discount: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    tiers: dict[str, _Schedule] = {}
    factors: dict[str, _Usd] = {}
    asked_tier: str | None = None
    tier_is_fixed: bool = False  # the user named a tier, so what the reply says does not count
    most_searches: int | None = None  # that one request is billed for
    extras: Extras | None = None
    listed: Listed | None = None
    models: dict[str, "Prices | None"] = {}

    @classmethod
    def flat(cls, input: float, output: float, cached: float | None = None, written: float | None = None) -> "Prices":
        return cls.stated([Tier(-1, input, output, cached, written)])

    @classmethod
    def stated(cls, tiers: "Sequence[Tier]") -> "Prices":
        tiers = sorted(tiers, key=lambda tier: tier.above)
        return cls(f"your prices: {'; '.join(map(str, tiers))} per million tokens", [tier.rates for tier in tiers])

    @property
    def standard_rates(self) -> list[Rates]:
        return self.tiers.get(STANDARD, self.rates)

    @property
    def is_free(self) -> bool:
        """Whether the user said that tokens cost nothing, as on replicas that are paid for by the hour."""
        return self.listed is None and not any(rates.input or rates.output or rates.units for rates in self.rates)

    def discounted(self, share: float) -> "Prices":
        """Applies a discount in place of any earlier one."""
        entry = self.entry.rpartition(", less ")[0] if self.discount else self.entry
        if share:
            entry += f", less {share * 100:g}%"
        models = {name: prices and prices.discounted(share) for name, prices in self.models.items()}
        return replace(self, entry=entry, discount=share, models=models)

    def with_extras(self, extras: Extras | None) -> "Prices":
        """Adds a user's prices for tiers and units. They replace any that the list has."""
        if extras is None:
            return self

        def extended(schedule: list[Rates]) -> list[Rates]:
            return [replace(rates, units=rates.units | extras.units) for rates in schedule]

        earlier = self.extras or Extras()
        prices = replace(
            self,
            rates=extended(self.rates),
            tiers={name: extended(schedule) for name, schedule in self.tiers.items()},
            factors=self.factors | extras.factors,
            extras=Extras(factors=earlier.factors | extras.factors, units=earlier.units | extras.units),
            tier_is_fixed=False,
            models={name: other and other.with_extras(extras) for name, other in self.models.items()},
        )
        return prices.asking(self.asked_tier, fixed=self.tier_is_fixed)

    def asking(self, tier: str | None, *, fixed: bool = False) -> "Prices":
        """Returns these prices for requests that ask for a tier. Unless it is `fixed`, the reply's own tier wins."""
        if tier is None or self.tier_is_fixed:
            return self
        schedule, _ = self.rates_of([tier])
        tiers = {STANDARD: self.standard_rates} | self.tiers
        models = {name: other and other.asking(tier, fixed=fixed) for name, other in self.models.items()}
        return replace(self, rates=schedule, tiers=tiers, asked_tier=tier, tier_is_fixed=fixed, models=models)

    def rates_of(self, tiers: Sequence[str]) -> tuple[list[Rates], list[str]]:
        """Returns the rates for a tier, a speed and a region together, and those names that have no price."""
        schedule = self.rates
        factor = 1.0
        unpriced = []
        if self.tier_is_fixed:
            tiers = [name for name in tiers if name.startswith(billing.REGION_PREFIX)]
        elif any(not name.startswith(billing.REGION_PREFIX) for name in tiers):
            schedule = self.standard_rates
        for name in tiers:
            if name in self.factors:
                factor *= self.factors[name]
            elif name in self.tiers and schedule is self.standard_rates:
                schedule = self.tiers[name]
            elif name != STANDARD:
                unpriced.append(name)
        if factor != 1:
            schedule = [rates.times(factor) for rates in schedule]
        return schedule, unpriced

    def cost(self, at_unix: ArrayLike, *counts: ArrayLike) -> NDArray[np.float64]:
        """Prices requests that have only plain tokens. The counts are those of PRICED_TOKENS, in their order."""
        return np.asarray(sum(self.itemised(at_unix, *counts).values()))

    def itemised(self, at_unix: ArrayLike, *counts: ArrayLike) -> dict[str, NDArray[np.float64]]:
        """Returns `cost` by kind of token. An unknown count has no charge."""
        columns = np.broadcast_arrays(*(np.nan_to_num(np.asarray(count, np.float64)) for count in counts))
        return itemise(self.rates, at_unix, Tokens(*columns), {}, 1 - self.discount)

    def cost_of_one(self, at_unix: float, *counts: int) -> float:
        """Returns `cost` for one request, far more quickly."""
        return float(sum(itemise(self.rates, at_unix, Tokens(*counts), {}, 1 - self.discount).values()))

    def ceiling(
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
            candidates = candidates + self.rates_of([billing.tier_name(tier) or STANDARD])[0]
        most = 0.0
        factor = max(1.0, self.factors.get(billing.REGION_PREFIX + region, 1.0)) if region else 1.0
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
            most = max(most, tokens_usd * factor + rates.per_request)
        return (1 - self.discount) * most

    def tool_call_ceiling(self) -> float:
        """Returns the highest fee for one call of a server-side tool, or 0 if no tool has a price."""
        fees = [usd for rates in self.rates for name, usd in rates.units.items() if not name.lower().endswith("tokens")]
        return (1 - self.discount) * max(fees, default=0.0)


class Tier(NamedTuple):
    """Prices as a user states them, for requests whose input is `above` this many tokens."""

    above: int
    input: float
    output: float
    cached: float | None = None
    written: float | None = None
    reasoning: float | None = None

    def over(self, base: "Tier") -> "Tier":
        """Prices that it leaves out keep the ratio to input or output that they have in the base."""

        def kept(name: str, side: str) -> float | None:
            own, theirs, unit = getattr(self, name), getattr(base, name), getattr(base, side)
            kept: float | None = theirs and theirs * (getattr(self, side) / unit if unit else 1)
            return kept if own is None else float(own)

        return Tier(
            self.above,
            self.input,
            self.output,
            kept("cached", "input"),
            kept("written", "input"),
            kept("reasoning", "output"),
        )

    @property
    def rates(self) -> Rates:
        cached, written = (self.input if price is None else price for price in (self.cached, self.written))
        reasoning = self.output if self.reasoning is None else self.reasoning
        return Rates(
            above_input=self.above,
            input=self.input,
            output=self.output,
            cached=cached,
            cache_write=written,
            reasoning=reasoning,
        )

    def __str__(self) -> str:
        words = zip(self[1:], ("in", "out", "cached", "written", "reasoning"), strict=True)
        above = f"above {self.above:,} input tokens " * (self.above >= 0)
        return above + ", ".join(f"${price:g} {word}" for price, word in words if price is not None)
