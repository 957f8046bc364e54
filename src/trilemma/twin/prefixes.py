"""A prefix cache, which lives in the KV memory that running requests leave free and forgets what was used longest ago.

A prompt's opening is a chain of named pieces. Pieces of one name begin alike, and may differ in length. Requests that
hold the same piece keep one copy of it between them, and `hold` and `release` say how much memory that saves.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

Chain = Sequence[tuple[Hashable, int]]


@dataclass(slots=True)
class _Use:
    holders: int = 0
    claimed: int = 0
    longest: int = 0

    @property
    def saved(self) -> int:
        return max(0, self.claimed - self.longest)


class PrefixCache:
    def __init__(self) -> None:
        self._pieces = OrderedDict[Hashable, int]()
        self._used: dict[Hashable, _Use] = {}
        self._idle_tokens = 0

    def look_up(self, chain: Chain) -> tuple[int, int]:
        """The tokens that are cached, and how many of them a running request holds in memory already."""
        cached = shared = 0
        for name, tokens in chain:
            found, use = min(tokens, self._pieces.get(name, 0)), self._used.get(name)
            cached, shared = cached + found, shared + (min(found, use.longest, use.claimed) if use else 0)
            if found < tokens:
                break
        return cached, shared

    def hold(self, chain: Chain, free_tokens: float) -> int:
        saved = 0
        for name, tokens in chain:
            stored = self._pieces.get(name, 0)
            if (use := self._used.get(name)) is None:
                use = self._used[name] = _Use()
                self._idle_tokens -= stored
            self._pieces[name] = max(stored, tokens)
            self._pieces.move_to_end(name)
            saved -= use.saved
            use.holders, use.claimed, use.longest = use.holders + 1, use.claimed + tokens, max(use.longest, tokens)
            saved += use.saved
        while self._idle_tokens > max(0, free_tokens + saved):
            name, tokens = self._pieces.popitem(last=False)
            if name in self._used:
                self._pieces[name] = tokens
            else:
                self._idle_tokens -= tokens
        return saved

    def release(self, chain: Chain) -> int:
        lost = 0
        for name, tokens in reversed(chain):  # so that a chain is forgotten from its end
            self._pieces.move_to_end(name)
            use = self._used[name]
            lost += use.saved
            use.holders, use.claimed = use.holders - 1, use.claimed - tokens
            lost -= use.saved
            if not use.holders:
                del self._used[name]
                self._idle_tokens += self._pieces[name]
        return lost
