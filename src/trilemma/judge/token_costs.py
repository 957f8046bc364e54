"""Applies the pricing function to a run's table, and finds the requests that it could not price in full."""

from collections.abc import Mapping

import numpy as np

from trilemma.prices.charging import STATED, PricedRows, price_of_rows
from trilemma.prices.rates import PRICED_TOKENS, Prices, Tokens
from trilemma.records.billing_columns import BILLING, STATED_USD, UNPRICED
from trilemma.records.table import Floats, Mask, Table


def priced_table(
    table: Table, by_segment: Mapping[str | None, Prices | None], started_unix: float, cached: Floats
) -> PricedRows:
    """Prices each request at its segment's prices. `cached` stands for the table's own count of cached tokens."""
    counts = [cached if kind == "cached" else table.billed(f"{kind}_tokens") for kind in PRICED_TOKENS]
    codes = table.columns.get(BILLING, np.broadcast_to(0.0, len(table)))
    result = PricedRows({}, {}, np.zeros(len(table), np.bool_))
    for name, prices in by_segment.items():
        rows = slice(None) if len(by_segment) == 1 else table.in_segment(name)
        at_unix = started_unix + np.nan_to_num(table["start_s"][rows])
        tokens = Tokens(*(np.nan_to_num(column[rows]) for column in counts))
        stated_usd = table[STATED_USD][rows] if STATED_USD in table.columns else None
        priced = price_of_rows(prices, at_unix, tokens, codes[rows], table.billings, stated_usd)
        result.known[rows] = priced.known
        for kind, usd in priced.lines.items():
            result.lines.setdefault(kind, np.zeros(len(table)))[rows] = usd
        for field, has_it in priced.unpriced.items():
            result.unpriced.setdefault(field, np.zeros(len(table), np.bool_))[rows] = has_it
    if not result.lines:
        result.lines["input tokens"] = np.zeros(len(table))
    return result


def as_stated(table: Table, succeeded: Mask) -> PricedRows | None:
    """Returns the charges that the replies stated, for a run without prices. None unless every success has one."""
    if STATED_USD not in table.columns:
        return None
    known = ~np.isnan(table[STATED_USD])
    if (succeeded & ~known).any():
        return None
    cut_short = ~known & (table["input_tokens"] > 0)
    unpriced = {"input_tokens": cut_short} if cut_short.any() else {}
    return PricedRows({STATED: np.nan_to_num(table[STATED_USD])}, unpriced, known)


def unpriced_as_recorded(table: Table) -> dict[str, Mask]:
    """Returns the requests that have each name which the gateway could not price."""
    if UNPRICED not in table.columns:
        return {}
    codes: dict[str, list[int]] = {}
    for code in np.unique(table[UNPRICED]).astype(int).tolist():
        for name in table.unpriced[code]:
            codes.setdefault(name, []).append(code)
    return {name: np.isin(table[UNPRICED], with_name) for name, with_name in codes.items()}
