"""Turns records into a summary, which every report renders. Its fields are the keys that `--json` prints.

`summarize` does it in one call. A caller that needs the records' view too, as charts and advice do, calls `build_view`
and then `summarize_view`. `load_run` does all of that for a stored run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from trilemma.analysis import sections
from trilemma.analysis.advice import explain_misses
from trilemma.analysis.evaluation import judge_in_view, judge_view
from trilemma.analysis.generator import (
    GeneratorHealth,
    GeneratorProblems,
    check_generator,
    generator_warnings,
    summarize_generator,
)
from trilemma.analysis.prefix_cache import infer_cached_tokens
from trilemma.analysis.run_view import BurstOutcome, RunView
from trilemma.analysis.sample import RequestSample, ThroughputMeter
from trilemma.analysis.statistics import Distribution, describe_column, describe_sorted
from trilemma.analysis.steady_state import SteadyStateSummary
from trilemma.analysis.targets import LATENCIES, METRICS, Target, check_segments
from trilemma.analysis.verdict import (
    TAIL_PROBABILITY,
    DeclaredFigure,
    Judgment,
    Verdict,
    apply_declared,
    decide_exit_code,
    mark_close_passes,
    overall_verdict,
)
from trilemma.analysis.warnings import gap_warnings, run_warnings, sample_warnings, validity_warnings
from trilemma.errors import InputError
from trilemma.policy.autoscaling import AutoscalerPolicy
from trilemma.pricing.invoice import Reconciliation
from trilemma.pricing.monthly import MonthlyBill, build_bill
from trilemma.records.manifest import (
    DisclosedFact,
    GatewayInfo,
    Manifest,
    Notice,
    RawSettings,
    RunEnding,
    StoredSettings,
)
from trilemma.records.reading import Timeline, read_table, with_scores
from trilemma.records.record import Phase
from trilemma.records.storage import RECORDS_FILE
from trilemma.records.table import Floats, Table

ResultT_co = TypeVar("ResultT_co", covariant=True)

_BROKEN_ENDINGS = (RunEnding.HOPELESS, RunEnding.WORKER_DIED, RunEnding.WRITE_FAILED)
_GROUP_LATENCIES = [name for name in LATENCIES if METRICS[name].has_scopes]
_MAX_LISTED_POSITIONS = 100


class RequestCounts(msgspec.Struct):
    """How the requests ended. Another tool's summary may not say how many were sent or failed."""

    sent: int | None  # `ok` plus `failed`, of the requests that started in the window
    ok: int
    failed: int | None
    failures: dict[str, int]  # the failed ones by kind, such as `timeout` or `quota`
    cancelled: int  # still open when the run ended, or left by their client; not in `sent`
    retried: int  # requests that were sent more than once
    warmup: int  # sent before the window; not in `sent`
    cooldown: int  # sent after the window to keep the load up; not in `sent`
    # Only in a gateway's run: stopped by their tenant's own limit, and not in `sent`.
    tenant_limited: int | msgspec.UnsetType = msgspec.UNSET
    # Only in a gateway's run: rejected by a backend as invalid, and not in `sent`.
    client_faults: int | msgspec.UnsetType = msgspec.UNSET


class TokenSummary(msgspec.Struct):
    """The tokens of the measured requests, and their means over the successes."""

    input: int | None  # including cached tokens
    output: int | None  # including reasoning tokens
    cached: int | None  # input tokens that the replies say were read from a cache
    reasoning: int | None
    estimated_requests: int  # requests whose tokens are estimates, since the server sent no counts
    per_request: dict[str, float | None]  # the means of `input`, `output`, `asked_input` and `asked_output`


class ThroughputRate(msgspec.Struct):
    """One rate, in two units."""

    per_s: float | None = None
    per_min: float | None = None


class ThroughputSummary(msgspec.Struct):
    """What was delivered in the window, whenever its request began. A failed request delivers nothing."""

    window_s: float | None
    requests: ThroughputRate = msgspec.field(default_factory=ThroughputRate)
    # Successes that were each within the limit of every latency target.
    goodput: ThroughputRate = msgspec.field(default_factory=ThroughputRate)
    output_tokens: ThroughputRate = msgspec.field(default_factory=ThroughputRate)
    input_tokens: ThroughputRate = msgspec.field(default_factory=ThroughputRate)
    inputs: ThroughputRate = msgspec.field(default_factory=ThroughputRate)  # the texts in batches
    tasks: ThroughputRate = msgspec.field(default_factory=ThroughputRate)  # whole conversations or agent runs


