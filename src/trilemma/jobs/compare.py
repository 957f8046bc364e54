"""Compares stored runs, or recomputes a live comparison from its blocks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trilemma.errors import GeneratorError, InputError
from trilemma.jobs.opened import Opened, open_folder
from trilemma.jobs.report import open_one
from trilemma.jobs.restating import Restater
from trilemma.jobs.settings import Settings
from trilemma.judge.comparison import Comparison, compare
from trilemma.judge.sides import COMPARABLE, Side, is_comparable
from trilemma.judge.summary import Summary
from trilemma.judge.targets import Target
from trilemma.records.comparisons import comparison_folder, read_comparison
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.manifest import Ending, Notice
from trilemma.records.sweeps import sweep_folder
from trilemma.units import counted, format_ms

MOST_SIDES = 8
_COUNTED = (Ending.COMPLETE, Ending.HOPELESS)


def chosen_figures(settings: Settings) -> list[Target]:
    figures: list[Target] = settings["compared"]
    if odd := next((own for own in figures if not is_comparable(own)), None):
        raise InputError(f"{settings.place('compared')}: {odd.figure} has no interval to compare; use {COMPARABLE}")
    return figures


def refuse_drift_flag(settings: Settings) -> None:
    """A config file's value is left alone, since the same file may serve for stored runs."""
    if settings.is_given("drift") and settings.place("drift") == "--drift":
        raise InputError("--drift is for stored runs; in a live comparison drift cancels, so leave it out")


def side_of(name: str, blocks: Sequence[Opened[Summary]]) -> Side:
    return Side(name, [own.result for own in blocks], [own.part for own in blocks if own.part])


def compare_stored(paths: Sequence[Path], settings: Settings) -> Comparison:
    restate, figures = Restater(settings), chosen_figures(settings)
    if len(paths) == 1 and (folder := comparison_folder(paths[0])):
        refuse_drift_flag(settings)
        least = settings["least_change"] if settings.is_given("least_change") else None
        return recompute_comparison(folder, restate, figures, least)
    if not 2 <= len(paths) <= MOST_SIDES:
        raise InputError(f"name from 2 to {MOST_SIDES} runs, the one to compare against first")
    if whole := next((path for path in paths if sweep_folder(path) or comparison_folder(path)), None):
        raise InputError(f"{whole} holds several runs; name one of the folders inside it")
    short = len({path.name for path in paths}) == len(paths) and all(path.name for path in paths)
    sides = [side_of(path.name if short else str(path), [open_one(path, restate)]) for path in paths]
    return _checked(compare(sides, figures, settings["least_change"], drift=settings["drift"]), figures)


def recompute_comparison(
    folder: Path, restate: Restater, figures: Sequence[Target] = (), least_change: float | None = None
) -> Comparison:
    """Only rounds that every variant finished count, so that the blocks stay paired."""
    stored, rounds = read_comparison(folder), []
    for names in stored.rounds:
        if len(names) == len(stored.variants) and all((folder / name / MANIFEST).exists() for name in names):
            runs = [RunReader(folder / name) for name in names]
            if all(run.manifest.ending in _COUNTED for run in runs):
                rounds.append([open_folder(run.path, restate(run.manifest)) for run in runs])
    if not rounds:
        raise GeneratorError(f"{folder} stopped before every variant had finished a block, so nothing can be compared")
    sides = [side_of(name, blocks) for name, blocks in zip(stored.variants, zip(*rounds, strict=True), strict=True)]
    figures = figures or [Target.of_figure(name) for name in stored.figures]
    result = compare(sides, figures, stored.least_change if least_change is None else least_change, live=True)
    result.run = str(folder)
    if len(rounds) < stored.planned_rounds:
        done = f"after {counted(len(rounds), 'block')} of {stored.planned_rounds} ({stored.ending.replace('_', ' ')})"
        result.warnings.append(Notice("run_incomplete", f"The comparison stopped {done}, so its intervals are wider."))
        if result.exit_code == 0:
            result.exit_code = 3
            result.stopped_early = True
    firsts = [own.parts[0].calls for own in sides if own.parts[0].calls.ok.any()]
    longest_ms = max((float(np.median(own.table["e2e_ms"][own.ok])) for own in firsts), default=0.0)
    if firsts and 0 < firsts[0].manifest.window.warmup_s * 1000 < longest_ms:
        message = f"A request takes {format_ms(longest_ms)}, longer than each block's --warmup, so load is understated."
        result.warnings.append(Notice("short_warmup", message))
    return result


def _checked(comparison: Comparison, figures: Sequence[Target]) -> Comparison:
    """A misspelt segment must not pass for a comparison without a regression."""
    absent = [own.figure for own in figures if not all(own.figure in c.changes for c in comparison.comparisons)]
    if absent and comparison.exit_code == 0:
        raise InputError(f"--metric: the runs do not both have {', '.join(absent)}")
    return comparison
