"""The figure that a target is about, with its 95% confidence interval for sampling error.

A latency or a cost is a statistic of a distribution, and a throughput is measured as its entry in `METRICS` says. Every
other metric has its function in `_MEASURE_BY_NAME`, apart from goodput, which depends on the other targets, and the
figures of `deployment.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trilemma.analysis.generator import ambiguous_requests
from trilemma.analysis.prefix_cache import inferred_hit_share, widen_cost_for_cache
from trilemma.analysis.sample import RequestSample, ThroughputMeter, metric_scale
from trilemma.analysis.statistics import (
    Interval,
    binomial_interval,
    mean_interval,
    percentile_interval,
    rate_interval,
    share_interval,
)
from trilemma.analysis.steady_state import SteadyState, steady_good_share
from trilemma.analysis.targets import LATENCIES, SHARE, Statistic, Target, select_targets
from trilemma.analysis.verdict import MIN_SAMPLE_SIZE, is_judged_as_observed
from trilemma.records.record import QualityCheck
from trilemma.records.table import Floats, Mask

_MIN_STEADY_SHARE = 0.25  # of the window, for its steady part to bound a throughput
_MAX_UNSCORED_SHARE = 0.1
_CASES_PER_SEGMENT = 2**32  # makes one key of a segment's number and a case's line


def measure(
    sample: RequestSample, target: Target, limits: Sequence[Target] = (), *, allow_for_busy_periods: bool = True
) -> Interval | None:
    """Returns a target's figure with its interval, or None if the sample does not have it.

    `limits` are all of the run's targets, which define goodput. Without `allow_for_busy_periods`, the caller must
    bound the busy periods that the run missed.
    """
    if not sample.sent.any():
        return None
    if target.name == "goodput":
        return _measure_goodput(sample, target, limits)
    if target.metric in LATENCIES:
        interval = _measure_distribution(sample, target, allow_for_busy_periods=allow_for_busy_periods)
        if interval and sample.manifest.stages:
            return _narrow_by_stages(interval, sample, target)
        return interval
    if target.metric == "cost":
        interval = _measure_cost(sample, target)
        return None if interval is None else widen_cost_for_cache(interval, sample, target)
    if target.is_throughput:
        return _measure_rate(sample, lambda meter: meter.rates_of(target.definition))
    return _measure_by_name(sample, target)


def _measure_by_name(sample: RequestSample, target: Target) -> Interval | None:
    measure_figure = _MEASURE_BY_NAME.get(target.name)
    return measure_figure(sample, target) if measure_figure else None


# Distributions


def _measure_distribution(
    sample: RequestSample, target: Target, *, allow_for_busy_periods: bool = True
) -> Interval | None:
    ordered = sample.sorted_values(target.metric)
    scale = metric_scale(target.metric)
    if target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES:
        infinitely_slow = sample.failed[sample.sent]
        if target.metric == "first_answer":
            infinitely_slow = infinitely_slow | sample.unanswered[sample.sent]
        if not len(ordered) and not infinitely_slow.all():
            return None
        series = sample.series(target.metric)
        interval = percentile_interval(
            series, ordered, target.share, infinitely_slow, sample.tail, allow_for_busy_periods=allow_for_busy_periods
        )
        return interval.scaled(scale)
    if not len(ordered):
        return None
    if target.statistic is Statistic.MAX:
        return Interval.exact(max(float(ordered[-1]) * scale, sample.max_among_failures(target.metric)))
    series = sample.series(target.metric)
    if target.statistic is Statistic.PERCENTILE:
        return percentile_interval(series, ordered, target.share, np.zeros(len(series), np.bool_), sample.tail)
    interval = mean_interval(series, ordered, target.share, sample.tail).scaled(scale)
    return interval if sample.ok.sum() >= MIN_SAMPLE_SIZE else interval.extended(high=math.inf)


def _narrow_by_stages(interval: Interval, sample: RequestSample, target: Target) -> Interval:
    """Narrows a percentile's interval, because a load's planned shape is no noise, though it looks so to the series.

    A percentile is at most the highest of the stages' percentiles. It is at least that of a stage's slowest requests,
    where those alone are as many as the percentile leaves out.
    """
    if target.statistic is not Statistic.PERCENTILE or target.metric == "itl":
        return interval
    low = interval.low
    stage_highs = []
    for stage in sample.by_stage:
        if not stage.sent.any():
            continue
        in_stage = _measure_distribution(stage, target)
        stage_highs.append(in_stage.high if in_stage else math.inf)
        share_in_stage = 1 - (1 - target.share) * sample.sent.sum() / stage.sent.sum()
        if share_in_stage > 0:
            slowest = _measure_distribution(stage, target._replace(share=share_in_stage))
            low = max(low, slowest.low) if slowest else low
    high = min(interval.high, max(stage_highs))
    return Interval(interval.value, min(low, interval.value), max(high, interval.value))


# Cost


def _measure_cost(sample: RequestSample, target: Target) -> Interval | None:
    if sample.cost is None:
        return None
    if target.name == "cost.total":
        return Interval.exact(sample.cost[sample.in_window].sum())
    if target.name == "cost.month":
        return _measure_month(sample)
    if target.statistic is Statistic.OTHER:  # another total, which is no statistic of the requests' costs
        return _measure_by_name(sample, target)
    interval = _measure_distribution(sample, target)
    run = sample.run
    if interval is None or not run.spending.fixed_per_weight or not interval.value:
        return interval

    fixed = sample.cost if run.spending.fixed is None else run.spending.fixed
    variable = sample.cost if run.spending.variable is None else run.spending.variable
    if target.name == "cost.mean" and sample is run:  # the mean of the fixed costs has no sampling error
        series = variable[sample.ok]
        interval = mean_interval(series, np.sort(series), tail=sample.tail).shifted(float(fixed[sample.ok].mean()))

    # A request's share of the fixed costs is as uncertain as the rate that they are spread over.
    slices = run.per_second(np.ones(len(fixed))) if run.spending.volume_source == "measured" else None
    if slices is None:
        return interval
    rate = rate_interval(slices, sample.tail)
    fixed_share = float(fixed.sum() / (fixed.sum() + variable.sum()))

    def cost_factor(true_rate: float) -> float:
        rate_ratio = rate.value / true_rate if true_rate else math.inf
        return 1 - fixed_share + fixed_share * rate_ratio

    return interval.extended(interval.low * cost_factor(rate.high), interval.high * cost_factor(rate.low))


def _measure_month(sample: RequestSample) -> Interval | None:
    """Returns the monthly cost. A whole run's fixed costs are exact, so only the rest has an interval."""
    spending = sample.spending
    variable = spending.variable
    if variable is None or spending.fixed is None:
        return None
    has_enough_requests = sample.sent.sum() >= MIN_SAMPLE_SIZE

    part_usd = None if sample is sample.run else spending.project_to_month(variable + spending.fixed)
    if part_usd:  # a segment's or a tenant's share of the traffic varies too
        slices = sample.per_second(variable + spending.fixed)
        if slices is None or not slices.any() or not has_enough_requests:
            return Interval(part_usd, 0, math.inf)
        return rate_interval(slices * part_usd / slices.mean(), sample.tail)

    fixed_usd = spending.project_to_month(spending.fixed)
    if fixed_usd is None:
        return None
    variable_usd = spending.project_to_month(variable)
    if not variable_usd:
        return Interval.exact(fixed_usd)
    slices = sample.per_second(variable) if spending.volume_source == "measured" else None
    if slices is not None and slices.any():
        interval = rate_interval(slices, sample.tail)
    else:
        series = variable[sample.in_window]
        interval = mean_interval(series, np.sort(series), tail=sample.tail)
    interval = interval.scaled(variable_usd / interval.value).shifted(fixed_usd)
    return interval if has_enough_requests else interval.extended(fixed_usd, math.inf)


