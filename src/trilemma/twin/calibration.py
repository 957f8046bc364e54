"""Finds the times and limits of a twin that explain measured load levels, and cross-validates them.

Simulating every level for every trial value would take minutes, so three parts share the work:

- `LevelEquations` give each level's mean step and mean TTFT. They are quick, and only roughly right.
- `solve_times` fits the twin's times to those equations by least squares. It first applies the equations to a
  simulation of each level, and divides by how wrong they are there. Solving and simulating in turn thus ends where the
  simulation itself fits.
- `_LimitSearch` finds the scheduler's limits by simulating the levels at which they show. It adopts a limit only if
  that explains them clearly better than none. A limit that never showed stays unknown.

The equations take each level's batch from the measurement, so a step that is 2% off counts as 2% near saturation too.
Latency would magnify it there, and a few levels would decide the fit.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from trilemma.analysis.statistics import PERCENTILES, percentile
from trilemma.records.table import Floats, Mask
from trilemma.twin.fitted import ErrorSummary, HeldOut, HeldOutStage, estimate_bounds
from trilemma.twin.levels import Figures, Level, LevelReplay, replay
from trilemma.twin.settings import (
    DELAYS,
    MAX_TIME_MS,
    METRICS,
    STATISTICS,
    STEP_TIMES,
    Batching,
    Twin,
    TwinOverrides,
)

QUEUED_RATIO = 2.0  # a TTFT this many times what the steps explain means that requests wait for room

_UNKNOWN_UNTIL_SHOWN: TwinOverrides = {"max_sequences": None, "max_kv_tokens": None, "prefix_cache": None}
_TRIAL_REQUESTS = 15_000  # simulated in one round of a trial fit
_POOR_MISFIT = 0.5  # for each level, above which other schedulers are tried
_BETTER_SCHEDULER = 0.75  # the share of the misfit that another scheduler must get below
_CROWDED = 1.3  # requests in flight over requests that decode, from which a limit on sequences is likely
_OTHER_LENGTH = 1.5
_CACHE_SHOWS = 1.25  # the factor by which a cache must shorten a level's time to show there
_MAX_LENGTH_EXTRAPOLATION = 4.0
_STRAINED_STEP = 3.0  # a step this many times as long as an idle one magnifies every error
_JITTER_STEPS = 12
_FOLDS = 8
_VALIDATED_FIGURES = [f"{metric}.{statistic}" for metric in METRICS for statistic in STATISTICS]
_USUAL_ERRORS = {"ttft": 0.15, "tpot": 0.05, "e2e": 0.05, "rate": 0.03}  # the standard errors of a level's figures


class Calibration(NamedTuple):
    """A twin, the equations of its levels, and its replay of each."""

    twin: Twin
    equations: "LevelEquations"
    replays: list[LevelReplay]

    @classmethod
    def simulate(cls, twin: Twin, equations: "LevelEquations") -> "Calibration":
        """Replays every level on a twin."""
        return cls(twin, equations, [replay(level, twin) for level in equations.levels])

    @property
    def misfit(self) -> float:
        """How far the replays are from the measurements."""
        pairs = zip(self.equations.levels, self.replays, strict=True)
        return sum(_level_misfit(level, replayed.figures) for level, replayed in pairs)

    @property
    def simulated_means(self) -> "LevelMeans":
        """The replays' means."""
        return self.equations.means_of([replayed.figures for replayed in self.replays])

    @property
    def simulated_requests(self) -> int:
        """The requests in all replays, which says how long one round takes."""
        return sum(replayed.simulated_requests for replayed in self.replays)


def calibrate(levels: Sequence[Level], known: TwinOverrides) -> Calibration:
    """Returns the twin that best explains the levels. `known` has the settings that the user or the server gave."""
    if "prefix_cache" not in known:
        known = known | {"prefix_cache": _infer_prefix_cache(levels, known)}
    best = _fit_scheduler(levels, known)
    trial_levels = levels[:: math.ceil(best.simulated_requests / _TRIAL_REQUESTS)]
    for change in _other_schedulers(best):
        if best.misfit <= _POOR_MISFIT * len(levels) or change.keys() & known.keys():
            continue
        trial = _fit_scheduler(trial_levels, known | change)
        if trial.misfit / len(trial_levels) >= _BETTER_SCHEDULER * best.misfit / len(levels):
            continue
        if len(trial_levels) < len(levels):
            trial = _fit_scheduler(levels, known | change)
        if trial.misfit < _BETTER_SCHEDULER * best.misfit:
            best = trial
    return best


