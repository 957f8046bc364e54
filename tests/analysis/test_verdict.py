import math

import pytest

from trilemma.analysis.targets import Target
from trilemma.analysis.verdict import Verdict, combine_verdicts, decide, decide_exit_code


@pytest.mark.parametrize(
    ("target", "low", "high", "verdict"),
    [
        ("ttft.p95<1s", 100, 999, "pass"),
        ("ttft.p95<1s", 100, 1000, "undecided"),
        ("ttft.p95<=1s", 100, 1000, "pass"),
        ("ttft.p95<1s", 100, math.inf, "undecided"),
        ("ttft.p95<1s", 1000, math.inf, "fail"),
        ("quality>90%", 0.91, 0.99, "pass"),
        ("quality>90%", 0.89, 0.99, "undecided"),
        ("quality>90%", 0.5, 0.9, "fail"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(target, low, high, verdict):
    assert decide(Target.parse(target), low, high) == verdict


def test_the_worst_verdict_wins():
    assert combine_verdicts([Verdict.PASS, Verdict.FAIL, Verdict.UNDECIDED]) is Verdict.FAIL
    assert combine_verdicts([Verdict.PASS, Verdict.UNDECIDED]) is Verdict.UNDECIDED
    assert combine_verdicts([]) is None


def test_exit_codes_have_the_documented_order():
    assert [decide_exit_code(verdict) for verdict in (None, *Verdict)] == [0, 1, 3, 0]
    assert decide_exit_code(Verdict.FAIL, all_failed=True, invalid=True) == 4
    assert decide_exit_code(Verdict.FAIL, invalid=True) == 3
    assert decide_exit_code(Verdict.FAIL, incomplete=True) == 1
    assert decide_exit_code(None, incomplete=True) == 3
