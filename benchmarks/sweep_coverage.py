"""Measures how near default sweeps come to a simulated server's true limits, and how often their intervals hold them.

usage: python -m benchmarks.sweep_coverage [SWEEPS] [WORD ...]

The real sweep loop runs on a virtual clock, and nothing is sent anywhere. Words pick the cells whose names hold one.
A plain queue's truth comes from a recursion that shares no code with the product, and an engine's from long runs.
"""

import heapq
import math
import sys
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np

from benchmarks.harness import print_header, print_row
from tests.virtual import bare, scenario
from tests.virtual_sweep import swept
from trilemma.bisection import bisect_reals
from trilemma.twin.settings import Twin
from trilemma.units import counted
from trilemma.workload.distributions import LengthDistribution

TOKENS = 100
LOWEST_LOAD = 0.6  # at which a plain queue's target is just met
FIRST_SEED = 200  # constants were chosen on lower seeds


def lengths_of(mean, cv):
    """Returns the setting for lengths with this mean and coefficient of variation."""
    return f"lognormal:{mean}:{mean * cv:g}" if cv else str(mean)


@dataclass(frozen=True)
class SlotQueue:
    """A first-come queue whose slots each give a token at a fixed pace."""

    slots: int
    reply_s: float
    cv: float
    requests: int = 400_000  # that the truth rests on

    @property
    def name(self):
        return f"{counted(self.slots, 'slot')}, {self.reply_s:g} s, CV {self.cv:g}"

    @property
    def twin(self):
        return bare(step_ms=1000 * self.reply_s / TOKENS, max_sequences=self.slots)

    @property
    def settings(self):
        target = f"ttft.p95<{1000 * self.reply_s * _limit(self.slots, self.cv, self.requests):.0f}ms"
        return {"output_tokens": lengths_of(TOKENS, self.cv), "targets": [target]}

    def truth(self):
        """Returns the saturation rate, and the highest rate that meets the target."""
        saturation = self.slots / self.reply_s
        return saturation, saturation * _highest_load(self.slots, self.cv, self.requests)


@cache
def _limit(slots, cv, requests):
    """Returns the TTFT limit in reply times: a quarter, or the p95 at 60% load if few slots make that longer."""
    return max(0.25, _ttft_p95(slots, cv, requests, LOWEST_LOAD))


@cache
def _highest_load(slots, cv, requests):
    if _limit(slots, cv, requests) > 0.25:
        return LOWEST_LOAD
    return _bisect(lambda load: _ttft_p95(slots, cv, requests, load) < 0.25, LOWEST_LOAD, 1.0, 7)


def _ttft_p95(slots, cv, requests, load):
    """Returns the p95 TTFT in reply times, when each request takes the slot that comes free first."""
    service_times = _service_times(cv, requests)
    arrivals = np.random.default_rng(7).exponential(1 / (slots * load), len(service_times)).cumsum()
    free_at = [0.0] * slots
    waits = []
    for arrival, service_time in zip(arrivals.tolist(), service_times, strict=True):
        start = max(arrival, free_at[0])
        heapq.heapreplace(free_at, start + service_time)
        waits.append(start - arrival)
    return float(np.quantile(waits, 0.95)) + 1 / TOKENS


@cache
def _service_times(cv, count):
    service_times = np.fromiter(islice(LengthDistribution.parse(lengths_of(TOKENS, cv)).draws(7), count), float)
    return (service_times / service_times.mean()).tolist()


@dataclass(frozen=True)
class Engine:
    """A continuous-batching engine, whose requests slow each other down."""

    name: str
    twin: Twin
    input_tokens: str
    output_tokens: str
    target: str

    @property
    def settings(self):
        return {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens, "targets": [self.target]}

    def truth(self, count=30_000):
        """Returns the saturation rate, and the highest rate that meets the target.

        Saturation comes from an overloaded open loop, without the first and last requests, which meet a server that is
        not full.
        """
        table = self._records(10_000, count)
        first_tokens_s = table["start_s"] + table["ttft_ms"] / 1000
        first = count // 10
        last = count - 1
        mean_tokens = np.mean(list(islice(LengthDistribution.parse(self.output_tokens).draws(1), 10 * count)))
        saturation = (
            table["output_tokens"][first:last].sum() / (first_tokens_s[last] - first_tokens_s[first]) / mean_tokens
        )
        sampled_tokens = table["output_tokens"].mean()  # by chance this differs a little from the distribution's mean
        metric, limit_ms = self.target.removesuffix("ms").split(".p95<")

        def meets(rate):
            table = self._records(rate * mean_tokens / sampled_tokens, count)
            tpot_ms = table["gap_sum_ms"] / np.maximum(1, table["gap_count"])
            values_ms = tpot_ms if metric == "tpot" else table[f"{metric}_ms"]
            return np.quantile(values_ms[first:], 0.95) < float(limit_ms)

        return saturation, _bisect(meets, 0.0, saturation, 7)

    def _records(self, rate, count):
        load = {"rate": rate, "requests": count, "warmup": 0, "seed": 7, "timeout": "24h"}
        return scenario(self.twin, **self.settings, **load).records()[0]


