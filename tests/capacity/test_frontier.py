"""`frontier`, on a twin whose right answers are known."""

import csv
import math
import re
import tomllib
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests import plans
from tests.capacity.test_deployments import API
from tests.plans import ONE_SLOT, write_test_twin
from tests.settings import from_flags
from trilemma.capacity.builder import prepare_deployment
from trilemma.capacity.candidates import SearchSpace
from trilemma.capacity.sizing import CapacityReserve

TRAFFIC = "--rate 4 --duration 150s --price-replica-hour 1 --target ttft.p95<500ms --target burst.degraded<5s"
BARE = "--headroom 0% --spares 0"
LOAD = f"{TRAFFIC} {BARE}"
BURST = ("--burst", "7x for 20s")
FIXED = "--autoscale none"


@pytest.fixture
def frontier(cli):
    return partial(plans.run, cli, "frontier")


@pytest.mark.slow
def test_it_marks_the_cheapest_that_holds_the_burst(frontier):
    found = frontier(f"{LOAD} --workers 1 --csv all.csv --hpa hpa.yaml", "", *BURST)
    best = found.at("recommended")
    assert found.code == 0
    assert best["name"] == "3 fixed replicas"
    assert best["month_usd"] == 3 * 730
    assert best["burst_held"] == 7
    cheapest = [(plan["mean_replicas"], plan["burst_held"], plan["meets"]) for plan in found.at("frontier")[:3]]
    assert cheapest == [(1, 2, False), (2, 5, False), (3, 7, True)]
    candidates = found.at("candidates")
    assert {plan["choices"]["autoscale.rule"] for plan in candidates} == {"none", "reactive", "predictive"}
    assert "Simulating candidates" in found.err

    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert len(rows) == len(candidates)
    assert [row["recommended"] for row in rows].count("true") == 1
    assert yaml.safe_load(Path("hpa.yaml").read_text())["spec"]["minReplicas"] == 3


@pytest.mark.slow
def test_nothing_beats_the_frontier_and_the_frontier_matches_all_else(frontier):
    found = frontier(f"{LOAD} --slots 1 --workers 1 --autoscale reactive --startup 5s", "[pools.gpu]\n" + API, *BURST)

    def is_as_good(plan, other, slack=0.0):
        return (
            (plan["latency_ms"] or math.inf) <= (other["latency_ms"] or math.inf) * (1 + slack)
            and plan["month_usd"] <= other["month_usd"] * (1 + slack)
            and plan["burst_held"] >= other["burst_held"]
            and (plan["meets"] or not other["meets"])
        )

    unbeaten = found.at("frontier")
    candidates = found.at("candidates")
    assert 1 < len(unbeaten) < len(candidates)
    for other in candidates:
        assert not any(is_as_good(other, plan) and not is_as_good(plan, other, slack=0.05) for plan in unbeaten)
        assert any(is_as_good(plan, other, slack=0.05) for plan in unbeaten)


@pytest.mark.slow
def test_a_long_peak_makes_an_autoscaler_the_cheapest(frontier):
    flags = "--price-replica-hour 1 --target ttft.p95<500ms --startup 5s --scale-on rate --scale-down-window 30s"
    flags += " --scale-target 70% --average-over 5s"
    found = frontier(f"{flags} {BARE} --workers 1", "", "--stages", "1 for 200s, 1..25 for 150s, 1 for 100s")
    assert found.at("recommended.name").startswith(("reactive", "predictive"))
    assert found.at("recommended.month_usd") < 3 * 730


@pytest.mark.slow
def test_the_printed_settings_give_the_same_prediction(cli, frontier):
    flags = f"{LOAD} --vary min-replicas=1,3 --vary scale-target=50%,90% --what-if"
    found = frontier(flags, "", "shorter-outputs by=10%", *BURST)
    shown = cli(f"frontier twin.json {plans.STEADY} {flags}", "shorter-outputs by=10%", *BURST).out
    config = shown.partition("for trilemma.toml\n")[2].partition("\n\n")[0]
    assert len(found.at("candidates")) == 8
    assert tomllib.loads(config)["autoscale"]["min_replicas"] == 3
    again = plans.run(cli, "predict", TRAFFIC, config, *BURST)
    assert again.at("latency_ms") == found.at("prediction.latency_ms")
    assert again.at("deployment.month_usd") == found.at("recommended.month_usd")


