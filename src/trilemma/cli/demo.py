"""Run the main job against a simulated server, in about 25 seconds."""

import argparse

from trilemma.cli.bench import measure
from trilemma.cli.output import say
from trilemma.cli.parser import add_json, typed
from trilemma.jobs.values import parse_path

FLAGS = {
    "rate": ["20"],
    "duration": ["20s"],
    "warmup": ["2s"],
    "price_input": ["3"],
    "price_output": ["15"],
    "targets": ["ttft.p95<1.5s", "cost.mean<0.02usd"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a new folder for the run (default: runs/DATE_TIME)"
    parser.add_argument("--out", type=typed(parse_path), metavar="RUN", help=about)
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    import shlex

    from trilemma.jobs.bench import Bench
    from trilemma.jobs.options import BY_KEY
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.sim.faults import Faults
    from trilemma.sim.hosting import simulator
    from trilemma.twin.engine import Twin

    with simulator(Twin(), Faults()) as url:
        bench = Bench(Settings(from_flags({"url": [url], **FLAGS})), options.out, say, simulated=True)
        flags = [word for key, texts in FLAGS.items() for text in texts for word in (BY_KEY[key].flag, text)]
        say("A simulated server is running, with made-up speeds and prices. For a real one, put its URL in:")
        say(shlex.join(["trilemma", "bench", url, *flags]))
        say("")
        return measure(bench, as_json=options.json)
