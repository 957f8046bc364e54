"""The page of a history."""

import math
from collections.abc import Iterator

from trilemma.judge.comparison import Outcome
from trilemma.judge.history import History, Series
from trilemma.judge.targets import PER_SECOND, SHARE, USD, Target
from trilemma.report import history as words
from trilemma.report.names import as_change, full_title, shown, when
from trilemma.report.pages.charts import Axis, Chart, Line, Rule, linear, time_label, usd_label
from trilemma.report.pages.comparison import OUTCOME_LIGHTS
from trilemma.report.pages.page import Light, Page, Section, Tile
from trilemma.report.pages.tiles import BANNERS, plain_tile
from trilemma.units import counted, format_count

_LABELS = {USD: usd_label, PER_SECOND: format_count, SHARE: lambda share: f"{share * 100:.3g}%"}


def history_page(history: History) -> Page:
    latest, quiet = history.series[0], history.verdict is Outcome.UNCLEAR
    sections = [
        Section(
            own.workload[:1].upper() + own.workload[1:],
            [*words.shifts_table(own), *_trend_charts(own), *words.runs_table(own)],
            f"{counted(len(own.runs), 'run')}. {words.history_method(history)}",
        )
        for own in history.series
    ]
    first, last = (when(latest.runs[at].started_unix)[:10] for at in (0, -1))
    return Page(
        kind="History",
        subject=history.folder,
        facts=[counted(sum(len(own.runs) for own in history.series), "run"), f"{first} to {last}" * (first != last)],
        light=Light.NONE if quiet else OUTCOME_LIGHTS[history.verdict],
        word="No news" if quiet else history.verdict.capitalize(),
        sentence=words.history_sentence(history),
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
        tile.light = OUTCOME_LIGHTS[shift.verdict] if shift.is_new or shift.verdict is Outcome.BETTER else Light.AMBER
        tile.note = f"{as_change(shift.ratio)} since {words.name_of(series.runs[shift.position])}"
    elif trend and trend.verdict is not Outcome.UNCLEAR:
        tile.word, tile.note = f"Slowly {trend.verdict}", f"{as_change(trend.ratio)} over all runs"
        tile.light = OUTCOME_LIGHTS[trend.verdict] if trend.is_new or trend.verdict is Outcome.BETTER else Light.AMBER
    tile.judged, tile.minor = True, tile.light is not Light.RED and name not in words.followed(series)
    return tile


def _trend_charts(series: Series) -> Iterator[Chart]:
    count = len(series.runs)
    numbers = range(1, count + 1, math.ceil(count / 8))
    x = Axis(0.5, count + 0.5, [(number, str(number)) for number in numbers])
    for name in words.followed(series) if count > 1 else ():
        figure, shifts = Target.of_figure(name), [own for own in series.changes if own.figure == name]
        points = [
            (n, math.nan if own.left_out else own.figures.get(name, math.nan)) for n, own in enumerate(series.runs, 1)
        ]
        rules = [Rule(own.position + 0.5, as_change(own.ratio), upright=True, style=own.verdict) for own in shifts]
        y = linear((value for _, value in points), _LABELS.get(figure.unit, time_label))
        yield Chart(full_title(figure), "Run", x, y, [Line("", points, 0, dots=count <= 60)], rules)
