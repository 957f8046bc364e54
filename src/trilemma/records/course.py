"""What a simulated deployment did over time, beside its requests. Times count from the start of the run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilemma.records.costs import Costs

Kind = Literal["replicas", "serverless", "api", "tier"]
ANSWER_CACHE = "answer cache"  # the component that the ladder adds
_Series = NDArray[np.float64]


class Lag(NamedTuple):
    """Of one replica: in all, and the part from its order until it was ready."""

    total_s: float
    starting_s: float


@dataclass(kw_only=True)
class Component:
    """A pool or a tier. Its series have a value for each second; `use` is the work in hand over the room for it, which
    is infinite where there is work and no room at all."""

    name: str
    kind: Kind
    ready: _Series
    starting: _Series
    use: _Series
    sync_s: int | None = None  # of its autoscaler
    waits_on_others: bool = False  # it holds a request while the model answers
    lags: list[Lag] = field(default_factory=list)
    unanswered_s: float = 0.0  # the longest that the load called for a replica which was not ordered
    refused: int = 0
    starts_spent: bool = False  # its quota
    cold_starts: int = 0
    mean_replicas: float | None = None
    month_usd: float | None = None  # of its replicas
    idle_share: float | None = None


class Loss(NamedTuple):
    text: str
    at_s: float
    noticed_s: float
    restored_s: float | None
    lost: int
    retried: int
    fails_over: bool
    by_chance: bool  # at another moment, another number may be lost


@dataclass(kw_only=True)
class Course:
    """The column `pool` holds positions in `components`, and -1 where none served a request.

    `token_usd` names the columns of what tokens cost. `unpriced` are the components whose price is unknown.
    """

    components: list[Component]
    waiting: _Series
    rung: _Series
    reliefs: list[str]  # the ladder's; the column `reliefs` has a bit for each
    losses: list[Loss]
    costs: Costs
    token_usd: list[str]
    unpriced: list[str]
    can_shed: bool
