"""Serve a simulated, OpenAI-compatible model."""

import argparse
import time

import msgspec

from trilemma.cli.engine_flags import SCHEDULER, TIMES, add_engine_flags, given_engine
from trilemma.cli.output import on_stop_signal, say
from trilemma.cli.parser import typed
from trilemma.errors import InputError
from trilemma.jobs.option import parse_span
from trilemma.jobs.values import count_within, parse_path
from trilemma.sim.faults import Faults
from trilemma.twin.model import Twin
from trilemma.units import parse_count, parse_share

_SHARES = {
    "errors": "answered with HTTP 500",
    "throttles": "answered with HTTP 429 and limit headers",
    "stream_errors": "ended halfway by an error event",
    "cuts": "cut off halfway",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "trilemma sim [flags]"
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument(
        "--port", type=typed(count_within(0, 65535)), default=8000, help="0 takes a free one (default: 8000)"
    )
    parser.add_argument("--log", type=typed(parse_path), metavar="FILE", help="append a JSON line for each request")
    about = "serve this twin; a flag below replaces that setting of it"
    parser.add_argument("--twin", type=typed(parse_path), metavar="FILE", help=about)
    add_engine_flags(parser, "engine", TIMES | SCHEDULER, defaults=True)
    faults = parser.add_argument_group("faults")
    for name, about in _SHARES.items():
        flag = f"--{name.replace('_', '-')}"
        faults.add_argument(flag, type=typed(parse_share), default=0.0, metavar="N%", help=f"share of requests {about}")
    span = typed(parse_span)
    faults.add_argument("--stall-every", type=span, metavar="TIME", help="freeze the engine after each such time")
    faults.add_argument("--stall-for", type=span, metavar="TIME", help="for this long (default: 1s)")
    faults.add_argument("--seed", type=typed(parse_count), default=0, metavar="N", help="fixes which requests fail")


def run(options: argparse.Namespace) -> int:
    from trilemma.loadgen.http_worker import raise_file_limit
    from trilemma.sim.hosting import simulator
    from trilemma.twin.stored import Fitted, read_twin

    if options.stall_for and not options.stall_every:
        raise InputError("--stall-for needs --stall-every too")
    fitted = read_twin(options.twin) if options.twin else Fitted(engine=Twin())
    try:
        twin = Twin(**msgspec.structs.asdict(fitted.engine) | given_engine(options))
    except ValueError as error:
        raise InputError(f"{error}; give --max-sequences") from None
    shares = {name: getattr(options, name) for name in _SHARES}
    if round(sum(shares.values()), 9) > 1:
        raise InputError("the shares of the faults add up to more than 100%; lower them")
    faults = Faults(**shares, stall_every_s=options.stall_every, stall_for_s=options.stall_for or 1, seed=options.seed)
    raise_file_limit()
    stops: list[bool] = []
    with (
        on_stop_signal(lambda: stops.append(True)),
        simulator(twin, faults, host=options.host, port=options.port, log=options.log, server=fitted.server) as url,
    ):
        print(url, flush=True)
        say("This server is simulated: it runs no model. Stop it with Ctrl-C.")
        while not stops:
            time.sleep(0.1)
    return 0
