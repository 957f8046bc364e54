"""A multi-server queue whose requests slow each other down, and its fit to a run's records.

**The model.** The number of requests in flight is a birth-death process with a fixed arrival rate. With `n` in flight,
`min(n, slots)` are served, and each takes `service_s + slowdown_s * served` on average. Without a slowdown, that is
Erlang's delay model (M/M/c). Without a limit on slots, it is an engine whose step time grows with its batch. Up to the
slots, the distribution barely depends on how service times vary. Beyond them it does, so waits are scaled from
exponential service times by Kimura's interpolation (1986), with Cosmetatos' formula (1975) for constant ones.

**The fit** gives the least capable server that agrees with the run:

- A server that was never seen to serve more than `n` requests at once may have exactly `n` slots.
- A weighted regression of time per token on the batch size and on the prompts prefilled meanwhile gives the share of a
  service time that batching causes. Batch size alone would miss most of the prompts' part, since prompts arrive at the
  same rate whatever the batch is at that moment.
- The mean service demand has a confidence interval. Near capacity, a few percent of it decide between a short queue and
  an endless one, and with heavy-tailed lengths a run's mean is off by more than that. Where the requested lengths
  explain the service times, their known distribution removes most of that error, as a control variate.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import normal_quantile, t_quantile
from trilemma.analysis.verdict import MIN_SAMPLE_SIZE
from trilemma.records.manifest import RequestedLengths
from trilemma.records.table import Floats, Mask

_SAME_STEP_S = 1e-5  # events that are closer than this count as simultaneous
_MIN_PEAKEDNESS = 0.01
_MIN_SLOTS = 0.01
_ERLANG_ERROR = 0.01  # Erlang's probability of a wait is a little too high for services of equal length
_STEPPED_ENGINE_ERROR = 0.04  # an engine that works in steps has somewhat larger batches than the queue gives it
_MIN_LOAD_CORRELATION = 0.05
_STRONG_LOAD_CORRELATION = 0.5
_MIN_SLOWDOWN_Z = 3.0  # in standard errors
_MIN_RELATIVE_SPREAD = 1e-3  # less is rounding
_MIN_EXPLAINED_VARIANCE = 0.9  # with less, the model chose its own lengths
_MAX_LENGTH_Z = 5  # in standard errors; beyond that, these requests were not drawn from the whole workload
_HEAVY_TAIL_FACTOR = 1.4  # lognormal services give waits a longer tail than the exponential one that the queue assumes


@dataclass(frozen=True, kw_only=True)
class QueueModel:
    """The steady state of a queue. Variations are squared coefficients of variation."""

    rate: float
    slots: float  # at least 1, and not always a whole number
    service_s: float
    slowdown_s: float  # what each request that is served adds to every service time
    arrival_variation: float
    service_variation: float
    peakedness: float  # variance over mean of the requests in flight, if none waited; 1 for Poisson arrivals

    def slowed(self, factor: float) -> "QueueModel":
        """Returns the queue with every service longer by a factor."""
        return replace(self, service_s=self.service_s * factor, slowdown_s=self.slowdown_s * factor)

    def service_s_at(self, served: float) -> float:
        """Returns the mean service time while so many requests are served."""
        return self.service_s + self.slowdown_s * served

    @property
    def capacity(self) -> float:
        """Requests a second with every slot taken."""
        return self.slots / self.service_s_at(self.slots)

    @property
    def utilization(self) -> float:
        """The arrival rate over the capacity."""
        return self.rate / self.capacity

    @property
    def is_stable(self) -> bool:
        """Whether the queue has a steady state."""
        return self.utilization < 1

    @property
    def wait_probability(self) -> float:
        """The share of requests that find every slot taken. A fraction of a slot is taken in proportion."""
        if not self.is_stable:
            return 1.0
        missing_fraction = math.ceil(self.slots) - self.slots
        return float(self._state_probabilities[-1] + missing_fraction * self._state_probabilities[-2])

    @property
    def wait_s(self) -> float:
        """The mean wait of the requests that do wait. Its distribution is close to exponential."""
        if not self.is_stable:
            return math.inf
        return self._variability / (self.capacity - self.rate)

    @property
    def mean_batch(self) -> float:
        """The mean batch that a request joins or ends in, itself included."""
        if not self.is_stable:
            return self.slots
        probabilities = self._state_probabilities
        return float(probabilities @ np.minimum(np.arange(len(probabilities)) + 1, self.slots))

    @property
    def relaxation_s(self) -> float:
        """How long the number in flight stays correlated: its variance, over the rate at which it diffuses."""
        if not self.is_stable:
            return math.inf
        probabilities = self._state_probabilities
        queue_length = self.rate * self.wait_s
        levels = np.arange(len(probabilities), dtype=np.float64)
        levels[-1] += queue_length
        mean = float(probabilities @ levels)
        variance = float(probabilities @ (levels - mean) ** 2) + probabilities[-1] * queue_length * (queue_length + 1)
        return float(variance) / self.rate / max(1.0, self._variability)

    def share_above(self, in_flight: float) -> float:
        """Returns the share of requests that find at least this many in flight, which must not be below the slots."""
        if not self.is_stable:
            return 1.0
        queue_length = self.rate * self.wait_s
        decay = queue_length / (1 + queue_length)
        return float(self.wait_probability * decay ** max(0.0, in_flight - self.slots))

    def in_flight_at(self, share: float) -> float | None:
        """Returns a percentile of the number in flight, or None if that grows without end."""
        if not self.is_stable:
            return None
        if self.wait_probability <= 1 - share:
            return float(np.searchsorted(np.cumsum(self._state_probabilities), share))
        queue_length = max(1e-9, self.rate * self.wait_s)
        waiting = math.log(self.wait_probability / (1 - share)) / math.log1p(1 / queue_length)
        return float(round(self.slots + waiting))

    @cached_property
    def _state_probabilities(self) -> Floats:
        """The probability of each number in flight below the slots, and last that of all slots being taken.

        Arrivals other than Poisson stretch the distribution by their peakedness, as in Hayward's approximation.
        """
        served = np.minimum(np.arange(1, math.ceil(self.slots) + 1), self.slots)
        log_ratios = np.log(self.rate * (self.service_s + self.slowdown_s * served) / served) / self.peakedness
        log_weights = np.concatenate([[0.0], np.cumsum(log_ratios)])
        log_weights[-1] -= math.log(-math.expm1(log_ratios[-1]))  # the geometric series of the waiting states
        weights = np.exp(log_weights - log_weights.max())
        probabilities: Floats = weights / weights.sum()
        return probabilities

    @property
    def _variability(self) -> float:
        """The mean wait, as a multiple of that with Poisson arrivals and exponential service times."""
        slots = self.slots
        load = self.utilization
        variation = self.service_variation
        correction = (1 - load) * (slots - 1) * (math.sqrt(4 + 5 * slots) - 2) / (16 * load * slots)
        with_constant_service = min(1.0, (1 + correction) / 2)
        return (self.arrival_variation + variation) / (2 * variation + (1 - variation) / with_constant_service)


class QueueFit(NamedTuple):
    """The queues that fit a run. `likely` has the measured demand, and `best` and `worst` the ends of its interval."""

    likely: QueueModel
    best: QueueModel
    worst: QueueModel
    peak_in_flight: int
    slowdown: float  # how many times slower tokens come in the worst queue than they did in the run

    def after_a_longer_run(self, length_factor: float) -> "QueueFit":
        """Returns the fit that a longer run would give, if its demand and its slots stayed the same."""
        remaining_error = 1 / math.sqrt(length_factor)

        def narrow(queue: QueueModel) -> QueueModel:
            service_s = remaining_error * queue.service_s + (1 - remaining_error) * self.likely.service_s
            slowdown_s = remaining_error * queue.slowdown_s + (1 - remaining_error) * self.likely.slowdown_s
            return replace(queue, service_s=service_s, slowdown_s=slowdown_s)

        slowdown = 1 + remaining_error * (self.slowdown - 1)
        return self._replace(best=narrow(self.best), worst=narrow(self.worst), slowdown=slowdown)


def fit_queue(calls: RequestSample, rate: float) -> QueueFit:
    """Fits the queue to a run. `rate` is the calls a second that were asked for, without the noise of the arrivals."""
    table = calls.table
    service_starts_s = _service_starts_s(calls)
    concurrency = _trace_concurrency(table["start_s"], service_starts_s, calls.end_s)
    service_s = np.maximum(calls.end_s - service_starts_s, 1e-6)[calls.ok]
    mean_service_s = float(service_s.mean())

    slots = _demonstrated_slots(concurrency, calls.window_s[1], mean_service_s)
    mean_batch = _mean_batch(calls, service_s, slots)
    batch_sizes = _batch_sizes(concurrency, service_starts_s[calls.ok], service_s)
    batching = _fit_batch_slowdown(calls, batch_sizes, service_s, mean_batch)

    demands_s = service_s / batching.stretches
    requested_tokens = table["asked_output_tokens"][calls.ok]
    lengths = calls.manifest.asked_output_tokens
    demand = estimate_demand(demands_s / demands_s.mean(), requested_tokens, lengths, calls.tail)
    arrival_variation = _arrival_variation(calls)
    peakedness = _peakedness(arrival_variation, demands_s)
    scale = max(1.0, 1 / slots)  # under one slot, part of each service was taken for a wait

    def build_queue(batch_share: float, demand_factor: float, variation: float) -> QueueModel:
        return QueueModel(
            rate=rate * float(calls.ok.sum() / calls.sent.sum()),
            slots=slots * scale,
            service_s=demand_factor * scale * mean_service_s * (1 - batch_share),
            slowdown_s=demand_factor * mean_service_s * batch_share / mean_batch,
            arrival_variation=arrival_variation,
            service_variation=variation,
            peakedness=peakedness,
        )

    low_demand = demand.low * (1 - _ERLANG_ERROR * (1 + batching.share))
    high_demand = demand.high * (1 + _STEPPED_ENGINE_ERROR * batching.share)
    worst = build_queue(batching.max_share, high_demand, demand.cautious_variation)
    return QueueFit(
        likely=build_queue(batching.share, demand.likely, demand.variation),
        best=build_queue(batching.share, low_demand, demand.variation),
        worst=worst,
        peak_in_flight=int(concurrency.in_flight.max()),
        slowdown=max(1.0, 1 + batching.max_share * (worst.mean_batch / mean_batch - 1)),
    )


# Slots and arrivals


class _ConcurrencyTrace(NamedTuple):
    """Two step functions of time. Each count holds from its time to the next."""

    times_s: Floats
    in_flight: Floats
    served: Floats


def _service_starts_s(calls: RequestSample) -> Floats:
    """Returns when each request's service began: before its first output, by the TTFT of one that did not wait.

    A reply that came whole does not show its wait, so all of its time counts. One that failed without output had none.
    """
    table = calls.table
    first_token_s = table["start_s"] + table["ttft_ms"] / 1000
    streamed = ~np.isnan(first_token_s)
    starts_s = np.where(calls.succeeded, calls.sent_s, calls.end_s)
    if not streamed.any():
        return starts_s
    begun = np.arange(1, streamed.sum() + 1)
    ended = np.searchsorted(np.sort(calls.end_s[streamed]), np.sort(first_token_s[streamed]) + _SAME_STEP_S)
    max_decoding = max(1, (begun - ended).max())
    found_a_slot = calls.ok & (calls.in_flight < max_decoding)
    for segment in table.segments:
        rows = streamed & table.in_segment(segment)
        if not rows.any():
            continue
        unqueued_ms, rises_with_load = _unqueued_ttfts_ms(calls, rows, found_a_slot)
        if rises_with_load:
            starts_s[rows] = first_token_s[rows] - unqueued_ms.mean() / 1000
        else:  # TTFT is each request's own work, but a few may still have waited, also outside the window
            starts_s[rows] = np.maximum(starts_s[rows], first_token_s[rows] - unqueued_ms.max() / 1000)
    return starts_s


def _unqueued_ttfts_ms(calls: RequestSample, rows: Mask, found_a_slot: Mask) -> tuple[Floats, bool]:
    """Returns the TTFTs of the requests that did not wait, and whether TTFT rises with the load."""
    ttft_ms = calls.table["ttft_ms"]
    measured = rows & calls.ok
    unqueued = rows & found_a_slot
    rises_with_load = True
    if measured.any() and np.ptp(ttft_ms[measured]) and np.ptp(calls.in_flight[measured]):
        correlation = np.corrcoef(calls.in_flight[measured], ttft_ms[measured])[0, 1]
        rises_with_load = bool(correlation >= _MIN_LOAD_CORRELATION + 1 / math.sqrt(measured.sum()))
        if not rises_with_load or correlation < _STRONG_LOAD_CORRELATION:  # as with hidden reasoning
            unqueued |= measured & (calls.in_flight <= np.quantile(calls.in_flight[measured], 0.25))
    if unqueued.any():
        return ttft_ms[unqueued], rises_with_load
    return ttft_ms[rows].min(keepdims=True), rises_with_load


def _trace_concurrency(starts_s: Floats, service_starts_s: Floats, ends_s: Floats) -> _ConcurrencyTrace:
    times_s = np.concatenate([starts_s, service_starts_s, ends_s])
    order = np.argsort(times_s, kind="stable")
    event_kinds = order // len(starts_s)  # 0 is an arrival, 1 the start of a service, and 2 its end
    in_flight = np.cumsum(np.array([1.0, 0.0, -1.0])[event_kinds])
    served = np.cumsum(np.array([0.0, 1.0, -1.0])[event_kinds])
    return _ConcurrencyTrace(times_s[order], in_flight, served)


def _demonstrated_slots(concurrency: _ConcurrencyTrace, until_s: float, mean_service_s: float) -> float:
    """Returns the most that were served at once, as a mean over the time with at least as many in flight.

    The start of a service is only estimated, so a plain maximum would count some overlap that never was. Where the
    server spent long with more in flight than it ever served, the mean over that time is its limit.
    """
    durations_s = np.diff(np.minimum(concurrency.times_s, until_s))
    in_flight = concurrency.in_flight[:-1].astype(np.int64)
    served = concurrency.served[:-1]
    # These are indexed by a number in flight, and cover the time with at least that many.
    time_s = np.cumsum(np.bincount(in_flight, durations_s)[::-1])[::-1]
    served_s = np.cumsum(np.bincount(in_flight, durations_s * served)[::-1])[::-1]
    reached = time_s > 0
    mean_served = np.minimum(np.flatnonzero(reached), served_s[reached] / time_s[reached])

    queueing_level = int(served[durations_s > _SAME_STEP_S].max(initial=0)) + 1
    if queueing_level < len(mean_served) and time_s[queueing_level] > mean_service_s:
        return max(_MIN_SLOTS, float(mean_served[queueing_level]))
    return max(_MIN_SLOTS, float(mean_served.max(initial=0.0)))


def _batch_sizes(concurrency: _ConcurrencyTrace, starts_s: Floats, service_s: Floats) -> Floats:
    """Returns for each request the mean number that were served while it was, itself included."""
    times_s = concurrency.times_s
    integral = np.concatenate([[0.0], np.cumsum(concurrency.served[:-1] * np.diff(times_s))])
    areas = np.interp(starts_s + service_s, times_s, integral) - np.interp(starts_s, times_s, integral)
    batch_sizes: Floats = np.maximum(1.0, areas / service_s)
    return batch_sizes


def _mean_batch(calls: RequestSample, service_s: Floats, slots: float) -> float:
    """Returns the mean batch that a request joins: those being served (Little's law), and itself if it finds a slot."""
    span_s = max(float(np.ptp(calls.table["start_s"][calls.ok])), float(service_s.mean()))
    served = float(service_s.sum()) / span_s
    share_with_a_slot = float(np.mean(calls.in_flight[calls.ok] < round(slots)))
    return max(1.0, min(slots, served + share_with_a_slot))


def _arrival_variation(calls: RequestSample) -> float:
    """Returns the variation of the gaps between calls, which for Poisson arrivals is known to be 1."""
    if calls.manifest.settings.arrival == "poisson" and np.isnan(calls.table["turn"]).all():
        return 1.0
    gaps_s = np.diff(calls.table["start_s"][calls.in_window])
    if not gaps_s.any():
        return 1.0
    return float(gaps_s.var() / gaps_s.mean() ** 2)


def _peakedness(arrival_variation: float, service_s: Floats) -> float:
    """Returns the heavy-traffic peakedness: 1 + (arrival variation - 1) E[the shorter of two services] / E[service]."""
    count = len(service_s)
    probability_of_shorter = (2 * (count - np.arange(count)) - 1) / count**2
    overlap = float(probability_of_shorter @ np.sort(service_s) / service_s.mean())
    return max(_MIN_PEAKEDNESS, 1 + (arrival_variation - 1) * overlap)


# The slowdown from batching


class _BatchSlowdown(NamedTuple):
    """The share of a service time that batching causes, from 0 to 1, with the upper end of its interval."""

    share: float
    max_share: float
    stretches: Floats  # the factor by which each service differed from the mean because of its batch


def _fit_batch_slowdown(
    calls: RequestSample, batch_sizes: Floats, service_s: Floats, mean_batch: float
) -> _BatchSlowdown:
    """Regresses TPOT on batch size and on prefills, weighted by steps. The share is 0 unless it is significant."""
    no_slowdown = _BatchSlowdown(0.0, 0.0, np.ones(len(service_s)))
    tpot_s = calls.per_request("tpot")[calls.ok] / 1000
    has_tpot = tpot_s > 0
    # A request that ended later shared its batch with some that have no record yet.
    usable = has_tpot & (calls.end_s[calls.ok] <= calls.recorded_until_s)
    if usable.sum() < MIN_SAMPLE_SIZE:
        return no_slowdown
    decode_s = (calls.table["e2e_ms"] - calls.table["ttft_ms"])[calls.ok] / 1000
    mean_steps = float(np.maximum(1, decode_s[has_tpot] / tpot_s[has_tpot]).mean())
    tpot_s = tpot_s[usable]
    steps = np.maximum(1, decode_s[usable] / tpot_s)
    weights = steps / steps.sum()

    predictors = np.column_stack([batch_sizes[usable], _concurrent_prefills(calls)[usable] / steps])
    predictor_means = weights @ predictors
    centred = predictors - predictor_means
    is_constant = weights @ centred**2 <= (_MIN_RELATIVE_SPREAD * predictor_means) ** 2
    centred[:, is_constant] = 0
    influence = np.linalg.pinv(centred.T @ (weights[:, None] * centred)) @ (centred.T * weights)
    mean_tpot_s = float(weights @ tpot_s)
    deviations_s = tpot_s - mean_tpot_s
    fitted_s = centred @ (influence @ deviations_s)

    # One more request in the batch adds to each of another's steps, and its prompt is prefilled once.
    slopes_to_share = np.array([mean_steps, 1.0]) * mean_batch / service_s.mean()
    share = float(slopes_to_share @ influence @ deviations_s)
    standard_error = math.sqrt(float(np.sum((slopes_to_share @ influence * (deviations_s - fitted_s)) ** 2)))
    if share < max(_MIN_SLOWDOWN_Z * standard_error, _MIN_RELATIVE_SPREAD):
        return no_slowdown
    stretches = np.ones(len(service_s))
    stretches[usable] = np.maximum(0.1, 1 + fitted_s / mean_tpot_s)
    max_share = share + normal_quantile(calls.tail) * standard_error
    return _BatchSlowdown(min(1.0, share), min(1.0, max_share), stretches)


def _concurrent_prefills(calls: RequestSample) -> Floats:
    """Returns for each measured success the prompts that were prefilled while it decoded, in average prompts."""
    table = calls.table
    first_token_s = table["start_s"] + table["ttft_ms"] / 1000
    streamed = np.flatnonzero(~np.isnan(first_token_s))
    order = streamed[np.argsort(first_token_s[streamed])]
    uncached_tokens = np.fmax(1, table["input_tokens"] - np.nan_to_num(table["cached_tokens"]))[order]
    cumulative_prompts = np.append(0.0, np.cumsum(uncached_tokens / uncached_tokens.mean()))
    # The prompts of one step get their first tokens together, before this request's decoding starts.
    before = np.searchsorted(first_token_s[order], first_token_s[calls.ok] + _SAME_STEP_S)
    after = np.searchsorted(first_token_s[order], calls.end_s[calls.ok] + _SAME_STEP_S)
    prompts: Floats = cumulative_prompts[after] - cumulative_prompts[np.minimum(before, after)]
    return prompts


# The mean service demand


class ServiceDemand(NamedTuple):
    """The load's true mean demand with its interval, as multiples of the run's mean, and the demands' variation."""

    low: float
    likely: float
    high: float
    variation: float
    cautious_variation: float


def estimate_demand(
    relative_demands: Floats, requested_tokens: Floats, lengths: RequestedLengths | None, tail: float
) -> ServiceDemand:
    """Estimates the mean demand from the requests' service times over their mean, and their output limits."""
    if lengths is not None:
        controlled = _demand_by_control_variate(relative_demands, requested_tokens, lengths, tail)
        if controlled is not None:
            return controlled
    cautious = _add_unseen_maximum(relative_demands)
    return ServiceDemand(
        low=_mean_bounds(relative_demands, tail)[0],
        likely=1.0,
        high=_mean_bounds(cautious, tail)[1],
        variation=float(relative_demands.var()),
        cautious_variation=float(cautious.var() / cautious.mean() ** 2),
    )


def _demand_by_control_variate(
    demands: Floats, requested_tokens: Floats, lengths: RequestedLengths, tail: float
) -> ServiceDemand | None:
    """Regresses demand on the requested length, and reads the line at the workload's true mean length."""
    if np.isnan(requested_tokens).any() or not np.ptp(requested_tokens):
        return None
    count = len(demands)
    centred = requested_tokens - requested_tokens.mean()
    sum_of_squares = float(centred @ centred)
    slope = float(centred @ demands) / sum_of_squares
    residuals = demands - 1 - slope * centred
    if slope <= 0 or residuals.var() > (1 - _MIN_EXPLAINED_VARIANCE) * demands.var():
        return None
    length_error = lengths.mean - float(requested_tokens.mean())
    likely = 1 + slope * length_error
    if likely <= 0 or abs(length_error) > _MAX_LENGTH_Z * lengths.deviation / math.sqrt(count):
        return None
    influence = 1 / count + length_error * centred / sum_of_squares
    half_width = t_quantile(count - 2, tail) * math.sqrt(float(np.sum((residuals * influence) ** 2)))
    variation = ((slope * lengths.deviation) ** 2 + float(residuals.var())) / likely**2
    return ServiceDemand(
        low=likely * math.exp(-half_width / likely),
        likely=likely,
        high=likely + half_width,
        variation=variation,
        cautious_variation=_HEAVY_TAIL_FACTOR * variation,
    )


def _mean_bounds(demands: Floats, tail: float) -> tuple[float, float]:
    """Returns the ends of the true mean's interval. The upper end has Johnson's correction for skew."""
    count = len(demands)
    mean = float(demands.mean())
    deviations = demands - mean
    variance = float(deviations @ deviations) / (count - 1)
    t = t_quantile(count - 1, tail)
    johnson_shift = 0.0
    if variance > 1e-12:
        skewness = float(np.mean(deviations**3)) / variance**1.5
        johnson_shift = max(0.0, skewness) * (2 * t**2 + 1) / (6 * math.sqrt(count))
    standard_error = math.sqrt(variance / count)
    return mean * math.exp(-t * standard_error / mean), mean + (t + johnson_shift) * standard_error


def _add_unseen_maximum(demands: Floats) -> Floats:
    """Returns the demands with one more, beyond the maximum by the mean excess of the longest twentieth.

    A short run misses the rarest long requests, and so has too low a mean, variance and skew all at once. The next
    request would be the longest yet with a probability of one in their number.
    """
    ordered = np.sort(demands)
    tail_count = max(2, len(ordered) // 20)
    mean_excess = float(ordered[-tail_count:].mean() - ordered[-tail_count - 1])
    return np.append(ordered, ordered[-1] + mean_excess)
