"""The result of `explain`, and the statistics of one request type that fill it.

The structs are written as JSON, so their fields are a contract. docs/reference/json.md is made from them.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np

from trilemma.analysis.statistics import Distribution, describe_sorted, rank
from trilemma.analysis.verdict import Judgment, Verdict
from trilemma.records.manifest import Notice
from trilemma.records.table import Floats, Ints, Mask
from trilemma.traces.columns import group_starts
from trilemma.traces.pipeline import ROOT_STAGE, TracePipeline
from trilemma.traces.settings import evaluate_formula, format_formula, formula_leaves, prune_formula
from trilemma.traces.stages import MIN_TRACES_FOR_ORDER
from trilemma.units import counted

StageSide = Literal["model", "orchestration"]


class TraceTokens(msgspec.Struct):
    """Token totals. They are null if no span reported any."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None


class TraceCost(msgspec.Struct, kw_only=True):
    """The cost in US dollars of all traces, since a failed one costs money too."""

    total: float | None = None
    per_task: Distribution = msgspec.field(default_factory=Distribution)
    sources: list[str] = []  # where the prices came from


class PathShare(msgspec.Struct):
    """A part of the critical path: its mean duration, and that as a share of the traces' mean duration."""

    ms: float
    share: float


class PathShares(msgspec.Struct, kw_only=True):
    """A part of the critical path in the typical traces, in the slowest 1%, and in all."""

    typical: PathShare  # the traces from p40 to p60 of the duration
    slowest: PathShare
    all: PathShare


class CriticalPathLine(PathShares, kw_only=True):
    """One stage's time on the critical path, without its children."""

    stage: str
    uncovered: bool  # the stage has children, so this is the time that none of them covers
    side: StageSide | None  # model time or orchestration; null if it holds both, or that is unknown


class StageStatistics(msgspec.Struct, kw_only=True):
    """The figures of one stage. `critical` includes its descendants. Tokens and cost do not, so that they add up."""

    stage: str  # its name, after those of its ancestors where that is needed to make it unique
    name: str  # its own name, with a number such as `guard#2` where each use is a stage
    identifier: str  # its name in a formula
    parent: str | None  # null for the root
    depth: int  # 0 for the root
    side: StageSide | None  # model time or orchestration; null if it holds both, or that is unknown
    traces: int  # those that have it
    failed: int  # the traces in which it failed
    optional: bool  # its parent sometimes runs without it
    repeats: float  # the mean number of its spans in a trace that has it
    most_repeats: int  # the highest such number
    beside: list[str]  # the stages that run in parallel with it
    waited: bool  # its parent waits for it; if not, it is on no critical path
    time_ms: Distribution
    own_ms: Distribution | None  # its self time, which is the time outside its children
    critical: PathShares  # its time on the critical path
    tokens: TraceTokens
    cost_usd: float | None  # over all traces


class TraceRoute(msgspec.Struct):
    """The traces that have the same optional stages."""

    stages: list[str]
    traces: int
    e2e_ms: Distribution


class StageGain(msgspec.Struct, kw_only=True):
    """What a what-if takes off the p50 and the p99. The `at_most` figures are for a stage that takes no time."""

    what_if: str  # the change, as --what-if takes it
    stage: str
    beside: str | None = None  # the stage that it would run in parallel with
    side: StageSide | None = None  # model time or orchestration
    p50_ms: float
    p99_ms: float
    at_most_p50_ms: float | None = None
    at_most_p99_ms: float | None = None


class StageBudget(msgspec.Struct, kw_only=True):
    """How long one stage may take within a target, if the others stay as they are."""

    stage: str
    target: str
    factor: float | None  # the multiple of its time that it may take, up to 100; null if even 0 misses the target
    now_ms: float  # its time now, by the target's statistic
    allowed_ms: float | None  # `now_ms` times `factor`


class WaterfallBar(msgspec.Struct, kw_only=True):
    """One span of an example trace."""

    stage: str
    depth: int
    side: StageSide | None  # model time or orchestration; null if it holds both, or that is unknown
    start_ms: float  # from the start of the trace
    end_ms: float
    critical: list[tuple[float, float]]  # the periods in which the span itself was on the critical path


class ExampleTrace(msgspec.Struct, kw_only=True):
    """A single trace, to be drawn as a waterfall."""

    trace_id: str | None
    e2e_ms: float
    first_token_ms: float | None
    spans: list[WaterfallBar]  # up to 50
    more_spans: int  # the number that are not shown


