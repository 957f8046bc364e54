"""Measures how fast deployments and frontiers are simulated, and how near a prediction comes to a live drill.

usage: python -m benchmarks.deployments speed TWIN.json AZURE_TRACE.csv
       python -m benchmarks.deployments drills

`speed` shows the machine's own speed beside each figure, as the time of a fixed Python loop. The drills run in real
time on loopback, for about 10 minutes, and want a quiet machine.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import TIMING_TITLES, print_header, print_row, print_timing, run_trilemma, time_trilemma
from tests.plans import write_test_twin
from trilemma.twin.settings import Twin

ROOT = Path(__file__).parent.parent
DAY = "--rate 11.6 --duration 24h --input-tokens 500..1500 --output-tokens 100..300 --price-replica-hour 2.5"
FLEETS = {
    "50 fixed replicas and a queue": ["--replicas=50", "--queue-size=1000"],
    "50 to 100 scaled replicas, a burst and an outage": [
        "--autoscale=predictive",
        "--min-replicas=50",
        "--max-replicas=100",
        "--burst=10x for 60s at 2h",
        "--outage=5 replicas at 12h",
    ],
}
SCALING = "--scale-on rate --scale-target 7 --max-replicas 12 --slots 4 --input-tokens 200 --output-tokens 40"
DRILLS = {
    "5x, start-up 10 s": ("5x for 60s at 15s", "--startup 10s --average-over 5s --sync-period 5s"),
    "10x, start-up 5 s": ("10x for 60s at 15s", "--startup 5s --average-over 3s --sync-period 3s"),
    "5x, Kubernetes' pace": ("5x for 100s at 15s", "--startup 10s --duration 130s"),
    "5x, predictive": ("5x for 60s at 15s", "--startup 10s --average-over 5s --sync-period 5s --autoscale predictive"),
    "8x, a bounded queue": ("8x for 60s at 15s", "--startup 15s --average-over 5s --sync-period 5s --max-wait 2s"),
}


def print_speeds(twin_path, trace_path):
    """Times a day on each fleet, and two frontier searches on the trace."""
    print_header(*TIMING_TITLES)
    for name, fleet in FLEETS.items():
        seconds, day = time_trilemma("predict", twin_path, *DAY.split(), *fleet, "--target", "ttft.p95<1.5s")
        print_timing(f"A day of {day['requests']['sent']:,} requests on {name}", seconds, day["requests"]["sent"])
    example = ["--config", ROOT / "examples/bursts.toml"]
    grid = "min_replicas=1,2,3,4,5 scale_target=40%,50%,60%,70%,80% autoscale=reactive,predictive sync_period=5s,15s"
    varied = [f"--vary={choice}" for choice in grid.split()]
    searches = {
        "One pool": ["--preset", "reference", "--price-replica-hour", 2.5, *varied, "--vary=startup=1m,2m"],
        "With the worked example's provider and tier": [*example, *varied, "--vary=provider=on,off"],
    }
    for name, plan in searches.items():
        seconds, result = time_trilemma("frontier", twin_path, "--trace", trace_path, *plan)
        print_timing(f"{name}: {len(result['candidates'])} candidates", seconds)


def print_drills():
    """Runs each drill, and prints its predicted figures beside the measured ones."""
    write_test_twin(Twin(max_sequences=4))  # made up: a replica serves about 12 of these requests a second
    print_header("Burst", "Lag, predicted", "measured", "Degraded, predicted", "measured")
    for seed, (name, (burst, flags)) in enumerate(DRILLS.items()):
        load = f"--rate 5 --duration 90s --warmup 0 --seed {seed} {SCALING} {flags}".split()
        targets = ("--target", "ttft.p95<1s", "--target", "burst.degraded<30s")
        result = run_trilemma("predict", "twin.json", *load, "--burst", burst, *targets, "--drill")
        times_s = [result["drill"][key][side] for key in ("lag_s", "degraded_s") for side in ("predicted", "measured")]
        print_row(name, *(f"{seconds:.1f} s" for seconds in times_s))


if __name__ == "__main__":
    files = [Path(name).absolute() for name in sys.argv[2:]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        {"speed": print_speeds, "drills": print_drills}[sys.argv[1]](*files)
