"""Prices a reply by what it says was served. `bench`, the gateway and `explain` all use `price_reply`.

The user's own prices come before a charge that the reply states, and that comes before a list price. Whatever has no
price is named in the result, and the amount is then that of the rest.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.pricing.price_lists import (
    Amounts,
    BilledTokens,
    Prices,
    TokenRates,
    is_priced_per_million,
    itemise,
    list_prices,
)
from trilemma.records.record import (
    CACHE_WRITE_1H,
    CACHED_IMAGE,
    CACHED_VIDEO,
    INPUT_IMAGE,
    INPUT_VIDEO,
    NO_BILLING,
    WEB_SEARCHES,
    BilledIteration,
    Billing,
    Record,
)

STATED_CHARGES = "stated charges"
_MAX_OTHER_MODELS = 64
# Providers turn images and video into input tokens at the price of text, unless their list says otherwise.
_PRICED_AS_TEXT = (INPUT_IMAGE, INPUT_VIDEO, CACHED_IMAGE, CACHED_VIDEO)
_VERSION_SUFFIX = r"(?:-v\d.*|-latest|[@:].*)?"

Floats = NDArray[np.float64]


class ReplyCost(NamedTuple):
    """What a reply cost. `lines` has the dollars by kind, and `unpriced` names the usage that no line holds."""

    lines: dict[str, Amounts]
    unpriced: tuple[str, ...] = ()

    @property
    def usd(self) -> Amounts:
        """The sum of the lines."""
        return sum(self.lines.values())


class RowCosts(NamedTuple):
    """What each of many replies cost.

    `lines` has a column of dollars for each kind, `unpriced` has the rows with each kind of usage that lacks a price,
    and `known` has the rows that have any price.
    """

    lines: dict[str, Floats]
    unpriced: dict[str, NDArray[np.bool_]]
    known: NDArray[np.bool_]


def price_reply(
    prices: Prices | None, at_unix: Amounts, tokens: BilledTokens, billing: Billing = NO_BILLING
) -> ReplyCost | None:
    """Prices one reply, or a column of replies that have the same `billing`. Returns None without a price."""
    if billing.usd is not None and (prices is None or prices.listed is not None):
        return ReplyCost({STATED_CHARGES: billing.usd})
    if prices is None:
        return None
    if prices.is_free:
        return ReplyCost(itemise(prices.rates, at_unix, tokens, {}, 1.0))

    units = (billing.units or {}) | (billing.unknown or {})
    if billing.iterations:
        return _price_iterations(prices, billing, at_unix, units)
    return _price_call(prices, billing.model, billing.tiers, at_unix, tokens, units)


def price_record(prices: Prices | None, at_unix: float, record: Record) -> ReplyCost | None:
    """Prices the reply in one request record."""
    tokens = BilledTokens(
        input=record.input_tokens or 0,
        output=record.output_tokens or 0,
        cached=record.cached_tokens or 0,
        cache_write=record.cache_write_tokens or 0,
        reasoning=record.reasoning_tokens or 0,
        cache_write_1h=record.cache_write_1h_tokens or 0,
    )
    return price_reply(prices, at_unix, tokens, record.billing or NO_BILLING)


def price_rows(
    prices: Prices | None,
    at_unix: Floats,
    tokens: BilledTokens,
    codes: Floats,
    billings: Sequence[Billing | None],
    stated_usd: Floats | None = None,
) -> RowCosts:
    """Prices columns of counts without NaN. Each row's code is the position of its billing in `billings`.

    `stated_usd` has each row's own stated charge, where rows with different charges share a billing.
    """
    count = len(at_unix)
    result = RowCosts({}, {}, np.zeros(count, np.bool_))
    columns = [np.broadcast_to(column, count) for column in tokens]
    # Writes for an hour may lack a price, so rows with and without them are priced apart.
    groups = 2 * codes + np.where(tokens.cache_write_1h > 0, 1, 0)
    for group, rows in _rows_by_value(groups):
        group_tokens = BilledTokens(*(column[rows] for column in columns))
        priced = price_reply(prices, at_unix[rows], group_tokens, billings[group // 2] or NO_BILLING)
        if priced is None:
            continue
        result.known[rows] = True
        for kind, usd in priced.lines.items():
            if kind not in result.lines:
                result.lines[kind] = np.zeros(count)
            result.lines[kind][rows] = stated_usd[rows] if kind == STATED_CHARGES and stated_usd is not None else usd
        for name in priced.unpriced:
            if name not in result.unpriced:
                result.unpriced[name] = np.zeros(count, np.bool_)
            result.unpriced[name][rows] = True
    return result


def pricing_advice(name: str, *, tier_key: str, usage_key: str) -> str:
    """Returns a sentence that says how to give a price to one of the names in `unpriced`."""
    kind, _, rest = name.partition(":")
    if kind == "tier":
        return f"Give {tier_key} {rest}=FACTOR."
    if kind == "model":
        return "The price list lacks that model; update genai-prices, or give your own prices."
    unit = "a million" if is_priced_per_million(name) else "each"
    return f"Give {usage_key} {name}=USD, for {unit}; 0 if it is free."


def _rows_by_value(values: Floats) -> Iterator[tuple[int, slice | int | NDArray[np.intp]]]:
    """Yields each distinct value with its rows. A single row is an index, since numbers are quicker than columns."""
    if not len(values):
        return
    if values.min() == values.max():
        yield int(values[0]), slice(None)
        return
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    ends = [*starts[1:].tolist(), len(values)]
    for value, start, end in zip(distinct.tolist(), starts.tolist(), ends, strict=True):
        yield int(value), int(order[start]) if end - start == 1 else order[start:end]


def _price_iterations(prices: Prices, billing: Billing, at_unix: Amounts, units: dict[str, float]) -> ReplyCost:
    """Prices each iteration at its own model and length. Tools are billed once, for the whole reply."""
    no_tokens = _iteration_tokens(BilledIteration(), at_unix)
    calls = [_price_call(prices, billing.model, billing.tiers, at_unix, no_tokens, units)]
    for iteration in billing.iterations or ():
        model = iteration.model or billing.model
        calls.append(_price_call(prices, model, billing.tiers, at_unix, _iteration_tokens(iteration, at_unix), {}))
        if iteration.model and prices.listed is None:
            calls.append(ReplyCost({}, (f"model:{iteration.model}",)))
    lines: dict[str, Amounts] = {}
    unpriced: list[str] = []
    for call in calls:
        for kind, usd in call.lines.items():
            lines[kind] = lines.get(kind, 0.0) + usd
        unpriced.extend(call.unpriced)
    return ReplyCost(lines, tuple(dict.fromkeys(unpriced)))


def _price_call(
    prices: Prices,
    model: str | None,
    tiers: Sequence[str],
    at_unix: Amounts,
    tokens: BilledTokens,
    units: dict[str, float],
) -> ReplyCost:
    """Prices one call to one model, at the service tiers that the reply named."""
    unpriced = []
    if model is not None:
        served = _served_model_prices(prices, model)
        if served is None:
            unpriced.append(f"model:{model}")
        prices = served or prices

    schedule = prices.rates
    if tiers:
        schedule, unpriced_tiers = prices.resolve_tiers(tiers)
        unpriced += [f"tier:{name}" for name in unpriced_tiers]

    if prices.most_searches is not None and units.get(WEB_SEARCHES, 0) > prices.most_searches:
        units = units | {WEB_SEARCHES: prices.most_searches}
    unpriced += [name for name in units if name not in _PRICED_AS_TEXT and _lacks_price(schedule, name)]
    if CACHE_WRITE_1H not in units and _is_used(tokens.cache_write_1h) and _lacks_price(schedule, CACHE_WRITE_1H):
        unpriced.append(CACHE_WRITE_1H)
    return ReplyCost(itemise(schedule, at_unix, tokens, units, 1 - prices.discount), tuple(unpriced))


def _lacks_price(schedule: Sequence[TokenRates], unit: str) -> bool:
    return any(rates.unit_price(unit) is None for rates in schedule)


def _is_used(count: Amounts) -> bool:
    return bool(count.any() if isinstance(count, np.ndarray) else count)


def _iteration_tokens(iteration: BilledIteration, at_unix: Amounts) -> BilledTokens:
    """Returns an iteration's counts. If the times are a column, so is the input."""
    input_tokens: Amounts = iteration.input_tokens
    if isinstance(at_unix, np.ndarray):
        input_tokens = np.full(at_unix.shape, iteration.input_tokens)
    return BilledTokens(
        input=input_tokens,
        output=iteration.output_tokens,
        cached=iteration.cached_tokens,
        cache_write=iteration.cache_write_tokens,
        reasoning=iteration.reasoning_tokens,
        cache_write_1h=iteration.cache_write_1h_tokens,
    )


