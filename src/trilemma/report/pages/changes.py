"""The pages of a comparison and of a history."""

import math
from collections.abc import Iterator

from trilemma.judge.comparison import Change, Comparison, Contrast, Outcome
from trilemma.judge.history import History, Series
from trilemma.judge.targets import PER_SECOND, SHARE, USD, Target
from trilemma.report import changes
from trilemma.report.changes import HEADLINE_FIGURES, as_change, shown
from trilemma.report.columns import aside
from trilemma.report.names import full_title
from trilemma.report.pages.charts import Axis, Chart, Line, Rule, Strip, Strips, linear, time_label, usd_label
from trilemma.report.pages.page import Light, Page, Section, Tile
from trilemma.report.pages.tiles import BANNERS, plain_tile
from trilemma.units import counted, format_count

_LIGHTS = {Outcome.WORSE: Light.RED, Outcome.BETTER: Light.GREEN, Outcome.UNCLEAR: Light.AMBER}
_LABELS = {USD: usd_label, PER_SECOND: format_count, SHARE: lambda share: f"{share * 100:.3g}%"}
_MOST_LEADING = 4


def comparison_page(comparison: Comparison) -> Page:
    sentence, sides = changes.comparison_sentence(comparison), comparison.sides
    sections = [
        Section(
            f"{own.name} against {sides[0].name}",
            [
                *_forest(comparison, own),
                *changes.change_table(comparison, own),
                *changes.differences_table(comparison, own),
            ],
        )
        for own in comparison.comparisons
    ]
    sections.append(
        Section("Disclosure", [*changes.sides_table(comparison), aside(changes.comparison_method(comparison))])
    )
    tiles = [_change_tile(comparison, own, *pair) for own in comparison.comparisons for pair in own.changes.items()]
    settled = bool(tiles) and all(tile.light is Light.NONE for tile in tiles)
    return Page(
        kind="Comparison",
        subject=" and ".join(side.name for side in sides),
        facts=[f"live, in {comparison.blocks} interleaved blocks" if comparison.blocks else "stored runs"],
        light=Light.RED if comparison.exit_code == 4 else Light.NONE if settled else _LIGHTS[comparison.verdict],
        word="No change" if settled and comparison.figures_tested else comparison.verdict.capitalize(),
        sentence=sentence,
        banner=next((BANNERS[side.source] for side in sides if side.source in BANNERS), ""),
        broken=sentence if comparison.exit_code > 1 else "",
        tiles=tiles,
        warnings=comparison.warnings,
        sections=sections,
    )


def _change_tile(comparison: Comparison, contrast: Contrast, name: str, change: Change) -> Tile:
    unchanged = change.small or not (change.first or change.second)
    value = shown(name, change.second) if name.endswith("errors") else as_change(change.ratio)
    tile = plain_tile(name, value, change.verdict.capitalize())
    tile.against, tile.judged = f"{shown(name, change.first)} to {shown(name, change.second)}", True
    tile.light, tile.word = (Light.NONE, "No change") if unchanged else (_LIGHTS[change.verdict], tile.word)
    tile.span, tile.note = f"Interval: {changes.span_of(change)}" * (change.low is not None), change.note or ""
    tile.minor = (
        len(contrast.changes) > _MOST_LEADING and name not in HEADLINE_FIGURES and change.verdict is Outcome.UNCLEAR
    )
    if len(comparison.comparisons) > 1:
        tile.scope, tile.name = ", ".join(filter(None, (contrast.name, tile.scope))), f"{contrast.name}: {name}"
    return tile


