"""Reads runs, sweeps and tables, and fits a twin to them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trilemma.errors import InputError
from trilemma.plan.evidence import Evidence
from trilemma.plan.fitting import POOR_ERROR, WORK, fit, poor_statistics
from trilemma.plan.level_runs import run_levels
from trilemma.plan.level_tables import read_levels
from trilemma.records.folder import MANIFEST, RECORDS, RunReader
from trilemma.records.loading import read_table
from trilemma.records.sweeps import Kind, read_sweep, sweep_folder
from trilemma.twin.stored import Fitted

_MOST_IN_A_RUN, _FEWEST_IN_A_RUN = 1000, 300


def fit_sources(
    paths: Sequence[Path],
    stated: Mapping[str, Any],
    *,
    replicas: int | None = None,
    only: Mapping[str, str] | None = None,
    decimal: str | None = None,
    one_length: bool = False,
) -> tuple[Fitted, list[str]]:
    """Also notes on what was left out. Without `replicas`, a sweep has its own, and anything else 1."""
    sources = dict({own.resolve(): (own, count) for path in paths for own, count in _sources(path, replicas)}.values())
    tables = [path for path in sources if not _is_run(path)]
    if only and not tables:
        raise InputError("--only picks rows of a table, and none was given")
    evidence: list[Evidence] = []
    for path, count in sources.items():
        if path in tables:
            evidence.append(read_levels(path, count, only or {}, decimal, WORK // len(tables)))
        else:
            run, most = RunReader(path), max(_FEWEST_IN_A_RUN, min(_MOST_IN_A_RUN, WORK // 2 // len(sources)))
            evidence.append(run_levels(read_table(run.records_file), run.manifest, str(run.path), count, most))
            for level in evidence[-1].levels if sweep_folder(run.path.parent) else ():
                level.source = str(run.path.parent)
    notes = [note for own in evidence for note in own.notes]
    notes += [
        f"{own.source} ({name}) is left out: too many requests failed." for own in evidence for name in own.failing
    ]
    if len(urls := {own.url for own in evidence if own.url and own.levels}) > 1:
        notes.append(f"The runs are of {len(urls)} URLs, which are taken as one server.")
    try:
        fitted = fit(evidence, stated, one_length=one_length)
    except InputError as error:
        raise InputError(" ".join([str(error).rstrip(".") + ".", *notes[:5]])) from None
    if poor := poor_statistics(fitted):
        notes.append(
            f"The held-out error of {' and '.join(poor)} is over {POOR_ERROR:.0%}, so ranges will be wide. Add longer "
            "runs, made while nothing else uses the server, and state its limits."
        )
    return fitted, notes


def _is_run(path: Path) -> bool:
    return path.is_dir() or path.name in (MANIFEST, RECORDS)


def _sources(path: Path, replicas: int | None) -> Iterator[tuple[Path, int]]:
    if folder := sweep_folder(path):
        sweep = read_sweep(folder)
        stages = (folder / entry.folder for entry in sweep.stages if entry.kind is not Kind.PROBE and not entry.void)
        yield from ((stage, replicas or sweep.replicas) for stage in stages if (stage / MANIFEST).exists())
    else:
        yield path, replicas or 1
