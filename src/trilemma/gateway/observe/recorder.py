"""Records in run folders, one for each period. A request belongs to the period in which it arrived.

The disk is written on a thread, so that a slow one never holds up a token. The last minutes also stay in memory, for
the status page.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from trilemma.gateway.observe.folders import Batch, Folders
from trilemma.gateway.setup import Setup
from trilemma.records.costs import Charge, Costs
from trilemma.records.manifest import Ending, Gateway, Manifest, Route, SegmentEntry, Window
from trilemma.records.record import Record
from trilemma.units import MONTH_S
from trilemma.version import __version__

RECENT_S, RECENT_BYTES = 900.0, 16 * 10**6
MOST_UNWRITTEN = 64 * 10**6
_STRAGGLERS_S = 2.0
_encode = msgspec.json.Encoder().encode


class _Period:
    def __init__(self, started_unix: float, ends_unix: float) -> None:
        self.started_unix, self.ends_unix = started_unix, ends_unix
        self.lines, self.spans = list[bytes](), list[bytes]()
        self.segments, self.routes = dict[str, None](), dict[str, Route]()
        self.count = self.dropped = 0
        self.is_simulated = False


class Recorder:
    def __init__(self, setup: Setup, say: Callable[[str], None], now_unix: float) -> None:
        self.setup, self.started_unix = setup, now_unix
        self._recent = deque[tuple[float, float, bytes]]()  # when each block was made, its clock's start, its lines
        self._recent_since_unix, self._dropped = now_unix, 0
        self._all = _Period(now_unix, math.inf)  # for its names alone
        self._runs: dict[int, _Period] = {}
        self._every_s = setup.recording.rotate_s if setup.recording else 3600.0
        self._recent_bytes = self._waiting_bytes = 0
        self._thread, self._job = ThreadPoolExecutor(1), Future[None]()
        self._job.set_result(None)
        self._tenants, self._models = dict[str, None](), dict[str, None]()
        self._folders = setup.recording and Folders(setup.recording, say)

    @property
    def lost(self) -> int:
        return self._dropped + (self._folders.lost if self._folders else 0)

    def add(self, record: Record, arrived_unix: float, route: Route | None, spans: bytes, *, simulated: bool) -> None:
        number = int(max(arrived_unix, self.started_unix) // self._every_s)
        if (run := self._runs.get(number)) is None:
            began = max(number * self._every_s, self.started_unix)
            run = self._runs[number] = _Period(began, (number + 1) * self._every_s)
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

    def flush(self, now_unix: float, oldest_open_unix: float) -> None:
        """A run ends once every request of its period has."""
        if not self._job.done():
            return
        self._job.result()
        batches, self._waiting_bytes = [], 0
        for number, run in list(self._runs.items()):
            is_over = run.ends_unix + _STRAGGLERS_S < oldest_open_unix
            if run.lines or is_over:
                manifest = self._manifest(
                    run, min(run.ends_unix, now_unix) if is_over else run.ends_unix, is_over=is_over
                )
                batches.append(Batch(manifest, b"".join(run.lines), b"".join(run.spans), run.dropped))
                self._keep(now_unix, run.started_unix, batches[-1].lines)
                run.lines, run.spans = [], []
            if is_over:
                del self._runs[number]
        while self._recent and (self._recent_bytes > RECENT_BYTES or self._recent[0][0] < now_unix - RECENT_S):
            self._recent_since_unix, _, lines = self._recent.popleft()
            self._recent_bytes -= len(lines)
        if batches and self._folders:
            self._job = self._thread.submit(self._folders.write, batches)

    def close(self, now_unix: float) -> None:
        self._job.result()
        self.flush(now_unix, math.inf)
        self._thread.shutdown()

    def lately(self, now_unix: float) -> tuple[Manifest, list[tuple[float, bytes]]]:
        """The last minutes as a run. Each block of records comes with the time from which its own starts count."""
        self._all.started_unix = max(self._recent_since_unix, now_unix - RECENT_S)
        unwritten = [(run.started_unix, b"".join(run.lines)) for run in self._runs.values()]
        return self._manifest(self._all, now_unix, is_over=True), [*(own[1:] for own in self._recent), *unwritten]

    def _manifest(self, run: _Period, ends_unix: float, *, is_over: bool) -> Manifest:
        setup = self.setup
        self._tenants |= dict.fromkeys(filter(None, setup.tenants))
        self._models |= dict.fromkeys(setup.model_names)
        charges = [
            Charge(f"replicas of {pool.name}", pool.replica_hour * len(pool.backends) * MONTH_S / 3600, "month")
            for pool in setup.pools
            if pool.replica_hour
        ]
        return Manifest(
            trilemma_version=__version__,
            source="simulated" if run.is_simulated else "measured",
            started_unix=run.started_unix,
            window=Window(duration_s=round(max(ends_unix - run.started_unix, 1e-3), 6)),
            targets=setup.targets,
            costs=Costs(charges=charges) if charges else None,
            segments=[SegmentEntry(name=name, settings={"model": name}) for name in run.segments],
            gateway=Gateway(routes=dict(run.routes), tenants=list(self._tenants), models=list(self._models)),
            ending=Ending.COMPLETE if is_over else Ending.UNFINISHED,
        )

    def _keep(self, now_unix: float, origin_unix: float, lines: bytes) -> None:
        self._recent.append((now_unix, origin_unix, lines))
        self._recent_bytes += len(lines)
