"""Measures how often confidence intervals cover the truth, and how often they decide, on simulated queues.

usage: python -m benchmarks.interval_coverage [--runs 2000] [--requests 2000]
"""

import argparse
import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.harness import print_header, print_row
from trilemma.analysis.statistics import Interval, mean_interval, percentile, percentile_interval, trimmed_mean

WARMUP = 1000
TRUTH_REQUESTS = 3_000_000


class Queue(NamedTuple):
    """A queue with Poisson arrivals, served in order. Service times have a mean of 1."""

    load: float
    servers: int
    service: Callable[[np.random.Generator, int], np.ndarray]

    def latencies(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Simulates a run, and returns each request's time in the system after the warm-up."""
        arrivals = np.cumsum(rng.exponential(1 / (self.load * self.servers), count + WARMUP))
        services = self.service(rng, count + WARMUP)
        if self.servers == 1:
            work = np.cumsum(services)
            return (work + np.maximum.accumulate(arrivals - (work - services)) - arrivals)[WARMUP:]
        free = [0.0] * self.servers
        ends = []
        for arrival, service in zip(arrivals.tolist(), services.tolist(), strict=True):
            ends.append(max(arrival, free[0]) + service)
            heapq.heapreplace(free, ends[-1])
        return (np.array(ends) - arrivals)[WARMUP:]


def exponential(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draws exponential service times."""
    return rng.exponential(1.0, count)


def constant(rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns equal service times."""
    return np.ones(count)


def lognormal(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draws heavy-tailed service times."""
    return rng.lognormal(-0.5, 1.0, count)


QUEUES = {
    "M/M/1 at 80%": Queue(0.8, 1, exponential),
    "M/D/1 at 80%": Queue(0.8, 1, constant),
    "M/M/8 at 80%": Queue(0.8, 8, exponential),
    "M/D/8 at 80%": Queue(0.8, 8, constant),
    "M/M/1 at 30%": Queue(0.3, 1, exponential),
    "M/M/1 at 90%": Queue(0.9, 1, exponential),
    "M/lognormal/1 at 80%": Queue(0.8, 1, lognormal),
}
STATISTICS = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "mean": 1.0, "tm99": 0.99}


def interval_of(name: str, series: np.ndarray) -> Interval:
    """Returns Trilemma's confidence interval for one of STATISTICS."""
    ordered = np.sort(series)
    if name.startswith("p"):
        return percentile_interval(series, ordered, STATISTICS[name], np.zeros(len(series), bool))
    return mean_interval(series, ordered, STATISTICS[name])


def independent_p95(series: np.ndarray) -> tuple[float, float]:
    """Returns the textbook interval for the p95, which assumes independent latencies."""
    ordered = np.sort(series)
    margin = 1.96 * (0.95 * 0.05 / len(series)) ** 0.5
    return percentile(ordered, 0.95 - margin), percentile(ordered, min(1.0, 0.95 + margin))


def study(queue: Queue, runs: int, requests: int, seed: int = 1) -> dict[str, float]:
    """Returns the share of runs whose interval covers each statistic.

    `passes` is the share that pass a limit of twice the true p95. `independent` is the share that would cover the p95
    if latencies were taken as independent.
    """
    rng = np.random.default_rng(seed)
    long_run = np.sort(queue.latencies(rng, TRUTH_REQUESTS))
    truth = {}
    for name, share in STATISTICS.items():
        statistic = percentile if name.startswith("p") else trimmed_mean
        truth[name] = statistic(long_run, share)
    outcomes = {name: [] for name in [*STATISTICS, "passes", "independent"]}
    for _ in range(runs):
        series = queue.latencies(rng, requests)
        intervals = {name: interval_of(name, series) for name in STATISTICS}
        for name, interval in intervals.items():
            outcomes[name].append(interval.low - 1e-9 <= truth[name] <= interval.high + 1e-9)
        outcomes["passes"].append(intervals["p95"].high < 2 * truth["p95"])
        low, high = independent_p95(series)
        outcomes["independent"].append(low <= truth["p95"] <= high)
    return {name: float(np.mean(flags)) for name, flags in outcomes.items()}


def main() -> None:
    """Prints a row for each queue."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    print_header("Queue", *STATISTICS, "p95 passes at half the limit", "p95 if taken as independent")
    for name, queue in QUEUES.items():
        shares = study(queue, options.runs, options.requests).values()
        print_row(name, *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    main()