class RequestType(msgspec.Struct, kw_only=True):
    """Everything that was found about the traces with one root name."""

    name: str
    traces: int
    failed: int
    e2e_ms: Distribution
    ttft_ms: Distribution
    formula: str | None = None  # a trace's duration as sums and maxima of its stages; null if none was found
    short_formula: str | None = None  # without its negligible terms
    formula_fit: float | None = None  # the share of the traces whose duration it gives
    formula_ms: Distribution | None = None  # the formula applied to the stages' statistics, which do not truly add up
    formula_notes: list[str] = []  # its caveats, as sentences
    model: PathShares | None  # the part of the critical path that is model calls
    orchestration: PathShares | None  # the rest of the critical path
    uncovered: PathShares  # the part of that rest which lies between child spans
    critical_path: list[CriticalPathLine]  # its lines add up to the traces' duration
    stages: list[StageStatistics]
    routes: list[TraceRoute]  # the traces, grouped by their optional stages
    gains: list[StageGain] = []  # from making each stage twice as fast
    questions: list[StageGain] = []  # from running sequential stages in parallel, if they are independent
    ranked_on: int = 0  # the number of traces that those were replayed on
    budget: list[StageBudget] = []  # how long each stage may take within a target
    tokens: TraceTokens
    cost_usd: TraceCost
    examples: dict[str, ExampleTrace] = {}  # a `typical` trace and a `slow` one


class WhatIfResult(msgspec.Struct, kw_only=True):
    """The result of replaying every trace with some changes."""

    changes: list[str]
    e2e_ms: Distribution
    cost_usd: float | None  # the mean of one trace
    targets: list[Judgment]
    each: list["WhatIfResult"] = []  # for each of several changes alone


class Explanation(msgspec.Struct, kw_only=True):
    """The result of `trilemma explain`."""

    source: Literal["measured", "simulated"]  # `simulated` for a --formula
    subject: str  # what was explained, such as the file's name
    verdict: Verdict | None = None
    exit_code: int = 0
    traces: int
    failed: int  # the traces that failed
    spans: int
    until: str  # where a trace is taken to end: `root`, `first-token` or `last-span`
    formula: str | None  # that of the first request type
    e2e_ms: Distribution
    ttft_ms: Distribution
    tokens: TraceTokens
    cost_usd: TraceCost
    what_if: WhatIfResult | None = None  # null without --what-if
    targets: list[Judgment] = []
    types: list[RequestType]  # the one with the most total time first
    repairs: dict[str, int]  # how often each defect in the spans was repaired
    warnings: list[Notice]


# The statistics of one request type.

_TYPICAL_FROM = 0.4
_TYPICAL_TO = 0.6
_TYPICAL_MAX_RATIO = 1.25  # to the median
_SLOWEST_FROM = 0.99
_NEGLIGIBLE_SHARE = 0.005
_MAX_ROUTES = 6
_MAX_OPTIONAL_STAGES = 40


def describe_pipeline(pipeline: TracePipeline) -> RequestType:
    """Returns a request type's latency, critical path, stages, routes, cost and formula."""
    stages = pipeline.stages
    schedule = pipeline.schedule
    # These have a row for each group of traces, and a column for each stage.
    groups = _trace_groups(pipeline.e2e_ms)
    self_ms = np.array([pipeline.mean_ms_by_stage(schedule.critical_self_time, group) for group in groups])
    inclusive_ms = np.array([pipeline.mean_ms_by_stage(schedule.critical_time, group) for group in groups])
    e2e_ms = inclusive_ms[:, ROOT_STAGE]

    def summed_shares(selected: Mask) -> PathShares:
        return _path_shares(self_ms[:, selected].sum(axis=1), e2e_ms)

    is_model = np.array([stage.is_model for stage in stages])
    has_children = np.array([bool(stage.children) for stage in stages])
    stage_statistics = list(_stage_statistics(pipeline, [_path_shares(ms, e2e_ms) for ms in inclusive_ms.T]))
    request_type = RequestType(
        name=pipeline.name,
        traces=pipeline.forest.trace_count,
        failed=int(pipeline.failed.sum()),
        e2e_ms=summarize_values(pipeline.e2e_ms),
        ttft_ms=summarize_values(first_tokens_ms(pipeline)),
        model=summed_shares(is_model) if is_model.any() else None,
        orchestration=summed_shares(~is_model) if is_model.any() else None,
        uncovered=summed_shares(has_children & ~is_model),
        critical_path=list(_critical_path(pipeline, self_ms, e2e_ms)),
        stages=stage_statistics,
        routes=_routes(pipeline, {statistics.stage for statistics in stage_statistics if statistics.optional}),
        tokens=total_tokens(pipeline.forest.usage.tokens[pipeline.usage.rows]),
        cost_usd=total_cost([pipeline]),
    )
    _add_formula(request_type, pipeline)
    return request_type


