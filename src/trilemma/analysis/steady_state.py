"""Whether a run has seen enough of its load for a pass to hold in the steady state.

A run starts on an empty server and is short, so it can look fast only because the load's busy periods have not come
yet. Three rules from queueing theory guard against that. None of them can make a target fail.

1. Warm-up. Without a queue, the mean number in flight at time t is the rate times E[min(duration, t)]. The load has
   built up once that reaches 90% of its final value, and only the part of the window after that counts for rule 2.
2. Independent periods. The number in flight stays correlated for the mean residual time of a request,
   E[duration^2] / (2 E[duration]), or for the queue's relaxation time if that is longer. The window needs
   `MIN_INDEPENDENT_PERIODS` of those.
3. Concurrency. The server may have no more slots than the run saw it use (see `queue_model`). The steady-state waits
   of that queue raise the upper end of a latency's interval, until the run has met so many independent waits that its
   sampling interval is enough.

To plan a run, warm up for `build_up_time_s`, and measure for at least `MIN_INDEPENDENT_PERIODS` times
`mean_residual_time_s`. Rule 3 asks for more only near capacity or near the limit.

The module ends with two tests for a run that is not stationary: a queue that keeps growing, and latency that drifts.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.queue_model import QueueFit, QueueModel, fit_queue
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import Interval
from trilemma.analysis.targets import SHARE, Statistic, Target
from trilemma.analysis.verdict import MIN_SAMPLE_SIZE, is_judged_as_observed
from trilemma.records.manifest import Manifest
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask
from trilemma.units import format_ms, format_number

# All of five independent periods are quieter than the median one in 1 of 32 runs, which is under 5%.
MIN_INDEPENDENT_PERIODS = 5

_BUILT_UP_SHARE = 0.9
_MIN_INDEPENDENT_WAITS = 400  # then a twentieth of them, those behind a p95, are two for each section of the run
_REFUSALS = (Failure.QUOTA, Failure.SHED, Failure.SERVER_ERROR)
_NEAR_PEAK_SHARE = 0.9
_MAX_UNSEEN_SHARE = 0.05  # of the steady state, for a mean
_MAX_UNQUEUED_TAIL_SHARE = 0.25

_GROWTH_SECTIONS = 5
_MIN_REQUESTS_FOR_GROWTH = 20
_MIN_GROWTH_RATIO = 1.5
_MIN_GROWTH_SLOPE = 0.005  # seconds of latency for each second of the run
_MIN_RANK_CORRELATION = 0.7
_DRIFT_SECTIONS = 12
_MIN_REQUESTS_FOR_DRIFT = 60
_MIN_DRIFT_RATIO = 1.2
_MIN_DRIFT_MS = 2.0


class SteadyStateSummary(msgspec.Struct, kw_only=True):
    """What a run has seen of its load's steady state."""

    built_up_s: float  # when the requests in flight had built up to their steady number
    period_s: float  # how long the number in flight stays correlated
    periods: float  # the independent periods that the window held
    peak_in_flight: int | None = None  # the most requests in flight at once; null for a closed loop
    slots_shown: float | None = None  # the requests that the server was seen to serve at once; null for a closed loop
    # The p95 of the requests in flight on the least capable server that fits the run; null for a closed loop, or if it
    # has no bound.
    steady_in_flight_p95: float | None = None


@dataclass(frozen=True, kw_only=True)
class SteadyState:
    """What a run shows of its load's steady state. Times count from the start of the run."""

    start_s: float
    end_s: float
    built_up_s: float
    period_s: float
    queue_fit: QueueFit | None  # only an open loop has one
    refuses_at_peak: bool  # the server rejected requests at the run's highest concurrency
    is_trusted: bool  # the run met the server's limit often enough to need no model

    @property
    def periods(self) -> float:
        """The independent periods in the part of the window that follows the build-up."""
        return max(0.0, self.end_s - max(self.start_s, self.built_up_s)) / self.period_s

    @property
    def shortfall_s(self) -> float:
        """How much longer the window must be for rules 1 and 2."""
        needed_s = max(self.start_s, self.built_up_s) + MIN_INDEPENDENT_PERIODS * self.period_s
        return max(0.0, needed_s - self.end_s)

    @property
    def bounding_fit(self) -> QueueFit | None:
        """The queues that rule 3 applies, or None where it does not apply."""
        return None if self.is_trusted else self.queue_fit

    def summarize(self) -> SteadyStateSummary:
        """Returns the form that a summary holds."""
        summary = SteadyStateSummary(
            built_up_s=round(self.built_up_s, 3), period_s=round(self.period_s, 3), periods=round(self.periods, 1)
        )
        if self.queue_fit is not None:
            summary.peak_in_flight = self.queue_fit.peak_in_flight
            summary.slots_shown = round(self.queue_fit.likely.slots, 1)
            summary.steady_in_flight_p95 = self.queue_fit.worst.in_flight_at(0.95)
        return summary


