"""How many replicas latency needs with the twin's error and chance at their kindest, and at their harshest."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import Judgement
from trilemma.capacity.simulator.scenario import Scenario, is_overloaded
from trilemma.plan import ranges
from trilemma.plan.size_verdict import fails_too_often
from trilemma.plan.sizing import bisected, fewest_that_meet, is_sized_for
from trilemma.policy.backends import MAX_REPLICAS
from trilemma.records.manifest import Notice
from trilemma.twin.fitted import find_twin_warnings, local_errors

_MOST_TIMES = 16  # the minimum; the range has no upper end if that many do not surely meet the targets


class LatencyRange(NamedTuple):
    """`doubts` are those about the twin at the minimum."""

    low: int
    high: int | None
    doubts: list[Notice]


def latency_range(scenario: Scenario, least: int, minimum: int) -> LatencyRange:
    """Takes a plain fleet, the fewest replicas that carry its mean load, and its minimum as the twin has it."""
    scenario = replace(scenario, targets=[target for target in scenario.targets if is_sized_for(target)])
    usual, table, _ = scenario.on(minimum).run()
    sample = RequestSample(table, scenario.manifest)
    errors = local_errors(scenario.fitted, sample, minimum)
    variants = scenario.on(minimum).variants(usual, errors)
    summaries: dict[int, Summary] = {minimum: usual}

    def admitted_ends(judgement: Judgement) -> list[bool]:
        span = ranges.widened(judgement, variants, errors) if errors else None
        ends = (span.low, span.high) if span else (judgement.low, judgement.high)
        return [end is None or Target.parse(judgement.target).admits(end) for end in ends]

    def meets(count: int, *, surely: bool) -> bool:
        if count not in summaries:
            summaries[count] = scenario.on(count).run()[0]
        summary = summaries[count]
        if is_overloaded(summary) or fails_too_often(summary):
            return False
        decide = all if surely else any
        return all(decide(admitted_ends(judgement)) for judgement in summary.targets)

    low = bisected(partial(meets, surely=False), least - 1, minimum)
    most = min(MAX_REPLICAS, _MOST_TIMES * minimum)
    high = fewest_that_meet(partial(meets, surely=True), minimum, lambda _: False, most)
    return LatencyRange(low, high, [doubt.notice for doubt in find_twin_warnings(scenario.fitted, sample, minimum)])
