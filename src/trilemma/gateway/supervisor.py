"""Runs a gateway: it starts the parts, passes their messages, makes the operator's pages, reloads and drains."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from trilemma.errors import InputError, TrilemmaError
from trilemma.gateway.dispatch.dispatcher import AssistantAdmissions, Dispatcher
from trilemma.gateway.dispatch.health import HealthChecker, LoadScraper
from trilemma.gateway.dispatch.journal import Journal
from trilemma.gateway.dispatch.ledger import Ledger
from trilemma.gateway.keys import Keyring, read_keyring
from trilemma.gateway.messages import (
    INTERNAL_ERROR,
    AssistantTicketMessage,
    CredentialsUpdate,
    DispatcherMessage,
    Log,
    PageRequest,
    PageResponse,
    Problem,
    Rejected,
    SettingsUpdate,
    StartDrain,
    StoredIdCreated,
    TicketMessage,
    WorkerLink,
    WorkerMessage,
    WorkerReady,
    no_such_model,
)
from trilemma.gateway.metrics import (
    GatewayStatus,
    SharedResult,
    StatusPages,
    StatusSnapshot,
    can_serve,
    read_status,
    read_tenant_statuses,
    render_status_pages,
)
from trilemma.gateway.observer import Observer
from trilemma.gateway.proxy.bodies import MAX_MODEL_LENGTH
from trilemma.gateway.proxy.state import report_bug
from trilemma.gateway.proxy.worker import DirectLink, GatewayWorker, SocketLink, spawn_worker_process
from trilemma.gateway.setup import GatewaySetup, LoadedGateway, PoolCredentials
from trilemma.net.sockets import Clock

_TICK_S = 0.05
_TICKS_PER_FLUSH = 10
_RESPAWN_DELAY_S = 0.5
_MAX_LOGGED_TENANTS = 10

_PRIVATE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_HTML_HEADERS = _PRIVATE_HEADERS | {"content-type": "text/html; charset=utf-8", "refresh": "15"}
_METRICS_HEADERS = _PRIVATE_HEADERS | {"content-type": "text/plain; version=0.0.4; charset=utf-8"}


class Supervisor:
    """A gateway's main process. `load_again` reads the settings for a reload, and `log` writes to the operator."""

    def __init__(
        self,
        loaded: LoadedGateway,
        load_again: Callable[[], LoadedGateway],
        log: Callable[[str], None],
        clock: Clock = time.monotonic,
    ) -> None:
        self.setup = loaded.setup
        self._credential_sources = loaded.credential_sources
        self.is_serving = asyncio.Event()
        self._load_again = load_again
        self._log = log
        self._clock = clock
        self._is_stopping = False
        self._is_draining = False
        self._reload_lock = asyncio.Lock()
        self._reload_error: str | None = None
        self._workers: set[WorkerLink] = set()
        self._ready_workers: set[WorkerLink] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._credentials = CredentialsUpdate({}, {})
        self._keys_version = _read_file_version(self.setup.keys)
        self._keyring = self._read_keyring()

        self._observer = Observer(self.setup, log, clock)
        budgets_file = self.setup.server.budgets
        self._journal = Journal(Path(budgets_file), log) if budgets_file else None
        self._shared_ledger = None
        if self.setup.valkey:
            from trilemma.gateway.dispatch.shared_ledger import SharedLedger  # it imports Valkey's client

            self._shared_ledger = SharedLedger(time.time, self._journal, self.setup.valkey, log)
        ledger = self._shared_ledger or Ledger(time.time, self._journal)
        self.dispatcher = Dispatcher(self.setup, ledger, self._observer, log, clock)
        self._admissions = AssistantAdmissions(self.dispatcher, self._observer.on_assistant_concluded, clock)
        self._health = HealthChecker(self.dispatcher, self._get_pool_credentials, clock)
        self._scrapes = LoadScraper(self.dispatcher, self._get_pool_credentials, clock)
        self._metrics_page = SharedResult(self._render_metrics)
        self._status_pages = SharedResult(self._render_status)

    async def run(self, listener: socket.socket) -> None:
        """Serves until it has been stopped, and has drained."""
        self._listener = listener
        self._refresh_credentials()
        self._health.start()
        self._scrapes.start()
        if self._shared_ledger:
            await self._shared_ledger.exchange()
            self._spawn(self._shared_ledger.run())
        self._spawn(self._run_periodic_jobs())
        worker_count = self.setup.server.workers
        run_worker = self._run_local_worker if worker_count == 1 else self._run_worker_processes
        try:
            await asyncio.gather(*(run_worker() for _ in range(worker_count)))
        finally:
            await self._close()

    def stop(self) -> None:
        """Starts to drain, after the settings' delay. Called a second time, it ends the open requests at once."""
        if self._is_stopping:
            self._drain(at_once=True)
            return
        self._is_stopping = True
        limits = self.setup.connections
        self._log(f"Stopping. Open requests ({self._count_open_requests():,}) have {limits.drain_s:g} s to end.")
        asyncio.get_running_loop().call_later(limits.drain_delay_s, self._drain)

    def reload(self) -> None:
        """Starts to read the settings again. If they are not valid, the old ones stand."""
        self._spawn(self._reload())

    def current_status(self) -> GatewayStatus:
        """Returns the gateway's current state, without its tenants."""
        status = read_status(self.dispatcher, self._clock())
        status.ready = self._is_ready
        status.open = self._count_open_requests()
        status.workers = len(self._ready_workers)
        status.reload_error = self._reload_error
        status.records_lost = self._observer.recorder.lost
        if self._shared_ledger:
            status.valkey_up = self._shared_ledger.is_up
            status.gateways = self._shared_ledger.gateways
        return status

    # Workers

    async def _run_local_worker(self) -> None:
        link = DirectLink(self._receive)
        worker = GatewayWorker(self.setup, link.send, self._clock)
        link.to_worker = worker.receive
        self._add_worker(link)
        await worker.serve(self._listener.dup())
        self._remove_worker(link)

    async def _run_worker_processes(self) -> None:
        """Runs one worker's process, and replaces it whenever it dies."""
        while not self._is_stopping:
            link = SocketLink(WorkerMessage)
            link.on_message = partial(self._receive, link)
            process = await spawn_worker_process(link, self._listener)
            self._add_worker(link)
            await link.closed.wait()
            self._remove_worker(link)
            code = await process.wait()
            if self._is_stopping:
                return
            if not self.is_serving.is_set():
                raise RuntimeError(f"a worker could not start, and ended with exit code {code}")
            self._log(f"A worker died, with exit code {code}. Its requests are lost, and another takes its place.")
            await asyncio.sleep(_RESPAWN_DELAY_S)

    def _add_worker(self, worker: WorkerLink) -> None:
        self._workers.add(worker)
        worker.tell(SettingsUpdate(self.setup))
        worker.tell(self._credentials)
        if self._is_draining:
            worker.tell(StartDrain())

    def _remove_worker(self, worker: WorkerLink) -> None:
        self._workers.discard(worker)
        self._ready_workers.discard(worker)
        self.dispatcher.forget(worker)
        self._admissions.forget(worker)

    def _receive(self, worker: WorkerLink, message: WorkerMessage) -> None:
        """Takes a worker's message to the part that it is for."""
        if isinstance(message, TicketMessage):
            self.dispatcher.receive(worker, message)
        elif isinstance(message, AssistantTicketMessage):
            self._admissions.receive(worker, message)
        elif isinstance(message, Log):
            self._log(message.text)
        elif isinstance(message, StoredIdCreated):
            for other_worker in self._workers - {worker}:
                other_worker.tell(message)
        elif isinstance(message, Rejected):
            self._observer.metrics.add_rejection(message.status)
        elif isinstance(message, PageRequest):
            self._spawn(self._send_page(worker, message))
        elif isinstance(message, WorkerReady):
            self._ready_workers.add(worker)
            if len(self._ready_workers) == self.setup.server.workers:
                self.is_serving.set()

    def _broadcast(self, message: DispatcherMessage) -> None:
        for worker in self._workers:
            worker.tell(message)

    def _drain(self, *, at_once: bool = False) -> None:
        self._is_draining = True
        self._listener.close()
        self._broadcast(StartDrain(at_once))

    # Periodic jobs, reloads and the end

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_periodic_jobs(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_S)
            jobs: list[Callable[[], None]] = [self.dispatcher.tick, self._observer.process_finished]
            if tick % _TICKS_PER_FLUSH == 0:
                jobs += [self._flush_records, self._refresh_credentials]
            for job in jobs:
                try:
                    job()
                except Exception as error:  # a bug in one job must stop neither the loop nor the other jobs
                    report_bug(error, "a periodic job of the gateway failed")

    def _flush_records(self) -> None:
        self._observer.recorder.flush(time.time(), self._list_open_arrivals_unix())

    def _read_keyring(self) -> Keyring:
        return read_keyring(Path(self.setup.keys)) if self.setup.keys else Keyring({}, "")

    def _get_pool_credentials(self, pool_name: str) -> PoolCredentials:
        return self._credentials.pool_credentials[pool_name]

    def _refresh_credentials(self, *, always_send: bool = False) -> None:
        """Tells the workers of new or revoked keys and of renewed credentials, which need no reload."""
        keys_version = _read_file_version(self.setup.keys)
        if keys_version != self._keys_version:
            self._keys_version = keys_version
            try:
                self._keyring = self._read_keyring()
            except InputError as error:
                self._log(f"The keys stay as they were: {error}")
        by_pool = {pool: get_credentials() for pool, get_credentials in self._credential_sources.items()}
        if (
            always_send
            or by_pool != self._credentials.pool_credentials
            or self._keyring.tenants is not self._credentials.keys
        ):
            self._credentials = CredentialsUpdate(by_pool, self._keyring.tenants, self._keyring.secret)
            self._broadcast(self._credentials)

    async def _reload(self) -> None:
        async with self._reload_lock:
            try:
                setup, credential_sources = await asyncio.to_thread(self._load_again)
                _check_reloadable(self.setup, setup)
            except TrilemmaError as error:
                self._reload_error = str(error)
                self._log(f"Not reloaded, so the settings stay as they were: {error}")
                return
            self._observer.process_finished()
            previous = self.setup
            self.setup = setup
            self._credential_sources = credential_sources
            self._reload_error = None
            self._broadcast(SettingsUpdate(setup))
            self._refresh_credentials(always_send=True)
            self._observer.configure(setup)
            self.dispatcher.configure(setup)
            self._health.start()
            self._scrapes.start()
            self._log(_describe_reload(previous, setup))

    async def _close(self) -> None:
        self._health.stop()
        self._scrapes.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._observer.process_finished()
        self.dispatcher.replica_hours.bill()
        if self._shared_ledger:
            await self._shared_ledger.close()
        if self._journal:
            self._journal.close()
        self._observer.close()

    # Pages

    @property
    def _is_ready(self) -> bool:
        return can_serve(self.dispatcher) and not self._is_stopping

    def _list_open_arrivals_s(self) -> list[float]:
        """Returns the arrival times of the clients' requests that have no record yet."""
        requests = [ticket.request for ticket in self.dispatcher.tickets.values()]
        proxied = [request.arrived_s for request in requests if not request.inner_call]
        return proxied + [admission.request.arrived_s for admission in self._admissions.open.values()]

    def _list_open_arrivals_unix(self) -> list[float]:
        to_unix_s = time.time() - self._clock()
        return [arrived_s + to_unix_s for arrived_s in self._list_open_arrivals_s()]

    def _count_open_requests(self) -> int:
        return len(self._list_open_arrivals_s())

    async def _send_page(self, worker: WorkerLink, request: PageRequest) -> None:
        """Sends a page a part at a time. The client gets an error if making it fails or is cancelled."""
        parts = [_build_error_page(request, INTERNAL_ERROR)]
        try:
            parts = await self._build_page(request)
        finally:
            worker.tell(parts[0])
        for part in parts[1:]:
            await asyncio.sleep(0)
            worker.tell(part)

    async def _build_page(self, request: PageRequest) -> list[PageResponse]:
        """Returns a page in one or more parts, each small enough to send without holding up a stream."""
        if request.path == "/readyz":
            is_ready = self._is_ready
            return [_build_json_page(request, {"ready": is_ready}, 200 if is_ready else 503)]
        if request.path == "/metrics":
            return _build_page_parts(request, _METRICS_HEADERS, await self._metrics_page.get())
        if request.path.startswith("/models"):
            return [await self._build_models_page(request)]
        pages = await self._status_pages.get()
        if pages is None:
            return [_build_error_page(request, INTERNAL_ERROR)]
        if request.path == "/status":
            return _build_page_parts(request, _HTML_HEADERS, pages.html)
        return _build_page_parts(request, _PRIVATE_HEADERS, pages.json)

    async def _build_models_page(self, request: PageRequest) -> PageResponse:
        """Lists the models that the tenant may use, or one of them, with the fields of both OpenAI and Anthropic."""
        all_names = await self._health.model_names()
        tenant = self.setup.tenants.get(request.tenant)
        names = [name for name in all_names if tenant and tenant.may_use(name)]
        started_unix = self._observer.recorder.started_unix
        wanted = request.path.removeprefix("/models").removeprefix("/")
        if wanted and wanted in names:
            return _build_json_page(request, _describe_model(wanted, started_unix))
        if wanted:
            return _build_error_page(request, no_such_model(wanted[:MAX_MODEL_LENGTH]))
        listing = {
            "object": "list",
            "data": [_describe_model(name, started_unix) for name in names],
            "has_more": False,
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }
        return _build_json_page(request, listing)

    async def _render_metrics(self) -> list[bytes]:
        self._observer.process_finished()
        return await self._observer.metrics.render(self.current_status(), read_tenant_statuses(self.dispatcher))

    async def _render_status(self) -> StatusPages | None:
        self._observer.process_finished()
        open_unix = self._list_open_arrivals_unix()
        manifest, blocks = self._observer.recorder.recent_run(time.time())
        snapshot = StatusSnapshot(self.current_status(), manifest, blocks, open_unix)
        return await render_status_pages(snapshot, read_tenant_statuses(self.dispatcher))


