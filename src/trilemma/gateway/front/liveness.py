"""Watches a request for silence: its backend's, which may end a try, and ours, which its client must not meet."""

import math

from trilemma.gateway.front.attempt import Attempt
from trilemma.gateway.front.bodies import Body
from trilemma.gateway.setup import Pool
from trilemma.gateway.translation.capabilities import output_traits

KEEP_ALIVE_S = 12.0  # just over the usual deadline of the queue, so that a refusal there keeps its status
_SILENT_S = 30.0
_SILENT_AFTER_OPENING_S = 120.0
_SLOW_TOKEN_S = 0.2
_ASK_AGAIN_S = 1.0
_PINGS_WITHIN_S = 20.0


class Liveness:
    """`output_s` holds when each backend last gave output for any stream of this worker."""

    __slots__ = ("_asks_again_s", "_output_s", "_outputs_seen", "_quiet_since_s")

    def __init__(self, arrived_s: float, output_s: dict[str, float]) -> None:
        self._output_s = output_s
        self._quiet_since_s = arrived_s
        self._outputs_seen = 0
        self._asks_again_s = 0.0

    def needs_keep_alive(self, attempt: Attempt | None, now_s: float) -> bool:
        """Says whether a stream's client has had nothing for so long that a proxy in between may hang up."""
        if attempt and attempt.has_begun and len(attempt.relay.reply.output_times) != self._outputs_seen:
            self._outputs_seen = len(attempt.relay.reply.output_times)
            self._output_s[attempt.destination.backend.name] = now_s
            self._quiet_since_s = now_s
        if now_s - self._quiet_since_s < KEEP_ALIVE_S:
            return False
        self._quiet_since_s = now_s
        return True

    def silence_to_report_s(self, attempt: Attempt, body: Body, model: str, now_s: float) -> float | None:
        """Returns how long a try without output has had no sign of life, once a second while that is too long."""
        alive_s = max(attempt.heard_s, self._output_s.get(attempt.destination.backend.name, 0.0))
        silent_s = now_s - alive_s
        pool = attempt.destination.pool
        if silent_s <= (pool.first_output_s or _SILENT_S) or now_s < self._asks_again_s:
            return None
        if silent_s <= _patience_s(pool, model, body, has_opened=attempt.relay.reply.events > 0):
            return None
        self._asks_again_s = now_s + _ASK_AGAIN_S
        return silent_s


def is_kept_alive(attempt: Attempt, now_s: float) -> bool:
    """Says whether the backend still sends bytes for this try, which outweighs a failed health check."""
    has_pinged = attempt.heard_s - attempt.started_s > _ASK_AGAIN_S
    within_s = min(_PINGS_WITHIN_S, attempt.destination.pool.first_output_s or math.inf)
    return has_pinged and now_s - attempt.heard_s < within_s


def _patience_s(pool: Pool, model: str, body: Body, *, has_opened: bool) -> float:
    """Returns the silence that is borne before the first output. `has_opened` says that an event has come."""
    if pool.first_output_s is not None:
        seconds = pool.first_output_s
    elif output_traits(pool, model).hides_reasoning:
        return math.inf
    elif has_opened:
        seconds = _SILENT_AFTER_OPENING_S
    else:
        seconds = _SILENT_S
    if body.stream:
        return seconds
    if body.output_tokens is None:
        return math.inf
    # A whole reply shows nothing until it is written, so it also gets a slow model's time for that.
    return seconds + body.output_tokens * _SLOW_TOKEN_S
