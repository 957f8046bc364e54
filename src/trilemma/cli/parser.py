"""argparse, with one-line errors, and flags made from the table of options."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from trilemma.cli.output import say
from trilemma.errors import InputError, suggestion
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.values import Shape, parse_path

if TYPE_CHECKING:
    from trilemma.jobs.settings import Config

_GROUPS = {
    "": "targets",
    "endpoint": "server",
    "template": "any other service",
    "traffic": "load",
    "tasks": "conversations and agents",
    "golden": "quality",
    "prices": "prices of tokens",
    "bill": "the monthly bill",
    "watch": "beside the load",
    "explain": "traces and stages",
    "executor": "disclosure",
    "techniques": "techniques and what-ifs",
    "export": "the exported autoscaler",
    "quota": "a managed API, without a twin",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}; see `{self.prog} --help`")

    def parse_known(self, arguments: list[str]) -> argparse.Namespace:
        """An error names an unknown flag, but never a value: that may be a key."""
        options, unknown = self.parse_known_intermixed_args(arguments)
        flags = [argument.partition("=")[0] for argument in unknown if argument.startswith("--")]
        if flags:
            hint = suggestion(flags[0], self._option_string_actions)
            hint = hint if hint.startswith("did") else f"see `{self.prog} --help`"
            raise InputError(f"{flags[0][:60]} is not a flag of `{self.prog}`; {hint}")
        if unknown:
            self.error("there is a word too many; flags start with --, and a value with spaces needs quotes")
        return options


def typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")


def add_config(parser: argparse.ArgumentParser, *, automatic: bool = True) -> None:
    about = "settings, in place of the stored ones"
    if automatic:
        about = "settings (default: trilemma.toml, if it is here; that one asks before it uses a key or runs code)"
    parser.add_argument("--config", type=typed(parse_path), metavar="FILE", help=about)


def add_options(parser: argparse.ArgumentParser, keys: Iterable[str], **abouts: str) -> None:
    """`abouts` replace the help of options that mean something more particular to this command."""
    groups: dict[str, Any] = {}
    for option in (BY_KEY[key]._replace(help=abouts.get(key, BY_KEY[key].help)) for key in keys):
        about = (
            option.help + (f" (default: {option.default})" if option.default and "(default" not in option.help else "")
        ).replace("%", "%%")
        if option.key == "url":
            parser.add_argument("url", nargs="?", metavar="URL", help=about)
            continue
        group = groups.get(option.section) or parser.add_argument_group(_GROUPS.get(option.section, option.section))
        groups[option.section] = group
        if option.shape is Shape.SWITCH:
            group.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=about)
        else:
            group.add_argument(option.flag, dest=option.key, action="append", metavar=option.metavar, help=about)


def given_flags(options: argparse.Namespace, keys: Iterable[str] = BY_KEY) -> dict[str, list[str]]:
    values = {key: getattr(options, key, None) for key in keys}
    return {
        key: value if isinstance(value, list) else [str(value).lower() if isinstance(value, bool) else value]
        for key, value in values.items()
        if value is not None
    }


def config_of(options: argparse.Namespace) -> "Config":
    """The file that --config names, or else the one in this folder, which may need the user's approval."""
    from trilemma.jobs.config import DEFAULT_PATH

    if options.config is not None:
        return Path(options.config)
    if not DEFAULT_PATH.exists():
        return None
    from trilemma.cli.approval import require_approval
    from trilemma.jobs.settings import FoundConfig

    say(f"Using {DEFAULT_PATH}.")
    return FoundConfig(DEFAULT_PATH, partial(require_approval, DEFAULT_PATH, options))