def cross_validate(calibration: Calibration) -> tuple[HeldOut, Floats]:
    """Predicts each level with times that were fitted without it. The limits stay those of the whole fit.

    Returns the errors, and each level's error in speed as a logarithm.
    """
    twin, equations, _ = calibration
    levels = equations.levels
    simulated = calibration.simulated_means
    batch_sizes = equations.batch_sizes(twin, equations.measured).round(1).tolist()
    folds = np.empty(len(levels), int)
    folds[np.random.default_rng(0).permutation(len(levels))] = np.arange(len(levels)) % _FOLDS
    speed_errors = np.full(len(levels), np.nan)
    stages = {}
    for fold in np.unique(folds):
        fold_twin, fold_errors = solve_times(equations, twin, simulated, folds != fold)
        for position in np.flatnonzero(folds == fold).tolist():
            speed_errors[position] = fold_errors[position]
            stages[position] = _predict_held_out(levels[position], fold_twin, batch_sizes[position])

    statistics = {}
    for key in _VALIDATED_FIGURES:
        sizes = [abs(stage.errors[key]) for stage in stages.values() if key in stage.errors]
        if sizes:
            statistics[key] = ErrorSummary(stages=len(sizes), mean=round(sum(sizes) / len(sizes), 4), worst=max(sizes))
    known_errors = speed_errors[~np.isnan(speed_errors)]
    speed_bounds = estimate_bounds(known_errors, np.ones(len(known_errors)))
    held_out = HeldOut(
        speed=round(math.expm1(max(speed_bounds)), 4),
        statistics=statistics,
        stages=[stages[position] for position in sorted(stages)],
    )
    return held_out, speed_errors


def _predict_held_out(level: Level, twin: Twin, batch_size: float) -> HeldOutStage:
    predicted = replay(level, twin).figures
    errors = {
        key: round(min(100.0, max(-0.999, predicted[key] / level.measured[key] - 1)), 4)
        for key in _VALIDATED_FIGURES
        if key in predicted and level.measured.get(key)
    }
    return HeldOutStage(level.name, round(level.mean_input), round(level.mean_output), batch_size, errors)


def has_several_lengths(levels: Sequence[Level]) -> bool:
    """Returns whether the levels' prompts differ enough to tell the cost of a token from that of a request."""
    mean_inputs = [level.mean_input for level in levels]
    return max(mean_inputs) >= _OTHER_LENGTH * min(mean_inputs)


def _fit_scheduler(levels: Sequence[Level], known: TwinOverrides) -> Calibration:
    """Fits times and limits in turn, for one kind of batching."""
    twin = Twin(**_UNKNOWN_UNTIL_SHOWN | known)
    equations = LevelEquations(levels, twin)

    def refit(start: Twin, *, with_lags: bool) -> Calibration:
        return _refit_times(Calibration.simulate(start, equations), with_lags=with_lags)

    twin, _ = solve_times(equations, twin, None, with_lags=False)
    calibration = refit(_LimitSearch(equations, twin, known).first_guess(), with_lags=False)
    if calibration.simulated_requests < _TRIAL_REQUESTS:
        calibration = refit(_LimitSearch(equations, calibration.twin, known).refine(), with_lags=False)
    calibration = _refit_times(calibration, with_lags=True)
    calibration = refit(_LimitSearch(equations, calibration.twin, known).refine(), with_lags=True)
    return refit(_fit_jitter(calibration), with_lags=True)


def _refit_times(before: Calibration, *, with_lags: bool) -> Calibration:
    """Runs one round of solving and simulating, and keeps it unless it is clearly worse."""
    twin, _ = solve_times(before.equations, before.twin, before.simulated_means, with_lags=with_lags)
    after = Calibration.simulate(twin, before.equations)
    return after if after.misfit <= 1.1 * before.misfit else before


def _level_misfit(level: Level, figures: Figures) -> float:
    """Returns a replay's misfit. It grows only slowly past a few standard errors, so that one level cannot decide."""
    errors = [
        math.log(max(figures.get(key, 1e9), 1e-9) / measured) / _USUAL_ERRORS[key.partition(".")[0]]
        for key, measured in level.measured.items()
        if not key.endswith(("p90", "p99")) and measured > 0
    ]
    return sum(math.log1p(error * error) for error in errors) / max(1, len(errors))


def _other_schedulers(calibration: Calibration) -> Iterator[TwinOverrides]:
    """Yields the schedulers that need a fit of their own, since times that were fitted for the wrong one hide them."""
    twin, equations, _ = calibration
    largest_batch = max(level.peak_decoding for level in equations.levels)
    if not largest_batch:
        largest_batch = math.ceil(float(equations.batch_sizes(twin, equations.measured).max()) - 0.2)
    most_in_flight = max(level.in_flight for level in equations.levels)
    if largest_batch != twin.max_sequences and most_in_flight > _CROWDED * largest_batch:
        yield {"max_sequences": largest_batch}
    yield {"batching": Batching.DYNAMIC}


def _infer_prefix_cache(levels: Sequence[Level], known: TwinOverrides) -> bool | None:
    """Returns whether the levels that repeat their input were as quick as a cache makes them, or None if that is open.

    The baseline is a twin of the other levels alone. One that was fitted to all of them would explain a cache away as
    cheap prefill, and its errors at the other levels would drown what the few sharing ones show.
    """
    sharing = [level for level in levels if level.shares_prefixes]
    others = [level for level in levels if not level.shares_prefixes]
    if not sharing or not others:
        return None
    baseline = _fit_scheduler(others, known).twin
    longest_input = max(level.mean_input for level in others)
    votes = []  # 1 for a level that ran as with a cache, and 0 as without
    for level in sharing:
        # The first request finds nothing cached and would sway the mean of a few, so a median is better.
        key = next((key for key in ("ttft.p50", "ttft.mean", "e2e.p50", "e2e.mean") if level.measured.get(key)), None)
        if key is None or level.mean_input > _MAX_LENGTH_EXTRAPOLATION * longest_input:
            continue
        cached_ms = replay(level, replace(baseline, prefix_cache=True)).figures.get(key, math.inf)
        uncached_ms = replay(level, baseline).figures.get(key, 0.0)
        if uncached_ms > _CACHE_SHOWS * cached_ms:
            votes.append((uncached_ms - level.measured[key]) / (uncached_ms - cached_ms))
    if not votes:
        return None
    vote = float(np.median(votes))
    if vote > 0.6:
        return True
    if vote < 0.3 and has_several_lengths(others):  # one length cannot tell prefill from delays that no cache shortens
        return False
    return None


