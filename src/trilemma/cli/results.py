"""The commands that read what is already stored: `report`, `history`, `explain` and `verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trilemma.analysis.settings import (
    REPORT_FIELDS,
    AnalysisSettings,
    ComparisonSettings,
    SloSettings,
)
from trilemma.cli.command import (
    COMMON_REPORT_FLAGS,
    REPORT_FLAGS,
    Command,
    JsonArguments,
    OutputArguments,
    RunArguments,
)
from trilemma.cli.output import deliver, prepare_outputs, print_json_or_document, say
from trilemma.config.schema import Layer, Option, Section, Settings, load_layer, select_fields
from trilemma.config.values import FLAG, FOLDER, PATH, Count, FilePath, ValueType, parse_pair
from trilemma.errors import InputError
from trilemma.pricing.settings import BillSettings, PriceSettings
from trilemma.traces.settings import STAGE_TARGET, ExplainSettings, SpanSettings, StageChange
from trilemma.workload.settings import TraceSettings, TrafficSettings

if TYPE_CHECKING:
    from trilemma.cli.output import ReportOutputs

_STORED_SETTINGS = "the settings that were stored with the run"
_COMMON_PRICE_FLAGS = [PriceSettings.input, PriceSettings.output, BillSettings.price_replica_hour]


class EvidenceArguments(Settings, frozen=True):
    """The evidence pack that `report` writes."""

    section = Section(title="an evidence pack for a reviewer")

    evidence: Annotated[
        Path | None,
        Option(FOLDER, "Write an evidence pack into this new folder, or into evidence/.", bare="evidence"),
    ] = None
    include: Annotated[
        tuple[Path, ...], Option(FilePath("RUN"), "Add another result, such as a sweep or a burst.", repeated=True)
    ] = ()
    degradation_plan: Annotated[
        Path | None, Option(PATH, "Attach this description of what the service does under overload.")
    ] = None

    def validate(self) -> None:
        """Refuses the contents of a pack without a pack."""
        self.require(select_fields(EvidenceArguments), needs=[EvidenceArguments.evidence])


class BillingArguments(Settings, frozen=True):
    """The provider's export that `report` sets a run against."""

    section = Section(title="a provider's bill", prefix="billing_")

    csv: Annotated[Path | None, Option(PATH, "Compare the run with this export of cost or usage.")] = None
    only: Annotated[
        tuple[tuple[str, str], ...],
        Option(ValueType("COLUMN=VALUE", parse_pair), "Use only the rows with this value.", repeated=True),
    ] = ()
    columns: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            ValueType("ROLE=NAME", parse_pair),
            "The export's column for cost, start, model, input, output or another role.",
            default="the usual names",
            repeated=True,
        ),
    ] = ()


class ReportArguments(Settings, frozen=True):
    """What `report` reads, and what it adds."""

    run: Annotated[
        Path,
        Option(
            PATH,
            "The folder of a run, a sweep or a comparison, or another tool's result. FILE#2 is a file's second run.",
            flag="RUN",
            positional=True,
        ),
    ]
    pack: EvidenceArguments = EvidenceArguments()
    billing: BillingArguments = BillingArguments()


# These say how a trace is written in other commands, and how the billing export is written here.
_BILLING_FORMAT = select_fields(TraceSettings.decimal, TraceSettings.date_order)


