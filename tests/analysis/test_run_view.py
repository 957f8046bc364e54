"""Segments, tasks, bursts, trends and the time split, from made-up records on a virtual clock."""

import random

import pytest

from tests.made_up import record, summary_of
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Burst, Costs, RateStage, RunEnding, SegmentEntry, Window
from trilemma.records.record import Failure, Phase
from trilemma.workload.distributions import ArrivalPattern, apply_bursts, follow_stages, parse_stages

SEGMENTS = [SegmentEntry(name="chat"), SegmentEntry(name="rag")]


def codes(summary):
    return {warning.code for warning in summary.warnings}


def queued(stages, service_s, seed=0, cv=1.0):
    """One server, first come first served. TTFT is the wait plus the service."""
    rng = random.Random(seed)
    free_at = 0.0
    records = []
    for index, due_s in enumerate(follow_stages(ArrivalPattern(cv).offsets(1, seed), stages, 0)):
        if due_s >= stages[-1].end_s:
            break
        free_at = max(free_at, due_s) + (rng.expovariate(1 / service_s) if cv else service_s)
        records.append(record(index, (free_at - due_s) * 1000, start_s=due_s))
    return records


def with_burst(*targets, duration_s=200, factor=10, seed=0, cv=0.0):
    bursts = [Burst(factor, 30, 40)]
    stages = apply_bursts([RateStage(0, duration_s, 4, 4)], bursts)
    records = queued(stages, 0.05, seed, cv)
    return summary_of(records, *targets, window=Window(duration_s=duration_s), stages=stages, bursts=bursts)


def test_a_segments_own_limit_replaces_the_runs():
    records = [record(n, 2000, segment="rag") if n % 3 == 0 else record(n, segment="chat") for n in range(300)]
    summary = summary_of(records, "ttft.p95<1s", "rag:ttft.p95<3s", segments=SEGMENTS)
    assert [(j.segment, j.limit, j.verdict) for j in summary.targets] == [("chat", 1000, "pass"), ("rag", 3000, "pass")]
    assert summary.throughput.goodput == summary.throughput.requests
    assert [segment.latency_ms["itl"].count for segment in summary.segments.values()] == [800, 400]


def test_a_segment_that_got_no_request_is_undecided():
    summary = summary_of([record(n, segment="chat") for n in range(99)], "ttft.p50<1s", segments=SEGMENTS)
    assert (summary.verdict, summary.segments["chat"].verdict, summary.exit_code) == ("undecided", "pass", 3)


def call(task, start_s, turn, step, e2e_ms, **fields):
    return record(task, 100, start_s=start_s, e2e_ms=e2e_ms, turn=turn, step=step, turns=2, turn_calls=3, **fields)


def one_task(index, at):
    """Two turns of 4 s, each a call, a second of tool time and two calls at once. The user thinks for 6 s."""
    steps = [(0, 1, 1000), (2, 2, 2000), (2, 2, 500)]
    return [call(index, at + 10 * (turn - 1) + s, turn, step, ms) for turn in (1, 2) for s, step, ms in steps]


def test_a_turn_includes_tool_time_and_a_task_leaves_out_think_time():
    summary = summary_of([r for n in range(12) for r in one_task(n, n * 0.7)], prices=Prices.flat(1000, 0))
    tasks = summary.tasks
    turns = summary.turns
    assert (tasks.ok, tasks.calls, tasks.latency_ms["e2e"].max, tasks.cost_usd.mean) == (12, 6, 8000, 0.6)
    assert (turns.ok, turns.latency_ms["e2e"].p50, turns.latency_ms["ttft"].p50) == (24, 4000, 2100)
    assert [step.latency_ms["e2e"].mean for step in turns.by_step] == [1000, 1250]


