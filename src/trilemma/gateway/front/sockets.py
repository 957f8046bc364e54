"""Chat over WebSocket. Each message is JSON with a `type` and the client's `id`; docs/gateway-api.md lists them."""

import logging
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw
from websockets.datastructures import Headers
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.utils import accept_key

from trilemma.gateway.front.bodies import check_nesting
from trilemma.gateway.front.calls import Call
from trilemma.gateway.front.clients import LEAST_BYTES_A_SECOND, Client
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.conversation import Conversation, handler_for
from trilemma.gateway.front.passage import Passage
from trilemma.gateway.problems import STOPPING, Problem, ProblemError, invalid, too_large
from trilemma.wire.documents import UNREADABLE, without_half_characters

MOST_OPEN, LONGEST_ID = 16, 128
PROTOCOL, KEY_PROTOCOL = "trilemma.chat", "trilemma.key."  # a browser can send a key in no other header
_QUIET = logging.Logger("websocket", logging.CRITICAL + 1)
_encode = msgspec.json.Encoder().encode


class _Message(msgspec.Struct):
    type: str
    id: str | int
    request: Raw = Raw(b"null")
    headers: dict[str, str] = {}


_decode = msgspec.json.Decoder(_Message).decode


def key_of(call: Call) -> str | None:
    offered = (own.removeprefix(KEY_PROTOCOL) for own in _protocols(call) if own.startswith(KEY_PROTOCOL))
    return call.key or next(offered, None)


def _protocols(call: Call) -> list[str]:
    return [own.strip() for own in call.headers.get("sec-websocket-protocol", "").split(",")]


