"""Plans the closed-loop stages that find saturation. No clock or I/O.

Streamed replies show the server's pace long before they end. So where replies are long, the climb is made of rough
stages, each shorter than one reply, and the time goes to one steady stage at its top.
"""

import math
from collections.abc import Sequence

from trilemma.plan.saturation import Ladder
from trilemma.plan.stages import STEADY_REPLIES, Stage, Step
from trilemma.plan.sweep_aim import Aim, Left, spent_s, start_up_s
from trilemma.records.manifest import Window
from trilemma.records.sweeps import Kind

_SATURATION_SHARE = 0.5
# Shares of the budget.
_WINDOW_SHARE, _LONGEST_WINDOW_SHARE = 0.018, 0.05
_LONGEST_ROUGH_SHARE, _STEADY_SHARE, _LONGEST_STEADY_SHARE = 0.025, 0.04, 0.2
_STEADY_COUNT = 25
_ROUGH_REPLIES = 0.5
_SHORT_REPLY_S = 1.0  # a stage waits for these to end, which costs next to nothing
_PRECISE = 0.025
_MOST_REPEATS = 2
_SAME_PACE = 1.03


class LadderPlanner:
    """`probe` is the latest that was answered."""

    def __init__(self, aim: Aim, stages: Sequence[Stage], ladder: Ladder, probe: Stage, *, of_batches: bool) -> None:
        self._aim = aim
        self._ladder = ladder
        self._of_batches = of_batches
        self._probe = probe
        self._start_s = start_up_s(stages)
        self._spent_s = spent_s(stages, Kind.BATCH, Kind.SATURATION)
        self._share = _SATURATION_SHARE if aim.fewest or aim.fit_lengths else 1.0
        if of_batches:
            self._share /= 2
        self._last = next((stage for stage in reversed(ladder.stages) if stage.throughput_rps), probe)
        streams = self._last.pace.token_ms is not None
        self._cuts = aim.may_cut and streams and not of_batches and self._last.pace.reply_s > _SHORT_REPLY_S

    def next_step(self, left: Left) -> Step | None:
        ladder = self._ladder
        if ladder.climb_stop is None and (step := self._climb(left)):
            return step
        if self._of_batches or (size := self._size_to_repeat()) is None:
            return None
        return self._repeat(size, left)

    def _climb(self, left: Left) -> Step | None:
        ladder = self._ladder
        size, power = ladder.next_size(1 if self._of_batches else self._aim.replicas)
        growth = size / ladder.size(ladder.stages[-1]) if ladder.stages else 1.0
        if self._cuts:
            return self._rough(size, growth, left)
        life_s = self._last.life_s * growth ** (1 - 0.7 * power)
        wanted_s = max(1.6 * life_s, self._least_window_s)
        clients = self._aim.replicas if self._of_batches else size
        wanted_s = max(wanted_s, min(_STEADY_COUNT * life_s / clients, _LONGEST_WINDOW_SHARE * self._aim.budget_s))
        return self._drained(size, life_s, wanted_s, left)

    def _rough(self, size: int, growth: float, left: Left) -> Step | None:
        """Its window holds the first wave's prefill and the decoding after it, and so shows what each costs."""
        pace = self._last.pace
        longest_s = _LONGEST_ROUGH_SHARE * self._aim.budget_s
        first_token_s = pace.first_token_s or 0.0
        ramp_s = min(growth * (pace.ramp_s or 0.0), longest_s)
        duration_s = max(min(_ROUGH_REPLIES * pace.reply_s, longest_s), 3 * first_token_s, 2.0)
        duration_s = max(duration_s + ramp_s, 20 * (pace.token_ms or 0.0) / 1000)
        reserved_s = self._start_s + (STEADY_REPLIES + 0.5) * pace.reply_s
        if self._start_s + duration_s + reserved_s > self._allowed_s(left) and self._ladder.stages:
            return None
        if self._start_s + duration_s > left.seconds:
            return None
        return _cut_step(size, 0.0, duration_s)

    def _size_to_repeat(self) -> int | None:
        """The concurrency of a longer stage, if the result still needs one."""
        ladder = self._ladder
        working = [stage for stage in ladder.climb if stage.throughput_rps]
        if ladder.climb_stop in ("failures", "generator"):
            working = [stage for stage in ladder.climb[:-1] if stage.throughput_rps]
        if not working:
            return None
        repeats = ladder.stages[len(ladder.climb) :]
        steady = [stage for stage in repeats if not stage.rough]
        if ladder.stop is None and steady:  # no queue formed, so the plateau was not the server's
            return min(ladder.most, 2 * ladder.size(steady[-1]))
        if len(repeats) >= _MOST_REPEATS or (repeats and ladder.stop in ("failures", "generator")):
            return None
        if steady and ladder.best is not None:
            return None if _is_precise(ladder.best, 2 * _PRECISE) else ladder.size(ladder.best)
        top = working[-1]
        if ladder.best is not None and not top.rough and (_is_precise(ladder.best, _PRECISE) or not self._has_plateau):
            return None
        if not self._has_plateau:
            return ladder.size(top)
        knee = ladder.knee(working, max(map(ladder.gives, working)))
        size = min(ladder.size(top), 2 * ladder.size(knee))
        if top.pace.decoding and ladder.has_queue(top):  # a longer queue would add nothing
            size = min(size, max(ladder.size(knee), math.ceil(2 * top.pace.decoding)))
        return size

    @property
    def _has_plateau(self) -> bool:
        return self._ladder.climb_stop == "plateau"

    def _repeat(self, size: int, left: Left) -> Step | None:
        """Replies of uneven length take longer to reach their steady mix of young and old ones."""
        aim = self._aim
        ladder = self._ladder
        nearest = min(
            (stage for stage in ladder.stages if stage.throughput_rps), key=lambda stage: abs(ladder.size(stage) - size)
        )
        earlier_s = max((stage.window_s for stage in ladder.steady if ladder.size(stage) == size), default=0.0)
        wanted_s = max(_STEADY_SHARE * aim.budget_s, 2 * earlier_s)
        longest_s = _LONGEST_STEADY_SHARE * aim.budget_s
        if not self._cuts:
            life_s = nearest.life_s * max(1.0, size / ladder.size(nearest))
            if ladder.steady and 6 * life_s > longest_s:
                return None
            return self._drained(size, life_s, min(longest_s, max(wanted_s, 3 * life_s)), left)
        reply_s = max(stage.pace.reply_s for stage in (nearest, self._last))
        memory_s = reply_s * max(1.0, aim.variability / 2)
        if (nearest.pace.token_ms or 0.0) < _SAME_PACE * (ladder.stages[0].pace.token_ms or 0.0):
            memory_s = reply_s / 2  # its requests do not slow each other down, so their mix does not matter
        least_s = (STEADY_REPLIES + 0.5) * reply_s
        whole_s = max(least_s, min(longest_s, memory_s + max(wanted_s, 2.5 * memory_s)))
        allowed_s = self._allowed_s(left) if ladder.steady else left.seconds
        if not ladder.steady and aim.fewest:
            whole_s = min(whole_s, max(least_s, self._allowed_s(left)))
        whole_s = min(whole_s, allowed_s - self._start_s)
        if whole_s < max(least_s, earlier_s):
            return None
        warmup_s = min(memory_s, 0.35 * whole_s)
        return _cut_step(size, warmup_s, whole_s - warmup_s)

    def _drained(self, size: int, life_s: float, wanted_s: float, left: Left) -> Step | None:
        """After its window, the load goes on for one request's time and drains for another."""
        clients = self._aim.replicas if self._of_batches else size
        affordable = self._share * left.requests / (size if self._of_batches else 1)
        allowed_s = min(self._allowed_s(left), affordable * life_s / clients)
        warmup_s = max(0.3, life_s)
        ending_s = (2 if clients > 1 else 1) * life_s
        duration_s = min(wanted_s, allowed_s - self._start_s - warmup_s - ending_s)
        if duration_s < max(0.2, 1.2 * life_s):
            return None
        window = Window(round(warmup_s, 3), round(duration_s, 3))
        if self._of_batches:
            return Step(kind=Kind.BATCH, concurrency=clients, batch_size=size, window=window)
        return Step(kind=Kind.SATURATION, concurrency=clients, window=window)

    @property
    def _least_window_s(self) -> float:
        return max(0.5, min(15.0, _WINDOW_SHARE * self._aim.budget_s))

    def _allowed_s(self, left: Left) -> float:
        if not self._ladder.stages:
            return left.seconds
        return min(left.seconds, self._share * self._aim.budget_s - self._spent_s)


def _cut_step(concurrency: int, warmup_s: float, duration_s: float) -> Step:
    window = Window(round(warmup_s, 3), round(duration_s, 3))
    return Step(
        kind=Kind.SATURATION, concurrency=concurrency, window=window, cut_s=round(warmup_s + duration_s + 0.01, 3)
    )


def _is_precise(stage: Stage, share: float) -> bool:
    return stage.throughput_low >= (1 - share) * stage.throughput_rps
