"""Builds the reports about an assistant: its section of a run, a cache's calibration, and a trained router."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.sections import AssistantSummary, TechniqueImpact, technique_amounts
from trilemma.analysis.verdict import Verdict
from trilemma.assistant.training import CalibrationResult, IntervalEstimate, RouterCurvePoint, RouterResult
from trilemma.report.charts import (
    TimeBins,
    linear_axis,
    mean_or_nan,
    tick_step,
    time_label,
    usd_label,
    vertical_marker,
    y_values,
)
from trilemma.report.document import (
    BarChart,
    BarRow,
    Block,
    Cell,
    ChartAxis,
    ChartSeries,
    Color,
    DataTable,
    FactList,
    FactRow,
    LineChart,
    Paragraph,
    ReferenceLine,
    ReportDocument,
    ReportSection,
    StyledText,
)
from trilemma.report.targets import UNKNOWN, VERDICT_COLORS, VERDICT_LABELS
from trilemma.units import counted, format_ms, format_share, format_usd

_OUTCOME_NAMES = {
    "answered": "by the model",
    "small": "by the small model",
    "large": "by the large model",
    "escalated": "escalated",
    "sensitive": "sensitive",
    "cached": "cached",
    "similar": "cached by similarity",
    "shared": "shared in flight",
    "blocked": "blocked",
    "unanswered": "unanswered",
}
_TECHNIQUE_BY_STAGE = {"cache": "cache", "rerank": "reranking", "routing": "routing"}
_EFFECTS_NOTE = (
    "These are means over the assistant's successful requests. Added time and cost are measured. Savings are estimated "
    "for the whole answer, against the uncached answer, the large model, or the passages before reranking."
)
_MAX_TIME_BINS = 40
_MATCHING_RULE_NAMES: dict[str, Cell] = {
    "calibrated": "Calibrated",
    "loose": StyledText("loosened, under overload", prefix="  "),
    "default": "Without a calibration",
    "cosine": "Plain cosine, no margin",
}
_STRATEGY_NAMES = {"router": "Router", "length": "Longest first", "random": "Random"}
_ROUTER_VERDICTS = {
    "beats_length": ("Better than length", Color.GREEN),
    "beats_chance": ("Better than chance", Color.AMBER),
    "no_skill": ("No proven skill", Color.RED),
    "unclear_gap": ("Undecided", Color.AMBER),
    "no_gap": ("Nothing to gain", Color.RED),
    "too_few": ("Undecided", Color.AMBER),
}
_INTERVALS_NOTE = "In brackets are 95% confidence intervals."


# An assistant's traffic


def build_assistant_section(assistant: AssistantSummary, sample: RequestSample | None) -> ReportSection:
    """Returns how an assistant answered, the time of its stages, and what each technique saved or added."""
    shares = [
        f"{format_share(count / assistant.requests, 2)} {_OUTCOME_NAMES[outcome]}"
        for outcome, count in assistant.outcomes.items()
    ]
    answers = f"{assistant.requests:,}: {', '.join(shares)}"
    if assistant.degraded:
        answers += f"; {format_share(assistant.degraded / assistant.requests, 2)} degraded"
    blocks: list[Block] = [
        FactList([FactRow("Answers", answers)]),
        _stage_timeline(assistant),
        _stage_table(assistant),
        _effects_table(assistant),
    ]
    if sample and sample.window_s[1] > sample.window_s[0]:
        blocks += _savings_over_time(assistant, sample, "ms", "Time saved less time added", time_label)
        blocks += _savings_over_time(assistant, sample, "usd", "Cost saved less cost added", usd_label)
    return ReportSection("The assistant", blocks)


def _stage_table(assistant: AssistantSummary) -> DataTable:
    rows = []
    for name, stage in assistant.stages.items():
        times = [format_ms(ms or 0.0) for ms in (stage.start_ms, stage.time_ms.p50, stage.time_ms.p95)]
        rows.append([name, f"{stage.time_ms.count:,}", *times])
    return DataTable(["Assistant's stage", "Requests", "Starts at", "Duration p50", "p95"], rows, detail=True)


def _effects_table(assistant: AssistantSummary) -> DataTable:
    rows = []
    for technique, effect in assistant.effects.items():
        times = [_format_signed(ms, format_ms) for ms in (effect.added_ms, effect.saved_ms)]
        costs = [_format_signed(usd, format_usd) for usd in (effect.added_usd, effect.saved_usd)]
        rows.append([technique.capitalize(), format_share(effect.changed / effect.requests, 2), *times, *costs])
    header = ["For each request", "Used in", "Time added", "Time saved", "Cost added", "Cost saved"]
    return DataTable(header, rows, notes=[Paragraph(_EFFECTS_NOTE, dim=True)], detail=True)


def _format_signed(amount: float | None, format_amount: Callable[[float], str]) -> str:
    if amount is None:
        return UNKNOWN
    return f"-{format_amount(-amount)}" if amount < 0 else format_amount(abs(amount))


def _stage_timeline(assistant: AssistantSummary) -> BarChart:
    rows = []
    for name, stage in assistant.stages.items():
        if name == "scoring":
            continue
        median_ms = stage.time_ms.p50 or 0.0
        text = f"{format_ms(median_ms)}, in {(stage.time_ms.count or 0) / assistant.requests:.0%}"
        if effect := assistant.effects.get(_TECHNIQUE_BY_STAGE.get(name, "")):
            text += _describe_net_effect(effect)
        style = "model" if name == "synthesis" else "path"
        rows.append(BarRow(name, text, [(stage.start_ms, stage.start_ms + median_ms, style)], depth=0))
    x = linear_axis((row.bars[0][1] for row in rows), time_label, exact=True)
    caption = "Each bar is a median, over the requests that had the stage."
    return BarChart("The stages' timeline", x, rows, caption=caption, tall=True)


def _describe_net_effect(effect: TechniqueImpact) -> str:
    def net(amount: float, format_amount: Callable[[float], str]) -> str:
        return f"{'saved' if amount > 0 else 'added'} {format_amount(abs(amount))}"

    text = ""
    if effect.saved_ms is not None and effect.added_ms is not None:
        text += f"; {net(effect.saved_ms - effect.added_ms, format_ms)}"
    if effect.saved_usd is not None and effect.added_usd is not None and effect.saved_usd != effect.added_usd:
        text += f", {net(effect.saved_usd - effect.added_usd, format_usd)}"
    return text


def _savings_over_time(
    assistant: AssistantSummary, sample: RequestSample, unit: str, title: str, label: Callable[[float], str]
) -> Iterator[LineChart]:
    bins = TimeBins(sample, _MAX_TIME_BINS)
    rows = sample.ok & ~np.isnan(sample.table["outcome"])
    series = []
    for style, technique in enumerate(assistant.effects):
        net = technique_amounts(sample, technique, f"saved_{unit}") - technique_amounts(
            sample, technique, f"added_{unit}"
        )
        means = list(map(mean_or_nan, bins.split(sample.table["start_s"][rows], net[rows])))
        series.append(bins.series(technique, means, style))
    if values := [value for value in y_values(series) if math.isfinite(value) and value]:
        zero_line = ReferenceLine(0.0, "", style="mark")
        yield bins.chart(f"{title}, for each request", _axis_around_zero(values, label), series, [zero_line])


def _axis_around_zero(values: Sequence[float], label: Callable[[float], str]) -> ChartAxis:
    low = min(0.0, *values)
    high = max(0.0, *values)
    step = tick_step(high - low)
    ticks = [number * step for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return ChartAxis(ticks[0], ticks[-1], [(tick, _format_signed(tick, label)) for tick in ticks])


# A semantic cache's calibration


def build_calibration_document(result: CalibrationResult) -> ReportDocument:
    """Returns the report of `trilemma calibrate`."""
    duplicate_share = format_share(result.duplicates / result.pairs)
    facts = [
        FactRow("Pairs", f"{result.pairs:,}, with {counted(result.duplicates, 'duplicate')} ({duplicate_share})"),
        FactRow("Guards", f"{result.duplicates_past_guards:,} of the duplicates are near enough and pass them"),
        FactRow("Embedder", result.embedder),
    ]
    rows = []
    for rule, hits in result.held_out.items():
        precision = _format_estimate(hits.precision, ".1%") if hits.precision else "-"
        rows.append([_MATCHING_RULE_NAMES[rule], f"{hits.hits:,}", precision, _format_estimate(hits.recall, ".1%")])
    caveat = f"Precision depends on the share of duplicates, which is {duplicate_share} here."
    if others := [f"{precision:.0%} at {share}" for share, precision in result.precision_by_duplicate_share.items()]:
        caveat += f" It would be about {', '.join(others)}."

    header = ["On held-out pairs", "Hits", "Precision", "Recall"]
    blocks: list[Block] = [
        FactList(facts),
        DataTable(header, rows, notes=[Paragraph(_INTERVALS_NOTE, dim=True)]),
        Paragraph(caveat, dim=True),
    ]
    if result.calibration_file:
        usage = "Name it as `calibration` under [assistants.NAME.cache]."
        blocks.append(Paragraph(f"Wrote {result.calibration_file}. {usage}"))
    return ReportDocument(
        kind="Calibration",
        subject=result.embedder,
        verdict=VERDICT_LABELS[Verdict(result.verdict)],
        color=VERDICT_COLORS[Verdict(result.verdict)],
        reason=result.sentence,
        warnings=list(result.warnings),
        sections=[ReportSection("", blocks)],
    )


def _format_estimate(estimate: IntervalEstimate, format_spec: str) -> str:
    return f"{estimate.value:{format_spec}} ({estimate.low:{format_spec}} to {estimate.high:{format_spec}})"


# A router


def build_router_document(result: RouterResult) -> ReportDocument:
    """Returns the report of `trilemma router`: quality against cost, beside the strategies that need no training."""
    verdict, color = _ROUTER_VERDICTS[result.finding]
    about_router: list[Block] = [FactList(list(_router_facts(result))), _apgr_table(result)]
    if result.router_file:
        usage = "Name it as `router` under [assistants.NAME.routing]."
        about_router.append(Paragraph(f"Wrote {result.router_file}. {usage}"))
    lead = "Each row is scored by a router that was trained without it."
    return ReportDocument(
        kind="Router",
        subject=result.source,
        context=[f"{result.rows:,} rows"],
        verdict=verdict,
        color=color,
        reason=result.sentence,
        warnings=list(result.warnings),
        sections=[
            ReportSection("Quality against cost", [*_router_charts(result), _router_curve_table(result)], lead),
            ReportSection("The router", about_router),
        ],
    )


def _quality_format(result: RouterResult) -> str:
    return ".1%" if result.scores_are_shares else ".3g"


def _router_facts(result: RouterResult) -> Iterator[FactRow]:
    rows = f"{result.rows:,}"
    if result.curve:
        rows += f", held out in five folds that keep each {result.held_out_by or 'prompt'} whole"
    yield FactRow("Rows", rows)
    qualities = [f"{size} model {quality:{_quality_format(result)}}" for size, quality in result.quality.items()]
    yield FactRow("Quality", ", ".join(qualities))
    if threshold := result.chosen:
        sent = f"{format_share(threshold.sent_to_large)} of held-out rows went there"
        yield FactRow("Threshold", f"{format_share(threshold.large_share)} to the large model; {sent}")
        cost = "" if threshold.cost_usd is None else f", {format_usd(1000 * threshold.cost_usd)} for 1,000 requests"
        yield FactRow(
            "At this threshold", f"quality {_format_estimate(threshold.quality, _quality_format(result))}{cost}"
        )
    yield FactRow("Embedder", result.embedder)


def _apgr_table(result: RouterResult) -> DataTable:
    rows = []
    if result.apgr:
        rows = [
            [_STRATEGY_NAMES["router"], _format_estimate(result.apgr["router"], ".3f")],
            [_STRATEGY_NAMES["length"], _format_estimate(result.apgr["length"], ".3f")],
            [_STRATEGY_NAMES["random"], "0.500"],
            ["Router minus longest first", _format_estimate(result.apgr["over_length"], "+.3f")],
        ]
    meaning = "APGR is the share of the quality gap that is recovered, averaged over all budgets."
    return DataTable(["Strategy", "APGR"], rows, notes=[Paragraph(f"{meaning} {_INTERVALS_NOTE}", dim=True)])


def _router_curve_table(result: RouterResult) -> DataTable:
    rows = []
    for point in result.curve[::2]:
        cost = format_usd(_cost_of_1000(point, "router")) if point.cost_usd else ""
        qualities = [format(point.quality[strategy], _quality_format(result)) for strategy in _STRATEGY_NAMES]
        rows.append([format_share(point.large_share), cost, *qualities])
    return DataTable(["To the large model", "Router's cost of 1,000", *_STRATEGY_NAMES.values()], rows)


def _cost_of_1000(point: RouterCurvePoint, strategy: str) -> float:
    return 1000 * (point.cost_usd or {})[strategy]


def _router_charts(result: RouterResult) -> Iterator[LineChart]:
    threshold = result.chosen
    if threshold is None:
        return

    def chart(
        title: str, x_title: str, x: ChartAxis, x_value: Callable[[RouterCurvePoint, str], float], marked_x: float
    ) -> LineChart:
        series = [
            ChartSeries(name, [(x_value(point, strategy), point.quality[strategy]) for point in result.curve], style)
            for style, (strategy, name) in enumerate(_STRATEGY_NAMES.items())
        ]
        marker = vertical_marker(marked_x, "threshold")
        caption = "The quality axis covers only the measured range."
        return LineChart(title, x_title, x, _quality_axis(result), series, [marker], caption=caption)

    if threshold.cost_usd is not None:
        costs = [_cost_of_1000(point, strategy) for point in result.curve for strategy in _STRATEGY_NAMES]
        x = linear_axis(costs, usd_label)
        yield chart("Quality by cost", "1,000 requests", x, _cost_of_1000, 1000 * threshold.cost_usd)
    x = linear_axis([1], "{:.0%}".format, exact=True)
    yield chart(
        "Quality by share", "Sent to the large model", x, lambda point, _: point.large_share, threshold.large_share
    )


def _quality_axis(result: RouterResult) -> ChartAxis:
    """Returns an axis from just under the lowest quality, since one from 0 would hide the gap."""
    values = [quality for point in result.curve for quality in point.quality.values()]
    step = tick_step(max(values) - min(values))
    ticks = [step * number for number in range(int(min(values) / step), int(max(values) / step) + 2)]
    labels = [f"{100 * tick:.4g}%" if result.scores_are_shares else f"{tick:.4g}" for tick in ticks]
    return ChartAxis(ticks[0], ticks[-1], list(zip(ticks, labels, strict=True)))
