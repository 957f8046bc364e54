"""Asks the user before a trilemma.toml that was only found gets their variables or files, or runs code."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from trilemma.cli.output import say
from trilemma.errors import InputError
from trilemma.jobs.approval import Permissions, read_approved, remember_approved
from trilemma.jobs.config import FileSetting
from trilemma.jobs.options import BY_KEY, SERVER_KEYS
from trilemma.jobs.settings import Settings
from trilemma.text import printable


def require_approval(
    config: Path, options: argparse.Namespace, settings: Settings, file_settings: Sequence[FileSetting]
) -> None:
    """Returns if the file needs nothing, or if the user approves or has approved all that it needs."""
    permissions = Permissions(config, file_settings, _keys_used(options))
    needed = [printable(text) for run in _runs_of(settings, options) for text in permissions.needed_for(run)]
    if not needed:
        return
    approved = read_approved(config)
    missing = [text for text in dict.fromkeys(needed) if text not in approved]
    if not missing:
        return
    fix = f"Read the file, and if you trust it, add --config {config}"
    if not _is_terminal():
        raise InputError(f"{config} was found here, and needs your approval to {'; '.join(missing)}. {fix}")
    if not _user_agrees(config, missing):
        raise InputError(f"{config} was not approved, so nothing was sent or run. {fix}")
    try:
        record = remember_approved(config, missing)
    except InputError as error:
        say(f"warning: the approval holds for this command only: {error}")
    else:
        say(f"Approved. To take that back, delete {record}")


def _keys_used(options: argparse.Namespace) -> set[str]:
    """A command acts on the settings that it has flags for. `url` stands for sending requests to a server."""
    keys = {key for key in BY_KEY if hasattr(options, key)}
    if hasattr(options, "sides") or getattr(options, "verify", None):
        keys.add("url")
    elif hasattr(options, "verify"):  # a prediction that calls no server
        keys -= set(SERVER_KEYS)
        if options.drill:
            keys.add("scorer")
    if getattr(options, "dry_run", False):
        keys -= {"url", "judge", "ray"}
    return keys


def _runs_of(settings: Settings, options: argparse.Namespace) -> list[Settings]:
    if not hasattr(options, "sides"):
        return [settings]
    from trilemma.jobs.interleaving import variants_of

    return list(variants_of(settings, options.sides, lambda _: None).values())


def _is_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _user_agrees(config: Path, permissions: Sequence[str]) -> bool:
    say(f"{config.absolute()} asks to:")
    for permission in permissions:
        say(f"- {permission}")
    print("Allow this, now and later? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
