"""What a sweep found, from its stages alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from trilemma.judge.declared import Declared, left_over, mark_close
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.targets import LATENCIES, SHARE, Statistic, Target
from trilemma.judge.warnings import SATURATED
from trilemma.plan.rate_search import MaxRate, RateSearch, excess
from trilemma.plan.saturation import Saturation
from trilemma.plan.stages import Stage, StageRun, stage_of
from trilemma.plan.sweep_aim import Aim
from trilemma.plan.sweep_steps import Planner
from trilemma.records.manifest import Fact, Notice
from trilemma.records.record import Failure
from trilemma.records.sweeps import Kind, SweepEnding, SweepFile
from trilemma.twin.stored import Fitted
from trilemma.units import MONTH_S, counted, format_ms, format_number

_WIDE = 0.3
_ROOM_TO_PASS = 2
_OF_A_STAGE = ("concurrency", "arrival", "warmup", "window")
_PASSED_ON = (
    "output_length",
    "input_length",
    "unexpected_cache_hits",
    "cache_misses",
    "cached_share_unknown",
    "metrics_mixed",
    "kv_cache_full",
    "preemptions",
    "prompts_repeated",
    "input_note",
)
_STOPS = {
    "budget": "the sweep had no time or money left for a higher one",
    "limit": "that is --max-concurrency; raise it",
    "failures": "there the requests began to fail",
    "generator": "there the load generator could not keep up",
}
_ENDINGS = {
    SweepEnding.INTERRUPTED: "The sweep was interrupted.",
    SweepEnding.MAX_SPEND: "What is left of --max-spend is too little for another stage, so raise it.",
    SweepEnding.BROKEN: "The sweep stopped early: the server stopped answering, or a stage broke off.",
    SweepEnding.UNFINISHED: "The sweep was killed, or is still going.",
}


class PerReplica(msgspec.Struct):
    saturation_rps: float | None
    max_rate: MaxRate


class SweepSummary(msgspec.Struct, kw_only=True):
    """Rates are those of the whole URL. `pass` means that some rate surely meets every target."""

    verdict: Verdict | None
    exit_code: int
    source: str
    run: str | None = None
    label: str | None = None
    started_unix: float | None = None
    ending: SweepEnding
    saturation_rps: float | None
    max_rate: MaxRate
    binding_target: str | None = None
    out_of_reach: list[Judgement] = []
    totals: list[Judgement] = []  # targets on throughput and the monthly cost, at that rate
    others: list[Judgement] = []  # targets that a sweep does not judge, unless their figures are declared
    declared: list[Declared] = []
    saturation: Saturation | None
    batch_saturation: Saturation | None
    replicas: int
    per_replica: PerReplica
    budget_s: float
    elapsed_s: float
    cost_usd: dict[str, float | None]
    stages: list[Stage]
    twin_file: str | None = None
    twin: Fitted | None = None
    warnings: list[Notice] = []
    disclosure: dict[str, Fact] = {}
    settings: dict[str, Any]


def is_searched(target: Target) -> bool:
    """Whether each stage is judged by it. A lower rate never makes such a target harder."""
    each = target.metric == "cost" and target.statistic is not Statistic.OTHER
    is_a_share = target.name in ("errors", "cache.hits", "goodput") and target.unit is SHARE
    return target.scope != "cold" and (target.metric in LATENCIES or is_a_share or each)


def is_total(target: Target) -> bool:
    return target.segment is None and (target.metric == "throughput" or target.name == "cost.month")


def judge_stage(run: StageRun, sweep: SweepFile, earlier: Sequence[Stage], targets: Sequence[Target]) -> Stage:
    """Targets are judged in latency stages, and in the one that has a single request at a time on each replica."""
    kind = run.entry.kind
    alone = kind is Kind.SATURATION and run.manifest.settings.get("concurrency") == sweep.replicas
    judged = [target for target in targets if is_searched(target) and (kind is Kind.LATENCY or alone)]
    server = _planner(sweep, earlier).server if kind is Kind.LATENCY else None
    return stage_of(run, judged, sweep.lengths, server.inform if server else None)


def _planner(sweep: SweepFile, stages: Sequence[Stage]) -> Planner:
    aim = Aim(
        budget_s=sweep.budget_s, replicas=sweep.replicas, max_concurrency=sweep.max_concurrency, lengths=sweep.lengths
    )
    return Planner(aim, stages)


def summarise_sweep(sweep: SweepFile, stages: Sequence[Stage], targets: Sequence[Target]) -> SweepSummary:
    planner = _planner(sweep, stages)
    saturation, searched = planner.loads.result(), any(map(is_searched, targets))
    search = planner.search if searched else None
    found, spent = search.found if search else MaxRate(), [stage.spent_usd for stage in stages]
    shares = (own and own / sweep.replicas for own in msgspec.structs.astuple(found))
    summary = SweepSummary(
        verdict=None,
        exit_code=0,
        source="simulated" if any(stage.source == "simulated" for stage in stages) else "measured",
        ending=sweep.ending,
        saturation_rps=saturation.value if saturation else None,
        max_rate=found,
        out_of_reach=search.out_of_reach if search else [],
        saturation=saturation,
        batch_saturation=planner.batches.result(),
        replicas=sweep.replicas,
        per_replica=PerReplica(saturation.value / sweep.replicas if saturation else None, MaxRate(*shares)),
        budget_s=sweep.budget_s,
        elapsed_s=round(sweep.elapsed_s, 1),
        cost_usd={"spent": sum(filter(None, spent)) if any(own is not None for own in spent) else None},
        stages=list(stages),
        settings=sweep.settings,
    )
    if search and (stage := search.nearest) and stage.targets:
        worst = max(stage.targets, key=lambda own: excess(own, own.measured))
        if excess(worst, worst.measured) > 0:
            summary.binding_target = worst.full_name
    if saturation and (best := planner.loads.best):
        span = found if searched else MaxRate(saturation.value, saturation.low, saturation.high)
        summary.totals = [_total(target, span, best) for target in targets if is_total(target)]
    summary.declared = list(map(Declared.parse, sweep.declared))
    others = [target for target in targets if not is_searched(target) and not is_total(target)]
    summary.others = left_over(others, summary.declared, "a sweep does not judge it")
    mark_close([*summary.totals, *summary.others], sweep.margin)
    for last in stages[-1:]:
        summary.label, summary.started_unix = last.run_label, stages[0].started_unix
        summary.disclosure = {name: fact for name, fact in last.disclosure.items() if name not in _OF_A_STAGE}
    summary.warnings = list(_warnings(summary, search, sweep.pass_s))
    _conclude(summary, searched=searched)
    for stage in stages:
        stage.warnings = [own for own in stage.warnings if stage.kind is Kind.LATENCY or own.code in list(Failure)]
    return summary


def _total(target: Target, span: MaxRate, stage: Stage) -> Judgement:
    """`stage` is the one that gave saturation."""
    result = unjudged(target, "no rate was found")
    each: float | None = 1.0
    if target.name == "throughput.tokens":
        each = (stage.output_tokens_per_s or stage.input_tokens_per_s or math.nan) / stage.throughput_rps
    elif target.metric == "cost":
        each = stage.usd_each and stage.usd_each * MONTH_S
    if span.value is None or each is None or math.isnan(each):
        result.note = result.note if span.value is None else "no price or token count is known"
        return result
    result.measured, result.low, result.high = span.value * each, (span.low or 0) * each, (span.high or math.inf) * each
    result.note = None
    if target.admits(result.low) == target.admits(result.high):
        result.verdict = Verdict.PASS if target.admits(result.low) else Verdict.FAIL
    if result.verdict is Verdict.FAIL and target.metric == "cost":
        result.cause, result.next_step = "load", "That is the bill at the highest rate; `trilemma bench` prices yours."
    elif result.verdict is Verdict.FAIL:
        times = format_number(target.limit / (result.measured or math.inf), 2)
        result.cause, result.next_step = (
            "capacity",
            f"It needs {times} times this capacity; `trilemma size` gives the replicas.",
        )
    return result


def _conclude(summary: SweepSummary, *, searched: bool) -> None:
    verdicts = [own.verdict for own in (*summary.totals, *summary.others) if own not in summary.others or own.declared]
    if searched:
        sure = Verdict.PASS if summary.max_rate.low else Verdict.UNDECIDED
        verdicts.append(Verdict.FAIL if summary.out_of_reach else sure)
    summary.verdict = min(verdicts, key=list(Verdict).index, default=None)
    if not any(stage.ok or stage.throughput_rps for stage in summary.stages):
        summary.exit_code = 4 if any(stage.failed for stage in summary.stages) else 3
    elif any(warning.code == SATURATED for warning in summary.warnings):
        summary.verdict, summary.exit_code = summary.verdict and Verdict.UNDECIDED, 3
    elif summary.verdict is Verdict.FAIL:
        summary.exit_code = 1
    elif summary.verdict is Verdict.UNDECIDED or summary.saturation is None or summary.ending is SweepEnding.BROKEN:
        summary.exit_code = 3


def _warnings(summary: SweepSummary, search: RateSearch | None, pass_s: float | None) -> Iterator[Notice]:
    saturation, found = summary.saturation, summary.max_rate
    if summary.ending in _ENDINGS:
        code = "max_spend" if summary.ending is SweepEnding.MAX_SPEND else "run_incomplete"
        yield Notice(code, f"{_ENDINGS[summary.ending]} The same command with --out and its folder goes on from here.")
    sizes = [stage.concurrency or 1 for stage in summary.stages if stage.kind is Kind.SATURATION and stage.complete]
    if saturation and not saturation.reached:
        server_bound = search is not None and found.high is not None
        yield Notice(
            SATURATED if saturation.stopped_by == "generator" and not server_bound else "saturation_not_reached",
            f"Throughput was still rising before a concurrency of {max(sizes):,}, and "
            f"{_STOPS[saturation.stopped_by]}. The server may take over {format_number(saturation.value)} a second.",
        )
    elif saturation is None and summary.ending is SweepEnding.COMPLETE:
        yield from _of_no_stage(summary.stages)
    if search and search.generator_limit:
        rate = format_number(search.generator_limit)
        yield Notice(
            SATURATED, f"The load generator could not keep up at {rate} a second. Use more cores, or --workers."
        )
    if search and search.is_contradictory:
        yield Notice(
            "unsteady", "A rate passed above one that failed, so the server's speed changed. The interval spans both."
        )
    if search and not summary.out_of_reach:
        yield from _of_the_interval(summary, pass_s)
    if others := [own.full_name for own in summary.others if not own.declared]:
        yield Notice("not_judged", f"A sweep does not judge {', '.join(others)}; `trilemma bench` does.")
    said: set[str] = set()
    for stage in summary.stages:
        for own in stage.warnings:
            if own.code not in said and (
                own.code in list(Failure) or (own.code in _PASSED_ON and stage.kind is not Kind.FIT and not stage.rough)
            ):
                said.add(own.code)
                yield Notice(own.code, own.message if own.code in _PASSED_ON else f"In {stage.run}, {own.message}")


def _of_no_stage(stages: Sequence[Stage]) -> Iterator[Notice]:
    if any(stage.ok for stage in stages):
        yield Notice("budget", "--budget or --max-spend is too small for one stage on this server; raise it.")
    elif not any(stage.failed for stage in stages):
        what = "the server answered" if any(stage.unsettled for stage in stages) else "the first request was sent"
        yield Notice("budget", f"--budget ran out before {what}; raise it.")


def _of_the_interval(summary: SweepSummary, pass_s: float | None) -> Iterator[Notice]:
    found = summary.max_rate
    timed = [stage for stage in summary.stages if stage.kind is Kind.LATENCY]
    flag = "--max-spend" if summary.ending is SweepEnding.MAX_SPEND else "--budget"
    more = f"Give a larger {flag} with the same --out to go on."
    if found.low is not None:
        if found.value and found.high is not None and found.high - found.low > _WIDE * found.value:
            yield Notice("wide_interval", f"The interval is wide. {more}")
        return
    if found.value is not None:
        what = f"No rate passed for sure{_why_no_pass(timed)}."
    elif timed:
        what = "No rate that was tried met the targets, and a lower one might."
    else:
        what = "No rate was tried."
    if pass_s and summary.ending is SweepEnding.COMPLETE:
        minutes = math.ceil(max(summary.elapsed_s + _ROOM_TO_PASS * pass_s, 1.5 * summary.budget_s) / 60)
        more = (
            f"At this server's speed, a stage that can pass takes about {format_ms(pass_s * 1000)}. "
            f"Give --budget {minutes}m with the same --out to go on."
        )
    yield Notice("wide_interval", f"{what} {more}")


def _why_no_pass(timed: Sequence[Stage]) -> str:
    """From the stage that had the most requests among those whose figures kept the limits."""
    kept = [stage for stage in timed if all(excess(target, target.measured) <= 0 for target in stage.targets)]
    if not kept:
        return ""
    stage = max(kept, key=lambda stage: stage.ok)
    for judgement in stage.targets:
        if judgement.verdict is not Verdict.UNDECIDED:
            continue
        if judgement.note:
            return f": at {format_number(stage.rate or 0)}/s, {judgement.note}"
        if judgement.more_requests and judgement.high == math.inf:
            return f"; a stage needs {counted(stage.ok + judgement.more_requests, 'request')} or more"
    return ""
