"""Shares the accounts among gateways through Valkey or Redis, with the script shared.lua.

One script runs at a time, with all that has piled up since the last. While Valkey is down, each gateway keeps to its
share of what was left, or rejects requests.

Valkey is not trusted to remember. Every gateway keeps every counter of spending in its own journal. Usually it sends
only its own counter. It sends all of an account's counters, and gets all of Valkey's, when it starts, when Valkey has
lost a batch that it answered, and whenever the two sums differ.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import cast

import msgspec

from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger, OnAnswer
from trilemma.gateway.settings import ValkeySettings
from trilemma.net.stores import STORE_ERRORS, ValkeyClient
from trilemma.policy.limits import Account, Amount, Denial, LimitKind, periods_at
from trilemma.text import quote

LEASE_S = 10.0
_HEARTBEAT_S = 0.5
_REJOIN_S = 2.0
_REFRESHES_PER_S = 100
_KEEP_S = 62 * 86_400
_MAX_RESERVATIONS_PER_BATCH = 500  # of one account
_MAX_REPORTS_PER_BATCH = 50  # beside those that have reservations
_MAX_COMPLETE_PER_BATCH = 5  # of those, since each may have thousands of counters
_ROUNDING = 1e-9
_SCRIPT = files(__package__).joinpath("shared.lua").read_text()

_Reservations = dict[str, list[tuple[Amount, OnAnswer]]]  # by account


class _PeriodReport(msgspec.Struct, kw_only=True):
    """An account's spending in one period, as this gateway knows it.

    `counters` has only this run's counter, unless `is_complete`. `known_usd` is the sum of all that it knows.
    """

    label: str
    left_s: float
    budget: float  # -1 for none
    known_usd: float
    counters: dict[str, float]
    is_complete: bool


class _BucketReport(msgspec.Struct, kw_only=True):
    """One token bucket. `change` corrects earlier reservations, and `least` restores what was drawn in an outage."""

    size: float
    rate: float
    change: int
    least: float


class _AccountReport(msgspec.Struct, kw_only=True):
    """The state of one account at this gateway, and the reservations that it requests."""

    account: str
    in_flight: int
    reserved_usd: float
    most_in_flight: int
    wanted: list[Amount]
    buckets: list[_BucketReport]
    periods: list[_PeriodReport]


class _LedgerBatch(msgspec.Struct, kw_only=True):
    """One call's argument to shared.lua. `confirmed` is the last batch that was answered, or is 0 to start over."""

    prefix: str
    run: str
    number: int
    confirmed: int
    lease_s: float
    keep_s: int
    reports: list[_AccountReport]


class _ReservationAnswer(msgspec.Struct, array_like=True):
    """The script's decision on one reservation."""

    limit: str  # empty if the reservation was granted
    wait_s: float

    @property
    def denial(self) -> Denial | None:
        """Returns the denial, or None if the reservation was granted."""
        if not self.limit:
            return None
        if self.limit == "spent":
            return Denial("budget", self.wait_s, is_final=True)
        return Denial(cast(LimitKind, self.limit), self.wait_s)


class _PeriodAnswer(msgspec.Struct, array_like=True):
    """An account's spending in one period, as Valkey knows it."""

    total_usd: float
    counters: list[tuple[str, float]]


class _AccountAnswer(msgspec.Struct, array_like=True):
    """The script's answer to one account's report."""

    decisions: list[_ReservationAnswer]
    periods: list[_PeriodAnswer]
    drawn: list[float]


class _BatchAnswer(msgspec.Struct, array_like=True):
    """The script's result. `is_new` says that this run had no lease, and `is_behind` that Valkey lost a batch."""

    is_new: bool
    is_behind: bool
    gateways: int
    answers: list[_AccountAnswer]


