"""What an assistant needs of whatever it runs in: calls to models, and a client to write to."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import msgspec

from trilemma.wire.ask import Fields

ANSWER, SCORING = "answer", "scoring"  # among the purposes of a call


class Use(msgspec.Struct, frozen=True, array_like=True):
    """Of one call, with the model under the name that clients use. A count may be unknown."""

    model: str
    input: int | None = None
    output: int | None = None


class ModelCall(NamedTuple):
    """One that `is_pinned` goes to that model's first rank of pools, and nowhere else whatever happens."""

    model: str
    fields: Fields
    purpose: str
    is_pinned: bool = False
    marks_prefixes: bool = False


class Ending(NamedTuple):
    """`rest` is the reply's last part, or all of one that was not streamed."""

    rest: bytes
    use: Use
    degraded: tuple[str, ...] = ()
    first_s: float | None = None


class Outlet(Protocol):
    def open(self, headers: Mapping[str, str], *, streams: bool) -> None: ...

    def write(self, events: bytes) -> None: ...


class Host(Protocol):
    async def call(self, call: ModelCall, outlet: Outlet) -> Ending:
        """Raises CallError. Cancelling it cancels the request at the back end."""

    def open(self, headers: Mapping[str, str], *, streams: bool) -> None:
        """The client's reply begins."""

    async def write(self, events: bytes) -> None:
        """It returns when the client can take more."""


class CallError(Exception):
    """A model did not answer. Its text may be logged, and `problem` is the host's own account for the client."""

    def __init__(self, text: str, problem: object) -> None:
        super().__init__(text)
        self.problem = problem


class BlockedError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class StageError(Exception):
    """A stage failed. Its text may be logged, so it never holds any of the user's."""

    def __init__(self, cause: str, stage: str = "") -> None:
        super().__init__(cause)
        self.stage = stage


class OverloadedError(Exception):
    """The local models have more work waiting than is allowed."""
