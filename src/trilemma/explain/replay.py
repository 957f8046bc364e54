"""Plays every trace again with some stages changed. With no change, each takes exactly as long as it did."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trilemma.explain.arrays import opens
from trilemma.explain.asks import Change
from trilemma.explain.columns import Floats, Ints
from trilemma.explain.schedule import Schedule

_MOST_CELLS, _MOST_DRAWS = 3_000_000, 100


class Applied(NamedTuple):
    """A change, found among one type's stages. With `own` it is about the time outside the stage's children."""

    change: Change
    stage: int
    own: bool = False
    beside: int = -1


class _Step(NamedTuple):
    """The n-th children of one level. Each row's part of `awaited` begins at its place in `bounds`."""

    rows: Ints
    awaited: Ints
    bounds: Ints
    early: Floats | None


class Replay:
    def __init__(self, schedule: Schedule, stages: int, seed: int = 0) -> None:
        self._schedule, self._stages, self._count = schedule, stages, len(schedule.of)
        self._luck = np.random.default_rng(seed).random(self._count)
        self._steps = [list(self._steps_of(rows)) for rows in schedule.tiers[1:]]

    @property
    def draws(self) -> int:
        """How often to play a change that comes by chance."""
        return max(1, min(_MOST_DRAWS, _MOST_CELLS // self._count))

    def lengths_ms(self, trials: Sequence[Sequence[Applied]]) -> Floats:
        """A row for each trace, and a column for each trial. Each has other luck, spread evenly."""
        width, phases = max(1, _MOST_CELLS // self._count), np.arange(len(trials)) / len(trials)
        parts = [self._play(trials[at : at + width], phases[at : at + width]) for at in range(0, len(trials), width)]
        return np.hstack(parts) / 1000

    def _steps_of(self, rows: Ints) -> Iterator[_Step]:
        """A span that waits for nothing waits for the row after the last, which is its parent's start."""
        schedule = self._schedule
        within = (schedule.waiter >= rows[0]) & (schedule.waiter <= rows[-1])
        free = rows[schedule.blocker[rows] < 0]
        waiter = np.concatenate([schedule.waiter[within], free])
        awaited = np.concatenate([schedule.awaited[within], np.full(len(free), self._count)])
        order = np.lexsort((waiter, place := waiter - schedule.head[waiter]))
        for edges in np.split(order, np.flatnonzero(opens(place[order]))[1:]):
            first = opens(waiter[edges])
            early = schedule.early[waiter[edges]] * (schedule.blocker[waiter[edges]] == awaited[edges])
            yield _Step(waiter[edges][first], awaited[edges], np.flatnonzero(first), early if early.any() else None)

    def _play(self, trials: Sequence[Sequence[Applied]], phases: Floats) -> Floats:
        schedule, of, shape = self._schedule, self._schedule.of, (self._stages, len(trials))
        factor, own, share, instead = np.ones(shape), np.ones(shape), np.zeros(shape), np.zeros(shape)
        partners: dict[int, list[Ints]] = {}
        for column, trial in enumerate(trials):
            for change, stage, is_own, beside in trial:
                if beside >= 0:
                    partners.setdefault(column, []).append(self._partners(stage, beside))
                elif is_own:
                    own[stage, column] *= change.factor * (1 - change.share)
                else:
                    factor[stage, column] *= change.factor
                    if change.share:
                        share[stage, column], instead[stage, column] = change.share, change.instead_ms * 1000
        ends, inner = np.zeros((self._count + 1, len(trials))), np.zeros((self._count, len(trials)))
        readies = np.zeros_like(inner) if partners else inner

        def length(rows: Ints) -> Floats:
            stages = of[rows]
            taken = (inner[rows] + schedule.tail[rows, None] * own[stages]) * factor[stages]
            if not share.any():
                return np.asarray(taken)
            return np.where((self._luck[rows, None] + phases) % 1 < share[stages], instead[stages], taken)

        for level, steps in zip(reversed(schedule.tiers[1:]), reversed(self._steps), strict=True):
            for step in steps:
                rows, awaited, bounds, early = step
                times = ends[awaited]
                if early is not None:
                    times[early > 0] -= early[early > 0, None] * length(awaited[early > 0])
                due = times if len(awaited) == len(rows) else np.maximum.reduceat(times, bounds)
                ready = due.copy() if partners else due
                for column, paired in partners.items():
                    ready[:, column] = readies[rows, column] = self._freed(
                        step, times[:, column], readies[:, column], paired
                    )
                lag = schedule.lag[rows, None] * own[of[schedule.spans.parent[rows]]]
                end = np.maximum(0, ready + lag) + length(rows)
                # What waited for a span that was moved still waits for what that had waited for.
                ends[rows] = np.where(ready < due, np.maximum(end, due), end) if partners else end
            heads = np.flatnonzero(schedule.head[level] == level)
            inner[schedule.spans.parent[level[heads]]] = np.maximum.reduceat(ends[level[0] : level[-1] + 1], heads)
        return length(schedule.tiers[0])

    def _partners(self, later: int, earlier: int) -> Ints:
        """For each span of the one stage, the sibling of the other that began last before it; for other spans -1.

        In a stage beside itself, only spans that come straight after each other are paired.
        """
        of, rows = self._schedule.of, np.arange(self._count)
        recent = np.append(-1, np.maximum.accumulate(np.where(of == earlier, rows, -1))[:-1])
        paired = (of == later) & (recent >= self._schedule.head) & ((recent == rows - 1) | (later != earlier))
        return np.where(paired, recent, -1)

    def _freed(self, step: _Step, times: Floats, readies: Floats, partners: list[Ints]) -> Floats:
        """When each row is ready. In place of its partner and what follows that, it waits for what the partner did.

        It still waits for other branches, and for earlier spans of its own stage.
        """
        waiter, awaited = np.repeat(step.rows, np.diff(step.bounds, append=len(times))), step.awaited
        of, freed = self._schedule.of, times
        stage = of[np.minimum(awaited, self._count - 1)]
        for partner in (own[waiter] for own in partners):
            follows = (awaited > partner) & ~self._schedule.concurrent[stage, of[partner]] & (stage != of[waiter])
            dropped = (partner >= 0) & ((awaited == partner) | follows)
            freed = np.where(dropped, np.minimum(freed, readies[partner]), freed)
        return np.asarray(np.maximum.reduceat(freed, step.bounds))
