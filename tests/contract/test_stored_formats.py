"""What a release stored must open in every later one. Never edit a sample: add a new one for a new version."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trilemma
from tests.settings import from_flags
from trilemma.analysis.overrides import select_costs, stated_prices
from trilemma.loadgen.plan import build_workload

SAMPLES = Path(__file__).parents[1] / "samples"
RECORDS = Path("run/requests.jsonl")
MANIFEST = Path("run/run.json")


@pytest.fixture
def stored():
    shutil.copytree(SAMPLES / "run-v1", "run")
    return [json.loads(line) for line in RECORDS.read_text().splitlines()]


def test_the_python_api_is_this_list():
    names = ["Result", "TrilemmaError", "Usage", "__version__", "bench", "bench_async", "open_run", "sweep"]
    assert trilemma.__all__ == names
    assert all(getattr(trilemma, name) for name in trilemma.__all__)


def test_a_version_1_run_opens_whole(stored, cli):
    report = cli("report run --json")
    measured = [record for record in stored if record["phase"] == "measure"]
    ok = [record for record in measured if record["error"] is None]
    assert (report.at("requests.sent"), report.at("requests.ok"), report.at("source")) == (20, len(ok), "simulated")
    assert report.at("latency_ms.ttft.max") == max(record["ttft_ms"] for record in ok)
    assert report.at("latency_ms.itl.max") == max(max(record["gaps_us"]) for record in ok) / 1000
    due = sum((record["input_tokens"] or 0) * 3 + (record["output_tokens"] or 0) * 15 for record in stored) / 1e6
    assert report.at("cost_usd.spent") == pytest.approx(due)
    assert report.at("targets.0.target") == "ttft.p50<1.5s"


def test_a_version_1_config_opens_whole():
    settings = from_flags("", SAMPLES / "config-v1.toml")
    traffic = build_workload(settings).traffic
    assert (traffic.rate, traffic.arrival.cv, traffic.window.duration_s, str(traffic.segments[0].input_tokens)) == (
        20,
        2,
        90,
        "100..300",
    )
    assert (list(settings.endpoint.headers), list(settings.endpoint.body)) == (
        [("x-team", "search")],
        [{"temperature": 0}],
    )
    assert (settings.prices.cached, settings.run.max_spend, len(settings.slo.targets)) == (0.3, 5, 2)
    assert settings.endpoint.ca == SAMPLES / "ca.pem"


def test_a_torn_last_line_is_left_out_and_noticed(stored, cli):
    RECORDS.write_bytes(RECORDS.read_bytes()[:-40])
    assert "1 record" in cli("report run --json").warnings["records_missing"]


@pytest.mark.parametrize(
    ("file", "old", "new", "fix"),
    [
        (MANIFEST, '"format_version": 1', '"format_version": 2', "upgrade Trilemma"),
        (MANIFEST, '"window"', '"windw"', "damaged"),
        (MANIFEST, '"input": 3.0', '"input": -3', "prices"),
        (MANIFEST, '"settings": {', '"settings": {"idle_s": "x",', "damaged"),
        (MANIFEST, '"settings": {', '"settings": {"judge": {"requests": "x"},', "run.json is damaged"),
        (MANIFEST, '"settings": {', '"settings": {"segments": [1],', "run.json is damaged"),
        (RECORDS, '"e2e_ms":', '"segment":"x","e2e_ms":', "does not list"),
        (RECORDS, '"e2e_ms":', '"e2e_ms":x', "line 1"),
        (RECORDS, '"e2e_ms":', '"e2e_ms":-', "line 1"),
        (RECORDS, '"gaps_us":[', '"gaps_us":[-5,', "line 1"),
    ],
)
def test_a_damaged_run_names_the_place(stored, cli, file, old, new, fix):
    file.write_text(file.read_text().replace(old, new))
    report = cli("report run")
    assert report.code == 2
    assert fix in report.err


def test_a_sweeps_damaged_setting_names_the_file(cli):
    shutil.copytree(SAMPLES / "sweep-v1", "sweep")
    file = Path("sweep/sweep.json")
    file.write_text(file.read_text().replace('"settings": {', '"settings": {"segments": 1,'))
    report = cli("report sweep")
    assert report.code == 2
    assert "sweep.json is damaged" in report.err


def test_settings_keep_their_order_their_nulls_and_unknown_keys(stored):
    MANIFEST.write_text(MANIFEST.read_text().replace('"settings": {', '"settings": {"of_a_later_release": null,'))
    written = json.loads(MANIFEST.read_text())["settings"]
    assert list(trilemma.open_run("run").summary["settings"].items()) == list(written.items())


@pytest.mark.parametrize(
    "code",
    ["import trilemma.loadgen.http_worker", "import trilemma.cli.measuring, trilemma.cli.results"],
    ids=["worker", "help"],
)
def test_a_worker_and_the_help_load_nothing_heavy(code):
    check = "import sys; print([name for name in ('numpy', 'scipy', 'rich', 'asyncio') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; {check}"], text=True).endswith("[]\n")


def test_a_version_1_run_with_segments_tasks_and_a_shape_opens_whole():
    result = trilemma.open_run(SAMPLES / "run-v1-traffic")
    records = list(result.records())
    summary = result.summary
    measured = [record for record in records if record["phase"] == "measure"]
    agents = [record for record in measured if record["segment"] == "agent"]
    assert summary["segments"]["agent"]["requests"]["ok"] == len(agents) == 6 * summary["tasks"]["ok"] > 0
    assert sum(stage["sent"] for stage in summary["stages"]) == len(measured)
    due = sum((r["input_tokens"] + 2 * r["output_tokens"]) * (10 if r["segment"] == "agent" else 1) for r in records)
    assert summary["cost_usd"]["spent"] == pytest.approx(due / 1e6)
    assert (summary["bursts"][0]["factor"], summary["cold_starts"]["ok"]) == (2, 1)
    assert (summary["disclosure"]["precision"]["value"], summary["generator"]["machine_busy"] > 0) == ("FP8", True)


def test_a_version_1_config_with_segments_opens_whole():
    settings = from_flags("", SAMPLES / "config-v1-traffic.toml")
    traffic = build_workload(settings).traffic
    assert [(s.name, round(s.share, 2), s.calls) for s in traffic.segments] == [
        ("chat", 0.8, None),
        ("agent", 0.2, (1, 2)),
    ]
    assert ([stage.rate_to for stage in traffic.stages], settings.watch.idle_s) == ([10, 20, 10, 20], 0.1)
    assert settings.slo.targets[-1].full_text == "agent:task.e2e.max<20s"


def test_a_version_1_config_with_a_bill_and_variants_opens_whole():
    settings = from_flags("", SAMPLES / "config-v1-bill.toml")
    costs = select_costs(settings, from_a_provider=False)
    assert (costs.pay_for, costs.monthly_requests, costs.kwh, costs.replica_rate) == ("replicas", 30e6, 0.15, 12)
    assert [(charge.name, round(charge.usd), charge.hosting) for charge in costs.charges] == [
        ("monitoring", 300, False),
        ("upkeep", 3000, True),
    ]
    assert float(stated_prices(settings).cost(0, 300_000, 0)) == pytest.approx(1.8 * 0.9)
    assert (settings.prompt_source, settings.golden.scorer) == (SAMPLES / "golden.jsonl", f"{SAMPLES}/checks.py:score")
    assert ([name for name, _ in settings.variant_overrides], settings.slo.declared[0].value) == (
        ["current", "smaller"],
        25_000,
    )


def test_a_version_1_comparison_opens_whole(cli):
    folder = SAMPLES / "comparison-v1"
    result = cli(f"compare {folder} --json")
    scores = [json.loads(line) for file in folder.glob("*-1-*/scores.jsonl") for line in file.read_text().splitlines()]
    assert (result.at("blocks"), [side["name"] for side in result.at("sides")]) == (4, ["short", "long"])
    assert result.at("sides.0.ok") == len(scores) == 24
    assert result.json["changes"]["e2e.p50"]["verdict"] == "worse"
    assert result.json["changes"]["quality"]["first"] == pytest.approx(0.75)


def test_a_version_1_evidence_pack_verifies(cli):
    result = cli(f"verify {SAMPLES / 'evidence-v1'} --json")
    assert (result.code in (0, 3), result.at("problems"), result.at("verdicts.0")[:4]) == (True, [], "Met.")
