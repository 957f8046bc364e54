"""A sweep's search on a virtual clock, and the command on real sockets."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trilemma
from tests.settings import from_keywords
from tests.virtual import bare, slots, summary
from tests.virtual_sweep import swept
from trilemma.report.sweep import build_sweep_document
from trilemma.sweeps.settings import SweepSettings
from trilemma.sweeps.sweep import Sweep
from trilemma.twin.server import serve_simulated
from trilemma.twin.settings import FaultSettings, Twin

SAMPLES = Path(__file__).parents[1] / "samples"
TWO_SLOTS = bare(step_ms=10, max_sequences=2)
SMALL = "--model m --input-tokens 20 --output-tokens 4 --target ttft.p50<200ms"
TRUE_RATE = 168.6  # of 8 slots of 40 ms with ttft.p95<60ms; benchmarks/sweep_coverage.py finds it


def seeds(count):
    """Only the first seed runs in the quick suite."""
    return [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, count))]


def kinds(document):
    return [stage["kind"] for stage in document["stages"]]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "min_held"), [(1, 1), pytest.param(8, 7, marks=pytest.mark.slow)])
def test_it_finds_a_known_queues_limits_within_its_budget(count, min_held):
    sweeps = [swept(slots(8), 90, seed=seed, output_tokens=11, targets=["ttft.p95<60ms"]) for seed in range(count)]
    for sweep in sweeps:
        found = sweep.max_rate
        assert (sweep.saturation_rps, found.value) == (pytest.approx(200, rel=0.01), pytest.approx(TRUE_RATE, rel=0.1))
        assert found.low <= found.value <= found.high < found.low + 0.35 * TRUE_RATE
        assert (sweep.elapsed_s <= 90, sweep.exit_code, sweep.binding_target) == (True, 0, "ttft.p95<60ms")
        near = sum(s.window_s for s in sweep.stages if s.rate and abs(s.rate / TRUE_RATE - 1) < 0.2)
        assert near > 0.6 * sum(stage.window_s for stage in sweep.stages if stage.rate)
    assert sum(sweep.max_rate.low <= TRUE_RATE <= sweep.max_rate.high for sweep in sweeps) >= min_held


@pytest.mark.parametrize("start_s", [3, 8])
@pytest.mark.parametrize("seed", seeds(4))
def test_stages_that_are_slow_to_start_still_end_within_the_budget(start_s, seed):
    sweep = swept(slots(8), 120, seed=seed, start_s=start_s, output_tokens=11, targets=["ttft.p95<60ms"])
    assert (sweep.elapsed_s <= 120, sweep.stages[-1].kind) == (True, "latency")


@pytest.mark.slow
def test_the_report_says_when_the_sure_rate_is_above_every_stage_that_passed():
    sweep = swept(slots(8), 90, output_tokens=11, targets=["ttft.p95<60ms"])
    fastest_pass = max(stage.rate for stage in sweep.stages if stage.verdict == "pass")
    for low, is_from_trend in ((fastest_pass, False), (1.05 * fastest_pass, True)):
        sweep.max_rate.low = low
        document = build_sweep_document(sweep)
        assert ("by the trend across the stages" in document.reason) == is_from_trend
        assert ("the fastest stage that passed by itself" in document.figures[0].note) == is_from_trend


def test_saturation_gives_no_latency():
    sweep = swept(slots(8), 30, output_tokens=11)
    assert (sweep.verdict, sweep.max_rate.value, sweep.saturation.reached) == (None, None, True)
    assert all(stage.latency_ms is None and not stage.targets for stage in sweep.stages)


@pytest.mark.slow
def test_every_segment_must_meet_its_target():
    parts = {"easy": {"targets": ["ttft.p95<2s"]}, "hard": {"share": "30%", "targets": ["ttft.p90<25ms"]}}
    sweep = swept(slots(8), 120, output_tokens=11, segments=parts, targets=["easy:ttft.p95<2s", "hard:ttft.p90<25ms"])
    assert sweep.binding_target == "hard:ttft.p90<25ms"
    ends = (sweep.max_rate.low, sweep.max_rate.high)
    low, high = (
        summary(slots(8), rate=rate, requests=20_000, output_tokens=11).latency_ms["ttft"].p90 for rate in ends
    )
    assert low < 25 < high < 40


def test_it_names_the_target_that_is_out_of_reach():
    sweep = swept(slots(8), 90, output_tokens=11, targets=["ttft.p95<1s", "e2e.p50<30ms"])
    assert (sweep.exit_code, sweep.max_rate.value) == (1, None)
    assert [judgment.target for judgment in sweep.out_of_reach] == ["e2e.p50<30ms"]


def test_a_loose_target_ends_at_saturation():
    sweep = swept(slots(8), 90, output_tokens=11, targets=["ttft.p95<10s"])
    assert 180 < sweep.max_rate.low <= sweep.max_rate.value <= 200 <= sweep.max_rate.high < 210


@pytest.mark.slow
def test_a_throughput_target_is_judged_at_the_highest_rate():
    verdicts = [
        swept(slots(8), 60, output_tokens=11, targets=["ttft.p95<60ms", f"throughput.requests>{rate}/s"]).verdict
        for rate in (100, 215)
    ]
    assert verdicts == ["pass", "fail"]


def test_too_little_time_is_said_and_not_guessed():
    slow = swept(Twin(max_sequences=None, max_kv_tokens=None), 25, targets=["ttft.p999<1s"])
    assert (slow.saturation.reached, slow.max_rate.low, slow.exit_code) == (False, None, 3)
    assert {"saturation_not_reached", "wide_interval"} <= {warning.code for warning in slow.warnings}


@pytest.mark.slow
@pytest.mark.alone
def test_one_command_goes_from_a_url_to_a_twin(cli):
    with serve_simulated(TWO_SLOTS) as url:
        run = cli(f"sweep {url} {SMALL} --budget 35s --twin twin.json --out swept --json")
    assert run.at("saturation_rps") == pytest.approx(50, rel=0.2)
    assert {"probe", "saturation", "fit", "latency"} == set(kinds(run.json))
    assert (run.at("source"), run.at("twin.engine.max_sequences")) == ("simulated", 2)
    again = cli("report swept --json")
    assert all(again.json[key] == run.json[key] for key in ("saturation_rps", "max_rate", "verdict", "stages"))
    assert cli("report swept --json --target ttft.p50<1ms").at("max_rate.value") is None
    assert cli("predict twin.json --input-tokens 20 --output-tokens 4 --json").at(
        "latency_ms.e2e.p50"
    ) == pytest.approx(40, rel=0.3)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_it_goes_on_after_an_interruption(cli, how):
    with serve_simulated(TWO_SLOTS) as url:
        line = f"sweep {url} {SMALL} --out swept --json --budget"
        with subprocess.Popen(
            [sys.executable, "-m", "trilemma", *line.split(), "60s"], stdout=subprocess.DEVNULL
        ) as process:
            while not Path("swept/03-saturation/run.json").exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(how)
        stopped = cli("report swept --json")
        kept = Path("swept/02-saturation/requests.jsonl").read_bytes()
        refused = cli(f"{line} 20s --input-tokens 30")
        resumed = cli(f"{line} 16s")
    assert "run_incomplete" in stopped.warnings
    assert (refused.code, "another input_tokens" in refused.err) == (2, True)
    assert (resumed.at("ending"), Path("swept/02-saturation/requests.jsonl").read_bytes()) == ("complete", kept)
    done = [
        stage["concurrency"] for stage in resumed.at("stages") if stage["kind"] == "saturation" and stage["complete"]
    ]
    assert done[:2] == [1, 4]
    assert done.count(1) == 1  # a later stage may repeat one whose figure was rough, but the climb does not start over


@pytest.mark.slow
def test_max_spend_bounds_the_whole_sweep(cli):
    with serve_simulated(TWO_SLOTS, log=Path("served.jsonl")) as url:
        run = cli(f"sweep {url} {SMALL} --price-input 1000 --price-output 1000 --max-spend 8usd --budget 30s --json")
    served = [json.loads(line) for line in Path("served.jsonl").read_text().splitlines()]
    bill = sum(line["input_tokens"] + line["output_tokens"] for line in served) / 1000
    assert 2 < bill == pytest.approx(run.at("cost_usd.spent"))
    assert bill <= 8


def test_a_dry_run_sends_nothing(cli, serve):
    server = serve()
    line = f"sweep {server.url} {SMALL} --price-input 1000 --price-output 1000 --max-spend 8usd --dry-run"
    assert cli(f"{line} --json").at("most_requests") == 333
    assert "nothing was sent" in cli(line).out
    assert [cli(f"{line} --json {flag}").at("budget_s") for flag in ("", "--budget 90s")] == [600, 90]
    assert (server.calls + server.gets, Path("runs").exists()) == ([], False)


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        ("1s", "ran out before the first request was sent"),
        pytest.param("6s", "--budget ran out", marks=pytest.mark.slow),
    ],
)
def test_a_budget_that_ends_before_any_answer_is_named(cli, budget, words):
    with serve_simulated(bare(step_ms=10, ttft_offset_ms=600_000)) as url:
        run = cli(f"sweep {url} {SMALL} --budget {budget} --json")
    assert (run.code, words in run.warnings["budget"]) == (3, True)


def test_a_server_that_refuses_everything(cli):
    with serve_simulated(TWO_SLOTS, FaultSettings(errors=1.0)) as url:
        run = cli(f"sweep {url} {SMALL} --json")
    assert (run.code, run.at("saturation_rps"), run.at("max_rate.value"), kinds(run.json)) == (
        4,
        None,
        None,
        ["probe"] * 3,
    )
    assert "server_error" in run.warnings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate 5", "not a flag"),
        ("--target cost.mean<1usd", "price is unknown"),
        ("--max-spend 1usd", "needs a price"),
    ],
)
def test_bad_input_stops_it_before_any_load(cli, flags, words):
    with serve_simulated(TWO_SLOTS, log=Path("served.jsonl")) as url:
        run = cli(f"sweep {url} {SMALL} {flags}")
    assert (run.code, words in run.err, Path("served.jsonl").read_text()) == (2, True, "")


def test_the_load_in_a_shared_config_is_set_aside(cli):
    assert cli("init").code == 0
    assert cli("sweep --dry-run --json --replicas 3").at("max_concurrency") == 3072


@pytest.mark.slow
@pytest.mark.alone
def test_a_functions_batch_size_is_raised_until_it_stops_paying():
    def embed(texts):
        time.sleep(0.02 * max(1, len(texts) / 4))
        return [[0.0]] * len(texts)

    result = trilemma.sweep(
        embed, batch_size=2, input_tokens=5, max_concurrency=2, budget="20s", out=Path("swept").absolute()
    )
    batches = result.summary["batch_saturation"]
    assert (batches["reached"], batches["batch_size"] in (4, 16, 32)) == (True, True)
    assert batches["value"] == pytest.approx(200, rel=0.25)
    assert {record["batch_size"] for record in result.records() if "saturation" in record["stage"]} == {2}
    assert "Batch size" in str(result) == str(trilemma.open_run(result.folder))


def test_a_version_1_sweep_opens_whole(cli):
    shutil.copytree(SAMPLES / "sweep-v1", "sweep")
    stored = json.loads(Path("sweep/sweep.json").read_text())
    run = cli("report sweep --json")
    assert [stage["run"] for stage in run.at("stages")] == [entry["folder"] for entry in stored["stages"]]
    assert run.at("saturation_rps") == pytest.approx(2 / 0.24, rel=0.1)
    assert run.at("stages.-1.targets.0.target") == stored["targets"][0]
    assert "Saturation" in cli("report sweep").out


@pytest.mark.parametrize("seed", seeds(3))
def test_a_level_tail_is_not_taken_for_a_floor(seed):
    shape = {"input_tokens": 4000, "output_tokens": 200, "targets": ["itl.p99<30ms"]}
    assert not swept(Twin(max_batch_tokens=2048), 1200, seed=seed, **shape).out_of_reach


@pytest.mark.parametrize("seed", seeds(5))
def test_a_short_sweep_does_not_promise_a_rate_whose_queue_had_no_time_to_build(seed):
    shape = {"input_tokens": "100..300", "output_tokens": "15..45"}
    twin = Twin(max_sequences=16)
    found = swept(twin, 35, seed=seed, targets=["ttft.p95<300ms"], **shape).max_rate
    rates = (found.low or 1, 0.91 * found.value)
    assert all(summary(twin, rate=rate, requests=10_000, **shape).latency_ms["ttft"].p95 < 300 for rate in rates)


@pytest.mark.slow
def test_a_steady_share_of_errors_does_not_end_it(cli):
    with serve_simulated(TWO_SLOTS, FaultSettings(errors=0.15)) as url:
        run = cli(f"sweep {url} --model m --input-tokens 20 --output-tokens 4 --budget 60s --max-concurrency 4 --json")
    assert (run.at("ending"), run.at("saturation.stopped_by")) == ("complete", "limit")


@pytest.mark.slow
def test_an_undecided_sweep_says_first_what_is_in_doubt():
    found = swept(slots(8), 90, output_tokens=11, targets=["ttft.p95<60ms"]).max_rate
    target = f"throughput.requests>{(found.low + found.high) / 2:.1f}/s"
    sweep = swept(slots(8), 90, output_tokens=11, targets=["ttft.p95<60ms", target])
    assert sweep.verdict == "undecided"
    assert build_sweep_document(sweep).sentence.startswith(
        f"The data cannot decide {target}; apart from that, the targets"
    )


def test_a_second_sweep_may_not_write_a_folder_that_one_is_writing(cli):
    with serve_simulated(TWO_SLOTS, log=Path("served.jsonl")) as url:
        first = Sweep(from_keywords(SweepSettings, url=url, model="m", budget="1s"), Path("swept"), print)
        before = Path("swept/sweep.json").read_bytes()
        line = f"sweep {url} --model m --budget 1s --out swept --json"
        second = cli(line)
        assert (second.code, "another sweep is still writing" in second.err) == (2, True)
        assert (second.json["saturation_rps"], Path("swept/sweep.json").read_bytes()) == (None, before)
        first.run()
        assert cli(line).code == 3


@pytest.mark.slow
def test_it_hangs_up_on_long_replies_and_recomputes_the_same(cli):
    with serve_simulated(bare(step_ms=50, max_sequences=4)) as url:
        run = cli(f"sweep {url} --model m --input-tokens 20 --output-tokens lognormal:30:30 --out swept --json")
    assert run.at("saturation_rps") == pytest.approx(4 / 1.5, rel=0.1)
    assert (run.code, run.at("saturation.reached"), run.at("ending")) == (0, True, "complete")
    assert any(stage["still_streaming"] for stage in run.at("stages"))
    assert cli("report swept --json").json["stages"] == run.json["stages"]
