"""A run with targets and no length sizes itself, and a default warm-up is in proportion to the run."""

import json
from pathlib import Path

import numpy as np
import pytest

import trilemma
from benchmarks.default_runs import Requests, table_of
from tests.made_up import manifest_of, noisy, record, stored
from trilemma.analysis.stopping import RunPosition, StoppingRule
from trilemma.analysis.targets import Target
from trilemma.loadgen.coordinator import RunStatus
from trilemma.records.manifest import Window
from trilemma.records.record import Failure
from trilemma.records.table import Table
from trilemma.report.terminal import RunProgress

NOWHERE = "http://127.0.0.1:9 --model m"


def phases_follow_the_window(run):
    window = json.loads(Path(run.at("run"), "run.json").read_text())["window"]
    closes_s = window["warmup_s"] + window["duration_s"]
    arrivals = {}
    for call in sorted(run.records, key=lambda call: call["start_s"]):
        arrivals.setdefault(call["index"], call)
    late_s = max(call["send_lag_ms"] for call in run.records) / 1000 + 0.25
    for call in run.records:
        start_s = arrivals[call["index"]]["start_s"]
        if call["phase"] == "measure":
            assert window["warmup_s"] - late_s <= start_s < closes_s + late_s
        elif call["phase"] == "cooldown":
            assert start_s >= closes_s - late_s
    return window


@pytest.mark.slow
@pytest.mark.parametrize("load", ["--rate 40", "--concurrency 2", "--rate 20 --turns 2 --think-time 100ms"])
@pytest.mark.parametrize("budget_s", [4, pytest.param(24, marks=pytest.mark.slow)])
def test_a_run_stops_when_its_targets_are_decided(serve, cli, load, budget_s):
    server = serve(lambda call: call.stream(gap=0.002))
    targets = "--target ttft.p50<10s --target throughput.requests>1M/s"
    run = cli(f"bench {server.url} {load} --budget {budget_s}s {targets} --json")
    assert [target["verdict"] for target in run.at("targets")] == ["pass", "fail"]
    window = phases_follow_the_window(run)
    assert window["warmup_s"] + window["duration_s"] < budget_s
    assert (run.at("ending"), run.at("settings.duration_s")) == ("complete", window["duration_s"])
    assert cli(f"report {run.at('run')} --json").json == run.json


@pytest.mark.slow
def test_a_run_that_cannot_decide_ends_at_its_budget_within_the_price_of_its_dry_run(serve, cli):
    server = serve()
    line = f"bench {server.url} --model m --rate 20 --budget 3s --target ttft.p99<10s --price-input 3 --price-output 15"
    most = cli(f"{line} --dry-run --json").at("most")
    assert not server.calls
    run = cli(f"{line} --json")
    assert (run.code, len(server.calls)) == (3, most["requests"])
    assert run.at("cost_usd.spent") <= most["usd"]
    assert "--budget" in run.warnings["budget_spent"]
    phases_follow_the_window(run)


@pytest.mark.slow
def test_a_target_that_no_data_could_decide_does_not_spend_the_budget(serve):
    result = trilemma.bench(serve().url, rate=30, budget=4, warmup=0, targets=["cost.mean<1usd"])
    assert result.verdict == "undecided"
    assert result.summary["settings"]["duration_s"] < 4


@pytest.mark.slow
def test_a_golden_set_is_asked_to_its_end(serve, cli):
    Path("golden.jsonl").write_text("".join(f'{{"prompt": "{n}", "contains": "word"}}\n' for n in range(100)))
    run = cli(
        f"bench {serve().url} --golden golden.jsonl --rate 30 --warmup 0 --budget 10s --target quality>50% --json"
    )
    assert (run.at("verdict"), run.at("quality.cases_asked")) == ("pass", 100)


@pytest.mark.parametrize(
    ("flags", "warmup", "measured"),
    [
        ("--rate 10", 100, 600),
        ("--rate 10 --duration 6s", 10, 60),
        ("--rate 10 --duration 10h", 1200, 360_000),
        ("--rate 10 --requests 60", 10, 60),
        ("--requests 2", 1, 2),
        ("--requests 600 --concurrency 8", 100, 600),
        ("--requests 60 --concurrency 30", 30, 60),
        ("--rate 10 --target cost.total<1usd", 100, 600),
    ],
)
def test_the_default_warm_up_is_in_proportion(cli, flags, warmup, measured):
    plan = cli(f"bench {NOWHERE} {flags} --dry-run --json")
    assert (plan.at("warmup.requests"), plan.at("measured.requests"), plan.at("most")) == (warmup, measured, None)


