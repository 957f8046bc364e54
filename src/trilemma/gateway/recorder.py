"""Writes a gateway's records to run folders, one for each period. A request belongs to the period of its arrival.

The disk is written on a thread, so that a slow one never holds up a token. The last minutes also stay in memory, for
the status page. An open run's manifest has a recent checkpoint, which tells its reader what a kill left out.
"""

import contextlib
import itertools
import math
import tempfile
import time
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from trilemma import __version__
from trilemma.errors import InputError
from trilemma.gateway.settings import RecordingSettings
from trilemma.gateway.setup import GatewaySetup, Pool
from trilemma.records.manifest import (
    Checkpoint,
    Costs,
    GatewayInfo,
    Manifest,
    ReplicaChange,
    RouteEntry,
    RunEnding,
    SegmentEntry,
    Window,
)
from trilemma.records.record import Record
from trilemma.records.storage import MANIFEST_FILE, RECORDS_FILE, SPANS_FILE, RunReader, RunWriter
from trilemma.units import counted

_RECENT_S = 900.0
_MAX_RECENT_BYTES = 16 * 10**6
MAX_UNWRITTEN_BYTES = 64 * 10**6
_DEFAULT_PERIOD_S = 3600.0
_MAX_REMEMBERED_PERIODS = 100
_MAX_REPLICA_CHANGES = 10_000
_MAX_EARLIER_CHANGES = 100  # a period without requests has no run, so the next run also lists the changes before it
_LATE_RECORDS_S = 2.0  # a run stays open this long after its period's end
_CHECKPOINT_IN_A_PAUSE_S = 1.0
_CHECKPOINT_WHILE_BUSY_S = 5.0
_CHECKPOINT_WHILE_IDLE_S = 30.0
_encode = msgspec.json.Encoder().encode


class _RecentBlock(NamedTuple):
    """Encoded records that stay in memory. Their `start_s` counts from `origin_unix`."""

    flushed_unix: float
    origin_unix: float
    lines: bytes


class _RecordBatch(NamedTuple):
    """Records on their way to the disk. A run's last batch has a complete manifest."""

    manifest: Manifest
    lines: bytes
    spans: bytes
    dropped: int  # all records of this run that were dropped before they got into a batch


class _RecordingPeriod:
    """One period's run, with the records and spans that have not yet gone into a batch."""

    def __init__(self, started_unix: float, ends_unix: float) -> None:
        self.started_unix = started_unix
        self.ends_unix = ends_unix
        self.lines: list[bytes] = []
        self.spans: list[bytes] = []
        self.segments: dict[str, None] = {}  # an ordered set
        self.routes: dict[str, RouteEntry] = {}
        self.count = 0
        self.dropped = 0
        self.is_simulated = False
        self.checkpoint: Checkpoint | None = None

    def renew_checkpoint(self, now_unix: float, open_unix: Sequence[float], *, is_over: bool) -> bool:
        """Takes a checkpoint if one is due, and returns whether it did. `open_unix` are its open requests' arrivals."""
        at_s = max(0.0, now_unix - self.started_unix)
        last = self.checkpoint
        if last is not None and not is_over:
            if self.lines:
                interval_s = _CHECKPOINT_WHILE_BUSY_S
            elif last.records != self.count or last.open_requests != len(open_unix):
                interval_s = _CHECKPOINT_IN_A_PAUSE_S
            else:
                interval_s = _CHECKPOINT_WHILE_IDLE_S
            if abs(at_s - last.at_s) < interval_s:
                return False
        oldest_open_s = max(0.0, min(open_unix, default=now_unix) - self.started_unix)
        self.checkpoint = Checkpoint(
            at_s=round(at_s, 6), oldest_open_s=round(oldest_open_s, 6), open_requests=len(open_unix), records=self.count
        )
        return True


