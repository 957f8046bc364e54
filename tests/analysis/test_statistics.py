import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.interval_coverage import QUEUES, STATISTICS, interval_of, study
from trilemma.analysis.statistics import CountedValues, describe_sorted, percentile_interval, share_interval
from trilemma.analysis.verdict import min_values_for_percentile

values = st.lists(st.one_of(st.just(0.0), st.floats(1e-3, 1e6)), min_size=1, max_size=300).map(np.array)


def test_percentiles_and_trimmed_means_by_hand():
    spread = describe_sorted(np.arange(1.0, 101))
    assert (spread.p50, spread.p90, spread.p99, spread.p999, spread.max) == (50, 90, 99, 100, 100)
    assert (spread.mean, spread.tm50, spread.tm90, spread.tm99) == (50.5, 25.5, 45.5, 50)


@given(values)
def test_percentiles_match_numpys_nearest_rank(series):
    assert describe_sorted(np.sort(series)).p90 == pytest.approx(
        np.quantile(series, 0.9, method="inverted_cdf"), abs=1e-6
    )


@given(values, st.sampled_from(list(STATISTICS)))
def test_an_interval_holds_its_own_figure(series, name):
    value, low, high = interval_of(name, series)
    assert 0 <= low <= value <= high


@pytest.mark.parametrize("share", [0.5, 0.9, 0.95, 0.99, 0.999])
def test_the_promised_number_of_requests_is_the_first_with_an_upper_bound(share):
    def high(count):
        return percentile_interval(np.ones(count), np.ones(count), share, np.zeros(count, bool)).high

    fewest = min_values_for_percentile(share)
    assert (high(fewest - 1), high(fewest)) == (math.inf, 1)


@pytest.mark.parametrize("runs", [100, pytest.param(500, marks=pytest.mark.slow)])
def test_intervals_cover_a_queue_at_80_percent_load_and_still_decide(runs):
    shares = study(QUEUES["M/M/1 at 80%"], runs=runs, requests=2000)
    assert min(shares[name] for name in STATISTICS) >= 0.9
    assert shares["passes"] >= 0.8
    assert shares["independent"] < 0.5


def test_the_failure_share_is_covered_when_failures_are_independent_or_come_in_bursts():
    rng = np.random.default_rng(1)
    for burst in (1, 8):
        found = [share_interval(np.repeat(rng.random(2000 // burst) < 0.03, burst)) for _ in range(300)]
        assert np.mean([low <= 0.03 <= high for _, low, high in found]) >= 0.9


def test_no_failures_give_the_exact_binomial_bound():
    assert share_interval(np.zeros(100, bool)) == (0, 0, pytest.approx(1 - 0.025**0.01))


@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(1, 50)), min_size=1, max_size=30))
def test_counted_values_have_the_statistics_of_the_values_written_out(pairs):
    values, counts = np.array(pairs).T
    counted = CountedValues(values.astype(np.float32), counts)
    written = np.sort(np.repeat(values, counts)).astype(np.float32)
    assert describe_sorted(counted) == describe_sorted(written)
    assert counted.searchsorted(values[0]) == written.searchsorted(values[0])
