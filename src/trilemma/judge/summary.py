"""The one function that turns records into a summary. Every view renders what it gives."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.judge import groups, readings
from trilemma.judge.assistance import Assistance, assistance_of
from trilemma.judge.bill import Cost, MonthlyBill, bill_of, cost_of, cost_warnings
from trilemma.judge.breakdown import Breakdown, breakdown_of
from trilemma.judge.bursts import BurstOutcome
from trilemma.judge.cache_counters import with_cache_hits
from trilemma.judge.conditions import disclosure_of
from trilemma.judge.declared import Declared, declare, mark_close
from trilemma.judge.doubts import doubts_about, of_cold_starts, of_the_client, of_the_kv_cache
from trilemma.judge.gaps import GapSummary, gap_summaries, gap_warnings
from trilemma.judge.groups import known_spread
from trilemma.judge.health import Findings, findings_of
from trilemma.judge.judgement import Judgement, Verdict, overall
from trilemma.judge.needs import TAIL
from trilemma.judge.parts import Part
from trilemma.judge.quality import Quality, quality_of, quality_warnings
from trilemma.judge.ruling import rule
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.statistics import Spread, spread_of
from trilemma.judge.steady import SteadyView
from trilemma.judge.targets import LATENCIES, Target, check_segments
from trilemma.judge.throughput import Deliveries
from trilemma.judge.warnings import budget_warnings, failure_warnings, warnings_for
from trilemma.prices.invoice import Reconciliation
from trilemma.records.manifest import Ending, Fact, Gateway, Manifest, NodeEntry, Notice
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Table
from trilemma.records.timeline import Timeline

_BROKEN = (Ending.HOPELESS, Ending.WORKER_DIED, Ending.WRITE_FAILED)
_TRENDS = ("queue_growing", "drift")


class Requests(msgspec.Struct):
    """Another tool's summary may not say how many failed."""

    sent: int | None
    ok: int
    failed: int | None
    failures: dict[str, int]
    cancelled: int
    retried: int
    warmup: int
    cooldown: int
    tenant_limited: int | msgspec.UnsetType = msgspec.UNSET  # only a gateway's run has these two
    client_faults: int | msgspec.UnsetType = msgspec.UNSET


class Tokens(msgspec.Struct):
    input: int | None
    output: int | None
    cached: int | None
    reasoning: int | None
    estimated_requests: int
    per_request: dict[str, float | None]


class Rate(msgspec.Struct):
    per_s: float | None = None
    per_min: float | None = None


class Throughput(msgspec.Struct):
    window_s: float | None
    requests: Rate
    goodput: Rate
    output_tokens: Rate
    input_tokens: Rate
    inputs: Rate  # the texts in batches
    tasks: Rate


class GeneratorHealth(msgspec.Struct):
    """It is `saturated` if it did not deliver the load, and `late` if its delays may have moved a latency."""

    saturated: bool
    timestamps: str | None
    workers: int
    peak_cpu: float | None
    late_reads: int
    send_lag_ms: Spread
    held_ms: Spread
    late: bool = False
    machine_busy: float | None = None
    nodes: list[NodeEntry] = []


class Summary(msgspec.Struct, kw_only=True):
    verdict: Verdict | None
    exit_code: int
    source: str
    run: str | None = None
    label: str | None = None
    started_unix: float | None = None
    ending: Ending
    targets: list[Judgement]
    requests: Requests
    latency_ms: dict[str, Spread]
    connection_ms: dict[str, Spread]
    throughput: Throughput
    tokens: Tokens
    cost_usd: Cost
    bill: MonthlyBill | None = None
    billing_csv: Reconciliation | None = None
    quality: Quality | None = None
    declared: list[Declared] = []
    breakdown: Breakdown
    tasks: groups.Tasks | None
    turns: groups.Turns | None
    stages: list[groups.StageSummary]
    bursts: list[BurstOutcome]
    cold_starts: groups.ColdStarts | None
    steady_state: SteadyView | None = None
    server: readings.ServerView | None = None
    resources: readings.Resources | None = None
    generator: GeneratorHealth
    warnings: list[Notice]
    segments: dict[str, "Summary"] = {}
    tenants: dict[str, groups.Tenant] = {}
    routes: dict[str, groups.Group] | msgspec.UnsetType = msgspec.UNSET  # only a gateway's run has them
    gaps: list[GapSummary] | msgspec.UnsetType = msgspec.UNSET  # likewise
    assistant: Assistance | msgspec.UnsetType = msgspec.UNSET
    disclosure: dict[str, Fact]
    settings: dict[str, Any]


