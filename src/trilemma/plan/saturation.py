"""The first experiment: raise concurrency, or the batch size, until throughput stops improving. No clock or I/O."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import msgspec

from trilemma.plan.stages import Stage

LEAST_BAND, _WIDEST_BAND = 0.04, 0.15
_NEARLY_LINEAR, _MOST_FAILED = 0.6, 0.05
_LEAST_QUEUED, _SURELY_QUEUED = 0.1, 0.4  # of the clients
_ROOM_TO_PREFILL = 1.25
_SLOWER_FIRST_TOKEN = 3  # how much a busy server may stretch a prefill, with no queue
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
    """The stages so far, in order. Their size rises until the climb stops, and longer stages may then repeat one.

    Rough stages only show where the climb stops. The result always comes from a steady one.
    """

    def __init__(self, stages: Sequence[Stage], *, of_batches: bool, most: int) -> None:
        self.stages = stages
        self.most = most
        self._of_batches = of_batches
        self.steady = [stage for stage in stages if not stage.rough and stage.throughput_rps]

    def size(self, stage: Stage) -> int:
        return (stage.batch_size if self._of_batches else stage.concurrency) or 1

    def gives(self, stage: Stage) -> float:
        return stage.throughput_rps * (self.size(stage) if self._of_batches else 1)

    @cached_property
    def climb(self) -> Sequence[Stage]:
        """The stages up to the first that gave a reason to stop."""
        for count in range(1, len(self.stages)):
            if self._why_stop(self.stages[:count]):
                return self.stages[:count]
        return self.stages

    @property
    def climb_stop(self) -> Stop | None:
        return self._why_stop(self.climb) if self.stages else None

    @property
    def band(self) -> float:
        """The gain that chance could explain at the top of the climb."""
        return self._band(self.climb)

    @cached_property
    def best(self) -> Stage | None:
        """The steady stage with the highest sure throughput. The highest value alone would favour a lucky one."""
        return max(self.steady, key=lambda stage: self._scale(stage) * stage.throughput_low, default=None)

    @cached_property
    def stop(self) -> Stop | None:
        """Why no larger size is tried. A plateau of rough stages counts only once a steady one has confirmed it."""
        stop = self.climb_stop
        if stop in ("failures", "generator") or not self.stages:
            return stop
        if stop is not None and not any(stage.rough for stage in self.climb[-2:]):
            return stop
        later = self.stages[len(self.climb) - 1 :]
        # Without a plateau, the few who wait may only be a wave of prefills.
        queued = _LEAST_QUEUED if stop == "plateau" else _SURELY_QUEUED
        for stage in later:
            if not stage.rough and (self.has_queue(stage, queued) or (stop and self._gained_nothing(stage))):
                return "plateau"
        if (trouble := self._trouble(later[-1])) is not None:
            return trouble
        if not later[-1].rough and self.size(later[-1]) >= self.most:
            return "limit"
        return None

    def has_queue(self, stage: Stage, share: float = _LEAST_QUEUED) -> bool:
        """Whether this share of its clients were always waiting for the server to begin."""
        first_token_s = self.stages[0].pace.first_token_s
        if self._of_batches or stage.pace.decoding is None or first_token_s is None:
            return False
        prefilling = _SLOWER_FIRST_TOKEN * first_token_s * stage.throughput_rps
        return self.size(stage) - stage.pace.decoding - prefilling > share * self.size(stage)

    def next_size(self, first: int) -> tuple[int, float]:
        """The climb's next size, and the power of the size with which throughput last grew."""
        if not self.stages:
            return min(self.most, first), 0.5
        last = self.stages[-1]
        if len(self.stages) == 1:
            return min(self.most, 4 * self.size(last)), 0.5
        gain = self.gives(last) / self.gives(self.stages[-2])
        growth = self.size(last) / self.size(self.stages[-2])
        power = min(1.0, math.log(max(1.0, gain)) / math.log(max(1.01, growth)))
        factor = 4 if gain > _NEARLY_LINEAR * growth else 2
        return min(self.most, self.size(last) * factor), power

    def knee(self, stages: Sequence[Stage], throughput: float) -> Stage:
        """The smallest of these stages that came within the band of this throughput."""
        near = [stage for stage in stages if self.gives(stage) * (1 + self.band) >= throughput]
        return min(near, key=self.size)

    def result(self) -> Saturation | None:
        best = self.best
        if best is None:
            return None
        value = self.gives(best)
        scale = self._scale(best)
        reached = self.stop == "plateau"
        high = max(best.throughput_high * scale, value * (1 + LEAST_BAND)) if reached else math.inf
        if reached and not self.has_queue(best):
            high = max(high, value * (1 + self.band))
        # A rough stage may flatter a size that is below the number that the server was seen to decode at once.
        served = (best.pace.decoding or 0.0) / (1 + self.band) if self.has_queue(best) else 0.0
        knee = self.knee([stage for stage in self.stages if not stage.rough or self.size(stage) >= served], value)
        concurrency = knee.concurrency
        if concurrency and served and self.stages[0].rough:  # and it may slight the size that first filled the server
            concurrency = min(concurrency, math.ceil(_ROOM_TO_PREFILL * served))
        return Saturation(
            value=round(value, 6),
            low=round(best.throughput_low * scale, 6),
            high=round(high, 6),
            reached=reached,
            stopped_by=self.stop or "budget",
            noise_band=round(self.band, 4),
            concurrency=concurrency,
            batch_size=knee.batch_size,
            output_tokens_per_min=_per_minute(best.output_tokens_per_s),
            input_tokens_per_min=_per_minute(best.input_tokens_per_s),
        )

    def _scale(self, stage: Stage) -> int:
        return self.size(stage) if self._of_batches else 1

    def _why_stop(self, stages: Sequence[Stage]) -> Stop | None:
        *earlier, last = stages
        if (trouble := self._trouble(last)) is not None:
            return trouble
        if earlier and self.gives(last) <= max(map(self.gives, earlier)) * (1 + self._band(stages)):
            return "plateau"
        return "limit" if self.size(last) >= self.most else None

    def _trouble(self, stage: Stage) -> Stop | None:
        first = self.stages[0]
        unrelated_to_load = 0.5 if stage is first else 2 * first.failed_share
        if stage.failed_share > _MOST_FAILED + unrelated_to_load or not stage.throughput_rps:
            return "failures"
        return "generator" if stage.generator_saturated else None

    def _gained_nothing(self, stage: Stage) -> bool:
        """Whether a smaller steady stage gave as much."""
        smaller = [other for other in self.steady if self.size(other) < self.size(stage)]
        return bool(smaller) and self.gives(stage) <= max(map(self.gives, smaller)) * (
            1 + self._band([*smaller, stage])
        )

    def _band(self, stages: Sequence[Stage]) -> float:
        """The gain that chance could explain between the last stage and the best before it."""
        compared = [stages[-1], *sorted(stages[:-1], key=self.gives)[-1:]]
        errors = [stage.throughput_high / stage.throughput_rps - 1 for stage in compared if stage.throughput_rps]
        return min(_WIDEST_BAND, max(LEAST_BAND, math.hypot(*errors)))


def _per_minute(per_s: float | None) -> float | None:
    return round(per_s * 60, 1) if per_s else None