class SharedLedger(Ledger):
    """A ledger whose limits hold across gateways. Its owner keeps `run` going."""

    def __init__(
        self,
        unix_clock: Callable[[], float],
        journal: Journal | None,
        settings: ValkeySettings,
        log: Callable[[str], None],
        *,
        clock: Callable[[], float] = time.monotonic,
        store: ValkeyClient | None = None,
    ) -> None:
        super().__init__(unix_clock, journal)
        self._settings = settings
        self._log = log
        self._clock = clock
        self._store = store or ValkeyClient(settings.url, settings.password, settings.ca, settings.timeout_s)
        self._prefix = f"{{{settings.prefix}}}"  # the braces put every key in one slot of a cluster
        self.is_up = True
        self.gateways = max(settings.gateways, journal.gateways if journal else 1)
        self._divides_limits_until_s = -math.inf
        self._refreshed_s = -math.inf
        self._batches = 0
        self._confirmed_batch = 0
        self._pending: _Reservations = {}
        self._due: dict[str, None] = {}  # the accounts to report, the longest waiting first
        self._reconciled: set[str] = set()  # the accounts of which Valkey and this gateway have the same counters
        self._bucket_changes: dict[str, tuple[int, int]] = {}
        self._wake = asyncio.Event()

    @property
    def can_serve(self) -> bool:
        return self.is_up or self._settings.when_down == "share"

    @property
    def _is_alone(self) -> bool:
        """Says whether Valkey is down, or so newly back that the others may not have reported what they spent."""
        return not self.is_up or self._clock() < self._divides_limits_until_s

    @property
    def sharers(self) -> int:
        return max(self.gateways, self._settings.gateways) if self._is_alone else 1

    @property
    def is_remote(self) -> bool:
        return not self._is_alone

    def take(self, name: str, wanted: Amount, on_answer: OnAnswer) -> None:
        """Queues a reservation for Valkey, or decides it here if it needs no sharing or Valkey is down."""
        account = self.accounts[name]
        self._due[name] = None
        if not account.is_limited or (account.limits.tokens and wanted.tokens > account.limits.tokens.amount):
            on_answer(self._take_locally(account, wanted, 1))
        elif not self.can_serve:
            on_answer(Denial("ledger", 1.0))
        elif self._is_alone:
            on_answer(self._take_locally(account, wanted, self.sharers))
        else:
            self._pending.setdefault(name, []).append((wanted, on_answer))
            self._wake.set()

    def settle(self, name: str, held: Amount, used: Amount) -> None:
        """Settles here at once, and tells Valkey with the next batch."""
        self._settle_locally(name, held, used, self.sharers)
        if not self._is_alone:
            requests, tokens = self._bucket_changes.get(name, (0, 0))
            self._bucket_changes[name] = (requests + used.requests - held.requests, tokens + used.tokens - held.tokens)
        self._due[name] = None
        if self.is_up and self.accounts[name].is_limited:
            self._wake.set()

    async def run(self) -> None:
        """Sends a batch whenever there is something to send, and at least at each heartbeat."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_S):
                    await self._wake.wait()
            self._wake.clear()
            await self.exchange()

    async def close(self) -> None:
        """Tells Valkey what it has not yet got, and gives up the lease."""
        for _ in range(len(self.accounts) + 1):  # every batch takes at least one account
            await self.exchange()
            if not (self.is_up and self._due):
                break
        with contextlib.suppress(*STORE_ERRORS):
            await self._store.execute(("ZREM", self._gateways_key, self._run))
        await self._store.close()

    async def exchange(self) -> None:
        """Sends one batch, and answers the reservations in it."""
        self._refresh()
        reservations = self._take_pending()
        batch = self._next_batch(reservations)
        has_backlog = bool(self._due)
        was_alone = self._is_alone
        reply = None
        try:
            keys = [self._gateways_key, *(f"{self._prefix}:v1:{report.account}" for report in batch.reports)]
            result = await self._store.run_script(_SCRIPT, keys, msgspec.json.encode(batch))
            reply = _read_reply(result)
        except (*STORE_ERRORS, msgspec.ValidationError) as error:
            self._go_down(error, reservations)
            return
        finally:
            if reply is None:
                self._report_later(report.account for report in batch.reports)
        self._confirmed_batch = batch.number
        self._reconciled.update(report.account for report in batch.reports)
        self._come_up(reply)
        for report, answer in zip(batch.reports, reply.answers, strict=True):
            self._apply_answer(report, answer, was_alone=was_alone)
        for report, answer in zip(batch.reports, reply.answers, strict=True):
            for (wanted, on_answer), decision in zip(
                reservations.get(report.account, ()), answer.decisions, strict=True
            ):
                if decision.denial is None:
                    self.accounts[report.account].hold(wanted)
                on_answer(decision.denial)
        if self._pending or has_backlog or not self._reconciled.issuperset(self._due):
            self._wake.set()

    @property
    def _gateways_key(self) -> str:
        return f"{self._prefix}:v1:gateways"

    def _report_later(self, names: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(names))

    def _refresh(self) -> None:
        """Reports every account now and then, to learn what the others have spent."""
        every_s = _HEARTBEAT_S if self._is_alone else max(_HEARTBEAT_S, len(self.accounts) / _REFRESHES_PER_S)
        if self._clock() - self._refreshed_s >= every_s:
            self._refreshed_s = self._clock()
            self._report_later(self.accounts)
            self._drop_expired(self.unix_clock())

    def _take_pending(self) -> _Reservations:
        """Removes and returns the reservations for the next batch."""
        limit = _MAX_RESERVATIONS_PER_BATCH
        reservations = {name: waiting[:limit] for name, waiting in self._pending.items()}
        self._pending = {name: waiting[limit:] for name, waiting in self._pending.items() if len(waiting) > limit}
        return reservations

    def _next_batch(self, reservations: _Reservations) -> _LedgerBatch:
        """Builds the next batch, small enough that it neither stalls the event loop nor outlasts the timeout."""
        reports = [self._report(name, [wanted for wanted, _ in waiting]) for name, waiting in reservations.items()]
        complete = 0
        for name in list(itertools.islice(self._due, _MAX_REPORTS_PER_BATCH)):
            if name not in self._reconciled:
                complete += 1
            if complete > _MAX_COMPLETE_PER_BATCH:
                break
            reports.append(self._report(name, []))
        self._batches += 1
        return _LedgerBatch(
            prefix=self._prefix,
            run=self._run,
            number=self._batches,
            confirmed=self._confirmed_batch,
            lease_s=LEASE_S,
            keep_s=_KEEP_S,
            reports=reports,
        )

    def _report(self, name: str, wanted: list[Amount]) -> _AccountReport:
        self._due.pop(name, None)
        account = self.accounts[name]
        now_unix = self.unix_clock()
        account.refill(now_unix)
        periods = [
            self._report_period(name, period.label, period.ends_unix - now_unix, account.limits.budgets.get(kind, -1))
            for kind, period in periods_at(now_unix).items()
        ]
        return _AccountReport(
            account=name,
            in_flight=account.in_flight,
            reserved_usd=account.reserved_usd,
            most_in_flight=account.limits.in_flight or 0,
            wanted=wanted,
            buckets=self._report_buckets(name),
            periods=periods,
        )

    def _report_period(self, name: str, label: str, left_s: float, budget: float) -> _PeriodReport:
        tally = self._spending.tally(name, label)
        is_complete = name not in self._reconciled
        runs = tally.counters.keys() if is_complete else tally.counters.keys() & {self._run}
        return _PeriodReport(
            label=label,
            left_s=left_s,
            budget=budget,
            known_usd=tally.spent_usd,
            counters={run: tally.counters[run].spent_usd for run in runs},
            is_complete=is_complete,
        )

    def _report_buckets(self, name: str) -> list[_BucketReport]:
        account = self.accounts[name]
        rates = (account.limits.requests, account.limits.tokens)
        changes = self._bucket_changes.pop(name, (0, 0))
        return [
            _BucketReport(
                size=rate.amount if rate else 0,
                rate=rate.amount / rate.window_s if rate else 0,
                change=change,
                least=drawn if self._is_alone else 0,
            )
            for rate, change, drawn in zip(rates, changes, account.drawn, strict=True)
        ]

    def _apply_answer(self, report: _AccountReport, answer: _AccountAnswer, *, was_alone: bool) -> None:
        """Takes in what Valkey knows of one account."""
        name = report.account
        for period_report, period_answer in zip(report.periods, answer.periods, strict=True):
            self._merge(name, period_report, period_answer)
        account = self.accounts[name]
        spent_before = account.spent
        self._update_spent(name)
        if self._is_alone:
            self._discount_reported(account, spent_before)
            return
        self._update_unshared(name)
        if not was_alone:
            account.drawn = answer.drawn
            account.drawn_at = self.unix_clock()

    def _discount_reported(self, account: Account, spent_before: dict[str, float]) -> None:
        """Keeps this gateway's share as it was, while the others report what they spent of theirs.

        A share assumes that each of the others has spent `unshared_usd` too. What they report replaces that assumption.
        """
        others = max(1, self.sharers - 1)
        for label, unshared_usd in account.unshared_usd.items():
            reported_usd = account.spent.get(label, 0.0) - spent_before.get(label, 0.0)
            account.unshared_usd[label] = max(0.0, unshared_usd - reported_usd / others)

    def _merge(self, name: str, report: _PeriodReport, answer: _PeriodAnswer) -> None:
        """Merges one period's counters, and asks for a complete exchange if the two sums still differ."""
        tally = self._spending.tally(name, report.label)
        values = [*report.counters.items(), *answer.counters]
        changed = []
        for run, usd in values:
            if counter := tally.confirm(run, usd):
                changed.append(counter)
        if self.journal:
            self.journal.save_soon(changed)
        agrees = math.isclose(tally.shared_usd, answer.total_usd, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
        if not agrees and not report.is_complete:
            self._reconciled.discard(name)
            self._due[name] = None

    def _go_down(self, error: Exception, reservations: _Reservations) -> None:
        """Falls back to this gateway's share of each limit, and decides the waiting reservations here."""
        was_up = self.is_up
        self._start_dividing_limits()
        self.is_up = False
        if was_up:
            cause = quote(str(error), [self._settings.password or ""]).rstrip(".") or "it did not answer in time"
            share = f"this gateway keeps to 1/{self.sharers} of each limit"
            consequence = share if self._settings.when_down == "share" else "requests that have a limit are refused"
            self._log(f"Valkey is down: {cause}. Until it is back, {consequence}.")
        later = self._pending
        self._pending = {}
        for name, waiting in (*reservations.items(), *later.items()):
            for wanted, on_answer in waiting:
                self.take(name, wanted, on_answer)

    def _come_up(self, reply: _BatchAnswer) -> None:
        """Notes that Valkey has answered, and starts to restore whatever it has missed or lost."""
        if not self.is_up or reply.is_behind:
            self._start_dividing_limits()
            self._divides_limits_until_s = self._clock() + _REJOIN_S
            self._report_later(self.accounts)
        if not self.is_up:
            self._log("Valkey is back.")
            self.is_up = True
        if reply.is_behind:
            self._log("Valkey has lost data, so this gateway restores the spending that it knows.")
            self._confirmed_batch = 0
            self._reconciled.clear()
        if reply.is_new:
            self._report_later(self.accounts)
        self.gateways = max(self.gateways, reply.gateways) if self._is_alone else reply.gateways
        if self.journal and self.journal.gateways != self.gateways:
            self.journal.gateways = self.gateways
            self.journal.save([])

    def _start_dividing_limits(self) -> None:
        """Fixes the point from which this gateway's share is counted, in memory and on disk."""
        if self._is_alone:
            return
        for name in self.accounts:
            self._update_unshared(name)
        if self.journal:
            self.journal.save([])


def _read_reply(result: object) -> _BatchAnswer:
    """Reads the script's result, whose fractions come as text because Valkey would cut them to whole numbers."""
    return msgspec.convert(_decode_strings(result), _BatchAnswer, strict=False)


def _decode_strings(value: object) -> object:
    if isinstance(value, list):
        return [_decode_strings(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value