def _fit_jitter(calibration: Calibration) -> Twin:
    """Turns as much of TTFT's fixed offset into a random delay as best explains the tails of the calm levels."""
    twin, equations, replays = calibration
    measured = equations.measured
    is_open_loop = ~np.isfinite(equations.clients)
    is_strained = is_open_loop & (measured.tpot > _STRAINED_STEP * np.nanmin(measured.tpot, initial=np.inf))
    is_calm = (equations.wait_ratios(twin, measured) < QUEUED_RATIO) & ~is_strained

    def tail_misfit(jitter_ms: float) -> float:
        total = 0.0
        for position in np.flatnonzero(is_calm).tolist():
            figures = equations.levels[position].measured
            ttft_ms = np.sort(replays[position].ttft_ms + jitter_ms * (replays[position].jitters - 1))
            if not len(ttft_ms) or "ttft.mean" not in figures:
                continue
            for name in STATISTICS[1:]:
                if figures.get(f"ttft.{name}"):
                    predicted_ms = percentile(ttft_ms, PERCENTILES[name]) / ttft_ms.mean() * figures["ttft.mean"]
                    total += abs(math.log(max(predicted_ms / figures[f"ttft.{name}"], 1e-9)))
        return total

    candidates_ms = [twin.ttft_offset_ms * step / _JITTER_STEPS for step in range(_JITTER_STEPS + 1)]
    jitter_ms = min(candidates_ms, key=tail_misfit)
    return replace(twin, ttft_offset_ms=max(0.0, twin.ttft_offset_ms - jitter_ms), ttft_jitter_ms=jitter_ms)


# The equations

_PROMPT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


class LevelMeans(NamedTuple):
    """Each level's mean latencies in milliseconds, and its requests per millisecond. What was not measured is NaN."""

    tpot: Floats
    ttft: Floats
    e2e: Floats
    per_ms: Floats


class LatencyTerms(NamedTuple):
    """Each level's mean step, and the parts of its mean TTFT that pass inside the engine and outside it."""

    step_ms: Floats
    inside_ms: Floats
    outside_ms: Floats


