"""Makes one tree of each trace, whatever came twice, in a circle or without its parent."""

from collections import Counter
from dataclasses import fields

import numpy as np

from trilemma.explain.arrays import extremes, levels, nearest, opens
from trilemma.explain.columns import Codes, Columns, Ints, Mask, Spans, stage_name

NO_ROOT = "(no root span)"
_MOST_COMPARISONS = 5_000_000  # for one trace; beyond that its orphans go to the root


def as_trees(spans: Spans, faults: Counter[str]) -> Columns:
    """Of the copies of a span, the one that ends last is kept."""
    order = np.lexsort((spans.columns.end, spans.key))
    unique = order[np.append(opens(spans.key[order])[1:], True)]
    faults["duplicates"] += len(order) - len(unique)
    keys, wanted = spans.key[unique], spans.parent_key
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    spans.columns.parent = np.where((keys[at] == wanted) & (wanted != 0), unique[at], -1)
    kept = np.sort(unique)
    columns, missing = spans.columns.take(kept), wanted[kept]
    faults["cycles"] += _cut_cycles(columns, missing)
    columns, roots = _with_roots(columns, missing, spans, faults)
    _adopt(columns, missing, roots, faults)
    return columns


def _cut_cycles(columns: Columns, missing: Ints) -> int:
    """Above the member that starts first, which is then as a span whose parent is missing."""
    parent, count = columns.parent, 0
    top = nearest(parent, parent < 0)
    members = set(top[parent[top] >= 0].tolist())
    while members:
        cycle = [members.pop()]
        while (above := int(parent[cycle[-1]])) != cycle[0]:
            cycle.append(above)
        members.difference_update(cycle)
        head = min(cycle, key=lambda row: (columns.start[row], -columns.end[row]))
        parent[head], missing[head], count = -1, head + 1, count + 1
    return count


def _with_roots(columns: Columns, missing: Ints, spans: Spans, faults: Counter[str]) -> tuple[Columns, Ints]:
    """A trace's root is its only span without a parent, or else one that spans the rest, or else a new one.

    That one fails if the span that ends last does.
    """
    tops, count = np.flatnonzero(columns.parent < 0), len(spans.trace_ids)
    trace, start, end, named = columns.trace[tops], columns.start[tops], columns.end[tops], missing[tops] != 0
    finished = end >= np.maximum(start, 0)
    first, last = extremes(trace[finished], count, start[finished], end[finished])
    _, family, sizes = np.unique(missing[tops], return_inverse=True, return_counts=True)
    holds_all = (start <= first[trace]) & (end >= last[trace]) & (sizes[family] == 1) & named
    only_true = ~named & (np.bincount(trace[~named], minlength=count)[trace] == 1)
    roots = np.full(count, -1)
    for chosen in (np.bincount(trace)[trace] == 1, holds_all, only_true):
        roots[trace[chosen]] = tops[chosen]
    if not len(lacking := np.flatnonzero(roots < 0)):
        return columns, roots
    titles = [stage_name(spans.titles.get(own, NO_ROOT)) for own in lacking.tolist()]
    faults["missing_roots"] += titles.count(NO_ROOT)
    roots[lacking], codes = (
        len(columns) + np.arange(len(lacking)),
        Codes((name, n) for n, name in enumerate(spans.names)),
    )
    made: dict[str, Ints | Mask | int] = {"trace": lacking, "name": np.array([codes[own] for own in titles])}
    ends_badly = np.bincount(trace, columns.failed[tops] & (end == last[trace]), count)[lacking] > 0
    made |= {"start": first[lacking], "end": last[lacking], "waited": True, "failed": ends_badly, "role": 0}
    spans.names = list(codes)
    grown = {
        own.name: np.append(getattr(columns, own.name), np.broadcast_to(made.get(own.name, -1), len(lacking)))
        for own in fields(columns)
    }
    return Columns(**grown), roots


def _adopt(columns: Columns, missing: Ints, roots: Ints, faults: Counter[str]) -> None:
    """The children of one missing span go under the shortest span that has children and was open all their time."""
    parent, start, end = columns.parent, columns.start, columns.end
    orphans = np.flatnonzero((parent < 0) & (roots[columns.trace] != np.arange(len(columns))))
    if not len(orphans):
        return
    faults["missing_parents"] += int((roots[columns.trace[orphans]] < len(missing)).sum())
    top = nearest(parent, parent < 0)
    family = np.unique(np.where(missing[orphans] != 0, missing[orphans], orphans), return_inverse=True)[1]
    first, last = extremes(family, family.max() + 1, start[orphans], end[orphans])
    reach = np.full(len(columns), np.iinfo(np.int64).max)
    reach[orphans] = (last - first)[family]  # a family joins only a longer one, so that no cycle is made
    inner = np.unique(parent[parent >= 0])
    inner = inner[np.isin(columns.trace[inner], columns.trace[orphans]) & (roots[columns.trace[inner]] != inner)]
    inner = inner[np.lexsort(((end - start)[inner], columns.trace[inner]))]
    bounds = np.searchsorted(columns.trace[inner], np.arange(len(roots) + 1))
    parent[orphans] = roots[columns.trace[orphans]]
    work = np.bincount(columns.trace[orphans], minlength=len(roots)) * np.diff(bounds)
    hopeful = (work > 0) & (work <= _MOST_COMPARISONS)
    for number, members in enumerate(levels(family) if hopeful.any() else ()):
        if hopeful[trace := columns.trace[orphans[members[0]]]]:
            rows, low, high = inner[bounds[trace] : bounds[trace + 1]], first[number], last[number]
            if len(fits := rows[(start[rows] <= low) & (end[rows] >= high) & (reach[top[rows]] > high - low)]):
                parent[orphans[members]] = fits[0]
