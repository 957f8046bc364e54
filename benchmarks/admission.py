"""Measures the gateway's adaptive limit from a cold start, in front of simulated backends on a virtual clock.

usage: python -m benchmarks.admission [SEEDS]

The gateway has a target and no other setting. It takes about five minutes with the usual three seeds.
"""

import math
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.admission_rig import POOL, EngineServer, Request, Rig, RoundRobin, SlotServer
from benchmarks.harness import print_header, print_row
from trilemma.twin.settings import Twin

TTFT_S = 1.5
TARGET = f'targets = ["ttft.p95<{TTFT_S}s"]\n'
GRID = [(1, 10), (8, 0.6), (8, 60), (16, 20), (64, 0.2), (64, 2), (64, 10), (64, 60), (512, 2), (512, 10), (512, 60)]
THINKING_S = 40.0
FIGURES = ("Shed at 0.5", "Shed at 0.8", "Late at 3", "Goodput at 3")
# The vLLM test bed's step times.
ENGINE = {"step_ms": 15, "decode_ms": 0.2, "prefill_ms": 0.05, "context_ms": 0, "attention_ms": 0}

MakeRequest = Callable[[random.Random], Request]


class AdmissionOutcome(NamedTuple):
    """What admission achieved. `late` is the share of the admitted that missed their TTFT. Rates are per second."""

    shed: float
    late: float
    goodput: float
    throughput: float


def lognormal(rng: random.Random, sigma: float) -> float:
    """Returns a factor whose mean is 1."""
    return rng.lognormvariate(-(sigma**2) / 2, sigma)


def timed_request(rng: random.Random, reply_s: float = 10.0, thinking: float = 0.0, **fields: object) -> Request:
    """Returns a request that holds a slot for `reply_s` on average. The share `thinking` is first silent for 40 s."""
    silent_s = min(0.2, reply_s / 4)
    length = lognormal(rng, 0.6)
    request = Request(silent_s * rng.uniform(0.5, 1.5), (reply_s - silent_s) * length, **fields)
    request.output_tokens = 2 + round(200 * length)
    if rng.random() < thinking:
        request.silent_s = THINKING_S
    return request


def sized_request(rng: random.Random, input_tokens: int = 200, sigma: float = 0.5, **fields: object) -> Request:
    """Returns a request of about 300 output tokens, for an engine."""
    request = Request(**fields)
    request.input_tokens = min(7000, 1 + round(input_tokens * lognormal(rng, sigma)))
    request.output_tokens = min(4000, 2 + round(300 * lognormal(rng, sigma)))
    return request


def measure_outcome(requests: Sequence[Request], start_s: float, end_s: float) -> AdmissionOutcome:
    """Judges the requests that arrived in that time. One that thinks in silence, or is not streamed, is never late."""
    arrived = [request for request in requests if start_s <= request.arrived_s < end_s]
    admitted = [request for request in arrived if not request.is_shed]
    late = [
        request for request in admitted if request.streams and request.silent_s < TTFT_S and request.ttft_s > TTFT_S
    ]
    ended = [request for request in requests if start_s <= request.ended_s < end_s]
    return AdmissionOutcome(
        shed=1 - len(admitted) / len(arrived),
        late=len(late) / max(1, len(admitted)),
        goodput=(len(admitted) - len(late)) / (end_s - start_s),
        throughput=len(ended) / (end_s - start_s),
    )


def run_load(
    build_server: Callable,
    make_request: MakeRequest,
    rate: float,
    seconds: float,
    settings: str = TARGET + POOL,
    **options,
) -> Rig:
    """Returns a rig that has served that load to its end, with the server that `build_server(rig)` gives."""
    rig = Rig(settings, **options)
    rig.server = build_server(rig)
    rig.load(rate, 0, seconds, make_request)
    rig.run(seconds)
    rig.drain()
    return rig


def slot_server(count: int) -> Callable[[Rig], SlotServer]:
    """Returns a function that builds a server with this many slots."""
    return partial(SlotServer, slots=count)


def engine_server(**limits: float | None) -> Callable[[Rig], EngineServer]:
    """Returns a function that builds a batching engine with these limits."""
    return partial(EngineServer, twin=Twin(max_batch_tokens=2048, **ENGINE | limits))


def four_replicas(rig: Rig) -> RoundRobin:
    """Builds four replicas of 32 slots behind one address."""
    return RoundRobin(rig, [SlotServer(rig, 32) for _ in range(4)])


def measure_capacity(build_server: Callable, make_request: MakeRequest) -> float:
    """Measures what an engine ends in a second, when it always has 256 requests."""
    rig = run_load(build_server, make_request, 40, 400, POOL + 'slots = 256\n[admission]\nmax_wait = "1s"\n')
    return measure_outcome(rig.requests, 100, 400).throughput


def cold_outcome(rig: Rig, seconds: float) -> AdmissionOutcome:
    """Judges a whole run. Its rates leave out the first quarter, when an empty backend takes more than it can end."""
    whole = measure_outcome(rig.requests, 0, seconds)
    later = measure_outcome(rig.requests, seconds / 4, seconds)
    return later._replace(shed=whole.shed, late=whole.late)


