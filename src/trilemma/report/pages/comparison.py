"""The page of a comparison."""

import math
from collections.abc import Iterator

from trilemma.judge.comparison import Change, Comparison, Contrast, Outcome
from trilemma.judge.targets import Target
from trilemma.report import comparison as words
from trilemma.report.columns import aside
from trilemma.report.comparison import HEADLINE_FIGURES
from trilemma.report.names import as_change, full_title, shown
from trilemma.report.pages.charts import Axis, Strip, Strips
from trilemma.report.pages.page import Light, Page, Section, Tile
from trilemma.report.pages.tiles import BANNERS, plain_tile

OUTCOME_LIGHTS = {Outcome.WORSE: Light.RED, Outcome.BETTER: Light.GREEN, Outcome.UNCLEAR: Light.AMBER}
_MOST_LEADING = 4


def comparison_page(comparison: Comparison) -> Page:
    sentence, sides = words.comparison_sentence(comparison), comparison.sides
    sections = [
        Section(
            f"{own.name} against {sides[0].name}",
            [
                *_forest(comparison, own),
                *words.change_table(comparison, own),
                *words.differences_table(comparison, own),
            ],
        )
        for own in comparison.comparisons
    ]
    sections.append(Section("Disclosure", [*words.sides_table(comparison), aside(words.comparison_method(comparison))]))
    tiles = [_change_tile(comparison, own, *pair) for own in comparison.comparisons for pair in own.changes.items()]
    settled = bool(tiles) and all(tile.light is Light.NONE for tile in tiles)
    return Page(
        kind="Comparison",
        subject=" and ".join(side.name for side in sides),
        facts=[f"live, in {comparison.blocks} interleaved blocks" if comparison.blocks else "stored runs"],
        light=Light.RED if comparison.exit_code == 4 else Light.NONE if settled else OUTCOME_LIGHTS[comparison.verdict],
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
    tile.light, tile.word = (Light.NONE, "No change") if unchanged else (OUTCOME_LIGHTS[change.verdict], tile.word)
    tile.span, tile.note = f"Interval: {words.span_of(change)}" * (change.low is not None), change.note or ""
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
