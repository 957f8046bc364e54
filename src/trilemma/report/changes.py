"""Comparisons and histories as tables and sentences."""

import math
import time
from collections.abc import Sequence

from rich.text import Text

from trilemma.judge.comparison import Change, Comparison, Contrast, Outcome
from trilemma.judge.history import Entry, History, Series, Shift
from trilemma.judge.targets import PER_SECOND, SHARE, Target
from trilemma.report.columns import Cell, Piece, aside, columns, heading, labelled, paragraphs, table
from trilemma.report.names import in_words
from trilemma.report.scoreboard import source_label
from trilemma.report.traffic_tables import STYLES
from trilemma.text import printable
from trilemma.units import counted, format_number, format_share

_STYLES = {Outcome.WORSE: "bold red", Outcome.BETTER: "bold green", Outcome.UNCLEAR: ""}
HEADLINE_FIGURES = ("ttft.p50", "ttft.p95", "e2e.p95", "cost.mean", "quality", "throughput.requests", "errors")
_NAMED, _MOST_COLUMNS, _MOST_RUNS = 2, 8, 60


def shown(figure: str, value: float) -> str:
    unit = Target.of_figure(figure).unit
    return f"{format_number(value)}/s" if unit is PER_SECOND else unit.show(value, 3)


def as_change(ratio: float | None) -> str:
    if ratio is None or math.isinf(ratio):
        return "from 0"
    return f"{ratio - 1:+,.0%}" if ratio >= 2 else f"{ratio - 1:+z.1%}"


def span_of(change: Change) -> str:
    if change.low is None or change.high is None:
        return ""
    return (
        f"{as_change(change.low)} or more"
        if change.high > 100
        else f"{as_change(change.low)} to {as_change(change.high)}"
    )


def remark_on(change: Change, least_change: float) -> str:
    return change.note or (f"within {least_change * 100:g}%" if change.small else "")


def comparison_sentence(comparison: Comparison) -> str:
    if empty := [side.name for side in comparison.sides if not side.ok]:
        return f"No request to {empty[0]} succeeded, so there is nothing to compare."
    if comparison.exit_code == 3:
        return "The load generator could not keep up, so latency and throughput cannot be compared."
    return " ".join(_sentence(comparison, contrast) for contrast in comparison.comparisons)


def _sentence(comparison: Comparison, contrast: Contrast) -> str:
    def named(outcome: Outcome) -> str:
        found = [(name, own) for name, own in contrast.changes.items() if own.verdict is outcome]
        found.sort(
            key=lambda own: (
                own[0] not in ("quality", "errors"),
                own[0] not in HEADLINE_FIGURES,
                -abs((own[1].ratio or 0) - 1),
            )
        )
        names = [f"{in_words(Target.of_figure(name))} ({_by(name, own)})" for name, own in found[:_NAMED]]
        *most, last = names + [counted(len(found) - _NAMED, "other figure")] * (len(found) > _NAMED) or [""]
        return f"{', '.join(most)} and {last}" if most else last

    first, worse, better = comparison.sides[0].name, named(Outcome.WORSE), named(Outcome.BETTER)
    if worse:
        return f"{contrast.name} is worse than {first} in {worse}" + f", though better in {better}" * bool(better) + "."
    if better:
        return f"{contrast.name} is better than {first} in {better}, and clearly worse in nothing."
    tested = [own for own in contrast.changes.values() if own.low is not None]
    if tested and all(own.small for own in tested):
        return (
            f"{contrast.name} is within {comparison.least_change * 100:g}% of {first} in every figure that was tested."
        )
    return f"No clear difference between {contrast.name} and {first}" + (
        "; the intervals show how large one could still be." if tested else ": no figure has an interval."
    )


def _by(name: str, change: Change) -> str:
    is_share = Target.of_figure(name).unit is SHARE
    return f"{shown(name, change.first)} to {shown(name, change.second)}" if is_share else as_change(change.ratio)


def comparison_method(comparison: Comparison) -> str:
    tested = f"The intervals hold together at 95% over {counted(comparison.figures_tested, 'figure')}"
    if not comparison.figures_tested:
        return "No figure could be given an interval."
    rule = f"{tested}, and a change counts from {comparison.least_change * 100:g}%."
    if comparison.blocks:
        return f"{rule} The variants took turns in {comparison.blocks} blocks of the same workload, so drift cancels."
    return f"{rule} They cover what varies within the runs, not what else changed between them."


def change_table(comparison: Comparison, contrast: Contrast) -> list[Piece]:
    names = ("Figure", printable(comparison.sides[0].name), printable(contrast.name), "Change", "Interval", "Verdict")
    rows: list[list[Cell]] = [list(map(heading, names))]
    for name, own in contrast.changes.items():
        remark = remark_on(own, comparison.least_change)
        verdict = Text.assemble((own.verdict, _STYLES[own.verdict]), f": {printable(remark)}" * bool(remark))
        moved = as_change(own.ratio) if own.first or own.second else ""
        rows.append([printable(name), shown(name, own.first), shown(name, own.second), moved, span_of(own), verdict])
    return columns(rows)


def sides_table(comparison: Comparison) -> list[Piece]:
    rows = [
        [printable(own.name), own.source, f"{own.ok:,}", "unknown" if own.failed is None else f"{own.failed:,}"]
        for own in comparison.sides
    ]
    return table(["Run", "Source", "Ok", "Failed"], rows)


def differences_table(comparison: Comparison, contrast: Contrast) -> list[Piece]:
    names = ("What differs", printable(comparison.sides[0].name), printable(contrast.name))
    rows = [[printable(own.name), own.first or "none", own.second or "none"] for own in contrast.differences]
    return columns([list(map(heading, names)), *rows]) if rows else []


