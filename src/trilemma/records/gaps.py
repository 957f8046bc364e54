"""Finds the times for which a gateway's runs lack records.

A record is written when its request ends. So a run that was killed, or is still open, lacks the requests that were open
at its end, and those are the slow ones. Its records are a fair sample only of what arrived before the oldest open
request. A gap is a stretch of arrival times for which that does not hold.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.records.manifest import Checkpoint, Ending, Manifest

_Floats = NDArray[np.float64]
_ROUNDING_S = 1e-5


class Cause(StrEnum):
    UNFINISHED = "unfinished"
    WRITE_FAILED = "write_failed"
    RECORDS_MISSING = "records_missing"


class Gap(NamedTuple):
    """Requests that arrived from `from_s` until `to_s` may have no record. `missing` counts those, if that is known."""

    from_s: float
    to_s: float
    cause: Cause
    missing: int | None


class StoredRun(NamedTuple):
    """One run's manifest, and each record's index, start and end. Its clock starts at `origin_s`.

    The start of an assistant's own call is NaN, since that is no request.
    """

    manifest: Manifest
    origin_s: float
    indexes: _Floats
    starts_s: _Floats
    ends_s: _Floats

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.manifest.gateway.checkpoint if self.manifest.gateway else None

    @property
    def last_end_s(self) -> float:
        return float(self.ends_s.max(initial=self.origin_s))

    @property
    def last_seen_s(self) -> float:
        """The last moment at which its gateway is known to have been running."""
        checkpoint_s = self.checkpoint.at_s if self.checkpoint else 0.0
        return max(self.last_end_s, self.origin_s + checkpoint_s)

    @property
    def end_s(self) -> float:
        """The end of the time in which its requests arrived."""
        duration_s = self.manifest.window.duration_s
        if duration_s is None:
            return self.last_seen_s
        if self.manifest.ending is Ending.UNFINISHED:
            return min(self.origin_s + duration_s, self.last_seen_s)
        return self.origin_s + duration_s


def gaps_of(runs: Sequence[StoredRun], longest_s: float) -> list[Gap]:
    """Lists the gaps of runs that are in order of time.

    Where a run does not say when a missing request arrived, it is taken to have lasted up to `longest_s`.
    """
    gaps: list[Gap] = []
    for position, run in enumerate(runs):
        gaps += _lost_records(run, longest_s)
        if run.manifest.ending is Ending.UNFINISHED:
            last_seen_s = run.last_seen_s
            restarts = (later.origin_s for later in runs[position + 1 :] if later.origin_s >= last_seen_s)
            gaps += _unfinished_end(run, next(restarts, run.end_s + _ROUNDING_S), longest_s)
    return sorted(gaps, key=lambda gap: gap.from_s)


def merged(gaps: Iterable[Gap]) -> list[Gap]:
    """Joins gaps that touch, given in order of time. The result counts the records that are known to be missing."""
    joined: list[Gap] = []
    for gap in gaps:
        if not joined or gap.from_s > joined[-1].to_s + _ROUNDING_S:
            joined.append(gap)
            continue
        earlier = joined[-1]
        missing = (earlier.missing or 0) + (gap.missing or 0)
        cause = gap.cause if earlier.cause is Cause.UNFINISHED else earlier.cause
        joined[-1] = Gap(earlier.from_s, max(earlier.to_s, gap.to_s), cause, missing or None)
    return joined


def _unfinished_end(run: StoredRun, until_s: float, longest_s: float) -> Iterator[Gap]:
    checkpoint = run.checkpoint
    if checkpoint is None:
        from_s = max(run.origin_s, run.last_end_s - longest_s - _ROUNDING_S)
        yield Gap(min(from_s, until_s), until_s, Cause.UNFINISHED, None)
        return
    at_s = min(run.origin_s + checkpoint.at_s, until_s)
    ended_since = int(((run.indexes >= checkpoint.records) & (run.starts_s < at_s)).sum())
    if checkpoint.open_requests > ended_since:
        from_s = run.origin_s + max(0.0, checkpoint.oldest_open_s - _ROUNDING_S)
        yield Gap(min(from_s, at_s), at_s, Cause.UNFINISHED, checkpoint.open_requests - ended_since)
    yield Gap(at_s, until_s, Cause.UNFINISHED, None)


def _lost_records(run: StoredRun, longest_s: float) -> Iterator[Gap]:
    """A gateway numbers its records as their requests end, so a hole in the numbers shows when some were lost."""
    manifest = run.manifest
    expected = max(manifest.records or 0, run.checkpoint.records if run.checkpoint else 0)
    if manifest.ending is Ending.COMPLETE and expected <= len(run.indexes):
        return
    cause = Cause.WRITE_FAILED if manifest.ending is Ending.WRITE_FAILED else Cause.RECORDS_MISSING

    def ended_between(after_s: float, before_s: float, missing: int | None) -> Gap:
        to_s = min(before_s, run.end_s) + _ROUNDING_S
        from_s = max(run.origin_s, min(after_s - longest_s, to_s) - _ROUNDING_S)
        return Gap(from_s, to_s, cause, missing)

    order = np.argsort(run.indexes, kind="stable")
    skipped = np.diff(run.indexes[order], prepend=-1) - 1
    ends_s = np.maximum.accumulate(np.concatenate([[run.origin_s], run.ends_s[order]]))
    holes = np.flatnonzero(skipped > 0)
    for hole in holes:
        yield ended_between(float(ends_s[hole]), float(ends_s[hole + 1]), int(skipped[hole]))

    at_the_end = expected - len(run.indexes) - int(skipped[holes].sum())
    if at_the_end > 0:
        if manifest.ending is Ending.UNFINISHED:  # they may still be on their way to the disk
            cause = Cause.UNFINISHED
        yield ended_between(run.last_end_s, run.end_s, at_the_end)
    elif manifest.ending is Ending.WRITE_FAILED and run.checkpoint is None:  # it does not say how many it made
        yield ended_between(run.last_end_s, run.end_s, None)
