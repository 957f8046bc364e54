"""Reads a sweep's stages from its folder, as `sweep` does after each and `report` does for all."""

from collections.abc import Sequence
from pathlib import Path

from trilemma.jobs.report import restated
from trilemma.jobs.settings import Settings
from trilemma.judge.summary import summarise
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
    folder: Path, entry: StageEntry, targets: Sequence[Target], replicas: int, settings: Settings | None = None
) -> Stage:
    run = RunReader(folder / entry.folder)
    manifest, table = restated(run.manifest, settings) if settings else run.manifest, read_table(run.records_file)
    alone = entry.kind is Kind.SATURATION and manifest.settings.get("concurrency") == replicas
    judged = [target for target in targets if is_searched(target)] if entry.kind is Kind.LATENCY or alone else []
    return stage_of(entry, table, manifest, summarise(table, manifest, judged, Timeline.read(run.path)))


def summary_of(folder: Path, sweep: SweepFile, stages: Sequence[Stage], targets: Sequence[Target]) -> SweepSummary:
    summary = summarise_sweep(sweep, stages, targets)
    summary.run = str(folder)
    return summary


def recompute_sweep(folder: Path, settings: Settings) -> SweepSummary:
    """Stages that were placed for other targets may lie far from these, and the interval is then wide."""
    sweep = read_sweep(folder)
    targets = settings["targets"] or [Target.parse(text) for text in sweep.targets]
    stages = [
        read_stage(folder, entry, targets, sweep.replicas, settings) for entry in sweep.stages if has_run(folder, entry)
    ]
    if sweep.ending is SweepEnding.UNFINISHED:
        sweep.elapsed_s = max(sweep.elapsed_s, sum(stage.wall_s for stage in stages))
    return summary_of(folder, sweep, stages, targets)
