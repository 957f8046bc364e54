"""Works out a sweep's result from its stages alone, so `report` gets the same from a stored folder as `sweep` did."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from trilemma.analysis.generator import GENERATOR_SATURATED
from trilemma.analysis.overrides import RunOverrides, StoredTargets
from trilemma.analysis.targets import LATENCIES, SHARE, Statistic, Target
from trilemma.analysis.verdict import (
    EXIT_OK,
    DeclaredFigure,
    Judgment,
    MissCause,
    Verdict,
    combine_verdicts,
    decide,
    decide_exit_code,
    judge_unmeasured,
    mark_close_passes,
    undecided_judgment,
)
from trilemma.pricing.monthly import token_month_usd
from trilemma.records.manifest import DisclosedFact, Notice, RawSettings, StoredSettings
from trilemma.records.reading import Timeline, read_table
from trilemma.records.record import Failure
from trilemma.records.storage import (
    MANIFEST_FILE,
    RunReader,
    StageEntry,
    SweepEnding,
    SweepFile,
    SweepStageKind,
    read_sweep,
)
from trilemma.sweeps.planner import SweepPlanner
from trilemma.sweeps.rate_search import MaxRate, RateSearch, log_excess
from trilemma.sweeps.saturation import Saturation, SaturationStop
from trilemma.sweeps.stages import StageRun, SweepGoal, SweepStage, summarize_stage
from trilemma.twin.fitted import FittedTwin
from trilemma.units import MONTH_S, counted, format_ms, format_number

_WIDE_INTERVAL = 0.3  # of the rate
_STAGES_TO_PASS = 2  # a suggested budget has room for this many stages that can pass
_PER_STAGE_FACTS = ("concurrency", "arrival", "warmup", "window")
_FAILURE_CODES = frozenset(Failure)
_WORKLOAD_WARNINGS = (  # a stage's warnings that hold for the whole sweep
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
_STOP_MESSAGES = {
    SaturationStop.BUDGET: "the sweep had no time or money left for a higher one",
    SaturationStop.LIMIT: "that is --max-concurrency; raise it",
    SaturationStop.FAILURES: "there the requests began to fail",
    SaturationStop.GENERATOR: "there the load generator could not keep up",
}
_ENDING_MESSAGES = {
    SweepEnding.INTERRUPTED: "The sweep was interrupted.",
    SweepEnding.MAX_SPEND: "What is left of --max-spend is too little for another stage, so raise it.",
    SweepEnding.BROKEN: "The sweep stopped early: the server stopped answering, or a stage broke off.",
    SweepEnding.UNFINISHED: "The sweep was killed, or is still going.",
}


class PerReplicaRates(msgspec.Struct):
    """A sweep's two answers, divided by the number of replicas."""

    saturation_rps: float | None
    max_rate: MaxRate


class SweepSummary(msgspec.Struct, kw_only=True):
    """The result of a sweep. Rates are those of the whole URL. A pass means that some rate surely meets the targets."""

    verdict: Verdict | None
    exit_code: int
    source: str  # `measured` or `simulated`
    run: str | None = None  # its folder
    label: str | None = None
    started_unix: float | None = None
    ending: SweepEnding
    saturation_rps: float | None  # the highest throughput, whatever the latency
    max_rate: MaxRate  # the highest rate that meets the targets
    binding_target: str | None = None  # the target that limits that rate
    out_of_reach: list[Judgment] = []  # failed targets that a lower rate would not help
    totals: list[Judgment] = []  # targets on throughput and the monthly cost, at that rate
    others: list[Judgment] = []  # targets that a sweep does not judge, unless their figures are declared
    declared: list[DeclaredFigure] = []
    saturation: Saturation | None  # the details of `saturation_rps`
    batch_saturation: Saturation | None  # the search over batch sizes, in inputs a second
    replicas: int  # the number that was assumed to be behind the URL
    per_replica: PerReplicaRates
    budget_s: float  # its time limit
    elapsed_s: float
    cost_usd: dict[str, float | None]  # has one key, `spent`
    stages: list[SweepStage]
    twin_file: str | None = None  # with --twin, where the twin was written
    twin: FittedTwin | None = None  # the content of that file
    warnings: list[Notice] = []
    disclosure: dict[str, DisclosedFact] = {}
    # Describes the sweep to people; its keys may change in any release.
    raw_settings: RawSettings = msgspec.field(name="settings")

    @property
    def settings(self) -> StoredSettings:
        """The sweep's settings, for code to read."""
        return StoredSettings.from_raw(self.raw_settings)


