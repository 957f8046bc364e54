"""Measures two tenants' priorities at three times a backend's capacity, with admission control and without.

usage: python -m benchmarks.priorities [SECONDS]

The backend is `trilemma sim` with 16 sequences; the gateway, the sockets and the load are real. Its capacity is
measured first, with 32 clients. A quarter of that then comes from a tenant with priority, and the rest from another.
A request is good if it met its own tenant's TTFT target.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import TRILEMMA, configure_gateway, free_port, print_header, print_row, running

SLOTS = 16
TARGETS = {"high": "ttft.p95<500ms", "low": "ttft.p95<2s"}
LOADS = {"high": 0.25, "low": 2.75}  # as multiples of the capacity
SLOT_SETTINGS = {"not given": "", str(SLOTS): f"slots = {SLOTS}", "unlimited": 'slots = "unlimited"'}
SHAPE = "--model m --input-tokens 100..300 --output-tokens 40..120 --workers 1 --warmup 15s --timeout 30s --json"
SETTINGS = """
[pools.p]
url = "http://127.0.0.1:{backend_port}"
{slots}
[tenants.high]
priority = 1
targets = ["{high}"]
[tenants.low]
targets = ["{low}"]
"""


def start_bench(port: int, flags: str, folder: str, key: str = "") -> subprocess.Popen:
    """Starts `bench` without waiting for it."""
    command = [*TRILEMMA, "bench", f"http://127.0.0.1:{port}", *SHAPE.split(), *flags.split()]
    environment = os.environ | {"TRILEMMA_API_KEY": key}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def read_summary(bench: subprocess.Popen) -> dict:
    """Waits for `bench`, and returns its summary."""
    output, _ = bench.communicate()
    return json.loads(output)


def measure_capacity(backend_port: int) -> float:
    """Returns the requests per second that the backend serves when it is never idle."""
    with tempfile.TemporaryDirectory() as folder:
        summary = read_summary(start_bench(backend_port, f"--concurrency {2 * SLOTS} --duration 30s", folder))
    return summary["throughput"]["requests"]["per_s"]


def run_overload(slots: str, backend_port: int, capacity: float, seconds: int) -> list[dict]:
    """Sends both tenants' loads through a new gateway at once, and returns their summaries."""
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS.format(backend_port=backend_port, slots=slots, **TARGETS)
        command, port, keys = configure_gateway(Path(folder), settings, *TARGETS)
        with running(command, port):
            benches = []
            for seed, (tenant, key) in enumerate(zip(TARGETS, keys, strict=True)):
                rate = capacity * LOADS[tenant]
                flags = f"--rate {rate} --duration {seconds}s --seed {seed} --target {TARGETS[tenant]}"
                benches.append(start_bench(port, flags, folder, key))
            return [read_summary(bench) for bench in benches]


def print_result(name: str, summaries: list[dict], capacity: float) -> None:
    """Prints one row from the tenants' summaries. The tenant with priority comes first."""
    judgment = summaries[0]["targets"][0]
    p95 = f"{judgment['measured']:,.0f} ms" if judgment["measured"] else "failed"
    failed = [f"{summary['requests']['failed'] / summary['requests']['sent']:.1%}" for summary in summaries]
    goodput = sum(summary["throughput"]["goodput"]["per_s"] or 0 for summary in summaries)
    print_row(name, f"{p95}, {judgment['verdict']}", *failed, f"{goodput / capacity:.1%}")


def main(seconds: str = "50") -> None:
    """Measures the capacity, and then overloads the gateway with each setting of `slots`."""
    backend_port = free_port()
    with running([*TRILEMMA, "sim", "--port", backend_port, "--max-sequences", SLOTS], backend_port):
        capacity = measure_capacity(backend_port)
        print(f"Capacity: {capacity:.1f} requests a second\n")
        print_header("Slots", "Priority TTFT p95", "Priority failed", "Others failed", "Goodput over capacity")
        for name, slots in SLOT_SETTINGS.items():
            print_result(name, run_overload(slots, backend_port, capacity, int(seconds)), capacity)


if __name__ == "__main__":
    main(*sys.argv[1:])
