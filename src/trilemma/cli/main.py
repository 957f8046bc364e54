"""The `trilemma` command. A command's module imports its work only when it runs, so --help stays quick."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

from trilemma import __version__
from trilemma.cli import bench, demo, init, report, sim
from trilemma.cli.output import print_error
from trilemma.cli.parser import Parser
from trilemma.errors import InputError, TrilemmaError, suggestion

COMMANDS = {"bench": bench, "report": report, "demo": demo, "sim": sim, "init": init}
_ABOUT = "Measure an LLM endpoint against a latency, cost and throughput target."
_EXITS = """\
Start with `trilemma demo`, which needs no server.

exit codes:
  0  done; every target passed, or none was given
  1  a target failed
  2  bad input
  3  undecided: too little data, or the generator could not keep up
  4  no request succeeded
"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the cores that the load needs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(arguments)
    except TrilemmaError as error:
        print_error(error, as_json="--json" in arguments)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # as after `| head`: what cannot be written must not fail again at exit
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> int:
    parser = Parser(prog="trilemma", description=_ABOUT, epilog=_EXITS)
    parser.add_argument("--version", action="version", version=f"trilemma {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    parsers = {}
    for name, command in COMMANDS.items():
        about = (command.__doc__ or "").splitlines()[0]
        parsers[name] = choices.add_parser(name, help=about[0].lower() + about[1:-1], description=about)
        command.add_arguments(parsers[name])
    if arguments and arguments[0] in COMMANDS:
        options: argparse.Namespace = parsers[arguments[0]].parse_known(arguments[1:])
        return int(COMMANDS[arguments[0]].run(options))
    if arguments and not arguments[0].startswith("-") and arguments[0] != "help":
        word = "bench" if "://" in arguments[0] else arguments[0]
        raise InputError(f"the first word must be a command; {suggestion(word, COMMANDS)}")
    parser.parse_known([argument for argument in arguments if argument != "help"][:1])
    parser.print_help()
    return 0
