"""The commands for planning capacity: `fit` and `sim` for a twin, and `predict`, `size` and `frontier` for a fleet.

`--help` imports this module, so each command imports its work only when it runs.
"""

import time
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.analysis.settings import SloSettings
from trilemma.capacity.settings import (
    DEPLOYMENT_FIELDS,
    AutoscalerExportSettings,
    AutoscaleSettings,
    CapacitySettings,
    FailureSettings,
    FleetSettings,
    FrontierSettings,
    QuotaSettings,
    TechniqueSettings,
)
from trilemma.cli.command import (
    AUTOSCALER_FLAGS,
    COMMON_REPORT_FLAGS,
    REPORT_FLAGS,
    Command,
    JsonArguments,
    OutputArguments,
    RunArguments,
)
from trilemma.cli.measuring import measure
from trilemma.cli.output import ReportOutputs, deliver, on_stop_signal, prepare_outputs, print_document, print_json, say
from trilemma.config.schema import Layer, Option, Section, Settings, load_layer, select_fields
from trilemma.config.values import FLAG, PATH, Origin, ValueSource, as_text
from trilemma.errors import InputError
from trilemma.loadgen.settings import BENCH_FIELDS, SERVER_FIELDS, EndpointSettings, ExecutionSettings, WatchSettings
from trilemma.net.url import Url
from trilemma.pricing.settings import BillSettings, PriceSettings
from trilemma.records.manifest import Notice
from trilemma.twin.settings import (
    FaultSettings,
    FitSettings,
    LevelTableSettings,
    SchedulerSettings,
    SimSettings,
    StepTimeSettings,
    Twin,
)
from trilemma.workload.settings import URL, GoldenSetSettings, TraceSettings, TrafficSettings, WorkloadSettings

_STOP_POLL_S = 0.1


class FitArguments(Settings, frozen=True):
    """The files that `fit` reads and writes."""

    section = Section(title="output")

    paths: Annotated[
        tuple[Path, ...],
        Option(
            PATH,
            "A run's or a sweep's folder, a summary table, or another tool's result.",
            flag="RUN",
            positional=True,
            repeated=True,
        ),
    ]
    out: Annotated[Path, Option(PATH, "Write the twin to this file.")] = Path("twin.json")


def run_fit(arguments: Layer) -> int:
    """Fits a twin to measurements, writes it, and prints what it is like."""
    from trilemma.twin.fitted import check_replaceable, write_twin
    from trilemma.twin.fitting import fit_sources

    files = load_layer(FitArguments, arguments)
    settings = load_layer(FitSettings, arguments)
    check_replaceable(files.out)
    fitted, notes = fit_sources(files.paths, settings)
    write_twin(files.out, fitted)
    if JsonArguments.json in arguments:
        warnings = [Notice("fit_note", note) for note in notes]
        print_json(
            {"twin_file": str(files.out), **msgspec.structs.asdict(fitted), "warnings": warnings, "exit_code": 0}
        )
    else:
        from trilemma.report.prediction import build_twin_document

        print_document(build_twin_document(fitted, str(files.out)))
    for note in notes:
        say(f"warning: {note}")
    return 0


FIT = Command(
    usage="(RUN | TABLE.csv)... [flags]",
    description="Build a twin (a model of one replica) from runs, sweeps, a summary table or\n"
    "other tools' results. It finds the scheduler's settings that you do not give.",
    examples="""\
examples:
  trilemma fit runs/short-prompts runs/long-prompts --out twin.json
  trilemma fit results.csv --only gpu=H100 --max-sequences 256
""",
    flags=select_fields(FitArguments, JsonArguments, FitSettings),
    common=[
        FitArguments.paths,
        FitArguments.out,
        JsonArguments.json,
        FitSettings.replicas,
        FitSettings.route,
        FitSettings.one_length,
        LevelTableSettings.only,
        LevelTableSettings.columns,
        LevelTableSettings.time_unit,
        SchedulerSettings.max_sequences,
        SchedulerSettings.max_kv_tokens,
        SchedulerSettings.max_context_tokens,
        SchedulerSettings.prefix_cache,
    ],
    run=run_fit,
)


