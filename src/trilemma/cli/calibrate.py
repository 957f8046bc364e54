"""Fit the semantic cache to a false-hit rate, on pairs of questions that are labelled as the same or not."""

import argparse
from pathlib import Path

from trilemma.cli.output import print_document
from trilemma.cli.parser import add_json, typed
from trilemma.jobs.values import parse_name, parse_path, within
from trilemma.pipeline.models.names import EMBEDDER, parse_model_name
from trilemma.units import parse_share

_EXAMPLE = """\
example:
  trilemma calibrate pairs.csv --false-hits 10% --out calibration.json

It writes the file only if the rate holds. It exits 1 if the rate cannot be reached, and 3 if the pairs are too few.
"""
_COLUMNS = {"a": "one question", "b": "the other", "label": "1 if they mean the same, else 0"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma calibrate PAIRS [flags]", _EXAMPLE, typed(parse_path)
    parser.add_argument("pairs", type=path, metavar="PAIRS", help="CSV or JSON Lines, with the columns a, b and label")
    rate = typed(within(parse_share, 0.0001, 0.5, "a share from 0.01% to 50%"))
    about = "the most hits that may be for another question (default: 10%%)"
    parser.add_argument("--false-hits", type=rate, default=0.1, metavar="SHARE", help=about)
    about = "(default: %(default)s)"
    parser.add_argument("--out", type=path, default=Path("calibration.json"), metavar="FILE", help=about)
    parser.add_argument("--embedder", type=typed(parse_model_name), default=EMBEDDER, metavar="MODEL", help=about)
    for role, about in _COLUMNS.items():
        parser.add_argument(f"--{role}-column", type=typed(parse_name), metavar="NAME", help=about)
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.calibrate import calibrate
    from trilemma.report.calibration import calibration_view
    from trilemma.report.tally import Tally

    columns = {role: getattr(options, f"{role}_column") for role in _COLUMNS}
    with Tally() as tally:
        found = calibrate(options.pairs, options.out, options.false_hits, options.embedder, columns, tally)
    return print_document(found, lambda: calibration_view(found), as_json=options.json)
