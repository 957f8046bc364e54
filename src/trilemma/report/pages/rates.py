"""Latency against rate, with the target drawn in."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trilemma.judge.judgement import Judgement
from trilemma.judge.statistics import Spread
from trilemma.judge.targets import LATENCIES, Target
from trilemma.report.names import TITLES, full_title
from trilemma.report.pages.charts import Chart, Line, Rule, fitting, linear

_MOST_CHARTS = 4


class Level(NamedTuple):
    rate: float
    targets: Sequence[Judgement]
    latency_ms: dict[str, Spread]


def rate_charts(
    levels: Sequence[Level], marks: Sequence[Rule] = (), x_title: str = "Requests a second"
) -> Iterator[Chart]:
    """One for each latency target, with its intervals; without any, for the usual figures."""
    levels = sorted(levels, key=lambda level: level.rate)
    if len(levels) < 2:
        return
    x = linear([*(level.rate for level in levels), *(mark.value for mark in marks)])
    names = dict.fromkeys(own.full_name for level in levels for own in level.targets if own.unit == "ms")
    targets = [target for target in map(Target.parse, names) if target.metric in LATENCIES][:_MOST_CHARTS]
    for target in targets:
        found = [
            (lv.rate, own) for lv in levels for own in lv.targets if own.full_name == target.full_text and own.measured
        ]
        values = [own.measured or 0.0 for _, own in found]
        y = fitting([*values, target.limit * 1.1, *(4 * target.limit for value in values if math.isinf(value))])
        points = [(rate, min(value, y.high)) for (rate, _), value in zip(found, values, strict=True)]
        whiskers = [(rate, own.low, own.high) for rate, own in found if own.low is not None and own.high is not None]
        caption = "Bars are 95% intervals." * bool(whiskers) + " Failures put a point at the top." * (
            math.inf in values
        )
        line = Line("", points, 0, dots=True, whiskers=whiskers)
        yield Chart(full_title(target), x_title, x, y, [line], [Rule(target.limit, "target"), *marks], caption=caption)
    for metric in () if targets else ("ttft", "e2e"):
        lines = [
            Line(name, points, number, dots=True)
            for number, name in enumerate(("p50", "p95"))
            if (points := [(lv.rate, v) for lv in levels if (v := getattr(lv.latency_ms[metric], name)) is not None])
        ]
        if lines:
            y = fitting(value for line in lines for _, value in line.points)
            yield Chart(TITLES[metric], x_title, x, y, lines, list(marks))
