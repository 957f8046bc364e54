"""A prefix cache, which lives in the KV memory that running requests leave free and forgets what was used longest ago.

A prompt's opening is a chain of named pieces. Pieces of one name begin alike, and may differ in length.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

Chain = Sequence[tuple[Hashable, int]]


class PrefixCache:
    def __init__(self) -> None:
        self._pieces = OrderedDict[Hashable, int]()
        self._holders = Counter[Hashable]()
        self._idle_tokens = 0

    def look_up(self, chain: Chain) -> tuple[int, int]:
        """The tokens that are cached, and how many of them a running request holds in memory already."""
        cached = shared = 0
        for name, tokens in chain:
            found = min(tokens, self._pieces.get(name, 0))
            cached, shared = cached + found, shared + found * (name in self._holders)
            if found < tokens:
                break
        return cached, shared

    def hold(self, chain: Chain, free_tokens: float) -> None:
        for name, tokens in chain:
            stored = self._pieces.get(name, 0)
            self._idle_tokens -= stored * (name not in self._holders)
            self._pieces[name] = max(stored, tokens)
            self._pieces.move_to_end(name)
            self._holders[name] += 1
        while self._idle_tokens > max(0, free_tokens):
            name, tokens = self._pieces.popitem(last=False)
            if name in self._holders:
                self._pieces[name] = tokens
            else:
                self._idle_tokens -= tokens

    def release(self, chain: Chain) -> None:
        for name, _ in reversed(chain):  # so that a chain is forgotten from its end
            self._pieces.move_to_end(name)
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._idle_tokens += self._pieces[name]
