"""Runs a load: starts the workers, assigns them requests, stores their records, and notes how the run ended.

However a run ends, everything that a living worker has measured reaches the run's folder.
"""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from trilemma.errors import GeneratorError, InputError
from trilemma.loadgen.distributor import (
    LOOKAHEAD_S,
    Distributor,
    FailFast,
    SpendLimiter,
    WorkerShare,
    estimate_workers,
    max_useful_workers,
)
from trilemma.loadgen.messages import (
    Credentials,
    ReportedAnswer,
    StartRun,
    StopRun,
    WorkerChannel,
    WorkerReport,
    WorkerSetup,
)
from trilemma.net.poller import MS, Poller
from trilemma.records.manifest import GeneratorStats, Manifest, RunEnding, Window
from trilemma.records.reading import Timeline, read_table
from trilemma.records.record import Phase, Record
from trilemma.records.storage import RECORDS_FILE, RunWriter
from trilemma.units import format_ms
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

if TYPE_CHECKING:
    from trilemma.analysis.stopping import RunPosition

_WORKER_MODULE = "trilemma.loadgen.http_worker"
_POLL_NS = 150 * MS
_STALL_NS = 10 * _POLL_NS  # a poll that takes this long means that this process stood still
_BUSY_CPU = 0.7  # the share of a core above which a worker gets help
_CPU_WINDOW_S = 0.5
_MAX_SILENCE_S = 15.0
_decode_records = msgspec.json.Decoder(Record).decode_lines

EndWorker = Callable[[], str]  # ends a worker, and returns how it ended
StartWorker = Callable[[socket.socket, WorkerSetup], EndWorker]  # starts a worker, which then owns the socket


def start_worker_process(channel: socket.socket, setup: WorkerSetup) -> EndWorker:
    """Starts an HTTP worker on this machine, on its end of a channel."""
    with channel:
        process = _spawn(channel, "clock" if setup.calls and setup.calls.uses_clock_timestamps else "kernel")

    def end() -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1.0)
        process.kill()
        code = process.wait()
        return f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"

    return end


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """How a run's workers are started, and what they are told."""

    setup: WorkerSetup
    start: StartWorker = start_worker_process
    workers: int | None = None  # None for as many as the load needs
    get_credentials: Callable[[], Credentials | None] = lambda: None  # returns the current ones
    grace_s: float = 5.0  # for the requests that are still in flight when the measured ones have ended
    on_answers: Callable[[list[ReportedAnswer]], None] = lambda _: None
    clock_offset_ns: Callable[[int], int] = lambda _: 0  # a worker's clock less the coordinator's, by its number
    start_delay_ns: int = 10 * MS  # the time for `StartRun` to reach every worker


@dataclasses.dataclass
class RunStatus:
    """A run at one moment, with the records that have come since its last status."""

    now_s: float
    in_flight: int
    workers: int
    spent_usd: float
    records: list[Record] = dataclasses.field(default_factory=list)
    finished_until_s: float = 0.0  # every call that began before this has ended
    window: Window = dataclasses.field(default_factory=Window)
    budget_s: float | None = None
    undecided_targets: Sequence[str] = ()  # the undecided targets of a run that sizes itself


