"""The load generator's own delays: whether it kept up, and how far its timing error may have moved a figure.

Both are judged from the records alone, so that `report` agrees with `bench`. Being late now and then happens on any
machine, and only widens intervals. A run has no verdict if the load was not delivered.

A record bounds the delays. An event that was read late truly came earlier, by at most its read delay (`blur_ms`). A
request that left late would have been answered later, counted from when it was due, by at most its send lag. It also
crowded the requests just after it, so those may have waited longer than they would have.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trilemma.analysis.sample import RequestSample, metric_scale
from trilemma.analysis.statistics import Distribution, Interval, SortedValues, describe_column, percentile, rank
from trilemma.analysis.targets import LATENCIES, METRICS, PER_SECOND, Statistic, Target
from trilemma.records.manifest import NodeEntry, Notice
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask
from trilemma.units import counted, format_ms, format_share

GENERATOR_SATURATED = "generator_saturated"
TIMING_TOLERANCE_MS = 1.0

_TOLERANCE_SHARE = 0.01
_MAX_SEND_LAG_MS = {0.95: 10.0, 0.99: 100.0}  # by percentile
_WATCHED_PERCENTILES = (0.5, 0.9, 0.99)
_MIN_LATE_REQUESTS = 10  # fewer than this is one hiccup
_MAX_LATE_READ_SHARE = 0.05
_MAX_UNDELIVERED_SHARE = 0.05
_MAX_AMBIGUOUS_SHARE = 0.01
_ROWS_PER_CHUNK = 20_000
_ERROR_CUTS = 2 ** np.arange(0.5, 12, 0.5)  # divisors of the largest error
_TIE_TOLERANCE = 1e-6
_RANK_DEVIATIONS = 3


class GeneratorHealth(msgspec.Struct):
    """Whether the load generator delivered the load, and timed it well."""

    saturated: bool  # it did not deliver the load
    timestamps: str | None  # what timed the replies: `kernel` or `clock`
    workers: int  # the processes that sent the load
    peak_cpu: float | None  # the busiest worker's share of one core
    late_reads: int  # output events that were read too late to be timed exactly
    send_lag_ms: Distribution  # how late it sent requests, which is never added to a latency
    held_ms: Distribution  # the wait for --max-in-flight, or in a gateway's queue
    late: bool = False  # its delays may have moved a figure of the latency table
    machine_busy: float | None = None  # the share of its machine's CPU time that was in use
    nodes: list[NodeEntry] = []  # its machines, with --ray


class GeneratorProblems(NamedTuple):
    """The evidence, in words, that the load was not delivered and that the generator was late."""

    undelivered: list[str]
    late: list[str]


def check_generator(sample: RequestSample) -> GeneratorProblems:
    """Returns what the records show to have gone wrong in the generator."""
    late_sends = _check_late_sends(sample)
    undelivered = [_check_sockets(sample), _check_shortfall(sample) if late_sends else None]
    late = [late_sends, _check_late_first_reads(sample), _check_late_reads(sample)]
    return GeneratorProblems(list(filter(None, undelivered)), list(filter(None, late)))


def summarize_generator(sample: RequestSample, problems: GeneratorProblems) -> GeneratorHealth:
    """Returns the generator's part of a summary."""
    generator = sample.manifest.generator
    table = sample.table
    return GeneratorHealth(
        saturated=bool(problems.undelivered),
        late=bool(problems.late),
        timestamps=generator.timestamps,
        workers=generator.workers,
        peak_cpu=generator.peak_cpu,
        nodes=generator.nodes,
        late_reads=int(table["blurred_events"][sample.in_window].sum()),
        send_lag_ms=describe_column(table["send_lag_ms"][sample.in_window]),
        held_ms=describe_column(table["held_ms"][sample.in_window]),
    )


