"""Charges the hours of replicas to accounts. It is told the time, and does no I/O.

A pool's account pays for every second in which a replica is in the settings, busy or idle. Each of a replica's seconds
is also divided equally among the tries that are on it then, and those shares are what tenants' budgets count. So the
tenants' shares add up to the pool's bill less its idle time. Gateways that share their accounts each take an equal
part of every second, since they all list the same replicas.
"""

from collections.abc import Callable, Iterable

from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.setup import Pool
from trilemma.policy.allowance import Amount


class _Replica:
    """`usd_a_try` is what a try would have been charged that had been on it from the start."""

    def __init__(self, account: str, now_s: float) -> None:
        self.account = account
        self.usd_a_second = 0.0
        self.tries = 0
        self.usd_a_try = 0.0
        self.unbilled_usd = 0.0
        self._counted_s = now_s

    def advance(self, now_s: float) -> None:
        usd = (now_s - self._counted_s) * self.usd_a_second
        self._counted_s = now_s
        self.unbilled_usd += usd
        if self.tries:
            self.usd_a_try += usd / self.tries


class ReplicaShare:
    """One try's share of a replica's time."""

    def __init__(self, replica: _Replica, clock: Callable[[], float]) -> None:
        self._replica = replica
        self._clock = clock
        replica.advance(clock())
        replica.tries += 1
        self._usd_before = replica.usd_a_try

    def usd(self) -> float:
        """Returns its cost so far."""
        self._replica.advance(self._clock())
        return self._replica.usd_a_try - self._usd_before

    def leave(self) -> None:
        self._replica.advance(self._clock())
        self._replica.tries -= 1


class ReplicaHours:
    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._clock = clock
        self._replicas: dict[str, _Replica] = {}
        self._hourly_usd: dict[str, float] = {}

    def configure(self, pools: Iterable[tuple[str, Pool]]) -> None:
        """Takes in each pool with its account. A replica that is gone costs nothing more, even while it drains."""
        self.bill()
        now_s = self._clock()
        earlier = self._replicas
        self._replicas = {}
        self._hourly_usd = {}
        for account, pool in pools:
            for backend in pool.backends if pool.replica_hour else ():
                self._replicas[backend.name] = earlier.pop(backend.name, _Replica(account, now_s))
                self._hourly_usd[backend.name] = pool.replica_hour or 0.0
        for replica in earlier.values():
            replica.usd_a_second = 0.0
        self.bill()

    def join(self, backend: str) -> ReplicaShare | None:
        """Starts a try on a backend. None if its time has no price."""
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
            replica.usd_a_second = self._hourly_usd[name] / 3600 / max(1, self._ledger.gateways)
        for account, usd in due_usd.items():
            # The time has passed, so no limit may deny it.
            self._ledger.accounts[account].hold(Amount())
            self._ledger.settle(account, Amount(), Amount(usd=usd))