def summarize_sweep(
    sweep: SweepFile, stages: Sequence[SweepStage], targets: Sequence[Target], folder: Path | None = None
) -> SweepSummary:
    """Returns a sweep's result. Closed-loop stages keep only their warnings about failures."""
    planner = _build_planner(sweep, stages)
    saturation = planner.saturation
    searches_rate = any(map(is_searched, targets))
    search = planner.rate_search if searches_rate else None
    max_rate = search.max_rate if search else MaxRate()
    declared = [DeclaredFigure.parse(text) for text in sweep.declared]
    others = [target for target in targets if not is_searched(target) and not _is_total(target)]
    costs_usd = [stage.spent_usd for stage in stages if stage.spent_usd is not None]
    summary = SweepSummary(
        verdict=None,
        exit_code=EXIT_OK,
        source="simulated" if any(stage.source == "simulated" for stage in stages) else "measured",
        run=str(folder) if folder else None,
        ending=sweep.ending,
        saturation_rps=saturation.value if saturation else None,
        max_rate=max_rate,
        binding_target=_find_binding_target(search) if search else None,
        out_of_reach=search.out_of_reach if search else [],
        others=judge_unmeasured(others, declared, "a sweep does not judge it"),
        declared=declared,
        saturation=saturation,
        batch_saturation=planner.batch_search.result(),
        replicas=sweep.replicas,
        per_replica=_divide_by_replicas(saturation, max_rate, sweep.replicas),
        budget_s=sweep.budget_s,
        elapsed_s=round(sweep.elapsed_s, 1),
        cost_usd={"spent": sum(filter(None, costs_usd)) if costs_usd else None},
        stages=list(stages),
        raw_settings=sweep.raw_settings,
    )
    best_stage = planner.concurrency_search.best
    if saturation and best_stage:
        rate = max_rate if searches_rate else MaxRate(saturation.value, saturation.low, saturation.high)
        summary.totals = [_judge_total(target, rate, best_stage) for target in targets if _is_total(target)]
    mark_close_passes([*summary.totals, *summary.others], sweep.margin)
    if stages:
        summary.label = stages[-1].run_label
        summary.started_unix = stages[0].started_unix
        facts = stages[-1].disclosure
        summary.disclosure = {name: fact for name, fact in facts.items() if name not in _PER_STAGE_FACTS}
    summary.warnings = list(_find_warnings(summary, search, sweep.pass_s))
    _set_verdict(summary, searches_rate=searches_rate)
    for stage in stages:
        if stage.kind is not SweepStageKind.LATENCY:
            stage.warnings = [warning for warning in stage.warnings if warning.code in _FAILURE_CODES]
    return summary


def recompute_sweep(folder: Path, overrides: RunOverrides) -> SweepSummary:
    """Returns the result of a stored sweep, with any new targets and prices.

    Stages that were placed for other targets may lie far from these, and the interval is then wide.
    """
    sweep = read_sweep(folder)
    slo = overrides.override_targets(StoredTargets(sweep.targets, sweep.declared, sweep.margin))
    if slo.targets != sweep.targets:
        sweep.pass_s = None
    sweep.declared = slo.declared
    sweep.margin = slo.margin
    targets = [Target.parse(text) for text in slo.targets]
    stages = read_stages(folder, sweep, targets, overrides)
    if sweep.ending is SweepEnding.UNFINISHED:
        sweep.elapsed_s = max(sweep.elapsed_s, sum(stage.wall_s for stage in stages))
    return summarize_sweep(sweep, stages, targets, folder)


