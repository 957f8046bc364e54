"""Simulate a load on a twin, and judge it against targets."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.cli.signals import on_stop_signal
from trilemma.errors import InputError
from trilemma.jobs.options import BY_KEY, PREDICT_KEYS, SERVER_KEYS
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
example:
  trilemma predict twin.json --rate 40 --replicas 3 --input-tokens 500..1500 --target 'ttft.p95<1.5s'

The flags for a server apply to --verify.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma predict TWIN [flags]", _EXAMPLE, typed(parse_path)
    parser.add_argument("twin", type=path, metavar="TWIN", help="a file that `trilemma fit` wrote")
    parser.add_argument("--verify", metavar="URL", help="then measure the same load here, and show both")
    parser.add_argument("--out", type=path, metavar="RUN", help="a new folder for that run (default: runs/DATE_TIME)")
    add_config(parser)
    add_reports(parser, requests=True)
    add_options(parser, PREDICT_KEYS)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.scenario import rate_curve, scenario_of
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.plan.prediction import predict_with_records, verify
    from trilemma.twin.stored import read_twin

    flags = given_flags(options) | ({"url": [options.verify]} if options.verify is not None else {})
    idle = [BY_KEY[key].flag for key in SERVER_KEYS if key in flags and key not in ("timeout", "stream", "model")]
    if options.verify is None and (idle or options.out):
        raise InputError(f"{idle[0] if idle else '--out'} is for a real server, so it needs --verify URL too")
    fitted = read_twin(options.twin)
    settings = Settings(from_flags(flags), config_of(options), say).changed(cold_starts=None, idle=None)
    outputs, scenario = outputs_of(options, settings, [options.twin]), scenario_of(fitted, settings, billed=True)
    prediction, part = predict_with_records(scenario)
    if options.verify is not None:
        from trilemma.jobs.preparing import prepare
        from trilemma.report.progress import Progress

        bench = prepare(settings, options.out, say)
        with on_stop_signal(bench.interrupt), Progress(bench.traffic.window) as progress:
            bench.run(progress)
        verify(prediction, bench.summary())
    return deliver(
        Opened(prediction, part, curve=rate_curve(scenario) if options.html else ()), outputs, as_json=options.json
    )