def summarize_values(values: Floats, digits: int = 3) -> Distribution:
    """Returns the distribution of an array of any shape and order."""
    return describe_sorted(np.sort(values, axis=None), digits=digits)


def first_tokens_ms(pipeline: TracePipeline) -> Floats:
    """Returns the TTFT of each counted trace that has one."""
    first_token = pipeline.timed.first_token
    return first_token[first_token >= 0] / 1000


def total_tokens(counts: Floats) -> TraceTokens:
    """Sums rows of token counts."""
    return TraceTokens(*map(int, counts.sum(axis=0))) if counts.any() else TraceTokens()


def total_cost(pipelines: Sequence[TracePipeline]) -> TraceCost:
    """Returns the cost of all traces, if all of it is known. Beside a type with a cost, one without usage costs 0."""
    if not any(len(pipeline.usage.rows) for pipeline in pipelines):
        return TraceCost()
    costs = []
    for pipeline in pipelines:
        usd = pipeline.usd_by_trace() if len(pipeline.usage.rows) else np.zeros(pipeline.forest.trace_count)
        if usd is None:
            return TraceCost()
        costs.append(usd)
    task_usd = np.concatenate(costs)
    return TraceCost(
        total=round(float(task_usd.sum()), 9),
        per_task=summarize_values(task_usd, digits=9),
        sources=pipelines[0].forest.usage.price_sources,
    )


def stage_side(pipeline: TracePipeline, number: int, *, self_time: bool = False) -> StageSide | None:
    """Returns whether a stage, or only its self time, is model time or orchestration.

    It is None for a stage that holds both, and for every stage if no model call is known.
    """
    stage = pipeline.stages[number]
    if stage.is_model:
        return "model"
    if not pipeline.stages[ROOT_STAGE].has_model or (stage.has_model and not self_time):
        return None
    return "orchestration"


def _trace_groups(e2e_ms: Floats) -> list[Mask]:
    """Returns masks of the typical traces, the slowest, and all."""
    count = len(e2e_ms)
    ranks = np.argsort(np.argsort(e2e_ms, kind="stable")) + 1
    median_ms = e2e_ms[ranks == rank(count, 0.5)][0]
    typical = (ranks >= rank(count, _TYPICAL_FROM)) & (ranks <= rank(count, _TYPICAL_TO))
    # Where the median lies between two kinds of request, p60 may be a hundred times p40.
    typical &= (e2e_ms <= median_ms * _TYPICAL_MAX_RATIO) & (e2e_ms * _TYPICAL_MAX_RATIO >= median_ms)
    slowest = ranks > min(count - 1, rank(count, _SLOWEST_FROM))
    return [typical, slowest, np.ones(count, bool)]


def _path_shares(part_ms: Floats, e2e_ms: Floats) -> PathShares:
    """Returns a part's shares, given its mean time and the traces' mean time in each of the three groups."""
    typical, slowest, overall = (
        PathShare(round(ms, 6), round(ms / total_ms, 6) if total_ms else 0.0)
        for ms, total_ms in zip(part_ms.tolist(), e2e_ms.tolist(), strict=True)
    )
    return PathShares(typical=typical, slowest=slowest, all=overall)


def _critical_path(pipeline: TracePipeline, self_ms: Floats, e2e_ms: Floats) -> Iterator[CriticalPathLine]:
    """Yields a line for each stage that is ever on the critical path, the longest first."""
    typical_ms, _, overall_ms = self_ms
    for number in np.argsort(-typical_ms - overall_ms, kind="stable").tolist():
        if overall_ms[number]:
            shares = _path_shares(self_ms[:, number], e2e_ms)
            yield CriticalPathLine(
                typical=shares.typical,
                slowest=shares.slowest,
                all=shares.all,
                stage=pipeline.stages[number].label,
                uncovered=bool(pipeline.stages[number].children),
                side=stage_side(pipeline, number, self_time=True),
            )