def assess_steady_state(calls: RequestSample) -> SteadyState | None:
    """Returns what a run shows of its steady state. None if its load changes, or it has too few successes to pass."""
    manifest = calls.manifest
    if not is_steady_load(manifest) or not calls.is_timed or calls.ok.sum() < MIN_SAMPLE_SIZE:
        return None
    durations_s = _arrival_durations_s(calls)
    start_s, end_s = calls.window_s
    if manifest.window.duration_s is None:
        end_s = min(end_s, float(calls.arrived_s[calls.in_window].max()))
    period_s = mean_residual_time_s(durations_s)
    fit = None
    refuses_at_peak = False
    is_trusted = True
    if not manifest.settings.concurrency:
        calls_per_arrival = float(calls.sent.sum()) / len(durations_s)
        fit = fit_queue(calls, (_constant_rate(manifest) or 0.0) * calls_per_arrival)
        refuses_at_peak = _refuses_at_peak(calls)
        is_trusted = refuses_at_peak or _independent_waits(calls, fit.worst) >= _MIN_INDEPENDENT_WAITS
        if not is_trusted and fit.likely.is_stable:
            # The relaxation time is that of exponential durations. More even ones decorrelate sooner.
            unevenness = min(1.0, period_s / float(durations_s.mean()))
            period_s = max(period_s, fit.likely.relaxation_s * unevenness)
    return SteadyState(
        start_s=start_s,
        end_s=end_s,
        built_up_s=build_up_time_s(durations_s),
        period_s=period_s,
        queue_fit=fit,
        refuses_at_peak=refuses_at_peak,
        is_trusted=is_trusted,
    )


def build_up_time_s(durations_s: Floats) -> float:
    """Returns the time in which a load of requests with these durations builds up from an empty server."""
    ordered_s = np.sort(durations_s)
    still_open = np.arange(len(ordered_s) - 1, -1, -1)
    load = np.cumsum(ordered_s) + ordered_s * still_open
    return float(np.interp(_BUILT_UP_SHARE * load[-1], np.append(0.0, load), np.append(0.0, ordered_s)))


def mean_residual_time_s(durations_s: Floats) -> float:
    """Returns the mean time that a request in flight still has to run."""
    return float(durations_s @ durations_s / (2 * durations_s.sum()))


def is_steady_load(manifest: Manifest) -> bool:
    """Returns whether the load is one rate or one concurrency throughout. A trace or a shape is judged as it is."""
    settings = manifest.settings
    if manifest.gateway or settings.trace:
        return False
    if manifest.stages:
        return _constant_rate(manifest) is not None
    return bool(settings.rate or settings.concurrency)


def _constant_rate(manifest: Manifest) -> float | None:
    rates = {stage.rate_from for stage in manifest.stages} | {stage.rate_to for stage in manifest.stages}
    if len(rates) > 1:
        return None
    return rates.pop() if rates else manifest.settings.rate


def _arrival_durations_s(calls: RequestSample) -> Floats:
    """Returns how long each measured arrival lasted. A task lasts from its first call's start to its last one's end."""
    durations_s = calls.end_s[calls.sent] - calls.arrived_s[calls.sent]
    if not np.isnan(calls.table["turn"]).all():
        tasks, task_of_call = np.unique(calls.table["index"][calls.sent], return_inverse=True)
        task_durations_s = np.zeros(len(tasks))
        np.maximum.at(task_durations_s, task_of_call, durations_s)
        durations_s = task_durations_s
    return np.maximum(durations_s, 1e-6)


def _independent_waits(calls: RequestSample, queue: QueueModel) -> float:
    """Returns how many independent busy periods the run would have met, if the server were this queue."""
    if not queue.is_stable:
        return 0.0
    calls_per_busy_period = max(1.0, queue.rate * queue.wait_s / (1 - queue.utilization))
    return float(calls.ok.sum()) * queue.wait_probability / calls_per_busy_period


