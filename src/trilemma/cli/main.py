"""The `trilemma` command. It finds the subcommand, runs it, and turns errors into messages and exit codes."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from trilemma import __version__
from trilemma.errors import InputError, TrilemmaError, suggestion

if TYPE_CHECKING:
    from trilemma.cli.command import Command

_EXIT_INTERNAL_ERROR = 70  # Python's own 1 would read as a failed target
_EXIT_INTERRUPTED = 130


class CommandEntry(NamedTuple):
    """The module of `cli/` that defines a command, and the command's line in the help."""

    module: str
    summary: str
    # JSON keys that a script may read without looking for `error` first, so an error's document has them too.
    error_keys: tuple[str, ...] = ()


COMMAND_GROUPS = {
    "get started": {
        "demo": CommandEntry("starting", "measure, sweep and size a simulated server"),
        "init": CommandEntry("starting", "write a commented trilemma.toml or gateway.toml"),
    },
    "measure a server": {
        "bench": CommandEntry("measuring", "measure an endpoint at one load, and judge it against SLO targets"),
        "sweep": CommandEntry(
            "measuring", "find the highest load (QPS) that meets the targets", ("saturation_rps", "max_rate")
        ),
        "compare": CommandEntry("measuring", "tell whether a change helped, from two runs or live"),
    },
    "read results": {
        "report": CommandEntry("results", "recompute a stored result or another tool's, and write reports"),
        "history": CommandEntry("results", "follow a folder of runs, and find where something changed"),
        "explain": CommandEntry("results", "find where a pipeline's time and money go, from its traces"),
        "verify": CommandEntry("results", "check an evidence pack by recomputing it"),
    },
    "plan capacity": {
        "fit": CommandEntry("capacity", "build a twin (a model of one replica) from measurements"),
        "predict": CommandEntry("capacity", "simulate a load on a fleet or a whole deployment, and judge it"),
        "size": CommandEntry("capacity", "find the replicas, or the quota, that a load needs"),
        "frontier": CommandEntry("capacity", "search for the best trade of latency, cost and burst capacity"),
        "sim": CommandEntry("capacity", "serve a simulated, OpenAI-compatible model"),
    },
    "serve": {
        "serve": CommandEntry("serving", "run a gateway that holds the targets under overload"),
        "keys": CommandEntry("serving", "create, list and revoke a gateway's API keys"),
        "index": CommandEntry("serving", "index documents for a RAG assistant to search"),
        "calibrate": CommandEntry("serving", "fit a semantic cache to a false-hit rate, on labelled pairs"),
        "router": CommandEntry("serving", "train the choice between a small and a large model"),
    },
}
COMMANDS = {name: entry for group in COMMAND_GROUPS.values() for name, entry in group.items()}

_HELP = """\
usage: trilemma COMMAND [flags] | --version

Measure an LLM endpoint against SLO targets for latency, cost and throughput,
size its fleet, and serve it. Start with `trilemma demo`, which needs no server.
`trilemma COMMAND --help` shows a command's main flags and an example.

{commands}

exit codes:
  0  done; every target passed, or none was given
  1  a target failed, `compare` found a regression, or a pack does not verify
  2  bad input
  3  undecided: too little data, or the load generator could not keep up
  4  no request succeeded"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the cores that the load needs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(words)
    except TrilemmaError as error:
        return _report_error(error, words)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except Exception:
        sys.excepthook(*sys.exc_info())
        print("error: this is a fault in Trilemma itself; `trilemma report` opens what a run kept", file=sys.stderr)
        return _EXIT_INTERNAL_ERROR
    finally:
        _flush_stdout()


def load_command(name: str) -> "Command":
    """Imports a command. It is the constant of that name, in capitals, in its module."""
    module = importlib.import_module(f"trilemma.cli.{COMMANDS[name].module}")
    command: Command = getattr(module, name.upper())
    return command


def _run(words: list[str]) -> int:
    name = words[0] if words else "help"
    if name in COMMANDS:
        from trilemma.cli.command import parse_arguments

        command = load_command(name)
        return command.run(parse_arguments(name, command, words[1:]))
    if name == "help" and len(words) > 1:
        return _run([words[1], "--help"])
    if name == "--version":
        print(f"trilemma {__version__}")
    elif name in ("help", "--help", "--help-all", "-h"):
        print(_HELP.format(commands=_list_commands()))
    else:
        hint = suggestion("bench" if "://" in name else name, COMMANDS)
        raise InputError(f"the first word must be a command; {hint}")
    return 0


def _list_commands() -> str:
    paragraphs = []
    for title, group in COMMAND_GROUPS.items():
        lines = [f"  {name:11}{entry.summary}" for name, entry in group.items()]
        paragraphs.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join(paragraphs)


def _report_error(error: TrilemmaError, words: Sequence[str]) -> int:
    from trilemma.cli.output import print_error

    error_keys = COMMANDS[words[0]].error_keys if words[0] in COMMANDS else ()
    print_error(error, as_json="--json" in words, unknown=error_keys)
    return error.exit_code


def _flush_stdout() -> None:
    """Flushes stdout. If its reader has gone, as after `| head`, what is left must not fail again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
