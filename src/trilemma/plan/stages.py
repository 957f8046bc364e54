"""A sweep's stage: what is to be sent, and what came of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from trilemma.judge.advice import advise
from trilemma.judge.intervals import Interval
from trilemma.judge.judgement import Judgement, Verdict, overall
from trilemma.judge.parts import Part
from trilemma.judge.sample import Sample
from trilemma.judge.statistics import Spread
from trilemma.judge.summary import Summary, part_of, summarise, summary_of
from trilemma.judge.targets import Target
from trilemma.plan import open_replies
from trilemma.plan.delivery import delivered, service_times_s
from trilemma.records.manifest import Ending, Fact, Manifest, Notice, Window
from trilemma.records.record import Failure
from trilemma.records.sweeps import Kind, MeanLengths, StageEntry
from trilemma.records.table import Floats, Mask, Table
from trilemma.records.timeline import Timeline

STEADY_REPLIES = 2.0  # a stage that is cut before this many reply times gives only a rough throughput
_SPENT_CPU = 0.85
_PER_TOKEN_METRICS = ("ttft", "tpot")


@dataclass(frozen=True, kw_only=True)
class Step:
    """Lengths that are given replace the user's prompts and segments.

    With `cut_s`, the sweep hangs up on whatever is still open that long after the load began, or soon after the last
    measured request has ended. Without it, the stage ends only when every request has.
    """

    kind: Kind
    window: Window
    cut_s: float | None = None
    rate: float | None = None
    concurrency: int | None = None
    batch_size: int | None = None
    lengths: tuple[int, int] | None = None
    shared_prefix: float = 0.0
    label: str | None = None


class Pace(msgspec.Struct, kw_only=True):
    """How quickly a stage's requests were served, to plan later stages by. The last four need streamed replies."""

    reply_s: float  # the mean time of a request or a task, without its queueing
    first_token_s: float | None = None  # of the quickest request
    token_ms: float | None = None
    decoding: float | None = None  # the mean number of requests that were past their first token
    ramp_s: float | None = None  # how long the server took to begin on the requests that were sent at the start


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
    still_streaming: int = 0  # of `ok`, those that the sweep hung up on
    failed_late: bool = False  # a reply failed after its first token
    throughput_rps: float
    throughput_low: float
    throughput_high: float
    rough: bool = False  # too short for its throughput to be the steady state's
    pace: Pace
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
        """How long a request or a task takes with its queueing, to plan other stages by."""
        if self.latency_ms:
            return (self.latency_ms["e2e"].mean or 0.0) / 1000
        if not self.throughput_rps:
            return self.window_s
        return (self.concurrency or 1) / self.throughput_rps


@dataclass(frozen=True, kw_only=True)
class StageRun:
    """A stage's run, as it was stored."""

    entry: StageEntry
    table: Table
    manifest: Manifest
    timeline: Timeline | None = None

    @property
    def was_cut(self) -> bool:
        """Whether the sweep ended it as planned, with measured requests still open."""
        if self.entry.cut_s is None or self.manifest.ending is not Ending.INTERRUPTED:
            return False
        return (self.manifest.stopped_s or 0.0) >= self.entry.cut_s


def stage_of(
    run: StageRun, targets: Sequence[Target], lengths: MeanLengths | None, inform: Callable[[Part], None] | None
) -> Stage:
    """`inform` may add what earlier stages showed of the server, before the targets are judged."""
    entry = run.entry
    manifest = msgspec.structs.replace(run.manifest, ending=Ending.COMPLETE) if run.was_cut else run.manifest
    seen = Part(run.table, manifest, []).calls
    failed_late = open_replies.has_late_failures(run.table)
    finishes = entry.cut_s is not None and manifest.ending is Ending.COMPLETE and not failed_late
    part = part_of(open_replies.as_if_finished(run.table) if finishes else run.table, manifest, targets, run.timeline)
    if inform is not None:
        inform(part)
    summary = summary_of(part, run.timeline)
    streaming = open_replies.streaming_rows(seen.table) & seen.in_window
    if streaming.any():
        _withhold_unknown(summary.targets, float(seen.table["e2e_ms"][streaming].min()) / 1000)
    advise(summary.targets, part)

    if entry.kind in (Kind.BATCH, Kind.FIT):
        lengths = None  # they do not send the workload's own
    starts_s, ends_s, succeeded = _arrivals(part.calls)
    pace = _pace(seen, lengths, (ends_s - starts_s)[succeeded])
    work = delivered(seen, lengths)
    rate = work.requests_per_s
    if entry.kind is Kind.PROBE and succeeded.any():
        rate = Interval(*[1 / pace.reply_s] * 3)
    calls_each = float(part.calls.succeeded.sum() / max(1, succeeded.sum()))
    window_s = summary.throughput.window_s or 0.0
    sent = len(np.unique(seen.table["index"][seen.in_window]))
    load_s = round(float(seen.end_s.max(initial=0.0)), 3)
    timed = entry.kind is Kind.LATENCY
    ok = summary.requests.ok
    failed = summary.requests.failed or 0
    if run.was_cut and not timed:  # behind a long queue, all that was served may have been sent in the warm-up
        ok = int(part.calls.succeeded.sum())
        failed = int((~part.calls.succeeded & ~part.calls.cancelled).sum())
        streaming = open_replies.streaming_rows(seen.table)
    rough = run.was_cut and seen.window_s[1] < STEADY_REPLIES * pace.reply_s
    spent_usd = summary.cost_usd.spent
    if spent_usd and finishes:  # only for the tokens that came
        spent_usd = summarise(run.table, manifest, [], run.timeline).cost_usd.spent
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
        ok=ok,
        failed=failed or int(manifest.ending is Ending.HOPELESS),
        still_streaming=int(streaming.sum()) if finishes else 0,
        failed_late=failed_late,
        throughput_rps=round(rate.value, 6),
        throughput_low=round(rate.low, 6),
        throughput_high=round(rate.high, 6),
        rough=rough,
        pace=pace,
        output_tokens_per_s=work.output_tokens_per_s,
        input_tokens_per_s=work.input_tokens_per_s,
        spent_usd=spent_usd,
        usd_each=summary.cost_usd.per_request and summary.cost_usd.per_request * calls_each,
        unsettled=int((seen.cancelled | seen.table.ended_with(Failure.TIMEOUT)).sum()),
        generator_saturated=_generator_saturated(summary, manifest, timed=timed),
        queue_growing=any(warning.code == "queue_growing" for warning in summary.warnings),
        verdict=overall(summary.targets) if timed else None,
        targets=summary.targets if timed else [],
        latency_ms=summary.latency_ms if timed else None,
        missed_alone=[] if timed else _missed_alone(summary.targets, rough=rough),
        warnings=summary.warnings,
        started_unix=summary.started_unix,
        run_label=summary.label,
        disclosure=summary.disclosure,
    )


