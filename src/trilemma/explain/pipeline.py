"""One type of request: its traces, its stages, and what waits for what."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from trilemma.explain.arrays import extremes
from trilemma.explain.asks import Change
from trilemma.explain.columns import Floats, Ints, Mask
from trilemma.explain.forest import Forest, matching
from trilemma.explain.inference import Inference, arrangement
from trilemma.explain.listeners import listeners
from trilemma.explain.replay import Applied, Replay
from trilemma.explain.schedule import Schedule
from trilemma.explain.siblings import Siblings
from trilemma.explain.stages import FEWEST_TRACES, Stage, stages_of
from trilemma.explain.times import Times

Stated = Callable[[list[Stage]], Mask]  # which stages run side by side, where that is known
_SAMPLE_SPANS, _MOST_COUPLED, _TOGETHER = 120_000, 12, 0.25


class Pipeline:
    """`timed` has the spans that were waited for, in the `counted` traces: those that succeeded, if any did."""

    def __init__(
        self, forest: Forest, name: str, models: Sequence[str], faults: Counter[str], stated: Stated | None = None
    ) -> None:
        self.forest, self.name, spans = forest, name, forest.spans
        self.stages, self.of = stages_of(forest, name, models, faults)
        self.failed = spans.failed[: forest.count]
        self.counted = self.failed if self.failed.all() else ~self.failed
        kept = spans.waited & self.counted[spans.trace]
        self._listening = np.zeros(len(spans), bool)
        if self.stages[0].has_model and not stated:
            self._listening[kept] = listeners(spans if kept.all() else spans.take(kept), self.of[kept], self.stages)
            kept &= ~self._listening
        self.timed = forest if kept.all() else forest.of_spans(kept)
        siblings = Siblings(self.timed.spans, self.of[kept], len(self.stages))
        self.concurrent, triggers = stated(self.stages) if stated else siblings.concurrent(), siblings.triggers()
        self.is_waited = np.bincount(siblings.of, minlength=len(self.stages)) > 0
        families = ((n, [c for c in own.children if self.is_waited[c]]) for n, own in enumerate(self.stages))
        self._arranged = {n: arrangement(own, self.concurrent, triggers) for n, own in families if own}
        self.in_turn: list[list[int]] = np.argwhere((triggers > 0) & ~self.concurrent).tolist()
        self.schedule = Schedule(siblings, self.concurrent, self.timed.tiers)
        self.lengths_ms: Floats = self.timed.spans.end[: self.timed.count] / 1000

    @cached_property
    def times(self) -> Times:
        """Of all spans, in all traces."""
        return Times(self.forest.spans, self.of, len(self.stages))

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.stages, self._arranged, self.schedule)

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.schedule, len(self.stages))

    @cached_property
    def sample(self) -> Replay:
        """Of whole traces drawn at random, where there are too many spans to try every change on."""
        timed = self.timed
        if len(timed.spans) <= _SAMPLE_SPANS:
            return self.replay
        drawn = np.random.default_rng(0).permutation(timed.count) <= timed.count * _SAMPLE_SPANS // len(timed.spans)
        forest, of = timed.of_traces(drawn), self.schedule.of[drawn[timed.spans.trace]]
        schedule = Schedule(Siblings(forest.spans, of, len(self.stages)), self.concurrent, forest.tiers)
        return Replay(schedule, len(self.stages))

    @property
    def listeners(self) -> list[str]:
        return [self.stages[number].label for number in np.unique(self.of[self._listening]).tolist()]

    def coupled(self) -> list[tuple[str, str]]:
        """Stages side by side whose ends move together, though their lengths vary: a race, or a stream and its user."""
        timed, of, found = self.timed, self.schedule.of, []
        spent = np.bincount(of, timed.spans.end - timed.spans.start, len(self.stages)) * self.concurrent.any(axis=1)
        ends, lengths = {}, {}
        for number in (
            own for own in np.argsort(-spent)[:_MOST_COUPLED].tolist() if spent[own] > self.lengths_ms.sum() * 50
        ):
            rows = of == number
            first, ends[number] = extremes(
                timed.spans.trace[rows], timed.count, timed.spans.start[rows], timed.spans.end[rows]
            )
            lengths[number] = ends[number] - first
        for one, other in itertools.combinations(sorted(ends, key=lambda own: self.stages[own].label), 2):
            if self.concurrent[one, other] and (both := (ends[one] >= 0) & (ends[other] >= 0)).sum() >= FEWEST_TRACES:
                apart, *own = (
                    np.ptp(np.percentile(us[both], (10, 90)))
                    for us in (ends[one] - ends[other], lengths[one], lengths[other])
                )
                found += [(self.stages[one].label, self.stages[other].label)] * bool(apart < _TOGETHER * min(own))
        return found

    def find(self, pattern: str) -> list[int]:
        """By label or identifier, or else by name. A stage inside another that is found is left out."""
        stages = self.stages
        found = [n for n, own in enumerate(stages) if pattern in (own.label, own.identifier)]
        by_name = matching([own.name for own in stages], [pattern]) | matching([own.label for own in stages], [pattern])
        by_name |= np.array([own.name.rpartition("#")[0] == pattern for own in stages])
        found = np.flatnonzero(by_name).tolist() if not found or pattern == stages[found[0]].name else found
        return [number for number in found if not set(self.lineage(number)[1:]) & set(found)]

    def lineage(self, number: int) -> list[int]:
        """The stage and its ancestors."""
        found = [number]
        while (number := self.stages[number].parent) >= 0:
            found.append(number)
        return found

    def applied(self, change: Change) -> list[Applied]:
        """Of two that are to run side by side, the later moves up. Ones inside different stages move with those."""
        if change.beside is None:
            own = [n for n, stage in enumerate(self.stages) if change.stage == stage.own_identifier]
            return [Applied(change, n, own=True) for n in own] or [Applied(change, n) for n in self.find(change.stage)]
        pairs = ((one, other) for one in self.find(change.stage) for other in self.find(change.beside))
        return [Applied(change, later, beside=earlier) for own in pairs for earlier, later in self._in_order(*own)]

    def _in_order(self, one: int, other: int) -> list[tuple[int, int]]:
        if one == other and self.stages[one].parent >= 0:
            return [(one, one)]
        ours, theirs = self.lineage(one), self.lineage(other)
        if one in theirs or other in ours:
            return []
        one, other = (next(n for n in reversed(a) if n not in b) for a, b in ((ours, theirs), (theirs, ours)))
        order = self.stages[self.stages[one].parent].children
        return [(one, other) if order.index(one) < order.index(other) else (other, one)]

    def by_stage(self, values: Ints, traces: Mask) -> Floats:
        """The mean over these counted traces of each stage's part of a column of `timed`, in milliseconds."""
        weights = values * traces[self.timed.spans.trace]
        return np.asarray(np.bincount(self.schedule.of, weights, len(self.stages)) / traces.sum() / 1000)

    @cached_property
    def usage_rows(self) -> tuple[Ints, Ints, Ints]:
        """Its rows of the usage table, with the stage and the trace of each."""
        rows = np.flatnonzero(self.forest.hosts >= 0)
        return rows, self.of[self.forest.hosts[rows]], self.forest.spans.trace[self.forest.hosts[rows]]

    def usd_of_traces(self, stage: int = 0) -> Floats | None:
        """Of a stage with all inside it. None if any price is unknown, or if nothing in the traces has one."""
        rows, stages, traces = self.usage_rows
        inside = np.arange(len(self.stages)) == stage
        for number in range(stage + 1, len(self.stages)):
            inside[number] = inside[self.stages[number].parent]
        if stage and self.forest.usage.pooled[rows[inside[stages]]].any():
            return None
        usd = np.bincount(traces, np.where(inside[stages], self.forest.usage.usd[rows], 0.0), self.forest.count)
        return None if not len(rows) or np.isnan(usd).any() else usd.astype(np.float64)
