"""A running gateway: it starts the parts, passes their messages, reloads the settings, and drains."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from trilemma.errors import InputError, TrilemmaError
from trilemma.gateway import crew
from trilemma.gateway.dispatch.dispatcher import Dispatcher
from trilemma.gateway.dispatch.health import Health
from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.dispatch.scrapes import Scrapes
from trilemma.gateway.dispatch.visits import Visits
from trilemma.gateway.keys import Keyring, read_keyring
from trilemma.gateway.messages import (
    Concluded,
    Configure,
    Drain,
    Enter,
    Left,
    Made,
    Order,
    Query,
    Ready,
    Renew,
    Report,
    Said,
    ToWorker,
    Turned,
)
from trilemma.gateway.observe.live import Live, is_ready, live_of
from trilemma.gateway.observe.observer import Observer
from trilemma.gateway.pages import Pages, refusal
from trilemma.gateway.problems import OUR_FAULT
from trilemma.gateway.setup import Loaded, Setup

_TICK_S, _TICKS_A_ROUND = 0.05, 10
_NOT_OF_A_TICKET = (Turned, Query, Ready, Enter, Left, Concluded, Said, Made)
_NEED_A_RESTART = {"server": "server", "sharing": "valkey", "recording": "records", "tracing": "tracing"}


class Hub:
    def __init__(self, loaded: Loaded, load_again: Callable[[], Loaded], say: Callable[[str], None]) -> None:
        self.setup, self._access = loaded
        self._load_again, self._say = load_again, say
        self.is_stopping, self._is_drained = False, False
        self._keys, self._keys_stamp = self._read_keys()
        self._observer = Observer(self.setup, say)
        budgets, sharing = self.setup.server.budgets, self.setup.sharing
        self._journal = Journal(Path(budgets), say) if budgets else None
        self._shared = None
        if sharing:
            from trilemma.gateway.dispatch.shared import SharedLedger

            self._shared = SharedLedger(time.time, self._journal, sharing, say)
        ledger = self._shared or Ledger(time.time, self._journal)
        self.dispatcher = Dispatcher(self.setup, ledger, self._observer, say, time.monotonic)
        self.visits = Visits(self.dispatcher, self._observer.concluded, time.monotonic)
        self._health = Health(self.dispatcher)
        self._scrapes = Scrapes(self.dispatcher, lambda: self._renewal.access)
        self._pages = Pages(
            self.dispatcher, self._observer, self._health, self.live, lambda: self._is_ready, self._open_unix
        )
        self._workers, self._ready_workers = set[ToWorker](), set[ToWorker]()
        self._renewal, self._reload_error = Renew({}, {}), ""
        self._tasks, self._reloading, self.is_serving = set[asyncio.Task[None]](), asyncio.Lock(), asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        """Until it has been stopped, and has drained."""
        self._listener, count = listener, self.setup.server.workers
        self._renew()
        self._health.start()
        self._scrapes.start()
        if self._shared:
            await self._shared.exchange()
            self._spawn(self._shared.run())
        self._spawn(self._keep_time())
        try:
            work = crew.work_here if count == 1 else crew.work_elsewhere
            await asyncio.gather(*(work(self, listener) for _ in range(count)))
        finally:
            await self._close()

    def stop(self) -> None:
        """Asked twice, it ends open requests at once."""
        if self.is_stopping:
            self._drain(at_once=True)
            return
        self.is_stopping, bounds = True, self.setup.bounds
        self.say(f"Stopping. Open requests ({self._open:,}) have {bounds.drain_s:g} s to end.")
        asyncio.get_running_loop().call_later(bounds.drain_delay_s, self._drain)

    def reload(self) -> None:
        self._spawn(self._reload())

    def say(self, text: str) -> None:
        self._say(text)

    def live(self) -> Live:
        live = live_of(self.dispatcher, time.monotonic())
        live.ready, live.workers, live.reload_error = (
            self._is_ready,
            len(self._ready_workers),
            self._reload_error or None,
        )
        live.records_lost, live.open = self._observer.recorder.lost, self._open
        if self._shared:
            live.valkey_up, live.gateways = self._shared.is_up, self._shared.gateways
        return live

    def enrol(self, worker: ToWorker) -> None:
        self._workers.add(worker)
        worker.tell(Configure(self.setup))
        worker.tell(self._renewal)
        if self._is_drained:
            worker.tell(Drain())

    def dismiss(self, worker: ToWorker) -> None:
        self._workers.discard(worker)
        self._ready_workers.discard(worker)
        self.dispatcher.forget(worker)
        self.visits.forget(worker)

    def receive(self, worker: ToWorker, report: Report) -> None:
        if not isinstance(report, _NOT_OF_A_TICKET):
            self.dispatcher.receive(worker, report)
        elif isinstance(report, Enter | Left | Concluded):
            self.visits.receive(worker, report)
        elif isinstance(report, Said):
            self.say(report.text)
        elif isinstance(report, Made):
            for other in self._workers - {worker}:
                other.tell(report)
        elif isinstance(report, Turned):
            self._observer.metrics.turned_away[report.status] += 1
        elif isinstance(report, Query):
            self._spawn(self._answer(worker, report))
        else:
            self._ready_workers.add(worker)
            if len(self._ready_workers) == self.setup.server.workers:
                self.is_serving.set()

    @property
    def _open(self) -> int:
        return len(self.visits.open) + sum(not ticket.ask.inner for ticket in self.dispatcher.tickets.values())

    @property
    def _is_ready(self) -> bool:
        return is_ready(self.dispatcher) and not self.is_stopping

    def _drain(self, *, at_once: bool = False) -> None:
        self._is_drained = True
        self._listener.close()
        self._tell_all(Drain(at_once))

    def _tell_all(self, order: Order) -> None:
        for worker in self._workers:
            worker.tell(order)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, worker: ToWorker, query: Query) -> None:
        parts = [refusal(query, OUR_FAULT)]
        try:
            parts = await self._pages.answer(query)
        finally:
            worker.tell(parts[0])
        for part in parts[1:]:
            await asyncio.sleep(0)
            worker.tell(part)

    async def _keep_time(self) -> None:
        for ticks in itertools.count(1):
            await asyncio.sleep(_TICK_S)
            _run_chore(self.dispatcher.tick)
            _run_chore(self._observer.catch_up)
            if not ticks % _TICKS_A_ROUND:
                _run_chore(self._flush)
                _run_chore(self._renew)

    def _flush(self) -> None:
        self._observer.recorder.flush(time.time(), self._open_unix())

    def _open_unix(self) -> list[float]:
        """Lists the arrival times of the requests that have no record yet."""
        to_unix_s = time.time() - time.monotonic()
        asks = (ticket.ask for ticket in self.dispatcher.tickets.values())
        relayed = [ask.arrived_s + to_unix_s for ask in asks if not ask.inner]
        return relayed + [visit.entry.arrived_s + to_unix_s for visit in self.visits.open.values()]

    def _read_keys(self) -> tuple[Keyring, object]:
        stamp = _stamp_of(self.setup.keys)
        if not self.setup.keys:
            return Keyring({}, ""), stamp
        return read_keyring(Path(self.setup.keys)), stamp

    def _renew(self, *, always: bool = False) -> None:
        """New and revoked keys count without a reload."""
        if (stamp := _stamp_of(self.setup.keys)) != self._keys_stamp:
            try:
                self._keys, self._keys_stamp = self._read_keys()
            except InputError as error:
                self._keys_stamp = stamp
                self.say(f"The keys stay as they were: {error}")
        access = {name: get() for name, get in self._access.items()}
        if always or access != self._renewal.access or self._keys.tenants is not self._renewal.keys:
            self._renewal = Renew(access, self._keys.tenants, self._keys.secret)
            self._health.access = access
            self._tell_all(self._renewal)

    async def _reload(self) -> None:
        async with self._reloading:
            try:
                setup, access = await asyncio.to_thread(self._load_again)
                _check_changeable(self.setup, setup)
            except TrilemmaError as error:
                self._reload_error = str(error)
                self.say(f"Not reloaded, so the settings stay as they were: {error}")
                return
            self._observer.catch_up()
            gone = [name for name in self.setup.tenants if name and name not in setup.tenants]
            self.setup, self._access, self._reload_error = setup, access, ""
            self._tell_all(Configure(setup))
            self._renew(always=True)
            self._observer.configure(setup)
            self.dispatcher.configure(setup)
            self._health.start()
            self._scrapes.start()
            change = f" The keys of {', '.join(gone[:10])} no longer work." * bool(gone)
            self.say("Reloaded." + (change if setup.needs_keys else " It has no tenants, so it needs no key."))

    async def _close(self) -> None:
        self._health.stop()
        self._scrapes.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._observer.catch_up()
        self.dispatcher.replica_hours.bill()
        if self._shared:
            await self._shared.close()
        if self._journal:
            self._journal.close()
        self._observer.close()


def _run_chore(chore: Callable[[], None]) -> None:
    """Reports a fault in one chore of the clock, which must stop neither the clock nor the other chores."""
    try:
        chore()
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "the gateway's clock failed", "exception": error})


def _stamp_of(file: str | None) -> object:
    try:
        found = Path(file).stat() if file else None
    except OSError:
        return file
    return found and (file, found.st_ino, found.st_mtime_ns, found.st_size)


def _check_changeable(before: Setup, after: Setup) -> None:
    for field, section in _NEED_A_RESTART.items():
        if getattr(before, field) != getattr(after, field):
            old, new = before.server, after.server
            keys = [f"server.{key}" for key in old.__struct_fields__ if getattr(old, key) != getattr(new, key)]
            what = ", ".join(keys) or f"[{section}]"
            raise InputError(f"only a restart can change {what}")
