"""A stage's throughput in requests a second, from the work that the server delivered inside its window.

Counting the requests that end would favour short replies, which end first. So four kinds of work are counted, each
when it was delivered: output tokens, input tokens, the context that each output token attends to, and requests. Each,
divided by its mean for a request of the whole workload, is a rate of requests. In the steady state they all agree.
Before it they do not, but a busy server spends its time on some fixed blend of them, so that blend is steady from the
start. It is found as the one that varies least from one slice of the window to the next. The result always lies
between rates that were really delivered, and time spent in a queue earns nothing.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from trilemma.judge.intervals import Interval, rate_interval
from trilemma.judge.sample import Sample
from trilemma.plan.open_replies import delivered_tokens, expected_tokens, streaming_rows
from trilemma.records.sweeps import MeanLengths
from trilemma.records.table import Floats, Mask

_SECTIONS, _SLICES_PER_SECTION = 10, 4
_LEAST_ERROR = 0.005
_DOUBT_OF_WEIGHTS = 0.5
_UNQUEUED = 0.1  # the quickest share of requests, whose time is taken to hold no queueing
_FEWEST_FOR_A_SLOPE = 5


class Delivered(NamedTuple):
    """Where there are tasks, `requests_per_s` counts tasks."""

    requests_per_s: Interval
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class _Work(NamedTuple):
    """One kind of work: its rate in each slice, and its mean for a request with that mean's relative error."""

    per_s: Floats
    mean: float
    error: float


def delivered(sample: Sample, lengths: MeanLengths | None) -> Delivered:
    """Without `lengths`, the requests that this stage sent stand for the workload."""
    opens, closes = sample.window_s
    delivering = sample.succeeded | streaming_rows(sample.table)
    if closes <= opens or not delivering.any():
        return Delivered(Interval(0.0, 0.0, 0.0))
    edges = np.linspace(opens, closes, _SECTIONS * _SLICES_PER_SECTION + 1)
    kinds = _kinds_of_work(sample, _work_done(sample, delivering, edges), lengths)
    if not kinds:
        return Delivered(Interval(0.0, 0.0, 0.0))
    rate = _steadiest_blend(list(kinds.values()))

    def tokens_per_s(name: str) -> float | None:
        if name not in kinds:
            return None
        return round(min(float(kinds[name].per_s.mean()), rate.value * kinds[name].mean), 3)

    return Delivered(rate, tokens_per_s("input"), tokens_per_s("output"))


def service_times_s(sample: Sample) -> Floats:
    """Each request's time without its queueing, for replies that arrive whole. It goes by the quickest ones' pace."""
    times_s = sample.table["e2e_ms"] / 1000
    if not sample.succeeded.any():
        return times_s
    tokens = np.fmax(1, sample.table["output_tokens"])
    pace_s = float(np.quantile((times_s / tokens)[sample.succeeded], _UNQUEUED))
    return np.minimum(times_s, pace_s * tokens)


def _work_done(sample: Sample, delivering: Mask, edges: Floats) -> dict[str, Floats]:
    """The rate of each kind of work in each slice."""
    table = sample.table
    inputs = _input_tokens(sample)
    outputs = delivered_tokens(table)
    streamed = table["gap_count"] > 0
    streamed |= streaming_rows(table)
    begins_s = np.where(streamed, table["start_s"] + table["ttft_ms"] / 1000, sample.end_s - service_times_s(sample))
    ends_s = np.where(streamed, begins_s + table["gap_sum_ms"] / 1000, sample.end_s)
    whole = np.column_stack([sample.succeeded, inputs, outputs, _context(inputs, outputs)])
    totals = []
    for edge in edges:
        total = (delivering & (ends_s < edge)) @ whole
        across = delivering & (begins_s < edge) & (ends_s >= edge)
        streams = across & streamed
        tokens = outputs[streams] * _share_of_events(sample, streams, edge - begins_s[streams])
        total += [0.0, inputs[streams].sum(), tokens.sum(), _context(inputs[streams], tokens).sum()]
        others = across & ~streamed
        total += (edge - begins_s[others]) / (ends_s - begins_s)[others] @ whole[others]
        totals.append(total)
    per_s = np.diff(totals, axis=0) / (edges[1] - edges[0])
    return dict(zip(("requests", "input", "output", "context"), per_s.T, strict=True))


