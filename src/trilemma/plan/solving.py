"""Finds a twin's times. Simulating every level for every trial value would take minutes, so equations stand in.

They are also applied to a simulation of the same level, and divided by how wrong they are there. Solving and simulating
in turn ends where the simulation itself fits.

Each level's batch is the measured one, so a step that is 2% off counts as 2%, also near saturation, where latency
would magnify it and a few levels would decide the fit.
"""

import msgspec
import numpy as np
from scipy.optimize import least_squares

from trilemma.plan.equations import QUEUED, Equations, State
from trilemma.records.table import Floats, Mask
from trilemma.twin.settings import DELAYS, STEP_TIMES, Twin

_NAMES = (*STEP_TIMES, *DELAYS, "free_tokens")
# What it costs, in standard errors, for a term to make up a level's whole time. The data must ask for the dear ones.
_PRICES = dict.fromkeys(_NAMES, 4.0) | {"step_ms": 0.0, "prefill_ms": 0.1, "decode_ms": 0.3, "context_ms": 0.3}
_PRICES |= {"ttft_offset_ms": 0.3, "ttft_token_ms": 1.0, "attention_ms": 0.0, "free_tokens": 0.6}
_FREE_TOKENS_SCALE = 200.0
_STEP_NOISE, _OUTSIDE_NOISE = 0.025, 0.25
_SHARED_ERROR = 0.5  # levels of one shape are measured together, and so share much of the server's drift
# In a transformer of width d, a pair of tokens costs about 1 / 6d of a token. The widths in use lie about this one.
_PAIR_SHARE, _PAIR_DOUBT = 1 / (6 * 4096), 0.7
_TOKENS, _PAIRS = map(_NAMES.index, ("prefill_ms", "attention_ms"))
_QUEUED_WEIGHT = 0.3  # the steps of such a level depend on the limits too, and hold preemptions
_NO_TIME_MS = 1e-6
_LONGEST_LAG = 1.5  # steps, for each of the two kinds


def solve(
    equations: Equations, twin: Twin, simulated: State | None, rows: Mask | None = None, *, lags: bool = True
) -> tuple[Twin, Floats]:
    """Fits to `rows`, and gives every level's error in speed. `simulated` is what this twin did.

    The `lags` of a busy engine could pass for a queue, so they are left out until the limits are known.
    """
    residuals = _Residuals(equations, twin, simulated)
    kept = np.tile(np.ones(len(equations.levels), np.bool_) if rows is None else rows, 3) & (residuals.weights > 0)
    scales, prices = residuals.scales(), np.array([_PRICES[name] for name in _NAMES])
    shapes = np.tile(np.round(np.log2(equations.inputs)) * 64 + np.round(np.log2(equations.outputs)), (3, 1))
    groups = np.unique((shapes + 4096 * np.arange(3)[:, None]).ravel()[kept], return_inverse=True)[1]

    def twin_of(values: Floats) -> Twin:
        times = np.minimum(values * scales, 1e7)
        times[_PAIRS] = times[_TOKENS] * _PAIR_SHARE * values[_PAIRS]
        return _with(twin, times)

    def misfit(values: Floats) -> Floats:
        own = (residuals.of(twin_of(values)) * residuals.weights)[kept]
        shared = (np.bincount(groups, np.clip(own, -3, 3)) / np.bincount(groups))[groups]
        pairs = np.log(values[_PAIRS] + 1e-9) / _PAIR_DOUBT
        return np.concatenate([own - _SHARED_ERROR * shared, values * prices, [pairs]])

    warm = np.array([getattr(twin, name) for name in _NAMES]) / scales + 0.01
    few_free, many_free = (np.array([*[0.2] * (len(_NAMES) - 1), free]) for free in (0.05, 1.0))
    starts = [few_free, many_free if simulated is None else warm]
    for start in starts:
        start[_PAIRS] = 1.0
    fullest = float(
        np.max(equations.batch(twin, equations.measured) / np.fmax(1e-6, equations.step_of(equations.measured)))
    )
    longest = {"ttft_steps": _LONGEST_LAG * lags, "ttft_request_ms": _LONGEST_LAG * lags / fullest}
    highest = np.array([longest.get(name, np.inf) for name in _NAMES]) / scales + 1e-6
    tries = (
        least_squares(
            misfit,
            np.minimum(start, highest / 2),
            bounds=(0, highest),
            loss="soft_l1",
            xtol=1e-4,
            ftol=1e-4,
            max_nfev=40,
        )
        for start in starts
    )
    best = min(tries, key=lambda found: found.cost).x
    solved = twin_of(np.where(best < 1e-3, 0.0, best))
    step, first, whole = np.where(residuals.weights > 0, residuals.of(solved), np.nan).reshape(3, -1)
    return solved, np.where(np.isnan(step), np.where(np.isnan(whole), first, whole), step)


