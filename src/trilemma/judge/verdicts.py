"""Judges a run against targets: pass or fail when the 95% interval lies on one side of the limit, else undecided."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trilemma.judge.cache_hits import cache_note
from trilemma.judge.goodput import goodput_interval, with_steady_waits
from trilemma.judge.intervals import Interval
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.measures import measure, steady_share
from trilemma.judge.needs import FEWEST, as_observed, fewest_requests, unmeasured
from trilemma.judge.quality import cases_in_set, cases_of
from trilemma.judge.sample import Sample
from trilemma.judge.steady import SteadyState, is_steady_load
from trilemma.judge.steady_bounds import depends_on_load, queue_explains_tail, shortfall, why_wider, widened
from trilemma.judge.targets import LATENCIES, PER_SECOND, Statistic, Target
from trilemma.judge.timing_error import with_timing_error
from trilemma.records.manifest import Ending
from trilemma.units import counted, format_share

TOLERATED_FAILURES = TOLERATED_ESTIMATES = 0.01
CUT_SHORT = "the run was cut short, so its slowest requests are missing"
_MOST_UNSERVED = 0.1
_MOST_MORE = 10**9
_LONGER_RUNS = (1.5, 2, 3, 5, 10, 30)


def judge(
    sample: Sample,
    target: Target,
    *,
    errors_judged: bool,
    steady: SteadyState | None = None,
    limits: Sequence[Target] = (),
) -> Judgement:
    """With `steady`, a pass must hold for the load's steady state. `limits` are the targets that define goodput."""
    if not depends_on_load(target):
        steady = None
    if target.name == "goodput":
        interval = goodput_interval(sample, target, limits)
    else:
        interval = measure(sample, target, allowance=not (steady and queue_explains_tail(sample, target, steady)))
    if interval is None:
        result = unjudged(target, _why_unknown(sample, target))
    else:
        result = _judge_interval(sample, target, interval, steady, limits)
        result.note = result.note or cache_note(sample, target)

    failed = sample.failed.sum() / max(1, sample.sent.sum())
    if target.statistic is Statistic.MEAN and not errors_judged and failed > TOLERATED_FAILURES:
        result.withhold(
            f"a mean covers only successes, and {format_share(failed)} failed; an errors target can allow that"
        )
        result.verdict = Verdict.FAIL
    return result


def _verdict_of(interval: Interval, target: Target) -> Verdict:
    if target.admits(interval.low) != target.admits(interval.high):
        return Verdict.UNDECIDED
    return Verdict.PASS if target.admits(interval.low) else Verdict.FAIL


def _judge_interval(
    sample: Sample, target: Target, sampled: Interval, steady: SteadyState | None, limits: Sequence[Target]
) -> Judgement:
    """The sampling interval is widened by the generator's timing error, and then for the steady state."""
    timed = with_timing_error(sampled, sample, target)
    interval = _in_steady_state(timed, sample, target, steady, limits) if steady else timed
    result = unjudged(target, None)
    result.measured, result.low, result.high = (float(f"{figure:.12g}") for figure in interval)
    result.infinitely_slow = math.isinf(interval.value)
    result.verdict = _verdict_of(interval, target)
    result.note = _remark(sample, target, result)
    as_if_steady = _verdict_of(timed, target)
    if doubt := _doubt(sample, target, as_if_steady):
        result.withhold(doubt)
        return result

    if result.verdict is Verdict.UNDECIDED:
        needs = [_more_to_bound_the_queue(timed.value, sample, target, steady, limits)]
        if as_if_steady is Verdict.UNDECIDED:
            needs.append(_more_requests(sample, target, timed))
        _ask_for_more(result, sample, max(filter(None, needs), default=None))
    if as_if_steady is Verdict.UNDECIDED and _verdict_of(sampled, target) is not Verdict.UNDECIDED:
        result.note = "the generator's own delays reach across the limit; give it a quieter machine"
    if steady and as_if_steady is Verdict.PASS and result.verdict is Verdict.UNDECIDED:
        result.note = why_wider(steady)
    if as_if_steady is Verdict.FAIL and result.verdict is Verdict.UNDECIDED:
        result.note = "the run's queues may have been unusually long for this load"
    short = shortfall(target, steady) if steady and target.admits(interval.value) else None
    if short and short.more_s > (result.more_seconds or 0):
        result.withhold(short.reason)
        _ask_for_more(result, sample, _rounded_up(short.more_s * _sent_per_s(sample)))
    return result


def _in_steady_state(
    interval: Interval, sample: Sample, target: Target, steady: SteadyState, limits: Sequence[Target]
) -> Interval:
    interval = widened(interval, sample, target, steady)
    if target.name == "goodput":
        return with_steady_waits(interval, sample, limits, steady)
    return interval


def _more_to_bound_the_queue(
    value: float, sample: Sample, target: Target, steady: SteadyState | None, limits: Sequence[Target]
) -> int | None:
    """The requests after which the best and the worst queue lie on one side of the limit. None if they do already.

    Waits grow much faster than the demand, so it is the demand's interval that narrows with the root of the count.
    Where that would not do, the run must meet a higher concurrency or longer queues, and the guess is as many again.
    """
    if steady is None or steady.occupancy is None:
        return None
    sent = int(sample.sent.sum())
    for times in (1, *_LONGER_RUNS):
        later = replace(steady, occupancy=steady.occupancy.after_a_longer_run(times))
        interval = _in_steady_state(Interval(value, value, value), sample, target, later, limits)
        if _verdict_of(interval, target) is not Verdict.UNDECIDED:
            return _rounded_up(sent * (times - 1)) if times > 1 else None
    return sent


def _ask_for_more(result: Judgement, sample: Sample, requests: int | None) -> None:
    result.more_requests = requests
    if requests and is_steady_load(sample.manifest) and (per_s := _sent_per_s(sample)):
        result.more_seconds = float(_rounded_up(requests / per_s))


def _sent_per_s(sample: Sample) -> float:
    start_s, end_s = sample.window_s
    if end_s <= start_s:
        return 0.0
    return float(sample.sent.sum()) / (end_s - start_s)


def _rounded_up(estimate: float) -> int:
    """To two significant digits."""
    step = 10 ** max(0, math.floor(math.log10(max(1.0, estimate))) - 1)
    return int(max(1, math.ceil(estimate / step)) * step)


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
    if target.name == "goodput":
        return "the run has no times for its requests, or lacks a latency that defines goodput"
    if target.name == "quality":
        return "too few answers were scored"
    if not sample.is_timed and (target.metric == "throughput" or sample.spending.tokens is not None):
        return "the file has no times for its requests" + "; give --monthly-requests" * (target.metric == "cost")
    if target.metric in ("cache", "cost", "throughput"):
        return f"no reply had a count of {'cached ' * (target.metric == 'cache')}tokens"
    return "no reply went past its reasoning" if target.metric == "first_answer" else "no reply had two output events"


def _doubt(sample: Sample, target: Target, verdict: Verdict) -> str | None:
    """What the interval does not cover."""
    if not sample.is_whole and (verdict is Verdict.PASS or target.unit is PER_SECOND):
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
        if target.metric == "cost" and sample.spending.unpriced:
            return "replies reported usage that has no price"
        stopped_early = sample.manifest.ending is not Ending.COMPLETE and not sample.table.recording_gaps
        if target.name == "cost.total" and stopped_early:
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
