"""Where a reply goes: to a client over HTTP or WebSocket, to an assistant, or nowhere."""

from typing import Protocol, runtime_checkable

from trilemma.gateway.problems import Problem


class Sink(Protocol):
    """Where the reply goes. One of `answer`, `refuse`, `end` and `drop` comes last."""

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None: ...

    def refuse(self, problem: Problem, headers: dict[str, str]) -> None: ...

    def begin(self, headers: dict[str, str], data: bytes, *, last: bool) -> None: ...

    def write(self, data: bytes) -> bool:
        """Whether the client is behind. If so, it calls `on_caught_up` later."""

    def end(self, data: bytes, problem: Problem | None) -> None: ...

    def drop(self) -> None: ...


@runtime_checkable
class ClientSink(Protocol):
    """A sink that a client reads, unlike that of an assistant's own call."""

    def keep_alive(self, headers: dict[str, str]) -> None:
        """Shows the client of a silent stream that it is still being served. Any method of a Sink may follow."""


class _Nowhere:
    """Takes the rest of a reply whose client has left."""

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None: ...

    def refuse(self, problem: Problem, headers: dict[str, str]) -> None: ...

    def begin(self, headers: dict[str, str], data: bytes, *, last: bool) -> None: ...

    def write(self, data: bytes) -> bool:
        return False

    def end(self, data: bytes, problem: Problem | None) -> None: ...

    def drop(self) -> None: ...


NOWHERE = _Nowhere()