class LevelEquations:
    """Gives all levels' mean latencies on a twin, without a simulation. Each array has one value for each level.

    Little's law gives a level's batch and its prefills from its rate and TPOT. The twin's step formula does the rest.
    """

    def __init__(self, levels: Sequence[Level], twin: Twin) -> None:
        self.levels = levels
        self.input_tokens = np.array([level.mean_input for level in levels])
        self.output_tokens = np.array([level.mean_output for level in levels])
        self.context_tokens = np.array([level.mean_context for level in levels])
        self.clients = np.array([level.concurrency or np.inf for level in levels])
        self.requests = np.array([max(1, level.requests) for level in levels])
        self.measured = self.means_of([level.measured for level in levels])
        self._burstiness = np.array([level.burstiness for level in levels])
        self._decodes = self.output_tokens > 1.5

        prefill_tokens = []
        quantiles = []
        attention_pairs = []
        for level in levels:
            cached = level.cache_hits(twin)[level.typical]
            uncached = level.input_tokens[level.typical] - cached
            prefill_tokens.append(uncached.mean())
            quantiles.append(np.quantile(uncached, _PROMPT_QUANTILES))
            attention_pairs.append((uncached * (cached + uncached / 2)).mean())
        self._prefill_tokens = np.array(prefill_tokens)
        self._attention_pairs = np.array(attention_pairs)
        self._prefill_spread = np.array(quantiles).T  # a row for each quantile, as a multiple of their mean
        self._prefill_spread /= self._prefill_spread.mean(axis=0)

    def means_of(self, figures: Sequence[Figures]) -> LevelMeans:
        """Returns the means in these figures, from the same statistics as were measured, so that the two compare."""
        rows = [_level_means(level, values) for level, values in zip(self.levels, figures, strict=True)]
        return LevelMeans(*np.array(rows).T)

    def observed_step_ms(self, means: LevelMeans) -> Floats:
        """Returns the TPOT, or a guess at the mean step where there is none."""
        guess = np.where(self._decodes, means.e2e / self.output_tokens, np.fmin(means.ttft, means.e2e) / 2)
        return np.nan_to_num(np.where(np.isnan(means.tpot), guess, means.tpot))

    def batch_sizes(self, twin: Twin, means: LevelMeans) -> Floats:
        """Returns the mean number of decoding requests that one of them finds, itself included."""
        others = means.per_ms * (self.output_tokens - 1) * self.observed_step_ms(means) * (1 - 1 / self.clients)
        within_slots = np.clip(others + self._burstiness, 1, twin.max_sequences or np.inf)
        fit_in_memory = np.maximum(1, (twin.max_kv_tokens or np.inf) / self.context_tokens)
        return np.asarray(np.minimum(within_slots, fit_in_memory))

    def wait_ratios(self, twin: Twin, means: LevelMeans) -> Floats:
        """Returns the TTFT, or else the total time, as a multiple of what the steps and the delays explain."""
        terms = self.latency_terms(twin, means)
        ttft_ms = terms.inside_ms + terms.outside_ms
        e2e_ms = ttft_ms + (self.output_tokens - 1) * terms.step_ms
        return np.nan_to_num(np.where(np.isnan(means.ttft), means.e2e / e2e_ms, means.ttft / ttft_ms), nan=np.inf)

    def latency_terms(self, twin: Twin, means: LevelMeans) -> LatencyTerms:
        """Returns the twin's mean step and TTFT under the loads that these means show."""
        batch = self.batch_sizes(twin, means)
        from_others = 1 - 1 / self.clients  # the share of the arrivals that are not this client's
        others = np.where(self._decodes & (batch > 1), batch - self._burstiness, 0.0)  # decoding when a request arrives
        busy_share = np.minimum(1, others)
        has_one_slot = twin.max_sequences == 1

        prompts_per_step = means.per_ms * self.observed_step_ms(means) * from_others
        prompts_per_step *= np.where(self._decodes, np.maximum(self._burstiness, 1 - 1 / batch), 1)
        if has_one_slot:
            prompts_per_step *= 0.0
        chunk_tokens = (twin.max_batch_tokens or np.inf) if twin.chunked_prefill else np.inf
        chunks = np.maximum(1, self._prefill_tokens / chunk_tokens)
        prefill_share = np.clip(prompts_per_step * chunks, 1e-9, 1)  # of the steps
        prompts_per_prefill = np.clip(prompts_per_step / prefill_share, 1 / chunks, twin.max_sequences or np.inf)

        step_ms = self._decode_ms(twin, batch)
        if twin.batching is Batching.CONTINUOUS:
            step_ms = step_ms + prefill_share * self._prefill_ms(twin, batch, prompts_per_prefill)

        # A request waits for half of the step that is under way, and then takes one step for each chunk of its prompt.
        decode_step_ms = self._decode_ms(twin, others)
        prefill_step_ms = decode_step_ms + self._prefill_ms(twin, others, prompts_per_prefill)
        inside_ms = chunks * prefill_step_ms
        if not has_one_slot:
            finds_prefill = np.clip(means.per_ms * prefill_step_ms * from_others / prompts_per_prefill, 0, 1)
            finds_prefill *= np.maximum(self._burstiness, prefill_share**4)
            inside_ms += (finds_prefill * prefill_step_ms + (1 - finds_prefill) * busy_share * decode_step_ms) / 2

        fixed_ms = twin.ttft_offset_ms + twin.ttft_jitter_ms
        if twin.batching is Batching.DYNAMIC:
            fixed_ms += twin.batch_wait_ms
        lag_ms = twin.ttft_request_ms * others + twin.ttft_steps * busy_share * step_ms
        return LatencyTerms(step_ms, inside_ms, fixed_ms + twin.ttft_token_ms * self.input_tokens + lag_ms)

    def _decode_ms(self, twin: Twin, batch: Floats) -> Floats:
        """Returns the time of a step that prefills nothing."""
        per_request_ms = twin.decode_ms + twin.context_ms * self.context_tokens
        batch_term_ms = twin.batch_ms * (np.sqrt(np.maximum(1, batch)) - 1)
        compute_ms = twin.prefill_ms * _softplus(batch - twin.free_tokens)
        return np.asarray(twin.step_ms + per_request_ms * batch + batch_term_ms + compute_ms)

    def _prefill_ms(self, twin: Twin, batch: Floats, prompts: Floats) -> Floats:
        """Returns the time that prefilling this many prompts adds to a step."""
        paid_tokens = _softplus(batch + prompts * self._prefill_tokens * self._prefill_spread - twin.free_tokens)
        added_tokens = paid_tokens.mean(axis=0) - _softplus(batch - twin.free_tokens)
        attention_ms = twin.attention_ms * prompts * self._attention_pairs
        return np.asarray(twin.prefill_step_ms + twin.prefill_ms * added_tokens + attention_ms)


def _level_means(level: Level, figures: Figures) -> tuple[float, float, float, float]:
    """Returns one level's row of `LevelMeans`, and works out a missing latency from the other two."""

    def central_ms(metric: str) -> float:
        key = f"{metric}.mean" if f"{metric}.mean" in level.measured else f"{metric}.p50"
        return figures.get(key, np.nan) if key in level.measured else np.nan

    ttft_ms, tpot_ms, e2e_ms = map(central_ms, METRICS)
    decode_steps = level.mean_output - 1
    if decode_steps < 0.5:
        tpot_ms = np.nan
        if np.isnan(ttft_ms):
            ttft_ms = e2e_ms
    elif np.isnan(tpot_ms) and e2e_ms > ttft_ms:
        tpot_ms = (e2e_ms - ttft_ms) / decode_steps
    if np.isnan(e2e_ms):
        e2e_ms = ttft_ms + np.nan_to_num(tpot_ms) * decode_steps
    rate = figures.get("rate", np.nan) if "rate" in level.measured else level.rate
    per_ms = rate / 1000 if rate else (level.concurrency or 1) / e2e_ms
    return tpot_ms, ttft_ms, e2e_ms, per_ms


