"""Many runs in order of time: the runs at which each figure changed its level, and whether it creeps.

Runs of another load or other prompts are no trend, so each workload is a series of its own. Figures are tested on a
scale where their noise is the same at any level: the logarithm, or for a share the arcsine of its root.

Change points come from bottom-up segmentation. Neighbouring stretches are merged, the most alike first, until every
step that is left is significant at any of the places where it could have been (Bonferroni). Runs of one server differ
by more than any one run can show, so the noise is taken from the differences between neighbors where that is larger.
A trend is the Theil-Sen line, tested with Kendall's tau.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import special

from trilemma.analysis.comparison import (
    ChangeVerdict,
    ConditionDifference,
    ConditionKind,
    RunCondition,
    classify_change,
    combine_changes,
    diff_conditions,
    read_conditions,
)
from trilemma.analysis.statistics import t_quantile
from trilemma.analysis.summary import Summary
from trilemma.analysis.targets import SHARE, Target
from trilemma.analysis.variant import Variant
from trilemma.analysis.verdict import EXIT_NO_SUCCESS, TAIL_PROBABILITY, Verdict
from trilemma.records.manifest import NOT_DISCLOSED, Notice, RunEnding
from trilemma.records.table import Floats

_MIN_RUNS_FOR_A_TREND = 6
_SAME_LENGTH_TOLERANCE = 0.2
_NOISE_SHARE = 0.8  # of the differences between neighbors; the largest may be the steps themselves
_WITHIN_RUN_DEGREES_OF_FREEDOM = 6
_MIN_VARIANCE = 1e-18
_MIN_LOG = -700  # below this, the exponential underflows


class HistoryEntry(msgspec.Struct, kw_only=True):
    """One run of a history."""

    name: str
    label: str | None
    started_unix: float | None
    source: str  # `measured`, `simulated` or `imported`
    verdict: Verdict | None  # of its own targets
    ok: int
    failed: int | None
    figures: dict[str, float]  # by figure, such as `ttft.p95`; times are in milliseconds
    left_out: str | None = None  # why it is only listed, and is in no trend


class LevelShift(msgspec.Struct, kw_only=True):
    """A run at which a figure changed its level."""

    figure: str
    run: str
    position: int  # that run's place in its series, from 0
    before: float  # the figure's level before that run
    after: float  # its level from that run on
    ratio: float | None  # `after` over `before`
    verdict: ChangeVerdict
    is_new: bool  # no such change shows there without the latest run
    differences: list[ConditionDifference]  # the conditions that differ from those of the run before


class FigureTrend(msgspec.Struct):
    """A figure's change from the first run to the last, along a line through them."""

    ratio: float | None  # the line's end over its start
    verdict: ChangeVerdict
    is_new: bool = False  # no such trend shows without the latest run


class HistorySeries(msgspec.Struct, kw_only=True):
    """The runs of one workload."""

    workload: str  # in words
    runs: list[HistoryEntry]  # the oldest first
    changes: list[LevelShift]
    trends: dict[str, FigureTrend]  # by figure


class History(msgspec.Struct, kw_only=True):
    """The result of `trilemma history`."""

    verdict: ChangeVerdict  # of the changes and trends that the latest run brought to light
    exit_code: int = 0
    folder: str
    least_change: float  # a smaller change than this share is neither better nor worse
    series: list[HistorySeries]  # one for each workload, with the latest run's first
    warnings: list[Notice]


class HistoryPoint(NamedTuple):
    """All that is kept of a run, so that many large ones fit in memory."""

    entry: HistoryEntry
    errors: dict[str, float | Floats]  # of each figure that can be tested: its standard error, or its sections
    conditions: dict[str, RunCondition]
    workload: str
    lengths: tuple[float, ...]  # the mean tokens of an imported run, whose file does not say what was asked for