def _served_model_prices(prices: Prices, model: str) -> Prices | None:
    """Returns the prices of the model that a reply named. None if it is another model, and not on the list."""
    if prices.listed is None or model == prices.listed.model:
        return prices
    if model not in prices.models:
        if len(prices.models) >= _MAX_OTHER_MODELS:
            return None
        prices.models[model] = _look_up_model(prices, model)
    if model_prices := prices.models[model]:
        return model_prices
    # A name without a version is the alias of a proxy or a deployment, and tells nothing about the model.
    is_alias = not any(character.isdigit() for character in model)
    is_snapshot = re.fullmatch(re.escape(prices.listed.model) + r"[-@\d]+", model)
    return prices if is_alias or is_snapshot or _is_short_for(model, prices.listed.model) else None


def _is_short_for(model: str, requested: str) -> bool:
    """Bedrock and routers put a region or a vendor before the name that the reply gives, and a version after it."""
    return re.fullmatch(rf"(?:.*[./])?{re.escape(model)}{_VERSION_SUFFIX}", requested) is not None


def _look_up_model(prices: Prices, model: str) -> Prices | None:
    """Returns the list prices of another model of the same provider, with the user's adjustments."""
    listed = prices.listed
    if listed is None or _is_short_for(model, listed.model):
        return None
    try:
        found = list_prices(
            model, url=listed.url, provider=listed.provider, at_unix=listed.at_unix, span_s=listed.span_s
        )
    except InputError:
        return None
    if found is None:
        return None
    found = found.with_extras(prices.extras).discounted(prices.discount)
    return found.asking(prices.asked_tier, fixed=prices.tier_is_fixed)
