"""The usual ways to a faster or cheaper service, as changes to a twin and to its requests.

An effect is measured only where a twin was fitted to it. All else is a model with the user's figures in it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from trilemma.plan.deployment.blueprint import Applied, Reshaping
from trilemma.plan.mix import Call, Mix
from trilemma.prices.rates import Prices
from trilemma.twin.model import Batching, Twin
from trilemma.twin.stored import Fitted
from trilemma.units import format_number, format_share

_UNSCORED = " Its effect on the answers is unknown; `trilemma compare --golden` measures that."


@dataclass(frozen=True, kw_only=True)
class Technique:
    """`twin` was fitted with the technique on, and takes the place of its model."""

    text: str
    name: str
    twin: Fitted | None = None
    price: float | None = None  # of a replica's hour
    hit: float = 0.0
    prefix: float = 0.9
    discount: float | None = None
    acceptance: float = 0.7
    draft_tokens: int = 4
    draft_cost: float = 0.1
    batching: Batching = Batching.CONTINUOUS
    sequences: int | None = None
    speedup: float = 1.5
    prefill_speedup: float = 1.0
    memory: float = 2.0
    by: float = 0.0
    cap: int | None = None
    share: float = 0.0

    @property
    def changes_the_engine(self) -> bool:
        return self.name in _ON_ENGINES

    def on_twin(self, fitted: Fitted) -> Fitted:
        change = _ON_ENGINES.get(self.name)
        return self.twin or (replace(fitted, engine=change(fitted.engine, self)) if change else fitted)

    def on_requests(self, shape: Reshaping) -> Reshaping:
        if self.name == "prompt-cache":
            prefix = max(self.prefix, self.hit)
            return shape._replace(cached_requests=self.hit / prefix, cached_prefix=prefix)
        if self.name == "shorter-outputs":
            return shape._replace(output_factor=1 - self.by, output_cap=self.cap)
        return shape._replace(small_share=self.share) if self.name == "small-model" else shape

    def on_prices(self, prices: Prices) -> Prices:
        if self.discount is None:
            return prices
        return replace(prices, rates=[replace(own, cached=own.input * (1 - self.discount)) for own in prices.rates])

    def basis(self, fitted: Fitted | None, mix: Mix) -> Applied:
        """`fitted` is the twin that its requests then run on."""
        seen = fitted.seen if fitted and fitted.held_out and not fitted.server.simulated else None
        unscored = _UNSCORED * (self.name in ("quantization", "shorter-outputs", "small-model"))
        if self.twin or self.name == "small-model":
            if seen:
                return Applied(self.text, "measured", f"Its speed is that of a twin which was fitted to it.{unscored}")
            return Applied(
                self.text, "assumed", f"Its speed is stated, or of a twin that no real server's runs gave.{unscored}"
            )
        if self.name == "prompt-cache":
            hits = f"A share of requests finds {format_share(max(self.prefix, self.hit), 2)} of its prompt cached"
            if seen and seen.prefix_sharing:
                return Applied(
                    self.text, "measured", f"The twin was fitted to cached prompts. {hits}; that rate is yours."
                )
            return Applied(
                self.text, "assumed", f"{hits}, which then needs no prefill. No run with a cache was fitted."
            )
        if self.name == "shorter-outputs":
            if seen and reshaped(mix, self.on_requests(Reshaping())).output_tokens >= seen.output_tokens[0]:
                return Applied(self.text, "measured", f"The twin was fitted to replies as short as these.{unscored}")
            return Applied(self.text, "assumed", f"No run with replies this short was fitted.{unscored}")
        return Applied(self.text, "assumed", f"{self._model(fitted)}{unscored} twin=FILE measures it.")

    def _model(self, fitted: Fitted | None) -> str:
        if self.name == "speculative":
            made, drafted = format_number(_tokens_a_step(self)), self.draft_tokens
            return f"A step drafts and checks {drafted} tokens, and gives {made} on average; ITL is evened out."
        if self.name == "quantization":
            return (
                f"Weights are read {self.speedup:g} times as fast, prefill is {self.prefill_speedup:g} times as fast, "
                f"and KV memory holds {self.memory:g} times as much."
            )
        limit = f", up to {self.sequences:,} at once" if self.sequences else ""
        return f"The twin's step times, under a scheduler with {self.batching} batching{limit}."


def reshaped(mix: Mix, shape: Reshaping) -> Mix:
    """As a replica feels it: cached input is no work."""

    def changed(number: int, call: Call) -> Call:
        hit = number * 0.618034 % 1 < shape.cached_requests
        made = min(math.ceil(call.output_tokens * shape.output_factor), shape.output_cap or 10**9)
        return call._replace(output_tokens=made, cached=int(call.input_tokens * shape.cached_prefix * hit))

    calls = [changed(number, call) for number, call in enumerate(mix.calls)]
    before, after = (sum(call.output_tokens for call in own) for own in (mix.calls, calls))
    return mix._replace(calls=calls, output_tokens=mix.output_tokens * after / (before or 1))


def reshaping_of(techniques: Iterable[Technique]) -> Reshaping:
    shape = Reshaping()
    for technique in techniques:
        shape = technique.on_requests(shape)
    return shape


def _tokens_a_step(own: Technique) -> float:
    return sum(own.acceptance**accepted for accepted in range(own.draft_tokens + 1))


def _speculative(twin: Twin, own: Technique) -> Twin:
    """Checking a drafted token costs as a prompt's token or one more request does, whichever is more."""
    made = _tokens_a_step(own)
    factor = (1 + own.draft_tokens * own.draft_cost) / made
    times = {name: getattr(twin, name) * factor for name in ("step_ms", "batch_ms", "context_ms")}
    return replace(
        twin,
        decode_ms=twin.decode_ms * factor + max(twin.prefill_ms, twin.decode_ms) * own.draft_tokens / made,
        prefill_step_ms=twin.prefill_step_ms + max(0.0, twin.step_ms * (1 - factor)),
        prefill_ms=twin.prefill_ms * (1 + own.draft_cost),
        **times,
    )


def _quantized(twin: Twin, own: Technique) -> Twin:
    return replace(
        twin,
        step_ms=twin.step_ms / own.speedup,
        batch_ms=twin.batch_ms / own.speedup,
        prefill_ms=twin.prefill_ms / own.prefill_speedup,
        free_tokens=twin.free_tokens * own.prefill_speedup / own.speedup,
        max_kv_tokens=twin.max_kv_tokens and max(1, round(twin.max_kv_tokens * own.memory)),
    )


def _batched(twin: Twin, own: Technique) -> Twin:
    return replace(twin, batching=own.batching, max_sequences=own.sequences or twin.max_sequences)


_ON_ENGINES = {"speculative": _speculative, "quantization": _quantized, "continuous-batching": _batched}
