"""Replies that were still streaming when a sweep ended their stage.

The last few of many heavy-tailed replies can take longer than the stage itself, so a sweep hangs up on them. Their
time to first token and their pace were measured. Only their length is unknown, and it is estimated here. Leaving them
out would favour short replies.
"""

from dataclasses import replace

import numpy as np

from trilemma.judge.targets import Statistic, Target
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table, code_of

_AT_THE_LIMIT = 0.1  # a reply within this share of the length that was asked for ran to its limit
_STEPS = 400
_LATE_FAILURES = (Failure.CUT, Failure.STREAM_ERROR, Failure.TIMEOUT, Failure.TOO_LARGE)


def streaming_rows(table: Table) -> Mask:
    """The requests that were cancelled after their first token."""
    return table.ended_with(Failure.CANCELLED) & ~np.isnan(table["ttft_ms"])


def has_late_failures(table: Table) -> bool:
    """Whether a reply failed after it had begun. Open ones then cannot be taken for successes."""
    failed = np.isin(table["error"], [code_of(failure) for failure in _LATE_FAILURES])
    return bool((failed & ~np.isnan(table["ttft_ms"])).any())


def wait_needed_s(target: Target) -> float | None:
    """How long a reply must have run before it is known which side of the limit it is on. None if it must end."""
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
    """The output tokens that each request received.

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
    """Each request's output length. A cancelled one gets the mean of the replies that came at least as far.

    That is Kaplan and Meier's estimate of when the model stops by itself, capped at the request's own limit.
    """
    tokens = delivered_tokens(table)
    succeeded = table.ended_with(None)
    cancelled = table.ended_with(Failure.CANCELLED)
    if not cancelled.any():
        return tokens
    limits = np.nan_to_num(table["asked_output_tokens"])
    stopped = succeeded & (tokens < (1 - _AT_THE_LIMIT) * limits)
    if (succeeded & (tokens > (1 + _AT_THE_LIMIT) * limits + 2)).any():  # the server ignores the limit
        stopped = succeeded
        limits = np.full(len(table), 4 * tokens.max())
    limits = np.maximum(limits, tokens)
    if not stopped.any():
        return np.where(cancelled, limits, tokens)
    grid, survival = _survival(tokens[succeeded | cancelled], tokens[stopped], float(limits.max()))
    area = np.concatenate([[0.0], np.cumsum(survival[:-1] * np.diff(grid))])
    remaining = np.interp(limits, grid, area) - np.interp(tokens, grid, area)
    reached = survival[np.searchsorted(grid, tokens, side="right") - 1]
    return np.where(cancelled, tokens + remaining / np.maximum(reached, 1e-9), tokens)


def _survival(reached: Floats, stops: Floats, longest: float) -> tuple[Floats, Floats]:
    """The share of replies that go on past each length. Beyond all that was seen, they stop at the mean rate."""
    lengths, counts = np.unique(stops, return_counts=True)
    at_risk = len(reached) - np.searchsorted(np.sort(reached), lengths)
    survival = np.cumprod(1 - counts / at_risk)
    beyond = np.linspace(reached.max(), max(longest, reached.max() + 1), _STEPS)
    tail = survival[-1] * np.exp(-(beyond - beyond[0]) * len(stops) / max(1.0, reached.sum()))
    return np.concatenate([[0.0], lengths, beyond]), np.concatenate([[1.0], survival, tail])


def token_ms(table: Table) -> float | None:
    """The mean time from one token to the next, or None if no reply had two."""
    rows = (table.ended_with(None) | streaming_rows(table)) & (table["gap_count"] > 0)
    if not rows.any():
        return None
    steps = np.maximum(delivered_tokens(table)[rows] - 1, table["gap_count"][rows])
    return float(table["gap_sum_ms"][rows].sum() / steps.sum())


def as_if_finished(table: Table) -> Table:
    """A table in which each open reply goes on at its own pace to its expected length, and succeeds."""
    rows = streaming_rows(table)
    if not rows.any():
        return table
    delivered = delivered_tokens(table)
    expected = np.round(expected_tokens(table))
    own_pace_ms = table["gap_sum_ms"] / np.maximum(1, delivered - 1)
    pace_ms = np.where(table["gap_count"] > 0, own_pace_ms, token_ms(table) or 0.0)
    decoding_ms = pace_ms * np.maximum(0, expected - 1)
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


def measured_until_the_first_open(table: Table) -> Table:
    """For a fit, which needs whole replies. Of those sent after an open one, only the short ones ended."""
    cancelled = table.ended_with(Failure.CANCELLED)
    measured = table.in_phase(Phase.MEASURE)
    if not (cancelled & measured).any():
        return table
    later = measured & (table["start_s"] >= table["start_s"][cancelled & measured].min())
    changed = {
        "phase": np.where(later, code_of(Phase.COOLDOWN), table["phase"]),
        "output_tokens": np.where(cancelled, np.round(expected_tokens(table)), table["output_tokens"]),
    }
    return replace(table, columns=table.columns | changed)
