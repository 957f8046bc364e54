"""Measures a twin's error on public measurements that it was not fitted to, and how often its ranges held them.

usage: python -m benchmarks.twin_validation FOLDER [SET...]

A SET is grid, inference_perf, sglang, llm_pilot, nvidia or overload. docs/benchmarks/planning.md says where each comes
from and how FOLDER is laid out. Nothing is sent anywhere.
"""

import csv
import json
import math
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import print_header, print_row
from tests.virtual import scenario
from trilemma.capacity.prediction import predict
from trilemma.errors import InputError
from trilemma.twin.calibration import calibrate, cross_validate
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.fitting import fit_sources
from trilemma.twin.levels import Level, latency_figures
from trilemma.twin.settings import FitSettings

FIGURES = ("tpot.mean", "e2e.mean", "e2e.p99", "ttft.mean", "ttft.p50", "ttft.p99")
GRID_SPLITS = (  # the workloads that each twin of the grid is fitted to
    ("i64-o64", "i256-o1024", "i1024-o256", "i4096-o256"),
    ("i64-o1024", "i256-o256", "i1024-o64", "i4096-o1024"),
)
# By position among a workload's ten stages.
GRID_GROUPS = {1: "overloaded", 8: "two highest rates", 9: "two highest rates"}
MAX_REQUESTS = 6000  # simulated for one stage of the grid
EVERY_NTH_SERVER = 6  # of NVIDIA's sample
FITTED_REQUESTS = 150  # of an overload replay
LEVEL_REQUESTS = 25


class FigureCheck(NamedTuple):
    """How one predicted figure compares with its measurement."""

    error: float  # as a share of the measurement
    is_in_range: bool | None  # None if the predicted range has no upper end


def read_csv(file):
    """Returns the rows of a CSV file."""
    with file.open() as source:
        return list(csv.DictReader(source))


def fit_rows(rows, **options):
    """Returns a twin that is fitted to these rows of a summary table."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "rows.csv")
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        return fit_sources([table], FitSettings(**options))[0]


def column_name(figure):
    """Returns the column that holds a figure, such as ttft_p50_ms for ttft.p50."""
    return figure.replace(".", "_") + "_ms"


def check_figures(latencies, ranges, row):
    """Returns a FigureCheck for each figure that the row has a measurement of."""
    checks = {}
    for figure in FIGURES:
        measured = float(row.get(column_name(figure)) or 0)
        if measured > 0:
            metric, statistic = figure.split(".")
            predicted = getattr(latencies[metric], statistic)
            bounds = ranges[metric][statistic]
            is_in_range = bounds.low <= measured <= bounds.high if bounds.high < math.inf else None
            checks[figure] = FigureCheck(abs(predicted / measured - 1), is_in_range)
    return checks


def check_stage(twin, row, **load):
    """Predicts a load, and checks the prediction against the row's measurements."""
    prediction = predict(scenario(twin, seed=1, timeout=3600, **load))
    return check_figures(prediction.latency_ms, prediction.ranges.latency_ms, row)


# Each set's function yields, for each stage that was held out, the name of its group and its checks.


def grid(folder, split):
    """Fits four workloads of GuideLLM's Llama grid, and predicts the others."""
    rows = read_csv(folder / "guidellm-llama-3.1-8b/sweep.csv")
    twin = fit_rows([row for row in rows if row["workload"] in GRID_SPLITS[split]])
    for number, row in enumerate(rows):
        completed = int(row["completed"])
        unfinished = int(row["incomplete"]) + int(row["errored"])
        # A stage that left out many of its requests measured only the quick ones.
        if row["workload"] in GRID_SPLITS[split] or unfinished > 0.3 * completed:
            continue
        min_input = int(row["input_min"])
        max_input = int(row["input_max"])
        template_tokens = round(float(row["input_mean"]) - (min_input + max_input) / 2)
        template_tokens = max(0, min(template_tokens, 3))  # beyond that it is the luck of a few requests
        load = {
            "duration": float(row["duration_s"]) * min(1, MAX_REQUESTS / completed),
            "input_tokens": f"{min_input + template_tokens}..{max_input + template_tokens}",
            "output_tokens": f"{row['output_min']}..{row['output_max']}",
        }
        if row["arrival"] == "closed":
            load |= {"concurrency": row["incomplete"]}
        else:
            load |= {"rate": row["offered_rps"], "arrival": "constant"}
        measured = row | {"e2e_mean_ms": ""}  # without the unfinished, long replies, it is too low
        group = GRID_GROUPS.get(number % 10, "below saturation")
        yield f"Llama grid, {group}", check_stage(twin, measured, warmup=0, **load)


