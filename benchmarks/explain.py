"""Whether a change gains what `explain` predicts, and what a million spans take.

usage: python -m benchmarks.explain gain | speed

`gain` loads the example app in real time on loopback, for about two minutes, and wants a quiet machine.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.twin_speed import command, show
from tests.made_up_traces import assistant, example_app, free_port, write

CHANGES = {"retrieval=beside:guardrail": "--guard-beside-retrieval", "rerank=0.5x": "--rerank-half"}
LOAD = "--model demo --rate 20 --arrival constant --requests 500 --warmup 0 --otlp-wait 1s"
TRACES = 125_000  # of 8 spans


def measure(out, *flags):
    port = free_port()
    with example_app(port, *flags) as url:
        return command("bench", url, *LOAD.split(), "--otlp-port", port, "--out", out)[1]["latency_ms"]["e2e"]


def gain():
    before = measure("before")
    found = command("explain", "before")[1]
    print(found["types"][0]["short_formula"], *(gain["what_if"] for gain in found["types"][0]["questions"]), sep="\n")
    print("| Change | Gain at p50, predicted | measured | at p99, predicted | measured |\n|---|---|---|---|---|")
    for number, changes in enumerate([*([change] for change in CHANGES), list(CHANGES)]):
        predicted = command("explain", "before", *(f"--what-if={change}" for change in changes))[1]["what_if"]["e2e_ms"]
        after = measure(f"after{number}", *map(CHANGES.get, changes))
        gains = [before[figure] - changed[figure] for figure in ("p50", "p99") for changed in (predicted, after)]
        print(f"| {', '.join(changes)} | {' | '.join(f'{ms:.1f} ms' for ms in gains)} |", flush=True)


def speed():
    """Each span has five attributes besides, one of them a text of 200 characters."""
    filler = {f"app.field{number}": "x" * (200 if not number else 10) for number in range(5)}
    roots = assistant(count=TRACES)
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        node["attributes"] = filler | node.get("attributes", {})
        waiting += node["children"]
    lines = Path(write(roots))
    with lines.open() as source, Path("whole.json").open("w") as whole:
        for number, line in enumerate(source):
            whole.write((", " if number else '{"resourceSpans": [') + json.dumps(json.loads(line)["resourceSpans"][0]))
        whole.write("]}")
    del roots
    print("| What | Time | Rate | The fixed loop |\n|---|---|---|---|")
    for file in (lines, Path("whole.json")):
        flags = ["--what-if", "guard=0.5x", "--target", "e2e.p99<1s", "--html", "page.html", "--json"]
        # A fresh interpreter starts it, since a forked child would count this process's memory as its own.
        waiter = (
            "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
        )
        began = time.perf_counter()
        words = [sys.executable, "-c", waiter, sys.executable, "-m", "trilemma", "explain", file, *flags]
        found, _, kilobytes = subprocess.check_output(words, text=True).strip().rpartition("\n")
        what = f"{json.loads(found)['spans']:,} spans, {file.stat().st_size / 1e6:.0f} MB of {file.suffix}"
        show(f"{what}: {int(kilobytes) * 1024 / 1e6:,.0f} MB of memory", time.perf_counter() - began)


if __name__ == "__main__":
    os.environ["NO_PROXY"] = "*"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        {"gain": gain, "speed": speed}[sys.argv[1]]()
