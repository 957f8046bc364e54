"""Reads a gateway's folder of rotated runs as one run, and finds the periods for which records are missing.

A record is written when its request ends. A run that was killed, or is still open, therefore lacks the requests that
were in flight at its end, and those are the slow ones. Its records are a fair sample only of what arrived before the
oldest open request. A recording gap is a period of arrival times for which the records are not a fair sample.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.records.columns import ERROR_CODES, FILE_COLUMN, Floats
from trilemma.records.jsonl import read_table, read_tables
from trilemma.records.manifest import Checkpoint, GatewayInfo, Manifest, RunEnding, Window, merge_costs
from trilemma.records.record import Failure, Phase
from trilemma.records.storage import MANIFEST_FILE, RunReader
from trilemma.records.table import RecordingGap, RecordingGapCause, Table

_ROUNDING_S = 1e-5  # covers the rounding of stored times
_MAX_DURATION_S = 1e9
# How the messages of Trilemma 1.0 begin when a tenant's limit rejected or ended a request.
_TENANT_LIMIT_MESSAGES = (
    "This key may use ",
    "This key may have ",
    "This key's budget has too little left",
    "This request may take ",
    "What is left of this key's budget",
)


def read_runs_as_one(path: Path, *, as_written: bool = False) -> tuple[Table, Manifest, Path]:
    """Reads any run, or a gateway's folder of runs, and returns its records, its manifest and its folder.

    With `as_written`, it reads as Trilemma 1.0 did, so that an evidence pack of that version still verifies: it finds
    no recording gaps, and gives no record a newer kind of failure.
    """
    runs = find_gateway_runs(path)
    if not runs:
        return _read_single_run(RunReader(path), as_written)

    runs = [run for run in runs if run.records_file.exists()] or runs  # the others are being deleted
    manifests = [run.manifest for run in runs]
    origin_unix = manifests[0].started_unix
    table = read_tables([(run.records_file, run.manifest.started_unix - origin_unix) for run in runs])
    end_s = 0.0
    if not as_written:
        _mark_tenant_limits(table)
        end_s = _add_recording_gaps(table, manifests)
    table.columns.pop(FILE_COLUMN, None)
    merged = _merge_manifests(manifests, table, end_s)
    if not as_written:
        merged.costs = merge_costs((manifest.started_unix, manifest.costs) for manifest in manifests)
    return table, merged, path


def find_gateway_runs(folder: Path) -> list[RunReader]:
    """Returns the runs directly inside a folder, oldest first, or none at all unless every one is a gateway's."""
    try:
        if (folder / MANIFEST_FILE).exists():
            return []
        manifest_files = list(folder.glob(f"*/{MANIFEST_FILE}"))
    except OSError:
        return []
    runs = []
    damage = None
    for manifest_file in manifest_files:
        try:
            run = RunReader(manifest_file.parent)
        except InputError as error:
            damage = error
            continue
        if not run.manifest.gateway:
            return []
        runs.append(run)
    if runs and damage:
        raise damage
    return sorted(runs, key=lambda run: run.manifest.started_unix)


def _read_single_run(run: RunReader, as_written: bool) -> tuple[Table, Manifest, Path]:
    table = read_table(run.records_file)
    if run.manifest.gateway and not as_written:
        _mark_tenant_limits(table)
        end_s = _add_recording_gaps(table, [run.manifest])
        if run.manifest.ending is not RunEnding.COMPLETE:
            run.manifest.stopped_s = end_s
    return table, run.manifest, run.path


def _merge_manifests(manifests: Sequence[Manifest], table: Table, end_s: float) -> Manifest:
    """Returns one manifest for all the runs, with the targets and fixed costs of the newest.

    The time between two complete runs counts as time without requests.
    """
    first = manifests[0]
    last = manifests[-1]
    duration_s = max(end_s, float(table["start_s"].max(initial=0)))
    for manifest in manifests:
        if manifest.ending is RunEnding.COMPLETE:
            end_unix = manifest.started_unix + (manifest.window.duration_s or 0)
            duration_s = max(duration_s, end_unix - first.started_unix)
    if duration_s > _MAX_DURATION_S:
        raise InputError("the times of these runs lie over 30 years apart; one of them is damaged")

    gateways = [manifest.gateway for manifest in manifests if manifest.gateway]
    segments = {segment.name: segment for manifest in manifests for segment in manifest.segments}
    ending_run = next((manifest for manifest in manifests if manifest.ending is not RunEnding.COMPLETE), last)
    return replace(
        last,
        source="simulated" if any(manifest.source == "simulated" for manifest in manifests) else "measured",
        started_unix=first.started_unix,
        window=Window(duration_s=duration_s),
        segments=list(segments.values()),
        gateway=GatewayInfo(
            routes={name: route for gateway in gateways for name, route in gateway.routes.items()},
            tenants=sorted({name for gateway in gateways for name in gateway.tenants}),
            models=sorted({name for gateway in gateways for name in gateway.models}),
        ),
        notices=[notice for manifest in manifests for notice in manifest.notices],
        ending=ending_run.ending,
        ending_detail=ending_run.ending_detail,
        stopped_s=duration_s,
        records=sum(manifest.records or 0 for manifest in manifests),
    )


