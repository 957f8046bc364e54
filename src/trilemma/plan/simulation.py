"""A simulated run as a table of records, so that it gets the summary and the verdict of a measured one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from trilemma.plan.clients import Sent, send
from trilemma.plan.demand import Demand
from trilemma.plan.fleet import Fleet
from trilemma.plan.gaps import MOST_STEPS, Gaps, gaps_of
from trilemma.policy.balancing import Balancer
from trilemma.records.record import Failure
from trilemma.records.table import Floats, Mask, Table, code_of
from trilemma.twin.model import Twin

_READ = ("arrival_ms", "first_ms", "end_ms", "delay_ms", "deadline_ms", "input_tokens", "output_tokens", "first_step")


@dataclass(frozen=True, kw_only=True)
class Setup:
    replicas: int = 1
    balancer: Balancer = Balancer.ROUND_ROBIN
    timeout_s: float = 600.0
    streamed: bool = True
    repeats: bool = True  # the load stands for all time, and not for one moment
    most_steps: int = MOST_STEPS  # with more, the gaps between tokens are sampled


def simulate(twin: Twin, demand: Demand, setup: Setup) -> tuple[Table, int]:
    """Also how often a request was preempted."""
    fleet = Fleet(twin, setup.replicas, setup.balancer)
    sequences, columns = sent = send(demand, twin, fleet, setup.timeout_s * 1000)
    arrival, first, end, delay, deadline, inputs, outputs, steps = (column(sequences, name) for name in _READ)
    start_ms = arrival - twin.ttft_offset_ms - columns["held_ms"]
    rejected = inputs + outputs > twin.longest_request
    ok = end + delay <= deadline
    streamed = ok & setup.streamed & demand.server.generates
    paused = [(row, own.pauses) for row, own in enumerate(sequences) if own.pauses and streamed[row]]
    engines, counts = np.array(fleet.placed[: len(sequences)], np.int64), np.where(streamed, outputs - 1, 0.0)
    gaps = gaps_of([engine.runs for engine in fleet.engines], engines, steps, counts, paused, setup.most_steps)
    columns |= {
        "e2e_ms": np.where(rejected, arrival, np.minimum(end + delay, deadline)) - start_ms,
        "error": np.where(ok, 0.0, np.where(rejected, code_of(Failure.REJECTED), code_of(Failure.TIMEOUT))),
        "input_tokens": np.where(ok, inputs, np.nan),
        "output_tokens": np.where(ok, outputs * demand.server.generates, np.nan),
    }
    if twin.prefix_cache:
        columns["cached_tokens"] = np.where(ok, column(sequences, "cached"), np.nan)
    table = table_of(demand, sent, start_ms, streamed, gaps, (first, end, delay))
    for name in table.segments if rejected.any() else ():
        table.messages[name, Failure.REJECTED] = Counter([f"longer than the twin's {twin.length_limit}"])
    return table, preemptions_in(paused)


def table_of(
    demand: Demand, sent: Sent, start_ms: Floats, streamed: Mask, gaps: Gaps, times: tuple[Floats, Floats, Floats]
) -> Table:
    """`times` are of the first and the last token in the engine, and the delay outside it."""
    (first, end, delay), columns = times, sent.columns
    ttft = np.where(streamed, first + delay - start_ms, np.nan)
    decoding_ms = np.subtract(end, first, out=np.zeros(len(end)), where=streamed)
    columns |= {
        "start_s": np.maximum(0, start_ms) / 1000,
        "ttft_ms": ttft,
        "first_answer_ms": ttft,
        "gap_count": gaps.counts,
        "gap_start": gaps.starts,
        "gap_sum_ms": decoding_ms,
        "gap_max_ms": gaps.longest_ms,
        **{name: np.where(columns[name] > 0, columns[name], np.nan) for name in ("batch_size", "asked_output_tokens")},
    }
    if gaps.sampled:
        unseen = streamed & (gaps.counts == 0) & (columns["output_tokens"] > 1)
        columns["tpot_ms"] = decoding_ms / np.where(unseen, columns["output_tokens"] - 1, np.nan)
    if columns["held_ms"].any():
        order = np.argsort(start_ms, kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
    return Table.of_columns(columns, gaps.values_us, [segment.name for segment in demand.traffic.segments])


def preemptions_in(paused: Iterable[tuple[int, list[int]]]) -> int:
    return sum((len(pauses) + 1) // 2 for _, pauses in paused)


def column(items: list[Any], name: str) -> Floats:
    return np.fromiter(map(attrgetter(name), items), np.float64, len(items))