def run_report(arguments: Layer) -> int:
    """Recomputes a stored result with any new targets and prices, and prints it."""
    from trilemma.analysis.overrides import RunOverrides
    from trilemma.project import load_settings
    from trilemma.report.results import open_result

    options = load_layer(ReportArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    pack = options.pack
    billing = options.billing
    _refuse_idle_flags(options, arguments)
    settings = load_settings(
        AnalysisSettings, arguments.without(*_BILLING_FORMAT), arguments.get(RunArguments.config), say
    )
    outputs = prepare_outputs(output, settings, [options.run, billing.csv, pack.degradation_plan, *pack.include])
    if pack.evidence:
        _check_pack(options, pack.evidence, outputs)

    overrides = RunOverrides(settings)
    opened = open_result(options.run, overrides)
    if overrides.replaced_targets:
        replaced = ", ".join(overrides.replaced_targets)
        say(f"The new targets replace the stored ones, so these are not judged: {replaced}.")
    if billing.csv:
        from trilemma.analysis.stored_runs import reconcile_with_invoice
        from trilemma.pricing.invoice import InvoiceOptions

        decimal = arguments.get(TraceSettings.decimal)
        date_order = arguments.get(TraceSettings.date_order)
        reconcile_with_invoice(
            opened, billing.csv, InvoiceOptions(dict(billing.columns), dict(billing.only), decimal, date_order)
        )
    if pack.evidence:
        from trilemma.report.evidence import INDEX_FILE, write_pack

        digest, missing = write_pack(pack.evidence, [options.run, *pack.include], overrides, pack.degradation_plan)
        say(f"Wrote {pack.evidence / INDEX_FILE}, which lists {len(missing)} things that the pack lacks.")
        say(f"Send the reviewer this digest separately: {digest}")
    return deliver(opened, outputs, as_json=output.json)


def _refuse_idle_flags(options: ReportArguments, arguments: Layer) -> None:
    from trilemma.records.storage import sweep_folder

    for setting in arguments:
        if options.billing.csv is None and setting in select_fields(BillingArguments, *_BILLING_FORMAT):
            raise InputError(f"{setting.flag} needs --billing-csv too")
        if setting.owner is BillSettings and sweep_folder(options.run):
            raise InputError(f"{setting.flag} prices one load, and a sweep has many; name one of the folders inside it")


def _check_pack(options: ReportArguments, folder: Path, outputs: "ReportOutputs") -> None:
    from trilemma.report.evidence import check_new_pack

    if options.billing.csv:
        raise InputError("--billing-csv is of a whole account, and does not go into a pack; run the two apart")
    for path in outputs.paths.values():
        if path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} would change the pack; write it elsewhere")
    check_new_pack(folder, list(options.pack.include), options.pack.degradation_plan)


REPORT = Command(
    usage="RUN [flags]",
    description="Recompute a stored run, sweep or comparison, or read another tool's result, and\nwrite reports of it.",
    examples="""\
examples:
  trilemma report RUN --html report.html
  trilemma report RUN --price-replica-hour 2.5 --monthly-requests 30M
  trilemma report vllm-result.json --target 'ttft.p99<2s'
  trilemma report RUN --evidence pack --include SWEEP
""",
    flags=select_fields(
        ReportArguments,
        RunArguments.config,
        *REPORT_FIELDS,
        *_BILLING_FORMAT,
        *REPORT_FLAGS,
        OutputArguments.requests_csv,
    ),
    common=[
        ReportArguments.run,
        RunArguments.config,
        SloSettings.targets,
        SloSettings.preset,
        *_COMMON_PRICE_FLAGS,
        PriceSettings.provider,
        BillSettings.replicas,
        BillSettings.monthly_requests,
        EvidenceArguments.evidence,
        EvidenceArguments.include,
        BillingArguments.csv,
        *REPORT_FLAGS,
        OutputArguments.requests_csv,
    ],
    help={PriceSettings.input: "The price of a million input tokens. New prices replace all the run's own."},
    defaults={RunArguments.config: _STORED_SETTINGS},
    run=run_report,
)


class HistoryArguments(Settings, frozen=True):
    """What `history` follows."""

    folder: Annotated[
        Path, Option(FOLDER, "A folder of runs, or of other tools' results.", flag="FOLDER", positional=True)
    ] = Path("runs")
    last: Annotated[int | None, Option(Count(2, 10**6), "Follow only the latest N runs.")] = None
    fail_on_regression: Annotated[
        bool, Option(FLAG, "Exit with 1 if the latest run shows a regression, and with 3 if it cannot be judged.")
    ] = False


