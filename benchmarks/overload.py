"""Measures the gateway with a target and no other setting, at half and at three times the capacity of a real vLLM.

usage: python -m benchmarks.overload [SECONDS]

It starts the vLLM test bed (`make vllm` installs it) with the scheduler's defaults, and takes about nine minutes.
Replies take about 10 s, and the KV cache is what fills. The capacity is measured without the gateway, by more clients
than fit. Each load then meets a new gateway, and counts from its first request.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import TRILEMMA, free_port, print_header, print_row, running
from tests.vllm_bed.launch import MODEL, URL, Hardware, serving, why_missing

HARDWARE = Hardware(step_ms=50, kv_tokens=20_000)
TTFT_MS = 1500
SHAPE = f"--model {MODEL} --input-tokens 100..300 --output-tokens 100..220 --workers 1 --warmup 0 --timeout 120s"
CLIENTS = 96
FILLED_AFTER_S = 30  # rates leave out the start, when an empty server takes requests faster than it can end them


def bench(url: str, flags: str) -> list[dict]:
    """Runs a load, and returns its records."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRILEMMA, "bench", url, *SHAPE.split(), *flags.split(), "--out", "run"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        records = Path(folder, "run/requests.jsonl")
        if not records.exists():
            sys.exit(done.stderr)
        return [json.loads(line) for line in records.read_text().splitlines()]


def ended_per_s(records: list[dict], seconds: int) -> float:
    """Returns how many of the requests ended per second, once the server had filled."""
    ends_s = [record["start_s"] + record["e2e_ms"] / 1000 for record in records]
    return sum(1 for end_s in ends_s if FILLED_AFTER_S <= end_s < seconds) / (seconds - FILLED_AFTER_S)


def successes(records: list[dict]) -> list[dict]:
    """Returns the records without an error."""
    return [record for record in records if not record.get("error")]


def percentile(records: list[dict], field: str, share: float) -> float:
    """Returns the nearest-rank percentile of one field."""
    return sorted(record[field] for record in records)[math.ceil(share * len(records)) - 1]


def measure_load(load: float, capacity: float, seconds: int, seed: int) -> None:
    """Sends `load` times the capacity through a new gateway, and prints the row."""
    port = free_port()
    serve = [*TRILEMMA, "serve", "--upstream", URL, "--target", f"ttft.p95<{TTFT_MS}ms", "--port", port, "--no-record"]
    with running(serve, port):
        records = bench(f"http://127.0.0.1:{port}", f"--rate {load * capacity:.4g} --duration {seconds}s --seed {seed}")
    records = [record for record in records if record.get("phase") != "cooldown"]
    served = successes(records)
    shed = [record for record in records if record.get("status") == 503]
    good = [record for record in served if record["ttft_ms"] < TTFT_MS]
    print_row(
        f"{load:g}",
        f"{len(records):,}",
        f"{len(shed) / len(records):.1%}",
        f"{len(records) - len(served) - len(shed):,}",
        f"{percentile(served, 'ttft_ms', 0.95):,.0f} ms",
        f"{1 - len(good) / len(served):.1%}",
        f"{percentile(served, 'e2e_ms', 0.5) / 1000:.1f} s",
        f"{ended_per_s(good, seconds) / capacity:.1%}",
    )


def measure(seconds: int) -> None:
    """Measures the capacity and each load. It must run in the server's network namespace."""
    capacity_s = FILLED_AFTER_S + seconds // 2
    direct = bench(URL, f"--concurrency {CLIENTS} --duration {capacity_s}s --seed 1")
    capacity = ended_per_s(successes(direct), capacity_s)
    print(f"Capacity: {capacity:.2f} requests a second\n")
    print_header(
        "Load over capacity",
        "Sent",
        "Shed",
        "Other failures",
        "Admitted: TTFT p95",
        "Over the target",
        "Median reply",
        "Goodput over capacity",
    )
    for seed, load in enumerate((0.5, 3), 2):
        time.sleep(2)
        measure_load(load, capacity, seconds, seed)


def main(seconds: str = "150", place: str = "outside") -> None:
    """Starts vLLM, and runs this module again inside its namespace."""
    if place == "inside":
        measure(int(seconds))
        return
    if reason := why_missing():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as home, serving(Path(home), HARDWARE) as server:
        sys.exit(subprocess.call(server.inside(sys.executable, "-m", "benchmarks.overload", seconds, "inside")))


if __name__ == "__main__":
    main(*sys.argv[1:])
