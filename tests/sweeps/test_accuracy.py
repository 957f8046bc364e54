"""Default sweeps of realistic traffic, on a virtual clock. benchmarks/sweep_coverage.py has many more."""

import itertools
import random

import numpy as np
import pytest

from benchmarks.sweep_coverage import SlotQueue, coverage, measure
from tests.virtual import bare, scenario
from tests.virtual_sweep import hung_up, swept
from trilemma.analysis.sample import expected_tokens
from trilemma.report.sweep import build_sweep_document
from trilemma.twin.settings import Twin
from trilemma.workload.distributions import LengthDistribution
from trilemma.workload.traffic import Segment, Traffic, Window, mean_lengths

SLOW = bare(step_ms=100, max_sequences=32)  # 320 tokens a second, so 3.2 replies of 10 s
HEAVY = "lognormal:100:100"


def warning(sweep, code):
    return next(notice.message for notice in sweep.warnings if notice.code == code)


@pytest.mark.slow
def test_default_sweeps_of_long_heavy_tailed_replies_decide_and_hold_the_truth():
    outcome = measure(SlotQueue(32, 10, 1, requests=60_000), range(6))
    assert np.abs(outcome.saturation[:, 0] - 1).max() < 0.02
    assert (coverage(outcome.saturation), coverage(outcome.max_rate)) == (1, 1)
    assert outcome.decided.all()
    assert outcome.max_rate[:, 1].min() > 0.6
    assert outcome.elapsed_s.max() <= 600


@pytest.mark.parametrize("seed", range(4))
def test_saturation_never_exceeds_what_the_server_delivered(seed):
    twin = bare(step_ms=100, max_sequences=16)
    saturation = swept(twin, seed=seed, output_tokens="lognormal:20:20").saturation
    assert saturation.low <= 8.0 <= saturation.high
    assert 7.8 < saturation.value < 8.05
    assert saturation.output_tokens_per_min <= 160 * 60 * 1.005


def test_prefill_and_a_full_kv_cache_count_as_work():
    twin = Twin(step_ms=15, decode_ms=0.2, prefill_ms=0.05, max_kv_tokens=40_000)
    shape = {"input_tokens": "500..1500", "output_tokens": "lognormal:200:200"}
    table, _ = scenario(twin, concurrency=100, requests=8000, warmup=0, **shape).records()
    truth = table["output_tokens"].sum() / (table["start_s"] + table["e2e_ms"] / 1000).max() / 200
    assert swept(twin, **shape).saturation_rps == pytest.approx(truth, rel=0.04)


def test_replies_that_arrive_whole_earn_nothing_in_a_queue():
    twin = bare(step_ms=100, max_sequences=16)
    found = [swept(twin, seed=seed, output_tokens="lognormal:20:20", stream=False).saturation for seed in range(3)]
    assert all(saturation.low <= 8.0 <= saturation.high for saturation in found)
    assert [saturation.value for saturation in found] == pytest.approx([8.0] * 3, rel=0.04)