class GroupSummary(msgspec.Struct, kw_only=True):
    """The main figures of some calls, turns or tasks. Latency, cost and tokens are those of one success."""

    sent: int  # `ok` plus `failed`
    ok: int
    failed: int
    cancelled: int
    latency_ms: dict[str, Distribution]  # by metric: `ttft`, `first_answer` and `e2e`
    cost_usd: Distribution
    input_tokens: float | None  # the mean
    output_tokens: float | None  # the mean
    # Only in a gateway's run: stopped by their tenant's own limit, and not in `sent`.
    tenant_limited: int | msgspec.UnsetType = msgspec.UNSET
    # Only in a gateway's run: rejected by a backend as invalid, and not in `sent`.
    client_faults: int | msgspec.UnsetType = msgspec.UNSET


class TaskSummary(GroupSummary, kw_only=True):
    """The figures of whole tasks, with their mean number of calls."""

    calls: float | None  # the mean number of calls in one success


class TurnSummary(TaskSummary, kw_only=True):
    """The figures of turns, in all and by position."""

    by_turn: list[GroupSummary]  # the first turns, the second turns, and so on up to 100
    by_step: list[GroupSummary]  # of calls, by their place within a turn


class TenantSummary(GroupSummary, kw_only=True):
    """One tenant's figures, verdict and cost."""

    verdict: Verdict | None  # of its own targets; null without any
    bill_usd: sections.CostSummary  # what all of its requests cost


class StageSummary(GroupSummary, kw_only=True):
    """The figures of one stage of the load, with the verdict of the latency and errors targets in it."""

    start_s: float  # from the start of the window
    end_s: float
    rate_from: float  # requests a second at its start
    rate_to: float  # requests a second at its end
    verdict: Verdict | None


class ColdStartSummary(GroupSummary, kw_only=True):
    """The figures of the requests that were sent after an idle period."""

    idle_s: float | None  # the idle period before each
    breakdown: sections.TimeBreakdown
    opening_request_ms: float | None  # the total time of the run's very first request, whatever came before it


