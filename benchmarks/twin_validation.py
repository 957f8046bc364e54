"""A twin's error on public measurements that it was not fitted to, and how often its ranges held them.

usage: python -m benchmarks.twin_validation FOLDER [SET...]

docs/twin-accuracy.md says where each set comes from and how FOLDER is laid out. Nothing is sent anywhere.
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

import numpy as np

from tests.virtual import scenario
from trilemma.capacity.prediction import predict
from trilemma.errors import InputError
from trilemma.twin.calibration import calibrate, cross_validate
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.fitting import fit_sources
from trilemma.twin.levels import Level, latency_figures
from trilemma.twin.settings import FitSettings

SHOWN = ("tpot.mean", "e2e.mean", "e2e.p99", "ttft.mean", "ttft.p50", "ttft.p99")
GRID_SPLITS = (
    ("i64-o64", "i256-o1024", "i1024-o256", "i4096-o256"),
    ("i64-o1024", "i256-o256", "i1024-o64", "i4096-o1024"),
)
MOST_REQUESTS, EVERY_NTH_SERVER = 6000, 6


def rows_of(file):
    with file.open() as source:
        return list(csv.DictReader(source))


def fitted_to(rows, **options):
    with tempfile.TemporaryDirectory() as folder:
        with (table := Path(folder, "rows.csv")).open("w", newline="") as out:
            writer = csv.DictWriter(out, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        return fit_sources([table], FitSettings(**options))[0]


def compared(spreads, ranges, measured):
    """For each statistic that was measured, the error and whether the range held. None is a range without an end."""
    found = {}
    for key in SHOWN:
        metric, name = key.split(".")
        if (real := float(measured.get(key.replace(".", "_") + "_ms") or 0)) > 0:
            span = ranges[metric][name]
            found[key] = (
                abs(getattr(spreads[metric], name) / real - 1),
                span.low <= real <= span.high if span.high < math.inf else None,
            )
    return found


def checked(twin, row, **load):
    prediction = predict(scenario(twin, seed=1, timeout=3600, **load))
    return compared(prediction.latency_ms, prediction.ranges.latency_ms, row)


def grid(folder, split):
    rows = rows_of(folder / "guidellm-llama-3.1-8b/sweep.csv")
    twin = fitted_to([row for row in rows if row["workload"] in GRID_SPLITS[split]])
    for number, row in enumerate(rows):
        done, unfinished = int(row["completed"]), int(row["incomplete"]) + int(row["errored"])
        # A stage that left out many of its requests measured only the quick ones.
        if row["workload"] in GRID_SPLITS[split] or unfinished > 0.3 * done:
            continue
        template = round(float(row["input_mean"]) - (int(row["input_min"]) + int(row["input_max"])) / 2)
        template = max(0, min(template, 3))  # beyond that it is the luck of a few requests
        load = {"rate": row["offered_rps"], "arrival": "constant"}
        if row["arrival"] == "closed":
            load = {"concurrency": row["incomplete"]}
        seconds = float(row["duration_s"]) * min(1, MOST_REQUESTS / done)
        given = f"{int(row['input_min']) + template}..{int(row['input_max']) + template}"
        shape = {"input_tokens": given, "output_tokens": f"{row['output_min']}..{row['output_max']}"}
        group = {1: "overloaded", 8: "two highest rates", 9: "two highest rates"}.get(number % 10, "below saturation")
        measured = row | {"e2e_mean_ms": ""}  # without the unfinished, long replies, it is too low
        yield f"Llama grid, {group}", checked(twin, measured, duration=seconds, warmup=0, **load, **shape)


def inference_perf(folder, server):
    rows = [row for row in rows_of(folder / "inference-perf-llama-3-8b-h100/sweep.csv") if row["server"] == server]
    for kept in ("0135", "0246"):
        twin = fitted_to([row for row in rows if row["stage"] in kept], one_length=True)
        for row in (row for row in rows if row["stage"] not in kept):
            behind = float(row["sent_rps"]) < 0.95 * float(row["offered_rps"])
            load = {"concurrency": 440} if behind else {"rate": row["offered_rps"], "arrival": "constant"}
            shape = {"input_tokens": round(float(row["input_mean"])), "output_tokens": "60..64"}
            measured = row | {"tpot_mean_ms": row["tpot_mean_derived_ms"]}
            group = "overloaded" if behind else "below saturation"
            yield f"inference-perf, {group}", checked(twin, measured, duration=60, warmup=0, **load, **shape)


def sglang(folder, server):
    """Only ShareGPT's mean lengths are known, so their deviation is taken to equal the mean."""
    rows = [row for row in rows_of(folder / "sglang-h200-poisson/sweep.csv") if row["server"] == server]
    for row in rows:
        for side in ("input", "output"):
            even = row["workload"] == "random"
            row |= {
                f"{side}_min": 1,
                f"{side}_max": 1024 * even or "",
                f"{side}_std": "" if even else row[f"{side}_mean"],
            }
    for row in rows:
        twin = fitted_to([other for other in rows if other is not row])
        shape = {
            f"{side}_tokens": "lognormal:{0}:{0}".format(row[f"{side}_std"]) if row[f"{side}_std"] else "1..1024"
            for side in ("input", "output")
        }
        overloaded = float(row["achieved_rps"]) < 0.87 * float(row["offered_rps"])
        found = checked(twin, row, rate=row["offered_rps"], requests=row["completed"], warmup=0, **shape)
        yield f"SGLang, {'overloaded' if overloaded else 'below saturation'}", found


