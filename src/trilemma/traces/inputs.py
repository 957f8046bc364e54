"""The entry points of `explain`: gathers spans from files and runs, or from a formula, and applies the settings."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from trilemma.analysis.overrides import extra_prices, select_prices, stated_prices
from trilemma.analysis.settings import SloSettings
from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.targets import Target
from trilemma.errors import InputError
from trilemma.pricing.price_lists import Prices, StatedTier
from trilemma.pricing.settings import PriceSettings
from trilemma.records.manifest import Manifest, Notice
from trilemma.records.reading import find_gateway_runs
from trilemma.records.storage import MANIFEST_FILE, SPANS_FILE, RunReader, folder_containing
from trilemma.traces.columns import SpanCollector, SpanPricing
from trilemma.traces.explanation import ExplainOptions, build_pipelines, explain, why_not_judged, workload_rows
from trilemma.traces.forest import match_names
from trilemma.traces.result import Explanation
from trilemma.traces.settings import ExplainSettings, StageChange, format_formula
from trilemma.traces.sources import TRACE_FILE_SUFFIXES, FormulaSampler, NoSpansError, RunSpans, read_spans
from trilemma.traces.spans import KNOWN_ATTRIBUTES, Span
from trilemma.units import counted

_MAX_CHANGES = 20
# The price list's name for a provider, and the other names that instrumentations use for it.
_PROVIDER_ALIASES = {
    "google": (
        "gcp.gemini",
        "gcp.vertex_ai",
        "gcp.gen_ai",
        "gemini",
        "vertex_ai",
        "vertexai",
        "google_vertexai",
        "google_genai",
    ),
    "azure": ("azure.ai.openai", "az.ai.openai", "azure_openai"),
    "mistral": ("mistral_ai", "mistralai"),
    "x-ai": ("x_ai", "xai"),
    "aws": ("aws.bedrock", "amazon-bedrock", "amazon_bedrock", "bedrock"),
}


def explain_files(
    paths: Sequence[Path],
    settings: ExplainSettings,
    changes: Sequence[StageChange],
    notify: Callable[[str], None],
    *,
    workload: bool = False,
) -> LoadedResult[Explanation]:
    """Explains the traces in files, folders and runs. If there is a run, only its measured requests count."""
    paths = _expand_gateway_folders(paths)
    run_folders = []
    files = []
    for path in paths:
        folder = folder_containing(path, MANIFEST_FILE)
        if folder is None:
            files += _list_trace_files(path)
        elif folder not in run_folders:
            run_folders.append(folder)
            files += _stored_span_files(folder)
    runs = [RunSpans(folder, RunReader(folder).manifest) for folder in run_folders]
    pricer = _SpanPricer(settings, [run.manifest for run in runs])
    options = replace(_build_options(settings, changes, notify), pricing=SpanPricing(pricer.stated, pricer.listed))

    group_by = settings.explain.group_by
    collector = SpanCollector(group_by)
    repairs = Counter[str]()
    empty_files: list[NoSpansError] = []
    for file in files:
        try:
            for batch in read_spans(file, KNOWN_ATTRIBUTES | {group_by or ""}, repairs):
                kept = _keep_spans_of_runs(batch, runs) if runs else batch
                if file.parent not in run_folders:
                    repairs["not_of_the_run"] += len(batch) - len(kept)
                collector.add(kept)
        except NoSpansError as error:
            empty_files.append(error)
    if len(empty_files) == len(files) and not runs:
        raise empty_files[0]
    for run in runs:
        for batch in run.spans():
            collector.add(batch)
    if changes and any(map(_has_mostly_overlapping_durations, runs)):
        raise InputError("--what-if needs spans: this run has only durations, which overlap in an unknown way")

    spans = collector.spans()
    subject = str(paths[0])
    if len(paths) > 1:
        subject += f" and {len(paths) - 1:,} more"
    pipelines = build_pipelines(spans, options, repairs)
    result = explain(spans, pipelines, options, repairs, subject)
    result.warnings += [Notice("no_spans", f"Left out: {error}.") for error in empty_files]
    if group_by and not spans.groups:
        result.warnings.append(Notice("no_such_stage", f"No span has the attribute {group_by}."))
    for run in runs:
        _qualify_result(result, run)
    return LoadedResult(result, workload_rows=workload_rows(pipelines) if workload else ())


def explain_formula(
    settings: ExplainSettings, changes: Sequence[StageChange], notify: Callable[[str], None]
) -> LoadedResult[Explanation]:
    """Explains traces that are drawn at random from a formula and the times of its stages."""
    formula = settings.explain.formula
    if formula is None:
        raise InputError("name files of traces or a run, or give --formula with a --stage for each of its terms")
    sampler = FormulaSampler(formula, settings.explain.stage, settings.traffic.seed)
    options = replace(_build_options(settings, changes, notify), known_concurrency=sampler.concurrent)
    spans = sampler.spans()
    repairs = Counter[str]()
    result = explain(spans, build_pipelines(spans, options, repairs), options, repairs, "a typed formula")
    result.source = "simulated"
    result.formula = format_formula(formula)
    result.types[0].formula = result.formula
    result.types[0].short_formula = result.formula
    message = "Stages are drawn independently. If they are slow together, as under load, the real tail is longer."
    result.warnings.append(Notice("independent_stages", message))
    return LoadedResult(result)


def _build_options(
    settings: ExplainSettings, changes: Sequence[StageChange], notify: Callable[[str], None]
) -> ExplainOptions:
    if len(changes) > _MAX_CHANGES:
        raise InputError(f"--what-if may be given up to {_MAX_CHANGES} times")
    return ExplainOptions(
        until=settings.explain.until,
        answer_stage=settings.explain.answer_stage,
        ignored=settings.explain.ignore,
        model_stages=settings.explain.model_stage,
        changes=changes,
        targets=_select_targets(settings, notify),
    )


def _select_targets(settings: ExplainSettings, notify: Callable[[str], None]) -> list[Target]:
    """Returns the targets to judge. A file's targets also serve other commands, so unfit ones are skipped."""
    are_flags = settings.is_argument(SloSettings.targets)
    stage_targets = () if are_flags else settings.explain.stage_targets
    selected = []
    skipped = []
    for target in (*settings.slo.targets, *stage_targets):
        reason = why_not_judged(target, settings.explain.until)
        if reason and are_flags and not settings.slo.preset:
            raise InputError(f"target {target.full_text[:80]!r} cannot be judged here: {reason}")
        is_for_a_segment = not are_flags and target.segment and target not in stage_targets
        if reason or is_for_a_segment:
            skipped.append(target.full_text)
        else:
            selected.append(target)
    if skipped:
        notify(f"Not judged on traces: {', '.join(skipped)}.")
    return selected


