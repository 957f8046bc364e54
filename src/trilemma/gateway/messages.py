"""What workers and the dispatcher tell each other. Times are `time.monotonic` seconds, which processes share.

A worker opens a ticket with an Ask, and gets a Grant or a Refusal, as it does after each Failed or Recap. Whatever
happens, it ends the ticket with one Finished, which frees all that the ticket holds.

A request to an assistant holds no slot. It begins with an Enter, and gets an Admit or a Refusal. Each of its calls to
a model is a ticket of its own. Left frees what it holds, and Concluded comes once nothing more is done for it.
"""

from typing import Protocol

import msgspec

from trilemma.gateway.problems import Problem
from trilemma.gateway.setup import Access, Setup
from trilemma.pipeline.story import Story
from trilemma.policy.ladder import Rung
from trilemma.records.record import Failure, Record
from trilemma.wire.causes import Cause


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Trace(msgspec.Struct, array_like=True, gc=False):
    id: str
    parent: str
    sampled: bool


def span_id(ticket: str, number: int) -> str:
    """Of a request's tries, from 1. The ticket is that of the request itself."""
    return f"{int(ticket, 16) + number:016x}"


class Inner(msgspec.Struct, array_like=True, gc=False):
    """Of an assistant's call: the request that it serves, and how long that had been waiting."""

    parent: str
    purpose: str
    waited_s: float = 0.0
    is_pinned: bool = False


class Surcharges(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a request asks for that may cost more than text at the standard prices."""

    tier: str | None = None
    region: str | None = None
    media: bool = False
    long_cache: bool = False


class Needs(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a budget must know of a request beyond its likely input and its limit on output."""

    most_input_tokens: int = 0  # an upper estimate
    reads_more: bool = False  # the backend may read input that is not in the body
    has_tools: bool = False
    may_hide_output: bool = False  # it has a setting with which output is billed and not streamed
    least_output_tokens: int = 1  # a lower limit on its output would be refused
    thinking_tokens: int = 0  # its budget for thinking


class Ask(_Message):
    """`input_tokens` is an estimate. `prefixes` name the prompt's openings, the shortest first."""

    ticket: str
    tenant: str
    api: str
    model: str
    arrived_s: float
    input_tokens: int
    output_tokens: int | None
    choices: int = 1
    max_wait_s: float | None = None
    prefixes: list[int] = []
    trace: Trace | None = None
    inner: Inner | None = None
    holders: tuple[str, ...] = ()  # if any, only these backends hold the stored things that it names
    streams: bool = False
    needs: Needs = Needs()
    surcharges: Surcharges = Surcharges()


class Fault(msgspec.Struct, array_like=True, gc=False):
    """Why a try failed. `status` is the one that the backend's error stated, or 0."""

    kind: Failure
    message: str
    cause: Cause = Cause.BACKEND
    status: int = 0
    rest_s: float | None = None


class Began(_Message):
    ticket: str


class Paced(_Message):
    """A watched stream has run for a second, with this mean gap between its outputs."""

    ticket: str
    gap_s: float


class Silent(_Message):
    """A try has had no sign of life for too long."""

    ticket: str
    seconds: float


class Failed(_Message):
    """A try failed before any output went to the client. It has a `record` if the backend may bill for it."""

    ticket: str
    fault: Fault
    record: Record | None = None


class Metered(_Message):
    """A metered stream has written about so many tokens."""

    ticket: str
    output_tokens: int


class Recap(_Message):
    """A budget's limit on output was wrong. With a `record` a reply reached it, and else it was too high."""

    ticket: str
    record: Record | None = None


class Finished(_Message):
    """A request that was refused before it could ask has only this."""

    ticket: str
    record: Record
    arrived_s: float
    fault: Fault | None = None
    simulated: bool = False
    inner: Inner | None = None
    seen_tokens: int = 0  # an estimate of the output that was streamed


class Enter(_Message):
    """`models` are those that may answer."""

    ticket: str
    tenant: str
    name: str
    models: list[str]
    arrived_s: float
    trace: Trace | None


class Left(_Message):
    ticket: str
    record: Record


class Concluded(_Message):
    ticket: str
    story: Story


class Said(_Message):
    """For the operator's log."""

    text: str


class Made(_Message):
    """A tenant's reply named a new stored thing, on the backend with these tags. Every other worker is told too."""

    tenant: str
    id: str
    kind: str
    address: str
    pool: str


class Turned(_Message):
    """A request without a valid key, or one that was not HTTP, was turned away."""

    status: int


class Query(_Message):
    """For one of the operator's pages, or the list of models."""

    number: int
    page: str
    tenant: str = ""
    api: str = "chat"


class Ready(_Message):
    pass


class Grant(_Message):
    """If it is `watched`, the dispatcher wants to hear when output begins.

    If it `is_overflow`, the usual pool could still serve what this one refuses.
    """

    ticket: str
    backend: str
    model: str
    rungs: tuple[Rung, ...] = ()
    is_smaller: bool = False
    output_cap: int | None = None
    watched: bool = False
    is_overflow: bool = False
    is_provisional: bool = False  # the budget could pay for more than `output_cap`
    meter_step: int = 0  # if above 0, the tokens between two Metered


class Admit(_Message):
    ticket: str
    rungs: tuple[Rung, ...] = ()


class Refusal(_Message):
    """Without a problem, that of the last try stands."""

    ticket: str
    problem: Problem | None


class Abandon(_Message):
    """This back end is down or silent and another is well, so a try without output should fail now."""

    ticket: str
    backend: str
    reason: str


class Page(_Message):
    """The answer to a Query, or one part of it. A page in parts gives its whole length in its headers."""

    number: int
    status: int
    headers: dict[str, str]
    body: bytes
    is_last: bool = True


class Configure(_Message):
    setup: Setup


class Renew(_Message):
    """`keys` leads from a key's hash to its tenant, or to None for an operator's."""

    access: dict[str, Access]
    keys: dict[str, str | None]
    secret: str = ""  # from which cache salts and the seals on ids are derived


class Drain(_Message):
    at_once: bool = False


TicketReport = Ask | Began | Paced | Silent | Failed | Metered | Recap | Finished
Report = TicketReport | Turned | Query | Ready | Enter | Left | Concluded | Said | Made
Order = Grant | Admit | Refusal | Abandon | Page | Configure | Renew | Drain | Made


class ToWorker(Protocol):
    def tell(self, order: Order) -> None:
        """The worker hears of it only after the caller has returned."""
