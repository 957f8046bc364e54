"""Recompute a stored run, against its own targets or new ones."""

import argparse

from trilemma.cli.output import print_summary
from trilemma.cli.parser import add_json, add_options, given_flags, typed
from trilemma.jobs.options import BY_KEY, REPORT_KEYS
from trilemma.jobs.values import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=typed(parse_path), metavar="RUN", help="a folder that `trilemma bench` wrote")
    add_json(parser)
    prices = BY_KEY["price_input"]._replace(help="per million input tokens; new prices replace all the run's own")
    add_options(parser, [prices if key == prices.key else BY_KEY[key] for key in REPORT_KEYS])


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.report import recompute
    from trilemma.jobs.settings import Settings, from_flags

    return print_summary(recompute(options.run, Settings(from_flags(given_flags(options)))), as_json=options.json)
