"""The commands for a first look: `demo` and `init`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated, TypeVar

from trilemma.analysis.verdict import EXIT_UNDECIDED
from trilemma.capacity.settings import CapacitySettings
from trilemma.cli.capacity import SIZE
from trilemma.cli.command import Command, JsonArguments, OutputArguments, RunArguments, parse_arguments
from trilemma.cli.measuring import BENCH, SWEEP, measure, search
from trilemma.cli.output import print_json, print_json_or_report, say
from trilemma.config.schema import Layer, Option, Settings, load_layer, select_fields
from trilemma.config.values import FLAG, PATH
from trilemma.loadgen.settings import RunSettings
from trilemma.project import DEFAULT_PATH, load_settings, render_project_template
from trilemma.sweeps.settings import SweepSettings

R = TypeVar("R", bound=RunSettings)

# The demo prints each of these commands, and runs what it printed.
_LENGTHS = "--input-tokens 100..300 --output-tokens 15..45"
DEMO_BENCH_FLAGS = (
    f"{_LENGTHS} --rate 20 --duration 10s --warmup 1s --price-input 3 --price-output 15 "
    "--target 'ttft.p95<300ms' --target 'cost.mean<0.02usd'"
)
DEMO_SWEEP_FLAGS = f"{_LENGTHS} --target 'ttft.p95<300ms' --budget 65s"
DEMO_SIZE_FLAGS = f"{_LENGTHS} --rate 500 --target 'ttft.p95<300ms' --price-replica-hour 2.5"
_DEMO_MAX_SEQUENCES = 16  # few enough that the load saturates the simulated server, and not this machine
_GATEWAY_PATH = Path("gateway.toml")


def run_demo(arguments: Layer) -> int:
    """Starts a simulated server, and runs `bench`, `sweep` and `size` on it."""
    import msgspec

    from trilemma.capacity.size import find_size
    from trilemma.cli.output import ReportOutputs
    from trilemma.loadgen.bench import prepare_benchmark
    from trilemma.records.manifest import RunEnding
    from trilemma.records.storage import encode_document
    from trilemma.sweeps.sweep import Sweep
    from trilemma.twin.server import serve_simulated
    from trilemma.twin.settings import Twin

    as_json = JsonArguments.json in arguments
    verbose = OutputArguments.verbose in arguments
    sweep_summary = None
    fleet_size = None
    with serve_simulated(Twin(max_sequences=_DEMO_MAX_SEQUENCES)) as url:
        say("A simulated server is running, with made-up speeds and prices. For a real one, put its URL in.")
        words = ["bench", url, *shlex.split(DEMO_BENCH_FLAGS)]
        bench_settings = _announce("Does it meet the target at this load?", BENCH, RunSettings, words)
        bench = prepare_benchmark(bench_settings, arguments.get(RunArguments.out), say, simulated=True)
        measure(bench)
        opened = bench.load_result()
        summary = opened.result
        if not as_json:
            print_json_or_report(summary, as_json=False, verbose=verbose)
        folder = Path(summary.run or "")
        ReportOutputs({"html": folder / "report.html"}).write(opened)
        say(f"The report to hand over is {folder / 'report.html'}.")

        if summary.ending is RunEnding.COMPLETE:
            twin = folder / "twin.json"
            words = ["sweep", url, "--twin", str(twin), *shlex.split(DEMO_SWEEP_FLAGS)]
            search_settings = _announce("What is the highest load that meets it?", SWEEP, SweepSettings, words)
            sweep_summary = search(Sweep(search_settings, folder / "sweep", say, twin=twin))
            if not as_json:
                print_json_or_report(sweep_summary, as_json=False, verbose=verbose)

    if sweep_summary and sweep_summary.twin_file:
        words = ["size", sweep_summary.twin_file, *shlex.split(DEMO_SIZE_FLAGS)]
        size_settings = _announce("How many replicas would a larger load need?", SIZE, CapacitySettings, words)
        fleet_size = find_size(Path(sweep_summary.twin_file), size_settings).result
        if not as_json:
            print_json_or_report(fleet_size, as_json=False, verbose=verbose)
    if as_json:
        print_json(msgspec.json.decode(encode_document(summary)) | {"sweep": sweep_summary, "size": fleet_size})
    if not summary.exit_code and fleet_size is None:
        return EXIT_UNDECIDED
    return summary.exit_code


def _announce(question: str, command: Command, settings_type: type[R], words: list[str]) -> R:
    """Prints a question and the command that answers it, and returns that command's settings."""
    for line in ("", question, f"$ {shlex.join(['trilemma', *words])}", ""):
        say(line)
    return load_settings(settings_type, parse_arguments(words[0], command, words[1:]))


DEMO = Command(
    usage="[flags]",
    description="Measure, sweep and size a simulated server, in about 90 seconds.",
    flags=select_fields(RunArguments.out, JsonArguments, OutputArguments.verbose),
    help={RunArguments.out: "Keep the run in this new folder, with the sweep and the twin inside it."},
    run=run_demo,
)


class InitArguments(Settings, frozen=True):
    """The file that `init` writes."""

    file: Annotated[
        Path | None,
        Option(PATH, "The file to write.", default="trilemma.toml or gateway.toml", flag="FILE", positional=True),
    ] = None
    gateway: Annotated[bool, Option(FLAG, "Write the settings of a gateway, for `trilemma serve`.")] = False


def run_init(arguments: Layer) -> int:
    """Writes a commented file of settings."""
    from trilemma.config.loading import write_new_file

    options = load_layer(InitArguments, arguments)
    default_path = _GATEWAY_PATH if options.gateway else DEFAULT_PATH
    path = options.file or default_path
    if path.is_dir():
        path /= default_path
    if options.gateway:
        write_new_file(path, files("trilemma.gateway").joinpath("gateway.toml").read_text())
        next_command = f"serve {path}"
    else:
        write_new_file(path, render_project_template())
        next_command = "bench" if path == default_path else f"bench --config {path}"
    say(f"Wrote {path}. Set your URL and targets in it, then run: trilemma {next_command}")
    if JsonArguments.json in arguments:
        print_json({"exit_code": 0, "config": str(path)})
    return 0


INIT = Command(
    usage="[FILE] [flags]",
    description="Write a commented trilemma.toml, or a gateway.toml for `trilemma serve`.",
    flags=select_fields(InitArguments, JsonArguments),
    run=run_init,
)
