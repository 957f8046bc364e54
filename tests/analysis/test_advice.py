"""Each simulated server has one known fault, which the next step must name."""

import pytest

from tests import virtual
from tests.made_up import record, stored
from trilemma.analysis.advice import explain_misses
from trilemma.analysis.summary import build_view, summarize_view
from trilemma.pricing.price_lists import Prices
from trilemma.records.record import Failure

QUICK = {"step_ms": 5, "ttft_offset_ms": 5}


def cause(twin, target, **settings):
    scenario = virtual.scenario(twin, targets=[target], **{"output_tokens": 11, "duration": 60} | settings)
    part = build_view(scenario.run()[1], scenario.manifest, scenario.targets)
    summary = summarize_view(part)
    explain_misses(summary.targets, part)
    assert summary.verdict == "fail"
    return summary.targets[0].cause


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("twin", "target", "settings", "expected"),
    [
        (virtual.slots(4), "ttft.p95<30ms", {"rate": 85}, "queueing"),
        (virtual.slots(1), "ttft.p95<30ms", {"rate": 12}, "queueing"),
        (virtual.slots(4), "ttft.p50<100ms", {"rate": 120}, "queueing"),
        (virtual.slots(4), "e2e.p95<70ms", {"rate": 90}, "queueing"),
        (
            virtual.bare(**QUICK, prefill_ms=0.1),
            "ttft.p95<150ms",
            {"rate": 0.5, "duration": 400, "input_tokens": "100..3000"},
            "prefill",
        ),
        (virtual.bare(step_ms=5, ttft_offset_ms=400), "ttft.p50<200ms", {"rate": 30}, "prefill"),
        (virtual.bare(**QUICK, prefill_ms=0.1), "ttft.p50<100ms", {"concurrency": 1, "input_tokens": 2000}, "prefill"),
        (
            virtual.bare(**QUICK, prefill_ms=0.05),
            "itl.p99<30ms",
            {"rate": 4, "input_tokens": 2000, "output_tokens": 100},
            "prefill",
        ),
        (virtual.bare(step_ms=40), "tpot.p50<20ms", {"rate": 2}, "decode"),
        (virtual.bare(**QUICK, decode_ms=2), "tpot.p95<12ms", {"rate": 25}, "decode"),
        (virtual.bare(**QUICK), "e2e.p95<1s", {"rate": 5, "output_tokens": "lognormal:100:150"}, "output_length"),
        (virtual.bare(**QUICK), "e2e.p50<1s", {"rate": 5, "output_tokens": 500}, "output_length"),
        (virtual.slots(4), "throughput.requests>500/s", {"rate": 20}, "load"),
        (virtual.slots(4), "throughput.requests>500/s", {"rate": 150}, "queueing"),
        (virtual.slots(4), "turn.e2e.p50<50ms", {"rate": 2, "calls": [1, 1, 1], "output_tokens": 50}, "output_length"),
    ],
)
def test_the_next_step_names_the_real_cause(twin, target, settings, expected, seed):
    assert cause(twin, target, seed=seed, **settings) == expected


def test_a_standing_queue_is_never_called_prefill():
    assert cause(virtual.slots(2), "ttft.p50<100ms", concurrency=40) in ("queueing", "unexplained")


def of_records(cli, records, target, **fields):
    return cli(f"report {stored('run', records, target, **fields)} --json").at("targets.0.cause")


def test_cache_misses_are_told_from_prefill(cli):
    records = [record(n, 400 if n % 3 else 40, cached_tokens=0 if n % 3 else 90, start_s=n) for n in range(300)]
    assert of_records(cli, records, "ttft.p50<100ms") == "cache_hits"


def test_a_slow_tail_with_no_sign_is_unexplained(cli):
    assert (
        of_records(cli, [record(n, 50 if n % 5 else 700, start_s=n) for n in range(300)], "ttft.p95<100ms")
        == "unexplained"
    )


@pytest.mark.parametrize("column", ["queue", "prefill"])
def test_the_servers_own_timings_come_first(cli, column):
    records = [record(n, 500, **{f"server_{column}_ms": 450}) for n in range(100)]
    assert of_records(cli, records, "ttft.p50<100ms") == column.replace("queue", "queueing")


def test_failures_that_decide_a_percentile_are_the_cause(cli):
    assert (
        of_records(cli, [record(n, error=None if n % 3 else Failure.QUOTA) for n in range(200)], "ttft.p95<1s")
        == "quota"
    )


@pytest.mark.parametrize(("prices", "expected"), [((1, 1000), "output_length"), ((1000, 1), "cache_hits")])
def test_cost_is_put_down_to_its_largest_part(cli, prices, expected):
    assert (
        of_records(cli, [record(n) for n in range(50)], "cost.mean<0.001usd", prices=Prices.flat(*prices)) == expected
    )


def test_a_mean_that_fails_by_failures_alone_says_so(cli):
    records = [record(n, None, (), e2e_ms=50.0, error=None if n % 10 else Failure.CUT) for n in range(100)]
    assert of_records(cli, records, "tpot.mean<50ms") == "failures"
