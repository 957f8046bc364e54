"""The data that a sweep works on: its goal, the plan of a stage, and the result of one.

Each stage is an ordinary run. A `SweepStep` says what to send, a `StageRun` is the run as it was stored, and
`summarize_stage` reduces that to the `SweepStage` from which later stages and the final result are worked out.

**Open replies.** The last few of many heavy-tailed replies can take longer than the stage itself, so a sweep cancels
them. Their TTFT and TPOT were measured, and only their length is unknown. They are judged at their expected length.

**Throughput.** Counting the requests that end would favor short replies, since those end first. So four kinds of work
are counted, each when it was delivered: requests, input tokens, output tokens, and the context that each output token
attends to. Each, divided by its mean for a request of the whole workload, is a rate of requests. In the steady state
they all agree. Before it they do not, but a busy server spends its time on some fixed blend of them, so that blend is
steady from the start. It is found as the one that varies least from one slice of the window to the next. The result
always lies between rates that were really delivered, and queueing earns nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import nnls

from trilemma.analysis.advice import explain_misses
from trilemma.analysis.run_view import RunView
from trilemma.analysis.sample import (
    RequestSample,
    count_events_before,
    delivered_tokens,
    expected_tokens,
    streaming_rows,
)
from trilemma.analysis.statistics import Distribution, Interval, rate_interval
from trilemma.analysis.summary import Summary, build_view, summarize, summarize_view
from trilemma.analysis.targets import Statistic, Target
from trilemma.analysis.verdict import Judgment, Verdict, overall_verdict
from trilemma.records.manifest import DisclosedFact, Manifest, Notice, RunEnding, Window
from trilemma.records.reading import Timeline
from trilemma.records.record import Failure
from trilemma.records.storage import MeanLengths, StageEntry, SweepStageKind
from trilemma.records.table import Floats, Mask, Table, column_code

STEADY_REPLIES = 2.0  # a stage that is cut off before this many reply times gives only a rough throughput
SHORT_REPLY_S = 1.0  # a stage waits for such replies to end, which costs next to nothing
MIN_STAGE_OVERHEAD_S = 0.8  # the least that is set aside to start a stage's workers, and to judge it
MIN_DEFAULT_BUDGET_S = 300.0
MAX_DEFAULT_BUDGET_S = 600.0

_REPLIES_PER_BUDGET = 150
_PASSES_PER_BUDGET = 20
_SATURATED_CPU = 0.85
_PER_TOKEN_METRICS = ("ttft", "tpot")
_LATE_FAILURES = (Failure.CUT, Failure.STREAM_ERROR, Failure.TIMEOUT, Failure.TOO_LARGE)

_SECTIONS = 10
_SLICES_PER_SECTION = 4
_MIN_RELATIVE_ERROR = 0.005
_WEIGHT_ERROR = 0.5  # how wrong the weights of the blend may be
_UNQUEUED_SHARE = 0.1  # the fastest share of requests, whose time is taken to hold no queueing
_MIN_REQUESTS_FOR_SLOPE = 5


@dataclass(frozen=True, kw_only=True)
class SweepGoal:
    """What a sweep is to find, and the limits that it works within."""

    budget_s: float
    replicas: int = 1
    max_concurrency: int
    targets: Sequence[Target] = ()
    min_requests: int = 0  # the fewest arrivals with which every target can pass, or 0 if there is no target
    searches_batch_size: bool = False
    lengths: MeanLengths | None = None
    may_cut_off: bool = False  # whether a stage may cancel replies that are still streaming
    fit_lengths: tuple[int, int] | None = None  # the workload's mean input and output, if a twin is to be fitted
    can_share_prefixes: bool = True

    @property
    def variability(self) -> float:
        """1 + CV² of the replies' lengths."""
        return self.lengths.variability if self.lengths else 1.0


@dataclass(frozen=True)
class RemainingBudget:
    """The time that is left, and the requests that the rest of `--max-spend` pays for."""

    seconds: float
    requests: float = math.inf

    @property
    def limits_requests(self) -> bool:
        """Whether money limits the sweep, besides time."""
        return self.requests != math.inf


