"""Measures start-up time, and the memory and time that a large run takes. Linux only.

usage: python -m benchmarks.footprint [--requests 1000000]

The large run is real: every request crosses a socket, to a server that answers 100 tokens at once.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.harness import TRILEMMA
from benchmarks.truth_server import OPENING, TOKEN, closing

REPLY = OPENING + TOKEN * 99 + closing(100)
# The first target is missed, so that working out the advice is timed too.
TARGETS = ["--target", "ttft.p95<0.01ms", "--target", "itl.p99<100ms", "--target", "throughput.tokens>1/s"]


class InstantServer(asyncio.Protocol):
    """Answers each request at once, and notes when the first one came."""

    first_request_at: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        InstantServer.first_request_at = InstantServer.first_request_at or time.monotonic()
        if data.endswith(b"}"):
            self.transport.write(REPLY)


def start_server() -> str:
    """Starts an InstantServer in a thread, and returns its URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(InstantServer, sock=listener))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def median_seconds(command: list[str]) -> float:
    """Returns the median time of nine runs of a command."""
    times_s = []
    for _ in range(9):
        start = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times_s.append(time.monotonic() - start)
    return statistics.median(times_s)


def first_request_s(url: str, folder: str) -> float:
    """Returns the time from starting `bench` until its first request arrives."""
    InstantServer.first_request_at = None
    start = time.monotonic()
    flags = "--model m --warmup 0 --requests 1 --price-input 3 --price-output 15 --target e2e.max<1s"
    subprocess.run([*TRILEMMA, "bench", url, *flags.split()], cwd=folder, check=True, capture_output=True)
    return InstantServer.first_request_at - start


def resident_mb(pid: int) -> float | None:
    """Returns the memory of a command and its workers, or None if it has no workers now."""
    try:
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        statuses = [Path(f"/proc/{process}/status").read_text() for process in (pid, *workers)]
    except OSError:
        return None
    sizes_kb = [re.search(r"VmRSS:\s*(\d+)", status) for status in statuses]
    if not workers or not all(sizes_kb):
        return None
    return sum(int(size[1]) for size in sizes_kb) * 1024 / 1e6


def measure_recording(url: str, run: Path, requests: int) -> None:
    """Records a large run, and prints how its memory grew."""
    flags = f"--model m --warmup 0 --concurrency 16 --workers 2 --requests {requests} --price-input 3 --price-output 15"
    command = [*TRILEMMA, "bench", url, *flags.split(), "--out", run]
    sizes_mb = []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(1)
            if size_mb := resident_mb(process.pid):
                sizes_mb.append(size_mb)
    early = sizes_mb[len(sizes_mb) // 10]
    late = sizes_mb[-2]
    print(f"recording: {early:.0f} MB a tenth of the way in, {late:.0f} MB at the end, ratio {late / early:.2f}")
    print(f"requests.jsonl: {(run / 'requests.jsonl').stat().st_size / 1e6:.0f} MB")


def measure_report(run: Path) -> None:
    """Prints the time and the peak memory of `report` on a run."""
    page = run.with_suffix(".html")
    command = [*TRILEMMA, "report", run, "--json", "--html", page, *TARGETS]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        summary = json.load(process.stdout)
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    counts = f"{summary['requests']['ok']:,} requests, {summary['latency_ms']['itl']['count']:,} gaps"
    cost = f"{time.monotonic() - start:.1f} s, {peak_mb:.0f} MB"
    print(f"report of {counts}: {cost}, a page of {page.stat().st_size / 1e3:.0f} kB")


def randomize_gaps(run: Path) -> None:
    """Gives a run's records lognormal gaps. A reply written at once has gaps of 0, which are quicker to sort."""
    import numpy as np

    rows = np.random.default_rng(1).lognormal(9.5, 0.5, (9973, 99)).astype(int).tolist()
    gap_lists = [json.dumps(gaps, separators=(",", ":")).encode() for gaps in rows]
    records = run / "requests.jsonl"
    changed = run / "changed"
    with records.open("rb") as source, changed.open("wb") as copy:
        for number, line in enumerate(source):
            other_fields = line.partition(b'"gaps_us":')[0]
            copy.write(b'%b"gaps_us":%b}\n' % (other_fields, gap_lists[number % len(gap_lists)]))
    changed.replace(records)


def main() -> None:
    """Prints each figure as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    options = parser.parse_args()
    url = start_server()
    python_s = median_seconds([sys.executable, "-c", ""])
    help_s = median_seconds([*TRILEMMA, "--help"])
    print(f"--help: {help_s:.2f} s, {help_s / python_s:.1f} times a bare Python")
    with tempfile.TemporaryDirectory() as folder:
        print(f"first request: {statistics.median(first_request_s(url, folder) for _ in range(5)):.2f} s", flush=True)
        run = Path(folder, "large")
        measure_recording(url, run, options.requests)
        measure_report(run)
        randomize_gaps(run)
        print("with made-up, lognormal gaps in their place:")
        measure_report(run)


if __name__ == "__main__":
    main()
