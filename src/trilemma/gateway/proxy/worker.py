"""A worker's life: it starts, serves, checks deadlines and drains, in the supervisor's process or in its own.

With one worker, messages to and from the dispatcher are plain calls (`DirectLink`). With several, each worker is a
process that runs this module, shares the listening socket, and sends its messages over a `SocketLink`. Both links keep
the order of messages.
"""

import asyncio
import contextlib
import gc
import math
import signal
import socket
import ssl
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import msgspec
import uvloop

from trilemma.errors import InputError
from trilemma.gateway.messages import (
    INTERNAL_ERROR,
    SHUTTING_DOWN,
    CredentialsUpdate,
    DispatcherMessage,
    PageResponse,
    SettingsUpdate,
    StartDrain,
    StoredIdCreated,
    TicketDecision,
    WorkerLink,
    WorkerMessage,
    WorkerReady,
)
from trilemma.gateway.proxy.routes import Router, build_server_limits
from trilemma.gateway.proxy.state import WorkerState, report_bug
from trilemma.gateway.settings import ListenerSettings
from trilemma.gateway.setup import GatewaySetup
from trilemma.net.sockets import Clock

_DEADLINE_CHECK_S = 0.1
_CONNECTIONS_PER_CHECK = 1000  # with more connections than this, the checks are spaced out
_FINAL_FLUSH_S = 0.2  # for the errors of requests that outlasted the drain to reach their clients
_LENGTH_BYTES = 4
_encode = msgspec.msgpack.Encoder().encode


class GatewayWorker:
    """Serves clients on a listening socket. `send` takes a message to the dispatcher."""

    def __init__(self, setup: GatewaySetup, send: Callable[[WorkerMessage], None], clock: Clock) -> None:
        self.state = WorkerState(setup, send, clock)
        self._router = Router(self.state)
        self._has_credentials = asyncio.Event()
        self._must_drain = asyncio.Event()
        self._drain_deadline_s = math.inf

    async def serve(self, listener: socket.socket) -> None:
        """Serves until it is told to drain, and has drained."""
        tls = build_server_tls(self.state.setup.server)
        await self._has_credentials.wait()
        await self.state.assistants.wait_until_loaded()
        self._router.start(listener, tls, is_shared=True)
        self.state.send(WorkerReady())
        while not self._must_drain.is_set():
            interval_s = _DEADLINE_CHECK_S * max(1.0, len(self._router.connections) / _CONNECTIONS_PER_CHECK)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await self._must_drain.wait()
            self._check_deadlines()
        await self._drain()
        await self._stop()

    def receive(self, message: DispatcherMessage) -> None:
        """Acts on a message from the dispatcher or the supervisor."""
        state = self.state
        if isinstance(message, TicketDecision):
            request = state.requests.get(message.ticket)
            if request is None:
                return
            try:
                request.on_decision(message)
            except Exception as error:  # a bug in one request must not stop the messages for the others
                report_bug(error)
                request.fail(INTERNAL_ERROR)
        elif isinstance(message, PageResponse):
            self._router.on_page(message)
        elif isinstance(message, SettingsUpdate):
            state.configure(message.setup)
            self._router.limits = build_server_limits(message.setup.connections)
        elif isinstance(message, CredentialsUpdate):
            state.update_credentials(message)
            self._has_credentials.set()
        elif isinstance(message, StoredIdCreated):
            state.recent_ids.add(message)
        else:
            drain_s = 0.0 if message.at_once else state.setup.connections.drain_s
            self._drain_deadline_s = min(self._drain_deadline_s, state.clock() + drain_s)
            self._must_drain.set()

    @property
    def _is_busy(self) -> bool:
        return bool(self._router.connections or self.state.requests)

    def _check_deadlines(self) -> None:
        state = self.state
        now_s = state.clock()
        for ticket, request in list(state.requests.items()):
            if ticket in state.requests:  # ending one request can end another
                request.check_deadlines(now_s)
        self._router.check_deadlines(now_s)
        for destination in state.destinations.values():
            destination.upstream.close_expired(now_s)

    async def _drain(self) -> None:
        """Stops accepting, and waits until the open requests have ended or their time is up."""
        self._router.start_draining()
        while self._is_busy and self.state.clock() < self._drain_deadline_s:
            await asyncio.sleep(_DEADLINE_CHECK_S / 2)
            self._check_deadlines()
            self._router.close_idle_connections()

    async def _stop(self) -> None:
        """Fails the requests that are left, and closes everything."""
        state = self.state
        state.is_stopped = True
        await self._router.abort_handshakes()
        for request in list(state.requests.values()):
            request.fail(SHUTTING_DOWN)
        await asyncio.sleep(_FINAL_FLUSH_S if self._is_busy else 0)
        await state.assistants.close()
        self._router.abort_connections()
        for destination in state.destinations.values():
            destination.upstream.retire()


