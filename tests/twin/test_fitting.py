"""Fitting finds a known server again from its runs or its table, and refuses data that cannot pin one down."""

import csv
import json
import math
import shutil
from functools import cache
from pathlib import Path

import msgspec
import openpyxl
import pytest

from tests.virtual import bare, slots, summary, training_data
from tests.virtual_sweep import swept
from trilemma.errors import InputError
from trilemma.twin.calibration import Calibration, LevelEquations, solve_times
from trilemma.twin.fitted import FittedTwin
from trilemma.twin.fitting import fit_sources, fit_token_counting, fit_twin
from trilemma.twin.levels import TokenCounts
from trilemma.twin.settings import METRICS, STEP_TIMES, Batching, FitSettings, SchedulerSettings, ServerProfile, Twin

SAMPLES = Path(__file__).parents[1] / "samples"
GPU = Twin(max_sequences=24, max_kv_tokens=None)
SERVERS = {
    "sequences bind": (GPU, (300, 60)),
    "memory binds": (Twin(max_sequences=None, max_kv_tokens=12_000, prefix_cache=True), (300, 60)),
    "a CPU": (bare(step_ms=30, decode_ms=15, prefill_ms=4, max_sequences=4, ttft_offset_ms=3), (60, 20)),
    "whole batches": (
        Twin(max_sequences=8, max_kv_tokens=None, batching=Batching.DYNAMIC, batch_wait_ms=40),
        (300, 60),
    ),
    "slots": (slots(6), (200, 12)),
}


def lengths(inputs, outputs):
    """Returns ranges of lengths around these means."""
    return {"input_tokens": f"{inputs // 2}..{inputs * 3 // 2}", "output_tokens": f"{outputs // 2}..{outputs * 3 // 2}"}


def closed_loop(twin, clients, inputs=300, outputs=60, name=None, **more):
    load = {"concurrency": clients, "requests": 10 * clients + 30, "warmup": 0, **lengths(inputs, outputs)}
    return training_data(twin, name or f"{clients} of {inputs}", **load, **more)


