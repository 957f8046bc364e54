"""Measures the false alarms and the power of `compare` and `history`, on simulated queues.

usage: python -m benchmarks.comparison_power [--pairs 200]

Each comparison goes through the product's own records, summary and verdict, with its usual figures.
"""

import argparse
import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.harness import print_header, print_row
from trilemma.analysis.comparison import ChangeVerdict, compare
from trilemma.analysis.history import HistoryPoint, build_history, build_history_point
from trilemma.analysis.run_view import RunView
from trilemma.analysis.settings import ComparisonSettings
from trilemma.analysis.summary import Summary, build_view, summarize_view
from trilemma.analysis.variant import Variant
from trilemma.records.manifest import Manifest, RunEnding, Window
from trilemma.records.record import Phase
from trilemma.records.table import Table, column_code

WARMUP = 500
SERVICE_MS = 200.0
GAPS = 4
LEAST_CHANGE = 0.05
BLOCKS = 10
PREFILL_MS = 10.0
DEFAULT_DRIFT = ComparisonSettings().drift


class Setup(NamedTuple):
    """A queue with Poisson arrivals, served in order. A request's work is its length, with 10% of noise.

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
    """Returns each request's end time, when each takes the server that comes free first."""
    free = [0.0] * servers
    ends = []
    for arrival, service in zip(arrivals, services, strict=True):
        ends.append(max(arrival, free[0]) + service)
        heapq.heapreplace(free, ends[-1])
    return ends


def batch_ends(arrivals: list[float], services: list[float], servers: int) -> list[float]:
    """Returns each request's end time on a batching engine.

    Every running request advances at the same pace, so each ends when the engine's progress reaches its mark.
    """
    ends = [0.0] * len(arrivals)
    running: list[tuple[float, int]] = []
    now = 0.0
    progress = 0.0
    for number, arrival in enumerate([*arrivals, math.inf]):
        while running:
            stretch = 1 + len(running) / servers
            end = now + (running[0][0] - progress) * stretch
            if end > arrival:
                progress += (arrival - now) / stretch
                break
            progress, ended = heapq.heappop(running)
            ends[ended] = end
            now = end
        if number < len(arrivals):
            now = arrival
            heapq.heappush(running, (progress + services[number], number))
    return ends


def simulate_run(
    setup: Setup, count: int, workload_seed: int, slowdown: float, rng: np.random.Generator
) -> tuple[Summary, RunView]:
    """Simulates one run of `count` measured requests, on a server that takes `slowdown` times as long."""
    workload_rng = np.random.default_rng(workload_seed)
    rate = setup.load * setup.servers / SERVICE_MS
    warmup = WARMUP // BLOCKS if setup.live else WARMUP
    total = count + warmup
    arrivals_ms = np.cumsum(workload_rng.exponential(1 / rate, total))
    lengths_ms = workload_rng.exponential(SERVICE_MS, total)
    if setup.batching:
        lengths_ms = PREFILL_MS + lengths_ms * (1 - PREFILL_MS / SERVICE_MS)
    services_ms = lengths_ms * rng.lognormal(-0.005, 0.1, total) * slowdown
    serve = batch_ends if setup.batching else queue_ends
    e2e_ms = np.array(serve(arrivals_ms.tolist(), services_ms.tolist(), setup.servers)) - arrivals_ms

    tokens = np.maximum(np.round(lengths_ms), GAPS + 1)  # each is 1 ms of work
    if setup.batching:
        tokens = np.maximum(tokens - PREFILL_MS, GAPS + 1)
        decode_ms = e2e_ms * tokens / (tokens + PREFILL_MS)
    else:
        decode_ms = 0.8 * services_ms

    index = np.arange(total)
    columns = {
        "index": index,
        "phase": np.where(index < warmup, column_code(Phase.WARMUP), column_code(Phase.MEASURE)),
        "start_s": arrivals_ms / 1000,
        "ttft_ms": e2e_ms - decode_ms,
        "first_answer_ms": e2e_ms - decode_ms,
        "e2e_ms": e2e_ms,
        "input_tokens": np.full(total, 100),
        "output_tokens": tokens,
        "gap_start": index * GAPS,
        "gap_count": np.full(total, GAPS),
        "gap_sum_ms": decode_ms,
        "gap_max_ms": decode_ms / GAPS,
        "error": np.zeros(total),
        "segment": np.zeros(total),
    }
    gaps_us = np.repeat(decode_ms / GAPS * 1000, GAPS).astype(np.float32)
    table = Table.from_columns({name: column.astype(np.float64) for name, column in columns.items()}, gaps_us, [None])
    table.shares_gaps = False
    manifest = Manifest(
        trilemma_version="0",
        started_unix=0,
        window=Window(float(arrivals_ms[warmup]) / 1000, None, count),
        raw_settings={"rate": rate * 1000, "arrival": "poisson"},
        ending=RunEnding.COMPLETE,
    )
    view = build_view(table, manifest, [])
    return summarize_view(view), view


