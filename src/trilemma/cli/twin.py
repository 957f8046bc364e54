"""The commands that make and serve a twin: `fit` and `sim`."""

import time
from pathlib import Path
from typing import Annotated

import msgspec

from trilemma.cli.command import Command, JsonArguments
from trilemma.cli.output import on_stop_signal, print_json, print_report, say
from trilemma.config.schema import Layer, Option, Section, Settings, load_layer, select_fields
from trilemma.config.values import PATH, as_text
from trilemma.errors import InputError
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

        print_report(build_twin_document(fitted, str(files.out)))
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
