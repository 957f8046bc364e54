"""A run, or one segment or tenant of it, with every view that a target can be about."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from trilemma.judge import tasks, trends
from trilemma.judge.bursts import BurstOutcome, Span, burst_outcomes, missed_spans
from trilemma.judge.needs import TAIL
from trilemma.judge.sample import Sample
from trilemma.judge.steady import SteadyState, steady_state_of
from trilemma.judge.targets import LATENCIES, TENANT, Target, targets_of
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
        tail: float = TAIL,
        recorded_until_s: float = math.inf,
    ) -> None:
        self.name, self.run = name, run
        self.only_tenants: Collection[str] | None = None  # set before `tenants` is read, to leave the others out
        self.of_back_ends = table.as_back_ends_saw_it() if run is None and "outcome" in table.columns else None
        table = _with_tenants(table, manifest) if run is None else table
        self.is_tenant, self.all_targets = name is not None and name.startswith(TENANT), targets
        segment = None if self.is_tenant else name
        probes = table.in_phase(Phase.COLD)
        apart = probes | table.in_phase(Phase.UNROUTED) | table.in_phase(Phase.INNER)
        load = table.select(~apart) if apart.any() else table
        self.calls: Sample = Sample(
            load,
            manifest,
            run.calls if run else None,
            segment=segment,
            stored=len(table),
            tail=tail,
            recorded_until_s=recorded_until_s,
        )
        self.cold = Sample(table.select(probes), manifest, self.calls, phase=Phase.COLD) if probes.any() else None
        self.turns = tasks.turns_of(self.calls) if tasks.in_tasks(self.calls).any() else None
        self.tasks = tasks.tasks_of(self.turns) if self.turns else None
        if self.tasks:
            self.calls.note_tasks(self.tasks)
        names = [entry.name for entry in manifest.segments] if run is None else []
        if manifest.gateway and len(names) == 1 and not any(target.segment == names[0] for target in targets):
            names = []  # its one model would only repeat the whole
        self.segments = [Part(table.select(table.in_segment(own)), manifest, targets, own, self) for own in names]
        self.targets = [
            target
            for target in targets_of(targets, name)
            if (target.segment or name is None or self._could_have(target.scope)) and not self._never_streams(target)
        ]
        if run is not None and self.calls.excused.any() and not self.calls.sent.any():
            self.targets = []  # the service was asked nothing, as for a tenant without traffic

    def view(self, scope: str | None) -> Sample | None:
        return {None: self.calls, "task": self.tasks, "turn": self.turns, "cold": self.cold}[scope]

    @cached_property
    def tenants(self) -> dict[str, "Part"]:
        table = self.calls.table
        if self.run is not None or not any(table.tenants):
            return {}
        order = np.argsort(table["tenant"], kind="stable")
        rows_by_tenant = np.split(order, np.searchsorted(table["tenant"][order], np.arange(1, len(table.tenants))))
        return {
            name: Part(table.take(rows), self.calls.manifest, self.all_targets, TENANT + name, self)
            for name, rows in zip(table.tenants, rows_by_tenant, strict=True)
            if name is not None and (self.only_tenants is None or name in self.only_tenants)
        }

    @property
    def leaves(self) -> list["Part"]:
        return self.segments or [self]

    @property
    def is_steady(self) -> bool:
        manifest = self.calls.manifest
        return not (manifest.stages or manifest.settings.get("trace") or manifest.gateway)

    @cached_property
    def steady_state(self) -> SteadyState | None:
        """What the whole run shows of its load's steady state. None for a load that changes, which has none."""
        if self.run is not None:
            return self.run.steady_state
        return steady_state_of(self.calls)

    @cached_property
    def growing_queue(self) -> trends.Trend | None:
        return None if self.calls.manifest.stages or self.calls.manifest.gateway else trends.growing_queue(self.calls)

    @cached_property
    def bursts(self) -> list[BurstOutcome]:
        return burst_outcomes(self.calls, self.service) if self.calls.manifest.bursts else []

    @cached_property
    def missed(self) -> list[Span] | None:
        """When latency and errors targets were missed, anywhere in the window. None if there are none."""
        return missed_spans(self.calls, self.service)

    @property
    def service(self) -> list[tuple[Sample, Target]]:
        """Each latency and errors target, with the view that it is judged on."""
        judged = [(leaf.view(t.scope), t) for leaf in self.leaves for t in leaf.targets if t.is_about_service]
        return [(sample, target) for sample, target in judged if sample is not None]

    @cached_property
    def growing_stages(self) -> dict[int, trends.Trend]:
        """By number, the level stages outside any burst in which a queue kept growing."""
        manifest, found = self.calls.manifest, {}
        for number, (stage, sample) in enumerate(zip(manifest.stages, self.calls.by_stage, strict=True)):
            in_burst = any(burst.start_s <= stage.start_s < burst.end_s for burst in manifest.bursts)
            if stage.rate_from == stage.rate_to and not in_burst and (trend := trends.growing_queue(sample)):
                found[number] = trend
        return found

    def is_outrun(self, stage: int | None = None) -> bool:
        """Whether a rate that was meant to last is more than the server can hold."""
        in_stage = bool(self.growing_stages) if stage is None else stage in self.growing_stages
        own = in_stage or self.growing_queue is not None
        return own or (self.run is not None and self.run.is_outrun(stage))

    def judges_errors(self, scope: str | None) -> bool:
        """A failed call fails its turn and its task, so a limit on any of the three covers the others."""
        limited = [t for t in self.targets if t.name == "errors" and (t.scope == "cold") == (scope == "cold")]
        if self.segments and not any(target.scope in (None, scope) for target in limited):
            return all(segment.judges_errors(scope) for segment in self.segments)
        return any(self.view(target.scope) for target in limited)

    def outside_degradation(self, sample: Sample, *, anywhere: bool) -> Sample | None:
        """Without the requests of the time that counts as degraded. None if there was none."""
        starts, kept = sample.table["start_s"] - sample.window_s[0], np.ones(len(sample.table), np.bool_)
        for first, last in self.missed or () if anywhere else (span for own in self.bursts for span in own.missed):
            kept &= (starts < first - 1e-3) | (starts >= last - 1e-3)  # the spans are rounded to a millisecond
        return None if kept.all() else sample.within(kept)

    def _never_streams(self, target: Target) -> bool:
        """A gateway's limit on TTFT says nothing about its model for embeddings."""
        sample = self.calls
        if not sample.manifest.gateway or self.run is None or target.segment or not sample.ok.any():
            return False
        return target.metric in LATENCIES and target.metric != "e2e" and bool(np.isnan(sample.table["ttft_ms"]).all())

    def _could_have(self, scope: str | None) -> bool:
        """A target for all tasks says nothing about a segment of single calls."""
        settings = self.calls.settings
        return scope is None or (scope != "cold" and bool(settings.get("turns") or settings.get("calls")))


def _with_tenants(table: Table, manifest: Manifest) -> Table:
    """Where the records name no tenants, each has that of its segment or its run."""
    owners = {entry.name: entry.settings.get("tenant") for entry in manifest.segments}
    names = list(dict.fromkeys([*owners.values(), manifest.settings.get("tenant")]))
    if any(table.tenants) or not any(names):
        return table
    codes = [names.index(owners.get(name or "", manifest.settings.get("tenant"))) for name in table.segments]
    column = np.array(codes, np.float64)[table["segment"].astype(np.int64)]
    return replace(table, columns=table.columns | {"tenant": column}, tenants=names)