def _softplus(values: Floats) -> Floats:
    """Returns max(0, x) with its corner rounded, as a batch of varying size rounds it."""
    return np.asarray(np.logaddexp(0, values))


# Solving for the times

_TERMS = (*STEP_TIMES, *DELAYS, "free_tokens")
_PREFILL_TERM = _TERMS.index("prefill_ms")
_ATTENTION_TERM = _TERMS.index("attention_ms")
# The fit penalizes optional terms, so it uses one only if the data supports it. This is the penalty, in standard
# errors, for a term that makes up a level's whole time.
_PENALTIES = dict.fromkeys(_TERMS, 4.0) | {
    "step_ms": 0.0,
    "attention_ms": 0.0,
    "prefill_ms": 0.1,
    "decode_ms": 0.3,
    "context_ms": 0.3,
    "ttft_offset_ms": 0.3,
    "free_tokens": 0.6,
    "ttft_token_ms": 1.0,
}
_FREE_TOKENS_SCALE = 200.0
_STEP_NOISE = 0.025
_OUTSIDE_NOISE = 0.25
_SHARED_ERROR = 0.5  # levels of one shape are measured together, and so share much of the server's drift
# In a transformer of width d, a pair of tokens costs about 1 / 6d of a token. The widths in use lie around 4,096.
_PAIR_COST = 1 / (6 * 4096)
_PAIR_COST_DEVIATION = 0.7  # of its logarithm
_QUEUED_WEIGHT = 0.3  # the steps of a level that queues depend on the limits too, and include preemptions
_NO_TIME_MS = 1e-6
_MAX_LAG_STEPS = 1.5  # for each of the two lags


def solve_times(
    equations: LevelEquations,
    twin: Twin,
    simulated: LevelMeans | None,
    fitted_levels: Mask | None = None,
    *,
    with_lags: bool = True,
) -> tuple[Twin, Floats]:
    """Returns the twin with fitted times, and every level's error in speed. `simulated` is what this twin did.

    The lags of a busy engine (`ttft_steps` and `ttft_request_ms`) could pass for a queue, so they are left out until
    the limits are known.
    """
    residuals = _LevelResiduals(equations, twin, simulated)
    is_used = residuals.weights > 0
    if fitted_levels is not None:
        is_used &= fitted_levels
    groups = _group_by_shape(equations, is_used)
    scales = residuals.term_scales()
    penalties = np.array([_PENALTIES[term] for term in _TERMS])

    # The solver's values are the terms over their scales. That of attention is a multiple of its usual cost.
    def build_twin(values: Floats) -> Twin:
        times = np.minimum(values * scales, MAX_TIME_MS)
        times[_ATTENTION_TERM] = times[_PREFILL_TERM] * _PAIR_COST * values[_ATTENTION_TERM]
        return _with_terms(twin, times)

    def penalized_errors(values: Floats) -> Floats:
        errors = (residuals.log_errors(build_twin(values)) * residuals.weights)[is_used]
        group_errors = np.bincount(groups, np.clip(errors, -3, 3)) / np.bincount(groups)
        attention_prior = np.log(values[_ATTENTION_TERM] + 1e-9) / _PAIR_COST_DEVIATION
        return np.concatenate([errors - _SHARED_ERROR * group_errors[groups], values * penalties, [attention_prior]])

    highest = _highest_terms(equations, twin, with_lags=with_lags) / scales + 1e-6
    solutions = [
        least_squares(
            penalized_errors,
            np.minimum(start, highest / 2),
            bounds=(0, highest),
            loss="soft_l1",
            xtol=1e-4,
            ftol=1e-4,
            max_nfev=40,
        )
        for start in _starting_values(None if simulated is None else twin, scales)
    ]
    best = min(solutions, key=lambda solution: solution.cost).x
    solved = build_twin(np.where(best < 1e-3, 0.0, best))
    step_errors, ttft_errors, e2e_errors = np.where(residuals.weights > 0, residuals.log_errors(solved), np.nan)
    without_steps = np.where(np.isnan(e2e_errors), ttft_errors, e2e_errors)
    return solved, np.where(np.isnan(step_errors), without_steps, step_errors)


def _group_by_shape(equations: LevelEquations, is_used: Mask) -> np.typing.NDArray[np.intp]:
    """Numbers the residuals in use, so that those of one metric and of about the same lengths have the same number."""
    shapes = np.round(np.log2(equations.input_tokens)) * 64 + np.round(np.log2(equations.output_tokens))
    keys = shapes + 4096 * np.arange(3)[:, None]
    return np.asarray(np.unique(keys[is_used], return_inverse=True)[1])


