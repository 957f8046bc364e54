"""Write a commented trilemma.toml."""

import argparse

from trilemma.cli.output import print_json, say
from trilemma.cli.parser import add_json, typed
from trilemma.jobs.values import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=typed(parse_path), metavar="FILE", help="(default: trilemma.toml)")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.config import DEFAULT_PATH, write_template

    path = options.file or DEFAULT_PATH
    path = path / DEFAULT_PATH if path.is_dir() else path
    write_template(path)
    say(
        f"Wrote {path}. Set your URL and targets in it, then run: trilemma bench"
        + f" --config {path}" * (path != DEFAULT_PATH)
    )
    if options.json:
        print_json({"config": str(path)})
    return 0