def generator_warnings(sample: RequestSample, problems: GeneratorProblems) -> Iterator[Notice]:
    """Warns if the generator fell behind or was late, or if its clock was set."""
    evidence = "; ".join([*problems.undelivered, *problems.late])
    if problems.undelivered:
        yield Notice(
            GENERATOR_SATURATED,
            f"The load generator could not keep up: {evidence}. The load was not delivered, so there is no verdict. "
            f"{_how_to_keep_up(sample)}, or lower the load.",
        )
    elif problems.late:
        yield Notice(
            GENERATOR_SATURATED,
            f"The load generator was late at times: {evidence}. The latency table includes that delay, and the "
            f"targets' intervals allow for it. {_how_to_keep_up(sample)}, or lower the load.",
        )
    if steps := sample.manifest.generator.clock_steps:
        message = f"The system clock was set {counted(steps, 'time')}; reads at those moments were timed without it."
        yield Notice("clock_stepped", message)


def _how_to_keep_up(sample: RequestSample) -> str:
    generator = sample.manifest.generator
    if sample.settings.function:
        return "A function shares the interpreter with it; serve the function over HTTP"
    if generator.cores is not None and generator.workers < generator.cores:
        return f"Try --workers {generator.cores}"
    return "Add nodes to the cluster" if generator.nodes else "Use a machine with more free cores"


def _check_sockets(sample: RequestSample) -> str | None:
    count = int((sample.table.ended_with(Failure.GENERATOR) & sample.sent).sum())
    return f"it had no file or port left for {counted(count, 'request')} (see ulimit -n)" if count else None


def _check_shortfall(sample: RequestSample) -> str | None:
    """A closed loop loses the time that its clients stand idle. An open one loses what it never catches up on."""
    lags_ms = sample.table["send_lag_ms"][sample.in_window]
    if sample.manifest.settings.concurrency:
        lost_share = float(lags_ms.sum() / (lags_ms.sum() + sample.table["e2e_ms"][sample.in_window].sum()))
    else:
        start_s, end_s = sample.window_s
        behind_ms = percentile(np.sort(lags_ms), 0.95)
        lost_share = min(1.0, behind_ms / max(1.0, (end_s - start_s) * 1000))
    if lost_share <= _MAX_UNDELIVERED_SHARE:
        return None
    return f"it fell {format_share(lost_share, 2)} short of the load that was asked for"


def _check_late_sends(sample: RequestSample) -> str | None:
    lags_ms = np.sort(sample.table["send_lag_ms"][sample.in_window])
    for share, limit_ms in _MAX_SEND_LAG_MS.items():
        if (lags_ms > limit_ms).sum() >= _MIN_LATE_REQUESTS and percentile(lags_ms, share) > limit_ms:
            return f"{1 - share:.0%} of the requests left at least {format_ms(percentile(lags_ms, share))} late"
    return None


def _check_late_first_reads(sample: RequestSample) -> str | None:
    delays_ms = sample.table["ttft_blur_ms"][sample.ok]
    if np.count_nonzero(delays_ms) < _MIN_LATE_REQUESTS:
        return None
    measured_ms = sample.first_output_ms[sample.ok]
    latest_ms = np.sort(measured_ms)
    earliest_ms = np.sort(np.maximum(0, measured_ms - delays_ms))
    for share in _WATCHED_PERCENTILES:
        figure_ms = percentile(latest_ms, share)
        error_ms = figure_ms - percentile(earliest_ms, share)
        if error_ms > _tolerance_ms(figure_ms):
            return f"up to {format_ms(error_ms)} of the p{share * 100:.0f} TTFT may be its own delay"
    return None


def _check_late_reads(sample: RequestSample) -> str | None:
    late_rows = np.flatnonzero(sample.ok & (sample.table["blurred_events"] > 0))
    if len(late_rows) < _MIN_LATE_REQUESTS:
        return None
    gaps_us = sample.sorted_values("itl")
    if not len(gaps_us):
        return None
    late_events = float(sample.table["blurred_events"][late_rows].sum())
    late_share = format_share(min(1.0, late_events / len(gaps_us)), 2)
    evidence = f"it read {late_share} of the tokens late, so their timings are unreliable"
    if late_events > _MAX_LATE_READ_SHARE * len(gaps_us):
        return evidence
    for share in _WATCHED_PERCENTILES:
        # The true percentile is within tolerance if enough gaps would be above this floor even without the delays.
        figure_ms = percentile(gaps_us, share) / 1000
        floor_us = np.float32((figure_ms - _tolerance_ms(figure_ms)) * 1000)
        spare_gaps = rank(len(gaps_us), share) - 1 - int(gaps_us.searchsorted(floor_us))
        if floor_us <= 0 or spare_gaps >= late_events:
            continue
        if spare_gaps < _count_lifted_gaps(sample, late_rows, float(floor_us)):
            return evidence
    return None


