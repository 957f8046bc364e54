"""Judges a run against targets: pass or fail when the 95% interval lies on one side of the limit, else undecided."""

import math

import numpy as np

from trilemma.judge import intervals
from trilemma.judge.intervals import Interval
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.needs import FEWEST, as_observed, fewest_requests, unmeasured
from trilemma.judge.quality import cases_in_set, cases_of, quality_interval
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.judge.throughput import Deliveries
from trilemma.records.manifest import Ending
from trilemma.units import counted, format_share

TOLERATED_FAILURES = TOLERATED_ESTIMATES = 0.01
CUT_SHORT = "the run was cut short, so its slowest requests are missing"
_LEAST_STEADY, _MOST_UNSERVED = 0.25, 0.1
_MOST_MORE = 10**9


def judge(sample: Sample, target: Target, *, errors_judged: bool) -> Judgement:
    result = unjudged(target, None)
    interval = measure(sample, target)
    if interval is None:
        result.note = _why_unknown(sample, target)
    else:
        result.measured, result.low, result.high = (float(f"{figure:.12g}") for figure in interval)
        result.infinitely_slow = math.isinf(interval.value)
        if target.admits(interval.low) == target.admits(interval.high):
            result.verdict = Verdict.PASS if target.admits(interval.low) else Verdict.FAIL
        else:
            result.more_requests = _more_requests(sample, target, interval)
        result.note = _remark(sample, target, result)
        if doubt := _doubt(sample, target, result.verdict):
            result.withhold(doubt)

    failed = sample.failed.sum() / max(1, sample.sent.sum())
    if target.statistic is Statistic.MEAN and not errors_judged and failed > TOLERATED_FAILURES:
        result.verdict, result.more_requests = Verdict.FAIL, None
        result.note = (
            f"a mean covers only successes, and {format_share(failed)} failed; an errors target can allow that"
        )
    return result


def measure(sample: Sample, target: Target) -> Interval | None:
    """The figure that a target is about, with its 95% interval."""
    if not sample.sent.any():
        return None
    if target.metric == "cost":
        return _of_cost(sample, target)
    if target.statistic is not Statistic.OTHER:
        interval = _of_distribution(sample, target)
        return _narrowed_by_stages(sample, target, interval) if interval and sample.manifest.stages else interval
    if target.name == "errors":
        # A request that went out twice may have been one that the server dropped.
        failed, doubtful = sample.failed[sample.sent], (sample.failed | (sample.table["reconnected"] > 0))[sample.sent]
        if as_observed(target):
            return _exact(float(failed.mean())).joined(1.0, float(doubtful.mean()))
        return intervals.share_interval(failed).joined(1.0, intervals.share_interval(doubtful).high)
    if target.name == "quality":
        return _of_quality(sample, target)
    if target.name == "cache.hits":
        return _of_cache(sample)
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
        interval = Interval(*(own + each for own in intervals.mean_interval(series, np.sort(series))))
    if run.volume_source != "measured" or (slices := run.per_second(np.ones(len(fixed)))) is None:
        return interval
    rate, share = intervals.rate_interval(slices), float(fixed.sum() / (fixed.sum() + variable.sum()))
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
            intervals.rate_interval(slices * whole / slices.mean())
            if enough and slices is not None
            else Interval(whole, 0, math.inf)
        )
    if (fixed := spending.monthly(spending.fixed)) is None or not (rest := spending.monthly(variable)):
        return None if fixed is None else _exact(fixed)
    if spending.volume_source == "measured" and (slices := spending.per_second(variable)) is not None and slices.any():
        interval = intervals.rate_interval(slices)
    else:
        interval = intervals.mean_interval(variable[sample.in_window], np.sort(variable[sample.in_window]))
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
    _, low, high = intervals.rate_interval(share + np.array([part.mean() for part in np.array_split(away, FEWEST)]))
    return Interval(share, min(low, share), min(1.0, max(high, share)))


def _of_throughput(sample: Sample, deliveries: Deliveries, target: Target) -> Interval:
    """A window that holds the load's ramp or drain understates the server, so the steady part sets the upper end."""
    rates = Deliveries.requests if target.name == "throughput.requests" else Deliveries.output_tokens
    if target.name == "throughput.tokens" and sample.settings.get("api") == "embeddings":
        rates = Deliveries.input_tokens
    interval = intervals.rate_interval(rates(deliveries))
    if sample.steady_s == sample.window_s:
        return interval
    steady = Deliveries.of(sample, sample.steady_s) if _steady_share(sample) > _LEAST_STEADY else None
    return interval.joined(math.inf, intervals.rate_interval(rates(steady)).high if steady else math.inf)


def _steady_share(sample: Sample) -> float:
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


def _of_distribution(sample: Sample, target: Target) -> Interval | None:
    ordered, scale = sample.ordered(target.metric), scale_of(target.metric)
    never = sample.failed | sample.unanswered if target.metric == "first_answer" else sample.failed
    failures_count = target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES
    if not len(ordered) and not (failures_count and never[sample.sent].all()):
        return None
    if target.statistic is Statistic.MAX:
        return _exact(max(float(ordered[-1]) * scale, sample.longest_seen(target.metric)))
    series = sample.series(target.metric)
    if failures_count:
        return intervals.percentile_interval(series, ordered, target.share, never[sample.sent]).scaled(scale)
    if target.statistic is Statistic.PERCENTILE:
        return intervals.percentile_interval(series, ordered, target.share, np.zeros(len(series), np.bool_))
    interval = intervals.mean_interval(series, ordered, target.share).scaled(scale)
    return interval if sample.ok.sum() >= FEWEST else interval.joined(math.inf, math.inf)