# Errors and cache hits


def _measure_errors(sample: RequestSample, target: Target) -> Interval:
    failed = sample.failed[sample.sent]
    # A request that went out twice may have been one that the server dropped.
    possibly_failed = failed | (sample.table["reconnected"][sample.sent] > 0)
    if is_judged_as_observed(target):
        return Interval.exact(failed.mean()).extended(high=float(possibly_failed.mean()))
    return share_interval(failed, sample.tail).extended(high=share_interval(possibly_failed, sample.tail).high)


def _measure_cache_hits(sample: RequestSample, _target: Target) -> Interval | None:
    """Returns the cached share of the input tokens. A server that reports cached tokens may leave out a zero."""
    cached_tokens = sample.table["cached_tokens"][sample.ok]
    input_tokens = sample.table["input_tokens"][sample.ok]
    if np.isnan(cached_tokens).all() or not np.nansum(input_tokens):
        return inferred_hit_share(sample, with_sampling_error=True)
    cached_tokens = np.minimum(cached_tokens, input_tokens)
    share = float(np.nansum(cached_tokens) / np.nansum(input_tokens))
    if len(input_tokens) < MIN_SAMPLE_SIZE:
        return Interval(share, 0.0, 1.0)
    # This is a ratio estimator, so its error is that of the batch means of these residuals.
    residuals = np.nan_to_num(np.nan_to_num(cached_tokens) - share * input_tokens) / np.nanmean(input_tokens)
    batch_means = np.array([batch.mean() for batch in np.array_split(residuals, MIN_SAMPLE_SIZE)])
    bounds = rate_interval(share + batch_means, sample.tail)
    return Interval(share, min(bounds.low, share), min(1.0, max(bounds.high, share)))


