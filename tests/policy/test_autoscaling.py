"""The autoscaler and its lag meter, given the time by each test."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.policy.autoscaling import Autoscaler, AutoscalerConfig, LagMeter, ScalingPolicy, ScheduledMinimum


def counts(signals, replicas=1, **settings):
    """One signal for each sync period of 15 s."""
    scaler = Autoscaler(
        AutoscalerConfig(**{"min_replicas": 1, "max_replicas": 1000, "target": 10, "average_s": 1} | settings), replicas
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
    assert counts([100] * 6, up_policy=ScalingPolicy(2, 0, 30)) == [3, 3, 5, 5, 7, 7]
    assert counts([100] * 2, up_policy=ScalingPolicy(0, 0, 15)) == [1, 1]
    assert counts([1000], 50, up_policy=ScalingPolicy(0, 0.1, 15)) == [56]  # as Kubernetes rounds


def test_it_goes_to_zero_when_idle_and_wakes_with_one():
    assert counts([5, 0, 0, 0, 90, 90], min_replicas=0, idle_s=45) == [1, 1, 1, 0, 1, 5]


def test_a_schedule_is_a_floor_and_may_run_over_midnight():
    shifts = (ScheduledMinimum(4, 86_000, 40),)
    assert counts([0, 60, 0, 0], schedule=shifts, down_window_s=0) == [4, 6, 1, 1]
    assert counts([900, 900, 900], rule="scheduled", schedule=shifts, down_window_s=0) == [4, 4, 1]


def test_a_forecast_orders_replicas_before_the_load_needs_them():
    ramp = [float] * 8
    assert counts(ramp)[-1] == 11
    assert counts(ramp, rule="predictive", trend_s=60, horizon_s=80)[-1] == 19


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=20), st.integers(0, 5), st.integers(5, 30))
def test_the_count_stays_within_its_bounds(signals, least, most):
    assert all(
        least <= count <= most for count in counts(signals, max(1, least), min_replicas=least, max_replicas=most)
    )


def test_lag_counts_from_when_the_load_called_for_a_replica():
    meter = LagMeter(Autoscaler(AutoscalerConfig(min_replicas=1, max_replicas=9, target=10), 1))
    for second in range(30):
        meter.observe(second, 30 if second >= 12 else 10)
    late = meter.note_order(2, 30)
    early = meter.note_order(9, 30)
    late.ready_s = 90
    early.ready_s = 90
    assert (late.lag_s, early.lag_s) == (78, 0)