def build_history(folder: str, points: Sequence[HistoryPoint], least_change: float, warnings: list[Notice]) -> History:
    """Returns the history of runs that are in order of time."""
    all_series = [_build_series(group, least_change) for group in _group_by_workload(points)]
    latest_series = all_series[0]
    latest_run = latest_series.runs[-1]
    if len(all_series) > 1:
        message = f"The runs have {len(all_series)} workloads, which are tracked separately."
        warnings.append(Notice("conditions_differ", message))
    if latest_run.left_out:
        warnings.append(Notice("left_out", f"The latest run, {latest_run.name}, is not judged: {latest_run.left_out}."))
    new_verdicts = [shift.verdict for shift in latest_series.changes if shift.is_new]
    new_verdicts += [trend.verdict for trend in latest_series.trends.values() if trend.is_new]
    verdict = combine_changes(new_verdicts)
    return History(verdict=verdict, folder=folder, least_change=least_change, series=all_series, warnings=warnings)


def build_history_point(run: Variant, figures: Sequence[Target]) -> HistoryPoint:
    """Reduces a run to these figures, or to the default ones."""
    summary = run.summary
    values = {}
    errors: dict[str, float | Floats] = {}
    for figure in figures or run.default_figures():
        estimate = run.estimate(figure)
        if estimate is None:
            continue
        values[figure.figure] = float(f"{estimate.value:.9g}")
        if figure.unit is SHARE:
            count = len(run.failures(figure) if figure.name == "errors" else run.scores(figure))
            errors[figure.figure] = 0.5 / math.sqrt(count)  # on the arcsine scale
        elif estimate.value > 0 and estimate.deviations is not None:
            errors[figure.figure] = estimate.deviations
        elif estimate.value > 0 and not run.views:  # a summary does not show its error
            errors[figure.figure] = math.nan
    left_out = _why_left_out(summary)
    was_given_up_in_warmup = summary.exit_code == EXIT_NO_SUCCESS and not summary.requests.sent
    if was_given_up_in_warmup and not left_out:
        values["errors"] = 1.0
        errors["errors"] = 0.1
    entry = HistoryEntry(
        name=run.name,
        label=summary.label,
        started_unix=summary.started_unix,
        source=summary.source,
        verdict=summary.verdict,
        ok=summary.requests.ok,
        failed=summary.requests.failed,
        figures=values,
        left_out=left_out,
    )
    lengths: tuple[float, ...] = ()
    if summary.source == "imported":
        lengths = (run.mean_tokens("input") or 0.0, run.mean_tokens("output") or 0.0)
    return HistoryPoint(entry, errors, read_conditions(summary), _describe_workload(summary, lengths), lengths)


def _why_left_out(summary: Summary) -> str | None:
    if summary.generator.saturated or summary.generator.late:
        return "the generator could not keep up"
    if summary.ending not in (RunEnding.COMPLETE, RunEnding.MAX_SPEND, RunEnding.HOPELESS):
        return "it was cut short"
    if any(notice.code == "records_missing" for notice in summary.warnings):
        return "some of its records are missing"
    return None


def _describe_workload(summary: Summary, imported_lengths: tuple[float, ...]) -> str:
    settings = summary.settings
    arrival = summary.disclosure["arrival"]
    parts = [str(settings.tool)] if imported_lengths else []
    if settings.concurrency:
        parts.append(f"{settings.concurrency} at a time")
    elif arrival != NOT_DISCLOSED or not imported_lengths:
        parts.append(arrival.value.partition("; seed")[0])
    if settings.input_tokens:
        parts.append(f"{settings.input_tokens} in")
    if settings.output_tokens:
        parts.append(f"{settings.output_tokens} out")
    if any(imported_lengths):
        parts.append(f"about {imported_lengths[0]:,.0f} in, {imported_lengths[1]:,.0f} out")
    if summary.segments:
        parts.append(f"segments {', '.join(summary.segments)}")
    return ", ".join(parts)


