"""Run an OpenAI-compatible gateway that holds the target under overload. SIGHUP reloads, and SIGTERM drains."""

import argparse
import sys
import time

from trilemma.cli.output import say, writing_result
from trilemma.cli.parser import typed
from trilemma.errors import InputError
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
examples:
  trilemma serve --upstream http://localhost:8000 --target 'ttft.p95<1.5s'
  trilemma init --gateway && trilemma serve gateway.toml
"""
# Each flag's key in the file, the name of its value, and what it is.
_OF_ANY = {
    "host": ("server.host", "HOST", "the address to listen on (default: 127.0.0.1)"),
    "port": ("server.port", "P", "0 takes a free one (default: 8080)"),
    "workers": ("server.workers", "N", "processes that relay (default: 1)"),
    "out": ("records.folder", "FOLDER", "where runs go (default: runs/gateway)"),
}
_OF_AN_UPSTREAM = {
    "upstream": ("url", "URL", "the one back end, in place of a file; any model's name is passed on"),
    "api": ("api", "API", "openai, anthropic, gemini, vertex or bedrock (default: by the URL)"),
    "api-key-env": ("api_key_env", "VARIABLE", "the variable with its key (default: TRILEMMA_API_KEY)"),
    "ca": ("ca", "FILE", "trust these PEM certificates in place of the system's"),
    "slots": ("slots", "N", "the most requests at once, adaptive or unlimited (default: adaptive with a target)"),
    "price-input": ("price_input", "USD", "per million input tokens"),
    "price-output": ("price_output", "USD", "per million output tokens"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma serve CONFIG.toml | --upstream URL [flags]", _EXAMPLE
    parser.add_argument(
        "config", nargs="?", type=typed(parse_path), metavar="CONFIG", help="a flag overrides a setting"
    )
    for group, flags in ((parser, _OF_ANY), (parser.add_argument_group("without a file"), _OF_AN_UPSTREAM)):
        for name, (_, metavar, about) in flags.items():
            group.add_argument(f"--{name}", dest=name, metavar=metavar, help=about)
    about = "a limit to judge, in place of the file's; one on latency is also held; may be repeated"
    parser.add_argument("--target", action="append", metavar="TARGET", help=about)
    about = "answer repeated and reworded chat questions from a cache; it downloads a small model once"
    parser.add_argument("--semantic-cache", action="store_true", help=about)
    parser.add_argument("--serial", action="store_true", help="run assistants' stages one after another, to compare")
    parser.add_argument("--no-record", action="store_true", help="write no runs")
    parser.add_argument("--allow-open", action="store_true", help="listen beyond loopback without keys")
    parser.add_argument("--check", action="store_true", help="check the settings, and stop")


def run(options: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise InputError("the gateway needs Linux or macOS; on Windows, run it in WSL or a container")
    from trilemma.jobs.serving.config import EACH, Flag, load
    from trilemma.jobs.serving.running import check, serve

    values = vars(options)
    if (options.config is None) == (options.upstream is None):
        raise InputError(
            "give either a file of settings or --upstream URL; `trilemma init --gateway` writes such a file"
        )
    if options.config and (stray := next((name for name in _OF_AN_UPSTREAM if values[name] is not None), None)):
        raise InputError(f"--{stray} goes with --upstream; in a file, write {_OF_AN_UPSTREAM[stray][0]} under the pool")
    keys = {name: own[0] for name, own in _OF_ANY.items()} | {"target": "targets"}
    keys |= {name: f"pools.upstream.{own[0]}" for name, own in _OF_AN_UPSTREAM.items()}
    flags = {key: Flag(f"--{name}", values[name]) for name, key in keys.items() if values[name] is not None}
    flags |= {"records.enabled": Flag("--no-record", False)} if options.no_record else {}
    flags |= {"server.allow_open": Flag("--allow-open", True)} if options.allow_open else {}
    if options.semantic_cache:
        flags[f"assistants.{EACH if options.config else '*'}.cache.semantic"] = Flag("--semantic-cache", True)
    flags |= {f"assistants.{EACH}.serial": Flag("--serial", True)} if options.serial else {}
    loaded = load(options.config, flags)
    if options.semantic_cache and not loaded.setup.assistants:  # a file without any: it is for all its models
        flags["assistants.*.cache.semantic"] = Flag("--semantic-cache", True)
        loaded = load(options.config, flags)
    if options.serial and not loaded.setup.assistants:
        raise InputError("--serial is for assistants, and the settings have none")
    for note in list(check(loaded.setup)):
        say(note)
    if not options.check:
        serve(loaded, lambda: load(options.config, flags), _log, _announce)
    return 0


def _log(text: str) -> None:
    say(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {text}")


def _announce(url: str) -> None:
    with writing_result():
        print(url, flush=True)
    _log(f"Serving at {url}/v1. Its status is at {url}/status.")