def test_each_usual_choice_is_written_as_the_value_that_is_simulated():
    write_test_twin(ONE_SLOT)
    builder, layout = prepare_deployment(Path("twin.json"), from_flags(f"{LOAD} --price-warm-hour 0.1"))
    space = SearchSpace(builder, layout, CapacityReserve(headroom=0, spares=0))
    changes = {change for family in space.families() for change in space.choose_count(family, 2).changes}
    assert {change.setting.name for change in changes} >= {"scale_target", "scale_up", "average_over", "warm_pool"}
    for change in changes:
        assert change.setting.option.type.parse(str(change.written)) == change.value


@pytest.mark.slow
def test_a_setting_that_only_a_pool_has_can_be_varied_without_pools(frontier):
    write_test_twin(ONE_SLOT.slowed(2))
    Path("twin.json").rename("slow.json")
    found = frontier(f"{LOAD} --workers 1 --vary twin=slow.json,twin.json", "", *BURST)
    assert found.at("recommended.choices")["pools.fleet.twin"] == "twin.json"


@pytest.mark.slow
def test_the_nearest_miss_says_what_would_have_to_give(cli, frontier):
    found = frontier(f"{LOAD} {FIXED} --target cost.month<2000usd --keda k.yaml", "", *BURST)
    assert found.code == 1
    assert found.at("recommended") is None
    assert found.at("nearest_miss.name") == "3 fixed replicas"
    assert not Path("k.yaml").exists()
    assert "--keda wrote nothing" in found.err
    shown = cli(f"frontier twin.json {plans.STEADY} {LOAD} {FIXED} --target cost.month<2000usd", *BURST).out
    assert "cost.month<2000usd would have to allow $2,190" in shown


@pytest.mark.slow
def test_a_plan_that_the_twins_error_leaves_open_gives_way_to_a_safer_one(cli):
    write_test_twin(ONE_SLOT, error=0.15)
    found = cli(f"frontier twin.json {plans.STEADY} {LOAD} {FIXED} --json", *BURST)
    assert found.at("recommended.name") == "4 fixed replicas"
    assert found.code == 0
    assert "3 fixed replicas" in found.warnings["cheaper_undecided"]


@pytest.mark.slow
def test_a_burst_that_no_target_excuses_needs_replicas_for_its_peak(frontier):
    flags = "--rate 120 --duration 10s --price-replica-hour 1 --target ttft.p95<50ms --output-tokens 10 --workers 1"
    found = frontier(f"{flags} {FIXED} {BARE}", "", "--burst", "1.5x for 1s", engine=ONE_SLOT.slowed(10))
    counts = {plan["mean_replicas"]: plan["meets"] for plan in found.at("candidates")}
    assert min(count for count, meets in counts.items() if meets) == found.at("recommended.replicas") == 18


@pytest.mark.slow
def test_a_recommendation_that_rests_on_an_assumption_says_so(frontier):
    found = frontier(f"{LOAD} {FIXED} --what-if", "", "quantization speedup=4", *BURST)
    assert found.at("recommended.assumed") == ["quantization speedup=4"]
    assert "'3 fixed replicas' meets them" in found.warnings["effect_assumed"]


@pytest.mark.slow
def test_two_processes_find_the_same_as_one(frontier):
    config = f"[pools.gpu]\n{API}[tiers.store]\ntime = '9ms'\ncapacity = '20/s'\n[ladder]\nsteps = ['shed']\n"
    config += "[frontier.vary]\nreplicas = [1, 3]\nladder = ['on', 'off']\napi = ['on', 'off']\nstore.replicas = [1, 2]"
    one = frontier(f"{LOAD} --workers 1", config, *BURST)
    two = frontier(f"{LOAD} --workers 2", config, *BURST)
    assert len(one.at("candidates")) == 16 + 1  # and the API alone
    assert one.at("candidates") == two.at("candidates")


def test_a_preset_gives_targets_and_a_burst_and_your_own_replace_its(frontier):
    found = frontier(f"--rate 1 --duration 200s --price-replica-hour 1 --preset reference {FIXED} --target ttft.p95<2s")
    targets = [judgment["target"] for judgment in found.at("prediction.targets")]
    assert targets == ["ttft.p50<500ms", "cost.mean<0.02usd", "burst.degraded<30s", "ttft.p95<2s"]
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
    assert found.code == 2, found.err
    assert re.search(words, found.at("error"))
    assert "Simulating" not in found.err
