"""Text from outside, made safe to store and to show."""

import re
from collections.abc import Iterable

HIDDEN = "[hidden]"
SHORTEST_SECRET = 4  # hiding every "1" or "x" would garble a message and protect nothing
LONGEST_QUOTE = 300
_SECRET_NAME = re.compile(r"key|secret|passw|credential|auth|cookie|signature|^sig$|^code$|token$", re.IGNORECASE)


def printable(text: str) -> str:
    """One line, with control, format and surrogate characters spelled out, so that none can act on a terminal."""
    line = " ".join(text.split())
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def quote(text: str, secrets: Iterable[str] = ()) -> str:
    """A server's words, short and without the secrets that it may have echoed."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN).replace(secret.replace("/", "\\/"), HIDDEN)
    line = printable(text[: 20 * LONGEST_QUOTE])
    return line if len(line) <= LONGEST_QUOTE else line[: LONGEST_QUOTE - 3] + "..."


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))
