"""Remembers when a gateway's priced replicas came and went, so that its runs bill each for its own time."""

import bisect
from collections.abc import Iterable
from operator import attrgetter

from trilemma.gateway.setup import Pool
from trilemma.records.costs import Costs, ReplicaChange

_MOST_KEPT = 10_000
_MOST_EARLIER = 100  # a period without requests has no run, so the next run also tells of the changes before it
_time_of = attrgetter("at_unix")


class ReplicaLog:
    def __init__(self) -> None:
        self._changes: list[ReplicaChange] = []

    def note(self, pools: Iterable[Pool], now_unix: float) -> None:
        hourly = {pool.name: pool.replica_hour * len(pool.backends) for pool in pools if pool.replica_hour}
        if self._changes:
            if hourly == self._changes[-1].usd_an_hour:
                return
            now_unix = max(now_unix, self._changes[-1].at_unix)
        self._changes.append(ReplicaChange(now_unix, hourly))
        del self._changes[:-_MOST_KEPT]

    def costs(self, start_unix: float, end_unix: float) -> Costs | None:
        """Returns the fixed costs of a run. None if no replica had a price."""
        first = bisect.bisect_right(self._changes, start_unix, key=_time_of)
        last = bisect.bisect_right(self._changes, end_unix, key=_time_of)
        changes = self._changes[max(0, first - _MOST_EARLIER) : max(1, last)]
        if not any(change.usd_an_hour for change in changes):
            return None
        return Costs(replica_changes=changes).between(start_unix, end_unix)
