"""A file of several runs, a row for each."""

from rich.text import Text

from trilemma.importers.several import Several
from trilemma.judge.judgement import Verdict
from trilemma.judge.summary import Summary
from trilemma.report.columns import Cell, Piece, paragraphs, table
from trilemma.report.money import usd
from trilemma.report.scoreboard import source_label
from trilemma.report.traffic_tables import STYLES
from trilemma.units import format_ms, format_number

_LATENCIES = (("ttft", "p50"), ("ttft", "p99"), ("tpot", "p50"), ("e2e", "p50"), ("e2e", "p99"))


def several_sentence(several: Several) -> str:
    text = f"The file holds {len(several.runs)} runs of {several.runs[0].settings['tool']}"
    words = {Verdict.PASS: "met every target", Verdict.FAIL: "missed one", Verdict.UNDECIDED: "could not be settled"}
    counts = [f"{n} {word}" for own, word in words.items() if (n := sum(run.verdict is own for run in several.runs))]
    return f"{text}: {', '.join(counts)}." if counts else f"{text}, and no target was given."


def several_table(several: Several) -> list[Piece]:
    names = ["Run", "Load", "Served/s", "Ok", "Failed", "In", "Out", "TTFT p50", "TTFT p99", "TPOT p50", "Total p50"]
    return table([*names, "Total p99", "Mean cost", "Verdict"], [_row(*pair) for pair in enumerate(several.runs, 1)])


def several_board(several: Several) -> list[Piece]:
    word = Text(f"{several.verdict.upper()}  ", STYLES[several.verdict]) if several.verdict else Text()
    return paragraphs(
        [[Text.assemble(word, several_sentence(several)), *source_label("imported")], several_table(several)]
    )


def _row(number: int, run: Summary) -> list[Cell]:
    rate, clients, served = run.settings.get("rate"), run.settings.get("concurrency"), run.throughput.requests.per_s
    counts = (run.requests.ok, run.requests.failed, *(run.tokens.per_request[side] for side in ("input", "output")))
    times = (getattr(run.latency_ms[metric], name) for metric, name in _LATENCIES)
    return [
        f"#{number}",
        f"{format_number(rate)}/s" if rate else f"{clients:,} at a time" if clients else "",
        "" if served is None else format_number(served),
        *("" if count is None else f"{count:,.0f}" for count in counts),
        *("" if ms is None else format_ms(ms) for ms in times),
        usd(run.cost_usd.per_request),
        Text(run.verdict, STYLES[run.verdict]) if run.verdict else "",
    ]
