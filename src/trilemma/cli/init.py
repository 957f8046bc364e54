"""Write a commented trilemma.toml, or a gateway.toml for `trilemma serve`."""

import argparse
from importlib.resources import files
from pathlib import Path

from trilemma.cli.output import print_json, say
from trilemma.cli.parser import add_json, typed
from trilemma.jobs.values import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=typed(parse_path), metavar="FILE", help="(default: trilemma.toml)")
    parser.add_argument("--gateway", action="store_true", help="write a gateway's settings (default: gateway.toml)")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.config import DEFAULT_PATH, template, write_template

    usual = Path("gateway.toml") if options.gateway else DEFAULT_PATH
    path = options.file or usual
    path = path / usual if path.is_dir() else path
    text = files("trilemma.jobs.serving").joinpath("gateway.toml").read_text() if options.gateway else template()
    write_template(path, text)
    command = f"serve {path}" if options.gateway else "bench" + f" --config {path}" * (path != usual)
    say(f"Wrote {path}. Set your URL and targets in it, then run: trilemma {command}")
    if options.json:
        print_json({"exit_code": 0, "config": str(path)})
    return 0
