"""When each trace's first token came, and traces cut off there."""

from collections import Counter
from dataclasses import replace

import numpy as np

from trilemma.errors import InputError
from trilemma.explain.arrays import extremes, nearest, opens
from trilemma.explain.attributes import Role
from trilemma.explain.columns import Columns, Mask
from trilemma.explain.forest import Forest, matching

_FIX = "name the stage that answers with --answer-stage; docs/traces.md says how a span tells it"


def with_first_tokens(forest: Forest, answer: str | None) -> Forest:
    """That of the stage that answers. If none is named, the root's own, or else that of the call that ends last."""
    spans, count = forest.spans, forest.count
    rows = np.flatnonzero(_answering(forest, answer) & spans.waited)
    last = extremes(spans.trace[rows], count, spans.start[rows], spans.start[rows])[1]
    rows = rows[tells(spans)[rows] & ((spans.end[rows] > last[spans.trace[rows]]) | (rows < count))]
    rows = rows[np.lexsort((-spans.end[rows], rows >= count, spans.trace[rows]))]
    rows, found = rows[opens(spans.trace[rows])], np.full(count, -1)
    found[spans.trace[rows]] = (spans.start + spans.first_token)[rows]
    if answer and not len(rows):
        raise InputError(f"--answer-stage: no span called {answer[:80]} says when its first token came")
    return replace(forest, first_token=found)


def tells(spans: Columns) -> Mask:
    return (spans.first_token >= 0) & (spans.start + spans.first_token <= spans.end)


def until_first_token(forest: Forest, answer: str | None, faults: Counter[str]) -> Forest:
    """A failed trace needs none. Of the spans open at that moment, only the call that gave it was waited for."""
    kept = (forest.first_token >= 0) | forest.spans.failed[: forest.count]
    if not (forest.first_token >= 0).any():
        raise InputError(f"--until first-token: no trace says when its last call's first token came; {_FIX}")
    faults["no_first_token"] += int((~kept).sum())
    forest.left_out.update(forest.names[own] for own in forest.spans.name[: forest.count][~kept].tolist())
    forest = forest.of_traces(kept)
    spans = forest.spans
    cut = np.where(forest.first_token >= 0, forest.first_token, spans.end[: forest.count])[spans.trace]
    is_open = spans.waited & (spans.start < cut) & (spans.end >= cut) & (spans.parent >= 0)
    gives = is_open & tells(spans) & (spans.start + spans.first_token == cut)
    gives |= is_open & _answering(forest, answer) & (np.bincount(spans.trace, gives) == 0)[spans.trace]
    related = gives[nearest(spans.parent, gives)]
    for rows in reversed(forest.tiers[1:]):
        related[spans.parent[rows[related[rows]]]] = True
    aside = (spans.parent >= 0) & ((spans.start >= cut) | ((spans.end > cut) & ~related & related[spans.trace]))
    spans.waited &= ~aside[nearest(spans.parent, aside)]
    spans.end = np.where(spans.waited, np.minimum(spans.end, cut), spans.end)
    return forest


def _answering(forest: Forest, answer: str | None) -> Mask:
    if answer is None:
        return np.asarray(tells(forest.spans) | (forest.spans.role == Role.MODEL))
    named = matching(forest.names, [answer])[forest.spans.name]
    return named[nearest(forest.spans.parent, named)] & tells(forest.spans)
