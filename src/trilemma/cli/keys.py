"""Create, list and revoke a gateway's keys. A running gateway follows within a second."""

import argparse
import time
from pathlib import Path

from trilemma.cli.output import print_json, say, writing_result
from trilemma.cli.parser import add_json, typed
from trilemma.errors import InputError, suggestion
from trilemma.jobs.values import one_of, parse_name, parse_path

_EXAMPLE = """\
examples:
  trilemma keys create gateway.toml --tenant search
  trilemma keys create gateway.toml --operator --label prometheus
  trilemma keys revoke gateway.toml tri-0a1b2c3d
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma keys create|list|revoke CONFIG.toml [ID] [flags]", _EXAMPLE
    parser.add_argument("action", type=typed(one_of("create", "list", "revoke")), help="create, list or revoke")
    parser.add_argument("config", type=typed(parse_path), metavar="CONFIG", help="the gateway's settings")
    parser.add_argument("id", nargs="?", metavar="ID", help="of the key to revoke")
    parser.add_argument("--tenant", metavar="NAME", help="whose key it is")
    parser.add_argument("--operator", action="store_true", help="a key for the status page and the metrics")
    parser.add_argument("--label", type=typed(parse_name), metavar="TEXT", help="a note on what it is for")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from trilemma.gateway.keys import create_key, read_keys, revoke_key
    from trilemma.jobs.serving.config import keys_file, read_section
    from trilemma.report.columns import columns, heading, show
    from trilemma.text import printable

    root = read_section(options.config, {})
    file, tenants = Path(keys_file(root.section("server")) or ""), [name for name, _ in root.named("tenants")]
    _check(options, tenants)
    secret = None
    if options.action == "create":
        key, secret = create_key(file, options.tenant, options.label)
        keys = [key]
        say(f"This is the only time that the key is shown. Its hash is in {file}.")
    elif options.action == "revoke":
        keys = [revoke_key(file, options.id)]
        say(f"Revoked {keys[0].id}.")
    else:
        keys = [key for key in read_keys(file) if options.tenant in (None, key.tenant)]
    if options.json:
        rows = [{name: getattr(key, name) for name in ("id", "tenant", "label", "created_unix")} for key in keys]
        print_json({"exit_code": 0, "keys": rows} | ({"key": secret} if secret else {}))
        return 0
    with writing_result():
        if secret:
            print(secret, flush=True)
        elif options.action == "list":
            made = (time.strftime("%Y-%m-%d", time.gmtime(key.created_unix)) for key in keys)
            cells = [(k.id, k.tenant or "(operator)", day, k.label or "") for k, day in zip(keys, made, strict=True)]
            names = list(map(heading, ("Id", "Tenant", "Created", "Label")))
            show(columns([names, *(list(map(printable, row)) for row in cells)]))
    return 0


def _check(options: argparse.Namespace, tenants: list[str]) -> None:
    if (options.id is None) == (options.action == "revoke"):
        raise InputError("only revoke takes an ID, and it needs one; `trilemma keys list` shows them")
    if options.action == "create" and bool(options.tenant) == options.operator:
        raise InputError("say whose key it is, with either --tenant NAME or --operator")
    if options.action == "create" and options.tenant and options.tenant not in tenants:
        fix = f"; {suggestion(options.tenant, tenants)}" if tenants else ""
        raise InputError(f"{options.config} has no [tenants.{options.tenant[:64]}]; add that first{fix}")
