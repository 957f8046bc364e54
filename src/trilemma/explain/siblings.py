"""What the times of siblings show: which stages run side by side, and which end just before another starts."""

from collections.abc import Iterator

import numpy as np

from trilemma.explain.arrays import laid_apart, opens, place_in_run, reach_before
from trilemma.explain.columns import Columns, Ints, Mask

_SLACK_US, _SLACK_APART_US = 300, 5000  # on one clock, and between services
_SLACK_ROUNDED_US = 1100
_FARTHEST, _RARE = 256, 10
_IDLE, _IDLE_US, _NEARLY_ALWAYS = 10, 5000, 0.9


class Siblings:
    """Of spans that are all waited for. Each is `done` a little before its end, since the next may be opened first.

    The siblings that were done when a row started are `by_end[head[row]:upto[row]]`.
    """

    def __init__(self, spans: Columns, of: Ints, stages: int) -> None:
        self.spans, self.of, self._stages = spans, of, stages
        rows, length = np.arange(len(spans)), spans.end - spans.start
        self.first = opens(spans.parent) | (spans.parent < 0)
        self.head = rows - place_in_run(self.first)
        mixed = np.bincount(self.head, spans.service != spans.service[self.head], len(rows))[self.head] > 0
        slack = np.where(mixed, np.minimum(_SLACK_APART_US, length // 4), np.minimum(_SLACK_US, length // 10))
        if not (spans.start % 1000).any() and (spans.end % 1000).any():  # Node's SDK keeps whole ms of a start
            slack = np.maximum(slack, np.minimum(_SLACK_ROUNDED_US, length // 2))
        self.done, shift = spans.end - slack, laid_apart(self.first, spans.end)
        self.by_end = np.argsort(self.done + shift, kind="stable")
        place = np.empty_like(rows)
        place[self.by_end] = rows
        self.upto = np.minimum(place, np.searchsorted((self.done + shift)[self.by_end], spans.start + shift, "right"))

    def concurrent(self) -> Mask:
        """Two stages that ever overlap are. But where one nearly always sets off the other, a trace in which they
        overlap is an accident, such as a timeout, and nothing is learnt from it."""
        overlaps, triggers = self._overlaps(np.ones(len(self.of), bool)), self.triggers()
        rare = (overlaps > 0) & (overlaps * _RARE <= np.minimum(triggers + triggers.T, self.spans.trace.max()))
        if rare.any():
            usual = np.ones(len(self.of), bool)
            for earlier, later in self._overlapping():
                usual[self.head[earlier[rare[self.of[earlier], self.of[later]]]]] = False
            overlaps = self._overlaps(usual[self.head])
        return overlaps > 0

    def sources(self) -> Ints:
        """The open sibling from inside which each span was set off, as a stream sets off its writes; or -1.

        Such a span starts far later than all that was done meanwhile can explain, and does so in nearly every trace.
        """
        start, end, of = self.spans.start, self.spans.end, self.of
        reach, shift = reach_before(self.first, end), laid_apart(self.first, end)
        source = np.append(0, np.maximum.accumulate(np.where(end > reach, np.arange(len(of)), 0))[:-1])
        worked = np.append(0, np.cumsum((end - start)[self.by_end]))
        since = np.searchsorted((self.done + shift)[self.by_end], start[source] + shift, "right")
        busy = worked[self.upto] - worked[np.minimum(since, self.upto)]
        late = (start < self.done[source]) & ~self.first & (of != of[source])
        if (late := late & (start - start[source] > _IDLE * busy + _IDLE_US)).any():
            found, run = np.unique(self.spans.trace * self._stages + of, return_inverse=True)
            stage = found % self._stages
            late &= (np.bincount(stage, np.bincount(run, late) > 0) > _NEARLY_ALWAYS * np.bincount(stage))[of]
        return np.where(late, source, -1)

    def just_done(self) -> Ints:
        """For each span the sibling that was done last before it started, or -1."""
        return np.where(self.upto > self.head, self.by_end[self.upto - 1], -1)

    def _overlaps(self, counted: Mask) -> Ints:
        total = np.zeros((self._stages, self._stages), np.int64)
        for earlier, later in self._overlapping():
            np.add.at(total, (self.of[earlier], self.of[later]), counted[earlier].astype(np.int64))
        return total + total.T

    def _overlapping(self) -> Iterator[tuple[Ints, Ints]]:
        rows, last = np.arange(len(self.of)), np.append(self.first[1:], True)
        for step in range(1, _FARTHEST + 1):
            rows = rows[~last[rows + step - 1]]
            if not len(rows := rows[self.spans.start[rows + step] < self.done[rows]]):
                return
            yield rows, rows + step

    def triggers(self) -> Ints:
        """How often a span of one stage was the last to be done before one of another started."""
        later = np.flatnonzero((earlier := self.just_done()) >= 0)
        counts = np.bincount(self.of[earlier[later]] * self._stages + self.of[later], minlength=self._stages**2)
        return counts.reshape(self._stages, self._stages)