class Summary(msgspec.Struct, kw_only=True):
    """The result of a run, or of one segment of it."""

    verdict: Verdict | None  # the worst of the targets' verdicts; null without targets
    exit_code: int
    source: str  # `measured`, `simulated` or `imported`
    run: str | None = None  # its folder, or the file that it was imported from
    label: str | None = None  # the name that --label gave it
    started_unix: float | None = None
    ending: RunEnding  # why it ended: `hopeless` if every request was failing, `unfinished` if it was killed
    targets: list[Judgment]  # those of the run, of its segments and of its tenants
    requests: RequestCounts
    latency_ms: dict[str, Distribution]  # of the successes, by metric: `ttft`, `first_answer`, `itl`, `tpot` and `e2e`
    connection_ms: dict[str, Distribution]  # `connect` and `tls`, over every connection of the run
    throughput: ThroughputSummary
    tokens: TokenSummary
    cost_usd: sections.CostSummary
    bill: MonthlyBill | None = None  # what a month would cost; null without prices
    billing_csv: Reconciliation | None = None  # the comparison with a provider's invoice, from --billing-csv
    quality: sections.QualitySummary | None = None  # null if no answers were scored
    declared: list[DeclaredFigure] = []  # figures that the user measured elsewhere
    breakdown: sections.TimeBreakdown  # where the requests' time went
    tasks: TaskSummary | None  # whole conversations or agent runs; null without --turns or --calls
    turns: TurnSummary | None  # the turns of those tasks
    stages: list[StageSummary]  # the steps and ramps of a load that changes
    bursts: list[BurstOutcome]
    cold_starts: ColdStartSummary | None  # null without --cold-starts
    steady_state: SteadyStateSummary | None = None  # null for a load that changes
    server: sections.ServerSummary | None = None  # null if the server's metrics were not read
    resources: sections.ResourceSummary | None = None  # null without --process or --gpus
    generator: GeneratorHealth  # the load generator's health
    warnings: list[Notice]
    # This document for each segment, without `server`, `resources`, `bill` and `tenants`.
    segments: dict[str, "Summary"] = {}
    tenants: dict[str, TenantSummary] = {}
    # Only in a gateway's run: each model on each backend.
    routes: dict[str, GroupSummary] | msgspec.UnsetType = msgspec.UNSET
    # Only in a gateway's run: periods that lack records.
    gaps: list[sections.GapSummary] | msgspec.UnsetType = msgspec.UNSET
    assistant: sections.AssistantSummary | msgspec.UnsetType = msgspec.UNSET  # only with an assistant's traffic
    # What was measured, on what, and how, such as `model`, `precision` and `window`.
    disclosure: dict[str, DisclosedFact]
    # Describes the run to people; its keys may change in any release.
    raw_settings: RawSettings = msgspec.field(name="settings")

    @property
    def settings(self) -> StoredSettings:
        """The run's settings, for code to read."""
        return StoredSettings.from_raw(self.raw_settings)

    def usual_figures(self) -> dict[str, float | None]:
        """Returns the figures that a report leads with even where they have no target, by their names in a target."""
        requests = self.requests
        return {
            "ttft.p50": self.latency_ms["ttft"].p50,
            "ttft.p95": self.latency_ms["ttft"].p95,
            "e2e.p50": self.latency_ms["e2e"].p50,
            "e2e.p95": self.latency_ms["e2e"].p95,
            "cost.mean": self.cost_usd.per_request,
            "cost.month": self.cost_usd.month,
            "throughput.requests": self.throughput.requests.per_s,
            "throughput.tokens": self.throughput.output_tokens.per_s or None,
            "errors": requests.failed / requests.sent if requests.sent and requests.failed is not None else None,
        }


@dataclass(frozen=True)
class LoadedResult(Generic[ResultT_co]):
    """A command's result, with the records behind it that its charts and exports need."""

    result: ResultT_co
    view: RunView | None = None
    timeline: Timeline = field(default_factory=Timeline)
    rate_curve: Sequence[tuple[float, Summary]] = ()  # a simulated fleet's summary at other rates
    autoscaler: AutoscalerPolicy | None = None  # how a plan scales, for the files that export it
    workload_rows: Sequence[dict[str, object]] = ()  # the workload that was found in traces


def summarize(table: Table, manifest: Manifest, targets: Sequence[Target], timeline: Timeline | None = None) -> Summary:
    """Returns the summary of a run's records, judged against its targets."""
    return summarize_view(build_view(table, manifest, targets, timeline), timeline)


def load_run(folder: Path, manifest: Manifest, table: Table | None = None) -> LoadedResult[Summary]:
    """Summarizes a stored run, and explains its misses.

    The caller passes the manifest, since flags may override it, and a full disk may have left the stored one behind.
    """
    targets = [Target.parse(text) for text in manifest.targets]
    timeline = Timeline.read(folder)
    if table is None:
        table = read_table(folder / RECORDS_FILE)
    view = build_view(with_scores(table, folder), manifest, targets, timeline)
    summary = summarize_view(view, timeline)
    summary.run = str(folder)
    explain_misses(summary.targets, view)
    return LoadedResult(summary, view, timeline)


def build_view(
    table: Table,
    manifest: Manifest,
    targets: Sequence[Target],
    timeline: Timeline | None = None,
    *,
    tail: float = TAIL_PROBABILITY,
    recorded_until_s: float = math.inf,
) -> RunView:
    """Checks a run's records against its manifest, adds what the timeline shows of them, and returns their view."""
    segment_names = [entry.name for entry in manifest.segments]
    unlisted = {name for name in table.segments if name not in segment_names}
    if not segment_names or manifest.gateway is not None:
        unlisted.discard(None)
    if unlisted:
        raise InputError(f"some records are of a segment that run.json does not list: {str(unlisted.pop())[:80]}")
    timeline = timeline or Timeline()
    table = infer_cached_tokens(table, manifest, timeline)
    manifest = _add_measured_power(table, manifest, timeline)
    view = RunView(table, manifest, targets, tail=tail, recorded_until_s=recorded_until_s)
    gateway = manifest.gateway or GatewayInfo()  # its models and tenants may have had no traffic
    tenant_names = [*filter(None, view.calls.table.tenants), *gateway.tenants]
    check_segments(targets, [*segment_names, *gateway.models], tenant_names)
    return view


