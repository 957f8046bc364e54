"""Works out what each request cost. `bench`, the gateway and `explain` all price a reply with `price_reply`.

The user's own prices come before a charge that the reply states, and that comes before a list price. Whatever has no
price is named in the result, and the amount is then that of the rest.

In a run, a request's cost has three parts:

- its tokens at their prices, or nothing where replicas are paid for in their place;
- any indirect charge for each request;
- its share of the month's fixed costs, which fall on the successes in proportion to their tokens.

So the costs of segments, tenants and tasks always add up to that of the whole run.
"""

import math
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.pricing.monthly import OUTPUT_TOKEN_WEIGHT, MonthModel, per_request_charges
from trilemma.pricing.price_lists import (
    PRICED_TOKENS,
    Amounts,
    BilledTokens,
    Prices,
    TokenRates,
    is_priced_per_million,
    itemize,
    list_prices,
)
from trilemma.records.manifest import Costs, Manifest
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
from trilemma.records.table import BILLING_COLUMN, STATED_USD_COLUMN, UNPRICED_COLUMN, Floats, Mask, Table

STATED_CHARGES = "stated charges"
_MAX_OTHER_MODELS = 64
# Providers turn images and video into input tokens at the price of text, unless their list says otherwise.
_PRICED_AS_TEXT = (INPUT_IMAGE, INPUT_VIDEO, CACHED_IMAGE, CACHED_VIDEO)
_VERSION_SUFFIX = r"(?:-v\d.*|-latest|[@:].*)?"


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
        return ReplyCost(itemize(prices.rates, at_unix, tokens, {}, 1.0))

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
    return ReplyCost(itemize(schedule, at_unix, tokens, units, 1 - prices.discount), tuple(unpriced))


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
    return found.with_requested_tier(prices.asked_tier, fixed=prices.tier_is_fixed)


# Two columns that `prefix_cache.infer_cached_tokens` adds where the replies give no count of cached tokens.
CACHEABLE_TOKENS = "cacheable_tokens"
CACHE_FILL = "cache_fill"

_MIN_BACKLOG_SHARE = 0.1


class PricedSample(Protocol):
    """What pricing needs to know of a `RequestSample`, which documents each of these."""

    table: Table
    manifest: Manifest
    segment: str | None
    in_window: Mask
    succeeded: Mask
    cancelled: Mask
    ok: Mask
    end_s: Floats

    @property
    def run(self) -> "PricedSample": ...
    @property
    def spending(self) -> "SampleSpending": ...
    @property
    def is_timed(self) -> bool: ...
    @property
    def window_s(self) -> tuple[float, float]: ...
    @property
    def steady_s(self) -> tuple[float, float]: ...
    def per_second(self, amounts: Floats) -> Floats | None: ...


