"""False alarms and power of `compare` and `history`, on simulated queues.

usage: python -m benchmarks.comparison_power [--pairs 200]

Each comparison goes through the product's own records, summary and verdict, with its usual figures.
"""

import argparse
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trilemma.analysis.comparison import ChangeVerdict, compare
from trilemma.analysis.history import build_history, build_history_point
from trilemma.analysis.summary import build_view, summarise_view
from trilemma.analysis.variant import Variant
from trilemma.jobs.settings import Settings
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.table import Table

WARMUP = 500
SERVICE_MS = 200.0
GAPS = 4
LEAST_CHANGE = 0.05
BLOCKS = 10
PREFILL_MS = 10.0
DEFAULT_DRIFT = Settings({})["drift"]


class Setup(NamedTuple):
    """Poisson arrivals, served in order. A request's work is its own length, times 10% of noise.

    Runs with the same seed share arrivals and lengths, as two `bench` runs do. `drift` is the deviation of the
    server's speed from one run to the next, which in a live comparison wanders from block to block.
    `allowed` is the --drift that is given. With `batching`, all requests run at once, and each adds 1 / `servers` of
    an empty step to the time of a step.
    """

    load: float
    servers: int
    requests: int
    same_seed: bool
    drift: float = 0.0
    live: bool = False
    allowed: float = DEFAULT_DRIFT
    batching: bool = False


def queue_ends(arrivals: list[float], services: list[float], servers: int) -> list[float]:
    free = [0.0] * servers
    ends = []
    for arrival, service in zip(arrivals, services, strict=True):
        ends.append(max(arrival, free[0]) + service)
        heapq.heapreplace(free, ends[-1])
    return ends


def batch_ends(arrivals: list[float], services: list[float], servers: int) -> list[float]:
    """Every running request advances at one pace, so each ends when the engine's progress reaches its own mark."""
    ends = [0.0] * len(arrivals)
    running: list[tuple[float, int]] = []
    now = progress = 0.0
    for number, arrival in enumerate([*arrivals, math.inf]):
        while running:
            stretch = 1 + len(running) / servers
            end = now + (running[0][0] - progress) * stretch
            if end > arrival:
                progress += (arrival - now) / stretch
                break
            progress, ended = heapq.heappop(running)
            now = ends[ended] = end
        if number < len(arrivals):
            now = arrival
            heapq.heappush(running, (progress + services[number], number))
    return ends


def run(setup: Setup, count: int, workload: int, slower: float, rng: np.random.Generator):
    workload_rng = np.random.default_rng(workload)
    rate = setup.load * setup.servers / SERVICE_MS
    warmup = WARMUP // (BLOCKS if setup.live else 1)
    arrivals = np.cumsum(workload_rng.exponential(1 / rate, count + warmup))
    lengths = workload_rng.exponential(SERVICE_MS, count + warmup)
    if setup.batching:
        lengths = PREFILL_MS + lengths * (1 - PREFILL_MS / SERVICE_MS)
    services = lengths * rng.lognormal(-0.005, 0.1, count + warmup) * slower
    ends = (batch_ends if setup.batching else queue_ends)(arrivals.tolist(), services.tolist(), setup.servers)
    total = np.array(ends) - arrivals
    writing = 0.8 * services
    tokens = np.maximum(np.round(lengths), GAPS + 1)  # each is 1 ms of work
    if setup.batching:
        tokens = np.maximum(tokens - PREFILL_MS, GAPS + 1)
        writing = total * tokens / (tokens + PREFILL_MS)
    columns = {"start_s": arrivals / 1000, "e2e_ms": total, "ttft_ms": total - writing, "gap_sum_ms": writing}
    columns |= {
        "first_answer_ms": total - writing,
        "output_tokens": tokens,
        "gap_max_ms": writing / GAPS,
        "phase": np.arange(len(total)) >= warmup,
    }
    constants = {"error": 0, "segment": 0, "gap_count": GAPS, "input_tokens": 100}
    columns |= {name: np.full(len(total), value) for name, value in constants.items()}
    columns |= {"index": np.arange(len(total)), "gap_start": np.arange(len(total)) * GAPS}
    gaps_us = np.repeat(writing / GAPS * 1000, GAPS).astype(np.float32)
    table = Table.of_columns({name: column.astype(np.float64) for name, column in columns.items()}, gaps_us, [None])
    table.shares_gaps = False
    window = Window(float(arrivals[warmup]) / 1000, None, count)
    settings = {"rate": rate * 1000, "arrival": "poisson"}
    manifest = Manifest(
        trilemma_version="0", started_unix=0, window=window, settings=settings, ending=RunEnding.COMPLETE
    )
    part = build_view(table, manifest, [])
    return summarise_view(part), part


def side(name: str, runs: Sequence[tuple]) -> Variant:
    return Variant(name, [summary for summary, _ in runs], [part for _, part in runs])


