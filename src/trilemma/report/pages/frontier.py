"""The page of a frontier: that of the chosen plan's prediction, under the search."""

import math
from collections.abc import Callable, Iterator

from trilemma.judge.parts import Part
from trilemma.judge.targets import Target
from trilemma.plan.frontier import Candidate, Frontier
from trilemma.report import frontier
from trilemma.report.columns import listed
from trilemma.report.names import full_title
from trilemma.report.pages.charts import Axis, Chart, Line, Rule, fitting, linear, usd_label
from trilemma.report.pages.page import Page, Section, Verbatim
from trilemma.report.pages.plans import prediction_page
from trilemma.report.pages.tiles import overall_light

_MOST_DOTS = 400


def frontier_page(found: Frontier, part: Part) -> Page:
    page, chosen = prediction_page(found.prediction, part, ()), found.recommended or found.nearest_miss
    assert chosen
    page.kind, page.sentence, page.warnings = "Frontier", frontier.frontier_sentence(found), found.warnings
    page.light, page.word = overall_light(found.verdict, page.tiles)
    settings = "\n".join(frontier.as_toml(chosen))
    gives = listed("What would have to give", [frontier.what_gives(own) for own in chosen.misses])
    title = "The recommendation" if found.recommended else "The nearest miss"
    page.sections[:0] = [
        Section("The frontier", [*_charts(found, chosen), *frontier.frontier_table(found)]),
        Section(
            title, [*gives, *[Verbatim(settings)] * bool(settings)], "For trilemma.toml. All below is of this plan."
        ),
    ]
    return page


def _charts(found: Frontier, chosen: Candidate) -> Iterator[Chart]:
    priced = [own for own in found.candidates if math.isfinite(own.month_usd)]
    beaten = [own for own in priced if not own.on_frontier]
    groups = [("beaten", beaten[:: len(beaten) // _MOST_DOTS + 1], "beaten")]
    groups += [
        (f"frontier, {word}", [own for own in priced if own.on_frontier and frontier.outcome_of(own) == word], word)
        for word in ("missed", "undecided", "met")
    ]
    x = linear((own.month_usd for own in priced), usd_label)
    mark = Rule(chosen.month_usd, "recommended" if chosen.meets else "nearest miss", upright=True, style="mark")

    def chart(title: str, y: Axis, value: Callable[[Candidate], float]) -> Chart:
        lines = [
            Line(name, points, style, dots=True, joined=False)
            for name, members, style in groups
            if (points := [(own.month_usd, value(own)) for own in members if math.isfinite(value(own))])
        ]
        caption = "A plan whose failures leave no such figure is not drawn." * any(
            not math.isfinite(value(own)) for own in priced
        )
        return Chart(title, "A month", x, y, lines, [mark] * math.isfinite(mark.value), caption=caption)

    yield chart(
        full_title(Target.of_figure(found.latency)),
        fitting(own.latency_ms for own in priced),
        lambda own: own.latency_ms,
    )
    yield chart("Burst held", linear([found.highest_burst], lambda factor: f"{factor:g}x"), lambda own: own.burst_held)