def build_server_tls(server: ListenerSettings) -> ssl.SSLContext | None:
    """Returns the TLS context for clients' connections, or None for plain HTTP. Raises InputError."""
    if server.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"server.tls_cert and server.tls_key cannot be used: {cause}") from None
    return context


def tune_garbage_collector() -> None:
    """Makes collections rare. A request leaves no cycles, and a full collection would stall thousands of streams."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


class DirectLink:
    """Links the dispatcher to a worker in the same process.

    The answer to a worker's message is delivered before `send` returns, but only once the dispatcher's call is over.
    """

    def __init__(self, to_dispatcher: Callable[[WorkerLink, WorkerMessage], None]) -> None:
        self.to_worker: Callable[[DispatcherMessage], None] = lambda _: None
        self._to_dispatcher = to_dispatcher
        self._undelivered = deque[DispatcherMessage]()
        self._is_busy = False

    def send(self, message: WorkerMessage) -> None:
        """Takes a message from the worker to the dispatcher."""
        was_busy = self._is_busy
        self._is_busy = True
        try:
            self._to_dispatcher(self, message)
        finally:
            self._is_busy = was_busy
        if self._undelivered and not was_busy:
            self._deliver()

    def tell(self, message: DispatcherMessage) -> None:
        """Queues a message from the dispatcher to the worker."""
        if not self._undelivered and not self._is_busy:
            asyncio.get_running_loop().call_soon(self._deliver)
        self._undelivered.append(message)

    def _deliver(self) -> None:
        self._is_busy = True
        try:
            while self._undelivered:
                self.to_worker(self._undelivered.popleft())
        finally:
            self._is_busy = False
            if self._undelivered:
                asyncio.get_running_loop().call_soon(self._deliver)


class SocketLink(asyncio.Protocol):
    """One end of the socket between the supervisor and a worker's process. Each message follows its length."""

    def __init__(self, incoming_type: Any) -> None:
        self.on_message: Callable[[Any], None] = lambda _: None
        self.closed = asyncio.Event()
        self._decode = msgspec.msgpack.Decoder(incoming_type).decode
        self._unread = bytearray()

    async def attach(self, sock: socket.socket) -> None:
        """Starts to use one socket of a pair."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=sock)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def tell(self, message: DispatcherMessage | WorkerMessage) -> None:
        """Sends a message to the other end, unless that has gone."""
        if not self.transport.is_closing():
            data = _encode(message)
            self.transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    def data_received(self, data: bytes) -> None:
        """Hands on each message that has come whole."""
        unread = self._unread
        unread += data
        size = len(unread)
        position = 0
        while position + _LENGTH_BYTES <= size:
            start = position + _LENGTH_BYTES
            end = start + int.from_bytes(unread[position:start])
            if end > size:
                break
            position = end
            self.on_message(self._decode(unread[start:end]))
        del unread[:position]


async def spawn_worker_process(link: SocketLink, listener: socket.socket) -> asyncio.subprocess.Process:
    """Starts a worker's process, and attaches `link` to it."""
    parent_end, child_end = socket.socketpair()
    with child_end:
        descriptors = (child_end.fileno(), listener.fileno())
        command = (sys.executable, "-P", "-m", __name__, *map(str, descriptors))
        process = await asyncio.create_subprocess_exec(*command, pass_fds=descriptors)
    await link.attach(parent_end)
    return process


async def _run_worker_process(channel: socket.socket, listener: socket.socket) -> None:
    """Waits for the settings, and serves. If the supervisor dies, the replies that are under way still end."""
    early_messages = asyncio.Queue[DispatcherMessage]()
    link = SocketLink(DispatcherMessage)
    link.on_message = early_messages.put_nowait
    await link.attach(channel)
    orphaned = asyncio.create_task(link.closed.wait())
    first_message = asyncio.create_task(early_messages.get())
    await asyncio.wait([orphaned, first_message], return_when=asyncio.FIRST_COMPLETED)
    if orphaned.done():
        return
    settings = first_message.result()
    if not isinstance(settings, SettingsUpdate):
        return
    worker = GatewayWorker(settings.setup, link.tell, time.monotonic)
    while not early_messages.empty():
        worker.receive(early_messages.get_nowait())
    link.on_message = worker.receive
    orphaned.add_done_callback(lambda _: worker.receive(StartDrain()))
    tune_garbage_collector()
    await worker.serve(listener)
    link.transport.close()
    await link.closed.wait()


if __name__ == "__main__":
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the supervisor says when to stop
        signal.signal(signal_number, signal.SIG_IGN)
    uvloop.run(_run_worker_process(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])))