class SampleSpending:
    """The costs of one sample's requests. Each array has a value for every row, and is None if that is unknown."""

    def __init__(self, sample: PricedSample) -> None:
        self._sample: PricedSample = weakref.proxy(sample)  # a reference cycle would keep its table in memory
        self._deployment = sample.table.deployment
        if self._deployment:
            self.costs = self._deployment.costs
        else:
            self.costs = sample.manifest.costs or Costs()
        if self.costs.replica_changes:
            start_s, end_s = sample.window_s
            started_unix = sample.manifest.started_unix
            self.costs = self.costs.between(started_unix + start_s, started_unix + end_s)

    # The cost of each request

    @cached_property
    def per_request(self) -> Floats | None:
        """Each request's whole cost."""
        table = self._sample.table
        if "cost" in table.columns:  # a turn or a task brings the sum of its calls' costs
            return None if np.isnan(table["cost"]).any() else table["cost"]
        if self.variable is None or self.fixed is None:
            return None
        return self.variable + self.fixed

    @cached_property
    def variable(self) -> Floats | None:
        """Each request's tokens, if those are paid for, and its indirect charges."""
        usd = np.zeros(len(self._sample.table)) if self.costs.pay_for == "replicas" else self.tokens
        if usd is None or not self.is_priced:
            return None
        return usd + per_request_charges(self.costs)

    @cached_property
    def fixed(self) -> Floats | None:
        """Each request's share of the fixed costs."""
        usd_per_weight = self._sample.run.spending.fixed_per_weight
        if usd_per_weight is None:
            return None
        return usd_per_weight * _token_weights(self._sample.table) * self._sample.succeeded

    @cached_property
    def fixed_per_weight(self) -> float | None:
        """The fixed cost that falls on one weighted token of a success. Read it from the whole run."""
        sample = self._sample
        if not MonthModel(self.costs, requests=1).fixed:
            return 0.0
        if self.month is None or not sample.ok.any():
            return None
        window_usd = self.month.fixed / self.month.requests * int(sample.in_window.sum())
        return window_usd / float(_token_weights(sample.table)[sample.ok].sum())

    # Tokens at their prices

    @property
    def is_priced(self) -> bool:
        """Whether what is paid for, tokens or replicas, has a price."""
        if self._deployment:
            return not self._deployment.unpriced_components
        if self.costs.pay_for == "replicas":
            return self.costs.has_replica_price
        return self.prices is not None or self.as_recorded is not None or self._priced_rows is not None

    @cached_property
    def prices(self) -> dict[str | None, Prices] | None:
        """The token prices by segment. None unless every segment has some."""
        manifest = self._sample.manifest
        entries = [entry for entry in manifest.segments if self._sample.segment in (None, entry.name)]
        stored: dict[str | None, Any] = {entry.name: entry.prices for entry in entries} or {None: manifest.prices}
        if not all(stored.values()):
            return None
        try:
            return {name: msgspec.convert(prices, Prices) for name, prices in stored.items()}
        except msgspec.ValidationError as error:
            raise InputError(f"the prices in run.json are damaged: {error}") from None

    @cached_property
    def as_recorded(self) -> Floats | None:
        """What a gateway charged for each request, unless other prices were given."""
        table = self._sample.table
        if not self._sample.manifest.gateway or self.prices is not None:
            return None
        unknown = np.isnan(table["cost_usd"])
        if unknown.all() or (table["input_tokens"][unknown] > 0).any():
            return None
        return np.nan_to_num(table["cost_usd"])

    @cached_property
    def by_kind(self) -> dict[str, Floats] | None:
        """The price of each request's tokens by kind of token, even where replicas are paid for in their place."""
        table = self._sample.table
        if self._deployment:
            return {name: table[name] for name in self._deployment.token_cost_columns} if self.is_priced else None
        if self.as_recorded is not None:
            return {"tokens": self.as_recorded}
        uncounted = np.isnan(table["input_tokens"]) & np.isnan(table["output_tokens"])  # as a function may leave them
        if self._priced_rows is None or (uncounted & self._sample.succeeded).any():
            return None
        return self._priced_rows.lines

    @cached_property
    def tokens(self) -> Floats | None:
        """The price of each request's tokens."""
        if self.by_kind is None:
            return None
        return sum(self.by_kind.values(), np.zeros(len(self._sample.table)))

    @cached_property
    def unpriced(self) -> dict[str, int]:
        """For each kind of usage that has no price, the number of measured requests that reported it."""
        sample = self._sample
        if "cost" in sample.table.columns:  # a turn or a task has the costs of several calls
            return sample.run.spending.unpriced
        if self._deployment or self.costs.pay_for == "replicas":
            return {}
        if self.as_recorded is not None:
            rows_by_usage = _unpriced_by_gateway(sample.table)
        else:
            rows_by_usage = self._priced_rows.unpriced if self._priced_rows else {}
        counts = {usage: int((rows & sample.in_window).sum()) for usage, rows in rows_by_usage.items()}
        return {usage: count for usage, count in counts.items() if count}

    @cached_property
    def cache_savings(self) -> Floats | None:
        """What each request would save if all its cacheable tokens were cached, where its reply has no count."""
        table = self._sample.table
        if CACHEABLE_TOKENS not in table.columns or self.prices is None or self.by_kind is None:
            return None
        started_unix = self._sample.manifest.started_unix
        uncached = _price_table(table, self.prices, started_unix, np.zeros(len(table)))
        cached = _price_table(table, self.prices, started_unix, table[CACHEABLE_TOKENS])
        return np.round(sum(uncached.lines.values()) - sum(cached.lines.values()), 14)

    @cached_property
    def _priced_rows(self) -> RowCosts | None:
        sample = self._sample
        if self.prices is None:
            return _stated_charges(sample.table, sample.succeeded)
        return _price_table(sample.table, self.prices, sample.manifest.started_unix, cached_tokens(sample.table))

    # The month

    @cached_property
    def month(self) -> MonthModel | None:
        """A month of this load. Read it from the whole run."""
        rows = self._sample.in_window
        if not rows.any():
            return None
        token_usd = {kind: float(usd[rows].mean()) for kind, usd in self.by_kind.items()} if self.by_kind else None
        served_rate = self.rate * self.completion_ratio if self.rate else None
        return MonthModel.from_load(self.costs, self.rate, served_rate, token_usd)

    def project_to_month(self, cost: Floats) -> float | None:
        """Returns what this cost of the sample's requests comes to in a month of the whole run."""
        run = self._sample.run
        if run.spending.month is None:
            return None
        return run.spending.month.project(float(cost[self._sample.in_window].sum()), int(run.in_window.sum()))

    @cached_property
    def volume_source(self) -> Literal["stated", "rate", "measured"]:
        """Where the month's count of requests comes from. Only a measured one has sampling error."""
        if self.costs.monthly_requests:
            return "stated"
        if self._requested_rate or self._deployment:  # a deployment's month is of just this load
            return "rate"
        return "measured"

    @cached_property
    def rate(self) -> float | None:
        """Requests a second. A steady open loop has the rate that was asked for, without the noise of its arrivals."""
        sample = self._sample
        calls = int(sample.in_window.sum())
        if not calls:
            return None
        if self._requested_rate:
            arrivals = calls
            if not np.isnan(sample.table["turn"]).all():  # the rate is of tasks
                arrivals = len(np.unique(sample.table["index"][sample.in_window]))
            return self._requested_rate * calls / arrivals
        slices = sample.per_second(np.ones(len(sample.table)))
        if slices is None:
            return None
        return float(slices.mean()) or None

    @cached_property
    def completion_ratio(self) -> float:
        """The rate at which requests ended, over that at which they arrived. It is 1 unless a backlog clearly grew."""
        sample = self._sample
        first_s, last_s = sample.steady_s
        if not sample.is_timed or sample.manifest.settings.concurrency or sample.manifest.stages:
            return 1.0
        starts_s = sample.table["start_s"]
        ends_s = sample.end_s[~sample.cancelled]
        arrived = int(((starts_s > first_s) & (starts_s <= last_s)).sum())
        ended = int(((ends_s > first_s) & (ends_s <= last_s)).sum())
        if arrived - ended > max(_MIN_BACKLOG_SHARE * arrived, 2 * math.sqrt(arrived)):
            return max(ended, 1) / arrived
        return 1.0

    @property
    def served_rate(self) -> float:
        """Successes a second."""
        return (self.rate or 0) * self.completion_ratio * self.served_share

    @property
    def served_share(self) -> float:
        """The share of successes among the requests that were not cancelled."""
        sample = self._sample
        return int(sample.ok.sum()) / max(1, int((sample.in_window & ~sample.cancelled).sum()))

    @property
    def is_volume_untested(self) -> bool:
        """Whether the month needs more than the replicas were seen to carry, while their capacity is unknown."""
        run = self._sample.run.spending
        month = run.month
        if month is None or self.costs.pay_for != "replicas" or self.costs.replica_rate is not None:
            return False
        if run.completion_ratio != 1:  # the run showed their limit
            return False
        return month.replicas > replace(month, replica_rate=None).replicas

    @property
    def _requested_rate(self) -> float | None:
        manifest = self._sample.manifest
        return None if manifest.stages or manifest.source == "imported" else manifest.settings.rate


