"""Measures the speed of the simulator, `fit` and `size`, on one core.

usage: python -m benchmarks.twin_speed AZURE_TRACE.csv TABLE.csv

The trace is AzureLLMInferenceTrace_conv.csv, of Azure/AzurePublicDataset. The twin is fitted to the table. The
machine's own speed is shown beside each figure, as the time of a fixed Python loop.
"""

import csv
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import CORES, TIMING_TITLES, print_header, print_timing, time_trilemma
from tests.virtual import scenario
from trilemma.capacity.trials import saturation_rate
from trilemma.policy.backends import Balancer
from trilemma.twin.demand import mean_mix
from trilemma.twin.fitted import read_twin

REPEATS = 25  # of the Azure trace's requests, in the long trace
LOAD = 0.7  # of one replica's saturation rate
TARGETS = ["ttft.p95<1s", "tpot.p95<9ms"]


def write_long_trace(path, azure_trace, rate):
    """Writes the Azure trace's requests REPEATS times over, with Poisson arrivals, and returns their number."""
    with azure_trace.open() as source:
        requests = list(csv.DictReader(source)) * REPEATS
    rng = random.Random(0)
    time_s = 0.0
    lines = ["time_s,input_tokens,output_tokens"]
    for request in requests:
        time_s += rng.expovariate(rate)
        lines.append(f"{time_s:.6f},{request['ContextTokens']},{request['GeneratedTokens']}")
    path.write_text("\n".join(lines))
    return len(requests)


def main(azure_trace, table, folder):
    """Fits a twin, sizes a fleet for the trace, simulates a long trace, and prints the time of each."""
    os.sched_setaffinity(0, CORES[-1:])
    twin_file = folder / "twin.json"
    target_flags = [f"--target={target}" for target in TARGETS]
    print_header(*TIMING_TITLES)
    seconds, _ = time_trilemma("fit", table, "--out", twin_file)
    print_timing("`fit`", seconds)
    for balancer in ("round-robin", "least-loaded"):
        seconds, size = time_trilemma("size", twin_file, "--trace", azure_trace, "--balancer", balancer, *target_flags)
        print_timing(f"`size` for the hour, {balancer}: {size['replicas']['latency']} replicas", seconds)

    twin = read_twin(twin_file)
    mix = mean_mix(scenario(twin, trace=azure_trace).demand)
    long_trace = folder / "long.csv"
    requests = write_long_trace(long_trace, azure_trace, LOAD * saturation_rate(twin, mix, Balancer.ROUND_ROBIN))
    long_scenario = scenario(twin, trace=long_trace, targets=TARGETS)
    start = time.perf_counter()
    summary = long_scenario.run()[0]
    print_timing(f"{requests:,} requests simulated and summarised", time.perf_counter() - start, summary.requests.ok)
    seconds, prediction = time_trilemma("predict", twin_file, "--trace", long_trace, *target_flags)
    print_timing("The same through `predict`, with start-up, reading and ranges", seconds, prediction["requests"]["ok"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