@dataclass(frozen=True, kw_only=True)
class SweepStep:
    """The load that one stage is to send.

    With `cut_s`, the sweep cancels whatever is still open that long after the load began, or soon after the last
    measured request has ended. Without it, the stage ends only when every request has.
    """

    kind: SweepStageKind
    window: Window
    cut_s: float | None = None
    rate: float | None = None
    concurrency: int | None = None
    batch_size: int | None = None
    lengths: tuple[int, int] | None = None  # input and output tokens, in place of the user's prompts and segments
    shared_prefix: float = 0.0
    label: str | None = None


@dataclass(frozen=True, kw_only=True)
class StageRun:
    """A stage's run, as it was stored."""

    entry: StageEntry
    table: Table
    manifest: Manifest
    timeline: Timeline | None = None

    @property
    def was_cut_off(self) -> bool:
        """Whether the sweep ended it as planned, with measured requests still open."""
        if self.entry.cut_s is None or self.manifest.ending is not RunEnding.INTERRUPTED:
            return False
        return (self.manifest.stopped_s or 0.0) >= self.entry.cut_s


class StagePace(msgspec.Struct, kw_only=True):
    """How fast a stage's requests were served, to plan later stages by. The last four need streamed replies."""

    reply_s: float  # the mean time of a request or a task, without its queueing
    first_token_s: float | None = None  # of the fastest request
    token_ms: float | None = None  # the mean time per output token
    decoding: float | None = None  # the mean number of requests that were past their first token
    ramp_s: float | None = None  # how long the server took to begin on the requests that were sent at the start


class SweepStage(msgspec.Struct, kw_only=True):
    """The result of one stage. Rates count tasks, if there are any. Only a latency stage has a verdict."""

    kind: SweepStageKind
    run: str  # its folder, inside the sweep's
    source: str  # `measured` or `simulated`
    label: str | None = None  # what a `fit` stage is for
    complete: bool  # it ran to its end, and its result counts
    wall_s: float
    load_s: float  # until its last request ended; the rest of wall_s went to starting and judging it
    window_s: float
    concurrency: int | None  # of a closed loop
    batch_size: int | None
    rate: float | None  # the requests a second that an open loop offered
    sent_rps: float  # the rate that was really sent
    ok: int
    failed: int
    still_streaming: int = 0  # of `ok`, those that the sweep cancelled
    failed_late: bool = False  # a reply failed after its first token
    throughput_rps: float
    throughput_low: float  # the lower end of the confidence interval of `throughput_rps`
    throughput_high: float  # the upper end
    rough: bool = False  # too short for its throughput to be the steady state's
    pace: StagePace
    output_tokens_per_s: float | None
    input_tokens_per_s: float | None
    spent_usd: float | None
    usd_each: float | None  # the cost of one request or task
    unsettled: int  # requests that were given up, and may be billed in full
    generator_saturated: bool  # the load generator did not deliver the load
    queue_growing: bool  # latency kept rising through the stage
    verdict: Verdict | None = None
    targets: list[Judgment] = []
    latency_ms: dict[str, Distribution] | None = None  # by metric, only for a `latency` stage
    missed_alone: list[str] = []  # targets that fail even with one request at a time on each replica
    warnings: list[Notice] = []
    started_unix: float | None = None
    run_label: str | None = None  # the name that --label gave the sweep
    disclosure: dict[str, DisclosedFact] = {}

    @property
    def failed_share(self) -> float:
        """The share of its requests that failed."""
        return self.failed / max(1, self.ok + self.failed)

    @property
    def latency_s(self) -> float:
        """The mean time of a request or a task with its queueing, to plan other stages by."""
        if self.latency_ms:
            return (self.latency_ms["e2e"].mean or 0.0) / 1000
        if not self.throughput_rps:
            return self.window_s
        return (self.concurrency or 1) / self.throughput_rps


def default_budget_s(stages: Sequence[SweepStage], min_requests: int) -> float:
    """Returns the time of 150 replies on end, or of 20 times the requests that a pass needs, within 5 to 10 minutes."""
    answered = [
        stage
        for stage in stages
        if stage.kind in (SweepStageKind.PROBE, SweepStageKind.SATURATION) and stage.complete and stage.ok
    ]
    if not answered:
        return MAX_DEFAULT_BUDGET_S
    loaded = [stage for stage in answered if stage.kind is SweepStageKind.SATURATION] or answered[-1:]
    wanted_s = _REPLIES_PER_BUDGET * max(stage.pace.reply_s for stage in loaded)
    if throughput := max(stage.throughput_rps for stage in loaded):
        wanted_s = max(wanted_s, _PASSES_PER_BUDGET * min_requests / throughput)
    return float(round(min(MAX_DEFAULT_BUDGET_S, max(MIN_DEFAULT_BUDGET_S, wanted_s)), -1))


