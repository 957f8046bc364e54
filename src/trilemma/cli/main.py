"""The `trilemma` command. A command's module imports its work only when it runs, so --help stays quick."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from trilemma.errors import InputError, TrilemmaError, suggestion
from trilemma.version import __version__

_OUR_FAULT = 70  # Python's own 1 would read as a failed target
COMMANDS = {
    "bench": "measure an endpoint at one load, and judge it against targets",
    "sweep": "find the highest load that meets the targets",
    "fit": "build a twin of one replica from runs, sweeps or a table",
    "predict": "simulate a load on a twin or a whole deployment, and judge it",
    "size": "find the replicas, or the quota, that a load needs",
    "frontier": "search a deployment's choices for the best trade of latency, cost and bursts",
    "explain": "find where a pipeline's time and money go, from its traces",
    "compare": "tell whether a change helped, from two runs or live",
    "history": "follow a folder of runs, and find where something changed",
    "report": "recompute a stored result or another tool's, and write reports of it",
    "verify": "check an evidence pack by recomputing it",
    "serve": "run a gateway that holds the target under overload",
    "keys": "create, list and revoke a gateway's keys",
    "index": "index documents for an assistant to search",
    "calibrate": "fit a semantic cache to a false-hit rate, on labelled pairs",
    "router": "train the choice between a small and a large model, on your results",
    "demo": "measure, sweep and size a simulated server",
    "sim": "serve a simulated, OpenAI-compatible model",
    "init": "write a commented trilemma.toml or gateway.toml",
}
_HELP = """\
usage: trilemma COMMAND [flags] | --version

Measure an LLM endpoint against a latency, cost and throughput target, and size its fleet.
Start with `trilemma demo`, which needs no server. `trilemma COMMAND --help` lists a command's flags.

commands:
{commands}

exit codes:
  0  done; every target passed, or none was given
  1  a target failed, `compare` found a regression, or a pack does not verify
  2  bad input
  3  undecided: too little data, or the generator could not keep up
  4  no request succeeded"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the cores that the load needs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(arguments)
    except TrilemmaError as error:
        from trilemma.cli.output import print_error

        print_error(error, as_json="--json" in arguments)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except Exception:
        sys.excepthook(*sys.exc_info())
        print("error: this is a fault in Trilemma itself; `trilemma report` opens what a run kept", file=sys.stderr)
        return _OUR_FAULT
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # as after `| head`: what cannot be written must not fail again at exit
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> int:
    word = arguments[0] if arguments else "help"
    if word in COMMANDS:
        from trilemma.cli.parser import Parser

        command = importlib.import_module(f"trilemma.cli.{word}")
        parser = Parser(prog=f"trilemma {word}", description=command.__doc__)
        command.add_arguments(parser)
        return int(command.run(parser.parse_known(arguments[1:])))
    if word not in ("help", "--help", "-h", "--version"):
        hint = suggestion("bench" if "://" in word else word, COMMANDS)
        raise InputError(f"the first word must be a command; {hint}")
    if word == "help" and arguments[1:]:
        return _dispatch([arguments[1], "--help"])
    commands = "\n".join(f"  {name:11}{about}" for name, about in COMMANDS.items())
    print(f"trilemma {__version__}" if word == "--version" else _HELP.format(commands=commands))
    return 0
