"""The tokens and dollars that are each span's own. A parent's figures are taken to include its children's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trilemma.explain.arrays import depths, levels, nearest
from trilemma.explain.attributes import Role
from trilemma.explain.columns import Codes, Columns, Floats, Ints, Mask, Spans
from trilemma.explain.span_billing import parse_billing
from trilemma.prices.charging import STATED, PricedRows, price_of_rows
from trilemma.prices.rates import Prices, Tokens
from trilemma.records.billing import CACHE_WRITE_1H

INPUT, OUTPUT, CACHED, WRITTEN, REASONING = range(5)


class Pricing(NamedTuple):
    """The user's price for a model comes before a cost that a span states, and that before a provider's list."""

    own: Callable[[str], Prices | None] = lambda _: None
    listed: Callable[[str, str, float, float], Prices | None] = lambda *_: None


class Usage(NamedTuple):
    """A row for each span that reports any, and for each call to a model. `usd` is NaN where it is unknown.

    The dollars of a `pooled` row are in its ancestor's, with those of others. `silent` counts calls that tell nothing,
    and `disagreeing` spans that report fewer tokens than the calls below them. `unpriced` names models, and
    `unpriced_usage` the tiers and units that have no price.
    """

    tokens: Floats
    usd: Floats
    pooled: Mask
    start_s: Floats
    models: list[str]
    sources: list[str]
    unpriced: list[str]
    silent: int
    disagreeing: int
    unpriced_usage: list[str]


class _Ledger:
    """The rows of the usage table as a tree. A copy of a span has no row of `columns`, and so no start."""

    def __init__(self, spans: Spans, columns: Columns) -> None:
        rows, count = np.flatnonzero(columns.usage >= 0), len(spans.usage)
        table, parents = columns.usage[rows], columns.parent[rows]
        self.above, self.start_s = np.full(count, -1), np.full(count, np.nan)
        self.above[table] = np.where(
            parents < 0, -1, columns.usage[nearest(columns.parent, columns.usage >= 0)[parents]]
        )
        self.start_s[table] = np.maximum(0, columns.start[rows]) / 1e6
        self.tiers, self.children = levels(depths(self.above)), np.bincount(self.above + 1, minlength=count + 1)[1:]
        self.is_a_call, self.failed = np.zeros(count, bool), np.zeros(count, bool)
        self.is_a_call[table], self.failed[table] = columns.role[rows] == Role.MODEL, columns.failed[rows]
        self.reported = np.where(np.isnan(self.start_s)[:, None], np.nan, spans.usage)
        self.disagreeing = self._drop_disagreeing()

    def below(self, reported: Floats) -> Floats:
        """For each, all that is reported below it."""
        reported = np.nan_to_num(reported)
        below = np.zeros_like(reported)
        for tier in reversed(self.tiers[1:]):
            np.add.at(below, self.above[tier], np.maximum(reported[tier], below[tier]))
        return below

    def excess(self, reported: Floats) -> Floats:
        """What each reports beyond all that is reported below it."""
        beyond = np.nan_to_num(reported) - self.below(reported)
        return np.where(beyond > 1e-6 * np.nan_to_num(reported), beyond, 0.0)

    def own_tokens(self) -> Floats:
        """A wrapper has none, but may be the only one to say how many were cached. Its calls share those by size."""
        tokens = self.excess(self.reported[:, 1:])
        wraps = tokens[:, INPUT] + tokens[:, OUTPUT] == 0
        below = self.below(self.reported[:, 1:])
        sizes = np.fmax(self.reported[:, 1:], below)
        for tier in self.tiers[1:]:
            tier = tier[wraps[self.above[tier]]]
            parents = self.above[tier]
            for kind, whole in ((CACHED, INPUT), (WRITTEN, INPUT), (REASONING, OUTPUT)):
                tokens[tier, kind] += tokens[parents, kind] * sizes[tier, whole] / np.maximum(1, below[parents, whole])
        return np.where(wraps[:, None], 0.0, tokens)

    def _drop_disagreeing(self) -> int:
        """Counts the spans with fewer input or output tokens than their calls. The calls are believed.

        Such a span does not include its calls, so what it has beyond them on the other side is not its own either.
        """
        counts = self.reported[:, 1:3]
        below = np.zeros_like(counts)
        disagreeing = 0
        for tier in reversed(self.tiers):
            has_fewer = ((counts[tier] > 0) & (counts[tier] < below[tier])).any(axis=1)
            has_more = (counts[tier] > below[tier]).any(axis=1)
            self.reported[tier[has_fewer & has_more]] = np.nan
            disagreeing += int(has_fewer.sum())
            children = tier[self.above[tier] >= 0]
            np.add.at(below, self.above[children], np.fmax(counts[children], below[children]))
        return disagreeing

    def with_ancestors(self, flags: Mask) -> Mask:
        for tier in reversed(self.tiers[1:]):
            flags[self.above[tier[flags[tier]]]] = True
        return flags

    def silent(self) -> Mask:
        reports = np.nansum(self.reported, axis=1) > 0
        return np.asarray(self.is_a_call & ~self.failed & (self.children == 0) & ~reports[nearest(self.above, reports)])


class _Billings:
    """Each row's tier and units. A wrapper may be the only one to name those of the one call below it."""

    def __init__(self, spans: Spans, ledger: _Ledger, using: Mask) -> None:
        texts = Codes({"": 0})
        self._codes = np.zeros(len(using))
        for row, text in spans.billings.items():
            self._codes[row] = texts[text]
        for tier in ledger.tiers[1:] if spans.billings else ():
            parents = ledger.above[tier]
            inherits = (self._codes[tier] == 0) & ~using[parents] & (ledger.children[parents] == 1)
            self._codes[tier[inherits]] = self._codes[parents[inherits]]
        self._billings = list(map(parse_billing, texts))
        self._written_1h = np.array([(billing.units or {}).get(CACHE_WRITE_1H, 0.0) for billing in self._billings])

    def price(self, prices: Prices | None, rows: Ints, at_unix: Floats, counts: Floats) -> PricedRows:
        codes = self._codes[rows]
        tokens = Tokens(*counts.T)._replace(cache_write_1h=self._written_1h[codes.astype(np.int64)])
        return price_of_rows(prices, at_unix, tokens, codes, self._billings)


