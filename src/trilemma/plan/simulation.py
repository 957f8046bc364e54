"""A simulated run as a table of records, so that it gets the summary and the verdict of a measured one."""

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from trilemma.errors import InputError
from trilemma.plan.clients import send
from trilemma.plan.demand import Demand
from trilemma.plan.fleet import Fleet
from trilemma.policy.balancing import Balancer
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask, Table, code_of
from trilemma.twin.engine import Sequence
from trilemma.twin.model import Twin

MOST_STEPS = 60_000_000
_READ = ("arrival_ms", "first_ms", "end_ms", "delay_ms", "deadline_ms", "input_tokens", "output_tokens", "first_step")


@dataclass(frozen=True, kw_only=True)
class Deployment:
    replicas: int = 1
    balancer: Balancer = Balancer.ROUND_ROBIN
    timeout_s: float = 600.0
    streamed: bool = True


def simulate(twin: Twin, demand: Demand, deployment: Deployment) -> tuple[Table, int]:
    """Also how often a request was preempted."""
    fleet = Fleet(twin, deployment.replicas, deployment.balancer)
    sequences, columns = send(demand, twin, fleet, deployment.timeout_s * 1000)
    arrival, first, end, delay, deadline, inputs, outputs, steps = (_column(sequences, name) for name in _READ)
    start_ms = arrival - twin.ttft_offset_ms - columns["held_ms"]
    rejected = inputs + outputs > (twin.max_kv_tokens or np.inf)
    ok = end + delay <= deadline
    streamed = ok & deployment.streamed & demand.server.generates
    paused = [(row, own.pauses) for row, own in enumerate(sequences) if own.pauses and streamed[row]]
    counts = np.where(streamed, outputs - 1, 0.0)
    gaps_us, starts = _gaps(fleet, steps, counts, paused)
    ttft = np.where(streamed, first + delay - start_ms, np.nan)
    errors = np.where(rejected, code_of(Failure.REJECTED), code_of(Failure.TIMEOUT))
    columns |= {
        "start_s": np.maximum(0, start_ms) / 1000,
        "ttft_ms": ttft,
        "first_answer_ms": ttft,
        "e2e_ms": np.where(rejected, arrival, np.minimum(end + delay, deadline)) - start_ms,
        "error": np.where(ok, 0.0, errors),
        "input_tokens": np.where(ok, inputs, np.nan),
        "output_tokens": np.where(ok, outputs * demand.server.generates, np.nan),
        "gap_count": counts,
        "gap_start": starts,
        "gap_sum_ms": np.subtract(end, first, out=np.zeros(len(end)), where=streamed),
        "gap_max_ms": _longest(gaps_us, starts, counts) / 1000,
        **{name: _or_unknown(columns[name]) for name in ("batch_size", "asked_output_tokens")},
    }
    if twin.prefix_cache:
        columns["cached_tokens"] = np.where(ok, _column(sequences, "cached"), np.nan)
    if columns["held_ms"].any():
        order = np.argsort(start_ms, kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
    table = Table.of_columns(columns, gaps_us, [segment.name for segment in demand.traffic.segments])
    for name in table.segments if rejected.any() else ():
        table.messages[name, Failure.REJECTED] = Counter([f"the twin's KV memory holds {twin.max_kv_tokens:,} tokens"])
    return table, sum((len(pauses) + 1) // 2 for _, pauses in paused)


def _column(sequences: list[Sequence], name: str) -> Floats:
    return np.fromiter(map(attrgetter(name), sequences), np.float64, len(sequences))


def _or_unknown(values: Floats) -> Floats:
    return np.where(values > 0, values, np.nan)


def _gaps(
    fleet: Fleet, first_steps: Floats, counts: Floats, paused: list[tuple[int, list[int]]]
) -> tuple[NDArray[np.float32], Floats]:
    """The times of all replicas' steps, and where each request's gaps start in them.

    A request that was preempted gets gaps of its own, after those.
    """
    runs = [np.array(engine.runs, np.float64).reshape(-1, 3) for engine in fleet.engines]
    lengths, firsts, growths = np.concatenate(runs).T
    if lengths.sum() > MOST_STEPS:
        raise InputError(f"a simulation may have up to {MOST_STEPS:,} engine steps; shorten it, or use fewer replicas")
    repeats = lengths.astype(np.int64)
    within = np.arange(repeats.sum(), dtype=np.int32) - np.repeat(
        (np.cumsum(repeats) - repeats).astype(np.int32), repeats
    )
    steps_us = np.repeat((growths * 1000).astype(np.float32), repeats) * within.astype(np.float32)
    steps_us += np.repeat((firsts * 1000).astype(np.float32), repeats)
    totals = np.array([own[:, 0].sum() for own in runs])
    origins = (np.cumsum(totals) - totals)[np.array(fleet.placed[: len(counts)], np.int64)]
    starts, own_gaps, size = np.where(counts > 0, origins + first_steps, 0.0), [steps_us], len(steps_us)
    for row, pauses in paused:
        first, marks = int(starts[row]), [int(origins[row]) + step for step in pauses]
        span = steps_us[first : first + int(counts[row]) + sum(marks[1::2]) - sum(marks[::2]) - len(marks) // 2]
        begins_a_gap = np.ones(len(span), np.bool_)
        for stopped, resumed in zip(marks[::2], marks[1::2], strict=True):
            begins_a_gap[stopped - first + 1 : resumed - first] = False
        own_gaps.append(np.add.reduceat(span, np.flatnonzero(begins_a_gap)))
        starts[row], size = size, size + len(own_gaps[-1])
    return np.concatenate([*own_gaps, np.zeros(1, np.float32)]), starts  # one more, so that every end is an index


def _longest(gaps_us: NDArray[np.float32], starts: Floats, counts: Floats) -> Floats:
    some: Mask = counts > 0
    rows, longest = np.flatnonzero(some), np.full(len(counts), np.nan)
    if len(rows):
        rows = rows[np.argsort(starts[rows], kind="stable")]  # reduceat also goes through what lies between two rows
        bounds = np.column_stack([starts[rows], starts[rows] + counts[rows]]).astype(np.int64).ravel()
        longest[rows] = np.maximum.reduceat(gaps_us, bounds)[::2]
    return longest
