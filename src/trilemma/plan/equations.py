"""Finds a twin's times. Simulating every level for every trial value would take minutes, so equations stand in.

For a level, Little's law gives the batch and its prefills from the rate and TPOT. From those, one equation gives the
mean step and another the mean TTFT. They are only roughly right, so they are also applied to a simulation of the same
level, and divided by how wrong they are there. Solving and simulating in turn ends where the simulation itself fits.

Each level's batch is the measured one, so a step that is 2% off counts as 2%, also near saturation, where latency
would magnify it and a few levels would decide the fit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import least_squares

from trilemma.plan.levels import Figures, Level
from trilemma.records.table import Floats, Mask
from trilemma.twin.model import DELAYS, STEP_TIMES, Batching, Twin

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
_LONGEST_LAG = 1.5  # steps, for each of the two kinds
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
QUEUED = 2.0  # TTFT this many times what the steps explain is waiting for room


class State(NamedTuple):
    """Of each level. What was not measured is NaN."""

    tpot: Floats
    ttft: Floats
    e2e: Floats
    per_ms: Floats


class Equations:
    def __init__(self, levels: Sequence[Level], twin: Twin) -> None:
        self.levels = levels
        self._inputs, self._outputs = np.array([level.lengths for level in levels]).T
        hits = [level.hits(twin) for level in levels]
        fresh = [level.inputs - own for level, own in zip(levels, hits, strict=True)]
        self._fresh = np.array([own.mean() for own in fresh])
        self._spread = np.array([np.quantile(own, _QUANTILES) for own in fresh]).T
        self._spread /= self._spread.mean(axis=0)
        self._pairs = np.array([(new * (old + new / 2)).mean() for new, old in zip(fresh, hits, strict=True)])
        self.context = np.array([level.context for level in levels])
        self._clients = np.array([level.concurrency or np.inf for level in levels])
        self._burstiness = np.array([level.burstiness for level in levels])
        self._requests = np.array([max(1, level.requests) for level in levels])
        self._decodes = self._outputs > 1.5
        self.measured = self.state_of([level.measured for level in levels])

    def state_of(self, figures: Sequence[Figures]) -> State:
        """From the same statistics as were measured, so that a simulation's compares with the measurement's."""
        return State(*np.array([_state(level, own) for level, own in zip(self.levels, figures, strict=True)]).T)

    def batch(self, twin: Twin, state: State) -> Floats:
        """The mean number of decoding requests that one of them finds, itself included."""
        others = state.per_ms * (self._outputs - 1) * self._step_of(state) * (1 - 1 / self._clients)
        batch: Floats = np.clip(others + self._burstiness, 1, twin.max_sequences or np.inf)
        return np.asarray(np.minimum(batch, np.maximum(1, (twin.max_kv_tokens or np.inf) / self.context)))

    def waits(self, twin: Twin, state: State) -> Floats:
        """Each level's time to its first token, or else its total time, over what steps and delays explain."""
        step, inside, outside = self._terms(twin, state)
        whole = state.e2e / (inside + outside + (self._outputs - 1) * step)
        return np.nan_to_num(np.where(np.isnan(state.ttft), whole, state.ttft / (inside + outside)), nan=np.inf)

    def solve(
        self, twin: Twin, simulated: State | None, rows: Mask | None = None, *, lags: bool = True
    ) -> tuple[Twin, Floats]:
        """Fits to `rows`, and gives every level's error in speed. `simulated` is what this twin did.

        The `lags` of a busy engine could pass for a queue, so they are left out until the limits are known.
        """
        residuals = _Residuals(self, twin, simulated)
        kept = np.tile(np.ones(len(self.levels), np.bool_) if rows is None else rows, 3) & (residuals.weights > 0)
        scales, prices = residuals.scales(), np.array([_PRICES[name] for name in _NAMES])
        shapes = np.tile(np.round(np.log2(self._inputs)) * 64 + np.round(np.log2(self._outputs)), (3, 1))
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
        fullest = float(np.max(self.batch(twin, self.measured) / np.fmax(1e-6, self._step_of(self.measured))))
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

    def _step_of(self, state: State) -> Floats:
        guess = np.where(self._decodes, state.e2e / self._outputs, np.fmin(state.ttft, state.e2e) / 2)
        return np.nan_to_num(np.where(np.isnan(state.tpot), guess, state.tpot))

    def _terms(self, twin: Twin, state: State) -> tuple[Floats, Floats, Floats]:
        """The mean step, and the parts of TTFT inside the engine and outside it."""
        batch, company = self.batch(twin, state), 1 - 1 / self._clients
        alone = twin.max_sequences == 1
        others = (batch - self._burstiness) * self._decodes * (batch > 1)
        busy = np.minimum(1, others)
        prompts = state.per_ms * self._step_of(state) * company * (not alone)
        prompts = prompts * np.where(self._decodes, np.maximum(self._burstiness, 1 - 1 / batch), 1)
        room = max(1.0, float(twin.max_batch_tokens or np.inf)) if twin.chunked_prefill else np.inf
        chunks = np.maximum(1, self._fresh / room)
        mixed = np.clip(prompts * chunks, 1e-9, 1)
        together = np.clip(prompts / mixed, 1 / chunks, twin.max_sequences or np.inf)

        def plain(rows: Floats) -> Floats:
            each = twin.decode_ms + twin.context_ms * self.context
            surplus = twin.prefill_ms * _hinge(rows - twin.free_tokens)
            return np.asarray(twin.step_ms + each * rows + twin.batch_ms * (np.sqrt(np.maximum(1, rows)) - 1) + surplus)

        def prefill(rows: Floats) -> Floats:
            tokens = _hinge(rows + together * self._fresh * self._spread - twin.free_tokens).mean(axis=0)
            tokens = tokens - _hinge(rows - twin.free_tokens)
            return np.asarray(
                twin.prefill_step_ms + twin.prefill_ms * tokens + twin.attention_ms * together * self._pairs
            )

        step = plain(batch) + mixed * prefill(batch) * (twin.batching is Batching.CONTINUOUS)
        own, between = plain(others) + prefill(others), plain(others)
        prefilling = np.clip(state.per_ms * own * company / together, 0, 1) * np.maximum(self._burstiness, mixed**4)
        inside = chunks * own + (prefilling * own + (1 - prefilling) * busy * between) / 2 * (not alone)
        fixed = twin.ttft_offset_ms + twin.ttft_jitter_ms + twin.batch_wait_ms * (twin.batching is Batching.DYNAMIC)
        lag = twin.ttft_request_ms * others + twin.ttft_steps * busy * step
        return step, inside, fixed + twin.ttft_token_ms * self._inputs + lag


