"""`frontier`, on a twin whose right answers are known."""

import csv
import re
import tomllib
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests import plans
from tests.capacity.test_deployments import API
from tests.test_predict import ONE_SLOT, twin

TRAFFIC = "--rate 4 --duration 150s --price-replica-hour 1 --target ttft.p95<500ms --target burst.degraded<5s"
BARE = "--headroom 0% --spares 0"
LOAD = f"{TRAFFIC} {BARE}"
BURST = ("--burst", "7x for 20s")
FIXED = "--autoscale none"


@pytest.fixture
def frontier(cli):
    return partial(plans.run, cli, "frontier")


def test_it_marks_the_cheapest_that_holds_the_burst(frontier):
    found = frontier(f"{LOAD} --workers 1 --csv all.csv --hpa hpa.yaml", "", *BURST)
    best = found.at("recommended")
    assert (found.code, best["name"], best["month_usd"], best["burst_held"]) == (0, "3 fixed replicas", 3 * 730, 7)
    assert [(own["mean_replicas"], own["burst_held"], own["meets"]) for own in found.at("frontier")][:3] == [
        (1, 2, False),
        (2, 5, False),
        (3, 7, True),
    ]
    assert {own["choices"]["autoscale.rule"] for own in found.at("candidates")} == {"none", "reactive", "predictive"}
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert (len(rows), sum(row["recommended"] == "true" for row in rows)) == (len(found.at("candidates")), 1)
    assert yaml.safe_load(Path("hpa.yaml").read_text())["spec"]["minReplicas"] == 3
    assert "Simulating candidates" in found.err


def test_nothing_beats_the_frontier_and_the_frontier_matches_all_else(frontier):
    found = frontier(f"{LOAD} --slots 1 --workers 1 --autoscale reactive --startup 5s", "[pools.gpu]\n" + API, *BURST)

    def axes(own):
        return own["latency_ms"] or 1e18, own["month_usd"], -own["burst_held"], -own["meets"]

    def is_as_good(one, other, slack=0.0):
        return all(a <= b + slack * max(0, b) for a, b in zip(axes(one), axes(other), strict=True))

    front, every = found.at("frontier"), found.at("candidates")
    assert 1 < len(front) < len(every)
    assert not any(is_as_good(other, own) and not is_as_good(own, other, 0.05) for own in front for other in every)
    assert all(any(is_as_good(own, other, 0.05) for own in front) for other in every)


@pytest.mark.slow
def test_a_long_peak_makes_an_autoscaler_the_cheapest(frontier):
    flags = "--price-replica-hour 1 --target ttft.p95<500ms --startup 5s --scale-on rate --scale-down-window 30s"
    flags += " --scale-target 70% --average-over 5s"
    found = frontier(f"{flags} {BARE} --workers 1", "", "--stages", "1 for 200s, 1..25 for 150s, 1 for 100s")
    assert found.at("recommended.name").startswith(("reactive", "predictive"))
    assert found.at("recommended.month_usd") < 3 * 730


def test_the_printed_settings_give_the_same_prediction(cli, frontier):
    flags = f"{LOAD} --vary min-replicas=1,3 --vary scale-target=50%,90% --what-if"
    found = frontier(flags, "", "shorter-outputs by=10%", *BURST)
    shown = cli(f"frontier twin.json {plans.STEADY} {flags}", "shorter-outputs by=10%", *BURST).out
    config = shown.partition("for trilemma.toml\n")[2].partition("\n\n")[0]
    assert (len(found.at("candidates")), tomllib.loads(config)["autoscale"]["min_replicas"]) == (8, 3)
    again = plans.run(cli, "predict", TRAFFIC, config, *BURST)
    assert again.at("latency_ms") == found.at("prediction.latency_ms")
    assert again.at("deployment.month_usd") == found.at("recommended.month_usd")


