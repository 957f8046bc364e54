"""The gateway as it is at this moment. The status page and the metrics both show this."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.fleet import Group
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.pressure import name_of
from trilemma.gateway.dispatch.tickets import account_of
from trilemma.gateway.setup import Pool


class Money(msgspec.Struct, kw_only=True):
    """In US dollars, by the period. Without any price, what was spent is unknown."""

    spent_usd: dict[str, float | None]
    budget_usd: dict[str, float]
    reserved_usd: float


class TenantNow(Money, kw_only=True):
    """`projected_month_usd` is what a month would cost at the pace of the scoreboard's window."""

    in_flight: int
    waiting: int
    projected_month_usd: float | None = None


class BackendNow(msgspec.Struct, kw_only=True):
    state: str
    in_flight: int
    slots: int | None
    faults: int


class PoolNow(Money, kw_only=True):
    backends: dict[str, BackendNow]
    demand: float
    desired_replicas: int | None


class LadderNow(msgspec.Struct):
    pressure: float | None
    steps: list[str]


class Live(msgspec.Struct, kw_only=True):
    """`open` counts requests that wait or are being served."""

    ready: bool
    open: int
    waiting: int
    tenants: dict[str, TenantNow]
    pools: dict[str, PoolNow]
    ladders: dict[str, LadderNow]
    workers: int = 1
    valkey_up: bool | None = None
    gateways: int = 1
    reload_error: str | None = None
    records_lost: int = 0


def live_of(dispatcher: Dispatcher, now_s: float) -> Live:
    """Gives all but the tenants, which may be too many to read at once."""
    ledger, pressure = dispatcher.ledger, dispatcher.pressure
    return Live(
        ready=is_ready(dispatcher),
        open=len(dispatcher.tickets),
        waiting=len(dispatcher.queue),
        tenants={},
        pools={name: _pool(ledger, group, now_s) for name, group in dispatcher.groups.items()},
        ladders={
            name_of(home): LadderNow(_finite(pressure.levels.get(home, 0.0)), [own.relief for own in ladder.active])
            for home, ladder in pressure.ladders.items()
        },
    )


def tenants_of(dispatcher: Dispatcher) -> Iterator[tuple[str, TenantNow]]:
    """Reads one tenant at a time. Requests and reloads may come between two of them."""
    pools = dispatcher.setup.pools
    waiting = dict.fromkeys(dispatcher.setup.tenants, 0)
    for tickets in dispatcher.queue.lines.values():
        name = next(iter(tickets)).tenant.name
        waiting[name] = waiting.get(name, 0) + len(tickets)
    for name, count in waiting.items():
        yield name, _tenant(dispatcher.ledger, account_of(name), count, pools)


def is_ready(dispatcher: Dispatcher) -> bool:
    is_any_up = any(member.is_up for group in dispatcher.groups.values() for member in group.members)
    return is_any_up and dispatcher.ledger.can_serve


def _money(ledger: Ledger, name: str, pools: Iterable[Pool]) -> Money:
    account, is_priced = ledger.accounts[name], any(pool.prices or pool.list_prices for pool in pools)
    spent = {period: round(usd, 9) if is_priced else None for period, usd in ledger.spent_usd(name).items()}
    budgets = {str(period): usd for period, usd in account.terms.budgets.items()}
    return Money(spent_usd=spent, budget_usd=budgets, reserved_usd=round(account.reserved_usd, 9))


def _tenant(ledger: Ledger, name: str, waiting: int, pools: Iterable[Pool]) -> TenantNow:
    money = msgspec.structs.asdict(_money(ledger, name, pools))
    return TenantNow(in_flight=ledger.accounts[name].in_flight, waiting=waiting, **money)


def _pool(ledger: Ledger, group: Group, now_s: float) -> PoolNow:
    backends = {
        own.name: BackendNow(
            state=own.state(now_s),
            in_flight=len(own.tickets),
            slots=None if own.slots == math.inf else int(own.slots),
            faults=own.faults,
        )
        for own in group.members
    }
    money = msgspec.structs.asdict(_money(ledger, group.account, [group.pool]))
    return PoolNow(backends=backends, demand=group.demand.average, desired_replicas=group.desired_replicas(), **money)


def _finite(value: float) -> float | None:
    return round(value, 4) if math.isfinite(value) else None
