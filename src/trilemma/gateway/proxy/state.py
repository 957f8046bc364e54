"""What all requests of one worker share: its settings, keys, backends, assistants and open requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from trilemma.assistant.settings import AssistantSettings
from trilemma.errors import TrilemmaError
from trilemma.gateway.isolation import Isolation, RecentIds
from trilemma.gateway.keys import hash_key
from trilemma.gateway.messages import (
    BAD_KEY,
    CredentialsUpdate,
    Log,
    Problem,
    ProblemError,
    TicketDecision,
    WorkerMessage,
    overloaded,
)
from trilemma.gateway.proxy.outbound import Destination
from trilemma.gateway.setup import ANONYMOUS_TENANT, Backend, GatewaySetup, Pool, Tenant
from trilemma.gateway.upstream import Upstream
from trilemma.net.sockets import Clock
from trilemma.policy.backends import Balancer
from trilemma.records.record import Failure

if TYPE_CHECKING:
    from trilemma.assistant.pipeline import Assistant

_LOAD_RETRY_S = 10.0
_CLOSE_TIMEOUT_S = 5.0
_BUFFERS_FULL = overloaded("gateway_overloaded", "The gateway holds too many large requests.")
_ASSISTANT_UNAVAILABLE = Problem(
    503,
    "assistant_unavailable",
    "This assistant could not be loaded.",
    Failure.SERVER_ERROR,
    retry_after_s=_LOAD_RETRY_S,
)


class OpenRequest(Protocol):
    """A request that has a ticket, as its worker sees it."""

    def on_decision(self, decision: TicketDecision) -> None:
        """Acts on a message from the dispatcher."""

    def check_deadlines(self, now_s: float) -> None:
        """Acts on the deadlines that have passed."""

    def fail(self, problem: Problem) -> None:
        """Ends the request with an error, unless it has already ended."""


class WorkerState:
    """One worker's state. `send` takes a message to the dispatcher."""

    def __init__(self, setup: GatewaySetup, send: Callable[[WorkerMessage], None], clock: Clock) -> None:
        self.send = send
        self.clock = clock
        self.requests: dict[str, OpenRequest] = {}  # by ticket
        self.destinations: dict[str, Destination] = {}  # by the backend's name
        self.last_output_s: dict[str, float] = {}  # when each backend last gave output for a stream of this worker
        self.recent_ids = RecentIds(send)
        self.assistants = AssistantRegistry(self.log)
        self.is_stopped = False  # the drain is over
        self.buffered_bytes = 0
        self._buffered_by_tenant: dict[str, int] = {}
        self._credentials = CredentialsUpdate({}, {})
        self.configure(setup)

    def configure(self, setup: GatewaySetup) -> None:
        """Takes new settings. The connections to a backend that has not changed are kept."""
        self.setup = setup
        self._anonymous_tenant = setup.tenants.get(ANONYMOUS_TENANT)
        self._tenants_by_key: dict[str | None, Tenant] = {}
        self.isolation = Isolation(setup, self._credentials.secret, self.log, self.recent_ids)
        all_limits = [tenant.limits for tenant in setup.tenants.values()] + [pool.limits for pool in setup.pools]
        self.has_token_limits = any(limits.tokens or limits.budgets for limits in all_limits)
        self.uses_prefix_affinity = any(pool.balancer is Balancer.PREFIX_AFFINITY for pool in setup.pools)

        previous = self.destinations
        self.destinations = {}
        for pool in setup.pools:
            for backend in pool.backends:
                if _has_same_address(previous.get(backend.name), pool, backend):
                    upstream = previous.pop(backend.name).upstream
                else:
                    upstream = Upstream(backend, pool.ca, self.clock)
                self.destinations[backend.name] = Destination(pool, backend, upstream)
        self.assistants.configure(setup.assistants)
        for removed in previous.values():
            removed.upstream.retire()

    def update_credentials(self, credentials: CredentialsUpdate) -> None:
        """Takes the clients' keys and the pools' credentials."""
        if credentials.secret != self._credentials.secret:
            self.isolation = Isolation(self.setup, credentials.secret, self.log, self.recent_ids)
        self._credentials = credentials
        self._tenants_by_key = {}
        for destination in self.destinations.values():
            destination.update_credentials(credentials.pool_credentials[destination.pool.name])

    def authenticate(self, key: str | None) -> Tenant:
        """Returns the tenant that has this API key, or raises ProblemError."""
        if tenant := self._anonymous_tenant or self._tenants_by_key.get(key):
            return tenant
        name = self._credentials.keys.get(hash_key((key or "").encode("latin-1")))
        if not name or name not in self.setup.tenants:
            raise ProblemError(BAD_KEY)
        tenant = self.setup.tenants[name]
        self._tenants_by_key[key] = tenant
        return tenant

    def is_operator_key(self, key: str) -> bool:
        """Returns whether the key exists and belongs to no tenant."""
        return self._credentials.keys.get(hash_key(key.encode("latin-1")), "") is None

    def reserve_bytes(self, tenant: str, size: int) -> None:
        """Counts bytes of a request that is being read or waits for output. Raises ProblemError if there is no room.

        If there are several tenants, one of them may take half of the room.
        """
        limits = self.setup.connections
        tenant_bytes = self._buffered_by_tenant.get(tenant, 0) + size
        is_over_share = tenant_bytes > limits.max_buffered / 2 and tenant_bytes > limits.max_body
        if (is_over_share and len(self.setup.tenants) > 1) or self.buffered_bytes + size > limits.max_buffered:
            raise ProblemError(_BUFFERS_FULL)
        self.buffered_bytes += size
        self._buffered_by_tenant[tenant] = tenant_bytes

    def release_bytes(self, tenant: str, size: int) -> None:
        """Gives back what `reserve_bytes` took."""
        if size:
            self.buffered_bytes -= size
            self._buffered_by_tenant[tenant] -= size

    def log(self, text: str) -> None:
        """Writes a line to the operator's log."""
        self.send(Log(text))