def _share_of_events(sample: Sample, rows: Mask, after_s: Floats) -> Floats:
    """The share of each reply's output events that had come this long after its first."""
    counts = sample.table["gap_count"][rows].astype(np.int64)
    clock_us = np.concatenate([[0.0], np.cumsum(sample.table.gaps_of(rows), dtype=np.float64)])
    firsts = np.cumsum(counts) - counts
    passed = np.searchsorted(clock_us, clock_us[firsts] + after_s * 1e6) - firsts
    return np.asarray(np.clip(passed, 1, counts + 1) / (counts + 1))


def _kinds_of_work(sample: Sample, per_s: dict[str, Floats], lengths: MeanLengths | None) -> dict[str, _Work]:
    table = sample.table
    rows = sample.succeeded | sample.cancelled  # chosen by when they were sent, so not by their length
    inputs = _input_tokens(sample)[rows]
    outputs = expected_tokens(table)[rows]
    asked_inputs = np.nan_to_num(table["asked_input_tokens"][rows])
    asked_outputs = np.nan_to_num(table["asked_output_tokens"][rows])
    counted = {
        "requests": np.ones(len(inputs)),
        "input": inputs,
        "output": outputs,
        "context": _context(inputs, outputs),
    }
    if lengths is None:
        _, arrivals = np.unique(table["index"][rows], return_inverse=True)
        means = {name: _mean(np.asarray(np.bincount(arrivals, values), np.float64)) for name, values in counted.items()}
    else:
        means = {
            "requests": (1.0, 0.0),
            "input": _corrected_mean(inputs, asked_inputs, lengths.input_tokens),
            "output": _corrected_mean(outputs, asked_outputs, lengths.output_tokens),
            "context": _corrected_mean(counted["context"], _context(asked_inputs, asked_outputs), lengths.context),
        }
    return {name: _Work(per_s[name], *means[name]) for name in means if means[name][0] > 0 and per_s[name].sum() > 0}


def _input_tokens(sample: Sample) -> Floats:
    """A cancelled request has no count from the server, so it gets its share of the whole replies' counts."""
    table = sample.table
    counts = np.nan_to_num(table["input_tokens"])
    asked = np.nan_to_num(table["asked_input_tokens"])
    ratio = 1.0
    if asked[sample.succeeded].sum() > 0:
        ratio = float(counts[sample.succeeded].sum() / asked[sample.succeeded].sum())
    return np.where(sample.cancelled, asked * ratio, counts)


def _context(input_tokens: Floats, output_tokens: Floats) -> Floats:
    """The tokens before each output token, summed over a reply."""
    return input_tokens * output_tokens + output_tokens**2 / 2


def _mean(values: Floats) -> tuple[float, float]:
    """The mean and its relative standard error."""
    mean = float(values.mean())
    if mean <= 0:
        return 0.0, 0.0
    return mean, float(values.std()) / math.sqrt(len(values)) / mean


def _corrected_mean(counted: Floats, asked: Floats, workload_asks: float) -> tuple[float, float]:
    """As `_mean`, but corrected for a stage that happened to ask for more or less than the workload does."""
    if not asked.any() or not counted.any():
        return _mean(counted)
    slope = float(counted.sum() / asked.sum())
    if len(asked) >= _FEWEST_FOR_A_SLOPE and asked.std() > 0.01 * asked.mean():
        slope = max(0.0, float(np.cov(asked, counted)[0, 1] / asked.var(ddof=1)))
    return _mean(counted + slope * (workload_asks - asked))


def _steadiest_blend(kinds: list[_Work]) -> Interval:
    rates = np.column_stack([kind.per_s / kind.mean for kind in kinds])
    weights = nnls(rates, np.ones(len(rates)))[0]
    weights /= weights.sum()
    value, _, high = rate_interval((rates @ weights).reshape(_SECTIONS, -1).mean(axis=1))
    length_error = float(weights @ [kind.error for kind in kinds])
    # Where the blended rates still differ, the result is only as good as their weights.
    blend_error = _DOUBT_OF_WEIGHTS * float(weights @ np.abs(rates.mean(axis=0) - value))
    reach = math.hypot(high - value, 2 * length_error * value, blend_error, _LEAST_ERROR * value)
    return Interval(value, max(0.0, value - reach), value + reach)
