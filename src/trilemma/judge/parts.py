"""A run, or one segment of it, with every view that a target can be about."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trilemma.judge import tasks, trends
from trilemma.judge.bursts import BurstOutcome, burst_outcomes
from trilemma.judge.sample import Sample
from trilemma.judge.targets import Target, targets_of
from trilemma.records.manifest import Manifest
from trilemma.records.record import Phase
from trilemma.records.table import Table


class Part:
    """`targets` are those that it is judged by itself. Cold-start probes are kept out of every view but `cold`."""

    def __init__(
        self,
        table: Table,
        manifest: Manifest,
        targets: Sequence[Target],
        name: str | None = None,
        run: "Part | None" = None,
    ) -> None:
        self.name, self.run = name, run
        probes = table.in_phase(Phase.COLD)
        load = table.select(~probes) if probes.any() else table
        self.calls: Sample = Sample(load, manifest, run.calls if run else None, segment=name, stored=len(table))
        self.cold = Sample(table.select(probes), manifest, self.calls, phase=Phase.COLD) if probes.any() else None
        self.turns = tasks.turns_of(self.calls) if tasks.in_tasks(self.calls).any() else None
        self.tasks = tasks.tasks_of(self.turns) if self.turns else None
        if self.tasks:
            self.calls.note_tasks(self.tasks)
        names = [entry.name for entry in manifest.segments] if run is None else []
        self.segments = [Part(table.select(table.in_segment(own)), manifest, targets, own, self) for own in names]
        self.targets = [
            target
            for target in targets_of(targets, name)
            if target.segment or name is None or self._could_have(target.scope)
        ]

    def view(self, scope: str | None) -> Sample | None:
        return {None: self.calls, "task": self.tasks, "turn": self.turns, "cold": self.cold}[scope]

    @property
    def leaves(self) -> list["Part"]:
        return self.segments or [self]

    @property
    def is_steady(self) -> bool:
        return not self.calls.manifest.stages and not self.calls.manifest.settings.get("trace")

    @cached_property
    def growing_queue(self) -> trends.Trend | None:
        return None if self.calls.manifest.stages else trends.growing_queue(self.calls)

    @cached_property
    def bursts(self) -> list[BurstOutcome]:
        judged = [(leaf.view(t.scope), t) for leaf in self.leaves for t in leaf.targets if t.is_about_service]
        pairs = [(sample, target) for sample, target in judged if sample is not None]
        return burst_outcomes(self.calls, pairs) if self.calls.manifest.bursts else []

    def outside_degradation(self, sample: Sample) -> Sample | None:
        """Without the requests from each burst's start until it was over and recovered from. None if none missed."""
        starts, kept = sample.table["start_s"] - sample.window_s[0], np.ones(len(sample.table), np.bool_)
        for burst in self.bursts:
            if burst.missed:
                kept &= (starts < burst.start_s) | (starts >= max(burst.end_s, burst.missed[-1][1]))
        return None if kept.all() else sample.within(kept)

    def _could_have(self, scope: str | None) -> bool:
        """A target for all tasks says nothing about a segment of single calls."""
        settings = self.calls.settings
        return scope is None or (scope != "cold" and bool(settings.get("turns") or settings.get("calls")))
