"""The gaps between a simulated run's tokens, from its engines' runs of steps.

Requests in one batch share their gaps, so each step is stored once. Where the steps are too many for that, evenly
spaced requests stand for all, along with the one that has the longest gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.records.table import Floats

MOST_STEPS = 40_000_000
_SAMPLED = 10  # steps that may be stored for each gap of a sample
_Whole = NDArray[np.int64]


class Gaps(NamedTuple):
    """`counts` is 0 for a request that a sample leaves out."""

    values_us: NDArray[np.float32]
    starts: Floats
    counts: Floats
    longest_ms: Floats
    sampled: bool


class _Steps:
    """Of all engines, end to end."""

    def __init__(self, runs: Sequence[Sequence[float]]) -> None:
        each = [np.array(own, np.float64).reshape(-1, 3) for own in runs]
        lengths, firsts, growths = np.concatenate([*each, np.array([[1.0, 0, 0]])]).T  # so that every end is an index
        totals = np.array([own[:, 0].sum() for own in each], np.int64)
        self.origins, self.lengths = np.cumsum(totals) - totals, lengths.astype(np.int64)
        self.begins, self.count = np.cumsum(self.lengths) - self.lengths, int(self.lengths.sum())
        self._firsts, self._growths = (firsts * 1000).astype(np.float32), (growths * 1000).astype(np.float32)

    def all_us(self) -> NDArray[np.float32]:
        within = np.arange(self.count, dtype=np.int32) - np.repeat(self.begins.astype(np.int32), self.lengths)
        times: NDArray[np.float32] = np.repeat(self._growths, self.lengths) * within.astype(np.float32)
        times += np.repeat(self._firsts, self.lengths)
        return times

    def at_us(self, steps: _Whole) -> NDArray[np.float32]:
        runs = self._runs_of(steps)
        return np.asarray(self._growths[runs] * (steps - self.begins[runs]).astype(np.float32) + self._firsts[runs])

    def longest_us(self, starts: _Whole, counts: _Whole) -> NDArray[np.float32]:
        """A request ends with a run, whose last step is its longest."""
        order = np.argsort(starts, kind="stable")  # reduceat also goes through what lies between two rows
        bounds = np.column_stack([self._runs_of(starts[order]), self._runs_of((starts + counts - 1)[order]) + 1])
        lasts = self._growths * (self.lengths - 1).astype(np.float32) + self._firsts
        longest = np.empty(len(starts), np.float32)
        longest[order] = np.maximum.reduceat(lasts, bounds.ravel())[::2] if len(starts) else 0
        return longest

    def _runs_of(self, steps: _Whole) -> _Whole:
        return np.searchsorted(self.begins, steps, side="right") - 1


def gaps_of(
    runs: Sequence[Sequence[float]],
    engines: _Whole,
    first_steps: Floats,
    counts: Floats,
    paused: list[tuple[int, list[int]]],
    most_steps: int = MOST_STEPS,
) -> Gaps:
    """For each request: its engine's number, the steps up to its first token, and its number of gaps."""
    steps, sizes = _Steps(runs), counts.astype(np.int64)
    some, origins = sizes > 0, steps.origins[engines] if len(runs) else engines
    starts, longest = np.where(some, origins + first_steps.astype(np.int64), 0), np.full(len(sizes), np.nan)
    longest[some] = steps.longest_us(starts[some], sizes[some])
    own = {row: _with_pauses(steps, int(starts[row]), int(sizes[row]), int(origins[row]), at) for row, at in paused}
    longest[list(own)] = [gaps.max() for gaps in own.values()]
    if sampled := steps.count > most_steps and bool(some.any()):
        kept = np.arange(len(sizes)) % max(1, int(sizes.sum()) * _SAMPLED // most_steps) == 0
        kept[np.nanargmax(longest)] = True
        sizes, own = sizes * kept, {row: gaps for row, gaps in own.items() if kept[row]}
        begins = np.cumsum(sizes) - sizes
        stored, starts = steps.at_us(np.repeat(starts - begins, sizes) + np.arange(sizes.sum())), begins
    else:
        stored = steps.all_us() if some.any() else np.zeros(0, np.float32)
    size = len(stored)
    for row, gaps in own.items():
        starts[row], size = size, size + len(gaps)
    values = np.concatenate([stored, *own.values(), np.zeros(1, np.float32)])
    return Gaps(values, starts.astype(np.float64), sizes.astype(np.float64), longest / 1000, sampled)


def _with_pauses(steps: _Steps, first: int, count: int, origin: int, pauses: list[int]) -> NDArray[np.float32]:
    marks = [origin + step for step in pauses]
    span = steps.at_us(first + np.arange(count + sum(marks[1::2]) - sum(marks[::2]) - len(marks) // 2))
    begins_a_gap = np.ones(len(span), np.bool_)
    for stopped, resumed in zip(marks[::2], marks[1::2], strict=True):
        begins_a_gap[stopped - first + 1 : resumed - first] = False
    return np.add.reduceat(span, np.flatnonzero(begins_a_gap))