def outcome(setup: Setup, slower: float, rng: np.random.Generator) -> ChangeVerdict:
    blocks = BLOCKS if setup.live else 1
    runs = ([], [])
    # A wander whose steps add up to the same change between the halves as two separate runs would see.
    speeds = np.exp(np.cumsum(rng.normal(0, setup.drift * (3 / blocks) ** 0.5, 2 * blocks)))
    speeds = speeds / speeds.mean() if setup.live else rng.lognormal(0, setup.drift, 2)
    for number in range(blocks):
        seeds = rng.integers(2**62, size=2)
        for turn, variant in enumerate((1, 0) if number % 2 else (0, 1)):
            speed = speeds[2 * number + turn] * (slower if variant else 1)
            workload = seeds[0 if setup.same_seed else variant]
            runs[variant].append(run(setup, setup.requests // blocks, workload, speed, rng))
    sides = [side("a", runs[0]), side("b", runs[1])]
    return compare(sides, [], LEAST_CHANGE, live=setup.live, drift=0 if setup.live else setup.allowed).verdict


def study(setup: Setup, pairs: int, seed: int = 1) -> dict[str, float]:
    """The share of equal pairs that exit 1, that get any verdict at all, and of pairs 10% or 25% apart that exit 1."""
    rng = np.random.default_rng(seed)
    same = [outcome(setup, 1.0, rng) for _ in range(pairs)]
    slower = [outcome(setup, 1.1, rng) for _ in range(pairs // 2)]
    much_slower = [outcome(setup, 1.25, rng) for _ in range(pairs // 2)]
    return {
        "false alarm": same.count(ChangeVerdict.WORSE) / pairs,
        "either way": 1 - same.count(ChangeVerdict.UNCLEAR) / pairs,
        "power": slower.count(ChangeVerdict.WORSE) / len(slower),
        "power at 25%": much_slower.count(ChangeVerdict.WORSE) / len(much_slower),
    }


def study_history(setup: Setup, series: int, runs: int = 15, seed: int = 1) -> dict[str, float]:
    """Of series of equal runs, the share whose last raises an alarm, and that show any change. Then the share in
    which a step of 10% or 25% is found, within one run of its place, three runs from the end."""
    rng = np.random.default_rng(seed)
    counts = np.zeros(4)

    def point(workload: int, slower: float):
        workload = workload if setup.same_seed else rng.integers(2**62)
        return build_history_point(
            side("run", [run(setup, setup.requests, workload, slower * rng.lognormal(0, setup.drift), rng)]), []
        )

    def finds_step(same: list, workload: int, slower: float) -> bool:
        stepped = same[:-3] + [point(workload, slower) for _ in range(3)]
        changes = build_history("", stepped, LEAST_CHANGE, []).series[0].changes
        return any(step.verdict is ChangeVerdict.WORSE and abs(step.position - runs + 3) <= 1 for step in changes)

    for workload in rng.integers(2**62, size=series):
        same = [point(workload, 1.0) for _ in range(runs)]
        quiet = build_history("", same, LEAST_CHANGE, [])
        counts += (
            quiet.verdict is ChangeVerdict.WORSE,
            bool(quiet.series[0].changes) or quiet.verdict is not ChangeVerdict.UNCLEAR,
            finds_step(same, workload, 1.1),
            finds_step(same, workload, 1.25),
        )
    return dict(zip(("false alarm", "either way", "power", "power at 25%"), counts / series, strict=True))


SETUPS = {
    "8 servers at 30%": Setup(0.3, 8, 2000, same_seed=True, drift=0.03),
    "8 servers at 80%": Setup(0.8, 8, 2000, same_seed=True, drift=0.03),
    "8 servers at 80%, 300 requests": Setup(0.8, 8, 300, same_seed=True, drift=0.03),
    "8 servers at 80%, different seeds": Setup(0.8, 8, 2000, same_seed=False, drift=0.03),
    "8 servers at 110%": Setup(1.1, 8, 2000, same_seed=True, drift=0.03),
    "1 server at 90%": Setup(0.9, 1, 2000, same_seed=True, drift=0.03),
    "64 servers at 80%": Setup(0.8, 64, 2000, same_seed=True, drift=0.03),
    "Batching engine at 50%": Setup(0.5, 64, 2000, same_seed=True, drift=0.03, batching=True),
    "Batching engine at 80%": Setup(0.8, 16, 2000, same_seed=True, drift=0.03, batching=True),
    "8 servers at 80%, `--drift 0`": Setup(0.8, 8, 2000, same_seed=True, drift=0.03, allowed=0),
    "8 servers at 80%, live in 10 blocks": Setup(0.8, 8, 2000, same_seed=True, drift=0.03, live=True),
    "8 steady servers at 80%": Setup(0.8, 8, 2000, same_seed=True),
    "8 steady servers at 80%, `--drift 0`": Setup(0.8, 8, 2000, same_seed=True, allowed=0),
}
HISTORIES = {
    "History of 15, 8 servers at 80%": Setup(0.8, 8, 2000, same_seed=True, drift=0.03),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    pairs = parser.parse_args().pairs
    print("| Queue | False alarm | Any verdict | Sees 10% slower | Sees 25% slower |\n|---|---|---|---|---|")
    for name, setup in (SETUPS | HISTORIES).items():
        if name in HISTORIES:
            shares = study_history(setup, pairs // 2)
        else:
            shares = study(setup, pairs // 2 if setup.live else pairs)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares.values())} |", flush=True)
