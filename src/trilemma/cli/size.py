"""Find the replicas that a load needs, from a twin. Without one, find a managed API's quota and units."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.jobs.options import SIZE_KEYS
from trilemma.jobs.outputs import AUTOSCALERS
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
examples:
  trilemma size twin.json --rate 200 --input-tokens 500..1500 --target 'tpot.p95<12ms' --price-replica-hour 2.5
  trilemma size --rate 1000/min --input-tokens 100 --output-tokens 50 --unit-tokens 3400/min --output-weight 8
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma size [TWIN] [flags]", _EXAMPLE
    parser.add_argument("twin", nargs="?", type=typed(parse_path), metavar="TWIN", help="a file that `fit` wrote")
    add_config(parser)
    add_reports(parser, more=AUTOSCALERS)
    add_options(
        parser,
        SIZE_KEYS,
        duration="simulate for this long (default: long enough for a verdict, or all of a trace)",
    )


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.jobs.size import size

    settings = Settings(from_flags(given_flags(options)), config_of(options), say)
    outputs = outputs_of(options, settings, [options.twin])
    opened = size(options.twin, settings, curve=bool(options.html), export=outputs.autoscaler_flag)
    return deliver(opened, outputs, as_json=options.json)