def build_variant(name: str, runs: Sequence[tuple[Summary, RunView]]) -> Variant:
    """Joins simulated runs into one side of a comparison."""
    return Variant(name, [summary for summary, _ in runs], [view for _, view in runs])


def simulate_comparison(setup: Setup, slowdown: float, rng: np.random.Generator) -> ChangeVerdict:
    """Returns the verdict of one comparison, whose second server takes `slowdown` times as long as the first."""
    blocks = BLOCKS if setup.live else 1
    # A random walk whose steps add up to the same change between the halves as two separate runs would see.
    walk = np.exp(np.cumsum(rng.normal(0, setup.drift * (3 / blocks) ** 0.5, 2 * blocks)))
    drifts = walk / walk.mean() if setup.live else rng.lognormal(0, setup.drift, 2)

    slowdowns = (1, slowdown)
    runs: tuple[list, list] = ([], [])
    for block in range(blocks):
        seeds = rng.integers(2**62, size=2)
        order = (1, 0) if block % 2 else (0, 1)
        for turn, side in enumerate(order):
            workload_seed = seeds[0] if setup.same_seed else seeds[side]
            factor = drifts[2 * block + turn] * slowdowns[side]
            runs[side].append(simulate_run(setup, setup.requests // blocks, workload_seed, factor, rng))
    variants = [build_variant("a", runs[0]), build_variant("b", runs[1])]
    allowed_drift = 0 if setup.live else setup.allowed
    return compare(variants, [], LEAST_CHANGE, live=setup.live, drift=allowed_drift).verdict


def study(setup: Setup, pairs: int, seed: int = 1) -> dict[str, float]:
    """Returns the error rates of `compare`.

    They are the shares of equal pairs that are called worse, of equal pairs that get any verdict, and of pairs 10% or
    25% apart that are called worse.
    """
    rng = np.random.default_rng(seed)
    same = [simulate_comparison(setup, 1.0, rng) for _ in range(pairs)]
    slower = [simulate_comparison(setup, 1.1, rng) for _ in range(pairs // 2)]
    much_slower = [simulate_comparison(setup, 1.25, rng) for _ in range(pairs // 2)]
    return {
        "false alarm": same.count(ChangeVerdict.WORSE) / pairs,
        "either way": 1 - same.count(ChangeVerdict.UNCLEAR) / pairs,
        "power": slower.count(ChangeVerdict.WORSE) / len(slower),
        "power at 25%": much_slower.count(ChangeVerdict.WORSE) / len(much_slower),
    }


def study_history(setup: Setup, series: int, runs: int = 15, seed: int = 1) -> dict[str, float]:
    """Returns the error rates of `history`.

    They are the shares of series of equal runs whose last run raises an alarm, and that show any change. Then come the
    shares in which a step of 10% or 25%, three runs from the end, is found within one run of its place.
    """
    rng = np.random.default_rng(seed)

    def simulate_point(workload_seed: int, slowdown: float) -> HistoryPoint:
        if not setup.same_seed:
            workload_seed = rng.integers(2**62)
        run = simulate_run(setup, setup.requests, workload_seed, slowdown * rng.lognormal(0, setup.drift), rng)
        return build_history_point(build_variant("run", [run]), [])

    def finds_step(points: list[HistoryPoint], workload_seed: int, slowdown: float) -> bool:
        stepped = points[:-3] + [simulate_point(workload_seed, slowdown) for _ in range(3)]
        changes = build_history("", stepped, LEAST_CHANGE, []).series[0].changes
        return any(step.verdict is ChangeVerdict.WORSE and abs(step.position - (runs - 3)) <= 1 for step in changes)

    counts = Counter[str]()
    for workload_seed in rng.integers(2**62, size=series):
        points = [simulate_point(workload_seed, 1.0) for _ in range(runs)]
        history = build_history("", points, LEAST_CHANGE, [])
        if history.verdict is ChangeVerdict.WORSE:
            counts["false alarm"] += 1
        if history.series[0].changes or history.verdict is not ChangeVerdict.UNCLEAR:
            counts["either way"] += 1
        if finds_step(points, workload_seed, 1.1):
            counts["power"] += 1
        if finds_step(points, workload_seed, 1.25):
            counts["power at 25%"] += 1
    return {name: counts[name] / series for name in ("false alarm", "either way", "power", "power at 25%")}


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


def main() -> None:
    """Prints a row for each setup."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    pairs = parser.parse_args().pairs
    print_header("Queue", "False alarm", "Any verdict", "Sees 10% slower", "Sees 25% slower")
    for name, setup in (SETUPS | HISTORIES).items():
        if name in HISTORIES:
            shares = study_history(setup, pairs // 2)
        else:
            shares = study(setup, pairs // 2 if setup.live else pairs)
        print_row(name, *(f"{share:.1%}" for share in shares.values()))


if __name__ == "__main__":
    main()
