"""Spans as NumPy columns, so that a million of them are a few arrays, and the tokens and cost of each.

Times are whole microseconds. A reference to another span is its row number, and -1 means none or unknown.

Instrumentations often report the same tokens on a model call and again on the agent around it. So a span's reported
usage is taken to include its descendants', and only what it reports beyond them is attributed to it.
"""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from trilemma.errors import InputError
from trilemma.pricing.charging import STATED_CHARGES, RowCosts, price_rows
from trilemma.pricing.price_lists import BilledTokens, Prices
from trilemma.records.record import CACHE_WRITE_1H
from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.spans import (
    TRACE_NAME_ATTR,
    CallDetails,
    Span,
    SpanRole,
    parse_billing_json,
    parse_call_details,
    span_billing_json,
)

_MAX_SPANS = 10_000_000
_MAX_NAME_LENGTH = 200
_MAX_TIME_NS = 2**63 - 1
_BATCH_SIZE = 20_000
_NO_PARENT_IDS = ("", "0" * 16)
# A UUID, a long hexadecimal id, a number in a URL's path, or a query string.
_ID_IN_NAME = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(?=[a-f]*\d)[0-9a-f]{16,}\b|(?<=/)\d+(?=[/?]|$)|(?<=\?)\S*=\S*",
    re.IGNORECASE,
)
# The columns of a matrix of token counts.
INPUT, OUTPUT, CACHED, CACHE_WRITE, REASONING = range(5)
_TOKEN_KINDS = 5


@dataclass
class SpanColumns:
    """Spans as parallel arrays, with a row for each span."""

    trace: Ints
    parent: Ints
    name: Ints  # a position in the list of names
    start: Ints
    end: Ints
    service: Ints
    kind: Ints
    failed: Mask
    waited: Mask  # if not, the span has a duration but is on no critical path
    role: Ints
    first_token: Ints  # the time from the span's start
    usage: Ints  # a row of the usage arrays

    def __len__(self) -> int:
        return len(self.trace)

    def take(self, rows: Ints | Mask) -> Self:
        """Returns these rows, renumbered. A span whose parent is not among them has none."""
        taken = type(self)(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})
        new_rows = np.full(len(self) + 1, -1)  # the extra entry maps a parent of -1 to -1
        new_rows[:-1][rows] = np.arange(len(taken))
        taken.parent = new_rows[taken.parent]
        return taken


@dataclass
class CollectedSpans:
    """Spans as they were read, before any is linked to its parent or repaired."""

    columns: SpanColumns
    key: Ints  # a hash of each span's trace id and span id
    parent_key: Ints  # the key of its parent, or 0 for none
    names: list[str]
    trace_ids: list[str]
    groups: dict[int, str] = field(default_factory=dict)  # by trace: the value of the --group-by attribute
    trace_names: dict[int, str] = field(default_factory=dict)  # by trace: its name, where it has one
    # The usage arrays have a row for each model call, and for each other span that reports tokens or a cost.
    reported_usd: Floats = field(default_factory=lambda: np.zeros(0))
    reported_tokens: Floats = field(default_factory=lambda: np.zeros((0, _TOKEN_KINDS)))
    provider_models: list[tuple[str, str]] = field(default_factory=list)
    billings: dict[int, str] = field(default_factory=dict)  # as JSON, for the rows that have a tier or other units


class ValueCodes(dict[Any, int]):
    """Gives each distinct value a number, in the order in which the values are first looked up."""

    def __missing__(self, key: Any) -> int:
        code = len(self)
        self[key] = code
        return code


