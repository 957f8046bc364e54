"""Turns collected spans into an `Explanation`: `build_pipelines` repairs and groups them, and `explain` does the rest.

Targets are judged by the same rules as in a benchmark run. A stage or a request type takes the place of a segment.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trilemma.analysis.statistics import Interval, mean_interval, percentile_interval, share_interval
from trilemma.analysis.targets import Statistic, Target
from trilemma.analysis.verdict import (
    EXIT_NO_SUCCESS,
    TOLERATED_FAILURES,
    Judgment,
    Verdict,
    decide_exit_code,
    judge_interval,
    min_requests_to_pass,
    overall_verdict,
    undecided_judgment,
)
from trilemma.errors import InputError
from trilemma.pricing.charging import pricing_advice
from trilemma.records.manifest import Notice
from trilemma.records.table import Floats, Mask
from trilemma.traces.columns import INPUT, OUTPUT, CollectedSpans, SpanPricing, SpanUsage, ValueCodes
from trilemma.traces.forest import (
    SpanForest,
    build_forest,
    cut_at_first_token,
    match_names,
    repair_warnings,
    with_first_tokens,
)
from trilemma.traces.pipeline import FORMULA_TOLERANCE, ROOT_STAGE, KnownConcurrency, TracePipeline
from trilemma.traces.result import (
    Explanation,
    RequestType,
    WhatIfResult,
    describe_pipeline,
    example_traces,
    first_tokens_ms,
    summarize_values,
    total_cost,
    total_tokens,
)
from trilemma.traces.settings import StageChange
from trilemma.traces.stages import OTHER_NAME
from trilemma.traces.what_if import StageRanking, changed_cost_usd, check_change, replay_e2e_ms, suggest_stage
from trilemma.units import counted, format_ms, format_share

_MAX_REQUEST_TYPES = 20
_MAX_RANKED_TYPES = 5
_MAX_BUDGET_TARGETS = 3


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """What the user wants to know about the traces."""

    until: str = "root"  # where a trace ends: one of TRACE_ENDS
    answer_stage: str | None = None  # the stage whose first token counts
    ignored: Sequence[str] = ()  # the names of spans to leave out
    model_stages: Sequence[str] = ()  # stages that are model calls, although their spans do not say so
    changes: Sequence[StageChange] = ()
    targets: Sequence[Target] = ()
    pricing: SpanPricing = field(default_factory=SpanPricing)
    known_concurrency: KnownConcurrency | None = None  # for a formula, in which the parallel stages need no inference


def build_pipelines(spans: CollectedSpans, options: ExplainOptions, repairs: Counter[str]) -> list[TracePipeline]:
    """Returns a pipeline for each request type, the one with the most total time first."""
    forest = build_forest(spans, options.pricing, repairs, options.ignored, options.until)
    forest = with_first_tokens(forest, options.answer_stage)
    if options.until == "first-token":
        forest = cut_at_first_token(forest, options.answer_stage, repairs)
    return [
        TracePipeline(traces, name, options.model_stages, repairs, options.known_concurrency)
        for name, traces in _split_by_request_type(forest, spans, repairs)
    ]


def explain(
    spans: CollectedSpans, pipelines: list[TracePipeline], options: ExplainOptions, repairs: Counter[str], subject: str
) -> Explanation:
    """Returns the whole explanation of the pipelines that were built from these spans."""
    duration_metric = "ttft" if options.until == "first-token" else "e2e"
    duration_targets = [
        target for target in options.targets if target.segment is None and target.metric == duration_metric
    ]
    judgments = list(_judge_targets(pipelines, options.targets))
    what_if = _evaluate_changes(pipelines, options.changes, duration_targets) if options.changes else None
    types = [describe_pipeline(pipeline) for pipeline in pipelines]
    budget_targets = duration_targets[:_MAX_BUDGET_TARGETS] if len(pipelines) == 1 else []
    for request_type, pipeline in zip(types[:_MAX_RANKED_TYPES], pipelines, strict=False):
        ranking = StageRanking(pipeline)
        request_type.gains = ranking.gains()
        request_type.questions = ranking.parallelization_gains()
        request_type.ranked_on = ranking.trace_count
        request_type.budget = [budget for target in budget_targets for budget in ranking.budget(target)]
        request_type.examples = example_traces(pipeline, spans.trace_ids)
    for judgment in judgments:
        _add_next_step(judgment, duration_targets, types[0])

    timed = _timed_pipelines(pipelines)
    usage = pipelines[0].forest.usage
    verdict = overall_verdict(judgments)
    result = Explanation(
        source="measured",
        subject=subject,
        verdict=verdict,
        exit_code=decide_exit_code(verdict, all_failed=all(pipeline.failed.all() for pipeline in pipelines)),
        traces=sum(request_type.traces for request_type in types),
        failed=sum(request_type.failed for request_type in types),
        spans=len(spans.key),
        until=options.until,
        formula=types[0].formula,
        e2e_ms=summarize_values(np.concatenate([pipeline.e2e_ms for pipeline in timed])),
        ttft_ms=summarize_values(np.concatenate([first_tokens_ms(pipeline) for pipeline in timed])),
        tokens=total_tokens(usage.tokens[np.concatenate([pipeline.usage.rows for pipeline in pipelines])]),
        cost_usd=total_cost(pipelines),
        what_if=what_if,
        targets=judgments,
        types=types,
        repairs={code: int(count) for code, count in repairs.items() if count},
        warnings=list(repair_warnings(repairs)),
    )
    result.warnings += _timing_warnings(result, pipelines)
    result.warnings += _usage_warnings(usage)
    result.warnings += _unmatched_pattern_warnings(spans, pipelines, options)
    if options.answer_stage is None:
        result.warnings += _first_token_warnings(pipelines[0])
    return result


def workload_rows(pipelines: Sequence[TracePipeline]) -> list[dict[str, object]]:
    """Returns the model calls that produced output, as rows that --trace replays.

    An embedding is not such a call, and neither is what an agent reports beyond the calls under it.
    """
    calls = []
    for pipeline in pipelines:
        usage = pipeline.forest.usage
        rows, stages, _ = pipeline.usage
        is_wrapper = np.array([stage.has_model and not stage.is_model for stage in pipeline.stages])
        is_call = (usage.tokens[rows, OUTPUT] > 0) & ~is_wrapper[stages] & (usage.start_s[rows] > 0)
        for row, number in zip(rows[is_call].tolist(), stages[is_call].tolist(), strict=True):
            tokens = usage.tokens[row]
            stage = pipeline.stages[number].identifier
            calls.append((usage.start_s[row], tokens[INPUT], tokens[OUTPUT], stage, usage.models[row]))
    if not calls:
        raise InputError("--workload needs calls to a model with their token counts, and these traces have none")
    calls.sort()
    first_start_s = calls[0][0]
    return [
        {
            "time_s": round(float(start_s - first_start_s), 6),
            "input_tokens": int(input_tokens),
            "output_tokens": int(output_tokens),
            "stage": stage[:64],
            "model": model or None,
        }
        for start_s, input_tokens, output_tokens, stage, model in calls
    ]


def _split_by_request_type(
    forest: SpanForest, spans: CollectedSpans, repairs: Counter[str]
) -> Iterator[tuple[str, SpanForest]]:
    """Yields the name and the traces of each request type: those with one root name and one --group-by value."""
    type_codes = ValueCodes()
    roots = zip(forest.spans.name[: forest.trace_count].tolist(), forest.original_traces.tolist(), strict=True)
    trace_type = np.array([type_codes[forest.names[name], spans.groups.get(trace)] for name, trace in roots])
    type_keys = list(type_codes)
    total_time = np.bincount(trace_type, forest.spans.end[: forest.trace_count])
    order = np.argsort(-total_time, kind="stable")
    for code in order[:_MAX_REQUEST_TYPES].tolist():
        name, group = type_keys[code]
        yield name if group is None else f"{name} [{group}]", forest.select_traces(trace_type == code)
    if len(order) > _MAX_REQUEST_TYPES:
        is_rare = np.isin(trace_type, order[_MAX_REQUEST_TYPES:])
        repairs["merged_names"] += int(is_rare.sum())
        yield OTHER_NAME, forest.select_traces(is_rare)


def _timed_pipelines(pipelines: Sequence[TracePipeline]) -> Sequence[TracePipeline]:
    """Returns the pipelines that the overall latency covers: those with a success, or all if none has one."""
    return [pipeline for pipeline in pipelines if not pipeline.failed.all()] or pipelines


def _evaluate_changes(
    pipelines: Sequence[TracePipeline], changes: Sequence[StageChange], targets: Sequence[Target]
) -> WhatIfResult:
    """Returns the latency, the cost and the verdicts with all the changes together, and with each one alone."""
    for change in changes:
        check_change(pipelines, change)
    timed = _timed_pipelines(pipelines)
    e2e_ms = replay_e2e_ms(timed, changes)
    distribution = summarize_values(e2e_ms)
    distribution.count = len(e2e_ms)

    # The confidence intervals need the traces in the order in which they started.
    failed = np.concatenate([pipeline.failed for pipeline in pipelines])
    failed = failed[np.argsort(np.concatenate([pipeline.forest.started_unix for pipeline in pipelines]), kind="stable")]
    order = np.argsort(np.concatenate([pipeline.timed.started_unix for pipeline in timed]), kind="stable")
    successes_ms = e2e_ms[order[: (~failed).sum()], 0]
    judgments = [_judge_values(target, successes_ms, failed, has_error_target=True) for target in targets]
    for judgment in judgments:
        _withhold_if_spans_missing(judgment, _root_stages(pipelines))

    total_usd = sum(changed_cost_usd(pipeline, changes) for pipeline in pipelines)
    is_priced = any(len(pipeline.usage.rows) for pipeline in pipelines) and not math.isnan(total_usd)
    return WhatIfResult(
        changes=[change.text for change in changes],
        e2e_ms=distribution,
        cost_usd=round(total_usd / len(failed), 9) if is_priced else None,
        targets=judgments,
        each=[_evaluate_changes(pipelines, [change], targets) for change in changes] if len(changes) > 1 else [],
    )


# Targets.


class _JudgedStage(NamedTuple):
    """A stage that a target is about. The root stage stands for whole traces."""

    pipeline: TracePipeline
    number: int


def why_not_judged(target: Target, until: str) -> str | None:
    """Returns why traces cannot be judged against a target, or None if they can."""
    is_task_cost = target.metric == "cost" and (target.statistic is not Statistic.OTHER or target.name == "cost.total")
    has_metric = is_task_cost or target.metric in ("e2e", "ttft") or target.name == "errors"
    if not has_metric or target.is_for_tenant or target.scope in ("turn", "cold"):
        return "traces give e2e, ttft, errors and the cost of a task"
    if until == "first-token" and target.metric == "e2e":
        return "--until first-token leaves the rest of each trace out"
    return None


def _root_stages(pipelines: Sequence[TracePipeline]) -> list[_JudgedStage]:
    return [_JudgedStage(pipeline, ROOT_STAGE) for pipeline in pipelines]


def _judge_targets(pipelines: Sequence[TracePipeline], targets: Sequence[Target]) -> Iterator[Judgment]:
    has_error_target = any(target.name == "errors" for target in targets)
    for target in targets:
        if target.segment is None:
            yield from _judge_whole_traces(pipelines, target, has_error_target)
            continue
        stages = [_JudgedStage(pipeline, number) for pipeline in pipelines for number in pipeline.find(target.segment)]
        if not stages:
            advice = suggest_stage(pipelines, target.segment)
            raise InputError(f"target {target.full_text[:80]!r}: there is no such stage; {advice}")
        for stage in stages:
            judgment = _judge_stages(target, [stage], has_error_target)
            judgment.segment = stage.pipeline.stages[stage.number].label
            if stage.number != ROOT_STAGE and len(pipelines) > 1:
                judgment.segment = f"{stage.pipeline.name}/{judgment.segment}"
            yield judgment


def _judge_whole_traces(
    pipelines: Sequence[TracePipeline], target: Target, has_error_target: bool
) -> Iterator[Judgment]:
    """Yields the judgment of all traces together, and that of each request type whose failure the blend would hide."""
    roots = _root_stages(pipelines)
    blended = _judge_stages(target, roots, has_error_target)
    yield blended
    if len(roots) == 1 or not target.is_latency_or_errors or blended.verdict is Verdict.FAIL:
        return
    for root in roots:
        judgment = _judge_stages(target, [root], has_error_target)
        if judgment.verdict is Verdict.FAIL:
            judgment.segment = root.pipeline.name
            yield judgment


def _judge_stages(target: Target, stages: list[_JudgedStage], has_error_target: bool) -> Judgment:
    samples = [_stage_sample(target, stage) for stage in stages]
    values, failed, started_unix = map(np.concatenate, zip(*samples, strict=True))
    order = np.argsort(started_unix, kind="stable")
    values = values[order]
    failed = failed[order]
    if target.metric == "cost":
        if target.name == "cost.total":
            values = values.sum(keepdims=True)
        failed = np.zeros(len(values), bool)  # a failed trace costs money like any other
    is_unknown = np.isnan(values) & ~failed
    if target.metric == "cost" and is_unknown.any():
        return undecided_judgment(target, "the cost is unknown")
    if is_unknown.all():
        return undecided_judgment(target, "only a whole trace that says so has a first token")

    successes = values[~failed & ~is_unknown]
    judgment = _judge_values(target, successes, failed[~is_unknown], has_error_target=has_error_target)
    unknown_share = float(is_unknown.mean())
    if unknown_share > TOLERATED_FAILURES and judgment.verdict is Verdict.PASS:
        judgment.withhold(f"{format_share(unknown_share)} of the traces do not say when their first token came")
    _withhold_if_spans_missing(judgment, stages)
    return judgment


def _stage_sample(target: Target, stage: _JudgedStage) -> tuple[Floats, Mask, Floats]:
    """Returns for each trace that has the stage: the target's metric, whether it failed, and the trace's start."""
    pipeline, number = stage
    forest = pipeline.forest
    times = pipeline.times
    entries = times.entries(number)
    traces = times.trace[entries]
    failed = np.bincount(times.span_entry, forest.spans.failed)[entries] > 0
    values = times.ms[entries]
    if target.metric == "ttft":
        has_ttft = (forest.first_token[traces] >= 0) & (number == ROOT_STAGE)
        values = np.where(has_ttft, forest.first_token[traces] / 1000, np.nan)
    elif target.metric == "cost":
        usd = pipeline.usd_by_trace(number)
        if usd is None:
            is_free = not len(pipeline.usage.rows) and len(forest.usage.usd) > 0  # only other types call a model
            values = np.full(len(traces), 0.0 if is_free else np.nan)
        else:
            values = usd[traces]
    return values, failed, forest.started_unix[traces]


def _judge_values(target: Target, values: Floats, failed: Mask, *, has_error_target: bool) -> Judgment:
    """Judges the values of the successes, which are in order of time. `failed` has an entry for every trace."""
    interval = _confidence_interval(target, values, failed)
    judgment = judge_interval(target, interval.value, interval.low, interval.high)
    judgment.infinitely_slow = math.isinf(interval.value)
    if judgment.infinitely_slow:
        judgment.note = "failed spans count as infinitely slow"
    elif judgment.verdict is Verdict.UNDECIDED:
        shortfall = min_requests_to_pass(target, 1) - len(failed)
        if shortfall > 0:
            judgment.note = f"needs at least {counted(shortfall, 'more trace')}"
        else:
            judgment.note = "more traces narrow the interval"
    if target.statistic is Statistic.MEAN and not has_error_target and failed.mean() > TOLERATED_FAILURES:
        judgment.verdict = Verdict.FAIL
        judgment.note = f"a mean covers only successes, and {format_share(float(failed.mean()))} failed"
    return judgment


def _confidence_interval(target: Target, values: Floats, failed: Mask) -> Interval:
    if target.name == "errors":
        if target.limit:
            return share_interval(failed)
        observed = float(failed.mean())
    elif not len(values):
        observed = math.inf
    elif target.statistic is Statistic.PERCENTILE:
        return percentile_interval(values, np.sort(values), target.share, failed)
    elif target.statistic is Statistic.MEAN:
        return mean_interval(values, np.sort(values), target.share)
    else:
        observed = float(values.max())
    return Interval(observed, observed, observed)


def _withhold_if_spans_missing(judgment: Judgment, stages: Sequence[_JudgedStage]) -> None:
    """Withholds a pass if many spans were left out, because a span that never ended may be the slowest of all."""
    names = set()
    present = 0
    for pipeline, number in stages:
        names.add(pipeline.stages[number].name)
        names.add(pipeline.forest.names[pipeline.forest.spans.name[0]])  # the root's, without any --group-by value
        present += len(pipeline.times.ms[pipeline.times.entries(number)])
    unknown_durations = stages[0].pipeline.forest.unknown_durations
    missing = sum(unknown_durations[name] for name in names)
    missing_share = missing / (missing + present)
    if missing_share > TOLERATED_FAILURES and judgment.verdict is Verdict.PASS:
        judgment.withhold(f"{format_share(missing_share, 2)} had to be left out, and may be the slow ones")


def _add_next_step(judgment: Judgment, duration_targets: list[Target], main_type: RequestType) -> None:
    """Names the stage to work on, for a missed target on the whole duration."""
    if judgment.verdict is not Verdict.FAIL or judgment.infinitely_slow or judgment.segment:
        return
    sufficient = [
        budget for budget in main_type.budget if budget.target == judgment.target and budget.factor is not None
    ]
    if sufficient:
        best = max(sufficient, key=lambda budget: budget.factor or 0)
        if (best.factor or 0) < 1:
            times = f"from {format_ms(best.now_ms)} to {format_ms(best.allowed_ms or 0)}"
            judgment.cause = best.stage
            judgment.next_step = f"The least change that meets it: take {best.stage} {times}."
    elif main_type.gains and any(target.text == judgment.target for target in duration_targets):
        judgment.cause = main_type.gains[0].stage
        judgment.next_step = f"Start with {judgment.cause}."
        if main_type.budget:
            judgment.next_step = f"No one stage can meet it. {judgment.next_step}"


# Warnings.

_MIN_TRACES_FOR_P99 = 100
_MIN_EXACT_FIT = 0.95
_MAX_NAMES_LISTED = 3


def _timing_warnings(result: Explanation, pipelines: Sequence[TracePipeline]) -> Iterator[Notice]:
    if result.failed:
        if result.exit_code == EXIT_NO_SUCCESS:
            coverage = "The figures are of those."
        else:
            coverage = "Times cover the others, and costs all."
        yield Notice("failed_traces", f"{result.failed:,} of {counted(result.traces, 'trace')} failed. {coverage}")
    count = result.types[0].e2e_ms.count or 0
    if count <= 1:
        yield Notice("few_traces", "One trace shows one case only.")
    elif count < _MIN_TRACES_FOR_P99:
        yield Notice(
            "few_traces", f"With {count} traces, the order of stages may be luck, and p99 is the largest value."
        )
    for request_type in result.types:
        if request_type.formula_fit is not None and request_type.formula_fit < _MIN_EXACT_FIT:
            yield Notice(
                "formula_inexact",
                f"The formula of {request_type.name} misses {format_share(1 - request_type.formula_fit, 2)} of the "
                f"traces by over {FORMULA_TOLERANCE:.0%}. The replayed figures do not use it.",
            )
    listeners = [label for pipeline in pipelines for label in pipeline.listener_labels]
    if listeners:
        yield Notice(
            "listeners",
            f"Spans of {_list_names(listeners)} end with the model's work, and seem only to wait for it. They are kept "
            "off the critical path.",
        )
    coupled = [pair for pipeline in pipelines for pair in pipeline.coupled_stages()]
    for first, second in coupled[:_MAX_NAMES_LISTED]:
        yield Notice(
            "coupled",
            f"{first} and {second} end together, so one may stream into the other, or they may race. Their shares and "
            "gains are worked out as if they were independent; --ignore the one that only follows.",
        )


def _usage_warnings(usage: SpanUsage) -> Iterator[Notice]:
    if usage.unreported_calls:
        yield Notice(
            "usage_missing",
            f"{counted(usage.unreported_calls, 'call')} to a model reported no tokens, so the cost is unknown, and "
            "token totals and --workload lack that part.",
        )
    if usage.disagreeing_spans:
        yield Notice(
            "usage_disagrees",
            f"{counted(usage.disagreeing_spans, 'span')} reported fewer input or output tokens than the calls below. "
            "The calls' tokens are used.",
        )
    if usage.unpriced_models:
        yield Notice(
            "price_unknown",
            f"The price of {_list_names(usage.unpriced_models)} is unknown; give --model-price, --price-input and "
            "--price-output, or --price-provider.",
        )
    if usage.unpriced_units:
        advice = pricing_advice(usage.unpriced_units[0], tier_key="--price-tier-factor", usage_key="--price-usage")
        units = _list_names(usage.unpriced_units)
        yield Notice(
            "usage_unpriced", f"Calls reported usage that has no price, so their cost is unknown: {units}. {advice}"
        )


def _unmatched_pattern_warnings(
    spans: CollectedSpans, pipelines: list[TracePipeline], options: ExplainOptions
) -> Iterator[Notice]:
    stages = [stage for pipeline in pipelines for stage in pipeline.stages]
    stage_names = [name for stage in stages for name in (stage.name, stage.label)]
    flags = (("--ignore", options.ignored, spans.names), ("--model-stage", options.model_stages, stage_names))
    for flag, patterns, names in flags:
        for pattern in patterns:
            if not match_names(names, [pattern]).any():
                yield Notice("no_such_stage", f"{flag} {pattern[:80]} matches no span.")


def _first_token_warnings(pipeline: TracePipeline) -> Iterator[Notice]:
    """Warns if several stages report a first token and the root does not, so that choosing between them is a guess."""
    reporting = np.unique(pipeline.span_stage[pipeline.forest.spans.first_token >= 0]).tolist()
    wrappers = {ancestor for number in reporting for ancestor in pipeline.ancestors(number)}
    calls = sorted(pipeline.stages[number].label for number in reporting if number not in wrappers)
    if len(calls) > 1 and ROOT_STAGE not in reporting:
        yield Notice(
            "several_first_tokens",
            f"{_list_names(calls)} each have a first token. That of the last call is taken; --answer-stage names "
            "another.",
        )


def _list_names(names: Sequence[str]) -> str:
    listed = ", ".join(name[-60:] for name in names[:_MAX_NAMES_LISTED])
    if len(names) > _MAX_NAMES_LISTED:
        return f"{listed} and {len(names) - _MAX_NAMES_LISTED:,} more"
    return listed