def _expand_gateway_folders(paths: Sequence[Path]) -> list[Path]:
    """Replaces each gateway's run, or folder of runs, by its files of spans."""
    expanded = []
    for path in paths:
        folder = folder_containing(path, MANIFEST_FILE)
        runs = [RunReader(folder)] if folder else find_gateway_runs(path)
        gateway_runs = [run for run in runs if run.manifest.gateway]
        files = [file for run in gateway_runs for file in _stored_span_files(run.path)]
        if gateway_runs and not files:
            raise InputError(f"{path} has no spans; set record = true under [tracing] in the gateway's settings")
        expanded += files or [path]
    return expanded


def _list_trace_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        entries = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    files = [entry for entry in visible if entry.name.lower().removesuffix(".gz").endswith(TRACE_FILE_SUFFIXES)]
    if not files:
        raise InputError(f"{path} is not a run, and holds no file that ends in {', '.join(TRACE_FILE_SUFFIXES)}")
    return files


def _stored_span_files(run_folder: Path) -> list[Path]:
    file = run_folder / SPANS_FILE
    return [file] if file.is_file() and file.stat().st_size else []


def _keep_spans_of_runs(spans: list[Span], runs: Sequence[RunSpans]) -> list[Span]:
    """Returns the spans that belong to the runs' requests, and tells each run which of its requests have spans."""
    for run in runs:
        run.joined.update(span.trace for span in spans if span.trace in run.ids)
    return [span for span in spans if any(span.trace in run.ids for run in runs)]


