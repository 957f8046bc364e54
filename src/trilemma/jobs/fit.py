"""Reads runs, sweeps, tables and other tools' results, and fits a twin to them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trilemma.analysis.imported_run import (
    imported_manifest,
    imported_table,
    load_level_row,
    summarize_imported,
)
from trilemma.analysis.opening import is_trilemma_run, read_imported_runs, split_run_number
from trilemma.analysis.sample import end_window_at_first_open_reply
from trilemma.errors import InputError
from trilemma.files.text import TextFile
from trilemma.plan.evidence import Evidence
from trilemma.plan.fitting import POOR_ERROR, WORK, fit, poor_statistics
from trilemma.plan.level_columns import TableLayout
from trilemma.plan.level_runs import route_levels, run_levels
from trilemma.plan.level_tables import LIMITS, levels_of, read_levels
from trilemma.records.reading import Timeline, read_runs_as_one
from trilemma.records.storage import MANIFEST_FILE, SweepStageKind, read_sweep, sweep_folder
from trilemma.twin.fitted import FittedTwin

_MOST_IN_A_RUN, _FEWEST_IN_A_RUN = 1000, 300


def fit_sources(
    paths: Sequence[Path],
    stated: Mapping[str, Any],
    *,
    replicas: int | None = None,
    only: Mapping[str, str] | None = None,
    decimal: str | None = None,
    one_length: bool = False,
    route: str | None = None,
    layout: TableLayout | None = None,
) -> tuple[FittedTwin, list[str]]:
    """Also notes on what was left out. Without `replicas`, a sweep has its own, and anything else 1."""
    sources = dict({own.resolve(): (own, count) for path in paths for own, count in _sources(path, replicas)}.values())
    tables = [path for path in sources if _is_table(path)]
    if only and not tables:
        raise InputError("--only picks rows of a table, and none was given")
    evidence, most = list[Evidence](), max(_FEWEST_IN_A_RUN, min(_MOST_IN_A_RUN, WORK // 2 // len(sources)))
    routed = all(map(is_trilemma_run, sources))
    for path, count in sources.items():
        if path in tables:
            evidence.append(read_levels(path, count, only or {}, decimal, WORK // len(tables), layout))
        elif not is_trilemma_run(path):
            evidence += _of_another_tool(path, count, most, WORK // len(sources))
        else:
            table, manifest, folder = read_runs_as_one(path)
            if sweep_folder(folder.parent):
                table = end_window_at_first_open_reply(table)
            if manifest.gateway:
                evidence += route_levels(table, manifest, str(folder), route, count, most)
                continue
            evidence.append(run_levels(table, manifest, str(folder), count, most, Timeline.read(folder)))
            for level in evidence[-1].levels if sweep_folder(folder.parent) else ():
                level.source = str(folder.parent)
            routed = False
    if route and not routed:
        raise InputError("--route picks a back end in a gateway's runs, so give only those")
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


def _is_table(path: Path) -> bool:
    file = split_run_number(path)[0]
    return not (is_trilemma_run(path) or file.is_dir() or TextFile(file, LIMITS).opening().startswith(("{", "[")))


def _of_another_tool(path: Path, replicas: int, most_in_a_run: int, most: int) -> Iterator[Evidence]:
    """Records with their times are replayed. Anything else is a row of a table."""
    rows, models, notes = {}, set(), []
    for number, (name, run) in enumerate(read_imported_runs(path).items(), 1):
        table = imported_table(run)
        summary, part = summarize_imported(run, table, manifest := imported_manifest(run, table), [])
        pattern, row = load_level_row(run, summary, table)
        if part and part.calls.is_timed and not manifest.settings.get("lacks"):
            yield run_levels(table, manifest, name, replicas, most_in_a_run)
        elif run.flaw:
            notes.append(f"{name} is left out: {run.flaw}.")
        elif run.varying_load:
            notes.append(f"{name} is left out: its load was {run.varying_load}, and it lacks each request's times.")
        elif not (run.rate or run.concurrency or run.mean_in_flight):
            notes.append(f"{name} is left out: it does not say what the load was.")
        else:
            rows[f"run {number}"] = pattern, row
            models.add(run.model)
    if len(models) > 1:
        raise InputError(f"{path} holds runs of several models, and a twin is of one; pick runs, as in '{path}#1'")
    evidence = levels_of(path, rows, replicas, most)
    evidence.server.model, evidence.notes = next(iter(models), None), evidence.notes + notes
    yield evidence


def _sources(path: Path, replicas: int | None) -> Iterator[tuple[Path, int]]:
    if folder := sweep_folder(path):
        sweep = read_sweep(folder)
        entries = [
            entry
            for entry in sweep.stages
            if entry.kind is not SweepStageKind.PROBE and not (entry.void or entry.rough)
        ]
        stages = (folder / entry.folder for entry in entries)
        yield from ((stage, replicas or sweep.replicas) for stage in stages if (stage / MANIFEST_FILE).exists())
    else:
        yield path, replicas or 1