def read_stages(
    folder: Path, sweep: SweepFile, targets: Sequence[Target], overrides: RunOverrides | None = None
) -> list[SweepStage]:
    """Reads and judges every stage in a sweep's folder."""
    stages: list[SweepStage] = []
    for entry in sweep.stages:
        if has_started(folder, entry):
            stages.append(judge_stage(read_stage_run(folder, entry, overrides), sweep, stages, targets))
    return stages


def has_started(folder: Path, entry: StageEntry) -> bool:
    """Returns whether a listed stage has a run. A kill can come between listing a stage and starting it."""
    return bool(entry.wall_s) or (folder / entry.folder / MANIFEST_FILE).exists()


def read_stage_run(folder: Path, entry: StageEntry, overrides: RunOverrides | None = None) -> StageRun:
    """Reads one stage's run from a sweep's folder."""
    run = RunReader(folder / entry.folder)
    manifest = overrides(run.manifest) if overrides else run.manifest
    table = read_table(run.records_file)
    return StageRun(entry=entry, table=table, manifest=manifest, timeline=Timeline.read(run.path))


def judge_stage(
    run: StageRun, sweep: SweepFile, earlier: Sequence[SweepStage], targets: Sequence[Target]
) -> SweepStage:
    """Returns a stage's result. Targets are judged in latency stages, and with one request at a time on a replica."""
    searched = [target for target in targets if is_searched(target)]
    if run.entry.kind is SweepStageKind.LATENCY:
        server = _build_planner(sweep, earlier).server_queue
        return summarize_stage(run, searched, sweep.lengths, server.apply_to if server else None)
    concurrency = run.manifest.settings.concurrency
    is_alone = run.entry.kind is SweepStageKind.SATURATION and concurrency == sweep.replicas
    return summarize_stage(run, searched if is_alone else [], sweep.lengths, None)


def is_searched(target: Target) -> bool:
    """Returns whether each stage is judged by a target. A lower rate never makes such a target harder."""
    is_request_cost = target.metric == "cost" and target.statistic is not Statistic.OTHER
    is_share = target.name in ("errors", "cache.hits", "goodput") and target.unit is SHARE
    return target.scope != "cold" and (target.metric in LATENCIES or is_share or is_request_cost)


def _is_total(target: Target) -> bool:
    """Returns whether a target is judged once, at the highest rate."""
    return target.segment is None and (target.is_throughput or target.name == "cost.month")


def _build_planner(sweep: SweepFile, stages: Sequence[SweepStage]) -> SweepPlanner:
    goal = SweepGoal(
        budget_s=sweep.budget_s, replicas=sweep.replicas, max_concurrency=sweep.max_concurrency, lengths=sweep.lengths
    )
    return SweepPlanner(goal, stages)


def _divide_by_replicas(saturation: Saturation | None, max_rate: MaxRate, replicas: int) -> PerReplicaRates:
    def divide(rate: float | None) -> float | None:
        return None if rate is None else rate / replicas

    return PerReplicaRates(
        saturation_rps=saturation.value / replicas if saturation else None,
        max_rate=MaxRate(divide(max_rate.value), divide(max_rate.low), divide(max_rate.high)),
    )


def _find_binding_target(search: RateSearch) -> str | None:
    """Returns the target that limits the rate, if any was missed."""
    stage = search.binding_stage
    if stage is None or not stage.targets:
        return None
    worst = max(stage.targets, key=lambda judgment: log_excess(judgment, judgment.measured))
    return worst.full_name if log_excess(worst, worst.measured) > 0 else None


