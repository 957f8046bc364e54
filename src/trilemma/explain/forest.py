"""Sound traces from spans as they were read.

In a forest, times count from each trace's start. Rows are in the order of depth, then parent, then start, so the
roots come first, as the traces are numbered, and siblings stand together. A span that is waited for lies within its
parent.
"""

import fnmatch
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trilemma.errors import InputError
from trilemma.explain.arrays import depths, extremes, levels, nearest, opens
from trilemma.explain.attributes import Role
from trilemma.explain.columns import Columns, Floats, Ints, Mask, Spans
from trilemma.explain.lineage import as_trees
from trilemma.explain.timing import nest
from trilemma.explain.usage import Pricing, Usage, own_usage

DEEPEST, MOST_CHILDREN, _LONGEST_US = 100, 5000, 30 * 86_400 * 10**6
_LISTENERS = ("* http receive", "* websocket receive")  # ASGI's: open for as long as the client stays


@dataclass(frozen=True)
class Forest:
    """`numbers` are the traces' places among those read. `hosts` has the span of each row of `usage`, or -1."""

    spans: Columns
    names: list[str]
    numbers: Ints
    began_s: Floats
    first_token: Ints
    usage: Usage
    hosts: Ints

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
        return Forest(
            spans, self.names, self.numbers[traces], self.began_s[traces], self.first_token[traces], self.usage, hosts
        )

    def of_traces(self, kept: Mask) -> "Forest":
        return self if kept.all() else self.of_spans(kept[self.spans.trace])


def forest_of(read: Spans, pricing: Pricing, faults: Counter[str], ignored: Sequence[str], until: str) -> Forest:
    spans = as_trees(read, faults)
    usage = own_usage(read, spans, pricing)
    kept = _sound(spans, read.names, ignored, faults)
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
    forest = _ordered(spans, read.names, usage, hosts)
    return _until_first_token(forest, faults) if until == "first-token" else forest


def matching(names: Sequence[str], patterns: Sequence[str]) -> Mask:
    """A pattern is a name, in which * stands for any text."""
    globs = [own.replace("[", "[[]").replace("?", "[?]") for own in patterns]
    return np.array([any(fnmatch.fnmatchcase(name, own) for own in globs) for name in names], bool)


def _sound(spans: Columns, names: list[str], ignored: Sequence[str], faults: Counter[str]) -> Mask:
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
    return np.asarray(kept & ~deep & ~crowded)


def _ordered(spans: Columns, names: list[str], usage: Usage, hosts: Ints) -> Forest:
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
        spans, names, numbers, origin[: len(numbers)] / 1e6, _first_tokens(spans, len(numbers)), usage, place[hosts]
    )


def _first_tokens(spans: Columns, count: int) -> Ints:
    """The root's own, or else that of the call that ends last, since earlier calls do not answer the user."""
    told = (spans.first_token >= 0) & (spans.start + spans.first_token <= spans.end)
    rows = np.flatnonzero((told | (spans.role == Role.MODEL)) & spans.waited)
    last = extremes(spans.trace[rows], count, spans.start[rows], spans.start[rows])[1]
    rows = rows[told[rows] & ((spans.end[rows] > last[spans.trace[rows]]) | (rows < count))]
    rows = rows[np.lexsort((-spans.end[rows], rows >= count, spans.trace[rows]))]
    rows, found = rows[opens(spans.trace[rows])], np.full(count, -1)
    found[spans.trace[rows]] = (spans.start + spans.first_token)[rows]
    return found


def _until_first_token(forest: Forest, faults: Counter[str]) -> Forest:
    """A failed trace needs none. Tokens and dollars stay those of the whole trace."""
    kept = (forest.first_token >= 0) | forest.spans.failed[: forest.count]
    if not (forest.first_token >= 0).any():
        raise InputError("--until first-token: no trace says when its first token came; docs/explain.md lists how")
    faults["no_first_token"] += int((~kept).sum())
    forest = forest.of_traces(kept)
    spans = forest.spans
    cut = np.where(forest.first_token >= 0, forest.first_token, spans.end[: forest.count])[spans.trace]
    spans.waited &= (spans.start < cut) | (spans.parent < 0)
    spans.end = np.where(spans.waited, np.minimum(spans.end, cut), spans.end)
    return forest
