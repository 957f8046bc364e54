"""TEMPORARY: the parser of the commands that are not yet a `Command`."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from trilemma.errors import InputError, suggestion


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
