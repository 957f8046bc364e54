"""The generator's own delays widen an interval, and take a verdict away only where they cross the limit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.made_up import record, summary_of
from trilemma.records.manifest import Window
from trilemma.records.record import Failure

OPEN_LOOP = {"settings": {"rate": 10, "arrival": "constant"}, "window": Window(0, 100)}


def every(step, **fields):
    return [record(n, **fields) if n % step == 0 else record(n) for n in range(1000)]


def verdicts(records, *targets, **fields):
    return [target.verdict for target in summary_of(records, *targets, **fields).targets]


def test_late_reads_blur_only_the_limits_within_their_reach():
    records = every(5, gaps_us=[10_000, 10_000, 10_000, 17_000], blurred_events=1, blur_ms=7.0)
    targets = ("ttft.p95<2s", "ttft.p50<10ms", "itl.p99<30ms", "itl.p99<5ms", "errors<1%", "itl.p99<15ms")
    summary = summary_of(records, *targets)
    assert [target.verdict for target in summary.targets] == ["pass", "fail", "pass", "fail", "pass", "undecided"]
    assert "generator's own delays" in summary.targets[-1].note


def test_a_late_first_read_cannot_fail_a_server_that_may_have_been_in_time():
    records = every(5, ttft_ms=150, ttft_blur_ms=50.0)
    assert verdicts(records, "ttft.p95<120ms", "ttft.mean<105ms", "ttft.max<120ms") == ["undecided"] * 3
    assert verdicts(every(5, ttft_ms=150), "ttft.p95<120ms", "ttft.mean<105ms", "ttft.max<120ms") == ["fail"] * 3


def test_a_late_send_cannot_pass_a_request_that_its_user_would_have_waited_longer_for():
    records = every(5, send_lag_ms=50.0)
    assert verdicts(records, "ttft.p95<120ms", "ttft.p95<200ms", "ttft.p50<120ms") == ["undecided", "pass", "pass"]


@pytest.mark.parametrize(
    ("records", "fields"),
    [
        (every(500, error=Failure.GENERATOR), {}),
        ([record(n, start_s=n / 8, send_lag_ms=n * 25.0) for n in range(1000)], OPEN_LOOP),
        ([record(n, start_s=n / 6, send_lag_ms=26.0) for n in range(1000)], {"settings": {"concurrency": 1}}),
    ],
    ids=["out of sockets", "an open loop that fell behind", "a closed loop that stood idle"],
)
def test_a_load_that_was_not_delivered_has_no_verdict(records, fields):
    summary = summary_of(records, "ttft.p95<1h", "ttft.p95<1ms", **fields)
    assert [target.verdict for target in summary.targets] == ["undecided", "undecided"]
    assert summary.generator.saturated
    assert summary_of(records, **fields).exit_code == 3


def test_a_closed_loops_idle_time_raises_the_upper_end_of_its_throughput():
    closed = {"settings": {"concurrency": 1}, "window": Window(1, 140)}
    late = [record(n, start_s=n * 0.145, send_lag_ms=5.0) for n in range(1000)]
    punctual = [record(n, start_s=n * 0.145) for n in range(1000)]
    assert verdicts(late, "throughput.requests>7.1/s", "goodput>7.1/s", **closed) == ["undecided", "undecided"]
    assert verdicts(punctual, "throughput.requests>7.1/s", **closed) == ["fail"]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0.01, 0.6), st.floats(1, 60))
def test_the_interval_holds_the_figure_that_a_punctual_reader_would_have_measured(seed, share_late, longest_ms):
    rng = np.random.default_rng(seed)
    true_records = []
    read_records = []
    for index in range(200):
        times_ms = np.cumsum(rng.lognormal([4.5, 2.3, 2.3, 2.3, 2.3, 2.3], 0.1))
        blur_ms = rng.uniform(0, longest_ms) if rng.random() < share_late else 0.0
        first_late = int(rng.integers(len(times_ms)))
        read_at_ms = times_ms[first_late] + blur_ms
        read_ms = np.where(np.arange(len(times_ms)) >= first_late, np.maximum(times_ms, read_at_ms), times_ms)
        bounds = {
            "blurred_events": int((read_ms > times_ms).sum()),
            "blur_ms": blur_ms,
            "ttft_blur_ms": blur_ms if first_late == 0 else 0.0,
        }
        true_records.append(record(index, times_ms[0], [round(gap * 1000) for gap in np.diff(times_ms)]))
        read_records.append(record(index, read_ms[0], [round(gap * 1000) for gap in np.diff(read_ms)], **bounds))
    statistics = ("p50", "p90", "mean", "tm90", "max")
    targets = [f"{metric}.{statistic}<1s" for metric in ("ttft", "itl", "tpot", "e2e") for statistic in statistics]
    truths = summary_of(true_records, *targets).targets
    for truth, read in zip(truths, summary_of(read_records, *targets).targets, strict=True):
        assert read.low - 0.005 <= truth.measured <= read.high + 0.005, read.target
