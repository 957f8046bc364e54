"""Measure an endpoint at one load, and judge it against targets."""

import argparse
from typing import TYPE_CHECKING

from trilemma.cli.output import Notes, print_json, say, writing_result
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.cli.signals import on_stop_signal
from trilemma.jobs.options import BENCH_KEYS
from trilemma.jobs.values import parse_path

if TYPE_CHECKING:
    from trilemma.jobs.settings import Settings

_EXAMPLE = """\
example:
  trilemma bench http://localhost:8000 --rate 20 \\
      --price-input 3 --price-output 15 \\
      --target 'ttft.p95<1.5s' --target 'cost.mean<0.02usd'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma bench [URL] [flags]", _EXAMPLE
    path = typed(parse_path)
    parser.add_argument("--out", type=path, metavar="RUN", help="a new folder for the run (default: runs/DATE_TIME)")
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the requests and their price; send nothing")
    add_reports(parser, requests=True)
    add_options(parser, BENCH_KEYS)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.preparing import prepare
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.report.progress import Progress

    settings = Settings(from_flags(given_flags(options)), config_of(options), say)
    if options.dry_run:
        return _dry_run(settings, as_json=options.json)
    outputs, notes = outputs_of(options, settings), Notes()
    bench = prepare(settings, options.out, notes.say)
    with on_stop_signal(bench.interrupt):
        with Progress() as progress:
            bench.run(progress)
        return deliver(bench.opened(), outputs, as_json=options.json, said=notes)


def _dry_run(settings: "Settings", *, as_json: bool) -> int:
    from trilemma.jobs.plan import Plan
    from trilemma.jobs.preparing import grading_for
    from trilemma.records.disclosure import EXECUTOR
    from trilemma.report.columns import show
    from trilemma.report.dry_run import dry_run
    from trilemma.report.forecast import shortfalls

    planned = Plan(settings, discover=False)
    planned.choose_length()
    grading_for(planned, say, contacts=False)
    plan = planned.forecast()
    if as_json:
        print_json(plan)
    else:
        with writing_result():
            show(dry_run(plan))
    if settings["strict"] and (gaps := [name for name in EXECUTOR if name not in settings.executor()]):
        planned.notes.append(f"--strict will refuse the run unless the server tells: {', '.join(gaps)}.")
    for shortfall in (*planned.notes, *shortfalls(plan)):
        say(f"warning: {shortfall}")
    return 0
