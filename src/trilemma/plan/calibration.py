"""From levels to an engine, and from held-out levels to its error."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trilemma.judge.statistics import PERCENTILES, percentile
from trilemma.plan.equations import QUEUED, Equations
from trilemma.plan.levels import METRICS, STATISTICS, Level, Replay, replay
from trilemma.plan.limits import LimitSearch, misfit
from trilemma.plan.nearby_errors import reach_of
from trilemma.records.table import Floats, Mask
from trilemma.twin.model import Twin
from trilemma.twin.stored import HeldOut, HeldOutStage, Miss

_UNKNOWN: dict[str, Any] = {"max_sequences": None, "max_kv_tokens": None, "max_batch_tokens": 8192}
_FOLDS = 8
_KEYS = [f"{metric}.{name}" for metric in METRICS for name in STATISTICS]
_STRAINED = 3.0  # a step this many times as long as an idle one magnifies every error


class Calibration(NamedTuple):
    twin: Twin
    equations: Equations
    replays: list[Replay]

    @property
    def misfit(self) -> float:
        return sum(misfit(level, own.figures) for level, own in zip(self.equations.levels, self.replays, strict=True))


def calibrate(levels: Sequence[Level], stated: Mapping[str, Any]) -> Calibration:
    """`stated` are settings of the engine that the user knows."""
    shares = any(level.shared is not None and level.cached is None for level in levels)
    shares = shares and "prefix_cache" not in stated
    tries = [_calibrated(levels, {**stated, "prefix_cache": on}) for on in (False, True)] if shares else []
    return min(tries, key=lambda found: found.misfit) if tries else _calibrated(levels, stated)


def held_out(found: Calibration) -> tuple[HeldOut, Floats]:
    """Also each level's error in speed.

    A level is predicted by a twin whose times were fitted without it. The limits are the whole fit's.
    """
    twin, equations, replays = found
    levels, simulated = equations.levels, equations.state_of([own.figures for own in replays])
    folds = np.empty(len(levels), int)
    folds[np.random.default_rng(0).permutation(len(levels))] = np.arange(len(levels)) % _FOLDS
    speeds, stages = np.full(len(levels), np.nan), dict[int, HeldOutStage]()
    batches = equations.batch(twin, equations.measured).round(1).tolist()
    for fold in np.unique(folds):
        without, residuals = equations.solve(twin, simulated, folds != fold)
        for number in np.flatnonzero(folds == fold).tolist():
            level, speeds[number] = levels[number], residuals[number]
            figures, (given, made) = replay(level, without).figures, map(round, level.lengths)
            errors = {
                key: round(min(100.0, max(-0.999, figures[key] / level.measured[key] - 1)), 4)
                for key in _KEYS
                if key in figures and level.measured.get(key)
            }
            stages[number] = HeldOutStage(level.name, given, made, batches[number], errors)
    sizes = {key: [abs(own.errors[key]) for own in stages.values() if key in own.errors] for key in _KEYS}
    statistics = {key: Miss(len(own), round(sum(own) / len(own), 4), max(own)) for key, own in sizes.items() if own}
    known = speeds[~np.isnan(speeds)]
    speed = round(math.expm1(max(reach_of(known, np.ones(len(known))))), 4)
    return HeldOut(speed=speed, statistics=statistics, stages=[stages[n] for n in sorted(stages)]), speeds


def _calibrated(levels: Sequence[Level], stated: Mapping[str, Any]) -> Calibration:
    twin = Twin(**(_UNKNOWN | dict(stated)))
    equations = Equations(levels, twin)
    twin = equations.solve(twin, None)[0]
    found = _settled(equations, LimitSearch(equations, twin, stated).first_guess(), 2)
    search = LimitSearch(equations, found.twin, stated)
    found, batched = _settled(equations, search.refine(), 1), search.other_batching()
    if batched is not None:
        batched = LimitSearch(equations, _settled(equations, batched, 2).twin, {*stated, "batching"}).refine()
        found = min(found, _settled(equations, batched, 1), key=lambda own: own.misfit)
    return _settled(equations, _with_jitter(found), 1)


def _settled(equations: Equations, twin: Twin, rounds: int) -> Calibration:
    """The best of this twin and those that solving and simulating in turn lead to."""
    found = [Calibration(twin, equations, [replay(level, twin) for level in equations.levels])]
    for _ in range(rounds):
        twin = equations.solve(twin, equations.state_of([own.figures for own in found[-1].replays]))[0]
        found.append(Calibration(twin, equations, [replay(level, twin) for level in equations.levels]))
    best = min(found, key=lambda own: own.misfit)
    return found[-1] if found[-1].misfit <= 1.1 * best.misfit else best


def _with_jitter(found: Calibration) -> Twin:
    """Turns some of TTFT's fixed offset into a random one, as far as the tails ask for."""
    twin, equations, replays = found
    pairs = [(level, own) for level, own, calm in zip(equations.levels, replays, _calm(found), strict=True) if calm]

    def tail_misfit(jitter_ms: float) -> float:
        total = 0.0
        for level, own in pairs:
            values = np.sort(own.ttft_ms + jitter_ms * (own.draws - 1))
            for name in STATISTICS[1:] if len(values) and "ttft.mean" in level.measured else ():
                if measured := level.measured.get(f"ttft.{name}"):
                    ratio = (
                        percentile(values, PERCENTILES[name]) / values.mean() * level.measured["ttft.mean"] / measured
                    )
                    total += abs(math.log(max(ratio, 1e-9)))
        return total

    jitter_ms = min((twin.ttft_offset_ms * share / 12 for share in range(13)), key=tail_misfit)
    return msgspec.structs.replace(
        twin, ttft_offset_ms=max(0.0, twin.ttft_offset_ms - jitter_ms), ttft_jitter_ms=jitter_ms
    )


def _calm(found: Calibration) -> Mask:
    """Levels well below saturation, and closed loops that do not queue."""
    state, levels = found.equations.measured, found.equations.levels
    quickest = np.nanmin(state.tpot, initial=np.inf)
    strained = (state.tpot > _STRAINED * quickest) & np.array([not level.concurrency for level in levels])
    calm: Mask = (found.equations.waits(found.twin, state) < QUEUED) & ~strained
    return calm
