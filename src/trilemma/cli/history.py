"""Follow a folder of runs: each figure's trend, and the run at which it changed."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.jobs.options import REPRICING_KEYS
from trilemma.jobs.values import count_within, parse_path

_KEYS = ["least_change", "compared", *REPRICING_KEYS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, about = "trilemma history [FOLDER] [flags]", "of runs, or of other tools' results (default: runs)"
    parser.add_argument("folder", nargs="?", default="runs", type=typed(parse_path), metavar="FOLDER", help=about)
    parser.add_argument("--last", type=typed(count_within(2, 10**6)), metavar="N", help="only the latest N runs")
    about = "exit with 1 if the latest run brings a regression to light, and with 3 if it cannot be judged"
    parser.add_argument("--fail-on-regression", action="store_true", help=about)
    add_config(parser, automatic=False)
    add_reports(parser)
    add_options(parser, _KEYS, price_input="per million input tokens; new prices replace those of every run")


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.history import read_history
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.settings import Settings, from_flags

    settings = Settings(from_flags(given_flags(options)), options.config, say).changed(targets=None)
    outputs = outputs_of(options, settings)
    history = read_history(options.folder, settings, options.last, strict=options.fail_on_regression)
    return deliver(Opened(history), outputs, as_json=options.json)
