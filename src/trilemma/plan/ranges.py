"""How far a prediction may be off. Three doubts add up, as independent errors do, on a logarithmic scale:

1. The server's speed. The run is simulated again with slower and with faster steps, by the twin's held-out error.
   That barely matters on an idle server, and decides everything near saturation.
2. The twin's held-out error for this statistic, at stages like this load.
3. Chance in the simulated run itself, as in a measured one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from trilemma.analysis.statistics import PERCENTILES, TRIMMED_MEANS
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import LATENCIES, Statistic, Target
from trilemma.analysis.verdict import Judgement, Verdict, is_judged_as_observed
from trilemma.twin.fitted import ErrorBounds, LocalErrors

STATISTICS = ("mean", *PERCENTILES, "max", *TRIMMED_MEANS)
_SPANS_THE_LIMIT = "the twin's error reaches across the limit; --verify measures it"


class Range(msgspec.Struct):
    """In JSON, `high` is null where there is no upper bound."""

    low: float
    high: float


class Variants(NamedTuple):
    """One load on the twin as it is, slower and faster."""

    usual: Summary
    slow: Summary
    fast: Summary

    def of_segment(self, name: str) -> "Variants":
        return Variants(*(summary.segments[name] for summary in self))

    def factors(self, read: Callable[[Summary], float | None]) -> tuple[float, float]:
        """By which the figure may be lower and higher."""
        usual, *others = map(read, self)
        if not usual or math.isinf(usual):
            return 1.0, 1.0
        ratios = [math.inf if other is None else other / usual for other in others]
        return min(1.0, *ratios), max(1.0, *ratios)


def combined(value: float, reach: ErrorBounds, *factors: tuple[float, float]) -> Range:
    if not 0 < value < math.inf:
        return Range(value, value)
    down, up = (
        math.hypot(own, *(math.log(factor) if factor > 0 else math.inf for factor in side))
        for own, side in zip(reach, zip(*factors, strict=True), strict=True)
    )
    return Range(round(value * math.exp(-down), 6), round(value * math.exp(up), 6) if up < 100 else math.inf)


def widened(judgement: Judgement, variants: Variants, errors: LocalErrors) -> Range | None:
    """`variants` may be of another size of fleet, or of an excerpt: latency takes only their ratios."""
    value, low, high = judgement.measured, judgement.low, judgement.high
    if value is None or low is None or high is None:
        return None
    target = Target.parse(judgement.target)

    def own(summary: Summary) -> Judgement | None:
        alike = (j for j in summary.targets if (j.target, j.segment) == (judgement.target, judgement.segment))
        return next(alike, None)

    if target.metric in LATENCIES and 0 < value < math.inf:
        speed = variants.factors(lambda summary: other.measured if (other := own(summary)) else None)
        return combined(value, errors.bounds(target.metric, _named(target)), speed, (low / value, high / value))
    usual, *others = (other.measured if (other := own(summary)) else None for summary in variants)
    shifts = [0.0, *(other - usual for other in others if usual is not None and other is not None and other != usual)]
    if math.isinf(value):
        return Range(min([low, *(other for other in others if other is not None)]), high)
    return Range(max(0.0, low + min(shifts)), min(high + max(shifts), 1 if judgement.unit == "share" else math.inf))


def widen(judgement: Judgement, variants: Variants, errors: LocalErrors, *, only_a_twin: bool) -> None:
    if (span := widened(judgement, variants, errors)) is None:
        return
    target = Target.parse(judgement.target)
    is_as_wide = (judgement.low, judgement.high) == (span.low, span.high)
    judgement.low, judgement.high = span.low, span.high
    open_by_chance = judgement.verdict is Verdict.UNDECIDED and (judgement.note or math.isinf(span.high) or is_as_wide)
    if not open_by_chance and target.admits(span.low) != target.admits(span.high):
        judgement.withhold(_SPANS_THE_LIMIT)
    elif only_a_twin and target.name == "errors" and not judgement.note and not is_judged_as_observed(target):
        judgement.note = "a twin fails only by timeouts and by requests that are too long"


def _named(target: Target) -> str:
    """The nearest statistic that a summary has."""
    if target.statistic is Statistic.MAX:
        return "max"
    known = PERCENTILES if target.statistic is Statistic.PERCENTILE else TRIMMED_MEANS | {"mean": 1.0}
    return min(known, key=lambda name: (known[name] < target.share, abs(known[name] - target.share)))