def _forest(comparison: Comparison, contrast: Contrast) -> Iterator[Strips]:
    known = {name: own for name, own in contrast.changes.items() if own.low is not None and not name.endswith("errors")}
    ends = [
        end for own in known.values() for end in (own.ratio or 1e-9, own.low, own.high) if end and math.isfinite(end)
    ]
    widest = max([*(max(end, 1 / end) for end in ends), 1.0])
    reach = next((own for own in (1.25, 1.5, 2.0) if widest < own), 4.0)
    marks = (1 / reach, 1.0, reach)
    x = Axis(1 / reach / 1.05, reach * 1.05, [(own, "same" if own == 1 else as_change(own)) for own in marks], math.log)
    rows = [
        Strip(
            full_title(Target.of_figure(name)),
            f"{as_change(own.ratio)}, {own.verdict}",
            [] if own.low is None or own.high is None else [(own.low, own.high, f"span {own.verdict}")],
            dot=(math.inf if own.ratio is None else own.ratio, own.verdict),
        )
        for name, own in known.items()
    ]
    least = comparison.least_change
    caption = f"A dot is the change, and its bar the interval. The grey band is the least change, {least * 100:g}%."
    caption += " What lies beyond the scale is drawn at its edge." * any(
        not x.low < (own.ratio or 0) < x.high for own in known.values()
    )
    yield from [Strips("Changes and their intervals", x, rows, band=(1 - least, 1 + least), caption=caption)] * bool(
        rows
    )


def history_page(history: History) -> Page:
    latest, quiet = history.series[0], history.verdict is Outcome.UNCLEAR
    sections = [
        Section(
            own.workload[:1].upper() + own.workload[1:],
            [*changes.shifts_table(own), *_trend_charts(own), *changes.runs_table(own)],
            f"{counted(len(own.runs), 'run')}. {changes.history_method(history)}",
        )
        for own in history.series
    ]
    first, last = (changes.when(latest.runs[at].started_unix)[:10] for at in (0, -1))
    return Page(
        kind="History",
        subject=history.folder,
        facts=[counted(sum(len(own.runs) for own in history.series), "run"), f"{first} to {last}" * (first != last)],
        light=Light.NONE if quiet else _LIGHTS[history.verdict],
        word="No news" if quiet else history.verdict.capitalize(),
        sentence=changes.history_sentence(history),
        banner=BANNERS.get(latest.runs[-1].source, ""),
        broken=f"The latest run is not judged. {' '.join(own.message for own in history.warnings)}"
        * (history.exit_code > 1),
        tiles=[_history_tile(latest, name) for name in latest.runs[-1].figures],
        warnings=history.warnings,
        sections=sections,
    )


def _history_tile(series: Series, name: str) -> Tile:
    tile = plain_tile(name, shown(name, series.runs[-1].figures[name]), "No clear change", against="In the latest run")
    shift, trend = next((own for own in reversed(series.changes) if own.figure == name), None), series.trends.get(name)
    if shift:
        tile.word = shift.verdict.capitalize() if shift.is_new else f"{shift.verdict.capitalize()} earlier"
        tile.light = _LIGHTS[shift.verdict] if shift.is_new or shift.verdict is Outcome.BETTER else Light.AMBER
        tile.note = f"{as_change(shift.ratio)} since {changes.name_of(series.runs[shift.position])}"
    elif trend and trend.verdict is not Outcome.UNCLEAR:
        tile.word, tile.note = f"Slowly {trend.verdict}", f"{as_change(trend.ratio)} over all runs"
        tile.light = _LIGHTS[trend.verdict] if trend.is_new or trend.verdict is Outcome.BETTER else Light.AMBER
    tile.judged, tile.minor = True, tile.light is not Light.RED and name not in changes.followed(series)
    return tile


def _trend_charts(series: Series) -> Iterator[Chart]:
    count = len(series.runs)
    numbers = range(1, count + 1, math.ceil(count / 8))
    x = Axis(0.5, count + 0.5, [(number, str(number)) for number in numbers])
    for name in changes.followed(series) if count > 1 else ():
        figure, shifts = Target.of_figure(name), [own for own in series.changes if own.figure == name]
        points = [
            (n, math.nan if own.left_out else own.figures.get(name, math.nan)) for n, own in enumerate(series.runs, 1)
        ]
        rules = [Rule(own.position + 0.5, as_change(own.ratio), upright=True, style=own.verdict) for own in shifts]
        y = linear((value for _, value in points), _LABELS.get(figure.unit, time_label))
        yield Chart(full_title(figure), "Run", x, y, [Line("", points, 0, dots=count <= 60)], rules)
