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

    def saved(self, slack: int) -> int:
        return max(0, self.claimed - max(0, self.longest - slack))

    def saved_by_another(self, tokens: int, slack: int) -> int:
        """Returns how much more memory would be saved with one more holder, of this many tokens."""
        claimed = self.claimed + max(0, tokens - slack)
        copy = max(0, max(self.longest, tokens) - slack)
        return max(0, claimed - copy) - self.saved(slack)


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
                found = min(tokens, self.idle.get(name, 0))
            else:
                found = min(tokens, max(piece.computed, piece.longest))
                shared += piece.saved_by_another(tokens, self._slack)
            cached += found
            if found < tokens:
                return cached, shared
        return cached + self.idle.get(owner, 0), shared

    def hold(self, chain: Chain, owner: Hashable = None) -> int:
        """Takes a request's pieces out of the queue, and returns the memory that sharing them saves."""
        self._idle_tokens -= self.idle.pop(owner, 0)
        saved = 0
        for name, tokens in chain:
            piece = self._held.get(name)
            if piece is None:
                piece = self._held[name] = _HeldPiece(self.idle.pop(name, 0))
                self._idle_tokens -= piece.computed
            saved += piece.saved_by_another(tokens, self._slack)
            piece.holders += 1
            piece.claimed += max(0, tokens - self._slack)
            piece.longest = max(piece.longest, tokens)
        return saved

    def release(self, chain: Chain, computed: int, owner: Hashable = None) -> int:
        """Queues what a request has computed, and returns the memory that sharing had saved.

        Only a request that will come back has an `owner`.
        """
        start = 0
        for _, tokens in chain:
            start += tokens
        if computed > start:
            self._queue(_Unshared() if owner is None else owner, computed - start)
        lost = 0
        for name, tokens in reversed(chain):
            start -= tokens
            piece = self._held[name]
            piece.computed = max(piece.computed, min(tokens, computed - start))
            lost += piece.saved(self._slack)
            piece.holders -= 1
            piece.claimed -= max(0, tokens - self._slack)
            lost -= piece.saved(self._slack)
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
