"""What the conductor and its workers tell each other."""

from typing import Any

import msgspec

from trilemma.net.url import ServerRoute, Url
from trilemma.protocols.apis import Dialect
from trilemma.records.manifest import Window
from trilemma.workload.requests import PlannedRequest


class Keys(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Credentials that expire, and are sent again when they have been renewed: headers, or a key to sign with."""

    headers: dict[str, str] = {}
    aws_key_id: str | None = None
    aws_secret: str | None = None
    aws_token: str | None = None
    aws_region: str | None = None

    def secrets(self) -> list[str]:
        bearer = self.headers.get("authorization", "").rpartition(" ")[2]
        return list(filter(None, (bearer, self.aws_key_id, self.aws_secret, self.aws_token)))


class Calls(msgspec.Struct, frozen=True, kw_only=True):
    """How every request of a run is made. It holds secrets, so it travels only over the workers' channels."""

    route: ServerRoute
    headers: dict[str, str] = {}
    destinations: list[tuple[Url, Dialect]]  # one for each segment
    secrets: list[str] = []
    retries: int = 0
    largest_reply: int = 64 * 10**6
    portable: bool = False
    traced: bool = False


class Setup(msgspec.Struct, kw_only=True, tag=True):
    worker: int = 0
    calls: Calls | None  # None for a function
    window: Window
    timeout_s: float
    segments: list[str | None]
    prompt_seed: int
    salt: str
    words: list[str] | None = None
    sends_history: bool = True  # else a task's later calls carry only their own message
    cold: bool = False
    keeps_text: bool = False


class Deal(msgspec.Struct, tag=True):
    requests: list[PlannedRequest]
    slots: int | None = None  # how many it may have in flight
    quota: int | None = None  # how many measured requests it may start in all
    alone: bool = False
    window: Window | None = None  # if it has moved


class Start(msgspec.Struct, tag=True):
    origin_ns: int


class Stop(msgspec.Struct, tag=True):
    grace_s: float


Order = Setup | Deal | Keys | Start | Stop


class Answer(msgspec.Struct, gc=False):
    """To a golden set's `case` in the window, or to any call if text is kept: then it has its `prompt` too."""

    index: int
    segment: str | None
    case: int | None
    text: str
    failed: bool
    truncated: bool
    prompt: Any = None
    place: dict[str, int | None] = {}  # in its task


class Report(msgspec.Struct, kw_only=True):
    """A worker's heartbeat. `records` are JSON lines, ready for the run folder; counts are totals so far."""

    now_s: float = 0.0
    cpu_s: float = 0.0
    records: bytes = b""
    answers: list[Answer] = []
    deals: int = 0
    in_flight: int = 0
    slots_used: int = 0
    oldest_start_s: float | None = None
    measured_started: int = 0
    measured_open: int = 0
    stamped_replies: int = 0
    unstamped_replies: int = 0
    clock_steps: int = 0
    simulated: bool = False
    last: bool = False
