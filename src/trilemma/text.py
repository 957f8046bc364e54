"""Text from outside, made safe to store and to show."""

import re
from collections.abc import Iterable

HIDDEN = "[hidden]"
SHORTEST_SECRET = 4  # hiding every "1" or "x" would garble a message and protect nothing
LONGEST_QUOTE = 300
# These match a name's words, in lower case and joined by _.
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
_DOUBTFUL_NAME = re.compile(r"(key|token|signature)(_\d+)?$|^(sig|code)$|api_?key|access_token|secret|passw|credential")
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


def names_a_credential(name: str) -> bool:
    """Whether the name alone shows that its value is a secret, as with `api_key` or `clientSecret`."""
    return bool(_CREDENTIAL_NAME.search(_words_of(name)))


def names_a_secret(name: str) -> bool:
    """Whether its value may be one. That includes `app_token`, and not `prompt_cache_key`, `eos_token` or `author`."""
    if names_a_credential(name):
        return True
    words = _words_of(name)
    return bool(_DOUBTFUL_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def _words_of(name: str) -> str:
    """Turns `xAPIKey` and `X-Api-Key` alike into `x_api_key`."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