def test_a_task_that_was_cut_while_its_user_thought_cannot_pass():
    records = [r for n in range(40) for r in one_task(n, n)][:-3]
    summary = summary_of(records, "task.e2e.p50<60s", "ttft.p50<60s", ending=RunEnding.MAX_SPEND)
    assert (summary.tasks.cancelled, [judgment.verdict for judgment in summary.targets]) == (1, ["undecided"] * 2)


def test_a_price_for_replicas_does_not_change_what_tasks_show_of_the_steady_state():
    calls = [call for index in range(30) for call in one_task(index, index)]
    calls.sort(key=lambda call: call.start_s)
    targets = ("ttft.p50<1s", "throughput.requests>1/s")
    load = {"settings": {"concurrency": 14}, "window": Window(0, 30)}
    unpriced = summary_of(calls, *targets, **load)
    priced = summary_of(calls, *targets, costs=Costs(pay_for="replicas", replica_hour=2), **load)
    assert unpriced.targets[0].verdict == "undecided"
    assert priced.targets == unpriced.targets
    assert priced.steady_state == unpriced.steady_state


def test_time_off_target_is_undecided_where_every_request_was_cancelled():
    records = [record(n, error=Failure.CANCELLED) for n in range(30)]
    summary = summary_of(records, "errors<1%", "missed<2s")
    assert [target.verdict for target in summary.targets] == ["undecided", "undecided"]


def test_a_failed_task_is_infinitely_slow():
    records = [r for n in range(40) for r in one_task(n, n)[: 1 if n % 2 else 6]]
    for failed in (r for r in records if r.index % 2):
        failed.error = Failure.CUT
    summary = summary_of(records, "task.e2e.p90<60s")
    assert (summary.tasks.failed, summary.targets[0].infinitely_slow, summary.verdict) == (20, True, "fail")


def test_a_bursts_miss_is_timed_as_the_queue_implies():
    # The backlog grows by 1 s a second for 10 s, and drains by 0.8 s a second: above 0.45 s from 30.45 to 51.9.
    summary = with_burst("ttft.p95<500ms", "burst.degraded<30s")
    [burst] = summary.bursts
    assert (burst.degraded_s, burst.recovered_at_s, burst.recovery_s) == pytest.approx((21.5, 52, 12), abs=0.3)
    assert (summary.verdict, burst.missed_before) == ("pass", False)
    assert [stage.verdict for stage in summary.stages][:2] == ["pass", "fail"]
    assert with_burst("ttft.p95<500ms", "burst.degraded<20s").verdict == "fail"
    assert with_burst("ttft.p95<500ms").verdict == "fail"


def test_a_burst_with_no_recovery_in_sight_can_fail_but_not_pass():
    def verdict(limit):
        return with_burst("ttft.p95<500ms", f"burst.degraded<{limit}", duration_s=45).targets[1].verdict

    assert (verdict("30s"), verdict("10s")) == ("undecided", "fail")
    assert with_burst("burst.degraded<30s").verdict == "undecided"


@pytest.mark.slow
def test_stray_slow_requests_are_no_miss_and_do_not_delay_the_recovery():
    calm = [with_burst("ttft.p95<300ms", factor=1.2, seed=seed, cv=1).bursts[0].degraded_s for seed in range(40)]
    ends = [with_burst("ttft.p95<300ms", seed=seed, cv=1).bursts[0].recovered_at_s for seed in range(40)]
    assert sum(map(bool, calm)) <= 4
    assert sum(46 < end < 62 for end in ends) >= 35


def steady(load, seed=0, *targets):
    records = queued([RateStage(0, 100, 10, 10)], load / 10, seed)
    return summary_of(records, *targets, window=Window(duration_s=100), settings={"rate": 10})


def test_a_growing_queue_is_noticed_and_cannot_pass():
    summary = steady(1.2, 0, "ttft.p50<100s")
    assert (codes(summary), summary.verdict) == ({"queue_growing"}, "undecided")
    assert sum("queue_growing" in codes(steady(1.15, seed)) for seed in range(30)) >= 26


