"""Reads a sweep's stages from its folder, as `sweep` does after each and `report` does for all."""

from collections.abc import Sequence
from pathlib import Path

from trilemma.jobs.restating import Aims, Restater
from trilemma.judge.advice import advise
from trilemma.judge.summary import part_of, summary_of
from trilemma.judge.targets import Target
from trilemma.plan.stages import Stage, stage_of
from trilemma.plan.sweep_result import SweepSummary, is_searched, summarise_sweep
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.loading import read_table
from trilemma.records.sweeps import Kind, StageEntry, SweepEnding, SweepFile, read_sweep
from trilemma.records.timeline import Timeline


def has_run(folder: Path, entry: StageEntry) -> bool:
    """A kill can come between listing a stage and starting it."""
    return bool(entry.wall_s) or (folder / entry.folder / MANIFEST).exists()


def read_stage(
    folder: Path, entry: StageEntry, targets: Sequence[Target], replicas: int, restate: Restater | None = None
) -> Stage:
    run = RunReader(folder / entry.folder)
    manifest, table = restate(run.manifest) if restate else run.manifest, read_table(run.records_file)
    alone = entry.kind is Kind.SATURATION and manifest.settings.get("concurrency") == replicas
    judged = [target for target in targets if is_searched(target)] if entry.kind is Kind.LATENCY or alone else []
    timeline = Timeline.read(run.path)
    summary = summary_of(part := part_of(table, manifest, judged, timeline), timeline)
    advise(summary.targets, part)
    return stage_of(entry, table, manifest, summary)


def sweep_summary(folder: Path, sweep: SweepFile, stages: Sequence[Stage], targets: Sequence[Target]) -> SweepSummary:
    summary = summarise_sweep(sweep, stages, targets)
    summary.run = str(folder)
    return summary


def recompute_sweep(folder: Path, restate: Restater) -> SweepSummary:
    """Stages that were placed for other targets may lie far from these, and the interval is then wide."""
    sweep = read_sweep(folder)
    aims = restate.over(Aims(sweep.targets, sweep.declared, sweep.margin))
    targets, sweep.declared, sweep.margin = list(map(Target.parse, aims.targets)), aims.declared, aims.margin
    stages = [
        read_stage(folder, entry, targets, sweep.replicas, restate) for entry in sweep.stages if has_run(folder, entry)
    ]
    if sweep.ending is SweepEnding.UNFINISHED:
        sweep.elapsed_s = max(sweep.elapsed_s, sum(stage.wall_s for stage in stages))
    return sweep_summary(folder, sweep, stages, targets)
