"""A summary's warnings. Each gives what was seen and the next step. docs/reference/targets.md lists their codes.

- `sample_warnings` say what went wrong: an early end, failed requests, or unusual replies.
- `validity_warnings` say that a run, though it worked, may not have measured what its user thinks.
- `run_warnings` are about the run as a whole: the machines, the cost, the golden set and the time budget.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.analysis.measures import golden_set_size
from trilemma.analysis.prefix_cache import (
    expected_cached_tokens,
    has_unsalted_prompts,
    inferred_hit_share,
    unknown_hits_warnings,
)
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import RequestSample
from trilemma.analysis.sections import GapSummary, QualitySummary, ServerSummary, describe_gap
from trilemma.analysis.steady_state import LatencyTrend, detect_drift
from trilemma.analysis.verdict import Judgment
from trilemma.pricing.charging import pricing_advice
from trilemma.records.manifest import Manifest, Notice, RunEnding
from trilemma.records.record import TEMPLATE_TOKENS, Failure
from trilemma.records.table import FINISH_FILTERED, MODEL_CALLS_PREFIX, Mask, RecordingGapCause
from trilemma.text import quote
from trilemma.units import counted, format_ms, format_share, format_usd

_MAX_NAMED_TENANTS = 3
_MAX_NAMED_GAPS = 3
_MAX_NAMED_USAGES = 5
_BUSY_MACHINE_SHARE = 0.9
_FULL_KV_CACHE_SHARE = 0.95
_MIN_COLD_SLOWDOWN = 1.25
_LENGTH_TOLERANCE = 0.2
_ESTIMATED_LENGTH_TOLERANCE = 0.5  # for the user's prompts, where no tokenizer counted them
_LENGTH_SLACK_TOKENS = 8
_MAX_TRUNCATED_SHARE = 0.05
_MAX_UNEXPECTED_HIT_SHARE = 0.1
_MIN_REQUESTS_FOR_CACHE_MISSES = 20
_TREND_CODES = ("queue_growing", "drift")

_FAILURE_FIXES = {
    Failure.CONNECT: "Check the URL, and that the server is running.",
    Failure.PROXY: "Check HTTPS_PROXY, or add the host to NO_PROXY.",
    Failure.AUTH: "Put a valid key in TRILEMMA_API_KEY, or name its variable with --api-key-env.",
    Failure.NOT_FOUND: "Check the URL's path, --api and --model.",
    Failure.REJECTED: "Check --model and the lengths; --body sets a field, and --body FIELD=null takes one out.",
    Failure.MALFORMED: "Check that the URL is the API's own, and not a login page or another service.",
    Failure.TIMEOUT: "Lower the load, or raise --timeout.",
    Failure.RAISED: "Call the function once by itself to see the traceback.",
    Failure.EMPTY: "A model that reasons may need more --output-tokens.",
}
_ENDING_MESSAGES = {
    RunEnding.MAX_SPEND: "The run stopped early: more requests, at their longest, could pass --max-spend.",
    RunEnding.HOPELESS: "The run stopped early, because every request was failing.",
    RunEnding.INTERRUPTED: "The run was interrupted. What had been measured is kept.",
    RunEnding.WORKER_DIED: "The run stopped early: {detail}. What had been measured is kept.",
    RunEnding.WRITE_FAILED: "The run stopped early: {detail}. What had been written is kept; free some space.",
    RunEnding.UNFINISHED: "The run was killed, or is still going. These are the requests that it had finished.",
}
_GAP_CAUSES = {
    RecordingGapCause.UNFINISHED: "The gateway was killed, or is still running",
    RecordingGapCause.WRITE_FAILED: "The disk was full or too slow",
    RecordingGapCause.RECORDS_MISSING: "Some records were lost",
}


def sample_warnings(sample: RequestSample) -> Iterator[Notice]:
    """Yields what went wrong in a run or a segment."""
    yield from _ending_warnings(sample)
    yield from _failure_warnings(sample)
    yield from _excused_warnings(sample)
    yield from _reply_warnings(sample)
    yield from _token_count_warnings(sample)


def replace_failure_advice(notice: Notice, advice: str) -> None:
    """Puts specific advice in place of the general one, in a warning whose code is a kind of failure."""
    notice.message = notice.message.removesuffix(_FAILURE_FIXES[Failure(notice.code)]) + advice


def gap_warnings(gaps: Sequence[GapSummary]) -> Iterator[Notice]:
    """Yields one warning for the gaps where a gateway stopped writing, and one for those where records were lost."""
    gaps_by_code = {
        "run_incomplete": [gap for gap in gaps if gap.cause is not RecordingGapCause.RECORDS_MISSING],
        "records_missing": [gap for gap in gaps if gap.cause is RecordingGapCause.RECORDS_MISSING],
    }
    for code, listed in gaps_by_code.items():
        if not listed:
            continue
        latest = listed[-_MAX_NAMED_GAPS:]
        sentences = [f"{_GAP_CAUSES[gap.cause]}: there is a gap {describe_gap(gap)}." for gap in latest]
        if len(listed) > len(latest):
            sentences.append(f"--json lists {counted(len(listed) - len(latest), 'earlier gap')} too.")
        sentences.append("A pass is about the time outside the gaps.")
        yield Notice(code, " ".join(sentences))


def _ending_warnings(sample: RequestSample) -> Iterator[Notice]:
    manifest = sample.manifest
    if sample.table.recording_gaps:  # `gap_warnings` say more
        return
    if manifest.ending is not RunEnding.COMPLETE:
        detail = quote(manifest.ending_detail or "no cause was recorded")
        message = _ENDING_MESSAGES[manifest.ending].format(detail=detail)
        if lost := manifest.generator.lost_requests:
            message += f" At least {counted(lost, 'request')} had been sent and left no record."
        yield Notice("max_spend" if manifest.ending is RunEnding.MAX_SPEND else "run_incomplete", message)
    max_spend_usd = manifest.settings.max_spend_usd
    token_usd = sample.spending.tokens
    spent_usd = 0.0 if token_usd is None else float(token_usd.sum())
    if manifest.ending is RunEnding.MAX_SPEND and isinstance(max_spend_usd, float | int) and spent_usd > max_spend_usd:
        cause = "the server counted more tokens than were asked for"
        yield Notice("overspent", f"The run cost {format_usd(spent_usd)}, which is over --max-spend: {cause}.")
    if sample.missing_records:
        yield Notice(
            "records_missing", f"requests.jsonl lacks {counted(sample.missing_records, 'record')} that the run wrote."
        )
    elif manifest.ending is RunEnding.COMPLETE and not sample.in_window.any():
        yield Notice("nothing_measured", "No request started inside the window. Lengthen --duration.")


def _failure_warnings(sample: RequestSample) -> Iterator[Notice]:
    """Yields a warning for each kind of failure, the commonest first. With nothing measured, the warm-up counts."""
    table = sample.table
    is_gateway = bool(sample.manifest.gateway)
    if sample.sent.any():
        rows = sample.sent
        total = counted(int(rows.sum()), "request")
    else:
        rows = ~sample.cancelled & ~sample.excused
        total = counted(int(rows.sum()), "warm-up request")
    counts = sample.count_failures(rows)
    for kind in sorted(counts, key=lambda kind: -counts[kind]):
        if counts[kind] and (kind is not Failure.QUOTA or is_gateway):
            fix = "" if is_gateway else _FAILURE_FIXES.get(kind, "")
            message = f"{counts[kind]:,} of {total} failed ({kind}){_quote_server(sample, kind)}. {fix}"
            yield Notice(kind.value, message.strip())
    throttled = max(counts[Failure.QUOTA], int(np.count_nonzero(table["throttled"][rows])))
    if throttled and not is_gateway:
        headers = "; ".join(map(quote, (table.limit_headers or "").splitlines())) or "none were sent"
        yield Notice(
            "quota",
            f"{throttled:,} of {total} hit a quota or rate limit{_quote_server(sample, Failure.QUOTA)}. That is the "
            f"account's limit, not the server's speed: lower the load, or raise the limit. Limit headers: {headers}.",
        )
    if retried := int(np.count_nonzero(table["retries"][rows])):
        yield Notice("retried", f"{retried:,} of {total} were retried. Their latency includes every try and wait.")
    if resent := int(table["reconnected"][rows].sum()):
        yield Notice(
            "reconnected",
            f"The server closed an idle connection as {resent:,} of {total} were written to it. "
            "Each went out again on a new one, with its clock still running.",
        )


def _excused_warnings(sample: RequestSample) -> Iterator[Notice]:
    total = counted(int(sample.in_window.sum()), "request")
    for code, excused, what_happened, kind in (
        ("tenant_limited", sample.tenant_limited, "exceeded their tenant's own limit", Failure.TENANT_LIMIT),
        ("client_faults", sample.client_faults, "were rejected as invalid", Failure.REJECTED),
    ):
        rows = excused & sample.in_window
        if rows.any():
            details = _name_tenants(sample, rows) + _quote_server(sample, kind)
            seen = f"{int(rows.sum()):,} of {total} {what_happened}{details}."
            yield Notice(code, f"{seen} They do not count against the service.")


def _name_tenants(sample: RequestSample, rows: Mask) -> str:
    """Names, in brackets, the tenants that have the most of these requests."""
    counts = np.bincount(sample.table["tenant"][rows].astype(np.int64))
    named = []
    for code in np.argsort(-counts, kind="stable")[:_MAX_NAMED_TENANTS]:
        tenant = sample.table.tenants[code]
        if counts[code] and tenant:
            named.append(f"{counts[code]:,} of {quote(tenant)}")
    return f" ({', '.join(named)})" if named else ""


def _quote_server(sample: RequestSample, kind: Failure) -> str:
    """Returns the commonest message for a kind of failure, after a colon."""
    messages = Counter[str]()
    for (_, failure), counts in sample.table.error_counts.items():
        if failure is kind:
            messages += counts
    if not messages:
        return ""
    commonest, _ = messages.most_common(1)[0]
    return f": {quote(commonest).rstrip('.')}"


def _reply_warnings(sample: RequestSample) -> Iterator[Notice]:
    table = sample.table
    has_ttft = ~np.isnan(table["ttft_ms"])
    uses_template = sample.settings.api == "template"

    def warn(code: str, rows: Mask, text: str) -> Iterator[Notice]:
        if count := int((sample.ok & rows).sum()):
            yield Notice(code, f"{count:,} of {int(sample.ok.sum()):,} replies {text}.")

    yield from warn(
        "degraded",
        sample.degraded,
        "were degraded by a gateway, so latency and cost look better than those of full answers would. "
        "Each record's `degraded` names the steps",
    )
    if sample.settings.stream and not uses_template:
        text = "came whole, though a stream was asked for, and have only a total time"
        yield from warn("not_streamed", ~has_ttft, text)
    ending = " or a guardrail, and count as successes" if sample.manifest.gateway else "; try other prompts"
    yield from warn("filtered", table["finish_reason"] == FINISH_FILTERED, f"were stopped by a content filter{ending}")
    yield from warn("unanswered", sample.unanswered, "ended inside their reasoning; raise --output-tokens")
    if sample.manifest.source != "imported":
        fix = "; give --reply-done" if uses_template else ""
        text = f"gave no finish reason, so truncation would not show{fix}"
        yield from warn("no_finish_reason", has_ttft & (table["finish_reason"] == 0), text)
    yield from warn(
        "unexplained_tokens",
        table["unexplained_tokens"] > 0,
        "had a total above input plus output. If that is hidden reasoning, the real cost is higher",
    )


def _token_count_warnings(sample: RequestSample) -> Iterator[Notice]:
    table = sample.table
    if estimated := int((sample.estimated & sample.in_window).sum()):
        message = f"Tokens and cost of {counted(estimated, 'request')} are estimates: {_why_estimated(sample)}."
        yield Notice("tokens_estimated", message)
    has_estimated_call = table.columns.get(MODEL_CALLS_PREFIX + "estimates", 0) > 0
    if partly_estimated := int((sample.in_window & ~sample.estimated & has_estimated_call).sum()):
        text = "include an estimate for another call of theirs, which was cancelled or had no counts"
        yield Notice("cost_estimated", f"The costs of {counted(partly_estimated, 'request')} {text}.")
    if hidden := int(np.count_nonzero(table["hidden_tokens"][sample.ok])):
        yield Notice(
            "hidden_reasoning",
            f"{format_share(hidden / int(sample.ok.sum()))} of the replies used reasoning tokens that were not "
            "streamed. Their time is in TTFT; they count in cost and throughput, and not in TPOT.",
        )


def _why_estimated(sample: RequestSample) -> str:
    if not (sample.estimated & sample.ok).any():
        return "they failed without final counts"
    if sample.manifest.source == "imported":
        return "the tool counted with a tokenizer of its own"
    if sample.settings.api == "template":
        return "--reply-input-tokens and --reply-output-tokens did not both lead to a count"
    return "the function gave no trilemma.Usage" if sample.settings.function else "the server sent no counts"


def validity_warnings(view: RunView, server_hit_share: float | None = None) -> Iterator[Notice]:
    """Yields the signs that a run or a segment did not have the load, the cache hits or the lengths that were meant."""
    if view.calls.manifest.gateway:  # its traffic is what it is, and was not meant to be anything else
        return
    yield from _trend_warnings(view)
    yield from _cache_warnings(view.calls, server_hit_share)
    yield from _input_length_warnings(view.calls)
    yield from _output_length_warnings(view.calls)


def _trend_warnings(view: RunView) -> Iterator[Notice]:
    drift = detect_drift(view.calls) if view.is_steady and not view.growing_queue else None
    if view.growing_queue:
        yield Notice(
            "queue_growing",
            f"A queue kept growing: {_describe_trend(view.growing_queue)}, so these figures depend on how long the run "
            "was. Requests arrive faster than the server completes them; lower the load, or add capacity.",
        )
    if drift:
        fix = "Lengthen --warmup" if drift.last_ms < drift.first_ms else "Look for throttling, a leak or other traffic"
        seen = f"From the window's first third to its last, {_describe_trend(drift)}."
        yield Notice("drift", f"{seen} {fix}, and run for longer.")
    if view.growing_stages:
        number = min(view.growing_stages)
        rate = view.calls.manifest.stages[number].rate_from
        yield Notice(
            "queue_growing",
            f"A queue kept growing in the stage at {rate:g} a second: {_describe_trend(view.growing_stages[number])}. "
            "Later stages inherit its backlog. Stay below that rate, or add capacity.",
        )


def _describe_trend(trend: LatencyTrend) -> str:
    name = "total time" if trend.metric == "e2e" else trend.metric.upper()
    return f"median {name} went from {format_ms(trend.first_ms)} to {format_ms(trend.last_ms)}"


def _cache_warnings(sample: RequestSample, server_hit_share: float | None) -> Iterator[Notice]:
    table = sample.table
    if repeated := int(np.count_nonzero(table["repeated"][sample.sent])):
        yield Notice(
            "prompts_repeated",
            f"The prompts ran out, so {repeated:,} of {int(sample.sent.sum()):,} requests repeated one, which a cache "
            "may have answered sooner than it would real traffic. Give more prompts, or add --salt-prompts.",
        )
    rows = sample.ok & ~sample.estimated
    input_tokens = float(np.nansum(table["input_tokens"][rows]))
    if not input_tokens or not np.nan_to_num(table["asked_input_tokens"][rows]).all():
        return
    expected = expected_cached_tokens(table)[rows]
    expected_share = float(expected.sum()) / input_tokens
    cached = table["cached_tokens"][rows]
    if not np.isnan(cached).all():
        hit_share = max_hit_share = float(np.nansum(cached)) / input_tokens
        surplus = float(np.nansum(np.maximum(0, cached - expected))) / input_tokens
    elif inferred := inferred_hit_share(sample):
        hit_share = inferred.value
        max_hit_share = inferred.high
        surplus = inferred.low - expected_share
    elif server_hit_share is not None and sample.manifest.engine is None:
        hit_share = max_hit_share = server_hit_share
        surplus = hit_share - expected_share
    else:
        return

    shared_share = float(np.nansum(table["shared_tokens"][rows])) / input_tokens
    should_have_hit = len(cached) >= _MIN_REQUESTS_FOR_CACHE_MISSES and shared_share > 2 * _MAX_UNEXPECTED_HIT_SHARE
    if should_have_hit and max_hit_share < shared_share / 4:
        yield Notice(
            "cache_misses",
            f"{format_share(shared_share, 2)} of the input had been sent before, and {format_share(hit_share, 2)} was "
            "cached. Check that prefix caching is on, and that the prefix is long enough for it.",
        )
    if surplus > _MAX_UNEXPECTED_HIT_SHARE:
        fix = "Check for a cache in front of the model"
        if has_unsalted_prompts(sample.settings):
            fix = "Add --salt-prompts, or empty the cache"
        yield Notice(
            "unexpected_cache_hits",
            f"{format_share(hit_share, 2)} of the input came from a cache, where the prompts' shared prefixes explain "
            f"{format_share(max(0.0, hit_share - surplus), 2)}. TTFT and cost may look better than they will be. "
            f"{fix}.",
        )


def _input_length_warnings(sample: RequestSample) -> Iterator[Notice]:
    table = sample.table
    settings = sample.settings
    rows = sample.ok & ~sample.estimated & (table["asked_input_tokens"] > 0)
    if not rows.any() or settings.prompts_have_media:
        return
    requested = table["asked_input_tokens"][rows]
    actual = table["input_tokens"][rows]
    is_length_estimated = settings.prompts and not settings.tokenizer
    tolerance = _ESTIMATED_LENGTH_TOLERANCE if is_length_estimated else _LENGTH_TOLERANCE
    truncated = int((actual < (1 - tolerance) * requested - _LENGTH_SLACK_TOKENS).sum())
    template_tokens = TEMPLATE_TOKENS * np.fmax(1, np.fmax(table["turn"], table["batch_size"])[rows])
    verb = "expected" if is_length_estimated else "asked for"
    seen = f"Prompts averaged {actual.mean():,.0f} tokens where {requested.mean():,.0f} were {verb}"
    if truncated > _MAX_TRUNCATED_SHARE * len(actual):
        fix = "The server may be cutting long prompts; raise its context length, or shorten them"
        yield Notice("input_length", f"{seen}, and {truncated:,} were counted far shorter. {fix}.")
    elif not is_length_estimated and actual.sum() > (1 + tolerance) * requested.sum() + template_tokens.sum():
        cause = "The server adds text of its own"
        if not settings.tokenizer:
            cause += ", or splits words otherwise; give --tokenizer"
        yield Notice("input_length", f"{seen}. {cause}. Lower --input-tokens to make up for what it adds.")


def _output_length_warnings(sample: RequestSample) -> Iterator[Notice]:
    table = sample.table
    has_counts = (table["asked_output_tokens"] > 0) & (table["output_tokens"] >= 0) & ~sample.estimated
    rows = sample.ok & has_counts & ~sample.degraded
    requested = table["asked_output_tokens"][rows].sum()
    actual = table["output_tokens"][rows].sum()
    hidden = table["hidden_tokens"][rows].sum()
    if not requested or not sample.settings.sends_length:
        return
    if golden_set_size(sample) and actual < requested:  # an answer is as long as it needs to be
        return
    if (1 - _LENGTH_TOLERANCE) * requested < actual < (1 + _LENGTH_TOLERANCE) * requested + hidden:
        return
    fix = "If the server takes it, add --ignore-eos" if actual < requested else "Try another --length-field"
    seen = f"Replies averaged {actual / rows.sum():,.0f} tokens where {requested / rows.sum():,.0f} were asked for."
    yield Notice("output_length", f"{seen} {fix}.")


def run_warnings(
    run: RunView,
    judgments: Sequence[Judgment],
    *,
    server: ServerSummary | None,
    quality: QualitySummary | None,
    machine_busy: float | None,
) -> Iterator[Notice]:
    """Yields the warnings that only a whole run has, and last the validity warnings of the run or its segments."""
    calls = run.calls
    yield from _client_warnings(calls, machine_busy)
    if server:
        yield from _kv_cache_warnings(calls.manifest, server)
    if run.cold:
        yield from _not_cold_warnings(run.cold, calls)
    yield from _cost_warnings(calls)
    if quality:
        yield from _quality_warnings(quality)
    yield from _time_budget_warnings(calls.manifest, judgments)
    yield from calls.manifest.notices
    if run.cold:
        for notice in _failure_warnings(run.cold):
            if notice.code in list(Failure):
                yield Notice(notice.code, f"Cold starts: {notice.message}")
    if run.segments:
        yield from _segment_validity_warnings(run)
    else:
        yield from validity_warnings(run, server.cache_hit_share if server else None)


def _segment_validity_warnings(run: RunView) -> Iterator[Notice]:
    """Yields each segment's warnings about lengths and caching. A trend in the whole run is reported only once."""
    run_trends = [notice for notice in validity_warnings(run) if notice.code in _TREND_CODES]
    yield from run_trends
    for segment in run.segments:
        for notice in validity_warnings(segment):
            if not (run_trends and notice.code in _TREND_CODES):
                yield Notice(notice.code, f"Segment {segment.name}: {notice.message}")


