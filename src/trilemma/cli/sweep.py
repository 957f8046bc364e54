"""Find a server's saturation throughput, and the highest rate that meets every target."""

import argparse
from typing import TYPE_CHECKING

from trilemma.cli.output import Notes, print_error, print_json, say, writing_result
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.cli.signals import on_stop_signal
from trilemma.errors import TrilemmaError
from trilemma.jobs.options import SWEEP_KEYS
from trilemma.jobs.values import parse_path

if TYPE_CHECKING:
    from trilemma.jobs.sweep import Sweep
    from trilemma.plan.sweep_result import SweepSummary

_EXAMPLE = """\
example:
  trilemma sweep http://localhost:8000 --input-tokens 500..1500 --output-tokens 100..300 \\
      --target 'ttft.p95<1.5s' --budget 10m --twin twin.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma sweep [URL] [flags]", _EXAMPLE
    path, about = typed(parse_path), "a new folder (default: runs/DATE_TIME), or an earlier sweep's to go on with it"
    parser.add_argument("--out", type=path, metavar="RUN", help=about)
    parser.add_argument("--twin", type=path, metavar="FILE", help="add the stages that a fit needs, and write a twin")
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the plan and its price; send nothing")
    add_reports(parser)
    add_options(
        parser,
        SWEEP_KEYS,
        arrival="of the latency stages: poisson, constant or gamma:CV",
        budget="the time for the whole sweep (default: 5m to 10m, by how long replies take)",
        replicas="the replicas behind the URL (default: 1)",
        max_spend="stop before the whole sweep costs more than this",
        salt_prompts="open each of your prompts with words of its own, since the stages repeat them (default: true)",
    )


def run(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except TrilemmaError as error:
        print_error(error, as_json=options.json, unknown=("saturation_rps", "max_rate"))
        return error.exit_code


def _run(options: argparse.Namespace) -> int:
    from trilemma.jobs.settings import from_flags
    from trilemma.jobs.sweep import Sweep
    from trilemma.jobs.sweep_plan import SweepPlan, sweep_settings
    from trilemma.report.columns import show
    from trilemma.report.sweep import sweep_dry_run

    settings = sweep_settings(from_flags(given_flags(options)), config_of(options), say)
    if not options.dry_run:
        outputs, notes = outputs_of(options, settings, [options.twin]), Notes()
        summary = search(Sweep(settings, options.out, notes.say, twin=options.twin))
        from trilemma.jobs.opened import Opened

        return deliver(Opened(summary), outputs, as_json=options.json, said=notes)
    plan = SweepPlan(settings, discover=False, for_a_twin=options.twin is not None)
    if options.json:
        print_json(plan.dry_run())
    else:
        with writing_result():
            show(sweep_dry_run(plan.dry_run()))
    for note in (*plan.plan.notes, *(f"{n.target}: {n.obstacle}." for n in plan.forecast.targets if n.obstacle)):
        say(f"warning: {note}")
    return 0


def search(sweep: "Sweep") -> "SweepSummary":
    from trilemma.report.sweep import stage_line

    say(f"Sweeping into {sweep.folder}.")
    with on_stop_signal(sweep.interrupt):
        sweep.run(lambda stage: say(stage_line(stage)))
    return sweep.summary()