# Throughput and goodput


def steady_window_share(sample: RequestSample) -> float:
    """Returns the share of the window in which the load was neither building up nor draining."""
    steady_start_s, steady_end_s = sample.steady_s
    start_s, end_s = sample.window_s
    return (steady_end_s - steady_start_s) / (end_s - start_s) if end_s > start_s else 0.0


def _measure_rate(sample: RequestSample, read_rates: Callable[[ThroughputMeter], Floats | None]) -> Interval | None:
    """Returns a throughput. A window with a ramp or a drain understates it, so the steady part sets the upper end."""

    def measure_span(span_s: tuple[float, float]) -> Interval | None:
        meter = ThroughputMeter.for_sample(sample, span_s)
        rates = read_rates(meter) if meter else None
        return None if rates is None else rate_interval(rates, sample.tail)

    interval = measure_span(sample.window_s)
    if interval is None:
        return None
    if sample.sent.sum() < MIN_SAMPLE_SIZE:
        return interval.extended(0.0, math.inf)
    if sample.steady_s == sample.window_s:
        return interval
    steady = measure_span(sample.steady_s)
    if steady is None or steady_window_share(sample) <= _MIN_STEADY_SHARE:
        return interval.extended(high=math.inf)
    return interval.extended(high=steady.high)


class _GoodRequests(NamedTuple):
    """The successes within every latency limit: as measured, for certain, and possibly, given the timing error."""

    measured: Mask
    surely: Mask
    possibly: Mask


def _measure_goodput(sample: RequestSample, target: Target, limits: Sequence[Target]) -> Interval | None:
    good = _find_good_requests(sample, limits)
    if good is None:
        return None
    measured, surely, possibly = (_goodput_interval(sample, target, rows) for rows in good)
    if measured is None or surely is None or possibly is None:
        return None
    return measured.extended(surely.low, possibly.high)


def widen_goodput_for_waits(
    interval: Interval, sample: RequestSample, limits: Sequence[Target], steady: SteadyState
) -> Interval:
    """Returns the interval, extended down to the goodput that the worst queue's waits would leave."""
    good = _find_good_requests(sample, limits)
    if good is None or not good.measured[sample.sent].any():
        return interval
    slack_ms = np.where(good.measured, math.inf, -1.0)
    for segment in sample.table.segments:
        rows = sample.table.in_segment(segment) & good.measured
        for limit in select_targets(limits, segment):
            if limit.is_call_latency and limit.definition.includes_queue_wait:
                slack_ms[rows] = np.fmin(slack_ms, limit.limit - sample.per_request(limit.metric))[rows]
    remaining_share = steady_good_share(sample, slack_ms, steady) / float(good.measured[sample.sent].mean())
    return interval.extended(interval.value * remaining_share, interval.value)


def _find_good_requests(sample: RequestSample, limits: Sequence[Target]) -> _GoodRequests | None:
    """Holds each request to its segment's limits. None if the run lacks the metric of one."""
    measured = sample.succeeded.copy()
    surely = measured.copy()
    possibly = measured.copy()
    for segment in sample.table.segments:
        rows = sample.table.in_segment(segment) & sample.succeeded
        for limit in select_targets(limits, segment):
            if not limit.is_call_latency or not rows.any():
                continue
            if np.isnan(sample.per_request(limit.metric)[rows]).all():
                return None
            broken = rows & sample.violates(limit)
            ambiguous = rows & ambiguous_requests(sample, limit)
            measured &= ~broken
            surely &= ~broken & ~ambiguous
            possibly &= ~broken | ambiguous
    return _GoodRequests(measured, surely, possibly)


