"""Runs Trilemma and vLLM's Rust client in turn, at the same loads and under the same pauses, for `accuracy.py`.

Both use the completions API, since the Rust client takes a chat's role event for the first token. Both are judged by
the times that they saved for each token, so that the same rule makes every percentile.
"""

import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import CORES, TRILEMMA, fetch, pinned_to_core, print_header, print_row
from benchmarks.pauses import Pauses, pause_on_schedule

TOKENS_PER_REPLY = 100
SECONDS = 4
ROUNDS = 3
BUDGET_S = 340  # no case begins after this
START_TIMEOUT_S = 60
SHORT_PAUSES = Pauses(5, 30, per_second=4)
LONG_PAUSES = Pauses(50, 200, per_second=2)


class Case(NamedTuple):
    """A load, and the pauses that the client suffers meanwhile."""

    tokens_per_s: int
    pauses: Pauses | None = None


CASES = (
    *(Case(load) for load in (1000, 10_000, 20_000, 30_000, 40_000)),
    Case(10_000, SHORT_PAUSES),
    Case(30_000, SHORT_PAUSES),
    Case(30_000, LONG_PAUSES),
)

Times = dict[str, list[float]]  # every TTFT and every ITL, in milliseconds


class Client(NamedTuple):
    """How to run a load generator, and read the times that it saved."""

    name: str
    command: Callable[[str, int, int], list[str]]  # from the URL, the rate and the seed
    read_times: Callable[[Path], Times]


class Error(NamedTuple):
    """A client's error in milliseconds. `mean` is the mean distance between measured and true quantiles."""

    p99: float
    mean: float


def trilemma() -> Client:
    """Returns `trilemma bench` as a client."""

    def command(url: str, rate: int, seed: int) -> list[str]:
        flags = f"""--api completions --model truth --warmup 0 --workers 1 --rate {rate} --requests {rate * SECONDS}
            --input-tokens 200 --output-tokens {TOKENS_PER_REPLY} --seed {seed} --out run"""
        return [*TRILEMMA, "bench", url, *flags.split()]

    def read_times(folder: Path) -> Times:
        records = [json.loads(line) for line in (folder / "run/requests.jsonl").read_text().splitlines()]
        answered = [record for record in records if record["error"] is None]
        return {
            "ttft": [record["ttft_ms"] for record in answered],
            "itl": [gap / 1000 for record in answered for gap in record["gaps_us"]],
        }

    return Client("Trilemma", command, read_times)


def vllm_rs(program: str, tokenizer: str) -> Client:
    """Returns vLLM's Rust load generator as a client."""

    def command(url: str, rate: int, seed: int) -> list[str]:
        flags = f"""bench serve --backend openai --base-url {url} --model truth --request-rate {rate}
            --num-prompts {rate * SECONDS} --random-input-len 200 --random-output-len {TOKENS_PER_REPLY} --seed {seed}
            --disable-tqdm --save-result --save-detailed --result-filename out.json"""
        return [program, *flags.split(), "--tokenizer", tokenizer]

    def read_times(folder: Path) -> Times:
        result = json.loads((folder / "out.json").read_text())
        return {
            "ttft": [ttft * 1000 for ttft in result["ttfts"]],
            "itl": [gap * 1000 for gaps in result["itls"] for gap in gaps],
        }

    return Client("vllm-rs", command, read_times)


class TestBed:
    """The server on the first core, and one client at a time on the last."""

    def __init__(self) -> None:
        os.sched_setaffinity(0, CORES[:1])  # the server inherits this
        command = [sys.executable, Path(__file__).with_name("truth_server.py")]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
        self._url = f"http://127.0.0.1:{int(self._server.stdout.readline())}"

    def close(self) -> None:
        self._server.terminate()
        self._server.communicate()

    def measure(self, client: Client, case: Case, seed: int) -> dict[str, Error]:
        """Runs the client once, and gives its error in TTFT and in ITL."""
        rate = case.tokens_per_s // TOKENS_PER_REPLY
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self._run(client.command(self._url, rate, seed), folder, case.pauses, seed)
            try:
                times = client.read_times(folder)
            except (OSError, ValueError):
                sys.exit(f"{client.name} gave no result:\n{(folder / 'log').read_text()[-3000:]}")
        truth = json.loads(fetch(f"{self._url}/truth/0"))
        if not len(times["ttft"]) == truth["requests"] == rate * SECONDS:
            sys.exit(f"{client.name} timed {len(times['ttft'])} requests of {rate * SECONDS}")
        return {name: measure_error(times[name], truth[f"{name}_p99"], truth[f"{name}_quantiles"]) for name in times}

    def _run(self, command: list[str], folder: Path, pauses: Pauses | None, seed: int) -> None:
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([*pinned_to_core(-1), *command], cwd=folder, stdout=log, stderr=log)
        try:
            if select.select([self._server.stdout], [], [], START_TIMEOUT_S)[0]:
                self._server.stdout.readline()  # the first request has arrived
                if pauses:
                    pause_on_schedule(process.pid, pauses.schedule(SECONDS, seed))
                process.wait(START_TIMEOUT_S)
        finally:
            process.kill()
            process.wait()


def measure_error(measured: list[float], true_p99: float, true_quantiles: list[float]) -> Error:
    """Compares a client's times with the server's."""
    ordered = sorted(measured)
    p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]
    step = len(ordered) / len(true_quantiles)
    distances = [abs(ordered[int((n + 0.5) * step)] - true) for n, true in enumerate(true_quantiles)]
    return Error(abs(p99 - true_p99), statistics.mean(distances))


def compare(program: str | None, tokenizer: str) -> None:
    """Prints each run as it ends, to standard error, and then the table."""
    clients = [trilemma()]
    if program:
        clients.append(vllm_rs(program, tokenizer))
    errors: dict[tuple[Case, str], list[Error]] = defaultdict(list)
    deadline = time.monotonic() + BUDGET_S
    bed = TestBed()
    try:
        for seed in range(1, ROUNDS + 1):
            for case in CASES:
                if time.monotonic() > deadline:
                    break
                for client in clients:
                    ttft, itl = bed.measure(client, case, seed).values()
                    errors[case, client.name].append(Error(max(ttft.p99, itl.p99), max(ttft.mean, itl.mean)))
                    print(
                        f"{client.name}, {case.tokens_per_s:,} tokens a second, pauses: {case.pauses or 'none'};",
                        f"TTFT p99 {ttft.p99:.2f}, mean {ttft.mean:.2f}; ITL p99 {itl.p99:.2f}, mean {itl.mean:.2f}",
                        file=sys.stderr,
                    )
    finally:
        bed.close()
    print_table([client.name for client in clients], errors)


def print_table(names: list[str], errors: dict[tuple[Case, str], list[Error]]) -> None:
    """Prints each case's median errors."""
    p99_titles = [f"{name}, p99" for name in names]
    mean_titles = [f"{name}, mean" for name in names]
    print_header("Tokens a second", "Pauses", *p99_titles, *mean_titles, "Runs")
    for case in CASES:
        if runs := len(errors[case, names[0]]):
            p99s = [statistics.median(error.p99 for error in errors[case, name]) for name in names]
            means = [statistics.median(error.mean for error in errors[case, name]) for name in names]
            cells = [f"{error_ms:.2f} ms" for error_ms in [*p99s, *means]]
            print_row(f"{case.tokens_per_s:,}", case.pauses or "none", *cells, runs)
