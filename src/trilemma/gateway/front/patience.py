"""Decides how long a try may be silent before the request goes to another backend."""

import math

from trilemma.gateway.setup import Pool

_SILENT_S = 30.0
_SILENT_AFTER_OPENING_S = 120.0
_SLOW_TOKEN_S = 0.2


def patience_s(pool: Pool, *, streams: bool, output_tokens: int | None, has_opened: bool, may_think: bool) -> float:
    """Returns the seconds of silence that are borne before a reply's first output.

    `has_opened` says that the backend has sent an event of this reply. A model that `may_think` reasons in silence.
    """
    if pool.first_output_s is not None:
        seconds = pool.first_output_s
    elif may_think:
        return math.inf
    elif has_opened:
        seconds = _SILENT_AFTER_OPENING_S
    else:
        seconds = _SILENT_S
    if streams:
        return seconds
    if output_tokens is None:
        return math.inf
    # A whole reply shows nothing until it is written, so it also gets a slow model's time for that.
    return seconds + output_tokens * _SLOW_TOKEN_S
