"""Reads stored runs for `compare` and `history`, and sets a run against its provider's invoice."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from trilemma.analysis.comparison import ChangeVerdict, Comparison, compare
from trilemma.analysis.history import History, build_history, build_history_point
from trilemma.analysis.opening import (
    UnknownFileError,
    list_json_files,
    natural_sort_key,
    open_runs,
    open_single_run,
)
from trilemma.analysis.overrides import RunOverrides
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.settings import AnalysisSettings, ComparisonSettings
from trilemma.analysis.summary import LoadedResult, Summary, load_run
from trilemma.analysis.targets import Target
from trilemma.analysis.variant import COMPARABLE_FIGURES, Variant, is_comparable
from trilemma.analysis.verdict import EXIT_OK, Verdict, decide_exit_code
from trilemma.errors import GeneratorError, InputError, suggestion
from trilemma.pricing.invoice import INVOICE_COLUMNS, InvoiceOptions, UsageTotals, reconcile
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Notice, RunEnding
from trilemma.records.storage import (
    MANIFEST_FILE,
    RECORDS_FILE,
    RunReader,
    comparison_folder,
    folder_containing,
    read_comparison,
    sweep_folder,
)
from trilemma.units import counted, format_ms

MAX_VARIANTS = 8
MAX_HISTORY_RUNS = 2000
_MAX_HISTORY_DEPTH = 3
_FINISHED_ENDINGS = (RunEnding.COMPLETE, RunEnding.HOPELESS)
_PRICE_CHECK_TOLERANCE = 0.005


def compare_stored(paths: Sequence[Path], settings: AnalysisSettings) -> Comparison:
    """Compares runs with the first of them. One path that holds a live comparison is recomputed."""
    overrides = RunOverrides(settings)
    figures = figures_to_compare(settings)
    live_folder = comparison_folder(paths[0]) if len(paths) == 1 else None
    if live_folder:
        refuse_drift_flag(settings)
        is_stated = settings.is_set(ComparisonSettings.least_change)
        return recompute_comparison(
            live_folder, overrides, figures, settings.compare.least_change if is_stated else None
        )

    if not 2 <= len(paths) <= MAX_VARIANTS:
        raise InputError(f"name from 2 to {MAX_VARIANTS} runs, the one to compare against first")
    for path in paths:
        if sweep_folder(path) or comparison_folder(path):
            raise InputError(f"{path} holds several runs; name one of the folders inside it")
    names = [path.name for path in paths]
    if len(set(names)) < len(names) or not all(names):
        names = [str(path) for path in paths]
    variants = [
        _build_variant(name, [open_single_run(path, overrides)]) for name, path in zip(names, paths, strict=True)
    ]
    comparison = compare(variants, figures, settings.compare.least_change, drift=settings.compare.drift)
    _require_figures(comparison, figures)
    return comparison


def figures_to_compare(settings: AnalysisSettings) -> list[Target]:
    """Returns the figures that `--metric` names. With none, every figure is compared."""
    for target in settings.compare.metrics:
        if not is_comparable(target):
            cause = f"{target.figure} has no interval to compare; use {COMPARABLE_FIGURES}"
            raise settings.error(ComparisonSettings.metrics, cause)
    return list(settings.compare.metrics)


def refuse_drift_flag(settings: AnalysisSettings) -> None:
    """Refuses `--drift` for a live comparison. A file's value is ignored, since the file may serve stored runs too."""
    if settings.is_argument(ComparisonSettings.drift):
        raise InputError("--drift is for stored runs; in a live comparison drift cancels, so leave it out")


def recompute_comparison(
    folder: Path, overrides: RunOverrides, figures: Sequence[Target] = (), least_change: float | None = None
) -> Comparison:
    """Computes a live comparison from its blocks. Only the rounds that every variant finished count, as pairs."""
    stored = read_comparison(folder)
    rounds = []
    for block_names in stored.rounds:
        blocks = [folder / name for name in block_names]
        if len(blocks) != len(stored.variants) or not all((block / MANIFEST_FILE).exists() for block in blocks):
            continue
        runs = [RunReader(block) for block in blocks]
        if all(run.manifest.ending in _FINISHED_ENDINGS for run in runs):
            rounds.append([load_run(run.path, overrides(run.manifest)) for run in runs])
    if not rounds:
        raise GeneratorError(f"{folder} stopped before every variant had finished a block, so nothing can be compared")

    variants = []
    for index, name in enumerate(stored.variants):
        variants.append(_build_variant(name, [loaded_round[index] for loaded_round in rounds]))
    figures = figures or [Target.from_figure(name) for name in stored.figures]
    comparison = compare(variants, figures, stored.least_change if least_change is None else least_change, live=True)
    comparison.run = str(folder)

    if len(rounds) < stored.planned_rounds:
        when = f"after {counted(len(rounds), 'block')} of {stored.planned_rounds} ({stored.ending.replace('_', ' ')})"
        comparison.warnings.append(
            Notice("run_incomplete", f"The comparison stopped {when}, so its intervals are wider.")
        )
        if comparison.exit_code == EXIT_OK:
            comparison.exit_code = decide_exit_code(Verdict.PASS, incomplete=True)
            comparison.stopped_early = True
    comparison.warnings += _short_warmup_warnings(variants)
    return comparison