def _withhold_unknown(judgements: Sequence[Judgement], youngest_s: float) -> None:
    """No verdict may rest on the estimated end of a reply. `youngest_s` is the least time for which one had run."""
    for judgement in judgements:
        needed_s = open_replies.wait_needed_s(Target.parse(judgement.target))
        if needed_s is None or (needed_s > youngest_s and judgement.target.startswith("e2e")):
            judgement.withhold("the stage ended before its longest replies did; sweep with this target")


def _missed_alone(judgements: Sequence[Judgement], *, rough: bool) -> list[str]:
    """A rough stage has too few requests for a verdict, but alone, each one's first token and pace are much alike."""
    missed = []
    for judgement in judgements:
        target = Target.parse(judgement.target)
        over = judgement.measured is not None and not target.admits(judgement.measured)
        if judgement.verdict is Verdict.FAIL or (rough and over and target.metric in _PER_TOKEN_METRICS):
            missed.append(judgement.full_name)
    return missed


def _generator_saturated(summary: Summary, manifest: Manifest, *, timed: bool) -> bool:
    """A closed loop's late sends matter only where the generator had no CPU left."""
    return summary.generator.saturated and (timed or (manifest.generator.peak_cpu or 0) > _SPENT_CPU)


def _arrivals(calls: Sample) -> tuple[Floats, Floats, Mask]:
    """Each request's or task's start and end, and whether it succeeded."""
    _, firsts, owners = np.unique(calls.table["index"], return_index=True, return_inverse=True)
    ends_s = np.zeros(len(firsts))
    np.maximum.at(ends_s, owners, calls.end_s)
    return calls.table["start_s"][firsts], ends_s, np.bincount(owners, ~calls.succeeded, len(firsts)) == 0


def _pace(calls: Sample, lengths: MeanLengths | None, lives_s: Floats) -> Pace:
    """`lives_s` are those of the requests or tasks that succeeded."""
    table = calls.table
    if not np.isnan(table["turn"]).all():
        return Pace(reply_s=_rounded(lives_s.mean() if len(lives_s) else 0.0))
    mean_tokens = _mean_tokens(calls, lengths)
    token_ms = open_replies.token_ms(table)
    if token_ms is None:
        if not calls.succeeded.any():
            return Pace(reply_s=_rounded(0.0))
        tokens = np.fmax(1, table["output_tokens"][calls.succeeded])
        scale = mean_tokens / tokens.mean() if tokens.max() > 1 else 1.0
        return Pace(reply_s=_rounded(service_times_s(calls)[calls.succeeded].mean() * scale))

    begun = ~np.isnan(table["ttft_ms"]) & (calls.succeeded | calls.cancelled)
    waits_s = table["ttft_ms"][begun] / 1000
    quickest_s = float(waits_s.min())
    opens_s, closes_s = calls.window_s
    decoding_s = np.minimum(calls.end_s[begun], closes_s) - np.maximum(table["start_s"][begun] + waits_s, opens_s)
    # The later ones of the first wave may have waited for a slot, so its first quarter stands for all of it.
    first_wave_s = waits_s[: calls.manifest.settings.get("concurrency") or 1]
    return Pace(
        reply_s=_rounded(quickest_s + token_ms / 1000 * max(0.0, mean_tokens - 1)),
        first_token_s=_rounded(quickest_s),
        token_ms=_rounded(token_ms),
        decoding=_rounded(np.maximum(0, decoding_s).sum() / max(1e-6, closes_s - opens_s)),
        ramp_s=_rounded(4 * (np.quantile(first_wave_s, 0.25) - first_wave_s.min())),
    )


def _mean_tokens(calls: Sample, lengths: MeanLengths | None) -> float:
    """The workload's mean output length, from as few requests as a probe has."""
    rows = calls.succeeded | calls.cancelled
    if not rows.any():
        return 1.0
    tokens = open_replies.expected_tokens(calls.table)[rows]
    asked = np.nan_to_num(calls.table["asked_output_tokens"][rows])
    if lengths is None or not asked.any():
        return float(tokens.mean())
    return float(tokens.sum() / asked.sum() * lengths.output_tokens)


def _rounded(value: float) -> float:
    return round(max(1e-6, float(value)), 6)
