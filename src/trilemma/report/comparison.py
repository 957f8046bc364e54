"""Builds the reports of change: `compare`, between variants, and `history`, over a folder of runs."""

import math
from collections.abc import Callable, Iterator

import msgspec

from trilemma.analysis.comparison import ChangeVerdict, Comparison, Contrast, FigureChange
from trilemma.analysis.history import History, HistoryEntry, HistorySeries, LevelShift
from trilemma.analysis.targets import PER_SECOND, SHARE, USD, Target
from trilemma.analysis.verdict import EXIT_FAILED, EXIT_NO_SUCCESS, EXIT_UNDECIDED
from trilemma.report.charts import linear_axis, time_label, usd_label
from trilemma.report.document import (
    FOOTNOTE_MARK,
    BarChart,
    BarRow,
    Block,
    Cell,
    ChartAxis,
    ChartSeries,
    Color,
    DataTable,
    KeyFigure,
    LineChart,
    Paragraph,
    ReferenceLine,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.formats import CsvRow
from trilemma.report.targets import (
    SOURCE_BANNERS,
    UNKNOWN,
    build_figure,
    capitalize,
    describe_metric,
    format_change,
    format_metric,
    format_utc,
    full_metric_title,
    verdict_cell,
)
from trilemma.units import counted, format_count, format_number, format_share

_HEADLINE_METRICS = ("ttft.p50", "ttft.p95", "e2e.p95", "cost.mean", "quality", "throughput.requests", "errors")
_OUTCOME_COLORS = {
    ChangeVerdict.WORSE: Color.RED,
    ChangeVerdict.BETTER: Color.GREEN,
    ChangeVerdict.UNCLEAR: Color.AMBER,
}
_MAX_NAMED_METRICS = 2
_MAX_TILES_WITHOUT_MINOR = 4
_UNBOUNDED_RATIO = 100
_MAX_HISTORY_METRICS = 8
_MAX_HISTORY_RUNS = 60
_MAX_RUN_TICKS = 8
_MAX_SHORT_METRICS = 4
_MAX_SHORT_ROWS = 8


def build_comparison_document(comparison: Comparison) -> ReportDocument:
    """Returns the report of `trilemma compare`. Each variant is set against the first."""
    variants = comparison.sides
    figures = [
        _change_figure(comparison, contrast, metric, change)
        for contrast in comparison.comparisons
        for metric, change in contrast.changes.items()
    ]
    verdict = comparison.verdict.capitalize()
    color = _OUTCOME_COLORS[comparison.verdict]
    if figures and all(figure.color is Color.NONE for figure in figures):
        color = Color.NONE
        if comparison.figures_tested:
            verdict = "No change"
    if comparison.exit_code == EXIT_NO_SUCCESS:
        color = Color.RED

    sections = [_contrast_section(comparison, contrast) for contrast in comparison.comparisons]
    disclosure: list[Block] = [_variants_table(comparison), Paragraph(_describe_method(comparison))]
    if comparison.run:
        disclosure.append(Paragraph(f"The comparison is stored in {comparison.run}.", dim=True))
    reason = _comparison_reason(comparison)
    banners = [banner for source, banner in SOURCE_BANNERS.items() if any(run.source == source for run in variants)]
    return ReportDocument(
        kind="Comparison",
        subject=" and ".join(variant.name for variant in variants),
        context=[f"live, in {comparison.blocks} interleaved blocks" if comparison.blocks else "stored runs"],
        verdict=verdict,
        color=color,
        reason=reason,
        banner=" ".join(banners),
        error=reason if comparison.exit_code > EXIT_FAILED else "",
        figures=figures,
        warnings=list(comparison.warnings),
        sections=[*sections, ReportSection("Disclosure", disclosure)],
    )


def comparison_csv_rows(comparison: Comparison) -> list[CsvRow]:
    """Returns a row for each figure of each variant after the first."""
    baseline = comparison.sides[0].name
    return [
        {"figure": metric, "first_run": baseline, "second_run": contrast.name} | msgspec.structs.asdict(change)
        for contrast in comparison.comparisons
        for metric, change in contrast.changes.items()
    ]


def _comparison_reason(comparison: Comparison) -> str:
    if unanswered := [variant.name for variant in comparison.sides if not variant.ok]:
        return f"No request to {unanswered[0]} succeeded, so there is nothing to compare."
    if comparison.exit_code == EXIT_UNDECIDED and not comparison.stopped_early:
        return "The load generator could not keep up, so latency and throughput cannot be compared."
    sentences = [_describe_contrast(comparison, contrast) for contrast in comparison.comparisons]
    if comparison.stopped_early:
        blocks = counted(comparison.blocks or 0, "block")
        sentences.insert(0, f"The comparison stopped early, after {blocks}, so it cannot rule out a regression.")
    return " ".join(sentences)


def _describe_contrast(comparison: Comparison, contrast: Contrast) -> str:
    baseline = comparison.sides[0].name
    worse = _list_changes(contrast, ChangeVerdict.WORSE)
    better = _list_changes(contrast, ChangeVerdict.BETTER)
    if worse and better:
        return f"{contrast.name} is worse than {baseline} in {worse}, though better in {better}."
    if worse:
        return f"{contrast.name} is worse than {baseline} in {worse}."
    if better:
        return f"{contrast.name} is better than {baseline} in {better}, and no metric is clearly worse."
    tested = [change for change in contrast.changes.values() if change.low is not None]
    if tested and all(change.small for change in tested):
        least_change = _percent(comparison.least_change)
        return f"{contrast.name} is within {least_change} of {baseline} in every figure that was tested."
    opening = f"No clear difference between {contrast.name} and {baseline}"
    if tested:
        return f"{opening}; the confidence intervals show how large one could still be."
    return f"{opening}: no figure has a confidence interval."


def _list_changes(contrast: Contrast, outcome: ChangeVerdict) -> str:
    """Names the changes with this outcome that matter most: quality and errors, headline metrics, and the largest."""

    def importance_rank(metric: str) -> tuple[bool, bool, float]:
        size = abs((contrast.changes[metric].ratio or 0) - 1)
        return metric not in ("quality", "errors"), metric not in _HEADLINE_METRICS, -size

    metrics = [metric for metric, change in contrast.changes.items() if change.verdict is outcome]
    metrics.sort(key=importance_rank)
    names = []
    for metric in metrics[:_MAX_NAMED_METRICS]:
        change = contrast.changes[metric]
        parsed = Target.from_figure(metric)
        amount = _format_values(metric, change) if parsed.unit is SHARE else format_change(change.ratio)
        names.append(f"{describe_metric(parsed)} ({amount})")
    if len(metrics) > _MAX_NAMED_METRICS:
        names.append(counted(len(metrics) - _MAX_NAMED_METRICS, "other figure"))
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _format_values(metric: str, change: FigureChange) -> str:
    return f"{format_metric(metric, change.first)} to {format_metric(metric, change.second)}"


def _format_change_interval(change: FigureChange) -> str:
    if change.low is None or change.high is None:
        return ""
    if change.high > _UNBOUNDED_RATIO:
        return f"{format_change(change.low)} or more"
    return f"{format_change(change.low)} to {format_change(change.high)}"


def _label_change(comparison: Comparison, change: FigureChange) -> tuple[str, Color]:
    """Returns a change's verdict. It has no color if it is from 0 to 0, or is surely too small to count."""
    if not (change.first or change.second):
        return "No change", Color.NONE
    if change.small:
        return f"Within {_percent(comparison.least_change)}", Color.NONE
    return change.verdict.capitalize(), _OUTCOME_COLORS[change.verdict]


def _describe_method(comparison: Comparison) -> str:
    if not comparison.figures_tested:
        return "No figure could be given a confidence interval."
    rule = (
        f"The 95% confidence level applies jointly to {counted(comparison.figures_tested, 'figure')}. "
        f"Changes under {_percent(comparison.least_change)} are ignored."
    )
    if comparison.blocks:
        return f"{rule} The variants took turns in {comparison.blocks} blocks of the same workload, so drift cancels."
    if comparison.drift:
        return (
            f"{rule} They allow for a drift of {_percent(comparison.drift)} in the server's speed between runs, "
            "and for the queueing that it would add. A live comparison can see smaller changes."
        )
    return f"{rule} They cover what varies within the runs, not what else changed between them."


def _change_figure(comparison: Comparison, contrast: Contrast, metric: str, change: FigureChange) -> KeyFigure:
    value = format_metric(metric, change.second) if metric.endswith("errors") else format_change(change.ratio)
    figure = build_figure(metric, value)
    figure.verdict, figure.color = _label_change(comparison, change)
    figure.compared_to = _format_values(metric, change)
    figure.interval = _format_change_interval(change)
    figure.note = change.note or ""
    figure.judged = True
    is_unremarkable = metric not in _HEADLINE_METRICS and change.verdict is ChangeVerdict.UNCLEAR
    figure.minor = is_unremarkable and len(contrast.changes) > _MAX_TILES_WITHOUT_MINOR
    if len(comparison.comparisons) > 1:
        figure.scope = ", ".join(filter(None, (contrast.name, figure.scope)))
        figure.name = f"{contrast.name}: {metric}"
    return figure


def _contrast_section(comparison: Comparison, contrast: Contrast) -> ReportSection:
    changes: list[list[Cell]] = []
    for metric, change in contrast.changes.items():
        verdict, color = _label_change(comparison, change)
        changes.append(
            [
                metric,
                _format_in_table(metric, change.first),
                _format_in_table(metric, change.second),
                format_change(change.ratio) if change.first or change.second else "",
                _format_change_interval(change),
                StyledText(verdict.lower(), color),
                change.note or "",
            ]
        )
    differences = [
        [difference.name, difference.first or "none", difference.second or "none"]
        for difference in contrast.differences
    ]
    blocks: list[Block] = [
        _change_chart(comparison, contrast),
        DataTable(
            ["Figure", "Baseline", "Variant", "Change", "95% CI", "Verdict", ""],
            changes,
            numeric=False,
            detail_rows=[row for row, metric in enumerate(contrast.changes) if _adds_nothing(contrast, metric)],
        ),
        DataTable(["What differs", "Baseline", "Variant"], differences, numeric=False),
    ]
    return ReportSection(f"{contrast.name} against the baseline {comparison.sides[0].name}", blocks, needs_title=True)


def _format_in_table(metric: str, value: float) -> str:
    """Returns a value for a row that is named after its metric, and so says what a rate counts."""
    return (
        f"{format_number(value)}/s" if Target.from_figure(metric).unit is PER_SECOND else format_metric(metric, value)
    )


def _adds_nothing(contrast: Contrast, metric: str) -> bool:
    """Returns whether a metric is a segment's, and has the same verdict as in the traffic as a whole."""
    parsed = Target.from_figure(metric)
    overall = contrast.changes.get(parsed._replace(segment=None).figure)
    return parsed.segment is not None and overall is not None and overall.verdict is contrast.changes[metric].verdict


def _variants_table(comparison: Comparison) -> DataTable:
    rows = [
        [variant.name, variant.source, f"{variant.ok:,}", UNKNOWN if variant.failed is None else f"{variant.failed:,}"]
        for variant in comparison.sides
    ]
    all_succeeded = all(variant.failed == 0 for variant in comparison.sides)
    return DataTable(["Run", "Source", "Ok", "Failed"], rows, detail=all_succeeded)


def _change_chart(comparison: Comparison, contrast: Contrast) -> BarChart:
    """Returns a forest plot: each change with its interval, on a logarithmic axis around no change."""
    rows = []
    ratios = []
    largest_factor = 1.0
    for metric, change in contrast.changes.items():
        if change.low is None or metric.endswith("errors"):
            continue
        bars = [] if change.high is None else [(change.low, change.high, f"span {change.verdict}")]
        dot = (math.inf if change.ratio is None else change.ratio, change.verdict)
        text = f"{format_change(change.ratio)}, {_label_change(comparison, change)[0].lower()}"
        rows.append(BarRow(full_metric_title(Target.from_figure(metric)), text, bars, dot=dot))
        ratios.append(change.ratio or 0)
        for ratio in (change.ratio or 1e-9, change.low, change.high):
            if ratio and math.isfinite(ratio):
                largest_factor = max(largest_factor, ratio, 1 / ratio)

    factor = next((factor for factor in (1.25, 1.5, 2.0) if largest_factor < factor), 4.0)
    ticks = [(1 / factor, format_change(1 / factor)), (1.0, "same"), (factor, format_change(factor))]
    x = ChartAxis(1 / factor / 1.05, factor * 1.05, ticks, math.log)
    least = comparison.least_change
    caption = f"A dot is the change, and its bar the interval. The grey band marks changes under {_percent(least)}."
    if not all(x.low < ratio < x.high for ratio in ratios):
        caption += " What lies beyond the scale is drawn at its edge."
    return BarChart("Changes and their confidence intervals", x, rows, band=(1 - least, 1 + least), caption=caption)


# History


def build_history_document(history: History) -> ReportDocument:
    """Returns the report of `trilemma history`, with a section for each workload, the latest first."""
    latest = history.series[0]
    is_quiet = history.verdict is ChangeVerdict.UNCLEAR
    cannot_judge = latest.runs[-1].left_out or len(latest.runs) < 2
    quiet_label = "Undecided" if cannot_judge else "No new change"
    first_day, last_day = (format_utc(run.started_unix).partition(" ")[0] for run in (latest.runs[0], latest.runs[-1]))
    error = ""
    if history.exit_code > EXIT_FAILED:
        error = f"The latest run is not judged. {' '.join(warning.message for warning in history.warnings)}"
    return ReportDocument(
        kind="History",
        subject=history.folder,
        context=[
            counted(sum(len(series.runs) for series in history.series), "run"),
            "" if first_day == last_day else f"{first_day} to {last_day}",
        ],
        verdict=quiet_label if is_quiet else history.verdict.capitalize(),
        color=Color.NONE if is_quiet else _OUTCOME_COLORS[history.verdict],
        reason=_history_reason(history),
        banner=SOURCE_BANNERS.get(latest.runs[-1].source, ""),
        error=error,
        figures=[_history_figure(latest, metric) for metric in latest.runs[-1].figures],
        warnings=list(history.warnings),
        sections=[_series_section(history, series) for series in history.series],
    )


def history_csv_rows(history: History) -> list[CsvRow]:
    """Returns a row for each run."""
    return [
        {
            "name": run.name,
            "label": run.label,
            "started": format_utc(run.started_unix),
            "workload": series.workload,
            "verdict": run.verdict,
            "completed": run.ok,
            "errored": run.failed,
            "left_out": run.left_out,
            "changed": " ".join(shift.figure for shift in series.changes if shift.position == position),
            **run.figures,
        }
        for series in history.series
        for position, run in enumerate(series.runs)
    ]


def _run_name(run: HistoryEntry) -> str:
    return f"{run.name} ({run.label})" if run.label else run.name


def _history_reason(history: History) -> str:
    series = history.series[0]
    runs = counted(len(series.runs), "run")
    shifts = [shift for shift in series.changes if shift.is_new and shift.verdict is history.verdict]
    if shifts:
        shift = min(shifts, key=lambda shift: shift.figure not in _HEADLINE_METRICS)
        metric = describe_metric(Target.from_figure(shift.figure))
        run_name = _run_name(series.runs[shift.position])
        text = f'In run "{run_name}", {metric} got {shift.verdict}, {_describe_shift(shift)}'
        return f"{text}, as did {counted(len(shifts) - 1, 'other figure')}." if len(shifts) > 1 else f"{text}."
    drifting = [metric for metric, trend in series.trends.items() if trend.is_new and trend.verdict is history.verdict]
    if drifting:
        metrics = " and ".join(describe_metric(Target.from_figure(metric)) for metric in drifting[:_MAX_NAMED_METRICS])
        return f"Over {runs}, {metrics} slowly got {history.verdict}."
    if series.runs[-1].left_out:
        return f"The latest run, {_run_name(series.runs[-1])}, cannot be judged: {series.runs[-1].left_out}."
    if len(series.runs) < 2:
        return "The latest run is the first of its workload, so there is nothing to compare it with."
    if series.changes:
        last_change = _run_name(series.runs[series.changes[-1].position])
        return f"The latest of {runs} shows nothing new; the last change was in {last_change}."
    which = " of the latest workload" if len(history.series) > 1 else ""
    return f"Nothing has clearly changed over {runs}{which}."


def _describe_shift(shift: LevelShift) -> str:
    before = format_metric(shift.figure, shift.before)
    after = format_metric(shift.figure, shift.after)
    return f"from {before} to {after} ({format_change(shift.ratio)})"


def _followed_metrics(series: HistorySeries) -> list[str]:
    """Returns the metrics that get a column and a chart: the headline ones, and those that changed."""
    headline = [metric for metric in _HEADLINE_METRICS if any(run.figures.get(metric) for run in series.runs)]
    if headline:
        shifted = [shift.figure for shift in series.changes]
        drifting = [metric for metric, trend in series.trends.items() if trend.verdict is not ChangeVerdict.UNCLEAR]
        metrics = [*headline, *shifted, *drifting]
    else:
        metrics = [metric for run in series.runs for metric in run.figures]
    return list(dict.fromkeys(metrics))[:_MAX_HISTORY_METRICS]


def _history_figure(series: HistorySeries, metric: str) -> KeyFigure:
    def color(verdict: ChangeVerdict, is_new: bool) -> Color:
        """Returns amber for a regression that an earlier run had shown already."""
        return _OUTCOME_COLORS[verdict] if is_new or verdict is ChangeVerdict.BETTER else Color.AMBER

    figure = build_figure(metric, format_metric(metric, series.runs[-1].figures[metric]), "No clear change")
    figure.compared_to = "In the latest run"
    figure.judged = True
    shift = next((shift for shift in reversed(series.changes) if shift.figure == metric), None)
    trend = series.trends.get(metric)
    if shift:
        figure.verdict = shift.verdict.capitalize() if shift.is_new else f"{shift.verdict.capitalize()} earlier"
        figure.color = color(shift.verdict, shift.is_new)
        figure.note = f"{format_change(shift.ratio)} since {_run_name(series.runs[shift.position])}"
    elif trend and trend.verdict is not ChangeVerdict.UNCLEAR:
        figure.verdict = f"Slowly {trend.verdict}"
        figure.color = color(trend.verdict, trend.is_new)
        figure.note = f"{format_change(trend.ratio)} over all runs"
    figure.minor = figure.color is not Color.RED and metric not in _followed_metrics(series)
    return figure


def _series_section(history: History, series: HistorySeries) -> ReportSection:
    least_change = format_share(history.least_change, 1)
    rule = Paragraph(f"A change counts from {least_change}, and only beyond the noise between runs.", dim=True)
    return ReportSection(
        capitalize(series.workload),
        [_changes_table(series), *_trend_charts(series), _runs_table(series), rule],
        f"{counted(len(series.runs), 'run')}.",
        detail=series is not history.series[0],
        needs_title=True,
    )


def _runs_table(series: HistorySeries) -> DataTable:
    metrics = _followed_metrics(series)
    rows: list[list[Cell]] = []
    for position, run in list(enumerate(series.runs))[-_MAX_HISTORY_RUNS:]:
        shifts = {shift.figure: shift for shift in series.changes if shift.position == position}
        cells: list[Cell] = []
        for metric in metrics:
            text = format_metric(metric, run.figures[metric]) if metric in run.figures else ""
            if text and metric in shifts:
                cells.append(StyledText(text + FOOTNOTE_MARK, _OUTCOME_COLORS[shifts[metric].verdict]))
            else:
                cells.append(text)
        verdict = "left out" if run.left_out else verdict_cell(run.verdict)
        rows.append([_run_name(run), format_utc(run.started_unix), *cells, verdict])
    notes = []
    if len(series.runs) > _MAX_HISTORY_RUNS:
        notes.append(Paragraph(f"The latest {_MAX_HISTORY_RUNS} of {len(series.runs):,} runs.", dim=True, detail=True))
    return DataTable(
        ["Run", "Started", *metrics, "Targets"],
        rows,
        notes=notes,
        footnote="It changed at this run.",
        detail_columns=("Started", *metrics[_MAX_SHORT_METRICS:]),
        detail_rows=range(len(rows) - _MAX_SHORT_ROWS),
    )


def _changes_table(series: HistorySeries) -> DataTable:
    rows: list[list[Cell]] = []
    for shift in series.changes:
        verdict = StyledText(f"{shift.verdict}, new" if shift.is_new else shift.verdict, _OUTCOME_COLORS[shift.verdict])
        differences = ", ".join(str(difference) for difference in shift.differences if difference.kind != "address")
        remark = f"also differs: {differences}" if differences else ""
        values = [_format_in_table(shift.figure, value) for value in (shift.before, shift.after)]
        rows.append(
            [series.runs[shift.position].name, shift.figure, *values, format_change(shift.ratio), verdict, remark]
        )
    shifted = {shift.figure for shift in series.changes}
    for metric, trend in series.trends.items():
        if trend.verdict is not ChangeVerdict.UNCLEAR and metric not in shifted:
            verdict = StyledText(trend.verdict, _OUTCOME_COLORS[trend.verdict])
            rows.append(["all runs", metric, "", "", format_change(trend.ratio), verdict, "a trend"])
    old_rows = [position for position, shift in enumerate(series.changes) if not shift.is_new]
    return DataTable(
        ["Changed at", "Figure", "Before", "After", "Change", "Verdict", ""],
        rows,
        numeric=False,
        detail_rows=old_rows[: max(0, len(rows) - _MAX_SHORT_ROWS)],
    )


def _trend_charts(series: HistorySeries) -> Iterator[LineChart]:
    count = len(series.runs)
    if count < 2:
        return
    numbers = range(1, count + 1, math.ceil(count / _MAX_RUN_TICKS))
    x = ChartAxis(0.5, count + 0.5, [(number, str(number)) for number in numbers])
    for metric in _followed_metrics(series):
        parsed = Target.from_figure(metric)
        values = [math.nan if run.left_out else run.figures.get(metric, math.nan) for run in series.runs]
        line = ChartSeries("", list(enumerate(values, 1)), dots=count <= _MAX_HISTORY_RUNS)
        shifts = [
            ReferenceLine(shift.position + 0.5, format_change(shift.ratio), vertical=True, style=shift.verdict)
            for shift in series.changes
            if shift.figure == metric
        ]
        yield LineChart(full_metric_title(parsed), "Run", x, linear_axis(values, _axis_label(parsed)), [line], shifts)


def _axis_label(metric: Target) -> Callable[[float], str]:
    labels = {USD: usd_label, PER_SECOND: format_count, SHARE: lambda share: f"{share * 100:.3g}%"}
    return labels.get(metric.unit, time_label)