class Coordinator:
    """Runs one load on a pool of workers, which it enlarges if they are busy."""

    def __init__(self, config: WorkerConfig, traffic: Traffic, spend_limiter: SpendLimiter, writer: RunWriter) -> None:
        self._config = config
        self._traffic = traffic
        self._spend_limiter = spend_limiter
        self._writer = writer
        self._manifest = writer.manifest
        self._credentials = config.get_credentials()
        self._distributor = Distributor(traffic, spend_limiter)
        self._fail_fast = FailFast()
        if config.workers:
            self._max_workers = min(config.workers, traffic.concurrency or traffic.max_in_flight or config.workers)
            self._initial_workers = self._max_workers
        else:
            self._max_workers = max_useful_workers(traffic, usable_cores())
            self._initial_workers = min(self._max_workers, estimate_workers(traffic))
        self._workers: list[WorkerHandle] = []
        self._last_worker_added_s = 0.0
        self._new_records: list[Record] = []
        self._final_window: Window | None = None
        self._origin_ns = 0
        self._interrupted = False
        self._stopping = False
        self._write_failed = False

    def run(
        self, on_status: Callable[[RunStatus], None], on_start: Callable[[int], None] = lambda _: None
    ) -> RunEnding:
        """Runs the load to its end. `on_start` gets the `perf_counter_ns` reading from which the run's times count."""
        self._poller = Poller(portable=True)
        try:
            self._start()
            on_start(self._origin_ns)
            while not all(worker.done for worker in self._workers):
                self._poll()
                if not self._stopping:
                    self._stop_or_assign()
                on_status(self._status())
                self._new_records = []
        finally:
            for worker in self._workers:
                worker.end()
            self._poller.close()
            if self._final_window is not None:
                self._close_window(self._final_window)
            self._update_generator_stats()
            self._save_manifest()
        return self._manifest.ending

    def interrupt(self) -> None:
        """Stops the run soon. It is safe to call from a signal handler or another thread."""
        self._interrupted = True

    def end_warmup(self) -> None:
        """Opens the window as soon as it can. The window's end stays where it is."""
        window = self._manifest.window
        opens_s = math.floor((self._now_s + LOOKAHEAD_S) * 10 + 1) / 10  # nothing is assigned for this time yet
        if opens_s < window.warmup_s and window.duration_s is not None and not self._stopping:
            window = Window(opens_s, round(window.warmup_s + window.duration_s - opens_s, 6))
            self._distributor.move_window(window)
            self._store_window(window)

    def end_with(self, window: Window) -> None:
        """Ends the run with a window that lies in the past, all of whose requests have ended."""
        if not self._stopping:
            self._final_window = window
            self._stop(RunEnding.COMPLETE, grace_s=self._config.grace_s)

    def create_probe(self, request: PlannedRequest, number: int) -> "Coordinator":
        """Returns a coordinator for one cold-start request on this run's clock. Its ending is not the run's."""
        window = Window(requests=1)
        setup = replace(self._config.setup, window=window, cold=True)
        config = dataclasses.replace(self._config, setup=setup, workers=1)
        traffic = dataclasses.replace(
            self._traffic, window=window, concurrency=1, rate=None, stages=(), trace=None, budget_s=None
        )
        request = replace(request, index=self._distributor.next_index + number)
        probe = Coordinator(config, traffic, self._spend_limiter, self._writer)
        probe._distributor = Distributor(traffic, self._spend_limiter, itertools.repeat(request))
        probe._origin_ns = self._origin_ns
        probe._manifest = replace(self._manifest, generator=GeneratorStats(), ending=RunEnding.UNFINISHED)
        self._spend_limiter.release_reservations()
        return probe

    @property
    def _now_s(self) -> float:
        return (time.perf_counter_ns() - self._origin_ns) / 1e9 if self._origin_ns else 0.0

    def _start(self) -> None:
        """Starts the workers, and starts the clock once each of them holds its first requests, ready to send."""
        for _ in range(self._initial_workers):
            self._add_worker()
        for worker in self._workers:
            self._give_share(worker)
        self._send_assignments()
        while not self._stopping and not all(report.assignments_received for report in self._latest_reports()):
            self._poll()
        if self._manifest.ending is RunEnding.WORKER_DIED:
            raise GeneratorError(f"the load could not start: {self._manifest.ending_detail}")
        if not self._origin_ns:  # a probe has the clock of its run
            self._origin_ns = time.perf_counter_ns() + self._config.start_delay_ns
            self._manifest.started_unix = time.time() + self._config.start_delay_ns / 1e9
        for worker in self._workers:
            worker.channel.send(StartRun(self._origin_ns + self._config.clock_offset_ns(worker.number)))
        self._save_manifest()

    def _add_worker(self) -> None:
        setup = replace(self._config.setup, worker=len(self._workers))
        worker = WorkerHandle(self._poller, setup, self._config.start, self._on_report)
        self._workers.append(worker)
        if self._credentials is not None:
            worker.channel.send(self._credentials)
        self._last_worker_added_s = self._now_s

    def _give_share(self, worker: "WorkerHandle") -> None:
        worker.share = WorkerShare()
        self._distributor.shares.append(worker.share)

    def _latest_reports(self) -> list[WorkerReport]:
        return [share.report for share in self._distributor.shares]

    def _poll(self) -> None:
        """Reads the workers' reports, and stops the run if a worker has died or the user has interrupted it."""
        began_at = self._poller.now
        self._poller.run_once(_POLL_NS)
        for worker in self._workers:
            if self._poller.now - began_at > _STALL_NS:
                worker.reset_silence()
            cause = worker.check_for_death()
            if cause:
                if worker.share:
                    self._manifest.generator.lost_requests += worker.share.report.in_flight
                self._stop(RunEnding.WORKER_DIED, f"worker {worker.number} {cause}")
        if self._interrupted:
            self._stop(RunEnding.INTERRUPTED)

    def _stop_or_assign(self) -> None:
        now_s = self._now_s
        starts_s = [report.oldest_start_s for report in self._latest_reports() if report.oldest_start_s is not None]
        if self._distributor.complete:
            self._stop(RunEnding.COMPLETE, grace_s=self._config.grace_s)
        elif self._spend_limiter.overcommitted or self._distributor.spend_limit_reached:
            # The requests in flight are paid for, so they may finish.
            self._stop(RunEnding.MAX_SPEND, grace_s=self._config.setup.timeout_s + 1)
        elif self._fail_fast.should_stop(now_s, min(starts_s, default=None)):
            self._stop(RunEnding.HOPELESS)
        else:
            self._scale_up(now_s)
            self._send_renewed_credentials()
            self._send_assignments()

    def _scale_up(self, now_s: float) -> None:
        """Adds one worker at a time while any is busy, and gives it a share of the load once it is ready."""
        newest = self._workers[-1]
        if newest.share is None and newest.ready:
            self._give_share(newest)
            newest.channel.send(StartRun(self._origin_ns))
        is_busy = any(worker.cpu_share and worker.cpu_share > _BUSY_CPU for worker in self._workers)
        # A new worker takes load off the others only once their earlier assignments have run out.
        has_settled = len(self._workers) == self._initial_workers or now_s > self._last_worker_added_s + 2 * LOOKAHEAD_S
        if is_busy and has_settled and newest.share and len(self._workers) < self._max_workers:
            try:
                self._add_worker()
            except GeneratorError:
                self._max_workers = len(self._workers)

    def _send_renewed_credentials(self) -> None:
        credentials = self._config.get_credentials()
        if credentials is not None and credentials != self._credentials:
            self._credentials = credentials
            for worker in self._workers:
                worker.channel.send(credentials)

    def _send_assignments(self) -> None:
        # The newest worker has no assignment while it is starting.
        for worker, assignment in zip(self._workers, self._distributor.assign(self._now_s), strict=False):
            if assignment is not None:
                worker.channel.send(assignment)

    def _stop(self, ending: RunEnding, detail: str | None = None, *, grace_s: float = 0.0) -> None:
        """Tells the workers to stop. The first ending stands, unless a later one has a `detail` of lost records."""
        manifest = self._manifest
        if not self._stopping:
            manifest.stopped_s = round(max(0.0, self._now_s), 6)
        if not self._stopping or (detail and not manifest.ending_detail):
            manifest.ending = ending
            manifest.ending_detail = detail
        self._stopping = True
        for worker in self._workers:
            worker.channel.send(StopRun(grace_s))

    def _status(self) -> RunStatus:
        reports = self._latest_reports()
        finished_s = [report.now_s if report.oldest_start_s is None else report.oldest_start_s for report in reports]
        return RunStatus(
            now_s=self._now_s,
            in_flight=sum(report.in_flight for report in reports),
            workers=len(reports),
            spent_usd=self._spend_limiter.spent_usd,
            records=self._new_records,
            finished_until_s=min(finished_s, default=0.0),
            window=self._final_window or self._manifest.window,
            budget_s=self._traffic.budget_s,
        )

    def _on_report(self, worker: "WorkerHandle", report: WorkerReport) -> None:
        if worker.share is None:
            return
        records = _decode_records(report.records)
        self._distributor.add_report(worker.share, report, records)
        self._new_records += records
        self._note_end_of_counted_warmup(records)
        if report.answers:
            self._config.on_answers(report.answers)
        for record in records:
            self._fail_fast.add(record)

        generator = self._manifest.generator
        if worker.cpu_share is not None:
            generator.peak_cpu = max(generator.peak_cpu or 0.0, round(worker.cpu_share, 3))
        # What the first replies show is saved at once, so that a run which is killed has it too.
        is_newly_simulated = report.simulated and self._manifest.source != "simulated"
        if is_newly_simulated:
            self._manifest.source = "simulated"
        if is_newly_simulated or (records and not generator.timestamps):
            self._update_generator_stats()
            if generator.timestamps is not None:
                self._save_manifest()
        self._write_records(report.records, len(records))

    def _note_end_of_counted_warmup(self, records: list[Record]) -> None:
        """After a warm-up of a number of requests, the window opens when the first measured one starts."""
        window = self._manifest.window
        if not window.warmup_requests:
            return
        first_s = min((record.start_s for record in records if record.phase is Phase.MEASURE), default=math.inf)
        if first_s < (window.warmup_s or math.inf):
            self._store_window(replace(window, warmup_s=first_s))

    def _write_records(self, lines: bytes, count: int) -> None:
        count_before = self._writer.records
        try:
            if lines and not self._write_failed:
                self._writer.append(lines)
        except OSError as error:
            self._write_failed = True
            self._stop_for_write_error(error)
        written = self._writer.records - count_before
        self._manifest.generator.lost_requests += count - written

    def _stop_for_write_error(self, error: OSError) -> None:
        self._stop(RunEnding.WRITE_FAILED, f"cannot write to {self._writer.path}: {error.strerror}")

    def _close_window(self, window: Window) -> None:
        try:
            self._writer.close_window_at(window.warmup_s + (window.duration_s or 0.0))
        except OSError as error:
            self._stop_for_write_error(error)
        else:
            self._store_window(window)

    def _store_window(self, window: Window) -> None:
        self._manifest.window = window
        self._manifest.raw_settings |= {"warmup_s": window.warmup_s, "duration_s": window.duration_s}
        self._save_manifest()

    def _save_manifest(self) -> None:
        with contextlib.suppress(OSError):  # the next append fails too, and ends the run
            self._writer.save_manifest()

    def _update_generator_stats(self) -> None:
        generator = self._manifest.generator
        reports = self._latest_reports()
        generator.workers = len(reports)
        generator.cores = generator.cores or usable_cores()
        generator.clock_steps = max((report.clock_steps for report in reports), default=0)
        stamped = sum(report.stamped_replies for report in reports)
        unstamped = sum(report.unstamped_replies for report in reports)
        if stamped or unstamped:
            generator.timestamps = "kernel" if stamped >= unstamped else "clock"


