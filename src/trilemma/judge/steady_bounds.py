"""Applies a run's steady state to one target: it widens the interval, and says why a pass must wait."""

import math
from typing import NamedTuple

import numpy as np

from trilemma.judge.intervals import Interval
from trilemma.judge.needs import FEWEST, as_observed
from trilemma.judge.occupancy import Occupancy
from trilemma.judge.queueing import Queue
from trilemma.judge.sample import Sample
from trilemma.judge.steady import FEWEST_PERIODS, SteadyState
from trilemma.judge.targets import SHARE, Statistic, Target
from trilemma.records.table import Floats, Mask
from trilemma.units import format_ms, format_number

WAITING_METRICS = ("ttft", "first_answer", "e2e")
_PACE_METRICS = ("tpot", "itl", "e2e")
_UNSEEN_SHARE = 0.05  # of the steady state that a mean may leave unseen
_UNEXPLAINED = 0.25


class Shortfall(NamedTuple):
    reason: str
    more_s: float


def depends_on_load(target: Target) -> bool:
    """A maximum is a fact about one run, and a cold start meets no load."""
    service = target.is_about_service or target.name in ("goodput", "shed", "degraded")
    return service and not as_observed(target)


def queue_explains_tail(sample: Sample, target: Target, steady: SteadyState) -> bool:
    """Whether nearly all of the tail comes from waiting for a slot, which `widened` bounds until the run is trusted."""
    occupancy = steady.occupancy
    if occupancy is None or steady.refuses or target.scope is not None or target.metric not in WAITING_METRICS:
        return False
    latencies_ms = sample.per_request(target.metric)
    known = sample.ok & ~np.isnan(latencies_ms)
    unqueued = known & _found_a_slot(sample, occupancy.likely)
    if unqueued.sum() < FEWEST:
        return False
    median_ms, tail_ms = np.quantile(latencies_ms[unqueued], [0.5, 0.95])
    return bool(tail_ms - median_ms < _UNEXPLAINED * (np.quantile(latencies_ms[known], 0.95) - median_ms))


def widened(interval: Interval, sample: Sample, target: Target, steady: SteadyState) -> Interval:
    """The interval, reaching as far as the figure would go in the steady state of the best and the worst queue."""
    occupancy = steady.occupancy
    if occupancy is None or steady.is_trusted or target.scope is not None:
        return interval
    if target.name == "errors":
        return interval.joined(interval.value, _refused_share(occupancy))
    if target.metric in _PACE_METRICS:
        interval = interval.joined(interval.value, interval.value * occupancy.slowdown)
    if target.metric in WAITING_METRICS and len(sample.ordered(target.metric)):
        least_ms = _with_waits_ms(sample, target, occupancy.best, 1.0)
        most_ms = _with_waits_ms(sample, target, occupancy.worst, occupancy.slowdown)
        interval = interval.joined(least_ms if math.isfinite(interval.low) else math.inf, most_ms)
    return interval


def steady_good_share(sample: Sample, room_ms: Floats, steady: SteadyState) -> float:
    """The share of good requests in the worst queue. `room_ms` is how long each could have waited and still be good."""
    occupancy = steady.occupancy
    if occupancy is None or steady.is_trusted:
        return 1.0
    queue = occupancy.worst
    room_ms = room_ms[sample.sent & _found_a_slot(sample, queue)]
    if not queue.is_stable or not len(room_ms):
        return 0.0
    wait_ms = max(1e-6, queue.wait_s * 1000 * _priority(sample, queue))
    chances = 1 - queue.wait_chance * np.exp(-np.maximum(0, room_ms) / wait_ms)
    return float(np.mean(np.where(room_ms < 0, 0.0, chances)))


def shortfall(target: Target, steady: SteadyState) -> Shortfall | None:
    """Why the run is too short for this target to pass, whatever it measured."""
    if steady.missing_s:
        reason = (
            f"the run holds {format_number(steady.periods, 2)} independent periods of "
            f"{format_ms(steady.period_s * 1000)}, and a pass needs {FEWEST_PERIODS}"
        )
        if steady.built_up_s > steady.opens_s:
            reason = f"the load takes {format_ms(steady.built_up_s * 1000)} to build up; after that, {reason}"
        return Shortfall(reason, steady.missing_s)
    occupancy = steady.occupancy
    is_bounded = target.scope is None and (target.metric in WAITING_METRICS or target.name == "errors")
    if occupancy is None or steady.is_trusted or is_bounded:
        return None
    if occupancy.worst.share_above(occupancy.peak_in_flight + 1) > _left_out(target):
        return Shortfall(why_wider(steady), steady.closes_s - steady.opens_s)
    return None