def _remark(sample: Sample, target: Target, result: Judgement) -> str | None:
    if result.infinitely_slow:
        return f"failed {'and unanswered ' * (target.metric == 'first_answer')}requests count as infinitely slow"
    if target.statistic is Statistic.MAX and (failed := int(sample.failed.sum())):
        return f"{counted(failed, 'request')} failed, which only an errors target judges"
    if result.verdict is not Verdict.UNDECIDED:
        return None
    if target.name == "quality":
        return "each case counts once, however often it is asked; a larger golden set narrows the interval"
    if target.metric == "throughput" and _steady_share(sample) < 0.9:
        return "the load was building up or draining; use --duration, and a --warmup longer than a request"
    if target.name == "errors" and sample.table["reconnected"][sample.sent].any():
        return "requests that went out twice may have been failures"
    return None


def _exact(value: float) -> Interval:
    return Interval(value, value, value)


def _why_unknown(sample: Sample, target: Target) -> str:
    if not sample.ok.any():
        return f"no measured {target.scope if target.scope in ('task', 'turn') else 'request'} succeeded"
    streamed, golden = not np.isnan(sample.table["ttft_ms"][sample.ok]).all(), cases_in_set(sample) > 0
    if sample.manifest.source == "imported" and target.metric in (*LATENCIES, "cache"):
        return "the file does not hold it"
    if target.metric == "cost" and sample.spending.costs.lacks_power and not sample.spending.is_priced:
        return "the cost of energy is unknown; give --replica-watts"
    if obstacle := unmeasured(target, streamed=streamed, priced=sample.spending.is_priced, golden=golden):
        return obstacle
    if target.name == "quality":
        return "too few answers were scored"
    if not sample.is_timed and (target.metric == "throughput" or sample.spending.tokens is not None):
        return "the file has no times for its requests" + "; give --monthly-requests" * (target.metric == "cost")
    if target.metric in ("cache", "cost", "throughput"):
        return f"no reply had a count of {'cached ' * (target.metric == 'cache')}tokens"
    return "no reply went past its reasoning" if target.metric == "first_answer" else "no reply had two output events"


def _doubt(sample: Sample, target: Target, verdict: Verdict) -> str | None:
    """What the interval does not cover."""
    if not sample.is_whole and (verdict is Verdict.PASS or target.metric == "throughput"):
        return CUT_SHORT
    costs = sample.spending.costs
    if target.metric == "cost" and verdict is Verdict.FAIL and sample.spending.outgrows_the_run:
        return "fewer replicas may carry that month; give --replica-rate"
    if verdict is Verdict.PASS:
        if target.metric == "cost" and costs.pay_for == "replicas" and costs.lacks_power:
            return "the cost of energy is unknown"
        hosted = target.metric == "cost" and costs.pay_for == "replicas"
        if hosted and target.name == "cost.month" and sample.failed.sum() > _MOST_UNSERVED * sample.sent.sum():
            return "many requests failed, so this load may need more replicas"
        if target.name == "quality" and (cases := cases_of(sample)) and len(cases.names) < cases_in_set(sample):
            golden = [own.settings for own in sample.manifest.segments if own.settings.get("golden_cases")]
            if as_observed(target) or not all(own.get("shuffle") for own in golden or [sample.settings]):
                return "only a part of the golden set was asked"
        if target.name == "cost.total" and sample.manifest.ending is not Ending.COMPLETE:
            return "the run stopped before its planned end"
        if (
            target.metric == "cost"
            and costs.pay_for == "tokens"
            and sample.table["unexplained_tokens"][sample.ok].any()
        ):
            return "the server's totals hold tokens that have no known price"
        partial = target.metric == "first_answer" and target.statistic is not Statistic.PERCENTILE
        if partial and (sample.unanswered & sample.ok).any():
            return "some replies never got past their reasoning"
    by_the_token = target.metric == "cost" and costs.pay_for == "tokens"
    if by_the_token or target.metric == "tpot" or target.name == "throughput.tokens":
        estimated = (sample.estimated & sample.ok).sum() / max(1, sample.ok.sum())
        if estimated > TOLERATED_ESTIMATES:
            return f"the server gave no token counts for {format_share(estimated)} of the replies"
    return None


def _more_requests(sample: Sample, target: Target, interval: Interval) -> int | None:
    """A rough guess: an interval narrows with the square root of the count, if the figure stays where it is."""
    sent = int(sample.sent.sum())
    events = float(sample.table["gap_count"][sample.ok].mean()) + 1 if sample.ok.any() else 1.0
    fewest = fewest_requests(target, events)
    crossing = interval.low if target.admits(interval.low) != target.admits(interval.value) else interval.high
    margin = abs(target.limit - interval.value)
    if as_observed(target) or target.name == "quality":
        return None
    if sent < fewest and (target.admits(interval.value) or sent < FEWEST):
        return fewest - sent
    if math.isinf(crossing) or math.isinf(margin):
        return sent
    if not margin:
        return None
    more = sent * ((crossing - interval.value) / margin) ** 2 - sent
    return math.ceil(float(f"{max(more, sent / 10, 1):.2g}")) if more < _MOST_MORE else None