@pytest.mark.parametrize("flags", ["--requests 2", "--requests 30 --concurrency 6 --workers 2"])
def test_a_counted_warm_up_sends_just_its_count(serve, cli, flags):
    server = serve()
    run = cli(f"bench {server.url} {flags} --json")
    warmup = 1 if flags == "--requests 2" else 6
    assert (run.at("requests.warmup"), run.at("requests.ok")) == (warmup, int(flags.split()[1]))
    assert len(server.calls) == warmup + run.at("requests.ok")
    assert run.at("settings.warmup_s") == min(one["start_s"] for one in run.records if one["phase"] == "measure")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--budget 1m", "needs a --target"),
        ("--budget 1m --target errors<1% --duration 5s", "--duration fixes its length"),
        ("--budget 1m --target cost.total<1usd", "depends on the run's length"),
        ("--budget 1m --target errors<1% --warmup 2m", "leaves nothing of a budget"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(cli, flags, message):
    run = cli(f"bench {NOWHERE} {flags} --dry-run")
    assert run.code == 2
    assert message in run.err


def test_a_file_has_one_budget_for_runs_and_one_for_sweeps(cli):
    def budget_s(text, flags=""):
        Path("settings.toml").write_text(f'targets = ["errors<1%"]\n{text}')
        return cli(f"bench {NOWHERE} --config settings.toml {flags} --dry-run --json").at("budget_s")

    assert budget_s('[sweep]\nbudget = "1m"') == 600
    assert budget_s('[bench]\nbudget = "2m"') == 120
    assert budget_s('[traffic]\nduration = "5s"') is None
    assert budget_s('[traffic]\nduration = "5s"', "--budget 3m") == 180


def warm_at_s(ttft_s_at, life_s):
    """When the warm-up of ten requests a second ends, on a virtual clock."""
    start_s = np.arange(0, 150, 0.1)
    first_s = start_s + ttft_s_at(start_s)
    requests = Requests(start_s, first_s, first_s + life_s, np.full(len(start_s), 50.0))
    window = Window(150, 450)
    rule = StoppingRule([Target.parse("ttft.p95<1s")], 600)
    for now_s in np.arange(0.5, 150, 0.5).tolist():
        ended = requests.end_s <= now_s
        moment = RunPosition(now_s, 0.0, int((start_s <= now_s).sum() - ended.sum()))
        if rule.is_due(moment, window) and rule.look(
            moment, table_of(requests, ended, window), manifest_of([], window=window)
        ):
            return now_s
    return 150


def test_the_warm_up_follows_the_reply_time_and_a_server_that_is_still_getting_quicker():
    assert warm_at_s(lambda start_s: 0.1, 0.5) == 5
    assert 40 <= warm_at_s(lambda start_s: 0.1, 20) <= 50
    assert 25 <= warm_at_s(lambda start_s: 0.1 + np.exp(-start_s / 10), 0.5) < 150


def stops_at_the_first_look(records, target):
    rule = StoppingRule([Target.parse(target)], 600, warmup_s=0)
    manifest = manifest_of(records, window=Window(0, 600), settings={"rate": 5, "arrival": "constant"})
    return rule.look(RunPosition(16, 15.5, 1), Table.from_records(records), manifest)


def test_one_failure_or_one_pause_does_not_end_a_run_at_its_first_look():
    calm = [record(n, start_s=n / 5) for n in range(78)]
    one_failure = [*calm[:30], record(30, start_s=6, error=Failure.CUT), *calm[31:]]
    paused = [record(n, start_s=9, send_lag_ms=9000 - n * 200) if 30 <= n < 45 else calm[n] for n in range(78)]
    assert stops_at_the_first_look(calm, "e2e.mean<10s")
    assert not stops_at_the_first_look(one_failure, "e2e.mean<10s")
    assert not stops_at_the_first_look(paused, "e2e.mean<10s")


def test_a_dry_run_counts_only_what_max_spend_allows(cli):
    flags = "--rate 4 --target ttft.p95<1s --price-input 3 --price-output 15 --max-spend 0.01usd"
    plan = cli(f"bench {NOWHERE} {flags} --dry-run --json")
    assert plan.at("most") == {"requests": 4, "usd": 0.01}
    assert "raise --max-spend" in plan.err


@pytest.mark.parametrize("target", ["goodput>80%", "goodput>1/s", "goodput>1000/s"])
def test_every_report_shows_a_goodput_target(cli, target):
    stored("run", noisy(), "ttft.p95<1s", target)
    run = cli("report run --html a.html --junit a.xml --markdown a.md --csv a.csv --evidence pack")
    assert run.code == (1 if target == "goodput>1000/s" else 0)
    assert all("Goodput" in Path(name).read_text() for name in ("a.html", "a.md"))
    assert cli("verify pack").code == 0
    assert cli("compare run run --html b.html").code == 0


def test_progress_names_what_is_still_open(capsys):
    pulse = RunStatus(
        40, 3, 1, 0.0, window=Window(10, 590), budget_s=600, undecided_targets=["ttft.p95<1s (about 90 s more)"]
    )
    RunProgress()(pulse)
    line = capsys.readouterr().err
    assert line.startswith("Measuring, 40 s of at most 600 s")
    assert "still open: ttft.p95<1s (about 90 s more)" in line
