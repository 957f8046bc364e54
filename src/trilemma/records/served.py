"""A gateway's folder of runs, read as one run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.records.costs import joined_costs
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.gaps import StoredRun, gaps_of
from trilemma.records.loading import read_tables
from trilemma.records.manifest import Ending, Gateway, Manifest, Window
from trilemma.records.record import Failure, Phase
from trilemma.records.table import FILE, Table, code_of

_TENANT_LIMIT_MESSAGES = (
    "This key may use ",
    "This key may have ",
    "This key's budget has too little left",
    "This request may take ",
    "What is left of this key's budget",
)


def served_runs(folder: Path) -> list[RunReader]:
    """The oldest first. None at all, unless every run directly inside it is a gateway's."""
    try:
        inner = [] if (folder / MANIFEST).exists() else [own.parent for own in folder.glob(f"*/{MANIFEST}")]
    except OSError:
        return []
    runs, damage = [], None
    for own in inner:
        try:
            runs.append(RunReader(own))
        except InputError as error:
            damage = error
        if runs and not runs[-1].manifest.gateway:
            return []
    if runs and damage:
        raise damage
    return sorted(runs, key=lambda run: run.manifest.started_unix)


def read_runs_as_one(path: Path, *, as_written: bool = False) -> tuple[Table, Manifest, Path]:
    """Reads any run, or a gateway's folder of them.

    With `as_written` it finds no gaps and gives no record a newer kind of failure, as Trilemma 1.0 did.
    """
    runs = served_runs(path)
    if not runs:
        run = RunReader(path)
        table = read_tables([(run.records_file, 0.0)])
        if run.manifest.gateway and not as_written:
            _mark_tenant_limits(table)
            end_s = _find_gaps(table, [run.manifest])
            if run.manifest.ending is not Ending.COMPLETE:
                run.manifest.stopped_s = end_s
        return table, run.manifest, run.path

    runs = [run for run in runs if run.records_file.exists()] or runs  # the others are being removed
    origin = runs[0].manifest.started_unix
    manifests = [run.manifest for run in runs]
    table = read_tables([(run.records_file, run.manifest.started_unix - origin) for run in runs])
    end_s = 0.0
    if not as_written:
        _mark_tenant_limits(table)
        end_s = _find_gaps(table, manifests)
    table.columns.pop(FILE, None)
    joined = _joined(manifests, table, end_s)
    if not as_written:
        joined.costs = joined_costs((manifest.started_unix, manifest.costs) for manifest in manifests)
    return table, joined, path


def _find_gaps(table: Table, manifests: Sequence[Manifest]) -> float:
    """Gives the table its gaps, and returns the time at which the last run ends."""
    files = table.columns.get(FILE, np.zeros(len(table)))
    order = np.argsort(files, kind="stable")
    rows_by_file = np.split(order, np.searchsorted(files[order], np.arange(1, len(manifests))))
    durations_s = table["e2e_ms"] / 1000
    ends_s = table["start_s"] + durations_s
    starts_s = np.where(table.in_phase(Phase.INNER), np.nan, table["start_s"])
    runs = []
    for manifest, rows in zip(manifests, rows_by_file, strict=True):
        origin_s = manifest.started_unix - manifests[0].started_unix
        runs.append(StoredRun(manifest, origin_s, table["index"][rows], starts_s[rows], ends_s[rows]))
    table.recording_gaps = gaps_of(runs, longest_s=float(durations_s.max(initial=0.0)))
    return max(run.end_s for run in runs)


def _mark_tenant_limits(table: Table) -> None:
    """Trilemma 1.0 recorded a tenant's own limits as `quota`. Its words tell them from a backend's."""
    over_quota = table.ended_with(Failure.QUOTA)
    if not over_quota.any():
        return
    codes = [code for code, text in enumerate(table.texts) if text and text.startswith(_TENANT_LIMIT_MESSAGES)]
    without_route = [code for code, route in enumerate(table.routes) if route is None]
    limited = over_quota & np.isin(table["error_message"], codes) & np.isin(table["route"], without_route)
    table.columns["error"] = np.where(limited, code_of(Failure.TENANT_LIMIT), table["error"])
    for (segment, kind), seen in list(table.messages.items()):
        if kind is Failure.QUOTA:
            for text in [text for text in seen if text.startswith(_TENANT_LIMIT_MESSAGES)]:
                table.messages.setdefault((segment, Failure.TENANT_LIMIT), Counter())[text] += seen.pop(text)


def _joined(manifests: Sequence[Manifest], table: Table, end_s: float) -> Manifest:
    """It has the targets and fixed costs of the newest. Time between complete runs was time without requests."""
    first, last = manifests[0], manifests[-1]
    gateways = [own.gateway for own in manifests if own.gateway]
    unfinished = next((own for own in manifests if own.ending is not Ending.COMPLETE), None)
    ends = [own.started_unix + (own.window.duration_s or 0) for own in manifests if own.ending is Ending.COMPLETE]
    length_s = max([end_s, float(table["start_s"].max(initial=0)), *(end - first.started_unix for end in ends)])
    if length_s > 1e9:
        raise InputError("the times of these runs lie over 30 years apart; one of them is damaged")
    return replace(
        last,
        source="simulated" if any(own.source == "simulated" for own in manifests) else "measured",
        started_unix=first.started_unix,
        window=Window(duration_s=length_s),
        segments=list({entry.name: entry for own in manifests for entry in own.segments}.values()),
        gateway=Gateway(
            routes={name: route for own in gateways for name, route in own.routes.items()},
            tenants=sorted({name for own in gateways for name in own.tenants}),
            models=sorted({name for own in gateways for name in own.models}),
        ),
        notices=[notice for own in manifests for notice in own.notices],
        ending=(unfinished or last).ending,
        ending_detail=(unfinished or last).ending_detail,
        stopped_s=length_s,
        records=sum(own.records or 0 for own in manifests),
    )
