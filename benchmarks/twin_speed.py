"""How fast the simulator, a fit and a sizing are, on one core.

usage: python -m benchmarks.twin_speed AZURE_TRACE.csv TABLE.csv

The trace is AzureLLMInferenceTrace_conv.csv, of Azure/AzurePublicDataset. The twin is fitted to the table. The
machine's own speed is shown beside each figure, as the time of a fixed Python loop.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.virtual import scenario
from trilemma.capacity.trials import saturation_rate
from trilemma.policy.backends import Balancer
from trilemma.twin.demand import mean_mix
from trilemma.twin.fitted import read_twin

LAPS, LOAD = 25, 0.7


def show(what, seconds, requests=None):
    start = time.perf_counter()
    sum(number * number % 7 for number in range(3_000_000))
    rate = f"{requests / seconds:,.0f} requests/s" if requests else ""
    print(f"| {what} | {seconds:.1f} s | {rate} | {time.perf_counter() - start:.2f} s |", flush=True)


def command(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "trilemma", *map(str, words), "--json"], stdout=subprocess.PIPE)
    return time.perf_counter() - start, json.loads(done.stdout)


def main(azure, table, folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    twin, long_trace = folder / "twin.json", folder / "long.csv"
    print("| What | Time | Rate | The fixed loop |\n|---|---|---|---|")
    show("`fit`", command("fit", table, "--out", twin)[0])
    targets = ["--target", "ttft.p95<1s", "--target", "tpot.p95<9ms"]
    for balancer in ("round-robin", "least-loaded"):
        seconds, size = command("size", twin, "--trace", azure, "--balancer", balancer, *targets)
        show(f"`size` for the hour, {balancer}: {size['replicas']['latency']} replicas", seconds)

    fitted = read_twin(twin)
    rate, draw, clock = (
        LOAD * saturation_rate(fitted, mean_mix(scenario(fitted, trace=azure).demand), Balancer.ROUND_ROBIN),
        random.Random(0),
        0.0,
    )
    with azure.open() as source:
        rows = [(row["ContextTokens"], row["GeneratedTokens"]) for row in csv.DictReader(source)] * LAPS
    lines = [f"{(clock := clock + draw.expovariate(rate)):.6f},{given},{made}" for given, made in rows]
    long_trace.write_text("\n".join(["time_s,input_tokens,output_tokens", *lines]))
    planned = scenario(fitted, trace=long_trace, targets=targets[1::2])
    start = time.perf_counter()
    summary = planned.run()[0]
    show(f"{len(rows):,} requests simulated and summarised", time.perf_counter() - start, summary.requests.ok)
    seconds, predicted = command("predict", twin, "--trace", long_trace, *targets)
    show("The same through `predict`, with start-up, reading and ranges", seconds, predicted["requests"]["ok"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*map(Path, (*sys.argv[1:3], scratch)))
