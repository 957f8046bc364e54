"""Recompute a stored run or sweep, against its own targets or new ones."""

import argparse

from trilemma.cli.output import print_summary
from trilemma.cli.parser import add_json, add_options, given_flags, typed
from trilemma.jobs.options import REPORT_KEYS
from trilemma.jobs.values import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=typed(parse_path), metavar="RUN", help="a folder that `bench` or `sweep` wrote")
    add_json(parser)
    add_options(parser, REPORT_KEYS, price_input="per million input tokens; new prices replace all the run's own")


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.report import recompute
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.records.sweeps import sweep_folder

    settings = Settings(from_flags(given_flags(options)))
    if folder := sweep_folder(options.run):
        from trilemma.cli.sweep import print_sweep
        from trilemma.jobs.stored_sweep import recompute_sweep

        return print_sweep(recompute_sweep(folder, settings), as_json=options.json)
    return print_summary(recompute(options.run, settings), as_json=options.json)
