"""The errors that a user can mend. Each message names the cause and the fix."""

import contextlib
from collections.abc import Iterable, Iterator


class TrilemmaError(Exception):
    exit_code = 2


class InputError(TrilemmaError):
    """A flag, config key, target or file is wrong."""


class UnreachableError(TrilemmaError):
    """The server cannot be used at all, so no request could succeed."""

    exit_code = 4


class GeneratorError(TrilemmaError):
    """This machine cannot produce the load."""

    exit_code = 3


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Around the imports that an extra provides."""
    try:
        yield
    except ImportError as error:
        fix = f"in Trilemma's folder, run pip install '.[{extra}]'"
        raise InputError(f"{feature} needs the extra {extra}, and {error.name} is not installed; {fix}") from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else all of them."""
    from difflib import get_close_matches

    names = list(choices)
    nearest = get_close_matches(word, names, n=1, cutoff=0.7)
    return f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(names)}"