class WorkerHandle:
    """The coordinator's side of one worker: its channel, its CPU use, and whether it is alive."""

    def __init__(
        self,
        poller: Poller,
        setup: WorkerSetup,
        start: StartWorker,
        on_report: Callable[["WorkerHandle", WorkerReport], None],
    ) -> None:
        self.number = setup.worker
        self.share: WorkerShare | None = None  # until it takes part in the load
        self.ready = False
        self.done = False
        self.cpu_share: float | None = None  # of one core, lately
        self._on_report = on_report
        self._cpu_window_start = WorkerReport()
        self._last_heard_s = time.monotonic()
        try:
            coordinator_end, worker_end = socket.socketpair()
            self._end_worker = start(worker_end, setup)
        except OSError as error:
            raise GeneratorError(f"cannot start a worker process: {error.strerror}") from None
        self.channel = WorkerChannel(coordinator_end, poller, WorkerReport, self._receive)
        self.channel.send(setup)

    def reset_silence(self) -> None:
        """Forgives the worker's silence so far, because the coordinator was not listening."""
        self._last_heard_s = time.monotonic()

    def check_for_death(self) -> str | None:
        """Ends a worker that has died or hangs, and returns what happened to it. Returns None for any other."""
        if self.done:
            return None
        if self.channel.closed:
            return self.end()
        if time.monotonic() - self._last_heard_s > _MAX_SILENCE_S:
            self.end()
            return f"did not answer for {_MAX_SILENCE_S:g} s"
        return None

    def end(self) -> str:
        """Ends the worker, and returns how it ended."""
        self.done = True
        self.channel.close()
        return self._end_worker()

    def _receive(self, report: WorkerReport) -> None:
        self._last_heard_s = time.monotonic()
        self.ready = True
        self.done = report.is_final
        start = self._cpu_window_start
        if start.now_s <= 0:
            self._cpu_window_start = report
        elif report.now_s - start.now_s >= _CPU_WINDOW_S:
            self.cpu_share = (report.cpu_s - start.cpu_s) / (report.now_s - start.now_s)
            self._cpu_window_start = report
        self._on_report(self, report)


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _spawn(channel: socket.socket, timestamps: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", _WORKER_MODULE, str(channel.fileno()), timestamps]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    null = subprocess.DEVNULL
    if sys.platform == "win32":
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=null)
        with process.stdin as pipe:
            pipe.write(channel.share(process.pid))
        return process
    # A process group of its own keeps a terminal's Ctrl-C from a worker that is still starting.
    return subprocess.Popen(command, env=env, stdin=null, stdout=null, pass_fds=[channel.fileno()], process_group=0)


