"""Reads a folder of runs, one at a time, and follows their figures."""

from collections.abc import Iterator
from pathlib import Path

from trilemma.errors import InputError
from trilemma.importers.reading import UnknownFileError, natural_order, result_files
from trilemma.jobs.compare import chosen_figures, side_of
from trilemma.jobs.report import open_runs
from trilemma.jobs.restating import Restater
from trilemma.jobs.settings import Settings
from trilemma.judge.comparison import Outcome
from trilemma.judge.history import History, history_of, point_of
from trilemma.records.comparisons import comparison_folder
from trilemma.records.documents import folder_with
from trilemma.records.folder import MANIFEST, RECORDS
from trilemma.records.manifest import Notice
from trilemma.records.sweeps import sweep_folder

MOST_RUNS, _DEEPEST = 2000, 3


def read_history(folder: Path, settings: Settings, last: int | None = None, *, strict: bool = False) -> History:
    """A run that cannot be read is named in a warning, so that one bad night does not end the history.

    With `strict`, the exit code judges the latest run.
    """
    if not folder.is_dir() or _is_one_run(folder) or sweep_folder(folder):
        raise InputError(f"{folder} is not a folder of runs; name the one that holds them, such as runs")
    restate, figures, points, warnings = Restater(settings), chosen_figures(settings), [], []
    unread_at = read_at = 0.0
    paths = list(_candidates(folder, _DEEPEST))
    if len(paths) > MOST_RUNS:
        raise InputError(f"{folder} holds over {MOST_RUNS:,} runs and results; move the oldest away")
    for path in paths:
        try:
            for opened in open_runs(path, restate):
                name = Path(opened.result.run or "").relative_to(folder).as_posix()
                points.append(point_of(side_of(name, [opened]), figures))
            read_at = max(read_at, path.stat().st_mtime)
        except UnknownFileError:
            continue
        except InputError as error:
            warnings.append(Notice("left_out", f"{path} is left out: {error}"))
            unread_at = max(unread_at, path.lstat().st_mtime)
    if not points:
        cause = f" ({warnings[0].message})" if warnings else ""
        raise InputError(f"{folder} holds no run that `trilemma bench` wrote, and no other tool's result{cause}")
    if figures and not any(point.entry.figures for point in points):
        raise InputError(f"--metric: no run has {', '.join(own.figure for own in figures)}")
    if all(point.entry.started_unix for point in points):
        points.sort(key=lambda point: point.entry.started_unix or 0)
    else:
        warnings.append(Notice("undated", "Some runs have no date, so all are taken in the order of their names."))
    history = history_of(str(folder), points[-(last or len(points)) :], settings["least_change"], warnings)
    history.exit_code = _exit_code(history, latest_unread=unread_at > read_at) if strict else 0
    return history


def _exit_code(history: History, *, latest_unread: bool) -> int:
    """The very first run has nothing to be worse than. A later one without an earlier of its workload is undecided."""
    runs = history.series[0].runs
    if latest_unread or runs[-1].left_out:
        return 3
    if not runs[-1].ok:
        return 4
    return 3 if len(runs) == 1 < len(history.series) else int(history.verdict is Outcome.WORSE)


def _is_one_run(path: Path) -> bool:
    """A gateway's folder is followed run by run."""
    return folder_with(path, MANIFEST) is not None or folder_with(path, RECORDS) is not None


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    """Sweeps, live comparisons and packs hold runs of other loads, or copies, and are passed over."""
    files = result_files(folder)
    if depth < _DEEPEST and any(own.name.startswith(("profile_export", "stage_")) for own in files):
        yield folder  # one run of AIPerf or inference-perf, in several files
        return
    inner = [own for own in folder.iterdir() if own.is_dir() and not own.name.startswith(".")]
    for path in sorted([*files, *inner], key=lambda own: natural_order(own.name)):
        if path in files or _is_one_run(path):
            yield path
        elif depth > 1 and not (sweep_folder(path) or comparison_folder(path) or folder_with(path, "evidence.json")):
            yield from _candidates(path, depth - 1)
