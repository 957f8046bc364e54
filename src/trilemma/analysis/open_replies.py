"""Measures a run that was cut off while replies were still streaming, as a sweep's stages are.

The last few of many heavy-tailed replies can take longer than the stage itself, so a sweep cancels them. Their TTFT and
TPOT were measured. Only their length is unknown, and the first half of this module estimates it. Leaving them out would
favour short replies.

The second half measures throughput. Counting the requests that end would favour short replies too, since those end
first. So four kinds of work are counted, each when it was delivered: requests, input tokens, output tokens, and the
context that each output token attends to. Each, divided by its mean for a request of the whole workload, is a rate of
requests. In the steady state they all agree. Before it they do not, but a busy server spends its time on some fixed
blend of them, so that blend is steady from the start. It is found as the one that varies least from one slice of the
window to the next. The result always lies between rates that were really delivered, and queueing earns nothing.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from trilemma.analysis.sample import RequestSample
from trilemma.analysis.statistics import Interval, rate_interval
from trilemma.analysis.targets import Statistic, Target
from trilemma.records.record import Failure, Phase
from trilemma.records.storage import MeanLengths
from trilemma.records.table import Floats, Mask, Table, column_code

_LIMIT_TOLERANCE = 0.1  # a reply within this share of the requested length ran to its limit
_TAIL_POINTS = 400
_LATE_FAILURES = (Failure.CUT, Failure.STREAM_ERROR, Failure.TIMEOUT, Failure.TOO_LARGE)

_SECTIONS = 10
_SLICES_PER_SECTION = 4
_MIN_RELATIVE_ERROR = 0.005
_WEIGHT_ERROR = 0.5  # how wrong the weights of the blend may be
_UNQUEUED_SHARE = 0.1  # the fastest share of requests, whose time is taken to hold no queueing
_MIN_REQUESTS_FOR_SLOPE = 5


def streaming_rows(table: Table) -> Mask:
    """Returns the open replies, which are the requests that were cancelled after their first token."""
    return table.ended_with(Failure.CANCELLED) & ~np.isnan(table["ttft_ms"])


def has_late_failures(table: Table) -> bool:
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


def delivered_tokens(table: Table) -> Floats:
    """Returns the output tokens that each request received.

    A server reports its count only at the end, so an open reply has as many tokens in each event as whole ones had.
    """
    succeeded = table.ended_with(None)
    events = table["gap_count"] + 1
    counted = succeeded & (table["gap_count"] > 0) & (table["output_tokens"] > 0)
    tokens_per_event = 1.0
    if counted.any():
        tokens_per_event = float(table["output_tokens"][counted].sum() / events[counted].sum())
    tokens = np.where(succeeded, np.nan_to_num(table["output_tokens"]), 0.0)
    return np.where(streaming_rows(table), events * tokens_per_event, tokens)


def expected_tokens(table: Table) -> Floats:
    """Returns each request's output length. A cancelled one gets the mean of the replies that came at least as far.

    That is the Kaplan-Meier estimate of when the model stops by itself, capped at the request's length limit.
    """
    tokens = delivered_tokens(table)
    succeeded = table.ended_with(None)
    cancelled = table.ended_with(Failure.CANCELLED)
    if not cancelled.any():
        return tokens
    limits = np.nan_to_num(table["asked_output_tokens"])
    stopped = succeeded & (tokens < (1 - _LIMIT_TOLERANCE) * limits)
    if (succeeded & (tokens > (1 + _LIMIT_TOLERANCE) * limits + 2)).any():  # the server ignores the limit
        stopped = succeeded
        limits = np.full(len(table), 4 * tokens.max())
    limits = np.maximum(limits, tokens)
    if not stopped.any():
        return np.where(cancelled, limits, tokens)
    grid, survival = _survival_curve(tokens[succeeded | cancelled], tokens[stopped], float(limits.max()))
    area = np.concatenate([[0.0], np.cumsum(survival[:-1] * np.diff(grid))])
    remaining = np.interp(limits, grid, area) - np.interp(tokens, grid, area)
    reached = survival[np.searchsorted(grid, tokens, side="right") - 1]
    return np.where(cancelled, tokens + remaining / np.maximum(reached, 1e-9), tokens)


def _survival_curve(reached: Floats, stops: Floats, longest: float) -> tuple[Floats, Floats]:
    """Returns lengths, and the share of replies that go on past each. Beyond all data, they stop at the mean rate."""
    lengths, counts = np.unique(stops, return_counts=True)
    at_risk = len(reached) - np.searchsorted(np.sort(reached), lengths)
    survival = np.cumprod(1 - counts / at_risk)
    beyond = np.linspace(reached.max(), max(longest, reached.max() + 1), _TAIL_POINTS)
    tail = survival[-1] * np.exp(-(beyond - beyond[0]) * len(stops) / max(1.0, reached.sum()))
    return np.concatenate([[0.0], lengths, beyond]), np.concatenate([[1.0], survival, tail])


def mean_token_ms(table: Table) -> float | None:
    """Returns the mean time from one token to the next, or None if no reply had two."""
    rows = (table.ended_with(None) | streaming_rows(table)) & (table["gap_count"] > 0)
    if not rows.any():
        return None
    steps = np.maximum(delivered_tokens(table)[rows] - 1, table["gap_count"][rows])
    return float(table["gap_sum_ms"][rows].sum() / steps.sum())


def complete_open_replies(table: Table) -> Table:
    """Returns a table in which each open reply goes on at its measured TPOT to its expected length, and succeeds."""
    rows = streaming_rows(table)
    if not rows.any():
        return table
    expected = np.round(expected_tokens(table))
    measured_tpot_ms = table["gap_sum_ms"] / np.maximum(1, delivered_tokens(table) - 1)
    tpot_ms = np.where(table["gap_count"] > 0, measured_tpot_ms, mean_token_ms(table) or 0.0)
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


def end_window_at_first_open_reply(table: Table) -> Table:
    """Returns a table for a fit, which needs whole replies. Of those sent after an open one, only short ones ended."""
    cancelled = table.ended_with(Failure.CANCELLED)
    measured = table.in_phase(Phase.MEASURE)
    if not (cancelled & measured).any():
        return table
    later = measured & (table["start_s"] >= table["start_s"][cancelled & measured].min())
    changed = {
        "phase": np.where(later, column_code(Phase.COOLDOWN), table["phase"]),
        "output_tokens": np.where(cancelled, np.round(expected_tokens(table)), table["output_tokens"]),
    }
    return replace(table, columns=table.columns | changed)


class DeliveredThroughput(NamedTuple):
    """The throughput inside a window. Where there are tasks, `requests_per_s` counts tasks."""

    requests_per_s: Interval
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class _WorkRate(NamedTuple):
    """One kind of work: its rate in each slice, and its mean for a request with that mean's relative error."""

    per_s: Floats
    mean: float
    error: float


