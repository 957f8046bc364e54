"""A price list that is resolved once, stored with the run, and applied to whole columns."""

from typing import Annotated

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

    @classmethod
    def flat(cls, input: float, output: float, cached: float | None = None, written: float | None = None) -> "Prices":
        entry = f"your prices: ${input:g} in, ${output:g} out"
        entry += "".join(f", ${p:g} {what}" for p, what in ((cached, "cached"), (written, "written")) if p is not None)
        cached, written = (input if price is None else price for price in (cached, written))
        rates = Rates(input=input, output=output, cached=cached, cache_write=written, reasoning=output)
        return cls(f"{entry} per million tokens", [rates])

    def cost(
        self,
        at_unix: ArrayLike,
        input: ArrayLike,
        output: ArrayLike,
        cached: ArrayLike = 0,
        cache_write: ArrayLike = 0,
        reasoning: ArrayLike = 0,
        cache_write_1h: ArrayLike = 0,
    ) -> NDArray[np.float64]:
        """Of each request. Input includes cached tokens and output includes reasoning; no count means no charge."""
        input, output, cached, cache_write, reasoning = (
            np.nan_to_num(np.asarray(column, np.float64)) for column in (input, output, cached, cache_write, reasoning)
        )
        cached, reasoning = np.minimum(cached, input), np.minimum(reasoning, output)
        cache_write = np.minimum(cache_write, input - cached)
        for_an_hour = np.minimum(np.nan_to_num(np.asarray(cache_write_1h, np.float64)), cache_write)
        total = np.zeros(np.shape(input))
        for rates in self.rates:
            micro_usd = (
                (input - cached - cache_write) * rates.input
                + cached * rates.cached
                + (cache_write - for_an_hour) * rates.cache_write
                + for_an_hour * (rates.cache_write if rates.cache_write_1h is None else rates.cache_write_1h)
                + (output - reasoning) * rates.output
                + reasoning * rates.reasoning
            )
            applies = (np.asarray(at_unix) >= rates.from_unix) & (input > rates.above_input)
            total = np.where(applies, micro_usd / 1e6 + rates.per_request * (input > 0), total)
        return total

    def ceiling(self, input: float, output: float) -> float:
        """The most that a request of this size can cost, at any time and however its tokens are classed."""
        return max(
            (input * max(r.input, r.cached, r.cache_write) + output * max(r.output, r.reasoning)) / 1e6 + r.per_request
            for r in self.rates
            if input > r.above_input
        )