def comparison_board(comparison: Comparison) -> list[Piece]:
    word = Text(comparison.verdict.upper(), _STYLES[comparison.verdict])
    top = [Text.assemble(word, "  ", printable(comparison_sentence(comparison)))]
    simulated = source_label("simulated") if any(own.source == "simulated" for own in comparison.sides) else []
    tables = [view(comparison, own) for own in comparison.comparisons for view in (change_table, differences_table)]
    folder = labelled([("Comparison", comparison.run)] if comparison.run else [])
    return paragraphs(
        [[*top, *simulated], *tables, sides_table(comparison), [aside(comparison_method(comparison)), *folder]]
    )


def when(started_unix: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started_unix)) if started_unix else ""


def name_of(entry: Entry) -> str:
    return printable(entry.name + f" ({entry.label})" * bool(entry.label))


def history_sentence(history: History) -> str:
    series = history.series[0]
    found = [own for own in series.changes if own.is_new and own.verdict is history.verdict]
    creeping = [name for name, own in series.trends.items() if own.is_new and own.verdict is history.verdict]
    if found:
        first = min(found, key=lambda own: own.figure not in HEADLINE_FIGURES)
        what = in_words(Target.of_figure(first.figure))
        more = f", as did {counted(len(found) - 1, 'other figure')}" * (len(found) > 1)
        return f"At {name_of(series.runs[first.position])}, {what} got {first.verdict}, {_moved(first)}{more}."
    if creeping:
        what = " and ".join(in_words(Target.of_figure(name)) for name in creeping[:_NAMED])
        return f"Over {counted(len(series.runs), 'run')}, {what} slowly got {history.verdict}."
    if reason := series.runs[-1].left_out:
        return f"The latest run, {name_of(series.runs[-1])}, cannot be judged: {reason}."
    if len(series.runs) < 2:
        return "The latest run is the first of its workload, so there is nothing to set it against."
    if series.changes:
        last = name_of(series.runs[series.changes[-1].position])
        return f"The latest of {counted(len(series.runs), 'run')} shows nothing new; the last change was at {last}."
    which = " of the latest workload" * (len(history.series) > 1)
    return f"Nothing has clearly changed over {counted(len(series.runs), 'run')}{which}."


def _moved(shift: Shift) -> str:
    return f"from {shown(shift.figure, shift.before)} to {shown(shift.figure, shift.after)} ({as_change(shift.ratio)})"


def followed(series: Series) -> list[str]:
    """The usual figures, and those that changed."""
    known = list(dict.fromkeys(name for entry in series.runs for name in entry.figures))
    moved = [own.figure for own in series.changes] + [
        n for n, t in series.trends.items() if t.verdict is not Outcome.UNCLEAR
    ]
    usual = [name for name in HEADLINE_FIGURES if any(entry.figures.get(name) for entry in series.runs)]
    return list(dict.fromkeys([*usual, *moved] if usual else known))[:_MOST_COLUMNS]


def runs_table(series: Series) -> list[Piece]:
    figures, rows = followed(series), list[list[Cell]]()
    for position, entry in list(enumerate(series.runs))[-_MOST_RUNS:]:
        moved = {own.figure: own.verdict for own in series.changes if own.position == position}
        cells = [
            Text(
                shown(name, entry.figures[name]) + "*" * (name in moved), _STYLES[moved[name]] if name in moved else ""
            )
            if name in entry.figures
            else ""
            for name in figures
        ]
        verdict = Text(entry.verdict, STYLES[entry.verdict]) if entry.verdict else ""
        rows.append([name_of(entry), when(entry.started_unix), *cells, "left out" if entry.left_out else verdict])
    notes = ["* It changed at this run."] * bool(series.changes)
    notes += [f"The latest {_MOST_RUNS} of {len(series.runs):,} runs."] * (len(series.runs) > _MOST_RUNS)
    return [*table(["Run", "Started", *map(printable, figures), "Targets"], rows), *map(aside, notes)]


def shifts_table(series: Series) -> list[Piece]:
    rows: list[Sequence[Cell]] = [
        [
            name_of(series.runs[own.position]),
            printable(own.figure),
            _moved(own),
            Text(own.verdict + ", new" * own.is_new, _STYLES[own.verdict]),
            printable(", ".join(map(str, (d for d in own.differences if d.kind != "address")))),
        ]
        for own in series.changes
    ]
    rows += [
        ["all runs", printable(name), f"trend of {as_change(own.ratio)}", Text(own.verdict, _STYLES[own.verdict]), ""]
        for name, own in series.trends.items()
        if own.verdict is not Outcome.UNCLEAR and not any(shift.figure == name for shift in series.changes)
    ]
    names = ("Changed at", "Figure", "By", "Verdict", "What else differs there" * any(len(row[-1]) for row in rows))
    return columns([list(map(heading, names)), *rows]) if rows else []


def history_method(history: History) -> str:
    return f"A change counts from {format_share(history.least_change, 1)}, and only beyond the noise between runs."


def history_board(history: History) -> list[Piece]:
    word = "NO NEWS" if history.verdict is Outcome.UNCLEAR else history.verdict.upper()
    blocks = [[Text.assemble((word, _STYLES[history.verdict]), "  ", history_sentence(history))]]
    pieces: list[list[Piece]] = [[*blocks[0], *source_label(history.series[0].runs[-1].source)]]
    for series in history.series:
        pieces += [[heading(printable(series.workload)), *runs_table(series)], shifts_table(series)]
    return paragraphs([*pieces, [aside(history_method(history))]])
