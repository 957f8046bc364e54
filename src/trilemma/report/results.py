"""Opens a stored result of any kind, and picks the builder of each kind's document and CSV rows."""

from pathlib import Path

from trilemma.analysis.comparison import Comparison
from trilemma.analysis.history import History
from trilemma.analysis.opening import MultiRunSummary, open_run_or_runs
from trilemma.analysis.overrides import RunOverrides
from trilemma.analysis.stored_runs import recompute_comparison
from trilemma.analysis.summary import LoadedResult, Summary
from trilemma.capacity.frontier import Frontier
from trilemma.capacity.prediction import Prediction
from trilemma.capacity.size import SizeResult
from trilemma.errors import InputError
from trilemma.records.storage import comparison_folder, folder_containing, sweep_folder
from trilemma.report import comparison, explanation, prediction, run, run_tables, sizing, sweep
from trilemma.report.document import ReportDocument
from trilemma.report.formats import CsvRow
from trilemma.sweeps.summary import SweepSummary, recompute_sweep
from trilemma.traces.result import Explanation

AnyResult = Summary | MultiRunSummary | SweepSummary | SizeResult | Frontier | Comparison | History | Explanation
EVIDENCE_FILE = "evidence.json"


def build_document(loaded: LoadedResult[AnyResult]) -> ReportDocument:
    """Returns a result's document. It has the charts of a run only if the run's records are loaded with it."""
    result = loaded.result
    match result:
        case Prediction():
            return prediction.build_prediction_document(result, loaded.view, loaded.rate_curve)
        case Summary():
            return run.build_run_document(result, loaded.view, loaded.timeline)
        case MultiRunSummary():
            return sweep.build_imported_runs_document(result)
        case SweepSummary():
            return sweep.build_sweep_document(result)
        case SizeResult():
            return sizing.build_size_document(result, loaded.view, loaded.rate_curve)
        case Frontier():
            return sizing.build_frontier_document(result, loaded.view)
        case Comparison():
            return comparison.build_comparison_document(result)
        case History():
            return comparison.build_history_document(result)
        case Explanation():
            return explanation.build_explanation_document(result)


def build_csv_rows(result: AnyResult) -> list[CsvRow]:
    """Returns the rows that `--csv` writes."""
    match result:
        case Summary():
            return run_tables.run_csv_rows(result)
        case MultiRunSummary():
            return [row for summary in result.runs for row in run_tables.run_csv_rows(summary)]
        case SweepSummary():
            return sweep.sweep_csv_rows(result)
        case SizeResult():
            return sizing.size_csv_rows(result)
        case Frontier():
            return sizing.frontier_csv_rows(result)
        case Comparison():
            return comparison.comparison_csv_rows(result)
        case History():
            return comparison.history_csv_rows(result)
        case Explanation():
            return explanation.explanation_csv_rows(result)


def open_result(path: Path, overrides: RunOverrides) -> LoadedResult[AnyResult]:
    """Recomputes a stored run, sweep or comparison, or reads another tool's file, under any new targets and prices."""
    if folder := sweep_folder(path):
        return LoadedResult(recompute_sweep(folder, overrides.without_costs()))
    if folder := comparison_folder(path):
        return LoadedResult(recompute_comparison(folder, overrides))
    if folder_containing(path, EVIDENCE_FILE):
        raise InputError(f"{path} is an evidence pack; open its index.html, or check it with `trilemma verify`")
    return open_run_or_runs(path, overrides)
