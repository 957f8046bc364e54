"""A sweep's stage: what is to be sent, and what came of it."""

from dataclasses import dataclass

import msgspec
import numpy as np

from trilemma.judge.intervals import Interval, rate_interval
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.spending import SLICES
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary
from trilemma.records.manifest import Ending, Fact, Manifest, Notice, Window
from trilemma.records.record import Failure
from trilemma.records.sweeps import Kind, StageEntry
from trilemma.records.table import Floats, Table

_SPENT_CPU = 0.85


@dataclass(frozen=True, kw_only=True)
class Step:
    """Lengths that are given replace the user's prompts and segments."""

    kind: Kind
    window: Window
    rate: float | None = None
    concurrency: int | None = None
    batch_size: int | None = None
    lengths: tuple[int, int] | None = None
    shared_prefix: float = 0.0
    label: str | None = None


class Stage(msgspec.Struct, kw_only=True):
    """Where there are tasks, rates count tasks. Only a latency stage has latencies, targets and a verdict."""

    kind: Kind
    run: str
    source: str
    label: str | None = None
    complete: bool
    wall_s: float
    load_s: float  # until its last request ended; the rest of wall_s went to starting and judging it
    window_s: float
    concurrency: int | None
    batch_size: int | None
    rate: float | None
    sent_rps: float
    ok: int
    failed: int
    throughput_rps: float
    throughput_low: float
    throughput_high: float
    output_tokens_per_s: float | None
    input_tokens_per_s: float | None
    spent_usd: float | None
    usd_each: float | None
    unsettled: int  # requests that were given up, and may be billed in full
    generator_saturated: bool
    queue_growing: bool
    verdict: Verdict | None = None
    targets: list[Judgement] = []
    latency_ms: dict[str, Spread] | None = None
    missed_alone: list[str] = []  # targets that fail even with one request at a time on each replica
    warnings: list[Notice] = []
    started_unix: float | None = None
    run_label: str | None = None
    disclosure: dict[str, Fact] = {}

    @property
    def failed_share(self) -> float:
        return self.failed / max(1, self.ok + self.failed)

    @property
    def life_s(self) -> float:
        """How long a request or a task takes, to plan other stages by."""
        if self.latency_ms:
            return (self.latency_ms["e2e"].mean or 0.0) / 1000
        return (self.concurrency or 1) / self.throughput_rps if self.throughput_rps else self.window_s


def stage_of(entry: StageEntry, table: Table, manifest: Manifest, summary: Summary) -> Stage:
    part, timed = Part(table, manifest, []), entry.kind is Kind.LATENCY
    arrivals = _arrivals(part)
    sustained = _sustained(part.calls, *arrivals[:2], arrivals[2])
    if entry.kind is Kind.PROBE and arrivals[2].any():
        sustained = Interval(*[1 / max(1e-6, float((arrivals[1] - arrivals[0])[arrivals[2]].min()))] * 3)
    calls = float(part.calls.succeeded.sum() / max(1, arrivals[2].sum()))
    given, made = (summary.tokens.per_request[side] for side in ("input", "output"))
    window_s, spent_cpu = summary.throughput.window_s or 0.0, (manifest.generator.peak_cpu or 0) > _SPENT_CPU
    sent = len(np.unique(part.calls.table["index"][part.calls.sent]))
    load_s = round(float(part.calls.end_s.max(initial=0.0)), 3)
    return Stage(
        kind=entry.kind,
        run=entry.folder,
        source=manifest.source,
        label=entry.label,
        complete=manifest.ending in (Ending.COMPLETE, Ending.HOPELESS) and not entry.void,
        wall_s=entry.wall_s or load_s,
        load_s=load_s,
        window_s=window_s,
        concurrency=manifest.settings.get("concurrency"),
        batch_size=manifest.settings.get("batch_size"),
        rate=manifest.settings.get("rate"),
        sent_rps=round(sent / window_s, 6) if window_s else 0.0,
        ok=summary.requests.ok,
        failed=summary.requests.failed or int(manifest.ending is Ending.HOPELESS),
        throughput_rps=round(sustained.value, 6),
        throughput_low=round(sustained.low, 6),
        throughput_high=round(sustained.high, 6),
        output_tokens_per_s=made and round(sustained.value * calls * made, 3),
        input_tokens_per_s=given and round(sustained.value * calls * given, 3),
        spent_usd=summary.cost_usd.spent,
        usd_each=summary.cost_usd.per_request and summary.cost_usd.per_request * calls,
        unsettled=int((part.calls.cancelled | part.calls.table.ended_with(Failure.TIMEOUT)).sum()),
        # Tokens that were read late do not change a count of requests.
        generator_saturated=summary.generator.saturated and (timed or spent_cpu),
        queue_growing=any(warning.code == "queue_growing" for warning in summary.warnings),
        verdict=summary.verdict if timed else None,
        targets=summary.targets if timed else [],
        latency_ms=summary.latency_ms if timed else None,
        missed_alone=[] if timed else [own.full_name for own in summary.targets if own.verdict is Verdict.FAIL],
        warnings=summary.warnings,
        started_unix=summary.started_unix,
        run_label=summary.label,
        disclosure=summary.disclosure,
    )


def _arrivals(part: Part) -> tuple[Floats, Floats, np.typing.NDArray[np.bool_]]:
    """Each request's or task's start and end, and whether it succeeded."""
    calls = part.calls
    _, firsts, owners = np.unique(calls.table["index"], return_index=True, return_inverse=True)
    ends = np.zeros(len(firsts))
    np.maximum.at(ends, owners, calls.end_s)
    return calls.table["start_s"][firsts], ends, np.bincount(owners, ~calls.succeeded, len(firsts)) == 0


def _sustained(sample: Sample, starts: Floats, ends: Floats, ok: np.typing.NDArray[np.bool_]) -> Interval:
    """Completions a second. Each is credited evenly over its time, so that a window does not cut a batch's wave."""
    opens, closes = sample.window_s
    if closes <= opens:
        return Interval(0.0, 0.0, 0.0)
    starts, lives = starts[ok], np.maximum(1e-9, (ends - starts)[ok])
    done = [np.clip((edge - starts) / lives, 0, 1).sum() for edge in np.linspace(opens, closes, SLICES + 1)]
    return rate_interval(np.diff(done) * SLICES / (closes - opens))
