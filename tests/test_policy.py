"""The policy code by itself, told the time by each test."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.policy.autoscaling import Autoscaler, AutoscalerConfig, LagMeter, ScalingPolicy, ScheduledMinimum
from trilemma.policy.limits import ProviderQuota, QuotaLimits
from trilemma.policy.overload import DegradationStep, FairQueue, Ladder, LadderConfig, QueueLine, Rung, TenantShare


def counts(signals, replicas=1, **settings):
    """One signal for each sync period of 15 s."""
    scaler = Autoscaler(
        AutoscalerConfig(**{"least": 1, "most": 1000, "target": 10, "average_s": 1} | settings), replicas
    )
    found = []
    for number, value in enumerate(signals, 1):
        for second in range(15 * number - 14, 15 * number + 1):
            scaler.observe(second, value(second) if callable(value) else value)
        found.append(scaler.decide(15 * number))
    return found


def test_it_adds_four_or_doubles_in_each_period():
    assert counts([500] * 5) == [5, 10, 20, 40, 50]


@pytest.mark.parametrize(("signal", "count"), [(110, 10), (111, 12), (90, 10), (89, 9)])
def test_a_signal_within_the_tolerance_changes_nothing(signal, count):
    assert counts([signal], 10, down_window_s=0) == [count]


def test_it_comes_down_only_to_the_highest_of_its_window():
    assert counts([80, 40, 10, 10, 10, 10], 8, down_window_s=45) == [8, 8, 8, 4, 1, 1]


def test_it_rises_only_to_the_lowest_of_its_window():
    assert counts([40, 10, 40, 40, 40], up_window_s=30) == [1, 1, 1, 4, 4]


def test_a_pace_holds_over_its_whole_period():
    assert counts([100] * 6, up_pace=ScalingPolicy(2, 0, 30)) == [3, 3, 5, 5, 7, 7]
    assert counts([100] * 2, up_pace=ScalingPolicy(0, 0, 15)) == [1, 1]
    assert counts([1000], 50, up_pace=ScalingPolicy(0, 0.1, 15)) == [56]  # as Kubernetes rounds


def test_it_goes_to_zero_when_idle_and_wakes_with_one():
    assert counts([5, 0, 0, 0, 90, 90], least=0, idle_s=45) == [1, 1, 1, 0, 1, 5]


def test_a_schedule_is_a_floor_and_may_run_over_midnight():
    shifts = (ScheduledMinimum(4, 86_000, 40),)
    assert counts([0, 60, 0, 0], schedule=shifts, down_window_s=0) == [4, 6, 1, 1]
    assert counts([900, 900, 900], rule="scheduled", schedule=shifts, down_window_s=0) == [4, 4, 1]


def test_a_forecast_orders_replicas_before_the_load_needs_them():
    ramp = [float] * 8
    assert (counts(ramp)[-1], counts(ramp, rule="predictive", trend_s=60, horizon_s=80)[-1]) == (11, 19)


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=20), st.integers(0, 5), st.integers(5, 30))
def test_the_count_stays_within_its_bounds(signals, least, most):
    assert all(least <= count <= most for count in counts(signals, max(1, least), least=least, most=most))


def test_lag_counts_from_when_the_load_called_for_a_replica():
    meter = LagMeter(Autoscaler(AutoscalerConfig(least=1, most=9, target=10), 1))
    for second in range(30):
        meter.observe(second, 30 if second >= 12 else 10)
    late, early = meter.note_order(2, 30), meter.note_order(9, 30)
    late.ready_s = early.ready_s = 90
    assert (late.lag_s, early.lag_s) == (78, 0)


def test_a_full_queue_sheds_the_newest_of_the_lowest_priority():
    queue = FairQueue(size=3)
    share = TenantShare()
    evicted = []
    for now_s, (name, priority) in enumerate(zip("abcde", (0, 0, 1, 2, 0), strict=True)):
        evicted.append(queue.offer(name, QueueLine(priority, share, None), deadline_s=now_s + 10))
    assert evicted == [None, None, None, "b", "e"]
    assert [name for name, _ in queue.heads()] == ["d", "c", "a"]
    assert (sorted(queue.pop_overdue(12)), len(queue)) == (["a", "c"], 1)


@given(st.lists(st.integers(0, 3), max_size=40), st.integers(0, 10))
def test_a_queue_loses_nothing_and_serves_by_priority_then_age(priorities, size):
    queue = FairQueue(size)
    share = TenantShare()
    evicted = [queue.offer(n, QueueLine(priority, share, None), math.inf) for n, priority in enumerate(priorities)]
    served = []
    while queue:
        first, _ = queue.heads()[0]
        queue.serve(first, usual_hold_s=1.0)
        served.append(first)
    assert served == sorted(range(len(priorities)), key=lambda n: -priorities[n])[:size]
    assert sorted(served + [n for n in evicted if n is not None]) == list(range(len(priorities)))


def test_the_ladder_climbs_quickly_comes_down_slowly_and_rests_between_its_marks():
    ladder = Ladder(
        LadderConfig(rungs=(Rung(DegradationStep.CAP_OUTPUT, 9), Rung(DegradationStep.SHED)), climb_s=2, calm_s=4)
    )
    steps = []
    for second, pressure in enumerate([2] * 7 + [0.8] * 6 + [0.1] * 9):
        ladder.update(second, pressure)
        steps.append(len(ladder.active))
    assert "".join(map(str, steps)) == "0011222" + "222222" + "111100000"


@given(st.lists(st.tuples(st.floats(0, 0.5), st.integers(1, 500)), min_size=1, max_size=200))
def test_a_quota_never_gives_more_than_its_rate_and_its_window(calls):
    quota, now_s, taken = ProviderQuota(QuotaLimits(requests=3, tokens=600, window_s=2)), 0.0, []
    for gap_s, tokens in calls:
        taken += [tokens] * quota.take(now_s := now_s + gap_s, tokens)
    assert 0 < len(taken) <= math.floor(3 * (now_s + 2) + 1e-6)
    assert sum(taken) <= 600 * (now_s + 2) + 1e-6