def _mark_tenant_limits(table: Table) -> None:
    """Turns `quota` into `tenant_limit` in records of Trilemma 1.0, where only the message tells the two apart."""
    over_quota = table.ended_with(Failure.QUOTA)
    if not over_quota.any():
        return
    message_codes = [code for code, text in enumerate(table.texts) if text and text.startswith(_TENANT_LIMIT_MESSAGES)]
    no_route_codes = [code for code, route in enumerate(table.routes) if route is None]
    is_limited = over_quota & np.isin(table["error_message"], message_codes) & np.isin(table["route"], no_route_codes)
    table.columns["error"] = np.where(is_limited, ERROR_CODES[Failure.TENANT_LIMIT], table["error"])
    for (segment, error), counts in list(table.messages.items()):
        if error is not Failure.QUOTA:
            continue
        for text in list(counts):
            if text.startswith(_TENANT_LIMIT_MESSAGES):
                table.messages.setdefault((segment, Failure.TENANT_LIMIT), Counter())[text] += counts.pop(text)


# Recording gaps.


class _RotatedRun(NamedTuple):
    """One of a gateway's runs, with all its times on the clock of the first run."""

    manifest: Manifest
    origin_s: float  # when this run started
    indexes: Floats  # of its records
    starts_s: Floats  # NaN for an assistant's model call, since that is not a client's request
    ends_s: Floats

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The last checkpoint that the gateway saved."""
        return self.manifest.gateway.checkpoint if self.manifest.gateway else None

    @property
    def last_end_s(self) -> float:
        """The end of its last recorded request."""
        return float(self.ends_s.max(initial=self.origin_s))

    @property
    def last_seen_s(self) -> float:
        """The last moment at which the gateway is known to have been running."""
        checkpoint_s = self.checkpoint.at_s if self.checkpoint else 0.0
        return max(self.last_end_s, self.origin_s + checkpoint_s)

    @property
    def end_s(self) -> float:
        """The end of the period in which its requests arrived."""
        duration_s = self.manifest.window.duration_s
        if duration_s is None:
            return self.last_seen_s
        if self.manifest.ending is RunEnding.UNFINISHED:
            return min(self.origin_s + duration_s, self.last_seen_s)
        return self.origin_s + duration_s


def merge_recording_gaps(gaps: Iterable[RecordingGap]) -> list[RecordingGap]:
    """Merges the gaps that touch, given in order of time. A merged gap counts the records known to be missing."""
    merged: list[RecordingGap] = []
    for gap in gaps:
        if not merged or gap.from_s > merged[-1].to_s + _ROUNDING_S:
            merged.append(gap)
            continue
        earlier = merged[-1]
        missing = (earlier.missing or 0) + (gap.missing or 0)
        cause = gap.cause if earlier.cause is RecordingGapCause.UNFINISHED else earlier.cause
        merged[-1] = RecordingGap(earlier.from_s, max(earlier.to_s, gap.to_s), cause, missing or None)
    return merged


def _add_recording_gaps(table: Table, manifests: Sequence[Manifest]) -> float:
    """Sets the table's recording gaps, and returns the time at which the last run ends."""
    files = table.columns.get(FILE_COLUMN, np.zeros(len(table)))
    order = np.argsort(files, kind="stable")
    rows_by_file = np.split(order, np.searchsorted(files[order], np.arange(1, len(manifests))))
    durations_s = table["e2e_ms"] / 1000
    ends_s = table["start_s"] + durations_s
    starts_s = np.where(table.in_phase(Phase.INNER), np.nan, table["start_s"])
    runs = []
    for manifest, rows in zip(manifests, rows_by_file, strict=True):
        origin_s = manifest.started_unix - manifests[0].started_unix
        runs.append(_RotatedRun(manifest, origin_s, table["index"][rows], starts_s[rows], ends_s[rows]))
    table.recording_gaps = _find_recording_gaps(runs, max_e2e_s=float(durations_s.max(initial=0.0)))
    return max(run.end_s for run in runs)


