"""Keeps the accounts of tenants and pools, on one machine."""

import secrets
from collections.abc import Callable, Mapping

from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.spending import Spending
from trilemma.policy.allowance import Account, Amount, Denial, Terms, periods_at

Then = Callable[[Denial | None], None]


class Ledger:
    """Every `take` that is not denied must be followed by one `settle`."""

    gateways = 1  # that share these accounts

    def __init__(self, unix: Callable[[], float], journal: Journal | None = None) -> None:
        self.unix = unix
        self.journal = journal
        self.accounts: dict[str, Account] = {}
        self._run = secrets.token_hex(6)
        self._spending = Spending(journal.loaded if journal else ())
        self._day = ""  # the label of the day on which expired periods were last dropped

    @property
    def can_serve(self) -> bool:
        return True

    @property
    def sharers(self) -> int:
        """Returns the number of gateways that divide each limit, because they cannot ask each other."""
        return 1

    @property
    def answers_late(self) -> bool:
        """Says whether another store decides, so that an account may have changed when its denial comes."""
        return False

    def configure(self, terms: Mapping[str, Terms]) -> None:
        """Adds accounts and changes their terms. One that is gone stays, since it may have requests in flight."""
        for name, account_terms in terms.items():
            if name not in self.accounts:
                self.accounts[name] = Account(account_terms)
                self._update_spent(name)
                self._update_unshared(name)
            account = self.accounts[name]
            account.terms = account_terms
            account.is_limited = account_terms.are_set
        if self.journal:
            self.journal.reserve_for(len(self.accounts))

    def take(self, name: str, wanted: Amount, then: Then) -> None:
        then(self._take_here(self.accounts[name], wanted, 1))

    def settle(self, name: str, held: Amount, used: Amount) -> None:
        self._settle_here(name, held, used, 1)

    def spent_usd(self, name: str) -> dict[str, float]:
        spent = self.accounts[name].spent
        return {period: spent.get(span.label, 0.0) for period, span in periods_at(self.unix()).items()}

    def _take_here(self, account: Account, wanted: Amount, sharers: int) -> Denial | None:
        if account.is_limited:
            if denial := account.denial(now_unix := self.unix(), wanted, sharers):
                return denial
            account.draw(now_unix, wanted.requests * sharers, wanted.tokens * sharers)
        account.hold(wanted)
        return None

    def _settle_here(self, name: str, held: Amount, used: Amount, sharers: int) -> None:
        account = self.accounts[name]
        account.release(held)
        if account.is_limited:
            account.draw(self.unix(), (used.requests - held.requests) * sharers, (used.tokens - held.tokens) * sharers)
        if used.usd > 0:
            self._charge(name, used.usd)

    def _charge(self, name: str, usd: float) -> None:
        now_unix = self.unix()
        self._drop_expired(now_unix)
        self.accounts[name].spend(now_unix, usd)
        spans = periods_at(now_unix).values()
        counters = [self._spending.tally(name, span.label).add(self._run, usd) for span in spans]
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
