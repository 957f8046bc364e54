"""A price list that is resolved once, stored with the run, and applied to whole columns."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

_Usd = Annotated[float, msgspec.Meta(ge=0)]
PRICED_TOKENS = ("input", "output", "cached", "cache_write", "reasoning", "cache_write_1h")  # as `cost` takes them


class Rates(msgspec.Struct, frozen=True, kw_only=True):
    """US dollars per million tokens, for requests from `from_unix` on whose input is above `above_input` tokens.

    A tier is a cliff: the whole request pays its rates, output too.
    """

    from_unix: float = 0.0
    above_input: int = -1
    input: _Usd
    output: _Usd
    cached: _Usd
    cache_write: _Usd
    cache_write_1h: _Usd | None = None  # where a longer life costs more
    reasoning: _Usd
    per_request: _Usd = 0.0


class Prices(msgspec.Struct, frozen=True):
    """`entry` says where the rates came from. Of the rates that fit a request, the last one applies."""

    entry: str
    rates: Annotated[list[Rates], msgspec.Meta(min_length=1)]
    discount: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0

    @classmethod
    def flat(cls, input: float, output: float, cached: float | None = None, written: float | None = None) -> "Prices":
        return cls.stated([Tier(-1, input, output, cached, written)])

    @classmethod
    def stated(cls, tiers: "Sequence[Tier]") -> "Prices":
        tiers = sorted(tiers, key=lambda tier: tier.above)
        return cls(f"your prices: {'; '.join(map(str, tiers))} per million tokens", [tier.rates for tier in tiers])

    def discounted(self, share: float) -> "Prices":
        """In place of any earlier discount."""
        entry = self.entry.rpartition(", less ")[0] if self.discount else self.entry
        return Prices(entry + f", less {share * 100:g}%" * bool(share), self.rates, share)

    def cost(self, at_unix: ArrayLike, input: ArrayLike, *others: ArrayLike) -> NDArray[np.float64]:
        """Of each request. The counts are those of PRICED_TOKENS, in their order."""
        return sum(self.itemised(at_unix, input, *others).values(), np.zeros(np.shape(input)))

    def itemised(
        self,
        at_unix: ArrayLike,
        input: ArrayLike,
        output: ArrayLike,
        cached: ArrayLike = 0,
        cache_write: ArrayLike = 0,
        reasoning: ArrayLike = 0,
        cache_write_1h: ArrayLike = 0,
    ) -> dict[str, NDArray[np.float64]]:
        """Input includes cached tokens and output includes reasoning; no count means no charge."""
        input, output, cached, cache_write, reasoning, for_an_hour = (
            np.nan_to_num(np.asarray(column, np.float64))
            for column in (input, output, cached, cache_write, reasoning, cache_write_1h)
        )
        cached, reasoning = np.minimum(cached, input), np.minimum(reasoning, output)
        cache_write = np.minimum(cache_write, input - cached)
        for_an_hour = np.minimum(for_an_hour, cache_write)
        chosen: Any = 0
        for number, own in enumerate(self.rates[1:], 1):
            chosen = np.where((np.asarray(at_unix) >= own.from_unix) & (input > own.above_input), number, chosen)

        def at(name: str, tokens: NDArray[Any], otherwise: str = "input") -> NDArray[np.float64]:
            rates = [getattr(r, otherwise) if getattr(r, name) is None else getattr(r, name) for r in self.rates]
            return np.asarray(tokens * np.array(rates)[chosen] * (1 - self.discount) / 1e6)

        written = at("cache_write", cache_write - for_an_hour) + at("cache_write_1h", for_an_hour, "cache_write")
        return {
            "input tokens": at("input", input - cached - cache_write),
            "cached tokens": at("cached", cached),
            "cache writes": written,
            "output tokens": at("output", output - reasoning),
            "reasoning tokens": at("reasoning", reasoning),
            "request fees": at("per_request", (input > 0) * 1e6),
        }

    def cost_of_one(
        self, at_unix: float, input: int, output: int, cached: int, written: int, reasoning: int, for_an_hour: int
    ) -> float:
        """As `cost`, which takes a hundred times as long for a single request."""
        own = self.rates[0]
        for later in self.rates[1:]:
            if at_unix >= later.from_unix and input > later.above_input:
                own = later
        cached, reasoning = min(cached, input), min(reasoning, output)
        written = min(written, input - cached)
        for_an_hour = 0 if own.cache_write_1h is None else min(for_an_hour, written)
        usd = (input - cached - written) * own.input + cached * own.cached + (written - for_an_hour) * own.cache_write
        usd += for_an_hour * (own.cache_write_1h or 0) + (output - reasoning) * own.output + reasoning * own.reasoning
        return (usd / 1e6 + own.per_request * (input > 0)) * (1 - self.discount)

    def ceiling(self, input: float, output: float) -> float:
        """The most that a request of this size can cost, at any time and however its tokens are classed."""
        most = 0.0
        for r in self.rates:
            if input > r.above_input:
                tokens = input * max(r.input, r.cached, r.cache_write) + output * max(r.output, r.reasoning)
                most = max(most, tokens / 1e6 + r.per_request)
        return (1 - self.discount) * most


class Tier(NamedTuple):
    """Prices as a user states them, for requests whose input is `above` this many tokens."""

    above: int
    input: float
    output: float
    cached: float | None = None
    written: float | None = None
    reasoning: float | None = None

    def over(self, base: "Tier") -> "Tier":
        """Prices that it leaves out keep the ratio to input or output that they have in the base."""

        def kept(name: str, side: str) -> float | None:
            own, theirs, unit = getattr(self, name), getattr(base, name), getattr(base, side)
            kept: float | None = theirs and theirs * (getattr(self, side) / unit if unit else 1)
            return kept if own is None else float(own)

        return Tier(
            self.above,
            self.input,
            self.output,
            kept("cached", "input"),
            kept("written", "input"),
            kept("reasoning", "output"),
        )

    @property
    def rates(self) -> Rates:
        cached, written = (self.input if price is None else price for price in (self.cached, self.written))
        reasoning = self.output if self.reasoning is None else self.reasoning
        known = {"input": self.input, "output": self.output, "cached": cached, "reasoning": reasoning}
        return Rates(above_input=self.above, cache_write=written, **known)

    def __str__(self) -> str:
        words = zip(self[1:], ("in", "out", "cached", "written", "reasoning"), strict=True)
        above = f"above {self.above:,} input tokens " * (self.above >= 0)
        return above + ", ".join(f"${price:g} {word}" for price, word in words if price is not None)