def cached_tokens(table: Table) -> Floats:
    """Returns each request's count of cached tokens, or else its part of the server's count. Unknown is NaN."""
    if CACHEABLE_TOKENS in table.columns:
        return table[CACHEABLE_TOKENS] * table[CACHE_FILL]
    return table.billed("cached_tokens")


def _token_weights(table: Table) -> Floats:
    """Returns the weights by which fixed costs are shared. Without token counts, all requests weigh the same.

    Weighing by time would put the cost on whichever requests happened to queue.
    """
    input_tokens = np.nan_to_num(table["input_tokens"])
    output_tokens = np.nan_to_num(table["output_tokens"])
    return np.asarray(np.maximum(1.0, input_tokens + OUTPUT_TOKEN_WEIGHT * output_tokens))


def _price_table(
    table: Table, prices_by_segment: Mapping[str | None, Prices], started_unix: float, cached: Floats
) -> RowCosts:
    """Prices each request at its segment's prices, with `cached` as its count of cached tokens."""
    counts = [cached if kind == "cached" else table.billed(f"{kind}_tokens") for kind in PRICED_TOKENS]
    billing_codes = table.columns.get(BILLING_COLUMN, np.broadcast_to(0.0, len(table)))
    result = RowCosts({}, {}, np.zeros(len(table), np.bool_))
    for segment, prices in prices_by_segment.items():
        rows = slice(None) if len(prices_by_segment) == 1 else table.in_segment(segment)
        at_unix = started_unix + np.nan_to_num(table["start_s"][rows])
        tokens = BilledTokens(*(np.nan_to_num(column[rows]) for column in counts))
        stated_usd = table[STATED_USD_COLUMN][rows] if STATED_USD_COLUMN in table.columns else None
        priced = price_rows(prices, at_unix, tokens, billing_codes[rows], table.billings, stated_usd)
        result.known[rows] = priced.known
        for kind, usd in priced.lines.items():
            result.lines.setdefault(kind, np.zeros(len(table)))[rows] = usd
        for usage, reported in priced.unpriced.items():
            result.unpriced.setdefault(usage, np.zeros(len(table), np.bool_))[rows] = reported
    if not result.lines:
        result.lines["input tokens"] = np.zeros(len(table))
    return result


def _stated_charges(table: Table, succeeded: Mask) -> RowCosts | None:
    """Returns the charges that the replies stated, for a run without prices. None unless every success has one."""
    if STATED_USD_COLUMN not in table.columns:
        return None
    known = ~np.isnan(table[STATED_USD_COLUMN])
    if (succeeded & ~known).any():
        return None
    cut_short = ~known & (table["input_tokens"] > 0)
    unpriced = {"input_tokens": cut_short} if cut_short.any() else {}
    return RowCosts({STATED_CHARGES: np.nan_to_num(table[STATED_USD_COLUMN])}, unpriced, known)


def _unpriced_by_gateway(table: Table) -> dict[str, Mask]:
    """Returns the requests that reported each kind of usage which the gateway could not price."""
    if UNPRICED_COLUMN not in table.columns:
        return {}
    codes_by_usage: dict[str, list[int]] = {}
    for code in np.unique(table[UNPRICED_COLUMN]).astype(int).tolist():
        for usage in table.unpriced[code]:
            codes_by_usage.setdefault(usage, []).append(code)
    return {usage: np.isin(table[UNPRICED_COLUMN], codes) for usage, codes in codes_by_usage.items()}
