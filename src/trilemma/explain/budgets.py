"""Verdicts on traces and on their stages, by the same rules as on a run."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.errors import InputError, suggestion
from trilemma.explain.columns import Floats, Mask
from trilemma.explain.pipeline import Pipeline
from trilemma.judge.intervals import Interval, mean_interval, percentile_interval, share_interval
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.needs import fewest_requests
from trilemma.judge.targets import Statistic, Target
from trilemma.judge.verdicts import TOLERATED_FAILURES
from trilemma.units import counted, format_share


def why_not_judged(target: Target, until: str) -> str | None:
    priced = target.metric == "cost" and (target.statistic is not Statistic.OTHER or target.name == "cost.total")
    if (
        target.is_a_tenants
        or target.scope in ("turn", "cold")
        or not (priced or target.metric in ("e2e", "ttft", "errors"))
    ):
        return "traces give e2e, ttft, errors and the cost of a task"
    return (
        "--until first-token leaves the rest of each trace out" * (until == "first-token" and target.metric == "e2e")
        or None
    )


def judgements_of(pipelines: Sequence[Pipeline], targets: Sequence[Target]) -> Iterator[Judgement]:
    """A target without a stage is about all traces together, which must not hide a type that misses it.

    One with a stage is judged wherever that is found.
    """
    errors_judged = any(own.name == "errors" for own in targets)
    for target in targets:
        if target.segment is None:
            yield (blend := _judged(target, [(own, 0) for own in pipelines], errors_judged))
            for own in (
                pipelines if pipelines[1:] and target.is_about_service and blend.verdict is not Verdict.FAIL else ()
            ):
                if (part := _judged(target, [(own, 0)], errors_judged)).verdict is Verdict.FAIL:
                    part.segment = own.name
                    yield part
            continue
        if not (found := [(own, number) for own in pipelines for number in own.find(target.segment)]):
            known = suggestion(target.segment, dict.fromkeys(stage.label for own in pipelines for stage in own.stages))
            raise InputError(f"target {target.full_text[:80]!r}: there is no such stage; {known[:400]}")
        for pipeline, number in found:
            judgement = _judged(target, [(pipeline, number)], errors_judged)
            judgement.segment = f"{pipeline.name}/" * bool(number and pipelines[1:]) + pipeline.stages[number].label
            yield judgement


def _judged(target: Target, stages: list[tuple[Pipeline, int]], errors_judged: bool) -> Judgement:
    values, failed, numbers = map(np.concatenate, zip(*(_values(target, *own) for own in stages), strict=True))
    order = np.argsort(numbers, kind="stable")
    values, failed = values[order], failed[order]
    if target.metric == "cost":
        values = values.sum(keepdims=True) if target.name == "cost.total" else values
        failed = np.zeros(len(values), bool)
    if (unknown := np.isnan(values) & ~failed).all() or (unknown.any() and target.metric == "cost"):
        lacks = (
            "the cost is unknown" if target.metric == "cost" else "only a whole trace that says so has a first token"
        )
        return unjudged(target, lacks)
    judgement = judge_values(target, values[~failed & ~unknown], failed[~unknown], errors_judged=errors_judged)
    if unknown.mean() > TOLERATED_FAILURES and judgement.verdict is Verdict.PASS:
        judgement.withhold(
            f"{format_share(float(unknown.mean()))} of the traces do not say when their first token came"
        )
    allow_for_the_missing(judgement, stages)
    return judgement


def allow_for_the_missing(judgement: Judgement, stages: Sequence[tuple[Pipeline, int]]) -> None:
    """A span that never ended may be the slowest of all."""
    left_out, names = stages[0][0].forest.left_out, {own.stages[number].name for own, number in stages}
    names |= {own.forest.names[own.forest.spans.name[0]] for own, _ in stages}
    missing = sum(left_out[name] for name in names)
    share = missing / (missing + sum(len(own.times.ms[own.times.of(number)]) for own, number in stages))
    if share > TOLERATED_FAILURES and judgement.verdict is Verdict.PASS:
        judgement.withhold(f"{format_share(share, 2)} had to be left out, and may be the slow ones")


def _values(target: Target, pipeline: Pipeline, number: int) -> tuple[Floats, Mask, Floats]:
    """For each trace that has the stage: its figure, whether it failed, and when the trace began."""
    times, forest = pipeline.times, pipeline.forest
    mine = times.of(number)
    traces, failed = times.trace[mine], np.bincount(times.entry, forest.spans.failed)[mine] > 0
    values = times.ms[mine]
    if target.metric == "ttft":
        values = np.where((forest.first_token[traces] < 0) | bool(number), np.nan, forest.first_token[traces] / 1000)
    elif target.metric == "cost":
        usd = pipeline.usd_of_traces(number)
        free = not len(pipeline.usage_rows[0]) and len(forest.usage.usd) > 0
        values = np.full(len(traces), 0.0 if free else np.nan) if usd is None else usd[traces]
    return values, failed, forest.began_s[traces]


def judge_values(target: Target, values: Floats, failed: Mask, *, errors_judged: bool) -> Judgement:
    """`values` are those of the successes, in the order of time. `failed` has a flag for every trace."""
    judgement, ordered = unjudged(target, None), np.sort(values)
    if target.name == "errors":
        interval = share_interval(failed) if target.limit else Interval(*[float(failed.mean())] * 3)
    elif not len(values):
        interval = Interval(math.inf, math.inf, math.inf)
    elif target.statistic is Statistic.PERCENTILE:
        interval = percentile_interval(values, ordered, target.share, failed)
    elif target.statistic is Statistic.MEAN:
        interval = mean_interval(values, ordered, target.share)
    else:
        interval = Interval(*[float(ordered[-1])] * 3)
    judgement.measured, judgement.low, judgement.high = (float(f"{own:.12g}") for own in interval)
    judgement.infinitely_slow = math.isinf(interval.value)
    if target.admits(interval.low) == target.admits(interval.high):
        judgement.verdict = Verdict.PASS if target.admits(interval.low) else Verdict.FAIL
    elif (lacking := fewest_requests(target, 1) - len(failed)) > 0:
        judgement.note = f"needs at least {counted(lacking, 'more trace')}"
    else:
        judgement.note = "more traces narrow the interval"
    if judgement.infinitely_slow:
        judgement.note = "failed spans count as infinitely slow"
    if target.statistic is Statistic.MEAN and not errors_judged and failed.mean() > TOLERATED_FAILURES:
        share = format_share(float(failed.mean()))
        judgement.verdict, judgement.note = Verdict.FAIL, f"a mean covers only successes, and {share} failed"
    return judgement
