"""What several benchmarks share: starting servers and gateways on loopback, running commands, and printing tables."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

TRILEMMA = [sys.executable, "-m", "trilemma"]
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "NO_PROXY": "*"}
TIMING_TITLES = ("What", "Time", "Rate", "The fixed loop")
# Read at import, before a benchmark pins its own process. Only Linux can pin, but tests import this module anywhere.
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


class GatewayCommand(NamedTuple):
    """How to start a gateway, the port that it will listen on, and a key for each tenant."""

    command: list[object]
    port: int
    keys: list[str]


def pinned_to_core(position: int) -> list[str]:
    """Returns a command prefix that runs a program on the first (0) or last (-1) core."""
    return ["taskset", "-c", str(CORES[position])]


def free_port() -> int:
    """Returns a loopback port that is free now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url: str) -> str:
    """Returns the text of a page, without going through a proxy."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


@contextlib.contextmanager
def running(command: Sequence[object], port: int, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen]:
    """Runs a server during the block, which begins once the server accepts connections on the port."""
    arguments = [str(argument) for argument in command]
    environment = os.environ | NO_TELEMETRY | (env or {})
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            for _ in range(1200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None:
                    sys.exit(f"it did not start: {' '.join(arguments)}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def truth_server(ttft_ms: int, gap_ms: int, certificate: Path | None = None) -> Iterator[int]:
    """Runs truth_server.py on the first core, and yields its port. With a certificate it speaks TLS."""
    program = Path(__file__).with_name("truth_server.py")
    command = [*pinned_to_core(0), sys.executable, str(program), str(ttft_ms), str(gap_ms)]
    if certificate:
        command.append(str(certificate))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.terminate()


def configure_gateway(folder: Path, settings: str, *tenants: str) -> GatewayCommand:
    """Writes a gateway's settings into a folder, and creates a key for each tenant."""
    file = folder / "gateway.toml"
    file.write_text(settings)
    keys = []
    for tenant in tenants:
        command = [*TRILEMMA, "keys", "create", str(file), "--tenant", tenant]
        keys.append(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip())
    port = free_port()
    return GatewayCommand([*TRILEMMA, "serve", file, "--port", port], port, keys)


def run_trilemma(*arguments: object) -> dict:
    """Runs a command with --json, and returns what it prints."""
    done = subprocess.run([*TRILEMMA, *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def print_header(*titles: str) -> None:
    """Prints the head of a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_row(*cells: object) -> None:
    """Prints a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_timing(what: str, seconds: float, requests: int | None = None) -> None:
    """Prints a row under TIMING_TITLES. Its last cell is the time of a fixed loop, which shows the machine's speed."""
    start = time.perf_counter()
    sum(number * number % 7 for number in range(3_000_000))
    loop_s = time.perf_counter() - start
    rate = f"{requests / seconds:,.0f} requests/s" if requests else ""
    print_row(what, f"{seconds:.1f} s", rate, f"{loop_s:.2f} s")


def time_trilemma(*arguments: object) -> tuple[float, dict]:
    """Runs a command with --json, and returns its seconds and what it prints."""
    start = time.perf_counter()
    result = run_trilemma(*arguments)
    return time.perf_counter() - start, result