def _bisect(meets, low, high, steps):
    """Returns the middle of the range that is left after bisecting."""
    return bisect_reals(meets, good=low, bad=high, steps=steps) + (high - low) / 2 ** (steps + 1)


def _engines():
    gpu = Twin(step_ms=15, decode_ms=0.1, prefill_ms=0.05, max_batch_tokens=2048, max_kv_tokens=None)
    small = Twin(
        step_ms=15, decode_ms=0.2, context_ms=0, prefill_ms=0.05, attention_ms=0,
        max_sequences=64, max_batch_tokens=2048, max_kv_tokens=40_000,
    )  # fmt: skip
    full = Twin(step_ms=20, decode_ms=0.1, prefill_ms=0.05, max_batch_tokens=2048, max_kv_tokens=100_000)
    prompts = "500..1500"
    return [
        Engine("Engine, 64 sequences, KV full, 3 s, CV 0.3", small, prompts, "100..300", "ttft.p95<1000ms"),
        Engine("Engine, 256 sequences, 1 s, CV 1", gpu, prompts, lengths_of(60, 1), "ttft.p95<1000ms"),
        Engine("Engine, 256 sequences, 10 s, CV 0.5", gpu, prompts, lengths_of(600, 0.5), "ttft.p95<1000ms"),
        Engine("Engine, 256 sequences, 10 s, CV 1, TPOT", gpu, prompts, lengths_of(600, 1), "tpot.p95<30ms"),
        Engine("Engine, KV full, 10 s, CV 1", full, prompts, lengths_of(500, 1) + ":1..8000", "ttft.p95<2000ms"),
        Engine("Engine, KV full, 10 s, CV 1.5", full, prompts, lengths_of(500, 1.5) + ":1..8000", "ttft.p95<2000ms"),
    ]


CELLS = [
    *(SlotQueue(slots, 0.2, cv) for slots, cv in ((1, 1), (8, 0), (16, 1.5))),
    *(SlotQueue(slots, 2, cv) for slots, cv in ((1, 0.5), (4, 1.5), (16, 1), (256, 1))),
    *(SlotQueue(slots, 10, cv) for slots, cv in ((1, 1), (4, 0.5), (8, 0), (8, 1), (16, 0.5), (16, 1), (16, 1.5))),
    *(SlotQueue(slots, 10, cv) for slots, cv in ((32, 1), (64, 0), (64, 1.5), (256, 0.5), (256, 1.5))),
    *(SlotQueue(slots, 30, cv) for slots, cv in ((1, 1), (16, 0.5), (64, 1), (256, 1.5))),
    *_engines(),
]


@dataclass
class Outcome:
    """The results of a cell's sweeps. Each has a row of value, low and high, as shares of the true rate."""

    saturation: np.ndarray
    max_rate: np.ndarray
    decided: np.ndarray
    elapsed_s: np.ndarray


def measure(cell, seeds):
    """Sweeps a cell once for each seed."""
    true_saturation, true_rate = cell.truth()
    sweeps = [swept(cell.twin, seed=seed, **cell.settings) for seed in seeds]
    return Outcome(
        saturation=np.array([_value_and_bounds(sweep.saturation) for sweep in sweeps]) / true_saturation,
        max_rate=np.array([_value_and_bounds(sweep.max_rate) for sweep in sweeps]) / true_rate,
        decided=np.array([sweep.verdict == "pass" for sweep in sweeps]),
        elapsed_s=np.array([sweep.elapsed_s for sweep in sweeps]),
    )


def _value_and_bounds(estimate):
    if estimate is None:
        return math.nan, 0.0, math.inf
    return estimate.value or math.nan, estimate.low or 0.0, estimate.high or math.inf


def coverage(rows):
    """Returns the share of intervals that hold the truth."""
    return float(np.mean((rows[:, 1] <= 1) & (rows[:, 2] >= 1)))


def main(sweeps="10", *words):
    """Prints a row for each cell whose name holds one of the words, or for every cell."""
    print_header(
        "Server", "Saturation within 4%", "Worst", "Held", "Verdict", "Rate's mean error", "Held", "Interval", "Time"
    )
    for cell in CELLS:
        if words and not any(word in cell.name for word in words):
            continue
        outcome = measure(cell, range(FIRST_SEED, FIRST_SEED + int(sweeps)))
        errors = outcome.saturation[:, 0] - 1
        rates = outcome.max_rate[outcome.decided]
        print_row(
            cell.name,
            f"{np.mean(np.abs(errors) <= 0.04):.0%}",
            f"{max(errors, key=abs):+.1%}",
            f"{coverage(outcome.saturation):.0%}",
            f"{outcome.decided.mean():.0%}",
            f"{np.abs(rates[:, 0] - 1).mean():.0%}" if len(rates) else "",
            f"{coverage(outcome.max_rate):.0%}",
            f"{np.median(rates[:, 1]):.2f} to {np.median(rates[:, 2]):.2f}" if len(rates) else "",
            f"{np.median(outcome.elapsed_s):.0f} s",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