def own_usage(spans: Spans, columns: Columns, pricing: Pricing) -> Usage:
    ledger, sellers = _Ledger(spans, columns), Codes()
    tokens, stated, above, start_s = ledger.own_tokens(), ledger.reported[:, 0], ledger.above, ledger.start_s
    seller, using = np.array([sellers[own] for own in spans.sellers], np.int64), tokens.sum(axis=1) > 0
    own_prices = [pricing.own(model) for _, model in sellers]
    overruled = ledger.with_ancestors(using & np.array([own is not None for own in own_prices], bool)[seller])
    # A call that states only its cost has its tokens on the span above.
    bare = ~np.isnan(stated) & (above >= 0) & (np.nansum(ledger.reported[:, 1:], axis=1) == 0)
    bare &= using[above] & (ledger.is_a_call | ledger.is_a_call[above])
    is_stated = ~np.isnan(stated) & ~overruled & ~(bare & overruled[above])
    holder, usd = nearest(above, is_stated), ledger.excess(np.where(is_stated, stated, 0.0))
    covered = is_stated[holder]
    covered[above[bare & is_stated]] = True
    pooled = using & is_stated[holder] & ~is_stated
    alone = np.flatnonzero(pooled & (np.bincount(holder[using], minlength=len(above))[holder] == 1))
    usd[alone], usd[holder[alone]], pooled[alone] = usd[holder[alone]], 0.0, False

    sources, unpriced = ["as the spans state it"] * bool(usd.any()), list[str]()
    billings = _Billings(spans, ledger, using)
    unpriced_usage: dict[str, None] = {}
    for (provider, model), prices, mine in zip(sellers, own_prices, levels(seller) if len(seller) else (), strict=True):
        if len(mine := mine[using[mine] & ~covered[mine]]):
            prices = prices or pricing.listed(provider, model, start_s[mine].min(), start_s[mine].max())
            priced = billings.price(prices, mine, start_s[mine], tokens[mine])
            usd[mine] = np.where(priced.known, sum(priced.lines.values()), np.nan)
            for name, rows in priced.unpriced.items():
                usd[mine[rows]] = np.nan
                unpriced_usage[name] = None
            if STATED in priced.lines:
                sources.append("as the replies state it")
            if prices:
                sources.append(prices.entry)
            elif not priced.known.all():
                unpriced.append(model or "(no model)")
    usd[silent := ledger.silent()] = np.nan
    models, sources, unpriced = [own for _, own in spans.sellers], [*dict.fromkeys(sources)], [*dict.fromkeys(unpriced)]
    return Usage(
        tokens,
        usd,
        pooled,
        start_s,
        models,
        sources,
        unpriced,
        int(silent.sum()),
        ledger.disagreeing,
        list(unpriced_usage),
    )