def prediction_errors(twin, truth, **load):
    """Returns how far a twin's latencies are from those of the true server, as shares."""
    predicted = summary(twin, requests=3000, seed=5, **load).latency_ms
    real = summary(truth, requests=3000, seed=5, **load).latency_ms
    errors = {}
    for metric in METRICS:
        errors[f"{metric}.mean"] = abs(predicted[metric].mean / real[metric].mean - 1)
        errors[f"{metric}.p95"] = abs(predicted[metric].p95 / real[metric].p95 - 1)
    return errors


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.slow
def test_a_sweep_gives_a_twin_that_predicts_other_lengths(name):
    truth, (inputs, outputs) = SERVERS[name]
    found = []
    sweep = swept(
        truth, 600 if "CPU" in name else 150, for_a_fit=(inputs, outputs), found=found, **lengths(inputs, outputs)
    )
    fitted = fit_twin(found)
    twin = fitted.engine
    assert twin.batching == truth.batching
    prefill_hardly_shows = name in ("slots", "whole batches")
    assert twin.prefix_cache is truth.prefix_cache or (twin.prefix_cache is None and prefill_hardly_shows)
    assert twin.max_sequences == truth.max_sequences
    assert twin.max_kv_tokens == (truth.max_kv_tokens and pytest.approx(truth.max_kv_tokens, rel=0.1))
    errors = prediction_errors(twin, truth, rate=0.35 * sweep.saturation_rps, **lengths(2 * inputs, outputs * 3 // 4))
    assert max(errors["tpot.mean"], errors["e2e.mean"], errors["e2e.p95"]) < 0.06, errors
    assert max(errors.values()) < 0.2, errors
    assert fitted.held_out.statistics["e2e.mean"].mean < 0.06


@pytest.mark.slow
def test_a_fleets_runs_give_a_twin_of_one_replica():
    runs = [
        closed_loop(GPU, 3 * clients, inputs, replicas=3, assumed_replicas=3, balancer="least-loaded")
        for clients in (1, 8, 16)
        for inputs in (150, 900)
    ]
    fitted = fit_twin(runs)
    assert prediction_errors(fitted.engine, GPU, rate=10, **lengths(500, 60))["e2e.p95"] < 0.06
    assert "3 replicas served the load" in fitted.assumed[0]


@pytest.mark.slow
def test_runs_that_were_not_streamed_give_total_times_alone():
    fitted = fit_twin(
        [
            closed_loop(GPU, clients, *shape, stream=False)
            for clients in (1, 6, 16)
            for shape in ((150, 90), (900, 30), (900, 90))
        ]
    )
    assert prediction_errors(fitted.engine, GPU, rate=12, **lengths(500, 60))["e2e.mean"] < 0.06
    assert summary(fitted, rate=1).latency_ms["ttft"].mean is None


@pytest.mark.slow
def test_an_embedding_server_is_fitted_from_its_total_times():
    truth = bare(step_ms=4, prefill_ms=0.02, ttft_offset_ms=2, max_sequences=32)
    server = FittedTwin(engine=truth, server=ServerProfile(generates=False, streams=False))
    fitted = fit_twin([closed_loop(server, clients, inputs) for clients in (1, 8, 64) for inputs in (50, 1000)])
    predicted = summary(fitted, rate=60, input_tokens="200..600").latency_ms["e2e"]
    real = summary(server, rate=60, input_tokens="200..600").latency_ms["e2e"]
    assert (predicted.mean, predicted.p95) == pytest.approx((real.mean, real.p95), rel=0.2)
    assert not fitted.server.generates


@pytest.mark.slow
def test_a_ramp_is_several_loads():
    runs = [training_data(GPU, stages="2..25 for 90s", **lengths(inputs, 60)) for inputs in (150, 700)]
    assert prediction_errors(fit_twin(runs).engine, GPU, rate=15, **lengths(400, 60))["e2e.p95"] < 0.06


@pytest.mark.slow
def test_a_limit_that_never_showed_stays_unknown_unless_it_is_stated():
    runs = [closed_loop(GPU, clients, inputs) for clients in (1, 4, 12) for inputs in (150, 900)]
    fitted = fit_twin(runs)
    assert (fitted.engine.max_sequences, fitted.engine.max_kv_tokens, fitted.seen.saturation) == (None, None, False)
    assert fitted.seen.sequences == pytest.approx(12, rel=0.1)
    assert "No limit on sequences showed" in " ".join(fitted.assumed)
    assert fit_twin(runs, SchedulerSettings(max_sequences=24)).engine.max_sequences == 24


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([(1, 300), (4, 300), (8, 300), (16, 300)], ["one length", "--concurrency 1 --input-tokens 1", "--one-length"]),
        ([(1, 100), (1, 300), (1, 900), (1, 2000)], ["one load", "--concurrency 8"]),
        ([(8, 300)], ["one load", "one length", "--concurrency 1 "]),
        ([(1, 100), (8, 900)], ["only 2 stages", "--concurrency 4"]),
    ],
)
def test_too_little_data_names_the_runs_to_add(runs, words):
    with pytest.raises(InputError) as refusal:
        fit_twin([closed_loop(GPU, *run) for run in runs])
    assert all(word in str(refusal.value) for word in (*words, "trilemma bench"))


def test_runs_of_mostly_failures_are_refused():
    with pytest.raises(InputError, match=r"requests failed in .* Add a run that succeeds"):
        fit_twin([closed_loop(GPU, clients, timeout=0.3) for clients in (1, 4, 8, 16)])


def test_two_servers_are_refused_though_nothing_names_them():
    runs = [
        closed_loop(twin, clients, inputs, name=f"{twin.step_ms}-{clients}-{inputs}")
        for twin in (GPU, GPU.slowed(2))
        for clients in (1, 8)
        for inputs in (150, 900)
    ]
    with pytest.raises(InputError, match="different servers"):
        fit_twin(runs)