def why_wider(steady: SteadyState) -> str:
    """What the run has not ruled out."""
    assert steady.occupancy is not None
    peak = steady.occupancy.peak_in_flight
    reached = steady.occupancy.worst.in_flight_at(0.95)
    if reached is None:
        return f"the run has not shown that the server can keep up with this load; it had at most {peak:,} in flight"
    if reached > peak:
        return f"this load may reach {reached:,.0f} in flight, and the run had at most {peak:,}"
    return "the run has met too few busy periods to rule out longer queues"


def _found_a_slot(sample: Sample, queue: Queue) -> Mask:
    return np.less(sample.in_flight, round(queue.slots))


def _left_out(target: Target) -> float:
    """The share of requests that the target allows to be worse than its limit."""
    if target.statistic is Statistic.PERCENTILE:
        return 1 - target.share
    if target.unit is SHARE:
        return 1 - target.limit if target.name == "goodput" else target.limit
    return _UNSEEN_SHARE


def _refused_share(occupancy: Occupancy) -> float:
    """If the server refuses all beyond the most that the run had in flight."""
    queue = occupancy.worst
    if not queue.is_stable:
        return max(1 - 1 / queue.utilisation, 1 / (1 + queue.rate * queue.service_s_at(queue.slots)))
    return queue.share_above(occupancy.peak_in_flight + 1) * (1 / queue.utilisation - 1)


def _with_waits_ms(sample: Sample, target: Target, queue: Queue, slowdown: float) -> float:
    """The statistic of the latencies that met no queue, with this queue's waits added."""
    if not queue.is_stable:
        return math.inf
    latencies_ms = sample.per_request(target.metric)
    known = sample.ok & ~np.isnan(latencies_ms)
    unqueued = known & _found_a_slot(sample, queue)
    unqueued_ms = np.sort(latencies_ms[unqueued])
    if not len(unqueued_ms):
        unqueued_ms = latencies_ms[known].min(keepdims=True)
    unqueued_ms = unqueued_ms * slowdown
    wait_ms = max(1e-6, queue.wait_s * 1000 * _priority(sample, queue))
    if target.statistic is Statistic.MEAN and target.share == 1:
        return float(unqueued_ms.mean()) + queue.wait_chance * wait_ms
    percentile_ms = _percentile_with_waits(unqueued_ms, queue.wait_chance, wait_ms, target.share)
    if target.statistic is Statistic.PERCENTILE:
        return percentile_ms
    # A trimmed mean is the mean of the values capped at the percentile, less the share that was capped.
    room_ms = np.maximum(0, percentile_ms - unqueued_ms)
    capped_ms = np.minimum(unqueued_ms, percentile_ms) - queue.wait_chance * wait_ms * np.expm1(-room_ms / wait_ms)
    return (float(capped_ms.mean()) - (1 - target.share) * percentile_ms) / target.share


def _percentile_with_waits(unqueued_ms: Floats, wait_chance: float, wait_ms: float, share: float) -> float:
    """Of these values in rising order, after a share of them get an exponential wait.

    Between two neighbours, the share above x is that of the higher values, plus a sum of exponentials that falls as
    exp(-x / wait). Each stretch is solved for x, and the first solution inside its own stretch is the percentile.
    """
    count = len(unqueued_ms)
    room = (1 - share) - np.arange(count - 1, -1, -1) / count
    log_waiting = np.logaddexp.accumulate(unqueued_ms / wait_ms) + math.log(max(1e-300, wait_chance / count))
    solutions_ms = np.maximum(unqueued_ms, wait_ms * (log_waiting - np.log(np.maximum(1e-300, room))))
    inside = (room > 0) & (solutions_ms <= np.append(unqueued_ms[1:], math.inf))
    return float(solutions_ms[inside][0])


def _priority(sample: Sample, queue: Queue) -> float:
    """The share of a full wait that a segment was seen to have. It is small for one that goes ahead of the others."""
    firsts_ms = sample.table["ttft_ms"]
    streamed = sample.ok & ~np.isnan(firsts_ms)
    queued = streamed & ~_found_a_slot(sample, queue)
    if sample.segment is None or queued.sum() < FEWEST:
        return 1.0
    in_turn_ms = float(np.mean(sample.in_flight[queued] - queue.slots + 1)) / queue.capacity * 1000
    waited_ms = float(firsts_ms[queued].mean() - firsts_ms[streamed].min())
    return min(1.0, waited_ms / in_turn_ms)