class Recorder:
    """Collects a gateway's records into runs. Its caller tells it the time, and calls `flush` regularly."""

    def __init__(self, setup: GatewaySetup, log: Callable[[str], None], now_unix: float) -> None:
        self.started_unix = now_unix
        self._log = log
        self.replicas = ReplicaLog()
        self.replicas.note(setup.pools, now_unix)
        self._recent = deque[_RecentBlock]()
        self._recent_since_unix = now_unix
        self._dropped = 0
        self._all = _RecordingPeriod(now_unix, math.inf)  # only for the names of all segments and routes
        self._runs: dict[int, _RecordingPeriod] = {}
        self._ended = deque[int](maxlen=_MAX_REMEMBERED_PERIODS)
        self._period_s = setup.records.rotate_s if setup.records else _DEFAULT_PERIOD_S
        self._recent_bytes = 0
        self._waiting_bytes = 0
        self._waiting: list[_RecordBatch] = []
        self._thread = ThreadPoolExecutor(1)
        self._job = Future[None]()
        self._job.set_result(None)
        self._lost_to_bugs = 0  # only the thread changes this and the next
        self._is_failing = False
        self._tenants: list[str] = []
        self._models: list[str] = []
        self._folders = _RunFolders(setup.records, log) if setup.records else None
        self.configure(setup)

    @property
    def lost(self) -> int:
        """The number of records that did not reach the disk."""
        return self._dropped + self._lost_to_bugs + (self._folders.lost if self._folders else 0)

    def configure(self, setup: GatewaySetup) -> None:
        """Takes new settings. Tenants and models that are gone stay listed, since targets may name them."""
        self.setup = setup
        self._tenants = list(dict.fromkeys([*self._tenants, *filter(None, setup.tenants)]))
        self._models = list(dict.fromkeys([*self._models, *setup.model_names]))

    def add(
        self,
        record: Record,
        arrived_unix: float,
        route: RouteEntry | None,
        spans: bytes,
        *,
        simulated: bool,
        request_arrived_unix: float | None = None,
    ) -> None:
        """Takes a record. An assistant's call gives its request's arrival too, and goes into that request's run."""
        run = self._get_period(self._find_period_number(request_arrived_unix or arrived_unix))
        record.index = run.count
        record.start_s = round(max(0.0, arrived_unix - run.started_unix), 6)
        run.count += 1
        for period in (run, self._all):
            period.is_simulated |= simulated
            if record.segment is not None:
                period.segments[record.segment] = None
            if route and record.route:
                period.routes[record.route] = route
        if self._waiting_bytes > MAX_UNWRITTEN_BYTES:
            run.dropped += 1
            self._dropped += 1
            return
        line = _encode(record) + b"\n"
        run.lines.append(line)
        if spans:
            run.spans.append(spans)
        self._waiting_bytes += len(line) + len(spans)

    def flush(self, now_unix: float, open_unix: Sequence[float]) -> None:
        """Hands new records to the disk. `open_unix` are the arrival times of the requests that are still open.

        A run ends once every request of its period has.
        """
        open_by_period = self._group_by_period(open_unix)
        for number in sorted({*self._runs, *open_by_period}):
            still_open = open_by_period.get(number, [])
            is_over = not still_open and self._get_period(number).ends_unix + _LATE_RECORDS_S < now_unix
            self._collect(number, now_unix, still_open, is_over=is_over)
        while self._recent and (
            self._recent_bytes > _MAX_RECENT_BYTES or self._recent[0].flushed_unix < now_unix - _RECENT_S
        ):
            oldest = self._recent.popleft()
            self._recent_since_unix = oldest.flushed_unix
            self._recent_bytes -= len(oldest.lines)
        if self._job.done():
            self._submit()

    def close(self, now_unix: float) -> None:
        """Ends every open run, and waits for the disk."""
        for number in sorted(self._runs):
            self._collect(number, now_unix, [], is_over=True)
        self._submit()
        self._thread.shutdown()

    def recent_run(self, now_unix: float) -> tuple[Manifest, list[tuple[float, bytes]]]:
        """Returns the last minutes as a run. Each block of records has the time that its `start_s` counts from."""
        self._all.started_unix = max(self._recent_since_unix, now_unix - _RECENT_S)
        unwritten = [(run.started_unix, b"".join(run.lines)) for run in self._runs.values()]
        flushed = [(block.origin_unix, block.lines) for block in self._recent]
        return self._build_manifest(self._all, now_unix, is_over=True), flushed + unwritten

    def _find_period_number(self, unix: float) -> int:
        """Finds the period of an arrival. A request that was read only after its run had ended goes into the next."""
        number = int(max(unix, self.started_unix) // self._period_s)
        while number not in self._runs and number in self._ended:
            number += 1
        return number

    def _group_by_period(self, times_unix: Sequence[float]) -> dict[int, list[float]]:
        """Splits times by their period, without a step of Python for each."""
        remaining = sorted(times_unix)
        by_period = {}
        while remaining:
            number = self._find_period_number(remaining[0])
            count = bisect_right(remaining, number, key=self._find_period_number)
            by_period[number] = remaining[:count]
            remaining = remaining[count:]
        return by_period

    def _get_period(self, number: int) -> _RecordingPeriod:
        if number not in self._runs:
            started_unix = max(number * self._period_s, self.started_unix)
            self._runs[number] = _RecordingPeriod(started_unix, (number + 1) * self._period_s)
        return self._runs[number]

    def _collect(self, number: int, now_unix: float, open_unix: Sequence[float], *, is_over: bool) -> None:
        """Makes a batch of what is new in a period. Batches stay small however slow the disk is, since they queue."""
        run = self._get_period(number)
        if not (run.lines or is_over or self._job.done()):
            return
        if not run.renew_checkpoint(now_unix, open_unix, is_over=is_over) and not run.lines:
            return
        ends_unix = min(run.ends_unix, now_unix) if is_over else run.ends_unix
        lines = b"".join(run.lines)
        manifest = self._build_manifest(run, ends_unix, is_over=is_over)
        self._waiting.append(_RecordBatch(manifest, lines, b"".join(run.spans), run.dropped))
        if lines:
            self._recent.append(_RecentBlock(now_unix, run.started_unix, lines))
            self._recent_bytes += len(lines)
        run.lines = []
        run.spans = []
        if is_over:
            del self._runs[number]
            self._ended.append(number)

    def _submit(self) -> None:
        if self._waiting and self._folders:
            self._job = self._thread.submit(self._write, self._folders, self._waiting)
        self._waiting = []
        self._waiting_bytes = 0

    def _write(self, folders: "_RunFolders", batches: list[_RecordBatch]) -> None:
        """Writes on the thread. An unexpected exception also costs only its batch, and is logged once."""
        for batch in batches:
            try:
                folders.write(batch)
            except Exception as error:
                self._lost_to_bugs += batch.lines.count(b"\n")
                if not self._is_failing:
                    self._log(f"Records are being lost, and requests are still served: {error!r}")
                self._is_failing = True
            else:
                self._is_failing = False

    def _build_manifest(self, run: _RecordingPeriod, ends_unix: float, *, is_over: bool) -> Manifest:
        setup = self.setup
        return Manifest(
            trilemma_version=__version__,
            source="simulated" if run.is_simulated else "measured",
            started_unix=run.started_unix,
            window=Window(duration_s=round(max(ends_unix - run.started_unix, 1e-3), 6)),
            targets=setup.targets,
            costs=self.replicas.costs(run.started_unix, ends_unix),
            segments=[SegmentEntry(name=name, raw_settings={"model": name}) for name in run.segments],
            gateway=GatewayInfo(
                routes=dict(run.routes), tenants=self._tenants, models=self._models, checkpoint=run.checkpoint
            ),
            ending=RunEnding.COMPLETE if is_over else RunEnding.UNFINISHED,
        )


class _RunFolders:
    """Writes runs to disk, and removes those past keeping. A full disk loses records, never requests."""

    def __init__(self, settings: RecordingSettings, log: Callable[[str], None]) -> None:
        self._parent = Path(settings.folder)
        self._keep_s = settings.keep_s
        self._log = log
        self._writers: dict[float, RunWriter] = {}  # by the run's start
        self._unwritten = Counter[float]()
        self.lost = 0
        self._is_failing = False
        try:
            self._parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._parent).close()
        except OSError as error:
            advice = "name another folder with --out, or give --no-record"
            raise InputError(f"cannot write runs to {self._parent}: {error.strerror}; {advice}") from None

    def write(self, batch: _RecordBatch) -> None:
        """Appends a batch to its run, and ends the run if it is the last."""
        started_unix = batch.manifest.started_unix
        count_before = self._count_written(started_unix)
        try:
            self._append(batch)
            self._is_failing = False
        except (OSError, InputError) as error:
            missing = batch.lines.count(b"\n") - (self._count_written(started_unix) - count_before)
            self._unwritten[started_unix] += missing
            self.lost += missing
            if not self._is_failing:
                self._log(f"Records are being lost, and requests are still served: {error}")
            self._is_failing = True
        if batch.manifest.ending is RunEnding.COMPLETE:
            self._end_run(batch.manifest, self._unwritten.pop(started_unix, 0) + batch.dropped)

    def _count_written(self, started_unix: float) -> int:
        return self._writers[started_unix].records if started_unix in self._writers else 0

    def _append(self, batch: _RecordBatch) -> None:
        """Writes the manifest and then the records, since the manifest names the segments that they use."""
        manifest = replace(batch.manifest, ending=RunEnding.UNFINISHED)
        writer = self._writers.get(manifest.started_unix)
        if writer is None:
            writer = RunWriter(self._new_folder(manifest.started_unix), manifest)
            self._writers[manifest.started_unix] = writer
        elif manifest != writer.manifest or self._is_failing:
            writer.manifest = manifest
            writer.save_manifest()
        writer.append(batch.lines)
        if batch.spans:
            with (writer.path / SPANS_FILE).open("ab") as file:
                file.write(batch.spans)

    def _end_run(self, manifest: Manifest, missing: int) -> None:
        if missing:
            manifest.ending = RunEnding.WRITE_FAILED
            manifest.ending_detail = f"the disk was full or too slow for {counted(missing, 'record')}"
        if writer := self._writers.pop(manifest.started_unix, None):
            writer.manifest = manifest
            with contextlib.suppress(OSError):
                writer.close()
        if self._keep_s:
            self._remove_older(_end_unix(manifest) - self._keep_s)

    def _new_folder(self, started_unix: float) -> Path:
        stem = time.strftime("%Y-%m-%d_%H-%M-%S", time.gmtime(started_unix))
        self._parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = self._parent / (stem if number == 1 else f"{stem}_{number}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        return folder

    def _remove_older(self, before_unix: float) -> None:
        """Removes a gateway's runs that ended before this time, and of those only the files that it wrote."""
        for folder in sorted(self._parent.glob("????-??-??_??-??-??*")):
            with contextlib.suppress(InputError, OSError):
                manifest = RunReader(folder).manifest
                if manifest.gateway is None:
                    continue
                if _end_unix(manifest) >= before_unix:
                    return
                for name in (RECORDS_FILE, SPANS_FILE, f".{MANIFEST_FILE}.next", MANIFEST_FILE):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


def _end_unix(manifest: Manifest) -> float:
    return manifest.started_unix + (manifest.window.duration_s or 0)


class ReplicaLog:
    """Remembers when priced replicas came and went, so that runs bill each for its own time."""

    def __init__(self) -> None:
        self._changes: list[ReplicaChange] = []

    def note(self, pools: Iterable[Pool], now_unix: float) -> None:
        """Notes the pools' hourly costs, if they have changed."""
        hourly = {pool.name: pool.replica_hour * len(pool.backends) for pool in pools if pool.replica_hour}
        if self._changes:
            if hourly == self._changes[-1].usd_an_hour:
                return
            now_unix = max(now_unix, self._changes[-1].at_unix)
        self._changes.append(ReplicaChange(now_unix, hourly))
        del self._changes[:-_MAX_REPLICA_CHANGES]

    def costs(self, start_unix: float, end_unix: float) -> Costs | None:
        """Returns the fixed costs of a run. None if no replica had a price."""
        first = bisect_right(self._changes, start_unix, key=attrgetter("at_unix"))
        last = bisect_right(self._changes, end_unix, key=attrgetter("at_unix"))
        changes = self._changes[max(0, first - _MAX_EARLIER_CHANGES) : max(1, last)]
        if not any(change.usd_an_hour for change in changes):
            return None
        return Costs(replica_changes=changes).between(start_unix, end_unix)
