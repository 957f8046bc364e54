"""Shares the accounts among gateways through Valkey or Redis.

One script runs at a time, with all that has piled up since the last. While Valkey is down, each gateway keeps to its
share of what was left, or refuses.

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

import msgspec

from trilemma.gateway.dispatch.exchanges import (
    Answer,
    Batch,
    BucketReport,
    PeriodAnswer,
    PeriodReport,
    Reply,
    Report,
    read_reply,
)
from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger, Then
from trilemma.gateway.setup import Sharing
from trilemma.net.stores import STORE_ERRORS, Store
from trilemma.policy.allowance import Account, Amount, Denial, periods_at
from trilemma.text import quote

LEASE_S = 10.0
_BEAT_S = 0.5
_REJOIN_S = 2.0
_REFRESHED_A_SECOND = 100
_KEEP_S = 62 * 86_400
_MOST_ASKS_IN_A_BATCH = 500  # of one account
_MOST_REPORTS_IN_A_BATCH = 50  # beside those that have asks
_MOST_COMPLETE_IN_A_BATCH = 5  # of those, since each may have thousands of counters
_ROUNDING = 1e-9
_SCRIPT = files(__package__).joinpath("shared.lua").read_text()
_Asks = dict[str, list[tuple[Amount, Then]]]


class SharedLedger(Ledger):
    def __init__(
        self,
        unix: Callable[[], float],
        journal: Journal | None,
        sharing: Sharing,
        say: Callable[[str], None],
        *,
        clock: Callable[[], float] = time.monotonic,
        store: Store | None = None,
    ) -> None:
        super().__init__(unix, journal)
        self._sharing = sharing
        self._say = say
        self._clock = clock
        self._store = store or Store(sharing.url, sharing.password, sharing.ca, sharing.timeout_s)
        self._prefix = f"{{{sharing.prefix}}}"  # the braces put every key in one slot of a cluster
        self.is_up = True
        self.gateways = max(sharing.gateways, journal.gateways if journal else 1)
        self._shares_until_s = -math.inf
        self._refreshed_s = -math.inf
        self._batches = 0
        self._confirmed_batch = 0
        self._asks: _Asks = {}
        self._due: dict[str, None] = {}  # the accounts to report, the longest waiting first
        self._reconciled: set[str] = set()  # the accounts of which Valkey and this gateway have the same counters
        self._bucket_changes: dict[str, tuple[int, int]] = {}
        self._wake = asyncio.Event()

    @property
    def can_serve(self) -> bool:
        return self.is_up or self._sharing.when_down == "share"

    @property
    def _is_alone(self) -> bool:
        """Is also true just after an outage, until the others have had time to say what they spent and hold."""
        return not self.is_up or self._clock() < self._shares_until_s

    @property
    def sharers(self) -> int:
        return max(self.gateways, self._sharing.gateways) if self._is_alone else 1

    @property
    def answers_late(self) -> bool:
        return not self._is_alone

    def take(self, name: str, wanted: Amount, then: Then) -> None:
        account = self.accounts[name]
        self._due[name] = None
        if not account.is_limited or (account.terms.tokens and wanted.tokens > account.terms.tokens.amount):
            then(self._take_here(account, wanted, 1))
        elif not self.can_serve:
            then(Denial("ledger", 1.0))
        elif self._is_alone:
            then(self._take_here(account, wanted, self.sharers))
        else:
            self._asks.setdefault(name, []).append((wanted, then))
            self._wake.set()

    def settle(self, name: str, held: Amount, used: Amount) -> None:
        self._settle_here(name, held, used, self.sharers)
        if not self._is_alone:
            requests, tokens = self._bucket_changes.get(name, (0, 0))
            self._bucket_changes[name] = (requests + used.requests - held.requests, tokens + used.tokens - held.tokens)
        self._due[name] = None
        if self.is_up and self.accounts[name].is_limited:
            self._wake.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_S):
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
        """Sends one batch, and answers the asks in it."""
        self._refresh()
        asks = self._next_asks()
        batch = self._next_batch(asks)
        has_backlog = bool(self._due)
        was_alone = self._is_alone
        reply = None
        try:
            keys = [self._gateways_key, *(f"{self._prefix}:v1:{report.account}" for report in batch.reports)]
            answered = await self._store.run_script(_SCRIPT, keys, msgspec.json.encode(batch))
            reply = read_reply(answered)
        except (*STORE_ERRORS, msgspec.ValidationError) as error:
            self._go_down(error, asks)
            return
        finally:
            if reply is None:
                self._report_later(report.account for report in batch.reports)
        self._confirmed_batch = batch.number
        self._reconciled.update(report.account for report in batch.reports)
        self._come_up(reply)
        for report, answer in zip(batch.reports, reply.answers, strict=True):
            self._learn(report, answer, was_alone=was_alone)
        for report, answer in zip(batch.reports, reply.answers, strict=True):
            for (wanted, then), verdict in zip(asks.get(report.account, ()), answer.verdicts, strict=True):
                if verdict.denial is None:
                    self.accounts[report.account].hold(wanted)
                then(verdict.denial)
        if self._asks or has_backlog or not self._reconciled.issuperset(self._due):
            self._wake.set()

    @property
    def _gateways_key(self) -> str:
        return f"{self._prefix}:v1:gateways"

    def _report_later(self, names: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(names))

    def _refresh(self) -> None:
        """Reports every account now and then, to learn what the others have spent."""
        every_s = _BEAT_S if self._is_alone else max(_BEAT_S, len(self.accounts) / _REFRESHED_A_SECOND)
        if self._clock() - self._refreshed_s >= every_s:
            self._refreshed_s = self._clock()
            self._report_later(self.accounts)
            self._drop_expired(self.unix())

    def _next_asks(self) -> _Asks:
        asks = {name: waiting[:_MOST_ASKS_IN_A_BATCH] for name, waiting in self._asks.items()}
        self._asks = {name: rest for name, waiting in self._asks.items() if (rest := waiting[_MOST_ASKS_IN_A_BATCH:])}
        return asks

    def _next_batch(self, asks: _Asks) -> Batch:
        """Limits a batch's size, so that it neither stalls the event loop nor outlasts the timeout."""
        reports = [self._report(name, [wanted for wanted, _ in waiting]) for name, waiting in asks.items()]
        complete = 0
        for name in list(itertools.islice(self._due, _MOST_REPORTS_IN_A_BATCH)):
            if name not in self._reconciled:
                complete += 1
            if complete > _MOST_COMPLETE_IN_A_BATCH:
                break
            reports.append(self._report(name, []))
        self._batches += 1
        return Batch(
            prefix=self._prefix,
            run=self._run,
            number=self._batches,
            confirmed=self._confirmed_batch,
            lease_s=LEASE_S,
            keep_s=_KEEP_S,
            reports=reports,
        )

    def _report(self, name: str, wanted: list[Amount]) -> Report:
        self._due.pop(name, None)
        account = self.accounts[name]
        now_unix = self.unix()
        account.refill(now_unix)
        periods = [
            self._report_period(name, span.label, span.ends_unix - now_unix, account.terms.budgets.get(period, -1))
            for period, span in periods_at(now_unix).items()
        ]
        return Report(
            account=name,
            in_flight=account.in_flight,
            reserved_usd=account.reserved_usd,
            most_in_flight=account.terms.in_flight or 0,
            wanted=wanted,
            buckets=self._report_buckets(name),
            periods=periods,
        )

    def _report_period(self, name: str, label: str, left_s: float, budget: float) -> PeriodReport:
        tally = self._spending.tally(name, label)
        is_complete = name not in self._reconciled
        runs = tally.counters.keys() if is_complete else tally.counters.keys() & {self._run}
        return PeriodReport(
            label=label,
            left_s=left_s,
            budget=budget,
            known_usd=tally.spent_usd,
            counters={run: tally.counters[run].spent_usd for run in runs},
            is_complete=is_complete,
        )

    def _report_buckets(self, name: str) -> list[BucketReport]:
        account = self.accounts[name]
        rates = (account.terms.requests, account.terms.tokens)
        changes = self._bucket_changes.pop(name, (0, 0))
        return [
            BucketReport(
                size=rate.amount if rate else 0,
                rate=rate.amount / rate.window_s if rate else 0,
                change=change,
                least=drawn if self._is_alone else 0,
            )
            for rate, change, drawn in zip(rates, changes, account.drawn, strict=True)
        ]

    def _learn(self, report: Report, answer: Answer, *, was_alone: bool) -> None:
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
            account.drawn_at = self.unix()

    def _discount_reported(self, account: Account, spent_before: dict[str, float]) -> None:
        """Keeps this gateway's share as it was, while the others report what they spent of theirs.

        A share assumes that each of the others has spent `unshared_usd` too. What they report replaces that assumption.
        """
        others = max(1, self.sharers - 1)
        for label, unshared_usd in account.unshared_usd.items():
            reported_usd = account.spent.get(label, 0.0) - spent_before.get(label, 0.0)
            account.unshared_usd[label] = max(0.0, unshared_usd - reported_usd / others)

    def _merge(self, name: str, report: PeriodReport, answer: PeriodAnswer) -> None:
        tally = self._spending.tally(name, report.label)
        values = [*report.counters.items(), *answer.counters]
        changed = [counter for run, usd in values if (counter := tally.confirm(run, usd))]
        if self.journal:
            self.journal.save_soon(changed)
        agrees = math.isclose(tally.shared_usd, answer.total_usd, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
        if not agrees and not report.is_complete:
            self._reconciled.discard(name)
            self._due[name] = None

    def _go_down(self, error: Exception, asks: _Asks) -> None:
        was_up = self.is_up
        self._start_sharing_out()
        self.is_up = False
        if was_up:
            cause = quote(str(error), [self._sharing.password or ""]).rstrip(".") or "it did not answer in time"
            share = f"this gateway keeps to 1/{self.sharers} of each limit"
            course = share if self._sharing.when_down == "share" else "requests that have a limit are refused"
            self._say(f"Valkey is down: {cause}. Until it is back, {course}.")
        later = self._asks
        self._asks = {}
        for name, waiting in (*asks.items(), *later.items()):
            for wanted, then in waiting:
                self.take(name, wanted, then)

    def _come_up(self, reply: Reply) -> None:
        if not self.is_up or reply.is_behind:
            self._start_sharing_out()
            self._shares_until_s = self._clock() + _REJOIN_S
            self._report_later(self.accounts)
        if not self.is_up:
            self._say("Valkey is back.")
            self.is_up = True
        if reply.is_behind:
            self._say("Valkey has lost data, so this gateway restores the spending that it knows.")
            self._confirmed_batch = 0
            self._reconciled.clear()
        if reply.is_new:
            self._report_later(self.accounts)
        self.gateways = max(self.gateways, reply.gateways) if self._is_alone else reply.gateways
        if self.journal and self.journal.gateways != self.gateways:
            self.journal.gateways = self.gateways
            self.journal.save([])

    def _start_sharing_out(self) -> None:
        """Fixes the point from which this gateway's share is counted, in memory and on disk."""
        if self._is_alone:
            return
        for name in self.accounts:
            self._update_unshared(name)
        if self.journal:
            self.journal.save([])
