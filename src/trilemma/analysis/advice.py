"""The cause of each missed target and a next step, from what the run's records show. If they show none, it says so.

A slow request is put down to queueing, prefill, cache misses, decode or the length of its output. The server's timings
are used where it sent them. Otherwise the quickest requests of each prompt length show the time that needs no waiting,
and the rest counts as queueing only if it rose with the number of requests in flight.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trilemma.analysis.deployment import DeploymentSummary, describe_bottleneck, summarize_deployment
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.sections import assistant_stage_names, summarize_quality
from trilemma.analysis.targets import LATENCIES, PER_SECOND, Statistic, Target
from trilemma.analysis.verdict import TOLERATED_FAILURES, Judgment, MissCause, Verdict
from trilemma.pricing.charging import cached_tokens
from trilemma.records.record import Failure
from trilemma.records.table import STAGE_PREFIX, STAGE_START_PREFIX, DeploymentTimeSeries, Floats, Mask
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

_OVERLOAD_FAILURES = (Failure.TIMEOUT, Failure.SERVER_ERROR, Failure.CUT, Failure.STREAM_ERROR, Failure.CONNECT)
_ENCLOSING_STAGES = ("plugins", "synthesis", "scoring")
_KEPT_UP_SHARE = 0.85  # of the offered rate
_QUICKEST_SHARE = 0.02
_CORRELATED = 0.25
_UNCORRELATED = 0.1
_MIN_GROUP_SIZE = 5
_SLOWER_RATIO = 1.1
_LONGER_RATIO = 1.25
_STALL_RATIO = 3.0
_ADD_CAPACITY = "Add replicas or lower the rate; `trilemma sweep` finds the highest rate that passes."
_REDUCE_PREFILL = "Shorten the prompts, cache their shared prefix, or use faster hardware."


class Advice(NamedTuple):
    """Why a target was missed, and what to do about it."""

    cause: MissCause
    next_step: str


class _MissedTarget(NamedTuple):
    """A failed judgment, with the view and the sample that it is about."""

    view: RunView
    sample: RequestSample
    target: Target
    judgment: Judgment


def explain_misses(judgments: Iterable[Judgment], run: RunView) -> None:
    """Fills in the cause and the next step of each judgment that failed on a measured figure."""
    for judgment in judgments:
        if judgment.verdict is Verdict.FAIL and not judgment.declared:
            target = judgment.parse_target()
            view = run.find_view(judgment.segment) or run
            miss = _MissedTarget(view, view.sample_for(target.scope) or view.calls, target, judgment)
            judgment.cause, judgment.next_step = _explain(miss)


def _explain(miss: _MissedTarget) -> Advice:
    view, sample, target, judgment = miss
    if time_series := sample.table.deployment:
        is_about_capacity = target.definition.is_over_time or target.metric in ("cost", "burst")
        if is_about_capacity or judgment.infinitely_slow or (target.name == "errors" and not time_series.outages):
            return _explain_deployment(view.run or view, time_series, target)
    if target.name == "degraded":
        seen = "The gateway took steps of its ladder, or skipped stages; each record's `degraded` names them."
        return Advice(MissCause.CAPACITY, f"{seen} Add capacity for those, or send less.")
    if target.name == "shed" or _is_mostly_shed_by_gateway(miss):
        return _explain_shedding(miss)
    if target.name == "missed":
        first_s, last_s = max(view.miss_spans or [(0.0, 0.0)], key=lambda span: span[1] - span[0])
        seen = f"The longest miss lasted from {format_ms(first_s * 1000)} to {format_ms(last_s * 1000)} into the window"
        return Advice(MissCause.UNEXPLAINED, f"{seen}. Compare the load at that time with the server's capacity.")
    if target.name == "errors" or _is_mean_failed_by_errors(miss) or judgment.measured is None or not sample.ok.any():
        return _explain_failures(miss)
    if target.metric in LATENCIES:
        return _explain_latency(miss)
    if target.is_throughput:
        return _explain_throughput(miss)
    if target.metric == "burst" and view.bursts:
        return _explain_burst(miss)
    explainers = {
        "goodput": _explain_goodput,
        "cost": _explain_cost,
        "cache": _explain_cache_hits,
        "quality": _explain_quality,
    }
    return explainers.get(target.metric, _no_explanation)(miss)


def _no_explanation(_miss: _MissedTarget) -> Advice:
    return Advice(MissCause.UNEXPLAINED, "This run does not show why.")


def _is_mostly_shed_by_gateway(miss: _MissedTarget) -> bool:
    sample = miss.sample
    if not sample.manifest.gateway or not (miss.target.name == "errors" or miss.judgment.infinitely_slow):
        return False
    return bool(2 * (sample.shed & sample.failed).sum() > sample.failed.sum())


def _is_mean_failed_by_errors(miss: _MissedTarget) -> bool:
    _, sample, target, judgment = miss
    could_pass = target.statistic is Statistic.MEAN and judgment.low is not None and target.is_met_by(judgment.low)
    return could_pass and bool(sample.failed.sum() > TOLERATED_FAILURES * sample.sent.sum())


def _explain_shedding(miss: _MissedTarget) -> Advice:
    sample = miss.sample
    seen = f"The gateway was overloaded, and shed {(sample.shed & sample.sent).sum():,} of {sample.sent.sum():,}."
    step = "Add replicas or a pool for the overflow; `trilemma size` says how many."
    if miss.view.is_tenant:
        step += " If this tenant has the highest priority, keep some slots `reserved`."
    return Advice(MissCause.QUEUEING, f"{seen} {step}")


def _explain_failures(miss: _MissedTarget) -> Advice:
    sample = miss.sample
    counts = sample.count_failures(sample.failed)
    kind = max(counts, key=counts.__getitem__)
    seen = f"{sample.failed.sum():,} of {sample.sent.sum():,} failed, most of them as `{kind}`."
    if kind is Failure.QUOTA:
        return Advice(MissCause.QUOTA, f"{seen} Raise the quota or the budget that the warning names, or send less.")
    if kind in _OVERLOAD_FAILURES and miss.view.is_overloaded():
        return Advice(MissCause.QUEUEING, f"{seen} A queue kept growing too. Add replicas, or lower the rate.")
    return Advice(MissCause.FAILURES, f"{seen} Fix that first: the warnings quote what the server said.")


def _explain_cost(miss: _MissedTarget) -> Advice:
    calls = miss.view.calls
    spending = calls.spending

    def window_usd(usd: Floats | None) -> float:
        return 0.0 if usd is None else float(usd[calls.in_window].sum())

    total_usd = window_usd(calls.cost)
    fixed_usd = window_usd(spending.fixed)
    by_kind = spending.by_kind if spending.costs.pay_for == "tokens" else None
    token_usd = {kind: window_usd(usd) for kind, usd in (by_kind or {}).items()}
    charges_usd = total_usd - fixed_usd - sum(token_usd.values())
    parts_usd = token_usd | {"fixed costs": fixed_usd, "charges for each request": charges_usd}
    largest = max(parts_usd, key=parts_usd.__getitem__)
    share = parts_usd[largest] / (total_usd or 1)
    cut = 1 - miss.target.limit / (miss.judgment.measured or 1)
    seen = f"{largest.capitalize()} are {format_share(share, 2)} of the cost, which must fall by {format_share(cut, 2)}"
    if largest not in token_usd:
        if fixed_usd >= charges_usd:
            return Advice(MissCause.UTILIZATION, f"{seen}. {_how_to_cut_fixed_costs(calls, miss.target)}")
        return Advice(MissCause.INDIRECT, f"{seen}. Lower those.")

    how_much = f"by {format_share(cut / share, 2)}" if cut < share else "(that alone is not enough)"
    output_fixes = {"output tokens": "Shorten the answers", "reasoning tokens": "Lower the reasoning effort"}
    if largest in output_fixes:
        return Advice(MissCause.OUTPUT_LENGTH, f"{seen}. {output_fixes[largest]} {how_much}, or use a cheaper model.")
    input_tokens = np.nansum(calls.table["input_tokens"][calls.ok])
    hit_share = float(np.nansum(cached_tokens(calls.table)[calls.ok]) / (input_tokens or 1))
    if hit_share < 0.5:
        step = f"Put what prompts share first and cache it, or shorten them {how_much}."
        return Advice(
            MissCause.CACHE_HITS, f"{seen}. Only {format_share(hit_share, 2)} of the input was cached. {step}"
        )
    return Advice(MissCause.PREFILL, f"{seen}. Most input is cached already; shorten the prompts {how_much}.")


def _how_to_cut_fixed_costs(calls: RequestSample, target: Target) -> str:
    step = "Start there."
    if calls.spending.costs.pay_for == "replicas":
        action = "Use fewer or cheaper replicas" if target.name == "cost.month" else "Put more traffic on them"
        step = f"{action}, or pay by the token."
    month = calls.run.spending.month
    items = month.lines(month.costs.pay_for) if month else []
    if not items:
        return step
    largest = max(items, key=lambda item: item.usd if item.fixed else 0.0)
    return f"The largest is {largest.name}, at {format_usd(largest.usd)} a month. {step}"


def _explain_throughput(miss: _MissedTarget) -> Advice:
    view, sample, target, judgment = miss
    if sample.failed.sum() > 0.1 * sample.sent.sum():
        return _explain_failures(miss)
    factor = format_number(target.limit / judgment.measured, 2) if judgment.measured else "many"
    if view.is_overloaded():
        seen = "Requests arrived faster than they completed, so this is the server's limit."
        step = f"It needs {factor} times the capacity; `trilemma size` gives the replicas."
        return Advice(MissCause.QUEUEING, f"{seen} {step}")
    or_sweep = "or find the limit with `trilemma sweep`"
    if sample.manifest.settings.concurrency:
        seen = "A closed loop sends only as fast as replies come."
        return Advice(MissCause.LOAD, f"{seen} Try {factor} times --concurrency, {or_sweep}.")
    offered_rate = sample.manifest.settings.rate
    window_s = sample.window_s[1] - sample.window_s[0]
    if offered_rate and window_s and sample.run.ok.sum() / window_s >= _KEPT_UP_SHARE * offered_rate:
        seen = "The server kept up with all that was sent."
        return Advice(MissCause.LOAD, f"{seen} Try {factor} times the rate, {or_sweep}.")
    seen = "This run does not show whether the server or the load set that limit."
    return Advice(MissCause.UNEXPLAINED, f"{seen} `trilemma sweep` finds the server's.")


def _explain_goodput(miss: _MissedTarget) -> Advice:
    """Returns the advice for the limit that most requests broke, or for the load if nearly all were good."""
    sample = miss.sample
    limits = [target for target in miss.view.targets if target.is_call_latency]
    slow_counts = {target: int((sample.ok & sample.violates(target)).sum()) for target in limits}
    worst = max(limits, key=slow_counts.__getitem__, default=None)
    slow = slow_counts[worst] if worst else 0
    failed = int(sample.failed.sum())
    if miss.target.unit is PER_SECOND and slow + failed < TOLERATED_FAILURES * sample.sent.sum():
        return _explain_throughput(miss)
    if failed > slow:
        return _explain_failures(miss)
    if worst is None:
        return Advice(MissCause.UNEXPLAINED, "See each segment's latency targets.")
    advice = _explain_latency(miss._replace(target=worst))
    return Advice(advice.cause, f"{counted(slow, 'request')} broke the limit of {worst.text}. {advice.next_step}")


def _explain_cache_hits(miss: _MissedTarget) -> Advice:
    sample = miss.sample
    input_tokens = np.nansum(sample.table["input_tokens"][sample.ok])
    shared_share = float(np.nansum(sample.table["shared_tokens"][sample.ok]) / (input_tokens or 1))
    seen = f"{format_share(shared_share, 2)} of the input had been sent before."
    if shared_share < (miss.judgment.measured or 0) or sample.manifest.source == "imported":
        step = "Put what prompts share at their start, and send similar prompts to one replica."
    elif miss.target.is_met_by(shared_share):
        step = f"{seen} Turn prefix caching on, and send similar prompts to the same replica."
    else:
        step = f"Only {seen} No cache can do better: put what prompts share at their start."
    return Advice(MissCause.CACHE_HITS, step)


def _explain_quality(miss: _MissedTarget) -> Advice:
    quality = summarize_quality(miss.sample)
    assert quality is not None
    if quality.failed > quality.wrong:
        return _explain_failures(miss)
    if quality.truncated * 2 >= quality.wrong:
        seen = f"{quality.truncated:,} of {counted(quality.wrong, 'wrong answer')} stopped at the length limit."
        return Advice(MissCause.OUTPUT_LENGTH, f"{seen} Raise --output-tokens.")
    if quality.missed_cases:
        lines = ", ".join(str(case.line) for case in quality.missed_cases[:5])
        step = f"Start with the golden set's lines {lines}; --keep-text stores the answers to read."
    else:
        check = max(quality.missed_checks, key=quality.missed_checks.__getitem__, default="scorer")
        step = f"Most wrong answers missed the check {check}; their records say which they were."
    return Advice(MissCause.ANSWERS, step)


def _explain_burst(miss: _MissedTarget) -> Advice:
    worst = max(miss.view.bursts, key=lambda burst: burst.degraded_s or 0)
    seen = f"The {worst.factor:g}x burst was too much"
    if worst.recovery_s is None:
        seen += ", and its backlog never cleared"
    elif worst.recovery_s:
        seen += f", and its backlog took {format_number(worst.recovery_s)} s more to clear"
    return Advice(MissCause.QUEUEING, f"{seen}. Keep spare capacity warm, or shed load while it lasts.")


# Simulated deployments


def _explain_deployment(run: RunView, time_series: DeploymentTimeSeries, target: Target) -> Advice:
    deployment = summarize_deployment(run, time_series)
    if target.name == "autoscale.lag":
        return _explain_lag(deployment)
    if target.name == "failover.lost":
        return Advice(MissCause.FAILOVER, _how_to_lose_fewer(deployment, time_series))
    if target.name == "failover.recovery":
        step = "Keep enough replicas to carry the load after that loss, and shorten detect_after."
        return Advice(MissCause.FAILOVER, step)
    if target.metric == "cost":
        return _explain_deployment_cost(deployment)
    if deployment.limited_by is None:
        return Advice(MissCause.UNEXPLAINED, "Nothing was full, so look at the speed of the pools and at any outage.")
    step = "Give it more capacity or a warm pool, or add a pool for the overflow."
    return Advice(MissCause.QUEUEING, f"The limit is {describe_bottleneck(deployment)}. {step}")


def _explain_lag(deployment: DeploymentSummary) -> Advice:
    name, usage = max(deployment.components.items(), key=lambda item: item[1].lag_s or 0.0)
    starting_s = usage.lag_starting_s or 0.0
    deciding_s = (usage.lag_s or 0.0) - starting_s
    seen = f"{name} took {format_ms(deciding_s * 1000)} to order a replica, and {format_ms(starting_s * 1000)} to start"
    if starting_s > deciding_s:
        return Advice(MissCause.START_UP, f"{seen} it. Keep a warm pool, shorten the start-up, or scale on a schedule.")
    step = "Raise scale_up, or shorten its window, sync_period and average_over."
    return Advice(MissCause.AUTOSCALER, f"{seen} it. {step}")


def _how_to_lose_fewer(deployment: DeploymentSummary, time_series: DeploymentTimeSeries) -> str:
    if not time_series.outages[0].fails_over:
        return "Turn failover on, so that requests which had no output yet are tried elsewhere."
    if max(failover.lost for failover in deployment.failovers) > 2 * max(outage.lost for outage in time_series.outages):
        return "Most failed for lack of capacity afterwards. Keep more replicas, or add a fallback."
    return "A reply that has begun cannot be moved. Add replicas, so that each has fewer replies to lose."


def _explain_deployment_cost(deployment: DeploymentSummary) -> Advice:
    month_usd = deployment.month_usd or 0.0
    idle_usd = deployment.idle_month_usd or 0.0
    if idle_usd > month_usd / 3:
        seen = f"{format_usd(idle_usd)} of {format_usd(month_usd)} a month pays for idle capacity."
        step = "Keep fewer replicas, scale down sooner, or send peaks to a pay-per-token pool."
        return Advice(MissCause.UTILIZATION, f"{seen} {step}")
    name, usage = max(deployment.components.items(), key=lambda item: item[1].month_usd or 0.0)
    seen = f"{name} costs {format_usd(usage.month_usd or 0.0)} of {format_usd(month_usd)} a month."
    step = "Try a --what-if that reduces the work" if usage.kind in ("replicas", "tier") else "Serve more on replicas"
    return Advice(MissCause.CAPACITY, f"{seen} {step}, or let `trilemma frontier` search.")


# Latency. Each function below takes the `slow` requests, and the limit that they should have met.


def _explain_latency(miss: _MissedTarget) -> Advice:
    view, sample, target, judgment = miss
    is_mean = target.statistic is Statistic.MEAN
    slow = sample.ok & sample.violates(target)
    unanswered = int((sample.ok & sample.unanswered).sum())
    if target.metric == "first_answer" and unanswered * 2 > slow.sum():
        seen = f"{counted(unanswered, 'request')} ended inside their reasoning."
        return Advice(MissCause.OUTPUT_LENGTH, f"{seen} Lower the reasoning effort, or raise --output-tokens.")
    if judgment.infinitely_slow or (sample.failed.sum() > slow.sum() and not is_mean):
        return _explain_failures(miss)
    if target.scope == "cold":
        return _explain_cold_starts(sample)
    if is_mean or not slow.any():
        slow = sample.ok
    if target.scope:
        return _explain_tasks(miss, slow)
    if target.metric in ("tpot", "itl"):
        return _explain_decode(sample, slow, target.limit, is_about_gaps=target.metric == "itl")
    if target.metric == "e2e":
        return _explain_total_time(sample, slow, target.limit, overloaded=view.is_overloaded())
    if target.metric == "first_answer":
        answer_ms = float(np.nanmean(sample.table["first_answer_ms"][slow]))
        ttft_ms = float(np.nanmean(sample.table["ttft_ms"][slow]))
        if answer_ms > 2 * ttft_ms:
            seen = f"Reasoning took {format_ms(answer_ms - ttft_ms)} of the slow requests' {format_ms(answer_ms)}."
            step = "Lower the reasoning effort, or use a model that needs less."
            return Advice(MissCause.OUTPUT_LENGTH, f"{seen} {step}")
    if target.metric in ("ttft", "first_answer"):
        return _explain_first_output(sample, slow, target.limit, overloaded=view.is_overloaded())
    return _no_explanation(miss)


def _explain_cold_starts(sample: RequestSample) -> Advice:
    seen = "These requests came after an idle period."
    load_ms = sample.table["server_load_ms"][sample.ok]
    if not np.isnan(load_ms).all():
        seen += f" Loading the model took {format_ms(float(np.nanmean(load_ms)))}."
    return Advice(MissCause.COLD_START, f"{seen} Keep a replica warm.")


def _explain_tasks(miss: _MissedTarget, slow: Mask) -> Advice:
    """A turn or a task is slow through its calls, each of which gets its part of the limit."""
    view, sample, target, _ = miss
    calls = view.calls
    slow_calls = calls.ok & np.isin(calls.table["index"], sample.table["index"][slow])
    excess_factor = float(sample.per_request(target.metric)[slow].mean()) / max(target.limit, 1e-9)
    call_limit_ms = float(calls.table["e2e_ms"][slow_calls].mean()) / excess_factor
    advice = _explain_total_time(calls, slow_calls, call_limit_ms, overloaded=view.is_overloaded())
    call_count = format_number(float(sample.table["calls"][slow].mean()), 2)
    return Advice(advice.cause, f"A slow {target.scope} made {call_count} calls. {advice.next_step}")


def _explain_first_output(sample: RequestSample, slow: Mask, limit_ms: float, *, overloaded: bool) -> Advice:
    if overloaded:
        seen = "A queue kept growing, since requests arrived faster than they completed."
        return Advice(MissCause.QUEUEING, f"{seen} {_ADD_CAPACITY}")
    table = sample.table
    wait_ms = _mean(sample.first_output_ms, slow)
    of_wait = f"of the slow requests' {format_ms(wait_ms)}"
    stages_ms, longest_stage = _time_before_synthesis(sample, slow)
    if longest_stage is not None and stages_ms > wait_ms / 2:
        seen = f"The assistant's stages took {format_ms(stages_ms)} {of_wait}, and {longest_stage} the longest."
        return Advice(MissCause.STAGES, f"{seen} `trilemma explain` ranks what would help.")

    if sample.manifest.gateway:
        holder = ("The gateway's queue", "Shorten max_wait, or add replicas.")
    else:
        holder = ("Waiting for --max-in-flight", "Raise it, or add replicas.")
    network = ("The network", "Reuse connections, or serve from nearer to the client.")
    for cause, columns, (subject, step) in (
        (MissCause.QUEUEING, ["held_ms"], holder),
        (MissCause.NETWORK, ["connect_ms", "tls_ms", "rtt_ms"], network),
        (MissCause.COLD_START, ["server_load_ms"], ("Loading the model", "Keep it loaded.")),
        (MissCause.QUEUEING, ["server_queue_ms"], ("According to the server, its queue", _ADD_CAPACITY)),
    ):
        part_ms = sum(_mean(table[column], slow) for column in columns)
        if part_ms > wait_ms / 2:
            return Advice(cause, f"{subject} took {format_ms(part_ms)} {of_wait}. {step}")

    if advice := _explain_cache_misses(sample, slow, limit_ms):
        return advice
    hidden_tokens = _mean(table["hidden_tokens"], slow)
    if hidden_tokens > max(1.0, 0.25 * _mean(table["output_tokens"], slow)):
        seen = f"Slow requests first spent {hidden_tokens:,.0f} tokens on hidden reasoning."
        return Advice(MissCause.OUTPUT_LENGTH, f"{seen} Lower the reasoning effort.")
    prefill_ms = _mean(table["server_prefill_ms"], slow)
    if prefill_ms > wait_ms / 2:
        seen = f"According to the server, prefill took {format_ms(prefill_ms)} {of_wait}."
        return Advice(MissCause.PREFILL, f"{seen} {_REDUCE_PREFILL}")
    return _explain_by_quickest(sample, slow, limit_ms)


def _time_before_synthesis(sample: RequestSample, slow: Mask) -> tuple[float, str | None]:
    """Returns how long an assistant took to reach synthesis, and the longest stage before it if there is one."""
    table = sample.table
    if STAGE_PREFIX + "synthesis" not in table.columns or not slow.any():
        return 0.0, None
    stages = [name for name in assistant_stage_names(sample) if name not in _ENCLOSING_STAGES]
    longest = max(stages, key=lambda name: _mean(table[STAGE_PREFIX + name], slow), default=None)
    return _mean(table[STAGE_START_PREFIX + "synthesis"], slow), longest


def _explain_cache_misses(sample: RequestSample, slow: Mask, limit_ms: float) -> Advice | None:
    table = sample.table
    if np.isnan(table["cached_tokens"][sample.ok]).all():
        return None
    hits = sample.ok & (table["cached_tokens"] > table["input_tokens"] / 2)
    misses = sample.ok & ~hits
    if min(hits.sum(), misses.sum()) >= _MIN_GROUP_SIZE and hits[slow].mean() < 0.25:
        hit_ms = float(np.median(sample.first_output_ms[hits]))
        miss_ms = float(np.median(sample.first_output_ms[misses]))
        if hit_ms < limit_ms <= miss_ms:
            seen = f"Cached prompts started in {format_ms(hit_ms)}, and the others in {format_ms(miss_ms)}."
            step = "Send similar prompts to one replica, and keep what they share at their start."
            return Advice(MissCause.CACHE_HITS, f"{seen} {step}")
    input_tokens = _mean(table["input_tokens"], slow)
    shared_tokens = _mean(table["shared_tokens"], slow)
    is_uncached = shared_tokens > input_tokens / 2 and _mean(table["cached_tokens"], slow) < shared_tokens / 4
    if is_uncached and _mean(_best_first_output_ms(sample), slow) >= limit_ms:
        seen = f"{format_share(shared_tokens / input_tokens, 2)} of the input had been sent before"
        return Advice(MissCause.CACHE_HITS, f"{seen}, and almost none was cached. Turn prefix caching on.")
    return None


def _explain_by_quickest(sample: RequestSample, slow: Mask, limit_ms: float) -> Advice:
    """Tells prefill from queueing, by the quickest requests of the same length and by the correlation with load."""
    first_ms = sample.first_output_ms
    input_tokens = sample.table["input_tokens"]
    all_best_ms = _best_first_output_ms(sample)
    wait_ms = _mean(first_ms, slow)
    best_ms = _mean(all_best_ms, slow)
    mean_tokens = _mean(input_tokens, slow)
    length = f" of about {mean_tokens:,.0f} tokens" if mean_tokens else ""
    correlation = _correlation_with_load(sample, first_ms - all_best_ms, sample.ok)
    alone = _found_server_idle(sample)

    if best_ms >= limit_ms:
        seen = f"Even the fastest requests{length} had a TTFT of {format_ms(best_ms)}."
        alone_and_alike = alone & ~(input_tokens < mean_tokens / 2) & ~(input_tokens > mean_tokens * 2)
        is_slow_alone = alone_and_alike.any() and np.median(first_ms[alone_and_alike]) >= limit_ms
        ignores_load = correlation is not None and (correlation < _UNCORRELATED or wait_ms < _SLOWER_RATIO * best_ms)
        if is_slow_alone or ignores_load:
            cause = "That is prefill and overhead, which replicas do not shorten."
            return Advice(MissCause.PREFILL, f"{seen} {cause} {_REDUCE_PREFILL}")
    else:
        seen = f"Prompts{length} can start in {format_ms(best_ms)}, and the slow ones averaged {format_ms(wait_ms)}."

    in_flight = _mean(sample.in_flight, slow)
    is_quick_alone = alone.any() and np.median(first_ms[alone]) < wait_ms / 2
    has_standing_queue = slow.sum() > sample.ok.sum() / 2 and is_quick_alone and in_flight >= 1
    if (correlation or 0) > _CORRELATED or has_standing_queue:
        cause = f"They waited behind others: {format_number(in_flight, 2)} were in flight."
        return Advice(MissCause.QUEUEING, f"{seen} {cause} {_ADD_CAPACITY}")
    if correlation is None and (not sample.is_timed or in_flight >= 1):
        step = "That may be prefill or a queue; a run with --concurrency 1 tells them apart."
    else:
        step = (
            "Neither their length nor this run's load explains that. "
            "Look at the server's own queue in its metrics (see --metrics), and for other traffic on it."
        )
    return Advice(MissCause.UNEXPLAINED, f"{seen} {step}")


def _explain_decode(sample: RequestSample, slow: Mask, limit_ms: float, *, is_about_gaps: bool = False) -> Advice:
    tpot_ms = sample.per_request("tpot")
    has_tpot = sample.succeeded & ~np.isnan(tpot_ms)
    median_ms = float(np.median(tpot_ms[has_tpot & sample.ok]))
    quickest_ms = float(np.quantile(tpot_ms[has_tpot], _QUICKEST_SHARE))
    in_flight = _mean(sample.in_flight, slow) if sample.is_timed else math.nan
    stall_ms = _mean(sample.per_request("itl"), slow)
    if is_about_gaps and median_ms < limit_ms and stall_ms > _STALL_RATIO * median_ms:
        seen = f"Tokens came every {format_ms(median_ms)}, with stalls of {format_ms(stall_ms)}."
        if in_flight < 0.5:
            step = "Little else was in flight, so look for buffering in a proxy, or a pause."
            return Advice(MissCause.DECODE, f"{seen} {step}")
        step = "Other requests' prefill is the usual cause: chunk it, or lower its batch."
        return Advice(MissCause.PREFILL, f"{seen} {step}")

    slow_ms = _mean(tpot_ms, slow & has_tpot)
    seen = f"Slow requests took {format_ms(slow_ms)} per token, and the fastest {format_ms(quickest_ms)}."
    speedups = "quantization, speculative decoding, a smaller model or faster hardware"
    if quickest_ms < limit_ms and (_correlation_with_load(sample, tpot_ms, has_tpot) or 0) > _CORRELATED:
        step = "It slows as the batch grows: limit the batch's size, or add replicas."
    elif quickest_ms < limit_ms and in_flight >= 1:
        step = f"Some were quick enough, so try a smaller batch first; then {speedups}."
    elif in_flight >= 1:
        step = f"Try {speedups}. A run with --concurrency 1 shows whether less load would do."
    else:
        step = f"Try {speedups}."
    return Advice(MissCause.DECODE, f"{seen} {step}")


def _explain_total_time(sample: RequestSample, slow: Mask, limit_ms: float, *, overloaded: bool) -> Advice:
    table = sample.table
    tokens = _mean(table["output_tokens"], slow)
    usual_tokens = float(np.nanmedian(table["output_tokens"][sample.ok])) if tokens else 0.0
    if np.isnan(table["ttft_ms"][slow]).all():
        if tokens > _LONGER_RATIO * usual_tokens and not overloaded:
            seen = f"Slow requests wrote {tokens:,.0f} tokens, against a usual {usual_tokens:,.0f}."
            return Advice(MissCause.OUTPUT_LENGTH, f"{seen} Cap the output, or ask for shorter answers.")
        advice = _explain_first_output(sample, slow, limit_ms, overloaded=overloaded)
        if advice.cause is MissCause.PREFILL and tokens > 1 and not _mean(table["server_prefill_ms"], slow):
            seen = "Even the fastest replies were too slow. They were not streamed, which hides"
            return Advice(MissCause.UNEXPLAINED, f"{seen} whether prefill or decode took the time; run with --stream.")
        return advice

    total_ms = _mean(table["e2e_ms"], slow)
    ttft_ms = _mean(table["ttft_ms"], slow)
    decode_ms = total_ms - ttft_ms
    excess_ttft_ms = ttft_ms - float(np.nanquantile(table["ttft_ms"][sample.ok], _QUICKEST_SHARE))
    if overloaded or ttft_ms > total_ms / 2 or excess_ttft_ms > max(total_ms - limit_ms, 0.25 * total_ms):
        ttft_limit_ms = max(limit_ms - decode_ms, min(limit_ms, ttft_ms) / 2)
        return _explain_first_output(sample, slow, ttft_limit_ms, overloaded=overloaded)

    steps = max(1.0, tokens - 1)
    decode_limit_ms = max(0.0, limit_ms - ttft_ms)
    tpot_ms = sample.per_request("tpot")
    is_longer = tokens >= _LONGER_RATIO * usual_tokens
    if not is_longer and not np.isnan(tpot_ms[slow]).all():
        quickest_ms = float(np.nanquantile(tpot_ms[sample.ok], _QUICKEST_SHARE))
        if quickest_ms * (tokens - 1) < decode_limit_ms and _mean(tpot_ms, slow) > _SLOWER_RATIO * quickest_ms:
            return _explain_decode(sample, slow, decode_limit_ms / steps)

    seen = f"Writing {tokens:,.0f} tokens took {format_share(1 - ttft_ms / total_ms, 2)} of the slow requests' time"
    if is_longer and usual_tokens > 0:
        seen += f", against a usual {usual_tokens:,.0f} tokens"
    if decode_limit_ms:
        step = (
            f"At this speed {decode_limit_ms / (decode_ms / steps) + 1:,.0f} tokens fit: shorten the output, "
            f"or reduce TPOT to {format_ms(decode_limit_ms / steps)}."
        )
    else:
        step = "Shorten the output; but the first token alone is past the limit."
    return Advice(MissCause.OUTPUT_LENGTH, f"{seen}. {step}")


def _correlation_with_load(sample: RequestSample, values: Floats, rows: Mask) -> float | None:
    """Returns the correlation with the requests in flight or waiting, less one standard error.

    It is None if the load did not vary, and in a closed loop, whose load follows from its latency.
    """
    if not sample.is_timed or rows.sum() < _MIN_GROUP_SIZE or sample.manifest.settings.concurrency:
        return None
    loads = [load for load in (sample.in_flight[rows], sample.waiting[rows]) if load.std() > 0.1 * load.mean()]
    if not loads:
        return None
    if values[rows].std() < 1e-6 * (1 + abs(values[rows].mean())):
        return 0.0
    return max(float(np.corrcoef(load, values[rows])[0, 1]) for load in loads) - 1 / math.sqrt(rows.sum())


def _found_server_idle(sample: RequestSample) -> Mask:
    """Returns the successes of any phase that found the server idle, and were not the first of a volley."""
    if not sample.is_timed:
        return np.zeros_like(sample.ok)
    starts_s = sample.table["start_s"]
    run_starts_s = np.append(sample.run.table["start_s"], np.inf)
    next_starts_s = run_starts_s[np.minimum(np.searchsorted(run_starts_s, starts_s) + 1, len(run_starts_s) - 1)]
    had_a_head_start = next_starts_s - starts_s > sample.first_output_ms / 1000 / 10
    return np.asarray(sample.succeeded & (sample.in_flight == 0) & had_a_head_start)


def _best_first_output_ms(sample: RequestSample) -> Floats:
    """Returns for each success the least time of any, in any phase, with about as many uncached tokens or more."""
    table = sample.table
    rows = np.flatnonzero(sample.succeeded)
    uncached_tokens = np.nan_to_num(table["input_tokens"] - np.nan_to_num(table["cached_tokens"]))[rows]
    order = np.argsort(uncached_tokens)
    best_from_here_ms = np.minimum.accumulate(sample.first_output_ms[rows][order][::-1])[::-1]
    best_ms = np.full(len(table), np.nan)
    best_ms[rows] = best_from_here_ms[np.searchsorted(uncached_tokens[order], 0.9 * uncached_tokens)]
    return best_ms


def _mean(values: Floats, rows: Mask) -> float:
    """Returns the mean over some rows, with unknown values as 0."""
    return float(np.nan_to_num(values[rows]).mean()) if rows.any() else 0.0
