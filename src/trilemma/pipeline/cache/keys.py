"""What a cached answer is filed under."""

import hashlib
from typing import NamedTuple

import msgspec

from trilemma.pipeline.turn import Turn
from trilemma.wire.ask import plain_text

_OF_THE_WIRE = ("stream", "stream_options", "messages")


class Keys(NamedTuple):
    """`exact` covers who asks and the whole request. `scope` covers the same, but for the text of the `question`.

    That is None unless the request ends with a user's plain text.
    """

    exact: str
    scope: str
    question: str | None


def keys_of(turn: Turn, digest: str) -> Keys:
    """`digest` is of the assistant's settings."""
    asker, (*earlier, last) = turn.asker, turn.fields["messages"]
    content = last.get("content")
    if isinstance(content, list) and len(content) == 1 and content[0].keys() == {"type", "text"}:
        content = plain_text(content[0])
    question = content if last["role"] == "user" and isinstance(content, str) else None
    whose = digest, turn.edition, asker.tenant, sorted(asker.groups), sorted(asker.where.items()), turn.is_sensitive
    fields = sorted((name, own) for name, own in turn.fields.items() if name not in _OF_THE_WIRE)
    messages = [sorted(own.items()) for own in (*earlier, last if question is None else last | {"content": None})]
    scope = digest_of([whose, turn.user, fields, messages])
    return Keys(digest_of([scope, question]), scope, question)


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()
