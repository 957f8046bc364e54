"""Reads a sweep's stages from its folder, as `sweep` does after each and `report` does for all."""

from collections.abc import Sequence
from pathlib import Path

from trilemma.jobs.restating import Aims, Restater
from trilemma.judge.targets import Target
from trilemma.plan.stages import Stage, StageRun
from trilemma.plan.sweep_result import SweepSummary, judge_stage, summarise_sweep
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.loading import read_table
from trilemma.records.sweeps import StageEntry, SweepEnding, SweepFile, read_sweep
from trilemma.records.timeline import Timeline


def has_run(folder: Path, entry: StageEntry) -> bool:
    """A kill can come between listing a stage and starting it."""
    return bool(entry.wall_s) or (folder / entry.folder / MANIFEST).exists()


def read_run(folder: Path, entry: StageEntry, restate: Restater | None = None) -> StageRun:
    run = RunReader(folder / entry.folder)
    manifest = restate(run.manifest) if restate else run.manifest
    return StageRun(
        entry=entry, table=read_table(run.records_file), manifest=manifest, timeline=Timeline.read(run.path)
    )


def read_stages(
    folder: Path, sweep: SweepFile, targets: Sequence[Target], restate: Restater | None = None
) -> list[Stage]:
    stages: list[Stage] = []
    for entry in sweep.stages:
        if has_run(folder, entry):
            stages.append(judge_stage(read_run(folder, entry, restate), sweep, stages, targets))
    return stages


def sweep_summary(folder: Path, sweep: SweepFile, stages: Sequence[Stage], targets: Sequence[Target]) -> SweepSummary:
    summary = summarise_sweep(sweep, stages, targets)
    summary.run = str(folder)
    return summary


def recompute_sweep(folder: Path, restate: Restater) -> SweepSummary:
    """Stages that were placed for other targets may lie far from these, and the interval is then wide."""
    sweep = read_sweep(folder)
    aims = restate.over(Aims(sweep.targets, sweep.declared, sweep.margin))
    if aims.targets != sweep.targets:
        sweep.pass_s = None
    targets, sweep.declared, sweep.margin = list(map(Target.parse, aims.targets)), aims.declared, aims.margin
    stages = read_stages(folder, sweep, targets, restate)
    if sweep.ending is SweepEnding.UNFINISHED:
        sweep.elapsed_s = max(sweep.elapsed_s, sum(stage.wall_s for stage in stages))
    return sweep_summary(folder, sweep, stages, targets)