def _build_variant(name: str, blocks: Sequence[LoadedResult[Summary]]) -> Variant:
    return Variant(name, [block.result for block in blocks], [block.view for block in blocks if block.view])


def _require_figures(comparison: Comparison, figures: Sequence[Target]) -> None:
    """Refuses a figure that the runs lack, so that a misspelled segment cannot pass for a run without a regression."""
    absent = []
    for target in figures:
        if not all(target.figure in pair.changes for pair in comparison.comparisons):
            absent.append(target.figure)
    if absent and comparison.exit_code == EXIT_OK:
        raise InputError(f"--metric: the runs do not both have {', '.join(absent)}")


def _short_warmup_warnings(variants: Sequence[Variant]) -> Iterator[Notice]:
    first_blocks = [variant.views[0].calls for variant in variants]
    first_blocks = [sample for sample in first_blocks if sample.ok.any()]
    if not first_blocks:
        return
    longest_ms = max(float(np.median(sample.table["e2e_ms"][sample.ok])) for sample in first_blocks)
    if 0 < first_blocks[0].manifest.window.warmup_s * 1000 < longest_ms:
        message = f"A request takes {format_ms(longest_ms)}, longer than each block's --warmup, so load is understated."
        yield Notice("short_warmup", message)


def read_history(folder: Path, settings: AnalysisSettings, last: int | None = None, *, strict: bool = False) -> History:
    """Reads a folder of runs, one at a time. With `strict`, the exit code judges the latest run.

    A run that cannot be read is named in a warning, so that one bad night does not end the history.
    """
    if not folder.is_dir() or _is_one_run(folder) or sweep_folder(folder):
        raise InputError(f"{folder} is not a folder of runs; name the one that holds them, such as runs")
    overrides = RunOverrides(settings)
    figures = figures_to_compare(settings)
    paths = list(_find_runs(folder, depth=0))
    if len(paths) > MAX_HISTORY_RUNS:
        raise InputError(f"{folder} holds over {MAX_HISTORY_RUNS:,} runs and results; move the oldest away")

    points = []
    warnings = []
    latest_read_at = 0.0
    latest_unreadable_at = 0.0
    for path in paths:
        try:
            for run in open_runs(path, overrides):
                name = Path(run.result.run or "").relative_to(folder).as_posix()
                points.append(build_history_point(_build_variant(name, [run]), figures))
            latest_read_at = max(latest_read_at, path.stat().st_mtime)
        except UnknownFileError:
            continue
        except InputError as error:
            warnings.append(Notice("left_out", f"{path} is left out: {error}"))
            latest_unreadable_at = max(latest_unreadable_at, path.lstat().st_mtime)
    if not points:
        cause = f" ({warnings[0].message})" if warnings else ""
        raise InputError(f"{folder} holds no run that `trilemma bench` wrote, and no other tool's result{cause}")
    if figures and not any(point.entry.figures for point in points):
        raise InputError(f"--metric: no run has {', '.join(target.figure for target in figures)}")

    if all(point.entry.started_unix for point in points):
        points.sort(key=lambda point: point.entry.started_unix or 0)
    else:
        warnings.append(Notice("undated", "Some runs have no date, so all are taken in the order of their names."))
    if last:
        points = points[-last:]
    history = build_history(str(folder), points, settings.compare.least_change, warnings)
    if strict:
        history.exit_code = _judge_latest_run(history, is_unreadable=latest_unreadable_at > latest_read_at)
    return history


def _judge_latest_run(history: History, *, is_unreadable: bool) -> int:
    """Returns the exit code. The very first run passes, since it has nothing to be worse than."""
    runs = history.series[0].runs
    is_left_out = is_unreadable or bool(runs[-1].left_out)
    has_new_workload = len(runs) == 1 and len(history.series) > 1
    return decide_exit_code(
        Verdict.FAIL if history.verdict is ChangeVerdict.WORSE else Verdict.PASS,
        all_failed=not is_left_out and not runs[-1].ok,
        invalid=is_left_out or has_new_workload,
    )


