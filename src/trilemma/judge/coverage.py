"""Which of a gateway's recorded requests are a fair sample, and how much time they cover."""

from collections.abc import Sequence

import numpy as np

from trilemma.records.gaps import Gap, merged
from trilemma.records.table import Floats, Mask


class Coverage:
    """The gaps of a run, as a mask over requests and as a clock that stops in each gap."""

    def __init__(self, gaps: Sequence[Gap]) -> None:
        self.gaps = merged(gaps)
        self._edges_s = np.array([edge for gap in self.gaps for edge in (gap.from_s, gap.to_s)])
        lengths_s = np.array([gap.to_s - gap.from_s for gap in self.gaps])
        stopped_s = np.cumsum(lengths_s)
        self._stopped_at_edges_s = np.column_stack([stopped_s - lengths_s, stopped_s]).ravel()

    def covers(self, starts_s: Floats) -> Mask:
        """Marks the requests that arrived outside every gap."""
        return np.equal(np.searchsorted(self._edges_s, starts_s, side="right") % 2, 0)

    def skipped_s(self, moments_s: Floats) -> Floats:
        """Gives the total length of the gaps before each moment."""
        if not self.gaps:
            return np.zeros(len(moments_s))
        skipped: Floats = np.interp(moments_s, self._edges_s, self._stopped_at_edges_s)
        return skipped

    def without_gaps(self, span_s: tuple[float, float]) -> tuple[float, float]:
        """Gives a span's start and end on the clock that stops in each gap."""
        moments_s = np.array(span_s)
        start_s, end_s = (moments_s - self.skipped_s(moments_s)).tolist()
        return start_s, end_s
