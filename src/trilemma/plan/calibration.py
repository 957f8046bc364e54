"""From levels to an engine, and from held-out levels to its error."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.statistics import PERCENTILES, percentile
from trilemma.plan.equations import QUEUED, Equations
from trilemma.plan.evidence import has_other_lengths, in_flight
from trilemma.plan.levels import Level, Replay, replay
from trilemma.plan.limits import LimitSearch, misfit
from trilemma.plan.solving import solve
from trilemma.records.table import Floats, Mask
from trilemma.twin.fitted import ErrorSummary, HeldOut, HeldOutStage, estimate_bounds
from trilemma.twin.settings import METRICS, STATISTICS, Batching, Twin

_UNKNOWN: dict[str, Any] = dict.fromkeys(("max_sequences", "max_kv_tokens", "prefix_cache"))
_TELLING_RATIO = 1.25  # by which a cache must shorten a level's time to show there
_FARTHEST_YARDSTICK = 4.0  # times the longest prompts that did not repeat
_FOLDS, _TRIAL_WORK = 8, 15_000
_POOR_FIT, _CLEARLY, _CROWDED = 0.5, 0.75, 1.3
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
    """`stated` are the settings of the engine that are known, from the user or from the server."""
    if "prefix_cache" not in stated:
        stated = {**stated, "prefix_cache": _prefix_cache_from_times(levels, stated)}
    found = _calibrated(levels, stated)
    some = levels[:: math.ceil(sum(own.work for own in found.replays) / _TRIAL_WORK)]
    for change in _other_schedulers(found):
        if found.misfit > _POOR_FIT * len(levels) and not set(change) & set(stated):
            trial = _calibrated(some, {**stated, **change})
            if trial.misfit / len(some) < _CLEARLY * found.misfit / len(levels):
                whole = trial if len(some) == len(levels) else _calibrated(levels, {**stated, **change})
                found = whole if whole.misfit < _CLEARLY * found.misfit else found
    return found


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
        without, residuals = solve(equations, twin, simulated, folds != fold)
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
    statistics = {
        key: ErrorSummary(len(own), round(sum(own) / len(own), 4), max(own)) for key, own in sizes.items() if own
    }
    known = speeds[~np.isnan(speeds)]
    speed = round(math.expm1(max(estimate_bounds(known, np.ones(len(known))))), 4)
    return HeldOut(speed=speed, statistics=statistics, stages=[stages[n] for n in sorted(stages)]), speeds


def _prefix_cache_from_times(levels: Sequence[Level], stated: Mapping[str, Any]) -> bool | None:
    """Returns whether the levels that repeat their input were as quick as a cache makes them, or None if that is open.

    The yardstick is a twin of the other levels alone. One that was fitted to all of them would explain a cache away as
    cheap prefill, and its errors at the other levels would drown what the few sharing ones show.
    """
    sharing = [level for level in levels if level.shares_prefixes]
    others = [level for level in levels if not level.shares_prefixes]
    if not sharing or not others:
        return None
    yardstick = _calibrated(others, stated).twin
    longest_input = max(level.lengths[0] for level in others)
    votes = []
    for level in sharing:
        # The first request finds nothing cached, and would sway the mean of a few.
        key = next((key for key in ("ttft.p50", "ttft.mean", "e2e.p50", "e2e.mean") if level.measured.get(key)), None)
        if key is None or level.lengths[0] > _FARTHEST_YARDSTICK * longest_input:
            continue
        cached = replay(level, msgspec.structs.replace(yardstick, prefix_cache=True)).figures.get(key, math.inf)
        uncached = replay(level, yardstick).figures.get(key, 0.0)
        if uncached > _TELLING_RATIO * cached:
            saved = uncached - level.measured[key]
            votes.append(saved / (uncached - cached))  # 1 if it ran as with a cache, and 0 if as without
    if not votes:
        return None
    vote = float(np.median(votes))
    if vote > 0.6:
        return True
    if vote < 0.3 and has_other_lengths(others):  # one length cannot tell prefill from delays that no cache shortens
        return False
    return None


def _other_schedulers(found: Calibration) -> Iterator[dict[str, Any]]:
    """Times that were fitted for the wrong scheduler hide the right one, so each of these gets a fit of its own."""
    twin, equations = found.twin, found.equations
    most = max(level.most_decoding for level in equations.levels)
    most = most or math.ceil(float(equations.batch(twin, equations.measured).max()) - 0.2)
    if most != twin.max_sequences and max(map(in_flight, equations.levels)) > _CROWDED * most:
        yield {"max_sequences": most}
    yield {"batching": Batching.DYNAMIC}


def _calibrated(levels: Sequence[Level], stated: Mapping[str, Any]) -> Calibration:
    twin = Twin(**(_UNKNOWN | dict(stated)))
    equations = Equations(levels, twin)
    twin = solve(equations, twin, None, lags=False)[0]
    found = _settled(equations, LimitSearch(equations, twin, stated).first_guess(), lags=False)
    if sum(own.work for own in found.replays) < _TRIAL_WORK:
        found = _settled(equations, LimitSearch(equations, found.twin, stated).refine(), lags=False)
    found = _settled(equations, found)
    found = _settled(equations, LimitSearch(equations, found.twin, stated).refine())
    return _settled(equations, _with_jitter(found))


def _settled(equations: Equations, start: Twin | Calibration, *, lags: bool = True) -> Calibration:
    """One round of solving and simulating, unless that makes it clearly worse."""

    def simulated(twin: Twin) -> Calibration:
        return Calibration(twin, equations, [replay(level, twin) for level in equations.levels])

    before = simulated(start) if isinstance(start, Twin) else start
    state = equations.state_of([own.figures for own in before.replays])
    after = simulated(solve(equations, before.twin, state, lags=lags)[0])
    return after if after.misfit <= 1.1 * before.misfit else before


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
