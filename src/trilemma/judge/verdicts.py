"""Judges a run against targets: pass or fail when the 95% interval lies on one side of the limit, else undecided."""

import math

import numpy as np

from trilemma.judge.intervals import Interval
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.measures import measure, steady_share
from trilemma.judge.needs import FEWEST, as_observed, fewest_requests, unmeasured
from trilemma.judge.quality import cases_in_set, cases_of
from trilemma.judge.sample import Sample
from trilemma.judge.targets import LATENCIES, Statistic, Target
from trilemma.records.manifest import Ending
from trilemma.units import counted, format_share

TOLERATED_FAILURES = TOLERATED_ESTIMATES = 0.01
CUT_SHORT = "the run was cut short, so its slowest requests are missing"
_MOST_UNSERVED = 0.1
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


def _remark(sample: Sample, target: Target, result: Judgement) -> str | None:
    if result.infinitely_slow:
        return f"failed {'and unanswered ' * (target.metric == 'first_answer')}requests count as infinitely slow"
    if target.statistic is Statistic.MAX and (failed := int(sample.failed.sum())):
        return f"{counted(failed, 'request')} failed, which only an errors target judges"
    if result.verdict is not Verdict.UNDECIDED:
        return None
    if target.name == "quality" and sample.manifest.gateway:
        return "a larger sample narrows the interval"
    if target.name == "quality":
        return "each case counts once, however often it is asked; a larger golden set narrows the interval"
    if target.metric == "throughput" and steady_share(sample) < 0.9:
        return "the load was building up or draining; use --duration, and a --warmup longer than a request"
    if target.name == "errors" and sample.table["reconnected"][sample.sent].any():
        return "requests that went out twice may have been failures"
    return None


def _why_unknown(sample: Sample, target: Target) -> str:
    if not sample.ok.any():
        return f"no measured {target.scope if target.scope in ('task', 'turn') else 'request'} succeeded"
    streamed, golden = not np.isnan(sample.table["ttft_ms"][sample.ok]).all(), cases_in_set(sample) > 0
    if sample.manifest.source == "imported" and target.metric in (*LATENCIES, "cache"):
        return "the file does not hold it"
    if target.metric == "cost" and sample.spending.costs.lacks_power and not sample.spending.is_priced:
        return "the cost of energy is unknown; give --replica-watts"
    if target.name == "quality" and sample.manifest.gateway and not golden:
        return "no answer was scored; give an assistant a scoring section"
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