class EarlyStopping:
    """Ends the warm-up and the run as soon as the stopping rule allows, for a run that sizes itself.

    Each evaluation of the rule reads the run's folder on a thread, so the load never waits for it.
    """

    def __init__(
        self, coordinator: Coordinator, folder: Path, manifest: Manifest, budget_s: float, warmup_s: float | None
    ) -> None:
        # The statistics are slow to import, and a run of a fixed length needs them only after its load.
        from trilemma.analysis.stopping import StoppingRule
        from trilemma.analysis.targets import Target

        self._coordinator = coordinator
        self._folder = folder
        self._manifest = manifest
        self._rule = StoppingRule([Target.parse(text) for text in manifest.targets], budget_s, warmup_s)
        self._executor = ThreadPoolExecutor(1, "trilemma-stopping")
        self._evaluation: Future[bool] | None = None
        self._evaluated_in_warmup = False
        self._open_task_starts_s: dict[int, float] = {}  # by the task's index

    @property
    def undecided_targets(self) -> Sequence[str]:
        """The targets that the latest evaluation left undecided, as the progress line shows them."""
        texts = []
        for judgment in self._rule.undecided_targets:
            text = judgment.full_name
            if judgment.more_seconds:
                text += f" (about {format_ms(judgment.more_seconds * 1000)} more)"
            texts.append(text)
        return texts

    def update(self, status: RunStatus) -> None:
        """Acts on an evaluation that has finished, and starts the next one when it is due."""
        from trilemma.analysis.stopping import RunPosition

        for record in status.records:
            if record.continues:
                self._open_task_starts_s.setdefault(record.index, record.start_s)
            else:
                self._open_task_starts_s.pop(record.index, None)
        if self._evaluation is not None and self._evaluation.done():
            if self._evaluation.result():
                self._end_phase()
            self._evaluation = None
        finished_until_s = min([status.finished_until_s, *self._open_task_starts_s.values()])
        moment = RunPosition(status.now_s, finished_until_s, status.in_flight)
        if self._evaluation is None and self._rule.is_due(moment, self._manifest.window):
            self._evaluated_in_warmup = self._rule.is_warming_up(moment, self._manifest.window)
            self._evaluation = self._executor.submit(self._evaluate, moment, copy.deepcopy(self._manifest))

    def close(self) -> None:
        """Waits for an evaluation that is under way."""
        self._executor.shutdown()

    def _evaluate(self, moment: "RunPosition", manifest: Manifest) -> bool:
        """Returns whether the current phase of the run should end."""
        with contextlib.suppress(InputError):  # a folder that cannot be read is reported when the run ends
            table = read_table(self._folder / RECORDS_FILE)
            return self._rule.look(moment, table, manifest, Timeline.read(self._folder))
        return False

    def _end_phase(self) -> None:
        if self._evaluated_in_warmup:
            self._coordinator.end_warmup()
        elif self._rule.decided_window is not None:
            self._coordinator.end_with(self._rule.decided_window)
