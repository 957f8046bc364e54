"""Measures how soon a trace of a million rows starts, and in how much memory, beside a run with none. Linux only.

usage: python -m benchmarks.trace_start [--rows 1000000]

The traces are made up, in the shapes of the published ones.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks.footprint import InstantServer, start_server
from benchmarks.harness import TRILEMMA


class Row(NamedTuple):
    """One request of a trace."""

    time_s: float
    input_tokens: int
    output_tokens: int
    prefix_blocks: range

    @property
    def timestamp(self) -> datetime:
        return datetime(2024, 5, 31) + timedelta(seconds=self.time_s)


def _azure_line(row: Row) -> str:
    return f"{row.timestamp:%F %T.%f}0,{row.input_tokens},{row.output_tokens}"


def _semicolon_line(row: Row) -> str:
    return f"{row.timestamp:%d/%m/%Y %T,%f};{row.input_tokens};{row.output_tokens}"


def _mooncake_line(row: Row) -> str:
    fields = {
        "timestamp": round(row.time_s * 1000),
        "input_length": row.input_tokens,
        "output_length": row.output_tokens,
        "hash_ids": list(row.prefix_blocks),
    }
    return json.dumps(fields)


FORMATS = {  # each file's header, and how it writes a row
    "azure.csv": ("TIMESTAMP,ContextTokens,GeneratedTokens\n", _azure_line),
    "semicolons.csv": ("Time;Input tokens;Output tokens\n", _semicolon_line),
    "mooncake.jsonl": ("", _mooncake_line),
}


def synthetic_rows(count: int) -> Iterator[Row]:
    """Yields Poisson arrivals at 50 a second, with a prefix block for each 512 input tokens."""
    rng = random.Random(1)
    time_s = 0.0
    for number in range(count):
        time_s += rng.expovariate(50)
        input_tokens = rng.randint(10, 24_000)
        blocks = range(number, number + math.ceil(input_tokens / 512))
        yield Row(time_s, input_tokens, rng.randint(1, 500), blocks)


def measure_start(url: str, folder: str, flags: list[str]) -> tuple[float, float]:
    """Returns the seconds to the first request, and the peak memory in megabytes."""
    InstantServer.first_request_at = None
    began = time.monotonic()
    command = [*TRILEMMA, "bench", url, "--model", "m", "--warmup", "0", "--requests", "5", *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    return InstantServer.first_request_at - began, peak_mb


def median_start(url: str, folder: str, *flags: str) -> tuple[float, float]:
    """Returns the median time and memory of three starts."""
    times_s, peaks_mb = zip(*(measure_start(url, folder, list(flags)) for _ in range(3)), strict=True)
    return statistics.median(times_s), statistics.median(peaks_mb)


def main() -> None:
    """Prints the start without a trace, and then with a trace in each format."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    url = start_server()
    with tempfile.TemporaryDirectory() as folder:
        bare_s, bare_mb = median_start(url, folder)
        print(f"no trace: {bare_s:.2f} s, {bare_mb:.0f} MB")
        for name, (header, format_row) in FORMATS.items():
            path = Path(folder, name)
            with path.open("w") as file:
                file.write(header)
                file.writelines(format_row(row) + "\n" for row in synthetic_rows(rows))
            seconds, peak_mb = median_start(url, folder, "--trace", name)
            what = f"{name}, {path.stat().st_size / 1e6:.0f} MB"
            print(f"{what}: {seconds:.2f} s, {seconds / bare_s:.1f} times no trace; {peak_mb:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
