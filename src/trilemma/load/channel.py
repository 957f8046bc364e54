"""Messages over a local socket. Sending never blocks, so neither side can stall the other."""

import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from trilemma.net.poller import Poller

_LENGTH = struct.Struct("!Q")


class Channel:
    urgent = False

    def __init__(self, sock: socket.socket, poller: Poller, shape: Any, receive: Callable[[Any], None]) -> None:
        self._socket, self._poller, self._receive = sock, poller, receive
        self._decode = msgspec.msgpack.Decoder(shape).decode
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._writing = self.closed = False
        sock.setblocking(False)
        poller.watch(sock.fileno(), self)

    @property
    def flushed(self) -> bool:
        return self.closed or not self._outgoing

    def send(self, message: msgspec.Struct) -> None:
        if not self.closed:
            body = msgspec.msgpack.encode(message)
            self._outgoing += _LENGTH.pack(len(body)) + body
            self.write()

    def write(self) -> None:
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # the other side is gone; `read` sees that after its last messages
        if self._writing != bool(self._outgoing):
            self._writing = not self._writing
            self._poller.watch(self._socket.fileno(), self, writing=self._writing)

    def read(self) -> None:
        try:
            data = self._socket.recv(2**18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            message = self._decode(self._incoming[_LENGTH.size : end])
            del self._incoming[:end]
            self._receive(message)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._poller.forget(self._socket.fileno())
            self._socket.close()
