"""The pricing function: what a reply costs, by what it says was served. `bench`, the gateway and `explain` all use it.

The user's own prices come before a charge that the reply states, and that comes before a list price. Whatever has no
price is named in the result, and the amount is then that of the rest.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.prices.rates import Amounts, Prices, Rates, Tokens, itemise
from trilemma.records import billing as names
from trilemma.records.billing import NO_BILLING, Billing, Iteration
from trilemma.records.record import Record

STATED = "stated charges"
_MOST_MODELS = 64
# Providers turn images and video into input tokens at the price of text, unless their list says otherwise.
_PRICED_AS_TEXT = (names.INPUT_IMAGE, names.INPUT_VIDEO, names.CACHED_IMAGE, names.CACHED_VIDEO)
_VERSION_SUFFIX = r"(?:-v\d.*|-latest|[@:].*)?"

Floats = NDArray[np.float64]


class Priced(NamedTuple):
    """`lines` has the dollars of each kind. `unpriced` names what the reply reported and no line holds."""

    lines: dict[str, Amounts]
    unpriced: tuple[str, ...] = ()

    @property
    def usd(self) -> Amounts:
        return sum(self.lines.values())


class PricedRows(NamedTuple):
    """Columns of dollars by kind, and for each unpriced name the rows that have it. `known` rows have a price."""

    lines: dict[str, Floats]
    unpriced: dict[str, NDArray[np.bool_]]
    known: NDArray[np.bool_]


def price_of(prices: Prices | None, at_unix: Amounts, tokens: Tokens, billing: Billing = NO_BILLING) -> Priced | None:
    """Prices one reply, or a column of replies that have the same `billing`. None if nothing gives a price."""
    if billing.usd is not None and (prices is None or prices.listed is not None):
        return Priced({STATED: billing.usd})
    if prices is None:
        return None
    if prices.is_free:
        return Priced(itemise(prices.rates, at_unix, tokens, {}, 1.0))

    units = (billing.units or {}) | (billing.unknown or {})
    if not billing.iterations:
        return _price_of_call(prices, billing.model, billing.tiers, at_unix, tokens, units)

    # Each iteration has its own model, and its own length for a tier. Tools are billed once, for the reply.
    calls = [_price_of_call(prices, billing.model, billing.tiers, at_unix, _tokens_in(Iteration(), at_unix), units)]
    for iteration in billing.iterations:
        model = iteration.model or billing.model
        calls.append(_price_of_call(prices, model, billing.tiers, at_unix, _tokens_in(iteration, at_unix), {}))
        if iteration.model and prices.listed is None:
            calls.append(Priced({}, (f"model:{iteration.model}",)))
    lines: dict[str, Amounts] = {}
    for call in calls:
        for kind, usd in call.lines.items():
            lines[kind] = lines.get(kind, 0.0) + usd
    return Priced(lines, tuple(dict.fromkeys(name for call in calls for name in call.unpriced)))


def price_of_record(prices: Prices | None, at_unix: float, record: Record) -> Priced | None:
    tokens = Tokens(
        record.input_tokens or 0,
        record.output_tokens or 0,
        record.cached_tokens or 0,
        record.cache_write_tokens or 0,
        record.reasoning_tokens or 0,
        record.cache_write_1h_tokens or 0,
    )
    return price_of(prices, at_unix, tokens, record.billing or NO_BILLING)


def price_of_rows(
    prices: Prices | None,
    at_unix: Floats,
    tokens: Tokens,
    codes: Floats,
    billings: Sequence[Billing | None],
    stated_usd: Floats | None = None,
) -> PricedRows:
    """Prices columns of counts without NaN. Each row's code is the position of its billing in `billings`.

    `stated_usd` has each row's own stated charge, where rows with different charges share a billing.
    """
    count = len(at_unix)
    result = PricedRows({}, {}, np.zeros(count, np.bool_))
    columns = [np.broadcast_to(column, count) for column in tokens]
    # Writes for an hour may lack a price, so rows with and without them are priced apart.
    groups = 2 * codes + np.where(tokens.cache_write_1h > 0, 1, 0)
    for group, rows in _rows_by_value(groups):
        group_tokens = Tokens(*(column[rows] for column in columns))
        priced = price_of(prices, at_unix[rows], group_tokens, billings[group // 2] or NO_BILLING)
        if priced is None:
            continue
        result.known[rows] = True
        for kind, usd in priced.lines.items():
            if kind not in result.lines:
                result.lines[kind] = np.zeros(count)
            result.lines[kind][rows] = stated_usd[rows] if kind == STATED and stated_usd is not None else usd
        for name in priced.unpriced:
            if name not in result.unpriced:
                result.unpriced[name] = np.zeros(count, np.bool_)
            result.unpriced[name][rows] = True
    return result


def how_to_price(name: str, *, tier_key: str, usage_key: str) -> str:
    """Returns a sentence that says how to give a price to one of the names in `unpriced`."""
    kind, _, rest = name.partition(":")
    if kind == "tier":
        return f"Give {tier_key} {rest}=FACTOR."
    if kind == "model":
        return "The price list lacks that model; update genai-prices, or give your own prices."
    unit = "a million" if name.lower().endswith("tokens") else "each"
    return f"Give {usage_key} {name}=USD, for {unit}; 0 if it is free."


def _rows_by_value(values: Floats) -> Iterator[tuple[int, slice | int | NDArray[np.intp]]]:
    """A value that only one row has comes with that row's number, since numbers are quicker than columns of one."""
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