def summarize_view(run: RunView, timeline: Timeline | None = None) -> Summary:
    """Returns the summary of a whole run."""
    calls = run.calls
    manifest = calls.manifest
    timeline = timeline or Timeline()
    summary = _summarize_run_or_segment(run, check_generator(calls))
    summary.label = manifest.label
    summary.started_unix = manifest.started_unix or None
    summary.declared = [DeclaredFigure.parse(text) for text in manifest.declared]
    summary.bill = _build_run_bill(calls)
    summary.steady_state = run.steady_state.summarize() if run.steady_state else None
    summary.server = sections.summarize_server(calls, timeline)
    summary.resources = sections.summarize_resources(calls, timeline)
    summary.generator.machine_busy = sections.client_busy_share(calls, timeline)
    if manifest.gateway:
        summary.routes = _summarize_routes(run)
        summary.gaps = sections.summarize_gaps(calls)
        summary.warnings = [*gap_warnings(summary.gaps), *summary.warnings]
    summary.warnings += run_warnings(
        run,
        summary.targets,
        server=summary.server,
        quality=summary.quality,
        machine_busy=summary.generator.machine_busy,
    )
    return summary


def _summarize_run_or_segment(view: RunView, problems: GeneratorProblems) -> Summary:
    """Returns what a run and a segment both have. A run's judgments include its segments' and its tenants'."""
    calls = view.calls
    manifest = calls.manifest
    saturated = bool(problems.undelivered)
    segments = {str(segment.name): _summarize_run_or_segment(segment, problems) for segment in view.segments}
    tenant_judgments = {name: judge_view(tenant, saturated=saturated) for name, tenant in view.tenants.items()}
    judgments = judge_view(view, saturated=saturated)
    for segment_summary in segments.values():
        judgments += segment_summary.targets
    for listed in tenant_judgments.values():
        judgments += listed

    warnings = [*generator_warnings(calls, problems), *sample_warnings(calls)]
    if view.name:
        warnings += validity_warnings(view)
    warnings += apply_declared(judgments, [DeclaredFigure.parse(text) for text in manifest.declared])
    mark_close_passes(judgments, manifest.margin)
    verdict = overall_verdict(judgments)
    return Summary(
        verdict=verdict,
        exit_code=_exit_code(calls, verdict, saturated=saturated),
        source=manifest.source,
        ending=manifest.ending,
        targets=judgments,
        requests=_count_requests(calls),
        latency_ms={metric: calls.describe_latency(metric) for metric in LATENCIES},
        connection_ms={step: describe_column(calls.table[f"{step}_ms"]) for step in ("connect", "tls")},
        throughput=_summarize_throughput(view),
        tokens=_summarize_tokens(calls),
        cost_usd=sections.summarize_cost(view),
        quality=sections.summarize_quality(calls),
        breakdown=sections.break_down_time(calls),
        tasks=_summarize_tasks(view.tasks) if view.tasks else None,
        turns=_summarize_turns(view.turns, calls) if view.turns else None,
        stages=_summarize_stages(view, saturated=saturated),
        bursts=view.bursts,
        cold_starts=_summarize_cold_starts(view.cold, view) if view.cold else None,
        generator=summarize_generator(calls, problems),
        warnings=warnings,
        segments=segments,
        tenants={name: _summarize_tenant(view.tenants[name], listed) for name, listed in tenant_judgments.items()},
        assistant=sections.summarize_assistant(calls) or msgspec.UNSET,
        disclosure=sections.build_disclosure(calls),
        raw_settings=calls.raw_settings,
    )