class _Residuals:
    """Three for each level, as logarithms: of its step, its TTFT, and its total time where those two are not known."""

    def __init__(self, equations: Equations, twin: Twin, simulated: State | None) -> None:
        self._equations, self._twin, measured = equations, twin, equations.measured
        self._state, count = measured, len(equations.levels)
        self._step_factor = self._inside_factor = np.ones(count)
        # Before there is a twin to ask, a level is taken as queued if its TTFT is far above that of its quickest peer.
        waits = _against_the_quickest(equations) if simulated is None else equations.waits(twin, measured)
        if simulated is not None:
            step, inside, outside = equations.terms(twin, simulated)
            self._step_factor = _factor(simulated.tpot, step)
            first = np.where(np.isnan(simulated.ttft), simulated.e2e - (equations.outputs - 1) * step, simulated.ttft)
            self._inside_factor = np.maximum(_factor(first - outside, inside), 0.3)
            waits = np.fmax(waits, equations.waits(twin, simulated))
        calm = np.clip(1.5 / waits, 0.02, 1) ** np.where(np.isfinite(equations.clients), 1, 2)
        few, outside_share = 1 / equations.requests, np.full(count, 0.3)
        if simulated is not None:
            outside_share = outside / (inside + outside)
        first_noise = _STEP_NOISE**2 + (_OUTSIDE_NOISE * outside_share) ** 2
        noise = np.sqrt([_STEP_NOISE**2 + 0.01 * few, first_noise + 0.09 * few, _STEP_NOISE**2 + 0.04 * few])
        self._observed = np.array([measured.tpot, measured.ttft, measured.e2e])
        self._observed[2, ~np.isnan(measured.ttft)] = np.nan
        weights = np.array([np.where(waits > QUEUED, _QUEUED_WEIGHT, 1.0), calm, calm]) / noise
        self.weights: Floats = np.where(self._observed > 0, weights, 0.0).ravel()

    def of(self, twin: Twin) -> Floats:
        return np.asarray(np.nan_to_num(np.log(np.maximum(self._predicted(twin), 1e-9) / self._observed).ravel()))

    def scales(self) -> Floats:
        """For each term, the value at which it alone makes up the whole time of some level."""
        nothing = _with(self._twin, np.zeros(len(_NAMES)))
        scales = []
        for name in _NAMES[:-1]:
            typical = float(np.median(self._equations.step_of(self._state)))
            floor = msgspec.structs.replace(nothing, step_ms=typical) if name == "ttft_steps" else nothing
            added = self._predicted(msgspec.structs.replace(floor, **{name: 1.0})) - self._predicted(floor)
            most = float(np.nanmax(np.where(self._observed > 0, added / self._observed, 0.0)))
            scales.append(1 / most if most > 1e-12 else 1e-12)
        return np.array([*scales, _FREE_TOKENS_SCALE])

    def _predicted(self, twin: Twin) -> Floats:
        step, inside, outside = self._equations.terms(twin, self._state)
        step, first = step * self._step_factor, inside * self._inside_factor + outside
        return np.array([step, first, first + (self._equations.outputs - 1) * step])


def _factor(simulated_ms: Floats, equated_ms: Floats) -> Floats:
    """Noisy data can give a twin in which a part takes no time, such as a lone request's prefill."""
    return np.asarray(np.nan_to_num(simulated_ms / np.where(equated_ms > _NO_TIME_MS, equated_ms, np.nan), nan=1.0))


def _against_the_quickest(equations: Equations) -> Floats:
    state, inputs = equations.measured, equations.inputs
    first = np.where(np.isnan(state.ttft), state.e2e / equations.outputs, state.ttft)
    longer = np.maximum(1, inputs[:, None] / inputs[None, :])
    unqueued = np.nanmin(first[None, :] * longer, axis=1) + 2 * np.nan_to_num(state.tpot)
    return np.asarray(np.nan_to_num(first / unqueued, nan=1.0))


def _with(twin: Twin, values: Floats) -> Twin:
    return msgspec.structs.replace(twin, **dict(zip(_NAMES, values.tolist(), strict=True)))