def stage_overhead_s(stages: Sequence[SweepStage]) -> float:
    """Returns the time to start and judge a stage, which is seconds on a cluster. A probe's has one-off costs."""
    latest = [stage for stage in stages if stage.complete and stage.kind is not SweepStageKind.PROBE][-3:]
    return max([MIN_STAGE_OVERHEAD_S, *(stage.wall_s - stage.load_s for stage in latest)])


def time_spent_s(stages: Sequence[SweepStage], *kinds: SweepStageKind) -> float:
    """Returns the part of the budget that stages of these kinds have used."""
    return sum(stage.wall_s for stage in stages if stage.kind in kinds)


def summarize_stage(
    run: StageRun, targets: Sequence[Target], lengths: MeanLengths | None, adjust: Callable[[RunView], None] | None
) -> SweepStage:
    """Returns a stage's result. `adjust` may add what earlier stages showed of the server, before it is judged."""
    entry = run.entry
    is_latency_stage = entry.kind is SweepStageKind.LATENCY
    if entry.kind in (SweepStageKind.BATCH, SweepStageKind.FIT):
        lengths = None  # they do not send the workload's lengths
    manifest = msgspec.structs.replace(run.manifest, ending=RunEnding.COMPLETE) if run.was_cut_off else run.manifest
    observed = RunView(run.table, manifest, []).calls
    failed_late = _has_late_failures(run.table)
    completes_replies = entry.cut_s is not None and manifest.ending is RunEnding.COMPLETE and not failed_late

    table = _complete_open_replies(run.table) if completes_replies else run.table
    view = build_view(table, manifest, targets, run.timeline)
    if adjust is not None:
        adjust(view)
    summary = summarize_view(view, run.timeline)
    _withhold_for_open_replies(summary.targets, observed)
    explain_misses(summary.targets, view)

    latencies_s = _task_latencies_s(view.calls)
    pace = _measure_pace(observed, lengths, latencies_s)
    throughput = _measure_throughput(observed, lengths)
    rate = throughput.requests_per_s
    if entry.kind is SweepStageKind.PROBE and len(latencies_s):
        rate = Interval.exact(1 / pace.reply_s)
    rough = run.was_cut_off and observed.window_s[1] < STEADY_REPLIES * pace.reply_s

    # Behind a long queue, all that was served may have been sent in the warm-up.
    counts = _count_requests(summary, view.calls, observed, with_warmup=run.was_cut_off and not is_latency_stage)
    failed = counts.failed
    if not failed and manifest.ending is RunEnding.HOPELESS:
        failed = 1
    window_s = summary.throughput.window_s or 0.0
    sent = len(np.unique(observed.table["index"][observed.in_window]))
    load_s = round(float(observed.end_s.max(initial=0.0)), 3)

    spent_usd = summary.cost_usd.spent
    if spent_usd and completes_replies:  # only the tokens that came were paid for
        spent_usd = summarize(run.table, manifest, [], run.timeline).cost_usd.spent
    usd_each = summary.cost_usd.per_request
    if usd_each:
        usd_each *= float(view.calls.succeeded.sum() / max(1, len(latencies_s)))  # the calls of one task

    return SweepStage(
        kind=entry.kind,
        run=entry.folder,
        source=manifest.source,
        label=entry.label,
        complete=manifest.ending in (RunEnding.COMPLETE, RunEnding.HOPELESS) and not entry.void,
        wall_s=entry.wall_s or load_s,
        load_s=load_s,
        window_s=window_s,
        concurrency=manifest.settings.concurrency,
        batch_size=manifest.settings.batch_size,
        rate=manifest.settings.rate,
        sent_rps=round(sent / window_s, 6) if window_s else 0.0,
        ok=counts.ok,
        failed=failed,
        still_streaming=counts.streaming if completes_replies else 0,
        failed_late=failed_late,
        throughput_rps=round(rate.value, 6),
        throughput_low=round(rate.low, 6),
        throughput_high=round(rate.high, 6),
        rough=rough,
        pace=pace,
        output_tokens_per_s=throughput.output_tokens_per_s,
        input_tokens_per_s=throughput.input_tokens_per_s,
        spent_usd=spent_usd,
        usd_each=usd_each,
        unsettled=int((observed.cancelled | observed.table.ended_with(Failure.TIMEOUT)).sum()),
        generator_saturated=_is_generator_saturated(summary, manifest, is_open_loop=is_latency_stage),
        queue_growing=any(warning.code == "queue_growing" for warning in summary.warnings),
        verdict=overall_verdict(summary.targets) if is_latency_stage else None,
        targets=summary.targets if is_latency_stage else [],
        latency_ms=summary.latency_ms if is_latency_stage else None,
        missed_alone=[] if is_latency_stage else _find_missed_alone(summary.targets, rough=rough),
        warnings=summary.warnings,
        started_unix=summary.started_unix,
        run_label=summary.label,
        disclosure=summary.disclosure,
    )


