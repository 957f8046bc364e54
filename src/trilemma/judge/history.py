"""Many runs in order of time: each figure's trend, and the runs at which it changed.

Runs of another load or other prompts are no trend, so each workload is a series of its own.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.judge.comparison import Outcome, outcome_of
from trilemma.judge.differences import Condition, Difference, changed, conditions_of
from trilemma.judge.judgement import Verdict
from trilemma.judge.needs import TAIL
from trilemma.judge.sides import Side
from trilemma.judge.steps import FEWEST_FOR_A_TREND, find_steps, trend_of
from trilemma.judge.targets import SHARE, Target
from trilemma.records.manifest import Ending, Notice
from trilemma.records.table import Floats

_SAME_LENGTH = 0.2


class Entry(msgspec.Struct, kw_only=True):
    """One that is `left_out` is listed, and is in no trend."""

    name: str
    label: str | None
    started_unix: float | None
    source: str
    verdict: Verdict | None
    ok: int
    failed: int | None
    figures: dict[str, float]
    left_out: str | None = None


class Shift(msgspec.Struct, kw_only=True):
    """It `is_new` if no such change shows there without the latest run."""

    figure: str
    run: str
    position: int
    before: float
    after: float
    ratio: float | None
    verdict: Outcome
    is_new: bool
    differences: list[Difference]


class Trend(msgspec.Struct):
    """From the first run to the last, along a line through them."""

    ratio: float | None
    verdict: Outcome
    is_new: bool = False


class Series(msgspec.Struct, kw_only=True):
    workload: str
    runs: list[Entry]
    changes: list[Shift]
    trends: dict[str, Trend]


class History(msgspec.Struct, kw_only=True):
    """`verdict` is what the latest run brought to light. Its series comes first."""

    verdict: Outcome
    exit_code: int = 0
    folder: str
    least_change: float
    series: list[Series]
    warnings: list[Notice]


class Point(NamedTuple):
    """All that is kept of a run, so that many large ones fit in memory."""

    entry: Entry
    errors: dict[str, float | Floats]  # of each figure that can be tested: its standard error, or its sections
    conditions: dict[str, Condition]
    workload: str
    lengths: tuple[float, ...]  # of an imported run, whose file does not say what was asked for


def point_of(side: Side, figures: Sequence[Target]) -> Point:
    summary, values, errors = side.summary, {}, dict[str, float | Floats]()
    for figure in figures or side.usual_figures():
        if (estimate := side.estimate(figure)) is None:
            continue
        values[figure.figure] = float(f"{estimate.value:.9g}")
        if figure.unit is SHARE:
            count = len(side.failures(figure) if figure.name == "errors" else side.scores(figure))
            errors[figure.figure] = 0.5 / math.sqrt(count)
        elif estimate.value > 0 and (estimate.away is not None or not side.parts):
            errors[figure.figure] = math.nan if estimate.away is None else estimate.away
    entry = Entry(
        name=side.name,
        label=summary.label,
        started_unix=summary.started_unix,
        source=summary.source,
        verdict=summary.verdict,
        ok=summary.requests.ok,
        failed=summary.requests.failed,
        figures=values,
    )
    if summary.generator.saturated or summary.generator.late:
        entry.left_out = "the generator could not keep up"
    elif summary.ending not in (Ending.COMPLETE, Ending.MAX_SPEND, Ending.HOPELESS):
        entry.left_out = "it was cut short"
    elif any(own.code == "records_missing" for own in summary.warnings):
        entry.left_out = "some of its records are missing"
    elif summary.exit_code == 4 and not summary.requests.sent:  # it was given up in its warm-up
        values["errors"], errors["errors"] = 1.0, 0.1
    lengths = [
        f"{summary.settings[key]} {word}"
        for key, word in (("input_tokens", "in"), ("output_tokens", "out"))
        if summary.settings.get(key)
    ]
    segments = [f"segments {', '.join(summary.segments)}"] * bool(summary.segments)
    concurrency = [f"{summary.settings['concurrency']} at a time"] if summary.settings.get("concurrency") else []
    load = concurrency or [summary.disclosure["arrival"].value.partition("; seed")[0]]
    means = tuple(side.mean_tokens(own) or 0.0 for own in ("input", "output") if summary.source == "imported")
    lengths += [f"about {means[0]:,.0f} in, {means[1]:,.0f} out"] if any(means) else []
    load = [str(summary.settings["tool"]), *(own for own in load if own != "not disclosed")] if means else load
    return Point(entry, errors, conditions_of(summary), ", ".join([*load, *lengths, *segments]), means)


def history_of(folder: str, points: Sequence[Point], least_change: float, warnings: list[Notice]) -> History:
    """The points are in order of time."""
    groups = defaultdict[tuple[object, tuple[float, ...]], list[Point]](list)
    for point in points:
        key = tuple(
            (name, own.text)
            for name, own in point.conditions.items()
            if own.text and (own.kind == "workload" or name == "tool")
        )
        alike = (other for other in groups if other[0] == (key, point.entry.source) and _as_long(other[1], point))
        groups[next(alike, ((key, point.entry.source), point.lengths))].append(point)
    places = {id(point): place for place, point in enumerate(points)}
    ordered = sorted(groups.values(), key=lambda own: -places[id(own[-1])])
    series = [_series(own, least_change) for own in ordered]
    if len(series) > 1:
        warnings.append(Notice("conditions_differ", f"The runs have {len(series)} workloads, each followed by itself."))
    if (latest := series[0].runs[-1]).left_out:
        warnings.append(Notice("left_out", f"The latest run, {latest.name}, is not judged: {latest.left_out}."))
    news = [own.verdict for own in series[0].changes if own.is_new]
    news += [own.verdict for own in series[0].trends.values() if own.is_new]
    verdict = min(news, key=list(Outcome).index, default=Outcome.UNCLEAR)
    return History(verdict=verdict, folder=folder, least_change=least_change, series=series, warnings=warnings)


def _as_long(lengths: tuple[float, ...], point: Point) -> bool:
    return all(math.isclose(*pair, rel_tol=_SAME_LENGTH) for pair in zip(lengths, point.lengths, strict=True))


def _series(points: Sequence[Point], least_change: float) -> Series:
    changes, trends = _analysed(points, least_change)
    earlier_changes, earlier_trends = _analysed(points[:-1], least_change)
    for shift in changes:
        alike = (own for own in earlier_changes if own.verdict is shift.verdict)
        shift.is_new = not any(abs(own.position - shift.position) <= 1 for own in alike)
        shift.is_new |= shift.position == len(points) - 1
    for name, trend in trends.items():
        trend.is_new = (
            trend.verdict is not Outcome.UNCLEAR
            and trend.verdict != earlier_trends.get(name, Trend(None, Outcome.UNCLEAR)).verdict
        )
        trend.is_new &= not any(shift.figure == name for shift in changes)
    runs = [point.entry for point in points]
    return Series(workload=points[-1].workload, runs=runs, changes=changes, trends=trends)


def _analysed(points: Sequence[Point], least_change: float) -> tuple[list[Shift], dict[str, Trend]]:
    names = list(dict.fromkeys(name for point in points for name in point.errors))
    changes, trends, tail = [], {}, TAIL / max(1, len(names))
    for name in names:
        figure = Target.of_figure(name)
        places = [n for n, own in enumerate(points) if name in own.errors and not own.entry.left_out]
        values = np.array([points[n].entry.figures[name] for n in places])
        errors = _errors([points[n].errors[name] for n in places])
        if not places or (np.isnan(errors).any() and len(places) < FEWEST_FOR_A_TREND):
            continue  # summaries have only each other to go by
        # On these scales the noise is the same at any level.
        scaled = np.arcsin(np.sqrt(values)) if figure.unit is SHARE else np.log(values)
        back = (lambda y: math.sin(y) ** 2) if figure.unit is SHARE else math.exp
        for step in find_steps(scaled, np.nan_to_num(errors), tail):
            before, after = (float(f"{back(level):.9g}") for level in (step.before, step.after))
            if (verdict := outcome_of(figure, before, after, least_change)) is not Outcome.UNCLEAR:
                earlier, point = points[places[step.position - 1]], points[places[step.position]]
                shift = Shift(
                    figure=name,
                    run=point.entry.name,
                    position=places[step.position],
                    before=before,
                    after=after,
                    ratio=round(after / before, 6) if before else None,
                    verdict=verdict,
                    is_new=False,
                    differences=changed(earlier.conditions, point.conditions),
                )
                changes.append(shift)
        if len(places) >= FEWEST_FOR_A_TREND:
            moved, real = trend_of(scaled, tail / 2)
            start, end = (
                back(max(float(np.median(scaled)) + side * moved / 2, -700 * (back is math.exp))) for side in (-1, 1)
            )
            verdict = outcome_of(figure, start, end, least_change) if real else Outcome.UNCLEAR
            trends[name] = Trend(round(end / start, 6) if start else None, verdict)
    return sorted(changes, key=lambda own: own.position), trends


def _errors(known: Sequence[float | Floats]) -> Floats:
    """From the sections of neighbouring runs, paired, so that the luck of a workload which they share is no noise."""
    pairs = [
        math.nan
        if isinstance(a, float) or isinstance(b, float)
        else math.sqrt(float((b - a) @ (b - a)) / (2 * len(a) * (len(a) - 1)))
        for a, b in itertools.pairwise(known)
    ]
    beside = np.fmin([math.nan, *pairs], [*pairs, math.nan])
    return np.array([own if isinstance(own, float) else paired for own, paired in zip(known, beside, strict=False)])
