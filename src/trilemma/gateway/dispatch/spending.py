"""Counts spending so that any two copies of it can be merged, in any order and any number of times.

Each start of a gateway is a run with a random id. A run only ever raises its own counters, so of two copies of a
counter the larger is the later one. An account's spending is the sum of its counters. Because no id is used twice,
a gateway that starts from a copied or restored file never writes to another gateway's counter.
"""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from trilemma.policy.allowance import periods_at

# Version 1 of the file and of Valkey's keys has one total for each account and period. It becomes this run's counter.
VERSION_1_RUN = "v1"
_DAY_S = 86_400


class Counter(msgspec.Struct, eq=False, gc=False):
    """What one run charged to one account in one day or month. `shared_usd` is how much of it Valkey has confirmed."""

    account: str
    period: Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d{2}(-\d{2})?$")]  # checked in a file that was edited
    run: str
    spent_usd: float = 0.0
    shared_usd: float = 0.0


class Tally:
    """Holds the counters of one account in one period, and their sums."""

    def __init__(self, account: str, period: str) -> None:
        self._account = account
        self._period = period
        self.counters: dict[str, Counter] = {}
        self.spent_usd = 0.0
        self.shared_usd = 0.0

    def add(self, run: str, usd: float) -> Counter:
        counter = self._counter(run)
        counter.spent_usd += usd
        self.spent_usd += usd
        return counter

    def confirm(self, run: str, usd: float) -> Counter | None:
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

    def restore(self, counter: Counter) -> None:
        self.counters[counter.run] = counter
        self.spent_usd += counter.spent_usd
        self.shared_usd += counter.shared_usd

    def _counter(self, run: str) -> Counter:
        if run not in self.counters:
            self.counters[run] = Counter(self._account, self._period, run)
        return self.counters[run]


class Spending:
    """Holds every counter that this gateway knows, its own and those of other gateways."""

    def __init__(self, counters: Iterable[Counter]) -> None:
        self._tallies: dict[str, dict[str, Tally]] = {}
        for counter in counters:
            self.tally(counter.account, counter.period).restore(counter)

    def tally(self, account: str, period: str) -> Tally:
        tallies = self.tallies(account)
        if period not in tallies:
            tallies[period] = Tally(account, period)
        return tallies[period]

    def tallies(self, account: str) -> dict[str, Tally]:
        """Returns an account's tallies by the period's label."""
        return self._tallies.setdefault(account, {})

    def drop_expired(self, now_unix: float) -> list[Counter]:
        """Removes the periods that ended before yesterday began. Yesterday stays in case the clock is set back."""
        yesterday = periods_at(now_unix - _DAY_S)
        dropped: list[Counter] = []
        for tallies in self._tallies.values():
            for label in list(tallies):
                is_month = len(label) == len(yesterday["month"].label)
                oldest = yesterday["month"] if is_month else yesterday["day"]
                if label < oldest.label:
                    dropped.extend(tallies.pop(label).counters.values())
        return dropped