def _refuses_at_peak(calls: RequestSample) -> bool:
    """Returns whether the server rejects requests at the run's highest concurrency, and so builds no longer queue."""
    refused = np.any([calls.table.ended_with(kind) for kind in _REFUSALS], axis=0) & calls.sent
    if refused.sum() < MIN_SAMPLE_SIZE:
        return False
    in_flight = calls.in_flight
    refusal_level = np.median(in_flight[refused])
    is_a_limit = refused[calls.sent & (in_flight >= refusal_level)].mean() > 0.5  # and not errors at any load
    return bool(is_a_limit and refusal_level >= math.floor(_NEAR_PEAK_SHARE * in_flight.max()))


# What the steady state means for one target


class RunShortfall(NamedTuple):
    """Why a run is too short for a pass, and how much longer it should be."""

    reason: str
    more_s: float


def depends_on_load(target: Target) -> bool:
    """Returns whether the rules apply to a target. A maximum is a fact about one run, and a cold start has no load."""
    is_about_load = target.is_latency_or_errors or target.name in ("goodput", "shed", "degraded")
    return is_about_load and not is_judged_as_observed(target)


def queue_explains_tail(sample: RequestSample, target: Target, steady: SteadyState) -> bool:
    """Returns whether nearly all of a latency's tail is a wait for a slot, which rule 3 bounds."""
    fit = steady.queue_fit
    if fit is None or steady.refuses_at_peak or target.scope is not None or not target.definition.includes_queue_wait:
        return False
    latencies_ms = sample.per_request(target.metric)
    measured = sample.ok & ~np.isnan(latencies_ms)
    unqueued = measured & _found_a_slot(sample, fit.likely)
    if unqueued.sum() < MIN_SAMPLE_SIZE:
        return False
    median_ms, unqueued_p95_ms = np.quantile(latencies_ms[unqueued], [0.5, 0.95])
    p95_ms = np.quantile(latencies_ms[measured], 0.95)
    return bool(unqueued_p95_ms - median_ms < _MAX_UNQUEUED_TAIL_SHARE * (p95_ms - median_ms))


def widen_for_steady_state(interval: Interval, sample: RequestSample, target: Target, steady: SteadyState) -> Interval:
    """Returns the interval, extended to the figure's steady state in the best and in the worst queue."""
    fit = steady.bounding_fit
    if fit is None or target.scope is not None:
        return interval
    if target.name == "errors":
        return interval.extended(interval.value, _refused_share(fit))
    if target.definition.slows_with_batch:
        interval = interval.extended(interval.value, interval.value * fit.slowdown)
    if target.definition.includes_queue_wait and len(sample.sorted_values(target.metric)):
        if math.isfinite(interval.low):
            interval = interval.extended(low=_steady_latency_ms(sample, target, fit.best, slowdown=1.0))
        interval = interval.extended(high=_steady_latency_ms(sample, target, fit.worst, slowdown=fit.slowdown))
    return interval


def steady_good_share(sample: RequestSample, slack_ms: Floats, steady: SteadyState) -> float:
    """Returns the share of good requests in the worst queue. `slack_ms` is how long each could wait and be good."""
    if steady.bounding_fit is None:
        return 1.0
    queue = steady.bounding_fit.worst
    slack_ms = slack_ms[sample.sent & _found_a_slot(sample, queue)]
    if not queue.is_stable or not len(slack_ms):
        return 0.0
    good_probabilities = 1 - queue.wait_probability * np.exp(-np.maximum(0, slack_ms) / _mean_wait_ms(sample, queue))
    return float(np.mean(np.where(slack_ms < 0, 0.0, good_probabilities)))


def find_shortfall(target: Target, steady: SteadyState) -> RunShortfall | None:
    """Returns why the run is too short for this target to pass, whatever it measured, or None if it is not."""
    if steady.shortfall_s:
        reason = (
            f"the run holds {format_number(steady.periods, 2)} independent periods of "
            f"{format_ms(steady.period_s * 1000)}, and a pass needs {MIN_INDEPENDENT_PERIODS}"
        )
        if steady.built_up_s > steady.start_s:
            reason = f"the load takes {format_ms(steady.built_up_s * 1000)} to build up; after that, {reason}"
        return RunShortfall(reason, steady.shortfall_s)
    fit = steady.bounding_fit
    has_steady_bound = target.scope is None and (target.definition.includes_queue_wait or target.name == "errors")
    if fit is None or has_steady_bound:
        return None
    if fit.worst.share_above(fit.peak_in_flight + 1) > _allowed_miss_share(target):
        return RunShortfall(describe_unseen_load(steady), steady.end_s - steady.start_s)
    return None