def _find_recording_gaps(runs: Sequence[_RotatedRun], max_e2e_s: float) -> list[RecordingGap]:
    """Lists the gaps of runs that are in order of time.

    Where a run does not show when a missing request arrived, the request is assumed to have taken up to `max_e2e_s`.
    """
    gaps: list[RecordingGap] = []
    for position, run in enumerate(runs):
        gaps += _gaps_from_lost_records(run, max_e2e_s)
        if run.manifest.ending is RunEnding.UNFINISHED:
            last_seen_s = run.last_seen_s
            restarts_s = (later.origin_s for later in runs[position + 1 :] if later.origin_s >= last_seen_s)
            until_s = next(restarts_s, run.end_s + _ROUNDING_S)
            gaps += _gaps_at_unfinished_end(run, until_s, max_e2e_s)
    return sorted(gaps, key=lambda gap: gap.from_s)


def _gaps_at_unfinished_end(run: _RotatedRun, until_s: float, max_e2e_s: float) -> Iterator[RecordingGap]:
    """Yields the gaps from the oldest request that may still have been open at a run's end, up to `until_s`."""
    cause = RecordingGapCause.UNFINISHED
    checkpoint = run.checkpoint
    if checkpoint is None:
        from_s = max(run.origin_s, run.last_end_s - max_e2e_s - _ROUNDING_S)
        yield RecordingGap(min(from_s, until_s), until_s, cause, missing=None)
        return
    checkpoint_s = min(run.origin_s + checkpoint.at_s, until_s)
    ended_since = int(((run.indexes >= checkpoint.records) & (run.starts_s < checkpoint_s)).sum())
    still_open = checkpoint.open_requests - ended_since
    if still_open > 0:
        from_s = run.origin_s + max(0.0, checkpoint.oldest_open_s - _ROUNDING_S)
        yield RecordingGap(min(from_s, checkpoint_s), checkpoint_s, cause, missing=still_open)
    yield RecordingGap(checkpoint_s, until_s, cause, missing=None)


def _gaps_from_lost_records(run: _RotatedRun, max_e2e_s: float) -> Iterator[RecordingGap]:
    """Yields a gap for each hole in the indexes. A gateway numbers records as they end, so a hole dates the loss."""
    ending = run.manifest.ending
    expected_count = max(run.manifest.records or 0, run.checkpoint.records if run.checkpoint else 0)
    if ending is RunEnding.COMPLETE and expected_count <= len(run.indexes):
        return

    def gap_for_ends(after_s: float, before_s: float, cause: RecordingGapCause, missing: int | None) -> RecordingGap:
        """Returns the gap in which requests that ended between these two times may have arrived."""
        to_s = min(before_s, run.end_s) + _ROUNDING_S
        from_s = max(run.origin_s, min(after_s - max_e2e_s, to_s) - _ROUNDING_S)
        return RecordingGap(from_s, to_s, cause, missing)

    write_failed = ending is RunEnding.WRITE_FAILED
    cause = RecordingGapCause.WRITE_FAILED if write_failed else RecordingGapCause.RECORDS_MISSING
    order = np.argsort(run.indexes, kind="stable")
    skipped = np.diff(run.indexes[order], prepend=-1) - 1
    ends_s = np.maximum.accumulate(np.concatenate([[run.origin_s], run.ends_s[order]]))
    holes = np.flatnonzero(skipped > 0)
    for hole in holes:
        yield gap_for_ends(float(ends_s[hole]), float(ends_s[hole + 1]), cause, int(skipped[hole]))

    missing_at_end = expected_count - len(run.indexes) - int(skipped[holes].sum())
    if missing_at_end > 0:
        if ending is RunEnding.UNFINISHED:  # they may still be on their way to the disk
            cause = RecordingGapCause.UNFINISHED
        yield gap_for_ends(run.last_end_s, run.end_s, cause, missing_at_end)
    elif write_failed and run.checkpoint is None:  # nothing shows how many records the gateway created
        yield gap_for_ends(run.last_end_s, run.end_s, cause, None)
