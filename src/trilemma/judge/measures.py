"""The figure that a target is about, with its 95% interval."""

import math
from collections.abc import Callable

import numpy as np

from trilemma.judge import cache_hits, intervals
from trilemma.judge.intervals import Interval
from trilemma.judge.needs import FEWEST, as_observed
from trilemma.judge.quality import cases_of, quality_interval
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.judge.throughput import Deliveries
from trilemma.records.table import Floats

_LEAST_STEADY = 0.25


def measure(sample: Sample, target: Target, *, allowance: bool = True) -> Interval | None:
    """Without `allowance`, the caller bounds the busy periods that the run missed."""
    if not sample.sent.any():
        return None
    if target.metric == "cost":
        return cache_hits.cost_interval(sample, target, _of_cost(sample, target))
    if target.statistic is not Statistic.OTHER:
        interval = _of_distribution(sample, target, allowance=allowance)
        return _narrowed_by_stages(sample, target, interval) if interval and sample.manifest.stages else interval
    if target.name == "errors":
        # A request that went out twice may have been one that the server dropped.
        failed, doubtful = sample.failed[sample.sent], (sample.failed | (sample.table["reconnected"] > 0))[sample.sent]
        if as_observed(target):
            return _exact(float(failed.mean())).joined(1.0, float(doubtful.mean()))
        return intervals.share_interval(failed, sample.tail).joined(
            1.0, intervals.share_interval(doubtful, sample.tail).high
        )
    if target.name == "quality":
        return _of_quality(sample, target)
    if target.name == "cache.hits":
        return _of_cache(sample) or cache_hits.hits_interval(sample)
    if (deliveries := Deliveries.of(sample)) is None:
        return None
    uncounted = sample.ok.any() and np.isnan(sample.table["output_tokens"][sample.ok]).all()
    if target.metric != "throughput" or (target.name == "throughput.tokens" and uncounted):
        return None
    interval = _of_throughput(sample, deliveries, target)
    return interval if sample.sent.sum() >= FEWEST else interval.joined(0.0, math.inf)


def _of_quality(sample: Sample, target: Target) -> Interval | None:
    interval = quality_interval(cases) if (cases := cases_of(sample)) else None
    if cases and interval and as_observed(target):
        return Interval(interval.value, float(cases.lowest.mean()), float(cases.highest.mean()))
    return interval


def _of_cost(sample: Sample, target: Target) -> Interval | None:
    """Fixed costs are exact for a month. For one request they are as uncertain as the rate that shares them."""
    spending, run = sample.spending, sample.run.spending
    if (cost := sample.cost) is None:
        return None
    if target.name == "cost.total":
        return _exact(float(cost[sample.in_window].sum()))
    if target.name == "cost.month":
        return _of_a_month(sample)
    if (interval := _of_distribution(sample, target)) is None or not run.fixed_a_weight or not interval.value:
        return interval
    fixed, variable = (own if own is not None else cost for own in (run.fixed, run.variable))
    if target.name == "cost.mean" and spending is run:
        series, each = variable[sample.ok], float(fixed[sample.ok].mean())
        interval = Interval(*(own + each for own in intervals.mean_interval(series, np.sort(series), tail=sample.tail)))
    if run.volume_source != "measured" or (slices := run.per_second(np.ones(len(fixed)))) is None:
        return interval
    rate, share = intervals.rate_interval(slices, sample.tail), float(fixed.sum() / (fixed.sum() + variable.sum()))
    less, more = (1 - share + share * (rate.value / own if own else math.inf) for own in (rate.high, rate.low))
    return interval.joined(interval.low * less, interval.high * more)


def _of_a_month(sample: Sample) -> Interval | None:
    spending = sample.spending
    if (variable := spending.variable) is None or spending.fixed is None:
        return None
    if sample is not sample.run and (whole := spending.monthly(variable + spending.fixed)):
        slices = spending.per_second(variable + spending.fixed)  # a part's share of the traffic varies too
        enough = slices is not None and slices.any() and sample.sent.sum() >= FEWEST
        return (
            intervals.rate_interval(slices * whole / slices.mean(), sample.tail)
            if enough and slices is not None
            else Interval(whole, 0, math.inf)
        )
    if (fixed := spending.monthly(spending.fixed)) is None or not (rest := spending.monthly(variable)):
        return None if fixed is None else _exact(fixed)
    if spending.volume_source == "measured" and (slices := spending.per_second(variable)) is not None and slices.any():
        interval = intervals.rate_interval(slices, sample.tail)
    else:
        interval = intervals.mean_interval(
            variable[sample.in_window], np.sort(variable[sample.in_window]), tail=sample.tail
        )
    interval = Interval(*(fixed + own for own in interval.scaled(rest / interval.value)))
    return interval if sample.sent.sum() >= FEWEST else interval.joined(fixed, math.inf)