def _has_same_address(destination: Destination | None, pool: Pool, backend: Backend) -> bool:
    if destination is None:
        return False
    known = destination.backend
    return known.url == backend.url and known.proxy == backend.proxy and destination.pool.ca == pool.ca


def report_bug(error: Exception, message: str = "a request failed") -> None:
    """Logs an unexpected exception that was caught so that other work could go on."""
    asyncio.get_running_loop().call_exception_handler({"message": message, "exception": error})


class AssistantRegistry:
    """A worker's assistants, by name. Each stays, with its cache, until its settings change."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self.by_name: dict[str, LoadedAssistant] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    def configure(self, assistants: Mapping[str, AssistantSettings]) -> None:
        """Loads the assistants that are new or changed, and retires those that they replace."""
        previous = self.by_name
        self.by_name = {}
        for name, settings in assistants.items():
            if name in previous and previous[name].settings == settings:
                self.by_name[name] = previous.pop(name)
            else:
                self.by_name[name] = LoadedAssistant(settings, self._log)
        for removed in previous.values():
            self._retiring.add(removed.task)
            removed.task.add_done_callback(self._retiring.discard)
            removed.retire()

    async def wait_until_loaded(self) -> None:
        """Waits until each assistant has been loaded or has failed to load."""
        for loaded in list(self.by_name.values()):
            await loaded.load_attempted.wait()

    async def close(self) -> None:
        """Retires every assistant, and waits a short while for them to stop."""
        self.configure({})
        if self._retiring:
            await asyncio.wait(self._retiring, timeout=_CLOSE_TIMEOUT_S)


class LoadedAssistant:
    """Loads one assistant on a thread, tries again if that fails, and runs it until it is retired and unused."""

    def __init__(self, settings: AssistantSettings, log: Callable[[str], None]) -> None:
        self.settings = settings
        self.load_attempted = asyncio.Event()
        self._log = log
        self._assistant: Assistant | None = None
        self._users = 0
        self._is_retired = False
        self.task = asyncio.create_task(self._run())

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator["Assistant"]:
        """Yields the assistant. After a reload a request waits for the new one, and is never served by the old."""
        self._users += 1
        try:
            await self.load_attempted.wait()
            if self._assistant is None:
                raise ProblemError(_ASSISTANT_UNAVAILABLE)
            yield self._assistant
        finally:
            self._users -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        """Stops the assistant once no request uses it."""
        self._is_retired = True
        if not self._users:
            self.load_attempted.set()
            self.task.cancel()

    async def _run(self) -> None:
        from trilemma.assistant.pipeline import build_assistant  # slow to import, and most gateways have no assistant

        while True:
            try:
                self._assistant = await asyncio.to_thread(build_assistant, self.settings)
                self.load_attempted.set()
                await self._assistant.run()
                return
            except Exception as error:
                self._assistant = None
                self.load_attempted.set()
                cause = str(error) if isinstance(error, TrilemmaError) else repr(error)
                self._log(f"The assistant {self.settings.name} refuses its requests until it can be loaded: {cause}")
                await asyncio.sleep(_LOAD_RETRY_S)
