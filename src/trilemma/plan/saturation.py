"""The first experiment: raise concurrency, or the batch size, until throughput stops improving. No clock or I/O."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

from trilemma.plan.stages import Stage

LEAST_BAND, _WIDEST_BAND = 0.04, 0.15
_NEARLY_LINEAR, _MOST_FAILED = 0.6, 0.05
Stop = Literal["plateau", "failures", "generator", "limit", "budget"]


class Saturation(msgspec.Struct, kw_only=True):
    """`value` is a lower bound unless it was `reached`. For batches it counts inputs a second, else requests."""

    value: float
    low: float
    high: float
    reached: bool
    stopped_by: Stop
    noise_band: float
    concurrency: int | None  # the least that is within the band of the best
    batch_size: int | None
    output_tokens_per_min: float | None
    input_tokens_per_min: float | None


class Ladder:
    """The stages so far, in order. Each has a greater `size` than the one before."""

    def __init__(self, stages: Sequence[Stage], *, of_batches: bool, most: int) -> None:
        self.stages, self._of_batches, self._most = stages, of_batches, most

    def size(self, stage: Stage) -> int:
        return (stage.batch_size if self._of_batches else stage.concurrency) or 1

    def gives(self, stage: Stage) -> float:
        return stage.throughput_rps * (self.size(stage) if self._of_batches else 1)

    @property
    def band(self) -> float:
        """The gain that chance could explain between the last stage and the best before it."""
        compared = [self.stages[-1], *sorted(self.stages[:-1], key=self.gives)[-1:]]
        noise = math.hypot(*((own.throughput_high / own.throughput_rps - 1) for own in compared if own.throughput_rps))
        return min(_WIDEST_BAND, max(LEAST_BAND, noise))

    @property
    def stop(self) -> Stop | None:
        if not self.stages:
            return None
        *earlier, last = self.stages
        usual = 2 * self.stages[0].failed_share if earlier else 0.5  # of failures that have nothing to do with load
        if last.failed_share > _MOST_FAILED + usual or not last.throughput_rps:
            return "failures"
        if last.generator_saturated:
            return "generator"
        if earlier and self.gives(last) <= max(map(self.gives, earlier)) * (1 + self.band):
            return "plateau"
        return "limit" if self.size(last) >= self._most else None

    def next_size(self, first: int) -> tuple[int, float]:
        """And the power of the size with which throughput last grew."""
        if len(self.stages) < 2:
            return min(self._most, 4 * self.size(self.stages[0]) if self.stages else first), 0.5
        before, last = self.stages[-2:]
        gain, growth = self.gives(last) / self.gives(before), self.size(last) / self.size(before)
        power = math.log(max(1.0, gain)) / math.log(max(1.01, growth))
        return min(self._most, self.size(last) * (4 if gain > _NEARLY_LINEAR * growth else 2)), power

    def result(self) -> Saturation | None:
        if not (working := [stage for stage in self.stages if stage.throughput_rps]):
            return None
        best, band = max(working, key=self.gives), self.band
        knee = next(stage for stage in working if self.gives(stage) * (1 + band) >= self.gives(best))
        scale, made, given = self.gives(best) / best.throughput_rps, best.output_tokens_per_s, best.input_tokens_per_s
        return Saturation(
            value=round(self.gives(best), 6),
            low=round(best.throughput_low * scale, 6),
            high=round(max(best.throughput_high * scale, self.gives(best) * (1 + band)), 6)
            if self.stop == "plateau"
            else math.inf,
            reached=self.stop == "plateau",
            stopped_by=self.stop or "budget",
            noise_band=round(band, 4),
            concurrency=knee.concurrency,
            batch_size=knee.batch_size,
            output_tokens_per_min=round(made * 60, 1) if made else None,
            input_tokens_per_min=round(given * 60, 1) if given else None,
        )
