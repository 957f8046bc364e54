import pytest

from trilemma.bisection import bisect_integers, bisect_reals, geometric_steps


@pytest.mark.parametrize("boundary", range(11))
def test_integers_are_searched_in_either_direction_without_trying_the_ends(boundary):
    tried = []

    def is_at_most(number):
        tried.append(number)
        return number <= boundary

    assert bisect_integers(is_at_most, good=0, bad=11) == boundary
    assert not {0, 11} & set(tried)
    assert bisect_integers(lambda number: number >= boundary, good=10, bad=-1) == boundary


def test_a_real_search_ends_on_the_side_where_the_condition_holds():
    assert 0.3 - 2**-10 < bisect_reals(lambda x: x <= 0.3, good=0, bad=1, steps=10) <= 0.3
    assert 0.3 <= bisect_reals(lambda x: x >= 0.3, good=1, bad=0, steps=10) < 0.3 + 2**-10
    assert bisect_reals(lambda x: False, good=0, bad=1, steps=10) == 0


def test_a_geometric_search_reaches_its_ratio():
    steps = geometric_steps(0.01, 1000, 1.02)
    assert steps == 10
    assert 7 / 1.02 <= bisect_reals(lambda x: x <= 7, good=0.01, bad=1000, steps=steps, geometric=True) <= 7
    assert geometric_steps(1, 1.01, 1.02) == 0