def test_two_models_are_refused():
    runs = [closed_loop(GPU, clients, inputs) for clients in (1, 8) for inputs in (150, 900)]
    runs[0].server.model = "small"
    runs[3].server.model = "large"
    with pytest.raises(InputError, match=r"model small.*has large"):
        fit_twin(runs)


@cache
def table_rows():
    rows = []
    for inputs, outputs in ((150, 90), (900, 40)):
        for load in ({"concurrency": 1}, {"rate": 8}, {"rate": 18}, {"concurrency": 64}):
            run = summary(GPU, duration=40, **load, **lengths(inputs, outputs))
            row = {"offered_rps": load.get("rate", ""), "client_max_concurrency": load.get("concurrency", "")}
            for side, mean in (("input", inputs), ("output", outputs)):
                row |= {f"{side}_min": mean // 2, f"{side}_max": mean * 3 // 2}
            for metric in ("ttft", "tpot"):
                row[f"{metric}_mean_ms"] = round(run.latency_ms[metric].mean, 2)
                row[f"{metric}_p95_ms"] = round(run.latency_ms[metric].p95, 2)
            rows.append(row)
    return rows


def write_table(rows, **form):
    with Path("table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **form)
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.slow
def test_a_table_gives_a_twin_however_it_was_saved(cli):
    write_table(table_rows())
    plain = cli("fit table.csv --json")
    twin = msgspec.convert(plain.json["engine"], Twin)
    assert (plain.code, twin.max_sequences) == (0, pytest.approx(24, abs=1))
    assert prediction_errors(twin, GPU, rate=12, **lengths(500, 60))["e2e.p95"] < 0.06
    assert json.loads(Path("twin.json").read_text())["engine"] == plain.json["engine"]
    write_table(
        [{key.upper(): str(value).replace(".", ",") for key, value in row.items()} for row in table_rows()],
        delimiter=";",
    )
    shown = cli("fit table.csv")
    assert json.loads(Path("twin.json").read_text())["engine"] == plain.json["engine"]
    assert all(
        words in shown.out
        for words in (f"{twin.max_sequences} sequences", "Held-out error", "One replica served the load")
    )


@pytest.mark.slow
def test_an_impossible_value_and_a_failing_row_are_left_out_with_a_word(cli):
    rows = [row | {"completed": 100, "errored": 0} for row in table_rows()]
    write_table([rows[1] | {"errored": 300}, *rows[1:], rows[0] | {"ttft_p95_ms": -5}])
    run = cli("fit table.csv")
    assert run.code == 0
    assert "impossible value: line 10, ttft_p95_ms" in run.err
    assert "(line 2) is left out" in run.err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: [row | {"gpu": f"g{number % 2}"} for number, row in enumerate(rows)], "--only 'gpu=g0'"),
        (
            lambda rows: [{key: value for key, value in row.items() if "input" not in key} for row in rows],
            "columns input_mean",
        ),
        (lambda rows: [rows[0] | {"tpot_mean_ms": "fast"}, *rows[1:]], "line 2: tpot_mean_ms is 'fast'"),
        (lambda rows: [rows[0] | {"client_max_concurrency": ""}, *rows[1:]], "line 2: the row has no load"),
        (lambda rows: [rows[0] | {"client_max_concurrency": 10**9}, *rows[1:]], "in flight"),
        (lambda rows: rows[:4], "one length"),
        (lambda rows: [row | {"e2e_mean_ms": 0.7} for row in rows], "line 2: its E2E is less"),
        (lambda rows: [row | {"tpot_mean_ms": 0.007} for row in rows], "must be in milliseconds"),
    ],
)
def test_a_bad_table_is_refused_and_no_twin_is_written(cli, change, words):
    write_table(change(table_rows()))
    run = cli("fit table.csv")
    assert (run.code, Path("twin.json").exists()) == (2, False)
    assert words in run.err