class _StageCounts(NamedTuple):
    """The requests of a stage that succeeded, that failed, and that were still streaming."""

    ok: int
    failed: int
    streaming: int


def _count_requests(
    summary: Summary, judged: RequestSample, observed: RequestSample, *, with_warmup: bool
) -> _StageCounts:
    streaming = streaming_rows(observed.table)
    if with_warmup:
        failed = ~judged.succeeded & ~judged.cancelled
        return _StageCounts(int(judged.succeeded.sum()), int(failed.sum()), int(streaming.sum()))
    return _StageCounts(summary.requests.ok, summary.requests.failed or 0, int((streaming & observed.in_window).sum()))


def _withhold_for_open_replies(judgments: Sequence[Judgment], observed: RequestSample) -> None:
    """Withholds each verdict that would depend on the estimated end of a reply."""
    streaming = streaming_rows(observed.table) & observed.in_window
    if not streaming.any():
        return
    youngest_s = float(observed.table["e2e_ms"][streaming].min()) / 1000
    for judgment in judgments:
        target = judgment.parse_target()
        needed_s = min_reply_age_s(target)
        if needed_s is None or (needed_s > youngest_s and target.metric == "e2e"):
            judgment.withhold("the stage ended before its longest replies did; sweep with this target")


def _find_missed_alone(judgments: Sequence[Judgment], *, rough: bool) -> list[str]:
    """Returns the targets that a stage of single requests missed.

    A rough stage has too few requests for a verdict, but without contention their TTFT and TPOT are much alike.
    """
    missed = []
    for judgment in judgments:
        target = judgment.parse_target()
        exceeded = judgment.measured is not None and not target.is_met_by(judgment.measured)
        if judgment.verdict is Verdict.FAIL or (rough and exceeded and target.metric in _PER_TOKEN_METRICS):
            missed.append(judgment.full_name)
    return missed


def _is_generator_saturated(summary: Summary, manifest: Manifest, *, is_open_loop: bool) -> bool:
    """Returns whether the load generator fell behind. In a closed loop that matters only if it had no CPU left."""
    return summary.generator.saturated and (is_open_loop or (manifest.generator.peak_cpu or 0) > _SATURATED_CPU)


def _task_latencies_s(calls: RequestSample) -> Floats:
    """Returns the time of each request, or of each task with all its calls, that succeeded."""
    _, first_rows, task_of_row = np.unique(calls.table["index"], return_index=True, return_inverse=True)
    ends_s = np.zeros(len(first_rows))
    np.maximum.at(ends_s, task_of_row, calls.end_s)
    succeeded = np.bincount(task_of_row, ~calls.succeeded, len(first_rows)) == 0
    return np.asarray((ends_s - calls.table["start_s"][first_rows])[succeeded])


