"""The accounts of tenants and pools, on one machine."""

from collections.abc import Callable, Mapping

from trilemma.gateway.dispatch.journal import Journal
from trilemma.policy.allowance import Account, Amount, Denial, Terms, periods_at

Then = Callable[[Denial | None], None]


class Ledger:
    """Every `take` that is not denied must be followed by one `settle`."""

    def __init__(self, unix: Callable[[], float], journal: Journal | None = None) -> None:
        self.unix, self.journal = unix, journal
        self.accounts: dict[str, Account] = {}

    @property
    def can_serve(self) -> bool:
        return True

    def configure(self, terms: Mapping[str, Terms]) -> None:
        """An account that is gone stays, since it may have requests in flight or come back."""
        for name, own in terms.items():
            if (account := self.accounts.get(name)) is None:
                self.accounts[name] = account = Account(own)
                account.spent = dict(self.journal.spent.get(name, {})) if self.journal else {}
            account.terms, account.is_limited = own, own.are_set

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
        if used.usd:
            account.spend(self.unix(), used.usd)
            if self.journal:
                self.journal.note(name, account.spent)
