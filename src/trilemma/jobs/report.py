"""Opens whatever is stored (a run, a sweep, a live comparison or another tool's file) and recomputes it."""

from collections.abc import Iterator
from pathlib import Path

from trilemma.errors import InputError
from trilemma.importers import mapping
from trilemma.importers.imported import Imported
from trilemma.importers.reading import read_runs, split_choice
from trilemma.importers.several import Several, several_of
from trilemma.jobs.opened import Opened, open_folder
from trilemma.jobs.restating import Restater
from trilemma.judge.advice import advise
from trilemma.judge.summary import Summary
from trilemma.judge.targets import Target
from trilemma.records.folder import MANIFEST, RECORDS
from trilemma.records.served import read_runs_as_one, served_runs


def is_our_run(path: Path) -> bool:
    try:
        alone = path.name in (MANIFEST, RECORDS) or (path / MANIFEST).exists() or (path / RECORDS).exists()
        return alone or bool(served_runs(path))
    except OSError:
        return True  # its reader names the cause


def open_runs(path: Path, restate: Restater) -> Iterator[Opened[Summary]]:
    """A run of ours, or each of those in another tool's file."""
    if is_our_run(path) or not split_choice(path)[0].exists():
        table, manifest, folder = read_runs_as_one(path, as_written=restate.reads_as_written)
        yield open_folder(folder, restate(manifest), table)
    else:
        yield from (open_imported(name, run, restate) for name, run in read_runs(path).items())


def open_imported(name: str, run: Imported, restate: Restater) -> Opened[Summary]:
    table = mapping.table_of(run)
    manifest = restate(mapping.manifest_of(run, table))
    summary, part = mapping.judged(run, table, manifest, [Target.parse(text) for text in manifest.targets])
    summary.run = name
    if part:
        advise([own for own in summary.targets if not own.next_step], part)
    return Opened(summary, part)


def open_one(path: Path, restate: Restater) -> Opened[Summary]:
    first, *others = open_runs(path, restate)
    if others:
        raise InputError(
            f"{path} holds {len(others) + 1} runs; pick one, as in '{path}#1'. `trilemma report` lists them"
        )
    return first


def open_run_or_runs(path: Path, restate: Restater) -> Opened[Summary] | Opened[Several]:
    first, *others = open_runs(path, restate)
    return Opened(several_of(str(path), [own.result for own in (first, *others)])) if others else first