def _measure_pace(calls: RequestSample, lengths: MeanLengths | None, task_latencies_s: Floats) -> StagePace:
    table = calls.table
    has_tasks = not np.isnan(table["turn"]).all()
    if has_tasks:
        return StagePace(reply_s=_round_positive(task_latencies_s.mean() if len(task_latencies_s) else 0.0))
    mean_tokens = _mean_output_tokens(calls, lengths)
    token_ms = _mean_token_ms(table)
    if token_ms is None:
        return StagePace(reply_s=_round_positive(_unstreamed_reply_s(calls, mean_tokens)))

    begun = ~np.isnan(table["ttft_ms"]) & (calls.succeeded | calls.cancelled)
    ttft_s = table["ttft_ms"][begun] / 1000
    fastest_s = float(ttft_s.min())
    opens_s, closes_s = calls.window_s
    decoding_s = np.minimum(calls.end_s[begun], closes_s) - np.maximum(table["start_s"][begun] + ttft_s, opens_s)
    # The later requests of the first wave may have waited for a slot, so its first quarter stands for all of it.
    first_wave_s = ttft_s[: calls.manifest.settings.concurrency or 1]
    return StagePace(
        reply_s=_round_positive(fastest_s + token_ms / 1000 * max(0.0, mean_tokens - 1)),
        first_token_s=_round_positive(fastest_s),
        token_ms=_round_positive(token_ms),
        decoding=_round_positive(np.maximum(0, decoding_s).sum() / max(1e-6, closes_s - opens_s)),
        ramp_s=_round_positive(4 * (np.quantile(first_wave_s, 0.25) - first_wave_s.min())),
    )


def _unstreamed_reply_s(calls: RequestSample, mean_tokens: float) -> float:
    """Returns the time of a reply of the workload's mean length, from replies that arrived whole."""
    if not calls.succeeded.any():
        return 0.0
    tokens = np.fmax(1, calls.table["output_tokens"][calls.succeeded])
    scale = mean_tokens / tokens.mean() if tokens.max() > 1 else 1.0
    return float(_service_times_s(calls)[calls.succeeded].mean() * scale)


def _mean_output_tokens(calls: RequestSample, lengths: MeanLengths | None) -> float:
    """Returns the workload's mean output length, from as few requests as a probe has."""
    rows = calls.succeeded | calls.cancelled
    if not rows.any():
        return 1.0
    tokens = expected_tokens(calls.table)[rows]
    requested = np.nan_to_num(calls.table["asked_output_tokens"][rows])
    if lengths is None or not requested.any():
        return float(tokens.mean())
    return float(tokens.sum() / requested.sum() * lengths.output_tokens)


def _round_positive(value: float) -> float:
    return round(max(1e-6, float(value)), 6)


# Replies that the end of a stage cut off


def _has_late_failures(table: Table) -> bool:
    """Returns whether a reply failed after it had begun. Open replies then cannot be taken for successes."""
    failed = np.isin(table["error"], [column_code(failure) for failure in _LATE_FAILURES])
    return bool((failed & ~np.isnan(table["ttft_ms"])).any())


def min_reply_age_s(target: Target) -> float | None:
    """Returns how long a reply must run before it is known which side of the limit it is on. None if it must end."""
    if target.scope is not None:
        return None
    if target.name == "errors":
        return 0.0
    if target.metric == "ttft":
        return target.limit / 1000
    if target.metric in ("tpot", "itl") and target.statistic is not Statistic.MAX:
        return 0.0
    if target.metric == "e2e" and target.statistic is Statistic.PERCENTILE:
        return target.limit / 1000
    return None


def _mean_token_ms(table: Table) -> float | None:
    """Returns the mean time from one token to the next, or None if no reply had two."""
    rows = (table.ended_with(None) | streaming_rows(table)) & (table["gap_count"] > 0)
    if not rows.any():
        return None
    steps = np.maximum(delivered_tokens(table)[rows] - 1, table["gap_count"][rows])
    return float(table["gap_sum_ms"][rows].sum() / steps.sum())


