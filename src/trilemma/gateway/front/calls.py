"""One HTTP request, and the means to answer it."""

from http import HTTPStatus
from typing import Protocol

from trilemma.gateway.problems import Problem

_STATUS_LINES = {own.value: f"HTTP/1.1 {own.value} {own.phrase}\r\n" for own in HTTPStatus}
_STREAM = "content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
_CHUNKED_STREAM = _STREAM + "transfer-encoding: chunked\r\n"


_KEEP_ALIVE = b": keep-alive\n\n"


class Listener(Protocol):
    def on_left(self) -> None: ...

    def on_caught_up(self) -> None: ...


class Peer(Protocol):
    is_behind: bool

    @property
    def is_last_call(self) -> bool: ...

    def put(self, data: bytes) -> None: ...

    def finish(self, call: "Call") -> None: ...

    def drop(self) -> None: ...


class Call:
    """`api` is the one in whose shape errors are written. `more_headers` go into any answer."""

    def __init__(self, peer: Peer, method: str, path: str, headers: dict[str, str], *, is_chunked: bool) -> None:
        self._peer, self.method, self.path, self.headers, self.is_chunked = peer, method, path, headers, is_chunked
        self.api = "anthropic" if path.endswith("/messages") or "anthropic-version" in headers else "chat"
        scheme, _, key = headers.get("authorization", "").partition(" ")  # never from the URL, which ends up in logs
        self.key = (
            headers.get("x-api-key") or headers.get("api-key") or (key.strip() if scheme.lower() == "bearer" else None)
        )
        self.body, self.keeps_alive, self.tenant = b"", False, ""
        self.waited_s = 0.0  # for the gateway to accept and read it
        self.problem: Problem | None = None  # found while it was read
        self.more_headers: dict[str, str] = {}
        self.listener: Listener | None = None
        self._has_parts = False
        self._has_head = False  # whether a stream's head has gone out
        self._sent_headers: dict[str, str] = {}  # of one whose head went out before its output

    def keep_alive(self, headers: dict[str, str]) -> None:
        """Writes a comment to a waiting stream. If its head has not gone yet, that goes first, with status 200."""
        if self._has_head:
            self.write(_KEEP_ALIVE)
        else:
            self.begin(dict(headers), _KEEP_ALIVE, last=False)
            self._sent_headers = headers

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        if self._has_head:  # the backend sent a whole reply to a request for a stream
            self.begin(headers, b"data: %b\n\n" % b" ".join(body.splitlines()), last=True)
            return
        head = self._head(status, {"content-type": "application/json", "content-length": str(len(body))} | headers)
        self._peer.put(head if self.method == "HEAD" else head + body)
        self._peer.finish(self)

    def answer_part(self, status: int, headers: dict[str, str], part: bytes, *, is_last: bool) -> None:
        """Sends the next part of an answer. Unless it is the only one, `headers` give the length of them all."""
        if not self._has_parts:
            self._has_parts = True
            usual = {"content-type": "application/json", "content-length": str(len(part))}
            self._peer.put(self._head(status, usual | headers))
        if self.method != "HEAD":
            self._peer.put(part)
        if is_last:
            self._peer.finish(self)

    def refuse(self, problem: Problem, headers: dict[str, str]) -> None:
        if self._has_head:
            self.end(b"", problem)
        else:
            self.answer(problem.status, problem.headers | headers, problem.document(self.api))

    def begin(self, headers: dict[str, str], data: bytes, *, last: bool) -> None:
        if self._has_head:
            head = b""
            data = self._late_headers(headers) + data
        else:
            self.keeps_alive &= self.is_chunked  # HTTP/1.0, which nginx speaks by default, has no other end
            head = self._head(200, headers, _CHUNKED_STREAM if self.is_chunked else _STREAM)
            self._has_head = True
        self._peer.put(head + self._framed(data, last=last))
        if last:
            self._peer.finish(self)

    def write(self, data: bytes) -> bool:
        peer = self._peer
        peer.put(b"%x\r\n%b\r\n" % (len(data), data) if self.is_chunked else data)
        return peer.is_behind

    def end(self, data: bytes, problem: Problem | None) -> None:
        self._peer.put(self._framed(data + problem.event(self.api) if problem else data, last=True))
        self._peer.finish(self)

    def drop(self) -> None:
        self._peer.drop()

    def _late_headers(self, headers: dict[str, str]) -> bytes:
        """Returns, as comments, the headers that have changed since the head went out."""
        lines = [f": {name}: {text}\n" for name, text in headers.items() if self._sent_headers.get(name) != text]
        return "".join([*lines, "\n"]).encode("latin-1")

    def _framed(self, data: bytes, *, last: bool) -> bytes:
        if not self.is_chunked:
            return data
        return (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n" * last

    def _head(self, status: int, headers: dict[str, str], lines: str = "") -> bytes:
        self.keeps_alive = self.keeps_alive and not self._peer.is_last_call
        if not (self.keeps_alive and self.is_chunked):
            headers["connection"] = "keep-alive" if self.keeps_alive else "close"
        if self.more_headers:
            headers |= self.more_headers
        for name, text in headers.items():
            lines += f"{name}: {text}\r\n"
        return f"{_STATUS_LINES.get(status) or _unknown(status)}{lines}\r\n".encode("latin-1")


def _unknown(status: int) -> str:
    return f"HTTP/1.1 {status} Error\r\n"
