"""Measures whether a change gains what `explain` predicts, and how long `explain` takes on a million spans.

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

from benchmarks.harness import TIMING_TITLES, TRILEMMA, free_port, print_header, print_row, print_timing, run_trilemma
from tests.made_up_traces import assistant, example_app, write

CHANGES = {"retrieval=beside:guardrail": "--guard-beside-retrieval", "rerank=0.5x": "--rerank-half"}
LOAD = "--model demo --rate 20 --arrival constant --requests 500 --warmup 0 --otlp-wait 1s"
TRACES = 125_000  # of 8 spans
# A fresh interpreter starts the command, since a forked child would count this process's memory as its own.
PRINT_PEAK_KB = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"


def measure_latency(out, *app_flags):
    """Loads the example app, stores the run with its spans in `out`, and returns the end-to-end latencies."""
    port = free_port()
    with example_app(port, *app_flags) as url:
        summary = run_trilemma("bench", url, *LOAD.split(), "--otlp-port", port, "--out", out)
    return summary["latency_ms"]["e2e"]


def print_gains():
    """Prints the predicted and the measured gain of each change, and of both together."""
    before = measure_latency("before")
    request_type = run_trilemma("explain", "before")["types"][0]
    print(request_type["short_formula"])
    for question in request_type["questions"]:
        print(question["what_if"])

    print_header("Change", "Gain at p50, predicted", "measured", "at p99, predicted", "measured")
    cases = [[change] for change in CHANGES] + [list(CHANGES)]
    for number, changes in enumerate(cases):
        what_ifs = [f"--what-if={change}" for change in changes]
        predicted = run_trilemma("explain", "before", *what_ifs)["what_if"]["e2e_ms"]
        measured = measure_latency(f"after{number}", *(CHANGES[change] for change in changes))
        gains_ms = [before[figure] - after[figure] for figure in ("p50", "p99") for after in (predicted, measured)]
        print_row(", ".join(changes), *(f"{gain_ms:.1f} ms" for gain_ms in gains_ms))


def write_span_files():
    """Writes a million spans as JSON lines and as one JSON document, and returns both files.

    Each span has five extra attributes, one of them a text of 200 characters.
    """
    filler = {f"app.field{number}": "x" * (200 if number == 0 else 10) for number in range(5)}
    roots = assistant(count=TRACES)
    waiting = list(roots)
    while waiting:
        span = waiting.pop()
        span["attributes"] = filler | span.get("attributes", {})
        waiting += span["children"]
    lines_file = Path(write(roots))

    document_file = Path("whole.json")
    with lines_file.open() as lines, document_file.open("w") as document:
        document.write('{"resourceSpans": [')
        for number, line in enumerate(lines):
            if number > 0:
                document.write(", ")
            document.write(json.dumps(json.loads(line)["resourceSpans"][0]))
        document.write("]}")
    return lines_file, document_file


def print_speeds():
    """Prints the time and the peak memory of `explain` on each file of spans."""
    files = write_span_files()
    flags = ["--what-if", "guard=0.5x", "--target", "e2e.p99<1s", "--html", "page.html", "--json"]
    print_header(*TIMING_TITLES)
    for file in files:
        start = time.perf_counter()
        command = [sys.executable, "-c", PRINT_PEAK_KB, *TRILEMMA, "explain", file, *flags]
        result, _, peak_kb = subprocess.check_output(command, text=True).strip().rpartition("\n")
        what = f"{json.loads(result)['spans']:,} spans, {file.stat().st_size / 1e6:.0f} MB of {file.suffix}"
        print_timing(f"{what}: {int(peak_kb) * 1024 / 1e6:,.0f} MB of memory", time.perf_counter() - start)


if __name__ == "__main__":
    os.environ["NO_PROXY"] = "*"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        {"gain": print_gains, "speed": print_speeds}[sys.argv[1]]()
