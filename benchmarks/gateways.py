"""What the gateway's benchmarks share: servers that they start on loopback, and end again."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.accuracy import CORES, QUIET

TRILEMMA = [sys.executable, "-m", "trilemma"]
FIRST_CORE, LAST_CORE = (["taskset", "-c", str(CORES[place])] for place in (0, -1))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command: Sequence[object], port: int, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | QUIET | (env or {})}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            for _ in range(1200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None:
                    sys.exit(f"it did not start: {' '.join(map(str, command))}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def truth_server(ttft_ms: int, gap_ms: int) -> Iterator[int]:
    command = [*FIRST_CORE, sys.executable, Path(__file__).with_name("truth_server.py"), str(ttft_ms), str(gap_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.terminate()


def configured(folder: Path, settings: str, *tenants: str) -> tuple[list[object], int, list[str]]:
    """Returns the command that serves these settings, its port, and a key for each tenant."""
    file = folder / "gateway.toml"
    file.write_text(settings)
    make = [*TRILEMMA, "keys", "create", file, "--tenant"]
    keys = [subprocess.check_output([*make, name], text=True, stderr=subprocess.DEVNULL).strip() for name in tenants]
    port = free_port()
    return [*TRILEMMA, "serve", file, "--port", port], port, keys