class Socket:
    """Building one answers the handshake, or raises ProblemError. The key is checked again for each request."""

    def __init__(self, context: Context, client: Client, call: Call) -> None:
        if call.method != "GET" or call.headers.get("sec-websocket-version") != "13":
            raise invalid("A WebSocket is opened with GET and Sec-WebSocket-Version 13.")
        if len(challenge := call.headers.get("sec-websocket-key", "")) != 24 or not challenge.isascii():
            raise invalid("Sec-WebSocket-Key is not valid.")
        self.context, self.client, self._key = context, client, key_of(call)
        self.open: dict[str | int, Passage | Conversation] = {}
        self._tenant = call.tenant
        self._limit = context.setup.bounds.max_body
        self._protocol = ServerProtocol(state=State.OPEN, max_size=self._limit, logger=_QUIET)
        self._message, self._held = bytearray(), 0
        self._active_s, self._unfinished_s, self._behind_s = monotonic(), 0.0, 0.0
        headers = Headers(
            {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept_key(challenge)}
        )
        if PROTOCOL in _protocols(call):
            headers["Sec-WebSocket-Protocol"] = PROTOCOL
        client.put(b"HTTP/1.1 101 Switching Protocols\r\n" + headers.serialize())

    def take(self, data: bytes) -> None:
        protocol = self._protocol
        if protocol.state is not State.OPEN:
            return
        self._active_s = monotonic()
        protocol.receive_data(data)
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._message += frame.data
                if frame.fin:
                    message, self._message, self._unfinished_s = bytes(self._message), bytearray(), 0.0
                    self._read(message)
        if protocol.close_sent and protocol.close_sent.code == CloseCode.MESSAGE_TOO_BIG:
            self._say_before_closing(too_large(self._limit))
        self._account_for(len(self._message) + len(protocol.reader.buffer))
        self._flush()
        if self.client.is_behind:  # or it could pile up pongs and errors that it never reads
            self.client.transport.pause_reading()

    def say(self, message: dict[str, Any]) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_text(_encode(message))
            self._active_s = monotonic()
            self._flush()

    def ping(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_ping(b"")
            self._flush()

    def on_left(self) -> None:
        self.context.release(self._tenant, self._held)
        passages, self.open, self._held = self.open, {}, 0
        for passage in passages.values():
            passage.on_left()

    def on_caught_up(self) -> None:
        self._behind_s = 0.0
        self.client.transport.resume_reading()
        for passage in list(self.open.values()):
            passage.on_caught_up()

    def check_deadlines(self, now_s: float) -> None:
        bounds = self.context.setup.bounds
        self._behind_s = (self._behind_s or now_s) * self.client.is_behind
        allowed_s = bounds.read_timeout_s + self._held / LEAST_BYTES_A_SECOND
        if self._behind_s and now_s - self._behind_s > bounds.write_timeout_s:
            self.client.drop()
        elif self._unfinished_s and now_s - self._unfinished_s > allowed_s and not self._behind_s:
            self.say(_error(None, Problem(408, "request_timeout", "The message arrived too slowly.")))
            self._close(CloseCode.POLICY_VIOLATION, "too slow")
        elif not self.open and self.context.is_draining:
            self._close(CloseCode.SERVICE_RESTART, "the gateway is stopping")
        elif not self.open and now_s - self._active_s > bounds.idle_timeout_s:
            self._close(CloseCode.NORMAL_CLOSURE, "idle")

    def _read(self, data: bytes) -> None:
        name = None
        try:
            try:
                message = _decode(without_half_characters(data))
            except UNREADABLE as error:
                check_nesting(data)
                raise invalid(f"A message is JSON with a type and an id: {str(error)[:200]}.") from None
            if len(str(message.id)) > LONGEST_ID:
                raise invalid(f"An id may have {LONGEST_ID} characters.", "id")
            if message.type == "cancel":
                self._cancel(message.id)
                return
            if message.id in self.open:  # an error with this id would read as the end of the other
                raise invalid(f"The id {message.id!r} is still in use.", "id")
            name = message.id
            self._chat(message)
        except ProblemError as error:
            self.say(_error(name, error.problem))

    def _chat(self, message: _Message) -> None:
        if message.type != "chat":
            raise invalid("The type must be chat or cancel.", "type")
        if self.context.is_draining:
            raise ProblemError(STOPPING)
        if len(self.open) >= MOST_OPEN:
            raise ProblemError(Problem(429, "too_many_open", f"A socket may have {MOST_OPEN} open.", retry_after_s=1))
        request, tenant = bytes(message.request), self.context.tenant_of(self._key)
        waited_s = self.client.take_read_delay_s()
        passage = handler_for(self.context, _Reply(self, message.id), tenant, "chat", request, waited_s)
        self.open[message.id] = passage
        headers = {name.lower(): text for name, text in message.headers.items() if text.isascii() and len(text) < 1024}
        passage.start("chat", request, headers, streams=True)

    def _cancel(self, name: str | int) -> None:
        """One that has just ended is left at that."""
        if passage := self.open.pop(name, None):
            passage.on_left()
            self.say({"type": "cancelled", "id": name})

    def _account_for(self, unfinished: int) -> None:
        self._unfinished_s = (self._unfinished_s or self._active_s) * bool(unfinished)
        self.context.release(self._tenant, self._held)
        self._held = 0
        try:
            self.context.hold(self._tenant, unfinished)
            self._held = unfinished
        except ProblemError as error:
            self.say(_error(None, error.problem))
            self._close(CloseCode.TRY_AGAIN_LATER, "overloaded")

    def _say_before_closing(self, problem: Problem) -> None:
        """The library has already queued its close frame, after which it sends nothing."""
        self.client.put(Frame(Opcode.TEXT, _encode(_error(None, problem))).serialize(mask=False))

    def _close(self, code: int, reason: str) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.fail(code, reason)
            self._flush()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self.client.put(data)
            else:
                self.on_left()
                self.client.close(lingering=True)


class _Reply:
    """Turns one request's events into messages."""

    def __init__(self, socket: Socket, name: str | int) -> None:
        self._socket, self._name = socket, name

    def keep_alive(self, headers: dict[str, str]) -> None:
        self._socket.ping()

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self._socket.say({"type": "start", "id": self._name, "headers": headers})
        self._socket.say({"type": "reply", "id": self._name, "reply": _json(body)})
        self.end(b"", None)

    def refuse(self, problem: Problem, headers: dict[str, str]) -> None:
        self._socket.open.pop(self._name, None)
        self._socket.say(_error(self._name, problem, headers))

    def begin(self, headers: dict[str, str], data: bytes, *, last: bool) -> None:
        self._socket.say({"type": "start", "id": self._name, "headers": headers})
        if last:
            self.end(data, None)
        else:
            self.write(data)

    def write(self, data: bytes) -> bool:
        for event in data.split(b"\n\n"):
            chunk = b"".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip()
            if chunk.startswith(b"{"):
                self._socket.say({"type": "chunk", "id": self._name, "chunk": _json(chunk)})
        return self._socket.client.is_behind

    def end(self, data: bytes, problem: Problem | None) -> None:
        self.write(data)
        self._socket.open.pop(self._name, None)
        self._socket.say(_error(self._name, problem) if problem else {"type": "done", "id": self._name})

    def drop(self) -> None:
        self._socket.client.drop()


def _json(data: bytes) -> Raw:
    """A text frame must be UTF-8, and a token may be half a character."""
    return Raw(data if data.isascii() else data.decode(errors="replace").encode())


def _error(name: str | int | None, problem: Problem, headers: dict[str, str] | None = None) -> dict[str, Any]:
    headers = problem.headers | (headers or {})
    return {"type": "error", "id": name, "status": problem.status, "error": problem.error("chat"), "headers": headers}
