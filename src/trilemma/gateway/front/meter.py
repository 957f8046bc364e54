"""Counts a stream's output as it flows, for a budget that is near its end."""

import re

from trilemma.gateway.front.tokens import estimate_tokens
from trilemma.wire.reply import Reply

_BYTES_A_TOKEN = 4
_LENGTH_FINISHES = ("length", "max_tokens", "max_output_tokens")
_TOO_LARGE = re.compile(
    r"context (length|size|window|limit)|max_model_len|max\w*tokens.{0,120}(too large|must be <|less than|at most"
    r"|exceed|above maximum|> \d|range)",
    re.IGNORECASE,
)
_TOO_SMALL = re.compile(r"min_tokens|budget_tokens")


class Meter:
    """It says when about `step` more tokens have come."""

    def __init__(self, reply: Reply, step: int) -> None:
        self._reply = reply
        self._step = step
        self._text: list[str] = []
        self._text_tokens = 0
        self._counted_characters = 0
        self._reported_tokens = 0
        reply.kept = self._text

    def is_due(self) -> bool:
        """Says whether the count should be reported. No text has many more tokens than characters."""
        if self._reply.characters - self._counted_characters < self._step:
            return False
        tokens = self.count()
        if tokens - self._reported_tokens < self._step // 2:
            return False
        self._reported_tokens = tokens
        return True

    def count(self) -> int:
        """Returns the output so far: the backend's running count, its events or its text, whichever is most."""
        reply = self._reply
        self._text_tokens += estimate_tokens("".join(self._text).encode(errors="replace")).likely
        self._text.clear()
        self._counted_characters = reply.characters
        from_text = self._text_tokens + reply.reasoning_bytes // _BYTES_A_TOKEN
        return max(reply.usage.output or 0, len(reply.output_times), from_text)


def ended_by_length(reply: Reply) -> bool:
    return (reply.finish_reason or "").lower() in _LENGTH_FINISHES


def refuses_a_large_limit(message: str) -> bool:
    """Says whether a backend's error is about a limit on output above what the model could write."""
    return bool(_TOO_LARGE.search(message)) and not _TOO_SMALL.search(message)