def _count_lifted_gaps(sample: RequestSample, late_rows: NDArray[np.intp], floor_us: float) -> int:
    """Returns how many gaps may be above the floor only because a read was late."""
    table = sample.table
    lifted = 0
    for first in range(0, len(late_rows), _ROWS_PER_CHUNK):
        rows = np.zeros(len(table), np.bool_)
        rows[late_rows[first : first + _ROWS_PER_CHUNK]] = True
        request_of_gap = np.repeat(np.arange(rows.sum()), table["gap_count"][rows].astype(np.int64))
        gaps_us = table.gaps_of(rows)
        shortest_us = gaps_us - table["blur_ms"][rows][request_of_gap] * 1000
        maybe_lifted = (gaps_us >= floor_us) & (shortest_us < floor_us)
        counts = np.bincount(request_of_gap[maybe_lifted], minlength=int(rows.sum()))
        lifted += int(np.minimum(counts, table["blurred_events"][rows]).sum())
    return lifted


def _tolerance_ms(figure_ms: float) -> float:
    return max(TIMING_TOLERANCE_MS, _TOLERANCE_SHARE * figure_ms)


class _TimingErrors(NamedTuple):
    """For each request, `counts` of its values may each be off by up to `sizes_ms`, in one direction."""

    sizes_ms: Floats
    counts: Floats


def widen_for_timing_error(interval: Interval, sample: RequestSample, target: Target) -> Interval:
    """Returns the interval, widened by the furthest that the generator's delays could have moved the figure."""
    if target.unit is PER_SECOND:
        return _widen_throughput(interval, sample)
    if target.metric not in LATENCIES:
        return interval
    ordered = sample.sorted_values(target.metric)
    if not len(ordered):
        return interval

    rows = sample.ok & ~np.isnan(sample.per_request(target.metric))
    counts = np.ones(int(rows.sum()))
    if target.metric == "itl":  # a late event lengthens the gap before it, and shortens the one after
        counts = np.fmin(sample.table["blurred_events"], sample.table["gap_count"])[rows]
    too_long_ms, too_short_ms = _error_sizes_ms(sample, target.metric)
    too_long = _TimingErrors(too_long_ms[rows], counts)
    too_short = _TimingErrors(too_short_ms[rows], counts)

    if target.statistic is Statistic.MEAN:
        values_in_mean = len(ordered) * target.share
        low = interval.low - float(too_long.sizes_ms @ counts) / values_in_mean
        high = interval.high + float(too_short.sizes_ms @ counts) / values_in_mean
    else:
        low = _shift_percentile(interval.low, ordered, target, too_long, direction=-1)
        high = _shift_percentile(interval.high, ordered, target, too_short, direction=1)
    return interval.extended(max(0.0, low), high)


def ambiguous_requests(sample: RequestSample, target: Target) -> Mask:
    """Returns the requests whose true latency may lie on either side of a target's limit."""
    too_long_ms, too_short_ms = _error_sizes_ms(sample, target.metric)
    latencies_ms = sample.per_request(target.metric)
    return (latencies_ms - too_long_ms < target.limit) & (latencies_ms + too_short_ms > target.limit)


def is_limit_ambiguous(sample: RequestSample, target: Target) -> bool:
    """Returns whether the generator's delays could put more than a few successes on the other side of a limit."""
    ambiguous = sample.ok & ambiguous_requests(sample, target)
    return bool(ambiguous.sum() > _MAX_AMBIGUOUS_SHARE * sample.ok.sum())


