"""Tells the kinds of stored result apart."""

from pathlib import Path
from typing import TYPE_CHECKING

from trilemma.errors import InputError
from trilemma.jobs.opened import Opened
from trilemma.jobs.report import open_run_or_runs
from trilemma.jobs.restating import Restater
from trilemma.records.comparisons import comparison_folder
from trilemma.records.documents import folder_with
from trilemma.records.sweeps import sweep_folder

if TYPE_CHECKING:
    from trilemma.jobs.views import Result


def open_stored(path: Path, restate: Restater) -> "Opened[Result]":
    if folder := sweep_folder(path):
        from trilemma.jobs.stored_sweep import recompute_sweep

        return Opened(recompute_sweep(folder, restate.without_costs()))
    if folder := comparison_folder(path):
        from trilemma.jobs.compare import recompute_comparison

        return Opened(recompute_comparison(folder, restate))
    if folder_with(path, "evidence.json"):
        raise InputError(f"{path} is an evidence pack; open its index.html, or check it with `trilemma verify`")
    return open_run_or_runs(path, restate)