def test_the_nearest_miss_says_what_would_have_to_give(cli, frontier):
    found = frontier(f"{LOAD} {FIXED} --target cost.month<2000usd --keda k.yaml", "", *BURST)
    assert (found.code, found.at("recommended"), found.at("nearest_miss.name")) == (1, None, "3 fixed replicas")
    assert (Path("k.yaml").exists(), "--keda wrote nothing" in found.err) == (False, True)
    shown = cli(f"frontier twin.json {plans.STEADY} {LOAD} {FIXED} --target cost.month<2000usd", *BURST).out
    assert "cost.month<2000usd would have to allow $2,190" in shown


def test_a_plan_that_the_twins_error_leaves_open_gives_way_to_a_safer_one(cli):
    twin(ONE_SLOT, error=0.15)
    found = cli(f"frontier twin.json {plans.STEADY} {LOAD} {FIXED} --json", *BURST)
    assert (found.at("recommended.name"), found.code) == ("4 fixed replicas", 0)
    assert "3 fixed replicas" in found.warnings["cheaper_undecided"]


@pytest.mark.slow
def test_a_burst_that_no_target_excuses_needs_replicas_for_its_peak(frontier):
    flags = "--rate 120 --duration 10s --price-replica-hour 1 --target ttft.p95<50ms --output-tokens 10 --workers 1"
    found = frontier(f"{flags} {FIXED} {BARE}", "", "--burst", "1.5x for 1s", engine=ONE_SLOT.slowed(10))
    counts = {own["mean_replicas"]: own["meets"] for own in found.at("candidates")}
    assert min(count for count, meets in counts.items() if meets) == found.at("recommended.replicas") == 18


def test_a_recommendation_that_rests_on_an_assumption_says_so(frontier):
    found = frontier(f"{LOAD} {FIXED} --what-if", "", "quantization speedup=4", *BURST)
    assert found.at("recommended.assumed") == ["quantization speedup=4"]
    assert "'3 fixed replicas' meets them" in found.warnings["effect_assumed"]


def test_two_processes_find_the_same_as_one(frontier):
    config = f"[pools.gpu]\n{API}[tiers.store]\ntime = '9ms'\ncapacity = '20/s'\n[ladder]\nsteps = ['shed']\n"
    config += "[frontier.vary]\nreplicas = [1, 3]\nladder = ['on', 'off']\napi = ['on', 'off']\nstore.replicas = [1, 2]"
    one, two = (frontier(f"{LOAD} --workers {count}", config, *BURST) for count in (1, 2))
    assert (len(one.at("candidates")), one.at("candidates")) == (16 + 1, two.at("candidates"))  # and the API alone


def test_a_preset_gives_targets_and_a_burst_and_your_own_replace_its(frontier):
    found = frontier(f"--rate 1 --duration 200s --price-replica-hour 1 --preset reference {FIXED} --target ttft.p95<2s")
    assert [own["target"] for own in found.at("prediction.targets")] == [
        *("ttft.p50<500ms", "cost.mean<0.02usd", "burst.degraded<30s", "ttft.p95<2s")
    ]
    assert found.at("prediction.bursts.0.factor") == 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            f"{LOAD} --vary min-replicas=1,2,3 --vary slots=1,2 --max-candidates 5",
            "has 6 candidates, and --max-candidates is 5",
        ),
        (
            f"{LOAD} --rate 9000 --vary min-replicas={','.join(map(str, range(1, 99)))}",
            "would simulate .* the limit is 200M",
        ),
        (f"{LOAD} --vary min-replica=1,2", "--vary: min-replica: .*did you mean min_replicas"),
        (f"{LOAD} --vary slots=1,many", "--vary: slots: expected"),
        (f"{LOAD} --vary gpu.slots=1,2", "no such pool or tier"),
        (f"{LOAD} --vary slots=1,2 --vary fleet.slots=3,4", "varied twice"),
        (f"{LOAD} --max-replicas 2 --vary min-replicas=3,4", "2 is below"),
        ("--rate 4 --target ttft.p95<1s", "that of fleet is unknown; give --price-replica-hour"),
        ("--rate 4 --price-replica-hour 1", "needs a latency or errors target"),
    ],
)
def test_a_search_that_cannot_end_well_never_starts(frontier, flags, words):
    found = frontier(flags)
    assert (found.code, bool(re.search(words, found.at("error"))), "Simulating" in found.err) == (2, True, False), (
        found.err
    )