def _judge_total(target: Target, rate: MaxRate, saturation_stage: SweepStage) -> Judgment:
    """Judges a target on throughput or the monthly cost at this rate."""
    if rate.value is None:
        return undecided_judgment(target, "no rate was found")
    scale = _total_at_unit_rate(target, saturation_stage)
    if scale is None:
        return undecided_judgment(target, "no price or token count is known")
    judgment = undecided_judgment(target, None)
    judgment.measured = rate.value * scale
    judgment.low = (rate.low or 0) * scale
    judgment.high = (rate.high or math.inf) * scale
    judgment.verdict = decide(target, judgment.low, judgment.high)
    if judgment.verdict is not Verdict.FAIL:
        return judgment
    if target.metric == "cost":
        judgment.cause = MissCause.LOAD
        judgment.next_step = "That is the bill at the highest rate; `trilemma bench` prices yours."
    else:
        times = format_number(target.limit / (judgment.measured or math.inf), 2)
        judgment.cause = MissCause.CAPACITY
        judgment.next_step = f"It needs {times} times this capacity; `trilemma size` gives the replicas."
    return judgment


def _total_at_unit_rate(target: Target, stage: SweepStage) -> float | None:
    """Returns a target's figure at one request a second, or None if the stage lacks token counts or a price."""
    if not target.is_throughput:
        return None if stage.usd_each is None else token_month_usd(stage.usd_each, requests=MONTH_S, charges=())

    def per_request(tokens_per_s: float | None) -> float | None:
        return tokens_per_s / stage.throughput_rps if tokens_per_s else None

    return target.definition.counted(generates=bool(stage.output_tokens_per_s)).total(
        requests=1.0,
        input_tokens=per_request(stage.input_tokens_per_s),
        output_tokens=per_request(stage.output_tokens_per_s),
    )


def _set_verdict(summary: SweepSummary, *, searches_rate: bool) -> None:
    """Sets the verdict and the exit code. A target that a sweep does not judge counts only if it was declared."""
    verdicts = [judgment.verdict for judgment in summary.totals]
    verdicts += [judgment.verdict for judgment in summary.others if judgment.declared]
    if summary.out_of_reach:
        verdicts.append(Verdict.FAIL)
    elif searches_rate:
        verdicts.append(Verdict.PASS if summary.max_rate.low else Verdict.UNDECIDED)
    summary.verdict = combine_verdicts(verdicts)

    has_success = any(stage.ok or stage.throughput_rps for stage in summary.stages)
    generator_saturated = any(warning.code == GENERATOR_SATURATED for warning in summary.warnings)
    if summary.verdict and has_success and generator_saturated:
        summary.verdict = Verdict.UNDECIDED
    summary.exit_code = decide_exit_code(
        summary.verdict,
        all_failed=not has_success and any(stage.failed for stage in summary.stages),
        invalid=not has_success or generator_saturated,
        incomplete=summary.saturation is None or summary.ending is SweepEnding.BROKEN,
    )


def _find_warnings(summary: SweepSummary, search: RateSearch | None, pass_s: float | None) -> Iterator[Notice]:
    if summary.ending in _ENDING_MESSAGES:
        code = "max_spend" if summary.ending is SweepEnding.MAX_SPEND else "run_incomplete"
        advice = "The same command with --out and its folder goes on from here."
        yield Notice(code, f"{_ENDING_MESSAGES[summary.ending]} {advice}")
    yield from _saturation_warnings(summary)
    if search and search.generator_limit:
        rate = format_number(search.generator_limit)
        message = f"The load generator could not keep up at {rate} a second. Use more cores, or --workers."
        yield Notice(GENERATOR_SATURATED, message)
    if search and search.is_contradictory:
        message = "A rate passed above one that failed, so the server's speed changed. The interval spans both."
        yield Notice("unsteady", message)
    if search and not summary.out_of_reach:
        yield from _interval_warnings(summary, pass_s)
    if unjudged := [judgment.full_name for judgment in summary.others if not judgment.declared]:
        yield Notice("not_judged", f"A sweep does not judge {', '.join(unjudged)}; `trilemma bench` does.")
    yield from _stage_warnings(summary.stages)


