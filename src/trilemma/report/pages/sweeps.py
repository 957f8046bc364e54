"""The pages of several measured loads: a sweep, and another tool's file of runs."""

from collections.abc import Iterator, Sequence

from trilemma.importers.several import Several
from trilemma.judge.judgement import Verdict
from trilemma.judge.targets import Target
from trilemma.plan.rate_search import MaxRate
from trilemma.plan.stages import Stage
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.sweeps import Kind
from trilemma.report import accounts, sweep, twin
from trilemma.report.columns import labelled
from trilemma.report.names import in_words, shown, when
from trilemma.report.pages.charts import Chart, Line, Rule, linear
from trilemma.report.pages.page import Light, Page, Section, Tile
from trilemma.report.pages.rates import Level, rate_charts
from trilemma.report.pages.run import subject_of
from trilemma.report.pages.tiles import (
    BANNERS,
    LIGHTS,
    WORDS,
    declared_tiles,
    overall_light,
    plain_tile,
    target_tiles,
    tile_of,
)
from trilemma.report.several import several_sentence, several_table
from trilemma.units import MONTH_S, counted, format_number, format_usd


def sweep_page(summary: SweepSummary) -> Page:
    timed = [stage for stage in summary.stages if stage.kind is Kind.LATENCY and stage.complete]
    found, stage = summary.max_rate, _shown_stage(summary, timed)
    tiles = target_tiles(stage.targets if stage else summary.out_of_reach)
    for tile in (own for own in tiles if stage and not own.minor):
        tile.scope = ", ".join(filter(None, (tile.scope, f"at {format_number(stage.rate or 0)}/s" if stage else "")))
    tiles += [tile_of(own) for own in (*summary.totals, *summary.others)]
    tiles += [*_sweep_figures(summary, stage), *declared_tiles(summary.declared, tiles)]
    marks = [Rule(found.value, "highest rate", upright=True, style="mark")] if found.value and found.low else []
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
        yield _highest_rate_tile(found)
    if saturation := summary.saturation:
        value = f"{format_number(saturation.value)}/s"
        if saturation.reached:
            yield plain_tile("throughput.requests", value, "Measured", title="Saturation")
        else:
            yield plain_tile("throughput.requests", f"at least {value}", "Not reached", title="Saturation")
    if each and not any(own.unit == "usd" for own in (*(stage.targets if stage else ()), *summary.totals)):
        yield plain_tile("cost.mean", format_usd(each))
        if found.value:
            yield plain_tile("cost.month", format_usd(each * found.value * MONTH_S), scope="at the highest rate")


def _highest_rate_tile(found: MaxRate) -> Tile:
    """It is found only if some rate surely met the targets."""
    value = f"{format_number(found.value or 0)}/s"
    span = f"95% interval: {sweep.span_of(found)}"
    if found.low is None:
        title = "Highest rate that may meet the targets"
        return plain_tile("throughput.requests", f"about {value}", "Undecided", title=title, span=span)
    return plain_tile("throughput.requests", value, "Found", title="Highest rate that meets the targets", span=span)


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
