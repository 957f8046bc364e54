"""Serves clients on a listening socket, and does as the dispatcher says."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic

from trilemma.errors import InputError
from trilemma.gateway.front.accepting import Acceptor
from trilemma.gateway.front.clients import Client
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.routes import Routes
from trilemma.gateway.messages import Configure, Drain, Made, Order, Page, Ready, Renew, Report
from trilemma.gateway.problems import OUR_FAULT, STOPPING
from trilemma.gateway.setup import Server, Setup

BACKLOG = 4096
_SWEEP_S, _LAST_WORDS_S = 0.1, 0.2
_A_SWEEP = 1000  # with more requests or connections than this, sweeps are spaced out


def server_context(server: Server) -> ssl.SSLContext | None:
    if server.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"server.tls_cert and server.tls_key cannot be used: {cause}") from None
    return context


class Worker:
    def __init__(self, setup: Setup, send: Callable[[Report], None]) -> None:
        self.context = Context(setup, send)
        self._routes = Routes(self.context)
        self._stop, self._stop_by_s = asyncio.Event(), float("inf")
        self._has_keys = asyncio.Event()

    def obey(self, order: Order) -> None:
        if isinstance(order, Page):
            self._routes.take(order)
        elif isinstance(order, Configure):
            self.context.configure(order.setup)
        elif isinstance(order, Renew):
            self.context.renew(order)
            self._has_keys.set()
        elif isinstance(order, Made):
            self.context.recent_ids.add(order)
        elif isinstance(order, Drain):
            self._stop_by_s = min(
                self._stop_by_s, monotonic() + self.context.setup.bounds.drain_s * (not order.at_once)
            )
            self._stop.set()
        elif passage := self.context.passages.get(order.ticket):
            try:
                passage.obey(order)
            except Exception as error:  # one request's fault must not stop the orders for the others
                asyncio.get_running_loop().call_exception_handler({"message": "a request failed", "exception": error})
                passage.refuse(OUR_FAULT)

    async def serve(self, listener: socket.socket) -> None:
        """Until it is told to drain, and has."""
        context, clients, tls = self.context, self._routes.clients, server_context(self.context.setup.server)
        await self._has_keys.wait()
        await context.assistants.wait_until_built()
        listener.listen(BACKLOG)
        acceptor = Acceptor(listener, partial(Client, self._routes), tls, context.setup.bounds.read_timeout_s)
        context.send(Ready())
        while not self._stop.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_S * max(1.0, len(clients) / _A_SWEEP)):
                    await self._stop.wait()
            self._sweep()
        context.is_draining = True
        acceptor.close()
        while (clients or context.passages) and monotonic() < self._stop_by_s:
            await asyncio.sleep(_SWEEP_S / 2)
            self._sweep()
            for client in [own for own in clients if own.is_idle]:
                client.close()
        context.is_stopped = True
        await acceptor.abort_handshakes()
        for passage in list(context.passages.values()):
            passage.refuse(STOPPING)
        await asyncio.sleep(_LAST_WORDS_S * bool(clients or context.passages))
        await context.assistants.close()
        for client in list(clients):
            client.drop()
        for destination in context.destinations.values():
            destination.upstream.retire()

    def _sweep(self) -> None:
        now_s, context = monotonic(), self.context
        for ticket, passage in list(context.passages.items()):
            if ticket in context.passages:
                passage.check_deadlines(now_s)
        for client in list(self._routes.clients):
            client.check_deadlines(now_s)
        for destination in context.destinations.values():
            destination.upstream.sweep(now_s)
