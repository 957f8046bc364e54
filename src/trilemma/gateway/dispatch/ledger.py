"""Keeps the accounts of tenants and pools on one machine, and charges replicas' time to them.

Spending is counted so that any two copies of it can be merged, in any order and any number of times. Each start of a
gateway is a run with a random id. A run only ever raises its own counters, so of two copies of a counter the larger is
the later one. An account's spending is the sum of its counters. Because no id is used twice, a gateway that starts
from a copied or restored file never writes to another gateway's counter.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping

from trilemma.gateway.dispatch.journal import Journal, SpendCounter
from trilemma.gateway.setup import Pool
from trilemma.policy.limits import Account, Amount, Denial, Limits, periods_at

OnAnswer = Callable[[Denial | None], None]
_DAY_S = 86_400


class Ledger:
    """The accounts of one gateway. Every `take` that is not denied must be followed by one `settle`."""

    gateways = 1  # that share these accounts

    def __init__(self, unix_clock: Callable[[], float], journal: Journal | None = None) -> None:
        self.unix_clock = unix_clock
        self.journal = journal
        self.accounts: dict[str, Account] = {}
        self._run = secrets.token_hex(6)
        self._spending = SpendingCounters(journal.loaded if journal else ())
        self._day = ""  # the label of the day on which expired periods were last dropped

    @property
    def can_serve(self) -> bool:
        return True

    @property
    def sharers(self) -> int:
        """Returns the number of gateways that divide each limit, because they cannot ask each other."""
        return 1

    @property
    def is_remote(self) -> bool:
        """Says whether another store decides, so that an account may have changed when its denial comes."""
        return False

    def configure(self, limits: Mapping[str, Limits]) -> None:
        """Adds accounts and changes their limits. One that is gone stays, since it may have requests in flight."""
        for name, account_limits in limits.items():
            if name not in self.accounts:
                self.accounts[name] = Account(account_limits)
                self._update_spent(name)
                self._update_unshared(name)
            account = self.accounts[name]
            account.limits = account_limits
            account.is_limited = account_limits.are_set
        if self.journal:
            self.journal.reserve_for(len(self.accounts))

    def take(self, name: str, wanted: Amount, on_answer: OnAnswer) -> None:
        """Reserves from an account, and calls `on_answer` with the denial or None. A subclass may answer later."""
        on_answer(self._take_locally(self.accounts[name], wanted, 1))

    def settle(self, name: str, held: Amount, used: Amount) -> None:
        """Ends a reservation, and charges what was really used."""
        self._settle_locally(name, held, used, 1)

    def spent_usd(self, name: str) -> dict[str, float]:
        """Returns what an account has spent in the current day and month."""
        spent = self.accounts[name].spent
        return {kind: spent.get(period.label, 0.0) for kind, period in periods_at(self.unix_clock()).items()}

    def _take_locally(self, account: Account, wanted: Amount, sharers: int) -> Denial | None:
        if account.is_limited:
            now_unix = self.unix_clock()
            if denial := account.find_denial(now_unix, wanted, sharers):
                return denial
            account.draw(now_unix, wanted.requests * sharers, wanted.tokens * sharers)
        account.hold(wanted)
        return None

    def _settle_locally(self, name: str, held: Amount, used: Amount, sharers: int) -> None:
        account = self.accounts[name]
        account.release(held)
        if account.is_limited:
            account.draw(
                self.unix_clock(), (used.requests - held.requests) * sharers, (used.tokens - held.tokens) * sharers
            )
        if used.usd > 0:
            self._charge(name, used.usd)

    def _charge(self, name: str, usd: float) -> None:
        now_unix = self.unix_clock()
        self._drop_expired(now_unix)
        self.accounts[name].spend(now_unix, usd)
        periods = periods_at(now_unix).values()
        counters = [self._spending.tally(name, period.label).add(self._run, usd) for period in periods]
        if self.journal:
            self.journal.save(counters)

    def _drop_expired(self, now_unix: float) -> None:
        """Forgets old days and months, once a day."""
        today = periods_at(now_unix)["day"].label
        if today == self._day:
            return
        self._day = today
        expired = self._spending.drop_expired(now_unix)
        for counter in expired:
            if account := self.accounts.get(counter.account):
                account.spent.pop(counter.period, None)
                account.unshared_usd.pop(counter.period, None)
        if self.journal:
            self.journal.forget(expired)

    def _update_spent(self, name: str) -> None:
        tallies = self._spending.tallies(name)
        self.accounts[name].spent = {label: tally.spent_usd for label, tally in tallies.items()}

    def _update_unshared(self, name: str) -> None:
        tallies = self._spending.tallies(name)
        unshared = {label: tally.spent_usd - tally.shared_usd for label, tally in tallies.items()}
        self.accounts[name].unshared_usd = unshared


class SpendingCounters:
    """Holds every counter that this gateway knows, its own and those of other gateways."""

    def __init__(self, counters: Iterable[SpendCounter]) -> None:
        self._tallies: dict[str, dict[str, PeriodTally]] = {}
        for counter in counters:
            self.tally(counter.account, counter.period).restore(counter)

    def tally(self, account: str, period: str) -> "PeriodTally":
        """Returns an account's tally for one period, which starts empty."""
        tallies = self.tallies(account)
        if period not in tallies:
            tallies[period] = PeriodTally(account, period)
        return tallies[period]

    def tallies(self, account: str) -> "dict[str, PeriodTally]":
        """Returns an account's tallies by the period's label."""
        return self._tallies.setdefault(account, {})

    def drop_expired(self, now_unix: float) -> list[SpendCounter]:
        """Removes the periods that ended before yesterday began. Yesterday stays in case the clock is set back."""
        yesterday = periods_at(now_unix - _DAY_S)
        dropped: list[SpendCounter] = []
        for tallies in self._tallies.values():
            for label in list(tallies):
                is_month = len(label) == len(yesterday["month"].label)
                oldest = yesterday["month"] if is_month else yesterday["day"]
                if label < oldest.label:
                    dropped.extend(tallies.pop(label).counters.values())
        return dropped


