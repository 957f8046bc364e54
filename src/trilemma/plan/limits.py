"""Finds a scheduler's limits, by simulating the levels at which they show.

A limit is adopted only if it explains those levels clearly better than none. What never showed stays unknown.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.plan.equations import QUEUED, Equations
from trilemma.plan.evidence import in_flight
from trilemma.plan.levels import Level, replay
from trilemma.records.table import Floats
from trilemma.twin.settings import Batching, Twin

_MOST_LEVELS, _MOST_WORK = 8, 14_000
_CLEARLY, _LEAST_GAIN = 0.9, 0.2
_FEW_SLOTS = 32
_SCALES = {"ttft": 0.15, "tpot": 0.05, "e2e": 0.05, "rate": 0.03}
LIMITS = ("max_sequences", "max_batch_tokens", "max_kv_tokens")
Change = dict[str, Any]


def misfit(level: Level, figures: dict[str, float]) -> float:
    """It grows only slowly past a few standard errors, so that one level cannot decide."""
    errors = [
        math.log(max(figures.get(key, 1e9), 1e-9) / value) / _SCALES[key.partition(".")[0]]
        for key, value in level.measured.items()
        if not key.endswith(("p90", "p99")) and value > 0
    ]
    return sum(math.log1p(error * error) for error in errors) / max(1, len(errors))


class LimitSearch:
    """`fixed` names what the user has stated."""

    def __init__(self, equations: Equations, twin: Twin, fixed: Collection[str]) -> None:
        self._fixed, self.twin = fixed, twin
        levels, state = equations.levels, equations.measured
        waits = equations.waits(twin, state)
        self._least_kv = int(max((level.inputs + level.outputs).max() for level in levels))
        steps = np.array([level.lengths[1] - 1 for level in levels])
        self._per_ms, self._context = state.per_ms, equations.context
        self._decode_ms = steps * np.nan_to_num(state.tpot)
        # How long a request would take if it did not have to wait.
        self._unhindered_ms = np.where(np.isnan(state.tpot), state.e2e / waits, self._decode_ms + state.ttft / waits)
        inputs = np.array([level.lengths[0] for level in levels])
        self._outside_ms = twin.ttft_offset_ms + twin.ttft_jitter_ms + twin.ttft_token_ms * inputs
        self._most_decoding = max(level.most_decoding for level in levels)
        self._held_ms = np.maximum(self._decode_ms, self._unhindered_ms - self._outside_ms)
        self._queued = np.flatnonzero(waits > np.where(np.isnan(state.ttft), 1.3, 0.75 * QUEUED))
        self._levels = _most_telling(levels, self._queued.tolist(), waits)
        self._tried: dict[Twin, float] = {}

    @property
    def saw_queues(self) -> bool:
        return bool(len(self._queued))

    def first_guess(self) -> Twin:
        if self.saw_queues:
            self._adopt([*self._slots(quickly=True), *self._memory((1.0,))])
        return self.twin

    def refine(self) -> Twin:
        self._adopt(list(self._waits()))
        if self.saw_queues:
            self._adopt(list(self._slots(quickly=False)))
            self._adopt(list(self._memory((1.0,))))
            self._adjust_memory()
            self._adopt(list(self._batch_tokens()))
            for name in ("max_sequences", "max_kv_tokens"):
                if name not in self._fixed and getattr(self.twin, name) is not None:
                    self._drop_unless_needed(name)
        return self.twin

    def score(self, twin: Twin) -> float:
        if twin not in self._tried:
            self._tried[twin] = sum(misfit(level, replay(level, twin).figures) for level in self._levels)
        return self._tried[twin]

    def _adopt(self, changes: Sequence[Change]) -> None:
        twins = [
            msgspec.structs.replace(self.twin, **change) for change in changes if not set(change) & set(self._fixed)
        ]
        if twins:
            best = min(twins, key=self.score)
            is_new = any(getattr(self.twin, name) is None and getattr(best, name) is not None for name in LIMITS)
            if self._is_clearly_better(best, self.twin) if is_new else self.score(best) < self.score(self.twin):
                self.twin = best

    def _is_clearly_better(self, one: Twin, other: Twin) -> bool:
        return self.score(one) < _CLEARLY * self.score(other) - _LEAST_GAIN

    def _drop_unless_needed(self, name: str) -> None:
        if self.twin.batching is not Batching.STATIC:
            without = msgspec.structs.replace(self.twin, **{name: None})
            without = without if without.max_sequences else msgspec.structs.replace(without, turnaround_ms=0.0)
            if not self._is_clearly_better(self.twin, without):
                self.twin = without

    def _adjust_memory(self) -> None:
        """Little's law can be far off for a stage that never became steady, so this walks on while it pays."""
        for factor in (1.15, 1.04) if self.twin.max_kv_tokens else ():
            for _ in range(3):
                before = self.twin
                self._adopt(list(self._memory((1 / factor, factor))))
                if self.twin is before:
                    break

    def _waits(self) -> Iterator[Change]:
        """To a single request, a batch's wait looks like any other delay."""
        if self.twin.batching is Batching.DYNAMIC and "batch_wait_ms" not in self._fixed:
            both_ms = self.twin.ttft_offset_ms + self.twin.batch_wait_ms
            for share in (0.0, 0.4, 0.6, 0.8, 0.95):
                yield {"batch_wait_ms": both_ms * share, "ttft_offset_ms": both_ms * (1 - share)}

    def _slots(self, *, quickly: bool) -> Iterator[Change]:
        """By Little's law. A slot may also be taken for some of the time that passes outside the steps."""
        running = self._per_ms * self._held_ms
        full = self._queued[np.argmax(running[self._queued])]
        least, per_ms = float(running[full]), float(self._per_ms[full])
        seen = self._most_decoding
        if least < 0.8 * running.max() and not seen:
            return
        most = per_ms * float(self._unhindered_ms[full])
        whole_batches = self.twin.batching is not Batching.CONTINUOUS
        most *= 2 if whole_batches else 1  # a slot stays taken until the batch's longest reply ends
        counts = {max(1, round(least)), math.ceil(least), round(most) or 1}
        if not quickly:
            few = range(max(1, math.floor(least)), math.ceil(most) + 1) if most < _FEW_SLOTS else ()
            usual = (n for power in range(1, 15) for n in (2**power, 3 * 2 ** (power - 1)))
            counts |= {*few, *(n for n in usual if 0.93 * least < n < 1.07 * most)}
        counts = {count for count in (*counts, seen) if count >= max(1, 0.9 * seen)}
        for count in sorted(counts if "max_sequences" not in self._fixed else {self.twin.max_sequences or 1}):
            spare_ms = min(count / per_ms - float(self._held_ms[full]), float(self._outside_ms[full]))
            rests = {0.0, *(max(0.0, spare_ms + self.twin.step_ms * by) for by in (-1, -0.5, 0))}
            for rest in sorted(rests) if spare_ms > 0.04 * self._held_ms[full] and not whole_batches else (0.0,):
                yield {"turnaround_ms": rest} | ({} if "max_sequences" in self._fixed else {"max_sequences": count})

    def _memory(self, factors: Sequence[float]) -> Iterator[Change]:
        used = self._per_ms * self._held_ms * self._context
        full = float(used[self._queued].max())
        if full >= 0.8 * used.max():
            for factor in factors:
                yield {"max_kv_tokens": max(self._least_kv, round((self.twin.max_kv_tokens or full) * factor))}

    def _batch_tokens(self) -> Iterator[Change]:
        if self.twin.batching is Batching.CONTINUOUS:
            least = max(512, 2 * float((self._per_ms * self._held_ms).max()))
            yield from ({"max_batch_tokens": size} for size in (512, 2048, 8192, 16384) if size >= least)


def _most_telling(levels: Sequence[Level], queued: list[int], waits: Floats) -> list[Level]:
    """Queued levels of different lengths first, then the busiest of the others, which a limit must leave alone."""
    kinds: dict[tuple[int, int], int] = {}
    ranked = []
    for number in sorted(queued, key=lambda number: -waits[number]):
        kind = (round(math.log2(levels[number].lengths[0])), round(math.log2(levels[number].lengths[1])))
        kinds[kind] = kinds.get(kind, 0) + 1
        ranked.append((kinds[kind], -waits[number], number))
    others = sorted(set(range(len(levels))) - set(queued), key=lambda number: -in_flight(levels[number]))
    chosen, work = list[Level](), 0
    for number in (*(number for *_, number in sorted(ranked)), *others):
        if len(chosen) < 3 or (len(chosen) < _MOST_LEVELS and work + len(levels[number].inputs) <= _MOST_WORK):
            chosen.append(levels[number])
            work += len(levels[number].inputs)
    return chosen
