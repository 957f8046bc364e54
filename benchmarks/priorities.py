"""Two tenants' priorities at three times a backend's capacity, with admission and without.

usage: python -m benchmarks.priorities [SECONDS]

The back end is `trilemma sim` with 16 sequences; the gateway, the sockets and the load are real. Its capacity is
measured first, with 32 clients. A quarter of that then comes from a tenant with priority, and the rest from another.
A request is good if it met its own tenant's TTFT target.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gateways import TRILEMMA, configured, free_port, running

SLOTS, TARGETS = 16, {"high": "ttft.p95<500ms", "low": "ttft.p95<2s"}
SHAPE = "--model m --input-tokens 100..300 --output-tokens 40..120 --workers 1 --warmup 15s --timeout 30s --json"
SETTINGS = """
[pools.p]
url = "http://127.0.0.1:{upstream}"
{slots}
[tenants.high]
priority = 1
targets = ["{high}"]
[tenants.low]
targets = ["{low}"]
"""


def bench(port: int, flags: str, folder: Path, key: str = "") -> subprocess.Popen:
    command = [*TRILEMMA, "bench", f"http://127.0.0.1:{port}", *SHAPE.split(), *flags.split()]
    env = os.environ | {"TRILEMMA_API_KEY": key}
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def overload(name: str, slots: str, upstream: int, capacity: float, seconds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS.format(upstream=upstream, slots=slots, **TARGETS)
        command, port, keys = configured(Path(folder), settings, *TARGETS)
        with running(command, port):
            loads = [
                bench(
                    port,
                    f"--rate {capacity * share} --duration {seconds}s --seed {seed} --target {target}",
                    Path(folder),
                    key,
                )
                for seed, (share, target, key) in enumerate(zip((0.25, 2.75), TARGETS.values(), keys, strict=True))
            ]
            high, low = (json.loads(own.communicate()[0]) for own in loads)
    good = sum(own["throughput"]["goodput"]["per_s"] or 0 for own in (high, low))
    judged, failed = high["targets"][0], [own["requests"]["failed"] / own["requests"]["sent"] for own in (high, low)]
    p95 = f"{judged['measured']:,.0f} ms" if judged["measured"] else "failed"
    print(
        f"| {name} | {p95}, {judged['verdict']} | {failed[0]:.1%} | {failed[1]:.1%} | {good / capacity:.1%} |",
        flush=True,
    )


def main(seconds: str = "50") -> None:
    upstream = free_port()
    with running([*TRILEMMA, "sim", "--port", upstream, "--max-sequences", SLOTS], upstream):
        with tempfile.TemporaryDirectory() as folder:
            measured = json.loads(
                bench(upstream, f"--concurrency {2 * SLOTS} --duration 30s", Path(folder)).communicate()[0]
            )
        print(f"Capacity: {(capacity := measured['throughput']['requests']['per_s']):.1f} requests a second\n")
        print(
            "| Slots | Priority TTFT p95 | Priority failed | Others failed | Goodput over capacity |\n"
            + "|---" * 5
            + "|"
        )
        for name, slots in (("not given", ""), ("16", f"slots = {SLOTS}"), ("unlimited", 'slots = "unlimited"')):
            overload(name, slots, upstream, capacity, int(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