def _saturation_warnings(summary: SweepSummary) -> Iterator[Notice]:
    saturation = summary.saturation
    stages = summary.stages
    if saturation is None:
        if summary.ending is SweepEnding.COMPLETE:
            yield from _budget_warnings(stages)
    elif not saturation.reached:
        completed = [stage for stage in stages if stage.kind is SweepStageKind.SATURATION and stage.complete]
        concurrency = max(stage.concurrency or 1 for stage in completed)
        # The generator's limit does not matter if the server missed a target below it.
        is_generator_bound = saturation.stopped_by is SaturationStop.GENERATOR and summary.max_rate.high is None
        yield Notice(
            GENERATOR_SATURATED if is_generator_bound else "saturation_not_reached",
            f"Throughput was still rising before a concurrency of {concurrency:,}, and "
            f"{_STOP_MESSAGES[saturation.stopped_by]}. "
            f"The server may take over {format_number(saturation.value)} a second.",
        )


def _budget_warnings(stages: Sequence[SweepStage]) -> Iterator[Notice]:
    """Yields why a sweep ended without one steady stage, unless its requests failed."""
    if any(stage.ok for stage in stages):
        yield Notice("budget", "--budget or --max-spend is too small for one stage on this server; raise it.")
    elif not any(stage.failed for stage in stages):
        event = "the server answered" if any(stage.unsettled for stage in stages) else "the first request was sent"
        yield Notice("budget", f"--budget ran out before {event}; raise it.")


def _interval_warnings(summary: SweepSummary, pass_s: float | None) -> Iterator[Notice]:
    found = summary.max_rate
    flag = "--max-spend" if summary.ending is SweepEnding.MAX_SPEND else "--budget"
    advice = f"Give a larger {flag} with the same --out to go on."
    if found.low is not None:
        if found.value and found.high is not None and found.high - found.low > _WIDE_INTERVAL * found.value:
            yield Notice("wide_interval", f"The interval is wide. {advice}")
        return
    latency_stages = [stage for stage in summary.stages if stage.kind is SweepStageKind.LATENCY]
    if found.value is not None:
        finding = f"No rate passed for sure{_explain_no_pass(latency_stages)}."
    elif latency_stages:
        finding = "No rate that was tried met the targets, and a lower one might."
    else:
        finding = "No rate was tried."
    if pass_s and summary.ending is SweepEnding.COMPLETE:
        minutes = math.ceil(max(summary.elapsed_s + _STAGES_TO_PASS * pass_s, 1.5 * summary.budget_s) / 60)
        advice = (
            f"At this server's speed, a stage that can pass takes about {format_ms(pass_s * 1000)}. "
            f"Give --budget {minutes}m with the same --out to go on."
        )
    yield Notice("wide_interval", f"{finding} {advice}")


def _explain_no_pass(stages: Sequence[SweepStage]) -> str:
    """Returns a clause that says why the largest stage whose figures kept the limits did not pass."""
    within_limits = [
        stage for stage in stages if all(log_excess(judgment, judgment.measured) <= 0 for judgment in stage.targets)
    ]
    if not within_limits:
        return ""
    stage = max(within_limits, key=lambda stage: stage.ok)
    for judgment in stage.targets:
        if judgment.verdict is not Verdict.UNDECIDED:
            continue
        if judgment.note:
            return f": at {format_number(stage.rate or 0)}/s, {judgment.note}"
        if judgment.more_requests and judgment.high == math.inf:
            return f"; a stage needs {counted(stage.ok + judgment.more_requests, 'request')} or more"
    return ""


def _stage_warnings(stages: Sequence[SweepStage]) -> Iterator[Notice]:
    """Yields the first warning of each kind, among those about failures and about the workload."""
    reported: set[str] = set()
    for stage in stages:
        shows_workload = stage.kind is not SweepStageKind.FIT and not stage.rough
        for warning in stage.warnings:
            if warning.code in reported:
                continue
            if warning.code in _FAILURE_CODES:
                reported.add(warning.code)
                yield Notice(warning.code, f"In {stage.run}, {warning.message}")
            elif warning.code in _WORKLOAD_WARNINGS and shows_workload:
                reported.add(warning.code)
                yield Notice(warning.code, warning.message)