class _Residuals:
    """Three for each level, as logarithms: of its step, its TTFT, and its total time where those two are not known."""

    def __init__(self, equations: Equations, twin: Twin, simulated: State | None) -> None:
        self._equations, self._twin, measured = equations, twin, equations.measured
        self._state, count = measured, len(equations.levels)
        self._step_factor = self._inside_factor = np.ones(count)
        # Before there is a twin to ask, a level is taken as queued if its TTFT is far above that of its quickest peer.
        waits = _against_the_quickest(equations) if simulated is None else equations.waits(twin, measured)
        if simulated is not None:
            step, inside, outside = equations._terms(twin, simulated)
            self._step_factor = np.nan_to_num(simulated.tpot / step, nan=1.0)
            first = np.where(np.isnan(simulated.ttft), simulated.e2e - (equations._outputs - 1) * step, simulated.ttft)
            self._inside_factor = np.clip(np.nan_to_num((first - outside) / inside, nan=1.0), 0.3, None)
            waits = np.fmax(waits, equations.waits(twin, simulated))
        calm = np.clip(1.5 / waits, 0.02, 1) ** np.where(np.isfinite(equations._clients), 1, 2)
        few, outside_share = 1 / equations._requests, np.full(count, 0.3)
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
            typical = float(np.median(self._equations._step_of(self._state)))
            floor = msgspec.structs.replace(nothing, step_ms=typical) if name == "ttft_steps" else nothing
            added = self._predicted(msgspec.structs.replace(floor, **{name: 1.0})) - self._predicted(floor)
            most = float(np.nanmax(np.where(self._observed > 0, added / self._observed, 0.0)))
            scales.append(1 / most if most > 1e-12 else 1e-12)
        return np.array([*scales, _FREE_TOKENS_SCALE])

    def _predicted(self, twin: Twin) -> Floats:
        step, inside, outside = self._equations._terms(twin, self._state)
        step, first = step * self._step_factor, inside * self._inside_factor + outside
        return np.array([step, first, first + (self._equations._outputs - 1) * step])


def _state(level: Level, figures: Figures) -> tuple[float, float, float, float]:
    def central(metric: str) -> float:
        name = next((key for key in (f"{metric}.mean", f"{metric}.p50") if key in level.measured), "")
        return figures.get(name, np.nan)

    tpot, ttft, e2e, steps = central("tpot"), central("ttft"), central("e2e"), level.lengths[1] - 1
    if steps < 0.5:
        tpot, ttft = np.nan, e2e if np.isnan(ttft) else ttft
    elif np.isnan(tpot) and e2e > ttft:
        tpot = (e2e - ttft) / steps
    if np.isnan(e2e):
        e2e = ttft + np.nan_to_num(tpot) * steps
    rate = figures.get("rate", np.nan) if "rate" in level.measured else level.rate
    return tpot, ttft, e2e, rate / 1000 if rate else (level.concurrency or 1) / e2e


def _against_the_quickest(equations: Equations) -> Floats:
    state, inputs = equations.measured, equations._inputs
    first = np.where(np.isnan(state.ttft), state.e2e / equations._outputs, state.ttft)
    longer = np.maximum(1, inputs[:, None] / inputs[None, :])
    unqueued = np.nanmin(first[None, :] * longer, axis=1) + 2 * np.nan_to_num(state.tpot)
    return np.asarray(np.nan_to_num(first / unqueued, nan=1.0))


def _with(twin: Twin, values: Floats) -> Twin:
    return msgspec.structs.replace(twin, **dict(zip(_NAMES, values.tolist(), strict=True)))


def _hinge(values: Floats) -> Floats:
    """max(0, x), rounded a little, as a batch that varies rounds it."""
    return np.asarray(np.logaddexp(0, values))
