"""The pages of what spans several loads: a sweep, a file of several runs, a prediction and a sizing."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from trilemma.importers.several import Several
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.parts import Part
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary
from trilemma.judge.targets import LATENCIES, Target
from trilemma.plan.prediction import Prediction
from trilemma.plan.size_result import Size
from trilemma.plan.stages import Stage
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.sweeps import Kind
from trilemma.records.timeline import Timeline
from trilemma.report import accounts, size, sweep, twin
from trilemma.report.changes import shown, when
from trilemma.report.columns import labelled
from trilemma.report.names import TITLES, full_title, in_words
from trilemma.report.pages.charts import Chart, Line, Rule, fitting, linear
from trilemma.report.pages.page import Light, Page, Section, Tile
from trilemma.report.pages.run import run_page, subject_of
from trilemma.report.pages.tiles import (
    BANNERS,
    LIGHTS,
    WORDS,
    declared_tiles,
    overall_light,
    plain_tile,
    target_tiles,
    tile_of,
    verdict_sentence,
)
from trilemma.report.scoreboard import latency_table
from trilemma.report.several import several_sentence, several_table
from trilemma.units import MONTH_S, counted, format_ms, format_number, format_usd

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


def sweep_page(summary: SweepSummary) -> Page:
    timed = [stage for stage in summary.stages if stage.kind is Kind.LATENCY and stage.complete]
    found, stage = summary.max_rate, _shown_stage(summary, timed)
    tiles = target_tiles(stage.targets if stage else summary.out_of_reach)
    for tile in (own for own in tiles if stage and not own.minor):
        tile.scope = ", ".join(filter(None, (tile.scope, f"at {format_number(stage.rate or 0)}/s" if stage else "")))
    tiles += [tile_of(own) for own in (*summary.totals, *summary.others)]
    tiles += [*_sweep_figures(summary, stage), *declared_tiles(summary.declared, tiles)]
    marks = [Rule(found.value, "highest rate", upright=True, style="mark")] if found.value else []
    curves = rate_charts([Level(own.rate or 0, own.targets, own.latency_ms or {}) for own in timed], marks)
    beyond = [
        (own.full_name, f"at {format_number(s.rate or 0)}/s: {own.next_step}")
        for s in sorted((s for s in timed if s.verdict is Verdict.FAIL and s is not stage), key=lambda s: s.rate or 0)[
            :1
        ]
        for own in s.targets
        if own.next_step
    ]
    light, word = overall_light(summary.verdict, tiles)
    unit = "tasks" if sweep.counts_tasks(summary) else "requests"
    sentence = sweep.sweep_sentence(summary).replace(" a second", f" {unit} a second", 1)
    if open_ones := [
        in_words(Target.parse(own.full_name)) for own in summary.others if own.verdict is Verdict.UNDECIDED
    ]:
        sentence += f"; a sweep does not judge {', '.join(open_ones)}"
        light, word = (Light.AMBER, "Partly judged") if light is Light.GREEN else (light, word)
    return Page(
        kind="Sweep",
        subject=str(summary.settings.get("model") or summary.settings.get("function") or "the service"),
        facts=[summary.label or "", when(summary.started_unix), counted(len(summary.stages), "stage")],
        light=Light.RED if summary.exit_code == 4 else light,
        word=word,
        sentence=f"{sentence[0].upper()}{sentence[1:]}.",
        banner=BANNERS.get(summary.source, ""),
        broken=sentence if summary.exit_code == 4 else "",
        tiles=tiles,
        warnings=summary.warnings,
        sections=[
            Section("Latency against rate", [*curves, *sweep.rates_table(timed)]),
            Section("What limits it", [*labelled(beyond)], "From the lowest rate that missed a target."),
            Section(
                "Saturation", [*_ladder_charts(summary), *sweep.ladder_tables(summary)], "Throughput in a closed loop."
            ),
            Section("The twin", [*twin.twin_card(summary.twin, summary.twin_file or "")] if summary.twin else []),
            Section("Disclosure", [*accounts.facts_table(summary.disclosure), *labelled(sweep.sweep_facts(summary))]),
        ],
    )


def _shown_stage(summary: SweepSummary, timed: Sequence[Stage]) -> Stage | None:
    """The fastest that passed, or else the slowest of all."""
    passed = [
        own for own in timed if own.verdict is Verdict.PASS and (own.rate or 0) <= 1.001 * (summary.max_rate.low or 0)
    ]
    return max(passed, key=lambda own: own.rate or 0, default=None) or min(
        timed, key=lambda own: own.rate or 0, default=None
    )


def _sweep_figures(summary: SweepSummary, stage: Stage | None) -> Iterator[Tile]:
    found, each = (
        summary.max_rate,
        next((own.usd_each for own in (stage, *summary.stages[::-1]) if own and own.usd_each), None),
    )
    if found.value:
        span = f"95% interval: {sweep.span_of(found)}"
        yield plain_tile(
            "throughput.requests",
            f"{format_number(found.value)}/s",
            "Found",
            title="Highest rate that meets the targets",
            span=span,
        )
    if saturation := summary.saturation:
        value = "at least " * (not saturation.reached) + f"{format_number(saturation.value)}/s"
        yield plain_tile("throughput.requests", value, "Found", title="Saturation")
    if each and not any(own.unit == "usd" for own in (*(stage.targets if stage else ()), *summary.totals)):
        yield plain_tile("cost.mean", format_usd(each))
        if found.value:
            yield plain_tile("cost.month", format_usd(each * found.value * MONTH_S), scope="at the highest rate")


def _ladder_charts(summary: SweepSummary) -> Iterator[Chart]:
    stages = [own for own in summary.stages if own.kind is Kind.SATURATION and own.complete]
    if len(points := sorted((float(own.concurrency or 1), own.throughput_rps) for own in stages)) > 1:
        x, y = linear(clients for clients, _ in points), linear(rate for _, rate in points)
        yield Chart("Requests served a second", "Requests at a time", x, y, [Line("", points, 0, dots=True)])


def several_page(several: Several) -> Page:
    runs = several.runs
    levels = [Level(rate, own.targets, own.latency_ms) for own in runs if (rate := own.throughput.requests.per_s)]
    tiles = []
    for number, run in enumerate(runs, 1):
        for tile in map(tile_of, run.targets):
            tile.scope, tile.name = f"run {number}", f"{tile.name} in run {number}"
            tiles.append(tile)
    if levels:
        best = shown("throughput.requests", max(level.rate for level in levels))
        tiles.append(plain_tile("throughput.requests", best, scope="the most of any run"))
    return Page(
        kind="Load tests",
        subject=subject_of(runs[0]),
        facts=[str(runs[0].settings["tool"]), counted(len(runs), "run")],
        light=LIGHTS[several.verdict],
        word=WORDS[several.verdict],
        sentence=several_sentence(several),
        banner=BANNERS["imported"],
        tiles=tiles,
        warnings=several.warnings,
        sections=[
            Section(
                "Latency against rate",
                [*rate_charts(levels, x_title="Requests served a second"), *several_table(several)],
            ),
            Section("Disclosure", [*accounts.facts_table(runs[0].disclosure)], "Of the first run."),
        ],
    )


def prediction_page(prediction: Prediction, part: Part, curve: Sequence[tuple[float, Summary]]) -> Page:
    page = run_page(prediction, part, Timeline(), predicted=True)
    page.facts.append(counted(prediction.fleet.replicas, "replica"))
    page.sections[0].parts.extend(twin.range_table(prediction))
    if curve:
        page.sections = [own for own in page.sections if own.title != "Latency against rate"]
        page.sections.insert(1, _curve_section(prediction, curve))
    if prediction.verified:
        measured = run_page(prediction.verified.measured, None, Timeline())
        page.sections.insert(
            0, Section("Verified", [Text(measured.sentence), *twin.verified_tables(prediction.verified)])
        )
        page.light, page.word, page.broken = measured.light, measured.word, measured.broken
        page.sentence, page.tiles = f"Measured: {measured.sentence}", measured.tiles
        page.banner = (
            f"The scoreboard is of the run that checked the prediction; the charts are simulated. {measured.banner}"
        )
    return page


def size_page(result: Size, curve: Sequence[tuple[float, Summary]]) -> Page:
    prediction, cost = result.prediction, result.cost_usd
    tiles = target_tiles([*result.targets, *result.others], "Range")
    taken = {Target.parse(tile.name).figure for tile in tiles}
    figures = {"cost.month": cost.month, "cost.mean": cost.per_request}
    figures |= {f"{m}.p95": prediction.latency_ms[m].p95 for m in ("ttft", "e2e") if prediction}
    figures["throughput.requests"] = result.load.requests_per_min / 60 if result.load else None
    tiles += [
        plain_tile(name, shown(name, value))
        for name, value in figures.items()
        if value is not None and name not in taken
    ]
    count = result.replicas.needed if result.replicas else result.units.needed if result.units else None
    if count:
        title = "Replicas needed" if result.replicas else "Provisioned units needed"
        tiles.append(plain_tile("throughput.requests", f"{count:,}", "Found", title=title))
    tiles += declared_tiles(result.declared, tiles)
    light, word = overall_light(result.verdict, tiles)
    if light is Light.GREEN and any(own.verdict is Verdict.UNDECIDED for own in result.others):
        light, word = Light.AMBER, "Partly judged"
    sections = [Section("The fleet" if result.replicas else "The quota", [*size.size_tables(result)])]
    if prediction and prediction.requests.ok:
        lead = f"Simulated on {counted(prediction.fleet.replicas, 'replica')}, without the spares."
        sections += [
            _curve_section(prediction, curve),
            Section("Latency", [*latency_table(prediction), *twin.range_table(prediction)], lead),
        ]
    sections.append(Section("What this rests on", [piece for block in size.size_lists(result) for piece in block]))
    sections += [Section("Disclosure", [*accounts.facts_table(prediction.disclosure)])] if prediction else []
    return Page(
        kind="Plan",
        subject=subject_of(prediction) if prediction else "a managed API",
        facts=[],
        light=light,
        word=word,
        sentence=_size_sentence(result),
        banner="Simulated: predicted by a twin, and not measured." if prediction else BANNERS["computed"],
        tiles=tiles,
        warnings=result.warnings,
        sections=sections,
    )


def _size_sentence(result: Size) -> str:
    replicas, month = result.replicas, result.cost_usd.month
    if replicas and replicas.needed is None:
        return f"N{size.size_sentence(result)[1:]}."
    need = counted(replicas.needed or 0, "replica") if replicas else size.size_sentence(result)
    text = f"This load needs {need.removesuffix(' needed').removesuffix(' is')}"
    text += "." if month is None else f", at {format_usd(month)} a month."
    judged = [*result.targets, *(own for own in result.others if own.declared)]
    return f"{text} {verdict_sentence('That', judged, result.verdict, would=True)}" if result.verdict else text


def _curve_section(prediction: Prediction, curve: Sequence[tuple[float, Summary]]) -> Section:
    planned = [Rule(rate, "planned", upright=True, style="mark")] if (rate := prediction.settings.get("rate")) else []
    charts = rate_charts([Level(rate, own.targets, own.latency_ms) for rate, own in curve], planned)
    window = format_ms((curve[0][1].throughput.window_s or 0) * 1000) if curve else ""
    lead = f"The same fleet at other rates, simulated for {window} each, without the twin's own error."
    return Section("Latency against rate", list(charts), lead)
