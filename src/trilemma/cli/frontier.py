"""Search a deployment's choices for the best trade of latency, cost and the burst that it holds."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.jobs.options import FRONTIER_KEYS
from trilemma.jobs.outputs import AUTOSCALERS
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
examples:
  trilemma frontier twin.json --trace trace.csv --preset reference --price-replica-hour 2.5 --keda scaler.yaml
  trilemma frontier twin.json --rate 20 --preset free-chat --price-replica-hour 2.5 --vary min-replicas=1,2,4,8

Without --vary it searches fixed and scaled fleets, each with and without every overflow pool, ladder and what-if.
Each is sized as `size` does it, with --headroom and --spares.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma frontier TWIN [flags]", _EXAMPLE
    about = "a file that `trilemma fit` wrote; pools with speeds of their own need none"
    parser.add_argument("twin", nargs="?", type=typed(parse_path), metavar="TWIN", help=about)
    add_config(parser)
    add_reports(parser, more=AUTOSCALERS)
    add_options(
        parser,
        FRONTIER_KEYS,
        workers="processes that simulate (default: one a core)",
        duration="simulate for this long (default: long enough for a verdict, or all of a trace)",
    )


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.frontier import Search
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.report.tally import Tally

    settings = Settings(from_flags(given_flags(options)), config_of(options), say)
    outputs = outputs_of(options, settings, [options.twin])
    search = Search(options.twin, settings, outputs.autoscaler_flag)
    with Tally() as tally:
        opened = search.run(tally)
    return deliver(opened, outputs, as_json=options.json)