class PeriodTally:
    """Holds the counters of one account in one period, and their sums."""

    def __init__(self, account: str, period: str) -> None:
        self._account = account
        self._period = period
        self.counters: dict[str, SpendCounter] = {}
        self.spent_usd = 0.0
        self.shared_usd = 0.0

    def add(self, run: str, usd: float) -> SpendCounter:
        """Charges one run's counter, and returns it."""
        counter = self._counter(run)
        counter.spent_usd += usd
        self.spent_usd += usd
        return counter

    def confirm(self, run: str, usd: float) -> SpendCounter | None:
        """Merges a value that Valkey holds. Returns the counter if that changed it."""
        counter = self._counter(run)
        if usd <= counter.shared_usd:
            return None
        self.shared_usd += usd - counter.shared_usd
        counter.shared_usd = usd
        if usd > counter.spent_usd:
            self.spent_usd += usd - counter.spent_usd
            counter.spent_usd = usd
        return counter

    def restore(self, counter: SpendCounter) -> None:
        """Adds a counter that was loaded from the file."""
        self.counters[counter.run] = counter
        self.spent_usd += counter.spent_usd
        self.shared_usd += counter.shared_usd

    def _counter(self, run: str) -> SpendCounter:
        if run not in self.counters:
            self.counters[run] = SpendCounter(self._account, self._period, run)
        return self.counters[run]


class ReplicaHours:
    """Charges the hours of replicas to accounts.

    A pool's account pays for every second in which a replica is in the settings, busy or idle. Each of a replica's
    seconds is also divided equally among the attempts that are on it then, and those shares are what tenants' budgets
    count. So the tenants' shares add up to the pool's bill less its idle time. Gateways that share their accounts each
    take an equal part of every second, since they all list the same replicas.
    """

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._clock = clock
        self._replicas: dict[str, _ReplicaMeter] = {}
        self._hourly_usd: dict[str, float] = {}

    def configure(self, pools: Iterable[tuple[str, Pool]]) -> None:
        """Takes in each pool with its account. A replica that is gone costs nothing more, even while it drains."""
        self.bill()
        now_s = self._clock()
        earlier = self._replicas
        self._replicas = {}
        self._hourly_usd = {}
        for account, pool in pools:
            if not pool.replica_hour:
                continue
            for backend in pool.backends:
                self._replicas[backend.name] = earlier.pop(backend.name, _ReplicaMeter(account, now_s))
                self._hourly_usd[backend.name] = pool.replica_hour
        for replica in earlier.values():
            replica.usd_per_s = 0.0
        self.bill()

    def join(self, backend: str) -> "ReplicaShare | None":
        """Starts an attempt's share of a backend, or returns None if its time has no price."""
        replica = self._replicas.get(backend)
        return None if replica is None else ReplicaShare(replica, self._clock)

    def bill(self) -> None:
        """Charges each pool for its replicas' time since the last call."""
        now_s = self._clock()
        due_usd: dict[str, float] = {}
        for name, replica in self._replicas.items():
            replica.advance(now_s)
            due_usd[replica.account] = due_usd.get(replica.account, 0.0) + replica.unbilled_usd
            replica.unbilled_usd = 0.0
            replica.usd_per_s = self._hourly_usd[name] / 3600 / max(1, self._ledger.gateways)
        for account, usd in due_usd.items():
            # The time has passed, so no limit may deny it.
            self._ledger.accounts[account].hold(Amount())
            self._ledger.settle(account, Amount(), Amount(usd=usd))


class ReplicaShare:
    """One attempt's share of a replica's time."""

    def __init__(self, replica: "_ReplicaMeter", clock: Callable[[], float]) -> None:
        self._replica = replica
        self._clock = clock
        replica.advance(clock())
        replica.attempts += 1
        self._usd_before = replica.usd_per_attempt

    def usd(self) -> float:
        """Returns its cost so far."""
        self._replica.advance(self._clock())
        return self._replica.usd_per_attempt - self._usd_before

    def leave(self) -> None:
        self._replica.advance(self._clock())
        self._replica.attempts -= 1


class _ReplicaMeter:
    """One replica's running cost. `usd_per_attempt` is the share of an attempt that had been on it all along."""

    def __init__(self, account: str, now_s: float) -> None:
        self.account = account
        self.usd_per_s = 0.0
        self.attempts = 0
        self.usd_per_attempt = 0.0
        self.unbilled_usd = 0.0
        self._counted_s = now_s

    def advance(self, now_s: float) -> None:
        """Adds the cost of the time since the last call."""
        usd = (now_s - self._counted_s) * self.usd_per_s
        self._counted_s = now_s
        self.unbilled_usd += usd
        if self.attempts:
            self.usd_per_attempt += usd / self.attempts