def _exit_code(calls: RequestSample, verdict: Verdict | None, *, saturated: bool) -> int:
    ending = calls.manifest.ending
    if not calls.ok.any():
        warmup_failed = not calls.succeeded.any() and not (calls.cancelled | calls.excused).all()
        all_failed = bool(calls.failed.any() or warmup_failed or ending is RunEnding.HOPELESS)
        return decide_exit_code(verdict, all_failed=all_failed, invalid=True)
    broke_off = ending in _BROKEN_ENDINGS and not calls.table.recording_gaps
    return decide_exit_code(verdict, invalid=saturated, incomplete=broke_off)


def _add_measured_power(table: Table, manifest: Manifest, timeline: Timeline) -> Manifest:
    """Returns the manifest with the power that was read in the window, if energy has a price and no stated power."""
    costs = manifest.costs
    if costs is None or not costs.lacks_power:
        return manifest
    start_s, end_s = RequestSample(table, manifest).window_s
    gpu_joules = timeline.increase("gpu_energy_j_total", start_s, end_s)
    cpu_joules = timeline.increase("cpu_energy_j_total", start_s, end_s)
    if (gpu_joules is None and cpu_joules is None) or end_s <= start_s:
        return manifest
    watts = ((gpu_joules or 0) + (cpu_joules or 0)) / (end_s - start_s) / costs.replicas
    costs = msgspec.structs.replace(costs, replica_watts=watts, watts_measured=True)
    return msgspec.structs.replace(manifest, costs=costs)


def _build_run_bill(calls: RequestSample) -> MonthlyBill | None:
    spending = calls.spending
    if spending.month is None or calls.cost is None or not calls.ok.any():
        return None
    bill = build_bill(spending.month, spending.volume_source, spending.served_rate, spending.served_share)
    if calls.table.deployment:  # at another volume, a deployment would scale differently
        bill.what_if = []
        bill.assumed = ["The monthly cost assumes that this load repeats for 730 hours."]
    return bill


def _count_requests(sample: RequestSample) -> RequestCounts:
    table = sample.table
    return RequestCounts(
        failures={kind.value: count for kind, count in sample.count_failures(sample.failed).items() if count},
        retried=int(np.count_nonzero(table["retries"][sample.sent])),
        warmup=int(table.in_phase(Phase.WARMUP).sum()),
        cooldown=int(table.in_phase(Phase.COOLDOWN).sum()),
        **_count_outcomes(sample),
    )


def _count_outcomes(sample: RequestSample) -> dict[str, int]:
    outcomes = {"sent": sample.sent, "ok": sample.ok, "failed": sample.failed, "cancelled": sample.cancelled}
    if sample.manifest.gateway:
        outcomes |= {"tenant_limited": sample.tenant_limited, "client_faults": sample.client_faults}
    return {name: int((rows & sample.in_window).sum()) for name, rows in outcomes.items()}


def _summarize_tokens(sample: RequestSample) -> TokenSummary:
    def total(kind: str) -> int | None:
        counts = sample.table[f"{kind}_tokens"][sample.in_window]
        return None if np.isnan(counts).all() else int(np.nansum(counts))

    return TokenSummary(
        input=total("input"),
        output=total("output"),
        cached=total("cached"),
        reasoning=total("reasoning"),
        estimated_requests=int((sample.estimated & sample.in_window).sum()),
        per_request={
            kind: _mean_of_successes(sample, f"{kind}_tokens")
            for kind in ("input", "asked_input", "output", "asked_output")
        },
    )


def _summarize_throughput(view: RunView) -> ThroughputSummary:
    calls = view.calls
    throughput = ThroughputSummary(window_s=round(calls.rate_window_s, 6))
    meter = ThroughputMeter.for_sample(calls)
    if meter is None:
        return throughput
    throughput.requests = _mean_rate(meter.requests())
    throughput.goodput = _mean_rate(_goodput_rates(view))
    throughput.inputs = _mean_rate(meter.inputs())
    if not calls.lacks_token_counts:
        throughput.output_tokens = _mean_rate(meter.output_tokens())
        throughput.input_tokens = _mean_rate(meter.input_tokens())
    task_meter = ThroughputMeter.for_sample(view.tasks) if view.tasks else None
    if task_meter:
        throughput.tasks = _mean_rate(task_meter.requests())
    return throughput


