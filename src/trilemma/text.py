"""Makes text from servers and users safe to store and to show: no control characters, and no secrets."""

import re
from collections.abc import Iterable

HIDDEN = "[hidden]"
MIN_SECRET_CHARS = 4  # hiding every "1" or "x" would garble a message and protect nothing
MAX_QUOTE_CHARS = 300

# These patterns match a name in snake case.
_CREDENTIAL_NAME = re.compile(
    r"""(^|_)(
        secrets? | pass(word|wd|phrase)s? | pwd | credentials? | auth(ori[sz]ation|entication)? | cookies?
        | bearer | jwt | connection_string
        | (api|access|secret|private|auth|subscription|licen[sc]e|master|signing|encryption)_?keys?
        | (api|access|secret|private|auth|bearer|refresh|id|session|security|oauth)_?token
        | (client|app|api)secret
    )(_\d+|_id|_value|_header|_b64|_base64|_json)?$""",
    re.VERBOSE,
)
_POSSIBLE_SECRET_NAME = re.compile(
    r"(key|token|signature)(_\d+)?$|^(sig|code)$|api_?key|access_token|secret|passw|credential"
)
_ORDINARY_NAME = re.compile(
    r"""(^|_)(
        (cache|routing|route|affinity|partition|shard|sort|group|idempotency|dedup|foreign|lookup|index)_key
        | (object|file|document|metadata|content|text|input|output|public)_key
        | (eos|bos|pad|unk|sep|mask|stop|start|end|special|first|last|max|min|page|next|continuation)_token
        | thought_signature
    )$""",
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Returns the text as one line that cannot act on a terminal.

    Control, format and surrogate characters are written as escapes.
    """
    line = " ".join(text.split())
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)


def replace_surrogates(text: str) -> str:
    """Replaces lone surrogates, which JSON and file names can carry and UTF-8 cannot, by question marks."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def quote(text: str, secrets: Iterable[str] = ()) -> str:
    """Returns a server's text as one short printable line, without the secrets that it may have echoed."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            escaped_as_json = secret.replace("/", "\\/")
            text = text.replace(secret, HIDDEN).replace(escaped_as_json, HIDDEN)
    line = printable(text[: 20 * MAX_QUOTE_CHARS])
    return line if len(line) <= MAX_QUOTE_CHARS else line[: MAX_QUOTE_CHARS - 3] + "..."


def is_credential_name(name: str) -> bool:
    """Returns whether the name alone shows that its value is a secret, as with `api_key` or `clientSecret`."""
    return bool(_CREDENTIAL_NAME.search(_to_snake_case(name)))


def is_secret_name(name: str) -> bool:
    """Returns whether the value under this name may be a secret.

    That includes `app_token`, but not `prompt_cache_key`, `eos_token` or `author`.
    """
    if is_credential_name(name):
        return True
    words = _to_snake_case(name)
    return bool(_POSSIBLE_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def _to_snake_case(name: str) -> str:
    """Turns `xAPIKey` and `X-Api-Key` alike into `x_api_key`."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
