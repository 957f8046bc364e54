"""Serve a simulated, OpenAI-compatible model."""

import argparse
import time

import msgspec

from trilemma.cli.output import say
from trilemma.cli.parser import typed
from trilemma.cli.signals import on_stop_signal
from trilemma.errors import InputError
from trilemma.jobs.options import parse_span
from trilemma.jobs.values import count_within, parse_path, within
from trilemma.sim.faults import Faults
from trilemma.twin.engine import Twin
from trilemma.units import parse_count, parse_number, parse_share

_ENGINE = {
    "step_ms": "the fixed time of a step",
    "prefill_ms": "for each prompt token in the step",
    "decode_ms": "for each decoding request",
    "context_ms": "for each context token of those",
    "attention_ms": "for each pair of a prompt token and one before it",
    "ttft_offset_ms": "before a request reaches the engine",
    "max_sequences": "requests running at once",
    "max_batch_tokens": "tokens in one step",
    "max_kv_tokens": "tokens in the KV cache",
}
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
    engine = parser.add_argument_group("engine")
    for name, about in _ENGINE.items():
        timed = name.endswith("_ms")
        parse = within(parse_number, 0, 10**7, "milliseconds up to 10M") if timed else count_within(1, 10**9)
        engine.add_argument(
            f"--{name.replace('_', '-')}",
            type=typed(parse),
            default=getattr(Twin(), name),
            metavar="MS" if timed else "N",
            help=f"{about} (default: %(default)s)",
        )
    faults = parser.add_argument_group("faults")
    for name, about in _SHARES.items():
        flag = f"--{name.replace('_', '-')}"
        faults.add_argument(flag, type=typed(parse_share), default=0.0, metavar="N%", help=f"share of requests {about}")
    span = typed(parse_span)
    faults.add_argument("--stall-every", type=span, metavar="TIME", help="freeze the engine after each such time")
    faults.add_argument("--stall-for", type=span, metavar="TIME", help="for this long (default: 1s)")
    faults.add_argument("--seed", type=typed(parse_count), default=0, metavar="N", help="fixes which requests fail")


def run(options: argparse.Namespace) -> int:
    from trilemma.load.http_worker import raise_file_limit
    from trilemma.sim.hosting import simulator

    if options.stall_for and not options.stall_every:
        raise InputError("--stall-for needs --stall-every too")
    twin = msgspec.convert({name: getattr(options, name) for name in _ENGINE}, Twin)
    shares = {name: getattr(options, name) for name in _SHARES}
    if round(sum(shares.values()), 9) > 1:
        raise InputError("the shares of the faults add up to more than 100%; lower them")
    faults = Faults(**shares, stall_every_s=options.stall_every, stall_for_s=options.stall_for or 1, seed=options.seed)
    raise_file_limit()
    stops: list[bool] = []
    with (
        on_stop_signal(lambda: stops.append(True)),
        simulator(twin, faults, host=options.host, port=options.port, log=options.log) as url,
    ):
        print(url, flush=True)
        say("This server is simulated: it runs no model. Stop it with Ctrl-C.")
        while not stops:
            time.sleep(0.1)
    return 0