def _goodput_rates(view: RunView) -> Floats | None:
    """Returns the rates of the requests within their segment's limits, or None if a limit cannot be checked."""
    rates_by_leaf = []
    for leaf in view.leaves:
        meter = ThroughputMeter.for_sample(leaf.calls)
        if meter is None:
            continue
        good = leaf.calls.within_limits(leaf.targets)
        if good is None:
            return None
        rates_by_leaf.append(meter.requests(good))
    return np.sum(rates_by_leaf, axis=0) if rates_by_leaf else None


def _mean_rate(slices: Floats | None) -> ThroughputRate:
    if slices is None:
        return ThroughputRate()
    per_s = float(slices.mean())
    return ThroughputRate(per_s=round(per_s, 6), per_min=round(per_s * 60, 6))


def _group_fields(sample: RequestSample) -> dict[str, Any]:
    """Returns the fields of a `GroupSummary`."""
    return {
        "latency_ms": {metric: sample.describe_latency(metric) for metric in _GROUP_LATENCIES},
        "cost_usd": describe_sorted(sample.sorted_values("cost"), digits=12),
        "input_tokens": _mean_of_successes(sample, "input_tokens"),
        "output_tokens": _mean_of_successes(sample, "output_tokens"),
        **_count_outcomes(sample),
    }


def _mean_of_successes(sample: RequestSample, column: str) -> float | None:
    return describe_column(sample.table[column][sample.ok]).mean


def _summarize_tasks(tasks: RequestSample) -> TaskSummary:
    return TaskSummary(calls=_mean_of_successes(tasks, "calls"), **_group_fields(tasks))


def _summarize_turns(turns: RequestSample, calls: RequestSample) -> TurnSummary:
    return TurnSummary(
        calls=_mean_of_successes(turns, "calls"),
        by_turn=_summarize_by_position(turns, "turn"),
        by_step=_summarize_by_position(calls, "step"),
        **_group_fields(turns),
    )


def _summarize_by_position(sample: RequestSample, column: str) -> list[GroupSummary]:
    positions = sample.table[column]
    last = min(_MAX_LISTED_POSITIONS, int(np.nanmax(positions[sample.in_window], initial=0)))
    return [GroupSummary(**_group_fields(sample.within(positions == number))) for number in range(1, last + 1)]


def _summarize_tenant(tenant: RunView, judgments: Sequence[Judgment]) -> TenantSummary:
    verdict = overall_verdict(judgments)
    return TenantSummary(verdict=verdict, bill_usd=sections.summarize_cost(tenant), **_group_fields(tenant.calls))


def _summarize_routes(run: RunView) -> dict[str, GroupSummary]:
    sample = run.calls
    if run.backend_table is not None:
        sample = RequestSample(run.backend_table, sample.manifest, sample)
    routes = sorted(filter(None, sample.table.routes))
    return {route: GroupSummary(**_group_fields(sample.within(sample.table.on_route(route)))) for route in routes}


def _summarize_stages(view: RunView, *, saturated: bool) -> list[StageSummary]:
    summaries = []
    for number, stage in enumerate(view.calls.manifest.stages):
        judgments = []
        for leaf in view.leaves:
            for target in leaf.targets:
                sample = leaf.sample_for(target.scope)
                if target.is_latency_or_errors and sample is not None:
                    judgments.append(judge_in_view(leaf, sample.by_stage[number], target, number))
        verdict = overall_verdict(judgments)
        if verdict and saturated:
            verdict = Verdict.UNDECIDED
        fields = msgspec.structs.asdict(stage) | _group_fields(view.calls.by_stage[number])
        summaries.append(StageSummary(verdict=verdict, **fields))
    return summaries


def _summarize_cold_starts(cold: RequestSample, view: RunView) -> ColdStartSummary:
    has_opening_request = not view.name and view.calls.succeeded[:1].any()
    return ColdStartSummary(
        idle_s=cold.settings.idle_s,
        breakdown=sections.break_down_time(cold),
        opening_request_ms=float(view.calls.table["e2e_ms"][0]) if has_opening_request else None,
        **_group_fields(cold),
    )
