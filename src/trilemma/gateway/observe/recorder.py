"""Records in run folders, one for each period. A request belongs to the period in which it arrived.

The disk is written on a thread, so that a slow one never holds up a token. The last minutes also stay in memory, for
the status page. An open run's manifest has a recent checkpoint, which tells its reader what a kill left out.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from trilemma.gateway.observe.folders import Batch, Folders
from trilemma.gateway.observe.replica_log import ReplicaLog
from trilemma.gateway.setup import Setup
from trilemma.records.manifest import Checkpoint, Ending, Gateway, Manifest, Route, SegmentEntry, Window
from trilemma.records.record import Record
from trilemma.version import __version__

RECENT_S, RECENT_BYTES = 900.0, 16 * 10**6
MOST_UNWRITTEN = 64 * 10**6
_STRAGGLERS_S = 2.0
_CHECKPOINT_IN_A_PAUSE_S = 1.0
_CHECKPOINT_WHILE_BUSY_S = 5.0
_CHECKPOINT_WHILE_IDLE_S = 30.0
_encode = msgspec.json.Encoder().encode


class _Period:
    def __init__(self, started_unix: float, ends_unix: float) -> None:
        self.started_unix, self.ends_unix = started_unix, ends_unix
        self.lines, self.spans = list[bytes](), list[bytes]()
        self.segments, self.routes = dict[str, None](), dict[str, Route]()
        self.count = self.dropped = 0
        self.is_simulated = False
        self.checkpoint: Checkpoint | None = None

    def renew_checkpoint(self, now_unix: float, open_unix: Sequence[float], *, is_over: bool) -> bool:
        """Takes a checkpoint if one is due, and tells whether it did. `open_unix` are its open requests' arrivals."""
        at_s = max(0.0, now_unix - self.started_unix)
        if (last := self.checkpoint) is not None and not is_over:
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
    def __init__(self, setup: Setup, say: Callable[[str], None], now_unix: float) -> None:
        self.started_unix = now_unix
        self._say = say
        self.replicas = ReplicaLog()
        self.replicas.note(setup.pools, now_unix)
        self._recent = deque[tuple[float, float, bytes]]()  # when each block was made, its clock's start, its lines
        self._recent_since_unix, self._dropped = now_unix, 0
        self._all = _Period(now_unix, math.inf)  # for its names alone
        self._runs: dict[int, _Period] = {}
        self._ended = deque[int](maxlen=100)
        self._every_s = setup.recording.rotate_s if setup.recording else 3600.0
        self._recent_bytes = self._waiting_bytes = 0
        self._waiting: list[Batch] = []
        self._thread, self._job = ThreadPoolExecutor(1), Future[None]()
        self._job.set_result(None)
        self._lost_to_faults = 0  # only the thread changes this and the next
        self._has_faulted = False
        self._tenants: list[str] = []
        self._models: list[str] = []
        self._folders = setup.recording and Folders(setup.recording, say)
        self.configure(setup)

    @property
    def lost(self) -> int:
        return self._dropped + self._lost_to_faults + (self._folders.lost if self._folders else 0)

    def configure(self, setup: Setup) -> None:
        """Takes new settings. Tenants and models that are gone stay listed, since targets may name them."""
        self.setup = setup
        self._tenants = list(dict.fromkeys([*self._tenants, *filter(None, setup.tenants)]))
        self._models = list(dict.fromkeys([*self._models, *setup.model_names]))

    def add(
        self,
        record: Record,
        arrived_unix: float,
        route: Route | None,
        spans: bytes,
        *,
        simulated: bool,
        request_arrived_unix: float | None = None,
    ) -> None:
        """Takes a record. An assistant's call gives its request's arrival too, and goes into that request's run."""
        run = self._period(self._number_at(request_arrived_unix or arrived_unix))
        record.index, record.start_s = run.count, round(max(0.0, arrived_unix - run.started_unix), 6)
        run.count += 1
        for own in (run, self._all):
            own.is_simulated |= simulated
            if record.segment is not None:
                own.segments[record.segment] = None
            if route and record.route:
                own.routes[record.route] = route
        if self._waiting_bytes > MOST_UNWRITTEN:
            run.dropped, self._dropped = run.dropped + 1, self._dropped + 1
            return
        run.lines.append(line := _encode(record) + b"\n")
        run.spans += [spans] * bool(spans)
        self._waiting_bytes += len(line) + len(spans)

    def flush(self, now_unix: float, open_unix: Sequence[float]) -> None:
        """Hands new records to the disk. `open_unix` are the arrival times of the requests that are still open.

        A run ends once every request of its period has.
        """
        open_by_period = self._by_period(open_unix)
        for number in sorted({*self._runs, *open_by_period}):
            still_open = open_by_period.get(number, [])
            is_over = not still_open and self._period(number).ends_unix + _STRAGGLERS_S < now_unix
            self._collect(number, now_unix, still_open, is_over=is_over)
        while self._recent and (self._recent_bytes > RECENT_BYTES or self._recent[0][0] < now_unix - RECENT_S):
            self._recent_since_unix, _, lines = self._recent.popleft()
            self._recent_bytes -= len(lines)
        if self._job.done():
            self._submit()

    def close(self, now_unix: float) -> None:
        for number in sorted(self._runs):
            self._collect(number, now_unix, [], is_over=True)
        self._submit()
        self._thread.shutdown()

    def lately(self, now_unix: float) -> tuple[Manifest, list[tuple[float, bytes]]]:
        """The last minutes as a run. Each block of records comes with the time from which its own starts count."""
        self._all.started_unix = max(self._recent_since_unix, now_unix - RECENT_S)
        unwritten = [(run.started_unix, b"".join(run.lines)) for run in self._runs.values()]
        return self._manifest(self._all, now_unix, is_over=True), [*(own[1:] for own in self._recent), *unwritten]

    def _number_at(self, unix: float) -> int:
        """Finds the period of an arrival. A request that was read only after its run had ended goes into the next."""
        number = int(max(unix, self.started_unix) // self._every_s)
        while number not in self._runs and number in self._ended:
            number += 1
        return number

    def _by_period(self, times_unix: Sequence[float]) -> dict[int, list[float]]:
        """Splits times by their period, without a step of Python for each."""
        rest = sorted(times_unix)
        by_period = {}
        while rest:
            number = self._number_at(rest[0])
            count = bisect_right(rest, number, key=self._number_at)
            by_period[number] = rest[:count]
            rest = rest[count:]
        return by_period

    def _period(self, number: int) -> _Period:
        if number not in self._runs:
            started_unix = max(number * self._every_s, self.started_unix)
            self._runs[number] = _Period(started_unix, (number + 1) * self._every_s)
        return self._runs[number]

    def _collect(self, number: int, now_unix: float, open_unix: Sequence[float], *, is_over: bool) -> None:
        """Makes a batch of what is new in a period. Batches stay small however slow the disk is, since they queue."""
        run = self._period(number)
        if not (run.lines or is_over or self._job.done()):
            return
        if not run.renew_checkpoint(now_unix, open_unix, is_over=is_over) and not run.lines:
            return
        ends_unix = min(run.ends_unix, now_unix) if is_over else run.ends_unix
        lines = b"".join(run.lines)
        manifest = self._manifest(run, ends_unix, is_over=is_over)
        self._waiting.append(Batch(manifest, lines, b"".join(run.spans), run.dropped))
        if lines:
            self._keep(now_unix, run.started_unix, lines)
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

    def _write(self, folders: Folders, batches: list[Batch]) -> None:
        """Writes on the thread. A fault that is not the disk's also costs only its batch, and is logged once."""
        for batch in batches:
            try:
                folders.write([batch])
            except Exception as error:
                self._lost_to_faults += batch.lines.count(b"\n")
                if not self._has_faulted:
                    self._say(f"Records are being lost, and requests are still served: {error!r}")
                self._has_faulted = True
            else:
                self._has_faulted = False

    def _manifest(self, run: _Period, ends_unix: float, *, is_over: bool) -> Manifest:
        setup = self.setup
        return Manifest(
            trilemma_version=__version__,
            source="simulated" if run.is_simulated else "measured",
            started_unix=run.started_unix,
            window=Window(duration_s=round(max(ends_unix - run.started_unix, 1e-3), 6)),
            targets=setup.targets,
            costs=self.replicas.costs(run.started_unix, ends_unix),
            segments=[SegmentEntry(name=name, settings={"model": name}) for name in run.segments],
            gateway=Gateway(
                routes=dict(run.routes), tenants=self._tenants, models=self._models, checkpoint=run.checkpoint
            ),
            ending=Ending.COMPLETE if is_over else Ending.UNFINISHED,
        )

    def _keep(self, now_unix: float, origin_unix: float, lines: bytes) -> None:
        self._recent.append((now_unix, origin_unix, lines))
        self._recent_bytes += len(lines)