def _stage_statistics(pipeline: TracePipeline, critical: list[PathShares]) -> Iterator[StageStatistics]:
    """Yields the statistics of each stage, depth first."""
    stages = pipeline.stages
    times = pipeline.times
    usage = pipeline.forest.usage
    entry_failed = np.bincount(times.span_entry, pipeline.forest.spans.failed) > 0
    entry_is_timed = pipeline.counted[times.trace] & (~entry_failed | pipeline.failed.all())
    entry_span_counts = np.bincount(times.span_entry)
    is_optional = _optional_stages(pipeline)
    separable_usd = np.where(usage.pooled, np.nan, usage.usd)
    pending = [ROOT_STAGE]
    while pending:
        number = pending.pop()
        stage = stages[number]
        pending += reversed(stage.children)
        entries = times.entries(number)
        usage_rows = pipeline.usage.rows[pipeline.usage.stages == number]
        tokens = usage.tokens[usage_rows]
        usd = float(separable_usd[usage_rows].sum())
        has_cost = not np.isnan(usd) and (usd or tokens.any())
        yield StageStatistics(
            stage=stage.label,
            name=stage.numbered_name,
            identifier=stage.identifier,
            parent=None if number == ROOT_STAGE else stages[stage.parent].label,
            depth=stage.depth,
            side=stage_side(pipeline, number),
            traces=len(times.ms[entries]),
            failed=int(entry_failed[entries].sum()),
            optional=is_optional[number],
            repeats=round(float(entry_span_counts[entries].mean()), 2),
            most_repeats=int(entry_span_counts[entries].max()),
            beside=[stages[other].label for other in np.flatnonzero(pipeline.concurrent[number]).tolist()],
            waited=bool(pipeline.is_waited[number]),
            time_ms=summarize_values(times.ms[entries][entry_is_timed[entries]]),
            own_ms=summarize_values(pipeline.formula.self_ms(number)) if stage.children else None,
            critical=critical[number],
            tokens=total_tokens(tokens),
            cost_usd=round(usd, 9) if has_cost else None,
        )


def _optional_stages(pipeline: TracePipeline) -> list[bool]:
    """Returns for each stage whether some span of its parent, in a counted trace, lacks it."""
    spans = pipeline.forest.spans
    stage_count = len(pipeline.stages)
    rows = np.lexsort((pipeline.span_stage, spans.parent))
    rows = rows[pipeline.counted[spans.trace[rows]]]
    span_stage = pipeline.span_stage[rows]
    parents_with_stage = np.bincount(span_stage, group_starts(spans.parent[rows], span_stage), stage_count)
    span_counts = np.bincount(span_stage, minlength=stage_count)
    return [
        number != ROOT_STAGE and bool(parents_with_stage[number] < span_counts[stage.parent])
        for number, stage in enumerate(pipeline.stages)
    ]


def _routes(pipeline: TracePipeline, optional_labels: set[str]) -> list[TraceRoute]:
    """Returns the most common sets of optional stages, unless all traces have the same."""
    optional = [number for number, stage in enumerate(pipeline.stages) if stage.label in optional_labels]
    if not 0 < len(optional) <= _MAX_OPTIONAL_STAGES:
        return []
    times = pipeline.times
    trace_bits = np.zeros(pipeline.forest.trace_count, np.int64)  # a bit for each optional stage that a trace has
    for bit, number in enumerate(optional):
        trace_bits[times.trace[times.entries(number)]] |= 1 << bit
    trace_bits = trace_bits[pipeline.counted]
    distinct_bits, counts = np.unique(trace_bits, return_counts=True)
    if len(distinct_bits) < 2:
        return []
    routes = []
    for position in np.argsort(-counts, kind="stable")[:_MAX_ROUTES]:
        bits = distinct_bits[position]
        labels = [pipeline.stages[number].label for bit, number in enumerate(optional) if bits >> bit & 1]
        routes.append(TraceRoute(labels, int(counts[position]), summarize_values(pipeline.e2e_ms[trace_bits == bits])))
    return routes