def _highest_terms(equations: LevelEquations, twin: Twin, *, with_lags: bool) -> Floats:
    """Returns the upper bound of each term. Only the two lags have one."""
    step_ms = np.fmax(1e-6, equations.observed_step_ms(equations.measured))
    most_requests_per_ms = float(np.max(equations.batch_sizes(twin, equations.measured) / step_ms))
    lag_steps = _MAX_LAG_STEPS if with_lags else 0.0
    bounds = {"ttft_steps": lag_steps, "ttft_request_ms": lag_steps / most_requests_per_ms}
    return np.array([bounds.get(term, np.inf) for term in _TERMS])


def _starting_values(last_twin: Twin | None, scales: Floats) -> list[Floats]:
    """Returns a start with few free tokens, and one from the last twin or else with many. Each has its own optimum."""
    few_free_tokens = np.full(len(_TERMS), 0.2)
    few_free_tokens[-1] = 0.05
    if last_twin is None:
        other = np.full(len(_TERMS), 0.2)
        other[-1] = 1.0
    else:
        other = np.array([getattr(last_twin, term) for term in _TERMS]) / scales + 0.01
    few_free_tokens[_ATTENTION_TERM] = 1.0
    other[_ATTENTION_TERM] = 1.0
    return [few_free_tokens, other]


def _with_terms(twin: Twin, values: Floats) -> Twin:
    return replace(twin, **dict(zip(_TERMS, values.tolist(), strict=True)))


class _LevelResiduals:
    """Compares the equations with the measurements. Its arrays have a column for each level, and three rows.

    The rows are the step, the TTFT, and the total time, which counts only where there is no TTFT.
    """

    def __init__(self, equations: LevelEquations, twin: Twin, simulated: LevelMeans | None) -> None:
        measured = equations.measured
        count = len(equations.levels)
        self._equations = equations
        self._twin = twin
        self._observed = np.array([measured.tpot, measured.ttft, measured.e2e])
        self._observed[2, ~np.isnan(measured.ttft)] = np.nan
        if simulated is None:
            self._step_correction = np.ones(count)
            self._inside_correction = np.ones(count)
            wait_ratios = _wait_ratios_without_twin(equations)
            outside_share = np.full(count, 0.3)
        else:
            terms = equations.latency_terms(twin, simulated)
            ttft_from_e2e = simulated.e2e - (equations.output_tokens - 1) * terms.step_ms
            ttft_ms = np.where(np.isnan(simulated.ttft), ttft_from_e2e, simulated.ttft)
            self._step_correction = _correction(simulated.tpot, terms.step_ms)
            self._inside_correction = np.maximum(_correction(ttft_ms - terms.outside_ms, terms.inside_ms), 0.3)
            wait_ratios = np.fmax(equations.wait_ratios(twin, measured), equations.wait_ratios(twin, simulated))
            outside_share = terms.outside_ms / (terms.inside_ms + terms.outside_ms)

        # The equations know nothing of queues, so a level's TTFT counts less the more it waited, most in an open loop.
        latency_weights = np.clip(1.5 / wait_ratios, 0.02, 1) ** np.where(np.isfinite(equations.clients), 1, 2)
        step_weights = np.where(wait_ratios > QUEUED_RATIO, _QUEUED_WEIGHT, 1.0)
        sampling = 1 / equations.requests
        variances = [
            _STEP_NOISE**2 + 0.01 * sampling,
            _STEP_NOISE**2 + (_OUTSIDE_NOISE * outside_share) ** 2 + 0.09 * sampling,
            _STEP_NOISE**2 + 0.04 * sampling,
        ]
        weights = np.array([step_weights, latency_weights, latency_weights]) / np.sqrt(variances)
        self.weights: Floats = np.where(self._observed > 0, weights, 0.0)

    def log_errors(self, twin: Twin) -> Floats:
        """Returns the logarithm of each prediction over its measurement, or 0 where nothing was measured."""
        return np.asarray(np.nan_to_num(np.log(np.maximum(self._predict(twin), 1e-9) / self._observed)))

    def term_scales(self) -> Floats:
        """Returns, for each term, the value at which it alone makes up the whole time of some level."""
        timeless = _with_terms(self._twin, np.zeros(len(_TERMS)))
        typical_step_ms = float(np.median(self._equations.observed_step_ms(self._equations.measured)))
        scales = []
        for term in _TERMS[:-1]:
            without = replace(timeless, step_ms=typical_step_ms) if term == "ttft_steps" else timeless
            added_ms = self._predict(replace(without, **{term: 1.0})) - self._predict(without)
            largest_share = float(np.nanmax(np.where(self._observed > 0, added_ms / self._observed, 0.0)))
            scales.append(1 / largest_share if largest_share > 1e-12 else 1e-12)
        return np.array([*scales, _FREE_TOKENS_SCALE])

    def _predict(self, twin: Twin) -> Floats:
        terms = self._equations.latency_terms(twin, self._equations.measured)
        step_ms = terms.step_ms * self._step_correction
        ttft_ms = terms.inside_ms * self._inside_correction + terms.outside_ms
        return np.array([step_ms, ttft_ms, ttft_ms + (self._equations.output_tokens - 1) * step_ms])


