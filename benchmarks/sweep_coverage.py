"""How near a sweep comes to the true highest rate, and how often its interval holds it, on simulated servers.

    python -m benchmarks.sweep_coverage [SWEEPS]

The truth is found by bisection on runs of 100,000 requests. Nothing is sent anywhere.
"""

import sys

import numpy as np

from tests.virtual import slots, summary, swept
from trilemma.judge.targets import Target
from trilemma.twin.model import Twin

CHAT = {"input_tokens": "500..1500", "output_tokens": "50..150"}
CPU = Twin(step_ms=30, decode_ms=15, prefill_ms=8, max_sequences=4)
CASES = {
    "8 slots of 40 ms": (slots(8), 90, "ttft.p95<60ms", {"output_tokens": 11}),
    "2 slots of 40 ms": (slots(2), 90, "ttft.p95<60ms", {"output_tokens": 11}),
    "GPU, tight TPOT": (Twin(), 300, "tpot.p95<20ms", CHAT),
    "GPU, loose TTFT": (Twin(), 300, "ttft.p99<1s", CHAT),
    "CPU, 1 request/s": (CPU, 1200, "e2e.p90<4s", {"input_tokens": "30..90", "output_tokens": "10..30"}),
}


def true_rate(twin, target, shape, top):
    low, high = top / 10, top
    for _ in range(8):
        rate = (low + high) / 2
        run = summary(twin, rate=rate, requests=100_000, warmup=5000 / rate, seed=77, targets=[target], **shape)
        low, high = (rate, high) if Target.parse(target).admits(run.targets[0].measured) else (low, rate)
    return (low + high) / 2


def main(sweeps=60):
    print("| Server | Budget | Target | Mean error | Worst | Interval held | Its median width | Widest |")
    print("|---|---|---|---|---|---|---|---|")
    for name, (twin, budget_s, target, shape) in CASES.items():
        found = [swept(twin, budget_s, seed=seed, targets=[target], **shape) for seed in range(sweeps)]
        truth = true_rate(twin, target, shape, 1.1 * found[0].saturation_rps)
        rates = [(own.max_rate.value or 0, own.max_rate.low or 0, own.max_rate.high or np.inf) for own in found]
        values, lows, highs = np.array(rates).T / truth
        errors, widths, held = np.abs(values - 1), highs - lows, np.mean((lows <= 1) & (highs >= 1))
        print(
            f"| {name} | {budget_s} s | `{target}` | {errors.mean():.1%} | {errors.max():.1%} | {held:.0%} "
            f"| {np.median(widths):.0%} | {widths.max():.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