def run_history(arguments: Layer) -> int:
    """Prints each figure's trend over a folder of runs."""
    from trilemma.analysis.stored_runs import read_history
    from trilemma.analysis.summary import LoadedResult
    from trilemma.project import load_settings

    options = load_layer(HistoryArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    settings = load_settings(AnalysisSettings, arguments, arguments.get(RunArguments.config), say)
    settings = settings.without(SloSettings.targets)  # each run keeps the targets that it was measured against
    outputs = prepare_outputs(output, settings)
    history = read_history(options.folder, settings, options.last, strict=options.fail_on_regression)
    return deliver(LoadedResult(history), outputs, as_json=output.json)


HISTORY = Command(
    usage="[FOLDER] [flags]",
    description="Follow a folder of runs: each figure's trend, and the run at which it changed.",
    examples="""\
example:
  trilemma history runs --last 30 --fail-on-regression
""",
    flags=select_fields(
        HistoryArguments,
        RunArguments.config,
        ComparisonSettings.least_change,
        ComparisonSettings.metrics,
        PriceSettings,
        BillSettings,
        *REPORT_FLAGS,
    ),
    common=[
        *select_fields(HistoryArguments),
        ComparisonSettings.least_change,
        ComparisonSettings.metrics,
        *_COMMON_PRICE_FLAGS,
        *REPORT_FLAGS,
    ],
    help={PriceSettings.input: "The price of a million input tokens. New prices replace those of every run."},
    defaults={RunArguments.config: _STORED_SETTINGS},
    run=run_history,
)


class ExplainArguments(Settings, frozen=True):
    """What `explain` reads, and the changes that it tries."""

    files: Annotated[
        tuple[Path, ...],
        Option(
            PATH,
            "Traces exported from OTLP, Jaeger, Tempo or Langfuse, a folder of them, or a run of `bench`.",
            flag="FILE",
            positional=True,
            repeated=True,
        ),
    ] = ()
    what_if: Annotated[
        tuple[StageChange, ...],
        Option(
            ValueType("STAGE=HOW", StageChange.parse),
            "Replay the traces with one stage changed: 0.5x, 20ms, removed, cached:40% or beside:OTHER.",
            repeated=True,
        ),
    ] = ()


def run_explain(arguments: Layer) -> int:
    """Prints where the time and the money of a pipeline go."""
    from trilemma.cli.approval import find_config
    from trilemma.project import load_settings
    from trilemma.traces.inputs import explain_files, explain_formula

    options = load_layer(ExplainArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    if options.files and arguments.has_any([SpanSettings.formula, SpanSettings.stage]):
        raise InputError("--formula and --stage take the place of traces; leave out the files, or those flags")
    needing_traces = [OutputArguments.workload, SpanSettings.group_by, PriceSettings.input, PriceSettings.output]
    for setting in select_fields(*needing_traces):
        if setting in arguments and not options.files:
            raise InputError(f"{setting.flag} needs traces")
    settings = load_settings(ExplainSettings, arguments, find_config(arguments), say)
    outputs = prepare_outputs(output, settings, options.files)
    changes = list(options.what_if)
    if options.files:
        opened = explain_files(list(options.files), settings, changes, say, workload=bool(output.workload))
    else:
        opened = explain_formula(settings, changes, say)
    return deliver(opened, outputs, as_json=output.json)


EXPLAIN = Command(
    usage="[FILE...] [flags]",
    description="Find where a pipeline's time and money go, from its traces, and what would help.",
    examples="""\
examples:
  trilemma explain traces.jsonl --html explain.html
  trilemma explain traces.jsonl --what-if rerank=0.5x --target 'rerank.p95<80ms'
  trilemma explain --formula 'a + max(b, c)' --stage a=20ms \\
      --stage b=10ms..90ms --stage c=p50:30ms,p99:200ms
""",
    flags=select_fields(
        ExplainArguments,
        RunArguments.config,
        SloSettings.targets,
        SloSettings.preset,
        SpanSettings,
        TrafficSettings.seed,
        PriceSettings,
        *REPORT_FLAGS,
        OutputArguments.workload,
        without=[SpanSettings.stage_targets],
    ),
    common=[
        *select_fields(ExplainArguments, SpanSettings, without=[SpanSettings.stage_targets]),
        SloSettings.targets,
        PriceSettings.input,
        PriceSettings.output,
        *COMMON_REPORT_FLAGS,
        OutputArguments.workload,
    ],
    help={
        SloSettings.targets: "An SLO target, such as 'e2e.p99<3s', or 'rerank.p95<80ms' for one stage.",
        TrafficSettings.seed: "The random seed for a formula's draws.",
        PriceSettings.input: "The price of a million input tokens, for every model.",
        PriceSettings.provider: "Use this provider's list prices for calls that state no cost.",
    },
    defaults={
        RunArguments.config: "trilemma.toml if it is here",
        PriceSettings.input: "what the spans state, or their provider's list price",
    },
    types={SloSettings.targets: STAGE_TARGET},
    run=run_explain,
)


class VerifyArguments(Settings, frozen=True):
    """The pack that `verify` checks."""

    pack: Annotated[Path, Option(FOLDER, "A folder that `report --evidence` wrote.", flag="PACK", positional=True)]
    digest: Annotated[str | None, Option(ValueType("SHA256", str), "The digest that the pack's maker gave you.")] = None


def run_verify(arguments: Layer) -> int:
    """Checks an evidence pack, and prints what holds and what does not."""
    from trilemma.report.evidence import build_verification_document, verify_pack

    options = load_layer(VerifyArguments, arguments)
    verification = verify_pack(options.pack, options.digest)
    as_json = JsonArguments.json in arguments
    return print_json_or_document(verification, lambda: build_verification_document(verification), as_json=as_json)


VERIFY = Command(
    usage="PACK [flags]",
    description="Check an evidence pack: its checksums, and every figure and page, recomputed\nfrom its records.",
    examples="""\
example:
  trilemma verify evidence
""",
    flags=select_fields(VerifyArguments, JsonArguments),
    run=run_verify,
)