def inference_perf(folder, server):
    """Fits half of the stages of an inference-perf sweep, and predicts the others."""
    rows = [row for row in read_csv(folder / "inference-perf-llama-3-8b-h100/sweep.csv") if row["server"] == server]
    for fitted_stages in ((0, 1, 3, 5), (0, 2, 4, 6)):
        twin = fit_rows([row for row in rows if int(row["stage"]) in fitted_stages], one_length=True)
        for row in rows:
            if int(row["stage"]) in fitted_stages:
                continue
            if float(row["sent_rps"]) < 0.95 * float(row["offered_rps"]):
                group = "overloaded"
                load = {"concurrency": 440}
            else:
                group = "below saturation"
                load = {"rate": row["offered_rps"], "arrival": "constant"}
            lengths = {"input_tokens": round(float(row["input_mean"])), "output_tokens": "60..64"}
            measured = row | {"tpot_mean_ms": row["tpot_mean_derived_ms"]}
            yield f"inference-perf, {group}", check_stage(twin, measured, duration=60, warmup=0, **load, **lengths)


def sglang(folder, server):
    """Predicts each stage of SGLang's benchmark from the others.

    Only ShareGPT's mean lengths are known, so their standard deviation is taken to equal the mean.
    """
    rows = [row for row in read_csv(folder / "sglang-h200-poisson/sweep.csv") if row["server"] == server]
    for row in rows:
        is_uniform = row["workload"] == "random"
        for side in ("input", "output"):
            row[f"{side}_min"] = 1
            row[f"{side}_max"] = 1024 if is_uniform else ""
            row[f"{side}_std"] = "" if is_uniform else row[f"{side}_mean"]
    for row in rows:
        twin = fit_rows([other for other in rows if other is not row])
        load = {"rate": row["offered_rps"], "requests": row["completed"], "warmup": 0}
        for side in ("input", "output"):
            deviation = row[f"{side}_std"]
            load[f"{side}_tokens"] = f"lognormal:{deviation}:{deviation}" if deviation else "1..1024"
        is_overloaded = float(row["achieved_rps"]) < 0.87 * float(row["offered_rps"])
        group = "overloaded" if is_overloaded else "below saturation"
        yield f"SGLang, {group}", check_stage(twin, row, **load)


def llm_pilot(folder, _part):
    """Predicts each of LLM-Pilot's levels from the others. The highest, where a quarter failed, is left out."""
    home = folder / "llm-pilot-llama-13b-h100"
    rows = [row for row in read_csv(home / "sweep.csv") if int(row["errored"]) == 0]
    requests = read_csv(home / "requests.csv")
    for row in rows:
        level_requests = [request for request in requests if request["concurrency"] == row["concurrency"]]
        for side in ("input", "output"):
            row[f"{side}_std"] = statistics.pstdev(float(request[f"{side}_tokens"]) for request in level_requests)
    for row in rows:
        twin = fit_rows([other for other in rows if other is not row], one_length=True)
        lengths = {
            "input_tokens": f"lognormal:{row['input_mean']}:{row['input_std']}",
            "output_tokens": f"lognormal:{row['output_mean']}:{row['output_std']}",
        }
        yield "LLM-Pilot", check_stage(twin, row, concurrency=row["concurrency"], duration=120, warmup=0, **lengths)


def nvidia(folder, server):
    """Fits every other row of one of NVIDIA's servers, and predicts the rest.

    The file does not say whether its figures are means, so they are taken as means.
    """
    rows = [row for row in read_csv(folder / "nvidia-silicon-sample/sweep.csv") if row["server_id"] == server]
    rows_by_load = {(row["input_tokens"], row["output_tokens"], row["concurrency"]): row for row in rows}
    rows = list(rows_by_load.values())
    twin = fit_rows(rows[::2])
    for row in rows[1::2]:
        reply_s = (float(row["ttft_ms"]) + float(row["tpot_ms"]) * int(row["output_tokens"])) / 1000
        load = {
            "concurrency": row["concurrency"],
            "warmup": 2.5 * reply_s,
            "requests": max(60, 3 * int(row["concurrency"])),
        }
        for column, spread in (("input_tokens", 0.1), ("output_tokens", 0.3)):  # as the fit assumes
            tokens = int(row[column])
            load[column] = f"{tokens * (1 - spread):.0f}..{tokens * (1 + spread):.0f}"
        measured = {"ttft_mean_ms": row["ttft_ms"], "tpot_mean_ms": row["tpot_ms"]}
        yield "NVIDIA sample", check_stage(twin, measured, **load)