def _price_of_call(
    prices: Prices, model: str | None, tiers: Sequence[str], at_unix: Amounts, tokens: Tokens, units: dict[str, float]
) -> Priced:
    unpriced = []
    if model is not None:
        served = _prices_of_model(prices, model)
        if served is None:
            unpriced.append(f"model:{model}")
        prices = served or prices

    schedule = prices.rates
    if tiers:
        schedule, unpriced_tiers = prices.rates_of(tiers)
        unpriced += [f"tier:{name}" for name in unpriced_tiers]

    if prices.most_searches is not None and units.get(names.WEB_SEARCHES, 0) > prices.most_searches:
        units = units | {names.WEB_SEARCHES: prices.most_searches}
    unpriced += [name for name in units if name not in _PRICED_AS_TEXT and _lacks_price(schedule, name)]
    if (
        names.CACHE_WRITE_1H not in units
        and _is_used(tokens.cache_write_1h)
        and _lacks_price(schedule, names.CACHE_WRITE_1H)
    ):
        unpriced.append(names.CACHE_WRITE_1H)
    return Priced(itemise(schedule, at_unix, tokens, units, 1 - prices.discount), tuple(unpriced))


def _lacks_price(schedule: Sequence[Rates], unit: str) -> bool:
    return any(rates.unit_price(unit) is None for rates in schedule)


def _is_used(count: Amounts) -> bool:
    return bool(count.any() if isinstance(count, np.ndarray) else count)


def _tokens_in(iteration: Iteration, at_unix: Amounts) -> Tokens:
    """Returns its counts, with the input as a column where the times are one."""
    input_tokens: Amounts = iteration.input_tokens
    if isinstance(at_unix, np.ndarray):
        input_tokens = np.full(at_unix.shape, iteration.input_tokens)
    return Tokens(
        input_tokens,
        iteration.output_tokens,
        iteration.cached_tokens,
        iteration.cache_write_tokens,
        iteration.reasoning_tokens,
        iteration.cache_write_1h_tokens,
    )


def _prices_of_model(prices: Prices, model: str) -> Prices | None:
    """Returns the prices of the model that a reply named. None if it is another model, and not on the list."""
    if prices.listed is None or model == prices.listed.model:
        return prices
    if model not in prices.models:
        if len(prices.models) >= _MOST_MODELS:
            return None
        prices.models[model] = _look_up(prices, model)
    if other := prices.models[model]:
        return other
    # A name without a version is the alias of a proxy or a deployment, and tells nothing about the model.
    is_alias = not any(character.isdigit() for character in model)
    is_snapshot = re.fullmatch(re.escape(prices.listed.model) + r"[-@\d]+", model)
    return prices if is_alias or is_snapshot or _is_short_for(model, prices.listed.model) else None


def _is_short_for(model: str, asked: str) -> bool:
    """Bedrock and routers put a region or a vendor before the name that the reply gives, and a version after it."""
    return re.fullmatch(rf"(?:.*[./])?{re.escape(model)}{_VERSION_SUFFIX}", asked) is not None


def _look_up(prices: Prices, model: str) -> Prices | None:
    from trilemma.prices.catalog import list_prices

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
