"""Compiles a user's regular expression, within limits on time and size.

The result is a pattern of the `regex` package. Unlike `re`, it matches without the GIL and takes a `timeout`, which
every caller must give.
"""

import re
import sys
from functools import lru_cache

import regex

from trilemma.errors import InputError
from trilemma.quality.sandbox import CHECKS, LimitError

COMPILE_LIMIT_S = 2.0
LARGEST_COMPILED = 20 * 10**6  # bytes; each counted repeat is written out, at about 100 bytes a character
_TOO_LARGE = "it is too large once its repeats are written out; use smaller counts, or fewer nested repeats"


@lru_cache(maxsize=256)
def compile_pattern(text: str, *, ignore_case: bool = False) -> "regex.Pattern[str]":
    """Raises InputError for a pattern that is not valid, or whose compilation would hold up this process."""
    flags = regex.IGNORECASE if ignore_case else 0
    try:
        size = CHECKS.run(COMPILE_LIMIT_S, _compiled_size, text, int(flags))
    except LimitError as error:
        raise InputError(f"compiling the regular expression {error}; make it shorter, with fewer repeats") from None
    if size > LARGEST_COMPILED:
        raise InputError(_TOO_LARGE)
    return regex.compile(text, flags)


def _compiled_size(text: str, flags: int) -> int:
    try:
        re.compile(text)  # patterns are documented to have Python's syntax
        return sys.getsizeof(regex.compile(text, flags, cache_pattern=False))
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise InputError(f"it is not a valid regular expression: {error}") from None