def summarise(table: Table, manifest: Manifest, targets: Sequence[Target], timeline: Timeline | None = None) -> Summary:
    return summary_of(part_of(table, manifest, targets, timeline), timeline)


def part_of(
    table: Table,
    manifest: Manifest,
    targets: Sequence[Target],
    timeline: Timeline | None = None,
    *,
    tail: float = TAIL,
    recorded_until_s: float = math.inf,
) -> Part:
    names = [entry.name for entry in manifest.segments]
    unnamed = not names or manifest.gateway is not None
    if strays := {name for name in table.segments if name not in names and not (unnamed and name is None)}:
        raise InputError(f"some records are of a segment that run.json does not list: {str(strays.pop())[:80]}")
    table = with_cache_hits(table, manifest, timeline or Timeline())
    powered = readings.with_power(table, manifest, timeline or Timeline())
    run = Part(table, powered, targets, tail=tail, recorded_until_s=recorded_until_s)
    absent = manifest.gateway or Gateway()
    check_segments(targets, [*names, *absent.models], [*filter(None, run.calls.table.tenants), *absent.tenants])
    return run


def summary_of(run: Part, timeline: Timeline | None = None) -> Summary:
    manifest, spending, timeline = run.calls.manifest, run.calls.spending, timeline or Timeline()
    server = readings.server_view(run.calls, timeline)
    summary = _summary_of(run, findings_of(run.calls))
    summary.steady_state = run.steady_state.view() if run.steady_state else None
    summary.server, summary.resources = server, readings.resources_of(run.calls, timeline)
    if manifest.gateway:
        summary.routes = groups.route_summaries(run)
        summary.gaps = gap_summaries(run.calls)
        summary.warnings[:0] = gap_warnings(summary.gaps)
    summary.label, summary.started_unix = manifest.label, manifest.started_unix or None
    summary.declared = [Declared.parse(text) for text in manifest.declared]
    if spending.month and run.calls.cost is not None and run.calls.ok.any():
        summary.bill = bill_of(spending.month, spending.volume_source, spending.served_rate, spending.served_share)
    if summary.bill and run.calls.table.course:  # other volumes would scale it differently
        summary.bill.what_if, summary.bill.assumed = [], ["A month is 730 hours of this load, over and over."]
    summary.generator.machine_busy = readings.client_busy_share(run.calls, timeline)
    summary.warnings += [
        *of_the_client(run.calls, summary.generator.machine_busy),
        *of_the_kv_cache(run.calls, server),
        *of_cold_starts(run),
        *cost_warnings(run.calls),
        *quality_warnings(summary.quality),
        *budget_warnings(manifest, summary.targets),
        *manifest.notices,
    ]
    for notice in failure_warnings(run.cold) if run.cold else ():
        if notice.code in list(Failure):
            summary.warnings.append(Notice(notice.code, f"Cold starts: {notice.message}"))
    summary.warnings += _doubts(run, server.cache_hit_share if server else None)
    return summary


def _summary_of(part: Part, findings: Findings) -> Summary:
    sample, manifest, saturated = part.calls, part.calls.manifest, bool(findings.undelivered)
    segments = {str(segment.name): _summary_of(segment, findings) for segment in part.segments}
    judgements = rule(part, saturated=saturated) + [own for segment in segments.values() for own in segment.targets]
    of_tenants = {name: rule(tenant, saturated=saturated) for name, tenant in part.tenants.items()}
    judgements += [own for listed in of_tenants.values() for own in listed]
    unused = list(declare(judgements, [Declared.parse(text) for text in manifest.declared]))
    mark_close(judgements, manifest.margin)
    verdict = overall(judgements)
    return Summary(
        verdict=verdict,
        exit_code=_exit_code(sample, verdict, saturated=saturated),
        source=manifest.source,
        ending=manifest.ending,
        targets=judgements,
        requests=_requests(sample),
        latency_ms={metric: spread_of(sample.ordered(metric), scale_of(metric)) for metric in LATENCIES},
        connection_ms={step: known_spread(sample.table[f"{step}_ms"]) for step in ("connect", "tls")},
        throughput=_throughput(part),
        tokens=_tokens(sample),
        cost_usd=cost_of(part),
        quality=quality_of(sample),
        breakdown=breakdown_of(sample),
        tasks=groups.tasks_summary(part),
        turns=groups.turns_summary(part),
        stages=groups.stage_summaries(part, saturated=saturated),
        bursts=part.bursts,
        cold_starts=groups.cold_starts(part),
        generator=_generator(sample, findings),
        warnings=warnings_for(sample, findings) + (doubts_about(part) if part.name else []) + unused,
        segments=segments,
        tenants={name: groups.tenant_summary(part.tenants[name], overall(own)) for name, own in of_tenants.items()},
        assistant=assistance_of(sample) or msgspec.UNSET,
        disclosure=disclosure_of(sample),
        settings=sample.settings,
    )


