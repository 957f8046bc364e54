"""The commands that send load to a server: `bench`, `sweep` and `compare`.

As in every module of commands, the work is imported inside the functions, so that `--help` stays quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trilemma.analysis.settings import ComparisonSettings, SloSettings
from trilemma.cli.command import COMMON_REPORT_FLAGS, REPORT_FLAGS, Command, OutputArguments, RunArguments
from trilemma.cli.output import PrintedNotes, deliver, on_stop_signal, prepare_outputs, print_document, print_json, say
from trilemma.config.schema import Layer, Option, Settings, load_layer, select_fields
from trilemma.config.values import PATH, Origin, ValueSource, ValueType, parse_path
from trilemma.errors import InputError
from trilemma.loadgen.settings import (
    BENCH_FIELDS,
    IGNORED_BY_COMPARISON,
    EndpointSettings,
    ExecutionSettings,
    RunSettings,
)
from trilemma.net.url import Url
from trilemma.pricing.settings import BillSettings, PriceSettings
from trilemma.sweeps.settings import IGNORED_BY_SWEEP, SWEEP_FIELDS, SweepSettings
from trilemma.workload.settings import GoldenSetSettings, TraceSettings, TrafficSettings

if TYPE_CHECKING:
    from trilemma.loadgen.bench import Benchmark
    from trilemma.sweeps.summary import SweepSummary
    from trilemma.sweeps.sweep import Sweep

_COMMON_FLAGS = [
    RunArguments.config,
    RunArguments.out,
    RunArguments.dry_run,
    SloSettings.targets,
    EndpointSettings.url,
    EndpointSettings.api,
    EndpointSettings.model,
    EndpointSettings.api_key_env,
    EndpointSettings.ignore_eos,
    TrafficSettings.input_tokens,
    TrafficSettings.output_tokens,
    TrafficSettings.tokenizer,
    TrafficSettings.prompts,
    PriceSettings.input,
    PriceSettings.output,
    ExecutionSettings.max_spend,
    *COMMON_REPORT_FLAGS,
]
_COMMON_LOAD_FLAGS = [
    TrafficSettings.rate,
    TrafficSettings.concurrency,
    TrafficSettings.duration_s,
    TrafficSettings.requests,
]


def run_bench(arguments: Layer) -> int:
    """Measures one load, and prints its report."""
    from trilemma.cli.approval import load_approved_settings
    from trilemma.loadgen.bench import prepare_benchmark
    from trilemma.report.terminal import RunProgress

    options = load_layer(RunArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    settings = load_approved_settings(RunSettings, arguments, used=BENCH_FIELDS)
    if options.dry_run:
        return _preview_bench(settings, output)
    outputs = prepare_outputs(output, settings, [options.out])
    notes = PrintedNotes()
    bench = prepare_benchmark(settings, options.out, notes.say)
    with on_stop_signal(bench.interrupt):
        with RunProgress() as progress:
            bench.run(progress)
        return deliver(bench.load_result(), outputs, as_json=output.json, already_printed=notes)


def measure(bench: "Benchmark") -> None:
    """Runs a prepared benchmark with a progress line. Ctrl-C stops it and keeps what was measured."""
    from trilemma.report.terminal import RunProgress

    with on_stop_signal(bench.interrupt), RunProgress() as progress:
        bench.run(progress)


def _preview_bench(settings: RunSettings, output: OutputArguments) -> int:
    from trilemma.loadgen.bench import preview_benchmark
    from trilemma.report.run import build_dry_run_document

    forecast, warnings = preview_benchmark(settings, say)
    if output.json:
        print_json(forecast)
    else:
        print_document(build_dry_run_document({"": forecast}))
    for warning in warnings:
        say(f"warning: {warning}")
    return 0


BENCH = Command(
    usage="[URL] [flags]",
    description="Measure an endpoint at one load, and judge it against SLO targets.",
    examples="""\
example:
  trilemma bench http://localhost:8000 --rate 20 \\
      --input-tokens 500..1500 --output-tokens 100..300 \\
      --target 'ttft.p95<1.5s' --target 'tpot.p95<50ms'