def _group_by_workload(points: Sequence[HistoryPoint]) -> list[list[HistoryPoint]]:
    """Returns the points of each workload, with the workload that was run last in front."""
    groups: list[list[int]] = []
    for position, point in enumerate(points):
        group = next((group for group in groups if _is_same_workload(points[group[0]], point)), None)
        if group is None:
            groups.append([position])
        else:
            group.append(position)
    groups.sort(key=lambda group: group[-1], reverse=True)
    return [[points[position] for position in group] for group in groups]


def _is_same_workload(first: HistoryPoint, second: HistoryPoint) -> bool:
    def read_workload(point: HistoryPoint) -> list[tuple[str, str]]:
        conditions = point.conditions.items()
        return [(name, text) for name, (kind, text) in conditions if text and _defines_workload(name, kind)]

    if first.entry.source != second.entry.source or read_workload(first) != read_workload(second):
        return False
    length_pairs = zip(first.lengths, second.lengths, strict=True)
    return all(math.isclose(*pair, rel_tol=_SAME_LENGTH_TOLERANCE) for pair in length_pairs)


def _defines_workload(name: str, kind: ConditionKind) -> bool:
    return kind is ConditionKind.WORKLOAD or name == "tool"


def _build_series(points: Sequence[HistoryPoint], least_change: float) -> HistorySeries:
    """Analyses a series with and without its latest run, to tell what that run brought to light."""
    shifts, trends = _analyse(points, least_change)
    earlier_shifts, earlier_trends = _analyse(points[:-1], least_change)
    for shift in shifts:
        was_known = any(
            earlier.verdict is shift.verdict and abs(earlier.position - shift.position) <= 1
            for earlier in earlier_shifts
        )
        shift.is_new = not was_known or shift.position == len(points) - 1
    shifted_figures = {shift.figure for shift in shifts}
    for name, trend in trends.items():
        was_known = name in earlier_trends and earlier_trends[name].verdict is trend.verdict
        trend.is_new = trend.verdict is not ChangeVerdict.UNCLEAR and not was_known and name not in shifted_figures
    runs = [point.entry for point in points]
    return HistorySeries(workload=points[-1].workload, runs=runs, changes=shifts, trends=trends)


def _analyse(points: Sequence[HistoryPoint], least_change: float) -> tuple[list[LevelShift], dict[str, FigureTrend]]:
    names = list(dict.fromkeys(name for point in points for name in point.errors))
    tail = TAIL_PROBABILITY / max(1, len(names))
    shifts = []
    trends = {}
    for name in names:
        figure = Target.from_figure(name)
        positions = [index for index, point in enumerate(points) if name in point.errors and not point.entry.left_out]
        errors = _standard_errors([points[position].errors[name] for position in positions])
        is_long_enough = len(positions) >= _MIN_RUNS_FOR_A_TREND
        if not positions or (np.isnan(errors).any() and not is_long_enough):
            continue  # summaries have only each other to show the noise
        values = np.array([points[position].entry.figures[name] for position in positions])
        scaled = np.arcsin(np.sqrt(values)) if figure.unit is SHARE else np.log(values)

        for step in find_change_points(scaled, np.nan_to_num(errors), tail):
            before = float(f"{_unscale(figure, step.before):.9g}")
            after = float(f"{_unscale(figure, step.after):.9g}")
            verdict = classify_change(figure, before, after, least_change)
            if verdict is ChangeVerdict.UNCLEAR:
                continue
            previous = points[positions[step.position - 1]]
            point = points[positions[step.position]]
            shift = LevelShift(
                figure=name,
                run=point.entry.name,
                position=positions[step.position],
                before=before,
                after=after,
                ratio=round(after / before, 6) if before else None,
                verdict=verdict,
                is_new=False,
                differences=diff_conditions(previous.conditions, point.conditions),
            )
            shifts.append(shift)
        if is_long_enough:
            trends[name] = _fit_trend(figure, scaled, tail, least_change)
    return sorted(shifts, key=lambda shift: shift.position), trends