def _error_sizes_ms(sample: RequestSample, metric: str) -> tuple[Floats, Floats]:
    """Returns by how much each request's latency may be too long, and by how much too short."""
    table = sample.table
    read_delay_ms = table["blur_ms"]
    first_read_delay_ms = table["ttft_blur_ms"]
    if metric == "itl":
        return read_delay_ms, read_delay_ms
    if metric == "tpot":
        gap_counts = np.fmax(1, table["gap_count"])
        return read_delay_ms / gap_counts, np.minimum(read_delay_ms, first_read_delay_ms) / gap_counts
    delay_ms = first_read_delay_ms if metric == "ttft" else np.maximum(first_read_delay_ms, read_delay_ms)
    too_long_ms = delay_ms + _crowding_ms(sample)
    if METRICS[metric].includes_queue_wait:
        return too_long_ms, table["send_lag_ms"]
    return too_long_ms, table["send_lag_ms"] + delay_ms  # it may start at an event that was read late


def _crowding_ms(sample: RequestSample) -> Floats:
    """Returns the wait that late sends may have added to each request.

    The requests that were due in a pause leave together, and their backlog lasts about as long as the pause did.
    """
    starts_ms = sample.table["start_s"] * 1000
    lags_ms = sample.table["send_lag_ms"]
    if not lags_ms.any() or np.isnan(starts_ms).any():
        return lags_ms
    crowding_ms: Floats = np.maximum.accumulate(starts_ms + lags_ms) - starts_ms
    return crowding_ms


def _shift_percentile(
    bound_ms: float, ordered: SortedValues, target: Target, errors: _TimingErrors, *, direction: int
) -> float:
    """Returns the furthest that the errors can move one end of a percentile's interval, up for 1 and down for -1.

    For any size, the errors up to it move the percentile by at most that size, and each larger one by at most one
    rank. Every such cut gives a bound, so the tightest of them holds.
    """
    max_error_ms = float(errors.sizes_ms[errors.counts > 0].max(initial=0.0))
    if not max_error_ms or math.isinf(bound_ms):
        return bound_ms
    scale = metric_scale(target.metric)
    position = _locate_bound(bound_ms / scale, ordered, target.share, direction)
    shift_ms = max_error_ms
    for cut_ms in (0.0, *(max_error_ms / _ERROR_CUTS)):
        shifted_position = position + direction * int(errors.counts[errors.sizes_ms > cut_ms].sum())
        if 0 <= shifted_position < len(ordered):
            by_rank_ms = max(0.0, direction * (float(ordered[shifted_position]) * scale - bound_ms))
            shift_ms = min(shift_ms, by_rank_ms + cut_ms)
    return bound_ms + direction * shift_ms


def _locate_bound(bound: float, ordered: SortedValues, share: float, direction: int) -> int:
    """Returns the position of an interval's end among the values. Among ties, it is that of the order statistic."""
    count = len(ordered)
    first_tie = int(ordered.searchsorted(np.float32(bound * (1 - _TIE_TOLERANCE))))
    last_tie = int(ordered.searchsorted(np.float32(bound * (1 + _TIE_TOLERANCE)))) - 1
    if last_tie < first_tie:
        return last_tie if direction > 0 else first_tie
    rank_offset = _RANK_DEVIATIONS * math.sqrt(count * share * (1 - share)) + 1
    expected = round(count * share + direction * rank_offset)
    return min(last_tie, max(first_tie, expected))


def _widen_throughput(interval: Interval, sample: RequestSample) -> Interval:
    """A closed loop's clients stand idle while the generator is late, so the server could have done that much more."""
    table = sample.table
    busy_ms = float(table["e2e_ms"][sample.sent].sum())
    if not sample.manifest.settings.concurrency or not busy_ms:
        return interval
    delays_ms = table["send_lag_ms"] + np.maximum(table["blur_ms"], table["ttft_blur_ms"])
    idle_ms = float(delays_ms[sample.sent].sum())
    return interval.extended(interval.value, interval.high * (1 + idle_ms / busy_ms))
