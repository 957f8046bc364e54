"""What each span waited for, and so each trace's critical path.

A span waits for the siblings that were done when it started, unless their stages run side by side. Even then it does if
it starts as one ends, and nothing else explains its start. It starts a `lag` after the last of them, or after its
parent's start, and a parent ends a `tail` after its last child. A span that was set off from inside a sibling waits for
the same share of that sibling's time.
"""

from functools import cached_property

import numpy as np

from trilemma.explain.arrays import opens, reach_before
from trilemma.explain.columns import Ints, Mask
from trilemma.explain.siblings import Siblings

_FARTHEST, _LONG_LAG_US, _PROMPT = 64, 2000, 20


class Schedule:
    """`waiter[i]` waits for `awaited[i]`. A row's `blocker` is the last of those, and `last` its last child; or -1.

    `early` is the share of its blocker's time that it does not wait for.
    """

    def __init__(self, siblings: Siblings, concurrent: Mask, tiers: list[Ints]) -> None:
        self.spans, self.of, self.tiers, self.head = siblings.spans, siblings.of, tiers, siblings.head
        start, end, parent = self.spans.start, self.spans.end, self.spans.parent
        self.waiter, self.awaited = _edges(siblings, concurrent)
        children = np.flatnonzero(parent >= 0)
        self.blocker, self.last = self._latest(self.waiter, self.awaited), self._latest(parent[children], children)
        self.lag = start - np.where(self.blocker >= 0, end[self.blocker], start[parent]) * (parent >= 0)
        self.concurrent, self.early = concurrent, np.zeros(len(start))
        done, source = siblings.just_done(), siblings.sources()
        rows = np.flatnonzero((done >= 0) & (self.lag > np.maximum(_LONG_LAG_US, _PROMPT * (start - end[done]))))
        self._wait(rows, done[rows], start[rows] - end[done[rows]])
        rows = np.flatnonzero(source >= 0)
        self._wait(rows, source[rows], 0)
        self.early[rows] = (end[source[rows]] - start[rows]) / (end - start)[source[rows]]
        self.tail = end - np.where(self.last >= 0, end[self.last], start)

    @cached_property
    def own(self) -> Ints:
        """Each span's time outside the chain of children that it waited for longest."""
        return self._less_children(self.spans.end - self.spans.start, self._cut - self.spans.start)

    @cached_property
    def on_path(self) -> Ints:
        """How long each span was on its trace's critical path, from its start and with its children."""
        spans, cut = self.spans, self._cut.copy()
        for rows in self.tiers[1:]:
            above = spans.parent[rows]
            cut[rows] = np.maximum(spans.start[rows], np.minimum(cut[rows], cut[above]))
        return cut - spans.start

    @cached_property
    def own_on_path(self) -> Ints:
        """These add up to each trace's length."""
        return self._less_children(self.on_path, self.on_path)

    @cached_property
    def _cut(self) -> Ints:
        """Until when its parent waited for it above all others. That is its start if it never did."""
        spans = self.spans
        cut = np.where(spans.parent < 0, spans.end, spans.start)
        rows = self.last[self.last >= 0]
        cut[rows] = spans.end[rows]
        while len(rows := rows[self.blocker[rows] >= 0]):
            cut[self.blocker[rows]] = np.minimum(spans.end[self.blocker[rows]], spans.start[rows])
            rows = self.blocker[rows]
        return cut

    def _wait(self, rows: Ints, blockers: Ints, lags: Ints | int) -> None:
        self.waiter, self.awaited = np.append(self.waiter, rows), np.append(self.awaited, blockers)
        self.blocker[rows], self.lag[rows] = blockers, lags

    def _less_children(self, whole: Ints, parts: Ints) -> Ints:
        return whole - np.bincount(self.spans.parent + 1, parts, len(whole) + 1)[1:].astype(np.int64)

    def _latest(self, owners: Ints, rows: Ints) -> Ints:
        """For each owner, its row that ends last; of equals, the first to start."""
        end, found = np.full(len(self.of), -1), np.full(len(self.of), len(self.of))
        np.maximum.at(end, owners, self.spans.end[rows])
        ties = self.spans.end[rows] == end[owners]
        np.minimum.at(found, owners[ties], rows[ties])
        return np.where(end < 0, -1, found)


def _edges(siblings: Siblings, concurrent: Mask) -> tuple[Ints, Ints]:
    """Goes back from each span's start, and leaves out what is waited for through another.

    Stages that repeat side by side still wait for the round before, and for the span whose place they take.
    """
    of, spans, done = siblings.of, siblings.spans, siblings.done
    order = np.lexsort((of, siblings.head))
    repeats = np.bincount(of[order], ~opens(siblings.head[order], of[order]), len(concurrent))[of] > 0
    rounds, alone = np.cumsum(spans.start >= reach_before(siblings.first, done)), concurrent.sum(axis=1)[of] == 0

    def waits(later: Ints, earlier: Ints, *, next_in_line: bool = False) -> Mask:
        again = repeats[later] & (next_in_line | (repeats[earlier] & (rounds[earlier] != rounds[later])))
        return np.asarray(~concurrent[of[earlier], of[later]] | again)

    rows, through = np.flatnonzero(siblings.upto > siblings.head), np.full(len(of), -1)
    waiters, awaited = [rows[:0]], [rows[:0]]
    for step in range(1, _FARTHEST + 1):
        earlier, other = siblings.by_end[siblings.upto[rows] - step], through[rows]
        needed = waits(rows, earlier, next_in_line=step == 1)
        new = needed & ~((other > earlier) & (done[earlier] <= spans.start[other]) & waits(other, earlier))
        waiters.append(rows[new])
        awaited.append(earlier[new])
        through[rows[new]] = np.maximum(other[new], earlier[new])
        if not len(rows := rows[~(needed & alone[earlier]) & (siblings.upto[rows] - step > siblings.head[rows])]):
            break
    return np.concatenate(waiters), np.concatenate(awaited)
