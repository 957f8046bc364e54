"""What happened to a request, for its record and its spans. No text of the user's is in it."""

import msgspec

from trilemma.pipeline.hosts import Use
from trilemma.records.record import Check, Outcome


class Span(msgspec.Struct, array_like=True):
    """`parent` counts from 1, and 0 is the request itself. One without an end was still open when that ended."""

    name: str
    parent: int
    began_s: float
    ended_s: float | None = None
    failure: str | None = None
    was_cancelled: bool = False


class Effect(msgspec.Struct, array_like=True):
    """Of the cache, reranking or routing. `instead` is what would have been used without it, where that differs."""

    added_ms: float = 0.0
    saved_ms: float | None = 0.0
    instead: Use | None = None


class Story(msgspec.Struct, array_like=True):
    spans: list[Span] = []
    outcome: Outcome = Outcome.ANSWERED
    blocked_by: str | None = None
    degraded: list[str] = []
    use: Use | None = None  # of the answer that the client got
    effects: dict[str, Effect] = {}
    is_sampled: bool = False
    score: float | None = None
    missed: Check | None = None
