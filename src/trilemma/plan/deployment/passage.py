"""One call on its way through a deployment, and the clock that moves it. Times are in milliseconds."""

import itertools
from collections.abc import Callable
from heapq import heappush
from typing import TYPE_CHECKING, Any

import msgspec

from trilemma.policy.admission import Queue
from trilemma.records.record import Failure
from trilemma.twin.engine import Sequence

if TYPE_CHECKING:
    from trilemma.plan.deployment.replicas import Replica


class Passage(msgspec.Struct, eq=False, gc=False):
    """`asked` is the call as its client sees it. `served` is its latest try, as a replica does."""

    asked: Sequence
    input_tokens: int
    output_tokens: int
    priority: int
    cached: int = 0
    small: bool = False
    reliefs: int = 0  # a bit for each rung that changed it
    skips: int = 0  # a bit for each tier that it leaves out
    tier: int = 0  # the next that it comes to
    served: Sequence | None = None
    replica: "Replica | None" = None
    queue: "Queue[Passage] | None" = None
    holding: "tuple[Replica, ...]" = ()  # the tiers' replicas that it occupies
    refusals: int = 0  # a bit for each pool that gave it a 429
    extra_ms: float = 0.0
    retries: int = 0
    failure: Failure | None = None
    done: bool = False


class Clock:
    def __init__(self) -> None:
        self.events: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self.serials = itertools.count()

    def at(self, moment_ms: float, act: Callable[[float, Any], None], subject: Any = None) -> None:
        heappush(self.events, (moment_ms, next(self.serials), act, subject))
