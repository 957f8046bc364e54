"""Counts a stream's output as it flows, for a budget that is near its end."""

import re

from trilemma.gateway.front.tokens import estimate_tokens
from trilemma.wire.reply import Reply

_BYTES_A_TOKEN = 4
_BLOCK_CHARACTERS = 1000  # each estimate is rounded up, so those of shorter texts are not added up
_NEARLY = 0.95
_LARGE_CAP = 16_384  # many models write less, and each server has its own words for that
_LENGTH_FINISHES = ("length", "max_tokens", "max_output_tokens")
_TOO_LARGE = re.compile(
    r"context (length|size|window|limit)|max_model_len|max\w*tokens.{0,120}(too large|must be <|less than|at most"
    r"|exceed|above maximum|> \d|range)",
    re.IGNORECASE,
)
_ABOUT_LENGTH = re.compile(r"token|length|limit|max", re.IGNORECASE)
_ENDED_BY_LENGTH = re.compile(rb'"finish_reason"\s*:\s*"length"')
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
        latest = "".join(self._text)
        text_tokens = self._text_tokens + estimate_tokens(latest.encode(errors="replace")).likely
        if len(latest) >= _BLOCK_CHARACTERS:
            self._text_tokens = text_tokens
            self._text.clear()
        self._counted_characters = reply.characters
        from_text = text_tokens + reply.reasoning_bytes // _BYTES_A_TOKEN
        return max(reply.usage.output or 0, len(reply.output_times), from_text)


def reached_cap(reply: Reply, data: bytes, cap: int) -> bool:
    """Says whether any choice of a reply, which ends with `data`, was ended by this limit and not by a lower one."""
    is_shortened = (reply.finish_reason or "").lower() in _LENGTH_FINISHES or _ENDED_BY_LENGTH.search(data) is not None
    return is_shortened and (reply.usage.output is None or reply.usage.output >= cap * _NEARLY)


def may_refuse_cap(message: str, cap: int) -> bool:
    """Says whether a backend's refusal may be about this limit being above what the model can write."""
    if _TOO_SMALL.search(message):
        return False
    if cap > _LARGE_CAP and (str(cap) in message or _ABOUT_LENGTH.search(message)):
        return True
    return bool(_TOO_LARGE.search(message))
