"""Puts each child within its parent: a skewed clock is moved, and work that outlives its parent finds its place."""

from collections import Counter

import numpy as np

from trilemma.explain.arrays import extremes
from trilemma.explain.columns import Columns, Ints
from trilemma.explain.span import Kind

_ROUNDING_US, _SLIGHT, _SLIGHT_APART = 1000, 0.05, 0.25  # of a span's length: on one clock, and on two


def nest(columns: Columns, tiers: list[Ints], faults: Counter[str]) -> None:
    shift = np.zeros(len(columns), np.int64)
    for rows in tiers[1:]:
        parents = columns.parent[rows]
        columns.waited[rows] &= columns.waited[parents]
        shift[rows] = shift[parents]
        columns.start[rows] += shift[rows]
        columns.end[rows] += shift[rows]
        rows = rows[columns.waited[rows]]
        faults["skewed"] += _mend_skew(columns, rows, shift)
        _lift(columns, rows, faults)
        rows = rows[columns.waited[rows]]
        first, last = columns.start[columns.parent[rows]], columns.end[columns.parent[rows]]
        ahead = (columns.service[rows] != columns.service[columns.parent[rows]]) & (
            columns.kind[columns.parent[rows]] != Kind.CLIENT
        )
        back = np.maximum(0, np.minimum(columns.end[rows] - last, columns.start[rows] - first)) * ahead
        for column in (columns.start, columns.end, shift):
            column[rows] -= back
        faults["skewed"] += int((back > _ROUNDING_US).sum())
        columns.start[rows], columns.end[rows] = (
            np.clip(own[rows], first, last) for own in (columns.start, columns.end)
        )


def _mend_skew(columns: Columns, rows: Ints, shift: Ints) -> int:
    """Nothing starts before its parent, and a server answers before its client has the answer.

    The children that one other service gave a span move together: to the middle of a client's, or else just inside.
    """
    start, end, parent, kind = columns.start, columns.end, columns.parent, columns.kind
    elsewhere = columns.service[rows] != columns.service[parent[rows]]
    answers = (kind[rows] == Kind.SERVER) & (elsewhere | (kind[parent[rows]] == Kind.CLIENT))
    length, room = end[rows] - start[rows], end[parent[rows]] - start[parent[rows]]
    answers |= elsewhere & (kind[rows] != Kind.CONSUMER) & (length <= room) & (2 * length > room)  # it fills the wait
    answers &= (kind[parent[rows]] != Kind.PRODUCER) & ~columns.failed[parent[rows]]
    early, late = start[rows] < start[parent[rows]] - _ROUNDING_US, end[rows] > end[parent[rows]] + _ROUNDING_US
    if not (off := early | (late & answers)).any():
        return 0
    key = np.where(elsewhere, parent[rows] * (columns.service.max() + 2) + columns.service[rows] + 1, -1 - rows)
    moved = np.isin(key, key[off])
    rows, (_, leaders, group) = rows[moved], np.unique(key[moved], return_index=True, return_inverse=True)
    first, last = extremes(group, len(leaders), start[rows], end[rows])
    above = parent[rows[leaders]]
    least, most = start[above] - first, end[above] - last
    by = np.where(kind[above] == Kind.CLIENT, (least + most) // 2, np.clip(0, least, most))
    by = np.where(least <= most, by, np.maximum(least, 0))[group]
    for column in (start, end, shift):
        column[rows] += by
    return int(np.count_nonzero(by))


def _lift(columns: Columns, rows: Ints, faults: Counter[str]) -> None:
    """One that clearly outlives its parent goes to the nearest ancestor that outlives it. If none does, none waited."""
    start, end, parent = columns.start, columns.end, columns.parent

    def outlive(own: Ints, above: Ints) -> Ints:
        slight = np.where(columns.service[own] == columns.service[above], _SLIGHT, _SLIGHT_APART)
        allowed = np.maximum(_ROUNDING_US, slight * (end[own] - start[own]))
        return np.flatnonzero(end[own] - end[above] > allowed)

    rows = rows[outlive(rows, parent[rows])]
    faults["outlive_parents"] += len(rows)
    rows = rows[(columns.kind[parent[rows]] != Kind.CLIENT) | (start[rows] >= end[parent[rows]])]  # it gave up waiting
    above = parent[rows]
    while len(rows):
        at_the_top = parent[above] < 0
        columns.waited[rows[at_the_top]] = False
        faults["outlive_roots"] += int(at_the_top.sum())
        rows, above = rows[~at_the_top], parent[above[~at_the_top]]
        still = outlive(rows, above)
        settled = np.delete(np.arange(len(rows)), still)
        parent[rows[settled]] = above[settled]
        rows, above = rows[still], above[still]