def _client_warnings(sample: RequestSample, busy_share: float | None) -> Iterator[Notice]:
    start_s, end_s = sample.window_s
    is_busy = busy_share is not None and busy_share > _BUSY_MACHINE_SHARE
    if is_busy and end_s - start_s >= 1 and sample.settings.url:
        yield Notice(
            "client_busy",
            f"This machine's cores were {busy_share:.0%} busy during the window, which can delay requests and any "
            "server that shares them. Stop other work here, or send the load from another machine.",
        )


def _kv_cache_warnings(manifest: Manifest, server: ServerSummary) -> Iterator[Notice]:
    engine = manifest.engine
    size = f" of {engine.kv_tokens:,} tokens" if engine and engine.kv_tokens else ""
    fix = (
        "Lower the load or the lengths, or enlarge the KV cache with more GPU memory, an FP8 cache or another replica."
    )
    if server.kv_use.max is not None and server.kv_use.max >= _FULL_KV_CACHE_SHARE:
        yield Notice(
            "kv_cache_full",
            f"The server's KV cache{size} was up to {format_share(server.kv_use.max, 2)} full. When it is full, new "
            f"requests wait for memory and cached prefixes are evicted. {fix}",
        )
    if server.preemptions:
        yield Notice(
            "preemptions",
            f"The server made {counted(server.preemptions, 'preemption')}, which it does when its KV cache{size} runs "
            f"out. Each stalls a reply until its tokens are computed again. {fix}",
        )


