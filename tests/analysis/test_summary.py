import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.made_up import record, summary_of
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import RunEnding, Window
from trilemma.records.record import Failure, Phase
from trilemma.report.run import build_run_document
from trilemma.report.terminal import render_text

PRICES = Prices.flat(3, 15, cached=0.3)


def steady(count, fail_every=None, **fields):
    rng = random.Random(1)
    failed = range(0, count, fail_every) if fail_every else ()
    return [record(n, rng.uniform(90, 110), error=Failure.CUT if n in failed else None, **fields) for n in range(count)]


def codes(summary):
    return {warning.code for warning in summary.warnings}


def test_itl_pools_gaps_and_tpot_is_per_request():
    stalled = record(0, gaps_us=[10_000] * 19 + [500_000])
    chunked = record(1, gaps_us=[200_000] * 2, output_tokens=109, reasoning_tokens=100, hidden_tokens=100)
    summary = summary_of([stalled, chunked, record(2, gaps_us=[])])
    itl = summary.latency_ms["itl"]
    tpot = summary.latency_ms["tpot"]
    assert (itl.count, itl.p50, itl.p99) == (22, 10, 500)
    assert (tpot.count, tpot.p50, tpot.max) == (2, 34.5, 50)
    assert "hidden_reasoning" in codes(summary)


def test_only_the_window_is_measured_but_everything_is_paid_for():
    records = [
        record(0, 9000, phase=Phase.WARMUP),
        record(1, 100, cached_tokens=50),
        record(2, 1, error=Failure.CUT, output_tokens=2, tokens_estimated=True),
        record(3, 9000, phase=Phase.COOLDOWN),
    ]
    summary = summary_of(records, prices=PRICES)
    assert (summary.requests.sent, summary.requests.failures, summary.latency_ms["ttft"].mean) == (2, {"cut": 1}, 100)
    assert (summary.tokens.input, summary.tokens.cached, summary.tokens.reasoning) == (200, 50, None)
    cost = summary.cost_usd
    assert [cost.per_request, cost.total, cost.spent] == pytest.approx([240e-6, 570e-6, 1320e-6])
    assert "tokens_estimated" in codes(summary)


def test_what_is_unknown_is_null():
    summary = summary_of([record(n, None, [], e2e_ms=50) for n in range(100)], "ttft.p50<1s", "cost.mean<1usd")
    assert summary.latency_ms["ttft"].p50 is summary.cost_usd.total is summary.throughput.goodput.per_s is None
    assert [(target.verdict, target.measured) for target in summary.targets] == [("undecided", None)] * 2


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 4000), st.lists(st.integers(0, 900), max_size=6)), max_size=20))
def test_throughput_credits_each_token_at_its_own_time(shapes):
    records = [
        record(n, 0.5, [gap * 1000 for gap in gaps], start_s=start / 1000, output_tokens=2 * len(gaps) + 2)
        for n, (start, gaps) in enumerate([(1000, []), *shapes])
    ]
    times = [r.start_s * 1000 + 0.5 + sum(r.gaps_us[:k]) / 1000 for r in records for k in range(len(r.gaps_us) + 1)]
    throughput = summary_of(records, window=Window(warmup_s=1, duration_s=2)).throughput
    assert throughput.output_tokens.per_s == pytest.approx(sum(1000 < time < 3000 for time in times))
    assert throughput.output_tokens.per_min == pytest.approx(60 * throughput.output_tokens.per_s, abs=1e-3)


def test_goodput_needs_every_latency_limit():
    records = [record(0), record(1, 900), record(2, gaps_us=[1000, 300_000]), record(3, error=Failure.CUT)]
    throughput = summary_of(records, "ttft.p95<500ms", "itl.p99<200ms", window=Window(duration_s=2)).throughput
    assert (throughput.requests.per_s, throughput.goodput.per_s) == (1.5, 0.5)


