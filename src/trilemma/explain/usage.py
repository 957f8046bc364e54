"""The tokens and dollars that are each span's own. A parent's figures are taken to include its children's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trilemma.explain.arrays import depths, levels, nearest
from trilemma.explain.columns import Codes, Columns, Floats, Ints, Spans
from trilemma.prices.rates import Prices

INPUT, OUTPUT, CACHED, WRITTEN, REASONING = range(5)


class Pricing(NamedTuple):
    """The user's price for a model comes before a cost that a span states, and that before a provider's list."""

    own: Callable[[str], Prices | None] = lambda _: None
    listed: Callable[[str, str, float, float], Prices | None] = lambda *_: None


class Usage(NamedTuple):
    """A row for each span that reports any. `usd` is NaN where its tokens have no known price."""

    tokens: Floats
    usd: Floats
    start_s: Floats
    models: list[str]
    sources: list[str]
    unpriced: list[str]


def own_usage(spans: Spans, columns: Columns, pricing: Pricing) -> Usage:
    rows = np.flatnonzero(columns.usage >= 0)
    table, parents = columns.usage[rows], columns.parent[rows]
    above = np.full(len(spans.usage), -1)
    above[table] = np.where(parents < 0, -1, columns.usage[nearest(columns.parent, columns.usage >= 0)[parents]])
    start_s = np.full(len(above), np.nan)
    start_s[table] = np.maximum(0, columns.start[rows]) / 1e6
    tiers, stated = levels(depths(above)), spans.usage[:, 0]
    tokens = _excess(np.nan_to_num(spans.usage[:, 1:]), above, tiers)
    tokens[np.isnan(start_s) | ~tokens[:, [INPUT, OUTPUT]].any(axis=1)] = 0  # copies, and wrappers of a call

    sellers, is_stated = Codes(), ~np.isnan(stated)
    seller = np.array([sellers[own] for own in spans.sellers], np.int64)
    covered, using = is_stated[nearest(above, is_stated)], tokens.sum(axis=1) > 0
    usd, overruled = np.zeros(len(above)), np.zeros(len(above), bool)
    sources, unpriced = list[str](), list[str]()
    for (provider, model), mine in zip(sellers, levels(seller) if len(seller) else (), strict=True):
        prices, mine = pricing.own(model), mine[using[mine]]
        overruled[mine] = prices is not None
        if len(mine := mine if prices else mine[~covered[mine]]):
            prices = prices or pricing.listed(provider, model, start_s[mine].min(), start_s[mine].max())
            usd[mine] = prices.cost(start_s[mine], *tokens[mine].T) if prices else np.nan
            sources += [prices.entry] if prices else []
            unpriced += [] if prices else [model or "(no model)"]
    for tier in reversed(tiers[1:]):
        overruled[above[tier[overruled[tier]]]] = True
    extra = np.where(overruled | np.isnan(start_s), 0.0, _excess(np.nan_to_num(stated), above, tiers))
    sources += ["as the spans state it"] * bool(extra.any())
    models = [model for _, model in spans.sellers]
    return Usage(tokens, usd + extra, start_s, models, list(dict.fromkeys(sources)), list(dict.fromkeys(unpriced)))


def _excess(reported: Floats, above: Ints, tiers: list[Ints]) -> Floats:
    """What each reports beyond all that is reported below it."""
    below = np.zeros_like(reported)
    for tier in reversed(tiers[1:]):
        np.add.at(below, above[tier], np.maximum(reported[tier], below[tier]))
    return np.where(reported - below > 1e-6 * reported, reported - below, 0.0)
