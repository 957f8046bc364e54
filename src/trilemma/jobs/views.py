"""Each kind of result in each form: for a terminal, as a page, and as rows."""

from collections.abc import Iterable

from trilemma.errors import InputError
from trilemma.explain.result import Explanation
from trilemma.importers.several import Several
from trilemma.jobs.opened import Opened
from trilemma.judge.comparison import Comparison
from trilemma.judge.history import History
from trilemma.judge.summary import Summary
from trilemma.plan.frontier import Frontier
from trilemma.plan.prediction import Prediction
from trilemma.plan.size_result import Size
from trilemma.plan.sweep_result import SweepSummary
from trilemma.report import comparison, explanation, exports, frontier, history, scoreboard, several, size, sweep, twin
from trilemma.report.columns import Piece
from trilemma.report.pages import plans, sweeps
from trilemma.report.pages.comparison import comparison_page
from trilemma.report.pages.explanation import explanation_page
from trilemma.report.pages.frontier import frontier_page
from trilemma.report.pages.history import history_page
from trilemma.report.pages.page import Page
from trilemma.report.pages.run import run_page

Result = Summary | Several | SweepSummary | Size | Frontier | Comparison | History | Explanation


def board_of(result: Result) -> list[Piece]:
    match result:
        case Prediction():
            return twin.prediction_board(result)
        case Summary():
            return scoreboard.scoreboard(result)
        case Several():
            return several.several_board(result)
        case SweepSummary():
            return sweep.sweep_board(result)
        case Size():
            return size.size_board(result)
        case Frontier():
            return frontier.frontier_board(result)
        case Comparison():
            return comparison.comparison_board(result)
        case History():
            return history.history_board(result)
        case Explanation():
            return explanation.explanation_board(result)


def page_of(opened: Opened[Result]) -> Page:
    match result := opened.result:
        case Prediction() if opened.part:
            return plans.prediction_page(result, opened.part, opened.curve)
        case Summary():
            return run_page(result, opened.part, opened.timeline)
        case Several():
            return sweeps.several_page(result)
        case SweepSummary():
            return sweeps.sweep_page(result)
        case Size():
            return plans.size_page(result, opened.part, opened.curve)
        case Frontier():
            assert opened.part
            return frontier_page(result, opened.part)
        case Comparison():
            return comparison_page(result)
        case History():
            return history_page(result)
        case Explanation():
            return explanation_page(result)


def csv_of(result: Result) -> Iterable[bytes]:
    match result:
        case Summary():
            rows = exports.summary_rows(result)
        case Several():
            rows = [row for run in result.runs for row in exports.summary_rows(run)]
        case SweepSummary():
            rows = exports.sweep_rows(result)
        case Comparison():
            rows = exports.comparison_rows(result)
        case History():
            rows = exports.history_rows(result)
        case Size():
            rows = exports.size_rows(result)
        case Frontier():
            rows = exports.frontier_rows(result)
        case Explanation():
            rows = explanation.stage_rows(result)
    return exports.as_csv(rows)


def requests_of(opened: Opened[Result]) -> Iterable[bytes]:
    if opened.part is None:
        raise InputError("--requests-csv needs one run, with a record of each request; --csv writes the summary")
    return exports.requests_csv(opened.part)
