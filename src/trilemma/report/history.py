"""A history as tables and sentences."""

from collections.abc import Sequence

from rich.text import Text

from trilemma.judge.comparison import Outcome
from trilemma.judge.history import Entry, History, Series, Shift
from trilemma.judge.targets import Target
from trilemma.report.columns import Cell, Piece, aside, columns, heading, paragraphs, table
from trilemma.report.comparison import HEADLINE_FIGURES, OUTCOME_STYLES
from trilemma.report.names import as_change, in_words, shown, when
from trilemma.report.scoreboard import source_label
from trilemma.report.traffic_tables import STYLES
from trilemma.text import printable
from trilemma.units import counted, format_share

_CREEPING_NAMED, _MOST_COLUMNS, _MOST_RUNS = 2, 8, 60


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
        what = " and ".join(in_words(Target.of_figure(name)) for name in creeping[:_CREEPING_NAMED])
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
                shown(name, entry.figures[name]) + "*" * (name in moved),
                OUTCOME_STYLES[moved[name]] if name in moved else "",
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
            Text(own.verdict + ", new" * own.is_new, OUTCOME_STYLES[own.verdict]),
            printable(", ".join(map(str, (d for d in own.differences if d.kind != "address")))),
        ]
        for own in series.changes
    ]
    rows += [
        [
            "all runs",
            printable(name),
            f"trend of {as_change(own.ratio)}",
            Text(own.verdict, OUTCOME_STYLES[own.verdict]),
            "",
        ]
        for name, own in series.trends.items()
        if own.verdict is not Outcome.UNCLEAR and not any(shift.figure == name for shift in series.changes)
    ]
    names = ("Changed at", "Figure", "By", "Verdict", "What else differs there" * any(len(row[-1]) for row in rows))
    return columns([list(map(heading, names)), *rows]) if rows else []


def history_method(history: History) -> str:
    return f"A change counts from {format_share(history.least_change, 1)}, and only beyond the noise between runs."


def history_board(history: History) -> list[Piece]:
    word = "NO NEWS" if history.verdict is Outcome.UNCLEAR else history.verdict.upper()
    blocks = [[Text.assemble((word, OUTCOME_STYLES[history.verdict]), "  ", history_sentence(history))]]
    pieces: list[list[Piece]] = [[*blocks[0], *source_label(history.series[0].runs[-1].source)]]
    for series in history.series:
        pieces += [[heading(printable(series.workload)), *runs_table(series)], shifts_table(series)]
    return paragraphs([*pieces, [aside(history_method(history))]])