def llm_pilot(folder, _):
    """The highest level, where a quarter of the requests failed, is left out."""
    rows, requests = (rows_of(folder / "llm-pilot-llama-13b-h100" / name) for name in ("sweep.csv", "requests.csv"))
    rows = [row for row in rows if not int(row["errored"])]
    for row in rows:
        own = [request for request in requests if request["concurrency"] == row["concurrency"]]
        row |= {f"{s}_std": statistics.pstdev(float(r[f"{s}_tokens"]) for r in own) for s in ("input", "output")}
    for row in rows:
        twin = fitted_to([other for other in rows if other is not row], one_length=True)
        shape = {f"{s}_tokens": f"lognormal:{row[s + '_mean']}:{row[s + '_std']}" for s in ("input", "output")}
        yield "LLM-Pilot", checked(twin, row, concurrency=row["concurrency"], duration=120, warmup=0, **shape)


def nvidia(folder, server):
    """The file does not say whether its figures are means, so they are taken as means."""
    rows = [row for row in rows_of(folder / "nvidia-silicon-sample/sweep.csv") if row["server_id"] == server]
    rows = list({(row["input_tokens"], row["output_tokens"], row["concurrency"]): row for row in rows}.values())
    twin = fitted_to(rows[::2])
    for row in rows[1::2]:
        spreads = {"input_tokens": 0.1, "output_tokens": 0.3}  # as the fit assumes
        shape = {key: f"{int(row[key]) * (1 - by):.0f}..{int(row[key]) * (1 + by):.0f}" for key, by in spreads.items()}
        life_s = (float(row["ttft_ms"]) + float(row["tpot_ms"]) * int(row["output_tokens"])) / 1000
        load = {
            "concurrency": row["concurrency"],
            "warmup": 2.5 * life_s,
            "requests": max(60, 3 * int(row["concurrency"])),
        }
        measured = {"ttft_mean_ms": row["ttft_ms"], "tpot_mean_ms": row["tpot_ms"]}
        yield "NVIDIA sample", checked(twin, measured, **load, **shape)


