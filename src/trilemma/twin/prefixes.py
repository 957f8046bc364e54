"""A prefix cache, which lives in the KV memory that running requests leave free, as vLLM's does.

A prompt's opening is a chain of named pieces. Pieces of one name begin alike, and may differ in length. Requests that
hold the same piece keep one copy of it between them, and `hold` and `release` say how much memory that saves.

All that a request leaves behind joins one queue, its last token first, and new tokens overwrite the queue's oldest end.
So text that nobody will ask for again still pushes prefixes out, and a preempted request finds what is left of its own.
Memory in use falls only at a release, so it is enough to call `evict` before each release and each look-up.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

Chain = Sequence[tuple[Hashable, int]]


@dataclass(slots=True)
class _HeldPiece:
    computed: int  # the tokens that stay cached after its last holder has left
    holders: int = 0
    longest: int = 0
    claimed: int = 0  # the tokens that its holders could share, added up
    saved: int = 0  # by keeping one copy of those

    def saved_with(self, tokens: int, slack: int) -> int:
        """Returns the memory that would be saved with one more holder, of this many tokens."""
        if tokens <= slack:
            return self.saved
        if tokens >= self.longest:  # the others then share the newcomer's copy
            return self.claimed
        saved = self.claimed + tokens - self.longest
        return saved if saved > 0 else 0


class _Unshared:
    """Names the tokens of a request that has ended, which no other prompt contains."""

    __slots__ = ()


class PrefixCache:
    """Only whole blocks are shared, so each further holder of a piece has its own copy of about `slack` tokens."""

    def __init__(self, slack: int = 0) -> None:
        self._slack = slack
        self.idle = OrderedDict[Hashable, int]()  # the tokens of each piece that no request holds, oldest first
        self._idle_tokens = 0
        self._held: dict[Hashable, _HeldPiece] = {}

    def look_up(self, chain: Chain, owner: Hashable = None) -> tuple[int, int]:
        """Returns the tokens that are cached, and how many of them a running request holds in memory already.

        What `owner` left behind when it was preempted follows the chain.
        """
        cached = 0
        shared = 0
        for name, tokens in chain:
            piece = self._held.get(name)
            if piece is None:
                stored = self.idle.get(name, 0)
            else:
                stored = piece.longest if piece.longest > piece.computed else piece.computed
                shared += piece.saved_with(tokens, self._slack) - piece.saved
            if stored < tokens:
                return cached + stored, shared
            cached += tokens
        return cached + self.idle.get(owner, 0), shared

    def hold(self, chain: Chain, owner: Hashable = None) -> int:
        """Takes a request's pieces out of the queue, and returns the memory that sharing them saves."""
        if owner in self.idle:
            self._idle_tokens -= self.idle.pop(owner)
        saved = 0
        for name, tokens in chain:
            piece = self._held.get(name)
            if piece is None:
                piece = self._held[name] = _HeldPiece(self.idle.pop(name, 0))
                self._idle_tokens -= piece.computed
            saved -= piece.saved
            piece.saved = piece.saved_with(tokens, self._slack)
            saved += piece.saved
            piece.holders += 1
            if tokens > self._slack:
                piece.claimed += tokens - self._slack
            if tokens > piece.longest:
                piece.longest = tokens
        return saved

    def release(self, chain: Chain, computed: int, owner: Hashable = None) -> int:
        """Queues what a request has computed, and returns the memory that sharing had saved.

        Only a request that will come back has an `owner`.
        """
        start = 0
        for _, tokens in chain:
            start += tokens
        if computed > start and owner is not None:
            self._queue(owner, computed - start)
        elif computed > start and self.idle:  # at the queue's oldest end, it would be as good as free
            self._queue(_Unshared(), computed - start)
        lost = 0
        for name, tokens in reversed(chain):
            start -= tokens
            piece = self._held[name]
            if tokens > piece.computed:
                piece.computed = max(piece.computed, min(tokens, computed - start))
            piece.holders -= 1
            if tokens > self._slack:
                piece.claimed -= tokens - self._slack
                no_longer_saved = min(piece.saved, tokens - self._slack)
                piece.saved -= no_longer_saved
                lost += no_longer_saved
            if not piece.holders:
                del self._held[name]
                self._queue(name, piece.computed)
        return lost

    def evict(self, free_tokens: int) -> None:
        """Shortens the queue to the memory that is free. Unshared tokens at its oldest end are as good as free."""
        idle = self.idle
        while idle:
            name = next(iter(idle))
            excess = self._idle_tokens - free_tokens
            if excess >= idle[name] or type(name) is _Unshared:
                self._idle_tokens -= idle.pop(name)
                continue
            if excess > 0:
                idle[name] -= excess
                self._idle_tokens -= excess
            return

    def _queue(self, name: Hashable, tokens: int) -> None:
        self.idle[name] = tokens
        self._idle_tokens += tokens
