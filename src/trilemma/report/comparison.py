"""A comparison as tables and sentences."""

from rich.text import Text

from trilemma.judge.comparison import Change, Comparison, Contrast, Outcome
from trilemma.judge.targets import SHARE, Target
from trilemma.report.columns import Cell, Piece, aside, columns, heading, labelled, paragraphs, table
from trilemma.report.names import as_change, in_words, shown
from trilemma.report.scoreboard import source_label
from trilemma.text import printable
from trilemma.units import counted

OUTCOME_STYLES = {Outcome.WORSE: "bold red", Outcome.BETTER: "bold green", Outcome.UNCLEAR: ""}
HEADLINE_FIGURES = ("ttft.p50", "ttft.p95", "e2e.p95", "cost.mean", "quality", "throughput.requests", "errors")
_NAMED = 2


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
    if comparison.exit_code == 3 and not comparison.stopped_early:
        return "The load generator could not keep up, so latency and throughput cannot be compared."
    sentences = [_sentence(comparison, contrast) for contrast in comparison.comparisons]
    if comparison.stopped_early:
        blocks = counted(comparison.blocks or 0, "block")
        sentences.insert(0, f"The comparison stopped early, after {blocks}, so it cannot rule out a regression.")
    return " ".join(sentences)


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
    if comparison.drift:
        return (
            f"{rule} They allow for a drift of {comparison.drift * 100:g}% in the server's speed between runs, "
            "and for the queueing that it would add. A live comparison can see smaller changes."
        )
    return f"{rule} They cover what varies within the runs, not what else changed between them."


def change_table(comparison: Comparison, contrast: Contrast) -> list[Piece]:
    names = ("Figure", printable(comparison.sides[0].name), printable(contrast.name), "Change", "Interval", "Verdict")
    rows: list[list[Cell]] = [list(map(heading, names))]
    for name, own in contrast.changes.items():
        remark = remark_on(own, comparison.least_change)
        verdict = Text.assemble((own.verdict, OUTCOME_STYLES[own.verdict]), f": {printable(remark)}" * bool(remark))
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
    word = Text(comparison.verdict.upper(), OUTCOME_STYLES[comparison.verdict])
    top = [Text.assemble(word, "  ", printable(comparison_sentence(comparison)))]
    simulated = source_label("simulated") if any(own.source == "simulated" for own in comparison.sides) else []
    tables = [view(comparison, own) for own in comparison.comparisons for view in (change_table, differences_table)]
    folder = labelled([("Comparison", comparison.run)] if comparison.run else [])
    return paragraphs(
        [[*top, *simulated], *tables, sides_table(comparison), [aside(comparison_method(comparison)), *folder]]
    )