@pytest.mark.parametrize(
    ("records", "targets", "verdict", "code"),
    [
        (steady(600), [], None, 0),
        (steady(600), ["ttft.p95<500ms", "errors<1%", "itl.p99<20ms", "e2e.tm99<1s"], "pass", 0),
        (steady(600), ["ttft.p95<20ms", "ttft.p999<1s", "errors<1%"], "fail", 1),
        (steady(600), ["ttft.p50<100ms", "errors<1%"], "undecided", 3),
        (steady(20), ["ttft.p99<500ms"], "undecided", 3),
        (steady(20), ["ttft.p99<20ms"], "fail", 1),
        (steady(1), ["ttft.max<500ms", "errors<=0"], "pass", 0),
        (steady(600, 10), ["ttft.p95<500ms"], "fail", 1),
        (steady(600, 10), ["ttft.p50<500ms"], "pass", 0),
        (steady(600, 10), ["itl.p99<500ms"], "fail", 1),
        (steady(600, 10), ["itl.p95<500ms"], "pass", 0),
        (steady(600, 10), ["errors<1%"], "fail", 1),
        (steady(600, 20), ["ttft.p95<500ms"], "undecided", 3),
        (steady(600, 50), ["ttft.mean<500ms"], "fail", 1),
        (steady(600, 50), ["ttft.mean<500ms", "errors<5%"], "pass", 0),
        (steady(600, 1), ["ttft.p95<500ms"], "fail", 4),
        (steady(600), ["throughput.requests>9/s", "throughput.tokens>2.7k/min"], "pass", 0),
        (steady(600), ["throughput.requests>11/s"], "fail", 1),
        (steady(600), ["cost.mean<=0.000375usd", "cost.month<10000usd"], "pass", 0),
        (steady(600), ["cost.mean<0.000375usd"], "fail", 1),
        (steady(600), ["cost.month<9500usd"], "fail", 1),
        (steady(600, tokens_estimated=True), ["cost.mean<1usd"], "undecided", 3),
        (steady(600), ["quality>90%"], "undecided", 3),
        ([], ["ttft.p50<1s"], "undecided", 3),
    ],
)
def test_verdicts(records, targets, verdict, code):
    summary = summary_of(records, *targets, prices=PRICES)
    assert (summary.verdict, summary.exit_code) == (verdict, code)
    if verdict and summary.requests.ok:
        assert render_text(build_run_document(summary)).startswith(verdict.upper())


def verdicts(records, *targets, **options):
    return [target.verdict for target in summary_of(records, *targets, prices=PRICES, **options).targets]


@pytest.mark.parametrize("error", [Failure.TIMEOUT, Failure.CANCELLED])
def test_a_maximum_sees_a_wait_that_never_ended(error):
    silent = record(50, None, [], e2e_ms=2000, error=error)
    stalled = record(50, e2e_ms=2000, error=error)
    assert verdicts([*steady(50), silent], "e2e.max<1s", "ttft.max<1s") == ["fail", "fail"]
    assert verdicts([*steady(50), stalled], "itl.max<1s", "first_answer.max<20ms") == ["fail", "fail"]
    assert verdicts([*steady(50), stalled], "ttft.max<1s") != ["fail"]


def test_a_reply_that_never_answers_is_not_a_quick_answer():
    records = [record(n, first_answer_ms=None if n % 2 else 120) for n in range(200)]
    assert verdicts(records, "first_answer.p90<1s", "first_answer.mean<1s") == ["fail", "undecided"]
    summary = summary_of(records, "first_answer.p90<1s")
    assert summary.throughput.goodput.per_s == pytest.approx(summary.throughput.requests.per_s / 2)
    assert "unanswered" in codes(summary)


@pytest.mark.parametrize(("count", "window"), [(20, Window(duration_s=2)), (80, Window(duration_s=8)), (60, None)])
def test_ramp_and_drain_do_not_fail_a_server_that_keeps_up(count, window):
    assert verdicts(steady(count, e2e_ms=3000), "throughput.requests>9.5/s", window=window) == ["undecided"]


