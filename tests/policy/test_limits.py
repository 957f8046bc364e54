"""Budgets and quotas, given the time by each test."""

import math

from hypothesis import given
from hypothesis import strategies as st

from tests.dispatchers import MIDNIGHT
from trilemma.policy.limits import Account, Amount, Limits, ProviderQuota, QuotaLimits


def test_a_budget_starts_anew_with_its_period():
    account = Account(Limits(budgets={"day": 1.0, "month": 1.5}))
    account.spend(MIDNIGHT + 10, 1.0)
    assert account.find_denial(MIDNIGHT + 400, Amount(1, 1, 0.1)) == ("budget", 86_000, True)
    assert account.find_denial(MIDNIGHT + 86_400, Amount(1, 1, 0.5)) is None
    assert account.find_denial(MIDNIGHT + 86_400, Amount(1, 1, 0.6)) == ("budget", 30 * 86_400, True)
    assert account.find_denial(MIDNIGHT + 31 * 86_400, Amount(1, 1, 1.0)) is None


@given(st.lists(st.tuples(st.floats(0, 0.5), st.integers(1, 500)), min_size=1, max_size=200))
def test_a_quota_never_gives_more_than_its_rate_and_its_window(calls):
    quota = ProviderQuota(QuotaLimits(requests=3, tokens=600, window_s=2))
    now_s = 0.0
    taken = []
    for gap_s, tokens in calls:
        now_s += gap_s
        if quota.take(now_s, tokens):
            taken.append(tokens)
    assert 0 < len(taken) <= math.floor(3 * (now_s + 2) + 1e-6)
    assert sum(taken) <= 600 * (now_s + 2) + 1e-6