@pytest.mark.slow
def test_a_stable_queue_is_seldom_taken_for_a_trend():
    found = [codes(steady(load, seed)) for load in (0.3, 0.8) for seed in range(50)]
    assert sum("queue_growing" in one for one in found) == 0
    assert sum("drift" in one for one in found) <= 8


def test_a_stage_that_the_server_cannot_hold_is_named():
    stages = parse_stages("5 for 60s, 15 for 60s")
    summary = summary_of(queued(stages, 0.1), window=Window(duration_s=120), stages=stages)
    assert "stage at 15 a second" in summary.warnings[0].message


@pytest.mark.parametrize(("slope", "advice"), [(1, "throttling"), (-1, "--warmup")])
def test_drift_is_noticed(slope, advice):
    records = [record(n, 300 + slope * n) for n in range(200)]
    [warning] = summary_of(records, settings={"concurrency": 1}).warnings
    assert warning.code == "drift"
    assert advice in warning.message


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"input_tokens": 1030, "cached_tokens": 30}, None),
        ({"input_tokens": 1030, "cached_tokens": 830, "shared_tokens": 800}, None),
        ({"input_tokens": 1030, "cached_tokens": 830, "shared_tokens": 500}, "unexpected_cache_hits"),
        ({"input_tokens": 1030, "cached_tokens": 0, "shared_tokens": 800}, "cache_misses"),
        ({"input_tokens": 1000, "finish_reason": "SAFETY"}, "filtered"),
        ({"input_tokens": 512}, "input_length"),
        ({"input_tokens": 1500}, "input_length"),
        ({"input_tokens": 1000, "asked_output_tokens": 50}, "output_length"),
    ],
)
def test_caching_and_lengths_are_set_against_what_was_asked(fields, code):
    records = [record(n, asked_input_tokens=1000, **fields) for n in range(20)]
    assert codes(summary_of(records)) == {code} - {None}


def test_a_cache_target_judges_the_share_of_input():
    records = [record(n, cached_tokens=50 if n % 4 else None) for n in range(200)]
    judged = summary_of(records, "cache.hits>30%", "cache.hits>45%").targets
    assert [(judgment.measured, judgment.verdict) for judgment in judged] == [(0.375, "pass"), (0.375, "fail")]


def test_the_time_split_adds_up_and_guesses_nothing():
    timed = {"server_queue_ms": 10, "server_prefill_ms": 50, "server_decode_ms": 40, "server_total_ms": 120}
    records = [
        record(0, connect_ms=6, rtt_ms=3, **timed),
        record(1, rtt_ms=3),
        record(2, rtt_ms=3, server_total_ms=999),
    ]
    breakdown = summary_of(records).breakdown
    means = {name: part.mean_ms for name, part in breakdown.parts.items() if part.mean_ms}
    sums = {
        "connect": 6,
        "network": 9,
        "queue": 10,
        "prefill": 50,
        "decode": 40,
        "server_other": 20,
        "unattributed": 285,
    }
    assert means == pytest.approx({name: total / 3 for name, total in sums.items()})
    assert (breakdown.implausible, breakdown.parts["tls"].mean_ms) == (1, None)


def test_cold_starts_count_only_in_their_own_figures_and_in_the_bill():
    load = [record(n) for n in range(20)]
    probes = [record(20 + n, 5000, start_s=60.0 * (n + 1), phase=Phase.COLD) for n in range(2)]
    plain, probed = (
        summary_of(records, "cold.ttft.max<1s", prices=Prices.flat(1, 0), window=Window(requests=20))
        for records in (load, load + probes)
    )
    assert (probed.latency_ms, probed.throughput, probed.requests) == (
        plain.latency_ms,
        plain.throughput,
        plain.requests,
    )
    assert (probed.cold_starts.latency_ms["ttft"].p50, probed.verdict, plain.verdict) == (5000, "fail", "undecided")
    assert (probed.cost_usd.total, probed.cost_usd.spent) == (0.002, 0.0022)


