"""The errors that a user can fix. Each message names the cause and the fix, and each class has its exit code."""

import contextlib
from collections.abc import Iterable, Iterator


class TrilemmaError(Exception):
    """The base of every error that is reported as a message, without a traceback."""

    exit_code = 2


class InputError(TrilemmaError):
    """A flag, a setting, a target or a file is wrong."""


class UnreachableError(TrilemmaError):
    """The server cannot be used at all, so no request could succeed."""

    exit_code = 4


class GeneratorError(TrilemmaError):
    """This machine cannot produce the load."""

    exit_code = 3


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turns a failed import inside the block into advice to install the extra that provides it."""
    try:
        yield
    except ImportError as error:
        fix = f"in Trilemma's folder, run pip install '.[{extra}]'"
        raise InputError(f"{feature} needs the extra {extra}, and {error.name} is not installed; {fix}") from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown word: the nearest choice, or else all of them."""
    from difflib import get_close_matches

    names = list(choices)
    nearest = get_close_matches(word, names, n=1, cutoff=0.7)
    if nearest:
        return f"did you mean {nearest[0]}?"
    return f"use one of {', '.join(names)}"