def overload(folder, name):
    """One overloaded run each: its first 150 requests are fitted, with its stated limits, and the rest predicted."""
    home = folder / "overload-replays" / name
    meta, lines = json.loads((home / "meta.json").read_text()), (home / "requests.jsonl").read_text().splitlines()
    keys = ("queued_ts", "first_token_ts", "last_token_ts", "input_toks", "output_toks")
    sent, first, last, given, made = np.array(sorted([json.loads(line)[key] for key in keys] for line in lines)).T
    times = {"ttft": (first - sent) * 1000, "tpot": (last - first) * 1000 / (made - 1), "e2e": (last - sent) * 1000}
    sends_ms, levels = (sent - sent[0]) * 1000, []
    for start in range(0, 150, 25):
        measured = latency_figures({metric: values[start : start + 25] for metric, values in times.items()})
        level = Level(name=name, source=name, input_tokens=given, output_tokens=made, requests=25, measured=measured)
        level.send_ms, level.counted, level.rate = sends_ms, (start, start + 25), len(sent) / (last.max() - sent[0])
        levels.append(level)
    settings = meta["engine_kwargs"]
    stated = {"max_sequences": settings["max_num_seqs"], "max_batch_tokens": settings["max_num_batched_tokens"]}
    found = calibrate(levels, stated | {"max_kv_tokens": meta.get("kv_cache", {}).get("num_kv_tokens")})
    with tempfile.TemporaryDirectory() as scratch:
        rows = (
            f"{at / 1000},{given[n]:.0f},{made[n]:.0f},{'early' if n < 150 else 'late'}"
            for n, at in enumerate(sends_ms)
        )
        (trace := Path(scratch, "trace.csv")).write_text(
            "\n".join(["time_s,input_tokens,output_tokens,segment", *rows])
        )
        prediction = predict(
            scenario(
                FittedTwin(engine=found.twin, held_out=cross_validate(found)[0]),
                trace=trace,
                warmup=0,
                trace_columns={"segment": "segment"},
            )
        )
    late = latency_figures({metric: values[150:] for metric, values in times.items()})
    measured = {key.replace(".", "_") + "_ms": value for key, value in late.items()}
    spreads, ranges = prediction.segments["late"].latency_ms, prediction.ranges.segments["late"].latency_ms
    yield "Overload replays", compared(spreads, ranges, measured)


def jobs(folder):
    def distinct(file, column):
        return list(dict.fromkeys(row[column] for row in rows_of(folder / file / "sweep.csv")))

    shapes = defaultdict(set)
    for row in rows_of(folder / "nvidia-silicon-sample/sweep.csv"):
        shapes[row["server_id"]].add(row["input_tokens"])
    yield from ((grid, split) for split in range(len(GRID_SPLITS)))
    yield from ((inference_perf, server) for server in distinct("inference-perf-llama-3-8b-h100", "server"))
    yield from ((sglang, server) for server in distinct("sglang-h200-poisson", "server"))
    yield llm_pilot, None
    yield from [(nvidia, server) for server, inputs in shapes.items() if len(inputs) > 1][::EVERY_NTH_SERVER]
    yield from ((overload, home.name) for home in sorted((folder / "overload-replays").iterdir()))


def run(job):
    folder, validate, part = job
    try:
        return list(validate(folder, part))
    except InputError as refusal:
        print(f"{validate.__name__} {part} was refused: {refusal}", file=sys.stderr)
        return []


def main(folder, chosen):
    groups = defaultdict(list)
    with ProcessPoolExecutor(2) as pool:
        for found in pool.map(
            run, [(folder, *job) for job in jobs(folder) if job[0].__name__ in (chosen or [job[0].__name__])]
        ):
            for group, figures in found:
                groups[group].append(figures)
    print("| Set | Stages | " + " | ".join(SHOWN) + " | Ranges held | Unbounded |\n" + "|---" * (len(SHOWN) + 4) + "|")
    for group, stages in sorted(groups.items()):
        errors = ([stage[key][0] for stage in stages if key in stage] for key in SHOWN)
        cells = [f"{statistics.mean(own):.1%} ({statistics.median(own):.1%})" if own else "" for own in errors]
        ranges = [held for stage in stages for _, held in stage.values()]
        held, endless = statistics.mean(own for own in ranges if own is not None), ranges.count(None) / len(ranges)
        print(f"| {group} | {len(stages)} | {' | '.join(cells)} | {held:.0%} | {endless:.0%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