def _is_one_run(path: Path) -> bool:
    """Returns whether a path is one run. A gateway's folder is not, so it is followed run by run."""
    return folder_containing(path, MANIFEST_FILE) is not None or folder_containing(path, RECORDS_FILE) is not None


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    """Yields runs and result files. Sweeps, live comparisons and packs hold other loads or copies, and are skipped."""
    files = list_json_files(folder)
    if depth > 0 and any(file.name.startswith(("profile_export", "stage_")) for file in files):
        yield folder  # one run of AIPerf or inference-perf, in several files
        return
    subfolders = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    for path in sorted([*files, *subfolders], key=lambda entry: natural_sort_key(entry.name)):
        if path in files or _is_one_run(path):
            yield path
        elif depth + 1 < _MAX_HISTORY_DEPTH and not _holds_other_results(path):
            yield from _find_runs(path, depth + 1)


def _holds_other_results(folder: Path) -> bool:
    return bool(sweep_folder(folder) or comparison_folder(folder) or folder_containing(folder, "evidence.json"))


def reconcile_with_invoice(loaded: LoadedResult[object], path: Path, options: InvoiceOptions) -> None:
    """Adds to a run's summary how it compares with a provider's export. Warm-up counts, since it is billed too."""
    summary = loaded.result
    view = loaded.view
    if not isinstance(summary, Summary) or view is None:
        raise InputError("--billing-csv needs one run, with a record of each request")
    for role in options.columns:
        if role not in INVOICE_COLUMNS:
            raise InputError(f"--billing-columns: {role[:60]!r} is unknown; {suggestion(role, INVOICE_COLUMNS)}")

    samples = [sample for sample in (view.calls, view.cold) if sample]
    run_totals = _total_usage(samples)
    manifest = view.calls.manifest
    span_unix = None
    if manifest.started_unix:
        last_end_s = max(float(np.nanmax(sample.end_s, initial=0.0)) for sample in samples)
        length_s = last_end_s or manifest.window.duration_s or 0.0
        span_unix = (manifest.started_unix, manifest.started_unix + length_s)
    models = {part.settings.model for part in (summary, *summary.segments.values())}
    pricer = _InvoicePricer(list((view.calls.spending.prices or {}).values()), run_totals, manifest.started_unix)

    result = reconcile(path, options, span_unix, sorted(filter(None, models)), run_totals, pricer.price)
    summary.billing_csv = result
    if result.finding not in ("agrees", "tokens_agree"):
        summary.warnings.append(Notice("bill_differs", f"{path}: {result.message}"))


def _total_usage(samples: Sequence[RequestSample]) -> UsageTotals:
    def total(column: str) -> float:
        return sum(float(np.nansum(sample.table.billed(column))) for sample in samples)

    costs = [sample.spending.tokens for sample in samples]
    usd = None
    if costs[0] is not None:
        usd = round(sum(float(cost.sum()) for cost in costs if cost is not None), 9)
    return UsageTotals(
        usd=usd,
        requests=int(total("requests")),
        input=total("input_tokens"),
        output=total("output_tokens"),
        cached=total("cached_tokens"),
        written=total("cache_write_tokens"),
    )


class _InvoicePricer:
    """Prices an invoice's token totals at a run's prices."""

    def __init__(self, prices: Sequence[Prices], run_totals: UsageTotals, started_unix: float) -> None:
        self._prices = prices
        self._run_totals = run_totals
        self._started_unix = started_unix

    def price(self, invoice: UsageTotals) -> float | None:
        """Returns the dollars, or None if totals are not enough to tell.

        They are enough if the run's own totals, in no more detail than the invoice has, give the run's known cost.
        """
        unlisted = [kind for kind in ("input", "output", "cached", "written") if getattr(invoice, kind) is None]
        run_usd = self._price_totals(msgspec.structs.replace(self._run_totals, **dict.fromkeys(unlisted)))
        if run_usd and math.isclose(run_usd, self._run_totals.usd or 0, rel_tol=_PRICE_CHECK_TOLERANCE):
            return self._price_totals(invoice)
        return None

    def _price_totals(self, totals: UsageTotals) -> float | None:
        """Prices totals as requests of the run's mean length, so that their sum does not reach a long-context tier."""
        has_one_price = len({prices.entry for prices in self._prices}) == 1
        if not has_one_price or not totals.input or not self._run_totals.input:
            return None
        requests = totals.requests or totals.input / self._run_totals.input * (self._run_totals.requests or 1)
        tokens = (totals.input, totals.output, totals.cached, totals.written, 0, totals.written_1h)
        per_request = [(count or 0) / requests for count in tokens]
        return requests * float(self._prices[0].cost(self._started_unix, *per_request))
