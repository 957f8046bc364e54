"""The page of a router: quality against cost, beside the choices that need no training."""

from collections.abc import Callable

from trilemma.report import router
from trilemma.report.pages.charts import Axis, Chart, Line, Rule, linear, usd_label
from trilemma.report.pages.page import Light, Page, Section
from trilemma.report.router import WAYS, Point, Routed

_LIGHTS = {
    "beats_length": (Light.GREEN, "Better than length"),
    "beats_chance": (Light.AMBER, "Better than chance"),
    "no_skill": (Light.RED, "No proven skill"),
    "unclear_gap": (Light.AMBER, "Undecided"),
    "no_gap": (Light.RED, "Nothing to gain"),
    "too_few": (Light.AMBER, "Undecided"),
}


def router_page(found: Routed) -> Page:
    light, word = _LIGHTS[found.finding]
    lead = "Each row is scored by a router that was trained without it."
    return Page(
        kind="Router",
        subject=found.source,
        facts=[f"{found.rows:,} rows"],
        light=light,
        word=word,
        sentence=found.sentence,
        warnings=found.warnings,
        sections=[
            Section("Quality against cost", [*_charts(found), *router.curve_table(found)], lead),
            Section("The router", [*router.facts(found), *router.apgr_table(found)]),
        ],
    )


def _charts(found: Routed) -> list[Chart]:
    if not (chosen := found.chosen):
        return []
    y = _quality_axis(found)

    def chart(title: str, x_title: str, x: Axis, place: Callable[[Point, str], float], mark: float) -> Chart:
        lines = [
            Line(name, [(place(point, way), point.quality[way]) for point in found.curve], style)
            for style, (way, name) in enumerate(WAYS.items())
        ]
        rules = [Rule(mark, "threshold", upright=True, style="mark")]
        return Chart(title, x_title, x, y, lines, rules, caption="The scale of quality spans only what was reached.")

    x = linear([1], "{:.0%}".format, exact=True)
    charts = [
        chart("Quality by share", "Sent to the large model", x, lambda own, _: own.large_share, chosen.large_share)
    ]
    if chosen.cost_usd is not None:

        def cost(point: Point, way: str) -> float:
            return 1000 * (point.cost_usd or {})[way]

        x = linear((cost(point, way) for point in found.curve for way in WAYS), usd_label)
        charts.insert(0, chart("Quality by cost", "1,000 requests", x, cost, 1000 * chosen.cost_usd))
    return charts


def _quality_axis(found: Routed) -> Axis:
    """From just under the lowest value, since a scale from 0 would hide the gap."""
    values = [value for point in found.curve for value in point.quality.values()]
    step = linear([max(values) - min(values)]).ticks[1][0]
    marks = [step * number for number in range(int(min(values) / step), int(max(values) / step) + 2)]
    scale, sign = (100, "%") if found.scores_are_shares else (1, "")
    return Axis(marks[0], marks[-1], [(mark, f"{scale * mark:.4g}{sign}") for mark in marks])