def describe_unseen_load(steady: SteadyState) -> str:
    """Says what an open-loop run has not ruled out."""
    assert steady.queue_fit is not None
    peak = steady.queue_fit.peak_in_flight
    steady_p95 = steady.queue_fit.worst.in_flight_at(0.95)
    if steady_p95 is None:
        return f"the run has not shown that the server can keep up with this load; it had at most {peak:,} in flight"
    if steady_p95 > peak:
        return f"this load may reach {steady_p95:,.0f} in flight, and the run had at most {peak:,}"
    return "the run has met too few busy periods to rule out longer queues"


def _found_a_slot(sample: RequestSample, queue: QueueModel) -> Mask:
    return np.less(sample.in_flight, round(queue.slots))


def _allowed_miss_share(target: Target) -> float:
    """Returns the share of requests that the target allows to be worse than its limit."""
    if target.statistic is Statistic.PERCENTILE:
        return 1 - target.share
    if target.unit is SHARE:
        return 1 - target.limit if target.name == "goodput" else target.limit
    return _MAX_UNSEEN_SHARE


def _refused_share(fit: QueueFit) -> float:
    """Returns the error rate of a server that rejects everything beyond the run's highest concurrency."""
    queue = fit.worst
    if not queue.is_stable:
        return max(1 - 1 / queue.utilization, 1 / (1 + queue.rate * queue.service_s_at(queue.slots)))
    return queue.share_above(fit.peak_in_flight + 1) * (1 / queue.utilization - 1)


def _steady_latency_ms(sample: RequestSample, target: Target, queue: QueueModel, *, slowdown: float) -> float:
    """Returns the target's statistic of the latencies that met no queue, after this queue's waits are added."""
    if not queue.is_stable:
        return math.inf
    latencies_ms = sample.per_request(target.metric)
    measured = sample.ok & ~np.isnan(latencies_ms)
    unqueued_ms = np.sort(latencies_ms[measured & _found_a_slot(sample, queue)])
    if not len(unqueued_ms):
        unqueued_ms = latencies_ms[measured].min(keepdims=True)
    unqueued_ms = unqueued_ms * slowdown
    wait_ms = _mean_wait_ms(sample, queue)
    if target.statistic is Statistic.MEAN and target.share == 1:
        return float(unqueued_ms.mean()) + queue.wait_probability * wait_ms
    percentile_ms = _percentile_with_waits(unqueued_ms, queue.wait_probability, wait_ms, target.share)
    if target.statistic is Statistic.PERCENTILE:
        return percentile_ms
    # A trimmed mean is the mean of the values capped at the percentile, less the share that was capped.
    below_cap_ms = np.maximum(0, percentile_ms - unqueued_ms)
    capped_ms = np.minimum(unqueued_ms, percentile_ms) - queue.wait_probability * wait_ms * np.expm1(
        -below_cap_ms / wait_ms
    )
    return (float(capped_ms.mean()) - (1 - target.share) * percentile_ms) / target.share


def _percentile_with_waits(unqueued_ms: Floats, wait_chance: float, wait_ms: float, share: float) -> float:
    """Returns a percentile of sorted values, after each gets an exponential wait with probability `wait_chance`.

    Between two neighbors, the share above x is that of the higher values, plus a sum of exponentials that falls as
    exp(-x / wait). Each such range is solved for x, and the first solution inside its range is the percentile.
    """
    count = len(unqueued_ms)
    share_from_waits = (1 - share) - np.arange(count - 1, -1, -1) / count
    log_waiting = np.logaddexp.accumulate(unqueued_ms / wait_ms) + math.log(max(1e-300, wait_chance / count))
    solutions_ms = np.maximum(unqueued_ms, wait_ms * (log_waiting - np.log(np.maximum(1e-300, share_from_waits))))
    in_range = (share_from_waits > 0) & (solutions_ms <= np.append(unqueued_ms[1:], math.inf))
    return float(solutions_ms[in_range][0])