def measure_throughput(sample: RequestSample, lengths: MeanLengths | None) -> DeliveredThroughput:
    """Returns the throughput from the work that was delivered. Without `lengths`, the sample stands for the load."""
    opens_s, closes_s = sample.window_s
    delivering = sample.succeeded | streaming_rows(sample.table)
    if closes_s <= opens_s or not delivering.any():
        return DeliveredThroughput(Interval.exact(0.0))
    edges_s = np.linspace(opens_s, closes_s, _SECTIONS * _SLICES_PER_SECTION + 1)
    kinds = _kinds_of_work(sample, _work_per_slice(sample, delivering, edges_s), lengths)
    if not kinds:
        return DeliveredThroughput(Interval.exact(0.0))
    rate = _steadiest_blend(list(kinds.values()))

    def tokens_per_s(name: str) -> float | None:
        if name not in kinds:
            return None
        return round(min(float(kinds[name].per_s.mean()), rate.value * kinds[name].mean), 3)

    return DeliveredThroughput(rate, tokens_per_s("input"), tokens_per_s("output"))


def service_times_s(sample: RequestSample) -> Floats:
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
    begins_s = np.where(streamed, table["start_s"] + table["ttft_ms"] / 1000, sample.end_s - service_times_s(sample))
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
    counts = sample.table["gap_count"][rows].astype(np.int64)
    clock_us = np.concatenate([[0.0], np.cumsum(sample.table.gaps_of(rows), dtype=np.float64)])
    firsts = np.cumsum(counts) - counts
    passed = np.searchsorted(clock_us, clock_us[firsts] + after_s * 1e6) - firsts
    return np.asarray(np.clip(passed, 1, counts + 1) / (counts + 1))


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
