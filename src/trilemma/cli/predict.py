"""Simulate a load on a twin or a whole deployment, and judge it against targets."""

import argparse
from typing import TYPE_CHECKING

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.cli.signals import on_stop_signal
from trilemma.errors import InputError
from trilemma.jobs.options import BY_KEY, PREDICT_KEYS, SERVER_KEYS
from trilemma.jobs.outputs import AUTOSCALERS
from trilemma.jobs.values import parse_path

if TYPE_CHECKING:
    from trilemma.jobs.bench import Bench

_EXAMPLE = """\
examples:
  trilemma predict twin.json --rate 40 --replicas 3 --input-tokens 500..1500 --target 'ttft.p95<1.5s'
  trilemma predict twin.json --rate 10 --preset reference --autoscale reactive --price-replica-hour 2.5

The flags for a server apply to --verify.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma predict TWIN [flags]", _EXAMPLE, typed(parse_path)
    about = "a file that `trilemma fit` wrote; pools with speeds of their own need none"
    parser.add_argument("twin", nargs="?", type=path, metavar="TWIN", help=about)
    checks = parser.add_mutually_exclusive_group()
    checks.add_argument("--verify", metavar="URL", help="then measure the same load here, and show both")
    about = "then send the load in real time to simulated replicas that scale by the same policy, and show both"
    checks.add_argument("--drill", action="store_true", help=about)
    parser.add_argument("--out", type=path, metavar="RUN", help="a new folder for that run (default: runs/DATE_TIME)")
    add_config(parser)
    add_reports(parser, requests=True, more=AUTOSCALERS)
    add_options(
        parser,
        PREDICT_KEYS,
        duration="simulate for this long (default: 60s or until the targets are decided, up to an hour for a "
        "deployment, or all of a trace)",
    )


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.predict import Predictor
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.plan.prediction import verify

    is_real = options.verify is not None
    flags = given_flags(options) | ({"url": [options.verify]} if is_real else {})
    of_a_server = [key for key in (*SERVER_KEYS, "budget") if key not in ("timeout", "stream", "model")]
    idle = [BY_KEY[key].flag for key in of_a_server if key in flags]
    if not is_real and (idle or (options.out and not options.drill)):
        raise InputError(f"{idle[0] if idle else '--out'} is for a real server, so it needs --verify URL too")
    settings = Settings(from_flags(flags), config_of(options), say).changed(cold_starts=None, idle=None)
    outputs = outputs_of(options, settings, [options.twin])
    predictor = Predictor(
        options.twin, settings, is_real=is_real, drilled=options.drill, export=outputs.autoscaler_flag
    )
    if options.drill:
        from trilemma.jobs.drill import cluster_for, drill

        cluster = cluster_for(predictor.scenario)
    opened = predictor.open(curve=bool(options.html))
    if options.drill:
        drill(cluster, opened.result, predictor.settings, options.out, say, _measure)
    elif is_real:
        from trilemma.jobs.preparing import prepare

        _measure(bench := prepare(settings, options.out, say))
        measured = bench.opened()
        alike = opened.result
        if bench.traffic.budget_s and measured.part:
            alike = predictor.over(measured.part.calls.manifest.window)
        verify(opened.result, measured.result, alike)
    return deliver(opened, outputs, as_json=options.json)


def _measure(bench: "Bench") -> None:
    from trilemma.report.progress import Progress

    with on_stop_signal(bench.interrupt), Progress() as progress:
        bench.run(progress)