def test_a_model_that_stops_far_short_of_its_limit():
    draws = random.Random(0)
    stops_at = (max(1, round(draws.expovariate(1 / 50))) for _ in itertools.count())
    saturation = swept(SLOW, output_tokens=4000, stops_at=stops_at).saturation
    assert saturation.low <= 6.4 <= saturation.high
    assert saturation.value == pytest.approx(6.4, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_open_replies_do_not_bias_the_mean_length(seed):
    table, _ = scenario(bare(step_ms=100), rate=100, duration=20, warmup=0, seed=seed, output_tokens=HEAVY).records()
    table.columns["asked_output_tokens"] = np.full(len(table), 10_000.0)
    seen = hung_up(table, 20)
    assert seen["output_tokens"][seen.ended_with(None)].mean() < 70
    assert expected_tokens(seen).mean() == pytest.approx(100, rel=0.12)


@pytest.mark.parametrize("text", ["7", "3..10", "normal:50:40", "lognormal:20:30", "lognormal:100:150:1..300"])
def test_the_workloads_mean_length_is_that_of_its_draws(text):
    segments = [Segment(output_tokens=LengthDistribution.parse(text))]
    drawn = np.mean(list(itertools.islice(LengthDistribution.parse(text).draws(0), 60_000)))
    assert mean_lengths(Traffic(window=Window(), segments=segments)).output_tokens == pytest.approx(drawn, rel=0.02)


def test_the_default_budget_follows_the_reply_time_and_a_given_one_is_kept():
    budgets = [swept(bare(step_ms=step_ms, max_sequences=2)).budget_s for step_ms in (2, 30, 100)]
    assert budgets == [300, 450, 600]
    stated = swept(SLOW, 200, targets=["ttft.p95<2s"])
    assert stated.elapsed_s <= stated.budget_s == 200


def test_most_of_the_time_goes_to_stages_that_can_pass():
    sweep = swept(SLOW, output_tokens=HEAVY, targets=["ttft.p95<2s"])
    timed = [stage for stage in sweep.stages if stage.kind == "latency"]
    assert sum(stage.window_s for stage in timed) > 0.55 * sweep.elapsed_s
    assert (timed[0].verdict, timed[0].still_streaming > 0) == ("pass", True)


def test_a_twins_stages_leave_time_for_a_verdict():
    twin = Twin(step_ms=15, decode_ms=0.2, prefill_ms=0.05, max_sequences=64, max_kv_tokens=40_000)
    sweep = swept(twin, for_a_fit=True, input_tokens="500..1500", output_tokens="100..300", targets=["ttft.p95<1s"])
    assert (sweep.verdict, sweep.saturation.reached, sweep.elapsed_s < 575) == ("pass", True, True)
    assert len({stage.label for stage in sweep.stages if stage.kind == "fit"}) == 5


@pytest.mark.parametrize("target", ["ttft.p95<50ms", "tpot.p95<50ms", "e2e.p95<12s"])
def test_a_limit_that_long_replies_miss_at_any_rate_fails(target):
    sweep = swept(SLOW, output_tokens=HEAVY, targets=[target])
    assert (sweep.verdict, [judgment.target for judgment in sweep.out_of_reach]) == ("fail", [target])


@pytest.mark.parametrize("target", ["e2e.p90<40s", "e2e.mean<15s", "tpot.p95<150ms", "errors<1%"])
def test_other_targets_decide_with_long_replies(target):
    sweep = swept(SLOW, output_tokens=HEAVY, targets=[target])
    assert sweep.verdict == "pass"
    if target.startswith("e2e.mean"):  # it needs the end of every reply
        assert not any(stage.still_streaming for stage in sweep.stages if stage.verdict == "pass")


def test_a_server_too_slow_for_any_verdict_says_how_long_one_takes():
    sweep = swept(bare(step_ms=300, max_sequences=1), targets=["ttft.p95<200s"])
    assert (sweep.verdict, sweep.exit_code) == ("undecided", 3)
    assert sweep.saturation_rps == pytest.approx(1 / 30, rel=0.02)
    minutes = int(warning(sweep, "wide_interval").partition("--budget ")[2].partition("m")[0])
    assert swept(bare(step_ms=300, max_sequences=1), 60 * minutes, targets=["ttft.p95<200s"]).verdict == "pass"


def test_a_page_calls_no_rate_found_that_did_not_surely_pass():
    sweep = swept(SLOW, 200, targets=["ttft.p999<5s"])
    assert sweep.max_rate.value and sweep.max_rate.low is None
    page = build_sweep_document(sweep)
    assert page.sentence.startswith("No rate meets the targets with 95% confidence")
    assert "Found" not in [figure.verdict for figure in page.figures]


@pytest.mark.parametrize("slots", [1, 16])
def test_a_server_that_goes_on_with_abandoned_replies_is_waited_for(slots):
    sweep = swept(bare(step_ms=50, max_sequences=slots), output_tokens="80..120", keeps_working=True)
    assert (sweep.saturation_rps, sweep.saturation.reached) == (pytest.approx(slots / 5, rel=0.04), True)
    assert sweep.stages[-1].unsettled == 0
