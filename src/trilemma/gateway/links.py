"""Between the dispatcher and a worker: calls within one process, or a socket between two. Both keep the order."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import msgspec

from trilemma.gateway.messages import Order, Report, ToWorker

_encode = msgspec.msgpack.Encoder().encode


class DirectLink:
    """An answer to a report is handed over before `send` returns, once the dispatcher's own call is over."""

    def __init__(self, receive: Callable[[ToWorker, Report], None]) -> None:
        self.obey: Callable[[Order], None] = lambda _: None
        self._receive, self._orders, self._is_busy = receive, deque[Order](), False

    def send(self, report: Report) -> None:
        was_busy, self._is_busy = self._is_busy, True
        try:
            self._receive(self, report)
        finally:
            self._is_busy = was_busy
        if self._orders and not was_busy:
            self._flush()

    def tell(self, order: Order) -> None:
        if not self._orders and not self._is_busy:
            asyncio.get_running_loop().call_soon(self._flush)
        self._orders.append(order)

    def _flush(self) -> None:
        self._is_busy = True
        try:
            while self._orders:
                self.obey(self._orders.popleft())
        finally:
            self._is_busy = False
            if self._orders:
                asyncio.get_running_loop().call_soon(self._flush)


class SocketLink(asyncio.Protocol):
    """Each message follows its length."""

    def __init__(self, incoming: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self.take: Callable[[Any], None] = lambda _: None
        self._unread, self.closed = bytearray(), asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def tell(self, message: Order | Report) -> None:
        if not self.transport.is_closing():
            data = _encode(message)
            self.transport.write(len(data).to_bytes(4) + data)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) >= start + 4 and len(unread) >= (
            end := start + 4 + int.from_bytes(unread[start : start + 4])
        ):
            message, start = self._decode(unread[start + 4 : end]), end
            self.take(message)
        del unread[:start]