def test_a_server_that_falls_behind_fails_its_throughput():
    records = [record(n, e2e_ms=200 + 100 * n) for n in range(300)]
    assert verdicts(records, "throughput.requests>9/s", window=Window(duration_s=30)) == ["fail"]


def test_a_stop_at_max_spend_passes_no_total_and_leaves_the_drain_out_of_the_rates():
    stopped = {"window": Window(duration_s=600), "ending": RunEnding.MAX_SPEND, "stopped_s": 30.0}
    found = verdicts(steady(100), "cost.total<1usd", "cost.month<8000usd", "ttft.p50<1s", **stopped)
    assert found == ["undecided", "fail", "pass"]


def test_doubtful_counts_and_resends_pass_nothing():
    assert verdicts(steady(50, unexplained_tokens=500), "cost.mean<1usd") == ["undecided"]
    assert verdicts(steady(600, reconnected=True), "errors<=0", "errors<1%") == ["undecided"] * 2


def test_an_outage_fails_the_error_target_though_it_was_one_incident():
    records = [record(n, error=Failure.CONNECT if 100 <= n < 160 else None) for n in range(600)]
    assert summary_of(records, "errors<1%").verdict == summary_of(records, "ttft.p99<1s").verdict == "fail"


def test_undecided_says_how_many_more_requests_would_do():
    more = summary_of(steady(20), "ttft.p99<500ms").targets[0].more_requests
    assert [summary_of(steady(20 + n), "ttft.p99<500ms").verdict for n in (more - 1, more)] == ["undecided", "pass"]


def test_the_scoreboard_shows_the_judged_value_of_a_percentile():
    lines = render_text(build_run_document(summary_of(steady(600, 10), "ttft.p95<500ms"))).splitlines()
    assert ["ttft.p95<500ms", "infinite"] in [line.split()[:2] for line in lines]


@pytest.mark.parametrize("ending", [RunEnding.INTERRUPTED, RunEnding.UNFINISHED, RunEnding.WORKER_DIED])
def test_a_run_cut_short_can_fail_but_not_pass(ending):
    summary = summary_of(steady(600), "ttft.p95<500ms", "ttft.p95<20ms", ending=ending)
    assert [target.verdict for target in summary.targets] == ["undecided", "fail"]
    assert "run_incomplete" in codes(summary)


def _with(records, every, **fields):
    return [record(r.index, **fields) if r.index % every == 0 else r for r in records]


MERGED = {"gaps_us": [10_000, 20_000, 0, 10_000], "blurred_events": 1, "blur_ms": 20}


@pytest.mark.parametrize(
    ("records", "late"),
    [
        (_with(steady(2000), 10, send_lag_ms=50), True),
        (_with(steady(2000), 100, send_lag_ms=50), False),
        (_with(steady(2000), 30, ttft_ms=130, ttft_blur_ms=35), True),
        (_with(steady(2000), 400, ttft_ms=130, ttft_blur_ms=35), False),
        (_with(steady(2000), 15, **MERGED), True),
        (_with(steady(2000), 100, **MERGED), False),
        (_with(steady(2000), 2, gaps_us=[10_000, 20_000, 0, 10_000]), False),
    ],
)
def test_lateness_that_could_move_a_figure_gets_a_warning_and_leaves_an_obvious_verdict(records, late):
    summary = summary_of(records, "ttft.p95<20ms", "ttft.p95<2s")
    assert ("generator_saturated" in codes(summary)) == summary.generator.late == late
    assert [target.verdict for target in summary.targets] == ["fail", "pass"]
    assert summary_of(records).exit_code == 0


def test_the_order_of_records_in_the_file_does_not_matter():
    records = [record(n, 100 + n, np.arange(n % 7).tolist()) for n in range(2500)]
    shuffled = random.Random(1).sample(records, len(records))
    assert summary_of(shuffled, "ttft.p95<3s", "itl.mean<1ms") == summary_of(records, "ttft.p95<3s", "itl.mean<1ms")