def run_sim(arguments: Layer) -> int:
    """Serves a twin until a signal stops it."""
    from trilemma.loadgen.http_worker import raise_file_limit
    from trilemma.twin.fitted import FittedTwin, read_twin
    from trilemma.twin.server import serve_simulated

    settings = load_layer(SimSettings, arguments)
    fitted = read_twin(settings.twin) if settings.twin else FittedTwin(engine=Twin())
    overrides = settings.speed.overrides() | settings.scheduler.overrides()
    try:
        twin = Twin(**msgspec.structs.asdict(fitted.engine) | overrides)
    except ValueError as error:
        raise InputError(f"{error}; give --max-sequences") from None
    raise_file_limit()
    server = serve_simulated(
        twin, settings.faults, host=settings.host, port=settings.port, log=settings.log, profile=fitted.server
    )
    stop_signals: list[bool] = []
    with on_stop_signal(lambda: stop_signals.append(True)), server as url:
        print(url, flush=True)
        say("This server is simulated: it runs no model. Stop it with Ctrl-C.")
        while not stop_signals:
            time.sleep(_STOP_POLL_S)
    return 0


def _engine_defaults() -> dict[object, str]:
    """Returns what the help shows as the default of each engine flag, which is its value in a made-up twin."""
    defaults: dict[object, str] = {}
    for setting in select_fields(StepTimeSettings, SchedulerSettings):
        value = getattr(Twin(), setting.attribute)
        defaults[getattr(setting.owner, setting.attribute)] = "none" if value is None else as_text(value)
    return defaults


SIM = Command(
    usage="[flags]",
    description="Serve a simulated, OpenAI-compatible model. It needs no GPU.",
    examples="""\
examples:
  trilemma sim --port 8000 --step-ms 20 --max-sequences 32
  trilemma sim --twin twin.json --errors 2% --log served.jsonl
""",
    flags=select_fields(SimSettings),
    common=[
        SimSettings.host,
        SimSettings.port,
        SimSettings.log,
        SimSettings.twin,
        StepTimeSettings.step_ms,
        StepTimeSettings.prefill_ms,
        StepTimeSettings.decode_ms,
        SchedulerSettings.max_sequences,
        SchedulerSettings.max_kv_tokens,
        SchedulerSettings.prefix_cache,
        FaultSettings.errors,
        FaultSettings.throttles,
    ],
    defaults=_engine_defaults(),
    run=run_sim,
)


class TwinArguments(Settings, frozen=True):
    """The twin that is simulated."""

    twin: Annotated[
        Path | None,
        Option(
            PATH,
            "A twin that `fit` or `sweep --twin` wrote. Pools that state their own speed need none.",
            flag="TWIN",
            positional=True,
        ),
    ] = None


class PredictArguments(TwinArguments, frozen=True):
    """The ways to check a prediction."""

    verify: Annotated[Url | None, Option(URL, "Then measure the same load at this URL, and show both.")] = None
    drill: Annotated[
        bool,
        Option(FLAG, "Then send the load in real time to simulated replicas that scale by the same policy."),
    ] = False

    def validate(self) -> None:
        """Refuses both checks at once."""
        if self.verify and self.drill:
            raise InputError("--drill: not allowed with --verify; remove one")


_COMMON_FLAGS = [
    TwinArguments.twin,
    RunArguments.config,
    SloSettings.targets,
    SloSettings.preset,
    TrafficSettings.rate,
    TrafficSettings.burst,
    TrafficSettings.input_tokens,
    TrafficSettings.output_tokens,
    TraceSettings.file,
    BillSettings.price_replica_hour,
    FleetSettings.startup,
    AutoscaleSettings.rule,
    AutoscaleSettings.min_replicas,
    AutoscaleSettings.max_replicas,
    FailureSettings.outages,
    CapacitySettings.pool_overrides,
    *COMMON_REPORT_FLAGS,
]
_COLD_START_FIELDS = select_fields(WatchSettings.cold_starts, WatchSettings.idle_s)
_PREDICT_FIELDS = select_fields(
    *BENCH_FIELDS,
    *DEPLOYMENT_FIELDS,
    FleetSettings.balancer,
    AutoscalerExportSettings,
    without=[EndpointSettings.url, *_COLD_START_FIELDS],
)
_REAL_SERVER_FIELDS = select_fields(
    *SERVER_FIELDS,
    ExecutionSettings.budget_s,
    without=[EndpointSettings.timeout_s, EndpointSettings.stream, EndpointSettings.model],
)
_SIZING_FIELDS = select_fields(
    SloSettings,
    WorkloadSettings,
    PriceSettings,
    BillSettings.replicas,
    BillSettings.price_replica_hour,
    BillSettings.indirect,
    BillSettings.hosting_cost,
    FleetSettings,
    *DEPLOYMENT_FIELDS,
    EndpointSettings.timeout_s,
    AutoscalerExportSettings,
    without=[GoldenSetSettings],
)
_SIZING_DURATION = "long enough for a verdict, or all of a trace"