def _correction(simulated_ms: Floats, equated_ms: Floats) -> Floats:
    """Returns their ratio, or 1 where there is none: noisy data can give a twin in which a part takes no time."""
    return np.asarray(np.nan_to_num(simulated_ms / np.where(equated_ms > _NO_TIME_MS, equated_ms, np.nan), nan=1.0))


def _wait_ratios_without_twin(equations: LevelEquations) -> Floats:
    """Returns each level's TTFT as a multiple of what its quickest peer would take for prompts of the same length."""
    measured = equations.measured
    ttft_ms = np.where(np.isnan(measured.ttft), measured.e2e / equations.output_tokens, measured.ttft)
    length_ratios = np.maximum(1, equations.input_tokens[:, None] / equations.input_tokens[None, :])
    unqueued_ms = np.nanmin(ttft_ms[None, :] * length_ratios, axis=1) + 2 * np.nan_to_num(measured.tpot)
    return np.asarray(np.nan_to_num(ttft_ms / unqueued_ms, nan=1.0))


# Searching for the limits

_LIMITS = ("max_sequences", "max_batch_tokens", "max_kv_tokens")
_MIN_SEARCH_LEVELS = 3
_MAX_SEARCH_LEVELS = 8
_MAX_SEARCH_REQUESTS = 14_000
_BETTER_LIMIT = 0.9  # the share of the misfit that a new limit must get below, by a margin of `_MIN_LIMIT_GAIN`
_MIN_LIMIT_GAIN = 0.2
_FEW_SLOTS = 32
_ROUND_SLOT_COUNTS = [count for power in range(1, 15) for count in (2**power, 3 * 2 ** (power - 1))]
_USUAL_BATCH_TOKENS = (512, 2048, 8192, 16384)