def mean_outcome(
    build_server: Callable, make_request: MakeRequest, rate: float, seconds: float, seeds: int, **options
) -> AdmissionOutcome:
    """Returns the mean outcome of cold starts with several seeds."""
    rigs = (run_load(build_server, make_request, rate, seconds, seed=seed, **options) for seed in range(seeds))
    outcomes = [cold_outcome(rig, seconds) for rig in rigs]
    return AdmissionOutcome(*(sum(column) / seeds for column in zip(*outcomes, strict=True)))


def measure_cells(
    build_server: Callable, make_request: MakeRequest, capacity: float, seconds: float, seeds: int, **options
) -> list[str]:
    """Returns the figures under FIGURES, from loads of 0.5, 0.8 and 3 times the capacity."""
    half, busy, over = (
        mean_outcome(build_server, make_request, load * capacity, seconds, seeds, **options) for load in (0.5, 0.8, 3)
    )
    return [f"{half.shed:.1%}", f"{busy.shed:.1%}", f"{over.late:.1%}", f"{over.goodput / capacity:.0%}"]


def print_grid(seeds: int) -> None:
    """Prints the table for backends with fixed slots."""
    print_header("Slots", "Reply", *FIGURES, "With metrics", "With the true `slots`")
    for slots, reply_s in GRID:
        seconds = max(10 * reply_s, 300 * reply_s / slots, 20)
        make_request = partial(timed_request, reply_s=reply_s)
        measure = partial(measure_cells, slot_server(slots), make_request, slots / reply_s, seconds, seeds)
        with_metrics = ", ".join(measure(has_metrics=True))
        with_slots = ", ".join(measure(settings=f"{TARGET}{POOL}slots = {slots}\n"))
        print_row(slots, f"{reply_s} s", *measure(), with_metrics, with_slots)


def print_hard_cases(seeds: int) -> None:
    """Prints the table for silent reasoning, a hidden balancer and a KV cache that fills."""
    print_header("Backend and traffic", *FIGURES, "With metrics")
    small_kv = engine_server(max_kv_tokens=40_000)
    slow_prefill = engine_server(max_kv_tokens=100_000, prefill_ms=0.1)
    heavy = partial(sized_request, input_tokens=1000, sigma=1.1)
    thinking = partial(timed_request, thinking=0.2)  # it holds a slot for 17.96 s on average
    cases = [
        ("64 slots; a fifth think in silence for 40 s", slot_server(64), thinking, 64 / 17.96),
        ("One address, round robin over 4 replicas of 32", four_replicas, timed_request, 12.8),
        ("An engine whose KV cache fills", small_kv, sized_request, measure_capacity(small_kv, sized_request)),
        ("The same, with heavy-tailed lengths", slow_prefill, heavy, measure_capacity(slow_prefill, heavy)),
    ]
    for name, build_server, make_request, capacity in cases:
        measure = partial(measure_cells, build_server, make_request, capacity, 400, seeds)
        print_row(name, *measure(), ", ".join(measure(has_metrics=True)))


def print_whole_replies(seeds: int) -> None:
    """Prints the table for replies that are not streamed."""
    print_header("Slots", "Reply", "Metrics", "Shed at 0.5", "Longest wait at 3", "Later median", "Later throughput")
    for slots, reply_s in ((4, 10), (64, 2), (64, 60)):
        make_request = partial(timed_request, reply_s=reply_s, streams=False)
        capacity = slots / reply_s
        seconds = max(60, 600 / slots) * reply_s
        for has_metrics in (False, True):
            half = mean_outcome(slot_server(slots), make_request, capacity / 2, seconds, seeds, has_metrics=has_metrics)
            run = partial(run_load, slot_server(slots), make_request, 3 * capacity, seconds, has_metrics=has_metrics)
            served = [request for seed in range(seeds) for request in run(seed=seed).requests if not request.is_shed]
            later_waits_s = sorted(waited_s(request) for request in served if request.arrived_s > seconds / 2)
            throughput = measure_outcome(served, seconds / 2, seconds).throughput / seeds
            print_row(
                slots,
                f"{reply_s} s",
                "yes" if has_metrics else "no",
                f"{half.shed:.1%}",
                f"{max(map(waited_s, served)):.1f} s",
                f"{later_waits_s[len(later_waits_s) // 2]:.1f} s",
                f"{throughput / capacity:.0%}",
            )


def waited_s(request: Request) -> float:
    """Returns how long it waited for a `SlotServer`'s slot, in the gateway and in the backend."""
    return max(0.0, request.ttft_s - request.silent_s)


def quantile(values: Sequence[float], share: float) -> float:
    """Returns the nearest-rank quantile."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def main(seeds: str = "3") -> None:
    """Prints the three tables."""
    for print_table in (print_grid, print_hard_cases, print_whole_replies):
        print()
        print_table(int(seeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