def _not_cold_warnings(cold: RequestSample, warm: RequestSample) -> Iterator[Notice]:
    if not cold.ok.any() or not warm.ok.any():
        return
    cold_ms = float(np.median(cold.first_output_ms[cold.ok]))
    warm_ms = float(np.median(warm.first_output_ms[warm.ok]))
    if cold_ms < _MIN_COLD_SLOWDOWN * warm_ms:
        yield Notice(
            "not_cold",
            f"After idling, output began in {format_ms(cold_ms)}, against {format_ms(warm_ms)} under load, so the "
            "server may have stayed warm. Make --idle longer than it keeps a model loaded.",
        )


def _cost_warnings(run: RequestSample) -> Iterator[Notice]:
    spending = run.spending
    yield from unknown_hits_warnings(run)
    if spending.unpriced:
        yield _unpriced_warning(spending.unpriced, priced_by_gateway=spending.as_recorded is not None)
    if spending.costs.lacks_power:
        yield Notice(
            "energy_unknown",
            "Energy has a price, and no power was read, so the bill lacks it. Give --replica-watts, or --gpus.",
        )
    if spending.is_volume_untested and spending.month:
        yield Notice(
            "volume_untested",
            f"The month has more traffic than this run, so it is priced with {spending.month.replicas:,} replicas, "
            "each as busy as these were. Fewer may do: give --replica-rate, which `trilemma sweep` finds.",
        )