def slow_in_a_burst(is_slow, *targets):
    """Two requests a second for 200 s, of which those that `is_slow` picks by their number take 20 s."""
    records = [record(n, 20_000 if is_slow(n) else 100, start_s=n / 2) for n in range(400)]
    shape = {"stages": [RateStage(0, 200, 2, 2)], "bursts": [Burst(2, 30, 90)]}
    return summary_of(records, *targets, "burst.degraded<30s", window=Window(duration_s=200), **shape)


def test_a_stray_after_the_recovery_does_not_lengthen_a_miss():
    summary = slow_in_a_burst(lambda n: 140 <= n < 180 or n == 270, "ttft.p99<1s")
    assert summary.bursts[0].missed == [(70, 90)]


@pytest.mark.parametrize("statistic", ["mean", "tm99", "p90"])
def test_a_miss_by_a_minority_of_requests_counts_in_full(statistic):
    summary = slow_in_a_burst(lambda n: 60 <= n < 66 or (60 <= n < 180 and n % 5 < 2), f"ttft.{statistic}<1s")
    assert (summary.bursts[0].degraded_s, summary.verdict) == (pytest.approx(59, abs=4), "fail")


def test_a_stage_with_a_growing_queue_cannot_pass():
    stages = parse_stages("5 for 60s, 15 for 60s")
    summary = summary_of(queued(stages, 0.1), "ttft.p50<999s", window=Window(duration_s=120), stages=stages)
    assert [judged.verdict for judged in (summary, *summary.stages)] == ["undecided", "pass", "undecided"]


def test_only_an_errors_target_that_covers_the_failures_lets_a_mean_pass():
    failed = {"error": Failure.CUT}
    records = [record(n, segment=("chat", "rag")[n % 2], **failed if n % 25 == 0 else {}) for n in range(2000)]
    verdicts = [
        summary_of(records, "e2e.mean<1s", *errors, segments=SEGMENTS).targets[0].verdict
        for errors in (["cold.errors<=0"], ["rag:errors<20%"], ["errors<10%", "rag:errors<20%"])
    ]
    assert verdicts == ["fail", "fail", "pass"]


def test_a_failed_cold_start_gets_a_warning():
    probe = record(20, start_s=60, phase=Phase.COLD, error=Failure.SERVER_ERROR, error_message="still loading")
    [warning] = summary_of([*map(record, range(20)), probe]).warnings
    assert warning.message.startswith("Cold starts: 1 of 1 request failed (server_error): still loading")


def test_a_burst_of_a_few_requests_cannot_pass():
    shape = {"window": Window(duration_s=20), "stages": [RateStage(0, 20, 10, 10)], "bursts": [Burst(2, 5, 6)]}
    summary = summary_of(list(map(record, range(200))), "ttft.p50<1s", "burst.degraded<1s", **shape)
    assert [judgment.verdict for judgment in summary.targets] == ["pass", "undecided"]


def test_a_later_outage_is_not_the_bursts_and_is_not_excused():
    summary = slow_in_a_burst(lambda n: 320 <= n < 360, "ttft.p99<1s")
    assert (summary.bursts[0].degraded_s, summary.targets[0].measured) == (0, 20_000)


def test_a_shaped_load_that_ran_out_of_money_cannot_pass():
    shape = {"window": Window(duration_s=99), "stages": parse_stages("10 for 50s, 99 for 49s")}
    assert (
        summary_of(list(map(record, range(200))), "ttft.p50<1s", ending=RunEnding.MAX_SPEND, **shape).verdict
        == "undecided"
    )


def test_a_probe_as_quick_as_the_load_may_not_have_been_cold():
    assert codes(summary_of([*map(record, range(20)), record(20, start_s=60, phase=Phase.COLD)])) == {"not_cold"}