def _of_cache(sample: Sample) -> Interval | None:
    """The share of input tokens. A server that reports cached tokens may leave out a zero."""
    cached, given = (sample.table[f"{kind}_tokens"][sample.ok] for kind in ("cached", "input"))
    if np.isnan(cached).all() or not np.nansum(given):
        return None
    cached = np.minimum(cached, given)
    share = float(np.nansum(cached) / np.nansum(given))
    if len(given) < FEWEST:
        return Interval(share, 0.0, 1.0)
    away = np.nan_to_num(np.nan_to_num(cached) - share * given) / np.nanmean(given)
    _, low, high = intervals.rate_interval(
        share + np.array([part.mean() for part in np.array_split(away, FEWEST)]), sample.tail
    )
    return Interval(share, min(low, share), min(1.0, max(high, share)))


def _of_throughput(sample: Sample, deliveries: Deliveries, target: Target) -> Interval:
    rates = Deliveries.requests if target.name == "throughput.requests" else Deliveries.output_tokens
    if target.name == "throughput.tokens" and sample.settings.get("api") == "embeddings":
        rates = Deliveries.input_tokens
    return delivery_interval(sample, deliveries, rates)


def delivery_interval(sample: Sample, deliveries: Deliveries, rates: Callable[[Deliveries], Floats]) -> Interval:
    """A window that holds the load's ramp or drain understates the server, so the steady part sets the upper end."""
    interval = intervals.rate_interval(rates(deliveries), sample.tail)
    if sample.steady_s == sample.window_s:
        return interval
    steady = Deliveries.of(sample, sample.steady_s) if steady_share(sample) > _LEAST_STEADY else None
    return interval.joined(math.inf, intervals.rate_interval(rates(steady), sample.tail).high if steady else math.inf)


def steady_share(sample: Sample) -> float:
    (first, last), (start, end) = sample.steady_s, sample.window_s
    return (last - first) / (end - start) if end > start else 0.0


def _narrowed_by_stages(sample: Sample, target: Target, interval: Interval) -> Interval:
    """A load's own shape is no noise, though it looks so to the whole series.

    A percentile is at most the highest of the stages'. It is at least that of a stage's slowest requests, where
    those alone are as many as the percentile leaves out.
    """
    if target.statistic is not Statistic.PERCENTILE or target.metric == "itl":
        return interval
    low, highs = interval.low, []
    for stage in (stage for stage in sample.by_stage if stage.sent.any()):
        own = _of_distribution(stage, target)
        highs.append(own.high if own else math.inf)
        share = 1 - (1 - target.share) * sample.sent.sum() / stage.sent.sum()
        if share > 0 and (tail := _of_distribution(stage, target._replace(share=share))):
            low = max(low, tail.low)
    return Interval(interval.value, min(low, interval.value), max(min(interval.high, max(highs)), interval.value))


def _of_distribution(sample: Sample, target: Target, *, allowance: bool = True) -> Interval | None:
    ordered, scale = sample.ordered(target.metric), scale_of(target.metric)
    never = sample.failed | sample.unanswered if target.metric == "first_answer" else sample.failed
    failures_count = target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES
    if not len(ordered) and not (failures_count and never[sample.sent].all()):
        return None
    if target.statistic is Statistic.MAX:
        return _exact(max(float(ordered[-1]) * scale, sample.longest_seen(target.metric)))
    series = sample.series(target.metric)
    if failures_count:
        failed = never[sample.sent]
        interval = intervals.percentile_interval(
            series, ordered, target.share, failed, sample.tail, allowance=allowance
        )
        return interval.scaled(scale)
    if target.statistic is Statistic.PERCENTILE:
        return intervals.percentile_interval(
            series, ordered, target.share, np.zeros(len(series), np.bool_), sample.tail
        )
    interval = intervals.mean_interval(series, ordered, target.share, sample.tail).scaled(scale)
    return interval if sample.ok.sum() >= FEWEST else interval.joined(math.inf, math.inf)


def _exact(value: float) -> Interval:
    return Interval(value, value, value)
