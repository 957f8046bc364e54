"""Measures how often a default `bench` passes wrongly, and how often it passes when it should, on a virtual clock.

Each run is steered by the stopping rule that ships, and judged as `report` judges it. A cell is a server, a reply time,
a coefficient of variation of the reply's length, and a load. Its truth comes from one long simulation.

usage: python -m benchmarks.default_runs [--runs 100] [--metric ttft] [--cells all|tuning|held-out] [--csv FILE]
                                         [--natural-lengths] [--processes N]
"""

import argparse
import csv
import heapq
import itertools
import math
import statistics
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.harness import print_header, print_row
from trilemma.analysis.evaluation import judge_view
from trilemma.analysis.run_view import RunView
from trilemma.analysis.stopping import RunPosition, StoppingRule
from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import DEFAULT_TIME_BUDGET_S, Verdict, max_warmup_s
from trilemma.loadgen.distributor import LOOKAHEAD_S
from trilemma.records.manifest import Manifest, RequestedLengths, RunEnding, Window
from trilemma.records.record import Phase
from trilemma.records.table import Table, column_code
from trilemma.twin.engine import Engine, Sequence
from trilemma.twin.settings import Twin
from trilemma.units import counted

ENGINE = 0  # in place of a number of slots
SERVERS = (ENGINE, 1, 8, 64, 256)
REPLIES_S = (0.2, 2.0, 10.0, 30.0)
VARIATIONS = (0.0, 1.0, 1.5)
LOADS = (0.5, 0.8, 0.9, 0.98)
TOO_LOW = 0.8  # a limit at this share of the true p95 must not pass
GENEROUS = 2.0  # a limit at this multiple should
FIRST_TOKEN_S = 0.1
TOKEN_S = 0.02
# A step takes 10 ms alone and 20 ms with a full batch, and a prompt adds 25 ms to one.
BATCHING_ENGINE = Twin(
    step_ms=10, decode_ms=0.15, context_ms=0, prefill_ms=0.05, attention_ms=0, max_sequences=64, max_kv_tokens=None
)
PROMPT_TOKENS = 500
TICK_S = 1.0
MANY_REQUESTS = 15_000  # cells with more in their budget take long, and get two fifths of the runs


class Cell(NamedTuple):
    """One combination of a server, a reply time, a variation of the reply's length, and a load."""

    slots: int
    reply_s: float
    cv: float
    load: float

    @property
    def is_for_tuning(self):
        """Whether the rule's few constants were chosen on this cell."""
        if self.slots == ENGINE:
            return self.reply_s < 30
        return self.slots < 256 and not (self.reply_s == 30 and self.cv == 1.5)

    @property
    def seed(self):
        return zlib.crc32(repr(tuple(self)).encode())


class Requests(NamedTuple):
    """The times and lengths of simulated requests, in the order of arrival."""

    start_s: np.ndarray
    first_s: np.ndarray
    end_s: np.ndarray
    tokens: np.ndarray

    def latencies_s(self, metric):
        """Returns each request's ttft, tpot or e2e."""
        if metric == "tpot":
            return (self.end_s - self.first_s) / (self.tokens - 1)
        if metric == "ttft":
            return self.first_s - self.start_s
        return self.end_s - self.start_s


