"""What a sweep is after, and what it may spend on that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trilemma.judge.targets import Target
from trilemma.plan.stages import Stage
from trilemma.records.sweeps import Kind, MeanLengths

START_S = 0.8  # the least that is set aside to start a stage's workers, and to judge it
SHORTEST_DEFAULT_S, LONGEST_DEFAULT_S = 300.0, 600.0
_REPLIES_IN_A_BUDGET = 150
_PASSES_IN_A_BUDGET = 20


@dataclass(frozen=True, kw_only=True)
class Aim:
    """`fewest` arrivals are the least with which every target can pass; 0 is no target."""

    budget_s: float
    replicas: int = 1
    max_concurrency: int
    targets: Sequence[Target] = ()
    fewest: int = 0
    batches: bool = False
    lengths: MeanLengths | None = None
    may_cut: bool = False  # whether a stage may hang up on replies that are still streaming
    fit_lengths: tuple[int, int] | None = None  # the traffic's own, if stages for a fit are wanted
    prefixes: bool = True

    @property
    def variability(self) -> float:
        """1 + CV² of the replies' lengths."""
        return self.lengths.variability if self.lengths else 1.0


@dataclass(frozen=True)
class Left:
    seconds: float
    requests: float = math.inf


def default_budget_s(stages: Sequence[Stage], fewest: int) -> float:
    """Time for 150 replies on end, and for 20 times the requests that a pass needs, within 5 to 10 minutes."""
    answered = [
        stage for stage in stages if stage.kind in (Kind.PROBE, Kind.SATURATION) and stage.complete and stage.ok
    ]
    if not answered:
        return LONGEST_DEFAULT_S
    loaded = [stage for stage in answered if stage.kind is Kind.SATURATION] or answered[-1:]
    wanted_s = _REPLIES_IN_A_BUDGET * max(stage.pace.reply_s for stage in loaded)
    if throughput := max(stage.throughput_rps for stage in loaded):
        wanted_s = max(wanted_s, _PASSES_IN_A_BUDGET * fewest / throughput)
    return float(round(min(LONGEST_DEFAULT_S, max(SHORTEST_DEFAULT_S, wanted_s)), -1))


def start_up_s(stages: Sequence[Stage]) -> float:
    """The time to start and judge a stage. On a cluster it is seconds. A probe's includes one-off costs."""
    latest = [stage for stage in stages if stage.complete and stage.kind is not Kind.PROBE][-3:]
    return max([START_S, *(stage.wall_s - stage.load_s for stage in latest)])


def spent_s(stages: Sequence[Stage], *kinds: Kind) -> float:
    return sum(stage.wall_s for stage in stages if stage.kind in kinds)