def _has_mostly_overlapping_durations(run: RunSpans) -> bool:
    return run.timed["overlapping"] > run.timed["laid"]


def _qualify_result(result: Explanation, run: RunSpans) -> None:
    """Marks a result that rests on a simulated run, on no spans, or on durations without start times."""
    if run.manifest.source == "simulated":
        result.source = "simulated"
    if run.timed.total():
        _withhold_order(result, run)
    elif not run.joined:
        message = (
            "No span or Server-Timing header belongs to the run's requests. "
            "Run bench with --otlp-port, or name the server's exported traces beside the run."
        )
        result.warnings.append(Notice("no_server_spans", message))


def _withhold_order(result: Explanation, run: RunSpans) -> None:
    """Removes the findings that depend on the order of stages, which durations alone do not show."""
    sentences = ["The server gave durations without starts."]
    if run.timed["laid"]:
        sentences.append(f"In {counted(run.timed['laid'], 'request')} they are taken to come in turn.")
    if run.timed["overlapping"]:
        sentences.append(f"In {counted(run.timed['overlapping'], 'request')} they must overlap, and are on no path.")
    sentences.append("Spans, through bench --otlp-port, show the order.")
    result.warnings.append(Notice("durations_only", " ".join(sentences)))

    for request_type in result.types:
        if run.joined and not request_type.name.endswith("(no spans)"):
            continue
        request_type.formula = None
        request_type.short_formula = None
        request_type.formula_fit = None
        request_type.formula_ms = None
        request_type.formula_notes = ["No formula: durations alone do not show what runs side by side."]
        request_type.questions = []
        if _has_mostly_overlapping_durations(run):
            request_type.gains = []
            request_type.budget = []
            for judgment in result.targets:
                judgment.cause = None
                judgment.next_step = None
    result.formula = result.types[0].formula


class _SpanPricer:
    """Finds the prices of the models that spans name. A model's name alone never decides its provider."""

    def __init__(self, settings: ExplainSettings, runs: Sequence[Manifest]) -> None:
        self._settings = settings
        self._prices_for_all_models = stated_prices(settings)
        self._stored_prices = {run.settings.model or "": run.prices for run in runs if run.prices}
        for run in runs:
            for segment in run.segments:
                if segment.prices:
                    model = segment.settings.model or run.settings.model or ""
                    self._stored_prices[model] = segment.prices

    def stated(self, model: str) -> Prices | None:
        """Returns the user's prices for a model. Of several matching `--model-price` flags, the last one counts."""
        for pattern, token_prices in reversed(self._settings.explain.model_price):
            if match_names([model], [pattern])[0]:
                prices = Prices.stated([StatedTier(-1, *token_prices)]).with_extras(extra_prices(self._settings))
                prices = prices.discounted(self._settings.prices.discount)
                return msgspec.structs.replace(prices, entry=f"{model}, {prices.entry}")
        return self._prices_for_all_models

    def listed(self, provider: str, model: str, first_unix: float, last_unix: float) -> Prices | None:
        """Returns the prices that a run stored for the model, or else the provider's list prices in that period."""
        named_provider = self._settings.prices.provider
        with contextlib.suppress(InputError, msgspec.ValidationError):
            if model in self._stored_prices and not named_provider:
                return msgspec.convert(self._stored_prices[model], Prices).with_extras(extra_prices(self._settings))
            provider = named_provider or _price_list_provider(provider)
            settings = self._settings.with_values({PriceSettings.provider: provider or None})
            return select_prices(settings, None, model or None, span_unix=(first_unix, last_unix))
        return None


def _price_list_provider(span_provider: str) -> str:
    """Returns the price list's name for a span's provider. Vercel's SDK adds the API to it, as in `openai.chat`."""
    name = span_provider.lower()
    company = name.partition(".")[0]
    for candidate in (name, company):
        for provider, aliases in _PROVIDER_ALIASES.items():
            if candidate in aliases:
                return provider
    return company