def _unpriced_warning(counts: dict[str, int], *, priced_by_gateway: bool) -> Notice:
    usages = sorted(counts, key=counts.__getitem__, reverse=True)
    listed = ", ".join(f"{usage} ({counts[usage]:,})" for usage in usages[:_MAX_NAMED_USAGES])
    if len(usages) > _MAX_NAMED_USAGES:
        listed += f" and {len(usages) - _MAX_NAMED_USAGES:,} more"
    if priced_by_gateway:
        fix = pricing_advice(usages[0], tier_key="its pool price_tier_factor", usage_key="its pool price_usage")
    else:
        fix = pricing_advice(usages[0], tier_key="--price-tier-factor", usage_key="--price-usage")
    return Notice(
        "usage_unpriced",
        f"Replies reported usage that has no price: {listed}. The cost lacks it, so no cost target can pass. {fix}",
    )


def _quality_warnings(quality: QualitySummary) -> Iterator[Notice]:
    if quality.cases_asked < quality.cases:
        yield Notice(
            "golden_incomplete",
            f"Only {quality.cases_asked:,} of the golden set's {quality.cases:,} cases were asked in the window. "
            "Run for longer, or add --shuffle so that they are a fair sample.",
        )
    if quality.truncated:
        yield Notice(
            "golden_truncated",
            f"{quality.truncated:,} of {counted(quality.wrong, 'wrong answer')} stopped at the length limit. "
            "If production allows longer ones, raise --output-tokens.",
        )


def _time_budget_warnings(manifest: Manifest, judgments: Sequence[Judgment]) -> Iterator[Notice]:
    """Warns if a run that sized itself used up its budget with a target that more time could decide."""
    budget_s = manifest.settings.budget_s
    more_s = max((judgment.more_seconds or 0.0 for judgment in judgments), default=0.0)
    length_s = manifest.window.warmup_s + (manifest.window.duration_s or 0.0)
    if budget_s and more_s and manifest.ending is RunEnding.COMPLETE and math.isclose(length_s, budget_s, rel_tol=1e-3):
        yield Notice(
            "budget_spent",
            f"The budget of {format_ms(budget_s * 1000)} ended before every target was decided. "
            f"Try --budget {math.ceil((budget_s + more_s) / 60)}m.",
        )
