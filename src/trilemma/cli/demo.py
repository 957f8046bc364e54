"""Measure, sweep and size a simulated server, in about 90 seconds."""

import argparse
import shlex
from pathlib import Path

from trilemma.cli.output import print_json, print_result, say
from trilemma.cli.parser import add_json, typed
from trilemma.cli.signals import on_stop_signal
from trilemma.cli.sweep import search
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.outputs import Outputs
from trilemma.jobs.values import parse_path
from trilemma.records.documents import encoded

_SHAPE = {"input_tokens": ["100..300"], "output_tokens": ["15..45"]}
BENCH = _SHAPE | {"rate": ["20"], "duration": ["10s"], "warmup": ["1s"], "price_input": ["3"], "price_output": ["15"]}
BENCH |= {"targets": ["ttft.p95<300ms", "cost.mean<0.02usd"]}
SWEEP = _SHAPE | {"targets": ["ttft.p95<300ms"], "budget": ["65s"]}
SIZE = _SHAPE | {"rate": ["500"], "targets": ["ttft.p95<300ms"], "price_replica_hour": ["2.5"]}
_SEQUENCES = 16  # few enough that the simulator and the load saturate it, and not this machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a new folder for the run, with the sweep and the twin inside (default: runs/DATE_TIME)"
    parser.add_argument("--out", type=typed(parse_path), metavar="RUN", help=about)
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    import msgspec

    from trilemma.jobs.preparing import prepare
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.jobs.size import size
    from trilemma.jobs.sweep import Sweep
    from trilemma.jobs.sweep_plan import sweep_settings
    from trilemma.records.manifest import Ending
    from trilemma.report.progress import Progress
    from trilemma.sim.faults import Faults
    from trilemma.sim.hosting import simulator
    from trilemma.twin.model import Twin

    swept = sized = None
    with simulator(Twin(max_sequences=_SEQUENCES), Faults()) as url:
        bench = prepare(Settings(from_flags({"url": [url], **BENCH})), options.out, say, simulated=True)
        say("A simulated server is running, with made-up speeds and prices. For a real one, put its URL in.")
        _announce("Does it meet the target at this load?", "bench", url, flags=BENCH)
        with on_stop_signal(bench.interrupt), Progress() as progress:
            bench.run(progress)
        summary = (opened := bench.opened()).result
        if not options.json:
            print_result(summary, as_json=False)
        folder = Path(summary.run or "")
        Outputs({"html": folder / "report.html"}).write(opened)
        say(f"The report to hand over is {folder / 'report.html'}.")
        if summary.ending is Ending.COMPLETE:
            twin, settings = folder / "twin.json", sweep_settings(from_flags({"url": [url], **SWEEP}), None, say)
            _announce("What is the highest load that meets it?", "sweep", url, "--twin", str(twin), flags=SWEEP)
            swept = search(Sweep(settings, folder / "sweep", say, twin=twin))
            if not options.json:
                print_result(swept, as_json=False)
    if swept and swept.twin_file:
        _announce("How many replicas would a larger load need?", "size", swept.twin_file, flags=SIZE)
        sized = size(Path(swept.twin_file), Settings(from_flags(SIZE))).result
        if not options.json:
            print_result(sized, as_json=False)
    if options.json:
        print_json(msgspec.json.decode(encoded(summary)) | {"sweep": swept, "size": sized})
    return summary.exit_code or (0 if sized else 3)


def _announce(question: str, *words: str, flags: dict[str, list[str]]) -> None:
    given = [word for key, texts in flags.items() for text in texts for word in (BY_KEY[key].flag, text)]
    for line in ("", question, f"$ {shlex.join(['trilemma', *words, *given])}", ""):
        say(line)
