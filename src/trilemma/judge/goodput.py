"""Goodput as a target: the requests that succeeded within every latency limit, as a rate or as a share."""

import math
from collections.abc import Sequence

import numpy as np

from trilemma.judge import intervals
from trilemma.judge.intervals import Interval
from trilemma.judge.measures import delivery_interval
from trilemma.judge.needs import FEWEST, as_observed
from trilemma.judge.sample import Sample
from trilemma.judge.steady import SteadyState
from trilemma.judge.steady_bounds import WAITING_METRICS, steady_good_share
from trilemma.judge.targets import LATENCIES, SHARE, Target, targets_of
from trilemma.judge.throughput import Deliveries
from trilemma.judge.timing_error import latency_bounds_ms
from trilemma.records.table import Mask


def goodput_interval(sample: Sample, target: Target, limits: Sequence[Target]) -> Interval | None:
    """`limits` are all of the run's targets. A request that timing error could put on either side widens it."""
    if not sample.sent.any() or (marks := _good_requests(sample, limits)) is None:
        return None
    good, surely_good, maybe_good = (_interval_of(sample, target, rows) for rows in marks)
    if good is None or surely_good is None or maybe_good is None:
        return None
    return good.joined(surely_good.low, maybe_good.high)


def with_steady_waits(interval: Interval, sample: Sample, limits: Sequence[Target], steady: SteadyState) -> Interval:
    """The interval, reaching down to the goodput that the worst queue's waits would leave."""
    marks = _good_requests(sample, limits)
    if marks is None or not marks[0][sample.sent].any():
        return interval
    good = marks[0]
    room_ms = np.where(good, math.inf, -1.0)
    for segment in sample.table.segments:
        rows = sample.table.in_segment(segment) & good
        for limit in targets_of(limits, segment):
            if limit.metric in WAITING_METRICS and limit.scope is None:
                room_ms[rows] = np.fmin(room_ms, limit.limit - sample.per_request(limit.metric))[rows]
    kept = steady_good_share(sample, room_ms, steady) / float(good[sample.sent].mean())
    return interval.joined(interval.value * kept, interval.value)


def _good_requests(sample: Sample, limits: Sequence[Target]) -> tuple[Mask, Mask, Mask] | None:
    """As measured, for certain, and possibly. Each request is held to its own segment's limits."""
    good = sample.succeeded.copy()
    surely_good = good.copy()
    maybe_good = good.copy()
    for segment in sample.table.segments:
        rows = sample.table.in_segment(segment) & sample.succeeded
        for limit in targets_of(limits, segment):
            if limit.metric not in LATENCIES or limit.scope is not None or not rows.any():
                continue
            least_ms, most_ms = latency_bounds_ms(sample, limit.metric)
            if np.isnan(least_ms[rows]).all():
                return None
            broken = rows & sample.breaks(limit)
            doubtful = rows & (least_ms < limit.limit) & (most_ms > limit.limit)
            good &= ~broken
            surely_good &= ~broken & ~doubtful
            maybe_good &= ~broken | doubtful
    return good, surely_good, maybe_good


def _interval_of(sample: Sample, target: Target, good: Mask) -> Interval | None:
    if target.unit is SHARE:
        share = float(good[sample.sent].mean())
        if as_observed(target):
            return Interval(share, share, share)
        bad = intervals.share_interval(~good[sample.sent], sample.tail)
        return Interval(share, 1 - bad.high, 1 - bad.low)
    if (deliveries := Deliveries.of(sample)) is None:
        return None
    interval = delivery_interval(sample, deliveries, lambda delivered: delivered.requests(good))
    if sample.sent.sum() < FEWEST:
        return interval.joined(0.0, math.inf)
    return interval