class Server:
    """A simulated server under Poisson arrivals with lognormal lengths, at a cell's share of its capacity.

    With `natural_lengths` the model ends each reply by itself, so the run does not know their distribution.
    """

    def __init__(self, cell, natural_lengths=False):
        self.cell = cell
        self.natural_lengths = natural_lengths

    @cached_property
    def asked_lengths(self):
        """The distribution of output lengths, as far as the run knows it."""
        if self.natural_lengths:
            return None
        tokens = self.lengths(np.random.default_rng(0), 2_000_000)
        return RequestedLengths(float(tokens.mean()), float(tokens.std()))

    @cached_property
    def rate(self):
        """The arrival rate, in requests per second."""
        tokens = self.lengths(np.random.default_rng(0), 2_000_000)
        if self.cell.slots != ENGINE:
            return self.cell.load * self.cell.slots / (FIRST_TOKEN_S + (tokens.mean() - 1) * TOKEN_S)
        backlog = self.serve(np.zeros(20_000), tokens[:20_000])
        admitted_s = backlog.first_s[-1] - backlog.first_s[1000]
        return self.cell.load * tokens[1000:20_000].sum() / admitted_s / tokens.mean()

    def lengths(self, rng, count):
        """Draws output lengths."""
        mean = 1 + (self.cell.reply_s - FIRST_TOKEN_S) / TOKEN_S
        variance = math.log(1 + self.cell.cv**2)
        return np.maximum(2, np.round(rng.lognormal(math.log(mean) - variance / 2, math.sqrt(variance), count)))

    def play(self, seed, seconds):
        """Simulates a run. A longer run with the same seed begins with the same requests."""
        count = int(self.rate * seconds + 6 * math.sqrt(self.rate * seconds) + 10)
        gaps_s = np.random.default_rng([self.cell.seed, seed, 1]).exponential(1 / self.rate, count)
        start_s = np.cumsum(gaps_s) - gaps_s[0]
        start_s = start_s[start_s < seconds]
        return self.serve(start_s, self.lengths(np.random.default_rng([self.cell.seed, seed, 2]), len(start_s)))

    def serve(self, start_s, tokens):
        """Simulates requests with these arrival times and output lengths."""
        if self.cell.slots == ENGINE:
            return _serve_on_engine(start_s, tokens)
        service_s = FIRST_TOKEN_S + (tokens - 1) * TOKEN_S
        free_s = [0.0] * self.cell.slots
        ends = []
        for arrival, service in zip(start_s.tolist(), service_s.tolist(), strict=True):
            end = max(arrival, free_s[0]) + service
            heapq.heapreplace(free_s, end)
            ends.append(end)
        end_s = np.array(ends)
        return Requests(start_s, end_s - service_s + FIRST_TOKEN_S, end_s, tokens)

    def true_p95_s(self, metric, requests=None):
        """Returns the steady state's p95, from one long simulation."""
        default_requests = 300_000 if self.cell.load < 0.85 else 1_500_000
        if self.cell.slots == ENGINE:
            default_requests //= 2
        latencies_s = self._steady_latencies_s(0, metric, requests or default_requests)
        if requests is None and metric == "ttft" and self.is_on_the_edge:
            more = [self._steady_latencies_s(10_000 + number, metric, 1_000_000) for number in range(6)]
            latencies_s = np.concatenate([latencies_s, *more])
        return float(np.quantile(latencies_s, 0.95))

    @property
    def is_on_the_edge(self):
        """Whether about a twentieth of the requests wait. The p95 jumps there, so its truth takes more requests."""
        return (self.cell.slots, self.cell.load) in ((8, 0.5), (64, 0.8), (256, 0.9))

    def _steady_latencies_s(self, seed, metric, requests):
        latencies_s = self.play(seed, requests / self.rate).latencies_s(metric)
        return latencies_s[len(latencies_s) // 50 :]


def _serve_on_engine(start_s, tokens):
    engine = Engine(BATCHING_ENGINE)
    arrivals = zip(start_s.tolist(), tokens.tolist(), strict=True)
    sequences = [Sequence(start * 1000, PROMPT_TOKENS, int(count)) for start, count in arrivals]
    engine.waiting.extend(sequences)
    engine.advance(math.inf)
    first_s = np.array([sequence.first_ms for sequence in sequences]) / 1000
    end_s = np.array([sequence.end_ms for sequence in sequences]) / 1000
    return Requests(start_s, first_s, end_s, tokens)


def table_of(requests, rows, window):
    """Returns the chosen rows as a run's table of records."""
    start_s, first_s, end_s, tokens = (column[rows] for column in requests)
    phases = np.where(start_s < window.warmup_s, column_code(Phase.WARMUP), column_code(Phase.MEASURE))
    phases = np.where(start_s >= window.warmup_s + window.duration_s, column_code(Phase.COOLDOWN), phases)
    zeros = np.zeros(len(start_s))
    columns = {
        "index": np.flatnonzero(rows).astype(float),
        "phase": phases.astype(float),
        "start_s": start_s,
        "ttft_ms": (first_s - start_s) * 1000,
        "first_answer_ms": (first_s - start_s) * 1000,
        "e2e_ms": (end_s - start_s) * 1000,
        "tpot_ms": (end_s - first_s) * 1000 / (tokens - 1),
        "asked_output_tokens": tokens,
        "output_tokens": tokens,
        **dict.fromkeys(("error", "segment", "gap_count", "gap_start", "gap_sum_ms", "gap_max_ms"), zeros),
    }
    return Table.from_columns(columns, np.empty(0, np.float32), [None])


class Outcome(NamedTuple):
    """How one run ended."""

    verdict: Verdict
    seconds: float  # until the last measured request ended
    stopped_early: bool


def _positions(requests, ticks_s):
    """Returns what the stopping rule is told at each tick."""
    oldest_open = np.searchsorted(np.maximum.accumulate(requests.end_s), ticks_s)
    finished_until_s = np.minimum(ticks_s, np.append(requests.start_s, math.inf)[oldest_open])
    in_flight = np.searchsorted(requests.start_s, ticks_s) - np.searchsorted(np.sort(requests.end_s), ticks_s)
    return list(map(RunPosition, ticks_s.tolist(), finished_until_s.tolist(), in_flight.tolist()))


def default_run(server, seed, target, budget_s=DEFAULT_TIME_BUDGET_S):
    """Simulates one run. As the coordinator does, it asks the stopping rule each second, and moves the window."""
    rule = StoppingRule([target], budget_s)
    window = Window(max_warmup_s(budget_s), budget_s - max_warmup_s(budget_s))
    settings = {"rate": server.rate, "arrival": "poisson"}
    manifest = Manifest(trilemma_version="", started_unix=0, window=window, raw_settings=settings)
    manifest.asked_output_tokens = server.asked_lengths
    played_s = 0.0
    ticks_s = np.arange(TICK_S, budget_s, TICK_S)
    for tick, now_s in enumerate(ticks_s.tolist()):
        if now_s + 2 * LOOKAHEAD_S > played_s and played_s < budget_s:
            played_s = min(budget_s, max(4 * played_s, 5000 / server.rate, 25.0))
            requests = server.play(seed, played_s)
            positions = _positions(requests, ticks_s)
        position = positions[tick]
        if not rule.is_due(position, window):
            continue
        in_warmup = rule.is_warming_up(position, window)
        ended = table_of(requests, requests.end_s <= now_s, window)
        if not rule.look(position, ended, manifest):
            continue
        if not in_warmup:
            window = rule.decided_window
            manifest.window = window
            break
        opens_s = min(window.warmup_s, now_s + LOOKAHEAD_S)
        window = Window(opens_s, budget_s - opens_s)
        manifest.window = window
    closes_s = window.warmup_s + window.duration_s
    last_s = float(requests.end_s[requests.start_s < closes_s].max())
    table = table_of(requests, requests.start_s < last_s, window)
    run = RunView(table, msgspec.structs.replace(manifest, ending=RunEnding.COMPLETE), [target])
    stopped_early = rule.decided_window is not None
    return Outcome(judge_view(run, saturated=False)[0].verdict, max(closes_s, last_s), stopped_early)


class Result(NamedTuple):
    """One cell's figures. The last three are None above 80% load.

    `early_undecided` counts the runs that stopped before the budget with no verdict.
    """

    cell: Cell
    runs: int
    requests_in_budget: int
    true_p95_s: float
    wrong_passes: float
    early_undecided: int
    right_passes: float | None = None
    wrong_fails: float | None = None
    median_s: float | None = None


def study(cell, runs, metric="ttft", truth_requests=None, natural_lengths=False):
    """Runs a cell against a limit that is too low, and against a generous one."""
    server = Server(cell, natural_lengths)
    truth_s = server.true_p95_s(metric, truth_requests)
    if server.rate * DEFAULT_TIME_BUDGET_S > MANY_REQUESTS:
        runs = math.ceil(0.4 * runs)

    def run_all(factor):
        target = Target.parse(f"{metric}.p95<{factor * truth_s * 1000:.3f}ms")
        return [default_run(server, seed, target) for seed in range(1, runs + 1)]

    def share(outcomes, verdict):
        return [outcome.verdict for outcome in outcomes].count(verdict) / runs

    strict = run_all(TOO_LOW)
    generous = run_all(GENEROUS) if cell.load <= 0.8 else []
    early_verdicts = [outcome.verdict for outcome in strict + generous if outcome.stopped_early]
    result = Result(
        cell=cell,
        runs=runs,
        requests_in_budget=round(server.rate * DEFAULT_TIME_BUDGET_S),
        true_p95_s=truth_s,
        wrong_passes=share(strict, Verdict.PASS),
        early_undecided=early_verdicts.count(Verdict.UNDECIDED),
    )
    if not generous:
        return result
    return result._replace(
        right_passes=share(generous, Verdict.PASS),
        wrong_fails=share(generous, Verdict.FAIL),
        median_s=statistics.median(outcome.seconds for outcome in generous),
    )


def choose_cells(which):
    """Returns all cells, those that the rule was tuned on, or those that were held out."""
    cells = [Cell(*values) for values in itertools.product(SERVERS, REPLIES_S, VARIATIONS, LOADS)]
    if which == "tuning":
        return [cell for cell in cells if cell.is_for_tuning]
    if which == "held-out":
        return [cell for cell in cells if not cell.is_for_tuning]
    return cells


def _format_figures(results):
    figures = [f"{max(result.wrong_passes for result in results):.0%}"]
    for load in (0.5, 0.8):
        at_load = [result for result in results if result.cell.load == load]
        if at_load:
            figures.append(", ".join(f"{result.right_passes:.0%}" for result in at_load))
            figures.append(", ".join(f"{result.median_s:.0f}" for result in at_load))
    return figures


def print_table(results):
    """Prints a row for each server and reply time."""
    print_header("Server", "Reply", "Most wrong passes", "Passes at 50%", "Seconds", "Passes at 80%", "Seconds")
    for (slots, reply_s), group in itertools.groupby(results, lambda result: (result.cell.slots, result.cell.reply_s)):
        name = "Batching engine" if slots == ENGINE else counted(slots, "slot")
        print_row(name, f"{reply_s:g} s", *_format_figures(list(group)))


def write_csv(path, results):
    """Writes a row for each cell."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*Cell._fields, *Result._fields[1:]])
        writer.writerows([*result.cell, *result[1:]] for result in results)


def main():
    """Studies the chosen cells in parallel, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--metric", choices=("ttft", "tpot", "e2e"), default="ttft")
    parser.add_argument("--cells", choices=("all", "tuning", "held-out"), default="all")
    parser.add_argument("--natural-lengths", action="store_true", help="the model chooses each reply's length")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--csv", type=Path, help="also write each cell's figures here")
    options = parser.parse_args()

    study_cell = partial(study, runs=options.runs, metric=options.metric, natural_lengths=options.natural_lengths)
    results = []
    with ProcessPoolExecutor(options.processes) as pool:
        for result in pool.map(study_cell, choose_cells(options.cells)):
            print(*result.cell, *result[1:], file=sys.stderr, flush=True)
            results.append(result)
    print_table(results)
    if options.csv:
        write_csv(options.csv, results)


if __name__ == "__main__":
    main()
