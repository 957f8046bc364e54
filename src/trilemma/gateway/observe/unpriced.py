"""Counts the replies that reported something without a price, and logs each such thing once."""

from collections import Counter
from collections.abc import Callable

from trilemma.prices.charging import how_to_price
from trilemma.records.record import Record

_MOST_NAMES = 256  # backends choose the names, so there could be any number
_OTHERS = "(other)"


class UnpricedUsage:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.counts = Counter[tuple[str, ...]]()  # by pool and name

    def add(self, record: Record, pool: str) -> None:
        for name in record.unpriced or ():
            key = (pool, name)
            if key not in self.counts and len(self.counts) >= _MOST_NAMES:
                key = (pool, _OTHERS)
            if key not in self.counts:
                fix = how_to_price(name, tier_key="price_tier_factor", usage_key="price_usage")
                self._say(f"Pool {pool} reported {name}, which has no price, so costs and budgets lack it. {fix}")
            self.counts[key] += 1