""",
    flags=select_fields(RunArguments, *BENCH_FIELDS, *REPORT_FLAGS, OutputArguments.requests_csv),
    common=[
        *_COMMON_FLAGS,
        *_COMMON_LOAD_FLAGS,
        ExecutionSettings.budget_s,
        TrafficSettings.warmup_s,
        TrafficSettings.burst,
        TraceSettings.file,
    ],
    help={ExecutionSettings.budget_s: "The time limit for a run that goes on until its targets are decided."},
    run=run_bench,
)


class SweepArguments(Settings, frozen=True):
    """The flag that only `sweep` has."""

    twin: Annotated[
        Path | None, Option(PATH, "Also run the stages that a fit needs, and write a twin to this file.")
    ] = None


def run_sweep(arguments: Layer) -> int:
    """Searches for the highest load that meets the targets, and prints what it found."""
    from trilemma.cli.approval import load_approved_settings
    from trilemma.sweeps.sweep import Sweep

    options = load_layer(RunArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    twin = load_layer(SweepArguments, arguments).twin
    settings = load_approved_settings(SweepSettings, arguments, used=SWEEP_FIELDS, ignored=IGNORED_BY_SWEEP)
    if options.dry_run:
        return _preview_sweep(settings, output, fits_twin=twin is not None)
    outputs = prepare_outputs(output, settings, [twin, options.out])
    notes = PrintedNotes()
    summary = search(Sweep(settings, options.out, notes.say, twin=twin))

    from trilemma.analysis.summary import LoadedResult

    return deliver(LoadedResult(summary), outputs, as_json=output.json, already_printed=notes)


def search(sweep: "Sweep") -> "SweepSummary":
    """Runs a prepared sweep, with a line for each stage. Ctrl-C stops it and keeps what was measured."""
    from trilemma.report.sweep import describe_stage

    say(f"Sweeping into {sweep.folder}.")
    with on_stop_signal(sweep.interrupt):
        sweep.run(lambda stage: say(describe_stage(stage)))
    return sweep.summary()


def _preview_sweep(settings: SweepSettings, output: OutputArguments, *, fits_twin: bool) -> int:
    from trilemma.report.sweep import build_sweep_dry_run_document
    from trilemma.sweeps.sweep import SweepPlan

    plan = SweepPlan(settings, discover=False, for_a_twin=fits_twin)
    if output.json:
        print_json(plan.dry_run())
    else:
        print_document(build_sweep_dry_run_document(plan.dry_run()))
    obstacles = [f"{need.target}: {need.obstacle}." for need in plan.forecast.targets if need.obstacle]
    for warning in (*plan.plan.notes, *obstacles):
        say(f"warning: {warning}")
    return 0


SWEEP = Command(
    usage="[URL] [flags]",
    description="Find a server's saturation throughput, and the highest rate (QPS) that meets\nthe SLO targets.",
    examples="""\
example:
  trilemma sweep http://localhost:8000 --target 'ttft.p95<1.5s' \\
      --input-tokens 500..1500 --output-tokens 100..300 --twin twin.json
