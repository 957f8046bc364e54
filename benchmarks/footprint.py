"""Start-up time, and the memory and time that a large run takes. Linux only.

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

from benchmarks.truth_server import OPENING, TOKEN, closing

TRILEMMA = [sys.executable, "-m", "trilemma"]
REPLY = OPENING + TOKEN * 99 + closing(100)
# The first is missed, so that its next step is timed too.
TARGETS = ["--target", "ttft.p95<0.01ms", "--target", "itl.p99<100ms", "--target", "throughput.tokens>1/s"]


class Instant(asyncio.Protocol):
    first_request_at: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        Instant.first_request_at = Instant.first_request_at or time.monotonic()
        if data.endswith(b"}"):
            self.transport.write(REPLY)


def start_server() -> str:
    listener, loop = socket.create_server(("127.0.0.1", 0)), asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Instant, sock=listener))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def seconds_of(command: list[str]) -> float:
    start = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def first_request_s(url: str, folder: str) -> float:
    Instant.first_request_at, start = None, time.monotonic()
    flags = "--model m --warmup 0 --requests 1 --price-input 3 --price-output 15 --target e2e.max<1s"
    subprocess.run([*TRILEMMA, "bench", url, *flags.split()], cwd=folder, check=True, capture_output=True)
    return Instant.first_request_at - start


def resident_mb(pid: int) -> float | None:
    """Of the command and its workers; None once the load is over."""
    try:
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        sizes = [re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{each}/status").read_text()) for each in (pid, *workers)]
    except OSError:
        return None
    return sum(int(size[1]) for size in sizes) * 1024 / 1e6 if workers and all(sizes) else None


def record(url: str, run: Path, requests: int) -> None:
    flags = f"--model m --warmup 0 --concurrency 16 --workers 2 --requests {requests} --price-input 3 --price-output 15"
    sizes, quiet = [], {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*TRILEMMA, "bench", url, *flags.split(), "--out", run], **quiet) as process:
        while process.poll() is None:
            time.sleep(1)
            sizes += filter(None, [resident_mb(process.pid)])
    early, late = sizes[len(sizes) // 10], sizes[-2]
    print(f"recording: {early:.0f} MB a tenth of the way in, {late:.0f} MB at the end, ratio {late / early:.2f}")
    print(f"requests.jsonl: {(run / 'requests.jsonl').stat().st_size / 1e6:.0f} MB")


def summarise(run: Path) -> None:
    start, page = time.monotonic(), run.with_suffix(".html")
    with subprocess.Popen(
        [*TRILEMMA, "report", run, "--json", "--html", page, *TARGETS], stdout=subprocess.PIPE
    ) as process:
        summary = json.load(process.stdout)
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    counts = f"{summary['requests']['ok']:,} requests, {summary['latency_ms']['itl']['count']:,} gaps"
    took = f"{time.monotonic() - start:.1f} s, {peak_mb:.0f} MB"
    print(f"report of {counts}: {took}, a page of {page.stat().st_size / 1e3:.0f} kB")


def with_spread_gaps(run: Path) -> None:
    """A reply written at once has gaps of 0, which are quicker to read and sort than real ones."""
    import numpy as np

    rng, records = np.random.default_rng(1), run / "requests.jsonl"
    with records.open("rb") as source, (run / "spread").open("wb") as copy:
        pool = [
            json.dumps(g, separators=(",", ":")).encode()
            for g in rng.lognormal(9.5, 0.5, (9973, 99)).astype(int).tolist()
        ]
        for number, line in enumerate(source):
            copy.write(b'%b"gaps_us":%b}\n' % (line.partition(b'"gaps_us":')[0], pool[number % len(pool)]))
    (run / "spread").replace(records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    requests, url = parser.parse_args().requests, start_server()
    bare, usage = (
        statistics.median(seconds_of(command) for _ in range(9))
        for command in ([sys.executable, "-c", ""], [*TRILEMMA, "--help"])
    )
    print(f"--help: {usage:.2f} s, {usage / bare:.1f} times a bare Python")
    with tempfile.TemporaryDirectory() as folder:
        print(f"first request: {statistics.median(first_request_s(url, folder) for _ in range(5)):.2f} s", flush=True)
        record(url, Path(folder, "large"), requests)
        summarise(Path(folder, "large"))
        with_spread_gaps(Path(folder, "large"))
        print("with made-up, lognormal gaps in their place:")
        summarise(Path(folder, "large"))