def test_a_table_may_be_a_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(["isl", "osl", "concurrency", "e2e_mean_ms"])
    workbook.active.append([200, 50, 4, 900])
    workbook.save("table.xlsx")
    with pytest.raises(InputError, match=r"one load.*--input-tokens 200 --output-tokens 50"):
        fit_sources([Path("table.xlsx")], FitSettings())


def test_a_column_that_is_not_read_is_refused_with_a_suggestion(cli):
    Path("table.csv").write_text("prompt,osl,concurrency,e2e_mean_ms\n200,50,4,900")
    run = cli("fit table.csv --columns input_maen=prompt")
    assert run.code == 2
    assert "--columns: 'input_maen' is not a column that is read; did you mean input_mean?" in run.err


def test_a_sweep_without_a_usable_stage_names_a_run_to_add(cli):
    shutil.copytree(SAMPLES / "sweep-v1", "sweep")
    for manifest in Path("sweep").glob("**/run.json"):
        manifest.unlink()
    run = cli("fit sweep")
    assert run.code == 2
    assert "Add a run that succeeds" in run.err


@pytest.mark.slow
def test_a_twin_of_one_length_predicts_no_other(cli):
    write_table(table_rows()[:4])
    assert cli("fit table.csv --one-length").code == 0
    assert cli("predict twin.json --rate 5 --input-tokens 150 --output-tokens 90").code == 0
    other = cli("predict twin.json --rate 5 --input-tokens 600 --output-tokens 90")
    assert other.code == 2
    assert "--input-tokens 600" in other.err


def test_only_a_twin_is_ever_written_over(cli):
    write_table(table_rows())
    before = Path("table.csv").read_bytes()
    assert cli("fit table.csv --out table.csv").code == 2
    assert Path("table.csv").read_bytes() == before


def test_a_version_1_sweep_gives_a_twin(cli):
    shutil.copytree(SAMPLES / "sweep-v1", "sweep")
    run = cli("fit sweep --json")
    assert (run.at("engine.max_sequences"), run.at("server.simulated")) == (2, True)
    assert summary(msgspec.convert(run.json["engine"], Twin), output_tokens=8).latency_ms["tpot"].mean == pytest.approx(
        30, rel=0.15
    )


def test_the_users_prompts_and_synthetic_ones_have_separate_token_ratios(cli):
    rows = [
        TokenCounts(100, 10, 108, 10, False),
        TokenCounts(400, 10, 408, 10, False),
        TokenCounts(500, 10, 258, 10, True),
    ]
    server = fit_token_counting(ServerProfile(), rows)
    assert (server.token_ratio, server.template_tokens, server.text_ratio) == (1, 8, 0.5)
    twin = {"format": "trilemma-twin", "format_version": 1, "engine": {}, "server": msgspec.to_builtins(server)}
    Path("twin.json").write_text(json.dumps(twin))
    Path("text.txt").write_text("abcd" * 200)
    parts = "--segment", "text prompts=text.txt", "--segment", "plain input-tokens=200"
    for load in ("--rate 5", "--concurrency 2"):
        found = cli(f"predict twin.json {load} --requests 50 --json", *parts).at("segments")
        assert [found[name]["tokens"]["per_request"]["input"] for name in ("text", "plain")] == [108, 208]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("term", STEP_TIMES)
def test_a_twin_with_only_one_of_its_times_can_be_solved_on(term):
    """A noisy machine leads to such twins on the way."""
    truth, _ = SERVERS["a CPU"]
    start = bare(**{term: 5.0}, ttft_offset_ms=50)
    levels = [closed_loop(truth, clients, inputs, 8).levels[0] for clients, inputs in ((1, 40), (2, 40), (1, 100))]
    equations = LevelEquations(levels, start)
    simulated = Calibration.simulate(start, equations).simulated_means
    solved, errors = solve_times(equations, start, simulated)
    assert all(map(math.isfinite, (*errors, *(getattr(solved, name) for name in STEP_TIMES))))