""",
    flags=select_fields(RunArguments, SweepArguments, *SWEEP_FIELDS, *REPORT_FLAGS),
    common=[
        *_COMMON_FLAGS,
        SweepArguments.twin,
        ExecutionSettings.budget_s,
        SweepSettings.max_concurrency,
        BillSettings.replicas,
    ],
    help={
        RunArguments.out: "Keep the sweep in this new folder. An earlier sweep's folder resumes that sweep.",
        RunArguments.dry_run: "Show the plan and its price, and send nothing.",
        TrafficSettings.arrival: "How requests are spaced in the open-loop stages: poisson, constant or gamma:CV.",
        ExecutionSettings.budget_s: "The time limit for the whole sweep.",
        ExecutionSettings.max_spend: "Stop before the whole sweep costs more than this.",
        BillSettings.replicas: "The number of replicas behind the URL.",
    },
    defaults={
        ExecutionSettings.budget_s: "5m to 10m, by how long replies take",
        TrafficSettings.salt_prompts: "true, since the stages repeat the prompts",
    },
    run=run_sweep,
)


class CompareArguments(Settings, frozen=True):
    """What `compare` compares."""

    subjects: Annotated[
        tuple[str, ...],
        Option(
            ValueType("RUN", str),
            "A run's folder, another tool's result, or a URL. Each is compared with the first.",
            flag="RUN",
            positional=True,
            repeated=True,
        ),
    ] = ()


_LIVE_COMPARISON_FIELDS = select_fields(
    ComparisonSettings,
    RunSettings.variant_overrides,
    *BENCH_FIELDS,
    without=[ExecutionSettings.budget_s, *IGNORED_BY_COMPARISON],
)
_STORED_COMPARISON_FIELDS = select_fields(
    CompareArguments,
    RunArguments.config,
    OutputArguments,
    ComparisonSettings,
    SloSettings.targets,
    PriceSettings,
    BillSettings,
    without=[ComparisonSettings.blocks],
)


def run_compare(arguments: Layer) -> int:
    """Compares stored runs, or measures endpoints or variants in turn, and prints the differences."""
    subjects = load_layer(CompareArguments, arguments).subjects
    urls = [subject for subject in subjects if "://" in subject]
    if subjects and not urls:
        return _compare_stored(arguments, [parse_path(subject) for subject in subjects])
    if len(urls) < len(subjects):
        raise InputError("compare runs with runs, or URLs with URLs; `trilemma bench` makes a run of a URL")
    return _compare_live(arguments, [Url.parse(url) for url in urls])


def _compare_stored(arguments: Layer, paths: list[Path]) -> int:
    from trilemma.analysis.stored_runs import compare_stored
    from trilemma.analysis.summary import LoadedResult
    from trilemma.project import load_settings

    for setting in arguments:
        if setting not in _STORED_COMPARISON_FIELDS:
            raise InputError(f"{setting.flag} is for a live comparison, whose URLs start with http:// or https://")
    output = load_layer(OutputArguments, arguments)
    settings = load_settings(RunSettings, arguments, arguments.get(RunArguments.config), say)
    outputs = prepare_outputs(output, settings, paths)
    return deliver(LoadedResult(compare_stored(paths, settings)), outputs, as_json=output.json)


def _compare_live(arguments: Layer, urls: list[Url]) -> int:
    from trilemma.analysis.overrides import RunOverrides
    from trilemma.analysis.stored_runs import recompute_comparison
    from trilemma.analysis.summary import LoadedResult
    from trilemma.cli.approval import load_approved_settings
    from trilemma.loadgen.comparison import LiveComparison, resolve_variants

    options = load_layer(RunArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    if urls:
        arguments = arguments.with_value(EndpointSettings.url, urls[0], ValueSource("URL", Origin.FLAG))
    settings = load_approved_settings(
        RunSettings,
        arguments,
        used=_LIVE_COMPARISON_FIELDS,
        expand=lambda loaded: resolve_variants(loaded, urls, notify=lambda _: None).values(),
    )
    variants = resolve_variants(settings, urls, say)
    outputs = prepare_outputs(output, settings, [options.out])
    if options.dry_run:
        return _preview_comparison(variants, output)
    comparison = LiveComparison(variants, options.out, say)
    say(comparison.outline)
    with on_stop_signal(comparison.interrupt):
        comparison.run(say)
    return deliver(LoadedResult(recompute_comparison(comparison.folder, RunOverrides())), outputs, as_json=output.json)


def _preview_comparison(variants: dict[str, RunSettings], output: OutputArguments) -> int:
    from trilemma.loadgen.comparison import forecast_variant
    from trilemma.report.run import build_dry_run_document

    forecasts = {name: forecast_variant(settings, say) for name, settings in variants.items()}
    if output.json:
        print_json({"dry_run": True, "variants": forecasts})
    else:
        print_document(build_dry_run_document(forecasts))
    return 0


COMPARE = Command(
    usage="(RUN RUN... | URL URL... | [URL] --variant ...) [flags]",
    description="Tell whether a change helped, from stored runs or by measuring in turns.",
    examples="""\
examples:
  trilemma compare runs/before runs/after
  trilemma compare http://localhost:8000 http://localhost:8001 --rate 20
  trilemma compare http://localhost:8000 --golden golden.jsonl \\
      --variant 'large model=70b' --variant 'small model=8b'

It exits with 1 only for a regression that is significant and larger than
--least-change. Stored runs allow for --drift in the server's speed, so compare
live to see a change of under about 15%. Stored runs take only the flags under
"comparing", targets and new prices.
""",
    flags=select_fields(
        CompareArguments, RunArguments, *_LIVE_COMPARISON_FIELDS, *REPORT_FLAGS, without=[EndpointSettings.url]
    ),
    common=[
        CompareArguments.subjects,
        *select_fields(*_COMMON_FLAGS, without=[EndpointSettings.url, TrafficSettings.tokenizer, EndpointSettings.api]),
        *_COMMON_LOAD_FLAGS,
        ComparisonSettings.least_change,
        ComparisonSettings.drift,
        ComparisonSettings.metrics,
        RunSettings.variant_overrides,
        GoldenSetSettings.file,
    ],
    help={
        RunArguments.out: "Keep a live comparison in this new folder.",
        SloSettings.targets: "Compare this target's figure too. Its limit is not judged.",
        TrafficSettings.duration_s: "Measure each variant for this long in all.",
        TrafficSettings.requests: "Measure this many requests of each variant, in place of a duration.",
        TrafficSettings.warmup_s: "Send load for this long before each block.",
        ExecutionSettings.max_spend: "Stop before the whole comparison costs more than this.",
    },
    defaults={TrafficSettings.duration_s: "60s", TrafficSettings.warmup_s: "2s"},
    run=run_compare,
)