def _doubts(run: Part, server_hit_share: float | None) -> list[Notice]:
    """Lengths and caching are each segment's own affair. A trend in the blend is said once."""
    if not run.segments:
        return doubts_about(run, server_hit_share)
    trends = [notice for notice in doubts_about(run) if notice.code in _TRENDS]
    return trends + [
        Notice(notice.code, f"Segment {segment.name}: {notice.message}")
        for segment in run.segments
        for notice in doubts_about(segment)
        if not (trends and notice.code in _TRENDS)
    ]


def _exit_code(sample: Sample, verdict: Verdict | None, *, saturated: bool) -> int:
    if not sample.ok.any():
        only_failures = not sample.succeeded.any() and not (sample.cancelled | sample.excused).all()
        return 4 if sample.failed.any() or only_failures or sample.manifest.ending is Ending.HOPELESS else 3
    if saturated:
        return 3
    if verdict is Verdict.FAIL:
        return 1
    broke_off = sample.manifest.ending in _BROKEN and not sample.table.recording_gaps
    return 3 if verdict is Verdict.UNDECIDED or broke_off else 0


def _requests(sample: Sample) -> Requests:
    table = sample.table
    failures = {kind.value: int((table.ended_with(kind) & sample.failed).sum()) for kind in Failure}
    return Requests(
        sent=int(sample.sent.sum()),
        ok=int(sample.ok.sum()),
        failed=int(sample.failed.sum()),
        failures={kind: count for kind, count in failures.items() if count},
        cancelled=int((sample.cancelled & sample.in_window).sum()),
        retried=int(np.count_nonzero(table["retries"][sample.sent])),
        warmup=int(table.in_phase(Phase.WARMUP).sum()),
        cooldown=int(table.in_phase(Phase.COOLDOWN).sum()),
        **groups.excused_counts(sample),
    )


def _tokens(sample: Sample) -> Tokens:
    def total(kind: str) -> int | None:
        counts = sample.table[f"{kind}_tokens"][sample.in_window]
        return None if np.isnan(counts).all() else int(np.nansum(counts))

    return Tokens(
        input=total("input"),
        output=total("output"),
        cached=total("cached"),
        reasoning=total("reasoning"),
        estimated_requests=int((sample.estimated & sample.in_window).sum()),
        per_request={
            kind: known_spread(sample.table[f"{kind}_tokens"][sample.ok]).mean
            for kind in ("input", "asked_input", "output", "asked_output")
        },
    )


def _throughput(part: Part) -> Throughput:
    def rate(slices: Floats | None) -> Rate:
        return Rate() if slices is None else Rate(*(round(float(slices.mean()) * unit, 6) for unit in (1, 60)))

    sample = part.calls
    window_s = round(sample.rate_window_s, 6)
    if (given := Deliveries.of(sample)) is None:
        return Throughput(window_s, *(Rate() for _ in range(6)))
    goods = [own.good_requests(leaf.targets) for leaf in part.leaves if (own := Deliveries.of(leaf.calls))]
    known = [good for good in goods if good is not None]
    uncounted = sample.ok.any() and np.isnan(sample.table["output_tokens"][sample.ok]).all()
    tokens = (None, None) if uncounted else (given.output_tokens(), given.input_tokens())
    tasks = part.tasks and Deliveries.of(part.tasks)
    good = np.sum(known, axis=0) if known and len(known) == len(goods) else None
    kinds = (given.requests(), good, *tokens, given.inputs(), tasks.requests() if tasks else None)
    return Throughput(window_s, *map(rate, kinds))


def _generator(sample: Sample, findings: Findings) -> GeneratorHealth:
    generator, table = sample.manifest.generator, sample.table
    return GeneratorHealth(
        saturated=bool(findings.undelivered),
        late=bool(findings.late),
        timestamps=generator.timestamps,
        workers=generator.workers,
        peak_cpu=generator.peak_cpu,
        nodes=generator.nodes,
        late_reads=int(table["blurred_events"][sample.in_window].sum()),
        send_lag_ms=known_spread(table["send_lag_ms"][sample.in_window]),
        held_ms=known_spread(table["held_ms"][sample.in_window]),
    )