def _goodput_interval(sample: RequestSample, target: Target, good: Mask) -> Interval | None:
    if target.unit is not SHARE:
        return _measure_rate(sample, lambda meter: meter.requests(good))
    share = float(good[sample.sent].mean())
    if is_judged_as_observed(target):
        return Interval.exact(share)
    bad = share_interval(~good[sample.sent], sample.tail)
    return Interval(share, 1 - bad.high, 1 - bad.low)


# Quality


class CaseScores(NamedTuple):
    """The mean score of each case of a golden set that was asked. A request that failed is a wrong answer.

    Asking a case again tells little that is new, so each counts once, and the interval is that of independent cases.
    """

    names: list[tuple[str | None, int]]  # the segment and the line
    scores: Floats  # NaN where it is unknown
    lowest: Floats
    highest: Floats

    @property
    def is_known(self) -> bool:
        """Whether enough were scored to be a fair sample. An answer that fails a plain check is always scored."""
        return bool(np.isnan(self.scores).mean() <= _MAX_UNSCORED_SHARE)

    def interval(self) -> Interval | None:
        """Returns the share of right answers. A case without a score could have gone either way."""
        if not self.is_known:
            return None
        low = binomial_interval(float(self.lowest.sum()), len(self.names)).low
        high = binomial_interval(float(self.highest.sum()), len(self.names)).high
        return Interval(float(np.nanmean(self.scores)), low, high)


def golden_rows(sample: RequestSample) -> Mask:
    """Returns the measured requests that asked a case of a golden set."""
    if "case" not in sample.table.columns:
        return np.zeros(len(sample.table), np.bool_)
    return sample.sent & ~np.isnan(sample.table["case"])


def golden_set_size(sample: RequestSample) -> int:
    """Returns the number of cases in the golden sets that a sample was meant to ask."""
    manifest = sample.manifest
    if manifest.gateway:  # each sampled request is a case
        return int(golden_rows(sample).sum())
    if sample.segment is None and sample.run is not sample:
        segments = [entry for entry in manifest.segments if sample.table.in_segment(entry.name).any()]
    else:
        segments = [entry for entry in manifest.segments if sample.segment in (None, entry.name)]
    all_settings = [entry.settings for entry in segments] or [sample.settings]
    return sum(settings.golden_cases for settings in all_settings)


def score_cases(sample: RequestSample) -> CaseScores | None:
    """Returns the scores of the cases that were asked, or None if there were none."""
    rows = golden_rows(sample)
    if not rows.any():
        return None
    table = sample.table
    row_keys = table["segment"][rows] * _CASES_PER_SEGMENT + table["case"][rows]
    keys, case_of_row = np.unique(row_keys, return_inverse=True)
    unscored = np.isnan(table["score"][rows])
    scores = np.nan_to_num(table["score"][rows])
    # An unscored answer has passed the plain checks, so it is taken to be like its case's other answers that did.
    missed_a_plain_check = table["missed"][rows] < list(QualityCheck).index(QualityCheck.SCORER)
    is_peer = sample.ok[rows] & ~unscored & ~missed_a_plain_check

    answers = np.bincount(case_of_row)
    unscored_answers = np.bincount(case_of_row, unscored)
    points = np.bincount(case_of_row, scores)
    peers = np.bincount(case_of_row, is_peer)
    peer_points = np.bincount(case_of_row, np.where(is_peer, scores, 0.0))

    is_known = (unscored_answers == 0) | (peers > 0)
    lowest = (points + unscored_answers * peer_points / np.maximum(1, peers)) / answers
    return CaseScores(
        names=[(table.segments[int(key // _CASES_PER_SEGMENT)], int(key % _CASES_PER_SEGMENT)) for key in keys],
        scores=np.where(is_known, lowest, np.nan),
        lowest=lowest,
        highest=np.where(is_known, lowest, (points + unscored_answers) / answers),
    )


def _measure_quality(sample: RequestSample, target: Target) -> Interval | None:
    cases = score_cases(sample)
    if cases is None:
        return None
    interval = cases.interval()
    if interval and is_judged_as_observed(target):
        return Interval(interval.value, float(cases.lowest.mean()), float(cases.highest.mean()))
    return interval


_MEASURE_BY_NAME: dict[str, Callable[[RequestSample, Target], Interval | None]] = {
    "errors": _measure_errors,
    "quality": _measure_quality,
    "cache.hits": _measure_cache_hits,
}