def _unscale(figure: Target, scaled: float) -> float:
    if figure.unit is SHARE:
        return math.sin(max(scaled, 0)) ** 2
    return math.exp(max(scaled, _MIN_LOG))


def _standard_errors(errors: Sequence[float | Floats]) -> Floats:
    """Returns each run's standard error, taking one that has sections from its quieter pairing with a neighbor.

    Pairing keeps the luck of a workload that two runs share from counting as noise.
    """
    pair_errors = []
    for earlier, later in itertools.pairwise(errors):
        if isinstance(earlier, float) or isinstance(later, float):
            pair_errors.append(math.nan)
        else:
            differences = later - earlier
            count = len(differences)
            pair_errors.append(math.sqrt(float(differences @ differences) / (2 * count * (count - 1))))
    paired = np.fmin([math.nan, *pair_errors], [*pair_errors, math.nan])
    return np.array([error if isinstance(error, float) else paired[index] for index, error in enumerate(errors)])


def _fit_trend(figure: Target, scaled: Floats, tail: float, least_change: float) -> FigureTrend:
    from scipy import stats  # it is slow to import

    rise = 0.0
    is_significant = False
    if np.ptp(scaled):
        rise = float(stats.theilslopes(scaled).slope) * (len(scaled) - 1)
        is_significant = bool(stats.kendalltau(np.arange(len(scaled)), scaled).pvalue < tail)
    median = float(np.median(scaled))
    start = _unscale(figure, median - rise / 2)
    end = _unscale(figure, median + rise / 2)
    verdict = classify_change(figure, start, end, least_change) if is_significant else ChangeVerdict.UNCLEAR
    return FigureTrend(round(end / start, 6) if start else None, verdict)


class ChangePoint(NamedTuple):
    """A new level from `position` on, with the means of the stretches on either side."""

    position: int
    before: float
    after: float


def find_change_points(values: Floats, errors: Floats, tail: float) -> list[ChangePoint]:
    """Returns the significant steps in a series. `errors` are each value's standard error within its run."""
    count = len(values)
    if count < 2:
        return []
    within_runs = np.maximum(errors, np.median(errors)) ** 2
    variances = np.maximum(within_runs, _deviation_between_runs(values) ** 2) + _MIN_VARIANCE
    critical_t = t_quantile(_WITHIN_RUN_DEGREES_OF_FREEDOM + (count - 2) / 2, tail / (count - 1))
    value_sums = np.concatenate([[0.0], np.cumsum(values)])
    variance_sums = np.concatenate([[0.0], np.cumsum(variances)])
    edges = np.arange(count + 1)
    while len(edges) > 2:
        sizes = np.diff(edges)
        means = np.diff(value_sums[edges]) / sizes
        mean_variances = np.maximum(np.diff(variance_sums[edges]), _MIN_VARIANCE) / sizes**2
        strengths = np.abs(np.diff(means)) / (critical_t * np.sqrt(mean_variances[1:] + mean_variances[:-1]))
        if strengths.min() > 1:
            steps = zip(edges[1:-1].tolist(), itertools.pairwise(means.tolist()), strict=True)
            return [ChangePoint(position, before, after) for position, (before, after) in steps]
        edges = np.delete(edges, int(strengths.argmin()) + 1)
    return []


def _deviation_between_runs(values: Floats) -> float:
    """Returns a robust standard deviation, from the smaller differences between neighbors."""
    differences = np.sort(np.abs(np.diff(values)))
    kept = min(len(differences) - 1, math.ceil(_NOISE_SHARE * len(differences)))
    if not kept:
        return 0.0
    # Trimming leaves only this share of the variance of normal differences.
    kept_share = kept / (len(differences) + 1)
    cutoff = float(special.ndtri((1 + kept_share) / 2))
    variance_share = 1 - cutoff * math.sqrt(2 / math.pi) * math.exp(-cutoff * cutoff / 2) / kept_share
    return math.sqrt(float((differences[:kept] ** 2).mean()) / variance_share / 2)
