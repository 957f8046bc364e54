"""The fair queue and the ladder, given the time by each test."""

import math

from hypothesis import given
from hypothesis import strategies as st

from trilemma.policy.overload import DegradationStep, FairQueue, Ladder, LadderConfig, QueueLine, Rung, TenantShare


def test_a_full_queue_sheds_the_newest_of_the_lowest_priority():
    queue = FairQueue(size=3)
    share = TenantShare()
    evicted = []
    for now_s, (name, priority) in enumerate(zip("abcde", (0, 0, 1, 2, 0), strict=True)):
        evicted.append(queue.offer(name, QueueLine(priority, share, None), deadline_s=now_s + 10))
    assert evicted == [None, None, None, "b", "e"]
    assert [name for name, _ in queue.first_items()] == ["d", "c", "a"]
    assert sorted(queue.pop_overdue(12)) == ["a", "c"]
    assert len(queue) == 1


@given(st.lists(st.integers(0, 3), max_size=40), st.integers(0, 10))
def test_a_queue_loses_nothing_and_serves_by_priority_then_age(priorities, size):
    queue = FairQueue(size)
    share = TenantShare()
    evicted = [queue.offer(n, QueueLine(priority, share, None), math.inf) for n, priority in enumerate(priorities)]
    served = []
    while queue:
        first, _ = queue.first_items()[0]
        queue.serve(first, usual_hold_s=1.0)
        served.append(first)
    assert served == sorted(range(len(priorities)), key=lambda n: -priorities[n])[:size]
    assert sorted(served + [n for n in evicted if n is not None]) == list(range(len(priorities)))


def test_the_ladder_climbs_quickly_comes_down_slowly_and_stays_between_its_thresholds():
    ladder = Ladder(
        LadderConfig(rungs=(Rung(DegradationStep.CAP_OUTPUT, 9), Rung(DegradationStep.SHED)), climb_s=2, calm_s=4)
    )
    steps = []
    for second, pressure in enumerate([2] * 7 + [0.8] * 6 + [0.1] * 9):
        ladder.update(second, pressure)
        steps.append(len(ladder.active))
    assert "".join(map(str, steps)) == "0011222" + "222222" + "111100000"
