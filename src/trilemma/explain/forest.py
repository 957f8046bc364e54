"""Sound traces from spans as they were read.

In a forest, times count from each trace's start. Rows are in the order of depth, then parent, then start, so the
roots come first, as the traces are numbered, and siblings stand together. A span that is waited for lies within its
parent.
"""

import fnmatch
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trilemma.errors import InputError
from trilemma.explain.arrays import depths, extremes, levels, nearest
from trilemma.explain.columns import Columns, Floats, Ints, Mask, Spans
from trilemma.explain.lineage import as_trees
from trilemma.explain.timing import nest
from trilemma.explain.usage import Pricing, Usage, own_usage

DEEPEST, MOST_CHILDREN, _LONGEST_US = 100, 5000, 30 * 86_400 * 10**6
_LISTENERS = ("* http receive", "* websocket receive")  # ASGI's: open for as long as the client stays


@dataclass(frozen=True)
class Forest:
    """`numbers` are the traces' places among those read. `hosts` has the span of each row of `usage`, or -1.

    `left_out` counts, by name, the spans whose time is unknown.
    """

    spans: Columns
    names: list[str]
    numbers: Ints
    began_s: Floats
    first_token: Ints
    usage: Usage
    hosts: Ints
    left_out: Counter[str]

    @property
    def count(self) -> int:
        return len(self.numbers)

    @cached_property
    def tiers(self) -> list[Ints]:
        return levels(depths(self.spans.parent))

    def of_spans(self, kept: Mask) -> "Forest":
        """They must include the parent of each."""
        spans, traces = self.spans.take(kept), kept[: self.count]
        spans.trace = (np.cumsum(traces) - 1)[spans.trace]
        hosts = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[self.hosts]
        numbers, began_s, first_token = self.numbers[traces], self.began_s[traces], self.first_token[traces]
        return replace(self, spans=spans, numbers=numbers, began_s=began_s, first_token=first_token, hosts=hosts)

    def of_traces(self, kept: Mask) -> "Forest":
        return self if kept.all() else self.of_spans(kept[self.spans.trace])


def forest_of(read: Spans, pricing: Pricing, faults: Counter[str], ignored: Sequence[str], until: str) -> Forest:
    spans = as_trees(read, faults)
    usage = own_usage(read, spans, pricing)
    kept, left_out = _sound(spans, read.names, ignored, faults)
    if not kept.any():
        raise InputError("no trace is left: the root span of each is unfinished, or is ignored")
    host = nearest(spans.parent, kept)
    hosts = np.full(len(usage.usd), -1)
    hosts[spans.usage[spans.usage >= 0]] = np.where(kept[host], (np.cumsum(kept) - 1)[host], -1)[spans.usage >= 0]
    spans.parent = np.where(spans.parent < 0, -1, host[spans.parent])
    spans = spans.take(kept)
    if until == "last-span":
        roots, rows = spans.parent < 0, spans.waited
        last = extremes(spans.trace[rows], len(read.trace_ids), spans.start[rows], spans.end[rows])[1]
        spans.end[roots] = np.minimum(last[spans.trace[roots]], spans.start[roots] + _LONGEST_US)
    nest(spans, levels(depths(spans.parent)), faults)
    return _ordered(spans, read.names, usage, hosts, left_out)


def matching(names: Sequence[str], patterns: Sequence[str]) -> Mask:
    """A pattern is a name, in which * stands for any text."""
    globs = [own.replace("[", "[[]").replace("?", "[?]") for own in patterns]
    return np.array([any(fnmatch.fnmatchcase(name, own) for own in globs) for name in names], bool)


def _sound(spans: Columns, names: list[str], ignored: Sequence[str], faults: Counter[str]) -> tuple[Mask, Counter[str]]:
    """The children of a span that is left out go to its parent. A trace goes with its root."""
    roots, length = spans.parent < 0, spans.end - spans.start
    finished = (spans.start >= 0) & (length >= 0) & (length <= _LONGEST_US)
    unwanted = matching(names, ignored)[spans.name] | (matching(names, _LISTENERS)[spans.name] & ~roots)
    faults["unfinished_traces"] += int((roots & ~finished & ~unwanted).sum())
    faults["unfinished"] += int((~roots & ~finished & ~unwanted).sum())
    faults["ignored"] += int(unwanted.sum())
    kept = finished & ~unwanted
    kept &= kept[nearest(spans.parent, roots)]
    parent = np.where(kept & ~roots, nearest(spans.parent, kept)[spans.parent], -1)
    deep = depths(parent) > DEEPEST
    crowded = (parent >= 0) & (np.bincount(parent + 1, minlength=len(spans) + 1)[parent + 1] > MOST_CHILDREN)
    crowded = crowded[nearest(parent, crowded)] & ~deep
    faults["too_deep"] += int(deep.sum())
    faults["too_wide"] += int(crowded.sum())
    return kept & ~deep & ~crowded, Counter(names[own] for own in spans.name[~finished & ~unwanted].tolist())


def _ordered(spans: Columns, names: list[str], usage: Usage, hosts: Ints, left_out: Counter[str]) -> Forest:
    place, order = np.full(len(spans) + 1, -1), list[Ints]()
    for rows in levels(depths(spans.parent)):
        ties = spans.end if order else spans.trace  # traces in the order of their lengths would look like a trend
        order.append(rows[np.lexsort((ties[rows], spans.start[rows], place[spans.parent[rows]]))])
        place[order[-1]] = np.arange(len(rows)) + sum(map(len, order[:-1]))
    spans = spans.take(np.concatenate(order))
    numbers, spans.trace = spans.trace[: len(order[0])], nearest(spans.parent, spans.parent < 0)
    origin = spans.start[spans.trace]
    spans.start, spans.end = (np.clip(own - origin, 0, 2 * _LONGEST_US) for own in (spans.start, spans.end))
    return Forest(
        spans, names, numbers, origin[: len(numbers)] / 1e6, np.full(len(numbers), -1), usage, place[hosts], left_out
    )
