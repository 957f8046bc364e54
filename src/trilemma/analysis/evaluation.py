"""Judges a run against its targets.

`judge_view` takes each target to the sample that it is about, and `judge_sample` gives the verdict:

1. `measures` gives the figure with its sampling interval.
2. The interval is widened by the generator's timing error, and then for the load's steady state.
3. `verdict.decide` sets the interval against the limit.
4. A verdict is withheld where something that no interval covers could overturn it, such as a run that was cut short.
5. An undecided verdict gets a rough count of the requests that would settle it.

A gateway's records may have gaps. The requests that were recorded inside a gap are the quicker ones, so they can fail
a target but cannot pass it. A pass must also hold without them, or else with every missing request counted as a miss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from trilemma.analysis.deployment import measure_over_time
from trilemma.analysis.generator import is_limit_ambiguous, widen_for_timing_error
from trilemma.analysis.measures import (
    golden_set_size,
    measure,
    score_cases,
    steady_window_share,
    widen_goodput_for_waits,
)
from trilemma.analysis.prefix_cache import cache_note
from trilemma.analysis.run_view import MIN_REQUESTS_FOR_A_MISS, SPAN_ROUNDING_S, RunView
from trilemma.analysis.sample import GapCoverage, RequestSample
from trilemma.analysis.statistics import Interval
from trilemma.analysis.steady_state import (
    SteadyState,
    depends_on_load,
    describe_unseen_load,
    find_shortfall,
    is_steady_load,
    queue_explains_tail,
    widen_for_steady_state,
)
from trilemma.analysis.targets import LATENCIES, MISS_ALLOWANCES, PER_SECOND, SHARE, Statistic, Target
from trilemma.analysis.verdict import (
    FAILURE_SHARES,
    MIN_SAMPLE_SIZE,
    TOLERATED_FAILURES,
    Judgment,
    Verdict,
    decide,
    is_judged_as_observed,
    judge_interval,
    min_requests_to_pass,
    undecided_judgment,
    why_unmeasurable,
)
from trilemma.records.manifest import RunEnding
from trilemma.records.table import RecordingGapCause
from trilemma.units import counted, format_share

_Judge = Callable[[RequestSample, Target], Judgment]

_CUT_SHORT = "the run was cut short, so its slowest requests are missing"
_NO_RECOVERY = "no recovery was seen before the window ended"
_MAX_ESTIMATED_SHARE = 0.01  # of the replies, whose token counts are estimates
_MAX_UNSERVED_SHARE = 0.1
_MAX_MORE_REQUESTS = 10**9
_MOSTLY_STEADY_SHARE = 0.9
_LONGER_RUN_FACTORS = (1.5, 2, 3, 5, 10, 30)


def judge_view(view: RunView, *, saturated: bool) -> list[Judgment]:
    """Returns the judgments of a run, a segment or a tenant. A `saturated` generator leaves only quality decided."""
    judgments = []
    for target in view.targets:
        judgment = _judge_target(view, target)
        judgment.segment = view.name
        if saturated and target.name != "quality":
            judgment.withhold("the generator did not deliver the load")
        judgments.append(judgment)
    return judgments


def judge_in_view(view: RunView, sample: RequestSample, target: Target, stage: int | None = None) -> Judgment:
    """Judges a sample of a view, such as that of one stage, by what the whole view shows of errors and of queues."""
    errors_judged = view.judges_errors(target.scope)
    judge = partial(judge_sample, errors_judged=errors_judged, steady=view.steady_state, limits=view.all_targets)
    judgment = _judge_around_gaps(sample, target, judge)
    if target.metric == "cost":  # fixed costs are shared by all that arrive, whether or not they can be served
        suffers_from_overload = bool(sample.run.spending.fixed_per_weight)
    else:
        suffers_from_overload = target.metric in (*LATENCIES, "goodput") and target.scope != "cold"
    if suffers_from_overload and judgment.verdict is Verdict.PASS and view.is_overloaded(stage):
        judgment.withhold("a queue kept growing, so a longer run would be slower")
    return judgment


def judge_sample(
    sample: RequestSample,
    target: Target,
    *,
    errors_judged: bool,
    steady: SteadyState | None = None,
    limits: Sequence[Target] = (),
) -> Judgment:
    """Judges one sample. With `steady`, a pass must hold in the steady state. `limits` define goodput."""
    if not depends_on_load(target):
        steady = None
    has_queue_bound = steady is not None and queue_explains_tail(sample, target, steady)
    interval = measure(sample, target, limits, allow_for_busy_periods=not has_queue_bound)
    if interval is None:
        judgment = undecided_judgment(target, _why_unknown(sample, target))
    else:
        judgment = _judge_measured(interval, sample, target, steady, limits)
        judgment.note = judgment.note or cache_note(sample, target)

    failed_share = sample.failed.sum() / max(1, sample.sent.sum())
    if target.statistic is Statistic.MEAN and not errors_judged and failed_share > TOLERATED_FAILURES:
        judgment.withhold(
            f"a mean covers only successes, and {format_share(failed_share)} failed; an errors target can allow that"
        )
        judgment.verdict = Verdict.FAIL
    return judgment


def _judge_target(view: RunView, target: Target) -> Judgment:
    if target.definition.is_over_time or target.definition.allows_misses:
        return _judge_over_time(view, target)
    sample = view.sample_for(target.scope)
    if sample is None:
        note = "the run has no cold starts" if target.scope == "cold" else "the run has no tasks"
        return undecided_judgment(target, note)

    # A limit on the time off target excuses the requests of that time from the latency and errors targets.
    target_names = {other.name for other in view.targets}
    allowances = [name for name in MISS_ALLOWANCES if name in target_names]
    remainder = None
    if target.is_latency_or_errors and allowances:
        remainder = view.outside_misses(sample, only_bursts="missed" not in allowances)
    if remainder is None:
        return judge_in_view(view, sample, target)
    judgment = judge_in_view(view, remainder, target)
    judgment.note = "; ".join(
        filter(None, [f"excludes the time when targets were missed, which {allowances[-1]} limits", judgment.note])
    )
    return judgment


def _judge_measured(
    sampled: Interval, sample: RequestSample, target: Target, steady: SteadyState | None, limits: Sequence[Target]
) -> Judgment:
    """Widens a sampling interval and judges it, with a note on which of the widenings left it undecided."""
    timed = widen_for_timing_error(sampled, sample, target)
    interval = _in_steady_state(timed, sample, target, steady, limits) if steady else timed
    judgment = judge_interval(target, *interval)
    judgment.infinitely_slow = math.isinf(interval.value)
    judgment.note = _note_on_figure(sample, target, judgment)

    verdict_of_this_run = _decide(target, timed)
    if reason := _reason_to_withhold(sample, target, verdict_of_this_run):
        judgment.withhold(reason)
        return judgment

    if judgment.verdict is Verdict.UNDECIDED:
        estimates = [_requests_to_bound_the_queue(timed.value, sample, target, steady, limits)]
        if verdict_of_this_run is Verdict.UNDECIDED:
            estimates.append(_requests_to_narrow(timed, sample, target))
        _request_more(judgment, sample, max(filter(None, estimates), default=None))
        if steady and verdict_of_this_run is Verdict.PASS:
            judgment.note = describe_unseen_load(steady)
        elif verdict_of_this_run is Verdict.FAIL:
            judgment.note = "the run's queues may have been unusually long for this load"
    if verdict_of_this_run is Verdict.UNDECIDED and _decide(target, sampled) is not Verdict.UNDECIDED:
        judgment.note = "the load generator's own delays could change the verdict; use a less busy machine"

    shortfall = find_shortfall(target, steady) if steady and target.is_met_by(interval.value) else None
    if shortfall and shortfall.more_s > (judgment.more_seconds or 0):
        judgment.withhold(shortfall.reason)
        _request_more(judgment, sample, _round_up(shortfall.more_s * _sent_per_s(sample)))
    return judgment


def _decide(target: Target, interval: Interval) -> Verdict:
    return decide(target, interval.low, interval.high)


def _in_steady_state(
    interval: Interval, sample: RequestSample, target: Target, steady: SteadyState, limits: Sequence[Target]
) -> Interval:
    interval = widen_for_steady_state(interval, sample, target, steady)
    if target.name == "goodput":
        return widen_goodput_for_waits(interval, sample, limits, steady)
    return interval


# Notes, and reasons to withhold a verdict


def _note_on_figure(sample: RequestSample, target: Target, judgment: Judgment) -> str | None:
    if judgment.infinitely_slow:
        kinds = "failed and unanswered" if target.metric == "first_answer" else "failed"
        return f"{kinds} requests count as infinitely slow"
    if target.statistic is Statistic.MAX and sample.failed.any():
        return f"{counted(int(sample.failed.sum()), 'request')} failed, which only an errors target judges"
    if judgment.verdict is not Verdict.UNDECIDED:
        return None
    if target.name == "quality" and sample.manifest.gateway:
        return "a larger sample narrows the interval"
    if target.name == "quality":
        return "each case counts once, however often it is asked; a larger golden set narrows the interval"
    if target.is_throughput and steady_window_share(sample) < _MOSTLY_STEADY_SHARE:
        return "the load was building up or draining; use --duration, and a --warmup longer than a request"
    if target.name == "errors" and sample.table["reconnected"][sample.sent].any():
        return "requests that went out twice may have been failures"
    return None


def _why_unknown(sample: RequestSample, target: Target) -> str:
    """Says why a sample has no figure for a target."""
    spending = sample.spending
    if not sample.ok.any():
        return f"no measured {target.scope if target.scope in ('task', 'turn') else 'request'} succeeded"
    has_golden_set = golden_set_size(sample) > 0
    if sample.manifest.source == "imported" and target.metric in (*LATENCIES, "cache"):
        return "the file does not hold it"
    if target.metric == "cost" and spending.costs.lacks_power and not spending.is_priced:
        return "the cost of energy is unknown; give --replica-watts"
    if target.name == "quality" and sample.manifest.gateway and not has_golden_set:
        return "no answer was scored; give an assistant a scoring section"
    reason = why_unmeasurable(target, streamed=sample.is_streamed, priced=spending.is_priced, golden=has_golden_set)
    if reason:
        return reason
    if target.name == "goodput":
        return "the run has no times for its requests, or lacks a latency that defines goodput"
    if target.name == "quality":
        return "too few answers were scored"
    if not sample.is_timed and (target.is_throughput or spending.tokens is not None):
        fix = "; give --monthly-requests" if target.metric == "cost" else ""
        return f"the file has no times for its requests{fix}"
    if target.metric == "cache":
        return "no reply had a count of cached tokens"
    if target.metric == "cost" or target.is_throughput:
        return "no reply had a count of tokens"
    if target.metric == "first_answer":
        return "no reply went past its reasoning"
    return "no reply had two output events" if target.metric in ("tpot", "itl") else "no request has a value for it"


def _reason_to_withhold(sample: RequestSample, target: Target, verdict: Verdict) -> str | None:
    """Returns anything that the interval does not cover and that could overturn the verdict."""
    if not sample.is_complete and (verdict is Verdict.PASS or target.unit is PER_SECOND):
        return _CUT_SHORT
    is_cost = target.metric == "cost"
    if is_cost and verdict is Verdict.FAIL and sample.spending.is_volume_untested:
        return "fewer replicas may carry that month; give --replica-rate"
    if verdict is Verdict.PASS:
        reason = _why_cost_may_be_higher(sample, target) if is_cost else _why_answers_are_missing(sample, target)
        if reason:
            return reason
    is_token_cost = is_cost and sample.spending.costs.pay_for == "tokens"
    if is_token_cost or target.definition.is_per_token or target.definition.counts_tokens:
        estimated_share = (sample.estimated & sample.ok).sum() / max(1, sample.ok.sum())
        if estimated_share > _MAX_ESTIMATED_SHARE:
            return f"the server gave no token counts for {format_share(estimated_share)} of the replies"
    return None


def _why_cost_may_be_higher(sample: RequestSample, target: Target) -> str | None:
    costs = sample.spending.costs
    if costs.pay_for == "replicas":
        if costs.lacks_power:
            return "the cost of energy is unknown"
        if target.name == "cost.month" and sample.failed.sum() > _MAX_UNSERVED_SHARE * sample.sent.sum():
            return "many requests failed, so this load may need more replicas"
    if sample.spending.unpriced:
        return "replies reported usage that has no price"
    stopped_early = sample.manifest.ending is not RunEnding.COMPLETE and not sample.table.recording_gaps
    if target.name == "cost.total" and stopped_early:
        return "the run stopped before its planned end"
    if costs.pay_for == "tokens" and sample.table["unexplained_tokens"][sample.ok].any():
        return "the server's totals hold tokens that have no known price"
    return None


def _why_answers_are_missing(sample: RequestSample, target: Target) -> str | None:
    if target.name == "quality":
        cases = score_cases(sample)
        if cases is None or len(cases.names) >= golden_set_size(sample):
            return None
        golden_settings = [entry.settings for entry in sample.manifest.segments if entry.settings.golden_cases]
        is_random_sample = all(settings.shuffle for settings in golden_settings or [sample.settings])
        if is_judged_as_observed(target) or not is_random_sample:
            return "only a part of the golden set was asked"
    skips_unanswered = target.metric == "first_answer" and target.statistic is not Statistic.PERCENTILE
    if skips_unanswered and (sample.unanswered & sample.ok).any():
        return "some replies never got past their reasoning"
    return None


# How many more requests would settle a verdict


def _request_more(judgment: Judgment, sample: RequestSample, requests: int | None) -> None:
    judgment.more_requests = requests
    sent_per_s = _sent_per_s(sample)
    if requests and sent_per_s and is_steady_load(sample.manifest):
        judgment.more_seconds = float(_round_up(requests / sent_per_s))


def _requests_to_narrow(interval: Interval, sample: RequestSample, target: Target) -> int | None:
    """Returns a rough count, taking the interval to narrow with the root of the count while the figure stays put."""
    if is_judged_as_observed(target) or target.name == "quality":
        return None
    sent = int(sample.sent.sum())
    events_per_request = float(sample.table["gap_count"][sample.ok].mean()) + 1 if sample.ok.any() else 1.0
    min_requests = min_requests_to_pass(target, events_per_request)
    if sent < min_requests and (target.is_met_by(interval.value) or sent < MIN_SAMPLE_SIZE):
        return min_requests - sent
    is_low_end_across = target.is_met_by(interval.low) != target.is_met_by(interval.value)
    end_across = interval.low if is_low_end_across else interval.high
    margin = abs(target.limit - interval.value)
    if math.isinf(end_across) or math.isinf(margin):
        return sent
    if not margin:
        return None
    more = sent * ((end_across - interval.value) / margin) ** 2 - sent
    return math.ceil(float(f"{max(more, sent / 10, 1):.2g}")) if more < _MAX_MORE_REQUESTS else None


def _requests_to_bound_the_queue(
    value: float, sample: RequestSample, target: Target, steady: SteadyState | None, limits: Sequence[Target]
) -> int | None:
    """Returns the requests after which the best and the worst queue lie on one side of the limit, or None if they do.

    Waits grow much faster than the demand, so it is the demand's interval that narrows with the root of the count.
    Where that would not do, the run must meet a higher concurrency or longer queues, and the guess is as many again.
    """
    if steady is None or steady.queue_fit is None:
        return None
    sent = int(sample.sent.sum())
    for length_factor in (1, *_LONGER_RUN_FACTORS):
        later = replace(steady, queue_fit=steady.queue_fit.after_a_longer_run(length_factor))
        interval = _in_steady_state(Interval.exact(value), sample, target, later, limits)
        if _decide(target, interval) is not Verdict.UNDECIDED:
            return _round_up(sent * (length_factor - 1)) if length_factor > 1 else None
    return sent


def _sent_per_s(sample: RequestSample) -> float:
    start_s, end_s = sample.window_s
    return float(sample.sent.sum()) / (end_s - start_s) if end_s > start_s else 0.0


def _round_up(estimate: float) -> int:
    """Rounds up to two significant digits."""
    step = 10 ** max(0, math.floor(math.log10(max(1.0, estimate))) - 1)
    return int(max(1, math.ceil(estimate / step)) * step)


# Targets over time


def _judge_over_time(view: RunView, target: Target) -> Judgment:
    if target.name == "burst.degraded":
        judgment = _judge_bursts(view, target)
    elif target.name in ("shed", "degraded"):
        judgment = _judge_around_gaps(view.calls, target, partial(_judge_deployment_figure, view))
    else:
        judgment = _judge_deployment_figure(view, view.calls, target)
    if target.definition.allows_misses and _are_misses_ambiguous(view):
        judgment.withhold("the generator's own delays blur which requests missed their limits")
    return judgment


def _judge_bursts(view: RunView, target: Target) -> Judgment:
    if not view.bursts:
        return undecided_judgment(target, "the run has no burst")
    degraded_s = [burst.degraded_s for burst in view.bursts if burst.degraded_s is not None]
    if not degraded_s:
        note = "it needs a latency or errors target to say what degraded means, and requests in the burst"
        return undecided_judgment(target, note)
    judgment = judge_interval(target, *Interval.exact(round(max(degraded_s) * 1000, 3)))
    has_passed = judgment.verdict is Verdict.PASS
    if not all(burst.recovered for burst in view.bursts):
        judgment.high = math.inf
        judgment.note = _NO_RECOVERY
        if has_passed:
            judgment.withhold(f"{_NO_RECOVERY}; lengthen --duration")
    elif has_passed and min(burst.requests for burst in view.bursts) < MIN_REQUESTS_FOR_A_MISS:
        judgment.withhold(f"a miss cannot be told from chance in a burst of under {MIN_REQUESTS_FOR_A_MISS} requests")
    elif has_passed and not view.calls.is_complete:
        judgment.withhold(_CUT_SHORT)
    return judgment


def _judge_deployment_figure(view: RunView, sample: RequestSample, target: Target) -> Judgment:
    interval = measure_over_time(view, sample, target)
    if not isinstance(interval, Interval):
        return undecided_judgment(target, interval)
    judgment = judge_interval(target, *interval)
    if judgment.verdict is Verdict.UNDECIDED:
        judgment.note = _why_undecided_over_time(target, is_unbounded=math.isinf(interval.high))
    elif judgment.verdict is Verdict.PASS:
        if target.name == "missed" and _is_still_missing(view):
            judgment.withhold("targets were still missed when the window ended; lengthen --duration")
        elif not view.calls.is_complete:
            judgment.withhold(_CUT_SHORT)
        elif sample.sent.sum() < MIN_REQUESTS_FOR_A_MISS:
            judgment.withhold(f"a miss cannot be told from chance in under {MIN_REQUESTS_FOR_A_MISS} requests")
    return judgment


def _why_undecided_over_time(target: Target, *, is_unbounded: bool) -> str | None:
    if target.name == "failover.lost":
        return "it depends on how many replies are under way at that moment"
    if target.name == "autoscale.lag" and is_unbounded:
        return "a replica that the load called for was never ordered"
    if target.name == "autoscale.lag":
        return "it depends on when in the sync period the load rises"
    return f"{_NO_RECOVERY}; lengthen --duration" if is_unbounded else None


def _is_still_missing(view: RunView) -> bool:
    """Returns whether the last miss lasted until the last measured request."""
    if not view.miss_spans:
        return False
    calls = view.calls
    last_start_s = float(calls.table["start_s"][calls.sent].max()) - calls.window_s[0]
    _, last_miss_end_s = view.miss_spans[-1]
    return last_miss_end_s >= last_start_s - SPAN_ROUNDING_S


def _are_misses_ambiguous(view: RunView) -> bool:
    return any(
        is_limit_ambiguous(sample, target) for sample, target in view.service_targets if target.metric in LATENCIES
    )


# Gaps in a gateway's records


def _judge_around_gaps(sample: RequestSample, target: Target, judge: _Judge) -> Judgment:
    """Returns the judgment of `judge`, unless the gaps leave it open."""
    judgment = judge(sample, target)
    gaps = sample.table.recording_gaps
    if not gaps:
        return judgment
    if target.unit is PER_SECOND or target.name == "cost.month":  # a rate leaves out a gap's time and requests alike
        if sample.rate_coverage is None:
            judgment.withhold("most requests arrived in a gap of the records, so their rate is not known")
        return judgment
    if judgment.verdict is Verdict.FAIL:
        return judgment
    if target.name == "cost.total":
        if any(gap.cause is not RecordingGapCause.UNFINISHED for gap in gaps):
            judgment.withhold("the total lacks the records that were lost")
        return judgment

    if sample.outside_gaps is None:
        return judgment
    outside = judge(sample.outside_gaps, target)
    if outside.verdict is Verdict.PASS or _passes_at_worst(sample, target, judge):
        return judgment
    if outside.verdict is Verdict.FAIL and sample.rate_coverage is not None:
        outside.note = outside.note or "outside the gaps in the records"
        return outside
    if judgment.verdict is Verdict.PASS:
        judgment.withhold("the requests outside the gaps in the records do not settle it")
    return judgment


def _passes_at_worst(sample: RequestSample, target: Target, judge: _Judge) -> bool:
    """Returns whether a target passes even if every request that is known to be missing broke it.

    This keeps one long stream from taking the verdict of all that arrived after it.
    """
    gaps = sample.table.recording_gaps
    uncounted_gaps = GapCoverage([gap for gap in gaps if gap.missing is None])
    known = sample.within(uncounted_gaps.covers(sample.table["start_s"]))
    recorded = int(known.sent.sum())
    if not recorded:
        return False
    missing = sum(gap.missing or 0 for gap in gaps)
    stricter = _tighten(target, misses_per_record=missing / recorded)
    return stricter is not None and judge(known, stricter).verdict is Verdict.PASS


def _tighten(target: Target, misses_per_record: float) -> Target | None:
    """Returns the target that the recorded requests must meet, to make up for missing ones that all broke it."""
    scale = 1 + misses_per_record
    if target.statistic is Statistic.PERCENTILE and target.metric in LATENCIES:
        share = target.share * scale
        return target._replace(share=share) if share < 1 else None
    if target.name in FAILURE_SHARES:
        limit = target.limit * scale - misses_per_record
        return target._replace(limit=limit) if limit > 0 else None
    if target.name == "goodput" and target.unit is SHARE:
        limit = target.limit * scale
        return target._replace(limit=limit) if limit < 1 else None
    return None