def _complete_open_replies(table: Table) -> Table:
    """Returns a table in which each open reply goes on at its measured TPOT to its expected length, and succeeds."""
    rows = streaming_rows(table)
    if not rows.any():
        return table
    expected = np.round(expected_tokens(table))
    measured_tpot_ms = table["gap_sum_ms"] / np.maximum(1, delivered_tokens(table) - 1)
    tpot_ms = np.where(table["gap_count"] > 0, measured_tpot_ms, _mean_token_ms(table) or 0.0)
    decoding_ms = tpot_ms * np.maximum(0, expected - 1)
    projected = {
        "error": np.zeros(len(table)),
        "tokens_estimated": np.zeros(len(table)),
        "input_tokens": np.fmax(table["input_tokens"], table["asked_input_tokens"]),
        "output_tokens": expected,
        "gap_sum_ms": decoding_ms,
        "e2e_ms": np.maximum(table["e2e_ms"], table["ttft_ms"] + decoding_ms),
    }
    cache_known = table.ended_with(None) & ~np.isnan(table["cached_tokens"]) & (table["input_tokens"] > 0)
    if cache_known.any():
        cached_share = table["cached_tokens"][cache_known].sum() / table["input_tokens"][cache_known].sum()
        projected["cached_tokens"] = np.round(cached_share * projected["input_tokens"])
    columns = {name: np.where(rows, values, table[name]) for name, values in projected.items()}
    return replace(table, columns=table.columns | columns)


# Throughput


class _DeliveredThroughput(NamedTuple):
    """The throughput inside a window. Where there are tasks, `requests_per_s` counts tasks."""

    requests_per_s: Interval
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class _WorkRate(NamedTuple):
    """One kind of work: its rate in each slice, and its mean for a request with that mean's relative error."""

    per_s: Floats
    mean: float
    error: float


def _measure_throughput(sample: RequestSample, lengths: MeanLengths | None) -> _DeliveredThroughput:
    """Returns the throughput from the work that was delivered. Without `lengths`, the sample stands for the load."""
    opens_s, closes_s = sample.window_s
    delivering = sample.succeeded | streaming_rows(sample.table)
    if closes_s <= opens_s or not delivering.any():
        return _DeliveredThroughput(Interval.exact(0.0))
    edges_s = np.linspace(opens_s, closes_s, _SECTIONS * _SLICES_PER_SECTION + 1)
    kinds = _kinds_of_work(sample, _work_per_slice(sample, delivering, edges_s), lengths)
    if not kinds:
        return _DeliveredThroughput(Interval.exact(0.0))
    rate = _steadiest_blend(list(kinds.values()))

    def tokens_per_s(name: str) -> float | None:
        if name not in kinds:
            return None
        return round(min(float(kinds[name].per_s.mean()), rate.value * kinds[name].mean), 3)

    return _DeliveredThroughput(rate, tokens_per_s("input"), tokens_per_s("output"))


def _service_times_s(sample: RequestSample) -> Floats:
    """Returns each request's time without its queueing, for replies that arrive whole, going by the fastest ones."""
    times_s = sample.table["e2e_ms"] / 1000
    if not sample.succeeded.any():
        return times_s
    tokens = np.fmax(1, sample.table["output_tokens"])
    token_s = float(np.quantile((times_s / tokens)[sample.succeeded], _UNQUEUED_SHARE))
    return np.minimum(times_s, token_s * tokens)


def _work_per_slice(sample: RequestSample, delivering: Mask, edges_s: Floats) -> dict[str, Floats]:
    """Returns the rate of each kind of work in each slice."""
    table = sample.table
    inputs = _input_tokens(sample)
    outputs = delivered_tokens(table)
    streamed = (table["gap_count"] > 0) | streaming_rows(table)
    begins_s = np.where(streamed, table["start_s"] + table["ttft_ms"] / 1000, sample.end_s - _service_times_s(sample))
    ends_s = np.where(streamed, begins_s + table["gap_sum_ms"] / 1000, sample.end_s)
    work = np.column_stack([sample.succeeded, inputs, outputs, _context_tokens(inputs, outputs)])
    totals = []
    for edge_s in edges_s:
        total = (delivering & (ends_s < edge_s)) @ work
        across = delivering & (begins_s < edge_s) & (ends_s >= edge_s)
        streams = across & streamed
        tokens = outputs[streams] * _share_of_events(sample, streams, edge_s - begins_s[streams])
        total += [0.0, inputs[streams].sum(), tokens.sum(), _context_tokens(inputs[streams], tokens).sum()]
        unstreamed = across & ~streamed
        total += (edge_s - begins_s[unstreamed]) / (ends_s - begins_s)[unstreamed] @ work[unstreamed]
        totals.append(total)
    per_s = np.diff(totals, axis=0) / (edges_s[1] - edges_s[0])
    return dict(zip(("requests", "input", "output", "context"), per_s.T, strict=True))


