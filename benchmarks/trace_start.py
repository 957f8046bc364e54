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
        lambda at, isl, osl, ids: f"{datetime(2024, 5, 31) + timedelta(seconds=at):%F %T.%f}0,{isl},{osl}",
    ),
    "semicolons.csv": (
        "Time;Input tokens;Output tokens\n",
        lambda at, isl, osl, ids: f"{datetime(2024, 5, 31) + timedelta(seconds=at):%d/%m/%Y %T,%f};{isl};{osl}",
    ),
    "mooncake.jsonl": (
        "",
        lambda at, isl, osl, ids: json.dumps(
            {"timestamp": round(at * 1000), "input_length": isl, "output_length": osl, "hash_ids": list(ids)}
        ),
    ),
}


def synthetic_rows(count: int) -> Iterator[tuple[float, int, int, range]]:
    """Yields each row's time, input and output tokens, and prefix blocks."""
    rng = random.Random(1)
    at = 0.0
    for number in range(count):
        at += rng.expovariate(50)
        isl = rng.randint(10, 24_000)
        yield at, isl, rng.randint(1, 500), range(number, number - (-isl // 512))


def measure_start(url: str, folder: str, flags: list[str]) -> tuple[float, float]:
    """Returns the seconds to the first request, and the peak memory in megabytes."""
    Instant.first_request_at = None
    began = time.monotonic()
    command = [*TRILEMMA, "bench", url, "--model", "m", "--warmup", "0", "--requests", "5", *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    return Instant.first_request_at - began, peak_mb


def median_start(url: str, folder: str, *flags: str) -> list[float]:
    """Returns the medians of three starts."""
    return list(map(statistics.median, zip(*(measure_start(url, folder, list(flags)) for _ in range(3)), strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    url = start_server()
    with tempfile.TemporaryDirectory() as folder:
        bare_s, bare_mb = median_start(url, folder)
        print(f"no trace: {bare_s:.2f} s, {bare_mb:.0f} MB")
        for name, (header, format_row) in FORMS.items():
            path = Path(folder, name)
            with path.open("w") as file:
                file.write(header)
                file.writelines(format_row(*row) + "\n" for row in synthetic_rows(rows))
            seconds, peak_mb = median_start(url, folder, "--trace", name)
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            print(
                f"{name}, {size}: {seconds:.2f} s, {seconds / bare_s:.1f} times no trace; {peak_mb:.0f} MB", flush=True
            )
