"""Two stored runs allow for drift in the server's speed, and for the queueing that it adds."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.comparison_power import Setup, build_variant, simulate_comparison, simulate_run
from tests.made_up import noisy, record, stored
from trilemma.analysis.comparison import ChangeVerdict
from trilemma.analysis.targets import Target
from trilemma.analysis.variant import SlowerRun
from trilemma.pricing.price_lists import Prices, StatedTier
from trilemma.records.record import Failure

SLOWDOWN = 1.03


def factor_of(simulated, name):
    figure = Target.from_figure(name)
    return SlowerRun(simulated, SLOWDOWN).factor(figure, simulated.estimate(figure).value)


def queue(setup):
    return build_variant("a", [simulate_run(setup, setup.requests, 1, 1.0, np.random.default_rng(1))])


@pytest.mark.parametrize("setup", [Setup(0.5, 1, 20_000, True), Setup(0.7, 8, 20_000, True, batching=True)])
def test_the_allowance_is_what_queueing_theory_gives(setup):
    """In both, the mean time is the work / (1 - load)."""
    growth = SLOWDOWN * (1 - setup.load) / (1 - setup.load * SLOWDOWN)
    assert factor_of(queue(setup), "e2e.mean") - 1 == pytest.approx(growth - 1, rel=0.25)


def test_an_idle_server_gets_no_more_than_the_drift_and_a_busy_one_far_more():
    idle, busy = (queue(Setup(load, 8, 5000, True)) for load in (0.2, 0.85))
    assert factor_of(idle, "ttft.p95") == pytest.approx(SLOWDOWN, abs=0.005)
    assert factor_of(busy, "ttft.p95") > 1.12
    assert factor_of(idle, "throughput.requests") < 1.001


def test_an_overloaded_server_has_a_finite_allowance():
    overloaded = queue(Setup(1.5, 8, 2000, True))
    assert SLOWDOWN < factor_of(overloaded, "e2e.p50") < 1.5
    assert factor_of(overloaded, "throughput.requests") == SLOWDOWN


@pytest.mark.slow
@pytest.mark.parametrize("setup", [Setup(0.8, 8, 1000, True, 0.03), Setup(0.6, 8, 1000, True, 0.03, batching=True)])
def test_drift_is_rarely_a_regression_and_a_much_slower_server_is(setup):
    rng = np.random.default_rng(0)
    assert [simulate_comparison(setup, 1.0, rng) for _ in range(30)].count(ChangeVerdict.WORSE) <= 3
    assert [simulate_comparison(setup, 1.3, rng) for _ in range(10)].count(ChangeVerdict.WORSE) >= 9


def test_a_small_change_points_to_a_live_comparison(cli):
    stored("a", noisy(2000, seed=1))
    stored("b", noisy(2000, seed=2, slower=1.07))
    result = cli("compare a b --json")
    assert (result.code, result.at("drift"), result.json["changes"]["ttft.p50"]["note"]) == (
        0,
        0.03,
        "drift could explain it",
    )
    assert "compare live" in result.warnings["within_drift"]
    assert "drift of 3%" in " ".join(cli("compare a b").out.split())
    assert [cli(f"compare a b --drift {drift}").code for drift in ("0", "1%", "10%", "90%")] == [1, 1, 0, 2]


def test_prices_and_failures_that_speed_does_not_cause_get_no_allowance(cli):
    def records(input_tokens, failing):
        return [
            record(number, input_tokens=input_tokens, error=Failure.SERVER_ERROR if number % failing == 0 else None)
            for number in range(2000)
        ]

    prices = Prices.stated([StatedTier(-1, 1.0, 0.0, None, None, None)])
    stored("a", records(100, 50), prices=prices)
    stored("b", records(107, 10), prices=prices)
    default, steady = (cli(f"compare a b --json {flags}").json["changes"] for flags in ("", "--drift 0"))
    for name in ("cost.mean", "errors"):
        assert default[name] == steady[name] and default[name]["verdict"] == "worse"


@pytest.mark.parametrize(("slower", "code"), [(1.0, 0), (1.3, 3), (3.0, 1)])
def test_late_reads_hide_only_a_change_that_they_could_have_made(cli, slower, code):
    stored("a", noisy(1000, seed=1))
    stored("b", noisy(1000, seed=2, slower=slower, ttft_blur_ms=30.0))
    result = cli("compare a b --metric ttft.p50 --metric ttft.p95 --json")
    assert result.code == code and "generator_saturated" in result.warnings


@pytest.mark.slow
def test_a_live_comparison_takes_no_drift_and_says_when_it_stopped_early(cli, serve):
    line = f"compare {serve().url} --variant other --model m --warmup 0 --blocks 4 --requests 8"
    assert "--drift is for stored runs" in cli(f"{line} --drift 1%").err
    assert "drift" not in cli(f"{line} --out live --json").json
    file = Path("live/comparison.json")
    comparison = json.loads(file.read_text())
    file.write_text(json.dumps(comparison | {"rounds": comparison["rounds"][:2], "ending": "interrupted"}))
    result = cli("compare live --html page.html")
    assert result.code == 3
    for text in (" ".join(result.out.split()), Path("page.html").read_text()):
        assert "stopped early, after 2 blocks" in text and "could not keep up" not in text