def run_predict(arguments: Layer) -> int:
    """Simulates a load, checks the prediction if asked to, and prints it."""
    from trilemma.capacity.prediction import AutoscalingDrill, Predictor, add_verification

    options = load_layer(PredictArguments, arguments)
    output = load_layer(OutputArguments, arguments)
    out = arguments.get(RunArguments.out)
    settings = _load_prediction_settings(arguments, options)
    outputs = _prepare_plan_outputs(output, settings, [options.twin, out])
    predictor = Predictor(
        options.twin,
        settings,
        is_measured=options.verify is not None,
        is_drilled=options.drill,
        export_flag=outputs.autoscaler_flag,
    )
    if options.drill:
        drill = AutoscalingDrill(predictor.scenario, predictor.settings)
    opened = predictor.run(with_curve=bool(output.html))
    if options.drill:
        drill.run(opened.result, out, say, measure)
    elif options.verify:
        from trilemma.loadgen.bench import prepare_benchmark

        bench = prepare_benchmark(settings, out, say)
        measure(bench)
        measured = bench.load_result()
        same_window = opened.result
        if bench.traffic.budget_s and measured.view:
            same_window = predictor.predict_window(measured.view.calls.manifest.window)
        add_verification(opened.result, measured.result, same_window)
    return deliver(opened, outputs, as_json=output.json)


def _prepare_plan_outputs(
    arguments: OutputArguments, settings: CapacitySettings, inputs: list[object]
) -> ReportOutputs:
    """Returns a plan's outputs. A flag for an autoscaler's file is refused unless such a file is written."""
    outputs = prepare_outputs(arguments, settings, inputs)
    export_flags = list(filter(settings.is_argument, select_fields(AutoscalerExportSettings)))
    if export_flags and not outputs.autoscaler_flag:
        raise InputError(f"{settings.display_name(export_flags[0])} needs --hpa, --keda or --ray-serve too")
    return outputs


def _load_prediction_settings(arguments: Layer, options: PredictArguments) -> CapacitySettings:
    """Loads the settings. Those for a real server are refused as flags, and unused in a file, without `--verify`."""
    from trilemma.cli.approval import load_approved_settings

    if options.verify:
        arguments = arguments.with_value(EndpointSettings.url, options.verify, ValueSource("--verify", Origin.FLAG))
        used = select_fields(*_PREDICT_FIELDS, EndpointSettings.url)
    else:
        refused = _REAL_SERVER_FIELDS if options.drill else select_fields(*_REAL_SERVER_FIELDS, RunArguments.out)
        for setting in refused:
            if setting in arguments:
                raise InputError(f"{setting.flag} is for a real server, so it needs --verify URL too")
        used = select_fields(*_PREDICT_FIELDS, without=SERVER_FIELDS)
        if options.drill:
            used += select_fields(GoldenSetSettings.scorer)
    return load_approved_settings(CapacitySettings, arguments, used, ignored=_COLD_START_FIELDS)


PREDICT = Command(
    usage="TWIN [flags]",
    description="Simulate a load on a fleet or a whole deployment, and judge it against SLO\ntargets.",
    examples="""\
examples:
  trilemma predict twin.json --rate 40 --replicas 3 \\
      --input-tokens 500..1500 --target 'ttft.p95<1.5s'
  trilemma predict twin.json --rate 10 --preset reference \\
      --autoscale reactive --price-replica-hour 2.5
""",
    flags=select_fields(
        PredictArguments,
        RunArguments.config,
        RunArguments.out,
        *_PREDICT_FIELDS,
        *REPORT_FLAGS,
        OutputArguments.requests_csv,
        *AUTOSCALER_FLAGS,
    ),
    common=[
        *_COMMON_FLAGS,
        PredictArguments.verify,
        TrafficSettings.concurrency,
        TrafficSettings.duration_s,
        BillSettings.replicas,
        TechniqueSettings.what_if,
        OutputArguments.keda,
    ],
    help={
        RunArguments.out: "Keep the run of --verify or --drill in this new folder.",
        TrafficSettings.duration_s: "Simulate for this long.",
    },
    defaults={
        TrafficSettings.duration_s: "60s or until the targets are decided, up to 1h for a deployment, or all of a trace"
    },
    run=run_predict,
)

