"""Runs a load: deals requests to workers, writes their records as they come, and records how the run ended.

However it ends, everything that a living worker has measured reaches the run folder.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter_ns as now

import msgspec

from trilemma.errors import GeneratorError
from trilemma.load import crew
from trilemma.load.budget import Budget
from trilemma.load.crew import Member
from trilemma.load.dealer import AHEAD_S, Dealer, Seat
from trilemma.load.messages import Answer, Keys, Report, Setup, Start, Stop
from trilemma.load.outlook import Outlook
from trilemma.net.poller import MS, Poller
from trilemma.records.manifest import GeneratorStats, RunEnding, Window
from trilemma.records.record import Phase, Record
from trilemma.records.storage import RunWriter
from trilemma.workload.requests import PlannedRequest
from trilemma.workload.traffic import Traffic

COOLDOWN_GRACE_S = 5.0
_TURN_NS = 150 * MS
_LEAD_NS = 10 * MS
_decode_lines = msgspec.json.Decoder(Record).decode_lines


@dataclass
class Pulse:
    """The run at one moment, with the records that came since the last pulse.

    Every call that began before `finished_until_s` has ended. `open_targets` are those of a run that sizes itself.
    """

    now_s: float
    in_flight: int
    workers: int
    spent_usd: float
    records: list[Record] = field(default_factory=list)
    finished_until_s: float = 0.0
    window: Window = field(default_factory=Window)
    budget_s: float | None = None
    open_targets: Sequence[str] = ()


@dataclass(frozen=True)
class Staffing:
    """How workers are started and what they are told. `keys` gives the credentials as they stand now."""

    setup: Setup
    start: crew.Starter = crew.start_process
    workers: int | None = None
    keys: Callable[[], Keys | None] = lambda: None
    grace_s: float = COOLDOWN_GRACE_S  # for the requests that are still running when the measured ones have ended
    on_answers: Callable[[list[Answer]], None] = lambda _: None
    offset_ns: Callable[[int], int] = lambda _: 0  # a worker's clock less ours
    lead_ns: int = _LEAD_NS


class Conductor:
    def __init__(self, staffing: Staffing, traffic: Traffic, budget: Budget, writer: RunWriter) -> None:
        self._staffing, self._traffic, self._keys = staffing, traffic, staffing.keys()
        self._budget, self._writer, self._manifest = budget, writer, writer.manifest
        self._dealer, self._outlook = Dealer(traffic, budget), Outlook()
        slots, workers = traffic.concurrency or traffic.max_in_flight, staffing.workers
        asked = workers and min(workers, slots or workers)
        self._most = asked or crew.most_workers(traffic, crew.usable_cores())
        self._first = asked or min(self._most, crew.needed_workers(traffic))
        self._members: list[Member] = []
        self._fresh: list[Record] = []
        self._final_window: Window | None = None
        self._origin = 0
        self._hired_at_s = 0.0
        self._interrupted = self._stopping = self._unwritable = False

    def interrupt(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._interrupted = True

    def probe(self, request: PlannedRequest, number: int) -> "Conductor":
        """For one more request, alone, on this run's clock. How that ends does not change how the run ended."""
        setup = msgspec.structs.replace(self._staffing.setup, window=Window(requests=1), cold=True)
        traffic = replace(self._traffic, window=setup.window, concurrency=1, rate=None, stages=(), trace=None)
        traffic = replace(traffic, budget_s=None)
        request = msgspec.structs.replace(request, index=self._dealer.drawn + number)
        probe = Conductor(replace(self._staffing, setup=setup, workers=1), traffic, self._budget, self._writer)
        probe._dealer, probe._origin = Dealer(traffic, self._budget, itertools.repeat(request)), self._origin
        probe._manifest = msgspec.structs.replace(
            self._manifest, generator=GeneratorStats(), ending=RunEnding.UNFINISHED
        )
        self._budget.release()
        return probe

    def run(self, on_pulse: Callable[[Pulse], None], on_start: Callable[[int], None] = lambda _: None) -> RunEnding:
        """`on_start` gets the reading of `perf_counter_ns` from which the run's times count."""
        self._poller = Poller(portable=True)
        try:
            self._begin()
            on_start(self._origin)
            while not all(member.done for member in self._members):
                self._turn()
                if not self._stopping:
                    self._steer()
                on_pulse(self._pulse())
                self._fresh = []
        finally:
            for member in self._members:
                member.end()
            self._poller.close()
            if self._final_window is not None:
                self._close_window(self._final_window)
            self._describe_generator()
            self._save_manifest()
        return self._manifest.ending

    def end_warmup(self) -> None:
        """Opens the window as soon as it can. Its end stays where it is."""
        window = self._manifest.window
        opens_s = math.floor((self._now_s + AHEAD_S) * 10 + 1) / 10  # nothing has been dealt for this moment yet
        if opens_s < window.warmup_s and window.duration_s is not None and not self._stopping:
            window = Window(opens_s, round(window.warmup_s + window.duration_s - opens_s, 6))
            self._dealer.move_window(window)
            self._store_window(window)

    def end_with(self, window: Window) -> None:
        """Ends the run with a window that lies in the past, all of whose requests have ended."""
        if not self._stopping:
            self._final_window = window
            self._stop(RunEnding.COMPLETE, grace_s=self._staffing.grace_s)

    def _close_window(self, window: Window) -> None:
        try:
            self._writer.close_window_at(window.warmup_s + (window.duration_s or 0.0))
        except OSError as error:
            self._stop(RunEnding.WRITE_FAILED, f"cannot write to {self._writer.path}: {error.strerror}")
        else:
            self._store_window(window)

    def _store_window(self, window: Window) -> None:
        self._manifest.window = window
        self._manifest.settings |= {"warmup_s": window.warmup_s, "duration_s": window.duration_s}
        self._save_manifest()

    def _note_counted_warmup(self, records: list[Record]) -> None:
        """After a warm-up of a number of requests, the window opens when the first measured one starts."""
        window = self._manifest.window
        if not window.warmup_requests:
            return
        first_s = min((record.start_s for record in records if record.phase is Phase.MEASURE), default=math.inf)
        if first_s < (window.warmup_s or math.inf):
            self._store_window(msgspec.structs.replace(window, warmup_s=first_s))

    def _pulse(self) -> Pulse:
        reports = [seat.report for seat in self._dealer.seats]
        ends_s = [report.now_s if report.oldest_start_s is None else report.oldest_start_s for report in reports]
        return Pulse(
            now_s=self._now_s,
            in_flight=sum(report.in_flight for report in reports),
            workers=len(reports),
            spent_usd=self._budget.spent_usd,
            records=self._fresh,
            finished_until_s=min(ends_s, default=0.0),
            window=self._final_window or self._manifest.window,
            budget_s=self._traffic.budget_s,
        )

    @property
    def _now_s(self) -> float:
        return (now() - self._origin) / 1e9 if self._origin else 0.0

    def _begin(self) -> None:
        """The clock starts only when every worker holds its first requests, ready to send."""
        for _ in range(self._first):
            self._hire()
        self._dealer.seats = [Seat() for _ in self._members]
        for member, seat in zip(self._members, self._dealer.seats, strict=True):
            member.seat = seat
        self._deal()
        while not self._stopping and not all(seat.report.deals for seat in self._dealer.seats):
            self._turn()
        if self._manifest.ending is RunEnding.WORKER_DIED:
            raise GeneratorError(f"the load could not start: {self._manifest.ending_detail}")
        if not self._origin:
            lead_ns = self._staffing.lead_ns
            self._origin, self._manifest.started_unix = now() + lead_ns, time.time() + lead_ns / 1e9
        for member in self._members:
            member.channel.send(Start(self._origin + self._staffing.offset_ns(member.number)))
        self._save_manifest()

    def _hire(self) -> None:
        setup = msgspec.structs.replace(self._staffing.setup, worker=len(self._members))
        self._members.append(member := Member(self._poller, setup, self._staffing.start, self._on_report))
        if self._keys is not None:
            member.channel.send(self._keys)
        self._hired_at_s = self._now_s

    def _turn(self) -> None:
        before = self._poller.now
        self._poller.turn(_TURN_NS)
        for member in self._members:
            if self._poller.now - before > 10 * _TURN_NS:  # it was this process that stood still
                member.excuse_silence()
            if cause := member.cause_of_death():
                self._manifest.generator.lost_requests += member.seat.report.in_flight if member.seat else 0
                self._stop(RunEnding.WORKER_DIED, f"worker {member.number} {cause}")
        if self._interrupted:
            self._stop(RunEnding.INTERRUPTED)

    def _steer(self) -> None:
        dealer, now_s = self._dealer, self._now_s
        starts = [seat.report.oldest_start_s for seat in dealer.seats if seat.report.oldest_start_s is not None]
        if dealer.complete:
            self._stop(RunEnding.COMPLETE, grace_s=self._staffing.grace_s)
        elif self._budget.overcommitted or dealer.spent_up:
            self._stop(RunEnding.MAX_SPEND, grace_s=self._staffing.setup.timeout_s + 1)  # what is open is paid for
        elif self._outlook.hopeless(now_s, min(starts, default=None)):
            self._stop(RunEnding.HOPELESS)
        else:
            self._staff(now_s)
            self._pass_on_keys()
            self._deal()

    def _staff(self, now_s: float) -> None:
        newest = self._members[-1]
        if newest.seat is None and newest.ready:
            newest.seat = Seat()
            self._dealer.seats.append(newest.seat)
            newest.channel.send(Start(self._origin))
        busy = any(member.cpu and member.cpu > crew.BUSY_CPU for member in self._members)
        # A new worker takes load off the others only once what they were dealt has run out.
        settled = len(self._members) == self._first or now_s > self._hired_at_s + 2 * AHEAD_S
        if busy and settled and newest.seat and len(self._members) < self._most:
            try:
                self._hire()
            except GeneratorError:
                self._most = len(self._members)

    def _pass_on_keys(self) -> None:
        if (keys := self._staffing.keys()) is not None and keys != self._keys:
            self._keys = keys
            for member in self._members:
                member.channel.send(keys)

    def _deal(self) -> None:
        for member, deal in zip(self._members, self._dealer.deal(self._now_s), strict=False):
            if deal is not None:
                member.channel.send(deal)

    def _on_report(self, member: Member, report: Report) -> None:
        if member.seat is None:
            return
        records, generator = _decode_lines(report.records), self._manifest.generator
        self._dealer.settle(member.seat, report, records)
        self._fresh += records
        self._note_counted_warmup(records)
        if report.answers:
            self._staffing.on_answers(report.answers)
        for record in records:
            self._outlook.add(record)
        if member.cpu is not None:
            generator.peak_cpu = max(generator.peak_cpu or 0.0, round(member.cpu, 3))
        if (report.simulated and self._manifest.source != "simulated") or (records and not generator.timestamps):
            self._manifest.source = "simulated" if report.simulated else self._manifest.source
            if self._describe_generator():
                self._save_manifest()
        self._write(report.records, len(records))

    def _write(self, lines: bytes, count: int) -> None:
        kept = self._writer.records
        try:
            if lines and not self._unwritable:
                self._writer.append(lines)
        except OSError as error:
            self._unwritable = True
            self._stop(RunEnding.WRITE_FAILED, f"cannot write to {self._writer.path}: {error.strerror}")
        self._manifest.generator.lost_requests += count - (self._writer.records - kept)

    def _save_manifest(self) -> None:
        with contextlib.suppress(OSError):  # the next append fails too, and ends the run
            self._writer.save_manifest()

    def _describe_generator(self) -> bool:
        """Gives whether any reply has been seen."""
        generator, reports = self._manifest.generator, [seat.report for seat in self._dealer.seats]
        generator.workers, generator.cores = len(reports), generator.cores or crew.usable_cores()
        generator.clock_steps = max((report.clock_steps for report in reports), default=0)
        stamped, unstamped = sum(r.stamped_replies for r in reports), sum(r.unstamped_replies for r in reports)
        if stamped or unstamped:
            generator.timestamps = "kernel" if stamped >= unstamped else "clock"
        return generator.timestamps is not None

    def _stop(self, ending: RunEnding, detail: str | None = None, *, grace_s: float = 0.0) -> None:
        """The first cause stands, except that lost records outrank it."""
        manifest = self._manifest
        if not self._stopping:
            manifest.stopped_s = round(max(0.0, self._now_s), 6)
        if not self._stopping or (detail and not manifest.ending_detail):
            manifest.ending, manifest.ending_detail = ending, detail
        self._stopping = True
        for member in self._members:
            member.channel.send(Stop(grace_s))