def _share_of_events(sample: RequestSample, rows: Mask, after_s: Floats) -> Floats:
    """Returns the share of each reply's output events that had come this long after its first."""
    events = sample.table["gap_count"][rows] + 1
    return np.asarray(np.clip(count_events_before(sample.table, rows, after_s), 1, events) / events)


def _kinds_of_work(
    sample: RequestSample, per_s: dict[str, Floats], lengths: MeanLengths | None
) -> dict[str, _WorkRate]:
    """Returns the kinds of work that the sample has any of, each with its mean for a request."""
    table = sample.table
    rows = sample.succeeded | sample.cancelled  # chosen by when they were sent, so not by their length
    inputs = _input_tokens(sample)[rows]
    outputs = expected_tokens(table)[rows]
    contexts = _context_tokens(inputs, outputs)
    if lengths is None:
        _, arrivals = np.unique(table["index"][rows], return_inverse=True)
        counted = {"requests": np.ones(len(inputs)), "input": inputs, "output": outputs, "context": contexts}
        means = {
            name: _mean_with_error(np.asarray(np.bincount(arrivals, values), np.float64))
            for name, values in counted.items()
        }
    else:
        requested_inputs = np.nan_to_num(table["asked_input_tokens"][rows])
        requested_outputs = np.nan_to_num(table["asked_output_tokens"][rows])
        means = {
            "requests": (1.0, 0.0),
            "input": _corrected_mean(inputs, requested_inputs, lengths.input_tokens),
            "output": _corrected_mean(outputs, requested_outputs, lengths.output_tokens),
            "context": _corrected_mean(contexts, _context_tokens(requested_inputs, requested_outputs), lengths.context),
        }
    return {
        name: _WorkRate(per_s[name], mean, error)
        for name, (mean, error) in means.items()
        if mean > 0 and per_s[name].sum() > 0
    }


def _input_tokens(sample: RequestSample) -> Floats:
    """Returns each request's input tokens. A cancelled one has no count, so it is scaled like the whole replies."""
    table = sample.table
    counted = np.nan_to_num(table["input_tokens"])
    requested = np.nan_to_num(table["asked_input_tokens"])
    ratio = 1.0
    if requested[sample.succeeded].sum() > 0:
        ratio = float(counted[sample.succeeded].sum() / requested[sample.succeeded].sum())
    return np.where(sample.cancelled, requested * ratio, counted)


def _context_tokens(input_tokens: Floats, output_tokens: Floats) -> Floats:
    """Returns the tokens before each output token, summed over a reply."""
    return input_tokens * output_tokens + output_tokens**2 / 2


def _mean_with_error(values: Floats) -> tuple[float, float]:
    """Returns the mean and its relative standard error."""
    mean = float(values.mean())
    if mean <= 0:
        return 0.0, 0.0
    return mean, float(values.std()) / math.sqrt(len(values)) / mean


def _corrected_mean(counted: Floats, requested: Floats, workload_mean: float) -> tuple[float, float]:
    """Returns the mean and its error, corrected for a sample that requested more or less than the workload does."""
    if not requested.any() or not counted.any():
        return _mean_with_error(counted)
    slope = float(counted.sum() / requested.sum())
    if len(requested) >= _MIN_REQUESTS_FOR_SLOPE and requested.std() > 0.01 * requested.mean():
        slope = max(0.0, float(np.cov(requested, counted)[0, 1] / requested.var(ddof=1)))
    return _mean_with_error(counted + slope * (workload_mean - requested))


def _steadiest_blend(kinds: list[_WorkRate]) -> Interval:
    """Returns the rate of requests by the blend of these kinds of work that varies least between slices."""
    rates = np.column_stack([kind.per_s / kind.mean for kind in kinds])
    weights = nnls(rates, np.ones(len(rates)))[0]
    weights /= weights.sum()
    value, _, high = rate_interval((rates @ weights).reshape(_SECTIONS, -1).mean(axis=1))
    length_error = float(weights @ [kind.error for kind in kinds])
    # Where the blended rates still differ, the result is only as good as their weights.
    blend_error = _WEIGHT_ERROR * float(weights @ np.abs(rates.mean(axis=0) - value))
    margin = math.hypot(high - value, 2 * length_error * value, blend_error, _MIN_RELATIVE_ERROR * value)
    return Interval(value, max(0.0, value - margin), value + margin)
