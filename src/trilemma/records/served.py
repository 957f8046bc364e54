"""A gateway's folder of runs, read as one run."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.loading import read_tables
from trilemma.records.manifest import Ending, Gateway, Manifest, Window
from trilemma.records.table import Table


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


def read_runs_as_one(path: Path) -> tuple[Table, Manifest, Path]:
    """Of any run, or of a gateway's folder of them."""
    runs = served_runs(path)
    if not runs:
        run = RunReader(path)
        return read_tables([(run.records_file, 0.0)]), run.manifest, run.path
    origin = runs[0].manifest.started_unix
    table = read_tables([(run.records_file, run.manifest.started_unix - origin) for run in runs])
    return table, _joined([run.manifest for run in runs], table), path


def _joined(manifests: Sequence[Manifest], table: Table) -> Manifest:
    """It has the targets and fixed costs of the newest. Time between the runs was time without requests."""
    first, last = manifests[0], manifests[-1]
    gateways = [own.gateway for own in manifests if own.gateway]
    unfinished = next((own for own in manifests if own.ending is not Ending.COMPLETE), None)
    ends = [own.started_unix + (own.window.duration_s or 0) for own in manifests if own.ending is Ending.COMPLETE]
    length_s = max([float(table["start_s"].max(initial=0)), *(end - first.started_unix for end in ends)])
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
