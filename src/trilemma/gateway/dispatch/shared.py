"""The accounts, shared among gateways through Valkey or Redis.

One script runs at a time, with all that has piled up since the last. While the store is down, each gateway keeps to
its share of what was left, or refuses. What it spent meanwhile is added when the store is back, even if that came back
empty.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from time import monotonic
from typing import Any

import msgspec
from valkey.exceptions import ValkeyError

from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger, Then
from trilemma.gateway.setup import Sharing
from trilemma.net.stores import client_of
from trilemma.policy.allowance import Amount, Denial, Span, periods_at
from trilemma.text import quote

LEASE_S = 10.0
_BEAT_S, _REJOIN_S, _REFRESHED_A_SECOND = 0.5, 2.0, 100
_KEEP_S, _MOST_IN_A_BATCH = 62 * 86_400, 500
_Asks = dict[str, list[tuple[Amount, Then]]]


@dataclass
class _Told:
    """Of one account, by the period's label: what this process spent, how much of that the store has, and its total."""

    own: dict[str, float] = field(default_factory=dict)
    told: dict[str, float] = field(default_factory=dict)
    known: dict[str, float] = field(default_factory=dict)
    changes: tuple[int, int] = (0, 0)  # to the buckets


class SharedLedger(Ledger):
    def __init__(
        self, unix: Callable[[], float], journal: Journal | None, sharing: Sharing, say: Callable[[str], None]
    ) -> None:
        super().__init__(unix, journal)
        self._sharing, self._say, self._name = sharing, say, secrets.token_hex(6)
        self._store = client_of(sharing.url, sharing.password, sharing.ca)
        self._script = self._store.register_script(files(__package__).joinpath("shared.lua").read_text())
        self.is_up, self.gateways = True, sharing.gateways
        self._shares_until_s = self._refreshed_s = 0.0
        self._asks: _Asks = {}
        self._told: dict[str, _Told] = {}
        self._changed, self._wake = set[str](), asyncio.Event()

    @property
    def can_serve(self) -> bool:
        return self.is_up or self._sharing.when_down == "share"

    @property
    def _is_alone(self) -> bool:
        """Also just after an outage, until the others have had time to say what they hold."""
        return not self.is_up or monotonic() < self._shares_until_s

    def take(self, name: str, wanted: Amount, then: Then) -> None:
        account = self.accounts[name]
        self._changed.add(name)
        if not account.is_limited or (account.terms.tokens and wanted.tokens > account.terms.tokens.amount):
            then(self._take_here(account, wanted, 1))
        elif not self.can_serve:
            then(Denial("ledger", 1.0))
        elif self._is_alone:
            then(self._take_here(account, wanted, self.gateways))
        else:
            self._asks.setdefault(name, []).append((wanted, then))
            self._wake.set()

    def settle(self, name: str, held: Amount, used: Amount) -> None:
        told = self._told_of(name)
        self._settle_here(name, held, used, self.gateways if self._is_alone else 1)
        if used.usd:
            told.own = {own.label: told.own.get(own.label, 0.0) + used.usd for own in periods_at(self.unix()).values()}
        if not self._is_alone:
            requests, tokens = told.changes
            told.changes = requests + used.requests - held.requests, tokens + used.tokens - held.tokens
        self._changed.add(name)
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
        await self.exchange()
        with contextlib.suppress(ValkeyError, OSError):
            async with asyncio.timeout(self._sharing.timeout_s):
                await self._store.zrem(self._key("gateways"), self._name)
                await self._store.aclose()

    async def exchange(self) -> None:
        if self._is_alone or monotonic() - self._refreshed_s > max(_BEAT_S, len(self.accounts) / _REFRESHED_A_SECOND):
            self._changed, self._refreshed_s = set(self.accounts), monotonic()
        asks = {name: waiting[:_MOST_IN_A_BATCH] for name, waiting in self._asks.items()}
        self._asks = {name: rest for name, waiting in self._asks.items() if (rest := waiting[_MOST_IN_A_BATCH:])}
        names, self._changed, spans = list(self._changed | set(asks)), set(), list(periods_at(self.unix()).values())
        was_alone, reports = self._is_alone, [self._report(name, asks.get(name, [])) for name in names]
        batch = {"gateway": self._name, "lease_s": LEASE_S, "keep_s": _KEEP_S, "reports": reports}
        try:
            async with asyncio.timeout(self._sharing.timeout_s):
                keys = [self._key("gateways"), *map(self._key, names)]
                is_new, gateways, answers = await self._script(keys, [msgspec.json.encode(batch)])
        except (ValkeyError, OSError) as error:
            self._go_down(error, asks)
            return
        self._come_up(gateways, is_new=bool(is_new))
        for name, report, (_, totals, drawn) in zip(names, reports, answers, strict=True):
            self._learn(name, report, spans, totals, None if was_alone else drawn)
        for name, (verdicts, _, _) in zip(names, answers, strict=True):
            for (wanted, then), (limit, wait_s) in zip(asks.get(name, ()), verdicts, strict=True):
                if not limit:
                    self.accounts[name].hold(wanted)
                lasts = limit == b"spent"
                then(Denial("budget" if lasts else limit.decode(), float(wait_s), lasts) if limit else None)
        if self._asks:
            self._wake.set()

    def _key(self, name: str) -> str:
        return f"{{{self._sharing.prefix}}}:v1:{name}"  # another layout gets another number

    def _told_of(self, name: str) -> _Told:
        if name not in self._told:
            self._told[name] = _Told(known=dict(self.accounts[name].spent))
        return self._told[name]

    def _report(self, name: str, asks: list[tuple[Amount, Then]]) -> dict[str, Any]:
        account, told, now_unix = self.accounts[name], self._told_of(name), self.unix()
        terms, changes, told.changes = account.terms, told.changes, (0, 0)
        account.refill(now_unix)
        return {
            "in_flight": account.in_flight,
            "reserved_usd": account.reserved_usd,
            "most_in_flight": terms.in_flight or 0,
            "wanted": [wanted for wanted, _ in asks],
            "buckets": [
                {"size": rate.amount if rate else 0, "rate": rate.amount / rate.window_s if rate else 0}
                | {"change": change, "least": drawn * self._is_alone}
                for rate, change, drawn in zip((terms.requests, terms.tokens), changes, account.drawn, strict=True)
            ],
            "periods": [
                {"label": span.label, "left_s": span.ends_unix - now_unix, "budget": terms.budgets.get(period, -1)}
                | {kind: getattr(told, kind).get(span.label, 0.0) for kind in ("own", "told", "known")}
                for period, span in periods_at(now_unix).items()
            ],
        }

    def _learn(self, name: str, report: Any, spans: list[Span], totals: list[bytes], drawn: list[bytes] | None) -> None:
        """More may have been spent here since the report left."""
        account, told = self.accounts[name], self._told[name]
        told.told = {period["label"]: period["own"] for period in report["periods"]}
        told.known = {label: float(total) for label, total in zip(told.told, totals, strict=True)}
        since = {label: usd - told.told.get(label, 0.0) for label, usd in told.own.items()}
        spent = {label: told.known.get(label, 0.0) + since.get(label, 0.0) for label in (*told.known, *since)}
        if self.journal and any(usd > account.spent.get(label, 0.0) + 1e-9 for label, usd in spent.items()):
            self.journal.note(name, spent)
        account.spent, account.unshared_usd = spent, since
        if drawn is not None:
            account.drawn, account.drawn_at = list(map(float, drawn)), self.unix()

    def _go_down(self, error: Exception, asks: _Asks) -> None:
        if self.is_up:
            cause = quote(str(error), [self._sharing.password or ""]).rstrip(".") or "it did not answer in time"
            share = f"this gateway keeps to 1/{self.gateways} of each limit"
            course = share if self._sharing.when_down == "share" else "requests that have a limit are refused"
            self._say(f"Valkey is down: {cause}. Until it is back, {course}.")
        self.is_up, later, self._asks = False, self._asks, {}
        for name, waiting in (*asks.items(), *later.items()):
            for wanted, then in waiting:
                self.take(name, wanted, then)

    def _come_up(self, gateways: int, *, is_new: bool) -> None:
        if not self.is_up:
            self._say("Valkey is back.")
            self.is_up, self._shares_until_s = True, monotonic() + _REJOIN_S
        if is_new:
            self._changed = set(self.accounts)
        self.gateways = max(self.gateways, gateways) if self._is_alone else gateways