def _add_formula(request_type: RequestType, pipeline: TracePipeline) -> None:
    """Sets the formula's fields, or else a note that says why there is no formula."""
    if len(pipeline.e2e_ms) < MIN_TRACES_FOR_ORDER:
        traces = counted(len(pipeline.e2e_ms), "trace")
        note = f"No formula: inferring the order of stages needs {MIN_TRACES_FOR_ORDER} traces, and this has {traces}."
        request_type.formula_notes = [note]
        return
    formula = pipeline.formula
    term = formula.term
    if term is None:
        reason = formula.unexpanded[ROOT_STAGE]
        request_type.formula_notes = [f"No formula: the pipeline {reason}. Its paths and what-ifs need none."]
        return
    leaf_ms = {leaf: summarize_values(formula.values_ms(leaf), digits=6) for leaf in formula_leaves(term)}

    def apply_to(statistic: str) -> float:
        ms: float = evaluate_formula(term, lambda leaf: float(getattr(leaf_ms[leaf], statistic)), operator.add, max)
        return round(ms, 3)

    negligible_ms = _NEGLIGIBLE_SHARE * (request_type.e2e_ms.p50 or 0)
    short_term = prune_formula(term, lambda leaf: (leaf_ms[leaf].p99 or 0) < negligible_ms)
    statistics = {name: apply_to(name) for name in Distribution.__struct_fields__ if name != "count"}
    request_type.formula = format_formula(term)
    request_type.short_formula = format_formula(short_term or term)
    request_type.formula_fit = round(formula.fit, 4)
    request_type.formula_ms = Distribution(request_type.e2e_ms.count, **statistics)
    for number, reason in formula.unexpanded.items():
        request_type.formula_notes.append(f"{pipeline.stages[number].label} is one term, since it {reason}.")
    for name, members in formula.rounds.items():
        labels = ", ".join(pipeline.stages[number].label for number in members)
        request_type.formula_notes.append(f"{name} is the time of {labels}, which repeat side by side.")


# Example traces.

_MAX_BARS = 50
_CRITICAL_TIME_WEIGHT = 100


def example_traces(pipeline: TracePipeline, trace_ids: Sequence[str]) -> dict[str, ExampleTrace]:
    """Returns the median trace as "typical" and, if it is another, the one at p99 as "slow"."""
    order = np.argsort(pipeline.e2e_ms, kind="stable")
    typical = int(order[rank(len(order), 0.5) - 1])
    slow = int(order[rank(len(order), 0.99) - 1])
    examples = {"typical": _example_trace(pipeline, typical, trace_ids)}
    if slow != typical:
        examples["slow"] = _example_trace(pipeline, slow, trace_ids)
    return examples


def _example_trace(pipeline: TracePipeline, trace: int, trace_ids: Sequence[str]) -> ExampleTrace:
    """Returns a trace with its longest spans, those on the critical path first. No span outranks its parent."""
    spans = pipeline.timed.spans
    schedule = pipeline.schedule
    rows = np.flatnonzero(spans.trace == trace)
    parents = spans.parent[rows]
    weights = spans.end[rows] - spans.start[rows] + _CRITICAL_TIME_WEIGHT * schedule.critical_time[rows]
    is_shown = np.zeros(len(rows), bool)
    is_shown[np.argsort(-weights, kind="stable")[:_MAX_BARS]] = True
    bars = []
    pending = [trace]
    while pending:
        row = pending.pop()
        children = rows[(parents == row) & is_shown]
        pending += reversed(children.tolist())
        bars.append(_waterfall_bar(pipeline, row, children))
    first_token = int(pipeline.timed.first_token[trace])
    return ExampleTrace(
        trace_id=trace_ids[pipeline.timed.original_traces[trace]] or None,
        e2e_ms=float(pipeline.e2e_ms[trace]),
        first_token_ms=first_token / 1000 if first_token >= 0 else None,
        spans=bars,
        more_spans=len(rows) - len(bars),
    )


def _waterfall_bar(pipeline: TracePipeline, row: int, children: Ints) -> WaterfallBar:
    """Returns a span's bar. Its critical periods are its time on the path between those of these children."""
    spans = pipeline.timed.spans
    critical_time = pipeline.schedule.critical_time
    number = int(pipeline.schedule.stage[row])
    on_path = children[critical_time[children] > 0]
    starts_ms = np.append(spans.start[row], spans.start[on_path] + critical_time[on_path]) / 1000
    ends_ms = np.append(spans.start[on_path], spans.start[row] + critical_time[row]) / 1000
    periods = zip(starts_ms.tolist(), ends_ms.tolist(), strict=True)
    return WaterfallBar(
        stage=pipeline.stages[number].name,
        depth=pipeline.stages[number].depth,
        side=stage_side(pipeline, number, self_time=True),
        start_ms=int(spans.start[row]) / 1000,
        end_ms=int(spans.end[row]) / 1000,
        critical=[(start_ms, end_ms) for start_ms, end_ms in periods if end_ms > start_ms],
    )