class Replay:
    """The requests of one overloaded run, in the order in which they were sent."""

    def __init__(self, folder):
        self.name = folder.name
        self.meta = json.loads((folder / "meta.json").read_text())
        requests = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
        keys = ("queued_ts", "first_token_ts", "last_token_ts", "input_toks", "output_toks")
        rows = sorted([request[key] for key in keys] for request in requests)
        sent_s, first_s, last_s, self.input_tokens, self.output_tokens = np.array(rows).T
        self.send_ms = (sent_s - sent_s[0]) * 1000
        self.rate = len(sent_s) / (last_s.max() - sent_s[0])
        self.latencies_ms = {
            "ttft": (first_s - sent_s) * 1000,
            "tpot": (last_s - first_s) * 1000 / (self.output_tokens - 1),
            "e2e": (last_s - sent_s) * 1000,
        }

    def figures(self, start, end=None):
        """Returns the measured figures of a range of the requests."""
        return latency_figures({metric: values[start:end] for metric, values in self.latencies_ms.items()})

    def fit_twin(self):
        """Returns a twin that is fitted to the first requests, with the limits that the run states."""
        levels = [
            Level(
                name=self.name,
                source=self.name,
                requests=LEVEL_REQUESTS,
                measured=self.figures(start, start + LEVEL_REQUESTS),
                input_tokens=self.input_tokens,
                output_tokens=self.output_tokens,
                send_ms=self.send_ms,
                rate=self.rate,
                counted=(start, start + LEVEL_REQUESTS),
            )
            for start in range(0, FITTED_REQUESTS, LEVEL_REQUESTS)
        ]
        limits = {
            "max_sequences": self.meta["engine_kwargs"]["max_num_seqs"],
            "max_batch_tokens": self.meta["engine_kwargs"]["max_num_batched_tokens"],
            "max_kv_tokens": self.meta.get("kv_cache", {}).get("num_kv_tokens"),
        }
        calibration = calibrate(levels, limits)
        return FittedTwin(engine=calibration.twin, held_out=cross_validate(calibration)[0])

    def write_trace(self, path):
        """Writes the requests as a trace, with the fitted ones in the segment `early` and the others in `late`."""
        lines = ["time_s,input_tokens,output_tokens,segment"]
        for number, send_ms in enumerate(self.send_ms):
            segment = "early" if number < FITTED_REQUESTS else "late"
            lines.append(f"{send_ms / 1000},{self.input_tokens[number]:.0f},{self.output_tokens[number]:.0f},{segment}")
        path.write_text("\n".join(lines))


def overload(folder, name):
    """Fits the first requests of an overloaded run, and predicts the rest."""
    replay = Replay(folder / "overload-replays" / name)
    twin = replay.fit_twin()
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.csv")
        replay.write_trace(trace)
        prediction = predict(scenario(twin, trace=trace, warmup=0, trace_columns={"segment": "segment"}))
    measured = {column_name(figure): value for figure, value in replay.figures(FITTED_REQUESTS).items()}
    latencies = prediction.segments["late"].latency_ms
    ranges = prediction.ranges.segments["late"].latency_ms
    yield "Overload replays", check_figures(latencies, ranges, measured)


def list_parts(folder):
    """Returns for each set's function the parts that it runs on, one twin or server at a time."""

    def servers_in(name):
        return list(dict.fromkeys(row["server"] for row in read_csv(folder / name / "sweep.csv")))

    input_lengths = defaultdict(set)
    for row in read_csv(folder / "nvidia-silicon-sample/sweep.csv"):
        input_lengths[row["server_id"]].add(row["input_tokens"])
    nvidia_servers = [server for server, lengths in input_lengths.items() if len(lengths) > 1]
    return {
        grid: range(len(GRID_SPLITS)),
        inference_perf: servers_in("inference-perf-llama-3-8b-h100"),
        sglang: servers_in("sglang-h200-poisson"),
        llm_pilot: [None],
        nvidia: nvidia_servers[::EVERY_NTH_SERVER],
        overload: sorted(path.name for path in (folder / "overload-replays").iterdir()),
    }


def validate_part(validate, folder, part):
    """Returns the checked stages of one part, or none if `fit` refuses it."""
    try:
        return list(validate(folder, part))
    except InputError as refusal:
        print(f"{validate.__name__} {part} was refused: {refusal}", file=sys.stderr)
        return []


def print_group(name, stages):
    """Prints a group's mean and median error in each figure, and how its ranges did."""
    error_cells = []
    for figure in FIGURES:
        errors = [checks[figure].error for checks in stages if figure in checks]
        error_cells.append(f"{statistics.mean(errors):.1%} ({statistics.median(errors):.1%})" if errors else "")
    outcomes = [check.is_in_range for checks in stages for check in checks.values()]
    bounded = [outcome for outcome in outcomes if outcome is not None]
    held_share = statistics.mean(bounded)
    unbounded_share = outcomes.count(None) / len(outcomes)
    print_row(name, len(stages), *error_cells, f"{held_share:.0%}", f"{unbounded_share:.0%}")


def main(folder, chosen_sets):
    """Validates the chosen sets, or all of them, and prints the table."""
    groups = defaultdict(list)
    with ProcessPoolExecutor(2) as pool:
        futures = []
        for validate, parts in list_parts(folder).items():
            if not chosen_sets or validate.__name__ in chosen_sets:
                futures += [pool.submit(validate_part, validate, folder, part) for part in parts]
        for future in futures:
            for group, checks in future.result():
                groups[group].append(checks)
    print_header("Set", "Stages", *FIGURES, "Ranges held", "Unbounded")
    for group, stages in sorted(groups.items()):
        print_group(group, stages)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
