"""The one function that turns records into a summary. Every view renders what it gives."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from trilemma.judge import health
from trilemma.judge.sample import Sample, scale_of
from trilemma.judge.statistics import Spread, spread_of
from trilemma.judge.targets import LATENCIES, Target
from trilemma.judge.throughput import Deliveries
from trilemma.judge.verdicts import Judgement, Verdict, judge, overall
from trilemma.judge.warnings import Notice, warnings_for
from trilemma.records.manifest import Ending, Manifest
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Table

_BROKEN = (Ending.HOPELESS, Ending.WORKER_DIED, Ending.WRITE_FAILED)


class Requests(msgspec.Struct):
    sent: int
    ok: int
    failed: int
    failures: dict[str, int]
    cancelled: int
    retried: int
    warmup: int
    cooldown: int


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
    window_s: float
    requests: Rate
    goodput: Rate
    output_tokens: Rate
    input_tokens: Rate


class Cost(msgspec.Struct):
    total: float | None = None
    per_request: float | None = None
    spent: float | None = None
    prices: str | None = None


class GeneratorHealth(msgspec.Struct):
    saturated: bool
    timestamps: str | None
    workers: int
    peak_cpu: float | None
    late_reads: int
    send_lag_ms: Spread
    held_ms: Spread


class Summary(msgspec.Struct, kw_only=True):
    verdict: Verdict | None
    exit_code: int
    source: str
    run: str | None = None
    ending: Ending
    targets: list[Judgement]
    requests: Requests
    latency_ms: dict[str, Spread]
    connection_ms: dict[str, Spread]
    throughput: Throughput
    tokens: Tokens
    cost_usd: Cost
    generator: GeneratorHealth
    warnings: list[Notice]
    segments: dict[str, "Summary"] = {}
    settings: dict[str, Any]


def summarise(table: Table, manifest: Manifest, targets: Sequence[Target]) -> Summary:
    sample = Sample(table, manifest)
    saturation = health.saturation(sample)
    judgements = judge(sample, targets, saturated=bool(saturation))
    verdict = overall(judgements)
    return Summary(
        verdict=verdict,
        exit_code=_exit_code(sample, verdict, saturated=bool(saturation)),
        source=manifest.source,
        ending=manifest.ending,
        targets=judgements,
        requests=_requests(sample),
        latency_ms={metric: spread_of(sample.ordered(metric), scale_of(metric)) for metric in LATENCIES},
        connection_ms={step: _spread(table[f"{step}_ms"]) for step in ("connect", "tls")},
        throughput=_throughput(sample, targets),
        tokens=_tokens(sample),
        cost_usd=_cost(sample),
        generator=_generator(sample, saturated=bool(saturation)),
        warnings=warnings_for(sample, saturation),
        settings=manifest.settings,
    )


def _exit_code(sample: Sample, verdict: Verdict | None, *, saturated: bool) -> int:
    if not sample.ok.any():
        only_failures = not sample.succeeded.any() and not sample.cancelled.all()
        return 4 if sample.failed.any() or only_failures or sample.manifest.ending is Ending.HOPELESS else 3
    if saturated:
        return 3
    if verdict is Verdict.FAIL:
        return 1
    return 3 if verdict is Verdict.UNDECIDED or sample.manifest.ending in _BROKEN else 0


def _spread(values: Floats) -> Spread:
    return spread_of(np.sort(values[~np.isnan(values)]))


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
            kind: _spread(sample.table[f"{kind}_tokens"][sample.ok]).mean
            for kind in ("input", "asked_input", "output", "asked_output")
        },
    )


def _throughput(sample: Sample, targets: Sequence[Target]) -> Throughput:
    def rate(slices: Floats | None) -> Rate:
        return Rate() if slices is None else Rate(*(round(float(slices.mean()) * unit, 6) for unit in (1, 60)))

    start, end = sample.window_s
    if (given := Deliveries.of(sample)) is None:
        return Throughput(round(end - start, 6), Rate(), Rate(), Rate(), Rate())
    kinds = (given.requests(), given.good_requests(targets), given.output_tokens(), given.input_tokens())
    return Throughput(round(end - start, 6), *map(rate, kinds))


def _cost(sample: Sample) -> Cost:
    cost = sample.cost
    if cost is None or sample.prices is None:
        return Cost()
    return Cost(
        total=round(float(cost[sample.in_window].sum()), 12),
        per_request=round(float(cost[sample.ok].mean()), 15) if sample.ok.any() else None,
        spent=round(float(cost.sum()), 12),
        prices=sample.prices.entry,
    )


def _generator(sample: Sample, *, saturated: bool) -> GeneratorHealth:
    generator, table = sample.manifest.generator, sample.table
    return GeneratorHealth(
        saturated=saturated,
        timestamps=generator.timestamps,
        workers=generator.workers,
        peak_cpu=generator.peak_cpu,
        late_reads=int(table["blurred_events"][sample.in_window].sum()),
        send_lag_ms=_spread(table["send_lag_ms"][sample.in_window]),
        held_ms=_spread(table["held_ms"][sample.in_window]),
    )