def _mean_wait_ms(sample: RequestSample, queue: QueueModel) -> float:
    """Returns the mean wait of those that wait. It is shorter for a segment that was seen to have priority."""
    ttft_ms = sample.table["ttft_ms"]
    streamed = sample.ok & ~np.isnan(ttft_ms)
    queued = streamed & ~_found_a_slot(sample, queue)
    share_of_full_wait = 1.0
    if sample.segment is not None and queued.sum() >= MIN_SAMPLE_SIZE:
        fifo_wait_ms = float(np.mean(sample.in_flight[queued] - queue.slots + 1)) / queue.capacity * 1000
        measured_wait_ms = float(ttft_ms[queued].mean() - ttft_ms[streamed].min())
        share_of_full_wait = min(1.0, measured_wait_ms / fifo_wait_ms)
    return max(1e-6, queue.wait_s * 1000 * share_of_full_wait)


# Latency that moves under a load that does not


class LatencyTrend(NamedTuple):
    """A latency's medians near the start and near the end of the window."""

    metric: str
    first_ms: float
    last_ms: float


def detect_growing_queue(sample: RequestSample) -> LatencyTrend | None:
    """Returns the trend of a latency that rose steadily and steeply, which only an open loop can cause.

    Latency that rises and then levels off is a batch filling up.
    """
    settings = sample.manifest.settings
    has_unknown_load = sample.manifest.source == "imported" and not settings.rate
    if settings.concurrency or not sample.is_timed or has_unknown_load:
        return None
    table = sample.table
    timed_out = sample.sent & table.ended_with(Failure.TIMEOUT)
    rows = _first_calls(sample) & (sample.ok | timed_out)
    if rows.sum() < _MIN_REQUESTS_FOR_GROWTH:
        return None
    latencies_ms = {"ttft": sample.first_output_ms[rows], "e2e": table["e2e_ms"][rows]}
    if np.isnan(table["ttft_ms"][rows]).all():
        del latencies_ms["ttft"]
    times_s = _section_medians(table["start_s"][rows], _GROWTH_SECTIONS)
    for metric, values_ms in latencies_ms.items():
        medians_ms = _section_medians(values_ms, _GROWTH_SECTIONS)
        first_ms, _, middle_ms, _, last_ms = medians_ms
        rise_ms = last_ms - first_ms
        always_rises = all(earlier < later for earlier, later in itertools.pairwise(medians_ms))
        still_rises = last_ms - middle_ms > 0.25 * rise_ms
        is_large = last_ms > _MIN_GROWTH_RATIO * first_ms
        is_steep = rise_ms / 1000 > _MIN_GROWTH_SLOPE * (times_s[-1] - times_s[0])
        if always_rises and still_rises and is_large and is_steep and _is_rank_correlated_with_time(values_ms):
            return LatencyTrend(metric, first_ms, last_ms)
    return None


def detect_drift(sample: RequestSample) -> LatencyTrend | None:
    """Returns the trend of a latency whose last third lies wholly beyond its first third, and not by a little."""
    if not sample.is_timed:
        return None
    for metric in ("ttft", "tpot") if sample.is_streamed else ("e2e",):
        values_ms = sample.per_request(metric)[sample.ok & _first_calls(sample)]
        values_ms = values_ms[~np.isnan(values_ms)]
        if len(values_ms) < _MIN_REQUESTS_FOR_DRIFT:
            continue
        medians_ms = _section_medians(values_ms, _DRIFT_SECTIONS)
        early_ms = medians_ms[: _DRIFT_SECTIONS // 3]
        late_ms = medians_ms[-_DRIFT_SECTIONS // 3 :]
        first_ms, _, last_ms = _section_medians(values_ms, 3)
        are_apart = max(early_ms) < min(late_ms) or max(late_ms) < min(early_ms)
        is_large = max(first_ms, last_ms) > _MIN_DRIFT_RATIO * min(first_ms, last_ms)
        if are_apart and is_large and abs(last_ms - first_ms) > _MIN_DRIFT_MS:
            return LatencyTrend(metric, first_ms, last_ms)
    return None


def _first_calls(sample: RequestSample) -> Mask:
    """Returns single requests and each task's first call. Later calls are longer whatever the load is."""
    return ~(sample.table["turn"] > 1) & ~(sample.table["step"] > 1)


def _section_medians(values: Floats, sections: int) -> list[float]:
    return [float(np.median(section)) for section in np.array_split(values, sections)]


def _is_rank_correlated_with_time(values: Floats) -> bool:
    correlation = np.corrcoef(np.argsort(values, kind="stable"), np.arange(len(values)))[0, 1]
    return bool(correlation > _MIN_RANK_CORRELATION)