_SIZE_FIELDS = select_fields(*_SIZING_FIELDS, QuotaSettings, without=[BillSettings.replicas])


def run_size(arguments: Layer) -> int:
    """Finds the replicas or the quota that a load needs, and prints them."""
    from trilemma.capacity.size import find_size
    from trilemma.cli.approval import load_approved_settings

    twin = load_layer(TwinArguments, arguments).twin
    output = load_layer(OutputArguments, arguments)
    settings = load_approved_settings(CapacitySettings, arguments, used=_SIZE_FIELDS)
    outputs = _prepare_plan_outputs(output, settings, [twin])
    opened = find_size(twin, settings, with_curve=bool(output.html), export_flag=outputs.autoscaler_flag)
    return deliver(opened, outputs, as_json=output.json)


SIZE = Command(
    usage="[TWIN] [flags]",
    description="Find the replicas that a load needs. Without a twin, find a managed API's quota\nand units.",
    examples="""\
examples:
  trilemma size twin.json --rate 200 --input-tokens 500..1500 \\
      --target 'tpot.p95<12ms' --price-replica-hour 2.5
  trilemma size --rate 1000/min --input-tokens 100 --output-tokens 50 \\
      --unit-tokens 3400/min --output-weight 8
""",
    flags=select_fields(TwinArguments, RunArguments.config, *_SIZE_FIELDS, *REPORT_FLAGS, *AUTOSCALER_FLAGS),
    common=[
        *_COMMON_FLAGS,
        FleetSettings.headroom,
        FleetSettings.spares,
        QuotaSettings.unit_tokens,
        QuotaSettings.output_weight,
        QuotaSettings.price_unit_hour,
    ],
    help={TrafficSettings.duration_s: "Simulate for this long."},
    defaults={TrafficSettings.duration_s: _SIZING_DURATION},
    run=run_size,
)

_FRONTIER_FIELDS = select_fields(
    FrontierSettings,
    *_SIZING_FIELDS,
    ExecutionSettings.workers,
    ExecutionSettings.ray,
    without=[TrafficSettings.concurrency],
)


def run_frontier(arguments: Layer) -> int:
    """Searches a deployment's choices, and prints the best ones."""
    from trilemma.capacity.frontier import FrontierSearch
    from trilemma.cli.approval import load_approved_settings
    from trilemma.report.terminal import StepProgress

    twin = load_layer(TwinArguments, arguments).twin
    output = load_layer(OutputArguments, arguments)
    settings = load_approved_settings(CapacitySettings, arguments, used=_FRONTIER_FIELDS)
    outputs = _prepare_plan_outputs(output, settings, [twin])
    search = FrontierSearch(twin, settings, outputs.autoscaler_flag)
    with StepProgress() as progress:
        opened = search.run(progress)
    return deliver(opened, outputs, as_json=output.json)


FRONTIER = Command(
    usage="TWIN [flags]",
    description="Search a deployment's choices for the best trade of latency, cost and the burst\nthat it holds.",
    examples="""\
examples:
  trilemma frontier twin.json --trace trace.csv --preset reference \\
      --price-replica-hour 2.5 --keda scaler.yaml
  trilemma frontier twin.json --rate 20 --preset free-chat \\
      --price-replica-hour 2.5 --vary min-replicas=1,2,4,8

Without --vary, it tries fixed and autoscaled fleets, each with and without
every overflow pool, ladder and what-if. It sizes each as `size` does.
""",
    flags=select_fields(TwinArguments, RunArguments.config, *_FRONTIER_FIELDS, *REPORT_FLAGS, *AUTOSCALER_FLAGS),
    common=[
        *_COMMON_FLAGS,
        FrontierSettings.vary,
        FleetSettings.headroom,
        FleetSettings.spares,
        TechniqueSettings.what_if,
        OutputArguments.keda,
    ],
    help={
        ExecutionSettings.workers: "The number of processes that simulate.",
        TrafficSettings.duration_s: "Simulate for this long.",
    },
    defaults={ExecutionSettings.workers: "one for each core", TrafficSettings.duration_s: _SIZING_DURATION},
    run=run_frontier,
)