class _LimitSearch:
    """Tries limits on a twin, and keeps those that explain its levels better. `fixed` names the known settings."""

    def __init__(self, equations: LevelEquations, twin: Twin, fixed: Collection[str]) -> None:
        levels = equations.levels
        measured = equations.measured
        wait_ratios = equations.wait_ratios(twin, measured)
        self._twin = twin
        self._fixed = fixed
        self._per_ms = measured.per_ms
        self._context_tokens = equations.context_tokens
        self._longest_request = max(level.longest_request for level in levels)
        self._peak_decoding = max(level.peak_decoding for level in levels)

        # A request's time if it did not have to wait, the part outside the engine, and the part in a slot.
        decode_ms = (equations.output_tokens - 1) * np.nan_to_num(measured.tpot)
        self._unqueued_ms = np.where(
            np.isnan(measured.tpot), measured.e2e / wait_ratios, decode_ms + measured.ttft / wait_ratios
        )
        self._outside_ms = twin.ttft_offset_ms + twin.ttft_jitter_ms + twin.ttft_token_ms * equations.input_tokens
        self._in_slot_ms = np.maximum(decode_ms, self._unqueued_ms - self._outside_ms)
        self._running = self._per_ms * self._in_slot_ms  # by Little's law

        self._queued = np.flatnonzero(wait_ratios > np.where(np.isnan(measured.ttft), 1.3, 0.75 * QUEUED_RATIO))
        self._levels = _pick_search_levels(levels, self._queued.tolist(), wait_ratios)
        self._misfits: dict[Twin, float] = {}

    def first_guess(self) -> Twin:
        """Returns the twin with the best of a few likely limits."""
        if len(self._queued):
            self._adopt_best([*self._slot_candidates(thorough=False), *self._memory_candidates(1.0)])
        return self._twin

    def refine(self) -> Twin:
        """Returns the twin after a search for each limit in turn."""
        self._adopt_best(self._batch_wait_candidates())
        if len(self._queued):
            self._adopt_best(self._slot_candidates(thorough=True))
            self._adopt_best(self._memory_candidates(1.0))
            self._walk_memory()
            self._adopt_best(self._batch_token_candidates())
            self._drop_unless_needed("max_sequences")
            self._drop_unless_needed("max_kv_tokens")
        return self._twin

    def _misfit(self, twin: Twin) -> float:
        if twin not in self._misfits:
            self._misfits[twin] = sum(_level_misfit(level, replay(level, twin).figures) for level in self._levels)
        return self._misfits[twin]

    def _is_clearly_better(self, twin: Twin, other: Twin) -> bool:
        return self._misfit(twin) < _BETTER_LIMIT * self._misfit(other) - _MIN_LIMIT_GAIN

    def _adopt_best(self, changes: Iterable[TwinOverrides]) -> bool:
        """Adopts the best of these changes if it is an improvement, and returns whether it did."""
        candidates = [replace(self._twin, **change) for change in changes if change.keys().isdisjoint(self._fixed)]
        if not candidates:
            return False
        best = min(candidates, key=self._misfit)
        adds_limit = any(getattr(self._twin, name) is None and getattr(best, name) is not None for name in _LIMITS)
        if adds_limit:
            is_better = self._is_clearly_better(best, self._twin)
        else:
            is_better = self._misfit(best) < self._misfit(self._twin)
        if is_better:
            self._twin = best
        return is_better

    def _drop_unless_needed(self, limit: str) -> None:
        if limit in self._fixed or getattr(self._twin, limit) is None or self._twin.batching is Batching.STATIC:
            return
        without = replace(self._twin, **{limit: None})
        if without.max_sequences is None:
            without = replace(without, turnaround_ms=0.0)
        if not self._is_clearly_better(self._twin, without):
            self._twin = without

    def _walk_memory(self) -> None:
        """Moves the KV size while that helps: Little's law can be far off for a stage that was never steady."""
        if not self._twin.max_kv_tokens:
            return
        for factor in (1.15, 1.04):
            for _ in range(3):
                if not self._adopt_best(self._memory_candidates(1 / factor, factor)):
                    break

    def _batch_wait_candidates(self) -> Iterator[TwinOverrides]:
        """Yields splits of the delay, since to a single request a batch's wait looks like any other."""
        if self._twin.batching is Batching.DYNAMIC:
            total_ms = self._twin.ttft_offset_ms + self._twin.batch_wait_ms
            for share in (0.0, 0.4, 0.6, 0.8, 0.95):
                yield {"batch_wait_ms": total_ms * share, "ttft_offset_ms": total_ms * (1 - share)}

    def _slot_candidates(self, *, thorough: bool) -> Iterator[TwinOverrides]:
        """Yields limits on sequences around the batch of the fullest level that queued, each with its turnarounds."""
        fullest = int(self._queued[np.argmax(self._running[self._queued])])
        if self._running[fullest] < 0.8 * self._running.max() and not self._peak_decoding:
            return  # a level without a queue ran more, so something else made the queues
        if "max_sequences" in self._fixed:
            for turnaround_ms in self._turnarounds_ms(fullest, self._twin.max_sequences or 1):
                yield {"turnaround_ms": turnaround_ms}
            return
        for count in self._slot_counts(fullest, thorough=thorough):
            for turnaround_ms in self._turnarounds_ms(fullest, count):
                yield {"turnaround_ms": turnaround_ms, "max_sequences": count}

    def _slot_counts(self, level: int, *, thorough: bool) -> list[int]:
        fewest = float(self._running[level])
        most = float(self._per_ms[level]) * float(self._unqueued_ms[level])
        if self._twin.batching is not Batching.CONTINUOUS:
            most *= 2  # a slot stays taken until the batch's longest reply ends
        counts = {max(1, round(fewest)), math.ceil(fewest), round(most) or 1, self._peak_decoding}
        if thorough:
            counts.update(count for count in _ROUND_SLOT_COUNTS if 0.93 * fewest < count < 1.07 * most)
            if most < _FEW_SLOTS:
                counts.update(range(math.floor(fewest), math.ceil(most) + 1))
        return sorted(count for count in counts if count >= max(1, 0.9 * self._peak_decoding))

    def _turnarounds_ms(self, level: int, slots: int) -> list[float]:
        """Returns times for which a slot may stay taken outside the steps, if this many slots would have time left."""
        in_slot_ms = float(self._in_slot_ms[level])
        spare_ms = min(slots / float(self._per_ms[level]) - in_slot_ms, float(self._outside_ms[level]))
        if spare_ms > 0.04 * in_slot_ms and self._twin.batching is Batching.CONTINUOUS:
            return sorted({0.0, *(max(0.0, spare_ms - self._twin.step_ms * steps) for steps in (1, 0.5, 0))})
        return [0.0]

    def _memory_candidates(self, *factors: float) -> Iterator[TwinOverrides]:
        """Yields multiples of the KV size, or of the most memory that a level with a queue used."""
        used_tokens = self._running * self._context_tokens
        full_tokens = float(used_tokens[self._queued].max())
        if full_tokens >= 0.8 * used_tokens.max():
            for factor in factors:
                tokens = round((self._twin.max_kv_tokens or full_tokens) * factor)
                yield {"max_kv_tokens": max(self._longest_request, tokens)}

    def _batch_token_candidates(self) -> Iterator[TwinOverrides]:
        if self._twin.batching is Batching.CONTINUOUS:
            fewest = max(512, 2 * float(self._running.max()))
            yield from ({"max_batch_tokens": size} for size in _USUAL_BATCH_TOKENS if size >= fewest)


def _pick_search_levels(levels: Sequence[Level], queued: list[int], wait_ratios: Floats) -> list[Level]:
    """Returns queued levels of different lengths, then the busiest of the others, which a limit must leave alone."""
    seen_shapes = Counter[tuple[int, int]]()
    ranks = {}
    for position in sorted(queued, key=lambda position: -wait_ratios[position]):
        shape = (round(math.log2(levels[position].mean_input)), round(math.log2(levels[position].mean_output)))
        seen_shapes[shape] += 1
        ranks[position] = (seen_shapes[shape], -wait_ratios[position])
    queued_levels = [levels[position] for position in sorted(queued, key=ranks.__getitem__)]
    other_levels = [level for position, level in enumerate(levels) if position not in ranks]
    other_levels.sort(key=lambda level: -level.in_flight)

    picked: list[Level] = []
    requests = 0
    for level in queued_levels + other_levels:
        has_room = len(picked) < _MAX_SEARCH_LEVELS and requests + len(level.input_tokens) <= _MAX_SEARCH_REQUESTS
        if len(picked) < _MIN_SEARCH_LEVELS or has_room:
            picked.append(level)
            requests += len(level.input_tokens)
    return picked