class SpanCollector:
    """Converts spans to columns in batches, so that few of them exist as Python objects at a time."""

    def __init__(self, group_by: str | None = None) -> None:
        self._group_by = group_by
        self._pending: list[Span] = []
        self._span_count = 0
        self._batches: dict[str, list[Any]] = {}  # for each column, an array for each batch
        self._traces = ValueCodes()
        self._names = ValueCodes()
        self._services = ValueCodes()
        self._groups: dict[int, str] = {}
        self._trace_names: dict[int, str] = {}
        self._provider_models: list[tuple[str, str]] = []
        self._interned_pairs: dict[tuple[str, str], tuple[str, str]] = {}
        self._billings: dict[int, str] = {}

    def add(self, spans: Iterable[Span]) -> None:
        """Adds spans, which may come in any order."""
        self._pending += spans
        if len(self._pending) >= _BATCH_SIZE:
            self._flush()

    def spans(self) -> CollectedSpans:
        """Returns everything that was added. It frees the batches as it goes, so call it only once."""
        self._flush()
        arrays = {name: np.concatenate(self._batches.pop(name)) for name in list(self._batches)}
        stage_names = ValueCodes()
        stage_name_codes = np.array([stage_names[normalize_span_name(name)] for name in self._names], np.int64)
        arrays["name"] = stage_name_codes[arrays["name"]]
        arrays["parent"] = np.full(self._span_count, -1)
        return CollectedSpans(
            columns=SpanColumns(**{column.name: arrays[column.name] for column in fields(SpanColumns)}),
            key=arrays["key"],
            parent_key=arrays["parent_key"],
            names=list(stage_names),
            trace_ids=list(self._traces),
            groups=self._groups,
            trace_names=self._trace_names,
            reported_usd=arrays["reported_usd"],
            reported_tokens=arrays["reported_tokens"],
            provider_models=self._provider_models,
            billings=self._billings,
        )

    def _flush(self) -> None:
        spans = self._pending
        self._pending = []
        self._span_count += len(spans)
        if self._span_count > _MAX_SPANS:
            raise InputError(f"the files pass the limit of {_MAX_SPANS:,} spans; keep a part of them")
        integers = {
            "key": [hash((span.trace, span.id)) for span in spans],
            "parent_key": [0 if span.parent in _NO_PARENT_IDS else hash((span.trace, span.parent)) for span in spans],
            "trace": [self._traces[span.trace] for span in spans],
            "name": [self._names[span.name] for span in spans],
            "start": [span.start_ns // 1000 if 0 <= span.start_ns < _MAX_TIME_NS else -1 for span in spans],
            "end": [span.end_ns // 1000 if 0 < span.end_ns < _MAX_TIME_NS else -1 for span in spans],
            "service": [self._services[span.service] for span in spans],
            "kind": [span.kind for span in spans],
        }
        batch: dict[str, Any] = {name: np.array(values, np.int64) for name, values in integers.items()}
        batch["failed"] = np.array([span.failed for span in spans], bool)
        batch["waited"] = np.array([span.has_start_time for span in spans], bool)
        attributes_by_row = {row: span.attributes for row, span in enumerate(spans) if span.attributes}
        batch |= self._call_columns(attributes_by_row, len(spans))
        for row, attributes in attributes_by_row.items():
            billing = span_billing_json(attributes)
            if billing and batch["usage"][row] >= 0:
                self._billings[int(batch["usage"][row])] = sys.intern(billing)
        if self._group_by:
            _note_first_by_trace(self._group_by, attributes_by_row, integers["trace"], self._groups)
        _note_first_by_trace(TRACE_NAME_ATTR, attributes_by_row, integers["trace"], self._trace_names)
        for name, values in batch.items():
            self._batches.setdefault(name, []).append(values)

    def _call_columns(self, attributes_by_row: dict[int, dict[str, Any]], span_count: int) -> dict[str, Any]:
        """Returns the columns of a batch that come from attributes, and its rows of the usage arrays."""
        rows = np.fromiter(attributes_by_row, np.int64)
        calls = list(map(parse_call_details, attributes_by_row.values()))
        first_number = CallDetails._fields.index("first_token_s")
        numbers = np.array([call[first_number:] for call in calls], np.float64).reshape(-1, 2 + _TOKEN_KINDS)
        first_token_s = numbers[:, 0]
        usd = numbers[:, 1]
        tokens = numbers[:, 2:]

        role = np.zeros(span_count, np.int64)
        role[rows] = [call.role for call in calls]
        first_token = np.full(span_count, -1)
        first_token[rows] = np.nan_to_num(first_token_s * 1e6, nan=-1).round()
        reports_usage = ~(np.isnan(usd) & np.isnan(tokens[:, INPUT]) & np.isnan(tokens[:, OUTPUT]))
        with_usage = np.flatnonzero(reports_usage | (role[rows] == SpanRole.MODEL))
        usage = np.full(span_count, -1)
        usage[rows[with_usage]] = np.arange(len(with_usage)) + len(self._provider_models)
        for position in with_usage.tolist():
            pair = (calls[position].provider, calls[position].model)
            self._provider_models.append(self._interned_pairs.setdefault(pair, pair))
        return {
            "role": role,
            "first_token": first_token,
            "usage": usage,
            "reported_usd": usd[with_usage],
            "reported_tokens": tokens[with_usage],
        }


def _note_first_by_trace(
    key: str, attributes_by_row: dict[int, dict[str, Any]], traces: list[int], values: dict[int, str]
) -> None:
    """Adds an attribute's value to `values` for each trace that has none there yet."""
    for row, attributes in attributes_by_row.items():
        value = attributes.get(key)
        if value is not None:
            values.setdefault(traces[row], str(value)[:_MAX_NAME_LENGTH])


def normalize_span_name(name: str) -> str:
    """Returns a span's name without the ids and query strings that would make each request a separate stage."""
    return _ID_IN_NAME.sub("{id}", name[: 2 * _MAX_NAME_LENGTH]).strip()[:_MAX_NAME_LENGTH] or "(no name)"


# Operations on trees, given as each row's parent.


def nearest_ancestor(parent: Ints, wanted: Mask) -> Ints:
    """Returns each row itself if it is wanted, else its nearest wanted ancestor, else the top of its tree.

    For a row in a cycle it is some row of that cycle. Each pass doubles the distance covered.
    """
    ancestor = np.where(wanted | (parent < 0), np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length() + 1):
        previous = ancestor
        ancestor = ancestor[ancestor]
        if np.array_equal(ancestor, previous):
            break
    return ancestor


def tree_depths(parent: Ints) -> Ints:
    """Returns each row's depth, where a root's is 0. There must be no cycle."""
    depth = (parent >= 0).astype(np.int64)
    ancestor = parent.copy()
    rows = np.flatnonzero(ancestor >= 0)
    while len(rows):
        depth[rows] += depth[ancestor[rows]]
        ancestor[rows] = ancestor[ancestor[rows]]
        rows = np.flatnonzero(ancestor >= 0)
    return depth


def tree_levels(parent: Ints) -> list[Ints]:
    """Returns the rows at each depth, starting with the roots."""
    return rows_by_code(tree_depths(parent))


def rows_by_code(codes: Ints) -> list[Ints]:
    """Returns the rows that hold 0, those that hold 1, and so on."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


# Operations on groups of consecutive rows. `first` marks the first row of each group.


def group_starts(*keys: Ints) -> Mask:
    """Returns a mask of the first row of each group of consecutive rows with equal keys."""
    first = np.ones(len(keys[0]), bool)
    first[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return first


def position_in_group(first: Mask) -> Ints:
    """Returns each row's position in its group, from 0."""
    rows = np.arange(len(first))
    return rows - np.maximum.accumulate(np.where(first, rows, 0))


def group_offsets(first: Mask, end: Ints) -> Ints:
    """Returns what to add to each row's times so that every group begins after the previous one has ended.

    With these offsets, one sort or running maximum over a whole column works on each group separately.
    """
    if not len(end):
        return end
    lengths = np.maximum.reduceat(end, np.flatnonzero(first)) + 1
    return np.asarray((np.cumsum(lengths) - lengths)[np.cumsum(first) - 1])


def latest_earlier_end(first: Mask, end: Ints) -> Ints:
    """Returns the latest end among the earlier rows of each row's group. It is negative for a group's first row."""
    offsets = group_offsets(first, end)
    return np.asarray(np.append(-1, np.maximum.accumulate(end + offsets))[:-1] - offsets)


def covered_time(first: Mask, start: Ints, end: Ints) -> Ints:
    """Returns for each group the time in which any of its rows was open. Each group must be sorted by start."""
    newly_covered = np.maximum(0, end - np.maximum(start, latest_earlier_end(first, end)))
    return np.add.reduceat(newly_covered, np.flatnonzero(first)) if len(newly_covered) else newly_covered


def time_bounds(codes: Ints, count: int, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Returns the earliest start and the latest end for each of `count` codes. An unused code ends at -1."""
    earliest = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(earliest, codes, start)
    latest = np.full(count, -1)
    np.maximum.at(latest, codes, end)
    return earliest, latest


# Tokens and cost.


class SpanPricing(NamedTuple):
    """Finds a model's prices. The user's price wins over a cost that a span states, which wins over a list price."""

    user_prices: Callable[[str], Prices | None] = lambda _: None  # by model
    list_prices: Callable[[str, str, float, float], Prices | None] = lambda *_: None  # by provider, model and period


class SpanUsage(NamedTuple):
    """The tokens and the cost attributed to each row of the usage arrays, so that nothing is counted twice."""

    tokens: Floats
    usd: Floats  # NaN where it is unknown
    pooled: Mask  # its cost is part of an ancestor's stated cost, together with that of other calls
    start_s: Floats  # since 1970
    models: list[str]
    price_sources: list[str]
    unpriced_models: list[str]
    unpriced_units: list[str]  # the tiers and billing units that have no price
    unreported_calls: int  # model calls that report neither tokens nor a cost
    disagreeing_spans: int  # spans that report fewer tokens than the calls under them


def attribute_usage(collected: CollectedSpans, spans: SpanColumns, pricing: SpanPricing) -> SpanUsage:
    """Attributes tokens to spans and prices them. `spans` are the collected ones, linked into trees."""
    tree = _UsageTree(collected, spans)
    tokens = tree.exclusive_tokens()
    has_tokens = tokens.sum(axis=1) > 0
    model_codes = ValueCodes()
    model_code = np.array([model_codes[pair] for pair in collected.provider_models], np.int64)
    user_prices = [pricing.user_prices(model) for _, model in model_codes]
    has_user_price = np.array([prices is not None for prices in user_prices], bool)[model_code]
    usd, is_covered, pooled = _stated_costs(tree, has_tokens, has_user_price)

    price_sources = ["as the spans state it"] if usd.any() else []
    unpriced_models = []
    unpriced_units = []
    billings = _SpanBillings(collected, tree, has_tokens)
    rows_by_model = rows_by_code(model_code) if len(model_code) else []
    for (provider, model), prices, model_rows in zip(model_codes, user_prices, rows_by_model, strict=True):
        rows = model_rows[has_tokens[model_rows] & ~is_covered[model_rows]]
        if not len(rows):
            continue
        start_s = tree.start_s[rows]
        prices = prices or pricing.list_prices(provider, model, start_s.min(), start_s.max())
        priced = billings.price(prices, rows, start_s, tokens[rows])
        usd[rows] = np.where(priced.known, sum(priced.lines.values()), np.nan)
        for unit, unpriced_rows in priced.unpriced.items():
            usd[rows[unpriced_rows]] = np.nan
            unpriced_units.append(unit)
        if STATED_CHARGES in priced.lines:
            price_sources.append("as the replies state it")
        if prices:
            price_sources.append(prices.entry)
        elif not priced.known.all():
            unpriced_models.append(model or "(no model)")
    unreported = tree.unreported_calls()
    usd[unreported] = np.nan
    return SpanUsage(
        tokens=tokens,
        usd=usd,
        pooled=pooled,
        start_s=tree.start_s,
        models=[model for _, model in collected.provider_models],
        price_sources=list(dict.fromkeys(price_sources)),
        unpriced_models=list(dict.fromkeys(unpriced_models)),
        unpriced_units=list(dict.fromkeys(unpriced_units)),
        unreported_calls=int(unreported.sum()),
        disagreeing_spans=tree.disagreeing_spans,
    )


def _stated_costs(tree: "_UsageTree", has_tokens: Mask, has_user_price: Mask) -> tuple[Floats, Mask, Mask]:
    """Returns each row's part of the costs that spans state, whether those cover the row, and whether it is pooled."""
    parent = tree.parent
    states_cost = ~np.isnan(tree.usd)
    overridden = tree.with_ancestors(has_tokens & has_user_price)
    # A call that states only its cost has its tokens on the span above it.
    cost_only = states_cost & (parent >= 0) & (np.nansum(tree.tokens, axis=1) == 0)
    cost_only &= has_tokens[parent] & (tree.is_call | tree.is_call[parent])
    is_stated = states_cost & ~overridden & ~(cost_only & overridden[parent])
    usd = tree.excess(np.where(is_stated, tree.usd, 0.0))
    payer = nearest_ancestor(parent, is_stated)
    is_covered = is_stated[payer]
    is_covered[parent[cost_only & is_stated]] = True
    pooled = has_tokens & is_stated[payer] & ~is_stated
    # If an ancestor's cost covers only one call, it is that call's cost.
    sole_calls = np.flatnonzero(pooled & (np.bincount(payer[has_tokens], minlength=len(parent))[payer] == 1))
    usd[sole_calls] = usd[payer[sole_calls]]
    usd[payer[sole_calls]] = 0.0
    pooled[sole_calls] = False
    return usd, is_covered, pooled


class _UsageTree:
    """The rows of the usage arrays as trees, in which a row's parent is its nearest ancestor that has usage."""

    def __init__(self, collected: CollectedSpans, spans: SpanColumns) -> None:
        count = len(collected.reported_usd)
        span_rows = np.flatnonzero(spans.usage >= 0)
        rows = spans.usage[span_rows]
        span_parents = spans.parent[span_rows]
        ancestors = nearest_ancestor(spans.parent, spans.usage >= 0)[span_parents]
        self.parent = np.full(count, -1)
        self.parent[rows] = np.where(span_parents < 0, -1, spans.usage[ancestors])
        self.levels = tree_levels(self.parent)
        self.child_count = np.bincount(self.parent + 1, minlength=count + 1)[1:]
        self.start_s = np.full(count, np.nan)
        self.start_s[rows] = np.maximum(0, spans.start[span_rows]) / 1e6
        self.is_call = np.zeros(count, bool)
        self.is_call[rows] = spans.role[span_rows] == SpanRole.MODEL
        self.failed = np.zeros(count, bool)
        self.failed[rows] = spans.failed[span_rows]
        is_duplicate = np.isnan(self.start_s)  # a dropped copy of a span still has its row here
        self.usd = np.where(is_duplicate, np.nan, collected.reported_usd)
        self.tokens = np.where(is_duplicate[:, None], np.nan, collected.reported_tokens)
        self.disagreeing_spans = self._drop_disagreeing()

    def sum_below(self, reported: Floats) -> Floats:
        """Returns for each row all that its descendants report."""
        reported = np.nan_to_num(reported)
        below = np.zeros_like(reported)
        for level in reversed(self.levels[1:]):
            np.add.at(below, self.parent[level], np.maximum(reported[level], below[level]))
        return below

    def excess(self, reported: Floats) -> Floats:
        """Returns what each row reports beyond its descendants. A difference that is only rounding counts as 0."""
        excess = np.nan_to_num(reported) - self.sum_below(reported)
        return np.where(excess > 1e-6 * np.nan_to_num(reported), excess, 0.0)

    def exclusive_tokens(self) -> Floats:
        """Returns the tokens attributed to each row.

        A wrapper has none, but it may be the only span to say how many were cached. Its calls share those by size.
        """
        tokens = self.excess(self.tokens)
        is_wrapper = tokens[:, INPUT] + tokens[:, OUTPUT] == 0
        below = self.sum_below(self.tokens)
        sizes = np.fmax(self.tokens, below)
        for level in self.levels[1:]:
            rows = level[is_wrapper[self.parent[level]]]
            wrappers = self.parent[rows]
            for part, whole in ((CACHED, INPUT), (CACHE_WRITE, INPUT), (REASONING, OUTPUT)):
                tokens[rows, part] += (
                    tokens[wrappers, part] * sizes[rows, whole] / np.maximum(1, below[wrappers, whole])
                )
        return np.where(is_wrapper[:, None], 0.0, tokens)

    def with_ancestors(self, rows: Mask) -> Mask:
        """Adds the ancestors of the rows in a mask to it, and returns it."""
        for level in reversed(self.levels[1:]):
            rows[self.parent[level[rows[level]]]] = True
        return rows

    def unreported_calls(self) -> Mask:
        """Returns the successful innermost calls for which neither they nor any ancestor report usage."""
        reports = (np.nansum(self.tokens, axis=1) > 0) | (self.usd > 0)
        is_reported = reports[nearest_ancestor(self.parent, reports)]
        return np.asarray(self.is_call & ~self.failed & (self.child_count == 0) & ~is_reported)

    def _drop_disagreeing(self) -> int:
        """Counts the spans with fewer input or output tokens than their calls, in which case the calls are believed.

        Such a span does not include its calls. If it has more of the other kind, its figures are dropped altogether.
        """
        counts = self.tokens[:, : OUTPUT + 1]  # a view, so it sees the rows that are dropped
        below = np.zeros_like(counts)
        disagreeing = 0
        for level in reversed(self.levels):
            has_fewer = ((counts[level] > 0) & (counts[level] < below[level])).any(axis=1)
            has_more = (counts[level] > below[level]).any(axis=1)
            dropped = level[has_fewer & has_more]
            self.tokens[dropped] = np.nan
            self.usd[dropped] = np.nan
            disagreeing += int(has_fewer.sum())
            children = level[self.parent[level] >= 0]
            np.add.at(below, self.parent[children], np.fmax(counts[children], below[children]))
        return disagreeing


class _SpanBillings:
    """Each row's tier and billing units. A wrapper around a single call may be the only span that names them."""

    def __init__(self, collected: CollectedSpans, tree: _UsageTree, has_tokens: Mask) -> None:
        json_codes = ValueCodes({"": 0})
        self._codes = np.zeros(len(has_tokens))
        for row, text in collected.billings.items():
            self._codes[row] = json_codes[text]
        if collected.billings:
            for level in tree.levels[1:]:
                parents = tree.parent[level]
                inherits = (self._codes[level] == 0) & ~has_tokens[parents] & (tree.child_count[parents] == 1)
                self._codes[level[inherits]] = self._codes[parents[inherits]]
        self._billings = list(map(parse_billing_json, json_codes))
        self._cache_write_1h = np.array([(billing.units or {}).get(CACHE_WRITE_1H, 0.0) for billing in self._billings])

    def price(self, prices: Prices | None, rows: Ints, at_unix: Floats, counts: Floats) -> RowCosts:
        """Prices these rows, whose start times and token counts are given."""
        codes = self._codes[rows]
        tokens = BilledTokens(*counts.T)._replace(cache_write_1h=self._cache_write_1h[codes.astype(np.int64)])
        return price_rows(prices, at_unix, tokens, codes, self._billings)
