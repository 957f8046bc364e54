"""Each stage's time in each trace: for how long any of its spans was open."""

import numpy as np

from trilemma.explain.arrays import covered, opens
from trilemma.explain.columns import Columns, Floats, Ints


class Times:
    """An entry for each stage of each trace, by stage and then by trace. `entry` is each span's."""

    def __init__(self, spans: Columns, of: Ints, stages: int) -> None:
        order = np.lexsort((spans.start, spans.trace, of))
        first = opens(of[order], spans.trace[order])
        self.entry = np.empty_like(order)
        self.entry[order] = np.cumsum(first) - 1
        self.trace, self.ms = spans.trace[order][first], covered(first, spans.start[order], spans.end[order]) / 1000
        self._bounds = np.searchsorted(of[order][first], np.arange(stages + 1))
        self._traces = int(spans.trace.max()) + 1

    def of(self, stage: int) -> slice:
        return slice(self._bounds[stage], self._bounds[stage + 1])

    def has(self, stage: int) -> bool:
        return bool(self._bounds[stage] < self._bounds[stage + 1])

    def in_each_trace(self, stage: int, values: Floats | None = None) -> Floats:
        """0 where a trace does not have it."""
        found = np.zeros(self._traces)
        found[self.trace[self.of(stage)]] = (self.ms if values is None else values)[self.of(stage)]
        return found