def _read_file_version(file: str | None) -> object:
    """Returns a value that changes whenever the file does."""
    if not file:
        return None
    try:
        stat = Path(file).stat()
    except OSError:
        return file
    return file, stat.st_ino, stat.st_mtime_ns, stat.st_size


def _check_reloadable(before: GatewaySetup, after: GatewaySetup) -> None:
    """Raises InputError if the settings differ in something that only a restart can change."""
    server_before = msgspec.structs.asdict(before.server)
    server_after = msgspec.structs.asdict(after.server)
    changed_keys = [f"server.{key}" for key in server_before if server_before[key] != server_after[key]]
    if changed_keys:
        changed = ", ".join(changed_keys)
    elif before.valkey != after.valkey:
        changed = "[valkey]"
    elif before.records != after.records:
        changed = "[records]"
    elif before.tracing != after.tracing:
        changed = "[tracing]"
    else:
        return
    raise InputError(f"only a restart can change {changed}")


def _describe_reload(before: GatewaySetup, after: GatewaySetup) -> str:
    if not after.needs_keys:
        return "Reloaded. It has no tenants, so it needs no key."
    removed = [name for name in before.tenants if name and name not in after.tenants]
    if removed:
        return f"Reloaded. The keys of {', '.join(removed[:_MAX_LOGGED_TENANTS])} no longer work."
    return "Reloaded."


def _describe_model(name: str, created_unix: float) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "owned_by": "gateway",
        "created": int(created_unix),
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created_unix)),
    }


def _build_json_page(request: PageRequest, document: object, status: int = 200) -> PageResponse:
    return PageResponse(request.number, status, {}, msgspec.json.encode(document))


def _build_error_page(request: PageRequest, problem: Problem) -> PageResponse:
    return PageResponse(request.number, problem.status, problem.headers, problem.encode_body(request.api))


def _build_page_parts(request: PageRequest, headers: dict[str, str], parts: list[bytes]) -> list[PageResponse]:
    headers = headers | {"content-length": str(sum(map(len, parts)))}
    responses = [PageResponse(request.number, 200, headers, part, is_last=False) for part in parts]
    responses[-1].is_last = True
    return responses
