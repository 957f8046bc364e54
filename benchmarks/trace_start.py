"""How soon a trace of a million rows starts, and in how much memory, beside a run with no trace. Linux only.

usage: python -m benchmarks.trace_start [--rows 1000000]

The traces are made up, in the shapes of the published ones.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.footprint import TRILEMMA, Instant, start_server

FORMS = {
    "azure.csv": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n",
        lambda at, given, made, ids: f"{datetime(2024, 5, 31) + timedelta(seconds=at):%F %T.%f}0,{given},{made}",
    ),
    "semicolons.csv": (
        "Time;Input tokens;Output tokens\n",
        lambda at, given, made, ids: f"{datetime(2024, 5, 31) + timedelta(seconds=at):%d/%m/%Y %T,%f};{given};{made}",
    ),
    "mooncake.jsonl": (
        "",
        lambda at, given, made, ids: json.dumps(
            {"timestamp": round(at * 1000), "input_length": given, "output_length": made, "hash_ids": list(ids)}
        ),
    ),
}


def made_up_rows(count: int) -> Iterator[tuple[float, int, int, range]]:
    rng, at = random.Random(1), 0.0
    for number in range(count):
        at, given = at + rng.expovariate(50), rng.randint(10, 24_000)
        yield at, given, rng.randint(1, 500), range(number, number - (-given // 512))


def start_of(url: str, folder: str, flags: list[str]) -> tuple[float, float]:
    """Seconds to the first request, and peak megabytes."""
    Instant.first_request_at, began = None, time.monotonic()
    command = [*TRILEMMA, "bench", url, "--model", "m", "--warmup", "0", "--requests", "5", *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    return Instant.first_request_at - began, peak_mb


def median_start(url: str, folder: str, *flags: str) -> list[float]:
    return list(map(statistics.median, zip(*(start_of(url, folder, list(flags)) for _ in range(3)), strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows, url = parser.parse_args().rows, start_server()
    with tempfile.TemporaryDirectory() as folder:
        bare_s, bare_mb = median_start(url, folder)
        print(f"no trace: {bare_s:.2f} s, {bare_mb:.0f} MB")
        for name, (header, line_of) in FORMS.items():
            with (path := Path(folder, name)).open("w") as file:
                file.write(header)
                file.writelines(line_of(*row) + "\n" for row in made_up_rows(rows))
            seconds, peak_mb = median_start(url, folder, "--trace", name)
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            print(
                f"{name}, {size}: {seconds:.2f} s, {seconds / bare_s:.1f} times no trace; {peak_mb:.0f} MB", flush=True
            )
